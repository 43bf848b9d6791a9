//! A group as one release: a headline for the whole, and a row for each member.

use ratatui::{style::Stylize, text::Line};

use super::{
    layout::{Band, Panel},
    row,
};
use crate::{
    text::clean,
    tui::{
        state::State,
        style::{self, BAD, WAIT, badge},
        text::{dotted, fit, table},
    },
    view::GroupView,
};

/// So many members get a row before the selected one's own panes get theirs.
const FIRST_ROWS: usize = 4;

/// `place` follows the phase, to say which context this is about.
pub fn headline(group: &GroupView, place: &str) -> Line<'static> {
    let (mark, word, colour) = style::phase(group.phase);
    let mut line = Line::default();
    if group.unattended {
        line.extend([badge("! UNATTENDED", BAD), " ".into()]);
    }
    line.extend([badge(&format!("{mark} {word}{place}"), colour), " ".into()]);
    line.extend(dotted([waits_for(group), group.message.clone().into()]));
    line
}

fn waits_for(group: &GroupView) -> Line<'static> {
    if group.waits_for.is_empty() {
        return Line::default();
    }
    let names = clean(&group.waits_for.join(", "));
    format!("waits for {names}").fg(WAIT).into()
}

/// The members of the selected Rollout's group. None if it has no group.
pub fn band(state: &State, width: usize) -> Option<Band> {
    let selected = state.selected.as_ref()?;
    let group = state.board.group(selected)?;
    let members = state.board.members(selected);
    let rows = members.iter().map(|(key, member)| {
        let cells = row::of_rollout(state, key, member);
        let name = Line::from(clean(&key.rollout.name));
        let name = if *key == selected { name.bold() } else { name };
        vec![
            cells.mark,
            fit(name, width / 3),
            cells.phase,
            cells.step,
            cells.ready,
            cells.weight,
            cells.why,
        ]
    });
    let title = format!("Group {}", group.name).bold().into();
    let panel = Panel {
        title: dotted([title, waits_for(&group)]),
        lines: table(rows.collect()),
        need: Some(FIRST_ROWS),
        ..Panel::default()
    };
    Some(Band {
        panels: vec![panel],
        rank: 1,
    })
}
