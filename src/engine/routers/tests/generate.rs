//! Routes, splits, requests and edits, drawn from so few words that they often collide.

use fastrand::Rng;
use serde_json::{Value, json};

use super::oracle::Request;
use crate::{
    api::{Percent, Split, Traffic},
    model::{Kind, Object, json::*},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavour {
    Http,
    Grpc,
    Istio,
    Subsets,
    Ingress,
    Custom,
}

impl Flavour {
    pub const ALL: [Self; 6] = [
        Self::Http,
        Self::Grpc,
        Self::Istio,
        Self::Subsets,
        Self::Ingress,
        Self::Custom,
    ];

    pub fn is_istio(self) -> bool {
        matches!(self, Self::Istio | Self::Subsets)
    }
}

const PATHS: [&str; 5] = ["/", "/api", "/api/cart", "/apiary", "/static"];

fn pick<T: Clone>(rng: &mut Rng, all: &[T]) -> T {
    all[rng.usize(..all.len())].clone()
}

fn some(rng: &mut Rng, most: usize, mut make: impl FnMut(&mut Rng, usize) -> Value) -> Vec<Value> {
    (0..rng.usize(1..=most))
        .map(|index| make(rng, index))
        .collect()
}

/// Sets a field one time in `odds`.
fn maybe(rng: &mut Rng, odds: u8, value: &mut Value, path: &[&str], new: Value) {
    if rng.u8(..odds) == 0 {
        set(value, path, new);
    }
}

fn gateway_match(grpc: bool, rng: &mut Rng) -> Value {
    let (path, kind) = (
        pick(rng, &PATHS),
        pick(rng, &["PathPrefix", "PathPrefix", "Exact"]),
    );
    let mut it = json!({});
    if grpc {
        let methods = [
            json!({"service": "api"}),
            json!({"service": "api", "method": "cart"}),
            json!({"service": "static"}),
        ];
        let mut method = pick(rng, &methods);
        method["type"] = json!("Exact");
        maybe(rng, 2, &mut it, &["method"], method);
    } else {
        it["path"] = json!({"type": kind, "value": path});
        let method = json!(pick(rng, &["GET", "POST"]));
        maybe(rng, 5, &mut it, &["method"], method);
        maybe(
            rng,
            6,
            &mut it,
            &["queryParams"],
            json!([{"type": "Exact", "name": "q", "value": "1"}]),
        );
    }
    let header =
        json!([{"type": "Exact", "name": pick(rng, &["a", "B"]), "value": pick(rng, &["1", "2"])}]);
    maybe(rng, 3, &mut it, &["headers"], header);
    it
}

/// The first rule always leads to the Service. Each has a `mark` that tells it from the others.
fn rule(flavour: Flavour, rng: &mut Rng, mark: usize) -> Value {
    let backend = |rng: &mut Rng, index: usize| {
        let name = if (mark, index) == (0, 0) {
            "web"
        } else {
            pick(rng, &["web", "web", "other"])
        };
        let (port, weight) = (80 + index, pick(rng, &[1, 3, 50, 100]));
        if flavour.is_istio() {
            let host = format!("{name}{}", pick(rng, &["", ".shop.svc.cluster.local"]));
            let mut it =
                json!({"destination": {"host": host, "port": {"number": port}}, "weight": weight});
            maybe(rng, 4, &mut it, &["destination", "subset"], json!("v1"));
            return it;
        }
        let mut it =
            json!({"group": "", "kind": "Service", "name": name, "port": port, "weight": weight});
        maybe(
            rng,
            4,
            &mut it,
            &["filters"],
            json!([{"type": "ExtensionRef", "extensionRef": {"name": "auth"}}]),
        );
        it
    };
    let mut backends = some(rng, 3, backend);
    if flavour.is_istio() {
        if backends.len() == 1 && rng.bool() {
            remove(&mut backends[0], &["weight"]);
        }
        let one = |rng: &mut Rng, _| {
            let mut it =
                json!({"uri": {(pick(rng, &["prefix", "prefix", "exact"])): pick(rng, &PATHS)}});
            maybe(rng, 3, &mut it, &["headers", "a"], json!({"exact": "1"}));
            maybe(rng, 5, &mut it, &["method"], json!({"exact": "POST"}));
            it
        };
        let (mut rule, matches) = (
            json!({"route": backends, "mark": mark}),
            json!(some(rng, 2, one)),
        );
        if rng.u8(..4) > 0 {
            rule["match"] = matches;
        }
        maybe(rng, 3, &mut rule, &["rewrite", "uri"], json!("/v2"));
        maybe(rng, 5, &mut rule, &["mirror", "host"], json!("audit"));
        return rule;
    }
    if rng.u8(..6) == 0 {
        backends.insert(
            0,
            json!({"group": "", "kind": "Service", "name": "web-canary", "port": 80, "weight": 0}),
        );
    }
    let matches = some(rng, 2, |rng, _| {
        gateway_match(flavour == Flavour::Grpc, rng)
    });
    let rewrites = matches.len() == 1 && matches[0]["path"]["type"] == "PathPrefix" && rng.bool();
    let rewrite = json!({
        "type": "URLRewrite",
        "urlRewrite": {
            "path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": pick(rng, &["/", "/v2"])},
        },
    });
    let headers = json!({
        "type": "RequestHeaderModifier",
        "requestHeaderModifier": {"set": [{"name": "theirs", "value": "1"}]},
    });
    let filters: Vec<Value> = rewrites
        .then_some(rewrite)
        .into_iter()
        .chain(rng.bool().then_some(headers))
        .collect();
    let mut rule = json!({
        "matches": matches,
        "backendRefs": backends,
        "mark": mark,
        "name": format!("rule-{mark}"),
    });
    put(
        &mut rule,
        &["filters"],
        Some(filters).filter(|it| !it.is_empty()),
    );
    rule
}

