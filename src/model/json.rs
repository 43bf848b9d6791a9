//! Reading and changing JSON of any shape without panics. (`value[key] = …` panics on a scalar.)
//!
//! A value that is absent, or of another type, reads as empty or zero.

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn count(value: &Value) -> u32 {
    value
        .as_u64()
        .map_or(0, |n| u32::try_from(n).unwrap_or(u32::MAX))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// A copy with only these fields.
pub fn pick(value: &Value, keys: &[&str]) -> Value {
    keys.iter()
        .filter_map(|key| Some((*key, value.get(key)?.clone())))
        .collect()
}

/// The field at `path`, or null.
pub fn at<'a>(value: &'a Value, path: &[impl AsRef<str>]) -> &'a Value {
    path.iter().fold(value, |value, key| &value[key.as_ref()])
}

/// Sets a field, making the maps on the way to it.
pub fn set(value: &mut Value, path: &[&str], new: impl Into<Value>) {
    let Some((first, rest)) = path.split_first() else {
        *value = new.into();
        return;
    };
    if !value.is_object() {
        *value = Value::Object(Map::new());
    }
    if let Value::Object(map) = value {
        set(map.entry(*first).or_insert(Value::Null), rest, new);
    }
}

pub fn remove(value: &mut Value, path: &[&str]) -> Option<Value> {
    let (last, parents) = path.split_last()?;
    parents
        .iter()
        .try_fold(value, |at, key| at.get_mut(key))?
        .as_object_mut()?
        .remove(*last)
}

/// Sets a field, or removes it for `None`.
pub fn put(value: &mut Value, path: &[&str], new: Option<impl Into<Value>>) {
    match new {
        Some(new) => set(value, path, new),
        None => drop(remove(value, path)),
    }
}

pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, it| !it.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(list) => list.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Whether `live` has everything that was `written`. It may have more fields, such as defaults.
pub fn has_all(live: &Value, written: &Value) -> bool {
    match (live, written) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, it)| has_all(&live[key], it)),
        (Value::Array(live), Value::Array(written)) => {
            live.len() == written.len()
                && live.iter().zip(written).all(|(live, it)| has_all(live, it))
        }
        _ => live == written,
    }
}

/// The merge patch (RFC 7386) that turns `old` into `new`.
pub fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return new.clone();
    };
    let removed = old
        .keys()
        .filter(|key| !new.contains_key(*key))
        .map(|key| (key.clone(), Value::Null));
    let changed = new
        .iter()
        .filter(|(key, value)| old.get(*key) != Some(value))
        .map(|(key, value)| {
            (
                key.clone(),
                old.get(key)
                    .map_or_else(|| value.clone(), |old| merge_patch(old, value)),
            )
        });
    Value::Object(removed.chain(changed).collect())
}

/// A hash of eight hex digits. Revisions in clusters are such hashes, so neither this function nor
/// the order in which a map's keys are written may change.
pub fn digest(value: &Value) -> String {
    Sha256::digest(value.to_string())
        .iter()
        .take(4)
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_merge_patch_names_only_what_changed() {
        let old = json!({"a": {"keep": 1, "drop": 2, "list": [1, 2]}, "same": true});
        let new = json!({"a": {"keep": 1, "add": {"x": 1}, "list": [1]}, "same": true});
        assert_eq!(
            merge_patch(&old, &new),
            json!({"a": {"drop": null, "add": {"x": 1}, "list": [1]}})
        );
    }

    #[test]
    fn the_digest_ignores_key_order() {
        let parsed: Value = serde_json::from_str(r#"{"b": 2, "a": 1}"#).unwrap();
        // The first bytes of the SHA-256 of {"a":1,"b":2}.
        assert_eq!(digest(&parsed), "43258cff");
    }
}
