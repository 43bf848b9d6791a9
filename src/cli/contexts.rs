//! `--contexts`, which puts several clusters in one view.

use super::{connection::Connection, failure::Failure};

#[derive(Clone, Default, clap::Args)]
pub struct Contexts {
    /// Show these kubeconfig contexts together; with no -n, each one's own namespace
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    contexts: Vec<String>,
}

impl Contexts {
    pub fn is_given(&self) -> bool {
        !self.contexts.is_empty()
    }

    /// None if the flag was not given.
    pub fn connections(&self, connection: &Connection) -> Result<Option<Vec<Connection>>, Failure> {
        if !self.is_given() {
            return Ok(None);
        }
        connection
            .for_contexts(&self.contexts, "--contexts")
            .map(Some)
    }
}
