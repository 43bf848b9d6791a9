//! One Rollout, one turn at a time, such that any number of drivers can come, go and freeze.
//!
//! - Watches may be behind. Before a write, the record and the objects that the write rests on are
//!   read live, and if any has changed the engine decides again.
//! - Only the driver that the record names writes objects.
//! - Whenever a write may still be on its way, be it another driver's or our own, the epoch is
//!   raised and the engine fences that write out.
//!
//! [`Protocol::turn`] first tries [`watched`], and else goes through [`idle`], [`reading`] and
//! [`acting`]. Both end in [`writes`].

mod acting;
mod backlog;
mod commands;
mod group;
mod idle;
mod log;
mod reading;
mod watched;
mod writes;

use crate::{
    api::{Cause, Peer, Reason, Record, Revision, Status, Time},
    cluster::{
        Api, ApiError,
        lease::{self, Leases},
        store::StoreError,
    },
    engine::{
        self, Memory, Seen,
        probe::{Answer, Probe},
        requests::Refusal,
    },
    model::{Now, Query, Snapshot, Tick, Write},
};

/// How a turn ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// Something was written; take another turn.
    Again,
    /// Sleep until something changes, or at most until then.
    Sleep(Option<Tick>),
    /// There is no such record.
    Gone,
}

/// Why a command was not recorded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AskError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the Rollout is gone")]
    Gone,
}

/// Whether this process wants to drive the Rollout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Its turns only read.
    Observe,
    /// It drives whenever no other driver is alive.
    Drive,
    /// It takes over even from a live driver. That happens once, and the role is then `Drive`.
    TakeOver,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DriverKind {
    /// A command or the dashboard, which may exit at any time.
    Plugin,
    /// It is always running, so it may keep a finalizer on the record.
    Controller,
}

/// Whether [`Protocol::seen`] is known to be behind the cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Freshness {
    AsRead,
    /// It came from the watches.
    Watched,
    /// A write has conflicted since it was read.
    Outdated,
}

/// Whether we know what became of all our writes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum OwnWrites {
    Confirmed,
    /// One got no answer, and may land at any time. The epoch must be raised before the next.
    Unconfirmed,
}

/// Whether a turn has to go on.
enum Next {
    Proceed,
    /// There is nothing for us to do until something changes, or at most until then.
    Sleep(Option<Tick>),
}

/// Whether a revision may start, according to the last preflight and the controller's queue.
#[derive(Clone, Debug, Default)]
pub struct Admission {
    pub revision: Option<Revision>,
    /// The record's. A later one may have mended what the preflight refused.
    pub generation: i64,
    /// Why it may not.
    pub blocker: Option<Cause>,
    pub checked_at: Tick,
}

/// The last sign of life from another driver.
struct Heartbeat {
    /// The resourceVersion of its Lease, or of the record where it can have no Lease.
    version: String,
    first_seen: Tick,
}

