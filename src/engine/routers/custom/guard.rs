//! What a custom router's patch may change.
//!
//! The patch comes from the record, and is sent with the driver's rights. Unchecked, it would let
//! anyone who may write a ConfigMap set the image of any custom resource. So it may only steer
//! traffic, unless the object's owner allows more by a label. What is judged is the change that the
//! patch makes, since `copy`, `move` and variables can disguise it.

use serde_json::Value;

use super::inverse;
use crate::{
    api::Traffic,
    model::{Object, json::*, marks},
};

/// Kinds that do nothing but route requests, in whichever API group.
const ROUTER_KINDS: [&str; 10] = [
    "HTTPProxy",
    "Ingress",
    "Mapping",
    "Route",
    "RouteGroup",
    "RouteTable",
    "TraefikService",
    "TrafficSplit",
    "VirtualRouter",
    "VirtualService",
];
/// A field is about routing if its path has a word that starts with one of these.
const ROUTING: [&str; 12] = [
    "actions",
    "backend",
    "canary",
    "destination",
    "mirror",
    "route",
    "service",
    "split",
    "target",
    "traffic",
    "upstream",
    "weight",
];
/// Even in a router, these run code, reach credentials, or claim other sites' requests.
const SENSITIVE: [&str; 18] = [
    "account",
    "args",
    "auth",
    "command",
    "container",
    "domains",
    "env",
    "fqdn",
    "hostnames",
    "hosts",
    "image",
    "lua",
    "plugin",
    "script",
    "secret",
    "snippet",
    "tls",
    "volume",
];

/// A value that has no values in it.
#[derive(PartialEq)]
struct Field<'a> {
    pointer: String,
    /// The keys on the way to it, without the indexes of lists.
    keys: Vec<&'a str>,
    value: &'a Value,
}

fn fields(object: &Value) -> Vec<Field<'_>> {
    let root = Field {
        pointer: String::new(),
        keys: Vec::new(),
        value: object,
    };
    let (mut pending, mut found) = (vec![root], Vec::new());
    while let Some(field) = pending.pop() {
        let count = pending.len();
        let of_map = entries(field.value).map(|(key, value)| Field {
            pointer: format!("{}/{key}", field.pointer),
            keys: [&field.keys[..], &[key]].concat(),
            value,
        });
        let of_list = items(field.value).iter().enumerate();
        pending.extend(of_map.chain(of_list.map(|(index, value)| Field {
            pointer: format!("{}/{index}", field.pointer),
            keys: field.keys.clone(),
            value,
        })));
        let is_bookkeeping = matches!(
            field.keys[..],
            ["metadata", "labels" | "annotations"] | ["metadata", "managedFields", ..]
        );
        if pending.len() == count && !is_bookkeeping && !field.value.is_null() {
            found.push(field);
        }
    }
    found
}

/// Whether a word of a name such as `backendRefs` or `canary-weight` starts with one of `starts`.
fn has_word(name: &str, starts: &[&str]) -> bool {
    let mut words = String::new();
    let mut previous = ' ';
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !previous.is_ascii_uppercase() {
            words.push(' ');
        }
        words.push(letter.to_ascii_lowercase());
        previous = letter;
    }
    let mut words = words.split(|it: char| !it.is_ascii_alphabetic());
    words.any(|word| starts.iter().any(|start| word.starts_with(start)))
}

impl Field<'_> {
    /// The domain of a label or annotation, such as `traefik.io/`, does not count.
    fn path_has(&self, starts: &[&str]) -> bool {
        let mut names = self.keys.iter().filter_map(|key| key.rsplit('/').next());
        names.any(|name| has_word(name, starts))
    }

    fn is_number_named(&self, starts: &[&str]) -> bool {
        let digits = text(self.value).trim_end_matches('%');
        let is_number = self.value.is_number() || digits.parse::<u32>().is_ok();
        is_number && self.keys.last().is_some_and(|key| has_word(key, starts))
    }

    fn is_share(&self) -> bool {
        self.is_number_named(&["weight"])
            || (self.is_number_named(&["percent", "ratio", "share", "canary", "stable", "mirror"])
                && self.path_has(&["canary", "mirror", "split", "traffic", "weight"]))
    }

    fn is_among(&self, others: &[Field]) -> bool {
        let is_same = |it: &Field| it.keys == self.keys && it.value == self.value;
        others.iter().any(is_same)
    }
}

struct Guard<'a> {
    object: &'a Object,
    /// The Service and the canary Service.
    services: [&'a str; 2],
}

