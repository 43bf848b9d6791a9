//! Storing and deleting Rollouts.

use super::{
    failure::Failure,
    follow::{self, Drive, Follower},
    output::{self, say},
    plan,
    target::{self, Target},
    verdict::{Aim, Motion},
};
use crate::{
    api::{Record, Span},
    cluster::{Cluster, Connection, Fault, store},
    driver::Driver,
    engine::requests::{self, Command},
    manifest::{Document, Files},
    preflight,
};

const MOST_ATTEMPTS: usize = 20;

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

/// The Rollouts in the files. It says what it passes over.
pub fn documents(files: &Files) -> Result<Vec<Document>, Failure> {
    if files.is_empty() {
        return Err(Failure::usage("name a file with -f"));
    }
    let input = files.read()?;
    if !input.others.is_empty() {
        let titles: Vec<String> = input.others.iter().map(|it| it.title()).collect();
        say(&format!(
            "Passing over other kinds, which are for kubectl: {}",
            crate::api::clip(&titles.join(", "))
        ));
    }
    Ok(input.rollouts)
}

/// The stored record, if there is one, and what it would become.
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
                .home_for(Record::new(
                    namespace,
                    &document.name,
                    document.spec.clone(),
                ))
                .await?
        }
    };
    new.resource.iter_mut().for_each(|it| it.invalid = None);
    if new.status.requests.delete.is_some() {
        let failure = Failure::error(format!("Rollout {:?} is being deleted", new.name));
        return Err(failure.hint(format!(
            "`kubectl rollouts delete {}` finishes that.",
            new.name
        )));
    }
    (new.spec, new.labels, new.status.one_off) =
        (document.spec.clone(), document.labels.clone(), false);
    Ok((old, new))
}

impl Apply {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let documents = documents(&self.files)?;
        let cluster = connection.open(true).await?;
        // All are checked before any is stored.
        let mut checked: Vec<Record> = Vec::new();
        for document in &documents {
            let (_, new) = merge(&cluster, connection, document).await?;
            if let Some(twin) = checked.iter().find(|it| {
                it.namespace == new.namespace
                    && it.spec.workload_ref.is_same(&new.spec.workload_ref)
            }) {
                return Err(Failure::usage(format!(
                    "{}: Rollout {:?} has the same workload",
                    document.origin, twin.name
                )));
            }
            if !new.spec.disabled {
                let mut report = preflight::run(&cluster, &new, None).await?;
                report.allow_missing_objects();
                plan::require(&report)?;
            }
            checked.push(new);
        }
        let driver = Driver::new(cluster.clone(), &cluster.user().await);
        for document in &documents {
            let (record, deed) = save(&cluster, connection, document).await?;
            output::print(&format!("rollout/{} {deed}", record.name))?;
            follow::run(
                target::session_for(&driver, record),
                self.timeout,
                async |follower| {
                    // A turn would begin the release of a change that is held, and then leave it.
                    let seen = follower.look().await?;
                    let is_pending = seen.record.status.release.is_none()
                        && requests::subject(&seen.record, seen.workload()).is_some();
                    match Aim::Held
                        .verdict(&seen, Motion::Moving)
                        .filter(|_| is_pending)
                    {
                        Some(verdict) => verdict,
                        None => follower.until(&Aim::Held).await,
                    }
                },
            )
            .await?;
        }
        Ok(())
    }
}

async fn save(
    cluster: &Cluster,
    connection: &Connection,
    document: &Document,
) -> Result<(Record, &'static str), Failure> {
    for _ in 0..MOST_ATTEMPTS {
        let (old, new) = merge(cluster, connection, document).await?;
        if old.as_ref() == Some(&new) {
            return Ok((new, "unchanged"));
        }
        match store::save(cluster, old.as_ref(), &new).await {
            Ok(saved) => {
                return Ok((
                    saved,
                    if old.is_some() {
                        "configured"
                    } else {
                        "created"
                    },
                ));
            }
            Err(error) if matches!(error.fault, Fault::Conflict | Fault::Exists) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(Failure::error(format!(
        "Rollout {:?} keeps changing, so it was not stored",
        document.name
    )))
}

/// Roll back what is in flight, give the workload back and forget the Rollout
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts delete web

A change that is still held does not ship: the workload gets its stable template back.")]
pub struct Delete {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    #[command(flatten)]
    drive: Drive,
}

impl Delete {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let work = async |follower: &mut Follower| {
            let seen = follower.look().await?;
            self.drive.check(
                requests::subject(&seen.record, seen.workload()).or(seen
                    .record
                    .status
                    .stable_revision
                    .as_ref()),
            )?;
            follower
                .session
                .ask(&Command::Delete, self.drive.reason.as_deref())
                .await?;
            if self.drive.no_wait {
                return Ok(());
            }
            follower.until(&Aim::Gone).await?;
            output::print(&format!("rollout/{} deleted", seen.record.name))
        };
        follow::run(
            self.name.session(connection).await?,
            self.drive.timeout,
            work,
        )
        .await
    }
}
