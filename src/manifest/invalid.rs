//! Mistakes in files, and how they print.

use std::fmt;

use crate::text::clean;

const MOST_SHOWN: usize = 50;
/// Longer parts of a message quote a runaway key or value.
const LONGEST: usize = 400;

/// One mistake in a file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Problem {
    pub line: Option<u64>,
    /// Such as `spec.steps[1].weight`, or empty.
    pub field: String,
    pub what: String,
    pub advice: Option<String>,
}

impl Problem {
    pub fn new(what: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            ..Self::default()
        }
    }

    pub fn at(self, line: u64) -> Self {
        Self {
            line: Some(line),
            ..self
        }
    }

    pub fn field(self, field: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            ..self
        }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self {
            advice: Some(advice.into()),
            ..self
        }
    }
}

/// Every mistake in the input, each with the name of its file. It prints as it is, over several lines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Invalid(pub(super) Vec<(String, Problem)>);

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (file, problem) in self.0.iter().take(MOST_SHOWN) {
            let place = problem
                .line
                .map_or(file.clone(), |line| format!("{file}:{line}"));
            let parts = [&place, &problem.field, &problem.what].map(|it| printable(it));
            lines.push(
                parts
                    .into_iter()
                    .filter(|it| !it.is_empty())
                    .collect::<Vec<_>>()
                    .join(": "),
            );
            lines.extend(
                problem
                    .advice
                    .iter()
                    .map(|advice| format!("  {}", printable(advice))),
            );
        }
        if self.0.len() > MOST_SHOWN {
            lines.push(format!("and {} more", self.0.len() - MOST_SHOWN));
        }
        f.write_str(&lines.join("\n"))
    }
}

/// Cuts the middle out of a long text, since its end holds the line number or the reason.
fn printable(text: &str) -> String {
    if text.len() <= LONGEST {
        return clean(text);
    }
    let head = &text[..text.floor_char_boundary(LONGEST / 2)];
    let tail = &text[text.floor_char_boundary(text.len() - LONGEST / 2)..];
    clean(&format!("{head}…{tail}"))
}
