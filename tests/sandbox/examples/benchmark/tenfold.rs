//! The requests and memory of a command over ten members of a group or ten contexts, beside one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use sandbox::{App, Namespace, USERS};
use serde_json::{Value, json};

use crate::process;
use crate::report::compare_numbers;
use crate::rig::{CALM, Rig, manifests, rollout};

const ROUNDS: usize = 3;
const PODS: u32 = 2;

/// The median of each.
struct Cost {
    requests: f64,
    mebibytes: f64,
}

pub fn group(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let steps = json!([{"weight": 10, "pause": "0s"}, {"weight": 50, "pause": "0s"}]);
    let release = |group: &str, size: usize| {
        let mut apps = Vec::new();
        for name in (0..size).map(|index| format!("{group}-{index}")) {
            apps.push(App::deploy(&rig.ns, &manifests(&name, PODS)));
            let mut member = rollout(&name, Some(Duration::from_secs(1)), &steps);
            member["spec"]["group"] = json!(group);
            rig.ns.write("rollout.json", &member.to_string());
            sandbox::run(&mut rig.plugin("apply -f rollout.json"));
        }
        measure(&rig, |round| {
            let image = format!("app:v{round}");
            apps.iter().for_each(|app| app.set_image(&image));
            rig.plugin(&format!("wait group/{group}"))
        })
    };
    let (one, ten) = (release("one", 1)?, release("ten", 10)?);
    report("A release of a group of ten", "one member", &ten, &one);
    Ok(())
}

/// Each context is a namespace of the one control plane, and gets a connection of its own.
pub fn contexts(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let namespaces = Vec::from_iter((0..11).map(|_| rig.ns.cluster().namespace("region")));
    for ns in &namespaces {
        // With no route, as a gateway for each would crowd the machine.
        let [deployment, service, _] = manifests("web", PODS);
        ns.apply(&deployment);
        ns.apply(&service);
        ns.wait_until("Deployment", "web", "to be available", |it| {
            it["status"]["availableReplicas"] == PODS
        });
    }
    let kubeconfig = kubeconfig_with_contexts(&rig, &namespaces)?;
    let plugin = |line: String| {
        let mut command = rig.plugin(&line);
        command.env("KUBECONFIG", &kubeconfig);
        command
    };
    let names = Vec::from_iter(namespaces.iter().map(Namespace::name));
    let (one, ten) = (names[0], names[1..].join(","));

    let wave = |contexts: &str| {
        measure(&rig, |round| {
            let release = format!("deploy/web --image app=app:v{round} --pause 0s");
            plugin(format!("start {release} --wave {contexts}"))
        })
    };
    let (single, all) = (wave(one)?, wave(&ten)?);
    report(
        "`start --wave` of ten contexts",
        "one context",
        &all,
        &single,
    );

    let rollout = rollout("web", None, &json!([{"weight": 50}]));
    rig.ns.write("rollout.json", &rollout.to_string());
    for name in &names {
        sandbox::run(&mut plugin(format!(
            "apply -f rollout.json --context {name}"
        )));
    }
    let list = |contexts: &str| measure(&rig, |_| plugin(format!("list --contexts {contexts}")));
    let (single, all) = (list(one)?, list(&ten)?);
    report("`list --contexts` of ten", "one context", &all, &single);
    Ok(())
}

/// It has a context for each namespace, of the same name.
fn kubeconfig_with_contexts(rig: &Rig, namespaces: &[Namespace]) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(&rig.kubeconfig)?)?;
    let context = |ns: &Namespace| {
        let mut context = config["contexts"][0]["context"].clone();
        context["namespace"] = json!(ns.name());
        json!({"name": ns.name(), "context": context})
    };
    config["contexts"] = namespaces.iter().map(context).collect();
    config["current-context"] = json!(namespaces[0].name());
    Ok(rig.ns.write("contexts.kubeconfig", &config.to_string()))
}

/// `prepare` sets the scene for a round, from 1, and gives the command that is measured.
fn measure(rig: &Rig, prepare: impl Fn(usize) -> Command) -> Result<Cost> {
    let (mut requests, mut mebibytes) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        let command = prepare(round);
        let since = SystemTime::now();
        mebibytes.push(process::run_for_peak_mebibytes(command)?);
        // The API server logs a request after it has answered.
        sleep(CALM);
        requests.push(rig.requests(USERS[0], since)?.len() as f64);
    }
    let median = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    Ok(Cost {
        requests: median(requests),
        mebibytes: median(mebibytes),
    })
}

fn report(measure: &str, name: &str, ten: &Cost, one: &Cost) {
    let requests = |count: f64| format!("{count} requests");
    compare_numbers(measure, ten.requests, name, one.requests, requests);
    let memory = |size: f64| format!("{size:.1} MiB");
    compare_numbers("Its memory", ten.mebibytes, name, one.mebibytes, memory);
}
