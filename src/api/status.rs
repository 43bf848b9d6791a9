//! The status of a record: everything that a driver stores so that any other driver can carry on.
//!
//! Releases in flight depend on the serialised names. To rename a field, keep its old name with
//! `#[serde(rename)]`.

use std::{collections::BTreeMap, fmt};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{
    Attribution, Audit, CheckState, Join, Membership, Notice, Percent, Phase, Reason, SharedChecks,
    Span, Split, Step, Style, Traffic, WorkloadRef,
};
use crate::text::clean;

pub type Time = DateTime<Utc>;

const MAX_EVENTS: usize = 30;
/// Whatever `historyLimit` says. An object may have 1 MiB.
const MAX_HISTORY_BYTES: usize = 256 << 10;
pub const MAX_REJECTED: usize = 20;
const MAX_TEXT_LENGTH: usize = 500;

/// A short opaque hash of a pod template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Revision(pub String);

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The part of a record that drivers and commands write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    /// A summary for people and scripts. It is derived from the other fields.
    pub phase: Phase,
    /// Why it is in this phase, as a word.
    pub reason: Reason,
    /// Why it is in this phase, as a sentence.
    pub message: String,
    /// The last generation of the resource that a driver has acted on. 0 in a ConfigMap.
    pub observed_generation: i64,
    /// What we act on. None before the workload is found, and after it is given back.
    pub binding: Option<Binding>,
    /// The revision that a rollback returns to. None while the workload is not held: before the
    /// first hold, after a release was bypassed, and once the workload is given back.
    pub stable_revision: Option<Revision>,
    /// Set from a bypass until the workload is held again: the revision that Kubernetes was then
    /// rolling out. If it ends up at another, that one has passed no gate either.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unheld_at: Option<Revision>,
    /// The object that had the stable revision when a driver last looked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_set: Option<StableSet>,
    /// Where the Service's ports led when the stable revision became that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_targets: Option<StableTargets>,
    /// Pods may have labels from `podLabels`, even if the spec has none any more.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_pod_labels: bool,
    /// The release in flight, which may be rolling back. None at rest. It is boxed because a
    /// controller keeps thousands of records that have none.
    pub release: Option<Box<Release>>,
    /// What people have asked for.
    pub requests: Requests,
    /// Revisions that were rolled back, oldest first. If one is applied again, it stays held.
    pub rejected: Vec<Revision>,
    /// `start` made the record, and it removes itself after its release.
    pub one_off: bool,
    /// The process that drives the record. One that died stays here until another takes over, so
    /// only its Lease tells whether it is alive.
    pub driver: Option<Driver>,
    /// Raised when a write of an earlier driver may still be on its way. The new driver then stamps
    /// the epoch on each object, which changes its resourceVersion and makes such a write fail.
    pub epoch: u64,
    /// The last epoch that was stamped on every object. The fence is complete when it equals
    /// `epoch`.
    pub fenced: u64,
    /// How many times any release has reached a gate. It gives each [`Gate::visit`] its number.
    pub visits: u64,
    /// The last releases that ended, oldest first.
    pub history: Vec<PastRelease>,
    /// The number of the last release that an earlier Rollout of `start` made of the workload.
    #[serde(skip_serializing_if = "is_zero")]
    pub earlier_releases: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub known_credit: KnownCredit,
    /// The number of the last release whose failure an exit code has reported.
    pub reported: u64,
    /// The number of the last release whose rollback a later deploy has put in the past. Only a
    /// resource has it, for its conditions.
    #[serde(skip_serializing_if = "is_zero")]
    pub deployed_after: u64,
    /// The last things that happened, oldest first.
    pub events: Vec<Event>,
    /// Notifications that some receiver has yet to get.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<Notice>,
    /// The number of the last notice that was made, delivered or not.
    pub noticed: u64,
}

impl Status {
    /// Of several hashes of one template, the one that the record knows it by.
    pub fn known_as(&self, hashes: &[Revision]) -> Option<&Revision> {
        let release = self.release.iter().flat_map(|it| [&it.revision, &it.from]);
        let history = self.history.iter().flat_map(|it| [&it.revision, &it.from]);
        release
            .chain(&self.stable_revision)
            .chain(self.requests.release.iter().map(|it| &it.revision))
            .chain(self.requests.rollback.iter().map(|it| &it.revision))
            .chain(&self.unheld_at)
            .chain(&self.rejected)
            .chain(history)
            .find(|it| hashes.contains(it))
    }

