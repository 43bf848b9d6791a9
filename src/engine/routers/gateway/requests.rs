//! A match as the set of requests that it takes, so that two matches can be intersected and ranked.

use serde_json::{Value, json};

use crate::{
    api::{Comparison, Condition, Match, Method, PathType},
    model::json::*,
};

/// The paths that a match takes. For gRPC, a service is a prefix and a method is an exact path.
#[derive(Clone, Debug, PartialEq)]
pub enum Path {
    /// Has no trailing slash, so the empty prefix takes every path.
    Prefix(String),
    Exact(String),
    /// A regular expression, or a gRPC method of any service. It is kept as it was written.
    Opaque(Value),
}

/// The requests that one match takes.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestSet {
    pub path: Path,
    pub method: Option<String>,
    pub headers: Vec<Condition>,
    pub query: Vec<Condition>,
    /// Fields from a later version of Gateway API. We keep them, and assume that they narrow the
    /// match.
    unknown: Vec<(String, Value)>,
}

impl Path {
    fn prefix(value: &str) -> Self {
        Self::Prefix(value.trim_end_matches('/').to_owned())
    }

    /// What `other` adds to this prefix, if it lies below it.
    pub fn rest<'a>(&self, other: &'a Self) -> Option<&'a str> {
        let (Self::Prefix(prefix), Self::Prefix(path) | Self::Exact(path)) = (self, other) else {
            return None;
        };
        path.strip_prefix(prefix.as_str())
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn covers(&self, other: &Self) -> bool {
        self == other || *self == Self::prefix("") || self.rest(other).is_some()
    }

    fn intersect(&self, other: &Self) -> Result<Option<Self>, String> {
        match (self, other) {
            (wide, narrow) | (narrow, wide) if wide.covers(narrow) => Ok(Some(narrow.clone())),
            (Self::Opaque(_), _) | (_, Self::Opaque(_)) => Err(format!(
                "cannot match the paths {} and {} at once, as one is a pattern",
                self.describe(),
                other.describe()
            )),
            _ => Ok(None),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Prefix(path) | Self::Exact(path) if !path.is_empty() => path.clone(),
            Self::Opaque(it) if it["value"].is_string() => text(&it["value"]).to_owned(),
            Self::Opaque(it) => ["service", "method"]
                .map(|key| format!("/{}", it[key].as_str().unwrap_or("*")))
                .concat(),
            _ => "/".to_owned(),
        }
    }
}

