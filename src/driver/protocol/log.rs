//! The lines that `-v 4` adds: each decision that is carried out, with its reason.

use serde_json::{Value, json};
use tracing::{Level, debug, enabled, field::display};

use super::Role;
use crate::{
    api::{Driver, Status},
    engine::{Decision, requests::Command},
    model::{Change, Now, Write, json::merge_patch},
};

#[derive(Default)]
pub(super) struct DecisionLog {
    /// What the last line waited for, if it was a wait. Every watch event leads to a decision, and
    /// most are the same wait again.
    last_wait: Option<String>,
}

impl DecisionLog {
    /// `stored` is the status that the engine decided on.
    pub fn decision(&mut self, decision: &Decision, stored: &Status, now: Now) {
        if !enabled!(Level::DEBUG) {
            return;
        }
        match decision {
            Decision::Save { status, .. } => self.save(stored, status),
            Decision::Write(writes) => writes.iter().for_each(|write| self.write(write, stored)),
            Decision::Forget => self.act("delete the record, as everything is given back"),
            Decision::Wait { cause, until, .. } => {
                if self.is_new_wait(&cause.message) {
                    debug!(
                        phase = %stored.phase,
                        reason = %cause.reason,
                        detail = cause.message,
                        wake_ms = until.map(|until| until.saturating_sub(now.tick).as_millis()),
                        "wait"
                    );
                }
            }
        }
    }

    /// A save does not end a wait: during one, each measurement is saved.
    pub fn save(&self, stored: &Status, status: &Status) {
        debug!(
            phase = %status.phase,
            step = status.release.as_ref().map(|release| release.step),
            reason = %status.reason,
            detail = status.message,
            changes = changed_fields("", &merge_patch(&json!(stored), &json!(status))).join(","),
            "save the status"
        );
    }

    /// A write with no event of its own carries out what the stored status says.
    fn write(&mut self, write: &Write, stored: &Status) {
        self.last_wait = None;
        let (verb, changes) = match &write.change {
            Change::Create(_) => ("create", None),
            Change::Patch(patch) => ("patch", Some(changed_fields("", patch).join(","))),
            Change::Status(_) => ("update the status of", None),
            Change::Delete { .. } => ("delete", None),
            Change::Evict { .. } => ("evict", None),
        };
        let (reason, detail) = match &write.event {
            Some(event) => (event.reason, &event.message),
            None => (stored.reason, &stored.message),
        };
        debug!(%reason, detail, changes, "{verb} {}", write.title());
    }

    /// Why `me` is about to put its name on a record that has this status.
    pub fn claim(&mut self, stored: &Status, me: &Driver, role: Role) {
        self.last_wait = None;
        let detail = match &stored.driver {
            None => "there is work, and nobody drives",
            Some(driver) if driver == me => "a write of ours got no answer, and must be fenced out",
            Some(_) if role == Role::TakeOver => "taking over from a live driver",
            Some(_) => "the last driver is dead",
        };
        let previous = stored.driver.as_ref().map(|driver| display(&driver.name));
        debug!(previous, detail, "claim the Rollout");
    }

    pub fn follow(&mut self, driver: &Driver, detail: &str) {
        if enabled!(Level::DEBUG) && self.is_new_wait(&format!("{} {detail}", driver.lease)) {
            debug!(driver = driver.name, detail, "follow another driver");
        }
    }

    pub fn command(&mut self, command: &Command) {
        self.last_wait = None;
        debug!(?command, "record a command");
    }

    pub fn act(&mut self, what: &str) {
        self.last_wait = None;
        debug!("{what}");
    }

    fn is_new_wait(&mut self, wait: &str) -> bool {
        self.last_wait.replace(wait.to_owned()).as_deref() != Some(wait)
    }
}

/// The path of each field that a merge patch sets, such as `.spec.replicas=3`. Strings and lists
/// are left out, as they may hold a Secret's data or a container's environment.
fn changed_fields(path: &str, patch: &Value) -> Vec<String> {
    match patch {
        // These are the write's preconditions.
        _ if [".metadata.uid", ".metadata.resourceVersion"].contains(&path) => Vec::new(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| changed_fields(&format!("{path}.{key}"), value))
            .collect(),
        Value::String(_) | Value::Array(_) => vec![path.to_owned()],
        Value::Null | Value::Bool(_) | Value::Number(_) => vec![format!("{path}={patch}")],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_shown_without_its_strings_and_lists() {
        let patch = json!({
            "data": {"password": "c2VzYW1l"},
            "metadata": {"labels": {"old": null}, "resourceVersion": "7", "uid": "1"},
            "spec": {"env": [{"value": "sesame"}], "paused": true, "replicas": 3},
        });
        assert_eq!(
            changed_fields("", &patch).join(" "),
            ".data.password .metadata.labels.old=null .spec.env .spec.paused=true .spec.replicas=3"
        );
    }
}
