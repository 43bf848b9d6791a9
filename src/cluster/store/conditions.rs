//! The part of a resource's status that is for `kubectl get`, `kubectl wait`, Flux and Argo CD.

use chrono::SecondsFormat;
use serde_json::{Value, json};

use crate::{
    api::{Phase, Reason, Record, Time},
    model::json::*,
};

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    Reconciling,
    Stalled,
}

fn state(record: &Record, ready_before: &Value) -> State {
    let status = &record.status;
    let needs_a_person = [
        Reason::InvalidSpec,
        Reason::PreflightFailed,
        Reason::AlreadyManaged,
        Reason::WorkloadUnsupported,
    ];
    // Whoever applied the rejected template again has now put the stable one back, so what they want is what runs.
    let reverted = status.reason == Reason::RolledBack
        && (ready_before["reason"] == "RevisionRejected" || ready_before["status"] == "True");
    match status.phase {
        _ if needs_a_person.contains(&status.reason) => State::Stalled,
        Phase::RolledBack if reverted => State::Ready,
        Phase::Stalled | Phase::RolledBack => State::Stalled,
        Phase::Healthy | Phase::Disabled => State::Ready,
        _ => State::Reconciling,
    }
}

/// Exactly one of the conditions is True.
pub fn summary(record: &Record, now: Time) -> Value {
    let (status, release) = (&record.status, record.status.release.as_ref());
    let before: Value = record
        .resource
        .as_ref()
        .and_then(|it| serde_json::from_str(&it.conditions).ok())
        .unwrap_or_default();
    let earlier = |name: &str| {
        items(&before)
            .iter()
            .find(|it| it["type"] == name)
            .unwrap_or(&Value::Null)
    };
    let current = state(record, earlier("Ready"));
    let condition = |(name, state): (&str, State)| {
        let holds = if state == current { "True" } else { "False" };
        let since =
            Some(&earlier(name)["lastTransitionTime"]).filter(|_| earlier(name)["status"] == holds);
        json!({
            "type": name, "status": holds, "reason": status.reason, "message": status.message,
            "observedGeneration": status.observed_generation,
            "lastTransitionTime": since.cloned().unwrap_or_else(|| now.to_rfc3339_opts(SecondsFormat::Secs, true).into()),
        })
    };
    let all = [
        ("Ready", State::Ready),
        ("Reconciling", State::Reconciling),
        ("Stalled", State::Stalled),
    ];
    json!({
        "conditions": all.map(condition),
        "revision": release.map(|it| &it.revision).or(status.stable_revision.as_ref()),
        "step": release.map_or(0, |it| it.step),
        "steps": record.steps().len(),
        "weight": record.network().map(|_| release.filter(|it| it.ending.is_none()).map_or(0, |it| it.routed.weight.get())),
    })
}
