//! Decisions only: no I/O and no clock.
//!
//! [`decide`] is not told why it runs. From a record and a snapshot it works out the one next thing
//! to do, so a driver can die after any write and another will carry on.
//!
//! ```text
//! pass ─> lifecycle (hold, rest, give back) ─┐
//!    └──> release (transitions) ─> steps ────┴─> converge ─> movers, network ─> routers
//!              └───────────────────────┴─> checks
//! ```

pub mod checks;
mod converge;
mod fence;
mod flow;
mod lifecycle;
mod memory;
pub mod movers;
pub mod network;
pub mod notices;
mod ownership;
mod pass;
mod release;
pub mod requests;
pub mod routers;
mod seen;
pub mod standing;
mod steps;
mod traffic;

pub use fence::are_routers_fenced;
pub use memory::Memory;
pub use seen::Seen;

use crate::{
    api::{Record, Status},
    model::{Kind, Now, Query, Snapshot, Tick, Write},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Save {
        status: Box<Status>,
        /// Nothing is in flight, and nothing will be until something changes.
        resting: bool,
    },
    /// One write, or several to different objects whose order does not matter.
    Write(Vec<Write>),
    /// Until something changes, or until then.
    Wait { until: Option<Tick>, resting: bool },
    /// Everything is given back: remove the record.
    Forget,
}

impl Decision {
    pub fn is_resting(&self) -> bool {
        matches!(
            self,
            Self::Save { resting: true, .. } | Self::Wait { resting: true, .. }
        )
    }
}

pub fn decide(record: &Record, snapshot: &Snapshot, memory: &mut Memory, now: Now) -> Decision {
    let mover = movers::mover(record, snapshot);
    let network = network::Network::new(record, snapshot, mover.inventory());
    let status = Status {
        observed_generation: record.generation(),
        ..record.status.clone()
    };
    pass::Pass {
        record,
        snapshot,
        status,
        memory,
        now,
        mover: &*mover,
        network: network.as_ref(),
    }
    .decide()
}

/// What [`decide`] must be shown for this record. What `snapshot` has so far may call for more.
pub fn needs(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = movers::needs(record, snapshot);
    queries.extend(lifecycle::twin(record, snapshot));
    queries.extend(checks::job::needs(record));
    queries.extend(
        record
            .traffic()
            .map(|it| Query::named(Kind::SERVICE, &it.service)),
    );
    if let Some(traffic) = record.network() {
        let canary = traffic.canary_service();
        let slices = format!(
            "{} in ({},{canary})",
            crate::model::slice::SERVICE_NAME,
            traffic.service
        );
        queries.push(Query::named(Kind::SERVICE, &canary));
        queries.push(Query::labelled(Kind::ENDPOINT_SLICE, slices));
        queries.extend(routers::needs(traffic));
    }
    queries
}
