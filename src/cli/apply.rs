//! `apply`.

use serde_json::{Value, json};

use super::{
    connection::Connection,
    failure::Failure,
    follow::{self, Follower},
    output::{self, say},
    target,
    verdict::{Aim, Motion},
};
use crate::{
    api::{Record, Span},
    cluster::{Api, Cluster, Fault, store},
    driver::Driver,
    engine::requests,
    manifest::{Document, Files, Input},
    model::json::{entries, items},
    preflight,
};

const MAX_ATTEMPTS: usize = 20;

/// Store the Rollouts in a file, and hold their workloads
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts apply -f rollout.yaml
  kustomize build . | kubectl rollouts apply -f -

From then on a change to the workload waits until `wait`, `promote` or `watch` drives it.")]
pub struct Apply {
    #[command(flatten)]
    files: Files,
    /// Give up after this long, with exit code 4
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

/// What the files have. It prints which objects it skips, as they are not Rollouts.
pub fn read(files: &Files, connection: &Connection) -> Result<Input, Failure> {
    if files.is_empty() {
        return Err(Failure::usage("name a file with -f"));
    }
    let input = files.read()?;
    input.require_rollout()?;
    input.check_uses(connection.outbound.checks_namespace.as_deref())?;
    if !input.others.is_empty() {
        let titles: Vec<String> = input.others.iter().map(|it| it.title()).collect();
        say(&format!(
            "Passing over other kinds, which are for kubectl: {}",
            crate::api::clip(&titles.join(", "))
        ));
    }
    Ok(input)
}

/// The stored record, if there is one, and the record that applying the document would store.
pub async fn merge(
    cluster: &Cluster,
    connection: &Connection,
    document: &Document,
) -> Result<(Option<Record>, Record), Failure> {
    let namespace = document.namespace.as_deref().unwrap_or(&cluster.namespace);
    if let Some(flag) = connection
        .namespace
        .as_ref()
        .filter(|flag| *flag != namespace)
    {
        return Err(Failure::usage(format!(
            "{}: the Rollout is in namespace {namespace:?}, but -n says {flag:?}",
            document.origin
        )));
    }
    let old = store::load(cluster, namespace, &document.name).await?;
    let mut new = match &old {
        Some(old) => old.clone(),
        None => {
            cluster
                .with_default_backend(Record::new(
                    namespace,
                    &document.name,
                    document.spec.clone(),
                ))
                .await?
        }
    };
    new.invalid = None;
    if new.status.requests.delete.is_some() {
        let failure = Failure::error(format!("Rollout {:?} is being deleted", new.name));
        return Err(failure.hint(format!(
            "`kubectl rollouts delete {}` finishes that.",
            new.name
        )));
    }
    new.spec = document.spec.clone();
    if new.helm_release.is_none() {
        new.labels = document.labels.clone();
    }
    new.status.one_off = false;
    Ok((old, new))
}

fn leave_spec_to_helm(old: Option<&Record>, new: &Record) -> Result<(), Failure> {
    match &new.helm_release {
        Some(release) if old != Some(new) => {
            let name = &new.name;
            let message = format!("Rollout {name:?} belongs to the Helm release {release:?}");
            let hint = "Change it in the chart. After a change from here, the next `helm upgrade` \
                        would fail with a conflict.";
            Err(Failure::error(message).hint(hint))
        }
        _ => Ok(()),
    }
}

impl Apply {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let documents = read(&self.files, connection)?.rollouts;
        let cluster = connection.open().await?;
        // Check them all before storing any.
        let mut checked: Vec<Record> = Vec::new();
        for document in &documents {
            let (old, new) = merge(&cluster, connection, document).await?;
            leave_spec_to_helm(old.as_ref(), &new)?;
            if let Some(other) = checked.iter().find(|it| {
                it.namespace == new.namespace
                    && it.spec.workload_ref.is_same(&new.spec.workload_ref)
            }) {
                return Err(Failure::usage(format!(
                    "{}: Rollout {:?} has the same workload",
                    document.origin, other.name
                )));
            }
            if !new.spec.disabled {
                let mut report = preflight::run(&cluster, &new, None).await?;
                report.allow_missing_objects();
                output::require_preflight(&report)?;
            }
            checked.push(new);
        }
        let driver = Driver::new(cluster.clone(), &cluster.user().await);
        for document in &documents {
            let (record, done) = save(&cluster, connection, document).await?;
            output::print(&format!("rollout/{} {done}", record.name))?;
            let session = target::session_for(&driver, record.clone());
            let work = async |follower: &mut Follower| {
                until_held(follower).await?;
                require_stored_whole(&record, &follower.seen()?.record)
            };
            follow::run(session, self.timeout, work).await?;
        }
        if checked.iter().any(|it| !it.spec.disabled) {
            say("A deploy now waits until `wait`, `watch` or a controller releases it.");
        }
        Ok(())
    }
}

