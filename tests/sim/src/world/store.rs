//! The API server: versions, preconditions, generations and label selectors.

use std::{cell::OnceCell, collections::BTreeMap, task::Waker};

use serde_json::{Value, json};

use super::policy::{self, Writer};
use crate::{
    cluster::{Fault, projection::project},
    model::{Change, Kind, Object, Query, Scope, Write, json::*},
};

pub const NAMESPACE: &str = "shop";

#[derive(Default)]
pub struct Store {
    shelves: BTreeMap<&'static str, Shelf>,
    version: u64,
    /// Whether admission adds [`ADDED_FIELD`] to Deployments and ReplicaSets that are written.
    pub mutates: bool,
    /// Whether the admission policy behind `hold: OnChange` is installed.
    pub has_policy: bool,
}

pub const ADDED_FIELD: [&str; 4] = ["spec", "template", "spec", "priorityClassName"];

#[derive(Default)]
struct Shelf {
    objects: BTreeMap<String, Stored>,
    version: u64,
    /// By who waits, so that one who asks again does not pile up.
    watchers: BTreeMap<usize, Waker>,
}

struct Stored {
    object: Object,
    /// What the product's client makes of it, once somebody has read it.
    projected: OnceCell<Object>,
}

/// An object as the product's client hands it to the driver.
pub fn as_received(object: &Object) -> Object {
    project(object.kind(), Value::clone(object))
}

fn has_finalizer(object: &Object) -> bool {
    !items(&object["metadata"]["finalizers"]).is_empty()
}

/// `a=b`, `a` and `a in (b,c)`, which is all that the model's objects are asked by.
fn selects(selector: &str, object: &Object) -> bool {
    if let Some((key, values)) = selector.split_once(" in (") {
        return values
            .trim_end_matches(')')
            .split(',')
            .any(|value| object.label(key) == Some(value));
    }
    selector
        .split(',')
        .filter(|term| !term.is_empty())
        .all(|term| match term.split_once('=') {
            Some((key, value)) => object.label(key) == Some(value),
            None => object.label(term).is_some(),
        })
}

impl Store {
    /// Versions and UIDs count on from `version`, so that two stores can be read as one.
    pub fn skip_to(&mut self, version: u64) {
        self.version = version;
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.shelves
            .get(kind.name)
            .into_iter()
            .flat_map(|shelf| shelf.objects.values())
            .map(|stored| &stored.object)
    }

