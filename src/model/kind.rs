use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

use crate::api::{Family, WorkloadRef};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    /// Empty for a custom kind, until discovery has been asked.
    pub plural: &'static str,
}

impl Kind {
    pub const CONFIG_MAP: Self = Self::new("v1", "ConfigMap", "configmaps");
    pub const DEPLOYMENT: Self = Self::new("apps/v1", "Deployment", "deployments");
    pub const ENDPOINT_SLICE: Self =
        Self::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
    pub const EVENT: Self = Self::new("v1", "Event", "events");
    pub const HTTP_ROUTE: Self =
        Self::new("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes");
    pub const LEASE: Self = Self::new("coordination.k8s.io/v1", "Lease", "leases");
    pub const POD: Self = Self::new("v1", "Pod", "pods");
    pub const REPLICA_SET: Self = Self::new("apps/v1", "ReplicaSet", "replicasets");
    pub const ROLLOUT: Self = Self::new(crate::api::API_VERSION, crate::api::KIND, "rollouts");
    pub const SERVICE: Self = Self::new("v1", "Service", "services");

    pub const DESTINATION_RULE: Self = Self::new(
        "networking.istio.io/v1",
        "DestinationRule",
        "destinationrules",
    );
    pub const GRPC_ROUTE: Self =
        Self::new("gateway.networking.k8s.io/v1", "GRPCRoute", "grpcroutes");
    pub const INGRESS: Self = Self::new("networking.k8s.io/v1", "Ingress", "ingresses");
    pub const INGRESS_CLASS: Self =
        Self::new("networking.k8s.io/v1", "IngressClass", "ingressclasses");
    pub const VIRTUAL_SERVICE: Self = Self::new(
        "networking.istio.io/v1",
        "VirtualService",
        "virtualservices",
    );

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
    pub const NODE: Self = Self::new("v1", "Node", "nodes");
    pub const SECRET: Self = Self::new("v1", "Secret", "secrets");
    pub const STATEFUL_SET: Self = Self::new("apps/v1", "StatefulSet", "statefulsets");

    /// OpenKruise's workloads, in the version that all its releases serve.
    pub const KRUISE: [Self; 3] = [
        Self::new("apps.kruise.io/v1alpha1", "CloneSet", "clonesets"),
        Self::new("apps.kruise.io/v1alpha1", "StatefulSet", "statefulsets"),
        Self::new("apps.kruise.io/v1alpha1", "DaemonSet", "daemonsets"),
    ];

    pub fn of(workload: &WorkloadRef) -> Self {
        let plural = match workload.family() {
            Some(Family::Deployment) => return Self::DEPLOYMENT,
            Some(Family::StatefulSet) => return Self::STATEFUL_SET,
            Some(Family::DaemonSet) => return Self::DAEMON_SET,
            Some(Family::CloneSet) => "clonesets",
            Some(Family::AdvancedStatefulSet) => "statefulsets",
            Some(Family::AdvancedDaemonSet) => "daemonsets",
            Some(Family::Custom) | None => "",
        };
        Self::new(
            intern(workload.api_version()),
            intern(&workload.kind),
            plural,
        )
    }

    pub fn custom(api_version: &str, name: &str) -> Self {
        Self::new(intern(api_version), intern(name), "")
    }

    /// Where else to look in a cluster that does not serve this version. The fields that we use are the same.
    pub fn older_versions(self) -> impl Iterator<Item = Self> {
        let versions: &[&str] = match self {
            Self::HTTP_ROUTE | Self::GRPC_ROUTE => &[
                "gateway.networking.k8s.io/v1beta1",
                "gateway.networking.k8s.io/v1alpha2",
            ],
            Self::VIRTUAL_SERVICE | Self::DESTINATION_RULE => &[
                "networking.istio.io/v1beta1",
                "networking.istio.io/v1alpha3",
            ],
            _ => &[],
        };
        versions.iter().map(move |api_version| Self {
            api_version,
            ..self
        })
    }

    pub fn is_namespaced(self) -> bool {
        self != Self::NODE && self != Self::INGRESS_CLASS
    }

    /// Most users may not read it, and whoever asks for it can do without.
    pub fn is_a_hint(self) -> bool {
        self == Self::INGRESS_CLASS
    }

    /// In whichever version.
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

/// Keeps `Kind` a plain value. It holds each distinct name once, for the life of the process.
fn intern(text: &str) -> &'static str {
    static KNOWN: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.get(text).copied().unwrap_or_else(|| {
        let kept = Box::leak(text.into());
        known.insert(kept);
        kept
    })
}
