//! Building blocks that wait: for pods, for endpoints, for gateways, and for the network to settle.

use super::{
    flow::*,
    memory::Timer,
    movers::{self, Pods},
    network::Network,
    pass::Pass,
    routers::Acceptance,
};
use crate::{
    api::{Cause, Reason, Span},
    model::Object,
    text::counted,
};

impl Pass<'_> {
    /// Until its controller has seen the workload's last change, its status describes the past.
    pub fn require_observed(&self, workload: &Object) -> Flow {
        movers::await_controller(workload, workload.is_observed())
    }

    /// Waits until `side` has a batch of this many pods.
    pub fn await_batch(&self, side: &Pods, pods: u32) -> Flow {
        if side.available >= self.record.spec.least_ready(pods) && side.size >= pods {
            return GO_ON;
        }
        if let Some(refusal) = self.why_refused(side) {
            return wait(Reason::PodsRefused, refusal, Limit::Deadline);
        }
        let detail = self.why_unready(side);
        let pods = counted(pods, "new pod");
        let message = format!("waiting for {pods} to be ready{detail}");
        wait(Reason::PodsStarting, message, Limit::Deadline)
    }

    /// `remaining` of the old pods have yet to exit.
    pub fn await_old_pods_gone(&self, remaining: usize) -> Flow {
        await_exit(remaining, "waiting for the old pods to stop")
    }

    pub fn await_new_pods_gone(&self) -> Flow {
        let canary = &self.inventory().canary;
        let remaining = canary.pods.len().max(canary.counted);
        await_exit(remaining, "waiting for the new pods to stop")
    }

    /// A canary that serves is not taken away from a workload that cannot.
    pub fn await_stable(&self) -> Flow {
        if self.can_stable_take_over() || self.has_service_moved_on() {
            return GO_ON;
        }
        let message = "no stable pod is ready, so the canary keeps its traffic until one is";
        wait(Reason::StableNotReady, message, Limit::Deadline)
    }

    /// Whether taking the canary's weight away leaves requests no worse off.
    pub fn can_stable_take_over(&self) -> bool {
        let inventory = self.inventory();
        if inventory.desired == 0 || inventory.canary.ready() == 0 {
            return true;
        }
        // Where a stable pod comes back only in a new pod's place, waiting for one would never end.
        // It is enough that the user's Service reaches the new pods.
        let reaches_new_pods = self
            .network
            .is_none_or(|network| !network.is_isolated() || network.main_endpoints.canary > 0);
        if inventory.replaces_pods && reaches_new_pods {
            return true;
        }
        match self.network {
            Some(network) if network.service.is_some() => network.main_endpoints.other > 0,
            _ => inventory.stable.ready() > 0 || inventory.others.iter().any(|pod| pod.is_ready()),
        }
    }

    /// Waits until each of the user's Services has a new pod among its ready endpoints.
    pub fn await_new_endpoints(&self, network: &Network) -> Flow {
        let service = if network.main_endpoints.canary == 0 {
            &network.traffic.service
        } else if let Some(other) = network.other_without_new_pods() {
            other.name()
        } else {
            return GO_ON;
        };
        let message = format!("waiting for service/{service} to lead to the new pods");
        wait(Reason::EndpointsPending, message, Limit::Deadline)
    }

    /// Waits until every gateway that may be serving a route has seen it as it is now.
    pub fn await_gateways(&self, network: &Network) -> Flow {
        for router in &network.routers {
            if let Acceptance::Pending {
                gateway,
                serving: true,
            } = router.acceptance()
            {
                let route = router.title();
                let message = format!("waiting for {gateway} to see the last change to {route}");
                return wait(Reason::RoutePending, message, Limit::Deadline);
            }
        }
        GO_ON
    }

    /// Waits until what `timer` watches has not changed for `traffic.settle`. No status proves that
    /// proxies have caught up, so time has to.
    pub fn settle(&self, timer: Timer, purpose: &str) -> Flow {
        match self.network {
            Some(network) => self.settle_for(network.traffic.settle, timer, purpose),
            None => GO_ON,
        }
    }

    /// The same for another length of time.
    pub fn settle_for(&self, settle: Span, timer: Timer, purpose: &str) -> Flow {
        let until = self.memory.started(timer).unwrap_or(self.now.tick) + settle.0;
        if until <= self.now.tick {
            return GO_ON;
        }
        let message = format!("giving gateways and proxies {settle} to catch up {purpose}");
        wait_because(Cause::new(Reason::Settling, message), Limit::Settled(until))
    }
}

fn await_exit(remaining: usize, message: &str) -> Flow {
    if remaining == 0 {
        return GO_ON;
    }
    wait(Reason::PodsStopping, message, Limit::Deadline)
}
