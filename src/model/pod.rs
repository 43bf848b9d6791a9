//! Pods are the bulk of what we hold in memory, so they are trimmed on arrival.
//!
//! [`Pod`] gives no access to the JSON. To read another field, keep it in [`Pod::trim`] and add a
//! method for it.

use std::ops::Deref;

use serde_json::{Value, json};

use super::{Metadata, Object, Write, json::*};

/// A trimmed pod.
#[derive(Clone, Copy, Debug)]
pub struct Pod<'a>(Metadata<'a>);

/// The status of one container.
#[derive(Clone, Copy, Debug)]
pub struct Container<'a> {
    pub name: &'a str,
    pub ready: bool,
    pub restarts: u32,
    /// The API's `state.waiting`, `state.terminated` and `lastState.terminated`. Each is complete,
    /// or null.
    pub waiting: &'a Value,
    pub terminated: &'a Value,
    pub last_terminated: &'a Value,
}

impl<'a> Container<'a> {
    fn new(status: &'a Value) -> Self {
        Self {
            name: text(&status["name"]),
            ready: status["ready"] == true,
            restarts: count(&status["restartCount"]),
            waiting: &status["state"]["waiting"],
            terminated: &status["state"]["terminated"],
            last_terminated: &status["lastState"]["terminated"],
        }
    }

    fn trim(status: &Value) -> Value {
        let mut kept = pick(status, &["name", "ready", "restartCount", "lastState"]);
        if status["state"]["running"].is_null() {
            set(&mut kept, &["state"], status["state"].clone());
        }
        kept
    }

    fn problem(self) -> Option<&'a str> {
        match self.waiting["reason"].as_str() {
            Some("ContainerCreating" | "PodInitializing") => None,
            Some(_) if self.last_terminated["reason"] == "OOMKilled" => Some("OOMKilled"),
            Some(reason) => Some(reason),
            None => self.terminated["reason"]
                .as_str()
                .filter(|reason| *reason != "Completed"),
        }
    }
}

impl<'a> Pod<'a> {
    pub fn new(pod: &'a Object) -> Self {
        Self(pod.metadata())
    }

    /// Keeps the fields that the methods below read.
    pub fn trim(pod: &Value) -> Value {
        let identity = [
            "name",
            "namespace",
            "uid",
            "resourceVersion",
            "labels",
            "creationTimestamp",
            "deletionTimestamp",
        ];
        let mut metadata = pick(&pod["metadata"], &identity);
        let owners = items(&pod["metadata"]["ownerReferences"])
            .iter()
            .map(|owner| pick(owner, &["uid", "controller"]));
        set(
            &mut metadata,
            &["ownerReferences"],
            owners.collect::<Value>(),
        );

        let status = &pod["status"];
        let containers =
            |list: &str| -> Value { items(&status[list]).iter().map(Container::trim).collect() };
        let is_read = |condition: &&Value| {
            let unscheduled = condition["type"] == "PodScheduled" && condition["status"] != "True";
            condition["type"] == "Ready" || unscheduled
        };
        let conditions = items(&status["conditions"])
            .iter()
            .filter(is_read)
            .map(|condition| pick(condition, &["type", "status", "reason", "message"]));
        json!({
            "metadata": metadata,
            "spec": pick(&pod["spec"], &["nodeName"]),
            "status": {
                "phase": status["phase"],
                "conditions": conditions.collect::<Value>(),
                "containerStatuses": containers("containerStatuses"),
                "initContainerStatuses": containers("initContainerStatuses"),
            },
        })
    }

    fn object(self) -> &'a Object {
        self.0.0
    }

    pub fn phase(self) -> &'a str {
        text(&self.object()["status"]["phase"])
    }

    /// An evicted pod stays in such a phase until it is collected, so nothing may wait for it to
    /// go.
    pub fn has_ended(self) -> bool {
        matches!(self.phase(), "Failed" | "Succeeded")
    }

    pub fn is_ready(self) -> bool {
        !self.is_terminating()
            && self
                .condition("Ready")
                .is_some_and(|it| it["status"] == "True")
    }

    pub fn node(self) -> &'a str {
        text(&self.object()["spec"]["nodeName"])
    }

    /// True if the control plane has marked the pod unready, although its kubelet last reported
    /// every container ready.
    pub fn is_on_a_lost_node(self) -> bool {
        let containers = items(&self.object()["status"]["containerStatuses"]);
        let marked_unready = |ready: &Value| {
            ready["status"] != "True"
                && matches!(text(&ready["reason"]), "" | "NodeNotReady" | "NodeLost")
        };
        self.condition("Ready").is_some_and(marked_unready)
            && !containers.is_empty()
            && containers.iter().all(|it| Container::new(it).ready)
    }

    pub fn restarts(self) -> u32 {
        self.containers()
            .fold(0, |sum, it| sum.saturating_add(it.restarts))
    }

    /// Why the pod is not running, unless it is only starting: `CrashLoopBackOff`, `Unschedulable`.
    pub fn problem(self) -> Option<&'a str> {
        self.containers()
            .find_map(Container::problem)
            .or_else(|| self.condition("PodScheduled")?["reason"].as_str())
    }

    /// The containers, then the init containers.
    pub fn containers(self) -> impl Iterator<Item = Container<'a>> {
        let status = &self.object()["status"];
        items(&status["containerStatuses"])
            .iter()
            .chain(items(&status["initContainerStatuses"]))
            .map(Container::new)
    }

    /// A delete that the pod's disruption budget may refuse.
    pub fn evict(self) -> Write {
        Write::evict(self.object())
    }

    fn condition(self, name: &str) -> Option<&'a Value> {
        items(&self.object()["status"]["conditions"])
            .iter()
            .find(|it| it["type"] == name)
    }
}

impl<'a> Deref for Pod<'a> {
    type Target = Metadata<'a>;

    fn deref(&self) -> &Metadata<'a> {
        &self.0
    }
}
