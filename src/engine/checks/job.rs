//! A check that is a Job. Its name follows from the record, so the next driver finds it and starts no second one.

use serde_json::{Value, json};

use super::probe::{Answer, Facts};
use crate::{
    api::{CheckState, Job, Record, Release},
    model::{Kind, Object, Query, Snapshot, Write, json::*, marks},
};

/// How long a failed Job stays for its log to be read, unless its template says.
const KEPT_SECONDS: u32 = 3600;
const ENVIRONMENT: [(&str, &str); 7] = [
    ("ROLLOUT_NAME", "name"),
    ("ROLLOUT_NAMESPACE", "namespace"),
    ("ROLLOUT_REVISION", "revision"),
    ("ROLLOUT_STEP", "step"),
    ("ROLLOUT_WEIGHT", "weight"),
    ("ROLLOUT_SERVICE", "service"),
    ("ROLLOUT_CANARY_SERVICE", "canaryService"),
];

pub fn needs(record: &Record) -> Vec<Query> {
    let templates = record.spec.checks.iter().filter_map(|it| it.job.as_ref());
    let mut queries: Vec<Query> = templates
        .map(|it| Query::named(Kind::CRON_JOB, &it.cron_job))
        .collect();
    queries.extend(
        (!queries.is_empty()).then(|| Query::labelled(Kind::JOB, marks::made_by(&record.name))),
    );
    queries
}

/// Of the check's next measurement. It goes into a label, so it has 63 characters at most.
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

/// None while it runs.
pub fn outcome(job: &Object) -> Option<Answer> {
    let is = |names: [&str; 2]| {
        items(&job["status"]["conditions"])
            .iter()
            .find(|it| names.contains(&text(&it["type"])) && it["status"] == "True")
    };
    let Some(failure) = is(["Failed", "FailureTarget"]) else {
        return is(["Complete", "SuccessCriteriaMet"])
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

/// The CronJob that may serve as a template. Suspending it is its owner's consent.
pub fn template<'a>(snapshot: &'a Snapshot, spec: &Job) -> Result<&'a Object, String> {
    match snapshot.get(Kind::CRON_JOB, &spec.cron_job) {
        None => Err(format!("cronjob/{} does not exist", spec.cron_job)),
        Some(it) if it["spec"]["suspend"] != true => Err(format!(
            "{it} must be suspended to serve as a check's template"
        )),
        Some(it) => Ok(it),
    }
}

pub fn create(snapshot: &Snapshot, spec: &Job, name: &str, facts: &Facts) -> Result<Write, String> {
    let cron = template(snapshot, spec)?;
    let template = &cron["spec"]["jobTemplate"];
    let metadata = json!({"labels": template["metadata"]["labels"], "annotations": template["metadata"]["annotations"], "ownerReferences": [cron.as_owner()]});
    let mut job = json!({"metadata": metadata, "spec": template["spec"]});
    set(
        &mut job,
        &["metadata", "labels", marks::ROLLOUT],
        &*facts.record.name,
    );
    let deadline = job["spec"]["activeDeadlineSeconds"]
        .as_u64()
        .unwrap_or(u64::MAX)
        .min(spec.timeout.0.as_secs());
    set(&mut job, &["spec", "activeDeadlineSeconds"], deadline);
    // A Job that is collected before it is seen would run again.
    let kept = job["spec"]["ttlSecondsAfterFinished"]
        .as_u64()
        .map_or(KEPT_SECONDS.into(), |it| it.max(60));
    set(&mut job, &["spec", "ttlSecondsAfterFinished"], kept);
    let containers = job
        .pointer_mut("/spec/template/spec/containers")
        .and_then(Value::as_array_mut);
    for container in containers.into_iter().flatten() {
        let theirs = items(&container["env"]);
        let ours = ENVIRONMENT
            .iter()
            .filter(|(name, _)| !theirs.iter().any(|it| it["name"] == *name));
        // First, so that the user's can refer to them.
        let all: Vec<Value> = ours
            .map(|(name, fact)| json!({"name": name, "value": facts.get(fact)}))
            .chain(theirs.iter().cloned())
            .collect();
        set(container, &["env"], all);
    }
    Ok(Write::create(Kind::JOB, name, job))
}

/// Deletes the Jobs that nobody waits for any more. One that failed stays, as its log says why.
pub fn sweep(record: &Record, snapshot: &Snapshot) -> Vec<Write> {
    let release = record.status.release.as_ref().filter(|it| it.is_judged());
    let awaited: Vec<String> = release
        .iter()
        .flat_map(|release| release.checks.iter().map(|it| name(record, release, it)))
        .collect();
    let spent = |job: &&Object| {
        !awaited.iter().any(|it| it == job.name())
            && !matches!(outcome(job), Some(Answer::Failed(_)))
    };
    snapshot
        .all(Kind::JOB)
        .filter(spent)
        .filter_map(Write::delete)
        .collect()
}
