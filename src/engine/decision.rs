//! Turns the way that a pass ended into a decision for the driver: it runs the progress deadline,
//! leaves out refused writes, fits in housekeeping, and decides when a wait is worth storing.

use std::time::Duration;

use serde_json::json;

use super::{
    checks::job,
    flow::*,
    memory::{Awaited, Timer},
    network::Network,
    ownership,
    pass::Pass,
};
use crate::{
    api::{
        Cause, Consequence, POD_HEALTH, Pace, Phase, Reason, Release, Stage, State, Status, Time,
    },
    model::{Pod, Tick, Write, marks},
};

/// Most waits are over sooner than this, and are not worth a write to the record.
const WORTH_STORING: Duration = Duration::from_millis(300);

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

/// What a release is working on. Each task gets the whole progress deadline.
#[derive(Hash)]
struct Task {
    release: u64,
    stage: u8,
    step: usize,
    measured_step: usize,
    replicas: u32,
    is_rolling_back: bool,
    is_stalled: bool,
}

/// Runs before the transitions, since these timers must see every change however the pass ends.
pub fn update_timers(pass: &mut Pass) {
    let (record, inventory, tick) = (pass.record, pass.inventory(), pass.now.tick);
    let release = record.status.release.as_ref();
    let task = release.map(|release| Task {
        release: release.number,
        stage: release.stage as u8,
        step: release.step,
        measured_step: release.measured_step,
        replicas: release.replicas,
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
    pass.memory
        .note_progress(task, ready.saturating_add(updated));

    let is_needed = |name: &str, release: &Release| {
        let runs_checks = release.is_before_commit() && release.pace < Pace::Full;
        let is_listed = record.spec.checks.iter().any(|check| check.name == name);
        name == POD_HEALTH || (runs_checks && is_listed)
    };
    pass.memory
        .tracks
        .retain(|name| release.is_some_and(|release| is_needed(name, release)));

    if let Some(network) = pass.network {
        let memory = &mut *pass.memory;
        memory.since(Timer::Routes, network.routes_state(), tick);
        memory.since(Timer::Shares, network.shares_state(), tick);
        memory.since(Timer::Service, network.service_state(), tick);
        memory.since(Timer::CanaryEndpoints, network.canary_state(), tick);
        if let Some(subsets) = &network.subsets {
            memory.since(Timer::Subsets, subsets.names(), tick);
        }
    }
}

/// `pending_events` are those that the memory had before the pass.
pub fn conclude(pass: Pass, flow: Flow, pending_events: Vec<(Time, Cause)>) -> Decision {
    let (next, retry) = without_refused_writes(&pass, flow.break_value().unwrap_or(Next::Save));
    let housekeeping = match next {
        Next::Write(writes) => return Decision::Write(writes),
        // Housekeeping could fail for ever, and must not keep a check's result from being stored.
        Next::Save if has_new_result(&pass) => Vec::new(),
        _ => housekeeping(&pass),
    };
    if !housekeeping.is_empty() {
        // This pass's status is dropped, so the events that were moved into it are pending again.
        pass.memory.pending_events = pending_events;
        return Decision::Write(housekeeping);
    }
    match next {
        Next::Forget => Decision::Forget,
        Next::Wait(cause, limit) => conclude_wait(pass, cause, limit, retry),
        _ => save(pass),
    }
}

fn has_new_result(pass: &Pass) -> bool {
    let (Some(new), Some(old)) = (&pass.status.release, &pass.record.status.release) else {
        return false;
    };
    new.checks != old.checks
        || new.stall != old.stall
        || new.ending.is_some() != old.ending.is_some()
}

/// Drops writes that were just refused. If none is left, waits, and says when to try them again.
fn without_refused_writes(pass: &Pass, next: Next) -> (Next, Option<Tick>) {
    let Next::Write(mut writes) = next else {
        return (next, None);
    };
    let refusal = writes
        .iter()
        .find_map(|write| pass.memory.refusal(write, pass.now.tick));
    writes.retain(|write| !pass.memory.is_refused(write, pass.now.tick));
    match refusal {
        Some((cause, retry)) if writes.is_empty() => {
            (Next::Wait(cause.clone(), Limit::Deadline), Some(*retry))
        }
        _ => (Next::Write(writes), None),
    }
}

/// Writes that nothing urgent waits for.
fn housekeeping(pass: &Pass) -> Vec<Write> {
    if pass.record.status.binding.is_none() {
        return Vec::new();
    }
    let of_network = pass.network.into_iter().flat_map(Network::borrowed);
    let borrowed = pass.mover.borrowed().into_iter().chain(of_network);
    borrowed
        .filter_map(ownership::return_fields)
        .chain(label_batch(pass))
        .chain(job::sweep(pass.record, pass.snapshot))
        .filter(|write| !pass.memory.is_refused(write, pass.now.tick))
        .collect()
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
    pods.filter(|pod| !pod.is_terminating() && !is_labelled(pod))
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
    pass.status.phase = next_phase(&pass);
    Decision::Save {
        status: Box::new(pass.status),
        resting: false,
    }
}

fn awaited(cause: &Cause) -> Awaited {
    match cause.reason {
        Reason::CheckNoData | Reason::CheckError => Awaited::Measurement,
        _ => Awaited::Cluster,
    }
}

/// Runs or halts the progress deadline, and says when this wait ends by itself.
fn end_of_wait(pass: &mut Pass, cause: &Cause, limit: Limit) -> Option<Tick> {
    let (tick, allowed) = (pass.now.tick, pass.record.spec.progress_deadline);
    match limit {
        Limit::Deadline => Some(pass.memory.run_deadline(awaited(cause), allowed.0, tick)),
        Limit::Until(until) => {
            pass.memory.halt_deadline(tick);
            Some(until)
        }
        Limit::Person => {
            pass.memory.halt_deadline(tick);
            None
        }
        Limit::Rest => {
            pass.memory.reset_deadline();
            None
        }
    }
}

/// What it means that the deadline has passed while waiting for `cause`.
fn missed_deadline(pass: &Pass, cause: &Cause) -> (Cause, Consequence) {
    let (spec, message) = (&pass.record.spec, &cause.message);
    let allowed = spec.progress_deadline;
    match awaited(cause) {
        // Not knowing is no reason to roll back.
        Awaited::Measurement => (
            Cause::new(cause.reason, format!("no verdict for {allowed}: {message}")),
            Consequence::Pause,
        ),
        Awaited::Cluster => (
            Cause::new(
                Reason::DeadlineExceeded,
                format!("no progress for {allowed}: {message}"),
            ),
            spec.on_failure().into(),
        ),
    }
}

fn conclude_wait(mut pass: Pass, mut cause: Cause, limit: Limit, retry: Option<Tick>) -> Decision {
    let (stored, tick) = (&pass.record.status, pass.now.tick);
    let mut until = end_of_wait(&mut pass, &cause, limit);
    let is_overdue = limit == Limit::Deadline && until.is_some_and(|until| until <= tick);
    if is_overdue {
        let (missed, consequence) = missed_deadline(&pass, &cause);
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
        until = None;
    }

    let has_changed = pass.status != *stored;
    pass.status.reason = cause.reason;
    pass.status.message = cause.message.clone();
    pass.status.phase = if is_overdue {
        Phase::Stalled
    } else {
        next_phase(&pass)
    };
    let resting = limit == Limit::Rest;
    let store_at = pass.memory.since(Timer::Message, &cause.message, tick) + WORTH_STORING;
    let is_unstored = pass.status != *stored || !pass.memory.pending_events.is_empty();
    let is_urgent = has_changed || pass.status.phase != stored.phase || until.is_none();
    if is_unstored && (is_urgent || store_at <= tick) {
        pass.memory.flush_events(&mut pass.status);
        log_if_notable(&mut pass, &cause);
        return Decision::Save {
            status: Box::new(pass.status),
            resting,
        };
    }
    let wakes = [
        until,
        retry,
        is_unstored.then_some(store_at),
        pass.memory.tracks.next_wake(tick),
        pass.transient_faults_count_at(),
    ];
    Decision::Wait {
        cause,
        until: wakes.into_iter().flatten().min(),
        resting,
    }
}

/// Ordinary waits show only in the status. One that a person should know of is logged once.
fn log_if_notable(pass: &mut Pass, cause: &Cause) {
    let is_notable = cause.reason.is_warning() || cause.reason == Reason::Queued;
    let last = pass.status.events.last();
    let is_logged = last.is_some_and(|event| event.message == cause.message);
    if is_notable && cause.reason != pass.record.status.reason && !is_logged {
        pass.status.log(pass.now.wall, cause.reason, &cause.message);
    }
}
