//! From conversions to YAML, with the rest as comments.

use std::fmt::Write;

use serde_json::Value;

use super::{
    Conversion, Converted,
    order::{Command, id},
};
use crate::{
    manifest::{Invalid, yaml},
    text::clean,
};

const WIDTH: usize = 108;

impl Converted {
    /// `invocation` is the command that gives this output, for the cut-over to run again with `--only`.
    pub fn render(&self, invocation: &str) -> String {
        let each = self
            .conversions
            .iter()
            .map(|it| it.comments(invocation) + &stream(&it.objects));
        each.collect::<Vec<_>>().join("---\n")
    }

    /// These objects in this order, with no comments.
    pub fn render_only(&self, ids: &[String]) -> Result<String, String> {
        let objects = || self.conversions.iter().flat_map(|it| &it.objects);
        let find = |wanted: &String| {
            objects()
                .find(|it| id(it) == *wanted)
                .cloned()
                .ok_or_else(|| {
                    format!(
                        "{wanted:?} is not one of: {}",
                        objects().map(id).collect::<Vec<_>>().join(", ")
                    )
                })
        };
        Ok(stream(
            &ids.iter().map(find).collect::<Result<Vec<_>, _>>()?,
        ))
    }
}

impl Conversion {
    fn comments(&self, invocation: &str) -> String {
        let (name, origin) = (&self.rollout.name, &self.rollout.origin);
        let mut lines = wrap(
            "",
            &format!("From the {} {name} at {origin}.", self.peer.resource()),
        );
        if !self.losses.is_empty() {
            lines.extend(
                ["", "NOT CARRIED OVER. Manual gates stand in for these:"].map(str::to_owned),
            );
            for loss in &self.losses {
                lines.extend(wrap("- ", &Invalid(vec![loss.clone()]).to_string()));
            }
        }
        if !self.notes.is_empty() {
            lines.extend(["", "Notes:"].map(str::to_owned));
            lines.extend(self.notes.iter().flat_map(|it| wrap("- ", it)));
        }
        let heading =
            "Cut over in this order, and do not apply this file whole. Stop if a command fails.";
        lines.extend(["", heading].map(str::to_owned));
        for (index, stage) in self.order.iter().enumerate() {
            lines.extend(wrap(&format!("{}. ", index + 1), &stage.what));
            lines.extend(stage.commands.iter().map(|it| match it {
                Command::Shell(line) => format!("   $ {line}"),
                Command::Pipe(ids, to) => {
                    format!("   $ {invocation} --only {} | {to}", ids.join(","))
                }
            }));
        }
        lines
            .iter()
            .map(|it| format!("# {}", printable(it)).trim_end().to_owned() + "\n")
            .collect()
    }
}

/// One line that neither a terminal nor a YAML parser acts on.
fn printable(text: &str) -> String {
    clean(text).replace(['\u{feff}', '\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// No line begins with the `$` that marks a command, whatever the text quotes.
fn wrap(bullet: &str, text: &str) -> Vec<String> {
    let (mut lines, mut line) = (Vec::new(), bullet.to_owned());
    for word in printable(text).split_whitespace() {
        if line.len() > bullet.len() && line.len() + word.len() > WIDTH && !word.starts_with('$') {
            lines.push(std::mem::replace(&mut line, " ".repeat(bullet.len())));
        }
        line += word;
        line += " ";
    }
    lines.push(line);
    lines
}

fn stream(objects: &[Value]) -> String {
    objects
        .iter()
        .map(document)
        .collect::<Vec<_>>()
        .join("---\n")
}

/// YAML if that is safe to print and reads back the same, and else JSON with escapes, which is YAML too.
fn document(object: &Value) -> String {
    let is_faithful = |text: &String| {
        text.split('\n').all(|line| printable(line) == line)
            && yaml::parse(text)
                .is_ok_and(|read| matches!(&read[..], [only] if only.to_value() == *object))
    };
    serde_saphyr::to_string(object)
        .ok()
        .filter(is_faithful)
        .unwrap_or_else(|| {
            let mut text = String::new();
            for letter in format!("{object:#}\n").chars() {
                if letter == '\n' || printable(&letter.to_string()).starts_with(letter) {
                    text.push(letter);
                } else {
                    write!(text, "\\u{:04x}", u32::from(letter)).ok();
                }
            }
            text
        })
}
