//! Resolves the NAME on a command line to a record.

use std::{fmt, str::FromStr};

use super::{failure::Failure, output::say};
use crate::{
    api::{Record, WORKLOAD_KINDS, WorkloadKind, WorkloadRef, check_name},
    cluster::{
        Api, Cluster,
        store::{self, StoreError},
    },
    doctor,
    driver::{Driver, Session},
    engine::Seen,
    model::{Kind, Object, Query, Snapshot, json::text, template},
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
        let (resource, qualifier) = kind.split_once('.').unwrap_or((kind, ""));
        let resource = resource.to_lowercase();
        if resource == "rollout" || resource == "rollouts" {
            return Ok(Self::Rollout(name.to_owned()));
        }
        if resource == "group" || resource == "groups" {
            return Err("this takes no group; name any one of its members".to_owned());
        }
        let found = workload_kind(&resource, qualifier).ok_or_else(|| unknown_kind(kind))?;
        let api_version = found.command_line_version.map(|default| {
            format!(
                "{}/{}",
                found.group(),
                version_in(qualifier).unwrap_or(default)
            )
        });
        Ok(Self::Workload(WorkloadRef {
            api_version,
            ..WorkloadRef::new(found.name, name)
        }))
    }
}

/// The kind for `resource.qualifier`, as kubectl writes it. `sts` alone is Kubernetes' StatefulSet,
/// and `sts.apps.kruise.io` is OpenKruise's.
fn workload_kind(resource: &str, qualifier: &str) -> Option<&'static WorkloadKind> {
    let first = WORKLOAD_KINDS.iter().find(|it| {
        it.name.eq_ignore_ascii_case(resource)
            || it.plural == resource
            || it.short_names.contains(&resource)
    })?;
    let in_group = WORKLOAD_KINDS
        .iter()
        .find(|it| it.name == first.name && !it.is_built_in() && qualifier.ends_with(it.group()));
    in_group.or(Some(first))
}

/// The version in a qualifier such as `v1beta1.apps.kruise.io`.
fn version_in(qualifier: &str) -> Option<&str> {
    let (version, _) = qualifier.split_once('.')?;
    let number = version.strip_prefix('v')?;
    number
        .starts_with(|it: char| it.is_ascii_digit())
        .then_some(version)
}

