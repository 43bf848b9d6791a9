//! Narrows an http rule of a VirtualService to a step's requests.

use serde_json::{Value, json};

use crate::{
    api::{Comparison, Condition, Match, PathType},
    model::json::*,
};

/// A path's prefix is by characters here, so a step's takes two matches.
fn of_step(it: &Match) -> Vec<Value> {
    let mut base = json!({});
    let value = |it: &Condition| match it.r#type {
        Comparison::Exact => json!({"exact": it.value}),
        Comparison::RegularExpression => json!({"regex": it.value}),
    };
    it.all_headers()
        .iter()
        .for_each(|it| set(&mut base, &["headers", &it.name.to_lowercase()], value(it)));
    it.query_params
        .iter()
        .for_each(|it| set(&mut base, &["queryParams", &it.name], value(it)));
    put(
        &mut base,
        &["method"],
        it.method.map(|it| json!({"exact": it})),
    );
    let uris = match it
        .path
        .as_ref()
        .map(|it| (it.r#type, &it.value, it.value.trim_end_matches('/')))
    {
        None | Some((PathType::PathPrefix, _, "")) => return vec![base],
        Some((PathType::PathPrefix, _, path)) => {
            vec![
                json!({"exact": path}),
                json!({"prefix": format!("{path}/")}),
            ]
        }
        Some((PathType::Exact, path, _)) => vec![json!({"exact": path})],
        Some((PathType::RegularExpression, pattern, _)) => vec![json!({"regex": pattern})],
    };
    let with = |uri| {
        let mut it = base.clone();
        set(&mut it, &["uri"], uri);
        it
    };
    uris.into_iter().map(with).collect()
}

fn literal(it: &Value) -> Option<&str> {
    it["exact"].as_str().or(it["prefix"].as_str())
}

/// The narrower of two tests of one string, or None if nothing passes both.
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

fn and(theirs: &Value, step: &Value) -> Result<Option<Value>, String> {
    let mut both = if theirs.is_object() {
        theirs.clone()
    } else {
        json!({})
    };
    let named = ["headers", "queryParams"]
        .into_iter()
        .flat_map(|list| entries(&step[list]).map(move |(name, it)| (vec![list, name], it)));
    let plain = ["uri", "method"]
        .into_iter()
        .filter_map(|name| Some((vec![name], step.get(name)?)));
    let mut unsure = None;
    for (path, test) in named.chain(plain) {
        match narrower(path[path.len() - 1], at(theirs, &path), test) {
            Ok(Some(test)) => set(&mut both, &path, test.clone()),
            Ok(None) if path != ["uri"] || theirs["ignoreUriCase"] != true => return Ok(None),
            Ok(None) => {
                unsure = Some("ignores the case of paths, so a step cannot match on one".to_owned())
            }
            Err(why) => unsure = Some(why),
        }
    }
    unsure.map_or(Ok(Some(both)), Err)
}

/// A rewrite replaces the prefix that matched, so under a longer one it has to put the rest back.
fn rewrite(rule: &Value, theirs: &Value, both: &Value) -> Result<Option<String>, String> {
    let Some(uri) = rule["rewrite"]["uri"].as_str() else {
        return Ok(None);
    };
    if theirs["uri"] == both["uri"] {
        return Ok(Some(uri.to_owned()));
    }
    let rest = literal(&both["uri"])
        .and_then(|it| it.strip_prefix(theirs["uri"]["prefix"].as_str().unwrap_or("/")));
    Ok(Some(format!(
        "{uri}{}",
        rest.ok_or("rewrites a path's prefix, which a match by pattern does not have")?
    )))
}

pub fn narrow(rule: &Value, selection: &[Match]) -> Result<Vec<Value>, String> {
    let (wanted, everything): (Vec<Value>, _) =
        (selection.iter().flat_map(of_step).collect(), [Value::Null]);
    let origins = Some(items(&rule["match"]))
        .filter(|it| !it.is_empty())
        .unwrap_or(&everything);
    // Matches share a copy for as long as they share their rewrite.
    let mut groups: Vec<(Option<String>, Vec<Value>)> = Vec::new();
    for (theirs, step) in origins
        .iter()
        .flat_map(|theirs| wanted.iter().map(move |step| (theirs, step)))
    {
        let Some(both) = and(theirs, step)? else {
            continue;
        };
        let uri = rewrite(rule, theirs, &both)?;
        match groups.last_mut().filter(|(last, _)| *last == uri) {
            Some((_, matches)) => matches.push(both),
            None => groups.push((uri, vec![both])),
        }
    }
    let copy = |(uri, matches): (Option<String>, Vec<Value>)| {
        let mut copy = rule.clone();
        set(&mut copy, &["match"], matches);
        uri.into_iter()
            .for_each(|uri| set(&mut copy, &["rewrite", "uri"], uri));
        copy
    };
    Ok(groups.into_iter().map(copy).collect())
}

/// `GET /cart x-beta`, or for the other tables `port 5432`.
pub fn describe(it: &Value) -> String {
    let value = |field: &str| {
        entries(&it[field])
            .map(|(_, value)| text(value).to_owned())
            .next()
    };
    let names = entries(&it["headers"])
        .chain(entries(&it["queryParams"]))
        .map(|(name, _)| name.clone());
    let words: Vec<String> = (value("method").into_iter().chain(value("uri")).chain(names))
        .chain(items(&it["sniHosts"]).iter().map(|it| text(it).to_owned()))
        .chain(it["port"].as_u64().map(|port| format!("port {port}")))
        .collect();
    if words.is_empty() {
        "/".to_owned()
    } else {
        words.join(" ")
    }
}
