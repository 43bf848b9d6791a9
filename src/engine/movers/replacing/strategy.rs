//! Holds a workload by its update strategy, and gives it back. What the fields are for each kind is
//! in `api::kinds`.

use serde_json::{Map, Value};

use crate::{
    api::{Replacement, UpdateStrategy},
    model::{Object, Write, json::*, marks},
};

impl UpdateStrategy {
    /// Whether every field of the hold has its value.
    pub fn is_holding(&self, workload: &Object) -> bool {
        self.hold
            .iter()
            .all(|(path, value)| at(workload, path) == value)
    }

    /// If the partition is still where we lowered it to: that value, and the revision it was
    /// lowered for.
    pub fn lowered_partition<'a>(&self, workload: &'a Object) -> Option<(u32, &'a str)> {
        let (partition, revision) = workload.annotation(marks::LOWERED)?.split_once('/')?;
        Some((partition.parse().ok()?, revision))
            .filter(|(partition, _)| at(workload, self.partition) == partition)
    }

    pub fn lower_partition(&self, workload: &Object, partition: u32) -> Option<Write> {
        Write::edit(workload, |new| {
            set(new, self.partition, partition);
            set(
                new,
                &["metadata", "annotations", marks::LOWERED],
                format!("{partition}/{}", workload.revision()),
            );
        })
    }

    /// The user's own values for the fields of the hold, by dotted path.
    fn saved_fields(workload: &Object) -> Map<String, Value> {
        workload
            .annotation(marks::STRATEGY)
            .and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or_default()
    }

    /// Writes the hold into `new`. Any value that it overwrites is the user's latest, and is saved
    /// in an annotation, unless it is a partition that we lowered.
    pub fn set_hold(&self, workload: &Object, new: &mut Value) {
        let mut saved = Self::saved_fields(workload);
        let lowered = self.lowered_partition(workload).is_some();
        for (path, value) in &self.hold {
            if at(workload, path) != value && !(lowered && *path == self.partition) {
                saved.insert(path.join("."), at(workload, path).clone());
            }
            set(new, path, value.clone());
        }
        set(
            new,
            &["metadata", "annotations", marks::STRATEGY],
            Value::from(saved).to_string(),
        );
        remove(new, &["metadata", "annotations", marks::LOWERED]);
    }

    /// Puts the user's saved values back into `new`, except for fields that they have set since.
    pub fn remove_hold(&self, workload: &Object, new: &mut Value) {
        let saved = Self::saved_fields(workload);
        let lowered = self.lowered_partition(workload).is_some();
        for (path, value) in &self.hold {
            let is_still_ours = lowered || at(workload, path) == value;
            if is_still_ours && let Some(original) = saved.get(&path.join(".")) {
                put(new, path, Some(original.clone()).filter(|it| !it.is_null()));
            }
        }
        let strategy = &new["spec"]["updateStrategy"];
        let added_by_us =
            strategy["type"] == "OnDelete" && self.replacement != Replacement::Eviction;
        if added_by_us || entries(&strategy["rollingUpdate"]).next().is_none() {
            remove(new, &["spec", "updateStrategy", "rollingUpdate"]);
        }
        // Leave no empty map behind. A custom kind may have no default that fills it.
        if entries(&new["spec"]["updateStrategy"]).next().is_none() {
            remove(new, &["spec", "updateStrategy"]);
        }
        for key in [marks::STRATEGY, marks::LOWERED] {
            remove(new, &["metadata", "annotations", key]);
        }
    }
}
