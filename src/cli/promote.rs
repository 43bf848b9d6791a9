//! `promote`, of a Rollout or of a group.

use super::{
    action::{self, Action},
    connection::Connection,
    failure::Failure,
    follow::{DriveFlags, Follower, aim, subject},
    group::{Group, Member},
    names::Names,
    output::say,
    verdict::{self, Until},
};
use crate::{
    api::{HeldWeight, Mark, Pace, Progress, Reason, Release, Revision, Span, Stage, State, Stop},
    driver::protocol::AskError,
    engine::{
        Seen,
        requests::{Command, Refusal, weights::Change},
    },
};

const PASSED_ALREADY: &str = "That gate was passed already.";

/// Whether the revision is stable already, or its release is advancing and is `far_enough`.
fn has_reached(seen: &Seen, revision: &Revision, far_enough: impl Fn(&Release) -> bool) -> bool {
    let status = &seen.record.status;
    let release = status.advancing().filter(|it| it.revision == *revision);
    release.is_some_and(far_enough) || status.stable_revision.as_ref() == Some(revision)
}

/// Pass the gate that a release waits at, and drive to the next one
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts promote web
  kubectl rollouts promote web --step 2 --reason 'graphs look fine'   Safe to repeat in a script
  kubectl rollouts promote deploy/web --full
  kubectl rollouts promote group/shop   So does the name of any member

If no gate has been reached yet, it drives there, passes none and exits 1.")]
pub struct Promote {
    #[command(flatten)]
    names: Names,
    /// Pass only this step's gate; succeeds if it was passed already
    #[arg(long, value_name = "N", conflicts_with = "full")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..))]
    step: Option<u8>,
    /// Skip all pauses and checks, but never readiness or settling
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    drive: DriveFlags,
}

impl Promote {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let has_revision = self.drive.revision.is_some();
        self.names.require_one_for("--revision", has_revision)?;
        action::run(&self, &self.names, connection).await
    }

    async fn promote(&self, follower: &mut Follower) -> Result<(), Failure> {
        let seen = follower.refresh().await?;
        let record = &seen.record;
        let step = self.step.map(usize::from);
        self.require_step(record.steps().len())?;
        // A script that repeats `--step N` must not take the way back for its own release.
        if (record.status.is_recalling() || (step.is_some() && subject(&seen).is_none()))
            && let Some(recalled) = record.status.last_recalled()
        {
            self.drive.check_revision(Some(&recalled.revision))?;
            return verdict::ended_as(recalled);
        }
        let Some(revision) = subject(&seen) else {
            self.at_rest(&seen)?;
            return follower.until_serving(&self.drive).await;
        };
        self.drive.check_revision(Some(revision))?;
        follower.preflight(&seen).await?;
        if record
            .status
            .release
            .as_deref()
            .is_none_or(Release::is_before_commit)
        {
            follower.require_thaw(revision, &self.drive).await?;
        }
        if self.full {
            return follower.release(revision, Pace::Full, &self.drive).await;
        }
        let release = record
            .status
            .advancing()
            .filter(|it| it.revision == *revision);
        let gate = release
            .filter(|release| step.is_none_or(|step| release.step == step))
            .and_then(|release| release.gate.as_ref());
        let is_past = |release: &Release| {
            release.stage > Stage::Steps || step.is_some_and(|step| step < release.step)
        };
        let next_gate = aim(&seen, revision, Until::Gate);
        if let State::Stopped(release, Stop::AtWeight(held)) = seen.state()
            && step.is_none_or(|step| release.step == step)
        {
            let command = go_on_from(release, held);
            return follower.request(command, revision, &self.drive).await;
        }
        if let Some(gate) = gate {
            let command = Command::Approve {
                revision: revision.clone(),
                visit: gate.visit,
            };
            match follower
                .session
                .ask(&command, self.drive.reason.as_deref())
                .await
            {
                // Someone else approved first. For a script that names its step, that is a success.
                Err(AskError::Refused(Refusal::GateGone))
                    if step.is_some() && has_reached(follower.seen()?, revision, is_past) =>
                {
                    say(PASSED_ALREADY)
                }
                asked => asked?,
            }
            return follower.pursue(&next_gate, &self.drive).await;
        }
        if release.is_some_and(is_past) {
            say(PASSED_ALREADY);
            return follower.pursue(&next_gate, &self.drive).await;
        }
        if !self.drive.no_wait {
            follower
                .until(&aim(&seen, revision, Until::AnyGate))
                .await?;
            if follower.session.is_gone() || follower.seen()?.record.status.release.is_none() {
                return Ok(());
            }
        }
        Err(self.not_reached())
    }

    fn require_step(&self, steps: usize) -> Result<(), Failure> {
        match self.step {
            Some(step) if usize::from(step) > steps => Err(Failure::usage(format!(
                "there is no step {step}: the plan has {steps}"
            ))),
            _ => Ok(()),
        }
    }

    fn not_reached(&self) -> Failure {
        let gate = self.step.map_or_else(
            || "a gate".to_owned(),
            |step| format!("the gate of step {step}"),
        );
        Failure::error(format!(
            "the release had not reached {gate}, so nothing was approved"
        ))
    }

    /// The outcome of `promote` when there is no revision to promote.
    fn at_rest(&self, seen: &Seen) -> Result<(), Failure> {
        let status = &seen.record.status;
        if let Some((release, ending)) = status
            .release
            .as_ref()
            .and_then(|it| Some((it, it.ending.as_ref()?)))
        {
            return verdict::ended(&release.title(), ending.outcome, &ending.cause.message)
                .map_err(|failure| failure.reporting(release.number));
        }
        if let Some(revision) = seen
            .workload()
            .map(|it| it.revision())
            .filter(|it| status.rejected.contains(it))
        {
            return Err(verdict::rejected(&seen.record, revision));
        }
        match status.history.last() {
            // A script that repeats `--step N` learns how the release ended.
            Some(last) if self.step.is_some() => {
                self.drive.check_revision(Some(&last.revision))?;
                verdict::ended_as(last)
            }
            _ => Err(Failure::error(format!(
                "{} has no release in flight, so there is nothing to promote",
                seen.record.name
            ))),
        }
    }
}

