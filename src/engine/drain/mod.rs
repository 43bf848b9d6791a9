//! Takes a pod out of its Services, and lets the network settle, before the pod is stopped.
//!
//! Kubernetes sends SIGTERM while proxies still list the pod, so an app that exits at once drops
//! requests. A mover says which pods a write stops ([`Write::stopping`]), and [`Pass::drain_first`]
//! holds that write back until those pods are *leaving*: each has lost a label that its Services
//! select on, and has a note of it. What follows depends on the pod's controller.
//!
//! | The pod's controller | The write goes out | The pod is stopped |
//! |---|---|---|
//! | A StatefulSet, or a DaemonSet that still selects it | After `settle` | By that write |
//! | A ReplicaSet, or a DaemonSet that lets go of it | Once it has let go | By us, after `settle` |
//!
//! A pod of the second row is *detached*: no side counts it, and its controller makes another at
//! once. A DaemonSet's is the one that we wanted. A ReplicaSet's has yet to start when our write
//! scales it away again.

mod labels;

use std::collections::BTreeSet;

pub use labels::{Services, pod_selectors, surroundings};

use super::{
    flow::*,
    memory::{Timer, Wave},
    movers::{self, Inventory},
    pass::Pass,
};
use crate::{
    api::{Cause, Reason, Record, Side},
    model::{Kind, Object, Pod, Query, Selector, Tick, Write, marks},
};

/// Whether pods are drained now. Otherwise we remove only leftovers, and save the watches.
fn is_active(record: &Record) -> bool {
    let status = &record.status;
    status.binding.is_some()
        && (status.release.is_some() || record.is_leaving() || record.spec.disabled)
}

pub fn needs(record: &Record, known: &[Query]) -> Vec<Query> {
    if !is_active(record) {
        return Vec::new();
    }
    let mut queries = surroundings();
    queries.push(Query::labelled(Kind::POD, marks::leaving_for(&record.name)));
    queries.retain(|query| !known.contains(query));
    queries
}

impl<'a> Pass<'a> {
    /// The leaving pods that have yet to be told to stop.
    fn leaving(&self) -> impl Iterator<Item = Pod<'a>> + use<'a> {
        let name = &self.record.name;
        let pods = self.snapshot.pods();
        pods.filter(move |pod| pod.is_leaving_for(name) && !pod.is_terminating())
    }

    fn is_detached(&self, pod: &Pod) -> bool {
        self.inventory().all_pods().all(|it| it.uid() != pod.uid())
    }

