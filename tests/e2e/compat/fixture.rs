//! A namespace's objects at one moment: reading them, storing them and loading them again.

use std::{thread::sleep, time::Duration};

use ::sandbox::{Namespace, wait_for};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    items,
    scenario::{Moment, Store, is_ready, name},
    text,
};

// These stand in a file for what differs from run to run. A note on a route names the namespace.
pub const WEBHOOK: &str = "$(webhook)";
pub const NAMESPACE: &str = "$(namespace)";

/// The API version and kind of what is captured, in the order of loading. Dependents come before
/// their owners, so that a controller adopts what it finds and creates nothing.
const KINDS: [(&str, &str); 10] = [
    ("v1", "ConfigMap"),
    ("kubectl-rollouts.io/v1", "Rollout"),
    ("coordination.k8s.io/v1", "Lease"),
    ("v1", "Service"),
    ("gateway.networking.k8s.io/v1", "HTTPRoute"),
    ("apps/v1", "ControllerRevision"),
    ("v1", "Pod"),
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("apps/v1", "Deployment"),
];

/// One line of a file. What several moments have in common is stored once.
#[derive(Serialize, Deserialize)]
pub struct Line {
    at: Vec<Moment>,
    #[serde(flatten)]
    entry: Entry,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Entry {
    Object(Value),
    Shown(Value),
    Original(Value),
}

#[derive(Default)]
pub struct Fixture {
    pub objects: Vec<Value>,
    /// Fields of the released binary's `status -o json`, by JSON pointer.
    pub shown: Value,
    /// The user's objects before there was a Rollout, by kind.
    pub original: Value,
}

impl Fixture {
    pub fn parse(file: &str, moment: Moment) -> Self {
        let mut fixture = Self::default();
        for line in file.lines() {
            let line: Line = serde_json::from_str(line).unwrap();
            if !line.at.contains(&moment) {
                continue;
            }
            match line.entry {
                Entry::Object(object) => fixture.objects.push(object),
                Entry::Shown(shown) => fixture.shown = shown,
                Entry::Original(original) => fixture.original = original,
            }
        }
        assert!(fixture.shown.is_object(), "the file has no {moment:?}");
        fixture.objects.sort_by_key(creation_order);
        fixture
    }

    pub fn add_to(self, lines: &mut Vec<Line>, moment: Moment) {
        let notes = [Entry::Original(self.original), Entry::Shown(self.shown)];
        let objects = self.objects.into_iter().map(Entry::Object);
        for entry in notes.into_iter().chain(objects) {
            match lines.iter_mut().find(|line| line.entry == entry) {
                Some(line) => line.at.push(moment),
                None => lines.push(Line {
                    at: vec![moment],
                    entry,
                }),
            }
        }
    }

    pub fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(move |it| it["kind"] == kind)
    }

    /// The status in the record, from either store.
    pub fn record(&self) -> Value {
        match self.of_kind("Rollout").next() {
            Some(resource) => resource["status"].clone(),
            None => {
                let record = self
                    .of_kind("ConfigMap")
                    .find(|it| name(it) == "web.rollout");
                serde_json::from_str(text(&record.unwrap()["data"]["status"])).unwrap()
            }
        }
    }

    /// Drops all but the record's last few events, which would be a third of a file.
    pub fn shorten_events(&mut self) {
        const KEPT: usize = 3;
        let mut status = self.record();
        let events = status["events"].as_array_mut().unwrap();
        events.drain(..events.len().saturating_sub(KEPT));
        for object in &mut self.objects {
            if object["kind"] == "Rollout" {
                object["status"] = status.clone();
            } else if name(object) == "web.rollout" {
                object["data"]["status"] = json!(status.to_string());
            }
        }
    }

