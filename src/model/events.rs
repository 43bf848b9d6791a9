//! The Events of one object. They have what a status leaves out: why a volume is not mounted, which
//! probe failed, and why a pod that is gone was evicted.

use serde_json::Value;

use super::{Blame, json::*};
use crate::api::{self, Time};

/// An Event, cut down to what is read.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Of the object that it is about. Pods of a StatefulSet share a name with those before them.
    pub uid: String,
    /// Empty if it is about the whole object.
    container: String,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
    pub count: u32,
    pub last_seen: Option<Time>,
}

impl Event {
    pub fn new(event: &Value) -> Self {
        let subject = &event["involvedObject"];
        // Such as `spec.containers{app}`.
        let path = text(&subject["fieldPath"]).trim_end_matches('}');
        // An Event that was written through events.k8s.io has the first two.
        let times = [
            &event["series"]["lastObservedTime"],
            &event["eventTime"],
            &event["lastTimestamp"],
        ];
        let repeats = count(&event["count"]).max(count(&event["series"]["count"]));
        Self {
            uid: text(&subject["uid"]).to_owned(),
            container: path.split_once('{').unwrap_or_default().1.to_owned(),
            is_warning: event["type"] == "Warning",
            reason: api::clip(text(&event["reason"])),
            message: api::clip(text(&event["message"]).trim()),
            count: repeats.max(1),
            last_seen: times.iter().filter_map(|it| text(it).parse().ok()).max(),
        }
    }

    fn words(&self) -> String {
        format!("{}: {}", self.reason, self.message)
    }
}

/// The Events of one object.
#[derive(Debug, Default)]
pub struct Events<'a>(Vec<&'a Event>);

impl<'a> Events<'a> {
    pub fn about(uid: &str, all: &'a [Event]) -> Self {
        Self(all.iter().filter(|it| it.uid == uid).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn with(&self, reason: &str, start: &str) -> impl Iterator<Item = &'a Event> {
        let all = self.0.iter().copied();
        all.filter(move |it| it.reason == reason && it.message.starts_with(start))
    }

    pub fn failed_pulls(&self, container: &str) -> u32 {
        let failures = self.with("Failed", "Failed to pull image");
        total(failures.filter(|it| it.container == container))
    }

    /// Whether a pull is under way. Until it ends, the pod's status shows the failure of the last.
    pub fn is_pulling(&self) -> bool {
        let failures = self.with("Failed", "Failed to pull image");
        let successes = self.with("Pulled", "Successfully pulled");
        total(self.with("Pulling", "")) > total(failures.chain(successes))
    }

    /// The kubelet turns to containers only once the pod has its volumes and its network.
    fn is_set_up(&self) -> bool {
        self.0.iter().any(|it| !it.container.is_empty())
    }

    /// A volume's ConfigMap or Secret, or a key of one, does not exist. Other mounts may only be
    /// slow, as on a new node.
    pub fn missing_config(&self) -> Option<String> {
        let is_missing = |event: &&Event| {
            let has = |words: &str| event.message.contains(words);
            has("references non-existent")
                || (has("\" not found") && (has("configmap \"") || has("secret \"")))
        };
        let event = self.with("FailedMount", "").find(is_missing);
        event.filter(|_| !self.is_set_up()).map(Event::words)
    }

    /// Why the kubelet has killed this container: a probe, or its postStart hook.
    pub fn why_killed(&self, container: &str) -> Option<&'a str> {
        let is_of_container = |event: &&Event| event.container == container;
        let kills = self.with("Killing", "").filter(is_of_container);
        let by_probe = kills.filter(|it| it.message.contains(" probe"));
        let Some(kill) = by_probe.max_by_key(|it| it.last_seen) else {
            let hook = self.with("FailedPostStartHook", "").find(is_of_container);
            return hook.map(|it| &*it.message);
        };
        let probe = if kill.message.contains("startup") {
            "Startup"
        } else {
            "Liveness"
        };
        // The most frequent, since a probe also fails while its container stops.
        let failures = self.with("Unhealthy", probe).filter(is_of_container);
        Some(&failures.max_by_key(|it| it.count).unwrap_or(kill).message)
    }

    /// What keeps the pod from being ready.
    pub fn obstacle(&self) -> Option<String> {
        if self.is_pulling() {
            return latest(self.with("Pulling", "")).map(|it| it.message.clone());
        }
        let is_current = |event: &&Event| {
            let is_past = event.reason == "FailedScheduling"
                || (event.container.is_empty() && self.is_set_up());
            event.is_warning && !is_past && !matches!(&*event.reason, "BackOff" | "Failed")
        };
        latest(self.0.iter().copied().filter(is_current)).map(Event::words)
    }

    /// Why the kubelet has evicted or rejected the pod.
    pub fn ending(&self) -> Option<(Blame, String)> {
        let judge = |it: &&Event| Some((Blame::of(&it.reason, &it.message)?, it.words()));
        self.0.iter().find_map(judge)
    }

    /// Why the workload's controller cannot create a pod, unless it last said so before `since`.
    pub fn refusal(&self, since: Time) -> Option<&'a str> {
        let event = latest(self.with("FailedCreate", ""))?;
        let is_current = event.last_seen.is_none_or(|at| at >= since);
        is_current.then_some(&event.message)
    }
}

fn total<'a>(events: impl Iterator<Item = &'a Event>) -> u32 {
    events.fold(0, |sum, it| sum.saturating_add(it.count))
}

fn latest<'a>(events: impl Iterator<Item = &'a Event>) -> Option<&'a Event> {
    events.max_by_key(|it| (it.last_seen, it.count))
}
