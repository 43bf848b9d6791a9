//! Reads as much of a damaged record as can be trusted, so that its release can be rolled back.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{
        self, Attribution, Binding, Check, InvalidSpec, SharedChecks, Spec, Stage, Status,
        WorkloadRef, check_name,
    },
    manifest,
    model::{json::*, marks},
};

/// The fields that are taken over from an invalid spec, each only if it is valid. A field comes
/// after those that its validity depends on.
const SPEC_FIELDS: [&str; 13] = [
    "group",
    "hours",
    "historyLimit",
    "steps",
    "maxUnready",
    "progressDeadline",
    "onFailure",
    "disabled",
    "hold",
    "primary",
    "podLabels",
    "checks",
    "notifications",
];

/// Fields of the status that a release can lose and still go on safely.
const DISPENSABLE: [&str; 12] = [
    "/knownCredit",
    "/release/audit",
    "/phase",
    "/reason",
    "/message",
    "/history",
    "/events",
    "/notices",
    "/driver",
    "/release/started",
    "/release/images",
    "/release/log",
];

fn valid_spec(spec: &Value) -> Result<Spec, String> {
    let spec = Spec::deserialize(spec).map_err(|error| format!("spec: {error}"))?;
    match spec.mistakes().first() {
        Some(mistake) => Err(mistake.to_string()),
        None => Ok(spec),
    }
}

/// The stored spec. If that is invalid, its valid part and what is wrong. `name` is the Rollout's.
pub fn spec(stored: &str, name: &str, binding: Option<&Binding>) -> (Spec, Option<InvalidSpec>) {
    // We store JSON, and this way is the fastest. A person writes YAML.
    let as_json = serde_json::from_str::<Value>(stored).ok();
    let json_mistake = match as_json.as_ref().map(valid_spec) {
        Some(Ok(spec)) => return (spec, None),
        Some(Err(why)) => Some(why),
        None => None,
    };
    let why = match manifest::read_stored_spec(stored) {
        Ok(spec) => return (spec, None),
        Err(why) => json_mistake.unwrap_or(why),
    };
    let written = as_json.unwrap_or_else(|| manifest::parse_stored_spec(stored));
    let mut spec = match binding {
        Some(binding) => Spec::of_binding(binding),
        None => valid_spec(&json!({"workloadRef": written["workloadRef"], "steps": []}))
            .unwrap_or_else(|_| Spec::new(WorkloadRef::deployment(name), Vec::new())),
    };
    let mut try_field = |field: &str, value: Value| {
        let mut fuller = json!(spec);
        set(&mut fuller, &[field], value);
        valid_spec(&fuller).map(|fuller| spec = fuller).is_ok()
    };
    for field in SPEC_FIELDS {
        if try_field(field, written[field].clone()) || field == "steps" {
            continue;
        }
        // One bad check must not turn the others off.
        let mut kept = Vec::new();
        for item in items(&written[field]).iter().take(100) {
            kept.push(item);
            if !try_field(field, json!(kept)) {
                kept.pop();
            }
        }
    }
    let invalid = InvalidSpec {
        why: api::clip(&why),
        spec: stored.to_owned(),
    };
    (spec, Some(invalid))
}

/// Checks the names that go into the paths of our requests, into labels, and into a Job's
/// environment. Anyone who may write the record could have chosen them.
pub fn check_status(status: &Status) -> Result<(), String> {
    let bound_spec = status.binding.as_ref().map(Spec::of_binding);
    if let Some(mistake) = bound_spec.iter().flat_map(Spec::mistakes).next() {
        return Err(mistake.to_string());
    }
    if let Some(driver) = &status.driver {
        check_name(&driver.lease, 253)?;
    }
    if let Some(release) = &status.release {
        check_shared_checks(&release.shared_checks)?;
    }
    let of_release = status.release.iter();
    let mut hashes = of_release
        .flat_map(|it| [&it.revision.0, &it.from.0, &it.hash])
        .chain(status.stable_revision.iter().map(|it| &it.0));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_hash = |it: &str| it.len() <= 63 && it.chars().all(is_plain);
    match hashes.find(|it| !is_hash(it)) {
        Some(other) => Err(format!("{:?} is not a revision", api::clip(other))),
        None => Ok(()),
    }
}

/// They are held to the rules of a spec's own checks.
fn check_shared_checks(all: &[SharedChecks]) -> Result<(), String> {
    SharedChecks::check_limits(all)?;
    for shared in all {
        check_name(&shared.entry.config_map, 253)?;
        if let Some(namespace) = &shared.namespace {
            check_name(namespace, 63)?;
        }
    }
    let checks: Vec<Check> = all.iter().flat_map(|it| it.checks.clone()).collect();
    match Check::mistakes(&checks).first() {
        Some(mistake) => Err(format!("a shared check is not valid: {}", mistake.problem)),
        None => Ok(()),
    }
}

fn valid_status(status: &Value) -> Result<Status, String> {
    let status = Status::deserialize(status).map_err(|error| error.to_string())?;
    check_status(&status).map(|()| status)
}

