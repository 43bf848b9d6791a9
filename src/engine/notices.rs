//! Derives notices from the difference between two versions of a record. A notice stays in the
//! status until each receiver has it, so it survives a takeover.

use serde_json::json;

use crate::{
    api::{Notice, Notification, Outcome, Phase, Reason, Record, Time, Topic},
    model::json::digest,
};

/// The oldest notices beyond this are dropped, so that a dead receiver cannot make the record grow.
const MAX_NOTICES: usize = 16;

/// An id for a receiver that does not change when the list of notifications is reordered.
pub fn receiver(notification: &Notification) -> String {
    digest(&json!([
        notification.url,
        notification.secret_ref,
        notification.format
    ]))
}

/// What has happened between `old` and `new`, each with its message.
fn changes<'a>(old: &Record, new: &'a Record) -> Vec<(Topic, &'a str)> {
    let before = &old.status;
    let status = &new.status;
    let last = before.last_event();
    let logged = status
        .events
        .iter()
        .filter(|it| it.serial > last)
        .filter_map(|event| {
            let topic = match event.reason {
                Reason::Started => Topic::Started,
                Reason::WaitingForApproval => Topic::WaitingForApproval,
                Reason::Approved => Topic::Approved,
                Reason::StepPassed => Topic::StepPassed,
                Reason::Paused => Topic::Paused,
                Reason::CheckFailed | Reason::PodsFailing => Topic::CheckFailed,
                _ => return None,
            };
            Some((topic, &*event.message))
        });
    let stalled = (status.phase == Phase::Stalled && before.phase != Phase::Stalled)
        .then_some((Topic::Stalled, &*status.message));
    let was_ending = before
        .release
        .as_ref()
        .is_some_and(|it| it.ending.is_some());
    let ending = status.release.as_ref().and_then(|it| it.ending.as_ref());
    let rolling_back = match ending {
        Some(ending) if !was_ending => Some((Topic::RollingBack, &*ending.cause.message)),
        _ => None,
    };
    let ended = status
        .history
        .last()
        .filter(|it| it.number > before.releases_ended())
        .map(|past| {
            let topic = match past.outcome {
                Outcome::Completed => Topic::Completed,
                Outcome::Superseded => Topic::Superseded,
                Outcome::Bypassed => Topic::Bypassed,
                Outcome::RolledBack | Outcome::Cancelled | Outcome::WorkloadGone => {
                    Topic::RolledBack
                }
            };
            (topic, &*past.message)
        });
    logged
        .chain(stalled)
        .chain(rolling_back)
        .chain(ended)
        .collect()
}

/// Adds notices to `new` for what has happened since `old`. It drops those that are `delivered` (by
/// number and receiver), and those whose receiver was removed from the spec.
pub fn update(old: &Record, new: &mut Record, delivered: &[(u64, String)], at: Time) {
    if new.spec.notifications.is_empty() && new.status.notices.is_empty() {
        return;
    }
    let status = &new.status;
    let current = status
        .release
        .as_ref()
        .map(|it| (&it.revision, &it.images, it.step));
    let subject = current.or(status
        .history
        .last()
        .map(|it| (&it.revision, &it.images, it.step)));
    let mut notices = status.notices.clone();
    let mut number = status.noticed;
    for (topic, message) in changes(old, new) {
        let mut owed: Vec<String> = new
            .spec
            .notifications
            .iter()
            .filter(|it| it.wants(topic))
            .map(receiver)
            .collect();
        owed.sort();
        owed.dedup();
        if !owed.is_empty() {
            number = number.wrapping_add(1);
            let (revision, images, step) = subject
                .map(|it| (it.0.clone(), it.1.clone(), it.2))
                .unwrap_or_default();
            notices.push(Notice {
                number,
                topic,
                at,
                phase: status.phase,
                revision,
                images,
                step,
                message: message.to_owned(),
                owed,
            });
        }
    }
    let receivers: Vec<String> = new.spec.notifications.iter().map(receiver).collect();
    // While the stored spec is invalid, `new.spec` is a placeholder that may lack the receivers.
    // Keep their notices for when the spec is mended.
    let keeps_all = new.invalid_spec().is_some();
    for Notice { number, owed, .. } in &mut notices {
        owed.retain(|receiver| {
            let is_delivered = delivered
                .iter()
                .any(|(n, to)| n == number && to == receiver);
            (keeps_all || receivers.contains(receiver)) && !is_delivered
        });
    }
    notices.retain(|it| !it.owed.is_empty());
    notices.drain(..notices.len().saturating_sub(MAX_NOTICES));
    new.status.notices = notices;
    new.status.noticed = number;
}
