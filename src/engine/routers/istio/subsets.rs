//! Separates stable from canary pods by subsets of a DestinationRule, while the Service selects
//! both.
//!
//! Our stable subset does what narrowing the Service's selector does elsewhere. The VirtualServices
//! are *pinned* to it for the whole release: each destination for the Service names it. A subset
//! must reach the proxies before any destination names it, and must stay until none does.

use serde_json::{Value, json};

use super::{Access, Router, RouterContext, RouterKind, VirtualServices, destinations, is_host};
use crate::{
    api::{Cause, Reason, Side, Split, Traffic},
    model::{Kind, Object, Write, json::*, marks},
};

pub const STABLE: &str = "rollouts-stable";
pub const CANARY: &str = "rollouts-canary";

/// Splits a subset's name into our prefix, if any, and the user's subset. Ours are named after the
/// user's that they stand in for: `rollouts-canary-v1` is `(Some(CANARY), "v1")`.
fn parse(name: &str) -> (Option<&'static str>, &str) {
    let ours = |side: &'static str| {
        let rest = name.strip_prefix(side)?;
        Some((
            Some(side),
            if rest.is_empty() {
                rest
            } else {
                rest.strip_prefix('-')?
            },
        ))
    };
    ours(STABLE)
        .or_else(|| ours(CANARY))
        .unwrap_or((None, name))
}

fn subset_name(side: Option<&str>, user_subset: &str) -> String {
    side.into_iter()
        .chain(Some(user_subset).filter(|it| !it.is_empty()))
        .collect::<Vec<_>>()
        .join("-")
}

/// The subset that the user wrote in a destination, or "".
pub fn user_subset(destination: &Value) -> &str {
    parse(text(&destination["subset"])).1
}

pub fn is_canary(destination: &Value) -> bool {
    parse(text(&destination["subset"])).0 == Some(CANARY)
}

/// Points a backend at our [`STABLE`] or [`CANARY`] subset, or for None back at the user's.
pub fn set_subset(backend: &mut Value, side: Option<&str>) {
    let subset = subset_name(side, user_subset(&backend["destination"]));
    put(
        backend,
        &["destination", "subset"],
        Some(subset).filter(|it| !it.is_empty()),
    );
}

fn service_destinations<'a>(
    context: RouterContext<'a>,
    route: &'a Object,
) -> impl Iterator<Item = &'a Value> {
    destinations(route).filter(move |it| {
        is_host(
            &it["host"],
            &context.traffic.service,
            &context.record.namespace,
        )
    })
}

/// Whether any of the route's destinations for the Service names one of our subsets.
pub fn is_pinned(context: RouterContext, route: &Object) -> bool {
    service_destinations(context, route).any(|it| parse(text(&it["subset"])).0.is_some())
}

fn is_ours(subset: &Value) -> bool {
    parse(text(&subset["name"])).0.is_some()
}

/// Whether `object` belongs to the release of this canary Service, and is either a VirtualService
/// that names our subsets or a DestinationRule that defines them.
pub fn has_leftover(object: &Object, canary_service: &Object) -> bool {
    let defines = items(&object["spec"]["subsets"]).iter().any(is_ours);
    let names = destinations(object).any(|it| parse(text(&it["subset"])).0.is_some());
    canary_service.is_owned_by(object) && (defines || names)
}

pub struct DestinationRules;

impl RouterKind for DestinationRules {
    fn kind(&self) -> Kind {
        Kind::DESTINATION_RULE
    }

    fn short_name(&self) -> Option<&'static str> {
        Some("dr")
    }

    fn names<'a>(&self, traffic: &'a Traffic) -> &'a [String] {
        traffic
            .istio
            .as_ref()
            .map_or(&[], |it| it.destination_rule.as_slice())
    }

    fn add(&self, traffic: &mut Traffic, name: String) {
        traffic.istio.get_or_insert_default().destination_rule = Some(name);
    }

    fn router<'a>(&self, _: RouterContext<'a>, _: &'a str) -> Option<Box<dyn Router + 'a>> {
        None
    }

    fn companion(&self) -> Option<&'static dyn RouterKind> {
        Some(&VirtualServices)
    }

    fn access(&self) -> Access {
        Access::Patch
    }

    fn has_leftover(&self, rule: &Object, canary_service: &Object) -> bool {
        has_leftover(rule, canary_service)
    }
}

/// The DestinationRule of a Rollout that uses subsets, with the VirtualServices that name them.
pub struct Subsets<'a> {
    context: RouterContext<'a>,
    name: &'a str,
    pub rule: Option<&'a Object>,
}

impl<'a> Subsets<'a> {
    pub fn new(context: RouterContext<'a>) -> Option<Self> {
        let name = context.traffic.destination_rule()?;
        Some(Self {
            context,
            name,
            rule: context.snapshot.get(Kind::DESTINATION_RULE, name),
        })
    }

