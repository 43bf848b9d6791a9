//! Which labels a pod must lose to leave its Services, and when it cannot do without them.
//!
//! A label of ours is best, as nothing else depends on it. Next comes one that the workload does not
//! select on. A label of the user's stays if a network policy, or a Service by which peers find each
//! other, would treat the pod differently without it.

use std::collections::HashSet;

use serde_json::Value;

use crate::{
    api::Record,
    engine::movers::Mover,
    model::{
        Kind, Object, Pod, Query, Selector, ServiceEndpoints, Snapshot, Write, json::*, marks,
    },
};

/// What [`Services`] must be shown. A Service that the record does not name may select the pods too.
pub fn surroundings() -> Vec<Query> {
    let kinds = [Kind::NETWORK_POLICY, Kind::SERVICE];
    kinds.map(|kind| Query::labelled(kind, "")).to_vec()
}

/// The Services around a workload's pods.
pub struct Services<'a> {
    record: &'a Record,
    snapshot: &'a Snapshot,
    mover: &'a dyn Mover,
    /// Those that get requests.
    serving: Vec<&'a Object>,
}

fn selector(service: &Object) -> Selector {
    Selector::of_labels(&service["spec"]["selector"])
}

fn without(labels: &Value, key: &str) -> Value {
    let mut labels = labels.clone();
    remove(&mut labels, &[key]);
    labels
}

/// The selectors of a network policy: for the pods that it covers, and for their peers.
pub fn pod_selectors(policy: &Object) -> impl Iterator<Item = Selector> {
    let peers = [("ingress", "from"), ("egress", "to")]
        .into_iter()
        .flat_map(|(rules, peers)| {
            let rules = items(&policy["spec"][rules]).iter();
            rules.flat_map(move |rule| items(&rule[peers]))
        });
    let holders = peers.chain([&policy["spec"]]);
    holders.map(|it| Selector::of(&it["podSelector"]))
}

/// Whether a second pod on the node would take something from the first, or preempt another.
fn claims_its_node(template: &Value) -> bool {
    let pod = &template["spec"];
    let containers = items(&pod["containers"]).iter();
    let mut ports = containers.flat_map(|it| items(&it["ports"]));
    let is_shared = |volume: &Value| {
        volume["hostPath"].is_object() || volume["persistentVolumeClaim"].is_object()
    };
    pod["hostNetwork"] == true
        || !text(&pod["priorityClassName"]).is_empty()
        || ports.any(|port| count(&port["hostPort"]) > 0)
        || items(&pod["volumes"]).iter().any(is_shared)
}

impl<'a> Services<'a> {
    pub fn new(
        record: &'a Record,
        snapshot: &'a Snapshot,
        mover: &'a dyn Mover,
        feeds_canary: bool,
    ) -> Self {
        let gets_requests = |service: &&Object| match service.label(marks::ROLLOUT) {
            Some(rollout) => feeds_canary && rollout == record.name,
            // Clients of a headless Service choose pods by themselves, from cached DNS answers.
            None => {
                service["spec"]["clusterIP"] != "None"
                    || record
                        .traffic()
                        .is_some_and(|it| it.service == service.name())
            }
        };
        Self {
            record,
            snapshot,
            mover,
            serving: snapshot.all(Kind::SERVICE).filter(gets_requests).collect(),
        }
    }

