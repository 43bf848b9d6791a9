//! OpenKruise's Advanced StatefulSet.

use super::{WorkloadKind, stateful_set};

pub const KIND: WorkloadKind = WorkloadKind {
    api_version: "apps.kruise.io/v1alpha1",
    short_names: &["asts"],
    command_line_version: Some("v1beta1"),
    ..stateful_set::KIND
};
