//! The real API server. Every request has a deadline, and only a read is retried here, when
//! the server asks for that.

mod discovery;
mod memo;
mod pod_proxy;
mod port_forward;
mod service_proxy;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use chrono::{DateTime, TimeDelta, Utc};
use http::{Method, Request, Response, StatusCode, header};
use kube::core::Status;
pub use pod_proxy::PageError;
use serde_json::{Value, json, value::RawValue};

use super::{
    api::{Api, ApiError, Fault},
    backend::Backend,
    error::{root_cause, without_userinfo},
    outbound::Outbound,
    pool::Pool,
    projection::project,
    read_limit::ReadLimit,
    renewal, request_log,
};
use crate::{
    model::{Change, Event, Freeze, Kind, Now, Object, Query, Scope, Write, json::*, marks},
    text::Place,
};

const PAGE_SIZE: &str = "250";
/// As many as kubectl allows.
const MAX_RETRIES: u32 = 10;
const DRY_RUN: &str = "&dryRun=All";
const LOG_LIMITS: &str = "tailLines=500&limitBytes=524288";

/// A connection to one cluster. Clones share it.
#[derive(Clone)]
pub struct Cluster {
    pub(super) client: kube::Client,
    /// Its URL, for messages.
    pub(super) server: Rc<str>,
    /// The kubeconfig context, for display.
    pub context: Rc<str>,
    /// From `-n`, or else the context.
    pub namespace: Rc<str>,
    /// What a command that is pasted needs to get here, but for the namespace.
    pub place: Rc<Place>,
    /// Whom a pipeline says it acts for, and for which change.
    pub person: Option<String>,
    pub change: Option<String>,
    pub outbound: Rc<Outbound>,
    /// Where to look for shared checks that a Rollout's own namespace does not have.
    pub checks_namespace: Option<String>,
    /// This process runs in a pod of the cluster, so it can reach Services directly.
    pub is_inside: bool,
    pub backends: &'static [Backend],
    pub(super) pool: Rc<Pool>,
    pub(super) read_limit: Rc<ReadLimit>,
    timeout: Duration,
    /// How often a read is sent again when the reply has a `Retry-After`.
    max_retries: u32,
    started: Instant,
    /// The API server's clock minus ours. Every driver goes by the server's clock, so their own
    /// clocks need not agree.
    skew: Rc<Cell<TimeDelta>>,
    /// What discovery has found out about each kind.
    resolved: Rc<RefCell<BTreeMap<Kind, Kind>>>,
    /// See [`Self::remembering`].
    memo: Option<Rc<memo::Memo>>,
}

fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// `/api/v1`, `/apis/apps/v1`
fn group_version_path(kind: Kind) -> String {
    let root = if kind.group().is_empty() {
        "api"
    } else {
        "apis"
    };
    format!("/{root}/{}", kind.api_version)
}

fn collection_path(kind: Kind, namespace: &str) -> String {
    let scope = if namespace.is_empty() || !kind.is_namespaced() {
        String::new()
    } else {
        format!("/namespaces/{}", encode(namespace))
    };
    format!("{}{scope}/{}", group_version_path(kind), kind.plural)
}

/// `httproute/web in namespace "shop"`
pub(super) fn describe(namespace: &str, query: &Query) -> String {
    let namespace = query.namespace_or(namespace);
    let what = match &query.scope {
        Scope::Name(name) => query.kind.title(name),
        Scope::Labels(_) => query.title(),
    };
    if namespace.is_empty() {
        format!("{what} in all namespaces")
    } else {
        format!("{what} in namespace {namespace:?}")
    }
}

/// Whether the request changes nothing: a GET, a review of who we are or what we may do, or a dry
/// run.
fn is_read(method: &Method, path: &str) -> bool {
    let is_review = *method == Method::POST && path.ends_with("reviews");
    *method == Method::GET || is_review || path.ends_with(DRY_RUN)
}

