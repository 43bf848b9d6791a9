//! The resident controller, always under exactly the rights that `install` prints.

use std::time::Duration;

use ::sandbox::{Cluster, holds_for, wait_for};
use serde_json::{Value, json};

use crate::{resident::*, routing::unrouted, support::*};

tests![
    kubectl_alone_runs_a_release_to_its_end,
    a_replica_that_is_killed_is_replaced_and_no_request_fails,
    a_command_follows_the_controller_but_its_rollback_acts_at_once,
    a_rollout_that_kubectl_deletes_is_torn_down_first,
    a_rollout_goes_though_its_router_is_unreadable_or_another_finalizer_stays,
    releases_beyond_the_cap_queue_and_a_broken_one_holds_up_none,
    a_record_cannot_borrow_the_controllers_rights,
    installing_the_crd_mid_release_loses_nothing,
];

fn unattended(name: &str, steps: Value) -> Value {
    json!({"workloadRef": {"kind": "Deployment", "name": name}, "steps": steps})
}

fn kubectl_alone_runs_a_release_to_its_end() {
    let ns = namespace_with_crd();
    let controller = Controller::of(&ns, "");
    let (app, mut spec) = (ns.app(4), spec(&[25, 50]));
    let (original, load) = (Original::of(&ns), app.load());
    (spec["steps"][0]["pause"], spec["steps"][1]["pause"]) = (json!("3s"), json!("0s"));
    apply(&ns, "web", &spec).ok();
    ns.kubectl(&["wait", "--for=condition=Ready", "rlt/web"]);
    let stable = ns.get("Rollout", "web")["status"]["stableRevision"].clone();

    ns.kubectl(&["set", "image", "deploy/web", "app=app:v2"]);
    ns.kubectl(&["wait", "--for=condition=Reconciling", "rlt/web"]);
    ns.kubectl(&["wait", "--for=condition=Ready", "rlt/web", "--timeout=120s"]);
    let status = await_status(&ns, "web", "reason", "Completed");
    assert_ne!(status["stableRevision"], stable);
    assert_eq!(
        (condition(&status), app.pods_of("app:v2").len()),
        ("Ready", 4)
    );
    assert_share(&app, "v2", 100.0);
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
    let table = ns.kubectl(&["get", "rlt"]);
    let columns: Vec<&str> = table.split_whitespace().collect();
    assert_eq!(
        columns[..11],
        [
            "NAME", "PHASE", "STEP", "WEIGHT", "REVISION", "REASON", "AGE", "web", "Healthy", "0",
            "0"
        ]
    );
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);

    assert!(
        ["/healthz", "/readyz"]
            .iter()
            .all(|path| controller.get(path).starts_with("HTTP/1.1 200"))
    );
    controller.await_metric("rollouts_releases_total{outcome=\"Completed\"} 1");
    let reasons: Vec<Value> = controller
        .log()
        .iter()
        .filter(|it| it["rollout"] == "web")
        .map(|it| it["reason"].clone())
        .collect();
    assert!(
        ["Started", "WeightChanged", "Completed"]
            .iter()
            .all(|it| reasons.contains(&json!(it))),
        "{reasons:?}"
    );
    controller.assert_rights_sufficed();
}

fn a_replica_that_is_killed_is_replaced_and_no_request_fails() {
    let ns = namespace_with_crd();
    let first = Controller::of(&ns, "");
    let app = ns.app(4);
    let (original, load) = (Original::of(&ns), app.load());
    apply(&ns, "web", &spec(&[25, 50])).ok();
    await_status(&ns, "web", "phase", "Healthy");
    app.set_image("app:v2");
    let killed = await_status(&ns, "web", "phase", "WaitingForApproval")["driver"].clone();
    let second = Controller::start(&ns, ns.name(), "");
    first.process.signal("KILL");

    // With --no-wait the command does not drive, so only the other replica can.
    ns.run("promote web --no-wait").ok();
    let at_last_gate =
        |it: &Value| it["status"]["step"] == 2 && it["status"]["phase"] == "WaitingForApproval";
    let stopped =
        ns.wait_until("Rollout", "web", "the second gate", at_last_gate)["status"]["driver"]
            .clone();
    assert_ne!(stopped, killed);
    second.await_metric("rollouts_in_flight 1");

    // One that is told to stop hands over with no Lease to wait out.
    let third = Controller::start(&ns, ns.name(), "");
    second.process.signal("TERM");
    second.process.finish().ok().says("\"stopped\"");
    assert_eq!(ns.find("Lease", stopped["lease"].as_str().unwrap()), None);
    third.await_metric("rollouts_in_flight 1");
    ns.run("promote web").ok().says("is released");
    load.stop().assert_no_failures();
    original.assert_restored(&ns);
    third.assert_rights_sufficed();
}

