//! A paused Deployment, and a ReplicaSet of ours that becomes its own at the end.
//!
//! Side by side, the Deployment knows nothing of it until then. In place, it controls it as soon as
//! it has pods, and shrinks the old one to make room.

use serde_json::{Value, json};

use super::{
    Inventory, Mover, Pods, deployment, label_pods,
    steering::{self, Move, Pair},
};
use crate::{
    api::{Cause, Outcome, Reason, Record, Release, Revision, Stage, Style},
    engine::flow::*,
    model::{Kind, Metadata, Object, Pod, Selector, Snapshot, Write, json::*, marks, template},
};

pub struct ReplicaSets<'a> {
    record: &'a Record,
    release: Option<&'a Release>,
    inventory: Inventory<'a>,
    /// The ReplicaSets that the Deployment controls.
    owned: Vec<&'a Object>,
    /// Those that we made and have not handed over.
    ours: Vec<&'a Object>,
    stable: Option<&'a Object>,
    canary: Option<&'a Object>,
}

fn pods_of<'a>(set: Option<&Object>, pods: Vec<Pod<'a>>) -> Pods<'a> {
    let mut side = Pods {
        pods,
        ..Pods::default()
    };
    if let Some(set) = set.filter(|set| !set.is_terminating()) {
        side.size = set.replicas();
        side.counted = count(&set["status"]["replicas"]) as usize;
        side.available = count(&set["status"]["availableReplicas"]).min(side.ready());
        let failure = items(&set["status"]["conditions"])
            .iter()
            .find(|it| it["type"] == "ReplicaFailure");
        // The message starts with the name of a pod, which differs at each attempt.
        let cause = |message: &str| {
            message
                .split_once("is forbidden: ")
                .map_or(message, |(_, why)| why)
                .to_owned()
        };
        side.refusal =
            failure.map(|it| format!("{set} cannot create pods: {}", cause(text(&it["message"]))));
    }
    side
}

