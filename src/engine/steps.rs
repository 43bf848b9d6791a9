//! The plan: from step to step through the gates, and on to the commit point.

use chrono::TimeDelta;
use serde_json::json;

use super::{converge::Goal, flow::*, memory::Timer, pass::Pass};
use crate::{
    api::{Gate, Pace, Passed, Pause, Reason, Release, Span, Split, Stage, Step, When},
    model::json,
    text::counted,
};

/// A digest of the first `count` steps.
pub fn digest(steps: &[Step], count: usize) -> String {
    json::digest(&json!(steps[..count.min(steps.len())]))
}

/// Where a release stands in an edited plan, from 1: at the first step that has room for the pods
/// that are out, or earlier if that would skip a step beyond what was passed.
///
/// With 100 replicas, 10 pods out and nothing passed, `[5%, 50%]` gives step 1. Step 2 has the room,
/// but nobody approved going there.
fn relocate(steps: &[Step], passed: Option<&Step>, pods: u32, replicas: u32) -> usize {
    let within = |step: &Step| {
        passed.is_some_and(|it| {
            let selects_more =
                step.selects() && (&step.matches, step.mirror) != (&it.matches, it.mirror);
            step.pods(replicas) <= it.pods(replicas)
                && step.weight(replicas) <= it.weight(replicas)
                && !selects_more
        })
    };
    let found = steps
        .iter()
        .position(|step| step.pods(replicas) >= pods || !within(step));
    found.map_or(steps.len(), |index| index + 1)
}