fn a_command_follows_the_controller_but_its_rollback_acts_at_once() {
    let ns = namespace_with_crd();
    let controller = Controller::of(&ns, "");
    let (app, original) = held(&ns, 2, &spec(&[10, 50]));
    app.set_image("app:v2");
    let driver = await_status(&ns, "web", "phase", "WaitingForApproval")["driver"].clone();
    ns.run("promote web").ok().says("controller@");
    assert_eq!(ns.get("Rollout", "web")["status"]["driver"], driver);

    // Frozen, it still has a Lease that looks alive.
    controller.process.signal("STOP");
    ns.run("rollback web --no-wait").ok();
    assert_eq!(ns.status()["weight"], 0);
    controller.process.signal("CONT");
    assert_eq!(
        condition(&await_status(&ns, "web", "phase", "RolledBack")),
        "Stalled"
    );
    original.assert_restored(&ns);

    // As a GitOps tool would: the rejected template comes back, and then its commit is reverted.
    app.set_image("app:v2");
    assert_eq!(
        condition(&await_status(&ns, "web", "reason", "RevisionRejected")),
        "Stalled"
    );
    app.set_image("app:v1");
    assert_eq!(
        condition(&await_status(&ns, "web", "reason", "RolledBack")),
        "Ready"
    );
}

fn a_rollout_that_kubectl_deletes_is_torn_down_first() {
    let ns = namespace_with_crd();
    let _controller = Controller::of(&ns, "");
    let app = ns.app(2);
    let (original, load) = (Original::of(&ns), app.load());
    for (cascade, version) in [("background", "app:v2"), ("foreground", "app:v3")] {
        apply(&ns, "web", &spec(&[50])).ok();
        await_status(&ns, "web", "phase", "Healthy");
        app.set_image(version);
        await_status(&ns, "web", "phase", "WaitingForApproval");
        ns.kubectl(&[
            "delete",
            "rlt",
            "web",
            &format!("--cascade={cascade}"),
            "--timeout=100s",
        ]);
        original.assert_restored(&ns);
        assert_eq!(
            (image(&ns), &ns.get("Deployment", "web")["spec"]["paused"]),
            (json!("app:v1"), &Value::Null)
        );
    }
    load.stop().assert_no_failures();
}

fn a_rollout_goes_though_its_router_is_unreadable_or_another_finalizer_stays() {
    let ns = namespace_with_crd();
    let _replicas = [
        Controller::of(&ns, ""),
        Controller::start(&ns, ns.name(), ""),
    ];
    ns.app(1);
    let mut unreadable = spec(&[50]);
    // The printed Role has no rule for this kind.
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    ns.write("crd.json", &json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "splits.example.com"},
        "spec": {"group": "example.com", "scope": "Namespaced", "names": {"kind": "Split", "plural": "splits"}, "versions": [version]},
    }).to_string());
    ns.finish(ns.command("kubectl").args(["apply", "-f", "crd.json"]))
        .ok();
    ns.kubectl(&[
        "wait",
        "--for=condition=Established",
        "crd/splits.example.com",
    ]);
    let patch = json!([{"op": "add", "path": "/spec/x", "value": "$(weight)"}]);
    unreadable["traffic"]["custom"] =
        json!([{"apiVersion": "example.com/v1", "kind": "Split", "name": "web", "patch": patch}]);
    apply(&ns, "web", &unreadable).ok();
    await_status(&ns, "web", "reason", "Unreadable");
    ns.kubectl(&["delete", "rlt", "web", "--timeout=100s"]);

    apply(&ns, "web", &spec(&[50])).ok();
    await_status(&ns, "web", "phase", "Healthy");
    apply(&ns, "web", &unreadable).ok();
    await_status(&ns, "web", "reason", "Unreadable");
    let keep = r#"[{"op": "add", "path": "/metadata/finalizers/-", "value": "example.com/keep"}]"#;
    ns.kubectl(&["patch", "rlt", "web", "--type=json", "-p", keep]);
    ns.kubectl(&["delete", "rlt", "web", "--wait=false"]);
    let is_freed = |it: &Value| it["metadata"]["finalizers"] == json!(["example.com/keep"]);
    let freed = ns.wait_until("Rollout", "web", "only the other finalizer", is_freed);
    assert_eq!(ns.get("Deployment", "web")["spec"]["paused"], Value::Null);
    holds_for(Duration::from_secs(2), "no further write", || {
        let now = ns.get("Rollout", "web");
        if now == freed {
            Ok(())
        } else {
            Err(now.to_string())
        }
    });
}

