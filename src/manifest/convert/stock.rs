//! The documents of the input, for looking up what a release refers to.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    ptr,
};

use super::Peer;
use crate::{api::group_of, manifest::node::Node, text::clean};

/// A document of any kind. It may be a Secret.
#[derive(Clone, Debug)]
pub struct Object {
    pub file: String,
    pub node: Node,
}

impl Object {
    fn api_version(&self) -> &str {
        self.node.text("apiVersion").unwrap_or_default()
    }

    fn kind(&self) -> &str {
        self.node.text("kind").unwrap_or_default()
    }

    pub(super) fn name(&self) -> &str {
        self.node
            .get("metadata")
            .and_then(|it| it.text("name"))
            .unwrap_or_default()
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.node.get("metadata")?.text("namespace")
    }

    pub fn peer(&self) -> Option<Peer> {
        Peer::of(self.api_version(), self.kind())
    }

    /// A namespace that is left out is chosen when the file is applied, so it may be the same one.
    fn may_be_in(&self, namespace: Option<&str>) -> bool {
        self.namespace()
            .zip(namespace)
            .is_none_or(|(ours, theirs)| ours == theirs)
    }
}

pub struct Stock<'a> {
    objects: &'a [Object],
    by_kind: HashMap<(&'a str, &'a str), Vec<usize>>,
    by_name: HashMap<(&'a str, &'a str, &'a str), Vec<usize>>,
    used: RefCell<HashSet<*const Object>>,
}

impl<'a> Stock<'a> {
    pub fn new(objects: &'a [Object]) -> Self {
        let (mut by_kind, mut by_name) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, it) in objects.iter().enumerate() {
            by_kind
                .entry((group_of(it.api_version()), it.kind()))
                .or_default()
                .push(index);
            by_name
                .entry((group_of(it.api_version()), it.kind(), it.name()))
                .or_default()
                .push(index);
        }
        Self {
            objects,
            by_kind,
            by_name,
            used: RefCell::default(),
        }
    }

    /// Of two in the very namespace the last counts, as when they are applied. Of two that may be, neither does.
    pub fn find(
        &self,
        group: &str,
        kind: &str,
        name: &str,
        namespace: Option<&str>,
    ) -> Option<&'a Object> {
        let named = self.by_name.get(&(group, kind, name))?.iter().copied();
        let fitting: Vec<_> = named
            .filter(|it| self.objects[*it].may_be_in(namespace))
            .collect();
        let exact = fitting
            .iter()
            .rfind(|it| self.objects[**it].namespace() == namespace);
        let index = *exact.or(fitting.first().filter(|_| fitting.len() == 1))?;
        self.mark_used(&self.objects[index]);
        Some(&self.objects[index])
    }

    pub fn all(&self, group: &str, kind: &str, namespace: Option<&str>) -> Vec<&'a Object> {
        let of_kind = self.by_kind.get(&(group, kind)).into_iter().flatten();
        of_kind
            .map(|it| &self.objects[*it])
            .filter(|it| it.may_be_in(namespace))
            .collect()
    }

    pub fn mark_used(&self, object: &Object) {
        self.used.borrow_mut().insert(object);
    }

    pub fn unused(&self) -> Vec<String> {
        let used = self.used.borrow();
        let unused = self
            .objects
            .iter()
            .filter(|it| it.peer().is_none() && !used.contains(&ptr::from_ref(*it)));
        unused
            .map(|it| clean(&format!("{}/{}", it.kind().to_lowercase(), it.name())))
            .collect()
    }
}
