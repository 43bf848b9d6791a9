//! Calls to places that a record names: which are allowed, and the way to a Service from outside its cluster.

use http_body_util::BodyExt;
use reqwest::Url;
use serde_json::Value;

use super::{Cluster, root_cause};
use crate::{api::check_name, model::json::text};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Checks")]
pub struct Outbound {
    /// Send every Prometheus query here, in place of the URL in the Rollout
    #[arg(long, global = true, hide_short_help = true, value_name = "URL", value_parser = url)]
    pub prometheus: Option<Url>,
    /// Let checks and notifications call only URLs that begin so, such as https://*.example.com/hooks, or
    /// any for `*`; may be repeated. A driver of other people's Rollouts calls none without it
    #[arg(long = "allow-url", global = true, hide_short_help = true, value_name = "URL", value_parser = allowance)]
    allowed: Vec<Allowance>,
    #[arg(skip)]
    pub restricted: bool,
}

#[derive(Clone, Debug)]
enum Allowance {
    Any,
    Under(Url),
}

fn url(text: &str) -> Result<Url, String> {
    let parsed = Url::parse(text)
        .ok()
        .filter(|it| ["http", "https"].contains(&it.scheme()) && it.has_host());
    parsed.ok_or_else(|| "it is not an http or https URL".to_owned())
}

fn allowance(text: &str) -> Result<Allowance, String> {
    if text == "*" {
        Ok(Allowance::Any)
    } else {
        url(text).map(Allowance::Under)
    }
}

/// A server may decode these into a way out of the path that was allowed.
fn has_hidden_steps(url: &Url) -> bool {
    let path = url.path().to_lowercase();
    ["%2f", "%2e", "%5c", "%25", "..;"]
        .iter()
        .any(|it| path.contains(it))
}

/// The same scheme, host and port, and a path below by whole segments. The host may begin with `*.`.
pub fn is_under(url: &Url, prefix: &Url) -> bool {
    let (host, wanted) = (
        url.host_str().unwrap_or_default(),
        prefix.host_str().unwrap_or_default(),
    );
    let same_host = host == wanted
        || wanted
            .strip_prefix('*')
            .is_some_and(|it| it.starts_with('.') && host.ends_with(it));
    let root = prefix.path().trim_end_matches('/');
    let below = url
        .path()
        .strip_prefix(root)
        .is_some_and(|it| it.is_empty() || it.starts_with('/'));
    let same_origin = same_host
        && (url.scheme(), url.port_or_known_default())
            == (prefix.scheme(), prefix.port_or_known_default());
    same_origin
        && below
        && (root.is_empty() || url.path() == prefix.path() || !has_hidden_steps(url))
}

impl Outbound {
    /// For a controller that is to have the same.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        let allowed = self.allowed.iter().map(|it| match it {
            Allowance::Any => "--allow-url=*".to_owned(),
            Allowance::Under(url) => format!("--allow-url={url}"),
        });
        allowed.chain(
            self.prometheus
                .iter()
                .map(|it| format!("--prometheus={it}")),
        )
    }

    pub fn allows(&self, url: &Url) -> bool {
        let fits = |it: &Allowance| match it {
            Allowance::Any => true,
            Allowance::Under(prefix) => is_under(url, prefix),
        };
        (self.allowed.is_empty() && !self.restricted) || self.allowed.iter().any(fits)
    }
}

/// The name and the namespace, if the host is a Service's.
pub fn service_of(url: &Url) -> Option<(&str, &str)> {
    let host = url.host_str()?.trim_end_matches('.');
    let (name, namespace) = host
        .strip_suffix(".cluster.local")
        .unwrap_or(host)
        .strip_suffix(".svc")?
        .split_once('.')?;
    [name, namespace]
        .iter()
        .all(|it| !it.contains('.') && check_name(it, 63).is_ok())
        .then_some((name, namespace))
}

impl Cluster {
    /// Through the API server, which keeps our credentials to itself. It reads little more than `longest` bytes.
    pub async fn proxy(
        &self,
        url: &Url,
        mut request: http::Request<Vec<u8>>,
        longest: usize,
    ) -> Result<(u16, Vec<u8>), String> {
        let (name, namespace) = service_of(url)
            .filter(|_| !has_hidden_steps(url))
            .ok_or("its path has escapes in it")?;
        let (scheme, port) = (url.scheme(), url.port_or_known_default().unwrap_or(80));
        let query = url.query().map(|it| format!("?{it}")).unwrap_or_default();
        let path = format!(
            "/api/v1/namespaces/{namespace}/services/{scheme}:{name}:{port}/proxy{}{query}",
            url.path()
        );
        *request.uri_mut() = path.parse().map_err(|_| "its URL is not valid")?;
        let reply = self
            .client
            .send(request.map(Into::into))
            .await
            .map_err(|it| root_cause(&it))?;
        let (status, mut stream, mut body) = (reply.status(), reply.into_body(), Vec::new());
        while body.len() <= longest
            && let Some(frame) = stream.frame().await
        {
            body.extend(
                frame
                    .map_err(|it| root_cause(&it))?
                    .into_data()
                    .unwrap_or_default(),
            );
        }
        // The API server's own refusal is no answer of the Service's.
        match serde_json::from_slice::<Value>(&body) {
            Ok(it) if !status.is_success() && it["kind"] == "Status" => {
                Err(text(&it["message"]).to_owned())
            }
            _ => Ok((status.as_u16(), body)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_under_a_prefix_only_by_whole_labels_and_segments() {
        let prefix = url("https://*.example.com/hooks").unwrap();
        for (text, expected) in [
            ("https://a.example.com/hooks", true),
            ("https://a.b.example.com:443/hooks/x?y", true),
            ("https://a.example.com/hooksx", false),
            ("https://a.example.com/hooks/../admin", false),
            ("https://a.example.com/hooks/..%2Fadmin", false),
            ("https://aexample.com/hooks", false),
            ("https://a.example.com.test/hooks", false),
            ("https://a.example.com@other.test/hooks", false),
            ("https://a.example.com:8443/hooks", false),
            ("http://a.example.com/hooks", false),
        ] {
            assert_eq!(is_under(&url(text).unwrap(), &prefix), expected, "{text}");
        }
    }
}
