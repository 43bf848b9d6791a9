//! Sends one request to a URL that a Rollout names. It uses an HTTP client of its own, so that the
//! cluster's credentials cannot go there.

use std::{cell::RefCell, collections::BTreeMap};

use http::{HeaderValue, Method, header::CONTENT_TYPE};
use reqwest::{Certificate, Client, Url, redirect::Policy};
use serde_json::Value;

use super::{Receiver, Target};
use crate::cluster::{Cluster, RequestLog, outbound, root_cause};

const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_QUOTE_CHARS: usize = 200;

/// What to send to a [`Target`], which adds its own headers.
pub struct Request {
    pub method: Method,
    /// Replaces the target's URL.
    pub url: Option<Url>,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Request {
    pub fn json(body: &Value) -> Self {
        Self {
            method: Method::POST,
            url: None,
            content_type: "application/json",
            body: body.to_string().into_bytes(),
        }
    }
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

/// Makes text from the other side fit for a message: without secrets, on one line, and short.
pub fn quote(target: &Target, text: &str) -> String {
    target
        .redact(text)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(MAX_QUOTE_CHARS)
        .collect()
}

impl Reply {
    /// The status and the start of the body, for a message.
    pub fn summary(&self, target: &Target) -> String {
        let said = quote(target, &String::from_utf8_lossy(&self.body));
        format!(
            "{} answered {}{}{said}",
            target.title,
            self.status,
            if said.is_empty() { "" } else { ": " }
        )
    }
}

fn client(target: &Target) -> Result<Client, reqwest::Error> {
    thread_local! {
        /// Cached by (uses TLS, is local). Reading the system's certificates for each request would
        /// hold up the driver's loop.
        static CLIENTS: RefCell<BTreeMap<(bool, bool), Client>> = RefCell::default();
    }
    let host = target.url.host_str().unwrap_or_default();
    // Loopback and the cluster's Services are not reached through an HTTP proxy.
    let is_local = ["localhost", "[::1]"].contains(&host)
        || host
            .parse()
            .is_ok_and(|it: std::net::Ipv4Addr| it.is_loopback())
        || outbound::service_of(&target.url).is_some();
    let uses_tls = target.url.scheme() == "https";
    let key = (uses_tls, is_local);
    if target.ca_certificate.is_none()
        && let Some(cached) = CLIENTS.with_borrow(|it| it.get(&key).cloned())
    {
        return Ok(cached);
    }
    #[allow(
        deprecated,
        reason = "it is the cryptography that the Kubernetes client is built with"
    )]
    rustls::crypto::ring::default_provider()
        .install_default()
        .ok();
    let mut builder = Client::builder()
        .redirect(Policy::none())
        .pool_max_idle_per_host(0)
        .user_agent(concat!("kubectl-rollouts/", env!("CARGO_PKG_VERSION")));
    if is_local {
        builder = builder.no_proxy();
    }
    if let Some(pem) = &target.ca_certificate {
        return builder
            .tls_certs_only(Certificate::from_pem_bundle(pem)?)
            .build();
    }
    if !uses_tls {
        // Do not read the system's certificates for plain HTTP.
        builder = builder.tls_certs_only([]);
    }
    let client = builder.build()?;
    CLIENTS.with_borrow_mut(|it| it.insert(key, client.clone()));
    Ok(client)
}

async fn send_directly(
    target: &Target,
    request: http::Request<Vec<u8>>,
    url: Url,
) -> Result<Reply, reqwest::Error> {
    let (parts, body) = request.into_parts();
    let mut reply = client(target)?
        .request(parts.method, url)
        .headers(parts.headers)
        .body(body)
        .send()
        .await?;
    let mut body = Vec::new();
    while body.len() <= MAX_REPLY_BYTES
        && let Some(chunk) = reply.chunk().await?
    {
        body.extend(chunk);
    }
    Ok(Reply {
        status: reply.status().as_u16(),
        body,
    })
}

/// A redirect or an oversized reply is an error. There is no timeout here: the caller sets one.
pub async fn send(cluster: &Cluster, target: &Target, request: Request) -> Result<Reply, String> {
    let title = &target.title;
    let url = request.url.unwrap_or_else(|| target.url.clone());
    let mut message = http::Request::new(request.body);
    *message.method_mut() = request.method;
    *message.headers_mut() = target.headers.clone();
    message
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(request.content_type));
    // Only the title is logged, as any other part of the URL may be a credential.
    let log = RequestLog::start(message.method(), title);
    let reply = if target.proxied {
        let advice = match target.receiver {
            Receiver::Prometheus => "; --prometheus URL goes round it",
            Receiver::Other => "",
        };
        let reply = cluster
            .proxy(&url, message, MAX_REPLY_BYTES)
            .await
            .map(|(status, body)| Reply { status, body });
        reply.map_err(|why| {
            format!(
                "cannot reach {title} through the API server's proxy: {}{advice}",
                quote(target, &why)
            )
        })
    } else {
        let reply = send_directly(target, message, url).await;
        reply.map_err(|error| {
            format!(
                "cannot reach {title}: {}",
                quote(target, &root_cause(&error.without_url()))
            )
        })
    };
    log.finish(reply.as_ref().map(|it| it.status).map_err(String::clone));
    let reply = reply?;
    match reply.status {
        300..400 => Err(format!(
            "{title} answered {}, and redirects are not followed",
            reply.status
        )),
        _ if reply.body.len() > MAX_REPLY_BYTES => {
            Err(format!("{title} answered with more than 1 MiB"))
        }
        _ => Ok(reply),
    }
}
