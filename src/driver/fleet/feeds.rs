//! A fleet's shared watches, and which Rollouts each change affects. Only those are listed again,
//! so a change does not cost more in a larger fleet.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use futures::{FutureExt, future::LocalBoxFuture};

use super::{
    Key, Member,
    doubts::{self, Doubts},
    selection::Selection,
    stored::Stored,
};
use crate::{
    api::Record,
    cluster::{ApiError, Cache, Changes, Fault, Feed},
    driver::Driver,
    engine::{Outline, movers},
    model::{Kind, Object, Query, Scope, marks},
};

pub(super) struct Feeds {
    cache: Rc<Cache>,
    pub(super) namespace: String,
    /// One for each backend.
    records: Vec<Feed<Stored>>,
    selection: Option<Selection>,
    /// One for each kind, for as long as a record names it.
    workloads: BTreeMap<Kind, Feed<Outline>>,
    leases: Feed,
    /// From the first record on that names a Service.
    doubts: Option<Doubts>,
    /// The kinds that were asked for since the last [`Self::close_unused`].
    used_kinds: BTreeSet<Kind>,
    /// The Rollouts that have to be listed again.
    dirty: BTreeSet<Key>,
    all_dirty: bool,
}

/// A shared watch, or why it may not be read.
pub(super) struct Listing<'a, T>(Result<&'a Feed<T>, String>);

impl<'a, T: Clone> Listing<'a, T> {
    /// None while the watch loads, or has an error that `is_final` expects to pass.
    fn of(feed: &'a Feed<T>, is_final: impl Fn(&ApiError) -> bool) -> Option<Self> {
        if feed.is_current() {
            return Some(Self(Ok(feed)));
        }
        let error = feed.error().filter(is_final)?;
        Some(Self(Err(error.to_string())))
    }

    pub(super) fn error(&self) -> Option<&str> {
        self.0.as_ref().err().map(String::as_str)
    }

    pub(super) fn find(&self, namespace: &str, query: &Query) -> Option<T> {
        let (Ok(feed), Scope::Name(name)) = (&self.0, &query.scope) else {
            return None;
        };
        feed.get(namespace, name)
    }
}

fn is_forbidden(error: &ApiError) -> bool {
    error.fault == Fault::Forbidden
}

/// A watch of a custom kind can fail for good, as when its conversion webhook is down. That must
/// affect only the Rollouts of that kind, and not the whole list.
fn is_built_in(kind: Kind) -> bool {
    kind.group() == "apps"
}

