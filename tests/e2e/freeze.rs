//! Freezes, and the hours in which a Rollout may go forward.

use std::{sync::Mutex, time::Duration};

use ::sandbox::Fault;
use serde_json::json;

use crate::support::*;

tests![
    a_freeze_holds_up_all_but_the_way_back,
    a_release_goes_on_by_itself_when_the_freeze_ends,
    outside_its_hours_a_release_needs_a_reason,
    a_freeze_that_the_watch_misses_stops_the_next_step,
];

fn a_freeze_holds_up_all_but_the_way_back() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 4, &spec(&[25, 50]));
    ns.run("start web --image app=app:v2 --full").ok();
    to_gate(&ns, &app, "app:v3");
    ns.run("freeze --until 2001-01-01").exits(2);
    ns.run("freeze --until 2h --reason incident").ok();

    for line in [
        "promote web",
        "set-weight web 40",
        "start web --image app=app:v4",
    ] {
        ns.run(line)
            .exits(6)
            .says("incident")
            .says("--ignore-freeze");
    }
    assert_eq!(
        (image(&ns), ns.status()["step"].take()),
        (json!("app:v3"), json!(1))
    );
    ns.run("set-weight web 5").ok();
    ns.run("continue web").exits(6).says("nothing was changed");
    assert_eq!(ns.status()["release"]["held"]["weight"], 5);

    let bad = ns.status()["revision"].take();
    ns.run("rollback web").ok();
    ns.run(&format!("undo web --to-revision {}", bad.as_str().unwrap()))
        .exits(6)
        .says("incident");
    ns.run("retry web").exits(6).says("incident");
    ns.run("undo web").ok();
    assert_share(&app, "v1", 100.0);

    ns.run("start web --image app=app:v4 --ignore-freeze")
        .exits(2);
    ns.run("start web --image app=app:v4 --full --ignore-freeze --reason leak")
        .ok();
    assert_share(&app, "v4", 100.0);
    let report = ns.run("report web -o json").ok().json();
    let mut actions = report["audit"]["actions"].as_array().unwrap().iter();
    let is_override =
        |it: &serde_json::Value| it["action"] == "IgnoredFreeze" && it["why"] == "leak";
    assert!(actions.any(is_override), "{report:#}");
}

fn a_release_goes_on_by_itself_when_the_freeze_ends() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    let _driver = resident(&ns);
    ns.run("freeze --reason audit").ok();
    app.set_image("app:v2");
    let status = ns.wait_status("the freeze", |it| it["reason"] == "Frozen");
    assert!(status["message"].as_str().unwrap().contains("audit"));
    assert_eq!(status["replicas"]["updated"], 0);
    ns.run("unfreeze").ok();
    await_gate(&ns, 1, 50);

    ns.run("freeze --until 8s").ok();
    app.set_image("app:v3");
    let status = ns.wait_status("the next release", |it| {
        it["images"] == "app:v3" && it["phase"] == "WaitingForApproval"
    });
    let freeze = ns.get("ConfigMap", "kubectl-rollouts-freeze");
    let second = |time: &serde_json::Value| time.as_str().unwrap()[..19].to_owned();
    assert!(second(&status["gate"]["since"]) >= second(&freeze["data"]["until"]));
}

fn outside_its_hours_a_release_needs_a_reason() {
    let ns = crate::namespace();
    let app = ns.app(2);
    let mut spec = spec(&[50]);
    spec["hours"] = json!({"timeZone": "Mars/Olympus", "allow": ["09:00-17:00"]});
    ns.store(&spec).exits(2).says("Mars/Olympus");

    // Half a day away, in a zone that is nine hours ahead.
    let hour = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600 + 9 + 12) % 24;
    let window = format!("{hour:02}:00-{hour:02}:30");
    spec["hours"] = json!({"timeZone": "Asia/Tokyo", "allow": [window]});
    ns.store(&spec).ok();
    app.set_image("app:v2");
    ns.run("wait web --timeout 5s")
        .exits(4)
        .says(&format!("{hour:02}:00"))
        .says("Asia/Tokyo");
    assert_eq!(ns.status()["reason"], "OutsideHours");
    ns.run("continue web --ignore-freeze --reason urgent").ok();
    assert_share(&app, "v2", 50.0);
}

fn a_freeze_that_the_watch_misses_stops_the_next_step() {
    let ns = crate::namespace();
    let mut spec = spec(&[25, 50]);
    spec["steps"][0]["pause"] = json!("0s");
    let (app, _) = held(&ns, 4, &spec);
    let freeze = Mutex::new(Some(ns.plugin("freeze --reason incident")));
    let proxy = ns.proxy(move |request| {
        let is_weight = request.is_write()
            && request.path.contains("httproutes")
            && !request.query.contains("dryRun");
        if is_weight && let Some(mut freeze) = freeze.lock().unwrap().take() {
            assert!(freeze.output().unwrap().status.success());
        }
        if request.is_watch() && request.query.contains("kubectl-rollouts-freeze") {
            return Fault::Delay(Duration::from_secs(600));
        }
        Fault::Pass
    });
    app.set_image("app:v2");
    ns.run_with(proxy.kubeconfig(), "wait web --for gate")
        .exits(6)
        .says("incident");
    assert_eq!(ns.status()["step"], 1);
}
