//! Reading live, in an order that keeps the fence sound.
//!
//! A takeover first changes the record, and then stamps the objects, which changes their versions.
//! Suppose that a driver read the record, froze through a takeover, and then read the objects. It
//! would take itself for the driver and have the new versions, so its writes would pass the fence.
//! So the record must be confirmed after the objects' versions are known.
//!
//! Now suppose that a process read the objects, froze while another driver finished a release and
//! left, and then read the record. It would find the old pods under the new stable revision, and
//! save that as a bypass. So a record that names no driver must also be known before the objects.
//!
//! So must a resource's generation. A deploy tool changes the workload first, and would take what we
//! made of the old one for the outcome of its deploy.

use std::cmp::Ordering;

use futures::{FutureExt, TryFutureExt, future};

use super::{
    Freshness, Protocol, Role,
    backlog::{self, Backlog},
    is_rolling_back, queries_for,
    watched::Confirmation,
};
use crate::{
    api::Record,
    cluster::{
        Api, ApiError,
        lease::Leases,
        store::{self, StoreError},
    },
    engine::Seen,
    model::{Query, Snapshot, Tick},
};

/// How long a read that fails holds up a release's checks.
const READ_PATIENCE: Tick = Tick::from_secs(3);

/// Too short for another driver to take a rollback over, end it, and give a new release traffic.
const PROMPT: Tick = Tick::from_secs(1);

/// Objects as they were read live.
pub(super) struct LiveRead {
    queries: Vec<Query>,
    snapshot: Snapshot,
    /// The first failed read that a retry may cure.
    transient_error: Option<ApiError>,
    /// Set only if the record was confirmed after the versions in `snapshot` were known.
    record: Option<Record>,
}

impl LiveRead {
    async fn objects(api: &impl Api, namespace: &str, queries: Vec<Query>) -> Self {
        let (snapshot, transient_error) = api.snapshot(namespace, &queries).await;
        Self {
            queries,
            snapshot,
            transient_error,
            record: None,
        }
    }
}

impl Protocol {
    pub(super) async fn load(&self, api: &impl Api) -> Result<Option<Record>, StoreError> {
        store::reload(api, &self.namespace, &self.name, self.record()).await
    }

    /// Reads the objects and the record into [`Self::seen`]. False if the record is gone.
    ///
    /// `expected` is what the watches have, which predicts the objects better than the last read.
    pub async fn read_live(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        expected: Option<Snapshot>,
    ) -> Result<bool, StoreError> {
        let started = api.now().tick;
        let expected = expected.unwrap_or_else(|| self.known_objects());
        let mut known_version = self.record().map(|record| record.resource_version.clone());
        let mut known_generation = self.record().map(Record::generation);
        let mut read = match self.prefetched.take() {
            Some(prefetched) => prefetched,
            None => self.read(api, self.queries(leases), &expected).await?,
        };
        loop {
            if read.record.is_none() {
                read.record = self.load(api).await?;
            }
            let Some(record) = read.record else {
                return Ok(false);
            };
            // The record, or an object, may name further objects.
            let needed = queries_for(&record, &read.snapshot, leases);
            let version_before = known_version.replace(record.resource_version.clone());
            let generation_before = known_generation.replace(record.generation());
            let is_newer_than_objects = self.role != Role::Observe
                && version_before != known_version
                && (record.status.driver.is_none() || generation_before != known_generation);
            if needed != read.queries || is_newer_than_objects {
                read = self.read(api, needed, &read.snapshot).await?;
                continue;
            }
            // A rollback goes on with what could be read. So do the checks and the deadline of any
            // release, once the error has lasted. Anything else can wait for a retry.
            let now = api.now().tick;
            self.unreadable_since = read
                .transient_error
                .as_ref()
                .and(self.unreadable_since.or(Some(now)));
            let has_lasted = self
                .unreadable_since
                .is_some_and(|since| since + READ_PATIENCE <= now);
            let goes_on =
                is_rolling_back(&record.status) || (has_lasted && record.status.release.is_some());
            if let Some(error) = read.transient_error
                && !goes_on
            {
                return Err(error.into());
            }
            self.backlog = Backlog::after_live_read(&expected, &read.snapshot);
            self.confirmation = Confirmation::new(&record, &read.snapshot, started);
            self.seen = Some(Seen::new(record, read.snapshot));
            self.freshness = Freshness::AsRead;
            return Ok(true);
        }
    }

    fn known_objects(&self) -> Snapshot {
        self.seen
            .as_ref()
            .map(|seen| seen.snapshot.clone())
            .unwrap_or_default()
    }

    /// Reads the objects, and the record in parallel. That record is used only if every object has
    /// the version that was `expected` beforehand, or if we never write. Otherwise the caller must
    /// read it again, or a fence could be missed.
    async fn read(
        &self,
        api: &impl Api,
        queries: Vec<Query>,
        expected: &Snapshot,
    ) -> Result<LiveRead, StoreError> {
        let objects = LiveRead::objects(api, &self.namespace, queries);
        if self.role != Role::Observe && expected.is_empty() {
            return Ok(objects.await);
        }
        let (mut read, record) = future::join(objects, self.load(api)).await;
        let record = record?;
        if self.role == Role::Observe || is_unchanged(expected, &read.snapshot) {
            read.record = record;
        }
        Ok(read)
    }

    /// Like [`Self::save`], for a rollback, where each round trip counts. It creates the Lease and
    /// reads the next turn's objects in parallel. The save is conditional, so it confirms the
    /// record as a read would.
    pub(super) async fn save_and_prefetch(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        new: Record,
    ) -> Result<bool, ApiError> {
        let namespace = self.namespace.clone();
        let (name, sent) = (self.name.clone(), api.now().tick);
        let expected = self.known_objects();
        let objects = LiveRead::objects(api, &namespace, queries_for(&new, &expected, leases));
        let prefetch = future::join(objects, leases.keep(api, &namespace, &name)).map(Ok);
        // A conflict becomes `Err(None)`, so that it too cancels the prefetch. The next attempt
        // must not wait for reads that hang.
        let save = self
            .save(api, new)
            .map_err(Some)
            .and_then(async |saved| saved.then_some(()).ok_or(None));
        let mut read = match future::try_join(save, prefetch).await {
            Ok(((), (read, _lease))) => read,
            Err(None) => return Ok(false),
            Err(Some(error)) => return Err(error),
        };
        let is_prompt = api.now().tick <= sent + PROMPT;
        let confirms = |saved: &&Record| {
            is_unchanged(&expected, &read.snapshot)
                || (is_prompt && is_older_than(&read.snapshot, saved))
        };
        read.record = self.record().filter(confirms).cloned();
        self.prefetched = Some(read);
        Ok(true)
    }
}

fn is_unchanged(before: &Snapshot, after: &Snapshot) -> bool {
    backlog::versions(before).eq(backlog::versions(after))
}

/// Whether every object had its version before the record was saved. A later takeover's stamp is
/// then not among them, just as if they had been read first.
///
/// Versions of different kinds have an order only if one etcd keeps them, as is usual. So the caller
/// trusts this only for as long as no other driver could have got beyond the same rollback.
fn is_older_than(snapshot: &Snapshot, record: &Record) -> bool {
    backlog::versions(snapshot)
        .all(|(_, it)| backlog::order(it, &record.resource_version) == Some(Ordering::Less))
}
