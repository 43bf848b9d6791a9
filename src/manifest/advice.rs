//! What the writer of a mistake probably meant.

use serde_json::Value;

use super::{
    invalid::Problem,
    node::{Content, Node, Part, field_path},
    schema::{FIELDS, place},
};
use crate::api::{API_VERSION, KIND};

/// Other tools' words, by where they turn up: the place, the word, our field for it and the advice.
const DIALECTS: &[(&str, &str, &str, &str)] = &[
    (
        "spec.steps[]",
        "setWeight",
        "weight",
        "Argo's `setWeight: 20` is `weight: 20%` here.",
    ),
    (
        "spec.steps[]",
        "traffic",
        "weight",
        "Kruise's `traffic: 20%` is `weight: 20%` here.",
    ),
    (
        "spec.steps[]",
        "setCanaryScale",
        "replicas",
        "Argo's `setCanaryScale` is `replicas` here.",
    ),
    (
        "spec.steps[]",
        "duration",
        "pause",
        "Write a timed pause as `pause: 5m`.",
    ),
    (
        "spec",
        "strategy",
        "steps",
        "`steps` and `style` go directly under `spec`, with no `strategy`.",
    ),
    (
        "spec",
        "canary",
        "steps",
        "`steps` go directly under `spec`, with no `canary`.",
    ),
    (
        "spec",
        "objectRef",
        "workloadRef",
        "`workloadRef` goes directly under `spec`, with no `objectRef`.",
    ),
    (
        "spec",
        "targetRef",
        "workloadRef",
        "Flagger's `targetRef` is `workloadRef` here.",
    ),
    (
        "spec",
        "template",
        "workloadRef",
        "The pod template stays in the workload that `workloadRef` names.",
    ),
    (
        "spec",
        "trafficRouting",
        "traffic",
        "Write `traffic: {service: NAME, httpRoutes: [NAME]}`.",
    ),
    (
        "spec",
        "trafficRoutings",
        "traffic",
        "Write `traffic: {service: NAME, httpRoutes: [NAME]}`.",
    ),
    (
        "spec",
        "progressDeadlineSeconds",
        "progressDeadline",
        "Write a duration: `progressDeadline: 10m`.",
    ),
    (
        "spec.traffic",
        "stableService",
        "service",
        "Argo's `stableService` is `service` here.",
    ),
    (
        "spec.traffic",
        "gateway",
        "httpRoutes",
        "List the routes as `httpRoutes: [NAME]`.",
    ),
];

/// For a field that does not exist, also the path of the one that was meant.
pub fn unknown(parent: &[Part], name: &str) -> (Problem, Option<Vec<Part>>) {
    let problem = Problem::new("unknown field");
    let here = place(parent);
    let beside = |name: &str| Some([parent, &[Part::Key(name.to_owned())]].concat());
    if let Some((.., ours, advice)) = DIALECTS.iter().find(|it| (it.0, it.1) == (&here, name)) {
        return (problem.advise(*advice), beside(ours));
    }
    let siblings: Vec<_> = FIELDS
        .iter()
        .filter(|it| it.parent == here)
        .map(|it| it.name.as_str())
        .collect();
    // Wrong indentation moves a field by one level, so prefer the home that is closest.
    let home = FIELDS
        .iter()
        .filter(|it| it.name == name)
        .min_by_key(|it| strsim::levenshtein(&it.parent, &here));
    match (nearest(name, &siblings), home) {
        (Some(near), Some(home)) => {
            let advice = format!(
                "Did you mean `{near}`? `{name}` belongs {}.",
                under(&home.parent)
            );
            (problem.advise(advice), beside(near))
        }
        (Some(near), None) => (
            problem.advise(format!("Did you mean `{near}`?")),
            beside(near),
        ),
        (None, Some(home)) => {
            let meant = field_path(format!("{}.{name}", home.parent).trim_start_matches('.'));
            (
                problem.advise(format!("`{name}` belongs {}.", under(&home.parent))),
                Some(meant),
            )
        }
        (None, None) => (
            problem.advise(format!("The fields here are {}.", siblings.join(", "))),
            None,
        ),
    }
}

