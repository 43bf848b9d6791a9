//! `rollback`, of a Rollout, of its group, or of many.

use std::cell::Cell;

use futures::future::join_all;

use super::{
    action,
    connection::Connection,
    failure::{self, Failure},
    follow::{self, DriveFlags, Follower, aim, subject},
    halt::Halt,
    names::{self, Found, Name, Names},
    output::say,
    recap,
    redo::last_release::{LastRelease, Standing},
    show,
    target::{self, Target},
    verdict::Until,
};
use crate::{
    api::{Outcome, PastRelease, Reason, Record, Revision, Time},
    cluster::{Api, Cluster},
    driver::{Driver, Session},
    engine::{Seen, requests::Command},
    text::{Place, between},
};

/// End the release in flight, and give all traffic back to the stable revision
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts rollback web --reason 'errors are up'
  kubectl rollouts rollback web --no-wait   Withdraws the traffic, and leaves the clean-up for later
  kubectl rollouts rollback group/shop      So does the name of any member

At rest it does nothing: `undo` goes back to an earlier revision.")]
pub struct Rollback {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    drive: DriveFlags,
}

/// What the rollbacks of one command know of each other.
#[derive(Default)]
struct Lot {
    has_acted: Cell<bool>,
    /// A Rollout that was named had a change, so its fellows go back through no fault of their own.
    has_culprit: Cell<bool>,
    /// One could not be rolled back, and the others must not wait for it.
    failure: Halt,
}

