//! What to do when others change our weights or our selector.
//!
//! A deploy tool that applies its manifest again means nothing by it, so its reset is put back. A
//! person who takes traffic from the canary means it, so the release stops and leaves it so.

use super::{
    flow::*,
    network::Network,
    pass::Pass,
    routers::{Reset, Router},
};
use crate::{
    api::{Cause, Reason, Release, Split, Stage},
    model::Kind,
};

/// How often in one step another tool may undo our writes before the release stalls.
const MOST_RESETS: u32 = 3;

pub fn reason_for(reset: &Reset) -> Reason {
    if reset.object.kind() == Kind::SERVICE {
        Reason::ServiceReset
    } else {
        Reason::RouteReset
    }
}

/// How `Release::last_reset` names this change.
fn entry(reset: &Reset) -> String {
    format!("{}/{}", reset.object.uid(), reset.version)
}

fn is_known(release: &Release, reset: &Reset) -> bool {
    let entry = entry(reset);
    release.last_reset.split_whitespace().any(|it| it == entry)
}

impl Pass<'_> {
    /// Stalls the release if a person has given the canary less than we did. Only `continue` raises
    /// the weight again.
    pub fn respect_lowered_weight(&mut self, network: &Network, release: &mut Release) -> Flow {
        let lowered: Vec<_> = network
            .lowered()
            .filter_map(|router| Some((router, router.reset()?)))
            .collect();
        let Some((router, reset)) = lowered.iter().find(|(_, it)| !is_known(release, it)) else {
            return GO_ON;
        };
        // Any other stall is shown first. This one follows when the release is continued.
        let stall = release.stall.as_ref();
        if stall.is_some_and(|cause| cause.reason != Reason::WeightLowered) {
            return GO_ON;
        }
        let entries: Vec<String> = lowered.iter().map(|(_, reset)| entry(reset)).collect();
        release.last_reset = entries.join(" ");
        // Going on with the commit would give the new pods all traffic by way of the Service.
        release.stage = release.stage.min(Stage::Finish);
        let message = format!(
            "{} took traffic from the canary on {}, and it stays so. `kubectl rollouts continue \
             {}` gives it back",
            reset.writer,
            router.title(),
            self.record.name
        );
        self.stall(release, Cause::new(Reason::WeightLowered, message))
    }

    /// No manifest has our copy of a route, so whoever deleted it meant to.
    pub fn respect_deleted_copy(&mut self, router: &dyn Router, release: &mut Release) -> Flow {
        release.routed = Split::NONE;
        release.stage = release.stage.min(Stage::Finish);
        let message = format!(
            "the canary's copy of {} was deleted, and it stays so. `kubectl rollouts continue {}` \
             makes it again",
            router.title(),
            self.record.name
        );
        self.stall(release, Cause::new(Reason::WeightLowered, message))
    }

    /// A tool that keeps undoing our writes wins: fighting it would make traffic flap for ever.
    pub fn count_reset(&mut self, release: &mut Release, reset: &Reset) -> Flow {
        if is_known(release, reset) {
            return GO_ON;
        }
        // One sync resets several objects. Only the same object reset again is another sync.
        if release.resets == 0 || release.last_reset.contains(reset.object.uid()) {
            release.resets = release.resets.saturating_add(1);
            release.last_reset = entry(reset);
        } else {
            let earlier: Vec<&str> = release.last_reset.split_whitespace().take(20).collect();
            release.last_reset = format!("{} {}", earlier.join(" "), entry(reset));
        }
        let deed = &reset.what_happened;
        if release.resets < MOST_RESETS {
            return self.save(reason_for(reset), format!("{deed}; putting it back"));
        }
        release.routed = Split::NONE;
        let message = format!(
            "{deed} {MOST_RESETS} times in this step. Have it ignore the field, then run \
             `kubectl rollouts continue {}`. {}",
            self.record.name, reset.remedy
        );
        self.stall(release, Cause::new(Reason::RouteContested, message))
    }
}
