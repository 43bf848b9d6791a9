//! What the dashboard leaves to the commands: writing a template, and connecting somewhere else.

use std::rc::Rc;

use futures::{FutureExt, future::LocalBoxFuture};

use super::Watch;
use crate::{
    cli::{connection::Connection, redo},
    cluster::Cluster,
    driver::Driver,
    tui::{self, Destination, Redo},
    view::fleets::Fleets,
};

pub struct Host {
    pub watch: Watch,
    pub connection: Connection,
}

impl tui::Host for Host {
    fn contexts(&self) -> Vec<String> {
        let file = self.connection.load().ok().flatten().unwrap_or_default();
        file.contexts.into_iter().map(|it| it.name).collect()
    }

    fn open(&self, destination: &Destination) -> Result<(Fleets, tui::Setup), String> {
        let is_all = destination.namespace.as_deref() == Some("");
        let connection = self.connection.in_namespace(destination.namespace.clone());
        let connections = match &destination.contexts[..] {
            [only] if *only == self.connection.current_context() => Ok(vec![connection.pinned()]),
            names => connection
                .without_context()
                .for_contexts(names, "another context"),
        };
        // `--drive` was given for what the command line named, and a key must not widen it.
        let watch = Watch {
            name: None,
            all_namespaces: is_all,
            drive: false,
            ..self.watch.clone()
        };
        let (fleets, _, setup) = watch.open_several(connections.map_err(|it| it.message)?);
        Ok((fleets, setup))
    }

    fn redo(
        &self,
        mut cluster: Cluster,
        redo: Redo,
        why: Option<String>,
    ) -> LocalBoxFuture<'static, Result<(), String>> {
        cluster.namespace = Rc::from(&*redo.key.rollout.namespace);
        let work = async move {
            // A driver of its own, as two sessions for one Rollout must not share an identity.
            let driver = Driver::new(cluster.clone(), &cluster.user().await);
            let outcome = redo::for_dashboard(&driver, &redo, why).await;
            outcome.map_err(|failure| failure.message)
        };
        work.boxed_local()
    }
}
