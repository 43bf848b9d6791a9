//! Deeds after which requests fail, or would if a release went on.

use std::rc::Rc;

use serde_json::{Value, json};

use super::A_WHILE;
use crate::{
    api::{Record, Stage},
    clock::secs,
    model::{Kind, Object, SavedStable, json::set},
    promises::Cause,
    run::Run,
    schedule::{DOWNTIME, Selection, Victims},
    world::{self, ADDED_FIELD, image},
};

const RENAMED: &str = "app:v3-renamed";

impl Run {
    pub(super) async fn crash(&self, victims: Victims) {
        self.drain_pods();
        self.promises().excuse(self, Cause::PodsCrashed);
        self.world.set_crashing(Some(match victims {
            Victims::All => "app:",
            Victims::Old => "app:v1",
        }));
        self.world.clock.sleep(DOWNTIME).await;
        self.world.set_crashing(None);
    }

    pub(super) async fn crash_at_rest(&self) {
        if self.completion().await {
            self.world.clock.sleep(secs(1)).await;
            self.crash(Victims::All).await;
        }
    }

    /// With no hold, Kubernetes would roll the mistake out, and nothing is promised of that.
    fn can_be_held_back(&self) -> bool {
        self.promises().is_held(self)
    }

    fn name_port_as_before(&self) {
        if self.workload().is_some_and(|it| image(&it) == RENAMED) {
            self.set_image("app:v3");
        }
    }

    pub(super) async fn rename_port(&self) {
        // A StatefulSet whose partition is down to 0 holds no pod back either.
        let is_open = |it: Object| it["spec"]["updateStrategy"]["rollingUpdate"]["partition"] == 0;
        if self.can_be_held_back() && !self.workload().is_some_and(is_open) {
            self.set_image(RENAMED);
            self.world.clock.sleep(2 * A_WHILE).await;
            self.name_port_as_before();
        }
    }

    fn patch_template(&self, template: Value) {
        let kind = self.schedule.setting.mover.kind();
        let patch = json!({"spec": {"template": template}});
        self.world
            .store
            .borrow_mut()
            .patch(kind, self.name(), &patch);
    }

    fn edit_service(&self, spec: Value) {
        self.note(|| format!("the user gives the Service {spec}"));
        let patch = json!({"spec": spec});
        let mut store = self.world.store.borrow_mut();
        store.patch(Kind::SERVICE, self.name(), &patch);
        self.promises().service_edit = Some(patch);
    }

    pub(super) async fn retarget(self: &Rc<Self>, by: Selection, goes_back: bool) {
        if !self.can_be_held_back() {
            return;
        }
        self.drain_pods();
        self.promises().excuse(self, Cause::ServiceRetargeted);
        let before = match by {
            Selection::Label => {
                self.patch_template(json!({"metadata": {"labels": {"tier": "new"}}}));
                self.set_image("app:v3");
                self.edit_service(json!({"selector": {"tier": "new"}}));
                json!({"selector": {"tier": null}})
            }
            Selection::Port => {
                self.set_image(RENAMED);
                self.edit_service(json!({"ports": world::service_ports(world::OTHER_PORT)}));
                json!({"ports": world::service_ports(world::PORT)})
            }
        };
        self.world.clock.sleep(A_WHILE - secs(1)).await;
        // A release that is past its commit point needs the Service as it was, to end.
        let record = self.record();
        let release = record.as_ref().and_then(|it| it.status.advancing());
        if goes_back || release.is_some_and(|it| it.stage >= Stage::Commit && it.images == "app:v2")
        {
            self.spawn_rollback();
            self.world.clock.sleep(A_WHILE / 2).await;
            self.promises().excuse(self, Cause::ServiceRetargeted);
            self.edit_service(before);
            self.name_port_as_before();
        }
    }

    /// A driver notes what is stable just after it has first held the workload. Nothing is
    /// promised before that.
    async fn await_saved_template(&self) {
        let (world, watcher, setting) =
            (&self.world, self.world.new_watcher(), self.schedule.setting);
        let kinds = [setting.mover.kind(), setting.record_kind()];
        loop {
            let since = world.store.borrow().version(&kinds);
            let is_saved = |it: Object| SavedStable::of(&it).is_some();
            let is_noted =
                |it: Rc<Record>| it.status.stable_set.is_some() || setting.mover.has_primary();
            if self.workload().is_some_and(is_saved) && self.record().is_some_and(is_noted) {
                return;
            }
            world.changed(watcher, &kinds, since).await;
        }
    }

    pub(super) async fn delete_stable(&self, at_rest: bool) {
        if at_rest && self.completion().await {
            self.world.clock.sleep(secs(1)).await;
        }
        self.await_saved_template().await;
        let Some(record) = self.record() else { return };
        self.drain_pods();
        self.promises().excuse(self, Cause::StableDeleted);
        let (mover, mut store) = (self.schedule.setting.mover, self.world.store.borrow_mut());
        if mover.has_primary() {
            return store.remove(mover.kind(), &self.schedule.setting.primary_name());
        }
        for set in store.list(Kind::REPLICA_SET) {
            if Some(set.revision()) == record.status.stable_revision.as_ref() {
                store.remove(Kind::REPLICA_SET, set.name());
            }
        }
    }

    pub(super) async fn mutate_templates(&self, at_once: bool) {
        self.await_saved_template().await;
        let mut store = self.world.store.borrow_mut();
        store.mutates = true;
        for kind in [Kind::DEPLOYMENT, Kind::REPLICA_SET] {
            for object in store.list(kind).iter().filter(|_| at_once) {
                store.edit(kind, object.name(), |it| set(it, &ADDED_FIELD, "standard"));
            }
        }
    }

    fn spawn_rollback(self: &Rc<Self>) {
        let run = self.clone();
        let rollback = async move { run.roll_back(false).await };
        self.world.clock.spawn(rollback);
    }

    pub(super) async fn mistype_node_selector(self: &Rc<Self>) {
        if !self.can_be_held_back() {
            return;
        }
        self.drain_pods();
        self.promises().scaling(self, 0);
        self.patch_template(json!({"spec": {"nodeSelector": {"pool": "typo"}}}));
        self.set_image("app:v3");
        self.world.clock.sleep(A_WHILE).await;
        self.promises()
            .scaling(self, self.schedule.setting.replicas);
        self.roll_back(false).await;
        // Past the commit point, that rolled back the release before this change.
        if self.workload().is_some_and(|it| image(&it) == "app:v3") {
            self.roll_back(false).await;
        }
    }
}
