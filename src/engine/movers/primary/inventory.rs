//! Reads the Primary style's objects: which pods are the primary's and which the canary's, and
//! whether the workload is still parked.

use super::{Primary, copy, has_rolled, history_kind, parking, primary_query, restore};
use crate::{
    api::{Cause, Reason, Record, Release, Revision, Side, Stage},
    engine::movers::{self, Hold, Inventory, Overlap, Pods, deployment},
    model::{Kind, Object, Snapshot, marks},
};

impl<'a> Primary<'a> {
    pub fn new(record: &'a Record, snapshot: &'a Snapshot, mut inventory: Inventory<'a>) -> Self {
        let release = record.status.release.as_deref();

        let workload = inventory.workload;
        let primary = snapshot
            .find(&primary_query(record))
            .filter(|it| it.label(marks::ROLLOUT) == Some(&record.name) && !it.is_terminating());
        let owned = |object: &&Object| {
            workload
                .iter()
                .chain(&primary)
                .any(|it| object.controller() == Some(it.uid()))
        };
        let history: Vec<&Object> = snapshot.all(history_kind(record)).filter(owned).collect();
        let noted_size = workload.and_then(parking::noted_size);

        for pod in snapshot
            .pods()
            .filter(|pod| !pod.has_ended() && !pod.is_leaving())
        {
            let is_ours = workload
                .iter()
                .chain(&primary)
                .any(|it| pod.controller() == Some(it.uid()))
                || history
                    .iter()
                    .any(|set| pod.controller() == Some(set.uid()));
            if pod.label(marks::PRIMARY) == Some(&record.name) {
                inventory.stable.pods.push(pod);
            } else if is_ours
                && noted_size.is_some()
                && release.is_some_and(|it| pod.label(marks::RELEASE) == Some(&it.hash))
            {
                inventory.canary.pods.push(pod);
            } else if is_ours {
                inventory.others.push(pod);
            }
        }
        let set_counts = |side: &mut Pods, owner: Option<&Object>, size| {
            side.size = size;
            side.available = owner
                .map_or(0, |it| it.pod_counts().available)
                .min(side.ready());
        };
        // Until we have parked the workload, it serves by itself.
        inventory.serving = if noted_size.is_some() {
            primary.or(workload)
        } else {
            workload
        };
        inventory.desired = inventory.serving.map_or(inventory.desired, Object::size);
        // A DaemonSet's size is in its status, which is 0 until its controller has seen it.
        let has_size = |it: &Object| {
            !restore::is_inert(it)
                && (it.kind() == Kind::DEPLOYMENT || it.size() > 0 || it.is_observed())
        };
        if let Some(workload) = workload.filter(|_| noted_size.is_some())
            && !primary.is_some_and(has_size)
        {
            inventory.desired = restore::last_size(record, workload);
        }
        inventory.full_size = inventory.desired;
        let is_committed = release.is_some_and(|it| it.stage >= Stage::Commit);
        // The primary rolls by the workload's strategy, which it is given with the template.
        let rolling = workload.zip(primary).filter(|_| is_committed);
        inventory.overlap = Overlap::Apart(rolling.map_or(0, |(workload, primary)| {
            deployment::surge_at(workload, primary.replicas())
        }));
        inventory.stable_label = Some((marks::PRIMARY, &record.name));
        inventory.used_hashes = history
            .iter()
            .filter_map(|past| past.template_label(marks::RELEASE))
            .collect();
        set_counts(
            &mut inventory.stable,
            primary,
            primary.map_or(0, Object::size),
        );
        let mut canary_size = noted_size.unwrap_or(0);
        if workload.is_some_and(|it| it.kind() == Kind::DAEMON_SET) {
            canary_size = canary_size.min(1) * inventory.desired;
        }
        set_counts(&mut inventory.canary, workload, canary_size);
        // Kubernetes rolls the primary, so its pods can only leave the Service all together.
        let is_committing = record
            .status
            .advancing()
            .is_some_and(|it| it.stage == Stage::Commit);
        let is_narrowed = record.network().is_some_and(|it| it.narrows_service());
        if is_committing && is_narrowed && canary_size > 0 && inventory.canary.ready() > 0 {
            inventory.main_side = Side::Canary;
        }
        inventory.canary.refusal = history
            .iter()
            .filter(|set| {
                set.replicas() > 0 && workload.is_some_and(|it| set.controller() == Some(it.uid()))
            })
            .find_map(|set| deployment::refusal(set));
        inventory.canary.counted = match workload {
            Some(workload) if release.is_some() => workload.pod_counts().all as usize,
            _ => 0,
        };
        inventory.handed_over = release.zip(primary).is_some_and(|(release, it)| {
            copy::revision_of(it) == Some(&release.revision.0)
                && has_rolled(it)
                && !restore::is_inert(it)
        });

        let mut mover = Self {
            record,
            snapshot,
            release,
            inventory,
            primary,
            history,
        };
        if let Some(workload) = workload {
            mover.inventory.hold = mover.hold_of(workload);
            mover.inventory.running = mover.running(workload);
            mover.inventory.stable_is_lost = primary.is_none()
                && noted_size.is_some()
                && record.status.stable_revision.is_some()
                && mover.source(workload).is_none();
        }
        mover
    }

    /// Whether the Deployment has a ReplicaSet for this release. It creates one only while it is
    /// not paused. A DaemonSet needs none.
    pub(super) fn has_canary_set(&self, workload: &Object, release: &Release) -> bool {
        workload.kind() == Kind::DAEMON_SET
            || self
                .history
                .iter()
                .any(|set| set.template_label(marks::RELEASE) == Some(&release.hash))
    }

    fn hold_of(&self, workload: &Object) -> Hold {
        if !movers::is_held_by(workload, self.record) {
            return Hold::Absent;
        }
        let Some(size) = parking::noted_size(workload) else {
            return Hold::Absent;
        };
        // We unfreeze the workload at size 0 to have it create the release's ReplicaSet. That is no
        // lifted hold, but it must be held again afterwards.
        let waking = self
            .release
            .filter(|it| size == 0 && workload.template_label(marks::RELEASE) == Some(&it.hash));
        let is_unheld = !parking::has_hold_field_set(self.record, workload);
        match waking {
            _ if parking::size(workload) != size => Hold::NeedsReapply,
            Some(release)
                if is_unheld
                    && (release.ending.is_some() || self.has_canary_set(workload, release)) =>
            {
                Hold::NeedsReapply
            }
            None if is_unheld => Hold::Absent,
            _ => Hold::Ours,
        }
    }

    /// The revision that serves: the primary's once the workload is parked, and else the workload's
    /// own.
    fn running(&self, workload: &Object) -> Result<Revision, Cause> {
        if parking::noted_size(workload).is_some()
            && let Some(revision) = self.primary.and_then(copy::revision_of)
        {
            return Ok(Revision(revision.to_owned()));
        }
        let counts = workload.pod_counts();
        if counts.updated == counts.all && !deployment::is_paused(workload) {
            return Ok(workload.revision().clone());
        }
        let message = format!(
            "{workload} is paused or in the middle of a rollout of its own, and is copied once \
             it runs its template"
        );
        Err(Cause::new(Reason::NativeRollout, message))
    }
}
