//! Kubernetes Events, on the workload, where `kubectl describe` shows them.

use chrono::SecondsFormat;
use serde_json::json;

use crate::{
    api::Record,
    model::{Kind, Write, marks},
};

/// One Event for each entry that `new` adds to the log. Its name is the entry's, so none comes twice.
pub fn added(old: &Record, new: &Record) -> Vec<Write> {
    let last = old.status.last_event();
    let bound = if new.status.binding.is_some() {
        new
    } else {
        old
    };
    let workload = bound.workload();
    let event = |entry: &crate::api::Event| {
        let at = entry.at.to_rfc3339_opts(SecondsFormat::Secs, true);
        let event = json!({
            "involvedObject": {
                "apiVersion": workload.api_version(),
                "kind": workload.kind,
                "namespace": new.namespace,
                "name": workload.name,
                "uid": bound.status.binding.as_ref().map(|it| &it.uid),
            },
            "type": if entry.reason.is_warning() { "Warning" } else { "Normal" },
            "reason": entry.reason,
            "message": entry.message,
            "source": {"component": marks::FIELD_MANAGER},
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        });
        Write::create(
            Kind::EVENT,
            &format!(
                "{}.{}.{}",
                new.name,
                new.uid.get(..8).unwrap_or("0"),
                entry.serial
            ),
            event,
        )
    };
    new.status
        .events
        .iter()
        .filter(|it| it.serial > last)
        .map(event)
        .collect()
}
