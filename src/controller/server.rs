//! The listener for probes and scrapes. It only reads.

use std::{net::SocketAddr, time::Duration};

use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
};

/// A client that dawdles must not use up the process's descriptors, or keep a probe out.
const MOST_CONNECTIONS: usize = 128;
const LONGEST_EXCHANGE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Page {
    Health,
    Readiness,
    Metrics,
}

pub struct Question {
    pub page: Page,
    /// An error is a 503.
    pub reply: oneshot::Sender<Result<String, &'static str>>,
}

/// Dropping it closes the port.
pub struct Server {
    pub address: SocketAddr,
    questions: mpsc::UnboundedReceiver<Question>,
    _accepting: JoinSet<()>,
}

impl Server {
    pub async fn listen(address: &str) -> std::io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let (address, (sender, questions), mut accepting) = (
            listener.local_addr()?,
            mpsc::unbounded_channel(),
            JoinSet::new(),
        );
        accepting.spawn_local(accept(listener, sender));
        Ok(Self {
            address,
            questions,
            _accepting: accepting,
        })
    }

    pub async fn next(&mut self) -> Question {
        match self.questions.recv().await {
            Some(question) => question,
            None => std::future::pending().await,
        }
    }
}

async fn accept(listener: TcpListener, questions: mpsc::UnboundedSender<Question>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.abort_all();
        }
        let questions = questions.clone();
        let service = service_fn(move |request| respond(request, questions.clone()));
        let exchange = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn_local(tokio::time::timeout(LONGEST_EXCHANGE, exchange));
    }
}

async fn respond<B>(
    request: Request<B>,
    questions: mpsc::UnboundedSender<Question>,
) -> http::Result<Response<String>> {
    let page = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/healthz") => Page::Health,
        (&Method::GET | &Method::HEAD, "/readyz") => Page::Readiness,
        (&Method::GET | &Method::HEAD, "/metrics") => Page::Metrics,
        _ => {
            return Response::builder()
                .status(StatusCode::NOT_FOUND)
                .body("there are /healthz, /readyz and /metrics\n".to_owned());
        }
    };
    let (reply, answer) = oneshot::channel();
    questions.send(Question { page, reply }).ok();
    let format = if page == Page::Metrics {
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
