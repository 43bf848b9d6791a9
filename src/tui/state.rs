//! What the dashboard knows and shows, and what can be done in that state.

use chrono::TimeDelta;

use super::{
    dialog::{Dialog, Question},
    keys::{Action, Mode, Operation},
    meter::Metered,
    page::Page,
};
use crate::{
    api::{Phase, Time},
    driver::fleet::Rights,
    view::{
        Focus, PodView, View,
        board::{Board, Row, RowKey},
    },
};

const NOTICE_TIME: TimeDelta = TimeDelta::seconds(6);

/// What the command line has asked for.
#[derive(Clone, Debug)]
pub struct Setup {
    /// What the list covers, in words. None when one Rollout is watched.
    pub scope: Option<String>,
    pub read_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pane {
    Batches,
    Pods,
    Routes,
    Checks,
    Events,
}

/// A line that is shown for a few seconds.
pub struct Notice {
    pub text: String,
    pub bad: bool,
    until: Time,
}

pub struct State {
    pub setup: Setup,
    pub board: Board,
    pub now: Time,
    /// The list as it is shown. Only a change of filter sorts it again.
    pub order: Vec<RowKey>,
    pub filter: String,
    pub typing_filter: bool,
    pub attention_only: bool,
    pub selected: Option<RowKey>,
    /// The selected Rollout has the screen to itself.
    pub opened: bool,
    pub pane: Option<Pane>,
    /// The row within `pane`.
    pub cursor: usize,
    /// The name of the pod under the cursor. The cursor follows it when the pods are sorted anew.
    pub pod: Option<String>,
    /// Of the selected release.
    pub metered: Metered,
    pub page: Option<Page>,
    pub dialog: Option<Dialog>,
    pub notice: Option<Notice>,
    /// Quit once these releases, by Rollout and number, have been rolled back.
    pub leaving_after: Vec<(RowKey, u64)>,
    /// No key has been pressed yet.
    pub is_untouched: bool,
    /// How many contexts had connected at the last refresh.
    connected: usize,
}

impl State {
    pub fn new(setup: Setup, board: Board, now: Time) -> Self {
        Self {
            opened: setup.scope.is_none(),
            setup,
            board,
            now,
            order: Vec::new(),
            filter: String::new(),
            typing_filter: false,
            attention_only: false,
            selected: None,
            pane: None,
            cursor: 0,
            pod: None,
            metered: Metered::default(),
            page: None,
            dialog: None,
            notice: None,
            leaving_after: Vec::new(),
            is_untouched: true,
            connected: 0,
        }
    }

    pub fn row(&self) -> Option<&Row> {
        self.board.rows.get(self.selected.as_ref()?)
    }

    pub fn view(&self) -> Option<&View> {
        self.row()?.view.as_ref().ok()
    }

    /// The pod under the cursor, or else the first, since failing pods are sorted first.
    pub fn pod(&self) -> Option<&PodView> {
        self.view()?.pods.get(if self.pane == Some(Pane::Pods) {
            self.cursor
        } else {
            0
        })
    }

    /// The place of the selected row's context, or else of the first.
    pub fn context(&self) -> usize {
        self.selected.as_ref().map_or(0, |key| key.context)
    }

    /// Since when the selected row may be out of date, and why.
    pub fn stale(&self) -> Option<&(Time, String)> {
        match &self.selected {
            Some(key) => self.board.stale(key),
            None => self.stale_list(),
        }
    }

    /// The same for the whole list. With `--contexts` there is no such thing, only stale rows.
    pub fn stale_list(&self) -> Option<&(Time, String)> {
        match &self.board.contexts[..] {
            [only] if !self.board.shows_contexts => only.stale.as_ref(),
            _ => None,
        }
    }

    /// Why nothing can be changed from here.
    pub fn read_only(&self) -> Option<String> {
        match self.row().map(|row| &row.rights) {
            _ if self.setup.read_only => Some("started with --read-only".to_owned()),
            Some(Rights::Lacking(what)) => Some(what.clone()),
            _ => None,
        }
    }

    pub fn mode(&self) -> Mode {
        match (&self.dialog, &self.page) {
            (Some(dialog), _) => dialog.mode(),
            (None, Some(page)) if page.log.is_some() => Mode::Logs,
            (None, Some(_)) => Mode::Page,
            _ if self.typing_filter => Mode::Typing,
            _ if self.opened => Mode::Detail,
            _ => Mode::List,
        }
    }