    fn live(&self) -> &'a [Value] {
        self.rule.map_or(&[], |it| items(&it["spec"]["subsets"]))
    }

    fn routes(&self) -> impl Iterator<Item = &'a Object> {
        let RouterContext {
            traffic, snapshot, ..
        } = self.context;
        traffic
            .virtual_services()
            .iter()
            .filter_map(|name| snapshot.get(Kind::VIRTUAL_SERVICE, name))
    }

    pub fn obstacle(&self) -> Option<Cause> {
        let title = Kind::DESTINATION_RULE.title(self.name);
        let service = &self.context.traffic.service;
        match self.rule {
            None => Some(Cause::new(
                Reason::RouteMissing,
                format!("{title} does not exist"),
            )),
            Some(rule) if is_host(&rule["spec"]["host"], service, rule.namespace()) => None,
            Some(_) => Some(Cause::new(
                Reason::RouteUnsuitable,
                format!("{title} is not for the host of service/{service}"),
            )),
        }
    }

    /// Whether the DestinationRule has our subsets.
    pub fn exist(&self) -> bool {
        self.live().iter().any(is_ours)
    }

    /// The names of our subsets. When they change, the proxies need time to load the new one.
    pub fn names(&self) -> Vec<&'a str> {
        self.live()
            .iter()
            .filter(|it| is_ours(it))
            .map(|it| text(&it["name"]))
            .collect()
    }

    /// Whether each VirtualService is pinned.
    pub fn pins(&self) -> Vec<bool> {
        self.routes()
            .map(|it| is_pinned(self.context, it))
            .collect()
    }

    /// Whether some destination for the Service names none of our subsets, such as one that the
    /// user added during the release.
    pub fn has_unpinned_destination(&self) -> bool {
        self.routes()
            .flat_map(|it| service_destinations(self.context, it))
            .any(|it| parse(text(&it["subset"])).0.is_none())
    }

    /// The pods that our stable subset selects, which get every request that a split does not send
    /// elsewhere. None unless the subset exists and every VirtualService is pinned to it.
    pub fn selects(&self) -> Option<Side> {
        let stable = self
            .live()
            .iter()
            .find(|it| parse(text(&it["name"])).0 == Some(STABLE))?;
        let side = if stable["labels"][marks::STABLE].is_null() {
            Side::Canary
        } else {
            Side::Stable
        };
        self.pins().into_iter().all(|it| it).then_some(side)
    }

    /// The object that has lost our change, with JSON Pointers to the fields that held it.
    pub fn undone(&self) -> Option<(&'a Object, &'static str)> {
        if let Some(rule) = self.rule
            && !self.exist()
        {
            return Some((rule, "/spec/subsets"));
        }
        let unpinned = self.routes().find(|it| !is_pinned(self.context, it))?;
        Some((unpinned, "/spec/http, /spec/tcp, /spec/tls"))
    }

    /// Writes our subsets into the DestinationRule, with the stable subset selecting the pods of
    /// `side`. None removes them.
    pub fn define(&self, side: Option<Side>) -> Option<Write> {
        let users_own: Vec<&Value> = self.live().iter().filter(|it| !is_ours(it)).collect();
        let mut all: Vec<Value> = users_own.iter().copied().cloned().collect();
        if let Some(side) = side {
            let hash = &self.context.record.status.release.as_ref()?.hash;
            // Keep the subsets that we have already: the proxies may still use a route that names
            // them.
            let used = self
                .routes()
                .flat_map(|it| service_destinations(self.context, it))
                .map(user_subset);
            let mut used: Vec<&str> = used
                .chain(self.names().into_iter().map(|it| parse(it).1))
                .collect();
            used.sort_unstable();
            used.dedup();
            let stable = if side == Side::Stable {
                marks::STABLE
            } else {
                marks::RELEASE
            };
            for (user_subset, (side, label)) in used
                .iter()
                .flat_map(|it| [(it, (STABLE, stable)), (it, (CANARY, marks::RELEASE))])
            {
                // Start from the user's subset, to keep its traffic policy.
                let mut subset = users_own
                    .iter()
                    .find(|it| it["name"] == *user_subset)
                    .map_or(json!({}), |it| (*it).clone());
                set(&mut subset, &["name"], subset_name(Some(side), user_subset));
                set(&mut subset, &["labels"], json!({(label): hash}));
                all.push(subset);
            }
        }
        if all == self.live() {
            return None;
        }
        Write::field(
            self.rule?,
            &["spec", "subsets"],
            Some(all).filter(|it| !it.is_empty()),
        )
    }

    /// The writes that pin every VirtualService. There are none until the subsets exist.
    pub fn pin(&self) -> Vec<Write> {
        if self.exist() {
            self.set_pinned(true)
        } else {
            Vec::new()
        }
    }

    pub fn unpin(&self) -> Vec<Write> {
        self.set_pinned(false)
    }

    fn set_pinned(&self, pinned: bool) -> Vec<Write> {
        let due = self
            .routes()
            .filter(|it| is_pinned(self.context, it) != pinned);
        due.filter_map(|it| {
            super::route(self.context, it.name(), Some(pinned)).render(&Split::NONE)
        })
        .collect()
    }
}
