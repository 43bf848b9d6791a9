//! The plan: from step to step through the gates, and on to the commit point.

use chrono::TimeDelta;
use serde_json::json;

use super::{
    bake,
    flow::*,
    group,
    memory::Timer,
    movers::{Inventory, Overlap},
    pass::{Goal, Pass},
    styles::ReleaseStyle,
};
use crate::{
    api::{Pace, Passed, Pause, Peer, Reason, Release, Stage, State, Step, Stop, When},
    model::json,
    text::counted,
};

/// How far the stored end of a timed pause may be off. The API server's clock is only estimated.
const COUNTDOWN_TOLERANCE: TimeDelta = TimeDelta::seconds(2);

/// A digest of the first `count` steps. It is stored, so a new field of `Step` must be left out of
/// the JSON while it has its default, or every release in flight would look edited.
pub fn digest(steps: &[Step], count: usize) -> String {
    json::digest(&json!(steps[..count.min(steps.len())]))
}

/// Runs the checks that come before anything is changed.
pub fn begin(pass: &mut Pass, release: &mut Release) -> Flow {
    if !release.begun {
        pass.require_checks(release, When::BeforeRelease)?;
        release.begun = true;
    }
    GO_ON
}

/// One step: its pods and traffic, its checks, its gate, and on to the next.
pub fn advance(pass: &mut Pass, style: &dyn ReleaseStyle, release: &mut Release) -> Flow {
    group::retract_readiness(release);
    let (steps, peers) = (pass.record.steps(), pass.peers(release));
    let step = match release
        .step
        .checked_sub(1)
        .and_then(|index| steps.get(index))
    {
        Some(step) if release.pace < Pace::Full => step,
        _ => {
            let others = group::await_longer_plans(&peers, 0);
            keep_traffic_during(others, pass, style, release)?;
            // A late change with no steps has no other gate at which a person could see it.
            if release.pace == Pace::Staged && group::has_missed_approval(&peers) {
                wait_at_gate(pass, release, &Step::default(), &peers)?;
            }
            release.stage = Stage::Finish;
            release.gate = None;
            release.resets = 0;
            return SAVE;
        }
    };
    let pods = pass.mover.batch_size(step);
    let split = step.split(pods, pass.inventory().desired);
    let goal = Goal { pods, split };
    pass.await_fresh_readings(release)?;
    pass.prepare_neighbours(release, &goal)?;
    style.step(pass, release, &goal)?;
    pass.await_drained()?;
    pass.require_checks(release, When::BeforeTraffic)?;
    pass.start_measuring(release)?;
    // Nobody is asked to approve a step before its checks have passed, and they must still pass
    // when the approval comes.
    if release.gate.is_none() {
        pass.await_checks(release)?;
        if step.pause == Pause::Manual && release.pace < Pace::NoPauses {
            pass.await_autoscalers(release)?;
        }
    }
    let has_doubts = pass.note_doubtful_check(release);
    let others = group::await_arrival(&peers, release.step);
    // The pause begins once all are there. It starts again after one of them was stopped, but not
    // after one could not be read.
    if others.is_break() && peers.iter().all(|it| it.progress().is_some()) {
        pass.memory.stop(Timer::Pause);
    }
    // A fellow is behind again. An approval that is on its way was not meant for what it runs now.
    let is_behind =
        matches!(&others, Flow::Break(Next::Wait(it, _)) if it.reason == Reason::WaitingForGroup);
    if is_behind && !release.is_ahead_of_group() {
        release.gate.take_if(|gate| gate.approval.is_none());
    }
    stay_at_gate_during(others, pass, release)?;
    wait_at_gate(pass, release, step, &peers)?;
    // A check that holds the others must be waited for, so that its deadline runs.
    if release.step == steps.len() && !has_doubts {
        stay_at_gate_during(
            group::await_longer_plans(&peers, steps.len()),
            pass,
            release,
        )?;
    }
    pass.await_checks(release)?;
    stay_at_gate_during(group::await_untroubled(&peers, release.step), pass, release)?;
    pass_gate(pass, release, step)
}

/// The others know by the gate that this release has got there, even if the step has no pause.
fn stay_at_gate_during(wait: Flow, pass: &mut Pass, release: &mut Release) -> Flow {
    if wait.is_break() {
        pass.enter_gate(release);
    }
    wait
}

/// Between the steps and the finish, no step looks after the traffic that the release has.
fn keep_traffic_during(
    wait: Flow,
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
) -> Flow {
    if wait.is_break()
        && let Some(network) = pass.network
    {
        writes_of(style.mend_traffic(pass, network, release))?;
        let routed = release.routed.clone();
        writes_of(pass.write_split(network, release, &routed))?;
    }
    wait
}

