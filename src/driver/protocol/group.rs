//! Reading the other members of a group: their records, and their workloads for a change that no
//! driver has seen yet.
//!
//! A pass may wait because of what the watches have, or what was last read. One that moves on
//! because of the group is decided again on a live read. That is a few times in a release, so the
//! requests of a member do not grow with its group.

use std::collections::BTreeSet;

use super::Protocol;
use crate::{
    api::{Record, State},
    cluster::{
        Api,
        store::{self, Backend},
    },
    engine::{
        self, Decision, Seen,
        fellows::{Group, Member},
        members, movers,
    },
    model::{Kind, Object, Query, Snapshot, json::text},
};

/// The records call for workloads, and those for config. More rounds mean that they keep changing.
const MAX_ROUNDS: usize = 6;

/// The name of the group, if the engine needs its members now. An unchanged member needs none, nor
/// does one that is going back.
fn needed_group(seen: &Seen) -> Option<&str> {
    if let Some(membership) = seen.record.failure_to_pass_on()
        && !seen.record.status.is_recalling()
    {
        return membership.name.as_deref();
    }
    let group = seen.record.group()?;
    match seen.state() {
        State::NotHeld | State::Stable { .. } | State::RollingBack(..) => None,
        _ if seen.record.status.way_back().is_some() => None,
        _ => Some(group),
    }
}

/// The UIDs of the fellows of its release.
fn named_by(own: &Record) -> BTreeSet<&str> {
    let release = own.status.release.iter();
    let named = release.flat_map(|it| &it.group).flat_map(|it| &it.fellows);
    named.map(|it| &*it.uid).collect()
}

/// The records that may have to do with this one, each with what could be decoded of it.
fn candidates(
    own: &Record,
    group: &str,
    snapshot: &Snapshot,
) -> Vec<(Object, Result<Record, String>)> {
    let named = named_by(own);
    let kinds = Backend::BOTH.map(|backend| backend.query_all(None).kind);
    let stored = kinds.into_iter().flat_map(|kind| snapshot.all(kind));
    // A primary's config is in the snapshot too.
    let stored = stored.filter(|it| !store::is_misnamed(it)).cloned();
    let candidate = |object: Object| {
        let is_named = named.contains(object.uid());
        // Decoding every record of a large namespace would be slow.
        let mentions = |field: &str| text(&object["data"][field]).contains(group);
        if !is_named && !mentions("spec") && !mentions("status") {
            return None;
        }
        let record = store::decode(&object).map_err(|error| error.to_string());
        let is_member = match &record {
            Ok(record) => record.group() == Some(group) || was_member(record, group),
            Err(_) => store::decode_spec(&object).is_ok_and(|it| it.group() == Some(group)),
        };
        (is_named || is_member).then_some((object, record))
    };
    let all = store::one_per_rollout(stored).into_iter();
    all.filter_map(candidate).collect()
}

fn was_member(record: &Record, group: &str) -> bool {
    let mut memberships = record.status.history.iter().flat_map(|it| &it.group);
    memberships.any(|it| it.name.as_deref() == Some(group))
}

fn queries(own: &Record, group: &str, backends: &[Backend], snapshot: &Snapshot) -> Vec<Query> {
    let mut queries: BTreeSet<Query> = backends.iter().map(|it| it.query_all(None)).collect();
    // Most members are of our own kind, and asking for that at once saves a round.
    queries.extend(members::needs(own, snapshot));
    for (object, record) in candidates(own, group, snapshot) {
        let record = record.ok().or_else(|| store::decode_spec(&object).ok());
        queries.extend(record.iter().flat_map(|it| members::needs(it, snapshot)));
    }
    queries.into_iter().collect()
}

/// Whoever may write ConfigMaps must not get to hold up a Rollout that is a resource, with a record
/// that cannot be read or that names a kind which cannot be listed.
fn has_a_say(own: &Record, stored: &Object, snapshot: &Snapshot) -> bool {
    let is_held = |record: Record| {
        let workload = snapshot.find(&movers::workload_query(&record));
        workload.is_some_and(|it| movers::is_held_by(it, &record))
    };
    own.resource.is_none()
        || stored.kind() != Kind::CONFIG_MAP
        || named_by(own).contains(stored.uid())
        || (store::decode(stored).or_else(|_| store::decode_spec(stored))).is_ok_and(is_held)
}

