//! A verdict with no query, on real counts of the gateway's load. Errors are evenly spread, so that
//! chance has no say here: the error rates are the business of the engine's seeded test.

use std::time::Duration;

use ::sandbox::{App, Load, Terminal, wait_within};

use super::*;
use crate::namespace;

tests![
    with_the_defaults_a_release_with_background_errors_passes,
    with_the_defaults_a_release_with_more_errors_is_rolled_back,
    the_pods_own_counts_tell_worse_and_slower_from_healthy,
    the_gateways_counts_in_prometheus_do_too,
    a_new_driver_and_pods_that_come_and_go_give_no_false_verdict,
    a_step_for_chosen_users_is_held_only_to_the_ceiling,
    blue_green_is_judged_after_its_switch,
    the_dashboard_shows_each_side_with_no_check,
    the_dashboard_says_when_nothing_is_measured,
];

/// The app `web` with two pods of this image, under 100 requests a second.
fn serving<'a>(ns: &'a Namespace, image: &str) -> (App<'a>, Load) {
    let app = App::deploy(ns, &App::manifests("web", image, 2));
    let load = app.traffic().rate(100).start();
    (app, load)
}

/// The check, ten times as quick as by default.
fn quick(more: Value) -> Value {
    let compare = with(json!({"warmUp": "3s"}), more);
    json!([{"name": "traffic", "interval": "1s", "compare": compare}])
}

/// Runs a command that sits out the default warm-up.
#[track_caller]
fn run_patiently(ns: &Namespace, line: &str) -> Ran {
    let mut command = ns.spawn(line);
    wait_within(Duration::from_secs(420), "a verdict", || {
        let has_ended = command.has_ended();
        has_ended.then_some(()).ok_or_else(|| command.stderr())
    });
    command.finish()
}

/// No request failed but those that a pod answered with an error.
#[track_caller]
fn assert_only_the_app_failed(load: Load) {
    let report = load.stop();
    let failures = report.failures();
    assert!(!failures.is_empty(), "{report}");
    assert!(
        failures.iter().all(|it| it.version.contains("errors")),
        "{report}"
    );
}

fn with_the_defaults_a_release_with_background_errors_passes() {
    let ns = namespace();
    let (_app, load) = serving(&ns, "app:v1-errors2");
    let start = "start deploy/web --image app=app:v2-errors2 --compare --steps 10 --pause 0s";
    run_patiently(&ns, start)
        .ok()
        .says("warming up; about")
        .says("check compare passed: good enough: errors")
        .says("is released");
    assert_eq!(image(&ns), "app:v2-errors2");
    assert_only_the_app_failed(load);
}

fn with_the_defaults_a_release_with_more_errors_is_rolled_back() {
    let ns = namespace();
    let (_app, load) = serving(&ns, "app:v1-errors1");
    let start = "start deploy/web --image app=app:v2-errors8 --compare --steps 10 --pause 0s";
    run_patiently(&ns, start)
        .exits(3)
        .says("check compare failed: worse: ")
        .says("of stable's");
    assert_eq!(image(&ns), "app:v1-errors1");
    assert_only_the_app_failed(load);
}

/// Ships a release with more errors, a slower one and a healthy one.
#[track_caller]
fn assert_tells_apart(ns: &Namespace, compare: Value, source: &str) {
    let (app, load) = serving(ns, "app:v1-errors3");
    let original = Original::of(ns);
    let spec = judged("0s", quick(with(json!({"failAbove": "50%"}), compare)));
    // Prometheus takes a while to find the series that the preflight looks for.
    ns.write("plan.json", &rollout("web", &spec).to_string());
    ::sandbox::wait_for("the counts to be found", || {
        let plan = ns.run("plan -f plan.json");
        let is_found = plan.stdout.contains(source);
        is_found.then_some(()).ok_or(plan.stdout + &plan.stderr)
    });
    ns.store(&spec).ok();
    for (image, why) in [
        ("app:v2-errors25", "requests failed, and"),
        ("app:v3-errors3-slow400", "ms"),
    ] {
        app.set_image(image);
        let ran = ns.run("wait web").exits(3);
        let status = ns.status();
        let message = status["lastRelease"]["message"].as_str().unwrap();
        assert!(message.contains("check traffic failed: worse"), "{message}");
        assert!(message.contains(why), "{message}\n{}", ran.stderr);
    }
    app.set_image("app:v4-errors3");
    ns.run("wait web")
        .ok()
        .says("check traffic passed: good enough");
    original.assert_restored(ns);
    assert_only_the_app_failed(load);
}

fn the_pods_own_counts_tell_worse_and_slower_from_healthy() {
    assert_tells_apart(&namespace(), json!({}), "http_requests_total");
}

