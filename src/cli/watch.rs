//! `watch`: the dashboard, or a line for each change where there is no terminal.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, stdin, stdout},
    pin::pin,
    time::Duration,
};

use serde_json::json;

use super::{
    connection::Connection,
    failure::Failure,
    output::{emit, say},
    recap, signals,
    target::Target,
};
use crate::{
    api::{Reason, Time},
    cluster::{Api, Cluster},
    driver::{
        Driver,
        fleet::{Drives, Fleet, Key, Rights},
    },
    text::{clean, clock},
    tui,
    view::board::{Board, Row},
};

/// If giving up the Rollouts takes longer, our Leases are left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);

/// Open the dashboard, which also drives
///
/// With a NAME it drives that Rollout. Without, it lists all, and drives those you act on. With no
/// terminal it prints a line for each change.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts watch web               a approves, r rolls back, ? shows every key
  kubectl rollouts watch -A --read-only    Every Rollout in the cluster, for a wall screen
  kubectl rollouts watch --drive           Release whatever changes in this namespace
  kubectl rollouts watch web -o json       One JSON object for each change")]
pub struct Watch {
    /// The Rollout, or its workload as deploy/web
    name: Option<Target>,
    /// Watch all namespaces
    #[arg(short = 'A', long, conflicts_with = "name")]
    all_namespaces: bool,
    /// Watch only those whose labels match, such as team=shop
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "name")]
    selector: Option<String>,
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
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
        let on_screen = self.shows_dashboard();
        let mut cluster = connection.open().await?;
        if on_screen {
            // The first connection let a credential plugin prompt for a login. Connect again, so
            // that a later renewal cannot draw over the dashboard.
            let hint = "The dashboard needs a credential plugin that remembers its login. \
                        `-o text` does not.";
            cluster = connection
                .open_without_prompts()
                .await
                .map_err(|failure| failure.hint(hint))?;
        }
        let mut fleet = self.fleet(cluster).await?;
        let stop = signals::stop();
        let (board, outcome) = if on_screen {
            let setup = self.setup(&fleet.driver);
            let (board, outcome) = tui::run(&mut fleet, setup, stop).await;
            (
                board,
                outcome
                    .map_err(|error| Failure::error(format!("cannot use the terminal: {error}"))),
            )
        } else {
            let mut board = Board::default();
            let format = self.output.unwrap_or(Format::Text);
            let outcome = tokio::select! {
                outcome = print(&mut fleet, &mut board, format) => outcome,
                () = stop => Ok(()),
            };
            (board, outcome)
        };
        tokio::time::timeout(LEAVE_TIMEOUT, fleet.leave())
            .await
            .ok();
        for row in board
            .rows
            .values()
            .filter(|row| !row.gone && (row.ours || self.name.is_some()))
        {
            row.view
                .iter()
                .flat_map(recap::next_steps)
                .for_each(|line| say(&line));
        }
        outcome
    }

    /// Waits for the first read, so that an error in it is printed before the dashboard opens.
    async fn fleet(&self, cluster: Cluster) -> Result<Fleet, Failure> {
        let drives = match (self.read_only, self.drive) {
            (true, _) => Drives::Nothing,
            (_, true) => Drives::Held,
            _ => Drives::Chosen,
        };
        if let Some(target) = &self.name {
            let (user, record) = tokio::join!(cluster.user(), target.record(&cluster));
            return Ok(Fleet::one(Driver::new(cluster, &user), record?, drives));
        }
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
            drives,
        );
        fleet.first_list().await?;
        Ok(fleet)
    }

    fn setup(&self, driver: &Driver) -> tui::Setup {
        let namespace = if self.all_namespaces {
            "all namespaces"
        } else {
            &driver.cluster.namespace
        };
        let scope = [Some(namespace), self.selector.as_deref()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        tui::Setup {
            context: driver.cluster.context.to_string(),
            user: driver.user.to_string(),
            scope: self.name.is_none().then(|| scope.join(", ")),
            read_only: self.read_only,
        }
    }
}

