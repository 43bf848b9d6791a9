use std::ops::Deref;

use serde_json::{Value, json};

use super::{Object, json::*};

/// What a pod's status says.
#[derive(Clone, Copy, Debug)]
pub struct Pod<'a>(pub &'a Object);

impl<'a> Pod<'a> {
    /// The fields that anything here reads. Pods are the bulk of what we hold in memory.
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
            .map(|it| pick(it, &["uid", "controller"]));
        set(
            &mut metadata,
            &["ownerReferences"],
            owners.collect::<Value>(),
        );
        let status = &pod["status"];
        let container = |it: &Value| {
            let mut kept = pick(it, &["name", "ready", "restartCount", "lastState"]);
            if it["state"]["running"].is_null() {
                set(&mut kept, &["state"], it["state"].clone());
            }
            kept
        };
        let containers =
            |list: &str| -> Value { items(&status[list]).iter().map(container).collect() };
        let conditions = items(&status["conditions"])
            .iter()
            .filter(|it| {
                it["type"] == "Ready" || (it["type"] == "PodScheduled" && it["status"] != "True")
            })
            .map(|it| pick(it, &["type", "status", "reason", "message"]));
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

    /// Evicted pods linger in this state, and nobody waits for them.
    pub fn has_ended(self) -> bool {
        matches!(text(&self.0["status"]["phase"]), "Failed" | "Succeeded")
    }

    pub fn is_ready(self) -> bool {
        !self.is_terminating()
            && self
                .condition("Ready")
                .is_some_and(|it| it["status"] == "True")
    }

    pub fn node(self) -> &'a str {
        text(&self.0["spec"]["nodeName"])
    }

    /// The control plane has marked it unready, while its kubelet's last word was that all is well.
    pub fn is_on_a_lost_node(self) -> bool {
        let containers = items(&self.0["status"]["containerStatuses"]);
        let overruled = |it: &Value| {
            it["status"] != "True"
                && matches!(text(&it["reason"]), "" | "NodeNotReady" | "NodeLost")
        };
        self.condition("Ready").is_some_and(overruled)
            && !containers.is_empty()
            && containers.iter().all(|it| it["ready"] == true)
    }

    pub fn restarts(self) -> u32 {
        self.containers()
            .fold(0, |sum, it| sum.saturating_add(count(&it["restartCount"])))
    }

    /// Why it is not running, where that is more than starting up: `CrashLoopBackOff`, `Unschedulable`.
    pub fn trouble(self) -> Option<&'a str> {
        let of_container = |container: &'a Value| {
            let (state, last) = (&container["state"], &container["lastState"]["terminated"]);
            match state["waiting"]["reason"].as_str() {
                Some("ContainerCreating" | "PodInitializing") => None,
                Some(_) if last["reason"] == "OOMKilled" => Some("OOMKilled"),
                Some(reason) => Some(reason),
                None => state["terminated"]["reason"]
                    .as_str()
                    .filter(|reason| *reason != "Completed"),
            }
        };
        self.containers()
            .find_map(of_container)
            .or_else(|| self.condition("PodScheduled")?["reason"].as_str())
    }

    pub fn containers(self) -> impl Iterator<Item = &'a Value> {
        let status = &self.0["status"];
        items(&status["containerStatuses"])
            .iter()
            .chain(items(&status["initContainerStatuses"]))
    }

    fn condition(self, name: &str) -> Option<&'a Value> {
        items(&self.0["status"]["conditions"])
            .iter()
            .find(|it| it["type"] == name)
    }
}

impl Deref for Pod<'_> {
    type Target = Object;

    fn deref(&self) -> &Object {
        self.0
    }
}
