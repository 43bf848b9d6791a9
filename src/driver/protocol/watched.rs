//! A driver's turn on what the watches have. It reads live only what its decision rests on.
//!
//! The fence needs the record to be confirmed after the version of each written object was known
//! (see [`super::reading`]). The watches delivered that version before this turn, so one read of the
//! record does it. Writes that follow each other closely share that read.

use std::collections::HashSet;

use futures::future;

use super::{
    Freshness, OwnWrites, Protocol, Role, Turn, backlog, is_mine, is_rolling_back, queries_for,
};
use crate::{
    api::Record,
    cluster::{Api, lease::Leases, store::StoreError},
    engine::{self, Decision, Evidence, Seen},
    model::{Kind, Query, Scope, Snapshot, Tick, Write},
};

/// How long a live read does for further decisions. A change that a watch fails to deliver is missed
/// for that much longer than the write itself takes.
const CONFIRMED_FOR: Tick = Tick::from_millis(50);

/// After this many rounds of reading, a decision that still rests on more is made on a full read.
const MAX_ROUNDS: usize = 3;

/// The last time that the API server showed the record to be as we know it.
#[derive(Default)]
pub(super) struct Confirmation {
    record_version: String,
    /// When the request was sent.
    at: Tick,
    /// The UIDs and versions that were known by then, or that our own patches have made of those.
    /// A takeover's stamp cannot be among them.
    objects: HashSet<(String, String)>,
}

impl Confirmation {
    pub fn new(record: &Record, known: &Snapshot, at: Tick) -> Self {
        // Pods are many, and a write to one seldom follows another write closely.
        let objects = known.versions().filter(|(kind, ..)| *kind != Kind::POD);
        Self {
            record_version: record.resource_version.clone(),
            at,
            objects: (objects.map(|(_, uid, version)| (uid.to_owned(), version.to_owned())))
                .collect(),
        }
    }

    /// A conditional patch has taken the object from a confirmed version to this one.
    pub fn follow(&mut self, write: &Write, new_version: &str) {
        if let Some((uid, version)) = write.precondition()
            && self.objects.remove(&(uid.to_owned(), version.to_owned()))
        {
            self.objects
                .insert((uid.to_owned(), new_version.to_owned()));
        }
    }

    fn covers(&self, record: &Record, writes: &[Write], now: Tick) -> bool {
        let mut targets = writes.iter().filter_map(Write::precondition);
        self.record_version == record.resource_version
            && now <= self.at + CONFIRMED_FOR
            && targets.all(|(uid, it)| self.objects.contains(&(uid.to_owned(), it.to_owned())))
    }
}

/// Those of `needed` that are not known. A list takes the place of all objects of its kind, so it
/// goes with the others of that kind even if they are known.
fn still_to_read(needed: Vec<Query>, is_known: impl Fn(&Query) -> bool) -> Vec<Query> {
    let is_new_list = |it: &&Query| matches!(it.scope, Scope::Labels(_)) && !is_known(it);
    let listed: Vec<Kind> = needed
        .iter()
        .filter(is_new_list)
        .map(|it| it.kind)
        .collect();
    let is_missing = |it: &Query| !is_known(it) || listed.contains(&it.kind);
    needed.into_iter().filter(is_missing).collect()
}

impl Protocol {
    /// Whether it pays to let the watches catch up before the next turn. A rollback does not wait.
    pub fn waits_for_watches(&self, leases: &Leases) -> bool {
        let record = self.record();
        record.is_some_and(|it| self.may_go_by_watches(it, leases) && !is_rolling_back(&it.status))
    }

    /// Whether it is not to drive, or leaves that to another driver.
    pub fn only_looks_on(&self, leases: &Leases) -> bool {
        let driver = self.record().and_then(|it| it.status.driver.as_ref());
        match self.role {
            Role::Observe => true,
            Role::Drive => driver.is_some_and(|it| *it != leases.me),
            Role::TakeOver => false,
        }
    }

    fn may_go_by_watches(&self, record: &Record, leases: &Leases) -> bool {
        self.role == Role::Drive
            && self.own_writes == OwnWrites::Confirmed
            && !self.owes_live_read
            && self.prefetched.is_none()
            && self.unreadable_since.is_none()
            && is_mine(record, leases)
            && !record.is_leaving()
            && !self.must_add_finalizer(record)
            && !self.must_set_tripwire(record)
    }

