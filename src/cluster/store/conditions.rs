//! The part of a resource's status that is for `kubectl get`, `kubectl wait`, Flux and Argo CD.

use chrono::SecondsFormat;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    api::{Phase, Reason, Record, Status, Time},
    model::json::*,
    text::clean,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
enum Condition {
    Ready,
    Reconciling,
    Stalled,
}

/// The one condition that is True. It follows from the phase, which `State::phase` has given.
fn current(status: &Status, ready_before: &Value) -> Condition {
    let needs_a_person = [
        Reason::InvalidSpec,
        Reason::PreflightFailed,
        Reason::AlreadyManaged,
        Reason::WorkloadUnsupported,
    ];
    // A deploy tool applied the rejected template again after our rollback, and has now gone back
    // to the stable one. What it wants is what runs, so the Rollout is Ready from then on.
    let is_reverted = status.reason == Reason::RolledBack
        && (ready_before["reason"] == "RevisionRejected" || ready_before["status"] == "True");
    match status.phase {
        _ if needs_a_person.contains(&status.reason) => Condition::Stalled,
        Phase::RolledBack if is_reverted => Condition::Ready,
        Phase::Stalled | Phase::RolledBack => Condition::Stalled,
        Phase::Healthy | Phase::Disabled => Condition::Ready,
        Phase::Initial
        | Phase::Pending
        | Phase::Progressing
        | Phase::WaitingForApproval
        | Phase::Paused
        | Phase::Promoting
        | Phase::RollingBack
        | Phase::Disabling
        | Phase::Terminating => Condition::Reconciling,
    }
}

/// The conditions, and the fields behind the columns of `kubectl get`.
pub fn summary(record: &Record, now: Time) -> Value {
    let (status, release) = (&record.status, record.status.release.as_ref());
    let before: Value = record
        .resource
        .as_ref()
        .and_then(|resource| serde_json::from_str(&resource.conditions).ok())
        .unwrap_or_default();
    let earlier = |condition: Condition| {
        let found = items(&before)
            .iter()
            .find(|it| it["type"] == json!(condition));
        found.unwrap_or(&Value::Null)
    };
    let current = current(status, earlier(Condition::Ready));
    let condition = |condition: Condition| {
        let holds = if condition == current {
            "True"
        } else {
            "False"
        };
        let since = if earlier(condition)["status"] == holds {
            earlier(condition)["lastTransitionTime"].clone()
        } else {
            now.to_rfc3339_opts(SecondsFormat::Secs, true).into()
        };
        json!({
            "type": condition,
            "status": holds,
            "reason": status.reason,
            "message": clean(&status.message),
            "observedGeneration": status.observed_generation,
            "lastTransitionTime": since,
        })
    };
    let all = [Condition::Ready, Condition::Reconciling, Condition::Stalled];
    let weight = status
        .advancing()
        .map_or(0, |release| release.routed.weight.get());
    json!({
        "conditions": all.map(condition),
        "revision": release.map(|it| &it.revision).or(status.stable_revision.as_ref()),
        "step": release.map_or(0, |it| it.step),
        "steps": record.steps().len(),
        "weight": record.network().is_some().then_some(weight),
    })
}
