//! Others delete, edit or reset what a release depends on.

use std::sync::atomic::{AtomicU32, Ordering};

use ::sandbox::{Api, App, Fault, Namespace};
use serde_json::{Value, json};

use crate::{namespace, recipes, support::*};

tests![
    what_we_made_is_made_again,
    a_name_that_is_taken_is_never_adopted,
    a_deleted_route_or_service_is_waited_for,
    edits_to_the_route_and_the_service_survive,
    a_rejected_route_stops_the_step_and_not_the_rollback,
    a_tool_that_keeps_resetting_the_route_wins,
    a_tool_that_keeps_resetting_the_service_wins,
    a_write_during_the_clean_up_does_not_stop_it,
    a_replica_set_whose_status_keeps_changing_is_scaled_down,
    helm_meets_no_conflict,
    server_side_apply_meets_no_conflict,
    forced_server_side_apply_changes_nothing_else,
    client_side_apply_mixes_no_templates,
];

fn what_we_made_is_made_again() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    for (round, kind) in ["replicaset", "service"].into_iter().enumerate() {
        ns.kubectl(&["delete", kind, "-l", "kubectl-rollouts.io/rollout=web"]);
        ns.run("wait web --for gate")
            .ok()
            .says("httproute/web is restored")
            .says("0% → 50%");
        events(&ns, "CanaryLost", round + 1);
        assert_share(&app, "v2", 50.0);
    }
    ns.run("promote web").ok();
    original.assert_restored(&ns);
}

fn a_name_that_is_taken_is_never_adopted() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    let theirs = ns.create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web-canary"}, "spec": {"ports": [{"port": 1}]}}));
    app.set_image("app:v2");
    ns.run("wait web")
        .exits(1)
        .says("service/web-canary exists and is not ours");
    let _driver = resident(&ns);
    ns.wait_status("the reason", |it| it["reason"] == "NameTaken");
    assert_eq!(ns.get("Service", "web-canary"), theirs);

    let name = format!("web-{}", ns.status()["revision"].as_str().unwrap());
    let mut set = App::manifests("other", "app:other", 0)[0].clone();
    (set["kind"], set["metadata"]["name"]) = (json!("ReplicaSet"), json!(name));
    ns.create(&set);
    ns.delete("Service", "web-canary");
    ns.wait_status("the second reason", |it| {
        it["message"] == format!("replicaset/{name} exists and is not ours")
    });
    ns.run("rollback web").ok();
    assert_eq!(ns.get("ReplicaSet", &name)["metadata"]["generation"], 1);
}

fn a_deleted_route_or_service_is_waited_for() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let _driver = resident(&ns);
    let [_, service, route] = App::manifests("web", "app:v1", 2);
    for (manifest, reason) in [(route, "RouteMissing"), (service, "ServiceMissing")] {
        ns.delete(manifest["kind"].as_str().unwrap(), "web");
        ns.wait_status(reason, |it| it["reason"] == reason);
        events(&ns, reason, 1);
        ns.apply(&manifest);
        await_gate(&ns, 1, 50);
        assert_share(&app, "v2", 50.0);
    }
    ns.run("rollback web").ok();
    assert_no_scaffolding(&ns);
    original.assert_route_restored(&ns);
}

