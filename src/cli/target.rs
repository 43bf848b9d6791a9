//! Resolves the NAME on a command line to a record.

use std::{fmt, str::FromStr};

use super::{connection::Connection, failure::Failure};
use crate::{
    api::{KRUISE_GROUP, Record, WorkloadRef, check_name},
    cluster::{Api, Cluster, store},
    driver::{Driver, Session},
    engine::Seen,
    model::{Kind, Object, Query, Snapshot, json::text, marks},
};

/// A Rollout by its name, or by its workload as `deploy/web`.
#[derive(Clone, Debug)]
pub enum Target {
    Rollout(String),
    Workload(WorkloadRef),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or(("rollout", text));
        check_name(name, 240)?;
        let (short, qualifier) = kind.split_once('.').unwrap_or((kind, ""));
        let kruise = |kind: &str, version: &str| WorkloadRef {
            api_version: Some(format!("{KRUISE_GROUP}/{version}")),
            ..WorkloadRef::new(kind, name)
        };
        // kubectl's full form: statefulset.v1beta1.apps.kruise.io
        let versioned = qualifier.split_once('.').filter(|(version, _)| {
            version.starts_with('v') && version[1..].starts_with(|it: char| it.is_ascii_digit())
        });
        let (version, of_kruise) = (versioned.map(|it| it.0), qualifier.ends_with(KRUISE_GROUP));
        Ok(Self::Workload(
            match (short.to_lowercase().as_str(), of_kruise) {
                ("rollout" | "rollouts", _) => return Ok(Self::Rollout(name.to_owned())),
                ("clone" | "cloneset" | "clonesets", _) => {
                    kruise("CloneSet", version.unwrap_or("v1alpha1"))
                }
                ("asts", _) | ("sts" | "statefulset" | "statefulsets", true) => {
                    kruise("StatefulSet", version.unwrap_or("v1beta1"))
                }
                ("ads", _) | ("ds" | "daemonset" | "daemonsets", true) => {
                    kruise("DaemonSet", version.unwrap_or("v1alpha1"))
                }
                ("deploy" | "deployment" | "deployments", _) => WorkloadRef::deployment(name),
                ("sts" | "statefulset" | "statefulsets", _) => {
                    WorkloadRef::new("StatefulSet", name)
                }
                ("ds" | "daemonset" | "daemonsets", _) => WorkloadRef::new("DaemonSet", name),
                _ => {
                    return Err(format!(
                        "{kind:?} is not a kind to name here: use deploy, sts, ds, cloneset, \
                         asts or ads, or the name of a Rollout"
                    ));
                }
            },
        ))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rollout(name) => f.write_str(name),
            Self::Workload(workload) => workload.fmt(f),
        }
    }
}

impl Target {
    /// The workload that this names. A bare name means a Deployment.
    pub fn workload(&self) -> WorkloadRef {
        match self {
            Self::Rollout(name) => WorkloadRef::deployment(name),
            Self::Workload(workload) => workload.clone(),
        }
    }

    pub async fn read_workload(&self, cluster: &Cluster) -> Result<Option<Object>, Failure> {
        Ok(cluster
            .get(
                &cluster.namespace,
                &Query::named(Kind::of(&self.workload()), &self.workload().name),
            )
            .await?)
    }

    /// The record, if there is one. If several name the workload, it is the one that holds it.
    pub async fn find(&self, cluster: &Cluster) -> Result<Option<Record>, Failure> {
        match self {
            Self::Rollout(name) => Ok(store::load(cluster, &cluster.namespace, name).await?),
            Self::Workload(workload) => {
                let (stored, denied) = store::list(cluster, &cluster.namespace, None).await?;
                let records = stored
                    .iter()
                    .filter_map(|it| store::decode(it).ok())
                    .filter(|it| it.workload().is_same(workload));
                match (
                    records.max_by_key(|it| it.status.stable_revision.is_some()),
                    denied,
                ) {
                    (None, Some(denied)) => Err(denied.into()),
                    (found, _) => Ok(found),
                }
            }
        }
    }

    pub async fn record(&self, cluster: &Cluster) -> Result<Record, Failure> {
        match self.find(cluster).await? {
            Some(record) => Ok(record),
            None => Err(self.missing(cluster).await),
        }
    }

    /// The error for a Rollout that does not exist. It says how the workload's last release ended,
    /// if that is known.
    pub async fn missing(&self, cluster: &Cluster) -> Failure {
        let what = match self {
            Self::Rollout(name) => format!("there is no Rollout {name:?}"),
            Self::Workload(workload) => format!("{workload} has no Rollout"),
        };
        let failure = Failure::error(format!("{what} in namespace {:?}", cluster.namespace));
        let workload = self.read_workload(cluster).await.ok().flatten();
        match workload.as_ref().and_then(last_release) {
            Some(last) => failure.hint(format!(
                "The last release of {} ended as {}: {}",
                self.workload(),
                text(&last["outcome"]),
                text(&last["message"])
            )),
            None => failure
                .hint("`kubectl rollouts list` shows the Rollouts; `start` or `apply` makes one."),
        }
    }

    /// Finds the record, and opens a session on it.
    pub async fn session(&self, connection: &Connection) -> Result<Session, Failure> {
        let cluster = connection.open().await?;
        let (user, record) = tokio::join!(cluster.user(), self.record(&cluster));
        Ok(session_for(&Driver::new(cluster, &user), record?))
    }
}

/// A session that starts from this record, and has read nothing else yet.
pub fn session_for(driver: &Driver, record: Record) -> Session {
    let mut session = Session::for_command(driver, &record.namespace, &record.name);
    session.prime(Seen {
        record,
        snapshot: Snapshot::default(),
    });
    session
}

/// The summary of its last release that a deleted Rollout left on its workload.
pub fn last_release(workload: &Object) -> Option<serde_json::Value> {
    serde_json::from_str(workload.annotation(marks::LAST_RELEASE)?).ok()
}
