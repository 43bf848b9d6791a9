//! Records what a patch did to an object, in a form that can be undone after other people's edits.
//!
//! An inverse JSON Patch would not do: its indexes point at the wrong element once someone adds
//! one.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{api::Percent, model::json::*};

/// A change to one field. A list counts as one field, and null stands for absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    path: Vec<String>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    was: Value,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    now: Value,
}

/// The edits that turn `old` into `new`.
pub fn between(old: &Value, new: &Value) -> Vec<Edit> {
    fn walk(path: Vec<String>, was: &Value, now: &Value, edits: &mut Vec<Edit>) {
        // Others write labels and annotations too, so each key is an edit of its own even if we
        // made the map.
        let shared = path.len() == 2 && path[0] == "metadata" && now.is_object();
        if (was.is_object() && now.is_object()) || shared {
            let added = entries(now).filter(|(key, _)| was.get(key).is_none());
            for (key, _) in entries(was).chain(added) {
                walk(
                    [&path[..], std::slice::from_ref(key)].concat(),
                    &was[key],
                    &now[key],
                    edits,
                );
            }
        } else if was != now {
            edits.push(Edit {
                path,
                was: was.clone(),
                now: now.clone(),
            });
        }
    }
    let mut edits = Vec::new();
    walk(Vec::new(), old, new, &mut edits);
    edits
}

/// Splits text after each character that cannot be in a Service's name. This finds a name within a
/// host name too, or within JSON in a string.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|it| !is_name_char(it))
}

fn is_name_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-'
}

fn is_name(word: &str, service: &str) -> bool {
    word.strip_suffix(|it| !is_name_char(it)).unwrap_or(word) == service
}

pub fn mentions(value: &Value, service: &str) -> bool {
    match value {
        Value::String(text) => words(text).any(|word| is_name(word, service)),
        Value::Array(list) => list.iter().any(|it| mentions(it, service)),
        _ => entries(value).any(|(_, it)| mentions(it, service)),
    }
}

/// Whether `value`, or one of its own fields, is a string that names the canary Service. A number
/// that we changed in such an entry is restored even if someone has changed it since. Otherwise a
/// weight could be left on a Service that is gone.
fn is_canary_entry(value: &Value, canary: &str) -> bool {
    entries(value)
        .map(|(_, it)| it)
        .chain([value])
        .any(|it| it.is_string() && mentions(it, canary))
}

