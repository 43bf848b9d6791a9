//! The transitions of a Rollout with no release in flight.

use kubectl_rollouts::internals::{
    api::Style,
    model::{Kind, marks},
};
use serde_json::json;
use sim::Example;

use super::{at_rest, roll_back, rows::*};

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
fn while_it_is_held() {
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
                "patch deployment/web -stable-template",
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
                "patch deployment/web -stable-template",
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

/// `apply` waits for this. A change that came while the workload is given back would be discarded.
#[test]
fn a_workload_is_not_held_as_asked_until_it_has_the_new_style() {
    let mut example = at_rest(canary());
    assert!(example.read().observe().is_held());
    example.record.spec.style = Some(Style::InPlace);
    assert!(!example.read().observe().is_held());
    example.run();
    assert!(example.read().observe().is_held());
}

#[test]
fn another_versions_words_for_the_last_release_are_no_reason_to_write() {
    let mut example = at_rest(canary());
    ship(&mut example);
    example.run_until(|it| !it.status.history.is_empty());
    example.run();
    example.record.status.driver = None;
    example.record.status.message = "6beed1b6 is released and stable".into();
    assert_eq!(example.run_for(1), Vec::<String>::new());
}
