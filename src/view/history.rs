//! The releases that have ended, whether their Rollout is still there or not.

use serde::Serialize;

use super::clean::clean_past;
use crate::{
    api::{PastRelease, Record, WorkloadRef},
    cluster::{
        Api, ApiError,
        store::{self, archive},
    },
    text::clean,
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Entry {
    pub namespace: String,
    /// The Rollout's.
    pub name: String,
    /// Such as `deployment/web`.
    #[serde(rename = "workload")]
    pub workload_title: String,
    #[serde(skip)]
    pub workload: WorkloadRef,
    #[serde(flatten)]
    pub release: PastRelease,
}

impl Entry {
    pub fn new(namespace: &str, name: &str, workload: &WorkloadRef, past: &PastRelease) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: clean(name),
            workload_title: clean(&workload.to_string()),
            workload: workload.clone(),
            release: clean_past(past),
        }
    }

    pub fn is_in(&self, group: &str) -> bool {
        let membership = self.release.group.as_ref();
        membership.is_some_and(|it| it.name.as_deref() == Some(group))
    }

    /// Whether `other` names this release as one that it moved with.
    pub fn is_fellow_of(&self, other: &Self) -> bool {
        let own = (&self.name, self.release.number, &self.release.revision);
        let mut fellows = other.release.group.iter().flat_map(|it| &it.fellows);
        fellows.any(|it| (&it.name, it.number, &it.revision) == own)
    }
}

pub fn of_record(record: &Record) -> impl Iterator<Item = Entry> {
    let entry = |past| Entry::new(&record.namespace, &record.name, record.workload(), past);
    record.status.history.iter().map(entry)
}

/// What the Rollouts that `start` made have left. An empty namespace means all.
pub async fn archived(api: &impl Api, namespace: &str) -> Result<Vec<Entry>, ApiError> {
    let mut entries = Vec::new();
    for it in archive::list(api, namespace).await? {
        let entry = |past| Entry::new(&it.namespace, &it.rollout, &it.workload, past);
        entries.extend(it.releases.iter().map(entry));
    }
    Ok(entries)
}

/// Oldest first, and each once: a Rollout is archived a moment before it goes.
pub fn in_order(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by(|a, b| {
        let key = |it: &Entry| (it.release.ended, it.namespace.clone(), it.name.clone());
        (key(a), a.release.number).cmp(&(key(b), b.release.number))
    });
    entries.dedup();
    entries
}

/// Every release of a namespace that can be read, oldest first.
pub async fn all(api: &impl Api, namespace: &str) -> Result<Vec<Entry>, ApiError> {
    let (listed, archived) =
        tokio::join!(store::list(api, namespace, None), archived(api, namespace));
    let mut entries = archived?;
    for record in listed?.0.iter().filter_map(|it| store::decode(it).ok()) {
        entries.extend(of_record(&record));
    }
    Ok(in_order(entries))
}