    /// The panes that have something in them, with their lengths.
    pub fn panes(&self) -> Vec<(Pane, usize)> {
        let Some(view) = self.view() else {
            return Vec::new();
        };
        let all = [
            (Pane::Batches, view.batches.len()),
            (Pane::Pods, view.pods.len()),
            (Pane::Routes, view.routes.len()),
            (Pane::Checks, view.checks.len()),
            (Pane::Events, view.events.len()),
        ];
        all.into_iter().filter(|(_, length)| *length > 0).collect()
    }

    /// The releases that would freeze if we quit.
    pub fn driven(&self) -> Vec<(&RowKey, &View)> {
        let rows = self
            .board
            .rows
            .iter()
            .filter(|(_, row)| row.ours && row.in_flight());
        let views = rows.filter_map(|(key, row)| Some((key, row.view.as_ref().ok()?)));
        views
            .filter(|(_, view)| view.driver.as_ref().is_none_or(|it| it.is_me))
            .collect()
    }

    /// Whether anything on the screen changes with time alone.
    pub fn counts_time(&self) -> bool {
        let counts = |view: &View| view.gate.is_some() || view.lost_driver.is_some();
        self.notice.is_some()
            || self.stale().is_some()
            || self.board.contexts.iter().any(|it| it.stale.is_some())
            || self.board.ages()
            || self
                .board
                .rows
                .values()
                .any(|row| row.view.as_ref().is_ok_and(counts))
    }

    pub fn notify(&mut self, text: impl Into<String>, bad: bool) {
        self.notice = Some(Notice {
            text: text.into(),
            bad,
            until: self.now + NOTICE_TIME,
        });
    }

    /// The error says why the action does not work now. It is empty if that is not worth a notice.
    pub fn offers(&self, action: Action) -> Result<(), String> {
        let view = self.view();
        let is_fully_read = self.row().is_some_and(|row| row.fully_read);
        let log = self.page.as_ref().and_then(|page| page.log.as_ref());
        let (works, why) = match action {
            Action::Do(operation) => {
                return self.targets(self.selected.as_ref(), operation).map(drop);
            }
            Action::RollBackAndLeave => return self.targets_before_leaving().map(drop),
            Action::Diff => (
                is_fully_read && view.and_then(compared).is_some(),
                "there is no change to compare",
            ),
            Action::Logs => (
                self.pod().is_some(),
                "there are no new pods to show logs of",
            ),
            Action::Yaml => (view.is_some(), ""),
            Action::Open if self.opened => {
                (matches!(self.pane, Some(Pane::Pods | Pane::Events)), "")
            }
            Action::Open | Action::NextPane | Action::PreviousPane => (self.selected.is_some(), ""),
            Action::Back => match self.mode() {
                Mode::List => (self.attention_only || !self.filter.is_empty(), ""),
                Mode::Detail => (self.pane.is_some() || self.setup.scope.is_some(), ""),
                _ => (true, ""),
            },
            Action::NextContainer => (log.is_some_and(|it| it.containers.len() > 1), ""),
            Action::Explain => (self.dialog.as_ref().is_some_and(Dialog::takes_reason), ""),
            _ => (true, ""),
        };
        if works { Ok(()) } else { Err(why.to_owned()) }
    }

    /// The rows that an operation on this row acts on: those of its release that it works on now.
    /// If there are none, the error says why, as for [`Self::offers`].
    pub fn targets(
        &self,
        key: Option<&RowKey>,
        operation: Operation,
    ) -> Result<Vec<RowKey>, String> {
        let key = key.ok_or("")?;
        let own = self.allows(key, operation);
        if matches!(operation, Operation::Pause | Operation::Continue) {
            // They share a key, so the row decides which of the two it means. And a pause asks no
            // question, so it reaches only what the user has named.
            own.clone()?;
            if !matches!(self.board.focus, Focus::Group(_)) {
                return Ok(vec![key.clone()]);
            }
        }
        // What a stale row refuses must not get through by way of a fellow.
        if operation != Operation::Rollback && self.board.stale(key).is_some() {
            own.clone()?;
        }
        let mut keys = self.board.release_of(key);
        keys.retain(|key| self.allows(key, operation).is_ok());
        if keys.is_empty() {
            own?;
        }
        Ok(keys)
    }

