//! The schedules that the promises are checked on. `harness` lists the environment variables.

mod groups;
mod harness;
mod troubles;

use std::time::Duration;

use harness::{at_each_point, check, check_sample};
use sim::schedule::{
    Deed, Event, Fault, Lags, Metrics, Mover, Router, Schedule, Setting, Storage, Traffic,
};

const LONG: Duration = Duration::from_secs(25);
const TRAFFIC: [Traffic; 3] = [Traffic::Marker, Traffic::IsolationLabel, Traffic::NoRouter];

fn each_fault() -> Vec<Vec<Event>> {
    Fault::all(LONG)
        .into_iter()
        .map(|fault| vec![Event::Fault(fault)])
        .collect()
}

#[test]
fn a_release_reaches_the_same_end_whatever_fault_strikes_whichever_write() {
    let settings = TRAFFIC.map(|traffic| Setting {
        timed: traffic == Traffic::Marker,
        ..Setting::plain(traffic)
    });
    check_sample(
        &settings
            .map(|setting| at_each_point(setting, &[], &each_fault()))
            .concat(),
        Some("app:v2"),
    );
}

/// The deed comes after the first weight, and each fault at each write that follows from it.
fn each_fault_after(deed: Deed) -> Vec<Schedule> {
    let schedules = at_each_point(
        Setting::plain(Traffic::Marker),
        &[(22, Event::Deed(deed))],
        &each_fault(),
    );
    // A fault at the very first points strikes the request itself.
    schedules
        .into_iter()
        .filter(|it| it.events[1].0 > 25)
        .collect()
}

#[test]
fn a_rollback_reaches_the_same_end_whatever_fault_strikes_whichever_write() {
    check_sample(&each_fault_after(Deed::Rollback), Some("app:v1"));
}

#[test]
fn a_delete_leaves_nothing_behind_whatever_fault_strikes_whichever_write() {
    check_sample(&each_fault_after(Deed::Delete), Some("app:v1"));
}

#[test]
fn anything_may_happen_at_any_point() {
    check_sample(
        &TRAFFIC
            .map(|traffic| each_deed_at_each_point(Setting::plain(traffic)))
            .concat(),
        None,
    );
}

fn each_deed_at_each_point(setting: Setting) -> Vec<Schedule> {
    let deeds: Vec<_> = Deed::all(&setting)
        .into_iter()
        .map(|deed| vec![Event::Deed(deed)])
        .collect();
    at_each_point(setting, &[], &deeds)
}

fn each_deed_at_every_third_point(setting: &Setting) -> Vec<Schedule> {
    let deeds = Deed::all(setting).len();
    let schedules = each_deed_at_each_point(*setting).into_iter().enumerate();
    schedules
        .filter(|(at, _)| (at / deeds + at % deeds).is_multiple_of(3))
        .map(|(_, it)| it)
        .collect()
}

fn moved(mover: Mover) -> Vec<Setting> {
    [Traffic::Marker, Traffic::NoRouter]
        .map(|traffic| Setting::of(mover, traffic))
        .to_vec()
}

fn routed(router: Router) -> Vec<Setting> {
    vec![Setting {
        router,
        selects: true,
        ..Setting::plain(Traffic::Marker)
    }]
}

/// Each way in which a style narrows or moves the Service.
fn with_other_service() -> Vec<Setting> {
    let routed = [
        Mover::Canary,
        Mover::Steering,
        Mover::StatefulSet,
        Mover::Primary,
    ];
    let settings = routed.map(|mover| Setting::of(mover, Traffic::Marker));
    let switched =
        [Mover::BlueGreen, Mover::Primary].map(|mover| Setting::of(mover, Traffic::NoRouter));
    let with_other = |setting| Setting {
        other_service: true,
        ..setting
    };
    settings
        .into_iter()
        .chain(switched)
        .map(with_other)
        .collect()
}

