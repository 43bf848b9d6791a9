//! Everything that can happen to a Rollout, in order of urgency.

use super::{
    checks::shared,
    credit,
    flow::*,
    held_weight, hold, keep_stable,
    movers::{policy, progress_deadline},
    on_change,
    pass::Pass,
    release, start, steps,
    styles::ReleaseStyle,
};
use crate::api::{State, Stop};

/// A line runs only when every line above it has nothing to do. The first that has something to
/// save, to write or to wait for ends the pass.
///
/// The progress deadline is not listed: it limits whichever wait ends the pass (`decision.rs`).
pub fn run(pass: &mut Pass, style: &dyn ReleaseStyle, state: State) -> Flow {
    let (status, inventory) = (&pass.record.status, pass.inventory());

    if state.release().is_none() {
        // 1. May we act at all?
        hold::require_claim(pass)?;
        hold::require_readable_but_for_routers(pass)?;
        pass.fence()?;

        // 2. Is this the workload to hold?
        let Some(binding) = &status.binding else {
            return hold::bind(pass);
        };
        let Some(workload) = inventory.workload else {
            return hold::unbind_lost(pass, style);
        };
        if hold::is_unwanted(pass, style) {
            pass.await_fellows_informed()?;
            return hold::give_back(pass, style, workload);
        }

        // 3. Hold it at one revision, with nothing left of an earlier release.
        hold::put_back(pass)?;
        hold::enforce_stable(pass, style)?;
        let Some(stable) = &status.stable_revision else {
            start::record_unheld_change(pass, workload)?;
            return hold::take(pass, style, workload);
        };
        start::record_bypass(pass, workload, stable)?;
        style.remove_canary(pass)?;
        hold::rebind_traffic(pass, binding)?;
        on_change::follow_mode(pass, workload)?;

        // 4. Release a change, if there is one.
        pass.require_readable()?;
        pass.note_targets(stable);
        release::drop_stale_requests(pass, None);
        start::reject_if_asked(pass, workload, stable)?;
        start::follow_group(pass, workload, stable, state)?;
        return match state.reason_to_rest(pass.record, inventory.desired) {
            Some(cause) => {
                keep_stable::await_restored(pass, style, workload)?;
                on_change::lift(pass.record, style, state)?;
                if let State::Stable { .. } = state {
                    write(pass.unrefused(progress_deadline::adjust(pass.record, workload)))?;
                }
                let cause = on_change::explain_rest(pass.record, policy::answer(workload), cause);
                wait_because(cause, Limit::Rest)
            }
            None => start::release(pass, workload, stable),
        };
    }

    pass.with_release(|pass, release| {
        pass.attach_log(release);

        // 1. A rollback takes traffic away before anything that could fail or wait. Past the
        //    commit point a late write of another driver may hand over, so the fence comes first.
        //    A command usually begins the rollback itself, in `requests::grant`. The request that
        //    is looked for here was made before the release started.
        if state.is_before_commit() {
            pass.roll_back_if_asked(release)?;
        }
        pass.follow_group(release)?;
        if let (State::RollingBack(..), Some(network)) = (state, pass.network) {
            style.pull_traffic(pass, network)?;
        }
        // So does a canary whose last pod has been told to stop.
        if state.is_before_commit() {
            pass.pull_weight_if_stopping(release)?;
        }

        // 2. Pod health and the checks, whatever the release is doing or waiting for. They end the
        //    pass only with a verdict, so a write that fails for ever cannot keep them from it.
        if state.is_before_commit() || release::has_yet_to_hand_over(pass, state) {
            pass.watch(release)?;
        }

        // 3. Keep Kubernetes and earlier drivers from acting behind our back.
        pass.require_readable()?;
        hold::put_back(pass)?;
        pass.fence()?;

        // 4. Catch up with what has happened to the workload.
        if matches!(state, State::Committing(_)) && inventory.handed_over {
            return release::record_hand_over(pass, release);
        }
        release::end_if_workload_lost(pass, release)?;
        release::end_if_bypassed(pass, release)?;
        hold::enforce_stable(pass, style)?;
        release::drop_stale_requests(pass, Some(&release.revision));

        // 5. A release whose outcome is settled only has to clean up.
        let workload = match (state, inventory.workload) {
            (State::RollingBack(..), _) | (_, None) => {
                return release::roll_back(pass, style, release);
            }
            (State::Retiring(_), Some(workload)) => {
                return release::complete(pass, style, release, workload);
            }
            (_, Some(workload)) => workload,
        };

        // 6. What people have asked for, by a command or by an edit.
        pass.roll_back_if_asked(release)?;
        if state.is_before_commit() {
            release::cancel_if_unwanted(pass, release)?;
        }
        style.end_if_template_changed(pass, release, workload)?;
        if *workload.revision() == release.revision {
            credit::follow(&mut pass.status, workload, &mut release.started);
        }
        release::note_deferred_edit(pass, release)?;
        release::change_pace_if_asked(pass, release)?;
        pass.copy_promotion(release, state)?;
        if let Some(network) = pass.network {
            pass.respect_lowered_weight(network, release)?;
        }
        if let State::Committing(_) = state {
            return release::commit(pass, style, release, workload);
        }

        held_weight::lower(pass, style, release)?;

        // If the stored spec is invalid, its steps may be only a placeholder.
        if let State::Stopped(_, stop @ Stop::InvalidSpec) = state {
            return steps::stand_still(pass, style, release, stop);
        }

        // 7. Go forward.
        steps::follow_plan_edit(pass, release)?;
        steps::follow_scaling(pass, style, release)?;
        // A stopped release still has traffic, so it reads new checks too, but waits for none.
        let edit_of_checks = shared::follow_edit(pass, release);
        if let State::Stopped(_, stop) = state {
            if !matches!(edit_of_checks, Flow::Break(Next::Wait(..))) {
                edit_of_checks?;
            }
            return match stop {
                Stop::AtWeight(held) => held_weight::run(pass, style, release, held),
                _ => steps::stand_still(pass, style, release, stop),
            };
        }
        edit_of_checks?;
        steps::stand_still_if_frozen(pass, style, release)?;
        steps::begin(pass, release)?;
        match state {
            State::Finishing(_) => steps::finish(pass, style, release),
            _ => steps::advance(pass, style, release),
        }
    })
}
