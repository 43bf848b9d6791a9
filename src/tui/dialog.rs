//! Questions. Each is about the revision and step that were on show when it was opened.

use std::cell::Cell;

use super::{
    input::Effect,
    keys::{Deed, Mode},
};
use crate::{
    api::{Pace, Revision},
    driver::fleet::Key,
    engine::requests::Command,
    view::View,
};

pub struct Subject {
    pub deed: Deed,
    pub key: Key,
    pub revision: Revision,
    pub step: usize,
    pub visit: Option<u64>,
    /// Quit when the release of this number has ended.
    pub then_leave: Option<u64>,
}

impl Subject {
    pub fn new(key: Key, view: &View, deed: Deed) -> Option<Self> {
        let revision = view
            .revision
            .clone()
            .or((deed == Deed::TakeOver).then(Revision::default))?;
        let visit = view
            .gate
            .as_ref()
            .filter(|_| deed == Deed::Approve)
            .map(|gate| gate.visit);
        Some(Self {
            deed,
            key,
            revision,
            step: view.step,
            visit,
            then_leave: None,
        })
    }

    pub fn is_current(&self, view: &View) -> bool {
        Self::new(self.key.clone(), view, self.deed).is_some_and(|now| {
            (&now.revision, now.step, now.visit) == (&self.revision, self.step, self.visit)
        })
    }

    pub fn effect(self, why: Option<String>) -> Effect {
        let Self { key, revision, .. } = self;
        let command = match self.deed {
            // Visits count from 1, so the default approves nothing.
            Deed::Approve => Command::Approve {
                revision,
                visit: self.visit.unwrap_or_default(),
            },
            Deed::Promote => Command::Release {
                revision,
                pace: Pace::Full,
            },
            Deed::Rollback => Command::Rollback { revision },
            Deed::Pause => Command::Pause,
            Deed::Continue => Command::Continue,
            Deed::TakeOver => return Effect::TakeOver(key),
        };
        Effect::Ask { key, command, why }
    }
}

pub enum Question {
    Deed(Subject),
    Leave,
}

pub struct Dialog {
    pub question: Question,
    /// The Rollout's name, as far as it has been typed.
    pub name: String,
    pub reason: String,
    pub explaining: bool,
    pub drawn: Cell<bool>,
}

impl Dialog {
    pub fn new(question: Question) -> Self {
        Self {
            question,
            name: String::new(),
            reason: String::new(),
            explaining: false,
            drawn: Cell::new(false),
        }
    }

    pub fn mode(&self) -> Mode {
        match &self.question {
            Question::Leave => Mode::Leave,
            Question::Deed(it) if it.deed == Deed::Promote && self.name != it.key.name => {
                Mode::Naming
            }
            Question::Deed(_) if self.explaining => Mode::Typing,
            Question::Deed(_) => Mode::Confirm,
        }
    }

    pub fn takes_reason(&self) -> bool {
        matches!(&self.question, Question::Deed(it) if it.deed != Deed::TakeOver)
    }

    pub fn input(&mut self) -> &mut String {
        if self.explaining {
            &mut self.reason
        } else {
            &mut self.name
        }
    }
}
