//! Groups: each member keeps its own promises, and together they keep those of `docs/groups.md`.
//!
//! A group's run costs several of a single Rollout's, so by default only a few of each list run.

use sim::schedule::{
    Deed, Drivers, Event, Fault, Flaw, Member, Metrics, Mover, Schedule, Setting, Storage, Traffic,
};

use crate::{
    LONG,
    harness::{at_each_point, check, check_some},
};

const API: Member = Member::new("api", Mover::Canary, Traffic::Marker, 2);
/// It has no Service.
const WORKER: Member = Member::new("worker", Mover::StatefulSet, Traffic::NoRouter, 1);
const FRONT: Member = Member::new("front", Mover::Primary, Traffic::Marker, 3);
const AGENT: Member = Member::new("agent", Mover::DaemonSet, Traffic::NoRouter, 0);
const ADMIN: Member = Member::new("admin", Mover::BlueGreen, Traffic::NoRouter, 2);
const SEARCH: Member = Member::new("search", Mover::Steering, Traffic::Marker, 2);

const fn timed(member: Member) -> Member {
    Member {
        timed: true,
        ..member
    }
}

const fn unchanged(member: Member) -> Member {
    Member {
        unchanged: true,
        ..member
    }
}

const fn broken(member: Member) -> Member {
    Member {
        broken: true,
        ..member
    }
}

const fn checked(member: Member, metrics: Metrics) -> Member {
    Member { metrics, ..member }
}

const PAIR: &[Member] = &[API, WORKER];
const TRIO: &[Member] = &[timed(API), FRONT, AGENT];
const TIMED_PAIR: &[Member] = &[timed(ADMIN), timed(SEARCH)];
const PAIR_AND_BYSTANDER: &[Member] = &[API, WORKER, unchanged(ADMIN)];
const API_IS_BAD: &[Member] = &[checked(API, Metrics::Bad), WORKER];
const WORKER_IS_BAD: &[Member] = &[checked(API, Metrics::Good), broken(WORKER)];

/// Under one driver as with the controller, whose records are resources, and under one for each.
fn driven_both_ways(groups: &[&'static [Member]]) -> Vec<Setting> {
    let both = |members: &&'static [Member]| {
        let controlled = Setting {
            storage: Storage::GuardedResource,
            ..Setting::of_group(members, Drivers::OneForAll)
        };
        [controlled, Setting::of_group(members, Drivers::OneForEach)]
    };
    groups.iter().flat_map(both).collect()
}

/// A kill, a lost reply, and takeovers from a driver that has left, is dead or is only slow.
fn faults() -> Vec<Vec<Event>> {
    let faults = [
        Fault::CrashAfter,
        Fault::CrashInFlight(LONG),
        Fault::LoseReply,
        Fault::Quit,
        Fault::Freeze(LONG),
        Fault::Outage(LONG),
        Fault::Stale(0, LONG),
    ];
    faults.map(|fault| vec![Event::Fault(fault)]).to_vec()
}

fn with_standby(setting: Setting) -> Setting {
    Setting {
        standby: true,
        ..setting
    }
}

/// Each of these groups of events at each write of each setting.
fn everywhere(settings: Vec<Setting>, events: &[Vec<Event>]) -> Vec<Schedule> {
    let schedules = settings
        .into_iter()
        .map(|it| at_each_point(it, &[], events));
    schedules.flatten().collect()
}

/// Each deed to each member of [`PAIR`]: alone, and while the driver that writes dies or sleeps.
fn to_either(deeds: &[Deed]) -> Vec<Vec<Event>> {
    let faults = [Fault::CrashAfter, Fault::Freeze(LONG)].map(Event::Fault);
    let mut groups = Vec::new();
    for &deed in deeds {
        for member in PAIR {
            let deed = Event::DeedOn(member.name, deed);
            groups.push(vec![deed]);
            groups.extend(faults.map(|fault| vec![deed, fault]));
        }
    }
    groups
}

fn calm(settings: Vec<Setting>) -> Vec<Schedule> {
    let calm = |setting| Schedule::new(0, setting, Vec::new());
    settings.into_iter().map(calm).collect()
}

