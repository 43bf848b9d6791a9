//! The hold: the field that keeps a workload's own controller from rolling out a changed template.
//!
//! A record first *binds* to one workload, then holds it at its stable revision, and gives it back
//! when the Rollout is deleted, disabled or pointed elsewhere.

use serde_json::json;

use super::{
    credit,
    flow::*,
    keep_stable,
    movers::{self, Hold, policy},
    pass::{self, Pass},
    routers,
    styles::ReleaseStyle,
};
use crate::{
    api::{self, Binding, Cause, Reason, Record, State},
    model::{Kind, Object, Query, Snapshot, marks, template},
};

/// A new Rollout resource must not bind while a ConfigMap record of its name holds the workload: it
/// would take that record's release for a leftover of its own, and tear it down.
pub fn same_name_config_map(record: &Record, snapshot: &Snapshot) -> Option<Query> {
    if record.resource.is_none() || record.status.binding.is_some() || record.is_leaving() {
        return None;
    }
    let workload = snapshot.find(&movers::workload_query(record))?;
    let name = format!("{}{}", record.name, marks::RECORD_SUFFIX);
    movers::is_held_by(workload, record).then(|| Query::named(Kind::CONFIG_MAP, &name))
}

/// Waits while the record has no right to bind.
pub fn require_claim(pass: &Pass) -> Flow {
    let (record, snapshot) = (pass.record, pass.snapshot);
    if record.status.binding.is_none()
        && !record.is_leaving()
        && let Some(invalid) = record.invalid_spec()
    {
        return wait_because(invalid, Limit::Rest);
    }
    let may_exist =
        |query| snapshot.find(&query).is_some() || !snapshot.could_read(Kind::CONFIG_MAP);
    if !same_name_config_map(record, snapshot).is_some_and(may_exist) {
        return GO_ON;
    }
    let message = format!(
        "{} is held by an earlier Rollout of this name. If that is in a ConfigMap, \
         `kubectl rollouts doctor --fix` moves it here once it rests; if it is gone, \
         `kubectl rollouts wait {}` takes its hold over",
        record.workload(),
        record.name
    );
    wait(Reason::AlreadyManaged, message, Limit::Rest)
}

/// Between releases no route carries anything of ours, so an unreadable one must not keep us from
/// mending the hold. Nor must anything unreadable keep an unbound Rollout from being deleted.
pub fn require_readable_but_for_routers(pass: &Pass) -> Flow {
    let record = pass.record;
    let is_harmless = if record.status.binding.is_some() {
        let routes: Vec<Query> = routers::needs(record);
        pass::unreadable(record, pass.snapshot).all(|(query, _)| routes.contains(query))
    } else {
        record.is_leaving()
    };
    if is_harmless {
        GO_ON
    } else {
        pass.require_readable()
    }
}

/// Stores which workload we act on before the first write to it, so that we can always undo that.
pub fn bind(pass: &mut Pass) -> Flow {
    let spec = &pass.record.spec;
    if pass.record.is_leaving() {
        return Flow::Break(Next::Forget);
    }
    if spec.disabled {
        let message = format!("{} is not held, and rolls out by itself", spec.workload_ref);
        return wait(Reason::Disabled, message, Limit::Rest);
    }
    let Some(workload) = pass.inventory().workload else {
        let message = format!("{} does not exist", spec.workload_ref);
        return wait(Reason::WorkloadMissing, message, Limit::Rest);
    };
    if let Some(obstacle) = pass.mover.obstacle() {
        return wait_because(obstacle, Limit::Rest);
    }
    pass.status.binding = Some(movers::binding(spec, workload));
    SAVE
}

/// An edit to `spec.traffic` takes effect once the old Service and routes are restored.
pub fn rebind_traffic(pass: &mut Pass, binding: &Binding) -> Flow {
    let traffic = &pass.record.spec.traffic;
    if binding.traffic == *traffic {
        return GO_ON;
    }
    // With a primary, Services stay narrowed between releases.
    if let Some(network) = pass.network {
        write(network.widen_dropped())?;
    }
    pass.status.binding = Some(Binding {
        traffic: traffic.clone(),
        ..binding.clone()
    });
    pass.save(Reason::PlanEdited, "the new traffic settings are in force")
}

fn unbind(pass: &mut Pass, cause: Cause) -> Flow {
    pass.status.binding = None;
    pass.status.stable_revision = None;
    pass.status.unheld_at = None;
    pass.status.stable_set = None;
    pass.status.stable_targets = None;
    pass.status.has_pod_labels = false;
    pass.status.requests.release = None;
    pass.status.requests.rollback = None;
    pass.status.requests.join = None;
    pass.status.requests.waiver = None;
    pass.save(cause.reason, cause.message)
}