fn edits_to_the_route_and_the_service_survive() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    let (mut expected, load) = (
        ns.get("HTTPRoute", "web")["spec"]["rules"].clone(),
        app.load(),
    );
    to_gate(&ns, &app, "app:v2");
    let mut rule = expected[0].clone();
    rule["matches"][0]["path"]["value"] = json!("/new");
    let timeouts = json!({"request": "9s"});
    ns.patch("HTTPRoute", "web", &json!([{"op": "add", "path": "/spec/rules/0/timeouts", "value": timeouts}, {"op": "add", "path": "/spec/rules/0", "value": rule}]));
    ns.patch(
        "Service",
        "web",
        &json!([{"op": "add", "path": "/spec/ports/-", "value": {"name": "admin", "port": 81}}]),
    );
    ns.run("wait web --for gate").ok();
    assert_eq!(
        ns.status()["routes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["weight"])
            .collect::<Vec<_>>(),
        [50, 50]
    );
    assert_eq!(
        ns.get("Service", "web-canary")["spec"]["ports"][1]["port"],
        81
    );

    ns.run("promote web").ok();
    expected[0]["timeouts"] = timeouts;
    assert_eq!(
        ns.get("HTTPRoute", "web")["spec"]["rules"],
        json!([rule, expected[0]])
    );
    let service = ns.get("Service", "web");
    assert_eq!(
        json!([
            service["spec"]["selector"],
            service["spec"]["ports"][1]["port"]
        ]),
        json!([{"app": "web"}, 81])
    );
    load.stop().assert_no_failures();
}

fn a_rejected_route_stops_the_step_and_not_the_rollback() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[10, 50]));
    to_gate(&ns, &app, "app:v2");
    let broken = json!({"matches": [{"path": {"value": "/broken"}}], "backendRefs": [{"name": "nowhere", "port": 80}]});
    ns.patch(
        "HTTPRoute",
        "web",
        &json!([{"op": "add", "path": "/spec/rules/-", "value": broken}]),
    );
    ns.run("promote web")
        .exits(6)
        .says("gateway/gateway rejects httproute/web: BackendNotFound");
    let status = ns.status();
    assert_eq!(
        json!([
            status["reason"],
            status["step"],
            status["weight"],
            status["routes"][0]["state"]
        ]),
        json!(["RouteRejected", 1, 10, "Rejected"])
    );
    ns.run("rollback web").ok();
    assert_no_scaffolding(&ns);
    events(&ns, "RouteRejected", 1);
}

fn reset_three_times(ns: &Namespace, which: usize, field: &str) {
    let (app, _) = held(ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(ns, &app, "app:v2");
    ns.write(
        "object.json",
        &App::manifests("web", "app:v1", 2)[which].to_string(),
    );
    let sync = || {
        ns.kubectl(&[
            "apply",
            "--server-side",
            "--force-conflicts",
            "--field-manager=gitops",
            "-f",
            "object.json",
        ])
    };
    for _ in 0..2 {
        sync();
        ns.run("wait web --for gate").ok().says("gitops reset");
        assert_share(&app, "v2", 50.0);
    }
    sync();
    ns.run("wait web")
        .exits(6)
        .says("gitops reset")
        .says(&format!("jsonPointers: [{field}]"));
    assert_eq!(ns.status()["reason"], "RouteContested");
    events(ns, "RouteContested", 1);
    ns.run("continue web").ok();
    assert_share(&app, "v2", 50.0);
    load.stop().assert_no_failures();
}

fn a_tool_that_keeps_resetting_the_route_wins() {
    reset_three_times(&namespace(), 2, "/spec/rules");
}

fn a_tool_that_keeps_resetting_the_service_wins() {
    reset_three_times(&namespace(), 1, "/spec/selector");
}

fn a_write_during_the_clean_up_does_not_stop_it() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("rollback web --no-wait").ok();
    let patch = |object: &str, patch: Value| {
        ns.kubectl(&[
            "patch",
            object,
            "--field-manager=other-tool",
            "--type=merge",
            "-p",
            &patch.to_string(),
        ])
    };
    patch(
        "deploy/web",
        json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 3}}}}),
    );
    patch(
        "service/web",
        json!({"spec": {"selector": {"kubectl-rollouts.io/stable": null}}}),
    );
    ns.run("rollback web")
        .ok()
        .says("other-tool reset service/web");
    assert_no_scaffolding(&ns);
    assert_eq!(
        ns.get("Deployment", "web")["spec"]["strategy"]["rollingUpdate"]["maxSurge"],
        3
    );
}

