//! Pod health, which needs no configuration.

use std::time::Duration;

use ::sandbox::Fault;

use super::*;
use crate::namespace;

tests![
    pods_that_cannot_run_are_rolled_back_with_their_reason_and_log,
    running_out_of_memory_ends_a_release_at_a_gate_and_while_paused,
    the_log_is_that_of_the_run_that_failed_though_it_is_read_late,
    one_restart_and_a_slow_start_pass,
    what_a_pod_did_before_the_release_does_not_count,
];

fn pods_that_cannot_run_are_rolled_back_with_their_reason_and_log() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.traffic().rate(20).start();
    for (marker, reason, log) in [
        (
            "crash",
            "CrashLoopBackOff",
            Some("fatal: cannot open the database"),
        ),
        ("nopull", "ErrImagePull", None),
        ("oom", "OOMKilled", Some("allocating the cache")),
    ] {
        app.set_image(&format!("app:v2-{marker}"));
        ns.run("wait web").exits(3).says(reason);
        ns.run("history web").ok().prints(reason);
        let shown = ns
            .run("status web")
            .ok()
            .prints(reason)
            .prints(log.unwrap_or_default());
        assert_eq!(
            shown.stdout.contains("LOG OF THE FAILING POD"),
            log.is_some(),
            "{}",
            shown.stdout
        );
        assert_eq!(image(&ns), "app:v1");
    }
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn running_out_of_memory_ends_a_release_at_a_gate_and_while_paused() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    for (image, phase) in [("app:v2", "WaitingForApproval"), ("app:v3", "Paused")] {
        to_gate(&ns, &app, image);
        if phase == "Paused" {
            ns.run("pause web").ok();
        }
        let driver = resident(&ns);
        ns.wait_status(phase, |it| it["phase"] == phase && it["driver"].is_object());
        // A marker's own timer could go off before the release has come this far.
        let patch = json!([{"op": "replace", "path": "/spec/containers/0/image", "value": format!("{image}-oom")}]);
        ns.patch("Pod", app.pods_of(image).first().unwrap(), &patch);
        ns.wait_status("the rollback", |it| it["phase"] == "RolledBack");
        ns.run("status web")
            .ok()
            .prints("OOMKilled")
            .prints("allocating the cache");
        driver.signal("TERM");
        driver.finish();
    }
    original.assert_restored(&ns);
}

fn the_log_is_that_of_the_run_that_failed_though_it_is_read_late() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &with(spec(&[50]), json!({"onFailure": "Pause"})));
    // The container is restarted two seconds after it is killed.
    let proxy = ns.proxy(|it| {
        if it.path.ends_with("/log") && it.query.contains("previous=false") {
            Fault::Delay(Duration::from_millis(2500))
        } else {
            Fault::Pass
        }
    });
    let mut watch = ns.plugin("watch web");
    let _driver = Running::start(watch.env("KUBECONFIG", proxy.kubeconfig()), ns.dir());
    app.set_image("app:v2-oom5");
    let status = ns.wait_status("the log", |it| it["failureLog"][0].is_string());
    assert_eq!(status["failureLog"][2], "allocating the cache");
}

fn one_restart_and_a_slow_start_pass() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &judged("0s", json!([])));
    // Slow enough for its Events to be read.
    for (image, restarts) in [("app:v2-crashonce", 1), ("app:v3-slowstart11", 0)] {
        app.set_image(image);
        ns.run("wait web").ok().says("is released");
        let pod = ns.get("Pod", app.pods_of(image).first().unwrap());
        assert_eq!(
            pod["status"]["containerStatuses"][0]["restartCount"],
            restarts
        );
    }
}

fn what_a_pod_did_before_the_release_does_not_count() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    let exit =
        json!({"reason": "OOMKilled", "exitCode": 137, "finishedAt": "2020-01-01T00:00:00Z"});
    let container = "/status/containerStatuses/0";
    let patch = json!([
        {"op": "add", "path": format!("{container}/lastState"), "value": {"terminated": exit}},
        {"op": "add", "path": format!("{container}/restartCount"), "value": 7},
    ]);
    let (pods, patch) = (app.pods_of("app:v2"), patch.to_string());
    let pod = pods.first().unwrap();
    ns.kubectl(&[
        "patch",
        "pod",
        pod,
        "--subresource=status",
        "--type=json",
        "-p",
        &patch,
    ]);
    ns.run("promote web").ok().says("is released");
}
