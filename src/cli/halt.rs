//! How the members of a group, in one command, learn that one of them goes no further.

use tokio::sync::watch;

use super::verdict::Motion;
use crate::{api::Reason, engine::Seen};

/// It is raised when a member has failed or has reached a gate. Each of the others then stops where it
/// would wait for that one, or for a person. It stops nobody once it is dropped.
#[derive(Default)]
pub struct Halt(watch::Sender<bool>);

impl Halt {
    pub fn raise(&self) {
        self.0.send_replace(true);
    }

    pub fn listener(&self) -> Listener {
        Listener(Some(self.0.subscribe()))
    }
}

/// The default one listens to nothing.
#[derive(Clone, Default)]
pub struct Listener(Option<watch::Receiver<bool>>);

impl Listener {
    pub fn is_raised(&self) -> bool {
        let open = self.0.as_ref().filter(|it| it.has_changed().is_ok());
        open.is_some_and(|it| *it.borrow())
    }

    pub async fn raised(&self) {
        if let Some(mut receiver) = self.0.clone()
            && receiver.wait_for(|is_raised| *is_raised).await.is_ok()
            && self.is_raised()
        {
            return;
        }
        std::future::pending().await
    }

    pub fn stops(&self, seen: &Seen, motion: Motion) -> bool {
        let is_idle = matches!(
            seen.record.status.reason,
            Reason::WaitingForGroup
                | Reason::GroupBlocked
                | Reason::WaitingForApproval
                | Reason::Paused
                | Reason::WeightHeld
        );
        self.is_raised() && motion == Motion::Waiting && is_idle
    }
}
