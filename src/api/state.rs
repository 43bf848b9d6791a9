//! Where a Rollout stands, as one value.
//!
//! The record stores facts: a stage, a stall, a gate, a request to pause. [`State::of`] is the one
//! place that weighs them against each other. The engine's transitions, the phase, the conditions,
//! the exit codes and the dashboard's keys all start from its answer.

use super::{
    Cause, Ending, HeldWeight, Outcome, Pace, PastRelease, Phase, Reason, Record, Release,
    Revision, RollbackWindow, Stage, Status,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State<'a> {
    /// The workload does not exist, has yet to be held, or has been given back.
    NotHeld,
    /// The workload's template is the stable revision. `last` is the release that ended last.
    Stable {
        revision: &'a Revision,
        last: Option<&'a PastRelease>,
    },
    /// The template is a revision that was rolled back. Only `retry` releases it.
    Rejected(&'a Revision),
    /// The template is a new revision that awaits its release.
    ChangeHeld(&'a Revision),
    /// Working on a step: moving pods and traffic, measuring, or in a timed pause.
    Stepping(&'a Release),
    /// The step is ready, and only an approval is missing.
    AwaitingApproval(&'a Release),
    /// Every step has passed. The new pods grow to full size and take all traffic.
    Finishing(&'a Release),
    /// Before the commit point, and going no further until a person acts.
    Stopped(&'a Release, Stop<'a>),
    /// Past the commit point. The new pods become the workload's own, and the old ones still run.
    Committing(&'a Release),
    /// The new revision is stable. The old pods go, and then everything that we made.
    Retiring(&'a Release),
    RollingBack(&'a Release, &'a Ending),
}

/// Why a release is stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop<'a> {
    InvalidSpec,
    /// It failed, and is not to roll back by itself.
    Stalled(&'a Cause),
    Paused,
    /// A person has set its weight, or taken it back a step.
    AtWeight(&'a HeldWeight),
}

/// The commands that would have an effect now. The dashboard offers a key for each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Controls {
    pub approve: bool,
    pub promote: bool,
    pub pause: bool,
    /// The command `continue`.
    pub resume: bool,
    pub roll_back: bool,
}

impl<'a> State<'a> {
    /// `template` is the revision of the workload's live template, if the workload exists.
    pub fn of(record: &'a Record, template: Option<&'a Revision>) -> Self {
        Self::with_status(record, &record.status, template)
    }

    /// The state that `record` will be in once `status` is stored in it.
    pub fn with_status(
        record: &Record,
        status: &'a Status,
        template: Option<&'a Revision>,
    ) -> Self {
        let Some(release) = &status.release else {
            let template = template.map(|hash| match &status.stable_set {
                Some(set)
                    if set.drifted_to.as_ref() == Some(hash)
                        && status.stable_revision.as_ref() == Some(&set.revision) =>
                {
                    &set.revision
                }
                _ => hash,
            });
            return match template.zip(status.stable_revision.as_ref()) {
                None => Self::NotHeld,
                Some((revision, stable)) if revision == stable => Self::Stable {
                    revision,
                    last: status.history.last(),
                },
                Some((revision, _)) if status.rejected.contains(revision) => {
                    Self::Rejected(revision)
                }
                Some((revision, _)) => Self::ChangeHeld(revision),
            };
        };
        let stop = if record.invalid_spec_stops(status) {
            Some(Stop::InvalidSpec)
        } else if let Some(cause) = &release.stall {
            Some(Stop::Stalled(cause))
        } else if record.pause_stops(status, &release.revision) {
            Some(Stop::Paused)
        } else {
            release.held_weight.as_ref().map(Stop::AtWeight)
        };
        match (&release.ending, release.stage, stop) {
            (Some(ending), ..) => Self::RollingBack(release, ending),
            (None, Stage::Retire, _) => Self::Retiring(release),
            (None, Stage::Commit, _) => Self::Committing(release),
            (None, _, Some(stop)) => Self::Stopped(release, stop),
            (None, Stage::Finish, None) => Self::Finishing(release),
            // A gate stays in the record while its step loses a pod or a check fails. The reason
            // tells whether the last pass got as far as the gate.
            (None, Stage::Steps, None) if status.reason == Reason::WaitingForApproval => {
                Self::AwaitingApproval(release)
            }
            (None, Stage::Steps, None) => Self::Stepping(release),
        }
    }

    /// The release in flight, whichever way it is going.
    pub fn release(self) -> Option<&'a Release> {
        match self {
            Self::NotHeld | Self::Stable { .. } | Self::Rejected(_) | Self::ChangeHeld(_) => None,
            Self::Stepping(release)
            | Self::AwaitingApproval(release)
            | Self::Finishing(release)
            | Self::Stopped(release, _)
            | Self::Committing(release)
            | Self::Retiring(release)
            | Self::RollingBack(release, _) => Some(release),
        }
    }

    /// Whether a release is going forward, and has yet to reach the commit point.
    pub fn is_before_commit(self) -> bool {
        self.release().is_some_and(Release::is_before_commit)
    }

    /// The name that people and scripts see. A deletion, an invalid spec and `spec.disabled` come
    /// first, since they say where the Rollout will end up.
    pub fn phase(self, record: &Record, status: &Status) -> Phase {
        if status.requests.delete.is_some() {
            return Phase::Terminating;
        }
        if record.invalid_spec_stops(status) && self.release().is_none_or(Release::is_before_commit)
        {
            return Phase::Stalled;
        }
        match self {
            _ if record.spec.disabled && status.binding.is_some() => Phase::Disabling,
            _ if record.spec.disabled => Phase::Disabled,
            Self::NotHeld => Phase::Initial,
            Self::Stable {
                last: Some(last), ..
            } if last.outcome == Outcome::RolledBack => Phase::RolledBack,
            Self::Stable { .. } => Phase::Healthy,
            Self::Rejected(_) => Phase::RolledBack,
            Self::ChangeHeld(revision) if record.pause_stops(status, revision) => Phase::Paused,
            // The freeze is not in the record. The reason tells whether the last pass found one.
            Self::ChangeHeld(_) | Self::Stepping(_) | Self::Finishing(_)
                if status.reason.is_freeze() =>
            {
                Phase::Paused
            }
            Self::ChangeHeld(_) => Phase::Pending,
            Self::Stepping(_) => Phase::Progressing,
            Self::AwaitingApproval(_) => Phase::WaitingForApproval,
            Self::Stopped(_, Stop::Paused | Stop::AtWeight(_)) => Phase::Paused,
            Self::Stopped(..) => Phase::Stalled,
            Self::Committing(release) | Self::Retiring(release) if release.stall.is_some() => {
                Phase::Stalled
            }
            Self::Finishing(_) | Self::Committing(_) | Self::Retiring(_) => Phase::Promoting,
            Self::RollingBack(..) => Phase::RollingBack,
        }
    }

    /// `phase` is the one on display, which also knows of a deadline that has passed.
    pub fn controls(self, phase: Phase) -> Controls {
        let is_stopped = matches!(phase, Phase::Paused | Phase::Stalled);
        let mut controls = Controls {
            resume: is_stopped,
            ..Controls::default()
        };
        match self {
            Self::NotHeld | Self::Stable { .. } | Self::Rejected(_) | Self::RollingBack(..) => {}
            Self::ChangeHeld(_) => {
                controls.roll_back = matches!(phase, Phase::Pending | Phase::Paused);
                controls.pause = phase == Phase::Pending;
                controls.promote = phase == Phase::Pending;
            }
            Self::Stepping(release) | Self::AwaitingApproval(release) => {
                let is_at_gate = release
                    .gate
                    .as_ref()
                    .is_some_and(|it| it.approval.is_none());
                controls.roll_back = true;
                controls.pause = !is_stopped;
                controls.promote = !is_stopped;
                controls.approve = !is_stopped && is_at_gate && !release.is_ahead_of_group();
            }
            Self::Finishing(_) => {
                controls.roll_back = true;
                controls.pause = !is_stopped;
            }
            Self::Stopped(_, Stop::AtWeight(held)) => {
                controls.roll_back = true;
                controls.approve = held.promotion.is_none();
            }
            Self::Stopped(..) | Self::Committing(_) | Self::Retiring(_) => {
                controls.roll_back = true
            }
        }
        controls
    }

    /// Why a workload of this many replicas is left as it is. None if there is work to do.
    pub fn reason_to_rest(self, record: &Record, replicas: u32) -> Option<Cause> {
        let name = &record.name;
        let (reason, message) = match self {
            _ if self.release().is_some() => return None,
            _ if record.invalid_spec_stops(&record.status) => return record.invalid_spec(),
            Self::Stable { revision, last } => return Some(describe_stable(revision, last)),
            Self::Rejected(revision) => (
                Reason::RevisionRejected,
                describe_rejected(record, revision),
            ),
            Self::ChangeHeld(revision) if record.pause_stops(&record.status, revision) => (
                Reason::Paused,
                format!(
                    "the change waits, as releases are paused; `kubectl rollouts continue {name}` starts it"
                ),
            ),
            Self::ChangeHeld(revision) if replicas == 0 && !is_promoted_fully(record, revision) => {
                (
                    Reason::ScaledToZero,
                    format!(
                        "the change waits until the workload is scaled up; \
                     `kubectl rollouts promote {name} --full` ships it now"
                    ),
                )
            }
            _ => return None,
        };
        Some(Cause::new(reason, message))
    }
}

impl Record {
    /// The phase that a driver would store, given the revision of the workload's live template.
    pub fn phase(&self, template: Option<&Revision>) -> Phase {
        State::of(self, template).phase(self, &self.status)
    }

    /// Whether the spec no longer asks for the hold that the binding stands for.
    pub fn has_unwanted_binding(&self) -> bool {
        self.status.binding.as_ref().is_some_and(|binding| {
            self.is_leaving()
                || self.spec.disabled
                || binding.workload_ref != self.spec.workload_ref
                || binding.style != self.spec.style()
        })
    }
}

/// Such a release has no step that needs a pod.
fn is_promoted_fully(record: &Record, revision: &Revision) -> bool {
    let request = record.status.requests.release.as_ref();
    request.is_some_and(|it| it.revision == *revision && it.pace >= Pace::Full)
        || record.will_skip_steps(&record.status, revision)
}

fn describe_rejected(record: &Record, revision: &Revision) -> String {
    let held = format!(
        "was rolled back before, and is not released; `kubectl rollouts retry {}` tries it again",
        record.name
    );
    let mut history = record.status.history.iter().rev();
    match history.find(|it| it.revision == *revision && it.outcome == Outcome::RolledBack) {
        Some(past) => format!(
            "{} ({revision}) {held}. Last time: {}",
            past.images, past.message
        ),
        None => format!("{revision} {held}"),
    }
}

fn describe_stable(revision: &Revision, last: Option<&PastRelease>) -> Cause {
    match last {
        Some(last) if last.outcome == Outcome::RolledBack => {
            Cause::new(Reason::RolledBack, last.describe_rollback())
        }
        Some(last) if last.outcome == Outcome::Completed && last.revision == *revision => {
            let message = if last.in_rollback_window {
                format!("{} is back; {}", last.title(), RollbackWindow::EXPLANATION)
            } else {
                format!("{} is released and stable", last.title())
            };
            Cause::new(Reason::Completed, message)
        }
        Some(last) if last.outcome == Outcome::Bypassed => Cause::new(
            Reason::Bypassed,
            format!(
                "{} is stable, but it passed no gate: {}",
                last.title(),
                last.message
            ),
        ),
        _ => Cause::new(
            Reason::Held,
            "no release is in flight; the next change to the pod template starts one",
        ),
    }
}
