//! `watch` with no terminal: a line for each change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    pin::pin,
    time::Duration,
};

use serde::Serialize;
use serde_json::json;

use crate::{
    api::{Reason, Time},
    cli::{
        failure::Failure,
        output::{emit, in_context, say},
    },
    driver::fleet::{Key, Rights},
    text::{clean, clock},
    view::{
        Focus,
        board::{Board, Row, RowKey},
        fleets::Fleets,
    },
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Whom a line is about.
struct Origin<'a> {
    rollout: &'a Key,
    /// Only with `--contexts`.
    context: Option<&'a str>,
}

impl<'a> Origin<'a> {
    fn new(board: &'a Board, key: &'a RowKey) -> Self {
        Self {
            rollout: &key.rollout,
            context: board.shows_contexts.then(|| board.context_name(key)),
        }
    }

    fn json(&self, item: &impl Serialize) -> String {
        match self.context {
            Some(context) => in_context(item, context).to_string(),
            None => json!(item).to_string(),
        }
    }
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.context {
            Some(context) => write!(f, "{context}  {}", self.rollout),
            None => self.rollout.fmt(f),
        }
    }
}

/// Goes on until stdout is closed, or what was named in one context is gone.
pub async fn print(fleets: &mut Fleets, board: &mut Board, format: Format) -> Result<(), Failure> {
    let mut printed = BTreeMap::<RowKey, Printed>::new();
    let mut gone = BTreeSet::new();
    let mut unknown = BTreeSet::new();
    let mut warned = Vec::new();
    loop {
        let mut changed = board.follow(fleets);
        let mut lines = Vec::new();
        for (place, context) in board.contexts.iter().enumerate() {
            match context.error().filter(|_| board.shows_contexts) {
                Some(why) if unknown.insert(place) => {
                    lines.push(unknown_line(&context.name, why, format, fleets.now(place)));
                }
                // Its reader was told to forget what it knew, so say all again.
                None if unknown.remove(&place) => {
                    for (key, _) in board.rows_of(place) {
                        printed.entry(key.clone()).or_default().state.clear();
                        changed.push(key.clone());
                    }
                }
                _ => {}
            }
        }
        for key in changed {
            let (origin, now) = (Origin::new(board, &key), fleets.now(key.context));
            match board.rows.get(&key) {
                Some(row) if !row.is_named => {}
                Some(row) if row.gone => {
                    printed.remove(&key);
                    if gone.insert(key.clone()) {
                        lines.push(gone_line(&origin, format, now));
                    }
                }
                Some(_) if unknown.contains(&key.context) => {}
                // Without its pods and routes, a release would show as empty.
                Some(row) if row.in_flight() && !row.fully_read => {}
                Some(row) => {
                    gone.remove(&key);
                    let printed = printed.entry(key.clone()).or_default();
                    lines.extend(printed.new_lines(&origin, row, format, now));
                }
                None => lines.extend(
                    printed
                        .remove(&key)
                        .map(|_| gone_line(&origin, format, now)),
                ),
            }
        }
        for line in lines {
            if !emit(&line)? {
                return Ok(());
            }
        }
        let warnings = warnings(board);
        warnings
            .iter()
            .filter(|it| !warned.contains(*it))
            .for_each(|it| say(it));
        warned = warnings;
        if is_over(board) {
            return Ok(());
        }
        let due = pin!(fleets.due());
        if board.ages() {
            tokio::time::timeout(Duration::from_secs(1), due).await.ok();
        } else {
            due.await;
        }
    }
}

/// All that was named is gone, and no fellow's release still needs us. With `--contexts`, a later
/// wave may be yet to come.
fn is_over(board: &Board) -> bool {
    let is_needed = |row: &Row| !row.gone && (row.is_named || (row.ours && row.in_flight()));
    board.focus != Focus::All
        && !board.shows_contexts
        && !board.rows.is_empty()
        && !board.rows.values().any(is_needed)
}

fn warnings(board: &Board) -> Vec<String> {
    let mut all = Vec::new();
    if !board.shows_contexts {
        let errors = board.contexts.iter().filter_map(|it| it.error());
        all.extend(errors.map(|why| format!("STALE: {why}")));
    }
    for (key, row) in &board.rows {
        let key = Origin::new(board, key);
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

fn unknown_line(context: &str, why: &str, format: Format, now: Time) -> String {
    match format {
        Format::Json => json!({"context": context, "unknown": true, "message": why}).to_string(),
        Format::Text => format!("{}  {context}  Unknown  {why}", clock(now)),
    }
}

fn gone_line(origin: &Origin, format: Format, now: Time) -> String {
    let Key { namespace, name } = origin.rollout;
    match format {
        Format::Json => origin.json(&json!({"name": name, "namespace": namespace, "gone": true})),
        Format::Text => clean(&format!("{}  {origin}  the Rollout is gone", clock(now))),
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
    fn new_lines(&mut self, origin: &Origin, row: &Row, format: Format, now: Time) -> Vec<String> {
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
            lines.extend(to_print.map(|it| format!("{}  {origin}  {}", clock(it.at), it.message)));
            let progress = view.release.as_ref().map(|_| {
                let (ready, wanted) = view.ready();
                let share = view.shown_weight().unwrap_or(view.pod_share);
                format!(
                    "  step {}/{}  ready {}/{}  {share}%",
                    view.step, view.steps, ready, wanted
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
                origin.json(view)
            } else {
                format!("{}  {origin}  {state}", clock(now))
            });
        }
        *self = Self {
            state,
            serial: Some(view.events.last().map_or(0, |it| it.serial)),
        };
        lines
    }
}
