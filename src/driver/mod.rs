//! The loop that joins engine and cluster.
//!
//! [`protocol`] is what keeps several drivers safe, and runs on any [`Api`].
//! A [`Session`] wakes it by watches and timers, and a [`Handle`] runs a session in the background.

mod errands;
mod events;
pub mod fleet;
mod handle;
pub mod protocol;
mod session;
mod workers;

use std::rc::Rc;

use futures::future::LocalBoxFuture;
pub use handle::{Handle, Report};
pub use session::Session;
pub use workers::Workers;

use crate::{
    api::{self, Act},
    cluster::{Api, Cache, Cluster, lease::Leases},
};

/// This process, as all its sessions share it.
#[derive(Clone)]
pub struct Driver {
    pub cluster: Cluster,
    pub cache: Rc<Cache>,
    leases: Rc<Leases>,
    pub user: Rc<str>,
    /// For a driver that starts releases by itself.
    preflight: Option<Preflight>,
    /// Set for a resident controller.
    pub workers: Option<Workers>,
}

/// Says why a record's next release must not start, if it must not.
type Preflight = fn(Cluster, api::Record) -> LocalBoxFuture<'static, Option<String>>;

impl Driver {
    pub fn new(cluster: Cluster, user: &str) -> Self {
        let host = gethostname::gethostname();
        let name = format!(
            "{user}@{}",
            host.to_string_lossy().split('.').next().unwrap_or_default()
        );
        let me = api::Driver {
            lease: format!("rollouts-{:016x}", fastrand::u64(..)),
            name,
        };
        Self {
            cache: Rc::new(Cache::new(cluster.clone())),
            cluster,
            leases: Rc::new(Leases::new(me)),
            user: user.into(),
            preflight: None,
            workers: None,
        }
    }

    pub fn with_preflight(self, preflight: Preflight) -> Self {
        Self {
            preflight: Some(preflight),
            ..self
        }
    }

    pub fn with_workers(self, workers: Workers) -> Self {
        Self {
            workers: Some(workers),
            ..self
        }
    }

    pub fn me(&self) -> &api::Driver {
        &self.leases.me
    }

    /// Something that the user does now.
    pub fn act(&self, why: Option<&str>) -> Act {
        let why = why
            .map(str::trim)
            .filter(|why| !why.is_empty())
            .map(|why| why.chars().take(200).collect());
        Act {
            by: self.user.to_string(),
            at: self.cluster.now().wall,
            why,
        }
    }
}