/// The protocol is the same for every mover and router, so these get only the faults that leave their work half done.
macro_rules! variants {
    ($($name:ident: $settings:expr,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn reaches_the_same_end_whichever_write_a_fault_strikes() {
                let faults = [Fault::CrashAfter, Fault::CrashInFlight(LONG), Fault::Delay(LONG), Fault::Refuse(LONG)];
                let faults = faults.map(|fault| vec![Event::Fault(fault)]);
                let schedules = $settings.into_iter().flat_map(|it| at_each_point(it, &[], &faults));
                check_sample(&schedules.collect::<Vec<_>>(), Some("app:v2"));
            }

            #[test]
            fn bears_each_deed_at_every_third_point() {
                check_sample(&$settings.iter().flat_map(each_deed_at_every_third_point).collect::<Vec<_>>(), None);
            }
        }
    )*};
}

variants! {
    blue_green: moved(Mover::BlueGreen),
    steering: moved(Mover::Steering),
    stateful_set: moved(Mover::StatefulSet),
    daemon_set: moved(Mover::DaemonSet),
    primary: moved(Mover::Primary),
    primary_daemon_set: moved(Mover::PrimaryDaemonSet),
    checked: [Setting { metrics: Metrics::Good, ..Setting::plain(Traffic::Marker) }],
    resource: [Setting { storage: Storage::GuardedResource, ..Setting::plain(Traffic::Marker) }],
    other_service: with_other_service(),
    neighbours: [Mover::Canary, Mover::Steering, Mover::Primary].map(|mover| Setting { neighbours: true, ..Setting::of(mover, Traffic::Marker) }),
    on_change: [Mover::Canary, Mover::Steering, Mover::StatefulSet, Mover::DaemonSet].map(|mover| Setting { on_change: true, ..Setting::of(mover, Traffic::NoRouter) }),
    pod_labels: [(Mover::Canary, Traffic::Marker), (Mover::StatefulSet, Traffic::NoRouter)].map(|(mover, traffic)| Setting { pod_labels: true, ..Setting::of(mover, traffic) }),
    router_http: routed(Router::Http),
    router_grpc: routed(Router::Grpc),
    router_ingress: routed(Router::Ingress),
    router_istio: routed(Router::Istio),
    router_subsets: routed(Router::Subsets),
    router_custom: routed(Router::Custom),
}

#[test]
fn only_a_failed_check_rolls_back_whatever_the_style_and_whenever_the_driver_dies() {
    for (metrics, image) in [
        (Metrics::Good, "app:v2"),
        (Metrics::Bad, "app:v1"),
        (Metrics::Late, "app:v2"),
    ] {
        let calm = Mover::ALL
            .into_iter()
            .flat_map(moved)
            .map(|it| Schedule::new(0, Setting { metrics, ..it }, Vec::new()));
        let setting = Setting {
            metrics,
            ..Setting::plain(Traffic::Marker)
        };
        let crashes = at_each_point(setting, &[], &[vec![Event::Fault(Fault::CrashAfter)]]);
        check(
            &calm
                .chain(crashes.into_iter().step_by(3))
                .collect::<Vec<_>>(),
            Some(image),
        );
    }
}

#[test]
fn an_app_that_exits_at_once_drops_no_request_whatever_the_style_and_whenever_the_driver_dies() {
    let others = [Setting::plain(Traffic::IsolationLabel)].into_iter();
    let settings = Mover::ALL.into_iter().flat_map(moved).chain(others);
    let crashes = [Fault::CrashAfter, Fault::Quit].map(|fault| vec![Event::Fault(fault)]);
    for (metrics, image) in [(Metrics::Unchecked, "app:v2"), (Metrics::Bad, "app:v1")] {
        let (mut calm, mut crashing) = (Vec::new(), Vec::new());
        for setting in settings.clone() {
            let setting = Setting {
                exits_at_once: true,
                metrics,
                ..setting
            };
            calm.push(Schedule::new(0, setting, Vec::new()));
            crashing.extend(harness::one_in(2, at_each_point(setting, &[], &crashes)));
        }
        check(&calm, Some(image));
        check_sample(&crashing, Some(image));
    }
}

