//! Handles key presses. Each changes the state, and may return an [`Effect`] for the loop.

use crossterm::event::{KeyCode, KeyEvent};

use super::{
    dialog::{Dialog, Question, Subject},
    effect::Effect,
    keys::{self, Action, Mode, Motion, Operation},
    page::Page,
    state::{Pane, State},
};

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
        if matches!(mode, Mode::Typing | Mode::Naming) && self.edit(code) {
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
        let text = self.dialog.as_mut().map_or(&mut self.filter, Dialog::input);
        match code {
            KeyCode::Char(c) if !c.is_control() => {
                if text.len() < MAX_INPUT_LEN {
                    text.push(c);
                }
            }
            KeyCode::Backspace => drop(text.pop()),
            _ => return false,
        }
        if self.dialog.is_none() {
            self.sort_again();
        }
        true
    }

    fn sort_again(&mut self) {
        self.order.clear();
        self.refresh(self.now);
    }

    fn perform(&mut self, action: Action) -> Option<Effect> {
        match action {
            Action::Do(operation) => {
                let keys = self.targets(self.selected.as_ref(), operation).ok()?;
                let subject = Subject::new(&self.board, &keys, operation)?;
                if operation == Operation::Pause {
                    return Some(subject.effect(&self.board, None));
                }
                self.dialog = Some(Dialog::new(Question::Operation(subject)));
            }
            Action::RollBackAndLeave => {
                let keys = self.targets_before_leaving().ok()?;
                let mut subject = Subject::new(&self.board, &keys, Operation::Rollback)?;
                subject.then_leave = true;
                self.dialog = Some(Dialog::new(Question::Operation(subject)));
            }
            Action::Confirm => {
                // Some terminals deliver pasted text as key presses. A pasted `y` arrives before
                // the dialog is drawn, so it confirms nothing.
                let dialog = self.dialog.take_if(|dialog| dialog.drawn.get())?;
                let Question::Operation(subject) = dialog.question else {
                    return None;
                };
                self.leaving_after.clear();
                if subject.then_leave {
                    self.leave_after(subject.targets().map(|it| &it.key));
                }
                let why = Some(dialog.reason).filter(|it| !it.is_empty());
                return Some(subject.effect(&self.board, why));
            }
            Action::Explain => self.dialog.as_mut()?.typing_reason = true,
            Action::Accept => match &mut self.dialog {
                Some(dialog) => dialog.typing_reason = false,
                None => self.typing_filter = false,
            },
            Action::Quit | Action::Interrupt if !self.driven().is_empty() => {
                self.dialog = Some(Dialog::new(Question::Leave));
            }
            Action::Quit | Action::Interrupt | Action::Leave => return Some(Effect::Quit),
            Action::Move(motion) => self.move_cursor(motion),
            Action::NextPane => self.next_pane(self.pane_order()),
            Action::PreviousPane => self.next_pane(self.pane_order().rev()),
            Action::Open => match self.pane {
                _ if !self.opened => self.opened = true,
                Some(Pane::Pods) => return Some(Effect::Logs),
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

    /// Undoes the innermost thing that is open: reason, dialog, page, pane, Rollout, filter, and
    /// last the limit to what needs attention.
    fn back(&mut self) {
        match &mut self.dialog {
            Some(dialog) if dialog.typing_reason => {
                dialog.typing_reason = false;
                dialog.reason.clear();
            }
            Some(_) => self.dialog = None,
            None if self.page.is_some() => self.page = None,
            None if self.pane.is_some() => {
                self.pane = None;
                self.pod = None;
            }
            None if self.opened => self.opened = false,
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
                    .find(|(pane, _)| *pane == Pane::Pods)
                    .or(panes.last());
                self.pane = pane.map(|it| it.0);
                self.cursor = 0;
            }
        }
        self.remember_pod();
    }
}
