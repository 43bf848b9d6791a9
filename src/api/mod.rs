//! The Rollout: what the user asks for (`spec`) and how far we have got (`status`).

mod audit;
mod checks;
mod group;
mod hours;
mod kinds;
mod matches;
mod notifications;
mod peer;
mod pod_labels;
mod reasons;
mod rollback_window;
mod spec;
mod state;
mod status;
mod traffic;
mod units;
mod validate;
pub mod variables;
mod wave;
mod way_back;
mod workload;

use std::{borrow::Cow, collections::BTreeMap};

pub use audit::*;
pub use checks::*;
pub use group::*;
pub use hours::*;
pub use kinds::*;
pub use matches::*;
pub use notifications::*;
pub use peer::*;
pub use pod_labels::*;
pub use reasons::*;
pub use rollback_window::*;
pub use spec::*;
pub use state::*;
pub use status::*;
pub use traffic::*;
pub use units::*;
pub use validate::check_name;
pub use wave::*;
pub use way_back::*;
pub use workload::*;

pub const GROUP: &str = "kubectl-rollouts.io";
pub const API_VERSION: &str = "kubectl-rollouts.io/v1";
pub const KIND: &str = "Rollout";
/// A resident controller puts this on a Rollout resource, so that it can give the workload back
/// before the resource is deleted.
pub const FINALIZER: &str = "kubectl-rollouts.io/give-back";

/// The group of an `apiVersion`. It is empty for the core group.
pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// A stored Rollout. It is kept in a `Rollout` resource or in a ConfigMap, and looks the same here.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub namespace: String,
    pub name: String,
    /// Empty until the record is stored.
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    pub invalid: Option<InvalidSpec>,
    pub status: Status,
    /// None if the record is kept in a ConfigMap.
    pub resource: Option<Resource>,
    /// The Helm release that renders the record's ConfigMap. Only Helm may change the spec then, or
    /// its next upgrade would fail with a conflict.
    pub helm_release: Option<String>,
}

/// What a `Rollout` resource has beside spec and status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resource {
    pub generation: i64,
    pub finalizers: Vec<String>,
    /// It has a deletionTimestamp.
    pub is_deleted: bool,
    /// `status.conditions` as they are stored, in JSON.
    pub conditions: String,
    /// A merge patch, in JSON, that a resident controller should send so that a deploy tool's next
    /// apply raises the generation.
    pub tripwire: Option<String>,
}

/// A stored spec that is not valid. `Record::spec` then has only its valid fields, and nothing
/// moves forward.
#[derive(Clone, Debug, PartialEq)]
pub struct InvalidSpec {
    pub why: String,
    /// The spec as it is stored, in JSON or YAML.
    pub spec: String,
}

impl Resource {
    /// Whether it has our finalizer.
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
            invalid: None,
            status: Status::default(),
            resource: None,
            helm_release: None,
        }
    }

    /// The workload that we act on. After an edit of `workloadRef`, it is the old one until that
    /// has been given back.
    pub fn workload(&self) -> &WorkloadRef {
        self.status
            .binding
            .as_ref()
            .map_or(&self.spec.workload_ref, |it| &it.workload_ref)
    }

    /// The Service and routes that we act on. An edit takes effect when the release in flight ends.
    pub fn traffic(&self) -> Option<&Traffic> {
        self.status
            .binding
            .as_ref()
            .map_or(self.spec.traffic.as_ref(), |it| it.traffic.as_ref())
    }

    /// The style that we act in. An edit takes effect when the release in flight ends.
    pub fn style(&self) -> Style {
        self.status
            .binding
            .as_ref()
            .map_or(self.spec.style(), |it| it.style)
    }

    /// The traffic settings, if we steer traffic: by routers, or else by switching the Service's
    /// selector. None if traffic only follows pod counts.
    pub fn network(&self) -> Option<&Traffic> {
        self.traffic().filter(|it| {
            it.has_router() || matches!(self.style(), Style::BlueGreen | Style::Primary)
        })
    }

    /// How long the network takes to catch up with a change.
    pub fn settle(&self) -> Span {
        self.traffic()
            .map_or_else(traffic::default_settle, |it| it.settle)
    }

    /// The steps, with the values that the style dictates filled in: all replicas for a style that
    /// starts at full size, and weight 0 if only the Service is switched.
    pub fn steps(&self) -> Cow<'_, [Step]> {
        let steps = self.spec.steps.as_deref();
        let full_size = self.style().is_full_size(self.workload());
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
            weight: if unrouted {
                Some(Percent::ZERO)
            } else {
                Some(step.weight.unwrap_or_default())
            },
            ..step.clone()
        };
        steps
            .unwrap_or(&[Step::default()])
            .iter()
            .map(fill)
            .collect()
    }

    pub fn invalid_spec(&self) -> Option<Cause> {
        let invalid = self.invalid.as_ref()?;
        Some(Cause::new(
            Reason::InvalidSpec,
            format!(
                "nothing moves forward while the spec is damaged: {}",
                invalid.why
            ),
        ))
    }

    /// Why a ConfigMap's spec is invalid. `apply` stores none that is, so someone has written it
    /// by hand.
    pub fn damage(&self) -> Option<String> {
        match self.resource {
            None => self.invalid_spec().map(|cause| cause.message),
            Some(_) => None,
        }
    }

    /// The resource's generation, or 0 for a record in a ConfigMap.
    pub fn generation(&self) -> i64 {
        self.resource.as_ref().map_or(0, |it| it.generation)
    }

    /// Whether it is a resource that a resident controller has yet to put its finalizer on.
    pub fn is_unguarded(&self) -> bool {
        self.resource.as_ref().is_some_and(|it| !it.is_guarded()) && !self.is_leaving()
    }

    /// See [`Resource::tripwire`].
    pub fn tripwire(&self) -> Option<&str> {
        self.resource.as_ref()?.tripwire.as_deref()
    }

    pub fn is_paused(&self) -> bool {
        self.spec.paused || self.status.requests.pause.is_some()
    }

    /// Why a release must be given up, if the Rollout is deleted or disabled.
    pub fn cause_of_cancelling(&self) -> Option<Cause> {
        Some(match &self.status.requests.delete {
            Some(delete) => Cause::new(Reason::Deleted, delete.describe("deleted the Rollout")),
            None if self.spec.disabled => Cause::new(Reason::Disabled, "the Rollout was disabled"),
            None => return None,
        })
    }

    /// Whether the record is about to be removed: someone deleted it, or `start` made it for one
    /// release and that release has ended.
    pub fn is_leaving(&self) -> bool {
        let status = &self.status;
        let one_off_has_ended = status.one_off
            && status.release.is_none()
            && status.requests.release.is_none()
            && status
                .history
                .last()
                .is_some_and(|it| it.outcome != Outcome::Superseded);
        one_off_has_ended || status.requests.delete.is_some()
    }
}
