//! `list`: a row for each Rollout.

use std::collections::BTreeMap;

use super::{
    cells,
    listing::{self, Listing, Part},
};
use crate::{
    api::{Reason, Time},
    cli::{
        connection::Connection,
        contexts::Contexts,
        failure::Failure,
        output::{self, Format},
    },
    cluster::{Api, Cluster, hold_policy},
    view::{View, direct_read},
};

/// List the Rollouts
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts list
  kubectl rollouts list -A -l team=shop -o wide
  kubectl rollouts list --contexts staging,eu,us")]
pub struct List {
    /// List them in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// List only those whose labels match, such as team=shop. One that `start` made has its workload's
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    #[command(flatten)]
    contexts: Contexts,
    /// The output format
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl List {
    pub fn new(all_namespaces: bool, selector: Option<String>, output: Option<Format>) -> Self {
        Self {
            all_namespaces,
            selector,
            contexts: Contexts::default(),
            output,
        }
    }

    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        listing::print(&self, connection, &self.contexts, self.output).await
    }
}

impl Listing for List {
    type Item = View;

    const STATE_COLUMN: &'static str = "PHASE";

    async fn read(&self, cluster: &Cluster) -> Result<Part<View>, Failure> {
        let (namespace, if_empty) = if self.all_namespaces {
            output::forget_namespace();
            ("", "No Rollouts found.".to_owned())
        } else {
            let namespace = &*cluster.namespace;
            (
                namespace,
                format!("No Rollouts found in namespace {namespace:?}."),
            )
        };
        let mut found = direct_read::all(cluster, namespace, self.selector.as_deref()).await?;
        hold_policy::show_if_gone(cluster, found.iter_mut().flatten()).await;
        let now = cluster.now().wall;
        let views = found.iter().flatten().map(|seen| {
            View::new(seen, None, now).aimed_at(&cluster.place_of(&seen.record.namespace))
        });
        let errors = found.iter().filter_map(|found| match found {
            Ok(seen) => seen
                .record
                .damage()
                .map(|why| format!("{}: {why}", seen.record.name)),
            Err(error) => Some(error.to_string()),
        });
        let views: Vec<View> = views.collect();
        let freezes = views
            .iter()
            .filter_map(|it| Some((&it.namespace, it.freeze.as_ref()?)));
        let freezes = freezes.filter(|(_, it)| it.reason == Reason::Frozen);
        let freezes: BTreeMap<_, _> = freezes.collect();
        for (namespace, freeze) in freezes {
            output::say(&format!("namespace/{namespace}: {}", freeze.message));
        }
        Ok(Part {
            items: views,
            problems: errors.map(Failure::error).collect(),
            if_empty,
            now,
        })
    }

    fn headings(&self, views: Option<&[View]>) -> Vec<&'static str> {
        let mut headings = Vec::new();
        if views.is_none() {
            headings.push("WAVE");
        }
        if self.all_namespaces || views.is_none() {
            headings.push("NAMESPACE");
        }
        headings.extend(["NAME", "PHASE", "STEP", "READY", "WEIGHT", "DRIVER"]);
        if views.is_none_or(|views| views.iter().any(|it| it.group.is_some())) {
            headings.push("GROUP");
        }
        if self.output.is_some() {
            headings.extend(["WORKLOAD", "REVISION", "IMAGES", "AGE", "WHY"]);
        } else {
            headings.extend(["AGE", "IMAGES"]);
        }
        headings
    }

    fn cell(view: &View, heading: &str, now: Time) -> String {
        cells::of_rollout(view, heading, now)
    }

    fn name(view: &View) -> String {
        format!("rollout/{}", view.name)
    }
}
