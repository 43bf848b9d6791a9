//! From a node to a Rollout, or to all that is wrong with it.

use std::collections::HashMap;

use serde_json::Value;
use serde_path_to_error::Segment;

use super::{
    Document, advice,
    invalid::Problem,
    labels::{check_label, check_namespace},
    node::{Content, Node, Part, field_name, field_path},
    schema::{FIELDS, LONGEST_NAME, Manifest},
};
use crate::api::{API_VERSION, KIND, check_name};

/// Each costs one more pass over the document.
const MOST_MISTAKES: usize = 20;
/// Far above any real Rollout, and low enough to keep those passes quick.
pub const MOST_VALUES: usize = 10_000;

pub fn read(node: &Node, origin: String) -> Result<Document, Vec<Problem>> {
    let mut reader = Reader {
        root: node,
        problems: Vec::new(),
    };
    if node.size() > MOST_VALUES {
        let what = format!("this Rollout has more values than the limit of {MOST_VALUES}");
        return Err(vec![Problem::new(what).at(node.line)]);
    }
    reader.repeated_keys(node, &mut Vec::new());
    // With two documents run together, the fields on show may be a Secret's.
    if !reader
        .problems
        .iter()
        .any(|it| it.field == "kind" || it.field == "apiVersion")
        && reader.header()
    {
        let document = reader
            .fields()
            .map(|Manifest { metadata, spec, .. }| Document {
                origin,
                name: metadata.name,
                namespace: metadata.namespace.filter(|it| !it.is_empty()),
                labels: metadata.labels,
                spec,
            });
        if let Some(document) = document {
            reader.rules(&document);
            if reader.problems.is_empty() {
                return Ok(document);
            }
        }
    }
    reader.problems.sort_by_key(|it| it.line);
    Err(reader.problems)
}

struct Reader<'a> {
    root: &'a Node,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn add(&mut self, path: &[Part], problem: Problem) {
        self.problems.push(
            problem
                .at(self.root.nearest(path).line)
                .field(field_name(path)),
        );
    }

    fn repeated_keys(&mut self, node: &Node, path: &mut Vec<Part>) {
        match &node.content {
            Content::Scalar(_) => {}
            Content::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    path.push(Part::Index(index));
                    self.repeated_keys(item, path);
                    path.pop();
                }
            }
            Content::Map(entries) => {
                let mut lines = HashMap::new();
                for (key, child) in entries {
                    path.push(Part::Key(key.clone()));
                    if let Some(first) = lines.insert(key, child.line) {
                        let problem = Problem::new(format!("is already set on line {first}"));
                        let problem = problem.advise(advice::repeated(path));
                        self.problems
                            .push(problem.at(child.line).field(field_name(path)));
                    }
                    self.repeated_keys(child, path);
                    path.pop();
                }
            }
        }
    }

    /// Whether the fields are worth judging as a Rollout's. A missing line is left to them, since
    /// its key may only be misspelt.
    fn header(&mut self) -> bool {
        let before = self.problems.len();
        for (key, wanted) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            let what = match (self.root.get(key), self.root.text(key)) {
                (_, Some(found)) if found != wanted => {
                    format!("{found:?} is not a Rollout's {key}")
                }
                (Some(_), None) => "is empty or not text".to_owned(),
                _ => continue,
            };
            self.add(
                &field_path(key),
                Problem::new(what).advise(format!("Write `{key}: {wanted}`.")),
            );
        }
        self.problems.len() == before
    }

    /// Serde stops at its first error. To find the rest, cut the culprit out and ask again.
    fn fields(&mut self) -> Option<Manifest> {
        let mut value = self.root.to_value();
        spoil_lists(&mut value, "");
        let mut cut: Vec<Vec<Part>> = Vec::new();
        // A field is excused if its absence is our doing, or if it is misspelt or misplaced.
        let (mut missing, mut excused) = (Vec::new(), Vec::new());
        let before = self.problems.len();
        let mut manifest = None;
        while self.problems.len() + missing.len() < before + MOST_MISTAKES {
            let error = match serde_path_to_error::deserialize::<_, Manifest>(&value) {
                Ok(found) => {
                    manifest = Some(found);
                    break;
                }
                Err(error) => error,
            };
            let path: Vec<_> = error.path().iter().map_while(part).collect();
            let written = as_written(&path, &cut);
            let (node, message) = (self.root.nearest(&written), error.inner().to_string());
            if let Some(name) = message.strip_prefix("missing field `") {
                missing.push([written.clone(), field_path(name.trim_end_matches('`'))].concat());
                excused.push(written);
            } else if message.starts_with("unknown field `")
                && let Some((Part::Key(name), parent)) = written.split_last()
            {
                let (problem, meant) = advice::unknown(parent, name);
                excused.extend(meant);
                self.add(&written, problem);
            } else if !(node.is_null() && matches!(written.last(), Some(Part::Key(_)))) {
                // A field with no value, which templates often print, counts as left out.
                self.add(&written, advice::wrong_value(&written, node, &message));
                excused.push(written);
            }
            if remove(&mut value, &path).is_none() {
                break;
            }
            cut.push(path);
        }
        for path in missing.iter().filter(|it| !excused.contains(it)) {
            self.add(path, advice::missing(path));
        }
        manifest.filter(|_| self.problems.len() == before)
    }

    fn rules(&mut self, document: &Document) {
        let mut check = |path: Vec<Part>, result: Result<(), String>| {
            if let Err(what) = result {
                self.add(&path, Problem::new(what));
            }
        };
        check(
            field_path("metadata.name"),
            check_name(&document.name, LONGEST_NAME),
        );
        check(
            field_path("metadata.namespace"),
            document
                .namespace
                .as_deref()
                .map_or(Ok(()), check_namespace),
        );
        for (key, value) in &document.labels {
            check(
                [field_path("metadata.labels"), vec![Part::Key(key.clone())]].concat(),
                check_label(key, value),
            );
        }
        for mistake in document.spec.mistakes() {
            check(field_path(&mistake.field), Err(mistake.problem));
        }
    }
}

