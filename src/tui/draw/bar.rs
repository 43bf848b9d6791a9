//! The bottom line: the keys that work now, or a notice, or the filter being typed.

use ratatui::{
    style::Stylize,
    text::{Line, Span},
};

use crate::tui::{
    keys::{self, Action, Binding, Mode},
    state::State,
    style,
};

/// The keys that work now, as many as fit. `confirm` is the label of `y` in a dialog.
pub fn keys(state: &State, confirm: &'static str, width: usize) -> Line<'static> {
    let entry = |binding: &Binding| -> Vec<Span<'static>> {
        let key = binding
            .keys
            .first()
            .copied()
            .map(keys::label)
            .unwrap_or_default();
        let name = if binding.action == Action::Confirm {
            confirm
        } else {
            binding.bar
        };
        vec![key.fg(style::ACCENT).bold(), format!(" {name}").into()]
    };
    let join = |bindings: &[&Binding]| {
        Line::from(
            bindings
                .iter()
                .map(|it| entry(it))
                .collect::<Vec<_>>()
                .join(&Span::raw("  ")),
        )
    };
    let mut offered: Vec<&Binding> = keys::of_mode(state.mode())
        .filter(|it| !it.bar.is_empty() && state.offers(it.action).is_ok())
        .collect();
    // Drop keys from the end until the rest fit. Help and quit always stay.
    while join(&offered).width() > width
        && let Some(last) = offered
            .iter()
            .rposition(|it| !matches!(it.action, Action::Help | Action::Quit))
    {
        offered.remove(last);
    }
    join(&offered)
}

pub fn bottom(state: &State, width: usize) -> Line<'static> {
    let mut line = Line::from(" ");
    match (&state.notice, state.mode()) {
        _ if state.dialog.is_some() => {}
        (Some(notice), _) if notice.bad => {
            line.push_span(format!("! {}", notice.text).fg(style::BAD).bold())
        }
        (_, Mode::Typing) => {
            line.extend([
                "/".fg(style::ACCENT).bold(),
                state.filter.clone().into(),
                "▏  ".into(),
            ]);
            line.extend(keys(state, "", width.saturating_sub(line.width())));
        }
        (notice, _) => {
            // Show the keys beside a success notice, so that it never hides the key for a rollback.
            let news = notice
                .as_ref()
                .map(|it| format!("✓ {}  ", it.text).fg(style::GOOD));
            line.extend(news);
            line.extend(keys(state, "", width.saturating_sub(line.width())));
        }
    }
    line
}
