//! Brings the stable ReplicaSet back after it was deleted, or passed over in a scale-up.
//!
//! A paused Deployment makes no ReplicaSet. If none has pods, it *revives* its newest one, whatever
//! version that is. If it has none at all, it stays without pods.

use serde_json::{Value, json};

use super::ReplicaSets;
use crate::{
    api::{Cause, Reason, StableSet, Stage},
    engine::{
        flow::*,
        movers::{Hold, deployment, label_pods},
    },
    model::{Kind, Object, SavedStable, Write, json::*, marks, template},
};

impl ReplicaSets<'_> {
    /// What the stable ReplicaSet can be made from.
    pub(super) fn stable_template(&self) -> Option<Value> {
        let workload = self.inventory.workload?;
        let stable = self.record.status.stable_revision.as_ref()?;
        if workload.revision() == stable {
            return Some(template::plain(workload.template()));
        }
        SavedStable::template_of(workload, stable)
    }

    pub(super) fn stable_set(&self) -> Option<StableSet> {
        let set = self.stable?;
        let at_rest = self.release.is_none();
        let hash = at_rest.then(|| template::revision(set.template()));
        Some(StableSet {
            name: set.name().to_owned(),
            revision: set.revision().clone(),
            number: self.stable_number(),
            drifted_to: hash.filter(|hash| hash != set.revision()),
        })
    }

    fn stable_number(&self) -> Option<u64> {
        let status = &self.record.status;
        (self.stable.and_then(deployment::number)).or_else(|| {
            let noted = status.stable_set.as_ref()?;
            // Until a release has retired, the note is about the revision before stable.
            let is_behind = Some(&noted.revision) != status.stable_revision.as_ref();
            Some(noted.number?.saturating_add(is_behind.into()))
        })
    }

    /// Whether `set` has pods only because Kubernetes fell back on it. One that it has rolled out
    /// to has the live template, or else comes after stable in the Deployment's history.
    pub(super) fn is_revived(&self, set: &Object) -> bool {
        if set.replicas() == 0 || Some(set.revision()) == self.inventory.revision() {
            return false;
        }
        match self.stable_number() {
            Some(stable) => deployment::number(set).is_none_or(|number| number < stable),
            None => self.stable.is_none() && self.inventory.hold == Hold::Ours,
        }
    }

    /// An old version is better than none, so it stays until stable has its pods again.
    pub(super) fn stands_in_for_stable(&self, set: &Object) -> bool {
        let stable = &self.inventory.stable;
        !self.inventory.handed_over && stable.available < stable.size && self.is_revived(set)
    }

    /// Makes the next move toward a stable ReplicaSet that has its replicas.
    pub fn restore_stable(&self) -> Flow {
        // With no replicas, a `revisionHistoryLimit` of 0 would have it deleted again at once.
        let Some(workload) = self.inventory.workload.filter(|it| it.replicas() > 0) else {
            return GO_ON;
        };
        let Some(stable) = self.stable else {
            return self.replace_stable(workload);
        };
        let revived = self.others().find(|set| self.is_revived(set));
        if let Some(revived) = revived.filter(|_| stable.replicas() == 0) {
            let message = format!("Kubernetes scaled {revived} up; {stable} takes its place again");
            let scale = Write::edit(stable, |new| self.give_replicas(workload, new));
            return write(scale.map(|it| it.with_event(Reason::StableRestored, message)));
        }
        self.adopt_orphans(workload, stable)
    }

    /// Between releases nothing else would keep a driver until the revived ReplicaSet is gone.
    pub fn await_restored(&self) -> Flow {
        let stand_in = self.others().find(|set| self.stands_in_for_stable(set));
        stop_for(stand_in.map(|set| {
            let message = format!("waiting for the stable pods to take over from those of {set}");
            Cause::new(Reason::PodsStarting, message)
        }))
    }

    /// In two writes, since a create cannot be conditional: a ReplicaSet of ours with no pods,
    /// which then becomes the Deployment's and gets its replicas.
    fn replace_stable(&self, workload: &Object) -> Flow {
        let status = &self.record.status;
        let (Some(revision), Some(template)) = (&status.stable_revision, self.stable_template())
        else {
            return GO_ON;
        };
        let prefix = format!("{}-{revision}s", workload.name());
        let is_spare = |set: &&&Object| set.name().starts_with(&prefix) && !set.is_terminating();
        let Some(spare) = self.ours.iter().find(is_spare) else {
            // With the hash of the deleted one, it would adopt its remaining pods and stop them.
            let noted = status.stable_set.as_ref().map_or("", |it| &it.name);
            let is_free = |hash: &String| {
                !self.inventory.used_hashes.contains(&hash.as_str()) && !noted.ends_with(hash)
            };
            let hash = (1..u32::MAX)
                .map(|n| format!("{revision}s{n}"))
                .find(is_free);
            return write(hash.map(|hash| self.new_spare(workload, template, &hash)));
        };
        let enlist = Write::edit(spare, |new| {
            // The Service may be narrowed, and must select these pods from their first moment.
            match self.release {
                Some(release) if release.stage == Stage::Retire => {
                    set_template_label(new, marks::RELEASE, Some(&release.hash))
                }
                _ => set_template_label(new, marks::STABLE, workload.template_label(marks::STABLE)),
            }
            let last = self
                .owned
                .iter()
                .filter_map(|it| deployment::number(it))
                .max();
            let number = last
                .max(self.stable_number())
                .unwrap_or(0)
                .saturating_add(1);
            set(
                new,
                &["metadata", "annotations", deployment::NUMBER],
                number.to_string(),
            );
            self.give_replicas(workload, new);
        });
        let message = format!("the ReplicaSet of {revision} was gone; {spare} takes its place");
        write(enlist.map(|it| it.with_event(Reason::StableRestored, message)))
    }

    fn new_spare(&self, workload: &Object, mut template: Value, hash: &str) -> Write {
        let key = marks::POD_TEMPLATE_HASH;
        let mut selector = workload["spec"]["selector"].clone();
        set(&mut selector, &["matchLabels", key], hash);
        set(&mut template, &["metadata", "labels", key], hash);
        let spare = json!({
            "metadata": {
                "labels": {(marks::ROLLOUT): self.record.name},
                "ownerReferences": [workload.as_owner()],
            },
            "spec": {
                "replicas": 0,
                "minReadySeconds": count(&workload["spec"]["minReadySeconds"]),
                "selector": selector,
                "template": template,
            },
        });
        let name = format!("{}-{hash}", workload.name());
        Write::create(Kind::REPLICA_SET, &name, spare)
    }

    /// In place, it gets the room that the new pods leave, and is steered on from there.
    fn give_replicas(&self, workload: &Object, new: &mut Value) {
        let room = deployment::ceiling(workload).saturating_sub(self.steered_pods());
        deployment::enlist(workload, new, &[]);
        set(
            new,
            &["spec", "replicas"],
            room.min(workload.replicas()).max(1),
        );
    }

    /// `kubectl delete --cascade=orphan` leaves the pods. No release would ever replace them, so
    /// they get the hash by which the new ReplicaSet adopts them.
    fn adopt_orphans(&self, workload: &Object, stable: &Object) -> Flow {
        let noted = self.record.status.stable_set.as_ref();
        let Some(deleted) =
            noted.filter(|it| it.name != stable.name() && it.revision == *stable.revision())
        else {
            return GO_ON;
        };
        let key = marks::POD_TEMPLATE_HASH;
        let Some(hash) = deleted.name.strip_prefix(&format!("{}-", workload.name())) else {
            return GO_ON;
        };
        let orphans = self
            .orphans
            .iter()
            .filter(|pod| pod.label(key) == Some(hash));
        label_pods(orphans, key, stable.template_label(key))
    }
}

fn set_template_label(set: &mut Value, key: &str, value: Option<&str>) {
    put(set, &["spec", "template", "metadata", "labels", key], value);
}
