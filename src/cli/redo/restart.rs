//! `restart`: replaces every pod, through the steps.

use chrono::SecondsFormat;

use super::{require_no_release, require_rights, workload};
use crate::{
    api::{Pace, Span},
    cli::{
        action::{self, Action},
        connection::Connection,
        failure::Failure,
        follow::{DriveFlags, Follower},
        freeze,
        group::Group,
        names::Names,
    },
    cluster::Api,
    engine::Seen,
    model::{Object, json, template},
};

/// Replace all pods through the Rollout's steps, with the same template
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts restart web --reason 'pick up the new certificate'
  kubectl rollouts restart group/shop")]
pub struct Restart {
    #[command(flatten)]
    pub(super) names: Names,
    #[command(flatten)]
    pub(super) drive: DriveFlags,
}

impl Restart {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        action::run(&self, &self.names, connection).await
    }

    /// Refuses what it can before anything is changed.
    async fn check(&self, follower: &Follower) -> Result<(), Failure> {
        let seen = follower.seen()?;
        require_no_release(seen)?;
        self.drive
            .check_revision(seen.record.status.stable_revision.as_ref())?;
        stable_workload(seen)?;
        freeze::require_none(&follower.session.driver.cluster, &self.drive).await?;
        if seen.record.status.release.is_some() {
            require_rights(&follower.session.driver.cluster, &seen.record).await?;
        }
        follower.preflight(seen).await
    }
}

/// Restart only the stable template. With the new annotation, a held or even a rejected one would
/// count as a new revision, and be released.
fn stable_workload(seen: &Seen) -> Result<&Object, Failure> {
    let workload = workload(seen)?;
    let stable = seen.record.status.stable_revision.as_ref();
    if stable.is_some_and(|stable| stable != workload.revision()) {
        return Err(Failure::error(format!(
            "{workload} has a change to {} that is not released yet, and a restart would release it",
            template::images(workload.template())
        )));
    }
    Ok(workload)
}

async fn restart(follower: &mut Follower, drive: &DriveFlags) -> Result<(), Failure> {
    let now = follower.session.driver.cluster.now().wall;
    let now = now.to_rfc3339_opts(SecondsFormat::Millis, true);
    let restarted = |seen: &Seen| {
        let mut template = stable_workload(seen)?.template().clone();
        let annotation = "kubectl.kubernetes.io/restartedAt";
        json::set(
            &mut template,
            &["metadata", "annotations", annotation],
            &*now,
        );
        Ok(template)
    };
    let revision = follower.set_template(restarted).await?;
    follower.release(&revision, Pace::Staged, drive).await
}

impl Action for Restart {
    const VERB: &str = "restart";

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        follower.refresh().await?;
        self.check(follower).await?;
        restart(follower, &self.drive).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.read_all().await?;
        group.each_named(async |it| self.check(it).await).await?;
        group.preflight().await?;
        group.enrol(|it| it.is_named).await?;
        let record_only = self.drive.without_waiting();
        group
            .each_named(async |it| restart(it, &record_only).await)
            .await?;
        group.pursue(&self.drive).await
    }
}
