//! `undo`: releases the revision that ran before, with no pauses.

use futures::future::join_all;

use super::{
    last_release::{self, LastRelease, Standing},
    require_no_release, template_of,
};
use crate::{
    api::{Outcome, Pace, PastRelease, Record, Revision, Span, Spec, Status, check_name},
    cli::{
        action::{self, Action},
        connection::Connection,
        failure::{self, Failure},
        follow::{self, DriveFlags, Follower, aim, subject},
        freeze,
        group::{Group, Member},
        names::Names,
        output::say,
        recap,
        target::{self, Target},
        verdict::{Aim, Until},
    },
    cluster::{
        Cluster,
        store::{self, archive},
    },
    driver::{Driver, protocol::AskError},
    engine::{
        Seen,
        requests::{Command, Refusal},
    },
    preflight,
};

/// `status`, as it would be had the workload's `earlier` releases been those of its own Rollout.
fn with_earlier(status: &Status, earlier: &[PastRelease]) -> Status {
    let mut known = status.clone();
    known.history.splice(..0, earlier.iter().cloned());
    for past in earlier {
        match past.outcome {
            Outcome::Completed | Outcome::Bypassed => {
                known.rejected.retain(|it| *it != past.revision)
            }
            _ => known.reject(&past.revision),
        }
    }
    known
}

/// The revision that ran before the stable one. `past` are those that the cluster has, newest first.
fn earlier_revision(status: &Status, past: Vec<Revision>) -> Option<Revision> {
    let stable = status.stable_revision.as_ref();
    let mut newest_first = status.history.iter().rev();
    let replaced = newest_first
        .find(|it| Some(&it.revision) == stable && it.outcome == Outcome::Completed)
        .filter(|promotion| {
            // After a rollback that came too late, the stable revision replaced the rejected one.
            let before = status.history.iter().rev();
            let mut before = before.filter(|it| it.number < promotion.number);
            let arrival = before.find(|it| it.revision == promotion.from);
            arrival.is_none_or(|it| it.outcome != Outcome::RolledBack)
        })
        .map(|promotion| promotion.from.clone());
    // That one is rejected only if an undo to it was rolled back, and that may be tried again.
    let is_sound = |it: &Revision| Some(it) != stable && !status.rejected.contains(it);
    match replaced {
        Some(replaced) if past.contains(&replaced) || status.rejected.contains(&replaced) => {
            Some(replaced)
        }
        _ => past.into_iter().find(is_sound),
    }
}

fn nothing_to_undo(group: &str) -> Failure {
    let message = format!("no member of group {group:?} runs its last release");
    Failure::error(message).hint("Name a member to take that one back.")
}

/// Release an earlier revision again, step by step but without pauses
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts undo web
  kubectl rollouts undo web --full                   Straight back, with no steps or checks
  kubectl rollouts undo web --to-revision 5d9c7b1e   A revision from \
`kubectl rollouts history web`
  kubectl rollouts undo group/shop                   Each member of the group's last release

No earlier pause holds it up, and a check only by failing.")]
pub struct Undo {
    #[command(flatten)]
    pub(super) names: Names,
    /// The revision to go back to; the default is the one before the stable one
    #[arg(long, value_name = "REVISION")]
    pub(super) to_revision: Option<String>,
    /// Skip all steps and checks, and wait only for readiness and settling
    #[arg(long)]
    pub(super) full: bool,
    #[command(flatten)]
    pub(super) drive: DriveFlags,
}