impl Rollback {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        self.names.require("roll back")?;
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        let cluster = connection.open().await?;
        let (driver, named) = match action::find_in(&self.names, cluster.clone()).await {
            Ok(found) => found,
            Err(failure) => return Err(self.explain_missing(&cluster, failure).await),
        };
        self.run_on(driver, named).await
    }

    /// Someone who asks for this may believe that a release of `start` is still in flight.
    async fn explain_missing(&self, cluster: &Cluster, failure: Failure) -> Failure {
        if let Some(group) = self.names.group() {
            return group_still_serving(cluster, group).await.unwrap_or(failure);
        }
        let Some(target) = self.names.one() else {
            return failure;
        };
        let Ok((None, entries)) = show::history_of(cluster, target).await else {
            return failure;
        };
        let live = target.read_workload(cluster).await.ok().flatten();
        let is_live = |past: &&PastRelease| live.iter().any(|it| *it.revision() == past.revision);
        let last = entries.last().map(|it| &it.release).filter(is_live);
        let name = target.workload().to_string();
        match last.and_then(|last| still_serving(last, &name, cluster.now().wall)) {
            Some([what, way_back]) => Failure::error(what).hint(way_back),
            None => failure,
        }
    }

    /// Takes back this revision and its group, for a `wait` that was interrupted.
    pub async fn of_revision(
        driver: Driver,
        name: &str,
        revision: &Revision,
        why: &str,
    ) -> Result<(), Failure> {
        let rollback = Self {
            names: Name::One(Target::Rollout(name.to_owned())).into(),
            drive: DriveFlags {
                revision: Some(revision.0.clone()),
                reason: Some(why.to_owned()),
                ..DriveFlags::default()
            },
        };
        let named = rollback.names.find(&driver.cluster).await?;
        rollback.run_on(driver, named).await
    }

    async fn run_on(&self, driver: Driver, named: Vec<Found>) -> Result<(), Failure> {
        if let (Some(_), [found]) = (self.names.one(), &named[..])
            && !self.takes_others(&driver, found).await?
        {
            let session = self.open(&driver, found.clone()).await?;
            let work = async |follower: &mut Follower| {
                let seen = follower.refresh_unless_in_flight().await?;
                self.roll_back(follower, &seen, &self.drive).await
            };
            return follow::run(session, self.drive.timeout, work).await;
        }
        self.roll_back_all(&driver, named).await
    }

    /// Whether the Rollout may be in a group that `--revision` does not rule out.
    async fn takes_others(&self, driver: &Driver, found: &Found) -> Result<bool, Failure> {
        let Some(wanted) = &self.drive.revision else {
            return Ok(found.may_have_fellows());
        };
        let (Some(_), Ok(record)) = (&found.group, &found.record) else {
            return Ok(false);
        };
        let mut follower = Follower::new(target::session_for(driver, record.clone()));
        let seen = follower.refresh_unless_in_flight().await?;
        Ok(to_roll_back(&seen).is_some_and(|it| it.0 == *wanted))
    }

    async fn open(&self, driver: &Driver, found: Found) -> Result<Session, Failure> {
        let (namespace, why) = (&driver.cluster.namespace, self.drive.reason.as_deref());
        target::session_to_go_back(driver, namespace, found.record, why).await
    }

    /// Each goes back by itself, and all at once. None waits for another to be found, read or written.
    async fn roll_back_all(&self, driver: &Driver, named: Vec<Found>) -> Result<(), Failure> {
        let (cluster, lot) = (&driver.cluster, Lot::default());
        let each = async |found: Found| {
            let name = found.name.clone();
            let outcome = self.roll_back_one(driver, found, &lot).await;
            (name, outcome.inspect_err(|_| lot.failure.raise()))
        };
        let fellows = async {
            if self.names.group().is_some() || self.names.all {
                return Vec::new();
            }
            match names::with_fellows(cluster, named.clone()).await {
                Ok(all) => join_all(all.into_iter().filter(|it| !it.is_named).map(&each)).await,
                Err(failure) => {
                    lot.failure.raise();
                    vec![("the other members".to_owned(), Err(failure))]
                }
            }
        };
        let (mut outcomes, fellows) =
            tokio::join!(join_all(named.iter().cloned().map(&each)), fellows);
        outcomes.extend(fellows);
        if !lot.has_acted.get() && outcomes.iter().all(|(_, outcome)| outcome.is_ok()) {
            let records = named.iter().flat_map(|it| &it.record);
            let lines = records.filter_map(|it| last_still_serving(it, cluster.now().wall));
            lines.flatten().for_each(|line| say(&line));
            say("No release is in flight, so nothing was rolled back.");
        }
        match &outcomes[..] {
            [(_, outcome)] if self.names.name.is_some() => outcome.clone(),
            _ => failure::sum_up("roll back", outcomes),
        }
    }

    async fn roll_back_one(&self, driver: &Driver, found: Found, lot: &Lot) -> Result<(), Failure> {
        if !found.may_be_driven(&driver.cluster).await? {
            return Ok(());
        }
        let (prefix, is_named) = (format!("{}: ", found.name), found.is_named);
        // `--revision` is that of the named member, and has been checked.
        let drive = DriveFlags {
            revision: self.drive.revision.clone().filter(|_| is_named),
            ..self.drive.clone()
        };
        let work = async |follower: &mut Follower| {
            follower.prefix = prefix;
            follower.halt = lot.failure.listener();
            let seen = follower.refresh_unless_in_flight().await?;
            let status = &seen.record.status;
            // An undo is no part of the group's release.
            if !is_named && status.way_back().is_some() && !status.is_recalling() {
                return Ok(());
            }
            if to_roll_back(&seen).is_none() {
                return follower.until_serving(&drive).await;
            }
            lot.has_acted.set(true);
            lot.has_culprit.set(lot.has_culprit.get() || is_named);
            self.roll_back(follower, &seen, &drive).await?;
            // Otherwise the deploy that mends the named member would be refused for this one.
            if let Some(revision) = subject(&seen).cloned()
                && !is_named
                && lot.has_culprit.get()
                && status.advancing().is_none_or(|it| it.stall.is_none())
                && !status.is_recalling()
                && !follower.session.is_gone()
            {
                let acquit = Command::Acquit { revision };
                follower.session.ask(&acquit, None).await.ok();
            }
            Ok(())
        };
        follow::run(self.open(driver, found).await?, drive.timeout, work).await
    }

    async fn roll_back(
        &self,
        follower: &mut Follower,
        seen: &Seen,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        let status = &seen.record.status;
        if status.is_recalling() {
            drive.check_revision(to_roll_back(seen))?;
            if drive.no_wait {
                return Ok(());
            }
            let recalled = subject(seen).cloned().unwrap_or_default();
            return follower.until(&aim(seen, &recalled, Until::Done)).await;
        }
        let Some(revision) = to_roll_back(seen) else {
            let stable = status.stable_revision.as_ref();
            if let Some(stable) = stable.filter(|it| drive.revision.as_ref() == Some(&it.0)) {
                let message =
                    format!("{stable} is the stable revision, so nothing was rolled back");
                let hint = format!("`kubectl rollouts undo {}` goes back.", seen.record.name);
                return Err(Failure::error(message).hint(hint));
            }
            let now = follower.session.driver.cluster.now().wall;
            match last_still_serving(&seen.record, now) {
                Some(lines) => lines.iter().for_each(|line| say(line)),
                None => {
                    say("No release is in flight, so nothing was rolled back.");
                    say(&format!(
                        "To go back from the version that is serving: kubectl rollouts undo {}",
                        seen.record.name
                    ));
                }
            }
            return follower.until_serving(drive).await;
        };
        drive.check_revision(Some(revision))?;
        follower
            .session
            .ask(
                &Command::Rollback {
                    revision: revision.clone(),
                },
                drive.reason.as_deref(),
            )
            .await?;
        let until = if drive.no_wait {
            Until::Withdrawn
        } else {
            Until::RolledBack
        };
        follower.until(&aim(seen, revision, until)).await?;
        // The first read left the workload out, to save time.
        for line in loose_ends(follower.session.seen().unwrap_or(seen), &follower.place()) {
            say(&format!("{}{line}", follower.prefix));
        }
        // A failure had begun this rollback already, but now a person has asked for it too.
        if let Some(release) = &status.release
            && release
                .ending
                .as_ref()
                .is_some_and(|it| it.cause.reason != Reason::RollbackRequested)
        {
            follower.mark_reported(release.number).await;
        }
        Ok(())
    }
}

