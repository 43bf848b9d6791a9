//! What the dashboard asks of the command that has opened it.

use futures::future::LocalBoxFuture;

use super::redo::Redo;
use crate::{cluster::Cluster, view::fleets::Fleets};

/// What the command line has asked for.
#[derive(Clone, Debug)]
pub struct Setup {
    /// What the list covers, in words. None when one Rollout is watched.
    pub scope: Option<String>,
    /// Empty for all. None if the contexts have different ones.
    pub namespace: Option<String>,
    /// Only Rollouts with certain labels are listed.
    pub has_selector: bool,
    pub read_only: bool,
}

/// Where the user wants to look next.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub contexts: Vec<String>,
    /// None for each context's own, and empty for all.
    pub namespace: Option<String>,
}

pub trait Host {
    /// Those of the kubeconfig.
    fn contexts(&self) -> Vec<String>;

    /// Connects in the background.
    fn open(&self, destination: &Destination) -> Result<(Fleets, Setup), String>;

    /// Gives the workload a template and asks for its release, with the user's own rights.
    fn redo(
        &self,
        cluster: Cluster,
        redo: Redo,
        why: Option<String>,
    ) -> LocalBoxFuture<'static, Result<(), String>>;
}
