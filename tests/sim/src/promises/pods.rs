//! P2 and P3 for the pods that run, whoever started or stopped them.

use std::{collections::BTreeSet, time::Duration};

use super::{Promises, Verdict, excuses::Breach};
use crate::{
    clock::secs,
    model::{Kind, Object, Pod, marks},
    run::Run,
    world::image,
};

/// The size of the workload.
pub struct Size {
    pub replicas: u32,
    /// The same, but a scale-up counts only once its pods have been ready.
    reached: u32,
    scaled_at: Duration,
    /// When the two came to be the same.
    pub reached_at: Option<Duration>,
}

impl Size {
    pub fn new(replicas: u32) -> Self {
        Self {
            replicas,
            reached: replicas,
            scaled_at: Duration::ZERO,
            reached_at: Some(Duration::ZERO),
        }
    }

    /// Returns the size before.
    pub fn scale(&mut self, replicas: u32, now: Duration) -> u32 {
        self.reached = self.reached.min(replicas);
        self.scaled_at = now;
        self.reached_at = None;
        std::mem::replace(&mut self.replicas, replicas)
    }
}

/// The pods as they were last checked.
#[derive(Default)]
pub struct Pods {
    uids: BTreeSet<String>,
    ready: u32,
    /// Those that were being drained when the workload was deleted. They only stop later than its
    /// other pods, and are not counted unless they rejoin.
    lost: BTreeSet<String>,
    changed_at: Duration,
    /// Since when some pod has been ready.
    pub serving_since: Option<Duration>,
}

pub fn is_leaving(pod: &Object) -> bool {
    pod.label(marks::LEAVING).is_some()
}

impl Promises {
    pub(super) fn follow_growth(&mut self, now: Duration) {
        let size = &mut self.size;
        // Just after a scale, the pods that are ready may be those that an earlier one will stop.
        let settled = size.scaled_at + secs(1);
        if self.pods.ready >= size.replicas && now > settled && size.reached_at.is_none() {
            size.reached = size.replicas;
            size.reached_at = Some(settled.max(self.pods.changed_at));
        }
    }

    pub(super) fn lose_leaving_pods(&mut self, run: &Run) {
        let store = run.world.store.borrow();
        let leaving = store.all(Kind::POD).filter(|pod| is_leaving(pod));
        self.pods
            .lost
            .extend(leaving.map(|pod| pod.uid().to_owned()));
    }

    pub(super) fn check_pods(&mut self, run: &Run) -> Verdict {
        self.check_ready_pods(run)?;
        for pod in run.world.store.borrow().all(Kind::POD) {
            if !self.pods.uids.contains(pod.uid()) {
                self.pods.uids.insert(pod.uid().to_owned());
                self.check_new_pod(run, pod)?;
            }
        }
        Ok(())
    }

    /// P3: the ready pods do not fall below what the workload's strategy allows.
    fn check_ready_pods(&mut self, run: &Run) -> Verdict {
        let (store, now) = (run.world.store.borrow(), run.now());
        let ready = store.all(Kind::POD).filter(|pod| Pod::new(pod).is_ready());
        let is_lost = |pod: &Object| is_leaving(pod) && self.pods.lost.contains(pod.uid());
        let ready = ready.filter(|pod| !is_lost(pod)).count() as u32;
        let before = std::mem::replace(&mut self.pods.ready, ready);
        self.pods.changed_at = now;
        self.pods.serving_since = (ready > 0).then(|| self.pods.serving_since.unwrap_or(now));

        let size = self.size.reached;
        let floor = if self.setting.mover.kind() == Kind::DEPLOYMENT {
            size - size / 4
        } else {
            size.saturating_sub(1)
        };
        let excused = self.excuses.cover(&Breach::PodsShort)
            || (ready + 1 == floor && self.excuses.cover(&Breach::OnePodShort));
        require!(
            ready >= floor.min(before) || excused,
            "P3: the ready pods fell to {ready}, and the strategy asks for {floor}"
        );
        Ok(())
    }

    /// P2: a pod of an image that is not released starts only within the step's limit.
    fn check_new_pod(&self, run: &Run, pod: &Object) -> Verdict {
        let (store, new) = (run.world.store.borrow(), image(pod));
        if self.versions.is_released(new)
            || self.excuses.cover(&Breach::ExtraPods)
            || self.excuses.cover(&Breach::Revived(new.to_owned()))
        {
            return Ok(());
        }
        // The pods of a deleted ReplicaSet run until they are collected, and are not counted.
        let count = store
            .all(Kind::POD)
            .filter(|other| other.controller() == pod.controller())
            .filter(|other| !other.is_terminating() && image(other) == new)
            .count() as u32;
        let release = self.release().filter(|release| release.images == new);
        let allowed = release.map_or(0, |release| self.limits.of(release).pods);
        require!(
            count <= allowed,
            "P2: {count} pods of {new} run, with {allowed} allowed"
        );
        Ok(())
    }
}
