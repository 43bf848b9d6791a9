//! What the user writes. The doc comments here are the descriptions in the JSON Schema.

use std::{collections::BTreeMap, ops::RangeInclusive};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Amount, CheckEntry, HeaderModifier, Hours, Match, Notification, Pause, Percent, PodLabels,
    Primary, RollbackWindow, Span, Split, Style, Traffic, WorkloadRef,
};

pub const DEFAULT_HISTORY_LIMIT: u32 = 10;
/// A late rollback, and the members of a group, need the last few releases.
pub const HISTORY_LIMITS: RangeInclusive<u32> = 3..=100;

/// How new versions of one workload are released.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    pub workload_ref: WorkloadRef,
    /// How new pods take the place of old ones. The default is Canary for a Deployment, and InPlace
    /// for any other kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub style: Option<Style>,
    /// When the workload is kept from rolling out by itself. The default is Always.
    #[serde(default, skip_serializing_if = "HoldMode::is_default")]
    pub hold: HoldMode,
    /// Rollouts of a namespace with the same group release as one: those that have a change move
    /// in step, and go back together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Without a router, traffic follows pod counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// The batches of the release, in order. After the last one the revision goes to 100%; `[]`
    /// goes there at once. BlueGreen may leave them out, and then has one manual gate before the
    /// switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<Step>>,
    /// How many of a batch's new pods may be unready when the release moves on, as a count or a
    /// share.
    #[serde(default)]
    pub max_unready: Amount,
    /// How long to wait for one more pod to become ready, or for anything else in the cluster,
    /// before the release fails.
    #[serde(default = "default_deadline")]
    pub progress_deadline: Span,
    /// What a failed release does. The default is Rollback, and Pause for a StatefulSet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_failure: Option<OnFailure>,
    /// How long the old pods stay after all traffic has moved.
    #[serde(default)]
    pub keep_stable: Span,
    /// Lets a recent stable revision that is applied again, as by `helm rollback` or a Git revert,
    /// skip the steps and the checks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollback_window: Option<RollbackWindow>,
    /// Labels for the pods of each side. They are put on the running pods and kept true, so no pod
    /// restarts for them.
    #[serde(default, skip_serializing_if = "PodLabels::is_empty")]
    pub pod_labels: PodLabels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hours: Option<Hours>,
    /// How many releases the history keeps. The default is 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 3, max = 100))]
    pub history_limit: Option<u32>,
    /// Stops the release where it is. A rollback still works.
    #[serde(default)]
    pub paused: bool,
    /// Rolls back and gives the workload back, as `delete` does, but the Rollout stays.
    #[serde(default)]
    pub disabled: bool,
    /// Any text that changes with each deploy, such as Helm's `.Release.Revision`. The deploy tool
    /// then waits for conditions that are about this deploy. A change starts no release.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deploy_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub primary: Option<Primary>,
    /// Metrics, webhooks and Jobs that judge the release, and ConfigMaps of shared ones. Pod health
    /// is always checked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckEntry>,
    /// Where to send messages about releases.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notifications: Vec<Notification>,
}

fn default_deadline() -> Span {
    Span::seconds(600)
}

impl Spec {
    /// How many of a batch of `pods` must be ready: all but `maxUnready`, and at least one.
    pub fn least_ready(&self, pods: u32) -> u32 {
        let tolerated = self.max_unready.of(pods);
        pods.saturating_sub(tolerated).max(1).min(pods)
    }

    pub fn new(workload_ref: WorkloadRef, steps: Vec<Step>) -> Self {
        Self {
            workload_ref,
            style: None,
            hold: HoldMode::default(),
            group: None,
            traffic: None,
            steps: Some(steps),
            max_unready: Amount::default(),
            progress_deadline: default_deadline(),
            on_failure: None,
            keep_stable: Span::default(),
            rollback_window: None,
            pod_labels: PodLabels::default(),
            hours: None,
            history_limit: None,
            paused: false,
            disabled: false,
            deploy_id: None,
            primary: None,
            checks: Vec::new(),
            notifications: Vec::new(),
        }
    }

    /// A spec with only the fields that the binding has.
    pub fn of_binding(binding: &super::Binding) -> Self {
        Self {
            traffic: binding.traffic.clone(),
            style: Some(binding.style),
            ..Self::new(binding.workload_ref.clone(), Vec::new())
        }
    }

    pub fn style(&self) -> Style {
        let of_kind = || self.workload_ref.definition()?.styles.first().copied();
        self.style.or_else(of_kind).unwrap_or(Style::InPlace)
    }

