//! The ConfigMaps and Secrets that a pod template refers to.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Kind;

/// Where a pod's spec can name one: the path to the reference, its kind, and the field with the
/// name.
const IN_POD: [(&str, Kind, &str); 4] = [
    ("volumes/configMap", Kind::CONFIG_MAP, "name"),
    ("volumes/secret", Kind::SECRET, "secretName"),
    (
        "volumes/projected/sources/configMap",
        Kind::CONFIG_MAP,
        "name",
    ),
    ("volumes/projected/sources/secret", Kind::SECRET, "name"),
];
const IN_CONTAINER: [(&str, Kind); 4] = [
    ("env/valueFrom/configMapKeyRef", Kind::CONFIG_MAP),
    ("env/valueFrom/secretKeyRef", Kind::SECRET),
    ("envFrom/configMapRef", Kind::CONFIG_MAP),
    ("envFrom/secretRef", Kind::SECRET),
];

/// Visits what is at `path`, whose parts are separated by `/`. At a list, it goes into every item.
fn walk(value: &mut Value, path: &str, visit: &mut dyn FnMut(&mut Value)) {
    let (key, rest) = path.split_once('/').unwrap_or((path, ""));
    match value {
        Value::Array(list) => list.iter_mut().for_each(|item| walk(item, path, visit)),
        _ if path.is_empty() => visit(value),
        _ => {
            if let Some(inner) = value.get_mut(key) {
                walk(inner, rest, visit);
            }
        }
    }
}

/// Calls `visit` with the kind and name of each reference, and whether it is optional.
pub fn visit(template: &mut Value, mut visit: impl FnMut(Kind, &mut String, bool)) {
    let mut at = |from: &mut Value, path: &str, kind: Kind, field: &str| {
        walk(from, path, &mut |reference| {
            let optional = reference["optional"] == true;
            if let Some(Value::String(name)) = reference.get_mut(field) {
                visit(kind, name, optional);
            }
        });
    };
    let Some(spec) = template.get_mut("spec") else {
        return;
    };
    for (path, kind, field) in IN_POD {
        at(spec, path, kind, field);
    }
    for list in ["containers", "initContainers"] {
        walk(spec, list, &mut |container| {
            IN_CONTAINER
                .into_iter()
                .for_each(|(path, kind)| at(container, path, kind, "name"))
        });
    }
}

/// Each object that is referred to, and whether pods can start without it.
pub fn references(template: &Value) -> BTreeMap<(Kind, String), bool> {
    let mut found = BTreeMap::new();
    visit(&mut template.clone(), |kind, name, optional| {
        *found.entry((kind, name.clone())).or_insert(true) &= optional
    });
    // Kubernetes maintains this one in every namespace, so it is not the user's config.
    found.remove(&(Kind::CONFIG_MAP, "kube-root-ca.crt".to_owned()));
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_kind_of_reference_is_found() {
        let template = json!({"spec": {
            "volumes": [
                {"configMap": {"name": "a", "optional": true}},
                {"secret": {"secretName": "b"}},
                {"projected": {"sources": [
                    {"configMap": {"name": "c"}},
                    {"secret": {"name": "d", "optional": true}},
                ]}},
            ],
            "containers": [{"env": [
                {"value": "x"},
                {"valueFrom": {"configMapKeyRef": {"name": "a"}}},
                {"valueFrom": {"secretKeyRef": {"name": "e"}}},
            ]}],
            "initContainers": [{"envFrom": [
                {"configMapRef": {"name": "f"}},
                {"secretRef": {"name": "g"}},
            ]}],
        }});
        let found: Vec<String> = references(&template)
            .iter()
            .map(|((kind, name), optional)| {
                format!("{}{}", kind.title(name), if *optional { "?" } else { "" })
            })
            .collect();
        assert_eq!(
            found,
            [
                "configmap/a",
                "configmap/c",
                "configmap/f",
                "secret/b",
                "secret/d?",
                "secret/e",
                "secret/g"
            ]
        );
    }
}