impl Action for Promote {
    const VERB: &str = "promote";
    const APPLIES_TO: Option<fn(&Seen) -> bool> = Some(|seen| subject(seen).is_some());

    fn timeout(&self) -> Option<Span> {
        self.drive.timeout
    }

    async fn alone(&self, follower: &mut Follower) -> Result<(), Failure> {
        self.promote(follower).await
    }

    async fn together(&self, group: &mut Group) -> Result<(), Failure> {
        group.read_all().await?;
        if self.drive.revision.is_some()
            && let Some(named) = group.only_named()
        {
            match named.subject() {
                Some(revision) if rollback_under_way(named).is_none() => {
                    self.drive.check_revision(Some(revision))?
                }
                // That revision's release is over, whatever the others are doing by now.
                _ => return self.promote(&mut named.follower).await,
            }
        }
        group
            .each(async |it| rollback_under_way(it).map_or(Ok(()), Err))
            .await?;
        if !group.has_change() {
            let ended = |it: &&mut Member| Some(it.status()?.history.last()?.ended);
            let named = group.members.iter_mut().filter(|it| it.is_named);
            return match named.max_by_key(ended) {
                Some(latest) => self.promote(&mut latest.follower).await,
                None => Ok(()),
            };
        }
        let changed = group.members.iter().filter(|it| it.subject().is_some());
        let mut steps = 0;
        for seen in changed.filter_map(Member::seen) {
            steps = steps.max(seen.record.steps().len());
            // An approval of the others would count for this one too, once it goes on.
            if let State::Stopped(_, stop) = seen.state()
                && !matches!(stop, Stop::AtWeight(_))
            {
                return Err(AskError::Refused(Refusal::Stopped(seen.record.name.clone())).into());
            }
        }
        self.require_step(steps)?;
        group.preflight().await?;
        let thaw = async |member: &mut Member| match member.subject().cloned() {
            Some(it) if member.advancing().is_none_or(Release::is_before_commit) => {
                member.follower.require_thaw(&it, &self.drive).await
            }
            _ => Ok(()),
        };
        group.each(thaw).await?;
        if self.full {
            let record_only = self.drive.without_waiting();
            // That is the only way to ship a member with no pods, and says nothing of the others.
            let is_for_one = group.only_named().is_some_and(|it| is_changed_at_zero(it));
            let promote = async |member: &mut Member| match member.subject().cloned() {
                Some(it) if member.is_named || !is_for_one => {
                    (member.follower.release(&it, Pace::Full, &record_only)).await
                }
                _ => Ok(()),
            };
            group.each(promote).await?;
            return group.pursue(&self.drive).await;
        }
        if group
            .members
            .iter()
            .any(|it| release_from_hold(it).is_some())
        {
            let why = self.drive.reason.as_deref();
            let go_on = async |member: &mut Member| match release_from_hold(member) {
                Some(command) => Ok(member.follower.session.ask(&command, why).await?),
                None => Ok(()),
            };
            group.each(go_on).await?;
            return group.pursue(&self.drive).await;
        }
        self.pass_gate(group).await
    }
}

