//! What surrounds a release, for each kind and style: the plan, the rights, the list, the status and `doctor`.

use ::sandbox::{App, Namespace};
use serde_json::{Value, json};

use crate::{namespace, styles::Workload, support::*};

tests![
    the_plan_counts_extra_pods_by_style,
    the_printed_role_covers_a_daemon_set_whose_leaked_pods_are_counted,
    a_driver_of_many_sees_the_config_of_a_primary_change,
    doctor_gives_back_a_stateful_set_at_rest_and_leaves_its_release_alone,
];

fn spec_for(kind: &str, style: &str) -> Value {
    json!({"workloadRef": {"kind": kind, "name": "web"}, "style": style, "steps": [{"replicas": 1}]})
}

fn lose_record(ns: &Namespace) {
    ns.delete("ConfigMap", "web.rollout");
}

/// `--fix` leaves all that it finds as it is, and the way out that it names works.
#[track_caller]
fn follow_the_doctors_advice(ns: &Namespace, spec: &Value, problem: &str, first: impl FnOnce()) {
    let before = versions(ns);
    let report = ns.run("doctor --fix --settle 1s -o json").exits(6).json();
    let found = report["items"].as_array().unwrap();
    assert!(found.iter().any(|it| it["problem"] == problem), "{report}");
    assert!(found.iter().all(|it| it["fixable"] == false), "{report}");
    assert_eq!(versions(ns), before);
    first();
    ns.store(spec).ok();
    ns.run("delete web").ok();
}

fn the_plan_counts_extra_pods_by_style() {
    let ns = namespace();
    let [deployment, ..] = App::manifests("web", "app:v1", 4);
    ns.apply(&deployment);
    for (style, extra, states_the_hold) in [
        ("Canary", 4, false),
        ("InPlace", 1, false),
        ("Primary", 5, true),
    ] {
        ns.write(
            "rollout.json",
            &rollout("web", &spec_for("Deployment", style)).to_string(),
        );
        let plan = &ns.run("plan -f rollout.json -o json").ok().json()["items"][0];
        assert_eq!(plan["peakExtraPods"], extra, "{style}");
        assert_eq!(
            plan["warnings"].to_string().contains("spec.replicas"),
            states_the_hold,
            "{style}"
        );
    }
}

fn the_printed_role_covers_a_daemon_set_whose_leaked_pods_are_counted() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "DaemonSet", |_| {});
    ns.apply_yaml(
        &ns.run(&format!("install --role-only -n {}", ns.name()))
            .ok()
            .stdout,
    );
    ns.grant("alice", "Role", "rollouts");
    let alice = ns.kubeconfig_for("alice");
    let mut spec = spec_for("DaemonSet", "InPlace");
    ns.store(&spec).ok();
    workload.set_image("v2");
    ns.run_with(&alice, "wait web --for gate").ok();
    assert_eq!(ns.status()["leakedPods"], 0);

    ns.delete(
        "Pod",
        App::existing(&ns, "web").pods_of("app:v1").first().unwrap(),
    );
    ns.wait_status("a leaked pod", |it| it["leakedPods"] == 1);
    ns.run("status web")
        .ok()
        .prints("1 pod has the new template ahead of its batch");

    spec["steps"][0]["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    ns.write("rollout.json", &rollout("web", &spec).to_string());
    ns.run_with(&alice, "plan -f rollout.json")
        .exits(1)
        .says("kind: ClusterRole");
}

fn a_driver_of_many_sees_the_config_of_a_primary_change() {
    let ns = namespace();
    let configure = |value: &str| {
        ns.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "data": {"key": value}}));
    };
    configure("b2xkLXZhbHVl");
    let mut manifests = App::manifests("web", "app:v1", 1);
    manifests[0]["spec"]["template"]["spec"]["volumes"] =
        json!([{"name": "key", "secret": {"secretName": "key"}}]);
    let app = App::deploy(&ns, &manifests);
    let mut spec = spec_for("Deployment", "Primary");
    spec["traffic"] = json!({"service": "web", "settle": "1s"});
    ns.store(&spec).ok();
    ns.apply_yaml(
        &ns.run(&format!(
            "install --role-only --with primary,secrets -n {}",
            ns.name()
        ))
        .ok()
        .stdout,
    );
    ns.grant("alice", "Role", "rollouts");

    let mut watch = ns.plugin("watch --drive -o json");
    let driver = Running::start(
        watch.env("KUBECONFIG", ns.kubeconfig_for("alice")),
        ns.dir(),
    );
    ::sandbox::wait_for("the first list", || {
        driver
            .stdout()
            .contains("Healthy")
            .then_some(())
            .ok_or(driver.stdout())
    });
    configure("bmV3LXZhbHVl");
    let gate = ns.wait_status("the gate", |it| it["phase"] == "WaitingForApproval");
    assert_eq!(
        json!([gate["weight"], gate["desiredWeight"]]),
        json!([0, 0])
    );
    ns.run("promote web").ok();
    driver.signal("TERM");
    let said = driver.finish().stdout;
    assert!(
        !said.contains("bmV3LXZhbHVl") && !said.contains("new-value"),
        "{said}"
    );

    lose_record(&ns);
    follow_the_doctors_advice(&ns, &spec, "Primary", || {});
    assert_eq!(ns.find("Deployment", "web-primary"), None);
    assert_eq!(
        ns.get("Service", "web")["spec"]["selector"],
        json!({"app": "web"})
    );
    app.wait_serving();
}

fn doctor_gives_back_a_stateful_set_at_rest_and_leaves_its_release_alone() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |_| {});
    let strategy = || workload.get()["spec"]["updateStrategy"].clone();
    let (spec, original, network) = (
        workload.spec("InPlace", true),
        strategy(),
        Original::of(&ns),
    );
    ns.store(&spec).ok();
    lose_record(&ns);
    ns.run("doctor").exits(6).prints("statefulset/web");
    ns.run("doctor --fix --settle 1s").ok();
    assert_eq!(strategy(), original);

    ns.store(&spec).ok();
    workload.ship("v2");
    lose_record(&ns);
    ns.store(&spec)
        .exits(1)
        .says("the template of its stable pods");
    follow_the_doctors_advice(&ns, &spec, "NarrowedService", || workload.set_image("v1"));
    assert_eq!(strategy(), original);
    network.assert_restored(&ns);
}
