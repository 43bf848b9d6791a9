//! A row is a name, what happens to the record or the cluster, and the next decisions.

use kubectl_rollouts::internals::{api::InvalidSpec, engine::requests::Command, model::Kind};
use serde_json::{Value, json};
use sim::Example;

use super::spec;

pub type Row = (&'static str, fn(&mut Example), &'static [&'static str]);

pub fn canary() -> Value {
    spec("Deployment", "Canary")
}

pub fn check(situation: impl Fn() -> Example, rows: &[Row]) {
    let mut failures = Vec::new();
    for (name, change, expected) in rows {
        let mut example = situation();
        change(&mut example);
        let mut next = || {
            example.step().unwrap_or_else(|| {
                let decision = example.decide();
                example.describe(&decision)
            })
        };
        let decided: Vec<String> = expected.iter().map(|_| next()).collect();
        if decided != *expected {
            failures.push(format!(
                "{name}:\n  expected {expected:?}\n  decided  {decided:?}"
            ));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

pub fn nothing(_: &mut Example) {}

pub fn delete(example: &mut Example) {
    example.ask(|_| Command::Delete);
}

pub fn pause(example: &mut Example) {
    example.ask(|_| Command::Pause);
}

pub fn ship(example: &mut Example) {
    example.set_image("app:v2");
    example.run_cluster();
}

pub fn lift_hold(example: &mut Example) {
    example.patch_workload(json!({"spec": {"paused": null}}));
}

pub fn take_over(example: &mut Example) {
    example.record.status.epoch += 1;
}

pub fn spoil_spec(example: &mut Example) {
    let invalid = InvalidSpec {
        why: "steps[0].weight: 200% is above 100%".to_owned(),
        spec: "{}".to_owned(),
    };
    example.record.invalid = Some(invalid);
}

pub fn break_new_pods(example: &mut Example) {
    let container = json!({"name": "app", "state": {"waiting": {"reason": "InvalidImageName"}}});
    example.set_pod_status("app:v2", json!({"containerStatuses": [container]}));
}

pub fn unready(example: &mut Example, image: &str) {
    let conditions = json!([{"type": "Ready", "status": "False"}]);
    example.set_pod_status(image, json!({"conditions": conditions}));
    example.run_cluster();
}

pub fn reset_route(example: &mut Example) {
    let backends = json!([{"name": "web", "port": 80, "weight": 1}]);
    example.patch(
        Kind::HTTP_ROUTE,
        json!({"spec": {"rules": [{"backendRefs": backends}]}}),
    );
}
