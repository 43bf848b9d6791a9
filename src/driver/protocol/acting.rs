//! Acting on what was just read live: become the driver, then carry out the engine's decision.

use super::{Next, OwnWrites, Protocol, Role, Turn, is_mine, may_go_without_lease};
use crate::{
    api::{Cause, Reason, Record, Status},
    cluster::{Api, ApiError, Fault, lease::Leases, store},
    engine::{self, Decision, Memory, Seen},
    model::{Now, Object},
};

const TRIPWIRE_RETRIES: u32 = 5;

impl Protocol {
    pub(super) async fn act(&mut self, api: &impl Api, leases: &Leases) -> Result<Turn, ApiError> {
        let Some(seen) = self.seen.clone() else {
            return Ok(Turn::Gone);
        };
        let record = &seen.record;
        let mine = is_mine(record, leases);
        let unclaimed = record.status.driver.is_none();
        // We have finished with this deleted resource. Only someone else's finalizer keeps it.
        if record.status.binding.is_none()
            && let Some(resource) = &record.resource
            && resource.is_deleted
            && !resource.is_guarded()
        {
            return Ok(Turn::Gone);
        }
        if self.must_add_finalizer(record) {
            self.log.act("add the finalizer");
            self.owes_live_read = true;
            return again_if_changed(store::add_finalizer(api, record).await.map(|_| Turn::Again));
        }
        // Before the status that ends a deploy tool's wait, since its next apply may follow at once.
        if self.must_set_tripwire(record) {
            self.owes_live_read = true;
            self.set_tripwire(api, record).await?;
            return Ok(Turn::Again);
        }
        if !mine {
            // If someone took over from us, their fence has dealt with our unconfirmed write.
            self.own_writes = OwnWrites::Confirmed;
            self.memory = self.memory.after_rest();
        }
        if self.role == Role::TakeOver && (mine || unclaimed) {
            self.role = Role::Drive;
        }
        if let Next::Sleep(until) = self.check_other_driver(&seen, leases, api.now()) {
            return Ok(Turn::Sleep(until));
        }

        let (mut decision, mut memory) = self.decide(&seen, api.now());
        if self.must_read_group(&seen, &decision) {
            self.read_group(api, &seen).await;
            (decision, memory) = self.decide(&seen, api.now());
        }
        self.carry_out(api, leases, &seen, decision, memory).await
    }

    /// `memory` is as the engine left it when it made the decision.
    pub(super) async fn carry_out(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        seen: &Seen,
        decision: Decision,
        memory: Memory,
    ) -> Result<Turn, ApiError> {
        let record = &seen.record;
        let mine = is_mine(record, leases);
        let unclaimed = record.status.driver.is_none();
        let with_status = |status| Record {
            status,
            ..record.clone()
        };
        let resting = decision.is_resting() && self.postponed.is_none();
        // A Rollout at rest needs no driver, so its status may be saved without a claim.
        let may_act = mine || (unclaimed && resting);
        if self.own_writes == OwnWrites::Unconfirmed || !may_act {
            self.log.claim(&record.status, &leases.me, self.role);
            // A fence or a hold is urgent, and must not wait for watches that have yet to load.
            self.owes_live_read |= !unclaimed || matches!(decision, Decision::Write(_));
            let mut status = match decision {
                Decision::Save { status, .. } if unclaimed => {
                    self.log.save(&record.status, &status);
                    *status
                }
                _ => record.status.clone(),
            };
            self.claim(api, leases, &mut status).await?;
            self.save(api, with_status(status)).await?;
            return Ok(Turn::Again);
        }

        self.log.decision(&decision, &record.status, api.now());
        let memory_before = std::mem::replace(&mut self.memory, memory);
        let mut status = match decision {
            Decision::Write(writes) => return self.write(api, writes).await,
            // Nothing is left to save but that we no longer drive.
            Decision::Wait { .. } if resting && mine => record.status.clone(),
            Decision::Wait { until, .. } => return Ok(Turn::Sleep(until)),
            Decision::Save { status, .. } => *status,
            Decision::Forget => {
                self.owes_live_read = true;
                // A cluster that refuses the history must not keep the Rollout from going.
                if let Some(workload) = seen.workload()
                    && let Err(error) = store::archive::keep(api, record, workload).await
                {
                    tracing::warn!("the history of {} is not kept: {error}", record.name);
                }
                return again_if_changed(store::forget(api, record).await.map(|()| Turn::Gone));
            }
        };
        if resting {
            status.driver = None;
        }
        if !self.save(api, with_status(status)).await? {
            self.memory.restore_events(memory_before);
        }
        Ok(Turn::Again)
    }

