//! The promises about pods, where a controller of Kubernetes moves them at our bidding.

use super::Promises;
use crate::{
    api::{Record, Release, Stage},
    model::{Kind, Object, Pod, config, marks},
    run::Run,
    schedule::{Deed, Mover},
    world::image,
};

impl Promises {
    /// P2 and P3, whenever a pod has changed.
    pub(super) fn check_pods(&self, run: &Run) {
        let (mover, store) = (run.schedule.setting.mover, run.world.store.borrow());
        let (least, most) = (self.least_replicas.get(), self.most_replicas.get());
        let floor = if mover.kind() == Kind::DEPLOYMENT {
            least - least / 4
        } else {
            least.saturating_sub(1)
        };
        // A lifted hold starts a third set, and Kubernetes shares the pods out among all three.
        // A DaemonSet's controller may take a pod while our eviction of another is on its way.
        let shared_out = matches!(mover, Mover::Steering | Mover::DaemonSet)
            && run.has(|it| it == Deed::LiftHold);
        let floor = floor.saturating_sub((self.crossed_a_tie.get() || shared_out).into());
        let ready = store
            .all(Kind::POD)
            .filter(|it| Pod::new(it).is_ready())
            .count() as u32;
        self.require(
            ready >= floor || self.excused_until.get() > run.world.clock.now(),
            || format!("P3: {ready} pods are ready, and the strategy asks for {floor}"),
        );

        let record = self.last_record.borrow();
        let release = record.as_ref().and_then(|it| it.status.release.as_ref());
        let Some(release) = release.filter(|_| mover.is_in_place() && !run.may_bypass()) else {
            return;
        };
        // A Deployment scales both sides in proportion. A new node, and a new ordinal above a partition
        // that is lowered for the moment, get the new template.
        let leaked = most - least;
        // So does each pod that a DaemonSet loses, also if that template is the next release's.
        if mover == Mover::DaemonSet
            && run.has(|it| it == Deed::KillCanaryPods)
            && release.number > 1
        {
            return;
        }
        // Pods of a deleted ReplicaSet run until they are collected.
        let owned = |pod: &&Object| {
            mover != Mover::Steering
                || store
                    .all(Kind::REPLICA_SET)
                    .any(|it| pod.controller() == Some(it.uid()))
        };
        let new = store
            .all(Kind::POD)
            .filter(owned)
            .filter(|it| !it.is_terminating() && image(it) == release.images)
            .count();
        let allowed = self.allowance(release).0 + leaked;
        self.require(new as u32 <= allowed, || {
            format!("P2: {new} new pods run, with {allowed} allowed")
        });
    }

    /// In place, stable is taken to carry twice its share of pods, and the rest stays until it has regrown.
    pub(super) fn residual(&self, run: &Run) -> u64 {
        let store = run.world.store.borrow();
        let old = store
            .all(Kind::POD)
            .filter(|it| Pod::new(it).is_ready() && image(it) == "app:v1")
            .count() as u64;
        let all = u64::from(self.most_replicas.get());
        if self.mover.is_in_place() {
            (100 * all.saturating_sub(2 * old)).div_ceil(all)
        } else {
            0
        }
    }

    /// P2 and P3 for a write to a primary, or to the workload that is its canary.
    pub(super) fn check_primary(
        &self,
        run: &Run,
        record: Option<&Record>,
        open: Option<&Release>,
        (before, after): (&Object, &Object),
    ) {
        let (pods, weight) = open.map_or((0, 0), |release| self.allowance(release));
        let (old, new) = (before.replicas(), after.replicas());
        if after.name() == "web" {
            let parked = after.kind() == Kind::DEPLOYMENT && after.label(marks::SIZE).is_some();
            return self.require(!parked || new <= old.max(pods), || {
                format!("P2: the canary was given {new} pods, with {pods} allowed")
            });
        }
        let Some(stable) = record.and_then(|it| it.status.stable_revision.as_ref()) else {
            return;
        };
        let revision = after.template_label(marks::REVISION);
        let promoted =
            revision != before.template_label(marks::REVISION) && revision != Some(&stable.0);
        let committed =
            open.is_some_and(|it| it.stage >= Stage::Commit && revision == Some(&it.revision.0));
        self.require(!promoted || (committed && weight == 100), || {
            format!("P3: the primary got {revision:?} before its commit point")
        });
        self.require(new >= old || run.has(Deed::scales), || {
            format!("P3: the primary was shrunk from {old} to {new}")
        });
    }

    /// A pod whose config is gone cannot restart.
    pub(super) fn check_pruning(&self, run: &Run, name: &str) {
        let store = run.world.store.borrow();
        let can_spare = |it: &Object| {
            it.kind() == Kind::DEPLOYMENT && it.replicas() == 0
                || !config::references(it.template())
                    .contains_key(&(Kind::CONFIG_MAP, name.to_owned()))
        };
        self.require(store.all(self.mover.kind()).all(can_spare), || {
            format!("P1: configmap/{name} was deleted while a workload needs it")
        });
    }
}
