//! What must be true of each write of ours, as it lands.

use std::time::Duration;

use super::{
    Cause, Promises, Verdict,
    checks::{BEFORE_EVICTION, BEFORE_RELEASE},
    limits::Limit,
    traffic::{endpoints, pod_of},
    versions::has_revision,
};
use crate::{
    api::{Release, Stage, Status},
    clock::ms,
    model::{Change, Kind, Object, Write, config, marks},
    people::OTHER_SERVICE,
    run::Run,
    schedule::{Mover, Router, Traffic},
    world::{image, routers::canary_weight},
};

/// A write that the API server has accepted.
pub struct Landing<'a> {
    pub writer: &'a str,
    pub write: &'a Write,
    pub sent: Duration,
    /// None for a create.
    pub before: Option<&'a Object>,
    /// None for a delete.
    pub after: Option<&'a Object>,
}

impl Landing<'_> {
    /// What `read` gives before and after, with 0 for an object that is not there.
    fn change<T: Default>(&self, read: impl Fn(&Object) -> T) -> (T, T) {
        let read = |object: Option<&Object>| object.map(&read).unwrap_or_default();
        (read(self.before), read(self.after))
    }

    /// A create has no precondition, and no fence stamps every pod to keep a label out.
    fn passes_fences(&self) -> bool {
        match self.write.change {
            Change::Create(_) => true,
            Change::Patch(_) => self.write.kind == Kind::POD,
            _ => false,
        }
    }
}

fn is_driver(status: &Status, writer: &str) -> bool {
    status.driver.as_ref().is_some_and(|it| it.name == writer)
}

impl Promises {
    pub fn check_write(&mut self, run: &Run, landing: &Landing) -> Verdict {
        let Landing { writer, write, .. } = *landing;
        if self.setting.is_record(write) {
            return self.check_record(run, landing);
        }
        self.check_writer(run, landing)?;
        let record = self.record.clone();
        let status = record.as_ref().map(|it| &it.status);
        // Until the fence stands, a write that was decided before a rollback may still land.
        let release = status.and_then(|status| {
            let unfenced = status.fenced != status.epoch || is_driver(status, writer);
            let release = status.release.as_deref();
            release.filter(|release| release.ending.is_none() || unfenced)
        });
        match write.kind {
            kind if kind == self.setting.router.kind() => self.check_route(run, landing, release),
            Kind::REPLICA_SET => {
                self.check_neighbours_prepared(run, landing)?;
                self.check_replica_set(run, landing, release)
            }
            Kind::SERVICE => self.check_service(landing, release),
            Kind::CONFIG_MAP if landing.after.is_none() => self.check_pruning(run, &write.name),
            Kind::DEPLOYMENT | Kind::DAEMON_SET if self.setting.mover.has_primary() => {
                self.check_primary(landing, release)
            }
            _ => self.check_eviction(landing),
        }
    }

    fn limit(&self, release: Option<&Release>) -> Limit {
        release.map_or_else(Limit::default, |release| self.limits.of(release))
    }

    fn check_writer(&mut self, run: &Run, landing: &Landing) -> Verdict {
        let Landing { writer, write, .. } = *landing;
        if landing.passes_fences() {
            let is_late = run.now() > landing.sent + ms(100)
                || self.status().is_none_or(|it| !is_driver(it, writer));
            let record = run.record();
            if is_late && record.is_none_or(|it| it.status.requests.delete.is_some()) {
                self.excuse(run, Cause::LateWrite(write.title()));
            }
        } else if let Some(status) = self.status() {
            require!(
                status.fenced != status.epoch
                    || status.driver.is_none()
                    || is_driver(status, writer),
                "P4: {writer} wrote {} behind the fence",
                write.title()
            );
        }
        // Traffic that a late write gave after the takeover may not have been read yet.
        let could_withdraw = self
            .overfed_since
            .is_some_and(|since| since <= self.attendance.driver_since())
            && self.release().is_some_and(|it| it.stage < Stage::Commit)
            && self.attendance.writer_from(|kind| kind == self.switch()) <= landing.sent;
        require!(
            !(could_withdraw && writer.starts_with("rollback")) || write.kind == self.switch(),
            "P7: the rollback wrote {} before it took the traffic back",
            write.title()
        );
        Ok(())
    }

