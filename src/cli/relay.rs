//! Joins a Rollout to its fellows in other clusters, which only this process can see.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

use crate::{
    api::{Peer, Reason},
    driver::{Session, protocol::Role},
};

/// Two runs of one command must not take a Rollout from each other in a tight loop.
const TAKEOVER_INTERVAL: Duration = Duration::from_secs(15);

pub struct Relay {
    fellows: watch::Receiver<Vec<Peer>>,
    report: Box<dyn Fn(&Session)>,
    took_over_at: Option<Instant>,
}

impl Relay {
    /// `report` is called after each turn, and passes on how the Rollout stands.
    pub fn new(fellows: watch::Receiver<Vec<Peer>>, report: impl Fn(&Session) + 'static) -> Self {
        Self {
            fellows,
            report: Box::new(report),
            took_over_at: None,
        }
    }

    /// Like [`Session::due`]. News of the fellows makes a turn due too.
    pub async fn due(&mut self, session: &mut Session) {
        loop {
            self.exchange(session);
            tokio::select! {
                () = session.due() => return,
                Ok(()) = self.fellows.changed() => {}
            }
        }
    }

    /// Passes on how the Rollout stands, and tells it how its fellows do.
    pub fn exchange(&mut self, session: &mut Session) {
        (self.report)(session);
        let fellows = self.fellows.borrow_and_update().clone();
        let can_go_on = |peer: &Peer| peer.progress().is_some_and(|it| it.obstacle.is_none());
        // A controller takes over when we are cut off, and then waits for news that only we have.
        let is_stuck_elsewhere = session.seen().is_some_and(|seen| {
            let status = &seen.record.status;
            let has_other_driver = status.driver.iter().any(|it| it != session.driver.me());
            status.reason == Reason::GroupBlocked && has_other_driver
        });
        let is_too_soon = |at: Instant| at.elapsed() < TAKEOVER_INTERVAL;
        if is_stuck_elsewhere
            && fellows.iter().all(can_go_on)
            && !self.took_over_at.is_some_and(is_too_soon)
            && !session.is_gone()
        {
            self.took_over_at = Some(Instant::now());
            session.set_role(Role::TakeOver);
        }
        session.tell(Some(fellows));
    }
}
