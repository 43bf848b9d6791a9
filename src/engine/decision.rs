//! Turns the way that a pass ended into a decision for the driver: it runs the progress deadline,
//! leaves out refused writes, fits in housekeeping, and decides when a wait is worth storing.

use std::{collections::HashSet, time::Duration};

use serde_json::json;

use super::{
    checks::job,
    deadline::{Awaited, Task},
    deploys,
    flow::*,
    keep_stable,
    memory::Timer,
    network::Network,
    ownership,
    pass::Pass,
    serving::Outlook,
};
use crate::{
    api::{Cause, Consequence, Pace, Percent, Phase, Reason, Release, Stage, State, Status, Time},
    model::{Pod, Tick, Write, marks},
};

/// Most waits are over sooner than this, and are not worth a write to the record.
const WORTH_STORING: Duration = Duration::from_millis(300);

/// Pods that may only be starting can turn out to have failed, with no change to any object.
const OUTAGE_RECHECK: Duration = Duration::from_secs(5);

/// No task waits for the network to settle more often, unless others keep changing it.
const MOST_SETTLES: u32 = 6;

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Save {
        status: Box<Status>,
        /// Nothing is in flight, and nothing will be until something changes.
        resting: bool,
    },
    /// One write, or several to different objects whose order does not matter.
    Write(Vec<Write>),
    /// Until something changes, or at most until `until`.
    Wait {
        cause: Cause,
        until: Option<Tick>,
        resting: bool,
    },
    /// Everything is given back: remove the record.
    Forget,
}

impl Decision {
    pub fn is_resting(&self) -> bool {
        matches!(
            self,
            Self::Save { resting: true, .. } | Self::Wait { resting: true, .. }
        )
    }
}

/// Runs before the transitions, since these timers must see every change however the pass ends.
pub fn update_timers(pass: &mut Pass) {
    let (record, inventory, tick) = (pass.record, pass.inventory(), pass.now.tick);
    let release = record.status.release.as_ref();
    let task = release.map(|release| Task {
        release: release.number,
        stage: release.stage,
        step: release.step,
        is_rolling_back: release.ending.is_some(),
        is_stalled: release.stall.is_some(),
    });
    // Progress is one more ready pod on the side that has to grow. During the commit it is also
    // one more updated pod of whatever serves.
    let ready = match record.status.advancing() {
        Some(_) => inventory.canary.ready(),
        None => inventory.stable.ready(),
    };
    let updated = match (release, inventory.serving) {
        (Some(release), Some(serving)) if release.stage == Stage::Commit => {
            serving.pod_counts().updated
        }
        _ => 0,
    };
    let is_urgent = task.as_ref().is_some_and(|task| task.is_rolling_back)
        || record.status.requests.rollback.is_some();
    pass.memory.setbacks.set_urgent(is_urgent);
    let progress = ready.saturating_add(updated);
    pass.memory
        .deadline
        .note_progress(task, inventory.desired, progress);
    pass.memory.is_canary_lost &= release.is_some_and(|release| !release.routed.is_none());

    let is_needed = |name: &str, release: &Release| {
        let runs_checks = release.is_checked() && release.pace < Pace::Full;
        let is_listed = record.checks().any(|check| check.name == name);
        runs_checks && is_listed
    };
    let is_needed = |name: &str| release.is_some_and(|release| is_needed(name, release));
    pass.memory.tracks.retain(is_needed);
    pass.memory.comparisons.retain(is_needed);

    pass.update_drain_timer();
    if let Some(network) = pass.network {
        let memory = &mut *pass.memory;
        memory.since(Timer::Routes, network.routes_state(), tick);
        memory.since(Timer::Shares, network.shares_state(), tick);
        memory.since(Timer::Service, network.service_state(), tick);
        memory.since(Timer::ServedPorts, network.served_ports_state(), tick);
        memory.since(Timer::CanaryEndpoints, network.canary_state(), tick);
        if let Some(subsets) = &network.subsets {
            memory.since(Timer::Subsets, subsets.names(), tick);
        }
    }
}

