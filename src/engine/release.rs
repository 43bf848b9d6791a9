//! A release in flight: what can end it or turn it round, in order of urgency.

use super::{flow::*, pass::Pass};
use crate::{
    api::{
        Cause, Consequence, Ending, Outcome, Pace, PastRelease, Reason, Release, Request, Stage,
        Style,
    },
    model::{Object, config, template},
};

impl Release {
    /// Turns the release round. It is safe only while the old pods are all there.
    pub(super) fn turn_round(&mut self, outcome: Outcome, cause: Cause) {
        self.ending = Some(Ending {
            outcome,
            cause,
            template_restored: false,
        });
        self.gate = None;
        self.stall = None;
    }
}

impl Pass<'_> {
    pub(super) fn in_flight(&mut self, release: &mut Release) -> Flow {
        // From the commit on, a late write of another driver may hand over, so the fence comes first.
        if release.stage < Stage::Commit {
            self.heed_rollback(release)?;
        }
        if release.ending.is_some() {
            self.pull_traffic()?;
        }
        self.require_readable()?;
        self.put_hold_back()?;
        self.fence()?;

        let inventory = self.inventory();
        if release.stage == Stage::Commit && release.ending.is_none() && inventory.handed_over {
            release.stage = Stage::Retire;
            self.status.stable_revision = Some(release.revision.clone());
            return self.save(
                Reason::HandedOver,
                format!(
                    "{} is the stable revision now; cleaning up",
                    release.revision
                ),
            );
        }
        let outcome = release.ending.as_ref().map(|it| it.outcome);
        match inventory.workload {
            None if outcome != Some(Outcome::WorkloadGone) => {
                self.take_back(release, Outcome::WorkloadGone, self.loss())?
            }
            Some(workload) if inventory.bypassed && self.status.stable_revision.is_some() => {
                self.status.stable_revision = None;
                let cause = self.bypass_cause(workload);
                // A rollback still restores the template, and Kubernetes then rolls back by itself.
                return match outcome {
                    Some(Outcome::RolledBack | Outcome::Cancelled) => {
                        self.save(cause.reason, cause.message)
                    }
                    _ => self.take_back(release, Outcome::Bypassed, cause),
                };
            }
            _ => self.remove_intruders()?,
        }
        self.drop_stale_requests(Some(&release.revision));
        match inventory.workload {
            Some(workload) if outcome.is_none() => self.go_forward(release, workload),
            _ => self.go_back(release),
        }
    }

    fn heed_rollback(&mut self, release: &mut Release) -> Flow {
        if release.ending.is_none()
            && let Some(request) = self
                .status
                .requests
                .rollback
                .take_if(|it| it.revision == release.revision)
        {
            let cause = Cause::new(Reason::RollbackRequested, request.act.tell("rolled back"));
            return self.take_back(release, Outcome::RolledBack, cause);
        }
        GO_ON
    }

    pub(super) fn take_back(
        &mut self,
        release: &mut Release,
        outcome: Outcome,
        cause: Cause,
    ) -> Flow {
        release.turn_round(outcome, cause.clone());
        self.save(cause.reason, cause.message)
    }

    /// For a wait that is overdue. It goes on if the release is past the point where that means anything.
    pub(super) fn fail(&mut self, cause: &Cause, consequence: Consequence) -> Flow {
        let Some(mut release) = self
            .status
            .release
            .take_if(|it| it.is_judged() && it.stall.is_none())
        else {
            return GO_ON;
        };
        let flow = self.condemn(&mut release, consequence, cause.clone());
        self.status.release = Some(release);
        flow
    }

    /// A release that has stalled can still be rolled back, but stays stalled for its first reason.
    pub(super) fn condemn(
        &mut self,
        release: &mut Release,
        consequence: Consequence,
        cause: Cause,
    ) -> Flow {
        match consequence {
            Consequence::Rollback => self.take_back(release, Outcome::RolledBack, cause),
            Consequence::Pause if release.stall.is_none() => self.stall(release, cause),
            _ => GO_ON,
        }
    }

    pub(super) fn stall(&mut self, release: &mut Release, cause: Cause) -> Flow {
        release.stall = Some(cause.clone());
        self.save(cause.reason, cause.message)
    }

    fn go_forward(&mut self, release: &mut Release, workload: &Object) -> Flow {
        if release.stage == Stage::Retire {
            return self.complete(release, workload);
        }
        self.heed_rollback(release)?;
        let (record, inventory) = (self.record, self.inventory());
        let template = workload.revision();
        if release.stage < Stage::Commit {
            if let Some(act) = &record.status.requests.delete {
                let cause = Cause::new(Reason::Deleted, act.tell("deleted the Rollout"));
                return self.take_back(release, Outcome::Cancelled, cause);
            }
            if record.spec.disabled {
                return self.take_back(
                    release,
                    Outcome::Cancelled,
                    Cause::new(Reason::Disabled, "the Rollout was disabled"),
                );
            }
        }
        // A primary's revision depends on the spec, which the stand-in for a flawed one may not have.
        let template = if record.invalid_spec().is_some() && self.is(Style::Primary) {
            &release.revision.clone()
        } else {
            template
        };
        if *template == release.from {
            let message = format!("{} put the stable template back", workload.last_writer());
            return self.take_back(
                release,
                Outcome::RolledBack,
                Cause::new(Reason::TemplateReverted, message),
            );
        }
        // While only this release's pods can serve, the next revision has to wait its turn.
        let indispensable =
            inventory.stable.ready() == 0 && inventory.canary.ready() > 0 && !inventory.replaces;
        if *template != release.revision
            && (release.stage < Stage::Commit || self.is(Style::Primary))
            && !indispensable
        {
            let message = format!("{template} takes over from {}", release.revision);
            return self.take_back(
                release,
                Outcome::Superseded,
                Cause::new(Reason::Superseded, message),
            );
        }
        self.note_frozen_edit(release)?;
        if let Some(request) = self
            .status
            .requests
            .release
            .take_if(|it| it.revision == release.revision)
        {
            release.pace = release.pace.max(request.pace);
            if request.pace != Pace::Full {
                release.started = request.act;
                return SAVE;
            }
            return self.save(Reason::Approved, request.act.tell("promoted fully"));
        }
        if release.stage == Stage::Commit {
            return self.commit(release, workload);
        }
        // The stand-in for a flawed spec does not say what a failure is to do.
        if record.invalid_spec().is_none() {
            self.watch_pods(release)?;
        }
        self.monitor(release)?;
        self.advance(release)
    }

    fn note_frozen_edit(&mut self, release: &mut Release) -> Flow {
        let (record, spec) = (self.record, &self.record.spec);
        let edited = (record.workload(), record.style(), record.traffic())
            != (&spec.workload_ref, spec.style(), spec.traffic.as_ref());
        if std::mem::replace(&mut release.frozen_edit, edited) || !edited {
            return GO_ON;
        }
        self.save(
            Reason::EditFrozen,
            "edits to workloadRef, style and traffic take effect when this release ends",
        )
    }

    fn go_back(&mut self, release: &mut Release) -> Flow {
        let Some(ending) = &mut release.ending else {
            return GO_ON;
        };
        // Early, so that a hold that is lifted during the clean-up ships nothing.
        if let Some(workload) = self.inventory().workload
            && matches!(ending.outcome, Outcome::RolledBack | Outcome::Cancelled)
            && !ending.template_restored
        {
            if *workload.revision() == release.revision {
                self.restore_template(workload, &release.from)?;
            }
            ending.template_restored = true;
            let shared = config::references(workload.template())
                .into_keys()
                .map(|(kind, name)| kind.title(&name))
                .collect::<Vec<_>>();
            if shared.is_empty() || self.is(Style::Primary) {
                return SAVE;
            }
            return self.save(
                Reason::ConfigNotRestored,
                format!(
                    "only the template is restored; these stay as they are: {}",
                    shared.join(", ")
                ),
            );
        }
        self.withdraw()?;
        let Ending { outcome, cause, .. } = ending.clone();
        // The template is back, but the config that came with the rejected one is not.
        if let Some(workload) = self
            .inventory()
            .workload
            .filter(|it| outcome == Outcome::RolledBack && *it.revision() != release.from)
            && self
                .mover
                .template(&release.from)
                .is_some_and(|it| it == template::plain(workload.template()))
        {
            self.status.reject(workload.revision());
        }
        self.archive(release, outcome, &cause);
        let (revision, from) = (&release.revision, &release.from);
        match outcome {
            Outcome::Bypassed | Outcome::WorkloadGone => self.save(
                cause.reason,
                format!("the release of {revision} is over: {}", cause.message),
            ),
            _ => self.save(
                Reason::RolledBack,
                format!("{revision} is gone, and {from} has all traffic"),
            ),
        }
    }

    /// The old pods are going, so a rollback can only be a fast release of their revision.
    fn complete(&mut self, release: &mut Release, workload: &Object) -> Flow {
        let asked = self
            .status
            .requests
            .rollback
            .clone()
            .filter(|it| it.revision == release.revision);
        let Some(request) = asked else {
            let inventory = self.inventory();
            // Pods that have leaked to the next template are the next release's business.
            let old = if inventory.cannot_revert_pods {
                0
            } else {
                inventory.others.len()
            };
            if !self.is(Style::Primary) {
                // Some proxies use a pod for as long as it is ready, so the Service takes in none that is stopping.
                self.mover.remove_intruders()?;
                self.await_exit(old, "old")?;
            }
            self.retire()?;
            self.await_exit(old, "old")?;
            if !inventory.cannot_revert_pods {
                self.await_batch(&inventory.stable, inventory.desired)?;
            }
            let message = format!("{} ({}) is released", release.revision, release.images);
            self.archive(
                release,
                Outcome::Completed,
                &Cause::new(Reason::Completed, &message),
            );
            return self.save(Reason::Completed, message);
        };
        // A primary still has the old template and its config, and simply rolls back to them.
        if self.is(Style::Primary) && self.mover.template(&release.from).is_some() {
            self.status.stable_revision = Some(release.from.clone());
            return self.heed_rollback(release);
        }
        if *workload.revision() == release.revision {
            self.restore_template(workload, &release.from)?;
        }
        if *workload.revision() != release.from {
            self.status.requests.rollback = None;
            let message = format!(
                "cannot go back to {}: its template is gone, or a newer one has arrived",
                release.from
            );
            return self.save(Reason::RollbackTooLate, message);
        }
        self.retire()?;
        let cause = Cause::new(Reason::RollbackRequested, request.act.tell("rolled back"));
        self.archive(release, Outcome::RolledBack, &cause);
        let generation = workload.generation();
        self.status.requests.release = Some(Request {
            revision: release.from.clone(),
            generation,
            pace: Pace::Recall,
            act: request.act,
        });
        self.save(
            cause.reason,
            format!(
                "{}; the old pods were gone, so {} is released again",
                cause.message, release.from
            ),
        )
    }

    pub(super) fn archive(&mut self, release: &Release, outcome: Outcome, cause: &Cause) {
        let status = &mut self.status;
        match outcome {
            Outcome::RolledBack => status.reject(&release.revision),
            Outcome::Completed => status.rejected.retain(|it| *it != release.revision),
            _ => {}
        }
        status
            .requests
            .rollback
            .take_if(|it| it.revision == release.revision);
        let mut approvers: Vec<String> = release
            .passed
            .iter()
            .filter_map(|it| Some(it.approval.as_ref()?.by.clone()))
            .collect();
        approvers.sort();
        approvers.dedup();
        status.archive(PastRelease {
            number: release.number,
            revision: release.revision.clone(),
            from: release.from.clone(),
            images: release.images.clone(),
            started: release.started.clone(),
            ended: self.now.wall,
            step: release.step,
            approvers,
            outcome,
            reason: cause.reason,
            message: cause.message.clone(),
            log: release.log.clone(),
        });
    }
}
