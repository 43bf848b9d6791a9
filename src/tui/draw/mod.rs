//! From the state to cells. Nothing here may panic, however small the terminal.

mod bar;
mod chart;
mod dialog;
mod group;
mod history;
mod layout;
mod list;
mod panes;
mod popup;
mod requests;
mod row;
mod status;
mod together;

use layout::{Band, Panel};
use ratatui::{buffer::Buffer, layout::Rect, style::Stylize, text::Line};

use super::{
    page::Page,
    state::{Pane, State},
    style,
    text::{self, dotted},
};
use crate::{
    text::{between, counted},
    view::{Focus, View},
};

/// From this width on, two panes stand side by side.
const WIDE: u16 = 118;
/// And from this one, so do routes and checks.
const VERY_WIDE: u16 = 190;
/// From this height on, the chart has a band to itself.
const TALL: u16 = 44;
/// The height from which the list has a preview of the selected Rollout below it.
const PREVIEW_HEIGHT: u16 = 16;

pub fn draw(state: &State, buffer: &mut Buffer) {
    let screen = buffer.area;
    let area = Rect {
        height: screen.height.saturating_sub(1),
        ..screen
    };
    let mut bands = match &state.page {
        Some(page) => vec![page_band(page, area)],
        None if let Some(it) = &state.history => history::bands(
            state,
            it,
            layout::inner_width(area.width),
            area.height.into(),
        ),
        None if state.opened => detail(state, area),
        None => {
            let mut bands = vec![list::band(state, area)];
            if state.row().is_some() && area.height >= PREVIEW_HEIGHT {
                bands.extend(detail(state, area));
            }
            bands
        }
    };
    if let Some(top) = bands.first_mut().and_then(|band| band.panels.first_mut()) {
        top.note = context_note(state, layout::inner_width(area.width), top.title.width());
        top.note_first = true;
    }
    layout::draw(bands, area, buffer);
    let bar = Rect {
        y: area.bottom(),
        height: screen.height.min(1),
        ..screen
    };
    layout::put(bar::bottom(state, screen.width.into()), bar, buffer);
    if let Some(dialog) = &state.dialog {
        dialog::draw(state, dialog, area, buffer);
    } else if let Some(picker) = &state.picker {
        popup::draw(state, popup::of_picker(picker, area), area, buffer);
    }
}

/// The note at the top right. It always has the kubeconfig context and any warning, and has the
/// user's name if that fits beside a title `title` cells wide.
fn context_note(state: &State, width: usize, title: usize) -> Line<'static> {
    let contexts = &state.board.contexts;
    let is_about_all = state.board.shows_contexts && !state.opened && state.page.is_none();
    let stale = state.stale().filter(|_| !is_about_all);
    let stale = stale.map(|(since, _)| format!("STALE {}", between(*since, state.now)));
    let mut parts: Vec<Line> = Vec::new();
    parts.extend(stale.map(|it| style::badge(&it, style::BAD).into()));
    if state.read_only().is_some() {
        parts.push("READ-ONLY".fg(style::WAIT).bold().into());
    }
    if contexts.iter().any(|it| !it.freezes.is_empty()) && !state.opened {
        parts.push("FROZEN".fg(style::ACCENT).bold().into());
    }
    if is_about_all {
        parts.push(counted(contexts.len(), "context").bold().into());
        match contexts.iter().filter(|it| it.stale.is_some()).count() {
            0 => {}
            count => parts.push(format!("{count} unknown").fg(style::BAD).bold().into()),
        }
        return dotted(parts);
    }
    let context = contexts.get(state.context()).cloned().unwrap_or_default();
    parts.push(vec!["context ".dim(), context.name.bold()].into());
    let user = context.user.unwrap_or_default();
    let with_user = dotted(parts.iter().cloned().chain([user.dim().into()]));
    if with_user.width() + title + 6 <= width {
        with_user
    } else {
        dotted(parts)
    }
}

fn page_band(page: &Page, area: Rect) -> Band {
    let height = usize::from(area.height.saturating_sub(2));
    let (rows, first) = page.rows(layout::inner_width(area.width), height);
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
    Band::essential(Panel {
        title,
        lines,
        ..Panel::default()
    })
}

