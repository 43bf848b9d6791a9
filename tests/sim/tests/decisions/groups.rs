//! Members of a group, each with a cluster of its own, and shown the others' records.

use kubectl_rollouts::internals::{
    api::{Join, Outcome, Pace, Peer, Phase, Reason, Record, Release, Stage, Wave},
    engine::{
        Group,
        fellows::Member,
        requests::{Command, Refusal, grant},
    },
};
use serde_json::{Value, json};
use sim::Example;

use super::{at_rest, roll_back, rows::*};

const API: usize = 0;
const WORKER: usize = 1;
const BOTH: &[usize] = &[API, WORKER];

struct Shop {
    members: Vec<Example>,
    /// The others find this member's record damaged.
    damaged: Option<usize>,
}

/// A spec in the group, with a step for each pause.
fn plan(pauses: &[&str]) -> Value {
    let step = |(index, pause)| json!({"weight": 25 * (index + 1), "pause": pause});
    let mut spec = canary();
    spec["group"] = json!("shop");
    spec["steps"] = pauses.iter().enumerate().map(step).collect();
    spec
}

impl Shop {
    fn at_rest(specs: Vec<Value>) -> Self {
        let member = |(name, spec): (&str, Value)| {
            let mut example = Example::new(spec);
            example.record.name = name.to_owned();
            example.record.uid = format!("uid-of-{name}");
            example.run();
            example
        };
        let members = ["api", "worker", "db"].into_iter().zip(specs).map(member);
        Self {
            members: members.collect(),
            damaged: None,
        }
    }

    /// Both have a change, which no driver has seen.
    fn changed(api: Value, worker: Value) -> Self {
        let mut shop = Self::at_rest(vec![api, worker]);
        shop.members.iter_mut().for_each(ship);
        shop
    }

    /// Both wait for approval at the first of two gates.
    fn at_gate() -> Self {
        let mut shop = Self::changed(plan(&["manual"; 2]), plan(&["manual"; 2]));
        shop.run(BOTH);
        shop
    }

    /// The API has handed over. The worker was ready to commit when its driver went away.
    fn half_committed() -> Self {
        let mut shop = Self::changed(plan(&["manual"]), plan(&["manual"]));
        shop.run(BOTH);
        shop.members[API].approve();
        shop.run(&[WORKER]);
        assert_eq!(shop.places()[WORKER], "Finish WaitingForGroup");
        shop.run(&[API]);
        assert_eq!(shop.release(API).stage, Stage::Retire);
        shop
    }

    fn show_group_to(&mut self, index: usize) {
        let member = |(index, example): (usize, &Example)| {
            let Record { name, uid, .. } = &example.record;
            if self.damaged == Some(index) {
                return Member::damaged(name, uid, "its record is damaged".to_owned());
            }
            Member::new(example.record.clone(), &example.read().snapshot)
        };
        let members = self.members.iter().enumerate().map(member).collect();
        self.members[index].group = Group {
            members: Ok(members),
            ..Group::default()
        };
    }

    fn step(&mut self, index: usize) -> Option<String> {
        self.show_group_to(index);
        self.members[index].step()
    }

    /// Drives these members in turn, until none of them has anything to do.
    fn run(&mut self, driven: &[usize]) {
        for _ in 0..1000 {
            let lines: Vec<String> = driven.iter().filter_map(|it| self.step(*it)).collect();
            if lines.is_empty() {
                return;
            }
        }
        panic!("it never rests: {:?}", self.places());
    }

    fn release(&self, index: usize) -> &Release {
        self.members[index].record.status.release.as_ref().unwrap()
    }

    fn message(&self, index: usize) -> &str {
        &self.members[index].record.status.message
    }