/// Whether a workload, a Lease, a Service or a slice of this name may be the record's.
fn refers_to(record: &Record, name: &str) -> bool {
    let workload = &record.workload().name;
    let is_primary =
        || movers::primary::primary_query(record).scope == Scope::Name(name.to_owned());
    (name.starts_with(workload) && (name == workload || is_primary()))
        || doubts::name_prefix(record).is_some_and(|prefix| name.starts_with(prefix))
        || record
            .status
            .driver
            .as_ref()
            .is_some_and(|driver| driver.lease == name)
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
                .map(|backend| cache.feed_of(namespace, backend.query_all(None), Stored::of))
                .collect(),
            selection: selector.map(|it| Selection::new(driver, namespace, it)),
            workloads: BTreeMap::new(),
            leases: cache.feed(namespace, &Query::labelled(Kind::LEASE, marks::DRIVER)),
            doubts: None,
            used_kinds: BTreeSet::new(),
            dirty: BTreeSet::new(),
            all_dirty: false,
            cache,
        }
    }

    /// One future for each watch, which is ready when that has changed.
    pub(super) fn changes(&mut self) -> impl Iterator<Item = LocalBoxFuture<'_, ()>> {
        let records = self.records.iter_mut();
        let outlines = self
            .workloads
            .values_mut()
            .map(|feed| feed.changed().boxed_local());
        records
            .map(|feed| feed.changed().boxed_local())
            .chain([self.leases.changed().boxed_local()])
            .chain(outlines)
            .chain(self.selection.iter_mut().flat_map(Selection::changed))
            .chain(self.doubts.iter_mut().flat_map(Doubts::changed))
    }

    /// Why the list may be out of date. A user who may not read workloads or Leases still gets a
    /// list, so that is no error.
    pub(super) fn error(&self) -> Option<ApiError> {
        let workloads = self
            .workloads
            .iter()
            .filter(|(kind, _)| is_built_in(**kind))
            .filter_map(|(_, feed)| feed.error());
        let others = workloads
            .chain(self.leases.error())
            .filter(|it| !is_forbidden(it));
        self.records
            .iter()
            .filter_map(Feed::error)
            .chain(self.selection.iter().filter_map(Selection::error))
            .chain(others)
            .next()
    }

    /// The Rollouts to list again. None if there are none, or while the watches of the records and
    /// the Leases are not current.
    pub(super) fn take_dirty(
        &mut self,
        members: &BTreeMap<Key, Box<Member>>,
    ) -> Option<BTreeSet<Key>> {
        let selected = self.selection.iter_mut().flat_map(Selection::changes);
        for changes in self.records.iter_mut().map(Feed::changes).chain(selected) {
            let Changes::At(keys) = changes else {
                self.all_dirty = true;
                continue;
            };
            for (namespace, name) in keys {
                // A ConfigMap has the suffix, and a resource does not.
                if let Some(bare) = name.strip_suffix(marks::RECORD_SUFFIX) {
                    self.dirty.insert(Key::new(&namespace, bare));
                }
                self.dirty.insert(Key::new(&namespace, &name));
            }
        }
        for changes in self
            .workloads
            .values_mut()
            .map(Feed::changes)
            .chain([self.leases.changes()])
            .chain(self.doubts.iter_mut().flat_map(Doubts::changes))
        {
            let Changes::At(keys) = changes else {
                self.all_dirty = true;
                continue;
            };
            for (namespace, name) in keys {
                let affected = members
                    .range(Key::new(&namespace, "")..)
                    .take_while(|(key, _)| key.namespace == namespace)
                    .filter(|(_, member)| {
                        let listed = member.listed.as_ref();
                        listed.is_some_and(|listed| refers_to(&listed.record, &name))
                    });
                self.dirty.extend(affected.map(|(key, _)| key.clone()));
            }
        }
        let is_current = self.records.iter().all(Feed::is_current)
            && Listing::of(&self.leases, is_forbidden).is_some();
        if !is_current || (self.dirty.is_empty() && !self.all_dirty) {
            return None;
        }
        if std::mem::take(&mut self.all_dirty) {
            let stored = self.records.iter().filter_map(Feed::objects).flatten();
            self.dirty
                .extend(stored.map(|it| Key::new(&it.namespace, &it.name)));
            self.dirty.extend(members.keys().cloned());
        }
        Some(std::mem::take(&mut self.dirty))
    }

    pub(super) fn mark_dirty(&mut self, key: Key) {
        self.dirty.insert(key);
    }

    /// The Rollout's record. If both backends have one, the one that counts.
    pub(super) fn record(&self, key: &Key) -> Option<Stored> {
        let names = [
            key.name.clone(),
            format!("{}{}", key.name, marks::RECORD_SUFFIX),
        ];
        let found = self.records.iter().flat_map(|feed| {
            names
                .iter()
                .filter_map(|name| feed.get(&key.namespace, name))
        });
        found
            .filter(|it| it.name == key.name)
            .min_by_key(|it| it.rank)
    }

    /// Whether the selector, if there is one, matches this Rollout. While a watch that would tell is
    /// broken, it stays as it `was`. None while one is loading.
    pub(super) fn is_selected(&mut self, key: &Key, stored: &Stored, was: bool) -> Option<bool> {
        let Some(selection) = &mut self.selection else {
            return Some(true);
        };
        match selection.matches(&self.cache, key, stored) {
            None if !selection.is_loading() => Some(was),
            answer => answer,
        }
    }

    /// The workloads of a kind, and the Leases. A kind that is not installed yet is empty.
    pub(super) fn listings(
        &mut self,
        kind: Kind,
    ) -> Option<(Listing<'_, Outline>, Listing<'_, Object>)> {
        self.used_kinds.insert(kind);
        let feed = self.workloads.entry(kind).or_insert_with(|| {
            self.cache
                .feed_of(&self.namespace, Query::labelled(kind, ""), |it| {
                    Outline::of(&it)
                })
        });
        Listing::of(feed, |it| is_forbidden(it) || !is_built_in(kind))
            .zip(Listing::of(&self.leases, is_forbidden))
    }

    /// Whether the record's Service may not be serving. None while that is being listed.
    pub(super) fn doubts_service(&mut self, record: &Record) -> Option<bool> {
        if record.traffic().is_none() {
            return Some(false);
        }
        let start = || Doubts::new(&self.cache, &self.namespace);
        let doubts = self.doubts.get_or_insert_with(start);
        (!doubts.is_loading()).then(|| doubts.of_service(record))
    }

    /// Ends the watches that no record needs any more.
    pub(super) fn close_unused(&mut self, members: &BTreeMap<Key, Box<Member>>) {
        let used = std::mem::take(&mut self.used_kinds);
        let listed = || members.values().filter_map(|it| it.listed.as_ref());
        self.workloads.retain(|kind, _| {
            used.contains(kind) || listed().any(|it| Kind::of(it.record.workload()) == *kind)
        });
    }
}
