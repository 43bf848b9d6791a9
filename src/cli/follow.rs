//! The loop of every command that waits: it drives a Rollout, or follows whoever does, and prints
//! the progress until the command's [`Aim`] is met or missed.

use std::{pin::pin, time::Duration};

use tokio::time::Instant;

use super::{
    failure::{Exit, Failure},
    output::{require_preflight, say},
    signals,
    verdict::{Aim, Motion, Until},
};
use crate::{
    api::{Pace, Phase, Reason, Revision, Span},
    cluster::{Api, Fault, store::StoreError},
    driver::{Session, protocol::Turn},
    engine::{Seen, requests::Command},
    preflight, text,
    view::View,
};

/// How long to keep trying with rejected credentials. A credential plugin may yet renew them.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// If giving up the Rollout takes longer, our Lease is left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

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
}

impl DriveFlags {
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
    /// The serial number of the last event that was printed.
    last_event: u64,
    /// The last line that was printed, other than an event.
    last_line: String,
}

/// Aims at this revision's release, and ignores those that ended before `seen`.
pub fn aim(seen: &Seen, revision: &Revision, until: Until) -> Aim {
    Aim::Release {
        revision: revision.clone(),
        since: seen.record.status.releases_ended(),
        until,
    }
}

/// Runs a command's work, and then gives up driving, also after a failure, a signal or the timeout.
pub async fn run(
    session: Session,
    timeout: Option<Span>,
    work: impl AsyncFnOnce(&mut Follower) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let last_event = session
        .seen()
        .map_or(0, |seen| seen.record.status.last_event());
    let mut follower = Follower {
        session,
        last_event,
        last_line: String::new(),
    };
    let mut stop = pin!(signals::stop());
    let timeout = timeout.filter(|it| !it.0.is_zero());
    let expiry = async {
        match timeout {
            Some(timeout) => tokio::time::sleep(timeout.0).await,
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = work(&mut follower) => outcome,
        () = &mut stop => Err(Failure::error("interrupted; nothing was rolled back")),
        () = expiry => {
            let after = timeout.unwrap_or_default();
            let message = format!("timed out after {after}; nothing was rolled back");
            Err(Failure::new(Exit::TimedOut, message))
        }
    };
    tokio::time::timeout(LEAVE_TIMEOUT, follower.session.leave())
        .await
        .ok();
    follower.print_events();
    let next_steps = follower.next_steps();
    if outcome
        .as_ref()
        .is_err_and(|it| matches!(it.exit, Exit::RolledBack | Exit::NeedsPerson))
    {
        follower.print_pod_log();
    }
    match outcome {
        Ok(()) => next_steps.iter().for_each(|line| say(line)),
        Err(failure) => return Err(next_steps.into_iter().fold(failure, Failure::hint)),
    }
    Ok(())
}

/// The lines to print at exit if work is left: what is live, and how to go on.
pub fn next_steps(view: &View) -> Vec<String> {
    let name = format!("{} -n {}", view.name, view.namespace);
    if view.release.is_none() && view.phase != Phase::Pending && !view.unattended {
        return Vec::new();
    }
    let revision = view.revision.clone().unwrap_or_default();
    let live = match (&view.release, view.weight) {
        (None, _) => format!("{} is {}.", view.name, view.phase),
        (Some(_), Some(_)) if view.phase != Phase::Promoting => {
            format!(
                "{revision} has {}, on {} of {} pods ({}).",
                view.exposure(),
                view.replicas.ready,
                view.replicas.desired,
                view.phase
            )
        }
        _ => format!(
            "{revision} runs on {} of {} pods ({}).",
            view.replicas.ready, view.replicas.desired, view.phase
        ),
    };
    let driver = match view.driver.as_ref().filter(|it| !it.is_me) {
        Some(driver) => format!("{} is driving.", driver.name),
        None => "Nobody is driving, so nothing moves and nothing is checked.".to_owned(),
    };
    let command = match view.phase {
        Phase::WaitingForApproval => "promote",
        Phase::Paused | Phase::Stalled => "continue",
        _ => "wait",
    };
    let mut lines = vec![
        format!("{live} {driver}"),
        format!("Go on:      kubectl rollouts {command} {name}"),
    ];
    if !matches!(
        view.phase,
        Phase::RollingBack | Phase::Terminating | Phase::Disabling
    ) {
        lines.push(format!("Roll back:  kubectl rollouts rollback {name}"));
    }
    lines.push(format!("Watch:      kubectl rollouts watch {name}"));
    lines
}

impl Follower {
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

    /// Runs the preflight, unless the release has begun already.
    pub async fn preflight(&self, seen: &Seen) -> Result<(), Failure> {
        if seen.record.status.release.is_some() {
            return Ok(());
        }
        require_preflight(&preflight::run(&self.session.driver.cluster, &seen.record, None).await?)
    }

    /// Records a command, then drives to the next manual gate or the end.
    pub async fn request(
        &mut self,
        command: Command,
        revision: &Revision,
        drive: &DriveFlags,
    ) -> Result<(), Failure> {
        let aim = aim(self.seen()?, revision, Until::Gate);
        self.session.ask(&command, drive.reason.as_deref()).await?;
        self.pursue(&aim, drive).await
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

    /// Takes turns until the aim is met or missed.
    pub async fn until(&mut self, aim: &Aim) -> Result<(), Failure> {
        let mut failing_since = None;
        loop {
            self.session.due().await;
            let motion = match self.session.turn().await {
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
            let Some(verdict) = aim.verdict(self.seen()?, motion) else {
                continue;
            };
            if self.session.is_outdated() {
                continue;
            }
            // A turn that waits may have gone by the watches, which can be behind. So confirm its
            // verdict with a live read.
            if motion == Motion::Waiting
                && self.session.refresh().await == Ok(true)
                && aim.verdict(self.seen()?, motion).is_none()
            {
                continue;
            }
            return verdict;
        }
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
            say(&format!(
                "{}  {line}",
                text::clock(self.session.driver.cluster.now().wall)
            ));
            self.last_line = line;
        }
    }

    pub fn mute_events(&mut self) {
        self.last_event = u64::MAX;
    }

    fn print_events(&mut self) {
        let Some(seen) = self.session.seen() else {
            return;
        };
        for event in &seen.record.status.events {
            if event.serial > self.last_event {
                say(&format!(
                    "{}  {}{}",
                    text::clock(event.at),
                    if event.reason.is_warning() { "! " } else { "" },
                    event.message
                ));
                self.last_event = event.serial;
            }
        }
    }

    fn print_pod_log(&self) {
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

    fn next_steps(&self) -> Vec<String> {
        let driver = &self.session.driver;
        if self.session.is_gone() {
            return Vec::new();
        }
        self.session
            .seen()
            .map(|seen| {
                next_steps(&View::new(
                    seen,
                    Some(driver.me()),
                    driver.cluster.now().wall,
                ))
            })
            .unwrap_or_default()
    }
}
