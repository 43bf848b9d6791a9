//! Rollouts whose workloads do not serve.

use super::{Finding, Problem, Report, scan::Scan};
use crate::{
    cluster::{Api, ApiError, Cluster},
    engine::{self, Seen, serving::Outlook},
};

pub async fn examine(cluster: &Cluster, scan: &Scan, report: &mut Report) -> Result<(), ApiError> {
    let now = cluster.now().wall;
    for record in scan.valid_records() {
        // The scan has few pods, so it only tells which Rollouts are worth reading in full.
        if record.is_leaving() || engine::observe(record, &scan.snapshot).serves_at_rest(now) {
            continue;
        }
        let needs = |so_far: &_| engine::needs(record, so_far);
        let seen = Seen::new(
            record.clone(),
            cluster.gather(&scan.namespace, needs).await?,
        );
        let (Some(workload), Some(mut outage)) = (seen.workload(), seen.observe().outage(now))
        else {
            continue;
        };
        if outage.outlook == Outlook::NeedsDriver {
            let (name, namespace) = (&record.name, &scan.namespace);
            outage.message += &format!("; run `kubectl rollouts wait {name} -n {namespace}`");
        }
        let message = format!("does not serve: {}", outage.message);
        report.findings.push(Finding {
            rollout: Some(record.name.clone()),
            fixable: false,
            ..Finding::new(Problem::NotServing, workload, message)
        });
    }
    Ok(())
}
