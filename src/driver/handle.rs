//! A session in the background, for whoever has other things to wait for.

use std::{rc::Rc, time::Duration};

use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};

use super::{Session, protocol::AskError};
use crate::engine::{Seen, requests::Command};

/// How long a key waits for the turn in progress. Cutting one short is safe, but costs a fence.
const PATIENCE: Duration = Duration::from_millis(300);

/// What a session knows, after each of its turns.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// None before the first read. It outlives the record.
    pub seen: Option<Rc<Seen>>,
    pub gone: bool,
    /// It has written, and has more to do at once.
    pub is_hurrying: bool,
    /// Why `seen` may be out of date.
    pub trouble: Option<String>,
}

enum Order {
    Ask(
        Command,
        Option<String>,
        oneshot::Sender<Result<(), AskError>>,
    ),
    Drive {
        seize: bool,
    },
}

/// Dropping it makes the session leave, but only [`Self::leave`] waits for that.
pub struct Handle {
    orders: mpsc::UnboundedSender<Order>,
    pub reports: watch::Receiver<Report>,
    task: JoinHandle<()>,
}

impl Handle {
    pub fn spawn(session: Session) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        let (outbox, reports) = watch::channel(report(&session));
        Self {
            orders,
            reports,
            task: tokio::task::spawn_local(run(session, inbox, outbox)),
        }
    }

    /// Sends the request at once; the future only waits for the answer.
    pub fn ask(
        &self,
        command: Command,
        why: Option<String>,
    ) -> impl Future<Output = Result<(), AskError>> + use<> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(Order::Ask(command, why, reply)).ok();
        async { answer.await.unwrap_or(Err(AskError::Gone)) }
    }

    /// See [`Session::drive`].
    pub fn drive(&self, seize: bool) {
        self.orders.send(Order::Drive { seize }).ok();
    }

    pub async fn leave(self) {
        drop(self.orders);
        self.task.await.ok();
    }
}

fn report(session: &Session) -> Report {
    Report {
        seen: session.seen().cloned().map(Rc::new),
        gone: session.is_gone(),
        is_hurrying: session.is_hurrying(),
        trouble: session.trouble(),
    }
}

async fn run(
    mut session: Session,
    mut orders: mpsc::UnboundedReceiver<Order>,
    reports: watch::Sender<Report>,
) {
    session.hesitate().await;
    loop {
        let mut order = tokio::select! {
            biased;
            order = orders.recv() => Some(order),
            () = session.due() => None,
        };
        if order.is_none() {
            let mut turn = std::pin::pin!(session.turn());
            tokio::select! {
                _ = &mut turn => {}
                next = orders.recv() => {
                    order = Some(next);
                    tokio::time::timeout(PATIENCE, turn).await.ok();
                }
            }
        }
        match order {
            None => {}
            Some(Some(Order::Ask(command, why, reply))) => {
                drop(reply.send(session.ask(&command, why.as_deref()).await))
            }
            // The turn that follows will report. Before the first one there is only half a picture.
            Some(Some(Order::Drive { seize })) => {
                session.drive(seize);
                continue;
            }
            Some(None) => return drop(session.leave().await),
        }
        reports.send_replace(report(&session));
    }
}
