//! Text that takes the whole screen: the diff, YAML, logs, events and help.

use std::{
    cell::{Cell, Ref, RefCell},
    time::Duration,
};

use ratatui::{
    style::{Color, Stylize},
    text::{Line, Span},
};
use serde_json::{Value, json};
use similar::{ChangeTag, TextDiff};

use super::{
    keys::{self, Action, Motion},
    style, text,
};
use crate::{
    api::{self, Record, Revision, Time},
    engine::{self, Seen},
    model::{Event, Pod, Scope, template},
    text::clean,
    view::View,
};

const DIFF_CONTEXT: usize = 6;
/// After this long, the search for the shortest diff gives up, and a longer one is shown.
const DIFF_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq)]
pub struct Log {
    pub namespace: String,
    pub pod: String,
    /// The one whose log is shown comes first.
    pub containers: Vec<String>,
    /// Show the log from before the last restart.
    pub previous: bool,
}

impl Log {
    pub fn container(&self) -> &str {
        self.containers.first().map_or("", String::as_str)
    }
}

#[derive(Default)]
pub struct Page {
    pub title: String,
    pub log: Option<Log>,
    lines: Vec<Line<'static>>,
    /// The first row that is shown. None keeps to the end of a log as it grows.
    top: Option<usize>,
    /// The width that the lines were last wrapped to, and the result.
    wrapped: RefCell<(usize, Vec<Line<'static>>)>,
    height: Cell<usize>,
}

impl Page {
    fn new(title: String, lines: Vec<Line<'static>>) -> Self {
        Self {
            title,
            lines,
            top: Some(0),
            ..Self::default()
        }
    }

    pub fn help(read_only: bool) -> Self {
        let row = |binding: &keys::Binding| {
            let keys: Vec<String> = binding.keys.iter().copied().map(keys::label).collect();
            let off = read_only
                && matches!(
                    binding.action,
                    Action::Do(_) | Action::Redo(_) | Action::Nudge(_)
                );
            let help = if off {
                format!("{} (read-only now)", binding.help).dim()
            } else {
                binding.help.into()
            };
            vec![keys.join(" ").fg(style::ACCENT).bold().into(), help.into()]
        };
        let mut lines = text::table(
            keys::TABLE
                .iter()
                .filter(|it| !it.help.is_empty())
                .map(row)
                .collect(),
        );
        lines.extend([
            Line::default(),
            style::legend(),
            "Live is the share that new pods get. Accepted means the gateway agreed.".into(),
            "UNATTENDED means that nothing carries it on: no checks, no next step.".into(),
        ]);
        Self::new("Help".to_owned(), lines)
    }

    pub fn events(view: &View, now: Time) -> Self {
        let rows = view
            .events
            .iter()
            .rev()
            .map(|event| style::event(event, now))
            .collect();
        Self::new(format!("Events of {}", view.name), text::table(rows))
    }

    /// It has no text until [`Self::show_pod_events`].
    pub fn pod_events(pod: &str) -> Self {
        Self::new(
            format!("Events of pod {pod}"),
            vec!["reading…".dim().into()],
        )
    }

    /// Newest first.
    pub fn show_pod_events(&mut self, events: Result<Vec<Event>, String>, now: Time) {
        let row = |event: &Event| {
            let at = event.last_seen.map(|at| style::moment(at, now));
            let colour = if event.is_warning {
                style::BAD
            } else {
                Color::Reset
            };
            let count = (event.count > 1).then(|| format!("{}×", event.count));
            vec![
                at.unwrap_or_default().dim().into(),
                event.reason.clone().fg(colour).into(),
                count.unwrap_or_default().dim().into(),
                event.message.clone().into(),
            ]
        };
        self.fill(match events {
            Ok(events) if events.is_empty() => {
                vec![
                    "There are none. Kubernetes keeps them for about an hour."
                        .dim()
                        .into(),
                ]
            }
            Ok(mut events) => {
                events.sort_by_key(|it| std::cmp::Reverse(it.last_seen));
                text::table(events.iter().map(row).collect())
            }
            Err(why) => vec![clean(&why).fg(style::BAD).into()],
        });
    }

    pub fn yaml(record: &Record) -> Self {
        let head = json!({"apiVersion": api::API_VERSION, "kind": api::KIND});
        let metadata =
            json!({"name": record.name, "namespace": record.namespace, "labels": record.labels});
        let parts = [
            head,
            json!({"metadata": metadata}),
            json!({"spec": record.spec}),
            json!({"status": record.status}),
        ];
        let line = |line: &str| {
            let line = clean(line);
            match line.split_inclusive(':').next().filter(|key| is_key(key)) {
                Some(key) => Line::from(vec![
                    key.to_owned().fg(style::ACCENT),
                    line[key.len()..].to_owned().into(),
                ]),
                None => line.into(),
            }
        };
        Self::new(
            format!("Rollout {}", record.name),
            parts.map(yaml).concat().lines().map(line).collect(),
        )
    }

