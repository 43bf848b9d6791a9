//! One frame, divided by rules into bands of one or two panels, and the sharing of rows among them.

use ratatui::{buffer::Buffer, layout::Rect, style::Stylize, text::Line, widgets::Widget};

use crate::tui::{style, text::fit};

#[derive(Default)]
pub struct Panel {
    pub title: Line<'static>,
    /// At the right end of the rule.
    pub note: Line<'static>,
    /// When room is short, the title is cut and not the note.
    pub note_first: bool,
    pub lines: Vec<Line<'static>>,
    /// How many rows it should have before any panel gets more. None means all its lines.
    pub need: Option<usize>,
    /// The line to keep in sight when there is no cursor.
    pub anchor: usize,
    pub cursor: Option<usize>,
}

pub struct Band {
    pub panels: Vec<Panel>,
    /// Lower ranks get room first. Rank 0 gets all it needs.
    pub rank: u8,
}

impl Band {
    pub fn whole(panel: Panel) -> Self {
        Self {
            panels: vec![panel],
            rank: 0,
        }
    }

    fn want(&self) -> usize {
        self.panels
            .iter()
            .map(|it| it.lines.len())
            .max()
            .unwrap_or(0)
            .max(1)
    }

    fn need(&self) -> usize {
        let need = |it: &Panel| it.need.unwrap_or(usize::MAX).min(it.lines.len());
        self.panels.iter().map(need).max().unwrap_or(0).max(1)
    }

    fn has_cursor(&self) -> bool {
        self.rank > 0 && self.panels.iter().any(|it| it.cursor.is_some())
    }
}

/// What is left for text between two borders and their margins.
pub fn inner_width(width: u16) -> usize {
    width.saturating_sub(4).into()
}

/// Draws one line, cut to the area.
pub fn put(line: Line<'static>, area: Rect, buffer: &mut Buffer) {
    fit(line, area.width.into()).render(area, buffer);
}

/// The rows of each band's content. A band with none is left out, rule and all.
fn share(bands: &[Band], mut free: usize) -> Vec<usize> {
    let mut heights = vec![0; bands.len()];
    let mut ranked: Vec<usize> = (0..bands.len()).collect();
    ranked.sort_by_key(|&at| (bands[at].rank > 0, !bands[at].has_cursor(), bands[at].rank));
    let mut grow = |at: usize, to: usize, opens: bool| {
        let rule = usize::from(heights[at] == 0);
        let more = to
            .saturating_sub(heights[at])
            .min(free.saturating_sub(rule));
        if more > 0 && (opens || rule == 0) {
            heights[at] += more;
            free -= more + rule;
        }
        heights[at]
    };
    for &at in &ranked {
        grow(
            at,
            if bands[at].rank <= 2 {
                bands[at].need()
            } else {
                1
            },
            true,
        );
    }
    for &at in &ranked {
        grow(
            at,
            if bands[at].has_cursor() {
                bands[at].want()
            } else {
                bands[at].need()
            },
            false,
        );
    }
    // What remains goes round, so that 500 pods do not push the events out.
    let open: Vec<usize> = ranked
        .into_iter()
        .filter(|&at| heights[at] > 0 && bands[at].rank > 0)
        .collect();
    while open
        .iter()
        .any(|&at| free > 0 && heights[at] < bands[at].want())
    {
        for &at in &open {
            let more = usize::from(free > 0 && heights[at] < bands[at].want());
            heights[at] += more;
            free -= more;
        }
    }
    // A blank row below each band, if there is one for all of them.
    let shown = heights.iter().filter(|height| **height > 0).count();
    if free + 1 >= shown {
        heights
            .iter_mut()
            .filter(|height| **height > 0)
            .rev()
            .skip(1)
            .for_each(|height| *height += 1);
        free -= shown.saturating_sub(1);
    }
    if let Some(last) = heights.iter_mut().rfind(|height| **height > 0) {
        *last += free;
    }
    heights
}

