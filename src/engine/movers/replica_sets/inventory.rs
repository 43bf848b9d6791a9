//! Tells a Deployment's stable ReplicaSet from ours, and whether Kubernetes has overrun the hold.

use super::ReplicaSets;
use crate::{
    api::{Record, Stage},
    engine::movers::{Inventory, Overlap, Pods, deployment},
    model::{Kind, Object, Pod, Snapshot, json::*, marks},
};

fn side<'a>(set: Option<&Object>, pods: Vec<Pod<'a>>) -> Pods<'a> {
    let mut side = Pods {
        pods,
        ..Pods::default()
    };
    if let Some(set) = set.filter(|set| !set.is_terminating()) {
        side.size = set.replicas();
        side.counted = count(&set["status"]["replicas"]) as usize;
        side.available = count(&set["status"]["availableReplicas"]).min(side.ready());
        side.refusal = deployment::refusal(set);
    }
    side
}

fn hash_of(set: &Object) -> Option<&str> {
    set.template_label(marks::POD_TEMPLATE_HASH)
}

impl<'a> ReplicaSets<'a> {
    pub fn new(record: &'a Record, snapshot: &'a Snapshot, inventory: Inventory<'a>) -> Self {
        let (status, release) = (&record.status, record.status.release.as_deref());
        let (ours, mut owned): (Vec<&Object>, Vec<&Object>) = snapshot
            .all(Kind::REPLICA_SET)
            .partition(|set| set.label(marks::ROLLOUT) == Some(&record.name));
        owned.retain(|set| {
            inventory
                .workload
                .is_some_and(|it| set.controller() == Some(it.uid()))
        });
        let used_hashes = owned
            .iter()
            .chain(&ours)
            .filter_map(|set| hash_of(set))
            .collect();
        owned.retain(|set| !set.is_terminating());

        let is_of_release =
            |set: &&Object| release.is_some_and(|it| hash_of(set) == Some(&it.hash));
        let handed_over = owned.iter().copied().find(is_of_release);
        let stable = match (handed_over, release) {
            (Some(set), Some(release)) if release.stage == Stage::Retire => Some(set),
            // A lifted hold can start a second set of the stable revision, with no ready pod yet.
            _ => owned
                .iter()
                .copied()
                .filter(|set| Some(set.revision()) == status.stable_revision.as_ref())
                .max_by_key(|set| {
                    let available = count(&set["status"]["availableReplicas"]).min(set.replicas());
                    (available > 0, set.replicas(), deployment::created(set))
                }),
        };
        // With no release in flight, a set of ours that runs is a leftover, and goes as a canary
        // does.
        let canary = ours
            .iter()
            .copied()
            .find(|set| is_of_release(set) || (release.is_none() && set.replicas() > 0));

        let mut sets = Self {
            record,
            release,
            inventory,
            owned,
            ours,
            orphans: Vec::new(),
            stable,
            canary,
        };
        sets.inventory.handed_over = handed_over.is_some();
        sets.inventory.overlap = Overlap::Beside;
        // With a narrowed Service, the old pods have left it before the hand-over.
        let is_narrowed = record.network().is_some_and(|it| it.narrows_service());
        if !is_narrowed && release.is_some_and(|it| it.stage == Stage::Commit) {
            sets.inventory.stable_hash = stable.and_then(hash_of);
        }
        sets.sort_pods(snapshot);
        let counted = |set: &Object| count(&set["status"]["replicas"]) as usize;
        sets.inventory.others_counted = sets.others().map(counted).sum();
        sets.inventory.used_hashes = used_hashes;
        sets.inventory.stable_set = sets.stable_set();
        if let Some(workload) = sets.inventory.workload {
            sets.inventory.hold = deployment::hold_of(workload, record);
            sets.inventory.running = deployment::running(workload, &sets.owned);
            if status.stable_revision.is_some() {
                sets.inventory.stable_is_lost =
                    stable.is_none() && sets.stable_template().is_none();
                sets.inventory.bypassed = sets.is_overrun(workload);
            }
        }
        sets
    }

    fn sort_pods(&mut self, snapshot: &'a Snapshot) {
        let (mut stable, mut canary) = (Vec::new(), Vec::new());
        for pod in snapshot
            .pods()
            .filter(|pod| !pod.has_ended() && !pod.is_leaving())
        {
            let controls = |set: &&Object| pod.controller() == Some(set.uid());
            // A pod outlives a ReplicaSet that was deleted without it, and still has the label.
            let is_of_release = !self.inventory.handed_over
                && self
                    .release
                    .is_some_and(|it| pod.label(marks::RELEASE) == Some(&it.hash));
            if self.stable.iter().any(controls) {
                stable.push(pod);
            } else if self.owned.iter().any(controls) {
                self.inventory.others.push(pod);
            } else if self.ours.iter().any(controls) || is_of_release {
                canary.push(pod);
            } else if pod.controller().is_none() {
                self.orphans.push(pod);
            }
        }
        let is_marked = |pod: &Pod| pod.label(marks::STABLE).is_some() && !pod.is_terminating();
        self.inventory.marked = stable.iter().any(is_marked);
        self.inventory.stable = side(self.stable, stable);
        self.inventory.canary = side(self.canary, canary);
    }

    /// Whether scaling the other ReplicaSets down would leave the Deployment short of pods.
    fn is_overrun(&self, workload: &Object) -> bool {
        let has_rolled_out = |set: &Object| set.replicas() > 0 && !self.is_revived(set);
        let Some(stable) = self.stable else {
            if self.inventory.stable_is_lost {
                return !self.owned.is_empty();
            }
            return self.others().any(has_rolled_out);
        };
        // While a release retires, the old ReplicaSet is expected to have pods. But after a scale
        // to 0 and back, Kubernetes may revive it in place of the new one. Unless the Deployment's
        // history shows that, it counts as a bypass, or we would scale it down for ever.
        let retiring = match self.release {
            Some(it) if it.stage == Stage::Retire && stable.replicas() > 0 => Some(&it.from),
            _ => None,
        };
        let is_unexpected = |set: &Object| has_rolled_out(set) && Some(set.revision()) != retiring;
        if !self.others().any(is_unexpected) {
            return false;
        }
        let steered = self.steered_pods();
        // If we emptied a saturated set while the controller empties stable, no pod would be left.
        stable.replicas().saturating_add(steered) < deployment::floor(workload)
            || (stable.replicas() == 0 && steered > 0)
            || self
                .others()
                .any(|set| deployment::is_saturated(workload, set))
    }
}
