//! Drops the bulk of an object that nothing reads.

use serde_json::{Value, json};

use super::store;
use crate::model::{Kind, Object, Pod, Slice, json::*, marks, template};

/// We never change their fields, so who owns those is of no interest.
const NOT_BORROWED: [Kind; 5] = [
    Kind::CONTROLLER_REVISION,
    Kind::SECRET,
    Kind::REPLICA_SET,
    Kind::CONFIG_MAP,
    Kind::LEASE,
];

pub fn project(kind: Kind, mut value: Value) -> Object {
    if kind == Kind::POD {
        value = Pod::trim(&value);
    } else if kind == Kind::ENDPOINT_SLICE {
        value = Slice::trim(&value);
    } else if kind == Kind::ROLLOUT {
        value = store::compact(value);
    } else if kind == Kind::NODE {
        value = json!({"metadata": pick(&value["metadata"], &["name", "labels"])});
    } else if NOT_BORROWED.contains(&kind) {
        remove(&mut value, &["metadata", "managedFields"]);
    }
    Object::new(kind, value)
}

/// Enough of a workload to tell its revision, its hold and its size. No write may be built on it.
pub fn outline(kind: Kind, mut value: Value) -> Object {
    let whole = remove(&mut value, &["spec", "template"]).unwrap_or_default();
    let images = items(&whole["spec"]["containers"])
        .iter()
        .map(|it| pick(it, &["image"]));
    set(
        &mut value,
        &["spec", "template", "spec", "containers"],
        images.collect::<Value>(),
    );
    let annotations = remove(&mut value, &["metadata", "annotations"]).unwrap_or_default();
    for (fields, path) in [
        (&annotations, &["metadata", "annotations"][..]),
        (
            &whole["metadata"]["labels"],
            &["spec", "template", "metadata", "labels"],
        ),
        (
            &whole["spec"]["nodeSelector"],
            &["spec", "template", "spec", "nodeSelector"],
        ),
    ] {
        for (key, ours) in entries(fields).filter(|(key, _)| key.starts_with(marks::PREFIX)) {
            set(&mut value, &[path, &[key]].concat(), ours.clone());
        }
    }
    for bulk in [
        ["metadata", "managedFields"],
        ["metadata", "ownerReferences"],
        ["spec", "selector"],
        ["spec", "strategy"],
        ["spec", "volumeClaimTemplates"],
        ["status", "conditions"],
    ] {
        remove(&mut value, &bulk);
    }
    Object::new(kind, value).with_revision(template::revision(&whole))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outline_has_the_revision_and_the_marks_of_the_whole() {
        let container = json!({"image": "web:2", "env": [{"name": "BULK"}]});
        let whole = json!({
            "metadata": {"annotations": {(marks::STRATEGY): "{}", "note": "BULK"}, "managedFields": ["BULK"]},
            "spec": {"paused": true, "template": {
                "metadata": {"labels": {(marks::RELEASE): "abc", "team": "BULK"}},
                "spec": {"containers": [container], "nodeSelector": {(marks::PARKED): "true"}},
            }},
        });
        let (slim, whole) = (
            outline(Kind::DEPLOYMENT, whole.clone()),
            project(Kind::DEPLOYMENT, whole),
        );
        assert_eq!(slim.revision(), whole.revision());
        assert_eq!(template::images(slim.template()), "web:2");
        assert_eq!(
            (
                slim.annotation(marks::STRATEGY),
                slim.template_label(marks::RELEASE)
            ),
            (Some("{}"), Some("abc"))
        );
        assert_eq!(
            slim.template()["spec"]["nodeSelector"],
            whole.template()["spec"]["nodeSelector"]
        );
        assert!(slim["spec"]["paused"] == true && !Value::to_string(&slim).contains("BULK"));
    }
}
