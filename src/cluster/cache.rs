//! Watches, and the objects that they have delivered. They wake a driver and feed the screen. They
//! may be behind, so whatever a write rests on is confirmed with a live read.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, VecDeque},
    rc::{Rc, Weak},
    time::Duration,
};

use futures::{StreamExt, TryFutureExt};
use http::StatusCode;
use kube::{
    api::ApiResource,
    runtime::watcher::{self, Event},
};
use tokio::{sync::watch, task::AbortHandle};
use tracing::trace;

use super::{ApiError, Backoff, Cluster, Fault, client, raw_object::RawObject};
use crate::model::{Object, Query, Scope};

/// How long one watch request lasts. A connection that dies silently is noticed within about that.
const WATCH_SECONDS: u32 = 60;
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(4);
/// How often to try a watch that is likely to fail again: it is forbidden, or its kind is missing.
const SLOW_RETRY: Duration = Duration::from_secs(15);
/// After a 429, a watch is tried this often and this far apart before it counts as broken.
const THROTTLED_TRIES: u32 = 3;
const THROTTLED_RETRY: Duration = Duration::from_secs(1);
/// A feed that has missed more changes than this is told that anything may have changed.
const MAX_RECENT_CHANGES: usize = 256;

/// A namespace and a name.
type ObjectKey = (String, String);

/// What one watch covers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    namespace: String,
    query: Query,
}

pub enum Changes {
    /// These objects were created, changed or deleted.
    At(Vec<ObjectKey>),
    /// Any object may have changed, and the watch may have broken or recovered.
    Anywhere,
}

/// Shares one watch among all who ask for the same thing. It ends with its last [`Feed`].
pub struct Cache {
    cluster: Cluster,
    watches: RefCell<HashMap<Subject, Weak<Watch<Object>>>>,
}

struct Watch<T> {
    state: watch::Receiver<State<T>>,
    task: AbortHandle,
}

