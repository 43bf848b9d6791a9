//! Releases beside Kubernetes' own autoscaler controller. Its readings, and KEDA, are stand-ins.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ::sandbox::{App, Fault, Keda, Namespace, Usage, holds_for, wait_for};
use serde_json::{Value, json};

use crate::{namespace_with_autoscalers as namespace, support::*};

tests![
    memory_scales_nothing_until_it_really_rises,
    idle_cpu_scales_nothing_in_place,
    nor_does_it_when_the_driver_is_slow_to_follow_up_a_drain,
    cpu_scales_a_blue_green_release_that_nobody_drives,
    a_primary_keeps_its_size_as_it_loses_traffic_and_still_grows,
    keda_scales_a_canary_release_to_zero_and_back,
    keda_scales_the_primary_alone,
    a_missing_right_is_a_warning,
    doctor_gives_back_what_a_lost_release_changed,
];

const HPA: &str = "HorizontalPodAutoscaler";
/// Several rounds of the autoscaler.
const A_WHILE: Duration = Duration::from_secs(5);

const MEMORY: Usage = Usage {
    memory: 85,
    idle_cpu: 0,
    busy_cpu: 0,
};

fn cpu(idle_cpu: u32, busy_cpu: u32) -> Usage {
    Usage {
        memory: 1,
        idle_cpu,
        busy_cpu,
    }
}

/// It scales down with no delay, so that a release that misleads it shows at once.
fn hpa(resource: &str) -> Value {
    let target = json!({"type": "Utilization", "averageUtilization": 50});
    json!({
        "apiVersion": "autoscaling/v2",
        "kind": HPA,
        "metadata": {"name": "web"},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
            "minReplicas": 1,
            "maxReplicas": 8,
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
            "metrics": [{"type": "Resource", "resource": {"name": resource, "target": target}}],
        },
    })
}

/// Four pods, whose target in [`hpa`] is 100m of CPU or 100Mi of memory.
fn deploy(ns: &Namespace, usage: Usage) -> App<'_> {
    let mut manifests = App::manifests("web", "app:v1", 4);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({"requests": {"cpu": "200m", "memory": "200Mi"}});
    let app = App::deploy(ns, &manifests);
    ns.set_usage(usage);
    app
}

fn await_reading(ns: &Namespace, name: &str) {
    ns.wait_until(HPA, name, "a reading", |it| {
        it["status"]["currentMetrics"][0]["resource"]["current"].is_object()
    });
}

/// Returns the autoscaler as the user wrote it.
fn autoscale(ns: &Namespace, resource: &str) -> Value {
    ns.apply(&hpa(resource));
    await_reading(ns, "web");
    authored(&ns.get(HPA, "web"))
}

fn size(ns: &Namespace, deployment: &str) -> u64 {
    let replicas = &ns.get("Deployment", deployment)["spec"]["replicas"];
    replicas.as_u64().unwrap()
}

#[track_caller]
fn assert_size_stays(ns: &Namespace, deployment: &str, replicas: u64) {
    holds_for(A_WHILE, &format!("{replicas} replicas"), || {
        let now = size(ns, deployment);
        (now == replicas).then_some(()).ok_or(now.to_string())
    });
}

#[track_caller]
fn await_size(ns: &Namespace, deployment: &str, replicas: u64) {
    let what = format!("{replicas} replicas");
    ns.wait_until("Deployment", deployment, &what, |it| {
        it["spec"]["replicas"] == replicas
    });
}

#[track_caller]
fn await_at_least(ns: &Namespace, deployment: &str, replicas: u64) {
    wait_for(&format!("{replicas} replicas or more"), || {
        let now = size(ns, deployment);
        (now >= replicas).then_some(()).ok_or(now.to_string())
    });
}

#[track_caller]
fn await_pods(app: &App, image: &str, pods: usize) {
    wait_for(&format!("{pods} pods of {image}"), || {
        let found = app.pods_of(image).len();
        (found == pods).then_some(()).ok_or(found.to_string())
    });
}

/// Every change of size leaves an Event, however brief it was.
#[track_caller]
fn assert_never_rescaled(ns: &Namespace) {
    let mut events = ns.list("Event", "");
    events.retain(|it| it["reason"] == "SuccessfulRescale");
    let messages: Vec<&Value> = events.iter().map(|it| &it["message"]).collect();
    assert!(messages.is_empty(), "{messages:?}");
}

fn in_style(style: &str, weights: &[u8]) -> Value {
    let mut spec = spec(weights);
    spec["style"] = json!(style);
    spec
}

