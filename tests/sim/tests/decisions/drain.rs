//! How pods leave their Services before they are stopped, and what a canary that loses pods gets.

use kubectl_rollouts::internals::{
    api::{Phase, Reason, Stage},
    model::{Kind, marks},
};
use serde_json::{Value, json};
use sim::Example;

use super::{at_gate, at_rest, at_stage, roll_back, rows::*, spec};

/// It names no Service.
fn unrouted(kind: &str, style: &str) -> Value {
    let mut spec = spec(kind, style);
    spec["traffic"] = Value::Null;
    spec["steps"] = json!([{"replicas": 1}]);
    spec
}

fn named(spec: Value) -> Value {
    json!({"metadata": {"name": "other"}, "spec": spec})
}

/// The decisions that label, evict or delete an old pod, on the way to the gate.
fn removals(kind: &str, prepare: impl FnOnce(&mut Example)) -> Vec<String> {
    let mut example = at_rest(unrouted(kind, "InPlace"));
    prepare(&mut example);
    example.set_image("app:v2");
    let mut decided = example.run();
    assert_eq!(example.record.status.phase, Phase::WaitingForApproval);
    decided.retain(|line| line.contains("pod/v1"));
    decided
}

#[test]
fn a_label_that_something_else_depends_on_stays() {
    let drained = ["patch pod/v1 -app +leaving", "delete pod/v1"];
    let web = json!({"matchLabels": {"app": "web"}});
    let with_policy = |spec: Value| {
        removals("DaemonSet", |it| {
            it.create(Kind::NETWORK_POLICY, named(spec))
        })
    };
    assert_eq!(with_policy(json!({"podSelector": {}})), drained);
    assert_eq!(with_policy(json!({"podSelector": web})), ["evict pod/v1"]);
    let for_peers = json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": web}]}]});
    assert_eq!(with_policy(for_peers), ["evict pod/v1"]);
    let unreadable = removals("DaemonSet", |it| it.unreadable = vec![Kind::NETWORK_POLICY]);
    assert_eq!(unreadable, ["evict pod/v1"]);

    assert_eq!(removals("StatefulSet", |_| {}), drained);
    let peers =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "web"}});
    assert!(removals("StatefulSet", |it| it.create(Kind::SERVICE, named(peers))).is_empty());
}

#[test]
fn a_pod_that_no_service_selects_is_stopped_at_once() {
    let removed = removals("DaemonSet", |it| it.delete(Kind::SERVICE, "web"));
    assert_eq!(removed, ["evict pod/v1"]);
}

#[test]
fn a_node_gets_no_second_pod_that_would_share_the_hosts_network() {
    let on_host = json!({"spec": {"template": {"spec": {"hostNetwork": true}}}});
    assert_eq!(
        removals("DaemonSet", |it| it.patch_workload(on_host)),
        ["evict pod/v1"]
    );
}

#[test]
fn the_last_pod_of_a_service_is_not_taken_out_early() {
    let removed = removals("StatefulSet", |it| {
        it.patch_workload(json!({"spec": {"replicas": 1}}));
        it.run_cluster();
    });
    assert!(removed.is_empty(), "{removed:?}");
}

/// A StatefulSet whose highest pod has left the Service, and has not settled.
fn while_a_pod_settles() -> Example {
    let mut example = at_rest(unrouted("StatefulSet", "InPlace"));
    example.set_image("app:v2");
    while example
        .step()
        .is_some_and(|line| !line.contains("statefulset/web +leaving"))
    {}
    example
}

#[test]
fn a_pod_that_is_not_to_go_after_all_gets_its_labels_back() {
    for change in [pause, roll_back] {
        let mut example = while_a_pod_settles();
        change(&mut example);
        let decided = example.run();
        let of_pods: Vec<_> = decided.iter().filter(|it| it.contains("pod/")).collect();
        assert_eq!(of_pods, ["patch pod/v1 +app -leaving"]);
        assert!(decided.contains(&"patch statefulset/web -leaving".to_owned()));
    }
}

#[test]
fn a_drained_pod_comes_back_if_another_is_lost_as_the_partition_is_lowered() {
    let mut example = while_a_pod_settles();
    while example.step().is_some_and(|it| !it.contains("partition")) {}
    example.delete(Kind::POD, "web-0");
    example.patch_workload(json!({"status": {"observedGeneration": 99}}));
    assert_eq!(example.step().unwrap(), "patch pod/v1 +app -leaving");
}

#[test]
fn a_leaving_pod_whose_ordinal_is_scaled_away_is_stopped() {
    let mut example = while_a_pod_settles();
    example.patch_workload(json!({"spec": {"replicas": 3}}));
    example.run();
    assert_eq!(example.record.status.phase, Phase::WaitingForApproval);
    assert_eq!(example.pods().len(), 3);
}

