use super::*;
use crate::{
    api::{Driver, Percent, Record, Release, Side, State},
    cluster::lease,
    engine::{
        Seen,
        movers::{self, Inventory, Pods},
        routers::{Acceptance, Router, Share},
    },
    model::{Kind, Pod, marks, template},
    text::clean,
};

impl View {
    /// `me` is this process, if it may drive.
    pub fn new(seen: &Seen, me: Option<&Driver>, now: Time) -> Self {
        let (record, observed) = (&seen.record, seen.observe());
        let (status, release) = (&record.status, record.status.release.as_ref());
        let (mover, inventory) = (observed.mover(), observed.inventory());
        let network = observed.network();
        let (driver, lost_driver) = drivers(seen, me, now);
        let (phase, reason, message) = state(seen, inventory, driver.is_some());
        let due = matches!(
            phase,
            Phase::Pending | Phase::Terminating | Phase::Disabling
        ) && reason != Reason::ScaledToZero;
        let unattended = driver.is_none() && (release.is_some() || due);

        let batches = batches(record, mover, network.is_some());
        let switch = network.as_ref().filter(|it| it.is_a_switch());
        let desired_weight = release.map_or(0, |it| {
            desired_weight(record.style(), it, &batches, switch.is_some())
        });
        // A batch of all pods leaves no stable side to split from.
        let weighted = network.is_some() && !release.is_some_and(|it| it.replacing_all_pods);
        let routes: Vec<Route> = network
            .iter()
            .flat_map(|it| &it.routers)
            .flat_map(|it| routes(&**it, seen, desired_weight))
            .collect();
        let retiring = release.is_some_and(|it| it.stage == Stage::Retire);
        let switched = switch.map(|it| match it.selected_side() {
            Some(Side::Canary) => 100,
            None if retiring => desired_weight,
            _ => 0,
        });
        let new_pods = if retiring {
            &inventory.stable
        } else {
            &inventory.canary
        };
        let (replicas, stable_replicas) = replicas(record, inventory, new_pods);
        let pods = pods(new_pods, &batches, release);
        let images = inventory
            .workload
            .map(|it| template::images(it.template()))
            .unwrap_or_default();
        let stable_images = match &status.stable_revision {
            stable if stable.as_ref() == inventory.revision() => images.clone(),
            stable => stable
                .as_ref()
                .and_then(|it| mover.template(it))
                .map(|it| template::images(&it))
                .unwrap_or_default(),
        };
        let gate = release
            .and_then(|it| it.gate.as_ref())
            .filter(|gate| gate.approval.is_none());
        let rejected = status.history.last().filter(|_| phase == Phase::RolledBack);
        let log = release.map(|it| &it.log).or(rejected.map(|it| &it.log));
        let revision = |it: &Revision| Revision(clean(&it.0));
        Self {
            name: record.name.clone(),
            namespace: record.namespace.clone(),
            workload: record.workload().to_string(),
            style: record.style(),
            phase,
            reason,
            message: clean(&if unattended {
                format!("{NOBODY}{message}")
            } else {
                message
            }),
            revision: release
                .map(|it| &it.revision)
                .or(inventory.revision())
                .map(revision),
            images: clean(release.map_or(&images, |it| &it.images)),
            stable_revision: release
                .map(|it| &it.from)
                .or(status.stable_revision.as_ref())
                .map(revision),
            stable_images: clean(release.map_or(&stable_images, |it| &it.from_images)),
            step: release.map_or(0, |it| it.step),
            steps: record.steps().len(),
            weight: routes
                .iter()
                .filter(|it| it.role == Role::Weight)
                .filter_map(|route| route.weight)
                .max()
                .or(switched)
                .filter(|_| weighted),
            desired_weight: weighted.then_some(desired_weight),
            pod_share: match release {
                Some(_) => Percent::share(
                    replicas.ready.into(),
                    u64::from(replicas.ready) + u64::from(stable_replicas.ready),
                )
                .get(),
                None => 0,
            },
            replicas,
            stable_replicas,
            routes,
            checks: checks::of(record, &pods),
            failure_log: log.into_iter().flatten().map(|it| clean(it)).collect(),
            leaked_pods: inventory.leaked,
            left_out_nodes: inventory.left_out.iter().map(|it| clean(it)).collect(),
            batches,
            pods,
            gate: gate.map(|it| GateView {
                visit: it.visit,
                since: it.since,
                until: it
                    .until
                    .filter(|_| driver.is_some() && phase == Phase::Progressing),
            }),
            release: release.map(|it| ReleaseView {
                number: it.number,
                started: clean_act(&it.started),
                stage: it.stage,
                ending: it.ending.as_ref().map(|it| it.outcome),
            }),
            last_release: status.history.last().map(clean_past),
            driver,
            unattended,
            lost_driver,
            controls: observed.state().controls(phase),
            events: status
                .events
                .iter()
                .map(|it| Event {
                    message: clean(&it.message),
                    ..it.clone()
                })
                .collect(),
        }
    }
}

