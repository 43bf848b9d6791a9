//! What a driver knows and the record does not. A takeover loses it, and so restarts every timer.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use super::{
    compare::Comparisons, deadline::Deadline, lookup::Lookup, pod_history::PodHistory,
    setbacks::Setbacks, tracks::Tracks,
};
use crate::{
    api::{Cause, Status, Time},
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
    /// Restarts when a port of the user's Service gets its first ready endpoint, or loses its last.
    /// The routes go back to that Service no sooner than `settle` later.
    ServedPorts,
    /// Restarts when a DestinationRule's subsets change. Routes name them `settle` later.
    Subsets,
    /// Restarts when the canary Service gets its first ready endpoint, or loses its last. The
    /// first weight follows `settle` later.
    CanaryEndpoints,
    /// Restarts when a pod begins to leave its Services, or drops out of their endpoints. It is
    /// stopped `settle` later.
    Drain,
    /// Restarts when a drained pod leaves or rejoins in a rollback. Its leaving may reach the
    /// proxies only afterwards, so the Service returns to the old pods `settle` later.
    Rejoin,
    /// Starts when the workload is deleted past the commit point. The Service is widened soon after.
    WorkloadLost,
    /// Restarts with each visit to a gate. A timed pause waits for it.
    Pause,
    /// Starts when the new pods have all traffic. The commit waits `keepStable` for it.
    KeepStable,
    /// Restarts with each slice of a wave's bake, and when the new pods lose traffic or a pod.
    Bake,
    /// Restarts when the message of a wait changes. A brief wait is never stored.
    Message,
    /// Starts when a release waits for its pods, endpoints or gateway. Housekeeping waits a moment.
    Answering,
    /// Restarts when the measured step or its weights change. A metric's window starts after it.
    Measuring,
    /// Restarts when the release begins to wait for checks. Much older passes do not count.
    AwaitingChecks,
    /// Restarts when a step's pods and traffic are all there. An autoscaler's readings soon after
    /// show what they have done to its metrics.
    Crowd,
    /// Starts when a release follows another closely. It may wait for an autoscaler's next reading.
    FreshReading,
    /// Starts when a step is ready. Its gate may wait for an autoscaler's first reading.
    FirstReading,
    /// Restarts when a ScaledObject changes. New pods wait for KEDA to pass that on.
    Keda,
    /// Starts when a neighbour cannot be given back. The release ends without that after a while.
    GivingBack,
    /// Starts when `podLabels` cannot be taken off. The hold is lifted all the same after a while.
    PodLabels,
}

/// The pods that are drained for one write.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Wave {
    /// The release's number, and whether it is rolling back.
    pub task: Option<(u64, bool)>,
    /// Of the stable side and the new one. The write changes them.
    pub sizes: (u32, u32),
    /// The UIDs of the pods that there were when it began.
    pub pods: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// A fingerprint of what each timer watches, and since when it has been that.
    timers: BTreeMap<Timer, (u64, Tick)>,
    pub(super) deadline: Deadline,
    pub tracks: Tracks,
    pub(super) comparisons: Comparisons,
    pub lookup: Lookup,
    pub pods: PodHistory,
    /// Why the next release may not start, for what only the driver can find out.
    pub objection: Option<Cause>,
    pub setbacks: Setbacks,
    pub(super) wave: Option<Wave>,
    /// The UIDs of the pods that are drained next. Autoscalers allow for them beforehand.
    pub(super) next_to_drain: BTreeSet<String>,
    /// We have begun to take the weight from a canary that has no endpoints, and the record does
    /// not show that yet. If the canary is back before it does, nobody else has reset the route.
    pub(super) is_canary_lost: bool,
    /// A write has gone ahead of a check's result, so the result is stored before the next.
    pub(super) owes_result: bool,
    /// What our writes have done. It is logged with the next status, and delays no other write.
    pub(super) pending_events: Vec<(Time, Cause)>,
}

fn fingerprint(state: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    state.hash(&mut hasher);
    hasher.finish()
}

impl Memory {
    /// What outlasts a driver's rest. Without it, a write that is refused between releases would be
    /// tried again at once, and for ever.
    pub fn after_rest(&self) -> Self {
        Self {
            setbacks: self.setbacks.clone(),
            ..Self::default()
        }
    }

    pub fn landed(&mut self, write: &Write, now: Now) {
        self.setbacks.sent(write, now.tick);
        self.pending_events
            .extend(write.event.clone().map(|event| (now.wall, event)));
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

    pub(super) fn is_refused(&self, write: &Write, now: Tick) -> bool {
        self.setbacks.refusal(write, now).is_some()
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
}