fn ingress_rule(rng: &mut Rng, index: usize) -> Value {
    let path = |rng: &mut Rng, at: usize| {
        let name = if (index, at) == (0, 0) {
            "web"
        } else {
            pick(rng, &["web", "other"])
        };
        json!({
            "path": PATHS[at],
            "pathType": "Prefix",
            "backend": {"service": {"name": name, "port": {"number": rng.u8(80..83)}}},
        })
    };
    json!({"host": format!("{index}.test"), "http": {"paths": some(rng, 3, path)}})
}

pub fn router(flavour: Flavour, rng: &mut Rng) -> (Traffic, Vec<Object>) {
    let object = |kind: Kind, spec: Value| {
        let metadata =
            json!({"name": "web", "namespace": "shop", "uid": "", "resourceVersion": ""});
        Object::new(kind, json!({"metadata": metadata, "spec": spec}))
    };
    let rules = some(rng, 4, |rng, mark| rule(flavour, rng, mark));
    let (traffic, objects) = match flavour {
        Flavour::Http => (
            json!({"httpRoutes": ["web"]}),
            vec![object(Kind::HTTP_ROUTE, json!({"rules": rules}))],
        ),
        Flavour::Grpc => (
            json!({"grpcRoutes": ["web"]}),
            vec![object(Kind::GRPC_ROUTE, json!({"rules": rules}))],
        ),
        Flavour::Istio | Flavour::Subsets => {
            let mut spec = json!({"http": rules});
            for table in ["tcp", "tls"] {
                let rules =
                    json!([{"match": [{"port": 443}], "route": rule(flavour, rng, 0)["route"]}]);
                maybe(rng, 2, &mut spec, &[table], rules);
            }
            let subsets = json!({
                "host": "web",
                "subsets": [{"name": "v1", "labels": {"v": "1"}, "trafficPolicy": {}}],
            });
            let rule =
                (flavour == Flavour::Subsets).then(|| object(Kind::DESTINATION_RULE, subsets));
            let istio = json!({
                "virtualServices": ["web"],
                "destinationRule": rule.as_ref().map(Object::name),
            });
            (
                json!({"istio": istio}),
                rule.into_iter()
                    .chain([object(Kind::VIRTUAL_SERVICE, spec)])
                    .collect(),
            )
        }
        Flavour::Ingress => {
            let class = pick(rng, &["nginx", "higress", "aliyun-alb", "mse"]);
            let spec = json!({"ingressClassName": class, "rules": some(rng, 3, ingress_rule)});
            (
                json!({"ingresses": ["web"]}),
                vec![object(Kind::INGRESS, spec)],
            )
        }
        Flavour::Custom => {
            let patch = json!([
                {
                    "op": "add",
                    "path": "/spec/weighted/services/0/weight",
                    "value": "$(stableWeight)",
                },
                {
                    "op": "add",
                    "path": "/spec/weighted/services/-",
                    "value": {"name": "$(canaryService)", "port": 80, "weight": "$(weight)"},
                },
                {"op": "add", "path": "/metadata/annotations/note", "value": "$(weight)"},
            ]);
            let service = |rng: &mut Rng, index: usize| {
                let (mut it, weight) = (
                    json!({"name": (["web", "other", "third"][index]), "port": 80}),
                    json!(pick(rng, &[1, 50])),
                );
                maybe(rng, 2, &mut it, &["weight"], weight);
                it
            };
            let custom = json!({
                "apiVersion": "example.com/v1",
                "kind": "Splitter",
                "name": "web",
                "patch": patch,
            });
            let spec = json!({"weighted": {"services": some(rng, 3, service)}});
            (
                json!({"custom": [custom]}),
                vec![object(Kind::custom("example.com/v1", "Splitter"), spec)],
            )
        }
    };
    let mut traffic = traffic;
    traffic["service"] = json!("web");
    (serde_json::from_value(traffic).unwrap(), objects)
}

