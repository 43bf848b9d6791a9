//! The list of Rollouts. Only the rows in view are built.

use ratatui::{layout::Rect, style::Stylize, text::Line};
use unicode_width::UnicodeWidthStr;

use super::{
    PREVIEW_HEIGHT, group,
    layout::{self, Band, Panel},
    paragraphs,
    row::{self, Cells},
};
use crate::{
    driver::fleet::Key,
    text::clean,
    tui::{
        state::State,
        style::{self, BAD, WAIT},
        text::{self, columns_of, dotted},
    },
    view::{Focus, board::RowKey},
};

const HEADINGS: [&str; 12] = [
    "", "CONTEXT", "WAVE", "NAME", "PHASE", "STEP", "READY", "WEIGHT", "AGE", "IMAGES", "DRIVER",
    "WHY",
];
/// The least that is worth showing of the images, and of the last column.
const LEAST_IMAGES: usize = 8;
const LEAST_WHY: usize = 16;

#[derive(PartialEq)]
enum Entry<'a> {
    Rollout(&'a RowKey),
    /// A context that has no row of a Rollout, by its place. It cannot be selected.
    Context(usize),
}

fn entries(state: &State) -> Vec<Entry<'_>> {
    let board = &state.board;
    let places = (0..board.contexts.len()).filter(|_| board.shows_contexts);
    let empty = places.filter(|place| board.rows_of(*place).next().is_none());
    let rollouts = state.order.iter().map(Entry::Rollout);
    let mut entries: Vec<Entry> = empty.map(Entry::Context).chain(rollouts).collect();
    if board.focus != Focus::All {
        entries.sort_by_key(|entry| match entry {
            Entry::Rollout(key) => key.context,
            Entry::Context(place) => *place,
        });
    }
    entries
}

pub fn band(state: &State, area: Rect) -> Band {
    let width = layout::inner_width(area.width);
    let rows = &state.board.rows;
    let mut lines = paragraphs(remarks(state), width, 2);

    let height = if area.height >= PREVIEW_HEIGHT {
        area.height * 2 / 5
    } else {
        area.height.saturating_sub(3)
    };
    let room = usize::from(height).max(1);
    let entries = entries(state);
    let selected = state.selected.as_ref().map(Entry::Rollout);
    let at = entries.iter().position(|it| Some(it) == selected.as_ref());
    let first = at
        .unwrap_or(0)
        .saturating_sub(room / 2)
        .min(entries.len().saturating_sub(room));
    let mut title: Vec<Line> = vec![match &state.board.focus {
        Focus::Group(name) => format!("Group {}", clean(name)).bold().into(),
        _ => "Rollouts".bold().into(),
    }];
    title.push(clean(state.setup.scope.as_deref().unwrap_or_default()).into());
    match rows.values().filter(|row| row.needs_attention()).count() {
        // A group is one release, and its headline says what that needs.
        _ if matches!(state.board.focus, Focus::Group(_)) => {}
        0 => {}
        1 => title.push("1 needs attention".fg(WAIT).bold().into()),
        count => title.push(format!("{count} need attention").fg(WAIT).bold().into()),
    }
    if state.has_marks() {
        title.push(
            format!("{} marked", state.marked.len())
                .fg(style::ACCENT)
                .bold()
                .into(),
        );
    }
    if entries.len() > room {
        let place = at.unwrap_or(0) + 1;
        title.push(format!("{place} of {}", entries.len()).dim().into());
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
    } else if entries.is_empty() && state.board.focus != Focus::All {
        lines.push("No Rollout is in this group now.".into());
    } else if entries.is_empty() && state.stale_list().is_none() {
        let advice = "There are no Rollouts here. h shows the releases that `start` has made, and \
                      n goes to another namespace.";
        lines.extend(paragraphs(vec![advice.into()], width, 4));
    }

    let mut cursor = None;
    if !entries.is_empty() {
        let columns = Columns::new(state, width);
        lines.push(columns.line(HEADINGS.map(|it| it.dim().into()).into()));
        cursor = at.map(|at| lines.len() + at - first);
        let shown = entries.iter().skip(first).take(room);
        lines.extend(shown.filter_map(|entry| columns.row(state, entry)));
    }
    Band::essential(Panel {
        title: dotted(title),
        lines,
        cursor,
        ..Panel::default()
    })
}