impl Undo {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        let has_target = self.to_revision.is_some();
        self.names.require_one_for("--to-revision", has_target)?;
        self.names.require(Self::VERB)?;
        let cluster = connection.open().await?;
        if let Some(group) = self.names.group() {
            return Box::pin(self.run_on_group(cluster, group)).await;
        }
        let Some(target) = self.names.one() else {
            return self.run_on_stored(cluster).await;
        };
        let (user, record) = tokio::join!(cluster.user(), target.find(&cluster));
        self.run_on(&Driver::new(cluster, &user), target, record?)
            .await
    }

    async fn run_on_stored(&self, cluster: Cluster) -> Result<(), Failure> {
        let (driver, found) = action::find_in(&self.names, cluster).await?;
        action::run_on(self, &self.names, &driver, found).await
    }

    async fn run_on_group(&self, cluster: Cluster, group: &str) -> Result<(), Failure> {
        let (user, last) = tokio::join!(cluster.user(), LastRelease::read(&cluster, group));
        // A history that cannot be read must not keep the stored members from going back.
        let last = last.unwrap_or_else(|failure| {
            let why = failure.message;
            say(&format!("warning: the group may have more members: {why}"));
            LastRelease::default()
        });
        if last.is_stored() {
            return self.run_on_stored(cluster).await;
        }
        if let Some(member) = last.members_that(Standing::MovedOn).next() {
            let name = &member.entry.name;
            let message = format!(
                "nothing was changed: a newer release of {name} is in flight, or has completed"
            );
            return Err(Failure::error(message).hint(format!(
                "`kubectl rollouts rollback {name}` stops that one, or says how to undo it."
            )));
        }
        let driver = Driver::new(cluster, &user);
        let undo = async |member: &last_release::Member| {
            let target = Target::Workload(member.entry.workload.clone());
            let outcome = self.run_on(&driver, &target, member.record.clone()).await;
            (member.entry.name.clone(), outcome)
        };
        let to_undo = last
            .members
            .iter()
            .filter(|it| it.standing != Standing::Left);
        let mut outcomes = join_all(to_undo.map(&undo)).await;
        outcomes.extend(last.lost.into_iter().map(|(name, why)| (name, Err(why))));
        if outcomes.is_empty() {
            return Err(nothing_to_undo(group));
        }
        failure::sum_up(Self::VERB, outcomes)
    }

    pub(super) async fn run_on(
        &self,
        driver: &Driver,
        target: &Target,
        record: Option<Record>,
    ) -> Result<(), Failure> {
        match record {
            Some(record) => action::run_on(self, &self.names, driver, vec![record.into()]).await,
            None => Box::pin(self.without_rollout(driver, target)).await,
        }
    }

    /// The Rollout that `start` made is gone after its release. This one has no steps, and goes too.
    async fn without_rollout(&self, driver: &Driver, target: &Target) -> Result<(), Failure> {
        let (cluster, workload) = (&driver.cluster, target.workload());
        let earlier = archive::releases_of(cluster, &cluster.namespace, &workload).await?;
        // A bare name may be a mistyped Rollout's, and must not take just any Deployment back.
        let is_meant = !earlier.is_empty()
            || (self.to_revision.is_some() && matches!(target, Target::Workload(_)));
        let is_nameable = check_name(&workload.name, 63).is_ok();
        if !is_meant || !is_nameable || target.read_workload(cluster).await?.is_none() {
            return Err(target.missing(cluster).await);
        }
        let spec = Spec::new(workload.clone(), Vec::new());
        let mut record = Record::new(&cluster.namespace, &workload.name, spec);
        record.status.one_off = true;
        let record = cluster.with_default_backend(record).await?;
        let report = preflight::run_for_way_back(cluster, &record).await?;
        report.refusals.into_iter().next().map_or(Ok(()), Err)?;
        let record = store::create(cluster, record).await?;
        let work = async |follower: &mut Follower| {
            self.name_lines(follower)?;
            let mut outcome = follower.until(&Aim::Held).await;
            if outcome.is_ok() {
                outcome = self.undo(follower, &earlier).await;
            }
            // No release has begun, so it would not remove itself.
            let is_idle =
                |seen: &Seen| subject(seen).is_none() && seen.record.status.release.is_none();
            if !follower.session.is_gone() && follower.session.seen().is_some_and(is_idle) {
                follower.session.ask(&Command::Delete, None).await?;
                follower.until(&Aim::Gone).await?;
            }
            outcome
        };
        follow::run(
            target::session_for(driver, record),
            self.drive.timeout,
            work,
        )
        .await
    }

    /// Where several members print side by side.
    fn name_lines(&self, follower: &mut Follower) -> Result<(), Failure> {
        if self.names.group().is_some() {
            follower.prefix = format!("{}: ", follower.seen()?.record.name);
        }
        Ok(())
    }

    /// `earlier` are the releases of the workload from before this Rollout.
    async fn undo(&self, follower: &mut Follower, earlier: &[PastRelease]) -> Result<(), Failure> {
        let seen = follower.refresh_after_rollback().await?;
        let (record, status) = (&seen.record, &seen.record.status);
        let wanted = self.to_revision.clone().map(Revision);
        // An undo that was interrupted is taken up again.
        if let Some(release) = &status.release
            && release.way_back().is_some()
            && wanted.as_ref().is_none_or(|it| *it == release.revision)
        {
            self.drive.check_revision(Some(&release.from))?;
            return self.go_back(follower, &seen, &release.revision).await;
        }
        require_no_release(&seen)?;
        self.drive.check_revision(status.stable_revision.as_ref())?;
        let past = seen.observe().mover().past_revisions();
        let known = with_earlier(status, earlier);
        let Some(wanted) = wanted.or_else(|| earlier_revision(&known, past)) else {
            let message = format!(
                "{} has no earlier revision to go back to",
                record.workload()
            );
            let hint = "Kubernetes keeps as many as spec.revisionHistoryLimit says.";
            return Err(Failure::error(message).hint(hint));
        };
        // To a revision that never ran for good, it is a release like any other.
        if known.rejected.contains(&wanted) && known.history.iter().all(|it| it.from != wanted) {
            freeze::require_none(&follower.session.driver.cluster, &self.drive).await?;
        }
        let template = template_of(&seen, &wanted)?;
        let stable = status.stable_revision.as_ref();
        if stable != Some(&wanted) && stable == Some(&follower.revision_of(&seen, &template).await?)
        {
            let message = format!("{wanted} differs from the stable revision only in its config");
            let hint = "Put the ConfigMaps and Secrets back as they were, which starts a release.";
            return Err(Failure::error(message).hint(hint));
        }
        follower.preflight_for_way_back(&seen).await?;
        let revision = follower.set_template(|_| Ok(template.clone())).await?;
        self.go_back(follower, &seen, &revision).await
    }

    async fn go_back(
        &self,
        follower: &mut Follower,
        seen: &Seen,
        revision: &Revision,
    ) -> Result<(), Failure> {
        self.request(follower, revision).await?;
        for line in recap::helm_reminder(seen, &follower.place()) {
            say(&format!("{}{line}", follower.prefix));
        }
        Ok(())
    }

    async fn request(&self, follower: &mut Follower, revision: &Revision) -> Result<(), Failure> {
        let command = Command::Undo {
            revision: revision.clone(),
        };
        let drive = DriveFlags {
            ignore_freeze: false,
            ..self.drive.clone()
        };
        if !self.full {
            return follower.request(command, revision, &drive).await;
        }
        let done = aim(follower.seen()?, revision, Until::Gate);
        let full = Command::Release {
            revision: revision.clone(),
            pace: Pace::Full,
        };
        for command in [command, full] {
            match follower
                .session
                .ask(&command, drive.reason.as_deref())
                .await
            {
                // Another driver has ended it already. The verdict says how.
                Err(AskError::Refused(Refusal::NotCurrent(_))) => {
                    return follower.until(&done).await;
                }
                asked => asked?,
            }
        }
        follower.pursue(&done, &drive).await
    }
}

