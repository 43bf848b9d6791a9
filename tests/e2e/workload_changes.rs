//! The workload changes in the middle of a release.

use ::sandbox::{App, wait_for};
use serde_json::json;

use crate::{namespace, support::*};

tests![
    a_third_revision_starts_over_with_no_approvals,
    putting_the_stable_template_back_is_a_rollback,
    the_canary_follows_the_workloads_size,
    a_deleted_workload_leaves_the_route_and_service_whole,
    a_workload_that_is_made_again_is_held_again,
    a_fix_rolls_out_over_a_stable_that_is_unready,
    a_rollback_needs_no_readable_workload,
    a_lifted_hold_is_put_back,
    a_revision_that_gets_past_is_no_pass,
    a_workload_is_held_only_after_its_own_rollout,
    flapping_pods_run_the_deadline_down,
    the_deadline_can_stall_for_a_person,
    a_release_is_no_success_while_old_pods_terminate,
    a_rollback_after_the_hand_over_releases_the_old_revision,
];

fn a_third_revision_starts_over_with_no_approvals() {
    let ns = namespace();
    let mut spec = spec(&[0, 50]);
    spec["steps"][0]["replicas"] = json!(1);
    let (app, _) = held(&ns, 2, &spec);
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let waiting = ns.spawn("wait web");
    ns.wait_status("a driver", |it| it["driver"].is_object());
    to_gate(&ns, &app, "app:v3");
    waiting.finish().exits(5);
    assert_eq!(
        load.report().versions().into_keys().collect::<Vec<_>>(),
        ["v1"],
        "a step at 0% gets no request"
    );

    ns.run("promote web").ok();
    to_gate(&ns, &app, "app:v4");
    let status = ns.status();
    assert_eq!(
        json!([
            status["step"],
            status["weight"],
            app.pods().len(),
            image(&ns)
        ]),
        json!([1, 0, 3, "app:v4"])
    );
    events(&ns, "Superseded", 2);
    load.stop().assert_no_failures();
}

fn putting_the_stable_template_back_is_a_rollback() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.kubectl(&["set", "image", "deploy/web", "app=app:v1"]);
    ns.run("wait web")
        .ok()
        .says("kubectl-set put the stable template back");
    original.assert_restored(&ns);

    // An autoscaler grows the workload while the rejected revision is applied again.
    app.set_image("app:v2");
    scale(&ns, 4);
    wait_for("four stable pods", || {
        (app.pods_of("app:v1").len() == 4)
            .then_some(())
            .ok_or(String::new())
    });
    ns.run("wait web").exits(3);
    assert_eq!(app.pods().len(), 4);
    load.stop().assert_no_failures();
}

fn the_canary_follows_the_workloads_size() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let _driver = resident(&ns);
    for (replicas, canaries) in [(6, 3), (2, 1)] {
        scale(&ns, replicas);
        ns.wait_status("the new size", |it| {
            it["replicas"] == json!({"desired": replicas, "updated": canaries, "ready": canaries})
                && it["stableReplicas"]["ready"] == replicas
        });
        await_gate(&ns, 1, 50);
    }
    load.stop().assert_no_failures();

    scale(&ns, 0);
    ns.wait_status("no pods", |it| {
        it["reason"] == "ScaledToZero" && it["weight"] == 0 && it["replicas"]["updated"] == 0
    });
    scale(&ns, 2);
    await_gate(&ns, 1, 50);
    assert_eq!(
        (app.pods_of("app:v1").len(), app.pods_of("app:v2").len()),
        (2, 1)
    );
    events(&ns, "Scaled", 4);
    ns.run("promote web").ok();
    original.assert_restored(&ns);
    // Linkerd counts a pod toward its Deployment only if its ReplicaSet has no other owner.
    for set in ns.list("ReplicaSet", "") {
        let owners = set["metadata"]["ownerReferences"].as_array().unwrap();
        assert_eq!(owners.len(), 1, "{set}");
    }

    scale(&ns, 0);
    app.set_image("app:v3");
    ns.wait_status("a held change", |it| {
        it["phase"] == "Pending" && it["reason"] == "ScaledToZero"
    });
    scale(&ns, 2);
    await_gate(&ns, 1, 50);
    assert_eq!(
        (app.pods_of("app:v2").len(), app.pods_of("app:v3").len()),
        (2, 1)
    );
}

fn a_deleted_workload_leaves_the_route_and_service_whole() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.kubectl(&["delete", "deploy/web", "--cascade=foreground"]);
    assert_eq!(
        app.pods_of("app:v2").len(),
        1,
        "the route keeps the canary alive"
    );
    ns.run("wait web")
        .exits(1)
        .says("deployment/web was deleted");
    original.assert_restored(&ns);
    assert_eq!(
        (ns.list("Pod", "").len(), ns.status()["phase"].clone()),
        (0, json!("Initial"))
    );
    ns.run("delete web").ok();
}

