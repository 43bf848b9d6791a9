//! Trouble with Rollouts that do have a record. What to do about it is for their owners to say.

use super::{Finding, Problem, Report, is_rebuilt, site::Site};
use crate::{
    api::{Phase, Record, Time},
    cluster::{lease, store},
    engine::movers::{self, Hold},
    model::Kind,
};

pub fn examine(site: &Site, now: Time, has_crd: bool, report: &mut Report) {
    for (stored, record) in &site.records {
        let name = store::name_of(stored);
        let mut add = |problem, object, message: String| {
            let (rollout, fixable) = (
                Some(name.to_owned()),
                matches!(problem, Problem::UnfinishedFix | Problem::InConfigMap),
            );
            report.findings.push(Finding {
                rollout,
                fixable,
                ..Finding::new(problem, object, message)
            });
        };
        let record = match record {
            Ok(record) => record,
            Err(error @ store::StoreError::Newer(..)) => {
                add(Problem::DamagedRecord, stored, error.to_string());
                continue;
            }
            Err(error) => {
                add(
                    Problem::DamagedRecord,
                    stored,
                    format!("{error}; repair it, or delete it and run --fix"),
                );
                continue;
            }
        };
        if is_rebuilt(record) {
            add(
                Problem::UnfinishedFix,
                stored,
                "is from a `doctor --fix` that has not finished".to_owned(),
            );
            report.teardowns.push(record.clone());
            continue;
        }
        let (status, command) = (&record.status, format!("{name} -n {}", site.namespace));
        let rests =
            status.release.is_none() && !record.is_leaving() && is_undriven(site, record, now);
        if has_crd && stored.kind() == Kind::CONFIG_MAP && rests {
            add(
                Problem::InConfigMap,
                stored,
                "can become a Rollout resource, which a controller would drive".to_owned(),
            );
            report.moves.push(stored.clone());
            continue;
        }
        if (status.release.is_some() || record.is_leaving()) && is_undriven(site, record, now) {
            let verb = match status.phase {
                _ if record.is_leaving() => "delete",
                // `wait` would only block there.
                Phase::WaitingForApproval | Phase::Paused | Phase::Stalled => "watch",
                _ => "wait",
            };
            let message = format!(
                "is {} and nobody drives it; run `kubectl rollouts {verb} {command}`",
                status.phase
            );
            add(Problem::Unattended, stored, message);
        }
        let workload = site
            .snapshot
            .find(&movers::workload_query(record))
            .filter(|it| it.kind() == Kind::of(record.workload()));
        let mover = movers::mover(record, &site.snapshot);
        let lifted = mover.inventory().workload.is_some() && mover.inventory().hold == Hold::Absent;
        if let Some(workload) =
            workload.filter(|_| lifted && status.stable_revision.is_some() && !record.is_leaving())
        {
            let message = format!(
                "lost its hold, last written by {}; `kubectl rollouts wait {command}` puts it back",
                workload.last_writer()
            );
            add(Problem::HoldLifted, workload, message);
        }
    }
}

/// A Lease that cannot be read may well be alive.
fn is_undriven(site: &Site, record: &Record, now: Time) -> bool {
    record.status.driver.as_ref().is_none_or(|driver| {
        let found = site.snapshot.find(&lease::query(driver));
        site.snapshot.could_read(Kind::LEASE)
            && found.is_none_or(|it| lease::is_spent(it, lease::ABANDONED, now))
    })
}
