//! P12: an autoscaler and a budget are ready for new pods before those come, and end as they were.

use serde_json::{Value, json};

use super::{Promises, Verdict, writes::Landing};
use crate::{
    api::Status,
    model::{Kind, Object, json::*, marks},
    people::{self, MEMORY_TARGET},
    run::Run,
    schedule::{Mover, Traffic},
};

impl Promises {
    /// For a write to a ReplicaSet. A neighbour that refuses our writes holds no release up.
    pub fn check_neighbours_prepared(&self, run: &Run, landing: &Landing) -> Verdict {
        let is_beside = matches!(self.setting.mover, Mover::Canary | Mover::BlueGreen);
        let is_ours = |set: &&Object| set.label(marks::ROLLOUT).is_some();
        let (Some(before), Some(after)) = (landing.before, landing.after.filter(is_ours)) else {
            return Ok(());
        };
        let store = run.world.store.borrow();
        let may_write = |kind: Kind| {
            self.attendance.writer_from(|it| it.is(kind)) <= self.attendance.driver_since()
        };
        let advancing = self.status().and_then(Status::advancing);
        if !is_beside || after.replicas() <= before.replicas() || advancing.is_none() {
            return Ok(());
        }
        if let Some(autoscaler) = store
            .get(Kind::AUTOSCALER, self.setting.name)
            .filter(|it| may_write(it.kind()))
        {
            let target = &autoscaler["spec"]["metrics"][0]["resource"]["target"];
            let target = count(&target["averageUtilization"]);
            let (old, new) = (advancing.map_or(0, |it| it.replicas), after.replicas());
            require!(
                target * old >= MEMORY_TARGET * (old + new),
                "P12: {old} + {new} pods were asked for with a target of {target}%"
            );
        }
        if let Some(budget) = store
            .get(Kind::DISRUPTION_BUDGET, self.setting.name)
            .filter(|it| may_write(it.kind()))
        {
            require!(
                self.setting.traffic == Traffic::NoRouter
                    || budget["spec"]["selector"]["matchExpressions"].is_array(),
                "P12: the budget counts the new pods"
            );
        }
        Ok(())
    }

    pub fn check_neighbours_restored(&self, run: &Run, status: Option<&Status>) -> Verdict {
        let store = run.world.store.borrow();
        let essence = |it: &Value| {
            json!([
                it["spec"],
                it["metadata"]["labels"],
                it["metadata"]["annotations"]
            ])
        };
        for (kind, mut manifest) in people::neighbours(&self.setting) {
            if kind == Kind::AUTOSCALER && self.setting.mover.has_primary() && status.is_some() {
                set(
                    &mut manifest,
                    &["spec", "scaleTargetRef", "name"],
                    self.setting.primary_name(),
                );
                set(
                    &mut manifest,
                    &["metadata", "annotations", marks::SCALES_FOR],
                    self.setting.name,
                );
            }
            // A create cannot be fenced. One that lands late leaves a budget with no selector.
            let is_inert = |it: &&Object| {
                it.label(marks::ROLLOUT).is_some() && it["spec"]["selector"].is_null()
            };
            let left: Vec<Value> = store
                .all(kind)
                .filter(|it| !is_inert(it))
                .map(|it| essence(it))
                .collect();
            require!(
                left == [essence(&manifest)],
                "P12: the {}s end as {}",
                kind.name,
                json!(left)
            );
        }
        Ok(())
    }
}
