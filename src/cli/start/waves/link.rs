//! One context's place on the board: what it tells the others, and keeping track of its cluster.

use std::{pin::pin, rc::Rc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    board::{Board, Halt, Stage},
    context::Context,
};
use crate::{
    api::{Peer, Revision},
    cli::{failure::Failure, output::say, relay::Relay},
    driver::Session,
    text,
};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A cluster that is silent for longer counts as unknown, until it answers.
const SILENCE: Duration = Duration::from_secs(4);
/// How long a cluster may stay away. It is the default progress deadline.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Link<'a> {
    pub context: &'a Context,
    pub board: Rc<Board>,
    index: usize,
    /// A session has met an error, so the next ping should not wait.
    doubt: Rc<Notify>,
}

impl<'a> Link<'a> {
    pub fn new(context: &'a Context, board: Rc<Board>, index: usize) -> Self {
        Self {
            context,
            board,
            index,
            doubt: Rc::default(),
        }
    }

    pub fn reach(&self, stage: Stage) {
        self.board.update(self.index, |entry| entry.stage = stage);
    }

    /// For the session that releases `revision`. The first `since` releases do not count.
    pub fn relay(&self, revision: Revision, since: u64) -> Relay {
        let (board, index, doubt) = (self.board.clone(), self.index, self.doubt.clone());
        let report = move |session: &Session| {
            if session.error().is_some() && !board.is_away(index) {
                doubt.notify_one();
            }
            if let Some(record) = session.seen().map(|seen| &seen.record) {
                let title = format!("{} elsewhere in its wave", record.workload());
                let standing = Peer::of(&title, record, &revision, since).standing;
                board.update(index, |entry| {
                    entry.releases.insert(record.name.clone(), standing);
                });
            }
        };
        Relay::new(self.board.fellows_of(self.index), report)
    }

    /// Every release of the context has completed, which a Rollout that is gone may not have shown.
    pub fn forget_releases(&self) {
        self.board.update(self.index, |it| it.releases.clear());
    }

    pub fn is_away(&self) -> bool {
        self.board.is_away(self.index)
    }

    /// Asks the cluster now, and tells the board. False if it is away.
    pub async fn answers(&self) -> bool {
        let mut ping = pin!(self.context.ping());
        if let Ok(answer) = timeout(SILENCE, &mut ping).await {
            return self.note(answer);
        }
        // A cluster that is only slow must still be sent its rollback.
        self.note(Err(Failure::error(format!("no answer within {SILENCE:?}"))));
        self.note(ping.await)
    }

    fn note(&self, answer: Result<(), Failure>) -> bool {
        let name = self.context.name();
        match (&answer, self.is_away()) {
            (Err(why), false) => say(&format!(
                "warning: {name} cannot be reached, and holds up its wave: {}",
                why.message
            )),
            (Ok(()), true) => say(&format!("{name} answers again.")),
            _ => {}
        }
        self.board
            .update(self.index, |entry| entry.is_away = answer.is_err());
        answer.is_ok()
    }

    /// Keeps the board up to date on whether the cluster answers, and never returns. A release that
    /// only waits sends few requests, so without this a lost cluster would look well for long.
    pub async fn keep_asking(&self) -> std::convert::Infallible {
        let mut answered_at = Instant::now();
        loop {
            timeout(PING_INTERVAL, self.doubt.notified()).await.ok();
            if self.answers().await {
                answered_at = Instant::now();
            } else if answered_at.elapsed() > PATIENCE {
                self.board.halt(Halt::Stay(self.context.blame(gave_up())));
            }
        }
    }

    pub async fn until_back(&self) -> Result<(), Failure> {
        let back = self.board.until(|it| !it.entries[self.index].is_away);
        timeout(PATIENCE, back).await.map_err(|_| gave_up())
    }
}

fn gave_up() -> Failure {
    let waited = text::span(PATIENCE);
    Failure::error(format!("the cluster has not answered for {waited}"))
}
