//! Tracked ConfigMaps and Secrets. Their content is part of a revision, and the primary runs on
//! copies of them.
//!
//! A Secret's values go into a digest and into its copy, and nowhere else.

use serde_json::{Value, json};

use crate::{
    api::{Record, Revision},
    model::{Kind, Object, Query, Snapshot, Write, config, json::*, marks, template},
};

/// What the template refers to, except for `ignoreConfig`. Each is (kind, name, is optional).
fn listed(record: &Record, template: &Value) -> Vec<(Kind, String, bool)> {
    let ignored = record
        .spec
        .primary
        .as_ref()
        .map_or(&[][..], |it| &it.ignore_config);
    let references = config::references(template)
        .into_iter()
        .map(|((kind, name), optional)| (kind, name, optional));
    references
        .filter(|(kind, name, _)| !ignored.contains(&kind.title(name)))
        .collect()
}

pub fn needs(record: &Record, template: &Value) -> Vec<Query> {
    listed(record, template)
        .iter()
        .map(|(kind, name, _)| Query::named(*kind, name))
        .collect()
}

/// The objects that count towards the template's revision.
pub fn tracked<'a>(record: &Record, snapshot: &'a Snapshot, template: &Value) -> Vec<&'a Object> {
    // A copy of a service account's token would never be filled in or renewed.
    let wanted = |it: &&Object| {
        it.annotation(marks::TRACK) != Some("false")
            && it["type"] != "kubernetes.io/service-account-token"
    };
    listed(record, template)
        .iter()
        .filter_map(|(kind, name, _)| snapshot.get(*kind, name))
        .filter(wanted)
        .collect()
}

/// The title of the first object that the pods require and that does not exist.
pub fn missing(record: &Record, snapshot: &Snapshot, template: &Value) -> Option<String> {
    let absent = listed(record, template)
        .into_iter()
        .find(|(kind, name, optional)| !optional && snapshot.get(*kind, name).is_none());
    absent.map(|(kind, name, _)| kind.title(&name))
}

pub fn content(object: &Object) -> [&Value; 2] {
    [&object["data"], &object["binaryData"]]
}

/// The template's revision, combined with the content of its tracked config if it has any.
pub fn revision(record: &Record, snapshot: &Snapshot, template: &Value) -> Revision {
    let tracked = tracked(record, snapshot, template);
    let plain = template::revision(template);
    if tracked.is_empty() {
        return plain;
    }
    Revision(digest(&json!([
        plain,
        tracked
            .iter()
            .map(|it| json!([it.to_string(), content(it)]))
            .collect::<Value>()
    ])))
}

/// What a copy's name adds to that of its source.
pub fn suffix(workload: &Object, revision: &Revision) -> String {
    format!("-{}-{revision}", workload.name())
}

/// Creates the copy of `source`. It is immutable, so that a primary's pod that restarts gets the
/// config that it ran with before.
pub fn copy(record: &Record, workload: &Object, source: &Object) -> Write {
    let labels = json!({(marks::ROLLOUT): record.name, (marks::REVISION): workload.revision()});
    let mut copy = json!({
        "metadata": {"labels": labels, "ownerReferences": [workload.as_owner()]},
        "immutable": true,
    });
    for field in ["type", "data", "binaryData"] {
        put(&mut copy, &[field], source.get(field).cloned());
    }
    Write::create(
        source.kind(),
        &format!("{}{}", source.name(), suffix(workload, workload.revision())),
        copy,
    )
}
