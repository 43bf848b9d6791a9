//! Gateway API's HTTPRoute and GRPCRoute. They differ only in how a match is written.

mod filters;
pub mod grants;
mod parents;
mod precedence;
mod requests;

use serde_json::Value;

use super::{
    Acceptance, Access, Router, RouterContext, RouterKind, Warning,
    table::{Format, Route},
    weights::Backends,
};
use crate::{
    api::{HeaderModifier, Match, Percent, Split, Traffic},
    model::{Kind, Object, json::*},
};
pub use parents::{is_served_by, switches_without_gap};
use requests::RequestSet;

/// Gateway API's limit on a route's rules, and on each rule's backends and filters.
const MAX_LIST_LENGTH: usize = 16;
const MAX_MATCHES: usize = 128;
const MAX_MATCHES_PER_RULE: usize = 64;

// How the names of some controllers start.
const TRAEFIK: &str = "traefik.io/gateway-controller";
const NGINX: &str = "gateway.nginx.org/";
const LINKERD: &str = "linkerd.io/";

const VERSION: &str = "gateway.networking.k8s.io/v1";
const OLDER_VERSIONS: &[&str] = &[
    "gateway.networking.k8s.io/v1beta1",
    "gateway.networking.k8s.io/v1alpha2",
];

impl Kind {
    pub const HTTP_ROUTE: Self =
        Self::new(VERSION, "HTTPRoute", "httproutes").or_older(OLDER_VERSIONS);
    pub const GRPC_ROUTE: Self =
        Self::new(VERSION, "GRPCRoute", "grpcroutes").or_older(OLDER_VERSIONS);
}

/// The two kinds of route.
#[derive(PartialEq)]
pub enum Routes {
    Http,
    Grpc,
}

impl RouterKind for Routes {
    fn kind(&self) -> Kind {
        match self {
            Self::Http => Kind::HTTP_ROUTE,
            Self::Grpc => Kind::GRPC_ROUTE,
        }
    }

    fn names<'a>(&self, traffic: &'a Traffic) -> &'a [String] {
        match self {
            Self::Http => &traffic.http_routes,
            Self::Grpc => &traffic.grpc_routes,
        }
    }

    fn add(&self, traffic: &mut Traffic, name: String) {
        match self {
            Self::Http => traffic.http_routes.push(name),
            Self::Grpc => traffic.grpc_routes.push(name),
        }
    }

    fn router<'a>(
        &self,
        context: RouterContext<'a>,
        name: &'a str,
    ) -> Option<Box<dyn Router + 'a>> {
        let RouterContext {
            record,
            traffic,
            snapshot,
            ..
        } = context;
        let query = super::query(&record.namespace, self.kind(), name);
        let found = snapshot.find(&query);
        let format = Gateway {
            grpc: *self == Self::Grpc,
            namespace: &record.namespace,
            route_namespace: found
                .and_then(Object::foreign_namespace)
                .unwrap_or(&record.namespace),
            stable: &traffic.service,
            canary: traffic.canary_service(),
        };
        let route = Route::new(context, self.kind(), name, format);
        if query.namespace.is_none() {
            return Some(Box::new(route));
        }
        let refusal =
            found.and_then(|it| grants::refusal(snapshot, it, &record.namespace, &traffic.service));
        Some(Box::new(route.restricted(refusal)))
    }

    fn access(&self) -> Access {
        Access::Patch
    }

    fn always_takes_weight(&self) -> bool {
        true
    }

    fn warning(&self, route: &Object, splits: &[Split]) -> Option<Warning> {
        let rules = items(&route["spec"]["rules"]);
        let has_named_rules = rules.iter().any(|rule| rule["name"].is_string());
        if !has_named_rules || !splits.iter().any(Split::matches_or_mirrors) {
            return None;
        }
        let message = format!(
            "{route} has named rules, and a step with matches or a mirror adds copies with no name"
        );
        let advice = "A policy that is attached to a rule by its name, such as authentication, \
                      does not cover them.";
        Some(Warning { message, advice })
    }

    fn has_leftover(&self, route: &Object, canary_service: &Object) -> bool {
        backends(route).any(|it| {
            it["name"] == canary_service.name()
                && namespace_of(it, route) == canary_service.namespace()
                && it["weight"] != 0
        })
    }

    fn names_service(&self, route: &Object, service: &str) -> bool {
        backends(route).any(|it| it["name"] == service)
    }
}

