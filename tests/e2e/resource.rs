//! The Rollout as a custom resource, with no controller, and the guard.

use ::sandbox::{App, wait_for};
use serde_json::{Value, json};

use crate::{resident::*, routing::unrouted, support::*};

tests![
    every_command_works_on_a_resource_with_the_edit_role,
    the_schema_takes_every_example_and_refuses_common_mistakes,
    a_spec_that_is_not_valid_stops_a_release_but_not_its_rollback,
    the_guard_refuses_to_lift_a_hold_or_drop_the_marker,
];

fn every_command_works_on_a_resource_with_the_edit_role() {
    let ns = namespace_with_crd();
    let app = unrouted(&ns, "web", "v1", 2);
    ns.grant("alice", "ClusterRole", "edit");
    ns.grant("bob", "ClusterRole", "view");
    let (editor, viewer) = (ns.kubeconfig_for("alice"), ns.kubeconfig_for("bob"));
    let run = |line: &str| ns.run_with(&editor, line).ok();
    let mut spec =
        json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": [{"replicas": 1}]});

    // The edit role cannot look for routes.
    ns.run("start deploy/web --image app:v2 --steps 50").ok();
    assert_eq!(
        ns.get("Rollout", "web")["status"]["phase"],
        "WaitingForApproval"
    );
    run("promote deploy/web");
    assert_eq!(ns.find("Rollout", "web"), None);

    ns.write("rollout.json", &rollout("web", &spec).to_string());
    run("apply -f rollout.json").prints("created");
    run("apply -f rollout.json").prints("unchanged");
    assert_eq!(
        ns.get("Rollout", "web")["metadata"]["finalizers"],
        Value::Null
    );
    run("restart web");
    run("pause web");
    spec["paused"] = json!(true);
    apply(&ns, "web", &spec).ok();
    run("continue web");
    assert_eq!(ns.get("Rollout", "web")["spec"]["paused"], false);
    run("rollback web");
    run("retry web");
    run("promote web --full");
    run("undo web");
    run("wait web");
    run("plan web").prints("STEP");
    for line in ["status web", "list", "history web"] {
        ns.run_with(&viewer, line)
            .ok()
            .prints(if line == "history web" {
                "RolledBack"
            } else {
                "Healthy"
            });
    }
    let watch = ns.spawn("watch --read-only");
    wait_for("the list", || {
        Some(watch.stdout())
            .filter(|it| it.contains("/web  Healthy"))
            .ok_or_else(|| watch.stderr())
    });
    ns.run("doctor").ok();
    assert_eq!(
        (
            ns.list("ConfigMap", "kubectl-rollouts.io/record").len(),
            app.pods_of("app:v2").len()
        ),
        (0, 2)
    );
    run("delete web");
    assert_eq!(
        (
            ns.find("Rollout", "web"),
            &ns.get("Deployment", "web")["spec"]["paused"]
        ),
        (None, &Value::Null)
    );
}

fn the_schema_takes_every_example_and_refuses_common_mistakes() {
    let ns = namespace_with_crd();
    for example in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap() {
        let path = example.unwrap().path();
        if path.is_file() {
            ns.kubectl(&["create", "--dry-run=server", "-f", path.to_str().unwrap()]);
        }
    }
    let (hook, query) = (
        json!({"url": "http://a"}),
        json!({"url": "http://a", "query": "up"}),
    );
    for (more, complaint) in [
        (json!({"steps": null}), "steps is missing"),
        (
            json!({"steps": [{"weight": "150%"}]}),
            "spec.steps[0].weight",
        ),
        (json!({"steps": [{"weight": 150}]}), "spec.steps[0].weight"),
        (
            json!({"steps": [{"weight": 10, "pause": "soon"}]}),
            "spec.steps[0].pause",
        ),
        (
            json!({"steps": [{"pause": "1m"}]}),
            "needs replicas or a weight",
        ),
        (json!({"steps": [{"wieght": 10}]}), "unknown field"),
        (json!({"style": "Rolling"}), "supported values"),
        (
            json!({"style": "BlueGreen", "traffic": null}),
            "needs traffic.service",
        ),
        (
            json!({"style": "Canary", "workloadRef": {"kind": "StatefulSet"}}),
            "does not fit",
        ),
        (json!({"checks": [{"name": "a"}]}), "exactly one of"),
        (
            json!({"checks": [{"name": "a", "prometheus": query}]}),
            "needs min, max or vsStable",
        ),
        (
            json!({"checks": [{"name": "a", "datadog": {"secretRef": {"name": "dd"}, "max": "1 percent"}}]}),
            "spec.checks[0].datadog.max",
        ),
        (
            json!({"checks": [{"name": "a", "http": {"url": "http://a", "max": "1%"}}]}),
            "with a jsonPath",
        ),
        (
            json!({"checks": [{"name": "a", "webhook": hook}, {"name": "a", "webhook": hook}]}),
            "a name of its own",
        ),
    ] {
        let mut spec = spec(&[10]);
        json_patch::merge(&mut spec, &more);
        apply(&ns, "web", &spec).exits(1).says(complaint);
    }
}