    pub fn history_limit(&self) -> usize {
        self.history_limit.unwrap_or(DEFAULT_HISTORY_LIMIT) as usize
    }

    pub fn on_failure(&self) -> OnFailure {
        let of_kind = self.workload_ref.definition().map(|it| it.on_failure);
        self.on_failure.or(of_kind).unwrap_or(OnFailure::Rollback)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HoldMode {
    /// Also between releases. It needs nothing installed.
    #[default]
    Always,
    /// From a change to its template until the end of that release. It needs the admission policy
    /// of `install --hold-on-change`.
    OnChange,
}

impl HoldMode {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnFailure {
    /// Go back to the stable revision.
    Rollback,
    /// Stop where it is and wait for a person.
    Pause,
}

/// One batch of a release: its pods, its traffic, and the pause after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Step {
    /// The total number of new pods at this step, as a count or a share that rounds up. The default
    /// is the weight's share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<Amount>,
    /// The canary's share of requests. The default is 0 with `matches` or `mirror`, and otherwise
    /// the canary's share of pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<Percent>,
    /// In place of `weight`, for Canary: a new pod gets as many requests as an old one. 2 new pods
    /// beside 4 old ones get 33%, and not the default of 50%.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub weight_by_pods: bool,
    /// Requests that match any of these go to the canary. With `mirror`, they are mirrored instead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<Match>,
    /// The share of requests that the canary gets a copy of. Only GET and HEAD are mirrored, unless
    /// a match names a method.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Percent>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request_header_modifier: Option<HeaderModifier>,
    /// `manual` waits for approval, a duration waits that long, and `0s` goes straight on.
    #[serde(default)]
    pub pause: Pause,
    /// For a DaemonSet in the InPlace style: take this batch from the nodes with these labels.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
}

impl Step {
    /// Whether the step has matches or a mirror.
    pub fn matches_or_mirrors(&self) -> bool {
        !self.matches.is_empty() || self.mirror.is_some()
    }

    pub(super) fn amount(&self) -> Amount {
        let unstated = if self.matches_or_mirrors() {
            Amount::Count(1)
        } else {
            Amount::Share(Percent::ALL)
        };
        self.replicas
            .or(self.weight.max(self.mirror).map(Amount::Share))
            .unwrap_or(unstated)
    }

    /// How many new pods the step has in a workload of `replicas`. At least one, unless that is 0.
    pub fn pods(&self, replicas: u32) -> u32 {
        self.amount().of(replicas).max(1).min(replicas)
    }

    pub fn weight(&self, replicas: u32) -> Percent {
        self.split(self.pods(replicas), replicas).weight
    }

    /// What the routers send to a batch of `pods`.
    pub fn split(&self, pods: u32, replicas: u32) -> Split {
        let unstated = if self.weight_by_pods {
            Percent::share(pods.into(), u64::from(pods) + u64::from(replicas))
        } else if self.matches_or_mirrors() {
            Percent::ZERO
        } else {
            Percent::share(pods.into(), replicas.into())
        };
        let split = Split {
            weight: self.weight.unwrap_or(unstated),
            matches: self.matches.clone(),
            mirror: self.mirror,
            headers: self.request_header_modifier.clone(),
        };
        if split.is_none() { Split::NONE } else { split }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_and_weight_default_to_each_other() {
        for (step, replicas, pods, weight) in [
            (r#"{"weight": "10%"}"#, 10, 1, 10),
            (r#"{"weight": "10%"}"#, 3, 1, 10),
            (r#"{"weight": 0}"#, 10, 1, 0),
            (r#"{"replicas": 1}"#, 3, 1, 33),
            (r#"{"replicas": "25%"}"#, 10, 3, 30),
            (r#"{"replicas": 9, "weight": "5%"}"#, 4, 4, 5),
            (r#"{"replicas": 2}"#, 0, 0, 0),
            (r#"{"replicas": 2, "weightByPods": true}"#, 4, 2, 33),
            (r#"{"replicas": "100%", "weightByPods": true}"#, 1, 1, 50),
            (r#"{"matches": [{"method": "GET"}]}"#, 10, 1, 0),
            (r#"{"mirror": "20%"}"#, 10, 2, 0),
        ] {
            let step: Step = serde_json::from_str(step).unwrap();
            assert_eq!(
                (step.pods(replicas), step.weight(replicas).get()),
                (pods, weight),
                "{step:?}"
            );
        }
    }
}
