//! `set-weight` and `step-back`, and the ways past the steps: `start --full` and `undo --full`.

use ::sandbox::Namespace;
use serde_json::json;

use crate::support::*;

tests![
    a_weight_gets_its_pods_and_no_request_fails,
    in_place_the_old_pods_come_back_before_their_traffic,
    with_no_router_it_names_the_pods_and_refuses_zero,
    a_step_back_passes_the_gates_again_and_raises_nothing,
    a_hotfix_replaces_a_stalled_release_and_undo_is_as_quick,
];

#[track_caller]
fn assert_at(ns: &Namespace, weight: u8, pods: u32) {
    let status = ns.status();
    let found = (&status["weight"], &status["replicas"]["ready"]);
    assert_eq!(found, (&json!(weight), &json!(pods)), "{status:#}");
}

fn a_weight_gets_its_pods_and_no_request_fails() {
    let ns = crate::namespace();
    let (app, original) = held(&ns, 10, &spec(&[10, 30, 80]));
    ns.run("set-weight web 5").exits(1).says("not in flight");
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.run("set-weight web 101").exits(2);

    ns.run("set-weight web 50").ok();
    assert_at(&ns, 50, 5);
    assert_share(&app, "v2", 50.0);
    ns.run("set-weight web 0").ok();
    assert_at(&ns, 0, 5);
    assert_share(&app, "v1", 100.0);
    ns.run("continue web").ok();
    assert_at(&ns, 10, 1);

    // The step of 30% has less than that, and is left out.
    ns.run("set-weight web 40").ok();
    ns.run("promote web").ok();
    assert_at(&ns, 80, 8);
    ns.run("promote web").ok();
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
}

fn in_place_the_old_pods_come_back_before_their_traffic() {
    let ns = crate::namespace();
    let mut spec = spec(&[80]);
    spec["style"] = json!("InPlace");
    let (app, _) = held(&ns, 5, &spec);
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.run("set-weight web 20").ok();
    assert_at(&ns, 20, 1);
    assert_share(&app, "v2", 20.0);
    ns.run("set-weight web 0").ok();
    assert_share(&app, "v1", 100.0);
    ns.run("continue web").ok();
    assert_at(&ns, 80, 4);
    load.stop().assert_no_failures();
}

fn with_no_router_it_names_the_pods_and_refuses_zero() {
    let ns = crate::namespace();
    let mut spec = spec(&[75]);
    spec["traffic"].take();
    let (app, _) = held(&ns, 4, &spec);
    to_gate(&ns, &app, "app:v2");
    ns.run("set-weight web 0").exits(1).says("with no router");
    ns.run("freeze").ok();
    ns.run("set-weight web 5")
        .ok()
        .says("on 1 pod, which with no router is the nearest to 5%");
    assert_eq!(ns.status()["replicas"]["updated"], 1);
}

fn a_step_back_passes_the_gates_again_and_raises_nothing() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 4, &spec(&[25, 50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.run("step-back web").exits(1).says("no earlier step");
    ns.run("promote web").ok();
    for _ in 0..2 {
        ns.run("step-back web --to-step 1").ok();
        assert_at(&ns, 25, 1);
    }
    ns.run("promote web").ok();
    assert_at(&ns, 50, 2);
    assert_eq!(ns.status()["phase"], "WaitingForApproval");

    ns.run("set-weight web 5").ok();
    ns.run("step-back web")
        .exits(1)
        .says("would give it 25%")
        .says("has 5% of the traffic, with 2/2 new pods ready (Paused)");
    ns.run("step-back web --to-step 5")
        .exits(1)
        .says("it has not passed step 5");
    assert_eq!(ns.status()["weight"], 5);
    load.stop().assert_no_failures();
}

fn a_hotfix_replaces_a_stalled_release_and_undo_is_as_quick() {
    let ns = crate::namespace();
    let mut spec = spec(&[50]);
    spec["onFailure"] = json!("Pause");
    spec["progressDeadline"] = json!("20s");
    let (app, original) = held(&ns, 2, &spec);
    let load = app.load();
    app.set_image("app:v2-crash");
    ns.run("wait web").exits(6);
    ns.run("start web --image app=app:v3 --full --reason hotfix")
        .ok();
    assert_share(&app, "v3", 100.0);
    let report = ns.run("report web -o json").ok().json();
    assert_eq!(report["audit"]["skippedGates"], json!([1]), "{report:#}");
    assert_eq!(report["started"]["why"], "hotfix");

    let refusal = ns.run("rollback web").ok().stderr;
    assert!(refusal.starts_with("app:v3 is still serving"), "{refusal}");
    let (_, hint) = refusal.split_once("now: kubectl rollouts ").unwrap();
    assert!(
        hint.contains(" -n ") && hint.contains(" --context "),
        "{hint}"
    );
    ns.run(hint.lines().next().unwrap()).ok();
    assert_share(&app, "v1", 100.0);
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
}
