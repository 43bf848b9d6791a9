//! The EndpointSlice controller, for Services with one port whose target is a name.

use serde_json::{Value, json};

use super::{Store, deployments::controller};
use crate::model::{Kind, Object, Pod, Selector, json::*, slice::SERVICE_NAME};

/// The name of the Service's port, and of the container's port that it leads to.
pub const PORT: &str = "http";

/// What some images call their port instead.
pub const OTHER_PORT: &str = "other";

pub fn service_ports(target: &str) -> Value {
    json!([{"name": PORT, "port": 80, "protocol": "TCP", "targetPort": target}])
}

/// Whether requests to the Service's port go to this slice's endpoints.
pub fn has_port(slice: &Object) -> bool {
    !items(&slice["ports"]).is_empty()
}

fn target_port<'a>(service: &Object, pod: &'a Object) -> Option<&'a Value> {
    let name = &service["spec"]["ports"][0]["targetPort"];
    let ports = items(&pod["spec"]["containers"][0]["ports"]);
    let port = ports.iter().find(|port| port["name"] == *name)?;
    Some(&port["containerPort"])
}

/// Its watches of Services and of pods lag apart from each other.
pub fn sync(store: &mut Store, services: &[Object], pods: &[Object]) {
    for service in services {
        if store
            .get(Kind::SERVICE, service.name())
            .is_none_or(|it| it.uid() != service.uid())
        {
            continue;
        }
        let selector = Selector::of_labels(&service["spec"]["selector"]);
        // A pod that lacks the port is a ready endpoint all the same, in a slice with no ports.
        let (serving, portless): (Vec<&Object>, Vec<&Object>) = pods
            .iter()
            .filter(|pod| Pod::new(pod).is_ready() && selector.matches(&pod["metadata"]["labels"]))
            .partition(|pod| target_port(service, pod).is_some());
        let name = format!("{}-{}", service.name(), service.uid());
        sync_slice(store, service, &name, &serving);
        let name = name + "-portless";
        if portless.is_empty() {
            store.remove(Kind::ENDPOINT_SLICE, &name);
        } else {
            sync_slice(store, service, &name, &portless);
        }
    }
}

fn sync_slice(store: &mut Store, service: &Object, name: &str, pods: &[&Object]) {
    let slice = store.get(Kind::ENDPOINT_SLICE, name);
    let is_current = |slice: &Object| {
        let listed = items(&slice["endpoints"]).iter();
        listed
            .map(|it| text(&it["targetRef"]["uid"]))
            .eq(pods.iter().map(|pod| pod.uid()))
    };
    if slice.as_ref().is_some_and(is_current) {
        return;
    }
    let endpoint = |pod: &&Object| json!({"conditions": {"ready": true}, "targetRef": {"name": pod.name(), "uid": pod.uid()}});
    let endpoints: Value = pods.iter().map(endpoint).collect();
    // A slice with no endpoints has no ports either.
    let ports = match pods.first().and_then(|pod| target_port(service, pod)) {
        Some(port) => json!([{"name": PORT, "port": port, "protocol": "TCP"}]),
        None => Value::Null,
    };
    if slice.is_some() {
        store.edit(Kind::ENDPOINT_SLICE, name, |slice| {
            (slice["endpoints"], slice["ports"]) = (endpoints, ports)
        });
    } else {
        let metadata = json!({"name": name, "labels": {SERVICE_NAME: service.name()}, "ownerReferences": [controller(service)]});
        store.create(
            Kind::ENDPOINT_SLICE,
            json!({"metadata": metadata, "endpoints": endpoints, "ports": ports}),
        );
    }
}
