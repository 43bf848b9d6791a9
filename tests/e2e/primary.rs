//! What is particular to the Primary style: config, autoscalers, and what carries over.

use ::sandbox::{App, Namespace};
use serde_json::{Value, json};

use crate::{namespace, styles::Workload, support::*};

tests![
    two_workloads_that_share_config_each_keep_what_they_run_well_on,
    a_rotated_secret_is_released_unless_it_is_ignored,
    metadata_ports_and_the_autoscaler_follow_the_primary,
    the_primary_outlives_its_record_and_applies_meet_no_conflict,
    a_workload_that_serves_by_itself_again_is_not_parked_without_a_primary,
    what_cannot_run_twice_on_a_node_is_refused,
];

fn put(ns: &Namespace, kind: &str, name: &str, content: Value) {
    let mut object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
    json_patch::merge(&mut object, &content);
    ns.apply(&object);
}

fn spec_for(name: &str) -> Value {
    json!({"workloadRef": {"kind": "Deployment", "name": name}, "style": "Primary", "steps": [{"replicas": 1}]})
}

fn deploy(ns: &Namespace, name: &str, pod: Value, spec: &Value) {
    let mut manifest = App::manifests(name, "app:v1", 1)[0].clone();
    json_patch::merge(&mut manifest["spec"]["template"]["spec"], &pod);
    ns.apply(&manifest);
    ns.write("rollout.json", &rollout(name, spec).to_string());
    ns.run("apply -f rollout.json").ok();
}

/// The object behind one of a Deployment's volumes.
fn mounted(ns: &Namespace, deployment: &str, volume: usize) -> Value {
    let volume = &ns.get("Deployment", deployment)["spec"]["template"]["spec"]["volumes"][volume];
    match volume["configMap"]["name"].as_str() {
        Some(name) => ns.get("ConfigMap", name),
        None => ns.get("Secret", volume["secret"]["secretName"].as_str().unwrap()),
    }
}

fn two_workloads_that_share_config_each_keep_what_they_run_well_on() {
    let ns = namespace();
    put(
        &ns,
        "ConfigMap",
        "shared",
        json!({"binaryData": {"blob": "b2xk"}}),
    );
    for name in ["web", "api"] {
        deploy(
            &ns,
            name,
            json!({"volumes": [{"name": "config", "configMap": {"name": "shared"}}]}),
            &spec_for(name),
        );
    }
    put(
        &ns,
        "ConfigMap",
        "shared",
        json!({"binaryData": {"blob": "bmV3"}}),
    );
    assert_eq!(ns.status()["phase"], "Pending");
    for (name, verdict) in [("web", "promote"), ("api", "rollback")] {
        ns.run(&format!("wait {name} --for gate"))
            .ok()
            .says("waits for approval");
        ns.run(&format!("{verdict} {name}")).ok();
    }
    let blob = |deployment| mounted(&ns, deployment, 0)["binaryData"]["blob"].clone();
    assert_eq!([blob("web-primary"), blob("api-primary")], ["bmV3", "b2xk"]);
    assert_eq!(mounted(&ns, "web-primary", 0)["immutable"], true);
    assert_eq!(ns.list("ConfigMap", "kubectl-rollouts.io/rollout").len(), 2);
    ns.run("wait api").exits(3);

    // Given back, each still runs on its own.
    for name in ["web", "api"] {
        ns.run(&format!("delete {name}")).ok();
    }
    assert_eq!([blob("web"), blob("api")], ["bmV3", "b2xk"]);
    assert_eq!(mounted(&ns, "web", 0)["metadata"]["name"], "shared");
    assert_eq!(
        (
            ns.list("ConfigMap", "kubectl-rollouts.io/rollout").len(),
            ns.list("Deployment", "").len()
        ),
        (0, 2)
    );
}

