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
mod group;
mod halt;
mod images;
mod install;
mod lint;
mod log;
mod names;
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

use std::{io::IsTerminal, process::ExitCode};

use clap::{
    Parser, Subcommand,
    error::{ContextKind, ContextValue},
};
use connection::Connection;
use failure::Failure;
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

A workload with a Rollout is held: a change to it waits until a command or the dashboard drives it.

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
    Promote(promote::Promote),
    #[command(visible_alias = "abort")]
    Rollback(rollback::Rollback),
    Wait(wait::Wait),
    Pause(control::Pause),
    Continue(control::Continue),
    Undo(redo::Undo),
    Retry(redo::Retry),
    Restart(redo::Restart),
    Apply(apply::Apply),
    Delete(delete::Delete),
    Status(show::Status),
    List(show::List),
    History(show::History),
    Plan(plan::Plan),
    Lint(lint::Lint),
    Convert(convert::Convert),
    Doctor(doctor::Doctor),
    Controller(controller::Controller),
    Install(install::Install),
    Completion(completion::Completion),
    Version(version::Version),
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

    async fn run(self, connection: &Connection) -> Result<(), Failure> {
        match self {
            Self::Start(it) => it.run(connection).await,
            Self::Watch(it) => it.run(connection).await,
            Self::Promote(it) => it.run(connection).await,
            Self::Rollback(it) => it.run(connection).await,
            Self::Wait(it) => it.run(connection).await,
            Self::Pause(it) => it.run(connection).await,
            Self::Continue(it) => it.run(connection).await,
            Self::Undo(it) => it.run(connection).await,
            Self::Retry(it) => it.run(connection).await,
            Self::Restart(it) => it.run(connection).await,
            Self::Apply(it) => it.run(connection).await,
            Self::Delete(it) => it.run(connection).await,
            Self::Status(it) => it.run(connection).await,
            Self::List(it) => it.run(connection).await,
            Self::History(it) => it.run(connection).await,
            Self::Plan(it) => it.run(connection).await,
            Self::Lint(it) => it.run(connection),
            Self::Convert(it) => it.run(),
            Self::Doctor(it) => it.run(connection).await,
            Self::Controller(it) => it.run(connection).await,
            Self::Install(it) => it.run(connection).await,
            Self::Completion(it) => it.run(),
            Self::Version(it) => it.run(),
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
    } = match Cli::try_parse() {
        Ok(cli) => cli,
        // clap would suggest `restart`, which begins a new release.
        Err(error)
            if error.get(ContextKind::InvalidSubcommand)
                == Some(&ContextValue::String("resume".into())) =>
        {
            let hint = "`continue` ends a pause, and `promote` passes a gate.";
            return output::fail(Failure::usage("there is no command `resume`").hint(hint));
        }
        Err(error) => error.exit(),
    };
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
