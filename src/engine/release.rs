//! The transitions of a release in flight, other than its steps. `transitions.rs` has their order.

use super::{flow::*, group, keep_stable, pass::Pass, styles::ReleaseStyle};
use crate::{
    api::{
        ActionKind, Cause, Ending, Outcome, Pace, Reason, Release, Revision, Split, Stage, State,
    },
    model::{Kind, Object, config, template},
};

fn outcome(release: &Release) -> Option<Outcome> {
    release.ending.as_ref().map(|ending| ending.outcome)
}

/// After the other outcomes the template stays: it is a newer one, or is running already.
fn restores_template(release: &Release) -> bool {
    matches!(
        outcome(release),
        Some(Outcome::RolledBack | Outcome::Cancelled)
    )
}

pub fn end_if_workload_lost(pass: &mut Pass, release: &mut Release) -> Flow {
    if pass.inventory().workload.is_some() || outcome(release) == Some(Outcome::WorkloadGone) {
        return GO_ON;
    }
    pass.begin_rollback(release, Outcome::WorkloadGone, pass.cause_of_loss())
}

/// The hold was lifted for long enough that Kubernetes replaced the stable pods.
pub fn end_if_bypassed(pass: &mut Pass, release: &mut Release) -> Flow {
    let inventory = pass.inventory();
    let Some(workload) = inventory.workload else {
        return GO_ON;
    };
    if !inventory.bypassed || pass.status.stable_revision.is_none() {
        return GO_ON;
    }
    pass.status.stable_revision = None;
    let cause = pass.cause_of_bypass(workload);
    // A rollback under way still restores the template, and Kubernetes then rolls back by itself.
    if restores_template(release) {
        pass.status.unheld_at = Some(release.from.clone());
        return pass.save(cause.reason, cause.message);
    }
    pass.status.unheld_at = Some(workload.revision().clone());
    pass.begin_rollback(release, Outcome::Bypassed, cause)
}

/// Drops requests that name neither the release in flight nor a change that awaits release.
pub fn drop_stale_requests(pass: &mut Pass, in_flight: Option<&Revision>) {
    let Some(workload) = pass.inventory().workload else {
        return;
    };
    let (live, status) = (workload.revision(), &mut pass.status);
    let is_changed = status.stable_revision.as_ref() != Some(live);
    let is_stale = |revision: &Revision, generation| {
        let is_current = in_flight == Some(revision) || (is_changed && revision == live);
        // A request for a later generation is about a template that we have yet to see.
        !is_current && generation <= workload.generation()
    };
    let requests = &mut status.requests;
    for slot in [&mut requests.release, &mut requests.rollback] {
        slot.take_if(|it| is_stale(&it.revision, it.generation));
    }
    let waiver = &mut requests.waiver;
    waiver.take_if(|it| is_stale(&it.revision, it.generation));
}

pub fn cancel_if_unwanted(pass: &mut Pass, release: &mut Release) -> Flow {
    if pass.record.status.delays_giving_back() {
        return GO_ON;
    }
    match pass.record.cause_of_cancelling() {
        Some(cause) => pass.begin_rollback(release, Outcome::Cancelled, cause),
        None => GO_ON,
    }
}

/// Says once that an edit to a field of the binding has to wait.
pub fn note_deferred_edit(pass: &mut Pass, release: &mut Release) -> Flow {
    let (record, spec) = (pass.record, &pass.record.spec);
    let was_edited = release.frozen_edit;
    release.frozen_edit = *record.workload() != spec.workload_ref
        || record.style() != spec.style()
        || record.traffic() != spec.traffic.as_ref();
    if was_edited || !release.frozen_edit {
        return GO_ON;
    }
    pass.save(
        Reason::EditFrozen,
        "edits to workloadRef, style and traffic take effect when this release ends",
    )
}

pub fn change_pace_if_asked(pass: &mut Pass, release: &mut Release) -> Flow {
    let requested = &mut pass.status.requests.release;
    let Some(request) = requested.take_if(|request| request.revision == release.revision) else {
        return GO_ON;
    };
    release.pace = release.pace.max(request.pace);
    release.undo |= request.undo;
    if request.pace == Pace::Full {
        group::promote_fellows(release);
        let message = release.note(ActionKind::PromotedFully, &request.act);
        return pass.save(Reason::Approved, message);
    }
    // A driver saw the change and started it before the command's own request arrived.
    let before = std::mem::replace(&mut release.started, request.act);
    release.started.fill_in_from(&before);
    SAVE
}

pub fn commit(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    workload: &Object,
) -> Flow {
    let inventory = pass.inventory();
    let is_idle = inventory.desired == 0 && inventory.canary.size == 0 && release.routed.is_none();
    if is_idle && release.pace >= Pace::Full {
        return style.commit_at_zero(pass, release, workload);
    }
    if inventory.desired == 0 || inventory.canary.ready() == 0 || inventory.canary.size == 0 {
        group::retract_readiness(release);
        release.stage = Stage::Finish;
        release.routed = Split::NONE;
        return pass.save(
            Reason::CanaryLost,
            "the new pods went away before the hand-over; the old ones serve",
        );
    }
    pass.prepare_neighbours(release, &pass.everything())?;
    style.commit(pass, release, workload)
}

