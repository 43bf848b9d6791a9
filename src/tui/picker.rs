//! Choosing a namespace or a context, by typing a part of its name.

use super::host::Destination;
use crate::api::check_name;

pub const ALL_NAMESPACES: &str = "(all namespaces)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Namespace,
    Context,
}

pub struct Picker {
    pub choice: Choice,
    pub known: Vec<String>,
    pub typed: String,
    pub cursor: usize,
}

impl Picker {
    pub fn new(choice: Choice, known: Vec<String>) -> Self {
        Self {
            choice,
            known,
            typed: String::new(),
            cursor: 0,
        }
    }

    /// An exact match comes first. Most users may not list namespaces, so any name can be typed.
    pub fn options(&self) -> Vec<&str> {
        let typed = self.typed.to_lowercase();
        let known = self.known.iter().map(String::as_str);
        let mut options: Vec<&str> = known
            .filter(|it| it.to_lowercase().contains(&typed))
            .collect();
        options.sort_by_key(|it| *it != self.typed);
        if self.choice == Choice::Namespace
            && check_name(&self.typed, 63).is_ok()
            && !options.contains(&&*self.typed)
        {
            options.push(&self.typed);
        }
        options
    }

    /// `contexts` are those on show. None if nothing matches.
    pub fn destination(&self, contexts: Vec<String>) -> Option<Destination> {
        let chosen = *self.options().get(self.cursor)?;
        Some(match self.choice {
            Choice::Context => Destination {
                contexts: vec![chosen.to_owned()],
                namespace: None,
            },
            Choice::Namespace => Destination {
                contexts,
                namespace: Some(if chosen == ALL_NAMESPACES { "" } else { chosen }.to_owned()),
            },
        })
    }
}
