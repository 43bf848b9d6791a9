//! A router for any resource, driven by the user's JSON Patch. We undo our last change before we
//! apply the patch again, so changes never pile up.

mod guard;
mod inverse;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Acceptance, Reset, Role, Router, RouterContext, Share, notes::Notes};
use crate::{
    api::{Cause, Custom, Op, Percent, Split, variables},
    model::{Kind, Object, Write, json::*, marks},
};
use inverse::Edit;

/// What we changed on the object for one Service. It is stored, so the field names must stay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Note {
    canary: String,
    weight: Percent,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mirror: Option<Percent>,
    edits: Vec<Edit>,
}

/// Whether `object` has a custom router's note for this Service.
pub fn has_patched(object: &Object, service: &str) -> bool {
    Notes::of(Some(object)).get::<Note>(service).is_some()
}

/// The router for one entry of `traffic.custom`.
pub struct Patched<'a> {
    context: RouterContext<'a>,
    spec: &'a Custom,
    kind: Kind,
    object: Option<&'a Object>,
    notes: Notes,
    note: Option<Note>,
}

impl<'a> Patched<'a> {
    pub fn new(context: RouterContext<'a>, spec: &'a Custom) -> Self {
        let kind = Kind::custom(&spec.api_version, &spec.kind);
        let object = context.snapshot.get(kind, &spec.name);
        let notes = Notes::of(object);
        Self {
            context,
            spec,
            kind,
            object,
            note: notes.get(&context.traffic.service),
            notes,
        }
    }

    fn variable(&self, name: &str, split: &Split) -> Option<Value> {
        let RouterContext {
            record, traffic, ..
        } = self.context;
        let release = record.status.release.as_ref();
        Some(match name {
            "name" => json!(record.name),
            "namespace" => json!(record.namespace),
            "revision" => json!(release.map_or("next", |it| &it.revision.0)),
            "step" => json!(release.map_or(1, |it| it.step)),
            "weight" => json!(split.weight.get()),
            "stableWeight" => json!(100 - split.weight.get()),
            "mirror" => json!(split.mirror.unwrap_or_default().get()),
            "service" => json!(traffic.service),
            "canaryService" => json!(traffic.canary_service()),
            _ => return None,
        })
    }

    /// Expands the variables in `value`. With `numbers`, a string that is nothing but a numeric
    /// variable, such as `"$(weight)"`, becomes a number.
    fn fill(&self, value: &Value, split: &Split, numbers: bool) -> Value {
        let as_text = |it: Value| it.as_str().map_or_else(|| it.to_string(), str::to_owned);
        match value {
            Value::String(text) => {
                let only_variable = text
                    .strip_prefix("$(")
                    .and_then(|it| self.variable(it.strip_suffix(')')?, split));
                match only_variable {
                    Some(value) if numbers => value,
                    _ => variables::expand(text, |name| self.variable(name, split).map(as_text))
                        .into(),
                }
            }
            Value::Array(list) => list
                .iter()
                .map(|it| self.fill(it, split, numbers))
                .collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, it)| (key, self.fill(it, split, numbers)))
                .collect(),
            other => other.clone(),
        }
    }

    fn restored(&self, object: &Object) -> Value {
        let mut value = Value::clone(object);
        for edit in self.note.iter().flat_map(|it| &it.edits) {
            edit.undo(
                &mut value,
                &self.context.traffic.canary_service(),
                &self.context.traffic.service,
            );
        }
        value
    }

    fn patched(&self, restored: &Value, split: &Split) -> Result<Value, String> {
        let mut value = restored.clone();
        // Make sure that both maps exist, so that a patch can add a key without knowing whether
        // they do.
        for field in ["labels", "annotations"] {
            let kept: Value = entries(&value["metadata"][field])
                .map(|(key, it)| (key, it.clone()))
                .collect();
            set(&mut value, &["metadata", field], kept);
        }
        for (index, operation) in self.spec.patch.iter().enumerate() {
            let replaces_string = operation.op == Op::Replace
                && value.pointer(&operation.path).is_some_and(Value::is_string);
            let numbers = !operation.path.starts_with("/metadata/") && !replaces_string;
            let filled = serde_json::from_value(self.fill(&json!(operation), split, numbers));
            let applied = filled.map_err(|it| it.to_string()).and_then(|it| {
                json_patch::patch(&mut value, &[it]).map_err(|error| error.kind.to_string())
            });
            applied.map_err(|why| {
                format!("does not take patch[{index}], at {}: {why}", operation.path)
            })?;
        }
        drop_nulls(&mut value);
        Ok(value)
    }

    /// Why the patch does not fit the object, or may not be applied to it.
    fn fault_of_patch(&self, split: &Split) -> Option<String> {
        let object = self.object?;
        let restored = self.restored(object);
        match self.patched(&restored, split) {
            Ok(patched) => guard::refusal(object, self.context.traffic, &restored, &patched),
            Err(why) => Some(why),
        }
    }

    fn uses_weight(&self) -> bool {
        self.spec.uses("weight") || self.spec.uses("stableWeight")
    }

    /// Our note, unless someone has undone all the edits that it lists.
    fn applied_note(&self) -> Option<&Note> {
        let object = self.object?;
        let note = self.note.as_ref()?;
        note.edits
            .iter()
            .any(|it| it.remains(object, &note.canary))
            .then_some(note)
    }
}

