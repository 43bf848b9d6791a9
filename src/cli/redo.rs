//! `undo`, `retry` and `restart`: each gives the workload a template, and releases it.
//!
//! The command writes the template itself, with the user's rights. If the template went through the
//! record, anyone who may write a record could have a driver start pods with the driver's rights.

use chrono::SecondsFormat;
use serde_json::Value;

use super::{
    connection::Connection,
    failure::Failure,
    follow::{self, DriveFlags, Follower, aim},
    target::Target,
    verdict::{Aim, Until},
};
use crate::{
    api::{Pace, Revision},
    cluster::{Api, Fault},
    engine::{Seen, movers::Hold},
    model::{Object, json, template},
};

const MAX_ATTEMPTS: usize = 20;

pub fn workload(seen: &Seen) -> Result<&Object, Failure> {
    let unreadable = seen.snapshot.unreadable.first().map(|(_, why)| why.clone());
    seen.workload().ok_or_else(|| {
        Failure::error(
            unreadable.unwrap_or_else(|| format!("{} does not exist", seen.record.workload())),
        )
    })
}

impl Follower {
    /// Writes the template that `make` returns. The write is conditional on a version of the
    /// workload that is held, so Kubernetes cannot roll the template out by itself.
    pub async fn set_template(
        &mut self,
        make: impl Fn(&Seen) -> Result<Value, Failure>,
    ) -> Result<Revision, Failure> {
        for _ in 0..MAX_ATTEMPTS {
            let seen = self.refresh().await?;
            let record = &seen.record;
            let workload = workload(&seen)?;
            if record.spec.disabled || record.is_leaving() {
                return Err(Failure::error(format!(
                    "Rollout {:?} is disabled or being deleted",
                    record.name
                )));
            }
            if seen.observe().inventory().hold == Hold::Absent
                || record.status.stable_revision.is_none()
            {
                self.until(&Aim::Held).await?;
                continue;
            }
            let Some(write) = template::replace(workload, &make(&seen)?) else {
                return Ok(workload.revision().clone());
            };
            match self
                .session
                .driver
                .cluster
                .write(&record.namespace, &write)
                .await
            {
                Ok(written) => {
                    self.session
                        .prime(Seen::new(seen.record, seen.snapshot.with([written])));
                    // Read again: the new template may name other ConfigMaps and Secrets, and in
                    // the Primary style those are part of its revision.
                    return Ok(self::workload(&self.refresh().await?)?.revision().clone());
                }
                Err(error) if error.fault == Fault::Conflict => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Failure::error(
            "the workload keeps changing, so its template was not written",
        ))
    }
}

fn require_no_release(seen: &Seen) -> Result<(), Failure> {
    let name = &seen.record.name;
    match seen.record.status.advancing() {
        Some(release) => Err(Failure::error(format!(
            "a release of {} is in flight",
            release.revision
        ))
        .hint(format!("`kubectl rollouts rollback {name}` ends it."))),
        None => Ok(()),
    }
}

fn template_of(seen: &Seen, revision: &Revision) -> Result<Value, Failure> {
    let observed = seen.observe();
    let mover = observed.mover();
    mover.template(revision).ok_or_else(|| {
        let known: Vec<String> = mover
            .past_revisions()
            .iter()
            .map(ToString::to_string)
            .collect();
        Failure::error(format!(
            "the cluster has no template of revision {revision}"
        ))
        .hint(format!(
            "It has {}. For any other, apply its manifest.",
            known.join(", ")
        ))
    })
}

/// Release an earlier revision again, step by step but without pauses
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts undo web
  kubectl rollouts undo web --to-revision 5d9c7b1e   A revision from \
`kubectl rollouts history web`")]
pub struct Undo {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    /// The revision to go back to; the default is the one before the stable one
    #[arg(long, value_name = "REVISION")]
    to_revision: Option<String>,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Undo {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        follow::run(
            self.name.session(connection).await?,
            self.drive.timeout,
            async |follower| self.undo(follower).await,
        )
        .await
    }

