//! Translates Argo's `trafficRouting`. Argo's routes name the canary Service between releases too.
//! Ours exists only during a release, so the routes are output without it.

use serde_json::Value;

use super::{ArgoNetwork, HASH_LABEL};
use crate::{
    api::{IngressController, Istio, Traffic},
    manifest::convert::{builder::Builder, field::Field, input_index::InputIndex},
    manifest::problem::FileProblem,
    model::json::{items, remove, set, text},
};

const ISTIO: &str = "networking.istio.io";
const GATEWAY: &str = "gateway.networking.k8s.io";
const PLUGIN: &str = "argoproj-labs/gatewayAPI";
const KNOWN_FIELDS: [&str; 5] = [
    "istio",
    "nginx",
    "plugins",
    "managedRoutes",
    "maxTrafficWeight",
];

/// What the translations of the routers share.
struct Routers<'a, 'b> {
    builder: &'b mut Builder<'a>,
    inputs: &'b InputIndex<'b>,
    network: &'b mut ArgoNetwork,
    traffic: Traffic,
}

pub fn add(
    builder: &mut Builder,
    routing: &Field,
    inputs: &InputIndex,
    network: &mut ArgoNetwork,
) -> Result<(), FileProblem> {
    // This only orders the routes that Argo adds.
    routing.ignore(&["managedRoutes"]);
    let traffic = Traffic {
        canary_service: network.canary_service.clone(),
        ..Traffic::new(network.stable_service.as_deref().unwrap_or_default())
    };
    let plugins = routing
        .get("plugins")
        .entries()
        .into_iter()
        .filter(|(key, _)| *key != PLUGIN);
    for (name, field) in routing
        .entries()
        .into_iter()
        .filter(|(key, _)| !KNOWN_FIELDS.contains(key))
        .chain(plugins)
    {
        field.lose("has no router here; traffic.custom may fit it");
        network.manual_edits.push(format!(
            "make the route of {name:?} lead to the stable Service alone"
        ));
    }
    let mut routers = Routers {
        builder,
        inputs,
        network,
        traffic,
    };
    routers.nginx(&routing.get("nginx"))?;
    routers.gateway(routing)?;
    routers.istio(&routing.get("istio"))?;
    let Routers {
        builder, traffic, ..
    } = routers;
    if !traffic.has_router() {
        routing.lose_in_part("no router is left, so traffic follows pod counts");
        builder.needs_one_pod_step = true;
    } else if traffic.service.is_empty() {
        return Err(routing.problem("needs a stableService, or its DestinationRule in the input"));
    } else {
        builder.spec.traffic = Some(traffic);
    }
    Ok(())
}

/// Whether an Istio host is this Service.
fn is_host(host: &Value, service: &str) -> bool {
    text(host).split('.').next() == Some(service)
}

/// The items of the list `spec.<key>`.
fn spec_items<'v>(
    object: &'v mut Value,
    key: &str,
) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    object
        .get_mut("spec")
        .and_then(|it| it.get_mut(key))
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

/// Removes the canary from a rule's backends, unless the rule has no other. Between releases its
/// weight is zero, so the other weights need no change.
fn drop_canary(rule: &mut Value, key: &str, is_canary: &dyn Fn(&Value) -> bool) {
    let Some(backends) = rule.get_mut(key).and_then(Value::as_array_mut) else {
        return;
    };
    let before = backends.len();
    if backends.iter().any(|it| !is_canary(it)) {
        backends.retain(|it| !is_canary(it));
    }
    if let ([only], 2..) = (&mut backends[..], before) {
        remove(only, &["weight"]);
    }
}

impl Routers<'_, '_> {
    fn find(&self, group: &str, kind: &str, name: &str) -> Option<Value> {
        self.inputs
            .find(group, kind, name, self.builder.namespace())
            .map(|it| it.node.to_value())
    }