pub struct Protocol {
    pub namespace: String,
    pub name: String,
    pub role: Role,
    pub kind: DriverKind,
    /// The latest that is known. It is kept after the record is deleted.
    pub seen: Option<Seen>,
    pub freshness: Freshness,
    /// Kubernetes Events for the caller to post. Nothing waits for them.
    pub outbox: Vec<Write>,
    /// None in a command, which has run the preflight itself.
    pub admission: Option<Admission>,
    /// Why no release may start for now. Meanwhile we stay the driver even at rest, so that no
    /// other starts one. If this process dies, nothing of it outlasts our Lease.
    pub postponed: Option<Cause>,
    /// How the fellows in other clusters stand. None if this process does not know.
    pub elsewhere: Option<Vec<Peer>>,
    /// For the next turn: what the watches have for [`Self::group_queries`], if all are current.
    pub watched_group: Option<Snapshot>,
    group: group::Known,
    /// The number and the receiver of each delivered notice that the record still lists as owed.
    pub delivered: Vec<(u64, String)>,
    /// The number of the last notice that this process stored.
    pub last_own_notice: u64,
    /// Events for the next status that is saved.
    pending_events: Vec<(Time, Cause)>,
    /// What the next turn would read, if that was read ahead.
    prefetched: Option<reading::LiveRead>,
    /// Something may have changed of which we cannot tell whether the watches show it yet.
    pub owes_live_read: bool,
    backlog: backlog::Backlog,
    confirmation: watched::Confirmation,
    /// What was read live beside the watches, and when each request was sent.
    recent_reads: Vec<(Query, Tick)>,
    /// Since when every live read has had an error that a retry may cure.
    unreadable_since: Option<Tick>,
    memory: Memory,
    own_writes: OwnWrites,
    heartbeat: Option<Heartbeat>,
    /// Our last attempt to create or renew our Lease failed.
    lease_failed: bool,
    /// The generation, and the number of ended releases, at which the tripwire could not be set. It
    /// is tried again once either has changed.
    tripwire_failed_at: Option<(i64, u64)>,
    tripwire_retries: u32,
    last_turn_at: Tick,
    log: log::DecisionLog,
}

/// What must be read beside the record: the engine's objects, and the Lease of its driver.
pub fn queries(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = engine::needs(record, snapshot);
    queries.extend(record.status.driver.as_ref().map(lease::query));
    queries
}

/// Like [`queries`], but without our own Lease, which tells us nothing.
fn queries_for(record: &Record, snapshot: &Snapshot, leases: &Leases) -> Vec<Query> {
    if is_mine(record, leases) {
        engine::needs(record, snapshot)
    } else {
        queries(record, snapshot)
    }
}

