//! Troubles that last, new pods that go bad meanwhile, and the ways back: P8 to P11.

use std::time::Duration;

use sim::schedule::{
    Deed, Event, FOR_GOOD, Fault, Flaw, Metrics, Mover, Router, Schedule, Selection, Setting,
    Traffic, Victims,
};

use crate::{
    LONG,
    harness::{at_each_point, check, check_sample, one_in},
    moved, routed,
};

fn each_style() -> impl Iterator<Item = Setting> {
    Mover::ALL.into_iter().flat_map(moved)
}

fn checked(setting: Setting) -> Setting {
    Setting {
        metrics: Metrics::Good,
        ..setting
    }
}

fn deeds(deeds: &[Deed]) -> Vec<Event> {
    deeds.iter().copied().map(Event::Deed).collect()
}

#[test]
fn new_pods_that_go_bad_are_rolled_back_whatever_else_goes_on() {
    let schedules = each_style().map(checked).flat_map(|setting| {
        let with_failure =
            |trouble| [Deed::SpoilMetric, Deed::OomKill].map(|it| vec![trouble, Event::Deed(it)]);
        let groups = Event::lasting(&setting).into_iter().flat_map(with_failure);
        at_each_point(setting, &[], &Vec::from_iter(groups))
    });
    check_sample(&one_in(20, schedules), None);
}

#[test]
fn the_deadline_passes_whatever_else_goes_on() {
    let troubles = [
        Event::Deed(Deed::KeepScaling),
        Event::Deed(Deed::KeepRewritingRoute),
        Event::Fault(Fault::KindFails(FOR_GOOD)),
        Event::Fault(Fault::WebhookDown(FOR_GOOD)),
    ];
    let schedules = each_style().flat_map(|setting| {
        let broken = Setting {
            broken: true,
            ..setting
        };
        let groups = troubles.map(|trouble| vec![trouble]);
        [setting, broken].map(|it| at_each_point(it, &[], &groups))
    });
    check_sample(&one_in(12, schedules.flatten()), None);
}

#[test]
fn an_autoscaler_does_not_keep_a_step_with_no_verdict_from_its_deadline() {
    let setting = Setting {
        metrics: Metrics::Late,
        ..Setting::plain(Traffic::Marker)
    };
    let events = vec![(10, Event::Deed(Deed::KeepScaling))];
    check(&[Schedule::new(0, setting, events)], Some("app:v2"));
}

#[test]
fn the_last_of_ten_checks_rolls_back_though_the_api_server_is_far_away() {
    let setting = Setting {
        metrics: Metrics::Crowded,
        latency: Duration::from_millis(80),
        ..Setting::plain(Traffic::Marker)
    };
    let spoil = |point| Schedule::new(0, setting, vec![(point, Event::Deed(Deed::SpoilMetric))]);
    check(&[10, 30].map(spoil), Some("app:v1"));
}

#[test]
fn an_approval_stays_with_its_step() {
    let insert = [deeds(&[Deed::InsertStep])];
    let schedules = at_each_point(Setting::plain(Traffic::Marker), &[], &insert);
    check(&schedules, Some("app:v2"));
}

#[test]
fn a_weight_that_a_person_has_lowered_stays_low() {
    let styles = Mover::ALL.map(|mover| Setting::of(mover, Traffic::Marker));
    let routers = Router::ALL.into_iter().flat_map(routed);
    let schedules = styles.into_iter().chain(routers).flat_map(|setting| {
        let lowerings = [5, 0].map(Deed::LowerWeight).into_iter();
        let groups = lowerings.filter(|it| it.applies(&setting)).flat_map(|it| {
            [
                deeds(&[it]),
                deeds(&[it, Deed::PauseForAWhile]),
                deeds(&[it, Deed::Rollback]),
                vec![Event::Deed(it), Event::Fault(Fault::CrashAfter)],
            ]
        });
        at_each_point(setting, &[], &Vec::from_iter(groups))
    });
    check_sample(&one_in(6, schedules), None);
}

