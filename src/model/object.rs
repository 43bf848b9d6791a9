//! A Kubernetes object of any kind, as raw JSON with accessors for the common fields.

use std::{
    fmt,
    ops::Deref,
    sync::{Arc, OnceLock, Weak},
};

use serde_json::{Value, json};

use super::{Kind, Metadata, json::*, marks, template};
use crate::api::{Revision, WORKLOAD_KINDS};

/// The counts in a workload's status.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodCounts {
    pub all: u32,
    pub updated: u32,
    pub ready: u32,
    pub available: u32,
}

/// An object as it was read. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Object {
    inner: Arc<Inner>,
    is_foreign: bool,
}

/// A reference to an [`Object`] that does not keep it in memory.
pub struct WeakObject(Weak<Inner>);

impl WeakObject {
    pub fn upgrade(&self) -> Option<Object> {
        self.0.upgrade().map(|inner| Object {
            inner,
            is_foreign: false,
        })
    }
}

#[derive(Debug)]
struct Inner {
    kind: Kind,
    value: Value,
    /// Computed on first use, since hashing a template on every pass would be slow.
    revision: OnceLock<Revision>,
}

/// The field manager whose manifest states the field at `path`, by a server-side apply.
pub fn server_side_applier<'a>(object: &'a Value, path: &[&str]) -> Option<&'a str> {
    let owned: Vec<String> = path.iter().map(|key| format!("f:{key}")).collect();
    items(&object["metadata"]["managedFields"])
        .iter()
        .find(|it| it["operation"] == "Apply" && !at(&it["fieldsV1"], &owned).is_null())
        .map(|entry| text(&entry["manager"]))
}

impl Object {
    pub fn new(kind: Kind, value: Value) -> Self {
        let inner = Arc::new(Inner {
            kind,
            value,
            revision: OnceLock::new(),
        });
        Self {
            inner,
            is_foreign: false,
        }
    }

    /// Marks it as read from another namespace than the Rollout's. It is then shown with its
    /// namespace, writes to it go there, and it is never taken for a local object of its name.
    pub fn into_foreign(self) -> Self {
        Self {
            is_foreign: true,
            ..self
        }
    }

    /// Its namespace, if that is not the Rollout's.
    pub fn foreign_namespace(&self) -> Option<&str> {
        self.is_foreign.then(|| self.namespace())
    }

    /// As a Rollout lists it: `web`, or `edge/web` if it is foreign.
    pub fn listed_name(&self) -> String {
        qualified(self.foreign_namespace(), self.name())
    }

    pub fn downgrade(&self) -> WeakObject {
        WeakObject(Arc::downgrade(&self.inner))
    }

    pub fn kind(&self) -> Kind {
        self.inner.kind
    }

