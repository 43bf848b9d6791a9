//! The whole view of a Rollout: its summary, and what its pods and routes add to that.

use super::*;
use crate::{
    api::{Cause, Driver, Percent, Record, Release, Side, State, Step},
    engine::{
        Place, Seen, freeze,
        movers::Mover,
        network::Network,
        routers::{Acceptance, Router, Share},
    },
    model::{Pod, marks, template},
};

/// So many of the last releases are kept for the dashboard's pane.
const RECENT_RELEASES: usize = 10;

impl View {
    /// `me` is this process, if it may drive.
    pub fn new(seen: &Seen, me: Option<&Driver>, now: Time) -> Self {
        let (record, observed) = (&seen.record, seen.observe());
        let (mover, inventory) = (observed.mover(), observed.inventory());
        let network = observed.network();
        let mut view = Self::summary(record, observed.outline().as_ref(), &seen.snapshot, me, now);
        view.batches = batches(record, mover, network.is_some());
        view.leaked_pods = inventory.leaked;
        let helm_release = seen
            .workload()
            .and_then(crate::cluster::store::helm_release);
        view.helm_release = helm_release.as_deref().map(clean);
        view.left_out_nodes = inventory.left_out.iter().map(|node| clean(node)).collect();
        if let Some(network) = &network {
            view.add_traffic(seen, network);
        }
        let (new, old_pods, old_size) = match observed.state().release() {
            // After the hand-over, the mover counts the new pods as stable.
            Some(release) if release.stage == Stage::Retire => {
                (&inventory.stable, &inventory.others, 0)
            }
            _ => (&inventory.canary, &inventory.stable.pods, inventory.desired),
        };
        let old = count(old_pods, old_size);
        view.pods = pods(&new.pods, &view.batches, observed.state().release());
        view.stable_pods = pods(old_pods, &[], None);
        let history = record.status.history.iter().rev();
        view.history = history.take(RECENT_RELEASES).map(clean_past).collect();
        view.checks = checks::of(record, &view.pods);
        match observed.state() {
            // At rest pods are not read, and the summary's counts stand.
            State::Stable { .. } => {}
            State::NotHeld | State::Rejected(_) | State::ChangeHeld(_) => {
                let stable = record.status.stable_revision.as_ref();
                if let Some(stable) = stable.and_then(|revision| mover.template(revision)) {
                    view.stable_images = clean(&template::images(&stable));
                }
            }
            _ => {
                view.replicas = count(&new.pods, inventory.desired);
                view.stable_replicas = old;
                let ready = u64::from(view.replicas.ready);
                view.pod_share = Percent::share(ready, ready + u64::from(old.ready)).get();
            }
        }
        view.add_freeze(seen, now);
        view.add_trouble(record, &observed, network.as_ref(), now);
        view
    }

    /// The record tells of a freeze only as its last driver found it.
    fn add_freeze(&mut self, seen: &Seen, now: Time) {
        let (record, state) = (&seen.record, seen.state());
        let revision = self.revision.clone().unwrap_or_default();
        let standstill = freeze::standstill(record, &seen.snapshot, &revision, now);
        self.freeze = standstill.map(|it| FreezeView {
            reason: it.cause.reason,
            message: it.cause.message,
            until: it.until,
            since: freeze::of_namespace(&seen.snapshot, now).map(|it| it.act.at),
        });
        let unfrozen = match state {
            State::ChangeHeld(_) if !record.is_paused() => Phase::Pending,
            State::Stepping(_) | State::AwaitingApproval(_) => Phase::Progressing,
            State::Finishing(_) => Phase::Promoting,
            _ => return,
        };
        let is_stored = record.status.reason.is_freeze();
        let is_idle = matches!(
            self.phase,
            Phase::Stalled | Phase::Terminating | Phase::Disabling
        );
        let (phase, cause) = match &self.freeze {
            _ if self.driver.is_some() || is_idle => return,
            Some(freeze) => (Phase::Paused, Cause::new(freeze.reason, &freeze.message)),
            None if is_stored => (
                unfrozen,
                Cause::new(Reason::Continued, "it may go on again"),
            ),
            None => return,
        };
        self.unattended = true;
        self.controls = state.controls(phase);
        self.explain_by(phase, cause);
    }

