//! An admission policy against two mistakes that a plugin cannot prevent: lifting a workload's
//! hold, and dropping our marker from a pod template or a Service.
//!
//! It stops accidents only. Anyone who writes under our field manager's name gets through.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{NAME, Placement, object};
use crate::{
    api::{FieldPath, WORKLOAD_KINDS, WorkloadRef},
    model::marks,
};

const VERSION: &str = "admissionregistration.k8s.io/v1";

/// Every field of `updateStrategy` that holds some kind of workload, outermost first.
fn hold_fields() -> Vec<FieldPath> {
    let mut fields = Vec::new();
    for kind in WORKLOAD_KINDS {
        let Some(update_strategy) = kind.update_strategy else {
            continue;
        };
        let workload = WorkloadRef {
            api_version: Some(kind.api_version.to_owned()),
            ..WorkloadRef::new(kind.name, "")
        };
        for (path, _) in update_strategy(&workload, &Value::Null).hold {
            if !fields.contains(&path) {
                fields.push(path);
            }
        }
    }
    fields.sort_by_key(|path| path.len());
    fields
}

fn update_rule((group, resources): (&str, Vec<&str>)) -> Value {
    json!({
        "apiGroups": [group],
        "apiVersions": ["*"],
        "operations": ["UPDATE"],
        "resources": resources,
    })
}

/// The ValidatingAdmissionPolicy and its binding.
pub fn guard(place: &Placement) -> [Value; 2] {
    let name = if place.all_namespaces {
        format!("{NAME}-guard")
    } else {
        format!("{NAME}-guard-{}", place.namespace)
    };
    let mut resources: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for kind in WORKLOAD_KINDS {
        resources.entry(kind.group()).or_default().push(kind.plural);
    }
    let rules: Vec<Value> = resources
        .into_iter()
        .chain([("", vec!["services"])])
        .map(update_rule)
        .collect();
    let holder = format!(
        "oldObject.metadata.?labels[?'{}'].orValue(\
         oldObject.metadata.?annotations[?'{}'].orValue(''))",
        marks::HELD_BY,
        marks::NARROWED_BY
    );
    let keeps = |path: &str| format!("object.{path}.orValue('') == oldObject.{path}.orValue('')");
    let strategy: Vec<String> = hold_fields()
        .iter()
        .map(|path| keeps(&path.join(".?")))
        .collect();
    let hold = format!(
        "(!oldObject.spec.?paused.orValue(false) || object.spec.?paused.orValue(false)) && \
         (!oldObject.metadata.?annotations[?'{}'].hasValue() || ({}))",
        marks::STRATEGY,
        strategy.join(" && ")
    );
    let marker = |labels: &str| {
        let kept = |key| {
            format!(
                "(!oldObject.{labels}[?'{key}'].hasValue() || {})",
                keeps(&format!("{labels}[?'{key}']"))
            )
        };
        [marks::STABLE, marks::RELEASE].map(kept).join(" && ")
    };
    let command = |verb: &str| {
        format!("`kubectl rollouts {verb} ' + variables.rollout + ' -n ' + request.namespace + '`")
    };
    let refusal = |expression: String, message: String| {
        json!({
            "expression": expression,
            "messageExpression": format!("'{message}'"),
            "reason": "Forbidden",
        })
    };
    let in_flight = format!(
        "Apply it after {} or {}.",
        command("wait"),
        command("rollback")
    );
    let validations = [
        refusal(
            hold,
            format!(
                "this would lift the hold of Rollout ' + variables.rollout + ', and release past \
                 its gates. Leave paused and updateStrategy as they are, and run {} to release, or \
                 {} to give the workload back.",
                command("promote"),
                command("delete")
            ),
        ),
        refusal(
            marker("spec.?template.?metadata.?labels"),
            format!(
                "this would drop the marker by which the Service finds its pods during a \
                 release. {in_flight}"
            ),
        ),
        refusal(
            format!(
                "request.kind.kind != 'Service' || ({})",
                marker("spec.?selector")
            ),
            format!(
                "this would drop the marker that keeps canary pods out of the Service during a \
                 release. {in_flight}"
            ),
        ),
    ];
    let by_others = format!(
        "request.?options.?fieldManager.orValue('') != '{}'",
        marks::FIELD_MANAGER
    );
    let policy = json!({"spec": {
        // A guard that breaks must not stop every deploy in the cluster.
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [
            {"name": "held", "expression": format!("{holder} != ''")},
            {"name": "by-others", "expression": by_others},
        ],
        "variables": [{"name": "rollout", "expression": holder}],
        "validations": validations,
    }});
    let mut binding = json!({"spec": {"policyName": name, "validationActions": ["Deny"]}});
    if !place.all_namespaces {
        let selector = json!({
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": place.namespace}},
        });
        crate::model::json::set(&mut binding, &["spec", "matchResources"], selector);
    }
    [
        object(VERSION, "ValidatingAdmissionPolicy", &name, None, policy),
        object(
            VERSION,
            "ValidatingAdmissionPolicyBinding",
            &name,
            None,
            binding,
        ),
    ]
}
