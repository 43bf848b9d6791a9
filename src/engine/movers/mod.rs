//! Movers move pods. They know nothing of traffic.

pub mod deployment;
mod inventory;
pub mod primary;
mod replacing;
mod replica_sets;
mod steering;

pub use inventory::{Hold, Inventory, Pods};
use serde_json::Value;

use super::flow::*;
use crate::{
    api::{Binding, Cause, Family, Reason, Record, Revision, Spec, Step, Style},
    model::{Kind, Metadata, Object, Pod, Query, Selector, Snapshot, Write, json::*, marks},
};

/// Each method that returns a [`Flow`] goes on once its work is done.
pub trait Mover {
    fn inventory(&self) -> &Inventory<'_>;
    /// Why this workload cannot be held or released.
    fn obstacle(&self) -> Option<Cause>;
    /// The user's objects whose fields it may change.
    fn borrowed(&self) -> Vec<&Object> {
        self.inventory().workload.into_iter().collect()
    }
    /// The objects that a late write must be kept from.
    fn writable(&self) -> Vec<Metadata<'_>>;
    /// The template of a revision, if the cluster still has it.
    fn template(&self, revision: &Revision) -> Option<Value>;
    /// The revisions that the cluster has a template for and that have run as stable, newest first.
    fn past_revisions(&self) -> Vec<Revision>;
    /// Whether the pods of an earlier release have this name.
    fn is_taken(&self, _hash: &str) -> bool {
        false
    }
    fn batch_size(&self, step: &Step) -> u32 {
        step.pods(self.inventory().desired).min(self.full_size())
    }
    /// New pods that are outside the current step's nodes, and came with no earlier step.
    fn strays(&self) -> u32 {
        0
    }
    /// The new pods that run before the commit point.
    fn full_size(&self) -> u32 {
        self.inventory().desired
    }

    /// Makes whatever must run before the workload can be held.
    fn establish(&self) -> Flow {
        GO_ON
    }
    fn hold(&self) -> Option<Write>;
    /// Lifts the hold, leaving `last_release` in an annotation.
    fn give_back(&self, last_release: Option<String>) -> Option<Write>;
    /// Removes the workload's pods that are not stable's.
    fn remove_intruders(&self) -> Flow;

    /// Puts the marker on stable pods.
    fn mark(&self) -> Flow {
        GO_ON
    }
    fn unmark(&self) -> Flow;
    /// It also goes on while pods have to become ready first.
    fn grow(&self, pods: u32) -> Flow;
    fn shrink(&self, pods: u32) -> Flow;
    /// Whether it can shrink to this size only by removing every new pod first.
    fn empties_before(&self, _pods: u32) -> bool {
        false
    }
    /// Whether the user's Service may select canary pods.
    fn admit(&self, _admitted: bool) -> Flow {
        GO_ON
    }
    /// Makes the new revision the workload's own.
    fn hand_over(&self) -> Flow {
        GO_ON
    }
    /// Deletes what we made and no longer need.
    fn sweep(&self) -> Flow {
        GO_ON
    }
    /// Undoes [`Self::establish`], as far as that can be done while traffic stays where it is.
    fn stand_down(&self) -> Flow {
        GO_ON
    }
    /// Whether what [`Self::establish`] made is gone, and the workload serves by itself again.
    fn has_stood_down(&self) -> bool {
        false
    }
    /// Removes the last traces, before the workload is given back.
    fn clear(&self) -> Flow {
        self.unmark()
    }
}

pub fn mover<'a>(record: &'a Record, snapshot: &'a Snapshot) -> Box<dyn Mover + 'a> {
    match record.style() {
        Style::Primary => Box::new(primary::Primary::new(record, snapshot)),
        _ if record.workload().is(Family::Deployment) => {
            Box::new(replica_sets::ReplicaSets::new(record, snapshot))
        }
        _ => Box::new(replacing::Replacing::new(record, snapshot)),
    }
}

pub fn workload_query(record: &Record) -> Query {
    Query::named(Kind::of(record.workload()), &record.workload().name)
}

