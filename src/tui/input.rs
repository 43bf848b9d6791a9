//! Handles key presses. Each changes the state, and may return an [`Effect`] for the loop.

use crossterm::event::{KeyCode, KeyEvent};

use super::{
    dialog::{Dialog, Extent, Question, Subject},
    effect::Effect,
    history::History,
    keys::{self, Action, Mode, Motion, Operation},
    page::Page,
    state::{Pane, State},
};
use crate::view::board::RowKey;

const PAGE_ROWS: usize = 10;
const MAX_INPUT_LEN: usize = 200;

impl Motion {
    /// The row that this motion leads to from row `at`, where `last` is the last row and `page` the
    /// rows of a page.
    pub fn from(self, at: usize, last: usize, page: usize) -> usize {
        let to = match self {
            Self::Up => at.saturating_sub(1),
            Self::Down => at + 1,
            Self::PageUp => at.saturating_sub(page),
            Self::PageDown => at + page,
            Self::First => 0,
            Self::Last => last,
        };
        to.min(last)
    }
}

impl State {
    /// Performs the first action bound to this key that works now. If none does, shows why.
    pub fn press(&mut self, event: KeyEvent) -> Option<Effect> {
        let code = keys::code(event)?;
        let mode = self.mode();
        self.notice = None;
        self.is_untouched = false;
        let is_text = match mode {
            Mode::Typing | Mode::Naming | Mode::Picking => true,
            Mode::Weighing => matches!(code, KeyCode::Char('0'..='9') | KeyCode::Backspace),
            _ => false,
        };
        if is_text && self.edit(code) {
            return None;
        }
        let mut refusal = String::new();
        for binding in keys::of_mode(mode).filter(|binding| binding.keys.contains(&code)) {
            match self.offers(binding.action) {
                Ok(()) => return self.perform(binding.action),
                Err(why) if refusal.is_empty() => refusal = why,
                Err(_) => {}
            }
        }
        if !refusal.is_empty() {
            self.notify(refusal, true);
        }
        None
    }

    /// Applies a key to the text being typed. False if it is not an editing key.
    fn edit(&mut self, code: KeyCode) -> bool {
        let text = match (&mut self.dialog, &mut self.picker) {
            (Some(dialog), _) => dialog.input(),
            (None, Some(picker)) => &mut picker.typed,
            (None, None) => &mut self.filter,
        };
        match code {
            KeyCode::Char(c) if !c.is_control() => {
                if text.len() < MAX_INPUT_LEN {
                    text.push(c);
                }
            }
            KeyCode::Backspace => drop(text.pop()),
            _ => return false,
        }
        match &mut self.picker {
            Some(picker) => picker.cursor = 0,
            None if self.dialog.is_none() => self.sort_again(),
            None => {}
        }
        true
    }

    fn sort_again(&mut self) {
        self.order.clear();
        self.refresh(self.now);
    }