impl<'a> ReplicaSets<'a> {
    pub fn new(record: &'a Record, snapshot: &'a Snapshot) -> Self {
        let (status, release) = (&record.status, record.status.release.as_ref());
        let mut inventory = Inventory::of(record, snapshot);
        let workload = inventory.workload;
        let (ours, others): (Vec<&Object>, Vec<&Object>) = snapshot
            .all(Kind::REPLICA_SET)
            .partition(|set| set.label(marks::ROLLOUT) == Some(&record.name));
        let owned: Vec<&Object> = others
            .into_iter()
            .filter(|set| workload.is_some_and(|it| set.controller() == Some(it.uid())))
            .collect();

        let of_release = |set: &&Object| {
            release.is_some_and(|it| set.template_label(marks::POD_TEMPLATE_HASH) == Some(&it.hash))
        };
        let handed_over = owned.iter().copied().find(of_release);
        let retiring = release.filter(|it| it.stage == Stage::Retire);
        let of_stable = owned
            .iter()
            .copied()
            .filter(|set| Some(set.revision()) == status.stable_revision.as_ref());
        // A lifted hold can start a second set of the same revision, whose pods are not ready yet.
        let serves =
            |set: &Object| count(&set["status"]["availableReplicas"]).min(set.replicas()) > 0;
        let stable = handed_over.filter(|_| retiring.is_some()).or_else(|| {
            of_stable.max_by_key(|set| (serves(set), set.replicas(), deployment::created(set)))
        });
        // With no release in flight, a set of ours that runs is a leftover, and goes as a canary does.
        let canary = ours
            .iter()
            .copied()
            .find(|set| of_release(set) || (release.is_none() && set.replicas() > 0));

        let (mut stable_pods, mut canary_pods, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for pod in snapshot.pods().filter(|pod| !pod.has_ended()) {
            let belongs_to = |set: &Object| pod.controller() == Some(set.uid());
            let released = release.is_some_and(|it| pod.label(marks::RELEASE) == Some(&it.hash));
            if stable.is_some_and(belongs_to) {
                stable_pods.push(pod);
            } else if owned.iter().any(|set| belongs_to(set)) {
                others.push(pod);
            } else if ours.iter().any(|set| belongs_to(set)) || (released && handed_over.is_none())
            {
                canary_pods.push(pod);
            }
        }

        let intruders = || {
            owned
                .iter()
                .filter(|set| stable.is_none_or(|stable| stable.uid() != set.uid()))
        };
        // Revived alone by a scale to zero and back, the old one would come back as often as we removed it.
        let retiring = retiring.filter(|_| stable.is_none_or(|it| it.replicas() > 0));
        let unexpected = intruders()
            .any(|set| set.replicas() > 0 && retiring.is_none_or(|it| *set.revision() != it.from));
        let in_place = canary
            .filter(|it| it.controller().is_some())
            .map_or(0, Object::replicas);
        let intended = stable.map_or(0, Object::replicas).saturating_add(in_place);
        if let Some(workload) = workload {
            inventory.hold = deployment::hold_of(workload, record);
            inventory.running = deployment::running(workload, &owned);
            // Were we to empty such a set while the controller empties stable, no pod would be left.
            let finished = || intruders().any(|set| deployment::is_saturated(workload, set));
            let overrun = unexpected
                && (intended < deployment::floor(workload)
                    || (intended == in_place && in_place > 0)
                    || finished());
            inventory.bypassed = status.stable_revision.is_some()
                && (overrun || (stable.is_none() && !owned.is_empty()));
        }
        inventory.marked = stable_pods
            .iter()
            .any(|pod| pod.label(marks::STABLE).is_some() && !pod.is_terminating());
        inventory.others_running = intruders()
            .map(|set| count(&set["status"]["replicas"]) as usize)
            .sum();
        inventory.handed_over = handed_over.is_some();
        (inventory.stable, inventory.canary, inventory.others) = (
            pods_of(stable, stable_pods),
            pods_of(canary, canary_pods),
            others,
        );
        Self {
            record,
            release,
            inventory,
            owned,
            ours,
            stable,
            canary,
        }
    }

    /// The Deployment, where its ReplicaSets are steered.
    fn steered(&self) -> Option<&'a Object> {
        self.inventory
            .workload
            .filter(|_| self.record.style() == Style::InPlace)
    }

    fn our_labels(&self, canary: &Object) -> Value {
        json!({(marks::ROLLOUT): self.record.name, (marks::REVISION): canary.label(marks::REVISION)})
    }

    /// Sizes the canary. In place, that is one move on the way there.
    fn resize(&self, canary: &Object, pods: u32) -> Option<Write> {
        if let Some(workload) = self
            .steered()
            .filter(|_| self.stable.is_none() && canary.controller().is_some())
        {
            // Bypassed. These pods are part of its capacity, so its own rollout has to replace them.
            return Write::edit(canary, |new| deployment::enlist(workload, new, &[]));
        }
        let (Some(workload), Some(stable)) = (self.steered(), self.stable) else {
            return Write::scale(canary, pods);
        };
        let size = Pair {
            old: stable.replicas(),
            new: canary.replicas(),
        };
        let available = Pair {
            old: self.inventory.stable.available,
            new: self.inventory.canary.available,
        };
        let step = if workload.replicas() == 0 {
            Move::New(0)
        } else if [stable, canary]
            .iter()
            .any(|set| count(&set["status"]["availableReplicas"]) > set.replicas())
        {
            // Regrown while its status counts pods that are gone, it would look full, and the other be scaled away.
            return None;
        } else {
            steering::step(workload, size, available, pods)?
        };
        match step {
            Move::Old(pods) => Write::scale(stable, pods),
            Move::New(pods) => self.steer(workload, canary, pods),
        }
    }

