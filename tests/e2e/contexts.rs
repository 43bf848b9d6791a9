//! `--contexts`. Each context is a namespace of the shared cluster, behind a proxy of its own.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use ::sandbox::{Fault, Namespace, Proxy, Terminal, wait_for};
use serde_json::{Value, json};

use crate::{
    dashboard::{assert_ends_tidily, confirm},
    support::*,
};

tests![
    a_slow_or_logged_out_context_holds_up_no_other,
    one_screen_acts_on_the_selected_context_and_marks_only_a_lost_one,
    the_screen_of_all_waves_approves_one_and_rolls_back_the_next,
];

/// A way into a namespace, which the test can break.
struct Door {
    proxy: Proxy,
    fault: Arc<Mutex<Fault>>,
}

impl Door {
    fn to(ns: &Namespace) -> Self {
        let fault = Arc::new(Mutex::new(Fault::Pass));
        let shared = fault.clone();
        let proxy = ns.proxy(move |_| *shared.lock().unwrap());
        Self { proxy, fault }
    }

    fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
        self.proxy.cut();
    }
}

/// A kubeconfig with these contexts. The credential plugin of `hung` never ends while its caller
/// lives.
fn kubeconfig(ns: &Namespace, doors: &[(&str, &Door)]) -> PathBuf {
    let (mut clusters, mut contexts) = (Vec::new(), Vec::new());
    for (name, door) in doors {
        let text = std::fs::read_to_string(door.proxy.kubeconfig()).unwrap();
        let own: Value = serde_json::from_str(&text).unwrap();
        let namespace = &own["contexts"][0]["context"]["namespace"];
        let user = if *name == "hung" { "hung" } else { "plain" };
        clusters.push(json!({"name": name, "cluster": own["clusters"][0]["cluster"]}));
        contexts.push(
            json!({"name": name, "context": {"cluster": name, "user": user, "namespace": namespace}}),
        );
    }
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", "while kill -0 $PPID; do sleep 1; done"],
    });
    let users = json!([{"name": "plain", "user": {}}, {"name": "hung", "user": {"exec": exec}}]);
    let config = json!({"clusters": clusters, "contexts": contexts, "users": users});
    ns.write("contexts.kubeconfig", &config.to_string())
}

fn plugin(ns: &Namespace, kubeconfig: &Path, line: &str) -> Command {
    let mut command = ns.plugin(line);
    command.env("KUBECONFIG", kubeconfig);
    command
}

/// Whether one line has all these words.
fn has_row(text: &str, words: &[&str]) -> bool {
    let has_all = |line: &str| {
        words
            .iter()
            .all(|word| line.split_whitespace().any(|it| it == *word))
    };
    text.lines().any(has_all)
}

#[track_caller]
fn wait_row(terminal: &Terminal, words: &[&str]) -> String {
    terminal.wait_until(&format!("a row with {words:?}"), |screen| {
        has_row(screen, words)
    })
}