    async fn undo(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh().await?;
        let status = &seen.record.status;
        require_no_release(&seen)?;
        self.drive.check_revision(status.stable_revision.as_ref())?;
        let past = seen.observe().mover().past_revisions();
        let earlier = past.into_iter().find(|it| {
            Some(it) != status.stable_revision.as_ref() && !status.rejected.contains(it)
        });
        let Some(revision) = self.to_revision.clone().map(Revision).or(earlier) else {
            let failure = Failure::error(format!(
                "{} has no earlier revision to go back to",
                seen.record.workload()
            ));
            return Err(failure.hint("Kubernetes keeps as many as spec.revisionHistoryLimit says."));
        };
        let template = template_of(&seen, &revision)?;
        follower.preflight(&seen).await?;
        let revision = follower.set_template(|_| Ok(template.clone())).await?;
        follower
            .release(&revision, Pace::NoPauses, &self.drive)
            .await
    }
}

/// Release a revision again that was rolled back
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts retry web --reason 'the database is back'

It takes the rejected revision that is held, or else the last one that was rolled back.")]
pub struct Retry {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Retry {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        follow::run(
            self.name.session(connection).await?,
            self.drive.timeout,
            async |follower| self.retry(follower).await,
        )
        .await
    }

    async fn retry(&self, follower: &mut Follower) -> Result<(), Failure> {
        let mut seen = follower.refresh().await?;
        require_no_release(&seen)?;
        // The revision is listed as rejected only once its rollback is over.
        if let Some(release) = &seen.record.status.release {
            follower
                .until(&aim(&seen, &release.revision, Until::RolledBack))
                .await?;
            seen = follower.refresh().await?;
        }
        let status = &seen.record.status;
        let live = workload(&seen)?.revision();
        let held = Some(live).filter(|it| status.rejected.contains(it));
        let Some(revision) = held.or(status.rejected.last()) else {
            return Err(Failure::error(format!(
                "{} has no revision that was rolled back",
                seen.record.name
            )));
        };
        self.drive.check_revision(Some(revision))?;
        if held.is_none() && Some(live) != status.stable_revision.as_ref() {
            return Err(Failure::error(format!(
                "{live} waits for its release, and retrying {revision} would overwrite it"
            )));
        }
        follower.preflight(&seen).await?;
        if held.is_none() {
            let template = template_of(&seen, revision)?;
            follower.set_template(|_| Ok(template.clone())).await?;
        }
        follower.release(revision, Pace::Staged, &self.drive).await
    }
}

/// Replace all pods through the Rollout's steps, with the same template
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts restart web --reason 'pick up the new certificate'")]
pub struct Restart {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Restart {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        follow::run(
            self.name.session(connection).await?,
            self.drive.timeout,
            async |follower| self.restart(follower).await,
        )
        .await
    }

    async fn restart(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh().await?;
        require_no_release(&seen)?;
        self.drive
            .check_revision(seen.record.status.stable_revision.as_ref())?;
        let now = follower
            .session
            .driver
            .cluster
            .now()
            .wall
            .to_rfc3339_opts(SecondsFormat::Millis, true);
        let restarted = |seen: &Seen| {
            let workload = workload(seen)?;
            // Restart only the stable template. With the new annotation, a held or even a rejected
            // one would count as a new revision, and be released.
            if seen
                .record
                .status
                .stable_revision
                .as_ref()
                .is_some_and(|stable| stable != workload.revision())
            {
                return Err(Failure::error(format!(
                    "{workload} has a held change, {}, which a restart would release",
                    workload.revision()
                )));
            }
            let mut template = workload.template().clone();
            json::set(
                &mut template,
                &[
                    "metadata",
                    "annotations",
                    "kubectl.kubernetes.io/restartedAt",
                ],
                &*now,
            );
            Ok(template)
        };
        restarted(&seen)?;
        follower.preflight(&seen).await?;
        let revision = follower.set_template(restarted).await?;
        follower.release(&revision, Pace::Staged, &self.drive).await
    }
}