fn a_rotated_secret_is_released_unless_it_is_ignored() {
    let ns = namespace();
    let rotate = |name: &str, value: &str| {
        let track = (name != "annotated").to_string();
        put(
            &ns,
            "Secret",
            name,
            json!({"metadata": {"annotations": {"kubectl-rollouts.io/track": track}}, "data": {"key": value}}),
        );
    };
    let names = ["tracked", "ignored", "annotated"];
    names.iter().for_each(|name| rotate(name, "b2xkLXZhbHVl"));
    let mut spec = spec_for("web");
    spec["primary"] = json!({"ignoreConfig": ["secret/ignored"]});
    deploy(
        &ns,
        "web",
        json!({"volumes": names.map(|name| json!({"name": name, "secret": {"secretName": name}}))}),
        &spec,
    );

    names[1..]
        .iter()
        .for_each(|name| rotate(name, "bmV3LXZhbHVl"));
    // The revision's salt does not go with the Secret.
    ns.delete("Secret", "tracked");
    rotate("tracked", "b2xkLXZhbHVl");
    assert_eq!(ns.status()["phase"], "Healthy");
    rotate("tracked", "bmV3LXZhbHVl");
    let served = || {
        [0, 1, 2].map(|volume| mounted(&ns, "web-primary", volume)["data"]["key"] == "bmV3LXZhbHVl")
    };
    assert_eq!(served(), [false, true, true]);
    let log = ns.run("promote web --full").ok().stderr;
    assert_eq!(served(), [true; 3]);
    let told = json!([
        log,
        ns.status(),
        ns.get("ConfigMap", "web.rollout"),
        ns.list("Event", "")
    ])
    .to_string();
    assert!(!told.contains("LXZhbHVl") && !told.contains("new-value"));
}

fn metadata_ports_and_the_autoscaler_follow_the_primary() {
    let ns = namespace();
    let mut manifest = App::manifests("web", "app:v1", 2)[0].clone();
    manifest["metadata"]["labels"] = json!({"app.kubernetes.io/part-of": "shop", "private": "yes"});
    manifest["metadata"]["annotations"] =
        json!({"example.com/owner": "shop", "meta.helm.sh/release-name": "web"});
    manifest["spec"]["selector"] =
        json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "www"]}]});
    manifest["spec"]["template"]["spec"]["containers"][0]["ports"] =
        json!([{"name": "http", "containerPort": 8080}, {"containerPort": 9090}]);
    ns.apply(&manifest);
    ns.kubectl(&["autoscale", "deploy/web", "--min=2", "--max=3"]);
    let mut spec = spec_for("web");
    spec["traffic"] = json!({"service": "web", "settle": "1s"});
    spec["primary"] = json!({"copyLabels": ["app.kubernetes.io/"], "portDiscovery": true});
    ns.store(&spec).ok();

    let metadata = ns.get("Deployment", "web-primary")["metadata"].clone();
    assert_eq!(
        metadata["labels"],
        json!({"app.kubernetes.io/part-of": "shop", "kubectl-rollouts.io/rollout": "web"})
    );
    assert_eq!(
        json!([
            metadata["annotations"]["example.com/owner"],
            metadata["annotations"]["meta.helm.sh/release-name"]
        ]),
        json!(["shop", null])
    );
    let target =
        || ns.get("HorizontalPodAutoscaler", "web")["spec"]["scaleTargetRef"]["name"].clone();
    assert_eq!(target(), "web-primary");

    ns.patch("Deployment", "web", &json!({"spec": {"minReadySeconds": 1, "revisionHistoryLimit": 3, "strategy": {"rollingUpdate": {"maxSurge": 2}}}}));
    ns.run("start deploy/web --image app=app:v2").ok();
    for service in ["web", "web-canary"] {
        assert_eq!(
            ns.get("Service", service)["spec"]["ports"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| &it["port"])
                .collect::<Vec<_>>(),
            [8080, 9090]
        );
    }
    ns.run("promote web").ok();
    let primary = ns.get("Deployment", "web-primary")["spec"].clone();
    assert_eq!(
        json!([
            primary["minReadySeconds"],
            primary["revisionHistoryLimit"],
            primary["strategy"]["rollingUpdate"]["maxSurge"]
        ]),
        json!([1, 3, 2])
    );
    ns.run("delete web").ok();
    assert_eq!(
        (
            target(),
            ns.get("Service", "web")["spec"]["selector"].clone()
        ),
        (json!("web"), json!({"app": "web"}))
    );
}

