//! Decisions only: no I/O and no clock.
//!
//! [`decide`] is not told why it runs. From a record and a snapshot it works out the one next thing
//! to do, so a driver can die after any write and another will carry on. One call is a *pass*.
//!
//! ```text
//! observe ─> State ─> transitions ─> hold, start, steps, release ─> styles/<one file>
//!                          │                                            │
//!                          v                       waits, traffic, isolation, ending, checks
//!                   drain, decision                                     │
//!                                                       movers, network ─> routers
//! ```
//!
//! To learn it, read `transitions.rs`, then `styles/canary.rs`, then the tables in
//! `tests/sim/tests/decisions`.

mod bake;
pub mod checks;
pub mod compare;
mod credit;
mod deadline;
mod decision;
mod deploys;
pub mod drain;
mod ending;
mod evidence;
pub mod fellows;
mod fence;
mod flow;
pub mod freeze;
mod group;
mod held_weight;
mod hold;
mod inquiries;
mod interference;
mod isolation;
mod keep_stable;
mod lookup;
pub mod members;
mod memory;
pub mod movers;
pub mod neighbours;
pub mod network;
pub mod notices;
mod observed;
pub mod on_change;
mod outline;
mod ownership;
mod pass;
mod pod_history;
pub mod pod_labels;
pub mod probe;
mod release;
pub mod requests;
pub mod routers;
mod service_mend;
pub mod serving;
pub mod setbacks;
mod start;
mod steps;
mod styles;
mod tracks;
mod traffic;
mod transitions;
mod waits;

pub use decision::Decision;
pub use evidence::{Evidence, evidence};
pub use fellows::Group;
pub use group::relies_on_group;
pub use memory::Memory;
pub use observed::{Observed, Seen, observe};
pub use outline::{Outline, is_due};
pub use steps::Place;
pub use styles::{config_needs, resolve_revision, revision};

use crate::{
    api::{Record, Status},
    model::{Now, Query, Snapshot},
};

/// `group` is empty for a release that moves alone.
pub fn decide(
    record: &Record,
    snapshot: &Snapshot,
    group: &Group,
    memory: &mut Memory,
    now: Now,
) -> Decision {
    let observed = observe(record, snapshot);
    let network = observed.network();
    let mut pass = pass::Pass {
        record,
        snapshot,
        group,
        status: Status {
            observed_generation: record.generation(),
            ..record.status.clone()
        },
        memory,
        now,
        mover: observed.mover(),
        network: network.as_ref(),
    };
    decision::update_timers(&mut pass);
    deploys::note(&mut pass, observed.state());
    pass.note_pod_labels();
    let pending_events = pass.memory.pending_events.clone();
    let flow = transitions::run(&mut pass, observed.style(), observed.state());
    let flow = pass.drain_first(flow);
    decision::conclude(pass, flow, pending_events)
}

/// What [`decide`] must be shown for this record. What `snapshot` has so far may call for more.
pub fn needs(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = styles::needs(record, snapshot);
    queries.extend(neighbours::needs(record, snapshot, &queries));
    queries.extend(hold::same_name_config_map(record, snapshot));
    queries.extend(freeze::needs(record));
    queries.extend(drain::needs(record, &queries));
    queries.extend(pod_labels::needs(record, &queries));
    queries.extend(checks::job::needs(record, snapshot));
    queries.extend(network::needs(record));
    queries.extend(routers::needs(record));
    queries
}
