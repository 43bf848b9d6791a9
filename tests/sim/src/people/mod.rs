//! The user, who approves every gate in the end, and everything that others do in a run.

mod groups;
mod lasting;
mod outages;
mod weights;

use std::{rc::Rc, time::Duration};

use serde_json::{Value, json};

use crate::{
    api::{Phase, Reason, Record, Spec},
    clock::secs,
    engine::{
        Seen,
        requests::{self, Command},
    },
    model::{
        Kind, Pod, Snapshot,
        json::{put, remove, set},
        marks,
    },
    process::Process,
    promises::Cause,
    run::Run,
    schedule::{DEADLINE, Deed, Flaw, Metrics, Mover, Router, SETTLE, Setting, Storage, Traffic},
    world::{self, image},
};

pub const TIMED_PAUSE: Duration = secs(20);
const A_WHILE: Duration = secs(25);

fn new_image(setting: &Setting) -> &'static str {
    if setting.broken {
        "app:v2-neverready"
    } else {
        "app:v2"
    }
}

/// Weights need a router where the Service is the switch.
fn plan(setting: &Setting, mut steps: Value) -> Value {
    for step in steps
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|_| setting.is_a_switch())
    {
        let weight = remove(step, &["weight"]);
        put(
            step,
            &["replicas"],
            weight.filter(|_| !setting.mover.is_full_size()),
        );
    }
    steps
}

fn steps(setting: &Setting) -> Value {
    let pause = if setting.timed {
        format!("{}s", TIMED_PAUSE.as_secs())
    } else {
        "manual".to_owned()
    };
    let all = [
        json!({"weight": "10%"}),
        json!({"weight": "60%", "pause": pause}),
        json!({"weight": "65%"}),
    ];
    json!(all[..setting.steps])
}

pub fn spec(setting: &Setting) -> Spec {
    let style = match setting.mover {
        Mover::Canary => "Canary",
        Mover::BlueGreen => "BlueGreen",
        Mover::Primary | Mover::PrimaryDaemonSet => "Primary",
        _ => "InPlace",
    };
    let mut spec = json!({
        "workloadRef": {"kind": setting.mover.kind().name, "name": setting.name},
        "style": style,
        "onFailure": "Rollback",
        "steps": steps(setting),
        "progressDeadline": format!("{}s", DEADLINE.as_secs()),
    });
    if setting.traffic != Traffic::NoRouter {
        spec["traffic"] =
            json!({"service": setting.name, "settle": format!("{}s", SETTLE.as_secs())});
        json_patch::merge(&mut spec["traffic"], &setting.router.traffic(setting.name));
        if setting.selects {
            json_patch::merge(&mut spec["steps"][0], &setting.router.selection());
        }
    }
    spec["steps"] = plan(setting, spec["steps"].take());
    if setting.is_a_switch() {
        spec["traffic"] =
            json!({"service": setting.name, "settle": format!("{}s", SETTLE.as_secs())});
    }
    if setting.traffic == Traffic::IsolationLabel {
        spec["traffic"]["isolationLabel"] = json!("track");
    }
    if setting.group.is_some() {
        spec["group"] = json!("shop");
    }
    if setting.on_change {
        spec["hold"] = json!("OnChange");
    }
    if setting.pod_labels {
        let canary = json!({"role": "canary", "new": "true"});
        spec["podLabels"] = json!({"canary": canary, "stable": {"role": "stable"}});
    }
    if setting.other_service {
        spec["traffic"]["otherServices"] = json!([OTHER_SERVICE]);
    }
    if setting.metrics != Metrics::Unchecked {
        spec["checks"] = crate::promises::checks(setting.metrics);
    }
    serde_json::from_value(spec).expect("a valid spec")
}

pub fn manifests(setting: &Setting) -> Vec<(Kind, Value)> {
    let mut manifests = world::manifests(
        setting.name,
        setting.mover.kind(),
        setting.replicas,
        setting.router,
    );
    if setting.mover.has_primary() {
        let volumes = json!([{"name": "settings", "configMap": {"name": setting.name}}]);
        set(
            &mut manifests[0].1,
            &["spec", "template", "spec", "volumes"],
            volumes,
        );
    }
    if setting.traffic == Traffic::IsolationLabel {
        set(
            &mut manifests[0].1,
            &["spec", "template", "metadata", "labels", "track"],
            "live",
        );
        set(&mut manifests[1].1, &["spec", "selector", "track"], "live");
    }
    manifests
}

pub const OTHER_SERVICE: &str = "web-internal";

pub fn other_service(setting: &Setting) -> Option<(Kind, Value)> {
    let (kind, mut service) = manifests(setting).swap_remove(1);
    set(&mut service, &["metadata", "name"], OTHER_SERVICE);
    setting.other_service.then_some((kind, service))
}

