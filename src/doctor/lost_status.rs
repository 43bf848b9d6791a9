//! Works out a status from the cluster, for a record whose own is lost. How far a release had
//! got and who approved it is lost, so the only safe way for it is back.

use crate::{
    api::{Attribution, Cause, Ending, Outcome, Reason, Record, Release, Revision, Status, Style},
    cluster::{Api, Cluster},
    engine::{self, Seen, movers},
    model::{Kind, Object, marks, template},
};

/// `record` has no binding. None if it does not hold its workload, and so has nothing to go by.
pub async fn recover_status(
    cluster: &Cluster,
    record: &Record,
    act: &Attribution,
) -> Result<Option<Status>, String> {
    let mut record = record.clone();
    let query = movers::workload_query(&record);
    let workload = cluster.get(&record.namespace, &query).await;
    let workload = workload.map_err(|error| error.to_string())?;
    let Some(workload) = workload.filter(|it| movers::is_held_by(it, &record)) else {
        return Ok(None);
    };
    // Without the spec, neither the style nor the routes are known.
    if record.invalid.is_some() {
        return Err("its spec is invalid too".to_owned());
    }
    record.status.binding = Some(movers::binding(&record.spec, &workload));
    let needs = |so_far: &_| engine::needs(&record, so_far);
    let snapshot = cluster.gather(&record.namespace, needs).await;
    let seen = Seen::new(record, snapshot.map_err(|error| error.to_string())?);
    if let Some(why) = seen.unreadable().next() {
        return Err(why.to_owned());
    }
    let workload = seen.workload().unwrap_or(&workload);
    let stable = stable_revision(&seen, workload)?;
    let release = (stable != *workload.revision()).then(|| Release {
        number: seen.record.status.releases_ended().saturating_add(1),
        revision: workload.revision().clone(),
        from: stable.clone(),
        images: template::images(workload.template()),
        hash: release_hash(&seen, workload),
        started: act.clone(),
        ending: Some(Ending {
            outcome: Outcome::RolledBack,
            cause: Cause::new(Reason::RollbackRequested, act.describe("rolled back")),
            template_restored: false,
        }),
        ..Release::default()
    });
    let mut status = Status {
        stable_revision: Some(stable),
        release: release.map(Box::new),
        // The last driver may still have a write on its way, so start with a fence.
        epoch: seen.record.status.epoch.wrapping_add(1),
        ..seen.record.status.clone()
    };
    let message = "the status was lost, and was worked out from the cluster";
    status.log(act.at, Reason::Unreadable, message);
    Ok(Some(status))
}

fn stable_revision(seen: &Seen, workload: &Object) -> Result<Revision, String> {
    let running = seen.observe().inventory().running.clone();
    if seen.record.style() != Style::InPlace {
        return running.map_err(|cause| cause.message);
    }
    // In place, the stable revision is the one that has pods and is not the live template's.
    let has_pods = |past: &&Object| {
        seen.snapshot.pods().any(|pod| {
            let hash = pod.label(marks::REVISION_HASH);
            pod.controller() == Some(past.uid()) || hash.is_some_and(|it| past.name().ends_with(it))
        })
    };
    let mut old: Vec<&Revision> = [Kind::REPLICA_SET, Kind::CONTROLLER_REVISION]
        .into_iter()
        .flat_map(|kind| seen.snapshot.all(kind))
        .filter(|past| past.controller() == Some(workload.uid()))
        .filter(has_pods)
        .map(Object::revision)
        .filter(|revision| *revision != workload.revision())
        .collect();
    old.dedup();
    match old[..] {
        [] => Ok(workload.revision().clone()),
        [only] => Ok(only.clone()),
        _ => Err(format!("{workload} runs more than one earlier revision")),
    }
}

/// The value of the release's labels. Pods keep those of earlier releases, but not the marker.
fn release_hash(seen: &Seen, workload: &Object) -> String {
    let revision = &workload.revision().0;
    let pods = || seen.snapshot.pods().filter(|pod| !pod.is_terminating());
    let marker = pods().find_map(|pod| pod.label(marks::STABLE));
    let on_new_pods = pods()
        .filter_map(|pod| pod.label(marks::RELEASE))
        .chain(workload.template_label(marks::RELEASE))
        .find(|hash| hash.starts_with(revision));
    marker.or(on_new_pods).unwrap_or(revision).to_owned()
}
