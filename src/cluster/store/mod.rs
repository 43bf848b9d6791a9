//! Loading and saving records. A new one is a `Rollout` resource if the CRD is installed, and else
//! a labelled ConfigMap.
//!
//! Both backends are always read, and a record stays in its own until `doctor --fix` moves it. If
//! both have a record of one name, the ConfigMap counts.

pub mod archive;
mod conditions;
mod config_map;
mod resource;
mod salvage;
mod tripwire;

pub use config_map::{helm_release, is_from_manifest};
pub use resource::{add_finalizer, compact, set_tripwire};
use serde_json::json;

use super::api::{Api, ApiError, Fault};
pub use super::backend::Backend;
use crate::{
    api::{Record, Status, check_name},
    model::{Kind, Object, Query, json::*, marks},
};

/// The version of the stored format. Raise it when a record gains something that an older binary
/// would get wrong, or drop.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(
        "Rollout {0:?} was written by a newer kubectl-rollouts (format {1}); upgrade to work \
         with it"
    )]
    Newer(String, u32),
    #[error("the record of Rollout {0:?}, {1}, is damaged: {2}")]
    Damaged(String, String, String),
    #[error(
        "configmap/{0}.rollout exists and is not a Rollout's record; choose another name, or if \
         it is meant as one, give it the label {label}=true",
        label = marks::RECORD
    )]
    Foreign(String),
    #[error(
        "configmap/{0} is labelled as a Rollout's record, and is not read as one; name it \
         {0}.rollout"
    )]
    Misnamed(String),
}

/// The name of the Rollout that an object holds, even if it cannot be decoded.
pub fn name_of(object: &Object) -> &str {
    match object.name().strip_suffix(marks::RECORD_SUFFIX) {
        Some(bare) if object.kind() == Kind::CONFIG_MAP => bare,
        _ => object.name(),
    }
}

/// A ConfigMap that `doctor --fix` has begun to move, and that nobody may drive any more.
pub fn is_moved(object: &Object) -> bool {
    object.kind() == Kind::CONFIG_MAP && object.label(marks::RECORD) == Some(config_map::MOVED)
}

/// A ConfigMap that is listed for its label, and that no command would find by name.
pub fn is_misnamed(object: &Object) -> bool {
    object.kind() == Kind::CONFIG_MAP && !object.name().ends_with(marks::RECORD_SUFFIX)
}

/// Reads the record from a ConfigMap, or from a resource that [`compact`] has given that shape.
///
/// Damage must not keep anyone from rolling back. So an invalid spec is noted in the record, and
/// of the status as much is read as can be. Without the core of that, see [`decode_spec`].
pub fn decode(object: &Object) -> Result<Record, StoreError> {
    decode_with(object, salvage::status(text(&object["data"]["status"])))
}

/// The record with an empty status, for the caller to work out another.
pub fn decode_spec(object: &Object) -> Result<Record, StoreError> {
    decode_with(object, Ok(Status::default()))
}

fn decode_with(object: &Object, status: Result<Status, String>) -> Result<Record, StoreError> {
    let name = name_of(object);
    let damaged = |why: String| StoreError::Damaged(name.to_owned(), object.to_string(), why);
    if object.kind() == Kind::CONFIG_MAP && object.label(marks::RECORD).is_none() {
        return Err(StoreError::Foreign(name.to_owned()));
    }
    if is_misnamed(object) {
        return Err(StoreError::Misnamed(name.to_owned()));
    }
    let field = |key: &str| text(&object["data"][key]);
    if let Ok(format) = field("format").parse()
        && format > FORMAT
    {
        return Err(StoreError::Newer(name.to_owned(), format));
    }
    check_name(name, 63).map_err(damaged)?;
    let status = status.map_err(damaged)?;
    let (spec, invalid) = salvage::spec(field("spec"), name, status.binding.as_ref());
    let labels = entries(&object["metadata"]["labels"]).filter(|(key, _)| *key != marks::RECORD);
    let record = Record {
        uid: object.uid().to_owned(),
        resource_version: object.resource_version().to_owned(),
        labels: labels
            .map(|(key, value)| (key.clone(), text(value).to_owned()))
            .collect(),
        invalid,
        status,
        ..Record::new(object.namespace(), name, spec)
    };
    Ok(match object.kind() {
        Kind::CONFIG_MAP => Record {
            helm_release: config_map::helm_release(object),
            ..record
        },
        _ => resource::decode(object, record),
    })
}

