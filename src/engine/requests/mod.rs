//! What a command or a key in the dashboard does to a record. It only records the request, and a
//! driver acts on it.

pub mod weights;

use crate::{
    api::{
        ActionKind, Attribution, Cause, Join, Outcome, Pace, Reason, Record, Request, Revision,
        Stage, Time, Waiver, WayBack,
    },
    model::Object,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Passes this visit to a gate, and no other.
    Approve {
        revision: Revision,
        visit: u64,
    },
    /// Starts this revision, even if it was rejected before, or changes its pace.
    Release {
        revision: Revision,
        pace: Pace,
    },
    /// Starts this revision as a way back: see [`crate::api::WayBack`].
    Undo {
        revision: Revision,
    },
    Rollback {
        revision: Revision,
    },
    /// Takes a revision off the rejected list: it was rolled back through no fault of its own.
    Acquit {
        revision: Revision,
    },
    /// Holds the release of this revision at a share of the traffic, or goes on from one.
    Weight {
        revision: Revision,
        change: weights::Change,
    },
    /// Lets this revision go forward outside the hours, and in the freeze that began at that time.
    IgnoreFreeze {
        revision: Revision,
        freeze: Option<Time>,
    },
    /// Names the person and the change behind this revision, and starts nothing.
    Credit {
        revision: Revision,
    },
    /// Takes the next release into a group or a wave. An empty one takes it out again.
    Join(Join),
    Pause,
    Continue,
    Delete,
    /// Notes that an exit code has reported the failure of the release with this number.
    Reported(u64),
}

/// Why a command was not granted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the release has moved on from that gate, so nothing was approved")]
    GateGone,
    #[error("the release waits for the rest of its group at this step, so nothing was approved")]
    GroupBehind,
    #[error("the release is paused or stalled; `kubectl rollouts continue {0}` comes first")]
    Stopped(String),
    #[error("revision {0} is neither in flight nor waiting for release")]
    NotCurrent(Revision),
    #[error("spec.paused is set by the chart of the Helm release {0:?}; take it out there")]
    PausedByChart(String),
    #[error("{0}")]
    InvalidSpec(String),
    #[error(transparent)]
    Weight(#[from] weights::Refusal),
}

/// The revision that a command applies to: the one in flight, or else the change that awaits
/// release.
pub fn subject<'a>(record: &'a Record, workload: Option<&'a Object>) -> Option<&'a Revision> {
    let status = &record.status;
    let in_flight = status.advancing().map(|it| &it.revision);
    let ending = status.release.as_ref().map(|it| &it.revision);
    let stable = status.stable_revision.as_ref();
    let pending = |it: &&Revision| {
        stable.is_some() && ![stable, ending].contains(&Some(it)) && !status.rejected.contains(it)
    };
    in_flight.or(workload.map(Object::revision).filter(pending))
}