#[test]
fn a_late_write_undoes_no_rollback() {
    let mut groups = Vec::new();
    for span in [2, 5, 25].map(Duration::from_secs) {
        for fault in [
            Fault::Freeze(span),
            Fault::FreezeAfterRead(span),
            Fault::Delay(span),
            Fault::CrashInFlight(span),
        ] {
            groups.extend(
                [Deed::Rollback, Deed::RollbackAndLeave, Deed::Revert]
                    .map(|deed| vec![Event::Fault(fault), Event::Deed(deed)]),
            );
        }
    }
    check_sample(
        &at_each_point(Setting::plain(Traffic::Marker), &[], &groups),
        None,
    );
}

#[test]
fn a_sleeper_undoes_nothing_of_the_driver_that_took_over() {
    let sleeps = [Fault::Freeze, Fault::FreezeAfterRead]
        .map(|fault| [17, 21, 25].map(|span| vec![Event::Fault(fault(Duration::from_secs(span)))]));
    check_sample(
        &at_each_point(
            Setting {
                standby: true,
                ..Setting::plain(Traffic::Marker)
            },
            &[],
            &sleeps.concat(),
        ),
        Some("app:v2"),
    );
}

#[test]
fn endpoints_that_are_not_the_canarys_do_not_count() {
    let mut setting = Setting::plain(Traffic::Marker);
    setting.lags.service_watch = Duration::from_secs(10);
    check(&[Schedule::new(0, setting, Vec::new())], Some("app:v2"));
}

#[test]
fn random_schedules_keep_the_promises() {
    match harness::seed_to_replay() {
        Some(seed) => harness::replay(&Schedule::random(seed)),
        None => check(
            &Vec::from_iter(harness::seeds().map(Schedule::random)),
            None,
        ),
    }
}

#[test]
fn random_schedules_that_once_broke_a_promise_keep_them() {
    let seeds = [
        714,   // The last old pod left before the Service led to the new ones.
        1330,  // A late switch of the Service was fenced together with everything else.
        1952,  // A rollback left the Service with new pods that were deleted.
        11590, // A late write to a ReplicaSet with no pods.
        20069, // An autoscaler restarted the wait for a verdict.
    ];
    check(&seeds.map(Schedule::random), None);
}

#[test]
fn a_new_stateful_set_is_not_held_at_a_template_that_its_missing_pods_would_not_get() {
    let schedule = Schedule::random(9066);
    let has = |deed| {
        schedule
            .events
            .iter()
            .any(|(_, event)| *event == Event::Deed(deed))
    };
    assert!(has(Deed::RecreateWorkload) && has(Deed::ThirdRevision));
    check(&[schedule], None);
}

#[test]
fn a_revision_that_was_rolled_back_at_zero_replicas_is_not_revived() {
    let setting = Setting {
        standby: true,
        replicas: 4,
        ..Setting::of(Mover::Steering, Traffic::Marker)
    };
    let deeds = [Deed::ScaleToZeroAndBack, Deed::Rollback].map(Event::Deed);
    let mut schedules = at_each_point(setting, &[], &[deeds.to_vec()]);
    // The next release begins with the scale-up, before the revived pods are there to be seen.
    schedules.iter_mut().for_each(|it| {
        it.events
            .push((it.events[0].0 + 4, Event::Deed(Deed::ThirdRevision)))
    });
    check(&schedules, None);
}

#[test]
fn steering_that_can_only_shrink_by_way_of_zero_withdraws_the_weight_first() {
    let mut setting = Setting {
        replicas: 2,
        ..Setting::of(Mover::Steering, Traffic::Marker)
    };
    (setting.lags.endpoints, setting.lags.routes) =
        (Duration::from_millis(5), Duration::from_secs(1));
    let edits = [false, true].map(|grow| vec![Event::Deed(Deed::EditPlan { grow })]);
    check(&at_each_point(setting, &[], &edits), Some("app:v2"));
}

