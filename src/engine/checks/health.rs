//! Pod health, the check that needs no configuration. It fails a release whose new pods crash or
//! cannot start.

use std::time::Duration;

use crate::{
    api::{Cause, POD_HEALTH, Pace, Reason, Release, Span, Time},
    engine::{
        flow::*,
        memory::Timer,
        pass::Pass,
        probe::{Answer, Probe, Question},
    },
    model::{Container, Pod, Tick, json::*},
};

/// How long a transient fault is tolerated. The kubelet retries after ten seconds, which gets past
/// a brief registry outage or a Secret that is created late.
const TRANSIENT_GRACE: Duration = Duration::from_secs(12);
const LOG_LINES: usize = 8;
const LOG_WIDTH: usize = 160;

/// What is wrong with a container of a new pod.
struct Fault<'a> {
    pod: Pod<'a>,
    container: Container<'a>,
    reason: &'a str,
    detail: String,
    /// It may go away by itself, so it counts only after [`TRANSIENT_GRACE`].
    transient: bool,
}

/// What [`Timer::PodFault`] watches.
#[derive(Hash)]
struct FaultTimerKey {
    release: u64,
    forgiven: Option<Time>,
}

/// The first fault among the pod's containers. A crash before `forgiven` does not count: a person
/// saw it and continued the release.
fn fault(pod: Pod<'_>, forgiven: Option<Time>) -> Option<Fault<'_>> {
    if pod.is_terminating() {
        return None;
    }
    pod.containers()
        .find_map(|container| container_fault(pod, container, forgiven))
}

fn container_fault<'a>(
    pod: Pod<'a>,
    container: Container<'a>,
    forgiven: Option<Time>,
) -> Option<Fault<'a>> {
    let Container {
        waiting,
        terminated,
        restarts,
        ..
    } = container;
    let last_exit = if terminated.is_null() {
        container.last_terminated
    } else {
        terminated
    };
    let is_new =
        forgiven.is_none() || text(&last_exit["finishedAt"]).parse::<Time>().ok() > forgiven;
    let reason = text(&waiting["reason"]);
    let message = text(&waiting["message"]);
    let is_down =
        reason == "CrashLoopBackOff" || terminated["exitCode"].as_i64().is_some_and(|it| it != 0);
    let (reason, detail, transient) = match reason {
        _ if is_new && last_exit["reason"] == "OOMKilled" => {
            ("OOMKilled", "it ran out of memory".to_owned(), false)
        }
        _ if is_new && is_down && restarts >= 2 => (
            "CrashLoopBackOff",
            format!(
                "exit code {} after {restarts} restarts",
                last_exit["exitCode"]
            ),
            false,
        ),
        "InvalidImageName" | "ErrImageNeverPull" => (reason, message.to_owned(), false),
        "ErrImagePull" | "ImagePullBackOff" => {
            let is_missing = message.contains("not found") || message.contains("manifest unknown");
            (reason, message.to_owned(), !is_missing)
        }
        "CreateContainerConfigError" | "CreateContainerError" => (reason, message.to_owned(), true),
        _ => return None,
    };
    Some(Fault {
        pod,
        container,
        reason,
        detail,
        transient,
    })
}

impl Fault<'_> {
    /// The probe for the log of the run that failed. None if no run has ended.
    fn log(&self) -> Option<Probe> {
        let ended = !self.container.terminated.is_null();
        let pod = self.pod.name().to_owned();
        let container = self.container.name.to_owned();
        let id = format!("{POD_HEALTH}/{pod}/{}", self.container.restarts);
        (ended || !self.container.last_terminated.is_null()).then(|| Probe {
            id,
            timeout: Span::seconds(5),
            question: Question::Log {
                pod,
                container,
                previous: !ended,
            },
        })
    }
}

