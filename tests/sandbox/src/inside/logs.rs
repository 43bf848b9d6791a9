//! The kubelet's `containerLogs` endpoint, which the API server calls for `kubectl logs`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use http::{Response, Uri};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use super::behaviour::{Activity, Exit};
use super::pod::Container;
use super::{HOST, status};
use crate::{credentials, lock};

pub const PORT: u16 = 10250;

/// Every running pod's logs, by `namespace/name`.
#[derive(Clone, Default)]
pub struct Logs(Arc<Mutex<HashMap<String, Weak<PodLogs>>>>);

/// By container name.
#[derive(Default)]
pub struct PodLogs(Mutex<HashMap<String, Runs>>);

struct Runs {
    current: Option<Vec<String>>,
    previous: Option<Vec<String>>,
}

impl PodLogs {
    pub fn record(&self, container: &Container) {
        let run = |last: &str| {
            let starting = format!(
                "starting {} {}",
                container.name, container.behaviour.version
            );
            vec![starting, "reading the configuration".into(), last.into()]
        };
        let crashed = |exit: Exit| match exit.reason {
            "OOMKilled" => run("allocating the cache"),
            _ => run("fatal: cannot open the database"),
        };
        let previous = container.state.last.map(|(exit, ..)| crashed(exit));
        let current = status::has_run(container).then(|| match container.state.activity {
            Activity::Exited(exit, _) => crashed(exit),
            Activity::CrashBackOff => previous.clone().unwrap_or_default(),
            Activity::Ready => run("ready to serve"),
            Activity::Unready => run("not ready: waiting for the database"),
            Activity::Ended(Exit { code: 0, .. }, _) => run("done"),
            Activity::Ended(..) => run("fatal: a test has failed"),
            _ => run("warming up"),
        });
        lock(&self.0).insert(container.name.clone(), Runs { current, previous });
    }
}

impl Logs {
    /// Serves a pod's logs until the result is dropped.
    pub fn open(&self, namespace: &str, pod: &str) -> Arc<PodLogs> {
        let logs = Arc::default();
        let mut pods = lock(&self.0);
        pods.retain(|_, logs| logs.strong_count() > 0);
        pods.insert(format!("{namespace}/{pod}"), Arc::downgrade(&logs));
        logs
    }

    /// Listens with the API server's own certificate: it insists on TLS, but verifies no kubelet by default.
    pub async fn serve(&self, state: &Path) -> Result<()> {
        let tls = credentials::acceptor(state)?;
        let listener = TcpListener::bind((HOST, PORT)).await?;
        let logs = self.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, logs) = (tls.accept(stream), logs.clone());
                tokio::spawn(async move {
                    let service = service_fn(|request| {
                        let (code, body) = logs
                            .read(request.uri())
                            .map_or_else(|error| error, |log| (200, log));
                        std::future::ready(Response::builder().status(code).body(body))
                    });
                    if let Ok(stream) = handshake.await {
                        let _ = http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), service)
                            .await;
                    }
                });
            }
        });
        Ok(())
    }

    fn read(&self, uri: &Uri) -> Result<String, (u16, String)> {
        let missing = || (404, format!("{} does not exist", uri.path()));
        let parameter = |name| {
            uri.query()?
                .split('&')
                .find_map(|pair| pair.strip_prefix(name))
        };
        let target = uri.path().strip_prefix("/containerLogs/");
        let (pod, container) = target
            .and_then(|target| target.rsplit_once('/'))
            .ok_or_else(missing)?;
        let logs = lock(&self.0)
            .get(pod)
            .and_then(Weak::upgrade)
            .ok_or_else(missing)?;
        let containers = lock(&logs.0);
        let runs = containers.get(container).ok_or_else(missing)?;
        let (lines, absence) = match parameter("previous=") {
            Some("true") => (
                &runs.previous,
                format!("previous terminated container {container:?} not found"),
            ),
            _ => (
                &runs.current,
                format!("container {container:?} is waiting to start"),
            ),
        };
        let lines = lines.as_ref().ok_or((400, absence))?;
        let tail = parameter("tailLines=")
            .and_then(|count| count.parse().ok())
            .unwrap_or(usize::MAX);
        Ok(lines[lines.len().saturating_sub(tail)..].join("\n") + "\n")
    }
}
