//! Each row: a situation, what then happens to the record or the cluster, and the next decisions.

use kubectl_rollouts::internals::{
    api::{InvalidSpec, OnFailure, Outcome, Pace, Phase, Reason, Resource, Stage},
    engine::{Decision, requests::Command},
    model::{Kind, marks},
};
use serde_json::{Value, json};
use sim::Example;

use super::{at_gate, at_rest, at_stage, roll_back, spec};

type Row = (&'static str, fn(&mut Example), &'static [&'static str]);

fn canary() -> Value {
    spec("Deployment", "Canary")
}

fn check(situation: impl Fn() -> Example, rows: &[Row]) {
    let mut failures = Vec::new();
    for (name, change, expected) in rows {
        let mut example = situation();
        change(&mut example);
        let mut next = || {
            example.step().unwrap_or_else(|| {
                let decision = example.decide();
                example.describe(&decision)
            })
        };
        let decided: Vec<String> = expected.iter().map(|_| next()).collect();
        if decided != *expected {
            failures.push(format!(
                "{name}:\n  expected {expected:?}\n  decided  {decided:?}"
            ));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

fn nothing(_: &mut Example) {}

fn delete(example: &mut Example) {
    example.ask(|_| Command::Delete);
}

fn pause(example: &mut Example) {
    example.ask(|_| Command::Pause);
}

fn ship(example: &mut Example) {
    example.set_image("app:v2");
    example.run_cluster();
}

fn lift_hold(example: &mut Example) {
    example.patch_workload(json!({"spec": {"paused": null}}));
}

fn take_over(example: &mut Example) {
    example.record.status.epoch += 1;
}

fn spoil_spec(example: &mut Example) {
    let invalid = InvalidSpec {
        why: "steps[0].weight: 200% is above 100%".to_owned(),
        spec: "{}".to_owned(),
    };
    example.record.resource = Some(Resource {
        invalid: Some(invalid),
        ..Resource::default()
    });
}

fn break_new_pods(example: &mut Example) {
    let container = json!({"name": "app", "state": {"waiting": {"reason": "InvalidImageName"}}});
    example.set_pod_status("app:v2", json!({"containerStatuses": [container]}));
}

fn unready(example: &mut Example, image: &str) {
    let conditions = json!([{"type": "Ready", "status": "False"}]);
    example.set_pod_status(image, json!({"conditions": conditions}));
    example.run_cluster();
}

fn reset_route(example: &mut Example) {
    let backends = json!([{"name": "web", "port": 80, "weight": 1}]);
    example.patch(
        Kind::HTTP_ROUTE,
        json!({"spec": {"rules": [{"backendRefs": backends}]}}),
    );
}

#[test]
fn before_the_workload_is_held() {
    let rows: &[Row] = &[
        (
            "it binds, holds, and notes the stable revision",
            nothing,
            &[
                "save Initial Unknown",
                "patch deployment/web +held-by paused=true",
                "wait WorkloadStale",
                "save Healthy Held",
            ],
        ),
        (
            "the spec is invalid",
            spoil_spec,
            &["save Stalled InvalidSpec"],
        ),
        (
            "the Rollout is disabled",
            |it| it.record.spec.disabled = true,
            &["save Disabled Disabled"],
        ),
        ("the Rollout is deleted", delete, &["forget"]),
        (
            "there is no workload",
            |it| it.delete(Kind::DEPLOYMENT, "web"),
            &["save Initial WorkloadMissing"],
        ),
        (
            "the workload cannot be read",
            |it| it.unreadable.push(Kind::DEPLOYMENT),
            &["wait Unreadable"],
        ),
        (
            "another Rollout holds the workload",
            |it| it.patch_workload(json!({"metadata": {"labels": {marks::HELD_BY: "other"}}})),
            &["save Initial AlreadyManaged"],
        ),
        (
            "the workload is rolling out by itself",
            |it| {
                it.set_image("app:v2-neverready");
                it.run_cluster();
            },
            &["save Initial Unknown", "wait NativeRollout"],
        ),
    ];
    check(|| Example::new(canary()), rows);
}

#[test]
fn between_releases() {
    let rows: &[Row] = &[
        ("nothing has changed", nothing, &["wait Held"]),
        (
            "the template has changed",
            ship,
            &["save Progressing Started"],
        ),
        (
            "another driver was here",
            take_over,
            &[
                "patch httproute/web +epoch",
                "patch service/web +epoch; patch deployment/web +epoch; \
                 patch replicaset/v1 +epoch",
                "save Healthy Held",
                "patch httproute/web -epoch; patch service/web -epoch; \
                 patch deployment/web -epoch; patch replicaset/v1 -epoch",
            ],
        ),
        (
            "the hold was lifted",
            lift_hold,
            &["patch deployment/web paused=true"],
        ),
        (
            "the hold was lifted, and Kubernetes has begun to roll out",
            |it| {
                lift_hold(it);
                it.set_image("app:v2-neverready");
                it.run_cluster();
            },
            &[
                "patch deployment/web paused=true",
                "patch replicaset/v2-neverready replicas=0",
            ],
        ),
        (
            "the hold was lifted, and Kubernetes has rolled out",
            |it| {
                lift_hold(it);
                ship(it);
            },
            &["save Initial Bypassed"],
        ),
        (
            "the workload was deleted",
            |it| it.delete(Kind::DEPLOYMENT, "web"),
            &["save Initial WorkloadMissing"],
        ),
        (
            "the Rollout is deleted",
            delete,
            &[
                "patch deployment/web -held-by -paused",
                "save Terminating Deleted",
                "forget",
            ],
        ),
        (
            "the Rollout is deleted while a change is held",
            |it| {
                ship(it);
                delete(it);
            },
            &[
                "patch deployment/web image=app:v1",
                "patch deployment/web -held-by -paused",
            ],
        ),
        (
            "the traffic settings are edited",
            |it| it.record.spec.traffic = None,
            &["save Healthy PlanEdited"],
        ),
        (
            "an unreadable route does not keep the hold from being mended",
            |it| {
                it.unreadable.push(Kind::HTTP_ROUTE);
                lift_hold(it);
            },
            &["patch deployment/web paused=true", "wait Unreadable"],
        ),
        (
            "a change comes while paused",
            |it| {
                pause(it);
                ship(it);
            },
            &["save Paused Paused"],
        ),
        (
            "a change comes at zero replicas",
            |it| {
                it.patch_workload(json!({"spec": {"replicas": 0}}));
                ship(it);
            },
            &["save Pending ScaledToZero"],
        ),
        (
            "a change comes and the route is gone",
            |it| {
                it.delete(Kind::HTTP_ROUTE, "web");
                ship(it);
            },
            &["save Pending RouteMissing"],
        ),
        (
            "a held change is rolled back",
            |it| {
                ship(it);
                roll_back(it);
            },
            &[
                "save RollingBack RollbackRequested",
                "patch deployment/web image=app:v1",
            ],
        ),
        (
            "a revision that was rolled back is applied again",
            |it| {
                ship(it);
                roll_back(it);
                it.run();
                ship(it);
            },
            &["save RolledBack RevisionRejected"],
        ),
    ];
    check(|| at_rest(canary()), rows);
}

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
                it.memory
                    .refused(&writes[0], Reason::WriteRefused, "denied", now);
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
    ];
    check(|| at_stage(canary(), Stage::Commit), rows);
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