fn the_gateways_counts_in_prometheus_do_too() {
    let ns = namespace();
    let prometheus = json!({"prometheus": {"url": ns.prometheus_with_gateway().url()}});
    assert_tells_apart(&ns, prometheus, "traefik_service_requests_total");
}

fn a_new_driver_and_pods_that_come_and_go_give_no_false_verdict() {
    let ns = namespace();
    let (app, _load) = serving(&ns, "app:v1-errors3");
    ns.store(&judged("manual", quick(json!({})))).ok();
    app.set_image("app:v2-errors3");
    let first = ns.spawn("wait web");
    ns.wait_status("a forecast", |it| {
        let message = it["message"].as_str().unwrap();
        message.ends_with("at this traffic") && check(it, "traffic")["result"] == "Undecided"
    });
    first.signal("TERM");
    first.finish();

    let _second = resident(&ns);
    for image in ["app:v1-errors3", "app:v2-errors3"] {
        let pod = app.pods_of(image).pop_first().unwrap();
        ns.kubectl(&["delete", "pod", &pod]);
    }
    let status = ns.wait_status("the gate, with a fresh pass", |it| {
        let share = it["measured"]["canary"]["share"].as_f64();
        it["phase"] == "WaitingForApproval"
            && check(it, "traffic")["result"] == "Pass"
            && share.is_some_and(|share| (0.4..0.6).contains(&share))
    });
    assert_eq!(check(&status, "traffic")["failures"], 0);
    let errors = status["measured"]["stable"]["errorRate"].as_f64().unwrap();
    assert!((0.01..0.06).contains(&errors), "{status}");
    ns.run("status web").ok().prints("REQUESTS/S");
}

fn a_step_for_chosen_users_is_held_only_to_the_ceiling() {
    let ns = namespace();
    let (app, _load) = serving(&ns, "app:v1");
    let _staff = app.traffic().header("x-staff", "yes").rate(50).start();
    let mut spec = judged("manual", quick(json!({"failAbove": "20%"})));
    let staff = json!({"headers": [{"name": "x-staff", "value": "yes"}]});
    spec["steps"] = json!([{"replicas": 1, "matches": [staff]}]);
    ns.store(&spec).ok().says("will only hold errors under 20%");
    to_gate(&ns, &app, "app:v2-errors5");
    assert_eq!(
        check(&ns.status(), "traffic")["message"],
        "errors are under 20%; not compared with stable, as the sides have different users"
    );
    app.set_image("app:v3-errors60");
    ns.run("wait web").exits(3).says("above the limit of 20%");
}

fn blue_green_is_judged_after_its_switch() {
    let ns = namespace();
    let (app, _load) = serving(&ns, "app:v1");
    let more = json!({"style": "BlueGreen", "steps": [{"pause": "0s"}], "keepStable": "0s"});
    ns.store(&with(judged("0s", quick(json!({}))), more)).ok();
    app.set_image("app:v2-errors60");
    ns.run("wait web").exits(3).says("above the limit of 10%");
    app.set_image("app:v3");
    ns.run("wait web").ok().says("errors are under 10%");
}

fn the_dashboard_shows_each_side_with_no_check() {
    let ns = namespace();
    let (app, _load) = serving(&ns, "app:v1");
    ns.store(&spec(&[50])).ok();
    to_gate(&ns, &app, "app:v2-errors50");
    let terminal = Terminal::spawn(&ns.plugin("watch web"), 80, 24);
    let figure = |screen: &str, side: &str, name: &str| {
        let mut lines = screen.lines();
        let line = lines.find(|it| it.contains(side) && it.contains(" errors "))?;
        let (number, _) = line.split_once(name)?.1.split_once('%')?;
        number.trim().parse::<f64>().ok()
    };
    let is_half = |it: Option<f64>| it.is_some_and(|percent| (40.0..=60.0).contains(&percent));
    terminal.wait_until("both sides' figures", |screen| {
        is_half(figure(screen, "new ", "errors"))
            && is_half(figure(screen, "new ", "share"))
            && figure(screen, "old ", "errors") == Some(0.0)
    });
    terminal.send("a");
    let screen = terminal.wait_for("No check judges these figures.");
    assert!(!screen.contains("passing"), "{screen}");
}

fn the_dashboard_says_when_nothing_is_measured() {
    let ns = namespace();
    let app = App::deploy(&ns, &App::unannotated_manifests("web", "app:v1", 2));
    ns.store(&spec(&[50])).ok();
    to_gate(&ns, &app, "app:v2");
    let terminal = Terminal::spawn(&ns.plugin("watch web"), 80, 24);
    terminal.wait_for("Nothing is measured but pod health: ");
    terminal.send("a");
    let screen = terminal.wait_for("Nothing is measured but pod health.");
    assert!(!screen.contains("passing"), "{screen}");
}
