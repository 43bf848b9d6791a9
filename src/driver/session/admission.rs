//! What a driver that starts releases by itself asks first: the preflight, and then a free worker.

use std::time::Duration;

use super::Session;
use crate::{
    api::{Cause, Reason},
    cluster::Api,
    driver::{protocol::Clearance, workers::Ticket},
    engine::requests,
};

const PREFLIGHT_RETRY: Duration = Duration::from_secs(10);

impl Session {
    /// True if the engine has something new to go by.
    pub(super) async fn admit(&mut self) -> bool {
        let (Some(preflight), Some(seen), Some(last)) = (
            self.driver.preflight,
            self.seen(),
            self.protocol.clearance.clone(),
        ) else {
            return false;
        };
        let (record, at) = (&seen.record, self.driver.cluster.now().tick);
        let revision = requests::subject(record, seen.workload()).cloned();
        let is_driver = self.protocol.is_driver(&self.driver.leases);
        if record.status.release.is_some() || revision.is_none() || !is_driver {
            self.protocol.clearance = Some(Clearance::default());
            return self.follow_workers();
        }
        let current = last.revision == revision;
        let is_due = match last.objection.as_ref().map(|it| it.reason) {
            _ if !current => true,
            // The cluster may have changed while it waited.
            Some(Reason::Queued) => self.ticket.is_served(),
            _ => at >= last.at + PREFLIGHT_RETRY,
        };
        if !is_due {
            return false;
        }
        let refusal = preflight(self.driver.cluster.clone(), record.clone()).await;
        let mut objection = refusal.map(|why| Cause::new(Reason::PreflightFailed, why));
        match self.driver.workers.as_ref().filter(|_| objection.is_none()) {
            // One that cannot start keeps no other waiting.
            None => self.ticket = Ticket::None,
            Some(workers) => {
                self.ticket.draw(workers);
                let message = format!(
                    "queued: the controller has its limit of {} in flight",
                    crate::text::counted(workers.count, "release")
                );
                objection = (!self.ticket.is_served()).then(|| Cause::new(Reason::Queued, message));
            }
        }
        self.protocol.clearance = Some(Clearance {
            revision,
            objection,
            at,
        });
        true
    }

    /// A release that was taken over never waits, but counts as soon as there is room. A replica with room takes over
    /// what another has queued.
    fn follow_workers(&mut self) -> bool {
        let (Some(workers), Some(seen)) = (&self.driver.workers, &self.protocol.seen) else {
            return false;
        };
        let (status, is_driver) = (
            &seen.record.status,
            self.protocol.is_driver(&self.driver.leases),
        );
        if is_driver && status.release.is_some() {
            self.ticket.draw(workers);
        } else if !is_driver
            && status.reason == Reason::Queued
            && status.driver.is_some()
            && self.protocol.drives
        {
            self.protocol.seizes = self.ticket.snatch(workers);
            return self.protocol.seizes;
        } else {
            self.ticket = Ticket::None;
        }
        false
    }
}
