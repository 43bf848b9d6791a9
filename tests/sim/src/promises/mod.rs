//! The promises, as an observer who knows only what the user asked for would check them.

mod checks;
mod end;
mod pods;
mod writes;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

pub use checks::checks;
use serde_json::Value;

use crate::{
    api::{Pace, Pause, Reason, Record, Release, Revision, Spec, Stage, Step},
    clock::secs,
    model::{Kind, Object, Selector, json::*, marks, slice::SERVICE_NAME},
    people::TIMED_PAUSE,
    run::Run,
    schedule::{Deed, Event, Fault, Mover, Router, SETTLE, Setting, Traffic},
    world::routers::{canary_weight, targets},
};

/// Time enough for a driver to mend what somebody else broke, once no fault holds it up.
const MENDING: Duration = secs(90);

pub struct Promises {
    broken: RefCell<Option<String>>,
    plans: RefCell<Vec<Vec<Step>>>,
    mover: Mover,
    is_a_switch: bool,
    /// Going back from one more new pod than old, steering can only take two at once.
    crossed_a_tie: Cell<bool>,
    replicas: Cell<u32>,
    least_replicas: Cell<u32>,
    most_replicas: Cell<u32>,
    /// For each release, the last step whose gate a person approved, or whose pause ran its time.
    passed: RefCell<BTreeMap<u64, usize>>,
    /// Since when the record has named its driver, and since when it has been at its gate.
    driver_since: Cell<Duration>,
    gate_since: Cell<Duration>,
    last_record: RefCell<Option<Record>>,
    /// Somebody else has broken something, and requests may fail until then.
    excused_until: Cell<Duration>,
    unattended_until: Cell<Duration>,
    /// A rollback was accepted, so the routes must be restored by then.
    withdraw_by: Cell<Option<(Duration, u64)>>,
    /// The weight that may stay until then.
    residual: Cell<u64>,
    rejected: RefCell<Vec<Revision>>,
    checked: Cell<((u64, u64), bool)>,
    /// When each driver last measured a pass, when each webhook was last called, and when the weight last changed.
    passes: RefCell<BTreeMap<String, Duration>>,
    hooks: RefCell<BTreeMap<String, Duration>>,
    weight_since: Cell<Duration>,
}

impl Run {
    fn has(&self, wanted: impl Fn(Deed) -> bool) -> bool {
        self.schedule
            .events
            .iter()
            .any(|(_, event)| matches!(event, Event::Deed(deed) if wanted(*deed)))
    }

    fn has_faults(&self) -> bool {
        self.schedule
            .events
            .iter()
            .any(|(_, event)| matches!(event, Event::Fault(_)))
    }

    fn marks_by_hand(&self) -> bool {
        let Setting { mover, traffic, .. } = self.schedule.setting;
        matches!(mover, Mover::StatefulSet | Mover::DaemonSet) && traffic == Traffic::Marker
    }

    /// Scaled down, a steered Deployment shares its pods out in proportion, which may leave stable none.
    fn may_lose_stable(&self) -> bool {
        let Setting { mover, traffic, .. } = self.schedule.setting;
        self.marks_by_hand()
            || ((mover, traffic) == (Mover::Steering, Traffic::Marker)
                && self.has(|it| it == Deed::Scale(1)))
    }

    /// Whether Kubernetes itself may have rolled a revision out, which is no doing of ours.
    fn may_bypass(&self) -> bool {
        self.has(|deed| {
            matches!(
                deed,
                Deed::LiftHold
                    | Deed::DisableForAWhile
                    | Deed::Delete
                    | Deed::RecreateWorkload
                    | Deed::ScaleToZeroAndBack
            )
        })
    }
}

impl Promises {
    pub fn new(spec: &Spec, setting: &Setting) -> Self {
        Self {
            broken: RefCell::default(),
            plans: RefCell::new(vec![spec.steps.clone().unwrap_or_default()]),
            mover: setting.mover,
            crossed_a_tie: Cell::default(),
            is_a_switch: setting.is_a_switch(),
            replicas: Cell::new(setting.replicas),
            least_replicas: Cell::new(setting.replicas),
            most_replicas: Cell::new(setting.replicas),
            passed: RefCell::default(),
            driver_since: Cell::default(),
            gate_since: Cell::default(),
            last_record: RefCell::default(),
            excused_until: Cell::default(),
            unattended_until: Cell::default(),
            withdraw_by: Cell::default(),
            residual: Cell::default(),
            rejected: RefCell::default(),
            checked: Cell::default(),
            passes: RefCell::default(),
            hooks: RefCell::default(),
            weight_since: Cell::default(),
        }
    }

    pub fn broken(&self) -> Option<String> {
        self.broken.borrow().clone()
    }

    fn require(&self, kept: bool, broken: impl FnOnce() -> String) {
        if !kept {
            self.broken.borrow_mut().get_or_insert_with(broken);
        }
    }

    pub fn plan_edited(&self, spec: &Spec) {
        self.plans
            .borrow_mut()
            .push(spec.steps.clone().unwrap_or_default());
    }

    pub fn scaled(&self, replicas: u32) {
        self.replicas.set(replicas);
        self.least_replicas
            .set(self.least_replicas.get().min(replicas));
        self.most_replicas
            .set(self.most_replicas.get().max(replicas));
    }

    pub fn approve(&self, release: u64, step: usize) {
        let mut passed = self.passed.borrow_mut();
        let highest = passed.entry(release).or_default();
        *highest = step.max(*highest);
    }