    fn add_traffic(&mut self, seen: &Seen, network: &Network) {
        let release = seen.record.status.release.as_ref();
        let desired = release.map_or(0, |release| {
            let held = release.held_weight.as_ref().and_then(|it| it.weight);
            let planned = desired_weight(self.style, release, &self.batches, network.is_a_switch());
            held.map_or(planned, Percent::get)
        });
        // From the commit on, and in a batch of all pods, the Service is meant to lead to new pods.
        let is_split = release.is_some_and(|it| it.stage < Stage::Commit && !it.replacing_all_pods);
        let share = |weight| {
            if is_split {
                network.share(weight)
            } else {
                weight
            }
        };
        let routers = network.routers.iter();
        self.routes = routers
            .flat_map(|router| routes(&**router, seen, desired, share))
            .collect();
        // A batch of all pods leaves no stable side to split from.
        if release.is_some_and(|release| release.replacing_all_pods) {
            return;
        }
        let is_retiring = release.is_some_and(|release| release.stage == Stage::Retire);
        self.desired_weight = Some(desired);
        self.weight = if network.is_a_switch() {
            Some(match network.selected_side() {
                Some(Side::Canary) => 100,
                None if is_retiring => desired,
                _ => share(Percent::ZERO).get(),
            })
        } else {
            let weighted = self
                .routes
                .iter()
                .filter(|route| route.role == Role::Weight);
            weighted.filter_map(|route| route.share).max()
        };
        self.share_after_commit = match seen.record.status.advancing().map(|it| it.stage) {
            Some(Stage::Commit) => {
                Some(network.share(network.live_weight()).get()).max(self.weight)
            }
            Some(Stage::Retire) => Some(100),
            _ => None,
        };
    }
}

fn count(pods: &[Pod], desired: u32) -> Replicas {
    let those = |is_counted: fn(&&Pod) -> bool| {
        u32::try_from(pods.iter().filter(is_counted).count()).unwrap_or(u32::MAX)
    };
    Replicas {
        desired,
        updated: those(|pod| !pod.is_terminating()),
        ready: those(|pod| pod.is_ready()),
    }
}

/// With no router, a batch's weight is its share of all pods.
fn batches(record: &Record, mover: &dyn Mover, routed: bool) -> Vec<Batch> {
    let replicas = mover.inventory().desired;
    let release = record.status.release.as_ref();
    let past_steps = release.is_some_and(|it| it.stage > Stage::Steps);
    let place = release.map(|it| Place::of(&record.steps(), it, mover.inventory()));
    let current = place.as_ref().map_or(0, |it| it.step);
    let step = |(index, step): (usize, &Step)| {
        let (number, pods) = (index + 1, mover.batch_size(step));
        let beside = if record.style() == Style::InPlace {
            0
        } else {
            pods
        };
        let share = Percent::share(pods.into(), u64::from(beside) + u64::from(replicas));
        let split = step.split(pods, replicas);
        let passed = place.as_ref().and_then(|it| *it.passed.get(index)?);
        Batch {
            step: Some(number),
            pods,
            weight: if routed { split.weight } else { share }.get(),
            selection: split.describe_selection().as_deref().map(clean),
            pause: Some(step.pause),
            state: match number {
                _ if past_steps || number < current => BatchState::Passed,
                _ if number == current => BatchState::Current,
                _ => BatchState::Ahead,
            },
            approval: passed
                .and_then(|it| it.approval.as_ref())
                .map(clean_attribution),
        }
    };
    let state = if past_steps {
        BatchState::Current
    } else {
        BatchState::Ahead
    };
    let finish = Batch {
        step: None,
        pods: replicas,
        weight: 100,
        selection: None,
        pause: None,
        state,
        approval: None,
    };
    record
        .steps()
        .iter()
        .enumerate()
        .map(step)
        .chain([finish])
        .collect()
}

