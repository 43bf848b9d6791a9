//! Finds what would keep a release's pods from running beside the old ones, and a style that fits.

mod alternatives;
mod demand;
mod nodes;
mod overlap;
mod placement;
mod quota;
mod resources;
mod vertical;

pub use demand::{extra_pods, surge};
use futures::future::join_all;
use serde_json::Value;

use self::{demand::Problem, nodes::Node, placement::Placement};
use super::{Finding, list, list_if_served};
use crate::{
    api::{Reason, Record, Style},
    cluster::{Api, ApiError, Cluster},
    engine::{Observed, movers::primary},
    model::{Kind, Object, Query, Snapshot, json::*},
};

const QUOTA: Kind = Kind::new("v1", "ResourceQuota", "resourcequotas");
const LIMIT_RANGE: Kind = Kind::new("v1", "LimitRange", "limitranges");
const CLAIM: Kind = Kind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
const VERTICAL_AUTOSCALER: Kind = Kind::new(
    "autoscaling.k8s.io/v1",
    "VerticalPodAutoscaler",
    "verticalpodautoscalers",
);

/// What a printed Role may read for these checks, and how.
pub const READS: [(Kind, &str); 4] = [
    (QUOTA, "list"),
    (LIMIT_RANGE, "list"),
    (CLAIM, "get"),
    (VERTICAL_AUTOSCALER, "list"),
];

const NONE_AVOIDS_OVERLAP: &str = "No style avoids that for this workload. As a StatefulSet, the \
                                   InPlace style would stop each pod before its successor starts.";

/// The workload and what limits it. It is the same for every style.
struct Room<'a> {
    snapshot: &'a Snapshot,
    workload: &'a Object,
    size: u32,
    template: &'a Value,
    /// The specs of a new and an old pod, with their defaults.
    pod: Value,
    old_pod: Value,
    /// The node of each pod that runs now.
    occupied: Vec<&'a str>,
    has_node_ports: bool,
    quotas: Vec<Object>,
    /// The claims that old and new pods both name.
    claims: Vec<Object>,
    nodes: Option<Vec<Node>>,
    /// The workload's HorizontalPodAutoscaler, if it may add pods.
    autoscaler: Option<Object>,
}

fn max_replicas(autoscaler: &Object) -> u32 {
    count(&autoscaler["spec"]["maxReplicas"])
}

impl<'a> Room<'a> {
    /// What cannot be read is added to `warnings`.
    async fn read(
        cluster: &Cluster,
        snapshot: &'a Snapshot,
        observed: &'a Observed<'a>,
        workload: &'a Object,
        template: &'a Value,
        warnings: &mut Vec<Finding>,
    ) -> Self {
        let (namespace, inventory) = (workload.namespace(), observed.inventory());
        let running = inventory.running.as_ref().ok();
        let stable = running.and_then(|it| observed.mover().template(it));
        let old_pod = stable.as_ref().unwrap_or(workload.template())["spec"].clone();
        // Pods of any other kind are replaced one by one, or each stay on their own node.
        let shared = overlap::claims(&template["spec"])
            .filter(|_| workload.kind() == Kind::DEPLOYMENT)
            .filter(|(name, _)| overlap::claims(&old_pod).any(|(old, _)| old == *name))
            .map(async |(name, _)| cluster.read(namespace, &Query::named(CLAIM, name)).await);
        let (quotas, limit_ranges, autoscalers, claims) = tokio::join!(
            list(cluster, namespace, QUOTA),
            list(cluster, namespace, LIMIT_RANGE),
            list(cluster, namespace, Kind::AUTOSCALER),
            join_all(shared),
        );
        let quotas = or_warn("quotas", quotas, warnings);
        let limit_ranges = if quotas.is_empty() {
            limit_ranges.unwrap_or_default()
        } else {
            or_warn("default resources", limit_ranges, warnings)
        };
        let claims: Result<Vec<Vec<Object>>, ApiError> = claims.into_iter().collect();
        let claims = or_warn("volumes", claims.map(|it| it.concat()), warnings);

        let size = inventory.desired;
        let names = [workload.name().to_owned(), primary::name(workload.name())];
        let autoscaler = autoscalers.into_iter().flatten().find(|it| {
            let target = &it["spec"]["scaleTargetRef"];
            target["kind"] == workload.kind().name
                && names.iter().any(|name| target["name"] == **name)
                && max_replicas(it) > size
        });
        let pod = resources::with_defaults(&template["spec"], &limit_ranges);
        let most = autoscaler.as_ref().map_or(size, max_replicas);
        // The built-in roles cannot list Nodes. `Placement` warns where that matters.
        let nodes = nodes::read(cluster, &pod, most.saturating_mul(2)).await;
        let live = inventory.all_pods().filter(|it| !it.is_terminating());
        Self {
            snapshot,
            workload,
            size,
            template,
            pod,
            old_pod: resources::with_defaults(&old_pod, &limit_ranges),
            occupied: live.map(|it| it.node()).collect(),
            has_node_ports: observed
                .network()
                .is_some_and(|it| it.canary_needs_node_ports()),
            quotas,
            claims,
            nodes: nodes.ok().flatten(),
            autoscaler,
        }
    }