/// What could still bring the version back that `seen` was releasing.
fn loose_ends(seen: &Seen, place: &Place) -> Vec<String> {
    let mut lines = recap::helm_reminder(seen, place);
    if seen.record.status.one_off {
        lines.push("Nothing keeps this version from being deployed again.".to_owned());
    }
    lines
}

/// That the version of this release serves, and the command that goes back from it.
fn still_serving(last: &PastRelease, name: &str, now: Time) -> Option<[String; 2]> {
    let (new, old, ago) = (last.title(), last.old_title(), between(last.ended, now));
    let is_new = matches!(last.outcome, Outcome::Completed | Outcome::Bypassed) && !last.went_back;
    is_new.then(|| {
        [
            format!(
                "{new} is still serving. Its release ended {ago} ago, so nothing was rolled back."
            ),
            format!("To go back to {old} now: kubectl rollouts undo {name} --full"),
        ]
    })
}

/// The same for a group whose Rollouts are gone.
async fn group_still_serving(cluster: &Cluster, group: &str) -> Option<Failure> {
    let last = LastRelease::read(cluster, group).await.ok()?;
    // The person then means that newer release, and an undo of this one would take a good one back.
    if last.members_that(Standing::MovedOn).next().is_some() {
        return None;
    }
    let serving = last.members_that(Standing::RunsIt).filter_map(|member| {
        let [what, _] = still_serving(
            &member.entry.release,
            &member.entry.name,
            cluster.now().wall,
        )?;
        Some(Failure::error(what))
    });
    let failure = serving.reduce(Failure::also)?;
    Some(failure.hint(format!(
        "To go back now: kubectl rollouts undo group/{group} --full"
    )))
}

fn last_still_serving(record: &Record, now: Time) -> Option<[String; 2]> {
    let is_stable =
        |it: &&PastRelease| record.status.stable_revision.as_ref() == Some(&it.revision);
    still_serving(
        record.status.history.last().filter(is_stable)?,
        &record.name,
        now,
    )
}

/// The revision that is held or in flight, or whose rollback is under way.
fn to_roll_back(seen: &Seen) -> Option<&Revision> {
    let status = &seen.record.status;
    if status.is_recalling() {
        return status.history.last().map(|it| &it.revision);
    }
    subject(seen).or(status.release.as_ref().map(|it| &it.revision))
}
