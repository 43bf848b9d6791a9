//! The two kinds of object that can hold a Rollout's record, and how to query each.

use crate::{
    api::Record,
    model::{Kind, Query, marks},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    ConfigMap,
    /// A `Rollout` custom resource.
    Resource,
}

impl Backend {
    pub const BOTH: [Self; 2] = [Self::ConfigMap, Self::Resource];

    pub fn of(record: &Record) -> Self {
        if record.resource.is_some() {
            Self::Resource
        } else {
            Self::ConfigMap
        }
    }

    /// The object that would hold the Rollout of this name.
    pub fn query(self, name: &str) -> Query {
        match self {
            Self::ConfigMap => {
                Query::named(Kind::CONFIG_MAP, &format!("{name}{}", marks::RECORD_SUFFIX))
            }
            Self::Resource => Query::named(Kind::ROLLOUT, name),
        }
    }

    /// Every record, or those whose labels match `selector`.
    pub fn query_all(self, selector: Option<&str>) -> Query {
        let (kind, ours) = match self {
            Self::ConfigMap => (Kind::CONFIG_MAP, Some(marks::RECORD)),
            Self::Resource => (Kind::ROLLOUT, None),
        };
        let terms = [ours, selector.filter(|it| !it.is_empty())];
        let terms: Vec<&str> = terms.into_iter().flatten().collect();
        Query::labelled(kind, terms.join(","))
    }
}