pub fn needs(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = vec![workload_query(record)];
    let Some(Binding { selector, .. }) = &record.status.binding else {
        queries.extend(
            snapshot
                .find(&workload_query(record))
                .into_iter()
                .flat_map(|it| config_needs(record, it.template())),
        );
        return queries;
    };
    queries.push(Query::labelled(Kind::POD, selector));
    queries.extend(match record.style() {
        Style::Primary => primary::needs(record, snapshot, selector),
        _ if record.workload().is(Family::Deployment) => {
            [selector.clone(), marks::made_by(&record.name)]
                .map(|it| Query::labelled(Kind::REPLICA_SET, it))
                .to_vec()
        }
        _ => replacing::needs(record, selector),
    });
    queries
}

/// What [`revision`] must be shown.
pub fn config_needs(record: &Record, template: &Value) -> Vec<Query> {
    if record.style() == Style::Primary {
        primary::config::needs(record, template)
    } else {
        Vec::new()
    }
}

/// The revision that the workload would have with this template.
pub fn revision(record: &Record, snapshot: &Snapshot, template: &Value) -> Revision {
    match record.style() {
        Style::Primary => primary::revision(record, snapshot, template),
        _ => crate::model::template::revision(template),
    }
}

/// Makes the workload's revision count its config, in the style that tracks it.
pub fn resolve(record: &Record, snapshot: Snapshot) -> Snapshot {
    let tracking = (record.style() == Style::Primary)
        .then(|| snapshot.find(&workload_query(record)))
        .flatten();
    match tracking.map(|it| it.with_revision(revision(record, &snapshot, it.template()))) {
        Some(workload) => snapshot.with([workload]),
        None => snapshot,
    }
}

pub fn binding(spec: &Spec, workload: &Object) -> Binding {
    let isolation_label = spec
        .traffic
        .as_ref()
        .and_then(|it| it.isolation_label.as_deref());
    Binding {
        workload_ref: spec.workload_ref.clone(),
        style: spec.style(),
        traffic: spec.traffic.clone(),
        uid: workload.uid().to_owned(),
        selector: Selector::of(&workload["spec"]["selector"])
            .without(isolation_label)
            .to_query(),
    }
}

pub fn is_workload_of(workload: &Object, record: &Record) -> bool {
    workload.kind().is(Kind::of(record.workload())) && workload.name() == record.workload().name
}

pub fn is_held_by(workload: &Object, record: &Record) -> bool {
    workload.label(marks::HELD_BY) == Some(&record.name)
}

pub(super) fn held_by_another(workload: &Object, record: &Record) -> Option<Cause> {
    let other = workload
        .label(marks::HELD_BY)
        .filter(|it| *it != record.name)?;
    let advice = format!(
        "run `kubectl rollouts delete {other}` first, or `kubectl rollouts doctor` if it is gone"
    );
    Some(Cause::new(
        Reason::AlreadyManaged,
        format!("{workload} is held by Rollout {other:?}; {advice}"),
    ))
}

fn note_hold(workload: &mut Value, record: &Record) {
    set(
        workload,
        &["metadata", "labels", marks::HELD_BY],
        &*record.name,
    );
}

fn give_back(
    workload: &Object,
    record: &Record,
    last_release: Option<String>,
    lift: impl FnOnce(&mut Value),
) -> Option<Write> {
    if !is_held_by(workload, record) {
        return None;
    }
    Write::edit(workload, |new| {
        lift(new);
        remove(new, &["metadata", "labels", marks::HELD_BY]);
        if let Some(last_release) = last_release {
            set(
                new,
                &["metadata", "annotations", marks::LAST_RELEASE],
                last_release,
            );
        }
    })
}

fn label_pods<'a>(
    pods: impl IntoIterator<Item = &'a Pod<'a>>,
    key: &str,
    value: Option<&str>,
) -> Flow {
    write(
        pods.into_iter()
            .filter(|pod| !pod.is_terminating())
            .filter_map(|pod| pod.relabel(key, value)),
    )
}
