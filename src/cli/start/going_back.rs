//! Taking back all that a command changed, once any part of it has failed.
//!
//! 1. Releases in flight are rolled back, and held changes are dropped.
//! 2. `--on-rollback` runs, with every workload held. It comes before any old pod is started again,
//!    since it may bring back the config that those need.
//! 3. A workload that had finished gets its old revision again, with no steps. Whatever else
//!    `--on-rollback` applied is dropped: `helm rollback` may well go to a revision that never ran.

use std::process::Command as Process;

use serde_json::Value;

use super::{
    child::Interruptions,
    effect::{Baseline, Effect},
    member::{MAX_ATTEMPTS, Member, attending, each},
};
use crate::{
    api::{Outcome, Pace, Revision},
    cli::{
        failure::{Exit, Failure},
        follow::aim,
        output::say,
        redo,
        verdict::Until,
    },
    cluster::{Api, Fault},
    driver::protocol::AskError,
    engine::requests::{self, Command},
    model::{Object, template},
};

/// Returns `cause` with what has become of it. `on_rollback` is the user's command.
pub async fn run(
    members: &mut [Member],
    mut cause: Failure,
    mut on_rollback: Option<Process>,
    interruptions: &mut Interruptions,
) -> Failure {
    if members.iter().all(|it| it.change().is_none()) {
        return cause;
    }
    interruptions.drop_deadline();
    if on_rollback.is_some() && members.iter().any(Member::was_reverted) {
        // A second `helm rollback` would go forward again.
        cause = cause.hint("--on-rollback was not run, as someone has applied the old version.");
        on_rollback = None;
    }
    match take_back(members, &mut cause, on_rollback, interruptions).await {
        Ok(()) => {
            let changed = members.iter().filter(|it| it.change().is_some());
            let names: Vec<String> = changed.map(|it| it.workload.to_string()).collect();
            cause.hint(format!("Back on the old version: {}.", names.join(", ")))
        }
        Err(mut failure) => {
            let what = "not every workload is back on the old version: ";
            failure.message.insert_str(0, what);
            Failure {
                exit: Exit::NeedsPerson,
                ..cause.also(failure)
            }
        }
    }
}

async fn take_back(
    members: &mut [Member],
    cause: &mut Failure,
    on_rollback: Option<Process>,
    interruptions: &mut Interruptions,
) -> Result<(), Failure> {
    let why = cause.message.clone();
    let (busy, mut ours): (Vec<_>, Vec<_>) = members.iter_mut().partition(|it| it.is_busy());
    let work = async {
        let withdraw = async |member: &mut Member| member.withdraw(&why).await;
        let withdrawing = async { Ok(each(reborrow(&mut ours), withdraw).await) };
        // One that is stuck must not keep the others from going back.
        let withdrawn = interruptions.during(withdrawing).await?;
        let mut hooked = Ok(());
        if let Some(mut command) = on_rollback {
            let holding = async { Ok(each(reborrow(&mut ours), Member::hold_for_hook).await) };
            hooked = match interruptions.during(holding).await? {
                Ok(()) => {
                    let running = interruptions.run(&mut command, "the --on-rollback command");
                    attending(reborrow(&mut ours), running).await
                }
                Err(failure) => Err(failure.hint("So --on-rollback was not run.")),
            };
        }
        if let Err(failure) = hooked {
            *cause = cause.clone().also(failure);
        }
        let restore = async |member: &mut Member| member.restore(&why).await;
        let restored = interruptions.during(each(ours, restore)).await;
        withdrawn.and(restored)
    };
    attending(busy, work).await
}

fn reborrow<'a>(members: &'a mut [&mut Member]) -> Vec<&'a mut Member> {
    members.iter_mut().map(|member| &mut **member).collect()
}

impl Member {
    /// Whether its release ended because someone applied the stable template.
    fn was_reverted(&self) -> bool {
        match (self.change(), &self.before, self.follower.session.seen()) {
            (Some(ours), Some(before), Some(seen)) => {
                before.was_reverted(&seen.record.status, ours)
            }
            _ => false,
        }
    }

    async fn withdraw(&mut self, why: &str) -> Result<(), Failure> {
        match self.effect.clone() {
            Effect::Changed(revision) => self.roll_back(&revision, why).await,
            Effect::Escaped(revision) => self.stop_native_rollout(&revision).await,
            Effect::Nothing | Effect::Busy => Ok(()),
        }
    }

