//! A group as one release, in `plan`, `status`, `history` and the dashboard.

use ::sandbox::{App, Namespace};
use serde_json::{Value, json};

use crate::{
    dashboard::{assert_ends_tidily, confirm, open, plant},
    support::*,
};

tests![a_group_shows_as_one_release_and_one_key_moves_all];

/// A Deployment with no Service, and the spec of its Rollout.
fn worker(ns: &Namespace, name: &str) -> Value {
    let [deployment, ..] = App::manifests(name, "app:v1", 2);
    ns.apply(&deployment);
    ns.kubectl(&["rollout", "status", &format!("deploy/{name}")]);
    let workload = json!({"kind": "Deployment", "name": name});
    json!({"workloadRef": workload, "group": "shop", "steps": [{"replicas": 1}]})
}

fn apply(ns: &Namespace, name: &str, spec: &Value) {
    ns.write("member.json", &rollout(name, spec).to_string());
    ns.run("apply -f member.json").ok();
}

fn ship(ns: &Namespace, name: &str, image: &str) {
    ns.kubectl(&[
        "set",
        "image",
        &format!("deploy/{name}"),
        &format!("app={image}"),
    ]);
}

fn a_group_shows_as_one_release_and_one_key_moves_all() {
    let ns = crate::namespace();
    let mut web = spec(&[25, 50]);
    let (app, _) = held(&ns, 4, &web);
    for name in ["cron", "worker"] {
        apply(&ns, name, &worker(&ns, name));
    }
    let load = app.load();
    ns.run("watch group/nobody").exits(1).says("nobody");

    // A member is watched from before it joins, and its fellows are driven from then on.
    let mut terminal = open(&ns.plugin("watch web"));
    terminal.wait_for("HEALTHY");
    web["group"] = json!("shop");
    ns.store(&web).ok();
    terminal.wait_for("Group shop");
    // Anyone who may write ConfigMaps can claim to be a member.
    plant(&ns, "planted", &worker(&ns, "other").to_string());
    terminal.wait_for("planted");
    ship(&ns, "worker", "app:v2-neverready");
    app.set_image("app:v2");
    terminal.wait_for("Group shop · waits for worker");
    ns.run("status web").ok().prints("Waits for:   worker");
    let status = ns.run("status group/shop -o json").ok().json();
    assert_eq!(status["waitsFor"], json!(["worker"]), "{status}");
    let phases = |status: &Value| -> Value {
        let members = status["members"].as_array().unwrap().iter();
        members
            .map(|it| (it["name"].as_str().unwrap().to_owned(), it["phase"].clone()))
            .collect()
    };
    assert_eq!(
        phases(&status),
        json!({"cron": "Healthy", "planted": "Initial", "web": "Progressing", "worker": "Progressing"})
    );
    ns.delete("ConfigMap", "planted.rollout");
    terminal.send("q");
    terminal.wait_for("Quit in the middle of a release?");
    confirm(&terminal, "r", "The dashboard quits when that is done.");
    assert_ends_tidily(&mut terminal);
    let status = ns.run("status group/shop -o json").ok().json();
    assert_eq!(
        phases(&status),
        json!({"cron": "Healthy", "web": "RolledBack", "worker": "RolledBack"})
    );
    assert_share(&app, "v1", 100.0);

    ship(&ns, "worker", "app:v3");
    app.set_image("app:v3");
    let before = versions(&ns);
    ns.run("plan group/shop")
        .ok()
        .prints("is one release")
        .prints("waits");
    let plan = ns.run("plan group/shop -o json").ok().json();
    assert_eq!(plan["groups"][0]["changed"], json!(["web", "worker"]));
    assert_eq!(plan["groups"][0]["approvals"], 2);
    assert_eq!(versions(&ns), before);

    let mut terminal = open(&ns.plugin("watch group/shop"));
    for step in 1..=2 {
        terminal.wait_for(&format!("WAITING FOR APPROVAL  step {step} of"));
        confirm(
            &terminal,
            "a",
            &format!("This passes the gate of step {step} for all."),
        );
    }
    terminal.wait_for("HEALTHY  no release is in flight");
    terminal.send("q");
    assert_ends_tidily(&mut terminal);
    assert_share(&app, "v3", 100.0);
    let history = ns.run("history group/shop -o json").ok().json();
    let items = history["items"].as_array().unwrap().iter();
    let completed = items.filter(|it| it["outcome"] == "Completed");
    let mut names: Vec<&str> = completed.map(|it| it["name"].as_str().unwrap()).collect();
    names.sort();
    assert_eq!(names, ["web", "worker"]);
    load.stop().assert_no_failures();
}