/// A user may have no right to one backend, and still drive a group that is kept in the other.
fn assemble(own: &Record, group: &str, snapshot: &Snapshot) -> Group {
    let error = |backend: Backend| Some(snapshot.failure_of(&backend.query_all(None))?.to_owned());
    let member = |(object, record): (Object, Result<Record, String>)| match record {
        Ok(record) => Member::new(record, snapshot),
        Err(why) => Member::damaged(store::name_of(&object), object.uid(), why),
    };
    let mut all = candidates(own, group, snapshot);
    all.retain(|(object, _)| has_a_say(own, object, snapshot));
    let all = all.into_iter().map(member);
    Group {
        members: error(Backend::of(own)).map_or_else(|| Ok(all.collect()), Err),
        gap: Backend::BOTH.into_iter().find_map(error),
        elsewhere: None,
    }
}

/// What was last read of the group.
#[derive(Default)]
pub(super) struct Known {
    /// The name of the group that was read. None until then.
    name: Option<String>,
    queries: Vec<Query>,
    group: Group,
    /// The watches have all of `queries`, and will wake us for any change.
    is_watched: bool,
}

impl Protocol {
    /// What to watch for [`Self::watched_group`].
    pub fn group_queries(&self) -> &[Query] {
        &self.group.queries
    }

    /// Takes in what the watches have, at the start of a turn.
    pub(super) fn follow_watched_group(&mut self, backends: &[Backend]) {
        let watched = self.watched_group.take();
        self.group.is_watched = false;
        let Some(seen) = &self.seen else { return };
        let name = needed_group(seen);
        if name != self.group.name.as_deref() {
            self.group = Known::default();
        } else if let Some((name, snapshot)) = name.zip(watched)
            && queries(&seen.record, name, backends, &snapshot) == self.group.queries
        {
            self.group.group = assemble(&seen.record, name, &snapshot);
            self.group.is_watched = true;
        }
    }

    /// Whether the group needs no live read to be known.
    pub(super) fn is_group_watched(&self, seen: &Seen) -> bool {
        needed_group(seen).is_none() || (self.knows_group(seen) && self.group.is_watched)
    }

    fn knows_group(&self, seen: &Seen) -> bool {
        needed_group(seen) == self.group.name.as_deref()
    }

    /// What the engine is shown of the others.
    pub(super) fn group_for(&self, seen: &Seen) -> Group {
        let known = self.knows_group(seen).then(|| self.group.group.clone());
        Group {
            elsewhere: self.elsewhere.clone(),
            ..known.unwrap_or_default()
        }
    }

    /// Whether the group must be read live before this decision stands. No rollback of the release's
    /// own waits for that.
    pub(super) fn must_read_group(&self, seen: &Seen, decision: &Decision) -> bool {
        if needed_group(seen).is_none() {
            return false;
        }
        match decision {
            // A member that is leaving waits only for a fellow that it knows of.
            _ if seen.record.failure_to_pass_on().is_some() && !self.knows_group(seen) => true,
            Decision::Write(_) | Decision::Forget => false,
            Decision::Wait { .. } => !self.is_group_watched(seen),
            Decision::Save { status, .. } => {
                engine::relies_on_group(&seen.record.status, status)
                    || (!self.knows_group(seen) && !super::is_rolling_back(status))
            }
        }
    }

    /// It never fails the turn. What cannot be read is unknown, and the checks go on meanwhile.
    pub(super) async fn read_group(&mut self, api: &impl Api, seen: &Seen) {
        let (own, Some(name)) = (&seen.record, needed_group(seen)) else {
            return;
        };
        let needs = |so_far: &Snapshot| queries(own, name, api.backends(), so_far);
        let mut wanted = if self.knows_group(seen) {
            self.group.queries.clone()
        } else {
            needs(&Snapshot::default())
        };
        let mut group = Group {
            members: Err("they keep changing".to_owned()),
            ..Group::default()
        };
        for _ in 0..MAX_ROUNDS {
            // A kind that cannot be read must not hide what the other members' records say.
            let (snapshot, _) = api.snapshot(&self.namespace, &wanted).await;
            let needed = needs(&snapshot);
            let is_complete = needed.iter().all(|query| wanted.contains(query));
            wanted = needed;
            if is_complete {
                group = assemble(own, name, &snapshot);
                break;
            }
        }
        self.group = Known {
            name: Some(name.to_owned()),
            is_watched: self.group.is_watched && wanted == self.group.queries,
            queries: wanted,
            group,
        };
    }
}
