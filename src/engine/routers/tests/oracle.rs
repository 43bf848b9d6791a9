//! What a proxy does with a request, by the specifications and with none of the routers' code.

use std::cmp::Reverse;

use serde_json::Value;

use super::generate::Flavour;
use crate::{
    api::{Match, PathType, Split},
    model::json::*,
};

#[derive(Debug)]
pub struct Request {
    pub path: String,
    pub method: &'static str,
    pub headers: [(&'static str, &'static str); 3],
    /// Whether it has `q=1`.
    pub query: bool,
}

/// Other backends' share of the rule is in millionths, and the canary's share of the rest in
/// percent.
#[derive(Debug, PartialEq)]
pub struct Served {
    mark: Value,
    path: String,
    pub canary: u64,
    others: u64,
    mirrored: bool,
    /// Of the requests that reach the canary.
    has_our_header: bool,
    has_their_header: bool,
    has_their_mirror: bool,
}

impl Request {
    fn has(&self, name: &str, value: &str) -> bool {
        self.headers
            .iter()
            .any(|it| it.0.eq_ignore_ascii_case(name) && it.1 == value)
    }

    fn is_under(&self, prefix: &str) -> bool {
        format!("{}/", self.path).starts_with(&format!("{}/", prefix.trim_end_matches('/')))
    }
}

pub fn selects(it: &Match, request: &Request) -> bool {
    let on_path = |path: &crate::api::PathMatch| match path.r#type {
        PathType::Exact => path.value == request.path,
        _ => request.is_under(&path.value),
    };
    it.path.iter().all(on_path)
        && it.method.iter().all(|it| it.to_string() == request.method)
        && it.headers.iter().all(|it| request.has(&it.name, &it.value))
        && (it.query_params.is_empty() || request.query)
}

/// The match's precedence, if it takes the request.
fn gateway_rank(it: &Value, request: &Request) -> Option<[usize; 5]> {
    let (path, method) = (text(&it["path"]["value"]), &it["method"]);
    let (service, call) = (text(&method["service"]), text(&method["method"]));
    let exact = it["path"]["type"] == "Exact";
    let takes = if exact {
        path == request.path
    } else {
        request.is_under(path)
    } && (service.is_empty() || request.is_under(&format!("/{service}/{call}")))
        && method.as_str().is_none_or(|it| it == request.method)
        && items(&it["headers"])
            .iter()
            .all(|it| request.has(text(&it["name"]), text(&it["value"])))
        && (it["queryParams"].is_null() || request.query);
    let by_method = call.len() + usize::from(method.is_string());
    let counts = ["headers", "queryParams"].map(|field| items(&it[field]).len());
    takes.then_some([
        usize::from(exact),
        path.len() + service.len(),
        by_method,
        counts[0],
        counts[1],
    ])
}

fn istio_takes(it: &Value, request: &Request) -> bool {
    it["uri"]["exact"]
        .as_str()
        .is_none_or(|it| it == request.path)
        && request.path.starts_with(text(&it["uri"]["prefix"]))
        && it["method"]["exact"]
            .as_str()
            .is_none_or(|it| it == request.method)
        && entries(&it["headers"]).all(|(name, it)| request.has(name, text(&it["exact"])))
        && (it["queryParams"].is_null() || request.query)
}

pub fn serve(flavour: Flavour, route: &Value, request: &Request) -> Option<Served> {
    let (rule, backends, path) = if flavour.is_istio() {
        let (rule, matched) = items(&route["spec"]["http"])
            .iter()
            .find_map(|rule| match items(&rule["match"]) {
                [] => Some((rule, &Value::Null)),
                all => Some((rule, all.iter().find(|it| istio_takes(it, request))?)),
            })?;
        let replaced = matched["uri"]["exact"]
            .as_str()
            .or(matched["uri"]["prefix"].as_str())
            .unwrap_or("/");
        let path = rule["rewrite"]["uri"]
            .as_str()
            .map(|it| format!("{it}{}", &request.path[replaced.len()..]));
        (rule, items(&rule["route"]), path)
    } else {
        let rules = items(&route["spec"]["rules"]).iter().enumerate();
        let all = rules
            .flat_map(|(at, rule)| items(&rule["matches"]).iter().map(move |it| (at, rule, it)));
        let ranked = all.filter_map(|(at, rule, it)| {
            Some(((gateway_rank(it, request)?, Reverse(at)), rule, it))
        });
        let (_, rule, matched) = ranked.max_by_key(|(rank, ..)| *rank)?;
        let rewrite = items(&rule["filters"])
            .iter()
            .find_map(|it| it["urlRewrite"].get("path"));
        let path = rewrite.map(|it| match it["replacePrefixMatch"].as_str() {
            Some(prefix) => {
                assert_eq!(
                    (
                        items(&rule["matches"]).len(),
                        text(&matched["path"]["type"])
                    ),
                    (1, "PathPrefix")
                );
                let rest =
                    &request.path[text(&matched["path"]["value"]).trim_end_matches('/').len()..];
                format!("{prefix}{rest}").replace("//", "/")
            }
            None => text(&it["replaceFullPath"]).to_owned(),
        });
        (rule, items(&rule["backendRefs"]), path)
    };
    let weight = |it: &Value| {
        if backends.len() == 1 {
            1
        } else {
            it["weight"].as_u64().unwrap()
        }
    };
    let is_canary = |it: &&Value| it.to_string().contains("-canary");
    let share = |wanted: &dyn Fn(&&Value) -> bool| {
        backends.iter().filter(wanted).map(weight).sum::<u64>() * 1_000_000
            / backends.iter().map(weight).sum::<u64>()
    };
    let (others, canary) = (
        share(&|it| it.to_string().contains("other")),
        share(&is_canary),
    );
    let mut own = rule.clone();
    ["route", "backendRefs"]
        .iter()
        .for_each(|field| drop(remove(&mut own, &[field])));
    let says = |it: &Value, word: &str| it.to_string().contains(word);
    let mut fed = backends
        .iter()
        .filter(is_canary)
        .filter(|it| weight(it) > 0);
    Some(Served {
        mark: rule["mark"].clone(),
        path: path.unwrap_or_else(|| request.path.clone()),
        canary: (200 * canary / (1_000_000 - others).max(1)).div_ceil(2),
        others,
        mirrored: says(&own, "-canary"),
        has_our_header: says(&own, "\"ours\"")
            || (canary > 0 && fed.all(|it| says(it, "\"ours\""))),
        has_their_header: says(&own, "theirs"),
        has_their_mirror: says(&own, "audit"),
    })
}

impl Served {
    /// What should become of a request that was served so.
    pub fn under(self, split: &Split, picked: bool) -> Self {
        let weight = if picked && split.mirror.is_none() {
            100
        } else {
            u64::from(split.weight.get())
        };
        let canary = if self.others < 1_000_000 { weight } else { 0 };
        Self {
            canary,
            mirrored: picked && split.mirror.is_some() && self.others < 1_000_000,
            has_our_header: canary > 0 && split.headers.is_some(),
            ..self
        }
    }
}
