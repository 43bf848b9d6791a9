//! The engine by example: this record and this cluster give this decision.
//!
//! `between_releases.rs` and `in_flight.rs` have rows for each line of the engine's
//! `transitions::run`. `styles.rs` has each style's whole sequences, forward and back.
//!
//! In a write, `+x` sets the label or field `x` and `-x` removes it. `pod/v1` and `replicaset/v2`
//! are named by their image. `web=75 web-canary=25` are a route's weights.

mod autoscalers;
mod between_releases;
mod checks;
mod deploys;
mod drain;
mod evidence;
mod groups;
mod in_flight;
mod on_change;
mod pod_labels;
mod rollback_window;
mod rows;
mod styles;
mod way_back;

use kubectl_rollouts::internals::{
    api::{Record, Stage},
    engine::requests::Command,
};
use serde_json::{Value, json};
use sim::Example;

/// One gate at a quarter of the traffic, behind an HTTPRoute.
fn spec(kind: &str, style: &str) -> Value {
    json!({
        "workloadRef": {"kind": kind, "name": "web"},
        "style": style,
        "traffic": {"service": "web", "httpRoutes": ["web"]},
        "steps": [{"weight": "25%"}],
    })
}

/// The workload is held at `app:v1`.
fn at_rest(spec: Value) -> Example {
    let mut example = Example::new(spec);
    example.run();
    example
}

/// `app:v2` waits for approval.
fn at_gate(spec: Value) -> Example {
    let mut example = at_rest(spec);
    example.set_image("app:v2");
    example.run();
    example
}

/// `app:v2` has just reached this stage.
fn at_stage(spec: Value, stage: Stage) -> Example {
    let mut example = at_gate(spec);
    let is_there = |record: &Record| {
        record
            .status
            .advancing()
            .is_some_and(|it| it.stage == stage)
    };
    example.run_until(is_there);
    example
}

fn roll_back(example: &mut Example) {
    example.ask(|revision| Command::Rollback { revision });
}
