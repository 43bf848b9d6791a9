//! What a check's Job amounts to. Its conditions alone mislead: a test that keeps failing can end as
//! "DeadlineExceeded", and one whose node went away as "BackoffLimitExceeded".

use serde_json::Value;

use crate::{
    api::Time,
    engine::probe::Answer,
    model::{Blame, Container, Object, Pod, Snapshot, json::*},
};

/// A Job and its pods.
pub struct Run<'a> {
    pub job: &'a Object,
    /// Oldest first.
    pods: Vec<Pod<'a>>,
}

impl<'a> Run<'a> {
    pub fn new(job: &'a Object, snapshot: &'a Snapshot) -> Self {
        let pods = snapshot.pods();
        let mut pods: Vec<Pod> = pods
            .filter(|it| it.controller() == Some(job.uid()))
            .collect();
        pods.sort_by_key(|it| it.created());
        Self { job, pods }
    }

    pub fn name(&self) -> &'a str {
        self.job.name()
    }

    /// None while it runs.
    pub fn outcome(&self, now: Time) -> Option<Answer> {
        let job = self.job;
        let Some(failure) = self.condition(["Failed", "FailureTarget"]) else {
            if self.condition(["Complete", "SuccessCriteriaMet"]).is_some() {
                return Some(self.passed());
            }
            return self
                .outcome_despite_sidecar()
                .or_else(|| self.cannot_start(now));
        };
        let reason = text(&failure["reason"]);
        if self.failed_try().is_some() {
            return Some(self.failed(reason));
        }
        if reason == "DeadlineExceeded" {
            return Some(Answer::Error(format!("{job} did not end in time")));
        }
        let interruption = self.pods.iter().find_map(|pod| interruption(*pod));
        Some(match interruption {
            Some(why) => Answer::Error(format!("{job} could not run: {why}")),
            None => self.failed(reason),
        })
    }

    /// The first container of the template that failed by itself, and was not stopped from outside.
    pub fn failed_try(&self) -> Option<(Pod<'a>, Container<'a>)> {
        let undisturbed = self.pods.iter().filter(|it| interruption(**it).is_none());
        undisturbed.copied().find_map(|pod| {
            // A sidecar is an init container, and is killed once the others have ended.
            let has_begun = pod
                .containers()
                .any(|it| !it.is_init && it.waiting.is_null());
            let mut own = pod.containers().filter(|it| self.is_in_template(*it));
            let has_failed = |it: &Container| {
                !it.terminated.is_null()
                    && it.terminated["exitCode"] != 0
                    && (!it.is_init || (pod.has_ended() && !has_begun))
            };
            Some((pod, own.find(has_failed)?))
        })
    }

    /// An injected container that never ends keeps the Job running after the test is over.
    fn outcome_despite_sidecar(&self) -> Option<Answer> {
        let is_over = |pod: &Pod| {
            let containers = pod.containers().filter(|it| !it.is_init);
            let (own, injected): (Vec<_>, Vec<_>) =
                containers.partition(|it| self.is_in_template(*it));
            interruption(*pod).is_none()
                && !own.is_empty()
                && own.iter().all(|it| !it.terminated.is_null())
                && injected.iter().any(|it| it.is_running())
        };
        let over = self.pods.iter().filter(|it| is_over(it)).count();
        if over == 0 {
            return None;
        }
        if self.failed_try().is_some() {
            return Some(self.failed("a sidecar keeps it running"));
        }
        let wanted = count(&self.job["spec"]["completions"]) as usize;
        (over >= wanted).then(|| self.passed())
    }

    fn cannot_start(&self, now: Time) -> Option<Answer> {
        let mut pending = self.pods.iter().filter(|it| it.phase() == "Pending");
        let why = pending.find_map(|pod| pod.failure(now))?;
        if self.failed_try().is_some() {
            return None;
        }
        Some(Answer::Error(format!("{} cannot start: {why}", self.job)))
    }

    fn passed(&self) -> Answer {
        Answer::Passed(format!("{} succeeded", self.job))
    }

    fn failed(&self, reason: &str) -> Answer {
        let exit = self.failed_try().map(|(_, container)| {
            let how = if container.terminated["reason"] == "OOMKilled" {
                "OOMKilled".to_owned()
            } else {
                container.describe_exit()
            };
            format!(": container {}: {how}", container.name)
        });
        let (job, exit) = (self.job, exit.unwrap_or_default());
        let namespace = job.namespace();
        Answer::Failed(format!(
            "{job} failed ({reason}){exit}; see `kubectl logs {job} -n {namespace}`"
        ))
    }

    fn is_in_template(&self, container: Container) -> bool {
        let list = if container.is_init {
            "initContainers"
        } else {
            "containers"
        };
        let specs = items(&self.job["spec"]["template"]["spec"][list]);
        specs.iter().any(|it| it["name"] == container.name)
    }

    fn condition(&self, names: [&str; 2]) -> Option<&'a Value> {
        items(&self.job["status"]["conditions"])
            .iter()
            .find(|it| names.contains(&text(&it["type"])) && it["status"] == "True")
    }
}

