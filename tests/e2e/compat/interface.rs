//! What scripts rely on: commands, flags, exit codes, JSON fields, reasons and the printed roles.
//!
//! The same code observes a released binary and the current one. The current one may offer more.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use ::sandbox::{App, Mock, wait_for};
use serde_json::{Value, json};

use super::{
    Program, Release, documents, help, items,
    scenario::{Setup, name},
    text,
};
use crate::support::*;

tests![nothing_that_a_release_offered_is_gone];

const HEADER: &str =
    "# Each line is `subject: traits`. A later binary must have all, and may have more.";

/// JSON fields whose values are words that scripts compare.
const WORDS: [&str; 9] = [
    "phase", "style", "state", "role", "health", "stage", "outcome", "when", "problem",
];

/// Subjects such as `flag status --output`, each with traits such as `-o` and `value=json`.
#[derive(Default)]
pub struct Facts(pub BTreeMap<String, BTreeSet<String>>);

impl Facts {
    pub fn add(&mut self, subject: impl Into<String>, traits: impl IntoIterator<Item: ToString>) {
        let traits = traits.into_iter().map(|it| it.to_string());
        self.0.entry(subject.into()).or_default().extend(traits);
    }

    pub fn extend(&mut self, prefix: &str, other: &Self) {
        for (subject, traits) in &other.0 {
            self.add(format!("{prefix} {subject}"), traits);
        }
    }

    fn parse(file: &str) -> Self {
        let mut facts = Self::default();
        for line in file.lines().filter(|line| !line.starts_with('#')) {
            let (subject, traits) = line.split_once(':').unwrap();
            facts.add(subject, traits.split_whitespace());
        }
        facts
    }

    /// A flag of one command may since have become a flag of all.
    fn find(&self, subject: &str) -> Option<&BTreeSet<String>> {
        self.0.get(subject).or_else(|| {
            let (_command, flag) = subject.strip_prefix("flag ")?.split_once(' ')?;
            self.0.get(&format!("flag {} {flag}", help::EVERY_COMMAND))
        })
    }

    fn missing_from(&self, current: &Self) -> Vec<String> {
        let mut missing = Vec::new();
        for (subject, traits) in &self.0 {
            match current.find(subject) {
                Some(now) => {
                    missing.extend(traits.difference(now).map(|it| format!("{subject}: {it}")));
                }
                None => missing.push(subject.clone()),
            }
        }
        missing
    }
}

fn nothing_that_a_release_offered_is_gone() {
    for release in Release::all() {
        let released = Facts::parse(&release.read("interface.txt"));
        let subjects = released.0.keys();
        let reasons: Vec<&str> = subjects
            .filter_map(|it| it.strip_prefix("reason "))
            .collect();
        let ns = crate::namespace();
        let current = observe(&Program::new(Path::new(BINARY), &ns), &reasons);
        let missing = released.missing_from(&current);
        assert!(
            missing.is_empty(),
            "{} had these, and the current binary does not:\n{}",
            release.version(),
            missing.join("\n")
        );
    }
}

/// The text of `interface.txt`.
pub(super) fn snapshot(program: &Program) -> String {
    // No command lists the reasons, so the binary is asked about each word of their source file.
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/api/reasons.rs");
    let source = fs::read_to_string(source).unwrap();
    let words = source.split(|letter: char| !letter.is_alphanumeric());
    let candidates: BTreeSet<&str> = words
        .filter(|it| it.starts_with(char::is_uppercase))
        .collect();
    let mut file = format!("{HEADER}\n");
    for (subject, traits) in observe(program, &Vec::from_iter(candidates)).0 {
        let traits: String = traits.iter().map(|it| format!(" {it}")).collect();
        file += &format!("{subject}:{traits}\n");
    }
    file
}

fn observe(program: &Program, reasons: &[&str]) -> Facts {
    let mut facts = help::facts(program);
    observe_roles(program, &mut facts);
    observe_release(program, &mut facts);
    observe_names(program, reasons, &mut facts);
    facts
}

fn observe_roles(program: &Program, facts: &mut Facts) {
    for (variant, flags) in [
        ("person", "--role-only"),
        ("person+all", "--role-only --with primary,secrets,kruise"),
        ("controller", ""),
        ("controller+all", "-A --with primary,secrets,kruise,nodes"),
    ] {
        for role in documents(&program.run(&format!("install {flags}")).ok().stdout) {
            let title = format!("role {variant} {}/{}", text(&role["kind"]), name(&role));
            for rule in items(&role["rules"]) {
                for group in items(&rule["apiGroups"]) {
                    for resource in items(&rule["resources"]) {
                        let subject = format!("{title} {}/{}", text(group), text(resource));
                        facts.add(subject, items(&rule["verbs"]).iter().map(text));
                    }
                }
            }
            let labels = role["metadata"]["labels"].as_object().into_iter().flatten();
            for (label, _) in labels.filter(|(_, value)| *value == "true") {
                if let Some((_, joined)) = label.split_once("/aggregate-to-") {
                    facts.add(format!("{title} joins"), [joined]);
                }
            }
        }
    }
}