    fn steer(&self, workload: &Object, canary: &Object, pods: u32) -> Option<Write> {
        Write::edit(canary, |new| {
            set(new, &["spec", "replicas"], pods);
            deployment::enlist(workload, new, &self.inventory.owners);
            // Left with the Deployment, an idle one would be revived by a scale to zero and back.
            if pods == 0 {
                set(
                    new,
                    &["metadata", "ownerReferences"],
                    self.inventory.owners.clone(),
                );
                set(new, &["metadata", "labels"], json!({}));
            }
            entries(&self.our_labels(canary))
                .for_each(|(key, value)| set(new, &["metadata", "labels", key], value.clone()));
        })
    }

    fn isolation_label(&self) -> Option<&'a str> {
        self.record.traffic()?.isolation_label.as_deref()
    }

    /// The label's value on stable pods, which the Service selects.
    fn isolation(&self) -> Option<(&'a str, &'a str)> {
        let label = self.isolation_label()?;
        Some((label, self.stable?.template_label(label)?))
    }

    /// Inert, and with labels that the Deployment does not select, or it would adopt it at once.
    fn create_canary(&self, workload: &Object, release: &Release) -> Write {
        let mut template = template::plain(workload.template());
        let mut selector = workload["spec"]["selector"].clone();
        set(
            &mut template,
            &["metadata", "labels", marks::POD_TEMPLATE_HASH],
            &*release.hash,
        );
        set(
            &mut template,
            &["metadata", "labels", marks::RELEASE],
            &*release.hash,
        );
        set(
            &mut selector,
            &["matchLabels", marks::POD_TEMPLATE_HASH],
            &*release.hash,
        );
        if let Some(label) = self.isolation_label() {
            remove(&mut template, &["metadata", "labels", label]);
            remove(&mut selector, &["matchLabels", label]);
            if let Some(Value::Array(expressions)) = selector.get_mut("matchExpressions") {
                expressions.retain(|it| it["key"] != label);
            }
        }
        let set = json!({
            "metadata": {
                "labels": {(marks::ROLLOUT): self.record.name, (marks::REVISION): release.revision},
                "ownerReferences": self.inventory.owners,
            },
            "spec": {
                "replicas": 0,
                "minReadySeconds": count(&workload["spec"]["minReadySeconds"]),
                "selector": selector,
                "template": template,
            },
        });
        Write::create(
            Kind::REPLICA_SET,
            &format!("{}-{}", workload.name(), release.hash),
            set,
        )
    }

    /// The idle set that holds the template of the last rejected revision, for `retry`.
    fn keepsake(&self) -> Option<&'a Object> {
        let rolling_back = self.release.filter(|it| {
            it.ending
                .as_ref()
                .is_some_and(|it| it.outcome == Outcome::RolledBack)
        });
        let rejected =
            rolling_back
                .map(|it| &it.revision)
                .or(self.record.status.rejected.last())?;
        self.inventory.workload?;
        self.ours
            .iter()
            .copied()
            .find(|set| set.label(marks::REVISION) == Some(&rejected.0))
    }
}

