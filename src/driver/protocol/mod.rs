//! One Rollout, one turn at a time, such that any number of drivers can come, go and freeze.
//!
//! - A cache may only say that there is nothing to do. Before a write, the objects and the record are
//!   read live, and the engine decides again.
//! - Only the driver that the record names writes objects.
//! - Whenever a write may still be on its way, be it another driver's or our own, the epoch is raised
//!   and the engine fences it out.

mod asking;
mod reading;
mod writes;

use futures::{FutureExt, StreamExt};

use super::events;
use crate::{
    api::{Act, Cause, Reason, Record, Revision, Status, Time},
    cluster::{
        Api, ApiError, Fault,
        lease::{self, Leases},
        store::{self, StoreError},
    },
    engine::{
        self, Decision, Memory, Seen,
        checks::probe::{Answer, Probe},
        notices,
        requests::{self, Command, Refusal},
    },
    model::{Change, Kind, Now, Object, Query, Snapshot, Tick, Write},
};

const WRITES_AT_ONCE: usize = 8;
/// A record that changes under every one of these attempts is being written in a tight loop.
const MOST_ATTEMPTS: usize = 30;
/// How long news that calls for no write may go without a live read. Pods get ready in bursts, and a read for each would
/// stand in the way of the write that follows the last.
const LULL: Tick = Tick::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    /// Something was written; take another turn.
    Again,
    /// Until something changes, or until then.
    Sleep(Option<Tick>),
    /// There is no such record.
    Gone,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AskError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the Rollout is gone")]
    Gone,
}

/// Whether a revision may start, by the last preflight and the queue.
#[derive(Clone, Debug, Default)]
pub struct Clearance {
    pub revision: Option<Revision>,
    pub objection: Option<Cause>,
    pub at: Tick,
}

pub struct Protocol {
    pub namespace: String,
    pub name: String,
    /// If not, it only looks.
    pub drives: bool,
    /// Takes over from a live driver too, once.
    pub seizes: bool,
    /// Keeps the finalizer on the record, as only a driver that is always there may.
    pub guards: bool,
    /// The latest that is known. It outlives the record.
    pub seen: Option<Seen>,
    /// Events to post. Nothing waits for them.
    pub outbox: Vec<Write>,
    /// Set where a release needs a preflight that no command has run.
    pub clearance: Option<Clearance>,
    /// Notices that a receiver has, until the record says so.
    pub delivered: Vec<(u64, String)>,
    /// The number of the last notice that we stored.
    pub noticed: u64,
    /// A write has conflicted, so `seen` is behind.
    pub is_outdated: bool,
    /// What was read for the next turn.
    ahead: Option<reading::Reading>,
    /// The end of the [`LULL`].
    put_off: Option<Tick>,
    mentions: Vec<(Time, Cause)>,
    memory: Memory,
    /// A write of ours got no answer.
    doubt: bool,
    /// The version of the other driver's Lease, and when we first saw it.
    heartbeat: Option<(String, Tick)>,
    last_turn: Tick,
}

/// What must be read beside the record.
pub fn queries(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = engine::needs(record, snapshot);
    queries.extend(record.status.driver.as_ref().map(lease::query));
    queries
}

