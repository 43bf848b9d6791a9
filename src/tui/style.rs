//! The colour, shape and word of each state.
//!
//! Colours are the terminal's own named ones and no background is set, so any theme works. No state
//! is told by colour alone.

use chrono::TimeDelta;
use ratatui::{
    style::{Color, Stylize},
    text::{Line, Span},
};

use crate::{
    api::{Event, Phase, Time},
    text::clock,
    view::Health,
};

pub const GOOD: Color = Color::Green;
pub const BAD: Color = Color::Red;
pub const WAIT: Color = Color::Yellow;
pub const ACCENT: Color = Color::Cyan;

/// The symbol, the label and the colour of a phase.
pub fn phase(phase: Phase) -> (&'static str, &'static str, Color) {
    match phase {
        Phase::Initial => ("○", "INITIAL", Color::Reset),
        Phase::Healthy => ("✓", "HEALTHY", GOOD),
        Phase::Pending => ("○", "PENDING", WAIT),
        Phase::Progressing => ("▸", "PROGRESSING", ACCENT),
        Phase::WaitingForApproval => ("◆", "WAITING FOR APPROVAL", WAIT),
        Phase::Paused => ("‖", "PAUSED", WAIT),
        Phase::Promoting => ("▸", "PROMOTING", GOOD),
        Phase::RollingBack => ("◂", "ROLLING BACK", Color::Magenta),
        Phase::RolledBack => ("◂", "ROLLED BACK", Color::Magenta),
        Phase::Stalled => ("✗", "STALLED", BAD),
        Phase::Disabling => ("○", "DISABLING", Color::Reset),
        Phase::Disabled => ("○", "DISABLED", Color::Reset),
        Phase::Terminating => ("○", "TERMINATING", Color::Reset),
    }
}

pub fn badge(text: &str, colour: Color) -> Span<'static> {
    format!(" {text} ").fg(colour).bold().reversed()
}

/// The symbol of a pod. None is for a pod that has yet to be created.
pub fn dot(health: Option<Health>) -> Span<'static> {
    match health {
        Some(Health::Ready) => "●".fg(GOOD),
        Some(Health::Starting) => "◐".fg(WAIT),
        Some(Health::Failing) => "✗".fg(BAD),
        Some(Health::Stopping) => "◌".dim(),
        None => "○".dim(),
    }
}

pub fn legend() -> Line<'static> {
    let all = [
        (Some(Health::Ready), " ready  "),
        (Some(Health::Starting), " starting  "),
        (Some(Health::Failing), " failing  "),
        (Some(Health::Stopping), " stopping  "),
        (None, " to come"),
    ];
    all.into_iter()
        .flat_map(|(health, word)| [dot(health), word.dim()])
        .collect()
}

/// The time of day, with the date if it is 20 hours ago or more.
pub fn moment(at: Time, now: Time) -> String {
    if now - at < TimeDelta::hours(20) {
        return clock(at);
    }
    at.with_timezone(&chrono::Local)
        .format("%b %d %H:%M")
        .to_string()
}

/// The cells of an event's row.
pub fn event(event: &Event, now: Time) -> Vec<Line<'static>> {
    let message = if event.reason.is_warning() {
        vec!["! ".fg(BAD).bold(), event.message.clone().into()].into()
    } else {
        event.message.clone().into()
    };
    vec![moment(event.at, now).dim().into(), message]
}
