//! What happens between turns: recording a user's command, and leaving.

use super::{AskError, OwnWrites, Protocol, is_mine};
use crate::{
    api::Attribution,
    cluster::{Api, ApiError, Fault, lease::Leases, store::StoreError},
    engine::{
        self, Memory, Seen,
        requests::{self, Command},
    },
};

/// If the record changes under this many attempts in a row, something writes it in a tight loop.
const MAX_ATTEMPTS: usize = 30;

impl Protocol {
    /// Stores a command in the record. A rollback takes over as the driver in the same write.
    pub async fn ask(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        command: &Command,
        act: &Attribution,
    ) -> Result<(), AskError> {
        self.log.command(command);
        self.owes_live_read = true;
        // The first attempt saves a read by using the record that we know. If that is outdated,
        // the write's precondition fails.
        for attempt in 0..MAX_ATTEMPTS {
            if (attempt > 0 || self.seen.is_none()) && !self.reload_record(api).await? {
                return Err(AskError::Gone);
            }
            let Some(seen) = &self.seen else { continue };
            let mut new = seen.record.clone();
            let granted = requests::grant(&mut new, seen.workload(), command, act);
            let is_rollback = matches!(command, Command::Rollback { .. });
            let takes_over = is_rollback && granted.is_ok() && !is_mine(&new, leases);
            if granted.is_err() || (new == seen.record && !takes_over) {
                // With nothing to write, no precondition checks the record. Read it and ask again.
                if attempt == 0 {
                    continue;
                }
                return Ok(granted?);
            }
            if takes_over {
                self.set_driver(api, leases, &mut new.status);
            }
            let saved = if is_rollback {
                self.save_and_prefetch(api, leases, new).await
            } else {
                self.save(api, new).await
            };
            if saved.map_err(StoreError::from)? {
                return Ok(());
            }
        }
        let error = ApiError {
            fault: Fault::Conflict,
            attempt: format!("update Rollout {:?}", self.name),
            cause: "it keeps changing".to_owned(),
        };
        Err(StoreError::Api(error).into())
    }

    /// Reads the record and, if it can, the workload. False if the record is gone.
    async fn reload_record(&mut self, api: &impl Api) -> Result<bool, StoreError> {
        let Some(record) = self.load(api).await? else {
            return Ok(false);
        };
        let workload = api
            .get(&self.namespace, &engine::movers::workload_query(&record))
            .await
            .ok()
            .flatten();
        let others = self
            .seen
            .take()
            .map(|seen| seen.snapshot)
            .unwrap_or_default();
        self.seen = Some(Seen::new(record, others.with(workload)));
        self.prefetched = None;
        Ok(true)
    }

    /// Takes our name off the record, so that the next driver need not wait for our Lease to
    /// expire. Call [`Self::release_lease`] afterwards.
    pub async fn leave(&mut self, api: &impl Api, leases: &Leases) -> Result<(), StoreError> {
        // As in `ask`, the first attempt uses the record that we know. But an unconfirmed write may
        // have been the one that made us the driver.
        let mut known = match self.own_writes {
            OwnWrites::Confirmed => self.record().cloned(),
            OwnWrites::Unconfirmed => None,
        };
        let mut has_left = !self.is_driver(leases) && self.own_writes == OwnWrites::Confirmed;
        for _ in 0..MAX_ATTEMPTS {
            if has_left {
                break;
            }
            let found = match known.take() {
                None => self.load(api).await?,
                known => known,
            };
            let mine = found.filter(|record| is_mine(record, leases));
            let Some((mut record, seen)) = mine.zip(self.seen.as_mut()) else {
                break;
            };
            self.log.act("stop driving");
            seen.record = record.clone();
            record.status.driver = None;
            if self.own_writes == OwnWrites::Unconfirmed {
                record.status.epoch = record.status.epoch.wrapping_add(1);
            }
            self.memory.clone().flush_events(&mut record.status);
            has_left = self.save(api, record).await?;
        }
        self.memory = Memory::default();
        self.owes_live_read = true;
        self.prefetched = None;
        Ok(())
    }

    /// Saves the pending deliveries and events after leaving, when no further turn will.
    pub async fn flush_pending(&mut self, api: &impl Api) -> Result<(), StoreError> {
        for _ in 0..MAX_ATTEMPTS {
            if !self.has_pending() {
                break;
            }
            self.save_pending(api).await?;
            if self.has_pending() && !self.reload_record(api).await? {
                break;
            }
        }
        Ok(())
    }
}
