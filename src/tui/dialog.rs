//! Dialogs. Each asks about the revision and step that were on screen when it was opened.

use std::cell::Cell;

use super::{
    effect::Effect,
    keys::{Mode, Operation},
};
use crate::{
    api::{Pace, Revision},
    driver::fleet::Key,
    engine::requests::Command,
    view::View,
};

/// What a dialog asks to confirm, and the state of the release that the user saw. If that state
/// changes, the dialog is closed and nothing is done.
pub struct Subject {
    pub operation: Operation,
    pub key: Key,
    pub revision: Revision,
    pub step: usize,
    /// Set only for an approval: which visit to the gate it approves.
    pub visit: Option<u64>,
    /// Quit when the release of this number has ended.
    pub then_leave: Option<u64>,
}

impl Subject {
    /// None if there is no revision to act on. Only taking over needs none.
    pub fn new(key: Key, view: &View, operation: Operation) -> Option<Self> {
        let revision = view
            .revision
            .clone()
            .or((operation == Operation::TakeOver).then(Revision::default))?;
        let visit = match &view.gate {
            Some(gate) if operation == Operation::Approve => Some(gate.visit),
            _ => None,
        };
        Some(Self {
            operation,
            key,
            revision,
            step: view.step,
            visit,
            then_leave: None,
        })
    }

    /// Whether `view` still shows the same revision, step and visit.
    pub fn is_current(&self, view: &View) -> bool {
        Self::new(self.key.clone(), view, self.operation).is_some_and(|now| {
            (&now.revision, now.step, now.visit) == (&self.revision, self.step, self.visit)
        })
    }

    /// What confirming does. `why` is the user's reason.
    pub fn effect(self, why: Option<String>) -> Effect {
        let Self { key, revision, .. } = self;
        let command = match self.operation {
            // Visits count from 1, so the default approves nothing.
            Operation::Approve => Command::Approve {
                revision,
                visit: self.visit.unwrap_or_default(),
            },
            Operation::Promote => Command::Release {
                revision,
                pace: Pace::Full,
            },
            Operation::Rollback => Command::Rollback { revision },
            Operation::Pause => Command::Pause,
            Operation::Continue => Command::Continue,
            Operation::TakeOver => return Effect::TakeOver(key),
        };
        Effect::Ask { key, command, why }
    }
}

pub enum Question {
    Operation(Subject),
    /// Whether to quit while we drive a release.
    Leave,
}

/// An open question, and what has been typed into it.
pub struct Dialog {
    pub question: Question,
    /// The Rollout's name, as far as it has been typed.
    pub name: String,
    pub reason: String,
    /// Typing goes to `reason`, and not to `name`.
    pub typing_reason: bool,
    /// Set by drawing. A dialog cannot be confirmed before it has been on screen.
    pub drawn: Cell<bool>,
}

impl Dialog {
    pub fn new(question: Question) -> Self {
        Self {
            question,
            name: String::new(),
            reason: String::new(),
            typing_reason: false,
            drawn: Cell::new(false),
        }
    }

    pub fn mode(&self) -> Mode {
        match &self.question {
            Question::Leave => Mode::Leave,
            Question::Operation(it)
                if it.operation == Operation::Promote && self.name != it.key.name =>
            {
                Mode::Naming
            }
            Question::Operation(_) if self.typing_reason => Mode::Typing,
            Question::Operation(_) => Mode::Confirm,
        }
    }

    pub fn takes_reason(&self) -> bool {
        matches!(&self.question, Question::Operation(it) if it.operation != Operation::TakeOver)
    }

    /// The text that typing goes to.
    pub fn input(&mut self) -> &mut String {
        if self.typing_reason {
            &mut self.reason
        } else {
            &mut self.name
        }
    }
}
