//! What must be true when a run is over.

use serde_json::json;

use super::{
    Promises, Verdict,
    excuses::Breach,
    versions::{colour, has_revision},
};
use crate::{
    api::{Phase, Revision, Status},
    model::{Kind, Object, Pod, json::*, marks},
    people,
    run::Run,
    world::{REVISION_HASH, Store, image, never_gets_ready},
};

fn is_made_from(store: &Store, pod: &Object, revision: Option<&Revision>) -> bool {
    if pod.label(marks::PRIMARY).is_some() {
        return pod.label(marks::REVISION) == revision.map(|it| &*it.0);
    }
    let made_it = |owner: &&Object| {
        pod.controller() == Some(owner.uid())
            || pod
                .label(REVISION_HASH)
                .is_some_and(|hash| owner.name().ends_with(hash))
    };
    store
        .all(Kind::REPLICA_SET)
        .chain(store.all(Kind::CONTROLLER_REVISION))
        .find(made_it)
        .is_some_and(|owner| has_revision(owner, revision))
}

/// The colour in the ConfigMap that a pod's spec mounts.
fn mounted_colour(store: &Store, spec: &serde_json::Value) -> Option<String> {
    let name = text(&spec["volumes"][0]["configMap"]["name"]);
    Some(colour(&store.get(Kind::CONFIG_MAP, name)?).to_owned())
}

impl Promises {
    /// P4 to P8, once nothing is left to happen or the run has been cut short.
    pub fn check_end(&self, run: &Run, ended: bool) -> Verdict {
        let record = run.record();
        let status = record.as_ref().map(|it| &it.status);
        let standing = status.map(|it| (it.phase, &it.message));
        let workload = run.workload().ok_or("P5: the workload is gone")?;
        // Kubernetes was free to roll a broken image out, and its own rollout never ends.
        let is_wedged = run.world.store.borrow().all(Kind::POD).any(|pod| {
            never_gets_ready(pod)
                && self.versions.is_released(image(pod))
                && status.is_none_or(|it| it.release.is_none())
        });
        if is_wedged {
            require!(run.canary_weight() == 0, "P5: the canary keeps its weight");
            return Ok(());
        }
        require!(ended, "P8: it never ends: {standing:?}");
        let at_rest = status.is_none_or(|it| {
            matches!(it.phase, Phase::Healthy | Phase::RolledBack)
                && it.release.is_none()
                && it.driver.is_none()
        });
        require!(at_rest, "P4: it ends as {standing:?}");
        require!(self.is_served(run), "P9: it ends with requests failing");
        self.check_network_restored(run, status)?;
        self.check_neighbours_restored(run, status)?;
        self.check_marks(run, status, &workload)?;
        self.check_pod_labels(run, status)?;
        if status.is_none() {
            self.check_given_back(run, &workload)?;
        }
        self.check_last_pods(run, status, &workload)
    }

    fn is_left_over(&self, object: &Object) -> bool {
        self.record.is_none() && self.excuses.cover(&Breach::Leftover(object.to_string()))
    }

    /// P5: the Service and the routes are as the user wrote them.
    fn check_network_restored(&self, run: &Run, status: Option<&Status>) -> Verdict {
        let mut manifests = people::manifests(&self.setting);
        if let Some(edit) = &self.service_edit {
            json_patch::merge(&mut manifests[1].1, edit);
        }
        // Between releases the Service stays with the primary.
        if self.setting.mover.has_primary() && status.is_some() {
            let service = &mut manifests[1].1;
            set(
                service,
                &["spec", "selector", marks::PRIMARY],
                self.setting.name,
            );
            set(
                service,
                &["metadata", "annotations", marks::NARROWED_BY],
                self.setting.name,
            );
        }
        let store = run.world.store.borrow();
        let essence = |object: &serde_json::Value| {
            let metadata = &object["metadata"];
            json!([object["spec"], metadata["labels"], metadata["annotations"]])
        };
        if let Some((kind, mut manifest)) = people::other_service(&self.setting) {
            if self.setting.mover.has_primary() && status.is_some() {
                let annotations = json!({marks::NARROWED_BY: self.setting.name, marks::FOLLOWS: self.setting.name});
                set(&mut manifest, &["metadata", "annotations"], annotations);
                set(
                    &mut manifest,
                    &["spec", "selector", marks::PRIMARY],
                    self.setting.name,
                );
            }
            let left = store
                .get(kind, people::OTHER_SERVICE)
                .ok_or("P5: a Service is gone")?;
            require!(
                essence(&left) == essence(&manifest) || self.is_left_over(&left),
                "P5: {left} ends as {}",
                essence(&left)
            );
        }
        for (kind, manifest) in &manifests[1..] {
            let objects = store.all(*kind).filter(|it| !self.is_left_over(it));
            let objects = objects.filter(|it| it.name() != people::OTHER_SERVICE);
            let left: Vec<_> = objects.map(|it| essence(it)).collect();
            // A weight that a person gave the user's own backend is an edit of theirs.
            let mut edited = manifest.clone();
            for backend in ["/spec/rules/0/backendRefs/0", "/spec/http/0/route/0"] {
                if let Some(backend) = edited.pointer_mut(backend) {
                    put(backend, &["weight"], self.way_back.stable_weight);
                }
            }
            require!(
                left == [essence(manifest)]
                    || (self.way_back.stable_weight.is_some() && left == [essence(&edited)]),
                "P5: the {}s end as {}",
                kind.name,
                json!(left)
            );
        }
        Ok(())
    }