impl Promote {
    async fn pass_gate(&self, group: &mut Group) -> Result<(), Failure> {
        let wanted = self.step.map(usize::from);
        let current = current_step(group);
        let is_past = match current {
            Some(current) => wanted.is_some_and(|wanted| wanted < current),
            None => {
                let mut changed = group.members.iter().filter(|it| it.subject().is_some());
                changed.all(|it| it.advancing().is_some())
            }
        };
        if is_past {
            say(PASSED_ALREADY);
            return group.pursue(&self.drive).await;
        }
        if let Some(step) = current
            && wanted.is_none_or(|wanted| wanted == step)
            && is_at_gate(group, step)
        {
            self.approve(group, step).await?;
            return group.pursue(&self.drive).await;
        }
        if !self.drive.no_wait {
            group.follow(Until::AnyGate).await?;
            if !group.has_change() {
                return Ok(());
            }
        }
        Err(self.not_reached())
    }

    /// The first approval counts for all. The others get theirs too, or one whose driver has yet to
    /// copy it would seem to be at the next gate.
    async fn approve(&self, group: &mut Group, step: usize) -> Result<(), Failure> {
        let mut is_approved = false;
        for member in &mut group.members {
            let Some(command) = approval(member, step) else {
                continue;
            };
            let why = self.drive.reason.as_deref();
            match member.follower.session.ask(&command, why).await {
                Ok(()) => is_approved = true,
                Err(AskError::Refused(_) | AskError::Gone) if is_approved => {}
                // Someone else approved first. For a script that names its step, that is a success.
                Err(AskError::Refused(Refusal::GateGone))
                    if self.step.is_some()
                        && (member.advancing())
                            .is_some_and(|it| it.step > step || it.stage > Stage::Steps) =>
                {
                    is_approved = true;
                    say(PASSED_ALREADY);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

fn go_on_from(release: &Release, held: &HeldWeight) -> Command {
    Command::Weight {
        revision: release.revision.clone(),
        change: Change::Promote(held.weight),
    }
}

/// The command that takes a member on from a weight that a person has set, if it is at one.
fn release_from_hold(member: &Member) -> Option<Command> {
    let release = member.advancing()?;
    Some(go_on_from(release, release.held_weight.as_ref()?))
}

fn is_changed_at_zero(member: &Member) -> bool {
    let is_at_zero = |seen: &Seen| seen.observe().inventory().desired == 0;
    member.subject().is_some() && member.seen().is_some_and(is_at_zero)
}

/// What to report if the member is rolling back, and has no newer change to promote.
fn rollback_under_way(member: &Member) -> Option<Failure> {
    let status = member.status()?;
    if status.is_recalling() {
        return verdict::ended_as(status.last_recalled()?).err();
    }
    let release = status.release.as_ref()?;
    let ending = release
        .ending
        .as_ref()
        .filter(|_| member.subject().is_none())?;
    let ended = verdict::ended(&release.title(), ending.outcome, &ending.cause.message);
    Some(ended.err()?.reporting(release.number))
}

/// The command that passes the member's gate, if it is at that of this step.
fn approval(member: &Member, step: usize) -> Option<Command> {
    let release = member
        .advancing()
        .filter(|it| it.step == step && !it.is_ahead_of_group())?;
    Some(Command::Approve {
        revision: release.revision.clone(),
        visit: release.gate.as_ref()?.visit,
    })
}

/// The step whose gate is to be passed next. That is the furthest, as a member with a shorter plan stays
/// behind. But one that has joined late stops at gates that the others have passed.
fn current_step(group: &Group) -> Option<usize> {
    let step = |member: &Member| {
        let release = member.advancing().filter(|it| it.stage == Stage::Steps)?;
        Some(release.step)
    };
    let is_pausing = |member: &&Member| {
        let reason = member.status().map(|it| it.reason);
        matches!(
            reason,
            Some(Reason::WaitingForApproval | Reason::TimedPause)
        )
    };
    let members = group.members.iter();
    let pausing = members.clone().filter(is_pausing).filter_map(step).min();
    pausing.or_else(|| members.filter_map(step).max())
}

/// A member has its gate as soon as it arrives. The group has it only once all have.
fn is_at_gate(group: &Group, step: usize) -> bool {
    let has_arrived = |member: &Member| match member.seen().zip(member.advancing()) {
        Some((seen, release)) => Progress::of(&seen.record, release).reached >= Mark::Step(step),
        None => member.subject().is_none(),
    };
    let mut members = group.members.iter();
    members.clone().all(has_arrived) && members.any(|it| approval(it, step).is_some())
}