fn releases_beyond_the_cap_queue_and_a_broken_one_holds_up_none() {
    let ns = namespace_with_crd();
    let controller = Controller::of(&ns, "--workers 1");
    let names = ["broken", "first", "second", "third"];
    let apps = names.map(|name| unrouted(&ns, name, "v1", 2));
    for name in names {
        let mut spec = unattended(name, json!([{"replicas": 1}]));
        if name == "broken" {
            spec["traffic"] = json!({"service": name, "httpRoutes": ["missing"]});
        }
        apply(&ns, name, &spec).ok();
        await_status(&ns, name, "phase", "Healthy");
    }
    apply(&ns, "orphan", &unattended("absent", json!([]))).ok();
    for (app, (name, reason)) in apps.iter().zip(names.into_iter().zip([
        "RouteMissing",
        "WaitingForApproval",
        "Queued",
        "Queued",
    ])) {
        app.set_image("app:v2");
        await_status(&ns, name, "reason", reason);
    }
    controller.await_metric("rollouts_queued 2");
    ns.run("status second")
        .ok()
        .prints("queued: the controller has its limit of 1 release in flight");
    assert_eq!(apps[2].pods_of("app:v2").len(), 0);

    ns.run("promote first").ok();
    await_status(&ns, "second", "phase", "WaitingForApproval");
    assert_eq!(ns.get("Rollout", "third")["status"]["reason"], "Queued");

    let other = Controller::start(&ns, ns.name(), "--workers 1");
    await_status(&ns, "third", "phase", "WaitingForApproval");
    [&controller, &other]
        .iter()
        .for_each(|it| it.await_metric("rollouts_in_flight 1"));
}

