//! Pod templates: computing their revision, and putting an earlier one back into a workload.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{Object, Write, json::*, marks};
use crate::api::Revision;

pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn is_ours(label: &str) -> bool {
    label.starts_with(marks::PREFIX)
}

/// The template of a ReplicaSet or a ControllerRevision, as its workload had it.
pub fn as_in_workload(template: &Value) -> Value {
    let mut template = template.clone();
    remove(
        &mut template,
        &["metadata", "labels", marks::POD_TEMPLATE_HASH],
    );
    // A ControllerRevision stores its template as a patch, with this directive in it.
    remove(&mut template, &["$patch"]);
    template
}

/// The template as its author wrote it, without our labels and the Deployment controller's.
pub fn plain(template: &Value) -> Value {
    let mut template = as_in_workload(template);
    if let Some(Value::Object(labels)) = template.pointer_mut("/metadata/labels") {
        labels.retain(|key, _| !is_ours(key));
    }
    if remove(&mut template, &["spec", "nodeSelector", marks::PARKED]).is_some()
        && entries(&template["spec"]["nodeSelector"]).next().is_none()
    {
        remove(&mut template, &["spec", "nodeSelector"]);
    }
    // API servers before 1.34 write `creationTimestamp: null` here. Upgrading the cluster must not
    // look like a new revision.
    remove(&mut template, &["metadata", "creationTimestamp"]);
    template
}

pub fn revision(template: &Value) -> Revision {
    Revision(digest(&plain(template)))
}

/// The fields in which two templates differ, such as `containers[app].image`. There are at most ten.
pub fn changed_fields(old: &Value, new: &Value) -> Vec<String> {
    let mut fields = Vec::new();
    add_changes(&mut fields, "", &plain(old), &plain(new));
    let short = |path: &String| crate::api::clip(path.strip_prefix(".spec.").unwrap_or(&path[1..]));
    fields.iter().take(10).map(short).collect()
}

fn add_changes(fields: &mut Vec<String>, path: &str, old: &Value, new: &Value) {
    let by_name = |list: &Value| -> Option<BTreeMap<String, Value>> {
        let named = |item: &Value| Some((format!("[{}]", item["name"].as_str()?), item.clone()));
        list.as_array()?.iter().map(named).collect()
    };
    let by_key = |map: &Value| -> Option<BTreeMap<String, Value>> {
        let entries = map.as_object()?.iter();
        Some(
            entries
                .map(|(key, it)| (format!(".{key}"), it.clone()))
                .collect(),
        )
    };
    let parts = |value| by_key(value).or_else(|| by_name(value));
    match parts(old).zip(parts(new)) {
        _ if old == new => {}
        Some((old, new)) => {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                let [old, new] = [&old, &new].map(|it| it.get(key).unwrap_or(&Value::Null));
                add_changes(fields, &format!("{path}{key}"), old, new);
            }
        }
        None if path.is_empty() => {}
        None => fields.push(path.to_owned()),
    }
}

/// The containers' images without their registry and path: `web:1.9, envoy:1.30`.
pub fn images(template: &Value) -> String {
    let short = |container: &Value| {
        let image = text(&container["image"])
            .rsplit('/')
            .next()
            .unwrap_or_default();
        match image.split_once("@sha256:") {
            Some((name, hash)) => format!("{name}@{}", hash.get(..12).unwrap_or(hash)),
            None => image.to_owned(),
        }
    };
    crate::api::clip(
        &items(&template["spec"]["containers"])
            .iter()
            .map(short)
            .collect::<Vec<_>>()
            .join(", "),
    )
}

/// Gives the workload another template. Our labels stay, as a Service may select on them.
pub fn replace(workload: &Object, template: &Value) -> Option<Write> {
    if plain(template) == plain(workload.template()) {
        return None;
    }
    Write::edit(workload, |new| put(workload, new, template))
}

/// Like [`replace`], but sets the template in `new`, a copy of the workload that has other changes
/// too.
pub fn put(workload: &Object, new: &mut Value, template: &Value) {
    let mut template = plain(template);
    let applied = workload
        .annotation(LAST_APPLIED)
        .and_then(|json| serde_json::from_str(json).ok());
    // Update the last-applied annotation too. Client-side apply removes only the fields listed
    // there, so the next apply would otherwise mix the two templates.
    let applied = applied.map(|mut applied: Value| {
        let owned = applied_part(&template, workload.template(), &applied["spec"]["template"]);
        set(&mut applied, &["spec", "template"], owned);
        format!("{applied}\n")
    });
    for (key, value) in
        entries(&workload.template()["metadata"]["labels"]).filter(|(key, _)| is_ours(key))
    {
        set(&mut template, &["metadata", "labels", key], value.clone());
    }
    if let Some(parked) = workload.template()["spec"]["nodeSelector"].get(marks::PARKED) {
        set(
            &mut template,
            &["spec", "nodeSelector", marks::PARKED],
            parked.clone(),
        );
    }
    set(new, &["spec", "template"], template);
    if let Some(applied) = applied {
        set(new, &["metadata", "annotations", LAST_APPLIED], applied);
    }
}

/// What the user would have applied to get `wanted`. It leaves out fields that are `live` but were
/// not `applied`: defaults, and those of other writers.
fn applied_part(wanted: &Value, live: &Value, applied: &Value) -> Value {
    match wanted {
        Value::Object(fields) if applied.is_object() => fields
            .iter()
            .filter(|(key, _)| applied.get(key).is_some() || live.get(key).is_none())
            .map(|(key, value)| (key.clone(), applied_part(value, &live[key], &applied[key])))
            .collect::<Map<_, _>>()
            .into(),
        Value::Array(list) => list
            .iter()
            .filter_map(|item| {
                let same_name = |list| {
                    items(list)
                        .iter()
                        .find(|it| it["name"].is_string() && it["name"] == item["name"])
                };
                match (same_name(live), same_name(applied)) {
                    (Some(live), Some(applied)) => Some(applied_part(item, live, applied)),
                    (Some(_), None) => None,
                    (None, _) => Some(item.clone()),
                }
            })
            .collect(),
        _ => wanted.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn our_labels_and_the_hash_are_no_part_of_a_revision() {
        let with = |labels| json!({"metadata": {"labels": labels}, "spec": {}});
        let marked = with(json!({"app": "web", "pod-template-hash": "x", (marks::STABLE): "true"}));
        assert_eq!(revision(&marked), revision(&with(json!({"app": "web"}))));
        assert_ne!(revision(&marked), revision(&with(json!({"app": "api"}))));
    }

    #[test]
    fn last_applied_gets_back_what_the_manifest_dropped_but_no_defaults() {
        let wanted = json!({"dnsPolicy": "ClusterFirst", "containers": [
            {"name": "web", "image": "v1", "args": ["-x"], "imagePullPolicy": "Always"},
            {"name": "injected"},
        ]});
        let live = json!({"dnsPolicy": "ClusterFirst", "containers": [
            {"name": "web", "image": "v2", "imagePullPolicy": "Always"},
            {"name": "injected"},
        ]});
        let applied = json!({"containers": [{"name": "web", "image": "v2"}]});
        assert_eq!(
            applied_part(&wanted, &live, &applied),
            json!({"containers": [{"name": "web", "image": "v1", "args": ["-x"]}]})
        );
    }
}
