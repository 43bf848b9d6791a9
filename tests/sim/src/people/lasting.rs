//! Deeds that could keep a release from its checks, from its deadline, or from the way back.

use std::{rc::Rc, time::Duration};

use serde_json::json;

use crate::{
    api::{Outcome, Pace},
    clock::secs,
    engine::requests::Command,
    model::{Freeze, Kind, json::put, marks},
    process::Process,
    run::Run,
    schedule::{FOR_GOOD, Flaw, SETTLE},
    world::{has_port, routers},
};

const SCALE_EVERY: Duration = secs(30);

impl Run {
    pub(super) async fn pause_and_edit(&self) {
        self.edit_spec(|spec| spec.paused = true);
        self.world.clock.sleep(secs(1)).await;
        self.edit_plan(json!([{"weight": "15%"}, {"weight": "65%"}]));
        self.world.clock.sleep(FOR_GOOD / 2).await;
        self.edit_spec(|spec| spec.paused = false);
    }

    pub(super) async fn freeze_namespace(&self) {
        let name = if self.has_flaw(Flaw::OverlooksFreezes) {
            "unseen"
        } else {
            Freeze::NAME
        };
        let freeze = json!({"metadata": {"name": name}, "data": {"by": "user"}});
        self.world
            .store
            .borrow_mut()
            .create(Kind::CONFIG_MAP, freeze);
        self.promises().frozen_since = Some(self.now());
        self.world.clock.sleep(FOR_GOOD / 2).await;
        self.promises().frozen_since = None;
        self.world.store.borrow_mut().remove(Kind::CONFIG_MAP, name);
    }

    pub(super) fn oom_kill(&self) {
        let record = self.record();
        let Some(release) = record.as_ref().and_then(|it| it.status.advancing()) else {
            return;
        };
        let exit = json!({"reason": "OOMKilled", "exitCode": 137});
        let container = json!({"name": "app", "restartCount": 1, "state": {"running": {}}, "lastState": {"terminated": exit}});
        let patch = json!({"status": {"containerStatuses": [container]}});
        let mut pods = self.world.store.borrow().list(Kind::POD);
        pods.retain(|pod| pod.label(marks::RELEASE) == Some(&release.hash));
        for pod in pods {
            self.promises().crashing(release, &pod);
            if !self.has_flaw(Flaw::OverlooksCrashes) {
                let mut store = self.world.store.borrow_mut();
                store.patch(Kind::POD, pod.name(), &patch);
            }
        }
    }

    pub(super) async fn keep_scaling(&self) {
        let (replicas, until) = (self.schedule.setting.replicas, self.now() + FOR_GOOD);
        while self.now() < until {
            for replicas in [replicas + 1, replicas] {
                self.scale(replicas);
                self.world.clock.sleep(SCALE_EVERY).await;
            }
        }
    }

    pub(super) async fn keep_rewriting_route(&self) {
        let (kind, until) = (self.world.router.kind(), self.now() + FOR_GOOD);
        while self.now() < until {
            for hostnames in [Some(json!(["shop.example"])), None] {
                let edit = |route: &mut _| put(route, &["spec", "hostnames"], hostnames);
                self.world.store.borrow_mut().edit(kind, self.name(), edit);
                self.world.clock.sleep(SETTLE * 9 / 10).await;
            }
        }
    }

    /// Nobody sends traffic to a Service that leads nowhere.
    pub(super) fn lower_weight(&self, percent: u64) {
        let slices = self.world.store.borrow().list(Kind::ENDPOINT_SLICE);
        let is_served = slices.iter().any(|slice| {
            slice.label(crate::model::slice::SERVICE_NAME) == Some(self.name()) && has_port(slice)
        });
        if is_served && self.canary_weight() > percent.max(1) {
            self.promises().lowering_weight(self, percent);
            let mut store = self.world.store.borrow_mut();
            routers::set_weight(&mut store, self.world.router, self.name(), percent);
        }
    }

    /// Waits for the first release to end. True if it was completed, and no other has begun.
    pub(super) async fn completion(&self) -> bool {
        let (world, watcher) = (&self.world, self.world.new_watcher());
        let records = [self.schedule.setting.record_kind()];
        loop {
            let since = world.store.borrow().version(&records);
            let Some(record) = self.record() else {
                return false;
            };
            if let Some(past) = record.status.history.last() {
                return past.outcome == Outcome::Completed
                    && past.images != "app:v1"
                    && record.status.release.is_none();
            }
            world.changed(watcher, &records, since).await;
        }
    }

    pub(super) async fn undo(self: &Rc<Self>, paused: bool) {
        if !self.completion().await {
            return;
        }
        self.promises().undoing(self);
        if paused {
            self.edit_spec(|spec| spec.paused = true);
        }
        self.set_image("app:v1");
        let mut process = Process::new(self, "user", Duration::ZERO);
        if let Some(revision) = process.read_revision().await {
            let command = if self.has_flaw(Flaw::ForgetsUndo) {
                let pace = Pace::NoPauses;
                Command::Release { revision, pace }
            } else {
                Command::Undo { revision }
            };
            process.ask(&command).await;
        }
        if paused {
            self.world.clock.sleep(FOR_GOOD).await;
            self.edit_spec(|spec| spec.paused = false);
        }
    }
}
