//! SIGKILL after each write. The kills are chained within one release, and an undisturbed run is the oracle.

use std::collections::BTreeSet;

use ::sandbox::{Fault, Namespace, Seen};
use serde_json::{Value, json};

use super::scene::*;
use crate::namespace;

tests![
    a_finish_survives_a_kill_after_each_write,
    a_rollback_survives_a_kill_after_each_write
];

/// More kills than this mean that the drivers repeat each other's work.
const MOST_KILLS: usize = 60;

fn a_finish_survives_a_kill_after_each_write() {
    kill_after_each_write("promote web --step 1", "v2");
}

fn a_rollback_survives_a_kill_after_each_write() {
    kill_after_each_write("rollback web", "v1");
}

fn kill_after_each_write(line: &str, version: &str) {
    let (calm, stormy) = (namespace(), namespace());
    let ((expected, end), killed) = std::thread::scope(|scope| {
        let oracle = scope.spawn(|| undisturbed(&calm, line, version));
        let killed = killed(&stormy, line, version);
        (oracle.join().unwrap(), killed)
    });
    assert_eq!(end_state(&stormy), end);
    println!(
        "{line}: {} kills, for {} writes of an undisturbed run",
        killed.len(),
        expected.len()
    );
    let (expected, killed) = (numbered(expected), numbered(killed));
    assert!(expected.len() >= 10, "{expected:#?}");
    let missed: Vec<_> = expected.difference(&killed).collect();
    assert!(
        missed.is_empty(),
        "no kill followed {missed:#?}; they followed {killed:#?}"
    );
}

fn undisturbed(ns: &Namespace, line: &str, version: &str) -> (Vec<String>, Value) {
    let scene = Scene::at_gate(ns);
    let mut before = progress(&stored_status(ns));
    let proxy = ns.proxy(|_| Fault::Pass);
    scene.spawn(&proxy, line).finish().ok();
    scene.ends_on(version);
    let mut effects = Vec::new();
    for request in proxy
        .requests()
        .iter()
        .filter(|it| it.is_write() && it.code.is_some_and(|code| code < 300))
    {
        effects.extend(effect(request, &before));
        if writes(request, "configmaps") {
            before = progress(&status_in(&request.body));
        }
    }
    // After the hand-over we race the Deployment's controller to scale the old ReplicaSet away. A driver
    // that has to start first always loses.
    effects.retain(|it| version == "v1" || !it.ends_with(r#"{"spec":{"replicas":0}}"#));
    (effects, end_state(ns))
}

fn killed(ns: &Namespace, line: &str, version: &str) -> Vec<String> {
    let scene = Scene::at_gate(ns);
    let mut effects = Vec::new();
    loop {
        let status = stored_status(ns);
        let before = progress(&status);
        let line = if status["release"].is_null() {
            "wait web"
        } else {
            line
        };
        let baseline = before.clone();
        let Some(last) = scene.kill_after(line, move |it| effect(it, &baseline).is_some()) else {
            break;
        };
        effects.extend(effect(&last, &before));
        assert!(effects.len() <= MOST_KILLS, "{effects:#?}");
    }
    scene.ends_on(version);
    effects
}

/// What a record says, less who drives and what is told to people.
fn progress(status: &Value) -> Value {
    let release = &status["release"];
    json!({
        "stage": release["stage"],
        "step": release["step"],
        "approved": release["gate"]["approval"].is_object(),
        "ending": [release["ending"]["outcome"], release["ending"]["templateRestored"]],
        "stable": status["stableRevision"],
        "ended": status["history"].as_array().map(Vec::len),
    })
}

/// What a write changes, in words that are the same in every run. None for Leases, Events, the claim and the
/// fence: each new driver writes those again.
fn effect(request: &Seen, before: &Value) -> Option<String> {
    let (_, rest) = request.path.split_once("/namespaces/")?;
    let object = rest.split_once('/')?.1;
    if object.starts_with("leases") || object.starts_with("events") {
        return None;
    }
    if object.starts_with("configmaps") {
        let after = progress(&status_in(&request.body));
        return (after != *before).then(|| format!("record {after}"));
    }
    if request.method != "PATCH" {
        return Some(format!("{} {object}", request.method));
    }
    let mut body = request.body.clone();
    let mut metadata = body.as_object_mut()?.remove("metadata")?;
    if let Some(labels) = metadata["labels"].as_object_mut() {
        labels.remove("kubectl-rollouts.io/epoch");
    }
    let mut fields = metadata.as_object()?.clone();
    fields.retain(|key, value| {
        !["uid", "resourceVersion"].contains(&&**key) && !value.is_null() && *value != json!({})
    });
    let object = if object.starts_with("pods") {
        "pod"
    } else {
        object
    };
    (!fields.is_empty() || body != json!({}))
        .then(|| format!("{object} {:?} {body}", fields.keys().collect::<Vec<_>>()))
}

/// Tells the writes to pods apart, whose names differ from run to run.
fn numbered(effects: Vec<String>) -> BTreeSet<(String, usize)> {
    let earlier = |at: usize| {
        effects[..at]
            .iter()
            .filter(|it| it.starts_with("pod ") && **it == effects[at])
            .count()
    };
    (0..effects.len())
        .map(|at| (effects[at].clone(), earlier(at)))
        .collect()
}

fn end_state(ns: &Namespace) -> Value {
    let of_kind = |kind: &str| -> Vec<Value> {
        let one = |it: &Value| {
            let metadata = &it["metadata"];
            let owners = metadata["ownerReferences"].as_array().into_iter().flatten();
            let owners: Vec<Value> = owners
                .map(|it| json!([it["kind"], it["name"], it["controller"]]))
                .collect();
            let rest = if kind == "Pod" {
                json!(null)
            } else {
                json!([metadata["name"], it["spec"]])
            };
            json!([metadata["labels"], owners, rest])
        };
        // Pods are listed by their names, which are random.
        let mut all: Vec<Value> = ns.list(kind, "").iter().map(one).collect();
        all.sort_by_key(Value::to_string);
        all
    };
    let status = stored_status(ns);
    json!({
        "objects": (["Deployment", "ReplicaSet", "Pod", "Lease"].map(of_kind)),
        "progress": progress(&status),
        "status": [status["phase"], status["driver"], status["rejected"], status["history"][0]["outcome"]],
    })
}