/// The target of the autoscaler in [`neighbours`].
pub const MEMORY_TARGET: u32 = 60;

pub fn neighbours(setting: &Setting) -> Vec<(Kind, Value)> {
    if !setting.neighbours {
        return Vec::new();
    }
    let target = json!({"type": "Utilization", "averageUtilization": MEMORY_TARGET});
    let autoscaler = json!({
        "scaleTargetRef": {"kind": "Deployment", "name": setting.name},
        "minReplicas": 1,
        "maxReplicas": 99,
        "metrics": [{"type": "Resource", "resource": {"name": "memory", "target": target}}],
    });
    let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": setting.name}}});
    let manifest = |spec| json!({"metadata": {"name": setting.name}, "spec": spec});
    vec![
        (Kind::AUTOSCALER, manifest(autoscaler)),
        (Kind::DISRUPTION_BUDGET, manifest(budget)),
    ]
}

pub fn config(setting: &Setting) -> Option<(Kind, Value)> {
    let config = json!({"metadata": {"name": setting.name}, "data": {"colour": "red"}});
    setting
        .mover
        .has_primary()
        .then_some((Kind::CONFIG_MAP, config))
}

impl Run {
    /// From now on pods serve for `settle` after they are told to stop, as P1 assumes. Until
    /// somebody else stops pods that have traffic, a release must do without that where it can.
    fn drain_pods(&self) {
        self.world.drain.set(SETTLE);
    }

    fn set_image(&self, image: &str) {
        self.note(|| format!("the user applies {image}"));
        let patch =
            json!({"spec": {"template": {"spec": {"containers": world::containers(image)}}}});
        let kind = self.schedule.setting.mover.kind();
        self.world
            .store
            .borrow_mut()
            .patch(kind, self.name(), &patch);
        if !self.promises().is_held(self) {
            self.drain_pods();
        }
        self.promises().applied(self);
    }

    fn edit_spec(&self, change: impl FnOnce(&mut Spec)) {
        let Some(record) = self.record() else { return };
        let mut spec = record.spec.clone();
        change(&mut spec);
        if spec.steps != record.spec.steps {
            self.promises().plan_edited(self, &spec);
        }
        if self.has_flaw(Flaw::KeepsGate) {
            self.hide_plan_edit(&record, &spec);
        }
        let mut store = self.world.store.borrow_mut();
        if self.schedule.setting.storage == Storage::ConfigMap {
            let patch = json!({"data": {"spec": json!(spec).to_string()}});
            store.patch(
                Kind::CONFIG_MAP,
                &self.schedule.setting.config_map_name(),
                &patch,
            );
        } else {
            store.edit(Kind::ROLLOUT, self.name(), |it| it["spec"] = json!(spec));
        }
    }

    fn edit_plan(&self, steps: Value) {
        // A smaller step stops some of the pods behind the canary Service.
        self.drain_pods();
        let steps = plan(&self.schedule.setting, steps);
        self.edit_spec(|spec| spec.steps = serde_json::from_value(steps).expect("valid steps"));
    }

    fn scale(&self, replicas: u32) {
        self.drain_pods();
        self.promises().scaling(self, replicas);
        let Some(serving) = self.serving() else {
            return;
        };
        let mut store = self.world.store.borrow_mut();
        match serving.kind() {
            Kind::DAEMON_SET => world::set_nodes(&mut store, replicas),
            kind => drop(store.patch(
                kind,
                serving.name(),
                &json!({"spec": {"replicas": replicas}}),
            )),
        }
    }

    async fn ask(self: &Rc<Self>, command: &Command) -> bool {
        let mut process = Process::new(self, "user", Duration::ZERO);
        process.ask(command).await
    }

    /// Ships the new revision once the workload is held, then answers whatever waits for a person.
    pub async fn be_the_user(self: Rc<Self>, setting: Setting) {
        let (world, watcher) = (&self.world, self.world.new_watcher());
        // The members of a group are changed together.
        let mut shipped = setting.group.is_some();
        let records = [setting.record_kind()];
        loop {
            let since = world.store.borrow().version(&records);
            let Some(record) = self.record() else { return };
            let status = &record.status;
            if !shipped && status.stable_revision.is_some() {
                shipped = true;
                self.set_image(new_image(&setting));
            }
            let gate = status.release.as_ref().and_then(|it| {
                Some((it, it.gate.as_ref().filter(|gate| gate.approval.is_none())?))
            });
            // Going on is one way out of an outage that only a person can end.
            let is_outage = (status.phase, status.reason) == (Phase::Stalled, Reason::NotServing);
            match (status.phase, gate) {
                (phase, Some((release, gate)))
                    if phase == Phase::WaitingForApproval || is_outage =>
                {
                    if is_outage {
                        world.clock.sleep(A_WHILE).await;
                    }
                    world.clock.sleep(self.some_ms(100..3000)).await;
                    if !self.needs_approval(gate.visit) {
                        continue;
                    }
                    let command = Command::Approve {
                        revision: release.revision.clone(),
                        visit: gate.visit,
                    };
                    self.promises().approve(release, gate.visit);
                    self.last_approval.replace(Some(command.clone()));
                    self.spawn_ask(command);
                    world.clock.sleep(secs(1)).await;
                    continue;
                }
                (Phase::Stalled, _)
                    if status.release.as_ref().is_some_and(|it| it.stall.is_some()) =>
                {
                    world.clock.sleep(A_WHILE).await;
                    self.spawn_ask(Command::Continue);
                    continue;
                }
                _ => world.changed(watcher, &records, since).await,
            }
        }
    }

