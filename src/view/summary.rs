//! The part of a view that needs only the record, its driver's Lease and the workload's outline.

use super::*;
use crate::{
    api::{Cause, Driver, Percent, Record, State},
    cluster::lease,
    engine::{
        Outline,
        movers::{self, Hold},
        on_change,
        requests::weights,
    },
    model::{Kind, Snapshot},
};

impl View {
    /// It has no pods, routes or batches. `me` is this process, if it may drive.
    pub fn summary(
        record: &Record,
        named: Option<&Outline>,
        snapshot: &Snapshot,
        me: Option<&Driver>,
        now: Time,
    ) -> Self {
        let workload = named.filter(|workload| workload.belongs_to(record));
        let template = workload.map(|workload| &workload.revision);
        let state = State::of(record, template);
        let (status, release) = (&record.status, state.release());
        let (driver, lost_driver) = drivers(record, snapshot, me, now);
        let query = movers::workload_query(record);
        let (phase, reason, message) = match snapshot.failure_of(&query) {
            Some(why) => (status.phase, Reason::Unreadable, why.to_owned()),
            None => explain(record, state, named, driver.is_some()),
        };
        let is_due = matches!(
            phase,
            Phase::Pending | Phase::Terminating | Phase::Disabling
        ) && reason != Reason::ScaledToZero;
        let unattended = driver.is_none() && (release.is_some() || is_due);
        let prefix = if unattended { NOBODY } else { "" };

        let images = workload.map_or("", |workload| &workload.images);
        let (revision, images, stable_revision, stable_images) = match (release, state) {
            (Some(it), _) => (
                Some(&it.revision),
                &*it.images,
                Some(&it.from),
                &*it.from_images,
            ),
            (None, State::Stable { .. }) => (template, images, template, images),
            (None, _) => (template, images, status.stable_revision.as_ref(), ""),
        };
        let (replicas, stable_replicas) = replicas(record, named, template);
        let failure_log = match (release, status.history.last()) {
            (Some(release), _) => &release.log[..],
            (None, Some(last)) if phase == Phase::RolledBack => &last.log,
            (None, _) => &[],
        };
        let gate = release.and_then(|release| release.gate.as_ref());
        let is_counting_down = driver.is_some() && phase == Phase::Progressing;
        let clean_revision = |revision: &Revision| Revision(clean(&revision.0));
        let clean_event = |event: &Event| Event {
            message: clean(&event.message),
            ..event.clone()
        };
        Self {
            name: record.name.clone(),
            namespace: record.namespace.clone(),
            workload: record.workload().to_string(),
            style: record.style(),
            group: record.group().map(clean),
            wave: status.wave().map(WaveView::new),
            phase,
            reason,
            message: clean(&format!("{prefix}{message}")),
            outage: None,
            revision: revision.map(clean_revision),
            images: clean(images),
            stable_revision: stable_revision.map(clean_revision),
            stable_images: clean(stable_images),
            step: release.map_or(0, |release| release.step),
            steps: record.steps().len(),
            weight: None,
            desired_weight: None,
            share_after_commit: None,
            pod_share: 0,
            replicas,
            stable_replicas,
            routes: Vec::new(),
            checks: checks::of(record, &[]),
            measured: checks::measured(record, now).filter(|_| !unattended),
            failure_log: failure_log.iter().map(|line| clean(line)).collect(),
            batches: Vec::new(),
            pods: Vec::new(),
            stable_pods: Vec::new(),
            freeze: None,
            history: Vec::new(),
            leaked_pods: 0,
            left_out_nodes: Vec::new(),
            gate: gate
                .filter(|gate| gate.approval.is_none())
                .map(|gate| GateView {
                    visit: gate.visit,
                    since: gate.since,
                    until: if is_counting_down { gate.until } else { None },
                }),
            release: release.map(|release| ReleaseView {
                number: release.number,
                started: clean_attribution(&release.started),
                stage: release.stage,
                ending: release.ending.as_ref().map(|ending| ending.outcome),
                in_rollback_window: release.in_rollback_window,
                held: release.held_weight.as_ref().map(|held| HeldView {
                    weight: held.weight.map(Percent::get),
                    act: clean_attribution(&held.act),
                }),
                weights: release.audit.weights.clone(),
                unsplittable: weights::splittable(record).err().map(|it| it.to_string()),
                previous_step: weights::previous_step(release),
            }),
            last_release: status.history.last().map(clean_past),
            driver,
            unattended,
            lost_driver,
            events: status.events.iter().map(clean_event).collect(),
            // An outage stops nothing: the release can still be approved.
            controls: state.controls(match reason {
                Reason::NotServing => state.phase(record, status),
                _ => phase,
            }),
            is_way_back: status.way_back().is_some(),
            helm_release: None,
        }
    }
}

