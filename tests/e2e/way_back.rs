//! Nothing stands between a person and an earlier revision, and no exit code hides a rollback.

use ::sandbox::{Fault, Mock, Namespace, Response};
use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    wait_reports_a_rollback_that_it_missed_once,
    wait_for_an_image_follows_only_the_change_that_has_it,
    an_undo_waits_for_no_verdict_and_can_be_repeated,
    a_damaged_record_can_be_rolled_back_applied_and_deleted,
    a_status_that_is_lost_in_place_is_rolled_back,
    a_rollback_that_cannot_finish_says_how_far_it_got,
];

/// No router, so that a release is quick.
fn unrouted(steps: Value) -> Value {
    json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": steps})
}

fn store_in_record(ns: &Namespace, key: &str, value: &str) {
    ns.patch("ConfigMap", "web.rollout", &json!({"data": {key: value}}));
}

fn wait_reports_a_rollback_that_it_missed_once() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &unrouted(json!([{"replicas": 1}])));
    let _driver = resident(&ns);
    app.set_image("app:v2-oom");
    ns.wait_status("the rollback", |it| it["phase"] == "RolledBack");
    ns.run("wait web --image app=app:v1").ok();
    ns.run("wait web").exits(3).says("OOMKilled");
    ns.run("wait web").ok();
    ns.run("wait web --image app=app:v2-oom").exits(3);

    // The image stays the same, so only the rollback tells that the change is not live.
    ns.kubectl(&["set", "env", "deploy/web", "MARKERS=oom"]);
    ns.wait_status("the second rollback", |it| it["lastRelease"]["number"] == 2);
    ns.run("wait web --image app=app:v1").exits(3);
    ns.run("wait web --image app=app:v1").ok();
}

fn wait_for_an_image_follows_only_the_change_that_has_it() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &unrouted(json!([{"replicas": 1}])));
    ns.run("wait web --image ap=app:v2")
        .exits(2)
        .says("Its containers are app");
    app.set_image("app:other");
    ns.run("wait web --image app=app:v2 --timeout 1s").exits(4);
    assert_eq!(ns.status()["phase"], "Pending");

    let early = ns.spawn("wait web --image app=app:v2");
    early.wait_to_say("to be given app=app:v2");
    app.set_image("app:v2");
    early.wait_to_say("waits for approval");
    app.set_image("app:v3");
    early.finish().exits(5);
    ns.run("wait web --image app:v3 --for gate").ok();
    ns.run("wait web --image app=app:v2").exits(5);
    let revision = ns.status()["revision"].take();
    ns.run("promote web").ok();
    ns.run("wait web --image app=app:v3").ok();
    ns.run(&format!(
        "rollback web --revision {}",
        revision.as_str().unwrap()
    ))
    .exits(1)
    .says("undo web");

    // A Rollout that `start` made is gone after its release.
    ns.run("delete web").ok();
    ns.run("start web --image app:v4-oom").exits(3);
    ns.run("wait web --image app=app:v4-oom").exits(3);
    ns.run("wait web --image app=app:v5").exits(5);
    ns.run("wait web --image app=app:v3").ok();
}

fn an_undo_waits_for_no_verdict_and_can_be_repeated() {
    let (ns, mock) = (namespace(), Mock::start());
    let mut plan = spec(&[50]);
    let hook = |name: &str, when: &str| {
        let webhook = json!({"url": mock.url(&format!("/{name}")), "timeout": "5m"});
        json!({"name": name, "when": when, "webhook": webhook})
    };
    let metric = json!({"url": mock.url("/down"), "query": "up", "max": 1, "window": "10m"});
    plan["checks"] = json!([
        hook("smoke", "BeforeRelease"),
        hook("hangs", "BeforeFinish"),
        hook("freeze", "BeforeTraffic"),
        {"name": "errors", "prometheus": metric},
    ]);
    plan["checks"][2]["onFailure"] = json!("Wait");
    mock.answer("/smoke", Response::Status(500));
    mock.answer("/hangs", Response::Hang);
    mock.answer("/freeze", Response::Status(403));
    mock.answer("/down", Response::Status(503));
    let (app, original) = held(&ns, 1, &plan);
    app.set_image("app:v2");
    ns.run("promote web --full").ok();

    ns.run("pause web").ok();
    ns.run("undo web").exits(3).says("check smoke failed");
    mock.answer("/smoke", Response::Status(503));
    // The preflight refuses a check whose Secret is missing.
    plan["checks"][3]["prometheus"]["secretRef"] = json!({"name": "gone"});
    ns.store(&plan).ok();
    let stopped = ns.run("undo web --timeout 2s").exits(4);
    assert!(!stopped.stderr.contains("rollouts rollback"), "{stopped:?}");
    ns.run("undo web").ok().says("no answer within 5s");
    assert_eq!(
        (image(&ns), app.pods_of("app:v1").len()),
        (json!("app:v1"), 1)
    );
    original.assert_restored(&ns);
}

