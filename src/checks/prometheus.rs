//! Asks Prometheus for the value of a query at one instant.

use futures::future::try_join_all;
use http::Method;
use serde_json::Value;

use super::{
    Target,
    http::{Request, quote, send},
};
use crate::{
    cluster::{Api, Cluster},
    model::json::*,
};

/// A longer query is sent as a POST. GET comes first because read-only proxies allow nothing else,
/// but the names of many pods do not fit in a URL.
const MAX_GET_BYTES: usize = 4000;

/// The one number in a reply, or None if it is empty or NaN. An error is worded to follow "the
/// query".
fn value(data: &Value) -> Result<Option<f64>, String> {
    let sample = match (text(&data["resultType"]), items(&data["result"])) {
        ("scalar", _) => &data["result"],
        ("vector", []) => return Ok(None),
        ("vector", [one]) => &one["value"],
        ("vector", all) => {
            return Err(format!(
                "gave {} series; aggregate them into one",
                all.len()
            ));
        }
        (other, _) => return Err(format!("gave a {other:?} result; it must give one value")),
    };
    let number: f64 = text(&sample[1])
        .parse()
        .map_err(|_| "gave a sample that is no number")?;
    Ok(Some(number).filter(|it| !it.is_nan()))
}

/// Why the reply may leave series out. Thanos, VictoriaMetrics and remote reads answer 200 when a
/// store is down, and the value is then that of the others.
fn incompleteness(body: &Value) -> Option<&str> {
    if body["isPartial"] == true {
        return Some("it is marked as partial");
    }
    // Prometheus 2.48 and later add advice on the query, such as on a counter's name. Their
    // "PromQL warning" is another matter: it says that samples were dropped.
    let mut warnings = items(&body["warnings"]).iter().map(text);
    warnings.find(|it| !it.starts_with("PromQL info:"))
}

async fn ask(
    cluster: &Cluster,
    target: &Target,
    query: &str,
    time: &str,
) -> Result<Option<f64>, String> {
    let form = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("query", query), ("time", time)])
        .finish();
    let content_type = "application/x-www-form-urlencoded";
    let mut url = target.url.clone();
    url.set_path(&format!(
        "{}/api/v1/query",
        url.path().trim_end_matches('/')
    ));
    let request = if form.len() > MAX_GET_BYTES {
        Request {
            method: Method::POST,
            url: Some(url),
            content_type,
            body: form.into_bytes(),
        }
    } else {
        url.set_query(Some(
            &url.query()
                .map_or(form.clone(), |theirs| format!("{theirs}&{form}")),
        ));
        Request {
            method: Method::GET,
            url: Some(url),
            content_type,
            body: Vec::new(),
        }
    };
    let reply = send(cluster, target, request).await?;
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    match text(&body["status"]) {
        "success" if reply.status == 200 => match incompleteness(&body) {
            Some(why) => Err(format!(
                "Prometheus warns that its answer may be incomplete: {}",
                quote(target, why)
            )),
            None => {
                value(&body["data"]).map_err(|why| format!("the query {}", quote(target, &why)))
            }
        },
        "error" => Err(format!(
            "Prometheus refuses the query: {}",
            quote(target, text(&body["error"]))
        )),
        _ => Err(reply.summary(target)),
    }
}

/// Evaluates all queries at the same instant. That is by the API server's clock, since a laptop's
/// may be off.
pub async fn query(
    cluster: &Cluster,
    target: &Target,
    queries: &[Option<String>],
) -> Result<Vec<Option<f64>>, String> {
    let now = cluster.now().wall;
    let time = format!("{}.{:03}", now.timestamp(), now.timestamp_subsec_millis());
    let one = async |query: &Option<String>| match query {
        Some(query) => ask(cluster, target, query, &time).await,
        None => Ok(None),
    };
    try_join_all(queries.iter().map(one)).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_warning_or_a_partial_answer_is_no_value_but_advice_is_harmless() {
        let advice = "PromQL info: metric might not be a counter";
        for (body, is_incomplete) in [
            (
                json!({"warnings": [advice, "receive series from store: unavailable"]}),
                true,
            ),
            (json!({"isPartial": true}), true),
            (
                json!({"isPartial": false, "warnings": [advice], "infos": ["x"]}),
                false,
            ),
        ] {
            assert_eq!(incompleteness(&body).is_some(), is_incomplete, "{body}");
        }
    }

    #[test]
    fn only_one_number_is_a_value() {
        let vector = |samples: &[&str]| {
            let result: Value = samples.iter().map(|it| json!({"value": [1, it]})).collect();
            json!({"resultType": "vector", "result": result})
        };
        assert_eq!(value(&vector(&["0.5"])), Ok(Some(0.5)));
        assert_eq!(value(&vector(&["+Inf"])), Ok(Some(f64::INFINITY)));
        assert_eq!(
            value(&json!({"resultType": "scalar", "result": [1, "2"]})),
            Ok(Some(2.0))
        );
        assert_eq!(
            [value(&vector(&[])), value(&vector(&["NaN"]))],
            [Ok(None), Ok(None)]
        );
        for data in [
            vector(&["1", "2"]),
            vector(&["x"]),
            json!({"resultType": "matrix", "result": []}),
            json!(null),
        ] {
            assert!(value(&data).is_err(), "{data}");
        }
    }
}
