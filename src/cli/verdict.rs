//! When a command that follows a release is done, and with which exit code.

use super::failure::{Exit, Failure};
use crate::{
    api::{Outcome, Phase, Reason, Revision, Side},
    engine::{Seen, are_routers_fenced, movers, network::Network, requests},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Aim {
    /// The workload is held, or there is none to hold.
    Held,
    /// The record is gone.
    Gone,
    /// The driver has nothing to do right now.
    Quiet,
    /// `since` counts the releases that had ended when the command began.
    Release {
        revision: Revision,
        since: u64,
        until: Until,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    Done,
    /// A gate that waits for a person, or the end.
    Gate,
    /// Any gate, a timed one too, or the end.
    AnyGate,
    RolledBack,
    /// The canary gets no traffic.
    Withdrawn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// More is about to happen.
    Moving,
    Waiting,
    /// `Seen` is the last of a record that no longer exists.
    Gone,
}

/// None while the command should go on.
pub type Verdict = Option<Result<(), Failure>>;

fn exit_for(outcome: Outcome) -> Option<Exit> {
    match outcome {
        Outcome::Completed => None,
        Outcome::RolledBack | Outcome::Cancelled => Some(Exit::RolledBack),
        Outcome::Superseded => Some(Exit::Superseded),
        Outcome::Bypassed => Some(Exit::NeedsPerson),
        Outcome::WorkloadGone => Some(Exit::Error),
    }
}

pub fn ended(revision: &Revision, outcome: Outcome, why: &str) -> Result<(), Failure> {
    let how = match outcome {
        Outcome::RolledBack | Outcome::Cancelled => "was rolled back",
        Outcome::Bypassed => "got past the gates",
        _ => "was not released",
    };
    exit_for(outcome).map_or(Ok(()), |exit| {
        Err(Failure::new(exit, format!("{revision} {how}: {why}")))
    })
}

impl Aim {
    pub fn verdict(&self, seen: &Seen, motion: Motion) -> Verdict {
        let status = &seen.record.status;
        let waiting = motion == Motion::Waiting;
        let stopped = || {
            Some(Err(Failure::new(
                Exit::NeedsPerson,
                format!("the release has stopped: {}", status.message),
            )))
        };
        let gone = || {
            let failure = Failure::error("the Rollout was deleted meanwhile");
            Some(Err(failure.hint(
                "`kubectl rollouts doctor` shows whether it left anything behind.",
            )))
        };
        match self {
            Self::Gone if motion == Motion::Gone => Some(Ok(())),
            Self::Quiet if motion != Motion::Moving => Some(Ok(())),
            Self::Release {
                revision,
                since,
                until,
            } => match of_release(seen, motion, revision, *since, *until) {
                None if motion == Motion::Gone => gone(),
                None if waiting && status.phase == Phase::Stalled => stopped(),
                verdict => verdict,
            },
            _ if motion == Motion::Gone => gone(),
            Self::Held
                if is_held(seen)
                    && (waiting || requests::subject(&seen.record, seen.workload()).is_some()) =>
            {
                Some(Ok(()))
            }
            Self::Held if waiting && status.driver.is_none() => match status.reason {
                Reason::WorkloadMissing | Reason::Disabled => Some(Ok(())),
                _ => Some(Err(Failure::error(&status.message))),
            },
            _ if waiting && status.phase == Phase::Stalled => stopped(),
            _ => None,
        }
    }
}

fn is_held(seen: &Seen) -> bool {
    let record = &seen.record;
    let current = record.status.release.is_some()
        || (*record.workload() == record.spec.workload_ref
            && record.traffic() == record.spec.traffic.as_ref());
    let held = movers::mover(record, &seen.snapshot).inventory().hold != movers::Hold::Absent;
    current && held && record.status.stable_revision.is_some() && !record.spec.disabled
}

fn is_withdrawn(seen: &Seen) -> bool {
    let mover = movers::mover(&seen.record, &seen.snapshot);
    match Network::new(&seen.record, &seen.snapshot, mover.inventory()) {
        Some(network) => {
            seen.snapshot.unreadable.is_empty()
                && are_routers_fenced(&seen.record, &network)
                && !network.routers.iter().any(|router| router.feeds_canary())
                && (network.main_endpoints.canary == 0
                    || network
                        .subsets
                        .as_ref()
                        .is_some_and(|it| it.selects() == Some(Side::Stable)))
        }
        None => mover.inventory().canary.size == 0,
    }
}

fn of_release(
    seen: &Seen,
    motion: Motion,
    revision: &Revision,
    since: u64,
    until: Until,
) -> Verdict {
    let (record, status) = (&seen.record, &seen.record.status);
    let waiting = motion == Motion::Waiting;
    let going_back = matches!(until, Until::RolledBack | Until::Withdrawn);
    let template = seen.workload().map(|it| it.revision());
    let needs_person = || {
        Some(Err(Failure::new(
            Exit::NeedsPerson,
            format!("the release cannot go on: {}", status.message),
        )))
    };
    let stops_for_people = matches!(until, Until::Gate | Until::AnyGate);
    let blocked = waiting
        && stops_for_people
        && matches!(status.reason, Reason::Paused | Reason::ScaledToZero);

    if let Some(release) = status
        .release
        .as_ref()
        .filter(|it| it.revision == *revision)
    {
        let at_gate = release
            .gate
            .as_ref()
            .is_some_and(|gate| gate.approval.is_none())
            && waiting;
        return match until {
            _ if motion == Motion::Gone => None,
            Until::Withdrawn if release.ending.is_some() && is_withdrawn(seen) => Some(Ok(())),
            Until::Gate | Until::AnyGate
                if at_gate && status.phase == Phase::WaitingForApproval =>
            {
                Some(Ok(()))
            }
            Until::AnyGate if at_gate && status.reason == Reason::TimedPause => Some(Ok(())),
            _ if blocked => needs_person(),
            _ => None,
        };
    }
    let past = status
        .history
        .iter()
        .rfind(|it| it.revision == *revision && it.number > since);
    // What is left to do belongs to this command, unless it is the next release.
    let next_is_due = requests::subject(record, seen.workload()).is_some();
    let finished = match motion {
        Motion::Gone => true,
        _ if record.is_leaving() || requests::is_recalling(status) => false,
        _ => waiting || next_is_due || status.stable_revision.is_none(),
    };
    if let Some(past) = past {
        return finished.then(|| match past.outcome {
            _ if !going_back => ended(revision, past.outcome, &past.message),
            Outcome::Completed | Outcome::Bypassed => Err(too_late(&record.name, revision)),
            _ if status.stable_revision.as_ref() == Some(revision) => {
                Err(too_late(&record.name, revision))
            }
            _ => Ok(()),
        });
    }
    if !seen.snapshot.unreadable.is_empty() {
        return None;
    }
    match template {
        Some(template) if template != revision && going_back => Some(Ok(())),
        Some(template) if template != revision => Some(Err(Failure::new(
            Exit::Superseded,
            format!("{template} has taken over from {revision}"),
        ))),
        _ if !waiting || status.release.is_some() => None,
        None => Some(Err(Failure::error(format!(
            "{} does not exist",
            record.workload()
        )))),
        _ if record.spec.disabled => Some(Err(Failure::error(format!(
            "Rollout {:?} is disabled",
            record.name
        )))),
        // A driver stays named until the last of its clean-up is done.
        _ if status.stable_revision.as_ref() == Some(revision) => {
            status.driver.is_none().then_some(Ok(()))
        }
        _ if status.rejected.contains(revision) && going_back => Some(Ok(())),
        _ if status.rejected.contains(revision) => Some(Err(rejected(&record.name, revision))),
        _ if status.binding.is_none() && status.driver.is_none() => {
            Some(Err(Failure::error(&status.message)))
        }
        _ if blocked => needs_person(),
        _ => None,
    }
}

pub fn rejected(name: &str, revision: &Revision) -> Failure {
    Failure::new(
        Exit::RolledBack,
        format!("{revision} was rolled back before, and stays held"),
    )
    .hint(format!(
        "`kubectl rollouts retry {name}` releases it again."
    ))
}

fn too_late(name: &str, revision: &Revision) -> Failure {
    Failure::error(format!(
        "{revision} could not be rolled back, and is now stable"
    ))
    .hint(format!(
        "`kubectl rollouts status {name}` says why. Apply the earlier template to release it again."
    ))
}
