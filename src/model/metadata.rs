//! The metadata that every object has, even a trimmed pod.

use std::fmt;

use serde_json::Value;

use super::{Object, Write, json::text};

/// An object's identity and labels. It has no annotations, because those of pods are not kept.
#[derive(Clone, Copy, Debug)]
pub struct Metadata<'a>(pub(super) &'a Object);

impl<'a> Metadata<'a> {
    pub fn name(self) -> &'a str {
        self.0.name()
    }

    pub fn namespace(self) -> &'a str {
        self.0.namespace()
    }

    pub fn uid(self) -> &'a str {
        self.0.uid()
    }

    /// In RFC 3339 and UTC, so it sorts as text.
    pub fn created(self) -> &'a str {
        text(&self.0["metadata"]["creationTimestamp"])
    }

    pub fn is_terminating(self) -> bool {
        self.0.is_terminating()
    }

    /// The UID of the owner that controls it.
    pub fn controller(self) -> Option<&'a str> {
        self.0.controller()
    }

    pub fn labels(self) -> &'a Value {
        &self.0["metadata"]["labels"]
    }

    pub fn label(self, key: &str) -> Option<&'a str> {
        self.0.label(key)
    }

    /// Sets a label, or removes it for `None`. There is no write if nothing would change.
    pub fn relabel(self, key: &str, value: Option<&str>) -> Option<Write> {
        Write::label(self.0, key, value)
    }

    /// Sets several labels in one write.
    pub fn add_labels(self, labels: Value) -> Write {
        Write::patch(self.0, serde_json::json!({"metadata": {"labels": labels}}))
    }

    pub fn delete(self) -> Option<Write> {
        Write::delete(self.0)
    }
}

impl<'a> From<&'a Object> for Metadata<'a> {
    fn from(object: &'a Object) -> Self {
        Self(object)
    }
}

impl fmt::Display for Metadata<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
