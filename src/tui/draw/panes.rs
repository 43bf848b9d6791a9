//! The panes of one Rollout: batches, pods, routes, checks and events.

use ratatui::{
    style::Stylize,
    text::{Line, Span},
};

use super::layout::Panel;
use crate::{
    api::{Judgement, Pause, Phase, Style, Time},
    text::{between, counted},
    tui::{
        style::{self, ACCENT, BAD, GOOD, WAIT},
        text::{dotted, fit, table},
    },
    view::{
        Batch, BatchState, Check, Health, PodView, Replicas, Route, RouteState, View, board::Row,
    },
};

fn titled(name: &'static str, rows: Vec<Vec<Line<'static>>>, need: usize) -> Panel {
    Panel {
        title: name.bold().into(),
        lines: table(rows),
        need: Some(need),
        ..Panel::default()
    }
}

/// How an approval is worded.
#[derive(Clone, Copy, PartialEq)]
enum Wording {
    Full,
    Short,
}

pub fn batches(row: &Row, view: &View, now: Time, width: usize) -> Panel {
    let going_forward = view.release.as_ref().is_some_and(|it| it.ending.is_none());
    let max_dots = (width / 5).clamp(5, 40);
    let digits = view
        .batches
        .iter()
        .map(|it| it.pods.to_string().len())
        .max()
        .unwrap_or(0);
    // With no router there is no weight. The traffic follows the pod count, so it is approximate.
    let about = if view.desired_weight.is_some() {
        ""
    } else {
        "~"
    };
    let cells = |batch: &Batch, wording| {
        let mark = match batch.state {
            BatchState::Passed => "✓".fg(GOOD),
            BatchState::Current if going_forward => "▸".fg(ACCENT).bold(),
            BatchState::Current => "◂".magenta().bold(),
            BatchState::Ahead => " ".into(),
        };
        let reached = batch.state != BatchState::Ahead;
        let text = |text: String| {
            Line::from(if reached || view.release.is_none() {
                text.into()
            } else {
                text.dim()
            })
        };
        let is_in_batch = |pod: &&PodView| match batch.step {
            Some(step) => pod.batch.is_some_and(|it| it <= step),
            None => true,
        };
        let pods = view.pods.iter().filter(|pod| reached && is_in_batch(pod));
        let about = if batch.step.is_some() { about } else { "" };
        let traffic = format!("{about}{}", batch.traffic());
        vec![
            mark.into(),
            text(batch.label()),
            text(format!(
                "{:>digits$} {}",
                batch.pods,
                if batch.pods == 1 { "pod" } else { "pods" }
            )),
            fit(text(format!("{traffic:>4}")), width / 3),
            dots(pods, batch.pods, max_dots),
            gate(view, batch, now, wording).into(),
        ]
    };
    let ready = |side: &'static str, ready: u32, of: u32| {
        let count = format!("{ready}/{of}");
        Line::from(vec![
            side.dim(),
            if ready < of {
                count.fg(WAIT)
            } else {
                count.into()
            },
            " ready".dim(),
        ])
    };
    let Replicas {
        ready: stable_ready,
        desired,
        updated,
    } = view.stable_replicas;
    let note = match &view.release {
        Some(_) if !row.fully_read => Line::default(),
        Some(_) => dotted([
            ready("new ", view.ready().0, view.ready().1),
            ready("old ", stable_ready, desired.max(updated)),
        ]),
        None => ready("", stable_ready, desired),
    };
    let anchor = view
        .batches
        .iter()
        .position(|it| it.state == BatchState::Current)
        .unwrap_or(0);
    let panel = |wording| {
        titled(
            "Batches",
            view.batches.iter().map(|it| cells(it, wording)).collect(),
            5,
        )
    };
    let mut chosen = panel(Wording::Full);
    // A step's matches widen every row. If that would cut an approver's name, use fewer words.
    let is_cut = |(batch, line): (&Batch, &Line)| batch.approval.is_some() && line.width() > width;
    if view.batches.iter().zip(&chosen.lines).any(is_cut) {
        chosen = panel(Wording::Short);
    }
    Panel {
        note,
        anchor,
        ..chosen
    }
}

