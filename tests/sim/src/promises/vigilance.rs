//! What a driver must do in time, whatever else goes wrong: P10, and the deadline of P8.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Promises, Verdict,
    checks::{GRACE, INTERVAL, THRESHOLD, WINDOW},
    traffic::{endpoints, pod_of},
};
use crate::{
    api::{Pace, Record, Release, Stage},
    clock::secs,
    model::{Kind, Object, Pod, marks},
    run::Run,
    schedule::{DEADLINE, Metrics, Router, SETTLE},
    world::image,
};

/// A measurement waits for settled traffic. Weights that keep changing put it off for at most twice
/// as long, and a step that has got all its weight starts the wait once more.
fn longest_unmeasured() -> Duration {
    INTERVAL + 3 * (SETTLE + WINDOW) + GRACE
}

/// A step can wait for its pods and then for a verdict, and each wait has the whole deadline.
fn longest_stuck() -> Duration {
    2 * (DEADLINE + SETTLE + WINDOW)
}

/// Time to see a pod's status and to save a verdict, between retries of a write that fails.
pub const REACTION: Duration = secs(5);

#[derive(Default)]
pub struct Vigilance {
    /// Since when the pods of a release that is checked have had requests.
    exposed_since: Option<Duration>,
    measured_at: Duration,
    /// When the driver was given each bad value.
    bad_values: Vec<Duration>,
    /// An edit of the steps starts the step anew.
    pub edited_at: Duration,
    /// The pods that have crashed, as the number of their release and their UID.
    crashed: BTreeSet<(u64, String)>,
    /// Since when the release in flight has had such a pod.
    crashing_since: Option<Duration>,
    /// The release, stage and step that wait for no person, and since when.
    task: Option<((u64, Stage, usize), Duration)>,
}

pub fn keep_since(since: &mut Option<Duration>, holds: bool, now: Duration) {
    *since = holds.then(|| since.unwrap_or(now));
}

fn waits_for_a_person(record: &Record, release: &Release) -> bool {
    let at_gate = release
        .gate
        .as_ref()
        .is_some_and(|it| it.approval.is_none());
    at_gate || release.stall.is_some() || record.is_paused() || release.replicas == 0
}

impl Promises {
    pub fn crashing(&mut self, release: &Release, pod: &Object) {
        let pod = (release.number, pod.uid().to_owned());
        self.vigilance.crashed.insert(pod);
    }

    pub(super) fn measured(&mut self, process: &str, now: Duration, is_bad: bool) {
        let driver = self.status().and_then(|it| it.driver.as_ref());
        if driver.is_some_and(|it| it.name == process) {
            self.vigilance.measured_at = now;
            self.vigilance.bad_values.extend(is_bad.then_some(now));
        }
    }

    fn gets_requests(&self, run: &Run, release: &Release) -> bool {
        let store = run.world.store.borrow();
        let is_new = |pod: Object| {
            image(&pod) == release.images
                && pod.label(marks::PRIMARY).is_none()
                && Pod::new(&pod).is_ready()
        };
        let leads_to_new_pods = |service: &str| {
            endpoints(store.all(Kind::ENDPOINT_SLICE), service)
                .filter_map(|endpoint| pod_of(&store, endpoint))
                .any(is_new)
        };
        (run.canary_weight() > 0 && leads_to_new_pods(&self.setting.canary_name()))
            || (self.setting.router != Router::Subsets && leads_to_new_pods(self.setting.name))
    }

    /// After every event.
    pub(super) fn follow_exposure(&mut self, run: &Run) {
        let (record, now) = (run.record(), run.now());
        let judged = record.as_deref().and_then(|record| {
            let release = record.status.advancing()?;
            (release.is_before_commit() && release.pace < Pace::Full).then_some((record, release))
        });
        let is_exposed = self.setting.metrics != Metrics::Unchecked
            && judged.is_some_and(|(_, release)| self.gets_requests(run, release));
        let vigilance = &mut self.vigilance;
        keep_since(&mut vigilance.exposed_since, is_exposed, now);

        let store = run.world.store.borrow();
        let is_crashing = judged.is_some_and(|(_, release)| {
            vigilance.crashed.iter().any(|(number, uid)| {
                let mut pods = store.all(Kind::POD);
                *number == release.number && pods.any(|it| it.uid() == uid && !it.is_terminating())
            })
        });
        keep_since(&mut vigilance.crashing_since, is_crashing, now);

        let task = judged
            .filter(|(record, release)| !waits_for_a_person(record, release))
            .filter(|_| self.frozen_since.is_none())
            .map(|(_, release)| (release.number, release.stage, release.step));
        if task != vigilance.task.map(|(task, _)| task) {
            vigilance.task = task.map(|task| (task, now));
        }
    }

    /// From when on a driver could measure, and store what it found.
    pub(super) fn judge_from(&self) -> Duration {
        self.attendance.judge_from(self.setting.record_kind())
    }

    /// `now` is the time of the next event.
    pub(super) fn check_vigilance(&self, now: Duration) -> Verdict {
        let (vigilance, able) = (&self.vigilance, self.judge_from());
        if let Some(since) = vigilance.crashing_since {
            require!(
                now <= since.max(able) + REACTION,
                "P10: a new pod has crashed, and the release goes on"
            );
        }
        if let Some(since) = vigilance.exposed_since {
            let since = since.max(able).max(vigilance.edited_at);
            require!(
                now <= since.max(vigilance.measured_at) + longest_unmeasured(),
                "P10: new pods get requests, and nothing was measured for {:?}",
                longest_unmeasured()
            );
            // The count starts again when a step has got all its weight.
            let bad = vigilance
                .bad_values
                .iter()
                .filter(|at| **at > since)
                .count();
            require!(
                bad <= 2 * THRESHOLD,
                "P10: the metric was bad {bad} times, and the release goes on"
            );
        }
        if let Some(((.., step), since)) = vigilance.task {
            require!(
                now <= since.max(able).max(vigilance.edited_at) + longest_stuck(),
                "P8: step {step} has waited for {:?}, and no deadline has passed",
                longest_stuck()
            );
        }
        Ok(())
    }
}