/// `pending_events` are those that the memory had before the pass.
pub fn conclude(mut pass: Pass, flow: Flow, pending_events: Vec<(Time, Cause)>) -> Decision {
    if matches!(flow, Flow::Break(Next::Wait(..))) {
        pass.memory.setbacks.caught_up();
    }
    let (next, retry) = without_refused_writes(&pass, flow.break_value().unwrap_or(Next::Save));
    // Writes and the results of checks take turns, so that neither can keep the other waiting.
    let has_result = has_new_result(&pass);
    let owes_result = std::mem::take(&mut pass.memory.owes_result);
    let put_off = housekeeping_put_off_until(&mut pass, &next);
    let housekeeping = match next {
        Next::Write(_) if has_result && owes_result => Vec::new(),
        Next::Write(writes) => {
            pass.memory.owes_result = has_result;
            return Decision::Write(writes);
        }
        Next::Save if has_verdict(&pass) => Vec::new(),
        _ if has_result && owes_result => Vec::new(),
        Next::Wait(..) if put_off.is_some() => Vec::new(),
        Next::Wait(..) => housekeeping_in_a_wait(&pass),
        _ => housekeeping(&pass),
    };
    if !housekeeping.is_empty() {
        // This pass's status is dropped, so the events that were moved into it are pending again.
        pass.memory.pending_events = pending_events;
        pass.memory.owes_result = has_result;
        return Decision::Write(housekeeping);
    }
    match next {
        Next::Forget => Decision::Forget,
        Next::Wait(cause, limit) => {
            conclude_wait(pass, cause, limit, retry.into_iter().chain(put_off).min())
        }
        _ => save(pass),
    }
}

/// While Kubernetes or a gateway is answering our last write, it keeps changing the very objects that
/// housekeeping writes. Those writes would conflict, and delay the next weight.
fn housekeeping_put_off_until(pass: &mut Pass, next: &Next) -> Option<Tick> {
    let is_answering = matches!(next, Next::Wait(cause, _) if matches!(
        cause.reason,
        Reason::PodsStarting | Reason::EndpointsPending | Reason::RoutePending
    ));
    let tick = pass.now.tick;
    let Some(release) = pass.record.status.advancing().filter(|_| is_answering) else {
        if !matches!(next, Next::Write(_)) {
            pass.memory.stop(Timer::Answering);
        }
        return None;
    };
    let state = (
        release.stage as u8,
        release.step,
        pass.network.map(Network::live_weight).map(Percent::get),
    );
    let until = pass.memory.since(Timer::Answering, state, tick) + WORTH_STORING;
    (until > tick).then_some(until)
}

fn releases<'a>(pass: &'a Pass) -> Option<(&'a Release, &'a Release)> {
    let stored = pass.record.status.release.as_deref();
    pass.status.release.as_deref().zip(stored)
}

fn has_new_result(pass: &Pass) -> bool {
    releases(pass).is_some_and(|(new, old)| new.checks != old.checks)
}

/// Whether this pass has stopped the release or turned it back.
fn has_verdict(pass: &Pass) -> bool {
    releases(pass).is_some_and(|(new, old)| {
        new.stall != old.stall || new.ending.is_some() != old.ending.is_some()
    })
}

/// Drops writes that were just refused. If none is left, waits, and says when to try them again.
fn without_refused_writes(pass: &Pass, next: Next) -> (Next, Option<Tick>) {
    let Next::Write(mut writes) = next else {
        return (next, None);
    };
    let refusal = writes
        .iter()
        .find_map(|write| pass.memory.setbacks.refusal(write, pass.now.tick));
    writes.retain(|write| !pass.memory.is_refused(write, pass.now.tick));
    match refusal {
        Some((cause, retry)) if writes.is_empty() => {
            (Next::Wait(cause.clone(), Limit::Deadline), Some(retry))
        }
        _ => (Next::Write(writes), None),
    }
}

