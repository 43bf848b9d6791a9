//! Reading live. A write holds for an object's version, and a takeover changes that version only after it has changed
//! the record. So the record must be confirmed after the versions were known, or a sleeper would write past the fence.

use futures::{TryFutureExt, future};

use super::*;

/// Objects as they were read live.
pub(super) struct Reading {
    asked: Vec<Query>,
    snapshot: Snapshot,
    passing: Option<ApiError>,
    /// None if it has yet to be read.
    record: Option<Record>,
}

impl Reading {
    async fn take(api: &impl Api, namespace: &str, asked: Vec<Query>) -> Self {
        let (snapshot, passing) = api.snapshot(namespace, &asked).await;
        Self {
            asked,
            snapshot,
            passing,
            record: None,
        }
    }
}

impl Protocol {
    pub(super) async fn load(&self, api: &impl Api) -> Result<Option<Record>, StoreError> {
        store::reload(
            api,
            &self.namespace,
            &self.name,
            self.seen.as_ref().map(|it| &it.record),
        )
        .await
    }

    /// Reads the objects and the record. False if there is none.
    pub async fn look(&mut self, api: &impl Api, leases: &Leases) -> Result<bool, StoreError> {
        self.look_beside(api, leases, None).await
    }

    /// `cached` is a better guess at the objects than the last look.
    pub(super) async fn look_beside(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        cached: Option<Snapshot>,
    ) -> Result<bool, StoreError> {
        let mut known = cached
            .or_else(|| self.seen.as_ref().map(|it| it.snapshot.clone()))
            .unwrap_or_default();
        let mut reading = match self.ahead.take() {
            Some(ahead) => ahead,
            None => self.read(api, self.queries(leases), &known).await?,
        };
        loop {
            let Reading {
                asked,
                snapshot,
                passing,
                mut record,
            } = reading;
            if record.is_none() {
                record = self.load(api).await?;
            }
            let Some(record) = record else {
                return Ok(false);
            };
            let needed = wanted(&record, &snapshot, leases);
            if needed != asked {
                known = snapshot;
                reading = self.read(api, needed, &known).await?;
                continue;
            }
            // A rollback goes on with what it has. Anything else can wait for a whole picture.
            if let Some(error) = passing.filter(|_| !is_rolling_back(&record.status)) {
                return Err(error.into());
            }
            self.seen = Some(Seen::new(record, snapshot));
            (self.is_outdated, self.put_off) = (false, None);
            return Ok(true);
        }
    }

    /// The record is read at the same time. That counts if the objects turn out as they were `known` before, and for
    /// one who only looks.
    async fn read(
        &self,
        api: &impl Api,
        asked: Vec<Query>,
        known: &Snapshot,
    ) -> Result<Reading, StoreError> {
        let objects = Reading::take(api, &self.namespace, asked);
        if self.drives && known.is_empty() {
            return Ok(objects.await);
        }
        let (reading, record) = future::join(objects, self.load(api)).await;
        let counts = !self.drives || is_unchanged(known, &reading.snapshot);
        Ok(Reading {
            record: record?.filter(|_| counts),
            ..reading
        })
    }

    /// Saves a rollback, and meanwhile makes the Lease and reads for the next turn. The save is conditional, so it
    /// confirms the record as a read would.
    pub(super) async fn save_and_read(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        new: Record,
    ) -> Result<bool, ApiError> {
        let (namespace, name) = (self.namespace.clone(), self.name.clone());
        let known = self
            .seen
            .as_ref()
            .map(|it| it.snapshot.clone())
            .unwrap_or_default();
        let objects = Reading::take(api, &namespace, wanted(&new, &known, leases));
        let beside = future::join(objects, leases.keep(api, &namespace, &name)).map(Ok);
        // The next attempt must not wait for reads that hang.
        let saving = self
            .save(api, new)
            .map_err(Some)
            .and_then(async |saved| saved.then_some(()).ok_or(None));
        let reading = match future::try_join(saving, beside).await {
            Ok(((), (reading, _lease))) => reading,
            Err(error) => return error.map_or(Ok(false), Err),
        };
        let saved = self
            .seen
            .as_ref()
            .filter(|_| is_unchanged(&known, &reading.snapshot));
        self.ahead = Some(Reading {
            record: saved.map(|it| it.record.clone()),
            ..reading
        });
        Ok(true)
    }
}

/// Leases are left out: the engine neither reads nor writes them.
fn is_unchanged(before: &Snapshot, after: &Snapshot) -> bool {
    let is_compared = |(kind, ..): &(Kind, &str, &str)| *kind != Kind::LEASE;
    before
        .versions()
        .filter(is_compared)
        .eq(after.versions().filter(is_compared))
}
