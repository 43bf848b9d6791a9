//! The resident controller: the dashboard's fleet, with logs and metrics in place of a screen.

mod log;
mod metrics;
pub mod server;

use std::{collections::BTreeMap, pin::pin, time::Duration};

pub use log::{Level, log};
use metrics::Outcomes;
use serde_json::json;
use server::{Page, Question, Server};

use crate::{
    api::{Outcome, Record},
    driver::fleet::{Fleet, Key, Member},
};

/// Within Kubernetes' default grace period. After it, the Leases are left to expire.
const LEAVE_PATIENCE: Duration = Duration::from_secs(20);

/// What has been said about one Rollout.
#[derive(Default)]
struct Told {
    uid: String,
    event: u64,
    releases: u64,
    was_ours: bool,
    trouble: Option<String>,
}

struct Controller {
    fleet: Fleet,
    told: BTreeMap<Key, Told>,
    outcomes: Outcomes,
    trouble: Option<String>,
    was_ready: bool,
}

fn trouble_of(member: &Member) -> Option<String> {
    member
        .decode_error
        .clone()
        .or_else(|| member.session.as_ref()?.error.clone())
}

impl Controller {
    fn refresh(&mut self) {
        for key in self.fleet.refresh() {
            match self.fleet.members.get(&key) {
                Some(_) => self.tell(&key),
                None => drop(self.told.remove(&key)),
            }
        }
        let trouble = self.fleet.error().map(|it| it.to_string());
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != self.trouble) {
            log(Level::Error, trouble, json!({}));
        }
        self.trouble = trouble;
        if self.is_ready() && !self.was_ready {
            log(
                Level::Info,
                "ready",
                json!({"rollouts": self.fleet.members.len()}),
            );
        }
        self.was_ready = self.is_ready();
    }

    fn is_ready(&self) -> bool {
        self.fleet.is_loaded() && self.trouble.is_none()
    }

    /// Each replica logs and counts only what happened while it drove.
    fn tell(&mut self, key: &Key) {
        let Some(member) = self.fleet.members.get(key) else {
            return;
        };
        let (told, trouble) = (
            self.told.entry(key.clone()).or_default(),
            trouble_of(member),
        );
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != told.trouble) {
            log(
                Level::Error,
                trouble,
                json!({"namespace": key.namespace, "rollout": key.name}),
            );
        }
        told.trouble = trouble;
        let Some(Record { uid, status, .. }) = member.seen().map(|it| &it.record) else {
            return;
        };
        let (last, is_ours) = (
            status.last_event(),
            status.driver.as_ref() == Some(self.fleet.driver.me()),
        );
        if told.uid != *uid {
            *told = Told {
                uid: uid.clone(),
                event: last,
                releases: status.releases_ended(),
                was_ours: false,
                trouble: told.trouble.take(),
            };
        }
        if is_ours || told.was_ours {
            for event in status.events.iter().filter(|it| it.serial > told.event) {
                let level = if event.reason.is_warning() {
                    Level::Warn
                } else {
                    Level::Info
                };
                let revision = status.release.as_ref().map(|it| &it.revision);
                let fields = json!({"namespace": key.namespace, "rollout": key.name, "reason": event.reason, "phase": status.phase, "revision": revision});
                log(level, &event.message, fields);
            }
            let ended = status
                .history
                .iter()
                .filter(|it| it.number > told.releases)
                .map(|it| it.outcome);
            ended.for_each(|outcome: Outcome| self.outcomes.add(outcome));
        }
        (told.event, told.releases, told.was_ours) = (
            last.max(told.event),
            status.releases_ended().max(told.releases),
            is_ours,
        );
    }

    /// Answered from the loop, so that a loop that is stuck fails its probes.
    fn answer(&self, Question { page, reply }: Question) {
        let answer = match page {
            Page::Health => Ok("ok\n".to_owned()),
            Page::Readiness if self.is_ready() => Ok("ok\n".to_owned()),
            Page::Readiness => Err("the Rollouts are not being watched; see the log\n"),
            Page::Metrics => Ok(metrics::render(&self.fleet, &self.outcomes)),
        };
        reply.send(answer).ok();
    }
}

/// Until `stop`. It then gives up its releases, each exactly where it is, so that another replica need not wait.
pub async fn run(fleet: Fleet, mut server: Option<Server>, stop: impl Future<Output = ()>) {
    let mut controller = Controller {
        fleet,
        told: BTreeMap::new(),
        outcomes: Outcomes::default(),
        trouble: None,
        was_ready: false,
    };
    let mut stop = pin!(stop);
    loop {
        controller.refresh();
        let asked = async {
            match &mut server {
                Some(server) => server.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = &mut stop => break,
            () = controller.fleet.due() => {}
            question = asked => controller.answer(question),
        }
    }
    log(Level::Info, "stopping", json!({}));
    drop(server);
    match tokio::time::timeout(LEAVE_PATIENCE, controller.fleet.leave()).await {
        Ok(()) => log(Level::Info, "stopped", json!({})),
        Err(_) => log(
            Level::Warn,
            "stopped before every release was given up; their Leases will expire",
            json!({}),
        ),
    }
}