/// The conditions of both lists, or None if no request can meet them all. A match may name a header
/// or parameter only once, so two different tests of one name are an error unless both are exact.
fn intersect_conditions(
    a: &[Condition],
    b: &[Condition],
    same: fn(&str, &str) -> bool,
) -> Result<Option<Vec<Condition>>, String> {
    let mut all = a.to_vec();
    for new in b {
        match a.iter().find(|it| same(&it.name, &new.name)) {
            None => all.push(new.clone()),
            Some(old) if (old.r#type, &old.value) == (new.r#type, &new.value) => {}
            Some(old) if [old.r#type, new.r#type] == [Comparison::Exact; 2] => return Ok(None),
            Some(_) => {
                return Err(format!(
                    "already matches on {:?}, and a match cannot name it twice",
                    new.name
                ));
            }
        }
    }
    Ok(Some(all))
}

impl RequestSet {
    /// One set for each of the rule's matches. A rule without matches takes every request.
    pub fn of_rule(rule: &Value, grpc: bool) -> Vec<Self> {
        match items(&rule["matches"]) {
            [] => vec![Self::of_match(&Value::Null, grpc)],
            matches => matches.iter().map(|it| Self::of_match(it, grpc)).collect(),
        }
    }

    fn of_match(request: &Value, grpc: bool) -> Self {
        let written = &request[if grpc { "method" } else { "path" }];
        let value = written["value"].as_str().unwrap_or("/");
        let path = match (
            written["type"].as_str(),
            written["service"].as_str(),
            written["method"].as_str(),
        ) {
            _ if written.is_null() => Path::prefix(""),
            (None | Some("PathPrefix"), ..) if !grpc => Path::prefix(value),
            (Some("Exact"), ..) if !grpc => Path::Exact(value.to_owned()),
            (None | Some("Exact"), Some(service), None) => Path::Prefix(format!("/{service}")),
            (None | Some("Exact"), Some(service), Some(method)) => {
                Path::Exact(format!("/{service}/{method}"))
            }
            _ => Path::Opaque(written.clone()),
        };
        let conditions = |field: &str| {
            let condition = |it: &Value| Condition {
                r#type: if it["type"] == "RegularExpression" {
                    Comparison::RegularExpression
                } else {
                    Comparison::Exact
                },
                name: text(&it["name"]).to_owned(),
                value: text(&it["value"]).to_owned(),
            };
            items(&request[field]).iter().map(condition).collect()
        };
        let unknown = entries(request).filter(|(key, _)| {
            !["path", "method", "headers", "queryParams"].contains(&key.as_str())
        });
        Self {
            path,
            method: request["method"].as_str().map(str::to_owned),
            headers: conditions("headers"),
            query: conditions("queryParams"),
            unknown: unknown
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
        }
    }

    /// None if no gRPC call can match: gRPC has only POST, no query, and paths of two segments.
    pub fn of_step(step: &Match, grpc: bool) -> Result<Option<Self>, String> {
        let path = step
            .path
            .as_ref()
            .map_or(Path::prefix(""), |path| match path.r#type {
                PathType::PathPrefix => Path::prefix(&path.value),
                PathType::Exact => Path::Exact(path.value.clone()),
                PathType::RegularExpression => Path::Opaque(json!(path)),
            });

        let requests = Self {
            path,
            method: step.method.map(|it| it.to_string()),
            headers: step.all_headers(),
            query: step.query_params.clone(),
            unknown: Vec::new(),
        };
        if !grpc {
            return Ok(Some(requests));
        }
        if step.method.is_some_and(|it| it != Method::Post) || !requests.query.is_empty() {
            return Ok(None);
        }
        let segments = |path: &str| path.matches('/').count();
        let path = match requests.path {
            Path::Prefix(path) | Path::Exact(path)
                if segments(&path) == 2 && !path.ends_with('/') =>
            {
                Path::Exact(path)
            }
            Path::Prefix(path) if segments(&path) < 2 => Path::Prefix(path),
            Path::Opaque(_) => {
                return Err(
                    "cannot match a path by a pattern; use /package.Service/Method".to_owned(),
                );
            }
            _ => return Ok(None),
        };
        let is_a_name = |it: char| it.is_ascii_alphanumeric() || "/._".contains(it);
        Ok(path.describe().chars().all(is_a_name).then_some(Self {
            path,
            method: None,
            ..requests
        }))
    }

    /// The match as JSON. Every default is stated, so that the API server stores exactly what we
    /// wrote.
    pub fn to_match(&self, grpc: bool) -> Value {
        let mut request: Value = self.unknown.iter().cloned().collect();
        let path = match (&self.path, grpc) {
            (Path::Opaque(written), _) => Some(written.clone()),
            (Path::Prefix(_), false) => {
                Some(json!({"type": "PathPrefix", "value": self.path.describe()}))
            }
            (Path::Exact(path), false) => Some(json!({"type": "Exact", "value": path})),
            (Path::Prefix(path) | Path::Exact(path), true) => (!path.is_empty()).then(|| {
                let parts = ["service", "method"]
                    .into_iter()
                    .zip(path.split('/').skip(1));
                parts.chain([("type", "Exact")]).collect()
            }),
        };
        put(&mut request, &[if grpc { "method" } else { "path" }], path);
        if let Some(method) = &self.method {
            set(&mut request, &["method"], &**method);
        }
        for (field, conditions) in [("headers", &self.headers), ("queryParams", &self.query)] {
            put(
                &mut request,
                &[field],
                (!conditions.is_empty()).then(|| json!(conditions)),
            );
        }
        request
    }

    /// The requests that both sets take, or None if there are none. The error says why no single
    /// match can express them.
    pub fn intersect(&self, other: &Self) -> Result<Option<Self>, String> {
        let path = self.path.intersect(&other.path);
        let headers =
            intersect_conditions(&self.headers, &other.headers, str::eq_ignore_ascii_case);
        let query = intersect_conditions(&self.query, &other.query, |a, b| a == b);
        let methods_differ = self
            .method
            .as_ref()
            .zip(other.method.as_ref())
            .is_some_and(|(a, b)| a != b);
        if methods_differ || path == Ok(None) || headers == Ok(None) || query == Ok(None) {
            return Ok(None);
        }
        let more = other.unknown.iter().filter(|it| !self.unknown.contains(it));
        let unknown = self.unknown.iter().chain(more).cloned().collect();
        let method = self.method.clone().or(other.method.clone());
        Ok(path?
            .zip(headers?)
            .zip(query?)
            .map(|((path, headers), query)| Self {
                path,
                method,
                headers,
                query,
                unknown,
            }))
    }

    /// Whether this takes every request that `other` takes.
    pub fn covers(&self, other: &Self) -> bool {
        other
            .intersect(self)
            .is_ok_and(|both| both.as_ref() == Some(other))
    }

    /// `POST /cart x-beta`
    pub fn describe(&self) -> String {
        let names = self
            .headers
            .iter()
            .chain(&self.query)
            .map(|it| it.name.clone());
        self.method
            .iter()
            .cloned()
            .chain([self.path.describe()])
            .chain(names)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