impl<T: 'static> Watch<T> {
    fn start(cluster: &Cluster, subject: Subject, keep: fn(Object) -> T) -> Rc<Self> {
        let (sender, state) = watch::channel(State {
            objects: BTreeMap::new(),
            current: false,
            error: None,
            serial: 0,
            recent: VecDeque::new(),
        });
        let task = tokio::task::spawn_local(run(cluster.clone(), subject, keep, sender));
        Rc::new(Self {
            state,
            task: task.abort_handle(),
        })
    }

    fn feed(self: Rc<Self>) -> Feed<T> {
        Feed {
            state: self.state.clone(),
            last_serial: None,
            _watch: self,
        }
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// What is kept of one version of an object.
struct Entry<T> {
    version: Box<str>,
    kept: T,
}

type Entries<T> = BTreeMap<ObjectKey, Entry<T>>;

struct State<T> {
    objects: Entries<T>,
    /// The list has arrived, and the watch has not failed since.
    current: bool,
    error: Option<ApiError>,
    /// Counts all changes.
    serial: usize,
    /// The objects of the last changes, newest first.
    recent: VecDeque<ObjectKey>,
}

impl<T> State<T> {
    fn put(&mut self, key: ObjectKey, object: Option<Entry<T>>) {
        match object {
            Some(object) => self.objects.insert(key.clone(), object),
            None => self.objects.remove(&key),
        };
        self.serial = self.serial.wrapping_add(1);
        self.recent.truncate(MAX_RECENT_CHANGES - 1);
        self.recent.push_front(key);
    }

    /// Replaces everything. With no `objects`, the watch is broken.
    fn reset(&mut self, objects: Option<Entries<T>>, error: Option<ApiError>) {
        *self = Self {
            current: objects.is_some(),
            objects: objects.unwrap_or_default(),
            error,
            serial: self.serial.wrapping_add(1),
            recent: VecDeque::new(),
        };
    }
}

/// One reader of a shared watch.
pub struct Feed<T = Object> {
    state: watch::Receiver<State<T>>,
    /// The serial at the last [`Self::changes`].
    last_serial: Option<usize>,
    _watch: Rc<Watch<T>>,
}

impl<T: Clone> Feed<T> {
    /// None until the first list has arrived, and while the watch is broken.
    pub fn objects(&self) -> Option<Vec<T>> {
        let state = self.state.borrow();
        state
            .current
            .then(|| state.objects.values().map(|it| it.kept.clone()).collect())
    }

    pub fn is_current(&self) -> bool {
        self.state.borrow().current
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<T> {
        self.state
            .borrow()
            .objects
            .get(&(namespace.to_owned(), name.to_owned()))
            .map(|it| it.kept.clone())
    }

    /// The objects whose names start with `prefix`.
    pub fn starting_with(&self, namespace: &str, prefix: &str) -> Vec<T> {
        let state = self.state.borrow();
        let from = (namespace.to_owned(), prefix.to_owned());
        (state.objects.range(from..))
            .take_while(|(key, _)| key.0 == namespace && key.1.starts_with(prefix))
            .map(|(_, it)| it.kept.clone())
            .collect()
    }

    /// What has changed since the last call. It also does [`Self::mark_seen`].
    pub fn changes(&mut self) -> Changes {
        let state = self.state.borrow_and_update();
        match self
            .last_serial
            .replace(state.serial)
            .map(|last_serial| state.serial.wrapping_sub(last_serial))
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

    /// Makes [`Self::changed`] wait for a change that is yet to come.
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
        let subject = Subject {
            namespace: query.namespace_or(namespace).to_owned(),
            query: query.clone(),
        };
        let mut watches = self.watches.borrow_mut();
        if let Some(watch) = watches.get(&subject).and_then(Weak::upgrade) {
            return watch.feed();
        }
        let watch = Watch::start(&self.cluster, subject.clone(), |object| object);
        watches.retain(|_, watch| watch.strong_count() > 0);
        watches.insert(subject, Rc::downgrade(&watch));
        watch.feed()
    }

    /// Of each object only what `keep` returns is held. This watch is not shared.
    pub fn feed_of<T: 'static>(
        &self,
        namespace: &str,
        query: Query,
        keep: fn(Object) -> T,
    ) -> Feed<T> {
        let subject = Subject {
            namespace: namespace.to_owned(),
            query,
        };
        Watch::start(&self.cluster, subject, keep).feed()
    }
}

/// Keeps a watch going, for as long as a feed needs it.
async fn run<T>(
    cluster: Cluster,
    subject: Subject,
    keep: fn(Object) -> T,
    state: watch::Sender<State<T>>,
) {
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    // Its readers still hold what the last list had. The next one shares whatever has not changed,
    // or each object would be in memory twice.
    let mut earlier = Entries::new();
    loop {
        // kube's watcher could resume by itself, but would not say when it has recovered. A new
        // one costs a list, and the end of that list says so.
        let error = list_and_watch(&cluster, &subject, keep, &mut earlier, &state).await;
        if state.borrow().current {
            backoff.reset();
        }
        let fault = match &error {
            Some(error) if cluster.counts_as_empty(error, subject.query.kind).await => {
                Some(Fault::NotFound)
            }
            error => error.as_ref().map(|error| error.fault),
        };
        let delay = match fault {
            Some(Fault::NotFound | Fault::Forbidden) => SLOW_RETRY,
            _ => backoff.next_delay(),
        };
        trace!(
            of = client::describe(&subject.namespace, &subject.query),
            error = error.as_ref().map(|error| &error.cause),
            retry_ms = delay.as_millis(),
            "watch ended"
        );
        state.send_modify(|state| {
            earlier.append(&mut state.objects);
            match fault {
                Some(Fault::NotFound) => state.reset(Some(BTreeMap::new()), None),
                // 410 Gone: our resourceVersion has expired, which is routine and no error to show.
                None | Some(Fault::Conflict) => state.reset(None, state.error.clone()),
                Some(_) => state.reset(None, error),
            }
        });
        tokio::time::sleep(delay).await;
    }
}

/// Lists, then applies the watch's events to `state` until it fails.
async fn list_and_watch<T>(
    cluster: &Cluster,
    subject: &Subject,
    keep: fn(Object) -> T,
    earlier: &mut Entries<T>,
    state: &watch::Sender<State<T>>,
) -> Option<ApiError> {
    let Subject { namespace, query } = subject;
    let kind = query.kind;
    let served = match cluster
        .fall_back_to_older_version(kind)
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
    let api: kube::Api<RawObject> = if namespace.is_empty() || !kind.is_namespaced() {
        kube::Api::all_with(cluster.client.clone(), &resource)
    } else {
        kube::Api::namespaced_with(cluster.client.clone(), namespace, &resource)
    };
    let config = watcher::Config::default()
        .timeout(WATCH_SECONDS)
        .page_size(100);
    let config = match &query.scope {
        Scope::Name(name) => config.fields(&format!("metadata.name={name}")),
        Scope::Labels(selector) => config.labels(selector),
    };
    let parse = |RawObject { json, .. }| {
        let object = query.found(cluster.pool.parse(kind, json.as_bytes()).ok()?);
        let key = (object.namespace().to_owned(), object.name().to_owned());
        Some((key, object))
    };
    let entry = |object: Object| Entry {
        version: object.resource_version().into(),
        kept: keep(object),
    };
    let mut events = std::pin::pin!(watcher::watcher(api, config));
    let mut listed = BTreeMap::new();
    let mut throttled = 0;
    let mut lists_next = false;
    let error = loop {
        let event = if lists_next {
            cluster
                .read_limit
                .in_turn(async || events.next().await)
                .await?
        } else {
            events.next().await?
        };
        lists_next = matches!(event, Ok(Event::Init));
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                let (key, object) = parse(object)?;
                let same = earlier.remove(&key);
                let same = same.filter(|it| *it.version == *object.resource_version());
                listed.insert(key, same.unwrap_or_else(|| entry(object)));
            }
            Ok(Event::InitDone) => {
                earlier.clear();
                state.send_modify(|it| it.reset(Some(std::mem::take(&mut listed)), None))
            }
            Ok(Event::Apply(object)) => {
                let (key, object) = parse(object)?;
                state.send_modify(|it| it.put(key, Some(entry(object))))
            }
            Ok(Event::Delete(object)) => {
                let (key, _) = parse(object)?;
                state.send_modify(|it| it.put(key, None))
            }
            // The list is still good, and a busy server is not helped by another.
            Err(watcher::Error::WatchStartFailed(kube::Error::Api(status)))
                if status.code == StatusCode::TOO_MANY_REQUESTS && throttled < THROTTLED_TRIES =>
            {
                throttled += 1;
                tokio::time::sleep(THROTTLED_RETRY).await;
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
