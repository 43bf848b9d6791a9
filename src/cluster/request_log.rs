//! The lines that `-v 6` adds: each request, with its outcome and its time. Never a header or a
//! body.

use std::time::Instant;

use http::{Method, Request};
use kube::client::Body;
use tower::service_fn;
use tracing::{Level, enabled, trace};

use super::error::root_cause;

/// Logs one request when it is dropped, so that one that timed out or was cancelled shows too.
pub struct RequestLog {
    method: Method,
    url: String,
    started: Instant,
    outcome: Result<u16, String>,
}

impl RequestLog {
    /// `url` is shown as it is, so it must hold no credential.
    pub fn start(method: &Method, url: &str) -> Self {
        Self {
            method: method.clone(),
            url: url.to_owned(),
            started: Instant::now(),
            outcome: Err("given up before an answer came".to_owned()),
        }
    }

    /// With the HTTP status, or with why there is none.
    pub fn finish(mut self, outcome: Result<u16, String>) {
        self.outcome = outcome;
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        trace!(
            method = %self.method,
            url = self.url,
            status = self.outcome.as_ref().ok(),
            error = self.outcome.as_ref().err(),
            took_ms = self.started.elapsed().as_millis(),
            "request"
        );
    }
}

/// An extension on a request whose path may hold a credential. Its sender logs it instead.
#[derive(Clone)]
pub(super) struct PrivatePath;

/// Makes the client log every request that it sends, those of kube's watcher included. The time is
/// that until the reply's headers arrive, as a watch's body goes on for a minute.
pub(super) fn wrap(client: kube::Client) -> kube::Client {
    if !enabled!(Level::TRACE) {
        return client;
    }
    let namespace = client.default_namespace().to_owned();
    let service = service_fn(move |request: Request<Body>| {
        let client = client.clone();
        async move {
            if request.extensions().get::<PrivatePath>().is_some() {
                return client.send(request).await;
            }
            // The URI is only a path here. The inner client adds the server and the credentials.
            let log = RequestLog::start(request.method(), &request.uri().to_string());
            let reply = client.send(request).await;
            log.finish(match &reply {
                Ok(reply) => Ok(reply.status().as_u16()),
                Err(error) => Err(root_cause(error)),
            });
            reply
        }
    });
    kube::Client::new(service, namespace)
}