#[test]
fn a_primary_may_be_enabled_again_at_any_write_of_its_disabling() {
    // The driver sleeps for longer than the Rollout is disabled.
    let sleep = [vec![Event::Fault(Fault::Freeze(2 * LONG))]];
    let (change, disable) = (
        Event::Deed(Deed::ChangeConfig),
        Event::Deed(Deed::DisableForAWhile),
    );
    for mover in [Mover::Primary, Mover::PrimaryDaemonSet] {
        for before in [vec![(18, disable)], vec![(18, change), (18, disable)]] {
            check(
                &at_each_point(Setting::of(mover, Traffic::Marker), &before, &sleep),
                None,
            );
        }
    }
}

#[test]
fn pods_that_a_lifted_hold_started_are_not_removed_together_with_the_stable_ones() {
    let lift = |(pod_start, seed): (u64, u64)| {
        let mut setting = Setting {
            replicas: 1,
            ..Setting::plain(Traffic::Marker)
        };
        (setting.lags.pod_watch, setting.lags.pod_start) =
            (Duration::from_millis(9), Duration::from_millis(pod_start));
        Schedule::new(seed, setting, vec![(11, Event::Deed(Deed::LiftHold))])
    };
    let races = (1..15).flat_map(|pod_start| (0..30).map(move |seed| (pod_start, seed)));
    check(&races.map(lift).collect::<Vec<_>>(), None);
}

#[test]
fn a_workload_whose_status_is_stale_is_waited_for() {
    let mut setting = Setting::plain(Traffic::Marker);
    setting.lags.controllers = Duration::from_secs(2);
    let outcome = sim::run(&Schedule::new(0, setting, Vec::new()), true);
    assert!(
        outcome
            .trace
            .contains("waiting for the controller of deployment/web to see its last change")
    );
    assert_eq!(
        (outcome.broken_promise, outcome.images),
        (None, vec!["app:v2".to_owned(); 2])
    );
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| sim::run(&Schedule::random(seed), true).trace;
    assert_eq!(trace(7), trace(7));
    assert_ne!(trace(7), trace(8));
}

#[test]
fn a_driver_that_was_cut_off_passes_no_step_on_an_old_measurement() {
    let setting = Setting {
        metrics: Metrics::Good,
        timed: true,
        ..Setting::plain(Traffic::NoRouter)
    };
    // Any longer, and the driver would forget all that it has measured.
    let outage = [vec![Event::Fault(Fault::Outage(Duration::from_secs(12)))]];
    check(&at_each_point(setting, &[], &outage), Some("app:v2"));
}

#[test]
fn giving_the_workload_back_undoes_no_rollback_that_came_after_the_hand_over() {
    for mover in [Mover::Canary, Mover::StatefulSet] {
        let setting = Setting::of(mover, Traffic::NoRouter);
        let rollbacks = at_each_point(setting, &[], &[vec![Event::Deed(Deed::Rollback)]]);
        let mut schedules = Vec::new();
        for rollback in rollbacks.iter().rev().take(6) {
            let leaving =
                [Deed::Delete, Deed::DisableForAWhile].map(|deed| vec![Event::Deed(deed)]);
            schedules.extend(
                at_each_point(setting, &rollback.events, &leaving)
                    .into_iter()
                    .step_by(3),
            );
        }
        check(&schedules, None);
    }
}

#[test]
fn drivers_that_can_have_no_lease_do_not_take_a_rollback_from_each_other_for_ever() {
    let events = vec![
        (22, Event::Fault(Fault::RefuseLeases(8 * LONG))),
        (22, Event::Deed(Deed::Rollback)),
    ];
    let setting = Setting {
        standby: true,
        ..Setting::plain(Traffic::Marker)
    };
    // A driver that quits gives its Lease up, and the next ones can make none.
    let quits = at_each_point(setting, &events, &[vec![Event::Fault(Fault::Quit)]]);
    check(&quits[3..], Some("app:v1"));
}

#[test]
fn a_driver_that_sleeps_through_a_release_does_not_call_it_bypassed() {
    let setting = Setting {
        standby: true,
        ..Setting::plain(Traffic::Marker)
    };
    let sleep = [vec![Event::Fault(Fault::FreezeAfterRead(4 * LONG))]];
    check(&at_each_point(setting, &[], &sleep), Some("app:v2"));
}

