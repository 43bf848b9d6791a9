//! A parsed document that remembers its lines and its repeated keys.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use serde_saphyr::Spanned;

/// A YAML value, with its line.
#[derive(Clone, Debug)]
pub struct Node {
    /// For the value of a field, the line of its key.
    pub line: u64,
    pub content: Content,
}

/// A map is a list of entries, so that a repeated key can be reported.
#[derive(Clone, Debug)]
pub enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

/// One part of the path to a node.
#[derive(Clone, Debug, PartialEq)]
pub enum PathPart {
    Key(String),
    Index(usize),
}

/// Such as `spec.steps[1].weight`.
pub fn field_name(path: &[PathPart]) -> String {
    let name: String = path
        .iter()
        .map(|part| match part {
            PathPart::Key(key) => format!(".{key}"),
            PathPart::Index(index) => format!("[{index}]"),
        })
        .collect();
    name.strip_prefix('.').unwrap_or(&name).to_owned()
}

/// The reverse of [`field_name`], for keys with no dots in them.
pub fn field_path(name: &str) -> Vec<PathPart> {
    let part = |text: &str| match text.strip_suffix(']').and_then(|it| it.parse().ok()) {
        Some(index) => PathPart::Index(index),
        None => PathPart::Key(text.to_owned()),
    };
    name.split(['.', '[']).map(part).collect()
}

impl Node {
    /// Converts `value`, giving the same line to everything in it.
    pub fn on_line(value: Value, line: u64) -> Self {
        let child = |value| Self::on_line(value, line);
        let content = match value {
            Value::Array(items) => Content::List(items.into_iter().map(child).collect()),
            Value::Object(map) => {
                Content::Map(map.into_iter().map(|(key, it)| (key, child(it))).collect())
            }
            scalar => Content::Scalar(scalar),
        };
        Self { line, content }
    }

    /// If the key is repeated, the last one counts, as in kubectl.
    pub fn get(&self, key: &str) -> Option<&Node> {
        match &self.content {
            Content::Map(entries) => entries
                .iter()
                .rfind(|(name, _)| name == key)
                .map(|(_, node)| node),
            _ => None,
        }
    }

    /// The string under `key`, unless it is empty.
    pub fn text(&self, key: &str) -> Option<&str> {
        match &self.get(key)?.content {
            Content::Scalar(value) => value.as_str().filter(|it| !it.is_empty()),
            _ => None,
        }
    }

    /// The node at `path`, or else its nearest ancestor.
    pub fn nearest(&self, path: &[PathPart]) -> &Node {
        let child = match (path.first(), &self.content) {
            (Some(PathPart::Key(key)), _) => self.get(key),
            (Some(PathPart::Index(index)), Content::List(items)) => items.get(*index),
            _ => None,
        };
        child.map_or(self, |child| child.nearest(&path[1..]))
    }

    /// How many values it holds, itself included.
    pub fn size(&self) -> usize {
        1 + match &self.content {
            Content::Scalar(_) => 0,
            Content::List(items) => items.iter().map(Self::size).sum(),
            Content::Map(entries) => entries.iter().map(|(_, it)| it.size()).sum(),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Scalar(Value::Null))
    }

    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Map(entries) => entries
                .iter()
                .map(|(key, node)| (key.clone(), node.to_value()))
                .collect(),
        }
    }

    /// Adds `lines` to the line of this node and of everything in it.
    pub fn move_down(&mut self, lines: u64) {
        self.line += lines;
        match &mut self.content {
            Content::Scalar(_) => {}
            Content::List(items) => items.iter_mut().for_each(|node| node.move_down(lines)),
            Content::Map(entries) => entries
                .iter_mut()
                .for_each(|(_, node)| node.move_down(lines)),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Content>::deserialize(deserializer)?;
        Ok(Self {
            line: spanned.defined.line(),
            content: spanned.value,
        })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Content, E> {
            Ok(Content::Scalar(value.into()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    visit_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<Node>()? {
            let name = match key.content {
                Content::Scalar(Value::String(name)) => name,
                Content::Scalar(other) => other.to_string(),
                _ => return Err(de::Error::custom("a list or a map cannot be a key")),
            };
            entries.push((
                name,
                Node {
                    line: key.line,
                    content: map.next_value()?,
                },
            ));
        }
        Ok(Content::Map(entries))
    }
}
