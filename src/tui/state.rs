//! What the dashboard knows and shows, and what can be done in that state.

use std::{collections::BTreeSet, time::Duration};

use chrono::TimeDelta;

use super::{
    dialog::{Dialog, Question},
    history::History,
    host::{Destination, Setup},
    keys::Mode,
    meter::Metered,
    page::Page,
    picker::Picker,
    samples::Samples,
};
use crate::{
    api::Time,
    driver::fleet::Rights,
    text,
    view::{
        Focus, PodView, View,
        board::{Board, Row, RowKey},
    },
};

const NOTICE_TIME: TimeDelta = TimeDelta::seconds(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pane {
    Batches,
    Chart,
    Pods,
    OldPods,
    Routes,
    Checks,
    History,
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
    pub samples: Samples,
    pub marked: BTreeSet<RowKey>,
    pub history: Option<History>,
    pub picker: Option<Picker>,
    /// Where to go in place of quitting, once the question about the releases in flight is settled.
    pub destination: Option<Destination>,
    pub page: Option<Page>,
    pub dialog: Option<Dialog>,
    pub notice: Option<Notice>,
    /// Quit once these releases, by Rollout and number, have been rolled back.
    pub leaving_after: Vec<(RowKey, u64)>,
    /// An undo, a retry or a restart has been confirmed, and is not recorded yet.
    pub is_redoing: bool,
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
            samples: Samples::default(),
            marked: BTreeSet::new(),
            history: None,
            picker: None,
            destination: None,
            page: None,
            dialog: None,
            notice: None,
            leaving_after: Vec::new(),
            is_redoing: false,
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
        let view = self.view()?;
        let first = || view.pods.first().or(view.stable_pods.first());
        self.pods_of_pane().get(self.cursor).or_else(first)
    }

    /// Empty unless the cursor is in a pane of pods.
    fn pods_of_pane(&self) -> &[PodView] {
        match (self.view(), self.pane) {
            (Some(view), Some(Pane::Pods)) => &view.pods,
            (Some(view), Some(Pane::OldPods)) => &view.stable_pods,
            _ => &[],
        }
    }

    /// Whether the keys act on marked rows. They do only where those are on show.
    pub fn has_marks(&self) -> bool {
        !self.opened && !self.marked.is_empty()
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
            _ if self.picker.is_some() => Mode::Picking,
            (None, Some(page)) if page.log.is_some() => Mode::Logs,
            (None, Some(_)) => Mode::Page,
            _ if self.history.is_some() => Mode::History,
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
        let last = view.last_release.as_ref();
        let has_chart =
            view.release.is_some() || last.is_some_and(|it| !it.audit.weights.is_empty());
        let all = [
            (Pane::Batches, view.batches.len()),
            (Pane::Chart, usize::from(has_chart)),
            (Pane::Routes, view.routes.len()),
            (Pane::Checks, view.checks.len()),
            (Pane::Pods, view.pods.len()),
            (Pane::OldPods, view.stable_pods.len()),
            (Pane::History, view.history.len()),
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

    /// How long the screen stays as it is, if nothing happens. None is for ever.
    pub fn next_tick(&self) -> Option<Duration> {
        if self.counts_time() {
            let past = u64::from(self.now.timestamp_subsec_millis() % 1000);
            return Some(Duration::from_millis(1000 - past));
        }
        let views = || self.board.rows.values().flat_map(|row| &row.view);
        let listed = views().filter(|_| self.mode() == Mode::List);
        let ages = listed.filter_map(|view| Some(text::until_older(view.changed_at()?, self.now)));
        let freezes = self.board.contexts.iter().flat_map(|it| &it.freezes);
        let ends = freezes.filter_map(|(_, freeze)| freeze.until);
        let ends = ends.chain(views().filter_map(|view| view.freeze.as_ref()?.until));
        ages.chain(ends.filter_map(|end| (end - self.now).to_std().ok()))
            .min()
    }

    /// Whether anything on the screen counts seconds.
    pub fn counts_time(&self) -> bool {
        let counts = |view: &View| view.gate.is_some() || view.lost_driver.is_some();
        self.notice.is_some()
            || self.row().is_some_and(Row::in_flight)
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
        let mut pods = self.pods_of_pane().iter();
        let followed = pods.position(|pod| Some(&pod.name) == self.pod.as_ref());
        self.cursor = followed.unwrap_or(self.cursor).min(length.unwrap_or(1) - 1);
        self.remember_pod();
        // A row that a filter hides must not be acted on.
        self.marked.retain(|key| self.order.contains(key));
        self.take_samples();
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

    fn take_samples(&mut self) {
        self.samples.follow(&self.board, self.now);
        let number = self
            .view()
            .and_then(|view| Some(view.release.as_ref()?.number));
        if let (Some(key), Some(number), Metered::Figures(measured)) =
            (&self.selected, number, &self.metered)
        {
            self.samples.add(key, number, measured, self.now);
        }
    }

    /// A dialog must not stay open once its answer would apply to something else than it shows.
    fn check_dialog(&self) -> Result<(), String> {
        match self.dialog.as_ref().map(|dialog| &dialog.question) {
            Some(Question::Operation(subject)) if subject.is_current(&self.board) => {
                self.allows(&subject.first.key, subject.operation)
            }
            Some(Question::Operation(_)) => Err(String::new()),
            Some(Question::Redo(redo)) => self.view_at_rest(&redo.key).map(drop),
            Some(Question::Leave) | None => Ok(()),
        }
    }

    pub fn remember_pod(&mut self) {
        let pod = self.pods_of_pane().get(self.cursor);
        self.pod = pod.map(|pod| pod.name.clone());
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
        let shown: BTreeSet<&RowKey> = self.order.iter().collect();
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
            self.notify(text::clean(&gone), false);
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

    /// Whether the rollback or the release that we stayed for is over.
    pub fn may_leave(&self) -> bool {
        let is_over = |(key, number): &(RowKey, u64)| {
            let Some(row) = self.board.rows.get(key).filter(|row| !row.gone) else {
                return true;
            };
            let view = row.view.as_ref().ok();
            let last = view.and_then(|view| view.last_release.as_ref());
            !row.recalling && last.is_some_and(|last| last.number >= *number)
        };
        // What the user was asked about before leaving has ended meanwhile.
        let is_moot = self.mode() == Mode::Leave && self.driven().is_empty();
        is_moot || (!self.leaving_after.is_empty() && self.leaving_after.iter().all(is_over))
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
