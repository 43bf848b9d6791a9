//! Matching requests for the canary, and changing their headers. The names follow Gateway API.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate::Mistakes;

/// Gateway API's limit for each of these lists.
const MAX_LIST_LENGTH: usize = 16;
/// Cookies may come in any order, and our regular expression lists every order.
const MAX_COOKIES: usize = 3;

/// Conditions that a request must all meet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Match {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<Condition>,
    /// Cookies with exact values.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cookies: Vec<Pair>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub query_params: Vec<Condition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathMatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    #[serde(default)]
    pub r#type: Comparison,
    pub name: String,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Comparison {
    #[default]
    Exact,
    RegularExpression,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pair {
    pub name: String,
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PathMatch {
    #[serde(default)]
    pub r#type: PathType,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PathType {
    /// Matches whole segments: /api takes /api/cart but not /apiary.
    #[default]
    PathPrefix,
    Exact,
    RegularExpression,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Method {
    Get,
    Head,
    Post,
    Put,
    Delete,
    Connect,
    Options,
    Trace,
    Patch,
}

/// Changes to the headers of requests that go to the canary.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HeaderModifier {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<Pair>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub add: Vec<Pair>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub remove: Vec<String>,
}

impl HeaderModifier {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.set
            .iter()
            .chain(&self.add)
            .map(|it| &it.name)
            .chain(&self.remove)
    }
}

impl Match {
    /// The header conditions, with the cookies as one regular expression on the `cookie` header.
    /// That is anchored, because some proxies search for a pattern and others match the whole
    /// value.
    pub fn all_headers(&self) -> Vec<Condition> {
        fn orders(cookies: &[String]) -> Vec<String> {
            if cookies.len() < 2 {
                return cookies.to_vec();
            }
            let starting_with = |at: usize| {
                let rest = [&cookies[..at], &cookies[at + 1..]].concat();
                orders(&rest)
                    .into_iter()
                    .map(move |rest| format!("{};(.*;)? *{rest}", cookies[at]))
            };
            (0..cookies.len()).flat_map(starting_with).collect()
        }
        let pairs: Vec<String> = self
            .cookies
            .iter()
            .map(|it| literal(&format!("{}={}", it.name, it.value)))
            .collect();
        let cookie = (!pairs.is_empty()).then(|| Condition {
            r#type: Comparison::RegularExpression,
            name: "cookie".to_owned(),
            value: format!("^(.*;)? *({})(;.*)?$", orders(&pairs).join("|")),
        });
        self.headers.iter().cloned().chain(cookie).collect()
    }
}

/// Escapes text for use in a regular expression.
pub fn literal(text: &str) -> String {
    let escaped = |it: char| {
        r"\.+*?()|[]{}^$"
            .contains(it)
            .then_some('\\')
            .into_iter()
            .chain([it])
    };
    text.chars().flat_map(escaped).collect()
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// `POST /cart x-canary: yes`
impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |it: &Condition, exact: &str| {
            format!(
                "{}{}{}",
                it.name,
                if it.r#type == Comparison::Exact {
                    exact
                } else {
                    " ~ "
                },
                it.value
            )
        };
        let words = (self.method.iter().map(ToString::to_string))
            .chain(self.path.iter().map(|it| it.value.clone()))
            .chain(self.headers.iter().map(|it| joined(it, ": ")))
            .chain(
                self.cookies
                    .iter()
                    .map(|it| format!("cookie {}={}", it.name, it.value)),
            )
            .chain(
                self.query_params
                    .iter()
                    .map(|it| format!("?{}", joined(it, "="))),
            );
        f.pad(&words.collect::<Vec<_>>().join(" "))
    }
}

fn is_a_token(name: &str) -> bool {
    let fits = |it: char| it.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(it);
    (1..=256).contains(&name.len()) && name.chars().all(fits)
}

