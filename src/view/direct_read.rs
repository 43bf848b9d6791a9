//! Reads for `status` and `list`: direct, and no more than they show.

use std::collections::{BTreeSet, HashMap};

use futures::StreamExt;

use crate::{
    api::Record,
    cluster::{
        Api, ApiError, Fault,
        store::{self, StoreError},
    },
    driver::protocol,
    engine::Seen,
    model::{Kind, Object, Query, Scope, Snapshot},
};

const READS_AT_ONCE: usize = 8;
/// Up to this many Rollouts are read one by one. For more, one list of each kind is cheaper.
const FEW: usize = 8;

/// What a view of this record shows. At rest, the workload's status stands in for its pods.
fn shown(record: &Record, snapshot: &Snapshot, templates: bool) -> Vec<Query> {
    let needed = |query: &Query| match (query.kind, &query.scope) {
        (Kind::SERVICE, _) => record.network().is_some_and(|it| !it.has_router()),
        (_, Scope::Name(_)) => true,
        (Kind::REPLICA_SET | Kind::CONTROLLER_REVISION, _) => {
            templates || record.status.release.is_some()
        }
        // Only its pods tell which nodes are down.
        (Kind::POD, _) if templates && record.workload().has_one_pod_per_node() => true,
        (Kind::POD | Kind::NODE, _) => record.status.release.is_some(),
        _ => false,
    };
    protocol::queries(record, snapshot)
        .into_iter()
        .filter(needed)
        .collect()
}

pub async fn one(api: &impl Api, record: Record) -> Result<Seen, ApiError> {
    let snapshot = api
        .gather(&record.namespace, |so_far| shown(&record, so_far, true))
        .await?;
    Ok(Seen::new(record, snapshot))
}

/// Every Rollout in a namespace, or in all for an empty one. A damaged record spoils only its own entry.
pub async fn all(
    api: &impl Api,
    namespace: &str,
    selector: Option<&str>,
) -> Result<Vec<Result<Seen, StoreError>>, ApiError> {
    let (stored, denied) = store::list(api, namespace, selector).await?;
    let records: Vec<_> = stored
        .iter()
        .map(store::decode)
        .chain(denied.map(|it| Err(it.into())))
        .collect();
    let by_name = records
        .iter()
        .flatten()
        .flat_map(|it| shown(it, &Snapshot::default(), false))
        .filter(|query| matches!(query.scope, Scope::Name(_)));
    let kinds: BTreeSet<Kind> = by_name
        .map(|query| query.kind)
        .filter(|_| records.len() > FEW)
        .collect();
    let mut listed: HashMap<Kind, HashMap<(String, String), Object>> = HashMap::new();
    for kind in kinds {
        match api.read(namespace, &Query::labelled(kind, "")).await {
            Ok(found) => drop(
                listed.insert(
                    kind,
                    found
                        .into_iter()
                        .map(|it| ((it.namespace().to_owned(), it.name().to_owned()), it))
                        .collect(),
                ),
            ),
            Err(error) if error.fault == Fault::Forbidden => {}
            Err(error) => return Err(error),
        }
    }
    let complete = async |record: Result<Record, StoreError>| {
        let record = record?;
        let known = |query: &Query| match (&query.scope, listed.get(&query.kind)) {
            (Scope::Name(name), Some(all)) => {
                Some(all.get(&(record.namespace.clone(), name.clone())).cloned())
            }
            _ => None,
        };
        let at_hand: Vec<Object> = shown(&record, &Snapshot::default(), false)
            .iter()
            .filter_map(known)
            .flatten()
            .collect();
        let unknown = |so_far: &Snapshot| {
            shown(&record, &so_far.clone().with(at_hand.clone()), false)
                .into_iter()
                .filter(|it| known(it).is_none())
                .collect()
        };
        let snapshot = api
            .gather(&record.namespace, unknown)
            .await?
            .with(at_hand.clone());
        Ok(Seen::new(record, snapshot))
    };
    Ok(futures::stream::iter(records)
        .map(&complete)
        .buffered(READS_AT_ONCE)
        .collect()
        .await)
}
