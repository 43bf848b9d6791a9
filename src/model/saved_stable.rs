//! The copy of the stable template that a held workload keeps in an annotation.
//!
//! Once the workload has another template, the stable one is only in objects that anybody may
//! delete, and Kubernetes prunes. The copy is not in the record, or whoever can write a ConfigMap
//! could run pods with a driver's rights.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Object, Write, json::*, marks};
use crate::api::Revision;

/// Half of what Kubernetes allows for an object's annotations. The rest is left for the user's
/// next apply, which stores its whole manifest there.
const MAX_ANNOTATION_BYTES: usize = 128 * 1024;

const PATH: &[&str] = &["metadata", "annotations", marks::STABLE_TEMPLATE];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedStable {
    pub revision: Revision,
    /// The size of a primary, which its parked workload does not tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    /// None if there was no room for it.
    pub template: Option<Value>,
}

impl SavedStable {
    pub fn of(workload: &Object) -> Option<Self> {
        serde_json::from_str(workload.annotation(marks::STABLE_TEMPLATE)?).ok()
    }

    /// The saved template, if it is that of this revision.
    pub fn template_of(workload: &Object, revision: &Revision) -> Option<Value> {
        let saved = Self::of(workload).filter(|saved| saved.revision == *revision)?;
        saved.template.filter(Value::is_object)
    }

    /// None if the workload has this copy already.
    pub fn save(mut self, workload: &Object) -> Option<Write> {
        let others: usize = entries(&workload["metadata"]["annotations"])
            .filter(|(key, _)| *key != marks::STABLE_TEMPLATE)
            .map(|(key, value)| key.len() + text(value).len())
            .sum();
        let mut json = serde_json::to_string(&self).ok()?;
        if others + json.len() > MAX_ANNOTATION_BYTES {
            self.template = None;
            json = serde_json::to_string(&self).ok()?;
        }
        Write::field(workload, PATH, Some(json))
    }

    /// Takes the copy off a workload, or off a ReplicaSet that Kubernetes has passed it on to.
    pub fn remove(object: &Object) -> Option<Write> {
        Write::field(object, PATH, None::<String>)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{Change, Kind};

    #[test]
    fn a_template_is_left_out_if_it_would_crowd_the_users_annotations() {
        let revision = Revision("abc".to_owned());
        let is_kept_beside = |bytes: usize| {
            let metadata = json!({"annotations": {"theirs": "x".repeat(bytes)}});
            let workload = Object::new(Kind::DEPLOYMENT, json!({"metadata": metadata}));
            let saved = SavedStable {
                revision: revision.clone(),
                replicas: None,
                template: Some(json!({"spec": "y".repeat(50_000)})),
            };
            let Change::Patch(patch) = saved.save(&workload).unwrap().change else {
                panic!("not a patch")
            };
            SavedStable::template_of(&Object::new(Kind::DEPLOYMENT, patch), &revision).is_some()
        };
        assert!(is_kept_beside(50_000) && !is_kept_beside(100_000));
    }
}
