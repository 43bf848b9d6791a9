//! The stable pods are deleted, their template drifts, or the Service stops selecting them.

use ::sandbox::{Namespace, wait_for};
use serde_json::{Value, json};

use crate::{namespace, styles::Workload, support::*};

tests![
    a_deleted_replica_set_comes_back,
    a_deleted_replica_set_comes_back_in_place,
    a_revived_old_replica_set_is_no_bypass,
    pods_that_outlive_their_replica_set_are_adopted,
    a_pruned_replica_set_comes_back_after_a_scale_to_zero,
    a_deleted_primary_comes_back,
    a_deleted_primary_daemon_set_comes_back,
    a_deleted_controller_revision_is_no_bypass,
    with_no_saved_template_the_ways_forward_stay_open,
    a_webhook_that_changes_templates_is_no_bypass,
    a_webhook_on_replica_sets_alone_is_no_bypass,
    a_webhook_on_deployments_alone_blocks_no_rollback,
    a_new_default_in_every_template_is_no_change,
    a_moved_selector_leaves_both_ways_out,
    a_moved_selector_leaves_both_ways_out_with_no_router,
    a_moved_selector_leaves_both_ways_out_in_place,
    a_moved_selector_leaves_both_ways_out_with_a_primary,
    a_moved_selector_keeps_the_new_pods_while_only_they_serve,
    a_moved_selector_blocks_no_late_rollback,
    a_moved_selector_blocks_no_newer_template,
    a_rollback_mends_a_renamed_target_port,
];

const SAVED: &str = "kubectl-rollouts.io/stable-template";

fn hold<'a>(ns: &'a Namespace, kind: &'static str, style: &str) -> Workload<'a> {
    let workload = Workload::deploy(ns, kind, |spec| {
        spec["template"]["metadata"]["labels"]["version"] = json!("v1");
        spec["template"]["spec"]["containers"][0]["env"] = json!([]);
    });
    ns.store(&workload.spec(style, true)).ok();
    workload
}

#[track_caller]
fn assert_serves(workload: &Workload, version: &str) {
    workload.await_pods(&[(version, 3)]);
    wait_for("every request to be served", || {
        let report = workload.app.sample(30);
        let is_served = report.failures().is_empty() && report.share(version) == 100.0;
        is_served.then_some(()).ok_or_else(|| report.to_string())
    });
}

/// Deletes the ReplicaSets or ControllerRevisions of this version.
fn delete_history(ns: &Namespace, kind: &str, version: &str, flag: &str) {
    let image = format!(r#""image":"app:{version}""#);
    let mut found = ns.list(kind, "");
    found.retain(|it| json!([it["spec"], it["data"]]).to_string().contains(&image));
    assert_ne!(found, [] as [Value; 0]);
    for it in found {
        ns.kubectl(&[
            "delete",
            kind,
            it["metadata"]["name"].as_str().unwrap(),
            flag,
        ]);
    }
}

/// `lose` strikes at rest, and at a gate before each of the three ways out.
fn stable_comes_back(workload: &Workload, lose: impl Fn(&str)) {
    let ns = workload.ns;
    lose("v1");
    ns.run("wait web").ok();
    events(ns, "StableRestored", 1);
    assert_serves(workload, "v1");
    for (stable, new, command, end) in [
        ("v1", "v2", "rollback web", "v1"),
        ("v1", "v3", "promote web", "v3"),
        ("v3", "v4", "delete web", "v3"),
    ] {
        workload.ship(new);
        lose(stable);
        ns.run(command).ok();
        assert_serves(workload, end);
    }
    assert_no_scaffolding(ns);
    let left = json!([workload.get(), ns.list("ReplicaSet", "")]).to_string();
    assert!(!left.contains(&format!(r#""{SAVED}""#)), "{left}");
}

fn replica_set_comes_back(style: &str) {
    let ns = namespace();
    stable_comes_back(&hold(&ns, "Deployment", style), |version| {
        delete_history(&ns, "ReplicaSet", version, "--cascade=background")
    });
}

fn a_deleted_replica_set_comes_back() {
    replica_set_comes_back("Canary");
}

fn a_deleted_replica_set_comes_back_in_place() {
    replica_set_comes_back("InPlace");
}

fn primary_comes_back(kind: &'static str) {
    let ns = namespace();
    stable_comes_back(&hold(&ns, kind, "Primary"), |_| {
        ns.kubectl(&["delete", kind, "web-primary", "--cascade=foreground"]);
    });
}

fn a_deleted_primary_comes_back() {
    primary_comes_back("Deployment");
}

fn a_deleted_primary_daemon_set_comes_back() {
    primary_comes_back("DaemonSet");
}

fn a_revived_old_replica_set_is_no_bypass() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    workload.set_image("v2");
    ns.run("promote web --full").ok();
    delete_history(&ns, "ReplicaSet", "v2", "--cascade=foreground");
    workload.await_pods(&[("v1", 3)]);
    // The list drives a Rollout only if the workload alone shows that there is work.
    let _driver = ns.spawn("watch --drive");
    assert_serves(&workload, "v2");
    ns.run("wait web").ok();
    assert_eq!(ns.status()["reason"], "Completed");
}

fn pods_that_outlive_their_replica_set_are_adopted() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    let load = workload.app.load();
    delete_history(&ns, "ReplicaSet", "v1", "--cascade=orphan");
    ns.run("wait web").ok();
    assert_serves(&workload, "v1");
    load.stop().assert_no_failures();
}

fn a_pruned_replica_set_comes_back_after_a_scale_to_zero() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    ns.patch(
        "Deployment",
        "web",
        &json!({"spec": {"revisionHistoryLimit": 0}}),
    );
    ns.run("pause web").ok();
    workload.set_image("v2");
    scale(&ns, 0);
    wait_for("the ReplicaSet to be pruned", || {
        let sets = ns.list("ReplicaSet", "");
        sets.is_empty().then_some(()).ok_or(String::new())
    });
    let _driver = resident(&ns);
    scale(&ns, 3);
    assert_serves(&workload, "v1");
    ns.run("rollback web").ok();
    assert_eq!(image(&ns), "app:v1");
}

fn a_deleted_controller_revision_is_no_bypass() {
    let ns = namespace();
    let workload = hold(&ns, "StatefulSet", "InPlace");
    for (new, command, end) in [("v2", "rollback web", "v1"), ("v3", "promote web", "v3")] {
        workload.ship(new);
        delete_history(&ns, "ControllerRevision", "v1", "--cascade=background");
        ns.run(command).ok();
        assert_serves(&workload, end);
    }
}

/// As with a workload that version 0.1.0 held, or a template that is too large to be saved.
fn with_no_saved_template_the_ways_forward_stay_open() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    let lose = |version| {
        ns.kubectl(&["annotate", "deploy/web", &format!("{SAVED}-")]);
        delete_history(&ns, "ReplicaSet", version, "--cascade=foreground");
    };
    workload.ship("v2");
    lose("v1");
    ns.run("rollback web").exits(6).says("apply their manifest");
    ns.run("continue web --no-wait").ok();
    ns.run("promote web --full").ok();
    assert_serves(&workload, "v2");

    workload.ship("v3");
    lose("v2");
    ns.run("delete web").ok();
    assert_serves(&workload, "v3");
}