#[test]
fn a_canary_service_that_leads_to_the_pods_of_a_native_rollout_outlasts_its_weight() {
    let mut setting = Setting::of(Mover::Steering, Traffic::Marker);
    (setting.lags.endpoints, setting.lags.routes) =
        (Duration::from_millis(5), Duration::from_secs(2));
    // Kubernetes finishes its own rollout while the driver is cut off.
    let events = [vec![
        Event::Fault(Fault::Outage(LONG)),
        Event::Deed(Deed::LiftHold),
    ]];
    check(&at_each_point(setting, &[], &events), None);
}

#[test]
fn a_daemon_set_is_parked_again_also_while_it_has_no_node() {
    let setting = Setting::of(Mover::PrimaryDaemonSet, Traffic::Marker);
    let mut schedules = at_each_point(setting, &[], &[vec![Event::Deed(Deed::ScaleToZeroAndBack)]]);
    for schedule in &mut schedules {
        let point = schedule.events[0].0 + 3;
        schedule
            .events
            .push((point, Event::Deed(Deed::ThirdRevision)));
    }
    check(&schedules, None);
}

#[test]
fn a_template_that_supersedes_a_full_stateful_set_is_not_let_through() {
    for replicas in [2, 4] {
        let setting = Setting {
            replicas,
            ..Setting::of(Mover::StatefulSet, Traffic::NoRouter)
        };
        let third = [vec![
            Event::Deed(Deed::ThirdRevision),
            Event::Fault(Fault::Freeze(LONG / 5)),
        ]];
        // At the first points, the user has yet to apply the second revision.
        check(&at_each_point(setting, &[], &third)[4..], Some("app:v3"));
    }
}

#[test]
fn a_workload_whose_pods_have_just_become_ready_is_not_parked_before_its_primary_serves() {
    let mut setting = Setting {
        replicas: 3,
        storage: Storage::GuardedResource,
        ..Setting::of(Mover::Primary, Traffic::Marker)
    };
    // The pods get ready just before the Service has settled, and the status shows it just after.
    let ms = Duration::from_millis;
    setting.lags = Lags {
        controllers: ms(22),
        pod_watch: ms(288),
        service_watch: ms(7),
        routes: ms(15),
        endpoints: ms(9),
        pod_start: ms(3240),
    };
    let deeds = [
        (40, Deed::RecreateWorkload),
        (42, Deed::LiftHold),
        (53, Deed::RepeatApproval),
        (54, Deed::Scale(4)),
    ];
    let events = deeds
        .map(|(point, deed)| (point, Event::Deed(deed)))
        .to_vec();
    check(&[Schedule::new(5314, setting, events)], Some("app:v1"));
}

#[test]
fn the_routes_do_not_wait_with_a_canary_service_that_is_lost_during_the_commit() {
    let mut setting = Setting::plain(Traffic::Marker);
    (setting.lags.endpoints, setting.lags.routes) =
        (Duration::from_millis(5), Duration::from_secs(2));
    let loss = [vec![Event::Deed(Deed::DeleteCanaryService)]];
    check(&at_each_point(setting, &[], &loss), Some("app:v2"));
}

#[test]
fn a_rollback_takes_the_service_from_new_pods_that_are_deleted_during_the_commit() {
    let loss = [[Deed::DeleteCanarySet, Deed::Rollback]
        .map(Event::Deed)
        .to_vec()];
    for mover in [Mover::Canary, Mover::Steering] {
        let schedules = at_each_point(Setting::of(mover, Traffic::Marker), &[], &loss);
        check(&schedules[schedules.len() / 2..], None);
    }
}

#[test]
fn a_workload_that_is_made_again_as_its_old_pods_exit_gets_none_of_them_as_an_endpoint() {
    let again = [vec![Event::Deed(Deed::RecreateWorkload)]];
    for pod_labels in [false, true] {
        let setting = Setting {
            pod_labels,
            ..Setting::plain(Traffic::Marker)
        };
        let schedules = at_each_point(setting, &[], &again);
        check(&schedules[schedules.len() - 20..], None);
    }
}
