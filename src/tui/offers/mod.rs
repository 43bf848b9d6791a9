//! Which keys work now, on which rows, and why the others do not.

mod redo;

use super::{
    dialog::Dialog,
    keys::{Action, Mode, Operation},
    state::{Pane, State, compared},
};
use crate::{
    api::Phase,
    driver::fleet::Rights,
    view::{Focus, board::RowKey},
};

const REDOING: &str = "a release is being asked for; try again in a moment";
const FROZEN: &str = "releases are frozen; p overrides that, with a reason";

impl State {
    /// The weight would rise when the freeze ends, with nobody there.
    fn would_raise_in_freeze(&self) -> bool {
        let wanted = self.dialog.as_ref().and_then(Dialog::weight);
        let frozen = self.view().filter(|it| it.freeze.is_some());
        let live = frozen.map(|it| it.weight.unwrap_or(it.pod_share));
        wanted
            .zip(live)
            .is_some_and(|(wanted, live)| wanted.get() > live)
    }

    /// The error says why the action does not work now. It is empty if that is not worth a notice.
    pub fn offers(&self, action: Action) -> Result<(), String> {
        let view = self.view();
        let is_fully_read = self.row().is_some_and(|row| row.fully_read);
        let log = self.page.as_ref().and_then(|page| page.log.as_ref());
        let (works, why) = match action {
            Action::Do(operation) => return self.chosen_targets(operation).map(drop),
            Action::Nudge(_) if self.dialog.is_none() => {
                return self.chosen_targets(Operation::SetWeight).map(drop);
            }
            Action::Redo(again) => return self.redo(again).map(drop),
            Action::Confirm if self.would_raise_in_freeze() => (false, FROZEN),
            Action::Confirm => (self.dialog.as_ref().is_some_and(Dialog::is_complete), ""),
            // The template may be written already, with nobody to release it. Ctrl-C still quits.
            Action::Quit | Action::Pick(_) => (!self.is_redoing, REDOING),
            Action::Mark => (self.selected.is_some(), ""),
            Action::RollBackAndLeave => return self.targets_before_leaving().map(drop),
            Action::Diff => (
                is_fully_read && view.and_then(compared).is_some(),
                "there is no change to compare",
            ),
            Action::Logs | Action::PodEvents => (self.pod().is_some(), "there is no pod to show"),
            Action::Yaml => (view.is_some(), ""),
            Action::Open if self.opened => {
                use Pane::*;
                (
                    matches!(self.pane, Some(Pods | OldPods | Events | History)),
                    "",
                )
            }
            Action::Open | Action::NextPane | Action::PreviousPane => (self.selected.is_some(), ""),
            Action::Back => match self.mode() {
                Mode::List => (
                    self.attention_only || !self.filter.is_empty() || self.has_marks(),
                    "",
                ),
                Mode::Detail => (self.pane.is_some() || self.setup.scope.is_some(), ""),
                _ => (true, ""),
            },
            Action::NextContainer => (log.is_some_and(|it| it.containers.len() > 1), ""),
            Action::Explain => (self.dialog.as_ref().is_some_and(Dialog::takes_reason), ""),
            _ => (true, ""),
        };
        if works { Ok(()) } else { Err(why.to_owned()) }
    }

    /// The rows that a key acts on: those of the marks if there are any, or else of the selection.
    pub fn chosen_targets(&self, operation: Operation) -> Result<Vec<RowKey>, String> {
        use Operation::*;
        if !self.has_marks() {
            return self.targets(self.selected.as_ref(), operation);
        }
        match operation {
            Approve | Rollback | Pause | Continue | TakeOver => {}
            IgnoreFreeze => return Err(String::new()),
            Promote | SetWeight | StepBack => {
                return Err("that is for one Rollout; Esc clears the marks".to_owned());
            }
        }
        let (mut keys, mut refusal) = (Vec::new(), String::new());
        for key in &self.marked {
            match self.targets(Some(key), operation) {
                Ok(found) => keys.extend(found),
                Err(why) if refusal.is_empty() => refusal = why,
                Err(_) => {}
            }
        }
        keys.sort();
        keys.dedup();
        if keys.is_empty() {
            Err(refusal)
        } else {
            Ok(keys)
        }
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
        if matches!(operation, Operation::SetWeight | Operation::StepBack) {
            return own.map(|()| vec![key.clone()]);
        }
        if operation == Operation::IgnoreFreeze {
            own.clone()?;
        }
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
    pub fn allows(&self, key: &RowKey, operation: Operation) -> Result<(), String> {
        let row = self.board.rows.get(key).filter(|row| !row.gone).ok_or("")?;
        let view = row.view.as_ref().map_err(|_| "it cannot be read")?;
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
        let is_frozen = view.reason.is_freeze() && view.freeze.is_some();
        let release = view.release.as_ref();
        let why = match operation {
            Operation::IgnoreFreeze if !is_frozen => "",
            Operation::Approve | Operation::Promote if is_frozen => FROZEN,
            Operation::Continue if is_frozen && release.is_some_and(|it| it.held.is_some()) => {
                FROZEN
            }
            Operation::SetWeight | Operation::StepBack if release.is_none() => {
                "no release is in flight"
            }
            Operation::SetWeight | Operation::StepBack
                if let Some(why) = release.and_then(|it| it.unsplittable.as_ref()) =>
            {
                why
            }
            Operation::StepBack if release.is_some_and(|it| it.previous_step == 0) => {
                "there is no earlier step; w sets a weight"
            }
            Operation::Rollback if row.recalling || view.phase == Phase::RollingBack => {
                "it is rolling back already"
            }
            Operation::Rollback if !controls.roll_back => &format!(
                "{} is serving, and no release is in flight; U undoes it",
                view.stable_images
            ),
            Operation::Pause if controls.resume => "",
            Operation::Pause if !controls.pause => "there is nothing that a pause would stop",
            // These two are safe whatever has happened since the screen was drawn.
            Operation::Rollback | Operation::Pause => return Ok(()),
            Operation::Continue if !controls.resume => "",
            _ if self.board.stale(key).is_some() => {
                "not while the screen is STALE: the release may have moved on"
            }
            _ if !row.fully_read => "its pods and routes are still being read",
            Operation::Approve if controls.approve => return Ok(()),
            Operation::Approve | Operation::Promote if controls.resume => {
                "the release is stopped; p continues it"
            }
            Operation::Approve if !controls.approve => "no gate is waiting",
            Operation::Promote if !controls.promote => "no step is left to skip",
            Operation::TakeOver => match &view.driver {
                Some(driver) if driver.is_me => "this dashboard carries it on already",
                None if row.ours && view.lost_driver.is_none() => {
                    "this dashboard carries it on already"
                }
                None if !view.unattended
                    && view.release.is_none()
                    && view.phase != Phase::Initial =>
                {
                    "there is nothing to carry on"
                }
                _ => return Ok(()),
            },
            _ => return Ok(()),
        };
        Err(why.to_owned())
    }
}
