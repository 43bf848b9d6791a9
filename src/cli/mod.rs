//! The command line. Data goes to stdout, progress and errors to stderr.

mod action;
mod apply;
mod completion;
mod connection;
mod contexts;
mod control;
mod controller;
mod convert;
mod delete;
mod doctor;
mod failure;
mod follow;
mod freeze;
mod group;
mod halt;
mod images;
mod install;
mod lint;
mod log;
mod moment;
mod names;
mod other_verbs;
mod output;
mod plan;
mod promote;
mod recap;
mod redo;
mod relay;
mod rollback;
mod show;
mod signals;
mod start;
mod target;
mod verdict;
mod version;
mod wait;
mod watch;
mod weight;

use std::{io::IsTerminal, process::ExitCode};

use clap::{Parser, Subcommand};
use connection::Connection;
use failure::Failure;
use futures::future::LocalBoxFuture;
use tracing::Level;

/// Release a new version in batches, with nothing installed in the cluster
#[derive(Parser)]
#[command(
    name = "kubectl-rollouts",
    bin_name = "kubectl rollouts",
    version,
    max_term_width = 110
)]
#[command(after_help = "\
Examples:
  kubectl rollouts start deploy/web --image app=web:1.9   One release, with no YAML
  kubectl rollouts watch deploy/web                       The dashboard: a approves, r rolls back

A change to a workload that has a Rollout waits until a command or the dashboard releases it.

Exit codes: 0 done, 1 error, 2 bad usage or invalid file, 3 rolled back instead, 4 timed out, \
5 another revision took over, 6 stopped and needs a person.")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log to stderr: each decision from 4, each request too from 6
    #[arg(
        short = 'v',
        long = "v",
        global = true,
        value_name = "LEVEL",
        default_value_t = 0
    )]
    verbosity: u32,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    Start(start::Start),
    Watch(watch::Watch),
    #[command(visible_alias = "approve")]
    Promote(promote::Promote),
    #[command(visible_alias = "abort")]
    Rollback(rollback::Rollback),
    Wait(wait::Wait),
    Pause(control::Pause),
    Continue(control::Continue),
    SetWeight(weight::SetWeight),
    StepBack(weight::StepBack),
    Freeze(freeze::Freeze),
    Unfreeze(freeze::Unfreeze),
    Undo(redo::Undo),
    Retry(redo::Retry),
    Restart(redo::Restart),
    Apply(apply::Apply),
    Delete(delete::Delete),
    Status(show::Status),
    List(show::List),
    History(show::History),
    Report(show::Report),
    Plan(plan::Plan),
    Lint(lint::Lint),
    Convert(convert::Convert),
    Doctor(doctor::Doctor),
    Controller(controller::Controller),
    Install(install::Install),
    Completion(completion::Completion),
    Version(version::Version),
    #[command(hide = true)]
    Get(other_verbs::Get),
    #[command(hide = true)]
    Stop(other_verbs::Unclear),
    #[command(hide = true)]
    Resume(other_verbs::Unclear),
}

impl Command {
    fn start_log(&self, level: Level) {
        match self {
            Self::Controller(_) => log::start(level, log::Format::Json),
            _ if level == Level::INFO => {}
            Self::Watch(watch) if watch.shows_dashboard() && std::io::stderr().is_terminal() => {
                output::say(
                    "warning: -v logs nothing while the dashboard has the terminal; add \
                     `2>rollouts.log`, or `-o text`",
                );
            }
            _ => log::start(level, log::Format::Text),
        }
    }

    /// On the heap, as the commands' futures together would fill the stack.
    fn run(self, connection: &Connection) -> LocalBoxFuture<'_, Result<(), Failure>> {
        match self {
            Self::Start(it) => Box::pin(it.run(connection)),
            Self::Watch(it) => Box::pin(it.run(connection)),
            Self::Promote(it) => Box::pin(it.run(connection)),
            Self::Rollback(it) => Box::pin(it.run(connection)),
            Self::Wait(it) => Box::pin(it.run(connection)),
            Self::Pause(it) => Box::pin(it.run(connection)),
            Self::Continue(it) => Box::pin(it.run(connection)),
            Self::SetWeight(it) => Box::pin(it.run(connection)),
            Self::StepBack(it) => Box::pin(it.run(connection)),
            Self::Freeze(it) => Box::pin(it.run(connection)),
            Self::Unfreeze(it) => Box::pin(it.run(connection)),
            Self::Report(it) => Box::pin(it.run(connection)),
            Self::Get(it) => Box::pin(it.run(connection)),
            Self::Stop(it) => Box::pin(async move { it.stop(connection) }),
            Self::Resume(it) => Box::pin(async move { it.resume(connection) }),
            Self::Undo(it) => Box::pin(it.run(connection)),
            Self::Retry(it) => Box::pin(it.run(connection)),
            Self::Restart(it) => Box::pin(it.run(connection)),
            Self::Apply(it) => Box::pin(it.run(connection)),
            Self::Delete(it) => Box::pin(it.run(connection)),
            Self::Status(it) => Box::pin(it.run(connection)),
            Self::List(it) => Box::pin(it.run(connection)),
            Self::History(it) => Box::pin(it.run(connection)),
            Self::Plan(it) => Box::pin(it.run(connection)),
            Self::Lint(it) => Box::pin(async move { it.run(connection) }),
            Self::Convert(it) => Box::pin(async move { it.run() }),
            Self::Doctor(it) => Box::pin(it.run(connection)),
            Self::Controller(it) => Box::pin(it.run(connection)),
            Self::Install(it) => Box::pin(it.run(connection)),
            Self::Completion(it) => Box::pin(async move { it.run() }),
            Self::Version(it) => Box::pin(async move { it.run() }),
        }
    }
}

pub fn main() -> ExitCode {
    exit_on_panic();
    if completion::answer() {
        return ExitCode::SUCCESS;
    }
    let Cli {
        command,
        verbosity,
        connection,
    } = Cli::parse();
    command.start_log(log::level(verbosity));
    let outcome = match tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
    {
        Ok(runtime) => {
            let outcome = tokio::task::LocalSet::new().block_on(&runtime, command.run(&connection));
            // A name lookup or a credential plugin that hangs must not keep the process alive.
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Failure::error(format!("cannot start: {error}"))),
    };
    outcome.map_or_else(output::fail, |()| ExitCode::SUCCESS)
}

/// A task's panic would be swallowed, and leave a driver that keeps its Lease and drives nothing. Once
/// the process is gone, another takes over. It exits and does not abort, as a core dump would hold
/// credentials.
fn exit_on_panic() {
    /// What Rust exits with after a panic.
    const PANICKED: i32 = 101;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(PANICKED);
    }));
}
