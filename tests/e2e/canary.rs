//! A canary release of a Deployment from start to finish, and back from every step.

use ::sandbox::{App, wait_for};
use serde_json::json;

use crate::{namespace, support::*};

tests![
    a_release_shifts_traffic_by_steps_and_fails_no_request,
    a_rollback_from_the_first_step_fails_no_request,
    a_rollback_from_the_second_step_fails_no_request,
    a_rollback_with_all_traffic_on_the_canary_fails_no_request,
    a_rejected_revision_stays_held_until_it_is_retried,
    start_needs_no_yaml_and_leaves_nothing_behind,
    kubectl_finds_the_plugin_on_path,
    without_a_router_traffic_follows_pod_counts,
    timed_pauses_pass_by_themselves,
    max_unready_lets_a_batch_pass_without_all_its_pods,
    an_isolation_label_keeps_the_service_unwritten,
    promote_passes_only_a_gate_that_was_reached,
];

fn a_release_shifts_traffic_by_steps_and_fails_no_request() {
    let ns = namespace();
    let (app, original) = held(&ns, 10, &spec(&[10, 50]));
    let load = app.load();
    app.set_image("app:v2");
    let pending = ns.status();
    assert_eq!(
        json!([pending["phase"], pending["step"], pending["driver"]]),
        json!(["Pending", 0, null])
    );

    ns.run("wait web --for gate")
        .ok()
        .says("nothing is checked until");
    let status = ns.status();
    let facts = [
        "phase",
        "step",
        "steps",
        "weight",
        "desiredWeight",
        "replicas",
        "driver",
    ]
    .map(|it| &status[it]);
    assert_eq!(
        json!(facts),
        json!(["WaitingForApproval", 1, 2, 10, 10, {"desired": 10, "updated": 1, "ready": 1}, null])
    );
    assert_share(&app, "v2", 10.0);

    ns.run("promote web").ok();
    assert_share(&app, "v2", 50.0);
    let tested = app.pods_of("app:v2");
    assert_eq!((tested.len(), app.pods_of("app:v1").len()), (5, 10));

    ns.run("promote deploy/web").ok().says("is released");
    assert_eq!(ns.list("Pod", "").len(), 10);
    assert!(app.pods_of("app:v2").is_superset(&tested));
    original.assert_restored(&ns);
    assert_eq!(ns.list("Lease", "").len(), 0);
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=30s"]);
    assert_eq!(
        ns.kubectl(&["rollout", "history", "deploy/web"])
            .lines()
            .filter(|it| it.starts_with(['1', '2']))
            .count(),
        2
    );
    let done = ns.status();
    assert_eq!(
        json!([
            done["phase"],
            done["stableRevision"],
            done["lastRelease"]["outcome"]
        ]),
        json!(["Healthy", status["revision"], "Completed"])
    );
    assert_share(&app, "v2", 100.0);
    load.stop().assert_no_failures();
}

fn roll_back_after(promotions: usize) {
    let ns = namespace();
    let mut spec = spec(&[10, 50]);
    spec["keepStable"] = json!("10m");
    let (app, original) = held(&ns, 10, &spec);
    let (stable, load) = (app.pods_of("app:v1"), app.load());
    to_gate(&ns, &app, "app:v2");
    if promotions > 0 {
        ns.run("promote web").ok();
    }
    let driver = (promotions > 1).then(|| ns.spawn("promote web"));
    assert_share(&app, "v2", [10.0, 50.0, 100.0][promotions]);

    ns.run("rollback web --reason errors").ok();
    if let Some(driver) = driver {
        driver.finish().exits(3).says("errors");
    }
    assert_eq!(
        (app.pods_of("app:v1"), ns.list("Pod", "").len()),
        (stable, 10)
    );
    assert_eq!(image(&ns), "app:v1");
    original.assert_restored(&ns);
    assert_eq!(ns.status()["phase"], "RolledBack");
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=30s"]);
    load.stop().assert_no_failures();
}

fn a_rollback_from_the_first_step_fails_no_request() {
    roll_back_after(0);
}

