//! The cap on a controller's releases in flight. Those that wait get their turn in the order in which they came.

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

    /// Before claiming a release. The replica with the least to do then tends to get it.
    pub fn hesitation(&self) -> Duration {
        Duration::from_millis(20)
            .saturating_mul(u32::try_from(self.busy()).unwrap_or(u32::MAX))
            .min(Duration::from_millis(500))
    }
}

/// One session's worker, or its place in the queue.
#[derive(Default)]
pub enum Ticket {
    #[default]
    None,
    Queued(LocalBoxFuture<'static, Option<OwnedSemaphorePermit>>),
    Served {
        _permit: OwnedSemaphorePermit,
    },
}

impl Ticket {
    pub fn is_served(&self) -> bool {
        matches!(self, Self::Served { .. })
    }

    /// Takes a worker only if one is free now.
    pub fn snatch(&mut self, workers: &Workers) -> bool {
        if let (Self::None, Ok(_permit)) = (&self, workers.free.clone().try_acquire_owned()) {
            *self = Self::Served { _permit };
        }
        self.is_served()
    }

    /// Takes a worker, or else a place in the queue.
    pub fn draw(&mut self, workers: &Workers) {
        if !self.snatch(workers) && matches!(self, Self::None) {
            *self = Self::Queued(
                workers
                    .free
                    .clone()
                    .acquire_owned()
                    .map(Result::ok)
                    .boxed_local(),
            );
        }
    }

    /// Returns when its turn has come. It is safe to cancel, and keeps its place.
    pub async fn called(&mut self) {
        match self {
            Self::Queued(turn) => {
                *self = turn
                    .await
                    .map_or(Self::None, |_permit| Self::Served { _permit })
            }
            _ => std::future::pending().await,
        }
    }
}
