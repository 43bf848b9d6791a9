//! One read model for every output. Its JSON is a contract: fields are added, never changed.
//!
//! All text in it has been through [`text::clean`].

pub mod board;
mod checks;
mod clean;
mod details;
pub mod direct_read;
pub mod fleets;
mod focus;
mod group;
pub mod history;
mod summary;
mod trouble;
mod wave;

pub use checks::Check;
use clean::{clean_attribution, clean_past};
pub use focus::Focus;
pub use group::GroupView;
use serde::Serialize;
pub use wave::{BareWorkload, WaveView};

pub use crate::engine::routers::Role;

use crate::{
    api::{
        Attribution, Controls, Event, Judgement, Measured, Outcome, POD_HEALTH, PastRelease, Pause,
        Phase, Reason, Revision, RollbackWindow, Stage, Style, Time, When,
    },
    text::{Place, clean},
};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    pub name: String,
    pub namespace: String,
    /// Such as `deployment/web`.
    pub workload: String,
    pub style: Style,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// That of the release in flight, or of the change that is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wave: Option<WaveView>,
    pub phase: Phase,
    pub reason: Reason,
    pub message: String,
    /// Why requests fail, if they do.
    pub outage: Option<String>,
    /// The revision in flight, or else that of the live template.
    pub revision: Option<Revision>,
    pub images: String,
    pub stable_revision: Option<Revision>,
    pub stable_images: String,
    /// From 1; 0 at rest.
    pub step: usize,
    pub steps: usize,
    /// The highest [`Route::share`]. For a Service that is switched, 0 or 100.
    /// None while traffic follows pod counts.
    pub weight: Option<u8>,
    pub desired_weight: Option<u8>,
    /// Past the commit point the routes return to the user's Service, and `weight` to 0. This is
    /// then the share that the new pods get through that Service.
    #[serde(skip)]
    pub share_after_commit: Option<u8>,
    /// The canary's part of all ready pods. With no router, that is its share of traffic.
    pub pod_share: u8,
    /// Of `revision`.
    pub replicas: Replicas,
    pub stable_replicas: Replicas,
    pub routes: Vec<Route>,
    pub checks: Vec<Check>,
    /// What each side has served lately, while a driver runs a `compare` check.
    pub measured: Option<Measured>,
    /// The last log lines of the pod that failed this release. In the phase RolledBack, of the
    /// last.
    pub failure_log: Vec<String>,
    /// The steps, then the finish.
    pub batches: Vec<Batch>,
    /// This release's pods, failing ones first.
    pub pods: Vec<PodView>,
    /// The pods of the old version, or at rest those that serve. Failing ones first.
    pub stable_pods: Vec<PodView>,
    /// In place: pods that have the new template although no step has asked for them.
    pub leaked_pods: u32,
    /// Nodes that are down, whose pods are not waited for.
    pub left_out_nodes: Vec<String>,
    pub gate: Option<GateView>,
    /// Set while releases may not go forward, whether or not one waits for that.
    pub freeze: Option<FreezeView>,
    pub release: Option<ReleaseView>,
    pub last_release: Option<PastRelease>,
    /// None when nobody drives.
    pub driver: Option<DriverView>,
    /// There is work to do, and nobody drives.
    pub unattended: bool,
    /// The driver that the record names, if its Lease has expired.
    pub lost_driver: Option<DriverView>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// The last releases that ended, newest first. A summary has none.
    #[serde(skip)]
    pub history: Vec<PastRelease>,
    #[serde(skip)]
    pub controls: Controls,
    /// The release goes back to an earlier revision, so a rollback would keep the unwanted one.
    #[serde(skip)]
    pub is_way_back: bool,
    /// The Helm release that the workload belongs to. A summary has none.
    #[serde(skip)]
    pub helm_release: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Replicas {
    /// For `replicas`, the workload's size.
    pub desired: u32,
    pub updated: u32,
    pub ready: u32,
}

/// One rule that names the Service, or a route that has none.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// Such as `httproute/web`.
    pub name: String,
    pub rule: String,
    /// The canary's weight in the rule.
    pub weight: Option<u8>,
    /// The part of the rule's requests that new pods get. Before the commit point it is more than
    /// the weight only if someone has let the user's Service lead to them too.
    pub share: Option<u8>,
    pub desired_weight: u8,
    /// Whether the rule is the user's, or ours for a step's matches or mirror.
    pub role: Role,
    pub state: RouteState,
    /// Such as `accepted by gateway/public`.
    pub message: String,
}

