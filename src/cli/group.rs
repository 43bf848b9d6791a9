//! Drives the members of a group side by side, for a command, and ends with one exit code.
//!
//! The engine keeps them in step, but decides for one at a time. A member that nobody drives would
//! keep the others waiting for ever.

use futures::future::join_all;
use tokio::sync::watch;

use super::{
    failure::{Exit, Failure},
    follow::{self, DriveFlags, Follower},
    halt::{Halt, Listener},
    output::say,
    recap,
    verdict::{Aim, Until},
};
use crate::{
    api::{Join, Outcome, Pace, PastRelease, Release, Revision, Span, State, Status},
    driver::{Session, protocol::Role},
    engine::{Seen, requests::Command},
    view::View,
};

pub struct Group {
    pub name: String,
    pub members: Vec<Member>,
    /// Why each of the others cannot be driven, such as a damaged record.
    pub lost: Vec<Failure>,
}

pub struct Member {
    pub name: String,
    pub follower: Follower,
    /// False if it is only in the group of one that the command names.
    pub is_named: bool,
    /// How many of its releases had ended when the command began.
    since: u64,
    /// The number of the release whose failure our exit code tells.
    reported: Option<u64>,
}

impl Member {
    pub fn new(name: String, session: Session, is_named: bool) -> Self {
        let since = session.seen().map(|it| it.record.status.releases_ended());
        let mut follower = Follower::new(session);
        follower.prefix = format!("{name}: ");
        Self {
            name,
            follower,
            is_named,
            since: since.unwrap_or_default(),
            reported: None,
        }
    }

    /// None once its Rollout is gone.
    pub fn seen(&self) -> Option<&Seen> {
        let session = &self.follower.session;
        session.seen().filter(|_| !session.is_gone())
    }

    pub fn status(&self) -> Option<&Status> {
        Some(&self.seen()?.record.status)
    }

    pub fn advancing(&self) -> Option<&Release> {
        self.status()?.advancing()
    }

    /// The revision in flight, or else the change that awaits release.
    pub fn subject(&self) -> Option<&Revision> {
        follow::subject(self.seen()?)
    }

    /// Whether a third revision is about to take over from the release in flight.
    pub fn has_newer_template(&self) -> bool {
        let live = self.seen().and_then(Seen::workload).map(|it| it.revision());
        let both = self.advancing().zip(live);
        both.is_some_and(|(release, live)| ![&release.revision, &release.from].contains(&live))
    }

    /// What there is to follow. None for a member that is unchanged.
    pub fn aim(&self, until: Until) -> Option<Aim> {
        let (seen, status) = (self.seen()?, self.status()?);
        let last = status.history.last();
        let (revision, since) = match (seen.state(), last) {
            // The way back completes, and must not pass for a success.
            (_, Some(last)) if status.is_recalling() => {
                (&last.revision, last.number.saturating_sub(1))
            }
            (State::Rejected(revision), _) => (revision, self.since),
            (state, _) => {
                let in_flight = state.release().map(|it| &it.revision);
                // Another driver may have ended it since the command began.
                let ended = last.filter(|it| it.number > self.since);
                let revision = self.subject().or(in_flight);
                (revision.or(ended.map(|it| &it.revision))?, self.since)
            }
        };
        Some(Aim::Release {
            revision: revision.clone(),
            since,
            until,
        })
    }

    pub async fn follow(&mut self, until: Until) -> Result<(), Failure> {
        match self.aim(until) {
            Some(aim) => self.follower.until(&aim).await,
            None => Ok(()),
        }
    }

    pub async fn preflight(&mut self) -> Result<(), Failure> {
        match self.subject() {
            Some(_) => self.follower.preflight(self.follower.seen()?).await,
            None => Ok(()),
        }
    }

    /// Watches an unchanged member until `all_done`. True if it gets a change before that.
    async fn await_change(&mut self, all_done: impl Future<Output = ()>) -> bool {
        let has_change = |seen: &Seen| follow::subject(seen).map(|_| Ok(()));
        tokio::select! {
            biased;
            () = all_done => false,
            Ok(()) = self.follower.observe_until(has_change) => true,
        }
    }

    /// Drives a member that waits for the others until `all_done`. True if it has to go back, or to
    /// be given back.
    async fn stand_by(
        &mut self,
        all_done: impl Future<Output = ()>,
        failure: &Halt,
    ) -> Result<bool, Failure> {
        if self.advancing().is_none() {
            self.follower.halt = failure.listener();
            return Ok(self.seen().is_some_and(|it| it.record.is_leaving()));
        }
        self.follower.halt = Listener::default();
        let has_turned = |seen: &Seen| seen.record.status.advancing().is_none();
        tokio::select! {
            biased;
            () = all_done => {}
            turned = self.follower.until_seen(has_turned) => turned?,
        }
        self.follower.halt = failure.listener();
        // The last of the others may have failed a moment ago. The next turn reads live.
        if self.follower.halt.is_raised() && self.advancing().is_some() {
            self.follower.session.set_role(Role::Drive);
            self.follower.until(&Aim::Quiet).await?;
        }
        Ok(self.advancing().is_none())
    }