/// Writes that nothing urgent waits for.
fn housekeeping(pass: &Pass) -> Vec<Write> {
    if pass.record.status.binding.is_none() {
        return Vec::new();
    }
    // By itself, as the writes below may go to the workload too.
    if let Some(write) = keep_stable::save_template(pass)
        && !pass.memory.is_refused(&write, pass.now.tick)
    {
        return vec![write];
    }
    let mut borrowed = pass.mover.borrowed();
    borrowed.extend(pass.network.into_iter().flat_map(Network::borrowed));
    // A rollback may mend the Service even where a release leaves it alone.
    borrowed.extend(pass.users_service());
    borrowed.extend(pass.borrowed_neighbours());
    let mut seen = HashSet::new();
    borrowed.retain(|object| seen.insert(object.uid()));
    borrowed
        .into_iter()
        .filter_map(ownership::return_fields)
        .chain(label_batch(pass))
        .chain(job::sweep(pass.record, pass.snapshot, pass.now.wall))
        .filter(|write| !pass.memory.is_refused(write, pass.now.tick))
        .collect()
}

/// `podLabels` may take many writes, so no save waits for them. They come last and by themselves,
/// as [`label_batch`] writes the same pods.
fn housekeeping_in_a_wait(pass: &Pass) -> Vec<Write> {
    let writes = housekeeping(pass);
    if writes.is_empty() {
        pass.pod_labels_in_a_wait()
    } else {
        writes
    }
}

/// Labels each new pod with its release and the step that it came with.
fn label_batch(pass: &Pass) -> Vec<Write> {
    let Some(release) = pass.record.status.advancing() else {
        return Vec::new();
    };
    let batch = if release.stage == Stage::Steps {
        release.step.to_string()
    } else {
        "end".to_owned()
    };
    let is_labelled = |pod: &Pod| {
        pod.label(marks::BATCH).is_some() && pod.label(marks::RELEASE) == Some(&release.hash)
    };
    let pods = pass.inventory().canary.pods.iter();
    pods.filter(|pod| !pod.is_terminating() && !pod.is_leaving() && !is_labelled(pod))
        .map(|pod| pod.add_labels(json!({(marks::RELEASE): release.hash, (marks::BATCH): batch})))
        .collect()
}

/// The phase of the status that is about to be stored.
fn next_phase(pass: &Pass) -> Phase {
    let template = pass.inventory().revision();
    State::with_status(pass.record, &pass.status, template).phase(pass.record, &pass.status)
}

fn save(mut pass: Pass) -> Decision {
    pass.memory.flush_events(&mut pass.status);
    deploys::correct_save(&mut pass);
    note_weight(&mut pass);
    pass.status.phase = next_phase(&pass);
    if matches!(
        pass.status.phase,
        Phase::Healthy | Phase::WaitingForApproval
    ) && let Some(outage) = pass.outage()
    {
        // The next pass has a mover for the new status, and judges whether this will pass.
        let Cause { reason, message } = outage.cause();
        (pass.status.reason, pass.status.message) = (reason, message);
        pass.status.phase = Phase::Progressing;
    }
    Decision::Save {
        status: Box::new(pass.status),
        resting: false,
    }
}

/// Adds the new pods' share of the traffic to a status that is being saved anyway.
fn note_weight(pass: &mut Pass) {
    let inventory = pass.inventory();
    // A route that cannot be read would seem to have no weight.
    let is_readable = pass.require_readable().is_continue();
    let Some(release) = pass.status.release.as_mut().filter(|_| is_readable) else {
        return;
    };
    let (new, old) = (inventory.canary.ready(), inventory.stable.ready());
    let weight = match pass.network {
        _ if release.stage == Stage::Retire => Percent::ALL,
        Some(network) if release.ending.is_some() => network.share(network.live_weight()),
        Some(_) if !release.replacing_all_pods => release.routed.weight,
        _ => Percent::share(new.into(), u64::from(new) + u64::from(old)),
    };
    release.audit.note_weight(pass.now.wall, weight.get());
}

