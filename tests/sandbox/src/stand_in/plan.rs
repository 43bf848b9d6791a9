//! What each kind's controller does next, and the status that it reports.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::name;
use crate::inside;

pub struct Pod {
    pub name: String,
    pub node: String,
    /// It has the live template.
    pub updated: bool,
    pub ready: bool,
    pub leaving: bool,
}

pub enum Move {
    /// Of the live template if `updated`, else of `status.currentRevision`.
    Create {
        name: String,
        node: Option<String>,
        updated: bool,
    },
    Delete(String),
}

fn size(workload: &Value) -> usize {
    match workload["kind"] == "DaemonSet" {
        true => inside::nodes().count(),
        false => workload["spec"]["replicas"].as_u64().unwrap_or(1) as usize,
    }
}

/// A share rounds up.
fn partition(workload: &Value) -> usize {
    let strategy = &workload["spec"]["updateStrategy"];
    let flat =
        workload["kind"] == "CloneSet" && workload["apiVersion"] == "apps.kruise.io/v1alpha1";
    match if flat {
        &strategy["partition"]
    } else {
        &strategy["rollingUpdate"]["partition"]
    } {
        Value::String(share) => {
            (share.trim_end_matches('%').parse().unwrap_or(0) * size(workload)).div_ceil(100)
        }
        count => count.as_u64().unwrap_or(0) as usize,
    }
}

pub fn next(workload: &Value, pods: &[Pod]) -> Option<Move> {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let fresh_name = || {
        format!(
            "{}-p{}",
            name(workload),
            MADE.fetch_add(1, Ordering::Relaxed)
        )
    };
    let (size, partition) = (size(workload), partition(workload));
    let live: Vec<&Pod> = pods.iter().filter(|pod| !pod.leaving).collect();
    let mut old: Vec<&Pod> = live.iter().copied().filter(|pod| !pod.updated).collect();
    if workload["kind"] == "DaemonSet" {
        // Kruise goes by the nodes' names, from the last, so each release begins on the same node.
        old.sort_by(|a, b| b.node.cmp(&a.node));
    }
    let calm = live.len() == size && live.iter().all(|pod| pod.ready);
    let delete = |pod: &&Pod| Move::Delete(pod.name.clone());
    // Where the partition is a count, it is how many old pods stay.
    let by_count = || {
        old.first()
            .filter(|_| calm && old.len() > partition)
            .map(delete)
    };

    if workload["kind"] == "DaemonSet" {
        let mut nodes = inside::nodes().map(|node| name(&node).to_owned());
        return match nodes.find(|node| pods.iter().all(|pod| pod.node != *node)) {
            Some(node) => Some(Move::Create {
                name: fresh_name(),
                node: Some(node),
                updated: true,
            }),
            None => by_count(),
        };
    }
    if workload["kind"] == "CloneSet" {
        return match live.len() {
            count if count < size => Some(Move::Create {
                name: fresh_name(),
                node: None,
                updated: old.len() >= partition.min(size),
            }),
            count if count > size && old.len() > partition => old.first().map(delete),
            count if count > size => live
                .iter()
                .find(|pod| pod.updated)
                .or(live.first())
                .map(delete),
            _ => by_count(),
        };
    }
    let ordinal = |pod: &Pod| {
        pod.name
            .rsplit('-')
            .next()
            .and_then(|it| it.parse().ok())
            .unwrap_or(0usize)
    };
    for index in 0..size {
        match pods.iter().find(|pod| ordinal(pod) == index) {
            None => {
                let name = format!("{}-{index}", name(workload));
                return Some(Move::Create {
                    name,
                    node: None,
                    updated: index >= partition,
                });
            }
            Some(pod) if pod.leaving || !pod.ready => return None,
            Some(_) => {}
        }
    }
    let due = |pod: &&&Pod| ordinal(pod) >= size || (!pod.updated && ordinal(pod) >= partition);
    live.iter()
        .filter(due)
        .max_by_key(|pod| ordinal(pod))
        .map(delete)
}

/// The status fields for all pods, the updated, the ready and the available ones.
pub fn counters(daemon: bool) -> &'static [&'static str; 4] {
    match daemon {
        true => &[
            "currentNumberScheduled",
            "updatedNumberScheduled",
            "numberReady",
            "numberAvailable",
        ],
        false => &[
            "replicas",
            "updatedReplicas",
            "readyReplicas",
            "availableReplicas",
        ],
    }
}

pub fn status(workload: &Value, pods: &[Pod], current: &str, update: &str) -> Value {
    let count = |wanted: fn(&Pod) -> bool| {
        pods.iter()
            .filter(|pod| !pod.leaving && wanted(pod))
            .count()
    };
    let (all, updated, ready) = (
        count(|_| true),
        count(|pod| pod.updated),
        count(|pod| pod.ready),
    );
    let (daemon, size) = (workload["kind"] == "DaemonSet", size(workload));
    let mut status = match daemon {
        true => json!({"desiredNumberScheduled": size, "numberMisscheduled": 0}),
        false => json!({
            "currentRevision": if [all, updated, ready] == [size; 3] { update } else { current },
            "updateRevision": update,
            "currentReplicas": if current == update { all } else { all - updated },
            "updatedReadyReplicas": count(|pod| pod.updated && pod.ready),
        }),
    };
    status["observedGeneration"] = workload["metadata"]["generation"].clone();
    for (field, value) in counters(daemon).iter().zip([all, updated, ready, ready]) {
        status[field] = json!(value);
    }
    status
}
