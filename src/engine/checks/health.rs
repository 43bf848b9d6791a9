//! The check that needs no configuration: new pods that will not get well by waiting.

use std::time::Duration;

use serde_json::Value;

use super::probe::{Answer, Probe, Question};
use crate::{
    api::{Cause, POD_HEALTH, Pace, Reason, Release, Span, Time},
    engine::{flow::*, memory::Timer, pass::Pass},
    model::{Container, Pod, json::*},
};

/// The kubelet tries again after ten seconds, which gets past a registry's hiccup or a Secret that comes late.
const SECOND_CHANCE: Duration = Duration::from_secs(12);
const LOG_LINES: usize = 8;
const LOG_WIDTH: usize = 160;

pub struct Sickness<'a> {
    pod: Pod<'a>,
    container: Container<'a>,
    reason: &'a str,
    detail: String,
    /// It may pass by itself.
    passing: bool,
}

/// What ended before `forgiven` has been seen by a person.
pub fn sickness(pod: Pod<'_>, forgiven: Option<Time>) -> Option<Sickness<'_>> {
    let is_new = |end: &Value| {
        forgiven.is_none() || text(&end["finishedAt"]).parse::<Time>().ok() > forgiven
    };
    pod.containers()
        .filter(|_| !pod.is_terminating())
        .find_map(|container| {
            let (waiting, now, restarts) =
                (container.waiting, container.terminated, container.restarts);
            let end = if now.is_null() {
                container.last_terminated
            } else {
                now
            };
            let (reason, message) = (text(&waiting["reason"]), text(&waiting["message"]));
            let crashes = restarts >= 2
                && is_new(end)
                && (reason == "CrashLoopBackOff"
                    || now["exitCode"].as_i64().is_some_and(|it| it != 0));
            let (reason, detail, passing) = match reason {
                _ if end["reason"] == "OOMKilled" && is_new(end) => {
                    ("OOMKilled", "it ran out of memory".to_owned(), false)
                }
                _ if crashes => (
                    "CrashLoopBackOff",
                    format!("exit code {} after {restarts} restarts", end["exitCode"]),
                    false,
                ),
                "InvalidImageName" | "ErrImageNeverPull" => (reason, message.to_owned(), false),
                "ErrImagePull" | "ImagePullBackOff" => (
                    reason,
                    message.to_owned(),
                    !["not found", "manifest unknown"]
                        .iter()
                        .any(|it| message.contains(it)),
                ),
                "CreateContainerConfigError" | "CreateContainerError" => {
                    (reason, message.to_owned(), true)
                }
                _ => return None,
            };
            Some(Sickness {
                pod,
                container,
                reason,
                detail,
                passing,
            })
        })
}

impl Sickness<'_> {
    /// None if the container has never run.
    fn log(&self) -> Option<Probe> {
        let ended = !self.container.terminated.is_null();
        let (pod, container) = (self.pod.name().to_owned(), self.container.name.to_owned());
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
    /// When a sickness that might have passed will count.
    pub fn second_chance(&self) -> Option<crate::model::Tick> {
        self.memory
            .started(Timer::Sickness)
            .map(|it| it + SECOND_CHANCE)
            .filter(|it| *it > self.now.tick)
    }

    pub fn watch_pods(&mut self, release: &mut Release) -> Flow {
        let canary = &self.inventory().canary;
        let mut sick: Vec<Sickness> = canary
            .pods
            .iter()
            .filter_map(|pod| sickness(*pod, release.forgiven))
            .collect();
        let tolerated = self
            .record
            .spec
            .max_unready
            .of(canary.size)
            .min(canary.size.saturating_sub(1)) as usize;
        // A recall has nothing better to go back to.
        if sick.len() <= tolerated || release.pace == Pace::Recall {
            self.memory.stop(Timer::Sickness);
            return GO_ON;
        }
        let since = self.memory.since(
            Timer::Sickness,
            (release.number, release.forgiven),
            self.now.tick,
        );
        sick.retain(|it| !it.passing || since + SECOND_CHANCE <= self.now.tick);
        let Some(first) = sick.first().filter(|_| sick.len() > tolerated) else {
            return GO_ON;
        };
        let others = if sick.len() > 1 {
            format!(", and {} more", sick.len() - 1)
        } else {
            String::new()
        };
        let Sickness {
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
        // The release does not wait for it: the log joins the record when it comes.
        if let Some(probe) = first.log().filter(|_| flow.is_break()) {
            self.memory.tracks.ask_for_log(probe);
        }
        flow
    }

    pub fn attach_log(&self, release: &mut Release) {
        let cause = release
            .ending
            .as_ref()
            .map(|it| &it.cause)
            .or(release.stall.as_ref());
        if let Some(Answer::Log(log)) = self
            .memory
            .tracks
            .log()
            .filter(|_| cause.is_some_and(|it| it.reason == Reason::PodsFailing))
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
    fn one_restart_or_a_slow_start_is_no_sickness() {
        let waiting = |reason, message| json!({"waiting": {"reason": reason, "message": message}});
        let ended = |reason| json!({"terminated": {"reason": reason, "exitCode": 1, "finishedAt": "2026-01-01T10:00:00Z"}});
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
                    sickness(Pod::new(&pod), None).map(|it| (it.reason, it.passing)),
                    expected,
                    "{container}"
                );
                assert_eq!(
                    sickness(Pod::new(&pod), "2026-01-01T11:00:00Z".parse().ok()).is_some(),
                    once_forgiven,
                    "{container}"
                );
            }
        }
    }
}