#[test]
fn a_stateful_sets_leaving_label_comes_off_at_rest_if_that_was_refused_before() {
    let mut example = at_rest(unrouted("StatefulSet", "InPlace"));
    example.patch_workload(json!({"metadata": {"labels": {marks::LEAVING: "web"}}}));
    let unlabels = "patch statefulset/web -leaving".to_owned();
    example.unpatchable = vec![Kind::STATEFUL_SET];
    assert_eq!(example.step().as_ref(), Some(&unlabels));
    example.unpatchable.clear();
    assert!(example.run().contains(&unlabels));
}

#[test]
fn a_leaving_pod_comes_back_when_its_service_has_no_other() {
    let mut example = at_gate(unrouted("Deployment", "Canary"));
    roll_back(&mut example);
    while example
        .step()
        .is_some_and(|line| !line.contains("+leaving"))
    {}
    let conditions = json!([{"type": "Ready", "status": "False"}]);
    example.set_pod_status("app:v1", json!({"conditions": conditions}));
    let decided = example.run_for(1);
    let rejoins = format!("patch pod/v2 +app -leaving +{}", marks::POD_TEMPLATE_HASH);
    assert!(decided.contains(&rejoins), "{decided:#?}");
}

#[test]
fn a_switch_back_to_old_pods_that_were_being_drained_waits_for_the_endpoints_controller() {
    let mut spec = spec("Deployment", "BlueGreen");
    spec["traffic"] = json!({"service": "web"});
    spec["steps"] = json!([{"replicas": "100%"}]);
    let mut example = at_stage(spec, Stage::Commit);
    example.create(Kind::SERVICE, named(json!({"selector": {"app": "web"}})));
    while example
        .step()
        .is_some_and(|line| !line.contains("+leaving"))
    {}
    roll_back(&mut example);
    let decided = example.run();
    let first = |part: &str| decided.iter().position(|it| it.contains(part)).unwrap();
    let between = &decided[..first("service/web -release +stable")];
    assert!(
        between.contains(&"wait Settling".to_owned()),
        "{decided:#?}"
    );
}

fn budget(example: &mut Example, name: &str, status: Value) {
    let spec = json!({"selector": {}});
    let budget = json!({"metadata": {"name": name}, "spec": spec, "status": status});
    example.create(Kind::DISRUPTION_BUDGET, budget);
}

#[test]
fn a_pod_leaves_only_if_its_budget_allows_it() {
    let mut example = at_rest(unrouted("DaemonSet", "InPlace"));
    budget(&mut example, "web", json!({"disruptionsAllowed": 0}));
    example.set_image("app:v2");
    example.run_until(|record| record.status.reason == Reason::DisruptionBudget);
    assert_eq!(example.run_for(1), ["wait DisruptionBudget"]);
}

#[test]
fn a_canary_that_is_told_to_stop_loses_its_weight_before_anything_else_is_written() {
    let rows: &[Row] = &[(
        "its only pod is evicted during a takeover",
        |it| {
            take_over(it);
            lift_hold(it);
            it.stop_a_pod("app:v2");
        },
        &["patch httproute/web +epoch web=1"],
    )];
    check(|| at_gate(canary()), rows);
}

#[test]
fn a_canary_that_loses_some_pods_keeps_the_weight_of_the_others() {
    let mut spec = canary();
    spec["steps"] = json!([{"weight": "75%"}]);
    let mut example = at_gate(spec);
    example.stop_a_pod("app:v2");
    let mut decided = example.run();
    decided.retain(|line| line.contains("httproute"));
    let expected = ["web=50 web-canary=50", "web=25 web-canary=75"];
    assert_eq!(
        decided,
        expected.map(|it| format!("patch httproute/web {it}"))
    );
    assert_eq!(example.record.status.release.unwrap().resets, 0);
}

#[test]
fn a_service_for_peers_counts_even_if_the_rollout_names_another() {
    let mut spec = unrouted("DaemonSet", "InPlace");
    spec["traffic"] = json!({"service": "web"});
    let mut example = at_rest(spec);
    let peers =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "web"}});
    example.create(Kind::SERVICE, named(peers));
    example.set_image("app:v2");
    let mut decided = example.run();
    decided.retain(|line| line.contains("pod/v1"));
    assert_eq!(decided, ["evict pod/v1"]);
}

#[test]
fn pods_that_may_not_be_changed_hold_up_no_rollback() {
    let mut example = at_gate(unrouted("Deployment", "InPlace"));
    example.unpatchable = vec![Kind::POD];
    take_over(&mut example);
    roll_back(&mut example);
    let decided = example.run_for(12);
    let restores =
        |line: &String| line.starts_with("patch deployment/web") && line.contains("app:v1");
    assert!(decided.iter().any(restores), "{decided:#?}");
}

#[test]
fn a_listed_service_of_another_workload_is_never_written() {
    let mut spec = canary();
    spec["traffic"]["otherServices"] = json!(["other"]);
    let mut example = at_rest(spec);
    let selector = json!({"app": "api", marks::RELEASE: "1234abcd"});
    example.create(Kind::SERVICE, named(json!({"selector": selector})));
    take_over(&mut example);
    let decided = example.run();
    assert!(
        decided.iter().all(|it| !it.contains("service/other")),
        "{decided:#?}"
    );
}
