//! Dialogs. Each asks about the revision and step that were on screen when it was opened.

use std::cell::Cell;

use super::{
    effect::Effect,
    keys::{Mode, Operation},
    redo::Redo,
};
use crate::{
    api::{Pace, Percent, Revision, Time},
    engine::requests::{Command, weights::Change},
    text::counted,
    view::{
        View,
        board::{Board, RowKey},
    },
};

/// A Rollout to act on, and the state of its release that the user saw.
#[derive(PartialEq)]
pub struct Target {
    pub key: RowKey,
    pub revision: Revision,
    pub step: usize,
    /// Set only for an approval: which visit to the gate it approves.
    visit: Option<u64>,
    /// Set for an approval of a release that is held at a weight, and for going back a step.
    change: Option<Change>,
    /// When the freeze began that is on show.
    freeze: Option<Time>,
}

impl Target {
    /// None if there is no revision to act on. Only taking over needs none.
    fn new(board: &Board, key: &RowKey, operation: Operation) -> Option<Self> {
        let view: &View = board.rows.get(key)?.view.as_ref().ok()?;
        let revision = view
            .revision
            .clone()
            .or((operation == Operation::TakeOver).then(Revision::default))?;
        let visit = match &view.gate {
            Some(gate) if operation == Operation::Approve => Some(gate.visit),
            _ => None,
        };
        let release = view.release.as_ref();
        let percent = |weight: u8| Percent::share(weight.into(), 100);
        let change = match (operation, release.and_then(|it| it.held.as_ref())) {
            (Operation::Approve, Some(held)) => Some(Change::Promote(held.weight.map(percent))),
            (Operation::StepBack, _) => Some(Change::BackTo(release?.previous_step)),
            _ => None,
        };
        let freeze = view
            .freeze
            .as_ref()
            .filter(|_| operation == Operation::IgnoreFreeze);
        Some(Self {
            change,
            freeze: freeze.and_then(|it| it.since),
            key: key.clone(),
            revision,
            step: view.step,
            visit,
        })
    }

    /// None for taking over, which asks nothing of a driver.
    fn command(&self, operation: Operation, weight: Option<Percent>) -> Option<Command> {
        let revision = self.revision.clone();
        if let Some(change) = self.change.or(weight.map(Change::Set)) {
            return Some(Command::Weight { revision, change });
        }
        Some(match operation {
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
            Operation::IgnoreFreeze => Command::IgnoreFreeze {
                revision,
                freeze: self.freeze,
            },
            Operation::SetWeight | Operation::StepBack | Operation::TakeOver => return None,
        })
    }
}

/// What an operation applies to.
#[derive(Clone, Debug, PartialEq)]
pub enum Extent {
    Rollout,
    Group(String),
    /// With its number.
    Wave(u32),
    /// The marked rows, and the rest of their groups and waves.
    Marked,
}

/// What a dialog asks to confirm. If a target's state changes, the dialog is closed and nothing is
/// done.
pub struct Subject {
    pub operation: Operation,
    pub extent: Extent,
    /// The one whose consequences are spelled out.
    pub first: Target,
    /// The rest of its group or wave that the operation works on.
    pub others: Vec<Target>,
    /// The revision of each row of the release, targets or not.
    revisions: Vec<Option<Revision>>,
    /// Quit when these releases have ended.
    pub then_leave: bool,
}

impl Subject {
    pub fn new(board: &Board, keys: &[RowKey], operation: Operation) -> Option<Self> {
        let mut targets = keys
            .iter()
            .filter_map(|key| Target::new(board, key, operation));
        let first = targets.next()?;
        let others: Vec<Target> = targets.collect();
        let row = board.rows.get(&first.key)?;
        // These reach the fellows by themselves, even those that are not on this screen.
        let spreads = matches!(
            operation,
            Operation::Approve | Operation::Promote | Operation::Rollback
        );
        let extent = match (row.wave(), &row.group) {
            _ if !spreads && others.is_empty() => Extent::Rollout,
            (Some(wave), _) => Extent::Wave(wave.number),
            (None, Some(group)) => Extent::Group(group.clone()),
            (None, None) => Extent::Rollout,
        };
        Some(Self {
            operation,
            extent,
            revisions: revisions(board, &first.key),
            first,
            others,
            then_leave: false,
        })
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        [&self.first].into_iter().chain(&self.others)
    }

    /// Whether the board still shows the same revisions, steps and visits.
    pub fn is_current(&self, board: &Board) -> bool {
        let is_same =
            |it: &Target| Target::new(board, &it.key, self.operation).as_ref() == Some(it);
        let are_fellows_same =
            self.others.iter().all(is_same) && revisions(board, &self.first.key) == self.revisions;
        // A fellow that moves on must not keep a person from rolling back.
        is_same(&self.first) && (self.operation == Operation::Rollback || are_fellows_same)
    }