/// From now on, admission adds an annotation to the pod template of these resources.
fn install_webhook(ns: &Namespace, resources: &[&str]) {
    let object = |kind: &str, spec: Value| {
        let version = "admissionregistration.k8s.io/v1beta1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": ns.name()}, "spec": spec})
    };
    let expression = "Object{spec: Object.spec{template: Object.spec.template{metadata: \
        Object.spec.template.metadata{annotations: {'injected': 'true'}}}}}";
    let policy = json!({
        "reinvocationPolicy": "Never",
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name()}},
            "resourceRules": [{"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["CREATE", "UPDATE"], "resources": resources}],
        },
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}],
    });
    let items = [
        object("MutatingAdmissionPolicy", policy),
        object(
            "MutatingAdmissionPolicyBinding",
            json!({"policyName": ns.name()}),
        ),
    ];
    ns.write(
        "policy.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    );
    ns.kubectl(&["create", "-f", "policy.json"]);
    let target = ns.kubectl(&["get", resources[0], "-o=name"]);
    let patch = r#"{"metadata": {"labels": {"tried": "true"}}}"#;
    wait_for("the policy to take effect", || {
        let out = ns.kubectl(&[
            "patch",
            target.trim(),
            "-p",
            patch,
            "--dry-run=server",
            "-o=json",
        ]);
        out.contains("injected").then_some(()).ok_or(out)
    });
}

fn releases_with_a_webhook(resources: &[&str], style: &str) {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", style);
    install_webhook(&ns, resources);
    workload.ship("v2");
    ns.run("rollback web").ok();
    assert_serves(&workload, "v1");
    assert_eq!(ns.status()["phase"], "RolledBack");
    ns.run("retry web --no-wait").ok();
    ns.run("wait web --for gate").ok();
    ns.run("promote web").ok();
    assert_serves(&workload, "v2");
    assert_eq!(ns.status()["reason"], "Completed");
}

fn a_webhook_that_changes_templates_is_no_bypass() {
    releases_with_a_webhook(&["deployments", "replicasets"], "Canary");
}

fn a_webhook_on_replica_sets_alone_is_no_bypass() {
    releases_with_a_webhook(&["replicasets"], "InPlace");
}

/// The hold's own write changes the template, and no write can change it back.
fn a_webhook_on_deployments_alone_blocks_no_rollback() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |_| {});
    install_webhook(&ns, &["deployments"]);
    ns.store(&workload.spec("Canary", true)).ok();
    ns.run("wait web --for gate").ok();
    ns.run("rollback web").ok();
    assert_serves(&workload, "v1");
    ns.run("delete web").ok();
}

