//! One of the workloads that a command is run for: holding it, seeing what the command did to it,
//! and giving it back.

use std::time::Duration;

use futures::future;

use super::{
    effect::{Baseline, Effect},
    flags,
};
use crate::{
    api::{Cause, Reason, Record, Revision, State, WorkloadRef},
    cli::{
        failure::{Exit, Failure},
        follow::{Follower, aim},
        output::say,
        redo,
        target::{self, Target},
        verdict::{Aim, Motion, Until},
    },
    cluster::store,
    driver::{Driver, protocol::Role},
    engine::{
        Seen,
        requests::{self, Command},
    },
    model::{Object, marks},
};

pub const MAX_ATTEMPTS: usize = 20;
/// How long we stay, at the end, for an earlier release to get its routes back.
const MEND_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Member {
    pub workload: WorkloadRef,
    pub follower: Follower,
    /// None until it is held, and for a workload that the command made.
    pub before: Option<Baseline>,
    pub effect: Effect,
    /// The number of the release whose failure our exit code tells.
    pub reported: Option<u64>,
    /// How it was held for `--on-rollback`, if that was to run.
    pub before_hook: Option<Baseline>,
    /// This process made its Rollout.
    pub is_new: bool,
    is_paused_by_us: bool,
}

impl Member {
    /// Stores the record if it is new. `prefix` begins each line of progress.
    pub async fn new(driver: &Driver, record: Record, prefix: String) -> Result<Self, Failure> {
        let is_new = record.uid.is_empty();
        let record = if is_new {
            store::create(&driver.cluster, record).await?
        } else {
            record
        };
        let workload = record.workload().clone();
        let mut follower = Follower::new(target::session_for(driver, record));
        follower.prefix = prefix;
        Ok(Self {
            workload,
            follower,
            before: None,
            effect: Effect::Nothing,
            reported: None,
            before_hook: None,
            is_new,
            is_paused_by_us: false,
        })
    }

