//! Taking back what a failed wave has changed in one context.

use super::work::Work;
use crate::{
    api::Phase,
    cli::{
        failure::{Exit, Failure},
        start::{child::Interruptions, going_back},
    },
};

pub struct Retreat {
    /// It goes into the records, so it does not say in which context the wave failed.
    why: Failure,
    /// A command that failed, a refusal or an interruption says nothing against the revision.
    rejects_revision: bool,
    /// The wave has failed as a release waits for a person, whom we must not overrule.
    spares_stalled: bool,
    /// What else the user should know. None as long as nothing had to go back.
    pub remarks: Option<Vec<String>>,
}

impl Retreat {
    pub fn new(cause: &Failure) -> Self {
        // A context's name may have colons in it, but no space follows those.
        let what = cause.message.split_once(": ").map(|(_, what)| what);
        let why = format!("its wave has failed: {}", what.unwrap_or(&cause.message));
        Self {
            why: Failure::new(Exit::RolledBack, why),
            rejects_revision: matches!(cause.exit, Exit::RolledBack | Exit::NeedsPerson),
            spares_stalled: cause.exit == Exit::NeedsPerson,
            remarks: None,
        }
    }

    /// What this process drives goes back first, with no survey to wait for. A survey then finds
    /// whatever else of the run is still out. It may be called again after a failure.
    pub async fn run(
        &mut self,
        work: &mut Work<'_>,
        interruptions: &mut Interruptions,
    ) -> Result<(), Failure> {
        // One that cannot be inspected must not keep the others from going back.
        let inspected = work.inspect().await;
        if work.is_unnoted() {
            work.wrapper.spare_earlier_changes();
        }
        let mut seen = work
            .wrapper
            .members
            .iter()
            .flat_map(|it| it.follower.session.seen());
        let has_stalled = seen.any(|it| it.record.status.phase == Phase::Stalled);
        let is_hook_due = !(self.spares_stalled && has_stalled);
        self.take_back(work, is_hook_due, interruptions).await?;
        inspected?;
        interruptions.drop_deadline();
        work.unmark_unchanged().await?;
        interruptions.during(Box::pin(work.give_back())).await?;
        work.leave().await;

        work.survey().await?;
        if self.spares_stalled {
            work.workloads.retain(|it| !it.is_stalled());
        }
        work.resume().await?;
        interruptions
            .during(Box::pin(work.resume_completed()))
            .await?;
        // An earlier run comes to `--on-rollback` only once no release is in flight.
        let is_hook_due = work.has_change_in_flight();
        self.take_back(work, is_hook_due, interruptions).await?;
        if !self.rejects_revision {
            work.erase_notes().await?;
        }
        Ok(())
    }

    async fn take_back(
        &mut self,
        work: &mut Work<'_>,
        is_hook_due: bool,
        interruptions: &mut Interruptions,
    ) -> Result<(), Failure> {
        if work.wrapper.members.iter().all(|it| it.change().is_none()) {
            return Ok(());
        }
        // A second `helm rollback` would go forward again.
        let mut members = work.wrapper.members.iter();
        let has_run = members.any(|it| it.before_hook.is_some()) || self.remarks.is_some();
        let hook = work.wrapper.on_rollback();
        let is_left_out = hook.is_some() && !is_hook_due && !has_run;
        let hook = hook.filter(|_| is_hook_due && !has_run);
        let members = &mut work.wrapper.members;
        let mut outcome = Box::pin(going_back::run(
            members,
            self.why.clone(),
            hook,
            interruptions,
        ))
        .await;
        if outcome.exit != self.why.exit {
            return Err(Failure::error(outcome.hints.join(" ")));
        }
        // The last line says what is back, which the wave sums up itself.
        outcome.hints.pop();
        if is_left_out {
            outcome = outcome.hint("--on-rollback was not run here.");
        }
        self.remarks.get_or_insert_default().extend(outcome.hints);
        Ok(())
    }
}
