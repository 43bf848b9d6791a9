//! What a driver knows and the record does not. It is lost on a takeover, which restarts every clock.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use crate::{
    api::{Cause, Reason, Status, Time},
    model::{Now, Tick, Write},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Routes,
    Shares,
    Service,
    Subsets,
    CanaryEndpoints,
    Pause,
    KeepStable,
    Message,
    Exposure,
    Verdicts,
    Sickness,
}

const RETRY_REFUSED: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    timers: BTreeMap<Timer, (u64, Tick)>,
    progress: Progress,
    pub tracks: super::checks::Tracks,
    /// Why the next release may not start, for what only the driver can find out.
    pub objection: Option<Cause>,
    /// Writes that the API server turned down, and when to try each again.
    refusals: BTreeMap<String, (Cause, Tick)>,
    /// Logged with the next status, so that telling never delays acting.
    pub(super) news: Vec<(Time, Cause)>,
}

/// The deadline's clock. It adds up the time spent waiting on the cluster, so pods that flap run it
/// down, and a blip after hours at a gate does not.
#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    task: u64,
    high: u32,
    spent: BTreeMap<Awaited, Duration>,
    running: Option<(Awaited, Tick)>,
}

/// Each has the whole deadline, as only the time spent on the cluster may end in a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Cluster,
    Verdict,
}

fn fingerprint(state: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    state.hash(&mut hasher);
    hasher.finish()
}

impl Memory {
    pub fn landed(&mut self, write: &Write, now: Now) {
        self.refusals.remove(&write.title());
        self.news
            .extend(write.event.clone().map(|news| (now.wall, news)));
    }

    pub fn refused(&mut self, write: &Write, reason: Reason, message: &str, now: Now) {
        self.refusals.insert(
            write.title(),
            (Cause::new(reason, message), now.tick + RETRY_REFUSED),
        );
    }

    /// Moves the news into the log.
    pub fn tell(&mut self, status: &mut Status) {
        for (at, news) in self.news.drain(..) {
            status.log(at, news.reason, &news.message);
        }
    }

    /// Takes the news back from before a status that was never stored.
    pub fn keep_news(&mut self, earlier: Self) {
        self.news = earlier.news;
    }

    /// Whether the two differ at most in the deadline and in what is to be told, which no write waits for.
    pub fn has_timers_of(&self, other: &Self) -> bool {
        let bare = |memory: &Self| {
            let mut memory = Self {
                progress: Progress::default(),
                ..memory.clone()
            };
            memory.stop(Timer::Message);
            memory
        };
        bare(self) == bare(other)
    }

    pub(super) fn refusal(&self, write: &Write, now: Tick) -> Option<&(Cause, Tick)> {
        self.refusals
            .get(&write.title())
            .filter(|(_, retry)| *retry > now)
    }

    /// Since when this driver has seen `state` unchanged.
    pub(super) fn since(&mut self, timer: Timer, state: impl Hash, now: Tick) -> Tick {
        let state = fingerprint(state);
        let entry = self.timers.entry(timer).or_insert((state, now));
        if entry.0 != state {
            *entry = (state, now);
        }
        entry.1
    }

    /// When the state last shown to [`Self::since`] was first seen.
    pub(super) fn started(&self, timer: Timer) -> Option<Tick> {
        self.timers.get(&timer).map(|(_, since)| *since)
    }

    pub(super) fn stop(&mut self, timer: Timer) {
        self.timers.remove(&timer);
    }

    /// A new task or a new high of ready pods winds the deadline's clock back to zero.
    pub(super) fn track(&mut self, task: impl Hash, ready: u32) {
        let task = fingerprint(task);
        if task != self.progress.task || ready > self.progress.high {
            self.progress = Progress {
                task,
                high: ready,
                ..Progress::default()
            };
        }
    }

    /// Runs the deadline's clock, and says when it will have run for `allowed`.
    pub(super) fn run_deadline(&mut self, awaited: Awaited, allowed: Duration, now: Tick) -> Tick {
        if self.progress.running.is_some_and(|(it, _)| it != awaited) {
            self.halt_deadline(now);
        }
        let (_, since) = *self.progress.running.get_or_insert((awaited, now));
        since
            + allowed.saturating_sub(
                self.progress
                    .spent
                    .get(&awaited)
                    .copied()
                    .unwrap_or_default(),
            )
    }

    pub(super) fn halt_deadline(&mut self, now: Tick) {
        if let Some((awaited, since)) = self.progress.running.take() {
            *self.progress.spent.entry(awaited).or_default() += now.saturating_sub(since);
        }
    }

    pub(super) fn reset_deadline(&mut self) {
        self.progress.spent.clear();
        self.progress.running = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_without_a_verdict_is_not_held_against_the_pods() {
        let (mut memory, at) = (Memory::default(), Duration::from_secs);
        assert_eq!(
            memory.run_deadline(Awaited::Verdict, at(600), at(0)),
            at(600)
        );
        assert_eq!(
            memory.run_deadline(Awaited::Cluster, at(600), at(590)),
            at(1190)
        );
        assert_eq!(
            memory.run_deadline(Awaited::Verdict, at(600), at(700)),
            at(710)
        );
    }
}
