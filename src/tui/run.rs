//! The loop. It sleeps until a key, news from the cluster, or a clock that is on show.

use std::{io, pin::pin, task::Poll, time::Duration};

use crossterm::event::{Event, EventStream, KeyEventKind};
use futures::{
    FutureExt, StreamExt,
    future::{self, LocalBoxFuture},
    stream::FuturesUnordered,
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    input::Effect,
    page::{Log, Page},
    state::{self, Place, State},
    terminal::Screen,
};
use crate::{
    cluster::{Api, Cluster},
    driver::fleet::{Fleet, Key},
    engine::requests::Command,
    text::clean,
    view::board::Board,
};

/// News is drawn at most this often, so that a storm of pods costs few frames. Keys never wait.
const FRAME: Duration = Duration::from_millis(40);
/// The cursor must rest this long on a row before its pods and routes are watched.
const DWELL: Duration = Duration::from_millis(120);
const LOG_INTERVAL: Duration = Duration::from_secs(2);

type Reading = LocalBoxFuture<'static, Result<String, String>>;

struct Dashboard<'a> {
    fleet: &'a mut Fleet,
    state: State,
    /// Requests on their way. Each ends in what to tell the user.
    asked: FuturesUnordered<LocalBoxFuture<'static, Result<String, String>>>,
    reading: Option<(Log, Reading)>,
    /// The selection, and when the fleet should hear of it.
    dwelling: (Option<Key>, Option<Instant>),
}

/// Shows the fleet until the user quits or `stop` ends. Returns what was on show last.
pub async fn run(
    fleet: &mut Fleet,
    place: Place,
    stop: impl Future<Output = ()>,
) -> (Board, io::Result<()>) {
    let state = State::new(place, fleet.driver.cluster.now().wall);
    let mut dashboard = Dashboard {
        fleet,
        state,
        asked: FuturesUnordered::new(),
        reading: None,
        dwelling: (None, None),
    };
    let outcome = dashboard.show(stop).await;
    (dashboard.state.board, outcome)
}

impl Dashboard<'_> {
    async fn show(&mut self, stop: impl Future<Output = ()>) -> io::Result<()> {
        let mut screen = Screen::take()?;
        let (mut events, mut stop) = (EventStream::new(), pin!(stop));
        loop {
            self.catch_up();
            if self.state.may_leave() {
                return Ok(());
            }
            screen.draw(&self.state)?;
            let is_blank = self.state.board.rows.is_empty();
            let next_frame = Instant::now() + if is_blank { Duration::ZERO } else { FRAME };
            let second = Duration::from_millis(
                1000 - u64::from(self.state.now.timestamp_subsec_millis() % 1000),
            );
            let mut event = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                event = events.next() => Some(event),
                Some(answer) = self.asked.next() => {
                    self.hear(answer);
                    None
                }
                text = or_never(self.reading.as_mut().map(|(_, text)| text)) => {
                    self.show_log(text);
                    None
                }
                () = or_never(self.dwelling.1.map(sleep_until)) => None,
                () = sleep(second), if self.state.counts_time() => None,
                () = self.fleet.due() => tokio::time::timeout_at(next_frame, events.next()).await.ok(),
            };
            // Keys act on what was drawn, so all that have arrived come before any news.
            while let Some(next) = event {
                match next.transpose()? {
                    Some(Event::Key(key)) if key.kind != KeyEventKind::Release => {
                        self.state.now = self.fleet.driver.cluster.now().wall;
                        match self.state.press(key) {
                            Some(Effect::Quit) => return Ok(()),
                            Some(effect) => drop(self.carry_out(effect)),
                            None => {}
                        }
                    }
                    Some(_) => {}
                    None => return Ok(()),
                }
                event = match futures::poll!(events.next()) {
                    Poll::Ready(next) => Some(next),
                    Poll::Pending => None,
                };
            }
        }
    }

    fn catch_up(&mut self) {
        if self
            .dwelling
            .1
            .take_if(|due| *due <= Instant::now())
            .is_some()
        {
            self.fleet.select(self.dwelling.0.clone());
        }
        self.state.board.follow(self.fleet);
        self.state.settle(self.fleet.driver.cluster.now().wall);
        if self.dwelling.0 != self.state.selected {
            let dwell = if self.dwelling.0.is_some() {
                DWELL
            } else {
                Duration::ZERO
            };
            self.dwelling = (self.state.selected.clone(), Some(Instant::now() + dwell));
        }
        let log = self.state.page.as_ref().and_then(|page| page.log.as_ref());
        if log != self.reading.as_ref().map(|(log, _)| log) {
            self.reading =
                log.map(|log| read(&self.fleet.driver.cluster, log.clone(), Duration::ZERO));
        }
    }

    fn show_log(&mut self, text: Result<String, String>) {
        if let Some(page) = self.state.page.as_mut().filter(|page| page.is_following()) {
            page.show_log(text);
        }
        self.reading = self
            .reading
            .take()
            .map(|(log, _)| read(&self.fleet.driver.cluster, log, LOG_INTERVAL));
    }

    fn hear(&mut self, answer: Result<String, String>) {
        self.state.now = self.fleet.driver.cluster.now().wall;
        match answer {
            Ok(done) => self.state.tell(done, false),
            Err(why) => {
                self.state.leaving_after = None;
                self.state.tell(why, true);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<()> {
        let seen = || {
            self.fleet
                .members
                .get(self.state.selected.as_ref()?)?
                .seen()
        };
        match effect {
            Effect::Ask { key, command, why } => {
                let done = match &command {
                    // The next gate may be on show before this fades.
                    Command::Approve { .. } => {
                        &format!("step {} approved", self.state.view()?.step)
                    }
                    Command::Release { .. } => "promoting fully",
                    Command::Rollback { .. } if self.state.leaving_after.is_some() => {
                        "rolling back, then quitting"
                    }
                    Command::Rollback { .. } => "rolling back",
                    Command::Pause => "paused; p continues",
                    Command::Continue => "continuing",
                    Command::Delete => "deleting",
                };
                let done = format!("{}: {done}", key.name);
                let answer = self.fleet.ask(&key, command, why);
                self.asked.push(Box::pin(async move {
                    answer
                        .await
                        .map(|()| done)
                        .map_err(|it| clean(&it.to_string()))
                }));
            }
            Effect::TakeOver(key) => self.fleet.take_over(&key),
            Effect::Diff => {
                self.state.page = Some(Page::diff(seen()?, state::compared(self.state.view()?)?))
            }
            Effect::Yaml => self.state.page = Some(Page::yaml(&seen()?.record)),
            Effect::Logs => self.state.page = Some(Page::logs(seen()?, &self.state.pod()?.name)),
            Effect::Quit => {}
        }
        Some(())
    }
}

async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => future::pending().await,
    }
}

fn read(cluster: &Cluster, log: Log, after: Duration) -> (Log, Reading) {
    let (cluster, wanted) = (cluster.clone(), log.clone());
    let text = async move {
        sleep(after).await;
        let text = cluster
            .log(&log.namespace, &log.pod, log.container(), log.previous)
            .await;
        text.map_err(|error| error.to_string())
    };
    (wanted, text.boxed_local())
}
