//! P9: the record shows nothing green while a side that has traffic cannot serve it.

use std::time::Duration;

use super::{
    Landing, Promises, Verdict,
    traffic::{endpoints, pod_of},
    vigilance::{REACTION, keep_since},
};
use crate::{
    api::{Phase, Reason, Status},
    clock::secs,
    model::{Kind, Object, Pod, Selector, json::items},
    run::Run,
    schedule::Traffic,
    world::{
        Store,
        routers::{Target, targets},
    },
};

/// A status that is sent within this of an outage may have been decided before it.
const DECISION: Duration = secs(1);

#[derive(Default)]
pub struct Green {
    unserved_since: Option<Duration>,
    /// Since when the record has been green as well.
    wrong_since: Option<Duration>,
}

fn is_green(status: &Status) -> bool {
    matches!(status.phase, Phase::Healthy | Phase::WaitingForApproval)
        || (status.phase, status.reason) == (Phase::Progressing, Reason::TimedPause)
}

fn has_ready_pod(store: &Store, target: &Target) -> bool {
    let rules = store.all(Kind::DESTINATION_RULE);
    let mut subsets = rules.flat_map(|it| items(&it["spec"]["subsets"]));
    let subset = subsets.find(|subset| subset["name"].as_str() == target.subset);
    let is_in_subset = |pod: &Object| match subset {
        Some(subset) => Selector::of_labels(&subset["labels"]).matches(&pod["metadata"]["labels"]),
        None => target.subset.is_none(),
    };
    endpoints(store.all(Kind::ENDPOINT_SLICE), target.service)
        .filter_map(|endpoint| pod_of(store, endpoint))
        .any(|pod| Pod::new(&pod).is_ready() && is_in_subset(&pod))
}

impl Promises {
    /// As the API server has it. What the gateway has yet to learn, no driver can know.
    pub(super) fn is_served(&self, run: &Run) -> bool {
        let store = run.world.store.borrow();
        if self.size.replicas == 0 {
            let is_placed = |it: Object| !it.template()["spec"]["nodeSelector"]["pool"].is_null();
            return !run.workload().is_some_and(is_placed);
        }
        // Such a Rollout names no Service.
        if self.setting.traffic == Traffic::NoRouter && !self.setting.is_a_switch() {
            return store.all(Kind::POD).any(|pod| Pod::new(pod).is_ready());
        }
        let routed = store.all(run.world.router.kind()).flat_map(targets);
        let mut all = routed.chain([Target::service(self.setting.name)]);
        all.all(|target| has_ready_pod(&store, &target))
    }

    /// After every event.
    pub(super) fn follow_service(&mut self, run: &Run) {
        let is_unserved = !self.is_served(run);
        let is_wrong = is_unserved && self.status().is_some_and(is_green);
        keep_since(&mut self.green.unserved_since, is_unserved, run.now());
        keep_since(&mut self.green.wrong_since, is_wrong, run.now());
    }

    /// As a record lands. A command stores a phase too, but has read no pods.
    pub(super) fn check_turning_green(
        &self,
        landing: &Landing,
        old: &Status,
        new: &Status,
    ) -> Verdict {
        let Some(since) = self.green.unserved_since else {
            return Ok(());
        };
        let could_know = landing.sent > since.max(self.attendance.driver_from()) + DECISION;
        require!(
            !(could_know
                && landing.writer.starts_with("driver")
                && is_green(new)
                && !is_green(old)),
            "P9: it turns {} while requests fail",
            new.phase
        );
        Ok(())
    }

    /// `now` is the time of the next event.
    pub(super) fn check_staying_green(&self, now: Duration) -> Verdict {
        if let Some((since, status)) = self.green.wrong_since.zip(self.status()) {
            require!(
                now <= since.max(self.judge_from()) + REACTION,
                "P9: it stays {} while requests fail",
                status.phase
            );
        }
        Ok(())
    }
}
