//! Kubernetes objects as plain values: what is read, and what is to be written. No I/O.
//!
//! Objects stay raw JSON, so fields that we have never heard of survive our writes.

pub mod autoscaler;
pub mod budget;
pub mod config;
mod counts;
mod endpoints;
mod events;
mod fault;
mod freeze;
pub mod json;
mod kind;
pub mod marks;
mod metadata;
mod object;
mod pod;
mod ports;
mod quantity;
mod query;
mod saved_stable;
mod selector;
pub mod slice;
pub mod spelling;
pub mod template;
mod time;
mod write;

pub use counts::{
    Bucket, Counter, CountsQuery, Durations, Keeper, MetricsPage, Origin, Place, Reading,
    Selection, Totals,
};
pub use endpoints::ServiceEndpoints;
pub use events::{Event, Events};
pub use fault::{Blame, FaultKind, Past};
pub use freeze::Freeze;
pub use kind::Kind;
pub use metadata::Metadata;
pub use object::{Object, PodCounts, WeakObject, server_side_applier};
pub use pod::{Container, Pod};
pub use ports::{PortRef, ServicePort, container_ports};
pub use quantity::quantity;
pub use query::{Query, Scope, Snapshot};
pub use saved_stable::SavedStable;
pub use selector::Selector;
pub use slice::Slice;
pub use time::{Now, Tick};
pub use write::{Change, Write};
