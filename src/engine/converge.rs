//! Moves pods and traffic towards a goal, under one rule: weight follows ready pods, pods leave
//! after their weight, and scaffolding comes down in reverse.
//!
//! Every function here starts from the top on each pass and stops at the first thing undone.

use super::{flow::*, memory::Timer, movers::Pods, network::Network, pass::Pass};
use crate::{
    api::{Cause, Percent, Reason, Release, Side, Split, Stage, Style, When},
    model::{Object, marks},
    text::counted,
};

/// A share for the canary, beside stable at full size.
pub struct Goal {
    pub pods: u32,
    pub split: Split,
}

impl Pass<'_> {
    pub(super) fn converge(&mut self, release: &mut Release, goal: &Goal) -> Flow {
        let (inventory, canary) = (self.inventory(), &self.inventory().canary);
        // Once every pod is asked for, stable is not given a Service of its own again.
        if inventory.replaces
            && goal.pods >= inventory.desired
            && goal.pods > 0
            && !release.replacing_all_pods
        {
            (release.replacing_all_pods, release.routed) = (true, Split::NONE);
            return SAVE;
        }
        self.mend_traffic(release)?;
        if release.replacing_all_pods {
            return self.replace_all(release, goal);
        }
        if self.mover.empties_before(goal.pods) {
            return self.converge(
                release,
                &Goal {
                    pods: 0,
                    split: Split::NONE,
                },
            );
        }
        if let Some(network) = self.network {
            stop_for(
                network
                    .obstacle()
                    .or_else(|| network.objection(&goal.split)),
            )?;
            if !(network.is_a_switch() && release.routed == Split::ALL) {
                self.isolate(network)?;
            }
        }
        self.mover.admit(false)?;
        self.evicting(release, self.mover.grow(goal.pods))?;

        let mut ready = self.await_canary(release, goal);
        // The finish has been cleared by the steps, unless there were none.
        let is_checked = goal.pods > 0
            && release.is_judged()
            && (release.stage == Stage::Steps || release.step == 0);
        if ready.is_continue() && is_checked {
            ready = self.before(release, When::BeforeTraffic);
            if !matches!(ready, Flow::Continue(()) | Flow::Break(Next::Wait(..))) {
                return ready;
            }
        }
        if let Some(network) = self.network {
            let next = match ready.is_continue() {
                true => Some(goal.split.clone()),
                // Less weight needs no new pods, so it does not wait for them. New matches do.
                false if goal.split.weight < release.routed.weight => Some(Split {
                    weight: goal.split.weight,
                    ..release.routed.clone()
                }),
                false => self.interim(network, release, goal),
            };
            let go = next.is_some();
            let split = next.unwrap_or_else(|| release.routed.clone());
            self.route(network, release, &split)?;
            if go {
                self.await_acceptance(network, release)?;
                release.routed = split;
            }
        }
        ready?;
        if canary.size > goal.pods {
            self.settle(Timer::Routes, "before removing pods")?;
            self.mover.shrink(goal.pods)?;
        }
        GO_ON
    }

    /// In place, stable shrinks as the batch grows, so the weight keeps up with the ready pods.
    fn interim(&self, network: &Network, release: &Release, goal: &Goal) -> Option<Split> {
        let (inventory, settled) = (
            self.inventory(),
            self.settle(Timer::CanaryEndpoints, "").is_continue(),
        );
        let (new, old) = (
            u64::from(network.canary_endpoints),
            u64::from(inventory.stable.ready()),
        );
        let weight = Percent::share(new, new + old).min(goal.split.weight);
        (self.is(Style::InPlace)
            && !self.has_checks(release, When::BeforeTraffic)
            && settled
            // Endpoints outlast a ReplicaSet that was emptied.
            && inventory.canary.size > 0
            && weight > release.routed.weight)
            .then(|| Split {
                weight,
                headers: goal.split.headers.clone(),
                ..Split::NONE
            })
    }

    /// With no stable pod to stay, the Service leads to all pods again before the last ones are replaced.
    fn replace_all(&mut self, release: &mut Release, goal: &Goal) -> Flow {
        if let Some(network) = self
            .network
            .filter(|it| it.has_canary_service() || it.selects().is_some())
        {
            write(network.widen())?;
            self.settle(Timer::Service, "before restoring the routes")?;
            write(network.render(&Split::NONE))?;
            self.await_withdrawal(network, "before replacing the last old pods")?;
            write(network.delete_canary_service())?;
        }
        self.evicting(release, self.mover.grow(goal.pods))?;
        self.await_batch(&self.inventory().canary, goal.pods)?;
        self.mover.shrink(goal.pods)
    }

    /// What a paused or stalled release still does.
    pub(super) fn keep_safe(&mut self, release: &mut Release) -> Flow {
        let urgent = self.mend_traffic(release);
        let routed = release.routed.clone();
        let flow = match self.network {
            Some(network) if urgent.is_continue() => self.route(network, release, &routed),
            _ => urgent,
        };
        if matches!(flow, Flow::Break(Next::Wait(..))) {
            GO_ON
        } else {
            flow
        }
    }

    /// The pods that a batch of `pods` cannot do without.
    fn required(&self, pods: u32) -> u32 {
        pods.saturating_sub(self.record.spec.max_unready.of(pods))
            .max(1)
            .min(pods)
    }

    pub(super) fn await_batch(&self, side: &Pods, pods: u32) -> Flow {
        if side.available >= self.required(pods) && side.size >= pods {
            return GO_ON;
        }
        stop_for(
            side.refusal
                .as_ref()
                .map(|it| Cause::new(Reason::PodsRefused, it)),
        )?;
        let trouble = side
            .pods
            .iter()
            .filter(|pod| !pod.is_terminating())
            .find_map(|pod| pod.problem());
        let detail = trouble.map(|it| format!(" ({it})")).unwrap_or_default();
        wait(
            Reason::PodsStarting,
            format!(
                "waiting for {} to be ready{detail}",
                counted(pods, "new pod")
            ),
            Limit::Deadline,
        )
    }

    fn await_canary(&self, release: &Release, goal: &Goal) -> Flow {
        self.await_batch(&self.inventory().canary, goal.pods)?;
        let is_called = !goal.split.is_none()
            || (goal.pods > 0 && self.has_checks(release, When::BeforeTraffic));
        let Some(network) = self.network.filter(|_| is_called) else {
            return GO_ON;
        };
        if network.canary_endpoints < self.required(goal.pods) {
            let service = network.traffic.canary_service();
            return wait(
                Reason::EndpointsPending,
                format!("waiting for the new pods to be endpoints of service/{service}"),
                Limit::Deadline,
            );
        }
        if release.routed.is_none() {
            self.settle(
                Timer::CanaryEndpoints,
                "before sending traffic to the canary",
            )
        } else {
            GO_ON
        }
    }

    /// Moves the Service to the new pods, restores the routes, and hands the pods to the workload.
    pub(super) fn commit(&mut self, release: &mut Release, workload: &Object) -> Flow {
        let inventory = self.inventory();
        if inventory.desired == 0 || inventory.canary.ready() == 0 || inventory.canary.size == 0 {
            release.stage = Stage::Finish;
            release.routed = Split::NONE;
            return self.save(
                Reason::CanaryLost,
                "the new pods went away before the hand-over; the old ones serve",
            );
        }
        let size = self.mover.full_size();
        if self.is(Style::Primary) {
            // The canary keeps all traffic while the primary rolls.
            self.converge(
                release,
                &Goal {
                    pods: size,
                    split: Split::ALL,
                },
            )?;
            return self.mover.hand_over();
        }
        self.mover.admit(true)?;
        self.mover.grow(size)?;
        self.mover.shrink(size)?;
        if let Some(network) = self.network {
            stop_for(network.missing_service())?;
            self.select(network, Side::Canary)?;
            self.await_new_endpoints(network)?;
            let next = if network.is_a_switch() {
                "removing the old pods"
            } else {
                "restoring the routes"
            };
            self.settle(Timer::Service, &format!("before {next}"))?;
            write(network.render(&Split::NONE))?;
            self.await_withdrawal(network, "before removing the old pods")?;
        }
        self.await_batch(&inventory.canary, size)?;
        self.require_observed(workload)?;
        self.mover.hand_over()
    }

    /// After the hand-over: the old pods go, then the scaffolding.
    pub(super) fn retire(&self) -> Flow {
        if self.is(Style::Primary) {
            return self.withdraw();
        }
        self.mover.remove_intruders()?;
        self.await_exit(self.inventory().others_running, "old")?;
        self.take_down()
    }

    /// Gives all traffic to stable and removes everything of ours. At rest it finds nothing to do,
    /// unless a late write of an earlier driver has landed.
    pub(super) fn withdraw(&self) -> Flow {
        let inventory = self.inventory();
        let whole = self
            .record
            .status
            .release
            .as_ref()
            .is_some_and(|it| it.replacing_all_pods);
        let has_canary = inventory.canary.size > 0 || !inventory.canary.pods.is_empty();
        if let Some(network) = self.network {
            if inventory.workload.is_none()
                || (self.status.stable_revision.is_none() && !self.is_parked())
            {
                // There is no stable side left to narrow the Service to.
                write(network.widen())?;
            } else if (inventory.canary.size > 0 || (inventory.replaces && network.selects().is_some()))
                // A Service that was restored while new pods run stays so.
&& (!(whole || inventory.cannot_revert_pods) || network.selects().is_some())
&& (inventory.stable.ready() > 0 || network.selects() != Some(Side::Canary))
            {
                self.narrow_again(network)?;
            }
            // Scaled to zero and back, a steered Deployment may have revived only the new side.
            if self.is(Style::InPlace) && !inventory.replaces && inventory.stable.size == 0 {
                self.mover.shrink(0)?;
            }
            let residual = self.residual(network);
            if !residual.is_none() {
                write(network.render(&residual))?;
                self.mover.shrink(inventory.desired / 2)?;
            }
            self.await_stable()?;
            write(network.render(&Split::NONE))?;
            if has_canary && (!whole || network.has_canary_service()) {
                self.await_withdrawal(network, "before removing the new pods")?;
                self.settle(Timer::Service, "before removing the new pods")?;
            }
        }
        // In place, taking the new pods away is what brings the old ones back.
        if !self.is(Style::InPlace) {
            self.await_stable()?;
        }
        self.mover.shrink(0)?;
        if !inventory.cannot_revert_pods {
            self.await_exit(
                inventory.canary.pods.len().max(inventory.canary.counted),
                "new",
            )?;
        }
        self.take_down()
    }

    /// A canary that serves is not taken away from a workload that cannot.
    fn await_stable(&self) -> Flow {
        if self.stable_can_take_over() {
            return GO_ON;
        }
        let message = "no stable pod is ready, so the canary keeps its traffic until one is";
        wait(Reason::StableNotReady, message, Limit::Deadline)
    }

    pub(super) fn stable_can_take_over(&self) -> bool {
        let inventory = self.inventory();
        let stable_serves = match self.network.filter(|network| network.service.is_some()) {
            // In place there may be no stable pod until a new one makes way, and the Service then leads to those.
            Some(network) => {
                network.main_endpoints.other > 0
                    || (inventory.replaces && network.main_endpoints.canary > 0)
            }
            None => {
                inventory.stable.ready() > 0 || inventory.others.iter().any(|pod| pod.is_ready())
            }
        };
        let meant_to_serve = inventory.desired > 0;
        let unsplit = inventory.replaces && self.network.is_none_or(|it| !it.is_isolated());
        stable_serves || unsplit || !meant_to_serve || inventory.canary.ready() == 0
    }

    pub(super) fn await_exit(&self, pods: usize, which: &str) -> Flow {
        if pods == 0 {
            return GO_ON;
        }
        wait(
            Reason::PodsStopping,
            format!("waiting for the {which} pods to stop"),
            Limit::Deadline,
        )
    }

    fn is_parked(&self) -> bool {
        self.is(Style::Primary)
            && self
                .inventory()
                .workload
                .is_some_and(|it| it.label(marks::SIZE).is_some())
    }

    fn take_down(&self) -> Flow {
        if let Some(network) = self.network {
            // Between releases the Service stays with the primary.
            match self.is_parked() {
                true => write(network.create_service().or(network.select(Side::Stable)))?,
                false if self.is(Style::Primary) && self.inventory().workload.is_some() => {}
                false => write(network.widen())?,
            }
            if let Some(subsets) = network.subsets.as_ref().filter(|it| it.exist()) {
                self.settle(Timer::Service, "before removing the subsets")?;
                write(subsets.define(None))?;
            }
            write(network.delete_canary_service())?;
            // The endpoints controller could see the pods lose the marker before the Service does.
            if self.inventory().marked {
                self.settle(Timer::Service, "before taking the marker off the pods")?;
            }
        }
        // While the workload rolls by itself, a change to its template would start it over.
        if self.status.stable_revision.is_some()
            || self.inventory().workload.is_none()
            || self.record.is_leaving()
        {
            self.mover.unmark()?;
        }
        self.mover.sweep()?;
        self.unstamp()
    }
}