/// After the last step: every new pod and all traffic, and then the commit point.
pub fn finish(pass: &mut Pass, style: &dyn ReleaseStyle, release: &mut Release) -> Flow {
    group::retract_readiness(release);
    let checks = pass.require_checks(release, When::BeforeFinish);
    keep_traffic_during(checks, pass, style, release)?;
    let everything = pass.everything();
    pass.prepare_neighbours(release, &everything)?;
    let stepped = style.step(pass, release, &everything);
    bake::restart_unless_done(pass, stepped)?;
    if let Some(network) = pass.network
        && network.is_a_switch()
    {
        pass.await_new_endpoints(network)?;
    }
    pass.start_measuring(release)?;
    // After steps only a failure counts here, as stable has no traffic left to be compared with.
    // A plan with no steps has yet to pass its checks.
    if release.step == 0 {
        pass.require_checks(release, When::BeforeTraffic)?;
        pass.await_checks(release)?;
    } else {
        pass.await_first_comparisons(release)?;
    }
    bake::run(pass, release)?;
    let (keep, now) = (pass.record.spec.keep_stable, pass.now.tick);
    let until = pass.memory.since(Timer::KeepStable, release.number, now) + keep.0;
    if until > now && release.pace < Pace::Full {
        let message = format!("the old pods stay for {keep}, so that a rollback is instant");
        return wait(Reason::KeepingStable, message, Limit::Until(until));
    }
    if pass.inventory().stable.has_live() {
        pass.require_checks(release, When::BeforeEviction)?;
    }
    pass.await_readiness(release)?;
    release.stage = Stage::Commit;
    let (new, old) = (release.title(), release.old_title());
    let message = format!("every step has passed, so {new} takes the place of {old}");
    pass.save(Reason::Committed, message)
}

/// Goes no further, but keeps mending what would otherwise fail requests.
pub fn stand_still(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    stop: Stop,
) -> Flow {
    restart_pauses(pass);
    keep_serving(pass, style, release, &stop)?;
    let record = pass.record;
    let cause = match stop {
        Stop::InvalidSpec => record.invalid_spec(),
        Stop::Stalled(cause) => Some(cause.clone()),
        Stop::Paused | Stop::AtWeight(_) => None,
    };
    if let Some(cause) = cause {
        return wait_because(cause, Limit::Person);
    }
    let who = match &record.status.requests.pause {
        Some(pause) => pause.describe("paused"),
        None => "spec.paused is set".to_owned(),
    };
    let message = format!("{who}; `kubectl rollouts continue {}` goes on", record.name);
    wait(Reason::Paused, message, Limit::Person)
}

/// The same during a freeze. A timed pause runs on, or one longer than the Rollout's hours would
/// never end.
pub fn stand_still_if_frozen(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
) -> Flow {
    let thaw = pass.await_thaw(&release.revision);
    if thaw.is_break() {
        group::retract_readiness(release);
        keep_serving(pass, style, release, &Stop::Paused)?;
    }
    thaw
}

fn keep_serving(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    stop: &Stop,
) -> Flow {
    if let Some(network) = pass.network {
        writes_of(style.mend_traffic(pass, network, release))?;
        // Whoever stopped the release wants no more exposure, so a weight is never put back.
        if pass.can_stable_take_over() {
            write(network.render_at_most(&release.routed))?;
        }
    }
    if release.begun {
        let goal = Goal {
            pods: pods_while_stopped(pass, release, stop),
            split: release.routed.clone(),
        };
        writes_of(pass.prepare_neighbours(release, &goal))?;
        if goal.pods > pass.inventory().canary.size {
            writes_of(pass.mover.grow(goal.pods))?;
        }
    }
    GO_ON
}

/// A paused canary keeps its weight, so it needs more pods when the workload is scaled up. In
/// place, that would take old pods away.
fn pods_while_stopped(pass: &Pass, release: &Release, stop: &Stop) -> u32 {
    let (inventory, steps) = (pass.inventory(), pass.record.steps());
    let is_beside = matches!(inventory.overlap, Overlap::Beside | Overlap::Apart(_));
    if !is_beside || !matches!(stop, Stop::Paused) {
        return inventory.canary.size;
    }
    let step = steps.get(release.step.wrapping_sub(1));
    let allowed = match step.filter(|_| release.stage == Stage::Steps) {
        Some(step) => pass.mover.batch_size(step),
        None => inventory.full_size,
    };
    let for_share = release.routed.weight.of(inventory.desired);
    for_share.min(allowed).max(inventory.canary.size)
}

/// Drops a wait, so that the caller can say why the release is not moving.
fn writes_of(flow: Flow) -> Flow {
    match flow {
        Flow::Break(Next::Wait(..)) => GO_ON,
        flow => flow,
    }
}

