//! What a decision that was made on watches rests on, and so must be read live before it stands.
//!
//! A watch can be behind by any time. That does no harm to a wait, and a write fails by itself if
//! its own object has changed. The danger is a write that trusts *another* object: a weight that
//! trusts endpoints, or a removal of pods that trusts a route.
//!
//! Only the ordinary course of a release is listed here, and only where the old pods stay whole
//! behind a router. Whatever is not listed, such as a verdict, a rollback or a pod that is replaced
//! in place, rests on everything.

use serde_json::Value;

use super::{Decision, movers, network, routers, styles};
use crate::{
    api::{Outcome, Phase, Record, Release, Stage, Status},
    model::{Change, Freeze, Kind, Query, Snapshot, Write, json::*, marks},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    /// These objects, which may be none. A query by labels comes with all others of its kind.
    Objects(Vec<Query>),
    Everything,
}

#[derive(Clone, Copy)]
enum Topic {
    Workload,
    Pods,
    /// The user's Services.
    Services,
    Endpoints,
    Routes,
    /// It no longer matters past the commit point.
    Freeze,
}

use Topic::{Endpoints, Pods, Routes, Services, Workload};

type Topics = &'static [Topic];

pub fn evidence(record: &Record, snapshot: &Snapshot, decision: &Decision) -> Evidence {
    let topics = match decision {
        Decision::Wait { .. } => Some(Vec::new()),
        Decision::Save { status, .. } => of_save(record, status).map(Vec::from),
        Decision::Write(writes) => {
            let each = writes.iter().map(|it| of_write(record, snapshot, it));
            each.collect::<Option<Vec<_>>>().map(|all| all.concat())
        }
        Decision::Forget => None,
    };
    let Some(topics) = topics else {
        return Evidence::Everything;
    };
    let queries = topics
        .into_iter()
        .flat_map(|it| it.queries(record, snapshot));
    let mut queries: Vec<Query> = queries.collect();
    queries.sort();
    queries.dedup();
    Evidence::Objects(queries)
}

impl Topic {
    fn queries(self, record: &Record, snapshot: &Snapshot) -> Vec<Query> {
        match self {
            Workload => vec![movers::workload_query(record)],
            Pods => {
                let mut queries = super::needs(record, snapshot);
                queries.retain(|query| query.kind == Kind::POD);
                // Only we drain pods, and the watches show our own writes.
                if !snapshot.pods().any(|pod| pod.is_leaving()) {
                    let leaving = Query::labelled(Kind::POD, marks::leaving_for(&record.name));
                    queries.retain(|query| *query != leaving);
                }
                queries
            }
            Services => (record.traffic().into_iter())
                .flat_map(|traffic| traffic.services())
                .map(|name| Query::named(Kind::SERVICE, name))
                .collect(),
            Endpoints => Vec::from_iter(network::endpoints_query(record)),
            Routes => routers::needs(record),
            Self::Freeze => {
                let release = record.status.release.as_deref();
                let matters = release.is_none_or(Release::is_before_commit);
                Vec::from_iter(matters.then(Freeze::query))
            }
        }
    }
}

/// Whether nothing is going on but, at most, a release that goes forward behind a router.
fn is_ordinary(record: &Record) -> bool {
    let status = &record.status;
    styles::keeps_stable_whole(record)
        // Istio's subsets are a third object between routes and endpoints.
        && (record.traffic()).is_some_and(|it| it.has_router() && it.destination_rule().is_none())
        && status.fenced == status.epoch
        && !status.is_going_back()
        && !record.is_leaving()
}

fn of_save(record: &Record, new: &Status) -> Option<Topics> {
    let old = &record.status;
    let enters = |phase| new.phase == phase && old.phase != phase;
    if enters(Phase::Stalled) || new.observed_generation != old.observed_generation {
        return None;
    }
    let is_green = enters(Phase::Healthy) || enters(Phase::WaitingForApproval);
    let reworded = in_words_of(new, old);
    if !is_green && reworded == *old {
        return Some(&[]);
    }
    // What is noted of pods that have just become the stable ones.
    let unnoted = Status {
        stable_set: old.stable_set.clone(),
        stable_targets: old.stable_targets.clone(),
        ..reworded
    };
    if !is_green && old.release.is_none() && unnoted == *old {
        return Some(&[Workload, Services]);
    }
    if !is_ordinary(record) {
        return None;
    }
    match (old.advancing(), &new.release) {
        (None, Some(_)) if new.advancing().is_some() => Some(&[Workload, Topic::Freeze]),
        (Some(before), None) => {
            let outcome = new.history.last()?.outcome;
            let completes = before.stage == Stage::Retire && outcome == Outcome::Completed;
            completes.then_some(&[Workload, Endpoints, Routes])
        }
        (Some(before), Some(after)) if only_goes_forward(before, after) => {
            let passes_gate = (after.stage, after.step) != (before.stage, before.step);
            Some(match after.stage {
                Stage::Commit if passes_gate => &[Workload, Pods, Endpoints, Routes, Topic::Freeze],
                _ if is_green || (after.gate.is_some() && before.gate.is_none()) => &[Endpoints],
                // Its checks and its bake count only if the new pods had their traffic and stayed up.
                _ if passes_gate || after.baked > before.baked => &[Pods, Routes, Topic::Freeze],
                _ => &[],
            })
        }
        _ => None,
    }
}