fn a_record_cannot_borrow_the_controllers_rights() {
    let ns = namespace_with_crd();
    install(&ns, "--with secrets");
    let _controller = Controller::start(&ns, ns.name(), "--allow-url http://127.0.0.1:1/allowed");
    let [app, other] = ["web", "other"].map(|name| unrouted(&ns, name, "v1", 1));
    let plain = unattended("web", json!([]));
    let with = |more: Value| {
        let mut spec = plain.clone();
        json_patch::merge(&mut spec, &more);
        spec
    };
    let custom = |version: &str, kind: &str| {
        let patch = json!([{"op": "add", "path": "/spec/x", "value": "$(weight)"}]);
        with(
            json!({"traffic": {"service": "web", "custom": [{"apiVersion": version, "kind": kind, "name": "web", "patch": patch}]}}),
        )
    };
    let check = |source: Value| {
        let mut check = json!({"name": "it", "when": "BeforeRelease"});
        json_patch::merge(&mut check, &source);
        with(json!({"checks": [check]}))
    };

    // There is no field for another namespace or for a pod spec.
    for spec in [
        with(json!({"workloadRef": {"namespace": "kube-system"}})),
        check(
            json!({"webhook": {"url": "http://a", "secretRef": {"name": "a", "namespace": "kube-system"}}}),
        ),
        check(json!({"job": {"cronJob": "a", "template": {}}})),
    ] {
        apply(&ns, "web", &spec).exits(1).says("unknown field");
    }
    for (version, kind) in [
        ("v1", "Secret"),
        ("apps/v1", "Deployment"),
        ("rbac.authorization.k8s.io/v1", "Role"),
    ] {
        apply(&ns, "web", &custom(version, kind))
            .exits(1)
            .says("may not patch core or RBAC kinds");
    }
    // What the schema lets through, the controller refuses.
    for spec in [
        custom("networking.k8s.io/v1", "NetworkPolicy"),
        with(json!({"workloadRef": {"name": "../../kube-system/x"}})),
    ] {
        apply(&ns, "web", &spec).ok();
        assert_eq!(
            condition(&await_status(&ns, "web", "reason", "InvalidSpec")),
            "Stalled"
        );
    }

    apply(&ns, "web", &plain).ok();
    await_status(&ns, "web", "phase", "Healthy");
    ns.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "private"}, "stringData": {"token": "hunter2-hunter2"}}));
    ns.kubectl(&[
        "create",
        "cronjob",
        "live",
        "--image=app:v1",
        "--schedule=0 0 29 2 *",
    ]);
    for (round, (source, refusal)) in [
        (
            json!({"webhook": {"url": "http://127.0.0.1:1/allowed", "secretRef": {"name": "private"}}}),
            "only with the label",
        ),
        (json!({"webhook": {"url": "http://127.0.0.1:1/other"}}), "--allow-url"),
        (json!({"job": {"cronJob": "live"}}), "must be suspended"),
    ]
    .into_iter()
    .enumerate()
    {
        apply(&ns, "web", &check(source)).ok();
        app.set_image(&format!("app:v{}", round + 2));
        let refused = ns.wait_until("Rollout", "web", refusal, |it| {
            it["status"]["message"].as_str().is_some_and(|it| it.contains(refusal))
        });
        assert!(
            refused["status"]["release"].is_null() && !refused.to_string().contains("hunter2"),
            "{refused}"
        );
    }

    // A record in a ConfigMap is none of its business.
    let data = json!({"format": "1", "spec": unattended("other", json!([])).to_string()});
    ns.apply(
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data,
        "metadata": {"name": "other.rollout", "labels": {"kubectl-rollouts.io/record": "true"}}}),
    );
    holds_for(
        Duration::from_secs(2),
        "the other workload to be left alone",
        || {
            let paused = &ns.get("Deployment", "other")["spec"]["paused"];
            if paused.is_null() {
                Ok(())
            } else {
                Err(paused.to_string())
            }
        },
    );
    assert_eq!((other.pods().len(), ns.list("Job", "").len()), (1, 0));
}

fn installing_the_crd_mid_release_loses_nothing() {
    let ns = Cluster::start().unwrap().namespace("shop");
    ns.run("controller").exits(1).says("install --crd-only");
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    ns.write(
        "install.yaml",
        &ns.run("install -A --image app:v1").ok().stdout,
    );
    // Its namespace enforces the restricted level, and warns of a pod that would not meet it.
    ns.kubectl(&["create", "--warnings-as-errors", "-f", "install.yaml"]);
    ns.cluster().within("rollouts-system").wait_until(
        "Deployment",
        "kubectl-rollouts",
        "its pods to be admitted",
        |it| it["status"]["replicas"] == 2,
    );
    ns.kubectl(&[
        "wait",
        "--for=condition=Established",
        "crd/rollouts.kubectl-rollouts.io",
    ]);
    let controller = Controller::start(&ns, "rollouts-system", "-A");

    // A GitOps tool brings the same Rollout as a resource, while the release waits in its ConfigMap.
    apply(&ns, "web", &spec(&[30])).ok();
    await_status(&ns, "web", "reason", "AlreadyManaged");
    assert_eq!(
        ns.run("list -o json").ok().json()["items"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    ns.run("doctor --fix").exits(6).prints("Unattended");
    ns.run("promote web").ok().says("is released");
    original.assert_restored(&ns);

    ns.run("doctor --fix").ok().prints("InConfigMap");
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
    assert_eq!(
        await_status(&ns, "web", "phase", "Healthy")["history"][0]["outcome"],
        "Completed"
    );
    app.set_image("app:v3");
    assert_eq!(
        await_status(&ns, "web", "phase", "WaitingForApproval")["weight"],
        30
    );
    load.stop().assert_no_failures();

    // The finalizer must not keep a namespace, where no Lease can be made any more.
    ns.kubectl(&["delete", "namespace", ns.name(), "--wait=false"]);
    wait_for("the Rollout to go", || {
        ns.find("Rollout", "web").map_or(Ok(()), |it| {
            Err(format!("{}\n{}", it["status"], controller.process.stderr()))
        })
    });
}
