//! Draws dialogs. Each says what is live now, and what confirming will change.

use std::collections::BTreeMap;

use ratatui::{buffer::Buffer, layout::Rect, style::Stylize, text::Line};

use super::{
    popup::{self, Popup, field},
    requests,
    status::{after_rollback, current_and_next, doubtful_checks, exposure},
    together,
};
use crate::{
    api::{self, Phase, Stage},
    text::{clean, counted},
    tui::{
        dialog::{Dialog, Extent, Question, Subject},
        keys::{Mode, Operation},
        redo::{Redo, RedoKind},
        state::State,
        style::{ACCENT, BAD, WAIT},
        text,
    },
    view::{View, board::RowKey},
};

const MAX_LISTED: usize = 5;

pub fn draw(state: &State, dialog: &Dialog, screen: Rect, buffer: &mut Buffer) {
    let popup = match &dialog.question {
        Question::Leave => Some(of_leaving(state)),
        Question::Redo(redo) => Some(of_redo(state, redo)),
        Question::Operation(subject) => of_operation(state, dialog, subject),
    };
    let Some(mut popup) = popup else { return };
    if dialog.typing_reason || !dialog.reason.is_empty() {
        let reason = field("Reason: ", &dialog.reason, dialog.typing_reason);
        popup.fields.push(reason);
    }
    popup::draw(state, popup, screen, buffer);
    dialog.drawn.set(true);
}

fn of_leaving(state: &State) -> Popup {
    let verb = if state.destination.is_some() {
        "Go away"
    } else {
        "Quit"
    };
    Popup {
        title: format!("{verb} in the middle of a release?"),
        colour: WAIT,
        body: leaving(state),
        fields: Vec::new(),
        verb: "",
    }
}

fn of_redo(state: &State, redo: &Redo) -> Popup {
    let (running, coming) = (&redo.running, &redo.coming);
    let (title, verb, colour, how) = match redo.kind {
        RedoKind::Undo { full: true, .. } => (
            "Undo",
            "undo at once",
            BAD,
            "It gets all traffic as soon as its pods are ready, with no steps or checks.",
        ),
        RedoKind::Undo { .. } => (
            "Undo",
            "undo",
            WAIT,
            "It goes through the steps with no pauses. A check stops it only by failing.",
        ),
        RedoKind::Retry => (
            "Retry",
            "retry",
            WAIT,
            "It was rolled back before, and goes through every step again.",
        ),
        RedoKind::Restart => (
            "Restart",
            "restart",
            ACCENT,
            "Every pod is replaced, through the steps and their gates.",
        ),
    };
    let what = match redo.kind {
        RedoKind::Restart => format!("{running} is released again."),
        _ => format!("{coming} is released in place of {running}."),
    };
    let mut body = vec![what.bold().into(), how.into()];
    let group = state
        .board
        .rows
        .get(&redo.key)
        .and_then(|it| it.group.as_ref());
    if let (RedoKind::Retry, Some(group)) = (&redo.kind, group) {
        let fellows = format!("So does each member of group {group} that went back with it.");
        body.push(clean(&fellows).fg(WAIT).into());
    }
    let context = state.board.context_name(&redo.key);
    Popup {
        title: clean(&format!("{title} {} on {context}?", redo.key.rollout)),
        colour,
        body,
        fields: Vec::new(),
        verb,
    }
}

