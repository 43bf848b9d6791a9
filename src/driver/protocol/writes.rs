//! Sending what was decided, and making sense of the replies.

use super::*;

impl Protocol {
    /// False if the record has changed since it was read.
    pub(super) async fn save(&mut self, api: &impl Api, mut new: Record) -> Result<bool, ApiError> {
        self.ahead = None;
        let Some(seen) = &mut self.seen else {
            return Ok(false);
        };
        self.mentions
            .iter()
            .for_each(|(at, it)| new.status.log(*at, it.reason, &it.message));
        notices::update(&seen.record, &mut new, &self.delivered, api.now().wall);
        let fences = new.status.epoch != seen.record.status.epoch;
        // Set first, as the caller may drop us in the middle of the request.
        let doubt = std::mem::replace(&mut self.doubt, true);
        let reply = store::save(api, Some(&seen.record), &new).await;
        if !reply
            .as_ref()
            .is_err_and(|error| error.fault == Fault::Unknown)
        {
            self.doubt = doubt && !(fences && reply.is_ok());
        }
        match reply {
            Ok(saved) => {
                self.outbox.extend(events::added(&seen.record, &saved));
                if saved.status.noticed != seen.record.status.noticed {
                    self.noticed = saved.status.noticed;
                }
                (self.delivered, self.mentions) = (Vec::new(), Vec::new());
                seen.record = saved;
                Ok(true)
            }
            Err(error) if matches!(error.fault, Fault::Conflict | Fault::NotFound) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn write(
        &mut self,
        api: &impl Api,
        writes: Vec<Write>,
    ) -> Result<Turn, ApiError> {
        self.doubt = true;
        let requests =
            futures::stream::iter(&writes).map(|write| api.write(&self.namespace, write));
        let replies: Vec<_> = requests.buffered(WRITES_AT_ONCE).collect().await;
        self.doubt = replies.iter().any(|reply| {
            reply
                .as_ref()
                .is_err_and(|error| error.fault == Fault::Unknown)
        });
        let (mut failure, mut patched) = (None, Vec::new());
        for (write, reply) in writes.iter().zip(replies) {
            let (reason, message) = match reply {
                Ok(object) if had_no_effect(write, &object) => (
                    Reason::WriteRefused,
                    format!(
                        "our change to {} is undone on arrival, perhaps by a webhook",
                        write.title()
                    ),
                ),
                Ok(object) => {
                    self.memory.landed(write, api.now());
                    patched.extend(matches!(write.change, Change::Patch(_)).then_some(object));
                    continue;
                }
                Err(error) => match error.fault {
                    Fault::Conflict => {
                        self.is_outdated = true;
                        continue;
                    }
                    Fault::NotFound if !matches!(write.change, Change::Create(_)) => continue,
                    Fault::Throttled if matches!(write.change, Change::Evict { .. }) => (
                        Reason::DisruptionBudget,
                        format!("{} may not be evicted now: {}", write.title(), error.cause),
                    ),
                    Fault::Exists => (
                        Reason::NameTaken,
                        format!("{} exists and is not ours", write.title()),
                    ),
                    Fault::Forbidden | Fault::Refused | Fault::NotFound => {
                        (Reason::WriteRefused, error.to_string())
                    }
                    Fault::Unauthorized | Fault::Throttled | Fault::Unknown => {
                        failure = Some(error);
                        continue;
                    }
                },
            };
            self.memory.refused(write, reason, &message, api.now());
        }
        // Whoever only waits for the traffic to be withdrawn then needs no further read.
        let is_ending = |it: &mut Seen| {
            it.record
                .status
                .release
                .as_ref()
                .is_some_and(|it| it.ending.is_some())
        };
        if let Some(Seen { record, snapshot }) = self.seen.take_if(is_ending) {
            self.seen = Some(Seen::new(record, snapshot.with(patched)));
        }
        failure.map_or(Ok(Turn::Again), Err)
    }
}

fn had_no_effect(write: &Write, reply: &Object) -> bool {
    matches!(&write.change, Change::Patch(patch) if patch["metadata"]["resourceVersion"] == reply.resource_version())
}
