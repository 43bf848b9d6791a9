//! Watches. They wake a driver and feed the screen, and never justify a write.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, VecDeque},
    rc::{Rc, Weak},
    time::Duration,
};

use futures::{StreamExt, TryFutureExt};
use kube::{
    api::ApiResource,
    runtime::watcher::{self, Event},
};
use tokio::{sync::watch, task::AbortHandle};

use super::{ApiError, Backoff, Cluster, Fault, client, packed::Packed, projection};
use crate::model::{Kind, Object, Query, Scope};

/// A connection that dies in silence is noticed within about this many seconds.
const WATCH_SECONDS: u32 = 60;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);
/// For what may well stay so: a missing right, or a kind that is not installed.
const SLOW_RETRY: Duration = Duration::from_secs(15);
/// A reader who has missed more changes than this starts over.
const REMEMBERED: usize = 256;

/// A namespace and a name.
type Place = (String, String);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    namespace: String,
    query: Query,
    in_outline: bool,
}

pub enum Changes {
    /// These have come, changed or gone.
    At(Vec<Place>),
    /// Anything may have, and whether the watch is whole too.
    Anywhere,
}

/// Shares one watch among all who ask for the same thing. It ends with its last [`Feed`].
pub struct Cache {
    cluster: Cluster,
    watches: RefCell<HashMap<Subject, Weak<Watch>>>,
}

struct Watch {
    state: watch::Receiver<State>,
    task: AbortHandle,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
struct State {
    objects: BTreeMap<Place, Object>,
    current: bool,
    error: Option<ApiError>,
    /// Counts all changes. `recent` names the last of them.
    serial: usize,
    recent: VecDeque<Place>,
}

impl State {
    fn put(&mut self, place: Place, object: Option<Object>) {
        match object {
            Some(object) => self.objects.insert(place.clone(), object),
            None => self.objects.remove(&place),
        };
        self.serial = self.serial.wrapping_add(1);
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(place);
    }

    /// With no `objects`, the watch is broken.
    fn start_over(&mut self, objects: Option<BTreeMap<Place, Object>>, error: Option<ApiError>) {
        let (current, serial) = (objects.is_some(), self.serial.wrapping_add(1));
        *self = Self {
            objects: objects.unwrap_or_default(),
            current,
            error,
            serial,
            recent: VecDeque::new(),
        };
    }
}

pub struct Feed {
    state: watch::Receiver<State>,
    /// The serial at the last [`Self::changes`].
    taken: Option<usize>,
    _watch: Rc<Watch>,
}

impl Feed {
    /// None until the first list has arrived, and while the watch is broken.
    pub fn objects(&self) -> Option<Vec<Object>> {
        let state = self.state.borrow();
        state
            .current
            .then(|| state.objects.values().cloned().collect())
    }

    pub fn is_current(&self) -> bool {
        self.state.borrow().current
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Object> {
        self.state
            .borrow()
            .objects
            .get(&(namespace.to_owned(), name.to_owned()))
            .cloned()
    }

    /// Since the last call. It catches up too.
    pub fn changes(&mut self) -> Changes {
        let state = self.state.borrow_and_update();
        match self
            .taken
            .replace(state.serial)
            .map(|taken| state.serial.wrapping_sub(taken))
        {
            Some(missed) if missed <= state.recent.len() => {
                Changes::At(state.recent.iter().take(missed).cloned().collect())
            }
            _ => Changes::Anywhere,
        }
    }

    pub fn is_loading(&self) -> bool {
        let state = self.state.borrow();
        !state.current && state.error.is_none()
    }

    pub fn error(&self) -> Option<ApiError> {
        self.state.borrow().error.clone()
    }

    /// Marks everything so far as seen.
    pub fn mark_seen(&mut self) {
        self.state.mark_unchanged();
    }

    pub async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

impl Cache {
    pub fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            watches: RefCell::default(),
        }
    }

    /// An empty namespace means all of them.
    pub fn feed(&self, namespace: &str, query: &Query) -> Feed {
        self.open(Subject {
            namespace: namespace.to_owned(),
            query: query.clone(),
            in_outline: false,
        })
    }

    /// Every workload of a kind, each cut down to what a row of a list shows.
    pub fn outlines(&self, namespace: &str, kind: Kind) -> Feed {
        self.open(Subject {
            namespace: namespace.to_owned(),
            query: Query::labelled(kind, ""),
            in_outline: true,
        })
    }