/// `status`, with the fields of `other` that only tell people what is going on.
fn in_words_of(status: &Status, other: &Status) -> Status {
    let mut status = Status {
        phase: other.phase,
        reason: other.reason,
        message: other.message.clone(),
        events: other.events.clone(),
        ..status.clone()
    };
    if let (Some(release), Some(other)) = (&mut status.release, &other.release) {
        release.audit = other.audit.clone();
    }
    status
}

fn only_goes_forward(before: &Release, after: &Release) -> bool {
    let undone = Release {
        stage: before.stage,
        step: before.step,
        plan: before.plan.clone(),
        routed: before.routed.clone(),
        gate: before.gate.clone(),
        passed: before.passed.clone(),
        begun: before.begun,
        baked: before.baked,
        measured_step: before.measured_step,
        checks: before.checks.clone(),
        group: before.group.clone(),
        audit: before.audit.clone(),
        ..after.clone()
    };
    undone == *before
        && (after.stage, after.step) >= (before.stage, before.step)
        && after.routed.weight >= before.routed.weight
}

fn of_write(record: &Record, snapshot: &Snapshot, write: &Write) -> Option<Topics> {
    if matches!(&write.change, Change::Patch(patch) if is_bookkeeping(patch)) {
        return Some(&[]);
    }
    let release = record.status.advancing().filter(|_| is_ordinary(record))?;
    if routers::kind_of(write.kind).is_some() {
        return Some(match release.stage {
            // The route may return before the Service has settled, if the old pods are still ready.
            Stage::Commit => &[Workload, Pods, Endpoints],
            _ => &[Workload, Endpoints, Topic::Freeze],
        });
    }
    match (write.kind, &write.change) {
        // These are inert.
        (Kind::SERVICE | Kind::REPLICA_SET, Change::Create(_)) => Some(&[]),
        // It gives the new pods all traffic, which a person may just have lowered on a route.
        (Kind::SERVICE, Change::Patch(_)) if release.stage == Stage::Commit => {
            Some(&[Pods, Endpoints, Routes])
        }
        (Kind::SERVICE, Change::Patch(_)) => Some(&[Endpoints]),
        (Kind::SERVICE, Change::Delete { .. }) => Some(&[Routes]),
        (Kind::REPLICA_SET, _) if write.stops.is_some() => Some(match release.stage {
            Stage::Retire => &[Services, Routes],
            _ => &[Workload, Pods, Services, Endpoints, Routes],
        }),
        (Kind::REPLICA_SET | Kind::DEPLOYMENT | Kind::POD, Change::Patch(patch)) => {
            match patch["spec"]["replicas"].as_u64() {
                None => of_labelling(patch),
                Some(replicas) if write.kind == Kind::REPLICA_SET => {
                    let set = snapshot.get(write.kind, &write.name)?;
                    (replicas > set.replicas().into()).then_some(&[
                        Workload,
                        Services,
                        Topic::Freeze,
                    ])
                }
                Some(_) => None,
            }
        }
        _ => None,
    }
}

/// The paths of the fields that a merge patch sets or removes, less its preconditions.
fn changed_fields(patch: &Value) -> Vec<(Vec<&str>, &Value)> {
    let mut leaves = Vec::new();
    let mut open = vec![(Vec::new(), patch)];
    while let Some((path, value)) = open.pop() {
        if entries(value).next().is_some() {
            open.extend(
                entries(value).map(|(key, inner)| ([&path[..], &[key.as_str()]].concat(), inner)),
            );
        } else if !matches!(path[..], ["metadata", "uid" | "resourceVersion"]) {
            leaves.push((path, value));
        }
    }
    leaves
}

/// Whether a patch changes only what no controller acts on.
fn is_bookkeeping(patch: &Value) -> bool {
    changed_fields(patch).iter().all(|(path, _)| {
        matches!(
            path[..],
            ["metadata", "managedFields"] | ["metadata", "annotations", marks::STABLE_TEMPLATE]
        )
    })
}

/// A label of ours may come at any time. It may go only if no Service selects on it.
fn of_labelling(patch: &Value) -> Option<Topics> {
    let mut topics: Topics = &[];
    for (path, value) in changed_fields(patch) {
        let (["metadata", "labels", label] | ["spec", "template", "metadata", "labels", label]) =
            path[..]
        else {
            return None;
        };
        if ![marks::STABLE, marks::RELEASE, marks::BATCH].contains(&label) {
            return None;
        }
        if value.is_null() {
            topics = &[Services];
        }
    }
    Some(topics)
}