    /// Rolls `revision` back if it is held or in flight, and waits for any rollback to end.
    async fn roll_back(&mut self, revision: &Revision, why: &str) -> Result<(), Failure> {
        let Some(seen) = self.look().await? else {
            return Ok(());
        };
        // It may still wait behind the release that it supersedes.
        if let Some(release) = &seen.record.status.release
            && release.revision != *revision
            && seen.workload().map(Object::revision) == Some(revision)
        {
            self.until_ended(release.number).await?;
        }
        let seen = self.follower.seen()?;
        let mut is_innocent = false;
        if requests::subject(&seen.record, seen.workload()) == Some(revision) {
            let command = Command::Rollback {
                revision: revision.clone(),
            };
            match self.follower.session.ask(&command, Some(why)).await {
                Ok(()) => is_innocent = true,
                // It has just finished.
                Err(AskError::Refused(_) | AskError::Gone) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.follower
            .until_seen(|seen| !seen.record.status.is_going_back() && !seen.record.is_leaving())
            .await?;
        if !is_innocent {
            self.follower.print_pod_log();
        }
        // Otherwise the next deploy, with the fix to what did fail, would be refused for this one.
        if is_innocent && self.look().await?.is_some() {
            let revision = revision.clone();
            let command = Command::Acquit { revision };
            self.follower.session.ask(&command, None).await?;
        }
        Ok(())
    }

    /// A workload cannot be held half-way through a rollout of its own, which may never end. With
    /// its old template, Kubernetes takes it back.
    async fn stop_native_rollout(&mut self, revision: &Revision) -> Result<(), Failure> {
        let old = self.old_template()?;
        let cluster = self.follower.session.driver.cluster.clone();
        for _ in 0..MAX_ATTEMPTS {
            let workload = self.read_workload().await?;
            let ours = workload.filter(|it| it.revision() == revision);
            let Some(write) = ours.and_then(|it| template::replace(&it, &old)) else {
                return Ok(());
            };
            match cluster.write(&cluster.namespace, &write).await {
                Err(error) if error.fault == Fault::Conflict => {}
                written => return Ok(written.map(drop)?),
            }
        }
        Err(Failure::error("it keeps changing"))
    }

    fn old_template(&self) -> Result<Value, Failure> {
        let before = self.baseline()?;
        let lost = || Failure::error(format!("the cluster has no template of {}", before.stable));
        before.stable_template.clone().ok_or_else(lost)
    }

    /// Holds the workload, unless it is gone. Fails if someone has deployed it since our command,
    /// as going back would undo that too.
    async fn hold_if_ours(&mut self) -> Result<Option<Baseline>, Failure> {
        let seen = self.look().await?;
        let Some(workload) = self.workload_in(seen.as_ref()).await? else {
            return Ok(None);
        };
        let (before, live) = (self.baseline()?, workload.revision());
        let old = before.stable_template.as_ref();
        let is_ours = live == self.change().unwrap_or(&before.live)
            || before.is_stable(&workload)
            || old.is_some_and(|old| template::replace(&workload, old).is_none());
        if !is_ours {
            let message = format!("{workload} has been changed again, to {live}");
            return Err(Failure::error(message));
        }
        self.hold().await.map(Some)
    }

    async fn hold_for_hook(&mut self) -> Result<(), Failure> {
        // One that the command made has no old version, and may be too broken to hold.
        if self.before.is_none() {
            return Ok(());
        }
        self.before_hook = self.hold_if_ours().await?;
        if self.change().is_none() && self.before_hook.is_some() {
            self.before.clone_from(&self.before_hook);
        }
        Ok(())
    }

    /// Gives the workload its old template, and releases that if it is not what runs.
    async fn restore(&mut self, why: &str) -> Result<(), Failure> {
        let held = if self.before_hook.is_some() {
            self.hold_after_hook().await?
        } else if self.change().is_some() && !self.is_back().await? {
            self.hold_if_ours().await?
        } else {
            None
        };
        let Some(now) = held else {
            return Ok(());
        };
        let (old, stable) = (self.old_template()?, self.baseline()?.stable.clone());
        let revision = self.follower.set_template(|_| Ok(old.clone())).await?;
        if now.stable == stable {
            return Ok(());
        }
        if now.stable != revision {
            self.release_straight(&revision, why).await?;
        }
        if revision != stable {
            return Err(Failure::error("it has its old template, but other config"));
        }
        Ok(())
    }

    /// None if `--on-rollback` has left nothing to do.
    async fn hold_after_hook(&mut self) -> Result<Option<Baseline>, Failure> {
        if self.read_workload().await?.is_none() {
            return Ok(None);
        }
        let now = self.hold().await?;
        let before_hook = self.before_hook.as_ref().map(|it| &it.live);
        if before_hook == Some(&now.live) {
            return Ok(self.change().map(|_| now));
        }
        let workload = redo::workload(self.follower.seen()?)?;
        if !self.baseline()?.is_stable(workload) {
            say(&format!(
                "warning: --on-rollback gave {workload} {} ({}), which is not the old version. \
                 That is dropped, so your tool's history does not match what runs.",
                now.live,
                template::images(workload.template())
            ));
        }
        Ok(Some(now))
    }

    /// Whether a rollback has left nothing to do, which saves holding the workload again.
    async fn is_back(&self) -> Result<bool, Failure> {
        let (before, workload) = (self.baseline()?, self.read_workload().await?);
        let last = self.follower.seen()?.record.status.history.last();
        Ok(workload.is_some_and(|it| before.is_stable(&it))
            && last.is_some_and(|it| it.outcome == Outcome::RolledBack && it.from == before.stable))
    }

    /// An undo that is promoted fully: no pause or check stands in its way.
    async fn release_straight(&mut self, revision: &Revision, why: &str) -> Result<(), Failure> {
        let done = aim(self.follower.seen()?, revision, Until::Done);
        let undo = Command::Undo {
            revision: revision.clone(),
        };
        let full = Command::Release {
            revision: revision.clone(),
            pace: Pace::Full,
        };
        for command in [undo, full] {
            self.follower.session.ask(&command, Some(why)).await?;
        }
        self.allow_release();
        self.follower.until(&done).await
    }
}
