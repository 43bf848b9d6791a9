//! `controller`: the flags and the start-up of [`crate::controller`].

use tracing::info;

use super::{connection::Connection, failure::Failure, signals};
use crate::{
    cluster::store::Backend,
    controller::{self, server::Server},
    driver::{
        Driver, Workers,
        fleet::{Drives, Fleet},
    },
    model::Kind,
};

/// Drive every Rollout resource, until stopped
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl rollouts controller -n shop
  kubectl rollouts controller -A --listen :8080 --allow-url http://prometheus.monitoring.svc:9090

It needs the CRD; `install` prints that, and all that it takes to run this in the cluster. \
Several may run at once. Checks and notifications call only URLs under an --allow-url.")]
pub struct Controller {
    /// Drive Rollouts in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The most releases that it has in flight; further ones are queued
    #[arg(long, value_name = "N", default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    workers: u16,
    /// Serve /healthz, /readyz and /metrics here, such as :8080 or 127.0.0.1:8080
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
}

impl Controller {
    pub async fn run(self, connection: &Connection) -> Result<(), Failure> {
        let stop = signals::stop();
        let mut connection = connection.clone();
        connection.outbound.deny_by_default = true;
        let mut cluster = connection.open_without_prompts().await?;
        cluster.backends = &[Backend::Resource];
        if !cluster.serves(Kind::ROLLOUT).await? {
            let failure = Failure::error(
                "the controller reads only Rollout resources, and the cluster has no such CRD",
            );
            return Err(failure.hint("kubectl rollouts install --crd-only | kubectl apply -f -"));
        }
        let server = match &self.listen {
            Some(address) => Some(listen(address).await?),
            None => None,
        };
        let namespace = if self.all_namespaces {
            "".into()
        } else {
            cluster.namespace.clone()
        };
        let driver = Driver::controller(cluster, Workers::new(self.workers));
        info!(
            version = env!("CARGO_PKG_VERSION"),
            driver = driver.me().name,
            workers = self.workers,
            namespace = (!self.all_namespaces).then_some(&*namespace),
            listen = server.as_ref().map(|server| display(server.address)),
            "starting"
        );
        controller::run(
            Fleet::all(driver, &namespace, None, Drives::All),
            server,
            stop,
        )
        .await;
        Ok(())
    }
}

/// With no host, as in `:8080`, it listens on every address: by IPv6's wildcard, or else IPv4's.
async fn listen(address: &str) -> Result<Server, Failure> {
    let bound = if address.starts_with(':') {
        match Server::listen(&format!("[::]{address}")).await {
            Err(_) => Server::listen(&format!("0.0.0.0{address}")).await,
            bound => bound,
        }
    } else {
        Server::listen(address).await
    };
    bound.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => Failure::usage(format!(
            "--listen {address:?} is not an address such as :8080"
        )),
        _ => Failure::error(format!("cannot listen on {address}: {error}")),
    })
}
