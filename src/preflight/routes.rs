//! What only the cluster can say about the routers: whether it would store each step as it is meant.

use futures::future::join_all;
use serde_json::Value;

use super::{Finding, list};
use crate::{
    api::{Record, Split},
    cluster::{Cluster, Fault},
    engine::{network::Network, routers::ingress},
    model::{Change, Kind, Object, Write, json::*, marks},
};

/// The first field of `written` that `stored` lacks, as a schema prunes what it does not know.
fn dropped(stored: &Value, written: &Value) -> Option<String> {
    let below = |key: String, stored, written| Some(format!("/{key}{}", dropped(stored, written)?));
    match written {
        Value::Null => None,
        _ if stored.is_null() => Some(String::new()),
        Value::Array(list) => list
            .iter()
            .enumerate()
            .find_map(|(at, it)| below(at.to_string(), &stored[at], it)),
        _ => entries(written).find_map(|(key, it)| below(key.clone(), &stored[key], it)),
    }
}

async fn rehearse(
    cluster: &Cluster,
    namespace: &str,
    step: usize,
    write: &Write,
) -> Option<Finding> {
    let (Change::Create(written) | Change::Patch(written)) = &write.change else {
        return None;
    };
    let why = match cluster.rehearse(namespace, write).await {
        Err(error) if matches!(error.fault, Fault::Refused | Fault::Forbidden) => format!("be refused: {}", error.cause),
        // The real write will tell.
        Err(_) => return None,
        Ok(stored) => match dropped(&stored["spec"], &written["spec"])? {
            field if field.ends_with("/requestMirror/percent") => {
                "mirror every request: its CRD drops the percentage. Upgrade Gateway API, or use `mirror: 100%`".to_owned()
            }
            field => format!("lose /spec{field}, which its schema does not have"),
        },
    };
    Some(Finding::new(format!(
        "step {step}: {} would {why}",
        write.title()
    )))
}

/// A controller takes one canary for each host and path, and ignores the others.
async fn rival_canary(cluster: &Cluster, record: &Record, ours: &[&Object]) -> Option<Finding> {
    let service = &record.traffic()?.service;
    let all = list(cluster, &record.namespace, Kind::INGRESS).await.ok()?;
    let taken = |path: &str| {
        let mut paths = ours.iter().flat_map(|it| ingress::paths(it));
        paths.any(|(ours, backend)| ours == path && backend["service"]["name"] == **service)
    };
    let mut rivals = all
        .iter()
        .filter(|it| ingress::is_a_canary(it) && it.label(marks::ROLLOUT) != Some(&record.name));
    rivals.find_map(|rival| {
        let (path, _) = ingress::paths(rival).find(|(path, _)| taken(path))?;
        Some(Finding::new(format!(
            "{rival} is a canary for {path} already, and there can be only one"
        )))
    })
}

/// Refusals and warnings.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    network: &Network<'_>,
    replicas: u32,
) -> (Vec<Finding>, Vec<Finding>) {
    let splits: Vec<Split> = record
        .steps()
        .iter()
        .map(|it| it.split(it.pods(replicas), replicas))
        .collect();
    let mut writes: Vec<(usize, Write)> = Vec::new();
    for router in &network.routers {
        // Every version of Gateway API takes a weight, and for the others one weight is as good as the next.
        let mut weighed = router
            .object()
            .is_some_and(|it| [Kind::HTTP_ROUTE, Kind::GRPC_ROUTE].contains(&it.kind()));
        for (step, split) in (1..).zip(&splits).filter(|(_, it)| !it.is_none()) {
            if *split != Split::of(split.weight) || !std::mem::replace(&mut weighed, true) {
                writes.extend(router.preview(split).map(|write| (step, write)));
            }
        }
    }
    let rehearsals = writes
        .iter()
        .map(|(step, write)| rehearse(cluster, &record.namespace, *step, write));
    let mut refusals: Vec<Finding> = join_all(rehearsals)
        .await
        .into_iter()
        .flatten()
        .take(1)
        .collect();

    let objects = || network.routers.iter().filter_map(|it| it.object());
    let ingresses: Vec<&Object> = objects().filter(|it| it.kind() == Kind::INGRESS).collect();
    if !ingresses.is_empty() {
        refusals.extend(rival_canary(cluster, record, &ingresses).await);
    }
    let has_names = |route: &&Object| {
        items(&route["spec"]["rules"])
            .iter()
            .any(|it| it["name"].is_string())
    };
    let warn = |route: &Object| {
        Finding::new(format!(
            "{route} has named rules, and a step with matches or a mirror adds copies with no name"
        ))
        .advise(
            "A policy that is attached to a rule by its name, such as authentication, does not cover them.",
        )
    };
    (
        refusals,
        objects()
            .filter(|_| splits.iter().any(Split::selects))
            .filter(has_names)
            .map(warn)
            .collect(),
    )
}