fn a_rollback_from_the_second_step_fails_no_request() {
    roll_back_after(1);
}

fn a_rollback_with_all_traffic_on_the_canary_fails_no_request() {
    roll_back_after(2);
}

fn a_rejected_revision_stays_held_until_it_is_retried() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("abort web").ok();
    ns.run("wait web").ok();
    ns.run("rollback web").ok().says("undo");

    app.set_image("app:v2");
    ns.run("wait web").exits(3).says("retry web");
    assert_eq!(
        (ns.status()["reason"].as_str(), app.pods_of("app:v2").len()),
        (Some("RevisionRejected"), 0)
    );
    ns.run("retry web").ok();
    assert_share(&app, "v2", 50.0);

    // This time the template has gone back to stable, and the rejected one must come from the cluster.
    ns.run("rollback web").ok();
    ns.run("retry web").ok();
    ns.run("promote web").ok();
    assert_eq!(
        (image(&ns), app.pods_of("app:v2").len()),
        (json!("app:v2"), 2)
    );
}

fn start_needs_no_yaml_and_leaves_nothing_behind() {
    let ns = namespace();
    let app = ns.app(4);
    let (original, before, load) = (Original::of(&ns), ns.get("Deployment", "web"), app.load());
    ns.run("start deploy/web --image app=app:v2 --steps 25 --settle 1s")
        .ok()
        .says("httproute/web");
    assert_share(&app, "v2", 25.0);
    ns.run("start deploy/web --image app=app:v3 --steps 50")
        .exits(2)
        .says("has the Rollout");
    ns.run("promote deploy/web").ok();
    ns.run("wait deploy/web").ok();

    ns.run("start web --image app:v3 --settle 1s").ok();
    ns.run("rollback web").ok();
    ns.run("wait deploy/web").exits(3);
    ns.run("start deploy/web --image app=app:v2")
        .ok()
        .says("already runs");

    ns.run("list").ok().says("No Rollouts");
    original.assert_restored(&ns);
    let (after, mut expected) = (ns.get("Deployment", "web"), before["spec"].clone());
    expected["template"]["spec"]["containers"][0]["image"] = json!("app:v2");
    assert_eq!(
        (&after["spec"], &after["metadata"]["labels"]),
        (&expected, &before["metadata"]["labels"])
    );
    assert_eq!(
        ns.list("ReplicaSet", "kubectl-rollouts.io/rollout").len(),
        0
    );
    assert_eq!(app.pods_of("app:v2").len(), 4);
    load.stop().assert_no_failures();
}

