//! One check from measurement to measurement.
//!
//! An answer stays in memory until the record shows it, so a status that is never stored loses nothing
//! and counts nothing twice.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;

use super::{
    failing, job, judge, no_data,
    probe::{self, Answer, Probe},
    unmeasurable,
};
use crate::{
    api::{
        Cause, Check, CheckState, Consequence, Judgement, Measurement, POD_HEALTH, Reason, Release,
        Time, When,
    },
    engine::{flow::*, pass::Pass},
    model::{Now, Tick, Write, json::digest},
};

const LONGEST_TREND: usize = 12;
/// The driver answers every probe within its timeout. This covers a Job that nothing ends.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tracks(BTreeMap<String, Track>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Track {
    /// When this changes, nothing that was measured counts any more.
    key: (String, u128, Option<Time>),
    due: Tick,
    asked: Option<Asked>,
    last: Option<(Judgement, Tick)>,
}

#[derive(Clone, Debug, PartialEq)]
struct Asked {
    serial: u64,
    expiry: Tick,
    /// None for a Job.
    probe: Option<Probe>,
    /// The Job had ended before we asked, under an earlier driver.
    inherited: bool,
    answer: Option<(Answer, Tick)>,
}

impl Tracks {
    /// What the driver should be asking now.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.0.values().filter_map(|it| {
            it.asked
                .as_ref()
                .filter(|it| it.answer.is_none())?
                .probe
                .as_ref()
        })
    }

    /// An answer to a probe that is no longer wanted is dropped.
    pub fn answer(&mut self, id: &str, answer: Answer, now: Now) {
        let mut all = self.0.values_mut().filter_map(|it| it.asked.as_mut());
        if let Some(asked) = all.find(|it| it.probe.as_ref().is_some_and(|it| it.id == id)) {
            asked.answer.get_or_insert((answer, now.tick));
        }
    }

    pub fn next_wake(&self, now: Tick) -> Option<Tick> {
        self.0
            .values()
            .map(|it| it.asked.as_ref().map_or(it.due, |it| it.expiry))
            .filter(|it| *it > now)
            .min()
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keep(name));
    }

    pub(super) fn last(&self, name: &str) -> Option<(Judgement, Tick)> {
        self.0.get(name)?.last
    }

    pub(super) fn ask_for_log(&mut self, probe: Probe) {
        let asked = Asked {
            serial: 0,
            expiry: Tick::ZERO,
            probe: Some(probe),
            inherited: false,
            answer: None,
        };
        self.0.insert(
            POD_HEALTH.to_owned(),
            Track {
                asked: Some(asked),
                ..Track::default()
            },
        );
    }

    pub(super) fn log(&self) -> Option<&Answer> {
        self.0
            .get(POD_HEALTH)?
            .asked
            .as_ref()?
            .answer
            .as_ref()
            .map(|(answer, _)| answer)
    }
}

fn state_of<'r>(release: &'r mut Release, check: &Check) -> &'r mut CheckState {
    let at = release
        .checks
        .iter()
        .position(|it| it.name == check.name)
        .unwrap_or_else(|| {
            release.checks.push(CheckState {
                name: check.name.clone(),
                ..CheckState::default()
            });
            release.checks.len() - 1
        });
    &mut release.checks[at]
}

