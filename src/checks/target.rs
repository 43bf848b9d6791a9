//! Where a request may go, and the credentials that go with it. No value of a Secret leaves here in a message.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use reqwest::Url;

use crate::{
    api::Endpoint,
    cluster::{Api, Cluster, outbound},
    model::{Kind, Query, json::*, marks},
};

pub struct Target {
    pub url: Url,
    /// For messages.
    pub title: String,
    pub headers: HeaderMap,
    pub authority: Option<Vec<u8>>,
    pub is_prometheus: bool,
    /// It is reached through the API server.
    pub proxied: bool,
    secrets: Vec<String>,
}

async fn read_secret(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
) -> Result<BTreeMap<String, String>, String> {
    let secret = cluster
        .get(namespace, &Query::named(Kind::SECRET, name))
        .await
        .map_err(|it| it.to_string())?;
    let secret = secret.ok_or(format!("secret/{name} does not exist"))?;
    // Or whoever can write a record could have any Secret sent to them.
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

impl Target {
    pub async fn of(
        cluster: &Cluster,
        namespace: &str,
        endpoint: &Endpoint,
    ) -> Result<Self, String> {
        Self::new(cluster, namespace, endpoint, false).await
    }

    pub async fn of_prometheus(
        cluster: &Cluster,
        namespace: &str,
        endpoint: &Endpoint,
    ) -> Result<Self, String> {
        Self::new(cluster, namespace, endpoint, true).await
    }

    async fn new(
        cluster: &Cluster,
        namespace: &str,
        endpoint: &Endpoint,
        is_prometheus: bool,
    ) -> Result<Self, String> {
        let secret = format!("secret/{}", endpoint.secret.as_deref().unwrap_or_default());
        let data = match &endpoint.secret {
            Some(name) => read_secret(cluster, namespace, name).await?,
            None => BTreeMap::new(),
        };
        let kept = data.get("url").or(data.get("address"));
        let kept = kept
            .map(|it| parse(it).ok_or(format!("the url in {secret} is not an http or https URL")))
            .transpose()?;
        let stated = endpoint
            .url
            .as_ref()
            .map(|it| parse(it).ok_or(format!("{it:?} is not an http or https URL")))
            .transpose()?;
        let given = cluster
            .outbound
            .prometheus
            .clone()
            .filter(|_| is_prometheus);
        let by_flag = given.is_some();
        let (title, url) = match (given, stated, kept) {
            (None, Some(url), Some(kept)) if !outbound::is_under(&url, &kept) => {
                return Err(format!(
                    "{secret} has a url, and its credentials go nowhere else"
                ));
            }
            (Some(url), ..) | (None, Some(url), _) => (url.origin().ascii_serialization(), url),
            (None, None, Some(url)) => (format!("the url in {secret}"), url),
            (None, None, None) => return Err(format!("{secret} has no key named url")),
        };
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
        let of_secret: Vec<(&str, &String)> = (data
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix("header.")?, value))))
        .chain(authorization.iter().map(|it| (AUTHORIZATION.as_str(), it)))
        .collect();
        let mut headers = HeaderMap::new();
        for (name, value) in endpoint
            .headers
            .iter()
            .map(|(name, value)| (&**name, value))
            .chain(of_secret.iter().copied())
        {
            let header = HeaderName::try_from(name)
                .ok()
                .zip(HeaderValue::try_from(value).ok());
            let (name, value) = header.ok_or(format!(
                "the header {name:?} has characters that a header cannot have"
            ))?;
            headers.insert(name, value);
        }
        let authority = data.get("ca.crt").map(|it| it.clone().into_bytes());
        let proxied = !by_flag && !cluster.is_inside && outbound::service_of(&url).is_some();
        if proxied && (!of_secret.is_empty() || authority.is_some() || !url.username().is_empty()) {
            let advice = match is_prometheus {
                true => "forward a port to it, and pass --prometheus URL",
                false => "use a URL that can be reached from here",
            };
            return Err(format!(
                "{title} is reached through the API server's proxy, which drops credentials and checks no certificate; {advice}"
            ));
        }
        let mut secrets: Vec<String> = data.into_values().chain(basic).collect();
        if endpoint.url.is_none() && !by_flag {
            secrets.extend(
                [
                    url.path(),
                    url.query().unwrap_or_default(),
                    url.host_str().unwrap_or_default(),
                ]
                .map(str::to_owned),
            );
        }
        secrets.retain(|it| it.len() > 3);
        secrets.sort_by_key(|it| std::cmp::Reverse(it.len()));
        Ok(Self {
            url,
            title,
            headers,
            authority,
            is_prometheus,
            proxied,
            secrets,
        })
    }

    /// For what the other side said, which may repeat what it was sent.
    pub fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| {
            text.replace(secret, "[secret]")
        })
    }
}