    /// What to roll back before quitting. That is offered if all that we drive is one release.
    pub fn targets_before_leaving(&self) -> Result<Vec<RowKey>, String> {
        let driven = self.driven();
        let (first, _) = driven.first().ok_or("")?;
        let release = self.board.release_of(first);
        if driven.iter().any(|(key, _)| !release.contains(key)) {
            return Err(String::new());
        }
        self.targets(Some(first), Operation::Rollback)
    }

    /// As [`Self::offers`], for an operation on one row alone.
    fn allows(&self, key: &RowKey, operation: Operation) -> Result<(), String> {
        let row = self.board.rows.get(key).filter(|row| !row.gone).ok_or("")?;
        let view = row.view.as_ref().map_err(|_| "its record cannot be read")?;
        match &row.rights {
            _ if self.setup.read_only => {
                return Err("read-only: started with --read-only".to_owned());
            }
            Rights::ToGoBack(_) if matches!(operation, Operation::Rollback | Operation::Pause) => {}
            Rights::Lacking(what) | Rights::ToGoBack(what) => {
                return Err(format!("read-only: {what}"));
            }
            _ => {}
        }
        let controls = view.controls;
        let why = match operation {
            Operation::Rollback if row.recalling || view.phase == Phase::RollingBack => {
                "it is rolling back already"
            }
            Operation::Rollback if !controls.roll_back => {
                "no release is in flight; `kubectl rollouts undo` releases an earlier revision"
            }
            Operation::Pause if controls.resume => "",
            Operation::Pause if !controls.pause => "there is nothing that a pause would stop",
            // These two are safe whatever has happened since the screen was drawn.
            Operation::Rollback | Operation::Pause => return Ok(()),
            Operation::Continue if !controls.resume => "",
            _ if self.board.stale(key).is_some() => {
                "not while the screen is STALE: the release may have moved on"
            }
            _ if !row.fully_read => "its pods and routes are still being read",
            Operation::Approve | Operation::Promote if controls.resume => {
                "the release is stopped; p continues it"
            }
            Operation::Approve if !controls.approve => "no gate is waiting",
            Operation::Promote if !controls.promote => "no step is left to skip",
            Operation::TakeOver => match &view.driver {
                Some(driver) if driver.is_me => "you are driving already",
                None if row.ours && view.lost_driver.is_none() => "you are driving already",
                None if !view.unattended
                    && view.release.is_none()
                    && view.phase != Phase::Initial =>
                {
                    "there is nothing to drive"
                }
                _ => return Ok(()),
            },
            _ => return Ok(()),
        };
        Err(why.to_owned())
    }

    /// Brings the list, the cursor and any dialog in line with the board.
    pub fn refresh(&mut self, now: Time) {
        self.now = now;
        self.notice.take_if(|notice| notice.until <= now);
        self.sort_in_new_contexts();
        self.arrange();
        let length = self
            .panes()
            .into_iter()
            .find(|(pane, _)| Some(*pane) == self.pane)
            .map(|it| it.1);
        self.pane = self.pane.filter(|_| length.is_some());
        let pods = self.view().map_or(&[][..], |view| &view.pods);
        let followed = pods
            .iter()
            .position(|pod| Some(&pod.name) == self.pod.as_ref());
        self.cursor = followed.unwrap_or(self.cursor).min(length.unwrap_or(1) - 1);
        self.remember_pod();
        if let Err(why) = self.check_dialog() {
            self.dialog = None;
            let why = if why.is_empty() {
                "the release has moved on"
            } else {
                &why
            };
            self.notify(format!("nothing was done: {why}"), true);
        }
    }

    /// A dialog must not stay open once its answer would apply to something else than it shows.
    fn check_dialog(&self) -> Result<(), String> {
        let question = self.dialog.as_ref().map(|dialog| &dialog.question);
        let Some(Question::Operation(subject)) = question else {
            return Ok(());
        };
        if !subject.is_current(&self.board) {
            return Err(String::new());
        }
        self.allows(&subject.first.key, subject.operation)
    }

