//! `watch`: the dashboard, or a line for each change where there is no terminal.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, stdin, stdout},
    pin::pin,
    time::Duration,
};

use serde_json::json;

use super::{
    failure::Failure,
    follow,
    output::{emit, say},
    signals,
    target::Target,
};
use crate::{
    api::Time,
    cluster::{Api, Cluster, Connection},
    driver::{
        Driver,
        fleet::{Drives, Fleet, Key, Rights},
    },
    text::{clean, clock},
    tui,
    view::board::{Board, Row},
};

/// If giving up the Lease takes longer, it is left to expire.
const LEAVE_PATIENCE: Duration = Duration::from_secs(4);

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
    output: Option<Lines>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Lines {
    Text,
    Json,
}

impl Watch {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        // These Rollouts are not the user's own choice, and must not get to call any URL from here.
        let mut connection = connection.clone();
        connection.outbound.restricted = self.drive && self.name.is_none();
        let dumb = std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        let on_screen =
            self.output.is_none() && stdin().is_terminal() && stdout().is_terminal() && !dumb;
        let mut cluster = connection.open(true).await?;
        if on_screen {
            // A login has had its chance to ask. Renewals must keep off the screen.
            let hint = "The dashboard needs a credential plugin that remembers its login. `-o text` does not.";
            cluster = connection
                .open(false)
                .await
                .map_err(|error| Failure::from(error).hint(hint))?;
        }
        let mut fleet = self.fleet(cluster).await?;
        let stop = signals::stop();
        let (board, outcome) = if on_screen {
            let place = self.place(&fleet.driver);
            let (board, outcome) = tui::run(&mut fleet, place, stop).await;
            (
                board,
                outcome
                    .map_err(|error| Failure::error(format!("cannot use the terminal: {error}"))),
            )
        } else {
            let mut board = Board::default();
            let outcome = tokio::select! {
                outcome = print(&mut fleet, &mut board, self.output == Some(Lines::Json)) => outcome,
                () = stop => Ok(()),
            };
            (board, outcome)
        };
        tokio::time::timeout(LEAVE_PATIENCE, fleet.leave())
            .await
            .ok();
        for row in board
            .rows
            .values()
            .filter(|row| !row.gone && (row.ours || self.name.is_some()))
        {
            row.view
                .iter()
                .flat_map(follow::farewell)
                .for_each(|line| say(&line));
        }
        outcome
    }

    /// What cannot be watched at all is an error here, before the screen is taken.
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

    fn place(&self, driver: &Driver) -> tui::Place {
        let namespace = if self.all_namespaces {
            "all namespaces"
        } else {
            &driver.cluster.namespace
        };
        let scope = [Some(namespace), self.selector.as_deref()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        tui::Place {
            context: driver.cluster.context.to_string(),
            user: driver.user.to_string(),
            scope: self.name.is_none().then(|| scope.join(", ")),
            read_only: self.read_only,
        }
    }
}

/// Goes on until the reader has gone, or the one Rollout that is watched.
async fn print(fleet: &mut Fleet, board: &mut Board, as_json: bool) -> Result<(), Failure> {
    let (mut printed, mut warned) = (BTreeMap::<Key, Printed>::new(), Vec::new());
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
                    .news(&key, row, as_json, now),
                None => printed
                    .remove(&key)
                    .map(|_| farewell(&key, as_json, now))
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
            return emit(&farewell(key, as_json, fleet.driver.cluster.now().wall)).map(drop);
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
        if let Rights::Lacking(what) = &row.rights {
            all.push(format!("{key}: not driving: {what}"));
        }
    }
    all
}

fn farewell(key: &Key, as_json: bool, now: Time) -> String {
    match as_json {
        true => json!({"name": key.name, "namespace": key.namespace, "gone": true}).to_string(),
        false => clean(&format!("{}  {key}  the Rollout is gone", clock(now))),
    }
}

/// What has been said about one Rollout.
#[derive(Default)]
struct Printed {
    state: String,
    /// The last event. None before the first line, since the past is not news.
    serial: Option<u64>,
}

impl Printed {
    fn news(&mut self, key: &Key, row: &Row, as_json: bool, now: Time) -> Vec<String> {
        let Ok(view) = &row.view else {
            return Vec::new();
        };
        let mut lines = Vec::new();
        let state = if as_json {
            let mut fields = json!(view);
            // A heartbeat is no change.
            crate::model::json::remove(&mut fields, &["driver", "lastSeen"]);
            fields.to_string()
        } else {
            let fresh = view
                .events
                .iter()
                .filter(|it| self.serial.is_some_and(|last| it.serial > last));
            let told = fresh.filter(|it| it.message != view.bare_message());
            lines.extend(told.map(|it| format!("{}  {key}  {}", clock(it.at), it.message)));
            let progress = view.release.as_ref().map(|_| {
                let (pods, share) = (view.replicas, view.weight.unwrap_or(view.pod_share));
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
            lines.push(if as_json {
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
