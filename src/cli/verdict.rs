//! When a command that follows a release is done, and with which exit code.

use super::failure::{Exit, Failure};
use crate::{
    api::{Outcome, PastRelease, Phase, Reason, Record, Revision, State, Stop, Time},
    engine::{Seen, freeze, requests, serving::Outlook},
};

pub const IGNORE_FREEZE: &str =
    "To go on all the same, add --ignore-freeze --reason 'WHY' to `promote` or `continue`.";

/// What a command waits for.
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
    /// It has the share of the traffic that a person has set.
    Weight,
}

/// What the driver is doing.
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

/// `title` is what the user calls the version.
pub fn ended(title: &str, outcome: Outcome, why: &str) -> Result<(), Failure> {
    let how = match outcome {
        Outcome::RolledBack | Outcome::Cancelled => "was rolled back",
        Outcome::Bypassed => "got past the gates",
        _ => "was not released",
    };
    exit_for(outcome).map_or(Ok(()), |exit| {
        Err(Failure::new(exit, format!("{title} {how}: {why}")))
    })
}

pub fn ended_as(past: &PastRelease) -> Result<(), Failure> {
    ended(&past.title(), past.outcome, &past.message).map_err(|it| it.reporting(past.number))
}

impl Aim {
    pub fn verdict(&self, seen: &Seen, motion: Motion, now: Time) -> Verdict {
        let status = &seen.record.status;
        let waiting = motion == Motion::Waiting;
        let reached = match self {
            Self::Gone => (motion == Motion::Gone).then_some(Ok(())),
            Self::Quiet => (motion != Motion::Moving).then_some(Ok(())),
            Self::Held if motion == Motion::Gone => None,
            Self::Held => held(seen, waiting, now),
            Self::Release {
                revision,
                since,
                until,
            } => {
                let until = *until;
                let following = Following {
                    seen,
                    motion,
                    revision,
                    until,
                    now,
                };
                match following.verdict(*since) {
                    Some(Ok(())) => following.if_serving(),
                    other => other,
                }
            }
        };
        if reached.is_some() {
            return reached;
        }
        if motion == Motion::Gone {
            let hint = "`kubectl rollouts doctor` shows whether it left anything behind.";
            return Some(Err(
                Failure::error("the Rollout was deleted meanwhile").hint(hint)
            ));
        }
        // The stored phase, since only the driver knows that a deadline has passed.
        // The driver has yet to see a request for less traffic, which no stall stands in the way of.
        if waiting && status.phase == Phase::Stalled && status.reason != Reason::WeightRequested {
            let message = match status.reason {
                Reason::NotServing => status.message.clone(),
                _ if status.release.is_none() && status.unheld_at.is_some() => {
                    let workload = seen.record.workload();
                    format!(
                        "{workload} is not held, so a change to it ships at once: {}",
                        status.message
                    )
                }
                _ => format!("the release has stopped: {}", status.message),
            };
            return Some(Err(Failure::new(Exit::NeedsPerson, message)));
        }
        None
    }
}

/// To be held, a workload may need ready pods. Fails if all that it has have failed for good.
fn never_held(seen: &Seen, now: Time) -> Verdict {
    let observed = seen.observe();
    let has_ready_pod = observed.inventory().all_pods().any(|pod| pod.is_ready());
    let reason = seen.record.status.reason;
    if has_ready_pod || !matches!(reason, Reason::PodsStarting | Reason::NativeRollout) {
        return None;
    }
    let outage = observed.outage(now)?;
    let message = format!("{}; it is not held", outage.message);
    let has_failed = outage.outlook == Outlook::NeedsPerson;
    has_failed.then(|| Err(Failure::new(Exit::NeedsPerson, message)))
}

fn held(seen: &Seen, waiting: bool, now: Time) -> Verdict {
    let status = &seen.record.status;
    let has_change = requests::subject(&seen.record, seen.workload()).is_some();
    if seen.observe().is_held() && (waiting || has_change) {
        return Some(Ok(()));
    }
    if !waiting {
        return None;
    }
    if status.driver.is_some() {
        return never_held(seen, now);
    }
    match status.reason {
        Reason::WorkloadMissing | Reason::Disabled => Some(Ok(())),
        _ => Some(Err(Failure::error(&status.message))),
    }
}