    /// For each member, the step and the reason. At rest, how its last release ended.
    fn places(&self) -> Vec<String> {
        let place = |example: &Example| {
            let status = &example.record.status;
            match (&status.release, status.history.last()) {
                (Some(it), _) if it.stage == Stage::Steps => {
                    format!("{} {}", it.step, status.reason)
                }
                (Some(it), _) => format!("{:?} {}", it.stage, status.reason),
                (None, Some(past)) if status.phase != Phase::Pending => {
                    format!("{} {}", past.outcome, past.reason)
                }
                (None, _) => format!("{} {}", status.phase, status.reason),
            }
        };
        self.members.iter().map(place).collect()
    }

    fn approve(&mut self, index: usize, driven: &[usize]) {
        self.members[index].approve();
        self.run(driven);
    }

    fn assert_all_run(&self, image: &str) {
        for member in &self.members {
            let pods = member.pods();
            assert!(
                pods.len() == 4 && pods.iter().all(|it| it.0 == image),
                "{pods:?}"
            );
        }
    }
}

fn promote_fully(example: &mut Example) {
    let pace = Pace::Full;
    example.ask(|revision| Command::Release { revision, pace });
}

#[test]
fn nobody_is_asked_to_approve_before_all_have_arrived_and_one_approval_is_for_all() {
    let mut shop = Shop::changed(plan(&["manual"; 2]), plan(&["manual"; 2]));
    shop.run(&[API]);
    assert_eq!(shop.places(), ["1 WaitingForGroup", "Healthy Held"]);
    assert!(
        shop.message(API)
            .starts_with("waiting for worker to reach step 1")
    );
    shop.run(BOTH);
    assert_eq!(shop.places(), ["1 WaitingForApproval"; 2]);
    for member in &shop.members {
        let events = member.record.status.events.iter();
        let asked = events.filter(|it| it.reason == Reason::WaitingForApproval);
        assert_eq!(asked.count(), 1);
    }
    shop.approve(WORKER, BOTH);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 2]);
    shop.approve(API, BOTH);
    assert_eq!(shop.places(), ["Completed Completed"; 2]);
    assert_eq!(
        shop.members[WORKER].record.status.history[0].approvers,
        ["user"]
    );
    shop.assert_all_run("app:v2");
}

#[test]
fn an_unchanged_member_is_left_alone() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"]), plan(&["manual"])]);
    let before = shop.members[WORKER].record.clone();
    ship(&mut shop.members[API]);
    shop.run(BOTH);
    shop.approve(API, BOTH);
    assert_eq!(shop.places()[API], "Completed Completed");
    assert_eq!(shop.members[WORKER].record, before);
}

#[test]
fn a_shorter_plan_keeps_its_last_step_until_the_longer_ones_end() {
    let mut db = plan(&[]);
    db["workloadRef"]["kind"] = json!("StatefulSet");
    db["style"] = json!("InPlace");
    db["traffic"] = Value::Null;
    let mut shop = Shop::at_rest(vec![plan(&["manual"; 2]), plan(&["0s"]), db]);
    shop.members.iter_mut().for_each(ship);
    shop.run(&[0, 1, 2]);
    assert_eq!(shop.places()[..2], ["1 WaitingForApproval"; 2]);
    shop.approve(WORKER, &[0, 1, 2]);
    assert_eq!(
        shop.places(),
        [
            "2 WaitingForApproval",
            "1 WaitingForGroup",
            "0 WaitingForGroup"
        ]
    );
    assert!(shop.members[2].pods().iter().all(|it| it.0 == "app:v1"));
    shop.approve(API, &[0, 1, 2]);
    assert_eq!(shop.places(), ["Completed Completed"; 3]);
    shop.assert_all_run("app:v2");
}

#[test]
fn the_longest_timed_pause_counts() {
    let mut shop = Shop::changed(plan(&["1m"]), plan(&["1h"]));
    shop.run(&[WORKER]);
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "Finish WaitingForGroup");
    assert!(shop.members[API].now().tick.as_secs() >= 3600);
    shop.run(BOTH);
    assert_eq!(shop.places(), ["Completed Completed"; 2]);
    assert!(shop.members[WORKER].now().tick.as_secs() < 3600);
}

