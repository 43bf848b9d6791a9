//! The I/O of checks and notifications. The engine decides when to measure, and judges the answers.

mod http;
pub mod notify;
mod prometheus;
mod target;

pub use target::{Receiver, Target};

use crate::{
    cluster::Cluster,
    engine::probe::{Answer, Probe, Question},
};

/// Takes one measurement. It always returns within the probe's timeout, and a failure to measure is
/// an [`Answer::Error`].
pub async fn take(cluster: &Cluster, namespace: &str, probe: &Probe) -> Answer {
    let work = async {
        match &probe.question {
            Question::Prometheus { endpoint, queries } => {
                let target =
                    Target::resolve(cluster, namespace, endpoint, Receiver::Prometheus).await?;
                prometheus::query(cluster, &target, queries)
                    .await
                    .map(Answer::Values)
            }
            Question::Webhook { endpoint, payload } => {
                let target = Target::resolve(cluster, namespace, endpoint, Receiver::Other).await?;
                let reply = http::send(cluster, &target, http::Request::json(payload)).await?;
                let summary = reply.summary(&target);
                Ok(match reply.status {
                    200..300 => Answer::Passed(format!("it answered {}", reply.status)),
                    // These mean "try later", or come from a proxy in front of the hook. They say
                    // nothing about the release.
                    408 | 429 | 502..=504 => Answer::Error(summary),
                    _ => Answer::Failed(summary),
                })
            }
            Question::Log {
                pod,
                container,
                previous,
                may_have_restarted,
            } => {
                let mut log = cluster.log(namespace, pod, container, *previous).await;
                if *may_have_restarted {
                    log = cluster.log(namespace, pod, container, true).await.or(log);
                }
                log.map(Answer::Log).map_err(|it| it.to_string())
            }
            Question::Events { kind, name } => cluster
                .events(namespace, *kind, name)
                .await
                .map(Answer::Events)
                .map_err(|it| it.to_string()),
        }
    };
    let late = || Err(format!("no answer within {}", probe.timeout));
    tokio::time::timeout(probe.timeout.0, work)
        .await
        .unwrap_or_else(|_| late())
        .unwrap_or_else(Answer::Error)
}
