//! The Events that the real kubelet writes about a container in trouble, in its words.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::behaviour::Activity;
use super::pod::Container;
use super::status;

/// The Events for the activity that the container has just begun. `pod` is an object reference.
pub fn of(container: &Container, pod: &Value) -> Vec<Value> {
    let Container { name, image, .. } = container;
    let happened = match container.state.activity {
        Activity::PullFailed => vec![
            ("Normal", "Pulling", format!("Pulling image {image:?}")),
            (
                "Warning",
                "Failed",
                format!(
                    "Failed to pull image {image:?}: {}",
                    status::pull_error(image)
                ),
            ),
        ],
        Activity::Unready => vec![(
            "Warning",
            "Unhealthy",
            "Readiness probe failed: HTTP probe failed with statuscode: 500".into(),
        )],
        _ => Vec::new(),
    };
    let mut subject = pod.clone();
    subject["fieldPath"] = json!(format!("spec.containers{{{name}}}"));
    let event = |(kind, reason, message)| {
        json!({
            "metadata": {"generateName": format!("{}-", crate::text(&pod["name"]))},
            "involvedObject": subject,
            "source": {"component": "kubelet"},
            "type": kind,
            "reason": reason,
            "message": message,
            "count": 1,
            "lastTimestamp": format!("{:.0}", Timestamp::now()),
        })
    };
    happened.into_iter().map(event).collect()
}
