//! Taking measurements and sending notices. The engine says when, and judges the answers.

mod http;
pub mod notify;
mod prometheus;
mod target;

pub use target::Target;

use crate::{
    cluster::Cluster,
    engine::checks::probe::{Answer, Probe, Question},
};

/// It always answers within the probe's timeout.
pub async fn take(cluster: &Cluster, namespace: &str, probe: &Probe) -> Answer {
    let work = async {
        match &probe.question {
            Question::Prometheus { endpoint, queries } => {
                let target = Target::of_prometheus(cluster, namespace, endpoint).await?;
                prometheus::query(cluster, &target, queries)
                    .await
                    .map(Answer::Values)
            }
            Question::Webhook { endpoint, payload } => {
                let target = Target::of(cluster, namespace, endpoint).await?;
                let reply = http::send(cluster, &target, http::Request::json(payload)).await?;
                let said = reply.summary(&target);
                // These come from a proxy in front of the hook, or ask for patience. Neither is a verdict.
                Ok(match reply.status {
                    200..300 => Answer::Passed(format!("it answered {}", reply.status)),
                    408 | 429 | 502..=504 => Answer::Error(said),
                    _ => Answer::Failed(said),
                })
            }
            Question::Log {
                pod,
                container,
                previous,
            } => cluster
                .log(namespace, pod, container, *previous)
                .await
                .map(Answer::Log)
                .map_err(|it| it.to_string()),
        }
    };
    let late = || Err(format!("no answer within {}", probe.timeout));
    tokio::time::timeout(probe.timeout.0, work)
        .await
        .unwrap_or_else(|_| late())
        .unwrap_or_else(Answer::Error)
}