/// Takes a release to its gate and rolls it back, noting exit codes and JSON on the way.
fn observe_release(program: &Program, facts: &mut Facts) {
    let ns = program.ns;
    let mut run = |situation: &str, line: &str| {
        let ran = program.run(line);
        facts.add(format!("exit {situation}"), ran.code);
        if line.ends_with("-o json") {
            let command = line.split(' ').next().unwrap();
            add_fields(facts, &format!("json {command} "), &ran.json());
        }
    };
    let mock = Mock::start();
    let mut spec = Setup::Canary.spec(&mock.url("/smoke"));
    ns.gateway();
    for manifest in Setup::Canary.manifests("v1") {
        ns.apply(&manifest);
    }
    App::existing(ns, "web").wait_serving();
    program.store(&spec).ok();

    run("version", "version -o json");
    run("with an unknown flag", "status web --no-such-flag");
    run("status of no Rollout", "status other");
    run("lint of a valid file", "lint -f rollout.json");
    spec["steps"] = json!("many");
    ns.write("invalid.json", &rollout("web", &spec).to_string());
    run("lint of an invalid file", "lint -f invalid.json");
    run("plan", "plan web -o json");
    run("promote at rest", "promote web");
    run("rollback at rest", "rollback web");

    Setup::Canary.set_image(ns, "v2");
    run("wait for a gate", "wait web --for gate");
    run("promote at a gate", "promote web --reason fine");
    run("promote of a gate that was passed", "promote web --step 1");
    run(
        "promote of another revision",
        "promote web --revision 00000000",
    );
    run("wait that times out", "wait web --timeout 1s");
    run("pause", "pause web");
    run("promote while paused", "promote web");
    run("continue", "continue web");

    let driver = program.spawn("watch web -o json");
    let is_driven = |status: &Value| status["driver"]["lastSeen"].is_string();
    let revision = program.wait_status("a driver", is_driven)["revision"].clone();
    run("status in a release", "status web -o json");
    let first_line = wait_for("a line", || {
        let printed = driver.stdout();
        let line = printed.split_once('\n').map(|(line, _)| line.to_owned());
        line.ok_or_else(|| driver.stderr())
    });
    drop(driver);
    for lease in ns.list("Lease", "") {
        ns.delete("Lease", name(&lease));
    }
    run("status with a lost driver", "status web -o json");

    run("rollback at a gate", "rollback web --reason errors");
    run(
        "wait after a rollback",
        &format!("wait web --revision {}", text(&revision)),
    );
    run("status at rest", "status web -o json");
    run("list", "list -o json");
    run("history", "history web -o json");
    run("doctor with nothing to find", "doctor -o json");
    ns.delete("ConfigMap", "web.rollout");
    run("doctor with a finding", "doctor -o json");

    // Which optional parts the first line has depends on timing, and `status` covers them.
    let watched: Value = serde_json::from_str(&first_line).unwrap();
    facts.add("json watch .", watched.as_object().unwrap().keys());
}

/// Notes the path and type of every field.
fn add_fields(facts: &mut Facts, path: &str, value: &Value) {
    let kind = match value {
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(word) => {
            if WORDS.contains(&path.rsplit('.').next().unwrap()) {
                facts.add(path, [format!("value={word}")]);
            }
            Some("string")
        }
        Value::Array(elements) => {
            for element in elements {
                add_fields(facts, &format!("{path}[]"), element);
            }
            Some("array")
        }
        Value::Object(fields) => {
            for (key, inner) in fields {
                add_fields(facts, &format!("{path}.{key}"), inner);
            }
            return;
        }
    };
    facts.add(path, kind);
}

/// Finds out which reasons, phases, stages and outcomes the binary knows, by writing records.
fn observe_names(program: &Program, reasons: &[&str], facts: &mut Facts) {
    let show = |status: Value| {
        let data = json!({
            "format": "1",
            "spec": spec(&[50]).to_string(),
            "status": status.to_string(),
        });
        let labels = json!({"kubectl-rollouts.io/record": "true"});
        program.ns.apply(&json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "names.rollout", "labels": labels},
            "data": data,
        }));
        program.run("status names -o json")
    };

    // A reason that it does not know is shown as `Unknown`.
    let at = "2026-01-01T00:00:00Z";
    let event = |reason| json!({"serial": 1, "at": at, "reason": reason, "message": ""});
    let shown = show(json!({"events": reasons.iter().map(event).collect::<Value>()}))
        .ok()
        .json();
    for event in items(&shown["events"]) {
        facts.add(format!("reason {}", text(&event["reason"])), [""; 0]);
    }

    // For the others it calls the record damaged, and lists what it expected. It would read
    // around one bad field, but not if a release has lost its stable revision too.
    for (field, mut status) in [
        ("phase", json!({"phase": "?", "release": {}})),
        ("stage", json!({"release": {"stage": "?"}})),
        (
            "outcome",
            json!({"history": [{"outcome": "?"}], "release": {}}),
        ),
    ] {
        status["stableRevision"] = json!(1);
        let refusal = show(status).exits(1).says("expected one of").stderr;
        let (_, list) = refusal.split_once("expected one of").unwrap();
        let list = list.lines().next().unwrap();
        facts.add(format!("names {field}"), list.split('`').skip(1).step_by(2));
    }
}
