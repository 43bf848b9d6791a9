//! Routers send a share of a Service's traffic to the canary. Each one turns a [`Split`] into a
//! write, and reads the live split back. They know nothing of pods.
//!
//! `kinds` lists the kinds of router. Those whose routes are lists of rules with weighted backends
//! share `table` and `weights`.

pub mod cloud;
pub mod custom;
mod gateway;
mod ingress;
pub mod istio;
mod kinds;
mod listing;
mod notes;
mod table;
#[cfg(test)]
mod tests;
mod weights;

pub use gateway::{backend_namespaces, grants, is_served_by, switches_without_gap};
pub use kinds::*;
pub use listing::query;
pub use notes::{noted_foreign_services, noted_services};
use serde::Serialize;

use crate::{
    api::{Cause, Percent, Reason, Record, Split, Traffic},
    model::{Object, PortRef, Snapshot, Write},
};

/// What the gateways report about the current version of a route. Even `Accepted` does not prove
/// that traffic has moved, so the engine also waits for `settle`.
#[derive(Clone, Debug, PartialEq)]
pub enum Acceptance {
    Accepted {
        gateways: Vec<String>,
    },
    /// This kind of router reports nothing. Waiting for `settle` is all we can do after a write.
    Silent,
    /// No report on this version yet. `serving` is true if the gateway has reported on an earlier
    /// version, which it may still be using.
    Pending {
        gateway: String,
        serving: bool,
    },
    Rejected {
        gateway: String,
        message: String,
    },
}

impl Acceptance {
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending { .. })
    }
}

/// The canary's live share of one rule that names the Service.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// What the rule matches, for display.
    pub rule: String,
    pub weight: Percent,
    pub role: Role,
}

/// What a rule does for the canary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Role {
    /// One of the user's rules, with a weight for the canary.
    Weight,
    /// A rule that we added for the requests that a step matches.
    Match,
    /// A rule that sends the canary a copy of its requests.
    Mirror,
}

/// Something that a router will do differently from what the Rollout seems to say.
#[derive(Debug, PartialEq)]
pub struct Warning {
    pub message: String,
    pub advice: &'static str,
}

/// Someone, usually a GitOps tool, has undone what we wrote on an object.
pub struct Reset<'a> {
    pub object: &'a Object,
    /// Differs from one reset to the next, so that each is counted once.
    pub version: String,
    /// The field manager that did it.
    pub writer: &'a str,
    /// What happened, such as "argocd reset httproute/web".
    pub what_happened: String,
    /// How to stop it from happening again.
    pub remedy: String,
}

impl<'a> Reset<'a> {
    /// `pointers` are JSON Pointers to the fields that we change, joined by commas.
    pub fn of(object: &'a Object, pointers: &str) -> Self {
        let (kind, name) = (object.kind(), object.name());
        let remedy = format!(
            "Argo CD: ignoreDifferences: [{{group: \"{}\", kind: {}, name: {name}, jsonPointers: \
             [{pointers}]}}] \
             with RespectIgnoreDifferences=true. Flux: annotate it \
             kustomize.toolkit.fluxcd.io/ssa=IfNotPresent",
            kind.group(),
            kind.name,
        );
        // Prefer the generation, which a change of status does not raise. Some kinds have none.
        let version = match object.generation() {
            0 => object.resource_version().to_owned(),
            generation => generation.to_string(),
        };
        let writer = object.writer_of(pointers.split(',').next().unwrap_or_default());
        Self {
            object,
            version,
            writer,
            what_happened: format!("{writer} reset {object}"),
            remedy,
        }
    }
}

