//! What is kept of a release, `history` and `report`, and what a pipeline gets from `wait`.

use serde_json::{Value, json};

use crate::support::*;

tests![
    a_report_names_who_did_what_and_keeps_their_text_as_text,
    a_report_tells_when_the_traffic_went_back,
    one_offs_leave_a_bounded_history_that_undo_uses,
    undo_after_a_one_off_never_releases_what_was_rolled_back,
    a_cancelled_wait_rolls_back_and_says_so_in_json,
    guessed_verbs_work_or_say_what_does,
];

const QUICK: &str = "--steps 50 --pause 0s --settle 1s";

fn a_report_names_who_did_what_and_keeps_their_text_as_text() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[25, 50]));
    let cause = json!({"metadata": {"annotations": {"kubernetes.io/change-cause": "first"}}});
    ns.patch("Deployment", "web", &cause);
    app.set_image("app:v2");
    ns.run("wait web --for gate --by dana --change PR-7").ok();
    ns.run("promote web --reason <b>|[x](y)").ok();
    ns.run("promote web --full").ok();

    let report = ns.run("report web -o json").ok().json();
    let (started, audit) = (&report["started"], &report["audit"]);
    assert_eq!(
        (&started["person"], &started["change"]),
        (&json!("dana"), &json!("PR-7"))
    );
    assert_eq!(started["why"], "first");
    let approval = &audit["actions"][0];
    assert_eq!(
        (&approval["action"], &approval["step"]),
        (&json!("Approved"), &json!(1))
    );
    assert_eq!(
        (&approval["by"], &approval["why"]),
        (&json!("admin"), &json!("<b>|[x](y)"))
    );
    assert_eq!(audit["skippedGates"], json!([2]));
    ns.run("report web")
        .ok()
        .prints("dana")
        .prints(r"| `<b>\|[x](y)` |");

    // The change-cause is still there, and is not this release's.
    to_gate(&ns, &app, "app:v3");
    let report = ns.run("report web -o json").ok().json();
    assert_eq!(
        (&report["started"]["why"], &report["outcome"]),
        (&Value::Null, &Value::Null)
    );
    ns.run("report web").ok().prints("someone");
}

fn a_report_tells_when_the_traffic_went_back() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("rollback web").ok();
    let report = ns.run("report web -o json").ok().json();
    let time = |at: &Value| chrono::DateTime::parse_from_rfc3339(at.as_str().unwrap()).unwrap();
    let weights = report["audit"]["weights"].as_array().unwrap();
    let shares: Vec<_> = weights.iter().map(|it| &it[1]).collect();
    assert_eq!(shares, [50, 0]);
    // The release ends only after the network has settled and the new pods have stopped.
    assert!(time(&weights[1][0]) < time(&report["ended"]), "{report}");
    let timeline = ns.run("report web").ok().stdout;
    let rows = [
        "| started |",
        "| the new version has 50% of",
        "| rolled back |",
        "| the new version has 0% of",
        "| ended: rolled back |",
    ];
    assert!(
        rows.map(|it| timeline.find(it).unwrap()).is_sorted(),
        "{timeline}"
    );

    app.set_image("app:v2");
    ns.run("list").ok().prints("app:v1 (app:v2 is held)");
}

fn one_offs_leave_a_bounded_history_that_undo_uses() {
    let ns = crate::namespace();
    let app = ns.app(2);
    ns.run(&format!(
        "start deploy/web --image app=app:v2 {QUICK} --history-limit 3"
    ))
    .ok();
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
    ns.run("history deploy/web").ok().prints("app:v2");
    ns.run("report deploy/web")
        .ok()
        .prints("Release 1 of `web`: completed");
    ns.run("undo deploy/web --full").ok();
    assert_share(&app, "v1", 100.0);
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);

    for version in ["v3", "v4"] {
        ns.run(&format!(
            "start deploy/web --image app=app:{version} --full"
        ))
        .ok();
    }
    let numbers = |line: &str| {
        let history = ns.run(line).ok().json();
        let items = history["items"].as_array().unwrap().iter();
        items.map(|it| it["number"].clone()).collect::<Value>()
    };
    assert_eq!(numbers("history --since 1h -o json"), json!([2, 3, 4]));
    assert_eq!(numbers("history --since 2999-01-01 -o json"), json!([]));
    ns.run("delete --all").ok().says("history of 3 releases");
    assert_eq!(numbers("history -o json"), json!([]));
}

fn undo_after_a_one_off_never_releases_what_was_rolled_back() {
    let ns = crate::namespace();
    ns.app(2);
    ns.run("start deploy/web --image app=app:v2 --steps 50 --settle 1s --style InPlace")
        .ok();
    ns.run("rollback web")
        .ok()
        .says("Nothing keeps this version from being deployed again");
    ns.run("undo deploy/web --full")
        .exits(1)
        .says("no earlier revision");
    assert_eq!(image(&ns), "app:v1");
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
    ns.run("start deploy/web --image app=app:v2 --no-wait")
        .ok()
        .says("the last release of app:v2 was rolled back: admin rolled back");

    ns.run("rollback web").ok();
    let since = "Since then app:v2, the version of that release, has been deployed";
    assert!(!ns.run("status web").exits(1).stderr.contains("Since then"));
    ns.kubectl(&["set", "image", "deploy/web", "app=app:v2"]);
    ns.run("status web").exits(1).says(since);
}

fn a_cancelled_wait_rolls_back_and_says_so_in_json() {
    let ns = crate::namespace();
    let (app, original) = held(&ns, 2, &spec(&[50]));
    let load = app.load();
    app.set_image("app:v2");
    let wait = ns.spawn("wait web --on-interrupt rollback -o json");
    await_gate(&ns, 1, 50);
    wait.signal("TERM");
    let result = wait.finish().exits(3).json();
    assert_eq!(
        (&result["result"], &result["exitCode"]),
        (&json!("RolledBack"), &json!(3))
    );
    assert_eq!(
        result["rollouts"][0]["lastRelease"]["outcome"],
        "RolledBack"
    );
    load.stop().assert_no_failures();
    original.assert_restored(&ns);

    let result = ns.run("wait nothing -o json").exits(1).json();
    assert_eq!(result["exitCode"], 1);
}

fn guessed_verbs_work_or_say_what_does() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 2, &spec(&[50]));
    to_gate(&ns, &app, "app:v2");
    ns.run("get").ok().prints("WaitingForApproval");
    ns.run("stop web")
        .exits(2)
        .says("kubectl rollouts pause web")
        .says("kubectl rollouts rollback web");
    ns.run("approve web").ok();
    assert_share(&app, "v2", 100.0);
}