#[test]
fn a_weight_that_a_person_sets_is_reached_and_left_again() {
    let styles = Mover::ALL.map(|mover| Setting::of(mover, Traffic::Marker));
    let routers = Router::ALL.into_iter().flat_map(routed);
    let schedules = styles.into_iter().chain(routers).flat_map(|setting| {
        let groups = [0, 5, 70].map(Deed::SetWeight).into_iter().flat_map(|it| {
            [
                deeds(&[it]),
                deeds(&[it, Deed::Rollback]),
                vec![Event::Deed(it), Event::Fault(Fault::CrashAfter)],
            ]
        });
        at_each_point(setting, &[], &Vec::from_iter(groups))
    });
    check_sample(&one_in(12, schedules), None);
}

#[test]
fn a_step_back_is_reached_and_its_gate_is_shut_again() {
    let schedules = each_style().flat_map(|setting| {
        let groups = [
            deeds(&[Deed::StepBack]),
            deeds(&[Deed::StepBack, Deed::Rollback]),
            vec![Event::Deed(Deed::StepBack), Event::Fault(Fault::CrashAfter)],
        ];
        at_each_point(setting, &[], &groups)
    });
    check_sample(&one_in(4, schedules), None);
}

#[test]
fn a_freeze_stops_a_release_and_no_way_back() {
    let freeze = Event::Deed(Deed::FreezeNamespace);
    let schedules = each_style().map(checked).flat_map(|setting| {
        let others = [
            Event::Deed(Deed::Rollback),
            Event::Deed(Deed::SpoilMetric),
            Event::Deed(Deed::OomKill),
            Event::Deed(Deed::Undo { paused: false }),
            Event::Fault(Fault::CrashAfter),
            Event::Fault(Fault::Stale(0, LONG)),
        ];
        let mut groups = others.map(|other| vec![freeze, other]).to_vec();
        groups.push(vec![freeze]);
        at_each_point(setting, &[], &groups)
    });
    check_sample(&one_in(12, schedules), None);
}

#[test]
fn an_undo_goes_through_while_every_check_is_down() {
    for paused in [false, true] {
        let undo = [(10, Event::Deed(Deed::Undo { paused }))];
        let calm = each_style().map(|it| Schedule::new(0, checked(it), undo.to_vec()));
        let faults = [Fault::CrashAfter, Fault::Refuse(LONG)].map(|it| vec![Event::Fault(it)]);
        let struck = at_each_point(checked(Setting::plain(Traffic::Marker)), &undo, &faults);
        check(&Vec::from_iter(calm), Some("app:v1"));
        check_sample(&one_in(6, struck), Some("app:v1"));
    }
}

/// Each deed that applies, alone and with a driver that dies, in each style and with subsets.
fn in_each_style(wanted: &[Deed]) -> Vec<Schedule> {
    let settings = each_style().chain(routed(Router::Subsets));
    let schedules = settings.flat_map(|setting| {
        let wanted = wanted.iter().filter(|deed| deed.applies(&setting));
        let groups = wanted.flat_map(|&deed| {
            let dies = Event::Fault(Fault::CrashAfter);
            [deeds(&[deed]), vec![Event::Deed(deed), dies]]
        });
        at_each_point(setting, &[], &Vec::from_iter(groups))
    });
    one_in(3, schedules)
}

#[test]
fn nothing_is_green_while_pods_are_down() {
    let crashes = [Victims::All, Victims::Old].map(Deed::Crash);
    check_sample(&in_each_style(&crashes), None);
    let at_rest = |it| Schedule::new(0, it, vec![(10, Event::Deed(Deed::CrashAtRest))]);
    check(&Vec::from_iter(each_style().map(at_rest)), Some("app:v2"));
}

#[test]
fn pods_that_lack_the_port_get_no_traffic() {
    check_sample(&in_each_style(&[Deed::RenamePort]), None);
}

#[test]
fn both_ways_lead_out_when_a_service_is_changed_to_fit_only_new_pods() {
    let retargets = [Selection::Label, Selection::Port]
        .map(|by| [false, true].map(|goes_back| Deed::Retarget { by, goes_back }));
    check_sample(&in_each_style(&retargets.concat()), None);
}