fn a_slow_or_logged_out_context_holds_up_no_other() {
    let (eu, us) = (crate::namespace(), crate::namespace());
    let (app, _) = held(&eu, 2, &spec(&[50]));
    held(&us, 1, &spec(&[50]));
    to_gate(&eu, &app, "app:v2");
    eu.run("rollback web").ok();
    let doors = [&eu, &us, &us, &us, &us].map(Door::to);
    let names = ["eu", "us", "slow", "expired", "hung"];
    let config = kubeconfig(&eu, &names.into_iter().zip(&doors).collect::<Vec<_>>());
    doors[2].set(Fault::Delay(Duration::from_secs(60)));
    doors[3].set(Fault::Answer(401));
    let run = |line: &str| eu.run_with(&config, line);

    for (flags, error) in [
        ("eu,us --token abc", "--token is for one cluster"),
        ("eu,us --context eu", "--context is for one cluster"),
        ("eu,mars", "no context \"mars\""),
        ("eu,eu", "named twice"),
    ] {
        run(&format!("list --contexts {flags}"))
            .exits(2)
            .says(error);
    }
    assert!(doors.iter().all(|door| door.proxy.requests().is_empty()));

    // A context costs what it costs alone, and the output without the flag has none.
    let alone = run("list --context eu -o json").ok().json();
    assert_eq!(alone["items"][0].get("context"), None);
    let cost = doors[0].proxy.requests().len();
    let both = run("list --contexts us,eu -o json").ok().json();
    assert_eq!(doors[0].proxy.requests().len(), 2 * cost);
    let origin = |item: &Value| json!([item["context"], item["namespace"]]);
    let origins: Value = both["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(origin)
        .collect();
    assert_eq!(origins, json!([["us", us.name()], ["eu", eu.name()]]));
    let same_namespace = run(&format!("list --contexts us -n {}", eu.name())).ok();
    assert!(has_row(
        &same_namespace.stdout,
        &["us", eu.name(), "RolledBack"]
    ));

    let line = "list --contexts slow,hung,eu,expired,us";
    let mut list = Running::start(&mut plugin(&eu, &config, line), eu.dir());
    let early = wait_for("the rows of the contexts that answer", || {
        let text = list.stdout();
        let rows = [
            ["eu", "RolledBack"],
            ["us", "Healthy"],
            ["expired", "Unknown"],
        ];
        let has_all = rows.iter().all(|words| has_row(&text, words));
        if has_all { Ok(text) } else { Err(text) }
    });
    assert!(
        !list.has_ended() && !has_row(&early, &["slow", "Unknown"]),
        "{early}"
    );

    let history = run("history web --contexts expired,eu,us").exits(1);
    assert!(
        has_row(&history.stdout, &["eu", "app:v2", "RolledBack"]),
        "{history:?}"
    );
    assert!(
        has_row(&history.stdout, &["expired", "Unknown"]),
        "{history:?}"
    );
    history.says("us: No release of web has ended yet.");
    let history = run("history web --contexts expired,eu -o json")
        .exits(1)
        .json();
    assert_eq!(history["items"][0]["context"], "eu");
    assert_eq!(history["unknown"][0]["context"], "expired");

    let missing = run("history api --contexts us").exits(1);
    assert_eq!(missing.stdout, "");
    missing.says("context \"us\": there is no Rollout");

    let line = "watch --contexts hung,expired,us --read-only -o json";
    let watch = Running::start(&mut plugin(&eu, &config, line), eu.dir());
    wait_for("a line for each context that has answered", || {
        let text = watch.stdout();
        let lines: Vec<Value> = text.lines().flat_map(serde_json::from_str).collect();
        let is_us = |it: &Value| it["context"] == "us" && it["phase"] == "Healthy";
        let is_expired = |it: &Value| it["context"] == "expired" && it["unknown"] == true;
        let has_both = lines.iter().any(is_us) && lines.iter().any(is_expired);
        has_both.then_some(()).ok_or(text)
    });

    let list = list.finish().exits(1);
    for context in ["slow", "hung"] {
        assert!(has_row(&list.stdout, &[context, "Unknown"]), "{list:?}");
    }
    list.says("context \"slow\" is unknown")
        .says("credential plugin did not end")
        .says("log in again");
}

fn one_screen_acts_on_the_selected_context_and_marks_only_a_lost_one() {
    let (eu, us) = (crate::namespace(), crate::namespace());
    let apps = [&eu, &us].map(|ns| held(ns, 2, &spec(&[25, 50])).0);
    let doors = [&eu, &us, &us].map(Door::to);
    let config = kubeconfig(
        &eu,
        &["eu", "us", "hung"]
            .into_iter()
            .zip(&doors)
            .collect::<Vec<_>>(),
    );
    doors[1].set(Fault::Answer(401));
    let loads = apps.each_ref().map(|app| app.load());
    apps.iter().for_each(|app| app.set_image("app:v2"));

    let command = plugin(&eu, &config, "watch web --contexts eu,us,hung");
    let mut terminal = Terminal::spawn(&command, 140, 36);
    wait_row(&terminal, &["eu", "WaitingForApproval", "1/2"]);
    wait_row(&terminal, &["us", "Unknown"]);
    wait_row(&terminal, &["hung", "Unknown"]);
    confirm(&terminal, "a", "/web on eu?");
    wait_row(&terminal, &["eu", "WaitingForApproval", "2/2"]);

    doors[1].set(Fault::Pass);
    wait_row(&terminal, &["us", "WaitingForApproval", "1/2"]);
    doors[0].set(Fault::Answer(503));
    let screen = wait_row(&terminal, &["eu", "web", "Unknown"]);
    assert!(has_row(&screen, &["us", "WaitingForApproval"]), "{screen}");
    terminal.send("a");
    terminal.wait_for("not while the screen is STALE");
    terminal.send("j");
    confirm(&terminal, "r", "/web on us?");
    wait_row(&terminal, &["us", "RolledBack"]);
    assert_share(&apps[1], "v1", 100.0);
    assert_share(&apps[0], "v2", 50.0);

    doors[0].set(Fault::Pass);
    wait_row(&terminal, &["eu", "WaitingForApproval", "2/2"]);
    terminal.send("q");
    terminal.wait_for("Context: eu");
    terminal.send("l");
    let advice = assert_ends_tidily(&mut terminal);
    assert!(
        has_row(&advice, &["promote", "web", "--context", "eu"]),
        "{advice}"
    );
    for load in loads {
        load.stop().assert_no_failures();
    }
}

fn the_screen_of_all_waves_approves_one_and_rolls_back_the_next() {
    let all = [(); 3].map(|()| crate::namespace());
    let apps = all.each_ref().map(|ns| ns.app(2));
    let doors = all.each_ref().map(Door::to);
    let ns = &all[0];
    let config = kubeconfig(
        ns,
        &["staging", "eu", "us"]
            .into_iter()
            .zip(&doors)
            .collect::<Vec<_>>(),
    );
    let command = plugin(ns, &config, "watch deploy/web --contexts staging,eu,us");
    let terminal = Terminal::spawn(&command, 140, 36);
    wait_row(&terminal, &["us", "No", "Rollout", "app:v1"]);

    let line =
        "start deploy/web --image app=app:v2 --steps 50 --settle 1s --wave staging --wave eu,us";
    let start = Running::start(&mut plugin(ns, &config, line), ns.dir());
    wait_row(&terminal, &["staging", "1/2", "WaitingForApproval"]);
    terminal.wait_for("a approve");
    confirm(&terminal, "a", "Approve wave 1 on staging?");
    wait_row(&terminal, &["staging", "1/2", "Passed", "app:v2"]);
    for context in ["eu", "us"] {
        wait_row(&terminal, &[context, "2/2", "WaitingForApproval"]);
    }
    confirm(&terminal, "r", "Roll back wave 2 on eu, us?");
    start.finish().exits(3);
    for (app, version) in apps.iter().zip(["v2", "v1", "v1"]) {
        assert_share(app, version, 100.0);
    }
    wait_row(&terminal, &["us", "No", "Rollout", "app:v1"]);
}
