//! What is particular to replacing pods where they stand, and to one switch.

use ::sandbox::wait_for;
use serde_json::{Value, json};

use crate::{namespace, styles::Workload, support::*};

tests![
    a_stateful_set_honours_its_ordinals_its_budget_and_min_ready_seconds,
    a_stuck_new_pod_blocks_no_rollback,
    an_unready_pod_blocks_no_rollback_when_lost_pods_come_back_new,
    a_batch_of_all_pods_leaves_no_weight_and_can_be_rolled_back,
    a_deployment_that_can_only_shrink_to_zero_loses_its_weight_first,
    a_daemon_set_takes_its_batch_from_selected_nodes_and_shows_leaks,
    a_node_that_is_down_is_left_out,
    what_cannot_be_gated_or_narrowed_is_refused,
    blue_green_keeps_the_old_pods_for_an_instant_rollback,
];

fn a_stateful_set_honours_its_ordinals_its_budget_and_min_ready_seconds() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |spec| {
        (spec["ordinals"], spec["minReadySeconds"]) = (json!({"start": 5}), json!(2));
        spec["podManagementPolicy"] = json!("Parallel");
        spec["updateStrategy"] =
            json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 1}});
    });
    let strategy = workload.get()["spec"]["updateStrategy"].clone();
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}});
    ns.apply(&json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": budget}));
    let mut spec = workload.spec("InPlace", false);
    spec["steps"] = json!([{"replicas": 2}]);
    ns.store(&spec).ok().says("updateStrategy");
    workload.set_image("v2");
    let driver = ns.spawn("wait web --for gate");
    driver.wait_to_say("poddisruptionbudget/web allows no pod");
    workload.await_pods(&[("v1", 3)]);
    ns.patch(
        "PodDisruptionBudget",
        "web",
        &json!({"spec": {"maxUnavailable": 1}}),
    );
    driver.finish().ok();

    assert_eq!(
        workload
            .app
            .pods_of("app:v2")
            .into_iter()
            .collect::<Vec<_>>(),
        ["web-6", "web-7"]
    );
    let seconds = |time: &Value| {
        chrono::DateTime::parse_from_rfc3339(time.as_str().unwrap())
            .unwrap()
            .timestamp()
    };
    let [first, second] = ["web-7", "web-6"].map(|it| ns.get("Pod", it));
    let ready = first["status"]["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["type"] == "Ready")
        .unwrap();
    assert!(
        seconds(&second["metadata"]["creationTimestamp"])
            >= seconds(&ready["lastTransitionTime"]) + 2
    );
    assert_eq!(
        workload.get()["spec"]["updateStrategy"]["rollingUpdate"]["partition"],
        i32::MAX
    );
    ns.run("delete web").ok();
    assert_eq!(workload.get()["spec"]["updateStrategy"], strategy);
}

fn a_stuck_new_pod_blocks_no_rollback() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |spec| {
        spec["template"]["spec"]["containers"][0]["envFrom"] =
            json!([{"configMapRef": {"name": "settings"}}])
    });
    let mut spec = workload.spec("InPlace", false);
    ns.store(&spec).ok();
    workload.set_image("v2-neverready");
    let driver = ns.spawn("wait web");
    wait_for("the new pod", || {
        workload
            .app
            .pods_of("app:v2-neverready")
            .pop_first()
            .ok_or(String::new())
    });
    spec["progressDeadline"] = json!("1s");
    ns.store(&spec);
    // A StatefulSet is not rolled back without a person.
    driver.finish().exits(6);
    spec["progressDeadline"] = json!("10m");
    ns.store(&spec);
    ns.run("rollback web")
        .ok()
        .says("these stay as they are: configmap/settings");
    workload.await_pods(&[("v1", 3)]);
}

fn an_unready_pod_blocks_no_rollback_when_lost_pods_come_back_new() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |_| {});
    ns.store(&workload.spec("InPlace", false)).ok();
    workload.set_image("v2-neverready");
    let driver = ns.spawn("wait web");
    let await_new_pod = || {
        wait_for("a new pod", || {
            workload
                .app
                .pods_of("app:v2-neverready")
                .pop_first()
                .ok_or(String::new())
        })
    };
    await_new_pod();
    // With no pods, the controller takes the live template for the current one.
    ns.patch("StatefulSet", "web", &json!({"spec": {"replicas": 0}}));
    wait_for("the pods to be gone", || {
        let status = &workload.get()["status"];
        let gone = status["replicas"] == 0 && status["currentRevision"] == status["updateRevision"];
        gone.then_some(()).ok_or(status.to_string())
    });
    ns.patch("StatefulSet", "web", &json!({"spec": {"replicas": 3}}));
    assert_eq!(await_new_pod(), "web-0");
    ns.run("rollback web").ok();
    driver.finish().exits(3);
    workload.await_pods(&[("v1", 3)]);
}