/// Serde would fill a struct from a list, by position. Put something there that it refuses.
fn spoil_lists(value: &mut Value, place: &str) {
    match value {
        Value::Array(_) if FIELDS.iter().any(|it| it.parent == place) => {
            *value = Value::Bool(false)
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| spoil_lists(item, &format!("{place}[]"))),
        Value::Object(map) => {
            for (key, child) in map {
                spoil_lists(child, format!("{place}.{key}").trim_start_matches('.'));
            }
        }
        _ => {}
    }
}

fn part(segment: &Segment) -> Option<Part> {
    match segment {
        Segment::Seq { index } => Some(Part::Index(*index)),
        Segment::Map { key } | Segment::Enum { variant: key } => Some(Part::Key(key.clone())),
        Segment::Unknown => None,
    }
}

/// Undoes the renumbering of lists: with `steps[0]` cut out, `steps[1]` is the file's `steps[2]`.
fn as_written(path: &[Part], cut: &[Vec<Part>]) -> Vec<Part> {
    let mut path = path.to_vec();
    for gone in cut.iter().rev() {
        if let [list @ .., Part::Index(gone)] = gone.as_slice()
            && path.starts_with(list)
            && let Some(Part::Index(index)) = path.get_mut(list.len())
            && *index >= *gone
        {
            *index += 1;
        }
    }
    path
}

fn remove(value: &mut Value, path: &[Part]) -> Option<Value> {
    match (path, value) {
        ([Part::Key(key)], Value::Object(map)) => map.remove(key),
        ([Part::Index(index)], Value::Array(list)) => {
            (*index < list.len()).then(|| list.remove(*index))
        }
        ([Part::Key(key), rest @ ..], Value::Object(map)) => remove(map.get_mut(key)?, rest),
        ([Part::Index(index), rest @ ..], Value::Array(list)) => {
            remove(list.get_mut(*index)?, rest)
        }
        _ => None,
    }
}
