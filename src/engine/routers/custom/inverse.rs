//! What a patch did to an object, in a form that can be undone after other people's edits.
//!
//! An inverse JSON Patch would not do: its indexes point at the wrong element once someone adds one.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::json::*;

/// One field, where a list counts as one. Null stands for absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    path: Vec<String>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    was: Value,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    now: Value,
}

pub fn between(old: &Value, new: &Value) -> Vec<Edit> {
    fn walk(path: Vec<String>, was: &Value, now: &Value, edits: &mut Vec<Edit>) {
        // Labels and annotations are shared with others, so each is an edit of its own.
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

/// Also within a host name, or within JSON in a string.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|it| !is_of_a_name(it))
}

fn is_of_a_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-'
}

fn is(word: &str, service: &str) -> bool {
    word.strip_suffix(|it| !is_of_a_name(it)).unwrap_or(word) == service
}

fn mentions(value: &Value, service: &str) -> bool {
    match value {
        Value::String(text) => words(text).any(|word| is(word, service)),
        Value::Array(list) => list.iter().any(|it| mentions(it, service)),
        _ => entries(value).any(|(_, it)| mentions(it, service)),
    }
}

/// Whether this is the canary's own entry. What we changed in that goes back whoever has changed it since, or a
/// weight would be left on a Service that is gone.
fn is_the_canarys(value: &Value, canary: &str) -> bool {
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
                    if is(word, from) {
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

/// How much two values have in common. Text counts most, as it is what names things.
fn likeness(a: &Value, b: &Value) -> usize {
    match (a, b) {
        (Value::Object(a), Value::Object(_)) => {
            a.iter().map(|(key, it)| likeness(it, &b[key])).sum()
        }
        (Value::Array(a), Value::Array(b)) => a
            .iter()
            .map(|it| b.iter().map(|other| likeness(it, other)).max().unwrap_or(0))
            .sum(),
        (Value::String(_), _) if a == b => 8,
        _ => usize::from(a == b),
    }
}

/// For each element of `from`, the index of the one in `to` that it has become. The likest pair up first.
fn pair(from: &[Value], to: &[Value], may: impl Fn(usize, usize) -> bool) -> Vec<Option<usize>> {
    let all = (0..from.len()).flat_map(|a| (0..to.len()).map(move |b| (a, b)));
    let scored = all
        .filter(|(a, b)| may(*a, *b))
        .map(|(a, b)| ((from[a] == to[b], likeness(&from[a], &to[b])), a, b));
    let mut scored: Vec<_> = scored
        .filter(|((equal, likeness), ..)| *equal || *likeness > 0)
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

/// `live`, less our change from `was` to `now`. Where someone has changed a value since, theirs stays.
fn undo(was: &Value, now: &Value, live: &Value, canary: &str) -> Value {
    match (was, now, live) {
        _ if was == now || live == was => live.clone(),
        _ if live == now => was.clone(),
        (Value::Object(_), Value::Object(_), Value::Object(_)) => {
            let keys = entries(live).chain(entries(was)).map(|(key, _)| key);
            let is_forced = |key: &str| {
                was[key] != now[key] && now[key].is_number() && is_the_canarys(live, canary)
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
        // All of it is ours, with the defaults that it got and whatever was changed in it.
        (Value::Null, ..)
            if has_all(live, now) || (mentions(now, canary) && mentions(live, canary)) =>
        {
            Value::Null
        }
        (Value::String(_), ..) if is_the_canarys(was, canary) && is_the_canarys(live, canary) => {
            was.clone()
        }
        _ => live.clone(),
    }
}

fn undo_list(was: &[Value], now: &[Value], live: &[Value], canary: &str) -> Vec<Value> {
    let origins = pair(now, was, |_, _| true);
    // An element of the user's must never be taken for one that we added.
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

impl Edit {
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

    pub fn holds(&self, object: &Value) -> bool {
        has_all(self.live(object), &self.now)
    }

    /// Whether any of it is left to undo.
    pub fn remains(&self, object: &Value, canary: &str) -> bool {
        let live = self.live(object);
        undo(&self.was, &self.now, live, canary) != *live
    }

    pub fn undo(&self, object: &mut Value, canary: &str, stable: &str) {
        let parent = at(object, &self.path[..self.path.len().saturating_sub(1)]);
        let is_forced = self.now.is_number() && is_the_canarys(parent, canary);
        let mut value = if is_forced {
            self.was.clone()
        } else {
            undo(&self.was, &self.now, self.live(object), canary)
        };
        // The canary Service is about to go, also from what someone has copied from our change.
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
        let listed = |web: u8, canary: u8| json!([{"name": "web", "weight": web}, {"name": "web-canary", "weight": canary}]);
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