pub fn draw(bands: Vec<Band>, area: Rect, buffer: &mut Buffer) {
    if area.width < 8 || area.height < 3 {
        let first = bands
            .into_iter()
            .flat_map(|band| band.panels)
            .flat_map(|panel| panel.lines)
            .next();
        return put(first.unwrap_or_default(), area, buffer);
    }
    let heights = share(&bands, usize::from(area.height) - 1);
    let (left, middle, right) = (area.x, area.x + area.width / 2, area.right() - 1);
    let (mut y, mut was_split) = (area.y, false);
    for (band, height) in bands
        .into_iter()
        .zip(heights)
        .filter(|(_, height)| *height > 0)
    {
        let (height, split) = (u16::try_from(height).unwrap_or(0), band.panels.len() > 1);
        rule(
            area,
            y,
            if y == area.y {
                ["╭", "╮"]
            } else {
                ["├", "┤"]
            },
            (was_split, split),
            buffer,
        );
        let edges = if split {
            vec![left, middle, right]
        } else {
            vec![left, right]
        };
        for (x, row) in edges
            .iter()
            .flat_map(|x| (y + 1..=y + height).map(move |row| (*x, row)))
        {
            put("│".dim().into(), Rect::new(x, row, 1, 1), buffer);
        }
        for (panel, edge) in band.panels.into_iter().zip(edges.windows(2)) {
            fill(
                panel,
                Rect::new(edge[0] + 1, y, edge[1] - edge[0] - 1, height + 1),
                buffer,
            );
        }
        (y, was_split) = (y + height + 1, split);
    }
    rule(area, y, ["╰", "╯"], (was_split, false), buffer);
}

fn rule(area: Rect, y: u16, [start, end]: [&str; 2], splits: (bool, bool), buffer: &mut Buffer) {
    let joint = match splits {
        (true, true) => "┼",
        (true, false) => "┴",
        (false, true) => "┬",
        (false, false) => "─",
    };
    let (before, after) = (area.width / 2 - 1, area.width - area.width / 2 - 2);
    let line = [
        start,
        &"─".repeat(before.into()),
        joint,
        &"─".repeat(after.into()),
        end,
    ]
    .concat();
    put(
        line.dim().into(),
        Rect {
            y,
            height: 1,
            ..area
        },
        buffer,
    );
}

/// `area` lies between the borders, and its first row is the rule.
fn fill(panel: Panel, area: Rect, buffer: &mut Buffer) {
    let Panel {
        mut title,
        mut note,
        lines,
        cursor,
        ..
    } = panel;
    let rows = usize::from(area.height - 1);
    let first = cursor
        .unwrap_or(panel.anchor)
        .saturating_sub(rows / 2)
        .min(lines.len().saturating_sub(rows));
    if cursor.is_some() && !panel.note_first {
        title
            .spans
            .iter_mut()
            .take(1)
            .for_each(|name| name.style = name.style.fg(style::ACCENT).underlined());
    }
    if lines.len() > rows && panel.need.is_some() {
        title.push_span(format!(" · {} more", lines.len() - rows).dim());
    }

    let room = usize::from(area.width).saturating_sub(7);
    if panel.note_first {
        note = fit(note, room - title.width().min(room / 3));
    } else if title.width() + note.width() > room {
        note = Line::default();
    }
    let title = fit(title, room.saturating_sub(note.width()));
    label(title, |_| area.x + 1, area, buffer);
    label(
        note,
        |width| area.right().saturating_sub(width + 1),
        area,
        buffer,
    );

    let shown = lines
        .into_iter()
        .enumerate()
        .skip(first)
        .take(rows)
        .map(|(at, line)| (Some(at) == cursor, line));
    for (y, (chosen, line)) in (area.y + 1..).zip(shown) {
        if chosen {
            put(
                "▌".fg(style::ACCENT).into(),
                Rect::new(area.x, y, 1, 1),
                buffer,
            );
        }
        let line = if chosen { line.bold() } else { line };
        put(
            line,
            Rect::new(area.x + 1, y, area.width.saturating_sub(2), 1),
            buffer,
        );
    }
}

/// Writes over the rule, with a space on each side. `x` places a label of that width.
fn label(line: Line<'static>, x: impl Fn(u16) -> u16, area: Rect, buffer: &mut Buffer) {
    let Ok(width @ 1..) = u16::try_from(line.width()) else {
        return;
    };
    let place = Rect::new(x(width + 2), area.y, width + 2, 1).intersection(area);
    ratatui::widgets::Clear.render(place, buffer);
    put(
        line,
        Rect {
            x: place.x + 1,
            width: place.width.saturating_sub(2),
            ..place
        },
        buffer,
    );
}
