//! What a dialog says about a group or a wave.

use std::collections::BTreeSet;

use ratatui::{style::Stylize, text::Line};

use super::status::{current_and_next, doubtful_checks};
use crate::{
    api::Stage,
    text::{clean, counted},
    tui::{
        dialog::{Extent, Subject},
        keys::Operation,
        state::State,
        style::{BAD, WAIT},
        text,
    },
    view::{View, board::RowKey},
};

const MAX_MEMBERS: usize = 10;

/// What holds for all, and a line for each member.
pub fn consequences(state: &State, subject: &Subject) -> Vec<Line<'static>> {
    let board = &state.board;
    let releases = subject.targets().map(|it| board.release_of(&it.key));
    let mut keys: Vec<RowKey> = releases.flatten().collect();
    keys.sort();
    keys.dedup();
    let (mut rows, mut warnings) = (Vec::new(), Vec::new());
    for (key, row) in keys.iter().filter_map(|key| board.rows.get_key_value(key)) {
        let name = match subject.extent {
            Extent::Marked => key.rollout.to_string(),
            _ => key.rollout.name.clone(),
        };
        let name = clean(&format!("{name}{}", board.on_context(key)));
        let is_target = subject.targets().any(|it| it.key == *key);
        let view = match &row.view {
            Ok(view) if is_target || view.release.is_some() => view,
            Ok(_) => continue,
            Err(_) => {
                warnings.push(format!("{name} cannot be read.").fg(BAD).into());
                continue;
            }
        };
        if board.stale(key).is_some() {
            warnings.push(
                format!("{name} is unknown, and may not get this.")
                    .fg(BAD)
                    .into(),
            );
        }
        if matches!(subject.operation, Operation::Approve | Operation::Promote) {
            let named = |mut line: Line<'static>| {
                line.spans.insert(0, format!("{name}: ").into());
                line
            };
            warnings.extend(doubtful_checks(view).into_iter().map(named));
        }
        let change = change(subject.operation, view, is_target);
        rows.push(vec![
            name.bold().into(),
            view.images.clone().into(),
            change.into(),
        ]);
    }
    // What holds for all comes first, as a small terminal cuts the end.
    let mut lines = for_all(state, subject, &keys);
    lines.extend(warnings);
    let more = rows.len().saturating_sub(MAX_MEMBERS);
    rows.truncate(MAX_MEMBERS);
    lines.extend(text::table(rows));
    if more > 0 {
        lines.push(format!("And {more} more.").into());
    }
    lines
}

/// What an operation does to one member of a group or a wave.
fn change(operation: Operation, view: &View, is_target: bool) -> String {
    match (operation, current_and_next(view)) {
        (Operation::Approve, Some((now, next))) if is_target && next.step.is_some() => {
            let (from, to) = (now.traffic(), next.traffic());
            format!("{from} → {to}, new pods {} → {}", now.pods, next.pods)
        }
        (Operation::Approve, Some((now, _))) => {
            format!("{} → 100% once all are past their last gate", now.traffic())
        }
        (Operation::Promote, _) => format!("to 100% on {}", counted(view.replicas.desired, "pod")),
        (Operation::Rollback, _) if view.stable_images.is_empty() => "back to stable".to_owned(),
        (Operation::Rollback, _) => format!("back to {}", view.stable_images),
        _ => view.phase.to_string(),
    }
}

fn for_all(state: &State, subject: &Subject, keys: &[RowKey]) -> Vec<Line<'static>> {
    let rows = || keys.iter().filter_map(|key| state.board.rows.get(key));
    let views = || rows().filter_map(|row| row.view.as_ref().ok());
    let mut lines: Vec<Line> = Vec::new();
    match subject.operation {
        Operation::Approve if subject.extent == Extent::Marked => {
            lines.push("This passes the gate of each. After its last, the old pods go.".into());
        }
        Operation::Approve => {
            lines.push(
                format!(
                    "This passes the gate of step {} for all.",
                    subject.first.step
                )
                .into(),
            );
            let mut in_flight = views().filter(|view| view.release.is_some());
            if in_flight.all(|view| view.step >= view.steps) {
                lines.push(
                    "This is the last gate: the old pods will go."
                        .fg(WAIT)
                        .into(),
                );
            }
        }
        Operation::Promote => {
            let warning = "Every pause and check is skipped for all, and the old pods will go.";
            lines.push(warning.fg(WAIT).into());
        }
        Operation::Rollback => {
            lines.push("All go back, traffic first.".into());
            let mut releases = views().filter_map(|view| view.release.as_ref());
            if releases.any(|it| it.stage >= Stage::Commit) {
                let warning = "Where the old pods are going already, they are released again.";
                lines.push(warning.fg(WAIT).into());
            }
        }
        Operation::Pause => lines.push("All stay where they are. Their checks run on.".into()),
        Operation::IgnoreFreeze => {
            lines.push(
                "All go forward in spite of the freeze. Your reason is kept."
                    .fg(WAIT)
                    .into(),
            );
        }
        // These are for one row.
        Operation::SetWeight | Operation::StepBack => {}
        Operation::Continue => {
            lines.push("All go on from where they stand. No gate is approved.".into());
        }
        Operation::TakeOver => lines.push("This dashboard carries these on from now.".into()),
    }
    if let Some(wave) = rows().find_map(|row| row.wave()) {
        let shown: BTreeSet<usize> = keys.iter().map(|key| key.context).collect();
        if shown.len() < wave.contexts as usize {
            let (shown, all) = (shown.len(), wave.contexts);
            let warning = format!(
                "This screen has {shown} of the wave's {all} contexts. The rest follow only while \
                 `start` runs."
            );
            lines.push(warning.fg(WAIT).into());
        }
        if subject.operation == Operation::Rollback && wave.waves > 1 {
            lines.push("Earlier waves keep what they have, and no later one starts.".into());
        }
    }
    if subject.then_leave {
        lines.push(super::status::after_rollback(state).into());
    }
    lines
}