impl Protocol {
    pub fn new(namespace: &str, name: &str, drives: bool) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            drives,
            seizes: false,
            guards: false,
            seen: None,
            outbox: Vec::new(),
            clearance: None,
            delivered: Vec::new(),
            noticed: 0,
            is_outdated: false,
            ahead: None,
            put_off: None,
            mentions: Vec::new(),
            memory: Memory::default(),
            doubt: false,
            heartbeat: None,
            last_turn: Tick::ZERO,
        }
    }

    /// The queries that the next turn will ask.
    pub fn queries(&self, leases: &Leases) -> Vec<Query> {
        self.seen
            .as_ref()
            .map(|seen| wanted(&seen.record, &seen.snapshot, leases))
            .unwrap_or_default()
    }

    /// `cached` is what the watches have for [`Self::queries`], if they are all whole.
    pub async fn turn(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        cached: Option<Seen>,
    ) -> Result<Turn, StoreError> {
        // Frozen or cut off for this long, we saw nothing, so that time counts for no clock.
        if api.now().tick.saturating_sub(self.last_turn) > lease::DURATION {
            self.memory = Memory::default();
        }
        let guess = cached.as_ref().map(|it| it.snapshot.clone());
        let turn = match cached.and_then(|cached| self.idle(cached, leases, api.now())) {
            Some(until) => Turn::Sleep(until),
            None if self.look_beside(api, leases, guess).await? => {
                match self.act(api, leases).await? {
                    Turn::Sleep(_) if self.has_postscript() => self.add_postscript(api).await?,
                    turn => turn,
                }
            }
            None => Turn::Gone,
        };
        self.last_turn = api.now().tick;
        if turn == Turn::Gone || !self.is_driver(leases) {
            self.release_lease(api, leases).await;
            return Ok(turn);
        }
        let urgent = self
            .seen
            .as_ref()
            .is_some_and(|seen| is_urgent(&seen.record.status));
        let renewal = match leases.keep(api, &self.namespace, &self.name).await {
            Err(_) if urgent => self.last_turn + lease::RENEWAL,
            renewal => renewal?,
        };
        Ok(match turn {
            Turn::Sleep(until) => {
                Turn::Sleep(Some(until.map_or(renewal, |until| until.min(renewal))))
            }
            other => other,
        })
    }

    pub async fn release_lease(&self, api: &impl Api, leases: &Leases) {
        let successor = self
            .seen
            .as_ref()
            .and_then(|it| it.record.status.driver.as_ref());
        leases
            .release(api, &self.namespace, &self.name, successor)
            .await;
    }

    /// What the engine wants measured.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.memory.tracks.probes()
    }

    pub fn answer(&mut self, id: &str, answer: Answer, now: Now) {
        self.memory.tracks.answer(id, answer, now);
    }

    /// Logs this with the next status.
    pub fn mention(&mut self, reason: Reason, message: &str, now: Now) {
        self.mentions.push((now.wall, Cause::new(reason, message)));
    }

    fn has_postscript(&self) -> bool {
        !self.delivered.is_empty() || !self.mentions.is_empty()
    }

    /// Stores what has become of notices, where no other write is due.
    async fn add_postscript(&mut self, api: &impl Api) -> Result<Turn, ApiError> {
        let Some(record) = self.seen.as_ref().map(|it| it.record.clone()) else {
            return Ok(Turn::Gone);
        };
        self.save(api, record).await.map(|_| Turn::Again)
    }

    pub fn is_driver(&self, leases: &Leases) -> bool {
        self.seen
            .as_ref()
            .is_some_and(|seen| is_mine(&seen.record, leases))
    }

    fn must_guard(&self, record: &Record) -> bool {
        self.guards && self.drives && record.is_unguarded()
    }

    /// When to look again, if the cache shows that there is nothing to do.
    fn idle(&mut self, cached: Seen, leases: &Leases, now: Now) -> Option<Option<Tick>> {
        let known = self.seen.as_ref()?;
        // The objects in the cache are those of the record we knew.
        let fits = wanted(&known.record, &known.snapshot, leases)
            == wanted(&cached.record, &cached.snapshot, leases)
            && !is_behind(&cached.record, &known.record);
        if self.doubt
            || self.seizes
            || self.has_postscript()
            || self.must_guard(&cached.record)
            || !fits
        {
            return None;
        }
        let until = if let Some(until) = self.defer(&cached, leases, now) {
            until
        } else {
            let mine = is_mine(&cached.record, leases);
            let mut memory = if mine {
                self.memory.clone()
            } else {
                Memory::default()
            };
            match engine::decide(&cached.record, &cached.snapshot, &mut memory, now) {
                // A clock may start only on what was seen live.
                Decision::Wait {
                    until,
                    resting: false,
                } if mine && memory == self.memory => until,
                Decision::Wait {
                    until,
                    resting: false,
                } if mine && memory.has_timers_of(&self.memory) => {
                    let end = *self.put_off.get_or_insert(now.tick + LULL);
                    Some((end > now.tick).then(|| until.map_or(end, |until| until.min(end)))?)
                }
                Decision::Wait {
                    until,
                    resting: true,
                } if cached.record.status.driver.is_none() => until,
                _ => return None,
            }
        };
        (self.seen, self.ahead) = (Some(cached), None);
        Some(until)
    }

    /// When to look again, if driving is not our business.
    fn defer(&mut self, seen: &Seen, leases: &Leases, now: Now) -> Option<Option<Tick>> {
        if !self.drives {
            return Some(None);
        }
        let other = seen
            .record
            .status
            .driver
            .as_ref()
            .filter(|_| !is_mine(&seen.record, leases) && !self.seizes)?;
        if !seen.snapshot.could_read(Kind::LEASE) {
            return Some(Some(now.tick + lease::RENEWAL));
        }
        let lease = seen.snapshot.find(&lease::query(other));
        let (version, patience) = match lease {
            Some(lease) => (lease.resource_version(), lease::DURATION),
            // No Lease can be made in a namespace that is being deleted. The record is then the only sign of life,
            // and replicas would otherwise take it from each other without end.
            None if self.guards && seen.record.status.requests.delete.is_some() => {
                let settle = seen
                    .record
                    .network()
                    .map(|it| it.settle.0)
                    .unwrap_or_default();
                (&*seen.record.resource_version, lease::DURATION + settle)
            }
            None => return None,
        };
        let since = self
            .heartbeat
            .take()
            .filter(|(known, _)| known == version)
            .map_or(now.tick, |(_, since)| since);
        self.heartbeat = Some((version.to_owned(), since));
        let dead = since + patience <= now.tick
            || lease.is_some_and(|it| lease::is_older(it, lease::ABANDONED, now.wall));
        (!dead).then_some(Some(since + patience))
    }

    async fn act(&mut self, api: &impl Api, leases: &Leases) -> Result<Turn, ApiError> {
        let Some(seen) = self.seen.clone() else {
            return Ok(Turn::Gone);
        };
        let Seen { record, snapshot } = &seen;
        let (mine, unclaimed) = (is_mine(record, leases), record.status.driver.is_none());
        // Only someone else's finalizer keeps it.
        if record.status.binding.is_none()
            && record
                .resource
                .as_ref()
                .is_some_and(|it| it.is_deleted && !it.is_guarded())
        {
            return Ok(Turn::Gone);
        }
        if self.must_guard(record) {
            return again_unless_failed(
                store::add_finalizer(api, record).await.map(|_| Turn::Again),
            );
        }
        // Whoever took over from us fences our writes out.
        self.doubt &= mine;
        self.seizes &= !mine && !unclaimed;
        if !mine {
            self.memory = Memory::default();
        }
        if let Some(until) = self.defer(&seen, leases, api.now()) {
            return Ok(Turn::Sleep(until));
        }
        // A decision that is thrown away must not use up the news.
        let mut memory = self.memory.clone();
        memory.objection = self.objection(&seen);
        let decision = engine::decide(record, snapshot, &mut memory, api.now());
        let resting = decision.is_resting();
        if self.doubt || !(mine || (unclaimed && resting)) {
            let mut status = match decision {
                Decision::Save { status, .. } if unclaimed => *status,
                _ => record.status.clone(),
            };
            self.claim(api, leases, &mut status).await?;
            return self
                .save(
                    api,
                    Record {
                        status,
                        ..record.clone()
                    },
                )
                .await
                .map(|_| Turn::Again);
        }
        let before = std::mem::replace(&mut self.memory, memory);
        let mut status = match decision {
            Decision::Write(writes) => return self.write(api, writes).await,
            Decision::Wait { until, .. } if !(resting && mine) => return Ok(Turn::Sleep(until)),
            Decision::Wait { .. } => record.status.clone(),
            Decision::Save { status, .. } => *status,
            Decision::Forget => {
                return again_unless_failed(store::forget(api, record).await.map(|()| Turn::Gone));
            }
        };
        if resting {
            status.driver = None;
        }
        let saved = self
            .save(
                api,
                Record {
                    status,
                    ..record.clone()
                },
            )
            .await;
        if saved == Ok(false) {
            self.memory.keep_news(before);
        }
        saved.map(|_| Turn::Again)
    }

    fn objection(&self, seen: &Seen) -> Option<Cause> {
        let clearance = self.clearance.as_ref()?;
        match clearance.revision.as_ref() == seen.workload().map(Object::revision) {
            true => clearance.objection.clone(),
            false => Some(Cause::new(
                Reason::Preflight,
                "checking that the release can be carried through",
            )),
        }
    }

    /// Names us in `status`. The Lease comes first, or others would take us for dead.
    async fn claim(
        &mut self,
        api: &impl Api,
        leases: &Leases,
        status: &mut Status,
    ) -> Result<(), ApiError> {
        let kept = leases.keep(api, &self.namespace, &self.name).await;
        if !is_urgent(status) {
            kept?;
        }
        self.sign(api, leases, status);
        Ok(())
    }

    fn sign(&mut self, api: &impl Api, leases: &Leases, status: &mut Status) {
        let before = status.driver.replace(leases.me.clone());
        if before.is_some() {
            status.epoch = status.epoch.wrapping_add(1);
        }
        if let Some(before) = before.filter(|before| *before != leases.me) {
            self.memory = Memory::default();
            status.log(
                api.now().wall,
                Reason::DriverChanged,
                &format!("{} takes over from {}", leases.me.name, before.name),
            );
        }
    }
}