    pub fn list(&self, kind: Kind) -> Vec<Object> {
        self.all(kind).cloned().collect()
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<Object> {
        Some(
            self.shelves
                .get(kind.name)?
                .objects
                .get(name)?
                .object
                .clone(),
        )
    }

    /// What a driver gets for a query: the objects, cut down as the product's client does.
    pub fn read(&self, query: &Query) -> Vec<Object> {
        let Some(shelf) = self.shelves.get(query.kind.name) else {
            return Vec::new();
        };
        let received = |stored: &Stored| {
            stored
                .projected
                .get_or_init(|| as_received(&stored.object))
                .clone()
        };
        match &query.scope {
            Scope::Name(name) => shelf.objects.get(name).map(received).into_iter().collect(),
            Scope::Labels(selector) => shelf
                .objects
                .values()
                .filter(|stored| selects(selector, &stored.object))
                .map(received)
                .collect(),
        }
    }

    /// The version of the last change to any of these kinds.
    pub fn version(&self, kinds: &[Kind]) -> u64 {
        kinds
            .iter()
            .filter_map(|kind| self.shelves.get(kind.name))
            .map(|shelf| shelf.version)
            .max()
            .unwrap_or(0)
    }

    pub fn watch(&mut self, kinds: &[Kind], watcher: usize, waker: &Waker) {
        for kind in kinds {
            self.shelves
                .entry(kind.name)
                .or_default()
                .watchers
                .insert(watcher, waker.clone());
        }
    }

    fn touch(&mut self, kind: Kind) -> &mut Shelf {
        self.version += 1;
        let shelf = self.shelves.entry(kind.name).or_default();
        shelf.version = self.version;
        std::mem::take(&mut shelf.watchers)
            .into_values()
            .for_each(Waker::wake);
        shelf
    }

    fn put(&mut self, kind: Kind, mut value: Value) -> Object {
        let shelf = self.touch(kind);
        set(
            &mut value,
            &["metadata", "resourceVersion"],
            shelf.version.to_string(),
        );
        let object = Object::new(kind, value);
        let stored = Stored {
            object: object.clone(),
            projected: OnceCell::new(),
        };
        shelf.objects.insert(object.name().to_owned(), stored);
        object
    }

    pub fn serial(&self) -> u64 {
        self.version + 1
    }

    fn admit(&self, kind: Kind, value: &mut Value) {
        if self.mutates && [Kind::DEPLOYMENT, Kind::REPLICA_SET].contains(&kind) {
            set(value, &ADDED_FIELD, "standard");
        }
    }

    pub fn create(&mut self, kind: Kind, mut value: Value) -> Object {
        self.admit(kind, &mut value);
        let serial = self.serial();
        // The time of creation is only ever compared.
        let born = json!({"namespace": NAMESPACE, "uid": format!("{serial:08}-uid"), "generation": 1, "creationTimestamp": format!("{serial:08}")});
        json_patch::merge(&mut value["metadata"], &born);
        self.put(kind, value)
    }

    /// Changes the object of this name, if there is one. A change of nothing makes no new version.
    pub fn edit(
        &mut self,
        kind: Kind,
        name: &str,
        change: impl FnOnce(&mut Value),
    ) -> Option<Object> {
        self.edit_as(Writer::Other, kind, name, change)
    }

    fn edit_as(
        &mut self,
        writer: Writer,
        kind: Kind,
        name: &str,
        change: impl FnOnce(&mut Value),
    ) -> Option<Object> {
        let old = self.get(kind, name)?;
        let mut new = Value::clone(&old);
        change(&mut new);
        if self.has_policy && new["status"] == old["status"] {
            policy::admit(writer, &old, &mut new);
        }
        if kind != Kind::CONFIG_MAP {
            for field in ["labels", "annotations"] {
                if new["metadata"][field]
                    .as_object()
                    .is_some_and(|it| it.is_empty())
                {
                    remove(&mut new, &["metadata", field]);
                }
            }
        }
        if new == *old {
            return Some(old);
        }
        if self.mutates && new["status"] == old["status"] {
            self.admit(kind, &mut new);
        }
        let annotated = kind == Kind::DEPLOYMENT
            && new["metadata"]["annotations"] != old["metadata"]["annotations"];
        if annotated || new["spec"] != old["spec"] {
            set(&mut new, &["metadata", "generation"], old.generation() + 1);
        }
        Some(self.put(kind, new))
    }

    pub fn patch(&mut self, kind: Kind, name: &str, patch: &Value) -> Option<Object> {
        self.edit(kind, name, |object| json_patch::merge(object, patch))
    }

    pub fn remove(&mut self, kind: Kind, name: &str) {
        if self.get(kind, name).is_some() {
            self.touch(kind).objects.remove(name);
        }
    }

    /// A pod lingers until its kubelet has stopped it, and anything else while it has a finalizer.
    pub fn delete(&mut self, kind: Kind, name: &str) {
        if kind == Kind::POD || self.get(kind, name).is_some_and(|it| has_finalizer(&it)) {
            self.edit(kind, name, |object| {
                set(
                    object,
                    &["metadata", "deletionTimestamp"],
                    "1970-01-01T00:00:00Z",
                )
            });
        } else {
            self.remove(kind, name);
        }
    }

    pub fn write(&mut self, write: &Write) -> Result<Object, Fault> {
        let current = self.get(write.kind, &write.name);
        let fits = |object: &Object, uid: Option<&str>, version: Option<&str>| {
            uid.is_none_or(|it| it == object.uid())
                && version.is_none_or(|it| it == object.resource_version())
        };
        match (&write.change, current) {
            (Change::Create(object), None) => Ok(self.create(write.kind, object.clone())),
            (Change::Create(_), Some(_)) => Err(Fault::Exists),
            (_, None) => Err(Fault::NotFound),
            (Change::Patch(patch), Some(it))
                if fits(
                    &it,
                    patch["metadata"]["uid"].as_str(),
                    patch["metadata"]["resourceVersion"].as_str(),
                ) =>
            {
                let new = self
                    .edit_as(Writer::Driver, write.kind, &write.name, |it| {
                        json_patch::merge(it, patch)
                    })
                    .ok_or(Fault::NotFound)?;
                if new.is_terminating() && has_finalizer(&it) && !has_finalizer(&new) {
                    self.remove(write.kind, &write.name);
                }
                Ok(new)
            }
            (Change::Status(new), Some(it))
                if fits(
                    &it,
                    new["metadata"]["uid"].as_str(),
                    new["metadata"]["resourceVersion"].as_str(),
                ) =>
            {
                self.edit(write.kind, &write.name, |object| {
                    object["status"] = new["status"].clone()
                })
                .ok_or(Fault::NotFound)
            }
            (
                Change::Delete {
                    uid,
                    resource_version,
                }
                | Change::Evict {
                    uid,
                    resource_version,
                },
                Some(it),
            ) if fits(&it, Some(uid), Some(resource_version)) => {
                self.delete(write.kind, &write.name);
                Ok(it)
            }
            _ => Err(Fault::Conflict),
        }
    }
}
