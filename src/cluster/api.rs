//! The API server, as the driver protocol sees it.

use crate::model::{Now, Object, Query, Snapshot, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NotFound,
    /// The object has changed since it was read.
    Conflict,
    Exists,
    Forbidden,
    Unauthorized,
    /// Turned down as it stands, such as by validation or a webhook.
    Refused,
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

/// All that the driver protocol needs of the world, so that it also runs on virtual time.
#[allow(
    async_fn_in_trait,
    reason = "everything runs on one thread, so no future need be Send"
)]
pub trait Api {
    fn now(&self) -> Now;

    /// Where records are looked for.
    fn backends(&self) -> &[super::store::Backend];

    /// Reads live, never from a cache. An empty namespace means all of them. Absent is not an error.
    async fn read(&self, namespace: &str, query: &Query) -> Result<Vec<Object>, ApiError>;

    /// Sends one request, once.
    async fn write(&self, namespace: &str, write: &Write) -> Result<Object, ApiError>;

    async fn get(&self, namespace: &str, query: &Query) -> Result<Option<Object>, ApiError> {
        Ok(self.read(namespace, query).await?.pop())
    }

    /// The same, for queries that follow from what earlier ones found.
    async fn gather(
        &self,
        namespace: &str,
        needs: impl Fn(&Snapshot) -> Vec<Query>,
    ) -> Result<Snapshot, ApiError> {
        let mut asked = needs(&Snapshot::default());
        loop {
            let (snapshot, passing) = self.snapshot(namespace, &asked).await;
            passing.map_or(Ok(()), Err)?;
            if std::mem::replace(&mut asked, needs(&snapshot)) == asked {
                return Ok(snapshot);
            }
        }
    }

    /// Reads all of these at once. What fails is listed in the snapshot, with the first error that
    /// may pass by itself beside it.
    async fn snapshot(&self, namespace: &str, queries: &[Query]) -> (Snapshot, Option<ApiError>) {
        let replies =
            futures::future::join_all(queries.iter().map(|query| self.read(namespace, query)))
                .await;
        let (mut objects, mut unreadable, mut passing) = (Vec::new(), Vec::new(), None);
        for (query, reply) in queries.iter().zip(replies) {
            match reply {
                Ok(found) => objects.extend(found),
                Err(error) => {
                    unreadable.push((query.clone(), error.to_string()));
                    passing =
                        passing.or(Some(error).filter(|error| error.fault != Fault::Forbidden));
                }
            }
        }
        let mut snapshot = Snapshot::new(objects);
        snapshot.unreadable = unreadable;
        (snapshot, passing)
    }
}
