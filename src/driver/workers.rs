//! The limit on a controller's releases in flight. Each needs a worker, and those that find none
//! free wait in a first-in, first-out queue.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Workers {
    pub count: usize,
    free: Arc<Semaphore>,
}

impl Workers {
    pub fn new(count: u16) -> Self {
        Self {
            count: count.into(),
            free: Arc::new(Semaphore::new(count.into())),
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
    Acquired {
        _permit: OwnedSemaphorePermit,
    },
}

impl Slot {
    pub fn is_acquired(&self) -> bool {
        matches!(self, Self::Acquired { .. })
    }

    /// Takes a worker only if one is free now.
    pub fn try_acquire(&mut self, workers: &Workers) -> bool {
        if let (Self::None, Ok(_permit)) = (&self, workers.free.clone().try_acquire_owned()) {
            *self = Self::Acquired { _permit };
        }
        self.is_acquired()
    }

    pub fn acquire_or_queue(&mut self, workers: &Workers) {
        if !self.try_acquire(workers) && matches!(self, Self::None) {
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
                    .map_or(Self::None, |_permit| Self::Acquired { _permit })
            }
            _ => std::future::pending().await,
        }
    }
}
