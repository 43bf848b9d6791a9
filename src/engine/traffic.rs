//! Building blocks that move weight on the routes. They keep two rules: weight follows ready pods,
//! and pods leave only after their weight.

use std::time::Duration;

use super::{
    flow::*,
    memory::Timer,
    network::Network,
    pass::{Goal, Pass},
    routers::Acceptance,
};
use crate::{
    api::{Cause, Percent, Reason, Release, Split, Stage, When},
    model::{Kind, Pod, Write},
};

/// A gateway may reject a route for a moment, until it learns of the canary Service.
const REJECTION_GRACE: Duration = Duration::from_secs(2);

impl Pass<'_> {
    /// Waits while the Service or the routes cannot give this split.
    pub fn require_routable(&self, network: &Network, split: &Split) -> Flow {
        stop_for(network.obstacle().or_else(|| network.objection(split)))
    }

    /// Gives the new pods the goal's traffic once they are ready for it. Until then the routes
    /// get `meanwhile`, if there is one, or stay as they are.
    pub fn shift_traffic(
        &mut self,
        release: &mut Release,
        goal: &Goal,
        meanwhile: Option<Split>,
    ) -> Flow {
        let mut ready = self.await_canary(release, goal);
        // Checks and dashboards tell the sides apart by these labels. Less weight does not wait.
        if ready.is_continue() && goal.split.weight >= release.routed.weight {
            self.label_pods_for_traffic()?;
        }
        // The steps have cleared the finish already, unless there were none.
        let needs_checks = goal.pods > 0
            && release.is_before_commit()
            && (release.stage == Stage::Steps || release.step == 0);
        if ready.is_continue() && needs_checks {
            ready = self.require_checks(release, When::BeforeTraffic);
            if !matches!(ready, Flow::Continue(()) | Flow::Break(Next::Wait(..))) {
                return ready;
            }
        }
        let Some(network) = self.network else {
            return ready;
        };
        let next = if ready.is_continue() {
            Some(goal.split.clone())
        } else if goal.split.weight < release.routed.weight {
            // Less weight needs no new pods, so it does not wait for them. New matches do.
            Some(Split {
                weight: goal.split.weight,
                ..release.routed.clone()
            })
        } else {
            self.weight_after_loss(network, release, goal).or(meanwhile)
        };
        match next {
            Some(split) => {
                self.write_split(network, release, &split)?;
                self.await_acceptance(network, release)?;
                release.routed = split;
            }
            None => {
                let routed = release.routed.clone();
                self.write_split(network, release, &routed)?;
            }
        }
        ready
    }

    /// When some new pods are told to stop, their part of the weight goes to stable until they are
    /// replaced: 30% on 3 pods becomes 20% on 2. It stays high enough that a stable pod gets no more
    /// than a new one.
    fn weight_after_loss(
        &self,
        network: &Network,
        release: &Release,
        goal: &Goal,
    ) -> Option<Split> {
        let inventory = self.inventory();
        let is_stopping = |pod: &Pod| pod.is_terminating() && !pod.is_leaving();
        if network.is_a_switch()
            || !release.is_before_commit()
            || !inventory.canary.pods.iter().any(is_stopping)
        {
            return None;
        }
        let (new, old) = (
            u64::from(network.canary_endpoints),
            u64::from(inventory.stable.ready()),
        );
        let planned = u64::from(goal.split.weight.get());
        let weight = Percent::share(planned * new, 100 * u64::from(goal.pods))
            .max(Percent::share(new, new + old));
        (new > 0 && weight < release.routed.weight).then(|| Split {
            weight,
            ..release.routed.clone()
        })
    }

    /// Waits for the goal's pods and, if anything is to call them, for their endpoints.
    fn await_canary(&self, release: &Release, goal: &Goal) -> Flow {
        self.await_batch(&self.inventory().canary, goal.pods)?;
        let Some(network) = self.network else {
            return GO_ON;
        };
        let is_checked = goal.pods > 0 && self.has_checks(release, When::BeforeTraffic);
        if goal.split.is_none() && !is_checked {
            return GO_ON;
        }
        if network.canary_endpoints < self.record.spec.least_ready(goal.pods) {
            let service = network.traffic.canary_service();
            let mut message =
                format!("waiting for the new pods to be endpoints of service/{service}");
            if let Some(port) = network.port_without_canary {
                let target = port.target();
                message +=
                    &format!("; {port} leads to the container port {target}, which they lack");
            }
            return wait(Reason::EndpointsPending, message, Limit::Deadline);
        }
        if release.routed.is_none() {
            self.settle(Timer::CanaryEndpoints, "before the new pods get traffic")?;
        }
        GO_ON
    }

    /// Removes the new pods that a goal has no use for, once their weight has left them.
    pub fn remove_surplus(&self, goal: &Goal) -> Flow {
        if self.inventory().canary.size <= goal.pods {
            return GO_ON;
        }
        self.settle(Timer::Routes, "before removing pods")?;
        self.mover.shrink(goal.pods)
    }

    /// Writes the split to every route, and counts each time that someone else has undone it.
    pub fn write_split(&mut self, network: &Network, release: &mut Release, split: &Split) -> Flow {
        if split.weight < release.routed.weight && !self.can_stable_take_over() {
            let message = "no stable pod is ready to take traffic back";
            return wait(Reason::StableNotReady, message, Limit::Deadline);
        }
        for router in &network.routers {
            if split.is_none() || router.feeds_canary() {
                continue;
            }
            // A route that gets none of a step's requests never had our weight, so it lost nothing.
            let was_undone = router.is_noted()
                || (!release.routed.is_none()
                    && router.render(&release.routed).is_some()
                    && router.render(split).is_some());
            let is_deleted_copy = router.borrowed().is_none() && router.written().is_none();
            if was_undone && is_deleted_copy && *split == release.routed {
                return self.respect_deleted_copy(&**router, release);
            }
            if was_undone && let Some(reset) = router.reset() {
                self.count_reset(release, &reset)?;
            }
        }
        write(network.render(split))
    }

    /// Stalls the release if a gateway keeps rejecting a route.
    fn await_acceptance(&mut self, network: &Network, release: &mut Release) -> Flow {
        for router in &network.routers {
            let route = router.title();
            match router.acceptance() {
                Acceptance::Accepted { .. } | Acceptance::Silent => {}
                Acceptance::Pending { gateway, .. } => {
                    let message = format!("waiting for {gateway} to accept {route}");
                    return wait(Reason::RoutePending, message, Limit::Deadline);
                }
                Acceptance::Rejected { gateway, message } => {
                    let message = format!("{gateway} rejects {route}: {message}");
                    let since = self.memory.started(Timer::Routes).unwrap_or(self.now.tick);
                    let until = since + REJECTION_GRACE;
                    if until > self.now.tick {
                        return wait(Reason::RoutePending, message, Limit::Settled(until));
                    }
                    return self.stall(release, Cause::new(Reason::RouteRejected, message));
                }
            }
        }
        GO_ON
    }

    /// The first write of a rollback: the canary's share drops to `keep`.
    pub fn pull_weight(&self, network: &Network, keep: &Split) -> Flow {
        // If endpoints cannot be read, stable is given the benefit of the doubt.
        if self.snapshot.could_read(Kind::ENDPOINT_SLICE) && !self.can_stable_take_over() {
            return GO_ON;
        }
        self.write_urgently(network.render(keep))
    }

    /// Takes all weight from a canary whose last ready pod is terminating. The pod says so before
    /// the endpoints do.
    pub fn pull_weight_if_stopping(&mut self, release: &Release) -> Flow {
        let canary = &self.inventory().canary;
        let is_stopping = canary.ready() == 0 && canary.pods.iter().any(|pod| pod.is_terminating());
        match self.network {
            Some(network) if is_stopping && !release.routed.is_none() && !network.is_a_switch() => {
                self.memory.is_canary_lost = true;
                self.write_urgently(network.render(&Split::NONE))
            }
            _ => GO_ON,
        }
    }

    /// These writes do not wait for the fence, so each carries its own stamp. One that is refused
    /// must not hold up the rest of the rollback, which comes back to it.
    pub fn write_urgently(&self, writes: impl IntoIterator<Item = Write>) -> Flow {
        let stamped = writes.into_iter().map(|write| self.stamped(write));
        write(self.unrefused(stamped))
    }

    /// Restores the routes, and waits until no gateway can still be calling the canary Service.
    pub fn restore_routes(&self, network: &Network, purpose: &str) -> Flow {
        write(network.render(&Split::NONE))?;
        self.await_gateways(network)?;
        // At zero replicas there are no requests to protect, so others' edits to a route must not
        // keep new pods running for ever.
        let long_ago = |since| since + 2 * network.traffic.settle.0 <= self.now.tick;
        if self.inventory().desired == 0 && self.memory.started(Timer::Shares).is_some_and(long_ago)
        {
            return GO_ON;
        }
        self.settle(Timer::Routes, purpose)
    }

    /// Restores the routes in a rollback. Goes on once no request can reach a new pod.
    pub fn drain_canary(&self, network: &Network) -> Flow {
        let canary = &self.inventory().canary;
        if canary.size == 0 && canary.pods.is_empty() && !network.canary_service_has_pods() {
            return write(network.render(&Split::NONE));
        }
        self.restore_routes(network, "before removing the new pods")?;
        self.settle(Timer::Service, "before removing the new pods")
    }
}
