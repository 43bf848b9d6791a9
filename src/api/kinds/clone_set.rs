//! OpenKruise's CloneSet.

use serde_json::{Value, json};

use super::*;

pub const KIND: WorkloadKind = WorkloadKind {
    api_version: "apps.kruise.io/v1alpha1",
    name: "CloneSet",
    plural: "clonesets",
    short_names: &["cloneset", "clone"],
    command_line_version: Some("v1alpha1"),
    styles: &[Style::InPlace],
    on_failure: OnFailure::Rollback,
    one_pod_per_node: false,
    update_strategy: Some(update_strategy),
};

fn update_strategy(workload: &WorkloadRef, live: &Value) -> UpdateStrategy {
    let partition = if workload.api_version().ends_with("/v1alpha1") {
        &["spec", "updateStrategy", "partition"]
    } else {
        PARTITION
    };
    let on_delete = live["spec"]["updateStrategy"]["type"] == "OnDelete";
    UpdateStrategy {
        hold: vec![(partition, json!("100%"))],
        replacement: Replacement::PartitionByCount,
        partition,
        recreates_from_live_template: false,
        unsupported: on_delete.then_some("has the strategy OnDelete, which ignores a partition"),
    }
}
