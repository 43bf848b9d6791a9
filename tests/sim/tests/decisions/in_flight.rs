//! The transitions of a release in flight.

use std::time::Duration;

use kubectl_rollouts::internals::{
    api::{Cause, OnFailure, Outcome, Pace, Phase, Reason, Stage},
    engine::{Decision, requests::Command},
    model::{Kind, marks},
};
use serde_json::{Value, json};
use sim::Example;

use super::{at_gate, at_rest, at_stage, roll_back, rows::*, spec};

#[test]
fn at_a_gate() {
    let rows: &[Row] = &[
        ("nobody has answered", nothing, &["wait WaitingForApproval"]),
        (
            "it is approved",
            Example::approve,
            &[
                "save Promoting StepPassed",
                "patch replicaset/v2 replicas=4",
            ],
        ),
        (
            "it is promoted fully",
            |it| {
                it.ask(|revision| Command::Release {
                    revision,
                    pace: Pace::Full,
                })
            },
            &["save Progressing Approved", "save Promoting Approved"],
        ),
        (
            "it is rolled back",
            roll_back,
            &["patch httproute/web web=1"],
        ),
        ("it is paused", pause, &["save Paused Paused"]),
        (
            "the Rollout is deleted",
            delete,
            &["save Terminating Deleted", "patch httproute/web web=1"],
        ),
        (
            "the Rollout is disabled",
            |it| it.record.spec.disabled = true,
            &["save Disabling Disabled", "patch httproute/web web=1"],
        ),
        (
            "the spec is made invalid",
            spoil_spec,
            &["save Stalled InvalidSpec"],
        ),
        (
            "the steps are edited",
            |it| it.record.spec.steps = Some(Vec::new()),
            &["save Progressing PlanEdited", "save Promoting PlanEdited"],
        ),
        (
            "the traffic settings are edited",
            |it| it.record.spec.traffic = None,
            &["save Progressing EditFrozen"],
        ),
        (
            "the stable template is put back",
            |it| it.set_image("app:v1"),
            &[
                "save RollingBack TemplateReverted",
                "patch httproute/web web=1",
            ],
        ),
        (
            "a deletion does not cancel the way back from a late rollback",
            |it| {
                it.record.status.release.as_mut().unwrap().pace = Pace::Recall;
                delete(it);
            },
            &["save Terminating Deleted"],
        ),
        (
            "a third revision arrives",
            |it| it.set_image("app:v3"),
            &["save RollingBack Superseded", "patch httproute/web web=1"],
        ),
        (
            "the workload is scaled",
            |it| it.patch_workload(json!({"spec": {"replicas": 8}})),
            &["save Progressing Scaled", "patch replicaset/v2 replicas=2"],
        ),
        (
            "the workload is deleted",
            |it| it.delete(Kind::DEPLOYMENT, "web"),
            &[
                "save RollingBack WorkloadMissing",
                "patch httproute/web web=1",
            ],
        ),
        (
            "the hold is lifted",
            lift_hold,
            &["patch deployment/web paused=true"],
        ),
        (
            "the hold was lifted, and Kubernetes has rolled out",
            |it| {
                lift_hold(it);
                it.run_cluster();
            },
            &["save RollingBack Bypassed", "patch httproute/web web=1"],
        ),
        (
            "another driver was here",
            take_over,
            &[
                "patch httproute/web +epoch",
                "patch service/web +epoch; patch service/web-canary +epoch; \
                 patch deployment/web +epoch; patch replicaset/v1 +epoch; \
                 patch replicaset/v2 +epoch",
                "save WaitingForApproval WaitingForApproval",
            ],
        ),
        (
            "pods cannot be read",
            |it| it.unreadable.push(Kind::POD),
            &["save Progressing Unreadable"],
        ),
        (
            "the new pods are broken",
            break_new_pods,
            &["save RollingBack PodsFailing", "patch httproute/web web=1"],
        ),
        (
            "the new pods are broken, and a failure is to pause",
            |it| {
                it.record.spec.on_failure = Some(OnFailure::Pause);
                break_new_pods(it);
            },
            &["save Stalled PodsFailing", "wait PodsFailing"],
        ),
        (
            "the new pods are unready",
            |it| unready(it, "app:v2"),
            &["patch httproute/web web=1", "save Progressing CanaryLost"],
        ),
        (
            "the new pods stay unready past the deadline",
            |it| {
                unready(it, "app:v2");
                it.run_until(|record| record.status.reason == Reason::PodsStarting);
                it.skip(600);
            },
            &["save RollingBack DeadlineExceeded"],
        ),
        (
            "somebody resets the route",
            reset_route,
            &[
                "save Progressing RouteReset",
                "patch httproute/web web=75 web-canary=25",
            ],
        ),
        (
            "somebody resets the route three times",
            |it| {
                for _ in 0..2 {
                    reset_route(it);
                    it.run();
                }
                reset_route(it);
            },
            &["save Stalled RouteContested"],
        ),
        (
            "somebody resets the Service",
            |it| {
                it.patch(
                    Kind::SERVICE,
                    json!({"spec": {"selector": {marks::STABLE: null}}}),
                )
            },
            &["save Progressing ServiceReset", "patch service/web +stable"],
        ),
    ];
    check(|| at_gate(canary()), rows);
}

