//! The shared watches, and which Rollouts their news touches. One change costs the work of one, however many there are.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use super::{Key, Member};
use crate::{
    api::Record,
    cluster::{ApiError, Cache, Changes, Fault, Feed, store},
    driver::Driver,
    engine::movers,
    model::{Kind, Object, Query, Scope, marks},
};

pub(super) struct Feeds {
    cache: Rc<Cache>,
    namespace: String,
    /// One for each store.
    records: Vec<Feed>,
    /// One for each kind, for as long as a record names it.
    workloads: BTreeMap<Kind, Feed>,
    leases: Feed,
    /// The kinds that were asked for in this round.
    asked: BTreeSet<Kind>,
    touched: BTreeSet<Key>,
    touches_all: bool,
}

/// A shared watch, or why it may not be read.
pub(super) struct Listing<'a>(pub Result<&'a Feed, String>);

impl<'a> Listing<'a> {
    /// None while it loads, or is broken by an error that may pass.
    fn of(feed: &'a Feed, is_final: impl Fn(&ApiError) -> bool) -> Option<Self> {
        let refusal = || feed.error().filter(is_final).map(|it| Err(it.to_string()));
        feed.is_current()
            .then_some(Ok(feed))
            .or_else(refusal)
            .map(Self)
    }

    pub(super) fn find(&self, namespace: &str, query: &Query) -> Option<Object> {
        let (Ok(feed), Scope::Name(name)) = (&self.0, &query.scope) else {
            return None;
        };
        feed.get(namespace, name)
    }
}

fn is_forbidden(error: &ApiError) -> bool {
    error.fault == Fault::Forbidden
}

/// Trouble with any other kind, such as a dead webhook, spoils only its rows.
fn is_built_in(kind: Kind) -> bool {
    kind.group() == "apps"
}

/// Whether a workload or a Lease of this name may be the record's.
fn names(record: &Record, name: &str) -> bool {
    let workload = &record.workload().name;
    let is_primary =
        || movers::primary::primary_query(record).scope == Scope::Name(name.to_owned());
    (name.starts_with(workload) && (name == workload || is_primary()))
        || record
            .status
            .driver
            .as_ref()
            .is_some_and(|it| it.lease == name)
}

impl Feeds {
    pub(super) fn new(driver: &Driver, namespace: &str, selector: Option<&str>) -> Self {
        let cache = driver.cache.clone();
        Self {
            namespace: namespace.to_owned(),
            records: driver
                .cluster
                .backends
                .iter()
                .map(|it| cache.feed(namespace, &it.query_all(selector)))
                .collect(),
            workloads: BTreeMap::new(),
            leases: cache.feed(namespace, &Query::labelled(Kind::LEASE, marks::DRIVER)),
            asked: BTreeSet::new(),
            touched: BTreeSet::new(),
            touches_all: false,
            cache,
        }
    }

    pub(super) fn all(&mut self) -> impl Iterator<Item = &mut Feed> {
        self.records
            .iter_mut()
            .chain([&mut self.leases])
            .chain(self.workloads.values_mut())
    }

    /// A view can do without workloads and Leases.
    pub(super) fn trouble(&self) -> Option<ApiError> {
        let workloads = self
            .workloads
            .iter()
            .filter(|(kind, _)| is_built_in(**kind))
            .map(|(_, feed)| feed);
        let others = workloads
            .chain([&self.leases])
            .filter_map(Feed::error)
            .filter(|it| !is_forbidden(it));
        self.records
            .iter()
            .filter_map(Feed::error)
            .chain(others)
            .next()
    }

    /// The Rollouts to list again. None if there are none, or while the records and Leases are not whole.
    pub(super) fn touched(&mut self, members: &BTreeMap<Key, Member>) -> Option<BTreeSet<Key>> {
        for feed in &mut self.records {
            let Changes::At(places) = feed.changes() else {
                self.touches_all = true;
                continue;
            };
            for (namespace, name) in places {
                let bare = name.strip_suffix(marks::RECORD_SUFFIX);
                self.touched.extend(
                    bare.into_iter()
                        .chain([&*name])
                        .map(|it| Key::new(&namespace, it)),
                );
            }
        }
        for feed in self.workloads.values_mut().chain([&mut self.leases]) {
            let Changes::At(places) = feed.changes() else {
                self.touches_all = true;
                continue;
            };
            for (namespace, name) in places {
                let near = members
                    .range(Key::new(&namespace, "")..)
                    .take_while(|(it, _)| it.namespace == namespace);
                let naming = near.filter(|(_, it)| {
                    it.listed
                        .as_ref()
                        .is_some_and(|it| names(&it.record, &name))
                });
                self.touched.extend(naming.map(|(key, _)| key.clone()));
            }
        }
        let is_whole = self.records.iter().all(Feed::is_current)
            && Listing::of(&self.leases, is_forbidden).is_some();
        if !is_whole || (self.touched.is_empty() && !self.touches_all) {
            return None;
        }
        if std::mem::take(&mut self.touches_all) {
            let stored = self.records.iter().filter_map(Feed::objects).flatten();
            self.touched
                .extend(stored.map(|it| Key::new(it.namespace(), store::name_of(&it))));
            self.touched.extend(members.keys().cloned());
        }
        Some(std::mem::take(&mut self.touched))
    }

    pub(super) fn touch_again(&mut self, key: Key) {
        self.touched.insert(key);
    }

    /// The one that counts, of those that the stores have.
    pub(super) fn record(&self, key: &Key) -> Option<Object> {
        let names = [
            key.name.clone(),
            format!("{}{}", key.name, marks::RECORD_SUFFIX),
        ];
        let found = self
            .records
            .iter()
            .flat_map(|feed| names.iter().filter_map(|it| feed.get(&key.namespace, it)));
        store::winners(found.filter(|it| store::name_of(it) == key.name)).pop()
    }

    /// The workloads of a kind, and the Leases. A kind that is not installed yet is empty.
    pub(super) fn listings(&mut self, kind: Kind) -> Option<(Listing<'_>, Listing<'_>)> {
        self.asked.insert(kind);
        let feed = self
            .workloads
            .entry(kind)
            .or_insert_with(|| self.cache.outlines(&self.namespace, kind));
        Listing::of(feed, |it| is_forbidden(it) || !is_built_in(kind))
            .zip(Listing::of(&self.leases, is_forbidden))
    }

    /// Ends the watches that no record needs any more.
    pub(super) fn end_round(&mut self, members: &BTreeMap<Key, Member>) {
        let asked = std::mem::take(&mut self.asked);
        let listed = || members.values().filter_map(|it| it.listed.as_ref());
        self.workloads.retain(|kind, _| {
            asked.contains(kind) || listed().any(|it| Kind::of(it.record.workload()) == *kind)
        });
    }
}