    pub(super) fn detached(&self) -> impl Iterator<Item = Pod<'a>> {
        self.leaving().filter(|pod| self.is_detached(pod))
    }

    /// How many pods run beside their replacements, or are about to.
    pub(super) fn doubled_pods(&self) -> u32 {
        let is_next = |pod: &Pod| self.memory.next_to_drain.contains(pod.uid());
        let next = self.inventory().all_pods().filter(|pod| is_next(pod));
        let next = next.filter(|pod| !pod.is_terminating());
        (next.count() + self.detached().count()) as u32
    }

    fn services(&self) -> Services<'a> {
        let feeds_canary = self
            .network
            .is_some_and(|it| it.routers.iter().any(|router| router.feeds_canary()));
        Services::new(self.record, self.snapshot, self.mover, feeds_canary)
    }

    pub(super) fn update_drain_timer(&mut self) {
        let pods: BTreeSet<&str> = self.leaving().map(|pod| pod.uid()).collect();
        let release = self.record.status.release.as_ref();
        let is_late_rollback = release.is_some_and(|it| it.ending.is_some())
            && self.network.is_some_and(|it| it.any_selects(Side::Canary));
        if !is_late_rollback {
            self.memory.stop(Timer::Rejoin);
        } else if !pods.is_empty() || self.memory.started(Timer::Rejoin).is_some() {
            self.memory.since(Timer::Rejoin, &pods, self.now.tick);
        }
        if pods.is_empty() {
            return self.memory.stop(Timer::Drain);
        }
        let listed = self.snapshot.slices().flat_map(|it| it.ready_pods());
        let listed = listed.filter(|uid| pods.contains(uid)).count();
        self.memory
            .since(Timer::Drain, (pods, listed), self.now.tick);
    }

    /// When the leaving pods will have settled, if they have not yet.
    pub(super) fn drained_at(&self) -> Option<Tick> {
        let until = self.memory.started(Timer::Drain)? + self.record.settle().0;
        (until > self.now.tick).then_some(until)
    }

    fn settle_leaving(&self) -> Flow {
        let Some(until) = self.drained_at() else {
            return GO_ON;
        };
        let settle = self.record.settle();
        let message =
            format!("giving the network {settle} to settle before stopping pods that have left it");
        wait_because(Cause::new(Reason::Settling, message), Limit::Settled(until))
    }

    /// Goes on once no pod is leaving. Call it before anything that lets a driver exit.
    pub fn await_drained(&self) -> Flow {
        self.settle_leaving()?;
        write(self.detached().filter_map(|pod| pod.delete()))?;
        write(self.leaving().filter_map(Pod::rejoin))?;
        write(self.unrefused(self.wake_controller()))
    }

    /// The same, and they have exited.
    pub fn await_drained_and_gone(&self) -> Flow {
        self.await_drained()?;
        let pods = self.snapshot.pods();
        let stopping = pods.filter(|pod| pod.is_leaving_for(&self.record.name) && !pod.has_ended());
        if stopping.filter(|pod| self.is_detached(pod)).count() == 0 {
            return GO_ON;
        }
        let message = "waiting for the drained pods to stop";
        wait(Reason::PodsStopping, message, Limit::Deadline)
    }

    /// Every pass ends here. A write that stops pods waits for them to be drained, and a pass that
    /// has nothing to write looks after the pods that are leaving.
    pub(super) fn drain_first(&mut self, flow: Flow) -> Flow {
        if self.status.fenced != self.status.epoch || !self.snapshot.could_read(Kind::POD) {
            return flow;
        }
        match &flow {
            Flow::Break(Next::Write(_)) if self.is_refused(&flow) => {
                self.memory.next_to_drain.clear();
                self.spare_all_but(&[])?;
                self.tend_leaving()?;
            }
            Flow::Break(Next::Write(writes)) if is_active(self.record) => self.hold_back(writes)?,
            Flow::Break(Next::Wait(_, limit)) => {
                // A pod's leaving can itself make a sequence wait for the network.
                let is_brief = match limit {
                    Limit::Settled(_) => true,
                    Limit::Deadline => self.drained_at().is_some(),
                    Limit::Until(_) | Limit::Person | Limit::Rest => false,
                };
                if !is_brief {
                    self.memory.next_to_drain.clear();
                    self.spare_all_but(&[])?;
                }
                self.tend_leaving()?;
                if *limit == Limit::Rest {
                    self.await_drained()?;
                }
            }
            _ => {}
        }
        flow
    }

    /// Goes on if these writes may go out as they are.
    fn hold_back(&mut self, writes: &[Write]) -> Flow {
        if writes.iter().all(|write| write.stops.is_none()) || self.record.settle().0.is_zero() {
            return GO_ON;
        }
        let doomed = self.stopped_by(writes);
        self.spare_all_but(&doomed)?;
        self.tend_leaving()?;

        // A pod that may not be relabelled is stopped as Kubernetes would stop it.
        let departures = self.unrefused(self.services().take_out(&doomed));
        if !departures.is_empty() {
            self.begin_wave()?;
            self.announce(&doomed)?;
            return write(departures);
        }
        // Until a ReplicaSet has let go of a pod, it may not have seen the new labels, and would
        // pick that pod to delete.
        let is_claimed = self.detached().any(|pod| pod.controller().is_some());
        if is_claimed || doomed.iter().any(|pod| pod.is_leaving()) {
            self.settle_leaving()?;
        }
        GO_ON
    }

    /// A ReplicaSet replaces a detached pod at once, and an autoscaler then counts both. So its
    /// targets rise first: afterwards the driver may be slow, or dead.
    fn announce(&mut self, doomed: &[Pod]) -> Flow {
        let uids = doomed.iter().map(|pod| pod.uid().to_owned()).collect();
        if self.memory.next_to_drain == uids {
            return GO_ON;
        }
        self.memory.next_to_drain = uids;
        self.prepare_autoscalers_for_drain()
    }

    /// The ready pods that these writes would stop.
    fn stopped_by(&self, writes: &[Write]) -> Vec<Pod<'a>> {
        // If the pods that a ReplicaSet made in place of this wave were drained in turn, there
        // would be no end to it.
        let wave = self.memory.wave.as_ref();
        let wave = wave.filter(|it| self.is_current(it) && !self.inventory().replaces_pods);
        let mut doomed = Vec::new();
        for stops in writes.iter().filter_map(|write| write.stops.as_ref()) {
            let pods = self.snapshot.pods().filter(|pod| {
                stops.pods.contains(pod.uid())
                    && (pod.is_ready() || pod.is_leaving())
                    && wave.is_none_or(|it| it.pods.contains(pod.uid()))
            });
            doomed.extend(pods.skip(stops.keep as usize));
        }
        doomed
    }

    fn new_wave(&self) -> Wave {
        let (release, inventory) = (self.record.status.release.as_ref(), self.inventory());
        let pods = inventory.all_pods().map(|pod| pod.uid().to_owned());
        Wave {
            task: release.map(|it| (it.number, it.ending.is_some())),
            sizes: (inventory.stable.size, inventory.canary.size),
            pods: pods.collect(),
        }
    }

    fn is_current(&self, wave: &Wave) -> bool {
        let new = self.new_wave();
        (wave.task, wave.sizes) == (new.task, new.sizes)
    }

    /// Detached pods still take up room, so a wave waits for the one before it. The first wave of
    /// a rollback does not.
    fn begin_wave(&mut self) -> Flow {
        let new = self.new_wave();
        match &self.memory.wave {
            Some(wave) if self.is_current(wave) => return GO_ON,
            Some(wave) if wave.task == new.task && self.detached().next().is_some() => {
                self.settle_leaving()?;
            }
            _ => {}
        }
        self.memory.wave = Some(new);
        GO_ON
    }

    /// Gives back the pods that were waiting for a write which is no longer due.
    fn spare_all_but(&self, doomed: &[Pod]) -> Flow {
        // A partition that we have just lowered for a pod has yet to take effect.
        if self
            .inventory()
            .workload
            .is_some_and(|it| !it.is_observed())
        {
            return GO_ON;
        }
        let is_spared =
            |pod: &Pod| !self.is_detached(pod) && doomed.iter().all(|it| it.uid() != pod.uid());
        write(self.unrefused(self.leaving().filter(is_spared).filter_map(Pod::rejoin)))
    }

    /// Gives back the pods that are needed after all, and deletes detached ones that have settled.
    fn tend_leaving(&self) -> Flow {
        if self.leaving().next().is_some() {
            write(self.unrefused(self.needed_by_stable().filter_map(Pod::rejoin)))?;
            let services = self.services();
            let is_needed = |pod: &Pod| services.is_last_resort(pod) && self.has_a_place(pod);
            write(self.unrefused(self.leaving().filter(is_needed).filter_map(Pod::rejoin)))?;
        }
        if self.drained_at().is_none() {
            write(self.unrefused(self.detached().filter_map(|pod| pod.delete())))?;
        }
        write(self.unrefused(self.wake_controller()))
    }

    /// Whether a controller would keep this pod, if it got its labels back.
    fn has_a_place(&self, pod: &Pod) -> bool {
        let labels = pod.labels_before_leaving();
        let would_adopt = |owner: &Object| {
            !owner.is_terminating() && Selector::of(&owner["spec"]["selector"]).selects(&labels)
        };
        // It may have been deleted and made again. Of two pods on a node, a DaemonSet keeps the older.
        let workload = self.snapshot.find(&movers::workload_query(self.record));
        if workload.is_some_and(|it| it.kind() != Kind::DEPLOYMENT && would_adopt(it)) {
            return true;
        }
        let mut sets = self.snapshot.all(Kind::REPLICA_SET);
        self.inventory().workload.is_some()
            && (!self.is_detached(pod) || sets.any(|it| it.replicas() > 0 && would_adopt(it)))
    }

    /// In a rollback, old pods that are still running are back sooner than new ones could start.
    fn needed_by_stable(&self) -> impl Iterator<Item = Pod<'a>> {
        let Inventory {
            stable,
            stable_hash,
            ..
        } = self.inventory();
        let release = self.record.status.release.as_ref();
        let lacking = match release.and_then(|it| it.ending.as_ref()) {
            Some(_) => stable.size.saturating_sub(stable.ready()),
            None => 0,
        };
        let was_stable = move |pod: &Pod| {
            stable_hash
                .is_some_and(|hash| pod.labels_before_leaving()[marks::POD_TEMPLATE_HASH] == hash)
        };
        let ready = self.detached().filter(|pod| pod.is_ready());
        ready.filter(was_stable).take(lacking as usize)
    }

    /// When to try [`Self::wake_controller`] again. No wait is for it, so nothing else would.
    pub(super) fn wake_retried_at(&self) -> Option<Tick> {
        let write = self.wake_controller()?;
        let (_, retry) = self.memory.setbacks.refusal(&write, self.now.tick)?;
        Some(retry)
    }

    /// A StatefulSet that has let go of a pod fails to make another of that name, backs off, and is
    /// not told when the pod is gone. It gets a label for that long, and losing the label wakes it.
    fn wake_controller(&self) -> Option<Write> {
        let (inventory, name) = (self.inventory(), &*self.record.name);
        let is_blocked = inventory
            .all_pods()
            .any(|pod| pod.is_leaving() && pod.controller().is_none());
        Write::label(
            inventory.workload?,
            marks::LEAVING,
            is_blocked.then_some(name),
        )
    }
}
