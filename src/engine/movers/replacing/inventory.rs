//! Sorts a workload's pods by the ControllerRevision that each was made from.

use std::collections::HashMap;

use super::{Dialect, Replacing};
use crate::{
    api::{Cause, Reason, Record, Revision, Stage},
    engine::movers::{self, Hold, Inventory, Mover, Pods},
    model::{Kind, Object, Pod, Snapshot, json::*, marks},
};

const REVISION_HASH: &str = "controller-revision-hash";

/// Ready pods that have yet to last `minReadySeconds`. Only the controller has a clock for that.
fn warming(workload: &Object, ready: u32, updated: usize) -> u32 {
    let spec = &workload["spec"];
    if count(&spec["minReadySeconds"]).max(count(
        &spec["updateStrategy"]["rollingUpdate"]["minReadySeconds"],
    )) == 0
    {
        return 0;
    }
    let status = workload.pod_counts();
    // A status from before the last replacement would call the new pod available.
    let current =
        workload.is_observed() && status.updated as usize == updated && status.ready == ready;
    if current {
        ready.saturating_sub(status.available)
    } else {
        ready
    }
}

fn side(pods: Vec<Pod>, warming: u32) -> Pods {
    let size = pods.iter().filter(|pod| !pod.is_terminating()).count() as u32;
    let mut side = Pods {
        size,
        pods,
        ..Pods::default()
    };
    side.available = side.ready().saturating_sub(warming);
    side
}

impl<'a> Replacing<'a> {
    pub fn new(record: &'a Record, snapshot: &'a Snapshot, mut inventory: Inventory<'a>) -> Self {
        let (status, release) = (&record.status, record.status.release.as_ref());

        let workload = inventory.workload;
        let dialect = Dialect::of(record.workload(), workload);
        let owned =
            |object: &&Object| workload.is_some_and(|it| object.controller() == Some(it.uid()));
        let mut history: Vec<&Object> = snapshot
            .all(Kind::CONTROLLER_REVISION)
            .filter(owned)
            .collect();
        history.sort_by_key(|it| std::cmp::Reverse(it["revision"].as_i64()));
        // A pod names its ControllerRevision in full, or by the hash at the end.
        let names = |it: &&'a Object| {
            [it.name(), it.name().rsplit('-').next().unwrap_or_default()]
                .map(|name| (name, it.revision()))
        };
        let revisions: HashMap<&str, &Revision> = history.iter().flat_map(names).collect();

