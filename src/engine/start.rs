//! How a held change becomes a release: it is started, rejected unseen, or found to have got out.

use super::{checks::shared, credit, flow::*, group, pass::Pass, steps};
use crate::{
    api::{
        ActionKind, Cause, Outcome, Pace, Peer, Reason, Release, Revision, RollbackWindow, State,
    },
    model::{Object, template},
};

/// Starts releasing the workload's live template, once nothing is known that would stop it.
pub fn release(pass: &mut Pass, workload: &Object, stable: &Revision) -> Flow {
    pass.await_thaw(workload.revision())?;
    pass.require_observed(workload)?;
    stop_for(pass.mover.obstacle())?;
    if let Some(network) = pass.network {
        stop_for(network.obstacle_to_start())?;
        // A gateway that has stopped reporting would hold up a rollback's clean-up too.
        pass.await_gateways(network)?;
    }
    stop_for(pass.serving().objection_to(workload.template()))?;
    let peers = pass.peers_at_start(workload.revision());
    if let Some(objection) = pass.memory.objection.clone()
        && !overrules(pass, workload.revision(), &objection, &peers)
    {
        // A queued release gets its turn when another ends, which may be waiting for a person.
        // A user's command has its own timeout.
        let limit = match objection.reason {
            Reason::Queued | Reason::CommandRunning => Limit::Person,
            _ => Limit::Deadline,
        };
        return wait_because(objection, limit);
    }
    pass.require_startable(&peers)?;
    let skips_steps = pass
        .record
        .will_skip_steps(&pass.status, workload.revision());
    let shared_checks = shared::read_for_start(pass, workload.revision())?;
    let mut release = new_release(pass, workload, stable);
    let mut message = release.started.describe(&format!(
        "started to release {} in place of {}",
        release.title(),
        release.old_title()
    ));
    if pass.is_blind_to_freezes() {
        message += "; a freeze would not stop it, as configmaps may not be read";
    }
    if skips_steps {
        release.pace = Pace::Full;
        release.undo = true;
        release.in_rollback_window = true;
        message = format!("{message}; {}", RollbackWindow::EXPLANATION);
    }
    if !shared_checks.is_empty() {
        message = format!("{message}, with {}", shared::describe(&shared_checks));
    }
    release.shared_checks = shared_checks;
    group::promote_fellows(&mut release);
    pass.status.release = Some(Box::new(release));
    pass.save(Reason::Started, message)
}

/// A way back starts in spite of the driver's objection. But a revision in the rollback window may be
/// only a part of what a running command applies, so that waits unless a person has asked for it.
///
/// A member whose group has started is never queued. Its fellows wait for it, and may have the very
/// workers that it would wait for, in this replica of the controller or in another.
fn overrules(pass: &Pass, revision: &Revision, objection: &Cause, peers: &[Peer]) -> bool {
    let mut fellows = peers.iter().filter_map(Peer::progress);
    match objection.reason {
        Reason::Queued if fellows.any(|it| it.is_started) => true,
        Reason::CommandRunning => pass.status.asked_way_back_to(revision).is_some(),
        _ => pass.record.is_way_back(revision),
    }
}

/// A rollback of a change that is only held is a release that rolls back from its first moment.
pub fn reject_if_asked(pass: &mut Pass, workload: &Object, stable: &Revision) -> Flow {
    let revision = workload.revision();
    let request = pass.status.requests.rollback.as_ref();
    if revision == stable || request.is_none_or(|request| request.revision != *revision) {
        return GO_ON;
    }
    pass.status.release = Some(Box::new(new_release(pass, workload, stable)));
    pass.with_release(Pass::roll_back_if_asked)
}

