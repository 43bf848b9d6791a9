//! The Deployment controller, for a RollingUpdate with the default limits of 25%.

use serde_json::{Value, json};

use super::Store;
use crate::model::{Kind, Object, Selector, json::*, marks};

const DESIRED: &str = "deployment.kubernetes.io/desired-replicas";
const MAX: &str = "deployment.kubernetes.io/max-replicas";
const NUMBER: &str = "deployment.kubernetes.io/revision";

struct Sync<'a> {
    store: &'a mut Store,
    deployment: Object,
    /// Oldest first.
    sets: Vec<Object>,
    replicas: u32,
    ceiling: u32,
}

fn available(set: &Object) -> u32 {
    count(&set["status"]["availableReplicas"])
}

fn noted(set: &Object, key: &str) -> Option<u32> {
    set.annotation(key)?.parse().ok()
}

fn has_template(set: &Object, template: &Value) -> bool {
    let labels = |template| entries(template).filter(|(key, _)| *key != marks::POD_TEMPLATE_HASH);
    set.template()["spec"] == template["spec"]
        && labels(&set.template()["metadata"]["labels"]).eq(labels(&template["metadata"]["labels"]))
}

pub fn sync(store: &mut Store, tallies: bool) {
    for deployment in store.list(Kind::DEPLOYMENT) {
        let selector = Selector::of(&deployment["spec"]["selector"]);
        for orphan in store
            .list(Kind::REPLICA_SET)
            .iter()
            .filter(|it| it.controller().is_none() && selector.matches(&it["metadata"]["labels"]))
        {
            store.patch(
                Kind::REPLICA_SET,
                orphan.name(),
                &json!({"metadata": {"ownerReferences": [controller(&deployment)]}}),
            );
        }
        let mut sets: Vec<Object> = store
            .all(Kind::REPLICA_SET)
            .filter(|it| it.controller() == Some(deployment.uid()))
            .cloned()
            .collect();
        sets.sort_by(|a, b| a.uid().cmp(b.uid()));
        let replicas = deployment.replicas();
        let mut sync = Sync {
            store,
            sets,
            replicas,
            ceiling: replicas + replicas.div_ceil(4),
            deployment: deployment.clone(),
        };
        let rescaled = sync
            .sets
            .iter()
            .any(|set| set.replicas() > 0 && noted(set, DESIRED).is_some_and(|it| it != replicas));
        if deployment["spec"]["paused"] == true || rescaled {
            sync.scale()
        } else {
            sync.roll()
        }
        sync.number_current();
        if tallies {
            let pods = |set: &Object| count(&set["status"]["replicas"]);
            let (all, ready): (u32, u32) = (
                sync.sets.iter().map(pods).sum(),
                sync.sets.iter().map(available).sum(),
            );
            let status = json!({
                "observedGeneration": deployment.generation(), "updatedReplicas": sync.current().as_ref().map_or(0, pods),
                "replicas": all, "readyReplicas": ready, "availableReplicas": ready,
            });
            store.patch(
                Kind::DEPLOYMENT,
                deployment.name(),
                &json!({"status": status}),
            );
        } else if !deployment.is_observed() {
            store.patch(
                Kind::DEPLOYMENT,
                deployment.name(),
                &json!({"status": {"observedGeneration": deployment.generation()}}),
            );
        }
    }
}

pub fn controller(owner: &Object) -> Value {
    let mut reference = owner.as_owner();
    reference["controller"] = json!(true);
    reference
}