impl Mover for ReplicaSets<'_> {
    fn inventory(&self) -> &Inventory<'_> {
        &self.inventory
    }

    fn obstacle(&self) -> Option<Cause> {
        let workload = self.inventory.workload?;
        let at_rest = self.steered().filter(|_| self.release.is_none());
        if let Some(cause) = super::held_by_another(workload, self.record)
            .or_else(|| steering::obstacle(at_rest?, &self.record.steps()))
        {
            return Some(cause);
        }
        let selector = Selector::of(&workload["spec"]["selector"]).without(self.isolation_label());
        selector.matches(&json!({})).then(|| {
            let message = format!(
                "the selector of {workload} must require some label, other than the isolation label"
            );
            Cause::new(Reason::WorkloadUnsupported, message)
        })
    }

    fn writable(&self) -> Vec<Metadata<'_>> {
        let stamped = |set: &&&Object| set.replicas() > 0 || set.label(marks::EPOCH).is_some();
        self.inventory
            .workload
            .iter()
            .chain(self.owned.iter().filter(stamped))
            .chain(&self.ours)
            .map(|it| it.metadata())
            .collect()
    }

    fn template(&self, revision: &Revision) -> Option<Value> {
        if let Some(set) = self.owned.iter().find(|set| set.revision() == revision) {
            return Some(template::plain(set.template()));
        }
        let set = self
            .ours
            .iter()
            .find(|set| set.label(marks::REVISION) == Some(&revision.0))?;
        let mut template = template::plain(set.template());
        if let Some((label, value)) = self.isolation() {
            crate::model::json::set(&mut template, &["metadata", "labels", label], value);
        }
        Some(template).filter(|it| template::revision(it) == *revision)
    }

    fn past_revisions(&self) -> Vec<Revision> {
        let mut sets = self.owned.clone();
        sets.sort_by_key(|set| deployment::number(set));
        sets.iter()
            .rev()
            .map(|set| set.revision().clone())
            .collect()
    }

    fn is_taken(&self, hash: &str) -> bool {
        self.owned
            .iter()
            .chain(&self.ours)
            .any(|set| set.template_label(marks::POD_TEMPLATE_HASH) == Some(hash))
    }

    fn full_size(&self) -> u32 {
        self.steered()
            .map_or(self.inventory.desired, steering::most)
    }

    fn hold(&self) -> Option<Write> {
        deployment::hold(self.inventory.workload?, self.record)
    }

    fn give_back(&self, last_release: Option<String>) -> Option<Write> {
        deployment::give_back(self.inventory.workload?, self.record, last_release)
    }

    fn remove_intruders(&self) -> Flow {
        let Some(stable) = self.stable else {
            return GO_ON;
        };
        write(
            self.owned
                .iter()
                .filter(|set| set.uid() != stable.uid())
                .filter_map(|set| Write::scale(set, 0)),
        )
    }

    fn mark(&self) -> Flow {
        let Some(marker) = self.release.map(|it| &*it.hash) else {
            return GO_ON;
        };
        // With both labels its template is neither ReplicaSet's. Were it stable's after a rollback, the
        // controller would scale ours away while it still has traffic.
        let labels = json!({(marks::STABLE): marker, (marks::RELEASE): marker});
        let unmarked = |it: &&Object| it.template_label(marks::RELEASE) != Some(marker);
        write(self.steered().filter(unmarked).map(|it| {
            Write::patch(
                it,
                json!({"spec": {"template": {"metadata": {"labels": labels}}}}),
            )
        }))?;
        // The Deployment's template has it too, so that the pods of a native rollout would be selected.
        let templates = self.inventory.workload.into_iter().chain(self.stable);
        write(templates.filter_map(|it| Write::template_label(it, marks::STABLE, Some(marker))))?;
        label_pods(&self.inventory.stable.pods, marks::STABLE, Some(marker))
    }

    fn unmark(&self) -> Flow {
        let labels = json!({"spec": {"template": {"metadata": {"labels": {(marks::STABLE): null, (marks::RELEASE): null}}}}});
        let marked = |it: &&Object| {
            it.template_label(marks::STABLE)
                .or(it.template_label(marks::RELEASE))
                .is_some()
        };
        let templates = self
            .inventory
            .workload
            .into_iter()
            .chain(self.owned.iter().copied())
            .filter(marked);
        write(templates.map(|it| Write::patch(it, labels.clone())))?;
        // A ReplicaSet that Kubernetes made meanwhile has them among its own labels.
        for key in [marks::STABLE, marks::RELEASE] {
            write(
                self.owned
                    .iter()
                    .filter_map(|set| Write::label(set, key, None)),
            )?;
        }
        label_pods(&self.inventory.stable.pods, marks::STABLE, None)
    }

    fn grow(&self, pods: u32) -> Flow {
        let (Some(workload), Some(release)) = (self.inventory.workload, self.release) else {
            return GO_ON;
        };
        match self.canary {
            // Its controller has emptied it, and would revive it in place of stable.
            Some(canary) if workload.replicas() == 0 && canary.controller().is_some() => {
                write(self.resize(canary, 0))
            }
            Some(canary) if canary.replicas() < pods && !canary.is_terminating() => {
                write(self.resize(canary, pods))
            }
            None if pods > 0 && *workload.revision() == release.revision => {
                write([self.create_canary(workload, release)])
            }
            _ => GO_ON,
        }
    }

    fn shrink(&self, pods: u32) -> Flow {
        if let Some(canary) = self.canary.filter(|it| it.replicas() > pods) {
            write(self.resize(canary, pods))?;
            return wait(
                Reason::PodsStarting,
                "waiting for stable pods to take the new ones' place",
                Limit::Deadline,
            );
        }
        // Pods whose ReplicaSet was deleted without them.
        let orphans = self
            .inventory
            .canary
            .pods
            .iter()
            .filter(|pod| pods == 0 && pod.controller().is_none());
        write(orphans.filter_map(|pod| pod.delete()))
    }

    fn empties_before(&self, pods: u32) -> bool {
        let size = Pair {
            old: self.inventory.stable.size,
            new: self.inventory.canary.size,
        };
        self.steered().is_some_and(|it| {
            steering::empties_before(deployment::ceiling(it), deployment::floor(it), size, pods)
        })
    }

    fn admit(&self, admitted: bool) -> Flow {
        let (Some(workload), Some(release), Some(canary)) =
            (self.inventory.workload, self.release, self.canary)
        else {
            return GO_ON;
        };
        if admitted && self.steered().is_none() {
            // The Service will select on this, so the pods of a native rollout need it too. And the
            // Deployment takes our ReplicaSet for its own only if the templates are equal.
            write(Write::template_label(
                workload,
                marks::RELEASE,
                Some(&release.hash),
            ))?;
        }
        let Some((label, value)) = self.isolation() else {
            return GO_ON;
        };
        write(Write::template_label(
            canary,
            label,
            admitted.then_some(value),
        ))?;
        label_pods(
            &self.inventory.canary.pods,
            label,
            admitted.then_some(value),
        )
    }

    fn hand_over(&self) -> Flow {
        let (Some(workload), Some(release), Some(canary)) =
            (self.inventory.workload, self.release, self.canary)
        else {
            return GO_ON;
        };
        // An older ReplicaSet with the same template would win over ours.
        let twins = self
            .owned
            .iter()
            .filter(|set| *set.revision() == release.revision && set.replicas() == 0);
        write(twins.filter_map(|set| Write::delete(set)))?;
        write(
            Write::template_label(workload, marks::STABLE, None)
                .filter(|_| self.steered().is_none()),
        )?;
        // The paused Deployment then sees a saturated new ReplicaSet, and scales the old one away.
        write(Write::edit(canary, |new| {
            deployment::enlist(workload, new, &[])
        }))
    }

    fn sweep(&self) -> Flow {
        // A scale of the Deployment may have emptied it, and that leaves it enlisted.
        let enlisted = self
            .keepsake()
            .filter(|it| it.replicas() == 0 && it.controller().is_some());
        write(
            self.steered()
                .zip(enlisted)
                .and_then(|(workload, set)| self.steer(workload, set, 0)),
        )?;
        let keepsake = self.keepsake().map(Object::uid);
        write(
            self.ours
                .iter()
                .filter(|set| Some(set.uid()) != keepsake)
                .filter_map(|set| Write::delete(set)),
        )
    }

    fn clear(&self) -> Flow {
        self.unmark()?;
        write(self.ours.iter().filter_map(|set| Write::delete(set)))
    }
}
