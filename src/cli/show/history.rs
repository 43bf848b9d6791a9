//! `history`: the releases that have ended.

use super::{
    cells::or_dash,
    listing::{self, Listing, Part},
};
use crate::{
    api::{Outcome, PastRelease, Record, RollbackWindow, Time},
    cli::{
        connection::Connection,
        contexts::Contexts,
        failure::Failure,
        moment::Moment,
        names::{Found, Names},
        output::{self, Format},
        target::Target,
    },
    cluster::{
        Api, Cluster,
        store::{self, archive},
    },
    model::{Kind, Query},
    text,
    view::{
        WaveView,
        history::{self, Entry},
    },
};

/// Show the last releases: who, when, why, and how they ended
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts history web
  kubectl rollouts history --since 24h   Every release of the namespace
  kubectl rollouts history group/shop
  kubectl rollouts history web --contexts eu,us -o json

`kubectl rollouts report` shows one of them whole.")]
pub struct History {
    #[command(flatten)]
    names: Names,
    /// Show those of all namespaces
    #[arg(short = 'A', long, conflicts_with_all = ["name", "selector"])]
    all_namespaces: bool,
    /// Only those that ended within this time, such as 24h, or after this date or time
    #[arg(long, value_name = "WHEN")]
    since: Option<Moment>,
    #[command(flatten)]
    contexts: Contexts,
    /// The output format; name prints the revisions
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

/// The Rollout, if there is one, and the releases of its workload. It fails if there are neither.
pub async fn of_target(
    cluster: &Cluster,
    target: &Target,
) -> Result<(Option<Record>, Vec<Entry>), Failure> {
    match read_target(cluster, target).await? {
        (None, entries) if entries.is_empty() => Err(target.missing(cluster).await),
        found => Ok(found),
    }
}

async fn read_target(
    cluster: &Cluster,
    target: &Target,
) -> Result<(Option<Record>, Vec<Entry>), Failure> {
    let (record, namespace) = (target.find(cluster).await?, &*cluster.namespace);
    let workload = record
        .as_ref()
        .map_or(target.workload(), |it| it.workload().clone());
    let archived = archive::releases_of(cluster, namespace, &workload).await?;
    let entry = |past| Entry::new(namespace, &workload.name, &workload, past);
    let own = record.iter().flat_map(history::of_record);
    let entries = history::in_order(archived.iter().map(entry).chain(own).collect());
    Ok((record, entries))
}

impl History {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        if !self.names.is_empty() {
            self.names.require("show")?;
        }
        listing::print(&self, connection, &self.contexts, self.output).await
    }

    /// The Rollouts that are named, if more than one may be.
    async fn find(&self, cluster: &Cluster) -> Result<Vec<Found>, Failure> {
        if !self.all_namespaces {
            return self.names.find_any(cluster).await;
        }
        output::forget_namespace();
        let (objects, denied) = store::list(cluster, "", None).await?;
        let denied = denied.map(|it| Found::unlisted(it.into()));
        Ok(objects.iter().map(Found::of).chain(denied).collect())
    }

    /// The releases of Rollouts that are gone, as far as the command line names those.
    async fn archived(&self, cluster: &Cluster) -> Result<Vec<Entry>, Failure> {
        let namespace = if self.all_namespaces {
            ""
        } else {
            &cluster.namespace
        };
        let mut entries = history::archived(cluster, namespace).await?;
        if let Some(group) = self.names.group() {
            entries.retain(|it| it.is_in(group));
        }
        let Some(selector) = &self.names.selector else {
            return Ok(entries);
        };
        let mut kinds: Vec<Kind> = entries.iter().map(|it| Kind::of(&it.workload)).collect();
        kinds.sort();
        kinds.dedup();
        for kind in kinds {
            let matching = cluster
                .read(namespace, &Query::labelled(kind, selector))
                .await?;
            let matches = |name: &str| matching.iter().any(|it| it.name() == name);
            entries.retain(|it| Kind::of(&it.workload) != kind || matches(&it.workload.name));
        }
        Ok(entries)
    }

