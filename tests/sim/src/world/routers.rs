//! Each kind of route, and where a proxy that has read it sends requests.

use serde_json::{Value, json};

use super::Store;
use crate::model::{Kind, Object, json::*};

const SPLITTER: Kind = Kind::new("example.com/v1", "Splitter", "");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Router {
    Http,
    Grpc,
    Ingress,
    Istio,
    /// Istio, with a DestinationRule.
    Subsets,
    Custom,
}

/// Some of a rule's requests.
#[derive(Debug)]
pub struct Target<'a> {
    pub service: &'a str,
    pub subset: Option<&'a str>,
    pub weight: u64,
    /// They are picked out by a match, or are a mirror's copies.
    pub picked: bool,
}

impl<'a> Target<'a> {
    /// All requests, to all of a Service's pods.
    pub fn service(service: &'a str) -> Self {
        Self {
            service,
            subset: None,
            weight: 1,
            picked: false,
        }
    }

    pub fn is_canary(&self) -> bool {
        self.service.ends_with("-canary") || self.subset == Some("rollouts-canary")
    }
}

impl Router {
    pub const ALL: [Self; 6] = [
        Self::Http,
        Self::Grpc,
        Self::Ingress,
        Self::Istio,
        Self::Subsets,
        Self::Custom,
    ];

    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Http => Kind::HTTP_ROUTE,
            Self::Grpc => Kind::GRPC_ROUTE,
            Self::Ingress => Kind::INGRESS,
            Self::Istio | Self::Subsets => Kind::VIRTUAL_SERVICE,
            Self::Custom => SPLITTER,
        }
    }

    /// The route first, and all with this name.
    pub(crate) fn specs(self, name: &str) -> Vec<(Kind, Value)> {
        let spec = match self {
            Self::Http | Self::Grpc => {
                json!({"parentRefs": [{"name": "gateway"}], "rules": [{"backendRefs": [{"name": name, "port": 80, "weight": 1}]}]})
            }
            Self::Ingress => {
                json!({"ingressClassName": "nginx", "rules": [{"http": {"paths": [{"path": "/", "backend": {"service": {"name": name, "port": {"number": 80}}}}]}}]})
            }
            Self::Istio | Self::Subsets => {
                json!({"http": [{"route": [{"destination": {"host": name}}]}]})
            }
            Self::Custom => json!({"rules": [{"backendRefs": [{"name": name, "weight": 1}]}]}),
        };
        let rule = (self == Self::Subsets).then(|| (Kind::DESTINATION_RULE, json!({"host": name})));
        [(self.kind(), spec)].into_iter().chain(rule).collect()
    }

    /// Its part of a Rollout's `traffic`.
    pub(crate) fn traffic(self, name: &str) -> Value {
        let patch = json!([
            {"op": "replace", "path": "/spec/rules/0/backendRefs/0/weight", "value": "$(stableWeight)"},
            {"op": "add", "path": "/spec/rules/0/backendRefs/-", "value": {"name": "$(canaryService)", "weight": "$(weight)"}},
        ]);
        match self {
            Self::Http => json!({"httpRoutes": [name]}),
            Self::Grpc => json!({"grpcRoutes": [name]}),
            Self::Ingress => json!({"ingresses": [name]}),
            Self::Istio => json!({"istio": {"virtualServices": [name]}}),
            Self::Subsets => {
                json!({"istio": {"virtualServices": [name], "destinationRule": name}})
            }
            Self::Custom => {
                json!({"custom": [{"apiVersion": SPLITTER.api_version, "kind": SPLITTER.name, "name": name, "patch": patch}]})
            }
        }
    }

    /// What a step adds to pick requests out, if this router can.
    pub(crate) fn selection(self) -> Value {
        let matches = json!({"matches": [{"headers": [{"name": "x-canary", "value": "yes"}]}]});
        match self {
            Self::Grpc | Self::Ingress | Self::Subsets => matches,
            Self::Http | Self::Istio => json!({"mirror": "20%"}),
            Self::Custom => json!({}),
        }
    }
}

/// Everything that gets requests by this object.
pub fn targets(route: &Object) -> Vec<Target<'_>> {
    let target = |service, weight, picked| Target {
        service,
        subset: None,
        weight,
        picked,
    };
    let mut all = Vec::new();
    if route.kind() == Kind::INGRESS {
        let service =
            text(&route["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"]);
        let canary =
            |key: &str| route.annotation(&format!("nginx.ingress.kubernetes.io/canary{key}"));
        let weight = canary("").map_or(100, |_| {
            canary("-weight").map_or(0, |it| it.parse().expect("a number"))
        });
        all.push(target(service, weight, false));
        all.extend(canary("-by-header").map(|_| target(service, 1, true)));
    }
    for rule in items(&route["spec"]["rules"]) {
        let picked = !rule["matches"].is_null();
        let backends = items(&rule["backendRefs"]).iter();
        all.extend(backends.map(|it| {
            target(
                text(&it["name"]),
                it["weight"].as_u64().unwrap_or(1),
                picked,
            )
        }));
        let mirrors = items(&rule["filters"])
            .iter()
            .map(|it| text(&it["requestMirror"]["backendRef"]["name"]));
        all.extend(mirrors.map(|it| target(it, 1, true)));
    }
    for rule in items(&route["spec"]["http"]) {
        let picked = !rule["match"].is_null();
        let routes = items(&rule["route"])
            .iter()
            .map(|it| (&it["destination"], it["weight"].as_u64().unwrap_or(100)));
        for (it, weight) in routes.chain(rule.get("mirror").map(|it| (it, 1))) {
            all.push(Target {
                subset: it["subset"].as_str(),
                ..target(text(&it["host"]), weight, picked)
            });
        }
    }
    all.retain(|it| it.weight > 0);
    all
}

/// The canary's percentage of ordinary requests, or 1 if it gets only those that are picked out.
pub fn canary_weight(route: &Object) -> u64 {
    let all = targets(route);
    let sum = |canary| {
        all.iter()
            .filter(|it| !it.picked && it.is_canary() == canary)
            .map(|it| it.weight)
            .sum::<u64>()
    };
    // A canary Ingress states a percentage, and has no other backend.
    let whole = if route.kind() == Kind::INGRESS {
        100
    } else {
        sum(true) + sum(false)
    };
    (100 * sum(true) / whole.max(1)).max(all.iter().any(Target::is_canary).into())
}

/// What a person does with `kubectl patch`: the canary gets this percentage, and stable the rest.
pub fn set_weight(store: &mut Store, router: Router, name: &str, percent: u64) {
    if router == Router::Ingress {
        let annotations = json!({"nginx.ingress.kubernetes.io/canary-weight": percent.to_string()});
        let patch = json!({"metadata": {"annotations": annotations}});
        store.patch(Kind::INGRESS, &format!("{name}-canary"), &patch);
        return;
    }
    let (rules, backends) = match router {
        Router::Istio | Router::Subsets => ("http", "route"),
        _ => ("rules", "backendRefs"),
    };
    store.edit(router.kind(), name, |route| {
        for rule in route["spec"][rules].as_array_mut().into_iter().flatten() {
            if let Some([stable, canary]) = rule[backends].as_array_mut().map(Vec::as_mut_slice) {
                (stable["weight"], canary["weight"]) = (json!(100 - percent), json!(percent));
            }
        }
    });
}
