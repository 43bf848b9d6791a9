//! One Rollout of a fleet: what the shared watches and its session know of it.

use std::rc::Rc;

use super::{
    Drives, Key,
    listing::{Listed, is_vouched_for},
    pacing::Priority,
};
use crate::{
    api::{HoldMode, Phase, Reason, Record},
    driver::{
        Driver,
        handle::{Handle, SessionState},
        session::Session,
    },
    engine::{
        Outline, Seen, is_due,
        movers::{Hold, policy},
    },
};

/// Whether the user has the RBAC rights to drive a Rollout. A driver without them could do nothing,
/// and would keep out one that has them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Rights {
    #[default]
    Unknown,
    Checking,
    Enough,
    /// What is missing.
    Lacking(String),
    /// What is missing is only for checks, so the user can still pause and roll back.
    ToGoBack(String),
}

/// One Rollout of a fleet.
#[derive(Default)]
pub struct Member {
    /// What the shared watches have.
    pub listed: Option<Listed>,
    /// The resourceVersions behind `listed`, and whether its Service was in doubt.
    pub(super) versions: [String; 5],
    /// Whether `listed` shows work to do. It is cached, since working it out for a thousand members
    /// on every refresh would hold up the sessions.
    pub(super) is_due: bool,
    /// Why its record cannot be read.
    pub decode_error: Option<String>,
    pub(super) group_if_damaged: Option<String>,
    pub rights: Rights,
    pub(super) handle: Option<Handle>,
    /// What the session behind `handle` published last.
    pub session: Option<SessionState>,
    /// The session has been told to drive.
    pub(super) driving: bool,
    /// The user has named it or acted on it.
    pub(super) chosen: bool,
    /// The user has chosen a member of its group, which would wait for this one.
    pub(super) has_chosen_fellow: bool,
}

impl Member {
    /// What its session has read. A new session has only the record that it was started with.
    pub fn seen(&self) -> Option<&Rc<Seen>> {
        let seen = self.seen_by_session()?;
        let is_behind = seen.workload().is_none() && self.listed_workload().is_some();
        if is_behind { None } else { Some(seen) }
    }

    fn seen_by_session(&self) -> Option<&Rc<Seen>> {
        self.session.as_ref()?.seen.as_ref()
    }

    fn listed_workload(&self) -> Option<&Outline> {
        self.listed.as_ref()?.workload.as_ref()
    }

    /// Its session's record, or else that of the shared watches.
    pub fn record(&self) -> Option<&Record> {
        self.records().next()
    }

    /// The record from both sources. Either may be ahead, and a session must not be closed just
    /// because it has yet to see new work.
    fn records(&self) -> impl Iterator<Item = &Record> {
        let by_session = self.seen_by_session().map(|seen| &seen.record);
        by_session
            .into_iter()
            .chain(self.listed.as_ref().map(|listed| &*listed.record))
    }

    /// Its group, even if its status cannot be read.
    pub fn group(&self) -> Option<&str> {
        match &self.decode_error {
            Some(_) => self.group_if_damaged.as_deref(),
            None => self.record()?.group(),
        }
    }

    /// Whether it may be driven although the user has not named it.
    pub fn is_vouched(&self) -> bool {
        let workload = match self.seen() {
            Some(seen) => seen.workload().map(Outline::of),
            None => self.listed_workload().cloned(),
        };
        let record = self.record();
        record.is_some_and(|record| is_vouched_for(record, workload.as_ref(), self.driving))
    }

    /// Whether this process is to drive it, unless the user's rights turn out to be lacking.
    pub fn is_ours(&self, drives: Drives) -> bool {
        let has_rights = match self.rights {
            Rights::Lacking(_) => false,
            Rights::ToGoBack(_) => self.record().is_some_and(|it| it.status.is_going_back()),
            _ => true,
        };
        has_rights
            && match drives {
                Drives::Nothing => false,
                Drives::Chosen => self.chosen || (self.has_chosen_fellow && self.is_vouched()),
                Drives::Held => self.chosen || self.is_vouched(),
                Drives::All => true,
            }
    }

    /// If it is ours and relies on the admission policy: its record, and the policy's last answer.
    pub(super) fn policy_answer(&self, drives: Drives) -> Option<(Record, bool)> {
        let record = self
            .record()
            .filter(|it| it.spec.hold == HoldMode::OnChange)?;
        let answer = match self.seen() {
            Some(seen) => policy::answer(seen.workload()?)?,
            None => self.listed_workload()?.policy_answer?,
        };
        self.is_ours(drives).then(|| (record.clone(), answer))
    }

    /// Whether the shared watches cannot tell that it serves.
    pub fn is_in_doubt(&self) -> bool {
        self.listed.as_ref().is_some_and(|it| it.is_in_doubt)
    }

    pub(super) fn is_in_flight(&self) -> bool {
        self.records().any(|record| record.status.release.is_some())
    }

    /// Whether a rollback or an undo is asked for. Its release may have yet to begin.
    pub(super) fn is_going_back(&self) -> bool {
        self.records().any(|record| record.status.is_going_back())
    }

    /// Whether a driver may find something to do, although no release is in flight.
    pub(super) fn has_work(&self, drives: Drives) -> bool {
        let is_for_controller = |it: &Record| it.is_unguarded() || it.tripwire().is_some();
        self.is_due
            || self
                .seen()
                .is_some_and(|seen| is_due(&seen.record, seen.observe().outline().as_ref()))
            || (drives == Drives::All && self.records().any(is_for_controller))
    }

    pub(super) fn priority(&self) -> Priority {
        let is_exposed = |(record, workload): (&Record, &Outline)| {
            record.status.stable_revision.is_some() && workload.hold_of(record) == Hold::Absent
        };
        if (self.record().zip(self.listed_workload())).is_some_and(is_exposed) {
            Priority::Exposed
        } else {
            Priority::Ordinary
        }
    }

    /// Whether its session has done what it was started for, or now waits for something slow.
    pub(super) fn has_come_to_rest(&self) -> bool {
        let is_idle = |state: &SessionState| !state.is_writing && !state.is_under_pressure;
        // Kubernetes answers a hold within moments, and the session then has more to write.
        let is_being_held = |it: &Record| {
            it.status.driver.is_some()
                && it.status.phase == Phase::Initial
                && !it.status.reason.is_warning()
                && it.status.reason != Reason::NativeRollout
        };
        self.session.as_ref().is_some_and(is_idle) && !self.record().is_some_and(is_being_held)
    }

    /// True if the session has published a new state.
    pub(super) fn receive_session_state(&mut self) -> bool {
        match &mut self.handle {
            Some(handle) if handle.state.has_changed().unwrap_or(false) => {
                self.session = Some(handle.state.borrow_and_update().clone());
                true
            }
            _ => false,
        }
    }

    /// Its session, which is started if it has none.
    pub(super) fn open_session(&mut self, driver: &Driver, key: &Key) -> &Handle {
        self.handle.get_or_insert_with(|| {
            let mut session = Session::for_fleet(driver, &key.namespace, &key.name);
            if let Some(listed) = &self.listed {
                session.prime(Seen {
                    record: Record::clone(&listed.record),
                    snapshot: listed.others.clone(),
                });
            }
            Handle::spawn(session)
        })
    }

    pub(super) fn close_session(&mut self) -> Option<Handle> {
        let handle = self.handle.take()?;
        self.session = None;
        self.driving = false;
        Some(handle)
    }
}
