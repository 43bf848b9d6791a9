//! What a key does to the state, and what it leaves for the loop to do.

use crossterm::event::{KeyCode, KeyEvent};

use super::{
    dialog::{Dialog, Question, Subject},
    keys::{self, Action, Deed, Mode, Motion},
    page::Page,
    state::{Pane, State},
};
use crate::{driver::fleet::Key, engine::requests::Command};

const PAGE_ROWS: usize = 10;
const LONGEST_INPUT: usize = 200;

#[derive(Debug, PartialEq)]
pub enum Effect {
    Ask {
        key: Key,
        command: Command,
        why: Option<String>,
    },
    TakeOver(Key),
    Diff,
    Yaml,
    Logs,
    Quit,
}

impl Motion {
    /// Where it leads from `at`, among places up to `last`.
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
    pub fn press(&mut self, event: KeyEvent) -> Option<Effect> {
        let (code, mode) = (keys::code(event)?, self.mode());
        self.notice = None;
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
            self.tell(refusal, true);
        }
        None
    }

    /// False if the key is not for the text being typed.
    fn edit(&mut self, code: KeyCode) -> bool {
        let text = self.dialog.as_mut().map_or(&mut self.filter, Dialog::input);
        match code {
            KeyCode::Char(c) if !c.is_control() => {
                text.extend((text.len() < LONGEST_INPUT).then_some(c))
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
        self.settle(self.now);
    }

    fn perform(&mut self, action: Action) -> Option<Effect> {
        match action {
            Action::Do(deed) => {
                let subject = Subject::new(self.selected.clone()?, self.view()?, deed)?;
                if deed == Deed::Pause {
                    return Some(subject.effect(None));
                }
                self.dialog = Some(Dialog::new(Question::Deed(subject)));
            }
            Action::RollBackAndLeave => {
                let (key, view) = self.driven().pop()?;
                let then_leave = view.release.as_ref().map(|it| it.number);
                let subject = Subject {
                    then_leave,
                    ..Subject::new(key.clone(), view, Deed::Rollback)?
                };
                self.dialog = Some(Dialog::new(Question::Deed(subject)));
            }
            Action::Confirm => {
                // Where a terminal does not mark pasted text, it still arrives before the question is drawn.
                let dialog = self.dialog.take_if(|dialog| dialog.drawn.get())?;
                let Question::Deed(subject) = dialog.question else {
                    return None;
                };
                self.leaving_after = subject
                    .then_leave
                    .map(|number| (subject.key.clone(), number));
                return Some(subject.effect(Some(dialog.reason).filter(|it| !it.is_empty())));
            }
            Action::Explain => self.dialog.as_mut()?.explaining = true,
            Action::Accept => match &mut self.dialog {
                Some(dialog) => dialog.explaining = false,
                None => self.typing_filter = false,
            },
            Action::Quit | Action::Interrupt if !self.driven().is_empty() => {
                self.dialog = Some(Dialog::new(Question::Leave));
            }
            Action::Quit | Action::Interrupt | Action::Leave => return Some(Effect::Quit),
            Action::Move(motion) => self.go(motion),
            Action::NextPane | Action::PreviousPane => self.change_pane(action == Action::NextPane),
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

    fn back(&mut self) {
        match &mut self.dialog {
            Some(dialog) if dialog.explaining => {
                (dialog.explaining, dialog.reason) = (false, String::new())
            }
            Some(_) => self.dialog = None,
            None if self.page.is_some() => self.page = None,
            None if self.pane.is_some() => (self.pane, self.pod) = (None, None),
            None if self.opened => self.opened = false,
            None => {
                self.attention_only &= self.typing_filter || !self.filter.is_empty();
                (self.filter, self.typing_filter) = (String::new(), false);
                self.sort_again();
            }
        }
    }

    fn change_pane(&mut self, forward: bool) {
        let mut panes: Vec<Pane> = self.panes().into_iter().map(|(pane, _)| pane).collect();
        if !forward {
            panes.reverse();
        }
        let next = panes
            .iter()
            .position(|pane| Some(*pane) == self.pane)
            .map_or(0, |place| place + 1);
        (self.opened, self.pane, self.cursor) =
            (true, panes.get(next).or(panes.first()).copied(), 0);
        self.note_pod();
    }

    fn go(&mut self, motion: Motion) {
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
                (self.pane, self.cursor) = (pane.map(|it| it.0), 0);
            }
        }
        self.note_pod();
    }
}
