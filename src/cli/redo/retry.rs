//! `retry`: releases a revision again that was rolled back.

use std::collections::BTreeMap;

use super::{require_no_release, template_of, workload};
use crate::{
    api::{Outcome, Pace, Revision, Span, State},
    cli::{
        action::{self, Action},
        connection::Connection,
        failure::Failure,
        follow::{DriveFlags, Follower},
        freeze,
        group::{Group, Member},
        names::Names,
    },
    engine::Seen,
    model::template,
};

/// Release a revision again that was rolled back
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts retry web --reason 'the database is back'
  kubectl rollouts retry group/shop

It takes the rejected revision that is held, or else the last one that was rolled back. \
The members of a group that went back together go out together.")]
pub struct Retry {
    #[command(flatten)]
    pub(super) names: Names,
    #[command(flatten)]
    pub(super) drive: DriveFlags,
}

impl Retry {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        action::run(&self, &self.names, connection).await
    }

    /// The revision to release again, if the Rollout is named by itself.
    fn choose(&self, seen: &Seen) -> Result<Revision, Failure> {
        require_no_release(seen)?;
        let status = &seen.record.status;
        let live = workload(seen)?.revision();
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
                "{} waits for its release, and retrying {revision} would overwrite it",
                template::images(workload(seen)?.template())
            )));
        }
        Ok(revision.clone())
    }

    /// The revision to release again for each member that has one, by its name.
    fn choose_all(&self, group: &mut Group) -> Result<BTreeMap<String, Revision>, Failure> {
        let mut rolled_back = group.last_release(Outcome::RolledBack);
        let mut chosen = BTreeMap::new();
        if let Some(named) = group.only_named() {
            let own = (named.name.clone(), self.choose(named.follower.seen()?)?);
            if !rolled_back.contains(&own) {
                rolled_back.clear();
            }
            chosen.extend([own]);
        }
        for member in &group.members {
            let last = rolled_back.iter().find(|(name, _)| *name == member.name);
            let revision = match (member.follower.seen()?.state(), last) {
                (State::Rejected(held), _) if member.is_named || last.is_some() => held,
                (State::Stable { revision, .. }, Some((_, last))) if last != revision => last,
                _ => continue,
            };
            chosen
                .entry(member.name.clone())
                .or_insert(revision.clone());
        }
        Ok(chosen)
    }
}

/// Gives the workload the template of a revision that was rolled back, and releases it.
async fn release_again(
    follower: &mut Follower,
    revision: &Revision,
    drive: &DriveFlags,
) -> Result<(), Failure> {
    let seen = follower.seen()?;
    if workload(seen)?.revision() != revision {
        let template = template_of(seen, revision)?;
        follower.set_template(|_| Ok(template.clone())).await?;
    }
    follower.release(revision, Pace::Staged, drive).await
}

/// Whether the last thing that happened to the Rollout was a rollback.
fn was_rolled_back(seen: &Seen) -> bool {
    match seen.state() {
        State::Rejected(_) | State::RollingBack(..) => true,
        State::Stable { last, .. } => {
            last.is_some_and(|it| it.outcome == Outcome::RolledBack)
                || seen.record.status.last_recalled().is_some()
        }
        _ => false,
    }
}

impl Action for Retry {
    const VERB: &str = "retry";
    const APPLIES_TO: Option<fn(&Seen) -> bool> = Some(was_rolled_back);

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh_after_rollback().await?;
        let revision = self.choose(&seen)?;
        freeze::require_none(&follower.session.driver.cluster, &self.drive).await?;
        follower.preflight(&seen).await?;
        release_again(follower, &revision, &self.drive).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.read_all().await?;
        let settle = async |it: &mut Member| it.follower.refresh_after_rollback().await.map(drop);
        group.each(settle).await?;
        let chosen = self.choose_all(group)?;
        if chosen.is_empty() {
            let name = &group.name;
            let message = format!("the last release of group {name:?} was not rolled back");
            return Err(Failure::error(message));
        }
        let check = async |member: &mut Member| {
            let seen = member.follower.seen()?;
            match chosen.get(&member.name) {
                Some(revision) if workload(seen)?.revision() != revision => {
                    template_of(seen, revision)?;
                }
                None if member.subject().is_none() => return Ok(()),
                _ => {}
            }
            freeze::require_none(&member.follower.session.driver.cluster, &self.drive).await?;
            member.follower.preflight(seen).await
        };
        group.each(check).await?;
        group.enrol(|it| chosen.contains_key(&it.name)).await?;
        let record_only = self.drive.without_waiting();
        let release = async |member: &mut Member| match chosen.get(&member.name) {
            Some(revision) => release_again(&mut member.follower, revision, &record_only).await,
            None => Ok(()),
        };
        group.each(release).await?;
        group.pursue(&self.drive).await
    }
}
