//! The API server's own account of who asked what, and when.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{USERS, text};

pub(crate) const POLICY: &str = "audit-policy.json";
pub(crate) const LOG: &str = "audit.log";
/// How far the order of the log's lines may differ from that of their times.
const DISORDER: Duration = Duration::from_secs(5);

/// All that [`USERS`] ask, and anyone's change to a route, a Deployment, or what tells that a pod is ready.
pub(crate) fn policy() -> Value {
    let changes = |level: &str, group: &str, resource: &str| json!({"level": level, "verbs": ["patch", "update"], "resources": [{"group": group, "resources": [resource]}]});
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            changes("Request", "gateway.networking.k8s.io", "httproutes"),
            changes("Metadata", "apps", "deployments"),
            changes("Metadata", "apps", "replicasets/status"),
            changes("Metadata", "discovery.k8s.io", "endpointslices"),
            changes("Metadata", "", "pods/status"),
            {"level": "Metadata", "users": USERS},
        ],
    })
}

/// A request that was answered. A watch counts from when it began.
#[derive(Clone, Debug)]
pub struct Audited {
    pub user: String,
    pub verb: String,
    /// As in a Role: `pods`, or `pods/status`.
    pub resource: String,
    pub name: String,
    pub code: u64,
    /// Null but for a route.
    pub body: Value,
    pub received: SystemTime,
    pub answered: SystemTime,
}

impl Audited {
    pub fn took(&self) -> Duration {
        self.answered
            .duration_since(self.received)
            .unwrap_or_default()
    }

    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&&*self.verb)
    }
}

pub(crate) fn parse(log: &str, since: SystemTime) -> Result<Vec<Audited>> {
    let mut requests = Vec::new();
    // From the end, as the log may be long. The last line may be half written.
    for line in log
        .split_inclusive('\n')
        .filter(|it| it.ends_with('\n'))
        .rev()
    {
        let mut event: Value = serde_json::from_str(line)?;
        let answered = humantime::parse_rfc3339(text(&event["stageTimestamp"]))?;
        if answered + DISORDER < since {
            break;
        }
        if answered < since || (event["verb"] == "watch" && event["stage"] != "ResponseStarted") {
            continue;
        }
        let (body, object) = (event["requestObject"].take(), &event["objectRef"]);
        let resource = format!(
            "{}/{}",
            text(&object["resource"]),
            text(&object["subresource"])
        );
        requests.push(Audited {
            user: text(&event["user"]["username"]).into(),
            verb: text(&event["verb"]).into(),
            resource: resource.trim_end_matches('/').into(),
            name: text(&object["name"]).into(),
            code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
            body,
            received: humantime::parse_rfc3339(text(&event["requestReceivedTimestamp"]))?,
            answered,
        });
    }
    requests.reverse();
    Ok(requests)
}
