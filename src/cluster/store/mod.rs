//! Where a record lives: a `Rollout` resource where the CRD is installed, and else a labelled ConfigMap.
//!
//! Both are looked at, a record stays where it is, and of two with one name the ConfigMap counts.

mod conditions;
mod config_map;
mod resource;

pub use resource::{add_finalizer, compact};
use serde_json::json;

use super::{Api, ApiError, Fault};
use crate::{
    api::{Record, Spec, check_name},
    model::{Kind, Object, Query, json::*, marks},
};

/// Raised when a record gains something that an older binary would get wrong, or drop.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(
        "Rollout {0:?} was written by a newer kubectl-rollouts (format {1}); upgrade to work with it"
    )]
    Newer(String, u32),
    #[error("the record of Rollout {0:?}, {1}, is damaged: {2}")]
    Damaged(String, String, String),
    #[error("configmap/{0}.rollout exists and is not a Rollout's record; choose another name")]
    Foreign(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    ConfigMap,
    Resource,
}

impl Backend {
    pub const BOTH: [Self; 2] = [Self::ConfigMap, Self::Resource];

    pub fn of(record: &Record) -> Self {
        if record.resource.is_some() {
            Self::Resource
        } else {
            Self::ConfigMap
        }
    }

    pub fn query(self, name: &str) -> Query {
        match self {
            Self::ConfigMap => config_map::query(name),
            Self::Resource => Query::named(Kind::ROLLOUT, name),
        }
    }

    /// Every record, or those whose labels match `selector`.
    pub fn query_all(self, selector: Option<&str>) -> Query {
        let (kind, ours) = match self {
            Self::ConfigMap => (Kind::CONFIG_MAP, Some(marks::RECORD)),
            Self::Resource => (Kind::ROLLOUT, None),
        };
        let terms = [ours, selector.filter(|it| !it.is_empty())];
        Query::labelled(
            kind,
            terms.into_iter().flatten().collect::<Vec<_>>().join(","),
        )
    }
}

/// The name of the Rollout that an object holds, also if it cannot be decoded.
pub fn name_of(object: &Object) -> &str {
    let bare = object
        .name()
        .strip_suffix(marks::RECORD_SUFFIX)
        .filter(|_| object.kind() == Kind::CONFIG_MAP);
    bare.unwrap_or(object.name())
}

/// A ConfigMap that `doctor --fix` has begun to move, and that nobody may drive any more.
pub fn is_moved(object: &Object) -> bool {
    object.kind() == Kind::CONFIG_MAP && object.label(marks::RECORD) == Some(config_map::MOVED)
}

pub fn decode(object: &Object) -> Result<Record, StoreError> {
    let name = name_of(object);
    let damaged = |why: String| StoreError::Damaged(name.to_owned(), object.to_string(), why);
    if object.kind() == Kind::CONFIG_MAP && object.label(marks::RECORD).is_none() {
        return Err(StoreError::Foreign(name.to_owned()));
    }
    let field = |key: &str| text(&object["data"][key]);
    match field("format").parse() {
        Ok(FORMAT) => {}
        Ok(newer) if newer > FORMAT => return Err(StoreError::Newer(name.to_owned(), newer)),
        _ => return Err(damaged("it has no format number".to_owned())),
    }
    let spec = serde_json::from_str(field("spec")).map_err(|error| format!("spec: {error}"));
    let status = match field("status") {
        "" => Default::default(),
        status => {
            serde_json::from_str(status).map_err(|error| damaged(format!("status: {error}")))?
        }
    };
    let labels = entries(&object["metadata"]["labels"]).filter(|(key, _)| *key != marks::RECORD);
    let record = |spec| Record {
        uid: object.uid().to_owned(),
        resource_version: object.resource_version().to_owned(),
        labels: labels
            .map(|(key, value)| (key.clone(), text(value).to_owned()))
            .collect(),
        status,
        ..Record::new(object.namespace(), name, spec)
    };
    let record = match object.kind() {
        Kind::CONFIG_MAP => record(spec.map_err(damaged)?),
        _ => resource::decode(object, spec, record),
    };
    check(&record).map_err(damaged)?;
    Ok(record)
}

