//! The dashboard as the person on call uses it, by keystrokes.

use ::sandbox::{App, Terminal};
use serde_json::json;

use crate::{
    dashboard::{assert_ends_tidily, confirm, escape, open},
    support::*,
};

tests![
    a_bad_release_among_a_hundred_is_found_lowered_and_rolled_back,
    marked_rows_are_rolled_back_together_in_another_namespace,
];

fn unrouted(name: &str) -> serde_json::Value {
    rollout(name, &crate::dashboard::plain_spec(name))
}

fn a_bad_release_among_a_hundred_is_found_lowered_and_rolled_back() {
    let ns = crate::namespace();
    let (app, _) = held(&ns, 4, &spec(&[50]));
    let mut others = Vec::new();
    for name in (0..99).map(|number| format!("app-{number:02}")) {
        ns.create(&App::manifests(&name, "app:v1", 0)[0]);
        others.push(unrouted(&name));
    }
    for some in others.chunks(10) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": some});
        ns.write("others.json", &list.to_string());
        ns.run("apply -f others.json").ok();
    }
    ns.run("start web --image app=app:v2 --full").ok();
    to_gate(&ns, &app, "app:v3-errors50");
    let load = app.load();

    let mut terminal = Terminal::spawn(&ns.plugin("watch"), 160, 48);
    terminal.wait_for("of 100");
    terminal.send("!");
    terminal.wait_until("only the bad one", |it| {
        it.contains("app:v3-errors50") && !it.contains("app-0")
    });
    terminal.send("\r");
    terminal.wait_until("the new pods' errors", |screen| {
        let line = screen
            .lines()
            .find(|it| it.contains("new ") && it.contains("/s  share "));
        let errors = line.and_then(|it| it.split_once("errors")?.1.split_once('%'));
        errors.is_some_and(|(it, _)| it.trim().parse::<f64>().is_ok_and(|it| it > 25.0))
    });
    terminal.send("e");
    terminal.wait_for("Events of");
    escape(&terminal, "Events of");

    terminal.send("w");
    terminal.wait_for("Weight in percent");
    terminal.send("5y");
    terminal.wait_for("live   5%  want   5%  accepted");
    assert_eq!(ns.status()["weight"], 5);
    drop(load.stop());

    confirm(&terminal, "r", "All traffic returns to app:v2");
    terminal.wait_for("ROLLED BACK");
    assert_share(&app, "v2", 100.0);

    let load = app.load();
    terminal.send("h");
    terminal.wait_for("Esc back");
    terminal.wait_for("Release 2 · ");
    confirm(&terminal, "jU", "app:v1 is released in place of app:v2");
    ns.wait_status("the undo", |it| {
        it["phase"] == "Healthy" && it["stableImages"] == "app:v1" && it["driver"].is_null()
    });
    assert_share(&app, "v1", 100.0);
    load.stop().assert_no_failures();
    terminal.wait_for("HEALTHY");
    terminal.send("q");
    assert_ends_tidily(&mut terminal);
}

fn marked_rows_are_rolled_back_together_in_another_namespace() {
    let (home, ns) = (
        crate::cluster().namespace("on-call-home"),
        crate::namespace(),
    );
    for name in ["cart", "search", "web"] {
        ns.apply(&App::manifests(name, "app:v1", 2)[0]);
        ns.write("rollout.json", &unrouted(name).to_string());
        ns.run("apply -f rollout.json").ok();
        App::existing(&ns, name).set_image("app:v2");
    }
    ns.run("wait --all --for gate").ok();

    let terminal = open(&home.plugin("watch"));
    terminal.wait_for("n namespace");
    terminal.send("n");
    terminal.wait_for(ns.name());
    terminal.send(&format!("{}\r", ns.name()));
    terminal.wait_until("three gates", |it| {
        it.matches("WaitingForApproval").count() == 3
    });
    confirm(&terminal, "  r", "Roll back 2 Rollouts");
    terminal.wait_until("two rollbacks", |it| it.matches("RolledBack").count() == 2);
    assert_eq!(ns.status()["phase"], "WaitingForApproval");
}
