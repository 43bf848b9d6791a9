//! Drives the releases of what a command has changed, and tells what is to be done if one fails.

use std::cell::Cell;

use futures::{StreamExt, stream::FuturesUnordered};

use super::{effect::Effect, member::Member};
use crate::{
    api::{self, Outcome, Reason, Revision, State},
    cli::{
        failure::{Exit, Failure},
        halt::{self, Halt},
        output::say,
        verdict::{self, Aim, Until},
    },
    engine::Seen,
    model::{json::text, marks},
};

/// How the releases ended, if not all of them well.
pub enum Setback {
    /// What the command changed has to go back.
    GoBack(Failure),
    /// So it has, but for a workload that waits for a person, whom `--on-rollback` would overrule.
    Stalled(Failure),
    /// Everything stays where it is.
    Stay(Failure),
}

/// Drives the releases side by side, until all have got that far or one has failed. `failures` are
/// those so far that give no cause to go back.
pub async fn follow_all(
    members: Vec<&mut Member>,
    goal: Until,
    mut failures: Vec<Failure>,
) -> Result<(), Setback> {
    async fn follow(
        member: &mut Member,
        until: Until,
        goal: Until,
        halt: halt::Listener,
    ) -> (&mut Member, Until, Result<(), Failure>) {
        member.follower.halt = halt;
        let outcome = member.follow(until, goal).await;
        member.follower.halt = halt::Listener::default();
        (member, until, outcome)
    }
    let (halt, mut on_their_way) = (Halt::default(), members.len());
    let mut releases: FuturesUnordered<_> = (members.into_iter())
        .map(|it| follow(it, goal, goal, halt.listener()))
        .collect();
    while on_their_way > 0
        && let Some((member, until, outcome)) = releases.next().await
    {
        if until == goal {
            on_their_way -= 1;
        }
        let reason = member
            .follower
            .session
            .seen()
            .map(|it| it.record.status.reason);
        let Err(failure) = outcome else {
            if reason == Some(Reason::WaitingForApproval) {
                halt.raise();
            }
            // One that waits at its gate for the others can still fail there.
            if until == Until::Gate && !member.follower.session.is_gone() {
                releases.push(follow(member, Until::Done, goal, halt::Listener::default()));
            }
            continue;
        };
        member.reported = failure.release;
        let failure = member.blame(failure);
        match failure.exit {
            Exit::RolledBack => {
                return Err(Setback::GoBack(
                    failures.into_iter().fold(failure, Failure::also),
                ));
            }
            // The rest of its wave would wait for it for ever.
            Exit::NeedsPerson if failure.release.is_some() && member.follower.relay.is_some() => {
                halt.raise()
            }
            // Ours is out already. The others had better go on.
            Exit::NeedsPerson if failure.release.is_some() => {}
            // The member that is in the way has its own failure to tell.
            Exit::NeedsPerson if reason == Some(Reason::GroupBlocked) => halt.raise(),
            // The others wait for the revision that has taken over, which is not ours to drive.
            Exit::Superseded => halt.raise(),
            Exit::NeedsPerson => return Err(member.leave_to_person(failure).await),
            _ => return Err(Setback::Stay(failure)),
        }
        failures.push(failure);
    }
    let failure = failures.into_iter().reduce(Failure::also);
    failure.map_or(Ok(()), |it| Err(Setback::Stay(it)))
}

impl Member {
    /// The others can go back without it only if it leaves their group, which `spec.group` forbids.
    async fn leave_to_person(&mut self, failure: Failure) -> Setback {
        self.follower.print_pod_log();
        if self.set_group(None).await.is_err() || self.group().is_some() {
            return Setback::Stay(failure);
        }
        self.effect = Effect::Nothing;
        Setback::Stalled(failure)
    }

    /// Drives the release of the command's change. It fails as soon as a rollback begins, so that
    /// the other workloads go back at once. `start` itself returns at `command_ends`.
    pub async fn follow(&mut self, until: Until, command_ends: Until) -> Result<(), Failure> {
        let Effect::Changed(revision) = self.effect.clone() else {
            return Ok(());
        };
        let goal = Aim::Release {
            revision: revision.clone(),
            since: self.baseline()?.since,
            until,
        };
        let (prefix, shown) = (self.follower.prefix.clone(), Cell::new(None));
        let place = self.follower.place();
        let judge = |seen: &Seen, motion, now| {
            if let State::AwaitingApproval(release) = seen.state()
                && command_ends == Until::Done
                && shown.replace(Some(release.step)) != Some(release.step)
            {
                let record = &seen.record;
                let group = record.group().map(|name| format!("group/{name}"));
                let name = group.unwrap_or_else(|| record.name.clone());
                let hint = format!("Approve in another terminal: kubectl rollouts promote {name}");
                say(&format!("{prefix}{}", place.aim(&hint)));
            }
            let release = seen.record.status.release.as_ref();
            let ours = release.filter(|it| it.revision == revision);
            match ours.and_then(|it| Some((it, it.ending.as_ref()?))) {
                Some((release, ending))
                    if matches!(ending.outcome, Outcome::RolledBack | Outcome::Cancelled) =>
                {
                    let ended =
                        verdict::ended(&release.title(), ending.outcome, &ending.cause.message);
                    Some(ended.map_err(|failure| failure.reporting(release.number)))
                }
                _ => goal.verdict(seen, motion, now),
            }
        };
        let outcome = self.follower.until_verdict(judge).await;
        match outcome {
            Err(failure) if failure.release.is_none() && self.follower.session.is_gone() => {
                self.noted_outcome(&revision).await.unwrap_or(Err(failure))
            }
            outcome => outcome,
        }
    }

    /// Another driver can end the release and remove the Rollout between two of our looks.
    async fn noted_outcome(&self, revision: &Revision) -> Option<Result<(), Failure>> {
        let workload = self.read_workload().await.ok()??;
        let last = workload.last_release()?;
        // An earlier release of the same revision may have left the note.
        let is_old = self.before.as_ref()?.note.as_ref() == Some(&last);
        if is_old || workload.label(marks::HELD_BY).is_some() {
            return None;
        }
        let outcome = serde_json::from_value(last["outcome"].clone()).ok()?;
        let title = api::title(revision, text(&last["images"]), "");
        (last["revision"] == revision.0)
            .then(|| verdict::ended(&title, outcome, text(&last["message"])))
    }
}