fn unknown_kind(kind: &str) -> String {
    let mut names: Vec<&str> = WORKLOAD_KINDS
        .iter()
        .map(|it| *it.short_names.first().unwrap_or(&it.plural))
        .collect();
    let last = names.pop().unwrap_or_default();
    format!(
        "{kind:?} is not a kind to name here: use {} or {last}, or the name of a Rollout",
        names.join(", ")
    )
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
    pub async fn find(&self, cluster: &Cluster) -> Result<Option<Record>, StoreError> {
        match self {
            Self::Rollout(name) => store::load(cluster, &cluster.namespace, name).await,
            Self::Workload(workload) => {
                let (stored, denied) = store::list(cluster, &cluster.namespace, None).await?;
                let is_of_workload = |it: &Record| it.workload().is_same(workload);
                let records = stored.iter().filter_map(|it| store::decode(it).ok());
                let found = records
                    .filter(is_of_workload)
                    .max_by_key(|it| it.status.stable_revision.is_some());
                if found.is_some() {
                    return Ok(found);
                }
                let damaged = stored
                    .iter()
                    .filter(|it| store::decode_spec(it).is_ok_and(|it| is_of_workload(&it)))
                    .find_map(|it| store::decode(it).err());
                damaged
                    .or(denied.map(StoreError::from))
                    .map_or(Ok(None), Err)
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
        if let Some(workload) = workload
            && let Some(last) = workload.last_release()
        {
            let lines = describe_last_release(&workload, &last);
            return lines.into_iter().fold(failure, Failure::hint).hint(
                "A Rollout that `start` made removes itself. `history`, `report` and `undo` still work.",
            );
        }
        if let Self::Rollout(name) = self
            && is_a_group(cluster, name).await
        {
            return failure.hint(format!("A group has that name. Write it as group/{name}."));
        }
        failure.hint("`kubectl rollouts list -A` shows those of all namespaces.")
    }
}

async fn is_a_group(cluster: &Cluster, name: &str) -> bool {
    let listed = store::list(cluster, &cluster.namespace, None).await;
    let stored = listed.iter().flat_map(|(stored, _)| stored);
    stored
        .flat_map(store::decode)
        .any(|it| it.group() == Some(name))
}

/// An old outcome must not pass for what runs now.
fn describe_last_release(workload: &Object, last: &serde_json::Value) -> Vec<String> {
    let (outcome, why) = (text(&last["outcome"]), text(&last["message"]));
    let mut lines = vec![format!(
        "The last release of {workload} ended as {outcome}: {why}"
    )];
    let live = template::revision(workload.template());
    if last["template"].is_string() && last["template"] != live.0 {
        let images = template::images(workload.template());
        let which = if last["revision"] == live.0 {
            ", the version of that release,"
        } else {
            ""
        };
        lines.push(format!(
            "Since then {images}{which} has been deployed with no steps."
        ));
    }
    lines
}

/// A session for `rollback` and `delete`. If the record's status is lost, it stores a new one, in
/// which any release is rolling back.
pub async fn session_to_go_back(
    driver: &Driver,
    namespace: &str,
    found: Result<Record, StoreError>,
    why: Option<&str>,
) -> Result<Session, Failure> {
    let record = match found {
        // The status may have been emptied, as by a restore from a backup.
        Ok(record) if record.status.binding.is_none() => {
            let recovered = replace_status(driver, &record, why).await;
            let recovered = recovered.inspect_err(|it| say(&format!("warning: {}", it.message)));
            recovered.ok().flatten().unwrap_or(record)
        }
        Ok(record) => record,
        Err(ref error @ StoreError::Damaged(ref name, ..)) => {
            say(&format!("warning: {error}"));
            let record = without_status(&driver.cluster, namespace, name).await?;
            let not_held = || unrecoverable(&record, "it does not hold its workload");
            replace_status(driver, &record, why)
                .await?
                .ok_or_else(not_held)?
        }
        Err(error) => return Err(error.into()),
    };
    Ok(session_for(driver, record))
}

async fn without_status(cluster: &Cluster, namespace: &str, name: &str) -> Result<Record, Failure> {
    let (stored, _) = store::list(cluster, namespace, None).await?;
    let object = stored.iter().find(|it| store::name_of(it) == name);
    let object = object.ok_or_else(|| Failure::error("the Rollout was deleted meanwhile"))?;
    store::decode_spec(object).map_err(|error| Failure::error(error.to_string()))
}

/// None if the record holds no workload.
async fn replace_status(
    driver: &Driver,
    old: &Record,
    why: Option<&str>,
) -> Result<Option<Record>, Failure> {
    let recovered = doctor::recover_status(&driver.cluster, old, &driver.act(why)).await;
    let Some(status) = recovered.map_err(|why| unrecoverable(old, &why))? else {
        return Ok(None);
    };
    let new = Record {
        status,
        ..old.clone()
    };
    Ok(Some(store::save(&driver.cluster, Some(old), &new).await?))
}

fn unrecoverable(record: &Record, why: &str) -> Failure {
    let message = format!(
        "cannot work out a status for Rollout {:?}: {why}",
        record.name
    );
    let hint =
        "Repair its record, or delete that with kubectl and run `kubectl rollouts doctor --fix`.";
    Failure::error(message).hint(hint)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_named_as_for_kubectl() {
        for (written, api_version, kind) in [
            ("deploy", "apps/v1", "Deployment"),
            ("Deployments.v1.apps", "apps/v1", "Deployment"),
            ("statefulset", "apps/v1", "StatefulSet"),
            ("ds.apps", "apps/v1", "DaemonSet"),
            ("clone", "apps.kruise.io/v1alpha1", "CloneSet"),
            (
                "clonesets.v1beta1.apps.kruise.io",
                "apps.kruise.io/v1beta1",
                "CloneSet",
            ),
            ("asts", "apps.kruise.io/v1beta1", "StatefulSet"),
            (
                "sts.apps.kruise.io",
                "apps.kruise.io/v1beta1",
                "StatefulSet",
            ),
            ("ads", "apps.kruise.io/v1alpha1", "DaemonSet"),
            (
                "daemonset.apps.kruise.io",
                "apps.kruise.io/v1alpha1",
                "DaemonSet",
            ),
        ] {
            let found = format!("{written}/web")
                .parse::<Target>()
                .unwrap()
                .workload();
            assert_eq!(
                (found.api_version(), &*found.kind),
                (api_version, kind),
                "{written}"
            );
        }
        let error = "job/web".parse::<Target>().unwrap_err();
        assert!(
            error.contains("use deploy, sts, ds, cloneset, asts or ads,"),
            "{error}"
        );
    }
}
