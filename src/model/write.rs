//! A change to one object, as a value. The engine decides on writes, and the driver sends them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Kind, Object, json::*, marks, object::qualified};
use crate::api::{Cause, Reason};

/// One request that changes one object. A patch or a delete carries the UID and resourceVersion
/// that it was decided on, and fails if the object has changed since.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub kind: Kind,
    pub name: String,
    /// Set only for another namespace than the Rollout's.
    pub namespace: Option<String>,
    pub change: Change,
    /// What to log once it has landed.
    pub event: Option<Cause>,
    /// The same change as a JSON Patch that a newer status does not fail. It is sent if the first
    /// meets a conflict.
    pub despite_status: Option<Value>,
    /// The pods that Kubernetes stops because of it. They are drained before it is sent.
    pub stops: Option<Stops>,
}

/// All but `keep` of the pods with these UIDs.
#[derive(Clone, Debug, PartialEq)]
pub struct Stops {
    pub pods: BTreeSet<String>,
    pub keep: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Create(Value),
    /// A merge patch that carries the UID and resourceVersion.
    Patch(Value),
    /// The whole object, with its UID and resourceVersion. The API server takes only its status.
    Status(Value),
    Delete {
        uid: String,
        resource_version: String,
    },
    /// A delete of a pod that its disruption budget may refuse.
    Evict {
        uid: String,
        resource_version: String,
    },
}

/// Unlike applying one merge patch to another, it keeps the nulls that remove fields.
fn join(patch: &mut Value, other: &Value) {
    for (key, value) in entries(other) {
        match patch.get_mut(key) {
            Some(inner) if inner.is_object() && value.is_object() => join(inner, value),
            _ => set(patch, &[key], value.clone()),
        }
    }
}

impl Write {
    pub fn create(kind: Kind, name: &str, mut object: Value) -> Self {
        set(&mut object, &["apiVersion"], kind.api_version);
        set(&mut object, &["kind"], kind.name);
        set(&mut object, &["metadata", "name"], name);
        Self {
            kind,
            name: name.to_owned(),
            namespace: None,
            change: Change::Create(object),
            stops: None,
            event: None,
            despite_status: None,
        }
    }

    pub fn patch(object: &Object, mut patch: Value) -> Self {
        set(&mut patch, &["metadata", "uid"], object.uid());
        set(
            &mut patch,
            &["metadata", "resourceVersion"],
            object.resource_version(),
        );
        Self::of(object, Change::Patch(patch))
    }

    /// The patch that has the effect of `change`. None if that changes nothing.
    pub fn edit(object: &Object, change: impl FnOnce(&mut Value)) -> Option<Self> {
        let mut new = Value::clone(object);
        change(&mut new);
        (new != **object).then(|| Self::patch(object, merge_patch(object, &new)))
    }

    /// Sets one field, or removes it for `None`. There is no write if nothing would change.
    pub fn field(object: &Object, path: &[&str], new: Option<impl Into<Value>>) -> Option<Self> {
        let new = new.map_or(Value::Null, Into::into);
        (*at(object, path) != new).then(|| {
            let mut patch = Value::Null;
            set(&mut patch, path, new);
            Self::patch(object, patch)
        })
    }

    pub fn label(object: &Object, key: &str, value: Option<&str>) -> Option<Self> {
        Self::field(object, &["metadata", "labels", key], value)
    }

    pub fn template_label(object: &Object, key: &str, value: Option<&str>) -> Option<Self> {
        Self::field(
            object,
            &["spec", "template", "metadata", "labels", key],
            value,
        )
    }

    pub fn scale(object: &Object, replicas: u32) -> Option<Self> {
        Self::field(object, &["spec", "replicas"], Some(replicas))
    }

    /// Scales a ReplicaSet of ours to 0. If the kubelet rejects its pods, it replaces them without
    /// pause, and its status changes faster than we can read it and write. The tests on its labels
    /// keep the fence working.
    pub fn scale_to_zero(set: &Object) -> Option<Self> {
        let test = |field: &str| {
            let path = format!("/metadata/{field}");
            json!({"op": "test", "path": path, "value": set["metadata"][field]})
        };
        let patch = json!([
            test("uid"),
            test("generation"),
            test("labels"),
            {"op": "add", "path": "/spec/replicas", "value": 0},
        ]);
        Some(Self {
            despite_status: Some(patch),
            ..Self::scale(set, 0)?
        })
    }

    /// None if it is being deleted already.
    pub fn delete(object: &Object) -> Option<Self> {
        if object.is_terminating() {
            return None;
        }
        let change = Change::Delete {
            uid: object.uid().to_owned(),
            resource_version: object.resource_version().to_owned(),
        };
        Some(Self::of(object, change))
    }

    pub(super) fn evict(pod: &Object) -> Self {
        Self::of(
            pod,
            Change::Evict {
                uid: pod.uid().to_owned(),
                resource_version: pod.resource_version().to_owned(),
            },
        )
    }

    fn of(object: &Object, change: Change) -> Self {
        Self {
            kind: object.kind(),
            name: object.name().to_owned(),
            namespace: object.foreign_namespace().map(str::to_owned),
            change,
            stops: None,
            event: None,
            despite_status: None,
        }
    }

    /// This patch together with another of the same object, which sets other fields.
    pub fn and(mut self, other: &Self) -> Self {
        if let (Change::Patch(patch), Change::Patch(other)) = (&mut self.change, &other.change) {
            join(patch, other);
        }
        self
    }

    /// Adds an event to log once the write has landed.
    pub fn with_event(self, reason: Reason, message: impl AsRef<str>) -> Self {
        Self {
            event: Some(Cause::new(reason, message)),
            ..self
        }
    }

    /// Says that it stops all but `keep` of the pods with these UIDs.
    pub fn stopping<'a>(self, uids: impl IntoIterator<Item = &'a str>, keep: u32) -> Self {
        let pods = uids.into_iter().map(str::to_owned).collect();
        Self {
            stops: Some(Stops { pods, keep }),
            ..self
        }
    }

    /// The UID and the resourceVersion that the object must have. None for a create.
    pub fn precondition(&self) -> Option<(&str, &str)> {
        match &self.change {
            Change::Create(_) => None,
            Change::Patch(body) | Change::Status(body) => {
                let metadata = &body["metadata"];
                Some((text(&metadata["uid"]), text(&metadata["resourceVersion"])))
            }
            Change::Delete {
                uid,
                resource_version,
            }
            | Change::Evict {
                uid,
                resource_version,
            } => Some((uid, resource_version)),
        }
    }

    /// Whether it adds or removes `podLabels`.
    pub fn is_of_pod_labels(&self) -> bool {
        let Change::Patch(patch) = &self.change else {
            return false;
        };
        let annotations = &patch["metadata"]["annotations"];
        annotations.get(marks::ADDED_LABELS).is_some()
    }

    pub fn title(&self) -> String {
        self.kind
            .title(&qualified(self.namespace.as_deref(), &self.name))
    }
}
