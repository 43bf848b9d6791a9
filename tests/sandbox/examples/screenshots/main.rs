//! `cargo screenshots`: pictures of the real dashboard on the sandbox, written to `screenshots/`.

#[path = "../demo/build.rs"]
mod build;
mod recording;
mod svg;

use std::path::Path;

use anyhow::Result;
use sandbox::{App, Cluster, Prometheus, Terminal, run};
use serde_json::{Value, json};

use svg::{DARK, LIGHT, Theme};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../screenshots");

fn main() -> Result<()> {
    sandbox::intercept();
    let executable = build::build()?;
    let namespace = Cluster::start()?.namespace("shop");
    let plugin = |line: &str| {
        let mut command = namespace.command(&executable);
        command.args(line.split(' '));
        command
    };
    let mut manifests = App::manifests("web", "web:1.7", 10);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "MARKERS", "value": "slow20"}]);
    let web = App::deploy(&namespace, &manifests);
    let _loads = [
        web.traffic().rate(60).start(),
        web.traffic().header("x-staff", "yes").rate(20).start(),
    ];
    let routed = json!({"service": "web", "httpRoutes": ["web"], "settle": "1s"});
    let staff =
        json!({"replicas": 1, "matches": [{"headers": [{"name": "x-staff", "value": "yes"}]}]});
    let steps = json!([staff, {"weight": "25%", "pause": "2s"}, {"weight": "50%"}]);
    let mut rollouts = vec![rollout("web", &routed, &steps)];
    let check = |name: &str, query: &str, limit: &str, value: Value| {
        let source = json!({"url": namespace.prometheus().url(), "window": "5s", "query": query, limit: value});
        json!({"name": name, "interval": "2s", "prometheus": source})
    };
    rollouts[0]["spec"]["checks"] = json!([
        check("errors", Prometheus::ERROR_RATE, "max", json!(0.01)),
        check(
            "latency",
            Prometheus::LATENCY,
            "vsStable",
            json!({"maxIncrease": "50%"})
        ),
    ]);
    for name in ["cart", "checkout", "search"] {
        namespace.apply(&App::manifests(name, &format!("{name}:2.3"), 4)[0]);
        rollouts.push(rollout(
            name,
            &Value::Null,
            &json!([{"replicas": 2}, {"replicas": 4}]),
        ));
    }
    namespace.write(
        "rollouts.json",
        &json!({"apiVersion": "v1", "kind": "List", "items": rollouts}).to_string(),
    );
    run(&mut plugin("apply -f rollouts.json"));

    let terminal = Terminal::spawn(&plugin("watch web"), 120, 34);
    terminal.wait_for("HEALTHY");
    write("release", &recording::of_release(&terminal, &web))?;
    drop(terminal);

    let terminal = Terminal::spawn(&plugin("watch web"), 120, 34);
    terminal.wait_for("HEALTHY");
    web.set_image("web:1.9");
    terminal.wait_until("a trend", |it| {
        it.contains("APPROVAL  step 1 of 3") && it.contains("▁▁▁▁▁")
    });
    save(&terminal, "match", &DARK)?;
    terminal.send("a");
    terminal.wait_for("y approve");
    terminal.send("mgraphs look fine\ry");
    terminal.wait_until("the last gate", |it| {
        it.contains("APPROVAL  step 3 of 3") && it.contains("for 20s")
    });
    save(&terminal, "gate", &DARK)?;
    terminal.send("a");
    terminal.wait_for("y approve");
    save(&terminal, "approve", &DARK)?;
    terminal.send("nd");
    terminal.wait_for("Pod template");
    save(&terminal, "diff", &DARK)?;

    let small = Terminal::spawn(&plugin("watch web"), 80, 24);
    small.wait_for("a approve");
    save(&small, "light", &LIGHT)?;

    // A driver that gives up on a broken release before its pods count as failed, and leaves it unattended.
    App::existing(&namespace, "checkout").set_image("checkout:2.4-noconfig");
    plugin("wait checkout --timeout 6s").output()?;
    let list = Terminal::spawn(&plugin("watch"), 120, 28);
    list.wait_until("the failing pods", |it| {
        ["UNATTENDED", "2 failing", "5/5"]
            .iter()
            .all(|text| it.contains(text))
    });
    save(&list, "list", &DARK)?;

    drop((list, small));
    terminal.send("\x1b");
    terminal.wait_for("a approve");
    web.set_image("web:2.0-errors10");
    terminal.wait_for("check errors failed 3 times");
    save(&terminal, "caught", &DARK)
}

fn rollout(name: &str, traffic: &Value, steps: &Value) -> Value {
    let spec = json!({"workloadRef": {"kind": "Deployment", "name": name}, "traffic": traffic, "steps": steps});
    json!({"apiVersion": "kubectl-rollouts.io/v1", "kind": "Rollout", "metadata": {"name": name}, "spec": spec})
}

fn save(terminal: &Terminal, name: &str, theme: &Theme) -> Result<()> {
    // A frame may arrive in pieces.
    let mut last = String::new();
    terminal.wait_until("a still screen", |screen| {
        std::mem::replace(&mut last, screen.into()) == screen
    });
    write(name, &svg::picture(&terminal.screen(), theme))
}

fn write(name: &str, svg: &str) -> Result<()> {
    std::fs::write(Path::new(FOLDER).join(format!("{name}.svg")), svg)?;
    println!("screenshots/{name}.svg");
    Ok(())
}