fn a_deployment_that_can_only_shrink_to_zero_loses_its_weight_first() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |spec| {
        spec["strategy"] = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}})
    });
    let (original, load) = (Original::of(&ns), workload.app.load());
    let mut spec = workload.spec("InPlace", true);
    spec["steps"] = json!([{"replicas": 2, "weight": "80%"}]);
    ns.store(&spec).ok();
    workload.ship("v2");
    // A third of the traffic would otherwise stay with the one new pod that is left.
    let rollback = ns.run("rollback web").ok();
    assert!(!rollback.stderr.contains("33%"), "{}", rollback.stderr);

    ns.run("retry web").ok();
    spec["steps"] = json!([{"replicas": 1, "weight": "20%"}]);
    ns.store(&spec).ok();
    ns.run("wait web --for gate")
        .ok()
        .says("httproute/web is restored")
        .says("0% → 20%");
    workload.await_pods(&[("v1", 2), ("v2", 1)]);
    ns.run("rollback web").ok();
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_batch_of_all_pods_leaves_no_weight_and_can_be_rolled_back() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |_| {});
    let (original, load) = (Original::of(&ns), workload.app.load());
    let mut spec = workload.spec("InPlace", true);
    spec["steps"] = json!([{"replicas": 2, "weight": "80%"}, {"replicas": "100%"}]);
    ns.store(&spec).ok();
    workload.ship("v2");
    // One stable pod cannot take all traffic, so it gets it back in two parts.
    ns.run("rollback web").ok().says("80% → 33%");
    ns.run("retry web").ok();
    ns.run("promote web").ok();
    workload.await_pods(&[("v2", 3)]);
    original.assert_route_restored(&ns);
    ns.run("rollback web").ok();
    workload.await_pods(&[("v1", 3)]);
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn node_of(pod: &Value) -> String {
    pod["spec"]["nodeName"].as_str().unwrap().to_owned()
}

fn a_daemon_set_takes_its_batch_from_selected_nodes_and_shows_leaks() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "DaemonSet", |_| {});
    let mut pods = workload.app.pods();
    pods.sort_by_key(node_of);
    let mut spec = workload.spec("InPlace", false);
    spec["steps"] = json!([{"nodeSelector": {"kubernetes.io/hostname": node_of(&pods[2])}}]);
    ns.store(&spec).ok();
    workload.ship("v2");
    let new: Vec<String> = ns
        .list("Pod", "kubectl-rollouts.io/batch=1")
        .iter()
        .map(node_of)
        .collect();
    assert_eq!(new, [node_of(&pods[2])]);

    ns.delete("Pod", pods[0]["metadata"]["name"].as_str().unwrap());
    workload.await_pods(&[("v1", 1), ("v2", 2)]);
    assert_eq!(ns.status()["leakedPods"], 1);
    ns.run("rollback web").ok();
    workload.await_pods(&[("v1", 3)]);
}

fn a_node_that_is_down_is_left_out() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "DaemonSet", |_| {});
    let lost = workload.app.pods().remove(0);
    let name = lost["metadata"]["name"].as_str().unwrap();
    // What the node controller writes when a kubelet falls silent.
    ns.patch(
        "Pod",
        &format!("{name}/status"),
        &json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
    );
    ns.store(&workload.spec("InPlace", false)).ok();
    workload.ship("v2");
    assert_eq!(ns.status()["leftOutNodes"], json!([node_of(&lost)]));
    ns.run("promote web").ok();
    assert_eq!(
        (
            workload.app.pods_of("app:v2").len(),
            workload.app.pods_of("app:v1").pop_first().as_deref()
        ),
        (2, Some(name))
    );

    ns.patch(
        "Pod",
        &format!("{name}/status"),
        &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
    );
    ns.run("wait web").ok();
    workload.await_pods(&[("v2", 3)]);
}

fn what_cannot_be_gated_or_narrowed_is_refused() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |spec| {
        spec["strategy"] = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}})
    });
    let mut spec = workload.spec("InPlace", false);
    spec["steps"] = json!([{"replicas": 3}]);
    ns.store(&spec).exits(1).says("cannot be gated");
    ns.patch(
        "Deployment",
        "web",
        &json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}),
    );
    ns.store(&workload.spec("InPlace", false))
        .exits(1)
        .says("Recreate");

    let mut set = ::sandbox::App::manifests("web", "app:v1", 0)[0].clone();
    (set["kind"], set["spec"]["serviceName"]) = (json!("StatefulSet"), json!("web"));
    ns.apply(&set);
    ns.run("start sts/web --image app=app:v2")
        .exits(1)
        .says("must never be narrowed");
    ns.run("start sts/web --image app=app:v2 --style BlueGreen")
        .exits(2)
        .says("does not fit a StatefulSet");
    assert_eq!(ns.list("ConfigMap", "kubectl-rollouts.io/record").len(), 0);
}

fn blue_green_keeps_the_old_pods_for_an_instant_rollback() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |_| {});
    let (original, old, load) = (
        Original::of(&ns),
        workload.app.pods_of("app:v1"),
        workload.app.load(),
    );
    let mut spec = workload.spec("BlueGreen", false);
    (spec["steps"], spec["keepStable"]) = (json!([]), json!("10m"));
    ns.store(&spec).ok();
    workload.set_image("v2");
    let driver = ns.spawn("wait web");
    driver.wait_to_say("the old pods stay for 10m");
    assert_share(&workload.app, "v2", 100.0);
    ns.run("rollback web --no-wait").ok();
    assert_share(&workload.app, "v1", 100.0);
    driver.finish().exits(3);
    assert_eq!(workload.app.pods_of("app:v1"), old);
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}