#[test]
fn members_of_any_kind_are_released_together_and_an_unchanged_one_is_left_alone() {
    let groups = [PAIR, TRIO, TIMED_PAIR, PAIR_AND_BYSTANDER];
    check(&calm(driven_both_ways(&groups)), Some("app:v2"));
}

#[test]
fn a_group_reaches_the_same_end_whatever_fault_strikes_whichever_write() {
    let settings = driven_both_ways(&[PAIR, TRIO, TIMED_PAIR]);
    let settings = settings.into_iter().map(with_standby).collect();
    check_some(20, &everywhere(settings, &faults()), Some("app:v2"));
}

#[test]
fn a_bad_member_takes_all_back_whatever_fault_strikes_whichever_write() {
    let settings = driven_both_ways(&[API_IS_BAD, WORKER_IS_BAD]);
    check(&calm(settings.clone()), Some("app:v1"));
    check_some(10, &everywhere(settings, &faults()), Some("app:v1"));
}

#[test]
fn a_rollback_or_a_deletion_of_one_takes_all_back_whenever_it_comes() {
    let deeds = [
        Deed::Rollback,
        Deed::RollbackAndLeave,
        Deed::RollbackGroup,
        Deed::Revert,
        Deed::Delete,
        Deed::DisableForAWhile,
    ];
    let schedules = everywhere(driven_both_ways(&[PAIR]), &to_either(&deeds));
    check_some(25, &schedules, None);
    let to_the_writer = deeds.map(|deed| vec![Event::Deed(deed)]);
    let schedules = everywhere(driven_both_ways(&[TRIO, TIMED_PAIR]), &to_the_writer);
    check_some(10, &schedules, None);
}

#[test]
fn a_group_bears_what_people_do_to_a_member_at_any_write() {
    let deeds = [
        Deed::ThirdRevision,
        Deed::Scale(4),
        Deed::EditPlan { grow: false },
        Deed::EditPlan { grow: true },
        Deed::PauseForAWhile,
        Deed::KillCanaryPods,
        Deed::OomKill,
        Deed::RepeatApproval,
    ];
    let schedules = everywhere(driven_both_ways(&[PAIR]), &to_either(&deeds));
    check_some(15, &schedules, None);
}

#[test]
fn a_late_change_joins_whenever_it_comes() {
    let change = Event::DeedOn(ADMIN.name, Deed::ThirdRevision);
    let events = [vec![change], vec![change, Event::Fault(Fault::CrashAfter)]];
    let schedules = everywhere(driven_both_ways(&[PAIR_AND_BYSTANDER]), &events);
    check_some(10, &schedules, Some("app:v2"));
}

#[test]
fn a_member_that_cannot_be_read_holds_the_group_up_and_blocks_no_rollback() {
    let hidings = [
        Event::DeedOn(FRONT.name, Deed::DamageRecord),
        Event::DeedOn(FRONT.name, Deed::FailLists),
    ];
    let settings = driven_both_ways(&[TRIO]);
    let schedules = everywhere(settings.clone(), &hidings.map(|it| vec![it]));
    check_some(10, &schedules, Some("app:v2"));
    let rollback = Event::DeedOn(API.name, Deed::Rollback);
    let schedules = everywhere(settings, &hidings.map(|it| vec![it, rollback]));
    check_some(10, &schedules, None);
}

#[test]
fn the_checker_catches_each_flaw_in_a_group_and_only_then() {
    let setting = Setting::of_group(PAIR, Drivers::OneForEach);
    let rollback = vec![(20, Event::DeedOn(WORKER.name, Deed::Rollback))];
    let cases = [
        (Flaw::IgnoresFellows, Vec::new(), "passes a step before"),
        (Flaw::PresumesCommits, Vec::new(), "commits before"),
        (Flaw::OverlooksFailures, rollback, "api is not taken back"),
    ];
    for (flaw, events, complaint) in cases {
        let mut schedule = Schedule::new(0, setting, events);
        check(std::slice::from_ref(&schedule), None);
        schedule.setting.flaw = Some(flaw);
        let broken = sim::run(&schedule, false).broken_promise;
        assert!(
            broken.as_ref().is_some_and(|why| why.contains(complaint)),
            "{flaw:?} is not caught with {complaint:?}: {broken:?}"
        );
    }
}