/// From the commit on, the routes go back to the user's Service, which then leads to the new pods,
/// so the canary's weight is 0. There are two exceptions: a Service that is the switch stays with
/// the new pods, and a primary's canary serves until the primary is ready.
fn desired_weight(style: Style, release: &Release, batches: &[Batch], switched: bool) -> u8 {
    match (release.stage, style) {
        _ if release.ending.is_some() || release.replacing_all_pods => 0,
        (Stage::Steps | Stage::Finish, _) => current(batches).map_or(0, |it| it.weight),
        (Stage::Commit, Style::Primary) => 100,
        (_, Style::BlueGreen) if switched => 100,
        _ => 0,
    }
}

fn current(batches: &[Batch]) -> Option<&Batch> {
    batches.iter().find(|it| it.state == BatchState::Current)
}

fn routes(
    router: &dyn Router,
    seen: &Seen,
    desired_weight: u8,
    share: impl Fn(Percent) -> Percent,
) -> Vec<Route> {
    let route = |rule: &str, weight, state, message: &str| Route {
        name: router.title(),
        rule: clean(rule),
        weight,
        share: weight,
        desired_weight,
        role: Role::Weight,
        state,
        message: clean(message),
    };
    let shares = router.shares();
    if shares.is_empty() {
        let unreadable = seen
            .snapshot
            .unreadable
            .iter()
            .find(|(query, _)| query.title() == router.title());
        let why = unreadable
            .map(|(_, why)| why.clone())
            .or(router.obstacle().map(|it| it.message));
        return vec![route(
            "",
            None,
            RouteState::Unusable,
            &why.unwrap_or_default(),
        )];
    }
    let (state, message) = match (router.acceptance(), router.reset()) {
        (_, Some(reset)) if router.is_lowered_by_hand() => {
            (RouteState::Reset, format!("lowered by {}", reset.writer))
        }
        (_, Some(reset)) if router.is_noted() && !router.feeds_canary() => {
            (RouteState::Reset, format!("reset by {}", reset.writer))
        }
        (Acceptance::Silent, _) => (
            RouteState::Written,
            "written; its controller reports nothing".to_owned(),
        ),
        (Acceptance::Accepted { gateways }, _) => (
            RouteState::Accepted,
            format!("accepted by {}", gateways.join(", ")),
        ),
        (Acceptance::Pending { gateway, .. }, _) => {
            (RouteState::Pending, format!("waiting for {gateway}"))
        }
        (Acceptance::Rejected { gateway, message }, _) => (
            RouteState::Rejected,
            format!("rejected by {gateway}: {message}"),
        ),
    };
    let row = |&Share {
                   ref rule,
                   weight,
                   role,
               }: &Share| {
        let route = route(rule, Some(weight.get()), state, &message);
        // A match or mirror rule exists only while the step asks for it, so its weight is as
        // desired.
        if role == Role::Weight {
            Route {
                share: Some(share(weight).get()),
                ..route
            }
        } else {
            Route {
                role,
                desired_weight: weight.get(),
                ..route
            }
        }
    };
    shares.iter().map(row).collect()
}

fn pods(side: &[Pod], batches: &[Batch], release: Option<&Release>) -> Vec<PodView> {
    let mut by_age = side.to_vec();
    by_age.sort_by_key(|pod| (pod.is_terminating(), pod.created()));
    let view = |(index, pod): (u32, Pod)| {
        let (health, state) = match pod.problem() {
            _ if pod.is_terminating() => (Health::Stopping, "Terminating"),
            _ if pod.is_ready() => (Health::Ready, "Ready"),
            Some(problem) => (Health::Failing, problem),
            None if pod.phase() == "Running" => (Health::Starting, "NotReady"),
            None => (Health::Starting, "Starting"),
        };
        // A pod that is updated without being made again keeps the labels of its last release.
        let label = pod
            .label(marks::BATCH)
            .filter(|_| pod.label(marks::RELEASE) == release.map(|it| &*it.hash));
        let by_age = || {
            batches
                .iter()
                .find(|batch| index < batch.pods)
                .and_then(|batch| batch.step)
        };
        PodView {
            name: clean(pod.name()),
            batch: label.map_or_else(by_age, |it| it.parse().ok()),
            node: clean(pod.node()),
            restarts: pod.restarts(),
            health,
            state: clean(state),
        }
    };
    let mut pods: Vec<PodView> = (0..).zip(by_age).map(view).collect();
    pods.sort_by_key(|pod| pod.health);
    pods
}
