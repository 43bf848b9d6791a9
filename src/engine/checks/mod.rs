//! When checks are measured, and when they hold a release back. The engine only asks: the driver
//! takes each measurement in the background, and hands in the answer.
//!
//! A gate needs a recent pass that this driver measured, so after a takeover checks are measured
//! again. A check that runs once, such as `BeforeTraffic`, stays passed: that is in the record.
//! So does one that has reached its `count`.

pub mod comparing;
mod evidence;
mod health;
pub mod job;
mod job_run;
pub mod judge;
mod measure;
pub mod shared;
mod undo;
pub mod variables;

use std::cmp::Reverse;

use measure::{failing, no_data, unmeasurable};

use super::{flow::*, memory::Timer, network::Network, pass::Pass};
use crate::{
    api::{Check, Consequence, Judgement, Pace, Passed, Reason, Release, Split, Stage, When},
    model::{Kind, Tick, json::digest},
    text::counted,
};

/// What [`Timer::Measuring`] watches.
#[derive(Hash)]
struct MeasuringKey {
    release: u64,
    step: usize,
    weights_changed_at: Option<Tick>,
    /// With no router no weight shows that the first step's traffic has grown to its full share.
    is_filling: bool,
}

/// What [`Timer::AwaitingChecks`] watches.
#[derive(Hash)]
struct AwaitingKey<'a> {
    release: u64,
    gate_visit: Option<u64>,
    when: u8,
    occasions: Vec<&'a str>,
}

/// Why a check holds the release back. Of several checks, the status names the highest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Severity {
    NotMeasuredYet,
    Failing,
    Inconclusive,
}

/// A check once stable has no traffic to compare with. None if it had no other limit.
fn without_stable(check: &Check) -> Option<Check> {
    match check.limits() {
        Some(limits) if limits.min.is_none() && limits.max.is_none() => None,
        _ => Some(check.without_vs_stable()),
    }
}