    /// Whether the watches show all that we know.
    pub fn is_shown_by(&mut self, cached: &Seen) -> bool {
        self.backlog.is_cleared_by(cached)
    }

    /// What the watches have, with our own record if theirs is older. None if they are behind on
    /// anything else, or were opened for other objects than are needed now.
    pub(super) fn usable(&mut self, cached: &Seen, leases: &Leases) -> Option<Seen> {
        if !self.is_shown_by(cached) || self.owes_live_read || self.prefetched.is_some() {
            return None;
        }
        let known = self.seen.as_ref()?;
        let order = backlog::order(
            &cached.record.resource_version,
            &known.record.resource_version,
        );
        let seen = if order?.is_lt() {
            Seen::new(known.record.clone(), cached.snapshot.clone())
        } else {
            cached.clone()
        };
        let needs = |it: &Seen| queries_for(&it.record, &it.snapshot, leases);
        (needs(known) == needs(&seen)).then_some(seen)
    }

    /// None if the turn needs a full live read after all.
    pub(super) async fn act_on_watches(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        cached: &Seen,
    ) -> Result<Option<Turn>, StoreError> {
        // A claim must follow a full read, so the record that we knew has to name us too.
        if !self.is_driver(leases) || !self.may_go_by_watches(&cached.record, leases) {
            return Ok(None);
        }
        let (mut seen, mut read) = (cached.clone(), Vec::new());
        let mut has_read_group = false;
        for _ in 0..MAX_ROUNDS {
            let (decision, memory) = self.decide(&seen, api.now());
            let Evidence::Objects(mut missing) =
                engine::evidence(&seen.record, &seen.snapshot, &decision)
            else {
                break;
            };
            if !has_read_group && self.must_read_group(&seen, &decision) {
                self.read_group(api, &seen).await;
                has_read_group = true;
                continue;
            }
            let now = api.now().tick;
            self.recent_reads
                .retain(|(_, at)| now <= *at + CONFIRMED_FOR);
            let is_recent = |query: &Query| self.recent_reads.iter().any(|(it, _)| it == query);
            missing = still_to_read(missing, |query| read.contains(query) || is_recent(query));
            // A save is conditional on the record, and so confirms it by itself.
            let needs_record = matches!(&decision, Decision::Write(writes)
                    if !self.confirmation.covers(&seen.record, writes, now));
            if !missing.is_empty() || needs_record {
                let Some(live) = self.confirm(api, &seen, &missing, needs_record).await? else {
                    break;
                };
                read.extend(missing);
                if !backlog::versions(&live).eq(backlog::versions(&seen.snapshot)) {
                    self.backlog.expect_changes(&seen.snapshot, &live);
                    seen = Seen::new(seen.record, live);
                    continue;
                }
            }
            self.seen = Some(seen.clone());
            self.freshness = Freshness::Watched;
            let turn = self.carry_out(api, leases, &seen, decision, memory).await?;
            return Ok(Some(turn));
        }
        Ok(None)
    }

    /// The snapshot, with these queries read live. None if one of them failed, or if the record was
    /// to be confirmed and has changed.
    async fn confirm(
        &mut self,
        api: &impl Api,
        seen: &Seen,
        queries: &[Query],
        needs_record: bool,
    ) -> Result<Option<Snapshot>, StoreError> {
        let sent = api.now().tick;
        let is_same_record = async {
            let version = &seen.record.resource_version;
            let is_same = |live: Record| live.resource_version == *version;
            Ok::<_, StoreError>(!needs_record || self.load(api).await?.is_some_and(is_same))
        };
        let ((live, _), is_same_record) =
            future::join(api.snapshot(&self.namespace, queries), is_same_record).await;
        if !is_same_record? || !live.unreadable.is_empty() {
            return Ok(None);
        }
        self.recent_reads
            .extend(queries.iter().map(|query| (query.clone(), sent)));
        if needs_record {
            self.confirmation = Confirmation::new(&seen.record, &seen.snapshot, sent);
        }
        Ok(Some(seen.snapshot.clone().renewed(queries, live)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_with_the_others_of_its_kind() {
        let [pods, drained] = ["app=web", "drained"].map(|it| Query::labelled(Kind::POD, it));
        let service = Query::named(Kind::SERVICE, "web");
        let needed = vec![pods.clone(), drained.clone(), service];
        assert_eq!(still_to_read(needed.clone(), |_| true), []);
        assert_eq!(still_to_read(needed, |it| *it != drained), [pods, drained]);
    }
}
