//! The top panel of a Rollout: its phase, the reason for it, and who drives.

use ratatui::{
    style::{Color, Stylize},
    text::Line,
};

use super::{layout::Panel, paragraphs};
use crate::{
    api::{Judgement, Outcome, Phase, Revision, Time},
    driver::fleet::Rights,
    text::{Place, between, counted},
    tui::{
        state::State,
        style::{self, badge, moment},
        text::{self, dotted},
    },
    view::{Batch, BatchState, Check, View, board::Row},
};

pub fn panel(state: &State, width: usize) -> Panel {
    let (Some(key), Some(row)) = (&state.selected, state.row()) else {
        return Panel {
            title: "Rollout".bold().into(),
            lines: vec!["reading…".dim().into()],
            ..Panel::default()
        };
    };
    let mut name = text::key(&key.rollout, width * 2 / 5);
    // An opened Rollout has its context at the top right.
    if !state.opened {
        name += &state.board.on_context(key);
    }
    let mut title = vec![name.bold().into()];
    let mut lines = Vec::new();
    // In a preview, the list above already warns if the whole board is stale.
    if let Some((_, why)) = state.stale()
        && (state.opened || state.stale_list().is_none())
    {
        lines.push(
            format!("This may be out of date: {why}")
                .fg(style::BAD)
                .into(),
        );
    }
    match &row.view {
        Ok(view) => {
            title.extend([
                view.workload.clone().dim().into(),
                view.style.to_string().dim().into(),
            ]);
            let wave = view.wave.as_ref();
            title.extend(wave.map(|it| format!("wave {} of {}", it.number, it.waves).into()));
            let place = state.board.place(key);
            lines.extend(sentences(row, view, &place, state.now, width));
        }
        Err(why) => {
            lines.push(vec![badge("✗ UNREADABLE", style::BAD), format!(" {why}").into()].into())
        }
    }
    if let Rights::Lacking(what) | Rights::ToGoBack(what) = &row.rights {
        lines.push(format!("Read-only: {what}").fg(style::WAIT).into());
    }
    Panel {
        title: dotted(title),
        lines: paragraphs(lines, width, 3),
        ..Panel::default()
    }
}

fn sentences(row: &Row, view: &View, place: &Place, now: Time, width: usize) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    if view.unattended {
        let who = match view.lost_driver.as_ref().map(|it| (&it.name, it.last_seen)) {
            Some((name, Some(at))) => format!("{name} last seen {} ago", between(at, now)),
            Some((name, None)) => format!("{name} is gone"),
            None => "Nothing carries it on".to_owned(),
        };
        let alarm = format!(" {who}, so nothing moves or is checked.")
            .fg(style::BAD)
            .bold();
        lines.push(vec![badge("! UNATTENDED", style::BAD), alarm].into());
    }
    let (mark, word, colour) = style::phase(view.phase);
    let (label, message) = if row.gone {
        (badge("○ FINISHED", Color::Reset), removal(view))
    } else {
        (
            badge(&format!("{mark} {word}"), colour),
            text::with_keys(&headline_message(view), &view.name, place),
        )
    };
    let mut headline = Line::from(vec![label, " ".into()]);
    let message = if view.reason.is_warning() && !row.gone {
        message.fg(style::BAD)
    } else {
        message.into()
    };
    headline.extend(dotted([message.into(), gate_timer(view, now).dim().into()]));
    lines.push(headline);
    let tail = &view.failure_log[view.failure_log.len().saturating_sub(3)..];
    lines.extend(
        tail.iter()
            .map(|it| text::fit(vec!["│ ".dim(), it.clone().into()].into(), width)),
    );
    lines.extend(view.exceptions().into_iter().map(|it| {
        text::with_keys(&it, &view.name, place)
            .fg(style::WAIT)
            .into()
    }));

    let mut facts = vec![revisions(view), driver(row, view)];
    if let Some(started) = view.release.as_ref().map(|it| &it.started) {
        let why = started
            .why
            .as_ref()
            .map(|why| format!(": \"{why}\""))
            .unwrap_or_default();
        facts.push(
            format!(
                "started by {} at {}{why}",
                started.who(),
                moment(started.at, now)
            )
            .dim()
            .into(),
        );
    } else if let Some(last) = &view.last_release {
        facts.push(
            format!(
                "last release {} at {}",
                last.outcome,
                moment(last.ended, now)
            )
            .dim()
            .into(),
        );
    }
    facts.truncate(if width < 56 { 2 } else { 3 });
    if dotted(facts.clone()).width() > width && facts.len() > 2 {
        lines.push(dotted(facts.drain(..2)));
    }
    lines.push(dotted(facts));
    lines
}

