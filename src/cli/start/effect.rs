//! What a command did to a held workload, told by comparing it with how it was before.

use serde_json::Value;

use crate::{
    api::{Outcome, Reason, Revision, State, Status},
    cli::{failure::Failure, redo},
    engine::Seen,
    model::{Object, template},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// It is at its stable revision, or was deleted.
    Nothing,
    /// It has an earlier release in flight, which the command did not touch.
    Busy,
    /// This revision is held, and is ours to release.
    Changed(Revision),
    /// The command lifted the hold or replaced the workload, and Kubernetes shipped this revision.
    Escaped(Revision),
}

/// A held workload, at the moment before a command runs.
#[derive(Clone)]
pub struct Baseline {
    uid: String,
    /// The revision of its template.
    pub live: Revision,
    pub stable: Revision,
    pub stable_template: Option<Value>,
    /// How many of its Rollout's releases had ended.
    pub since: u64,
    /// The note of how the last release under an earlier Rollout ended.
    pub note: Option<Value>,
}

impl Baseline {
    pub fn of(seen: &Seen) -> Result<Self, Failure> {
        let (workload, status) = (redo::workload(seen)?, &seen.record.status);
        let stable = status.stable_revision.clone();
        let stable = stable.ok_or_else(|| Failure::error(format!("{workload} is not held")))?;
        let stable_template = if *workload.revision() == stable {
            Some(template::plain(workload.template()))
        } else {
            seen.observe().mover().template(&stable)
        };
        Ok(Self {
            uid: workload.uid().to_owned(),
            live: workload.revision().clone(),
            stable,
            stable_template,
            since: status.releases_ended(),
            note: workload.last_release(),
        })
    }

    /// Whether the workload is at the revision that was stable.
    pub fn is_stable(&self, workload: &Object) -> bool {
        // Once its Rollout is gone, nothing counts the config of a primary toward the revision.
        let saved = self.stable_template.as_ref().map(template::revision);
        *workload.revision() == self.stable || saved.as_ref() == Some(workload.revision())
    }

    /// `last` is the last that was seen of the Rollout, which may be gone.
    pub fn effect(&self, workload: &Object, last: &Seen, is_gone: bool) -> Effect {
        let status = &last.record.status;
        // A release that failed meanwhile has put the stable template back, and must not pass for
        // a command that changed nothing.
        let failed = self.endings(status).rev().find(|(_, outcome, reason)| {
            matches!(outcome, Outcome::RolledBack | Outcome::Cancelled)
                && *reason != Reason::TemplateReverted
        });
        if self.is_stable(workload) {
            return match failed {
                None => Effect::Nothing,
                Some((revision, ..)) if *revision == self.live => Effect::Busy,
                Some((revision, ..)) => Effect::Changed(revision.clone()),
            };
        }
        let live = workload.revision().clone();
        let has_kept_hold = !is_gone
            && workload.uid() == self.uid
            && status.stable_revision.is_some()
            && !last.record.is_leaving()
            && !self.endings(status).any(|it| it.1 == Outcome::Bypassed);
        if !has_kept_hold {
            let has_completed = self
                .endings(status)
                .any(|(revision, outcome, _)| *revision == live && outcome == Outcome::Completed);
            return if has_completed {
                Effect::Nothing
            } else {
                Effect::Escaped(live)
            };
        }
        match last.state() {
            _ if live != self.live => Effect::Changed(live),
            State::ChangeHeld(_) | State::Rejected(_) => Effect::Changed(live),
            State::NotHeld | State::Stable { .. } => Effect::Nothing,
            _ => Effect::Busy,
        }
    }

    /// Whether a release of `revision` is in flight, or has ended since.
    pub fn has_begun(&self, status: &Status, revision: &Revision) -> bool {
        let in_flight = status.release.as_ref().map(|it| &it.revision);
        in_flight == Some(revision) || self.endings(status).any(|it| it.0 == revision)
    }

    /// Whether a release of `revision` has ended since because the stable template was applied.
    pub fn was_reverted(&self, status: &Status, revision: &Revision) -> bool {
        self.endings(status)
            .any(|(ended, _, reason)| ended == revision && reason == Reason::TemplateReverted)
    }

    /// The releases that have ended since, or are ending, oldest first.
    fn endings<'a>(
        &self,
        status: &'a Status,
    ) -> impl DoubleEndedIterator<Item = (&'a Revision, Outcome, Reason)> {
        let past = status.history.iter().filter(|it| it.number > self.since);
        let now = status.release.as_ref().and_then(|release| {
            let ending = release.ending.as_ref()?;
            Some((&release.revision, ending.outcome, ending.cause.reason))
        });
        past.map(|it| (&it.revision, it.outcome, it.reason))
            .chain(now)
    }
}