/// A command that follows the release of one revision.
struct Following<'a> {
    seen: &'a Seen,
    motion: Motion,
    revision: &'a Revision,
    until: Until,
    now: Time,
}

impl Following<'_> {
    /// `since` counts the releases that had ended when the command began.
    fn verdict(&self, since: u64) -> Verdict {
        let state = self.seen.state();
        if state
            .release()
            .is_some_and(|release| release.revision == *self.revision)
        {
            return self.in_flight(state);
        }
        let mut history = self.seen.record.status.history.iter();
        match history.rfind(|past| past.revision == *self.revision && past.number > since) {
            Some(past) => self.over(past),
            None => self.not_started(state),
        }
    }

    /// No success while requests fail. The command waits if that may pass.
    fn if_serving(&self) -> Verdict {
        // These two are no end: they lead to an error, or leave the rest to another driver.
        let is_at_gate = self.until == Until::AnyGate && self.seen.record.status.release.is_some();
        if is_at_gate || self.until == Until::Withdrawn || self.motion == Motion::Gone {
            return Some(Ok(()));
        }
        let Some(outage) = self.seen.observe().outage(self.now) else {
            return Some(Ok(()));
        };
        let is_final = outage.outlook == Outlook::NeedsPerson && self.motion == Motion::Waiting;
        is_final.then(|| Err(Failure::new(Exit::NeedsPerson, outage.message)))
    }

    fn is_rollback(&self) -> bool {
        matches!(self.until, Until::RolledBack | Until::Withdrawn)
    }

    fn in_flight(&self, state: State) -> Verdict {
        let status = &self.seen.record.status;
        let gate = state.release().and_then(|release| release.gate.as_ref());
        let is_at_gate =
            self.motion == Motion::Waiting && gate.is_some_and(|gate| gate.approval.is_none());
        let is_reached = match (self.until, state) {
            _ if self.motion == Motion::Gone => return None,
            (Until::Withdrawn, State::RollingBack(..)) => self.seen.observe().is_withdrawn(),
            (Until::Weight, _) => return self.at_weight(state),
            // The phase differs from the state if the Rollout is being deleted or disabled.
            (Until::Gate | Until::AnyGate, State::AwaitingApproval(_)) => {
                is_at_gate && status.phase == Phase::WaitingForApproval
            }
            (Until::AnyGate, State::Stepping(_)) => {
                is_at_gate && matches!(status.reason, Reason::TimedPause | Reason::NotServing)
            }
            _ => false,
        };
        if is_reached {
            Some(Ok(()))
        } else {
            self.blocked()
        }
    }

    fn at_weight(&self, state: State) -> Verdict {
        let (record, release) = (&self.seen.record, state.release()?);
        let reason = record.status.reason;
        if release.ending.is_some() || self.motion != Motion::Waiting {
            return None;
        }
        let Some(held) = &release.held_weight else {
            return Some(Err(Failure::error("someone has gone on from that weight")));
        };
        let steps = record.steps();
        let of_step = steps.get(release.step.wrapping_sub(1));
        let wanted = held
            .weight
            .or(of_step.map(|it| it.weight(release.replicas)));
        // A release that is paused or stalled gets its lower weight, and says why it has stopped.
        let is_lowered = !matches!(state, State::Stopped(_, Stop::AtWeight(_)))
            && reason != Reason::WeightRequested
            && (self.seen.observe().network()).is_some_and(|it| Some(it.live_weight()) <= wanted);
        match reason {
            Reason::WeightHeld => Some(Ok(())),
            _ if is_lowered => Some(Ok(())),
            _ => self.blocked(),
        }
    }

    /// A command that waits only until a person is needed also ends at a pause, or at 0 replicas.
    fn blocked(&self) -> Verdict {
        let status = &self.seen.record.status;
        let is_blocked = self.motion == Motion::Waiting
            && matches!(self.until, Until::Gate | Until::AnyGate | Until::Weight);
        let message = format!("the release cannot go on: {}", status.message);
        let failure = Failure::new(Exit::NeedsPerson, message);
        match status.reason {
            _ if !is_blocked => None,
            Reason::Frozen | Reason::OutsideHours if self.is_frozen() => {
                Some(Err(failure.hint(IGNORE_FREEZE)))
            }
            Reason::Paused | Reason::ScaledToZero | Reason::GroupBlocked | Reason::WeightHeld => {
                Some(Err(failure))
            }
            _ => None,
        }
    }

    /// The record may tell of a freeze that has just ended.
    fn is_frozen(&self) -> bool {
        let Seen { record, snapshot } = self.seen;
        freeze::standstill(record, snapshot, self.revision, self.now).is_some()
    }

    fn over(&self, past: &PastRelease) -> Verdict {
        let (record, revision) = (&self.seen.record, self.revision);
        let status = &record.status;
        let stable = status.stable_revision.as_ref();
        // Any clean-up that is left belongs to this command. The next release does not.
        let is_done = match self.motion {
            Motion::Gone => true,
            _ if record.is_leaving() || record.status.is_recalling() => false,
            // Kubernetes is rolling back by itself. Left unheld, the workload would ship anything.
            _ if status.unheld_at.is_some() && past.outcome == Outcome::RolledBack => false,
            _ if stable.is_none() || requests::subject(record, self.seen.workload()).is_some() => {
                true
            }
            // A driver that is still named may only be waiting to try a write again.
            Motion::Waiting => {
                status.driver.is_none()
                    || status.release.is_some()
                    || status.phase == Phase::Stalled
                    || matches!(status.reason, Reason::NotServing | Reason::Unreadable)
            }
            Motion::Moving => false,
        };
        if !is_done {
            return None;
        }
        if !self.is_rollback() {
            return Some(ended_as(past));
        }
        if matches!(past.outcome, Outcome::Completed | Outcome::Bypassed)
            || stable == Some(revision)
        {
            return Some(Err(too_late(&record.name, revision)));
        }
        Some(Ok(()))
    }

    fn not_started(&self, state: State) -> Verdict {
        let (record, revision) = (&self.seen.record, self.revision);
        let status = &record.status;
        if self.seen.unreadable().next().is_some() {
            return None;
        }
        let template = self.seen.workload().map(|workload| workload.revision());
        if let Some(template) = template.filter(|template| *template != revision) {
            if self.is_rollback() {
                return Some(Ok(()));
            }
            // Another driver rolled it back before this command's first look.
            if let Some(past) = status.history.last().filter(|it| it.revision == *revision)
                && past.outcome == Outcome::RolledBack
            {
                return Some(ended_as(past));
            }
            let message = format!("{template} has taken over from {revision}");
            return Some(Err(Failure::new(Exit::Superseded, message)));
        }
        if self.motion != Motion::Waiting || state.release().is_some() {
            return None;
        }
        let is_rejected = status.rejected.contains(revision);
        let failure = match state {
            _ if template.is_none() => {
                Failure::error(format!("{} does not exist", record.workload()))
            }
            _ if record.spec.disabled => {
                Failure::error(format!("Rollout {:?} is disabled", record.name))
            }
            // A driver stays named in the record until the last of its clean-up is done.
            State::Stable { .. } => return status.driver.is_none().then_some(Ok(())),
            _ if is_rejected && self.is_rollback() => return Some(Ok(())),
            _ if is_rejected => rejected(record, revision),
            State::NotHeld if status.binding.is_none() && status.driver.is_none() => {
                Failure::error(&status.message)
            }
            State::NotHeld => return never_held(self.seen, self.now),
            _ => return self.blocked(),
        };
        Some(Err(failure))
    }
}

pub fn rejected(record: &Record, revision: &Revision) -> Failure {
    let mut history = record.status.history.iter();
    let past = history.rfind(|it| it.revision == *revision);
    let title = past.map_or(revision.to_string(), PastRelease::title);
    let message = format!("{title} was rolled back before, and is not released");
    let hint = format!(
        "`kubectl rollouts retry {}` releases it again.",
        record.name
    );
    Failure {
        release: past.map(|it| it.number),
        ..Failure::new(Exit::RolledBack, message).hint(hint)
    }
}

fn too_late(name: &str, revision: &Revision) -> Failure {
    Failure::error(format!(
        "{revision} could not be rolled back, and is now stable"
    ))
    .hint(format!(
        "`kubectl rollouts status {name}` says why. Apply the earlier template to release it again."
    ))
}