    /// Outputs `route` without its canary backends. If it is not in the input, tells the user to
    /// remove them.
    fn strip(
        &mut self,
        kind: &str,
        name: &str,
        route: Option<Value>,
        is_canary: &dyn Fn(&Value) -> bool,
    ) {
        let title = format!("{}/{name}", kind.to_lowercase());
        let Some(mut route) = route else {
            return self
                .network
                .manual_edits
                .push(format!("take the canary backend out of {title}"));
        };
        for (rules, backends) in [
            ("rules", "backendRefs"),
            ("http", "route"),
            ("tcp", "route"),
            ("tls", "route"),
        ] {
            for rule in spec_items(&mut route, rules) {
                drop_canary(rule, backends, is_canary);
                if items(&rule[backends]).iter().any(is_canary) {
                    self.builder.note(format!(
                        "A rule of {title} leads to the canary alone, and fails between releases."
                    ));
                }
            }
        }
        self.builder.emit_cleaned(route);
    }

    fn nginx(&mut self, nginx: &Field) -> Result<(), FileProblem> {
        for name in nginx
            .get("stableIngresses")
            .items()
            .into_iter()
            .chain([nginx.get("stableIngress")])
        {
            self.traffic.ingresses.extend(name.optional_name()?);
            self.traffic.ingress_controller = self
                .traffic
                .ingresses
                .first()
                .map(|_| IngressController::Nginx);
        }
        if nginx
            .get("annotationPrefix")
            .text()
            .is_some_and(|it| it != "nginx.ingress.kubernetes.io")
        {
            nginx
                .get("annotationPrefix")
                .lose("the canary annotations have ingress-nginx's own prefix");
        }
        for key in ["additionalIngressAnnotations", "canaryIngressAnnotations"] {
            nginx.get(key).lose_if_set(
                "the canary Ingress gets no more; for a header or a cookie, use a step's matches",
            );
        }
        Ok(())
    }

    fn gateway(&mut self, routing: &Field) -> Result<(), FileProblem> {
        let plugin = routing.get("plugins").get(PLUGIN);
        let has_header_routes = routing.get("managedRoutes").exists();
        let namespace = plugin.get("namespace").optional_name()?;
        if namespace
            .as_deref()
            .zip(self.builder.namespace())
            .is_some_and(|(theirs, ours)| theirs != ours)
        {
            plugin.or_lose::<()>(Err(plugin
                .get("namespace")
                .problem("routes must be in the Rollout's namespace")));
            self.network
                .manual_edits
                .push("take the canary backend out of the routes".to_owned());
            return Ok(());
        }
        let canary = self.network.canary_service.clone().unwrap_or_default();
        for (key, kind) in [("httpRoute", "HTTPRoute"), ("grpcRoute", "GRPCRoute")] {
            let listed = plugin.get(&format!("{key}s")).items();
            for route in listed
                .iter()
                .filter(|it| !it.get("useHeaderRoutes").is_true() && has_header_routes)
            {
                route.lose_in_part(
                    "is kept from header routes; here a step's matches go to every route",
                );
            }
            for field in listed
                .iter()
                .map(|it| it.get("name"))
                .chain([plugin.get(key)])
            {
                let Some(name) = field.optional_name()? else {
                    continue;
                };
                self.strip(kind, &name, self.find(GATEWAY, kind, &name), &|it| {
                    it["name"] == canary
                });
                let traffic = &mut self.traffic;
                if kind == "HTTPRoute" {
                    traffic.http_routes.push(name)
                } else {
                    traffic.grpc_routes.push(name)
                }
            }
        }
        Ok(())
    }

