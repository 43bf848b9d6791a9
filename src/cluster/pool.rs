//! Keeps one copy of each version of an object in memory, however many reads and watches return it.

use std::{cell::RefCell, collections::HashMap};

use serde::Deserialize;
use serde_json::Value;

use super::projection::project;
use crate::model::{Kind, Object, WeakObject, json::set};

/// Just enough of an object to tell whether the pool has it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Head {
    /// Items in a list of a built-in kind have none.
    api_version: Option<String>,
    metadata: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    uid: String,
    resource_version: String,
}

/// The last version of each object, by UID. The references are weak, so it keeps none alive.
#[derive(Default)]
pub struct Pool(RefCell<HashMap<String, WeakObject>>);

impl Pool {
    /// Parses and trims an object, unless the same version is still in use: that is then shared.
    pub fn parse(&self, kind: Kind, json: &[u8]) -> serde_json::Result<Object> {
        let Ok(Head {
            api_version,
            metadata,
        }) = serde_json::from_slice(json)
        else {
            return Ok(project(kind, serde_json::from_slice(json)?));
        };
        let api_version = api_version.as_deref().unwrap_or(kind.api_version);
        let mut known = self.0.borrow_mut();
        let held = known.get(&metadata.uid).and_then(WeakObject::upgrade);
        let is_same = |held: &Object| {
            held.kind() == kind
                && held.resource_version() == metadata.resource_version
                && held["apiVersion"]
                    .as_str()
                    .is_none_or(|it| it == api_version)
        };
        if let Some(same) = held.filter(is_same) {
            return Ok(same);
        }
        if known.len() == known.capacity() {
            known.retain(|_, it| it.upgrade().is_some());
            // Make room, or a table that stays nearly full would be swept on every insert.
            let living = known.len();
            known.reserve(living);
        }
        // Items of a list may lack these fields, and this copy may later answer a read by name.
        let mut value: Value = serde_json::from_slice(json)?;
        set(&mut value, &["apiVersion"], api_version);
        set(&mut value, &["kind"], kind.name);
        let object = project(kind, value);
        known.insert(metadata.uid, object.downgrade());
        Ok(object)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(pool: &Pool, uid: usize, version: &str) -> Object {
        let pod = json!({"metadata": {"uid": uid.to_string(), "resourceVersion": version}});
        pool.parse(Kind::POD, pod.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn only_the_same_version_of_the_same_pod_is_shared() {
        let pool = Pool::default();
        let first = pod(&pool, 1, "7");
        let is_first = |it: Object| std::ptr::eq::<Value>(&*it, &*first);
        assert_eq!(
            [(1, "7"), (2, "7"), (1, "8")].map(|it| is_first(pod(&pool, it.0, it.1))),
            [true, false, false]
        );
    }

    #[test]
    fn an_object_that_is_served_in_another_version_is_not_shared() {
        let pool = Pool::default();
        let read = |version: &str| {
            let route =
                json!({"apiVersion": version, "metadata": {"uid": "1", "resourceVersion": "7"}});
            pool.parse(Kind::HTTP_ROUTE, route.to_string().as_bytes())
                .unwrap()
        };
        assert_eq!(
            ["v1", "v1beta1"]
                .map(read)
                .map(|it| it["apiVersion"].clone()),
            ["v1", "v1beta1"]
        );
    }

    #[test]
    fn pods_that_nobody_holds_are_forgotten() {
        let pool = Pool::default();
        (0..1000).for_each(|uid| drop(pod(&pool, uid, "1")));
        assert!(pool.0.borrow().len() < 10);
    }
}
