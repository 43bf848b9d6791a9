//! A release beside an autoscaler whose readings lag behind the pods.

use kubectl_rollouts::internals::{
    api::Reason,
    model::{Kind, marks},
};
use serde_json::json;
use sim::Example;

use super::{at_rest, roll_back, spec};

/// One gate at half of the traffic, and an autoscaler with a target of 50%.
fn autoscaled(style: &str, resource: &str, reading: u32) -> Example {
    let mut spec = spec("Deployment", style);
    spec["steps"] = json!([{"weight": "50%", "replicas": "100%"}]);
    let mut example = at_rest(spec);
    let name = if style == "Primary" {
        "web-primary"
    } else {
        "web"
    };
    let target = json!({"name": resource, "target": {"averageUtilization": 50}});
    let autoscaler = json!({
        "metadata": {"name": "web"},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
            "maxReplicas": 8,
            "metrics": [{"resource": target}],
        },
    });
    example.create(Kind::AUTOSCALER, autoscaler);
    read(&mut example, resource, reading);
    example
}

fn read(example: &mut Example, resource: &str, reading: u32) {
    let current = json!({"name": resource, "current": {"averageUtilization": reading}});
    let status = json!({"currentMetrics": [{"resource": current}]});
    example.patch(Kind::AUTOSCALER, json!({"status": status}));
}

fn target(example: &Example) -> u64 {
    let seen = example.read();
    let metric = &seen.snapshot.get(Kind::AUTOSCALER, "web").unwrap()["spec"]["metrics"][0];
    metric["resource"]["target"]["averageUtilization"]
        .as_u64()
        .unwrap()
}

/// Releases `image`. The autoscaler reads 45% once 30 s have passed, unless new pods came first.
/// Returns how many seconds it took to start them.
fn start_pods(example: &mut Example, image: &str, resource: &str) -> u64 {
    let began = example.now().tick;
    example.set_image(image);
    while example.pods().iter().all(|(it, _)| it != image) {
        example.step().expect("the release has come to rest");
        if (example.now().tick - began).as_secs() >= 30 {
            read(example, resource, 45);
        }
    }
    (example.now().tick - began).as_secs()
}

/// The target at the gate, where the load is spread over twice the pods.
fn target_at_gate(example: &mut Example) -> u64 {
    example.run_until(|it| {
        it.status
            .advancing()
            .is_some_and(|it| it.routed.weight.get() > 0)
    });
    read(example, "cpu", 24);
    example.run();
    assert_eq!(example.record.status.reason, Reason::WaitingForApproval);
    target(example)
}

#[test]
fn a_reading_from_a_primarys_takeover_is_not_taken_for_the_usual_one() {
    let mut example = autoscaled("Primary", "cpu", 24);
    start_pods(&mut example, "app:v2", "cpu");
    assert_eq!(target_at_gate(&mut example), 29);
}

fn after_a_rollback(resource: &str) -> Example {
    let mut example = autoscaled("Canary", resource, 24);
    example.set_image("app:v2");
    example.run();
    roll_back(&mut example);
    example.run();
    example
}

#[test]
fn nor_is_a_reading_from_the_last_release() {
    let mut example = after_a_rollback("cpu");
    assert!(start_pods(&mut example, "app:v3", "cpu") >= 60);
    assert_eq!(target_at_gate(&mut example), 58);
}

#[test]
fn nor_one_from_the_last_release_of_an_earlier_rollout() {
    let mut example = autoscaled("Canary", "cpu", 24);
    let note = json!({"ended": example.now().wall}).to_string();
    example.patch_workload(json!({"metadata": {"annotations": {(marks::LAST_RELEASE): note}}}));
    assert!(start_pods(&mut example, "app:v2", "cpu") >= 60);
}

#[test]
fn a_release_waits_for_no_reading_that_it_does_not_need() {
    let first = autoscaled("Canary", "cpu", 45);
    let mut later = after_a_rollback("cpu");
    later.skip(60);
    let examples = [
        (first, "cpu"),
        (later, "cpu"),
        (after_a_rollback("memory"), "memory"),
    ];
    for (mut example, resource) in examples {
        assert!(start_pods(&mut example, "app:v3", resource) < 30);
    }
}
