//! HTTP/2 to the API server, as kubectl speaks it.
//!
//! kube's own stack opens a connection for each watch and each request at once. Every one costs two round trips, and
//! with Nagle's algorithm left on, 40 ms more.

use std::{
    error::Error,
    io,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{Request, Response, Uri, uri::Scheme};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::Bytes;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{
        Builder, Client,
        connect::{Connection, HttpConnector},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneSyncService};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The API server allows 100. One more would wait for a watch to end, and so might a rollback.
const STREAMS_A_CONNECTION: usize = 80;
/// A connection that has been silent for this long is pinged. All requests would hang on a dead one.
const SILENCE: Duration = Duration::from_secs(5);
/// The server closes a connection after each 401, and passes over the other requests on it.
const MOST_CONNECTIONS_TRIED: usize = 16;

type Connector =
    BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<tokio::net::TcpStream>>, BoxError>;
type Pool = Client<Connector, Full<Bytes>>;

struct Transport {
    builder: Builder,
    /// It fails, and sets `is_http1`, on meeting a server that has no HTTP/2.
    connector: Connector,
    /// One connection each. Whoever has a stream on one holds a clone.
    lanes: Mutex<Vec<Arc<Pool>>>,
    is_http1: Arc<AtomicBool>,
    http1: Arc<Pool>,
}

/// `timeout` is how long the server may take over an answer.
pub fn client(mut config: kube::Config, timeout: Duration) -> Result<kube::Client, BoxError> {
    // The client would repeat writes for minutes, long after the decision behind them.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    if config.proxy_url.is_some() || config.cluster_url.scheme() != Some(&Scheme::HTTPS) {
        return Ok(config.try_into()?);
    }
    let auth = config.auth_layer()?;
    let transport = Arc::new(Transport::new(connector(&config)?, timeout));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(auth)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| transport.clone().send(request));
    Ok(kube::Client::new(service, config.default_namespace))
}

fn connector(config: &kube::Config) -> Result<Connector, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut tls = HttpsConnectorBuilder::new()
        .with_tls_config(config.rustls_client_config()?)
        .https_only();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let https = tls.enable_all_versions().wrap_connector(tcp);
    Ok(Connector::new(service_fn(move |uri| {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, https.clone().oneshot(uri));
        async {
            connecting
                .await
                .map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
        }
    })))
}

impl Transport {
    fn new(connector: Connector, timeout: Duration) -> Self {
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new());
        let http1 = Arc::new(builder.build(connector.clone()));
        // Told so beforehand, a pool lets the first requests share one handshake.
        builder.http2_only(true).pool_idle_timeout(None);
        builder
            .http2_keep_alive_interval(SILENCE)
            .http2_keep_alive_timeout(timeout.max(SILENCE));
        let is_http1 = Arc::new(AtomicBool::new(false));
        let found = is_http1.clone();
        let connector = Connector::new(connector.map_result(move |stream| match stream {
            Ok(stream) if !stream.connected().is_negotiated_h2() => {
                found.store(true, Ordering::Relaxed);
                Err("the server has no HTTP/2".into())
            }
            stream => stream,
        }));
        Self {
            builder,
            connector,
            lanes: Mutex::default(),
            is_http1,
            http1,
        }
    }

    fn lane(&self) -> Arc<Pool> {
        if self.is_http1.load(Ordering::Relaxed) {
            return self.http1.clone();
        }
        let mut lanes = self.lanes.lock().unwrap_or_else(PoisonError::into_inner);
        let free = lanes
            .iter()
            .find(|lane| Arc::strong_count(lane) <= STREAMS_A_CONNECTION)
            .cloned();
        free.unwrap_or_else(|| {
            lanes
                .push_mut(Arc::new(self.builder.build(self.connector.clone())))
                .clone()
        })
    }

    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, hyper::Error>>, BoxError> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, Full::new(body.collect_bytes().await?));
        let mut tried = 1;
        loop {
            let lane = self.lane();
            let error = match lane.request(request.clone()).await {
                Ok(reply) => {
                    let occupy = move |frame| {
                        let _for_as_long_as_the_body = &lane;
                        frame
                    };
                    return Ok(reply.map(|body| body.map_frame(occupy).boxed_unsync()));
                }
                Err(error) => error,
            };
            let falls_back =
                self.is_http1.load(Ordering::Relaxed) && !Arc::ptr_eq(&lane, &self.http1);
            let is_unsent = was_passed_over(&error) || (error.is_connect() && falls_back);
            if !is_unsent || tried == MOST_CONNECTIONS_TRIED {
                return Err(error.into());
            }
            tried += 1;
        }
    }
}

/// Whether the server has said that it did nothing with the request (RFC 9113, section 8.7).
fn was_passed_over(error: &(dyn Error + 'static)) -> bool {
    let cause = super::error::causes(error).find_map(|it| it.downcast_ref::<h2::Error>());
    cause
        .filter(|it| it.is_remote())
        .is_some_and(|it| match it.reason() {
            Some(h2::Reason::NO_ERROR) => it.is_go_away(),
            reason => reason == Some(h2::Reason::REFUSED_STREAM),
        })
}
