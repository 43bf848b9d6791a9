//! Limits how many reads of objects are under way at once.
//!
//! A controller that starts with 100 releases in flight has 2,500 reads to send. By default an API
//! server takes 400 at a time and answers the rest with 429, also to its other clients.

use std::{pin::pin, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

const MOST_AT_ONCE: usize = 100;
/// A read that takes longer stops counting. Reads that hang must not hold up a rollback's.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub struct ReadLimit {
    turns: Semaphore,
    longest_turn: Duration,
}

impl Default for ReadLimit {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(MOST_AT_ONCE),
            longest_turn: LONGEST_TURN,
        }
    }
}

impl ReadLimit {
    /// Reads take their turns in the order in which they came.
    pub async fn in_turn<T>(&self, read: impl AsyncFnOnce() -> T) -> T {
        let turn = self.turns.acquire().await;
        let mut read = pin!(read());
        if let Ok(result) = timeout(self.longest_turn, &mut read).await {
            return result;
        }
        drop(turn);
        read.await
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::{join_all, pending};

    use super::*;

    #[tokio::test]
    async fn further_reads_wait_for_earlier_ones() {
        let limit = ReadLimit {
            longest_turn: Duration::from_secs(3600),
            ..ReadLimit::default()
        };
        let under_way = Cell::new(0);
        let read = async || {
            under_way.set(under_way.get() + 1);
            tokio::time::sleep(Duration::from_millis(1)).await;
            under_way.replace(under_way.get() - 1)
        };
        let reads = join_all((0..1000).map(|_| limit.in_turn(read)));
        let counts = tokio::task::unconstrained(reads).await;
        assert_eq!(counts.into_iter().max(), Some(MOST_AT_ONCE));
    }

    #[tokio::test]
    async fn a_read_that_hangs_gives_up_its_turn() {
        let limit = ReadLimit {
            turns: Semaphore::new(1),
            longest_turn: Duration::from_millis(1),
        };
        let first_to_end = tokio::select! {
            biased;
            name = limit.in_turn(pending) => name,
            name = limit.in_turn(async || "the next read") => name,
            () = tokio::time::sleep(Duration::from_secs(60)) => "none",
        };
        assert_eq!(first_to_end, "the next read");
    }
}