/// Where two things are due at once, the order of the transitions decides.
#[test]
fn the_more_urgent_comes_first() {
    let rows: &[Row] = &[
        (
            "a rollback's route write comes before the fence, and carries its own stamp",
            |it| {
                take_over(it);
                roll_back(it);
            },
            &["patch httproute/web +epoch web=1"],
        ),
        (
            "it comes before the hold",
            |it| {
                lift_hold(it);
                roll_back(it);
            },
            &[
                "patch httproute/web web=1",
                "patch deployment/web paused=true",
            ],
        ),
        (
            "it waits for nothing that cannot be read",
            |it| {
                it.unreadable = vec![Kind::POD, Kind::ENDPOINT_SLICE];
                roll_back(it);
            },
            &["patch httproute/web web=1", "wait Unreadable"],
        ),
        (
            "but the canary keeps its traffic while no stable pod is ready",
            |it| {
                unready(it, "app:v1");
                roll_back(it);
            },
            &[
                "patch deployment/web image=app:v1",
                "save RollingBack RollbackRequested",
                "wait StableNotReady",
            ],
        ),
        (
            "a route that refuses does not hold up the template",
            |it| {
                roll_back(it);
                let Decision::Write(writes) = it.decide() else {
                    panic!()
                };
                let now = it.now();
                let cause = Cause::new(Reason::WriteRefused, "denied");
                it.memory.setbacks.refused(&writes[0], cause, now.tick);
            },
            &[
                "patch deployment/web image=app:v1",
                "save RollingBack RollbackRequested",
                "wait WriteRefused",
            ],
        ),
        (
            "the hold comes before the fence",
            |it| {
                take_over(it);
                lift_hold(it);
            },
            &[
                "patch deployment/web +epoch paused=true",
                "patch httproute/web +epoch",
            ],
        ),
        (
            "failing pods come before an approval",
            |it| {
                it.approve();
                break_new_pods(it);
            },
            &["save RollingBack PodsFailing"],
        ),
        (
            "failing pods roll a paused release back",
            |it| {
                pause(it);
                break_new_pods(it);
            },
            &["save RollingBack PodsFailing"],
        ),
        (
            "a paused release still takes traffic from unready pods",
            |it| {
                pause(it);
                unready(it, "app:v2");
            },
            &["patch httproute/web web=1", "save Paused CanaryLost"],
        ),
    ];
    check(|| at_gate(canary()), rows);
}

#[test]
fn past_the_commit_point() {
    let rows: &[Row] = &[
        ("it goes on", nothing, &["patch deployment/web +release"]),
        (
            "a pause no longer stops it",
            pause,
            &["patch deployment/web +release"],
        ),
        (
            "nor does a deletion",
            delete,
            &["patch deployment/web +release"],
        ),
        (
            "a rollback still does",
            roll_back,
            &[
                "save RollingBack RollbackRequested",
                "patch httproute/web web=1",
            ],
        ),
        (
            "the new pods are lost",
            |it| unready(it, "app:v2"),
            &["save Promoting CanaryLost"],
        ),
        (
            "the new pods fail while a route cannot be read",
            |it| {
                it.unreadable = vec![Kind::HTTP_ROUTE];
                break_new_pods(it);
            },
            &["save RollingBack PodsFailing"],
        ),
    ];
    check(|| at_stage(canary(), Stage::Commit), rows);
}

