//! The protocol for one Rollout on the real cluster, woken by watches and timers.
//!
//! The owner of a [`Session`] calls `due` and `turn` in a loop, and `leave` at the end.

mod admission;
mod watches;

use std::time::Duration;

use tokio::{task::JoinSet, time::Instant};
use tracing::{Instrument, Span, debug, debug_span};
use watches::Watches;

use super::{
    Driver,
    background::Background,
    protocol::{Admission, AskError, DriverKind, Freshness, Protocol, Role, Turn},
    workers::Slot,
};
use crate::{
    api::{Attribution, Cause, Peer},
    cluster::{Api, Backoff, Fault, store::StoreError},
    engine::{Seen, requests::Command},
    model::Tick,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// More writing turns in a row than this mean a fight with another writer. Further turns are then
/// [`THROTTLE`] apart, so that the fight does not flood the API server.
const MAX_BURST: u32 = 40;
const THROTTLE: Duration = Duration::from_millis(100);
/// How long to keep trying to record a command, while the user waits.
const ASK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long leaving waits for notices to be delivered. The rest stay in the record.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct Session {
    pub driver: Driver,
    protocol: Protocol,
    /// Names the Rollout in the log.
    span: Span,
    watches: Watches,
    last_turn: Result<Turn, StoreError>,
    /// Turns in a row that wrote.
    burst: u32,
    backoff: Backoff,
    /// How long to wait if the last turn failed.
    retry_delay: Duration,
    /// Kubernetes Events that are being posted.
    event_posts: JoinSet<()>,
    background: Background,
    slot: Slot,
}

impl Session {
    /// For a command, which drives from the start and runs the preflight itself.
    pub fn for_command(driver: &Driver, namespace: &str, name: &str) -> Self {
        Self::new(driver, Protocol::new(namespace, name, Role::Drive))
    }

    /// For a fleet. It observes until it is told to drive, and runs the preflight before a release.
    pub fn for_fleet(driver: &Driver, namespace: &str, name: &str) -> Self {
        let mut protocol = Protocol::new(namespace, name, Role::Observe);
        protocol.admission = Some(Admission::default());
        Self::new(driver, protocol)
    }

    fn new(driver: &Driver, mut protocol: Protocol) -> Self {
        if driver.workers.is_some() {
            protocol.kind = DriverKind::Controller;
        }
        let span = debug_span!(
            parent: None,
            "session",
            namespace = protocol.namespace,
            rollout = protocol.name
        );
        Self {
            driver: driver.clone(),
            protocol,
            watches: Watches::default(),
            last_turn: Ok(Turn::Again),
            burst: 0,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            retry_delay: FIRST_RETRY,
            event_posts: JoinSet::new(),
            background: Background::new(driver.cluster.clone(), span.clone()),
            slot: Slot::None,
            span,
        }
    }

    /// Starts from what the caller has read already, which saves a round trip.
    pub fn prime(&mut self, seen: Seen) {
        self.protocol.seen = Some(seen);
        self.read_again();
    }

    /// Makes a turn due at once that reads live, since the caller may have changed something.
    pub fn read_again(&mut self) {
        self.protocol.owes_live_read = true;
        self.last_turn = Ok(Turn::Again);
    }

    pub fn seen(&self) -> Option<&Seen> {
        self.protocol.seen.as_ref()
    }

    /// The next turn is then due at once.
    pub fn set_role(&mut self, role: Role) {
        self.protocol.role = role;
        self.read_again();
    }

    /// Keeps any release from starting, for this reason, or with None lets it start again.
    pub fn postpone(&mut self, why: Option<Cause>) {
        self.protocol.postponed = why;
        if !self.is_gone() {
            self.read_again();
        }
    }

    /// Says how the fellows in other clusters stand. A change makes the next turn due at once.
    pub fn tell(&mut self, elsewhere: Option<Vec<Peer>>) {
        if self.protocol.elsewhere != elsewhere && !self.is_gone() {
            self.protocol.elsewhere = elsewhere;
            // We have written nothing, so the watches can still tell that there is nothing to do.
            self.last_turn = match self.last_turn {
                Ok(Turn::Sleep(_)) => Ok(Turn::Sleep(Some(Duration::ZERO))),
                _ => Ok(Turn::Again),
            };
        }
    }

    /// Why [`Self::seen`] may be out of date. A forbidden watch does not count: polling replaces
    /// it.
    pub fn error(&self) -> Option<String> {
        if let Err(error) = &self.last_turn {
            return Some(error.to_string());
        }
        self.watches.error().map(|error| error.to_string())
    }

    /// Whether the last turn failed for want of an answer, or because the API server is busy.
    pub fn is_under_pressure(&self) -> bool {
        matches!(&self.last_turn, Err(StoreError::Api(error))
            if matches!(error.fault, Fault::Throttled | Fault::Unknown))
    }

    /// Whether the next turn follows at once.
    pub fn is_writing(&self) -> bool {
        self.last_turn == Ok(Turn::Again) && self.burst < MAX_BURST
    }

    /// Whether a write has just conflicted, which shows that [`Self::seen`] is behind.
    pub fn is_outdated(&self) -> bool {
        self.protocol.freshness == Freshness::Outdated && self.last_turn == Ok(Turn::Again)
    }

    /// Whether [`Self::seen`] came from the watches, which can be behind.
    pub fn is_from_watches(&self) -> bool {
        self.protocol.freshness == Freshness::Watched
    }

    pub fn is_gone(&self) -> bool {
        self.last_turn == Ok(Turn::Gone)
    }

    /// Returns when the next turn is due. It is safe to cancel.
    pub async fn due(&mut self) {
        match &self.last_turn {
            Ok(Turn::Again) if self.burst < MAX_BURST => {}
            Ok(Turn::Again) => tokio::time::sleep(THROTTLE).await,
            Err(_) => tokio::time::sleep(self.retry_delay).await,
            Ok(Turn::Gone) => self.sleep(None).await,
            Ok(Turn::Sleep(until)) => {
                self.sleep(*until).await;
                // What has woken us must not be lost if the rest is cancelled.
                self.last_turn = Ok(Turn::Sleep(Some(Duration::ZERO)));
                if self.protocol.only_looks_on(&self.driver.leases) {
                    self.watches
                        .await_current(&self.driver, &mut self.protocol)
                        .await;
                }
            }
        }
        if self.protocol.waits_for_watches(&self.driver.leases) {
            self.watches.update(&self.driver, &self.protocol);
            self.watches
                .catch_up(&self.driver, &mut self.protocol)
                .await;
        }
    }

    /// Until something changes, or at most until then.
    async fn sleep(&mut self, until: Option<Tick>) {
        let now = self.driver.cluster.now().tick;
        self.watches.update(&self.driver, &self.protocol);
        let sleep = until.map(|until| until.saturating_sub(now));
        let poll = self.watches.poll_interval(&self.protocol);
        let woken = async {
            tokio::select! {
                () = self.watches.changed() => {}
                () = self.background.next(&mut self.protocol) => {}
                () = self.slot.dequeued() => {}
            }
        };
        match [sleep, poll].into_iter().flatten().min() {
            Some(limit) => drop(tokio::time::timeout(limit, woken).await),
            None => woken.await,
        }
    }

    /// In a busy controller, gives other replicas a head start on a change that nobody drives yet.
    pub async fn delay_first_claim(&self) {
        let is_unclaimed = self.seen().is_some_and(|seen| {
            seen.record.status.driver.is_none() && seen.record.status.release.is_none()
        });
        if let Some(workers) = &self.driver.workers
            && is_unclaimed
            && workers.busy() > 0
        {
            tokio::time::sleep(workers.claim_delay()).await;
        }
    }

    pub async fn turn(&mut self) -> Result<Turn, StoreError> {
        let span = self.span.clone();
        self.watches.mark_seen();
        self.background.collect(&mut self.protocol);
        let cached = self.watches.seen(&self.driver, &self.protocol);
        self.protocol.watched_group = self.watches.group(&self.protocol);
        // If this turn is cancelled, the next is due at once.
        let previous = std::mem::replace(&mut self.last_turn, Ok(Turn::Again));
        // A rollback goes on without an object that it cannot read, and must not wait for one.
        let cluster = self.driver.cluster.without_retries();
        let mut turn = self
            .protocol
            .turn(&cluster, &self.driver.leases, cached)
            .instrument(span.clone())
            .await;
        self.burst = match (&previous, &turn) {
            (Ok(Turn::Again), Ok(Turn::Again)) => self.burst.saturating_add(1),
            _ => 0,
        };
        if let Err(error) = &turn {
            self.retry_delay = self.backoff.next_delay();
            debug!(parent: &span, after_ms = self.retry_delay.as_millis(), %error, "retry");
        } else {
            self.backoff.reset();
        }
        self.post_events();
        self.background.reconcile(&self.protocol, self.driver.me());
        if matches!(turn, Ok(Turn::Sleep(_))) && self.update_admission().instrument(span).await {
            turn = Ok(Turn::Again);
        }
        self.last_turn.clone_from(&turn);
        turn
    }

    /// Reads the record and its objects live, and writes nothing. False if the record is gone.
    pub async fn refresh(&mut self) -> Result<bool, StoreError> {
        self.protocol
            .read_live(&self.driver.cluster, &self.driver.leases, None)
            .instrument(self.span.clone())
            .await
    }

    /// Records a command in the user's name, and drives from then on.
    pub async fn ask(&mut self, command: &Command, why: Option<&str>) -> Result<(), AskError> {
        let act = self.driver.act(why);
        let started = Instant::now();
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        // Retrying is harmless: if an earlier attempt did land, the next finds it in the record.
        for attempt in 0.. {
            let outcome = self
                .protocol
                .ask(&self.driver.cluster, &self.driver.leases, command, &act)
                .instrument(self.span.clone())
                .await;
            match outcome {
                Err(AskError::Store(StoreError::Api(error)))
                    if matches!(error.fault, Fault::Unknown | Fault::Throttled)
                        && (attempt == 0 || started.elapsed() < ASK_TIMEOUT) =>
                {
                    tokio::time::sleep(backoff.next_delay()).await;
                }
                // An earlier attempt did land, and another driver has acted on it since.
                Err(AskError::Refused(_)) if attempt > 0 && self.has_event_for(&act) => break,
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        self.set_role(Role::Drive);
        Ok(())
    }

    fn has_event_for(&self, act: &Attribution) -> bool {
        self.seen().is_some_and(|seen| {
            let events = &seen.record.status.events;
            events.iter().any(|event| event.at == act.at)
        })
    }

    fn post_events(&mut self) {
        while self.event_posts.try_join_next().is_some() {}
        for event in std::mem::take(&mut self.protocol.outbox) {
            let cluster = self.driver.cluster.clone();
            let namespace = self.protocol.namespace.clone();
            // The record has the event too, so a lost one is not worth an error.
            let post = async move { drop(cluster.write(&namespace, &event).await) };
            self.event_posts
                .spawn_local(post.instrument(self.span.clone()));
        }
    }

    /// Gives up driving. The release stays exactly where it is.
    pub async fn leave(&mut self) -> Result<(), StoreError> {
        let span = self.span.clone();
        let driver = self.driver.clone();
        let (cluster, leases) = (&driver.cluster, &*driver.leases);
        let leave = async {
            self.post_events();
            // Leave before delivering notices, so that no slow receiver delays the next driver.
            let left = self.protocol.leave(cluster, leases).await;
            self.post_events();
            if left.is_ok() {
                self.protocol.release_lease(cluster, leases).await;
            }
            tokio::time::timeout(FLUSH_TIMEOUT, self.flush_notices())
                .await
                .ok();
            self.protocol.role = Role::Observe;
            self.protocol.flush_pending(cluster).await.ok();
            self.post_events();
            while self.event_posts.join_next().await.is_some() {}
            left
        };
        leave.instrument(span).await
    }

    async fn flush_notices(&mut self) {
        self.background.reconcile(&self.protocol, self.driver.me());
        while self.background.is_sending() {
            self.background.next(&mut self.protocol).await;
            self.background.reconcile(&self.protocol, self.driver.me());
        }
    }
}