impl Guard<'_> {
    fn is_router_kind(&self) -> bool {
        let kind = self.object.kind().name;
        ROUTER_KINDS.contains(&kind) || kind.ends_with("Route")
    }

    fn is_routing(&self, field: &Field) -> bool {
        field.path_has(&ROUTING) || has_word(self.object.kind().name, &["rout", "split"])
    }

    /// Whether the field sends requests to one of the Services.
    fn leads_here(&self, field: &Field) -> bool {
        // Gloo names a Service's upstream `<namespace>-<service>-<port>`.
        let names = |service: &&str| {
            inverse::mentions(field.value, service)
                || (self.is_router_kind() && text(field.value).contains(&format!("-{service}-")))
        };
        let is_backend = match field.keys[..] {
            // The AWS load balancer's backends are in an annotation.
            ["metadata", "annotations", key] => has_word(key, &["actions"]),
            ["metadata" | "status", ..] => false,
            _ => self.is_router_kind() || self.is_routing(field),
        };
        is_backend && !field.path_has(&SENSITIVE) && self.services.iter().any(names)
    }

    /// Such a field could claim another site's requests, or send ours away.
    fn names_another_host(&self, field: &Field) -> bool {
        let is_host = field
            .keys
            .last()
            .is_some_and(|key| has_word(key, &["host"]));
        (is_host || text(field.value).contains("://")) && !self.describes_backend(field)
    }

    /// Whether the value is one that a backend for the canary is made of.
    fn describes_backend(&self, field: &Field) -> bool {
        let namespace = self.object.namespace();
        let value = text(field.value);
        let host = match value.rsplit_once(':') {
            Some((host, port)) if port.parse::<u16>().is_ok() => host,
            _ => value,
        };
        let host = host.strip_prefix("http://").unwrap_or(host);
        let host = host.strip_suffix(".cluster.local").unwrap_or(host);
        let host = host.strip_suffix(".svc").unwrap_or(host);
        let name = host.strip_suffix(&format!(".{namespace}")).unwrap_or(host);
        self.services.contains(&name)
            || ["canary", "stable", "Service", namespace].contains(&value)
            || field.is_number_named(&["port", "number", "percent"])
            || (field.value.is_boolean() && field.path_has(&["canary", "mirror"]))
    }
}

