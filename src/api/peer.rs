//! How another release stands, as far as that matters to one that moves with it. It is read from
//! that release's record, which may be in another cluster.

use super::{
    Attribution, Cause, Outcome, Pace, PastRelease, Pause, Reason, Record, Release, Revision,
    Stage, State, Stop,
};

/// How far a release has got. It waits for another only at a mark that it has stored itself, so no
/// two can wait for each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    #[default]
    Nothing,
    /// It is at this step's gate or beyond. Step 0 stands for the checks before a release.
    Step(usize),
    /// It has all traffic, and could commit.
    Ready,
    Committed,
    /// It has cleaned up, and could complete.
    Done,
}

impl Mark {
    /// A release at its last gate holds up no step of a longer plan.
    pub const EVERY_STEP: Self = Self::Step(usize::MAX);
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub reached: Mark,
    pub is_started: bool,
    /// The step whose gate it is at.
    pub gate: Option<usize>,
    /// The pause of each step. Empty once it has no step left to take.
    pub pauses: Vec<Pause>,
    /// The steps whose gates it has passed or has an approval for, in order.
    pub cleared: Vec<(usize, Option<Attribution>)>,
    /// The steps that a person approved for it before the release that it is shown to had joined.
    pub outdated_approvals: Vec<usize>,
    /// A person has promoted it fully.
    pub is_promoted: bool,
    /// Why it goes no further until a person acts, such as `is paused`.
    pub obstacle: Option<String>,
    /// Why it could not pass its gate now, although it has got there.
    pub trouble: Option<String>,
    /// What to say of it while it is waited for.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Going(Progress),
    /// It goes back, or has. This is the cause for those that follow it.
    Failed(Cause),
    /// Why nothing is known of it. It has passed nothing, and has not failed.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub title: String,
    pub standing: Standing,
}

fn pauses(record: &Record, pace: Pace) -> Vec<Pause> {
    let steps = record.steps();
    match pace {
        Pace::Staged => steps.iter().map(|step| step.pause).collect(),
        Pace::NoPauses => vec![Pause::NONE; steps.len()],
        Pace::Full | Pace::Recall => Vec::new(),
    }
}

impl Progress {
    /// Of the record's release in flight.
    pub fn of(record: &Record, release: &Release) -> Self {
        let pauses = match release.stage {
            Stage::Steps => pauses(record, release.pace),
            _ => Vec::new(),
        };
        let membership = release.group.as_ref();
        let reached = match release.gate {
            _ if membership.is_some_and(|it| it.done) => Mark::Done,
            _ if release.stage >= Stage::Commit => Mark::Committed,
            _ if membership.is_some_and(|it| it.ready) => Mark::Ready,
            _ if !release.begun => Mark::Nothing,
            _ if pauses.is_empty() => Mark::EVERY_STEP,
            Some(_) if release.step >= pauses.len() => Mark::EVERY_STEP,
            Some(_) => Mark::Step(release.step),
            None => Mark::Step(release.step.saturating_sub(1)),
        };
        // An edit to the plan may have brought it back to a step that it had passed.
        let passed = release.passed.iter();
        let passed = passed.filter(|it| it.step < release.step || release.stage > Stage::Steps);
        let approved = release.gate.as_ref().and_then(|it| it.approval.clone());
        let status = &record.status;
        let lacks_pods = matches!(status.reason, Reason::PodsStarting | Reason::CanaryLost);
        let trouble = match membership.and_then(|it| it.doubtful_check.as_ref()) {
            Some(check) => Some(format!("is held by its check {check}")),
            None => lacks_pods.then(|| format!("cannot pass its gate now: {}", status.message)),
        };
        Self {
            reached,
            is_started: true,
            gate: release.gate.as_ref().map(|_| release.step),
            pauses,
            cleared: passed
                .map(|it| (it.step, it.approval.clone()))
                .chain(approved.map(|approval| (release.step, Some(approval))))
                .collect(),
            outdated_approvals: Vec::new(),
            is_promoted: release.is_promoted(),
            obstacle: obstacle(record, release),
            trouble,
            note: undriven(record),
        }
    }

    /// Of a change that has yet to start.
    pub fn held(record: &Record, revision: &Revision, replicas: u32) -> Self {
        let status = &record.status;
        let rest = State::of(record, Some(revision)).reason_to_rest(record, replicas);
        let is_refused = status.reason == Reason::PreflightFailed || status.reason.is_freeze();
        let refusal = is_refused.then(|| status.message.clone());
        let why = rest.map(|cause| cause.message).or(refusal);
        Self {
            pauses: pauses(record, Pace::Staged),
            obstacle: why.map(|why| format!("cannot start: {why}")),
            note: undriven(record).or(Some("has yet to start".to_owned())),
            ..Self::default()
        }
    }

    fn done() -> Self {
        Self {
            reached: Mark::Done,
            is_started: true,
            ..Self::default()
        }
    }

    pub fn has_cleared(&self, step: usize) -> bool {
        self.cleared.iter().any(|(number, _)| *number == step)
    }