/// The bands of the selected Rollout.
fn detail(state: &State, area: Rect) -> Vec<Band> {
    let width = layout::inner_width(area.width);
    let mut bands = vec![Band::essential(status::panel(state, width))];
    // Below a list of the members, they need no second one.
    if state.opened || state.board.focus == Focus::All {
        bands.extend(group::band(state, width));
    }
    let (Some(key), Some(row), Some(view)) = (&state.selected, state.row(), state.view()) else {
        return bands;
    };
    let half = layout::inner_width(area.width / 2);
    let panel = |pane, width| {
        let mut panel = match pane {
            Pane::Batches => panes::batches(row, view, state.now, width),
            Pane::Chart => chart::of_view(state, key, view, width),
            Pane::Pods => panes::pods("New pods", &view.pods, width),
            Pane::OldPods if view.release.is_none() => {
                panes::pods("Pods", &view.stable_pods, width)
            }
            Pane::OldPods => panes::pods("Old pods", &view.stable_pods, width),
            Pane::History => history::pane(view, state.now, width),
            Pane::Routes => panes::routes(row, view, width),
            Pane::Checks => panes::checks(view, state.now, width),
            Pane::Events => panes::events(view, state.now),
        };
        panel.cursor = (state.pane == Some(pane)).then_some(state.cursor);
        panel
    };
    let filled = state.panes();
    for (panes, rank) in arrangement(view, area) {
        // Show the pods' pane throughout a release, even when empty, so that the layout does not
        // jump.
        let shown = |pane: &&Pane| {
            filled.iter().any(|(it, _)| it == *pane)
                || (**pane == Pane::Pods && view.release.is_some())
        };
        // What the sides have served goes below what the routes should give them.
        let has_routes = panes.contains(&Pane::Routes);
        let mut panes: Vec<Pane> = panes.iter().filter(shown).copied().collect();
        if row.gone {
            // With no Rollout, these would look like a release that has yet to begin.
            panes.retain(|it| !matches!(it, Pane::Batches | Pane::Routes));
        }
        let width = if panes.len() > 1 { half } else { width };
        let panels: Vec<Panel> = panes.iter().map(|pane| panel(*pane, width)).collect();
        if !panels.is_empty() {
            bands.push(Band { panels, rank });
        }
        if has_routes && view.has_two_sides() {
            bands.push(Band {
                panels: vec![requests::panel(state, view)],
                rank: 3,
            });
        }
    }
    bands
}

/// The panes of each band, and its rank.
fn arrangement(view: &View, area: Rect) -> Vec<(&'static [Pane], u8)> {
    use Pane::*;
    // At rest the history is what there is to act on.
    let history = if view.release.is_some() { 9 } else { 3 };
    let mut bands: Vec<(&[Pane], u8)> = match (area.width, area.height) {
        (VERY_WIDE.., _) => vec![(&[Batches, Routes], 2), (&[Chart], 4)],
        (WIDE.., ..TALL) => vec![(&[Batches, Chart], 2), (&[Routes], 3)],
        (WIDE.., _) => vec![(&[Batches], 2), (&[Chart], 4), (&[Routes], 3)],
        _ => vec![(&[Batches], 2), (&[Chart], 7), (&[Routes], 3)],
    };
    let checks = if view.checks.len() > 1 { 4 } else { 8 };
    bands.push((&[Checks], checks));
    match area.width {
        WIDE.. => bands.push((&[Pods, OldPods], 4)),
        _ => bands.extend([(&[Pods][..], 5), (&[OldPods], 9)]),
    }
    match area.width {
        VERY_WIDE.. => bands.push((&[History, Events], 5)),
        _ => bands.extend([(&[History][..], history), (&[Events], 6)]),
    }
    bands
}

/// Wraps each line, and cuts it after `max_rows` rows.
fn paragraphs(lines: Vec<Line<'static>>, width: usize, max_rows: usize) -> Vec<Line<'static>> {
    let rows = |line: Line<'static>| {
        let mut rows = text::wrap(&line, width);
        if rows.len() > max_rows {
            let rest: Line = rows
                .split_off(max_rows - 1)
                .into_iter()
                .flat_map(|row| row.spans)
                .collect();
            rows.push(text::fit(rest, width));
        }
        rows
    };
    lines.into_iter().flat_map(rows).collect()
}
