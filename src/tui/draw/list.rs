//! The list of Rollouts. Only the rows in view are built.

use ratatui::{layout::Rect, style::Stylize, text::Line};

use super::{
    PREVIEW_HEIGHT,
    layout::{self, Band, Panel},
    paragraphs, status,
};
use crate::{
    api::Time,
    driver::fleet::Key,
    text::{between, clean},
    tui::{
        state::State,
        style::{self, BAD, WAIT},
        text::{self, columns_of, dotted},
    },
    view::board::Row,
};

const HEADINGS: [&str; 8] = [
    "", "NAME", "PHASE", "STEP", "READY", "WEIGHT", "DRIVER", "WHY",
];

pub fn band(state: &State, area: Rect) -> Band {
    let width = layout::inner_width(area.width);
    let rows = &state.board.rows;
    let warning = state
        .board
        .stale
        .as_ref()
        .map(|(_, why)| format!("This may be out of date: {why}").fg(BAD).into());
    let mut lines = paragraphs(warning.into_iter().collect(), width, 2);

    let height = if area.height >= PREVIEW_HEIGHT {
        area.height * 2 / 5
    } else {
        area.height.saturating_sub(3)
    };
    let room = usize::from(height).max(1);
    let at = state
        .order
        .iter()
        .position(|key| Some(key) == state.selected.as_ref())
        .unwrap_or(0);
    let first = at
        .saturating_sub(room / 2)
        .min(state.order.len().saturating_sub(room));
    let mut title: Vec<Line> = vec!["Rollouts".bold().into()];
    title.push(clean(state.setup.scope.as_deref().unwrap_or_default()).into());
    match rows.values().filter(|row| row.needs_attention()).count() {
        0 => {}
        1 => title.push("1 needs attention".fg(WAIT).bold().into()),
        count => title.push(format!("{count} need attention").fg(WAIT).bold().into()),
    }
    if state.order.len() > room {
        title.push(format!("{} of {}", at + 1, state.order.len()).dim().into());
    }

    let only = state
        .attention_only
        .then(|| "only what needs attention".to_owned());
    let matching = (!state.filter.is_empty()).then(|| format!("matching \"{}\"", state.filter));
    let limits: Vec<String> = [only, matching].into_iter().flatten().collect();
    if !limits.is_empty() {
        lines.push(
            format!(
                "{} of {}: {}",
                state.order.len(),
                rows.len(),
                limits.join(", ")
            )
            .fg(style::ACCENT)
            .into(),
        );
    } else if rows.is_empty() {
        let advice = "There are no Rollouts here. `kubectl rollouts start deploy/NAME --image \
                      CONTAINER=IMAGE` releases without one, and -A looks in all namespaces.";
        lines.extend(paragraphs(vec![advice.into()], width, 4));
    }

    let mut cursor = None;
    if !state.order.is_empty() {
        let widths = widths(state, width);
        // Leave out the last column if only a word of it would fit. The preview shows that text
        // too.
        let used: usize = widths.iter().map(|width| width + 2).sum();
        let count = HEADINGS.len() - usize::from(width < used + 16);
        let line = |cells: Vec<Line<'static>>| {
            columns_of(cells.into_iter().take(count).collect(), &widths)
        };
        lines.push(line(HEADINGS.map(|it| it.dim().into()).into()));
        cursor = Some(lines.len() + at - first);
        let shown = state
            .order
            .iter()
            .skip(first)
            .take(room)
            .filter_map(|key| rows.get_key_value(key));
        lines.extend(
            shown.map(|(key, row)| line(cells(name(state, key, widths[1]).into(), row, state.now))),
        );
    }
    Band::essential(Panel {
        title: dotted(title),
        lines,
        cursor,
        ..Panel::default()
    })
}

/// A row's name, with its namespace unless all rows share one.
fn name(state: &State, key: &Key, width: usize) -> String {
    let [first, last] = [
        state.board.rows.keys().next(),
        state.board.rows.keys().next_back(),
    ];
    let shared = first.map(|it| &it.namespace) == last.map(|it| &it.namespace);
    if shared {
        clean(&key.name)
    } else {
        text::key(key, width)
    }
}

/// The widths of all columns but the last. They depend on no phase or count, so that columns do not
/// move as releases go on.
fn widths(state: &State, width: usize) -> [usize; 7] {
    let longest = state
        .board
        .rows
        .keys()
        .map(|key| name(state, key, width).len())
        .max()
        .unwrap_or(0);
    let driver = if width >= 110 { 17 } else { 10 };
    [
        1,
        longest
            .max(4)
            .min(width.saturating_sub(48 + driver).clamp(12, 50)),
        18,
        4,
        7,
        6,
        driver,
    ]
}

fn cells(name: Line<'static>, row: &Row, now: Time) -> Vec<Line<'static>> {
    let view = match &row.view {
        Ok(view) => view,
        Err(why) => {
            let mut cells = vec!["✗".fg(BAD).into(), name, "Unreadable".fg(BAD).into()];
            cells.resize(HEADINGS.len() - 1, Line::default());
            cells.push(why.clone().into());
            return cells;
        }
    };
    let (mark, _, colour) = style::phase(view.phase);
    let dash = || Line::from("-".dim());
    let in_flight = |text: String| {
        if view.release.is_some() {
            text.into()
        } else {
            dash()
        }
    };
    let ready = match view.release {
        Some(_) if !row.fully_read => dash(),
        Some(_) => format!("{}/{}", view.replicas.ready, view.replicas.updated).into(),
        None => format!(
            "{}/{}",
            view.stable_replicas.ready, view.stable_replicas.desired
        )
        .into(),
    };
    let mut why = vec![
        view.bare_message().to_owned().into(),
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
                seen.map(|at| format!("no driver for {}", between(at, now)).fg(BAD).into()),
            );
            "UNATTENDED".fg(BAD).bold().reversed().into()
        }
        None => dash(),
    };
    let why = dotted(why);
    vec![
        if view.unattended {
            "!".fg(BAD).bold()
        } else {
            mark.fg(colour)
        }
        .into(),
        name,
        view.phase.to_string().fg(colour).into(),
        in_flight(format!("{}/{}", view.step, view.steps)),
        ready,
        view.weight
            .map_or_else(dash, |weight| in_flight(format!("{weight}%"))),
        driver,
        if row.needs_attention() || row.in_flight() {
            why
        } else {
            why.dim()
        },
    ]
}
