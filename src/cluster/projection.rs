//! Drops the bulk of an object that nothing reads.

use serde_json::{Value, json};

use super::store;
use crate::model::{Kind, Object, Pod, Slice, json::*};

/// We never change their fields, so who owns those is of no interest.
const NOT_BORROWED: [Kind; 5] = [
    Kind::CONTROLLER_REVISION,
    Kind::SECRET,
    Kind::REPLICA_SET,
    Kind::CONFIG_MAP,
    Kind::LEASE,
];

pub fn project(kind: Kind, mut value: Value) -> Object {
    if kind == Kind::POD {
        value = Pod::trim(&value);
    } else if kind == Kind::ENDPOINT_SLICE {
        value = Slice::trim(&value);
    } else if kind == Kind::ROLLOUT {
        value = store::compact(value);
    } else if kind == Kind::NODE {
        value = json!({"metadata": pick(&value["metadata"], &["name", "labels"])});
    } else if NOT_BORROWED.contains(&kind) {
        remove(&mut value, &["metadata", "managedFields"]);
    }
    Object::new(kind, value)
}
