//! `report`: one release, whole, for a pull request or a ticket.

use serde_json::{Value, json};

use super::history;
use crate::{
    api::{Cause, CheckOutcome, Judgement, Outcome, PastRelease, RollbackWindow, Time},
    cli::{
        connection::Connection,
        failure::Failure,
        output::{self, row},
        target::Target,
    },
    cluster::{Api, Cluster},
    engine::compare::words,
    text::{self, markdown},
    view::history::Entry,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Markdown,
    Json,
}

/// Show one release whole: who changed what, each approval, and what was skipped or measured
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts report web | gh pr comment --body-file -
  kubectl rollouts report deploy/web --release 12 -o json")]
pub struct Report {
    /// The Rollout, or its workload as deploy/web
    name: Target,
    /// Its number in `history`; the default is the release in flight, or else the last
    #[arg(long, value_name = "N")]
    release: Option<u64>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "markdown")]
    output: Format,
}

impl Report {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let cluster = connection.open().await?;
        let (entry, is_in_flight) = self.find(&cluster).await?;
        if self.output == Format::Markdown {
            return output::print(&as_markdown(&entry, is_in_flight, &cluster.context));
        }
        let mut document = json!(entry);
        if is_in_flight {
            (document["outcome"], document["ended"]) = (Value::Null, Value::Null);
        }
        output::print(&output::json(&document)?)
    }

    /// The release, and whether it is in flight.
    async fn find(&self, cluster: &Cluster) -> Result<(Entry, bool), Failure> {
        let (record, entries) = history::of_target(cluster, &self.name).await?;
        let is_wanted = |number| self.release.is_none_or(|it| it == number);
        if let Some(record) = record
            && let Some(release) = record.status.release.as_ref()
            && is_wanted(release.number)
        {
            let cause = Cause::new(record.status.reason, &record.status.message);
            // Any outcome does that has not got it out: it is not shown.
            let past = release.as_past(&record, Outcome::Cancelled, &cause, cluster.now().wall);
            let entry = Entry::new(&record.namespace, &record.name, record.workload(), &past);
            return Ok((entry, true));
        }
        let numbers: Vec<String> = entries
            .iter()
            .map(|it| it.release.number.to_string())
            .collect();
        let found = entries.into_iter().rfind(|it| is_wanted(it.release.number));
        found
            .map(|it| (it, false))
            .ok_or_else(|| match self.release {
                Some(number) if !numbers.is_empty() => {
                    let message = format!("the history of {} has no release {number}", self.name);
                    Failure::error(message).hint(format!("It has {}.", numbers.join(", ")))
                }
                _ => Failure::error(format!("{} has had no release yet", self.name)),
            })
    }
}