fn awaited(cause: &Cause, limit: Limit) -> Option<Awaited> {
    match (limit, cause.reason) {
        (Limit::Deadline, Reason::CheckNoData | Reason::CheckError) => Some(Awaited::Measurement),
        (Limit::Deadline, Reason::NotServing) => Some(Awaited::StablePods),
        (Limit::Deadline, _) => Some(Awaited::Cluster),
        (Limit::Settled(_), _) => Some(Awaited::Network),
        (Limit::Until(_) | Limit::Person | Limit::Rest, _) => None,
    }
}

/// Runs or halts the progress deadline, and says when it passes.
fn run_deadline(pass: &mut Pass, cause: &Cause, limit: Limit) -> Option<Tick> {
    let (tick, deadline) = (pass.now.tick, &mut pass.memory.deadline);
    let Some(awaited) = awaited(cause, limit) else {
        deadline.halt(tick);
        if limit == Limit::Rest {
            deadline.reset();
        }
        return None;
    };
    let mut allowed = pass.record.spec.progress_deadline.0;
    if matches!(awaited, Awaited::Network) {
        allowed = allowed.max(pass.record.settle().0.saturating_mul(MOST_SETTLES));
    }
    Some(deadline.run(awaited, allowed, tick))
}

/// What it means that the deadline has passed while waiting for `cause`.
fn missed_deadline(pass: &Pass, cause: &Cause, limit: Limit) -> (Cause, Consequence) {
    let (spec, message) = (&pass.record.spec, &cause.message);
    let allowed = spec.progress_deadline;
    let exceeded = |message| {
        (
            Cause::new(Reason::DeadlineExceeded, message),
            spec.on_failure().into(),
        )
    };
    match awaited(cause, limit) {
        // Not knowing is no reason to roll back.
        Some(Awaited::Measurement) => (
            Cause::new(cause.reason, format!("no verdict for {allowed}: {message}")),
            Consequence::Pause,
        ),
        // Nor are pods that a rollback would send even more requests.
        Some(Awaited::StablePods) => (cause.clone(), Consequence::Warn),
        Some(Awaited::Network) => exceeded(format!(
            "no progress for {allowed}, as a pod's readiness, a route or a Service keeps changing: \
             {message}"
        )),
        Some(Awaited::Cluster) | None => exceeded(format!("no progress for {allowed}: {message}")),
    }
}

/// Keeps a wait from looking well while requests fail. It gives a phase if that has to differ.
///
/// A wait that nothing would end, at rest or at a gate, becomes a wait for the outage. Any other
/// goes on, since the release may well be what ends the outage.
fn with_outage(pass: &Pass, cause: Cause, limit: Limit) -> (Cause, Limit, Option<Phase>) {
    let Some(outage) = pass.outage() else {
        return (cause, limit, None);
    };
    let is_lasting = outage.outlook == Outlook::NeedsPerson;
    let is_idle = match cause.reason {
        Reason::WaitingForApproval | Reason::ScaledToZero => true,
        Reason::Paused | Reason::InvalidSpec => false,
        _ => limit == Limit::Rest,
    };
    if is_idle && is_lasting {
        return (outage.cause(), limit, Some(Phase::Stalled));
    }
    if is_idle {
        return (outage.cause(), Limit::Deadline, Some(Phase::Progressing));
    }
    if cause.reason == Reason::TimedPause {
        return (outage.cause(), limit, None);
    }
    if !is_lasting {
        return (cause, limit, None);
    }
    let message = format!("{}; meanwhile {}", cause.message, outage.message);
    (Cause::new(cause.reason, message), limit, None)
}

