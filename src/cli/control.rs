//! `pause` and `continue`.

use super::{
    action::{self, Action},
    connection::Connection,
    failure::Failure,
    follow::{DriveFlags, Follower, subject},
    group::Group,
    names::Names,
    output::say,
    verdict::Aim,
};
use crate::{
    api::{Revision, Span, Stage},
    engine::{Seen, requests::Command},
};

/// Stop a release where it is, or keep the next one from starting
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts pause web --reason 'incident in progress'
  kubectl rollouts pause --all

A rollback still works while it is paused.")]
pub struct Pause {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Pause {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        action::run(&self, &self.names, connection).await
    }
}

impl Action for Pause {
    const VERB: &str = "pause";
    /// They wait for a member that is paused.
    const NEEDS_FELLOWS: bool = false;

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh_unless_in_flight().await?;
        self.drive
            .check_revision(subject(&seen).or(seen.workload().map(|it| it.revision())))?;
        follower
            .session
            .ask(&Command::Pause, self.drive.reason.as_deref())
            .await?;
        if seen
            .record
            .status
            .release
            .is_some_and(|it| it.stage >= Stage::Commit)
        {
            say(
                "The old pods are going already, so this release will finish. The next one will \
                     not start.",
            );
        }
        follower.pursue(&Aim::Quiet, &self.drive).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.each_named(async |it| self.alone(it).await).await
    }
}

/// Go on with a release that is paused, has stalled, or was given a weight
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts continue web
  kubectl rollouts continue group/shop

It passes no gate: `promote` does that.")]
pub struct Continue {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Continue {
    /// Or the planned weight would come back when the freeze ends, with nobody there.
    async fn require_thaw(&self, follower: &mut Follower) -> Result<(), Failure> {
        let release = follower.seen()?.record.status.advancing();
        let held = release.filter(|it| it.held_weight.is_some());
        match held.map(|it| it.revision.clone()) {
            Some(revision) => follower.require_thaw(&revision, &self.drive).await,
            None => Ok(()),
        }
    }

    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        action::run(&self, &self.names, connection).await
    }

    /// The revision that is to go on.
    fn check(&self, seen: &Seen) -> Result<Revision, Failure> {
        let live = seen.workload().map(|it| it.revision());
        let revision = subject(seen).or(live).cloned().unwrap_or_default();
        self.drive.check_revision(Some(&revision))?;
        if seen.record.spec.paused && seen.record.helm_release.is_none() {
            say(
                "Clearing spec.paused. A manifest that sets it will pause the Rollout again when \
                 it is applied.",
            );
        }
        Ok(revision)
    }
}

impl Action for Continue {
    const VERB: &str = "continue";

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh().await?;
        let revision = self.check(&seen)?;
        if subject(&seen).is_none() && seen.record.status.release.is_none() {
            let why = self.drive.reason.as_deref();
            follower.session.ask(&Command::Continue, why).await?;
            return follower.until_serving(&self.drive).await;
        }
        follower.preflight(&seen).await?;
        self.require_thaw(follower).await?;
        follower
            .request(Command::Continue, &revision, &self.drive)
            .await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.read_all().await?;
        group
            .each_named(async |it| self.check(it.seen()?).map(drop))
            .await?;
        group.preflight().await?;
        group
            .each_named(async |it| self.require_thaw(it).await)
            .await?;
        let why = self.drive.reason.as_deref();
        let ask = async |it: &mut Follower| Ok(it.session.ask(&Command::Continue, why).await?);
        group.each_named(ask).await?;
        if !group.has_change() {
            group
                .each_named(async |it| it.until_serving(&self.drive).await)
                .await?;
        }
        group.pursue(&self.drive).await
    }
}
