//! Changes an autoscaler so that the release does not mislead it, and gives it back.
//!
//! Its targets are multiplied by what `crowd.rs` works out, and its minimum is raised to the size at
//! which the release began. Both hold with no driver, and the autoscaler still does all the scaling.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{crowd::Crowd, estimate::Estimate};
use crate::model::{
    Write,
    autoscaler::{Autoscaler, FLOOR_FIELDS, amount},
    json::*,
    marks,
};

/// Whom a change is made for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub rollout: String,
    /// The release's hash. None while a primary takes over.
    pub release: Option<String>,
}

/// What the autoscaler's readings are worth now.
#[derive(Clone, Copy, PartialEq)]
pub enum Readings {
    /// Pods are still coming or going.
    Unsettled,
    /// They show what the new pods have done to each metric.
    First,
    Later,
}

/// What we keep in an annotation of the autoscaler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Note {
    owner: Owner,
    floor: u32,
    /// By the name of a field of the spec, or by a target's key.
    changed: BTreeMap<String, Changed>,
    metrics: BTreeMap<String, Estimate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Changed {
    from: Value,
    to: Value,
}

impl Note {
    fn of(autoscaler: Autoscaler) -> Option<Self> {
        serde_json::from_str(autoscaler.object.annotation(marks::SCALING)?).ok()
    }

    /// The spec as the user has it. A value that is not the one that we wrote is an edit of theirs.
    fn undo(&self, autoscaler: Autoscaler) -> Value {
        let original = |key: &str, live: &Value| {
            let changed = self.changed.get(key)?;
            (!live.is_null() && is_same(live, &changed.to)).then(|| changed.from.clone())
        };
        let mut object = Value::clone(autoscaler.object);
        for target in autoscaler.targets() {
            if let Some(live) = object.pointer_mut(&target.pointer)
                && let Some(from) = original(&target.key, live)
            {
                *live = from;
            }
        }
        for field in FLOOR_FIELDS {
            if let Some(from) = original(field, &object["spec"][field]) {
                put(
                    &mut object,
                    &["spec", field],
                    (!from.is_null()).then_some(from),
                );
            }
        }
        remove(&mut object, &["metadata", "annotations", marks::SCALING]);
        object
    }
}

fn is_same(a: &Value, b: &Value) -> bool {
    (amount(a) - amount(b)).abs() <= amount(b) * 1e-12
}

/// The Rollout whose change the autoscaler has.
pub fn changed_by(autoscaler: Autoscaler) -> Option<String> {
    Note::of(autoscaler).map(|note| note.owner.rollout)
}

pub fn give_back(autoscaler: Autoscaler) -> Option<Write> {
    let original = Note::of(autoscaler)?.undo(autoscaler);
    Write::edit(autoscaler.object, |new| *new = original)
}

pub fn adjust(
    autoscaler: Autoscaler,
    owner: &Owner,
    crowd: Crowd,
    readings: Readings,
) -> Option<Write> {
    let targets = autoscaler.targets();
    let known = Note::of(autoscaler);
    if known.is_none() && targets.is_empty() {
        return None;
    }
    let mut new = known.clone().unwrap_or_default().undo(autoscaler);
    // What an earlier release has measured, and failed to give back, is out of date.
    let known = known.filter(|it| it.owner == *owner);
    let mut note = Note {
        owner: owner.clone(),
        floor: known.as_ref().map_or(crowd.replicas, |it| it.floor),
        ..Note::default()
    };
    // Pods that have lost traffic to the canary look idle, and a rollback needs all of them.
    if crowd.share < 1.0 {
        note.floor = note.floor.max(crowd.replicas);
    }

    for target in targets {
        let live = autoscaler.object.pointer(&target.pointer)?;
        let value = new.pointer_mut(&target.pointer)?;
        let users = amount(value);
        if users <= 0.0 {
            continue;
        }
        let reading = target.reading.map(|it| it / users);
        let noted = known.as_ref().and_then(|it| it.metrics.get(&target.key));
        let estimate = match (noted.copied(), reading) {
            (None, _) if target.is_all_idle => Estimate::new(reading, crowd.replicas).all_idle(),
            (None, _) => Estimate::new(reading, crowd.replicas),
            (Some(noted), Some(now)) if !target.is_all_idle => match readings {
                Readings::First => noted.before(crowd, now).after(crowd, now),
                Readings::Unsettled | Readings::Later => noted.before(crowd, now),
            },
            (Some(noted), _) => noted,
        };
        let mut factor = estimate.factor(crowd);
        if let Some(now) = reading.filter(|_| readings != Readings::Unsettled || factor < 1.0) {
            factor = crowd.correct(factor, amount(live) / users, now);
        }
        if (factor - 1.0).abs() > 1e-6 {
            let to = target.format(users * factor, value);
            // The API server may have rewritten it, and that is no reason to write it again.
            let written = if is_same(live, &to) { live } else { &to };
            let from = std::mem::replace(value, written.clone());
            note.changed
                .insert(target.key.clone(), Changed { from, to });
        }
        note.metrics.insert(target.key, estimate);
    }
    for (field, to) in autoscaler.floor(note.floor, |field| new["spec"][field].clone()) {
        let from = new["spec"][field].clone();
        set(&mut new, &["spec", field], to.clone());
        note.changed.insert(field.to_owned(), Changed { from, to });
    }
    let note = json!(note).to_string();
    set(&mut new, &["metadata", "annotations", marks::SCALING], note);
    Write::edit(autoscaler.object, |object| *object = new)
}

