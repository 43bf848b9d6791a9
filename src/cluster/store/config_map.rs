//! A record in a ConfigMap, so that nothing has to be installed.

use serde_json::{Value, json};

use super::{Api, ApiError, FORMAT, identity, stored_status};
use crate::{
    api::Record,
    model::{Kind, Write, json::*, marks},
};

/// The value of the record label once `doctor --fix` has begun to move the record to a resource.
pub const MOVED: &str = "moved";

pub async fn save(api: &impl Api, old: Option<&Record>, new: &Record) -> Result<Record, ApiError> {
    // An invalid spec stays as it was written, for its author to mend.
    let spec = match &new.invalid {
        Some(invalid) => invalid.spec.clone(),
        None => json!(new.spec).to_string(),
    };
    let mut object = json!({
        "metadata": {"labels": new.labels},
        "data": {
            "format": FORMAT.to_string(),
            "spec": spec,
            "status": stored_status(new).to_string(),
        },
    });
    set(&mut object, &["metadata", "labels", marks::RECORD], "true");
    let write = match old {
        None => Write::create(Kind::CONFIG_MAP, identity(new).name(), object),
        Some(old) => {
            for key in old
                .labels
                .keys()
                .filter(|key| !new.labels.contains_key(*key))
            {
                set(&mut object, &["metadata", "labels", key], Value::Null);
            }
            Write::patch(&identity(old), object)
        }
    };
    let stored = api.write(&new.namespace, &write).await?;
    Ok(Record {
        uid: stored.uid().to_owned(),
        resource_version: stored.resource_version().to_owned(),
        ..new.clone()
    })
}

/// Returns the new resourceVersion.
pub async fn mark_moved(api: &impl Api, record: &Record) -> Result<String, ApiError> {
    let write = Write::patch(
        &identity(record),
        json!({"metadata": {"labels": {(marks::RECORD): MOVED}}}),
    );
    Ok(api
        .write(&record.namespace, &write)
        .await?
        .resource_version()
        .to_owned())
}

pub async fn forget(api: &impl Api, record: &Record) -> Result<(), ApiError> {
    let Some(write) = Write::delete(&identity(record)) else {
        return Ok(());
    };
    api.write(&record.namespace, &write).await.map(drop)
}
