//! Reading what `-f` names.
//!
//! ```text
//! source ──text──> yaml ──nodes with lines──> sort ──┬──> rollout ──> Document
//!                                                    ├──> convert ──> Document, from a peer's
//!                                                    └──────────────> Other
//! ```

mod advice;
mod convert;
mod invalid;
mod labels;
mod node;
mod rollout;
mod schema;
mod sort;
mod source;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeMap;

pub use convert::Converted;
pub use invalid::Invalid;
pub use schema::schema;
pub use source::Files;

use crate::{api::Spec, text::clean};

/// A valid Rollout from a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Document {
    /// Such as `file.yaml:12`. Safe to print.
    pub origin: String,
    pub name: String,
    pub namespace: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
}

/// A document of another kind. It may be a Secret, so never print its `value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Other {
    pub origin: String,
    pub value: serde_json::Value,
}

impl Other {
    /// Such as `deployment/web`, with a pointer to `convert` if it is a peer's release. Safe to print.
    pub fn title(&self) -> String {
        let mut kind = self.text("/kind").unwrap_or_default().to_lowercase();
        // A peer's Rollout must not read as one of ours.
        if let ("rollout", Some((group, _))) = (
            kind.as_str(),
            self.text("/apiVersion").and_then(|it| it.split_once('/')),
        ) {
            kind = format!("{kind}.{group}");
        }
        let pointer = if self.is_a_peers() {
            " (`kubectl rollouts convert` translates it)"
        } else {
            ""
        };
        match self.text("/metadata/name") {
            Some(name) => clean(&format!("{kind}/{name}{pointer}")),
            None => clean(&format!("{kind}{pointer}")),
        }
    }

    fn is_a_peers(&self) -> bool {
        let [api_version, kind] =
            ["/apiVersion", "/kind"].map(|it| self.text(it).unwrap_or_default());
        convert::Peer::of(api_version, kind).is_some()
    }

    /// The string at a JSON Pointer, unless it is empty.
    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.value
            .pointer(pointer)?
            .as_str()
            .filter(|it| !it.is_empty())
    }
}

/// Everything that was read, in the order of the files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Input {
    pub rollouts: Vec<Document>,
    pub others: Vec<Other>,
}

impl Files {
    /// Reads every file to its end, so that one run reports the mistakes of all.
    pub fn read(&self) -> Result<Input, Invalid> {
        let mut sorter = sort::Sorter::default();
        for source in self.sources() {
            sorter.add(&source.name, source.text);
        }
        sorter.finish()
    }

    /// Translates the peers' releases, with the help of whatever else the files hold.
    pub fn convert(&self) -> Result<Converted, Invalid> {
        let mut sorter = sort::Sorter::for_conversion();
        for source in self.sources() {
            sorter.add(&source.name, source.text);
        }
        sorter.convert()
    }
}
