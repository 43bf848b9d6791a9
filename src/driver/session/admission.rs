//! What a release needs before the dashboard or the controller starts it: a preflight that passes,
//! and in the controller a free worker. A command runs the preflight itself, and skips all this.

use std::time::Duration;

use super::Session;
use crate::{
    api::{Cause, Reason},
    cluster::Api,
    driver::{
        protocol::{Admission, Role},
        workers::Slot,
    },
    engine::requests,
    preflight,
    text::counted,
};

/// How often the preflight is run again for a release that has not started.
const PREFLIGHT_INTERVAL: Duration = Duration::from_secs(10);

impl Session {
    /// Brings the protocol's [`Admission`] up to date. True if another turn should follow at once.
    pub(super) async fn update_admission(&mut self) -> bool {
        let (Some(seen), Some(last)) = (&self.protocol.seen, &self.protocol.admission) else {
            return false;
        };
        let record = &seen.record;
        let now = self.driver.cluster.now().tick;
        let revision = requests::subject(record, seen.workload()).cloned();
        let generation = record.generation();
        let is_driver = self.protocol.is_driver(&self.driver.leases);
        // A change that waits for a freeze must not keep a worker from other namespaces.
        let cannot_start = revision.is_none() || record.status.reason.is_freeze();
        if record.status.release.is_some() || cannot_start || !is_driver {
            self.protocol.admission = Some(Admission::default());
            return self.update_slot();
        }
        let is_due = match last.blocker.as_ref().map(|cause| cause.reason) {
            _ if last.revision != revision || last.generation != generation => true,
            // The cluster may have changed while the release was queued, so check it again.
            Some(Reason::Queued) => self.slot.is_acquired(),
            _ => now >= last.checked_at + PREFLIGHT_INTERVAL,
        };
        if !is_due {
            return false;
        }
        // If the turn has read anything live, the watches may show an earlier template.
        let watched = self.watches.seen(&self.driver, &self.protocol);
        let is_current = self.is_from_watches()
            && watched.is_some_and(|it| it.snapshot.versions().eq(seen.snapshot.versions()));
        let known = self.watches.answers().filter(|_| is_current);
        let cluster = self.driver.cluster.knowing(&record.namespace, known);
        let refusal = match preflight::run(&cluster, record, None).await {
            Ok(report) => report.refusals.into_iter().next().map(|it| it.message),
            Err(error) => Some(error.to_string()),
        };
        let blocker = match refusal {
            Some(why) => {
                // A release that cannot start must not keep a worker from one that can.
                self.slot = Slot::None;
                Some(Cause::new(Reason::PreflightFailed, why))
            }
            None => self.acquire_worker(),
        };
        self.protocol.admission = Some(Admission {
            revision,
            generation,
            blocker,
            checked_at: now,
        });
        true
    }

    /// Says why the release has to wait, if no worker is free.
    fn acquire_worker(&mut self) -> Option<Cause> {
        let workers = self.driver.workers.as_ref()?;
        let record = &self.protocol.seen.as_ref()?.record;
        self.slot.acquire_or_queue(workers, record);
        let message = format!(
            "queued: the controller has its limit of {} in flight",
            counted(workers.count, "release")
        );
        (!self.slot.is_acquired()).then(|| Cause::new(Reason::Queued, message))
    }

    /// Takes or frees a worker while we have no release to start. True if we are to take over.
    fn update_slot(&mut self) -> bool {
        let (Some(workers), Some(seen)) = (&self.driver.workers, &self.protocol.seen) else {
            return false;
        };
        let status = &seen.record.status;
        let is_driver = self.protocol.is_driver(&self.driver.leases);
        let is_queued_elsewhere =
            !is_driver && status.reason == Reason::Queued && status.driver.is_some();
        if is_driver && status.release.is_some() {
            // A release that we took over in flight goes on without a worker, but takes one as
            // soon as it can, so that it counts towards the limit.
            self.slot.acquire_or_queue(workers, &seen.record);
        } else if is_queued_elsewhere && self.protocol.role != Role::Observe {
            // Another replica is full. Take the release from it if we have room.
            if self.slot.try_acquire(workers, &seen.record) {
                self.protocol.role = Role::TakeOver;
                return true;
            }
            self.protocol.role = Role::Drive;
        } else {
            self.slot = Slot::None;
        }
        false
    }
}