    /// P5: no marker or stamp stays, and the workload is held if and only if there is a record.
    /// With `hold: OnChange`, one that has the stable template is left to the policy.
    fn check_marks(&self, run: &Run, status: Option<&Status>, workload: &Object) -> Verdict {
        let store = run.world.store.borrow();
        let kinds = [workload.kind(), Kind::REPLICA_SET, Kind::POD];
        for object in kinds.into_iter().flat_map(|kind| store.all(kind)) {
            let marked = [marks::STABLE, marks::EPOCH, marks::LEAVING]
                .iter()
                .any(|key| object.label(key).or(object.template_label(key)).is_some());
            require!(
                !marked || self.is_left_over(object),
                "P5: {object} keeps a mark"
            );
        }
        let strategy = &workload["spec"]["updateStrategy"];
        let frozen = workload["spec"]["paused"] == true
            || strategy["type"] == "OnDelete"
            || strategy["rollingUpdate"]["partition"] == i32::MAX;
        let held = [frozen, workload.label(marks::HELD_BY).is_some()];
        let rests_unheld = self.setting.on_change
            && status.is_some_and(|it| it.stable_revision.as_ref() == Some(workload.revision()));
        require!(
            held == [status.is_some() && !rests_unheld, status.is_some()],
            "P5: frozen and labelled is {held:?}"
        );
        Ok(())
    }

    /// P5: every pod has the stable side's `podLabels` and no others, or none once the Rollout is gone.
    fn check_pod_labels(&self, run: &Run, status: Option<&Status>) -> Verdict {
        let wanted = if self.setting.pod_labels && status.is_some() {
            [Some("stable"), None, Some(self.setting.name)]
        } else {
            [None; 3]
        };
        for pod in run.world.store.borrow().all(Kind::POD) {
            let labels = ["role", "new", marks::LABELLED_BY].map(|key| pod.label(key));
            let is_noted = pod.annotation(marks::ADDED_LABELS).is_some();
            require!(
                (labels == wanted && is_noted == wanted[0].is_some()) || self.is_left_over(pod),
                "P5: {pod} ends with the labels {labels:?}"
            );
        }
        Ok(())
    }

    /// P5: the workload is as the user wrote it, but for its size and its template.
    fn check_given_back(&self, run: &Run, workload: &Object) -> Verdict {
        let mut manifest = people::manifests(&self.setting)[0].1["spec"].take();
        for field in ["replicas", "template"] {
            let value = workload["spec"].get(field).cloned();
            put(&mut manifest, &[field], value);
        }
        require!(
            workload["spec"] == manifest,
            "P5: it is given back as {}",
            workload["spec"]
        );
        let metadata = &workload["metadata"];
        let left = entries(&metadata["labels"])
            .chain(entries(&metadata["annotations"]))
            .find(|(key, _)| *key != marks::LAST_RELEASE);
        require!(left.is_none(), "P5: it is given back with {left:?}");

        let store = run.world.store.borrow();
        let kinds = [workload.kind(), Kind::REPLICA_SET, Kind::CONFIG_MAP];
        for object in kinds.into_iter().flat_map(|kind| store.all(kind)) {
            require!(
                object.label(marks::ROLLOUT).is_none() || self.is_left_over(object),
                "P5: {object} is left"
            );
        }
        Ok(())
    }

    /// P4, P6 and P7: one revision runs, which was released and not rolled back.
    fn check_last_pods(&self, run: &Run, status: Option<&Status>, workload: &Object) -> Verdict {
        let store = run.world.store.borrow();
        let pods: Vec<&Object> = store.all(Kind::POD).collect();
        let uniform = pods
            .iter()
            .all(|pod| image(pod) == image(pods[0]) && Pod::new(pod).is_ready());
        require!(
            uniform && pods.len() == self.size.replicas as usize,
            "P4: the pods end as {:?}",
            Vec::from_iter(pods.iter().map(|pod| (pod.name(), image(pod))))
        );
        let running = image(pods[0]);
        require!(
            status.is_none_or(|it| is_made_from(&store, pods[0], it.stable_revision.as_ref())),
            "P4: the record's stable revision is not the one that runs"
        );
        require!(
            self.versions.is_released(running),
            "P6: {running} runs, and was never released"
        );
        require!(
            !self.versions.is_rolled_back(running),
            "P7: {running} runs, and was rolled back"
        );
        if !self.setting.mover.has_primary() {
            return Ok(());
        }
        let wanted = mounted_colour(&store, &workload.template()["spec"]);
        let healthy = status.is_none_or(|it| it.phase == Phase::Healthy);
        for pod in pods {
            let colour = mounted_colour(&store, &pod["spec"]);
            require!(
                colour.is_some() && (colour == wanted || !healthy),
                "P4: {pod} ends with the config {colour:?}, and its workload has {wanted:?}"
            );
            require!(
                colour.iter().all(|it| self.versions.is_released(it)),
                "P6: {pod} ends with the config {colour:?}, which was never released"
            );
        }
        Ok(())
    }
}
