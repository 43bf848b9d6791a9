//! Which pod goes next, and when.

use std::collections::HashSet;

use serde_json::json;

use super::{Replacing, dialect::Order};
use crate::{
    api::{Outcome, Reason, Revision, Stage, Step},
    engine::flow::*,
    model::{Kind, Object, Pod, Selector, json::*},
};

/// More pods than this at the head of the line are not fenced. One that goes late is only replaced.
const MOST_FENCED: usize = 16;

/// A partition counts from `ordinals.start`.
fn index(workload: &Object, pod: &Pod) -> u32 {
    let ordinal: u32 = pod
        .name()
        .rsplit('-')
        .next()
        .and_then(|it| it.parse().ok())
        .unwrap_or(0);
    ordinal.saturating_sub(count(&workload["spec"]["ordinals"]["start"]))
}

impl<'a> Replacing<'a> {
    fn live(&self) -> impl Iterator<Item = Pod<'a>> {
        self.pods
            .iter()
            .copied()
            .filter(|pod| !pod.is_terminating())
    }

    pub(super) fn step(&self) -> Option<Step> {
        let release = self
            .record
            .status
            .release
            .as_ref()
            .filter(|it| it.stage == Stage::Steps)?;
        self.record
            .steps()
            .get(release.step.checked_sub(1)?)
            .cloned()
    }

    /// The nodes that a step is confined to, of those that the workload runs on.
    pub(super) fn nodes(&self, step: &Step) -> HashSet<&'a str> {
        let (wanted, Some(workload)) = (
            Selector::of_labels(&json!(step.node_selector)),
            self.inventory.workload,
        ) else {
            return HashSet::new();
        };
        let occupied: HashSet<&str> = self.pods.iter().map(|pod| pod.node()).collect();
        // Between a pod and its successor a node is empty, and must still count.
        let refilling = occupied.len() < self.inventory.desired as usize;
        let eligible = Selector::of_labels(&workload.template()["spec"]["nodeSelector"]);
        let runs_on = |node: &&Object| {
            let down = self.inventory.left_out.iter().any(|it| it == node.name());
            occupied.contains(node.name())
                || (refilling && !down && eligible.matches(&node["metadata"]["labels"]))
        };
        self.snapshot
            .all(Kind::NODE)
            .filter(|node| wanted.matches(&node["metadata"]["labels"]))
            .filter(runs_on)
            .map(Object::name)
            .collect()
    }

    /// Pods that serve nothing go first, then those of abandoned revisions. The rest keep a stable order.
    fn line(&self, workload: &Object, leaving: impl Fn(&Pod) -> bool) -> Vec<Pod<'a>> {
        let mut line: Vec<Pod> = self.live().filter(leaving).collect();
        let abandoned = |pod: &Pod| self.inventory.others.iter().any(|it| it.uid() == pod.uid());
        match self.dialect.order {
            Order::Ordinal => line.sort_by_key(|pod| std::cmp::Reverse(index(workload, pod))),
            _ => line.sort_by_cached_key(|pod| (pod.is_ready(), !abandoned(pod), pod.node())),
        }
        line
    }

    pub(super) fn next_in_line(&self) -> Vec<&'a str> {
        let (Some(workload), Some(release)) =
            (self.inventory.workload, &self.record.status.release)
        else {
            return Vec::new();
        };
        let ends = [true, false]
            .map(|new| self.line(workload, |pod| self.has(pod, &release.revision) == new));
        ends.iter()
            .flat_map(|line| line.iter().take(self.limit(workload).min(MOST_FENCED)))
            .map(|pod| pod.uid())
            .collect()
    }

    /// How many pods may be unavailable at once.
    fn limit(&self, workload: &Object) -> usize {
        let allowed = &workload["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"];
        let allowed = serde_json::from_value::<crate::api::Amount>(allowed.clone())
            .map_or(1, |it| it.of(self.inventory.desired));
        if self.dialect.order == Order::Eviction {
            allowed.max(1) as usize
        } else {
            1
        }
    }

    /// How many more ready pods may go now.
    fn room(&self, workload: &Object, tolerated: u32) -> usize {
        let available =
            (self.live().filter(|pod| pod.is_ready()).count() as u32).saturating_sub(self.warming);
        self.limit(workload).saturating_sub(
            self.inventory
                .desired
                .saturating_sub(available.saturating_add(tolerated)) as usize,
        )
    }

    fn missing(&self) -> usize {
        (self.inventory.desired as usize).saturating_sub(self.live().count())
    }

    /// Whether the one pod that this partition lets through has been made again.
    pub(super) fn has_replaced(&self, workload: &Object, partition: u32) -> bool {
        let mut updated = self.live().filter(|pod| self.has(pod, workload.revision()));
        match self.dialect.order {
            Order::Ordinal => {
                partition >= self.inventory.desired
                    || updated.any(|pod| index(workload, &pod) == partition)
            }
            _ => updated.count() as u32 >= self.inventory.desired.saturating_sub(partition),
        }
    }

    /// Brings the release to `wanted` pods.
    pub(super) fn replace(&self, wanted: u32) -> Flow {
        let (Some(workload), Some(release)) =
            (self.inventory.workload, &self.record.status.release)
        else {
            return GO_ON;
        };
        let short = wanted.saturating_sub(self.inventory.canary.size) as usize;
        if short == 0 || *workload.revision() != release.revision || !workload.is_observed() {
            return GO_ON;
        }
        let nodes = self
            .step()
            .filter(|step| !step.node_selector.is_empty())
            .map(|step| self.nodes(&step));
        if nodes.as_ref().is_some_and(HashSet::is_empty) {
            return wait(
                Reason::WorkloadUnsupported,
                format!("{workload} runs on no node that this step's nodeSelector matches"),
                Limit::Deadline,
            );
        }
        let line = self.line(workload, |pod| {
            !self.has(pod, &release.revision)
                && nodes.as_ref().is_none_or(|it| it.contains(pod.node()))
        });
        let canary = &self.inventory.canary;
        let tolerated = self
            .record
            .spec
            .max_unready
            .of(wanted)
            .min(canary.size - canary.ready());
        match self.dialect.order {
            // Every pod that is missing will come back new.
            Order::Eviction => self.evict(
                &line,
                short.saturating_sub(self.missing()),
                self.room(workload, tolerated),
            ),
            _ => self.lower(workload, &line, tolerated, |pod| pod.problem().is_some()),
        }
    }

    /// An unready pod is deleted: it protects nothing, and a disruption budget could keep it for ever.
    fn evict(&self, line: &[Pod], most: usize, room: usize) -> Flow {
        let (ready, unready): (Vec<&Pod>, Vec<&Pod>) = line.iter().partition(|pod| pod.is_ready());
        let evictions = ready.into_iter().take(room).map(|pod| pod.evict());
        write(
            unready
                .into_iter()
                .filter_map(|pod| pod.delete())
                .chain(evictions)
                .take(most),
        )
    }

    /// Lets the controller bring one more pod to the live template.
    fn lower(
        &self,
        workload: &Object,
        line: &[Pod],
        tolerated: u32,
        is_broken: impl Fn(&Pod) -> bool,
    ) -> Flow {
        let ordinal = self.dialect.order == Order::Ordinal;
        if let Some((partition, _)) = self.dialect.lowered(workload) {
            // The controller waits for an unready pod rather than replace it.
            let stuck = line
                .iter()
                .find(|pod| ordinal && index(workload, pod) == partition && !pod.is_ready());
            return write(stuck.and_then(|pod| pod.delete()));
        }
        // It also makes no pod while a lower one is unready, so a broken one goes first.
        let in_order = ordinal && workload["spec"]["podManagementPolicy"] != "Parallel";
        let broken = line.iter().rev().find(|pod| in_order && is_broken(pod));
        let Some(pod) = broken.or(line.first()) else {
            return GO_ON;
        };
        let calm = self.pods.iter().all(|it| {
            !it.is_terminating() && (it.is_ready() || !self.has(it, workload.revision()))
        });
        if !(self.room(workload, tolerated) > 0 || (is_broken(pod) && calm)) {
            return GO_ON;
        }
        // The controller deletes pods without asking their disruption budget.
        let protects = |budget: &&Object| {
            budget["spec"]["selector"].is_object()
                && Selector::of(&budget["spec"]["selector"]).matches(pod.labels())
        };
        let mut budgets = self.snapshot.all(Kind::DISRUPTION_BUDGET).filter(protects);
        if let Some(budget) =
            budgets.find(|it| pod.is_ready() && count(&it["status"]["disruptionsAllowed"]) == 0)
        {
            return wait(
                Reason::DisruptionBudget,
                format!("{budget} allows no pod to be replaced now"),
                Limit::Deadline,
            );
        }
        let outdated = self
            .live()
            .filter(|it| !self.has(it, workload.revision()))
            .count() as u32;
        write(self.dialect.lower(
            workload,
            if ordinal {
                index(workload, pod)
            } else {
                outdated.saturating_sub(1)
            },
        ))
    }

    /// Brings all but `keep` of the release's pods back to stable, and for 0 those of other revisions too.
    pub(super) fn revert(&self, keep: u32) -> Flow {
        let status = &self.record.status;
        let (Some(workload), Some(stable)) = (self.inventory.workload, &status.stable_revision)
        else {
            return GO_ON;
        };
        let release = status.release.as_ref();
        let outcome = release
            .and_then(|it| it.ending.as_ref())
            .map(|it| it.outcome);
        let rolling_back = matches!(outcome, Some(Outcome::RolledBack | Outcome::Cancelled));
        let foreign = |revision: &&Revision| {
            *revision != stable
                && (keep == 0 || release.is_some_and(|it| it.revision == **revision))
        };
        let line = self.line(workload, |pod| {
            self.revision_of.get(pod.uid()).is_some_and(foreign)
        });
        let surplus = line.len().saturating_sub(keep as usize);
        if self.cannot_revert() {
            let rejected = rolling_back
                && surplus > 0
                && release.is_some_and(|it| it.revision == *workload.revision());
            let message = format!(
                "the rejected template was applied to {workload} again, and its pods can only go back with the stable one"
            );
            return if rejected {
                wait(Reason::RevisionRejected, message, Limit::Deadline)
            } else {
                GO_ON
            };
        }
        // A rejected pod that runs and never gets ready must not be waited for.
        let is_broken =
            |pod: &Pod| pod.problem().is_some() || (rolling_back && keep == 0 && !pod.is_ready());
        if surplus > 0 && workload.is_observed() {
            match self.reborn == Some(stable) {
                true => self.evict(&line, surplus, self.room(workload, 0))?,
                false => self.lower(workload, &line, 0, is_broken)?,
            }
        }
        let starting = self.missing() > 0
            || self
                .live()
                .any(|pod| !pod.is_ready() && pod.problem().is_none());
        if surplus > 0 || (rolling_back && keep == 0 && starting) {
            return wait(
                Reason::PodsStarting,
                format!("bringing pods back to {stable}"),
                Limit::Deadline,
            );
        }
        GO_ON
    }
}