impl Pass<'_> {
    /// The checks that run at `when` in `step`.
    fn checks_of(&self, release: &Release, when: When, step: usize) -> Vec<Check> {
        if release.pace >= Pace::Full {
            return Vec::new();
        }
        let applies = |it: &&Check| {
            it.when == when && (it.applies_to(step.max(1)) || when == When::BeforeRelease)
        };
        let checks = self.record.checks().filter(applies);
        // New pods that users cannot reach, as before a BlueGreen switch, have nothing to compare.
        let is_unreached = release.routed.is_none() && !self.do_new_pods_get_requests();
        let checks = checks.filter(|check| check.compare.is_none() || !is_unreached);
        let checks = checks.map(|check| undo::adapt(release, check));
        // If stable is idle before any step has passed, nothing has been compared yet. Then keep
        // `vsStable`, or the release would get through without that check.
        if when == When::During && self.is_stable_idle(release) && !release.passed.is_empty() {
            checks.filter_map(|check| without_stable(&check)).collect()
        } else {
            checks.collect()
        }
    }

    fn is_stable_idle(&self, release: &Release) -> bool {
        (self.network.is_some() && release.routed == Split::ALL)
            || !self.inventory().stable.has_live()
    }

    pub(super) fn has_checks(&self, release: &Release, when: When) -> bool {
        !self.checks_of(release, when, release.step).is_empty()
    }

    /// Runs the checks of `when`, and goes on once each has passed for the current occasion: the
    /// step, the old pods about to be evicted, or the whole release.
    pub(super) fn require_checks(&mut self, release: &mut Release, when: When) -> Flow {
        let mut checks = self.checks_of(release, when, release.step);
        checks.retain(|check| undo::is_awaited(&self.record.spec, release, check));
        if checks.is_empty() {
            return GO_ON;
        }
        let occasion = match when {
            When::BeforeTraffic => release.plan.clone(),
            When::BeforeEviction => {
                let old = self
                    .inventory()
                    .stable
                    .pods
                    .iter()
                    .filter(|it| !it.is_terminating());
                digest(&old.map(|it| it.uid()).collect())
            }
            _ => String::new(),
        };
        // A pass that allowed an eviction an hour ago says nothing about now, so measure again.
        let pass_expires = when == When::BeforeEviction;
        self.begin_occasion(release, &checks, &occasion)?;
        let has_passed = |check: &Check| {
            let mut states = release.checks.iter();
            states.any(|state| state.name == check.name && state.passed)
        };
        let mut pending = checks;
        pending.retain(|check| pass_expires || !has_passed(check));
        let before = release.checks.clone();
        let mut jobs = Vec::new();
        for check in &pending {
            jobs.extend(self.measure(release, check, None, self.now.tick)?);
        }
        // What such a check allows must not be done before its pass is stored.
        if release.checks != before {
            return SAVE;
        }
        write(jobs)?;
        self.await_passes(release, &pending, when)
    }

    /// Records that the step has its traffic, which starts its `During` checks. The finish counts
    /// as one more step.
    pub(super) fn start_measuring(&mut self, release: &mut Release) -> Flow {
        let step = release.step + usize::from(release.stage == Stage::Finish);
        // A step with no check of its own is recorded too, or those of the last would go on.
        let is_needed = release.measured_step != 0 || self.has_checks(release, When::During);
        if !is_needed || release.measured_step == step {
            return GO_ON;
        }
        release.measured_step = step;
        SAVE
    }

    /// Judges the new pods and measures the `During` checks. Results are left in `release`, to be
    /// stored however the pass ends.
    pub(super) fn watch(&mut self, release: &mut Release) -> Flow {
        self.judge_pod_health(release)?;
        // A person has taken all traffic away. That there is nothing to measure is no failure.
        let held = release.held_weight.as_ref();
        if held.is_some_and(|it| it.promotion.is_none()) && !self.do_new_pods_get_requests() {
            return GO_ON;
        }
        // Before a step has all of its traffic, its first pods may have some already.
        let step = match release.measured_step {
            0 if self.do_new_pods_get_requests() => release.step,
            0 => return GO_ON,
            step => step,
        };
        let mut checks = self.checks_of(release, When::During, step);
        // A check with a `count` is measured only so often, so it waits for all of that traffic.
        checks.retain(|check| check.count.is_none() || release.measured_step != 0);
        // A Job that cannot be read would look missing, and be made again.
        checks.retain(|check| check.job.is_none() || self.snapshot.could_read(Kind::JOB));
        // Either size may be wrong: the workload can be unreadable, and the record behind.
        let has_no_pods = release.replicas == 0 && self.inventory().desired == 0;
        if checks.is_empty() || has_no_pods {
            return GO_ON;
        }
        let is_routed = self.network.is_some_and(|it| !it.routers.is_empty());
        let key = MeasuringKey {
            release: release.number,
            step,
            is_filling: release.measured_step == 0 && !is_routed,
            weights_changed_at: self.memory.started(Timer::Shares),
        };
        let since = self.memory.since(Timer::Measuring, key, self.now.tick);
        let settled = since
            + self
                .network
                .map(|it| it.traffic.settle.0)
                .unwrap_or_default();
        self.begin_occasion(release, &checks, &step.to_string())?;
        let mut jobs = Vec::new();
        for check in &checks {
            jobs.extend(self.measure(release, check, Some(since), settled + check.window().0)?);
        }
        jobs.retain(|job| !self.memory.is_refused(job, self.now.tick));
        write(jobs)
    }

    fn do_new_pods_get_requests(&self) -> bool {
        self.inventory().canary.ready() > 0 && self.network.is_none_or(Network::reaches_new_pods)
    }

    /// Goes on once each `During` check has a recent pass, or has reached its `count`.
    pub(super) fn await_checks(&mut self, release: &Release) -> Flow {
        let mut checks = self.checks_of(release, When::During, release.measured_step);
        checks.retain(|check| undo::is_awaited(&self.record.spec, release, check));
        self.await_passes(release, &checks, When::During)
    }

    /// Goes on once each `compare` check has a pass, if no step has given it any traffic to judge.
    pub(super) fn await_first_comparisons(&mut self, release: &Release) -> Flow {
        let has_traffic = |it: &Passed| {
            let pods = self.mover.batch_size(&it.plan);
            !it.plan.split(pods, release.replicas).is_none()
        };
        if self.network.is_none() || release.passed.iter().any(has_traffic) {
            return GO_ON;
        }
        let mut checks = self.checks_of(release, When::During, release.measured_step);
        checks.retain(|check| {
            check.compare.is_some() && undo::is_awaited(&self.record.spec, release, check)
        });
        self.await_passes(release, &checks, When::During)
    }

    /// A bake in which a check gave no verdict has shown nothing. `compare` is left out, as stable
    /// has had no traffic.
    pub(super) fn await_checks_after_bake(&mut self, release: &Release) -> Flow {
        let mut checks = self.checks_of(release, When::During, release.measured_step);
        checks.retain(|check| check.compare.is_none());
        self.await_passes(release, &checks, When::During)
    }

    /// A `During` check whose last measurement failed or gave no verdict.
    pub(super) fn doubtful_check(&self, release: &Release) -> Option<String> {
        let is_doubtful = |check: &Check| {
            let wait = self.wait_for_check(release, check, Tick::ZERO);
            wait.is_some_and(|(severity, _)| severity > Severity::NotMeasuredYet)
        };
        let checks = self.checks_of(release, When::During, release.measured_step);
        checks.into_iter().find(is_doubtful).map(|check| check.name)
    }

    fn await_passes(&mut self, release: &Release, checks: &[Check], when: When) -> Flow {
        if checks.is_empty() {
            return GO_ON;
        }
        // A pass counts if it was recent when this wait began. If it had to be recent now, slow
        // checks might never all have one at once.
        let key = AwaitingKey {
            release: release.number,
            gate_visit: release.gate.as_ref().map(|it| it.visit),
            when: when as u8,
            occasions: release.checks.iter().map(|it| &*it.occasion).collect(),
        };
        let since = self.memory.since(Timer::AwaitingChecks, key, self.now.tick);
        checks
            .iter()
            .filter_map(|check| self.wait_for_check(release, check, since))
            .min_by_key(|(severity, _)| Reverse(*severity))
            .map_or(GO_ON, |(_, flow)| flow)
    }

    /// The wait that this check imposes, if any. Only an inconclusive check needs the deadline: a
    /// measurement has its own timeout, and failures end at the threshold unless the check is set
    /// to wait.
    fn wait_for_check(
        &self,
        release: &Release,
        check: &Check,
        waiting_since: Tick,
    ) -> Option<(Severity, Flow)> {
        let name = &check.name;
        let state = release.checks.iter().find(|it| it.name == *name);
        let message = state
            .and_then(|it| it.last.as_ref())
            .map_or("", |it| &it.message);
        let warns = check.consequence(&self.record.spec) == Consequence::Warn;
        if state.is_some_and(|it| check.is_done(it)) {
            return None;
        }
        Some(match self.memory.tracks.last(name) {
            Some(_) if warns => return None,
            Some((Judgement::Pass, _)) if check.count.is_some() => {
                let taken = state.map_or(0, |it| it.taken);
                let count = counted(check.count.unwrap_or_default(), "measurement");
                let message = format!("waiting for check {name}, which has {taken} of {count}");
                (
                    Severity::NotMeasuredYet,
                    wait(Reason::Measuring, message, Limit::Person),
                )
            }
            Some((Judgement::Pass, at)) if at + check.interval().0 >= waiting_since => return None,
            // It turns into `NoData` if that takes too long.
            Some((Judgement::Undecided, _)) => {
                let message = format!("waiting for check {name}: {message}");
                (
                    Severity::NotMeasuredYet,
                    wait(Reason::Measuring, message, Limit::Person),
                )
            }
            Some((Judgement::NoData, _)) => (
                Severity::Inconclusive,
                wait_because(no_data(name, message), Limit::Deadline),
            ),
            Some((Judgement::Error, _)) => (
                Severity::Inconclusive,
                wait_because(unmeasurable(name, message), Limit::Deadline),
            ),
            Some((Judgement::Fail, _)) => (
                Severity::Failing,
                wait_because(failing(name, message), Limit::Person),
            ),
            Some((Judgement::Pass, _)) | None => {
                let message = match check.limits() {
                    Some(limits) if check.when == When::During => format!(
                        "waiting for check {name} to measure {} of settled traffic",
                        limits.window
                    ),
                    _ => format!("waiting for check {name}"),
                };
                (
                    Severity::NotMeasuredYet,
                    wait(Reason::Measuring, message, Limit::Person),
                )
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_absolute_limits_are_left_once_stable_is_idle() {
        let check = |source: Value| {
            serde_json::from_value(json!({"name": "it", "prometheus": source})).unwrap()
        };
        let slower = json!({"maxIncrease": "20%"});
        assert_eq!(
            without_stable(&check(json!({"query": "q", "vsStable": slower}))),
            None
        );
        assert_eq!(
            without_stable(&check(json!({"query": "q", "max": 1, "vsStable": slower}))),
            Some(check(json!({"query": "q", "max": 1})))
        );
    }
}
