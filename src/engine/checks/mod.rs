//! When to measure, and what follows from the answers. The driver takes the measurements, off its loop.
//!
//! Only this driver's own passes let a release go on, so a takeover measures anew. What a one-off check
//! has passed is in the record, and stays passed.

pub mod health;
pub mod job;
pub mod judge;
pub mod probe;
mod track;

pub use track::Tracks;

use super::{flow::*, memory::Timer, pass::Pass};
use crate::{
    api::{Cause, Check, Consequence, Judgement, Pace, Reason, Release, Split, Stage, When},
    model::{Tick, json::digest},
};

/// What is left of a check once stable has no traffic to be compared with.
fn without_stable(check: &Check) -> Option<Check> {
    let mut check = check.clone();
    let is_empty = check.prometheus.as_mut().is_some_and(|it| {
        it.vs_stable = None;
        it.min.is_none() && it.max.is_none()
    });
    (!is_empty).then_some(check)
}

// These are both logged and waited for. The words must be the same, so that nobody is told twice.

fn no_data(check: &str, why: &str) -> Cause {
    Cause::new(
        Reason::CheckNoData,
        format!("check {check} has no data: {why}"),
    )
}

fn unmeasurable(check: &str, why: &str) -> Cause {
    Cause::new(
        Reason::CheckError,
        format!("check {check} cannot be measured: {why}"),
    )
}

fn failing(check: &str, why: &str) -> Cause {
    Cause::new(
        Reason::CheckFailing,
        format!("waiting for check {check} to pass: {why}"),
    )
}

impl Pass<'_> {
    fn checks_of(&self, release: &Release, when: When, step: usize) -> Vec<Check> {
        let applies = |it: &&Check| {
            it.when == when && (it.from_step <= step.max(1) || when == When::BeforeRelease)
        };
        let checks = self
            .record
            .spec
            .checks
            .iter()
            .filter(applies)
            .filter(|_| release.pace < Pace::Full);
        let stable_is_idle = (self.network.is_some() && release.routed == Split::ALL)
            || !self.inventory().stable.has_live();
        // With no step passed, nothing has been compared yet, and the check must not just vanish.
        match when == When::During && stable_is_idle && !release.passed.is_empty() {
            true => checks.filter_map(without_stable).collect(),
            false => checks.cloned().collect(),
        }
    }

    pub(super) fn has_checks(&self, release: &Release, when: When) -> bool {
        !self.checks_of(release, when, release.step).is_empty()
    }

    /// Goes on once the checks of this kind have passed for the occasion at hand.
    pub(super) fn require_checks(&mut self, release: &mut Release, when: When) -> Flow {
        let checks = self.checks_of(release, when, release.step);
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
        // A pass that allowed an eviction an hour ago says nothing about now.
        let lasts = when != When::BeforeEviction;
        let mut open = Vec::new();
        for check in checks {
            if !self.open(release, &check, &occasion)?.passed || !lasts {
                self.measure(release, &check, 0, self.now.tick)?;
                open.push(check);
            }
        }
        self.await_passes(release, &open, when)
    }

    /// Notes that a step has its traffic, which starts its measurements.
    pub(super) fn start_measuring(&mut self, release: &mut Release) -> Flow {
        let step = release.step + usize::from(release.stage == Stage::Finish);
        let changed = self.has_checks(release, When::During)
            && std::mem::replace(&mut release.measured_step, step) != step;
        if changed { SAVE } else { GO_ON }
    }

    /// Keeps measuring the last step that got its traffic, whatever the release is waiting for.
    pub(super) fn run_checks(&mut self, release: &mut Release) -> Flow {
        let checks = self.checks_of(release, When::During, release.measured_step);
        if checks.is_empty() || release.measured_step == 0 || self.inventory().desired == 0 {
            return GO_ON;
        }
        let moved = self.memory.started(Timer::Shares);
        let since = self.memory.since(
            Timer::Measuring,
            (release.number, release.measured_step, moved),
            self.now.tick,
        );
        let settled = since
            + self
                .network
                .map(|it| it.traffic.settle.0)
                .unwrap_or_default();
        // A Job that cannot be made must not keep the other checks from being measured.
        let mut making = GO_ON;
        for check in &checks {
            self.open(release, check, &release.measured_step.to_string())?;
            match self.measure(release, check, since.as_nanos(), settled + check.window().0) {
                flow @ Flow::Break(Next::Write(_)) => making = flow,
                flow => flow?,
            }
        }
        making
    }

    /// Goes on once each running check has a fresh pass.
    pub(super) fn await_verdicts(&mut self, release: &Release) -> Flow {
        let checks = self.checks_of(release, When::During, release.measured_step);
        self.await_passes(release, &checks, When::During)
    }

    fn await_passes(&mut self, release: &Release, checks: &[Check], when: When) -> Flow {
        if checks.is_empty() {
            return GO_ON;
        }
        // Counted from when the wait began, or slow checks might never all be fresh at once.
        let occasions: Vec<_> = release.checks.iter().map(|it| &it.occasion).collect();
        let question = (
            release.number,
            release.gate.as_ref().map(|it| it.visit),
            when as u8,
            occasions,
        );
        let asked = self.memory.since(Timer::Verdicts, question, self.now.tick);
        let mut waits: Vec<(u8, Flow)> = checks
            .iter()
            .filter_map(|it| self.objection_of(release, it, asked))
            .collect();
        waits.sort_by_key(|(urgency, _)| std::cmp::Reverse(*urgency));
        waits.into_iter().next().map_or(GO_ON, |(_, flow)| flow)
    }

    /// The tracks' own clocks end these waits, so only one with no verdict needs the deadline.
    fn objection_of(&self, release: &Release, check: &Check, asked: Tick) -> Option<(u8, Flow)> {
        let name = &check.name;
        let state = release.checks.iter().find(|it| it.name == *name);
        let message = state
            .and_then(|it| it.last.as_ref())
            .map_or("", |it| &it.message);
        let warns = check.consequence(&self.record.spec) == Consequence::Warn;
        Some(match self.memory.tracks.last(name) {
            Some(_) if warns => return None,
            Some((Judgement::Pass, at)) if at + check.interval.0 >= asked => return None,
            Some((Judgement::NoData, _)) => (2, stop_for(Some(no_data(name, message)))),
            Some((Judgement::Error, _)) => (2, stop_for(Some(unmeasurable(name, message)))),
            Some((Judgement::Fail, _)) => (
                1,
                Flow::Break(Next::Wait(failing(name, message), Limit::Person)),
            ),
            _ if check.when == When::During && check.prometheus.is_some() => {
                let message = format!(
                    "waiting for check {name} to measure {} of settled traffic",
                    check.window()
                );
                (0, wait(Reason::Measuring, message, Limit::Person))
            }
            _ => (
                0,
                wait(
                    Reason::Measuring,
                    format!("waiting for check {name}"),
                    Limit::Person,
                ),
            ),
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
