//! What to read from the cluster ([`Query`]), and what was read ([`Snapshot`]).

use super::{Kind, Object, Pod, Slice, object::qualified};

/// Something to read or to watch, within a namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Query {
    pub kind: Kind,
    pub scope: Scope,
    /// Set only for another namespace than the Rollout's.
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Name(String),
    /// A label selector. An empty one selects everything.
    Labels(String),
}

impl Query {
    pub fn named(kind: Kind, name: &str) -> Self {
        Self {
            kind,
            scope: Scope::Name(name.to_owned()),
            namespace: None,
        }
    }

    pub fn labelled(kind: Kind, selector: impl Into<String>) -> Self {
        Self {
            kind,
            scope: Scope::Labels(selector.into()),
            namespace: None,
        }
    }

    /// The same in another namespace than the Rollout's. What it finds is foreign.
    pub fn in_namespace(self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..self
        }
    }

    /// Where to look, for a Rollout in the namespace `home`.
    pub fn namespace_or<'a>(&'a self, home: &'a str) -> &'a str {
        self.namespace.as_deref().unwrap_or(home)
    }

    /// An object that was read for this query, marked as foreign if it is.
    pub fn found(&self, object: Object) -> Object {
        match self.namespace {
            Some(_) => object.into_foreign(),
            None => object,
        }
    }

    /// Such as `httproute/web`, `httproute/edge/web`, or `pods`.
    pub fn title(&self) -> String {
        match &self.scope {
            Scope::Name(name) => self.kind.title(&qualified(self.namespace.as_deref(), name)),
            Scope::Labels(_) => self.kind.plural.to_owned(),
        }
    }
}

/// The objects that one Rollout needs. Each query is read separately, so they are not all from the
/// same instant.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    objects: Vec<Object>,
    /// The queries that failed, and why. Their objects may exist although they are absent here.
    pub unreadable: Vec<(Query, String)>,
    /// Those among them that no retry will cure.
    pub forbidden: Vec<Query>,
}

impl Snapshot {
    pub fn new(objects: impl IntoIterator<Item = Object>) -> Self {
        let mut objects: Vec<Object> = objects.into_iter().collect();
        objects.sort_by(|a, b| {
            let by_name = a
                .kind()
                .name
                .cmp(b.kind().name)
                .then_with(|| a.name().cmp(b.name()));
            by_name
                .then_with(|| a.kind().cmp(&b.kind()))
                .then_with(|| a.foreign_namespace().cmp(&b.foreign_namespace()))
        });
        // If an object's labels change between two queries, both can return it.
        objects.dedup_by(|a, b| {
            a.kind() == b.kind()
                && a.name() == b.name()
                && a.foreign_namespace() == b.foreign_namespace()
        });
        Self {
            objects,
            ..Self::default()
        }
    }

    /// This snapshot with these objects added, replacing any of the same kind and name.
    pub fn with(self, newer: impl IntoIterator<Item = Object>) -> Self {
        Self {
            unreadable: self.unreadable,
            forbidden: self.forbidden,
            ..Self::new(newer.into_iter().chain(self.objects))
        }
    }

    /// This snapshot, with what `fresh` has found for these queries in place of what it had. A query
    /// by labels must come with all others of its kind.
    pub fn renewed(mut self, queries: &[Query], fresh: Self) -> Self {
        self.objects.retain(|object| {
            !queries.iter().any(|query| {
                object.kind().is(query.kind)
                    && object.foreign_namespace() == query.namespace.as_deref()
                    && match &query.scope {
                        Scope::Name(name) => object.name() == name,
                        Scope::Labels(_) => true,
                    }
            })
        });
        self.with(fresh.objects)
    }

    /// The kind, UID and resourceVersion of each object.
    pub fn versions(&self) -> impl Iterator<Item = (Kind, &str, &str)> {
        self.objects
            .iter()
            .map(|object| (object.kind(), object.uid(), object.resource_version()))
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    /// Those of the Rollout's namespace, in order of name. Pods and EndpointSlices are trimmed, so
    /// they have methods of their own.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        // Every test build has this feature, and no release does.
        #[cfg(feature = "simulation")]
        assert!(![Kind::POD, Kind::ENDPOINT_SLICE].contains(&kind));
        self.of_kind(kind)
    }

    pub fn pods(&self) -> impl Iterator<Item = Pod<'_>> {
        self.of_kind(Kind::POD).map(Pod::new)
    }

    pub fn slices(&self) -> impl Iterator<Item = Slice<'_>> {
        self.of_kind(Kind::ENDPOINT_SLICE).map(Slice)
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects
            .iter()
            .filter(move |object| object.kind().is(kind) && object.foreign_namespace().is_none())
    }

    /// Those of other namespaces than the Rollout's.
    pub fn foreign(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects
            .iter()
            .filter(move |object| object.kind().is(kind) && object.foreign_namespace().is_some())
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<&Object> {
        self.all(kind).find(|object| object.name() == name)
    }

    /// The object that a query by name asks for.
    pub fn find(&self, query: &Query) -> Option<&Object> {
        let Scope::Name(name) = &query.scope else {
            return None;
        };
        match &query.namespace {
            Some(namespace) => self
                .foreign(query.kind)
                .find(|object| object.name() == name && object.namespace() == namespace),
            None => self.get(query.kind, name),
        }
    }

    /// Why this query has failed, if it has.
    pub fn failure_of(&self, query: &Query) -> Option<&str> {
        let found = self.unreadable.iter().find(|it| it.0 == *query);
        found.map(|(_, why)| why.as_str())
    }

    pub fn could_read(&self, kind: Kind) -> bool {
        self.unreadable.iter().all(|(query, _)| query.kind != kind)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Write;

    #[test]
    fn an_object_of_another_namespace_is_never_taken_for_a_local_one() {
        let local = Query::named(Kind::SERVICE, "web");
        let foreign = local.clone().in_namespace("edge");
        let read = |query: &Query| {
            let metadata = json!({"name": "web", "namespace": query.namespace_or("shop")});
            query.found(Object::new(query.kind, json!({"metadata": metadata})))
        };
        assert!(Snapshot::new([read(&foreign)]).find(&local).is_none());

        let both = Snapshot::new([read(&foreign), read(&local)]);
        for (query, title) in [(local, "service/web"), (foreign, "service/edge/web")] {
            let object = both.find(&query).unwrap();
            let write = Write::delete(object).unwrap();
            assert_eq!(write.namespace, query.namespace);
            assert_eq!(
                [query.title(), object.to_string(), write.title()],
                [title; 3]
            );
        }
    }
}
