//! Every label and annotation that we leave in a cluster. Releases in flight depend on these names,
//! so never change one.

pub use crate::api::FINALIZER;

/// It must not begin with `kubectl`: Flux takes over the fields of such managers.
pub const FIELD_MANAGER: &str = "rollouts";

pub const PREFIX: &str = "kubectl-rollouts.io/";

/// Label on the ConfigMap that holds a record.
pub const RECORD: &str = "kubectl-rollouts.io/record";
/// That ConfigMap's name is the Rollout's name and this suffix.
pub const RECORD_SUFFIX: &str = ".rollout";
/// Label by which the owner of a ConfigMap lets Rollouts use the checks in it.
pub const SHARED_CHECKS: &str = "kubectl-rollouts.io/checks";
/// Annotation on a Rollout resource that `start` made, and that removes itself.
pub const ONE_OFF: &str = "kubectl-rollouts.io/one-off";
/// Label on the ConfigMap that freezes a namespace.
pub const FREEZE: &str = "kubectl-rollouts.io/freeze";
/// Label on a ConfigMap that has the history of a Rollout that `start` made: the workload's name.
pub const HISTORY: &str = "kubectl-rollouts.io/history";
/// Annotations by which a pipeline names the person and the change, on the workload.
pub const CHANGED_BY: &str = "kubectl-rollouts.io/changed-by";
pub const CHANGE: &str = "kubectl-rollouts.io/change";
/// Label on a driver's Lease.
pub const DRIVER: &str = "kubectl-rollouts.io/driver";
/// Label on objects that we made. Its value is the Rollout's name.
pub const ROLLOUT: &str = "kubectl-rollouts.io/rollout";
/// Label on a canary ReplicaSet, and on a primary's pods and copies of config.
pub const REVISION: &str = "kubectl-rollouts.io/revision";
/// Label that a takeover sets on objects to change their resourceVersion, so that a late write by
/// the previous driver fails.
pub const EPOCH: &str = "kubectl-rollouts.io/epoch";

// The hold is noted in labels, because Kubernetes copies a Deployment's annotations to its
// ReplicaSets and never removes them there.
/// Label on a held workload. Its value is the Rollout's name.
pub const HELD_BY: &str = "kubectl-rollouts.io/held-by";
/// Label on a workload that its owner had paused before we held it.
pub const WAS_PAUSED: &str = "kubectl-rollouts.io/was-paused";
/// Label on a workload with `hold: OnChange`. We set it to [`ASKED`], and the admission policy makes
/// that [`ACTIVE`].
pub const ON_CHANGE: &str = "kubectl-rollouts.io/hold-on-change";
pub const ASKED: &str = "asked";
pub const ACTIVE: &str = "active";
/// Label on a held Deployment whose `progressDeadlineSeconds` we took off: the user's value.
pub const PROGRESS_DEADLINE: &str = "kubectl-rollouts.io/progress-deadline";
/// Annotation on a held workload: the stable template, from which its pods can be made again.
pub const STABLE_TEMPLATE: &str = "kubectl-rollouts.io/stable-template";
/// Annotation that stays on a workload after its Rollout is gone.
pub const LAST_RELEASE: &str = "kubectl-rollouts.io/last-release";
/// Annotation that stays on a workload after `start --wave`: a [`crate::api::WaveNote`], as JSON.
pub const WAVE: &str = "kubectl-rollouts.io/wave";

/// The marker: a label on stable pods, by which the Service keeps canary pods out. Its value
/// differs with each release. Otherwise a controller that still sees the last release's marker
/// would seem to have seen this one's.
pub const STABLE: &str = "kubectl-rollouts.io/stable";
/// Label on new pods, by which the Service selects them from the commit point on.
pub const RELEASE: &str = "kubectl-rollouts.io/release";
/// Annotation on a Service whose selector we changed. Its value is the Rollout's name.
pub const NARROWED_BY: &str = "kubectl-rollouts.io/narrowed-by";
/// Annotation beside it on one of `otherServices`: the name of the Rollout's main Service.
pub const FOLLOWS: &str = "kubectl-rollouts.io/follows";
/// Annotation on a canary Service: the routes of other namespaces that may name it, and that cannot
/// be its owners. Such as `HTTPRoute/edge/web`, joined by commas.
pub const FOREIGN_ROUTES: &str = "kubectl-rollouts.io/foreign-routes";
/// Annotation on a route: what we changed, by Service.
pub const ORIGINAL: &str = "kubectl-rollouts.io/original";
/// Annotation that the admission policy puts beside it: the rules before we changed them.
pub const APPLIED: &str = "kubectl-rollouts.io/applied-rules";