/// Time spent standing still counts toward no pause.
pub fn restart_pauses(pass: &mut Pass) {
    pass.memory.stop(Timer::Pause);
    pass.memory.stop(Timer::AwaitingChecks);
    pass.memory.stop(Timer::KeepStable);
    pass.memory.stop(Timer::Bake);
}

/// Notes a change of the workload's size. At zero the new pods go too, and the release waits, unless
/// it was promoted fully.
pub fn follow_scaling(pass: &mut Pass, style: &dyn ReleaseStyle, release: &mut Release) -> Flow {
    let (before, replicas) = (release.replicas, pass.inventory().desired);
    if before != replicas {
        release.replicas = replicas;
        let after = counted(replicas, "replica");
        let message = format!("the workload went from {before} to {after}");
        return pass.save(Reason::Scaled, message);
    }
    if replicas > 0 {
        return GO_ON;
    }
    restart_pauses(pass);
    let is_stopped = matches!(State::of(pass.record, None), State::Stopped(..))
        || pass.await_thaw(&release.revision).is_break();
    // A DaemonSet whose new template fits no node is at zero too, and that is no success.
    if release.pace >= Pace::Full && !is_stopped && pass.outage().is_none() {
        return finish_at_zero(pass, release);
    }
    style.step(pass, release, &Goal::NOTHING)?;
    let message = "the release goes on when the workload is scaled up";
    wait(Reason::ScaledToZero, message, Limit::Person)
}

/// Goes to the commit point with no weight and no pods, so that the workload wakes on the new
/// revision.
fn finish_at_zero(pass: &mut Pass, release: &mut Release) -> Flow {
    if !std::mem::take(&mut release.routed).is_none() {
        return SAVE;
    }
    if let Some(network) = pass.network {
        pass.drain_canary(network)?;
    }
    pass.mover.shrink(0)?;
    release.begun = true;
    release.gate = None;
    pass.await_readiness(release)?;
    release.stage = Stage::Commit;
    let message = format!("{} takes over, with no pods to start", release.title());
    pass.save(Reason::Committed, message)
}

/// Finds the release's place again after an edit to the current step or to one before it.
pub fn follow_plan_edit(pass: &mut Pass, release: &mut Release) -> Flow {
    if release.stage != Stage::Steps {
        return GO_ON;
    }
    let steps = &pass.record.steps();
    if !is_edited(steps, release) {
        return GO_ON;
    }
    release.step = Place::of(steps, release, pass.inventory()).step;
    release.plan = digest(steps, release.step);
    release.gate = None;
    release.resets = 0;
    release.measured_step = 0;
    pass.outdate_approvals(release);
    // The step may have the same number as before, and more traffic.
    release.checks.iter_mut().for_each(|it| it.taken = 0);
    let message = format!(
        "the steps were edited; going on at step {} of {}",
        release.step,
        steps.len()
    );
    pass.save(Reason::PlanEdited, message)
}

fn is_edited(steps: &[Step], release: &Release) -> bool {
    let in_range =
        (1..=steps.len()).contains(&release.step) || (steps.is_empty() && release.step == 0);
    !in_range || release.plan != digest(steps, release.step)
}

/// Where a release stands in the plan as it is now, even if no driver has seen an edit to it.
pub struct Place<'a> {
    /// From 1.
    pub step: usize,
    /// For each step, the record of its having been passed. An approval stays with the step that it
    /// was given for, wherever that moves.
    pub passed: Vec<Option<&'a Passed>>,
}

impl<'a> Place<'a> {
    pub fn of(steps: &[Step], release: &'a Release, inventory: &Inventory) -> Self {
        let step = if release.stage == Stage::Steps && is_edited(steps, release) {
            let last = release.passed.last().map(|passed| &passed.plan);
            let pods = inventory.canary.size.min(inventory.desired);
            relocate(steps, last, pods, inventory.desired)
        } else {
            release.step
        };
        let mut unused: Vec<&Passed> = release.passed.iter().collect();
        let find = |(number, planned): (usize, &Step)| {
            let is_behind = number < step || release.stage > Stage::Steps;
            let at = unused
                .iter()
                .position(|it| is_behind && it.plan == *planned)?;
            Some(unused.remove(at))
        };
        Self {
            step,
            passed: (1..).zip(steps).map(find).collect(),
        }
    }
}

/// Where a release stands in an edited plan, from 1: at the first step that has room for the pods
/// that are out, or earlier if that would skip a step beyond what was passed.
///
/// With 100 replicas, 10 pods out and nothing passed, `[5%, 50%]` gives step 1. Step 2 has the
/// room, but nobody approved going there.
fn relocate(steps: &[Step], passed: Option<&Step>, pods: u32, replicas: u32) -> usize {
    let is_covered = |step: &Step| {
        passed.is_some_and(|passed| {
            let selects_more = step.matches_or_mirrors()
                && (step.matches != passed.matches || step.mirror != passed.mirror);
            step.pods(replicas) <= passed.pods(replicas)
                && step.weight(replicas) <= passed.weight(replicas)
                && !selects_more
        })
    };
    let found = steps
        .iter()
        .position(|step| step.pods(replicas) >= pods || !is_covered(step));
    found.map_or(steps.len(), |index| index + 1)
}

