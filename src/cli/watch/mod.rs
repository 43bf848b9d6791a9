//! `watch`: the dashboard, or a line for each change where there is no terminal.

mod host;
mod lines;

use std::{
    collections::BTreeSet,
    io::{IsTerminal, stdin, stdout},
    rc::Rc,
    time::Duration,
};

use futures::FutureExt;
use lines::Format;

use super::{
    connection::Connection,
    contexts::Contexts,
    failure::Failure,
    names::{Name, Names},
    output::{self, say},
    recap, signals,
    target::Target,
};
use crate::{
    cluster::Cluster,
    driver::{
        Driver,
        fleet::{Drives, Fleet},
    },
    tui,
    view::{
        Focus,
        board::Board,
        fleets::{Connect, Fleets, fleet_around},
    },
};

/// If giving up the Rollouts takes longer, our Leases are left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);

/// Open the dashboard, which also drives
///
/// With a NAME it drives that Rollout and its group. Without, it lists all, and drives those you act on. With no
/// terminal it prints a line for each change.
#[derive(Clone, clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts watch web               a approves, r rolls back, ? shows every key
  kubectl rollouts watch group/shop        A group as one release
  kubectl rollouts watch web --contexts staging,eu,us
                                           Every wave of a release
  kubectl rollouts watch -A --read-only    Every Rollout in the cluster, for a wall screen
  kubectl rollouts watch --drive           Release whatever changes in this namespace
  kubectl rollouts watch web -o json       One JSON object for each change")]
