//! Every decision of a whole release in each style, and of each way back. The expected sequences
//! are the text files beside this one. `UPDATE_DECISIONS=1` rewrites them, for you to review.

use std::{env, fs};

use kubectl_rollouts::internals::{api::Stage, engine::requests::Command};
use serde_json::{Value, json};
use sim::Example;

use super::{at_gate, at_rest, at_stage, roll_back, spec};

fn check(file: &str, spec: Value) {
    let then = |mut example: Example, act: fn(&mut Example)| {
        act(&mut example);
        example.run().join("\n")
    };
    let (rest, gate) = (|| at_rest(spec.clone()), || at_gate(spec.clone()));
    let sections = [
        ("Taking the hold", then(Example::new(spec.clone()), |_| {})),
        (
            "From a new image to the gate",
            then(rest(), |it| it.set_image("app:v2")),
        ),
        (
            "From an approval to the end",
            then(gate(), Example::approve),
        ),
        ("A rollback at the gate", then(gate(), roll_back)),
        (
            "A rollback at the commit point",
            then(at_stage(spec.clone(), Stage::Commit), roll_back),
        ),
        (
            "A rollback after the hand-over",
            then(at_stage(spec.clone(), Stage::Retire), roll_back),
        ),
        (
            "Giving the workload back",
            then(rest(), |it| it.ask(|_| Command::Delete)),
        ),
    ];
    let sections = sections.map(|(title, lines)| format!("# {title}\n{lines}\n"));
    let path = format!("{}/tests/decisions/{file}", env!("CARGO_MANIFEST_DIR"));
    if env::var_os("UPDATE_DECISIONS").is_some() {
        fs::write(&path, sections.join("\n")).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    let decided = sections.join("\n");
    assert!(
        decided == expected,
        "{file} differs. These were the decisions:\n\n{decided}"
    );
}

#[test]
fn canary() {
    check("canary.txt", spec("Deployment", "Canary"));
}

#[test]
fn blue_green_with_no_router() {
    let mut spec = spec("Deployment", "BlueGreen");
    json_patch::merge(
        &mut spec,
        &json!({"steps": null, "traffic": {"httpRoutes": null}}),
    );
    check("blue_green.txt", spec);
}

#[test]
fn in_place_deployment() {
    check("in_place_deployment.txt", spec("Deployment", "InPlace"));
}

#[test]
fn in_place_stateful_set() {
    check("in_place_stateful_set.txt", spec("StatefulSet", "InPlace"));
}

#[test]
fn in_place_daemon_set_with_no_router() {
    let mut spec = spec("DaemonSet", "InPlace");
    json_patch::merge(
        &mut spec,
        &json!({"steps": [{"replicas": 1}], "traffic": null}),
    );
    check("in_place_daemon_set.txt", spec);
}

#[test]
fn primary() {
    check("primary.txt", spec("Deployment", "Primary"));
}