fn a_new_default_in_every_template_is_no_change() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    let upgrade = |field: &str| {
        let patch = json!({"spec": {"template": {"spec": {field: false}}}});
        for set in ns.list("ReplicaSet", "") {
            ns.patch(
                "ReplicaSet",
                set["metadata"]["name"].as_str().unwrap(),
                &patch,
            );
        }
        ns.patch("Deployment", "web", &patch);
    };
    upgrade("enableServiceLinks");
    ns.run("wait web").ok();
    ns.run("list").ok().prints("Healthy");
    workload.ship("v2");
    upgrade("shareProcessNamespace");
    ns.run("promote web").ok();
    assert_serves(&workload, "v2");
    events(&ns, "Started", 1);
}

fn select(ns: &Namespace, version: &str) {
    ns.patch(
        "Service",
        "web",
        &json!({"spec": {"selector": {"version": version}}}),
    );
}

/// One apply changes a pod label, and the Service's selector with it.
fn move_selector(workload: &Workload, version: &str) {
    let labels = json!({"spec": {"template": {"metadata": {"labels": {"version": version}}}}});
    workload.ns.patch(workload.kind, "web", &labels);
    workload.set_image(version);
    select(workload.ns, version);
}

fn both_ways_out(kind: &'static str, style: &str, routed: bool) {
    let ns = namespace();
    let workload = hold(&ns, kind, style);
    if !routed {
        let mut spec = workload.spec(style, false);
        spec.as_object_mut().unwrap().remove("steps");
        ns.store(&spec).ok();
    }
    select(&ns, "v1");
    for (new, command, end) in [
        ("v2", "rollback web", "v1"),
        ("v3", "promote web --full", "v3"),
    ] {
        move_selector(&workload, new);
        ns.run("wait web --for gate").exits(6);
        ns.run(command).ok();
        assert_serves(&workload, end);
        assert_eq!(ns.get("Service", "web")["spec"]["selector"]["version"], end);
    }
}

fn a_moved_selector_leaves_both_ways_out() {
    both_ways_out("Deployment", "Canary", true);
}

fn a_moved_selector_leaves_both_ways_out_with_no_router() {
    both_ways_out("Deployment", "BlueGreen", false);
}

fn a_moved_selector_leaves_both_ways_out_in_place() {
    both_ways_out("StatefulSet", "InPlace", true);
}

fn a_moved_selector_leaves_both_ways_out_with_a_primary() {
    both_ways_out("Deployment", "Primary", true);
}

fn a_moved_selector_keeps_the_new_pods_while_only_they_serve() {
    let ns = namespace();
    let workload = hold(&ns, "StatefulSet", "InPlace");
    let mut spec = workload.spec("InPlace", false);
    spec["steps"] = json!([{"replicas": 3}]);
    ns.store(&spec).ok();
    move_selector(&workload, "v2");
    ns.run("wait web --for gate").ok();
    ns.run("rollback web").ok();
    assert_serves(&workload, "v1");
    assert_eq!(
        ns.get("Service", "web")["spec"]["selector"],
        json!({"app": "web"})
    );
}

fn a_moved_selector_blocks_no_late_rollback() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    // An old pod that cannot go keeps the release just past its hand-over.
    let old = workload.app.pods_of("app:v1").pop_first().unwrap();
    let keep = |finalizers| {
        ns.patch(
            "Pod",
            &old,
            &json!({"metadata": {"finalizers": finalizers}}),
        )
    };
    keep(json!(["example.com/keep"]));
    move_selector(&workload, "v2");
    let promote = ns.spawn("promote web --full");
    promote.wait_to_say("has taken over");
    let rollback = ns.spawn("rollback web");
    rollback.wait_to_say("is released again");
    keep(json!([]));
    rollback.finish().ok();
    assert_serves(&workload, "v1");
}

fn a_moved_selector_blocks_no_newer_template() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    move_selector(&workload, "v2");
    ns.run("wait web --for gate").exits(6);
    workload.set_image("v3");
    ns.run("wait web --for gate").exits(6);
    ns.run("promote web --full").ok();
    assert_serves(&workload, "v3");
}

fn a_rollback_mends_a_renamed_target_port() {
    let ns = namespace();
    let workload = hold(&ns, "Deployment", "Canary");
    let rename = |path: &str| json!([{"op": "replace", "path": path, "value": "web"}]);
    ns.patch(
        "Deployment",
        "web",
        &rename("/spec/template/spec/containers/0/ports/0/name"),
    );
    ns.patch("Service", "web", &rename("/spec/ports/0/targetPort"));
    ns.run("rollback web").ok();
    assert_eq!(
        ns.get("Service", "web")["spec"]["ports"][0]["targetPort"],
        "http"
    );
    assert_serves(&workload, "v1");
}
