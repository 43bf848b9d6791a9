//! Checks of the routers that only the cluster can answer: would it store each step as we write it?

use futures::future::join_all;
use serde_json::Value;

use super::{Finding, list};
use crate::{
    api::{Record, Split},
    cluster::{Cluster, Fault},
    engine::{
        network::Network,
        routers::{self, Access},
    },
    model::{Change, Object, Write, json::*},
};

/// The path of the first field of `written` that `stored` lacks. The API server silently prunes
/// fields that a CRD's schema does not have.
fn pruned_field(stored: &Value, written: &Value) -> Option<String> {
    let below =
        |key: String, stored, written| Some(format!("/{key}{}", pruned_field(stored, written)?));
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

/// Sends one step's write as a dry run, and reports if it is refused or loses a field.
async fn dry_run(
    cluster: &Cluster,
    namespace: &str,
    step: usize,
    write: &Write,
) -> Option<Finding> {
    let (Change::Create(written) | Change::Patch(written)) = &write.change else {
        return None;
    };
    let why = match cluster.dry_run(namespace, write).await {
        Err(error) if matches!(error.fault, Fault::Refused | Fault::Forbidden) => {
            format!("be refused: {}", error.cause)
        }
        // Any other error says nothing about this write. The real one will report it if it lasts.
        Err(_) => return None,
        Ok(stored) => match pruned_field(&stored["spec"], &written["spec"])? {
            field if field.ends_with("/requestMirror/percent") => {
                "mirror every request: its CRD drops the percentage. Upgrade Gateway API, or use \
                 `mirror: 100%`"
                    .to_owned()
            }
            field => format!("lose /spec{field}, which its schema does not have"),
        },
    };
    Some(Finding::new(format!(
        "step {step}: {} would {why}",
        write.title()
    )))
}

/// The writes that are worth a dry run, each with the number of its step.
fn writes_to_try(network: &Network<'_>, splits: &[Split]) -> Vec<(usize, Write)> {
    let mut writes = Vec::new();
    for router in &network.routers {
        // If a router takes one plain weight it takes them all, so only the first is tried.
        let mut takes_weight = router
            .object()
            .and_then(|route| routers::kind_of(route.kind()))
            .is_some_and(|kind| kind.always_takes_weight());
        for (step, split) in (1..).zip(splits).filter(|(_, it)| !it.is_none()) {
            let only_weight = *split == Split::of(split.weight);
            if !(only_weight && takes_weight) {
                writes.extend(router.preview(split).map(|write| (step, write)));
            }
            takes_weight |= only_weight;
        }
    }
    writes
}

/// Returns refusals and warnings.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    network: &Network<'_>,
    replicas: u32,
) -> (Vec<Finding>, Vec<Finding>) {
    let namespace = &record.namespace;
    let splits: Vec<Split> = record
        .steps()
        .iter()
        .map(|it| it.split(it.pods(replicas), replicas))
        .collect();
    let writes = writes_to_try(network, &splits);
    let dry_runs = writes
        .iter()
        .map(|(step, write)| dry_run(cluster, namespace, *step, write));
    let mut refusals: Vec<Finding> = join_all(dry_runs)
        .await
        .into_iter()
        .flatten()
        .take(1)
        .collect();

    let mut warnings = Vec::new();
    for kind in routers::KINDS {
        let objects = network.routers.iter().filter_map(|it| it.object());
        let listed: Vec<&Object> = objects.filter(|it| it.kind() == kind.kind()).collect();
        if kind.access() == Access::Copy
            && !listed.is_empty()
            && let Ok(all) = list(cluster, namespace, kind.kind()).await
        {
            refusals.extend(kind.conflict(record, &listed, &all).map(Finding::new));
        }
        for (message, advice) in listed.iter().filter_map(|it| kind.warning(it, &splits)) {
            warnings.push(Finding::new(message).advise(advice));
        }
    }
    (refusals, warnings)
}
