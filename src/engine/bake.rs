//! The bake of a wave: the new pods have all traffic, the old ones are kept, and the checks run.

use std::time::Duration;

use super::{flow::*, memory::Timer, pass::Pass};
use crate::api::{Pace, Reason, Release, Span};

/// The time that has passed is stored in slices, so that a new driver loses at most one. Time with
/// no driver counts for nothing, as no check has run in it.
const SLICE: Duration = Duration::from_secs(30);

/// Goes on once the release has baked, and its checks pass.
pub fn run(pass: &mut Pass, release: &mut Release) -> Flow {
    let bake = release.wave().map(|it| it.bake).unwrap_or_default();
    if bake.0.is_zero() || release.pace >= Pace::Full {
        return GO_ON;
    }
    let left = Span(bake.0.saturating_sub(release.baked.0));
    if left.0.is_zero() {
        return pass.await_checks_after_bake(release);
    }
    let (slice, now) = (left.0.min(SLICE), pass.now.tick);
    let state = (release.number, release.baked);
    let end = pass.memory.since(Timer::Bake, state, now) + slice;
    if end <= now {
        release.baked = Span(release.baked.0 + slice);
        return SAVE;
    }
    let message = format!("baking for {bake}, with {left} to go");
    wait(Reason::Baking, message, Limit::Until(end))
}

/// Passes `flow` on. Time in which the new pods lack traffic or are not all ready is no bake.
pub fn restart_unless_done(pass: &mut Pass, flow: Flow) -> Flow {
    if flow.is_break() {
        pass.memory.stop(Timer::Bake);
    }
    flow
}
