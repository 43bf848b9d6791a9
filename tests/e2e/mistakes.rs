//! What is wrong gets one clear message, and nothing is changed.

use ::sandbox::{App, Namespace};
use serde_json::json;

use crate::{namespace, support::*};

tests![
    a_missing_kubeconfig_or_server_is_named,
    a_missing_workload_service_or_route_is_named,
    a_route_that_goes_missing_at_rest_stops_the_next_release,
    a_rollout_may_be_stored_before_its_workload,
    a_damaged_or_newer_record_is_left_alone,
];

#[track_caller]
fn refused(ns: &Namespace, run: impl FnOnce() -> Ran, code: i32, message: &str) {
    let before = versions(ns);
    let ran = run().exits(code).says(message);
    assert_eq!(
        (ran.stderr.matches("error:").count(), &*ran.stdout),
        (1, ""),
        "{}",
        ran.stderr
    );
    assert_eq!(versions(ns), before);
}

fn a_missing_kubeconfig_or_server_is_named() {
    let ns = namespace();
    for line in [
        "status web",
        "list",
        "watch web",
        "rollback web",
        "start deploy/web --image app=app:v2",
    ] {
        refused(
            &ns,
            || {
                ns.finish(
                    ns.plugin(line)
                        .env_remove("KUBECONFIG")
                        .env_remove("KUBERNETES_SERVICE_HOST"),
                )
            },
            1,
            "no kubeconfig found",
        );
        // Nothing can listen on port 0.
        refused(
            &ns,
            || ns.run(&format!("{line} --server https://127.0.0.1:0")),
            1,
            "cannot reach the API server at https://127.0.0.1:0",
        );
    }
    refused(
        &ns,
        || ns.run("list --context nope"),
        1,
        "no context \"nope\"",
    );
    refused(
        &ns,
        || ns.run("list --token wrong"),
        1,
        "does not accept the credentials",
    );
    let broken = ns.write(
        "broken",
        "users: [{name: a, user: {token: hunter2}\nclusters: 3\n",
    );
    assert!(
        !ns.run_with(&broken, "list")
            .exits(1)
            .says("cannot read the kubeconfig")
            .stderr
            .contains("hunter2")
    );

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!(
        "list --request-timeout 1 --server https://{}",
        silent.local_addr().unwrap()
    );
    refused(&ns, || ns.run(&line), 1, "did not answer within 1s");
}

fn a_missing_workload_service_or_route_is_named() {
    let ns = namespace();
    ns.app(1);
    let mut elsewhere = App::manifests("other", "app:v1", 1)[2].clone();
    elsewhere["spec"]["hostnames"] = json!(["other.test"]);
    ns.apply(&elsewhere);
    let start = |flags: &str| ns.run(&format!("start deploy/web --image app=app:v2 {flags}"));
    refused(
        &ns,
        || ns.run("start deploy/nope --image app=app:v2"),
        1,
        "deployment/nope does not exist",
    );
    refused(
        &ns,
        || ns.run("promote nope"),
        1,
        "there is no Rollout \"nope\"",
    );
    refused(
        &ns,
        || start("--service nope"),
        1,
        "service/nope does not exist",
    );
    refused(
        &ns,
        || start("--route httproute/nope"),
        1,
        "httproute/nope does not exist",
    );
    refused(
        &ns,
        || start("--route httproute/other"),
        1,
        "httproute/other has no rule that sends traffic to service/web",
    );
    refused(
        &ns,
        || start("--image nope=app:v2"),
        2,
        "has no container \"nope\"",
    );
    refused(&ns, || start("--steps 10,150"), 2, "not a whole percentage");

    for (field, value, message) in [
        ("service", json!("nope"), "service/nope does not exist"),
        (
            "httpRoutes",
            json!(["web", "nope"]),
            "httproute/nope does not exist",
        ),
        (
            "httpRoutes",
            json!(["other"]),
            "has no rule that sends traffic",
        ),
    ] {
        let mut spec = spec(&[10]);
        spec["traffic"][field] = value;
        refused(&ns, || ns.store(&spec), 1, message);
    }
    refused(&ns, || ns.store(&spec(&[101])), 2, "rollout.json");
    refused(&ns, || ns.run("apply -f nope.yaml"), 2, "nope.yaml");
}

fn a_route_that_goes_missing_at_rest_stops_the_next_release() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[10]));
    ns.delete("HTTPRoute", "web");
    app.set_image("app:v2");
    refused(
        &ns,
        || ns.run("wait web"),
        1,
        "httproute/web does not exist",
    );
    assert_eq!(app.pods().len(), 1);
}

fn a_rollout_may_be_stored_before_its_workload() {
    let ns = namespace();
    ns.store(&spec(&[10]))
        .ok()
        .says("deployment/web does not exist");
    assert_eq!(ns.status()["phase"], "Initial");
    ns.run("wait web")
        .exits(1)
        .says("deployment/web does not exist");
    let app = ns.app(2);
    ns.run("wait web").ok();
    to_gate(&ns, &app, "app:v2");
    assert_eq!(ns.status()["weight"], 10);
}

fn a_damaged_or_newer_record_is_left_alone() {
    let ns = namespace();
    held(&ns, 1, &spec(&[10]));
    ns.patch(
        "ConfigMap",
        "web.rollout",
        &json!({"data": {"format": "99"}}),
    );
    refused(
        &ns,
        || ns.run("delete web"),
        1,
        "written by a newer kubectl-rollouts",
    );
    refused(
        &ns,
        || ns.store(&spec(&[20])),
        1,
        "written by a newer kubectl-rollouts",
    );
    let mut hostile = spec(&[10]);
    hostile["traffic"]["service"] = json!("../secrets/token");
    ns.patch(
        "ConfigMap",
        "web.rollout",
        &json!({"data": {"format": "1", "spec": hostile.to_string()}}),
    );
    refused(
        &ns,
        || ns.run("wait web"),
        1,
        "is damaged: spec.traffic.service",
    );
    ns.run("list").exits(1).says("is damaged");
}