#[test]
fn a_pause_of_one_holds_all_and_runs_down_no_deadline() {
    let mut shop = Shop::at_gate();
    pause(&mut shop.members[WORKER]);
    shop.approve(API, BOTH);
    shop.members[API].skip(100_000);
    shop.run(BOTH);
    assert_eq!(shop.places(), ["1 GroupBlocked", "1 Paused"]);
    assert!(shop.message(API).contains("continue worker"));
    shop.members[WORKER].ask(|_| Command::Continue);
    shop.run(BOTH);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 2]);
}

#[test]
fn pods_are_judged_during_the_wait_for_a_fellow() {
    let mut shop = Shop::changed(plan(&["manual"]), plan(&["manual"]));
    shop.run(&[API]);
    break_new_pods(&mut shop.members[API]);
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "RolledBack PodsFailing");
    // The worker's change was never started, and must not ship alone.
    shop.run(BOTH);
    assert_eq!(shop.places()[WORKER], "RolledBack FellowFailed");
    shop.assert_all_run("app:v1");
}

#[test]
fn whatever_takes_one_back_takes_the_other_back_traffic_first() {
    type Change = fn(&mut Shop);
    let rows: [(Change, &str); 6] = [
        (|it| roll_back(&mut it.members[WORKER]), "FellowRolledBack"),
        (|it| delete(&mut it.members[WORKER]), "FellowRolledBack"),
        (
            |it| it.members[WORKER].record.spec.disabled = true,
            "FellowRolledBack",
        ),
        (|it| drop(it.members.pop()), "FellowRolledBack"),
        (
            |it| it.members[WORKER].record.uid = "another".to_owned(),
            "FellowRolledBack",
        ),
        (
            |it| {
                break_new_pods(&mut it.members[WORKER]);
                it.run(&[WORKER]);
            },
            "FellowFailed",
        ),
    ];
    for (change, reason) in rows {
        let mut shop = Shop::at_gate();
        pause(&mut shop.members[API]);
        change(&mut shop);
        assert_eq!(
            shop.step(API).unwrap(),
            format!("save RollingBack {reason}")
        );
        assert!(shop.step(API).unwrap().starts_with("patch httproute/web"));
    }
}

#[test]
fn a_fellow_that_joined_and_failed_while_no_driver_looked_still_counts() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"]), plan(&["manual"])]);
    ship(&mut shop.members[API]);
    shop.run(BOTH);
    ship(&mut shop.members[WORKER]);
    shop.run(&[WORKER]);
    break_new_pods(&mut shop.members[WORKER]);
    shop.run(&[WORKER]);
    shop.approve(API, BOTH);
    assert_eq!(
        shop.places(),
        ["RolledBack FellowFailed", "RolledBack PodsFailing"]
    );
}

#[test]
fn a_change_that_arrives_in_flight_holds_the_rest_and_inherits_no_approval() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"; 2]), plan(&["manual"; 2])]);
    ship(&mut shop.members[API]);
    shop.run(BOTH);
    shop.approve(API, BOTH);
    ship(&mut shop.members[WORKER]);
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "2 WaitingForGroup");
    shop.run(BOTH);
    assert_eq!(shop.places()[WORKER], "1 WaitingForApproval");
    shop.approve(WORKER, BOTH);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 2]);
}

#[test]
fn an_approval_of_a_member_that_has_not_seen_a_newcomer_is_not_for_that() {
    const DB: usize = 2;
    let mut shop = Shop::at_rest(vec![plan(&["manual"; 2]); 3]);
    shop.members[..2].iter_mut().for_each(ship);
    shop.run(BOTH);
    // The worker has no driver, so it still shows its gate as ready.
    ship(&mut shop.members[DB]);
    shop.run(&[API, DB]);
    shop.approve(WORKER, &[API, DB]);
    assert_eq!(shop.places()[DB], "1 WaitingForApproval");
    shop.run(&[API, WORKER, DB]);
    assert_eq!(shop.places()[DB], "1 WaitingForApproval");
    shop.approve(DB, &[API, WORKER, DB]);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 3]);
}

