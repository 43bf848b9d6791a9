//! P2 and P6 for a release that a freeze has stopped, or that a person has taken a step back.

use super::{Landing, Promises, Verdict, way_back::DECISION};
use crate::{
    api::{Reason, Release, Status, Step},
    run::Run,
};

impl Promises {
    /// As a write lands that takes `release` further.
    pub(super) fn check_not_frozen(
        &self,
        landing: &Landing,
        release: &Release,
        deed: &str,
    ) -> Verdict {
        let Some(since) = self.frozen_since.filter(|_| release.way_back().is_none()) else {
            return Ok(());
        };
        require!(
            landing.sent <= since.max(self.attendance.driver_from()) + DECISION,
            "P2: {} {deed} in a freeze",
            landing.writer
        );
        Ok(())
    }

    /// As a record lands. Once it says that the release is back at a step, that step's gate is shut.
    pub(super) fn check_step_back(
        &mut self,
        run: &Run,
        steps: &[Step],
        old: &Status,
        new: &Status,
    ) -> Verdict {
        let arrives = new.reason == Reason::WeightHeld && old.reason != Reason::WeightHeld;
        let is_back = |it: &&Release| it.held_weight.iter().any(|it| it.weight.is_none());
        let Some(release) = new.advancing().filter(|it| arrives && is_back(it)) else {
            return Ok(());
        };
        let allowed = steps[release.step - 1].weight(release.replicas).get();
        self.limits.go_back(release.number, allowed.into());
        require!(
            run.canary_weight() <= allowed.into(),
            "P2: it is back at step {}, and still has {}% of the traffic",
            release.step,
            run.canary_weight()
        );
        Ok(())
    }
}