fn conclude_wait(mut pass: Pass, cause: Cause, limit: Limit, retry: Option<Tick>) -> Decision {
    let (stored, tick) = (&pass.record.status, pass.now.tick);
    let (mut cause, limit, phase) = with_outage(&pass, cause, limit);
    let mut until = match limit {
        Limit::Settled(until) | Limit::Until(until) => Some(until),
        Limit::Deadline | Limit::Person | Limit::Rest => None,
    };
    let deadline = run_deadline(&mut pass, &cause, limit);
    let is_overdue = deadline.is_some_and(|deadline| deadline <= tick);
    if is_overdue {
        let (missed, consequence) = missed_deadline(&pass, &cause, limit);
        let flow = pass.with_release(|pass, release| {
            if release.is_before_commit() && release.stall.is_none() {
                pass.condemn(release, consequence, missed.clone())
            } else {
                GO_ON
            }
        });
        if flow.is_break() {
            return save(pass);
        }
        // There is no release left to stop. Keep trying, and show the Rollout as stalled.
        cause = missed;
    } else {
        until = until.into_iter().chain(deadline).min();
    }

    let retry_of_labels = pass.report_pod_labels();
    let has_changed = pass.status != *stored;
    // Another version may have put the last release in other words. That is no reason to write.
    let is_told = !has_changed
        && stored.driver.is_none()
        && stored.reason == cause.reason
        && matches!(
            cause.reason,
            Reason::Completed | Reason::RolledBack | Reason::Bypassed
        );
    if !is_told {
        pass.status.reason = cause.reason;
        pass.status.message = cause.message.clone();
    }
    pass.status.phase = if is_overdue {
        Phase::Stalled
    } else {
        phase.unwrap_or_else(|| next_phase(&pass))
    };
    let resting = limit == Limit::Rest;
    let store_at = pass.memory.since(Timer::Message, &cause.message, tick) + WORTH_STORING;
    let is_unstored = pass.status != *stored || !pass.memory.pending_events.is_empty();
    // Members arrive at a gate within moments of each other.
    let may_be_brief =
        (until.is_some() && !cause.reason.is_freeze()) || cause.reason == Reason::WaitingForGroup;
    let is_urgent = has_changed || pass.status.phase != stored.phase || !may_be_brief;
    if is_unstored && (is_urgent || store_at <= tick) {
        pass.memory.flush_events(&mut pass.status);
        log_if_notable(&mut pass, &cause);
        note_weight(&mut pass);
        return Decision::Save {
            status: Box::new(pass.status),
            resting,
        };
    }
    let wakes = [
        until,
        retry,
        retry_of_labels,
        (phase == Some(Phase::Progressing)).then_some(tick + OUTAGE_RECHECK),
        is_unstored.then_some(store_at),
        pass.memory.tracks.next_wake(tick),
        pass.memory.lookup.next_wake(tick),
        pass.transient_faults_count_at(),
        pass.drained_at(),
        pass.wake_retried_at(),
        pass.unstamp_retried_at(),
    ];
    Decision::Wait {
        cause,
        until: wakes.into_iter().flatten().min(),
        resting,
    }
}

/// Ordinary waits show only in the status. One that a person should know of is logged once.
fn log_if_notable(pass: &mut Pass, cause: &Cause) {
    let is_notable =
        cause.reason.is_warning() || cause.reason.is_freeze() || cause.reason == Reason::Queued;
    let last = pass.status.events.last();
    let is_logged = last.is_some_and(|event| event.message == cause.message);
    let stored = &pass.record.status;
    let is_new = cause.reason != stored.reason
        || (cause.reason == Reason::NotServing && pass.status.phase != stored.phase);
    if is_notable && is_new && !is_logged {
        pass.status.log(pass.now.wall, cause.reason, &cause.message);
    }
}