/// The API server silently drops the fields that the CRD of an earlier version does not have.
fn require_stored_whole(written: &Record, stored: &Record) -> Result<(), Failure> {
    if written.resource.is_none() || written.generation() != stored.generation() {
        return Ok(());
    }
    let (wanted, kept) = (json!(written.spec), json!(stored.spec));
    let Some(field) = dropped_field(&wanted, &kept) else {
        return Ok(());
    };
    let name = &written.name;
    let message = format!("Rollout {name:?} was stored without spec{field}, as the CRD is older");
    let hint = "Update it with `kubectl rollouts install --crd-only | kubectl apply -f -`, and \
                apply again.";
    Err(Failure::error(message).hint(hint))
}

/// The path of a field that `wanted` has and `kept` lacks, such as `.checks[0].count`.
fn dropped_field(wanted: &Value, kept: &Value) -> Option<String> {
    let in_map = entries(wanted).find_map(|(key, value)| match kept.get(key) {
        Some(kept) => Some(format!(".{key}{}", dropped_field(value, kept)?)),
        None => (!value.is_null()).then(|| format!(".{key}")),
    });
    let mut pairs = items(wanted).iter().zip(items(kept)).enumerate();
    in_map.or_else(|| {
        pairs.find_map(|(index, (wanted, kept))| {
            Some(format!("[{index}]{}", dropped_field(wanted, kept)?))
        })
    })
}

async fn until_held(follower: &mut Follower) -> Result<(), Failure> {
    follower.recheck_policy().await?;
    // If a change is held already, take no turn. It would begin that change's release, which we
    // would then leave unattended.
    let seen = follower.refresh().await?;
    let is_pending = seen.record.status.release.is_none()
        && requests::subject(&seen.record, seen.workload()).is_some();
    let now = follower.session.driver.cluster.now().wall;
    if is_pending && let Some(verdict) = Aim::Held.verdict(&seen, Motion::Moving, now) {
        return verdict;
    }
    follower.until(&Aim::Held).await
}

/// Returns the stored record, and kubectl's word for what was done.
async fn save(
    cluster: &Cluster,
    connection: &Connection,
    document: &Document,
) -> Result<(Record, &'static str), Failure> {
    for _ in 0..MAX_ATTEMPTS {
        let (old, new) = merge(cluster, connection, document).await?;
        leave_spec_to_helm(old.as_ref(), &new)?;
        if old.as_ref() == Some(&new) {
            return Ok((new, "unchanged"));
        }
        let saved = match &old {
            Some(old) => store::save(cluster, Some(old), &new).await,
            None => store::create(cluster, new).await,
        };
        match saved {
            Ok(saved) if old.is_some() => return Ok((saved, "configured")),
            Ok(saved) => return Ok((saved, "created")),
            Err(error) if matches!(error.fault, Fault::Conflict | Fault::Exists) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(Failure::error(format!(
        "Rollout {:?} keeps changing, so it was not stored",
        document.name
    )))
}
