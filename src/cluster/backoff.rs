//! The delay before a retry, for watches, turns and notifications alike.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays that double, up to a limit. Each is cut by a random amount of up to half, so that those
/// who failed together do not all come back together.
pub struct Backoff {
    policy: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        // backon's jitter adds up to 100%.
        let policy = ExponentialBuilder::new()
            .with_min_delay(first / 2)
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times();
        Self {
            policy,
            delays: policy.build(),
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        // The policy has no limit on attempts, so the delays never run out.
        self.delays.next().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.delays = self.policy.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_start_over_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
        for _ in 0..2 {
            for most in [2, 4, 8, 10, 10, 10].map(Duration::from_secs) {
                let delay = backoff.next_delay();
                assert!((most / 2..=most).contains(&delay), "{delay:?}");
            }
            backoff.reset();
        }
    }

    #[test]
    fn two_that_fail_together_wait_differently() {
        let delays = || {
            let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(10));
            [(); 8].map(|()| backoff.next_delay())
        };
        assert_ne!(delays(), delays());
    }
}