/// One dot for each of a batch's `size` pods, scaled down to at most `max` dots. Failing and
/// starting pods are rounded up, so that even one shows.
fn dots<'a>(
    pods: impl Iterator<Item = &'a PodView> + Clone,
    size: u32,
    max: usize,
) -> Line<'static> {
    let size = (size as usize).max(1);
    let cells = size.min(max);
    let count = |health| pods.clone().filter(|pod| pod.health == health).count() * cells;
    let failing = count(Health::Failing).div_ceil(size).min(cells);
    let starting = count(Health::Starting).div_ceil(size).min(cells - failing);
    let ready = (count(Health::Ready) / size).min(cells - failing - starting);
    let runs = [
        (Some(Health::Ready), ready),
        (Some(Health::Starting), starting),
        (Some(Health::Failing), failing),
        (None, cells - ready - starting - failing),
    ];
    runs.into_iter()
        .flat_map(|(health, count)| std::iter::repeat_n(style::dot(health), count))
        .collect()
}

/// What the gate at the end of `batch` is, or how it was passed.
fn gate(view: &View, batch: &Batch, now: Time, wording: Wording) -> Span<'static> {
    let waiting = if batch.state == BatchState::Current {
        view.gate.as_ref()
    } else {
        None
    };
    match (batch.pause, &batch.approval, waiting) {
        (_, Some(act), _) if wording == Wording::Short => format!("by {}", act.by).dim(),
        (_, Some(act), _) => format!("approved by {}", act.by).dim(),
        (None, ..) if view.style == Style::Primary => "primary is updated".dim(),
        (None, ..) => "old pods go".dim(),
        (Some(_), ..) if batch.state == BatchState::Passed => "passed".dim(),
        (Some(Pause::Manual), _, Some(_)) if view.phase == Phase::WaitingForApproval => {
            "needs approval".fg(WAIT).bold()
        }
        (Some(Pause::Manual), ..) => "approval".dim(),
        (Some(Pause::For(span)), ..) if span.0.is_zero() => "no pause".dim(),
        (Some(Pause::For(span)), _, gate) => match gate.and_then(|it| it.until) {
            Some(until) => format!("{span} pause, {} left", between(now, until)).fg(ACCENT),
            None => format!("{span} pause").dim(),
        },
    }
}

pub fn pods(title: &'static str, pods: &[PodView], width: usize) -> Panel {
    // A pod's state matters most. To make room for it, drop the node and then shorten the name.
    let widest =
        |text: fn(&PodView) -> &str| pods.iter().map(|pod| text(pod).len()).max().unwrap_or(0);
    let restarted = pods.iter().any(|pod| pod.restarts > 0);
    let spare = width.saturating_sub(widest(|pod| &pod.state) + if restarted { 26 } else { 12 });
    let nodes = spare >= widest(|pod| &pod.name) + widest(|pod| &pod.node) + 2;
    let row = |pod: &PodView| {
        let state = pod.state.clone();
        // Pods' names differ at the end, so cut the start.
        let hidden = pod.name.chars().count().saturating_sub(spare.max(8));
        let name = match hidden {
            0 => pod.name.clone(),
            _ => ['…']
                .into_iter()
                .chain(pod.name.chars().skip(hidden + 1))
                .collect(),
        };
        vec![
            style::dot(Some(pod.health)).into(),
            name.into(),
            pod.batch
                .map_or(String::new(), |step| format!("step {step}"))
                .dim()
                .into(),
            if nodes {
                pod.node.clone().dim().into()
            } else {
                Line::default()
            },
            if pod.health == Health::Failing {
                state.fg(BAD).bold()
            } else {
                state.into()
            }
            .into(),
            if pod.restarts > 0 {
                counted(pod.restarts, "restart").fg(WAIT).into()
            } else {
                Line::default()
            },
        ]
    };
    let mut panel = titled(title, pods.iter().map(row).collect(), 3);
    if pods.is_empty() {
        panel.lines = vec!["none".dim().into()];
    } else {
        let restarts = pods.iter().map(|pod| u64::from(pod.restarts)).sum::<u64>();
        panel.note = counted(restarts, "restart").dim().into();
    }
    panel
}

