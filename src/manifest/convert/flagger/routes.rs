//! Outputs the routes that Flagger generated, each with the main Service as its one backend.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Canary, Provider, matches};
use crate::{
    api::{Custom, Op, Operation},
    manifest::convert::{builder::Builder, field::Field},
    manifest::problem::FileProblem,
    model::json::set,
};

const ISTIO: &str = "networking.istio.io/v1beta1";

fn unless_empty(list: Vec<Value>) -> Option<Vec<Value>> {
    Some(list).filter(|it| !it.is_empty())
}

impl Canary<'_> {
    pub(super) fn http_route(&self, builder: &mut Builder, port: u16) -> Result<(), FileProblem> {
        let service = self.spec.get("service");
        let parents = service.get("gatewayRefs");
        let [request, backend] = ["timeout", "backendTimeout"].map(|it| service.get(it).text());
        let timeouts = request
            .as_ref()
            .or(backend.as_ref())
            .map(|_| json!({"request": request, "backendRequest": backend}));
        let requests = service.get("match").items();
        let requests = requests.iter().map(|it| json!(matches::read(it))).collect();
        let rule = json!({
            "matches": unless_empty(requests),
            "filters": unless_empty(filters(&service)),
            "timeouts": timeouts,
            "backendRefs": [{"name": self.service, "port": port}],
        });
        let spec = json!({
            "parentRefs": parents.take().ok_or_else(|| parents.problem("is missing"))?,
            "hostnames": service.get("hosts").take(),
            "rules": [rule],
        });
        self.emit_with_apex(builder, "gateway.networking.k8s.io/v1", "HTTPRoute", spec);
        Ok(())
    }

    pub(super) fn virtual_service(&self, builder: &mut Builder, port: u16) {
        let service = self.spec.get("service");
        let name = &self.service;
        let [mut hosts, gateways] = ["hosts", "gateways"]
            .map(|it| service.get(it).read::<Vec<String>>().unwrap_or_default());
        if !hosts.iter().any(|it| it == name || it == "*") {
            hosts.push(name.clone());
        }
        let is_delegate = service.get("delegation").is_true();
        let mut destination = json!({"host": name});
        // Port discovery gives the Service several ports, and a gateway cannot choose among them.
        if service.get("portDiscovery").is_true()
            && (is_delegate || gateways.first().is_some_and(|it| it != "mesh"))
        {
            set(&mut destination, &["port", "number"], port);
        }
        let mut route =
            json!({"match": service.get("match").take(), "route": [{"destination": destination}]});
        let is_tcp = service
            .get("appProtocol")
            .text()
            .is_some_and(|it| it.eq_ignore_ascii_case("tcp"));
        if !is_tcp {
            for key in ["rewrite", "timeout", "retries", "corsPolicy", "headers"] {
                set(&mut route, &[key], service.get(key).take());
            }
            // `rewrite.type` applies only to Gateway API.
            crate::model::json::remove(&mut route, &["rewrite", "type"]);
        }
        let mut spec = json!({(if is_tcp { "tcp" } else { "http" }): [route]});
        if !is_delegate {
            set(&mut spec, &["hosts"], hosts);
            set(
                &mut spec,
                &["gateways"],
                if gateways.is_empty() {
                    vec!["mesh".to_owned()]
                } else {
                    gateways
                },
            );
        }
        // A DestinationRule covers one host, so the canary Service needs its own.
        if let Some(policy) = service.get("trafficPolicy").take() {
            for host in [name.clone(), format!("{name}-canary")] {
                let spec = json!({"host": host, "trafficPolicy": policy});
                builder
                    .objects
                    .push(builder.object(ISTIO, "DestinationRule", &host, spec));
            }
        }
        self.emit_with_apex(builder, ISTIO, "VirtualService", spec);
    }

    /// Outputs Linkerd's TrafficSplit or Traefik's TraefikService, and returns the custom router
    /// that patches it. Both are a list of weighted backends.
    pub(super) fn weighted_list(&self, builder: &mut Builder, port: u16) -> Custom {
        let is_linkerd = self.provider == Provider::Linkerd;
        let backend = |name: &str, weight: Value| {
            if is_linkerd {
                json!({"service": name, "weight": weight})
            } else {
                json!({"name": name, "port": port, "weight": weight})
            }
        };
        let stable = [backend(&self.service, 100.into())];
        let (api_version, kind, list, spec) = if is_linkerd {
            let spec = json!({"service": self.service, "backends": stable});
            (
                "split.smi-spec.io/v1alpha2",
                "TrafficSplit",
                "/spec/backends",
                spec,
            )
        } else {
            let spec = json!({"weighted": {"services": stable}});
            (
                "traefik.io/v1alpha1",
                "TraefikService",
                "/spec/weighted/services",
                spec,
            )
        };
        self.emit_with_apex(builder, api_version, kind, spec);
        let operation = |op, path, value| Operation {
            op,
            path: format!("{list}/{path}"),
            from: None,
            value: Some(value),
        };
        Custom {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            name: self.service.clone(),
            patch: vec![
                operation(Op::Replace, "0/weight", "$(stableWeight)".into()),
                operation(
                    Op::Add,
                    "-",
                    backend("$(canaryService)", "$(weight)".into()),
                ),
            ],
            ready_condition: None,
        }
    }
}

/// The HTTPRoute filters for the Canary's `headers`, `rewrite` and `mirror`.
fn filters(service: &Field) -> Vec<Value> {
    let mut filters = Vec::new();
    for (key, kind) in [
        ("request", "RequestHeaderModifier"),
        ("response", "ResponseHeaderModifier"),
    ] {
        let headers = service.get("headers").get(key);
        let pairs = |verb| {
            let pairs = headers.get(verb).read::<BTreeMap<String, String>>()?;
            unless_empty(
                pairs
                    .iter()
                    .map(|(name, value)| json!({"name": name, "value": value}))
                    .collect(),
            )
        };
        let modifier = json!({
            "set": pairs("set"),
            "add": pairs("add"),
            "remove": headers.get("remove").take(),
        });
        if headers.exists() {
            filters.push(json!({"type": kind, (format!("{key}HeaderModifier")): modifier}));
        }
    }
    let rewrite = service.get("rewrite");
    if rewrite.exists() {
        let replaces_full_path = rewrite
            .get("type")
            .text()
            .is_some_and(|it| it == "ReplaceFullPath");
        let path = rewrite.get("uri").text().map(|uri| {
            if replaces_full_path {
                json!({"type": "ReplaceFullPath", "replaceFullPath": uri})
            } else {
                json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": uri})
            }
        });
        let hostname = rewrite.get("authority").text();
        filters.push(
            json!({"type": "URLRewrite", "urlRewrite": {"hostname": hostname, "path": path}}),
        );
    }
    let mirror = |it: &Field| json!({"type": "RequestMirror", "requestMirror": it.take()});
    filters.extend(service.get("mirror").items().iter().map(mirror));
    service
        .get("corsPolicy")
        .lose_if_set("is not translated; add a CORS filter to the HTTPRoute before the cut-over");
    filters
}