    fn open(&self, key: Subject) -> Feed {
        let mut watches = self.watches.borrow_mut();
        let watch = watches
            .get(&key)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let (sender, state) = watch::channel(State::default());
                let task = tokio::task::spawn_local(run(self.cluster.clone(), key.clone(), sender))
                    .abort_handle();
                let watch = Rc::new(Watch { state, task });
                watches.retain(|_, it| it.strong_count() > 0);
                watches.insert(key, Rc::downgrade(&watch));
                watch
            });
        Feed {
            state: watch.state.clone(),
            taken: None,
            _watch: watch,
        }
    }
}

async fn run(cluster: Cluster, subject: Subject, state: watch::Sender<State>) {
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        // Starting over costs a list, but it tells us when the watch is whole again.
        let error = follow(&cluster, &subject, &state).await;
        if state.borrow().current {
            backoff.reset();
        }
        let absent = match &error {
            Some(error) => cluster.is_absence(error, subject.query.kind).await,
            None => false,
        };
        let fault = if absent {
            Some(Fault::NotFound)
        } else {
            error.as_ref().map(|it| it.fault)
        };
        state.send_modify(|state| match fault {
            Some(Fault::NotFound) => state.start_over(Some(BTreeMap::new()), None),
            // The server has forgotten our place in the stream, which is routine.
            None | Some(Fault::Conflict) => state.start_over(None, state.error.clone()),
            Some(_) => state.start_over(None, error),
        });
        let slow = matches!(fault, Some(Fault::NotFound | Fault::Forbidden));
        tokio::time::sleep(if slow {
            SLOW_RETRY
        } else {
            backoff.next_delay()
        })
        .await;
    }
}

/// Follows the watch until it fails.
async fn follow(
    cluster: &Cluster,
    subject: &Subject,
    state: &watch::Sender<State>,
) -> Option<ApiError> {
    let Subject {
        namespace,
        query,
        in_outline,
    } = subject;
    let kind = query.kind;
    let served = match cluster
        .find_older(kind)
        .and_then(|_| cluster.resolve(kind))
        .await
    {
        Ok(served) => served,
        Err(error) => return Some(error),
    };
    let resource = ApiResource {
        group: kind.group().to_owned(),
        version: served
            .api_version
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .to_owned(),
        api_version: served.api_version.to_owned(),
        kind: kind.name.to_owned(),
        plural: served.plural.to_owned(),
    };
    let api: kube::Api<Packed> = match namespace.is_empty() || !kind.is_namespaced() {
        true => kube::Api::all_with(cluster.client.clone(), &resource),
        false => kube::Api::namespaced_with(cluster.client.clone(), namespace, &resource),
    };
    let config = watcher::Config::default()
        .timeout(WATCH_SECONDS)
        .page_size(100);
    let config = match &query.scope {
        Scope::Name(name) => config.fields(&format!("metadata.name={name}")),
        Scope::Labels(selector) => config.labels(selector),
    };
    let entry = |Packed { json, .. }| {
        let object = match in_outline {
            true => serde_json::from_str(&json).map(|it| projection::outline(kind, it)),
            false => cluster.pool.parse(kind, json.as_bytes()),
        };
        object
            .ok()
            .map(|it| ((it.namespace().to_owned(), it.name().to_owned()), it))
    };
    let mut events = std::pin::pin!(watcher::watcher(api, config));
    let mut listed = BTreeMap::new();
    let error = loop {
        match events.next().await? {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => listed.extend([entry(object)?]),
            Ok(Event::InitDone) => {
                state.send_modify(|it| it.start_over(Some(std::mem::take(&mut listed)), None))
            }
            Ok(Event::Apply(object)) => {
                let (place, object) = entry(object)?;
                state.send_modify(|it| it.put(place, Some(object)))
            }
            Ok(Event::Delete(object)) => {
                let (place, _) = entry(object)?;
                state.send_modify(|it| it.put(place, None))
            }
            Err(
                watcher::Error::InitialListFailed(error)
                | watcher::Error::WatchStartFailed(error)
                | watcher::Error::WatchFailed(error),
            ) => break error,
            Err(watcher::Error::WatchError(status)) => break kube::Error::Api(status),
            Err(watcher::Error::NoResourceVersion) => return None,
        }
    };
    Some(ApiError::new(
        format!("watch {}", client::describe(namespace, query)),
        &cluster.server,
        &error,
    ))
}
