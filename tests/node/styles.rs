//! Every style, rolled back and then released with users' defaults, while no request fails.

use sandbox::{Traffic, wait_for};
use serde_json::{Value, json};

use crate::{namespace, support::*, web::Web};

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
