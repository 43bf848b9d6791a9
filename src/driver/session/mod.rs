//! The protocol for one Rollout on the real cluster, woken by watches and timers.

mod admission;

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, future};
use tokio::{task::JoinSet, time::Instant};

use super::{
    Driver,
    errands::Errands,
    protocol::{AskError, Clearance, Protocol, Turn},
    workers::Ticket,
};
use crate::{
    api::Act,
    cluster::{
        Api, Fault, Feed,
        store::{self, Backend, StoreError},
    },
    engine::{Seen, requests::Command},
    model::{Query, Snapshot},
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);
/// More turns than this without a rest mean a fight with another writer, which must not be a flood.
const LONGEST_RUN: u32 = 40;
/// How long a request is tried again, while someone waits to hear that it is recorded.
const ASK_PATIENCE: Duration = Duration::from_secs(10);

/// How long one who leaves waits for receivers. What is not delivered by then stays in the record.
const POST_PATIENCE: Duration = Duration::from_millis(2500);

fn backoff(failures: u32) -> Duration {
    (FIRST_RETRY * 2u32.pow(failures.min(8))).min(LAST_RETRY)
}

pub struct Session {
    pub driver: Driver,
    protocol: Protocol,
    feeds: BTreeMap<Query, Feed>,
    last: Result<Turn, StoreError>,
    /// Turns in a row that wrote, or that failed.
    run: u32,
    posting: JoinSet<()>,
    errands: Errands,
    ticket: Ticket,
}

impl Session {
    /// One that does not drive never writes, but for [`Self::ask`].
    pub fn new(driver: &Driver, namespace: &str, name: &str, drives: bool) -> Self {
        let mut protocol = Protocol::new(namespace, name, drives);
        protocol.guards = driver.workers.is_some();
        protocol.clearance = driver.preflight.map(|_| Clearance::default());
        Self {
            driver: driver.clone(),
            protocol,
            feeds: BTreeMap::new(),
            last: Ok(Turn::Again),
            run: 0,
            posting: JoinSet::new(),
            errands: Errands::default(),
            ticket: Ticket::None,
        }
    }

    /// Starts from what the caller has read already, which saves a round trip.
    pub fn prime(&mut self, seen: Seen) {
        self.protocol.seen = Some(seen);
        self.last = Ok(Turn::Again);
    }

    pub fn seen(&self) -> Option<&Seen> {
        self.protocol.seen.as_ref()
    }

    /// Drives from now on. With `seize`, also if another driver is alive.
    pub fn drive(&mut self, seize: bool) {
        (self.protocol.drives, self.protocol.seizes) = (true, seize);
        self.last = Ok(Turn::Again);
    }

    /// Why what it has seen may be out of date.
    pub fn trouble(&self) -> Option<String> {
        let broken = || {
            self.feeds
                .values()
                .filter_map(Feed::error)
                .find(|it| it.fault != Fault::Forbidden)
        };
        self.last
            .as_ref()
            .err()
            .map(ToString::to_string)
            .or_else(|| broken().map(|it| it.to_string()))
    }

    pub fn is_hurrying(&self) -> bool {
        self.last == Ok(Turn::Again) && self.run < LONGEST_RUN
    }

    /// Whether a write has just shown that [`Self::seen`] is behind.
    pub fn is_outdated(&self) -> bool {
        self.protocol.is_outdated && self.last == Ok(Turn::Again)
    }

    pub fn is_gone(&self) -> bool {
        self.last == Ok(Turn::Gone)
    }

    /// Returns when the next turn is due. It is safe to cancel.
    pub async fn due(&mut self) {
        let nap = match &self.last {
            Ok(Turn::Again) if self.run < LONGEST_RUN => return,
            Ok(Turn::Again) => return tokio::time::sleep(FIRST_RETRY).await,
            Err(_) => return tokio::time::sleep(backoff(self.run)).await,
            Ok(Turn::Sleep(until)) => {
                until.map(|until| until.saturating_sub(self.driver.cluster.now().tick))
            }
            Ok(Turn::Gone) => None,
        };
        self.follow();
        // What cannot be watched has to be asked for.
        let blind = self
            .feeds
            .values()
            .any(|feed| feed.error().is_some() || feed.is_loading())
            .then_some(LAST_RETRY);
        let changed = async {
            // Each first list is a change, and a turn before the last of them would have to read live.
            loop {
                future::select_all(
                    self.feeds
                        .values_mut()
                        .map(|feed| feed.changed().boxed_local()),
                )
                .await;
                if !self.feeds.values().any(Feed::is_loading) {
                    break;
                }
            }
        };
        let errand = self.errands.next(&self.driver.cluster, &mut self.protocol);
        let changed = async {
            tokio::select! { () = changed => {}, () = errand => {}, () = self.ticket.called() => {} }
        };
        match [nap, blind].into_iter().flatten().min() {
            Some(nap) => drop(tokio::time::timeout(nap, changed).await),
            None => changed.await,
        }
    }

    fn wanted(&self) -> Vec<Query> {
        let mut queries = self.protocol.queries(&self.driver.leases);
        queries.push(
            self.seen()
                .map_or(Backend::ConfigMap, |it| Backend::of(&it.record))
                .query(&self.protocol.name),
        );
        queries
    }

