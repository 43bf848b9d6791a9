//! The real API server. Every call has a deadline, and none is repeated here.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use chrono::{DateTime, TimeDelta, Utc};
use http::{Method, Request, header};
use kube::core::Status;
use serde_json::{Value, json, value::RawValue};

use super::{Api, ApiError, Fault, pool::Pool, projection::project, store::Backend};
use crate::model::{Change, Kind, Now, Object, Query, Scope, Write, json::*, marks};

const PAGE: &str = "250";
const LOG_LIMITS: &str = "tailLines=500&limitBytes=524288";

#[derive(Clone)]
pub struct Cluster {
    pub(super) client: kube::Client,
    pub(super) server: Rc<str>,
    /// The kubeconfig context, for people.
    pub context: Rc<str>,
    /// From `-n`, or else the context.
    pub namespace: Rc<str>,
    pub outbound: Rc<super::outbound::Outbound>,
    /// We run in one of its pods, and can reach its Services.
    pub is_inside: bool,
    pub backends: &'static [Backend],
    pub(super) pool: Rc<Pool>,
    timeout: Duration,
    started: Instant,
    /// The API server's clock less ours. All drivers tell time by the server's, so theirs may differ.
    skew: Rc<Cell<TimeDelta>>,
    resolved: Rc<RefCell<BTreeMap<Kind, Kind>>>,
}

