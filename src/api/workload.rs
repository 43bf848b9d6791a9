//! The reference to a workload, and the styles of releasing one.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The workload to release, in the Rollout's namespace.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WorkloadRef {
    /// The workload's apiVersion. The default is apps/v1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    pub kind: String,
    pub name: String,
}

impl WorkloadRef {
    /// Of apps/v1.
    pub fn new(kind: &str, name: &str) -> Self {
        Self {
            api_version: None,
            kind: kind.to_owned(),
            name: name.to_owned(),
        }
    }

    pub fn deployment(name: &str) -> Self {
        Self::new("Deployment", name)
    }

    pub fn api_version(&self) -> &str {
        self.api_version.as_deref().unwrap_or("apps/v1")
    }

    pub fn group(&self) -> &str {
        super::group_of(self.api_version())
    }

    /// Whether both name one object, in whichever version.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.group(), &self.kind, &self.name) == (other.group(), &other.kind, &other.name)
    }
}

impl PartialEq for WorkloadRef {
    fn eq(&self, other: &Self) -> bool {
        self.is_same(other) && self.api_version() == other.api_version()
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.to_lowercase(), self.name)
    }
}

/// How new pods take the place of old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Style {
    /// New pods run beside a full set of old ones until all traffic has moved.
    Canary,
    /// Pods are replaced in batches, without doubling them.
    InPlace,
    /// A full set of new pods gets no traffic, until one switch gives it all.
    BlueGreen,
    /// A copy of the workload serves, and the workload itself is the canary. Config is released
    /// too.
    Primary,
}

impl Style {
    /// Whether all new pods start at once, whatever the steps say.
    pub fn is_full_size(self, workload: &WorkloadRef) -> bool {
        match self {
            Self::BlueGreen => true,
            Self::Primary => workload
                .definition()
                .is_some_and(|it| it.one_pod_per_node && it.fits(self)),
            Self::Canary | Self::InPlace => false,
        }
    }
}

/// The two sets of pods in a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Stable,
    Canary,
}

/// Settings of the Primary style.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Primary {
    /// ConfigMaps and Secrets that the primary and the canary share, and whose changes start no
    /// release, such as secret/db-password.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore_config: Vec<String>,
    /// The primary gets the workload's labels that start with one of these prefixes. `*` copies
    /// all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copy_labels: Vec<String>,
    /// Adds the container ports to the Services that are made, and makes the main Service if there
    /// is none.
    pub port_discovery: bool,
}