fn rename(value: &mut Value, from: &str, to: &str) {
    match value {
        Value::Array(list) => list.iter_mut().for_each(|it| rename(it, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|it| rename(it, from, to)),
        Value::String(text) => {
            *text = words(text)
                .map(|word| {
                    if is_name(word, from) {
                        word.replacen(from, to, 1)
                    } else {
                        word.to_owned()
                    }
                })
                .collect();
        }
        _ => {}
    }
}

/// How much two values have in common. Equal strings count most, because names identify an entry.
fn similarity(a: &Value, b: &Value) -> usize {
    match (a, b) {
        (Value::Object(a), Value::Object(_)) => {
            a.iter().map(|(key, it)| similarity(it, &b[key])).sum()
        }
        (Value::Array(a), Value::Array(b)) => a
            .iter()
            .map(|it| {
                b.iter()
                    .map(|other| similarity(it, other))
                    .max()
                    .unwrap_or(0)
            })
            .sum(),
        (Value::String(_), _) if a == b => 8,
        _ => usize::from(a == b),
    }
}

/// For each element of `from`, the index of the element of `to` that corresponds to it. The most
/// similar pair up first.
fn pair(
    from: &[Value],
    to: &[Value],
    may_pair: impl Fn(usize, usize) -> bool,
) -> Vec<Option<usize>> {
    let all = (0..from.len()).flat_map(|a| (0..to.len()).map(move |b| (a, b)));
    let scored = all
        .filter(|(a, b)| may_pair(*a, *b))
        .map(|(a, b)| ((from[a] == to[b], similarity(&from[a], &to[b])), a, b));
    let mut scored: Vec<_> = scored
        .filter(|((equal, similarity), ..)| *equal || *similarity > 0)
        .collect();
    scored.sort_by_key(|(score, a, b)| (std::cmp::Reverse(*score), a.abs_diff(*b)));
    let mut pairs = vec![None; from.len()];
    for (_, a, b) in scored {
        if pairs[a].is_none() && !pairs.contains(&Some(b)) {
            pairs[a] = Some(b);
        }
    }
    pairs
}

/// `live` without our change from `was` to `now`. A value that someone has changed since stays.
fn undo(was: &Value, now: &Value, live: &Value, canary: &str) -> Value {
    match (was, now, live) {
        _ if was == now || live == was => live.clone(),
        _ if live == now => was.clone(),
        (Value::Object(_), Value::Object(_), Value::Object(_)) => {
            let keys = entries(live).chain(entries(was)).map(|(key, _)| key);
            let is_forced = |key: &str| {
                was[key] != now[key] && now[key].is_number() && is_canary_entry(live, canary)
            };
            keys.map(|key| {
                (
                    key,
                    if is_forced(key) {
                        was[key].clone()
                    } else {
                        undo(&was[key], &now[key], &live[key], canary)
                    },
                )
            })
            .filter(|(_, it)| !it.is_null())
            .collect()
        }
        (Value::Array(was), Value::Array(now), Value::Array(live)) => {
            undo_list(was, now, live, canary).into()
        }
        (Value::Null, Value::Array(now), Value::Array(live)) => {
            Some(undo_list(&[], now, live, canary))
                .filter(|it| !it.is_empty())
                .into()
        }
        // We added this value. Remove all of it, with any defaults and later edits.
        (Value::Null, ..)
            if has_all(live, now) || (mentions(now, canary) && mentions(live, canary)) =>
        {
            Value::Null
        }
        (Value::String(_), ..) if is_canary_entry(was, canary) && is_canary_entry(live, canary) => {
            was.clone()
        }
        _ => live.clone(),
    }
}

fn undo_list(was: &[Value], now: &[Value], live: &[Value], canary: &str) -> Vec<Value> {
    let origins = pair(now, was, |_, _| true);
    // Pair a live element with one that we added only on strong evidence, since it will be removed.
    let is_same = |a: usize, b: usize| match origins[b] {
        None => {
            has_all(&live[a], &now[b]) || (mentions(&live[a], canary) && mentions(&now[b], canary))
        }
        Some(_) => true,
    };
    let (ours, mut list) = (pair(live, now, is_same), Vec::new());
    for (element, at) in live.iter().zip(ours) {
        match at.map(|at| (at, origins[at])) {
            None => list.push(element.clone()),
            Some((at, Some(origin))) => list.push(undo(&was[origin], &now[at], element, canary)),
            Some((_, None)) => {}
        }
    }
    for (at, removed) in was
        .iter()
        .enumerate()
        .filter(|(at, _)| !origins.contains(&Some(*at)))
    {
        if !list.contains(removed) {
            list.insert(at.min(list.len()), removed.clone());
        }
    }
    list
}

/// A number, or a string that is one, as in an annotation.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

/// The sum of the numbers in the entries for the canary Service. A port among them stays the same,
/// so the sum falls with the weight.
fn canary_numbers(value: &Value, canary: &str) -> f64 {
    match value {
        Value::Array(list) => list.iter().map(|it| canary_numbers(it, canary)).sum(),
        _ if is_canary_entry(value, canary) => {
            entries(value).filter_map(|(_, it)| number(it)).sum()
        }
        _ => entries(value)
            .map(|(_, it)| canary_numbers(it, canary))
            .sum(),
    }
}

impl Edit {
    /// Whether the field gives the canary less than the `weight` that we wrote, and is not simply
    /// back at what it was.
    pub fn is_lowered(&self, object: &Value, canary: &str, weight: Percent) -> bool {
        let live = self.path.iter().fold(object, |value, key| &value[key]);
        let amount = |value: &Value| match number(&self.now) {
            Some(written) if written == f64::from(weight.get()) => number(value),
            Some(_) => None,
            None => Some(canary_numbers(value, canary)).filter(|sum| *sum > 0.0),
        };
        amount(live).is_some()
            && amount(live) < amount(&self.now)
            && amount(live) != amount(&self.was)
    }

    fn path(&self) -> Vec<&str> {
        self.path.iter().map(String::as_str).collect()
    }

    fn live<'a>(&self, object: &'a Value) -> &'a Value {
        at(object, &self.path)
    }

    fn write(&self, object: &mut Value, value: Value) {
        put(object, &self.path(), Some(value).filter(|it| !it.is_null()));
    }

    pub fn pointer(&self) -> String {
        self.path
            .iter()
            .map(|it| format!("/{}", it.replace('~', "~0").replace('/', "~1")))
            .collect()
    }

    pub fn apply(&self, object: &mut Value) {
        self.write(object, self.now.clone());
    }

    /// Whether the object still has this edit.
    pub fn holds(&self, object: &Value) -> bool {
        has_all(self.live(object), &self.now)
    }

    /// Whether any part of this edit is left to undo.
    pub fn remains(&self, object: &Value, canary: &str) -> bool {
        let live = self.live(object);
        undo(&self.was, &self.now, live, canary) != *live
    }

    pub fn undo(&self, object: &mut Value, canary: &str, stable: &str) {
        let parent = at(object, &self.path[..self.path.len().saturating_sub(1)]);
        let is_forced = self.now.is_number() && is_canary_entry(parent, canary);
        let mut value = if is_forced {
            self.was.clone()
        } else {
            undo(&self.was, &self.now, self.live(object), canary)
        };
        // The canary Service is about to be deleted. If someone has copied its name from our
        // change, point that at the stable Service.
        if !mentions(&self.was, canary) {
            rename(&mut value, canary, stable);
        }
        self.write(object, value);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_edit_leaves_weight_on_the_canary() {
        let listed = |web: u8, canary: u8| {
            json!([
                {"name": "web", "weight": web},
                {"name": "web-canary", "weight": canary},
            ])
        };
        let named = |weight: u8| json!({"service": "web-canary.shop.svc", "weight": weight});
        let quoted = |service: &str, port: u8| {
            json!(json!({"serviceName": service, "port": port}).to_string())
        };
        for (was, now, edited, restored) in [
            (listed(100, 0), listed(80, 20), listed(95, 5), listed(95, 0)),
            (named(0), named(20), named(5), named(0)),
            (
                quoted("web", 80),
                quoted("web-canary", 80),
                quoted("web-canary", 81),
                quoted("web", 81),
            ),
        ] {
            let [was, now, mut live, restored] =
                [was, now, edited, restored].map(|it| json!({"spec": {"it": it}}));
            between(&was, &now)
                .iter()
                .for_each(|edit| edit.undo(&mut live, "web-canary", "web"));
            assert_eq!(live, restored);
        }
    }
}