    pub fn disturbed(&self, run: &Run, deed: Deed) {
        let harmful = [
            Deed::ScaleToZeroAndBack,
            Deed::DeleteCanarySet,
            Deed::DeleteCanaryService,
            Deed::KillCanaryPods,
            Deed::RecreateWorkload,
        ];
        // Kubernetes may take the last marked pod, and the driver has to see that before it can mend it.
        if (run.marks_by_hand() && deed == Deed::LiftHold)
            || (run.may_lose_stable() && deed.scales())
        {
            self.unattended_until.set(
                self.unattended_until
                    .get()
                    .max(run.world.clock.now() + SETTLE + secs(1)),
            );
        }
        // A native rollout counts our pods as available, and may stop the last one that the Service selects.
        if self.mover == Mover::Steering
            && run.schedule.setting.traffic == Traffic::Marker
            && deed == Deed::LiftHold
        {
            self.unattended_until.set(run.world.clock.now() + MENDING);
        }
        let lost_subsets = deed == Deed::ResetService && run.world.router == Router::Subsets;
        if harmful.contains(&deed) || lost_subsets {
            self.excused_until.set(run.world.clock.now() + MENDING);
        }
        self.faulted(run);
    }

    /// Where pods are marked one by one, weights keep P1 only under a live driver.
    pub fn struck(&self, run: &Run, fault: Fault) {
        if run.may_lose_stable()
            && !matches!(
                fault,
                Fault::Quit | Fault::LoseReply | Fault::Throttle | Fault::Conflict
            )
        {
            self.unattended_until.set(run.world.clock.now() + MENDING);
        }
        self.faulted(run);
    }

    fn faulted(&self, run: &Run) {
        let now = run.world.clock.now();

        self.withdraw_by.set(None);
        if self.excused_until.get() > now {
            self.excused_until.set(now + MENDING);
        }
    }

    pub fn rolled_back(&self, run: &Run, before: &Record, revision: &Revision) {
        self.rejected.borrow_mut().push(revision.clone());
        let now = run.world.clock.now();
        let calm = run.schedule.events.len() == 1 && self.excused_until.get() < now;
        if let Some(release) = before
            .status
            .release
            .as_ref()
            .filter(|it| calm && it.stage < Stage::Finish)
        {
            self.residual.set(self.residual(run));
            self.withdraw_by
                .set(Some((now + Duration::from_millis(200), release.number)));
        }
    }

    /// P1 and P7, after every event. False once any promise is broken.
    pub fn check_traffic(&self, run: &Run) -> bool {
        let (world, store, now) = (&run.world, run.world.store.borrow(), run.world.clock.now());
        if let Some((_, number)) = self.withdraw_by.get().filter(|(by, _)| *by < now) {
            self.withdraw_by.set(None);
            let weight = run.canary_weight();
            self.require(
                weight <= self.residual.get().max(self.residual(run)),
                || format!("P7: release {number} still has {weight}% after its rollback"),
            );
        }
        let version = (
            store.version(&[Kind::POD, Kind::ENDPOINT_SLICE]),
            world.gateway_version.get(),
        );
        let excused = self.excused_until.get().max(self.unattended_until.get()) > now;
        let changed = self.checked.replace((version, excused)) != (version, excused);
        if changed && self.mover != Mover::Canary {
            self.check_pods(run);
        }
        if changed && !excused {
            let serves = |service: &str,
                          subset: &Value,
                          slices: &mut dyn Iterator<Item = &Object>,
                          client: &str| {
                let in_subset = |pod: &&Value| {
                    subset.is_null()
                        || store.get(Kind::POD, text(&pod["name"])).is_none_or(|it| {
                            Selector::of_labels(subset).matches(&it["metadata"]["labels"])
                        })
                };
                let slices = slices.filter(|it| it.label(SERVICE_NAME) == Some(service));
                let pods: Vec<_> = slices
                    .flat_map(|it| items(&it["endpoints"]))
                    .map(|it| &it["targetRef"])
                    .filter(in_subset)
                    .collect();
                self.require(!pods.is_empty(), || {
                    format!("P1: {client} sends requests to {service}, which has no endpoints")
                });
                let dead = pods.iter().find(|pod| {
                    store
                        .get(Kind::POD, text(&pod["name"]))
                        .is_none_or(|it| pod["uid"] != it.uid())
                });
                self.require(dead.is_none(), || {
                    format!("P1: {client} sends requests to {dead:?}, which has stopped")
                });
            };
            serves(
                "web",
                &Value::Null,
                &mut store.all(Kind::ENDPOINT_SLICE),
                "a client in the cluster",
            );
            let rules = world.gateway_subsets.borrow();
            for target in world.gateway_routes.borrow().iter().flat_map(targets) {
                let mut known = rules.iter().flat_map(|it| items(&it["spec"]["subsets"]));
                let subset = known
                    .find(|it| it["name"].as_str() == target.subset)
                    .map(|it| &it["labels"]);
                self.require(subset.is_some() == target.subset.is_some(), || {
                    format!("P1: the gateway does not know the subset of {target:?}")
                });
                let (subset, slices) = (
                    subset.unwrap_or(&Value::Null),
                    world.gateway_endpoints.borrow(),
                );
                serves(target.service, subset, &mut slices.iter(), "the gateway");
            }
        }
        self.broken.borrow().is_none()
    }
}