    /// Makes an empty namespace hold these objects. Only UIDs and creation times change.
    pub fn load(&self, ns: &Namespace, store: Store) {
        let mut stored = json!(self.objects).to_string();
        for (old, new) in self.create_unowned(ns) {
            stored = stored.replace(&old, &new);
            // A fence's stamp begins with the start of the record's UID.
            stored = stored.replace(&format!("\"{}-", &old[..8]), &format!("\"{}-", &new[..8]));
        }
        let wanted: Vec<Value> = serde_json::from_str(&stored).unwrap();
        wait_for("the namespace to be as it was captured", || {
            let live = read(ns, store);
            if live.len() != wanted.len() {
                return Err(json!(live.iter().map(name).collect::<Value>()).to_string());
            }
            let mut outcome = Ok(());
            for object in &wanted {
                let uid = &object["metadata"]["uid"];
                let live = live.iter().find(|it| it["metadata"]["uid"] == *uid);
                let live = live.ok_or_else(|| format!("{} is gone", name(object)))?;
                if timeless(live) != timeless(object) {
                    restore(ns, live, object);
                    outcome = Err(format!("{live}\nand not: {object}"));
                }
            }
            outcome
        });
    }

    /// Returns each object's old and new UID.
    fn create_unowned(&self, ns: &Namespace) -> Vec<(String, String)> {
        let mut uids = Vec::new();
        for (_, kind) in KINDS {
            let mut objects: Vec<&Value> = self.of_kind(kind).collect();
            if kind == "Deployment" {
                // The primary first, or the user's Deployment would adopt its ReplicaSets.
                objects.sort_by_key(|it| name(it) == "web");
            }
            let mut has_running_set = false;
            for stored in objects {
                if kind == "ReplicaSet" && stored["spec"]["replicas"] != 0 {
                    if has_running_set {
                        // Of two sets of one size, the Deployment controller shrinks the older.
                        // Creation times count whole seconds.
                        sleep(Duration::from_secs(1));
                    }
                    has_running_set = true;
                }
                let mut object = stored.clone();
                object["metadata"] = pick(&stored["metadata"], &["name", "labels", "annotations"]);
                let created = ns.create(&object);
                let [old, new] = [stored, &created].map(|it| text(&it["metadata"]["uid"]).into());
                uids.push((old, new));
                if kind == "Deployment" {
                    await_settled(ns, kind);
                }
            }
            await_settled(ns, kind);
        }
        uids
    }
}

/// Writes what a create could not: UIDs of other objects, field ownership and status.
fn restore(ns: &Namespace, live: &Value, wanted: &Value) {
    let (kind, name) = (text(&wanted["kind"]), name(wanted));
    let linked = |object: &Value| {
        let metadata = pick(&object["metadata"], &["labels", "ownerReferences"]);
        let mut part = json!({"metadata": metadata});
        if kind == "ConfigMap" {
            part["data"] = object["data"].clone();
        }
        part
    };
    if linked(live) != linked(wanted) {
        ns.patch(kind, name, &linked(wanted));
    }
    // In a write of its own, or this client would become the owner of what the last one changed.
    if wanted["metadata"]["managedFields"].is_array() {
        let metadata = pick(&wanted["metadata"], &["managedFields"]);
        ns.patch(kind, name, &json!({"metadata": metadata}));
    }
    if live["status"] != wanted["status"] {
        ns.patch(kind, &format!("{name}/status"), &pick(wanted, &["status"]));
    }
}

/// Waits until the control plane has nothing more to do for the objects of this kind.
pub fn await_settled(ns: &Namespace, kind: &str) {
    let is_observed =
        |it: &Value| it["status"]["observedGeneration"] == it["metadata"]["generation"];
    let is_settled = |object: &Value| match kind {
        "Pod" => is_ready(object),
        "Deployment" => is_observed(object),
        _ => {
            let available = object["status"]["availableReplicas"].as_u64().unwrap_or(0);
            is_observed(object) && object["spec"]["replicas"] == available
        }
    };
    if !["Pod", "ReplicaSet", "StatefulSet", "Deployment"].contains(&kind) {
        return;
    }
    wait_for(&format!("every {kind} to settle"), || {
        match ns.list(kind, "").iter().find(|it| !is_settled(it)) {
            Some(object) => Err(format!("{} has {}", name(object), object["status"])),
            None => Ok(()),
        }
    });
}