    /// What keeps a release from finishing once the workload has `size` pods.
    fn lacks(&self, record: &Record, workload: &Object, size: u32) -> Vec<Problem> {
        let growth = size.saturating_sub(self.size);
        let pods = demand::pods_needed(record, workload, size).saturating_add(growth);
        let objects = quota::new_objects(record, self.snapshot, self.template, self.has_node_ports);
        let mut problems = quota::check(&self.quotas, &self.pod, pods, &objects);
        if problems.is_empty() && matches!(record.style(), Style::InPlace | Style::Primary) {
            let (old, new) = (&self.old_pod, &self.pod);
            problems.extend(quota::check_larger_pods(
                &self.quotas,
                old,
                new,
                self.size,
                pods,
            ));
        }
        let placement = Placement {
            workload,
            labels: &self.template["metadata"]["labels"],
            pod: &self.pod,
            old_pod: &self.old_pod,
            occupied: &self.occupied,
            nodes: self.nodes.as_deref(),
        };
        problems.extend(placement.check(pods));
        problems
    }

    /// The same at the autoscaler's maximum.
    fn lack_at_maximum(&self, record: &Record) -> Option<(u32, Problem)> {
        let autoscaler = self.autoscaler.as_ref()?;
        let size = max_replicas(autoscaler);
        if demand::pods_needed(record, self.workload, size) == 0 {
            return None;
        }
        let lack = self.lacks(record, self.workload, size).into_iter().next()?;
        let message = format!(
            "if {autoscaler} scales to its maximum of {size}, {}",
            lack.message
        );
        Some((size, Problem::likely(message)))
    }

    fn overlaps(&self, workload: &Object) -> Vec<Problem> {
        let mut problems = overlap::check(workload, &self.pod, &self.claims);
        // A workload with no pods can be released, and fails only once it is scaled up.
        problems
            .iter_mut()
            .for_each(|it| it.is_certain &= self.size > 0);
        problems
    }

    /// Advice that names a way to release with none of these problems at `size`, among `styles`.
    fn fit(&self, record: &Record, size: u32, styles: &[Style]) -> Option<String> {
        alternatives::all(record, self.snapshot, self.workload, self.size)
            .filter(|it| styles.contains(&it.record.style()))
            .find(|it| {
                self.overlaps(&it.workload).is_empty()
                    && self.lacks(&it.record, &it.workload, size).is_empty()
            })
            .map(|it| it.advice())
    }

    fn advice(&self, record: &Record, size: u32) -> String {
        let fit = self.fit(record, size, &[Style::InPlace, Style::Canary]);
        fit.unwrap_or_else(|| {
            let why = if !self.overlaps(self.workload).is_empty() {
                "each runs old and new pods at once"
            } else if size == 1 && record.workload().is_deployment() {
                "with one replica, each needs at least a second pod"
            } else if size > self.size {
                "add room, or lower maxReplicas"
            } else {
                "even replacing one pod at a time lacks room, or does not suit the Service and routes"
            };
            format!("No style fits as things are: {why}.")
        })
    }
}

fn or_warn(
    what: &str,
    reply: Result<Vec<Object>, ApiError>,
    warnings: &mut Vec<Finding>,
) -> Vec<Object> {
    reply.unwrap_or_else(|error| {
        warnings.push(Finding::new(format!("{what} were not checked: {error}")));
        Vec::new()
    })
}

#[derive(Default)]
pub struct Findings {
    pub refusals: Vec<Finding>,
    pub warnings: Vec<Finding>,
    /// If the style does not support the workload at all, the advice that names one that does.
    pub other_style: Option<String>,
}

impl Findings {
    /// Only the last refusal and the last warning get the advice, which is the same for all.
    fn add(&mut self, problems: Vec<Problem>, advice: impl Fn() -> Vec<String>) {
        let (certain, likely): (Vec<_>, Vec<_>) =
            problems.into_iter().partition(|it| it.is_certain);
        for (findings, problems) in [(&mut self.refusals, certain), (&mut self.warnings, likely)] {
            let mut new: Vec<Finding> = problems
                .into_iter()
                .map(|it| Finding::new(it.message))
                .collect();
            if let Some(last) = new.last_mut() {
                last.advice = advice();
            }
            findings.extend(new);
        }
    }
}

/// For a release that has not begun. `template` is the pod template to be released.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    snapshot: &Snapshot,
    observed: &Observed<'_>,
    template: &Value,
) -> Findings {
    let mut found = Findings::default();
    let Some(workload) = observed.inventory().workload else {
        return found;
    };
    let (style, namespace) = (record.style(), &record.namespace);
    let warnings = &mut found.warnings;
    let (room, vertical) = tokio::join!(
        Room::read(cluster, snapshot, observed, workload, template, warnings),
        async {
            match style {
                Style::InPlace => Ok(Vec::new()),
                _ => list_if_served(cluster, namespace, VERTICAL_AUTOSCALER).await,
            }
        },
    );

    found.add(room.overlaps(workload), || {
        vec![NONE_AVOIDS_OVERLAP.to_owned()]
    });
    let advice = |size| {
        let adds_some = demand::pods_needed(record, workload, size) > 0;
        let why = adds_some.then(|| demand::reason(style).to_owned());
        why.into_iter().chain([room.advice(record, size)]).collect()
    };
    let lacks = room.lacks(record, workload, room.size);
    if !lacks.is_empty() {
        found.add(lacks, || advice(room.size));
    } else if let Some((size, lack)) = room.lack_at_maximum(record) {
        found.add(vec![lack], || advice(size));
    }
    let obstacle = observed.mover().obstacle();
    if obstacle.is_some_and(|it| it.reason == Reason::WorkloadUnsupported) {
        found.other_style = Some(room.advice(record, room.size));
    }

    let vertical = or_warn("vertical autoscalers", vertical, &mut found.warnings);
    let in_place = || room.fit(record, room.size, &[Style::InPlace]);
    let warning = vertical::check(&vertical, style, workload, in_place);
    found.warnings.extend(warning);
    found
}
