//! What a person does beside the turns: asking for something, and leaving.

use super::*;

impl Protocol {
    /// Records a request. A rollback takes over in the same write.
    pub async fn ask(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        command: &Command,
        act: &Act,
    ) -> Result<(), AskError> {
        // The first attempt goes by what is known, which the write's precondition checks.
        for attempt in 0..MOST_ATTEMPTS {
            if (attempt > 0 || self.seen.is_none()) && !self.glance(api).await? {
                return Err(AskError::Gone);
            }
            let Some(seen) = &self.seen else { continue };
            let mut new = seen.record.clone();
            let granted = requests::grant(&mut new, seen.workload(), command, act);
            let is_rollback = matches!(command, Command::Rollback { .. });
            let seize = is_rollback && granted.is_ok() && !is_mine(&new, leases);
            if granted.is_err() || (new == seen.record && !seize) {
                match attempt {
                    0 => continue,
                    _ => return Ok(granted?),
                }
            }
            if seize {
                self.sign(api, leases, &mut new.status);
            }
            let saved = if is_rollback {
                self.save_and_read(api, leases, new).await
            } else {
                self.save(api, new).await
            };
            if saved.map_err(StoreError::from)? {
                return Ok(());
            }
        }
        let (attempt, cause) = (
            format!("update Rollout {:?}", self.name),
            "it keeps changing".to_owned(),
        );
        Err(StoreError::Api(ApiError {
            fault: Fault::Conflict,
            attempt,
            cause,
        })
        .into())
    }

    /// Reads the record and, if it can, the workload.
    async fn glance(&mut self, api: &impl Api) -> Result<bool, StoreError> {
        let Some(record) = self.load(api).await? else {
            return Ok(false);
        };
        let workload = api
            .get(&self.namespace, &engine::movers::workload_query(&record))
            .await
            .ok()
            .flatten();
        let rest = self
            .seen
            .take()
            .map(|seen| seen.snapshot)
            .unwrap_or_default();
        (self.seen, self.ahead) = (Some(Seen::new(record, rest.with(workload))), None);
        Ok(true)
    }

    /// Takes our name off the record, so that the next driver need not wait. [`Self::release_lease`] follows.
    pub async fn leave(&mut self, api: &impl Api, leases: &Leases) -> Result<(), StoreError> {
        let mut left = !self.is_driver(leases) && !self.doubt;
        // As in `ask`, the first attempt goes by what is known.
        let mut known = self
            .seen
            .as_ref()
            .map(|it| it.record.clone())
            .filter(|_| !self.doubt);
        for _ in 0..MOST_ATTEMPTS {
            if left {
                break;
            }
            let found = if known.is_some() {
                known.take()
            } else {
                self.load(api).await?
            };
            let mine = found.filter(|it| is_mine(it, leases));
            let Some((mut record, seen)) = mine.zip(self.seen.as_mut()) else {
                break;
            };
            seen.record = record.clone();
            record.status.driver = None;
            record.status.epoch = record.status.epoch.wrapping_add(self.doubt.into());
            self.memory.clone().tell(&mut record.status);
            left = self.save(api, record).await?;
        }
        (self.memory, self.ahead) = (Memory::default(), None);
        Ok(())
    }

    /// The same as a turn's postscript, for one who has left.
    pub async fn sign_off(&mut self, api: &impl Api) -> Result<(), StoreError> {
        for _ in 0..MOST_ATTEMPTS {
            if !self.has_postscript() {
                break;
            }
            self.add_postscript(api).await?;
            if self.has_postscript() && !self.glance(api).await? {
                break;
            }
        }
        Ok(())
    }
}