#[test]
fn a_newer_template_needs_approvals_of_its_own() {
    let mut shop = Shop::at_gate();
    shop.approve(API, BOTH);
    shop.members[WORKER].set_image("app:v3");
    shop.run(BOTH);
    assert_eq!(shop.places(), ["2 WaitingForGroup", "1 WaitingForApproval"]);
    shop.approve(WORKER, BOTH);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 2]);
}

#[test]
fn a_full_promotion_is_for_those_that_are_members_then() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"; 2]); 3]);
    shop.members[..2].iter_mut().for_each(ship);
    shop.run(BOTH);
    promote_fully(&mut shop.members[API]);
    shop.run(&[API]);
    ship(&mut shop.members[2]);
    shop.run(&[0, 1, 2]);
    assert_eq!(shop.release(WORKER).pace, Pace::Full);
    assert_eq!(shop.places()[2], "1 WaitingForApproval");
}

#[test]
fn a_member_at_zero_is_shipped_by_itself_and_commits_with_the_rest() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"]), plan(&["manual"])]);
    shop.members[WORKER].patch_workload(json!({"spec": {"replicas": 0}}));
    shop.members.iter_mut().for_each(ship);
    shop.run(BOTH);
    assert_eq!(shop.places()[API], "Pending GroupBlocked");
    promote_fully(&mut shop.members[WORKER]);
    shop.run(BOTH);
    assert_eq!(shop.places(), ["1 WaitingForApproval", "1 WaitingForGroup"]);
    shop.approve(API, BOTH);
    assert_eq!(shop.places(), ["Completed Completed"; 2]);
}

#[test]
fn one_that_has_committed_completes_only_with_the_rest_and_else_is_recalled() {
    let mut shop = Shop::half_committed();
    assert_eq!(shop.places()[API], "Retire WaitingForGroup");
    shop.run(BOTH);
    assert_eq!(shop.places(), ["Completed Completed"; 2]);

    let mut shop = Shop::half_committed();
    roll_back(&mut shop.members[WORKER]);
    shop.run(BOTH);
    let recalled = shop.members[API].record.status.last_recalled().unwrap();
    assert_eq!(recalled.reason, Reason::FellowRolledBack);
    shop.assert_all_run("app:v1");
}

#[test]
fn a_deploy_that_mends_the_bad_member_releases_the_other_again() {
    let mut shop = Shop::at_gate();
    break_new_pods(&mut shop.members[WORKER]);
    shop.run(BOTH);
    // The same deploy again must not ship the half of it that did not fail.
    shop.members.iter_mut().for_each(ship);
    shop.run(BOTH);
    assert!(
        shop.members
            .iter()
            .all(|it| it.record.status.release.is_none())
    );
    shop.members[WORKER].set_image("app:v3");
    shop.run(BOTH);
    assert_eq!(shop.places(), ["1 WaitingForApproval"; 2]);
}

#[test]
fn a_member_that_failed_and_is_applied_again_keeps_the_rest_from_starting() {
    let mut shop = Shop::at_gate();
    break_new_pods(&mut shop.members[WORKER]);
    shop.run(BOTH);
    ship(&mut shop.members[WORKER]);
    shop.members[API].set_image("app:v3");
    shop.run(BOTH);
    assert_eq!(shop.places()[API], "Pending GroupBlocked");
    assert!(shop.message(API).contains("retry worker"));
}