    /// What has to be typed for a full promotion.
    pub fn name(&self) -> &str {
        match &self.extent {
            Extent::Group(name) => name,
            _ => &self.first.key.rollout.name,
        }
    }

    /// What confirming does. `why` is the user's reason.
    pub fn effect(&self, board: &Board, weight: Option<Percent>, why: Option<String>) -> Effect {
        let done = match self.operation {
            Operation::Approve if self.extent == Extent::Marked => "approved",
            Operation::Approve if self.first.change.is_some() => "going on",
            Operation::SetWeight => {
                &format!("setting the weight to {}", weight.unwrap_or_default())
            }
            Operation::StepBack => "going back a step",
            Operation::IgnoreFreeze => "going on in spite of the freeze",
            // Name the step, as the next gate may be on screen before this notice fades.
            Operation::Approve => &format!("step {} approved", self.first.step),
            Operation::Promote => "promoting fully",
            Operation::Rollback if self.then_leave => "rolling back, then quitting",
            Operation::Rollback => "rolling back",
            Operation::Pause => "paused; p continues",
            Operation::Continue => "continuing",
            Operation::TakeOver => {
                return Effect::TakeOver(self.targets().map(|it| it.key.clone()).collect());
            }
        };
        let place = board.on_context(&self.first.key);
        let done = match &self.extent {
            Extent::Rollout => format!("{}{place}: {done}", self.name()),
            Extent::Group(name) => format!("group {name}{place}: {done}"),
            Extent::Wave(number) => format!("wave {number}: {done}"),
            Extent::Marked => format!("{}: {done}", counted(self.targets().count(), "Rollout")),
        };
        // The fellows copy an approval, and a second one would race with that.
        let (mut commands, mut approved) = (Vec::new(), Vec::new());
        for target in self.targets() {
            if self.operation == Operation::Approve {
                if approved.contains(&target.key) {
                    continue;
                }
                approved.extend(board.release_of(&target.key));
            }
            let command = target.command(self.operation, weight);
            commands.extend(command.map(|it| (target.key.clone(), it)));
        }
        Effect::Ask {
            commands,
            why,
            done,
        }
    }
}

fn revisions(board: &Board, key: &RowKey) -> Vec<Option<Revision>> {
    let revision = |key: &RowKey| board.rows.get(key)?.view.as_ref().ok()?.revision.clone();
    board.release_of(key).iter().map(revision).collect()
}

pub enum Question {
    Operation(Subject),
    Redo(Redo),
    /// Whether to quit, or to look somewhere else, while we drive a release.
    Leave,
}

/// An open question, and what has been typed into it.
pub struct Dialog {
    pub question: Question,
    /// The Rollout's or the group's name, or the weight, as far as it has been typed.
    pub name: String,
    pub reason: String,
    /// Typing goes to `reason`, and not to `name`.
    pub typing_reason: bool,
    /// Set by drawing. A dialog cannot be confirmed before it has been on screen.
    pub drawn: Cell<bool>,
}

impl Dialog {
    pub fn new(question: Question) -> Self {
        let needs_reason =
            matches!(&question, Question::Operation(it) if it.operation == Operation::IgnoreFreeze);
        Self {
            question,
            name: String::new(),
            reason: String::new(),
            typing_reason: needs_reason,
            drawn: Cell::new(false),
        }
    }

    pub fn mode(&self) -> Mode {
        match &self.question {
            Question::Leave => Mode::Leave,
            Question::Operation(it)
                if it.operation == Operation::Promote && self.name != it.name() =>
            {
                Mode::Naming
            }
            _ if self.typing_reason => Mode::Typing,
            _ if self.operation() == Some(Operation::SetWeight) => Mode::Weighing,
            _ => Mode::Confirm,
        }
    }

    pub fn operation(&self) -> Option<Operation> {
        match &self.question {
            Question::Operation(subject) => Some(subject.operation),
            Question::Redo(_) | Question::Leave => None,
        }
    }

    pub fn takes_reason(&self) -> bool {
        !matches!(self.question, Question::Leave) && self.operation() != Some(Operation::TakeOver)
    }

    /// None unless it asks for one, and a valid one has been typed.
    pub fn weight(&self) -> Option<Percent> {
        let asks = self.operation() == Some(Operation::SetWeight);
        asks.then(|| self.name.parse().ok()).flatten()
    }

    /// Whether all that it needs has been typed.
    pub fn is_complete(&self) -> bool {
        match self.operation() {
            Some(Operation::SetWeight) => self.weight().is_some(),
            Some(Operation::IgnoreFreeze) => !self.reason.trim().is_empty(),
            _ => true,
        }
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
