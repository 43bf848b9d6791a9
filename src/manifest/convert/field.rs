//! Reading a peer's document so that every field is accounted for.

use std::{cell::RefCell, collections::HashSet, ptr};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::stock::Object;
use crate::{
    api::{Span, check_name},
    manifest::{
        invalid::Problem,
        node::{Content, Node},
        rollout::MOST_VALUES,
    },
};

/// A problem, and the name of its file.
pub type Flaw = (String, Problem);

/// What one translation has done with each node.
#[derive(Default)]
pub struct Ledger {
    /// Looked into. Their children are accounted for one by one.
    opened: RefCell<HashSet<*const Node>>,
    /// Accounted for, with all that they hold.
    taken: RefCell<HashSet<*const Node>>,
    losses: RefCell<Vec<Flaw>>,
}

impl Ledger {
    /// The top of a document. Call [`Field::audit`] on it once it has been read.
    pub fn open<'a>(&'a self, object: &'a Object) -> Result<Field<'a>, Flaw> {
        let Object { file, node } = object;
        self.opened.borrow_mut().insert(node);
        let root = Field {
            ledger: self,
            file,
            node: Some(node),
            line: node.line,
            path: String::new(),
        };
        if node.size() > MOST_VALUES {
            return Err(root.flaw(format!(
                "this document has more values than the limit of {MOST_VALUES}"
            )));
        }
        root.ignore(&["apiVersion", "kind", "status"]);
        Ok(root)
    }

    pub fn count(&self) -> usize {
        self.losses.borrow().len()
    }

    /// In the order of the files. A template that is used twice reports its losses once.
    pub fn losses(&self) -> Vec<Flaw> {
        let mut losses = self.losses.borrow().clone();
        losses.sort_by_cached_key(|(file, it)| {
            (file.clone(), it.line, it.field.clone(), it.what.clone())
        });
        losses.dedup();
        losses
    }
}

/// A place in a document, which may be empty.
#[derive(Clone)]
pub struct Field<'a> {
    pub ledger: &'a Ledger,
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

    fn below(&self, key: &str) -> String {
        if self.path.is_empty() {
            key.to_owned()
        } else {
            format!("{}.{key}", self.path)
        }
    }

    fn opened(self) -> Self {
        self.ledger
            .opened
            .borrow_mut()
            .extend(self.node.map(ptr::from_ref));
        self
    }

    pub fn get(&self, key: &str) -> Self {
        self.child(self.node.and_then(|it| it.get(key)), self.below(key))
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

    /// For what is known to be harmless to leave out.
    pub fn skip(&self) {
        self.ledger
            .taken
            .borrow_mut()
            .extend(self.node.map(ptr::from_ref));
    }

    pub fn ignore(&self, keys: &[&str]) {
        keys.iter().for_each(|key| self.get(key).skip());
    }

    /// For what is carried over as it is.
    pub fn take(&self) -> Option<Value> {
        self.skip();
        self.node.map(Node::to_value)
    }

    /// A value of the wrong shape is a loss.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let read = serde_json::from_value(self.take()?);
        read.map_err(|error| self.lose(format!("cannot be read: {error}")))
            .ok()
    }

    /// As in the peers, an empty text counts as left out.
    pub fn text(&self) -> Option<String> {
        self.read::<String>().filter(|it| !it.is_empty())
    }

    pub fn is_true(&self) -> bool {
        self.read() == Some(true)
    }

    /// Argo takes `3` and `"3"` alike.
    pub fn integer(&self) -> Option<i32> {
        let value = self.take()?;
        let number = value
            .as_str()
            .map_or_else(|| value.to_string().parse(), str::parse);
        number.map_err(|_| self.lose("is not a whole number")).ok()
    }

    /// Zero counts as left out.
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

    /// An object's name. It ends up in commands, so nothing else will do.
    pub fn name(&self) -> Result<String, Flaw> {
        let value = self.take().ok_or_else(|| self.flaw("is missing"))?;
        let name = value.as_str().ok_or_else(|| self.flaw("is not text"))?;
        check_name(name, 253)
            .map(|()| name.to_owned())
            .map_err(|problem| self.flaw(problem))
    }

    pub fn optional_name(&self) -> Result<Option<String>, Flaw> {
        if self.take().is_none_or(|it| it == "") {
            Ok(None)
        } else {
            self.name().map(Some)
        }
    }

    pub fn flaw(&self, why: impl Into<String>) -> Flaw {
        (
            self.file.to_owned(),
            Problem::new(why).at(self.line).field(&*self.path),
        )
    }

    pub fn lose(&self, why: impl Into<String>) {
        self.or_lose::<()>(Err(self.flaw(why)));
    }

    /// What it holds is still accounted for one by one.
    pub fn lose_in_part(&self, why: &str) {
        self.ledger.losses.borrow_mut().push(self.flaw(why));
    }

    pub fn lose_if_set(&self, why: &str) {
        if self.exists() {
            self.lose(why);
        }
    }

    /// Gives up the whole field for a flaw in some part of it.
    pub fn or_lose<T>(&self, result: Result<T, Flaw>) -> Option<T> {
        let lose = |flaw| {
            self.skip();
            self.ledger.losses.borrow_mut().push(flaw);
        };
        result.map_err(lose).ok()
    }

    /// Loses whatever nobody has taken in here.
    pub fn audit(&self) {
        let Some(node) = self
            .node
            .filter(|it| !self.ledger.taken.borrow().contains(&ptr::from_ref(*it)))
        else {
            return;
        };
        if !self.ledger.opened.borrow().contains(&ptr::from_ref(node)) {
            return self.lose("has no equivalent, or is unknown");
        }
        match &node.content {
            Content::Scalar(_) => self.lose("has a value that does not fit here"),
            Content::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.child(Some(item), format!("{}[{index}]", self.path))
                        .audit();
                }
            }
            Content::Map(entries) => {
                let mut seen = HashSet::new();
                for (key, child) in entries.iter().rev() {
                    let child = self.child(Some(child), self.below(key));
                    if seen.insert(key) {
                        child.audit()
                    } else {
                        child.lose("is set again further down")
                    }
                }
            }
        }
        self.skip();
    }
}
