//! `history`: the releases that have ended.

use serde::Serialize;

use super::{
    cells::or_dash,
    listing::{self, Listing, Part},
};
use crate::{
    api::{Outcome, PastRelease, RollbackWindow, Time},
    cli::{
        connection::Connection, contexts::Contexts, failure::Failure, names::Names, output::Format,
    },
    cluster::{Api, Cluster},
    text,
    view::{self, WaveView},
};

/// Show the last releases: who, when, why, and how they ended
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts history web
  kubectl rollouts history group/shop
  kubectl rollouts history web --contexts eu,us -o json")]
pub struct History {
    #[command(flatten)]
    names: Names,
    #[command(flatten)]
    contexts: Contexts,
    /// The output format; name prints the revisions
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
pub struct Entry {
    /// The Rollout's, where several may be shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(flatten)]
    release: PastRelease,
}

impl History {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        self.names.require("show")?;
        listing::print(&self, connection, &self.contexts, self.output).await
    }
}

impl Listing for History {
    type Item = Entry;

    const STATE_COLUMN: &'static str = "OUTCOME";

    async fn read(&self, cluster: &Cluster) -> Result<Part<Entry>, Failure> {
        let mut part = Part {
            items: Vec::new(),
            problems: Vec::new(),
            if_empty: "No release has ended yet.".to_owned(),
            now: cluster.now().wall,
        };
        let is_one = self.names.one().is_some();
        let mut all = self.names.find_any(cluster).await?;
        if all.is_empty() {
            match self.names.find(cluster).await {
                // The context has answered, so it is not unknown.
                Err(missing) if self.contexts.is_given() => part.problems.push(missing),
                outcome => all = outcome?,
            }
        }
        for found in all {
            let record = match found.record {
                Ok(record) => record,
                Err(error) if is_one => return Err(error.into()),
                Err(error) => {
                    part.problems.push(error.into());
                    continue;
                }
            };
            if is_one {
                part.if_empty = format!("No release of {} has ended yet.", record.name);
            }
            part.items
                .extend(record.status.history.iter().map(|past| Entry {
                    name: (!is_one).then(|| record.name.clone()),
                    release: view::clean_past(past),
                }));
        }
        // The members of one release of a group then stand together.
        if !is_one {
            part.items.sort_by_key(|it| it.release.started.at);
        }
        Ok(part)
    }

    fn headings(&self, entries: Option<&[Entry]>) -> Vec<&'static str> {
        let mut headings = Vec::new();
        if entries.is_none() {
            headings.push("WAVE");
        }
        if self.names.one().is_none() {
            headings.push("NAME");
        }
        headings.extend([
            "RELEASE", "REVISION", "IMAGES", "STARTED", "TOOK", "BY", "OUTCOME",
        ]);
        if self.output.is_some() {
            headings.extend(["FROM", "STEP", "APPROVERS"]);
        }
        headings.push("WHY");
        headings
    }

    fn cell(entry: &Entry, heading: &str, _: Time) -> String {
        let past = &entry.release;
        match heading {
            "WAVE" => or_dash(past.wave().map(|it| WaveView::new(it).label())),
            "NAME" => or_dash(entry.name.as_ref()),
            "RELEASE" => past.number.to_string(),
            "REVISION" => past.revision.to_string(),
            "IMAGES" => past.images.clone(),
            "STARTED" => {
                let started = past.started.at.with_timezone(&chrono::Local);
                started.format("%Y-%m-%d %H:%M").to_string()
            }
            "TOOK" => text::between(past.started.at, past.ended),
            "BY" => past.started.by.clone(),
            "OUTCOME" => past.outcome.to_string(),
            "FROM" => past.from.to_string(),
            "STEP" => past.step.to_string(),
            "APPROVERS" => past.approvers.join(","),
            _ => why(past),
        }
    }

    fn name(entry: &Entry) -> String {
        entry.release.revision.to_string()
    }
}

fn why(past: &PastRelease) -> String {
    let skipped = past
        .in_rollback_window
        .then_some(RollbackWindow::EXPLANATION);
    let failure = (past.outcome != Outcome::Completed).then_some(&*past.message);
    let parts = [past.started.why.as_deref(), skipped, failure];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
