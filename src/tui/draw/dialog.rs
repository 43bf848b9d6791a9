//! Draws dialogs. Each says what is live now, and what confirming will change.

use std::collections::BTreeMap;

use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::{Color, Modifier, Style, Stylize},
    text::Line,
    widgets::{Block, BorderType, Clear, Widget},
};

use super::{
    bar, layout, paragraphs, requests,
    status::{current_and_next, doubtful_checks, exposure},
    together,
};
use crate::{
    api::{self, Phase, Stage},
    text::{clean, counted},
    tui::{
        dialog::{Dialog, Extent, Question, Subject},
        keys::{Mode, Operation},
        state::State,
        style::{ACCENT, BAD, WAIT},
        text::{self, fit},
    },
    view::{View, board::RowKey},
};

const WIDTH: u16 = 76;
const MAX_LISTED: usize = 5;

pub fn draw(state: &State, dialog: &Dialog, screen: Rect, buffer: &mut Buffer) {
    let (title, verb, colour, lines) = match &dialog.question {
        Question::Leave => (
            "Quit in the middle of a release?".to_owned(),
            "",
            WAIT,
            leaving(state),
        ),
        Question::Operation(subject) => {
            let Some(Ok(view)) = state
                .board
                .rows
                .get(&subject.first.key)
                .map(|row| &row.view)
            else {
                return;
            };
            let (title, verb, colour) = match subject.operation {
                Operation::Approve => ("Approve", "approve", ACCENT),
                Operation::Promote => ("Fully promote", "promote", WAIT),
                Operation::Rollback => ("Roll back", "roll back", BAD),
                Operation::Pause => ("Pause", "pause", ACCENT),
                Operation::Continue => ("Continue", "continue", ACCENT),
                Operation::TakeOver => ("Take over", "take over", ACCENT),
            };
            let title = clean(&format!("{title} {}?", object(state, subject)));
            let lines = match subject.extent {
                Extent::Rollout => consequences(state, subject, view),
                _ => together::consequences(state, subject),
            };
            (title, verb, colour, lines)
        }
    };
    let width = screen.width.min(WIDTH);
    let inner = layout::inner_width(width);
    // The context's name must never be cut, so a title that is too long moves into the body.
    let fits = title.len() + 2 <= inner;
    let mut lines = paragraphs(lines, inner, 4);
    if !fits {
        lines.splice(..0, text::wrap(&title.clone().bold().into(), inner));
    }

    let mut foot = vec![Line::default()];
    let field = |label: String, text: &str, active: bool| {
        Line::from(vec![
            label.dim(),
            clean(text).bold(),
            if active { "▏" } else { "" }.into(),
        ])
    };
    if let Question::Operation(subject) = &dialog.question
        && subject.operation == Operation::Promote
    {
        foot.push(field(
            format!("Type {} to go on: ", subject.name()),
            &dialog.name,
            dialog.mode() == Mode::Naming,
        ));
    }
    if dialog.typing_reason || !dialog.reason.is_empty() {
        foot.push(field(
            "Reason: ".to_owned(),
            &dialog.reason,
            dialog.typing_reason,
        ));
    }
    foot.push(bar::keys(state, verb, inner));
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
    dialog.drawn.set(true);
}

/// The names of the contexts of these rows, each once.
fn contexts<'a>(state: &State, keys: impl Iterator<Item = &'a RowKey>) -> String {
    let names: BTreeMap<usize, &str> = keys
        .map(|key| (key.context, state.board.context_name(key)))
        .collect();
    names.into_values().collect::<Vec<_>>().join(", ")
}

/// What a dialog acts on and where, such as `shop/web on eu` or `wave 2 on eu, us`.
fn object(state: &State, subject: &Subject) -> String {
    let key = &subject.first.key;
    let context = state.board.context_name(key);
    match &subject.extent {
        Extent::Rollout => format!("{} on {context}", key.rollout),
        Extent::Group(name) => format!("group {name} in {} on {context}", key.rollout.namespace),
        Extent::Wave(number) => {
            let all = state.board.release_of(key);
            format!("wave {number} on {}", contexts(state, all.iter()))
        }
    }
}

