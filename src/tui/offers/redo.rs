//! Undo, retry and restart: which release each is about, and whether it works now.

use super::REDOING;
use crate::{
    api::{Outcome, PastRelease, Phase, Revision},
    driver::fleet::Rights,
    tui::{
        redo::{Again, Redo, RedoKind},
        state::State,
    },
    view::{Focus, View, board::RowKey},
};

fn is_out(past: &PastRelease) -> bool {
    matches!(past.outcome, Outcome::Completed | Outcome::Bypassed)
}

/// The revision that a release has left running, and what to call it.
fn left_running(past: &PastRelease) -> (Revision, String) {
    if is_out(past) {
        (past.revision.clone(), past.title())
    } else {
        (past.from.clone(), past.old_title())
    }
}

/// Whether it only took back a release whose rollback came too late. To undo it would bring that back.
fn is_recall(view: &View, past: &PastRelease) -> bool {
    let mut before = view.history.iter().filter(|it| it.number < past.number);
    let arrival = before.find(|it| it.revision == past.from);
    arrival.is_some_and(|it| it.outcome == Outcome::RolledBack)
}

/// The release that a key means outside the history view.
fn latest(view: &View, again: Again) -> Option<&PastRelease> {
    let mut history = view.history.iter();
    match again {
        Again::Undo | Again::UndoFully => {
            let is_stable = |it: &PastRelease| Some(&it.revision) == view.stable_revision.as_ref();
            history.find(|it| is_out(it) && is_stable(it) && !is_recall(view, it))
        }
        Again::Retry | Again::Restart => history.next(),
    }
}

impl State {
    /// The error says why not, as for [`Self::offers`].
    pub fn redo(&self, again: Again) -> Result<Redo, String> {
        let entry = self.history.as_ref().map(|it| Some((it, it.selected()?)));
        let key = match entry {
            Some(entry) => entry.map(|(history, entry)| history.key_of(entry)),
            None => self.selected.clone(),
        };
        let (key, entry) = (key.ok_or("")?, entry.flatten());
        let view = self.view_at_rest(&key)?;
        let past = match (entry, view) {
            (Some((_, entry)), _) => Some(&entry.release),
            (None, Some(view)) => latest(view, again),
            (None, None) => return Err("its Rollout is gone; h shows its releases".to_owned()),
        };
        let (stable, running) = match (view, entry) {
            (Some(view), _) => (
                view.stable_revision.clone().ok_or("")?,
                view.stable_images.clone(),
            ),
            (None, Some((history, entry))) => {
                let mut all = history.entries().iter();
                let newest = all.find(|it| history.key_of(it) == key).unwrap_or(entry);
                left_running(&newest.release)
            }
            (None, None) => return Err(String::new()),
        };
        let (kind, seen, coming) = match (again, past) {
            (Again::Retry | Again::Restart, _) if view.is_none() => {
                return Err("its Rollout is gone; `start` releases it again".to_owned());
            }
            (Again::Restart, _) => (RedoKind::Restart, stable, running.clone()),
            (Again::Retry, Some(past)) if past.outcome == Outcome::RolledBack => {
                let mut history = view.iter().flat_map(|it| &it.history);
                let last = history.find(|it| it.outcome == Outcome::RolledBack);
                if last.is_some_and(|it| it.revision != past.revision) {
                    return Err("only the last release that was rolled back is retried".into());
                }
                (RedoKind::Retry, past.revision.clone(), past.title())
            }
            (Again::Retry, _) => {
                return Err("only a release that was rolled back is retried".into());
            }
            (_, Some(past)) if past.from == stable => {
                return Err(format!("{} runs already", past.old_title()));
            }
            (_, Some(past)) if view.is_some_and(|view| is_recall(view, past)) => {
                return Err(format!(
                    "{} was rolled back; R retries it",
                    past.old_title()
                ));
            }
            (_, Some(past)) if is_out(past) => {
                let (to, full) = (past.from.clone(), again == Again::UndoFully);
                (RedoKind::Undo { to, full }, stable, past.old_title())
            }
            _ => return Err("there is no completed release to undo; h shows the history".into()),
        };
        Ok(Redo {
            key,
            workload: entry.map(|(_, entry)| entry.workload.clone()),
            kind,
            seen,
            running,
            coming,
        })
    }

    /// None if the Rollout is gone. It fails if no new release may be begun from here.
    pub fn view_at_rest(&self, key: &RowKey) -> Result<Option<&View>, String> {
        if self.setup.read_only {
            return Err("read-only: started with --read-only".to_owned());
        }
        if self.history.is_none() && self.has_marks() {
            return Err("that is for one Rollout; Esc clears the marks".to_owned());
        }
        if self.board.stale(key).is_some() {
            return Err("not while the screen is STALE".to_owned());
        }
        if self.is_redoing {
            return Err(REDOING.to_owned());
        }
        let Some(row) = self.board.rows.get(key).filter(|row| !row.gone) else {
            // It would never be listed here, and so nobody would carry its release on.
            if self.board.focus != Focus::All || self.setup.has_selector {
                return Err(
                    "this screen does not list it; `undo` or a plain `watch` does that".to_owned(),
                );
            }
            return Ok(None);
        };
        let view = row.view.as_ref().map_err(|_| "it cannot be read")?;
        match &row.rights {
            Rights::Lacking(what) => Err(format!("read-only: {what}")),
            _ if view.release.is_some() => {
                Err("a release is in flight; r rolls it back".to_owned())
            }
            _ if view.phase != Phase::RolledBack && view.revision != view.stable_revision => {
                Err(format!(
                    "{} waits for its release, and would be overwritten; r takes it back",
                    view.images
                ))
            }
            _ => Ok(Some(view)),
        }
    }
}