    fn perform(&mut self, action: Action) -> Option<Effect> {
        match action {
            Action::Do(operation) => return self.ask_about(operation),
            Action::Nudge(points) => self.nudge(points)?,
            Action::Redo(again) => {
                self.dialog = Some(Dialog::new(Question::Redo(self.redo(again).ok()?)));
            }
            Action::History => return self.open_history(self.selected.clone()),
            Action::HistoryOfAll => return self.open_history(None),
            Action::Pick(choice) => return Some(Effect::Pick(choice)),
            Action::PodEvents => return Some(Effect::PodEvents),
            Action::Mark => {
                let key = self.selected.clone()?;
                if !self.marked.remove(&key) {
                    self.marked.insert(key);
                }
                self.move_cursor(Motion::Down);
            }
            Action::RollBackAndLeave => {
                let keys = self.targets_before_leaving().ok()?;
                let mut subject = Subject::new(&self.board, &keys, Operation::Rollback)?;
                subject.then_leave = true;
                self.dialog = Some(Dialog::new(Question::Operation(subject)));
            }
            Action::Confirm => return self.confirm(),
            Action::Explain => self.dialog.as_mut()?.typing_reason = true,
            Action::Accept if self.picker.is_some() => return self.go_to_choice(),
            Action::Accept => match &mut self.dialog {
                Some(dialog) => dialog.typing_reason = false,
                None => self.typing_filter = false,
            },
            Action::Quit | Action::Interrupt if !self.driven().is_empty() => {
                (self.picker, self.destination) = (None, None);
                self.dialog = Some(Dialog::new(Question::Leave));
            }
            Action::Quit | Action::Interrupt => return Some(Effect::Quit),
            Action::Leave => return Some(self.leave()),
            Action::Move(motion) => self.move_cursor(motion),
            Action::NextPane => self.next_pane(self.pane_order()),
            Action::PreviousPane => self.next_pane(self.pane_order().rev()),
            Action::Open => match self.pane {
                _ if !self.opened => self.opened = true,
                Some(Pane::Pods | Pane::OldPods) => return Some(Effect::Logs),
                Some(Pane::History) => return self.open_history(self.selected.clone()),
                _ => self.page = Some(Page::events(self.view()?, self.now)),
            },
            Action::Back => self.back(),
            Action::Diff => return Some(Effect::Diff),
            Action::Logs => return Some(Effect::Logs),
            Action::Yaml => return Some(Effect::Yaml),
            Action::NextContainer => self
                .page
                .as_mut()?
                .change_log(|log| log.containers.rotate_left(1)),
            Action::PreviousRun => self
                .page
                .as_mut()?
                .change_log(|log| log.previous = !log.previous),
            Action::Filter => self.typing_filter = true,
            Action::Attention => {
                self.attention_only = !self.attention_only;
                self.sort_again();
            }
            Action::Help => self.page = Some(Page::help(self.read_only().is_some())),
        }
        None
    }

    /// Only a pause of one release is done without a question.
    fn ask_about(&mut self, operation: Operation) -> Option<Effect> {
        let keys = self.chosen_targets(operation).ok()?;
        let mut subject = Subject::new(&self.board, &keys, operation)?;
        if self.has_marks() {
            subject.extent = Extent::Marked;
        } else if operation == Operation::Pause {
            return Some(subject.effect(&self.board, None, None));
        }
        self.dialog = Some(Dialog::new(Question::Operation(subject)));
        None
    }

    /// Changes the weight in its dialog, which is opened if need be.
    fn nudge(&mut self, points: i8) -> Option<()> {
        if self.dialog.is_none() {
            self.ask_about(Operation::SetWeight);
        }
        let live = self.view().map(|it| it.weight.unwrap_or(it.pod_share))?;
        let dialog = self.dialog.as_mut()?;
        let weight = dialog.weight().map_or(live, |it| it.get());
        dialog.name = weight.saturating_add_signed(points).min(100).to_string();
        Some(())
    }

    fn confirm(&mut self) -> Option<Effect> {
        // Some terminals deliver pasted text as key presses. A pasted `y` arrives before the dialog
        // is drawn, so it confirms nothing.
        let dialog = self.dialog.take_if(|dialog| dialog.drawn.get())?;
        let weight = dialog.weight();
        let why = Some(dialog.reason).filter(|it| !it.is_empty());
        let subject = match dialog.question {
            Question::Operation(subject) => subject,
            Question::Redo(redo) => {
                self.history = None;
                self.notify(format!("asking for the release of {}", redo.coming), false);
                return Some(Effect::Redo(redo, why));
            }
            Question::Leave => return None,
        };
        self.leaving_after.clear();
        if subject.then_leave {
            self.leave_after(subject.targets().map(|it| &it.key));
        }
        if subject.extent == Extent::Marked {
            self.marked.clear();
        }
        Some(subject.effect(&self.board, weight, why))
    }

    /// Of one row, or of all that the list covers.
    fn open_history(&mut self, key: Option<RowKey>) -> Option<Effect> {
        let of_row = self
            .selected
            .as_ref()
            .map(|it| it.rollout.namespace.clone());
        let namespace = match key {
            Some(_) => of_row,
            None => self.setup.namespace.clone().or(of_row),
        };
        let workload = self.view().map(|it| it.workload.clone());
        self.history = Some(History {
            context: self.context(),
            namespace: namespace.unwrap_or_default(),
            subject: key.map(|it| (it.rollout.name, workload.unwrap_or_default())),
            entries: None,
            cursor: 0,
        });
        Some(Effect::ReadHistory)
    }