fn memory_scales_nothing_until_it_really_rises() {
    let ns = namespace();
    let app = deploy(&ns, MEMORY);
    let original = autoscale(&ns, "memory");
    let mut spec = spec(&[50]);
    spec["keepStable"] = json!("4s");
    ns.store(&spec).ok().says("is adjusted during a release");
    to_gate(&ns, &app, "app:v2");
    assert_size_stays(&ns, "web", 4);
    await_pods(&app, "app:v2", 2);
    ns.run("promote web").ok();
    assert_never_rescaled(&ns);
    assert_eq!(authored(&ns.get(HPA, "web")), original);

    to_gate(&ns, &app, "app:v3");
    let _driver = resident(&ns);
    ns.run("pause web").ok();
    // With 6 pods counted, this is just what the autoscaler's tolerance would hide.
    ns.set_usage(Usage {
        memory: 150,
        ..MEMORY
    });
    await_size(&ns, "web", 8);
    await_pods(&app, "app:v3", 4);
    ns.run("rollback web").ok();
    assert_eq!(authored(&ns.get(HPA, "web")), original);
}

fn idle_cpu_scales_nothing_in_place() {
    let ns = namespace();
    let app = deploy(&ns, cpu(85, 0));
    let original = autoscale(&ns, "cpu");
    ns.store(&in_style("InPlace", &[50])).ok();
    to_gate(&ns, &app, "app:v2");
    assert_eq!(app.pods().len(), 5);
    assert_size_stays(&ns, "web", 4);
    ns.run("promote web").ok();
    assert_eq!(size(&ns, "web"), 4);
    assert_eq!(authored(&ns.get(HPA, "web")), original);
}

/// A ReplicaSet replaces a drained pod at once, and the autoscaler counts both.
fn nor_does_it_when_the_driver_is_slow_to_follow_up_a_drain() {
    let ns = namespace();
    let app = deploy(&ns, cpu(85, 0));
    autoscale(&ns, "cpu");
    ns.store(&in_style("InPlace", &[50])).ok();
    to_gate(&ns, &app, "app:v2");

    let has_drained = AtomicBool::new(false);
    let proxy = ns.proxy(move |request| {
        let is_drain = request.body["metadata"]["labels"]["kubectl-rollouts.io/leaving"] == "web";
        let is_follow_up = request.is_write()
            && ["/horizontalpodautoscalers/", "/replicasets/"]
                .iter()
                .any(|kind| request.path.contains(kind));
        if is_drain {
            has_drained.store(true, Ordering::SeqCst);
        } else if is_follow_up && has_drained.swap(false, Ordering::SeqCst) {
            return Fault::Delay(A_WHILE);
        }
        Fault::Pass
    });
    ns.run_with(proxy.kubeconfig(), "promote web").ok();
    assert_never_rescaled(&ns);
}

fn cpu_scales_a_blue_green_release_that_nobody_drives() {
    let ns = namespace();
    let app = deploy(&ns, cpu(5, 340));
    let original = autoscale(&ns, "cpu");
    ns.store(&in_style("BlueGreen", &[0])).ok();
    to_gate(&ns, &app, "app:v2");
    assert_size_stays(&ns, "web", 4);
    assert_never_rescaled(&ns);

    ns.set_usage(cpu(5, 620));
    await_at_least(&ns, "web", 6);
    ns.run("rollback web").ok();
    assert_eq!(authored(&ns.get(HPA, "web")), original);
}

fn a_primary_keeps_its_size_as_it_loses_traffic_and_still_grows() {
    let ns = namespace();
    let app = deploy(&ns, cpu(5, 340));
    let original = autoscale(&ns, "cpu");
    ns.store(&in_style("Primary", &[50])).ok();
    to_gate(&ns, &app, "app:v2");
    assert_size_stays(&ns, "web-primary", 4);
    assert_never_rescaled(&ns);

    // The primary sees only half of this, and with its own target would not grow.
    ns.set_usage(cpu(5, 640));
    await_at_least(&ns, "web-primary", 6);
    let _driver = resident(&ns);
    await_at_least(&ns, "web", 3);
    ns.run("rollback web").ok();
    ns.run("delete web").ok();
    assert!(size(&ns, "web") >= 6);
    assert_eq!(authored(&ns.get(HPA, "web")), original);
}

fn keda(ns: &Namespace) -> Keda {
    let memory =
        json!({"type": "memory", "metricType": "AverageValue", "metadata": {"value": "100Mi"}});
    let queue = json!({"type": "rabbitmq", "metadata": {"value": "20"}});
    let advanced =
        json!({"horizontalPodAutoscalerConfig": {"behavior": hpa("")["spec"]["behavior"]}});
    let spec = json!({"scaleTargetRef": {"name": "web"}, "advanced": advanced, "maxReplicaCount": 8, "triggers": [queue, memory]});
    let keda = Keda::start(ns, &spec);
    await_reading(ns, "keda-hpa-web");
    keda
}