    /// Decides on a copy of the memory. If we have to claim the record first, the decision is thrown
    /// away, and must not have used up the events that wait in the memory.
    pub(super) fn decide(&self, seen: &Seen, now: Now) -> (Decision, Memory) {
        let mut memory = self.memory.clone();
        memory.objection = self.objection(seen);
        let (Seen { record, snapshot }, group) = (seen, self.group_for(seen));
        let decision = engine::decide(record, snapshot, &group, &mut memory, now);
        (decision, memory)
    }

    /// A failure must not hold up a release or a rollback. Between them, one that may pass fails
    /// the turn a few times, so that it is tried again.
    async fn set_tripwire(&mut self, api: &impl Api, record: &Record) -> Result<(), ApiError> {
        self.log.act("prepare the resource for the next apply");
        let why = match store::set_tripwire(api, record).await {
            Ok(true) => {
                self.tripwire_retries = 0;
                return Ok(());
            }
            Err(error) if matches!(error.fault, Fault::Conflict | Fault::NotFound) => return Ok(()),
            Err(error)
                if matches!(error.fault, Fault::Throttled | Fault::Unknown)
                    && record.status.release.is_none()
                    && self.tripwire_retries < TRIPWIRE_RETRIES =>
            {
                self.tripwire_retries += 1;
                return Err(error);
            }
            Ok(false) => "the write had no effect".to_owned(),
            Err(error) => error.to_string(),
        };
        self.tripwire_retries = 0;
        self.tripwire_failed_at = Some((record.generation(), record.status.releases_ended()));
        let message = format!(
            "the next deploy may be judged by the conditions of this one; set spec.deployId ({why})"
        );
        self.add_event(Reason::WriteRefused, &message, api.now());
        Ok(())
    }

    /// Why no release may start now.
    pub(super) fn objection(&self, seen: &Seen) -> Option<Cause> {
        self.postponed.clone().or_else(|| self.blocker(seen))
    }

    /// Why the workload's revision may not start, according to [`Self::admission`].
    fn blocker(&self, seen: &Seen) -> Option<Cause> {
        let admission = self.admission.as_ref()?;
        if admission.revision.as_ref() == seen.workload().map(Object::revision)
            && admission.generation == seen.record.generation()
        {
            admission.blocker.clone()
        } else {
            let message = "checking that the release can be carried through";
            Some(Cause::new(Reason::Preflight, message))
        }
    }

    /// Creates our Lease, then names us in `status`. In the other order, another process could find
    /// a driver that has no Lease, and take it for dead.
    async fn claim(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        status: &mut Status,
    ) -> Result<(), ApiError> {
        let kept = self.keep_lease(api, leases).await;
        if !may_go_without_lease(status) {
            kept?;
        }
        self.set_driver(api, leases, status);
        Ok(())
    }

    /// Names us as the driver. If there was one before, even ourselves, one of its writes may still
    /// be on its way, so the epoch is raised.
    pub(super) fn set_driver(&mut self, api: &impl Api, leases: &Leases, status: &mut Status) {
        let Some(previous) = status.driver.replace(leases.me.clone()) else {
            return;
        };
        status.epoch = status.epoch.wrapping_add(1);
        if previous != leases.me {
            self.memory = Memory::default();
            let message = if previous.name == leases.me.name {
                format!("another process of {} takes over", previous.name)
            } else {
                format!("{} takes over from {}", leases.me.name, previous.name)
            };
            status.log(api.now().wall, Reason::DriverChanged, &message);
        }
    }
}

/// A record that changed or went under a write is no error: the next turn reads it again.
fn again_if_changed(reply: Result<Turn, ApiError>) -> Result<Turn, ApiError> {
    match reply {
        Err(error) if matches!(error.fault, Fault::Conflict | Fault::NotFound) => Ok(Turn::Again),
        other => other,
    }
}