fn the_primary_outlives_its_record_and_applies_meet_no_conflict() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |_| {});
    let (original, load, spec) = (
        Original::of(&ns),
        workload.app.load(),
        workload.spec("Primary", true),
    );
    ns.store(&spec).ok();
    let serving = workload.app.pods_of("app:v1");
    // The same manifests again, with `replicas` in them.
    ns.write(
        "app.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": workload.manifests}).to_string(),
    );
    ns.kubectl(&[
        "apply",
        "--server-side",
        "--field-manager=sandbox",
        "-f",
        "app.json",
    ]);
    ns.run("wait web").ok();
    workload.await_pods(&[("v1", 3)]);

    ns.delete("ConfigMap", "web.rollout");
    ns.run("doctor --fix");
    assert_eq!(workload.app.pods_of("app:v1"), serving);
    ns.store(&spec).ok();
    assert_eq!(workload.app.pods_of("app:v1"), serving);
    ns.run("delete web").ok();
    workload.await_pods(&[("v1", 3)]);
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_workload_that_serves_by_itself_again_is_not_parked_without_a_primary() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "Deployment", |_| {});
    ns.store(&workload.spec("Primary", true)).ok();
    // As a driver leaves it that is killed just before the end of a disabling.
    let freed = json!({"metadata": {"labels": {"kubectl-rollouts.io/size": null}}, "spec": {"paused": null, "replicas": 3}});
    ns.patch("Deployment", "web", &freed);
    ns.patch(
        "Service",
        "web",
        &json!({"spec": {"selector": {"kubectl-rollouts.io/primary": null}}}),
    );
    workload.await_pods(&[("v1", 6)]);
    ns.delete("Deployment", "web-primary");
    workload.await_pods(&[("v1", 3)]);

    let load = workload.app.load();
    ns.run("wait web").ok();
    assert_eq!(
        ns.get("Deployment", "web-primary")["status"]["availableReplicas"],
        3
    );
    assert_eq!(workload.get()["spec"]["replicas"], 0);
    workload.await_pods(&[("v1", 3)]);
    load.stop().assert_no_failures();
}

fn what_cannot_run_twice_on_a_node_is_refused() {
    let ns = namespace();
    let nowhere = json!({"nodeSelector": {"nowhere": "true"}});
    for (change, reason) in [
        (
            json!({"template": {"spec": {"hostNetwork": true}}}),
            "uses hostNetwork",
        ),
        (
            json!({"template": {"spec": {"containers": [{"name": "app", "image": "app:v1", "ports": [{"containerPort": 1, "hostPort": 1}]}]}}}),
            "uses a hostPort",
        ),
        (
            json!({"updateStrategy": {"type": "OnDelete"}}),
            "has the strategy OnDelete",
        ),
    ] {
        let mut set = App::manifests("web", "app:v1", 0)[0].clone();
        json_patch::merge(
            &mut set,
            &json!({"kind": "DaemonSet", "spec": {"replicas": null, "template": {"spec": nowhere}}}),
        );
        json_patch::merge(&mut set["spec"], &change);
        ns.apply(&set);
        ns.store(
            &json!({"workloadRef": {"kind": "DaemonSet", "name": "web"}, "style": "Primary", "steps": []}),
        )
        .exits(1)
        .says(reason);
    }
    assert_eq!(
        (
            ns.list("DaemonSet", "").len(),
            ns.list("ConfigMap", "kubectl-rollouts.io/record").len()
        ),
        (1, 0)
    );
}
