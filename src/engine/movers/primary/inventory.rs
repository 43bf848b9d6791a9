//! Tells the primary's pods from the canary's, and whether the workload is still parked.

use super::{Primary, copy, has_rolled, history_kind, parking, primary_query};
use crate::{
    api::{Cause, Reason, Record, Release, Revision},
    engine::movers::{self, Hold, Inventory, Pods, deployment},
    model::{Kind, Object, Snapshot, marks},
};

impl<'a> Primary<'a> {
    pub fn new(record: &'a Record, snapshot: &'a Snapshot, mut inventory: Inventory<'a>) -> Self {
        let release = record.status.release.as_ref();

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
        let parked = workload.and_then(parking::noted_size);

        for pod in snapshot.pods().filter(|pod| !pod.has_ended()) {
            let the_workloads = workload
                .iter()
                .chain(&primary)
                .any(|it| pod.controller() == Some(it.uid()))
                || history
                    .iter()
                    .any(|set| pod.controller() == Some(set.uid()));
            if pod.label(marks::PRIMARY) == Some(&record.name) {
                inventory.stable.pods.push(pod);
            } else if the_workloads
                && parked.is_some()
                && release.is_some_and(|it| pod.label(marks::RELEASE) == Some(&it.hash))
            {
                inventory.canary.pods.push(pod);
            } else if the_workloads {
                inventory.others.push(pod);
            }
        }
        let measure = |side: &mut Pods, owner: Option<&Object>, size| {
            (side.size, side.available) = (
                size,
                owner
                    .map_or(0, |it| it.pod_counts().available)
                    .min(side.ready()),
            );
        };
        inventory.serving = primary.filter(|_| parked.is_some()).or(workload);
        inventory.desired = inventory.serving.map_or(inventory.desired, Object::size);
        inventory.full_size = inventory.desired;
        inventory.stable_label = Some((marks::PRIMARY, &record.name));
        inventory.used_hashes = history
            .iter()
            .filter_map(|past| past.template_label(marks::RELEASE))
            .collect();
        measure(
            &mut inventory.stable,
            primary,
            primary.map_or(0, Object::size),
        );
        let awake = workload.map_or(0, |it| {
            if it.kind() == Kind::DAEMON_SET {
                parked.unwrap_or(0).min(1) * inventory.desired
            } else {
                parked.unwrap_or(0)
            }
        });
        measure(&mut inventory.canary, workload, awake);
        inventory.canary.counted = workload
            .filter(|_| release.is_some())
            .map_or(0, |it| it.pod_counts().all as usize);
        inventory.handed_over = release.zip(primary).is_some_and(|(release, it)| {
            copy::revision_of(it) == Some(&release.revision.0) && has_rolled(it)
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
        }
        mover
    }

    /// Whether the Deployment has a ReplicaSet for this release. It makes one only while not paused.
    pub(super) fn has_canary_set(&self, workload: &Object, release: &Release) -> bool {
        workload.kind() == Kind::DAEMON_SET
            || self
                .history
                .iter()
                .any(|set| set.template_label(marks::RELEASE) == Some(&release.hash))
    }

    fn hold_of(&self, workload: &Object) -> Hold {
        let Some(size) =
            parking::noted_size(workload).filter(|_| movers::is_held_by(workload, self.record))
        else {
            return Hold::Absent;
        };
        let waking = self
            .release
            .filter(|it| size == 0 && workload.template_label(marks::RELEASE) == Some(&it.hash));
        let unfrozen = !parking::is_frozen(self.record, workload);
        match waking {
            _ if parking::size(workload) != size => Hold::NeedsReapply,
            Some(release)
                if unfrozen
                    && (release.ending.is_some() || self.has_canary_set(workload, release)) =>
            {
                Hold::NeedsReapply
            }
            None if unfrozen => Hold::Absent,
            _ => Hold::Ours,
        }
    }

    fn running(&self, workload: &Object) -> Result<Revision, Cause> {
        if let Some(revision) = self
            .primary
            .filter(|_| parking::noted_size(workload).is_some())
            .and_then(copy::revision_of)
        {
            return Ok(Revision(revision.to_owned()));
        }
        let tally = workload.pod_counts();
        let message = format!(
            "{workload} is paused or in the middle of a rollout of its own, and is copied once it runs its template"
        );
        let settled = tally.updated == tally.all && !deployment::is_paused(workload);
        settled
            .then(|| workload.revision().clone())
            .ok_or_else(|| Cause::new(Reason::NativeRollout, message))
    }
}