    /// The revision that the command gave it.
    pub fn change(&self) -> Option<&Revision> {
        match &self.effect {
            Effect::Changed(revision) | Effect::Escaped(revision) => Some(revision),
            Effect::Nothing | Effect::Busy => None,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.effect == Effect::Busy
    }

    pub fn is_one_off(&self) -> bool {
        let seen = self.follower.session.seen();
        seen.is_some_and(|it| it.record.status.one_off)
    }

    pub fn baseline(&self) -> Result<&Baseline, Failure> {
        let unheld = || Failure::error(format!("{} was not held", self.workload));
        self.before.as_ref().ok_or_else(unheld)
    }

    /// The command's change, if nobody has begun to release it.
    pub fn held_change(&self) -> Option<&Revision> {
        let (Effect::Changed(revision), Some(before)) = (&self.effect, &self.before) else {
            return None;
        };
        let status = &self.follower.session.seen()?.record.status;
        (!before.has_begun(status, revision)).then_some(revision)
    }

    /// A live read. None once the Rollout is gone: a later one of its name is someone else's.
    pub async fn look(&mut self) -> Result<Option<Seen>, Failure> {
        let session = &mut self.follower.session;
        if !session.is_gone() && !session.refresh().await? {
            // Only a turn lets the session know.
            session.set_role(Role::Drive);
            session.turn().await?;
        }
        Ok(session.seen().filter(|_| !session.is_gone()).cloned())
    }

    pub async fn read_workload(&self) -> Result<Option<Object>, Failure> {
        let target = Target::Workload(self.workload.clone());
        target
            .read_workload(&self.follower.session.driver.cluster)
            .await
    }

    /// The workload with the revision that its Rollout knows it by, if it has one.
    pub async fn workload_in(&self, seen: Option<&Seen>) -> Result<Option<Object>, Failure> {
        match seen.and_then(Seen::workload) {
            Some(workload) => Ok(Some(workload.clone())),
            None => self.read_workload().await,
        }
    }

    /// Holds the workload, and keeps any release from starting until [`Self::allow_release`]. If its
    /// Rollout has removed itself, it gets another.
    pub async fn hold(&mut self) -> Result<Baseline, Failure> {
        self.follower.recheck_policy().await?;
        loop {
            let Some(seen) = self.look().await? else {
                self.renew().await?;
                continue;
            };
            let status = &seen.record.status;
            if seen.record.is_leaving() {
                self.follower.until(&Aim::Gone).await?;
            } else if seen.record.spec.disabled {
                let (name, workload) = (&seen.record.name, &self.workload);
                let message = format!("Rollout {name:?} is disabled, so {workload} cannot be held");
                return Err(Failure::error(message));
            } else if let Some(release) = &status.release
                && !release.is_before_commit()
            {
                // Its end could give the workload back while the command runs.
                self.postpone_release();
                self.until_ended(release.number).await?;
            } else if status.stable_revision.is_none() {
                redo::workload(&seen)?;
                self.allow_release();
                self.follower.until(&Aim::Held).await?;
            } else {
                self.postpone_release();
                // Between releases a takeover disturbs nobody, and any other driver would start one.
                if status.release.is_none() {
                    self.follower.session.set_role(Role::TakeOver);
                }
                self.follower.until(&Aim::Held).await?;
                self.follower.until(&Aim::Quiet).await?;
                return Baseline::of(self.follower.seen()?);
            }
        }
    }

    async fn renew(&mut self) -> Result<(), Failure> {
        let driver = self.follower.session.driver.clone();
        let old = &self.follower.seen()?.record;
        let mut record = flags::one_off(&driver.cluster, old.spec.clone()).await?;
        // A hold that the old one left is taken over only under its name.
        record.name.clone_from(&old.name);
        self.follower.leave(None).await;
        self.follower = Self::new(&driver, record, self.follower.prefix.clone())
            .await?
            .follower;
        self.reported = None;
        Ok(())
    }

    pub fn postpone_release(&mut self) {
        let session = &mut self.follower.session;
        let message = format!(
            "the change is held until the command of {} has ended",
            session.driver.me().name
        );
        session.postpone(Some(Cause::new(Reason::CommandRunning, message)));
    }

    pub fn allow_release(&mut self) {
        self.follower.session.postpone(None);
    }

    pub async fn until_ended(&mut self, number: u64) -> Result<(), Failure> {
        self.follower
            .until_seen(|seen| {
                let release = seen.record.status.release.as_ref();
                release.is_none_or(|it| it.number != number)
            })
            .await
    }

    /// Finds out what the command did.
    pub async fn inspect(&mut self) -> Result<(), Failure> {
        // The command may have deleted the Rollout, as when a chart no longer renders it. That
        // leaves the hold in place.
        if self.look().await?.is_none()
            && let Some(workload) = self.read_workload().await?
            && workload.label(marks::HELD_BY) == Some(&self.follower.seen()?.record.name)
        {
            let since = self.hold().await?.since;
            self.before.iter_mut().for_each(|it| it.since = since);
        }
        if self.look().await?.is_some() {
            // Lets the engine notice a lifted hold.
            self.follower.session.set_role(Role::Drive);
            self.follower.until(&Aim::Quiet).await?;
        }
        let seen = self.look().await?;
        let Some(workload) = self.workload_in(seen.as_ref()).await? else {
            say(&format!("{} was deleted.", self.workload));
            return Ok(());
        };
        let last = self.follower.seen()?;
        self.effect = self.baseline()?.effect(&workload, last, seen.is_none());
        let has_let_go = seen.is_none_or(|it| it.record.is_leaving() || it.record.spec.disabled);
        if has_let_go && self.change().is_none() {
            let message = format!(
                "{} was given back while the command ran, which drops any change to its template",
                self.workload
            );
            return Err(Failure::error(message).hint("Run it again."));
        }
        Ok(())
    }

    /// Pauses an earlier release whose end would give the workload back while the command runs.
    pub async fn pause_one_off(&mut self) -> Result<(), Failure> {
        let is_moving = matches!(
            self.follower.seen()?.state(),
            State::Stepping(_) | State::Finishing(_)
        );
        if is_moving && self.is_one_off() {
            self.follower.session.ask(&Command::Pause, None).await?;
            self.is_paused_by_us = true;
        }
        Ok(())
    }

    /// If this fails, the release says that it is paused.
    pub async fn lift_our_pause(&mut self) {
        if !std::mem::take(&mut self.is_paused_by_us) {
            return;
        }
        let Ok(Some(Seen { record, .. })) = self.look().await else {
            return;
        };
        // `Continue` would also forgive a failure that came meanwhile, and clear `spec.paused`.
        let release = record.status.release.as_ref();
        if !record.spec.paused && release.is_none_or(|it| it.stall.is_none()) {
            self.follower
                .session
                .ask(&Command::Continue, None)
                .await
                .ok();
        }
    }

    /// Waits until a workload that the command has made serves. There is nothing to stage.
    pub async fn await_first_version(&mut self) -> Result<(), Failure> {
        self.follower.until(&Aim::Held).await?;
        let seen = self.follower.seen()?;
        let live = aim(seen, redo::workload(seen)?.revision(), Until::Done);
        self.follower.until(&live).await
    }

    /// Removes a Rollout that `start` made, unless it has a change to see through.
    pub async fn give_back(&mut self) -> Result<(), Failure> {
        // A rollback is under way if the command applied the stable template, or deleted something.
        if let Some(seen) = self.look().await?
            && let Some(release) = &seen.record.status.release
            && release.ending.is_some()
        {
            self.until_ended(release.number).await?;
        }
        let Some(seen) = self.look().await? else {
            return Ok(());
        };
        let (record, status) = (&seen.record, &seen.record.status);
        if record.is_leaving() {
            return self.follower.until(&Aim::Gone).await;
        }
        if let Some(revision) = requests::subject(record, seen.workload()) {
            if self.is_busy() && status.release.is_some() {
                // The command may have reset its routes. How it goes on is not ours to report.
                let mended = aim(&seen, revision, Until::AnyGate);
                let mending = tokio::time::timeout(MEND_TIMEOUT, self.follower.until(&mended));
                mending.await.ok();
            }
            return Ok(());
        }
        // Another `start` has taken over from us, and needs the hold for its own command.
        let me = self.follower.session.driver.me();
        let is_wanted = self.before.is_some() && status.driver.as_ref().is_some_and(|it| it != me);
        if status.one_off && !is_wanted {
            self.follower.session.ask(&Command::Delete, None).await?;
            return self.follower.until(&Aim::Gone).await;
        }
        if !is_wanted {
            self.set_group(None).await?;
        }
        self.allow_release();
        self.follower.until(&Aim::Quiet).await
    }

    /// Names the workload in a failure, if there are several.
    pub fn blame(&self, mut failure: Failure) -> Failure {
        if !failure.message.starts_with(&self.workload.to_string()) {
            failure.message.insert_str(0, &self.follower.prefix);
        }
        failure
    }

    pub fn escape(&self) -> Option<Failure> {
        let Effect::Escaped(revision) = &self.effect else {
            return None;
        };
        let message = format!(
            "{} got past the gates: Kubernetes rolled {revision} out by itself, as the workload \
             was replaced or lost its hold while the command ran",
            self.workload
        );
        Some(Failure::new(Exit::NeedsPerson, message))
    }
}

/// Drives these Rollouts for as long as `work` takes, so that holds and routes are put back and
/// checks are judged. What goes wrong meanwhile shows in what is done with them next.
pub async fn attending<'a, T>(
    members: impl IntoIterator<Item = &'a mut Member>,
    work: impl Future<Output = T>,
) -> T {
    let drive = async |member: &mut Member| {
        let until_gone = |_: &Seen, motion, _| (motion == Motion::Gone).then_some(Ok(()));
        while member.follower.until_verdict(until_gone).await.is_err() {
            member.follower.session.due().await;
        }
    };
    let driving = async {
        future::join_all(members.into_iter().map(&drive)).await;
        future::pending().await
    };
    tokio::select! {
        outcome = work => outcome,
        never = driving => never,
    }
}

/// Does `work` on each member side by side, and lets all finish. The error has every failure.
pub async fn each<'a>(
    members: impl IntoIterator<Item = &'a mut Member>,
    work: impl AsyncFn(&mut Member) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let run = async |member: &mut Member| work(member).await.map_err(|it| member.blame(it));
    let outcomes = future::join_all(members.into_iter().map(&run)).await;
    let failures = outcomes.into_iter().filter_map(Result::err);
    failures.reduce(Failure::also).map_or(Ok(()), Err)
}