/// How long a server that is busy or starting asks us to wait.
fn retry_after<B>(reply: &Response<B>) -> Option<Duration> {
    let code = reply.status();
    if code != StatusCode::TOO_MANY_REQUESTS && !code.is_server_error() {
        return None;
    }
    let seconds = reply.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

/// One page of a list. Its items stay text until each is trimmed: parsed all at once, a page of
/// pods would take ten times the memory.
#[derive(serde::Deserialize)]
struct Page<'a> {
    #[serde(default)]
    metadata: Value,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl Cluster {
    /// Sends no request, but may run a credential plugin. `timeout` is each request's deadline.
    pub fn new(config: kube::Config, context: &str, timeout: Duration) -> Result<Self, String> {
        let client = renewal::client(config.clone(), timeout);
        let client = client.map_err(|error| root_cause(&*error))?;
        Ok(Self::with_client(client, &config, context, timeout))
    }

    /// Like [`Self::new`], but a credential plugin runs on a thread of its own. While it waits for
    /// a login, the work on other clusters goes on.
    pub async fn new_in_background(
        config: kube::Config,
        context: &str,
        timeout: Duration,
    ) -> Result<Self, String> {
        let for_thread = config.clone();
        let client = tokio::task::spawn_blocking(move || renewal::client(for_thread, timeout))
            .await
            .map_err(|error| error.to_string())?
            .map_err(|error| root_cause(&*error))?;
        Ok(Self::with_client(client, &config, context, timeout))
    }

    fn with_client(
        client: kube::Client,
        config: &kube::Config,
        context: &str,
        timeout: Duration,
    ) -> Self {
        let server = without_userinfo(config.cluster_url.to_string().trim_end_matches('/'));
        let namespace = config.default_namespace.as_str().into();
        Self {
            client: request_log::wrap(client),
            server: server.into(),
            context: context.into(),
            namespace,
            timeout,
            max_retries: MAX_RETRIES,
            place: Rc::default(),
            person: None,
            change: None,
            outbound: Rc::default(),
            checks_namespace: None,
            is_inside: false,
            backends: &Backend::BOTH,
            started: Instant::now(),
            pool: Rc::default(),
            read_limit: Rc::default(),
            skew: Rc::default(),
            resolved: Rc::default(),
            memo: None,
        }
    }

    /// The one in force. None also for someone who may not read it.
    pub async fn freeze(&self, namespace: &str) -> Result<Option<Freeze>, ApiError> {
        let stored = match self.get(namespace, &Freeze::query()).await {
            Err(error) if error.fault == Fault::Forbidden => None,
            stored => stored?,
        };
        Ok(stored.and_then(|it| Freeze::in_force(&it, self.now().wall)))
    }

    /// Where a command about a Rollout of this namespace has to be aimed.
    pub fn place_of(&self, namespace: &str) -> Place {
        Place {
            namespace: Some(namespace.to_owned()),
            ..(*self.place).clone()
        }
    }

    /// The same connection, for a caller that must not be kept waiting and tries again by itself.
    pub fn without_retries(&self) -> Self {
        Self {
            max_retries: 0,
            ..self.clone()
        }
    }

    /// Sends one request, and returns the body of the reply. `attempt` completes "cannot ..." in
    /// the error.
    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        attempt: impl Fn() -> String,
    ) -> Result<Vec<u8>, ApiError> {
        let content_type = match body {
            _ if method != Method::PATCH => "application/json",
            Some(Value::Array(_)) => "application/json-patch+json",
            _ => "application/merge-patch+json",
        };
        let mut retries = if is_read(&method, path) {
            self.max_retries
        } else {
            0
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, content_type)
            .body(
                body.map(|it| it.to_string().into_bytes())
                    .unwrap_or_default(),
            );
        let started = Instant::now();
        let exchange = async {
            let request = request.map_err(kube::Error::HttpError)?;
            let reply = loop {
                let reply = self.client.send(request.clone().map(Into::into)).await?;
                let time_left = self.timeout.saturating_sub(started.elapsed());
                match retry_after(&reply) {
                    Some(delay) if retries > 0 && delay < time_left => {
                        tokio::time::sleep(delay).await
                    }
                    _ => break reply,
                }
                retries -= 1;
            };
            self.update_skew(reply.headers());
            let code = reply.status();
            let body = Vec::from(reply.into_body().collect_bytes().await?);
            if code.is_success() {
                return Ok(body);
            }
            let status: Status = serde_json::from_slice(&body).unwrap_or_default();
            Err(kube::Error::Api(Box::new(Status {
                code: code.as_u16(),
                ..status
            })))
        };
        match tokio::time::timeout(self.timeout, exchange).await {
            Ok(reply) => reply.map_err(|error| ApiError::new(attempt(), &self.server, &error)),
            Err(_) => {
                let cause = format!(
                    "the API server at {} did not answer within {:?}",
                    self.server, self.timeout
                );
                Err(ApiError {
                    fault: Fault::Unknown,
                    attempt: attempt(),
                    cause,
                })
            }
        }
    }

    /// Like [`Self::send`], with the reply parsed as JSON.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        attempt: impl Fn() -> String,
    ) -> Result<Value, ApiError> {
        let reply = self.send(method, path, body, &attempt).await?;
        serde_json::from_slice(&reply).map_err(|_| self.unparsable_reply(attempt()))
    }

    fn unparsable_reply(&self, attempt: String) -> ApiError {
        let cause = format!("{} does not answer as a Kubernetes API server", self.server);
        ApiError {
            fault: Fault::Unknown,
            attempt,
            cause,
        }
    }

    fn update_skew(&self, headers: &http::HeaderMap) {
        let date = headers
            .get(header::DATE)
            .and_then(|it| DateTime::parse_from_rfc2822(it.to_str().ok()?).ok());
        if let Some(skew) = date.map(|date| date.with_timezone(&Utc) - Utc::now()) {
            // The header has only whole seconds, so a small difference means nothing.
            self.skew.set(if skew.abs() > TimeDelta::seconds(2) {
                skew
            } else {
                TimeDelta::zero()
            });
        }
    }

    /// The name that the API server knows the caller by, or else the local user's.
    pub async fn user(&self) -> String {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let reply = self
            .call(
                Method::POST,
                "/apis/authentication.k8s.io/v1/selfsubjectreviews",
                Some(&review),
                String::new,
            )
            .await;
        let known = reply.ok().and_then(|it| {
            it["status"]["userInfo"]["username"]
                .as_str()
                .map(str::to_owned)
        });
        let local = || {
            ["USER", "USERNAME"]
                .into_iter()
                .find_map(|name| std::env::var(name).ok())
        };
        crate::api::clip(&known.or_else(local).unwrap_or_else(|| "someone".to_owned()))
    }

    /// The end of a container's log, or with `previous` that of its run before the last restart.
    pub async fn log(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        previous: bool,
    ) -> Result<String, ApiError> {
        let path = format!(
            "{}/{}/log?container={}&previous={previous}&{LOG_LIMITS}",
            collection_path(Kind::POD, namespace),
            encode(pod),
            encode(container)
        );
        let log = self
            .send(Method::GET, &path, None, || {
                format!("read the log of pod/{pod}")
            })
            .await?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    /// The Events about the objects that have had this kind and name. One page is enough: repeats
    /// are folded into one Event, and the kubelet limits how many it writes.
    pub async fn events(
        &self,
        namespace: &str,
        kind: Kind,
        name: &str,
    ) -> Result<Vec<Event>, ApiError> {
        let about = format!(
            "involvedObject.kind={},involvedObject.name={name}",
            kind.name
        );
        let events = collection_path(Kind::EVENT, namespace);
        let path = format!(
            "{events}?limit={PAGE_SIZE}&fieldSelector={}",
            encode(&about)
        );
        let attempt = || format!("list the events of {}", kind.title(name));
        let page = self.call(Method::GET, &path, None, attempt).await?;
        Ok(items(&page["items"]).iter().map(Event::new).collect())
    }

    /// A dry run: returns what the API server would store, and stores nothing.
    pub async fn dry_run(&self, namespace: &str, write: &Write) -> Result<Object, ApiError> {
        self.send_write(namespace, write, DRY_RUN).await
    }

    async fn send_write(
        &self,
        namespace: &str,
        write: &Write,
        parameters: &str,
    ) -> Result<Object, ApiError> {
        let namespace = write.namespace.as_deref().unwrap_or(namespace);
        let collection = collection_path(self.resolve(write.kind).await?, namespace);
        let manager = format!("?fieldManager={}{parameters}", marks::FIELD_MANAGER);
        let path = format!("{collection}/{}", encode(&write.name));
        let options;
        let (verb, method, path, body) = match &write.change {
            Change::Create(object) => ("create", Method::POST, collection + &manager, object),
            Change::Patch(patch) => ("update", Method::PATCH, path + &manager, patch),
            Change::Status(object) => (
                "update the status of",
                Method::PUT,
                path + "/status" + &manager,
                object,
            ),
            Change::Delete {
                uid,
                resource_version,
            } => {
                options = json!({
                    "propagationPolicy": "Background",
                    "preconditions": {"uid": uid, "resourceVersion": resource_version},
                });
                ("delete", Method::DELETE, path, &options)
            }
            Change::Evict {
                uid,
                resource_version,
            } => {
                let preconditions = json!({"uid": uid, "resourceVersion": resource_version});
                options = json!({
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": write.name},
                    "deleteOptions": {"preconditions": preconditions},
                });
                ("evict", Method::POST, path + "/eviction", &options)
            }
        };
        let title = write.kind.title(&write.name);
        let attempt = || format!("{verb} {title} in namespace {namespace:?}");
        let mut reply = self.call(method, &path, Some(body), attempt).await;
        if let (Err(error), Some(patch)) = (&reply, &write.despite_status)
            && error.fault == Fault::Conflict
        {
            match self.call(Method::PATCH, &path, Some(patch), attempt).await {
                // One of its tests has failed, so the conflict stands.
                Err(error) if error.fault == Fault::Refused => {}
                second => reply = second,
            }
        }
        match reply {
            Ok(stored) if write.namespace.is_some() => {
                Ok(project(write.kind, stored).into_foreign())
            }
            Ok(stored) => Ok(project(write.kind, stored)),
            Err(error) if write.kind == Kind::SECRET => Err(error.without_values_of(body)),
            Err(error) => Err(error),
        }
    }

    async fn read_live(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        let fetch = || self.fetch(namespace, query);
        let mut found = self.read_limit.in_turn(fetch).await;
        if found.as_ref().is_err_and(|it| it.fault == Fault::NotFound)
            && self.fall_back_to_older_version(query.kind).await?
        {
            found = self.read_limit.in_turn(fetch).await;
        }
        match found {
            Err(error) if self.counts_as_empty(&error, query.kind).await => Ok(Vec::new()),
            found => Ok(found?.into_iter().map(|it| query.found(it)).collect()),
        }
    }

    async fn fetch(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        let collection = collection_path(self.resolve(query.kind).await?, namespace);
        match &query.scope {
            Scope::Labels(selector) => {
                let selector = encode(selector);
                let path = format!("{collection}?limit={PAGE_SIZE}&labelSelector={selector}");
                self.list(namespace, query, &path).await
            }
            Scope::Name(name) => {
                let path = format!("{collection}/{}", encode(name));
                let attempt = || format!("read {}", describe(namespace, query));
                let reply = self.send(Method::GET, &path, None, attempt).await?;
                Ok(vec![
                    self.pool
                        .parse(query.kind, &reply)
                        .map_err(|_| self.unparsable_reply(attempt()))?,
                ])
            }
        }
    }

    async fn list(
        &self,
        namespace: &str,
        query: &Query,
        base: &str,
    ) -> Result<Vec<Object>, ApiError> {
        let mut objects = Vec::new();
        let mut path = base.to_owned();
        loop {
            let attempt = || format!("list {}", describe(namespace, query));
            let reply = self.send(Method::GET, &path, None, attempt).await?;
            let page: Page =
                serde_json::from_slice(&reply).map_err(|_| self.unparsable_reply(attempt()))?;
            for item in page.items.unwrap_or_default() {
                objects.push(
                    self.pool
                        .parse(query.kind, item.get().as_bytes())
                        .map_err(|_| self.unparsable_reply(attempt()))?,
                );
            }
            match text(&page.metadata["continue"]) {
                "" => return Ok(objects),
                token => path = format!("{base}&continue={}", encode(token)),
            }
        }
    }
}

impl Api for Cluster {
    fn backends(&self) -> &[Backend] {
        self.backends
    }

    fn now(&self) -> Now {
        let wall = Utc::now();
        Now {
            wall: wall.checked_add_signed(self.skew.get()).unwrap_or(wall),
            tick: self.started.elapsed(),
        }
    }

    async fn read(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        let namespace = query.namespace_or(namespace);
        let Some(memo) = &self.memo else {
            return self.read_live(namespace, query).await;
        };
        let key = (namespace.to_owned(), query.clone());
        if let Some(known) = memo.answers.borrow().get(&key) {
            return Ok(known.clone());
        }
        let found = self.read_live(namespace, query).await?;
        memo.answers.borrow_mut().insert(key, found.clone());
        Ok(found)
    }

    async fn write(&self, namespace: &str, write: &Write) -> Result<Object, ApiError> {
        self.send_write(namespace, write, "").await
    }
}
