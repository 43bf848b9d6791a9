//! What is checked before a release's first write. Nothing here writes.

mod checks;
pub mod discover;
pub mod hold;
mod neighbours;
pub mod quota;
pub mod rights;
mod routes;

use serde_json::Value;

pub use rights::{denial, missing_rights};

use crate::{
    api::{Cause, Reason, Record, Revision, Style},
    cluster::{Api, ApiError, Cluster, Fault},
    engine::{self, Seen, checks::probe::Facts, movers, network::Network},
    model::{Kind, Object, Query, Snapshot, marks},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub message: String,
    /// Lines that say what to do.
    pub advice: Vec<String>,
    /// It stops a release, but not the storing of a Rollout.
    can_wait: bool,
}

impl Finding {
    fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            advice: Vec::new(),
            can_wait: false,
        }
    }

    fn advise(mut self, line: impl Into<String>) -> Self {
        self.advice.push(line.into());
        self
    }
}

impl From<ApiError> for Finding {
    fn from(error: ApiError) -> Self {
        Self::new(error.to_string())
    }
}

pub struct Report {
    /// The record as it would be bound, and the objects around it.
    pub seen: Seen,
    /// The one revision that runs, or why the workload cannot be held yet.
    pub running: Result<Revision, Cause>,
    pub refusals: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Report {
    /// A Rollout may be stored ahead of its workload, and of what its checks need.
    pub fn excuse_what_may_come(&mut self) {
        self.warnings
            .extend(self.refusals.extract_if(.., |it| it.can_wait));
        if let Err(cause) = &self.running
            && cause.reason == Reason::WorkloadMissing
        {
            self.refusals.retain(|it| it.message != cause.message);
            let advice = format!(
                "It is not held until it exists and something drives: `kubectl rollouts wait {}`.",
                self.seen.record.name
            );
            self.warnings
                .push(Finding::new(&cause.message).advise(advice));
        }
    }
}

/// A list that may be denied. Forbidden is never read as "none", unless the kind is not served at all.
async fn list(cluster: &Cluster, namespace: &str, kind: Kind) -> Result<Vec<Object>, ApiError> {
    match cluster.read(namespace, &Query::labelled(kind, "")).await {
        Err(error) if error.fault == Fault::Forbidden && !cluster.serves(kind).await? => {
            Ok(Vec::new())
        }
        reply => reply,
    }
}

/// A workload that runs two revisions is let go until it runs one. A Service that is narrowed to the
/// pods that it then replaces would be left empty.
fn would_replace_marked_pods(record: &Record, snapshot: &Snapshot, workload: &Object) -> bool {
    let mut record = record.clone();
    record.status.stable_revision = Some(workload.revision().clone());
    let mover = movers::mover(&record, snapshot);
    mover.inventory().running.is_err()
        && mover
            .inventory()
            .others
            .iter()
            .any(|pod| pod.label(marks::STABLE).is_some())
}

/// Checks `record`'s spec against the cluster. `template` is the one to be released, if not the live one.
pub async fn run(
    cluster: &Cluster,
    record: &Record,
    template: Option<&Value>,
) -> Result<Report, ApiError> {
    let in_flight = record.status.release.is_some();
    let mut trial = record.clone();
    if !in_flight {
        trial.status.binding = None;
    }
    let namespace = &record.namespace;
    let query = movers::workload_query(&trial);
    let (workload, lacking) = tokio::join!(
        cluster.get(namespace, &query),
        missing_rights(cluster, &trial)
    );
    let mut refusals: Vec<Finding> = rights::refusal(namespace, &lacking?).into_iter().collect();
    let workload = workload.or_else(|error| {
        if refusals.is_empty() {
            Err(error)
        } else {
            Ok(None)
        }
    })?;
    let Some(workload) = workload else {
        let cause = Cause::new(
            Reason::WorkloadMissing,
            format!(
                "{} does not exist in namespace {namespace:?}",
                trial.workload()
            ),
        );
        if refusals.is_empty() {
            refusals.push(Finding::new(&cause.message));
        }
        return Ok(Report {
            seen: Seen {
                record: trial,
                snapshot: Snapshot::default(),
            },
            running: Err(cause),
            refusals,
            warnings: Vec::new(),
        });
    };
    trial
        .status
        .binding
        .get_or_insert_with(|| movers::binding(&record.spec, &workload));

    let template = template.unwrap_or(workload.template());
    let (snapshot, (rivals, mut warnings), quota) = tokio::join!(
        cluster.gather(namespace, |so_far| engine::needs(&trial, so_far)),
        neighbours::check(cluster, &trial, &workload),
        list(cluster, namespace, quota::QUOTA),
    );
    let snapshot = movers::resolve(&trial, snapshot?);
    if let Some(object) = crate::doctor::unfinished(cluster, record, &workload).await? {
        let finding = Finding::new(format!("{object} shows a release whose record is gone"));
        refusals.push(
            finding.advise("`kubectl rollouts doctor --fix` takes it down safely. Then try again."),
        );
    }
    let parked = record.status.binding.is_none() && workload.label(marks::SIZE).is_some();
    if parked && trial.style() != Style::Primary {
        let finding = Finding::new(format!("{workload} is parked, and its primary serves"));
        refusals
            .push(finding.advise(
                "Only a Rollout with `style: Primary` can take that over, or `delete` it.",
            ));
    }
    let inherits = record.status.binding.is_none()
        && movers::is_held_by(&workload, record)
        && matches!(trial.style(), Style::InPlace | Style::Primary);
    if inherits && !parked && would_replace_marked_pods(&trial, &snapshot, &workload) {
        let finding = Finding::new(format!("{workload} shows a release whose record is gone"));
        refusals
            .push(finding.advise("Give it the template of its stable pods first. Then try again."));
    }
    let running = {
        let mover = movers::mover(&trial, &snapshot);
        let network = Network::new(&trial, &snapshot, mover.inventory());
        let made = network
            .as_ref()
            .is_some_and(|it| it.create_service().is_some());
        let service = trial
            .traffic()
            .filter(|_| !made)
            .map(|it| &it.service)
            .filter(|name| snapshot.get(Kind::SERVICE, name).is_none());
        let obstacle = match (snapshot.unreadable.first(), service) {
            _ if in_flight => network
                .as_ref()
                .and_then(Network::objection_to_plan)
                .map(|it| it.message),
            (Some((_, why)), _) => Some(why.clone()),
            (None, Some(name)) => Some(format!(
                "service/{name} does not exist in namespace {namespace:?}"
            )),
            // The weights of the lost release are no obstacle: this record is what restores them.
            (None, None) if inherits => mover
                .obstacle()
                .or_else(|| network.as_ref()?.obstacle())
                .map(|it| it.message),
            (None, None) => mover
                .obstacle()
                .or_else(|| network.as_ref()?.obstacle_to_start())
                .map(|it| it.message),
        };
        // A missing right explains what could not be read, and a rival what is in the way.
        refusals.extend(rivals);
        if refusals.is_empty() {
            refusals.extend(obstacle.map(Finding::new));
        }
        if let Some(network) = network.as_ref().filter(|_| refusals.is_empty()) {
            let findings = routes::check(cluster, &trial, network, mover.inventory().desired).await;
            refusals.extend(findings.0);
            warnings.extend(findings.1);
        }
        if refusals.is_empty() {
            let findings = checks::check(
                cluster,
                &trial,
                &snapshot,
                &Facts::new(&trial, None, mover.inventory()),
            )
            .await;
            refusals.extend(findings.0);
            warnings.extend(findings.1);
        }
        match quota {
            // A primary whose record was lost must be possible to take over, if only to delete it.
            Ok(_) if in_flight || parked => {}
            Ok(quotas) => {
                refusals.extend(quota::check(&quotas, &trial, mover.inventory(), template))
            }
            Err(error) => warnings.push(Finding::new(format!("quotas were not checked: {error}"))),
        }
        mover.inventory().running.clone()
    };
    Ok(Report {
        seen: Seen {
            record: trial,
            snapshot,
        },
        running,
        refusals,
        warnings,
    })
}