/// Annotation on an autoscaler during a release: what we changed, and what we have measured.
pub const SCALING: &str = "kubectl-rollouts.io/scaling";
/// Annotation on an autoscaler that we pointed at a primary: the name of the user's workload.
pub const SCALES_FOR: &str = "kubectl-rollouts.io/scales-for";
/// Annotation on a disruption budget: the release whose pods it leaves out, by Rollout.
pub const EXCLUDED: &str = "kubectl-rollouts.io/excluded";

pub const POD_TEMPLATE_HASH: &str = "pod-template-hash";
/// The same for the pods of any other kind than a Deployment.
pub const REVISION_HASH: &str = "controller-revision-hash";

/// Label on new pods: the step whose batch they came in, or `end`.
pub const BATCH: &str = "kubectl-rollouts.io/batch";

/// Label on a pod that we took out of its Services, to be stopped soon, and on a StatefulSet that
/// has let go of such a pod. Its value is the Rollout's name.
pub const LEAVING: &str = "kubectl-rollouts.io/leaving";
/// Annotation on that pod: the labels that we took off it, as JSON.
pub const TAKEN_LABELS: &str = "kubectl-rollouts.io/taken-labels";

/// Label on a pod that has labels from `podLabels`. Its value is the Rollout's name.
pub const LABELLED_BY: &str = "kubectl-rollouts.io/labelled-by";
/// Annotation on that pod: the labels that we added, as JSON.
pub const ADDED_LABELS: &str = "kubectl-rollouts.io/added-labels";
/// Label that the user sets to `true` on a Service or a network policy, to let `podLabels` change
/// which pods it selects.
pub const ALLOW_POD_LABELS: &str = "kubectl-rollouts.io/allow-pod-labels";

/// Annotation on a workload that is held through its update strategy: the user's values of the
/// fields that we changed.
pub const STRATEGY: &str = "kubectl-rollouts.io/strategy";
/// Annotation beside a partition that we lowered: `<partition>/<revision>`.
pub const LOWERED: &str = "kubectl-rollouts.io/lowered";

/// Label on a primary's pods, by which the Service selects them. Its value is the Rollout's name.
pub const PRIMARY: &str = "kubectl-rollouts.io/primary";
/// Label on a workload that has a primary: the size that we gave it.
pub const SIZE: &str = "kubectl-rollouts.io/size";
/// Label on a workload that has a primary, and so is parked (runs no pods) between releases. It is
/// [`SHARED`] if the user's manifest also sets the field that parks it, and else `own`.
pub const PARKING: &str = "kubectl-rollouts.io/parking";
pub const SHARED: &str = "shared";
/// Label on a primary that was deleted and made again, until it is given its size.
pub const RESTORING: &str = "kubectl-rollouts.io/restoring";
/// Node selector that no node matches, which parks a DaemonSet.
pub const PARKED: &str = "kubectl-rollouts.io/parked";
/// Annotation that the user sets to `false` on a ConfigMap or Secret, to keep it out of revisions.
pub const TRACK: &str = "kubectl-rollouts.io/track";
/// Annotation on a primary's copy of a Secret: what goes into a revision beside the Secret's values.
pub const SALT: &str = "kubectl-rollouts.io/salt";
/// Label that the user sets to `true` on a Secret, to let checks and notifications use it, or on a
/// custom router, to let its patch change any field.
pub const USE: &str = "kubectl-rollouts.io/use";

/// How a record's [`EPOCH`] stamps begin. Two Rollouts may share a route, so that is its UID.
pub fn stamp_prefix(record_uid: &str) -> String {
    format!("{}-", record_uid.get(..8).unwrap_or("record"))
}

/// The label selector for what a Rollout has made.
pub fn made_by(rollout: &str) -> String {
    format!("{ROLLOUT}={rollout}")
}

/// The label selector for the pods that a Rollout has taken out of their Services.
pub fn leaving_for(rollout: &str) -> String {
    format!("{LEAVING}={rollout}")
}

/// Whether a label or annotation is a tool's bookkeeping, ours included. Leave those off a copy, or
/// a deploy tool would take the copy for its own and prune it.
pub fn is_deploy_tool_key(key: &str) -> bool {
    let parts = [
        PREFIX,
        "app.kubernetes.io/managed-by",
        "applyset.kubernetes.io/",
        "argocd.argoproj.io/",
        "deployment.kubernetes.io/",
        "deprecated.daemonset.",
        "fluxcd.io/",
        "helm.sh/",
        "kubectl.kubernetes.io/last-applied",
    ];
    parts.iter().any(|part| key.contains(part))
}
