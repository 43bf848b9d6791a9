//! What each style does, one file each. This is the only place that asks which style a record has.
//!
//! | `spec.style` | Workload | File | Mover |
//! |---|---|---|---|
//! | Canary, BlueGreen | Deployment | `canary.rs` | `ReplicaSets` |
//! | InPlace | Deployment | `in_place_deployment.rs` | `Steered` |
//! | InPlace | any other | `in_place_pods.rs` | `Replacing` |
//! | Primary | Deployment, DaemonSet | `primary.rs` | `Primary` |
//!
//! Each method is a sequence. It starts from the top on every pass, and stops at the first thing
//! that is still to do.

mod canary;
mod in_place;
mod in_place_deployment;
mod in_place_pods;
mod primary;

use serde_json::Value;

use super::{
    flow::*,
    movers::{
        self, Inventory, Mover, Primary, Replacing, ReplicaSets, Steered, drift, replacing::naming,
    },
    network::Network,
    pass::{Goal, Pass},
    routers,
};
use crate::{
    api::{Percent, Record, Release, Request, Revision, Style},
    model::{Kind, Object, Query, Snapshot, template},
};

pub trait ReleaseStyle {
    fn mover(&self) -> &dyn Mover;

    /// Holds a workload that runs one revision.
    fn take_hold(&self, _pass: &Pass) -> Flow {
        write(self.mover().hold())
    }
    /// For `hold: OnChange`: lifts the hold between releases, if that moves no pod.
    fn leave_to_policy(&self) -> Flow {
        GO_ON
    }
    /// Makes the stable pods' owner again if it was deleted, and the workload's controller will not.
    fn restore_stable(&self) -> Flow {
        GO_ON
    }
    /// Waits while pods of an earlier revision serve in place of stable ones that are starting.
    fn await_restored(&self) -> Flow {
        GO_ON
    }
    /// Undoes whatever, other than a release of ours, is replacing the stable revision.
    fn enforce_stable(&self, pass: &Pass) -> Flow;
    /// Removes every trace of ours but the hold, which the caller lifts next.
    fn give_back(&self, pass: &Pass, workload: &Object) -> Flow;
    /// Whether [`Self::give_back`] has gone too far to be abandoned.
    fn is_half_given_back(&self) -> bool {
        false
    }

    /// Brings the new pods and their traffic to the goal, upward or downward.
    fn step(&self, pass: &mut Pass, release: &mut Release, goal: &Goal) -> Flow;
    /// The part of [`Self::step`] that also runs while the release is stopped.
    fn mend_traffic(&self, pass: &mut Pass, network: &Network, release: &mut Release) -> Flow;
    /// Begins a rollback if the workload has been given the stable template, or a third one.
    fn end_if_template_changed(
        &self,
        pass: &mut Pass,
        release: &mut Release,
        workload: &Object,
    ) -> Flow;
    /// Makes the new revision the workload's own. The inventory then says `handed_over`.
    fn commit(&self, pass: &mut Pass, release: &mut Release, workload: &Object) -> Flow;
    /// The same for a workload of zero replicas, once the routes are restored.
    fn commit_at_zero(&self, pass: &mut Pass, release: &mut Release, workload: &Object) -> Flow;
    /// After the hand-over: the old pods go, then everything that we made.
    fn retire(&self, pass: &Pass) -> Flow;

    /// The weight that the new pods must keep for now, as the old ones could not take it.
    fn least_weight(&self, _pass: &Pass, _network: &Network) -> Percent {
        Percent::ZERO
    }
    /// A rollback's first write. It comes before the hold, the fence and the template.
    fn pull_traffic(&self, pass: &Pass, network: &Network) -> Flow;
    /// The rest of a rollback: stable gets all traffic, and the new pods and all that we made go.
    /// It also runs between releases, in case a late write of an earlier driver has landed.
    fn remove_canary(&self, pass: &Pass) -> Flow;
    /// Whether a rollback also returns to the ConfigMaps and Secrets as they were.
    fn rolls_config_back(&self) -> bool {
        false
    }
    /// A rollback that is asked for after the hand-over, while the old pods are going.
    fn roll_back_late(
        &self,
        pass: &mut Pass,
        release: &mut Release,
        workload: &Object,
        request: Request,
    ) -> Flow;
}

enum Variant {
    Canary,
    InPlaceDeployment,
    InPlacePods,
    Primary,
}

