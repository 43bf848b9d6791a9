//! Talking to the API server: reads, conditional writes, watches, records and Leases.

mod api;
mod backend;
mod backoff;
mod cache;
mod client;
mod credential_plugin;
mod error;
pub mod hold_policy;
pub mod lease;
pub mod outbound;
mod pool;
pub mod projection;
mod raw_object;
mod read_limit;
mod renewal;
mod request_log;
pub mod store;
mod transport;

pub use api::{Api, ApiError, Fault};
pub use backoff::Backoff;
pub use cache::{Cache, Changes, Feed};
pub use client::{Cluster, PageError};
pub use error::{root_cause, without_userinfo};
pub use request_log::RequestLog;
