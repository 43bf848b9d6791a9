//! Lets Rollouts whose work is not urgent have their sessions a few at a time.
//!
//! A session starts with a dozen lists, and without an index each makes the API server go through a
//! whole namespace. If a thousand started at once, the lists would time out and be sent again, and
//! none would get anywhere. So only a few are starting at any time, and fewer while requests fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::Key;

const MOST_AT_ONCE: usize = 16;
const FEWEST_AT_ONCE: usize = 2;
/// So many more may start that are exposed, so that they never wait for ordinary ones.
const ROOM_FOR_EXPOSED: usize = 8;
/// A session that has not come to rest after this long makes room all the same. It may be waiting
/// for something that is broken for good.
const LONGEST_START: Duration = Duration::from_secs(20);
/// Requests that were sent together fail together, and count as one sign of pressure.
const BETWEEN_CUTS: Duration = Duration::from_secs(2);

/// Which of those that wait goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Its hold was lifted, so Kubernetes may be rolling a change out.
    Exposed,
    Ordinary,
}

pub struct Pacing {
    limit: usize,
    last_cut: Option<Instant>,
    /// When each session began that has yet to come to rest.
    starting: BTreeMap<Key, Instant>,
    waiting: BTreeSet<(Priority, Key)>,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            limit: MOST_AT_ONCE,
            last_cut: None,
            starting: BTreeMap::new(),
            waiting: BTreeSet::new(),
        }
    }
}

impl Pacing {
    /// Whether this Rollout may have a session now. If not, [`Self::next`] names it later.
    pub fn admit(&mut self, key: &Key, priority: Priority, now: Instant) -> bool {
        let has_room = self.has_room(priority, now);
        if has_room {
            self.starting.insert(key.clone(), now);
        } else {
            self.waiting.insert((priority, key.clone()));
        }
        has_room
    }

    /// One that has waited, if there is room for it. The caller is to ask [`Self::admit`] again.
    pub fn next(&mut self, now: Instant) -> Option<Key> {
        let (priority, _) = self.waiting.first()?;
        if self.has_room(*priority, now) {
            self.waiting.pop_first().map(|(_, key)| key)
        } else {
            None
        }
    }

    fn has_room(&mut self, priority: Priority, now: Instant) -> bool {
        self.starting
            .retain(|_, since| now < *since + LONGEST_START);
        match priority {
            Priority::Exposed => self.starting.len() < self.limit + ROOM_FOR_EXPOSED,
            Priority::Ordinary => self.starting.len() < self.limit,
        }
    }

    /// Its session has come to rest, or has ended.
    pub fn done(&mut self, key: &Key) {
        if self.starting.remove(key).is_some() {
            self.limit = MOST_AT_ONCE.min(self.limit + 1);
        }
    }

    /// A request of its session got no answer, or was one too many.
    pub fn failed(&mut self, key: &Key, now: Instant) {
        let is_news = self.last_cut.is_none_or(|at| at + BETWEEN_CUTS <= now);
        if is_news && self.starting.contains_key(key) {
            self.limit = FEWEST_AT_ONCE.max(self.limit / 2);
            self.last_cut = Some(now);
        }
    }

    /// Returns when time alone has made room for one that waits. It is safe to cancel.
    pub async fn due(&self) {
        match self.starting.values().min() {
            Some(since) if !self.waiting.is_empty() => {
                tokio::time::sleep_until(*since + LONGEST_START).await
            }
            _ => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        Key::new("shop", &format!("app-{number:03}"))
    }

    fn admit_waiting(pacing: &mut Pacing, now: Instant) -> usize {
        let mut admitted = 0;
        while let Some(key) = pacing.next(now) {
            admitted += usize::from(pacing.admit(&key, Priority::Ordinary, now));
        }
        admitted
    }

    #[test]
    fn failures_halve_the_number_that_start_and_each_success_adds_one() {
        let (mut pacing, now) = (Pacing::default(), Instant::now());
        let admitted = (0..100)
            .filter(|it| pacing.admit(&key(*it), Priority::Ordinary, now))
            .count();
        assert_eq!(admitted, 16);

        (0..16).for_each(|it| pacing.failed(&key(it), now));
        (0..4).for_each(|it| pacing.done(&key(it)));
        assert_eq!(admit_waiting(&mut pacing, now), 0);
        pacing.done(&key(4));
        assert_eq!(admit_waiting(&mut pacing, now), 2);
    }

    #[test]
    fn a_lifted_hold_waits_for_no_ordinary_work() {
        let (mut pacing, now) = (Pacing::default(), Instant::now());
        for number in 0..100 {
            pacing.admit(&key(number), Priority::Ordinary, now);
        }
        let admitted = (100..109).filter(|it| pacing.admit(&key(*it), Priority::Exposed, now));
        assert_eq!(admitted.count(), 8);
        pacing.done(&key(0));
        assert!(!pacing.admit(&key(200), Priority::Ordinary, now));
        assert_eq!(pacing.next(now), Some(key(108)));
    }

    #[test]
    fn sessions_that_fail_for_good_slow_the_others_down_and_do_not_stop_them() {
        let (mut pacing, start) = (Pacing::default(), Instant::now());
        for number in 0..100 {
            pacing.admit(&key(number), Priority::Ordinary, start);
        }
        for round in 0..9 {
            pacing.failed(&key(0), start + BETWEEN_CUTS * round);
        }
        assert_eq!(admit_waiting(&mut pacing, start + LONGEST_START), 2);
    }
}
