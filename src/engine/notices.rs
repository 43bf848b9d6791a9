//! Turns the difference between two versions of a record into notices.

use serde_json::json;

use crate::{
    api::{Notice, Notification, Outcome, Phase, Reason, Record, Time, Topic},
    model::json::digest,
};

/// Beyond this the oldest go, so that a dead receiver cannot make the record grow.
const MOST_OWED: usize = 16;

/// Names a receiver, wherever it stands in the list.
pub fn receiver(notification: &Notification) -> String {
    digest(&json!([
        notification.url,
        notification.secret_ref,
        notification.format
    ]))
}

fn news<'a>(old: &Record, new: &'a Record) -> Vec<(Topic, &'a str)> {
    let (before, status) = (&old.status, &new.status);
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
    let turned = ending
        .filter(|_| !was_ending)
        .map(|it| (Topic::RollingBack, &*it.cause.message));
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
    logged.chain(stalled).chain(turned).chain(ended).collect()
}

/// Adds what `new` has to tell, and drops what is `delivered` or has no receiver any more.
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
    let (mut notices, mut number) = (status.notices.clone(), status.noticed);
    for (topic, message) in news(old, new) {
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
            let (phase, message) = (status.phase, message.to_owned());
            notices.push(Notice {
                number,
                topic,
                at,
                phase,
                revision,
                images,
                step,
                message,
                owed,
            });
        }
    }
    let receivers: Vec<String> = new.spec.notifications.iter().map(receiver).collect();
    // The stand-in for a flawed spec may lack receivers that come back when it is mended.
    let keeps_all = new.invalid_spec().is_some();
    for Notice { number, owed, .. } in &mut notices {
        owed.retain(|it| {
            (keeps_all || receivers.contains(it))
                && !delivered
                    .iter()
                    .any(|done| (done.0, &done.1) == (*number, it))
        });
    }
    notices.retain(|it| !it.owed.is_empty());
    notices.drain(..notices.len().saturating_sub(MOST_OWED));
    (new.status.notices, new.status.noticed) = (notices, number);
}
