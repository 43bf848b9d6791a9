//! The clock of the progress deadline. It adds up the time spent waiting, so pods that flap run it
//! down, and a blip after hours at a gate does not.

use std::{collections::BTreeMap, time::Duration};

use crate::{api::Stage, model::Tick};

/// What a release is working on. Each task gets the whole deadline.
#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub release: u64,
    pub stage: Stage,
    pub step: usize,
    pub is_rolling_back: bool,
    pub is_stalled: bool,
}

/// What a wait is for. Each has a clock of its own, as they end differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Cluster,
    /// `traffic.settle`, which starts again with each change to a route or a Service.
    Network,
    Measurement,
    /// Pods that are not this release's, and without which requests fail.
    StablePods,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deadline {
    task: Option<Task>,
    replicas: u32,
    /// The most pods that have been ready during this task.
    high: u32,
    spent: BTreeMap<Awaited, Duration>,
    running: Option<(Awaited, Tick)>,
    /// Since when no clock has run.
    halted_at: Option<Tick>,
    /// The task's pods and traffic were complete when it last waited.
    is_met: bool,
}

impl Deadline {
    /// A new task or a new high of ready pods winds the clocks back to zero. So does a new size,
    /// but only if the last was reached: an autoscaler must not keep a stuck release alive.
    pub fn note_progress(&mut self, task: Option<Task>, replicas: u32, ready: u32) {
        let is_new_task = task != self.task;
        if is_new_task || ready > self.high || (replicas != self.replicas && self.is_met) {
            // More pods, or fewer, bring a verdict no nearer.
            let goes_on = |awaited: &Awaited| !is_new_task && *awaited == Awaited::Measurement;
            self.spent.retain(|awaited, _| goes_on(awaited));
            self.running.take_if(|(awaited, _)| !goes_on(awaited));
            self.task = task;
            self.high = ready;
            self.is_met = false;
        }
        self.replicas = replicas;
    }

    /// Runs one clock, and says when it will have run for `allowed`.
    pub fn run(&mut self, awaited: Awaited, allowed: Duration, now: Tick) -> Tick {
        if self.running.is_some_and(|(other, _)| other != awaited) {
            self.halt(now);
        }
        // Trouble that comes back only after a whole deadline without any is new trouble.
        if self
            .halted_at
            .take()
            .is_some_and(|at| at.saturating_add(allowed) <= now)
        {
            self.spent.clear();
        }
        self.is_met = awaited == Awaited::Measurement;
        let (_, since) = *self.running.get_or_insert((awaited, now));
        let spent = self.spent.get(&awaited).copied().unwrap_or_default();
        since.saturating_add(allowed.saturating_sub(spent))
    }

    /// For a wait that is part of the plan, such as a gate.
    pub fn halt(&mut self, now: Tick) {
        if let Some((awaited, since)) = self.running.take() {
            *self.spent.entry(awaited).or_default() += now.saturating_sub(since);
        }
        self.halted_at.get_or_insert(now);
        self.is_met = true;
    }

    pub fn reset(&mut self) {
        self.spent.clear();
        self.running = None;
    }
}

#[cfg(test)]
mod tests {
    use super::{Awaited::*, *};

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    #[test]
    fn time_without_a_measurement_is_not_held_against_the_pods() {
        let mut deadline = Deadline::default();
        assert_eq!(deadline.run(Measurement, at(600), at(0)), at(600));
        assert_eq!(deadline.run(Cluster, at(600), at(590)), at(1190));
        assert_eq!(deadline.run(Measurement, at(600), at(700)), at(710));
    }

    #[test]
    fn scaling_does_not_restart_the_wait_for_a_verdict() {
        let mut deadline = Deadline::default();
        deadline.run(Measurement, at(600), at(0));
        deadline.note_progress(None, 5, 1);
        deadline.run(Cluster, at(600), at(100));
        deadline.note_progress(None, 5, 2);
        assert_eq!(deadline.run(Measurement, at(600), at(110)), at(610));
    }

    #[test]
    fn flapping_adds_up_but_troubles_that_are_far_apart_do_not() {
        let mut deadline = Deadline::default();
        deadline.run(Cluster, at(600), at(0));
        deadline.halt(at(200));
        assert_eq!(deadline.run(Cluster, at(600), at(300)), at(700));
        deadline.halt(at(500));
        assert_eq!(deadline.run(Cluster, at(600), at(5000)), at(5600));
    }

    #[test]
    fn scaling_restarts_the_clock_only_after_a_size_that_was_reached() {
        let mut deadline = Deadline::default();
        deadline.run(Cluster, at(600), at(0));
        deadline.note_progress(None, 5, 0);
        assert_eq!(deadline.run(Cluster, at(600), at(500)), at(600));
        deadline.halt(at(550));
        deadline.note_progress(None, 6, 0);
        assert_eq!(deadline.run(Cluster, at(600), at(1000)), at(1600));
    }
}
