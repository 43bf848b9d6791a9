//! The loop of every command that waits: it drives a Rollout, or follows whoever does, and prints
//! the progress until the command's [`Aim`] is met or missed.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    failure::{Exit, Failure},
    halt,
    output::{require_preflight, say},
    recap,
    relay::Relay,
    signals,
    verdict::{Aim, Motion, Until, Verdict},
};
use crate::{
    api::{Pace, Reason, Revision, Span, Time},
    cluster::{Api, Fault, hold_policy, store::StoreError},
    driver::{
        Session,
        protocol::{AskError, Role, Turn},
    },
    engine::{
        self, Seen,
        requests::{self, Command, Refusal},
    },
    model::Object,
    preflight,
    text::{self, Place},
    view::View,
};

/// How long to keep trying with rejected credentials. A credential plugin may yet renew them.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// If giving up the Rollout takes longer, our Lease is left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

const LAST_READ_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a driver that we took over from gets to take the Rollout back, if we lack a right.
const HAND_BACK_TIMEOUT: Duration = Duration::from_secs(3);

/// The flags of every command that changes a release.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DriveFlags {
    /// Act only on this revision
    #[arg(long, value_name = "REVISION")]
    pub revision: Option<String>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Give up after this long, with exit code 4; it never rolls back
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Span>,
    /// Record the request and return, leaving the rest to a driver; a rollback first withdraws the
    /// traffic
    #[arg(long)]
    pub no_wait: bool,
    /// Go forward in spite of a freeze or the Rollout's hours. Going back never needs it
    #[arg(long, requires = "reason")]
    pub ignore_freeze: bool,
}

impl DriveFlags {
    /// For one member of a group, which is then driven with the others.
    pub fn without_waiting(&self) -> Self {
        Self {
            no_wait: true,
            ..self.clone()
        }
    }

    /// Fails if `--revision` is not the revision that the command would act on.
    pub fn check_revision(&self, actual: Option<&Revision>) -> Result<(), Failure> {
        match (&self.revision, actual) {
            (Some(wanted), Some(actual)) if *wanted != actual.0 => Err(Failure::new(
                Exit::Superseded,
                format!("the revision is {actual}, not {wanted}, so nothing was done"),
            )),
            _ => Ok(()),
        }
    }
}

/// A command's session, and what has been printed about it.
pub struct Follower {
    pub session: Session,
    /// Begins each line of progress, to tell several Rollouts apart.
    pub prefix: String,
    /// Stops the waiting for other members of its group.
    pub halt: halt::Listener,
    /// Set if it is a part of a wave.
    pub relay: Option<Relay>,
    /// The serial number of the last event that was printed.
    last_event: u64,
    /// The last line that was printed, other than an event.
    last_line: String,
    /// Another process was driving when the command began.
    had_driver: bool,
    /// The last refusal that our rights were checked for.
    last_refusal: String,
}

/// The revision that a command acts on.
pub fn subject(seen: &Seen) -> Option<&Revision> {
    requests::subject(&seen.record, seen.workload())
}

/// Aims at this revision's release, and ignores those that ended before `seen`.
pub fn aim(seen: &Seen, revision: &Revision, until: Until) -> Aim {
    Aim::Release {
        revision: revision.clone(),
        since: seen.record.status.releases_ended(),
        until,
    }
}

