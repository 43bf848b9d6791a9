//! The Rollout: what the user asks for (`spec`) and how far we have got (`status`).

mod checks;
mod matches;
mod notifications;
mod reasons;
mod spec;
mod status;
mod traffic;
mod units;
mod validate;
pub mod variables;
mod workload;

use std::{borrow::Cow, collections::BTreeMap};

pub use checks::*;
pub use matches::*;
pub use notifications::*;
pub use reasons::*;
pub use spec::*;
pub use status::*;
pub use traffic::*;
pub use units::*;
pub use validate::check_name;
pub use workload::*;

pub const GROUP: &str = "kubectl-rollouts.io";
pub const API_VERSION: &str = "kubectl-rollouts.io/v1";
pub const KIND: &str = "Rollout";
/// On a Rollout resource under a resident controller.
pub const FINALIZER: &str = "kubectl-rollouts.io/give-back";

/// The group of an `apiVersion`. It is empty for the core group.
pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// A Rollout as it is stored, whichever object holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub namespace: String,
    pub name: String,
    /// Empty until the record is stored.
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    pub status: Status,
    /// None in a ConfigMap.
    pub resource: Option<Resource>,
}

/// What a `Rollout` resource has beside spec and status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub generation: i64,
    pub finalizers: Vec<String>,
    pub is_deleted: bool,
    /// As JSON.
    pub conditions: String,
    pub invalid: Option<InvalidSpec>,
}

/// A stored spec that is not valid. The record then has a stand-in, and nothing moves forward.
#[derive(Clone, Debug, PartialEq)]
pub struct InvalidSpec {
    pub why: String,
    /// As JSON.
    pub spec: String,
}

impl Resource {
    pub fn is_guarded(&self) -> bool {
        self.finalizers.iter().any(|it| it == FINALIZER)
    }
}

impl Record {
    pub fn new(namespace: &str, name: &str, spec: Spec) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: String::new(),
            resource_version: String::new(),
            labels: BTreeMap::new(),
            spec,
            status: Status::default(),
            resource: None,
        }
    }

    /// The workload we act on. It lags the spec while the one before is still held.
    pub fn workload(&self) -> &WorkloadRef {
        self.status
            .binding
            .as_ref()
            .map_or(&self.spec.workload_ref, |it| &it.workload_ref)
    }

    /// The Service and routes we act on. They lag the spec until the release in flight ends.
    pub fn traffic(&self) -> Option<&Traffic> {
        self.status
            .binding
            .as_ref()
            .map_or(self.spec.traffic.as_ref(), |it| it.traffic.as_ref())
    }

    pub fn style(&self) -> Style {
        self.status
            .binding
            .as_ref()
            .map_or(self.spec.style(), |it| it.style)
    }

    /// The traffic settings, where we steer traffic: by routers, or else by the Service's selector.
    pub fn network(&self) -> Option<&Traffic> {
        self.traffic().filter(|it| {
            it.has_router() || matches!(self.style(), Style::BlueGreen | Style::Primary)
        })
    }

    /// The steps, with what the style leaves no choice about filled in.
    pub fn steps(&self) -> Cow<'_, [Step]> {
        let (steps, full_size) = (
            self.spec.steps.as_deref(),
            self.style().is_full_size(self.workload()),
        );
        let unrouted = self.network().is_some_and(|it| !it.has_router());
        if !full_size && !unrouted {
            return steps.unwrap_or_default().into();
        }
        let fill = |step: &Step| Step {
            replicas: if full_size {
                Some(Amount::Share(Percent::ALL))
            } else {
                Some(step.amount())
            },
            weight: Some(step.weight.filter(|_| !unrouted).unwrap_or_default()),
            ..step.clone()
        };
        steps
            .unwrap_or(&[Step::default()])
            .iter()
            .map(fill)
            .collect()
    }

    pub fn invalid_spec(&self) -> Option<Cause> {
        let invalid = self.resource.as_ref()?.invalid.as_ref()?;
        Some(Cause::new(
            Reason::InvalidSpec,
            format!(
                "nothing moves forward until the spec is valid: {}",
                invalid.why
            ),
        ))
    }

    /// 0 in a ConfigMap.
    pub fn generation(&self) -> i64 {
        self.resource.as_ref().map_or(0, |it| it.generation)
    }

    /// Whether a resident controller has yet to put its finalizer on it.
    pub fn is_unguarded(&self) -> bool {
        self.resource.as_ref().is_some_and(|it| !it.is_guarded()) && !self.is_leaving()
    }

    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.status.requests.pause.is_some()
    }

    /// Whether the record is on its way out: deleted, or made for one release that has ended.
    pub fn is_leaving(&self) -> bool {
        let status = &self.status;
        let spent = status.one_off
            && status.release.is_none()
            && status.requests.release.is_none()
            && status
                .history
                .last()
                .is_some_and(|it| it.outcome != Outcome::Superseded);
        spent || status.requests.delete.is_some()
    }
}