    /// Whether the member is rolling back only because another does, or has.
    fn follows_another(&self) -> bool {
        let status = self.follower.session.seen().map(|it| &it.record.status);
        let last = status.and_then(|it| it.last_recalled().or(it.history.last()));
        last.is_some_and(|it| it.reason.is_from_fellow())
    }
}

impl Group {
    /// Runs a command's work, and then gives up driving, also after a failure, a signal or the
    /// timeout.
    pub async fn run(
        mut self,
        timeout: Option<Span>,
        work: impl AsyncFnOnce(&mut Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let finished = follow::interruptible(timeout, work(&mut self)).await;
        let members = self.members.iter_mut();
        // After a signal or the timeout, the exit code tells of no release.
        let is_told = finished.is_ok();
        join_all(members.map(|it| it.follower.leave(it.reported.filter(|_| is_told)))).await;
        let mut outcome = match finished {
            Ok(outcome) => outcome,
            Err(interruption) => {
                let so_far = async |it: &mut Member| {
                    format!("{}: {}", it.name, it.follower.so_far(it.since).await)
                };
                let lines = join_all(self.members.iter_mut().map(&so_far)).await;
                Err(lines.into_iter().fold(interruption, Failure::hint))
            }
        };
        for member in &mut self.members {
            member.follower.print_events();
            if member.reported.is_some() || member.advancing().is_some_and(|it| it.stall.is_some())
            {
                member.follower.print_pod_log();
            }
        }
        for failure in std::mem::take(&mut self.lost) {
            outcome = Err(match outcome {
                Ok(()) => failure,
                Err(first) => first.also(failure),
            });
        }
        let views: Vec<View> = (self.members.iter())
            .filter_map(|it| it.follower.view())
            .collect();
        let next_steps = recap::next_steps_of_group(&self.name, &views);
        match outcome {
            Ok(()) => next_steps.iter().for_each(|line| say(line)),
            Err(failure) => return Err(next_steps.into_iter().fold(failure, Failure::hint)),
        }
        Ok(())
    }

    /// Does `work` on each member side by side, and lets all finish. The error has every failure, and
    /// the exit code of the gravest.
    pub async fn each(
        &mut self,
        work: impl AsyncFn(&mut Member) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let run = async |member: &mut Member| {
            let mut failure = work(member).await.err()?;
            member.reported = failure.release;
            failure.message.insert_str(0, &member.follower.prefix);
            Some(((rank(failure.exit), member.follows_another()), failure))
        };
        let failures = join_all(self.members.iter_mut().map(&run)).await;
        let mut failures: Vec<_> = failures.into_iter().flatten().collect();
        failures.sort_by_key(|(order, _)| *order);
        let failures = failures.into_iter().map(|(_, failure)| failure);
        failures.reduce(Failure::also).map_or(Ok(()), Err)
    }

    /// Like [`Self::each`], for the members that the command names.
    pub async fn each_named(
        &mut self,
        work: impl AsyncFn(&mut Follower) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.each(async |member| {
            if !member.is_named {
                return Ok(());
            }
            work(&mut member.follower).await
        })
        .await
    }

    /// The member that the command names, if it names only one.
    pub fn only_named(&mut self) -> Option<&mut Member> {
        let mut named = self.members.iter_mut().filter(|it| it.is_named);
        let first = named.next();
        first.filter(|_| named.next().is_none())
    }

    /// Reads every member live, for a command that takes the group forward. The group gets nowhere
    /// without one of them, so it fails if any is lost.
    pub async fn read_all(&mut self) -> Result<(), Failure> {
        if let Some(failure) = self.lost.drain(..).reduce(Failure::also) {
            let name = &self.name;
            return Err(failure.hint(format!(
                "The group goes no further without it. `kubectl rollouts rollback group/{name}` \
                 still takes the others back."
            )));
        }
        self.each(async |member| member.follower.refresh().await.map(drop))
            .await
    }

    pub fn has_change(&self) -> bool {
        self.members.iter().any(|it| it.subject().is_some())
    }

    /// Every held change passes its preflight before any starts.
    pub async fn preflight(&mut self) -> Result<(), Failure> {
        self.each(Member::preflight).await
    }

    /// Puts the members back into a group that `start` made, and that ended with its release.
    pub async fn enrol(&mut self, is_wanted: impl Fn(&Member) -> bool) -> Result<(), Failure> {
        let join = Command::Join(Join {
            group: Some(self.name.clone()),
            ..Join::default()
        });
        self.each(async |member| {
            if is_wanted(member) && member.follower.seen()?.record.group().is_none() {
                member.follower.session.ask(&join, None).await?;
            }
            Ok(())
        })
        .await
    }

    /// The members and revisions of the group's last release, if it ended like this.
    pub fn last_release(&self, outcome: Outcome) -> Vec<(String, Revision)> {
        let is_ours = |past: &&PastRelease| {
            let name = past.group.as_ref().and_then(|it| it.name.as_ref());
            // An undo passes over releases that failed.
            name == Some(&self.name) && (outcome != Outcome::Completed || past.outcome == outcome)
        };
        let entries: Vec<(&String, &PastRelease)> = (self.members.iter())
            .filter_map(|it| Some((&it.name, it.status()?.history.iter().rfind(is_ours)?)))
            .collect();
        let latest = entries.iter().max_by_key(|(_, past)| past.ended);
        let Some(&(latest_name, latest)) = latest.filter(|(_, past)| past.outcome == outcome)
        else {
            return Vec::new();
        };
        // One that went back before it had started names no fellows, but they name it.
        let mut parts = Vec::new();
        for (name, past) in entries {
            let fellows = past.group.iter().flat_map(|it| &it.fellows);
            let mut named = fellows.clone();
            if name == latest_name
                || named.any(|it| it.name == *latest_name && it.number == latest.number)
            {
                parts.push((name.clone(), past.revision.clone()));
                parts.extend(fellows.map(|it| (it.name.clone(), it.revision.clone())));
            }
        }
        parts
    }

    /// Drives to the next manual gate or the end, unless `--no-wait` leaves that to another driver.
    pub async fn pursue(&mut self, drive: &DriveFlags) -> Result<(), Failure> {
        self.each(async |member| match member.subject().cloned() {
            Some(revision) => member.follower.waive_freeze(&revision, drive).await,
            None => Ok(()),
        })
        .await?;
        if drive.no_wait {
            return Ok(());
        }
        self.follow(Until::Gate).await
    }

    pub async fn follow(&mut self, until: Until) -> Result<(), Failure> {
        self.drive(until, async |member| member.follow(until).await)
            .await
    }

    /// Has `work` follow each member, until all have got that far or the group can get no further.
    /// One that is there early stays ready: it may get a change, fail at its gate, or have to follow
    /// another back.
    pub async fn drive(
        &mut self,
        until: Until,
        work: impl AsyncFn(&mut Member) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.release_bystanders().await?;
        let (stop, failure) = (Halt::default(), Halt::default());
        let busy = watch::Sender::new(self.members.len());
        let conclude = |member: &Member, outcome: &Result<(), Failure>| {
            if outcome.is_err() {
                failure.raise();
            }
            if outcome.is_err() || member.advancing().is_some_and(|it| it.gate.is_some()) {
                stop.raise();
            }
            busy.send_modify(|count| *count -= 1);
        };
        self.each(async |member| {
            let is_unchanged = member.aim(until).is_none();
            member.follower.halt = stop.listener();
            let outcome = work(member).await;
            conclude(member, &outcome);
            if outcome.is_err() || member.seen().is_none() {
                return outcome;
            }
            let all_done = async { drop(busy.subscribe().wait_for(|count| *count == 0).await) };
            let has_more = if is_unchanged {
                member.await_change(all_done).await
            } else {
                member.stand_by(all_done, &failure).await?
            };
            if !has_more {
                return Ok(());
            }
            busy.send_modify(|count| *count += 1);
            let outcome = match member.preflight().await {
                Ok(()) => member.follow(until).await,
                refused => refused,
            };
            conclude(member, &outcome);
            outcome
        })
        .await
    }

    /// A revision that only followed another back goes out with that one's next change. The engine
    /// sees to that in its first pass, but until then it would be reported as rejected.
    async fn release_bystanders(&mut self) -> Result<(), Failure> {
        let is_going_back = |it: &Member| it.status().is_some_and(Status::is_going_back);
        if !self.has_change() || self.members.iter().any(is_going_back) {
            return Ok(());
        }
        let changed = self.members.iter().filter(|it| it.subject().is_some());
        let changed: Vec<Status> = changed.filter_map(Member::status).cloned().collect();
        self.each(async |member| {
            let seen = member.follower.seen()?;
            if let State::Rejected(revision) = seen.state()
                && changed
                    .iter()
                    .any(|it| seen.record.has_followed_back(revision, it))
                && seen.record.group().is_some()
            {
                let (revision, pace) = (revision.clone(), Pace::Staged);
                let command = Command::Release { revision, pace };
                member.follower.session.ask(&command, None).await?;
            }
            Ok(())
        })
        .await
    }
}

/// Which exit code goes first. One that says how the release ended must not hide a member that was
/// left behind.
fn rank(exit: Exit) -> u8 {
    match exit {
        Exit::Usage => 0,
        Exit::NeedsPerson => 1,
        Exit::Error => 2,
        Exit::TimedOut => 3,
        Exit::RolledBack => 4,
        Exit::Superseded => 5,
    }
}
