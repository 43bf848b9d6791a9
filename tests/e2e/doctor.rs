//! `doctor`, after the record was deleted in each phase of a release.

use ::sandbox::{App, Namespace, Seen};
use serde_json::{Value, json};

use crate::{faults::scene::*, namespace, support::*};

tests![
    a_held_change_does_not_ship_when_the_hold_is_mended,
    a_release_lost_at_a_gate_is_taken_back,
    a_release_lost_after_the_commit_point_is_taken_back,
    a_release_lost_after_the_hand_over_is_finished,
    a_lost_release_that_its_owner_resumed_is_not_undone,
    a_workload_that_its_owner_had_paused_stays_paused,
    a_release_with_an_isolation_label_is_taken_back,
    a_release_without_a_router_is_taken_back,
    a_fix_that_is_killed_is_finished_by_the_next,
    leftovers_of_a_workload_that_is_gone_are_removed,
    late_writes_and_dead_leases_are_removed,
    a_lone_marker_goes_with_no_tale_of_a_release,
    rollouts_with_a_record_are_reported_and_left_alone,
    what_is_forbidden_is_not_taken_for_clean,
    a_rollout_applied_again_inherits_a_hold_but_no_release,
];

fn lose_record(ns: &Namespace) {
    ns.kubectl(&["delete", "configmap", "web.rollout"]);
}

fn fix_line() -> String {
    format!("doctor --fix --settle {SETTLE}")
}

/// Sorted. It also shows that looking writes nothing.
#[track_caller]
fn problems(ns: &Namespace) -> Vec<String> {
    let proxy = ns.proxy(|_| ::sandbox::Fault::Pass);
    let report = ns
        .run_with(proxy.kubeconfig(), "doctor -o json")
        .exits(6)
        .json();
    assert!(!proxy.requests().iter().any(Seen::is_write));
    let items = report["items"].as_array().unwrap().iter();
    let mut found: Vec<String> = items
        .map(|it| it["problem"].as_str().unwrap().to_owned())
        .collect();
    found.sort();
    found
}

#[track_caller]
fn fix(ns: &Namespace) {
    ns.run(&fix_line()).ok().prints("done");
    ns.run("doctor").ok().says("Nothing is left behind");
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
    assert_eq!(
        ns.list("ReplicaSet", "kubectl-rollouts.io/rollout"),
        [] as [Value; 0]
    );
    for deployment in ns.list("Deployment", "") {
        assert_eq!(deployment["spec"]["paused"], Value::Null);
        assert_eq!(deployment["metadata"]["labels"], json!({"app": "web"}));
        ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=60s"]);
    }
}

/// Mends, and shows that the pods that served `version` are the ones that stay.
#[track_caller]
fn fix_to(scene: Scene, version: &str) {
    let pods = || scene.app.pods_of(&format!("app:{version}"));
    let before = pods();
    fix(scene.ns);
    assert_eq!(pods(), before);
    scene.ends_on(version);
}

fn a_held_change_does_not_ship_when_the_hold_is_mended() {
    let ns = namespace();
    let scene = Scene::pending(&ns);
    ns.run("doctor").ok();
    lose_record(&ns);
    assert_eq!(problems(&ns), ["Hold"]);
    ns.run("doctor -A").exits(6).prints(ns.name()).says("--fix");
    fix_to(scene, "v1");
}

fn a_release_lost_at_a_gate_is_taken_back() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let driver = ns.spawn("wait web");
    ns.wait_status("a driver", |it| it["driver"].is_object());
    ns.run("doctor").ok();
    lose_record(&ns);
    driver.finish().exits(1).says("doctor");
    assert_eq!(
        problems(&ns),
        [
            "CanaryReplicaSet",
            "CanaryService",
            "Hold",
            "Marker",
            "NarrowedService",
            "RouteChanged"
        ]
    );
    scene.app.set_image("app:v3");
    fix_to(scene, "v1");
}

