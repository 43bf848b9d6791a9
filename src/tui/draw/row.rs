//! One row of the list, or of a group's members.

use ratatui::{style::Stylize, text::Line};

use super::status;
use crate::{
    api::Time,
    text::{Place, age, between},
    tui::{
        state::State,
        style::{self, BAD, GOOD},
        text::{self, dotted},
    },
    view::{
        Focus, View, WaveView,
        board::{Context, Row, RowKey},
    },
};

/// What a row says, but for its name and its context.
#[derive(Default)]
pub struct Cells {
    pub mark: Line<'static>,
    pub wave: Line<'static>,
    pub phase: Line<'static>,
    pub step: Line<'static>,
    pub ready: Line<'static>,
    pub weight: Line<'static>,
    pub age: Line<'static>,
    pub images: Line<'static>,
    pub driver: Line<'static>,
    pub why: Line<'static>,
}

fn dash() -> Line<'static> {
    "-".dim().into()
}

fn wave(wave: Option<&WaveView>) -> Line<'static> {
    wave.map_or_else(dash, |it| it.label().into())
}

fn unknown((since, why): &(Time, String), now: Time) -> Cells {
    Cells {
        mark: "?".fg(BAD).bold().into(),
        phase: format!("Unknown for {}", between(*since, now))
            .fg(BAD)
            .into(),
        why: why.clone().into(),
        ..Cells::default()
    }
}

pub fn of_rollout(state: &State, key: &RowKey, row: &Row) -> Cells {
    let view = row.view.as_ref();
    let latest_wave = wave(view.ok().and_then(View::latest_wave).as_ref());
    // Among other clusters' rows, an old phase would pass for a live one.
    let stale = state
        .board
        .stale(key)
        .filter(|_| state.board.shows_contexts);
    let cells = match (stale, view) {
        _ if row.gone => Cells {
            mark: "○".into(),
            phase: "Removed".into(),
            why: view.map(status::removal).unwrap_or_default().dim().into(),
            ..Cells::default()
        },
        (Some(stale), _) => unknown(stale, state.now),
        (None, Err(why)) => Cells {
            mark: "✗".fg(BAD).into(),
            phase: "Unreadable".fg(BAD).into(),
            why: why.clone().into(),
            ..Cells::default()
        },
        (None, Ok(view)) => of_view(row, view, &state.board.place(key), state.now),
    };
    Cells {
        wave: latest_wave,
        ..cells
    }
}

/// For a context that has no row of a Rollout.
pub fn of_context(state: &State, context: &Context) -> Cells {
    if let Some(stale) = &context.stale {
        return unknown(stale, state.now);
    }
    let Some(workload) = &context.workload else {
        let what = match state.board.focus {
            Focus::All => "No Rollouts",
            Focus::Group(_) => "No members",
            _ => "No Rollout",
        };
        return Cells {
            mark: "○".dim().into(),
            phase: what.dim().into(),
            ..Cells::default()
        };
    };
    // With no Rollout nothing looks at the Service, so a tick needs at least every pod ready.
    let mark = if workload.has_passed && workload.ready >= workload.desired {
        "✓".fg(GOOD)
    } else {
        "○".dim()
    };
    let phase = if workload.has_passed {
        "Passed".into()
    } else {
        "No Rollout".dim()
    };
    Cells {
        mark: mark.into(),
        wave: wave(workload.wave.as_ref()),
        phase: phase.into(),
        step: dash(),
        ready: format!("{}/{}", workload.ready, workload.desired).into(),
        weight: dash(),
        driver: dash(),
        images: workload.images.clone().into(),
        ..Cells::default()
    }
}

fn of_view(row: &Row, view: &View, place: &Place, now: Time) -> Cells {
    let (mark, _, colour) = style::phase(view.phase);
    let in_flight = |text: String| {
        if view.release.is_some() {
            text.into()
        } else {
            dash()
        }
    };
    let ready = match view.ready() {
        _ if view.release.is_some() && !row.fully_read => dash(),
        (ready, wanted) => format!("{ready}/{wanted}").into(),
    };
    let mut why = vec![
        text::with_keys(view.bare_message(), &view.name, place).into(),
        status::gate_timer(view, now).dim().into(),
    ];
    let driver = match &view.driver {
        _ if row.stale.is_some() => "STALE".fg(BAD).bold().into(),
        Some(driver) if driver.is_me => "you".into(),
        Some(driver) => driver.name.clone().into(),
        None if view.unattended => {
            let seen = view.lost_driver.as_ref().and_then(|it| it.last_seen);
            why.splice(
                ..0,
                seen.map(|at| {
                    format!("unattended for {}", between(at, now))
                        .fg(BAD)
                        .into()
                }),
            );
            "UNATTENDED".fg(BAD).bold().reversed().into()
        }
        None => dash(),
    };
    let why = dotted(why);
    let mark = if view.unattended {
        "!".fg(BAD).bold()
    } else {
        mark.fg(colour)
    };
    Cells {
        mark: mark.into(),
        phase: view.phase.to_string().fg(colour).into(),
        step: in_flight(format!("{}/{}", view.step, view.steps)),
        ready,
        weight: view
            .shown_weight()
            .map_or_else(dash, |weight| in_flight(format!("{weight}%"))),
        age: view
            .changed_at()
            .map_or_else(dash, |at| age(at, now).dim().into()),
        images: view.images.clone().into(),
        driver,
        why: if row.needs_attention() || row.in_flight() {
            why
        } else {
            why.dim()
        },
        ..Cells::default()
    }
}