/// Fails if a signal or the timeout cuts `work` short.
pub async fn interruptible<T>(
    timeout: Option<Span>,
    work: impl Future<Output = T>,
) -> Result<T, Failure> {
    let stop = signals::stop();
    let timeout = timeout.filter(|it| !it.0.is_zero());
    let expiry = async {
        match timeout {
            Some(timeout) => tokio::time::sleep(timeout.0).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        outcome = work => Ok(outcome),
        () = stop => Err(Failure::interruption("interrupted")),
        () = expiry => {
            let message = format!("timed out after {}", timeout.unwrap_or_default());
            Err(Failure::new(Exit::TimedOut, message))
        }
    }
}

fn is_unread(seen: &Seen) -> bool {
    seen.record.status.release.is_some()
        && seen.snapshot.is_empty()
        && seen.snapshot.unreadable.is_empty()
}

/// Runs a command's work, and then gives up driving, also after a failure, a signal or the timeout.
pub async fn run(
    session: Session,
    timeout: Option<Span>,
    work: impl AsyncFnOnce(&mut Follower) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let status = session.seen().map(|seen| &seen.record.status);
    let since = status.map_or(0, |it| it.releases_ended());
    let mut follower = Follower::new(session);
    let finished = interruptible(timeout, Box::pin(work(&mut follower))).await;
    let reported = match &finished {
        Ok(Err(failure)) => failure.release,
        _ => None,
    };
    follower.leave(reported).await;
    let outcome = match finished {
        Ok(outcome) => outcome,
        Err(mut interruption) => {
            interruption.message += &format!("; {}", follower.so_far(since).await);
            Err(interruption)
        }
    };
    follower.print_events();
    let next_steps = follower.next_steps();
    if outcome
        .as_ref()
        .is_err_and(|it| matches!(it.exit, Exit::RolledBack | Exit::NeedsPerson))
    {
        follower.print_pod_log();
    }
    match outcome.map_err(|it| it.aimed_at(&follower.place())) {
        Ok(()) => next_steps.iter().for_each(|line| say(line)),
        Err(failure) => return Err(next_steps.into_iter().fold(failure, Failure::hint)),
    }
    Ok(())
}

impl Follower {
    pub fn new(session: Session) -> Self {
        let status = session.seen().map(|seen| &seen.record.status);
        Self {
            prefix: String::new(),
            halt: halt::Listener::default(),
            relay: None,
            last_event: status.map_or(0, |it| it.last_event()),
            last_line: String::new(),
            had_driver: status.is_some_and(|it| it.driver.is_some()),
            last_refusal: String::new(),
            session,
        }
    }

    /// Gives up driving. `reported` is the release whose failure the exit code is about to tell.
    pub async fn leave(&mut self, reported: Option<u64>) {
        let leave = async {
            if let Some(number) = reported {
                self.mark_reported(number).await;
            }
            self.session.leave().await
        };
        tokio::time::timeout(LEAVE_TIMEOUT, leave).await.ok();
        // A command that was refused may have read only the record, which its last lines cannot
        // be made from.
        if self.session.seen().is_some_and(is_unread) {
            let read = tokio::time::timeout(LEAVE_TIMEOUT, self.session.refresh());
            read.await.ok();
        }
    }

    /// How far a rollback has got, for a command that was cut short. `since` counts the releases that
    /// had ended when it began.
    pub async fn so_far(&mut self, since: u64) -> String {
        // The turn that was cut short may have written more than we know of.
        let read = tokio::time::timeout(LAST_READ_TIMEOUT, self.session.refresh());
        read.await.ok();
        match self.seen() {
            Ok(seen) => recap::rollback_so_far(seen, since),
            Err(gone) => gone.message,
        }
    }

    pub fn seen(&self) -> Result<&Seen, Failure> {
        self.session
            .seen()
            .ok_or_else(|| Failure::error("the Rollout is gone"))
    }

    /// Reads the record and its objects live.
    pub async fn refresh(&mut self) -> Result<Seen, Failure> {
        if !self.session.refresh().await? {
            return Err(Failure::error("the Rollout was deleted meanwhile"));
        }
        self.seen().cloned()
    }

    /// To stop a release that is going forward, the record is enough. Another read could hang or
    /// fail, and must not delay that.
    pub async fn refresh_unless_in_flight(&mut self) -> Result<Seen, Failure> {
        let seen = self.seen()?;
        if seen.record.status.advancing().is_some() {
            return Ok(seen.clone());
        }
        self.refresh().await
    }

    /// Lets the next turn know whether the policy behind `hold: OnChange` has gone or come back.
    pub async fn recheck_policy(&self) -> Result<(), Failure> {
        hold_policy::recheck(&self.session.driver.cluster, &self.seen()?.record).await;
        Ok(())
    }

    /// Runs the preflight, unless the release has begun already.
    pub async fn preflight(&self, seen: &Seen) -> Result<(), Failure> {
        let status = &seen.record.status;
        if status.release.is_some() {
            return Ok(());
        }
        let is_way_back = |workload: &Object| seen.record.is_way_back(workload.revision());
        if status.way_back().is_some() || seen.workload().is_some_and(is_way_back) {
            return self.preflight_for_way_back(seen).await;
        }
        require_preflight(&preflight::run(&self.session.driver.cluster, &seen.record, None).await?)
    }

    pub async fn preflight_for_way_back(&self, seen: &Seen) -> Result<(), Failure> {
        match preflight::run_for_way_back(&self.session.driver.cluster, &seen.record).await {
            Ok(report) => require_preflight(&report),
            Err(error) => {
                say(&format!("warning: going on without the preflight: {error}"));
                Ok(())
            }
        }
    }

    /// Notes that the caller knows of this release's failure, so that it fails no later `wait`.
    pub async fn mark_reported(&mut self, number: u64) {
        let is_noted = |seen: &Seen| seen.record.status.reported >= number;
        if self.session.is_gone() || self.session.seen().is_some_and(is_noted) {
            return;
        }
        if let Err(AskError::Store(error)) =
            self.session.ask(&Command::Reported(number), None).await
        {
            say(&format!(
                "warning: the next `wait` may report this again: {error}"
            ));
        }
    }

    /// Records `--ignore-freeze`, if it was given.
    pub async fn waive_freeze(
        &mut self,
        revision: &Revision,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        let seen = self.seen()?;
        if !drive.ignore_freeze || seen.record.is_way_back(revision) {
            return Ok(());
        }
        // It is not among what the driver reads while a rollback is ending.
        let freeze = self
            .session
            .driver
            .cluster
            .freeze(&seen.record.namespace)
            .await?;
        let command = Command::IgnoreFreeze {
            revision: revision.clone(),
            freeze: freeze.map(|it| it.act.at),
        };
        match self.session.ask(&command, drive.reason.as_deref()).await {
            // Following the release shows what has become of it.
            Err(AskError::Refused(Refusal::NotCurrent(_))) => Ok(()),
            asked => Ok(asked?),
        }
    }

    /// For a request that would otherwise be carried out whenever a freeze ends, with nobody there.
    pub async fn require_thaw(
        &mut self,
        revision: &Revision,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        self.waive_freeze(revision, drive).await?;
        let (seen, now) = (self.seen()?, self.session.driver.cluster.now().wall);
        let standstill = engine::freeze::standstill(&seen.record, &seen.snapshot, revision, now);
        standstill.map_or(Ok(()), |it| Err(Failure::frozen(&it.cause.message)))
    }

    /// Records a command, then drives to the next manual gate or the end.
    pub async fn request(
        &mut self,
        command: Command,
        revision: &Revision,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        let aim = aim(self.seen()?, revision, Until::Gate);
        self.waive_freeze(revision, drive).await?;
        match self.session.ask(&command, drive.reason.as_deref()).await {
            // Another driver has ended its release already, or a newer change has come. The verdict
            // says which.
            Err(AskError::Refused(Refusal::NotCurrent(_))) => self.until(&aim).await,
            asked => {
                asked?;
                self.pursue(&aim, drive).await
            }
        }
    }

    pub async fn release(
        &mut self,
        revision: &Revision,
        pace: Pace,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        let command = Command::Release {
            revision: revision.clone(),
            pace,
        };
        self.request(command, revision, drive).await
    }

    /// Like [`Self::until`], unless `--no-wait` leaves that to another driver.
    pub async fn pursue(&mut self, aim: &Aim, drive: &DriveFlags) -> Result<(), Failure> {
        if drive.no_wait {
            Ok(())
        } else {
            self.until(aim).await
        }
    }

    /// Ends a command that finds nothing to do. In an outage, it must not say that all is well.
    pub async fn until_serving(&mut self, drive: &DriveFlags) -> Result<(), Failure> {
        let (seen, now) = (self.seen()?, self.session.driver.cluster.now().wall);
        let aim = match &seen.record.status.stable_revision {
            Some(stable) if seen.observe().outage(now).is_some() => {
                aim(seen, stable, Until::RolledBack)
            }
            _ => return Ok(()),
        };
        self.pursue(&aim, drive).await
    }

    /// Takes turns until the aim is met or missed.
    pub async fn until(&mut self, aim: &Aim) -> Result<(), Failure> {
        self.until_verdict(|seen, motion, now| aim.verdict(seen, motion, now))
            .await
    }

    /// Drives until `is_done`, or until the Rollout is gone. Fails if it stalls.
    pub async fn until_seen(&mut self, is_done: impl Fn(&Seen) -> bool) -> Result<(), Failure> {
        let judge = |seen: &Seen, motion, now| {
            if is_done(seen) {
                return Some(Ok(()));
            }
            Aim::Gone.verdict(seen, motion, now)
        };
        self.until_verdict(judge).await
    }

    /// Takes turns until `judge` gives a verdict, or a [`halt::Halt`] stops it.
    pub async fn until_verdict(
        &mut self,
        judge: impl Fn(&Seen, Motion, Time) -> Verdict,
    ) -> Result<(), Failure> {
        let mut failing_since = None;
        // At rest no turn may ever be due, and the verdict may be known already.
        let mut is_first = true;
        let (halt, mut knows_of_halt) = (self.halt.clone(), false);
        let judge = |seen: &Seen, motion, now| {
            judge(seen, motion, now).or_else(|| halt.stops(seen, motion).then_some(Ok(())))
        };
        loop {
            if !std::mem::take(&mut is_first) {
                tokio::select! {
                    () = self.due() => {}
                    // The next turn reads live, and so sees what has stopped the other.
                    () = halt.raised(), if !knows_of_halt => self.session.set_role(Role::Drive),
                }
            }
            knows_of_halt = halt.is_raised();
            if let Some(relay) = &mut self.relay {
                relay.exchange(&mut self.session);
            }
            // A later Rollout of the same name is someone else's.
            let turn = if self.session.is_gone() {
                Ok(Turn::Gone)
            } else {
                self.session.turn().await
            };
            let motion = match turn {
                Ok(Turn::Again) => Motion::Moving,
                Ok(Turn::Sleep(_)) => Motion::Waiting,
                Ok(Turn::Gone) => Motion::Gone,
                Err(error) => {
                    self.tolerate(error, *failing_since.get_or_insert_with(Instant::now))?;
                    continue;
                }
            };
            failing_since = None;
            self.print_events();
            if motion == Motion::Waiting {
                self.print_wait();
            }
            let now = self.session.driver.cluster.now().wall;
            let Some(verdict) = judge(self.seen()?, motion, now) else {
                if motion == Motion::Waiting {
                    self.step_aside_if_denied().await?;
                }
                continue;
            };
            if self.session.is_outdated() {
                continue;
            }
            // The watches can be behind, so a verdict on them is confirmed with a live read.
            if motion == Motion::Gone || !self.session.is_from_watches() {
                return verdict;
            }
            match self.session.refresh().await {
                Ok(true) => {}
                Ok(false) => return verdict,
                // The next turn reads live, and reports the error if it lasts.
                Err(_) => {
                    self.session.read_again();
                    continue;
                }
            }
            if let Some(confirmed) = judge(self.seen()?, motion, now) {
                return confirmed;
            }
        }
    }

    async fn due(&mut self) {
        match &mut self.relay {
            Some(relay) => relay.due(&mut self.session).await,
            None => self.session.due().await,
        }
    }

    /// Watches without driving, until `found` gives an outcome.
    pub async fn observe_until<T>(
        &mut self,
        found: impl Fn(&Seen) -> Option<Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.session.set_role(Role::Observe);
        let mut failing_since = None;
        let outcome = loop {
            self.session.due().await;
            match self.session.turn().await {
                Ok(Turn::Gone) => return Err(Failure::error("the Rollout was deleted meanwhile")),
                Ok(_) => failing_since = None,
                Err(error) => {
                    self.tolerate(error, *failing_since.get_or_insert_with(Instant::now))?;
                }
            }
            if let Some(outcome) = found(self.seen()?) {
                break outcome;
            }
        };
        self.session.set_role(Role::Drive);
        outcome
    }

    /// A driver that lacks a right gets nowhere, and keeps out one that has it. So give the Rollout
    /// back to the driver that it had, or else fail at once.
    async fn step_aside_if_denied(&mut self) -> Result<(), Failure> {
        let (seen, driver) = (self.seen()?.clone(), self.session.driver.clone());
        let status = &seen.record.status;
        if !matches!(status.reason, Reason::Unreadable | Reason::WriteRefused)
            || status.driver.as_ref() != Some(driver.me())
            || std::mem::replace(&mut self.last_refusal, status.message.clone()) == status.message
        {
            return Ok(());
        }
        let missing = preflight::missing_rights(&driver.cluster, &seen.record).await;
        let missing = missing.unwrap_or_default();
        let namespace = &seen.record.namespace;
        // The API server names the resource that it denies. Any other refusal has another cause.
        let is_the_cause = missing
            .iter()
            .any(|it| status.message.contains(it.kind.plural));
        let refusal = preflight::rights::refusal(namespace, &missing);
        let (true, Some(refusal)) = (is_the_cause, refusal) else {
            return Ok(());
        };
        if std::mem::take(&mut self.had_driver) {
            self.session.leave().await?;
            let is_driven = |seen: &Seen| seen.record.status.driver.as_ref().map(|_| Ok(()));
            let taken_back = tokio::time::timeout(HAND_BACK_TIMEOUT, self.observe_until(is_driven));
            if let Ok(outcome) = taken_back.await {
                self.last_refusal.clear();
                self.say_once(format!("{}, so another driver goes on", refusal.message));
                return outcome;
            }
        }
        let so_far = recap::rollback_so_far(&seen, status.releases_ended());
        let mut failure = Failure::from(refusal);
        failure.message = format!("{}; {so_far}", failure.message);
        let who = format!(
            "Anyone with that right can carry on: `kubectl rollouts wait {} -n {namespace}`. So \
             can a controller.",
            seen.record.name
        );
        failure.hints.insert(0, who);
        Err(failure)
    }

    /// Warns of an error that may be transient. Fails on any other, or if errors have lasted too
    /// long.
    fn tolerate(&mut self, error: StoreError, since: Instant) -> Result<(), Failure> {
        let limit = match &error {
            StoreError::Api(error) if error.fault == Fault::Unauthorized => LOGIN_TIMEOUT,
            StoreError::Api(error)
                if !matches!(
                    error.fault,
                    Fault::Forbidden | Fault::Refused | Fault::NotFound
                ) =>
            {
                self.seen()?.record.spec.progress_deadline.0
            }
            _ => Duration::ZERO,
        };
        if since.elapsed() >= limit {
            return Err(error.into());
        }
        self.say_once(format!("warning: {error}; trying again"));
        Ok(())
    }

    fn say_once(&mut self, line: String) {
        if line != self.last_line {
            let clock = text::clock(self.session.driver.cluster.now().wall);
            say(&format!(
                "{clock}  {}{}",
                self.prefix,
                self.place().aim(&line)
            ));
            self.last_line = line;
        }
    }

    pub fn mute_events(&mut self) {
        self.last_event = u64::MAX;
    }

    pub fn print_events(&mut self) {
        let Some(seen) = self.session.seen() else {
            return;
        };
        for event in &seen.record.status.events {
            if event.serial > self.last_event {
                let workload = format!("{}: ", seen.record.workload());
                let prefix = match self.prefix.strip_suffix(&workload) {
                    // The message names the workload itself.
                    Some(rest) if event.message.starts_with(&workload.replace(':', "")) => rest,
                    _ => &self.prefix,
                };
                say(&format!(
                    "{}  {prefix}{}{}",
                    text::clock(event.at),
                    if event.reason.is_warning() { "! " } else { "" },
                    self.place().aim(&event.message)
                ));
                self.last_event = event.serial;
            }
        }
    }

    pub fn print_pod_log(&self) {
        let Some(status) = self.session.seen().map(|seen| &seen.record.status) else {
            return;
        };
        let log = status
            .release
            .as_ref()
            .map(|it| &it.log)
            .or(status.history.last().map(|it| &it.log));
        if let Some(log) = log.filter(|it| !it.is_empty()) {
            say("The failing pod's log ends:");
            log.iter().for_each(|line| say(&format!("  | {line}")));
        }
    }

    /// Says what the Rollout waits for, unless an event has said so.
    fn print_wait(&mut self) {
        let Some(status) = self.session.seen().map(|seen| &seen.record.status) else {
            return;
        };
        let logged = status.events.iter().any(|it| it.message == status.message);
        let at_rest = matches!(
            status.reason,
            Reason::Held | Reason::Completed | Reason::RolledBack | Reason::Unknown
        );
        if !logged && !at_rest && !status.message.is_empty() {
            self.say_once(status.message.clone());
        }
    }

    /// None once the Rollout is gone, and while its release's objects have not been read.
    pub fn view(&self) -> Option<View> {
        let driver = &self.session.driver;
        let seen = self.session.seen();
        let seen = seen.filter(|it| !self.session.is_gone() && !is_unread(it))?;
        Some(View::new(
            seen,
            Some(driver.me()),
            driver.cluster.now().wall,
        ))
    }

    pub fn next_steps(&self) -> Vec<String> {
        let lines = self.view().as_ref().map(recap::next_steps);
        let lines = lines.iter().flatten();
        lines.map(|line| self.place().aim(line)).collect()
    }

    pub fn place(&self) -> Place {
        let cluster = &self.session.driver.cluster;
        let namespace = self.session.seen().map(|it| &*it.record.namespace);
        cluster.place_of(namespace.unwrap_or(&cluster.namespace))
    }
}