fn keda_scales_a_canary_release_to_zero_and_back() {
    let ns = namespace();
    let app = deploy(&ns, MEMORY);
    let keda = keda(&ns);
    let original = authored(&ns.get("ScaledObject", "web"));
    ns.store(&spec(&[50])).ok();
    to_gate(&ns, &app, "app:v2");
    assert_size_stays(&ns, "web", 4);

    let _driver = resident(&ns);
    keda.set_active(false);
    await_pods(&app, "app:v2", 0);
    await_pods(&app, "app:v1", 0);
    keda.set_active(true);
    await_pods(&app, "app:v2", 2);
    await_gate(&ns, 1, 50);
    ns.run("promote web").ok();
    assert_eq!(size(&ns, "web"), 4);
    assert_eq!(authored(&ns.get("ScaledObject", "web")), original);
}

fn keda_scales_the_primary_alone() {
    let ns = namespace();
    let app = deploy(&ns, MEMORY);
    let keda = keda(&ns);
    let original = ns.get("ScaledObject", "web");
    ns.store(&in_style("Primary", &[50])).ok();
    assert_size_stays(&ns, "web", 0);
    assert_eq!(size(&ns, "web-primary"), 4);
    keda.set_active(false);
    await_size(&ns, "web-primary", 0);
    keda.set_active(true);
    await_size(&ns, "web-primary", 1);

    to_gate(&ns, &app, "app:v2");
    ns.run("promote web").ok();
    assert_eq!((size(&ns, "web"), size(&ns, "web-primary")), (0, 1));
    ns.run("delete web").ok();
    assert_eq!(
        authored(&ns.get("ScaledObject", "web")),
        authored(&original)
    );
    assert_size_stays(&ns, "web", 1);
}

fn a_missing_right_is_a_warning() {
    let ns = namespace();
    let app = deploy(
        &ns,
        Usage {
            memory: 1,
            ..MEMORY
        },
    );
    let mut manifest = hpa("memory");
    manifest["spec"]["minReplicas"] = json!(4);
    ns.apply(&manifest);
    ns.apply(&crate::budgets::budget(&json!({"minAvailable": 3})));
    // The Role as it was printed before releases changed autoscalers and budgets.
    let role = include_str!("compat/releases/v0.1.0/role.yaml");
    let with_primary = "autoscalers], verbs: [get, list, watch, patch]";
    let role = role.replace(with_primary, "autoscalers], verbs: [list]");
    ns.apply_yaml(&role.replace("shop", ns.name()));
    ns.grant("sam", "Role", "rollouts");
    ns.write("rollout.json", &rollout("web", &spec(&[50])).to_string());
    let sam = ns.kubeconfig_for("sam");
    ns.run_with(&sam, "apply -f rollout.json")
        .ok()
        .says("can make the workload grow or shrink")
        .says("will give a drain room");
    app.set_image("app:v2");
    ns.run_with(&sam, "wait web --for gate").ok();
    ns.run_with(&sam, "promote web").ok();
    await_pods(&app, "app:v2", 4);
}

fn doctor_gives_back_what_a_lost_release_changed() {
    let ns = namespace();
    let app = deploy(&ns, MEMORY);
    let original = autoscale(&ns, "memory");
    let budget = ns.apply(&crate::budgets::budget(&json!({"minAvailable": 3})));
    ns.store(&spec(&[50])).ok();
    to_gate(&ns, &app, "app:v2");
    let changed = |report: Value| -> Vec<Value> {
        let items = report["items"].as_array().unwrap().iter();
        let found = items.filter(|it| it["problem"] == "NeighbourChanged");
        found.map(|it| it["object"].clone()).collect()
    };
    assert_eq!(changed(ns.run("doctor -o json").json()), [""; 0]);

    ns.delete("ConfigMap", "web.rollout");
    let found = changed(ns.run("doctor -o json").exits(6).json());
    assert_eq!(
        found[..2],
        ["horizontalpodautoscaler/web", "poddisruptionbudget/web"]
    );
    assert_eq!(found.len(), 3);
    ns.run("doctor --fix --settle 1s").ok();
    assert_eq!(authored(&ns.get(HPA, "web")), original);
    let budgets: Vec<Value> = ns.list("pdb", "").iter().map(authored).collect();
    assert_eq!(budgets, [authored(&budget)]);
    assert_never_rescaled(&ns);
}
