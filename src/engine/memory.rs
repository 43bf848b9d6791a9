//! What a driver knows and the record does not. A takeover loses it, and so restarts every timer.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use super::tracks::Tracks;
use crate::{
    api::{Cause, Reason, Status, Time},
    model::{Now, Tick, Write},
};

/// Each timer measures how long something has stayed the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Restarts when a route changes, or its gateway answers. Pods are removed `settle` later.
    Routes,
    /// Restarts when our own weights on the routes change, and restarts `Measuring` in turn.
    Shares,
    /// Restarts when the Service's selector changes, or new pods enter or leave its endpoints.
    /// Whatever relies on the new selector follows `settle` later.
    Service,
    /// Restarts when a DestinationRule's subsets change. Routes name them `settle` later.
    Subsets,
    /// Restarts when the canary Service gets its first ready endpoint, or loses its last. The
    /// first weight follows `settle` later.
    CanaryEndpoints,
    /// Restarts with each visit to a gate. A timed pause waits for it.
    Pause,
    /// Starts when the new pods have all traffic. The commit waits `keepStable` for it.
    KeepStable,
    /// Restarts when the message of a wait changes. A brief wait is never stored.
    Message,
    /// Restarts when the measured step or its weights change. A metric's window starts after it.
    Measuring,
    /// Restarts when the release begins to wait for checks. Much older passes do not count.
    AwaitingChecks,
    /// Starts when a new pod has a fault that may pass. Pod health waits for it before failing.
    PodFault,
}

const RETRY_REFUSED: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// A fingerprint of what each timer watches, and since when it has been that.
    timers: BTreeMap<Timer, (u64, Tick)>,
    progress: Progress,
    pub tracks: Tracks,
    /// Why the next release may not start, for what only the driver can find out.
    pub objection: Option<Cause>,
    /// Writes that the API server turned down, and when to try each again.
    refusals: BTreeMap<String, (Cause, Tick)>,
    /// What our writes have done. It is logged with the next status, and delays no other write.
    pub(super) pending_events: Vec<(Time, Cause)>,
}

/// The deadline's clock. It adds up the time spent waiting on the cluster, so pods that flap run it
/// down, and a blip after hours at a gate does not.
#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    task: u64,
    /// The most pods that have been ready during this task.
    high: u32,
    spent: BTreeMap<Awaited, Duration>,
    running: Option<(Awaited, Tick)>,
}

/// What a wait is for. Each has its own deadline, as only a wait for the cluster may end in a
/// rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Cluster,
    Measurement,
}

fn fingerprint(state: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    state.hash(&mut hasher);
    hasher.finish()
}

impl Memory {
    pub fn landed(&mut self, write: &Write, now: Now) {
        self.refusals.remove(&write.title());
        self.pending_events
            .extend(write.event.clone().map(|event| (now.wall, event)));
    }

    pub fn refused(&mut self, write: &Write, reason: Reason, message: &str, now: Now) {
        self.refusals.insert(
            write.title(),
            (Cause::new(reason, message), now.tick + RETRY_REFUSED),
        );
    }

    /// Moves the pending events into the status's log.
    pub fn flush_events(&mut self, status: &mut Status) {
        for (at, event) in self.pending_events.drain(..) {
            status.log(at, event.reason, &event.message);
        }
    }

    /// After a status could not be stored, the events that were moved into it are pending again.
    pub fn restore_events(&mut self, earlier: Self) {
        self.pending_events = earlier.pending_events;
    }

    /// Whether the two are equal, leaving out the deadline and the message timer. Those two never
    /// decide whether a write to the cluster is due.
    pub fn has_timers_of(&self, other: &Self) -> bool {
        let bare = |memory: &Self| {
            let mut memory = Self {
                progress: Progress::default(),
                ..memory.clone()
            };
            memory.stop(Timer::Message);
            memory
        };
        bare(self) == bare(other)
    }

    pub(super) fn is_refused(&self, write: &Write, now: Tick) -> bool {
        self.refusal(write, now).is_some()
    }

    /// Why this write was refused, and when to try it again, if that time is still ahead.
    pub(super) fn refusal(&self, write: &Write, now: Tick) -> Option<&(Cause, Tick)> {
        self.refusals
            .get(&write.title())
            .filter(|(_, retry)| *retry > now)
    }

    /// Since when this driver has seen `state` unchanged.
    pub(super) fn since(&mut self, timer: Timer, state: impl Hash, now: Tick) -> Tick {
        let state = fingerprint(state);
        let entry = self.timers.entry(timer).or_insert((state, now));
        if entry.0 != state {
            *entry = (state, now);
        }
        entry.1
    }

    /// When the state last shown to [`Self::since`] was first seen.
    pub(super) fn started(&self, timer: Timer) -> Option<Tick> {
        self.timers.get(&timer).map(|(_, since)| *since)
    }

    pub(super) fn stop(&mut self, timer: Timer) {
        self.timers.remove(&timer);
    }

    /// A new task or a new high of ready pods winds the deadline's clock back to zero.
    pub(super) fn note_progress(&mut self, task: impl Hash, ready: u32) {
        let task = fingerprint(task);
        if task != self.progress.task || ready > self.progress.high {
            self.progress = Progress {
                task,
                high: ready,
                ..Progress::default()
            };
        }
    }

    /// Runs the deadline's clock, and says when it will have run for `allowed`.
    pub(super) fn run_deadline(&mut self, awaited: Awaited, allowed: Duration, now: Tick) -> Tick {
        if self.progress.running.is_some_and(|(it, _)| it != awaited) {
            self.halt_deadline(now);
        }
        let (_, since) = *self.progress.running.get_or_insert((awaited, now));
        since
            + allowed.saturating_sub(
                self.progress
                    .spent
                    .get(&awaited)
                    .copied()
                    .unwrap_or_default(),
            )
    }

    pub(super) fn halt_deadline(&mut self, now: Tick) {
        if let Some((awaited, since)) = self.progress.running.take() {
            *self.progress.spent.entry(awaited).or_default() += now.saturating_sub(since);
        }
    }

    pub(super) fn reset_deadline(&mut self) {
        self.progress.spent.clear();
        self.progress.running = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_without_a_measurement_is_not_held_against_the_pods() {
        let (mut memory, at) = (Memory::default(), Duration::from_secs);
        assert_eq!(
            memory.run_deadline(Awaited::Measurement, at(600), at(0)),
            at(600)
        );
        assert_eq!(
            memory.run_deadline(Awaited::Cluster, at(600), at(590)),
            at(1190)
        );
        assert_eq!(
            memory.run_deadline(Awaited::Measurement, at(600), at(700)),
            at(710)
        );
    }
}
