//! What the tables of several commands have in common.

use crate::{
    api::{Pause, Phase, Time},
    text,
    view::{Batch, View},
};

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |it| it.to_string())
}

pub fn percent(weight: Option<u8>) -> String {
    or_dash(weight.map(|it| format!("{it}%")))
}

/// The DRIVER column: its name, or for how long there has been work and no driver.
pub fn driver(view: &View, now: Time) -> String {
    match (
        &view.driver,
        view.lost_driver.as_ref().and_then(|it| it.last_seen),
    ) {
        (Some(driver), _) => driver.name.clone(),
        (None, Some(seen)) if view.unattended => format!("UNATTENDED {}", text::between(seen, now)),
        _ if view.unattended => "UNATTENDED".to_owned(),
        _ => "-".to_owned(),
    }
}

/// The PAUSE column of a step.
pub fn pause(batch: &Batch) -> String {
    match (&batch.approval, batch.pause) {
        (Some(approval), _) => approval.describe("approved"),
        (None, Some(Pause::Manual)) => "approval".to_owned(),
        (None, pause) => or_dash(pause),
    }
}

/// The cell of a Rollout's row under this heading.
pub fn of_rollout(view: &View, heading: &str, now: Time) -> String {
    let is_in_flight = view.release.is_some();
    match heading {
        "NAMESPACE" => view.namespace.clone(),
        "NAME" | "MEMBER" => view.name.clone(),
        "GROUP" => or_dash(view.group.as_ref()),
        "WAVE" => or_dash(view.latest_wave().map(|it| it.label())),
        "PHASE" => view.phase.to_string(),
        "STEP" => or_dash(is_in_flight.then(|| format!("{}/{}", view.step, view.steps))),
        "READY" => {
            let (ready, wanted) = view.ready();
            format!("{ready}/{wanted}")
        }
        "AGE" => or_dash(view.changed_at().map(|at| text::age(at, now))),
        "WEIGHT" => percent(
            view.shown_weight()
                .filter(|weight| is_in_flight || *weight > 0),
        ),
        "DRIVER" => driver(view, now),
        "WORKLOAD" => view.workload.clone(),
        "REVISION" => or_dash(view.revision.as_ref()),
        "IMAGES" => images(view),
        _ => view.message.clone(),
    }
}

/// Between releases `READY` counts the stable pods, so a held change must not look as if it ran.
fn images(view: &View) -> String {
    let has_change = view.stable_revision.is_some() && view.revision != view.stable_revision;
    let is_held = matches!(
        view.phase,
        Phase::Pending | Phase::Paused | Phase::RolledBack
    );
    if view.release.is_none() && has_change && is_held && view.images != view.stable_images {
        format!("{} ({} is held)", view.stable_images, view.images)
    } else {
        view.images.clone()
    }
}
