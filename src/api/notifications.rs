//! Notifications: where to send them, and the messages that have yet to be delivered.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Endpoint, Phase, Revision, SecretRef, Spec, Time, validate::Mistakes};

const MAX_NOTIFICATIONS: usize = 10;

/// One receiver of messages about releases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Notification {
    /// Where to post. A Slack or Teams URL is a credential, so put it in the Secret instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    #[serde(default)]
    pub format: Format,
    /// What to send. The default is Started, WaitingForApproval, Stalled, RolledBack, Completed and
    /// Bypassed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub events: Option<Vec<Topic>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Format {
    #[default]
    #[serde(rename = "JSON")]
    Json,
    Slack,
    Teams,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Topic {
    Started,
    WaitingForApproval,
    Approved,
    StepPassed,
    Paused,
    CheckFailed,
    Stalled,
    RollingBack,
    RolledBack,
    Superseded,
    Bypassed,
    Completed,
}

impl Notification {
    pub fn wants(&self, topic: Topic) -> bool {
        use Topic::*;
        self.events
            .as_deref()
            .unwrap_or(&[
                Started,
                WaitingForApproval,
                Stalled,
                RolledBack,
                Completed,
                Bypassed,
            ])
            .contains(&topic)
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(&self.url, &self.secret_ref, &BTreeMap::new())
    }
}

/// A message for the receivers. It is stored in the same write as the change that it reports, and
/// stays until every receiver has it, so a driver that dies loses none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notice {
    pub number: u64,
    pub topic: Topic,
    pub at: Time,
    pub phase: Phase,
    pub revision: Revision,
    pub images: String,
    pub step: usize,
    pub message: String,
    /// A digest of each [`Notification`] that has yet to get it.
    pub owed: Vec<String>,
}

impl Mistakes {
    pub(super) fn notifications(&mut self, spec: &Spec) {
        self.at_most("notifications", spec.notifications.len(), MAX_NOTIFICATIONS);
        for (index, it) in spec.notifications.iter().enumerate() {
            self.endpoint(
                &format!("notifications[{index}]"),
                &it.endpoint(),
                &["name", "namespace"],
            );
        }
    }
}
