//! What must be true of each change to the record.

use std::time::Duration;

use super::{Landing, Promises, Verdict};
use crate::{
    api::{Pause, Reason, Release, Step},
    people::TIMED_PAUSE,
    run::Run,
};

impl Promises {
    pub(super) fn check_record(&mut self, run: &Run, landing: &Landing) -> Verdict {
        let (now, new) = (run.now(), run.record());
        let old = std::mem::replace(&mut self.record, new.clone());
        let driver = new.as_ref().and_then(|it| it.status.driver.as_ref());
        self.attendance
            .name_driver(driver.map(|driver| &*driver.name), now);
        let (Some(old), Some(new)) = (old, new) else {
            return Ok(());
        };
        let (steps, old, new) = (new.steps(), &old.status, &new.status);
        self.follow_undo(new, now);
        self.check_turning_green(landing, old, new)?;
        self.check_step_back(run, &steps, old, new)?;
        if let Some(release) = &new.release {
            match old
                .release
                .as_ref()
                .filter(|it| it.number == release.number)
            {
                Some(before) => {
                    self.check_gate(now, &steps, before, release)?;
                    self.check_lowered(landing, before, release)?;
                    self.check_answers(run, landing, before, release)?;
                }
                None => {
                    self.check_not_frozen(landing, release, "began a release")?;
                    self.limits.begin(release);
                }
            }
            require!(
                new.reason != Reason::Unknown && !new.message.is_empty(),
                "P8: a release in flight gives no reason"
            );
        }
        self.check_versions(run, old, new)
    }

    /// P6: a gate is passed on an approval of this visit to it, or once its pause has run its time.
    fn check_gate(
        &mut self,
        now: Duration,
        steps: &[Step],
        before: &Release,
        after: &Release,
    ) -> Verdict {
        let visit = |release: &Release| release.gate.as_ref().map(|gate| gate.visit);
        if let Some(passed) = after.passed.last()
            && before.passed.last() != Some(passed)
        {
            let approved = self.is_undo(after)
                || visit(before).is_some_and(|visit| self.approved.contains(&visit));
            require!(
                before.gate.is_none() || self.gate_step.as_ref() == Some(&passed.plan),
                "P6: step {} was passed at the gate of another step",
                passed.step
            );
            require!(
                approved || passed.plan.pause != Pause::Manual,
                "P6: step {} was passed with no approval",
                passed.step
            );
            let watched = now - self.attendance.driver_since().max(self.gate_since);
            require!(
                approved || watched >= TIMED_PAUSE,
                "P4: a timed pause ended after {watched:?} under its driver"
            );
            self.limits.pass(after.number, passed.step);
        }
        if visit(before) != visit(after) {
            self.gate_since = now;
            self.gate_step = steps.get(after.step.saturating_sub(1)).cloned();
        }
        Ok(())
    }
}