impl Mistakes {
    pub(super) fn matches(&mut self, field: &str, matches: &[Match]) {
        self.at_most(field, matches.len(), MAX_LIST_LENGTH);
        for (index, entry) in matches.iter().enumerate() {
            let field = format!("{field}[{index}]");
            if *entry == Match::default() {
                self.add(
                    &field,
                    "is empty, and would match every request; use `weight: 100%` for that",
                );
            }
            for (list, conditions) in [
                ("headers", &entry.headers),
                ("queryParams", &entry.query_params),
            ] {
                let field = format!("{field}.{list}");
                self.pairs(
                    &field,
                    conditions
                        .iter()
                        .map(|it| (&it.name, Some(&it.value)))
                        .collect(),
                    MAX_LIST_LENGTH,
                );
                for (index, it) in conditions.iter().enumerate() {
                    if it.r#type == Comparison::RegularExpression {
                        self.pattern(&format!("{field}[{index}].value"), &it.value);
                    }
                }
            }
            let cookies = format!("{field}.cookies");
            self.pairs(
                &cookies,
                entry
                    .cookies
                    .iter()
                    .map(|it| (&it.name, Some(&it.value)))
                    .collect(),
                MAX_COOKIES,
            );
            if !entry.cookies.is_empty()
                && entry
                    .headers
                    .iter()
                    .any(|it| it.name.eq_ignore_ascii_case("cookie"))
            {
                self.add(&cookies, "cannot go with a match on the cookie header");
            }
            if let Some(path) = &entry.path {
                self.path(&format!("{field}.path.value"), path);
            }
        }
    }

    pub(super) fn header_modifier(&mut self, field: &str, modifier: &HeaderModifier) {
        let valued = modifier
            .set
            .iter()
            .chain(&modifier.add)
            .map(|it| (&it.name, Some(&it.value)));
        self.pairs(
            field,
            valued
                .chain(modifier.remove.iter().map(|it| (it, None)))
                .collect(),
            MAX_LIST_LENGTH,
        );
        if *modifier == HeaderModifier::default() {
            self.add(field, "needs set, add or remove");
        }
    }

    fn path(&mut self, field: &str, PathMatch { r#type, value }: &PathMatch) {
        let fits = |it: char| it.is_ascii_alphanumeric() || "-/._~!$&'()*+,;=:@%".contains(it);
        let odd = value.contains("//") || value.split('/').any(|it| it == "." || it == "..");
        if *r#type == PathType::RegularExpression {
            self.pattern(field, value);
        } else if !value.starts_with('/') || !value.chars().all(fits) || odd || value.len() > 1024 {
            self.add(field, format!("{value:?} is not a path such as /api/cart"));
        }
    }

    /// Checks a regular expression. A proxy may drop the whole route if it cannot compile one.
    fn pattern(&mut self, field: &str, pattern: &str) {
        if let Err(error) = regex_syntax::ast::parse::Parser::new().parse(pattern) {
            self.add(
                field,
                format!("{pattern:?} is not a regular expression: {}", error.kind()),
            );
        }
    }

    /// Checks a list of names and values, such as headers.
    pub(super) fn pairs(
        &mut self,
        field: &str,
        pairs: Vec<(&String, Option<&String>)>,
        max: usize,
    ) {
        self.at_most(field, pairs.len(), max);
        for (index, (name, value)) in pairs.iter().enumerate().take(max) {
            if !is_a_token(name) {
                self.add(
                    field,
                    format!("{name:?} is not a valid name: use letters, digits and '-'"),
                );
            } else if pairs[..index]
                .iter()
                .any(|(other, _)| other.eq_ignore_ascii_case(name))
            {
                self.add(field, format!("{name:?} is listed twice"));
            } else if value
                .is_some_and(|it| !(1..=1024).contains(&it.len()) || it.contains(char::is_control))
            {
                self.add(
                    field,
                    format!("the value of {name:?} must be one line of 1 to 1024 characters"),
                );
            }
        }
    }
}