    pub fn diff(seen: &Seen, [old, new]: [&Revision; 2]) -> Self {
        let observed = seen.observe();
        let find = |revision: &Revision| {
            let live = seen.workload().filter(|it| it.revision() == revision);
            live.map(|it| template::plain(it.template()))
                .or_else(|| observed.mover().template(revision))
        };
        let lines = match (find(old), find(new)) {
            // Config is named and never shown, as it may be a Secret.
            (Some(old), Some(new)) if old == new && seen.record.style() == api::Style::Primary => {
                let config = engine::config_needs(&seen.record, &new);
                let names = config
                    .iter()
                    .filter(|it| matches!(it.scope, Scope::Name(_)))
                    .map(|it| Line::from(format!("  {}", clean(&it.title()))));
                ["The pod template is the same. The change is in its config:".into()]
                    .into_iter()
                    .chain(names)
                    .collect()
            }
            (Some(old), Some(new)) => changes(&yaml(old), &yaml(new)),
            (found, _) => {
                let lost = if found.is_some() { new } else { old };
                vec![format!("The cluster no longer has the template of {lost}.").into()]
            }
        };
        Self::new(format!("Pod template {old} → {new}"), lines)
    }

    pub fn logs(seen: &Seen, pod: &str) -> Self {
        let found = seen.snapshot.pods().find(|it| it.name() == pod);
        let mut containers: Vec<_> = found.into_iter().flat_map(Pod::containers).collect();
        containers.sort_by_key(|it| std::cmp::Reverse(it.restarts));
        let containers = containers.iter().map(|it| it.name.to_owned()).collect();
        let log = Log {
            namespace: seen.record.namespace.clone(),
            pod: pod.to_owned(),
            containers,
            previous: false,
        };
        let mut page = Self {
            log: Some(log),
            ..Self::default()
        };
        page.change_log(|_| {});
        page
    }

    pub fn change_log(&mut self, change: impl FnOnce(&mut Log)) {
        let Some(log) = &mut self.log else { return };
        change(log);
        let run = if log.previous {
            " · before the restart"
        } else {
            ""
        };
        self.title = clean(&format!("Log of {} · {}{run}", log.pod, log.container()));
        self.top = None;
        self.fill(vec!["reading…".dim().into()]);
    }

    /// Whether the page shows the end of the log. Otherwise a newer log would move what is being
    /// read.
    pub fn is_following(&self) -> bool {
        self.top.is_none()
    }

    pub fn show_log(&mut self, log: Result<String, String>) {
        self.fill(match log {
            Ok(log) if log.trim().is_empty() => vec!["nothing has been logged".dim().into()],
            Ok(log) => log
                .lines()
                .map(|line| clean(&line.replace('\t', "    ")).into())
                .collect(),
            Err(why) => vec![clean(&why).fg(style::BAD).into()],
        });
    }

    fn fill(&mut self, lines: Vec<Line<'static>>) {
        self.lines = lines;
        self.wrapped = RefCell::default();
    }

    /// Every row at this size, and the first one on show.
    pub fn rows(&self, width: usize, height: usize) -> (Ref<'_, [Line<'static>]>, usize) {
        if self.wrapped.borrow().0 != width {
            self.wrapped.replace((
                width,
                self.lines
                    .iter()
                    .flat_map(|line| text::wrap(line, width))
                    .collect(),
            ));
        }
        self.height.set(height);
        (
            Ref::map(self.wrapped.borrow(), |(_, rows)| &rows[..]),
            self.first(),
        )
    }

    fn last(&self) -> usize {
        self.wrapped
            .borrow()
            .1
            .len()
            .saturating_sub(self.height.get())
    }

    fn first(&self) -> usize {
        self.top.unwrap_or(usize::MAX).min(self.last())
    }

    pub fn scroll(&mut self, motion: Motion) {
        // Where the end is may not be known before the first frame.
        let top = match motion {
            Motion::Last => usize::MAX,
            _ => motion.from(self.first(), self.last(), self.height.get()),
        };
        self.top = Some(top).filter(|top| self.log.is_none() || *top < self.last());
    }
}

fn is_key(text: &str) -> bool {
    text.ends_with(':') && !text.trim_start_matches([' ', '-']).contains([' ', '"'])
}

fn yaml(mut value: Value) -> String {
    crate::model::json::drop_nulls(&mut value);
    serde_saphyr::to_string(&value).unwrap_or_else(|_| format!("{value:#}\n"))
}

fn changes(old: &str, new: &str) -> Vec<Line<'static>> {
    let diff = TextDiff::configure()
        .timeout(DIFF_TIME)
        .diff_lines(old, new);
    let line = |change: similar::Change<&str>| -> Span<'static> {
        let text = clean(change.value().trim_end_matches('\n'));
        match change.tag() {
            ChangeTag::Delete => format!("- {text}").fg(style::BAD),
            ChangeTag::Insert => format!("+ {text}").fg(style::GOOD),
            ChangeTag::Equal => format!("  {text}").into(),
        }
    };
    let hunk = |ops: &Vec<similar::DiffOp>| -> Vec<Line<'static>> {
        ops.iter()
            .flat_map(|op| diff.iter_changes(op))
            .map(|change| line(change).into())
            .collect()
    };
    diff.grouped_ops(DIFF_CONTEXT)
        .iter()
        .map(hunk)
        .collect::<Vec<_>>()
        .join(&Line::from("  ⋯".dim()))
}
