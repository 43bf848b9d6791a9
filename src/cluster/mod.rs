//! Talking to the API server: the connection, reads and conditional writes, watches, records and Leases.

mod api;
mod backoff;
mod cache;
mod client;
mod connect;
mod error;
pub mod lease;
pub mod outbound;
mod packed;
mod pool;
pub mod projection;
pub mod store;
mod transport;

pub use api::{Api, ApiError, Fault};
pub use backoff::Backoff;
pub use cache::{Cache, Changes, Feed};
pub use client::Cluster;
pub use connect::{ConnectError, Connection};
pub use error::root_cause;