fn variant(record: &Record) -> Variant {
    match record.style() {
        Style::Primary => Variant::Primary,
        _ if !record.workload().is_deployment() => Variant::InPlacePods,
        Style::InPlace => Variant::InPlaceDeployment,
        Style::Canary | Style::BlueGreen => Variant::Canary,
    }
}

pub fn of<'a>(record: &'a Record, snapshot: &'a Snapshot) -> Box<dyn ReleaseStyle + 'a> {
    let inventory = Inventory::of(record, snapshot, routers::owners(record, snapshot));
    match variant(record) {
        Variant::Canary => Box::new(canary::Canary {
            sets: ReplicaSets::new(record, snapshot, inventory),
        }),
        Variant::InPlaceDeployment => Box::new(in_place_deployment::InPlaceDeployment {
            steered: Steered::new(record, snapshot, inventory),
        }),
        Variant::InPlacePods => Box::new(in_place_pods::InPlacePods {
            pods: Replacing::new(record, snapshot, inventory),
        }),
        Variant::Primary => Box::new(primary::PrimaryStyle {
            primary: Primary::new(record, snapshot, inventory),
        }),
    }
}

/// The workload, and what the style's mover must be shown with it.
pub fn needs(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let workload = movers::workload_query(record);
    let mut queries = vec![workload.clone()];
    let Some(binding) = &record.status.binding else {
        if let Some(workload) = snapshot.find(&workload) {
            queries.extend(config_needs(record, workload.template()));
        }
        return queries;
    };
    let selector = &binding.selector;
    queries.push(Query::labelled(Kind::POD, selector));
    queries.extend(match variant(record) {
        Variant::Canary | Variant::InPlaceDeployment => ReplicaSets::needs(record, selector),
        Variant::InPlacePods => movers::replacing::needs(record, selector),
        Variant::Primary => movers::primary::needs(record, snapshot, selector),
    });
    queries
}

/// Whether the old pods stay as they are, in a ReplicaSet of their own, until the hand-over.
pub fn keeps_stable_whole(record: &Record) -> bool {
    matches!(variant(record), Variant::Canary)
}

/// Whether the workload itself has no pods between releases.
pub fn parks_workload(record: &Record) -> bool {
    matches!(variant(record), Variant::Primary)
}

/// The ConfigMaps and Secrets that count toward the revision of this template.
pub fn config_needs(record: &Record, template: &Value) -> Vec<Query> {
    match variant(record) {
        Variant::Primary => movers::primary::config::needs(record, template),
        _ => Vec::new(),
    }
}

/// The revision that the workload would have with this template.
pub fn revision(record: &Record, snapshot: &Snapshot, template: &Value) -> Revision {
    match variant(record) {
        Variant::Primary => movers::primary::revision(record, snapshot, template),
        Variant::InPlacePods => naming::revision(record, template),
        Variant::Canary | Variant::InPlaceDeployment => {
            drift::revision(record, snapshot, template, &template::revision(template))
        }
    }
}

/// An object's revision is that of its template alone. This corrects it where config counts too,
/// and where the hash has drifted.
pub fn resolve_revision(record: &Record, snapshot: Snapshot) -> Snapshot {
    let Some(workload) = snapshot.find(&movers::workload_query(record)) else {
        return snapshot;
    };
    let renamed = match variant(record) {
        Variant::Primary => {
            vec![workload.with_revision(revision(record, &snapshot, workload.template()))]
        }
        Variant::Canary | Variant::InPlaceDeployment => drift::renamed(record, &snapshot, workload),
        Variant::InPlacePods => naming::renamed(record, &snapshot, workload),
    };
    if renamed.is_empty() {
        snapshot
    } else {
        snapshot.with(renamed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Spec, WorkloadRef};

    #[test]
    fn an_ephemeral_volume_keeps_its_revision_through_the_upgrade_to_1_34() {
        let with = |metadata: Value| {
            let volume = json!({"ephemeral": {"volumeClaimTemplate": {"metadata": metadata}}});
            json!({"spec": {"volumes": [volume]}})
        };
        let (before, after) = (with(json!({"creationTimestamp": null})), with(json!({})));
        for (kind, style) in [
            ("StatefulSet", Style::InPlace),
            ("Deployment", Style::Primary),
        ] {
            let mut spec = Spec::new(WorkloadRef::new(kind, "web"), Vec::new());
            spec.style = Some(style);
            let mut record = Record::new("shop", "web", spec);
            for stored in [&before, &after].map(template::revision) {
                record.status.stable_revision = Some(stored.clone());
                assert_eq!(
                    revision(&record, &Snapshot::default(), &after),
                    stored,
                    "{kind}"
                );
            }
        }
    }
}
