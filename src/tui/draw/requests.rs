//! What each side has served, as a pane and as lines for a dialog.

use ratatui::{
    style::Stylize,
    text::{Line, Span},
};

use super::layout::Panel;
use crate::{
    api::{Measured, Served},
    engine::compare::words::{duration, figure, percent},
    tui::{
        meter::Metered,
        state::State,
        style::{BAD, WAIT},
        text::table,
    },
    view::View,
};

/// The driver's figures if it has any, and else our own.
fn metered(state: &State, view: &View) -> Metered {
    match &view.measured {
        Some(measured) => Metered::Figures(measured.clone()),
        None => state.metered.clone(),
    }
}

/// Whether a person should look at the canary's figure. This is no verdict, which takes a test.
fn stands_out(canary: Option<f64>, stable: Option<f64>, slack: f64) -> bool {
    canary.is_some_and(|canary| canary > 2.0 * stable.unwrap_or_default() + slack)
}

/// One side's row. With `stable`, what stands out from it is coloured.
fn row(name: &'static str, side: Served, stable: Option<Served>) -> Vec<Line<'static>> {
    let cell = |label: &'static str, text: Option<String>, is_bad: bool| {
        let text: Span = match text {
            Some(text) if is_bad => text.fg(BAD).bold(),
            Some(text) => text.into(),
            None => "-".dim(),
        };
        Line::from(vec![label.dim(), text])
    };
    let has_more_errors = stable.is_some_and(|it| stands_out(side.error_rate, it.error_rate, 0.02));
    let is_slower = stable.is_some_and(|it| {
        it.mean_seconds.is_some() && stands_out(side.mean_seconds, it.mean_seconds, 0.005)
    });
    let p99 = side.p99_within_seconds.map(duration);
    vec![
        name.into(),
        format!("{}/s", figure(side.requests_per_second)).into(),
        cell("share ", side.share.map(percent), false),
        cell("errors ", side.error_rate.map(percent), has_more_errors),
        cell("mean ", side.mean_seconds.map(duration), is_slower),
        p99.map(|it| cell("p99 ≤ ", Some(it), false))
            .unwrap_or_default(),
    ]
}

fn figures(measured: &Measured) -> Vec<Line<'static>> {
    table(vec![
        row("new", measured.canary, Some(measured.stable)),
        row("old", measured.stable, None),
    ])
}

pub fn panel(state: &State, view: &View) -> Panel {
    let (lines, note) = match metered(state, view) {
        Metered::Figures(measured) => (figures(&measured), measured.source.dim().into()),
        Metered::Counting => (vec!["counting…".dim().into()], Line::default()),
        Metered::Nothing(why) => {
            let lead = if view.has_measurement() {
                "Requests are not counted".dim()
            } else {
                "Nothing is measured but pod health".fg(WAIT)
            };
            let line = Line::from(vec![lead, format!(": {why}").dim()]);
            (vec![line], Line::default())
        }
    };
    Panel {
        title: "Requests".bold().into(),
        note,
        lines,
        need: Some(2),
        ..Panel::default()
    }
}

/// What someone who is about to approve should know of the requests.
pub fn for_dialog(state: &State, view: &View) -> Vec<Line<'static>> {
    let is_judged = view.has_measurement();
    match metered(state, view) {
        Metered::Figures(measured) if is_judged => figures(&measured),
        Metered::Figures(measured) => {
            let mut lines = figures(&measured);
            lines.push("No check judges these figures.".fg(WAIT).into());
            lines
        }
        Metered::Counting | Metered::Nothing(_) if is_judged => Vec::new(),
        Metered::Counting => vec!["Nothing is measured yet but pod health.".fg(WAIT).into()],
        Metered::Nothing(_) => vec!["Nothing is measured but pod health.".fg(WAIT).into()],
    }
}