/// The body of a dialog: the revision, and what confirming will do.
fn consequences(state: &State, subject: &Subject, view: &View) -> Vec<Line<'static>> {
    let place = match view.release {
        Some(_) => format!(", step {} of {}", subject.first.step, view.steps),
        None => String::new(),
    };
    let mut lines = vec![Line::from(vec![
        view.images.clone().bold(),
        format!(" ({}){place}.", subject.first.revision).into(),
    ])];
    let stable = view.stable_replicas;
    let stage = view.release.as_ref().map(|it| it.stage);
    let finish = match view.style {
        api::Style::Canary => "the stable pods will be removed",
        api::Style::BlueGreen => "all traffic switches, and the stable pods will be removed",
        api::Style::InPlace => "every remaining pod will be replaced",
        api::Style::Primary => "the primary will get this revision",
    };
    match subject.operation {
        Operation::Approve => {
            if let Some((now, next)) = current_and_next(view) {
                let traffic = if view.desired_weight.is_some() {
                    "Weight"
                } else {
                    "Share"
                };
                let pods = format!("new pods {} → {}", now.pods, next.pods);
                lines.push(
                    format!("{traffic} {} → {}, {pods}.", now.traffic(), next.traffic()).into(),
                );
                let last = format!("This is the last gate: {finish}.");
                if next.step.is_none() {
                    lines.push(last.fg(WAIT).into());
                }
            }
            lines.extend(checks(view));
            lines.extend(requests::for_dialog(state, view));
        }
        Operation::Promote => {
            let pods = counted(view.replicas.desired, "new pod");
            lines.push(
                format!("It goes to {pods} and 100% of traffic as soon as they are ready.").into(),
            );
            lines.push(
                format!("Every pause and check is skipped, and {finish}.")
                    .fg(WAIT)
                    .into(),
            );
            lines.extend(checks(view));
            lines.extend(requests::for_dialog(state, view));
        }
        Operation::Rollback => {
            let old = &view.stable_images;
            lines.push(match stage {
                None => format!("It has not started. The template goes back to {old}.").into(),
                Some(Stage::Commit | Stage::Retire) if view.style == api::Style::Primary => {
                    format!("The primary has begun to take this revision. It goes back to {old}.")
                        .fg(WAIT)
                        .into()
                }
                Some(Stage::Commit) => format!(
                    "Traffic returns to {old}. If its pods are going by then, it is released again."
                )
                .fg(WAIT)
                .into(),
                Some(Stage::Retire) => {
                    format!("The old pods are going, so {old} is released again, without pauses.")
                        .fg(WAIT)
                        .into()
                }
                Some(_) if view.style == api::Style::InPlace => format!(
                    "{} will be replaced with {old}.",
                    counted(view.replicas.updated, "new pod")
                )
                .into(),
                Some(_) => {
                    let ready = format!("{}/{} ready", stable.ready, stable.desired);
                    format!("All traffic returns to {old} ({ready}). Then the new pods go.").into()
                }
            });
            if subject.then_leave {
                lines.push("The dashboard quits when that is done.".into());
            }
        }
        Operation::Pause | Operation::Continue => {
            lines.push(view.bare_message().to_owned().dim().into());
            lines.push("The release goes on from where it stands. No gate is approved.".into());
        }
        Operation::TakeOver => {
            if let Some(driver) = &view.driver {
                lines.push(format!("{} is driving, and will follow.", driver.name).into());
            }
            let next = match view.phase {
                Phase::WaitingForApproval => "It stays at this gate until someone approves.",
                Phase::Paused | Phase::Stalled => "It stays stopped until someone continues it.",
                Phase::Pending => "The held change starts its release at once.",
                Phase::Initial => "The workload is held, so that changes wait for a release.",
                Phase::RollingBack => "The rollback goes on to its end.",
                Phase::Disabling | Phase::Terminating => "The workload is given back.",
                _ => "It moves on at once, up to the next manual gate. A timed pause starts again.",
            };
            lines.push(next.into());
        }
    }
    lines
}

/// The doubtful checks, or else how many pass. Pod health alone is not called a passing check, as it
/// says nothing of requests.
fn checks(view: &View) -> Vec<Line<'static>> {
    let lines = doubtful_checks(view);
    match view.checks.iter().filter(|it| it.result.is_some()).count() {
        count @ 2.. if lines.is_empty() => {
            vec![format!("{} passing.", counted(count, "check")).into()]
        }
        _ => lines,
    }
}

/// The body of the dialog before quitting: the releases that would stop.
fn leaving(state: &State) -> Vec<Line<'static>> {
    let driven = state.driven();
    let one = |(key, view): &(&RowKey, &View)| {
        Line::from(vec![
            text::key(&key.rollout, 24).bold(),
            state.board.on_context(key).into(),
            format!(" stays at {}.", exposure(view)).into(),
        ])
    };
    let mut lines: Vec<Line> = driven.iter().take(MAX_LISTED).map(one).collect();
    if driven.len() > MAX_LISTED {
        lines.push(format!("And {} more.", driven.len() - MAX_LISTED).into());
    }
    lines.push(
        "You are the driver. Until someone takes over, nothing moves and nothing is checked."
            .into(),
    );
    let names = contexts(state, driven.iter().map(|(key, _)| *key));
    lines.push(format!("Context: {names}").dim().into());
    lines
}
