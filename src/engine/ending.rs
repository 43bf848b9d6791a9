//! Building blocks for stopping a release, turning it back, and moving it to the history.

use super::{flow::*, movers::Hold, pass::Pass};
use crate::{
    api::{
        ActionKind, Cause, Consequence, Ending, Outcome, Pace, Reason, Release, Request, Revision,
    },
    model::{Object, template},
};

impl Release {
    /// Safe only while the old pods are still there to go back to.
    pub(super) fn begin_rollback(&mut self, outcome: Outcome, cause: Cause) {
        self.ending = Some(Ending {
            outcome,
            cause,
            template_restored: false,
        });
        self.gate = None;
        self.stall = None;
        self.held_weight = None;
    }

    /// One that follows a fellow is no person's doing.
    fn note_rollback(&mut self, cause: &Cause, request: &Request) {
        if cause.reason == Reason::RollbackRequested {
            self.note(ActionKind::RolledBack, &request.act);
        }
    }
}

impl Pass<'_> {
    pub fn begin_rollback(
        &mut self,
        release: &mut Release,
        outcome: Outcome,
        cause: Cause,
    ) -> Flow {
        release.begin_rollback(outcome, cause.clone());
        self.save(cause.reason, cause.message)
    }

    pub fn roll_back_if_asked(&mut self, release: &mut Release) -> Flow {
        let requested = &mut self.status.requests.rollback;
        match requested.take_if(|request| request.revision == release.revision) {
            Some(request) => {
                let cause = release.cause_of_rollback(&request);
                release.note_rollback(&cause, &request);
                self.begin_rollback(release, Outcome::RolledBack, cause)
            }
            None => GO_ON,
        }
    }

    /// `live` is the revision that the workload has now.
    pub fn roll_back_if_reverted(
        &mut self,
        release: &mut Release,
        workload: &Object,
        live: &Revision,
    ) -> Flow {
        if *live != release.from {
            return GO_ON;
        }
        let message = format!("{} put the stable template back", workload.last_writer());
        let cause = Cause::new(Reason::TemplateReverted, message);
        self.begin_rollback(release, Outcome::RolledBack, cause)
    }

    /// A third revision ends this release, and is then released from the stable one.
    pub fn roll_back_if_superseded(&mut self, release: &mut Release, live: &Revision) -> Flow {
        if *live == release.revision {
            return GO_ON;
        }
        let template = self.inventory().workload.map(Object::template);
        let images = template.map(template::images).unwrap_or_default();
        let newer = crate::api::title(live, &images, &release.images);
        let message = format!("{newer} takes over from {}", release.title());
        let cause = Cause::new(Reason::Superseded, message);
        self.begin_rollback(release, Outcome::Superseded, cause)
    }

    /// Acts on a failure. A stalled release can still roll back, but keeps its first stall.
    pub fn condemn(
        &mut self,
        release: &mut Release,
        consequence: Consequence,
        cause: Cause,
    ) -> Flow {
        match consequence {
            Consequence::Rollback => self.begin_rollback(release, Outcome::RolledBack, cause),
            Consequence::Pause if release.is_before_commit() && release.stall.is_none() => {
                self.stall(release, cause)
            }
            _ => GO_ON,
        }
    }

    /// Stops the release until a person continues it or rolls it back.
    pub fn stall(&mut self, release: &mut Release, cause: Cause) -> Flow {
        release.stall = Some(cause.clone());
        self.save(cause.reason, cause.message)
    }

    /// Why the workload that we are bound to is not there.
    pub fn cause_of_loss(&self) -> Cause {
        let workload = self.record.workload();
        if self.inventory().recreated {
            let message = format!("{workload} was deleted and made again");
            Cause::new(Reason::WorkloadReplaced, message)
        } else {
            Cause::new(Reason::WorkloadMissing, format!("{workload} was deleted"))
        }
    }

    pub fn cause_of_bypass(&self, workload: &Object) -> Cause {
        let lifter = workload.hold_lifter();
        let message =
            format!("Kubernetes rolled {workload} out by itself; the hold was lifted by {lifter}");
        Cause::new(Reason::Bypassed, message)
    }

    /// It goes on without a write if the cluster no longer has that revision's template, or if a
    /// webhook turns that into the template that the workload has.
    pub fn restore_template(&self, workload: &Object, revision: &Revision) -> Flow {
        let earlier = self.mover.template(revision);
        let images = earlier.as_ref().map(template::images).unwrap_or_default();
        let message = format!("the template of {workload} is back at {images} ({revision})");
        let restore = earlier.and_then(|earlier| template::replace(workload, &earlier));
        let restore = restore.map(|write| write.with_event(Reason::TemplateRestored, message));
        write(restore.filter(|write| !self.memory.setbacks.was_undone(write)))
    }

    /// A change that is still held was never approved, and must not ship when the hold goes.
    pub fn discard_held_change(&self, workload: &Object) -> Flow {
        let inventory = self.inventory();
        let is_held = inventory.hold != Hold::Absent && !inventory.bypassed;
        match &self.status.stable_revision {
            Some(stable) if is_held && stable != workload.revision() => {
                self.mend_service(workload.revision(), stable)?;
                self.restore_template(workload, stable)
            }
            _ => GO_ON,
        }
    }

    /// First half of a rollback after the hand-over. Old pods may still run, but Kubernetes is
    /// removing them, so traffic cannot go back to them. The old template is put back instead. If
    /// that cannot be done, the request is dropped and the release completes.
    pub fn restore_template_late(&mut self, release: &Release, workload: &Object) -> Flow {
        if *workload.revision() == release.revision {
            self.mend_service(&release.revision, &release.from)?;
            self.restore_template(workload, &release.from)?;
        }
        if *workload.revision() == release.from {
            return GO_ON;
        }
        self.status.requests.rollback = None;
        let message = format!(
            "cannot go back to {}: its template is gone, or a newer one has arrived",
            release.from
        );
        self.save(Reason::RollbackTooLate, message)
    }

    /// Second half: this release ends, and a *recall* is requested. That is a release of the old
    /// revision with no gates and no checks.
    pub fn recall(&mut self, release: &mut Release, workload: &Object, rollback: Request) -> Flow {
        self.try_giving_back_neighbours()?;
        let cause = release.cause_of_rollback(&rollback);
        release.note_rollback(&cause, &rollback);
        self.archive(release, Outcome::RolledBack, &cause);
        self.status.requests.release = Some(Request {
            revision: release.from.clone(),
            generation: workload.generation(),
            pace: Pace::Recall,
            undo: false,
            act: rollback.act,
        });
        let message = format!(
            "{}; it was too late to keep the old pods, so {} is released again",
            cause.message,
            release.old_title()
        );
        self.end_release(cause.reason, &message)
    }

    /// Ends the pass after [`Self::archive`], with no release in flight any more.
    pub fn end_release(&mut self, reason: Reason, message: &str) -> Flow {
        self.log(reason, message);
        Flow::Break(Next::EndRelease)
    }

    /// Adds the release to the history.
    pub fn archive(&mut self, release: &Release, outcome: Outcome, cause: &Cause) {
        let status = &mut self.status;
        match outcome {
            Outcome::RolledBack => status.reject(&release.revision),
            Outcome::Completed => status.rejected.retain(|it| *it != release.revision),
            _ => {}
        }
        let rollback = &mut status.requests.rollback;
        rollback.take_if(|request| request.revision == release.revision);
        if release.group.is_some() && outcome != Outcome::Superseded {
            status.requests.join = None;
        }
        let waiver = &mut status.requests.waiver;
        waiver.take_if(|waiver| waiver.revision == release.revision);
        let now = self.now.wall;
        let mut past = release.as_past(self.record, outcome, cause, now);
        let is_out = matches!(outcome, Outcome::Completed | Outcome::Bypassed);
        past.audit.note_weight(now, if is_out { 100 } else { 0 });
        status.archive(past, self.record.spec.history_limit());
    }
}