/// Anyone who may write records may have written this, and its names go into our requests.
pub fn check(record: &Record) -> Result<(), String> {
    check_name(&record.name, 63)?;
    let frozen = record.status.binding.as_ref().map(Spec::of_binding);
    let mistakes = record
        .spec
        .mistakes()
        .into_iter()
        .chain(frozen.iter().flat_map(Spec::mistakes));
    if let Some(driver) = &record.status.driver {
        check_name(&driver.lease, 253)?;
    }
    mistakes
        .into_iter()
        .next()
        .map_or(Ok(()), |mistake| Err(mistake.to_string()))
}

/// One object for each Rollout, in order of namespace and name.
pub fn winners(objects: impl IntoIterator<Item = Object>) -> Vec<Object> {
    let mut all: Vec<Object> = objects.into_iter().collect();
    let rank = |it: &Object| match it.kind() {
        Kind::CONFIG_MAP if is_moved(it) || it.label(marks::RECORD).is_none() => 2,
        Kind::CONFIG_MAP => 0,
        _ => 1,
    };
    all.sort_by(|a, b| {
        (a.namespace(), name_of(a), rank(a)).cmp(&(b.namespace(), name_of(b), rank(b)))
    });
    all.dedup_by(|a, b| (a.namespace(), name_of(a)) == (b.namespace(), name_of(b)));
    all
}

/// What was found, and the store that may not be read, if there is one. More may be in that.
async fn read(
    api: &impl Api,
    namespace: &str,
    query: impl Fn(Backend) -> Query,
) -> Result<(Vec<Object>, Option<ApiError>), ApiError> {
    let queries: Vec<Query> = api.backends().iter().copied().map(query).collect();
    let (mut found, mut denied) = (Vec::new(), None);
    for reply in futures::future::join_all(queries.iter().map(|it| api.read(namespace, it))).await {
        match reply {
            Ok(objects) => found.extend(objects),
            Err(error) if error.fault == Fault::Forbidden => denied = denied.or(Some(error)),
            Err(error) => return Err(error),
        }
    }
    Ok((found, denied))
}

/// Every Rollout that may be read, and the refusal if some may not.
pub async fn list(
    api: &impl Api,
    namespace: &str,
    selector: Option<&str>,
) -> Result<(Vec<Object>, Option<ApiError>), ApiError> {
    match read(api, namespace, |backend| backend.query_all(selector)).await? {
        (found, Some(denied)) if found.is_empty() => Err(denied),
        (found, denied) => Ok((winners(found), denied)),
    }
}

pub async fn load(
    api: &impl Api,
    namespace: &str,
    name: &str,
) -> Result<Option<Record>, StoreError> {
    let (found, denied) = read(api, namespace, |backend| backend.query(name)).await?;
    match (winners(found).first(), denied) {
        (None, Some(denied)) => Err(denied.into()),
        (found, _) => found.map(decode).transpose(),
    }
}

/// The same with one request, while the record is where it was.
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

/// Stores `new`, if the stored record still is `old`.
pub async fn save(api: &impl Api, old: Option<&Record>, new: &Record) -> Result<Record, ApiError> {
    match Backend::of(new) {
        Backend::ConfigMap => config_map::save(api, old, new).await,
        Backend::Resource => resource::save(api, old, new).await,
    }
}

pub async fn forget(api: &impl Api, record: &Record) -> Result<(), ApiError> {
    match Backend::of(record) {
        Backend::ConfigMap => config_map::forget(api, record).await,
        Backend::Resource => resource::forget(api, record).await,
    }
}

/// Moves a record at rest from its ConfigMap to a resource. Cut short anywhere, it can be run again.
///
/// A resource that is there already keeps its spec, as that is the user's later word. It gets the status only once
/// the ConfigMap is marked, so the two are never driven at once.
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
        let status = crate::api::Status {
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

/// Enough of the object to write it on condition.
fn identity(record: &Record) -> Object {
    let (kind, suffix) = if record.resource.is_some() {
        (Kind::ROLLOUT, "")
    } else {
        (Kind::CONFIG_MAP, marks::RECORD_SUFFIX)
    };
    let metadata = json!({"name": format!("{}{suffix}", record.name), "uid": record.uid, "resourceVersion": record.resource_version});
    Object::new(kind, json!({"metadata": metadata}))
}

fn stored_status(record: &Record) -> serde_json::Value {
    let mut status = json!(record.status);
    drop_nulls(&mut status);
    status
}
