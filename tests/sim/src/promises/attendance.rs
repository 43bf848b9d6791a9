//! When a driver is there to act. Time limits count only the time in which one is.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    cluster::lease,
    engine::setbacks::{FIRST_RETRY, LONGEST_RETRY},
    model::Kind,
    schedule::SETTLE,
};

/// How long a dead driver is waited for. `settle` is added where no Lease can be written.
const TAKEOVER: Duration = lease::DURATION.saturating_add(SETTLE);

#[derive(Default)]
pub struct Attendance {
    /// The driver that the record names, and since when it has.
    driver: Option<String>,
    driver_since: Duration,
    /// Until when a fault holds each process up. For a dead one, until its successor starts.
    held_up: BTreeMap<String, Duration>,
    /// Until when each process waits after a turn that failed.
    backing_off: BTreeMap<String, Duration>,
    ended: BTreeSet<String>,
    outage_until: Duration,
    /// For each kind, when a write to it was first and last refused.
    refusals: BTreeMap<Kind, (Duration, Duration)>,
    /// A rollback does not back off.
    pub is_rolling_back: bool,
}

impl Attendance {
    pub fn name_driver(&mut self, driver: Option<&str>, now: Duration) {
        if self.driver.as_deref() != driver {
            self.driver = driver.map(str::to_owned);
            self.driver_since = now;
        }
    }

    pub fn driver_since(&self) -> Duration {
        self.driver_since
    }

    pub fn hold_up(&mut self, process: &str, until: Duration) {
        let known = self.held_up.entry(process.to_owned()).or_default();
        *known = until.max(*known);
    }

    pub fn back_off(&mut self, process: &str, until: Duration) {
        self.backing_off.insert(process.to_owned(), until);
    }

    pub fn end(&mut self, process: &str) {
        self.ended.insert(process.to_owned());
    }

    pub fn cut_off(&mut self, until: Duration) {
        self.outage_until = until.max(self.outage_until);
    }

    pub fn refuse(&mut self, kind: Kind, now: Duration) {
        self.refusals.entry(kind).or_insert((now, now)).1 = now;
    }

    /// From when on a driver runs. A fault of a process that does not drive changes nothing.
    fn free_from(&self, held_up: &BTreeMap<String, Duration>) -> Duration {
        let at_least = self.driver_since.max(self.outage_until);
        let anyone = || held_up.values().copied().fold(at_least, Duration::max);
        match &self.driver {
            Some(driver) if self.ended.contains(driver) => anyone() + TAKEOVER,
            Some(driver) => at_least.max(held_up.get(driver).copied().unwrap_or_default()),
            None => anyone(),
        }
    }

    /// From when on a driver can act.
    pub fn driver_from(&self) -> Duration {
        let backing_off = self.free_from(&self.backing_off);
        backing_off.max(self.free_from(&self.held_up))
    }

    /// From when on a driver runs, and can write its Lease and this kind of `record`. No other
    /// write that fails may keep it from judging, so backing off after one does not count.
    pub fn judge_from(&self, record: Kind) -> Duration {
        let refused = [record, Kind::LEASE].map(|kind| self.refusals.get(&kind));
        let retries = refused.into_iter().flatten().map(|it| it.1 + FIRST_RETRY);
        retries.fold(self.free_from(&self.held_up), Duration::max)
    }

    /// From when on a driver can act, and write the kinds that it `needs`.
    pub fn writer_from(&self, needs: impl Fn(Kind) -> bool) -> Duration {
        let longest = if self.is_rolling_back {
            FIRST_RETRY
        } else {
            LONGEST_RETRY
        };
        let refused = self.refusals.iter().filter(|(kind, _)| needs(**kind));
        refused
            .map(|(_, &(first, last))| last + ((last - first) / 2).clamp(FIRST_RETRY, longest))
            .fold(self.driver_from(), Duration::max)
    }
}