fn clean_act(act: &Attribution) -> Attribution {
    Attribution {
        by: clean(&act.by),
        at: act.at,
        why: act.why.as_deref().map(clean),
    }
}

pub fn clean_past(past: &PastRelease) -> PastRelease {
    PastRelease {
        revision: Revision(clean(&past.revision.0)),
        from: Revision(clean(&past.from.0)),
        images: clean(&past.images),
        started: clean_act(&past.started),
        approvers: past.approvers.iter().map(|it| clean(it)).collect(),
        message: clean(&past.message),
        log: past.log.iter().map(|it| clean(it)).collect(),
        ..past.clone()
    }
}

/// The live driver, and the dead one.
fn drivers(
    seen: &Seen,
    me: Option<&Driver>,
    now: Time,
) -> (Option<DriverView>, Option<DriverView>) {
    let Some(named) = &seen.record.status.driver else {
        return (None, None);
    };
    let lease = seen.snapshot.find(&lease::query(named));
    let is_me = me == Some(named);
    let view = DriverView {
        name: clean(&named.name),
        last_seen: lease.and_then(lease::renewed),
        is_me,
    };
    // The `view` role cannot read Leases, and must take the record's word.
    let alive = is_me
        || !seen.snapshot.could_read(Kind::LEASE)
        || lease.is_some_and(|it| !lease::is_older(it, lease::DURATION, now));
    if alive {
        (Some(view), None)
    } else {
        (None, Some(view))
    }
}

/// The record says how things stood when it was last driven. At rest, the workload may have moved on.
fn state(seen: &Seen, inventory: &Inventory, driven: bool) -> (Phase, Reason, String) {
    let Seen { record, snapshot } = seen;
    let status = &record.status;
    let stored = (status.phase, status.reason, status.message.clone());
    if let Some((_, why)) = snapshot
        .unreadable
        .iter()
        .find(|(query, _)| *query == movers::workload_query(record))
    {
        return (status.phase, Reason::Unreadable, why.clone());
    }
    let phase = record.phase(inventory.revision());
    if let Some(invalid) = record.invalid_spec().filter(|_| phase == Phase::Stalled) {
        return (phase, invalid.reason, invalid.message);
    }
    if driven && (phase == status.phase || status.phase == Phase::Stalled) {
        return stored;
    }
    if status.release.is_some()
        || matches!(
            phase,
            Phase::Terminating | Phase::Disabling | Phase::Disabled
        )
    {
        return (phase, stored.1, stored.2);
    }
    let workload = record.workload();
    let (reason, message) = match (
        inventory.revision(),
        State::of(record, inventory.revision()).reason_to_rest(record, inventory.desired),
    ) {
        (None, _) if inventory.recreated => (
            Reason::WorkloadReplaced,
            format!("{workload} was deleted and made again, and is not held yet"),
        ),
        (None, _) => (
            Reason::WorkloadMissing,
            format!("{workload} does not exist"),
        ),
        _ if phase == Phase::Initial
            && [
                Reason::NativeRollout,
                Reason::AlreadyManaged,
                Reason::Bypassed,
            ]
            .contains(&stored.1) =>
        {
            (stored.1, stored.2)
        }
        _ if phase == Phase::Initial => (
            Reason::WorkloadStale,
            format!(
                "{workload} is not held yet; `kubectl rollouts wait {}` holds it",
                record.name
            ),
        ),
        _ if inventory.hold == movers::Hold::Absent => (
            Reason::HoldLifted,
            format!(
                "{workload} is no longer held; `kubectl rollouts wait {}` holds it again",
                record.name
            ),
        ),
        (_, Some(cause)) => (cause.reason, cause.message),
        (Some(revision), None) => (
            Reason::ChangeHeld,
            format!("{revision} is held and waits for its release"),
        ),
    };
    (phase, reason, message)
}

