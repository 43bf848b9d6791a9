//! One request to a place that a record names. It has its own client, which knows no cluster credentials.

use std::{cell::RefCell, collections::BTreeMap};

use http::{HeaderValue, Method, header::CONTENT_TYPE};
use reqwest::{Certificate, Client, Url, redirect::Policy};
use serde_json::Value;

use super::Target;
use crate::cluster::{Cluster, outbound, root_cause};

const LONGEST_REPLY: usize = 1 << 20;
const LONGEST_QUOTE: usize = 200;

pub struct Request {
    pub method: Method,
    /// In place of the target's.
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

pub fn quote(target: &Target, text: &str) -> String {
    target
        .redact(text)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(LONGEST_QUOTE)
        .collect()
}

impl Reply {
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
        /// Reading the system's certificates takes long enough to be felt in the driver's loop.
        static CLIENTS: RefCell<BTreeMap<(bool, bool), Client>> = RefCell::default();
    }
    let host = target.url.host_str().unwrap_or_default();
    let is_near = ["localhost", "[::1]"].contains(&host)
        || host
            .parse()
            .is_ok_and(|it: std::net::Ipv4Addr| it.is_loopback())
        || outbound::service_of(&target.url).is_some();
    let key = (target.url.scheme() == "https", is_near);
    if let Some(known) = CLIENTS
        .with_borrow(|it| it.get(&key).cloned())
        .filter(|_| target.authority.is_none())
    {
        return Ok(known);
    }
    #[allow(
        deprecated,
        reason = "it is the cryptography that the Kubernetes client is built with"
    )]
    rustls::crypto::ring::default_provider()
        .install_default()
        .ok();
    let builder = Client::builder()
        .redirect(Policy::none())
        .pool_max_idle_per_host(0);
    let builder = builder.user_agent(concat!("kubectl-rollouts/", env!("CARGO_PKG_VERSION")));
    let builder = if is_near { builder.no_proxy() } else { builder };
    if let Some(pem) = &target.authority {
        return builder
            .tls_certs_only(Certificate::from_pem_bundle(pem)?)
            .build();
    }
    let client = if key.0 {
        builder
    } else {
        builder.tls_certs_only([])
    }
    .build()?;
    CLIENTS.with_borrow_mut(|it| it.insert(key, client.clone()));
    Ok(client)
}

async fn directly(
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
    while body.len() <= LONGEST_REPLY
        && let Some(chunk) = reply.chunk().await?
    {
        body.extend(chunk);
    }
    Ok(Reply {
        status: reply.status().as_u16(),
        body,
    })
}

/// The caller sets the deadline.
pub async fn send(cluster: &Cluster, target: &Target, request: Request) -> Result<Reply, String> {
    let (title, url) = (
        &target.title,
        request.url.unwrap_or_else(|| target.url.clone()),
    );
    let mut message = http::Request::new(request.body);
    (*message.method_mut(), *message.headers_mut()) = (request.method, target.headers.clone());
    message
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(request.content_type));
    let reply = if target.proxied {
        let advice = if target.is_prometheus {
            "; --prometheus URL goes round it"
        } else {
            ""
        };
        let reply = cluster
            .proxy(&url, message, LONGEST_REPLY)
            .await
            .map(|(status, body)| Reply { status, body });
        reply.map_err(|why| {
            format!(
                "cannot reach {title} through the API server's proxy: {}{advice}",
                quote(target, &why)
            )
        })?
    } else {
        let reply = directly(target, message, url).await;
        reply.map_err(|error| {
            format!(
                "cannot reach {title}: {}",
                quote(target, &root_cause(&error.without_url()))
            )
        })?
    };
    match reply.status {
        300..400 => Err(format!(
            "{title} answered {}, and redirects are not followed",
            reply.status
        )),
        _ if reply.body.len() > LONGEST_REPLY => {
            Err(format!("{title} answered with more than 1 MiB"))
        }
        _ => Ok(reply),
    }
}
