//! The API server, as the driver protocol sees it.

use super::backend::Backend;
use crate::model::{Now, Object, Query, Snapshot, Write};

/// Why a request failed, as far as that changes what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotFound,
    /// The object has changed since it was read.
    Conflict,
    /// A create found its name taken.
    Exists,
    Forbidden,
    Unauthorized,
    /// Rejected for its content, such as by validation or a webhook.
    Refused,
    /// 429: too many requests, or an eviction that a disruption budget forbids.
    Throttled,
    /// No answer, or a server error. A write may have landed, or may land yet.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("cannot {attempt}: {cause}")]
pub struct ApiError {
    pub fault: Fault,
    /// Such as `read httproute/web in namespace "shop"`.
    pub attempt: String,
    pub cause: String,
}

/// All that the driver protocol needs of the world. The simulation implements it on virtual time.
#[allow(
    async_fn_in_trait,
    reason = "everything runs on one thread, so no future need be Send"
)]
pub trait Api {
    fn now(&self) -> Now;

    /// Where records are looked for.
    fn backends(&self) -> &[Backend];

    /// Reads live, never from a cache. An empty namespace means all of them, and the query's own
    /// goes before it. Finding nothing is not an error.
    async fn read(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError>;

    /// Sends one request, once.
    async fn write(&self, namespace: &str, write: &Write) -> Result<Object, ApiError>;

    async fn get(&self, namespace: &str, query: &Query) -> Result<Option<Object>, ApiError> {
        Ok(self.read(namespace, query).await?.pop())
    }

    /// Reads what `needs` asks for, again and again, until the objects found call for no others.
    async fn gather(
        &self,
        namespace: &str,
        needs: impl Fn(&Snapshot) -> Vec<Query>,
    ) -> Result<Snapshot, ApiError> {
        let mut queries = needs(&Snapshot::default());
        loop {
            let (snapshot, transient_error) = self.snapshot(namespace, &queries).await;
            transient_error.map_or(Ok(()), Err)?;
            if std::mem::replace(&mut queries, needs(&snapshot)) == queries {
                return Ok(snapshot);
            }
        }
    }

    /// Reads all of these in parallel. Each failure is listed in the snapshot. The first that a
    /// retry may cure, which is any but Forbidden, is also returned.
    async fn snapshot(&self, namespace: &str, queries: &[Query]) -> (Snapshot, Option<ApiError>) {
        let replies =
            futures::future::join_all(queries.iter().map(|query| self.read(namespace, query)))
                .await;
        let mut objects = Vec::new();
        let (mut unreadable, mut forbidden) = (Vec::new(), Vec::new());
        let mut transient_error = None;
        for (query, reply) in queries.iter().zip(replies) {
            match reply {
                Ok(found) => objects.extend(found),
                Err(error) => {
                    unreadable.push((query.clone(), error.to_string()));
                    if error.fault == Fault::Forbidden {
                        forbidden.push(query.clone());
                    } else {
                        transient_error.get_or_insert(error);
                    }
                }
            }
        }
        let mut snapshot = Snapshot::new(objects);
        snapshot.unreadable = unreadable;
        snapshot.forbidden = forbidden;
        (snapshot, transient_error)
    }
}
