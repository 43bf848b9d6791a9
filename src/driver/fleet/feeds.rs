//! One shared watch for each kind of workload, for as long as a record names that kind.

use std::collections::BTreeMap;

use super::listing::Listing;
use crate::{
    cluster::{ApiError, Feed},
    driver::Driver,
    model::{Kind, Query},
};

pub(super) struct Workloads {
    namespace: String,
    feeds: BTreeMap<Kind, Feed>,
    /// The kinds that were asked for in this round.
    listings: BTreeMap<Kind, Option<Listing>>,
}

impl Workloads {
    pub(super) fn new(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), feeds: BTreeMap::new(), listings: BTreeMap::new() }
    }

    pub(super) fn feeds(&mut self) -> impl Iterator<Item = &mut Feed> {
        self.feeds.values_mut()
    }

    /// Of Kubernetes' own kinds. Trouble with a custom one, such as a dead webhook, spoils only its rows.
    pub(super) fn errors(&self) -> impl Iterator<Item = ApiError> {
        self.feeds.iter().filter(|(kind, _)| kind.group() == "apps").filter_map(|(_, feed)| feed.error())
    }

    /// None while it loads, or while its watch is broken. A kind that is not installed yet is empty.
    pub(super) fn listing(&mut self, driver: &Driver, kind: Kind) -> Option<&Listing> {
        let watch = || driver.cache.feed(&self.namespace, &Query::labelled(kind, ""));
        let feed = self.feeds.entry(kind).or_insert_with(watch);
        let list = || if kind.group() == "apps" { Listing::of(feed) } else { Listing::of_any_outcome(feed) };
        self.listings.entry(kind).or_insert_with(list).as_ref()
    }

    /// Ends the watches that nobody asked for in this round.
    pub(super) fn end_round(&mut self) {
        let asked = std::mem::take(&mut self.listings);
        self.feeds.retain(|kind, _| asked.contains_key(kind));
    }
}
