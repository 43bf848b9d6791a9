//! What the two InPlace sequences share. In both, the stable side shrinks as the new one grows.

use crate::{
    api::{Percent, Release, Split, When},
    engine::{
        flow::*,
        memory::Timer,
        network::Network,
        pass::{Goal, Pass},
    },
};

/// Growing takes old pods away, so each of its writes waits for the `BeforeEviction` checks.
pub fn grow(pass: &mut Pass, release: &mut Release, pods: u32) -> Flow {
    let flow = pass.mover.grow(pods);
    if matches!(flow, Flow::Break(Next::Write(_))) && pass.inventory().stable.has_live() {
        pass.require_checks(release, When::BeforeEviction)?;
    }
    flow
}

/// While a batch is still growing, its weight rises with its share of the ready pods. Otherwise the
/// few old pods that are left would carry the traffic of many.
pub fn weight_while_growing(pass: &Pass, release: &Release, goal: &Goal) -> Option<Split> {
    let (network, inventory) = (pass.network?, pass.inventory());
    let new = u64::from(network.canary_endpoints);
    let old = u64::from(inventory.stable.ready());
    let weight = Percent::share(new, new + old).min(goal.split.weight);
    let may_rise = weight > release.routed.weight
        && !pass.has_checks(release, When::BeforeTraffic)
        && pass.settle(Timer::CanaryEndpoints, "").is_continue()
        // Endpoints are still listed for a moment after their ReplicaSet was emptied.
        && inventory.canary.size > 0;
    may_rise.then(|| Split {
        weight,
        headers: goal.split.headers.clone(),
        ..Split::NONE
    })
}

/// What the canary keeps in a rollback. We assume that a stable pod can take double load: with 3 of
/// 10 ready, stable gets 60% and the canary keeps 40%.
pub fn weight_stable_cannot_absorb(pass: &Pass, network: &Network) -> Split {
    let inventory = pass.inventory();
    if inventory.canary.size <= inventory.desired / 2 || !network.is_isolated() {
        return Split::NONE;
    }
    let replicas = u64::from(inventory.desired);
    let uncovered = replicas.saturating_sub(2 * u64::from(inventory.stable.ready()));
    Split::of(Percent::share(uncovered, replicas).min(network.weight_ceiling()))
}

/// Brings stable back to half of the pods, while the canary carries what stable cannot yet.
pub fn regrow_stable(pass: &Pass, network: &Network, keep: &Split) -> Flow {
    if keep.is_none() {
        return GO_ON;
    }
    write(network.render(keep))?;
    pass.mover.shrink(pass.inventory().desired / 2)
}