#[test]
fn with_no_router_a_template_that_is_refused_keeps_no_new_pod_running() {
    let mut unrouted = canary();
    unrouted["traffic"]["httpRoutes"] = json!([]);
    let rows: &[Row] = &[(
        "a webhook refuses the old template",
        |it| {
            roll_back(it);
            let Decision::Write(writes) = it.decide() else {
                panic!()
            };
            let (cause, now) = (Cause::new(Reason::WriteRefused, "denied"), it.now());
            it.memory.setbacks.refused(&writes[0], cause, now.tick);
        },
        &[
            "patch pod/v2 -app +leaving -pod-template-hash",
            "wait Settling",
            "patch replicaset/v2 replicas=0",
        ],
    )];
    check(|| at_gate(unrouted.clone()), rows);
}

#[test]
fn after_the_hand_over() {
    let rows: &[Row] = &[
        (
            "the old pods go",
            nothing,
            &["patch replicaset/v1 replicas=0"],
        ),
        (
            "a rollback puts the old template back, to release it again",
            roll_back,
            &[
                "patch replicaset/v1 replicas=0",
                "patch deployment/web image=app:v1",
            ],
        ),
        (
            "a rollback is too late once a third revision has arrived",
            |it| {
                roll_back(it);
                it.set_image("app:v3");
            },
            &[
                "patch replicaset/v1 replicas=0",
                "save Promoting RollbackTooLate",
            ],
        ),
    ];
    check(|| at_stage(canary(), Stage::Retire), rows);
}

#[test]
fn a_pause_does_not_hold_up_a_rollback_after_the_hand_over() {
    let mut example = at_stage(canary(), Stage::Retire);
    pause(&mut example);
    roll_back(&mut example);
    example.run();
    let last = example.record.status.history.last().unwrap();
    assert_eq!(
        (&*last.images, last.outcome),
        ("app:v1", Outcome::Completed)
    );

    // The pause still stands for the next change.
    example.set_image("app:v3");
    example.run();
    assert_eq!(example.record.status.phase, Phase::Paused);
}

#[test]
fn a_rollback_is_not_over_before_the_primary_has_rolled_back() {
    let mut spec = spec("Deployment", "Primary");
    spec["traffic"] = Value::Null;
    let mut example = at_stage(spec, Stage::Retire);
    example.delete(Kind::SERVICE, "web");
    // The canary is parked and its pods are gone, so that nothing else is left to wait for.
    example.step();
    example.run_cluster();
    roll_back(&mut example);
    let decided = example.run();
    let position = |line: &str| decided.iter().position(|it| it == line).unwrap();
    assert!(position("wait PodsStarting") < position("save RolledBack RolledBack"));
}

#[test]
fn a_check_comes_before_what_it_guards() {
    let checked = |when: &str| {
        let mut spec = canary();
        spec["checks"] =
            json!([{"name": "smoke", "when": when, "webhook": {"url": "http://smoke"}}]);
        let mut example = at_rest(spec);
        example.set_image("app:v2");
        example.run_until(|record| record.status.reason == Reason::Measuring);
        let release = example.record.status.release.unwrap();
        (release.begun, release.stage, release.routed.weight.get())
    };
    assert_eq!(checked("BeforeRelease"), (false, Stage::Steps, 0));
    assert_eq!(checked("BeforeTraffic"), (true, Stage::Steps, 0));
    assert_eq!(checked("During"), (true, Stage::Steps, 25));
    assert_eq!(checked("BeforeFinish"), (true, Stage::Finish, 25));
    assert_eq!(checked("BeforeEviction"), (true, Stage::Finish, 100));
}

#[test]
fn the_end_of_a_timed_pause_is_stored_even_if_the_first_try_is_lost() {
    let mut spec = canary();
    spec["steps"] = json!([{"weight": "25%", "pause": "1h"}]);
    let mut example = at_rest(spec);
    ship(&mut example);
    example.run_until(|record| record.status.reason == Reason::TimedPause);
    let end = example.now().wall + Duration::from_secs(3600);

    example.decide();
    example.skip(10);
    example.run_for(1);
    let gate = example.record.status.release.and_then(|it| it.gate);
    assert_eq!(gate.unwrap().until, Some(end));
}

#[test]
fn an_old_version_with_no_pods_is_not_said_to_have_the_traffic() {
    let mut spec = spec("StatefulSet", "InPlace");
    spec["steps"] = json!([{"replicas": "100%"}]);
    let mut example = at_gate(spec);
    example.set_image("app:v3");
    example.run_until(|it| !it.status.history.is_empty());
    assert_eq!(
        example.record.status.message,
        "app:v2 makes way for a newer change; no pod of app:v1 is ready"
    );
}