/// Validates a record that was not decoded. The names in it become paths in our requests.
pub fn check(record: &Record) -> Result<(), String> {
    check_name(&record.name, 63)?;
    match record.spec.mistakes().first() {
        Some(mistake) => Err(mistake.to_string()),
        None => salvage::check_status(&record.status),
    }
}

/// Of two objects for one Rollout, the lower counts. A ConfigMap goes before a resource, unless it is
/// being moved, is no record, or has only just been rendered by a chart.
pub fn rank(object: &Object) -> u8 {
    match object.kind() {
        _ if is_misnamed(object) => 3,
        Kind::CONFIG_MAP if is_moved(object) || object.label(marks::RECORD).is_none() => 2,
        Kind::CONFIG_MAP if config_map::has_no_status(object) => 2,
        Kind::CONFIG_MAP => 0,
        _ => 1,
    }
}

/// The object that counts for each Rollout, in order of namespace and name.
pub fn one_per_rollout(objects: impl IntoIterator<Item = Object>) -> Vec<Object> {
    let mut all: Vec<Object> = objects.into_iter().collect();
    all.sort_by(|a, b| {
        (a.namespace(), name_of(a), rank(a)).cmp(&(b.namespace(), name_of(b), rank(b)))
    });
    all.dedup_by(|a, b| (a.namespace(), name_of(a)) == (b.namespace(), name_of(b)));
    all
}

/// Reads every backend. If one is forbidden, its error comes back beside what the other has.
async fn read(
    api: &impl Api,
    namespace: &str,
    query: impl Fn(Backend) -> Query,
) -> Result<(Vec<Object>, Option<ApiError>), ApiError> {
    let queries: Vec<Query> = api.backends().iter().copied().map(query).collect();
    let (mut found, mut forbidden) = (Vec::new(), None);
    for reply in futures::future::join_all(queries.iter().map(|it| api.read(namespace, it))).await {
        match reply {
            Ok(objects) => found.extend(objects),
            Err(error) if error.fault == Fault::Forbidden => forbidden = forbidden.or(Some(error)),
            Err(error) => return Err(error),
        }
    }
    Ok((found, forbidden))
}

/// Every Rollout that the user may read, and the error if a backend is forbidden.
pub async fn list(
    api: &impl Api,
    namespace: &str,
    selector: Option<&str>,
) -> Result<(Vec<Object>, Option<ApiError>), ApiError> {
    let (found, forbidden) = list_objects(api, namespace, selector).await?;
    Ok((one_per_rollout(found), forbidden))
}

/// Like [`list`], with the objects too that another of the same name hides.
pub async fn list_objects(
    api: &impl Api,
    namespace: &str,
    selector: Option<&str>,
) -> Result<(Vec<Object>, Option<ApiError>), ApiError> {
    match read(api, namespace, |backend| backend.query_all(selector)).await? {
        (found, Some(forbidden)) if found.is_empty() => Err(forbidden),
        listed => Ok(listed),
    }
}

pub async fn load(
    api: &impl Api,
    namespace: &str,
    name: &str,
) -> Result<Option<Record>, StoreError> {
    let (found, forbidden) = read(api, namespace, |backend| backend.query(name)).await?;
    match (one_per_rollout(found).first(), forbidden) {
        (None, Some(forbidden)) => Err(forbidden.into()),
        (found, _) => found.map(decode).transpose(),
    }
}