fn a_workload_that_is_made_again_is_held_again() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.delete("Deployment", "web");
    ns.apply(&App::manifests("web", "app:v3", 2)[0]);
    ns.run("wait web").ok().says("was deleted and made again");
    assert_share(&app, "v3", 100.0);
    original.assert_restored(&ns);
    let status = ns.status();
    assert_eq!(
        json!([
            status["phase"],
            status["lastRelease"]["outcome"],
            ns.get("Deployment", "web")["spec"]["paused"]
        ]),
        json!(["Healthy", "WorkloadGone", true])
    );
}

fn a_fix_rolls_out_over_a_stable_that_is_unready() {
    let ns = namespace();
    ns.gateway();
    for manifest in App::manifests("web", "app:v1-crash", 2) {
        ns.apply(&manifest);
    }
    let app = App::existing(&ns, "web");
    ns.store(&spec(&[50])).ok();
    app.set_image("app:v2");
    ns.run("promote web --full").ok();
    assert_share(&app, "v2", 100.0);
}

fn a_rollback_needs_no_readable_workload() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let (sam, load) = (ns.kubeconfig_for("sam"), app.load());
    to_gate(&ns, &app, "app:v2");
    let role = ns
        .run(&format!("install --role-only -n {}", ns.name()))
        .ok()
        .stdout;
    ns.apply_yaml(
        &role
            .lines()
            .filter(|it| !it.contains("[deployments]"))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    ns.grant("sam", "Role", "rollouts");
    assert_eq!(
        ns.run_with(&sam, "status web -o json").ok().json()["reason"],
        "Unreadable"
    );

    ns.run_with(&sam, "rollback web")
        .exits(1)
        .says("cannot read deployment/web")
        .says("its routes give it no more traffic");
    assert_share(&app, "v2", 0.0);
    assert_eq!(
        app.pods_of("app:v2").len(),
        1,
        "an unreadable workload is not taken for a deleted one"
    );
    ns.apply_yaml(&role);
    ns.run_with(&sam, "rollback web").ok();
    original.assert_restored(&ns);
    events(&ns, "Unreadable", 1);
    load.stop().assert_no_failures();
}