pub fn routes(row: &Row, view: &View, width: usize) -> Panel {
    let fully_read = row.fully_read;
    let cells = (width / 8).clamp(5, 30);
    // When room is short, drop the bars to make room for a route's problem.
    let roomy = width >= 100;
    let bars = roomy
        || (width >= 70
            && view
                .routes
                .iter()
                .all(|it| it.is_well() || it.state == RouteState::Pending));
    let row = |route: &Route| {
        let message = route.message.clone();
        let (mark, message) = match route.state {
            _ if !fully_read => (" ".into(), "reading…".dim()),
            RouteState::Accepted if !roomy => ("✓".fg(GOOD), "accepted".dim()),
            RouteState::Accepted => ("✓".fg(GOOD), message.dim()),
            RouteState::Written => (
                "·".into(),
                if roomy {
                    message.dim()
                } else {
                    "written".dim()
                },
            ),
            RouteState::Pending => ("◐".fg(WAIT), message.fg(WAIT)),
            RouteState::Reset => ("!".fg(BAD).bold(), message.fg(BAD)),
            RouteState::Rejected | RouteState::NotServing | RouteState::Unusable => {
                ("✗".fg(BAD), message.fg(BAD))
            }
        };
        let mut row = vec![mark.into(), fit(route.name.clone().into(), width / 3)];
        row.push(fit(route.label().dim().into(), width / 5));
        let weights = route.share.map(|live| {
            let text = format!("{live:>3}%").bold();
            let want = format!("{:>3}%", route.desired_weight);
            let text = if live == route.desired_weight {
                text
            } else {
                text.fg(WAIT)
            };
            [
                if bars {
                    bar(live, cells)
                } else {
                    Line::default()
                },
                vec!["live ".dim(), text, "  want ".dim(), want.into()].into(),
            ]
        });
        row.extend(weights.unwrap_or_default());
        row.push(message.into());
        row
    };
    let panel = titled("Routes", view.routes.iter().map(row).collect(), 3);
    let anchor = view.routes.iter().position(|it| !it.is_well()).unwrap_or(0);
    Panel {
        note: "share of the new pods".dim().into(),
        anchor,
        ..panel
    }
}

/// A weight as a bar. It is empty only at 0%, and full only at 100%.
fn bar(weight: u8, cells: usize) -> Line<'static> {
    let filled = match usize::from(weight) {
        0 => 0,
        100.. => cells,
        weight => ((weight * cells + 50) / 100).clamp(1, cells - 1),
    };
    vec![
        "█".repeat(filled).fg(ACCENT),
        "░".repeat(cells - filled).dim(),
    ]
    .into()
}

pub fn checks(view: &View, now: Time, width: usize) -> Panel {
    let mark = |check: &Check| match check.result {
        Some(_) if view.unattended && check.measured_at.is_some() => "?".fg(WAIT),
        Some(Judgement::Pass) => "✓".fg(GOOD),
        Some(Judgement::Fail) => "✗".fg(BAD),
        Some(Judgement::NoData | Judgement::Error) => "?".fg(WAIT).bold(),
        Some(Judgement::Undecided) => "◐".fg(ACCENT),
        None => "○".dim(),
    };
    let colour = |check: &Check, text: String| match check.result {
        Some(Judgement::Fail) => text.fg(BAD),
        Some(Judgement::NoData | Judgement::Error) => text.fg(WAIT),
        _ => text.dim(),
    };
    // Checks with a value are lined up in columns. A check without one shows its message instead.
    let columns = |check: &Check| {
        let stable = check
            .stable()
            .map(|it| format!(", stable {it}"))
            .unwrap_or_default();
        let value = if check.passing {
            check.outcome().bold()
        } else {
            colour(check, check.outcome()).bold()
        };
        let count = check
            .count()
            .map(|it| format!("{it} failed"))
            .unwrap_or_default();
        vec![
            vec![value, stable.dim()].into(),
            fit(check.limit.replace("stable ", "").dim().into(), width / 4),
            check.sparkline().fg(ACCENT).into(),
            if check.failures > 0 {
                count.fg(BAD)
            } else {
                count.dim()
            }
            .into(),
        ]
    };
    let mut values = table(
        view.checks
            .iter()
            .filter(|it| it.value.is_some())
            .map(columns)
            .collect(),
    )
    .into_iter();
    let row = |check: &Check| {
        let mut detail = check
            .value
            .and_then(|_| values.next())
            .unwrap_or_else(|| colour(check, check.message.clone()).into());
        let stale = if view.unattended { "STALE, " } else { "" };
        detail.extend(
            check
                .measured_at
                .map(|at| format!("  {stale}{} ago", between(at, now)).dim()),
        );
        vec![
            mark(check).into(),
            fit(check.name.clone().into(), width / 4),
            detail,
        ]
    };
    let anchor = view.checks.iter().position(|it| !it.passing).unwrap_or(0);
    let note = if view.unattended {
        "nobody acts on these".fg(BAD).into()
    } else {
        Line::default()
    };
    Panel {
        note,
        anchor,
        ..titled("Checks", view.checks.iter().map(row).collect(), 3)
    }
}

pub fn events(view: &View, now: Time) -> Panel {
    titled(
        "Events",
        view.events
            .iter()
            .rev()
            .map(|event| style::event(event, now))
            .collect(),
        3,
    )
}