#[test]
fn a_rollback_brings_back_a_daemon_set_that_fits_no_node() {
    check(&in_each_style(&[Deed::MistypeNodeSelector]), None);
}

#[test]
fn stable_comes_back_when_it_is_deleted() {
    let now = Deed::DeleteStable { at_rest: false };
    check_sample(&in_each_style(&[now]), None);
    let later = vec![(10, Event::Deed(Deed::DeleteStable { at_rest: true }))];
    let settings = each_style().filter(|setting| now.applies(setting));
    let at_rest = settings.map(|setting| Schedule::new(0, setting, later.clone()));
    check(&Vec::from_iter(at_rest), Some("app:v2"));
}

#[test]
fn the_old_revision_does_not_take_the_place_of_one_that_is_deleted_just_after_the_hand_over() {
    let delete = [deeds(&[Deed::DeleteStable { at_rest: false }])];
    for mover in [Mover::Canary, Mover::Steering] {
        let schedules = at_each_point(Setting::of(mover, Traffic::Marker), &[], &delete);
        check(&schedules[schedules.len() - 12..], Some("app:v2"));
    }
}

#[test]
fn a_template_that_changes_with_nobody_editing_it_is_no_bypass() {
    let mutations = [false, true].map(|at_once| Deed::MutateTemplates { at_once });
    check_sample(&in_each_style(&mutations), Some("app:v2"));
}

/// A new pod takes longer to start than a drained one does to come back.
fn slow_to_start(mover: Mover) -> Setting {
    let mut setting = Setting::of(mover, Traffic::Marker);
    setting.lags.pod_start = std::time::Duration::from_secs(5);
    setting
}

#[test]
fn a_rollback_in_place_gives_drained_pods_back_whenever_it_is_asked_for() {
    let movers = Mover::ALL.into_iter().filter(|it| it.is_in_place());
    let rollback = [deeds(&[Deed::Rollback])];
    let schedules = movers.flat_map(|it| at_each_point(slow_to_start(it), &[], &rollback));
    check_sample(&Vec::from_iter(schedules), None);
}

#[test]
fn the_checker_catches_each_flaw_and_only_then() {
    use {Deed::*, Flaw::*};
    let plain = Setting::plain(Traffic::Marker);
    let broken = Setting {
        broken: true,
        ..plain
    };
    let cases: [(_, _, &[Deed], _); _] = [
        (RestsForGood, plain, &[CrashAtRest], "P9: it stays Healthy"),
        (
            KeepsGate,
            plain,
            &[InsertStep],
            "P6: step 1 was passed at the gate",
        ),
        (
            RestartsClocks,
            broken,
            &[KeepScaling],
            "P8: step 1 has waited",
        ),
        (
            RestsWhilePaused,
            checked(plain),
            &[PauseAndEdit],
            "P10: new pods get requests",
        ),
        (
            MisreadsMetrics,
            checked(plain),
            &[PauseAndEdit, SpoilMetric],
            "P10: the metric was bad",
        ),
        (
            OverlooksCrashes,
            plain,
            &[OomKill],
            "P10: a new pod has crashed",
        ),
        (
            KeepsPodsDrained,
            slow_to_start(Mover::Steering),
            &[Rollback],
            "P7: an old pod is still drained",
        ),
        (OverlooksFreezes, plain, &[FreezeNamespace], "P2: driver"),
        (ContinuesAlone, plain, &[LowerWeight(5)], "P11: driver"),
        (
            ForgetsUndo,
            checked(plain),
            &[Undo { paused: false }],
            "P11: an undo is held up",
        ),
    ];
    for (flaw, setting, what_happens, complaint) in cases {
        let schedules = at_each_point(setting, &[], &[deeds(what_happens)]);
        let is_caught = |schedule: &&Schedule| {
            let mut flawed = Schedule::clone(schedule);
            flawed.setting.flaw = Some(flaw);
            let broken = sim::run(&flawed, false).broken_promise;
            broken.is_some_and(|why| why.starts_with(complaint))
        };
        let Some(caught) = schedules.iter().skip(10).find(is_caught) else {
            panic!("{flaw:?} is never caught with {complaint:?}");
        };
        check(std::slice::from_ref(caught), None);
    }
}
