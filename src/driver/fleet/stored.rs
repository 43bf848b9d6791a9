//! What a fleet keeps of each object that holds a record. The text is dropped once it is decoded, and
//! the watch and the member share the one copy.

use std::rc::Rc;

use crate::{api::Record, cluster::store, model::Object};

#[derive(Clone)]
pub(super) struct Stored {
    pub namespace: String,
    /// Of the Rollout.
    pub name: String,
    pub resource_version: String,
    /// If two objects hold a record of one name, the lower rank counts.
    pub rank: u8,
    pub record: Result<Rc<Record>, Damage>,
}

#[derive(Clone)]
pub(super) struct Damage {
    pub why: String,
    /// As far as its spec can be read.
    pub group: Option<String>,
}

impl Stored {
    pub fn of(object: Object) -> Self {
        let damage = |error: store::StoreError| Damage {
            why: error.to_string(),
            group: (store::decode_spec(&object).ok()).and_then(|it| it.spec.group),
        };
        // Decoding leaves spare capacity in each list and string, and a clone has none.
        let record = store::decode(&object).map(|it| Rc::new(it.clone()));
        Self {
            namespace: object.namespace().to_owned(),
            name: store::name_of(&object).to_owned(),
            resource_version: object.resource_version().to_owned(),
            rank: store::rank(&object),
            record: record.map_err(damage),
        }
    }
}