impl Pass<'_> {
    pub(super) fn advance(&mut self, release: &mut Release) -> Flow {
        let (steps, inventory) = (self.record.steps(), self.inventory());
        if let Some(invalid) = self.record.invalid_spec() {
            self.stop_pauses();
            self.keep_safe(release)?;
            return Flow::Break(Next::Wait(invalid, Limit::Person));
        }
        if release.stage == Stage::Steps {
            self.follow_plan_edit(release)?;
        }
        if release.replicas != inventory.desired {
            let before = std::mem::replace(&mut release.replicas, inventory.desired);
            return self.save(
                Reason::Scaled,
                format!(
                    "the workload went from {before} to {}",
                    counted(inventory.desired, "replica")
                ),
            );
        }
        if inventory.desired == 0 {
            self.stop_pauses();
            self.converge(
                release,
                &Goal {
                    pods: 0,
                    split: Split::NONE,
                },
            )?;
            return wait(
                Reason::ScaledToZero,
                "the release goes on when the workload is scaled up",
                Limit::Person,
            );
        }
        if release.stall.is_some() || self.record.is_paused() {
            return self.stand_still(release);
        }
        if !release.begun {
            self.before(release, When::BeforeRelease)?;
            release.begun = true;
        }
        if release.stage == Stage::Finish {
            return self.finish(release);
        }
        let step = release
            .step
            .checked_sub(1)
            .and_then(|index| steps.get(index));
        let Some(step) = step.filter(|_| release.pace < Pace::Full) else {
            release.stage = Stage::Finish;
            release.gate = None;
            release.resets = 0;
            return SAVE;
        };
        let pods = self.mover.batch_size(step);
        self.converge(
            release,
            &Goal {
                pods,
                split: step.split(pods, inventory.desired),
            },
        )?;
        self.before(release, When::BeforeTraffic)?;
        self.expose(release)?;
        if release.gate.is_none() {
            self.await_verdicts(release)?;
        }
        self.gate(release, step)?;
        self.await_verdicts(release)?;
        self.pass_gate(release, step)
    }

    fn follow_plan_edit(&mut self, release: &mut Release) -> Flow {
        let (steps, inventory) = (&self.record.steps(), self.inventory());
        let in_range = (release.step >= 1 && release.step <= steps.len())
            || (steps.is_empty() && release.step == 0);
        if in_range && release.plan == digest(steps, release.step) {
            return GO_ON;
        }
        let passed = release.passed.last().map(|it| &it.plan);
        release.step = relocate(
            steps,
            passed,
            inventory.canary.size.min(inventory.desired),
            inventory.desired,
        );
        release.plan = digest(steps, release.step);
        release.gate = None;
        (release.resets, release.measured_step) = (0, 0);
        let message = format!(
            "the steps were edited; going on at step {} of {}",
            release.step,
            steps.len()
        );
        self.save(Reason::PlanEdited, message)
    }

    /// Goes no further, but keeps mending what would otherwise fail requests.
    fn stand_still(&mut self, release: &mut Release) -> Flow {
        self.stop_pauses();
        self.keep_safe(release)?;
        let advice = format!("`kubectl rollouts continue {}` goes on", self.record.name);
        match (&release.stall, &self.record.status.requests.pause) {
            (Some(stall), _) => wait(stall.reason, &stall.message, Limit::Person),
            (None, Some(act)) => wait(
                Reason::Paused,
                format!("{}; {advice}", act.tell("paused")),
                Limit::Person,
            ),
            (None, None) => wait(
                Reason::Paused,
                format!("spec.paused is set; {advice}"),
                Limit::Person,
            ),
        }
    }

    fn stop_pauses(&mut self) {
        self.memory.stop(Timer::Pause);
        self.memory.stop(Timer::Verdicts);
        self.memory.stop(Timer::KeepStable);
    }

    fn gate(&mut self, release: &mut Release, step: &Step) -> Flow {
        if release.pace == Pace::NoPauses || step.pause == Pause::For(Span::default()) {
            return GO_ON;
        }
        let place = format!("step {} of {}", release.step, self.record.steps().len());
        let (reason, message) = match step.pause {
            Pause::Manual => (
                Reason::WaitingForApproval,
                format!("{place} is ready and waits for approval"),
            ),
            Pause::For(span) => (
                Reason::TimedPause,
                format!("{place} is ready and pauses for {span}"),
            ),
        };
        let Some(gate) = &mut release.gate else {
            self.status.visits = self.status.visits.saturating_add(1);
            release.gate = Some(Gate {
                visit: self.status.visits,
                since: self.now.wall,
                until: None,
                approval: None,
            });
            return self.save(reason, message);
        };
        if gate.approval.is_some() {
            return GO_ON;
        }
        let Pause::For(span) = step.pause else {
            return wait(reason, message, Limit::Person);
        };
        let since = self.memory.since(Timer::Pause, gate.visit, self.now.tick);
        if since == self.now.tick {
            gate.until = TimeDelta::from_std(span.0)
                .ok()
                .and_then(|span| self.now.wall.checked_add_signed(span));
        }
        if since + span.0 > self.now.tick {
            wait(reason, message, Limit::Until(since + span.0))
        } else {
            GO_ON
        }
    }

    fn pass_gate(&mut self, release: &mut Release, step: &Step) -> Flow {
        let steps = &self.record.steps();
        let approval = release.gate.take().and_then(|gate| gate.approval);
        let passed = release.step;
        release.passed.retain(|it| it.step < passed);
        release.passed.push(Passed {
            step: passed,
            plan: step.clone(),
            approval,
        });
        release.resets = 0;
        let next = match steps.get(passed) {
            Some(next) => {
                release.step += 1;
                release.plan = digest(steps, release.step);
                self.mover.batch_size(next)
            }
            None => {
                release.stage = Stage::Finish;
                release.replicas
            }
        };
        self.save(
            Reason::StepPassed,
            format!("step {passed} passed; on to {}", counted(next, "new pod")),
        )
    }

    fn finish(&mut self, release: &mut Release) -> Flow {
        if let held @ Flow::Break(_) = self.before(release, When::BeforeFinish) {
            self.keep_safe(release)?;
            return held;
        }
        self.converge(
            release,
            &Goal {
                pods: self.mover.full_size(),
                split: Split::ALL,
            },
        )?;
        self.await_switch()?;
        self.expose(release)?;
        // After steps, only a failure counts here: stable has no traffic left to be compared with.
        if release.step == 0 {
            self.before(release, When::BeforeTraffic)?;
            self.await_verdicts(release)?;
        }
        let keep = self.record.spec.keep_stable;
        let until = self
            .memory
            .since(Timer::KeepStable, release.number, self.now.tick)
            + keep.0;
        if until > self.now.tick && release.pace < Pace::Full {
            let message = format!("the old pods stay for {keep}, so that a rollback is instant");
            return wait(Reason::KeepingStable, message, Limit::Until(until));
        }
        if self.inventory().stable.has_live() {
            self.before(release, When::BeforeEviction)?;
        }
        release.stage = Stage::Commit;
        self.save(
            Reason::Committed,
            format!("committed to {}", release.revision),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edited_plan_skips_no_step_beyond_what_was_passed() {
        let step = |weight: &u8| Step {
            weight: Some(weight.to_string().parse().unwrap()),
            ..Step::default()
        };
        for (plan, passed, pods, expected) in [
            (&[5, 50][..], None, 10, 1),
            (&[20, 50], None, 10, 1),
            (&[5, 10, 50, 80], Some(10), 50, 3),
            (&[5, 10, 30, 50], Some(10), 50, 3),
            (&[5], Some(10), 50, 1),
            (&[], Some(10), 50, 0),
        ] {
            let steps: Vec<Step> = plan.iter().map(step).collect();
            assert_eq!(
                relocate(&steps, passed.as_ref().map(step).as_ref(), pods, 100),
                expected,
                "{plan:?}"
            );
        }
    }
}