impl Sync<'_> {
    fn current(&self) -> Option<Object> {
        self.sets
            .iter()
            .find(|set| has_template(set, self.deployment.template()))
            .cloned()
    }

    /// The ReplicaSet of the live template comes last in the history, also while paused.
    fn number_current(&mut self) {
        let Some(current) = self.current() else {
            return;
        };
        let others = self.sets.iter().filter(|set| set.uid() != current.uid());
        let next = others
            .filter_map(|set| noted(set, NUMBER))
            .max()
            .unwrap_or(0)
            + 1;
        if noted(&current, NUMBER) < Some(next) {
            let patch = json!({"metadata": {"annotations": {NUMBER: next.to_string()}}});
            self.store.patch(Kind::REPLICA_SET, current.name(), &patch);
        }
    }

    fn resize(&mut self, set: &Object, size: u32) {
        if (set.replicas(), noted(set, DESIRED), noted(set, MAX))
            != (size, Some(self.replicas), Some(self.ceiling))
        {
            let annotations =
                json!({DESIRED: self.replicas.to_string(), MAX: self.ceiling.to_string()});
            self.store.patch(
                Kind::REPLICA_SET,
                set.name(),
                &json!({"metadata": {"annotations": annotations}, "spec": {"replicas": size}}),
            );
        }
    }

    /// All that a paused Deployment does.
    fn scale(&mut self) {
        let mut active: Vec<Object> = self
            .sets
            .iter()
            .filter(|set| set.replicas() > 0)
            .cloned()
            .collect();
        let current = self.current();
        if active.len() <= 1 {
            if let Some(only) = active
                .pop()
                .or(current)
                .or(self.sets.last().cloned())
                .filter(|it| it.replicas() != self.replicas)
            {
                self.resize(&only, self.replicas);
            }
            return;
        }
        let saturated = |set: &Object| {
            [
                Some(set.replicas()),
                noted(set, DESIRED),
                Some(available(set)),
            ] == [Some(self.replicas); 3]
        };
        if let Some(current) = current.filter(saturated) {
            return active
                .iter()
                .filter(|it| it.uid() != current.uid())
                .for_each(|old| self.resize(old, 0));
        }
        // In proportion, and the largest takes what is left over.
        let wanted = i64::from(self.ceiling)
            - active
                .iter()
                .map(|it| i64::from(it.replicas()))
                .sum::<i64>();
        if wanted > 0 {
            active.reverse();
        }
        active.sort_by_key(|set| std::cmp::Reverse(set.replicas()));
        let (mut left, mut sizes) = (wanted, Vec::new());
        for set in &active {
            let before = f64::from(noted(set, MAX).unwrap_or(self.ceiling).max(1));
            let fair = (f64::from(set.replicas()) * f64::from(self.ceiling) / before).round()
                as i64
                - i64::from(set.replicas());
            let change = if left == 0 {
                0
            } else if wanted > 0 {
                fair.min(left)
            } else {
                fair.max(left)
            };
            left -= change;
            sizes.push(i64::from(set.replicas()) + change);
        }
        sizes[0] += left;
        for (set, size) in active.iter().zip(sizes) {
            self.resize(set, size.max(0) as u32);
        }
    }

    fn roll(&mut self) {
        let total: u32 = self.sets.iter().map(Object::replicas).sum();
        let Some(current) = self.current() else {
            return self.create(self.ceiling.saturating_sub(total).min(self.replicas));
        };
        let size = (current.replicas() + self.ceiling.saturating_sub(total)).min(self.replicas);
        if size != current.replicas() {
            return self.resize(&current, size);
        }
        let floor = self.replicas - self.replicas / 4;
        let mut spare =
            total.saturating_sub(floor + current.replicas().saturating_sub(available(&current)));
        let mut healthy_spare = self
            .sets
            .iter()
            .map(|it| available(it).min(it.replicas()))
            .sum::<u32>()
            .saturating_sub(floor);
        for old in self
            .sets
            .clone()
            .iter()
            .filter(|it| it.uid() != current.uid() && it.replicas() > 0)
        {
            let unhealthy = old.replicas().saturating_sub(available(old)).min(spare);
            let healthy = (old.replicas() - unhealthy)
                .min(healthy_spare)
                .min(spare - unhealthy);
            (spare, healthy_spare) = (spare - unhealthy - healthy, healthy_spare - healthy);
            self.resize(old, old.replicas() - unhealthy - healthy);
        }
    }

    fn create(&mut self, size: u32) {
        let (mut template, mut selector) = (
            self.deployment.template().clone(),
            self.deployment["spec"]["selector"].clone(),
        );
        let hash = format!("n{}", self.store.serial());
        set(
            &mut template,
            &["metadata", "labels", marks::POD_TEMPLATE_HASH],
            &*hash,
        );
        set(
            &mut selector,
            &["matchLabels", marks::POD_TEMPLATE_HASH],
            &*hash,
        );
        let metadata = json!({
            "name": format!("{}-{hash}", self.deployment.name()),
            "labels": template["metadata"]["labels"],
            "annotations": {DESIRED: self.replicas.to_string(), MAX: self.ceiling.to_string()},
            "ownerReferences": [controller(&self.deployment)],
        });
        self.store.create(Kind::REPLICA_SET, json!({"metadata": metadata, "spec": {"replicas": size, "selector": selector, "template": template}}));
    }
}