/// Like [`load`], but with only one request if the record is still in the backend of `known`.
pub async fn reload(
    api: &impl Api,
    namespace: &str,
    name: &str,
    known: Option<&Record>,
) -> Result<Option<Record>, StoreError> {
    if let Some(backend) = known.map(Backend::of)
        && let Some(object) = api
            .get(namespace, &backend.query(name))
            .await?
            .filter(|it| !is_moved(it))
    {
        return decode(&object).map(Some);
    }
    load(api, namespace, name).await
}

/// Stores `new`, on condition that the stored record still is `old`. With no `old`, it creates.
pub async fn save(api: &impl Api, old: Option<&Record>, new: &Record) -> Result<Record, ApiError> {
    match Backend::of(new) {
        Backend::ConfigMap => config_map::save(api, old, new).await,
        Backend::Resource => resource::save(api, old, new).await,
    }
}

/// Stores a Rollout that is new. Its releases are numbered on from those that `start` has made.
pub async fn create(api: &impl Api, mut record: Record) -> Result<Record, ApiError> {
    const ATTEMPTS: usize = 5;
    archive::carry_on(api, &mut record).await?;
    let earlier = record.status.earlier_releases;
    let mut stored = save(api, None, &record).await?;
    // A resource is created with no status, and a controller may be quicker to give it one.
    for _ in 0..ATTEMPTS {
        if stored.status.releases_ended() >= earlier || stored.status.release.is_some() {
            break;
        }
        let mut numbered = stored.clone();
        numbered.status.earlier_releases = earlier;
        stored = match save(api, Some(&stored), &numbered).await {
            Err(error) if error.fault == Fault::Conflict => {
                let newer = reload(api, &record.namespace, &record.name, Some(&stored)).await;
                newer.ok().flatten().unwrap_or(stored)
            }
            saved => saved?,
        };
    }
    Ok(stored)
}

/// Deletes the record, on condition that it has not changed.
pub async fn forget(api: &impl Api, record: &Record) -> Result<(), ApiError> {
    match Backend::of(record) {
        Backend::ConfigMap => config_map::forget(api, record).await,
        Backend::Resource => resource::forget(api, record).await,
    }
}

/// Moves a record at rest from its ConfigMap to a resource. If interrupted, it can be run again.
///
/// A resource that exists already keeps its spec, which the user applied more recently. It gets the
/// status only after the ConfigMap is marked as moved, so the two are never driven at once.
pub async fn move_over(api: &impl Api, stored: &Object) -> Result<(), StoreError> {
    let mut record = decode(stored)?;
    let target = match api
        .get(&record.namespace, &Backend::Resource.query(&record.name))
        .await?
    {
        Some(object) => decode(&object)?,
        None => {
            resource::save(
                api,
                None,
                &Record {
                    resource: Some(Default::default()),
                    ..record.clone()
                },
            )
            .await?
        }
    };
    record.resource_version = config_map::mark_moved(api, &record).await?;
    if target.status.binding.is_none() {
        let status = Status {
            one_off: target.status.one_off,
            ..record.status.clone()
        };
        resource::save(
            api,
            Some(&target),
            &Record {
                status,
                ..target.clone()
            },
        )
        .await?;
    }
    Ok(config_map::forget(api, &record).await?)
}

/// The name, UID and resourceVersion of the record's object, which a conditional write needs.
fn identity(record: &Record) -> Object {
    let (kind, suffix) = if record.resource.is_some() {
        (Kind::ROLLOUT, "")
    } else {
        (Kind::CONFIG_MAP, marks::RECORD_SUFFIX)
    };
    let metadata = json!({
        "name": format!("{}{suffix}", record.name),
        "uid": record.uid,
        "resourceVersion": record.resource_version,
    });
    Object::new(kind, json!({"metadata": metadata}))
}

fn stored_status(record: &Record) -> serde_json::Value {
    let mut status = json!(record.status);
    drop_nulls(&mut status);
    status
}