/// What a member's group means for its held change: it goes back unseen with a fellow that failed,
/// or is no longer rejected.
pub fn follow_group(pass: &mut Pass, workload: &Object, stable: &Revision, state: State) -> Flow {
    let (State::ChangeHeld(revision) | State::Rejected(revision)) = state else {
        return GO_ON;
    };
    if let Some(cause) = pass.failure_before_start(revision) {
        let mut release = new_release(pass, workload, stable);
        // Whatever has changed since that failure is no part of it.
        release.group.iter_mut().for_each(|it| it.fellows.clear());
        pass.status.release = Some(Box::new(release));
        return pass.with_release(|pass, it| pass.begin_rollback(it, Outcome::RolledBack, cause));
    }
    match state {
        State::Rejected(_) => pass.acquit_for_group(revision),
        _ => GO_ON,
    }
}

/// A change that Kubernetes rolled out while the hold was lifted goes straight into the history.
pub fn record_bypass(pass: &mut Pass, workload: &Object, stable: &Revision) -> Flow {
    if !pass.inventory().bypassed {
        return GO_ON;
    }
    let release = new_release(pass, workload, stable);
    let cause = pass.cause_of_bypass(workload);
    pass.status.stable_revision = None;
    pass.status.unheld_at = Some(release.revision.clone());
    pass.archive(&release, Outcome::Bypassed, &cause);
    pass.save(cause.reason, cause.message)
}

/// So does a change that came after a bypass, before the workload could be held again.
pub fn record_unheld_change(pass: &mut Pass, workload: &Object) -> Flow {
    let unheld_at = pass.record.status.unheld_at.as_ref();
    let Some(before) = unheld_at.filter(|it| *it != workload.revision()) else {
        return GO_ON;
    };
    let release = new_release(pass, workload, before);
    let message = format!("{workload} was changed while it was not held");
    let cause = Cause::new(Reason::Bypassed, message);
    pass.status.unheld_at = Some(release.revision.clone());
    pass.archive(&release, Outcome::Bypassed, &cause);
    pass.save(cause.reason, cause.message)
}

/// A name for the pods of a new release that no earlier pods have: the revision, or `<revision>r3`.
fn unused_hash(pass: &Pass, revision: &Revision) -> String {
    let status = &pass.status;
    let is_repeat = status.history.iter().any(|past| past.revision == *revision);
    let plain = (!is_repeat).then(|| revision.to_string());
    let numbered =
        (0..u64::MAX).map(|n| format!("{revision}r{}", n.wrapping_add(status.releases_ended())));
    let used = &pass.inventory().used_hashes;
    let mut candidates = plain.into_iter().chain(numbered);
    candidates
        .find(|hash| !used.contains(&hash.as_str()))
        .unwrap_or_default()
}

/// Uses up the request that asked for it. With none, the workload's last writer gets the credit.
fn new_release(pass: &mut Pass, workload: &Object, stable: &Revision) -> Release {
    let revision = workload.revision();
    let requested = &mut pass.status.requests.release;
    let (pace, undo, mut started) = match requested.take_if(|request| request.revision == *revision)
    {
        Some(request) => (request.pace, request.undo, request.act),
        None => (Pace::Staged, false, credit::last_writer(pass, workload)),
    };
    credit::follow(&mut pass.status, workload, &mut started);
    let plan = pass.record.steps();
    let stable_template = pass.mover.template(stable);
    let changes = |old| template::changed_fields(old, workload.template());
    let mut release = Release {
        number: pass.status.releases_ended().saturating_add(1),
        hash: unused_hash(pass, revision),
        revision: revision.clone(),
        from: stable.clone(),
        images: template::images(workload.template()),
        from_images: stable_template
            .as_ref()
            .map(template::images)
            .unwrap_or_default(),
        started,
        pace,
        undo,
        step: plan.len().min(1),
        plan: steps::digest(&plan, 1),
        replicas: pass.inventory().desired,
        group: pass.membership_at_start(revision),
        ..Release::default()
    };
    release.audit.changed_fields = stable_template.as_ref().map(changes).unwrap_or_default();
    let waiver = pass.status.requests.waiver.as_ref();
    if let Some(waiver) = waiver.filter(|it| it.revision == *revision) {
        release.note(ActionKind::IgnoredFreeze, &waiver.act);
    }
    if pace == Pace::Full {
        release.note(ActionKind::PromotedFully, &release.started.clone());
    }
    release
}
