//! A session's slow work: running probes and delivering notices. Each is a task of its own, so that
//! a server that hangs cannot hold up a turn.

use std::{collections::BTreeMap, time::Duration};

use tokio::{
    task::{AbortHandle, JoinSet},
    time::Instant,
};
use tracing::{Instrument, Span};

use super::protocol::{Protocol, Role};
use crate::{
    api::{Driver, Notice, Reason},
    checks::{
        self,
        notify::{Message, Undelivered},
    },
    cluster::{Api, Backoff, Cluster},
    engine::{notices, probe::Answer},
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// When nobody drives, the process that stored a notice may still be sending it. Any other waits
/// until the notice is this old, so that it is not sent twice.
const AUTHOR_HEAD_START: Duration = Duration::from_secs(15);

/// The result of a task.
enum Finished {
    Probe(String, Answer),
    Delivery {
        number: u64,
        receiver: String,
        outcome: Result<(), Undelivered>,
    },
    /// The wait before a delivery is over.
    Timer,
}

/// The state of deliveries to one receiver. It gets its notices one at a time, in order.
#[derive(Default)]
struct Receiver {
    is_sending: bool,
    /// Set while its deliveries fail.
    backoff: Option<Backoff>,
    not_before: Option<Instant>,
}

pub struct Background {
    cluster: Cluster,
    /// Names the Rollout in the log.
    span: Span,
    tasks: JoinSet<Finished>,
    /// By the probe's id.
    probes: BTreeMap<String, AbortHandle>,
    receivers: BTreeMap<String, Receiver>,
    timer: Option<AbortHandle>,
}

impl Background {
    pub fn new(cluster: Cluster, span: Span) -> Self {
        Self {
            cluster,
            span,
            tasks: JoinSet::new(),
            probes: BTreeMap::new(),
            receivers: BTreeMap::new(),
            timer: None,
        }
    }

    /// Starts the tasks that the protocol wants, and aborts the probes that it no longer wants.
    pub fn reconcile(&mut self, protocol: &Protocol, me: &Driver) {
        let record = protocol.seen.as_ref().map(|seen| &seen.record);
        let is_driver = record.is_some_and(|record| record.status.driver.as_ref() == Some(me));
        let mut wanted = Vec::new();
        if is_driver {
            wanted.extend(protocol.probes());
        }
        self.probes.retain(|id, task| {
            let is_wanted = wanted.iter().any(|probe| probe.id == *id);
            if !is_wanted {
                task.abort();
            }
            is_wanted
        });
        for probe in wanted {
            self.probes.entry(probe.id.clone()).or_insert_with(|| {
                let cluster = self.cluster.clone();
                let namespace = protocol.namespace.clone();
                let probe = probe.clone();
                let task = async move {
                    let answer = checks::take(&cluster, &namespace, &probe).await;
                    Finished::Probe(probe.id, answer)
                };
                self.tasks.spawn_local(task.instrument(self.span.clone()))
            });
        }
        self.start_deliveries(protocol, me);
    }

    /// Sends each receiver the oldest notice that it is owed, unless another process is the driver.
    fn start_deliveries(&mut self, protocol: &Protocol, me: &Driver) {
        self.timer.take().inspect(AbortHandle::abort);
        let Some(record) = protocol.seen.as_ref().map(|seen| &seen.record) else {
            return;
        };
        let driver = record.status.driver.as_ref();
        if record.status.notices.is_empty()
            || protocol.role == Role::Observe
            || driver.is_some_and(|driver| driver != me)
        {
            return;
        }
        let now = Instant::now();
        let mut next_due = None::<Instant>;
        for notification in &record.spec.notifications {
            let receiver = notices::receiver(notification);
            let is_owed = |notice: &&Notice| {
                let delivery = (notice.number, receiver.clone());
                notice.owed.contains(&receiver) && !protocol.delivered.contains(&delivery)
            };
            let state = self.receivers.entry(receiver.clone()).or_default();
            if state.is_sending {
                continue;
            }
            let Some(notice) = record.status.notices.iter().find(is_owed) else {
                continue;
            };
            if driver.is_none() && notice.number > protocol.last_own_notice {
                let age = (self.cluster.now().wall - notice.at).abs();
                let left = AUTHOR_HEAD_START.checked_sub(age.to_std().unwrap_or_default());
                state.not_before = state.not_before.max(left.map(|left| now + left));
            }
            if let Some(due) = state.not_before.filter(|due| *due > now) {
                next_due = Some(next_due.map_or(due, |other| other.min(due)));
                continue;
            }
            state.is_sending = true;
            let cluster = self.cluster.clone();
            let number = notice.number;
            let message = Message::new(record, notice, notification, &cluster.context);
            let task = async move {
                Finished::Delivery {
                    number,
                    receiver,
                    outcome: message.send(&cluster).await,
                }
            };
            self.tasks.spawn_local(task.instrument(self.span.clone()));
        }
        self.timer = next_due.map(|due| {
            self.tasks.spawn_local(async move {
                tokio::time::sleep_until(due).await;
                Finished::Timer
            })
        });
    }

    pub fn is_sending(&self) -> bool {
        self.receivers.values().any(|state| state.is_sending)
    }

    /// Waits for a task to finish, and gives the protocol its result. It is safe to cancel.
    pub async fn next(&mut self, protocol: &mut Protocol) {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(finished)) => return self.apply(finished, protocol),
                Some(Err(_aborted)) => {}
                None => std::future::pending().await,
            }
        }
    }

    /// Gives the protocol the results of the tasks that have finished already.
    pub fn collect(&mut self, protocol: &mut Protocol) {
        while let Some(joined) = self.tasks.try_join_next() {
            if let Ok(finished) = joined {
                self.apply(finished, protocol);
            }
        }
    }

    fn apply(&mut self, finished: Finished, protocol: &mut Protocol) {
        let now = self.cluster.now();
        let (number, receiver, outcome) = match finished {
            Finished::Probe(id, answer) => return protocol.answer(&id, answer, now),
            Finished::Timer => return,
            Finished::Delivery {
                number,
                receiver,
                outcome,
            } => (number, receiver, outcome),
        };
        let state = self.receivers.entry(receiver.clone()).or_default();
        if let Err(Undelivered { why, permanent }) = &outcome {
            let mut report = |fate: &str| {
                let message = format!("a notification {fate}: {why}");
                protocol.add_event(Reason::NotificationFailed, &message, now);
            };
            if !permanent {
                // Only the first failure in a row is worth an event.
                let backoff = state.backoff.get_or_insert_with(|| {
                    report("will be sent again");
                    Backoff::new(FIRST_RETRY, LONGEST_RETRY)
                });
                state.not_before = Some(Instant::now() + backoff.next_delay());
                state.is_sending = false;
                return;
            }
            // It counts as delivered, or it would hold up every later notice.
            report("was refused");
        }
        *state = Receiver::default();
        protocol.delivered.push((number, receiver));
    }
}