/// Whether a release past the commit point is known to have its old pods to go back to. Until the
/// fence is up, a late write of another driver may still hand over.
pub fn has_yet_to_hand_over(pass: &Pass, state: State) -> bool {
    let (status, inventory) = (&pass.record.status, pass.inventory());
    matches!(state, State::Committing(_))
        && status.fenced == status.epoch
        && inventory.workload.is_some()
        && pass.snapshot.could_read(Kind::REPLICA_SET)
        && !inventory.handed_over
}

/// From here on the mover counts the new pods as stable.
pub fn record_hand_over(pass: &mut Pass, release: &mut Release) -> Flow {
    let revision = &release.revision;
    let message = format!("{} has taken over; removing the old pods", release.title());
    pass.status.stable_revision = Some(revision.clone());
    release.stage = Stage::Retire;
    pass.save(Reason::HandedOver, message)
}

/// Cleans up after the hand-over, unless a person has asked to go back after all.
pub fn complete(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    workload: &Object,
) -> Flow {
    if let Some(request) = &pass.status.requests.rollback
        && request.revision == release.revision
    {
        let request = request.clone();
        return style.roll_back_late(pass, release, workload, request);
    }
    pass.wind_autoscalers_down()?;
    style.retire(pass)?;
    pass.label_pods()?;
    pass.give_back_neighbours()?;
    pass.await_completion(release, workload)?;
    let message = format!("{} is released", release.title());
    let cause = Cause::new(Reason::Completed, &message);
    pass.archive(release, Outcome::Completed, &cause);
    pass.end_release(Reason::Completed, &message)
}

/// What a rollback does after `ReleaseStyle::pull_traffic`: template, pods, history.
pub fn roll_back(pass: &mut Pass, style: &dyn ReleaseStyle, release: &mut Release) -> Flow {
    let workload = pass.inventory().workload;
    // The template comes first, so that a hold that is lifted during the clean-up ships nothing.
    if let Some(workload) = workload {
        keep_stable::leave_futile_rollback(pass, release, workload)?;
        let restoring = restore_template_once(pass, style, release, workload);
        // Where traffic follows pod counts, the new pods get requests for as long as they run.
        if pass.is_refused(&restoring) {
            style.remove_canary(pass)?;
        }
        restoring?;
    }
    pass.wind_autoscalers_down()?;
    pass.await_old_pods_forgotten(release)?;
    style.remove_canary(pass)?;
    pass.label_pods()?;
    pass.give_back_neighbours()?;

    let Some(Ending { outcome, cause, .. }) = &release.ending else {
        return GO_ON;
    };
    let (new, from) = (release.title(), &release.from);
    // Where config counts toward the revision, the old template with the new config is a third
    // revision. It is rejected too, or it would be released at once.
    if let Some(workload) = workload
        && *outcome == Outcome::RolledBack
        && workload.revision() != from
        && pass.mover.template(from) == Some(template::plain(workload.template()))
    {
        pass.status.reject(workload.revision());
    }
    pass.archive(release, *outcome, cause);
    if matches!(outcome, Outcome::Bypassed | Outcome::WorkloadGone) {
        let message = format!("the release of {new} is over: {}", cause.message);
        return pass.end_release(cause.reason, &message);
    }
    let (old, inventory) = (release.old_title(), pass.inventory());
    // In place, a release may have replaced every old pod before a newer one superseded it.
    let message = if *outcome == Outcome::Superseded && inventory.stable.ready() == 0 {
        format!("{new} makes way for a newer change; no pod of {old} is ready")
    } else {
        format!("{new} is gone, and {old} has all traffic")
    };
    pass.end_release(Reason::RolledBack, &message)
}

/// Only once, since a deploy tool that applies the new template again must not be fought.
fn restore_template_once(
    pass: &mut Pass,
    style: &dyn ReleaseStyle,
    release: &mut Release,
    workload: &Object,
) -> Flow {
    let is_wanted = restores_template(release);
    let Some(ending) = &mut release.ending else {
        return GO_ON;
    };
    if !is_wanted || ending.template_restored {
        return GO_ON;
    }
    if [&release.revision, &release.from].contains(&workload.revision()) {
        pass.mend_service(&release.revision, &release.from)?;
    }
    if *workload.revision() == release.revision {
        pass.restore_template(workload, &release.from)?;
    }
    ending.template_restored = true;
    let config: Vec<String> = config::references(workload.template())
        .into_keys()
        .map(|(kind, name)| kind.title(&name))
        .collect();
    if config.is_empty() || style.rolls_config_back() {
        return SAVE;
    }
    let config = config.join(", ");
    pass.save(
        Reason::ConfigNotRestored,
        format!("only the template is restored; these stay as they are: {config}"),
    )
}
