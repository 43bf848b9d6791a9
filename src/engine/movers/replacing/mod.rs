//! InPlace for every kind but a Deployment: pods are replaced where they stand, by partition or by eviction.
//!
//! A label in the template would be a new revision, so pods are marked one by one, and only by a live driver.

pub mod dialect;
mod inventory;
mod order;

use std::collections::HashMap;

use dialect::Dialect;
use serde_json::Value;

use super::{Inventory, Mover, label_pods};
use crate::{
    api::{Cause, Outcome, Reason, Record, Revision, Step},
    engine::flow::*,
    model::{Kind, Metadata, Object, Pod, Query, Snapshot, Write, marks, template},
};

pub struct Replacing<'a> {
    record: &'a Record,
    snapshot: &'a Snapshot,
    inventory: Inventory<'a>,
    dialect: Dialect,
    /// Its ControllerRevisions, newest first.
    history: Vec<&'a Object>,
    all: Vec<Pod<'a>>,
    /// Less those on nodes that are down.
    pods: Vec<Pod<'a>>,
    revision_of: HashMap<&'a str, &'a Revision>,
    /// What a lost pod comes back as.
    reborn: Option<&'a Revision>,
    warming: u32,
}

pub fn needs(record: &Record, selector: &str) -> Vec<Query> {
    let mut queries = vec![Query::labelled(Kind::CONTROLLER_REVISION, selector)];
    if Dialect::of(record.workload(), None).order != dialect::Order::Eviction {
        queries.push(Query::labelled(Kind::DISRUPTION_BUDGET, ""));
    }
    if record
        .steps()
        .iter()
        .any(|step| !step.node_selector.is_empty())
    {
        queries.push(Query::labelled(Kind::NODE, ""));
    }
    queries
}

impl Replacing<'_> {
    /// New pods that are outside the current step's nodes, and came with no earlier step.
    fn outside_nodes(&self) -> u32 {
        let step = self.step().filter(|step| !step.node_selector.is_empty());
        let Some((step, release)) = step.zip(self.record.status.release.as_ref()) else {
            return 0;
        };
        let nodes = self.nodes(&step);
        let earlier = |pod: &Pod| {
            pod.label(marks::BATCH)
                .and_then(|it| it.parse().ok())
                .is_some_and(|batch: usize| batch < release.step)
        };
        self.inventory
            .canary
            .pods
            .iter()
            .filter(|pod| !pod.is_terminating() && !nodes.contains(pod.node()) && !earlier(pod))
            .count() as u32
    }

    fn hash(&self) -> Option<&str> {
        self.record.status.release.as_ref().map(|it| &*it.hash)
    }
}

impl Mover for Replacing<'_> {
    fn inventory(&self) -> &Inventory<'_> {
        &self.inventory
    }

    fn obstacle(&self) -> Option<Cause> {
        let workload = self.inventory.workload?;
        let has_fields = workload.template().is_object()
            && (self.dialect.leaks || workload["spec"]["replicas"].is_number());
        let governs = self
            .record
            .network()
            .filter(|it| workload["spec"]["serviceName"] == *it.service);
        let why = if !has_fields || !workload["spec"]["selector"].is_object() {
            "lacks a StatefulSet's fields: spec.replicas, spec.selector and spec.template"
                .to_owned()
        } else if let Some(traffic) = governs {
            format!(
                "is governed by service/{}, which must never be narrowed; route to another Service",
                traffic.service
            )
        } else if self.record.workload().is(crate::api::Family::CloneSet)
            && workload["spec"]["updateStrategy"]["type"] == "OnDelete"
        {
            "has the strategy OnDelete, which ignores a partition".to_owned()
        } else {
            return super::held_by_another(workload, self.record);
        };
        Some(Cause::new(
            Reason::WorkloadUnsupported,
            format!("{workload} {why}"),
        ))
    }

    /// With the pods that an earlier driver might have been about to evict.
    fn writable(&self) -> Vec<Metadata<'_>> {
        let next = self.next_in_line();
        let pods = self.all.iter().filter(|pod| {
            !pod.is_terminating()
                && (pod.label(marks::EPOCH).is_some() || next.contains(&pod.uid()))
        });
        self.inventory
            .workload
            .into_iter()
            .map(Object::metadata)
            .chain(pods.map(|pod| **pod))
            .collect()
    }

    fn template(&self, revision: &Revision) -> Option<Value> {
        self.history
            .iter()
            .find(|it| it.revision() == revision)
            .map(|it| template::plain(it.template()))
    }

    /// The controller keeps every template that it was given, also those that never got past a gate.
    fn past_revisions(&self) -> Vec<Revision> {
        let history = &self.record.status.history;
        let ran = |revision: &&Revision| {
            let releases = || history.iter().filter(|it| it.revision == **revision);
            releases().next().is_none() || releases().any(|it| it.outcome == Outcome::Completed)
        };
        let released_from = history
            .iter()
            .rev()
            .filter(|it| it.outcome == Outcome::Completed)
            .map(|it| &it.from);
        let mut past: Vec<Revision> = Vec::new();
        for revision in released_from.chain(self.history.iter().map(|it| it.revision()).filter(ran))
        {
            if !past.contains(revision) && self.history.iter().any(|it| it.revision() == revision) {
                past.push(revision.clone());
            }
        }
        past
    }

    fn batch_size(&self, step: &Step) -> u32 {
        if step.node_selector.is_empty() {
            return step.pods(self.inventory.desired);
        }
        let nodes = self.nodes(step);
        let elsewhere = self
            .inventory
            .canary
            .pods
            .iter()
            .filter(|pod| !pod.is_terminating() && !nodes.contains(pod.node()));
        (elsewhere.count() as u32 + step.pods(nodes.len() as u32))
            .max(1)
            .min(self.inventory.desired)
    }

    fn hold(&self) -> Option<Write> {
        let workload = self.inventory.workload?;
        Write::edit(workload, |new| {
            self.dialect.close(workload, new);
            super::note_hold(new, self.record);
        })
    }

    fn lift_hold(&self, last_release: Option<String>) -> Option<Write> {
        let workload = self.inventory.workload?;
        super::lift_hold(workload, self.record, last_release, |new| {
            self.dialect.open(workload, new)
        })
    }

    fn mark_stable(&self) -> Flow {
        let (inventory, Some(hash)) = (&self.inventory, self.hash()) else {
            return GO_ON;
        };
        // With no stable pod ready, the Service must lead to those of an earlier release, or else to the new ones.
        let sides = [
            &inventory.stable.pods,
            &inventory.others,
            &inventory.canary.pods,
        ];
        let serving = sides
            .iter()
            .position(|side| side.iter().any(|pod| pod.is_ready()))
            .unwrap_or(0);
        let stable = &inventory.stable.pods;
        label_pods(
            sides.into_iter().take(serving + 1).flatten(),
            marks::STABLE,
            Some(hash),
        )?;
        // A pod that is updated without being made again keeps its labels.
        label_pods(
            inventory.canary.pods.iter().filter(|_| serving < 2),
            marks::STABLE,
            None,
        )?;
        label_pods(
            stable
                .iter()
                .filter(|pod| pod.label(marks::RELEASE) == Some(hash)),
            marks::RELEASE,
            None,
        )
    }

    fn unmark(&self) -> Flow {
        label_pods(&self.all, marks::STABLE, None)
    }

    fn grow(&self, pods: u32) -> Flow {
        self.replace(pods)
    }

    fn shrink(&self, pods: u32) -> Flow {
        self.revert(pods)
    }
}