fn a_replica_set_whose_status_keeps_changing_is_scaled_down() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let (api, tries) = (Api::clone(&ns), AtomicU32::new(0));
    let proxy = ns.proxy(move |it| {
        if it.method == "PATCH" && it.body["spec"]["replicas"] == 0 {
            let name = it.path.rsplit('/').next().unwrap();
            let count = tries.fetch_add(1, Ordering::Relaxed);
            // The first time, as another driver's fence would.
            if count == 0 {
                let label = json!({"metadata": {"labels": {"changed": "yes"}}});
                api.patch("ReplicaSet", name, &label);
            }
            let condition = json!({"type": format!("Try{count}"), "status": "True"});
            let status = json!({"status": {"conditions": [condition]}});
            api.patch("ReplicaSet", &format!("{name}/status"), &status);
        }
        Fault::Pass
    });
    ns.run_with(proxy.kubeconfig(), "rollback web").ok();
    let second_tries = proxy.requests().into_iter().filter(|it| it.body.is_array());
    let codes: Vec<_> = second_tries.map(|it| it.code).collect();
    assert_eq!(codes, [Some(422), Some(200)]);
}

/// `deploy` applies the whole app with an image, and must succeed at every point.
fn meets_no_conflict(ns: &Namespace, deploy: impl Fn(&str)) {
    ns.gateway();
    deploy("app:v1");
    let app = App::existing(ns, "web");
    app.wait_serving();
    let (route, load) = (ns.get("HTTPRoute", "web")["spec"].clone(), app.load());
    ns.store(&spec(&[50])).ok();
    deploy("app:v1");
    assert_eq!(ns.status()["reason"], "Held");

    deploy("app:v2");
    ns.run("wait web --for gate").ok();
    deploy("app:v2");
    ns.run("wait web --for gate").ok();
    assert_share(&app, "v2", 50.0);
    ns.run("promote web").ok();
    deploy("app:v2");
    assert_eq!(ns.status()["phase"], "Healthy");

    deploy("app:v3");
    ns.run("wait web --for gate").ok();
    ns.run("rollback web").ok();
    deploy("app:v3");
    ns.run("wait web").exits(3);
    deploy("app:v2");
    ns.run("wait web").ok();

    ns.run("delete web").ok();
    deploy("app:v4");
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=60s"]);
    assert_eq!(ns.get("HTTPRoute", "web")["spec"], route);
    assert_no_scaffolding(ns);
    load.stop().assert_no_failures();
}

fn helm_meets_no_conflict() {
    let ns = namespace();
    recipes::write_chart(&ns, 2);
    meets_no_conflict(&ns, |image| {
        drop(ns.helm(&[
            "upgrade",
            "--install",
            "web",
            "./chart",
            "--set",
            &format!("image={image}"),
        ]))
    });
}

/// Each version has a variable of its own, which a mix of two templates would show.
fn kubectl_apply(flags: &[&str]) {
    let ns = namespace();
    meets_no_conflict(&ns, |image| {
        let mut manifests = App::manifests("web", image, 2);
        let env = json!([{"name": image.replace(':', "_"), "value": "1"}]);
        manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] = env.clone();
        ns.write(
            "app.json",
            &json!({"apiVersion": "v1", "kind": "List", "items": manifests}).to_string(),
        );
        ns.kubectl(&[&["apply", "-f", "app.json"], flags].concat());
        assert_eq!(
            ns.get("Deployment", "web")["spec"]["template"]["spec"]["containers"][0]["env"],
            env
        );
    });
}

fn server_side_apply_meets_no_conflict() {
    kubectl_apply(&["--server-side"]);
}

fn forced_server_side_apply_changes_nothing_else() {
    kubectl_apply(&["--server-side", "--force-conflicts"]);
}

fn client_side_apply_mixes_no_templates() {
    kubectl_apply(&[]);
}