/// Why the patch that turns `old` into `new` is refused. `old` is `object` without our changes. The
/// text completes a sentence that starts with the object's title.
pub fn refusal(object: &Object, traffic: &Traffic, old: &Value, new: &Value) -> Option<String> {
    let canary = traffic.canary_service();
    let guard = Guard {
        object,
        services: [&traffic.service, &canary],
    };
    let (old, new) = (fields(old), fields(new));
    let has_consent = object.label(marks::USE) == Some("true");
    let leads_here = old.iter().any(|field| guard.leads_here(field));
    // An entry that is put into a list moves those after it, and repeats most of a neighbour.
    let added = new.iter().filter(|it| !old.contains(it));
    let added = added.map(|it| (it, it.is_among(&old), guard.is_router_kind()));
    // An empty map or list that gets entries is judged by those.
    let is_scalar = |it: &Field| !it.value.is_object() && !it.value.is_array();
    let removed = old.iter().filter(|it| is_scalar(it) && !new.contains(it));
    let removed = removed.map(|it| (it, it.is_among(&new), false));
    let is_allowed = |&(field, is_repeated, is_new_in_router): &(&Field, bool, bool)| {
        let is_metadata = match field.keys[..] {
            ["metadata", "labels" | "annotations", key] if !key.starts_with(marks::PREFIX) => true,
            ["apiVersion" | "kind" | "metadata" | "status", ..] => return false,
            _ => false,
        };
        if has_consent || (is_repeated && leads_here && guard.is_router_kind()) {
            true
        } else if field.path_has(&SENSITIVE) || guard.names_another_host(field) {
            false
        } else if field.is_share() {
            true
        } else if !leads_here {
            false
        } else if is_metadata {
            let is_percentage = text(field.value).parse::<u8>().is_ok();
            is_percentage || field.path_has(&ROUTING) || field.path_has(&["revision"])
        } else {
            let is_of_backend = is_repeated || guard.describes_backend(field);
            is_new_in_router
                || (is_of_backend && (guard.is_routing(field) || guard.is_router_kind()))
        }
    };
    let (field, ..) = added.chain(removed).find(|it| !is_allowed(it))?;
    Some(format!(
        "may not be patched at {}, which is not a weight or a backend of service/{}; its owner \
         can allow that with the label {}=true",
        field.pointer,
        traffic.service,
        marks::USE
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Kind;

    fn is_allowed(kind: &str, old: &Value, change: &Value) -> bool {
        let mut new = old.clone();
        json_patch::merge(&mut new, change);
        let object = Object::new(Kind::custom("example.com/v1", kind), old.clone());
        refusal(&object, &Traffic::new("web"), old, &new).is_none()
    }

    fn spec(spec: Value) -> Value {
        json!({"spec": spec})
    }

    fn annotation(key: &str, value: &str) -> Value {
        json!({"metadata": {"annotations": {key: value}}})
    }

    #[test]
    fn routers_can_be_steered() {
        let backend = |name: &str, weight: u8| json!({"name": name, "port": 80, "weight": weight});
        let both = [backend("web-canary", 10), backend("web", 90)];
        for (kind, old, change) in [
            (
                "Balancer",
                spec(json!({"backends": [backend("web", 1)]})),
                spec(json!({"backends": both})),
            ),
            (
                "Proxy",
                spec(json!({"service": "web"})),
                spec(json!({"canary": {"host": "web-canary:80", "percent": 5, "enabled": true}})),
            ),
            (
                "Route",
                spec(json!({"to": {"name": "web", "weight": 100}})),
                spec(json!({"to": {"weight": 90}, "alternateBackends": [both[0]]})),
            ),
            (
                "Ingress",
                spec(json!({"defaultBackend": {"service": {"name": "web-canary"}}})),
                annotation("nginx.ingress.kubernetes.io/canary", "true"),
            ),
            (
                "Ingress",
                annotation("alb.ingress.kubernetes.io/actions.all", r#"["web"]"#),
                annotation("alb.ingress.kubernetes.io/actions.all", r#"["web-canary"]"#),
            ),
            ("Dial", spec(json!({})), spec(json!({"weight": 10}))),
        ] {
            assert!(is_allowed(kind, &old, &change), "{kind} {change}");
        }
    }

    #[test]
    fn nothing_else_can_be_changed_without_the_label() {
        let database = spec(json!({"image": "web", "serviceName": "web", "size": 3}));
        let route = spec(json!({"services": [{"name": "web"}, {"name": "api"}]}));
        let other_route = spec(json!({"services": [{"name": "api"}]}));
        let snippet = "nginx.ingress.kubernetes.io/canary-snippet";
        for (kind, old, change) in [
            ("Database", &database, spec(json!({"image": "evil"}))),
            ("Database", &database, spec(json!({"image": "web-canary"}))),
            (
                "Database",
                &database,
                spec(json!({"version": "evil", "weight": 1})),
            ),
            ("Database", &database, spec(json!({"size": 0}))),
            ("Database", &database, spec(json!({"size": null}))),
            (
                "Database",
                &database,
                spec(json!({"serviceAccountName": "web"})),
            ),
            (
                "Database",
                &database,
                spec(json!({"serviceName": "web.evil.example"})),
            ),
            ("Database", &database, spec(json!({"debug": {}}))),
            (
                "Database",
                &database,
                annotation("example.com/restore", "now"),
            ),
            (
                "HTTPProxy",
                &route,
                spec(json!({"services": [{"name": "web"}]})),
            ),
            (
                "HTTPProxy",
                &route,
                spec(json!({"tls": {"secretName": "other"}})),
            ),
            (
                "HTTPProxy",
                &other_route,
                spec(json!({"services": [{"name": "web"}]})),
            ),
            ("Ingress", &route, annotation(snippet, "return 200;")),
            (
                "Ingress",
                &route,
                spec(json!({"rules": [{"host": "bank.example"}]})),
            ),
            (
                "TCPRoute",
                &route,
                spec(json!({"redirect": {"hostname": "evil.example"}})),
            ),
            (
                "Ingress",
                &route,
                annotation("example.com/mirror-target", "https://evil.example"),
            ),
        ] {
            assert!(!is_allowed(kind, old, &change), "{kind} {change}");
            let mut labelled = old.clone();
            set(&mut labelled, &["metadata", "labels", marks::USE], "true");
            assert!(is_allowed(kind, &labelled, &change), "{kind} {change}");
        }
        let consent = json!({"metadata": {"labels": {marks::USE: "true"}}});
        assert!(!is_allowed("Ingress", &route, &consent));
    }
}