fn encode(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn collection(kind: Kind, namespace: &str) -> String {
    let root = if kind.group().is_empty() {
        "api"
    } else {
        "apis"
    };
    let scope = if namespace.is_empty() || !kind.is_namespaced() {
        String::new()
    } else {
        format!("/namespaces/{}", encode(namespace))
    };
    format!("/{root}/{}{scope}/{}", kind.api_version, kind.plural)
}

/// `httproute/web in namespace "shop"`
pub(super) fn describe(namespace: &str, query: &Query) -> String {
    let what = query.title();
    if namespace.is_empty() {
        format!("{what} in all namespaces")
    } else {
        format!("{what} in namespace {namespace:?}")
    }
}

/// Items stay text until each is cut down. Parsed whole, a page of pods would take ten times the memory.
#[derive(serde::Deserialize)]
struct Page<'a> {
    #[serde(default)]
    metadata: Value,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl Cluster {
    pub(super) fn new(
        client: kube::Client,
        server: String,
        context: String,
        namespace: String,
        timeout: Duration,
    ) -> Self {
        let (server, context, namespace) = (server.into(), context.into(), namespace.into());
        Self {
            client,
            server,
            context,
            namespace,
            timeout,
            outbound: Rc::default(),
            is_inside: false,
            backends: &Backend::BOTH,
            started: Instant::now(),
            pool: Rc::default(),
            skew: Rc::default(),
            resolved: Rc::default(),
        }
    }

    /// One request, and the body of its reply. `attempt` words the error.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        attempt: impl Fn() -> String,
    ) -> Result<Vec<u8>, ApiError> {
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, content_type);
        let request = request.body(
            body.map(|it| it.to_string().into_bytes())
                .unwrap_or_default()
                .into(),
        );
        let exchange = async {
            let reply = self
                .client
                .send(request.map_err(kube::Error::HttpError)?)
                .await?;
            self.set_clock(reply.headers());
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

    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        attempt: impl Fn() -> String,
    ) -> Result<Value, ApiError> {
        let reply = self.send(method, path, body, &attempt).await?;
        serde_json::from_slice(&reply).map_err(|_| self.garbled(attempt()))
    }

    fn garbled(&self, attempt: String) -> ApiError {
        let cause = format!("{} does not answer as a Kubernetes API server", self.server);
        ApiError {
            fault: Fault::Unknown,
            attempt,
            cause,
        }
    }

    fn set_clock(&self, headers: &http::HeaderMap) {
        let date = headers
            .get(header::DATE)
            .and_then(|it| DateTime::parse_from_rfc2822(it.to_str().ok()?).ok());
        if let Some(skew) = date.map(|date| date.with_timezone(&Utc) - Utc::now()) {
            // The header counts whole seconds.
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
            collection(Kind::POD, namespace),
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

    /// RBAC denies a kind that is not installed too, so only discovery can tell the two apart.
    pub async fn serves(&self, kind: Kind) -> Result<bool, ApiError> {
        for version in [kind].into_iter().chain(kind.older_versions()) {
            if self.discover(version).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn discover(&self, kind: Kind) -> Result<Option<Kind>, ApiError> {
        let path = format!(
            "/{}/{}",
            if kind.group().is_empty() {
                "api"
            } else {
                "apis"
            },
            kind.api_version
        );
        let found = match self
            .call(Method::GET, &path, None, || {
                format!("discover {}", kind.api_version)
            })
            .await
        {
            Err(error) if error.fault == Fault::NotFound => return Ok(None),
            found => found?,
        };
        let resource = items(&found["resources"])
            .iter()
            .find(|it| it["kind"] == kind.name && !text(&it["name"]).contains('/'));
        Ok(resource.map(|it| kind.with_plural(text(&it["name"]))))
    }

    /// Fills in the plural of a custom kind. One that is not served is NotFound, and is asked for again next time.
    pub async fn resolve(&self, kind: Kind) -> Result<Kind, ApiError> {
        let known = self
            .resolved
            .borrow()
            .get(&kind)
            .copied()
            .or(Some(kind).filter(|it| !it.plural.is_empty()));
        if let Some(known) = known {
            return Ok(known);
        }
        let attempt = format!("find {} {}", kind.api_version, kind.name);
        let found = self.discover(kind).await?.ok_or(ApiError {
            fault: Fault::NotFound,
            attempt,
            cause: "the cluster does not serve it".to_owned(),
        })?;
        self.resolved.borrow_mut().insert(kind, found);
        Ok(found)
    }

    /// After a NotFound: whether the cluster serves the kind in an older version only, which is used from now on.
    /// Asking only then saves every other command a round trip.
    pub(super) async fn find_older(&self, kind: Kind) -> Result<bool, ApiError> {
        if kind.older_versions().next().is_none()
            || self.resolved.borrow().get(&kind) == Some(&kind)
        {
            return Ok(false);
        }
        for version in [kind].into_iter().chain(kind.older_versions()) {
            if self.discover(version).await?.is_some() {
                self.resolved.borrow_mut().insert(kind, version);
                return Ok(version != kind);
            }
        }
        Ok(false)
    }

    /// Whether a read of `kind` that failed so counts as having found nothing.
    pub(super) async fn is_absence(&self, error: &ApiError, kind: Kind) -> bool {
        match error.fault {
            Fault::Forbidden if kind == Kind::ROLLOUT => self.serves(kind).await == Ok(false),
            fault => fault == Fault::NotFound || (fault == Fault::Forbidden && kind.is_optional()),
        }
    }

    /// Where a new record goes.
    pub async fn home_for(
        &self,
        record: crate::api::Record,
    ) -> Result<crate::api::Record, ApiError> {
        Ok(crate::api::Record {
            resource: self.serves(Kind::ROLLOUT).await?.then(Default::default),
            ..record
        })
    }

    /// What the API server would store, and nothing is stored.
    pub async fn rehearse(&self, namespace: &str, write: &Write) -> Result<Object, ApiError> {
        self.request(namespace, write, "&dryRun=All").await
    }

    async fn request(
        &self,
        namespace: &str,
        write: &Write,
        parameters: &str,
    ) -> Result<Object, ApiError> {
        let (collection, manager) = (
            collection(self.resolve(write.kind).await?, namespace),
            format!("?fieldManager={}{parameters}", marks::FIELD_MANAGER),
        );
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
                options = json!({"propagationPolicy": "Background", "preconditions": {"uid": uid, "resourceVersion": resource_version}});
                ("delete", Method::DELETE, path, &options)
            }
            Change::Evict {
                uid,
                resource_version,
            } => {
                let delete =
                    json!({"preconditions": {"uid": uid, "resourceVersion": resource_version}});
                options = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": write.name}, "deleteOptions": delete});
                ("evict", Method::POST, path + "/eviction", &options)
            }
        };
        let attempt = || format!("{verb} {} in namespace {namespace:?}", write.title());
        Ok(project(
            write.kind,
            self.call(method, &path, Some(body), attempt).await?,
        ))
    }

    async fn fetch(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        let collection = collection(self.resolve(query.kind).await?, namespace);
        match &query.scope {
            Scope::Labels(selector) => {
                self.list(
                    namespace,
                    query,
                    &format!(
                        "{collection}?limit={PAGE}&labelSelector={}",
                        encode(selector)
                    ),
                )
                .await
            }
            Scope::Name(name) => {
                let path = format!("{collection}/{}", encode(name));
                let attempt = || format!("read {}", describe(namespace, query));
                let reply = self.send(Method::GET, &path, None, attempt).await?;
                Ok(vec![
                    self.pool
                        .parse(query.kind, &reply)
                        .map_err(|_| self.garbled(attempt()))?,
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
        let (mut objects, mut path) = (Vec::new(), base.to_owned());
        loop {
            let attempt = || format!("list {}", describe(namespace, query));
            let reply = self.send(Method::GET, &path, None, attempt).await?;
            let page: Page = serde_json::from_slice(&reply).map_err(|_| self.garbled(attempt()))?;
            for item in page.items.unwrap_or_default() {
                objects.push(
                    self.pool
                        .parse(query.kind, item.get().as_bytes())
                        .map_err(|_| self.garbled(attempt()))?,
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
        let mut found = self.fetch(namespace, query).await;
        if found.as_ref().is_err_and(|it| it.fault == Fault::NotFound)
            && self.find_older(query.kind).await?
        {
            found = self.fetch(namespace, query).await;
        }
        match found {
            Err(error) if self.is_absence(&error, query.kind).await => Ok(Vec::new()),
            found => found,
        }
    }

    async fn write(&self, namespace: &str, write: &Write) -> Result<Object, ApiError> {
        self.request(namespace, write, "").await
    }
}