fn a_damaged_record_can_be_rolled_back_applied_and_deleted() {
    let ns = namespace();
    let (app, original) = held(&ns, 1, &spec(&[50]));
    let bad_spec = spec(&[150]).to_string();
    to_gate(&ns, &app, "app:v2");
    store_in_record(&ns, "spec", &bad_spec);
    ns.run("promote web").exits(1).says("is damaged");
    ns.run("rollback deploy/web").ok();
    assert_eq!(ns.get("ConfigMap", "web.rollout")["data"]["spec"], bad_spec);
    ns.store(&spec(&[50])).ok().prints("configured");

    to_gate(&ns, &app, "app:v3");
    store_in_record(&ns, "status", "{");
    ns.run("wait web").exits(1).says("rollouts rollback web");
    ns.run("rollback deploy/web").ok();
    original.assert_restored(&ns);
    assert_eq!((image(&ns), app.pods().len()), (json!("app:v1"), 1));

    to_gate(&ns, &app, "app:v4");
    let stored = ns.get("ConfigMap", "web.rollout")["data"]["status"].take();
    let mut status: Value = serde_json::from_str(stored.as_str().unwrap()).unwrap();
    status["release"]["gate"] = json!("open");
    store_in_record(&ns, "status", &status.to_string());
    assert_eq!(ns.status()["phase"], "Paused");
    store_in_record(&ns, "spec", "{");
    ns.run("delete web").ok();
    original.assert_restored(&ns);
    assert_eq!(image(&ns), "app:v1");
}

fn a_status_that_is_lost_in_place_is_rolled_back() {
    for (kind, status) in [("Deployment", ""), ("StatefulSet", "[1]")] {
        let ns = namespace();
        let workload = crate::styles::Workload::deploy(&ns, kind, |_| {});
        ns.store(&workload.spec("InPlace", true)).ok();
        workload.ship("v2");
        store_in_record(&ns, "status", status);
        ns.run("rollback web").ok();
        workload.await_pods(&[("v1", 3)]);
        assert_no_scaffolding(&ns);
    }
}

fn a_rollback_that_cannot_finish_says_how_far_it_got() {
    let ns = namespace();
    let (app, original) = held(&ns, 1, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    // The built-in role does not cover routes.
    ns.grant("sam", "ClusterRole", "edit");
    let sam = ns.kubeconfig_for("sam");
    ::sandbox::wait_for("the role to take effect", || {
        let ran = ns.run_with(&sam, "status web");
        (ran.code == Some(0)).then_some(()).ok_or(ran.stderr)
    });
    ns.run_with(&sam, "start deploy/web --image app=app:v3")
        .exits(1)
        .says("you may not get, list, watch, patch httproutes");
    assert_eq!(image(&ns), "app:v2");
    ns.run_with(&sam, "rollback web --reason \u{7f}a\u{9b}b\u{202e}")
        .exits(1)
        .says("traffic has not moved")
        .says("Anyone with that right");
    assert_eq!(
        events(&ns, "RollbackRequested", 1),
        ["sam rolled back: \"\u{fffd}a\u{fffd}b\u{fffd}\""]
    );

    let proxy = ns.proxy(|request| {
        if request.method == "PATCH" && request.path.contains("/deployments/") {
            Fault::Answer(503)
        } else {
            Fault::Pass
        }
    });
    ns.run_with(proxy.kubeconfig(), "rollback web --timeout 3s")
        .exits(4)
        .says("all traffic is back on")
        .says("Left to do: restore the template, remove 1 new pod");
    ns.run("rollback web").ok();
    original.assert_restored(&ns);
}
