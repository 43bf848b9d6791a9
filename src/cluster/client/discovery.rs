//! Which kinds the cluster serves, in which version and under which plural.

use http::Method;

use super::{Cluster, group_version_path};
use crate::{
    api::Record,
    cluster::api::{ApiError, Fault},
    model::{Kind, json::*},
};

impl Cluster {
    /// Whether the kind is installed, in any version. A failed read cannot tell: RBAC answers
    /// Forbidden for a kind that does not exist, too.
    pub async fn serves(&self, kind: Kind) -> Result<bool, ApiError> {
        Ok(self.newest_served_version(kind).await?.is_some())
    }

    async fn newest_served_version(&self, kind: Kind) -> Result<Option<Kind>, ApiError> {
        for version in [kind].into_iter().chain(kind.older_versions()) {
            if self.discover(version).await?.is_some() {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }

    /// The kind with its plural, if exactly this version is served.
    async fn discover(&self, kind: Kind) -> Result<Option<Kind>, ApiError> {
        let path = group_version_path(kind);
        let attempt = || format!("discover {}", kind.api_version);
        let list = match self.call(Method::GET, &path, None, attempt).await {
            Err(error) if error.fault == Fault::NotFound => return Ok(None),
            list => list?,
        };
        // A subresource, such as `deployments/status`, has the same kind.
        let resource = items(&list["resources"])
            .iter()
            .find(|it| it["kind"] == kind.name && !text(&it["name"]).contains('/'));
        Ok(resource.map(|it| kind.with_plural(text(&it["name"]))))
    }

    /// The kind as requests must name it: with its plural, and in the version that
    /// [`Self::fall_back_to_older_version`] chose. NotFound is not cached, as a CRD may yet come.
    pub async fn resolve(&self, kind: Kind) -> Result<Kind, ApiError> {
        if let Some(resolved) = self.resolved.borrow().get(&kind) {
            return Ok(*resolved);
        }
        if !kind.plural.is_empty() {
            return Ok(kind);
        }
        let found = self.discover(kind).await?.ok_or_else(|| ApiError {
            fault: Fault::NotFound,
            attempt: format!("find {} {}", kind.api_version, kind.name),
            cause: "the cluster does not serve it".to_owned(),
        })?;
        self.resolved.borrow_mut().insert(kind, found);
        Ok(found)
    }

    /// If the cluster serves only an older version of the kind, uses that from now on and returns
    /// true. Reads call this only after a NotFound, which saves most commands a round trip.
    pub(in crate::cluster) async fn fall_back_to_older_version(
        &self,
        kind: Kind,
    ) -> Result<bool, ApiError> {
        if kind.older_versions().next().is_none()
            || self.resolved.borrow().get(&kind) == Some(&kind)
        {
            return Ok(false);
        }
        let Some(version) = self.newest_served_version(kind).await? else {
            return Ok(false);
        };
        self.resolved.borrow_mut().insert(kind, version);
        Ok(version != kind)
    }

    /// Whether a read of `kind` that failed with this error counts as having found nothing.
    pub(in crate::cluster) async fn counts_as_empty(&self, error: &ApiError, kind: Kind) -> bool {
        match error.fault {
            Fault::NotFound => true,
            Fault::Forbidden if kind == Kind::ROLLOUT => self.serves(kind).await == Ok(false),
            Fault::Forbidden => kind.is_optional(),
            _ => false,
        }
    }

    /// Makes a new record a `Rollout` resource if the CRD is installed, and else a ConfigMap.
    pub async fn with_default_backend(&self, record: Record) -> Result<Record, ApiError> {
        Ok(Record {
            resource: self.serves(Kind::ROLLOUT).await?.then(Default::default),
            ..record
        })
    }
}
