//! Makes copies of an http rule of a VirtualService that take only a step's requests.

use serde_json::{Value, json};

use crate::{
    api::{Comparison, Condition, Match, PathType},
    model::json::*,
};

/// A step's match in Istio's terms. Istio's prefix is by characters and ours is by segments, so
/// `/api` becomes two matches: exactly `/api`, and the prefix `/api/`.
fn of_step(step: &Match) -> Vec<Value> {
    let mut base = json!({});
    let value = |condition: &Condition| match condition.r#type {
        Comparison::Exact => json!({"exact": condition.value}),
        Comparison::RegularExpression => json!({"regex": condition.value}),
    };
    for header in &step.all_headers() {
        set(
            &mut base,
            &["headers", &header.name.to_lowercase()],
            value(header),
        );
    }
    for param in &step.query_params {
        set(&mut base, &["queryParams", &param.name], value(param));
    }
    put(
        &mut base,
        &["method"],
        step.method.map(|it| json!({"exact": it})),
    );
    let Some(path) = &step.path else {
        return vec![base];
    };
    let uris = match (path.r#type, path.value.trim_end_matches('/')) {
        (PathType::PathPrefix, "") => return vec![base],
        (PathType::PathPrefix, prefix) => vec![
            json!({"exact": prefix}),
            json!({"prefix": format!("{prefix}/")}),
        ],
        (PathType::Exact, _) => vec![json!({"exact": path.value})],
        (PathType::RegularExpression, _) => vec![json!({"regex": path.value})],
    };
    let with_uri = |uri| {
        let mut request = base.clone();
        set(&mut request, &["uri"], uri);
        request
    };
    uris.into_iter().map(with_uri).collect()
}

fn literal(it: &Value) -> Option<&str> {
    it["exact"].as_str().or(it["prefix"].as_str())
}

/// The narrower of two tests of one string, or None if no string passes both.
fn narrower<'a>(name: &str, a: &'a Value, b: &'a Value) -> Result<Option<&'a Value>, String> {
    let covers = |wide: &Value, narrow: &Value| {
        let by_prefix = wide["prefix"]
            .as_str()
            .zip(literal(narrow))
            .is_some_and(|(prefix, it)| it.starts_with(prefix));
        by_prefix
            || wide == narrow
            || entries(wide).next().is_none()
            || (name == "uri" && wide["prefix"] == "/")
    };
    match (a, b) {
        (wide, narrow) | (narrow, wide) if covers(wide, narrow) => Ok(Some(narrow)),
        _ if literal(a).and(literal(b)).is_some() => Ok(None),
        _ => Err(format!(
            "already matches on {name}, and a match cannot join that with a pattern"
        )),
    }
}

/// The match for the requests that both take, or None if there are none. The error says why no
/// single match can express them.
fn intersect(original: &Value, step: &Value) -> Result<Option<Value>, String> {
    let mut both = if original.is_object() {
        original.clone()
    } else {
        json!({})
    };
    let named = ["headers", "queryParams"]
        .into_iter()
        .flat_map(|list| entries(&step[list]).map(move |(name, it)| (vec![list, name], it)));
    let plain = ["uri", "method"]
        .into_iter()
        .filter_map(|name| Some((vec![name], step.get(name)?)));
    let mut error = None;
    for (path, test) in named.chain(plain) {
        match narrower(path[path.len() - 1], at(original, &path), test) {
            Ok(Some(test)) => set(&mut both, &path, test.clone()),
            Ok(None) if path != ["uri"] || original["ignoreUriCase"] != true => return Ok(None),
            Ok(None) => {
                error = Some("ignores the case of paths, so a step cannot match on one".to_owned())
            }
            Err(why) => error = Some(why),
        }
    }
    error.map_or(Ok(Some(both)), Err)
}

/// The rewrite for a copy. A rewrite replaces the prefix that matched, so a copy with a longer
/// prefix has to put the extra part back.
fn rewrite(rule: &Value, original: &Value, both: &Value) -> Result<Option<String>, String> {
    let Some(uri) = rule["rewrite"]["uri"].as_str() else {
        return Ok(None);
    };
    if original["uri"] == both["uri"] {
        return Ok(Some(uri.to_owned()));
    }
    let rest = literal(&both["uri"])
        .and_then(|it| it.strip_prefix(original["uri"]["prefix"].as_str().unwrap_or("/")));
    Ok(Some(format!(
        "{uri}{}",
        rest.ok_or("rewrites a path's prefix, which a match by pattern does not have")?
    )))
}

/// The copies of `rule` for these requests. They still have the rule's destinations.
pub fn copies_for(rule: &Value, selection: &[Match]) -> Result<Vec<Value>, String> {
    let wanted: Vec<Value> = selection.iter().flat_map(of_step).collect();
    let everything = [Value::Null];
    let origins = Some(items(&rule["match"]))
        .filter(|it| !it.is_empty())
        .unwrap_or(&everything);
    // Consecutive matches share one copy if they need the same rewrite.
    let mut groups: Vec<(Option<String>, Vec<Value>)> = Vec::new();
    for (original, step) in origins
        .iter()
        .flat_map(|original| wanted.iter().map(move |step| (original, step)))
    {
        let Some(both) = intersect(original, step)? else {
            continue;
        };
        let uri = rewrite(rule, original, &both)?;
        match groups.last_mut().filter(|(last, _)| *last == uri) {
            Some((_, matches)) => matches.push(both),
            None => groups.push((uri, vec![both])),
        }
    }
    let copy = |(uri, matches): (Option<String>, Vec<Value>)| {
        let mut copy = rule.clone();
        set(&mut copy, &["match"], matches);
        if let Some(uri) = uri {
            set(&mut copy, &["rewrite", "uri"], uri);
        }
        copy
    };
    Ok(groups.into_iter().map(copy).collect())
}

/// `GET /cart x-beta` for an http match, or `port 5432` for a tcp or tls match.
pub fn describe(request: &Value) -> String {
    let value = |field: &str| {
        entries(&request[field])
            .map(|(_, value)| text(value).to_owned())
            .next()
    };
    let names = entries(&request["headers"])
        .chain(entries(&request["queryParams"]))
        .map(|(name, _)| name.clone());
    let words: Vec<String> = (value("method").into_iter().chain(value("uri")).chain(names))
        .chain(
            items(&request["sniHosts"])
                .iter()
                .map(|it| text(it).to_owned()),
        )
        .chain(request["port"].as_u64().map(|port| format!("port {port}")))
        .collect();
    if words.is_empty() {
        "/".to_owned()
    } else {
        words.join(" ")
    }
}