/// One routing object that the spec lists, as it is in one snapshot.
pub trait Router {
    /// Such as `httproute/web`.
    fn title(&self) -> String;
    /// The user's object, if it exists.
    fn object(&self) -> Option<&Object>;
    /// The user's object if we write to it. None for a router that writes a copy.
    fn borrowed(&self) -> Option<&Object> {
        self.object()
    }
    /// The object that carries the split: the user's, or our copy.
    fn written(&self) -> Option<&Object> {
        self.object()
    }
    /// Why it cannot split traffic at all.
    fn obstacle(&self) -> Option<Cause>;
    /// Why it cannot give this split. The text completes a sentence that starts with its title.
    fn objection(&self, split: &Split) -> Option<String>;
    /// For a router that writes a copy: what the preflight should warn of. `all` are the objects of
    /// its kind in the namespace.
    fn warnings(&self, _splits: &[Split], _all: &[Object]) -> Vec<Warning> {
        Vec::new()
    }
    /// Whether any of its rules gets requests that the split matches or mirrors.
    fn carries_selection(&self, _split: &Split) -> bool {
        true
    }
    /// The next write towards this split, or None if there is nothing to write. [`Split::NONE`]
    /// restores the route.
    fn render(&self, split: &Split) -> Option<Write>;
    /// The write that gives this split, skipping any that [`Self::render`] must make first. For dry
    /// runs and `plan`.
    fn preview(&self, split: &Split) -> Option<Write> {
        self.render(split)
    }
    /// The canary's share of each rule that leads to the Service.
    fn shares(&self) -> Vec<Share>;
    /// The Service's ports that it sends requests to. Empty if it names none.
    fn ports(&self) -> Vec<PortRef> {
        Vec::new()
    }
    /// Whether it keeps a user with the side that they first reached.
    fn is_sticky(&self) -> bool {
        false
    }
    /// Whether it shows that we have changed it. For most routers that is our note in an
    /// annotation.
    fn is_noted(&self) -> bool;
    /// What to report if it turns out that our change was undone.
    fn reset(&self) -> Option<Reset<'_>>;
    /// Whether the canary has less than our note says, in a way that no manifest would give it.
    fn is_lowered(&self) -> bool;
    fn acceptance(&self) -> Acceptance;

    /// Whether a person has taken traffic from the canary. A route that is as its manifest has it
    /// counts only if kubectl has edited or patched it, as deploy tools do neither.
    fn is_lowered_by_hand(&self) -> bool {
        let is_by_hand = |reset: Reset| ["kubectl-edit", "kubectl-patch"].contains(&reset.writer);
        self.is_lowered()
            || (self.is_noted() && !self.feeds_canary() && self.reset().is_some_and(is_by_hand))
    }

    /// The UID and a version of the written object. The version changes whenever the proxies have
    /// something new to load, which restarts the wait for `settle`.
    fn version(&self) -> Option<(&str, String)> {
        self.written()
            .map(|it| (it.uid(), it.generation().to_string()))
    }

    /// Whether the canary gets any request through it.
    fn feeds_canary(&self) -> bool {
        self.shares()
            .iter()
            .any(|share| share.weight > Percent::ZERO)
    }

    /// The canary's highest share among the user's rules.
    fn weight(&self) -> Percent {
        self.shares()
            .iter()
            .filter(|it| it.role == Role::Weight)
            .map(|it| it.weight)
            .max()
            .unwrap_or_default()
    }
}

fn missing(router: &dyn Router) -> Cause {
    Cause::new(
        Reason::RouteMissing,
        format!("{} does not exist", router.title()),
    )
}

fn unsuitable(router: &dyn Router, why: String) -> Cause {
    Cause::new(Reason::RouteUnsuitable, format!("{} {why}", router.title()))
}

/// Adds the event to log once the write has landed.
fn with_weight_event(router: &dyn Router, write: Write, split: &Split) -> Write {
    let title = router.title();
    let message = if split.is_none() {
        format!("{title} is restored")
    } else if split.matches_or_mirrors() {
        format!("{title}: the canary gets {}", split.describe())
    } else {
        format!(
            "{title}: canary weight {} → {}",
            router.weight(),
            split.weight
        )
    };
    write.with_event(Reason::WeightChanged, message)
}

/// What a router is built from.
#[derive(Clone, Copy)]
pub struct RouterContext<'a> {
    pub record: &'a Record,
    pub traffic: &'a Traffic,
    pub snapshot: &'a Snapshot,
    /// The canary Service is ours, so any weight on it is ours to remove, even if our note is gone.
    pub owns_canary: bool,
}

/// Why the routers cannot give this split together.
pub fn objection(routers: &[Box<dyn Router + '_>], split: &Split) -> Option<String> {
    for router in routers {
        if let Some(why) = router.objection(split) {
            return Some(format!("{} {why}", router.title()));
        }
    }
    let selection = split.describe_selection()?;
    if routers.iter().any(|it| it.carries_selection(split)) {
        return None;
    }
    Some(format!(
        "no rule that leads to the Service has requests for `{selection}`"
    ))
}
