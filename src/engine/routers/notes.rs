//! What we changed on a route is noted on it in the same write, for each Service that has a release there.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::model::{Object, json::*, marks};

#[derive(Clone, Default)]
pub struct Notes(Map<String, Value>);

impl Notes {
    pub fn of(object: Option<&Object>) -> Self {
        Self(
            object
                .and_then(|it| serde_json::from_str(it.annotation(marks::ORIGINAL)?).ok())
                .unwrap_or_default(),
        )
    }

    pub fn get<T: DeserializeOwned>(&self, service: &str) -> Option<T> {
        T::deserialize(self.0.get(service)?).ok()
    }

    /// Each Service with its canary Service, which every kind of note names.
    pub fn services(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(service, note)| (&**service, text(&note["canary"])))
    }

    /// The annotation, with this Service's note replaced.
    pub fn with(&self, service: &str, note: Option<impl Serialize>) -> Option<String> {
        let mut notes = self.0.clone();
        notes.remove(service);
        notes.extend(note.map(|note| (service.to_owned(), json!(note))));
        (!notes.is_empty()).then(|| Value::from(notes).to_string())
    }
}

/// The Services that a route is noted as split for, each with its canary Service.
pub fn noted_services(route: &Object) -> Vec<(String, String)> {
    Notes::of(Some(route))
        .services()
        .map(|(service, canary)| (service.to_owned(), canary.to_owned()))
        .collect()
}