fn batches(record: &Record, mover: &dyn movers::Mover, routed: bool) -> Vec<Batch> {
    let replicas = mover.inventory().desired;
    let release = record.status.release.as_ref();
    let past_steps = release.is_some_and(|it| it.stage > Stage::Steps);
    let current = release.map_or(0, |it| it.step);
    let step = |(index, step): (usize, &crate::api::Step)| {
        let (number, pods) = (index + 1, mover.batch_size(step));
        let beside = if record.style() == Style::InPlace {
            0
        } else {
            pods
        };
        let share = Percent::share(pods.into(), u64::from(beside) + u64::from(replicas));
        let split = step.split(pods, replicas);
        let passed = release.and_then(|it| it.passed.iter().find(|it| it.step == number));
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
            approval: passed.and_then(|it| it.approval.as_ref()).map(clean_act),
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

/// From the commit on, the routes go back to the user's Service, which then leads to the new pods.
/// A switched Service stays with them, and a primary's canary serves until the primary is ready.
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

fn routes(router: &dyn Router, seen: &Seen, desired_weight: u8) -> Vec<Route> {
    let route = |rule: &str, weight, state, message: &str| Route {
        name: router.title(),
        rule: clean(rule),
        weight,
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
    let (state, message) = match (router.acceptance(), router.object()) {
        (_, Some(object)) if router.is_noted() && !router.feeds_canary() => (
            RouteState::Reset,
            format!("reset by {}", object.last_writer()),
        ),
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
        // A rule of ours is there because it is wanted.
        if role == Role::Weight {
            route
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

fn replicas(record: &Record, inventory: &Inventory, new_pods: &Pods) -> (Replicas, Replicas) {
    let desired = inventory.desired;
    let count = |pods: &[Pod], desired| {
        let size = |wanted: fn(&&Pod) -> bool| {
            u32::try_from(pods.iter().filter(wanted).count()).unwrap_or(u32::MAX)
        };
        Replicas {
            desired,
            updated: size(|pod| !pod.is_terminating()),
            ready: size(|pod| pod.is_ready()),
        }
    };
    match &record.status.release {
        Some(release) if release.stage == Stage::Retire => {
            (count(&new_pods.pods, desired), count(&inventory.others, 0))
        }
        Some(_) => (
            count(&new_pods.pods, desired),
            count(&inventory.stable.pods, desired),
        ),
        // A list does not read the pods of Rollouts at rest.
        None => {
            let tally = inventory
                .serving
                .map(|it| it.pod_counts())
                .unwrap_or_default();
            let stable = Replicas {
                desired,
                updated: tally.all,
                ready: tally.ready,
            };
            let changed = record
                .status
                .stable_revision
                .as_ref()
                .is_some_and(|it| Some(it) != inventory.revision());
            (
                if changed {
                    Replicas {
                        desired,
                        ..Replicas::default()
                    }
                } else {
                    stable
                },
                stable,
            )
        }
    }
}

fn pods(side: &Pods, batches: &[Batch], release: Option<&Release>) -> Vec<PodView> {
    let mut by_age = side.pods.clone();
    by_age.sort_by_key(|pod| (pod.is_terminating(), pod.created()));
    let view = |(index, pod): (u32, Pod)| {
        let (health, state) = match pod.problem() {
            _ if pod.is_terminating() => (Health::Stopping, "Terminating"),
            _ if pod.is_ready() => (Health::Ready, "Ready"),
            Some(trouble) => (Health::Failing, trouble),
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