    /// The last step that it has cleared, or 0.
    pub fn last_cleared(&self) -> usize {
        let steps = self.cleared.iter().map(|(step, _)| *step);
        steps.max().unwrap_or_default()
    }
}

impl Release {
    /// At zero replicas a full promotion is the only way to ship, and says nothing of any other.
    pub fn is_promoted(&self) -> bool {
        self.pace == Pace::Full && self.way_back().is_none() && self.replicas > 0
    }
}

fn obstacle(record: &Record, release: &Release) -> Option<String> {
    let name = &record.name;
    let is_idle = release.replicas == 0 && release.pace < Pace::Full;
    Some(match State::of(record, None) {
        State::Stopped(_, Stop::InvalidSpec) => "has a spec that is not valid".to_owned(),
        State::Stopped(_, Stop::Stalled(cause)) => format!("is stalled: {}", cause.message),
        State::Stopped(_, Stop::Paused) => {
            format!("is paused until `kubectl rollouts continue {name}`")
        }
        State::Stopped(_, Stop::AtWeight(held)) => {
            format!("{} has set to a weight of its own", held.act.who())
        }
        _ if record.status.reason.is_freeze() => format!("waits: {}", record.status.message),
        state if state.is_before_commit() && is_idle => {
            format!("is scaled to zero; `kubectl rollouts promote {name} --full` ships it so")
        }
        _ => return None,
    })
}

fn undriven(record: &Record) -> Option<String> {
    let note = format!(
        "is unattended; `kubectl rollouts wait {}` carries it on",
        record.name
    );
    record.status.driver.is_none().then_some(note)
}

impl Standing {
    /// Of the record's release in flight. What a person has asked for counts before any driver has
    /// acted on it. None if it ends in a way that takes no other back.
    pub fn of_release(title: &str, record: &Record, release: &Release) -> Option<Self> {
        if let Some(ending) = &release.ending {
            return Self::of_outcome(title, ending.outcome, &ending.cause);
        }
        let rollback = record.status.requests.rollback.as_ref();
        if let Some(request) = rollback.filter(|it| it.revision == release.revision) {
            return Some(Self::failed(title, &release.cause_of_rollback(request)));
        }
        match record.cause_of_cancelling() {
            Some(cause) if release.is_before_commit() => Some(Self::failed(title, &cause)),
            _ => Some(Self::Going(Progress::of(record, release))),
        }
    }

    /// None if it ended in a way that takes no other back, and did not complete.
    pub fn of_past(title: &str, past: &PastRelease) -> Option<Self> {
        Self::of_outcome(title, past.outcome, &Cause::new(past.reason, &past.message))
    }

    fn of_outcome(title: &str, outcome: Outcome, cause: &Cause) -> Option<Self> {
        match outcome {
            Outcome::Completed => Some(Self::Going(Progress::done())),
            Outcome::RolledBack | Outcome::Cancelled | Outcome::WorkloadGone => {
                Some(Self::failed(title, cause))
            }
            // A newer revision takes its place, or this one is out for good.
            Outcome::Superseded | Outcome::Bypassed => None,
        }
    }

    /// `cause` is why the release with this title goes back.
    pub fn failed(title: &str, cause: &Cause) -> Self {
        let reason = match cause.reason {
            // It names the one that went first.
            reason if reason.is_from_fellow() => return Self::Failed(cause.clone()),
            Reason::RollbackRequested
            | Reason::TemplateReverted
            | Reason::Deleted
            | Reason::Disabled => Reason::FellowRolledBack,
            _ => Reason::FellowFailed,
        };
        let message = format!("it goes back with {title}: {}", cause.message);
        Self::Failed(Cause::new(reason, message))
    }

    pub fn into_failure(self) -> Option<Cause> {
        match self {
            Self::Failed(cause) => Some(cause),
            Self::Going(_) | Self::Unknown(_) => None,
        }
    }
}

impl Peer {
    /// How the record's release of `revision` stands. The first `since` releases do not count.
    pub fn of(title: &str, record: &Record, revision: &Revision, since: u64) -> Self {
        let status = &record.status;
        let in_flight = status
            .release
            .as_ref()
            .filter(|it| it.revision == *revision);
        let mut history = status.history.iter();
        let past = history.rfind(|it| it.revision == *revision && it.number > since);
        let standing = match (in_flight, past) {
            (Some(release), _) => Standing::of_release(title, record, release),
            (None, Some(past)) => Standing::of_past(title, past),
            _ if status.stable_revision.as_ref() == Some(revision) => {
                Some(Standing::Going(Progress::done()))
            }
            _ => Some(Standing::Going(Progress::held(record, revision, 1))),
        };
        let otherwise = || Standing::Unknown("its release was superseded or bypassed".to_owned());
        Self {
            title: title.to_owned(),
            standing: standing.unwrap_or_else(otherwise),
        }
    }

    pub fn unknown(title: &str, why: &str) -> Self {
        Self {
            title: title.to_owned(),
            standing: Standing::Unknown(why.to_owned()),
        }
    }

    pub fn progress(&self) -> Option<&Progress> {
        match &self.standing {
            Standing::Going(progress) => Some(progress),
            Standing::Failed(_) | Standing::Unknown(_) => None,
        }
    }
}
