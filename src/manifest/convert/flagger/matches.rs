//! Translates request matches. Flagger writes them in Istio's form for every provider.

use super::Provider;
use crate::{
    api::{Comparison, Condition, Match, Pair, PathMatch, PathType, literal},
    manifest::convert::{field::Field, text::comparison},
};

/// A match that picks requests for the canary. None if any part of it is lost, as it would then let
/// in more requests than was meant.
pub fn for_canary(field: &Field, provider: Provider) -> Option<Match> {
    if matches!(provider, Provider::Linkerd | Provider::Traefik) {
        field.lose("this router splits by weight alone");
        return None;
    }
    let before = field.tracker.loss_count();
    let mut found = read(field);
    field.lose_unread();
    if provider == Provider::Nginx {
        // With NGINX, the value of the header `cookie` is the name of a cookie.
        let cookies = found.headers.extract_if(.., |it| {
            it.name == "cookie" && it.r#type == Comparison::Exact
        });
        found.cookies.extend(cookies.map(|it| Pair {
            name: it.value,
            value: "always".to_owned(),
        }));
    }
    (field.tracker.loss_count() == before).then_some(found)
}

pub fn read(field: &Field) -> Match {
    field.ignore(&["name"]);
    let conditions = |key| {
        field
            .get(key)
            .entries()
            .iter()
            .filter_map(|(name, it)| condition(name, it))
            .collect::<Vec<_>>()
    };
    let types = [
        ("regex", PathType::RegularExpression),
        ("exact", PathType::Exact),
        ("prefix", PathType::PathPrefix),
    ];
    let path = |(key, r#type)| {
        Some(PathMatch {
            r#type,
            value: field.get("uri").get(key).text()?,
        })
    };
    Match {
        headers: conditions("headers"),
        query_params: conditions("queryParams"),
        path: types.into_iter().find_map(path),
        method: field.get("method").get("exact").read(),
        cookies: Vec::new(),
    }
}

fn condition(name: &str, field: &Field) -> Option<Condition> {
    let found = comparison(field).or_else(|| {
        Some((
            Comparison::RegularExpression,
            format!("^.*{}$", literal(&field.get("suffix").text()?)),
        ))
    });
    if found.is_none() {
        field.lose("needs one of exact, prefix, suffix and regex");
    }
    found.map(|(r#type, value)| Condition {
        r#type,
        name: name.to_owned(),
        value,
    })
}