/// Whether a reading that is still to come could lower a target by much.
pub fn is_in_doubt(autoscaler: Autoscaler, crowd: Crowd) -> bool {
    let metrics = Note::of(autoscaler).unwrap_or_default().metrics;
    autoscaler.targets().iter().any(|target| {
        let estimate = metrics.get(&target.key);
        !target.is_all_idle
            && target.reading.is_some()
            && estimate.is_some_and(|it| it.is_in_doubt(crowd))
    })
}

/// Whether the first targets for this crowd would be in such doubt, if they were set now.
pub fn would_be_in_doubt(autoscaler: Autoscaler, crowd: Crowd) -> bool {
    autoscaler.targets().iter().any(|target| {
        let users = autoscaler.object.pointer(&target.pointer).map(amount);
        let (Some(reading), Some(users)) = (target.reading, users) else {
            return false;
        };
        !target.is_all_idle
            && Estimate::new(Some(reading / users), crowd.replicas).is_in_doubt(crowd)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Change, Kind, Object, Snapshot};

    const CROWD: Crowd = Crowd {
        replicas: 4,
        extra: 2,
        share: 1.0,
    };

    /// The object after `write`. A merge patch of an autoscaler has no list to merge.
    fn after(object: &Object, write: impl Fn(Autoscaler) -> Option<Write>) -> Object {
        let snapshot = Snapshot::new([object.clone()]);
        let mut new = Value::clone(object);
        if let Some(write) = write(Autoscaler::all(&snapshot).next().unwrap()) {
            let Change::Patch(patch) = write.change else {
                panic!("not a patch")
            };
            json_patch::merge(&mut new, &patch);
        }
        Object::new(object.kind(), new)
    }

    fn adjusted(object: &Object) -> Object {
        after(object, |it| {
            adjust(it, &Owner::default(), CROWD, Readings::First)
        })
    }

    fn object(kind: Kind, spec: Value) -> Object {
        let metadata = json!({"uid": "u", "resourceVersion": "1", "annotations": {"a": "b"}});
        Object::new(kind, json!({"metadata": metadata, "spec": spec}))
    }

    fn hpa(metrics: Value) -> Object {
        let spec = json!({"minReplicas": 2, "maxReplicas": 9, "metrics": metrics});
        object(Kind::AUTOSCALER, spec)
    }

    fn resource(name: &str, target: Value) -> Value {
        json!({"resource": {"name": name, "target": target}})
    }

    #[test]
    fn only_what_follows_the_number_of_pods_is_changed() {
        let external =
            |target| json!({"external": {"metric": {"name": "queue"}, "target": target}});
        let untouched = hpa(json!([external(json!({"averageValue": "30"}))]));
        assert_eq!(*adjusted(&untouched), *untouched);

        let original = hpa(json!([
            resource("memory", json!({"averageValue": "100Mi"})),
            resource("cpu", json!({"averageUtilization": 80})),
            external(json!({"value": "500m"})),
            external(json!({"averageValue": "30"})),
        ]));
        let changed = adjusted(&original);
        let expected = json!([
            resource("memory", json!({"averageValue": "173015040"})),
            resource("cpu", json!({"averageUtilization": 132})),
            external(json!({"value": "825m"})),
            external(json!({"averageValue": "30"})),
        ]);
        assert_eq!(changed["spec"]["metrics"], expected);
        assert_eq!(changed["spec"]["minReplicas"], 4);
        assert_eq!(*adjusted(&changed), *changed);
        assert_eq!(*after(&changed, give_back), *original);
    }

    #[test]
    fn edits_made_meanwhile_are_kept() {
        let (cpu, memory) = (
            |target: u32| resource("cpu", json!({"averageUtilization": target})),
            |target: &str| resource("memory", json!({"averageValue": target})),
        );
        let changed = adjusted(&hpa(json!([cpu(80), memory("100Mi")])));
        let mut edited = Value::clone(&changed);
        edited["spec"]["metrics"] = json!([memory("165Mi"), cpu(60)]);
        edited["spec"]["minReplicas"] = json!(3);
        let edited = Object::new(Kind::AUTOSCALER, edited);
        for object in [adjusted(&edited), edited] {
            let spec = &after(&object, give_back)["spec"];
            assert_eq!(spec["metrics"], json!([memory("100Mi"), cpu(60)]));
            assert_eq!(spec["minReplicas"], 3);
        }
    }

    #[test]
    fn another_release_starts_from_the_size_that_it_finds() {
        let original = hpa(json!([resource("cpu", json!({"averageUtilization": 80}))]));
        let next = Owner {
            release: Some("next".to_owned()),
            ..Owner::default()
        };
        let crowd = Crowd {
            replicas: 7,
            ..CROWD
        };
        let changed = after(&adjusted(&original), |it| {
            adjust(it, &next, crowd, Readings::First)
        });
        assert_eq!(changed["spec"]["minReplicas"], 7);
        assert_eq!(*after(&changed, give_back), *original);
    }

    #[test]
    fn keda_can_still_scale_to_zero() {
        let triggers = json!([
            {"type": "cron", "metadata": {"desiredReplicas": "2"}},
            {"type": "memory", "metricType": "Utilization", "metadata": {"value": "60"}},
        ]);
        let original = object(Kind::SCALED_OBJECT, json!({"triggers": triggers}));
        let changed = adjusted(&original);
        let spec = &changed["spec"];
        assert_eq!(spec["triggers"][1]["metadata"]["value"], "99");
        assert_eq!(
            [&spec["minReplicaCount"], &spec["idleReplicaCount"]],
            [4, 0]
        );
        assert_eq!(*after(&changed, give_back), *original);
    }
}