/// The stored status, without any field that cannot be read. If such a field might have held the
/// release back, the Rollout is paused. It fails if too little is left to roll back from.
pub fn status(stored: &str) -> Result<Status, String> {
    if stored.is_empty() {
        return Ok(Status::default());
    }
    // Nearly every record is sound, and this way is the fastest.
    let strict = serde_json::from_str(stored).map_err(|error| error.to_string());
    let why = match strict.and_then(|status| check_status(&status).map(|()| status)) {
        Ok(status) => return Ok(status),
        Err(why) => format!("status: {why}"),
    };
    let mut status = serde_json::from_str::<Value>(stored).unwrap_or_default();
    let mut lost = Vec::new();
    for parent in [&["release"][..], &["requests"], &[]] {
        lost.extend(remove_unreadable(&mut status, parent));
    }
    let is_lost = |field: &str| lost.iter().any(|it| it == field);
    let mut status = valid_status(&status).map_err(|_| why.clone())?;
    let is_essential = [
        "/binding",
        "/release",
        "/release/revision",
        "/release/hash",
        "/release/ending",
    ];
    if is_essential.into_iter().any(is_lost) {
        return Err(why);
    }
    if let Some(release) = &mut status.release {
        if is_lost("/stableRevision") || is_lost("/release/from") {
            return Err(why);
        }
        // From the hand-over on, the stable revision is the release's own.
        let is_handed_over = status.stable_revision.as_ref() == Some(&release.revision);
        if is_lost("/release/stage") && is_handed_over {
            release.stage = Stage::Retire;
        }
    }
    if let Some(field) = lost.iter().find(|it| !DISPENSABLE.contains(&it.as_str())) {
        status.requests.pause.get_or_insert(Attribution {
            by: marks::FIELD_MANAGER.to_owned(),
            why: Some(format!("status{} was damaged", field.replace('/', "."))),
            ..Attribution::default()
        });
    }
    Ok(status)
}

/// Removes the fields of the map at `parent` that cannot be read, and returns their JSON Pointers.
/// A list loses only its bad items.
fn remove_unreadable(status: &mut Value, parent: &[&str]) -> Vec<String> {
    let mut lost = Vec::new();
    for (key, value) in entries(&at(status, parent).clone()) {
        let path = [parent, &[key.as_str()]].concat();
        let is_readable = |value: Value| {
            let mut alone = Value::Null;
            set(&mut alone, &path, value);
            valid_status(&alone).is_ok()
        };
        if is_readable(value.clone()) {
            continue;
        }
        let sound = items(value).iter().filter(|it| is_readable(json!([it])));
        let mut sound: Vec<Value> = sound.cloned().collect();
        // Shared checks can be wrong only together, as when there are too many.
        if !is_readable(json!(sound)) {
            sound.clear();
        }
        put(status, &path, (!sound.is_empty()).then_some(sound));
        lost.push(format!("/{}", path.join("/")));
    }
    lost
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalid_spec_keeps_its_valid_fields_and_checks() {
        let hook = |name: &str, url: Value| json!({"name": name, "webhook": {"url": url}});
        let written = json!({
            "workloadRef": {"kind": "StatefulSet", "name": "db"},
            "steps": [{"replicas": "lots"}],
            "disabled": true,
            "checks": [hook("bad", json!(7)), hook("good", json!("http://hook"))],
        });
        let (valid, invalid) = spec(&written.to_string(), "web", None);
        assert_eq!(invalid.unwrap().spec, written.to_string());
        assert_eq!(valid.workload_ref.name, "db");
        assert!(valid.disabled && valid.mistakes().is_empty());
        let names: Vec<&str> = valid.own_checks().map(|it| &*it.name).collect();
        assert_eq!(names, ["good"]);
        assert!(spec("{", "web", None).1.is_some());
        let as_yaml = serde_saphyr::to_string(&written).unwrap();
        assert_eq!(spec(&as_yaml, "web", None).0, valid);
    }

    #[test]
    fn a_damaged_status_goes_on_or_is_paused_or_is_given_up() {
        let shared = |cron_job: &str| {
            let check = json!({"name": "smoke", "job": {"cronJob": cron_job}});
            json!({"entry": {"use": "golden"}, "checks": [check]})
        };
        let with_shared = |all: Vec<Value>| json!({"release": {"sharedChecks": all}});
        // None if it is given up, and else whether it is paused.
        for (damage, expected) in [
            (json!({}), Some(false)),
            (json!({"phase": "Sideways", "events": [1]}), Some(false)),
            (
                json!({"driver": {"lease": "../x", "name": ""}}),
                Some(false),
            ),
            (with_shared(vec![shared("smoke")]), Some(false)),
            (with_shared(vec![shared("../x")]), Some(true)),
            (with_shared(vec![shared("smoke"); 21]), Some(true)),
            (json!({"rejected": "all"}), Some(true)),
            (json!({"requests": {"pause": true}}), Some(true)),
            (json!({"release": {"stall": 1, "step": -1}}), Some(true)),
            (json!({"release": {"stage": "Later"}}), Some(true)),
            (json!({"release": {"revision": "$(TOKEN); sh"}}), None),
            (json!({"release": {"from": 1}}), None),
            (json!({"release": 1}), None),
            (json!({"binding": {"uid": 1}}), None),
            (json!("text"), None),
        ] {
            let release = json!({"revision": "bb", "from": "aa", "hash": "bbr2"});
            let mut stored = json!({"stableRevision": "aa", "release": release});
            json_patch::merge(&mut stored, &damage);
            let read = status(&stored.to_string()).ok();
            assert!(read.iter().all(|it| it.release.is_some()), "{damage}");
            let is_paused = read.map(|it| it.requests.pause.is_some());
            assert_eq!(is_paused, expected, "{damage}");
        }
    }
}
