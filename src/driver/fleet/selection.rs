//! Which Rollouts a label selector matches. The API server does the matching, on watches of its own.
//!
//! A Rollout that `start` made has no labels, and goes by its workload's. So the fleet watches all
//! records, and asks here about each.

use std::collections::BTreeMap;

use futures::{FutureExt, future::LocalBoxFuture};

use super::{Key, stored::Stored};
use crate::{
    cluster::{ApiError, Cache, Changes, Feed},
    driver::Driver,
    model::{Kind, Query, marks},
};

pub(super) struct Selection {
    namespace: String,
    selector: String,
    /// One for each backend.
    records: Vec<Feed<()>>,
    /// One for each kind, from the first one-off Rollout on that names it.
    workloads: BTreeMap<Kind, Feed<()>>,
}

impl Selection {
    pub(super) fn new(driver: &Driver, namespace: &str, selector: &str) -> Self {
        let queries = driver.cluster.backends.iter();
        let queries = queries.map(|backend| backend.query_all(Some(selector)));
        Self {
            namespace: namespace.to_owned(),
            selector: selector.to_owned(),
            records: queries
                .map(|query| driver.cache.feed_of(namespace, query, drop))
                .collect(),
            workloads: BTreeMap::new(),
        }
    }

    fn feeds(&mut self) -> impl Iterator<Item = &mut Feed<()>> {
        self.records.iter_mut().chain(self.workloads.values_mut())
    }

    pub(super) fn changed(&mut self) -> impl Iterator<Item = LocalBoxFuture<'_, ()>> {
        self.feeds().map(|feed| feed.changed().boxed_local())
    }

    /// Each name is a record's, or that of a workload, which its one-off Rollout shares.
    pub(super) fn changes(&mut self) -> impl Iterator<Item = Changes> {
        self.feeds().map(Feed::changes)
    }

    pub(super) fn error(&self) -> Option<ApiError> {
        self.records.iter().find_map(Feed::error)
    }

    /// None while that cannot be told.
    pub(super) fn matches(&mut self, cache: &Cache, key: &Key, stored: &Stored) -> Option<bool> {
        let Some(one_off) = stored.record.as_ref().ok().filter(|it| it.status.one_off) else {
            let names = [
                key.name.clone(),
                format!("{}{}", key.name, marks::RECORD_SUFFIX),
            ];
            let has = |feed: &Feed<()>| {
                names
                    .iter()
                    .any(|it| feed.get(&key.namespace, it).is_some())
            };
            let is_known = self.records.iter().all(Feed::is_current);
            return is_known.then(|| self.records.iter().any(has));
        };
        let kind = Kind::of(one_off.workload());
        let feed = self.workloads.entry(kind).or_insert_with(|| {
            cache.feed_of(&self.namespace, Query::labelled(kind, &self.selector), drop)
        });
        feed.is_current()
            .then(|| feed.get(&key.namespace, &one_off.workload().name).is_some())
    }

    /// Whether an answer that is missing will come by itself.
    pub(super) fn is_loading(&self) -> bool {
        let mut feeds = self.records.iter().chain(self.workloads.values());
        feeds.any(Feed::is_loading)
    }
}
