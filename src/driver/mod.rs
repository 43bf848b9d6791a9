//! The loop that joins the engine to the cluster. From the inside out:
//!
//! - [`protocol`] takes one turn for one Rollout: read, decide, write. It keeps several drivers
//!   safe from each other, and runs on any [`Api`], so that the simulation can run it too.
//! - A [`Session`] takes a turn whenever a watch or a timer says that one is due.
//! - A [`Handle`] runs a session as a background task.
//! - A [`fleet::Fleet`] keeps a handle on each of many Rollouts that needs one.

mod background;
mod events;
pub mod fleet;
mod handle;
pub mod protocol;
mod session;
mod workers;

use std::rc::Rc;

pub use session::Session;
pub use workers::Workers;

use crate::{
    api::{self, Attribution},
    cluster::{Api, Cache, Cluster, lease::Leases},
    text::clean,
};

/// The most characters of a `--reason` that the record keeps.
const MAX_REASON_LENGTH: usize = 200;

/// What all sessions of this process share: its identity, its connection and its watches.
#[derive(Clone)]
pub struct Driver {
    pub cluster: Cluster,
    pub cache: Rc<Cache>,
    leases: Rc<Leases>,
    pub user: Rc<str>,
    /// Only the controller has these.
    pub workers: Option<Workers>,
}

impl Driver {
    pub fn new(cluster: Cluster, user: &str) -> Self {
        let host = gethostname::gethostname();
        let name = format!(
            "{user}@{}",
            host.to_string_lossy().split('.').next().unwrap_or_default()
        );
        let me = api::Driver {
            lease: format!("rollouts-{:016x}", fastrand::u64(..)),
            name: clean(&name),
        };
        Self {
            cache: Rc::new(Cache::new(cluster.clone())),
            cluster,
            leases: Rc::new(Leases::new(me)),
            user: user.into(),
            workers: None,
        }
    }

    pub fn controller(cluster: Cluster, workers: Workers) -> Self {
        Self {
            workers: Some(workers),
            ..Self::new(cluster, "controller")
        }
    }

    /// How a record names this process while it drives.
    pub fn me(&self) -> &api::Driver {
        &self.leases.me
    }

    /// Who, when and why, for something that the user does now.
    pub fn act(&self, why: Option<&str>) -> Attribution {
        let why = why
            .map(str::trim)
            .filter(|why| !why.is_empty())
            .map(|why| clean(why).chars().take(MAX_REASON_LENGTH).collect());
        Attribution {
            by: clean(&self.user),
            at: self.cluster.now().wall,
            why,
            is_field_manager: false,
            person: self.cluster.person.as_deref().map(api::clip),
            change: self.cluster.change.as_deref().map(api::clip),
        }
    }
}
