//! Reads for `status` and `list`. They start no watch, and read no more than they show.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures::StreamExt;

use crate::{
    api::Record,
    cluster::{
        Api, ApiError, Fault,
        store::{self, StoreError},
    },
    driver::protocol,
    engine::Seen,
    model::{Freeze, Kind, Object, Query, Scope, Slice, Snapshot},
};

const READS_AT_ONCE: usize = 8;
/// Up to this many Rollouts are read one by one. For more, one list of each kind is cheaper.
const FEW: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Outline,
    Pods,
}

/// What a view shows. With `Detail::Outline`, the workload's status stands in for its pods.
fn shown(record: &Record, snapshot: &Snapshot, detail: Detail) -> Vec<Query> {
    let mut queries = protocol::queries(record, snapshot);
    queries.retain(|query| match (query.kind, &query.scope) {
        // A Primary's revision depends on our copies of its Secrets.
        (Kind::SECRET | Kind::ENDPOINT_SLICE | Kind::REFERENCE_GRANT, _) | (_, Scope::Name(_)) => {
            true
        }
        (Kind::REPLICA_SET | Kind::CONTROLLER_REVISION | Kind::POD, _) => detail == Detail::Pods,
        (Kind::NODE, _) => record.status.release.is_some(),
        _ => false,
    });
    queries
}

pub async fn one(api: &impl Api, record: Record) -> Result<Seen, ApiError> {
    let needs = |so_far: &Snapshot| shown(&record, so_far, Detail::Pods);
    let snapshot = api.gather(&record.namespace, needs).await?;
    Ok(Seen::new(record, snapshot))
}

/// Every Rollout in a namespace, or in all for an empty one. A damaged record gives an error in its
/// own place, and does not fail the rest.
pub async fn all(
    api: &impl Api,
    namespace: &str,
    selector: Option<&str>,
) -> Result<Vec<Result<Seen, StoreError>>, ApiError> {
    let (mut stored, denied) = store::list(api, namespace, selector).await?;
    if let Some(selector) = selector {
        stored.extend(one_offs_matching(api, namespace, selector).await?);
        stored = store::one_per_rollout(stored);
    }
    let records: Vec<_> = stored
        .iter()
        .map(store::decode)
        .chain(denied.map(|it| Err(it.into())))
        .collect();
    let mut lists = Lists::default();
    if records.len() > FEW {
        lists = Lists::read(api, namespace, records.iter().flatten()).await?;
        // Without the right, each is asked for by name.
        lists.freezes = api.read(namespace, &Freeze::query_all()).await.ok();
    }
    let complete = async |record: Result<Record, StoreError>| {
        let record = record?;
        if record.status.release.is_none() {
            let seen = lists.complete(api, record.clone(), Detail::Outline).await?;
            if seen.observe().serves_at_rest(api.now().wall) {
                return Ok(seen);
            }
        }
        Ok(lists.complete(api, record, Detail::Pods).await?)
    };
    Ok(futures::stream::iter(records)
        .map(&complete)
        .buffered(READS_AT_ONCE)
        .collect()
        .await)
}

/// A Rollout that `start` made has no labels, and goes by those of its workload.
async fn one_offs_matching(
    api: &impl Api,
    namespace: &str,
    selector: &str,
) -> Result<Vec<Object>, ApiError> {
    let (stored, _) = store::list(api, namespace, None).await?;
    let mut by_kind: BTreeMap<Kind, Vec<(Record, Object)>> = BTreeMap::new();
    for object in stored {
        if let Some(record) = store::decode(&object).ok().filter(|it| it.status.one_off) {
            let kind = Kind::of(record.workload());
            by_kind.entry(kind).or_default().push((record, object));
        }
    }
    let mut matching = Vec::new();
    for (kind, one_offs) in by_kind {
        let workloads = api
            .read(namespace, &Query::labelled(kind, selector))
            .await?;
        for (record, object) in one_offs {
            let place = (&*record.namespace, &*record.workload().name);
            if workloads
                .iter()
                .any(|it| (it.namespace(), it.name()) == place)
            {
                matching.push(object);
            }
        }
    }
    Ok(matching)
}

/// Whole kinds that were listed once for many Rollouts.
#[derive(Default)]
struct Lists {
    by_kind: HashMap<Kind, HashMap<(String, String), Vec<Object>>>,
    freezes: Option<Vec<Object>>,
}

impl Lists {
    async fn read(
        api: &impl Api,
        namespace: &str,
        records: impl Iterator<Item = &Record>,
    ) -> Result<Self, ApiError> {
        let kinds: BTreeSet<Kind> = records
            .flat_map(|record| shown(record, &Snapshot::default(), Detail::Outline))
            .filter(|it| matches!(it.scope, Scope::Name(_)) || it.kind == Kind::ENDPOINT_SLICE)
            .filter(|query| query.namespace.is_none() && *query != Freeze::query())
            .map(|query| query.kind)
            .collect();
        let mut lists = Self::default();
        for kind in kinds {
            let found = match api.read(namespace, &Query::labelled(kind, "")).await {
                Ok(found) => found,
                // The user may still be allowed to get them by name.
                Err(error) if error.fault == Fault::Forbidden => continue,
                Err(error) => return Err(error),
            };
            let list = lists.by_kind.entry(kind).or_default();
            for object in found {
                // A slice is looked up by the name of its Service.
                let name = match kind {
                    Kind::ENDPOINT_SLICE => Slice::new(&object).service(),
                    _ => object.name(),
                };
                let key = (object.namespace().to_owned(), name.to_owned());
                list.entry(key).or_default().push(object);
            }
        }
        Ok(lists)
    }

    /// None if no list covers the query.
    fn find(&self, record: &Record, query: &Query) -> Option<Vec<Object>> {
        if query.namespace.is_some() {
            return None;
        }
        if *query == Freeze::query() {
            let all = self.freezes.as_ref()?.iter();
            let own = all.filter(|it| it.namespace() == record.namespace);
            return Some(own.cloned().collect());
        }
        let list = self.by_kind.get(&query.kind)?;
        let names = match (&query.scope, record.traffic()) {
            (Scope::Name(name), _) => vec![name.clone()],
            (_, Some(traffic)) if query.kind == Kind::ENDPOINT_SLICE => traffic
                .services()
                .cloned()
                .chain([traffic.canary_service()])
                .collect(),
            _ => return None,
        };
        let named = |name| list.get(&(record.namespace.clone(), name));
        Some(
            names
                .into_iter()
                .filter_map(named)
                .flatten()
                .cloned()
                .collect(),
        )
    }

    /// Reads what the lists do not have.
    async fn complete(
        &self,
        api: &impl Api,
        record: Record,
        detail: Detail,
    ) -> Result<Seen, ApiError> {
        let queries = shown(&record, &Snapshot::default(), detail);
        let listed = queries.iter().filter_map(|query| self.find(&record, query));
        let listed: Vec<Object> = listed.flatten().collect();
        let unlisted = |so_far: &Snapshot| {
            let mut queries = shown(&record, &so_far.clone().with(listed.clone()), detail);
            queries.retain(|query| self.find(&record, query).is_none());
            queries
        };
        let snapshot = api.gather(&record.namespace, unlisted).await?;
        Ok(Seen::new(record, snapshot.with(listed)))
    }
}
