//! Every built-in kind in every style, through the same course of events, under load.

use ::sandbox::{App, Namespace, wait_for};
use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    a_stateful_set_in_place,
    a_stateful_set_in_place_behind_a_router,
    a_daemon_set_in_place,
    a_deployment_in_place,
    a_deployment_in_place_behind_a_router,
    blue_green_behind_a_router,
    blue_green_with_no_router,
    a_deployment_with_a_primary,
    a_daemon_set_with_a_primary,
    the_in_place_example_releases,
    the_blue_green_example_releases,
    the_primary_example_releases,
];

/// The app `web` as a workload of any kind. The sandbox has three nodes.
pub struct Workload<'a> {
    pub ns: &'a Namespace,
    pub kind: &'static str,
    pub app: App<'a>,
    pub manifests: [Value; 3],
}

impl<'a> Workload<'a> {
    pub fn deploy(ns: &'a Namespace, kind: &'static str, change: impl FnOnce(&mut Value)) -> Self {
        let mut manifests = App::manifests("web", "app:v1", 3);
        manifests[0]["kind"] = json!(kind);
        match kind {
            "DaemonSet" => drop(
                manifests[0]["spec"]
                    .as_object_mut()
                    .unwrap()
                    .remove("replicas"),
            ),
            "StatefulSet" => manifests[0]["spec"]["serviceName"] = json!("peers"),
            _ => {}
        }
        // In place, pods stop while they have traffic, and a gateway on a busy machine takes seconds to hear of it.
        manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] =
            json!([{"name": "DRAIN_SECONDS", "value": "6"}]);
        change(&mut manifests[0]["spec"]);
        ns.gateway();
        for manifest in &manifests {
            ns.apply(manifest);
        }
        let workload = Self {
            ns,
            kind,
            app: App::existing(ns, "web"),
            manifests,
        };
        workload.await_pods(&[("v1", 3)]);
        wait_for("three pods to answer", || {
            Some(workload.app.sample(9))
                .filter(|it| it.pods().len() == 3)
                .ok_or(String::new())
        });
        workload
    }

    pub fn get(&self) -> Value {
        self.ns.get(self.kind, "web")
    }

    pub fn set_image(&self, version: &str) {
        let patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": format!("app:{version}")}]);
        self.ns.patch(self.kind, "web", &patch);
    }

    #[track_caller]
    pub fn ship(&self, version: &str) {
        self.set_image(version);
        self.ns.run("wait web --for gate").ok();
    }

    /// For this kind, with a manual gate at one pod and a third of the traffic.
    pub fn spec(&self, style: &str, routed: bool) -> Value {
        let mut spec = spec(&[30]);
        (spec["workloadRef"]["kind"], spec["style"]) = (json!(self.kind), json!(style));
        if !routed {
            spec["traffic"]["httpRoutes"] = json!([]);
        }
        spec
    }

    /// Waits until these pods, and no others, are there and ready.
    #[track_caller]
    pub fn await_pods(&self, wanted: &[(&str, usize)]) {
        wait_for(&format!("the pods {wanted:?}"), || {
            let pods = self.app.pods();
            let ready = |pod: &Value| {
                pod["status"]["conditions"].as_array().is_some_and(|all| {
                    all.iter()
                        .any(|it| it["type"] == "Ready" && it["status"] == "True")
                })
            };
            let count = |version| {
                pods.iter()
                    .filter(|it| {
                        it["spec"]["containers"][0]["image"] == format!("app:{version}")
                            && ready(it)
                    })
                    .count()
            };
            let exact = wanted.iter().all(|(version, n)| count(version) == *n)
                && pods.len() == wanted.iter().map(|it| it.1).sum::<usize>();
            exact.then_some(()).ok_or_else(|| {
                json!(
                    pods.iter()
                        .map(|it| json!([
                            it["metadata"]["name"],
                            it["spec"]["containers"][0]["image"],
                            ready(it)
                        ]))
                        .collect::<Value>()
                )
                .to_string()
            })
        });
    }
}

/// What a style looks like at its gate, for three replicas and for four.
struct Gate {
    old: [usize; 2],
    new: [usize; 2],
    share: f64,
}

