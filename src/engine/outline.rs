//! The little that a list needs to know of a workload.
//!
//! A fleet watches every workload of a kind, and keeps only this of each. It has no JSON, so
//! nothing can read a field that was left out, or build a write on it.

use super::{
    movers::{self, Hold, policy},
    on_change,
};
use crate::{
    api::{Record, Requests, Revision, State},
    model::{Object, PodCounts, marks, template},
};

#[derive(Clone, Debug)]
pub struct Outline {
    pub uid: String,
    pub resource_version: String,
    pub is_terminating: bool,
    pub revision: Revision,
    pub images: String,
    pub size: u32,
    pub pods: PodCounts,
    /// The Rollout that its label names, and whether that one's hold is in place.
    pub held_by: Option<String>,
    pub hold: Hold,
    /// Its owner had paused it before we held it.
    pub was_paused: bool,
    /// Whether the admission policy answered when it was last asked.
    pub policy_answer: Option<bool>,
    pub has_saved_stable: bool,
}

impl Outline {
    pub fn of(workload: &Object) -> Self {
        Self {
            uid: workload.uid().to_owned(),
            resource_version: workload.resource_version().to_owned(),
            is_terminating: workload.is_terminating(),
            revision: workload.revision().clone(),
            images: template::images(workload.template()),
            size: workload.size(),
            pods: workload.pod_counts(),
            held_by: workload.label(marks::HELD_BY).map(str::to_owned),
            hold: if movers::has_hold_field_set(workload) && !policy::is_own_strategy(workload) {
                Hold::Ours
            } else {
                Hold::Absent
            },
            was_paused: workload.label(marks::WAS_PAUSED).is_some(),
            policy_answer: policy::answer(workload),
            has_saved_stable: workload.annotation(marks::STABLE_TEMPLATE).is_some(),
        }
    }

    /// False if it is going, or has only the name of the workload that the record is bound to.
    pub fn belongs_to(&self, record: &Record) -> bool {
        let binding = record.status.binding.as_ref();
        !self.is_terminating && binding.is_none_or(|binding| binding.uid == self.uid)
    }

    pub fn hold_of(&self, record: &Record) -> Hold {
        match self.hold {
            _ if self.held_by.as_ref() != Some(&record.name) => Hold::Absent,
            Hold::Absent => policy::hold_without_fields(record, &self.revision, self.policy_answer),
            hold => hold,
        }
    }
}

/// Whether a pass may find something to do. A false alarm costs a few reads, so it errs that way.
pub fn is_due(record: &Record, workload: Option<&Outline>) -> bool {
    let status = &record.status;
    let workload = workload.filter(|workload| workload.belongs_to(record));
    let state = State::of(record, workload.map(|workload| &workload.revision));
    let Requests {
        release,
        rollback,
        delete,
        pause: _,
        undo_paused: _,
        join: _,
        waiver: _,
    } = &status.requests;
    let has_request = release.is_some() || rollback.is_some() || delete.is_some();
    let has_stale_status = state.phase(record, status) != status.phase
        || status.observed_generation != record.generation()
        || status.driver.is_some()
        || !status.notices.is_empty();
    let has_stale_binding = record.has_unwanted_binding()
        || status
            .binding
            .as_ref()
            .is_some_and(|binding| workload.is_none() || binding.traffic != record.spec.traffic);
    if has_request || has_stale_status || has_stale_binding || record.is_leaving() {
        return true;
    }
    match (state, workload) {
        (State::NotHeld, _) => workload.is_some() && !record.spec.disabled,
        (State::Stable { .. } | State::Rejected(_) | State::ChangeHeld(_), Some(workload)) => {
            let answer = workload.policy_answer;
            let rest = state.reason_to_rest(record, workload.size);
            let wanted_hold =
                if on_change::rests_unheld(record, state, answer) && !workload.was_paused {
                    Hold::ByPolicy
                } else {
                    Hold::Ours
                };
            // If stable is deleted, Kubernetes makes no pods, or those of another revision.
            let PodCounts {
                all,
                updated,
                available,
                ..
            } = workload.pods;
            let may_have_lost_stable = (workload.size > 0 && available == 0)
                || (matches!(state, State::Stable { .. }) && updated < all);
            // An outline does not show a pod that has just been replaced, and has no labels.
            let labels_pods = status.has_pod_labels || !record.spec.pod_labels.is_empty();
            // Nor does it show the fellows, which may take a change back or release it again.
            let follows_group = record.group().is_some() && !matches!(state, State::Stable { .. });
            workload.hold_of(record) != wanted_hold
                || follows_group
                || labels_pods
                || on_change::has_other_mode(record, answer)
                || may_have_lost_stable
                || !workload.has_saved_stable
                || rest.is_none_or(|cause| {
                    on_change::explain_rest(record, answer, cause).reason != status.reason
                })
        }
        _ => true,
    }
}
