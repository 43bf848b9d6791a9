//! `freeze` and `unfreeze`, and what other commands say in a freeze.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    action,
    connection::Connection,
    failure::{self, Failure},
    follow::DriveFlags,
    moment::Moment,
    output::{self, say},
};
use crate::{
    cluster::{Api, Cluster, Fault, store},
    driver::Driver,
    model::{self, Kind, Query, Write},
};

/// Let no release of the namespace start or go further
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts freeze --until 2h --reason 'incident 4711'
  kubectl rollouts freeze -A --until '2027-01-04 09:00' --reason holidays

A rollback, an undo and a lower weight still work. A command goes on in spite of it with \
--ignore-freeze --reason TEXT. It does not stop a workload that has no Rollout.")]
pub struct Freeze {
    /// Freeze every namespace that exists now
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// When it ends by itself: after a duration, or at a date or time
    #[arg(long, value_name = "WHEN")]
    until: Option<Moment>,
    /// Why, for everyone who has to wait
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

/// End a freeze, so that the releases that wait for it go on
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts unfreeze
  kubectl rollouts unfreeze -A")]
pub struct Unfreeze {
    /// End those of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
}

async fn open(connection: &Connection, all_namespaces: bool) -> Result<Cluster, Failure> {
    // kubectl lets -A win. Here that would change more than -n says.
    if all_namespaces && connection.namespace.is_some() {
        return Err(Failure::usage("give either -n or -A, not both"));
    }
    let cluster = connection.open().await?;
    if all_namespaces {
        output::forget_namespace();
    }
    Ok(cluster)
}

/// Does `work` in each namespace, and prints what it returns. One that fails holds up no other.
async fn in_each(
    verb: &str,
    namespaces: BTreeSet<String>,
    work: impl AsyncFn(String) -> Result<String, Failure>,
) -> Result<(), Failure> {
    let items: BTreeMap<_, _> = namespaces.into_iter().map(|it| (it.clone(), it)).collect();
    let outcomes = action::throttled(items, work).await;
    for line in outcomes.values().flatten() {
        output::print(&crate::text::clean(line))?;
    }
    failure::sum_up(
        verb,
        outcomes.into_iter().map(|(name, it)| (name, it.map(drop))),
    )
}

/// `start` can release in a namespace that has no Rollout yet, so those count too.
async fn every_namespace(cluster: &Cluster) -> Result<BTreeSet<String>, Failure> {
    match cluster
        .read("", &Query::labelled(Kind::NAMESPACE, ""))
        .await
    {
        Ok(all) => {
            let live = all.iter().filter(|it| !it.is_terminating());
            Ok(live.map(|it| it.name().to_owned()).collect())
        }
        Err(error) if error.fault == Fault::Forbidden => {
            say("warning: you may not list namespaces, so only those with a Rollout are frozen");
            let (records, _) = store::list(cluster, "", None).await?;
            Ok(records.iter().map(|it| it.namespace().to_owned()).collect())
        }
        Err(error) => Err(error.into()),
    }
}

impl Freeze {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let cluster = open(connection, self.all_namespaces).await?;
        let act = Driver::new(cluster.clone(), &cluster.user().await).act(self.reason.as_deref());
        let end = |until: Moment| {
            let end = until.after(act.at).filter(|it| *it > act.at);
            end.ok_or_else(|| Failure::usage("--until must be a time that has yet to come"))
        };
        let until = self.until.map(end).transpose()?;
        let freeze = model::Freeze { act, until };
        let namespaces = if self.all_namespaces {
            every_namespace(&cluster).await?
        } else {
            [cluster.namespace.to_string()].into()
        };
        let write = async |namespace: String| {
            let stored = cluster.get(&namespace, &model::Freeze::query()).await?;
            cluster
                .write(&namespace, &freeze.write(stored.as_ref()))
                .await?;
            Ok(format!("namespace/{namespace}: {}", freeze.describe()))
        };
        in_each("freeze", namespaces, write).await
    }
}

impl Unfreeze {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let cluster = open(connection, self.all_namespaces).await?;
        let stored = if self.all_namespaces {
            cluster.read("", &model::Freeze::query_all()).await?
        } else {
            cluster
                .read(&cluster.namespace, &model::Freeze::query())
                .await?
        };
        let stored = stored.iter().filter(|it| it.name() == model::Freeze::NAME);
        let stored: BTreeMap<&str, _> = stored.map(|it| (it.namespace(), it)).collect();
        if stored.is_empty() {
            say("Nothing is frozen.");
        }
        let remove = async |namespace: String| {
            if let Some(write) = stored.get(&*namespace).and_then(|it| Write::delete(it)) {
                cluster.write(&namespace, &write).await?;
            }
            Ok(format!("namespace/{namespace} is no longer frozen"))
        };
        let namespaces = stored.keys().map(|it| (*it).to_owned()).collect();
        in_each("unfreeze", namespaces, remove).await
    }
}

/// Fails in a freeze, for a command that is about to change a template.
pub async fn require_none(cluster: &Cluster, drive: &DriveFlags) -> Result<(), Failure> {
    if drive.ignore_freeze {
        return Ok(());
    }
    let freeze = cluster.freeze(&cluster.namespace).await?;
    freeze.map_or(Ok(()), |it| Err(Failure::frozen(&it.describe())))
}
