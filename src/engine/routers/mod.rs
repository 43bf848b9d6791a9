//! Routers render a split, and read the live one. They know nothing of pods.

pub mod custom;
mod gateway;
mod ingress;
pub mod istio;
mod kinds;
mod notes;
mod table;
#[cfg(test)]
mod tests;
mod weights;

pub use kinds::*;
pub use notes::noted_services;
use serde::Serialize;

use crate::{
    api::{Cause, Percent, Reason, Record, Split, Traffic},
    model::{Object, Snapshot, Write},
};

/// What the gateways say of a route as it is now. It never proves that traffic has moved.
#[derive(Clone, Debug, PartialEq)]
pub enum Acceptance {
    Accepted {
        gateways: Vec<String>,
    },
    /// This kind of router reports nothing, so only `settle` covers a write.
    Silent,
    /// `serving` if the gateway has reported on an earlier version, and may still be using that.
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
    /// What the rule matches, for people.
    pub rule: String,
    pub weight: Percent,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Role {
    /// A rule of the user's.
    Weight,
    /// Ours, for the requests that a step picks out.
    Match,
    Mirror,
}

/// Someone has undone what we wrote.
pub struct Reset<'a> {
    pub object: &'a Object,
    /// Tells one reset from the next.
    pub version: String,
    /// Who did, and what they should do instead.
    pub deed: String,
    pub remedy: String,
}

impl<'a> Reset<'a> {
    /// `pointers` are the fields that we change.
    pub fn of(object: &'a Object, pointers: &str) -> Self {
        let (kind, name) = (object.kind(), object.name());
        let remedy = format!(
            "Argo CD: ignoreDifferences: [{{group: \"{}\", kind: {}, name: {name}, jsonPointers: [{pointers}]}}] \
             with RespectIgnoreDifferences=true. Flux: annotate it kustomize.toolkit.fluxcd.io/ssa=IfNotPresent",
            kind.group(),
            kind.name,
        );
        // A change to the status is no reset, but not every kind counts generations.
        let version = match object.generation() {
            0 => object.resource_version().to_owned(),
            generation => generation.to_string(),
        };
        Self {
            object,
            version,
            deed: format!("{} reset {object}", object.last_writer()),
            remedy,
        }
    }
}

/// One routing object that the spec names.
pub trait Router {
    fn title(&self) -> String;
    /// The user's object.
    fn object(&self) -> Option<&Object>;
    /// The same, unless we never write it.
    fn borrowed(&self) -> Option<&Object> {
        self.object()
    }
    /// What carries the split.
    fn written(&self) -> Option<&Object> {
        self.object()
    }
    /// Why it cannot split traffic at all.
    fn obstacle(&self) -> Option<Cause>;
    /// Why it cannot give this split, as the end of a sentence that starts with its title.
    fn objection(&self, split: &Split) -> Option<String>;
    /// Whether it has any of the requests that the split picks out.
    fn carries_selection(&self, _split: &Split) -> bool {
        true
    }
    /// The next write towards this split. [`Split::NONE`] restores it.
    fn render(&self, split: &Split) -> Option<Write>;
    /// The one write that would give it this split, if nothing had to come first.
    fn preview(&self, split: &Split) -> Option<Write> {
        self.render(split)
    }
    fn shares(&self) -> Vec<Share>;
    /// Whether it carries our note of a change.
    fn is_noted(&self) -> bool;
    /// What to say if it turns out to have lost our change.
    fn reset(&self) -> Option<Reset<'_>>;
    fn acceptance(&self) -> Acceptance;

    /// Changes whenever the proxies have something new to learn.
    fn version(&self) -> Option<(&str, String)> {
        self.written()
            .map(|it| (it.uid(), it.generation().to_string()))
    }

    fn feeds_canary(&self) -> bool {
        self.shares()
            .iter()
            .any(|share| share.weight > Percent::ZERO)
    }

    /// The canary's highest share of a rule of the user's.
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

/// Adds what to log once the write has landed.
fn telling(router: &dyn Router, write: Write, split: &Split) -> Write {
    let title = router.title();
    let news = match split.is_none() {
        true => format!("{title} is restored"),
        false if split.selects() => format!("{title}: the canary gets {}", split.describe()),
        false => format!(
            "{title}: canary weight {} → {}",
            router.weight(),
            split.weight
        ),
    };
    write.with_event(Reason::WeightChanged, news)
}

/// What every router is shown.
#[derive(Clone, Copy)]
pub struct RouterContext<'a> {
    pub record: &'a Record,
    pub traffic: &'a Traffic,
    pub snapshot: &'a Snapshot,
    /// Any weight on the canary Service is ours to remove, even if our note is gone.
    pub owns_canary: bool,
}

/// Why the routers cannot give this split together.
pub fn objection(routers: &[Box<dyn Router + '_>], split: &Split) -> Option<String> {
    let of_one = routers
        .iter()
        .find_map(|it| Some(format!("{} {}", it.title(), it.objection(split)?)));
    let selection = split
        .describe_selection()
        .filter(|_| !routers.iter().any(|it| it.carries_selection(split)));
    of_one
        .or(selection
            .map(|it| format!("no rule that leads to the Service has requests for `{it}`")))
}