    fn check_route(&mut self, run: &Run, landing: &Landing, release: Option<&Release>) -> Verdict {
        let Landing { writer, write, .. } = *landing;
        require!(
            write.kind != Kind::INGRESS || write.name != self.setting.name,
            "P5: {writer} wrote the user's Ingress"
        );
        let (old, new) = landing.change(canary_weight);
        if new <= old {
            return Ok(());
        }
        self.check_raise(writer, old)?;
        let allowed = self.limit(release).weight;
        let Some(release) = release.filter(|_| new <= allowed) else {
            return Err(format!(
                "P2: {writer} raised the weight to {new}%, with {allowed}% allowed"
            ));
        };
        if release.is_before_commit() {
            self.check_not_frozen(landing, release, "raised the weight")?;
        }
        let store = run.world.store.borrow();
        let is_wide = |service: Object| service.annotation(marks::NARROWED_BY).is_none();
        require!(
            !store.get(Kind::SERVICE, OTHER_SERVICE).is_some_and(is_wide)
                || release.replacing_all_pods,
            "P2: {writer} raised the weight while {OTHER_SERVICE} leads to both sides"
        );
        let canary = self.setting.canary_name();
        let stranger = endpoints(store.all(Kind::ENDPOINT_SLICE), &canary)
            .filter_map(|endpoint| pod_of(&store, endpoint))
            .find(|pod| image(pod) != release.images || pod.label(marks::PRIMARY).is_some());
        if let Some(pod) = stranger {
            return Err(format!(
                "P1: {writer} gave weight to a canary Service that leads to {pod}, of {}",
                image(&pod)
            ));
        }
        self.check_hooks_for(run, release, new)
    }

    fn check_replica_set(
        &mut self,
        run: &Run,
        landing: &Landing,
        release: Option<&Release>,
    ) -> Verdict {
        let (writer, limit) = (landing.writer, self.limit(release));
        let (old, new) = landing.change(Object::replicas);
        let is_ours = |set: &Object| set.label(marks::ROLLOUT).is_some();
        let steers = self.setting.mover == Mover::Steering;
        let stable = self.status().and_then(|it| it.stable_revision.clone());
        let stable = stable.as_ref();
        // A stable ReplicaSet that was deleted comes back as an empty one of ours.
        let is_stand_in = |set: &Object| is_ours(set) && old == 0 && has_revision(set, stable);
        if landing.before.is_some_and(is_stand_in) && new <= self.size.replicas {
            return Ok(());
        }
        // In place, stable is steered too, and `check_pods` sees what comes of that.
        if steers && !landing.before.is_some_and(is_ours) {
            return Ok(());
        }
        let ceiling = self.size.replicas + self.size.replicas.div_ceil(4);
        if steers && new + 2 == old && 2 * old == ceiling + 1 {
            self.excuse(run, Cause::SteeredOverTie);
        }
        require!(
            new <= old.max(limit.pods),
            "P2: {writer} asked for {new} pods, with {} allowed",
            limit.pods
        );
        if let Some(release) = release.filter(|_| new > old) {
            self.require_hook(release, BEFORE_RELEASE)?;
        }

        let hands_over = landing.before.is_some_and(is_ours)
            && landing
                .after
                .is_some_and(|set| !is_ours(set) || (set.controller().is_some() && !steers));
        let committed = release.is_some_and(|it| it.stage >= Stage::Commit && it.ending.is_none());
        // Once a steered Deployment is bypassed, its own rollout has to replace our pods.
        require!(
            !hands_over || committed || (steers && stable.is_none()),
            "P3: {writer} handed over before the commit point"
        );
        // A lifted hold can start a second ReplicaSet of the stable revision, which has to go.
        let store = run.world.store.borrow();
        let is_stable = |set: &&Object| set.controller().is_some() && has_revision(set, stable);
        let sets = store.all(Kind::REPLICA_SET).filter(is_stable);
        let is_spare = new == 0 && sets.map(Object::replicas).any(|size| size > 0);
        require!(
            new >= old || is_spare || !landing.before.iter().any(is_stable),
            "P3: {writer} shrank stable from {old} to {new}"
        );
        Ok(())
    }

