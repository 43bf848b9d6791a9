//! The traffic half of converging: isolating the canary, writing splits, and waiting for the network.

use std::time::Duration;

use super::{
    flow::*,
    memory::Timer,
    network::Network,
    pass::Pass,
    routers::{Acceptance, Reset},
};
use crate::{
    api::{Cause, Percent, Reason, Release, Side, Span, Split, Stage, Style},
    model::{Kind, Write},
};

const MOST_RESETS: u32 = 3;
/// A gateway may turn a route down for a moment, until it learns of the canary Service.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);

fn reason_for(reset: &Reset) -> Reason {
    if reset.object.kind() == Kind::SERVICE {
        Reason::ServiceReset
    } else {
        Reason::RouteReset
    }
}

impl Pass<'_> {
    /// Waits until the state behind `timer` has stood for `settle`.
    pub(super) fn settle(&self, timer: Timer, purpose: &str) -> Flow {
        let Some(network) = self.network else {
            return GO_ON;
        };
        let settle: Span = network.traffic.settle;
        let until = self.memory.started(timer).unwrap_or(self.now.tick) + settle.0;
        if until <= self.now.tick {
            return GO_ON;
        }
        wait(
            Reason::Settling,
            format!("giving the network {settle} to settle {purpose}"),
            Limit::Until(until),
        )
    }

    /// The first write of a rollback. It waits for nothing, and so carries its own stamp.
    pub(super) fn pull_traffic(&self) -> Flow {
        let Some(network) = self.network else {
            return GO_ON;
        };
        let blind = !self.snapshot.could_read(Kind::ENDPOINT_SLICE);
        let switched = network.is_a_switch()
            && network.selects() == Some(Side::Canary)
            && self.inventory().stable.ready() > 0;
        let committed = self
            .record
            .status
            .release
            .as_ref()
            .is_some_and(|it| it.stage >= Stage::Commit);
        if switched && !committed {
            return write(
                network
                    .select(Side::Stable)
                    .map(|write| self.stamped(write))
                    .filter(|it| self.memory.refusal(it, self.now.tick).is_none()),
            );
        }
        if !blind && !self.stable_can_take_over() {
            return GO_ON;
        }
        let writes = network
            .render(&self.residual(network))
            .into_iter()
            .map(|write| self.stamped(write));
        // A route that refuses must not hold up the rest; withdrawing comes back to it.
        write(writes.filter(|write| self.memory.refusal(write, self.now.tick).is_none()))
    }

    /// What must stay with the canary in a rollback. In place, stable is taken to carry twice its share of pods.
    pub(super) fn residual(&self, network: &Network) -> Split {
        let inventory = self.inventory();
        let depleted = self.is(Style::InPlace)
            && inventory.canary.size > inventory.desired / 2
            && !inventory.cannot_revert_pods;
        // The pods that go first may be the only ones behind the canary Service.
        let going = if inventory.replaces {
            inventory.canary.size.saturating_sub(inventory.desired / 2)
        } else {
            0
        };
        let emptied =
            network.canary_endpoints <= going || self.mover.empties_before(inventory.desired / 2);
        if !depleted || emptied || !network.is_isolated() {
            return Split::NONE;
        }
        let uncovered =
            u64::from(inventory.desired).saturating_sub(2 * u64::from(inventory.stable.ready()));
        Split::of(Percent::share(uncovered, inventory.desired.into()).min(network.live_weight()))
    }

    /// With no router, the finish waits here for the Service to lead to the new pods.
    pub(super) fn await_switch(&self) -> Flow {
        self.network
            .filter(|it| it.is_a_switch())
            .map_or(GO_ON, |network| self.await_new_endpoints(network))
    }

    pub(super) fn await_new_endpoints(&self, network: &Network) -> Flow {
        if network.main_endpoints.canary > 0 {
            return GO_ON;
        }
        wait(
            Reason::EndpointsPending,
            format!(
                "waiting for service/{} to lead to the new pods",
                network.traffic.service
            ),
            Limit::Deadline,
        )
    }

    /// Gives the Service to the primary, before the workload is parked.
    pub(super) fn move_to_primary(&self) -> Flow {
        let Some(network) = self.network.filter(|_| self.is(Style::Primary)) else {
            return GO_ON;
        };
        write(network.create_service())?;
        stop_for(network.obstacle())?;
        if !network.leads_to_stable() {
            return wait(
                Reason::EndpointsPending,
                "waiting for the primary's pods to be endpoints",
                Limit::Deadline,
            );
        }
        write(network.select(Side::Stable))?;
        self.settle(Timer::Service, "before the workload is parked")
    }

    pub(super) fn move_from_primary(&self) -> Flow {
        let Some(network) = self.network.filter(|_| self.is(Style::Primary)) else {
            return GO_ON;
        };
        write(network.widen())?;
        if self.inventory().stable.size == 0 {
            GO_ON
        } else {
            self.settle(Timer::Service, "before the primary goes")
        }
    }

    /// Undoes whatever fails requests, or sends the canary more than its share, right now.
    pub(super) fn mend_traffic(&mut self, release: &mut Release) -> Flow {
        let Some(network) = self.network else {
            return GO_ON;
        };
        let canary = &self.inventory().canary;
        let serves = network.canary_endpoints > 0 && canary.size > 0;
        if release.replacing_all_pods {
            return if serves {
                GO_ON
            } else {
                write(network.render(&Split::NONE))
            };
        }
        if network.is_a_switch() && release.routed == Split::ALL && serves {
            self.mover.admit(true)?;
            return write(network.select(Side::Canary));
        }
        if network.selects().is_some() {
            self.narrow(network)?;
        }
        if !serves {
            write(network.render(&Split::NONE))?;
            if !std::mem::take(&mut release.routed).is_none() && self.inventory().desired > 0 {
                return self.save(
                    Reason::CanaryLost,
                    "the canary has no ready endpoints; stable has all traffic until it does",
                );
            }
        }
        let undone = canary.size > 0 && network.was_isolated() && !network.is_isolated();
        let contested = release
            .stall
            .as_ref()
            .is_some_and(|it| it.reason == Reason::RouteContested);
        if let Some(reset) = (undone && !contested).then(|| network.reset()).flatten() {
            self.count_reset(release, &reset)?;
            self.narrow(network)?;
        }
        GO_ON
    }

    /// Makes the Service select stable pods alone.
    pub(super) fn narrow(&self, network: &Network) -> Flow {
        if network.traffic.isolation_label.is_some() {
            return GO_ON;
        }
        self.mover.mark()?;
        self.select(network, network.home())
    }

    /// Leads the requests that no split claims to one side.
    pub(super) fn select(&self, network: &Network, side: Side) -> Flow {
        let Some(subsets) = &network.subsets else {
            return write(network.select(side));
        };
        write(subsets.define(Some(side)))?;
        let pins = subsets.pin(true);
        if subsets.has_loose_destination() && subsets.exist() {
            self.settle(Timer::Subsets, "before routing to the subsets")?;
        }
        write(pins)
    }

    /// During a rollback nothing is counted or given up, but whoever undid our selector is named.
    pub(super) fn narrow_again(&self, network: &Network) -> Flow {
        let reset = network
            .selects()
            .is_none()
            .then(|| network.reset())
            .flatten();
        match (self.narrow(network), reset) {
            (Flow::Break(Next::Write(writes)), Some(reset)) => {
                let message = format!(
                    "{}; putting it back until the new pods are gone",
                    reset.deed
                );
                let tell = |it: Write| {
                    if it.kind == reset.object.kind() {
                        it.with_event(reason_for(&reset), &message)
                    } else {
                        it
                    }
                };
                write(writes.into_iter().map(tell))
            }
            (flow, _) => flow,
        }
    }

    /// Gives each side a Service of its own, before there is any canary pod.
    pub(super) fn isolate(&self, network: &Network) -> Flow {
        if !network.is_isolated() && self.is(Style::Primary) {
            write(network.select(Side::Stable))?;
        } else if !network.is_isolated() {
            self.mover.mark()?;
            // Narrowed before the endpoints controller has seen the marker, the Service would be empty.
            // The canary Service has no traffic yet, so it tries the selector out first.
            write(network.aim_canary_service(Side::Stable))?;
            if !network.probe_succeeded() {
                return wait(
                    Reason::EndpointsPending,
                    "waiting for the stable pods' marker to take effect",
                    Limit::Deadline,
                );
            }
            self.select(network, network.home())?;
        }
        write(network.aim_canary_service(Side::Canary))
    }

    pub(super) fn route(
        &mut self,
        network: &Network,
        release: &mut Release,
        split: &Split,
    ) -> Flow {
        if split.weight < release.routed.weight && !self.stable_can_take_over() {
            return wait(
                Reason::StableNotReady,
                "no stable pod is ready to take traffic back",
                Limit::Deadline,
            );
        }
        for router in network
            .routers
            .iter()
            .filter(|router| !split.is_none() && !router.feeds_canary())
        {
            // A route that has none of a step's requests has nothing to lose.
            let lost = router.is_noted()
                || (!release.routed.is_none()
                    && [&release.routed, split]
                        .iter()
                        .all(|it| router.render(it).is_some()));
            if let Some(reset) = lost.then(|| router.reset()).flatten() {
                self.count_reset(release, &reset)?;
            }
        }
        write(network.render(split))
    }

    /// A tool that keeps undoing our writes wins: fighting it would make traffic flap for ever.
    fn count_reset(&mut self, release: &mut Release, undone: &Reset) -> Flow {
        let Reset {
            object,
            version,
            deed,
            remedy,
        } = undone;
        let reset = format!("{}/{version}", object.uid());
        if release.last_reset.split(' ').any(|seen| seen == reset) {
            return GO_ON;
        }
        // One sync resets several objects, and counts as often as it hit the same one.
        let others = release
            .last_reset
            .split_whitespace()
            .filter(|seen| !seen.starts_with(object.uid()));
        let mut seen: Vec<&str> = others.take(20).collect();
        if release.resets == 0 || release.last_reset.contains(object.uid()) {
            release.resets = release.resets.saturating_add(1);
            seen.clear();
        }
        seen.push(&reset);
        release.last_reset = seen.join(" ");
        if release.resets < MOST_RESETS {
            return self.save(reason_for(undone), format!("{deed}; putting it back"));
        }
        release.routed = Split::NONE;
        let message = format!(
            "{deed} {MOST_RESETS} times in this step. Have it ignore the field, then run \
             `kubectl rollouts continue {}`. {remedy}",
            self.record.name,
        );
        self.stall(release, Cause::new(Reason::RouteContested, message))
    }

    pub(super) fn await_acceptance(&mut self, network: &Network, release: &mut Release) -> Flow {
        for router in &network.routers {
            let route = router.title();
            match router.acceptance() {
                Acceptance::Accepted { .. } | Acceptance::Silent => {}
                Acceptance::Pending { gateway, .. } => {
                    return wait(
                        Reason::RoutePending,
                        format!("waiting for {gateway} to accept {route}"),
                        Limit::Deadline,
                    );
                }
                Acceptance::Rejected { gateway, message } => {
                    let message = format!("{gateway} rejects {route}: {message}");
                    let until = self.memory.started(Timer::Routes).unwrap_or(self.now.tick)
                        + LEAST_PATIENCE;
                    if until > self.now.tick {
                        return wait(Reason::RoutePending, message, Limit::Until(until));
                    }
                    return self.stall(release, Cause::new(Reason::RouteRejected, message));
                }
            }
        }
        GO_ON
    }

    /// Waits until every gateway that may be serving a route has seen it as it is now.
    pub(super) fn await_reports(&self, network: &Network) -> Flow {
        for router in &network.routers {
            if let Acceptance::Pending {
                gateway,
                serving: true,
            } = router.acceptance()
            {
                let message = format!(
                    "waiting for {gateway} to see the last change to {}",
                    router.title()
                );
                return wait(Reason::RoutePending, message, Limit::Deadline);
            }
        }
        GO_ON
    }

    /// Waits until no gateway can still be sending requests to the canary Service.
    pub(super) fn await_withdrawal(&self, network: &Network, purpose: &str) -> Flow {
        self.await_reports(network)?;
        self.settle(Timer::Routes, purpose)
    }
}
