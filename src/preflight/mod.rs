//! The checks that run before a release's first write. Nothing here changes the cluster.

mod authorization;
mod balancers;
mod checks;
pub mod compare;
mod counting;
pub mod discover;
mod foreign_routes;
pub mod hold;
mod neighbours;
mod on_change;
mod other_services;
mod policies;
mod removal;
pub mod rights;
pub mod room;
mod routes;

use serde_json::Value;

pub use authorization::missing_rights;
pub use rights::denial;

use crate::{
    api::{Cause, Reason, Record, Revision, Style},
    cluster::{Api, ApiError, Cluster, Fault},
    engine::{self, Seen, movers, network::Network},
    model::{Kind, Object, Query, Snapshot, marks},
};

/// A refusal or a warning.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub message: String,
    /// Lines that say what to do.
    pub advice: Vec<String>,
    /// It stops a release, but `apply` may still store the Rollout.
    can_wait: bool,
    /// A driver could not carry the release out, even if it were allowed to try.
    is_obstacle: bool,
}

impl Finding {
    fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            advice: Vec::new(),
            can_wait: false,
            is_obstacle: false,
        }
    }

    fn obstacle(message: impl Into<String>) -> Self {
        Self {
            is_obstacle: true,
            ..Self::new(message)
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

/// The result of the preflight. A release starts only if there are no refusals.
pub struct Report {
    /// The record as it would be once bound to its workload, with its shared checks written out,
    /// and the objects around it.
    pub seen: Seen,
    /// The one revision that runs, or why the workload cannot be held yet.
    pub running: Result<Revision, Cause>,
    pub refusals: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Report {
    /// Turns refusals about a missing workload, or about what a check needs, into warnings. `apply`
    /// may store a Rollout before those objects exist.
    pub fn allow_missing_objects(&mut self) {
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

/// The preflight of a release that goes back to an earlier revision. It refuses only what could
/// not work, and warns of the rest. It does not look at checks, which cannot hold that release up.
pub async fn run_for_way_back(cluster: &Cluster, record: &Record) -> Result<Report, ApiError> {
    let mut report = run(cluster, &without_checks(record), None).await?;
    let doubts = report.refusals.extract_if(.., |it| !it.is_obstacle);
    report.warnings.extend(doubts);
    Ok(report)
}

/// The rights that the caller lacks to roll back or undo.
pub async fn missing_rights_to_go_back(
    cluster: &Cluster,
    record: &Record,
) -> Result<Vec<rights::Right>, ApiError> {
    let mut missing = missing_rights(cluster, &without_checks(record)).await?;
    // Taking our weight off a route needs no grant.
    missing.retain(|right| right.kind != Kind::REFERENCE_GRANT);
    Ok(missing)
}

fn without_checks(record: &Record) -> Record {
    let mut record = record.clone();
    record.spec.checks.clear();
    if let Some(release) = &mut record.status.release {
        release.shared_checks.clear();
    }
    record
}

/// Lists a kind that may not be installed. RBAC denies such a kind too, so Forbidden counts as an
/// empty list if the cluster does not serve the kind, and is an error if it does.
async fn list(cluster: &Cluster, namespace: &str, kind: Kind) -> Result<Vec<Object>, ApiError> {
    match cluster.read(namespace, &Query::labelled(kind, "")).await {
        Err(error) if error.fault == Fault::Forbidden && !cluster.serves(kind).await? => {
            Ok(Vec::new())
        }
        reply => reply,
    }
}

/// The same for a kind that most clusters lack. Such a cluster is not asked for it.
async fn list_if_served(
    cluster: &Cluster,
    namespace: &str,
    kind: Kind,
) -> Result<Vec<Object>, ApiError> {
    if cluster.has_group(kind.group()).await == Ok(false) {
        return Ok(Vec::new());
    }
    list(cluster, namespace, kind).await
}

/// Whether taking over a lost release would leave its Service without pods.
///
/// We lift the hold of a workload that runs two revisions until it runs one. If the Service is
/// narrowed to the marked pods, and those do not have the live template, Kubernetes replaces them
/// all.
fn would_replace_marked_pods(record: &Record, snapshot: &Snapshot, workload: &Object) -> bool {
    let mut record = record.clone();
    record.status.stable_revision = Some(workload.revision().clone());
    let observed = engine::observe(&record, snapshot);
    let mover = observed.mover();
    mover.inventory().running.is_err()
        && mover
            .inventory()
            .others
            .iter()
            .any(|pod| pod.label(marks::STABLE).is_some())
}

/// Something that a release needs and that cannot be read, or a Service that does not exist.
fn missing_object(
    record: &Record,
    snapshot: &Snapshot,
    network: Option<&Network>,
) -> Option<String> {
    if let Some(why) = engine::observe(record, snapshot).unreadable().next() {
        return Some(why.to_owned());
    }
    let service = &record.traffic()?.service;
    let will_be_made = network.is_some_and(|it| it.create_service().is_some());
    if will_be_made || snapshot.get(Kind::SERVICE, service).is_some() {
        return None;
    }
    Some(format!(
        "service/{service} does not exist in namespace {:?}",
        record.namespace
    ))
}

/// Checks `record`'s spec against the cluster. `template` is the pod template to be released, if
/// that is not the live one.
pub async fn run(
    cluster: &Cluster,
    record: &Record,
    template: Option<&Value>,
) -> Result<Report, ApiError> {
    let cluster = &cluster.remembering();
    let in_flight = record.status.release.is_some();
    let (mut bound, of_shared_checks) = checks::with_shared(cluster, record).await;
    if !in_flight {
        bound.status.binding = None;
    }
    let namespace = &record.namespace;
    let query = movers::workload_query(&bound);
    let (workload, _, lacking) = tokio::join!(
        cluster.get(namespace, &query),
        // The checks below would wait for this.
        cluster.has_group(""),
        authorization::missing_rights_and(cluster, &bound, Some(rights::to_list_events()))
    );
    let mut lacking = lacking?;
    let lacks_events = lacking.pop_if(|it| it.kind == Kind::EVENT).is_some();
    let mut refusals: Vec<Finding> = rights::refusal(namespace, &lacking).into_iter().collect();
    let workload = match workload {
        Ok(workload) => workload,
        Err(error) if refusals.is_empty() => return Err(error),
        // The missing rights explain the error.
        Err(_) => None,
    };
    let (no_policy, lost_policy) = on_change::check(cluster, record, workload.as_ref()).await;
    let Some(workload) = workload else {
        let cause = Cause::new(
            Reason::WorkloadMissing,
            format!(
                "{} does not exist in namespace {namespace:?}",
                bound.workload()
            ),
        );
        if refusals.is_empty() {
            refusals.push(Finding::obstacle(&cause.message));
        }
        refusals.extend(no_policy);
        return Ok(Report {
            seen: Seen {
                record: bound,
                snapshot: Snapshot::default(),
            },
            running: Err(cause),
            refusals,
            warnings: Vec::new(),
        });
    };
    bound
        .status
        .binding
        .get_or_insert_with(|| movers::binding(&record.spec, &workload));

    let template = template.unwrap_or(workload.template());
    let (snapshot, (conflicts, mut warnings)) = tokio::join!(
        cluster.gather(namespace, |so_far| engine::needs(&bound, so_far)),
        neighbours::check(cluster, &bound, &workload),
    );
    let snapshot = engine::resolve_revision(&bound, snapshot?);
    warnings.extend(lacks_events.then(|| rights::without_events(namespace)));
    if let Some(object) = crate::doctor::lost_release(cluster, record, &workload).await? {
        let finding = Finding::new(format!("{object} shows a release whose record is gone"));
        refusals.push(
            finding.advise("`kubectl rollouts doctor --fix` takes it down safely. Then try again."),
        );
    }
    let parked = record.status.binding.is_none() && workload.label(marks::SIZE).is_some();
    if parked && bound.style() != Style::Primary {
        let finding = Finding::new(format!("{workload} is parked, and its primary serves"));
        refusals
            .push(finding.advise(
                "Only a Rollout with `style: Primary` can take that over, or `delete` it.",
            ));
    }
    let inherits = record.status.binding.is_none()
        && movers::is_held_by(&workload, record)
        && matches!(bound.style(), Style::InPlace | Style::Primary);
    if inherits && !parked && would_replace_marked_pods(&bound, &snapshot, &workload) {
        let finding = Finding::new(format!("{workload} shows a release whose record is gone"));
        refusals
            .push(finding.advise("Give it the template of its stable pods first. Then try again."));
    }
    // A missing right explains what could not be read, and a conflict explains what is in the way.
    // So the next three checks each run only if nothing has been refused yet.
    refusals.extend(conflicts);
    let running = {
        let observed = engine::observe(&bound, &snapshot);
        let mover = observed.mover();
        let inventory = mover.inventory();
        let network = observed.network();
        let network = network.as_ref();
        if refusals.is_empty() {
            let obstacle = if in_flight {
                network
                    .and_then(Network::objection_to_plan)
                    .map(|it| it.message)
            } else if let Some(why) = missing_object(&bound, &snapshot, network) {
                Some(why)
            } else {
                // The weights that a lost release left are no obstacle: this record will restore
                // them.
                let of_network = if inherits {
                    Network::obstacle
                } else {
                    Network::obstacle_to_start
                };
                mover
                    .obstacle()
                    .or_else(|| of_network(network?))
                    .or_else(|| observed.serving(network).objection_to(template))
                    .map(|it| it.message)
            };
            refusals.extend(obstacle.map(Finding::obstacle));
        }
        if refusals.is_empty() {
            let skipped = engine::pod_labels::objections(&bound, &snapshot, &workload);
            warnings.extend(skipped.into_iter().map(Finding::new));
        }
        if refusals.is_empty() && !in_flight {
            let dropped = observed.serving(network).dropped_port(template);
            warnings.extend(dropped.map(Finding::new));
        }
        if refusals.is_empty()
            && let Some(network) = network
        {
            let (of_routes, of_policies, of_balancers) = tokio::join!(
                routes::check(cluster, &bound, network, inventory.desired),
                policies::check(cluster, &bound, network),
                balancers::check(cluster, &bound, network),
            );
            for (refused, warned) in [of_routes, of_policies] {
                refusals.extend(refused);
                warnings.extend(warned);
            }
            warnings.extend(of_balancers);
        }
        if refusals.is_empty() {
            let (refused, warned) = checks::check(cluster, &bound, &snapshot).await;
            refusals.extend(refused);
            warnings.extend(warned);
        }
        if refusals.is_empty() && !in_flight {
            let (refused, warned) = counting::check(cluster, &bound, inventory).await;
            refusals.extend(refused);
            warnings.extend(warned);
            warnings.extend(removal::check(cluster, &bound, &snapshot).await);
        }
        // A release in flight has its pods already. A primary whose record was lost must be
        // possible to take over even without room, if only to delete it.
        if !in_flight && !parked {
            let found = room::check(cluster, &bound, &snapshot, &observed, template).await;
            let unsupported = mover.obstacle().map(|it| it.message);
            let mut all = refusals.iter_mut();
            if let Some(refusal) = all.find(|it| Some(&it.message) == unsupported.as_ref()) {
                refusal.advice.extend(found.other_style);
            }
            refusals.extend(found.refusals);
            warnings.extend(found.warnings);
        }
        inventory.running.clone()
    };
    refusals.extend(of_shared_checks);
    refusals.extend(no_policy);
    warnings.extend(lost_policy);
    Ok(Report {
        seen: Seen {
            record: bound,
            snapshot,
        },
        running,
        refusals,
        warnings,
    })
}