fn a_spec_that_is_not_valid_stops_a_release_but_not_its_rollback() {
    let ns = namespace_with_crd();
    let (good, mut bad) = (spec(&[10, 50]), spec(&[10, 50]));
    bad["steps"][1]["replicas"] = json!(0);
    let (app, original) = held(&ns, 2, &good);
    to_gate(&ns, &app, "app:v2");
    apply(&ns, "web", &bad).ok();
    assert_eq!(ns.status()["reason"], "InvalidSpec");
    ns.run("wait web").exits(6).says("spec.steps[1].replicas");
    assert_eq!(ns.status()["weight"], 10);

    ns.store(&good).ok().prints("configured");
    ns.run("promote web --step 1").ok();
    assert_eq!(ns.status()["weight"], 50);
    apply(&ns, "web", &bad).ok();
    ns.run("rollback web").ok();
    original.assert_restored(&ns);
    assert_eq!(ns.get("Rollout", "web")["spec"]["steps"], bad["steps"]);
}

fn the_guard_refuses_to_lift_a_hold_or_drop_the_marker() {
    let ns = namespace_with_crd();
    install(&ns, "--crd-only --guard");
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let kubectl = |line: &str| ns.finish(ns.command("kubectl").args(line.split(' ')));
    let lift = "patch deploy web --dry-run=server -p {\"spec\":{\"paused\":false}}";
    wait_for("the policy to take effect", || {
        Some(kubectl(lift))
            .filter(|it| it.code == Some(1))
            .ok_or_else(String::new)
    });
    kubectl("rollout resume deploy/web")
        .exits(1)
        .says(&format!("`kubectl rollouts promote web -n {}`", ns.name()));

    to_gate(&ns, &app, "app:v2");
    let [mut deployment, service, _] = App::manifests("web", "app:v2", 2);
    deployment["spec"]["paused"] = json!(true);
    ns.write("deployment.json", &deployment.to_string());
    ns.write("service.json", &service.to_string());
    kubectl("replace -f deployment.json")
        .exits(1)
        .says("would drop the marker")
        .says("`kubectl rollouts rollback web");
    // This is what Helm 4 sends on every upgrade, and a refusal would leave that half applied.
    kubectl("apply --server-side --force-conflicts -f service.json")
        .ok()
        .says("drops the marker")
        .says("`kubectl rollouts wait --for gate web");
    ns.run("wait --for gate web").ok();
    assert_share(&app, "v2", 50.0);
    kubectl("scale deploy/web --replicas=3").ok();
    kubectl("annotate service/web note=fine").ok();
    kubectl("annotate service/web note-").ok();
    ns.run("promote web").ok();
    original.assert_route_restored(&ns);
    kubectl("apply --server-side --force-conflicts -f service.json").ok();

    let [mut set, ..] = App::manifests("db", "app:v1", 1);
    set["kind"] = json!("StatefulSet");
    ns.apply(&set);
    ns.write(
        "db.json",
        &rollout(
            "db",
            &json!({"workloadRef": {"kind": "StatefulSet", "name": "db"}, "steps": []}),
        )
        .to_string(),
    );
    ns.run("apply -f db.json").ok();
    kubectl(
        "patch sts db -p {\"spec\":{\"updateStrategy\":{\"rollingUpdate\":{\"partition\":0}}}}",
    )
    .exits(1)
    .says("would lift the hold");
    kubectl("set image sts/db app=app:v2").ok();
    ns.run("wait db").ok();
    ns.run("delete web").ok();
    kubectl("rollout pause deploy/web").ok();
    kubectl("rollout resume deploy/web").ok();
}
