//! What `set-weight` and `step-back` do to a record, and `promote` after them.

use crate::{
    api::{
        ActionKind, Attribution, Cause, HeldWeight, Pace, Percent, Reason, Record, Release,
        Revision, Stage, State, Stop,
    },
    engine::steps,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Set(Percent),
    /// To this step, from 1. Asking twice goes back once.
    BackTo(usize),
    /// To the next step with more traffic, from the hold that has this [`HeldWeight::weight`].
    Promote(Option<Percent>),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("that release is not in flight, so it has no weight to set")]
    NotInFlight,
    #[error("the old pods are going, so the traffic can no longer be split")]
    TooLate,
    #[error("no router splits the traffic: the Service is switched all at once")]
    Switched,
    #[error("with no router every ready pod gets requests, so the weight cannot be 0")]
    Unrouted,
    #[error("the release is paused or stalled, so only a router can give it less traffic")]
    Stopped,
    #[error("it moves with other releases, and may not have more than the {0} of their step")]
    AheadOfGroup(Percent),
    #[error("there is no earlier step")]
    NoEarlierStep,
    #[error("it has not passed step {0}, so it cannot go back there")]
    NotPassed(usize),
    #[error("it is kept at {0} of the traffic, and that step would give it {1}")]
    Raise(Percent, Percent),
    #[error("its weight has been changed meanwhile, so nothing was approved")]
    Changed,
}

/// The step before the one that the release is at. The finish counts as a step after the last.
pub fn previous_step(release: &Release) -> usize {
    match release.stage {
        Stage::Steps => release.step.saturating_sub(1),
        _ => release.step,
    }
}

/// What the release would have, were it not held.
fn planned_weight(record: &Record, release: &Release) -> Percent {
    match record.steps().get(release.step.wrapping_sub(1)) {
        _ if release.stage > Stage::Steps => Percent::ALL,
        Some(step) => step.weight(release.replicas),
        None => Percent::ZERO,
    }
}

/// What the router gives the release, or with no router what its pods are meant for.
pub fn present_weight(record: &Record, release: &Release) -> Percent {
    let held = release.held_weight.as_ref().and_then(|it| it.weight);
    match record.network() {
        Some(_) => release.routed.weight,
        None => held.unwrap_or_else(|| planned_weight(record, release)),
    }
}

/// The release in flight, if its traffic can be split at all.
pub fn splittable(record: &Record) -> Result<&Release, Refusal> {
    let release = record.status.advancing().ok_or(Refusal::NotInFlight)?;
    if !release.is_before_commit() || release.replacing_all_pods || release.pace == Pace::Recall {
        return Err(Refusal::TooLate);
    }
    match record.network() {
        Some(traffic) if !traffic.has_router() => Err(Refusal::Switched),
        _ => Ok(release),
    }
}

/// Whether the change could be granted now.
pub fn check(record: &Record, change: Change) -> Result<&Release, Refusal> {
    let release = splittable(record)?;
    let is_routed = record.network().is_some();
    let planned = planned_weight(record, release);
    let is_less = match change {
        Change::Set(Percent::ZERO) if !is_routed => return Err(Refusal::Unrouted),
        Change::Set(weight) if release.group.is_some() && weight > planned => {
            return Err(Refusal::AheadOfGroup(planned));
        }
        Change::Set(weight) => weight <= release.routed.weight,
        Change::BackTo(step) => {
            let is_there = release.step == step && release.held_weight.is_some();
            if step == 0 {
                return Err(Refusal::NoEarlierStep);
            }
            if step > previous_step(release) && !is_there {
                return Err(Refusal::NotPassed(step));
            }
            let held = release.held_weight.as_ref().and_then(|it| it.weight);
            let steps = record.steps();
            let there = steps.get(step - 1).map(|it| it.weight(release.replicas));
            match held.zip(there) {
                Some((held, there)) if there > held => return Err(Refusal::Raise(held, there)),
                _ => true,
            }
        }
        Change::Promote(weight) => {
            if release.held_weight.as_ref().map(|it| it.weight) != Some(weight) {
                return Err(Refusal::Changed);
            }
            false
        }
    };
    match State::of(record, None) {
        State::Stopped(_, Stop::AtWeight(_)) => Ok(release),
        State::Stopped(..) if !(is_less && is_routed) => Err(Refusal::Stopped),
        _ => Ok(release),
    }
}

/// Returns what to log, or None if the change has been made already.
pub(super) fn grant(
    record: &mut Record,
    revision: &Revision,
    change: Change,
    act: &Attribution,
) -> Result<Option<Cause>, Refusal> {
    let mut release = check(record, change)?.clone();
    if release.revision != *revision {
        return Err(Refusal::NotInFlight);
    }
    let hold = |release: &mut Release, weight| {
        release.gate = None;
        release.held_weight = Some(HeldWeight {
            weight,
            act: act.clone(),
            promotion: None,
        });
    };
    let held = release.held_weight.as_ref();
    let held = held.filter(|it| it.promotion.is_none()).map(|it| it.weight);
    let (reason, message) = match change {
        Change::Set(weight) if held == Some(Some(weight)) => return Ok(None),
        Change::Set(weight) => {
            hold(&mut release, Some(weight));
            let message = release.note(ActionKind::SetWeight, act);
            (Reason::WeightRequested, message)
        }
        Change::BackTo(step) if held == Some(None) && release.step == step => return Ok(None),
        Change::BackTo(step) => {
            go_back(record, &mut release, step);
            hold(&mut release, None);
            let message = release.note(ActionKind::SteppedBack, act);
            (Reason::WeightRequested, message)
        }
        Change::Promote(_) if held.is_none() => return Ok(None),
        Change::Promote(weight) => {
            let is_lowered = weight.is_some_and(|it| it < planned_weight(record, &release));
            // A member of a group passes a gate only together with the others.
            if is_lowered || release.group.is_some() || release.stage > Stage::Steps {
                release.held_weight = None;
                (Reason::Continued, release.note(ActionKind::Continued, act))
            } else {
                let held = release.held_weight.iter_mut();
                held.for_each(|it| it.promotion = Some(act.clone()));
                let deed = format!("approved {} at its weight", release.title());
                (Reason::Approved, act.describe(&deed))
            }
        }
    };
    record.status.release = Some(Box::new(release));
    Ok(Some(Cause::new(reason, message)))
}

/// From there on, every gate and check has to be passed again.
fn go_back(record: &Record, release: &mut Release, step: usize) {
    let passed = previous_step(release);
    for fellow in release.group.iter_mut().flat_map(|it| &mut it.fellows) {
        fellow.outdated_gates = fellow.outdated_gates.max(passed);
    }
    release.stage = Stage::Steps;
    release.step = step;
    release.plan = steps::digest(&record.steps(), step);
    release.pace = release.pace.min(Pace::NoPauses);
    if !release.undo {
        release.pace = Pace::Staged;
    }
    release.resets = 0;
    release.checks.iter_mut().for_each(|it| it.taken = 0);
}
