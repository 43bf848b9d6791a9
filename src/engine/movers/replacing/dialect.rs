//! How each kind that replaces its pods is held, as data.

use serde_json::{Map, Value, json};

use crate::{
    api::{Family, WorkloadRef},
    model::{Object, Write, json::*, marks},
};

const TYPE: &[&str] = &["spec", "updateStrategy", "type"];
const PARTITION: &[&str] = &["spec", "updateStrategy", "rollingUpdate", "partition"];
const FLAT_PARTITION: &[&str] = &["spec", "updateStrategy", "partition"];
/// Above every ordinal, so that lost and added pods get the stable revision too.
const CLOSED: i32 = i32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// The partition is the lowest index that is updated.
    Ordinal,
    /// The partition is how many pods stay, and the controller picks.
    Count,
    /// It updates nothing by itself, and any pod that it makes has the new template.
    Eviction,
}

pub struct Dialect {
    pub order: Order,
    /// A pod that is lost comes back with the live template, whatever the hold.
    pub leaks: bool,
    partition: &'static [&'static str],
    /// The fields of the hold, with their values.
    hold: Vec<(&'static [&'static str], Value)>,
}

impl Dialect {
    pub fn of(reference: &WorkloadRef, workload: Option<&Object>) -> Self {
        let rolling = || vec![(TYPE, json!("RollingUpdate")), (PARTITION, json!(CLOSED))];
        let unordered = workload.is_some_and(|it| {
            !it["spec"]["updateStrategy"]["rollingUpdate"]["unorderedUpdate"].is_null()
                || !items(&it["spec"]["reserveOrdinals"]).is_empty()
        });
        let (order, leaks, partition, hold) = match reference.family() {
            Some(Family::DaemonSet) => (
                Order::Eviction,
                true,
                PARTITION,
                vec![(TYPE, json!("OnDelete"))],
            ),
            Some(Family::AdvancedDaemonSet) => (Order::Count, true, PARTITION, rolling()),
            Some(Family::CloneSet) => {
                let path = if reference.api_version().ends_with("/v1alpha1") {
                    FLAT_PARTITION
                } else {
                    PARTITION
                };
                (Order::Count, false, path, vec![(path, json!("100%"))])
            }
            _ => (
                if unordered {
                    Order::Count
                } else {
                    Order::Ordinal
                },
                false,
                PARTITION,
                rolling(),
            ),
        };
        Self {
            order,
            leaks,
            partition,
            hold,
        }
    }

    pub fn is_closed(&self, workload: &Object) -> bool {
        self.hold
            .iter()
            .all(|(path, value)| at(workload, path) == value)
    }

    /// The partition, if it is the one that we lowered it to, and the revision that was for.
    pub fn lowered<'a>(&self, workload: &'a Object) -> Option<(u32, &'a str)> {
        let (partition, revision) = workload.annotation(marks::LOWERED)?.split_once('/')?;
        Some((partition.parse().ok()?, revision))
            .filter(|(partition, _)| at(workload, self.partition) == partition)
    }

    pub fn lower(&self, workload: &Object, partition: u32) -> Option<Write> {
        Write::edit(workload, |new| {
            set(new, self.partition, partition);
            set(
                new,
                &["metadata", "annotations", marks::LOWERED],
                format!("{partition}/{}", workload.revision()),
            );
        })
    }

    fn saved(workload: &Object) -> Map<String, Value> {
        workload
            .annotation(marks::STRATEGY)
            .and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or_default()
    }

    /// Writes the hold into `new`. Whatever it overwrites is the user's latest word, and is saved.
    pub fn close(&self, workload: &Object, new: &mut Value) {
        let (mut saved, lowered) = (Self::saved(workload), self.lowered(workload).is_some());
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

    /// Puts the user's strategy back into `new`, but for fields that they have set since.
    pub fn open(&self, workload: &Object, new: &mut Value) {
        let (saved, lowered) = (Self::saved(workload), self.lowered(workload).is_some());
        for (path, value) in &self.hold {
            if let Some(original) = saved
                .get(&path.join("."))
                .filter(|_| lowered || at(workload, path) == value)
            {
                put(new, path, Some(original.clone()).filter(|it| !it.is_null()));
            }
        }
        let strategy = &new["spec"]["updateStrategy"];
        let never_had_one = strategy["type"] == "OnDelete" && self.order != Order::Eviction;
        if never_had_one || entries(&strategy["rollingUpdate"]).next().is_none() {
            remove(new, &["spec", "updateStrategy", "rollingUpdate"]);
        }
        // A custom kind may have no default for it.
        if entries(&new["spec"]["updateStrategy"]).next().is_none() {
            remove(new, &["spec", "updateStrategy"]);
        }
        for key in [marks::STRATEGY, marks::LOWERED] {
            remove(new, &["metadata", "annotations", key]);
        }
    }
}
