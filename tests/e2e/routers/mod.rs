//! Ingresses, Istio and custom routers, alone and together.

pub mod custom;
pub mod ingress;
pub mod istio;
pub mod together;

use ::sandbox::{Namespace, Traffic};
use serde_json::{Value, json};

use crate::{routing::*, support::*};

const KINDS: &[&str] = &[
    "HTTPRoute",
    "GRPCRoute",
    "Ingress",
    "VirtualService",
    "DestinationRule",
    "TraefikService",
];

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// For the host `ingress.test`, with a Service for each path.
fn ingress(name: &str, class: &str, paths: &[(&str, &str)]) -> Value {
    let path = |(path, service): &(&str, &str)| json!({"path": path, "pathType": "Prefix", "backend": {"service": {"name": service, "port": {"number": 80}}}});
    let rule = json!({"host": "ingress.test", "http": {"paths": paths.iter().map(path).collect::<Value>()}});
    object(
        "networking.k8s.io/v1",
        "Ingress",
        name,
        json!({"ingressClassName": class, "rules": [rule]}),
    )
}

fn istio(kind: &str, name: &str, spec: Value) -> Value {
    object("networking.istio.io/v1", kind, name, spec)
}

fn to_host(host: &str) -> Value {
    json!([{"destination": {"host": host, "port": {"number": 80}}}])
}

/// The destinations of an Istio route, each as its `field` and its weight.
fn destinations(route: &Value, field: &str) -> Value {
    route["route"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["destination"][field], it["weight"]]))
        .collect()
}

/// The TraefikService `web`, and requests that reach it through an IngressRoute.
#[track_caller]
fn traefik_service(ns: &Namespace, spec: Value) -> Traffic {
    let routes = json!([{"match": "Host(`custom.test`)", "kind": "Rule", "services": [{"name": "web", "kind": "TraefikService"}]}]);
    ns.apply(&object(
        "traefik.io/v1alpha1",
        "TraefikService",
        "web",
        spec,
    ));
    ns.apply(&object(
        "traefik.io/v1alpha1",
        "IngressRoute",
        "web",
        json!({"routes": routes}),
    ));
    ns.gateway().traffic("custom.test")
}

fn all_to_web() -> Value {
    json!({"weighted": {"services": [{"name": "web", "port": 80, "weight": 1}]}})
}

fn custom(patch: Value) -> Value {
    json!([{"apiVersion": "traefik.io/v1alpha1", "kind": "TraefikService", "name": "web", "patch": patch}])
}

/// Reaches a gate at 50% on these routers, where `lower` sets the canary's weight to 5. `weight`
/// reads it from the router's object.
#[track_caller]
fn assert_lowered_weight_stays(
    ns: &Namespace,
    routers: Value,
    lower: impl FnOnce(),
    weight: impl Fn() -> Value,
) {
    let app = unrouted(ns, "web", "v1", 1);
    ns.store(&plan(routers, json!([{"weight": "50%"}]))).ok();
    to_gate(ns, &app, "app:v2");
    lower();
    ns.run("wait web").exits(6).says("took traffic");
    assert_eq!(weight(), 5);
    ns.run("continue web").ok();
    assert_eq!(weight(), 50);
}

fn custom_weights() -> Value {
    custom(json!([
        {"op": "replace", "path": "/spec/weighted/services/0/weight", "value": "$(stableWeight)"},
        {"op": "add", "path": "/spec/weighted/services/-", "value": {"name": "$(canaryService)", "port": 80, "weight": "$(weight)"}},
    ]))
}
