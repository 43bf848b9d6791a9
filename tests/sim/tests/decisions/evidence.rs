//! What is read live before each decision, and which waits for the network overlap.

use kubectl_rollouts::internals::{
    api::Stage,
    engine::{Evidence, evidence},
    model::Kind,
};
use serde_json::json;
use sim::Example;

use super::{at_gate, at_rest, at_stage, roll_back, rows::canary, spec};

/// What the next decision that starts like this rests on.
#[track_caller]
fn read_before(example: &mut Example, start: &str) -> String {
    loop {
        let (seen, memory) = (example.read(), example.memory.clone());
        let decision = example.decide();
        example.memory = memory;
        let line = example.step().expect("the engine has come to rest");
        if line.starts_with(start) {
            let Evidence::Objects(queries) = evidence(&seen.record, &seen.snapshot, &decision)
            else {
                return "everything".to_owned();
            };
            let mut kinds: Vec<&str> = queries.iter().map(|it| it.kind.name).collect();
            kinds.sort();
            kinds.dedup();
            return kinds.join(" ");
        }
    }
}

#[test]
fn each_move_of_a_canary_reads_what_it_trusts() {
    let mut example = at_rest(canary());
    example.set_image("app:v2");
    let to_the_gate = [
        ("save Progressing Started", "ConfigMap Deployment"),
        ("create service/web-canary", ""),
        ("patch service/web +stable", "EndpointSlice"),
        (
            "patch replicaset/v2 replicas=1",
            "ConfigMap Deployment Service",
        ),
        ("patch httproute/web", "ConfigMap Deployment EndpointSlice"),
        ("save WaitingForApproval", "EndpointSlice"),
    ];
    let to_the_end = [
        ("save Promoting StepPassed", "ConfigMap HTTPRoute Pod"),
        (
            "save Promoting Committed",
            "ConfigMap Deployment EndpointSlice HTTPRoute Pod",
        ),
        ("patch service/web +release", "EndpointSlice HTTPRoute Pod"),
        ("patch httproute/web web=1", "Deployment EndpointSlice Pod"),
        ("patch deployment/web -stable", "Service"),
        (
            "patch replicaset/v2 +app",
            "Deployment EndpointSlice HTTPRoute Pod Service",
        ),
        ("delete service/web-canary", "HTTPRoute"),
        (
            "save Healthy Completed",
            "Deployment EndpointSlice HTTPRoute",
        ),
    ];
    for (decision, expected) in to_the_gate {
        assert_eq!(read_before(&mut example, decision), expected, "{decision}");
    }
    example.approve();
    for (decision, expected) in to_the_end {
        assert_eq!(read_before(&mut example, decision), expected, "{decision}");
    }
}

#[test]
fn a_rollback_and_a_release_in_place_read_everything() {
    let mut example = at_gate(canary());
    roll_back(&mut example);
    assert_eq!(read_before(&mut example, "patch httproute"), "everything");

    let mut example = at_rest(spec("Deployment", "InPlace"));
    example.set_image("app:v2");
    assert_eq!(read_before(&mut example, "patch httproute"), "everything");
}

/// Whether the network settles between the switch of the Service and the return of the route.
fn settles_before_restoring(change: impl FnOnce(&mut Example)) -> bool {
    let mut example = at_stage(canary(), Stage::Commit);
    change(&mut example);
    let decided = example.run();
    let first = |line: &str| decided.iter().position(|it| it.starts_with(line)).unwrap();
    let between = first("patch service/web +release")..first("patch httproute/web web=1");
    decided[between].contains(&"wait Settling".to_owned())
}

#[test]
fn the_route_returns_at_once_only_if_the_old_pods_could_take_its_requests() {
    assert!(!settles_before_restoring(|_| {}));
    assert!(settles_before_restoring(|it| {
        let conditions = json!([{"type": "Ready", "status": "False"}]);
        it.set_pod_status("app:v1", json!({"conditions": conditions}));
    }));
}

#[test]
fn the_route_of_a_cloud_waits_for_the_switch_to_settle() {
    assert!(settles_before_restoring(|it| {
        let route = it.read().snapshot;
        let mut status = route.get(Kind::HTTP_ROUTE, "web").unwrap()["status"].clone();
        status["parents"][0]["controllerName"] = json!("networking.gke.io/gateway");
        it.patch(Kind::HTTP_ROUTE, json!({"status": status}));
    }));
}
