//! A release beside an autoscaler whose readings lag behind the pods.

use kubectl_rollouts::internals::{
    api::{Reason, Record},
    model::{Kind, marks},
};
use serde_json::{Value, json};
use sim::Example;

use super::{at_rest, roll_back, spec};

/// One gate at half of the traffic, and an autoscaler with a target of 50%.
fn autoscaled(style: &str, resource: &str, reading: u32) -> Example {
    let mut spec = spec("Deployment", style);
    spec["steps"] = json!([{"weight": "50%", "replicas": "100%"}]);
    with_autoscaler(spec, resource, reading)
}

fn with_autoscaler(spec: Value, resource: &str, reading: u32) -> Example {
    let name = if spec["style"] == "Primary" {
        "web-primary"
    } else {
        "web"
    };
    let mut example = at_rest(spec);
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
    let metric = &example.get(Kind::AUTOSCALER)["spec"]["metrics"][0];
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

fn has_weight(record: &Record) -> bool {
    let release = record.status.advancing();
    release.is_some_and(|it| it.routed.weight.get() > 0)
}

/// The target at the gate, where the load is spread over twice the pods.
fn target_at_gate(example: &mut Example) -> u64 {
    example.run_until(has_weight);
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

#[test]
fn a_gate_waits_on_after_a_reading_of_only_half_of_the_new_pods() {
    for (reading, waits) in [(30, true), (24, false)] {
        let mut example = autoscaled("Canary", "cpu", 45);
        example.set_image("app:v2");
        example.run_until(has_weight);
        read(&mut example, "cpu", reading);
        let began = example.now().tick;
        example.run();
        assert_eq!((example.now().tick - began).as_secs() >= 50, waits);
    }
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

/// Kubernetes does all that it can after each write, as it does when the driver is slow or dead.
fn assert_target_allows_for_every_pod(example: &mut Example) {
    while let Some(decision) = example.step() {
        example.run_cluster();
        let pods = example.pods();
        let counted = pods.iter().filter(|(_, labels)| labels["app"] == "web");
        let (counted, target) = (counted.count() as u64, target(example));
        assert!(
            counted * 50 <= target * 4,
            "{counted} pods and a target of {target}% after: {decision}"
        );
    }
}

#[test]
fn the_target_rises_before_a_drained_pod_is_replaced() {
    let go_on: [fn(&mut Example); 2] = [Example::approve, roll_back];
    for (style, go_on) in ["InPlace", "Canary"]
        .iter()
        .flat_map(|it| go_on.map(|f| (it, f)))
    {
        let mut spec = spec("Deployment", style);
        spec["steps"] = json!([{"weight": "50%"}]);
        let mut example = with_autoscaler(spec, "memory", 30);
        example.set_image("app:v2");
        assert_target_allows_for_every_pod(&mut example);
        go_on(&mut example);
        assert_target_allows_for_every_pod(&mut example);
        assert_eq!((example.pods().len(), target(&example)), (4, 50));
    }
}
