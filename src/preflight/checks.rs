//! Whether each check and notification has what it needs: its Secret, a URL that is allowed, or its
//! CronJob.

use futures::future::join_all;

use super::Finding;
use crate::{
    api::{Check, Consequence, Record, Source},
    checks::{Receiver, Target, notify},
    cluster::Cluster,
    engine::checks::{job, variables::Variables},
    model::Snapshot,
};

/// Why the check could not be measured.
async fn problem(
    cluster: &Cluster,
    snapshot: &Snapshot,
    values: &Variables<'_>,
    check: &Check,
) -> Option<String> {
    let namespace = &values.record.namespace;
    let source = check.source()?;
    let receiver = match source {
        Source::Prometheus(_) => Receiver::Prometheus,
        Source::Webhook(_) => Receiver::Other,
        Source::Job(spec) => return job::template(snapshot, spec).err(),
    };
    Target::resolve(cluster, namespace, &values.endpoint(source)?, receiver)
        .await
        .err()
}

/// Returns the refusals and the warnings. No request is sent, as a webhook may have any effect.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    snapshot: &Snapshot,
    values: &Variables<'_>,
) -> (Vec<Finding>, Vec<Finding>) {
    let spec = &record.spec;
    let of_notification = async |it| {
        let endpoint = notify::endpoint(record, it);
        Target::resolve(cluster, &record.namespace, &endpoint, Receiver::Other)
            .await
            .err()
    };
    let (of_checks, of_notifications) = tokio::join!(
        join_all(
            spec.checks
                .iter()
                .map(|it| problem(cluster, snapshot, values, it))
        ),
        join_all(spec.notifications.iter().map(of_notification)),
    );
    let mut refusals = Vec::new();
    let mut warnings = Vec::new();
    for (check, why) in spec.checks.iter().zip(of_checks) {
        let Some(why) = why else { continue };
        let finding = Finding {
            can_wait: true,
            ..Finding::new(format!("check {} cannot be measured: {why}", check.name))
        };
        if check.consequence(spec) == Consequence::Warn {
            warnings.push(finding);
        } else {
            refusals.push(finding);
        }
    }
    warnings.extend(
        of_notifications
            .into_iter()
            .flatten()
            .map(|why| Finding::new(format!("a notification cannot be sent: {why}"))),
    );
    (refusals, warnings)
}