pub fn split(rng: &mut Rng) -> Split {
    let one = |rng: &mut Rng, _| {
        let header = |name: &str| json!({"name": name, "value": "1"});
        let path =
            json!({"type": pick(rng, &["PathPrefix", "Exact"]), "value": pick(rng, &PATHS[1..])});
        let mut it = pick(
            rng,
            &[
                json!({"headers": [header("a")]}),
                json!({"headers": [header("b"), header("c")]}),
                json!({"queryParams": [header("q")]}),
                json!({"method": "POST"}),
                json!({"path": path}),
            ],
        );
        maybe(rng, 4, &mut it, &["path"], path);
        it
    };
    let (mut split, matches) = (
        json!({"weight": pick(rng, &[0, 0, 1, 10, 33, 50, 100])}),
        json!(some(rng, 2, one)),
    );
    maybe(rng, 2, &mut split, &["matches"], matches);
    maybe(rng, 4, &mut split, &["mirror"], json!(20));
    maybe(
        rng,
        4,
        &mut split,
        &["headers", "set"],
        json!([{"name": "ours", "value": "1"}]),
    );
    let split: Split = serde_json::from_value(split).unwrap();
    if split.is_none() {
        Split::of(Percent::share(1, 4))
    } else {
        split
    }
}

pub fn request(flavour: Flavour, rng: &mut Rng) -> Request {
    let grpc = flavour == Flavour::Grpc;
    let path = match grpc {
        true => pick(rng, &["/api/cart", "/api/pay", "/static/x", "/apiary/x"]).to_owned(),
        false => format!("{}{}", pick(rng, &PATHS), pick(rng, &["", "/x"])).replace("//", "/"),
    };
    let headers = ["a", "b", "c"].map(|name| (name, pick(rng, &["1", "1", "2", ""])));
    let method = if grpc {
        "POST"
    } else {
        pick(rng, &["GET", "HEAD", "POST"])
    };
    Request {
        path,
        method,
        headers,
        query: !grpc && rng.bool(),
    }
}

/// What a user might do to the live route with `kubectl edit`, which leaves our changes in it.
pub fn edit(flavour: Flavour, route: &mut Value, rng: &mut Rng) {
    route["spec"]["unheardOf"] = json!({"kept": true});
    let (pointer, new) = match flavour {
        Flavour::Ingress => ("/spec/rules", ingress_rule(rng, 9)),
        Flavour::Custom => (
            "/spec/weighted/services",
            json!({"name": "new", "port": 80, "weight": 7}),
        ),
        _ => (
            if flavour.is_istio() {
                "/spec/http"
            } else {
                "/spec/rules"
            },
            rule(flavour, rng, 9),
        ),
    };
    let list = route.pointer_mut(pointer).unwrap().as_array_mut().unwrap();
    for it in list
        .iter_mut()
        .filter(|it| it["mark"] == 0 || it["name"] == "web")
    {
        it["timeouts"] = json!({"request": "3s"});
    }
    // A patch names its element by position, so for that router the new one comes last.
    let at = if flavour != Flavour::Custom && rng.bool() {
        0
    } else {
        list.len()
    };
    list.insert(at, new);
}

/// Puts values of the wrong type here and there.
pub fn mangle(value: &mut Value, rng: &mut Rng) {
    match value {
        _ if rng.u8(..12) == 0 => {
            *value = pick(
                rng,
                &[
                    json!(null),
                    json!(u64::MAX),
                    json!("é"),
                    json!([[]]),
                    json!({}),
                ],
            )
        }
        Value::Array(list) => list.iter_mut().for_each(|it| mangle(it, rng)),
        Value::Object(fields) => fields.values_mut().for_each(|it| mangle(it, rng)),
        _ => {}
    }
}