    fn selecting(&self, labels: &Value) -> impl Iterator<Item = &'a Object> {
        let serving = self.serving.iter().copied();
        serving.filter(|service| selector(service).selects(labels))
    }

    /// The writes that take these pods out of the Services. There are none if that would leave a
    /// Service with no ready pod: it would then only be empty for longer.
    pub fn take_out(&self, pods: &[Pod]) -> Vec<Write> {
        let going: HashSet<&str> = pods.iter().map(|pod| pod.uid()).collect();
        let is_emptied = |service: &&Object| {
            let selector = selector(service);
            pods.iter().any(|pod| selector.selects(pod.labels()))
                && !self.has_pod_but(service, &going)
        };
        if self.serving.iter().any(is_emptied) {
            return Vec::new();
        }
        let leave = |pod: &Pod| pod.leave(&self.record.name, &self.to_lose(pod.labels()).ok()?);
        pods.iter().filter_map(leave).collect()
    }

    /// Whether a Service that this pod has left has since lost all its other pods.
    pub fn is_last_resort(&self, pod: &Pod) -> bool {
        let (labels, going) = (pod.labels_before_leaving(), HashSet::from([pod.uid()]));
        let mut left = self.selecting(&labels);
        pod.is_ready() && left.any(|service| !self.has_pod_but(service, &going))
    }

    fn has_pod_but(&self, service: &'a Object, going: &HashSet<&str>) -> bool {
        let selector = selector(service);
        let stays = |pod: Pod| {
            pod.is_ready() && !going.contains(pod.uid()) && selector.selects(pod.labels())
        };
        // Pods of other workloads are known only as endpoints.
        let is_foreign = |uid: &str| self.snapshot.pods().all(|pod| pod.uid() != uid);
        self.snapshot.pods().any(stays)
            || ServiceEndpoints::new(self.snapshot, Some(service))
                .behind_any(&[])
                .into_iter()
                .any(is_foreign)
    }

    /// The keys that a pod with these labels must lose, or why it has to keep them.
    pub fn to_lose(&self, labels: &Value) -> Result<Vec<&'a str>, String> {
        let (mut keys, mut left) = (Vec::new(), labels.clone());
        for service in self.selecting(labels) {
            if !selector(service).selects(&left) {
                continue;
            }
            let selected_on = entries(&service["spec"]["selector"]).map(|(key, _)| key.as_str());
            let mut choices: Vec<&str> = selected_on.collect();
            choices
                .sort_by_key(|key| (!key.starts_with(marks::PREFIX), self.releases(labels, key)));
            let objection = |key: &&str| self.objection(labels, key);
            let Some(key) = choices.iter().find(|key| objection(key).is_none()) else {
                return Err(choices.iter().find_map(objection).unwrap_or_default());
            };
            keys.push(*key);
            left = without(&left, key);
        }
        // A ReplicaSet chooses by itself which pods to delete, so it always has to let go.
        if !keys.is_empty() && labels[marks::POD_TEMPLATE_HASH].is_string() {
            keys.push(marks::POD_TEMPLATE_HASH);
        }
        Ok(keys)
    }

    /// Whether the workload lets go of a pod that loses this label.
    fn releases(&self, labels: &Value, key: &str) -> bool {
        let workload = self.mover.inventory().workload;
        key == marks::PRIMARY
            || workload.is_some_and(|it| {
                !Selector::of(&it["spec"]["selector"]).matches(&without(labels, key))
            })
    }

    /// Why a pod must keep this label.
    fn objection(&self, labels: &Value, key: &str) -> Option<String> {
        let (record, after) = (self.record, without(labels, key));
        let workload = record.workload();
        if !workload.definition().is_some_and(|it| it.is_built_in()) {
            return Some(format!(
                "{workload} is not of a kind that Kubernetes itself runs"
            ));
        }
        if workload.has_one_pod_per_node() && self.releases(labels, key) && self.claims_nodes() {
            return Some(format!(
                "{workload} would start a second pod on the node, and its pods use the host's \
                 network or ports, a host path, a volume claim or a priority class"
            ));
        }
        if key.starts_with(marks::PREFIX) {
            return None;
        }
        if !self.snapshot.could_read(Kind::NETWORK_POLICY)
            || !self.snapshot.could_read(Kind::SERVICE)
        {
            return Some(format!(
                "networkpolicies or services cannot be read, and one may depend on the label {key}"
            ));
        }
        let differs = |selector: Selector| selector.matches(labels) != selector.matches(&after);
        let mut policies = self.snapshot.all(Kind::NETWORK_POLICY);
        let mut services = self.snapshot.all(Kind::SERVICE);
        let is_for_peers = |service: &Object| service["spec"]["publishNotReadyAddresses"] == true;
        policies
            .find(|policy| pod_selectors(policy).any(differs))
            .or_else(|| services.find(|it| is_for_peers(it) && differs(selector(it))))
            .map(|object| format!("{object} depends on the label {key}"))
    }

    fn claims_nodes(&self) -> bool {
        let stable = self.record.status.stable_revision.as_ref();
        let stable = stable.and_then(|it| self.mover.template(it));
        let live = self.mover.inventory().workload.map(Object::template);
        stable.iter().chain(live).any(claims_its_node)
    }
}
