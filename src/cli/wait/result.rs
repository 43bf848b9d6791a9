//! What `wait -o json` ends with.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    api::Phase,
    cli::{
        failure::{Exit, Failure},
        names::Names,
        show,
    },
    cluster::Cluster,
    text::clean,
    view::View,
};

/// The exit code must not wait long for a cluster that has gone away.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// `cluster` is None if the command could not connect.
pub async fn document(
    cluster: Option<&Cluster>,
    names: &Names,
    outcome: &Result<(), Failure>,
) -> Value {
    let (mut rollouts, mut last_release) = (Vec::new(), None);
    if let Some(cluster) = cluster {
        let read = async {
            rollouts = show::views(cluster, names).await;
            let (_, mut entries) = show::history_of(cluster, names.one()?).await.ok()?;
            entries.pop()
        };
        last_release = tokio::time::timeout(READ_TIMEOUT, read)
            .await
            .ok()
            .flatten();
    }
    let is_at_gate = |view: &View| view.phase == Phase::WaitingForApproval;
    let failure = outcome.as_ref().err();
    let result = match failure.map(|it| it.exit) {
        None if rollouts.iter().any(is_at_gate) => "AtGate",
        None => "Done",
        Some(Exit::Error | Exit::Usage) => "Error",
        Some(Exit::RolledBack) => "RolledBack",
        Some(Exit::TimedOut) => "TimedOut",
        Some(Exit::Superseded) => "Superseded",
        Some(Exit::NeedsPerson) => "NeedsPerson",
    };
    json!({
        "result": result,
        "exitCode": failure.map_or(0, |it| it.exit as u8),
        "message": failure.map(|it| clean(&it.message)),
        "rollouts": rollouts,
        "lastRelease": last_release,
    })
}
