//! The layout. The screen is one box, which horizontal rules divide into bands. A band holds one
//! panel, or two side by side. This shares the rows among the bands, and draws them.

use ratatui::{buffer::Buffer, layout::Rect, style::Stylize, text::Line, widgets::Widget};

use crate::tui::{style, text::fit};

/// Lines of text, with a title in the rule above them.
#[derive(Default)]
pub struct Panel {
    pub title: Line<'static>,
    /// Shown at the right end of the rule.
    pub note: Line<'static>,
    /// When room is short, the title is cut and not the note.
    pub note_first: bool,
    pub lines: Vec<Line<'static>>,
    /// How many rows it should get before any panel gets more than its own. None means all its
    /// lines.
    pub need: Option<usize>,
    /// The line to keep in view when there is no cursor.
    pub anchor: usize,
    pub cursor: Option<usize>,
    /// Makes the lines for the height that the panel gets. `lines` then only says what it wants, and
    /// it takes the rows that are left over.
    pub fill: Option<Fill>,
}

type Fill = Box<dyn Fn(usize) -> Vec<Line<'static>>>;

/// One panel, or two side by side.
pub struct Band {
    pub panels: Vec<Panel>,
    /// Lower ranks get rows first. Rank 0 comes even before the band with the cursor.
    pub rank: u8,
}

impl Band {
    /// A band of one panel, with rank 0.
    pub fn essential(panel: Panel) -> Self {
        Self {
            panels: vec![panel],
            rank: 0,
        }
    }

    /// The rows that would show all its lines.
    fn wanted_rows(&self) -> usize {
        self.panels
            .iter()
            .map(|it| it.lines.len())
            .max()
            .unwrap_or(0)
            .max(1)
    }

    fn needed_rows(&self) -> usize {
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

/// Shares `free` rows among the bands, and returns each one's height without its rule. A band that
/// gets none is not drawn, nor is its rule.
fn share_rows(bands: &[Band], mut free: usize) -> Vec<usize> {
    let mut heights = vec![0; bands.len()];
    let mut ranked: Vec<usize> = (0..bands.len()).collect();
    ranked.sort_by_key(|&at| (bands[at].rank > 0, !bands[at].has_cursor(), bands[at].rank));
    // First each band gets its rule and some rows: all it needs up to rank 2, and else one.
    for &at in &ranked {
        let rows = if bands[at].rank <= 2 {
            bands[at].needed_rows()
        } else {
            1
        };
        heights[at] = rows.min(free.saturating_sub(1));
        if heights[at] > 0 {
            free -= heights[at] + 1;
        }
    }
    // Then each that is shown gets what it needs, and the one with the cursor all that it wants.
    for &at in &ranked {
        if heights[at] > 0 {
            let band = &bands[at];
            let rows = if band.has_cursor() {
                band.wanted_rows()
            } else {
                band.needed_rows()
            };
            let more = rows.saturating_sub(heights[at]).min(free);
            heights[at] += more;
            free -= more;
        }
    }
    // The rest is dealt out a row at a time, so that 500 pods do not push the events out.
    let open: Vec<usize> = ranked
        .into_iter()
        .filter(|&at| heights[at] > 0 && bands[at].rank > 0)
        .collect();
    while open
        .iter()
        .any(|&at| free > 0 && heights[at] < bands[at].wanted_rows())
    {
        for &at in &open {
            let more = usize::from(free > 0 && heights[at] < bands[at].wanted_rows());
            heights[at] += more;
            free -= more;
        }
    }
    let shown = heights.iter().filter(|height| **height > 0).count();
    let fills = |at: &usize| bands[*at].panels.iter().any(|it| it.fill.is_some());
    let filler = open.into_iter().find(fills);
    // Add a blank row below each band but the last, if there are enough rows for all of them.
    if free + 1 >= shown {
        heights
            .iter_mut()
            .filter(|height| **height > 0)
            .rev()
            .skip(1)
            .for_each(|height| *height += 1);
        free -= shown.saturating_sub(1);
    }
    if let Some(at) = filler.or(heights.iter().rposition(|height| *height > 0)) {
        heights[at] += free;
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
    let heights = share_rows(&bands, usize::from(area.height) - 1);
    let left = area.x;
    let middle = area.x + area.width / 2;
    let right = area.right() - 1;
    let mut y = area.y;
    let mut was_split = false;
    for (band, height) in bands
        .into_iter()
        .zip(heights)
        .filter(|(_, height)| *height > 0)
    {
        let height = u16::try_from(height).unwrap_or(0);
        let split = band.panels.len() > 1;
        let ends = if y == area.y {
            ["╭", "╮"]
        } else {
            ["├", "┤"]
        };
        rule(area, y, ends, (was_split, split), buffer);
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
            draw_panel(
                panel,
                Rect::new(edge[0] + 1, y, edge[1] - edge[0] - 1, height + 1),
                buffer,
            );
        }
        y += height + 1;
        was_split = split;
    }
    rule(area, y, ["╰", "╯"], (was_split, false), buffer);
}

/// Draws a horizontal rule. `splits` says whether the bands above and below it have two panels.
fn rule(area: Rect, y: u16, [start, end]: [&str; 2], splits: (bool, bool), buffer: &mut Buffer) {
    let joint = match splits {
        (true, true) => "┼",
        (true, false) => "┴",
        (false, true) => "┬",
        (false, false) => "─",
    };
    let before = area.width / 2 - 1;
    let after = area.width - area.width / 2 - 2;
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
fn draw_panel(panel: Panel, area: Rect, buffer: &mut Buffer) {
    let Panel {
        mut title,
        mut note,
        lines,
        cursor,
        ..
    } = panel;
    let rows = usize::from(area.height - 1);
    let lines = panel.fill.map_or(lines, |fill| fill(rows));
    let first = cursor
        .unwrap_or(panel.anchor)
        .saturating_sub(rows / 2)
        .min(lines.len().saturating_sub(rows));
    if cursor.is_some()
        && !panel.note_first
        && let Some(name) = title.spans.first_mut()
    {
        name.style = name.style.fg(style::ACCENT).underlined();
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

/// Writes `line` over the rule, with a space on each side. `x` gives the column for a label of a
/// given width.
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