impl Route {
    pub fn label(&self) -> String {
        match self.role {
            Role::Weight => self.rule.clone(),
            Role::Match => format!("match {}", self.rule),
            Role::Mirror => format!("mirror {}", self.rule),
        }
    }

    pub fn is_well(&self) -> bool {
        matches!(self.state, RouteState::Accepted | RouteState::Written)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RouteState {
    Accepted,
    /// This kind of router does not report what it has seen.
    Written,
    Pending,
    Rejected,
    /// Someone else has undone our weight.
    Reset,
    /// The route is in order, but some of its requests find no ready pod.
    NotServing,
    /// Missing, unreadable, or without a rule for the Service.
    Unusable,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Batch {
    /// None for the finish.
    pub step: Option<usize>,
    /// New pods in all.
    pub pods: u32,
    /// The canary's share of traffic: its weight, or with no router its share of pods.
    pub weight: u8,
    /// The requests that it picks out, such as `x-canary: yes` or `mirror 20%`.
    pub selection: Option<String>,
    pub pause: Option<Pause>,
    pub state: BatchState,
    pub approval: Option<Attribution>,
}

impl Batch {
    /// The step's number, or `end` for the finish.
    pub fn label(&self) -> String {
        self.step
            .map_or_else(|| "end".to_owned(), |it| it.to_string())
    }

    /// `10%`, `x-canary: yes` or `x-canary: yes + 10%`
    pub fn traffic(&self) -> String {
        match (&self.selection, self.weight) {
            (None, weight) => format!("{weight}%"),
            (Some(selection), 0) => selection.clone(),
            (Some(selection), weight) => format!("{selection} + {weight}%"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum BatchState {
    Passed,
    Current,
    Ahead,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodView {
    pub name: String,
    /// The step whose batch it came in. None for the finish.
    pub batch: Option<usize>,
    pub node: String,
    pub restarts: u32,
    pub health: Health,
    /// Such as `Ready` or `CrashLoopBackOff`.
    pub state: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Health {
    Failing,
    Starting,
    Ready,
    Stopping,
}

/// A gate that has been reached and not yet approved.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GateView {
    pub visit: u64,
    pub since: Time,
    /// The end of a timed pause, while somebody drives.
    pub until: Option<Time>,
}

/// A freeze of the namespace, or the time outside the Rollout's hours.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FreezeView {
    pub reason: Reason,
    pub message: String,
    pub until: Option<Time>,
    /// When the freeze of the namespace began, if there is one. An override names that.
    #[serde(skip)]
    pub since: Option<Time>,
}

/// A share of the traffic that a person has set.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HeldView {
    /// None after `step-back`.
    pub weight: Option<u8>,
    #[serde(flatten)]
    pub act: Attribution,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseView {
    pub number: u64,
    pub started: Attribution,
    pub stage: Stage,
    /// How it will end, once it is being taken back.
    pub ending: Option<Outcome>,
    /// The rollback window lets it skip the steps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_rollback_window: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<HeldView>,
    /// Each change of the new pods' share of the traffic.
    pub weights: Vec<(Time, u8)>,
    /// Why its weight cannot be set, if it cannot.
    #[serde(skip)]
    pub unsplittable: Option<String>,
    /// The step that `step-back` would go to, or 0.
    #[serde(skip)]
    pub previous_step: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverView {
    pub name: String,
    /// None if its Lease is gone, or may not be read.
    pub last_seen: Option<Time>,
    #[serde(skip)]
    pub is_me: bool,
}

/// Starts the message of an unattended Rollout.
const NOBODY: &str = "unattended: ";

impl View {
    /// The message, for an output that has its own way to say that nobody drives.
    pub fn bare_message(&self) -> &str {
        self.message.strip_prefix(NOBODY).unwrap_or(&self.message)
    }

    /// What the message and the batches do not account for, a sentence each.
    pub fn exceptions(&self) -> Vec<String> {
        let is_told = self.reason == Reason::NotServing;
        let outage = self.outage.clone();
        let outage = outage.filter(|it| !is_told && !self.message.contains(it));
        let leaked = match self.leaked_pods {
            0 => None,
            1 => Some("1 pod has the new template ahead of its batch".to_owned()),
            count => Some(format!(
                "{count} pods have the new template ahead of their batch"
            )),
        };
        let nodes = &self.left_out_nodes;
        let left_out = (!nodes.is_empty())
            .then(|| format!("nodes that are down are left out: {}", nodes.join(", ")));
        let skips_steps = self.release.iter().any(|it| it.in_rollback_window);
        let skipped = skips_steps.then(|| RollbackWindow::EXPLANATION.to_owned());
        let freeze = self.freeze.as_ref().map(|it| it.message.clone());
        let freeze = freeze.filter(|it| !self.message.contains(it));
        [outage, freeze, leaked, left_out, skipped]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The ready pods and how many there should be, as every output counts them. During a release
    /// those are the new pods, of as many as its step has.
    pub fn ready(&self) -> (u32, u32) {
        let Some(release) = &self.release else {
            return (self.stable_replicas.ready, self.stable_replicas.desired);
        };
        let mut current = self
            .batches
            .iter()
            .filter(|it| it.state == BatchState::Current);
        let is_set_by_hand = release.held.as_ref().is_some_and(|it| it.weight.is_some());
        let planned = current
            .next()
            .filter(|_| release.ending.is_none() && !is_set_by_hand);
        let wanted = planned.map_or(0, |it| it.pods).max(self.replicas.updated);
        (self.replicas.ready, wanted)
    }

    /// What to call the revision in flight, or that of the live template.
    pub fn title(&self) -> String {
        let revision = self.revision.clone().unwrap_or_default();
        let is_stable = self.revision == self.stable_revision;
        let other = if is_stable { "" } else { &self.stable_images };
        crate::api::title(&revision, &self.images, other)
    }

    /// When the release in flight began, or else when the last one ended.
    pub fn changed_at(&self) -> Option<Time> {
        let started = self.release.as_ref().map(|it| it.started.at);
        let ended = self.last_release.as_ref().map(|it| it.ended);
        started.or(ended).or(self.events.first().map(|it| it.at))
    }

    /// The same, with commands in its message that can be pasted as they are.
    pub fn aimed_at(mut self, place: &Place) -> Self {
        self.message = place.aim(&self.message);
        self.outage = self.outage.map(|it| place.aim(&it));
        self
    }

    /// What the canary gets now, such as `10% of the traffic and a mirror`.
    pub fn exposure(&self) -> String {
        let has = |role| self.routes.iter().any(|it| it.role == role);
        let more = match (has(Role::Match), has(Role::Mirror)) {
            (true, _) => " and the matched requests",
            (_, true) => " and a mirror",
            _ => "",
        };
        format!(
            "{}% of the traffic{more}",
            self.weight.unwrap_or(self.pod_share)
        )
    }

    /// The new version's share of the traffic, as people are shown it.
    pub fn shown_weight(&self) -> Option<u8> {
        self.share_after_commit.or(self.weight)
    }

    /// Whether old and new pods run side by side, or are about to.
    pub fn has_two_sides(&self) -> bool {
        let release = self.release.as_ref();
        release.is_some_and(|it| it.ending.is_none() && it.stage < Stage::Retire)
    }

    /// Whether anything but their health judges the new pods while they serve.
    pub fn has_measurement(&self) -> bool {
        let mut checks = self.checks.iter().filter(|it| it.name != POD_HEALTH);
        let has_data = |result| !matches!(result, Judgement::NoData | Judgement::Error);
        checks.any(|it| it.when == When::During && it.result.is_some_and(has_data))
    }

    /// The wave that it is in, or else that of its last release.
    pub fn latest_wave(&self) -> Option<WaveView> {
        let last = self
            .last_release
            .as_ref()
            .filter(|_| self.release.is_none());
        let last = last.and_then(PastRelease::wave);
        self.wave.clone().or(last.map(WaveView::new))
    }

    fn attended(self) -> Self {
        Self {
            unattended: false,
            message: self.bare_message().to_owned(),
            ..self
        }
    }

    pub fn needs_attention(&self) -> bool {
        self.unattended
            || self.outage.is_some()
            || self.reason.is_warning()
            || matches!(
                self.phase,
                Phase::WaitingForApproval | Phase::Stalled | Phase::Paused
            )
            || self.checks.iter().any(|check| !check.passing)
    }
}
