//! Tab completion. Each script calls the plugin back, as
//! `ROLLOUTS_COMPLETE=bash kubectl-rollouts -- WORDS`. The candidates thus come from clap's command
//! tree and from the cluster, and a script never goes out of date.

use std::{
    any::TypeId,
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    io::{self, Write},
    path::{MAIN_SEPARATOR, Path},
    sync::mpsc,
    thread,
    time::Duration,
};

use clap::{Arg, Command, CommandFactory, FromArgMatches, ValueEnum};
use clap_complete::{
    engine::{self, ArgValueCompleter, CompletionCandidate},
    env::{self as shells, EnvCompleter},
};

use super::{
    Cli,
    connection::Connection,
    failure::Failure,
    names::{self, Name},
    output,
    target::Target,
};
use crate::{
    api::check_name,
    cluster::Api,
    model::{Kind, Query, json::text},
    text::clean,
};

const PROGRAM: &str = "kubectl-rollouts";
const VARIABLE: &str = "ROLLOUTS_COMPLETE";
/// How long to wait for names from the cluster. The user's prompt is frozen meanwhile.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Print a script for tab completion
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  For `kubectl rollouts`, with kubectl's own completion on, into any folder on PATH:
    kubectl rollouts completion kubectl > ~/.local/bin/kubectl_complete-rollouts
    chmod +x ~/.local/bin/kubectl_complete-rollouts

  For `kubectl-rollouts`, in the shell's start-up file:
    source <(kubectl-rollouts completion bash)
    source <(kubectl-rollouts completion zsh)
    kubectl-rollouts completion fish | source
    kubectl-rollouts completion powershell | Out-String | Invoke-Expression")]
pub struct Completion {
    /// Who will run the script
    shell: Shell,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Kubectl,
    Bash,
    Zsh,
    Fish,
    Powershell,
}

impl Shell {
    /// None for kubectl, whose protocol [`answer_kubectl`] speaks.
    fn completer(self) -> Option<&'static dyn EnvCompleter> {
        match self {
            Self::Kubectl => None,
            Self::Bash => Some(&shells::Bash),
            Self::Zsh => Some(&shells::Zsh),
            Self::Fish => Some(&shells::Fish),
            Self::Powershell => Some(&shells::Powershell),
        }
    }
}

impl Completion {
    pub fn run(self) -> Result<(), Failure> {
        let Some(completer) = self.shell.completer() else {
            return output::print(&format!(
                "#!/bin/sh\n\
                 # Completes `kubectl rollouts`. Save it on PATH as an executable named \
                 kubectl_complete-rollouts.\n\
                 {VARIABLE}=kubectl exec {PROGRAM} -- {PROGRAM} \"$@\" 2>/dev/null"
            ));
        };
        let mut script = Vec::new();
        completer
            .write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script)
            .map_err(|error| Failure::error(format!("cannot write the script: {error}")))?;
        output::print(&String::from_utf8_lossy(&script))
    }
}

/// If a completion script is the caller, prints the candidates and returns true. It never reports a
/// failure, which would land in the middle of the line being typed.
pub fn answer() -> bool {
    let shell = env::var(VARIABLE)
        .ok()
        .and_then(|name| Shell::from_str(&name, false).ok());
    let mut words: Vec<_> = env::args_os().skip(1).collect();
    let Some(shell) = shell else { return false };
    if words.len() < 2 || words[0] != "--" {
        return false;
    }
    words.remove(0);
    let mut command = with_names(hide_aliases(Cli::command()), &connection(&words));
    // Bash splits `--flag=value` into three words, and clap would take the `=` for the value. The
    // cursor is given as a word index, so the rewrite keeps three words: `--flag= --flag value`.
    for index in 1..words.len() - 1 {
        if words[index] == "=" {
            words[index] = words[index - 1].clone();
            words[index - 1].push("=");
        }
    }
    let folder = env::current_dir().ok();
    let out = &mut io::stdout();
    match shell.completer() {
        Some(completer) => completer
            .write_complete(&mut command, words, folder.as_deref(), out)
            .ok(),
        None => answer_kubectl(&mut command, words, folder.as_deref(), out).ok(),
    };
    true
}

