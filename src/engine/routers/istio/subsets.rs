//! Telling the sides apart by subsets of a DestinationRule, while the Service leads to both.
//!
//! Our stable subset does what the Service's selector does elsewhere, and the VirtualServices are
//! *pinned* to it for the whole release. Subsets must reach the proxies before anything names them,
//! and stay until nothing does.

use serde_json::{Value, json};

use super::{Access, Router, RouterContext, RouterKind, VirtualServices, destinations, is_host};
use crate::{
    api::{Cause, Reason, Side, Split, Traffic},
    model::{Kind, Object, Write, json::*, marks},
};

pub const STABLE: &str = "rollouts-stable";
pub const CANARY: &str = "rollouts-canary";

/// Ours are named after the user's subset that they stand in for: `rollouts-canary-v1`.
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

fn name(side: Option<&str>, users: &str) -> String {
    side.into_iter()
        .chain(Some(users).filter(|it| !it.is_empty()))
        .collect::<Vec<_>>()
        .join("-")
}

/// The subset that the user wrote in a destination, if any.
pub fn users(destination: &Value) -> &str {
    parse(text(&destination["subset"])).1
}

pub fn is_canary(destination: &Value) -> bool {
    parse(text(&destination["subset"])).0 == Some(CANARY)
}

/// Leads a backend to one of our subsets, or with None back to the user's.
pub fn aim(backend: &mut Value, side: Option<&str>) {
    let subset = name(side, users(&backend["destination"]));
    put(
        backend,
        &["destination", "subset"],
        Some(subset).filter(|it| !it.is_empty()),
    );
}

fn of_service<'a>(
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

pub fn is_pinned(context: RouterContext, route: &Object) -> bool {
    of_service(context, route).any(|it| parse(text(&it["subset"])).0.is_some())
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
        let (title, service) = (
            Kind::DESTINATION_RULE.title(self.name),
            &self.context.traffic.service,
        );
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

    pub fn exist(&self) -> bool {
        self.live().iter().any(is_ours)
    }

    /// The names of ours, which change when the proxies have a new one to learn.
    pub fn names(&self) -> Vec<&'a str> {
        self.live()
            .iter()
            .filter(|it| is_ours(it))
            .map(|it| text(&it["name"]))
            .collect()
    }

    pub fn pins(&self) -> Vec<bool> {
        self.routes()
            .map(|it| is_pinned(self.context, it))
            .collect()
    }

    /// Such as one that was added during the release.
    pub fn has_loose_destination(&self) -> bool {
        self.routes()
            .flat_map(|it| of_service(self.context, it))
            .any(|it| parse(text(&it["subset"])).0.is_none())
    }

    /// The pods that all requests go to, unless a split says otherwise.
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

    /// What has lost our change, and the fields that hold it.
    pub fn undone(&self) -> Option<(&'a Object, &'static str)> {
        let unpinned = self.routes().find(|it| !is_pinned(self.context, it));
        let emptied = self
            .rule
            .filter(|_| !self.exist())
            .map(|it| (it, "/spec/subsets"));
        emptied.or(unpinned.map(|it| (it, "/spec/http, /spec/tcp, /spec/tls")))
    }

    /// Gives the DestinationRule our subsets, with the stable one leading to `side`. None takes them out.
    pub fn define(&self, side: Option<Side>) -> Option<Write> {
        let theirs: Vec<&Value> = self.live().iter().filter(|it| !is_ours(it)).collect();
        let mut all: Vec<Value> = theirs.iter().copied().cloned().collect();
        if let Some(side) = side {
            let hash = &self.context.record.status.release.as_ref()?.hash;
            // Those that are there stay, as the proxies may still know a route that names them.
            let used = self
                .routes()
                .flat_map(|it| of_service(self.context, it))
                .map(users);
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
            for (users, (side, label)) in used
                .iter()
                .flat_map(|it| [(it, (STABLE, stable)), (it, (CANARY, marks::RELEASE))])
            {
                // It keeps the traffic policy of the one that it stands in for.
                let mut subset = theirs
                    .iter()
                    .find(|it| it["name"] == *users)
                    .map_or(json!({}), |it| (*it).clone());
                set(&mut subset, &["name"], name(Some(side), users));
                set(&mut subset, &["labels"], json!({(label): hash}));
                all.push(subset);
            }
        }
        let rule = self.rule.filter(|_| all != self.live())?;
        Write::field(
            rule,
            &["spec", "subsets"],
            Some(all).filter(|it| !it.is_empty()),
        )
    }

    /// Pins the VirtualServices that are not, or frees them all.
    pub fn pin(&self, pinned: bool) -> Vec<Write> {
        let due = self
            .routes()
            .filter(|it| is_pinned(self.context, it) != pinned && (self.exist() || !pinned));
        due.filter_map(|it| {
            super::route(self.context, it.name(), Some(pinned)).render(&Split::NONE)
        })
        .collect()
    }
}
