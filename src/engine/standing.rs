//! Names the state that a Rollout is in. The view uses this too, for a record that nobody drives.

use super::movers::Inventory;
use crate::api::{Cause, Outcome, Phase, Reason, Record, Revision, Stage, Status};

/// `template` is the revision of the workload's live template.
pub fn phase(record: &Record, status: &Status, template: Option<&Revision>) -> Phase {
    if status.requests.delete.is_some() {
        return Phase::Terminating;
    }
    if record.invalid_spec().is_some() && status.release.as_ref().is_none_or(|it| it.is_judged()) {
        return Phase::Stalled;
    }
    if record.spec.disabled {
        return if status.binding.is_some() {
            Phase::Disabling
        } else {
            Phase::Disabled
        };
    }
    if let Some(release) = &status.release {
        return match release.stage {
            _ if release.ending.is_some() => Phase::RollingBack,
            _ if release.stall.is_some() => Phase::Stalled,
            Stage::Steps | Stage::Finish
                if record.spec.paused || status.requests.pause.is_some() =>
            {
                Phase::Paused
            }
            Stage::Steps if status.reason == Reason::WaitingForApproval => {
                Phase::WaitingForApproval
            }
            Stage::Steps => Phase::Progressing,
            _ => Phase::Promoting,
        };
    }
    match (template, &status.stable_revision) {
        (None, _) | (_, None) => Phase::Initial,
        (Some(template), Some(stable)) if template == stable => match status.history.last() {
            Some(last) if last.outcome == Outcome::RolledBack => Phase::RolledBack,
            _ => Phase::Healthy,
        },
        (Some(template), _) if status.rejected.contains(template) => Phase::RolledBack,
        _ if record.is_paused() => Phase::Paused,
        _ => Phase::Pending,
    }
}

/// Why a held workload with no release in flight stays as it is. None if a release is due.
pub fn rest(record: &Record, inventory: &Inventory) -> Option<Cause> {
    let (status, name) = (&record.status, &record.name);
    let template = inventory.revision()?;
    if let Some(invalid) = record.invalid_spec() {
        return Some(invalid);
    }
    let (reason, message) = if Some(template) == status.stable_revision.as_ref() {
        match status.history.last() {
            Some(last) if last.outcome == Outcome::RolledBack => (
                Reason::RolledBack,
                format!("{} was rolled back: {}", last.revision, last.message),
            ),
            Some(last) if last.outcome == Outcome::Completed && last.revision == *template => (
                Reason::Completed,
                format!("{template} is released and stable"),
            ),
            Some(last) if last.outcome == Outcome::Bypassed => (
                Reason::Bypassed,
                format!(
                    "{template} is stable, but it passed no gate: {}",
                    last.message
                ),
            ),
            _ => (
                Reason::Held,
                format!("{template} is stable; a change to the template will be held for release"),
            ),
        }
    } else if status.rejected.contains(template) {
        let advice = format!("`kubectl rollouts retry {name}` releases it again");
        (
            Reason::RevisionRejected,
            format!("{template} was rolled back before and stays held; {advice}"),
        )
    } else if record.is_paused() {
        (
            Reason::Paused,
            format!("{template} is held until `kubectl rollouts continue {name}`"),
        )
    } else if inventory.desired == 0 {
        (
            Reason::ScaledToZero,
            format!("{template} is held until the workload is scaled up"),
        )
    } else {
        return None;
    };
    Some(Cause::new(reason, message))
}