/// A record that has changed or gone is looked at again.
fn again_unless_failed(reply: Result<Turn, ApiError>) -> Result<Turn, ApiError> {
    reply.or_else(|error| {
        if matches!(error.fault, Fault::Conflict | Fault::NotFound) {
            Ok(Turn::Again)
        } else {
            Err(error)
        }
    })
}

/// It goes on without a Lease if need be. None can be made in a namespace that is being deleted.
fn is_urgent(status: &Status) -> bool {
    is_rolling_back(status) || status.requests.delete.is_some()
}

fn is_mine(record: &Record, leases: &Leases) -> bool {
    record.status.driver.as_ref() == Some(&leases.me)
}

/// Our own Lease is of no interest.
fn wanted(record: &Record, snapshot: &Snapshot, leases: &Leases) -> Vec<Query> {
    if is_mine(record, leases) {
        engine::needs(record, snapshot)
    } else {
        queries(record, snapshot)
    }
}

fn is_rolling_back(status: &Status) -> bool {
    status.requests.rollback.is_some()
        || status
            .release
            .as_ref()
            .is_some_and(|it| it.ending.is_some())
}

/// Versions are opaque in principle. Where they are not numbers, this only costs a flicker.
fn is_behind(cached: &Record, known: &Record) -> bool {
    let number = |record: &Record| record.resource_version.parse::<u64>().ok();
    number(cached)
        .zip(number(known))
        .is_some_and(|(cached, known)| cached < known)
}
