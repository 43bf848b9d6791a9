//! The fleets behind one view: one for each kubeconfig context. None waits for another.

use std::{rc::Rc, time::Duration};

use chrono::Utc;
use futures::{
    FutureExt,
    future::{self, LocalBoxFuture},
};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    api::{Record, Time, WorkloadRef},
    cluster::{Api, Backoff, Feed},
    driver::{
        Driver,
        fleet::{Drives, Fleet, Key},
    },
    model::{Freeze, Kind, Query},
};

/// An attempt may run a credential plugin, which may open a browser. So they are not frequent.
const FIRST_RETRY: Duration = Duration::from_secs(4);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Makes one attempt to connect to a context.
pub type Connect = Rc<dyn Fn() -> LocalBoxFuture<'static, Result<Fleet, String>>>;

/// The place of a link, and the outcome of an attempt to give it a fleet.
type Attempt = (usize, Result<Fleet, String>);

#[derive(Default)]
pub struct Link {
    pub context: String,
    /// None until it has connected. From then on, the fleet's watches reconnect by themselves.
    pub fleet: Option<Fleet>,
    /// Why the last attempt to connect failed.
    pub error: Option<String>,
    /// A watch of [`Fleets::workload`].
    pub workload: Option<Feed>,
    /// A watch of the freezes, if the fleet is a list.
    pub freezes: Option<Feed>,
    /// Its fleet of one has been exchanged, or could not be. See [`Fleets::include_fellows`].
    was_widened: bool,
}

pub struct Fleets {
    /// In the order of the command line.
    pub links: Vec<Link>,
    /// The workload to show where a context has no Rollout for it.
    workload: Option<WorkloadRef>,
    sender: mpsc::UnboundedSender<Attempt>,
    attempts: mpsc::UnboundedReceiver<Attempt>,
    connecting: JoinSet<()>,
}

/// A fleet that drives this Rollout. If that is in a group, it has and drives the fellows too.
pub async fn fleet_around(driver: Driver, record: Record, drives: Drives) -> Fleet {
    if record.group().is_some() {
        let mut fleet = Fleet::all(driver.clone(), &record.namespace, None, drives);
        // With no list the Rollout is still shown, and can be rolled back.
        if fleet.first_list().await.is_ok() {
            let key = Key::new(&record.namespace, &record.name);
            fleet.adopt(&key);
            fleet.select(Some(key));
            return fleet;
        }
    }
    Fleet::one(driver, record, drives)
}

fn watch_freezes(fleet: &Fleet) -> Option<Feed> {
    let (cache, namespace) = (&fleet.driver.cache, fleet.namespace()?);
    // By name it is the watch that the sessions of that namespace have anyway.
    Some(match namespace {
        "" => cache.feed("", &Freeze::query_all()),
        _ => cache.feed(namespace, &Freeze::query()),
    })
}

impl Fleets {
    fn new(links: Vec<Link>, workload: Option<WorkloadRef>) -> Self {
        let (sender, attempts) = mpsc::unbounded_channel();
        Self {
            links,
            workload,
            sender,
            attempts,
            connecting: JoinSet::new(),
        }
    }

    pub fn one(fleet: Fleet) -> Self {
        let link = Link {
            context: fleet.driver.cluster.context.to_string(),
            freezes: watch_freezes(&fleet),
            fleet: Some(fleet),
            ..Link::default()
        };
        Self::new(vec![link], None)
    }

    /// Connects to each context in the background, and keeps trying.
    pub fn connect(contexts: Vec<(String, Connect)>, workload: Option<WorkloadRef>) -> Self {
        let mut fleets = Self::new(Vec::new(), workload);
        for (place, (context, connect)) in contexts.into_iter().enumerate() {
            fleets.links.push(Link {
                context,
                ..Link::default()
            });
            let sender = fleets.sender.clone();
            fleets.connecting.spawn_local(async move {
                let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
                loop {
                    let outcome = connect().await;
                    let is_connected = outcome.is_ok();
                    if sender.send((place, outcome)).is_err() || is_connected {
                        return;
                    }
                    tokio::time::sleep(backoff.next_delay()).await;
                }
            });
        }
        fleets
    }

    pub fn get(&self, context: usize) -> Option<&Fleet> {
        self.links.get(context)?.fleet.as_ref()
    }

    pub fn get_mut(&mut self, context: usize) -> Option<&mut Fleet> {
        self.links.get_mut(context)?.fleet.as_mut()
    }

    /// By the clock of that context's API server, or by ours until it is connected.
    pub fn now(&self, context: usize) -> Time {
        let fleet = self.get(context);
        fleet.map_or_else(Utc::now, |it| it.driver.cluster.now().wall)
    }

    /// A fleet of one knows no fellows, so its Rollout would wait for them for ever once it has
    /// joined a group. This exchanges such a fleet for one that has them.
    pub fn include_fellows(&mut self) {
        for (place, link) in self.links.iter_mut().enumerate() {
            let alone = link
                .fleet
                .iter()
                .filter(|it| it.is_one() && !link.was_widened);
            let mut records = alone.flat_map(|it| it.members.values().filter_map(|it| it.record()));
            let record = records.find(|it| it.group().is_some()).cloned();
            drop(records);
            let Some(record) = record else { continue };
            let Some(old) = link.fleet.take() else {
                continue;
            };
            link.was_widened = true;
            let sender = self.sender.clone();
            self.connecting.spawn_local(async move {
                let (driver, drives) = (old.driver.clone(), old.drives);
                // Both have the same identity, so the old one must be gone before the new one claims.
                old.leave().await;
                let new = fleet_around(driver, record, drives).await;
                sender.send((place, Ok(new))).ok();
            });
        }
    }

    /// Returns when a refresh is due. It is safe to cancel.
    pub async fn due(&mut self) {
        let mut changes = vec![future::pending().boxed_local()];
        for link in &mut self.links {
            changes.extend(link.fleet.as_mut().map(|it| it.due().boxed_local()));
            let feeds = link.workload.iter_mut().chain(&mut link.freezes);
            changes.extend(feeds.map(|it| it.changed().boxed_local()));
        }
        let (place, outcome) = tokio::select! {
            _ = future::select_all(changes) => return,
            Some(attempt) = self.attempts.recv() => attempt,
        };
        let link = &mut self.links[place];
        match outcome {
            Ok(fleet) => {
                let Driver { cache, cluster, .. } = &fleet.driver;
                link.workload = self.workload.as_ref().map(|it| {
                    cache.feed(&cluster.namespace, &Query::named(Kind::of(it), &it.name))
                });
                link.freezes = watch_freezes(&fleet);
                link.fleet = Some(fleet);
                link.error = None;
            }
            Err(why) => link.error = Some(why),
        }
    }

    /// Gives up driving, in all contexts at once.
    pub async fn leave(self) {
        let fleets = self.links.into_iter().flat_map(|link| link.fleet);
        future::join_all(fleets.map(Fleet::leave)).await;
    }
}
