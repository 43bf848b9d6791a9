//! A release that a person holds at a share of the traffic, with `set-weight` or `step-back`.
//!
//! Less traffic is given at once, whatever else has stopped the release. More needs its pods first,
//! and waits for a freeze like any step.

use super::{
    flow::*,
    group,
    movers::Overlap,
    pass::{Goal, Pass},
    steps,
    styles::ReleaseStyle,
};
use crate::{
    api::{ActionKind, HeldWeight, Percent, Reason, Release, Split, Step},
    text::counted,
};

/// The step that the hold stands for. None if the plan no longer has it.
fn held_step(pass: &Pass, release: &Release, held: &HeldWeight) -> Option<Step> {
    let steps = pass.record.steps();
    let current = steps.get(release.step.wrapping_sub(1));
    let Some(weight) = held.weight else {
        return current.cloned();
    };
    Some(Step {
        weight: Some(weight),
        request_header_modifier: current.and_then(|it| it.request_header_modifier.clone()),
        ..Step::default()
    })
}

/// In place, the old pods have to come back before they can take their traffic. Until then, this
/// is the weight that the new ones keep.
fn weight_above(pass: &Pass, style: &dyn ReleaseStyle, step: &Step) -> Option<Percent> {
    let least = style.least_weight(pass, pass.network?);
    (least > step.weight(pass.inventory().desired)).then_some(least)
}

fn goal(pass: &Pass, style: &dyn ReleaseStyle, held: &HeldWeight, mut step: Step) -> Goal {
    let inventory = pass.inventory();
    if let Some(least) = weight_above(pass, style, &step) {
        step.weight = Some(least);
        step.replicas = None;
    }
    let mut pods = pass.mover.batch_size(&step);
    let is_beside = matches!(inventory.overlap, Overlap::Beside | Overlap::Apart(_));
    // With a router, the pods stay for a look.
    if is_beside && pass.network.is_some() && held.weight.is_some() {
        pods = pods.max(inventory.canary.size.min(inventory.full_size));
    }
    // Once the last old pod is replaced, there is no side to split the traffic from.
    if inventory.replaces_pods {
        pods = pods.min(inventory.desired.saturating_sub(1));
    }
    if pods == 0 {
        return Goal::NOTHING;
    }
    let split = step.split(pods, inventory.desired);
    Goal { pods, split }
}

/// The part of the hold that no pause, stall or freeze stands in the way of.
pub fn lower(pass: &mut Pass, style: &dyn ReleaseStyle, release: &mut Release) -> Flow {
    let (Some(held), Some(network)) = (&release.held_weight, pass.network) else {
        return GO_ON;
    };
    let Some(step) = held_step(pass, release, held).filter(|_| pass.can_stable_take_over()) else {
        return GO_ON;
    };
    let (wanted, routed) = (goal(pass, style, held, step).split, &release.routed);
    let mut lowered = routed.clone();
    if !wanted.matches_or_mirrors() {
        lowered.matches.clear();
        lowered.mirror = None;
    }
    lowered.weight = lowered.weight.min(wanted.weight);
    if lowered.is_none() {
        lowered = Split::NONE;
    }
    // It is stored first, or our own write would look like someone else's reset.
    if lowered != *routed {
        release.routed = lowered;
        return SAVE;
    }
    // A raise is written before it is stored, and must not be taken back in between.
    if network.render_at_most(&wanted).is_empty() {
        return GO_ON;
    }
    write(network.render_at_most(routed))
}

/// Brings the release to the share that it is held at, and keeps it there.
pub fn run(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    held: &HeldWeight,
) -> Flow {
    let Some(step) = held_step(pass, release, held) else {
        release.held_weight = None;
        return SAVE;
    };
    steps::restart_pauses(pass);
    group::retract_readiness(release);
    let excess = weight_above(pass, style, &step);
    let goal = goal(pass, style, held, step);
    let is_more = match pass.network {
        Some(_) => goal.split.weight > release.routed.weight,
        None => goal.pods > pass.inventory().canary.size,
    };
    if is_more || held.promotion.is_some() {
        steps::stand_still_if_frozen(pass, style, release)?;
    }
    steps::begin(pass, release)?;
    pass.prepare_neighbours(release, &goal)?;
    style.step(pass, release, &goal)?;
    pass.await_drained()?;
    if let Some(weight) = excess {
        let message = format!("the new pods keep {weight} until more old ones are ready");
        return wait(Reason::PodsStarting, message, Limit::Deadline);
    }
    if !goal.split.is_none() {
        pass.start_measuring(release)?;
    }
    if held.promotion.is_some() {
        pass.await_checks(release)?;
        return go_on_from(pass, release, held, goal.split.weight);
    }
    let deed = match held.weight {
        Some(weight) if pass.network.is_none() => format!(
            "keeps {} on {}, which with no router is the nearest to {weight} of the traffic",
            release.title(),
            counted(goal.pods, "pod")
        ),
        Some(weight) => format!("keeps {} at {weight} of the traffic", release.title()),
        None => format!("keeps {} at step {}", release.title(), release.step),
    };
    let (who, name) = (held.act.describe(&deed), &pass.record.name);
    let message = format!("{who}; `kubectl rollouts continue {name}` returns to the plan");
    wait(Reason::WeightHeld, message, Limit::Person)
}

/// Goes to the first step that has more traffic than the release is held at.
fn go_on_from(pass: &mut Pass, release: &mut Release, held: &HeldWeight, weight: Percent) -> Flow {
    release.held_weight = None;
    let (steps, replicas) = (pass.record.steps(), pass.inventory().desired);
    let ahead = steps.iter().skip(release.step);
    let skipped = ahead.take_while(|it| it.weight(replicas) <= weight).count();
    if held.weight.is_some() && skipped > 0 {
        let last = release.step + skipped;
        release.audit.skipped_gates.extend(release.step..last);
        release.step = last;
    }
    let (Some(step), Some(act)) = (steps.get(release.step.wrapping_sub(1)), &held.promotion) else {
        return SAVE;
    };
    release.note(ActionKind::Approved, act);
    pass.enter_gate(release).approval = Some(act.clone());
    steps::pass_gate(pass, release, step)
}