fn kubectl_finds_the_plugin_on_path() {
    let ns = namespace();
    let app = ns.app(10);
    let (original, load) = (Original::of(&ns), app.load());
    let kubectl = |line: &str| {
        ns.finish(
            with_plugin_on_path(&mut ns.command("kubectl"))
                .arg("rollouts")
                .args(line.split(' ')),
        )
    };
    kubectl(&format!(
        "start deploy/web -n {} --image app=app:v2 --settle 1s",
        ns.name()
    ))
    .ok();
    assert_share(&app, "v2", 10.0);
    kubectl("promote web").ok();
    assert_share(&app, "v2", 50.0);
    kubectl("wait web --timeout 1s").exits(4);
    kubectl("promote web").ok();
    assert_eq!(app.pods_of("app:v2").len(), 10);
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn without_a_router_traffic_follows_pod_counts() {
    let ns = namespace();
    let (app, original) = held(
        &ns,
        4,
        &json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": [{"replicas": 1}]}),
    );
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let status = ns.status();
    assert_eq!(
        json!([status["weight"], status["podShare"], status["routes"]]),
        json!([null, 20, []])
    );
    assert_share(&app, "v2", 20.0);
    ns.run("rollback web").ok();
    to_gate(&ns, &app, "app:v3");
    ns.run("promote web").ok();
    assert_eq!(
        (app.pods_of("app:v3").len(), ns.list("Pod", "").len()),
        (4, 4)
    );
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn timed_pauses_pass_by_themselves() {
    let ns = namespace();
    let mut spec = spec(&[]);
    spec["steps"] = json!([{"weight": 20, "pause": "0s"}, {"weight": 40, "pause": "2s"}, {"weight": 60, "pause": "1h"}]);
    let (app, _) = held(&ns, 2, &spec);
    app.set_image("app:v2");
    let driver = ns.spawn("wait web");
    let status = ns.wait_status("the last pause", |it| {
        it["step"] == 3 && it["gate"]["until"].is_string()
    });
    assert_eq!(
        json!([status["phase"], status["reason"], status["weight"]]),
        json!(["Progressing", "TimedPause", 60])
    );
    // It passes a timed pause too, and follows the driver that is there.
    ns.run("promote web").ok();
    let log = driver
        .finish()
        .ok()
        .says("step 2 of 3 is ready and pauses for 2s")
        .stderr;
    assert!(
        !log.contains("takes over") && !log.contains("step 1 of 3"),
        "{log}"
    );
}

fn max_unready_lets_a_batch_pass_without_all_its_pods() {
    let ns = namespace();
    let mut spec = spec(&[100]);
    let (app, _) = held(&ns, 3, &spec);
    app.set_image("app:v2-slowstart3");
    let driver = ns.spawn("wait web --for gate");
    let pods = wait_for("three new pods", || {
        Some(app.pods_of("app:v2-slowstart3"))
            .filter(|it| it.len() == 3)
            .ok_or(String::new())
    });
    // A quota keeps the third pod from coming back.
    ns.create(&json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "pods"}, "spec": {"hard": {"pods": "5"}}}));
    ns.wait_until("ResourceQuota", "pods", "its usage", |it| {
        it["status"]["used"]["pods"].is_string()
    });
    ns.delete("Pod", pods.first().unwrap());
    drop(driver);
    let _driver = ns.spawn("wait web");
    ns.wait_status("two ready pods", |it| {
        it["replicas"]["ready"] == 2 && it["reason"] == "PodsRefused"
    });

    spec["maxUnready"] = json!(1);
    ns.store(&spec).ok();
    ns.wait_status("the gate", |it| {
        it["phase"] == "WaitingForApproval" && it["weight"] == 100 && it["replicas"]["ready"] == 2
    });
}

fn an_isolation_label_keeps_the_service_unwritten() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1", 4);
    manifests[0]["spec"]["template"]["metadata"]["labels"]["track"] = json!("live");
    manifests[0]["spec"]["selector"]["matchLabels"]["track"] = json!("live");
    manifests[1]["spec"]["selector"]["track"] = json!("live");
    let app = App::deploy(&ns, &manifests);
    let (service, load) = (ns.get("Service", "web"), app.load());
    let mut spec = spec(&[25]);
    spec["traffic"]["isolationLabel"] = json!("track");
    ns.store(&spec).ok();
    to_gate(&ns, &app, "app:v2");
    assert_share(&app, "v2", 25.0);
    ns.run("rollback web").ok();
    ns.run("retry web").ok();
    ns.run("promote web").ok();
    assert_eq!(
        (
            ns.list("Pod", "track=live").len(),
            app.pods_of("app:v2").len()
        ),
        (4, 4)
    );
    assert_eq!(ns.get("Service", "web"), service);
    assert_no_scaffolding(&ns);
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=30s"]);
    load.stop().assert_no_failures();
}

fn promote_passes_only_a_gate_that_was_reached() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[10, 50]));
    ns.run("promote web").exits(1).says("nothing to promote");
    app.set_image("app:v2");
    ns.run("promote web").exits(1).says("nothing was approved");
    ns.run("promote web --step 2")
        .exits(1)
        .says("nothing was approved");
    ns.run("promote web --revision 00000000").exits(5);
    assert_eq!(ns.status()["weight"], 10);
    for _ in 0..2 {
        ns.run("promote web --step 1").ok();
        assert_eq!(ns.status()["weight"], 50);
    }
    for _ in 0..2 {
        ns.run("promote web --step 2").ok();
        assert_eq!(ns.status()["phase"], "Healthy");
    }
}
