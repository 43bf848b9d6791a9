//! Reads another tool's document, and tracks which fields were handled.
//!
//! A field that cannot be carried over is a *loss*. A translation records one with [`Field::lose`],
//! and [`Field::lose_unread`] records one for each field that it never handled.

use std::{cell::RefCell, collections::HashSet, ptr};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::input_index::RawDocument;
use crate::{
    api::{Span, check_name},
    manifest::{
        node::{Content, Node},
        problem::{FileProblem, Problem},
        rollout::MAX_VALUES,
    },
};

/// Which nodes one translation has handled, by address, and what it has lost.
#[derive(Default)]
pub struct Tracker {
    /// Nodes that were looked up. Each of their children must still be handled.
    opened: RefCell<HashSet<*const Node>>,
    /// Nodes that were carried over, ignored or lost, with all their children.
    handled: RefCell<HashSet<*const Node>>,
    losses: RefCell<Vec<FileProblem>>,
}

impl Tracker {
    /// The root of a document. Call [`Field::lose_unread`] on it once it has been read.
    pub fn open<'a>(&'a self, object: &'a RawDocument) -> Result<Field<'a>, FileProblem> {
        let RawDocument { file, node } = object;
        self.opened.borrow_mut().insert(node);
        let root = Field {
            tracker: self,
            file,
            node: Some(node),
            line: node.line,
            path: String::new(),
        };
        if node.size() > MAX_VALUES {
            return Err(root.problem(format!(
                "this document has more values than the limit of {MAX_VALUES}"
            )));
        }
        root.ignore(&["apiVersion", "kind", "status"]);
        Ok(root)
    }

    pub fn loss_count(&self) -> usize {
        self.losses.borrow().len()
    }

    /// Sorted by file and line. A template that is used twice reports its losses once.
    pub fn losses(&self) -> Vec<FileProblem> {
        let mut losses = self.losses.borrow().clone();
        losses.sort_by_cached_key(|(file, it)| {
            (file.clone(), it.line, it.field.clone(), it.what.clone())
        });
        losses.dedup();
        losses
    }
}

/// A field of a document, which may be absent. A null counts as absent. Reading its value marks it
/// as handled.
#[derive(Clone)]
pub struct Field<'a> {
    pub tracker: &'a Tracker,
    file: &'a str,
    node: Option<&'a Node>,
    line: u64,
    path: String,
}

impl<'a> Field<'a> {
    fn child(&self, node: Option<&'a Node>, path: String) -> Self {
        let line = node.map_or(self.line, |it| it.line);
        Self {
            node: node.filter(|it| !it.is_null()),
            line,
            path,
            ..*self
        }
    }

