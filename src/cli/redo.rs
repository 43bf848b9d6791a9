//! `undo`, `retry` and `restart`: each gives the workload a template, and releases it.
//!
//! The command writes the template itself, with the user's rights. If the template went through the
//! record, anyone who may write a record could have a driver start pods with the driver's rights.

use std::collections::BTreeMap;

use chrono::SecondsFormat;
use serde_json::Value;

use super::{
    action::{self, Action},
    connection::Connection,
    failure::Failure,
    follow::{self, DriveFlags, Follower, aim, subject},
    group::{Group, Member},
    names::Names,
    target::{self, Target},
    verdict::{Aim, Until},
};
use crate::{
    api::{Outcome, Pace, Record, Revision, Span, Spec, State, Status, check_name},
    cluster::{Api, Cluster, Fault, store},
    driver::Driver,
    engine::{self, Seen, movers::Hold, requests::Command},
    model::{Kind, Object, Snapshot, json, template},
    preflight,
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
    async fn revision_of(&self, seen: &Seen, template: &Value) -> Result<Revision, Failure> {
        let record = &seen.record;
        let needs = |_: &Snapshot| engine::config_needs(record, template);
        let cluster = &self.session.driver.cluster;
        let config = cluster.gather(&record.namespace, needs).await?;
        // A template whose hash has drifted is known by the ReplicaSet that has it.
        let sets = seen.snapshot.all(Kind::REPLICA_SET).cloned();
        Ok(engine::revision(record, &config.with(sets), template))
    }

    /// Reads live, once no rollback is under way. Until it is over, the revision is not listed as
    /// rejected, and the template may yet be restored.
    async fn refresh_after_rollback(&mut self) -> Result<Seen, Failure> {
        let seen = self.refresh().await?;
        match &seen.record.status.release {
            Some(release) if release.ending.is_some() => {
                self.until(&aim(&seen, &release.revision, Until::RolledBack))
                    .await?;
                self.refresh().await
            }
            _ => Ok(seen),
        }
    }

    /// Writes the template that `make` returns. The write is conditional on a version of the
    /// workload that is held, or else holds it, so Kubernetes cannot roll it out by itself.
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
            let hold = seen.observe().inventory().hold;
            if hold == Hold::Absent || record.status.stable_revision.is_none() {
                self.until(&Aim::Held).await?;
                continue;
            }
            let Some(mut write) = template::replace(workload, &make(&seen)?) else {
                return Ok(workload.revision().clone());
            };
            // The admission policy leaves our own writes alone.
            if hold == Hold::ByPolicy
                && let Some(holding) = seen.observe().mover().hold()
            {
                write = write.and(&holding);
            }
            match self
                .session
                .driver
                .cluster
                .write(&record.namespace, &write)
                .await
            {
                Ok(written) => {
                    // The new template may name other ConfigMaps and Secrets, and in the Primary
                    // style those are part of its revision. Do not take that from a later read of
                    // the workload: by then a driver may have rolled it back.
                    let revision = self.revision_of(&seen, written.template()).await?;
                    let snapshot = seen.snapshot.clone().with([written]);
                    self.session.prime(Seen::new(seen.record, snapshot));
                    self.refresh().await?;
                    return Ok(revision);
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

/// What is left of the preflight while a release is in flight. A template from someone who cannot
/// move traffic would end that release, and then get nowhere.
pub async fn require_rights(cluster: &Cluster, record: &Record) -> Result<(), Failure> {
    let missing = preflight::missing_rights(cluster, record).await?;
    let refusal = preflight::rights::refusal(&record.namespace, &missing);
    refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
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
`kubectl rollouts history web`
  kubectl rollouts undo group/shop                   Each member of the group's last release

No earlier pause holds it up, and a check only by failing.")]
pub struct Undo {
    #[command(flatten)]
    names: Names,
    /// The revision to go back to; the default is the one before the stable one
    #[arg(long, value_name = "REVISION")]
    to_revision: Option<String>,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Undo {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        let has_target = self.to_revision.is_some();
        self.names.require_one_for("--to-revision", has_target)?;
        let Some(target @ Target::Workload(_)) = self.names.one().filter(|_| has_target) else {
            return action::run(&self, &self.names, connection).await;
        };
        self.names.require(Self::VERB)?;
        let cluster = connection.open().await?;
        let (user, record) = tokio::join!(cluster.user(), target.find(&cluster));
        let driver = Driver::new(cluster, &user);
        match record? {
            Some(record) => action::run_on(&self, &self.names, &driver, vec![record.into()]).await,
            None => Box::pin(self.without_rollout(&driver, target)).await,
        }
    }

    /// The Rollout that `start` made is gone after its release. This one has no steps, and goes too.
    async fn without_rollout(&self, driver: &Driver, target: &Target) -> Result<(), Failure> {
        let (cluster, workload) = (&driver.cluster, target.workload());
        let is_nameable = check_name(&workload.name, 63).is_ok();
        if !is_nameable || target.read_workload(cluster).await?.is_none() {
            return Err(target.missing(cluster).await);
        }
        let spec = Spec::new(workload.clone(), Vec::new());
        let mut record = Record::new(&cluster.namespace, &workload.name, spec);
        record.status.one_off = true;
        let record = cluster.with_default_backend(record).await?;
        let report = preflight::run_for_way_back(cluster, &record).await?;
        report.refusals.into_iter().next().map_or(Ok(()), Err)?;
        let record = store::save(cluster, None, &record).await?;
        let work = async |follower: &mut Follower| {
            let mut outcome = follower.until(&Aim::Held).await;
            if outcome.is_ok() {
                outcome = self.undo(follower).await;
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

    async fn undo(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh_after_rollback().await?;
        let (record, status) = (&seen.record, &seen.record.status);
        let wanted = self.to_revision.clone().map(Revision);
        // An undo that was interrupted is taken up again.
        if let Some(release) = &status.release
            && release.way_back().is_some()
            && wanted.as_ref().is_none_or(|it| *it == release.revision)
        {
            self.drive.check_revision(Some(&release.from))?;
            let revision = release.revision.clone();
            let command = Command::Undo { revision };
            return follower
                .request(command, &release.revision, &self.drive)
                .await;
        }
        require_no_release(&seen)?;
        self.drive.check_revision(status.stable_revision.as_ref())?;
        let past = seen.observe().mover().past_revisions();
        let Some(wanted) = wanted.or_else(|| earlier_revision(status, past)) else {
            let message = format!(
                "{} has no earlier revision to go back to",
                record.workload()
            );
            let hint = "Kubernetes keeps as many as spec.revisionHistoryLimit says.";
            return Err(Failure::error(message).hint(hint));
        };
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
        let command = Command::Undo {
            revision: revision.clone(),
        };
        follower.request(command, &revision, &self.drive).await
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
        self.undo(follower).await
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
            let message = format!("no member of group {:?} runs its last release", group.name);
            return Err(Failure::error(message).hint("Name a member to take that one back."));
        }
        group
            .each(async |member| {
                if !still_runs_it(member) {
                    return Ok(());
                }
                self.undo(&mut member.follower).await
            })
            .await
    }
}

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
    names: Names,
    #[command(flatten)]
    drive: DriveFlags,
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
                "{live} waits for its release, and retrying {revision} would overwrite it"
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

/// Replace all pods through the Rollout's steps, with the same template
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts restart web --reason 'pick up the new certificate'
  kubectl rollouts restart group/shop")]
pub struct Restart {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    drive: DriveFlags,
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
            "{workload} has a held change, {}, which a restart would release",
            workload.revision()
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
                status.archive(serde_json::from_value(past).unwrap());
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
