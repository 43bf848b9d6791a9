//! An EndpointSlice, cut down to which pods are ready. It lists up to a hundred, and changes with each of them.

use serde_json::{Value, json};

use super::{Object, json::*};

pub const READY_PODS: &str = "readyPods";

pub fn trim(slice: &Value) -> Value {
    let identity = [
        "name",
        "namespace",
        "uid",
        "resourceVersion",
        "labels",
        "ownerReferences",
    ];
    // An endpoint that does not say counts as ready.
    let ready = items(&slice["endpoints"])
        .iter()
        .filter(|it| it["conditions"]["ready"] != false);
    let uids: Value = ready.map(|it| text(&it["targetRef"]["uid"])).collect();
    json!({"metadata": pick(&slice["metadata"], &identity), READY_PODS: uids})
}

/// Their UIDs, from a slice that was trimmed. It is empty for an endpoint that is no pod.
pub fn ready_pods(slice: &Object) -> impl Iterator<Item = &str> {
    items(&slice[READY_PODS]).iter().map(text)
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
        let slice = Object::new(Kind::ENDPOINT_SLICE, trim(&whole));
        assert_eq!(Vec::from_iter(ready_pods(&slice)), ["ready", "silent", ""]);
    }
}
