//! The fields of a workload that we set to hold it. A manifest that states one lifts the hold each
//! time it is applied.

use serde_json::Value;

use crate::{
    api::{Spec, Style},
    model::{Object, json::*, template::LAST_APPLIED},
};

pub const REPLICAS: &str = "spec.replicas";

fn fields(spec: &Spec) -> Vec<String> {
    let workload = &spec.workload_ref;
    if !workload.is_deployment() {
        let hold = workload.update_strategy(&Value::Null).hold;
        return hold
            .last()
            .map(|(path, _)| path.join("."))
            .into_iter()
            .collect();
    }
    let mut fields = vec!["spec.paused".to_owned()];
    if spec.style() == Style::Primary {
        fields.push(REPLICAS.to_owned());
    }
    fields
}

/// Whether `object` has the dotted `field`. `prefix` goes before each key: `f:` for
/// `managedFields`.
fn has(object: &Value, field: &str, prefix: &str) -> bool {
    !field
        .split('.')
        .fold(object, |value, key| &value[format!("{prefix}{key}")])
        .is_null()
}

/// The fields of the hold that this manifest states.
pub fn stated_in(spec: &Spec, manifest: &Value) -> Vec<String> {
    fields(spec)
        .into_iter()
        .filter(|field| has(manifest, field, ""))
        .collect()
}

/// The fields of the hold that someone applies to the live workload, each with its field manager.
pub fn applied_to<'a>(spec: &Spec, workload: &'a Object) -> Vec<(String, &'a str)> {
    let last_applied: Value = workload
        .annotation(LAST_APPLIED)
        .and_then(|it| serde_json::from_str(it).ok())
        .unwrap_or_default();
    let applier = |field: String| {
        let server_side = items(&workload["metadata"]["managedFields"])
            .iter()
            .find(|it| it["operation"] == "Apply" && has(&it["fieldsV1"], &field, "f:"))
            .map(|it| text(&it["manager"]));
        let client_side = has(&last_applied, &field, "").then_some("kubectl");
        Some((field, server_side.or(client_side)?))
    };
    fields(spec).into_iter().filter_map(applier).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_and_style_has_its_own_fields() {
        let strategy =
            json!({"type": "RollingUpdate", "partition": 1, "rollingUpdate": {"partition": 0}});
        let manifest = json!({"spec": {"replicas": 2, "updateStrategy": strategy}});
        for (version, kind, style, stated) in [
            ("apps/v1", "Deployment", "Canary", ""),
            ("apps/v1", "Deployment", "Primary", "spec.replicas"),
            (
                "apps/v1",
                "DaemonSet",
                "Primary",
                "spec.updateStrategy.type",
            ),
            (
                "apps/v1",
                "StatefulSet",
                "InPlace",
                "spec.updateStrategy.rollingUpdate.partition",
            ),
            (
                "apps.kruise.io/v1alpha1",
                "CloneSet",
                "InPlace",
                "spec.updateStrategy.partition",
            ),
        ] {
            let spec = json!({
                "workloadRef": {"apiVersion": version, "kind": kind, "name": "a"},
                "style": style,
            });
            assert_eq!(
                stated_in(&serde_json::from_value(spec).unwrap(), &manifest).concat(),
                stated,
                "{kind}"
            );
        }
    }
}
