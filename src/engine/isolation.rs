//! Building blocks that keep the two sides apart, so that only a weight sends requests to new pods.
//!
//! The user's Service would select old and new pods alike. So stable pods get a label, the
//! *marker*, and the Service is *narrowed* to select on it. New pods get a Service of their own.
//! With Istio's subsets, a DestinationRule is narrowed in the Service's place.

use super::{flow::*, interference::reason_for, memory::Timer, network::Network, pass::Pass};
use crate::{
    api::{Reason, Release, Side, Span, Split, Stage},
    model::Write,
};

/// Where the Service is the only switch, the new pods have all traffic until it is switched back.
/// So a rollback waits only for the endpoints controller to see a pod's labels, and not for proxies.
const ENDPOINTS_CONTROLLER_LAG: Span = Span::seconds(1);

impl Pass<'_> {
    /// Gives each side a Service of its own, before there is any new pod.
    pub fn isolate(&self, network: &Network) -> Flow {
        if !network.is_isolated() {
            self.mover.mark_stable()?;
            // If it were narrowed before the endpoints controller has seen the marker, the Service
            // would be empty. The canary Service has no traffic yet, so it tries the selector
            // first.
            write(network.aim_canary_service(Side::Stable))?;
            if !network.canary_service_reaches_stable() {
                let message = "separating the old pods from the new ones";
                return wait(Reason::EndpointsPending, message, Limit::Deadline);
            }
            self.select(network, self.inventory().main_side)?;
        }
        write(network.aim_canary_service(Side::Canary))
    }

    /// Keeps new pods out of the user's Service. An isolation label does that with no write.
    fn narrow(&self, network: &Network) -> Flow {
        if network.traffic.isolation_label.is_some() {
            return GO_ON;
        }
        self.mover.mark_stable()?;
        self.select(network, self.inventory().main_side)
    }

    /// Leads the requests that no split claims to one side.
    fn select(&self, network: &Network, side: Side) -> Flow {
        let Some(subsets) = &network.subsets else {
            return write(network.select(side));
        };
        write(subsets.define(Some(side)))?;
        if subsets.has_unpinned_destination() && subsets.exist() {
            self.settle(Timer::Subsets, "before routing to the subsets")?;
        }
        write(subsets.pin())
    }

    /// Undoes whatever fails requests, or sends the canary more than its share, right now.
    pub fn mend_isolation(&mut self, network: &Network, release: &mut Release) -> Flow {
        let inventory = self.inventory();
        let has_new_pods = inventory.canary.size > 0 && network.was_isolated();
        let is_other_undone = has_new_pods && network.unnarrowed_other().is_some();
        if network.selected_side().is_some() && !is_other_undone {
            self.narrow(network)?;
        } else if network.is_narrowed() {
            // The reset is counted below. The Services that it spared still need the marker.
            self.mover.mark_stable()?;
        }
        // One grant admits all routes, so none may have weight when it goes.
        let revocation = network.revoke_grant();
        if !network.canary_serves() || self.memory.is_canary_lost || revocation.is_some() {
            self.memory.is_canary_lost = !release.routed.is_none();
            write(network.render(&Split::NONE))?;
            let had_traffic = !std::mem::take(&mut release.routed).is_none();
            if had_traffic && inventory.desired > 0 {
                let message = match revocation {
                    Some(_) => "a route has lost its ReferenceGrant; stable has all traffic",
                    None => {
                        "the canary has no ready endpoints; stable has all traffic until it does"
                    }
                };
                return self.save(Reason::CanaryLost, message);
            }
        }
        let is_undone = is_other_undone || (has_new_pods && !network.is_isolated());
        let stall = release.stall.as_ref();
        let has_given_up = stall.is_some_and(|cause| cause.reason == Reason::RouteContested);
        if is_undone
            && !has_given_up
            && let Some(reset) = network.reset()
        {
            self.count_reset(release, &reset)?;
            self.narrow(network)?;
        }
        if revocation.is_some() {
            self.settle(Timer::Routes, "before revoking our ReferenceGrant")?;
        }
        write(revocation)
    }

    /// With no router, the Service's selector moves all traffic at once. This is the first write of
    /// a rollback after that switch. Past the commit point it is left to [`Self::keep_narrowed`],
    /// which runs after the fence and first puts back the marker that the commit takes off.
    pub fn switch_back(&self, network: &Network) -> Flow {
        let release = self.record.status.release.as_ref();
        let is_committed = release.is_some_and(|release| release.stage >= Stage::Commit);
        let is_switched = network.any_selects(Side::Canary);
        if is_switched && !is_committed && self.inventory().stable.ready() > 0 {
            let mends = release.map_or(Vec::new(), |it| self.service_mends(&it.revision, &it.from));
            let mut selections = network.select(Side::Stable);
            selections.retain(|write| mends.iter().all(|mend| mend.name != write.name));
            self.write_urgently(mends.into_iter().chain(selections))?;
        }
        GO_ON
    }

    /// Past the commit point, old pods may have exited a moment ago, and the endpoints controller
    /// would put them back into a widened Service. Usually the workload's status tells when that
    /// is over. If the workload is gone, time has to.
    pub fn await_old_pods_forgotten(&mut self, release: &Release) -> Flow {
        let is_lost = self.inventory().workload.is_none() && release.stage >= Stage::Commit;
        let Some(network) = self.network.filter(|it| is_lost && it.is_narrowed()) else {
            return GO_ON;
        };
        self.memory
            .since(Timer::WorkloadLost, release.number, self.now.tick);
        let span = network.traffic.settle.min(ENDPOINTS_CONTROLLER_LAG);
        self.settle_for(span, Timer::WorkloadLost, "before restoring the Service")
    }

    /// False if the workload is gone, or Kubernetes has replaced the stable pods.
    pub fn has_stable_side(&self) -> bool {
        self.inventory().workload.is_some() && self.status.stable_revision.is_some()
    }

    /// True while there are new pods to keep out. If they were deleted while the Service led to
    /// them, it must not wait for the rest of the rollback with no endpoints.
    pub fn must_keep_narrowed(&self, network: &Network) -> bool {
        let release = self.record.status.release.as_ref();
        let is_ending = release.is_some_and(|release| release.ending.is_some());
        self.inventory().canary.size > 0 || (is_ending && network.any_selects(Side::Canary))
    }

    /// Keeps the Service narrowed during a rollback. Resets are not counted, as a rollback never
    /// gives up, but the event names whoever undid our selector.
    pub fn keep_narrowed(&self, network: &Network) -> Flow {
        if network.any_selects(Side::Canary) && self.inventory().stable.ready() == 0 {
            return GO_ON;
        }
        // That wait is only worth it while the new pods serve.
        if self.memory.started(Timer::Rejoin).is_some() && self.inventory().canary.ready() > 0 {
            let mut span = network.traffic.settle;
            if network.is_a_switch() {
                span = span.min(ENDPOINTS_CONTROLLER_LAG);
            }
            self.settle_for(span, Timer::Rejoin, "before going back to the old pods")?;
        }
        let flow = self.narrow(network);
        let is_undone = network.selected_side().is_none() || network.unnarrowed_other().is_some();
        let (Flow::Break(Next::Write(writes)), true, Some(reset)) =
            (&flow, is_undone, network.reset())
        else {
            return flow;
        };
        let message = format!(
            "{}; putting it back until the new pods are gone",
            reset.what_happened
        );
        let with_event = |write: Write| {
            if write.kind == reset.object.kind() && write.name == reset.object.name() {
                write.with_event(reason_for(&reset), &message)
            } else {
                write
            }
        };
        write(writes.iter().cloned().map(with_event))
    }

    /// Past the commit point: the user's Service takes the new pods over from the canary Service.
    pub fn move_service_to_new_pods(&self, network: &Network) -> Flow {
        stop_for(network.missing_service())?;
        // If the canary Service is lost, every request fails. Old pods are better than none.
        if !network.canary_serves() {
            write(network.render(&Split::NONE))?;
        }
        self.select(network, Side::Canary)?;
        self.await_new_endpoints(network)?;
        // A gateway that learns of the restored routes first sends their requests to the old pods
        // for a moment. If that fails none, one wait does for both changes.
        let inventory = self.inventory();
        if !network.is_a_switch() {
            let is_harmless =
                network.switches_without_gap() && inventory.stable.ready() >= inventory.desired;
            let timer = if is_harmless {
                Timer::ServedPorts
            } else {
                Timer::Service
            };
            self.settle(timer, "before restoring the routes")?;
        }
        self.restore_routes(network, "before removing the old pods")?;
        self.settle(Timer::Service, "before removing the old pods")
    }

    /// Takes down what [`Self::isolate`] put up, in reverse.
    pub fn end_isolation(&self) -> Flow {
        // A pod that has only lost the marker would be back in the widened Service.
        self.await_drained_and_gone()?;
        if let Some(network) = self.network {
            write(network.widen())?;
            self.remove_canary_service(network)?;
        }
        self.remove_marker()
    }

    pub fn remove_canary_service(&self, network: &Network) -> Flow {
        if let Some(subsets) = &network.subsets
            && subsets.exist()
        {
            self.settle(Timer::Service, "before removing the subsets")?;
            write(subsets.define(None))?;
        }
        write(network.delete_canary_service())
    }

    pub fn remove_marker(&self) -> Flow {
        let inventory = self.inventory();
        // The endpoints controller could see the pods lose the marker before the Service does.
        if inventory.marked {
            self.settle(Timer::Service, "before cleaning up")?;
        }
        // While a workload rolls out by itself, a change to its template would start it over.
        let rolls_by_itself = inventory.workload.is_some() && self.status.stable_revision.is_none();
        if rolls_by_itself && !self.record.is_leaving() {
            return GO_ON;
        }
        self.mover.unmark()
    }
}