        let all: Vec<Pod> = snapshot
            .pods()
            .filter(|pod| workload.is_some_and(|it| pod.controller() == Some(it.uid())))
            .filter(|pod| !pod.has_ended())
            .collect();
        let (down, pods): (Vec<Pod>, Vec<Pod>) = all
            .iter()
            .partition(|pod| dialect.leaks && pod.is_on_a_lost_node());
        let revision_of = |pod: &Pod| revisions.get(pod.label(REVISION_HASH)?).copied();
        let is = |revision: Option<&'a Revision>| {
            move |pod: &Pod| revision.is_some() && revision_of(pod) == revision
        };
        let (stable, rest): (Vec<Pod>, Vec<Pod>) = pods
            .iter()
            .copied()
            .partition(is(status.stable_revision.as_ref()));
        let (canary, others): (Vec<Pod>, Vec<Pod>) = rest
            .into_iter()
            .partition(is(release.map(|it| &it.revision)));
        let live = |pod: &&Pod| !pod.is_terminating();
        let ready = all.iter().filter(|pod| pod.is_ready()).count() as u32;
        let updated = all
            .iter()
            .filter(live)
            .copied()
            .filter(is(inventory.revision()))
            .count();
        let warming = workload.map_or(0, |it| warming(it, ready, updated));

        // What a lost pod comes back as while the workload is held.
        let reborn = workload.and_then(|it| match dialect.leaks {
            true => Some(it.revision()),
            false => revisions
                .get(text(&it["status"]["currentRevision"]))
                .copied(),
        });

        inventory.desired = inventory.desired.saturating_sub(down.len() as u32);
        inventory.left_out = down.iter().map(|pod| pod.node().to_owned()).collect();
        inventory.marked = all
            .iter()
            .filter(live)
            .any(|pod| pod.label(marks::STABLE).is_some());
        inventory.full_size = inventory.desired;
        inventory.replaces_pods = true;
        inventory.handed_over = true;
        (inventory.stable, inventory.canary, inventory.others) =
            (side(stable, warming), side(canary, warming), others);

        let revision_of = all
            .iter()
            .filter_map(|pod| Some((pod.uid(), revision_of(pod)?)))
            .collect();
        let mut mover = Self {
            record,
            snapshot,
            inventory,
            dialect,
            history,
            all,
            pods,
            revision_of,
            reborn,
            warming,
        };
        if let Some(workload) = workload {
            mover.inventory.hold = mover.hold_of(workload);
            mover.inventory.running = mover.running(workload);
            mover.inventory.bypassed = mover.is_bypassed();
            mover.inventory.leaked = mover.beyond_batch(workload) + mover.outside_nodes();
        }
        mover
    }

    /// A deleted pod would come back with another template than the stable one, so deleting the new
    /// pods does not roll them back.
    pub fn cannot_revert(&self) -> bool {
        let stable = self.record.status.stable_revision.as_ref();
        self.reborn != stable && self.inventory.revision() != stable
    }

    /// A DaemonSet makes every pod from its live template, and so does any kind while not held.
    fn beyond_batch(&self, workload: &Object) -> u32 {
        let status = &self.record.status;
        match (status.advancing(), &status.stable_revision) {
            (Some(release), _) if release.stage == Stage::Steps => {
                let steps = self.record.steps();
                let step = release.step.checked_sub(1).and_then(|it| steps.get(it));
                step.map_or(0, |step| {
                    self.inventory
                        .canary
                        .size
                        .saturating_sub(self.batch_size(step))
                })
            }
            (_, Some(stable))
                if status.release.is_none()
                    && workload.revision() != stable
                    && workload.is_observed() =>
            {
                workload.pod_counts().updated
            }
            _ => 0,
        }
    }

    pub(super) fn has(&self, pod: &Pod, revision: &Revision) -> bool {
        self.revision_of.get(pod.uid()) == Some(&revision)
    }

    fn hold_of(&self, workload: &Object) -> Hold {
        if !movers::is_held_by(workload, self.record) {
            return Hold::Absent;
        }
        if self.dialect.is_closed(workload) {
            return Hold::Ours;
        }
        let Some((partition, revision)) = self.dialect.lowered(workload) else {
            return Hold::Absent;
        };
        let (status, template) = (&self.record.status, workload.revision());
        let releasing = status.advancing().map(|it| &it.revision);
        let wanted = revision == template.0
            && [releasing, status.stable_revision.as_ref()].contains(&Some(template));
        // Left low, it would let a third template straight in.
        if wanted && !self.has_replaced(workload, partition) {
            Hold::Ours
        } else {
            Hold::NeedsReapply
        }
    }

    fn running(&self, workload: &Object) -> Result<Revision, Cause> {
        let revisions = || {
            self.pods
                .iter()
                .map(|pod| self.revision_of.get(pod.uid()).copied())
        };
        let only = revisions()
            .next()
            .unwrap_or(Some(workload.revision()))
            .filter(|first| revisions().all(|it| it == Some(first)));
        // With another template, only a strategy that updates nothing keeps it at one revision.
        let stays = self.dialect.is_closed(workload)
            || workload["spec"]["updateStrategy"]["type"] == "OnDelete";
        only.filter(|it| *it == workload.revision() || stays).cloned().ok_or_else(|| {
            let message = format!("{workload} runs several revisions, or is in the middle of a rollout of its own; it is held once it runs one");
            Cause::new(Reason::NativeRollout, message)
        })
    }

    /// Every pod has gone to another revision, and not by our doing.
    fn is_bypassed(&self) -> bool {
        let (inventory, status) = (&self.inventory, &self.record.status);
        let all_gone = status.stable_revision.is_some()
            && inventory.stable.size == 0
            && inventory.canary.size as usize + inventory.others.len()
                >= inventory.desired.max(1) as usize;
        let asked_for = status
            .release
            .as_ref()
            .is_some_and(|it| it.replacing_all_pods);
        let for_good = inventory.hold == Hold::Absent
            || (self.cannot_revert()
                && !self.dialect.leaks
                && status.release.as_ref().is_none_or(|it| it.ending.is_none()));
        all_gone && !asked_for && for_good
    }
}