fn of_operation(state: &State, dialog: &Dialog, subject: &Subject) -> Option<Popup> {
    let view = state
        .board
        .rows
        .get(&subject.first.key)?
        .view
        .as_ref()
        .ok()?;
    let (title, verb, colour) = match subject.operation {
        Operation::Approve => ("Approve", "approve", ACCENT),
        Operation::Promote => ("Fully promote", "promote", WAIT),
        Operation::Rollback => ("Roll back", "roll back", BAD),
        Operation::Pause => ("Pause", "pause", ACCENT),
        Operation::Continue => ("Continue", "continue", ACCENT),
        Operation::IgnoreFreeze => ("Override the freeze for", "override", WAIT),
        Operation::SetWeight => ("Set the weight of", "set it", WAIT),
        Operation::StepBack => ("Go back a step in", "go back", WAIT),
        Operation::TakeOver => ("Take over", "take over", ACCENT),
    };
    let label = match subject.operation {
        Operation::Promote => Some(format!("Type {} to go on: ", subject.name())),
        Operation::SetWeight => Some("Weight in percent (- and + change it): ".to_owned()),
        _ => None,
    };
    let is_typing = matches!(dialog.mode(), Mode::Naming | Mode::Weighing);
    Some(Popup {
        title: clean(&format!("{title} {}?", object(state, subject))),
        colour,
        body: match subject.extent {
            Extent::Rollout => consequences(state, subject, view),
            _ => together::consequences(state, subject),
        },
        fields: Vec::from_iter(label.map(|it| field(&it, &dialog.name, is_typing))),
        verb,
    })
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
        Extent::Marked => {
            let count = counted(subject.targets().count(), "Rollout");
            let keys = subject.targets().map(|it| &it.key);
            format!("{count} on {}", contexts(state, keys))
        }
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
        api::Style::Canary => "the old pods will be removed",
        api::Style::BlueGreen => "all traffic switches, and the old pods will be removed",
        api::Style::InPlace => "every remaining pod will be replaced",
        api::Style::Primary => "the primary will get this revision",
    };
    let release = view.release.as_ref();
    match subject.operation {
        Operation::SetWeight => {
            let live = view.exposure();
            lines
                .push(format!("It has {live}. It gets the pods that the new weight needs.").into());
            lines.push("It stays there until p returns to the plan, or a goes on.".into());
            lines.extend(checks(view));
        }
        Operation::StepBack => {
            let step = release.map(|it| it.previous_step);
            if let Some(batch) = view.batches.iter().find(|it| it.step == step) {
                let (traffic, pods) = (batch.traffic(), counted(batch.pods, "new pod"));
                lines.push(format!("It goes back to {traffic} on {pods}.").into());
            }
            lines.push("It stays there until p or a, and passes the later gates again.".into());
        }
        Operation::IgnoreFreeze => {
            lines.push(view.bare_message().to_owned().fg(WAIT).into());
            lines.push("This release goes forward all the same. Your reason is kept.".into());
        }
        Operation::Approve if release.is_some_and(|it| it.held.is_some()) => {
            let live = view.exposure();
            lines.push(format!("It has {live}, and goes to the next step that has more.").into());
            let weight = view.weight.unwrap_or(view.pod_share);
            let mut ahead = view.batches.iter().filter(|it| it.step >= Some(view.step));
            if ahead.all(|it| it.weight <= weight) {
                lines.push(format!("There is none, so {finish}.").fg(WAIT).into());
            }
            lines.extend(checks(view));
            lines.extend(requests::for_dialog(state, view));
        }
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
            if let Some(release) = &view.helm_release {
                let reminder =
                    format!("Helm's release {release:?} keeps this version: see `helm history`.");
                lines.push(reminder.dim().into());
            }
            if subject.then_leave {
                lines.push(after_rollback(state).into());
            }
        }
        Operation::Pause | Operation::Continue => {
            let place = state.board.place(&subject.first.key);
            lines.push(
                text::with_keys(view.bare_message(), &view.name, &place)
                    .dim()
                    .into(),
            );
            lines.push("The release goes on from where it stands. No gate is approved.".into());
        }
        Operation::TakeOver => {
            if let Some(driver) = &view.driver {
                lines.push(
                    format!("{} carries it on now, and will only watch.", driver.name).into(),
                );
            }
            let next = match view.phase {
                Phase::WaitingForApproval => "It stays at this gate until someone approves.",
                Phase::Paused | Phase::Stalled => "It stays stopped until someone continues it.",
                Phase::Pending => "The change that waits starts its release at once.",
                Phase::Initial => "From then on, a change to the workload waits for its release.",
                Phase::RollingBack => "The rollback goes on to its end.",
                Phase::Disabling | Phase::Terminating => {
                    "The workload is left to Kubernetes again."
                }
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
        "This dashboard carries it on. Until someone takes over, nothing moves and nothing is checked."
            .into(),
    );
    let names = contexts(state, driven.iter().map(|(key, _)| *key));
    lines.push(format!("Context: {names}").dim().into());
    lines
}