fn backends(route: &Object) -> impl Iterator<Item = &Value> {
    items(&route["spec"]["rules"])
        .iter()
        .flat_map(|rule| items(&rule["backendRefs"]))
}

fn namespace_of<'a>(backend: &'a Value, route: &'a Object) -> &'a str {
    backend["namespace"].as_str().unwrap_or(route.namespace())
}

/// The namespaces that a route of Gateway API has backends in.
pub fn backend_namespaces(route: &Object) -> impl Iterator<Item = &str> {
    backends(route).map(|backend| namespace_of(backend, route))
}

/// How the rules of such a route are written, for one Service and its canary Service.
pub struct Gateway<'a> {
    pub grpc: bool,
    /// That of the two Services.
    pub namespace: &'a str,
    /// Where a backend that names no namespace is.
    pub route_namespace: &'a str,
    pub stable: &'a str,
    pub canary: String,
}

impl Gateway<'_> {
    fn is_service(&self, backend: &Value, service: &str) -> bool {
        backend["name"] == service
            && text(&backend["group"]).is_empty()
            && backend["kind"]
                .as_str()
                .is_none_or(|kind| kind == "Service")
            && backend["namespace"]
                .as_str()
                .unwrap_or(self.route_namespace)
                == self.namespace
    }

    fn is_our_mirror(&self, filter: &Value) -> bool {
        self.is_canary(&filter["requestMirror"]["backendRef"])
    }

    /// What the route's controller would get wrong about these rules. Traefik and Linkerd report
    /// the route as accepted anyway, and NGINX Gateway Fabric objects only once requests fail.
    fn unsupported(&self, route: &Object, split: &Split, rules: &[Value]) -> Option<&'static str> {
        if split.mirror.is_none() && split.headers.is_none() {
            return None;
        }
        let mirrors = rules.iter().any(|it| self.mirror(it).is_some());
        let filters_backend = rules
            .iter()
            .flat_map(|it| items(&it["backendRefs"]))
            .any(|it| self.is_canary(it) && filters::modifies_headers(it) && it["weight"] != 0);
        if mirrors && is_served_by(route, TRAEFIK) {
            Some(
                "Traefik, which answers 500 on a rule with a mirror; mirror by a TraefikService \
                 in traffic.custom",
            )
        } else if mirrors && is_served_by(route, LINKERD) {
            Some("Linkerd, which ignores a route with a mirror")
        } else if filters_backend && self.grpc && is_served_by(route, TRAEFIK) {
            Some(
                "Traefik, which ignores the filters of a gRPC backend; use requestHeaderModifier \
                 in a step with matches and no weight",
            )
        } else if filters_backend && is_served_by(route, NGINX) {
            Some(
                "NGINX Gateway Fabric, which answers 500 for a backend with filters; use \
                 requestHeaderModifier in a step with matches and no weight",
            )
        } else {
            None
        }
    }
}

impl Backends for Gateway<'_> {
    fn is_stable(&self, backend: &Value) -> bool {
        self.is_service(backend, self.stable)
    }

    fn is_canary(&self, backend: &Value) -> bool {
        self.is_service(backend, &self.canary)
    }

    fn id(&self, backend: &Value) -> String {
        let kind = backend["kind"].as_str().unwrap_or("Service");
        let namespace = backend["namespace"]
            .as_str()
            .unwrap_or(self.route_namespace);
        format!(
            "{kind}.{}/{namespace}/{}:{}",
            text(&backend["group"]),
            text(&backend["name"]),
            backend["port"]
        )
    }

    fn same_port(&self, a: &Value, b: &Value) -> bool {
        a["port"] == b["port"]
    }

    fn make_canary(&self, backend: &mut Value) {
        set(backend, &["name"], &*self.canary);
    }

    fn make_stable(&self, backend: &mut Value) {
        set(backend, &["name"], self.stable);
    }

    fn weight(&self, stated: Option<u64>, _: usize) -> u64 {
        stated.unwrap_or(1)
    }

    fn modify_headers(&self, backend: &mut Value, headers: &HeaderModifier) {
        filters::modify_headers(backend, headers);
    }
}

