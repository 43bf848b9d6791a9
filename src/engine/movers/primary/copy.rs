//! The primary's manifest, made from the workload's, and the way back.

use serde_json::{Value, json};

use super::{config, parking};
use crate::{
    api::{Record, Revision},
    model::{
        self, Kind, Object, Snapshot,
        json::*,
        marks::{self, is_deploy_tool_key},
        template,
    },
};

const COPIED: [&str; 5] = [
    "strategy",
    "updateStrategy",
    "minReadySeconds",
    "revisionHistoryLimit",
    "progressDeadlineSeconds",
];

pub fn name(workload: &str) -> String {
    format!("{workload}-primary")
}

/// The revision that a template of the primary's was made from.
pub fn revision_of(holder: &Object) -> Option<&str> {
    holder.template_label(marks::REVISION)
}

/// Writes the workload's template, config and settings into the primary, `new`.
pub fn fill(record: &Record, snapshot: &Snapshot, workload: &Object, new: &mut Value) {
    let (mut template, suffix) = (
        template::plain(workload.template()),
        config::suffix(workload, workload.revision()),
    );
    let tracked = config::tracked(record, snapshot, workload.template());
    model::config::visit(&mut template, |kind, name, _| {
        if tracked
            .iter()
            .any(|it| it.kind() == kind && it.name() == name)
        {
            name.push_str(&suffix);
        }
    });
    // Its pods keep all the user's labels, so that policies still cover them and any selector works.
    set(
        &mut template,
        &["metadata", "labels", marks::PRIMARY],
        &*record.name,
    );
    set(
        &mut template,
        &["metadata", "labels", marks::REVISION],
        &*workload.revision().0,
    );
    set(new, &["spec", "template"], template);
    for field in COPIED {
        put(new, &["spec", field], workload["spec"].get(field).cloned());
    }
    if workload.kind() == Kind::DAEMON_SET {
        set(new, &["spec", "updateStrategy", "type"], "RollingUpdate");
    }
    let prefixes = record
        .spec
        .primary
        .as_ref()
        .map_or(&[][..], |it| &it.copy_labels);
    let picked = |key: &str| prefixes.iter().any(|it| it == "*" || key.starts_with(it));
    for field in ["labels", "annotations"] {
        let carried = entries(&workload["metadata"][field])
            .filter(|(key, _)| !is_deploy_tool_key(key) && (field == "annotations" || picked(key)));
        carried.for_each(|(key, value)| set(new, &["metadata", field, key], value.clone()));
    }
}

/// A primary with no pods. It goes when the workload does, and outlives the record.
pub fn inert(record: &Record, snapshot: &Snapshot, workload: &Object) -> Value {
    let metadata = json!({"labels": {(marks::ROLLOUT): record.name}, "ownerReferences": [workload.as_owner()]});
    let mut primary =
        json!({"metadata": metadata, "spec": {"selector": workload["spec"]["selector"]}});
    set(
        &mut primary,
        &["spec", "selector", "matchLabels", marks::PRIMARY],
        &*record.name,
    );
    fill(record, snapshot, workload, &mut primary);
    parking::resize(workload.kind(), &mut primary, 0);
    primary
}

/// The user's template behind one of the primary's. `keep` picks references that stay with their copy.
pub fn original(
    workload: &Object,
    holder: &Object,
    keep: impl Fn(Kind, &str, &str) -> bool,
) -> Value {
    let suffix = config::suffix(
        workload,
        &Revision(revision_of(holder).unwrap_or_default().to_owned()),
    );
    let mut template = template::plain(holder.template());
    model::config::visit(&mut template, |kind, name, _| {
        if let Some(source) = name
            .strip_suffix(&suffix)
            .filter(|source| !keep(kind, source, name))
        {
            name.truncate(source.len());
        }
    });
    template
}