    pub fn remember_pod(&mut self) {
        self.pod = match self.pane {
            Some(Pane::Pods) => self.pod().map(|pod| pod.name.clone()),
            _ => None,
        };
    }

    /// Contexts answer in any order, which must decide neither the list's order nor where the
    /// cursor starts.
    fn sort_in_new_contexts(&mut self) {
        let contexts = self.board.contexts.iter();
        let connected = contexts.filter(|it| it.user.is_some()).count();
        if connected != self.connected && self.board.shows_contexts {
            self.order.clear();
            if self.is_untouched {
                self.selected = None;
            }
        }
        self.connected = connected;
    }

    /// Drops rows that no longer belong and adds new ones at the end, so that none changes places.
    fn arrange(&mut self) {
        let filter = self.filter.to_lowercase();
        let belongs = |key: &RowKey, row: &Row| {
            let about = |view: &View| format!("{} {} {}", view.phase, view.workload, view.images);
            let text = || {
                let about = row.view.as_ref().map(about).unwrap_or_default();
                let group = row.group.as_deref().unwrap_or_default();
                let context = self.board.on_context(key);
                format!("{} {about} {group}{context}", key.rollout).to_lowercase()
            };
            // With no list, the fellows of the one Rollout cannot be selected.
            (row.is_named || self.setup.scope.is_some())
                && (!self.attention_only || row.needs_attention())
                && (filter.is_empty() || text().contains(&filter))
        };
        let position = self
            .order
            .iter()
            .position(|key| Some(key) == self.selected.as_ref());
        let rows = &self.board.rows;
        self.order.retain(|key| {
            rows.get(key)
                .is_some_and(|row| Some(key) == self.selected.as_ref() || belongs(key, row))
        });
        let shown: std::collections::BTreeSet<&RowKey> = self.order.iter().collect();
        let mut new: Vec<_> = rows
            .iter()
            .filter(|(key, row)| !shown.contains(key) && belongs(key, row))
            .collect();
        new.sort_by_key(|(_, row)| (!row.needs_attention(), !row.in_flight()));
        self.order
            .extend(new.into_iter().map(|(key, _)| key.clone()));
        let most_urgent = self.order.first().cloned();
        // The members of a group and the contexts of waves have an order of their own.
        if self.board.focus != Focus::All {
            self.order.sort();
        }

        if self
            .selected
            .as_ref()
            .is_some_and(|key| self.order.contains(key))
        {
            return;
        }
        if let Some(key) = self.selected.take().filter(|key| !rows.contains_key(key)) {
            self.opened = self.setup.scope.is_none();
            self.pane = None;
            let gone = format!("{}{} is gone", key.rollout, self.board.on_context(&key));
            self.notify(crate::text::clean(&gone), false);
        }
        self.selected = match position {
            Some(position) => self.order.get(position).or(self.order.last()).cloned(),
            None => most_urgent,
        };
    }

    /// Has the dashboard quit when the releases that these rows have now are over.
    pub fn leave_after<'a>(&mut self, keys: impl Iterator<Item = &'a RowKey>) {
        let number = |key: &RowKey| {
            let view = self.board.rows.get(key)?.view.as_ref().ok()?;
            Some((key.clone(), view.release.as_ref()?.number))
        };
        self.leaving_after = keys.filter_map(number).collect();
    }

    /// Whether the rollback that we stayed for is over.
    pub fn may_leave(&self) -> bool {
        let is_over = |(key, number): &(RowKey, u64)| {
            let Some(row) = self.board.rows.get(key).filter(|row| !row.gone) else {
                return true;
            };
            let view = row.view.as_ref().ok();
            let last = view.and_then(|view| view.last_release.as_ref());
            !row.recalling && last.is_some_and(|last| last.number >= *number)
        };
        !self.leaving_after.is_empty() && self.leaving_after.iter().all(is_over)
    }
}

/// The revisions of a diff: the change in flight or held, or else the last release.
pub fn compared(view: &View) -> Option<[&crate::api::Revision; 2]> {
    match (&view.stable_revision, &view.revision) {
        (Some(old), Some(new)) if old != new => Some([old, new]),
        _ => view
            .last_release
            .as_ref()
            .map(|last| [&last.from, &last.revision]),
    }
}
