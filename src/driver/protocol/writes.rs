//! Sending what was decided, and making sense of the replies.

use futures::StreamExt;

use super::{Freshness, OwnWrites, Protocol, Turn, watched::Confirmation};
use crate::{
    api::{Cause, Reason, Record},
    cluster::{Api, ApiError, Fault, store},
    driver::events,
    engine::{Seen, notices},
    model::{Change, Object, Write},
};

const MAX_PARALLEL_WRITES: usize = 8;

impl Protocol {
    /// Stores the record, with the pending events and deliveries. False if it has changed since it
    /// was read.
    pub(super) async fn save(&mut self, api: &impl Api, mut new: Record) -> Result<bool, ApiError> {
        self.prefetched = None;
        let Some(seen) = &mut self.seen else {
            return Ok(false);
        };
        for (at, event) in &self.pending_events {
            new.status.log(*at, event.reason, &event.message);
        }
        notices::update(&seen.record, &mut new, &self.delivered, api.now().wall);
        let raises_epoch = new.status.epoch != seen.record.status.epoch;
        // Set before the request, as the caller may cancel us in the middle of it.
        let before = std::mem::replace(&mut self.own_writes, OwnWrites::Unconfirmed);
        let sent = api.now().tick;
        let reply = store::save(api, Some(&seen.record), &new).await;
        self.own_writes = match &reply {
            Ok(_) if raises_epoch => OwnWrites::Confirmed,
            Err(error) if error.fault == Fault::Unknown => OwnWrites::Unconfirmed,
            _ => before,
        };
        match reply {
            Ok(saved) => {
                self.outbox.extend(events::added(&seen.record, &saved));
                if saved.status.noticed != seen.record.status.noticed {
                    self.last_own_notice = saved.status.noticed;
                }
                self.delivered.clear();
                self.pending_events.clear();
                self.confirmation = Confirmation::new(&saved, &seen.snapshot, sent);
                seen.record = saved;
                Ok(true)
            }
            Err(error) if matches!(error.fault, Fault::Conflict | Fault::NotFound) => {
                self.backlog
                    .expect_past(&seen.record.uid, &seen.record.resource_version);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Stores the pending events and deliveries, where the engine has nothing to save.
    pub(super) async fn save_pending(&mut self, api: &impl Api) -> Result<Turn, ApiError> {
        let Some(record) = self.record().cloned() else {
            return Ok(Turn::Gone);
        };
        self.save(api, record).await.map(|_| Turn::Again)
    }

    /// Sends the engine's writes, and tells its memory which landed and which were refused.
    pub(super) async fn write(
        &mut self,
        api: &impl Api,
        writes: Vec<Write>,
    ) -> Result<Turn, ApiError> {
        self.own_writes = OwnWrites::Unconfirmed;
        let requests =
            futures::stream::iter(&writes).map(|write| api.write(&self.namespace, write));
        let replies: Vec<_> = requests.buffered(MAX_PARALLEL_WRITES).collect().await;
        let mut errors = replies.iter().filter_map(|reply| reply.as_ref().err());
        if errors
            .all(|it| it.fault != Fault::Unknown || it.is_from_a_webhook() || has_two_budgets(it))
        {
            self.own_writes = OwnWrites::Confirmed;
        }
        let mut failure = None;
        let mut patched = Vec::new();
        for (write, reply) in writes.iter().zip(replies) {
            self.note_effect(write, &reply);
            let (reason, message) = match reply {
                Ok(object) if had_no_effect(write, &object) => {
                    self.memory.setbacks.undone(write, api.now().tick);
                    continue;
                }
                Ok(object) => {
                    self.memory.landed(write, api.now());
                    if matches!(write.change, Change::Patch(_)) {
                        patched.push(object);
                    }
                    continue;
                }
                Err(error) => match error.fault {
                    Fault::Conflict => {
                        self.freshness = Freshness::Outdated;
                        self.memory.setbacks.sent(write, api.now().tick);
                        continue;
                    }
                    Fault::NotFound if !matches!(write.change, Change::Create(_)) => continue,
                    Fault::Throttled if matches!(write.change, Change::Evict { .. }) => (
                        Reason::DisruptionBudget,
                        format!("{} may not be evicted now: {}", write.title(), error.cause),
                    ),
                    Fault::Unknown if has_two_budgets(&error) => (
                        Reason::DisruptionBudget,
                        format!("{} cannot be evicted: {}", write.title(), error.cause),
                    ),
                    Fault::Exists => (
                        Reason::NameTaken,
                        format!("{} exists and is not ours", write.title()),
                    ),
                    Fault::Forbidden | Fault::Refused | Fault::NotFound => {
                        (Reason::WriteRefused, error.to_string())
                    }
                    Fault::Unknown if error.is_from_a_webhook() => {
                        (Reason::WriteRefused, error.to_string())
                    }
                    Fault::Unauthorized => {
                        failure = Some(error);
                        continue;
                    }
                    Fault::Throttled | Fault::Unknown => {
                        let setbacks = &mut self.memory.setbacks;
                        if !setbacks.unanswered(write, &error.to_string(), api.now().tick) {
                            failure = Some(error);
                        }
                        continue;
                    }
                },
            };
            let cause = Cause::new(reason, message);
            self.memory.setbacks.refused(write, cause, api.now().tick);
        }
        // In a rollback, keep the patched objects. `rollback --no-wait` then sees that the traffic
        // is withdrawn, and can exit without a further read.
        let is_ending = |seen: &mut Seen| {
            let release = seen.record.status.release.as_ref();
            release.is_some_and(|release| release.ending.is_some())
        };
        if let Some(Seen { record, snapshot }) = self.seen.take_if(is_ending) {
            self.seen = Some(Seen::new(record, snapshot.with(patched)));
        }
        failure.map_or(Ok(Turn::Again), Err)
    }

    /// Notes what the watches must show before the next decision may go by them.
    fn note_effect(&mut self, write: &Write, reply: &Result<Object, ApiError>) {
        let outcome = reply.as_ref().map_err(|error| error.fault);
        match (outcome, &write.change, write.precondition()) {
            (Ok(object), Change::Create(_) | Change::Patch(_), _) => {
                self.backlog.expect(object);
                self.confirmation.follow(write, object.resource_version());
            }
            (Ok(_) | Err(Fault::Conflict | Fault::NotFound), _, Some((uid, version))) => {
                self.backlog.expect_past(uid, version);
            }
            _ => self.owes_live_read = true,
        }
    }
}

/// The API server refuses such an eviction with a 500, which would otherwise count as no answer.
fn has_two_budgets(error: &ApiError) -> bool {
    error.cause.contains("more than one PodDisruptionBudget")
}

/// The API server accepted the patch, but the object's version is the one that we sent.
fn had_no_effect(write: &Write, reply: &Object) -> bool {
    let Change::Patch(patch) = &write.change else {
        return false;
    };
    patch["metadata"]["resourceVersion"] == reply.resource_version()
}
