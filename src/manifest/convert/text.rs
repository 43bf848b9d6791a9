//! The peers' placeholders, addresses, patterns and durations.

use super::field::{Field, Flaw};
use crate::api::{Comparison, Percent, Span, variables};

/// A short text can name a long value many times.
const LONGEST: usize = 1 << 16;
/// A host of two labels that ends in one of these is on the internet, and not `service.namespace`.
const DOMAINS: [&str; 6] = ["com", "net", "org", "io", "edu", "gov"];

/// What a placeholder stands for, or why nothing can.
pub type Lookup<'a> = dyn Fn(&str) -> Result<String, String> + 'a;

/// Fills in each `{{ name }}`, in one pass.
pub fn fill(mut text: &str, lookup: &Lookup) -> Result<String, String> {
    let mut done = String::new();
    while let Some((before, rest)) = text.split_once("{{") {
        let (name, rest) = rest.split_once("}}").ok_or("has a {{ with no end")?;
        done += before;
        done += &lookup(name.trim())?;
        if done.len() > LONGEST {
            return Err(format!("grows to more than {LONGEST} characters"));
        }
        text = rest;
    }
    Ok(done + text)
}

/// A text that must be there, and that meant no variable of ours to the peer.
pub fn literal(field: &Field) -> Result<String, Flaw> {
    let text = field
        .read::<String>()
        .ok_or_else(|| field.flaw("is missing"))?;
    let clash = variables::names(&text)
        .find(|it| variables::OF_CHECKS.contains(it))
        .map(str::to_owned);
    match clash {
        Some(name) => Err(field.flaw(format!(
            "has $({name}), which would be taken for a variable"
        ))),
        None => Ok(text),
    }
}

pub fn filled(field: &Field, lookup: &Lookup) -> Result<String, Flaw> {
    fill(&literal(field)?, lookup).map_err(|why| field.flaw(why))
}

/// A peer runs in the cluster, where `service.namespace` resolves. A driver needs `.svc` to know it for a Service.
pub fn with_svc(url: &str, namespace: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let (host, tail) = rest.split_at(rest.find([':', '/', '?', '#']).unwrap_or(rest.len()));
    let is_label = |it: &str| {
        it.starts_with(|it: char| it.is_ascii_lowercase())
            && it.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
    };
    let suffix = match host.split_once('.') {
        _ if rest.split('/').next()?.contains('@') => return None,
        None if is_label(host) && host != "localhost" => format!(".{namespace}.svc"),
        Some((name, last)) if is_label(name) && is_label(last) => {
            let looks_inner =
                (scheme == "http" || tail.starts_with(':')) && !DOMAINS.contains(&last);
            (looks_inner || last == namespace).then(|| ".svc".to_owned())?
        }
        _ => return None,
    };
    Some(format!("{scheme}://{host}{suffix}{tail}"))
}

/// `first`, and then `count` intervals.
pub fn lasting(first: Span, count: u32, interval: Span) -> Span {
    Span(
        first
            .0
            .saturating_add(interval.0.saturating_mul(count))
            .min(Span::LONGEST),
    )
}

/// A valid name of at most `longest` characters that resembles `text`.
pub fn slug(text: &str, longest: usize) -> String {
    let words = text
        .split(|it: char| !it.is_ascii_alphanumeric())
        .filter(|it| !it.is_empty());
    let name: String = words
        .collect::<Vec<_>>()
        .join("-")
        .to_lowercase()
        .chars()
        .take(longest)
        .collect();
    if name.is_empty() {
        "check".to_owned()
    } else {
        name.trim_end_matches('-').to_owned()
    }
}

/// A count that is over 100 stands for all.
pub fn percent(count: u32) -> Percent {
    Percent::share(count.into(), 100)
}

/// From `exact`, `regex` or `prefix`, as Flagger and Argo both write it.
pub fn comparison(field: &Field) -> Option<(Comparison, String)> {
    let pattern = || {
        let by_prefix = || {
            Some(format!(
                "^{}.*$",
                crate::api::literal(&field.get("prefix").text()?)
            ))
        };
        Some((
            Comparison::RegularExpression,
            field.get("regex").text().or_else(by_prefix)?,
        ))
    };
    field
        .get("exact")
        .text()
        .map(|it| (Comparison::Exact, it))
        .or_else(pattern)
}
