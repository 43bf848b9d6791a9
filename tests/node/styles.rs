//! Every style, rolled back and then released with users' defaults, while no request fails.

use sandbox::{App, Traffic, wait_for};
use serde_json::{Value, json};

use crate::{
    namespace,
    support::*,
    web::{Web, probe},
};

tests![
    primary,
    primary_for_a_daemon_set,
    a_stateful_set_in_place_behind_a_router,
    a_stateful_set_in_place,
    a_deployment_in_place_behind_a_router,
    a_deployment_in_place,
    canary_behind_a_router,
    canary_with_no_router,
    blue_green_behind_a_router,
    blue_green_as_a_service_switch,
    a_daemon_set_in_place,
];

/// Who answers on one way in while the release waits at its gate.
const OLD: &[&str] = &["v1"];
const BOTH: &[&str] = &["v1", "v2"];

/// One manual gate, unless the style is BlueGreen and has its own.
fn plan(style: &str, routed: bool) -> Value {
    let mut plan = json!({"style": style});
    if style != "BlueGreen" {
        plan["steps"] = json!([{"weight": "30%"}]);
    }
    if !routed {
        plan["traffic"] = json!({"httpRoutes": null});
    }
    plan
}

#[track_caller]
fn await_versions(traffic: &Traffic, wanted: &[&str]) {
    wait_for(&format!("answers from {wanted:?}"), || {
        let report = traffic.sample(30);
        let matches = report.versions().keys().eq(wanted);
        matches.then_some(()).ok_or(report.to_string())
    });
}

/// `at_gate` is for the gateway and then the cluster IP.
fn roll_back_then_release(kind: &'static str, pods: usize, plan: &Value, at_gate: [&[&str]; 2]) {
    let ns = namespace();
    let web = Web::deploy(&ns, kind, pods);
    if kind == "DaemonSet" {
        // Without a surge, Kubernetes stops the node's one pod before it starts the next.
        let surge = json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
        ns.patch(kind, "web", &json!({"spec": {"updateStrategy": surge}}));
    }
    let load = web.load();
    web.hold(plan);

    web.ship("v2");
    ns.run("wait web --for gate").ok();
    await_versions(&web.gateway, at_gate[0]);
    await_versions(&web.cluster_ip, at_gate[1]);
    ns.run("rollback web").ok();
    web.await_only("v1", pods);

    web.ship("v3");
    ns.run("wait web --for gate").ok();
    ns.run("promote web").ok();
    web.await_only("v3", pods);
    assert_eq!(ns.status()["phase"], "Healthy");
    load.assert_no_failures();
}

fn canary_behind_a_router() {
    roll_back_then_release("Deployment", 2, &plan("Canary", true), [BOTH, OLD]);
}

fn canary_with_no_router() {
    roll_back_then_release("Deployment", 2, &plan("Canary", false), [BOTH, BOTH]);
}

fn blue_green_behind_a_router() {
    roll_back_then_release("Deployment", 2, &plan("BlueGreen", true), [OLD, OLD]);
}

fn blue_green_as_a_service_switch() {
    roll_back_then_release("Deployment", 2, &plan("BlueGreen", false), [OLD, OLD]);
}

fn a_deployment_in_place() {
    roll_back_then_release("Deployment", 3, &plan("InPlace", false), [BOTH, BOTH]);
}

fn a_deployment_in_place_behind_a_router() {
    roll_back_then_release("Deployment", 3, &plan("InPlace", true), [BOTH, OLD]);
}

fn a_stateful_set_in_place() {
    roll_back_then_release("StatefulSet", 3, &plan("InPlace", false), [BOTH, BOTH]);
}

fn a_stateful_set_in_place_behind_a_router() {
    roll_back_then_release("StatefulSet", 3, &plan("InPlace", true), [BOTH, OLD]);
}

fn primary() {
    roll_back_then_release("Deployment", 2, &plan("Primary", true), [BOTH, OLD]);
}

fn primary_for_a_daemon_set() {
    roll_back_then_release("DaemonSet", 1, &plan("Primary", true), [BOTH, OLD]);
}

/// The one node's pod is the whole batch. A Deployment serves for the pods of other nodes.
fn a_daemon_set_in_place() {
    let ns = namespace();
    let web = Web::deploy(&ns, "DaemonSet", 1);
    let [mut others, ..] = App::manifests("others", "app:other", 1);
    let labels = json!({"app": "web", "role": "other"});
    others["spec"]["selector"]["matchLabels"] = labels.clone();
    let template = &mut others["spec"]["template"];
    template["metadata"]["labels"] = labels;
    template["spec"]["containers"][0]["readinessProbe"] = probe("/ready");
    ns.apply(&others);
    let await_version = |version| {
        await_versions(&web.gateway, &["other", version]);
        await_versions(&web.cluster_ip, &["other", version]);
    };
    await_version("v1");
    let load = web.load();
    web.hold(&plan("InPlace", false));

    for (version, verdict, outcome) in [("v2", "rollback", "v1"), ("v3", "promote", "v3")] {
        web.ship(version);
        ns.run("wait web --for gate").ok();
        await_version(version);
        ns.run(&format!("{verdict} web")).ok();
        await_version(outcome);
    }
    assert_eq!(ns.status()["phase"], "Healthy");
    load.assert_no_failures();
}