    /// False if nothing has the name that was given.
    async fn read_into(&self, cluster: &Cluster, part: &mut Part<Entry>) -> Result<bool, Failure> {
        if let Some(target) = self.names.one() {
            let (record, entries) = read_target(cluster, target).await?;
            part.items = entries;
            if let Some(record) = &record {
                part.if_empty = format!("No release of {} has ended yet.", record.name);
            }
            return Ok(record.is_some() || !part.items.is_empty());
        }
        let (found, archived) = tokio::join!(self.find(cluster), self.archived(cluster));
        let (found, mut entries) = (found?, archived?);
        let exists = !found.is_empty() || !entries.is_empty();
        for found in found {
            match found.record {
                Ok(record) => entries.extend(history::of_record(&record)),
                Err(error) => part.problems.push(error.into()),
            }
        }
        part.items = history::in_order(entries);
        Ok(exists)
    }
}

impl Listing for History {
    type Item = Entry;

    const STATE_COLUMN: &'static str = "OUTCOME";

    async fn read(&self, cluster: &Cluster) -> Result<Part<Entry>, Failure> {
        let mut part = Part {
            items: Vec::new(),
            problems: Vec::new(),
            if_empty: "The history has no release.".to_owned(),
            now: cluster.now().wall,
        };
        if !self.read_into(cluster, &mut part).await? {
            match self.names.none_found(cluster).await {
                // The context has answered, so it is not unknown.
                Some(missing) if self.contexts.is_given() => part.problems.push(missing),
                Some(missing) => return Err(missing),
                None => {}
            }
        }
        if let Some(since) = self.since.map(|it| it.before(part.now)) {
            part.items.retain(|it| it.release.ended >= since);
            part.if_empty = "No release has ended in that time.".to_owned();
        }
        Ok(part)
    }

    fn headings(&self, entries: Option<&[Entry]>) -> Vec<&'static str> {
        let mut headings = Vec::new();
        if entries.is_none() {
            headings.push("WAVE");
        }
        if self.all_namespaces {
            headings.push("NAMESPACE");
        }
        if self.names.one().is_none() {
            headings.push("NAME");
        }
        headings.extend([
            "RELEASE", "REVISION", "IMAGES", "STARTED", "TOOK", "BY", "OUTCOME",
        ]);
        if self.output.is_some() {
            headings.extend(["FROM", "STEP", "APPROVERS", "CHANGE"]);
        }
        headings.push("WHY");
        headings
    }

    fn cell(entry: &Entry, heading: &str, _: Time) -> String {
        let past = &entry.release;
        match heading {
            "WAVE" => or_dash(past.wave().map(|it| WaveView::new(it).label())),
            "NAMESPACE" => entry.namespace.clone(),
            "NAME" => entry.name.clone(),
            "RELEASE" => past.number.to_string(),
            "REVISION" => past.revision.to_string(),
            "IMAGES" => past.images.clone(),
            "STARTED" => {
                let started = past.started.at.with_timezone(&chrono::Local);
                started.format("%Y-%m-%d %H:%M").to_string()
            }
            "TOOK" => text::between(past.started.at, past.ended),
            "BY" => past.started.who(),
            "OUTCOME" => past.outcome.to_string(),
            "FROM" => past.from.to_string(),
            "STEP" => past.step.to_string(),
            "APPROVERS" => past.approvers.join(","),
            "CHANGE" => or_dash(past.started.change.as_ref()),
            _ => why(past),
        }
    }

    fn name(entry: &Entry) -> String {
        entry.release.revision.to_string()
    }
}

fn why(past: &PastRelease) -> String {
    let skipped = match past.audit.skipped_gates.len() {
        _ if past.in_rollback_window => Some(RollbackWindow::EXPLANATION.to_owned()),
        0 => None,
        gates => Some(format!("skipped {}", text::counted(gates, "gate"))),
    };
    let failure = (past.outcome != Outcome::Completed).then(|| past.message.clone());
    let undo = (past.went_back && !past.in_rollback_window).then(|| "undo".to_owned());
    let parts = [undo, past.started.why.clone(), skipped, failure];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
