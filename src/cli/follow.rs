//! Drives a Rollout, or follows whoever does, until a command has what it came for.

use std::{pin::pin, time::Duration};

use tokio::time::Instant;

use super::{
    failure::{Exit, Failure},
    output::say,
    signals,
    verdict::{Aim, Motion},
};
use crate::{
    api::{Phase, Reason, Revision, Span},
    cluster::{Api, Fault, store::StoreError},
    driver::{Session, protocol::Turn},
    engine::Seen,
    preflight, text,
    view::View,
};

/// Time enough for a credential plugin to be asked again.
const LOGIN_PATIENCE: Duration = Duration::from_secs(10);
const LEAVE_PATIENCE: Duration = Duration::from_secs(5);

/// The flags of every command that changes a release.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Drive {
    /// Act only on this revision
    #[arg(long, value_name = "REVISION")]
    pub revision: Option<String>,
    /// Why, for the history
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Give up after this long, with exit code 4; it never rolls back
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Span>,
    /// Record the request and return, leaving the rest to a driver; a rollback first withdraws the traffic
    #[arg(long)]
    pub no_wait: bool,
}

impl Drive {
    /// Holds `--revision` against the revision that the command would act on.
    pub fn check(&self, actual: Option<&Revision>) -> Result<(), Failure> {
        match (&self.revision, actual) {
            (Some(wanted), Some(actual)) if *wanted != actual.0 => Err(Failure::new(
                Exit::Superseded,
                format!("the revision is {actual}, not {wanted}, so nothing was done"),
            )),
            _ => Ok(()),
        }
    }
}

pub struct Follower {
    pub session: Session,
    /// The last event that was printed.
    printed: u64,
    /// The last line that was printed, other than an event.
    said: String,
}

/// Runs a command's work, and gives up driving however it ends: well, badly, by signal or by timeout.
pub async fn run(
    session: Session,
    timeout: Option<Span>,
    work: impl AsyncFnOnce(&mut Follower) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let printed = session
        .seen()
        .map_or(0, |seen| seen.record.status.last_event());
    let mut follower = Follower {
        session,
        printed,
        said: String::new(),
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
        () = expiry => Err(Failure::new(Exit::TimedOut, format!("timed out after {}; nothing was rolled back", timeout.unwrap_or_default()))),
    };
    // If this fails, the Lease expires by itself.
    tokio::time::timeout(LEAVE_PATIENCE, follower.session.leave())
        .await
        .ok();
    follower.print_events();
    let farewell = follower.farewell();
    if outcome
        .as_ref()
        .is_err_and(|it| matches!(it.exit, Exit::RolledBack | Exit::NeedsPerson))
    {
        follower.print_log();
    }
    match outcome {
        Ok(()) => farewell.iter().for_each(|line| say(line)),
        Err(failure) => return Err(farewell.into_iter().fold(failure, Failure::hint)),
    }
    Ok(())
}

/// What is live and how to go on, if there is work left.
pub fn farewell(view: &View) -> Vec<String> {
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
    let onward = match view.phase {
        Phase::WaitingForApproval => "promote",
        Phase::Paused | Phase::Stalled => "continue",
        _ => "wait",
    };
    let mut lines = vec![
        format!("{live} {driver}"),
        format!("Go on:      kubectl rollouts {onward} {name}"),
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

    /// Reads everything live.
    pub async fn look(&mut self) -> Result<Seen, Failure> {
        if !self.session.refresh().await? {
            return Err(Failure::error("the Rollout was deleted meanwhile"));
        }
        self.seen().cloned()
    }

    /// The checks that come before the first write of a release.
    pub async fn preflight(&self, seen: &Seen) -> Result<(), Failure> {
        if seen.record.status.release.is_some() {
            return Ok(());
        }
        super::plan::require(
            &preflight::run(&self.session.driver.cluster, &seen.record, None).await?,
        )
    }

    pub async fn until(&mut self, aim: &Aim) -> Result<(), Failure> {
        let mut failing_since = None;
        loop {
            self.session.due().await;
            let motion = match self.session.turn().await {
                Ok(Turn::Again) => Motion::Moving,
                Ok(Turn::Sleep(_)) => Motion::Waiting,
                Ok(Turn::Gone) => Motion::Gone,
                Err(error) => {
                    self.bear(error, *failing_since.get_or_insert_with(Instant::now))?;
                    continue;
                }
            };
            failing_since = None;
            self.print_events();
            if motion == Motion::Waiting {
                self.print_wait();
            }
            let verdict = aim
                .verdict(self.seen()?, motion)
                .filter(|_| !self.session.is_outdated());
            let Some(verdict) = verdict else { continue };
            // A wait may have been read off the watches, which can be behind.
            if motion != Motion::Waiting
                || !self
                    .session
                    .refresh()
                    .await
                    .is_ok_and(|found| found && self.judge(aim).is_none())
            {
                return verdict;
            }
        }
    }

    fn judge(&self, aim: &Aim) -> Option<Result<(), Failure>> {
        aim.verdict(self.session.seen()?, Motion::Waiting)
    }

    /// Puts up with an error for as long as it may pass.
    fn bear(&mut self, error: StoreError, since: Instant) -> Result<(), Failure> {
        let patience = match &error {
            StoreError::Api(error) if error.fault == Fault::Unauthorized => LOGIN_PATIENCE,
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
        if since.elapsed() >= patience {
            return Err(error.into());
        }
        self.say_once(format!("warning: {error}; trying again"));
        Ok(())
    }

    fn say_once(&mut self, line: String) {
        if line != self.said {
            say(&format!(
                "{}  {line}",
                text::clock(self.session.driver.cluster.now().wall)
            ));
            self.said = line;
        }
    }

    pub fn mute_events(&mut self) {
        self.printed = u64::MAX;
    }

    fn print_events(&mut self) {
        let Some(seen) = self.session.seen() else {
            return;
        };
        for event in &seen.record.status.events {
            if event.serial > self.printed {
                say(&format!(
                    "{}  {}{}",
                    text::clock(event.at),
                    if event.reason.is_warning() { "! " } else { "" },
                    event.message
                ));
                self.printed = event.serial;
            }
        }
    }

    fn print_log(&self) {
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

    fn farewell(&self) -> Vec<String> {
        let driver = &self.session.driver;
        let seen = self.session.seen().filter(|_| !self.session.is_gone());
        seen.map(|seen| {
            farewell(&View::new(
                seen,
                Some(driver.me()),
                driver.cluster.now().wall,
            ))
        })
        .unwrap_or_default()
    }
}
