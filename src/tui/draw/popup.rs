//! A box over the screen, for a question or a choice.

use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::{Color, Modifier, Style, Stylize},
    text::Line,
    widgets::{Block, BorderType, Clear, Widget},
};

use super::{bar, layout, paragraphs};
use crate::{
    text::clean,
    tui::{
        picker::{Choice, Picker},
        state::State,
        style::ACCENT,
        text::{self, fit},
    },
};

const WIDTH: u16 = 76;
const MAX_OPTIONS: usize = 12;

pub struct Popup {
    pub title: String,
    pub colour: Color,
    /// A small terminal cuts its end.
    pub body: Vec<Line<'static>>,
    pub fields: Vec<Line<'static>>,
    /// The label of the key that confirms.
    pub verb: &'static str,
}

pub fn field(label: &str, text: &str, is_active: bool) -> Line<'static> {
    let caret = if is_active { "▏" } else { "" };
    vec![label.to_owned().dim(), clean(text).bold(), caret.into()].into()
}

pub fn of_picker(picker: &Picker, screen: Rect) -> Popup {
    let room = usize::from(screen.height)
        .saturating_sub(6)
        .clamp(1, MAX_OPTIONS);
    let first = (picker.cursor + 1).saturating_sub(room);
    let line = |(index, name): (usize, &str)| -> Line<'static> {
        let name = text::fit_end(&clean(name), usize::from(WIDTH) - 6);
        if index == picker.cursor {
            vec!["▌ ".fg(ACCENT), name.bold()].into()
        } else {
            format!("  {name}").into()
        }
    };
    let options = picker.options().into_iter().enumerate();
    let title = match picker.choice {
        Choice::Namespace => "Go to a namespace",
        Choice::Context => "Go to a context",
    };
    Popup {
        title: title.to_owned(),
        colour: ACCENT,
        body: options.skip(first).take(room).map(line).collect(),
        fields: vec![field("Name: ", &picker.typed, true)],
        verb: "",
    }
}

pub fn draw(state: &State, popup: Popup, screen: Rect, buffer: &mut Buffer) {
    let Popup { title, colour, .. } = popup;
    let width = screen.width.min(WIDTH);
    let inner = layout::inner_width(width);
    // The context's name must never be cut, so a title that is too long moves into the body.
    let fits = title.len() + 2 <= inner;
    let mut lines = paragraphs(popup.body, inner, 4);
    if !fits {
        lines.splice(..0, text::wrap(&title.clone().bold().into(), inner));
    }
    let mut foot = vec![Line::default()];
    foot.extend(popup.fields);
    foot.push(bar::keys(state, popup.verb, inner));
    let foot = paragraphs(foot, inner, 4);
    lines.truncate(usize::from(screen.height).saturating_sub(foot.len() + 2));
    lines.extend(foot);

    let height = u16::try_from(lines.len() + 2)
        .unwrap_or(u16::MAX)
        .min(screen.height);
    let area = Rect::new(
        (screen.width - width) / 2,
        (screen.height - height) / 2,
        width,
        height,
    );
    buffer.set_style(
        screen,
        Style::new()
            .add_modifier(Modifier::DIM)
            .remove_modifier(Modifier::BOLD),
    );
    // Clear one more column on each side, for a wide character that the border would cut in half.
    Clear.render(
        Rect {
            x: area.x.saturating_sub(1),
            width: width + 2,
            ..area
        }
        .intersection(screen),
        buffer,
    );
    let title = if fits {
        format!(" {title} ").fg(Color::Reset).bold().into()
    } else {
        Line::default()
    };
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(colour);
    block.title(fit(title, inner)).render(area, buffer);
    for (y, line) in (area.y + 1..area.bottom().saturating_sub(1)).zip(lines) {
        layout::put(
            line,
            Rect::new(area.x + 2, y, width.saturating_sub(4), 1),
            buffer,
        );
    }
}
