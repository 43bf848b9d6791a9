//! What a session does beside its loop, so that nothing slow holds it up: measurements and notices.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    task::{AbortHandle, JoinSet},
    time::Instant,
};

use super::protocol::Protocol;
use crate::{
    api::Reason,
    checks::{
        self,
        notify::{Letter, Undelivered},
    },
    cluster::{Api, Cluster},
    engine::{checks::probe::Answer, notices},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(300);
/// How long a notice of someone else's is left to them.
const COURTESY: Duration = Duration::from_secs(15);

enum Done {
    Probe(String, Answer),
    Notice {
        number: u64,
        receiver: String,
        outcome: Result<(), Undelivered>,
    },
    /// A notice may be due.
    Alarm,
}

/// The way to one receiver. Its notices go one at a time, in order.
#[derive(Default)]
struct Lane {
    busy: bool,
    failures: u32,
    not_before: Option<Instant>,
}

#[derive(Default)]
pub struct Errands {
    tasks: JoinSet<Done>,
    probes: BTreeMap<String, AbortHandle>,
    lanes: BTreeMap<String, Lane>,
    alarm: Option<AbortHandle>,
}

impl Errands {
    /// Starts what the protocol wants, and ends what it no longer does.
    pub fn follow(&mut self, cluster: &Cluster, protocol: &Protocol, is_driver: bool) {
        let wanted: Vec<_> = protocol.probes().filter(|_| is_driver).collect();
        self.probes.retain(|id, task| {
            let stays = wanted.iter().any(|it| it.id == *id);
            if !stays {
                task.abort();
            }
            stays
        });
        for probe in wanted {
            self.probes.entry(probe.id.clone()).or_insert_with(|| {
                let (cluster, namespace, probe) =
                    (cluster.clone(), protocol.namespace.clone(), probe.clone());
                self.tasks.spawn_local(async move {
                    let answer = checks::take(&cluster, &namespace, &probe).await;
                    Done::Probe(probe.id, answer)
                })
            });
        }
        self.post(cluster, protocol, is_driver);
    }

    fn post(&mut self, cluster: &Cluster, protocol: &Protocol, is_driver: bool) {
        self.alarm.take().inspect(AbortHandle::abort);
        let record = protocol
            .seen
            .as_ref()
            .map(|it| &it.record)
            .filter(|it| !it.status.notices.is_empty());
        let Some(record) =
            record.filter(|it| protocol.drives && (is_driver || it.status.driver.is_none()))
        else {
            return;
        };
        let (now, mut next) = (Instant::now(), None::<Instant>);
        for notification in &record.spec.notifications {
            let receiver = notices::receiver(notification);
            let is_owed = |it: &&crate::api::Notice| {
                it.owed.contains(&receiver)
                    && !protocol.delivered.contains(&(it.number, receiver.clone()))
            };
            let lane = self.lanes.entry(receiver.clone()).or_default();
            let Some(notice) = record
                .status
                .notices
                .iter()
                .find(is_owed)
                .filter(|_| !lane.busy)
            else {
                continue;
            };
            if !is_driver && notice.number > protocol.noticed {
                let age = (cluster.now().wall - notice.at)
                    .abs()
                    .to_std()
                    .unwrap_or_default();
                lane.not_before = lane
                    .not_before
                    .max(COURTESY.checked_sub(age).map(|it| now + it));
            }
            if let Some(due) = lane.not_before.filter(|it| *it > now) {
                next = Some(next.map_or(due, |it| it.min(due)));
                continue;
            }
            lane.busy = true;
            let (cluster, number) = (cluster.clone(), notice.number);
            let letter = Letter::new(record, notice, notification, &cluster.context);
            self.tasks.spawn_local(async move {
                Done::Notice {
                    number,
                    receiver,
                    outcome: letter.send(&cluster).await,
                }
            });
        }
        self.alarm = next.map(|due| {
            self.tasks.spawn_local(async move {
                tokio::time::sleep_until(due).await;
                Done::Alarm
            })
        });
    }

    pub fn is_posting(&self) -> bool {
        self.lanes.values().any(|it| it.busy)
    }

    /// Returns when one has ended, and the protocol has its result. It is safe to cancel.
    pub async fn next(&mut self, cluster: &Cluster, protocol: &mut Protocol) {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(done)) => return self.hand_in(done, cluster, protocol),
                Some(Err(_aborted)) => {}
                None => std::future::pending().await,
            }
        }
    }

    pub fn collect(&mut self, cluster: &Cluster, protocol: &mut Protocol) {
        while let Some(done) = self.tasks.try_join_next() {
            done.into_iter()
                .for_each(|it| self.hand_in(it, cluster, protocol));
        }
    }

    fn hand_in(&mut self, done: Done, cluster: &Cluster, protocol: &mut Protocol) {
        let (number, receiver, outcome) = match done {
            Done::Probe(id, answer) => return protocol.answer(&id, answer, cluster.now()),
            Done::Alarm => return,
            Done::Notice {
                number,
                receiver,
                outcome,
            } => (number, receiver, outcome),
        };
        let lane = self.lanes.entry(receiver.clone()).or_default();
        if let Err(Undelivered { why, for_good }) = &outcome {
            if lane.failures == 0 || *for_good {
                let fate = if *for_good {
                    "was refused"
                } else {
                    "will be sent again"
                };
                protocol.mention(
                    Reason::NotificationFailed,
                    &format!("a notification {fate}: {why}"),
                    cluster.now(),
                );
            }
            if !for_good {
                let pause = (FIRST_RETRY * 2u32.pow(lane.failures.min(10))).min(LAST_RETRY);
                *lane = Lane {
                    busy: false,
                    failures: lane.failures.saturating_add(1),
                    not_before: Some(Instant::now() + pause),
                };
                return;
            }
        }
        *lane = Lane::default();
        protocol.delivered.push((number, receiver));
    }
}
