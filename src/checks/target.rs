//! Resolves an endpoint and its Secret into a URL that is allowed, and the credentials to send to
//! it. No message from here contains a value of the Secret.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::{
    api::Endpoint,
    cluster::{Api, Cluster, outbound},
    model::{Kind, Query, json::*, marks},
};

/// What a request goes to. The flag `--prometheus` redirects only Prometheus's.
#[derive(Clone, Copy, PartialEq)]
pub enum Receiver {
    Prometheus,
    Other,
}

/// Where a request goes, and with which credentials.
pub struct Target {
    pub url: Url,
    /// How messages name it: the URL's origin, or the Secret that has the URL.
    pub title: String,
    pub headers: HeaderMap,
    /// The Secret's `ca.crt`. If set, no other certificate authority is trusted.
    pub ca_certificate: Option<Vec<u8>>,
    pub receiver: Receiver,
    /// It is a Service, and we are outside its cluster, so requests go through the API server.
    pub proxied: bool,
    /// What [`Self::redact`] removes, longest first.
    secrets: Vec<String>,
}

/// The keys and values of a Secret.
type SecretData = BTreeMap<String, String>;

async fn read_secret(cluster: &Cluster, namespace: &str, name: &str) -> Result<SecretData, String> {
    let secret = cluster
        .get(namespace, &Query::named(Kind::SECRET, name))
        .await
        .map_err(|it| it.to_string())?;
    let secret = secret.ok_or(format!("secret/{name} does not exist"))?;
    // Without this opt-in, anyone who can write a Rollout could have any Secret sent to them.
    if secret.label(marks::USE) != Some("true") {
        return Err(format!(
            "secret/{name} may be used only with the label {}=true",
            marks::USE
        ));
    }
    let decoded = |(key, value): (&String, &serde_json::Value)| {
        Some((
            key.clone(),
            String::from_utf8(STANDARD.decode(text(value)).ok()?)
                .ok()?
                .trim()
                .to_owned(),
        ))
    };
    Ok(entries(&secret["data"]).filter_map(decoded).collect())
}

fn parse(url: &str) -> Option<Url> {
    Url::parse(url)
        .ok()
        .filter(|it| ["http", "https"].contains(&it.scheme()) && it.has_host())
}

/// The title and the URL of an endpoint, from the Rollout or else from its Secret.
fn choose_url(
    endpoint: &Endpoint,
    data: &SecretData,
    from_flag: Option<Url>,
) -> Result<(String, Url), String> {
    let secret = format!("secret/{}", endpoint.secret.as_deref().unwrap_or_default());
    let from_secret = data
        .get("url")
        .or(data.get("address"))
        .map(|it| parse(it).ok_or(format!("the url in {secret} is not an http or https URL")))
        .transpose()?;
    let from_rollout = endpoint
        .url
        .as_ref()
        .map(|it| parse(it).ok_or(format!("{it:?} is not an http or https URL")))
        .transpose()?;
    match (from_flag, from_rollout, from_secret) {
        (None, Some(url), Some(prefix)) if !outbound::is_under(&url, &prefix) => Err(format!(
            "{secret} has a url, and its credentials go nowhere else"
        )),
        (Some(url), ..) | (None, Some(url), _) => Ok((url.origin().ascii_serialization(), url)),
        (None, None, Some(url)) => Ok((format!("the url in {secret}"), url)),
        (None, None, None) => Err(format!("{secret} has no key named url")),
    }
}

/// Of two headers with one name, the later counts.
fn header_map<'a>(
    headers: impl Iterator<Item = (&'a str, &'a String)>,
) -> Result<HeaderMap, String> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            return Err(format!(
                "the header {name:?} has characters that a header cannot have"
            ));
        };
        map.insert(name, value);
    }
    Ok(map)
}

/// The parts of a URL that may be a credential, as the path of a Slack webhook is.
fn credentials_in(url: &Url) -> Vec<String> {
    let mut parts = vec![url.path().to_owned()];
    parts.extend(url.query().map(str::to_owned));
    if !url.username().is_empty() || url.password().is_some() {
        let [user, password] = [url.username(), url.password().unwrap_or_default()]
            .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
        parts.extend([
            STANDARD.encode(format!("{user}:{password}")),
            user,
            password,
        ]);
    }
    parts
}

impl Target {
    /// Reads the endpoint's Secret, and checks that the request is allowed. It sends nothing to the
    /// endpoint.
    pub async fn resolve(
        cluster: &Cluster,
        namespace: &str,
        endpoint: &Endpoint,
        receiver: Receiver,
    ) -> Result<Self, String> {
        let data = match &endpoint.secret {
            Some(name) => read_secret(cluster, namespace, name).await?,
            None => SecretData::new(),
        };
        let from_flag = match receiver {
            Receiver::Prometheus => cluster.outbound.prometheus.clone(),
            Receiver::Other => None,
        };
        let by_flag = from_flag.is_some();
        let (title, url) = choose_url(endpoint, &data, from_flag)?;
        if !by_flag && !cluster.outbound.allows(&url) {
            return Err(format!(
                "{title} is not on this driver's list; add it with --allow-url"
            ));
        }

        let basic = data.get("username").map(|user| {
            STANDARD.encode(format!(
                "{user}:{}",
                data.get("password").map_or("", |it| it)
            ))
        });
        let authorization = data
            .get("token")
            .map(|it| format!("Bearer {it}"))
            .or(basic.as_ref().map(|it| format!("Basic {it}")));
        let secret_headers: Vec<(&str, &String)> = data
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix("header.")?, value)))
            .chain(authorization.iter().map(|it| (AUTHORIZATION.as_str(), it)))
            .collect();
        let own_headers = endpoint
            .headers
            .iter()
            .map(|(name, value)| (&**name, value));
        let headers = header_map(own_headers.chain(secret_headers.iter().copied()))?;
        let ca_certificate = data.get("ca.crt").map(|it| it.clone().into_bytes());
        let proxied = !by_flag && !cluster.is_inside && outbound::service_of(&url).is_some();
        let has_credentials = !secret_headers.is_empty() || !url.username().is_empty();
        if proxied && (has_credentials || ca_certificate.is_some()) {
            let advice = match receiver {
                Receiver::Prometheus => "forward a port to it, and pass --prometheus URL",
                Receiver::Other => "use a URL that can be reached from here",
            };
            return Err(format!(
                "{title} is reached through the API server's proxy, which drops credentials and \
                 checks no certificate; {advice}"
            ));
        }
        let mut secrets: Vec<String> = data.into_values().chain(basic).collect();
        secrets.extend(credentials_in(&url));
        if endpoint.url.is_none() && !by_flag {
            // The URL came from the Secret, so even its host is a secret.
            secrets.extend(url.host_str().map(str::to_owned));
        }
        secrets.retain(|it| it.len() > 3);
        secrets.sort_by_key(|it| std::cmp::Reverse(it.len()));
        Ok(Self {
            url,
            title,
            headers,
            ca_certificate,
            receiver,
            proxied,
            secrets,
        })
    }

    /// Removes credentials from a reply or an error, which may repeat what was sent.
    pub fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| {
            text.replace(secret, "[secret]")
        })
    }
}