impl Pass<'_> {
    /// Starts the count anew when the occasion is another, or the check has been edited.
    pub(super) fn open(
        &self,
        release: &mut Release,
        check: &Check,
        occasion: &str,
    ) -> std::ops::ControlFlow<Next, CheckState> {
        let occasion = digest(&json!([occasion, check]));
        release.checks.retain(|state| {
            self.record
                .spec
                .checks
                .iter()
                .any(|it| it.name == state.name)
        });
        let state = state_of(release, check);
        if state.occasion != occasion {
            (state.occasion, state.failures, state.passed) = (occasion, 0, false);
            state.serial = state.serial.wrapping_add(1);
            SAVE?;
        }
        std::ops::ControlFlow::Continue(state.clone())
    }

    /// Asks when that is due, from `first` on, and acts on the answer. A new `epoch` starts it over.
    pub(super) fn measure(
        &mut self,
        release: &mut Release,
        check: &Check,
        epoch: u128,
        first: Tick,
    ) -> Flow {
        let (state, now) = (state_of(release, check).clone(), self.now);
        let key = (state.occasion.clone(), epoch, release.forgiven);
        let known = self
            .memory
            .tracks
            .0
            .remove(&check.name)
            .filter(|it| it.key == key);
        let mut track = known.unwrap_or(Track {
            key,
            due: first,
            ..Track::default()
        });
        if let Some(asked) = track.asked.take_if(|it| it.serial <= state.serial) {
            let counted = asked
                .answer
                .filter(|(answer, _)| *answer != Answer::Outdated);
            if let Some(((_, at), last)) = counted.zip(state.last.as_ref()) {
                (track.last, track.due) = (Some((last.result, at)), at + check.interval.0);
            }
        }
        let spent = state.failures >= check.threshold() && release.stall.is_some();
        if track.asked.is_none() && track.due <= now.tick && !spent {
            let serial = state.serial.wrapping_add(1);
            let probe = probe::of(
                check,
                &self.facts(release),
                &format!("{serial}/{}", now.tick.as_nanos()),
            );
            let inherited = job::find(self.record, self.snapshot, release, &state)
                .and_then(job::outcome)
                .is_some();
            let expiry = now.tick + check.timeout().0 + GRACE;
            track.asked = Some(Asked {
                serial,
                expiry,
                probe,
                inherited,
                answer: None,
            });
        }
        let (mut create, mut answer) = (None, None);
        if let Some(asked) = &mut track.asked {
            if asked.answer.is_none() {
                let late = (asked.expiry <= now.tick)
                    .then(|| Answer::Error(format!("no answer within {}", check.timeout())));
                let of_job = self.follow_job(release, check, &state, &mut create);
                let unwatched = asked.inherited || late.is_some();
                let outdated =
                    unwatched && matches!(check.when, When::During | When::BeforeEviction);
                let of_job = of_job.map(|it| {
                    if outdated && matches!(it, Answer::Passed(_)) {
                        Answer::Outdated
                    } else {
                        it
                    }
                });
                asked.answer = of_job.or(late).map(|it| (it, now.tick));
            }
            // Nobody looked at it in time, as the release was paused. The reads before a pass can take
            // longer than a short interval, and then no answer would ever count.
            let keeps = check.interval.0.max(GRACE);
            let is_old = |(it, at): &&mut (Answer, Tick)| {
                check.job.is_none() && *at + keeps < now.tick && *it != Answer::Outdated
            };
            asked
                .answer
                .iter_mut()
                .filter(is_old)
                .for_each(|(it, _)| *it = Answer::Outdated);
            answer = asked.answer.clone().map(|(it, _)| (asked.serial, it));
        }
        self.memory.tracks.0.insert(check.name.clone(), track);
        let Some((serial, answer)) = answer else {
            return write(create);
        };
        state_of(release, check).serial = serial;
        judge::measurement(check, &answer, now.wall)
            .map_or(SAVE, |it| self.count(release, check, it))
    }

    fn follow_job(
        &self,
        release: &Release,
        check: &Check,
        state: &CheckState,
        create: &mut Option<Write>,
    ) -> Option<Answer> {
        let spec = check.job.as_ref()?;
        if let Some(job) = job::find(self.record, self.snapshot, release, state) {
            return job::outcome(job);
        }
        match job::create(
            self.snapshot,
            spec,
            &job::name(self.record, release, state),
            &self.facts(release),
        ) {
            Err(why) => Some(Answer::Error(why)),
            Ok(write) => {
                let refusal = self.memory.refusal(&write, self.now.tick);
                *create = Some(write);
                refusal.map(|(cause, _)| Answer::Error(cause.message.clone()))
            }
        }
    }

    fn count(&mut self, release: &mut Release, check: &Check, measurement: Measurement) -> Flow {
        let (name, threshold, consequence) = (
            &check.name,
            check.threshold(),
            check.consequence(&self.record.spec),
        );
        let Measurement {
            result, message, ..
        } = measurement.clone();
        let state = state_of(release, check);
        let before = state.last.replace(measurement.clone()).map(|it| it.result);
        state.passed = result == Judgement::Pass || consequence == Consequence::Warn;
        state.failures = state
            .failures
            .saturating_add((result == Judgement::Fail).into());
        if check.prometheus.is_some() {
            state.trend.push(measurement.value);
            state
                .trend
                .drain(..state.trend.len().saturating_sub(LONGEST_TREND));
        }
        let (failures, changed) = (state.failures, before != Some(result));
        let times = if failures > 1 {
            format!(" {failures} times")
        } else {
            String::new()
        };
        let failed = Cause::new(
            Reason::CheckFailed,
            format!("check {name} failed{times}: {message}"),
        );
        let news = match (result, consequence) {
            (Judgement::Fail, Consequence::Wait) => changed.then(|| failing(name, &message)),
            (Judgement::Fail, _) if failures < threshold => Some(Cause::new(
                Reason::CheckFailing,
                format!("check {name} failed, {failures} of {threshold}: {message}"),
            )),
            (Judgement::Fail, Consequence::Warn) => (failures == threshold).then_some(failed),
            (Judgement::Fail, _) => {
                self.condemn(release, consequence, failed)?;
                None
            }
            (Judgement::Pass, _) => (changed || check.when != When::During).then(|| {
                Cause::new(
                    Reason::CheckPassed,
                    format!("check {name} passed: {message}"),
                )
            }),
            (Judgement::NoData, _) => changed.then(|| no_data(name, &message)),
            (Judgement::Error, _) => changed.then(|| unmeasurable(name, &message)),
        };
        // Only logged: the release goes on waiting for whatever it was waiting for.
        news.iter()
            .for_each(|it| self.status.log(self.now.wall, it.reason, &it.message));
        SAVE
    }
}
