//! Keeps a revision's name when its template changes with nobody editing it.
//!
//! A mutating webhook changes a ReplicaSet's template at our next write to it, and a cluster
//! upgrade can add a default to every template at once. The pods stay the same, so a ReplicaSet is
//! known by its name, and a template is known by the ReplicaSet that has it.

use serde_json::Value;

use crate::{
    api::{Record, Revision, Status},
    model::{Kind, Object, Snapshot, json, marks, template},
};

/// The revisions that the record depends on. Of two with the same template, the earlier one wins.
fn known(status: &Status) -> impl Iterator<Item = &Revision> {
    let release = status.release.iter();
    (release.clone().map(|release| &release.revision))
        .chain(&status.stable_revision)
        .chain(release.map(|release| &release.from))
        .chain(status.requests.release.iter().map(|it| &it.revision))
        .chain(&status.rejected)
}

/// The hash of a ReplicaSet that we made is its revision, or that and a number: `<revision>r3` in a
/// repeated release, and `<revision>s1` in place of a stable one that was deleted.
fn was_made_for(set: &Object, revision: &Revision) -> bool {
    let hash = set.template_label(marks::POD_TEMPLATE_HASH);
    let Some(rest) = hash.and_then(|hash| hash.strip_prefix(&revision.0)) else {
        return false;
    };
    let number = rest.strip_prefix(['r', 's']);
    rest.is_empty() || number.is_some_and(|number| number.parse::<u64>().is_ok())
}

/// The revision of a ReplicaSet, whatever has become of its template.
fn identity<'a>(status: &'a Status, set: &Object) -> Option<&'a Revision> {
    match &status.stable_set {
        Some(noted) if noted.name == set.name() => Some(&noted.revision),
        _ => known(status).find(|revision| was_made_for(set, revision)),
    }
}

/// The known revision whose ReplicaSet has this template now, or else `hash`, the template's own.
pub fn revision(
    record: &Record,
    snapshot: &Snapshot,
    template: &Value,
    hash: &Revision,
) -> Revision {
    let status = &record.status;
    let in_flight = status.release.as_ref().map(|release| &release.revision);
    if [in_flight, status.stable_revision.as_ref()].contains(&Some(hash)) {
        return hash.clone();
    }
    let wanted = template::plain(template);
    // Our ReplicaSet lacks the isolation label until the commit point.
    let mut isolated = wanted.clone();
    if let Some(label) = record.traffic().and_then(|it| it.isolation_label.as_ref()) {
        json::remove(&mut isolated, &["metadata", "labels", label]);
    }
    let has_it = |set: &&Object| {
        let its = template::plain(set.template());
        its == wanted || (its == isolated && set.label(marks::ROLLOUT) == Some(&record.name))
    };
    let sets = snapshot.all(Kind::REPLICA_SET).filter(has_it);
    let names: Vec<&Revision> = sets.filter_map(|set| identity(status, set)).collect();
    let name = known(status).find(|revision| names.contains(revision));
    name.unwrap_or(hash).clone()
}

/// The Deployment and those of its ReplicaSets whose hash has drifted, under their known revisions.
pub fn renamed(record: &Record, snapshot: &Snapshot, workload: &Object) -> Vec<Object> {
    let live = revision(record, snapshot, workload.template(), workload.revision());
    snapshot
        .all(Kind::REPLICA_SET)
        .filter(|set| set.controller() == Some(workload.uid()))
        .filter_map(|set| Some((set, identity(&record.status, set)?)))
        .chain([(workload, &live)])
        .filter(|(object, name)| object.revision() != *name)
        .map(|(object, name)| object.with_revision(name.clone()))
        .collect()
}