    fn child_path(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.to_owned()
        } else {
            format!("{}.{key}", self.path)
        }
    }

    fn opened(self) -> Self {
        self.tracker
            .opened
            .borrow_mut()
            .extend(self.node.map(ptr::from_ref));
        self
    }

    pub fn get(&self, key: &str) -> Self {
        self.child(self.node.and_then(|it| it.get(key)), self.child_path(key))
            .opened()
    }

    pub fn items(&self) -> Vec<Self> {
        let Some(Content::List(items)) = self.node.map(|it| &it.content) else {
            return Vec::new();
        };
        let item = |(index, it)| {
            self.child(Some(it), format!("{}[{index}]", self.path))
                .opened()
        };
        items
            .iter()
            .enumerate()
            .map(item)
            .filter(Self::exists)
            .collect()
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let Some(Content::Map(entries)) = self.node.map(|it| &it.content) else {
            return Vec::new();
        };
        entries
            .iter()
            .map(|(key, _)| (&**key, self.get(key)))
            .collect()
    }

    pub fn exists(&self) -> bool {
        self.node.is_some()
    }

    pub fn origin(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    /// Marks the field as handled, with all its children.
    pub fn mark_handled(&self) {
        self.tracker
            .handled
            .borrow_mut()
            .extend(self.node.map(ptr::from_ref));
    }

    /// For children that are harmless to leave out.
    pub fn ignore(&self, keys: &[&str]) {
        keys.iter().for_each(|key| self.get(key).mark_handled());
    }

    /// The raw value, to carry over as it is.
    pub fn take(&self) -> Option<Value> {
        self.mark_handled();
        self.node.map(Node::to_value)
    }

    /// The value as a `T`. A value of another shape is a loss.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let read = serde_json::from_value(self.take()?);
        read.map_err(|error| self.lose(format!("cannot be read: {error}")))
            .ok()
    }

    /// An empty string counts as absent, as it does in the other tools.
    pub fn text(&self) -> Option<String> {
        self.read::<String>().filter(|it| !it.is_empty())
    }

    pub fn is_true(&self) -> bool {
        self.read() == Some(true)
    }

    /// Accepts both `3` and `"3"`, as Argo does.
    pub fn integer(&self) -> Option<i32> {
        let value = self.take()?;
        let number = value
            .as_str()
            .map_or_else(|| value.to_string().parse(), str::parse);
        number.map_err(|_| self.lose("is not a whole number")).ok()
    }

    /// Zero counts as absent, and a negative number is a loss.
    pub fn positive(&self) -> Option<u32> {
        let number = u32::try_from(self.integer()?).map_err(|_| self.lose("is negative"));
        number.ok().filter(|it| *it > 0)
    }

    /// Seconds, or a duration with a unit.
    pub fn duration(&self) -> Option<Span> {
        let value = self.take()?;
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        let unit = if text.ends_with(|it: char| it.is_ascii_digit()) {
            "s"
        } else {
            ""
        };
        format!("{text}{unit}")
            .parse()
            .map_err(|problem: String| self.lose(problem))
            .ok()
    }

    /// An object's name. It goes into the cut-over's shell commands, so an invalid one is an error.
    pub fn name(&self) -> Result<String, FileProblem> {
        let value = self.take().ok_or_else(|| self.problem("is missing"))?;
        let name = value.as_str().ok_or_else(|| self.problem("is not text"))?;
        check_name(name, 253)
            .map(|()| name.to_owned())
            .map_err(|problem| self.problem(problem))
    }

    pub fn optional_name(&self) -> Result<Option<String>, FileProblem> {
        if self.take().is_none_or(|it| it == "") {
            Ok(None)
        } else {
            self.name().map(Some)
        }
    }

    /// A problem located at this field. It is not recorded as a loss.
    pub fn problem(&self, why: impl Into<String>) -> FileProblem {
        (
            self.file.to_owned(),
            Problem::new(why).at(self.line).field(&*self.path),
        )
    }

    /// Records the whole field as a loss.
    pub fn lose(&self, why: impl Into<String>) {
        self.or_lose::<()>(Err(self.problem(why)));
    }

    /// Records a loss, but leaves the field's children to be handled one by one.
    pub fn lose_in_part(&self, why: &str) {
        self.tracker.losses.borrow_mut().push(self.problem(why));
    }

    pub fn lose_if_set(&self, why: &str) {
        if self.exists() {
            self.lose(why);
        }
    }

    /// If `result` is an error, records it as a loss and gives up the whole field.
    pub fn or_lose<T>(&self, result: Result<T, FileProblem>) -> Option<T> {
        let lose = |problem| {
            self.mark_handled();
            self.tracker.losses.borrow_mut().push(problem);
        };
        result.map_err(lose).ok()
    }

    /// Records a loss for everything in this field that has not been handled.
    pub fn lose_unread(&self) {
        let Some(node) = self
            .node
            .filter(|it| !self.tracker.handled.borrow().contains(&ptr::from_ref(*it)))
        else {
            return;
        };
        if !self.tracker.opened.borrow().contains(&ptr::from_ref(node)) {
            return self.lose("has no equivalent, or is unknown");
        }
        match &node.content {
            Content::Scalar(_) => self.lose("has a value that does not fit here"),
            Content::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.child(Some(item), format!("{}[{index}]", self.path))
                        .lose_unread();
                }
            }
            Content::Map(entries) => {
                let mut seen = HashSet::new();
                for (key, child) in entries.iter().rev() {
                    let child = self.child(Some(child), self.child_path(key));
                    if seen.insert(key) {
                        child.lose_unread()
                    } else {
                        child.lose("is set again further down")
                    }
                }
            }
        }
        self.mark_handled();
    }
}
