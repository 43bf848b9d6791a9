//! A real Prometheus, reached through the API server's service proxy, scrapes pods under the gateway's load.

use ::sandbox::{App, Prometheus, Response, wait_for};

use super::*;
use crate::namespace;

tests![
    a_good_release_passes_and_an_approval_waits_for_a_fresh_pass,
    errors_are_rolled_back_with_no_keypress,
    a_release_slower_than_stable_is_rolled_back,
    no_traffic_is_neither_a_pass_nor_a_failure,
    several_series_or_a_stopped_prometheus_are_neither,
    a_partial_answer_is_neither,
    the_example_releases_by_itself,
];

const RATE: u32 = 50;
/// Long enough for pods to start on a busy machine, since that deadline would roll back.
const DEADLINE: &str = "8s";

fn query(ns: &Namespace, name: &str, query: &str, limits: Value) -> Value {
    let source = json!({"url": ns.prometheus().url(), "window": "4s", "query": query});
    json!({"name": name, "interval": "1s", "prometheus": with(source, limits)})
}

fn errors_and_latency(ns: &Namespace) -> Value {
    json!([
        query(ns, "errors", Prometheus::ERROR_RATE, json!({"max": 0.01})),
        query(
            ns,
            "latency",
            Prometheus::LATENCY,
            json!({"vsStable": {"maxIncrease": "20%", "slack": 0.02}})
        ),
    ])
}

/// Waits until Prometheus has a value for `query` over the pods of `image`.
#[track_caller]
fn measured(ns: &Namespace, app: &App, image: &str, query: &str) -> f64 {
    let pods = Vec::from_iter(app.pods_of(image)).join("|");
    let query = query
        .replace("$(namespace)", ns.name())
        .replace("$(pods)", &pods)
        .replace("$(window)", "4s");
    ns.prometheus().wait_value(&query)
}

#[track_caller]
fn await_requests(ns: &Namespace, app: &App, image: &str) {
    measured(
        ns,
        app,
        image,
        &format!("({}) >= 0", Prometheus::ERROR_RATE),
    );
}

fn a_good_release_passes_and_an_approval_waits_for_a_fresh_pass() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &judged("manual", errors_and_latency(&ns)));
    let load = app.traffic().rate(RATE).start();
    await_requests(&ns, &app, "app:v1");
    let plan = &ns.run("plan web -o json").ok().json()["items"][0];
    assert_eq!(
        json!([
            check(plan, "errors")["result"],
            check(plan, "errors")["value"]
        ]),
        json!(["Pass", 0.0])
    );
    assert!(
        check(plan, "latency")["value"].as_f64().unwrap() > 0.0,
        "{plan}"
    );
    ns.run("plan web").ok().prints("STABLE NOW");

    to_gate(&ns, &app, "app:v2-slow5");
    let status = assert_stands(&ns, "WaitingForApproval", 50);
    let (errors, latency) = (check(&status, "errors"), check(&status, "latency"));
    assert_eq!(
        json!([errors["result"], errors["value"], errors["limit"]]),
        json!(["Pass", 0.0, "max 0.01"])
    );
    let [new, old] = ["value", "stableValue"].map(|it| latency[it].as_f64().unwrap());
    assert!(new >= 0.005 && old < new, "{latency}");
    assert_eq!(
        latency["trend"].as_array().unwrap().last(),
        Some(&latency["value"])
    );
    ns.run("status web")
        .ok()
        .prints("max 0.01")
        .prints("stable +20% +0.02")
        .prints("█");

    // The passes in the record are those of a driver that has gone.
    ns.prometheus().stop();
    let promote = ns.spawn("promote web");
    promote.wait_to_say("cannot be measured");
    ns.wait_status("the approval to wait", |it| {
        it["reason"] == "CheckError" && it["weight"] == 50
    });
    assert_eq!(app.pods_of("app:v2-slow5").len(), 1);
    ns.prometheus().start();
    promote.finish().ok().says("is released");
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

#[track_caller]
fn assert_caught(new_image: &str, why: &[&str]) {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &judged("manual", errors_and_latency(&ns)));
    let load = app.traffic().rate(RATE).start();
    app.set_image(new_image);
    ns.run("wait web").exits(3).says(why[0]);
    let history = ns.run("history web").ok().prints("RolledBack");
    why.iter()
        .fold(history, |history, words| history.prints(words));
    assert_eq!(
        json!([ns.status()["lastRelease"]["reason"], image(&ns)]),
        json!(["CheckFailed", "app:v1"])
    );
    original.assert_restored(&ns);
    drop(load);
    assert_share(&app, "v1", 100.0);
}

fn errors_are_rolled_back_with_no_keypress() {
    assert_caught(
        "app:v2-errors5",
        &["check errors failed 3 times", "above the max of 0.01"],
    );
}

