//! One context of the kubeconfig: its connection, and whether its cluster answers.

use std::cell::OnceCell;

use crate::{
    cli::{connection::Connection, failure::Failure},
    cluster::{Api, Cluster, Fault},
    model::{Kind, Object, Query},
};

/// Every namespace has this ConfigMap, and it is small.
const EVER_PRESENT: &str = "kube-root-ca.crt";

pub struct Context {
    pub connection: Connection,
    /// The number of its wave, from 1.
    pub wave: u32,
    cluster: OnceCell<Cluster>,
}

impl Context {
    pub fn new(connection: Connection, wave: u32) -> Self {
        Self {
            connection,
            wave,
            cluster: OnceCell::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.connection.context_name()
    }

    /// It connects on first use, and again after a login has failed.
    pub async fn cluster(&self) -> Result<&Cluster, Failure> {
        if let Some(cluster) = self.cluster.get() {
            return Ok(cluster);
        }
        let opened = self.connection.open_in_time().await?;
        Ok(self.cluster.get_or_init(|| opened))
    }

    /// Fails if the cluster does not answer, or no longer accepts our login.
    pub async fn ping(&self) -> Result<(), Failure> {
        let cluster = self.cluster().await?.without_retries();
        let query = Query::named(Kind::CONFIG_MAP, EVER_PRESENT);
        match cluster.get(&cluster.namespace, &query).await {
            Err(error) if matches!(error.fault, Fault::Unknown | Fault::Unauthorized) => {
                Err(Failure::error(error.cause))
            }
            _ => Ok(()),
        }
    }

    /// An object whose UID tells this namespace from any other, if it has no workload to go by.
    pub async fn landmark(&self) -> Option<Object> {
        let cluster = self.cluster().await.ok()?;
        let query = Query::named(Kind::CONFIG_MAP, EVER_PRESENT);
        cluster.get(&cluster.namespace, &query).await.ok()?
    }

    /// Names the context in a failure.
    pub fn blame(&self, mut failure: Failure) -> Failure {
        if let Some(cluster) = self.cluster.get() {
            failure = failure.aimed_at(&cluster.place_of(&cluster.namespace));
        }
        let prefix = format!("{}: ", self.name());
        if !failure.message.starts_with(&prefix) {
            failure.message.insert_str(0, &prefix);
        }
        failure
    }
}