    /// Adds an event.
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
            MAX_EVENTS,
        );
    }

    pub fn reject(&mut self, revision: &Revision) {
        self.rejected.retain(|it| it != revision);
        push_capped(&mut self.rejected, revision.clone(), MAX_REJECTED);
    }

    /// Adds a release to the history. To save space, only the latest pod log is kept.
    pub fn archive(&mut self, past: PastRelease, limit: usize) {
        if !past.log.is_empty() {
            self.history.iter_mut().for_each(|it| it.log.clear());
        }
        push_capped(&mut self.history, past, limit);
        let mut total = 0;
        let last_too_many = self.history.iter().rposition(|past| {
            total += serde_json::to_string(past).map_or(0, |it| it.len());
            total > MAX_HISTORY_BYTES
        });
        let excess = last_too_many.map_or(0, |index| index + 1);
        self.history.drain(..excess.min(self.history.len() - 1));
    }

    /// The serial of the last event, or 0.
    pub fn last_event(&self) -> u64 {
        self.events.last().map_or(0, |it| it.serial)
    }

    /// The release in flight, unless it is being rolled back or cancelled.
    pub fn advancing(&self) -> Option<&Release> {
        self.release.as_deref().filter(|it| it.ending.is_none())
    }

    /// The last release, if it failed by itself and no exit code has said so.
    pub fn unreported_failure(&self) -> Option<&PastRelease> {
        let last = self.history.last()?;
        let was_asked_for = [
            Reason::RollbackRequested,
            Reason::TemplateReverted,
            Reason::FellowRolledBack,
        ];
        let has_failed = match last.outcome {
            Outcome::RolledBack => !was_asked_for.contains(&last.reason),
            outcome => outcome == Outcome::Bypassed,
        };
        (has_failed && last.number > self.reported).then_some(last)
    }

    /// The release that was rolled back, for as long as it is what was deployed last.
    pub fn standing_rollback(&self) -> Option<&PastRelease> {
        let last = self.history.last()?;
        if self.release.is_some() || self.deployed_after >= last.number {
            return None;
        }
        match last.outcome {
            // Whoever put the stable template back has got what they deployed.
            Outcome::RolledBack if last.reason == Reason::TemplateReverted => None,
            Outcome::RolledBack => Some(last),
            _ => self.last_recalled(),
        }
    }

    /// The number of the last release that ended, or 0.
    pub fn releases_ended(&self) -> u64 {
        let last = self.history.last();
        last.map_or(self.earlier_releases, |it| it.number)
    }
}

pub(super) fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

fn push_capped<T>(list: &mut Vec<T>, item: T, max: usize) {
    list.push(item);
    list.drain(..list.len().saturating_sub(max));
}

/// Shortens and cleans text that is kept in the record. From there it goes into Events, conditions
/// and annotations, which other tools print.
pub fn clip(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_LENGTH) {
        Some((end, _)) => format!("{}…", clean(&text[..end])),
        None => clean(text),
    }
}

/// The part of the spec that cannot change while we act on it, and the identity of its workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Binding {
    pub workload_ref: WorkloadRef,
    pub style: Style,
    pub traffic: Option<Traffic>,
    /// The workload's UID. Another workload of the same name is not ours.
    pub uid: String,
    /// The workload's label selector. It is stored so that we can find the pods after the workload
    /// is gone.
    pub selector: String,
}

/// The ReplicaSet or ControllerRevision of the stable pods. Its name outlasts its deletion, and a
/// change to its template by a webhook or a new default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StableSet {
    pub name: String,
    pub revision: Revision,
    /// Its place in the Deployment's history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    /// The hash of its template, if that is no longer `revision`. A list reads only workloads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drifted_to: Option<Revision>,
}

/// A template does not show which ports its pods listen on. So only this tells a `targetPort` that
/// was moved from one that has always been right.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StableTargets {
    pub revision: Revision,
    pub service: String,
    /// Each `targetPort`, by the number of the Service's port.
    pub ports: BTreeMap<String, String>,
}

