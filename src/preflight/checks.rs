//! Whether each check and notification has what it names.

use futures::future::join_all;

use super::Finding;
use crate::{
    api::{Check, Consequence, Record},
    checks::{Target, notify},
    cluster::Cluster,
    engine::checks::{
        job,
        probe::{self, Facts, Question},
    },
    model::Snapshot,
};

async fn problem(
    cluster: &Cluster,
    snapshot: &Snapshot,
    facts: &Facts<'_>,
    check: &Check,
) -> Option<String> {
    let namespace = &facts.record.namespace;
    match probe::of(check, facts, "").map(|it| it.question) {
        Some(Question::Prometheus { endpoint, .. }) => {
            Target::of_prometheus(cluster, namespace, &endpoint)
                .await
                .err()
        }
        Some(Question::Webhook { endpoint, .. }) => {
            Target::of(cluster, namespace, &endpoint).await.err()
        }
        _ => job::template(snapshot, check.job.as_ref()?).err(),
    }
}

/// Refusals and warnings. Nothing is called, as a webhook may do anything.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    snapshot: &Snapshot,
    facts: &Facts<'_>,
) -> (Vec<Finding>, Vec<Finding>) {
    let spec = &record.spec;
    let of_notification = async |it| {
        Target::of(cluster, &record.namespace, &notify::endpoint(record, it))
            .await
            .err()
    };
    let (of_checks, of_notifications) = tokio::join!(
        join_all(
            spec.checks
                .iter()
                .map(|it| problem(cluster, snapshot, facts, it))
        ),
        join_all(spec.notifications.iter().map(of_notification)),
    );
    let (mut refusals, mut warnings) = (Vec::new(), Vec::new());
    for (check, why) in spec
        .checks
        .iter()
        .zip(of_checks)
        .filter_map(|(check, why)| Some((check, why?)))
    {
        let finding = Finding {
            can_wait: true,
            ..Finding::new(format!("check {} cannot be measured: {why}", check.name))
        };
        if check.consequence(spec) == Consequence::Warn {
            &mut warnings
        } else {
            &mut refusals
        }
        .push(finding);
    }
    warnings.extend(
        of_notifications
            .into_iter()
            .flatten()
            .map(|why| Finding::new(format!("a notification cannot be sent: {why}"))),
    );
    (refusals, warnings)
}
