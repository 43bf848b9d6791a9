//! A record in a `Rollout` resource. The spec is its author's, and the status subresource is ours.

use serde_json::{Value, json};

use super::{Api, ApiError, FORMAT, conditions, identity, stored_status, tripwire};
use crate::{
    api::{API_VERSION, Attribution, CheckEntry, KIND, Record, Resource},
    model::{Change, Kind, Object, Write, json::*, marks},
};

/// Gives a resource the shape of a record's ConfigMap, with the spec and the status as text. That
/// takes a tenth of the memory, which matters with a thousand Rollouts.
pub fn compact(mut resource: Value) -> Value {
    let tripwire = tripwire::next_patch(&resource);
    let mut status = remove(&mut resource, &["status"]).unwrap_or_default();
    let format = status["format"].as_u64().unwrap_or(FORMAT.into());
    let conditions = remove(&mut status, &["conditions"]);
    let metadata = &resource["metadata"];
    let kept = [
        "name",
        "namespace",
        "uid",
        "resourceVersion",
        "generation",
        "labels",
        "finalizers",
        "deletionTimestamp",
    ];
    let data = json!({
        "format": format.to_string(),
        "spec": resource["spec"].to_string(),
        "status": if status.is_null() { String::new() } else { status.to_string() },
        "conditions": conditions.unwrap_or_default().to_string(),
        "tripwire": tripwire.map(|patch| patch.to_string()),
        "oneOff": metadata["annotations"][marks::ONE_OFF],
    });
    json!({"metadata": pick(metadata, &kept), "data": data})
}

fn resource_metadata(object: &Object) -> Resource {
    Resource {
        generation: object.generation(),
        finalizers: items(&object["metadata"]["finalizers"])
            .iter()
            .map(|it| text(it).to_owned())
            .collect(),
        is_deleted: object.is_terminating(),
        conditions: text(&object["data"]["conditions"]).to_owned(),
        tripwire: object["data"]["tripwire"].as_str().map(str::to_owned),
    }
}

/// Adds what a resource has beyond a ConfigMap.
pub fn decode(object: &Object, mut record: Record) -> Record {
    let resource = resource_metadata(object);
    record.status.one_off = object["data"]["oneOff"] == "true";
    // `kubectl delete` counts as a request to delete.
    if resource.is_deleted {
        let at = text(&object["metadata"]["deletionTimestamp"])
            .parse()
            .unwrap_or_default();
        record.status.requests.delete.get_or_insert(Attribution {
            by: "someone".to_owned(),
            at,
            ..Attribution::default()
        });
    }
    Record {
        resource: Some(resource),
        ..record
    }
}

/// The metadata and the spec, which are written apart from the status. `one_off` is an annotation,
/// since a create cannot store a status.
fn without_status(record: &Record) -> Value {
    let spec = record.invalid.as_ref().map_or_else(
        || json!(record.spec),
        |it| serde_json::from_str(&it.spec).unwrap_or_default(),
    );
    let annotations: Value = record
        .status
        .one_off
        .then_some((marks::ONE_OFF, "true"))
        .into_iter()
        .collect();
    json!({"metadata": {"labels": record.labels, "annotations": annotations}, "spec": spec})
}

/// The CRD of a version without shared checks drops a `use`, and then misses the entry's name.
fn blame_older_crd(record: &Record, mut error: ApiError) -> ApiError {
    let misses_name = |(index, entry): (usize, &CheckEntry)| {
        let complaint = format!("spec.checks[{index}].name: Required value");
        entry.own().is_none() && error.cause.contains(&complaint)
    };
    if record.spec.checks.iter().enumerate().any(misses_name) {
        error.cause = "the CRD is older, and has no `use`. Update it with `kubectl rollouts \
                       install --crd-only | kubectl apply -f -`"
            .to_owned();
    }
    error
}

/// Sends the write, and updates `record` with the metadata of the reply.
async fn write(api: &impl Api, record: &mut Record, write: Write) -> Result<(), ApiError> {
    let stored = api.write(&record.namespace, &write).await;
    let stored = stored.map_err(|error| blame_older_crd(record, error))?;
    record.uid = stored.uid().to_owned();
    record.resource_version = stored.resource_version().to_owned();
    record.resource = Some(resource_metadata(&stored));
    Ok(())
}

/// A create stores no status. An update takes two writes if both the spec and the status changed.
pub async fn save(api: &impl Api, old: Option<&Record>, new: &Record) -> Result<Record, ApiError> {
    let mut saved = new.clone();
    let Some(old) = old else {
        saved.status = crate::api::Status {
            one_off: new.status.one_off,
            ..Default::default()
        };
        write(
            api,
            &mut saved,
            Write::create(Kind::ROLLOUT, &new.name, without_status(new)),
        )
        .await?;
        return Ok(saved);
    };
    let (before, after) = (without_status(old), without_status(new));
    if before != after {
        write(
            api,
            &mut saved,
            Write::patch(&identity(old), merge_patch(&before, &after)),
        )
        .await?;
    }
    if before == after
        || (crate::api::Status {
            one_off: new.status.one_off,
            ..old.status.clone()
        }) != new.status
    {
        let mut status = stored_status(new);
        json_patch::merge(&mut status, &conditions::summary(new, api.now().wall));
        set(&mut status, &["format"], FORMAT);
        let object = json!({
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": identity(&saved)["metadata"],
            "status": status,
        });
        let change = Write {
            kind: Kind::ROLLOUT,
            name: new.name.clone(),
            namespace: None,
            change: Change::Status(object),
            event: None,
            despite_status: None,
            stops: None,
        };
        write(api, &mut saved, change).await?;
    }
    Ok(saved)
}

async fn set_finalizers(
    api: &impl Api,
    record: &Record,
    all: Vec<&str>,
) -> Result<Record, ApiError> {
    let mut saved = record.clone();
    write(
        api,
        &mut saved,
        Write::patch(&identity(record), json!({"metadata": {"finalizers": all}})),
    )
    .await?;
    Ok(saved)
}

fn other_finalizers(record: &Record) -> impl Iterator<Item = &str> {
    let all = record.resource.iter().flat_map(|it| &it.finalizers);
    all.map(String::as_str).filter(|it| *it != marks::FINALIZER)
}

pub async fn add_finalizer(api: &impl Api, record: &Record) -> Result<Record, ApiError> {
    let all = other_finalizers(record).chain([marks::FINALIZER]);
    set_finalizers(api, record, all.collect()).await
}

/// Sends the record's [`Record::tripwire`]. False if that changed nothing, as a webhook may have it.
pub async fn set_tripwire(api: &impl Api, record: &Record) -> Result<bool, ApiError> {
    let Some(Ok(patch)) = record.tripwire().map(serde_json::from_str) else {
        return Ok(false);
    };
    let mut saved = record.clone();
    write(api, &mut saved, Write::patch(&identity(record), patch)).await?;
    Ok(saved.tripwire() != record.tripwire())
}

/// Removes our finalizer, and deletes the resource unless someone has done so already.
pub async fn forget(api: &impl Api, record: &Record) -> Result<(), ApiError> {
    let Some(resource) = &record.resource else {
        return Ok(());
    };
    let freed = if resource.is_guarded() {
        &set_finalizers(api, record, other_finalizers(record).collect()).await?
    } else {
        record
    };
    if resource.is_deleted {
        return Ok(());
    }
    let Some(write) = Write::delete(&identity(freed)) else {
        return Ok(());
    };
    api.write(&record.namespace, &write).await.map(drop)
}
