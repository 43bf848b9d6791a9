//! What must be true when a run is over.

use serde_json::json;

use super::Promises;
use crate::{
    api::{Outcome, Phase, Revision},
    model::{Kind, Object, Pod, json::*, marks},
    people,
    run::Run,
    schedule::Deed,
    world::{REVISION_HASH, Store, image},
};

/// The revision that a pod was made from.
fn revision_of(store: &Store, pod: &Object) -> Option<Revision> {
    if pod.label(marks::PRIMARY).is_some() {
        return pod.label(marks::REVISION).map(|it| Revision(it.to_owned()));
    }
    let made_it = |it: &&Object| {
        pod.controller() == Some(it.uid())
            || pod
                .label(REVISION_HASH)
                .is_some_and(|hash| it.name().ends_with(hash))
    };
    store
        .all(Kind::REPLICA_SET)
        .chain(store.all(Kind::CONTROLLER_REVISION))
        .find(made_it)
        .map(|it| it.revision().clone())
}

impl Promises {
    /// P4, P5, P7 and P8, once nothing is left to happen.
    pub fn check_end(&self, run: &Run, ended: bool) {
        let record = run.record();
        let status = record.as_ref().map(|it| &it.status);
        // A broken revision that Kubernetes rolls out by itself never ends, and is never held again.
        // Shipped to a workload that was made again and not held yet, it is what is then held as stable.
        let recreated = run.has(|it| it == Deed::RecreateWorkload);
        if run.schedule.setting.broken
            && run.may_bypass()
            && status.is_none_or(|it| {
                it.release.is_none()
                    && (it.stable_revision.is_none() || (recreated && it.history.is_empty()))
            })
        {
            return;
        }
        self.require(ended, || {
            format!(
                "P8: it never ends: {:?}",
                status.map(|it| (it.phase, &it.message))
            )
        });
        let (store, Some(workload)) = (run.world.store.borrow(), run.workload()) else {
            return;
        };
        let at_rest = status.is_none_or(|it| {
            matches!(it.phase, Phase::Healthy | Phase::RolledBack)
                && it.release.is_none()
                && it.driver.is_none()
        });
        self.require(at_rest, || {
            format!(
                "P4: it ends as {:?}",
                status.map(|it| (it.phase, &it.message))
            )
        });

        let mut manifests = people::manifests(&run.schedule.setting);
        // Between releases the Service stays with the primary.
        if self.mover.has_primary() && record.is_some() {
            set(
                &mut manifests[1].1,
                &["spec", "selector", marks::PRIMARY],
                "web",
            );
            set(
                &mut manifests[1].1,
                &["metadata", "annotations", marks::NARROWED_BY],
                "web",
            );
        }
        for (kind, manifest) in &manifests[1..] {
            let left = store
                .all(*kind)
                .map(|it| {
                    json!([
                        it["spec"],
                        it["metadata"]["labels"],
                        it["metadata"]["annotations"]
                    ])
                })
                .collect::<Vec<_>>();
            // Whatever lands after the record is gone is for `doctor`.
            let left = &left[..if record.is_some() { left.len() } else { 1 }];
            self.require(
                left == [json!([
                    manifest["spec"],
                    null,
                    manifest["metadata"]["annotations"]
                ])],
                || format!("P5: the {}s end as {left:?}", kind.name),
            );
        }
        for object in [workload.kind(), Kind::REPLICA_SET, Kind::POD]
            .into_iter()
            .flat_map(|kind| store.all(kind))
        {
            let marked = [marks::STABLE, marks::EPOCH]
                .iter()
                .any(|key| object.label(key).or(object.template_label(key)).is_some());
            // Pods are not fenced, so a late label may land after the record is gone.
            let late = object.kind() == Kind::POD && run.has_faults();
            self.require(
                !marked || (record.is_none() && (late || run.has(|it| it == Deed::LiftHold))),
                || format!("P5: {object} keeps a mark"),
            );
        }
        let strategy = &workload["spec"]["updateStrategy"];
        let frozen = workload["spec"]["paused"] == true
            || strategy["type"] == "OnDelete"
            || strategy["rollingUpdate"]["partition"] == i32::MAX;
        let held = (frozen, workload.label(marks::HELD_BY).is_some());
        self.require(held == (record.is_some(), record.is_some()), || {
            format!("P5: frozen and labelled is {held:?}")
        });

        if record.is_none() {
            self.check_given_back(run, &workload);
        }

        let pods: Vec<&Object> = store.all(Kind::POD).collect();
        let uniform = pods
            .iter()
            .all(|pod| image(pod) == image(pods[0]) && Pod::new(pod).is_ready());
        self.require(
            uniform && pods.len() == self.replicas.get() as usize,
            || {
                format!(
                    "P4: the pods end as {:?}",
                    pods.iter()
                        .map(|it| (it.name(), image(it)))
                        .collect::<Vec<_>>()
                )
            },
        );
        let running = pods.first().and_then(|pod| revision_of(&store, pod));
        let running = running.as_ref();
        if self.mover.has_primary() {
            let colours: Vec<_> = pods
                .iter()
                .map(|pod| {
                    store.get(
                        Kind::CONFIG_MAP,
                        text(&pod["spec"]["volumes"][0]["configMap"]["name"]),
                    )
                })
                .map(|it| it.map(|it| it["data"]["colour"].clone()))
                .collect();
            let live = run
                .get(Kind::CONFIG_MAP)
                .map(|it| it["data"]["colour"].clone());
            // Given back, a workload stays with its copy of config that has changed.
            let healthy = status.is_some_and(|it| it.phase == Phase::Healthy)
                && !run.has(|it| it == Deed::DisableForAWhile);
            self.require(
                colours
                    .iter()
                    .all(|it| it.is_some() && (*it == live || !healthy)),
                || format!("P4: the pods end with the config {colours:?}"),
            );
        }
        self.require(
            status.is_none_or(|it| it.stable_revision.as_ref() == running),
            || "P4: the record's stable revision is not the one that runs".to_owned(),
        );
        if !run.may_bypass() {
            let completed = |it: &crate::api::PastRelease| {
                Some(&it.revision) == running && it.outcome == Outcome::Completed
            };
            let released = pods.first().is_none_or(|pod| image(pod) == "app:v1")
                || status.is_some_and(|it| it.history.iter().any(completed));
            let overtaken = run.has(|it| matches!(it, Deed::ThirdRevision | Deed::Revert));
            self.require(released || overtaken, || {
                "P6: a revision runs that was never released".to_owned()
            });
            let rejected = running.is_some_and(|it| self.rejected.borrow().contains(it));
            self.require(!rejected || overtaken, || {
                "P7: a revision runs that was rolled back".to_owned()
            });
        }
    }

    /// P5: the workload is as the user wrote it, but for its size and its template.
    fn check_given_back(&self, run: &Run, workload: &Object) {
        let mut manifest = people::manifests(&run.schedule.setting)[0].1["spec"].take();
        for field in ["replicas", "template"] {
            put(
                &mut manifest,
                &[field],
                workload["spec"].get(field).cloned(),
            );
        }
        self.require(workload["spec"] == manifest, || {
            format!("P5: it is given back as {}", workload["spec"])
        });
        let metadata = &workload["metadata"];
        let left = entries(&metadata["labels"])
            .chain(entries(&metadata["annotations"]))
            .find(|(key, _)| *key != marks::LAST_RELEASE);
        self.require(left.is_none(), || {
            format!("P5: it is given back with {left:?}")
        });
        // A create that lands after the record is gone is for `doctor`.

        let store = run.world.store.borrow();
        let ours = [workload.kind(), Kind::CONFIG_MAP]
            .into_iter()
            .flat_map(|kind| store.all(kind))
            .find(|it| it.label(marks::ROLLOUT).is_some());
        self.require(run.has_faults() || ours.is_none(), || {
            format!("P5: {:?} is left", ours.map(Object::name))
        });
    }
}
