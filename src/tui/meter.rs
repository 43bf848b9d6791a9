//! Counts the requests of the release on screen, where no `compare` check does.

use std::time::Duration;

use futures::{FutureExt, future::LocalBoxFuture};

use crate::{
    api::{Compare, Measured},
    checks,
    cluster::{Api, Cluster},
    engine::{
        Seen,
        checks::comparing,
        compare::{Ledger, Population},
    },
    model::Reading,
    text::clean,
    view::{View, board::RowKey},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// Most services that have no counts now never will.
const AFTER_FAILURE: Duration = Duration::from_secs(30);

/// What the dashboard's own counting has come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Metered {
    #[default]
    Counting,
    Figures(Measured),
    /// With the reason.
    Nothing(String),
}

pub type Fetch = LocalBoxFuture<'static, Result<Reading, String>>;

/// The counting of one release at one weight. Figures from another would mislead.
pub struct Meter {
    subject: Subject,
    ledger: Ledger,
    /// The pods that there were when the fetch began.
    pods: Population,
    pub fetch: Option<Fetch>,
    /// How long the next fetch waits.
    delay: Duration,
    pub metered: Metered,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    key: RowKey,
    release: u64,
    step: usize,
    weight: Option<u8>,
    has_new_pods: bool,
}

impl Subject {
    /// None if there is nothing to count, or a driver's figures are there to show.
    pub fn of(key: &RowKey, view: &View) -> Option<Self> {
        if !view.has_two_sides() || view.measured.is_some() {
            return None;
        }
        Some(Self {
            key: key.clone(),
            release: view.release.as_ref()?.number,
            step: view.step,
            weight: view.weight,
            has_new_pods: view.replicas.ready > 0,
        })
    }
}

impl Meter {
    pub fn new(subject: Subject) -> Self {
        Self {
            subject,
            ledger: Ledger::default(),
            pods: Population::default(),
            fetch: None,
            delay: Duration::ZERO,
            metered: Metered::Counting,
        }
    }

    pub fn is_for(&self, subject: &Subject) -> bool {
        self.subject == *subject
    }

    /// Starts the next fetch, unless one is under way.
    pub fn keep_fetching(&mut self, cluster: &Cluster, seen: &Seen) {
        if self.fetch.is_some() {
            return;
        }
        // Nothing of the Rollout's is used: merely looking at one must not send a request that its
        // author has chosen.
        let settings = Compare::default();
        let known = self.ledger.origin();
        let query = comparing::query_of(&settings, &seen.record, &seen.snapshot, known);
        self.pods = Population::during_release(seen.observe().inventory());
        let (cluster, namespace) = (cluster.clone(), seen.record.namespace.clone());
        let delay = self.delay;
        let fetch = async move {
            tokio::time::sleep(delay).await;
            checks::count(&cluster, &namespace, &query, settings.timeout()).await
        };
        self.fetch = Some(fetch.boxed_local());
    }

    pub fn take_in(&mut self, cluster: &Cluster, outcome: Result<Reading, String>) {
        self.fetch = None;
        (self.metered, self.delay) = match outcome {
            Ok(reading) => {
                self.ledger.add(reading, &self.pods, cluster.now().tick);
                let figures = self.ledger.measured();
                (
                    figures.map_or(Metered::Counting, Metered::Figures),
                    INTERVAL,
                )
            }
            Err(why) => {
                self.ledger.restart();
                // Counts that were there before are likely to be back soon.
                let delay = self.ledger.origin().map_or(AFTER_FAILURE, |_| INTERVAL);
                (Metered::Nothing(clean(&why)), delay)
            }
        };
    }
}
