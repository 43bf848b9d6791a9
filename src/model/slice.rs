//! An EndpointSlice lists up to a hundred pods and changes with each of them, so it is trimmed on
//! arrival to the UIDs of its ready pods and the names of its ports.

use serde_json::{Value, json};

use super::{Object, json::*};

/// The label that names a slice's Service.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// The field of a trimmed slice that has those UIDs.
pub const READY_PODS: &str = "readyPods";

/// A trimmed EndpointSlice.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a>(pub(super) &'a Object);

impl<'a> Slice<'a> {
    pub fn new(slice: &'a Object) -> Self {
        Self(slice)
    }

    /// Keeps the fields that the methods below read.
    pub fn trim(slice: &Value) -> Value {
        let identity = [
            "name",
            "namespace",
            "uid",
            "resourceVersion",
            "labels",
            "ownerReferences",
        ];
        // An endpoint with no `ready` condition counts as ready.
        let ready = items(&slice["endpoints"])
            .iter()
            .filter(|it| it["conditions"]["ready"] != false);
        let uids: Value = ready.map(|it| text(&it["targetRef"]["uid"])).collect();
        let ports = items(&slice["ports"]).iter();
        json!({
            "metadata": pick(&slice["metadata"], &identity),
            "ports": ports.map(|port| pick(port, &["name"])).collect::<Value>(),
            READY_PODS: uids,
        })
    }

    /// The UID is compared too, because the slices of a deleted Service linger for a while.
    pub fn belongs_to(self, service: &Object) -> bool {
        self.0.label(SERVICE_NAME) == Some(service.name())
            && self.0.controller().is_none_or(|uid| uid == service.uid())
    }

    /// The name of its Service.
    pub fn service(self) -> &'a str {
        self.0.label(SERVICE_NAME).unwrap_or_default()
    }

    /// The Service's ports that its pods have.
    pub fn port_names(self) -> impl Iterator<Item = &'a str> {
        items(&self.0["ports"]).iter().map(|it| text(&it["name"]))
    }

    /// The UIDs of the ready pods. An endpoint that is no pod gives an empty one.
    pub fn ready_pods(self) -> impl Iterator<Item = &'a str> {
        items(&self.0[READY_PODS]).iter().map(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Kind;

    #[test]
    fn every_endpoint_is_kept_that_is_not_called_unready() {
        let whole = json!({"endpoints": [
            {"conditions": {"ready": true}, "targetRef": {"uid": "ready"}},
            {"conditions": {"ready": false, "serving": true}, "targetRef": {"uid": "stopping"}},
            {"targetRef": {"uid": "silent"}},
            {"addresses": ["192.0.2.1"]},
        ]});
        let slice = Object::new(Kind::ENDPOINT_SLICE, Slice::trim(&whole));
        assert_eq!(
            Vec::from_iter(Slice(&slice).ready_pods()),
            ["ready", "silent", ""]
        );
    }
}
