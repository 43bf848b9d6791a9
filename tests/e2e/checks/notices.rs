//! Notifications, and servers that do not answer.

use ::sandbox::Response;

use super::*;
use crate::{namespace, routing::unrouted};

tests![
    each_format_carries_the_command_that_passes_the_gate,
    a_receiver_that_was_down_gets_the_same_id_from_the_next_driver,
    a_hung_receiver_or_check_holds_up_nothing_else,
];

fn each_format_carries_the_command_that_passes_the_gate() {
    let (ns, mock) = (namespace(), Mock::start());
    secret(&ns, "slack", json!({"url": mock.url("/slack")}));
    let notifications = json!([
        {"url": mock.url("/json/$(name)")},
        {"secretRef": {"name": "slack"}, "format": "Slack", "events": ["WaitingForApproval"]},
        {"url": mock.url("/teams"), "format": "Teams", "events": ["WaitingForApproval"]},
    ]);
    let (app, _) = held(
        &ns,
        2,
        &with(spec(&[20, 50]), json!({"notifications": notifications})),
    );
    to_gate(&ns, &app, "app:v2");
    let gate = &mock.wait_calls("/json/web", 2)[1];
    let command = gate.body["command"].as_str().unwrap();
    assert_eq!(gate.body["id"], gate.headers["idempotency-key"]);

    let slack = &mock.wait_calls("/slack", 1)[0].body;
    assert!(
        slack["text"].as_str().unwrap().contains(command)
            && slack["blocks"].to_string().contains(command)
    );
    let teams = &mock.wait_calls("/teams", 1)[0].body["attachments"][0];
    assert_eq!(
        teams["contentType"],
        "application/vnd.microsoft.card.adaptive"
    );
    assert!(
        teams["content"]["body"].to_string().contains(command),
        "{teams}"
    );

    // From another default namespace. A second person who runs it must not pass the next gate.
    for _ in 0..2 {
        let mut shell = ns.cluster().command("sh");
        ns.finish(with_plugin_on_path(&mut shell).args(["-c", command]))
            .ok();
        assert_stands(&ns, "WaitingForApproval", 50);
    }
    ns.run("promote web").ok();
    let told: Value = mock
        .wait_calls("/json", 4)
        .iter()
        .map(|it| json!([it.body["event"], it.body["step"]]))
        .collect();
    assert_eq!(told[0][0], "Started");
    assert_eq!(
        told.as_array().unwrap()[1..],
        [
            json!(["WaitingForApproval", 1]),
            json!(["WaitingForApproval", 2]),
            json!(["Completed", 2])
        ]
    );
}

fn a_receiver_that_was_down_gets_the_same_id_from_the_next_driver() {
    let (ns, mock) = (namespace(), Mock::start());
    mock.answer("/", Response::Status(503));
    let (app, _) = held(
        &ns,
        2,
        &with(
            spec(&[50]),
            json!({"notifications": [{"url": mock.url("/")}]}),
        ),
    );
    app.set_image("app:v2");
    ns.run("wait web --for gate")
        .ok()
        .says("will be sent again");
    let refused = mock.wait_calls("/", 1);
    assert!(
        refused.iter().all(|it| it.body == refused[0].body),
        "{refused:?}"
    );

    mock.answer("/", Response::Status(200));
    ns.run("rollback web").ok();
    let delivered = &mock.wait_calls("/", refused.len() + 3)[refused.len()..];
    assert_eq!(delivered[0].body, refused[0].body);
    let told: Value = delivered
        .iter()
        .map(|it| it.body["event"].clone())
        .collect();
    assert_eq!(told, json!(["Started", "WaitingForApproval", "RolledBack"]));
}

fn a_hung_receiver_or_check_holds_up_nothing_else() {
    let (ns, mock) = (namespace(), Mock::start());
    mock.answer("/", Response::Hang);
    let notified = json!({"notifications": [{"url": mock.url("/notice")}]});
    // It outlasts the test, so whatever happens below happens while it hangs.
    let hung = with(
        hook(&mock, "hung", "During"),
        json!({"webhook": {"timeout": "1h"}}),
    );
    let (app, original) = held(&ns, 2, &with(judged("0s", json!([hung])), notified.clone()));
    let other = unrouted(&ns, "cart", "v1", 2);
    let plain = json!({"workloadRef": {"kind": "Deployment", "name": "cart"}, "steps": [{"replicas": 1, "pause": "0s"}]});
    ns.write(
        "cart.json",
        &rollout("cart", &with(plain, notified)).to_string(),
    );
    ns.run("apply -f cart.json").ok();

    let driver = ns.spawn(&format!("watch --drive --allow-url {}", mock.url("/")));
    app.set_image("app:v2");
    mock.wait_calls("/hung", 1);
    other.set_image("app:v2");
    ::sandbox::wait_for("the other release", || {
        let status = ns.run("status cart -o json").ok().json();
        (status["lastRelease"]["outcome"] == "Completed")
            .then_some(())
            .ok_or_else(|| driver.stdout())
    });
    assert_stands(&ns, "Progressing", 50);

    // Only the driver that waits for the check can see this.
    let patch =
        json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "app:v2-oom"}]);
    ns.patch("Pod", app.pods_of("app:v2").first().unwrap(), &patch);
    ns.wait_status("the rollback", |it| it["phase"] == "RolledBack");
    original.assert_restored(&ns);
    assert_eq!(mock.calls("/hung").len(), 1);
    let notices = mock.wait_calls("/notice", 2);
    assert!(
        notices.iter().all(|it| it.body["event"] == "Started"),
        "{notices:?}"
    );
}