/// Prints a line for each change, until stdout is closed or the one Rollout watched is deleted.
async fn print(fleet: &mut Fleet, board: &mut Board, format: Format) -> Result<(), Failure> {
    let mut printed = BTreeMap::<Key, Printed>::new();
    let mut warned = Vec::new();
    loop {
        for key in board.follow(fleet) {
            let now = fleet.driver.cluster.now().wall;
            let lines = match board.rows.get(&key) {
                Some(row) if row.gone => continue,
                // Without its pods and routes, a release would show as empty.
                Some(row) if row.in_flight() && !row.fully_read => continue,
                Some(row) => printed
                    .entry(key.clone())
                    .or_default()
                    .new_lines(&key, row, format, now),
                None => printed
                    .remove(&key)
                    .map(|_| gone_line(&key, format, now))
                    .into_iter()
                    .collect(),
            };
            for line in lines {
                if !emit(&line)? {
                    return Ok(());
                }
            }
        }
        let warnings = warnings(board);
        warnings
            .iter()
            .filter(|it| !warned.contains(*it))
            .for_each(|it| say(it));
        warned = warnings;
        if let Some((key, _)) = board
            .rows
            .iter()
            .find(|(_, row)| row.gone && fleet.is_one())
        {
            return emit(&gone_line(key, format, fleet.driver.cluster.now().wall)).map(drop);
        }
        let due = pin!(fleet.due());
        if board.ages() {
            tokio::time::timeout(Duration::from_secs(1), due).await.ok();
        } else {
            due.await;
        }
    }
}

fn warnings(board: &Board) -> Vec<String> {
    let mut all: Vec<String> = board
        .stale
        .iter()
        .map(|(_, why)| format!("STALE: {why}"))
        .collect();
    for (key, row) in &board.rows {
        all.extend(
            row.stale
                .iter()
                .map(|(_, why)| format!("{key}: STALE: {why}")),
        );
        all.extend(row.view.as_ref().err().map(|why| format!("{key}: {why}")));
        if let Ok(view) = &row.view
            && view.reason == Reason::InvalidSpec
        {
            all.push(format!("{key}: {}", view.bare_message()));
        }
        if let Rights::Lacking(what) | Rights::ToGoBack(what) = &row.rights {
            all.push(format!("{key}: not driving: {what}"));
        }
    }
    all
}

fn gone_line(key: &Key, format: Format, now: Time) -> String {
    match format {
        Format::Json => {
            json!({"name": key.name, "namespace": key.namespace, "gone": true}).to_string()
        }
        Format::Text => clean(&format!("{}  {key}  the Rollout is gone", clock(now))),
    }
}

/// What has been printed about one Rollout.
#[derive(Default)]
struct Printed {
    state: String,
    /// The serial number of the last event. None before the first line, as events from before the
    /// command began are not printed.
    serial: Option<u64>,
}

impl Printed {
    fn new_lines(&mut self, key: &Key, row: &Row, format: Format, now: Time) -> Vec<String> {
        let Ok(view) = &row.view else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        let state = if format == Format::Json {
            let mut fields = json!(view);
            // The renewal of a Lease is not worth a line.
            crate::model::json::remove(&mut fields, &["driver", "lastSeen"]);
            fields.to_string()
        } else {
            let new_events = view
                .events
                .iter()
                .filter(|it| self.serial.is_some_and(|last| it.serial > last));
            let to_print = new_events.filter(|it| it.message != view.bare_message());
            lines.extend(to_print.map(|it| format!("{}  {key}  {}", clock(it.at), it.message)));
            let progress = view.release.as_ref().map(|_| {
                let pods = view.replicas;
                let share = view.weight.unwrap_or(view.pod_share);
                format!(
                    "  step {}/{}  ready {}/{}  {share}%",
                    view.step, view.steps, pods.ready, pods.updated
                )
            });
            format!(
                "{}{}  {}",
                view.phase,
                progress.unwrap_or_default(),
                view.message
            )
        };
        if state != self.state {
            lines.push(if format == Format::Json {
                json!(view).to_string()
            } else {
                format!("{}  {key}  {state}", clock(now))
            });
        }
        *self = Self {
            state,
            serial: Some(view.events.last().map_or(0, |it| it.serial)),
        };
        lines
    }
}
