//! From the state to cells. Nothing here may panic, however small the terminal.

mod bar;
mod frame;
mod list;
mod panes;
mod question;
mod status;

use frame::{Band, Panel};
use ratatui::{buffer::Buffer, layout::Rect, style::Stylize, text::Line};

use super::{
    page::Page,
    state::{Pane, State},
    style,
    text::{self, dotted},
};
use crate::text::{between, clean};

/// From this width on, batches and pods stand side by side.
const WIDE: u16 = 118;
/// And from this one, routes and checks.
const VERY_WIDE: u16 = 190;

pub fn draw(state: &State, buffer: &mut Buffer) {
    let screen = buffer.area;
    let area = Rect {
        height: screen.height.saturating_sub(1),
        ..screen
    };
    let mut bands = match &state.page {
        Some(page) => vec![paged(page, area)],
        None if state.opened => detail(state, area),
        None => {
            let mut bands = vec![list::band(state, area)];
            // Below that, a preview would only take rows from the list.
            bands.extend(
                detail(state, area)
                    .into_iter()
                    .filter(|_| state.row().is_some() && area.height >= 16),
            );
            bands
        }
    };
    if let Some(top) = bands.first_mut().and_then(|band| band.panels.first_mut()) {
        top.note = whereabouts(state, frame::inner_width(area.width), top.title.width());
        top.note_first = true;
    }
    frame::draw(bands, area, buffer);
    let bar = Rect {
        y: area.bottom(),
        height: screen.height.min(1),
        ..screen
    };
    frame::put(bar::bottom(state, screen.width.into()), bar, buffer);
    if let Some(dialog) = &state.dialog {
        question::draw(state, dialog, area, buffer);
    }
}

/// The context and any warning are always on show. The user's name goes first when room is short.
fn whereabouts(state: &State, width: usize, title: usize) -> Line<'static> {
    let stale = state
        .stale()
        .map(|(since, _)| format!("STALE {}", between(*since, state.now)));
    let mut parts: Vec<Line> = Vec::new();
    parts.extend(stale.map(|it| style::badge(&it, style::BAD).into()));
    parts.extend(
        state
            .read_only()
            .map(|_| "READ-ONLY".fg(style::WAIT).bold().into()),
    );
    parts.push(vec!["context ".dim(), clean(&state.place.context).bold()].into());
    let with_user = dotted(
        parts
            .iter()
            .cloned()
            .chain([clean(&state.place.user).dim().into()]),
    );
    if with_user.width() + title + 6 <= width {
        with_user
    } else {
        dotted(parts)
    }
}

fn paged(page: &Page, area: Rect) -> Band {
    let height = usize::from(area.height.saturating_sub(2));
    let (rows, first) = page.rows(frame::inner_width(area.width), height);
    let lines: Vec<Line> = rows.iter().skip(first).take(height).cloned().collect();
    let place = (rows.len() > height)
        .then(|| format!("{}-{} of {}", first + 1, first + lines.len(), rows.len()));
    let following = (page.log.is_some() && page.is_following()).then(|| "following".to_owned());
    let title = [page.title.clone().bold().into()].into_iter();
    let title = dotted(
        title.chain(
            [place, following]
                .into_iter()
                .flatten()
                .map(|it| it.dim().into()),
        ),
    );
    Band::whole(Panel {
        title,
        lines,
        ..Panel::default()
    })
}

fn detail(state: &State, area: Rect) -> Vec<Band> {
    let width = frame::inner_width(area.width);
    let mut bands = vec![Band::whole(status::panel(state, width))];
    let (Some(row), Some(view)) = (state.row(), state.view()) else {
        return bands;
    };
    let half = frame::inner_width(area.width / 2);
    let panel = |pane, width| {
        let mut panel = match pane {
            Pane::Batches => panes::batches(view, row.fully_read, state.now, width),
            Pane::Pods => panes::pods(view, width),
            Pane::Routes => panes::routes(view, row.fully_read, width),
            Pane::Checks => panes::checks(view, state.now, width),
            Pane::Events => panes::events(view, state.now),
        };
        panel.cursor = (state.pane == Some(pane)).then_some(state.cursor);
        panel
    };
    // With the order in which they get room.
    let layout: &[(&[Pane], u8)] = match area.width {
        VERY_WIDE.. => &[
            (&[Pane::Batches, Pane::Pods], 2),
            (&[Pane::Routes, Pane::Checks], 3),
            (&[Pane::Events], 5),
        ],
        WIDE.. => &[
            (&[Pane::Batches, Pane::Pods], 2),
            (&[Pane::Routes], 3),
            (&[Pane::Checks], 4),
            (&[Pane::Events], 5),
        ],
        _ => &[
            (&[Pane::Batches], 2),
            (&[Pane::Pods], 6),
            (&[Pane::Routes], 3),
            (&[Pane::Checks], if view.checks.len() > 1 { 4 } else { 7 }),
            (&[Pane::Events], 5),
        ],
    };
    let filled = state.panes();
    for (panes, rank) in layout {
        // The pods' pane is there all through a release, so that the layout does not jump.
        let shown = |pane: &&Pane| {
            filled.iter().any(|(it, _)| it == *pane)
                || (**pane == Pane::Pods && view.release.is_some())
        };
        let panes: Vec<Pane> = panes.iter().filter(shown).copied().collect();
        let width = if panes.len() > 1 { half } else { width };
        let panels: Vec<Panel> = panes.iter().map(|pane| panel(*pane, width)).collect();
        if !panels.is_empty() {
            bands.push(Band {
                panels,
                rank: *rank,
            });
        }
    }
    bands
}

/// Wraps sentences, each to a few rows at most.
fn paragraphs(lines: Vec<Line<'static>>, width: usize, most: usize) -> Vec<Line<'static>> {
    let rows = |line: Line<'static>| {
        let mut rows = text::wrap(&line, width);
        if rows.len() > most {
            let rest: Line = rows
                .split_off(most - 1)
                .into_iter()
                .flat_map(|row| row.spans)
                .collect();
            rows.push(text::fit(rest, width));
        }
        rows
    };
    lines.into_iter().flat_map(rows).collect()
}
