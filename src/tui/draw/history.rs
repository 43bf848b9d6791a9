//! Releases that have ended: as a pane of a Rollout, and as a view of their own.

use ratatui::{style::Stylize, text::Line};

use super::{
    chart,
    layout::{Band, Panel},
    paragraphs,
};
use crate::{
    api::{Outcome, PastRelease, Time},
    text::{between, clean},
    tui::{
        history::History,
        state::State,
        style::{BAD, GOOD, WAIT, moment},
        text::{dotted, fit, table},
    },
    view::View,
};

fn cells(past: &PastRelease, now: Time, width: usize) -> Vec<Line<'static>> {
    let (mark, word) = match past.outcome {
        Outcome::Completed if past.went_back => ("◂".fg(GOOD), "undo".into()),
        Outcome::Completed => ("✓".fg(GOOD), "released".into()),
        Outcome::RolledBack => ("◂".magenta(), "rolled back".magenta()),
        Outcome::Superseded => ("○".dim(), "superseded".dim()),
        Outcome::Cancelled => ("○".dim(), "cancelled".dim()),
        Outcome::Bypassed => ("!".fg(BAD).bold(), "bypassed".fg(BAD)),
        Outcome::WorkloadGone => ("○".dim(), "deleted".dim()),
    };
    let why = match past.outcome {
        Outcome::Completed => past.started.why.clone().unwrap_or_default(),
        _ => past.message.clone(),
    };
    vec![
        mark.into(),
        past.number.to_string().dim().into(),
        fit(past.images.clone().into(), width / 4),
        word.into(),
        moment(past.ended, now).dim().into(),
        fit(past.started.who().into(), width / 4),
        why.dim().into(),
    ]
}

pub fn pane(view: &View, now: Time, width: usize) -> Panel {
    let rows = view.history.iter().map(|past| cells(past, now, width));
    Panel {
        title: "History".bold().into(),
        lines: table(rows.collect()),
        need: Some(3),
        ..Panel::default()
    }
}

pub fn bands(state: &State, history: &History, width: usize, height: usize) -> Vec<Band> {
    let rows = history.entries().iter().map(|entry| {
        let mut cells = cells(&entry.release, state.now, width);
        let name = match &*history.namespace {
            "" => format!("{}/{}", entry.namespace, entry.name),
            _ => entry.name.clone(),
        };
        if history.subject.is_none() {
            cells.insert(1, fit(name.into(), width / 4));
        }
        cells
    });
    let lines = match &history.entries {
        None => vec!["reading…".dim().into()],
        Some(Err(why)) => paragraphs(vec![clean(why).fg(BAD).into()], width, 4),
        Some(Ok(entries)) if entries.is_empty() => vec!["The history has no release.".into()],
        Some(Ok(_)) => table(rows.collect()),
    };
    let scope = match &history.subject {
        Some((name, _)) => clean(&format!("{}/{name}", history.namespace)),
        None if history.namespace.is_empty() => "all namespaces".to_owned(),
        None => history.namespace.clone(),
    };
    let list = Panel {
        title: dotted(["History".bold().into(), scope.into()]),
        lines,
        need: Some(height * 2 / 5),
        cursor: history.selected().map(|_| history.cursor),
        ..Panel::default()
    };
    let mut bands = vec![Band::essential(list)];
    if let Some(entry) = history.selected() {
        let past = &entry.release;
        let chart = chart::of_past(state, &history.key_of(entry), past, width);
        for (rank, panel) in [(1, details(past, state.now, width)), (3, chart)] {
            let panels = vec![panel];
            bands.push(Band { panels, rank });
        }
    }
    bands
}

fn details(past: &PastRelease, now: Time, width: usize) -> Panel {
    let (started, audit) = (&past.started, &past.audit);
    let at = |time| format!("{}  ", moment(time, now)).dim();
    let mut lines: Vec<Line> = Vec::new();
    let mut fact = |label: &'static str, text: String| {
        lines.extend((!text.is_empty()).then(|| vec![label.dim(), text.into()].into()));
    };
    fact("Change   ", started.change.clone().unwrap_or_default());
    fact("Fields   ", audit.changed_fields.join(", "));
    let gates = audit.skipped_gates.iter().map(|it| format!("gate {it}"));
    let checks = audit.checks.iter().filter(|it| it.skipped);
    let skipped: Vec<String> = gates
        .chain(checks.map(|it| format!("check {}", it.name)))
        .collect();
    if !skipped.is_empty() {
        lines.push(vec!["Skipped  ".dim(), skipped.join(", ").fg(WAIT)].into());
    }
    lines.push(vec![at(started.at), started.describe("started it").into()].into());
    for action in &audit.actions {
        let sentence = action.act.describe(&action.deed());
        lines.push(vec![at(action.act.at), sentence.into()].into());
    }
    let is_told = audit
        .actions
        .iter()
        .any(|it| it.act.describe(&it.deed()) == past.message);
    let end = if is_told { "it ended" } else { &past.message };
    lines.push(vec![at(past.ended), end.to_owned().bold()].into());
    for check in &audit.checks {
        if let Some(last) = &check.last {
            let label = format!("Check {}  ", check.name).dim();
            lines.push(vec![label, format!("{:?}: {}", last.result, last.message).into()].into());
        }
    }
    lines.extend(
        past.log
            .iter()
            .map(|it| vec!["│ ".dim(), it.clone().into()].into()),
    );
    let versions = format!("{} → {}", past.old_title(), past.title());
    Panel {
        title: dotted([
            format!("Release {}", past.number).bold().into(),
            versions.into(),
        ]),
        note: format!("took {}", between(started.at, past.ended))
            .dim()
            .into(),
        lines: paragraphs(lines, width, 3),
        need: Some(8),
        ..Panel::default()
    }
}