impl Format for Gateway<'_> {
    const TABLES: &'static [&'static str] = &["rules"];
    const BACKENDS: &'static str = "backendRefs";
    const MATCHES: &'static str = "matches";

    fn copies_for(
        &self,
        rules: &[Value],
        ours: &[bool],
        selection: &[Match],
    ) -> Result<Vec<(usize, Value)>, String> {
        let of_rule = |rule| RequestSet::of_rule(rule, self.grpc);
        let table: Vec<Vec<RequestSet>> = rules.iter().map(of_rule).collect();
        let mut wanted = Vec::new();
        for it in selection {
            wanted.extend(RequestSet::of_step(it, self.grpc)?);
        }
        let mut copies: Vec<(usize, Value)> = Vec::new();
        for (origin, requests) in precedence::copies_for(&table, ours, &wanted, self.grpc)? {
            let matches = requests.to_match(self.grpc);
            let rewrites = filters::replaces_prefix(&rules[origin]);
            let shared = copies.iter_mut().find(|(at, it)| {
                *at == origin && !rewrites && items(&it["matches"]).len() < MAX_MATCHES_PER_RULE
            });
            if let Some(Value::Array(list)) = shared.and_then(|(_, it)| it.get_mut("matches")) {
                list.push(matches);
                continue;
            }
            let mut copy = rules[origin].clone();
            // A rule's name must be unique in its route.
            remove(&mut copy, &["name"]);
            set(&mut copy, &["matches"], vec![matches]);
            if rewrites && let Some(first) = table[origin].first() {
                filters::rebase(&mut copy, &first.path, &requests.path)?;
            }
            copies.push((origin, copy));
        }
        Ok(copies)
    }

    fn modify_rule_headers(&self, rule: &mut Value, split: &Split) -> bool {
        if let Some(headers) = &split.headers {
            filters::modify_headers(rule, headers);
        }
        true
    }

    fn add_mirror(&self, rule: &mut Value, canary: &Value, share: Percent) {
        filters::add_mirror(rule, canary, share);
    }

    fn mirror(&self, rule: &Value) -> Option<Percent> {
        let mirror = &items(&rule["filters"])
            .iter()
            .find(|it| self.is_our_mirror(it))?["requestMirror"];
        Some(
            mirror["percent"]
                .as_u64()
                .map_or(Percent::ALL, |it| Percent::share(it, 100)),
        )
    }

    fn remove_mirror(&self, rule: &mut Value) {
        if self.mirror(rule).is_some() {
            let kept: Vec<Value> = items(&rule["filters"])
                .iter()
                .filter(|it| !self.is_our_mirror(it))
                .cloned()
                .collect();
            put(rule, &["filters"], Some(kept).filter(|it| !it.is_empty()));
        }
    }

    fn objection(&self, route: &Object, split: &Split, rules: &[Value]) -> Option<String> {
        let longest = |field: &str| {
            rules
                .iter()
                .map(|it| items(&it[field]).len())
                .max()
                .unwrap_or(0)
        };
        let limits = [
            ("rules", rules.len(), MAX_LIST_LENGTH),
            (
                "backends in a rule",
                longest("backendRefs"),
                MAX_LIST_LENGTH,
            ),
            ("filters in a rule", longest("filters"), MAX_LIST_LENGTH),
            (
                "matches",
                rules.iter().map(|it| items(&it["matches"]).len()).sum(),
                MAX_MATCHES,
            ),
        ];
        if let Some((what, count, most)) = limits.into_iter().find(|(_, count, most)| count > most)
        {
            return Some(format!(
                "has no room for the canary: it would have {count} {what}, and the limit is {most}"
            ));
        }
        let why = self.unsupported(route, split, rules)?;
        Some(format!("is served by {why}"))
    }

    fn is_sticky(rule: &Value) -> bool {
        rule["sessionPersistence"].is_object()
    }

    fn port(backend: &Value) -> &Value {
        &backend["port"]
    }

    fn describe(&self, _: &str, rule: &Value) -> String {
        RequestSet::of_rule(rule, self.grpc)
            .iter()
            .map(RequestSet::describe)
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn acceptance(&self, route: &Object) -> Acceptance {
        parents::acceptance(route)
    }
}
