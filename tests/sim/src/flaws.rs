//! Faults put into the product on purpose, to show that the checker would catch them.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    api::{Record, Spec},
    clock::secs,
    model::{Change, Kind, Object, Write, json::*, marks},
    namespace::with_status,
    run::Run,
};

/// How often a driver with [`Flaw::RestartsClocks`] does so.
pub const ATTENTION_SPAN: Duration = secs(40);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// While the release is paused, the driver takes no measurement.
    RestsWhilePaused,
    /// It takes every value of a metric for a good one.
    MisreadsMetrics,
    /// It never learns what has happened to a pod's containers.
    OverlooksCrashes,
    /// It never finds the freeze of its namespace.
    OverlooksFreezes,
    /// It keeps forgetting how long it has waited.
    RestartsClocks,
    /// It goes on past a stall by itself.
    ContinuesAlone,
    /// `undo` asks for an ordinary release with no pauses.
    ForgetsUndo,
    /// A gate stays open when its step is edited.
    KeepsGate,
    /// It never looks at a Rollout again once a release is complete.
    RestsForGood,
    /// It never gives a drained pod its labels back.
    KeepsPodsDrained,
    /// It finds no other member of its group.
    IgnoresFellows,
    /// It does not see that a fellow's release is being taken down.
    OverlooksFailures,
    /// It takes a fellow that has passed its steps for one that has committed.
    PresumesCommits,
}

pub fn gives_pod_back(write: &Write) -> bool {
    let Change::Patch(patch) = &write.change else {
        return false;
    };
    let leaving = patch["metadata"]["labels"].get(marks::LEAVING);
    write.kind == Kind::POD && leaving.is_some_and(|it| it.is_null())
}

impl Run {
    pub fn has_flaw(&self, flaw: Flaw) -> bool {
        self.schedule.setting.flaw == Some(flaw)
    }

    /// What a driver with a flaw makes of a fellow's record.
    pub fn misread_fellow(&self, record: Object) -> Object {
        let Some(flaw) = self.schedule.setting.flaw else {
            return record;
        };
        let Ok(mut status) = serde_json::from_str::<Value>(text(&record["data"]["status"])) else {
            return record;
        };
        match flaw {
            Flaw::OverlooksFailures => {
                remove(&mut status, &["release", "ending"]);
                remove(&mut status, &["release", "group", "failure"]);
            }
            Flaw::PresumesCommits if status["release"]["stage"] == "Finish" => {
                set(&mut status, &["release", "stage"], "Commit");
            }
            _ => return record,
        }
        with_status(&record, &status.to_string())
    }

    /// Makes a ConfigMap's release look as if it had always had the steps of `spec`.
    pub fn hide_plan_edit(&self, record: &Record, spec: &Spec) {
        let (Some(release), Some(steps)) = (&record.status.release, &spec.steps) else {
            return;
        };
        let plan = digest(&json!(steps[..release.step.min(steps.len())]));
        let mut store = self.world.store.borrow_mut();
        store.edit(
            Kind::CONFIG_MAP,
            &self.schedule.setting.config_map_name(),
            |it| {
                let status = text(&it["data"]["status"]).replace(&release.plan, &plan);
                it["data"]["status"] = json!(status);
            },
        );
    }
}
