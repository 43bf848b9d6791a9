//! Commands that give the workload a template and release it.
//!
//! The template is written here, with the caller's rights. It never passes through the record, or
//! whoever can write a record could run pods with a driver's.

use chrono::SecondsFormat;
use serde_json::Value;

use super::{
    control::aim,
    failure::Failure,
    follow::{self, Drive, Follower},
    target::Target,
    verdict::{Aim, Until},
};
use crate::{
    api::{Pace, Revision},
    cluster::{Api, Connection, Fault},
    engine::{
        Seen,
        movers::{self, Hold},
        requests::Command,
    },
    model::{Object, json, template},
};

const MOST_ATTEMPTS: usize = 20;

pub fn workload(seen: &Seen) -> Result<&Object, Failure> {
    let unreadable = seen.snapshot.unreadable.first().map(|(_, why)| why.clone());
    seen.workload().ok_or_else(|| {
        Failure::error(
            unreadable.unwrap_or_else(|| format!("{} does not exist", seen.record.workload())),
        )
    })
}

impl Follower {
    /// Writes the template that `make` gives, to a workload that is held at that very moment.
    pub async fn set_template(
        &mut self,
        make: impl Fn(&Seen) -> Result<Value, Failure>,
    ) -> Result<Revision, Failure> {
        for _ in 0..MOST_ATTEMPTS {
            let seen = self.look().await?;
            let (record, workload) = (&seen.record, workload(&seen)?);
            if record.spec.disabled || record.is_leaving() {
                return Err(Failure::error(format!(
                    "Rollout {:?} is disabled or being deleted",
                    record.name
                )));
            }
            if movers::mover(record, &seen.snapshot).inventory().hold == Hold::Absent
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
                    // The new template may name other config, which is part of its revision.
                    return Ok(self::workload(&self.look().await?)?.revision().clone());
                }
                Err(error) if error.fault == Fault::Conflict => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Failure::error(
            "the workload keeps changing, so its template was not written",
        ))
    }

    pub async fn release(
        &mut self,
        revision: &Revision,
        pace: Pace,
        drive: &Drive,
    ) -> Result<(), Failure> {
        self.request(
            Command::Release {
                revision: revision.clone(),
                pace,
            },
            revision,
            drive,
        )
        .await
    }
}

fn require_rest(seen: &Seen) -> Result<(), Failure> {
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
    let mover = movers::mover(&seen.record, &seen.snapshot);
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
  kubectl rollouts undo web --to-revision 5d9c7b1e   A revision from `kubectl rollouts history web`")]
pub struct Undo {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    /// The revision to go back to; the default is the one before the stable one
    #[arg(long, value_name = "REVISION")]
    to_revision: Option<String>,
    #[command(flatten)]
    drive: Drive,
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
        let seen = follower.look().await?;
        let status = &seen.record.status;
        require_rest(&seen)?;
        self.drive.check(status.stable_revision.as_ref())?;
        let past = movers::mover(&seen.record, &seen.snapshot).past_revisions();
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
    drive: Drive,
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
        let mut seen = follower.look().await?;
        require_rest(&seen)?;
        // The rejection is on record only once the rollback is over.
        if let Some(release) = &seen.record.status.release {
            follower
                .until(&aim(&seen, &release.revision, Until::RolledBack))
                .await?;
            seen = follower.look().await?;
        }
        let (status, live) = (&seen.record.status, workload(&seen)?.revision());
        let held = Some(live).filter(|it| status.rejected.contains(it));
        let Some(revision) = held.or(status.rejected.last()) else {
            return Err(Failure::error(format!(
                "{} has no revision that was rolled back",
                seen.record.name
            )));
        };
        self.drive.check(Some(revision))?;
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
    drive: Drive,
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
        let seen = follower.look().await?;
        require_rest(&seen)?;
        self.drive
            .check(seen.record.status.stable_revision.as_ref())?;
        let now = follower
            .session
            .driver
            .cluster
            .now()
            .wall
            .to_rfc3339_opts(SecondsFormat::Millis, true);
        let restarted = |seen: &Seen| {
            let workload = workload(seen)?;
            // With a new annotation, a rejected template would pass for a new revision.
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
