//! `report`: one release, whole, for a pull request or a ticket.

use serde_json::{Value, json};

use super::history;
use crate::{
    api::{Cause, CheckOutcome, Judgement, Outcome, PastRelease, Record, RollbackWindow, Time},
    cli::{
        connection::Connection,
        failure::Failure,
        names::{Name, Names},
        output::{self, row},
        target::Target,
    },
    cluster::{Api, Cluster},
    engine::compare::words,
    text::{self, markdown},
    view::{self, history::Entry},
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
  kubectl rollouts report deploy/web --release 12 -o json
  kubectl rollouts report group/shop")]
pub struct Report {
    /// The Rollout, its workload as deploy/web, or a group as group/shop
    name: Name,
    /// Its number in `history`; the default is the release in flight, or else the last
    #[arg(long, value_name = "N")]
    release: Option<u64>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "markdown")]
    output: Format,
}

struct Subject {
    entry: Entry,
    is_in_flight: bool,
}

impl Subject {
    fn in_flight(record: &Record, now: Time) -> Option<Self> {
        let cause = Cause::new(record.status.reason, &record.status.message);
        // Any outcome does that has not got it out: it is not shown.
        let release = record.status.release.as_ref()?;
        let past = release.as_past(record, Outcome::Cancelled, &cause, now);
        Some(Self {
            entry: Entry::new(&record.namespace, &record.name, record.workload(), &past),
            is_in_flight: true,
        })
    }

    fn ended(entry: Entry) -> Self {
        Self {
            entry,
            is_in_flight: false,
        }
    }

    fn as_json(&self) -> Value {
        let mut document = json!(self.entry);
        if self.is_in_flight {
            (document["outcome"], document["ended"]) = (Value::Null, Value::Null);
        }
        document
    }
}

impl Report {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        Names::from(self.name.clone()).require_one_for("--release", self.release.is_some())?;
        let cluster = connection.open().await?;
        let subjects = match &self.name {
            Name::One(target) => vec![self.find(&cluster, target).await?],
            Name::Group(group) => find_in_group(&cluster, group).await?,
        };
        if self.output == Format::Markdown {
            let page = |it: &Subject| as_markdown(&it.entry, it.is_in_flight, &cluster.context);
            let pages: Vec<String> = subjects.iter().map(page).collect();
            return output::print(&pages.join("\n"));
        }
        let mut documents = subjects.iter().map(Subject::as_json);
        let document = match self.name {
            Name::One(_) => json!(documents.next()),
            Name::Group(_) => json!({"items": documents.collect::<Vec<_>>()}),
        };
        output::print(&output::json(&document)?)
    }

    async fn find(&self, cluster: &Cluster, target: &Target) -> Result<Subject, Failure> {
        let (record, entries) = history::of_target(cluster, target).await?;
        let is_wanted = |it: &Entry| {
            self.release
                .is_none_or(|number| number == it.release.number)
        };
        let in_flight = record.and_then(|it| Subject::in_flight(&it, cluster.now().wall));
        if let Some(subject) = in_flight.filter(|it| is_wanted(&it.entry)) {
            return Ok(subject);
        }
        let numbers: Vec<String> = entries
            .iter()
            .map(|it| it.release.number.to_string())
            .collect();
        let found = entries.into_iter().rfind(is_wanted);
        found.map(Subject::ended).ok_or_else(|| match self.release {
            Some(number) if !numbers.is_empty() => {
                let message = format!("the history of {target} has no release {number}");
                Failure::error(message).hint(format!("It has {}.", numbers.join(", ")))
            }
            _ => Failure::error(format!("{target} has had no release yet")),
        })
    }
}

/// The group's newest release and those that moved with it, in order of their names.
async fn find_in_group(cluster: &Cluster, group: &str) -> Result<Vec<Subject>, Failure> {
    let members = Names::from(Name::Group(group.to_owned()));
    // In this order, a release that ends in between is not missed.
    let members = members.find_any(cluster).await?;
    let ended = view::history::all(cluster, &cluster.namespace).await?;
    let mut all: Vec<Subject> = ended.into_iter().map(Subject::ended).collect();
    for member in members {
        match member.record {
            Ok(record) => all.extend(Subject::in_flight(&record, cluster.now().wall)),
            Err(error) => output::say(&format!("warning: a member is left out: {error}")),
        }
    }
    all.retain(|it| it.entry.is_in(group));
    let Some(newest) = all.pop() else {
        let namespace = &cluster.namespace;
        let message = format!("group/{group} has had no release in namespace {namespace:?}");
        return Err(Failure::error(message));
    };
    // One that went back before it had started names no fellows, but they name it.
    all.retain(|it| {
        it.is_in_flight
            || it.entry.is_fellow_of(&newest.entry)
            || newest.entry.is_fellow_of(&it.entry)
    });
    all.push(newest);
    all.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
    all.dedup_by(|a, b| a.entry.name == b.entry.name);
    Ok(all)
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
