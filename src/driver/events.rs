//! Kubernetes Events. They go on the workload, where `kubectl describe` shows them.

use chrono::SecondsFormat;
use serde_json::json;

use crate::{
    api::{Event, Record},
    model::{Kind, Write, marks},
};

/// A Kubernetes Event for each event that `new` has and `old` has not. Each is named after its
/// serial number, so posting it twice creates it once.
pub fn added(old: &Record, new: &Record) -> Vec<Write> {
    let last = old.status.last_event();
    // The save that gives the workload back drops the binding, which has the workload's UID.
    let bound = if new.status.binding.is_some() {
        new
    } else {
        old
    };
    let workload = bound.workload();
    let short_uid = new.uid.get(..8).unwrap_or("0");
    let create = |event: &Event| {
        let at = event.at.to_rfc3339_opts(SecondsFormat::Secs, true);
        let object = json!({
            "involvedObject": {
                "apiVersion": workload.api_version(),
                "kind": workload.kind,
                "namespace": new.namespace,
                "name": workload.name,
                "uid": bound.status.binding.as_ref().map(|binding| &binding.uid),
            },
            "type": if event.reason.is_warning() { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "source": {"component": marks::FIELD_MANAGER},
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        });
        let name = format!("{}.{short_uid}.{}", new.name, event.serial);
        Write::create(Kind::EVENT, &name, object)
    };
    new.status
        .events
        .iter()
        .filter(|event| event.serial > last)
        .map(create)
        .collect()
}