impl Pass<'_> {
    /// When transient faults will start to count, if that is still ahead.
    pub fn transient_faults_count_at(&self) -> Option<Tick> {
        self.memory
            .started(Timer::PodFault)
            .map(|it| it + TRANSIENT_GRACE)
            .filter(|it| *it > self.now.tick)
    }

    /// Applies `onFailure` if more new pods have a fault than `maxUnready` tolerates. It never
    /// tolerates all of them.
    pub fn judge_pod_health(&mut self, release: &mut Release) -> Flow {
        let canary = &self.inventory().canary;
        let mut faults: Vec<Fault> = canary
            .pods
            .iter()
            .filter_map(|pod| fault(*pod, release.forgiven))
            .collect();
        let tolerated = self
            .record
            .spec
            .max_unready
            .of(canary.size)
            .min(canary.size.saturating_sub(1)) as usize;
        // A recall releases the previous revision again, so there is nothing better to go back to.
        if faults.len() <= tolerated || release.pace == Pace::Recall {
            self.memory.stop(Timer::PodFault);
            return GO_ON;
        }
        let key = FaultTimerKey {
            release: release.number,
            forgiven: release.forgiven,
        };
        let since = self.memory.since(Timer::PodFault, key, self.now.tick);
        faults.retain(|it| !it.transient || since + TRANSIENT_GRACE <= self.now.tick);
        if faults.len() <= tolerated {
            return GO_ON;
        }
        let Some(first) = faults.first() else {
            return GO_ON;
        };
        let others = if faults.len() > 1 {
            format!(", and {} more", faults.len() - 1)
        } else {
            String::new()
        };
        let Fault {
            pod,
            container,
            reason,
            detail,
            ..
        } = first;
        let message = format!(
            "{} is failing{others}: {reason} in container {}: {detail}",
            **pod, container.name
        );
        let flow = self.condemn(
            release,
            self.record.spec.on_failure().into(),
            Cause::new(Reason::PodsFailing, message),
        );
        // The rollback does not wait for the log. `attach_log` adds it to the record when it comes.
        if flow.is_break()
            && let Some(probe) = first.log()
        {
            self.memory.tracks.ask_for_log(probe);
        }
        flow
    }

    /// Copies the end of the failing pod's log into the release, once the driver has fetched it.
    pub fn attach_log(&self, release: &mut Release) {
        let cause = release
            .ending
            .as_ref()
            .map(|it| &it.cause)
            .or(release.stall.as_ref());
        if cause.is_some_and(|it| it.reason == Reason::PodsFailing)
            && let Some(Answer::Log(log)) = self.memory.tracks.log()
        {
            let lines: Vec<&str> = log.lines().filter(|it| !it.trim().is_empty()).collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES)..];
            release.log = tail
                .iter()
                .map(|it| it.chars().take(LOG_WIDTH).collect())
                .collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{Kind, Object};

    #[test]
    fn one_restart_or_a_slow_start_is_no_fault() {
        let waiting = |reason, message| json!({"waiting": {"reason": reason, "message": message}});
        let ended = |reason| {
            let at = "2026-01-01T10:00:00Z";
            json!({"terminated": {"reason": reason, "exitCode": 1, "finishedAt": at}})
        };
        let (running, looping) = (json!({"running": {}}), waiting("CrashLoopBackOff", ""));
        for (state, last, restarts, expected, once_forgiven) in [
            (waiting("ContainerCreating", ""), json!({}), 0, None, false),
            (running.clone(), ended("Error"), 1, None, false),
            (looping.clone(), ended("Error"), 1, None, false),
            (running.clone(), ended("Error"), 2, None, false),
            (
                looping,
                ended("Error"),
                2,
                Some(("CrashLoopBackOff", false)),
                false,
            ),
            (
                ended("Error"),
                ended("Error"),
                2,
                Some(("CrashLoopBackOff", false)),
                false,
            ),
            (
                running,
                ended("OOMKilled"),
                1,
                Some(("OOMKilled", false)),
                false,
            ),
            (
                waiting("ErrImagePull", "app:v9: not found"),
                json!({}),
                0,
                Some(("ErrImagePull", false)),
                true,
            ),
            (
                waiting("ErrImagePull", "pull QPS exceeded"),
                json!({}),
                0,
                Some(("ErrImagePull", true)),
                true,
            ),
            (
                waiting("CreateContainerConfigError", "not found"),
                json!({}),
                0,
                Some(("CreateContainerConfigError", true)),
                true,
            ),
        ] {
            let container = json!({"state": state, "lastState": last, "restartCount": restarts});
            for list in ["containerStatuses", "initContainerStatuses"] {
                let pod = Object::new(Kind::POD, json!({"status": {(list): [container]}}));
                assert_eq!(
                    fault(Pod::new(&pod), None).map(|it| (it.reason, it.transient)),
                    expected,
                    "{container}"
                );
                assert_eq!(
                    fault(Pod::new(&pod), "2026-01-01T11:00:00Z".parse().ok()).is_some(),
                    once_forgiven,
                    "{container}"
                );
            }
        }
    }
}