fn a_release_lost_after_the_commit_point_is_taken_back() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let restores_route = |it: &Seen| {
        moves_weight(it)
            && it.body["metadata"]["annotations"]["kubectl-rollouts.io/original"].is_null()
    };
    scene.kill_after("promote web", restores_route).unwrap();
    assert!(
        ns.get("Service", "web")["spec"]["selector"]["kubectl-rollouts.io/release"].is_string()
    );
    lose_record(&ns);
    fix_to(scene, "v1");
}

fn a_release_lost_after_the_hand_over_is_finished() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let hands_over = |it: &Seen| it.body["metadata"]["ownerReferences"][0]["controller"] == true;
    scene.kill_after("promote web", hands_over).unwrap();
    lose_record(&ns);
    scene.app.set_image("app:v3");
    fix_to(scene, "v2");
}

fn a_lost_release_that_its_owner_resumed_is_not_undone() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    lose_record(&ns);
    ns.kubectl(&["rollout", "resume", "deploy/web"]);
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=120s"]);
    fix(&ns);
    scene.ends_on("v2");
}

fn a_workload_that_its_owner_had_paused_stays_paused() {
    let ns = namespace();
    let _app = ns.app(2);
    ns.kubectl(&["rollout", "pause", "deploy/web"]);
    ns.store(&patient_spec()).ok();
    lose_record(&ns);
    ns.run(&fix_line()).ok().prints("Hold");
    let deployment = ns.get("Deployment", "web");
    assert_eq!(
        json!([
            deployment["spec"]["paused"],
            deployment["metadata"]["labels"]
        ]),
        json!([true, {"app": "web"}])
    );
}

fn a_release_with_an_isolation_label_is_taken_back() {
    let ns = namespace();
    let (mut manifests, mut spec) = (manifests(), patient_spec());
    manifests[0]["spec"]["template"]["metadata"]["labels"]["track"] = json!("live");
    manifests[0]["spec"]["selector"]["matchLabels"]["track"] = json!("live");
    manifests[1]["spec"]["selector"]["track"] = json!("live");
    spec["traffic"]["isolationLabel"] = json!("track");
    spec["traffic"]["canaryService"] = json!("preview");
    let scene = Scene::with(&ns, &manifests, &spec);
    let service = ns.get("Service", "web");
    to_gate(&ns, &scene.app, "app:v2");
    lose_record(&ns);
    fix_to(scene, "v1");
    assert_eq!(
        (ns.get("Service", "web"), ns.find("Service", "preview")),
        (service, None)
    );
}

fn a_release_without_a_router_is_taken_back() {
    let ns = namespace();
    let spec =
        json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": [{"replicas": 1}]});
    let scene = Scene::with(&ns, &manifests(), &spec);
    to_gate(&ns, &scene.app, "app:v2");
    lose_record(&ns);
    assert_eq!(problems(&ns), ["CanaryReplicaSet", "Hold"]);
    fix_to(scene, "v1");
}

fn a_fix_that_is_killed_is_finished_by_the_next() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    lose_record(&ns);
    scene.kill_after(&fix_line(), moves_weight).unwrap();
    assert_eq!(problems(&ns), ["UnfinishedFix"]);
    fix_to(scene, "v1");
}

fn leftovers_of_a_workload_that_is_gone_are_removed() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    lose_record(&ns);
    // Its ReplicaSet and pods stay, marked, and go on serving.
    ns.kubectl(&["delete", "deploy/web", "--cascade=orphan"]);
    let load = app.traffic().rate(20).start();
    assert_eq!(
        problems(&ns),
        [
            "CanaryReplicaSet",
            "CanaryService",
            "NarrowedService",
            "RouteChanged"
        ]
    );
    fix(&ns);
    original.assert_restored(&ns);
    assert_eq!((app.pods_of("app:v1").len(), app.pods().len()), (2, 2));
    load.stop().assert_no_failures();
}

