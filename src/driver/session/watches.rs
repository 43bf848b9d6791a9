//! The watches of one session: its record, the objects that the engine needs, and its group.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, future};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    cluster::{
        ApiError, Fault, Feed,
        store::{self, Backend},
    },
    driver::{Driver, protocol::Protocol},
    engine::Seen,
    model::{Object, Query, Snapshot},
};

/// How often to read live while a watch is broken, or is still loading during a release.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The same for one that is loading between releases. If lists are slow, more of them do not help.
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(15);
/// How long a turn waits for the watches to show our last write, before it reads live instead.
const CATCH_UP: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Watches {
    feeds: BTreeMap<Query, Feed>,
    /// They failed to catch up, and are not waited for again until they have.
    are_lagging: bool,
}

/// The engine's queries, and then the record's.
fn queries(driver: &Driver, protocol: &Protocol) -> Vec<Query> {
    let seen = protocol.seen.as_ref();
    let backend = seen.map_or(Backend::ConfigMap, |seen| Backend::of(&seen.record));
    let mut queries = protocol.queries(&driver.leases);
    queries.push(backend.query(&protocol.name));
    queries
}

impl Watches {
    /// Opens the watches that are needed now, and closes the others.
    pub fn update(&mut self, driver: &Driver, protocol: &Protocol) {
        let mut queries = queries(driver, protocol);
        queries.extend_from_slice(protocol.group_queries());
        self.feeds.retain(|query, _| queries.contains(query));
        for query in queries {
            self.feeds
                .entry(query)
                .or_insert_with_key(|query| driver.cache.feed(&protocol.namespace, query));
        }
    }

    /// A forbidden watch does not count: polling replaces it.
    pub fn error(&self) -> Option<ApiError> {
        let mut errors = self.feeds.values().filter_map(Feed::error);
        errors.find(|error| error.fault != Fault::Forbidden)
    }

    fn is_broken(&self) -> bool {
        self.feeds.values().any(|feed| feed.error().is_some())
    }

    fn is_loading(&self) -> bool {
        self.feeds.values().any(Feed::is_loading)
    }

    /// None if the watches will tell of any change.
    pub fn poll_interval(&self, protocol: &Protocol) -> Option<Duration> {
        let is_in_flight = (protocol.seen.iter()).any(|it| it.record.status.release.is_some());
        if self.is_broken() || (self.is_loading() && is_in_flight) {
            Some(POLL_INTERVAL)
        } else {
            self.is_loading().then_some(SLOW_POLL_INTERVAL)
        }
    }

    /// Makes [`Self::changed`] wait for a change that is yet to come.
    pub fn mark_seen(&mut self) {
        self.feeds.values_mut().for_each(Feed::mark_seen);
    }

    /// A watch's first list counts as a change. This waits for the last of those lists, as a turn
    /// before it could not use the watches. But a slow list hides no other change for long.
    pub async fn changed(&mut self) {
        while !self.next_change().await && self.is_loading() {}
        let loaded = async {
            while self.is_loading() {
                self.next_change().await;
            }
        };
        timeout(POLL_INTERVAL, loaded).await.ok();
    }

    /// False if it was only a watch's first list.
    async fn next_change(&mut self) -> bool {
        let each = self.feeds.values_mut().map(|feed| {
            let had_loaded = !feed.is_loading();
            feed.changed().map(move |()| had_loaded).boxed_local()
        });
        future::select_all(each).await.0
    }

    /// For a process that only looks on. If it read live at each event of a watch that lags, it
    /// would add to the load that is the likely cause.
    pub async fn await_current(&mut self, driver: &Driver, protocol: &mut Protocol) {
        let shown = async {
            while let Some(seen) = self.seen(driver, protocol)
                && !protocol.is_shown_by(&seen)
            {
                self.next_change().await;
            }
        };
        timeout(POLL_INTERVAL, shown).await.ok();
    }

    /// Waits a moment for the watches to show all that the protocol knows, which spares it a read.
    pub async fn catch_up(&mut self, driver: &Driver, protocol: &mut Protocol) {
        let patience = if self.is_loading() {
            POLL_INTERVAL
        } else {
            CATCH_UP
        };
        let deadline = Instant::now() + patience;
        loop {
            let seen = self.seen(driver, protocol);
            if seen.is_some_and(|seen| protocol.is_shown_by(&seen)) {
                self.are_lagging = false;
                return;
            }
            if self.are_lagging || self.is_broken() {
                return;
            }
            self.are_lagging = timeout_at(deadline, self.changed()).await.is_err();
        }
    }

    /// What each of these watches has, if all of them are current.
    fn objects(&self, queries: &[Query]) -> Option<Vec<Vec<Object>>> {
        let each = queries.iter().map(|query| self.feeds.get(query)?.objects());
        each.collect()
    }

    pub fn seen(&self, driver: &Driver, protocol: &Protocol) -> Option<Seen> {
        let mut found = self.objects(&queries(driver, protocol))?;
        let record = store::decode(found.pop()?.first().filter(|it| !store::is_moved(it))?).ok()?;
        let snapshot = Snapshot::new(found.into_iter().flatten());
        Some(Seen::new(record, snapshot))
    }

    pub fn group(&self, protocol: &Protocol) -> Option<Snapshot> {
        let found = self.objects(protocol.group_queries())?;
        Some(Snapshot::new(found.into_iter().flatten()))
    }

    /// What the watches that are current have.
    pub fn answers(&self) -> impl Iterator<Item = (Query, Vec<Object>)> {
        let feeds = self.feeds.iter();
        feeds.filter_map(|(query, feed)| Some((query.clone(), feed.objects()?)))
    }
}
