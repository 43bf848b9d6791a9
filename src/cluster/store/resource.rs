//! A record in a `Rollout` resource. The spec is its author's, and the status subresource is ours.

use serde_json::{Value, json};

use super::{Api, ApiError, FORMAT, conditions, identity, stored_status};
use crate::{
    api::{API_VERSION, Act, InvalidSpec, KIND, Record, Resource, Spec, WorkloadRef},
    model::{Change, Kind, Object, Write, json::*, marks},
};

/// Gives a resource the shape of a record's ConfigMap. As text it takes a tenth of the memory, which counts by the thousand.
pub fn compact(mut resource: Value) -> Value {
    let mut status = remove(&mut resource, &["status"]).unwrap_or_default();
    let (format, conditions) = (
        status["format"].as_u64().unwrap_or(FORMAT.into()),
        remove(&mut status, &["conditions"]),
    );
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
        "oneOff": metadata["annotations"][marks::ONE_OFF],
    });
    json!({"metadata": pick(metadata, &kept), "data": data})
}

fn facts(object: &Object) -> Resource {
    Resource {
        generation: object.generation(),
        finalizers: items(&object["metadata"]["finalizers"])
            .iter()
            .map(|it| text(it).to_owned())
            .collect(),
        is_deleted: object.is_terminating(),
        conditions: text(&object["data"]["conditions"]).to_owned(),
        invalid: None,
    }
}

/// No schema catches every mistake, and kubectl stores the rest. That must not put a rollback out of reach, so
/// such a record gets a spec that only stands still.
pub fn decode(
    object: &Object,
    spec: Result<Spec, String>,
    record: impl FnOnce(Spec) -> Record,
) -> Record {
    let written = spec.clone().ok();
    let spec = spec.and_then(|it| {
        it.mistakes()
            .first()
            .map_or(Ok(it.clone()), |mistake| Err(mistake.to_string()))
    });
    let mut resource = facts(object);
    let mut record = record(Spec::new(
        WorkloadRef::deployment(object.name()),
        Vec::new(),
    ));
    record.spec = spec.unwrap_or_else(|why| {
        resource.invalid = Some(InvalidSpec {
            why: crate::api::clip(&why),
            spec: text(&object["data"]["spec"]).to_owned(),
        });
        stand_in(
            record
                .status
                .binding
                .as_ref()
                .map_or(record.spec.clone(), Spec::of_binding),
            written,
        )
    });
    record.status.one_off = object["data"]["oneOff"] == "true";
    if resource.is_deleted {
        let at = text(&object["metadata"]["deletionTimestamp"])
            .parse()
            .unwrap_or_default();
        record.status.requests.delete.get_or_insert(Act {
            by: "someone".to_owned(),
            at,
            why: None,
        });
    }
    Record {
        resource: Some(resource),
        ..record
    }
}

/// Keeps what tells people of the invalid, and what a revision is made of, unless the mistake is there.
fn stand_in(bare: Spec, written: Option<Spec>) -> Spec {
    let Some(Spec {
        primary,
        notifications,
        ..
    }) = written
    else {
        return bare;
    };
    let fuller = Spec {
        primary,
        notifications,
        ..bare.clone()
    };
    if fuller.mistakes().len() > bare.mistakes().len() {
        bare
    } else {
        fuller
    }
}

/// What of a record is not in the status. `one_off` is here so that it comes with the create.
fn authored(record: &Record) -> Value {
    let invalid = record.resource.as_ref().and_then(|it| it.invalid.as_ref());
    let spec = invalid.map_or_else(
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

async fn write(api: &impl Api, record: &mut Record, write: Write) -> Result<(), ApiError> {
    let stored = api.write(&record.namespace, &write).await?;
    (record.uid, record.resource_version) = (
        stored.uid().to_owned(),
        stored.resource_version().to_owned(),
    );
    record.resource = Some(Resource {
        invalid: record.resource.take().and_then(|it| it.invalid),
        ..facts(&stored)
    });
    Ok(())
}

/// A create stores no status.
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
            Write::create(Kind::ROLLOUT, &new.name, authored(new)),
        )
        .await?;
        return Ok(saved);
    };
    let (before, after) = (authored(old), authored(new));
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
        let object = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": identity(&saved)["metadata"], "status": status});
        let change = Write {
            kind: Kind::ROLLOUT,
            name: new.name.clone(),
            change: Change::Status(object),
            event: None,
        };
        write(api, &mut saved, change).await?;
    }
    Ok(saved)
}

async fn set_finalizer(api: &impl Api, record: &Record, wanted: bool) -> Result<Record, ApiError> {
    let others = record
        .resource
        .iter()
        .flat_map(|it| &it.finalizers)
        .map(String::as_str)
        .filter(|it| *it != marks::FINALIZER);
    let all: Vec<&str> = others.chain(wanted.then_some(marks::FINALIZER)).collect();
    let mut saved = record.clone();
    write(
        api,
        &mut saved,
        Write::patch(&identity(record), json!({"metadata": {"finalizers": all}})),
    )
    .await?;
    Ok(saved)
}

pub async fn add_finalizer(api: &impl Api, record: &Record) -> Result<Record, ApiError> {
    set_finalizer(api, record, true).await
}

pub async fn forget(api: &impl Api, record: &Record) -> Result<(), ApiError> {
    let Some(resource) = &record.resource else {
        return Ok(());
    };
    let freed = if resource.is_guarded() {
        &set_finalizer(api, record, false).await?
    } else {
        record
    };
    let Some(write) = Write::delete(&identity(freed)).filter(|_| !resource.is_deleted) else {
        return Ok(());
    };
    api.write(&record.namespace, &write).await.map(drop)
}