impl Protocol {
    pub fn new(namespace: &str, name: &str, role: Role) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            role,
            kind: DriverKind::Plugin,
            seen: None,
            freshness: Freshness::AsRead,
            outbox: Vec::new(),
            admission: None,
            postponed: None,
            elsewhere: None,
            watched_group: None,
            group: group::Known::default(),
            delivered: Vec::new(),
            last_own_notice: 0,
            pending_events: Vec::new(),
            prefetched: None,
            owes_live_read: true,
            backlog: backlog::Backlog::default(),
            confirmation: watched::Confirmation::default(),
            recent_reads: Vec::new(),
            unreadable_since: None,
            memory: Memory::default(),
            own_writes: OwnWrites::Confirmed,
            heartbeat: None,
            lease_failed: false,
            tripwire_failed_at: None,
            tripwire_retries: 0,
            last_turn_at: Tick::ZERO,
            log: log::DecisionLog::default(),
        }
    }

    /// What the next turn will read, beside the record.
    pub fn queries(&self, leases: &Leases) -> Vec<Query> {
        self.seen
            .as_ref()
            .map(|seen| queries_for(&seen.record, &seen.snapshot, leases))
            .unwrap_or_default()
    }

    /// Reads, decides, writes, and keeps our Lease for as long as we drive.
    ///
    /// `cached` is what the watches have for [`Self::queries`], if all of them are current.
    pub async fn turn(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        cached: Option<Seen>,
    ) -> Result<Turn, StoreError> {
        // If we were frozen or cut off for this long, we saw nothing meanwhile. Restart the
        // engine's timers, so that the gap counts towards no pause, settling time or deadline.
        if api.now().tick.saturating_sub(self.last_turn_at) > lease::DURATION {
            self.memory = Memory::default();
        }
        self.follow_watched_group(api.backends());
        let turn = match self.decide_and_act(api, leases, cached).await {
            Ok(Turn::Sleep(_)) if self.has_pending() => self.save_pending(api).await?,
            turn => turn.inspect_err(|_| self.owes_live_read = true)?,
        };
        self.last_turn_at = api.now().tick;
        if turn == Turn::Gone || !self.is_driver(leases) {
            self.release_lease(api, leases).await;
            return Ok(turn);
        }
        let lease_is_optional = self
            .record()
            .is_some_and(|record| may_go_without_lease(&record.status));
        let renewal = match self.keep_lease(api, leases).await {
            Err(_) if lease_is_optional => self.last_turn_at + lease::RENEWAL,
            renewal => renewal?,
        };
        Ok(match turn {
            Turn::Sleep(until) => Turn::Sleep(Some(earliest(until, renewal))),
            other => other,
        })
    }

    async fn decide_and_act(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        cached: Option<Seen>,
    ) -> Result<Turn, StoreError> {
        if let Some(seen) = cached.as_ref().and_then(|it| self.usable(it, leases)) {
            if let Some(turn) = self.act_on_watches(api, leases, &seen).await? {
                return Ok(turn);
            }
            if let Next::Sleep(until) = self.check_cache(seen, leases, api.now()) {
                return Ok(Turn::Sleep(until));
            }
        }
        let expected = cached.map(|cached| cached.snapshot);
        if !self.read_live(api, leases, expected).await? {
            return Ok(Turn::Gone);
        }
        self.owes_live_read = false;
        Ok(self.act(api, leases).await?)
    }

    async fn keep_lease(&mut self, api: &impl Api, leases: &Leases) -> Result<Tick, ApiError> {
        let renewal = leases.keep(api, &self.namespace, &self.name).await;
        self.lease_failed = renewal.is_err();
        renewal
    }

    pub async fn release_lease(&self, api: &impl Api, leases: &Leases) {
        let successor = self
            .record()
            .and_then(|record| record.status.driver.as_ref());
        leases
            .release(api, &self.namespace, &self.name, successor)
            .await;
    }

    /// What the engine wants measured.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        let inquiries = self.memory.pods.inquiries.probes();
        let lookup = self.memory.lookup.probe();
        self.memory.tracks.probes().chain(inquiries).chain(lookup)
    }

    /// Gives the engine the answer to one of its [`Self::probes`].
    pub fn answer(&mut self, id: &str, answer: Answer, now: Now) {
        self.memory.pods.inquiries.answer(id, &answer);
        self.memory.lookup.answer(id, &answer, now.tick);
        self.memory.tracks.answer(id, answer, now);
    }

    /// Adds an event to the next status that is saved.
    pub fn add_event(&mut self, reason: Reason, message: &str, now: Now) {
        self.pending_events
            .push((now.wall, Cause::new(reason, message)));
    }

    /// Whether the record names this process as its driver.
    pub fn is_driver(&self, leases: &Leases) -> bool {
        self.record().is_some_and(|record| is_mine(record, leases))
    }

    fn record(&self) -> Option<&Record> {
        self.seen.as_ref().map(|seen| &seen.record)
    }

    /// Whether there are deliveries or events that the record does not have yet.
    fn has_pending(&self) -> bool {
        !self.delivered.is_empty() || !self.pending_events.is_empty()
    }

    fn must_add_finalizer(&self, record: &Record) -> bool {
        self.kind == DriverKind::Controller && self.role != Role::Observe && record.is_unguarded()
    }

    fn must_set_tripwire(&self, record: &Record) -> bool {
        self.kind == DriverKind::Controller
            && self.role != Role::Observe
            && record.tripwire().is_some()
            && self.tripwire_failed_at
                != Some((record.generation(), record.status.releases_ended()))
    }
}

fn earliest(until: Option<Tick>, limit: Tick) -> Tick {
    until.map_or(limit, |until| until.min(limit))
}

/// A rollback or a deletion goes on even if our Lease cannot be written, as happens in a namespace
/// that is being deleted.
fn may_go_without_lease(status: &Status) -> bool {
    is_rolling_back(status) || status.requests.delete.is_some()
}

fn is_mine(record: &Record, leases: &Leases) -> bool {
    record.status.driver.as_ref() == Some(&leases.me)
}

fn is_rolling_back(status: &Status) -> bool {
    status.requests.rollback.is_some()
        || status
            .release
            .as_ref()
            .is_some_and(|release| release.ending.is_some())
}
