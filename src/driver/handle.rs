//! A session as a background task, for the dashboard and the controller, which have many.

use std::{pin::pin, rc::Rc, time::Duration};

use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};

use super::{
    protocol::{AskError, Role},
    session::Session,
};
use crate::engine::{Seen, requests::Command};

/// How long a message, such as a key press, waits for the turn in progress before it cancels that
/// turn. Cancelling is safe, but a write may be left unconfirmed, and fencing it out takes time.
const TURN_GRACE: Duration = Duration::from_millis(300);

/// What a session knows. It is published after each turn.
#[derive(Clone, Debug, Default)]
pub struct SessionState {
    /// None before the first read. It is kept after the record is deleted.
    pub seen: Option<Rc<Seen>>,
    /// The record has been deleted.
    pub gone: bool,
    /// The session has just written, and takes another turn at once.
    pub is_writing: bool,
    /// Its last request got no answer, or was one too many for the API server.
    pub is_under_pressure: bool,
    /// Why `seen` may be out of date.
    pub error: Option<String>,
}

impl SessionState {
    fn of(session: &Session) -> Self {
        Self {
            seen: session.seen().cloned().map(Rc::new),
            gone: session.is_gone(),
            is_writing: session.is_writing(),
            is_under_pressure: session.is_under_pressure(),
            error: session.error(),
        }
    }
}

/// From a handle to its session.
enum Message {
    Ask {
        command: Command,
        why: Option<String>,
        reply: oneshot::Sender<Result<(), AskError>>,
    },
    SetRole(Role),
    /// Stands for the closing of the channel.
    Leave,
}

/// Dropping it makes the session leave, but only [`Self::leave`] waits for that.
pub struct Handle {
    messages: mpsc::UnboundedSender<Message>,
    pub state: watch::Receiver<SessionState>,
    task: JoinHandle<()>,
}

impl Handle {
    pub fn spawn(session: Session) -> Self {
        let (messages, inbox) = mpsc::unbounded_channel();
        let (publisher, state) = watch::channel(SessionState::of(&session));
        Self {
            messages,
            state,
            task: tokio::task::spawn_local(run(session, inbox, publisher)),
        }
    }

    /// Sends the command at once. The future only waits for the answer, and may be dropped.
    pub fn ask(
        &self,
        command: Command,
        why: Option<String>,
    ) -> impl Future<Output = Result<(), AskError>> + use<> {
        let (reply, answer) = oneshot::channel();
        let message = Message::Ask {
            command,
            why,
            reply,
        };
        self.messages.send(message).ok();
        async { answer.await.unwrap_or(Err(AskError::Gone)) }
    }

    pub fn set_role(&self, role: Role) {
        self.messages.send(Message::SetRole(role)).ok();
    }

    pub async fn leave(self) {
        drop(self.messages);
        self.task.await.ok();
    }
}

async fn run(
    mut session: Session,
    mut inbox: mpsc::UnboundedReceiver<Message>,
    state: watch::Sender<SessionState>,
) {
    session.delay_first_claim().await;
    loop {
        let mut message = tokio::select! {
            biased;
            message = inbox.recv() => Some(message.unwrap_or(Message::Leave)),
            () = session.due() => None,
        };
        if message.is_none() {
            let mut turn = pin!(session.turn());
            tokio::select! {
                _ = &mut turn => {}
                next = inbox.recv() => {
                    message = Some(next.unwrap_or(Message::Leave));
                    tokio::time::timeout(TURN_GRACE, turn).await.ok();
                }
            }
        }
        match message {
            None => {}
            Some(Message::Ask {
                command,
                why,
                reply,
            }) => drop(reply.send(session.ask(&command, why.as_deref()).await)),
            // Publish nothing yet: before its first turn, the session has not read the pods and
            // routes. The turn that follows will publish.
            Some(Message::SetRole(role)) => {
                session.set_role(role);
                continue;
            }
            Some(Message::Leave) => return drop(session.leave().await),
        }
        state.send_replace(SessionState::of(&session));
    }
}