    fn follow(&mut self) {
        let wanted = self.wanted();
        self.feeds.retain(|query, _| wanted.contains(query));
        for query in wanted {
            self.feeds.entry(query).or_insert_with_key(|query| {
                self.driver.cache.feed(&self.protocol.namespace, query)
            });
        }
    }

    fn cached(&self) -> Option<Seen> {
        let mut found = self
            .wanted()
            .iter()
            .map(|query| self.feeds.get(query)?.objects())
            .collect::<Option<Vec<_>>>()?;
        let record = store::decode(found.pop()?.first().filter(|it| !store::is_moved(it))?).ok()?;
        Some(Seen::new(
            record,
            Snapshot::new(found.into_iter().flatten()),
        ))
    }

    /// Once, before a controller first drives a change that nobody does.
    pub async fn hesitate(&self) {
        let unclaimed = self.seen().is_some_and(|it| {
            it.record.status.driver.is_none() && it.record.status.release.is_none()
        });
        if let Some(workers) = self
            .driver
            .workers
            .as_ref()
            .filter(|it| unclaimed && it.busy() > 0)
        {
            tokio::time::sleep(workers.hesitation()).await;
        }
    }

    pub async fn turn(&mut self) -> Result<Turn, StoreError> {
        self.feeds.values_mut().for_each(Feed::catch_up);
        self.errands
            .collect(&self.driver.cluster, &mut self.protocol);
        // After a write the watches are behind, and would show the past.
        let cached = matches!(self.last, Ok(Turn::Sleep(_)))
            .then(|| self.cached())
            .flatten();
        let before = std::mem::replace(&mut self.last, Ok(Turn::Again));
        let turn = self
            .protocol
            .turn(&self.driver.cluster, &self.driver.leases, cached)
            .await;
        self.run = match (&before, &turn) {
            (Ok(Turn::Again), Ok(Turn::Again)) | (Err(_), Err(_)) => self.run.saturating_add(1),
            _ => 0,
        };
        self.post_events();
        self.run_errands();
        let turn = if matches!(turn, Ok(Turn::Sleep(_))) && self.admit().await {
            Ok(Turn::Again)
        } else {
            turn
        };
        self.last.clone_from(&turn);
        turn
    }

    /// Reads live, and writes nothing. False if the record is gone.
    pub async fn look(&mut self) -> Result<bool, StoreError> {
        self.protocol
            .look(&self.driver.cluster, &self.driver.leases)
            .await
    }

    /// Records a request in the user's name, and drives from then on.
    pub async fn ask(&mut self, command: &Command, why: Option<&str>) -> Result<(), AskError> {
        let (act, started) = (self.driver.act(why), Instant::now());
        // Asking twice is harmless: a request that has landed is found in the record.
        for attempt in 0.. {
            match self
                .protocol
                .ask(&self.driver.cluster, &self.driver.leases, command, &act)
                .await
            {
                Err(AskError::Store(StoreError::Api(error)))
                    if matches!(error.fault, Fault::Unknown | Fault::Throttled)
                        && (attempt == 0 || started.elapsed() < ASK_PATIENCE) =>
                {
                    tokio::time::sleep(backoff(attempt)).await;
                }
                // It did land, and another driver has acted on it since.
                Err(AskError::Refused(_)) if attempt > 0 && self.has_logged(&act) => break,
                outcome => {
                    outcome?;
                    break;
                }
            }
        }
        self.drive(false);
        Ok(())
    }

    fn has_logged(&self, act: &Act) -> bool {
        self.seen()
            .is_some_and(|seen| seen.record.status.events.iter().any(|it| it.at == act.at))
    }

    fn run_errands(&mut self) {
        let is_driver = self.protocol.is_driver(&self.driver.leases);
        self.errands
            .follow(&self.driver.cluster, &self.protocol, is_driver);
    }

    fn post_events(&mut self) {
        while self.posting.try_join_next().is_some() {}
        for event in std::mem::take(&mut self.protocol.outbox) {
            let (cluster, namespace) =
                (self.driver.cluster.clone(), self.protocol.namespace.clone());
            // The record has the event too, so a lost one is not worth an error.
            self.posting
                .spawn_local(async move { drop(cluster.write(&namespace, &event).await) });
        }
    }

    /// Gives up driving. The release stays exactly where it is.
    pub async fn leave(&mut self) -> Result<(), StoreError> {
        let cluster = self.driver.cluster.clone();
        self.post_events();
        // First, so that no receiver keeps the next driver waiting.
        let left = self.protocol.leave(&cluster, &self.driver.leases).await;
        self.post_events();
        if left.is_ok() {
            self.protocol
                .release_lease(&cluster, &self.driver.leases)
                .await;
        }
        let flush = async {
            self.run_errands();
            while self.errands.is_posting() {
                self.errands.next(&cluster, &mut self.protocol).await;
                self.run_errands();
            }
        };
        tokio::time::timeout(POST_PATIENCE, flush).await.ok();
        self.protocol.drives = false;
        self.protocol.sign_off(&cluster).await.ok();
        self.post_events();
        while self.posting.join_next().await.is_some() {}
        left
    }
}