/// One attempt to go from the stable revision to a new one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Release {
    /// Counts this Rollout's releases, from 1.
    pub number: u64,
    /// The revision that is being released.
    pub revision: Revision,
    /// The revision that was stable when the release began.
    pub from: Revision,
    /// The images of `revision`, for display.
    pub images: String,
    /// The images of `from`, for display.
    pub from_images: String,
    /// Goes into the names and labels of this release's pods. It is the revision itself, unless an
    /// earlier release or an existing object has used that.
    pub hash: String,
    /// Who asked for the release, or else who last wrote the workload.
    pub started: Attribution,
    /// How much of the plan it skips.
    pub pace: Pace,
    /// `undo` asked for it, or its revision is in the rollback window. See [`super::WayBack`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    /// The rollback window is why it skips the steps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_rollback_window: bool,
    /// How much of its wave's bake has passed.
    #[serde(skip_serializing_if = "is_zero")]
    pub baked: Span,
    /// How far it has got.
    pub stage: Stage,
    /// The current step, from 1, or 0 if the plan has no steps. It stays at the last step after
    /// [`Stage::Steps`].
    pub step: usize,
    /// A digest of the steps up to and including the current one. It detects an edit to those, and
    /// ignores edits to later steps.
    pub plan: String,
    /// The workload's size when a driver last looked. It detects scaling.
    pub replicas: u32,
    /// The last split that every route had and the gateways accepted. It is [`Split::NONE`] both
    /// before any traffic has moved and after the split was lost or taken back.
    pub routed: Split,
    /// InPlace only: a batch covers every replica. No stable side is left, so the routes and the
    /// Service are restored.
    #[serde(rename = "whole")]
    pub replacing_all_pods: bool,
    /// Set once the current step is complete and the release has reached its pause.
    pub gate: Option<Gate>,
    /// The steps whose gates it has passed, in order.
    pub passed: Vec<Passed>,
    /// How often others have undone our change to a route or the Service during this step. Too many
    /// resets stall the release.
    pub resets: u32,
    /// The resets that `resets` last counted, as `uid/version` separated by spaces. One sync can
    /// reset several objects, and must count only once. A lowered weight that has stalled the
    /// release is listed too.
    pub last_reset: String,
    /// Why the release is stopped until a person continues it or rolls it back.
    pub stall: Option<Cause>,
    /// The spec has an edit to `workloadRef`, `style` or `traffic` that waits for the end of the
    /// release. It is stored so that the warning is logged only once.
    pub frozen_edit: bool,
    /// Set once the release will not complete: it is being rolled back, cancelled or superseded.
    pub ending: Option<Ending>,
    /// The checks that run before the release have passed, so it may start pods.
    pub begun: bool,
    /// The step whose traffic the `During` checks measure: the last one that got its traffic. The
    /// finish counts as one step more than the last. 0 until a step has all of its traffic.
    #[serde(rename = "exposed")]
    pub measured_step: usize,
    /// What each `use` stood for when the release began, or when that entry was last edited.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shared_checks: Vec<SharedChecks>,
    /// The results of the checks so far.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckState>,
    /// When a person last continued after a stall. Failures from before then do not count again.
    pub forgiven: Option<Time>,
    /// The last lines of the log of the pod that made the release fail.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
    /// Set if it moves with other releases.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Membership>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_weight: Option<HeldWeight>,
    #[serde(skip_serializing_if = "Audit::is_empty")]
    pub audit: Audit,
}

impl Release {
    /// Why `request` rolls it back. A release that follows a fellow late makes the request itself.
    pub fn cause_of_rollback(&self, request: &Request) -> Cause {
        let of_fellow = self.group.as_ref().and_then(|it| it.failure.clone());
        let message = request.act.describe("rolled back");
        of_fellow.unwrap_or_else(|| Cause::new(Reason::RollbackRequested, message))
    }

    /// Whether the old pods are still there to go back to, so that a failing check can roll back.
    pub fn is_checked(&self) -> bool {
        self.ending.is_none() && self.stage <= Stage::Commit
    }

    /// Whether it is going forward and has yet to commit, so that it can still be stopped.
    pub fn is_before_commit(&self) -> bool {
        self.ending.is_none() && self.stage < Stage::Commit
    }
}

/// The parts of a release, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Working through the steps of the plan.
    #[default]
    Steps,
    /// The canary grows to full size and takes all traffic.
    Finish,
    /// The Service moves to the new pods. The old pods still run.
    Commit,
    /// The workload owns the new pods, and the old ones go.
    Retire,
}

