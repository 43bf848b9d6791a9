//! A driver's Lease tells other drivers that it is alive, so that they do not take over. That only
//! saves effort: if two drivers do act at once, the epoch keeps the release safe.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use chrono::SecondsFormat;
use futures::lock::Mutex;
use serde_json::json;

use super::{Api, ApiError, Fault};
use crate::{
    api::{Driver, Time},
    model::{Change, Kind, Object, Query, Tick, Write, marks},
};

/// A driver counts as dead once another has seen its Lease unchanged for this long.
pub const DURATION: Duration = Duration::from_secs(15);
/// If a Lease's `renewTime` is this old, its driver counts as dead at once.
pub const ABANDONED: Duration = DURATION.saturating_mul(2);
/// The time between renewals.
pub const RENEWAL: Duration = Duration::from_secs(5);

pub fn query(driver: &Driver) -> Query {
    Query::named(Kind::LEASE, &driver.lease)
}

pub fn renewed(lease: &Object) -> Option<Time> {
    lease["spec"]["renewTime"].as_str()?.parse().ok()
}

/// Whether it was last renewed longer than `limit` ago, by the API server's clock.
pub fn is_older(lease: &Object, limit: Duration, now: Time) -> bool {
    renewed(lease).is_none_or(|renewed| (now - renewed).to_std().is_ok_and(|age| age > limit))
}

/// Like [`is_older`], but also true if `renewTime` is that far in the future. Such a Lease would
/// otherwise never grow old enough to be deleted.
pub fn is_expired(lease: &Object, limit: Duration, now: Time) -> bool {
    renewed(lease).is_none_or(|renewed| (now - renewed).abs().to_std().is_ok_and(|gap| gap > limit))
}

/// This process's Leases: one in each namespace where it drives something.
pub struct Leases {
    pub me: Driver,
    /// By namespace. Each has its own lock, so that a slow write in one holds up no other.
    held: Mutex<BTreeMap<String, Arc<Mutex<Held>>>>,
}

/// Our Lease in one namespace.
#[derive(Default)]
struct Held {
    /// The Rollouts that need it.
    rollouts: BTreeSet<String>,
    /// When to renew. None until it exists.
    due: Option<Tick>,
    /// The delete of the version that we last wrote.
    removal: Option<Write>,
}

impl Leases {
    pub fn new(me: Driver) -> Self {
        Self {
            me,
            held: Mutex::default(),
        }
    }

    /// Creates or renews the Lease if that is due, and returns when the next renewal is.
    pub async fn keep(
        &self,
        api: &impl Api,
        namespace: &str,
        rollout: &str,
    ) -> Result<Tick, ApiError> {
        let slot = self
            .held
            .lock()
            .await
            .entry(namespace.to_owned())
            .or_default()
            .clone();
        let mut held = slot.lock().await;
        held.rollouts.insert(rollout.to_owned());
        let now = api.now();
        if let Some(due) = held.due.filter(|due| now.tick < *due) {
            return Ok(due);
        }
        let lease = json!({
            "metadata": {"labels": {(marks::DRIVER): "true"}},
            "spec": {
                "holderIdentity": self.me.name,
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": now.wall.to_rfc3339_opts(SecondsFormat::Micros, true),
            },
        });
        let create = Write::create(Kind::LEASE, &self.me.lease, lease.clone());
        // Nobody else renews this Lease, so the patch needs no precondition.
        let renew = Write {
            change: Change::Patch(lease),
            ..create.clone()
        };
        let (first, second) = if held.due.is_some() {
            (renew, create)
        } else {
            (create, renew)
        };
        let stored = match api.write(namespace, &first).await {
            Err(error) if matches!(error.fault, Fault::NotFound | Fault::Exists) => {
                api.write(namespace, &second).await?
            }
            reply => reply?,
        };
        held.removal = Write::delete(&stored);
        Ok(*held.due.insert(now.tick + RENEWAL))
    }

    /// Deletes the Lease once nothing in its namespace needs it. If that fails, it only expires.
    ///
    /// It also deletes the expired Leases of other drivers, but never that of `successor`. Two
    /// drivers whose clocks differ would otherwise delete each other's Lease without end.
    pub async fn release(
        &self,
        api: &impl Api,
        namespace: &str,
        rollout: &str,
        successor: Option<&Driver>,
    ) {
        let Some(slot) = self.held.lock().await.get(namespace).cloned() else {
            return;
        };
        let mut held = slot.lock().await;
        if !(held.rollouts.remove(rollout) && held.rollouts.is_empty()) {
            return;
        }
        held.due = None;
        let removal = held.removal.take();
        let remove = async { api.write(namespace, removal.as_ref()?).await.ok() };
        // Drivers that were killed leave their Leases behind, and nobody else would delete them.
        let all = Query::labelled(Kind::LEASE, marks::DRIVER);
        let (removed, found) = futures::future::join(remove, api.read(namespace, &all)).await;
        let is_garbage = |lease: &&Object| match lease.name() {
            name if name == self.me.lease => removed.is_none(),
            name => {
                successor.is_none_or(|it| it.lease != name)
                    && is_expired(lease, DURATION, api.now().wall)
            }
        };
        for write in found
            .iter()
            .flatten()
            .filter(is_garbage)
            .filter_map(Write::delete)
        {
            api.write(namespace, &write).await.ok();
        }
        let mut all = self.held.lock().await;
        // The map holds one reference and we hold one. A third would be a session that waits to
        // create the Lease again, and then the entry must stay.
        if Arc::strong_count(&slot) == 2 {
            all.remove(namespace);
        }
    }
}