    fn check_service(&self, landing: &Landing, release: Option<&Release>) -> Verdict {
        let Landing { writer, write, .. } = *landing;
        if ![self.setting.name, OTHER_SERVICE].contains(&&*write.name) {
            return Ok(());
        }
        // A rollback mends a Service that was changed to fit the template that it gives up.
        if !self.setting.is_a_switch() && self.service_edit.is_none() {
            require!(
                self.setting.traffic == Traffic::Marker && self.setting.router != Router::Subsets,
                "P5: {writer} wrote a Service that needs no write"
            );
        }
        let switched = landing.change(|it| it["spec"]["selector"][marks::RELEASE].is_string());
        if switched == (false, true) && self.release().is_some_and(|it| it.stage == Stage::Commit) {
            self.check_going_on(landing)?;
        }
        // Scaled far down, a steered Deployment may have kept only new pods to lead it to.
        require!(
            switched != (false, true)
                || self.limit(release).weight == 100
                || self.setting.mover == Mover::Steering,
            "P2: {writer} switched the Service before the last gate"
        );
        Ok(())
    }

    /// In place, a write that takes an old pod away comes after the webhooks.
    fn check_eviction(&self, landing: &Landing) -> Verdict {
        let Some(release) = self.status().and_then(Status::advancing) else {
            return Ok(());
        };
        let evicts = matches!(landing.write.change, Change::Evict { .. })
            && landing.before.map(image) == Some(&release.from_images);
        let lowered = landing.change(|it| it.annotation(marks::LOWERED).is_some());
        if release.is_before_commit() && (evicts || lowered == (false, true)) {
            self.require_hook(release, BEFORE_RELEASE)?;
            if evicts {
                self.require_hook(release, BEFORE_EVICTION)?;
            }
        }
        Ok(())
    }

    /// P2 and P3 for a write to a primary, or to the workload that is its canary.
    fn check_primary(&self, landing: &Landing, release: Option<&Release>) -> Verdict {
        let Some((before, after)) = landing.before.zip(landing.after) else {
            return Ok(());
        };
        let (old, new) = landing.change(Object::replicas);
        if after.name() == self.setting.name {
            let parked = after.kind() == Kind::DEPLOYMENT && after.label(marks::SIZE).is_some();
            let allowed = self.limit(release).pods;
            require!(
                !parked || new <= old.max(allowed),
                "P2: the canary was given {new} pods, with {allowed} allowed"
            );
            return Ok(());
        }
        let Some(stable) = self.status().and_then(|it| it.stable_revision.as_ref()) else {
            return Ok(());
        };
        let revision = after.template_label(marks::REVISION);
        let promoted =
            revision != before.template_label(marks::REVISION) && revision != Some(&stable.0);
        let committed =
            release.is_some_and(|it| it.stage >= Stage::Commit && revision == Some(&it.revision.0));
        require!(
            !promoted || committed,
            "P3: the primary got {revision:?} before its commit point"
        );
        require!(
            new >= old.min(self.size.replicas),
            "P3: the primary was shrunk from {old} to {new}"
        );
        Ok(())
    }

    /// A pod whose config is gone cannot restart.
    fn check_pruning(&self, run: &Run, name: &str) -> Verdict {
        let store = run.world.store.borrow();
        let key = (Kind::CONFIG_MAP, name.to_owned());
        let needs_it = |workload: &Object| {
            let is_idle = workload.kind() == Kind::DEPLOYMENT && workload.replicas() == 0;
            !is_idle && config::references(workload.template()).contains_key(&key)
        };
        require!(
            !store.all(self.setting.mover.kind()).any(needs_it),
            "P1: configmap/{name} was deleted while a workload needs it"
        );
        Ok(())
    }
}
