//! What must be true of each write of ours, as it lands.

use super::*;

impl Promises {
    /// The most pods and weight that the user has allowed this release, under any plan it has had.
    pub(super) fn allowance(&self, release: &Release) -> (u32, u64) {
        let (replicas, passed) = (
            self.most_replicas.get(),
            self.passed
                .borrow()
                .get(&release.number)
                .copied()
                .unwrap_or(0),
        );
        let plans = self.plans.borrow();
        // An edited plan goes on with its first step that is larger than the one passed.
        let reached = plans
            .iter()
            .filter_map(|plan| plan.get(passed.checked_sub(1)?))
            .map(|it| it.weight(replicas))
            .max();
        let of_plan = |plan: &Vec<Step>| {
            let next = plan
                .iter()
                .position(|step| Some(step.weight(replicas)) > reached)
                .unwrap_or(plan.len() - 1)
                .max(passed);
            let step = plan.get(next).filter(|_| release.pace != Pace::Recall);
            let pods = |step: &Step| {
                if self.mover.is_full_size() {
                    replicas
                } else {
                    step.pods(replicas)
                }
            };
            let weight = |step: &Step| {
                if self.is_a_switch {
                    0
                } else {
                    step.weight(replicas).get().into()
                }
            };
            step.map_or((replicas, 100), |step| (pods(step), weight(step)))
        };
        plans
            .iter()
            .map(of_plan)
            .fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    }

    /// P2, P3, P6 and P8, as each write of ours lands. `after` is None for a delete.
    pub fn check_write(
        &self,
        run: &Run,
        writer: &str,
        before: Option<&Object>,
        after: Option<&Object>,
    ) {
        let Some(kind) = before
            .or(after)
            .map(Object::kind)
            .filter(|kind| *kind != Kind::LEASE)
        else {
            return;
        };
        let record = run.record();
        if let Some(map) = before.or(after).filter(|_| kind == Kind::CONFIG_MAP) {
            return match after {
                _ if map.name() == "web.rollout" => self.check_record(run, record),
                None => self.check_pruning(run, map.name()),
                Some(_) => {}
            };
        }
        self.check_writer(run, writer, kind, before.is_some(), record.as_ref());
        // Until the fence stands, a write that was decided before a rollback may still land.
        let status = record.as_ref().map(|it| &it.status);
        let open = status.and_then(|status| {
            status.release.as_ref().filter(|it| {
                it.ending.is_none()
                    || status.fenced != status.epoch
                    || status.driver.as_ref().is_some_and(|it| it.name == writer)
            })
        });
        let (pods, weight) = open.map_or((0, 0), |release| self.allowance(release));
        match kind {
            _ if kind == run.world.router.kind() => {
                let written = before.or(after).is_some_and(|it| it.name() == "web");
                self.require(kind != Kind::INGRESS || !written, || {
                    format!("P5: {writer} wrote the user's Ingress")
                });
                let (old, new) = (
                    before.map_or(0, canary_weight),
                    after.map_or(0, canary_weight),
                );
                let store = run.world.store.borrow();
                let slices = store
                    .all(Kind::ENDPOINT_SLICE)
                    .filter(|it| it.label(SERVICE_NAME) == Some("web-canary"));
                let mut pods = slices
                    .flat_map(|it| items(&it["endpoints"]))
                    .filter_map(|it| store.get(Kind::POD, text(&it["targetRef"]["name"])));
                if new > old {
                    self.require_hook(run, "beforetraffic");
                    self.weight_since.set(run.world.clock.now());
                }
                let honest = new <= old || pods.all(|pod| pod.label(marks::STABLE).is_none());
                self.require(honest || !run.schedule.events.is_empty(), || {
                    format!(
                        "P1: {writer} gave weight to a canary Service that leads to stable pods"
                    )
                });
                self.require(new <= old.max(weight), || {
                    format!("P2: {writer} raised the weight to {new}%, with {weight}% allowed")
                });
            }
            Kind::REPLICA_SET => {
                let (old, new) = (
                    before.map_or(0, Object::replicas),
                    after.map_or(0, Object::replicas),
                );
                // In place, stable is steered too, and `check_pods` sees what comes of it.
                let is_ours = |it: &Object| it.label(marks::ROLLOUT).is_some();
                let steered = self.mover == Mover::Steering && !before.is_some_and(is_ours);
                let ceiling = self.replicas.get() + self.replicas.get().div_ceil(4);
                if self.mover == Mover::Steering
                    && !steered
                    && new + 2 == old
                    && 2 * old == ceiling + 1
                {
                    self.crossed_a_tie.set(true);
                }
                self.require(steered || new <= old.max(pods), || {
                    format!("P2: {writer} asked for {new} pods, with {pods} allowed")
                });
                let handed_over = before.is_some_and(is_ours)
                    && after.is_some_and(|it| {
                        !is_ours(it) || (it.controller().is_some() && self.mover != Mover::Steering)
                    });
                let committed =
                    open.is_some_and(|it| it.stage >= Stage::Commit && it.ending.is_none());
                let bypassed = self.mover == Mover::Steering
                    && status.is_some_and(|it| it.stable_revision.is_none());
                self.require(
                    !handed_over || bypassed || (committed && weight == 100),
                    || format!("P3: {writer} handed over before the commit point"),
                );
                let stable = before.is_some_and(|it| {
                    it.controller().is_some()
                        && status.is_some_and(|status| {
                            status.stable_revision.as_ref() == Some(it.revision())
                        })
                });
                self.require(!stable || steered || new >= old || run.may_bypass(), || {
                    format!("P3: {writer} shrank stable from {old} to {new}")
                });
            }
            Kind::DEPLOYMENT | Kind::DAEMON_SET if self.mover.has_primary() => {
                if let Some(change) = before.zip(after) {
                    self.check_primary(run, record.as_ref(), open, change);
                }
            }
            Kind::SERVICE if run.schedule.setting.is_a_switch() => {
                let switched = |it: &Object| {
                    it.name() == "web" && !it["spec"]["selector"][marks::RELEASE].is_null()
                };
                self.require(
                    before.is_some_and(switched) || !after.is_some_and(switched) || weight == 100,
                    || format!("P2: {writer} switched the Service before the last gate"),
                );
            }
            Kind::SERVICE
                if run.schedule.setting.traffic != Traffic::Marker
                    || run.world.router == Router::Subsets =>
            {
                self.require(
                    before.or(after).is_some_and(|it| it.name() != "web"),
                    || format!("P5: {writer} wrote a Service that needs no write"),
                );
            }
            _ => {}
        }
    }

