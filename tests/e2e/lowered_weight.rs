//! A weight that a person has lowered is never raised but by `continue`.

use ::sandbox::{App, Namespace};
use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    a_patched_weight_stays_until_continue,
    a_canary_that_is_patched_out_of_the_route_stays_out,
    a_tools_reset_is_not_put_back_while_paused,
];

const BACKENDS: &str = "/spec/rules/0/backendRefs";

fn patch_by_hand(ns: &Namespace, patch: &Value) {
    let patch = patch.to_string();
    ns.kubectl(&["patch", "httproute/web", "--type=json", "-p", &patch]);
}

fn a_patched_weight_stays_until_continue() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let weight = |index: usize, value: u8| json!({"op": "replace", "path": format!("{BACKENDS}/{index}/weight"), "value": value});
    patch_by_hand(&ns, &json!([weight(0, 95), weight(1, 5)]));

    ns.run("pause web").ok();
    ns.run("wait web")
        .exits(6)
        .says("kubectl-patch took traffic from the canary on httproute/web");
    let status = ns.status();
    assert_eq!(
        json!([status["reason"], status["weight"]]),
        json!(["WeightLowered", 5])
    );

    ns.run("continue web").ok();
    assert_eq!(ns.status()["weight"], 50);

    // An approval is no leave to raise it either.
    patch_by_hand(&ns, &json!([weight(0, 100), weight(1, 0)]));
    ns.run("promote web").exits(6).says("took traffic");
    assert_eq!(ns.status()["weight"], 0);
    ns.run("rollback web").ok();
    let backends = ns.get("HTTPRoute", "web").pointer(BACKENDS).cloned();
    assert!(!json!(backends).to_string().contains("web-canary"));
    assert_no_scaffolding(&ns);
}

fn a_canary_that_is_patched_out_of_the_route_stays_out() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let canary = format!("{BACKENDS}/1");
    patch_by_hand(&ns, &json!([{"op": "remove", "path": canary}]));
    ns.run("wait web").exits(6).says("took traffic");
    assert_eq!(ns.status()["weight"], 0);
    ns.run("continue web").ok();
    assert_eq!(ns.status()["weight"], 50);
}

fn a_tools_reset_is_not_put_back_while_paused() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("pause web").ok();
    ns.apply(&App::manifests("web", "app:v1", 1)[2]);
    ns.run("wait web --for gate").exits(6);
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["weight"]]),
        json!(["Paused", 0])
    );
    ns.run("continue web").ok().says("reset httproute/web");
    assert_eq!(ns.status()["weight"], 50);
}
