//! The commands around a release, and what they print.

use std::process::Stdio;

use ::sandbox::{App, Fault};
use serde_json::json;

use crate::{namespace, support::*};

tests![
    undo_and_restart_release_through_the_steps,
    pause_freezes_a_release_and_continue_passes_no_gate,
    promote_full_skips_every_gate,
    a_signal_or_a_timeout_leaves_the_release_as_it_is,
    rollback_without_waiting_still_withdraws_the_traffic,
    apply_leaves_a_held_change_alone,
    list_and_status_print_every_format,
    every_command_has_examples,
];

fn undo_and_restart_release_through_the_steps() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let first = ns.status()["revision"].clone();
    let load = app.load();
    ns.run("undo web").exits(1).says("no earlier revision");
    ns.run("start deploy/web --image app=app:v2 --reason CHG-1")
        .ok();
    ns.run("undo web").exits(1).says("in flight");
    ns.run("promote web").ok();

    ns.run("undo web --to-revision 00000000")
        .exits(1)
        .says(first.as_str().unwrap());
    ns.run("undo web --reason regression").ok().says("0% → 50%");
    let undone = app.pods_of("app:v1");
    assert_eq!((undone.len(), &ns.status()["stableRevision"]), (2, &first));
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=30s"]);

    ns.run("restart web").ok();
    assert_eq!(ns.status()["phase"], "WaitingForApproval");
    ns.run("promote web").ok();
    assert!(app.pods_of("app:v1").is_disjoint(&undone));

    let history = ns.run("history web -o json").ok().json();
    let told = |at: usize| {
        json!([
            history["items"][at]["images"],
            history["items"][at]["started"]["why"],
            history["items"][at]["outcome"]
        ])
    };
    assert_eq!(
        [told(0), told(1)],
        [
            json!(["app:v2", "CHG-1", "Completed"]),
            json!(["app:v1", "regression", "Completed"])
        ]
    );
    assert_eq!(
        history["items"][0]["approvers"],
        json!([history["items"][0]["started"]["by"]])
    );
    assert_eq!(
        ns.run("history web")
            .ok()
            .prints("regression")
            .stdout
            .lines()
            .count(),
        4
    );
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn pause_freezes_a_release_and_continue_passes_no_gate() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[10, 50]));
    ns.run("pause web").ok();
    app.set_image("app:v2");
    ns.run("wait web --for gate").exits(6).says("continue web");
    assert_eq!(
        (ns.status()["phase"].as_str(), app.pods().len()),
        (Some("Paused"), 2)
    );
    ns.run("continue web").ok();

    ns.finish(ns.plugin("pause web --reason").arg("in\u{1b}[2Jcident"))
        .ok();
    let shown = ns
        .run("status web -o wide")
        .ok()
        .prints("Paused")
        .prints("in\u{fffd}[2Jcident");
    assert!(!shown.stdout.contains('\u{1b}'));
    ns.run("promote web").exits(6).says("continue web");
    ns.run("resume web")
        .exits(2)
        .says("`kubectl rollouts continue web -n ");
    ns.run("continue web").ok();
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["weight"]]),
        json!(["WaitingForApproval", 10])
    );
    ns.run("pause web").ok();
    ns.run("rollback web").ok();
    assert_eq!(app.pods().len(), 2);
}

fn promote_full_skips_every_gate() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[10, 20, 50]));
    let load = app.load();
    app.set_image("app:v2-slowstart2");
    ns.run("promote web --full").ok().says("0% → 100%");
    assert_eq!(app.pods_of("app:v2-slowstart2").len(), 2);
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_signal_or_a_timeout_leaves_the_release_as_it_is() {
    let ns = namespace();
    let (app, _) = held(&ns, 2, &spec(&[10]));
    to_gate(&ns, &app, "app:v2");
    let left_alone = || {
        let status = ns.status();
        assert_eq!(
            json!([status["weight"], status["driver"], status["unattended"]]),
            json!([10, null, true])
        );
        assert_eq!(ns.list("Lease", "").len(), 0);
    };
    for signal in ["INT", "TERM", "HUP"] {
        let driver = ns.spawn("wait web");
        ns.wait_status("a driver", |it| it["driver"].is_object());
        driver.signal(signal);
        driver
            .finish()
            .exits(1)
            .says("10% of the traffic")
            .says("kubectl rollouts promote web");
        left_alone();
    }
    ns.run("wait web --timeout 2s")
        .exits(4)
        .says("nothing was rolled back");
    left_alone();
}