/// How much of the plan a release skips, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pace {
    /// Every step, with its pause.
    #[default]
    Staged,
    /// Every step, but no pause.
    NoPauses,
    /// Straight to the finish.
    Full,
    /// Like `Full`, but back to the old revision, after a rollback that came too late to stop a
    /// release.
    Recall,
}

/// One stay at the pause of the current step. An approval is stored here, so it cannot pass a later
/// gate, nor this one if the release comes back to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    /// Identifies this stay. An approval names the visit that it is for.
    pub visit: u64,
    pub since: Time,
    /// When a timed pause ends, unless its driver changes. For display only.
    pub until: Option<Time>,
    pub approval: Option<Attribution>,
}

/// A step whose gate the release has passed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Passed {
    pub step: usize,
    /// The step as it was then. After an edit to the plan, it tells which new steps may be skipped.
    pub plan: Step,
    pub approval: Option<Attribution>,
}

/// A share of the traffic that a person has set. The release stays there until they go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldWeight {
    /// None after `step-back`: the pods and the traffic are those of the current step.
    pub weight: Option<Percent>,
    pub act: Attribution,
    /// Someone has asked to go on from this share, which happens once its checks have passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promotion: Option<Attribution>,
}

/// Digests of the workload's annotations that name a change. See `engine/credit.rs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KnownCredit {
    pub cause: Option<String>,
    pub change: Option<String>,
}

/// A reason with its message.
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

/// Why a release is being taken down, and how far that has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ending {
    pub outcome: Outcome,
    pub cause: Cause,
    /// We have put the stable template back on the workload. We do that only once, so as not to
    /// fight a tool that applies the new template again.
    pub template_restored: bool,
}

/// How a release ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Completed,
    RolledBack,
    /// A newer revision arrived during the release.
    Superseded,
    /// The Rollout was deleted or disabled.
    Cancelled,
    /// Kubernetes rolled the revision out while the hold was lifted.
    Bypassed,
    /// The workload was deleted.
    WorkloadGone,
}

/// An entry of the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastRelease {
    pub number: u64,
    pub revision: Revision,
    pub from: Revision,
    pub images: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub from_images: String,
    pub started: Attribution,
    pub ended: Time,
    /// The step it had reached.
    pub step: usize,
    pub approvers: Vec<String>,
    /// It was a [`super::WayBack`]: its purpose was to be rid of `from`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub went_back: bool,
    /// The rollback window let it skip the steps.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_rollback_window: bool,
    /// How much of its wave's bake had passed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub baked: Span,
    pub outcome: Outcome,
    pub reason: Reason,
    pub message: String,
    /// The last lines of the log of the pod that made it fail. Only the latest such log is kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<String>,
    /// The releases that it moved with. By this they learn how it ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Membership>,
    #[serde(default, skip_serializing_if = "Audit::is_empty")]
    pub audit: Audit,
}

impl PastRelease {
    /// `web:1.9 (a633d19c) was rolled back: pod web-x2k9p crashed 3 times`
    pub fn describe_rollback(&self) -> String {
        let (images, revision) = (&self.images, &self.revision);
        format!("{images} ({revision}) was rolled back: {}", self.message)
    }
}

/// What people have asked for. Commands write these, and a driver acts on them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Requests {
    pub release: Option<Request>,
    pub rollback: Option<Request>,
    pub pause: Option<Attribution>,
    /// The pause was asked for after an undo, and so stops that too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub undo_paused: bool,
    pub delete: Option<Attribution>,
    /// It stays until the release that it is for has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<Join>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiver: Option<Waiver>,
}

/// A person lets one revision go forward in spite of a freeze, and outside the Rollout's hours.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiver {
    pub revision: Revision,
    /// As [`Request::generation`].
    pub generation: i64,
    /// When the freeze began that they knew of.
    pub freeze: Option<Time>,
    pub act: Attribution,
}

/// A request to release a revision, or to roll it back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub revision: Revision,
    /// The workload's generation at the time of the request. A driver whose cache has an older one
    /// does not see the revision yet, and must not drop the request as out of date.
    pub generation: i64,
    pub pace: Pace,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub undo: bool,
    pub act: Attribution,
}

/// The process that drives a record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Driver {
    /// The name of its Lease, which no other process shares.
    pub lease: String,
    /// `user@host`, for display.
    pub name: String,
}

/// A line of the record's own log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub serial: u64,
    pub at: Time,
    pub reason: Reason,
    pub message: String,
}