/// A gate, a rollback, a third revision, a scale, a finish, and a `delete` in the middle of the next release.
fn course(workload: &Workload, spec: &Value, gate: &Gate) {
    let Workload { ns, app, kind, .. } = workload;
    let (original, before, load) = (Original::of(ns), workload.get(), app.load());
    ns.store(spec).ok();
    workload.ship("v2");
    workload.await_pods(&[("v1", gate.old[0]), ("v2", gate.new[0])]);
    assert_share(app, "v2", gate.share);
    assert_eq!(
        ns.list(
            "Pod",
            "kubectl-rollouts.io/batch=1,kubectl-rollouts.io/release"
        )
        .len(),
        gate.new[0]
    );
    ns.run("rollback web").ok();
    workload.await_pods(&[("v1", 3)]);

    workload.ship("v3");
    workload.ship("v4");
    workload.await_pods(&[("v1", gate.old[0]), ("v4", gate.new[0])]);
    let replicas = if *kind == "DaemonSet" { 3 } else { 4 };
    if replicas == 4 {
        ns.patch(kind, "web", &json!({"spec": {"replicas": 4}}));
        ns.run("wait web --for gate").ok();
        workload.await_pods(&[("v1", gate.old[1]), ("v4", gate.new[1])]);
    }
    ns.run("promote web").ok();
    workload.await_pods(&[("v4", replicas)]);
    assert_eq!(ns.status()["phase"], "Healthy");

    workload.ship("v5");
    ns.run("delete web").ok();
    workload.await_pods(&[("v4", replicas)]);
    let (after, mut expected) = (workload.get(), before["spec"].clone());
    expected["template"]["spec"]["containers"][0]["image"] = json!("app:v4");
    if replicas == 4 {
        expected["replicas"] = json!(4);
    }
    assert_eq!(
        (&after["spec"], &after["metadata"]["labels"]),
        (&expected, &before["metadata"]["labels"])
    );
    assert_eq!(
        after["metadata"]["annotations"]
            .to_string()
            .matches("kubectl-rollouts.io/")
            .count(),
        1
    );
    original.assert_restored(ns);
    ns.kubectl(&["rollout", "status", &format!("{kind}/web"), "--timeout=30s"]);
    load.stop().assert_no_failures();
}

fn run_course(kind: &'static str, style: &str, routed: bool, gate: Gate) {
    let ns = namespace();
    let workload = Workload::deploy(&ns, kind, |_| {});
    let mut spec = workload.spec(style, routed);
    if style == "BlueGreen" {
        spec.as_object_mut().unwrap().remove("steps");
    }
    course(&workload, &spec, &gate);
}

fn a_stateful_set_in_place() {
    run_course(
        "StatefulSet",
        "InPlace",
        false,
        Gate {
            old: [2, 2],
            new: [1, 2],
            share: 33.3,
        },
    );
}

fn a_stateful_set_in_place_behind_a_router() {
    run_course(
        "StatefulSet",
        "InPlace",
        true,
        Gate {
            old: [2, 2],
            new: [1, 2],
            share: 30.0,
        },
    );
}

fn a_daemon_set_in_place() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "DaemonSet", |spec| {
        spec["template"]["spec"]["containers"][0]["ports"][0]["hostPort"] = json!(18080)
    });
    course(
        &workload,
        &workload.spec("InPlace", false),
        &Gate {
            old: [2; 2],
            new: [1; 2],
            share: 33.3,
        },
    );
}

fn a_deployment_in_place() {
    run_course(
        "Deployment",
        "InPlace",
        false,
        Gate {
            old: [3, 3],
            new: [1, 2],
            share: 25.0,
        },
    );
}

fn a_deployment_in_place_behind_a_router() {
    run_course(
        "Deployment",
        "InPlace",
        true,
        Gate {
            old: [3, 3],
            new: [1, 2],
            share: 30.0,
        },
    );
}

fn blue_green_behind_a_router() {
    run_course(
        "Deployment",
        "BlueGreen",
        true,
        Gate {
            old: [3, 4],
            new: [3, 4],
            share: 0.0,
        },
    );
}

fn blue_green_with_no_router() {
    run_course(
        "Deployment",
        "BlueGreen",
        false,
        Gate {
            old: [3, 4],
            new: [3, 4],
            share: 0.0,
        },
    );
}

fn a_deployment_with_a_primary() {
    run_course(
        "Deployment",
        "Primary",
        true,
        Gate {
            old: [3, 4],
            new: [1, 2],
            share: 30.0,
        },
    );
}

fn a_daemon_set_with_a_primary() {
    run_course(
        "DaemonSet",
        "Primary",
        true,
        Gate {
            old: [3; 2],
            new: [3; 2],
            share: 30.0,
        },
    );
}

fn run_example(kind: &'static str, file: &str) {
    let ns = namespace();
    let workload = Workload::deploy(&ns, kind, |_| {});
    ns.finish(ns.plugin("apply -f").arg(format!(
        "{}/examples/{file}.yaml",
        env!("CARGO_MANIFEST_DIR")
    )))
    .ok();
    workload.ship("v2");
    ns.run("promote web").ok().says("is released");
    workload.await_pods(&[("v2", 3)]);
}

fn the_in_place_example_releases() {
    run_example("StatefulSet", "in-place");
}

fn the_blue_green_example_releases() {
    run_example("Deployment", "blue-green");
}

fn the_primary_example_releases() {
    run_example("Deployment", "primary");
}
