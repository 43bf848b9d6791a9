//! P11: a weight that a person has lowered stays low, and nothing holds up an undo.

use std::time::Duration;

use super::{Landing, Promises, Verdict};
use crate::{
    api::{Pace, Reason, Release, Stage, Status},
    clock::{ms, secs},
    run::Run,
    schedule::FOR_GOOD,
};

/// How long an undo may wait for one answer, and then for the save of that.
const PATIENCE: Duration = secs(10);
/// A write that is sent within this of a change may have been decided before it.
pub(super) const DECISION: Duration = ms(200);

#[derive(Default)]
pub struct WayBack {
    /// The release whose weight a person has lowered, and when. Their `continue` ends that.
    lowered: Option<(u64, Duration)>,
    /// The weight that they gave stable, which is theirs to keep.
    pub stable_weight: Option<u64>,
    is_undo_asked: bool,
    /// Since when an undo has waited for a check or for a person.
    held_since: Option<Duration>,
}

fn is_stalled_by_weight(release: &Release) -> bool {
    let stall = release.stall.as_ref();
    stall.is_some_and(|cause| cause.reason == Reason::WeightLowered)
}

impl Promises {
    pub fn lowering_weight(&mut self, run: &Run, percent: u64) {
        self.way_back.lowered = self.release().map(|it| (it.number, run.now()));
        self.way_back.stable_weight = Some(100 - percent);
    }

    /// A tool's reset leaves no trace of a lowered weight that no driver has seen yet.
    pub fn resetting_route(&mut self) {
        if !self.release().is_some_and(is_stalled_by_weight) {
            self.way_back.lowered = None;
        }
    }

    pub fn undoing(&mut self, run: &Run) {
        self.way_back.is_undo_asked = true;
        self.answers.down_until = run.now() + FOR_GOOD;
    }

    /// Nothing else in a run asks for this pace.
    pub(super) fn is_undo(&self, release: &Release) -> bool {
        self.way_back.is_undo_asked && release.pace == Pace::NoPauses
    }

    fn lowered_at(&self) -> Option<Duration> {
        let (number, at) = self.way_back.lowered?;
        (self.release()?.number == number).then_some(at)
    }

    /// As a write lands that raises the canary's weight. It is conditional on the route.
    pub(super) fn check_raise(&self, writer: &str, weight: u64) -> Verdict {
        require!(
            self.lowered_at().is_none(),
            "P11: {writer} raised a weight that a person had lowered to {weight}%"
        );
        Ok(())
    }

    /// As a write lands that takes the release further by another object than the route.
    pub(super) fn check_going_on(&self, landing: &Landing) -> Verdict {
        let known_from = |at: Duration| at.max(self.attendance.driver_from()) + DECISION;
        require!(
            self.lowered_at()
                .is_none_or(|at| landing.sent <= known_from(at)),
            "P11: {} went on with {}, though a person had lowered the weight",
            landing.writer,
            landing.write.title()
        );
        Ok(())
    }

    /// As a record lands in which the release has gone from `before` to `after`.
    pub(super) fn check_lowered(
        &mut self,
        landing: &Landing,
        before: &Release,
        after: &Release,
    ) -> Verdict {
        if is_stalled_by_weight(before)
            && after.stall.is_none()
            && landing.writer.starts_with("user")
        {
            self.way_back.lowered = None;
        }
        let commits = (before.stage, after.stage) == (Stage::Finish, Stage::Commit);
        if commits || before.passed.last() != after.passed.last() {
            self.check_going_on(landing)?;
            self.check_not_frozen(landing, after, "passed a gate")?;
        }
        Ok(())
    }

    /// As a record lands.
    pub(super) fn follow_undo(&mut self, status: &Status, now: Duration) {
        use Reason::*;
        let is_undoing = match &status.release {
            Some(release) => self.is_undo(release) && release.ending.is_none(),
            None => status
                .requests
                .release
                .iter()
                .any(|it| it.pace == Pace::NoPauses),
        };
        let is_held = is_undoing
            && matches!(
                status.reason,
                Measuring
                    | CheckNoData
                    | CheckError
                    | WaitingForApproval
                    | TimedPause
                    | Paused
                    | Frozen
            );
        let since = &mut self.way_back.held_since;
        *since = is_held.then(|| since.unwrap_or(now));
    }

    /// `now` is the time of the next event.
    pub(super) fn check_undo(&self, now: Duration) -> Verdict {
        if let Some((since, status)) = self.way_back.held_since.zip(self.status()) {
            require!(
                now <= since.max(self.judge_from()) + PATIENCE,
                "P11: an undo is held up: {}",
                status.message
            );
        }
        Ok(())
    }
}