/// Applies `command` to the record, for the caller to store. `act` says who gave it, and when. A
/// command that has taken effect already succeeds, and changes nothing.
pub fn grant(
    record: &mut Record,
    workload: Option<&Object>,
    command: &Command,
    act: &Attribution,
) -> Result<(), Refusal> {
    let request = |revision: &Revision, pace| {
        let generation = workload.map_or(0, Object::generation);
        Some(Request {
            revision: revision.clone(),
            generation,
            pace,
            undo: matches!(command, Command::Undo { .. }),
            act: act.clone(),
        })
    };
    let current = subject(record, workload).cloned();
    let paused = record.is_paused();
    let is_stopped_by_pause = current
        .as_ref()
        .is_some_and(|revision| record.pause_stops(&record.status, revision));
    let is_reverted = workload
        .is_some_and(|workload| record.is_in_rollback_window(&record.status, workload.revision()));
    let name = record.name.clone();
    if let (Some(invalid), Command::Approve { .. } | Command::Release { .. } | Command::Continue) =
        (record.invalid_spec(), command)
        && record.invalid_spec_stops(&record.status)
    {
        return Err(Refusal::InvalidSpec(invalid.message));
    }
    let status = &mut record.status;
    let (reason, message) = match command {
        Command::Approve { revision, visit } => {
            let release = status
                .release
                .as_mut()
                .filter(|it| it.revision == *revision)
                .ok_or(Refusal::GateGone)?;
            let is_ahead = release.is_ahead_of_group();
            let gate = release
                .gate
                .as_mut()
                .filter(|it| it.visit == *visit)
                .ok_or(Refusal::GateGone)?;
            if paused || release.stall.is_some() {
                return Err(Refusal::Stopped(name));
            }
            if gate.approval.is_some() {
                return Ok(());
            }
            if is_ahead {
                return Err(Refusal::GroupBehind);
            }
            gate.approval = Some(act.clone());
            release.note(ActionKind::Approved, act);
            let deed = format!("approved {} at step {}", release.title(), release.step);
            (Reason::Approved, act.describe(&deed))
        }
        Command::Weight { revision, change } => {
            match weights::grant(record, revision, *change, act)? {
                Some(cause) => (cause.reason, cause.message),
                None => return Ok(()),
            }
        }
        Command::IgnoreFreeze { revision, freeze } => {
            if current.as_ref() != Some(revision)
                && workload.map(Object::revision) != Some(revision)
            {
                return Err(Refusal::NotCurrent(revision.clone()));
            }
            let known = status.requests.waiver.as_ref();
            if known.is_some_and(|it| (&it.revision, &it.freeze) == (revision, freeze)) {
                return Ok(());
            }
            status.requests.waiver = Some(Waiver {
                revision: revision.clone(),
                generation: workload.map_or(0, Object::generation),
                freeze: *freeze,
                act: act.clone(),
            });
            if let Some(release) = status
                .release
                .as_mut()
                .filter(|it| it.revision == *revision)
            {
                release.note(ActionKind::IgnoredFreeze, act);
            }
            let message = act.describe("overrode any freeze and the hours");
            (Reason::FreezeIgnored, message)
        }
        Command::Credit { revision } => {
            let is_of = |it: &Revision| it == revision;
            // It is about to replace the release in flight.
            let is_next = workload.map(Object::revision) == Some(revision)
                && status.stable_revision.as_ref() != Some(revision)
                && !status.rejected.contains(revision);
            if let Some(release) = status.release.as_mut().filter(|it| is_of(&it.revision)) {
                release.started.fill_in_from(act);
            } else if let Some(asked) = status.requests.release.as_mut() {
                if is_of(&asked.revision) {
                    asked.act.fill_in_from(act);
                }
            } else if current.as_ref() == Some(revision) || is_next {
                status.requests.release = request(revision, Pace::Staged);
            }
            return Ok(());
        }
        Command::Release { revision, pace } => {
            if ![current.as_ref(), workload.map(Object::revision)].contains(&Some(revision)) {
                return Err(Refusal::NotCurrent(revision.clone()));
            }
            // A hotfix replaces another revision's release, whatever has stopped that.
            let own = status
                .release
                .as_mut()
                .filter(|it| it.revision == *revision);
            let is_stalled = own.as_ref().is_some_and(|it| it.stall.is_some());
            if *pace == Pace::Full && (is_stopped_by_pause || is_stalled) {
                return Err(Refusal::Stopped(name));
            }
            if let (Pace::Full, Some(release)) = (pace, own) {
                release.held_weight = None;
            }
            status.rejected.retain(|it| it != revision);
            // `promote --full` of an undo that has yet to start leaves it an undo.
            let undo = status.asked_way_back_to(revision) == Some(WayBack::Undo);
            status.requests.release = request(revision, *pace).map(|it| Request { undo, ..it });
            (Reason::Started, String::new())
        }
        Command::Undo { revision } => {
            if workload.map(Object::revision) != Some(revision) {
                return Err(Refusal::NotCurrent(revision.clone()));
            }
            status.rejected.retain(|it| it != revision);
            status.requests.release = request(revision, Pace::NoPauses);
            status.requests.undo_paused = false;
            (Reason::Started, String::new())
        }
        Command::Rollback { revision } => {
            let ending = status
                .release
                .as_ref()
                .is_some_and(|it| it.revision == *revision && it.ending.is_some());
            if ending || status.is_recalling() {
                return Ok(());
            }
            if current.as_ref() != Some(revision) {
                return Err(Refusal::NotCurrent(revision.clone()));
            }
            let message = act.describe("rolled back");
            // Begin the rollback here. That saves the driver a write before the one that moves
            // traffic.
            match status
                .release
                .as_mut()
                .filter(|it| it.revision == *revision && it.stage < Stage::Commit)
            {
                Some(release) => {
                    release.note(ActionKind::RolledBack, act);
                    release.begin_rollback(
                        Outcome::RolledBack,
                        Cause::new(Reason::RollbackRequested, &message),
                    );
                    (Reason::RollbackRequested, message)
                }
                None => {
                    status.requests.rollback = request(revision, Pace::Staged);
                    (Reason::RollbackRequested, String::new())
                }
            }
        }
        Command::Pause => {
            let is_undoing = is_reverted || status.way_back() == Some(WayBack::Undo);
            if paused && (!is_undoing || status.requests.undo_paused) {
                return Ok(());
            }
            status.requests.undo_paused = is_undoing;
            status.requests.pause = Some(act.clone());
            if let Some(release) = &mut status.release {
                release.note(ActionKind::Paused, act);
            }
            (Reason::Paused, act.describe("paused"))
        }
        Command::Continue => {
            // A way back takes no notice of `spec.paused`, and so can go on while that stays.
            if let Some(helm_release) = &record.helm_release
                && record.spec.paused
                && !is_reverted
                && status.way_back().is_none()
            {
                return Err(Refusal::PausedByChart(helm_release.clone()));
            }
            let stall = status.release.as_mut().and_then(|release| {
                release.resets = 0;
                let stall = release.stall.take()?;
                for check in &mut release.checks {
                    check.failures = 0;
                    // Or the failures that are forgiven would count as passes.
                    if !check.passed {
                        check.taken = 0;
                    }
                }
                release.forgiven = Some(act.at);
                release.log.clear();
                Some(stall)
            });
            let held = status.release.as_mut().and_then(|it| it.held_weight.take());
            if !paused && stall.is_none() && held.is_none() {
                return Ok(());
            }
            if let Some(release) = &mut status.release {
                release.note(ActionKind::Continued, act);
            }
            status.requests.pause = None;
            status.requests.undo_paused = false;
            if record.helm_release.is_none() {
                record.spec.paused = false;
            }
            (Reason::Continued, act.describe("continued"))
        }
        Command::Delete => {
            status.requests.delete.get_or_insert_with(|| act.clone());
            (Reason::Deleted, String::new())
        }
        Command::Acquit { revision } => {
            // While it is the live template, the list is all that keeps it from being released.
            if workload.is_some_and(|it| it.revision() != revision) {
                status.rejected.retain(|it| it != revision);
            }
            return Ok(());
        }
        Command::Join(join) => {
            status.requests.join = (*join != Join::default()).then(|| join.clone());
            return Ok(());
        }
        Command::Reported(number) => {
            status.reported = status.reported.max(*number);
            return Ok(());
        }
    };
    // An empty message means that the driver logs the request when it acts on it.
    let status = &mut record.status;
    status.reason = reason;
    if !message.is_empty() {
        status.log(act.at, reason, &message);
        status.message = crate::api::clip(&message);
    }
    record.status.phase = record.phase(workload.map(Object::revision));
    Ok(())
}
