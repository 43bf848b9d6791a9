//! The controller: the same fleet as the dashboard's, with a log and metrics in place of a screen.

mod metrics;
pub mod server;

use std::{collections::BTreeMap, pin::pin, time::Duration};

use metrics::Outcomes;
use server::{Endpoint, PendingRequest, Server};
use tracing::{error, info, warn};

use crate::{
    api::{Event, Record, Status},
    driver::fleet::{Fleet, Key, Member},
};

/// How long to spend giving up releases at exit. It is within Kubernetes' default grace period of
/// 30 s. After it, the Leases are left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(20);

/// How much of one Rollout's history has been logged and counted.
#[derive(Default)]
struct Reported {
    uid: String,
    last_event: u64,
    last_release: u64,
    /// This replica was the driver when it last looked.
    was_ours: bool,
    error: Option<String>,
}

struct Controller {
    fleet: Fleet,
    reported: BTreeMap<Key, Reported>,
    outcomes: Outcomes,
    /// Why the shared watches are broken.
    error: Option<String>,
    was_ready: bool,
}

fn error_of(member: &Member) -> Option<String> {
    member
        .decode_error
        .clone()
        .or_else(|| member.session.as_ref()?.error.clone())
}

fn log_event(key: &Key, status: &Status, event: &Event) {
    // A level must be a constant, so each needs a call of its own.
    macro_rules! log {
        ($level:ident) => {
            $level!(
                namespace = key.namespace,
                rollout = key.name,
                reason = %event.reason,
                phase = %status.phase,
                revision = status.release.as_ref().map(|release| display(&release.revision)),
                "{}",
                event.message
            )
        };
    }
    if event.reason.is_warning() {
        log!(warn);
    } else {
        log!(info);
    }
}

impl Controller {
    fn refresh(&mut self) {
        for key in self.fleet.refresh() {
            self.report(&key);
        }
        let error = self.fleet.error().map(|error| error.to_string());
        if error != self.error
            && let Some(error) = &error
        {
            error!("{error}");
        }
        self.error = error;
        if self.is_ready() && !self.was_ready {
            info!(rollouts = self.fleet.members.len(), "ready");
        }
        self.was_ready = self.is_ready();
    }

    fn is_ready(&self) -> bool {
        self.fleet.is_loaded() && self.error.is_none()
    }

    /// Logs a Rollout's new events, and counts its ended releases. Each replica reports only what
    /// happened while it was the driver, so that nothing shows once for every replica.
    fn report(&mut self, key: &Key) {
        let Some(member) = self.fleet.members.get(key) else {
            self.reported.remove(key);
            return;
        };
        let reported = self.reported.entry(key.clone()).or_default();
        let error = error_of(member);
        if error != reported.error
            && let Some(error) = &error
        {
            error!(namespace = key.namespace, rollout = key.name, "{error}");
        }
        reported.error = error;
        let Some(Record { uid, status, .. }) = member.record() else {
            return;
        };
        // The history of a record that we see for the first time is not news.
        if reported.uid != *uid {
            *reported = Reported {
                uid: uid.clone(),
                last_event: status.last_event(),
                last_release: status.releases_ended(),
                was_ours: false,
                error: reported.error.take(),
            };
        }
        let is_ours = status.driver.as_ref() == Some(self.fleet.driver.me());
        if is_ours || reported.was_ours {
            for event in &status.events {
                if event.serial > reported.last_event {
                    log_event(key, status, event);
                }
            }
            for release in &status.history {
                if release.number > reported.last_release {
                    self.outcomes.add(release.outcome);
                }
            }
        }
        reported.last_event = reported.last_event.max(status.last_event());
        reported.last_release = reported.last_release.max(status.releases_ended());
        reported.was_ours = is_ours;
    }

    /// This runs in the main loop, so that a loop that is stuck fails its liveness probe.
    fn answer(&self, PendingRequest { endpoint, reply }: PendingRequest) {
        let answer = match endpoint {
            Endpoint::Health => Ok("ok\n".to_owned()),
            Endpoint::Readiness if self.is_ready() => Ok("ok\n".to_owned()),
            Endpoint::Readiness => Err("the Rollouts are not being watched; see the log\n"),
            Endpoint::Metrics => Ok(metrics::render(&self.fleet, &self.outcomes)),
        };
        reply.send(answer).ok();
    }
}

/// Runs until `stop`. It then gives up its releases, each exactly where it is, so that another
/// replica need not wait for its Leases to expire.
pub async fn run(fleet: Fleet, mut server: Option<Server>, stop: impl Future<Output = ()>) {
    let mut controller = Controller {
        fleet,
        reported: BTreeMap::new(),
        outcomes: Outcomes::default(),
        error: None,
        was_ready: false,
    };
    let mut stop = pin!(stop);
    loop {
        controller.refresh();
        let next_request = async {
            match &mut server {
                Some(server) => server.next().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = &mut stop => break,
            () = controller.fleet.due() => {}
            request = next_request => controller.answer(request),
        }
    }
    info!("stopping");
    drop(server);
    match tokio::time::timeout(LEAVE_TIMEOUT, controller.fleet.leave()).await {
        Ok(()) => info!("stopped"),
        Err(_) => warn!("stopped before every release was given up; their Leases will expire"),
    }
}
