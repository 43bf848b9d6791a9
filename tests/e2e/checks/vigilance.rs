//! Checks are measured and deadlines pass, whatever else is paused, edited, failing or slow.

use std::time::{Duration, Instant};

use ::sandbox::{Fault, Response, wait_for};

use super::*;
use crate::namespace;

tests![
    a_paused_release_whose_step_is_edited_is_still_checked,
    an_admission_webhook_that_is_down_stops_no_check_and_no_deadline,
    the_last_of_ten_checks_is_heard_over_a_slow_link,
    an_autoscaler_does_not_restart_the_deadline,
    a_route_that_never_settles_meets_the_deadline,
];

/// Calls `meddle` with a new count every few `seconds`, until the command ends.
#[track_caller]
fn meddle_during(mut command: Running, seconds: u64, meddle: impl Fn(u32)) -> Ran {
    let (mut count, mut last) = (0, Instant::now());
    wait_for("the command to end", || {
        if last.elapsed() >= Duration::from_secs(seconds) {
            (count, last) = (count + 1, Instant::now());
            meddle(count);
        }
        command.has_ended().then_some(()).ok_or(command.stderr())
    });
    command.finish()
}

fn a_paused_release_whose_step_is_edited_is_still_checked() {
    let (ns, mock) = (namespace(), Mock::start());
    let mut spec = judged("manual", json!([hook(&mock, "metric", "During")]));
    let (app, original) = held(&ns, 2, &spec);
    to_gate(&ns, &app, "app:v2");
    ns.run("pause web").ok();
    spec["steps"][0]["weight"] = json!("40%");
    ns.store(&spec).ok();
    let driver = resident(&ns);
    events(&ns, "PlanEdited", 1);
    assert_stands(&ns, "Paused", 50);

    mock.answer("/metric", Response::Status(500));
    ns.wait_status("the rollback", |it| {
        it["lastRelease"]["reason"] == "CheckFailed"
    });
    drop(driver);
    assert_eq!(image(&ns), "app:v1");
    original.assert_route_restored(&ns);
}

/// From now on every update of a ReplicaSet in this namespace gets a 500.
fn install_dead_webhook(ns: &Namespace) {
    let webhook = json!({
        "name": "policy.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": ns.name(), "name": "absent"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name()}},
        "rules": [{
            "apiGroups": ["apps"],
            "apiVersions": ["v1"],
            "operations": ["UPDATE"],
            "resources": ["replicasets"],
        }],
    });
    ns.apply(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": ns.name()},
        "webhooks": [webhook],
    }));
    let name = ns.list("ReplicaSet", "")[0]["metadata"]["name"].clone();
    let path = ns.path("ReplicaSet", name.as_str().unwrap()) + "?dryRun=All";
    wait_for("the webhook to take effect", || {
        let patch = ("application/merge-patch+json", &json!({}));
        let reply = ns.request("PATCH", &path, Some(patch));
        reply.err().ok_or_else(|| "a write passed".to_owned())
    });
}

fn an_admission_webhook_that_is_down_stops_no_check_and_no_deadline() {
    let (ns, mock) = (namespace(), Mock::start());
    let metric = with(
        hook(&mock, "metric", "During"),
        json!({"onFailure": "Rollback"}),
    );
    let spec = judged("manual", json!([metric]));
    let (app, original) = held(&ns, 2, &spec);
    to_gate(&ns, &app, "app:v2");
    let impatient = json!({"progressDeadline": "5s", "onFailure": "Pause"});
    ns.store(&with(spec, impatient)).ok();
    install_dead_webhook(&ns);

    let (proxy, began) = (ns.proxy(|_| Fault::Pass), Instant::now());
    ns.run_with(proxy.kubeconfig(), "promote web")
        .exits(6)
        .says("no progress for 5s")
        .says("policy.example.com");
    let refused = proxy.requests().into_iter();
    let refused = refused.filter(|it| it.code == Some(500)).count() as u64;
    // Each of two ReplicaSets is tried once in two seconds at most.
    let most = began.elapsed().as_secs() + 2;
    assert!((1..=most).contains(&refused), "{refused} writes");

    let _driver = resident(&ns);
    mock.answer("/metric", Response::Status(500));
    ns.wait_status("the traffic to go back", |it| it["weight"] == 0);
    ns.delete("ValidatingWebhookConfiguration", ns.name());
    ns.wait_status("the rollback", |it| {
        it["phase"] == "RolledBack" && it["lastRelease"]["reason"] == "CheckFailed"
    });
    original.assert_route_restored(&ns);
}

fn the_last_of_ten_checks_is_heard_over_a_slow_link() {
    let (ns, mock) = (namespace(), Mock::start());
    let checks = (0..10).map(|number| hook(&mock, &format!("check{number}"), "During"));
    let (app, _) = held(&ns, 1, &judged("manual", checks.collect()));
    mock.answer("/check9", Response::Status(500));
    app.set_image("app:v2");
    let proxy = ns.proxy(|_| Fault::Delay(Duration::from_millis(80)));
    ns.run_with(proxy.kubeconfig(), "wait web")
        .exits(3)
        .says("check check9 failed 3 times");
    let calls = mock.calls("/check0").len();
    assert!(calls <= 5, "the first check was measured {calls} times");
}

fn an_autoscaler_does_not_restart_the_deadline() {
    let ns = namespace();
    let impatient = json!({"progressDeadline": "10s", "onFailure": "Pause"});
    let (app, _) = held(&ns, 1, &with(spec(&[10]), impatient));
    app.set_image("app:v2-neverready");
    let wait = ns.spawn("wait web");
    wait.wait_to_say("waiting for 1 new pod");
    meddle_during(wait, 4, |count| scale(&ns, 1 + count % 2))
        .exits(6)
        .says("no progress for 10s");
}

fn a_route_that_never_settles_meets_the_deadline() {
    let ns = namespace();
    let spec = with(spec(&[50]), json!({"traffic": {"settle": "3s"}}));
    let (app, _) = held(&ns, 1, &spec);
    to_gate(&ns, &app, "app:v2");
    ns.store(&with(spec, json!({"progressDeadline": "12s"})))
        .ok();
    let rewrite = |count: u32| {
        let names = json!(["web.test", format!("v{count}.test")]);
        ns.patch("HTTPRoute", "web", &json!({"spec": {"hostnames": names}}));
    };
    meddle_during(ns.spawn("rollback web"), 2, rewrite)
        .exits(6)
        .says("the release has stopped");
    assert_eq!(ns.status()["weight"], 0);
    ns.run("rollback web").ok();
    assert_no_scaffolding(&ns);
}
