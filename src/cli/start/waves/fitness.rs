//! The preflight of one context. It writes nothing.

use super::context::Context;
use crate::{
    api::Record,
    cli::{
        failure::{Exit, Failure},
        start::{Start, destination, selection, wrapper},
    },
    cluster::Api,
    engine,
};

/// Each workload's Rollout, stored or not.
pub async fn check(start: &Start, context: &Context) -> Result<Vec<Record>, Failure> {
    let (cluster, selection) = (context.cluster().await?, start.selection());
    destination::require_same(&start.command, &context.connection, cluster)?;
    let found = selection.find(cluster).await?;
    if let Some(gap) = selection.gap(&found, cluster) {
        if start.command.is_empty() {
            return Err(Failure::error(gap));
        }
        if !start.allow_missing {
            selection::require_no_other(cluster, &found, &gap).await?;
        }
    }
    let records = wrapper::plan(start, cluster, &found).await?;
    // What a command will apply is known only once it has run.
    if start.waves.retry || !start.command.is_empty() {
        return Ok(records);
    }
    for (record, (workload, object)) in records.iter().zip(&found.existing) {
        let template = start.flags.template(object)?;
        let needs = |_: &_| engine::config_needs(record, &template);
        let config = cluster.gather(&record.namespace, needs).await?;
        let revision = engine::revision(record, &config, &template);
        if record.status.rejected.contains(&revision) {
            let message = format!("{workload}: {revision} was rolled back before");
            let hint = "The same command with --retry tries it again.";
            return Err(Failure::new(Exit::RolledBack, message).hint(hint));
        }
    }
    Ok(records)
}