    pub fn metadata(&self) -> Metadata<'_> {
        Metadata(self)
    }

    pub fn name(&self) -> &str {
        text(&self["metadata"]["name"])
    }

    pub fn namespace(&self) -> &str {
        text(&self["metadata"]["namespace"])
    }

    pub fn uid(&self) -> &str {
        text(&self["metadata"]["uid"])
    }

    pub fn resource_version(&self) -> &str {
        text(&self["metadata"]["resourceVersion"])
    }

    pub fn generation(&self) -> i64 {
        self["metadata"]["generation"].as_i64().unwrap_or_default()
    }

    /// Whether its controller has seen the current spec.
    pub fn is_observed(&self) -> bool {
        self["status"]["observedGeneration"]
            .as_i64()
            .unwrap_or_default()
            >= self.generation()
    }

    pub fn is_terminating(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self["metadata"]["labels"][key].as_str()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self["metadata"]["annotations"][key].as_str()
    }

    /// The UID of the owner that controls it.
    pub fn controller(&self) -> Option<&str> {
        let owners = items(&self["metadata"]["ownerReferences"]);
        owners
            .iter()
            .find(|owner| owner["controller"] == true)
            .map(|owner| text(&owner["uid"]))
    }

    /// Whether `owner` is among its owners, as its controller or not.
    pub fn is_owned_by(&self, owner: &Object) -> bool {
        let owners = items(&self["metadata"]["ownerReferences"]);
        owners.iter().any(|it| it["uid"] == owner.uid())
    }

    /// An owner reference to this object. It omits `blockOwnerDeletion`, which the `edit` role may
    /// not set.
    pub fn as_owner(&self) -> Value {
        let kind = self.kind();
        let served = self["apiVersion"].as_str().unwrap_or(kind.api_version);
        json!({"apiVersion": served, "kind": kind.name, "name": self.name(), "uid": self.uid()})
    }

    /// Whether a reference such as a `scaleTargetRef` means this object. KEDA's may leave out the
    /// kind of a Deployment. The group counts, as Kubernetes and OpenKruise share names of kinds.
    pub fn is_named_by(&self, reference: &Value) -> bool {
        let kind = reference["kind"].as_str().unwrap_or(Kind::DEPLOYMENT.name);
        let group = text(&reference["apiVersion"]).split_once('/');
        reference["name"] == self.name()
            && kind == self.kind().name
            && group.is_none_or(|(group, _)| group == self.kind().group())
    }

    pub fn replicas(&self) -> u32 {
        count(&self["spec"]["replicas"])
    }

    fn has_one_pod_per_node(&self) -> bool {
        WORKLOAD_KINDS
            .iter()
            .any(|it| it.one_pod_per_node && it.name == self.kind().name)
    }

    /// How many pods a workload is meant to have.
    pub fn size(&self) -> u32 {
        if self.has_one_pod_per_node() {
            count(&self["status"]["desiredNumberScheduled"])
        } else {
            self.replicas()
        }
    }

    /// A workload's pods, as its controller last counted them.
    pub fn pod_counts(&self) -> PodCounts {
        let fields = if self.has_one_pod_per_node() {
            [
                "currentNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
                "numberAvailable",
            ]
        } else {
            [
                "replicas",
                "updatedReplicas",
                "readyReplicas",
                "availableReplicas",
            ]
        };
        let [all, updated, ready, available] = fields.map(|field| count(&self["status"][field]));
        PodCounts {
            all,
            updated,
            ready,
            available,
        }
    }

    /// The pod template of a workload, a ReplicaSet or a ControllerRevision.
    pub fn template(&self) -> &Value {
        let holder = if self.kind() == Kind::CONTROLLER_REVISION {
            &self["data"]
        } else {
            &**self
        };
        &holder["spec"]["template"]
    }

    /// The same object with `revision` in place of its template's hash, for a revision that also
    /// covers config.
    pub fn with_revision(&self, revision: Revision) -> Self {
        let inner = Arc::new(Inner {
            kind: self.kind(),
            value: Value::clone(self),
            revision: revision.into(),
        });
        Self { inner, ..*self }
    }

    /// The summary of its last release that a deleted Rollout left on its workload.
    pub fn last_release(&self) -> Option<Value> {
        serde_json::from_str(self.annotation(marks::LAST_RELEASE)?).ok()
    }

    pub fn template_label(&self, key: &str) -> Option<&str> {
        self.template()["metadata"]["labels"][key].as_str()
    }

    /// The revision of its pod template.
    pub fn revision(&self) -> &Revision {
        self.inner
            .revision
            .get_or_init(|| template::revision(self.template()))
    }

    /// Who lifted our hold, for a message: the field manager that last set the holding field. A
    /// write that only removes the field leaves no trace in `managedFields`.
    pub fn hold_lifter(&self) -> String {
        // While the policy acts, it lets nobody lift the hold.
        if self.label(marks::ON_CHANGE) == Some(marks::ACTIVE) {
            return "the loss of the admission policy for `hold: OnChange`".to_owned();
        }
        let field = if self.kind() == Kind::DEPLOYMENT {
            "paused"
        } else {
            "updateStrategy"
        };
        let key = format!("f:{field}");
        let entries = items(&self["metadata"]["managedFields"]);
        let owners = entries.iter().filter(|it| {
            it["manager"] != marks::FIELD_MANAGER && !it["fieldsV1"]["f:spec"][&key].is_null()
        });
        match owners.max_by_key(|entry| text(&entry["time"])) {
            Some(entry) => text(&entry["manager"]).to_owned(),
            None => format!(
                "a writer that left no trace, as `kubectl rollout resume` does (the last known \
                 is {})",
                self.last_writer()
            ),
        }
    }

    /// The field manager, other than us, that last changed the field at this JSON Pointer, or the
    /// list that holds it. If none owns it, the one that wrote the object last.
    pub fn writer_of(&self, pointer: &str) -> &str {
        let owns = |entry: &&Value| {
            let (mut fields, mut value) = (&entry["fieldsV1"], &**self);
            for key in pointer.split('/').skip(1) {
                if value.is_array() {
                    break;
                }
                let key = key.replace("~1", "/").replace("~0", "~");
                (fields, value) = (&fields[format!("f:{key}")], &value[key]);
            }
            entry["manager"] != marks::FIELD_MANAGER && !fields.is_null()
        };
        let owners = items(&self["metadata"]["managedFields"])
            .iter()
            .filter(owns);
        let last = owners.max_by_key(|entry| text(&entry["time"]));
        last.map_or_else(|| self.last_writer(), |entry| text(&entry["manager"]))
    }

    /// The field manager whose manifest states the dotted `field`, by a server-side or a
    /// client-side apply.
    pub fn applier_of(&self, field: &str) -> Option<&str> {
        let path: Vec<&str> = field.split('.').collect();
        if let Some(manager) = server_side_applier(self, &path) {
            return Some(manager);
        }
        let last_applied = self.annotation(template::LAST_APPLIED)?;
        let manifest: Value = serde_json::from_str(last_applied).ok()?;
        (!at(&manifest, &path).is_null()).then_some("kubectl")
    }

    /// The field manager, other than us, that wrote it last.
    pub fn last_writer(&self) -> &str {
        items(&self["metadata"]["managedFields"])
            .iter()
            .filter(|entry| {
                entry["manager"] != marks::FIELD_MANAGER && entry["subresource"] != "status"
            })
            .max_by_key(|entry| text(&entry["time"]))
            .map_or("another writer", |entry| text(&entry["manager"]))
    }
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.inner.value
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind().title(&self.listed_name()))
    }
}

/// `name`, or `namespace/name`.
pub(super) fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.to_owned(),
    }
}