/// The same for every reader.
fn moment(at: Time) -> String {
    at.format("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Nothing if it has no rows.
fn section(title: &str, headings: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut text = format!("\n### {title}\n\n| {} |\n", headings.join(" | "));
    text += &format!("|{}\n", "---|".repeat(headings.len()));
    for row in rows {
        text += &format!("| {} |\n", row.join(" | "));
    }
    text
}

fn optional(text: &Option<String>) -> String {
    markdown(text.as_deref().unwrap_or_default())
}

fn outcome(past: &PastRelease) -> &'static str {
    match past.outcome {
        Outcome::Completed if past.went_back => "went back to an earlier version",
        Outcome::Completed => "completed",
        Outcome::RolledBack => "rolled back",
        Outcome::Superseded => "replaced by a newer change",
        Outcome::Cancelled => "cancelled",
        Outcome::Bypassed => "rolled out by Kubernetes, past every gate",
        Outcome::WorkloadGone => "ended by the deletion of its workload",
    }
}

fn facts(entry: &Entry, is_in_flight: bool, context: &str) -> Vec<Vec<String>> {
    let (past, started) = (&entry.release, &entry.release.started);
    let version = |images, revision: &str| format!("{} {}", markdown(images), markdown(revision));
    let fields: Vec<String> = past
        .audit
        .changed_fields
        .iter()
        .map(|it| markdown(it))
        .collect();
    let place = [&entry.workload_title, &entry.namespace].map(|it| markdown(it));
    let mut rows = vec![
        row![
            "Workload",
            format!("{} in {} on {}", place[0], place[1], markdown(context))
        ],
        row!["New version", version(&past.images, &past.revision.0)],
        row!["Old version", version(&past.from_images, &past.from.0)],
        row!["Changed fields", fields.join(", ")],
        row!["Change", optional(&started.change)],
        row!["Started by", markdown(&started.who())],
        row!["Reason", optional(&started.why)],
        row!["Started", moment(started.at)],
        row![
            "Group",
            optional(&past.group.as_ref().and_then(|it| it.name.clone()))
        ],
    ];
    if is_in_flight {
        rows.push(row!["Now", markdown(&past.message)]);
    } else {
        let took = text::between(started.at, past.ended);
        rows.push(row![
            "Ended",
            format!("{}, after {took}", moment(past.ended))
        ]);
        rows.push(row!["Result", markdown(&past.message)]);
    }
    let gates: Vec<String> = past
        .audit
        .skipped_gates
        .iter()
        .map(ToString::to_string)
        .collect();
    let checks = past.audit.checks.iter().filter(|it| it.skipped);
    let checks: Vec<String> = checks.map(|it| markdown(&it.name)).collect();
    rows.push(row!["Skipped gates", gates.join(", ")]);
    rows.push(row!["Skipped checks", checks.join(", ")]);
    if past.in_rollback_window {
        rows.push(row!["Note", RollbackWindow::EXPLANATION]);
    }
    // A release that an earlier version began has only their names.
    if past.audit.actions.is_empty() {
        rows.push(row!["Approved by", markdown(&past.approvers.join(", "))]);
    }
    if past.audit.omitted_actions > 0 {
        rows.push(row!["Actions left out", past.audit.omitted_actions]);
    }
    rows.retain(|row| !row[1].is_empty());
    rows
}

fn timeline(past: &PastRelease, is_in_flight: bool) -> Vec<Vec<String>> {
    let started = &past.started;
    let (who, why) = (markdown(&started.who()), optional(&started.why));
    let mut rows = vec![(started.at, ["started".to_owned(), who, why])];
    for action in &past.audit.actions {
        let (who, why) = (markdown(&action.act.who()), optional(&action.act.why));
        rows.push((action.act.at, [action.deed(), who, why]));
    }
    for (at, weight) in &past.audit.weights {
        let what = format!("the new version has {weight}% of the traffic");
        rows.push((*at, [what, String::new(), String::new()]));
    }
    for check in &past.audit.checks {
        if let Some(last) = &check.last
            && last.result == Judgement::Fail
        {
            let what = format!("check {} failed", markdown(&check.name));
            rows.push((last.at, [what, String::new(), markdown(&last.message)]));
        }
    }
    if !is_in_flight {
        let what = format!("ended: {}", outcome(past));
        rows.push((past.ended, [what, String::new(), String::new()]));
    }
    rows.sort_by_key(|(at, _)| *at);
    let cells = |(at, [what, who, why]): (Time, [String; 3])| row![moment(at), what, who, why];
    rows.into_iter().map(cells).collect()
}

fn check_row(check: &CheckOutcome) -> Vec<String> {
    let name = markdown(&check.name);
    let skipped = if check.skipped { ", skipped" } else { "" };
    let Some(last) = &check.last else {
        return row![name, format!("not measured{skipped}"), "", "", "", ""];
    };
    let [new, old] = [last.value, last.stable].map(|it| it.map(words::figure).unwrap_or_default());
    let result = format!("{:?}{skipped}", last.result);
    row![
        name,
        result,
        new,
        old,
        moment(last.at),
        markdown(&last.message)
    ]
}

fn as_markdown(entry: &Entry, is_in_flight: bool, context: &str) -> String {
    let past = &entry.release;
    let state = if is_in_flight {
        "in flight"
    } else {
        outcome(past)
    };
    let checks = past.audit.checks.iter().map(check_row).collect();
    let log = past.log.iter().map(|line| row![markdown(line)]).collect();
    [
        format!(
            "## Release {} of {}: {state}\n",
            past.number,
            markdown(&entry.name)
        ),
        section("Summary", &["", ""], facts(entry, is_in_flight, context)),
        section(
            "Timeline",
            &["Time", "What", "Who", "Reason"],
            timeline(past, is_in_flight),
        ),
        section(
            "Checks",
            &["Check", "Last result", "New", "Old", "Measured", "Detail"],
            checks,
        ),
        section("Log of the failing pod", &["Line"], log),
    ]
    .concat()
}