/// The live template's pods and the stable ones, by the workload's status.
fn replicas(
    record: &Record,
    named: Option<&Outline>,
    template: Option<&Revision>,
) -> (Replicas, Replicas) {
    let workload = named.filter(|workload| !workload.is_terminating);
    let none = Replicas {
        desired: workload.map_or(0, |workload| workload.size),
        ..Replicas::default()
    };
    let serving = match workload {
        Some(workload) if template.is_some() => Replicas {
            updated: workload.pods.all,
            ready: workload.pods.ready,
            ..none
        },
        _ => none,
    };
    let stable = record.status.stable_revision.as_ref();
    let is_changed = stable.is_some() && stable != template;
    (if is_changed { none } else { serving }, serving)
}

/// The live driver, and the dead one.
fn drivers(
    record: &Record,
    snapshot: &Snapshot,
    me: Option<&Driver>,
    now: Time,
) -> (Option<DriverView>, Option<DriverView>) {
    let Some(named) = &record.status.driver else {
        return (None, None);
    };
    let lease = snapshot.find(&lease::query(named));
    let view = DriverView {
        name: clean(&named.name),
        last_seen: lease.and_then(lease::renewed),
        is_me: me == Some(named),
    };
    // The `view` role cannot read Leases, and must take the record's word.
    let is_alive = view.is_me
        || !snapshot.could_read(Kind::LEASE)
        || lease.is_some_and(|lease| !lease::is_older(lease, lease::DURATION, now));
    if is_alive {
        (Some(view), None)
    } else {
        (None, Some(view))
    }
}

/// The record says how things stood when it was last driven. With no driver and no release, the
/// workload may have moved on since.
fn explain(
    record: &Record,
    state: State,
    named: Option<&Outline>,
    is_driven: bool,
) -> (Phase, Reason, String) {
    let status = &record.status;
    let phase = state.phase(record, status);
    if phase == Phase::Stalled
        && let Some(invalid) = record.invalid_spec()
    {
        return (phase, invalid.reason, invalid.message);
    }
    // Only a driver knows that a deadline has passed.
    if is_driven && (phase == status.phase || status.phase == Phase::Stalled) {
        return (status.phase, status.reason, status.message.clone());
    }
    let is_leaving = matches!(
        phase,
        Phase::Terminating | Phase::Disabling | Phase::Disabled
    );
    let fresh = if is_leaving {
        None
    } else {
        explain_rest(record, state, named)
    };
    match fresh {
        Some(cause) => (phase, cause.reason, cause.message),
        None => (phase, status.reason, status.message.clone()),
    }
}

/// None where the stored reason is the best that there is.
fn explain_rest(record: &Record, state: State, named: Option<&Outline>) -> Option<Cause> {
    let (title, name) = (record.workload(), &record.name);
    let is_explained = matches!(
        record.status.reason,
        Reason::NativeRollout | Reason::AlreadyManaged | Reason::Bypassed
    );
    let (reason, message) = match (state, named.filter(|workload| !workload.is_terminating)) {
        _ if state.release().is_some() => return None,
        (_, None) => (Reason::WorkloadMissing, format!("{title} does not exist")),
        (_, Some(workload)) if !workload.belongs_to(record) => (
            Reason::WorkloadReplaced,
            format!("{title} was deleted and made again, and a change to it still skips the steps"),
        ),
        (State::NotHeld, _) if record.status.unheld_at.is_some() => (
            Reason::HoldLifted,
            format!(
                "{title} is not held, so a change to it ships at once; \
                 `kubectl rollouts wait {name}` holds it again"
            ),
        ),
        (State::NotHeld, _) if is_explained => return None,
        (State::NotHeld, _) => (
            Reason::WorkloadStale,
            format!(
                "a change to {title} still skips the steps; `kubectl rollouts wait {name}` sets them up"
            ),
        ),
        (_, Some(workload)) if workload.hold_of(record) == Hold::Absent => {
            let why = match workload.policy_answer {
                Some(_) => ", and no admission policy acts on it",
                None => "",
            };
            let message = format!(
                "{title} is no longer held{why}; `kubectl rollouts wait {name}` holds it again"
            );
            (Reason::HoldLifted, message)
        }
        (_, Some(workload)) => match state.reason_to_rest(record, workload.size) {
            Some(cause) => {
                return Some(on_change::explain_rest(
                    record,
                    workload.policy_answer,
                    cause,
                ));
            }
            None if record.will_skip_steps(&record.status, &workload.revision) => (
                Reason::ChangeHeld,
                format!(
                    "{} waits for its release; {}",
                    workload.images,
                    RollbackWindow::EXPLANATION
                ),
            ),
            None => (
                Reason::ChangeHeld,
                format!("{} waits for its release", workload.images),
            ),
        },
    };
    Some(Cause::new(reason, message))
}
