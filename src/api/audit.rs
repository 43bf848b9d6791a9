//! What a release keeps for whoever asks later: who did what, and what was skipped or measured.

use serde::{Deserialize, Serialize};

use super::{
    Cause, Measurement, Outcome, Pace, PastRelease, Pause, Percent, Record, Release, Revision,
    Stage, Time, When, status::is_zero,
};

/// Twice the longest plan, so that only someone who goes back and forth gets here.
const MAX_ACTIONS: usize = 100;
const MAX_WEIGHTS: usize = 60;

/// Who did something, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attribution {
    /// The user as the API server knows them, or else a field manager.
    pub by: String,
    pub at: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
    /// `by` is the name of a tool, such as `helm`, and says nothing of who ran it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub is_field_manager: bool,
    /// The person that a pipeline says it acts for. Nobody has verified it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<String>,
    /// The commit, pull request or ticket that a pipeline has named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<String>,
}

impl Attribution {
    /// `alice`, `alice (through ci)` or `someone (through helm)`
    pub fn who(&self) -> String {
        match &self.person {
            Some(person) => format!("{person} (through {})", self.by),
            None if self.is_field_manager => format!("someone (through {})", self.by),
            None => self.by.clone(),
        }
    }

    /// Takes what it does not say itself from `other`.
    pub fn fill_in_from(&mut self, other: &Self) {
        self.why = self.why.take().or_else(|| other.why.clone());
        self.person = self.person.take().or_else(|| other.person.clone());
        self.change = self.change.take().or_else(|| other.change.clone());
    }

