//! Who gets the credit for a change that no command has asked to release.
//!
//! Annotations on the workload can name the person and the cause. They stay there after their
//! release, so each counts only if it differs from when it was last looked at.

use serde_json::json;

use super::pass::Pass;
use crate::{
    api::{self, Attribution, KnownCredit, Status},
    model::{Object, json::digest, marks},
};

const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";

/// What the workload's annotations say now.
pub fn known(workload: &Object) -> KnownCredit {
    let of = |keys: &[&str]| {
        let values: Vec<_> = keys.iter().map(|key| workload.annotation(key)).collect();
        let is_given = values.iter().any(Option::is_some);
        is_given.then(|| digest(&json!(values)))
    };
    KnownCredit {
        cause: of(&[CHANGE_CAUSE]),
        change: of(&[marks::CHANGED_BY, marks::CHANGE]),
    }
}

/// The tool that wrote the workload last.
pub fn last_writer(pass: &Pass, workload: &Object) -> Attribution {
    Attribution {
        by: api::clip(workload.last_writer()),
        at: pass.now.wall,
        is_field_manager: true,
        ..Attribution::default()
    }
}

/// Fills the gaps in `started` from the annotations that are new. `kubectl annotate` often comes
/// just after the change, so this is done for as long as the workload has the release's template.
pub fn follow(status: &mut Status, workload: &Object, started: &mut Attribution) {
    let now = known(workload);
    let before = std::mem::replace(&mut status.known_credit, now.clone());
    let annotation = |key| workload.annotation(key).map(api::clip);
    let cause = annotation(CHANGE_CAUSE);
    // A record from before these were known has only its history to go by.
    let is_old = before.cause.is_none() && status.history.iter().any(|it| it.started.why == cause);
    if now.cause != before.cause && !is_old && started.why.is_none() {
        started.why = cause;
    }
    if now.change != before.change && started.person.is_none() && started.change.is_none() {
        started.person = annotation(marks::CHANGED_BY);
        started.change = annotation(marks::CHANGE);
    }
}
