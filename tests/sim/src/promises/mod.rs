//! The promises of `docs/safety.md`, as an observer who knows only what has happened would check
//! them. No check looks at the schedule's events, and `excuses.rs` has every exception.

/// Ends a check with this message, unless the condition holds.
macro_rules! require {
    ($kept:expr, $($message:tt)+) => {
        let kept: bool = $kept;
        if !kept {
            return Err(format!($($message)+));
        }
    };
}

mod attendance;
mod causes;
mod checks;
mod end;
mod excuses;
mod green;
mod group;
mod limits;
mod neighbours;
mod pods;
mod record;
mod standstill;
mod traffic;
mod versions;
mod vigilance;
mod way_back;
mod writes;

use std::{collections::BTreeSet, rc::Rc, time::Duration};

pub use checks::checks;
pub use excuses::Cause;
pub use group::GroupPromises;
pub use writes::Landing;

use crate::{
    api::{Percent, Record, Release, Spec, Status, Step},
    model::Kind,
    run::Run,
    schedule::Setting,
};

/// The error says which promise is broken, and how.
pub type Verdict = Result<(), String>;

pub struct Promises {
    setting: Setting,
    /// The record as it was last checked.
    record: Option<Rc<Record>>,
    pub attendance: attendance::Attendance,
    /// What the user has changed on their Service, as a merge patch.
    pub service_edit: Option<serde_json::Value>,
    /// Since when the namespace has been frozen.
    pub frozen_since: Option<Duration>,
    excuses: excuses::Excuses,
    limits: limits::Limits,
    versions: versions::Versions,
    answers: checks::Answers,
    size: pods::Size,
    pods: pods::Pods,
    green: green::Green,
    vigilance: vigilance::Vigilance,
    way_back: way_back::WayBack,
    /// The visits to a gate that the user has approved.
    approved: BTreeSet<u64>,
    gate_since: Duration,
    /// The step as it was when its gate opened.
    gate_step: Option<Step>,
    /// Since when a release that is being taken back has had more traffic than it may keep.
    overfed_since: Option<Duration>,
    /// Since when it has had traffic that a drained old pod could take.
    drained_since: Option<Duration>,
    /// The versions of the store and of the gateway at the last check.
    checked: (u64, u64),
}

impl Promises {
    pub fn new(spec: &Spec, setting: Setting) -> Self {
        Self {
            setting,
            record: None,
            attendance: Default::default(),
            excuses: Default::default(),
            limits: limits::Limits::new(setting, spec.steps.clone().unwrap_or_default()),
            versions: Default::default(),
            answers: Default::default(),
            size: pods::Size::new(setting.replicas),
            pods: Default::default(),
            service_edit: None,
            frozen_since: None,
            green: Default::default(),
            vigilance: Default::default(),
            way_back: Default::default(),
            approved: BTreeSet::new(),
            gate_since: Duration::ZERO,
            gate_step: None,
            overfed_since: None,
            drained_since: None,
            checked: (0, 0),
        }
    }

    fn status(&self) -> Option<&Status> {
        self.record.as_ref().map(|record| &record.status)
    }

    fn release(&self) -> Option<&Release> {
        self.status()?.release.as_deref()
    }

    pub fn plan_edited(&mut self, run: &Run, spec: &Spec) {
        self.vigilance.edited_at = run.now();
        self.limits
            .edit_plan(spec.steps.clone().unwrap_or_default());
    }

    pub fn set_weight(&mut self, release: &Release, weight: Percent) {
        self.limits.set_weight(release.number, weight);
    }

    pub fn let_go_of_weight(&mut self, release: &Release, weight: Percent) {
        self.limits.let_go_of_weight(release.number, weight);
    }

    pub fn approve(&mut self, release: &Release, visit: u64) {
        self.approved.insert(visit);
        self.limits.pass(release.number, release.step);
    }

    /// Ends the excuses whose time is up, before anything can happen that would prolong them.
    /// `now` is the time of the next event.
    pub fn pass_time(&mut self, run: &Run, now: Duration) -> Verdict {
        self.check_withdrawal(now)?;
        self.check_rejoining(now)?;
        self.check_vigilance(now)?;
        self.check_undo(now)?;
        self.check_staying_green(now)?;
        self.follow_growth(now);
        if self.excuses.is_empty() {
            return Ok(());
        }
        // A StatefulSet that is scaled to zero takes a while to stop its last pod.
        let serving = self.pods.serving_since.filter(|_| self.size.replicas > 0);
        let since = excuses::Since {
            writable: self.attendance.writer_from(|_| true),
            serving: serving.unwrap_or(now),
            grown: self.size.reached_at.unwrap_or(now),
        };
        let ended = self.excuses.expire(now, &since);
        if ended.is_empty() {
            return Ok(());
        }
        run.note(|| format!("no longer excused: {ended:?}"));
        self.check_requests(run)
    }

    /// P1, P2, P3 and P7, after every event.
    pub fn check_cluster(&mut self, run: &Run) -> Verdict {
        let store = run.world.store.borrow();
        let versions = (store.serial(), run.world.gateway_version.get());
        let (next_write, gateway) = std::mem::replace(&mut self.checked, versions);
        let has_changed = |kinds: &[Kind]| store.version(kinds) >= next_write;
        if versions.0 != next_write {
            self.follow_template(run);
            self.follow_rollback(run);
            self.follow_exposure(run);
            self.follow_service(run);
        }
        if has_changed(&[Kind::POD]) {
            self.check_pods(run)?;
        }
        if versions.1 != gateway || has_changed(&[Kind::POD, Kind::ENDPOINT_SLICE]) {
            self.check_requests(run)?;
        }
        Ok(())
    }
}
