//! Running the user's commands, and what cuts a wait short: a signal, or `--timeout`.

use std::{
    ffi::OsString,
    process::{Child, Command},
    time::Duration,
};

use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    api::Span,
    cli::{
        failure::{Exit, Failure},
        signals::{Listener, Signal},
    },
};

/// We poll for a command's end, so that its ID is still its own when we send it a signal.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// How long a command gets to end by itself once the time is up.
const GRACE: Duration = Duration::from_secs(30);

pub struct Interruptions {
    signals: Listener,
    /// `--timeout`, and when that is.
    deadline: Option<(Span, Instant)>,
    has_struck: bool,
}

impl Interruptions {
    pub fn new(timeout: Option<Span>) -> Self {
        let timeout = timeout.filter(|it| !it.0.is_zero());
        Self {
            signals: Listener::new(),
            deadline: timeout.and_then(|it| Some((it, Instant::now().checked_add(it.0)?))),
            has_struck: false,
        }
    }

    /// Whether anything has been cut short so far.
    pub fn has_struck(&self) -> bool {
        self.has_struck
    }

    /// From here on only a signal interrupts. Going back and cleaning up must not be left half done.
    pub fn drop_deadline(&mut self) {
        self.deadline = None;
    }

    /// The signal to pass on to a command, and the failure to report. The deadline comes only once.
    async fn next(&mut self) -> (Signal, Failure) {
        let deadline = self.deadline;
        let expiry = async move {
            let Some((limit, at)) = deadline else {
                return std::future::pending().await;
            };
            sleep_until(at).await;
            limit
        };
        let interruption = tokio::select! {
            signal = self.signals.next() => (signal, Failure::error("interrupted")),
            limit = expiry => {
                self.drop_deadline();
                let message = format!("timed out after {limit}");
                (Signal::Terminate, Failure::new(Exit::TimedOut, message))
            }
        };
        self.has_struck = true;
        interruption
    }

    /// Drops `work` if it is interrupted.
    pub async fn during<T>(
        &mut self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::select! {
            biased;
            (_, failure) = self.next() => Err(failure),
            outcome = work => outcome,
        }
    }

    /// Runs a command to its end. An interruption is passed on to it, and makes this fail even if
    /// the command then exits with 0. `title` names it in messages.
    pub async fn run(&mut self, command: &mut Command, title: &str) -> Result<(), Failure> {
        let cannot_run = |error| Failure::error(format!("cannot run {title}: {error}"));
        let mut child = command.spawn().map_err(cannot_run)?;
        let (mut interruption, mut kill_at) = (None, None);
        let status = loop {
            let ended = child.try_wait().map_err(cannot_run)?;
            // Listen once more after its end. The Ctrl-C that ended it has reached us too, and
            // would otherwise interrupt the clean-up.
            if let Ok((signal, failure)) = timeout(POLL_INTERVAL, self.next()).await {
                if ended.is_none() {
                    pass_on(signal, &mut child);
                }
                if failure.exit == Exit::TimedOut {
                    kill_at = Some(Instant::now() + GRACE);
                }
                interruption.get_or_insert(failure);
            }
            if let Some(status) = ended {
                break status;
            }
            if kill_at.is_some_and(|at| at <= Instant::now()) {
                child.kill().ok();
            }
        };
        match interruption {
            Some(mut failure) => {
                failure.message += &format!(" while {title} ran");
                Err(failure)
            }
            None if status.success() => Ok(()),
            None => Err(Failure::error(format!("{title} failed with {status}"))),
        }
    }
}

#[cfg(unix)]
fn pass_on(signal: Signal, child: &mut Child) {
    use rustix::process::{self, Pid};

    let signal = match signal {
        // The terminal has sent its Ctrl-C to the command as well, and many take a second one as
        // an order to quit without cleaning up.
        Signal::Interrupt if is_in_foreground() => return,
        Signal::Interrupt => process::Signal::INT,
        Signal::Terminate => process::Signal::TERM,
        Signal::Hangup => process::Signal::HUP,
    };
    process::kill_process(Pid::from_child(child), signal).ok();
}

#[cfg(unix)]
fn is_in_foreground() -> bool {
    std::fs::File::open("/dev/tty")
        .is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp()))
}

/// The console sends Ctrl-C to all of its processes, and Windows has no gentler way to end one.
#[cfg(windows)]
fn pass_on(signal: Signal, child: &mut Child) {
    if signal == Signal::Terminate {
        child.kill().ok();
    }
}

/// The words after `--`, which no shell reads.
pub fn program(words: &[OsString]) -> Command {
    let mut command = Command::new(words.first().cloned().unwrap_or_default());
    command.args(words.iter().skip(1));
    command
}

#[cfg(unix)]
pub fn shell(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(line);
    command
}

#[cfg(windows)]
pub fn shell(line: &str) -> Command {
    use std::os::windows::process::CommandExt;

    // With /S, cmd takes off the outer quotes and leaves the line as it is.
    let mut command = Command::new("cmd");
    command.raw_arg(format!("/D /S /C \"{line}\""));
    command
}