/// What stopped the pod, if not its own containers. The Job's deadline deletes it, too.
fn interruption(pod: Pod) -> Option<String> {
    match pod.status_reason() {
        Some((reason, message)) if Blame::of(reason, message).is_some() => {
            Some(format!("{pod}: {reason}: {message}", pod = *pod))
        }
        _ if pod.is_terminating() || pod.is_disrupted() => Some(format!("{} was stopped", *pod)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Kind;

    #[test]
    fn only_the_tests_own_exit_is_a_verdict() {
        let exited =
            |code: u8| json!({"name": "test", "state": {"terminated": {"exitCode": code}}});
        let proxy = json!({"name": "proxy", "state": {"running": {}}});
        let failed = json!({"phase": "Failed", "containerStatuses": [exited(1)]});
        let mut drained = failed.clone();
        drained["conditions"] = json!([{"type": "DisruptionTarget", "status": "True"}]);
        let beside_proxy = |code| json!({"containerStatuses": [exited(code), proxy]});
        let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "not found"}});
        let unpulled = json!({
            "phase": "Pending",
            "containerStatuses": [{"name": "test", "state": waiting}],
        });
        let rejected = json!({"phase": "Failed", "reason": "OutOfcpu", "message": "full"});
        for (reason, pod, expected) in [
            ("", &failed, "None"),
            (
                "DeadlineExceeded",
                &failed,
                "Failed(\"job/it failed (DeadlineExceeded): container",
            ),
            (
                "DeadlineExceeded",
                &drained,
                "Error(\"job/it did not end in time",
            ),
            ("BackoffLimitExceeded", &json!({}), "Failed"),
            ("BackoffLimitExceeded", &drained, "Error"),
            (
                "BackoffLimitExceeded",
                &rejected,
                "could not run: pod/p: OutOfcpu: full",
            ),
            ("", &beside_proxy(0), "Passed"),
            ("", &beside_proxy(1), "Failed"),
            ("", &unpulled, "Error(\"job/it cannot start: ErrImagePull"),
        ] {
            let status = if reason.is_empty() { "False" } else { "True" };
            let job = json!({
                "metadata": {"name": "it", "uid": "1"},
                "spec": {"template": {"spec": {"containers": [{"name": "test"}]}}},
                "status": {"conditions": [{"type": "Failed", "status": status, "reason": reason}]},
            });
            let metadata = json!({
                "name": "p",
                "creationTimestamp": Time::UNIX_EPOCH,
                "ownerReferences": [{"uid": "1", "controller": true}],
            });
            let pod = Pod::trim(&json!({"metadata": metadata, "status": pod}));
            let snapshot = Snapshot::new([Object::new(Kind::POD, pod)]);
            let job = Object::new(Kind::JOB, job);
            let later = Time::UNIX_EPOCH + chrono::TimeDelta::minutes(1);
            let outcome = format!("{:?}", Run::new(&job, &snapshot).outcome(later));
            assert!(outcome.contains(expected), "{reason}: {outcome}");
        }
    }
}
