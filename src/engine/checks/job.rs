//! Checks that run as a Job. The Job's name is derived from the record, so after a takeover the
//! next driver finds it and does not start a second one.

use serde_json::{Value, json};

use super::variables::Variables;
use crate::{
    api::{CheckState, Job, Record, Release},
    engine::probe::Answer,
    model::{Kind, Object, Query, Snapshot, Write, json::*, marks},
};

/// How long a failed Job stays, so that its log can be read, unless its template sets that.
const DEFAULT_TTL_SECONDS: u32 = 3600;
/// The environment variables that a Job's containers get, and the check variable of each.
const ENVIRONMENT: [(&str, &str); 7] = [
    ("ROLLOUT_NAME", "name"),
    ("ROLLOUT_NAMESPACE", "namespace"),
    ("ROLLOUT_REVISION", "revision"),
    ("ROLLOUT_STEP", "step"),
    ("ROLLOUT_WEIGHT", "weight"),
    ("ROLLOUT_SERVICE", "service"),
    ("ROLLOUT_CANARY_SERVICE", "canaryService"),
];

/// What to watch: each check's CronJob, and the Jobs that we made.
pub fn needs(record: &Record) -> Vec<Query> {
    let templates = record.spec.checks.iter().filter_map(|it| it.job.as_ref());
    let mut queries: Vec<Query> = templates
        .map(|it| Query::named(Kind::CRON_JOB, &it.cron_job))
        .collect();
    if !queries.is_empty() {
        queries.push(Query::labelled(Kind::JOB, marks::made_by(&record.name)));
    }
    queries
}

/// The name of the Job for the check's next measurement. Kubernetes copies it into a label, so it
/// has at most 63 characters.
pub fn name(record: &Record, release: &Release, state: &CheckState) -> String {
    let stem: String = format!("{}-{}", record.name, state.name)
        .replace('.', "-")
        .chars()
        .take(50)
        .collect();
    format!(
        "{stem}-{}",
        digest(&json!([
            record.uid,
            release.number,
            state.name,
            state.serial
        ]))
    )
}

pub fn find<'a>(
    record: &Record,
    snapshot: &'a Snapshot,
    release: &Release,
    state: &CheckState,
) -> Option<&'a Object> {
    snapshot.get(Kind::JOB, &name(record, release, state))
}

/// None while the Job runs.
pub fn outcome(job: &Object) -> Option<Answer> {
    let condition = |names: [&str; 2]| {
        items(&job["status"]["conditions"])
            .iter()
            .find(|it| names.contains(&text(&it["type"])) && it["status"] == "True")
    };
    let Some(failure) = condition(["Failed", "FailureTarget"]) else {
        return condition(["Complete", "SuccessCriteriaMet"])
            .map(|_| Answer::Passed(format!("{job} succeeded")));
    };
    Some(match text(&failure["reason"]) {
        "DeadlineExceeded" => Answer::Error(format!("{job} did not end in time")),
        reason => Answer::Failed(format!(
            "{job} failed ({reason}); see `kubectl logs {job} -n {}`",
            job.namespace()
        )),
    })
}

/// The CronJob to use as a template. It must be suspended, which is how its owner consents.
pub fn template<'a>(snapshot: &'a Snapshot, spec: &Job) -> Result<&'a Object, String> {
    match snapshot.get(Kind::CRON_JOB, &spec.cron_job) {
        None => Err(format!("cronjob/{} does not exist", spec.cron_job)),
        Some(it) if it["spec"]["suspend"] != true => Err(format!(
            "{it} must be suspended to serve as a check's template"
        )),
        Some(it) => Ok(it),
    }
}

/// The write that creates the Job from its CronJob's template, or why there can be none.
pub fn create(
    snapshot: &Snapshot,
    spec: &Job,
    name: &str,
    values: &Variables,
) -> Result<Write, String> {
    let cron = template(snapshot, spec)?;
    let template = &cron["spec"]["jobTemplate"];
    let metadata = json!({
        "labels": template["metadata"]["labels"],
        "annotations": template["metadata"]["annotations"],
        "ownerReferences": [cron.as_owner()],
    });
    let mut job = json!({"metadata": metadata, "spec": template["spec"]});
    set(
        &mut job,
        &["metadata", "labels", marks::ROLLOUT],
        &*values.record.name,
    );
    let deadline = job["spec"]["activeDeadlineSeconds"]
        .as_u64()
        .unwrap_or(u64::MAX)
        .min(spec.timeout.0.as_secs());
    set(&mut job, &["spec", "activeDeadlineSeconds"], deadline);
    // Keep a finished Job for at least a minute. If it were deleted before we saw it, it would run
    // again.
    let ttl = job["spec"]["ttlSecondsAfterFinished"]
        .as_u64()
        .map_or(DEFAULT_TTL_SECONDS.into(), |it| it.max(60));
    set(&mut job, &["spec", "ttlSecondsAfterFinished"], ttl);
    let containers = job
        .pointer_mut("/spec/template/spec/containers")
        .and_then(Value::as_array_mut);
    for container in containers.into_iter().flatten() {
        let theirs = items(&container["env"]);
        let ours = ENVIRONMENT
            .iter()
            .filter(|(name, _)| !theirs.iter().any(|it| it["name"] == *name));
        // Ours come first, so that the user's variables can refer to them.
        let all: Vec<Value> = ours
            .map(|(name, variable)| json!({"name": name, "value": values.get(variable)}))
            .chain(theirs.iter().cloned())
            .collect();
        set(container, &["env"], all);
    }
    Ok(Write::create(Kind::JOB, name, job))
}

/// Deletes the Jobs that no check waits for any more. A failed one stays, as its log says why it
/// failed.
pub fn sweep(record: &Record, snapshot: &Snapshot) -> Vec<Write> {
    let release = record.status.release.as_ref().filter(|it| it.is_checked());
    let awaited: Vec<String> = release
        .iter()
        .flat_map(|release| release.checks.iter().map(|it| name(record, release, it)))
        .collect();
    let is_unneeded = |job: &&Object| {
        !awaited.iter().any(|it| it == job.name())
            && !matches!(outcome(job), Some(Answer::Failed(_)))
    };
    snapshot
        .all(Kind::JOB)
        .filter(is_unneeded)
        .filter_map(Write::delete)
        .collect()
}