    /// The releases that we carry on would stop, so that is asked about as quitting is.
    fn go_to_choice(&mut self) -> Option<Effect> {
        let contexts = self.board.contexts.iter().map(|it| it.name.clone());
        self.destination = Some(self.picker.as_ref()?.destination(contexts.collect())?);
        self.picker = None;
        if self.driven().is_empty() {
            return Some(self.leave());
        }
        self.dialog = Some(Dialog::new(Question::Leave));
        None
    }

    /// Quits, or goes where the user has asked to.
    pub fn leave(&mut self) -> Effect {
        self.dialog = None;
        self.leaving_after.clear();
        self.destination.take().map_or(Effect::Quit, Effect::Go)
    }

    /// Undoes the innermost thing that is open: reason, dialog, page, history, pane, Rollout, marks,
    /// filter, and last the limit to what needs attention.
    fn back(&mut self) {
        let has_marks = self.has_marks();
        match &mut self.dialog {
            Some(dialog) if dialog.typing_reason => {
                dialog.typing_reason = false;
                dialog.reason.clear();
            }
            Some(_) => (self.dialog, self.destination) = (None, None),
            None if self.picker.is_some() => self.picker = None,
            None if self.page.is_some() => self.page = None,
            None if self.history.is_some() => self.history = None,
            None if self.pane.is_some() => {
                self.pane = None;
                self.pod = None;
            }
            None if self.opened => self.opened = false,
            None if has_marks && !self.typing_filter => self.marked.clear(),
            None => {
                if !self.typing_filter && self.filter.is_empty() {
                    self.attention_only = false;
                }
                self.filter.clear();
                self.typing_filter = false;
                self.sort_again();
            }
        }
    }

    fn pane_order(&self) -> impl DoubleEndedIterator<Item = Pane> + use<> {
        self.panes().into_iter().map(|(pane, _)| pane)
    }

    /// Goes to the pane after the current one in `order`, and from the last to the first.
    fn next_pane(&mut self, order: impl Iterator<Item = Pane>) {
        let panes: Vec<Pane> = order.collect();
        let next = panes
            .iter()
            .position(|pane| Some(*pane) == self.pane)
            .map_or(0, |place| place + 1);
        self.opened = true;
        self.pane = panes.get(next).or(panes.first()).copied();
        self.cursor = 0;
        self.remember_pod();
    }

    /// Moves in the page, the list or the current pane. In a Rollout with no pane chosen, it
    /// chooses the pods.
    fn move_cursor(&mut self, motion: Motion) {
        if let Some(page) = &mut self.page {
            return page.scroll(motion);
        }
        if let Some(picker) = &mut self.picker {
            let last = picker.options().len().saturating_sub(1);
            picker.cursor = motion.from(picker.cursor, last, PAGE_ROWS);
            return;
        }
        if let Some(history) = &mut self.history {
            let last = history.entries().len().saturating_sub(1);
            history.cursor = motion.from(history.cursor, last, PAGE_ROWS);
            return;
        }
        if !self.opened {
            let at = self
                .order
                .iter()
                .position(|key| Some(key) == self.selected.as_ref())
                .unwrap_or(0);
            let to = motion.from(at, self.order.len().saturating_sub(1), PAGE_ROWS);
            self.selected = self.order.get(to).cloned();
            return;
        }
        let panes = self.panes();
        match panes.iter().find(|(pane, _)| Some(*pane) == self.pane) {
            Some((_, length)) => self.cursor = motion.from(self.cursor, length - 1, PAGE_ROWS),
            None => {
                let pane = panes
                    .iter()
                    .find(|(pane, _)| matches!(pane, Pane::Pods | Pane::OldPods))
                    .or(panes.last());
                self.pane = pane.map(|it| it.0);
                self.cursor = 0;
            }
        }
        self.remember_pod();
    }
}