    fn istio(&mut self, istio: &Field) -> Result<(), FileProblem> {
        let rule = istio.get("destinationRule");
        let mut found = Istio::default();
        let subset = rule.get("canarySubsetName").text();
        if rule.exists() {
            found.destination_rule = Some(self.subsets(&rule, subset.as_deref())?);
        }
        let stable = self.traffic.service.clone();
        let canary = self.network.canary_service.clone();
        let is_canary = |backend: &Value| {
            let destination = &backend["destination"];
            let host = &destination["host"];
            canary.as_ref().is_some_and(|name| is_host(host, name))
                || subset
                    .as_ref()
                    .is_some_and(|name| is_host(host, &stable) && destination["subset"] == *name)
        };
        let listed = istio
            .get("virtualServices")
            .items()
            .into_iter()
            .chain([istio.get("virtualService")]);
        for field in listed.filter(Field::exists) {
            let name = field.get("name").name()?;
            if name.contains('.') {
                field.lose(
                    "a VirtualService must be named without a namespace, and be in the Rollout's",
                );
                self.network.manual_edits.push(format!(
                    "take the canary backend out of virtualservice/{name}"
                ));
                continue;
            }
            let service = self.find(ISTIO, "VirtualService", &name);
            compare_weighted_routes(&field, service.as_ref(), &stable, &is_canary);
            self.strip("VirtualService", &name, service, &is_canary);
            found.virtual_services.push(name);
        }
        self.traffic.istio = Some(found).filter(|it| !it.virtual_services.is_empty());
        Ok(())
    }

    /// Outputs the DestinationRule without Argo's hash, and returns its name. If no stable Service
    /// was named, the rule's host is taken for it.
    fn subsets(&mut self, field: &Field, canary: Option<&str>) -> Result<String, FileProblem> {
        // Our subsets replace whichever ones the routes name.
        field.ignore(&["stableSubsetName"]);
        let name = field.get("name").name()?;
        let Some(mut rule) = self.find(ISTIO, "DestinationRule", &name) else {
            self.network.manual_edits.push(format!(
                "take the label {HASH_LABEL} out of the subsets of destinationrule/{name}"
            ));
            return Ok(name);
        };
        if self.traffic.service.is_empty() {
            text(&rule["spec"]["host"])
                .split('.')
                .next()
                .unwrap_or_default()
                .clone_into(&mut self.traffic.service);
        }
        for subset in spec_items(&mut rule, "subsets") {
            remove(subset, &["labels", HASH_LABEL]);
        }
        let subsets = items(&rule["spec"]["subsets"]).to_vec();
        let policy = |it: &Value| it["name"].as_str() == canary && !it["trafficPolicy"].is_null();
        if subsets.iter().any(policy) {
            field.lose_in_part(
                "the canary gets the traffic policy of the stable subset, and not its own",
            );
        }
        set(&mut rule, &["spec", "subsets"], subsets);
        self.builder.emit_cleaned(rule);
        Ok(name)
    }
}

/// Argo weights only the routes that it is told to, and we weight every route to the Service.
/// Records a loss if that differs for this VirtualService, or if we cannot tell.
fn compare_weighted_routes(
    field: &Field,
    service: Option<&Value>,
    stable: &str,
    is_canary: &dyn Fn(&Value) -> bool,
) {
    let chosen = ["routes", "tlsRoutes", "tcpRoutes"].map(|it| field.get(it));
    let Some(service) = service else {
        let why = "every route to the Service is weighted; add the VirtualService to the input \
                   to show that is the same";
        return chosen.iter().for_each(|it| it.lose_if_set(why));
    };
    let names = chosen[0].read::<Vec<String>>().unwrap_or_default();
    // Each entry picks a route by its port or host. With fewer entries than routes, some are not
    // picked.
    let is_partial =
        |(kind, field): (&str, &Field)| field.items().len() < items(&service["spec"][kind]).len();
    let leaves_streams = [("tls", &chosen[1]), ("tcp", &chosen[2])]
        .into_iter()
        .filter(|(_, it)| it.exists())
        .any(is_partial);
    chosen.iter().for_each(Field::mark_handled);
    let is_left_alone = |kind: &str, route: &Value| {
        let backends = items(&route["route"]);
        let is_unnamed =
            kind == "http" && !names.is_empty() && !names.iter().any(|it| route["name"] == *it);
        backends
            .iter()
            .any(|it| is_host(&it["destination"]["host"], stable))
            && (is_unnamed || !backends.iter().any(is_canary))
    };
    let has_one = |kind: &str| {
        items(&service["spec"][kind])
            .iter()
            .any(|it| is_left_alone(kind, it))
    };
    if leaves_streams || ["http", "tls", "tcp"].into_iter().any(has_one) {
        field.lose_in_part(
            "has a route that Argo keeps on stable; here every route to the Service is weighted",
        );
    }
}