/// The namespace's objects, less what the control plane makes again by itself.
pub fn read(ns: &Namespace, store: Store) -> Vec<Value> {
    let mut objects = Vec::new();
    for (api_version, kind) in KINDS {
        if kind == "Rollout" && store == Store::ConfigMap {
            continue;
        }
        let listed = ns.list(kind, "");
        for object in listed.iter().filter(|it| name(it) != "kube-root-ca.crt") {
            let mut object = trim(kind, object);
            object["apiVersion"] = json!(api_version);
            object["kind"] = json!(kind);
            objects.push(object);
        }
    }
    objects
}

fn trim(kind: &str, object: &Value) -> Value {
    let mut kept = pick(object, &["spec", "data", "immutable", "revision"]);
    kept["metadata"] = pick(
        &object["metadata"],
        &[
            "name",
            "uid",
            "labels",
            "annotations",
            "ownerReferences",
            "finalizers",
        ],
    );
    // Field ownership matters on the objects that the user applies.
    if name(object) == "web" && kind != "Rollout" {
        let entries = items(&object["metadata"]["managedFields"]).iter();
        let authors = entries.filter(|entry| entry["subresource"].is_null());
        kept["metadata"]["managedFields"] = authors.cloned().collect();
    }
    match kind {
        "Rollout" => kept["status"] = object["status"].clone(),
        // A new StatefulSet would take its live template for the one that its pods run.
        "StatefulSet" => kept["status"] = pick(&object["status"], &["currentRevision"]),
        "ReplicaSet" => {
            kept["metadata"]["creationTimestamp"] = object["metadata"]["creationTimestamp"].clone();
        }
        "Service" => kept["spec"] = pick(&object["spec"], &["selector", "ports", "type"]),
        "Pod" => kept["spec"] = pod_spec(&object["spec"]),
        _ => {}
    }
    if let Some(spec) = kept.pointer_mut("/spec/template/spec") {
        *spec = pod_spec(spec);
    }
    kept
}

/// The rest is defaults. If they came back differently, no revision would match the stored ones.
fn pod_spec(spec: &Value) -> Value {
    let fields = ["name", "image", "ports", "env", "envFrom"];
    let mut kept = pick(spec, &["hostname", "subdomain"]);
    kept["containers"] = json!([pick(&spec["containers"][0], &fields)]);
    kept
}

fn creation_order(object: &Value) -> String {
    text(&object["metadata"]["creationTimestamp"]).to_owned()
}

fn timeless(object: &Value) -> Value {
    let mut object = object.clone();
    object["metadata"]["creationTimestamp"] = Value::Null;
    object
}

fn pick(object: &Value, keys: &[&str]) -> Value {
    let present = |key: &&str| Some((key.to_string(), object.get(key)?.clone()));
    Value::Object(keys.iter().filter_map(present).collect())
}

/// What the user wrote in the workload, the Service and the route, and who owns which field.
pub fn authored_objects(ns: &Namespace, workload_kind: &str) -> Value {
    let [service, route] = ["Service", "HTTPRoute"].map(|kind| {
        let mut authored = crate::support::authored(&ns.get(kind, "web"));
        json_patch::merge(
            &mut authored["spec"],
            &json!({"clusterIP": null, "clusterIPs": null}),
        );
        authored
    });
    // A release changes the workload's image, and leaves one annotation on it.
    let mut workload = ns.get(workload_kind, "web");
    workload["spec"]["template"]["spec"]["containers"][0]["image"].take();
    let workload = json!({"labels": workload["metadata"]["labels"], "spec": workload["spec"]});
    json!({"workload": workload, "service": service, "route": route})
}
