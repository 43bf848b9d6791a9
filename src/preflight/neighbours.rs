//! Looks for others that act on the workload: release controllers, deploy tools and Services.

use super::{Finding, hold, list, list_if_served, other_services};
use crate::{
    api::Record,
    cluster::{Cluster, store},
    model::{Kind, Object, json::*},
};

/// The other release controllers: each one's name, its resource, and the field that names its
/// workload.
pub const PEERS: [(&str, Kind, &str); 3] = [
    (
        "Kruise Rollouts",
        Kind::new("rollouts.kruise.io/v1alpha1", "Rollout", "rollouts"),
        "/spec/objectRef/workloadRef",
    ),
    (
        "Flagger",
        Kind::new("flagger.app/v1beta1", "Canary", "canaries"),
        "/spec/targetRef",
    ),
    (
        "Argo Rollouts",
        Kind::new("argoproj.io/v1alpha1", "Rollout", "rollouts"),
        "/spec/workloadRef",
    ),
];

/// Returns refusals and warnings.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    workload: &Object,
) -> (Vec<Finding>, Vec<Finding>) {
    let namespace = &record.namespace;
    let (peers, records, services) = tokio::join!(
        futures::future::join_all(
            PEERS.map(|(_, kind, _)| list_if_served(cluster, namespace, kind))
        ),
        async {
            store::list(cluster, namespace, None)
                .await
                .map(|(found, _)| found)
        },
        list(cluster, namespace, Kind::SERVICE),
    );
    let (mut refusals, mut warnings) = (Vec::new(), Vec::new());
    let mut or_warn = |what: &str, reply: Result<Vec<Object>, _>| {
        reply.unwrap_or_else(|error| {
            warnings.push(Finding::new(format!("{what} not checked: {error}")));
            Vec::new()
        })
    };
    for ((peer, _, field), reply) in PEERS.into_iter().zip(peers) {
        for other in or_warn(&format!("{peer} was"), reply)
            .iter()
            .filter(|it| it.pointer(field).is_some_and(|it| workload.is_named_by(it)))
            .filter(|it| it["spec"]["disabled"] != true)
        {
            let finding = Finding::new(format!("{workload} is managed by {peer}, through {other}"));
            refusals
                .push(finding.advise(
                    "Two controllers would undo each other's work. Remove that one first.",
                ));
        }
    }
    let (records, services) = (
        or_warn("other Rollouts were", records),
        or_warn("other Services were", services),
    );

    let others = records.iter().filter_map(|it| store::decode(it).ok());
    for other in others.filter(|it| {
        it.name != record.name && it.workload().is_same(record.workload()) && !it.spec.disabled
    }) {
        let finding = Finding::new(format!(
            "{workload} already has the Rollout {:?}",
            other.name
        ));
        refusals.push(finding.advise(format!(
            "Use that one, or run `kubectl rollouts delete {}` first.",
            other.name
        )));
    }
    if let Some(owner) = items(&workload["metadata"]["ownerReferences"])
        .iter()
        .find(|it| it["controller"] == true)
    {
        let message = format!(
            "{workload} is controlled by {} {:?}, which may lift the hold",
            text(&owner["kind"]),
            text(&owner["name"])
        );
        warnings.push(Finding::new(message));
    }
    for (field, manager) in hold::applied_to(&record.spec, workload) {
        let finding = Finding::new(format!(
            "the manifest of {workload} that {manager} applies states {field}"
        ));
        warnings.push(finding.advise(match field.as_str() {
            hold::REPLICAS => {
                "Remove the field: applying it starts pods of the parked workload, or fails with \
                 a conflict."
            }
            _ => "Remove the field: applying it lifts the hold, or fails with a conflict.",
        }));
    }
    warnings.extend(other_services::warnings(record, workload, &services));
    (refusals, warnings)
}
