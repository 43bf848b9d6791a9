//! The real engine and driver protocol, on virtual time, against a small model of the cluster.

use kubectl_rollouts::internals::{api, cluster, driver, engine, model};

mod clock;
mod example;
pub mod facts;
mod flaws;
mod group;
mod namespace;
mod people;
mod process;
mod promises;
mod run;
pub mod schedule;
mod trace;
mod world;

pub use example::Example;
pub use run::{Outcome, run};
