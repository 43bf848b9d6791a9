//! The HTTP listener for the kubelet's probes and Prometheus's scrapes. It changes nothing.

use std::{net::SocketAddr, time::Duration};

use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
};

/// At this many, all open connections are closed. Slow clients can then neither use up the
/// process's file descriptors nor keep a new probe out.
const MAX_CONNECTIONS: usize = 128;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Health,
    Readiness,
    Metrics,
}

/// A request that waits for the controller's main loop to answer it.
pub struct PendingRequest {
    pub endpoint: Endpoint,
    /// An error is a 503.
    pub reply: oneshot::Sender<Result<String, &'static str>>,
}

/// Dropping it closes the port.
pub struct Server {
    pub address: SocketAddr,
    requests: mpsc::UnboundedReceiver<PendingRequest>,
    _accepting: JoinSet<()>,
}

impl Server {
    pub async fn listen(address: &str) -> std::io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        let (sender, requests) = mpsc::unbounded_channel();
        let mut accepting = JoinSet::new();
        accepting.spawn_local(accept(listener, sender));
        Ok(Self {
            address,
            requests,
            _accepting: accepting,
        })
    }

    pub async fn next(&mut self) -> PendingRequest {
        match self.requests.recv().await {
            Some(request) => request,
            None => std::future::pending().await,
        }
    }
}

async fn accept(listener: TcpListener, requests: mpsc::UnboundedSender<PendingRequest>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely we are out of file descriptors. Do not spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.abort_all();
        }
        let requests = requests.clone();
        let service = service_fn(move |request| respond(request, requests.clone()));
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn_local(tokio::time::timeout(EXCHANGE_TIMEOUT, exchange));
    }
}

async fn respond<B>(
    request: Request<B>,
    requests: mpsc::UnboundedSender<PendingRequest>,
) -> http::Result<Response<String>> {
    let endpoint = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/healthz") => Endpoint::Health,
        (&Method::GET | &Method::HEAD, "/readyz") => Endpoint::Readiness,
        (&Method::GET | &Method::HEAD, "/metrics") => Endpoint::Metrics,
        _ => {
            return Response::builder()
                .status(StatusCode::NOT_FOUND)
                .body("there are /healthz, /readyz and /metrics\n".to_owned());
        }
    };
    let (reply, answer) = oneshot::channel();
    requests.send(PendingRequest { endpoint, reply }).ok();
    let format = if endpoint == Endpoint::Metrics {
        "application/openmetrics-text; version=1.0.0; charset=utf-8"
    } else {
        "text/plain"
    };
    match answer.await.unwrap_or(Err("stopping\n")) {
        Ok(text) => Response::builder().header(CONTENT_TYPE, format).body(text),
        Err(why) => Response::builder()
            .status(StatusCode::SERVICE_UNAVAILABLE)
            .body(why.to_owned()),
    }
}
