//! Kubernetes' Deployment.

use super::{OnFailure, Style, WorkloadKind};

pub const KIND: WorkloadKind = WorkloadKind {
    api_version: "apps/v1",
    name: "Deployment",
    plural: "deployments",
    short_names: &["deploy"],
    command_line_version: None,
    styles: &[
        Style::Canary,
        Style::InPlace,
        Style::BlueGreen,
        Style::Primary,
    ],
    on_failure: OnFailure::Rollback,
    one_pod_per_node: false,
    update_strategy: None,
};
