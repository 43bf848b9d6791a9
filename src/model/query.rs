//! What to read from the cluster ([`Query`]), and what was read ([`Snapshot`]).

use super::{Kind, Object, Pod, Slice};

/// Something to read or to watch, within a namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Query {
    pub kind: Kind,
    pub scope: Scope,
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
        }
    }

    pub fn labelled(kind: Kind, selector: impl Into<String>) -> Self {
        Self {
            kind,
            scope: Scope::Labels(selector.into()),
        }
    }

    /// Such as `httproute/web`, or `pods`.
    pub fn title(&self) -> String {
        match &self.scope {
            Scope::Name(name) => self.kind.title(name),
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
            by_name.then_with(|| a.kind().cmp(&b.kind()))
        });
        // If an object's labels change between two queries, both can return it.
        objects.dedup_by(|a, b| a.kind() == b.kind() && a.name() == b.name());
        Self {
            objects,
            unreadable: Vec::new(),
        }
    }

    /// This snapshot with these objects added, replacing any of the same kind and name.
    pub fn with(self, newer: impl IntoIterator<Item = Object>) -> Self {
        Self {
            unreadable: self.unreadable,
            ..Self::new(newer.into_iter().chain(self.objects))
        }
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

    /// In order of name. Pods and EndpointSlices are trimmed, so they have methods of their own.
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
            .filter(move |object| object.kind().is(kind))
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<&Object> {
        self.all(kind).find(|object| object.name() == name)
    }

    /// The object that a query by name asks for.
    pub fn find(&self, query: &Query) -> Option<&Object> {
        let Scope::Name(name) = &query.scope else {
            return None;
        };
        self.get(query.kind, name)
    }

    pub fn could_read(&self, kind: Kind) -> bool {
        self.unreadable.iter().all(|(query, _)| query.kind != kind)
    }
}
