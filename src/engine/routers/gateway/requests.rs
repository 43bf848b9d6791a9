//! A match as the set of requests that it takes, so that two can be intersected and ranked.

use serde_json::{Value, json};

use crate::{
    api::{Comparison, Condition, Match, Method, PathType},
    model::json::*,
};

/// For gRPC, a service is a prefix and a method is an exact path.
#[derive(Clone, Debug, PartialEq)]
pub enum Path {
    /// With no slash at the end, so that any path is the empty prefix.
    Prefix(String),
    Exact(String),
    /// As written: a pattern, or a gRPC method of any service.
    Opaque(Value),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requests {
    pub path: Path,
    pub method: Option<String>,
    pub headers: Vec<Condition>,
    pub query: Vec<Condition>,
    /// Fields of a later Gateway API. They are kept, and taken to narrow the match.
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

    fn and(&self, other: &Self) -> Result<Option<Self>, String> {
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

/// None if no request meets both. A name counts only once in a match, so two patterns cannot be joined.
fn both(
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

impl Requests {
    pub fn of_rule(rule: &Value, grpc: bool) -> Vec<Self> {
        match items(&rule["matches"]) {
            [] => vec![Self::of_match(&Value::Null, grpc)],
            matches => matches.iter().map(|it| Self::of_match(it, grpc)).collect(),
        }
    }

    fn of_match(it: &Value, grpc: bool) -> Self {
        let written = &it[if grpc { "method" } else { "path" }];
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
            items(&it[field]).iter().map(condition).collect()
        };
        let unknown = entries(it).filter(|(key, _)| {
            !["path", "method", "headers", "queryParams"].contains(&key.as_str())
        });
        Self {
            path,
            method: it["method"].as_str().map(str::to_owned),
            headers: conditions("headers"),
            query: conditions("queryParams"),
            unknown: unknown
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
        }
    }

    /// None if no call can match: gRPC has only POST, no query, and paths of two segments.
    pub fn of_step(it: &Match, grpc: bool) -> Result<Option<Self>, String> {
        let path = it
            .path
            .as_ref()
            .map_or(Path::prefix(""), |path| match path.r#type {
                PathType::PathPrefix => Path::prefix(&path.value),
                PathType::Exact => Path::Exact(path.value.clone()),
                PathType::RegularExpression => Path::Opaque(json!(path)),
            });
        let (method, query) = (it.method.map(|it| it.to_string()), it.query_params.clone());
        let requests = Self {
            path,
            method,
            headers: it.all_headers(),
            query,
            unknown: Vec::new(),
        };
        if !grpc {
            return Ok(Some(requests));
        }
        if it.method.is_some_and(|it| it != Method::Post) || !requests.query.is_empty() {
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

    /// With every default stated, so that the route reads back as it was written.
    pub fn to_match(&self, grpc: bool) -> Value {
        let mut it: Value = self.unknown.iter().cloned().collect();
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
        put(&mut it, &[if grpc { "method" } else { "path" }], path);
        self.method
            .iter()
            .for_each(|method| set(&mut it, &["method"], &**method));
        for (field, conditions) in [("headers", &self.headers), ("queryParams", &self.query)] {
            put(
                &mut it,
                &[field],
                (!conditions.is_empty()).then(|| json!(conditions)),
            );
        }
        it
    }

    /// The requests that both take, None if there are none, or why no match can say which.
    pub fn and(&self, other: &Self) -> Result<Option<Self>, String> {
        let (path, headers, query) = (
            self.path.and(&other.path),
            both(&self.headers, &other.headers, str::eq_ignore_ascii_case),
            both(&self.query, &other.query, |a, b| a == b),
        );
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

    pub fn covers(&self, other: &Self) -> bool {
        other
            .and(self)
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