/// What to say of a Rollout that is gone, given the last view of it.
pub fn removal(view: &View) -> String {
    // A view that still has a release is from before the end of that.
    let last = view
        .last_release
        .as_ref()
        .filter(|_| view.release.is_none());
    let end = last.map(|it| match it.outcome {
        Outcome::Completed => format!("{} is released; ", it.title()),
        Outcome::RolledBack => format!("{} was rolled back; ", it.title()),
        outcome => format!("{} ended as {outcome}; ", it.title()),
    });
    format!(
        "{}nothing is left to watch, and h shows the history",
        end.unwrap_or_default()
    )
}

/// The text after the phase. At a gate the phase already gives the reason, so this says what comes
/// next.
fn headline_message(view: &View) -> String {
    match current_and_next(view) {
        Some((_, next)) if view.phase == Phase::WaitingForApproval => {
            format!(
                "step {} of {}, next {} on {}",
                view.step,
                view.steps,
                next.traffic(),
                counted(next.pods, "pod")
            )
        }
        _ => view.bare_message().to_owned(),
    }
}

/// How long a manual gate has waited, or how much of a timed pause is left.
pub fn gate_timer(view: &View, now: Time) -> String {
    match view.gate.as_ref().map(|gate| (gate.since, gate.until)) {
        Some((_, Some(until))) => format!("{} left", between(now, until)),
        Some((since, None)) if view.phase == Phase::WaitingForApproval => {
            format!("for {}", between(since, now))
        }
        _ => String::new(),
    }
}

fn revisions(view: &View) -> Line<'static> {
    let side = |images: &str, revision: &Option<Revision>| {
        let hash = revision
            .as_ref()
            .map(|it| format!(" {it}"))
            .unwrap_or_default();
        [images.to_owned().into(), hash.dim()]
    };
    let [images, hash] = side(&view.images, &view.revision);
    if view.stable_revision.is_none() || view.stable_revision == view.revision {
        return vec![images, hash].into();
    }
    let arrow = if matches!(view.phase, Phase::RollingBack | Phase::RolledBack) {
        " ← "
    } else {
        " → "
    };
    side(&view.stable_images, &view.stable_revision)
        .into_iter()
        .chain([arrow.into(), images.bold(), hash])
        .collect()
}

fn driver(row: &Row, view: &View) -> Line<'static> {
    let name = match &view.driver {
        _ if row.gone || view.unattended => return Line::default(),
        Some(driver) if !driver.is_me => &driver.name,
        None if !row.ours => return Line::default(),
        None if view.lost_driver.is_some() => "you, in a few seconds",
        _ => "you",
    };
    vec!["run by ".dim(), name.to_owned().into()].into()
}

/// What follows a rollback that was asked for on the way out.
pub fn after_rollback(state: &State) -> &'static str {
    match state.destination {
        Some(_) => "The dashboard goes on when that is done.",
        None => "The dashboard quits when that is done.",
    }
}

/// The current batch and the one after it.
pub fn current_and_next(view: &View) -> Option<(&Batch, &Batch)> {
    let mut batches = view
        .batches
        .iter()
        .skip_while(|it| it.state != BatchState::Current);
    batches.next().zip(batches.next())
}

/// Such as `5 new pods and 50% of the traffic`.
pub fn exposure(view: &View) -> String {
    format!(
        "{} and {}",
        counted(view.replicas.updated, "new pod"),
        view.exposure()
    )
}

/// A line for each check that fails or has yet to decide.
pub fn doubtful_checks(view: &View) -> Vec<Line<'static>> {
    let line = |check: &Check| {
        let (name, message) = (&check.name, &check.message);
        if !check.passing {
            return Some(format!("✗ {name}: {message}").fg(style::BAD).bold().into());
        }
        let is_undecided = check.result == Some(Judgement::Undecided);
        is_undecided.then(|| format!("◐ {name}: {message}").fg(style::WAIT).into())
    };
    view.checks.iter().filter_map(line).collect()
}
