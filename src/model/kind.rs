//! The kinds of object that we read and write. Each router declares its own, in its own file.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Mutex, PoisonError},
};

use crate::api::{WorkloadKind, WorkloadRef};

/// A kind of object, with what it takes to address it in the API.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    /// Empty for a custom kind, until discovery has been asked.
    pub plural: &'static str,
    older_versions: &'static [&'static str],
    namespaced: bool,
    optional: bool,
}

/// Only the fields that identify the kind.
impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kind")
            .field("name", &self.name)
            .field("api_version", &self.api_version)
            .field("plural", &self.plural)
            .finish()
    }
}

impl Kind {
    pub const CONFIG_MAP: Self = Self::new("v1", "ConfigMap", "configmaps");
    pub const DEPLOYMENT: Self = Self::new("apps/v1", "Deployment", "deployments");
    pub const ENDPOINT_SLICE: Self =
        Self::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
    pub const EVENT: Self = Self::new("v1", "Event", "events");
    pub const LEASE: Self = Self::new("coordination.k8s.io/v1", "Lease", "leases");
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    pub const REPLICA_SET: Self = Self::new("apps/v1", "ReplicaSet", "replicasets");
    pub const ROLLOUT: Self = Self::new(crate::api::API_VERSION, crate::api::KIND, "rollouts");
    pub const SERVICE: Self = Self::new("v1", "Service", "services");

    pub const AUTOSCALER: Self = Self::new(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "horizontalpodautoscalers",
    );
    pub const CONTROLLER_REVISION: Self =
        Self::new("apps/v1", "ControllerRevision", "controllerrevisions");
    pub const CRON_JOB: Self = Self::new("batch/v1", "CronJob", "cronjobs");
    pub const JOB: Self = Self::new("batch/v1", "Job", "jobs");
    pub const DAEMON_SET: Self = Self::new("apps/v1", "DaemonSet", "daemonsets");
    pub const DISRUPTION_BUDGET: Self =
        Self::new("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
    pub const NETWORK_POLICY: Self =
        Self::new("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
    pub const NAMESPACE: Self = Self::new("v1", "Namespace", "namespaces").cluster_scoped();
    pub const NODE: Self = Self::new("v1", "Node", "nodes").cluster_scoped();
    pub const SCALED_OBJECT: Self =
        Self::new("keda.sh/v1alpha1", "ScaledObject", "scaledobjects").optional();
    pub const SECRET: Self = Self::new("v1", "Secret", "secrets");
    pub const STATEFUL_SET: Self = Self::new("apps/v1", "StatefulSet", "statefulsets");

    /// What counts a workload's pods. Whoever may not read one of these releases as if there were none.
    pub const NEIGHBOURS: [Self; 3] = [
        Self::AUTOSCALER.optional(),
        Self::SCALED_OBJECT,
        Self::DISRUPTION_BUDGET.optional(),
    ];

    /// The workload's kind, in the version that the reference gives.
    pub fn of(workload: &WorkloadRef) -> Self {
        match workload.definition() {
            Some(kind) if kind.api_version == workload.api_version() => kind.into(),
            other => Self {
                plural: other.map_or("", |it| it.plural),
                ..Self::custom(workload.api_version(), &workload.kind)
            },
        }
    }

    /// A kind that the user names. Its plural is not known yet.
    pub fn custom(api_version: &str, name: &str) -> Self {
        Self::new(intern(api_version), intern(name), "")
    }

    /// Adds the apiVersions to try, newest first, in a cluster that does not serve this one. The
    /// fields that we use must be the same in all of them.
    pub const fn or_older(self, older_versions: &'static [&'static str]) -> Self {
        Self {
            older_versions,
            ..self
        }
    }

    pub const fn cluster_scoped(self) -> Self {
        Self {
            namespaced: false,
            ..self
        }
    }

    /// Marks a kind that most users may not read and that we can do without. A forbidden read of it
    /// counts as having found nothing.
    pub const fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }

    pub fn older_versions(self) -> impl Iterator<Item = Self> {
        self.older_versions.iter().map(move |api_version| Self {
            api_version,
            older_versions: &[],
            ..self
        })
    }

    pub fn is_namespaced(self) -> bool {
        self.namespaced
    }

    pub fn is_optional(self) -> bool {
        self.optional
    }

    /// Whether both are the same kind, in whichever version.
    pub fn is(self, other: Self) -> bool {
        self.name == other.name
            && (self.api_version == other.api_version || self.group() == other.group())
    }

    pub fn with_plural(self, plural: &str) -> Self {
        Self {
            plural: intern(plural),
            ..self
        }
    }

    pub const fn new(api_version: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self {
            name,
            api_version,
            plural,
            older_versions: &[],
            namespaced: true,
            optional: false,
        }
    }

    pub fn group(self) -> &'static str {
        crate::api::group_of(self.api_version)
    }

    /// `httproute/web`, as kubectl writes it.
    pub fn title(self, name: &str) -> String {
        format!("{}/{name}", self.name.to_lowercase())
    }
}

impl From<&WorkloadKind> for Kind {
    fn from(kind: &WorkloadKind) -> Self {
        Self::new(kind.api_version, kind.name, kind.plural)
    }
}

/// Leaks each distinct name once, so that a `Kind` can be `Copy` even when the user names it.
fn intern(text: &str) -> &'static str {
    static KNOWN: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.get(text).copied().unwrap_or_else(|| {
        let kept = Box::leak(text.into());
        known.insert(kept);
        kept
    })
}