    fn check_writer(
        &self,
        run: &Run,
        writer: &str,
        kind: Kind,
        existed: bool,
        record: Option<&Record>,
    ) {
        // Creates cannot be fenced, and are inert. A late label on a pod harms nothing.
        let fenced = record
            .map(|it| &it.status)
            .filter(|it| it.fenced == it.epoch && existed && kind != Kind::POD);
        let named = fenced
            .and_then(|it| it.driver.as_ref())
            .is_none_or(|it| it.name == writer);
        self.require(named, || {
            format!("P4: {writer} wrote a {} behind the fence", kind.name)
        });
        let feeding = run.canary_weight() > self.residual.get().max(self.residual(run));
        let jumped = self.withdraw_by.get().is_some() && feeding && writer.starts_with("rollback");
        self.require(!jumped, || {
            format!("P7: the rollback wrote a {} before the route", kind.name)
        });
    }

    fn check_record(&self, run: &Run, record: Option<Record>) {
        let now = run.world.clock.now();
        let (Some(old), Some(new)) = (self.last_record.replace(record.clone()), record) else {
            return;
        };
        if old.status.driver != new.status.driver {
            self.driver_since.set(now);
        }
        if let (Some(from), Some(to)) = (&old.status.release, &new.status.release)
            && to.pace < Pace::Full
            && to.number == from.number
        {
            if to.passed.last() != from.passed.last() {
                self.require_hook(run, "beforerelease");
                self.require_fresh_pass(run, &new);
            }
            if (from.stage, to.stage) == (Stage::Finish, Stage::Commit) {
                self.require_hook(run, "beforefinish");
                // With no disturbance, some old pod is there to be asked about.
                if run.schedule.events.is_empty() {
                    self.require_hook(run, "beforeeviction");
                }
            }
        }
        let visit = |record: &Record| {
            record
                .status
                .release
                .as_ref()?
                .gate
                .as_ref()
                .map(|it| it.visit)
        };
        if let (Some(from), Some(to)) = (&old.status.release, &new.status.release)
            && let Some(step) = to.passed.last().filter(|it| {
                from.passed.last() != Some(it) && it.approval.is_none() && to.number == from.number
            })
        {
            let watched = now - self.driver_since.get().max(self.gate_since.get());
            self.require(step.plan.pause != Pause::Manual, || {
                format!("P6: step {} was passed with no approval", step.step)
            });
            self.require(watched >= TIMED_PAUSE, || {
                format!("P4: a timed pause ended after {watched:?} under its driver")
            });
            self.approve(to.number, step.step);
        }
        if visit(&old) != visit(&new) {
            self.gate_since.set(now);
        }
        let explained = new.status.reason != Reason::Unknown && !new.status.message.is_empty();
        self.require(explained || new.status.release.is_none(), || {
            "P8: a release in flight gives no reason".to_owned()
        });
    }
}
