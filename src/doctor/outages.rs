//! Rollouts whose workloads do not serve.

use super::{Finding, Problem, Report, scan::Scan};
use crate::{
    cluster::{Api, ApiError, Cluster},
    engine::{
        self, Seen,
        serving::{Outage, Outlook},
    },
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
        let (Some(workload), observed) = (seen.workload(), seen.observe()) else {
            continue;
        };
        let advice = format!(
            "run `kubectl rollouts wait {} -n {}`",
            record.name, scan.namespace
        );
        let stray = observed
            .stray_pods()
            .filter(|_| record.status.driver.is_none());
        let (problem, message) = match (observed.outage(now), stray) {
            (
                Some(Outage {
                    message,
                    outlook: Outlook::NeedsDriver,
                }),
                _,
            ) => (
                Problem::NotServing,
                format!("does not serve: {message}; {advice}"),
            ),
            (Some(Outage { message, .. }), _) => {
                (Problem::NotServing, format!("does not serve: {message}"))
            }
            (None, Some(stray)) => (
                Problem::Unattended,
                format!("needs a driver: {stray}; {advice}"),
            ),
            (None, None) => continue,
        };
        report.findings.push(Finding {
            rollout: Some(record.name.clone()),
            fixable: false,
            ..Finding::new(problem, workload, message)
        });
    }
    Ok(())
}
