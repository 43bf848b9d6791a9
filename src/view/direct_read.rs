//! Reads for `status` and `list`. They start no watch, and read no more than they show.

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

#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// A row of `list`.
    Row,
    /// `status`, which between releases also shows the stable images, and nodes that are down.
    Full,
}

/// What a view of this record shows. At rest, the workload's status stands in for its pods.
fn shown(record: &Record, snapshot: &Snapshot, detail: Detail) -> Vec<Query> {
    let in_flight = record.status.release.is_some();
    let mut queries = protocol::queries(record, snapshot);
    queries.retain(|query| match (query.kind, &query.scope) {
        (Kind::SERVICE, _) => record.network().is_some_and(|it| !it.has_router()),
        // A Primary's revision depends on our copies of its Secrets.
        (Kind::SECRET, _) | (_, Scope::Name(_)) => true,
        (Kind::REPLICA_SET | Kind::CONTROLLER_REVISION, _) => in_flight || detail == Detail::Full,
        // Only its pods tell which nodes are down.
        (Kind::POD, _) if detail == Detail::Full && record.workload().has_one_pod_per_node() => {
            true
        }
        (Kind::POD | Kind::NODE, _) => in_flight,
        _ => false,
    });
    queries
}

pub async fn one(api: &impl Api, record: Record) -> Result<Seen, ApiError> {
    let snapshot = api
        .gather(&record.namespace, |so_far| {
            shown(&record, so_far, Detail::Full)
        })
        .await?;
    Ok(Seen::new(record, snapshot))
}

/// Every Rollout in a namespace, or in all for an empty one. A damaged record gives an error in its
/// own place, and does not fail the rest.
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
        .flat_map(|it| shown(it, &Snapshot::default(), Detail::Row))
        .filter(|query| matches!(query.scope, Scope::Name(_)));
    let mut kinds = BTreeSet::new();
    if records.len() > FEW {
        kinds.extend(by_name.map(|query| query.kind));
    }
    let mut listed: HashMap<Kind, HashMap<(String, String), Object>> = HashMap::new();
    for kind in kinds {
        match api.read(namespace, &Query::labelled(kind, "")).await {
            Ok(found) => {
                let key = |it: &Object| (it.namespace().to_owned(), it.name().to_owned());
                listed.insert(kind, found.into_iter().map(|it| (key(&it), it)).collect());
            }
            // The user may still be allowed to get them by name.
            Err(error) if error.fault == Fault::Forbidden => {}
            Err(error) => return Err(error),
        }
    }
    let complete = async |record: Result<Record, StoreError>| {
        let record = record?;
        // None if no list covers the query, and Some(None) if one does and the object is not in it.
        let known = |query: &Query| match (&query.scope, listed.get(&query.kind)) {
            (Scope::Name(name), Some(all)) => {
                Some(all.get(&(record.namespace.clone(), name.clone())).cloned())
            }
            _ => None,
        };
        let from_lists: Vec<Object> = shown(&record, &Snapshot::default(), Detail::Row)
            .iter()
            .filter_map(known)
            .flatten()
            .collect();
        let unknown = |so_far: &Snapshot| {
            shown(
                &record,
                &so_far.clone().with(from_lists.clone()),
                Detail::Row,
            )
            .into_iter()
            .filter(|it| known(it).is_none())
            .collect()
        };
        let snapshot = api
            .gather(&record.namespace, unknown)
            .await?
            .with(from_lists.clone());
        Ok(Seen::new(record, snapshot))
    };
    Ok(futures::stream::iter(records)
        .map(&complete)
        .buffered(READS_AT_ONCE)
        .collect()
        .await)
}
