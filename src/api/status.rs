//! What a driver keeps in the record, so that any other can carry on.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{CheckState, Notice, Phase, Reason, Split, Step, Style, Traffic, WorkloadRef};

pub type Time = DateTime<Utc>;

// These caps keep a record near 16 KiB.
const MOST_EVENTS: usize = 30;
const MOST_HISTORY: usize = 10;
const MOST_REJECTED: usize = 20;
const LONGEST_TEXT: usize = 500;

/// A short opaque hash of a pod template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Revision(pub String);

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub phase: Phase,
    pub reason: Reason,
    pub message: String,
    /// Of a resource: the last generation that a driver has acted on.
    pub observed_generation: i64,
    pub binding: Option<Binding>,
    /// None while the workload is not held.
    pub stable_revision: Option<Revision>,
    pub release: Option<Release>,
    pub requests: Requests,
    /// Revisions that stay held when they are applied again, oldest first.
    pub rejected: Vec<Revision>,
    /// Made by `start`: the record removes itself after its release.
    pub one_off: bool,
    pub driver: Option<Driver>,
    /// Raised whenever a write of an earlier driver may still be on its way.
    pub epoch: u64,
    /// The last epoch that was stamped on every object.
    pub fenced: u64,
    /// Gates reached so far. It numbers the visits.
    pub visits: u64,
    pub history: Vec<PastRelease>,
    pub events: Vec<Event>,
    /// What has yet to be delivered, and the number of the last notice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<Notice>,
    pub noticed: u64,
}

impl Status {
    pub fn log(&mut self, at: Time, reason: Reason, message: &str) {
        let serial = self.last_event().saturating_add(1);
        push_capped(
            &mut self.events,
            Event {
                serial,
                at,
                reason,
                message: clip(message),
            },
            MOST_EVENTS,
        );
    }

    pub fn reject(&mut self, revision: &Revision) {
        self.rejected.retain(|it| it != revision);
        push_capped(&mut self.rejected, revision.clone(), MOST_REJECTED);
    }

    pub fn archive(&mut self, past: PastRelease) {
        if !past.log.is_empty() {
            self.history.iter_mut().for_each(|it| it.log.clear());
        }
        push_capped(&mut self.history, past, MOST_HISTORY);
    }

    /// The serial of the last event, or 0.
    pub fn last_event(&self) -> u64 {
        self.events.last().map_or(0, |it| it.serial)
    }

    /// The release in flight, unless it is being taken back.
    pub fn advancing(&self) -> Option<&Release> {
        self.release.as_ref().filter(|it| it.ending.is_none())
    }

    /// The number of the last release that ended, or 0.
    pub fn releases_ended(&self) -> u64 {
        self.history.last().map_or(0, |it| it.number)
    }
}

fn push_capped<T>(list: &mut Vec<T>, item: T, most: usize) {
    list.push(item);
    list.drain(..list.len().saturating_sub(most));
}

/// Shortens text that is kept in the record.
pub fn clip(text: &str) -> String {
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The part of the spec that is frozen while we act on it, and the workload that it named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    pub workload_ref: WorkloadRef,
    pub style: Style,
    pub traffic: Option<Traffic>,
    pub uid: String,
    /// Finds the pods, also once the workload is gone.
    pub selector: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Release {
    pub number: u64,
    pub revision: Revision,
    pub from: Revision,
    pub images: String,
    pub from_images: String,
    /// Names and labels this release's pods. It is the revision, unless that is taken.
    pub hash: String,
    pub started: Act,
    pub pace: Pace,
    pub stage: Stage,
    /// From 1. It stays at the last step during the finish.
    pub step: usize,
    /// A digest of the steps up to the current one. Edits to later steps disturb nothing.
    pub plan: String,
    /// The workload's size when last looked at.
    pub replicas: u32,
    /// What every route last had and the gateways accepted.
    pub routed: Split,
    /// In place: a batch has asked for every pod, so the Service is no longer narrowed.
    #[serde(rename = "whole")]
    pub replacing_all_pods: bool,
    pub gate: Option<Gate>,
    pub passed: Vec<Passed>,
    /// How often others have reset a route during this step.
    pub resets: u32,
    /// The reset that was counted last.
    pub last_reset: String,
    /// Set while the release is stopped for a person.
    pub stall: Option<Cause>,
    /// Set while the spec has an edit that waits for the end of the release.
    pub frozen_edit: bool,
    /// Set once the release is being taken back.
    pub ending: Option<Ending>,
    /// Its checks before the release have passed.
    pub begun: bool,
    /// The last step that got its traffic, with the finish as one more. It is kept only for checks.
    #[serde(rename = "exposed")]
    pub measured_step: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckState>,
    /// When a person last went on after a stall. What failed before does not count again.
    pub forgiven: Option<Time>,
    /// The end of the log of the pod that failed it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
}

impl Release {
    /// Whether a check can still stop it.
    pub fn is_judged(&self) -> bool {
        self.ending.is_none() && self.stage < Stage::Commit
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Steps,
    /// Growing to full size and taking all traffic.
    Finish,
    /// Moving the Service to the new pods. The old ones still run.
    Commit,
    /// The workload owns the new pods, and the old ones go.
    Retire,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pace {
    #[default]
    Staged,
    /// Every step, but no pause.
    NoPauses,
    /// Straight to the finish.
    Full,
    /// As `Full`, back to the old revision after a rollback that came too late.
    Recall,
}

/// One visit to the pause of the current step. An approval lives and dies with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    pub visit: u64,
    pub since: Time,
    /// When a timed pause ends if its driver stays. For display only.
    pub until: Option<Time>,
    pub approval: Option<Act>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Passed {
    pub step: usize,
    /// The step as it stood, to tell what an edited plan may skip.
    pub plan: Step,
    pub approval: Option<Act>,
}

/// Who did something, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Act {
    pub by: String,
    pub at: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

impl Act {
    /// `alice rolled back: "errors"`
    pub fn tell(&self, deed: &str) -> String {
        match &self.why {
            Some(why) => format!("{} {deed}: \"{why}\"", self.by),
            None => format!("{} {deed}", self.by),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self {
            reason,
            message: clip(message.as_ref()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    pub outcome: Outcome,
    pub cause: Cause,
    /// The template is restored once. A tool that applies it again is not fought.
    pub template_restored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Completed,
    RolledBack,
    /// A third revision arrived.
    Superseded,
    /// The Rollout was deleted or disabled.
    Cancelled,
    /// Kubernetes rolled the revision out while the hold was lifted.
    Bypassed,
    WorkloadGone,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastRelease {
    pub number: u64,
    pub revision: Revision,
    pub from: Revision,
    pub images: String,
    pub started: Act,
    pub ended: Time,
    /// The step it had reached.
    pub step: usize,
    pub approvers: Vec<String>,
    pub outcome: Outcome,
    pub reason: Reason,
    pub message: String,
    /// The end of the log of the pod that failed it. Only the latest is kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
}

/// What people have asked for and a driver has yet to act on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Requests {
    pub release: Option<Request>,
    pub rollback: Option<Request>,
    pub pause: Option<Act>,
    pub delete: Option<Act>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub revision: Revision,
    /// The workload's generation when asked. A driver that read an older one must not drop this.
    pub generation: i64,
    pub pace: Pace,
    pub act: Act,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Driver {
    /// The name of its Lease, which no other process shares.
    pub lease: String,
    /// `user@host`, for people.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub serial: u64,
    pub at: Time,
    pub reason: Reason,
    pub message: String,
}
