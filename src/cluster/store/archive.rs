//! The releases of Rollouts that `start` made, which are gone when their release is.
//!
//! Each leaves one ConfigMap, which the workload owns and nothing ever changes. So a driver needs
//! only the right to create it. The next `start` carries the numbers on, and removes the oldest.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Api, ApiError, Fault};
use crate::{
    api::{PastRelease, Record, WorkloadRef},
    model::{Kind, Object, Query, Write, json::text, marks},
};

const KEY: &str = "releases";
const ATTEMPTS: usize = 3;

/// What one Rollout has left.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archived {
    #[serde(skip)]
    pub namespace: String,
    pub rollout: String,
    pub workload: WorkloadRef,
    pub history_limit: Option<u32>,
    /// Oldest first. There are several if one was superseded, or was rolled back late.
    pub releases: Vec<PastRelease>,
}

impl Archived {
    fn of(object: &Object) -> Option<Self> {
        let archived = serde_json::from_str(text(&object["data"][KEY])).ok()?;
        Some(Self {
            namespace: object.namespace().to_owned(),
            ..archived
        })
    }

    fn last_number(&self) -> u64 {
        self.releases.last().map_or(0, |it| it.number)
    }
}

/// Those of one name, or all. An empty namespace means all. Oldest first within a workload.
async fn read(
    api: &impl Api,
    namespace: &str,
    rollout: Option<&str>,
) -> Result<Vec<(Object, Archived)>, ApiError> {
    let selector = match rollout {
        Some(name) => format!("{}={name}", marks::HISTORY),
        None => marks::HISTORY.to_owned(),
    };
    let objects = match api
        .read(namespace, &Query::labelled(Kind::CONFIG_MAP, selector))
        .await
    {
        // Someone who has only the Rollout resources has none to see.
        Err(error) if error.fault == Fault::Forbidden => Vec::new(),
        objects => objects?,
    };
    let decode = |object: Object| Archived::of(&object).map(|it| (object, it));
    let mut all: Vec<_> = objects.into_iter().filter_map(decode).collect();
    all.sort_by_key(|(_, archived)| archived.last_number());
    Ok(all)
}

pub async fn list(api: &impl Api, namespace: &str) -> Result<Vec<Archived>, ApiError> {
    let all = read(api, namespace, None).await?;
    Ok(all.into_iter().map(|(_, archived)| archived).collect())
}

async fn read_of(
    api: &impl Api,
    namespace: &str,
    workload: &WorkloadRef,
) -> Result<Vec<(Object, Archived)>, ApiError> {
    // `start` makes no Rollout for a workload whose name could not be a label's value.
    if workload.name.len() > 63 {
        return Ok(Vec::new());
    }
    let mut all = read(api, namespace, Some(&workload.name)).await?;
    all.retain(|(_, archived)| archived.workload.is_same(workload));
    Ok(all)
}

/// The releases of one workload, oldest first.
pub async fn releases_of(
    api: &impl Api,
    namespace: &str,
    workload: &WorkloadRef,
) -> Result<Vec<PastRelease>, ApiError> {
    let all = read_of(api, namespace, workload).await?;
    Ok(all.into_iter().flat_map(|(_, it)| it.releases).collect())
}

/// Keeps the history of a Rollout that is about to be forgotten.
pub async fn keep(api: &impl Api, record: &Record, workload: &Object) -> Result<(), ApiError> {
    let status = &record.status;
    if !status.one_off || status.history.is_empty() {
        return Ok(());
    }
    let archived = Archived {
        namespace: String::new(),
        rollout: record.name.clone(),
        workload: record.workload().clone(),
        history_limit: record.spec.history_limit,
        releases: status.history.clone(),
    };
    let config_map = json!({
        "metadata": {
            "labels": {(marks::HISTORY): record.workload().name},
            "ownerReferences": [workload.as_owner()],
        },
        "immutable": true,
        "data": {(KEY): json!(archived).to_string()},
    });
    let unique = record.uid.get(..8).unwrap_or("0");
    let name = format!(
        "{}-release-{}-{unique}",
        record.name,
        status.releases_ended()
    );
    let write = Write::create(Kind::CONFIG_MAP, &name, config_map);
    let mut attempts = 1..ATTEMPTS;
    loop {
        match api.write(&record.namespace, &write).await {
            Err(error) if error.fault == Fault::Exists => return Ok(()),
            Err(error)
                if matches!(error.fault, Fault::Unknown | Fault::Throttled)
                    && attempts.next().is_some() => {}
            written => return written.map(drop),
        }
    }
}

/// Has a Rollout that is not stored yet go on from the earlier ones of its workload, and makes room
/// for its release.
pub async fn carry_on(api: &impl Api, record: &mut Record) -> Result<(), ApiError> {
    let all = read_of(api, &record.namespace, record.workload()).await?;
    let Some((_, last)) = all.last() else {
        return Ok(());
    };
    record.status.earlier_releases = last.last_number();
    if !record.status.one_off {
        return Ok(());
    }
    // The ConfigMap may have been written by anyone.
    let inherited = last
        .history_limit
        .filter(|it| crate::api::HISTORY_LIMITS.contains(it));
    record.spec.history_limit = record.spec.history_limit.or(inherited);
    let excess = (all.len() + 1).saturating_sub(record.spec.history_limit());
    for (object, _) in &all[..excess] {
        if let Some(write) = Write::delete(object) {
            api.write(&record.namespace, &write).await.ok();
        }
    }
    Ok(())
}

/// Removes all of a namespace, or of all namespaces. Returns how many releases that were.
pub async fn remove_all(api: &impl Api, namespace: &str) -> Result<usize, ApiError> {
    let mut releases = 0;
    for (object, archived) in read(api, namespace, None).await? {
        if let Some(write) = Write::delete(&object) {
            api.write(object.namespace(), &write).await?;
            releases += archived.releases.len();
        }
    }
    Ok(releases)
}