impl Action for Undo {
    const VERB: &str = "undo";
    /// A way back waits for no other member.
    const NEEDS_FELLOWS: bool = false;

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        self.name_lines(follower)?;
        self.undo(follower, &[]).await
    }

    /// A member that the last release left unchanged stays as it is.
    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        for member in &group.members {
            if member.advancing().is_some_and(|it| it.way_back().is_none()) {
                require_no_release(member.follower.seen()?)?;
            }
        }
        let released = group.last_release(Outcome::Completed);
        let still_runs_it = |member: &Member| {
            let stable = member.status().and_then(|it| it.stable_revision.clone());
            stable.is_some_and(|it| released.contains(&(member.name.clone(), it)))
        };
        if !group.members.iter().any(still_runs_it) {
            return Err(nothing_to_undo(&group.name));
        }
        group
            .each(async |member| {
                if !still_runs_it(member) {
                    return Ok(());
                }
                self.undo(&mut member.follower, &[]).await
            })
            .await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn undo_goes_to_what_ran_before_and_never_to_what_was_recalled() {
        // A release is `<from><to><outcome>`. The cluster has the revisions d, c, b and a.
        for (releases, stable, expected) in [
            ("", "d", "c"),
            ("ab+ bc+", "c", "b"),
            ("ab+ bc+ cb-", "c", "b"),
            ("ab+ bc+ cb- cb-", "c", "b"),
            ("ab+ bc+ cd-", "c", "b"),
            ("ab+ bd- bc- cb+", "b", "a"),
        ] {
            let mut status = Status::default();
            for (number, release) in releases.split_whitespace().enumerate() {
                let is_completed = release.ends_with('+');
                let past = json!({
                    "number": number + 1, "from": release[..1], "revision": release[1..2],
                    "outcome": if is_completed { "Completed" } else { "RolledBack" },
                    "started": {"by": "", "at": "2026-01-01T00:00:00Z"},
                    "ended": "2026-01-01T00:00:00Z",
                    "images": "", "step": 0, "approvers": [], "reason": "", "message": "",
                });
                status.archive(serde_json::from_value(past).unwrap(), 10);
                if !is_completed {
                    status.reject(&Revision(release[1..2].to_owned()));
                }
            }
            status.stable_revision = Some(Revision(stable.to_owned()));
            let past = ["d", "c", "b", "a"].map(|it| Revision(it.to_owned()));
            let earlier = earlier_revision(&status, past.to_vec());
            assert_eq!(earlier.unwrap().0, expected, "{releases}");
        }
    }
}
