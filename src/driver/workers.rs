//! The limit on a controller's releases in flight. Each needs a worker, and those that find none
//! free wait in a first-in, first-out queue. The members of a group share one.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::Record;

/// A namespace and the name of a group.
type GroupKey = (String, String);

#[derive(Clone)]
pub struct Workers {
    pub count: usize,
    free: Arc<Semaphore>,
    of_groups: Rc<RefCell<BTreeMap<GroupKey, Weak<OwnedSemaphorePermit>>>>,
}

impl Workers {
    pub fn new(count: u16) -> Self {
        Self {
            count: count.into(),
            free: Arc::new(Semaphore::new(count.into())),
            of_groups: Rc::default(),
        }
    }

    pub fn busy(&self) -> usize {
        self.count - self.free.available_permits()
    }

    /// How long to wait before claiming a release. A busier replica waits longer, so the one with
    /// the least to do tends to get it.
    pub fn claim_delay(&self) -> Duration {
        Duration::from_millis(20)
            .saturating_mul(u32::try_from(self.busy()).unwrap_or(u32::MAX))
            .min(Duration::from_millis(500))
    }
}

/// One session's worker, or its place in the queue. Dropping it gives up either.
#[derive(Default)]
pub enum Slot {
    #[default]
    None,
    Queued(LocalBoxFuture<'static, Option<OwnedSemaphorePermit>>),
    Acquired(Rc<OwnedSemaphorePermit>),
}

impl Slot {
    pub fn is_acquired(&self) -> bool {
        matches!(self, Self::Acquired(_))
    }

    /// Takes a worker only if one is free now, or the record's group has one.
    pub fn try_acquire(&mut self, workers: &Workers, record: &Record) -> bool {
        if let (Self::None, Ok(permit)) = (&self, workers.free.clone().try_acquire_owned()) {
            *self = Self::Acquired(Rc::new(permit));
        }
        if let Some(group) = record.group() {
            let mut of_groups = workers.of_groups.borrow_mut();
            of_groups.retain(|_, permit| permit.strong_count() > 0);
            let key = (record.namespace.clone(), group.to_owned());
            let shared = of_groups.entry(key).or_default();
            match (shared.upgrade(), &self) {
                (Some(permit), _) => *self = Self::Acquired(permit),
                (None, Self::Acquired(permit)) => *shared = Rc::downgrade(permit),
                (None, _) => {}
            }
        }
        self.is_acquired()
    }

    pub fn acquire_or_queue(&mut self, workers: &Workers, record: &Record) {
        if !self.try_acquire(workers, record) && matches!(self, Self::None) {
            let permit = workers.free.clone().acquire_owned();
            *self = Self::Queued(permit.map(Result::ok).boxed_local());
        }
    }

    /// Returns when a queued slot gets its worker, and never for any other. If it is cancelled, the
    /// slot keeps its place in the queue.
    pub async fn dequeued(&mut self) {
        match self {
            Self::Queued(permit) => {
                *self = permit
                    .await
                    .map_or(Self::None, |permit| Self::Acquired(Rc::new(permit)))
            }
            _ => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Spec, WorkloadRef};

    fn slot(workers: &Workers, namespace: &str, group: Option<&str>) -> Slot {
        let mut spec = Spec::new(WorkloadRef::deployment("web"), Vec::new());
        spec.group = group.map(str::to_owned);
        let mut slot = Slot::None;
        slot.acquire_or_queue(workers, &Record::new(namespace, "web", spec));
        slot
    }

    #[test]
    fn a_group_has_one_worker_until_its_last_member_has_ended() {
        let workers = Workers::new(2);
        let mut members: Vec<Slot> = (0..5).map(|_| slot(&workers, "a", Some("shop"))).collect();
        assert!(members.iter().all(Slot::is_acquired));
        assert_eq!(workers.busy(), 1);

        let alone = slot(&workers, "a", None);
        assert!(alone.is_acquired());
        assert!(!slot(&workers, "b", Some("shop")).is_acquired());
        assert!(slot(&workers, "a", Some("shop")).is_acquired());

        members.drain(..4);
        assert_eq!(workers.busy(), 2);
        members.clear();
        assert_eq!(workers.busy(), 1);
    }
}