fn late_writes_and_dead_leases_are_removed() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let split = ns.get("HTTPRoute", "web");
    ns.run("delete web").ok();
    let label =
        |key: &str, value: &str| json!({"labels": {(format!("kubectl-rollouts.io/{key}")): value}});
    ns.patch(
        "HTTPRoute",
        "web",
        &json!({"metadata": {"annotations": split["metadata"]["annotations"]}}),
    );
    ns.patch(
        "Service",
        "web",
        &json!({"metadata": label("epoch", "0badc0de-1")}),
    );
    ns.patch(
        "Pod",
        scene.app.pods_of("app:v1").first().unwrap(),
        &json!({"metadata": label("stable", "x")}),
    );
    let mut metadata = label("driver", "true");
    metadata["name"] = json!("rollouts-dead");
    let spec = json!({"renewTime": "2001-01-01T00:00:00.000000Z"});
    ns.create(
        &json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}),
    );
    assert_eq!(
        problems(&ns),
        ["DeadLease", "Marker", "RouteChanged", "Stamp"]
    );
    fix_to(scene, "v1");
}

fn a_lone_marker_goes_with_no_tale_of_a_release() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1", 2);
    manifests[0]["spec"]["template"]["metadata"]["labels"]["kubectl-rollouts.io/stable"] =
        json!("x");
    let app = App::deploy(&ns, &manifests);
    let pods = app.pods_of("app:v1");
    let fixed = ns.run(&fix_line()).ok().says("marks that name no Rollout");
    assert!(
        !fixed.stderr.contains("hold") && !fixed.stderr.contains("traffic"),
        "{}",
        fixed.stderr
    );
    ns.run("doctor").ok();
    assert_eq!(app.pods_of("app:v1"), pods);
}

fn rollouts_with_a_record_are_reported_and_left_alone() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let untouched = |expected: &[&str]| {
        let before = versions(&ns);
        assert_eq!(problems(&ns), expected);
        ns.run("doctor --fix").exits(6).prints("by hand");
        assert_eq!(versions(&ns), before);
    };
    untouched(&["Unattended"]);

    let data = ns.get("ConfigMap", "web.rollout")["data"].clone();
    ns.patch(
        "ConfigMap",
        "web.rollout",
        &json!({"data": {"status": "{"}}),
    );
    untouched(&["DamagedRecord"]);
    ns.patch("ConfigMap", "web.rollout", &json!({"data": data}));

    ns.run("rollback web").ok();
    ns.kubectl(&["rollout", "resume", "deploy/web"]);
    untouched(&["HoldLifted"]);
    scene.ends_on("v1");
}

fn what_is_forbidden_is_not_taken_for_clean() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    lose_record(&ns);
    let sam = ns.kubeconfig_for("sam");
    ns.run_with(&sam, "doctor").exits(1).says("forbidden");

    // The role does not cover routes. Without them, the canary would go while it has traffic.
    ns.grant("sam", "ClusterRole", "edit");
    ::sandbox::wait_for("the role", || {
        let ran = ns.run_with(&sam, "doctor");
        if ran.stdout.contains("Hold") {
            Ok(())
        } else {
            Err(ran.stderr)
        }
    });
    let before = versions(&ns);
    ns.run_with(&sam, "doctor --fix")
        .exits(1)
        .prints("without reading the routes")
        .says("httproutes");
    assert_eq!(versions(&ns), before);

    fix_to(scene, "v1");
    ns.run_with(&sam, "doctor").exits(1).says("httproutes");
}

fn a_rollout_applied_again_inherits_a_hold_but_no_release() {
    let ns = namespace();
    let scene = Scene::pending(&ns);
    lose_record(&ns);
    ns.store(&patient_spec()).ok();
    ns.run("wait web --for gate").ok();
    assert_eq!(
        (
            scene.app.pods_of("app:v1").len(),
            scene.app.pods_of("app:v2").len()
        ),
        (2, 1)
    );

    lose_record(&ns);
    let before = versions(&ns);
    let without_routes = json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": []});
    for spec in [patient_spec(), without_routes] {
        ns.store(&spec).exits(1).says("doctor --fix");
    }
    ns.run("start deploy/web --image app=app:v3")
        .exits(1)
        .says("doctor --fix");
    assert_eq!(versions(&ns), before);

    fix(&ns);
    ns.store(&patient_spec()).ok();
    scene.app.set_image("app:v2");
    ns.run("promote web --full").ok();
    scene.ends_on("v2");
}