fn a_lifted_hold_is_put_back() {
    let ns = namespace();
    let (app, original) = held(&ns, 4, &spec(&[25]));
    let load = app.load();
    let mut manifest = App::manifests("web", "app:v1", 4)[0].clone();
    manifest["spec"]["paused"] = json!(false);
    ns.write("web.json", &manifest.to_string());
    ns.kubectl(&[
        "apply",
        "--server-side",
        "--force-conflicts",
        "--field-manager=gitops",
        "-f",
        "web.json",
    ]);
    assert_eq!(ns.status()["reason"], "HoldLifted");
    ns.run("wait web").ok().says("it was lifted by gitops");

    // Its pods are slow, so Kubernetes cannot get far.
    to_gate(&ns, &app, "app:v2-slowstart2");
    app.set_image("app:v3-neverready");
    ns.kubectl(&["rollout", "resume", "deploy/web"]);
    wait_for("native pods", || {
        (app.pods_of("app:v3-neverready").len() == 2)
            .then_some(())
            .ok_or(String::new())
    });
    ns.run("rollback web").ok();
    ns.run("rollback web").ok();
    wait_for("four stable pods", || {
        (app.pods_of("app:v1").len() == 4 && app.pods().len() == 4)
            .then_some(())
            .ok_or(String::new())
    });
    assert!(
        events(&ns, "HoldLifted", 2)
            .iter()
            .any(|it| it.contains("kubectl rollout resume"))
    );
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_revision_that_gets_past_is_no_pass() {
    let ns = namespace();
    let (app, original) = held(&ns, 4, &spec(&[25]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.kubectl(&["rollout", "resume", "deploy/web"]);
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=60s"]);
    ns.run("wait web").exits(6).says("got past the gates");
    ns.run("wait web").ok();
    let status = ns.status();
    assert_eq!(
        json!([
            status["reason"],
            status["lastRelease"]["outcome"],
            status["stableImages"]
        ]),
        json!(["Bypassed", "Bypassed", "app:v2"])
    );
    original.assert_restored(&ns);
    load.stop().assert_no_failures();

    // The same with no release in flight.
    app.set_image("app:v3");
    ns.kubectl(&["rollout", "resume", "deploy/web"]);
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=60s"]);
    ns.run("wait web").exits(6);
}

fn a_workload_is_held_only_after_its_own_rollout() {
    let ns = namespace();
    let app = ns.app(2);
    app.set_image("app:v2-neverready");
    ns.wait_until("Deployment", "web", "two revisions", |it| {
        it["status"]["replicas"] == 3
    });
    ns.run("start deploy/web --image app=app:v3")
        .exits(1)
        .says("a rollout of its own");
    ns.write("rollout.json", &rollout("web", &spec(&[50])).to_string());
    let applying = ns.spawn("apply -f rollout.json");
    applying.wait_to_say("a rollout of its own");
    assert_eq!(ns.get("Deployment", "web")["spec"]["paused"], json!(null));
    app.set_image("app:v3");
    applying.finish().ok();
    assert_eq!(
        (
            ns.status()["stableImages"].clone(),
            app.pods_of("app:v3").len()
        ),
        (json!("app:v3"), 2)
    );
}

fn flapping_pods_run_the_deadline_down() {
    let ns = namespace();
    let mut spec = spec(&[50]);
    spec["progressDeadline"] = json!("8s");
    let (app, original) = held(&ns, 2, &spec);
    app.set_image("app:v2-flapping1");
    ns.run("wait web").exits(3).says("no progress for 8s");
    original.assert_restored(&ns);
    events(&ns, "DeadlineExceeded", 1);
}

fn the_deadline_can_stall_for_a_person() {
    let ns = namespace();
    let mut spec = spec(&[100]);
    (spec["progressDeadline"], spec["onFailure"]) = (json!("8s"), json!("Pause"));
    let (app, _) = held(&ns, 2, &spec);
    app.set_image("app:v2");
    // The quota arrives after the preflight.
    ns.run("pause web").ok();
    ns.run("continue web --no-wait").ok();
    ns.apply(&json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "pods"}, "spec": {"hard": {"pods": "3"}, "scopes": ["BestEffort"]}}));
    ns.wait_until("ResourceQuota", "pods", "its usage", |it| {
        it["status"]["used"]["pods"] == "2"
    });
    ns.run("wait web").exits(6).says("exceeded quota: pods");
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["reason"], status["weight"]]),
        json!(["Stalled", "DeadlineExceeded", 0])
    );
    events(&ns, "PodsRefused", 1);

    ns.delete("ResourceQuota", "pods");
    spec["progressDeadline"] = json!("10m");
    ns.store(&spec).ok();
    // A change wakes the ReplicaSet's controller, which has backed off.
    ns.kubectl(&[
        "annotate",
        "replicaset",
        "-l",
        "kubectl-rollouts.io/rollout",
        "wake=up",
    ]);
    ns.run("continue web").ok();
    assert_eq!(ns.status()["weight"], 100);
}

/// Old pods that take their time to stop.
fn lingering(ns: &::sandbox::Namespace) -> (App<'_>, Running) {
    let mut manifests = App::manifests("web", "app:v1", 2);
    let pod = &mut manifests[0]["spec"]["template"]["spec"];
    pod["terminationGracePeriodSeconds"] = json!(300);
    pod["containers"][0]["env"] = json!([{"name": "DRAIN_SECONDS", "value": "300"}]);
    let app = App::deploy(ns, &manifests);
    ns.store(&spec(&[])).ok();
    ns.apply(&App::manifests("web", "app:v2", 2)[0]);
    let driver = ns.spawn("wait web");
    ns.wait_status("the old pods to stop", |it| {
        it["reason"] == "PodsStopping" && it["release"]["stage"] == "Retire"
    });
    (app, driver)
}

fn let_go(ns: &::sandbox::Namespace) {
    for pod in ns.list("Pod", "") {
        if pod["metadata"]["deletionGracePeriodSeconds"] == 300 {
            let name = pod["metadata"]["name"].as_str().unwrap();
            let path = ns.path("Pod", name) + "?gracePeriodSeconds=0";
            ns.request("DELETE", &path, None).unwrap();
        }
    }
}

fn a_release_is_no_success_while_old_pods_terminate() {
    let ns = namespace();
    let (_, driver) = lingering(&ns);
    ns.run("wait web --timeout 4s").exits(4);
    assert_eq!(ns.status()["phase"], "Promoting");
    ns.run("list").ok().prints(" 100% ");
    let_go(&ns);
    driver.finish().ok();
}

fn a_rollback_after_the_hand_over_releases_the_old_revision() {
    let ns = namespace();
    let (app, driver) = lingering(&ns);
    let load = app.load();
    let rollback = ns.spawn("rollback web");
    // Old pods that will not go do not stand in its way.
    rollback.wait_to_say("is released again");
    let_go(&ns);
    rollback.finish().ok();
    driver.finish().exits(3);
    assert_eq!(
        (image(&ns), app.pods_of("app:v1").len(), app.pods().len()),
        (json!("app:v1"), 2, 2)
    );
    assert_no_scaffolding(&ns);
    load.stop().assert_no_failures();
}