    /// In a process of its own, which a fault may kill.
    fn spawn_ask(self: &Rc<Self>, command: Command) {
        let run = self.clone();
        self.world.clock.spawn(async move {
            run.ask(&command).await;
        });
    }

    async fn roll_back(self: &Rc<Self>, and_leave: bool) {
        let Some(record) = self.record() else { return };
        let seen = Seen::new(
            Record::clone(&record),
            Snapshot::new(
                self.workload()
                    .into_iter()
                    .chain(self.get(Kind::CONFIG_MAP)),
            ),
        );
        let Some(revision) =
            requests::subject(&record, seen.workload()).filter(|_| !record.status.is_recalling())
        else {
            return;
        };
        let mut process = Process::new(self, "rollback", Duration::ZERO);
        if process
            .ask(&Command::Rollback {
                revision: revision.clone(),
            })
            .await
        {
            let restored = |seen: &Seen| {
                seen.snapshot
                    .all(self.world.router.kind())
                    .all(|it| it.annotation(marks::ORIGINAL).is_none())
            };
            process
                .drive(|seen| seen.record.status.release.is_none() || (and_leave && restored(seen)))
                .await;
        }
        process.leave().await;
    }

    pub async fn act(self: Rc<Self>, deed: Deed, setting: Setting) {
        let world = &self.world;
        let manifests = manifests(&setting);
        let ((kind, mut workload), service) = (manifests[0].clone(), &manifests[1].1);
        let ours = |kind| {
            world
                .store
                .borrow()
                .read(&crate::model::Query::labelled(kind, marks::ROLLOUT))
        };
        if let Some(namespace) = self.namespace.upgrade() {
            namespace.promises.borrow_mut().touch(&self);
        }

        match deed {
            Deed::RollbackGroup => self.roll_back_group(),
            Deed::DamageRecord => self.damage_record().await,
            Deed::FailLists => self.fail_lists().await,
            Deed::Rollback | Deed::RollbackAndLeave => {
                self.roll_back(deed == Deed::RollbackAndLeave).await
            }
            Deed::ThirdRevision => self.set_image("app:v3"),
            Deed::Revert => self.set_image("app:v1"),
            Deed::Scale(replicas) => self.scale(replicas.max(setting.mover.least_replicas())),
            Deed::ChangeConfig => {
                let patch = json!({"data": {"colour": "blue"}});
                world
                    .store
                    .borrow_mut()
                    .patch(Kind::CONFIG_MAP, self.name(), &patch);
                self.promises().applied(&self);
            }
            Deed::ScaleToZeroAndBack => {
                self.scale(0);
                world.clock.sleep(A_WHILE).await;

                self.scale(setting.replicas);
            }
            Deed::EditPlan { grow: true } => {
                self.edit_plan(json!([{"weight": "5%"}, {"weight": "40%"}, {"weight": "90%"}]))
            }
            Deed::EditPlan { grow: false } => self.edit_plan(json!([{"weight": "5%"}])),
            Deed::InsertStep => {
                self.edit_plan(json!([{"weight": "5%"}, {"weight": "10%"}, {"weight": "60%"}]))
            }
            Deed::PauseAndEdit => self.pause_and_edit().await,
            Deed::SpoilMetric => self.promises().spoil_metric(&self),
            Deed::OomKill => self.oom_kill(),
            Deed::KeepScaling => self.keep_scaling().await,
            Deed::KeepRewritingRoute => self.keep_rewriting_route().await,
            Deed::LowerWeight(percent) => self.lower_weight(percent),
            Deed::Crash(victims) => self.crash(victims).await,
            Deed::CrashAtRest => self.crash_at_rest().await,
            Deed::DeleteStable { at_rest } => self.delete_stable(at_rest).await,
            Deed::MutateTemplates { at_once } => self.mutate_templates(at_once).await,
            Deed::RenamePort => self.rename_port().await,
            Deed::Retarget { by, goes_back } => self.retarget(by, goes_back).await,
            Deed::MistypeNodeSelector => self.mistype_node_selector().await,
            Deed::Undo { paused } => self.undo(paused).await,
            Deed::Delete if setting.storage == Storage::GuardedResource => {
                world.store.borrow_mut().delete(Kind::ROLLOUT, self.name())
            }
            Deed::Delete => self.spawn_ask(Command::Delete),
            Deed::DisableForAWhile => {
                self.edit_spec(|spec| spec.disabled = true);
                world.clock.sleep(A_WHILE).await;
                self.edit_spec(|spec| spec.disabled = false);
            }
            Deed::PauseForAWhile => {
                self.edit_spec(|spec| spec.paused = true);
                world.clock.sleep(A_WHILE).await;
                self.edit_spec(|spec| spec.paused = false);
            }
            Deed::SetWeight(weight) => self.keep_at_weight(weight).await,
            Deed::StepBack => self.step_back().await,
            Deed::FreezeNamespace => self.freeze_namespace().await,
            Deed::LiftHold => {
                self.drain_pods();
                self.promises().lifting_hold(&self);
                let spec =
                    json!({"paused": null, "updateStrategy": workload["spec"]["updateStrategy"]});
                world
                    .store
                    .borrow_mut()
                    .patch(kind, self.name(), &json!({"spec": spec}));
            }
            Deed::ResetRoute => {
                self.promises().resetting_route();
                let mut store = world.store.borrow_mut();
                // A tool that prunes takes the canary Ingress.
                store.remove(Kind::INGRESS, &setting.canary_name());
                store.edit(manifests[2].0, self.name(), |it| {
                    it["spec"] = manifests[2].1["spec"].clone()
                });
            }
            // Subsets do the Service's work.
            Deed::ResetService if setting.router == Router::Subsets => {
                self.promises().excuse(&self, Cause::SubsetsDeleted);
                world
                    .store
                    .borrow_mut()
                    .edit(manifests[3].0, self.name(), |it| {
                        it["spec"] = manifests[3].1["spec"].clone()
                    });
            }
            Deed::ResetService => {
                self.drain_pods();
                let reset = |it: &mut Value| it["spec"] = service["spec"].clone();
                world
                    .store
                    .borrow_mut()
                    .edit(Kind::SERVICE, self.name(), reset);
            }
            Deed::DeleteCanarySet => {
                for set in ours(Kind::REPLICA_SET) {
                    let mut pods = world.store.borrow().list(Kind::POD);
                    pods.retain(|pod| pod.controller() == Some(set.uid()));
                    self.drain_pods();
                    self.promises().losing(&self, &pods);
                    world
                        .store
                        .borrow_mut()
                        .remove(Kind::REPLICA_SET, set.name());
                }
            }
            Deed::DeleteCanaryService => {
                for service in ours(Kind::SERVICE) {
                    self.promises().excuse(&self, Cause::CanaryServiceDeleted);
                    world
                        .store
                        .borrow_mut()
                        .remove(Kind::SERVICE, service.name());
                }
            }
            Deed::KillCanaryPods => {
                let mut pods = world.store.borrow().list(Kind::POD);
                pods.retain(|pod| image(pod) != "app:v1" && Pod::new(pod).is_ready());
                if !pods.is_empty() {
                    self.promises().losing(&self, &pods);
                }
                for pod in pods {
                    self.promises()
                        .excuse(&self, Cause::PodKilled(pod.uid().to_owned()));
                    world.store.borrow_mut().remove(Kind::POD, pod.name());
                }
            }
            Deed::RecreateWorkload => {
                let Some(old) = self.serving() else { return };
                if kind != Kind::DAEMON_SET {
                    workload["spec"]["replicas"] = json!(old.replicas());
                }
                world.store.borrow_mut().remove(kind, self.name());
                world.store.borrow_mut().create(kind, workload);
                self.drain_pods();
                self.promises().recreated(&self);
            }
            Deed::RepeatApproval => self
                .last_approval
                .borrow()
                .iter()
                .for_each(|command| self.spawn_ask(command.clone())),
        }
    }

    pub fn store_record(&self, spec: &Spec) {
        let mut store = self.world.store.borrow_mut();
        if self.schedule.setting.storage == Storage::ConfigMap {
            let metadata = json!({"name": self.schedule.setting.config_map_name(), "labels": {(marks::RECORD): "true"}});
            let data = json!({"format": "1", "spec": json!(spec).to_string()});
            store.create(
                Kind::CONFIG_MAP,
                json!({"metadata": metadata, "data": data}),
            );
        } else {
            store.create(
                Kind::ROLLOUT,
                json!({"metadata": {"name": self.name()}, "spec": spec}),
            );
        }
    }
}