#[test]
fn a_damaged_member_has_passed_nothing_and_blocks_no_way_out() {
    let blocked = || {
        let mut shop = Shop::at_gate();
        shop.damaged = Some(WORKER);
        shop.approve(API, &[API]);
        assert_eq!(shop.places()[API], "1 GroupBlocked");
        shop
    };
    let mut shop = blocked();
    roll_back(&mut shop.members[API]);
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "RolledBack RollbackRequested");

    shop.members[API].set_image("app:v0");
    shop.members[API].ask(|revision| Command::Undo { revision });
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "Completed Completed");

    let mut shop = blocked();
    shop.members[API].record.spec.group = None;
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "2 WaitingForApproval");
}

#[test]
fn a_record_that_holds_no_workload_has_no_say() {
    let mut shop = Shop::at_gate();
    shop.members[WORKER].approve();
    shop.run(&[WORKER]);
    let mut forged = shop.members[WORKER].record.clone();
    (forged.name, forged.uid) = ("forged".to_owned(), "forged".to_owned());
    let forged = Member::new(forged, &shop.members[WORKER].read().snapshot);

    let mut api = at_rest(plan(&["manual"; 2]));
    api.group.members = Ok(vec![forged]);
    ship(&mut api);
    api.run();
    let status = &api.record.status;
    assert_eq!(status.phase, Phase::WaitingForApproval);
    assert_eq!(status.release.as_ref().unwrap().step, 1);
}

#[test]
fn a_wave_holds_while_nobody_tells_of_it_and_follows_what_it_is_told() {
    let told = || {
        let mut example = at_rest(canary());
        let wave = Some(Wave {
            contexts: 2,
            ..Wave::default()
        });
        example.ask(|_| Command::Join(Join { group: None, wave }));
        ship(&mut example);
        example.run();
        assert_eq!(example.record.status.reason, Reason::GroupBlocked);
        example.group.elsewhere = Some(Vec::new());
        example.run();
        example.approve();
        example
    };
    let outcome = |mut example: Example| {
        example.run();
        Some(example.record.status.history.last()?.outcome)
    };
    assert_eq!(outcome(told()), Some(Outcome::Completed));

    let mut example = told();
    example.group.elsewhere = None;
    assert_eq!(outcome(example), None);

    let mut example = told();
    example.group.elsewhere = None;
    promote_fully(&mut example);
    assert_eq!(outcome(example), Some(Outcome::Completed));

    let (mut example, mut other) = (told(), told());
    let revision = other.record.status.release.clone().unwrap().revision;
    roll_back(&mut other);
    example.group.elsewhere = Some(vec![Peer::of("eu", &other.record, &revision, 0)]);
    assert_eq!(outcome(example), Some(Outcome::RolledBack));
}

#[test]
fn an_approval_is_refused_until_all_are_there_and_lapses_when_one_is_replaced() {
    let mut shop = Shop::changed(plan(&["manual"]), plan(&["manual"]));
    shop.run(&[API]);
    let approve = |shop: &mut Shop, visit| {
        let revision = shop.release(API).revision.clone();
        let command = Command::Approve { revision, visit };
        grant(
            &mut shop.members[API].record,
            None,
            &command,
            &Default::default(),
        )
    };
    assert_eq!(approve(&mut shop, 1), Err(Refusal::GroupBehind));
    shop.run(BOTH);
    shop.members[WORKER].set_image("app:v3");
    shop.run(BOTH);
    assert_eq!(approve(&mut shop, 1), Err(Refusal::GateGone));
    assert_eq!(approve(&mut shop, 2), Ok(()));
}

#[test]
fn a_late_change_with_only_timed_steps_waits_for_the_approval_that_it_missed() {
    let mut shop = Shop::at_rest(vec![plan(&["0s", "manual", "manual"]), plan(&["0s"])]);
    ship(&mut shop.members[API]);
    shop.run(BOTH);
    shop.approve(API, BOTH);
    ship(&mut shop.members[WORKER]);
    shop.run(BOTH);
    assert_eq!(shop.places()[WORKER], "1 WaitingForApproval");
}