/// Answers in Cobra's format: a line for each candidate, with its help after a tab, and then a line
/// with a directive for the shell.
fn answer_kubectl(
    command: &mut Command,
    mut words: Vec<OsString>,
    folder: Option<&Path>,
    out: &mut impl Write,
) -> io::Result<()> {
    const NO_SPACE: u8 = 2;
    const NO_FILES: u8 = 4;
    if words.len() == 1 {
        words.push(OsString::new());
    }
    let last = words.len() - 1;
    let typed = words[last].to_string_lossy().into_owned();
    // kubectl's scripts put `--flag=` back by themselves.
    let flag = typed
        .split_inclusive('=')
        .next()
        .filter(|it| it.starts_with('-') && it.ends_with('='));
    let mut directive = NO_FILES;
    for candidate in engine::complete(command, words, last, folder).unwrap_or_default() {
        let value = candidate.get_value().to_string_lossy();
        // As in kubectl's own commands, flags are offered only after a dash.
        if value.starts_with('-') && !typed.starts_with('-') {
            continue;
        }
        if value.ends_with(['/', MAIN_SEPARATOR]) {
            directive |= NO_SPACE;
        }
        let value = clean(flag.and_then(|it| value.strip_prefix(it)).unwrap_or(&value));
        match candidate.get_help() {
            Some(help) => writeln!(out, "{value}\t{}", clean(&help.to_string()))?,
            None => writeln!(out, "{value}")?,
        }
    }
    writeln!(out, ":{directive}")
}

/// Picks the connection flags out of a command line that is unfinished, and may not be valid.
fn connection(words: &[OsString]) -> Connection {
    // Bash hands over `--context=a:b` as five words.
    let mut joined: Vec<OsString> = Vec::new();
    let mut joins_next = false;
    for word in words {
        let is_break = word == "=" || word == ":";
        match joined.last_mut() {
            Some(last) if joins_next || is_break => last.push(word),
            _ => joined.push(word.clone()),
        }
        joins_next = is_break;
    }
    // Parse only the connection flags, so that a mistake elsewhere on the line cannot hide them.
    let flags = <Connection as clap::Args>::augment_args(Command::new(PROGRAM));
    let mut kept = vec![OsString::from(PROGRAM)];
    for (index, word) in joined.iter().enumerate() {
        let word = word.to_string_lossy();
        let names = |arg: &&Arg| match word.strip_prefix("--") {
            Some(long) => long.split('=').next() == arg.get_long(),
            None => arg
                .get_short()
                .is_some_and(|short| word.starts_with(&format!("-{short}"))),
        };
        let Some(arg) = flags.get_arguments().find(names) else {
            continue;
        };
        let bare = !word.contains('=') && (word.starts_with("--") || word.len() == 2);
        let length = if bare && !arg.is_require_equals_set() {
            2
        } else {
            1
        };
        kept.extend(joined.iter().skip(index).take(length).cloned());
    }
    let matches = flags
        .args_override_self(true)
        .ignore_errors(true)
        .try_get_matches_from(kept);
    matches
        .ok()
        .and_then(|it| Connection::from_arg_matches(&it).ok())
        .unwrap_or_default()
}

/// What an argument is completed with.
#[derive(Clone, Copy)]
enum Names {
    Rollouts,
    Groups,
    /// Each group with its prefix, `group/`.
    RolloutsAndGroups,
    /// Of this kind, or else of the three built-in kinds, each with its prefix, such as `deploy/`.
    Workloads(Option<Kind>),
    Namespaces,
    Contexts,
}

/// clap offers one word for a command, and would choose `abort` over `rollback`.
fn hide_aliases(command: clap::Command) -> clap::Command {
    command
        .mut_subcommand("promote", |it| it.alias(None).alias("approve"))
        .mut_subcommand("rollback", |it| it.alias(None).alias("abort"))
}

/// Attaches a completer to each argument that takes a name, in all subcommands.
fn with_names(command: Command, connection: &Connection) -> Command {
    let attach = |arg: Arg| {
        let is_target = arg.get_value_parser().type_id() == TypeId::of::<Target>();
        let names = match arg.get_id().as_str() {
            "namespace" => Names::Namespaces,
            "context" | "contexts" | "waves" => Names::Contexts,
            "workload" if is_target => Names::Workloads(None),
            _ if is_target => Names::Rollouts,
            _ if arg.get_value_parser().type_id() == TypeId::of::<Name>() => {
                Names::RolloutsAndGroups
            }
            _ => return arg,
        };
        let connection = connection.clone();
        arg.add(ArgValueCompleter::new(move |typed: &OsStr| {
            names.complete(&connection, &typed.to_string_lossy())
        }))
    };
    command
        .mut_args(attach)
        .mut_subcommands(|it| with_names(it, connection))
}