/// Cleans up after a workload that was deleted.
pub fn unbind_lost(pass: &mut Pass, style: &dyn ReleaseStyle) -> Flow {
    style.remove_canary(pass)?;
    pass.remove_pod_labels()?;
    unbind(pass, pass.cause_of_loss())
}

/// A workload is held only while it runs one revision, which is then the stable one.
pub fn take(pass: &mut Pass, style: &dyn ReleaseStyle, workload: &Object) -> Flow {
    stop_for(pass.mover.obstacle())?;
    pass.require_observed(workload)?;
    match &pass.inventory().running {
        Ok(running) => {
            style.take_hold(pass)?;
            pass.status.stable_revision = Some(running.clone());
            pass.status.unheld_at = None;
            pass.status.known_credit = credit::known(workload);
            let template = pass.mover.template(running);
            let images = template.as_ref().map(template::images).unwrap_or_default();
            let title = api::title(running, &images, "");
            let message =
                format!("{workload} runs {title}; changes to it are now released in steps");
            pass.save(Reason::Held, message)
        }
        Err(cause) => {
            // Held half-way through a rollout of its own, it would never get to one revision.
            write(pass.mover.lift_hold(None))?;
            wait_because(cause.clone(), Limit::Deadline)
        }
    }
}

/// False once Kubernetes has replaced too much of the stable revision to be stopped safely.
fn has_stable_to_keep(pass: &Pass) -> bool {
    pass.status.stable_revision.is_some() && !pass.inventory().bypassed
}

/// Kubernetes rolls on for as long as the hold is lifted, so this write waits for no fence.
pub fn put_back(pass: &Pass) -> Flow {
    let inventory = pass.inventory();
    let Some(workload) = inventory.workload else {
        return GO_ON;
    };
    // Of all that can be wrong with a workload, only another Rollout's hold makes us let go.
    let has_other_holder = movers::held_by_another(workload, pass.record).is_some();
    if inventory.hold.is_in_place() || !has_stable_to_keep(pass) || has_other_holder {
        return GO_ON;
    }
    let hold = pass.mover.hold().map(|write| pass.stamped(write));
    // Nobody has lifted the hold of a workload that was left to a policy which no longer answers.
    let has_lost_policy = policy::answer(workload) == Some(false)
        && matches!(
            State::of(pass.record, inventory.revision()),
            State::Stable { .. }
        );
    if inventory.hold == Hold::NeedsReapply || has_lost_policy {
        return write(hold);
    }
    let lifter = workload.hold_lifter();
    let message = format!("the hold on {workload} is back; it was lifted by {lifter}");
    write(hold.map(|write| write.with_event(Reason::HoldLifted, message)))
}

/// Brings back stable pods that were deleted, and undoes what Kubernetes began while the hold was
/// lifted.
pub fn enforce_stable(pass: &mut Pass, style: &dyn ReleaseStyle) -> Flow {
    if !has_stable_to_keep(pass) {
        return GO_ON;
    }
    if let Some(workload) = pass.inventory().workload {
        stop_for(movers::held_by_another(workload, pass.record))?;
    }
    // Kubernetes looks after a workload that is not held, and must not be raced.
    if pass.inventory().hold == Hold::ByPolicy {
        keep_stable::note_identity(pass);
        return GO_ON;
    }
    keep_stable::restore(pass, style)?;
    keep_stable::note_identity(pass);
    style.enforce_stable(pass)
}

/// A Rollout that is enabled again too late finishes giving the workload back, then holds it anew.
pub fn is_unwanted(pass: &Pass, style: &dyn ReleaseStyle) -> bool {
    // Giving back restores the stable template. After a late rollback that is the rejected one,
    // until the old revision has been released again.
    (pass.record.has_unwanted_binding() && !pass.status.delays_giving_back())
        || (pass.status.stable_revision.is_some() && style.is_half_given_back())
}

pub fn give_back(pass: &mut Pass, style: &dyn ReleaseStyle, workload: &Object) -> Flow {
    style.give_back(pass, workload)?;
    pass.remove_pod_labels()?;
    keep_stable::remove_template(pass, workload)?;
    // The record may be about to go, so the workload keeps a note of how its last release ended.
    let note = pass.status.history.last().map(|last| {
        let mut note = json!({
            "revision": last.revision,
            "images": api::clip(&last.images),
            "template": template::revision(workload.template()),
            "outcome": last.outcome,
            "ended": last.ended,
            "message": api::clip(&last.message),
        });
        if last.wave().is_some() {
            note["baked"] = json!(last.baked);
        }
        note.to_string()
    });
    write(pass.mover.lift_hold(note))?;
    let reason = if pass.record.spec.disabled {
        Reason::Disabled
    } else {
        Reason::Deleted
    };
    unbind(
        pass,
        Cause::new(reason, format!("{workload} is left to Kubernetes again")),
    )
}
