//! Decides which pod is replaced next, and when.

use std::collections::HashSet;

use serde_json::json;

use super::Replacing;
use crate::{
    api::{Outcome, PodUpdate, Reason, Replacement, Revision, Stage, Step},
    engine::flow::*,
    model::{Kind, Object, Pod, Selector, ServiceEndpoints, ServicePort, json::*},
};

/// The fence covers at most this many pods from the front of the queue. A late eviction of any
/// other pod only gets that pod replaced.
const MAX_FENCED_PODS: usize = 16;

/// The pod's ordinal as a partition counts it, which is from `ordinals.start`.
pub(super) fn partition_index(workload: &Object, pod: &Pod) -> u32 {
    let ordinal: u32 = pod
        .name()
        .rsplit('-')
        .next()
        .and_then(|it| it.parse().ok())
        .unwrap_or(0);
    ordinal.saturating_sub(count(&workload["spec"]["ordinals"]["start"]))
}

fn is_ordered(workload: &Object) -> bool {
    workload["spec"]["podManagementPolicy"] != "Parallel"
}

impl<'a> Replacing<'a> {
    fn live_pods(&self) -> impl Iterator<Item = Pod<'a>> {
        self.pods
            .iter()
            .copied()
            .filter(|pod| !pod.is_terminating())
    }

    pub(super) fn current_step(&self) -> Option<Step> {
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

    /// The nodes that match the step's `nodeSelector` and that the workload runs on.
    pub(super) fn nodes(&self, step: &Step) -> HashSet<&'a str> {
        let Some(workload) = self.inventory.workload else {
            return HashSet::new();
        };
        let wanted = Selector::of_labels(&json!(step.node_selector));
        let occupied: HashSet<&str> = self.pods.iter().map(|pod| pod.node()).collect();
        // A node has no pod for a moment while its pod is replaced, and must still count.
        let has_empty_nodes = occupied.len() < self.inventory.desired as usize;
        let eligible = Selector::of_labels(&workload.template()["spec"]["nodeSelector"]);
        let runs_on = |node: &&Object| {
            let down = self.inventory.left_out.iter().any(|it| it == node.name());
            occupied.contains(node.name())
                || (has_empty_nodes && !down && eligible.matches(&node["metadata"]["labels"]))
        };
        self.snapshot
            .all(Kind::NODE)
            .filter(|node| wanted.matches(&node["metadata"]["labels"]))
            .filter(runs_on)
            .map(Object::name)
            .collect()
    }

    /// The pods for which `leaving` holds, in the order in which they go. By ordinal, the highest
    /// goes first. Otherwise unready pods go first, then those that lack the Service's ports, then
    /// those of abandoned revisions, then the rest by node.
    fn queue(&self, workload: &Object, leaving: impl Fn(&Pod) -> bool) -> Vec<Pod<'a>> {
        let mut queue: Vec<Pod> = self.live_pods().filter(leaving).collect();
        let abandoned = |pod: &Pod| self.inventory.others.iter().any(|it| it.uid() == pod.uid());
        let without_port = self.pods_without_port();
        match self.strategy.replacement {
            Replacement::PartitionByOrdinal => {
                queue.sort_by_key(|pod| std::cmp::Reverse(partition_index(workload, pod)))
            }
            _ => queue.sort_by_cached_key(|pod| {
                (
                    pod.is_ready(),
                    !pod.is_leaving(),
                    !without_port.contains(pod.uid()),
                    !abandoned(pod),
                    pod.node(),
                )
            }),
        }
        queue
    }

    /// The UIDs of pods that the user's Service lists as ready, and that get none of its requests.
    fn pods_without_port(&self) -> HashSet<&'a str> {
        let traffic = self.record.traffic();
        let service = traffic.and_then(|it| self.snapshot.get(Kind::SERVICE, &it.service));
        let ports: Vec<_> = service.into_iter().flat_map(ServicePort::all).collect();
        let endpoints = ServiceEndpoints::new(self.snapshot, service);
        &endpoints.behind_any(&[]) - &endpoints.behind_any(&ports)
    }

    /// The UIDs of the pods that would go next, in either direction.
    pub(super) fn next_pods(&self) -> Vec<&'a str> {
        let (Some(workload), Some(release)) =
            (self.inventory.workload, &self.record.status.release)
        else {
            return Vec::new();
        };
        let ends = [true, false].map(|new| {
            self.queue(workload, |pod| {
                self.has_revision(pod, &release.revision) == new
            })
        });
        ends.iter()
            .flat_map(|queue| {
                queue
                    .iter()
                    .take(self.max_unavailable(workload).min(MAX_FENCED_PODS))
            })
            .map(|pod| pod.uid())
            .collect()
    }

    /// How many pods may be unavailable at once.
    fn max_unavailable(&self, workload: &Object) -> usize {
        let allowed = &workload["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"];
        let allowed = serde_json::from_value::<crate::api::Amount>(allowed.clone())
            .map_or(1, |it| it.of(self.inventory.desired));
        if self.strategy.replacement == Replacement::Eviction {
            allowed.max(1) as usize
        } else {
            1
        }
    }

    /// How many more ready pods may go now. `tolerated` unready pods count as available.
    fn disruptions_allowed(&self, workload: &Object, tolerated: u32) -> usize {
        let available = (self.live_pods().filter(|pod| pod.is_ready()).count() as u32)
            .saturating_sub(self.not_yet_available);
        self.max_unavailable(workload).saturating_sub(
            self.inventory
                .desired
                .saturating_sub(available.saturating_add(tolerated)) as usize,
        )
    }

    pub(super) fn missing_pods(&self) -> usize {
        (self.inventory.desired as usize).saturating_sub(self.live_pods().count())
    }

    /// Whether the pod that this partition lets through has been replaced.
    pub(super) fn has_replaced(&self, workload: &Object, partition: u32) -> bool {
        let mut updated = self
            .live_pods()
            .filter(|pod| self.has_revision(pod, workload.revision()));
        match self.strategy.replacement {
            Replacement::PartitionByOrdinal => {
                partition >= self.inventory.desired
                    || updated.any(|pod| partition_index(workload, &pod) == partition)
            }
            _ => {
                // With a surge the new pod comes first. If the partition rose before the old one
                // has gone, the controller would take the new one away again.
                let updated = updated.count();
                updated >= self.inventory.desired.saturating_sub(partition) as usize
                    && self.live_pods().count() - updated <= partition as usize
            }
        }
    }

    /// Replaces pods until `wanted` have the release's revision.
    pub(super) fn replace(&self, wanted: u32) -> Flow {
        let (Some(workload), Some(release)) =
            (self.inventory.workload, &self.record.status.release)
        else {
            return GO_ON;
        };
        let lacking = wanted.saturating_sub(self.inventory.canary.size) as usize;
        if lacking == 0 || *workload.revision() != release.revision || !workload.is_observed() {
            return GO_ON;
        }
        let nodes = self
            .current_step()
            .filter(|step| !step.node_selector.is_empty())
            .map(|step| self.nodes(&step));
        if nodes.as_ref().is_some_and(HashSet::is_empty) {
            return wait(
                Reason::WorkloadUnsupported,
                format!("{workload} runs on no node that this step's nodeSelector matches"),
                Limit::Deadline,
            );
        }
        let queue = self.queue(workload, |pod| {
            !self.has_revision(pod, &release.revision)
                && nodes.as_ref().is_none_or(|it| it.contains(pod.node()))
        });
        let canary = &self.inventory.canary;
        let tolerated = self
            .record
            .spec
            .max_unready
            .of(wanted)
            .min(canary.size - canary.ready());
        match self.strategy.replacement {
            // A missing pod will come back with the new template, so it counts as replaced.
            Replacement::Eviction => self.evict(
                &queue,
                lacking.saturating_sub(self.missing_pods()),
                self.disruptions_allowed(workload, tolerated),
            ),
            _ => self.lower_partition(workload, &queue, tolerated, |pod| pod.problem().is_some()),
        }
    }

    /// Removes up to `max` pods, of which up to `room` are ready. An unready pod is deleted rather
    /// than evicted: it serves nothing, and a disruption budget could refuse its eviction for ever.
    fn evict(&self, queue: &[Pod], max: usize, room: usize) -> Flow {
        let (ready, unready): (Vec<&Pod>, Vec<&Pod>) = queue.iter().partition(|pod| pod.is_ready());
        write(unready.iter().take(max).filter_map(|pod| pod.delete()))?;
        let going: Vec<&Pod> = ready.into_iter().take(room.min(max)).collect();
        self.evict_within_budgets(&going)
    }

    /// Lowers the partition, so that the controller brings one more pod to the live template.
    fn lower_partition(
        &self,
        workload: &Object,
        queue: &[Pod],
        tolerated: u32,
        is_broken: impl Fn(&Pod) -> bool,
    ) -> Flow {
        let ordinal = self.strategy.replacement == Replacement::PartitionByOrdinal;
        let in_order = ordinal && is_ordered(workload);
        if let Some((partition, _)) = self.strategy.lowered_partition(workload) {
            // The partition is low already. If its pod is unready, the controller waits for it
            // rather than replace it, so delete it. OpenKruise waits only under ordered management.
            // No controller deletes a pod that it has let go of.
            let waits = in_order || (ordinal && self.strategy.pod_update != PodUpdate::InPlace);
            let stuck = queue.iter().find(|pod| {
                waits
                    && partition_index(workload, pod) == partition
                    && (!pod.is_ready() || pod.controller().is_none())
            });
            // If other pods were lost meanwhile, a ready one is needed until they are back.
            if let Some(pod) = stuck.filter(|pod| pod.is_ready() && self.missing_pods() > 0) {
                return write(pod.rejoin());
            }
            return write(stuck.and_then(|pod| pod.delete()));
        }
        // With ordered pod management the controller makes no pod while a lower ordinal is unready.
        // So the lowest broken pod goes first.
        let broken = queue.iter().rev().find(|pod| in_order && is_broken(pod));
        let Some(pod) = broken.or(queue.first()) else {
            return GO_ON;
        };
        let others_settled = self.pods.iter().all(|it| {
            !it.is_terminating() && (it.is_ready() || !self.has_revision(it, workload.revision()))
        });
        if !(self.disruptions_allowed(workload, tolerated) > 0
            || (is_broken(pod) && others_settled))
        {
            return GO_ON;
        }
        if self.strategy.pod_update != PodUpdate::Surge {
            self.require_budgets(pod)?;
        }
        let outdated = self
            .live_pods()
            .filter(|it| !self.has_revision(it, workload.revision()))
            .count() as u32;
        let partition = if ordinal {
            partition_index(workload, pod)
        } else {
            outdated.saturating_sub(1)
        };
        // Under a partition that counts pods, the controller chooses which one goes.
        let lower = self.strategy.lower_partition(workload, partition);
        write(lower.map(|it| it.stopping(ordinal.then(|| pod.uid()), 0)))
    }

    /// Whether the queue has unready pods that are better deleted than left to the controller.
    fn must_delete_unready(&self, workload: &Object, queue: &[Pod]) -> bool {
        if queue.iter().all(|pod| pod.is_ready()) {
            return false;
        }
        // A ready pod of a higher ordinal would wait for them, and they for it.
        let is_in_the_way = self.strategy.stops_at_unready_pod
            && (is_ordered(workload) || queue.iter().any(|pod| pod.is_ready()));
        // A broken stable pod uses up the controller's `maxUnavailable`.
        let stable = &self.inventory.stable.pods;
        self.strategy.pod_update != PodUpdate::InPlace
            || is_in_the_way
            || stable.iter().any(|pod| pod.has_own_problem())
    }

    /// Brings the release's pods back to stable, except for `keep` of them. If `keep` is 0, the
    /// pods of any other revision go back too.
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
        let must_go = |revision: &&Revision| {
            *revision != stable
                && (keep == 0 || release.is_some_and(|it| it.revision == **revision))
        };
        let queue = self.queue(workload, |pod| {
            self.revision_of.get(pod.uid()).is_some_and(must_go)
        });
        let surplus = queue.len().saturating_sub(keep as usize);
        if self.cannot_revert() {
            let rejected = rolling_back
                && surplus > 0
                && release.is_some_and(|it| it.revision == *workload.revision());
            let message = format!(
                "the rejected template was applied to {workload} again, and its pods can only go \
                 back with the stable one"
            );
            return if rejected {
                wait(Reason::RevisionRejected, message, Limit::Deadline)
            } else {
                GO_ON
            };
        }
        // In a rollback, treat every unready pod as broken. One that runs and never gets ready
        // would otherwise be waited for.
        let is_broken =
            |pod: &Pod| pod.problem().is_some() || (rolling_back && keep == 0 && !pod.is_ready());
        if surplus > 0 && workload.is_observed() {
            if self.recreated_as != Some(stable) {
                // The live template is the stable one, and the partition lets the controller
                // apply it.
                self.lower_partition(workload, &queue, 0, is_broken)?;
            } else if self.strategy.pod_update == PodUpdate::Recreate
                || workload.revision() != stable
            {
                // A deleted pod comes back as stable, so evicting is enough.
                self.evict(&queue, surplus, self.disruptions_allowed(workload, 0))?;
            } else if self.must_delete_unready(workload, &queue) {
                self.evict(&queue, surplus, 0)?;
            } else {
                // An eviction would lose what the user chose a surge or an update in place for.
                self.lower_partition(workload, &queue, 0, |pod| !pod.is_ready())?;
            }
        }
        let starting = self.missing_pods() > 0
            || self
                .live_pods()
                .any(|pod| !pod.is_ready() && !pod.has_own_problem());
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
