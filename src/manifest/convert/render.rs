//! Prints conversions as YAML. Losses, notes and the cut-over go into comments.

use std::fmt::Write;

use serde_json::Value;

use super::{Conversion, Converted, cutover::id, instruction::Command};
use crate::{
    manifest::{Invalid, yaml},
    text::clean,
};

const WIDTH: usize = 108;

impl Converted {
    /// `invocation` is the command that gives this output. The cut-over's commands repeat it with
    /// `--only`.
    pub fn render(&self, invocation: &str) -> String {
        let each = self
            .conversions
            .iter()
            .map(|it| it.comments(invocation) + &stream(&it.objects));
        each.collect::<Vec<_>>().join("---\n")
    }

    /// Only the objects with these ids, in this order and with no comments.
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
            &format!("From the {} {name} at {origin}.", self.tool.resource()),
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
        for (index, step) in self.cutover.iter().enumerate() {
            lines.extend(wrap(&format!("{}. ", index + 1), &step.what));
            lines.extend(step.commands.iter().map(|it| match it {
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

/// Wraps `text` at [`WIDTH`]. It never breaks before a `$`, or text quoted from the input could
/// pass for a command.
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

/// YAML if that is safe to print and reads back the same, and else JSON with escapes, which is YAML
/// too.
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