fn under(parent: &str) -> String {
    match parent.strip_suffix("[]") {
        Some(list) => format!("in an item of `{list}`"),
        None if parent.is_empty() => "at the top, with no indentation".to_owned(),
        None => format!("under `{parent}`"),
    }
}

/// Case, `-` and `_` do not count, and one slip is allowed in every four letters.
fn nearest<'a>(word: &str, choices: &[&'a str]) -> Option<&'a str> {
    let plain = |text: &str| text.to_lowercase().replace(['-', '_'], "");
    let word = plain(word);
    let distance = |choice: &'a str| {
        let distance = strsim::damerau_levenshtein(&word, &plain(choice));
        (distance <= (choice.len() / 4).max(1)).then_some((distance, choice))
    };
    choices
        .iter()
        .copied()
        .filter(|it| word.len() <= 2 * it.len())
        .filter_map(distance)
        .min()
        .map(|it| it.1)
}

pub fn missing(path: &[Part]) -> Problem {
    let problem = Problem::new("is missing");
    match place(path).as_str() {
        "apiVersion" => problem.advise(format!("Add `apiVersion: {API_VERSION}`.")),
        "kind" => problem.advise(format!("Add `kind: {KIND}`.")),
        "metadata" => problem.advise("Add `metadata: {name: NAME}`."),
        "spec.workloadRef" => problem.advise("Add `workloadRef: {kind: Deployment, name: NAME}`."),
        _ => problem,
    }
}

pub fn repeated(path: &[Part]) -> &'static str {
    match path {
        [_] => "Remove one, or put `---` on a line between two documents.",
        [.., Part::Index(_), _] => "Remove one, or begin the next item with `- `.",
        _ => "Remove one of them.",
    }
}

/// Puts serde's `message` about `node` in the words of someone who writes YAML.
pub fn wrong_value(path: &[Part], node: &Node, message: &str) -> Problem {
    let (found, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
    if let Some(word) = found.strip_prefix("unknown variant `") {
        let word = word.trim_end_matches('`');
        let choices: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        let problem = Problem::new(format!("{word:?} is not one of: {}", choices.join(", ")));
        return match nearest(word, &choices) {
            Some(near) => problem.advise(format!("Did you mean `{near}`?")),
            None => problem,
        };
    }
    if !found.starts_with("invalid type: ") && !found.starts_with("invalid length ") {
        return Problem::new(message);
    }
    let expected = match expected {
        "a sequence" => "a list",
        "a boolean" => "true or false",
        "a string" => "text",
        "string or map" => "a word",
        _ if expected.starts_with("struct ") => "a map",
        _ => expected,
    };
    let found = match &node.content {
        Content::List(_) => "a list".to_owned(),
        Content::Map(_) => "a map".to_owned(),
        Content::Scalar(Value::Null) => "nothing".to_owned(),
        Content::Scalar(value) => value.to_string(),
    };
    let problem = Problem::new(format!("expected {expected}, found {found}"));
    let here = place(path);
    match (&node.content, expected) {
        (Content::Map(_), _) if here == "spec.steps[].pause" => problem.advise(
            "Write `pause: manual` for `pause: {}`, and `pause: 5m` for `pause: {duration: 5m}`.",
        ),
        (Content::Scalar(Value::Bool(_) | Value::Number(_)), "text") => problem.advise(
            "Put it in quotes: YAML reads numbers, and words such as yes and no, as other types.",
        ),
        (Content::Scalar(_), "true or false") => {
            problem.advise("Write true or false, with no quotes.")
        }
        (_, "a list") => {
            problem.advise("Begin each item with `- `, or put the items in [brackets].")
        }
        (_, "a map") if FIELDS.iter().any(|it| it.parent == here) => {
            let names: Vec<_> = FIELDS
                .iter()
                .filter(|it| it.parent == here)
                .map(|it| it.name.as_str())
                .collect();
            problem.advise(format!("Its fields are {}.", names.join(", ")))
        }
        _ => problem,
    }
}