impl Router for Patched<'_> {
    fn title(&self) -> String {
        self.kind.title(&self.spec.name)
    }

    fn object(&self) -> Option<&Object> {
        self.object
    }

    fn borrowed(&self) -> Option<&Object> {
        self.written()
    }

    /// An object that may not be patched does not get the fence's label either.
    fn written(&self) -> Option<&Object> {
        let object = self.object?;
        let restored = self.restored(object);
        let is_refused = self.note.is_none()
            && self.patched(&restored, &Split::ALL).is_ok_and(|patched| {
                guard::refusal(object, self.context.traffic, &restored, &patched).is_some()
            });
        (!is_refused).then_some(object)
    }

    fn obstacle(&self) -> Option<Cause> {
        self.object.is_none().then(|| super::missing(self))
    }

    fn objection(&self, split: &Split) -> Option<String> {
        let why = if !split.matches.is_empty() || split.headers.is_some() {
            "is a custom router, which takes no matches and no requestHeaderModifier"
        } else if split.mirror.is_some() && !self.spec.uses("mirror") {
            "cannot mirror, as its patch does not use $(mirror)"
        } else if split.weight > Percent::ZERO && *split != Split::ALL && !self.uses_weight() {
            "cannot take a weight, as its patch uses neither $(weight) nor $(stableWeight)"
        } else if split.is_none() {
            return None;
        } else {
            return self.fault_of_patch(split);
        };
        Some(why.to_owned())
    }

    fn render(&self, split: &Split) -> Option<Write> {
        let (object, none) = (self.object?, Split::NONE);
        // A patch that uses no weight cannot give 100%. Restore the object: the finish switches the
        // Service itself.
        let split = if *split == Split::ALL && !self.uses_weight() {
            &none
        } else {
            split
        };
        if split.is_none() && self.note.is_none() {
            return None;
        }
        let (mut new, mut note) = (self.restored(object), None);
        if !split.is_none() {
            if self.objection(split).is_some() {
                return None;
            }
            let patched = self.patched(&new, split).ok()?;
            let edits = inverse::between(&new, &patched);
            edits.iter().for_each(|it| it.apply(&mut new));
            let canary = self.context.traffic.canary_service();
            note = Some(Note {
                canary,
                weight: split.weight,
                mirror: split.mirror,
                edits,
            })
            .filter(|it| !it.edits.is_empty());
        }
        // Compare edit by edit, because the API server may have added defaults to what we wrote.
        if note == self.note
            && note
                .iter()
                .flat_map(|it| &it.edits)
                .all(|it| it.holds(object))
        {
            return None;
        }
        let annotation = self.notes.with(&self.context.traffic.service, note);
        let mut patch = merge_patch(object, &new);
        set(
            &mut patch,
            &["metadata", "annotations", marks::ORIGINAL],
            annotation,
        );
        Some(super::with_weight_event(
            self,
            Write::patch(object, patch),
            split,
        ))
    }

    fn shares(&self) -> Vec<Share> {
        let note = self.applied_note();
        let share = |weight, role| Share {
            rule: "patch".to_owned(),
            weight,
            role,
        };
        let weight = self
            .object
            .map(|_| share(note.map_or(Percent::ZERO, |it| it.weight), Role::Weight));
        weight
            .into_iter()
            .chain(
                note.and_then(|it| it.mirror)
                    .map(|it| share(it, Role::Mirror)),
            )
            .collect()
    }

    fn is_noted(&self) -> bool {
        self.note.is_some()
    }

    fn is_lowered(&self) -> bool {
        let (Some(object), Some(note)) = (self.object, &self.note) else {
            return false;
        };
        let mut edits = note.edits.iter();
        edits.any(|edit| edit.is_lowered(object, &note.canary, note.weight))
    }

    fn reset(&self) -> Option<Reset<'_>> {
        let pointers: Vec<String> = self
            .note
            .iter()
            .flat_map(|it| &it.edits)
            .map(Edit::pointer)
            .collect();
        let pointers = if pointers.is_empty() {
            "/spec".to_owned()
        } else {
            pointers.join(", ")
        };
        let reset = Reset::of(self.object?, &pointers);
        Some(Reset {
            version: self.version()?.1,
            ..reset
        })
    }

    fn acceptance(&self) -> Acceptance {
        let (Some(object), Some(name)) = (self.object, &self.spec.ready_condition) else {
            return Acceptance::Silent;
        };
        let status = &object["status"];
        let Some(condition) = items(&status["conditions"])
            .iter()
            .find(|it| it["type"] == **name)
        else {
            return Acceptance::Pending {
                gateway: format!("its controller (no {name} condition yet)"),
                serving: false,
            };
        };
        let observed = condition["observedGeneration"]
            .as_i64()
            .or(status["observedGeneration"].as_i64());
        if observed.is_some_and(|it| it < object.generation()) {
            Acceptance::Pending {
                gateway: "its controller".to_owned(),
                serving: true,
            }
        } else if condition["status"] == "True" {
            Acceptance::Accepted {
                gateways: vec!["its controller".to_owned()],
            }
        } else {
            // Many controllers report False while they work, so this is no rejection. The progress
            // deadline ends the wait.
            let why = [&condition["reason"], &condition["message"]]
                .map(text)
                .join(" ");
            Acceptance::Pending {
                gateway: format!("its controller (not {name}: {})", why.trim()),
                serving: false,
            }
        }
    }

    /// Includes the annotations, because a change to them does not raise the generation.
    fn version(&self) -> Option<(&str, String)> {
        let written = |it: &Object| json!([it.generation(), it["metadata"]["annotations"]]);
        self.object.map(|it| (it.uid(), digest(&written(it))))
    }
}