/// Goes on once the step's pause is approved or over.
fn wait_at_gate(pass: &mut Pass, release: &mut Release, step: &Step, peers: &[Peer]) -> Flow {
    let own = match release.pace {
        Pace::NoPauses => Pause::NONE,
        _ => step.pause,
    };
    let is_last = release.step == pass.record.steps().len();
    let pause = group::common_pause(own, peers, release.step, is_last);
    pass.copy_approval(release, peers);
    let is_approved = release
        .gate
        .as_ref()
        .is_some_and(|it| it.approval.is_some());
    if pause == Pause::NONE || is_approved {
        return GO_ON;
    }
    let place = match release.step {
        0 => "the release".to_owned(),
        step => format!("step {step} of {}", pass.record.steps().len()),
    };
    let (reason, message) = match pause {
        Pause::Manual => (
            Reason::WaitingForApproval,
            format!("{place} is ready and waits for approval"),
        ),
        Pause::For(span) => (
            Reason::TimedPause,
            format!("{place} is ready and pauses for {span}"),
        ),
    };
    let mut is_news = release.gate.is_none();
    let visit = pass.enter_gate(release).visit;
    // A member may have been at its gate for a while, waiting for the others.
    if let Some(membership) = &mut release.group {
        is_news = std::mem::replace(&mut membership.announced, visit) != visit;
    }
    if is_news {
        return match pass.outage() {
            Some(outage) => pass.save(Reason::NotServing, outage.message),
            None => pass.save(reason, message),
        };
    }
    let Pause::For(span) = pause else {
        return wait(reason, message, Limit::Person);
    };
    let gate = pass.enter_gate(release);
    let now = pass.now;
    let since = pass.memory.since(Timer::Pause, gate.visit, now.tick);
    let end = since + span.0;
    if end <= now.tick {
        return GO_ON;
    }
    // The status of the pass that starts the timer may never be saved, so later ones look too.
    let left = TimeDelta::from_std(end - now.tick).ok();
    let until = left.and_then(|left| now.wall.checked_add_signed(left));
    let error = gate.until.zip(until).map(|(stored, until)| until - stored);
    if error.is_none_or(|it| it.abs() > COUNTDOWN_TOLERANCE) {
        gate.until = until;
    }
    wait(reason, message, Limit::Until(end))
}

pub fn pass_gate(pass: &mut Pass, release: &mut Release, step: &Step) -> Flow {
    let steps = &pass.record.steps();
    let number = release.step;
    let is_approved = release.gate.iter().any(|it| it.approval.is_some());
    if release.pace == Pace::NoPauses && step.pause != Pause::NONE && !is_approved {
        release.audit.skipped_gates.push(number);
    }
    release.audit.skipped_gates.sort_unstable();
    release.audit.skipped_gates.dedup();
    // Edits to the plan can bring a release back to a step again and again.
    let excess = release.passed.len().saturating_sub(2 * steps.len());
    release.passed.drain(..excess);
    release
        .passed
        .retain(|passed| passed.step < number || passed.plan != *step);
    release.passed.push(Passed {
        step: number,
        plan: step.clone(),
        approval: release.gate.take().and_then(|gate| gate.approval),
    });
    release.resets = 0;
    let pods = match steps.get(number) {
        Some(next) => {
            release.step += 1;
            release.plan = digest(steps, release.step);
            pass.mover.batch_size(next)
        }
        None => {
            release.stage = Stage::Finish;
            release.replicas
        }
    };
    let message = format!("step {number} passed; on to {}", counted(pods, "new pod"));
    pass.save(Reason::StepPassed, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edited_plan_skips_no_step_beyond_what_was_passed() {
        let step = |weight: &u8| Step {
            weight: Some(weight.to_string().parse().unwrap()),
            ..Step::default()
        };
        for (plan, passed, pods, expected) in [
            (&[5, 50][..], None, 10, 1),
            (&[20, 50], None, 10, 1),
            (&[5, 10, 50, 80], Some(10), 50, 3),
            (&[5, 10, 30, 50], Some(10), 50, 3),
            (&[5], Some(10), 50, 1),
            (&[], Some(10), 50, 0),
        ] {
            let steps: Vec<Step> = plan.iter().map(step).collect();
            assert_eq!(
                relocate(&steps, passed.as_ref().map(step).as_ref(), pods, 100),
                expected,
                "{plan:?}"
            );
        }
    }
}