impl Names {
    fn complete(self, connection: &Connection, typed: &str) -> Vec<CompletionCandidate> {
        if typed.starts_with('-') {
            return Vec::new();
        }
        let (names, prefix) = match (self, typed.split_once('/')) {
            (Self::RolloutsAndGroups, Some((kind @ ("group" | "groups"), _))) => {
                (Self::Groups, format!("{kind}/"))
            }
            (Self::Rollouts | Self::RolloutsAndGroups | Self::Workloads(_), Some((kind, _))) => {
                match format!("{kind}/x").parse() {
                    Ok(Target::Workload(it)) => {
                        (Self::Workloads(Some(Kind::of(&it))), format!("{kind}/"))
                    }
                    Ok(Target::Rollout(_)) => (Self::Rollouts, format!("{kind}/")),
                    Err(_) => return Vec::new(),
                }
            }
            _ => (self, String::new()),
        };
        // A credential plugin blocks its thread, so only another thread can give up on it.
        let (sender, receiver) = mpsc::channel();
        let connection = connection.clone();
        let look_up = move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .ok()?;
            sender
                .send(runtime.block_on(names.look_up(connection))?)
                .ok()
        };
        thread::Builder::new().spawn(look_up).ok();
        let found = receiver.recv_timeout(LOOKUP_TIMEOUT).unwrap_or_default();
        let found = found.iter().map(|name| clean(&format!("{prefix}{name}")));
        found
            .filter(|it| it.starts_with(typed))
            .map(CompletionCandidate::new)
            .collect()
    }

    async fn look_up(self, mut connection: Connection) -> Option<Vec<String>> {
        let mut names: Vec<String> = match self {
            Self::Contexts => {
                return Some(
                    connection
                        .load()
                        .ok()??
                        .contexts
                        .into_iter()
                        .map(|it| it.name)
                        .collect(),
                );
            }
            Self::Namespaces => {
                // The namespace is the word being typed, so it may not be valid yet.
                connection.namespace = None;
                let cluster = connection.open_without_prompts().await.ok()?;
                let list = cluster
                    .call(http::Method::GET, "/api/v1/namespaces", None, String::new)
                    .await
                    .ok()?;
                list["items"]
                    .as_array()?
                    .iter()
                    .map(|it| text(&it["metadata"]["name"]).to_owned())
                    .collect()
            }
            Self::Rollouts | Self::Groups | Self::RolloutsAndGroups => {
                let cluster = connection.open_without_prompts().await.ok()?;
                let (all, _) = names::list(&cluster).await.ok()?;
                let groups: BTreeSet<String> =
                    all.iter().filter_map(|it| it.group.clone()).collect();
                let rollouts = all.into_iter().map(|it| it.name);
                match self {
                    Self::Rollouts => rollouts.collect(),
                    Self::Groups => groups.into_iter().collect(),
                    _ => rollouts
                        .chain(groups.iter().map(|it| format!("group/{it}")))
                        .collect(),
                }
            }
            Self::Workloads(wanted) => {
                let cluster = connection.open_without_prompts().await.ok()?;
                let usual = [
                    ("deploy/", Kind::DEPLOYMENT),
                    ("sts/", Kind::STATEFUL_SET),
                    ("ds/", Kind::DAEMON_SET),
                ];
                let names = async |(prefix, kind): (&str, Kind)| {
                    let all = cluster
                        .read(&cluster.namespace, &Query::labelled(kind, ""))
                        .await
                        .unwrap_or_default();
                    all.iter()
                        .map(|it| format!("{prefix}{}", it.name()))
                        .collect::<Vec<_>>()
                };
                let kinds = wanted.map_or(usual.to_vec(), |kind| vec![("", kind)]);
                futures::future::join_all(kinds.into_iter().map(&names))
                    .await
                    .concat()
            }
        };
        // The names end up on a command line, so let no shell syntax through.
        names.retain(|name| name.split('/').all(|part| check_name(part, 253).is_ok()));
        Some(names)
    }
}