fn a_release_slower_than_stable_is_rolled_back() {
    assert_caught(
        "app:v2-slow60",
        &["check latency failed 3 times", "as stable has"],
    );
}

fn no_traffic_is_neither_a_pass_nor_a_failure() {
    let ns = namespace();
    let busy = r#"sum(rate(http_requests_total{pod=~"$(pods)"}[$(window)])) > 0"#;
    let checks = json!([
        query(&ns, "nan", Prometheus::ERROR_RATE, json!({"max": 0.01})),
        query(&ns, "empty", busy, json!({"min": 0})),
    ]);
    let (app, _) = held(
        &ns,
        2,
        &with(judged("0s", checks), json!({"progressDeadline": DEADLINE})),
    );
    app.set_image("app:v2");
    ns.run("wait web").exits(6).says("has no data");
    // The first deadline may have passed before Prometheus found the pod.
    assert!(measured(&ns, &app, "app:v2", Prometheus::ERROR_RATE).is_nan());
    ns.run("continue web").exits(6).says("has no data");
    let status = assert_stands(&ns, "Stalled", 50);
    for it in ["nan", "empty"].map(|name| check(&status, name)) {
        assert_eq!(json!([it["result"], it["failures"]]), json!(["NoData", 0]));
    }

    let _load = app.traffic().rate(RATE).start();
    await_requests(&ns, &app, "app:v2");
    ns.run("continue web").ok().says("is released");
}

fn several_series_or_a_stopped_prometheus_are_neither() {
    let ns = namespace();
    let asking = |text| {
        let checks = json!([query(&ns, "up", text, json!({"min": 1, "window": "1s"}))]);
        with(judged("0s", checks), json!({"progressDeadline": DEADLINE}))
    };
    let (app, _) = held(&ns, 2, &asking("up"));
    ns.prometheus().wait_value("count(up) > 1");
    app.set_image("app:v2");
    ns.run("wait web").exits(6).says("series; aggregate them");
    assert_eq!(
        check(&assert_stands(&ns, "Stalled", 50), "up")["result"],
        "Error"
    );

    ns.prometheus().stop();
    ns.store(&asking("max(up)")).ok();
    ns.run("continue web")
        .exits(6)
        .says("cannot reach")
        .says("--prometheus");
    assert_eq!(
        check(&assert_stands(&ns, "Stalled", 50), "up")["failures"],
        0
    );

    ns.prometheus().start();
    ns.prometheus().wait_value("max(up) == 1");
    ns.run("continue web").ok().says("is released");
}

fn a_partial_answer_is_neither() {
    let (ns, mock) = (namespace(), Mock::start());
    mock.answer("/", Response::PartialSample(0.0));
    let source = json!({"url": mock.url("/"), "query": "errors", "max": 1});
    let check =
        json!({"name": "it", "when": "BeforeRelease", "interval": "1s", "prometheus": source});
    let (app, _) = held(&ns, 1, &judged("manual", json!([check])));
    app.set_image("app:v2");
    let wait = ns.spawn("wait web --for gate");
    wait.wait_to_say("may be incomplete: a store is unavailable");
    assert!(app.pods_of("app:v2").is_empty());
    mock.answer("/", Response::Sample(0.0));
    wait.finish().ok();
}

fn the_example_releases_by_itself() {
    let ns = namespace();
    let (app, slack) = (ns.app(2), Mock::start());
    smoke_test(&ns, "test:succeed", true);
    secret(&ns, "slack", json!({"url": slack.url("/hook")}));
    let mut example = include_str!("../../../examples/checks.yaml").to_owned();
    for (theirs, ours) in [
        (
            "http://prometheus.monitoring.svc:9090",
            &*ns.prometheus().url(),
        ),
        ("  traffic:\n", "  traffic:\n    settle: 1s\n"),
        ("pause: 5m", "pause: 0s"),
        ("interval: 30s", "interval: 1s"),
        ("window: 1m", "window: 4s"),
    ] {
        assert!(example.contains(theirs), "{theirs}");
        example = example.replace(theirs, ours);
    }
    ns.write("example.yaml", &example);
    ns.run("apply -f example.yaml").ok();
    let load = app.traffic().rate(RATE).start();
    app.set_image("app:v2");
    let passed = ns.run("wait web").ok();
    ["smoke", "errors", "latency"]
        .iter()
        .fold(passed, |ran, name| {
            ran.says(&format!("check {name} passed"))
        });
    wait_for("the message", || {
        let texts: Vec<_> = slack
            .calls("/hook")
            .iter()
            .map(|it| it.body["text"].to_string())
            .collect();
        texts
            .iter()
            .any(|it| it.contains("is released"))
            .then_some(())
            .ok_or(format!("{texts:?}"))
    });
    load.stop().assert_no_failures();
}
