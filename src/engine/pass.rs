//! What one pass works with. `waits`, `traffic`, `isolation`, `ending`, `fence`, `checks` and
//! `group` add the building blocks that every style's sequence is made of.

use super::{
    fellows::Group,
    flow::*,
    memory::Memory,
    movers::{Inventory, Mover},
    network::Network,
    serving::{Outage, Serving},
};
use crate::{
    api::{self, Cause, Reason, Record, Release, Split, Status},
    model::{Freeze, Kind, Now, Query, Scope, Snapshot, Write},
};

pub struct Pass<'a> {
    /// As it is stored. The mover and the network were built from this.
    pub record: &'a Record,
    pub snapshot: &'a Snapshot,
    pub group: &'a Group,
    /// The status to store next. A change that the mover or the network must see ends the pass.
    pub status: Status,
    pub memory: &'a mut Memory,
    pub now: Now,
    pub mover: &'a dyn Mover,
    /// None where traffic follows pod counts.
    pub network: Option<&'a Network<'a>>,
}

/// The new pods and the traffic that a step, or the finish, asks for.
pub struct Goal {
    pub pods: u32,
    pub split: Split,
}

impl Goal {
    pub const NOTHING: Self = Self {
        pods: 0,
        split: Split::NONE,
    };
}

impl<'a> Pass<'a> {
    pub fn inventory(&self) -> &'a Inventory<'a> {
        self.mover.inventory()
    }

    /// The goal of the finish.
    pub fn everything(&self) -> Goal {
        Goal {
            pods: self.inventory().full_size,
            split: Split::ALL,
        }
    }

    pub fn serving(&self) -> Serving<'a> {
        Serving {
            record: self.record,
            snapshot: self.snapshot,
            mover: self.mover,
            network: self.network,
        }
    }

    pub fn outage(&self) -> Option<Outage> {
        self.serving().outage(self.now.wall)
    }

    /// Whether `flow` has writes, and all of them were refused a moment ago.
    pub fn is_refused(&self, flow: &Flow) -> bool {
        let is_refused = |write| self.memory.is_refused(write, self.now.tick);
        matches!(flow, Flow::Break(Next::Write(writes)) if writes.iter().all(is_refused))
    }

    /// For writes that nothing should wait for: those that were not refused a moment ago.
    pub fn unrefused(&self, writes: impl IntoIterator<Item = Write>) -> Vec<Write> {
        let is_refused = |write: &Write| self.memory.is_refused(write, self.now.tick);
        writes.into_iter().filter(|it| !is_refused(it)).collect()
    }

    /// Lends `work` the release in flight, if there is one. `self.status` lacks it meanwhile.
    pub fn with_release(&mut self, work: impl FnOnce(&mut Self, &mut Release) -> Flow) -> Flow {
        let Some(mut release) = self.status.release.take() else {
            return GO_ON;
        };
        let flow = work(self, &mut release);
        if !matches!(flow, Flow::Break(Next::EndRelease)) {
            self.status.release = Some(release);
        }
        flow
    }

    /// Logs an event, and makes it the status's reason and message.
    pub fn log(&mut self, reason: Reason, message: &str) {
        self.memory.flush_events(&mut self.status);
        self.status.log(self.now.wall, reason, message);
        self.status.reason = reason;
        self.status.message = api::clip(message);
    }

    /// Logs an event and ends the pass, to store it with whatever else has changed.
    pub fn save(&mut self, reason: Reason, message: impl AsRef<str>) -> Flow {
        self.log(reason, message.as_ref());
        SAVE
    }

    /// An object that could not be read would look deleted, so nothing is decided without it.
    pub fn require_readable(&self) -> Flow {
        let unreadable = unreadable(self.record, self.snapshot).next();
        stop_for(unreadable.map(|(_, why)| Cause::new(Reason::Unreadable, why)))
    }
}

/// What is needed and could not be read.
pub fn unreadable<'a>(
    record: &'a Record,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = &'a (Query, String)> {
    let all = snapshot.unreadable.iter();
    all.filter(|(query, _)| is_needed(record, query))
}

fn is_needed(record: &Record, query: &Query) -> bool {
    let has_network = record.network().is_some();
    match query.kind {
        // A check must keep nobody from going back.
        Kind::JOB | Kind::CRON_JOB => {
            let advancing = record.status.advancing();
            advancing.is_some_and(|release| release.way_back().is_none())
        }
        // Only going forward waits for it: see `freeze.rs`.
        Kind::CONFIG_MAP if *query == Freeze::query() => false,
        // Where traffic follows pod counts, endpoints only add to what is shown.
        Kind::ENDPOINT_SLICE => has_network,
        Kind::SERVICE if matches!(query.scope, Scope::Name(_)) => true,
        // Without these, pods are stopped as Kubernetes would stop them.
        Kind::NETWORK_POLICY | Kind::SERVICE => false,
        // Without it, a route gets no weight and can still lose it.
        Kind::REFERENCE_GRANT => false,
        // The API server checks budgets on an eviction, and nobody but us does for a partition.
        Kind::DISRUPTION_BUDGET => !record.workload().is_updated_by_eviction(),
        kind => !Kind::NEIGHBOURS.contains(&kind),
    }
}