fn rollback_without_waiting_still_withdraws_the_traffic() {
    let ns = namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    to_gate(&ns, &app, "app:v2");
    let proxy = ns.proxy(|_| Fault::Pass);
    ns.run_with(proxy.kubeconfig(), "rollback web --no-wait")
        .ok()
        .says("kubectl rollouts wait web");
    // Nothing is read twice, and nothing is written that can wait.
    let asked = |end: &str| {
        let requests = proxy
            .requests()
            .into_iter()
            .filter(|it| it.path.ends_with(end));
        requests.map(|it| it.method).collect::<Vec<_>>().join(" ")
    };
    // The workload's pods are one list, and those that are being drained another.
    assert_eq!(["/pods", "/deployments/web"].map(asked), ["GET GET", "GET"]);
    assert_eq!(
        ["/web.rollout", "/httproutes/web"].map(asked),
        ["GET PATCH PATCH", "GET PATCH"]
    );
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["weight"]]),
        json!(["RollingBack", 0])
    );
    assert_share(&app, "v2", 0.0);
    ns.run("rollback web").ok();
    ns.run("wait web")
        .ok()
        .says("was rolled back before this command began");
    original.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn apply_leaves_a_held_change_alone() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[50]));
    app.set_image("app:v2");
    ns.store(&spec(&[50])).ok().prints("unchanged");
    assert_eq!(ns.status()["phase"], "Pending");
}

fn list_and_status_print_every_format() {
    let ns = namespace();
    let (app, _) = held(&ns, 1, &spec(&[10]));
    // More than are read one by one.
    let others = (0..9).map(|number| {
        let mut rollout = rollout(
            &format!("idle-{number}"),
            &json!({"workloadRef": {"kind": "Deployment", "name": format!("idle-{number}")}, "steps": []}),
        );
        rollout["metadata"]["labels"] = json!({"team": ns.name()});
        ns.apply(&App::manifests(&format!("idle-{number}"), "app:v1", 0)[0]);
        rollout
    });
    ns.write(
        "all.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": others.collect::<Vec<_>>()})
            .to_string(),
    );
    ns.run("apply -f all.json")
        .ok()
        .prints("rollout/idle-8 created");
    ns.store(&spec(&[10])).ok().prints("rollout/web unchanged");
    to_gate(&ns, &app, "app:v2");

    let table = ns.run("list").ok().stdout;
    let cells = |line: usize| {
        table
            .lines()
            .nth(line)
            .unwrap()
            .split_whitespace()
            .filter(|it| !["<1m", "1m", "2m"].contains(it))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        [cells(0), cells(1), cells(10)],
        [
            "NAME PHASE STEP READY WEIGHT DRIVER AGE IMAGES",
            "idle-0 Healthy - 0/0 - - app:v1",
            "web WaitingForApproval 1/1 1/1 10% UNATTENDED app:v2"
        ]
    );
    assert_eq!(ns.run("list -o json").ok().json()["items"][9], ns.status());
    assert_eq!(
        ns.run(&format!("list -A -l team={} -o name", ns.name()))
            .ok()
            .stdout
            .lines()
            .count(),
        9
    );
    ns.run("list -o wide").ok().prints("waits for approval");
    ns.run("status web -o yaml")
        .ok()
        .prints("phase: WaitingForApproval");
    ns.run("status deploy/web")
        .ok()
        .prints("accepted by gateway/gateway")
        .prints("UNATTENDED");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = ns
        .plugin("list")
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!((closed.status.code(), &*closed.stderr), (Some(0), &b""[..]));
}

fn every_command_has_examples() {
    let help =
        |args: &[&str]| ::sandbox::run(std::process::Command::new(BINARY).args(args).arg("--help"));
    let overview = help(&[]);
    let listed = overview
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .split("\n\n")
        .next()
        .unwrap()
        .lines();
    let commands: Vec<&str> = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|it| !["", "help"].contains(it))
        .collect();
    assert!(commands.contains(&"promote"), "{overview}");
    for command in commands {
        let examples = help(&[command])
            .split_once("Examples:")
            .map(|(_, rest)| rest.to_owned())
            .unwrap_or_default();
        assert!(
            examples.contains(&format!("kubectl rollouts {command}")),
            "{command} has no example"
        );
    }
}