/// What stands above the rows: why some are not to be trusted, and how a watched group stands.
fn remarks(state: &State) -> Vec<Line<'static>> {
    let board = &state.board;
    let mut lines = Vec::new();
    if let Some((_, why)) = state.stale_list() {
        lines.push(format!("This may be out of date: {why}").fg(BAD).into());
    }
    let mut freezes = board.contexts.iter().flat_map(|it| &it.freezes);
    if let Some((namespace, freeze)) = freezes.next() {
        let place = match freezes.count() {
            0 => namespace.clone(),
            more => format!("{namespace} and {more} more"),
        };
        lines.push(
            format!("{place}: {}", freeze.describe())
                .fg(style::ACCENT)
                .into(),
        );
    }
    // A narrow list has no WHY, and a context with no rows has no preview to say it.
    let empty = board.contexts.iter().enumerate();
    let empty =
        empty.filter(|(place, _)| board.shows_contexts && board.rows_of(*place).count() == 0);
    let mut unknown = empty.filter_map(|(_, it)| Some((&it.name, it.error()?)));
    if let Some((name, why)) = unknown.next() {
        lines.push(format!("{name}: {why}").fg(BAD).into());
    }
    if let (Focus::Group(_), Some(key)) = (&board.focus, &state.selected)
        && !(board.shows_contexts && board.stale(key).is_some())
    {
        lines.extend(
            board
                .group(key)
                .map(|it| group::headline(&it, &board.on_context(key))),
        );
    }
    lines
}

struct Columns {
    /// Of all but the last. One that is not shown has none. They depend on no phase or count, so
    /// that columns do not move as releases go on.
    widths: [usize; 11],
    has_why: bool,
    has_namespaces: bool,
}

impl Columns {
    fn new(state: &State, width: usize) -> Self {
        let board = &state.board;
        let mut namespaces = board.rows.keys().map(|key| &key.rollout.namespace);
        let first = namespaces.next();
        // Under a name, each context has one namespace, so the context tells the rows apart.
        let has_namespaces = board.focus == Focus::All && namespaces.any(|it| Some(it) != first);
        let driver = match width {
            ..100 => 0,
            100..150 => 10,
            _ => 17,
        };
        let (mut context, mut wave) = (0, 0);
        if board.shows_contexts {
            let names = board.contexts.iter().map(|it| it.name.width());
            context = names.max().unwrap_or(0).min(width / 5).max(7);
            wave = 4;
        }
        let taken = if board.shows_contexts {
            context + wave + 4
        } else {
            0
        };
        let names = board.rows.keys();
        let names = names.map(|key| name(&key.rollout, has_namespaces, width).len());
        let workloads = board.contexts.iter().flat_map(|it| &it.workload);
        let longest = names.chain(workloads.map(|it| it.name.len())).max();
        let mut widths = [1, context, wave, 0, 18, 4, 7, 6, 3, 0, driver];
        let fixed = 53 + taken + if driver > 0 { driver + 2 } else { 0 };
        let free = width.saturating_sub(fixed);
        let room = free.saturating_sub(LEAST_IMAGES + 2).clamp(12, 50);
        widths[3] = longest.unwrap_or(0).max(4).min(room);
        let views = board.rows.values().flat_map(|row| &row.view);
        let images = views.map(|it| it.images.width()).max().unwrap_or(0);
        let room = free.saturating_sub(widths[3]).min(width / 5);
        if room >= LEAST_IMAGES {
            widths[9] = images.max(LEAST_IMAGES).min(room);
        }
        // Leave out the last column if only a word of it would fit. The preview shows that text
        // too.
        let used: usize = widths.iter().filter(|it| **it > 0).map(|it| it + 2).sum();
        Self {
            widths,
            has_why: width >= used + LEAST_WHY,
            has_namespaces,
        }
    }

    fn line(&self, mut cells: Vec<Line<'static>>) -> Line<'static> {
        cells.truncate(self.widths.len() + usize::from(self.has_why));
        columns_of(cells, &self.widths)
    }

    fn row(&self, state: &State, entry: &Entry) -> Option<Line<'static>> {
        let board = &state.board;
        let (context, name, cells): (&str, String, Cells) = match entry {
            Entry::Rollout(key) => (
                board.context_name(key),
                name(&key.rollout, self.has_namespaces, self.widths[3]),
                row::of_rollout(state, key, board.rows.get(key)?),
            ),
            Entry::Context(place) => {
                let context = board.contexts.get(*place)?;
                let name = context.workload.as_ref().map(|it| it.name.clone());
                let cells = row::of_context(state, context);
                (&context.name, name.unwrap_or_default(), cells)
            }
        };
        let is_marked = matches!(entry, Entry::Rollout(key) if state.marked.contains(key));
        let name = if is_marked {
            name.fg(style::ACCENT).reversed()
        } else {
            name.into()
        };
        // With no room for the column, the alarm takes the place of the phase.
        let has_alarm = ["UNATTENDED", "STALE"].contains(&&*cells.driver.to_string());
        let (phase, driver) = match self.widths[10] {
            0 if has_alarm => (cells.driver, cells.phase),
            _ => (cells.phase, cells.driver),
        };
        Some(self.line(vec![
            if is_marked {
                "■".fg(style::ACCENT).into()
            } else {
                cells.mark
            },
            text::fit_end(context, self.widths[1]).into(),
            cells.wave,
            name.into(),
            phase,
            cells.step,
            cells.ready,
            cells.weight,
            cells.age,
            text::fit_end(&cells.images.to_string(), self.widths[9]).into(),
            driver,
            cells.why,
        ]))
    }
}

fn name(key: &Key, with_namespace: bool, width: usize) -> String {
    if with_namespace {
        text::key(key, width)
    } else {
        clean(&key.name)
    }
}