    /// `alice rolled back: "errors"`
    pub fn describe(&self, action: &str) -> String {
        match &self.why {
            Some(why) => format!("{} {action}: \"{why}\"", self.who()),
            None => format!("{} {action}", self.who()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Audit {
    /// The fields of the pod template that differ. Their values could be secrets, and are left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changed_fields: Vec<String>,
    /// Oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<Action>,
    /// How many actions were dropped for lack of room.
    #[serde(skip_serializing_if = "is_zero")]
    pub omitted_actions: u32,
    /// Each change of the new pods' share of the traffic.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub weights: Vec<(Time, u8)>,
    /// The steps whose gate it got past with no approval, and without sitting out the pause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skipped_gates: Vec<usize>,
    /// Filled in when the release ends.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckOutcome>,
}

/// Something that a person did to a release.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    pub action: ActionKind,
    /// The step that the release was at, or for `SteppedBack` the one that it went to.
    pub step: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<u8>,
    #[serde(flatten)]
    pub act: Attribution,
}

/// Scripts read these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ActionKind {
    Approved,
    PromotedFully,
    SetWeight,
    SteppedBack,
    Paused,
    Continued,
    IgnoredFreeze,
    RolledBack,
    /// One that only a later version knows.
    #[serde(other)]
    Unknown,
}

impl Action {
    /// Such as `approved step 2`.
    pub fn deed(&self) -> String {
        let step = self.step;
        match self.action {
            ActionKind::Approved if step == 0 => "approved the release".to_owned(),
            ActionKind::Approved => format!("approved step {step}"),
            ActionKind::PromotedFully => "promoted fully".to_owned(),
            ActionKind::SetWeight => format!("set the weight to {}%", self.weight.unwrap_or(0)),
            ActionKind::SteppedBack => format!("went back to step {step}"),
            ActionKind::Paused => "paused".to_owned(),
            ActionKind::Continued => "continued".to_owned(),
            ActionKind::IgnoredFreeze => "overrode any freeze and the hours".to_owned(),
            ActionKind::RolledBack => "rolled back".to_owned(),
            ActionKind::Unknown => "acted on it".to_owned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckOutcome {
    pub name: String,
    /// The release went on without waiting for it, from some point on or altogether.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped: bool,
    /// None if it was never measured.
    pub last: Option<Measurement>,
}

impl Audit {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Approvals are the last to be dropped.
    fn add(&mut self, action: Action) {
        self.actions.push(action);
        if self.actions.len() > MAX_ACTIONS {
            let mut kinds = self.actions.iter().map(|it| it.action);
            let minor = kinds.position(|kind| kind != ActionKind::Approved);
            self.actions.remove(minor.unwrap_or_default());
            self.omitted_actions = self.omitted_actions.saturating_add(1);
        }
    }

    /// With no room left, the change that lasted the shortest is dropped.
    pub fn note_weight(&mut self, at: Time, weight: u8) {
        if self.weights.last().map_or(0, |it| it.1) == weight {
            return;
        }
        self.weights.push((at, weight));
        if self.weights.len() > MAX_WEIGHTS {
            let lasted = |index: &usize| self.weights[index + 1].0 - self.weights[*index].0;
            let briefest = (0..MAX_WEIGHTS).min_by_key(lasted);
            self.weights.remove(briefest.unwrap_or_default());
        }
    }
}

/// The images of a revision, and its hash too if they are also those of the `other` side.
pub fn title(revision: &Revision, images: &str, other: &str) -> String {
    if images.is_empty() {
        revision.to_string()
    } else if images == other {
        format!("{images} ({revision})")
    } else {
        images.to_owned()
    }
}

impl PastRelease {
    pub fn title(&self) -> String {
        title(&self.revision, &self.images, &self.from_images)
    }

    pub fn old_title(&self) -> String {
        title(&self.from, &self.from_images, &self.images)
    }
}

impl Release {
    /// What to call the new version.
    pub fn title(&self) -> String {
        title(&self.revision, &self.images, &self.from_images)
    }

    pub fn old_title(&self) -> String {
        title(&self.from, &self.from_images, &self.images)
    }

    /// Notes what a person has done at the current step, and returns that as a sentence.
    pub fn note(&mut self, kind: ActionKind, act: &Attribution) -> String {
        let held = self.held_weight.as_ref().and_then(|it| it.weight);
        let action = Action {
            action: kind,
            step: self.step,
            weight: held.map(Percent::get),
            act: act.clone(),
        };
        let sentence = act.describe(&action.deed());
        self.audit.add(action);
        sentence
    }

    /// Its entry in the history, were it to end like this.
    pub fn as_past(
        &self,
        record: &Record,
        outcome: Outcome,
        cause: &Cause,
        ended: Time,
    ) -> PastRelease {
        let actions = self.audit.actions.iter();
        let approvals = actions.filter(|it| it.action == ActionKind::Approved);
        // A release that an earlier version began has its approvals only in its steps.
        let passed = self.passed.iter().flat_map(|step| &step.approval);
        let approvals = approvals.map(|it| &it.act).chain(passed);
        let mut approvers: Vec<String> = approvals.map(Attribution::who).collect();
        approvers.sort();
        approvers.dedup();
        PastRelease {
            number: self.number,
            revision: self.revision.clone(),
            from: self.from.clone(),
            images: self.images.clone(),
            from_images: self.from_images.clone(),
            started: self.started.clone(),
            ended,
            step: self.step,
            approvers,
            went_back: self.way_back().is_some(),
            in_rollback_window: self.in_rollback_window,
            baked: self.baked,
            outcome,
            reason: cause.reason,
            message: cause.message.clone(),
            log: self.log.clone(),
            group: self.group.clone(),
            audit: Audit {
                skipped_gates: self.skipped_gates(record, outcome),
                checks: self.check_outcomes(record, outcome),
                ..self.audit.clone()
            },
        }
    }

    fn skipped_gates(&self, record: &Record, outcome: Outcome) -> Vec<usize> {
        let is_past_steps = self.stage > Stage::Steps || outcome == Outcome::Bypassed;
        let mut skipped = self.audit.skipped_gates.clone();
        for (number, step) in (1..).zip(record.steps().iter()) {
            let was_passed = self.passed.iter().any(|it| it.step == number);
            if step.pause != Pause::NONE && !was_passed && (is_past_steps || number < self.step) {
                skipped.push(number);
            }
        }
        skipped.sort_unstable();
        skipped.dedup();
        skipped
    }

    fn check_outcomes(&self, record: &Record, outcome: Outcome) -> Vec<CheckOutcome> {
        let is_out = matches!(outcome, Outcome::Completed | Outcome::Bypassed);
        let outcome_of = |check: &super::Check| {
            let state = self.checks.iter().find(|it| it.name == check.name);
            let last = state.and_then(|it| it.last.clone());
            let is_over = check.when == When::BeforeRelease && state.is_some_and(|it| it.passed);
            // An undo measures these, and does not wait for them.
            let is_unawaited = self.pace >= Pace::Full || (self.undo && check.when == When::During);
            CheckOutcome {
                name: check.name.clone(),
                skipped: (is_unawaited && !is_over) || (is_out && last.is_none()),
                last,
            }
        };
        record.checks().map(outcome_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    #[test]
    fn it_stays_bounded_and_keeps_the_approvals() {
        let mut release = Release::default();
        let act = Attribution::default();
        release.note(ActionKind::Approved, &act);
        for second in 0..1000 {
            release.note(ActionKind::Paused, &act);
            let at = act.at + TimeDelta::seconds(second);
            release.audit.note_weight(at, 1 + u8::from(second % 2 == 0));
        }
        let audit = &release.audit;
        assert_eq!(audit.actions[0].action, ActionKind::Approved);
        assert_eq!((audit.actions.len(), audit.omitted_actions), (100, 901));
        assert_eq!(audit.weights.len(), MAX_WEIGHTS);
    }
}