#[test]
fn putting_back_the_template_of_a_change_that_is_only_held_takes_the_rest_back() {
    let mut shop = Shop::changed(plan(&["manual"]), plan(&["manual"]));
    shop.run(&[API]);
    shop.members[WORKER].set_image("app:v1");
    shop.run(&[API]);
    assert_eq!(shop.places()[API], "RolledBack FellowRolledBack");
}

#[test]
fn a_check_that_holds_one_member_holds_the_other() {
    let mut shop = Shop::at_gate();
    let release = shop.members[WORKER].record.status.release.as_mut().unwrap();
    release.group.as_mut().unwrap().doubtful_check = Some("errors".to_owned());
    shop.approve(API, &[API]);
    assert_eq!(
        shop.message(API),
        "waiting for worker, which is held by its check errors"
    );
    shop.run(BOTH);
    assert_eq!(shop.places(), ["2 WaitingForApproval"; 2]);
}

#[test]
fn a_member_that_is_deleted_stays_until_its_fellows_know() {
    let mut shop = Shop::changed(plan(&["manual"]), plan(&["manual"]));
    shop.run(&[API]);
    delete(&mut shop.members[API]);
    shop.run(&[API]);
    assert!(
        shop.message(API)
            .starts_with("waiting for worker to go back too")
    );
    shop.run(BOTH);
    assert_eq!(shop.places()[WORKER], "RolledBack FellowRolledBack");
    assert_eq!(shop.members[API].record.status.binding, None);
}

#[test]
fn a_change_of_a_bystander_does_not_release_what_followed_another_back() {
    let mut shop = Shop::at_rest(vec![plan(&["manual"]); 3]);
    shop.members[..2].iter_mut().for_each(ship);
    shop.run(BOTH);
    roll_back(&mut shop.members[API]);
    shop.run(BOTH);
    shop.members[1..].iter_mut().for_each(ship);
    shop.run(&[0, 1, 2]);
    assert_eq!(shop.places()[2], "Pending GroupBlocked");
    assert_eq!(shop.members[WORKER].record.status.release, None);
}

#[test]
fn a_late_change_with_no_steps_starts_no_pod_before_an_approval() {
    let mut api = plan(&["manual"]);
    api["keepStable"] = json!("1h");
    let mut shop = Shop::at_rest(vec![api, plan(&[])]);
    ship(&mut shop.members[API]);
    shop.run(BOTH);
    shop.members[API].run_until(|it| it.status.reason == Reason::KeepingStable);
    ship(&mut shop.members[WORKER]);
    shop.run(BOTH);
    assert_eq!(
        shop.places(),
        ["Finish WaitingForGroup", "0 WaitingForApproval"]
    );
    assert!(
        shop.members[WORKER]
            .pods()
            .iter()
            .all(|it| it.0 == "app:v1")
    );
    shop.approve(WORKER, BOTH);
    assert_eq!(shop.places(), ["Completed Completed"; 2]);
}

#[test]
fn a_bake_keeps_the_old_pods_and_counts_only_time_under_a_driver() {
    let mut example = at_rest(canary());
    let wave = Some(Wave {
        contexts: 1,
        bake: "90s".parse().unwrap(),
        ..Wave::default()
    });
    example.ask(|_| Command::Join(Join { group: None, wave }));
    ship(&mut example);
    let baked = |record: &Record| Some(record.status.release.as_ref()?.baked.0.as_secs());
    example.run_until(|record| baked(record) == Some(30));
    let old = example.pods().into_iter().filter(|it| it.0 == "app:v1");
    assert_eq!(old.count(), 4);

    example.memory = Default::default();
    example.skip(3600);
    let resumed = example.now().tick;
    example.run_until(|record| record.status.reason == Reason::Committed);
    assert!((example.now().tick - resumed).as_secs() >= 60);
    assert_eq!(baked(&example.record), Some(90));
}