pub struct Watch {
    /// The Rollout, its workload as deploy/web, or a group as group/shop
    name: Option<Name>,
    /// Watch all namespaces
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// Watch only those whose labels match, such as team=shop
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "name")]
    selector: Option<String>,
    #[command(flatten)]
    contexts: Contexts,
    /// Only look: drive nothing, and take no key that changes a release
    #[arg(long, conflicts_with = "drive")]
    read_only: bool,
    /// Drive every Rollout on show that holds its workload
    #[arg(long)]
    drive: bool,
    /// Print a line for each change, also on a terminal
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Watch {
    /// If not, it prints a line for each change.
    pub fn shows_dashboard(&self) -> bool {
        let dumb = std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        self.output.is_none() && stdin().is_terminal() && stdout().is_terminal() && !dumb
    }

    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        // With `--drive` and no name, other people's Rollouts are driven from this machine. Their
        // checks must not get to call just any URL.
        let mut connection = connection.clone();
        connection.outbound.deny_by_default = self.drive && self.name.is_none();
        let (mut fleets, mut board, setup) = match self.contexts.connections(&connection)? {
            Some(connections) => self.open_several(connections),
            None => self.open_one(&connection).await?,
        };
        let stop = signals::stop();
        let outcome = if self.shows_dashboard() {
            let outcome;
            let host = host::Host {
                watch: self.clone(),
                connection: connection.clone(),
            };
            let dashboard = tui::run(&mut fleets, board, setup, &host, stop);
            (board, outcome) = output::silently(dashboard).await;
            outcome.map_err(|error| Failure::error(format!("cannot use the terminal: {error}")))
        } else {
            let format = self.output.unwrap_or(Format::Text);
            tokio::select! {
                outcome = lines::print(&mut fleets, &mut board, format) => outcome,
                () = stop => Ok(()),
            }
        };
        tokio::time::timeout(LEAVE_TIMEOUT, fleets.leave())
            .await
            .ok();
        next_steps(&board).iter().for_each(|line| say(line));
        outcome
    }

    /// Waits for the first read, so that an error in it is printed before the dashboard opens.
    async fn open_one(
        &self,
        connection: &Connection,
    ) -> Result<(Fleets, Board, tui::Setup), Failure> {
        let mut cluster = connection.open().await?;
        if self.shows_dashboard() {
            // The first connection let a credential plugin prompt for a login. Connect again, so
            // that a later renewal cannot draw over the dashboard.
            let hint = "The dashboard needs a credential plugin that remembers its login. \
                        `-o text` does not.";
            cluster = connection
                .open_without_prompts()
                .await
                .map_err(|failure| failure.hint(hint))?;
        }
        let scope = self.scope(&cluster.namespace);
        let namespace = Some(
            if self.all_namespaces {
                ""
            } else {
                &cluster.namespace
            }
            .to_owned(),
        );
        let (fleet, focus, scope) = match &self.name {
            Some(Name::One(target)) => {
                let (user, record) = tokio::join!(cluster.user(), target.record(&cluster));
                let record = record?;
                let focus = Focus::Rollout(record.name.clone());
                let driver = Driver::new(cluster, &user);
                (
                    fleet_around(driver, record, self.drives()).await,
                    focus,
                    None,
                )
            }
            Some(group) => {
                // A name that nothing has is a mistake, and not worth an empty screen.
                Names::from(group.clone()).find(&cluster).await?;
                (self.list(cluster).await?, self.focus(), Some(scope))
            }
            None => (self.list(cluster).await?, Focus::All, Some(scope)),
        };
        let setup = tui::Setup {
            scope,
            namespace,
            has_selector: self.selector.is_some(),
            read_only: self.read_only,
        };
        Ok((Fleets::one(fleet), Board::new(focus, false), setup))
    }

    /// Waits for nothing. A context shows as unknown until it has answered. What is named need not
    /// exist anywhere, as `start` makes a Rollout only when its wave has come.
    fn open_several(&self, connections: Vec<Connection>) -> (Fleets, Board, tui::Setup) {
        let namespace = |connection: &Connection| {
            let given = connection.namespace.clone().filter(|it| !it.is_empty());
            given.unwrap_or_else(|| connection.default_namespace())
        };
        let namespaces: BTreeSet<String> = connections.iter().map(namespace).collect();
        let scope = match namespaces.first() {
            Some(only) if namespaces.len() == 1 => self.scope(only),
            _ => self.scope("each context's namespace"),
        };
        let namespace = match namespaces.first() {
            _ if self.all_namespaces => Some(String::new()),
            only if namespaces.len() == 1 => only.cloned(),
            _ => None,
        };
        let link = |connection: Connection| {
            let (name, watch) = (connection.current_context(), self.clone());
            let connect: Connect = Rc::new(move || {
                let (connection, watch) = (connection.clone(), watch.clone());
                let fleet = async move { watch.list(connection.open_in_background().await?).await };
                fleet
                    .map(|it| it.map_err(|failure| failure.message))
                    .boxed_local()
            });
            (name, connect)
        };
        let workload = match &self.name {
            Some(Name::One(target)) => Some(target.workload()),
            _ => None,
        };
        let fleets = Fleets::connect(connections.into_iter().map(link).collect(), workload);
        let setup = tui::Setup {
            scope: Some(scope),
            namespace,
            has_selector: self.selector.is_some(),
            read_only: self.read_only,
        };
        (fleets, Board::new(self.focus(), true), setup)
    }

    /// The fleet of a namespace, or of all, once it has been listed.
    async fn list(&self, cluster: Cluster) -> Result<Fleet, Failure> {
        let namespace = if self.all_namespaces {
            "".into()
        } else {
            cluster.namespace.clone()
        };
        let user = cluster.user().await;
        let mut fleet = Fleet::all(
            Driver::new(cluster, &user),
            &namespace,
            self.selector.as_deref(),
            self.drives(),
        );
        fleet.first_list().await?;
        Ok(fleet)
    }

    fn drives(&self) -> Drives {
        if self.read_only {
            Drives::Nothing
        } else if self.drive && self.name.is_none() {
            // With a name the fleet may have the whole namespace, of which the rest is not on show.
            Drives::Held
        } else {
            Drives::Chosen
        }
    }

    fn focus(&self) -> Focus {
        match self.name.clone() {
            None => Focus::All,
            Some(Name::Group(name)) => Focus::Group(name),
            Some(Name::One(Target::Rollout(name))) => Focus::Rollout(name),
            Some(Name::One(Target::Workload(workload))) => Focus::Workload(workload),
        }
    }

    /// What the list covers, in words.
    fn scope(&self, namespace: &str) -> String {
        let namespace = if self.all_namespaces {
            "all namespaces"
        } else {
            namespace
        };
        match &self.selector {
            Some(selector) => format!("{namespace}, {selector}"),
            None => namespace.to_owned(),
        }
    }
}

/// What is left of the releases that we drove or that the user named, and how to go on.
fn next_steps(board: &Board) -> Vec<String> {
    let mut lines = Vec::new();
    let mut groups = BTreeSet::new();
    for (key, row) in &board.rows {
        let is_of_interest = row.ours || (row.is_named && board.focus != Focus::All);
        let steps = match (&row.view, &row.group) {
            _ if row.gone || !is_of_interest => continue,
            (_, Some(group)) if groups.insert((key.context, &key.rollout.namespace, group)) => {
                let members = board.members(key).into_iter().filter(|(_, row)| !row.gone);
                let views: Vec<_> = members.flat_map(|(_, row)| row.view.clone()).collect();
                recap::next_steps_of_group(group, &views)
            }
            (Ok(view), None) => recap::next_steps(view),
            _ => continue,
        };
        let steps: Vec<String> = steps.iter().map(|it| board.place(key).aim(it)).collect();
        if !board.shows_contexts || steps.is_empty() {
            lines.extend(steps);
            continue;
        }
        let context = board.context_name(key);
        lines.push(match board.stale(key) {
            Some(_) => format!("Context {context} is unknown. When it was last seen:"),
            None => format!("Context {context}:"),
        });
        lines.extend(steps.iter().map(|line| format!("  {line}")));
        if row.wave().is_some() {
            lines.push(
                "  Its waves go on only under the `start` that began them, run again if need be."
                    .into(),
            );
        }
    }
    lines
}
