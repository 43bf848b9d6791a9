//! The event loop. It sleeps until a key is pressed, the cluster changes, or a time on screen
//! ticks.

use std::{io, pin::pin, task::Poll, time::Duration};

use crossterm::event::{Event, EventStream, KeyEventKind};
use futures::{
    FutureExt, StreamExt,
    future::{self, LocalBoxFuture},
    stream::FuturesUnordered,
};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    effect::Effect,
    meter::{Meter, Metered, Subject},
    page::{Log, Page},
    state::{self, Setup, State},
    terminal::Screen,
};
use crate::{
    cluster::{Api, Cluster},
    driver::fleet::{Fleet, Key},
    engine::requests::Command,
    text::clean,
    view::board::Board,
};

/// Changes in the cluster are drawn at most this often, so that a burst of pod events costs few
/// frames. A key is drawn at once.
const FRAME_INTERVAL: Duration = Duration::from_millis(40);
/// The cursor must rest this long on a row before its pods and routes are watched.
const SELECT_DELAY: Duration = Duration::from_millis(120);
const LOG_INTERVAL: Duration = Duration::from_secs(2);

/// A pod's log being fetched. It ends in the text, or in why there is none.
type LogFetch = LocalBoxFuture<'static, Result<String, String>>;

struct Dashboard<'a> {
    fleet: &'a mut Fleet,
    state: State,
    /// Commands in flight. Each ends in a message for the user.
    commands: FuturesUnordered<LocalBoxFuture<'static, Result<String, String>>>,
    /// The log on screen, and its next fetch.
    log_fetch: Option<(Log, LogFetch)>,
    meter: Option<Meter>,
    /// The selected row, as of the last frame.
    selection: Option<Key>,
    /// When to tell the fleet of `selection`. None once it has been told.
    select_at: Option<Instant>,
}

/// Shows the fleet until the user quits or `stop` ends. Returns the board as it was last shown.
pub async fn run(
    fleet: &mut Fleet,
    setup: Setup,
    stop: impl Future<Output = ()>,
) -> (Board, io::Result<()>) {
    let state = State::new(setup, fleet.driver.cluster.now().wall);
    let mut dashboard = Dashboard {
        fleet,
        state,
        commands: FuturesUnordered::new(),
        log_fetch: None,
        meter: None,
        selection: None,
        select_at: None,
    };
    let outcome = dashboard.show(stop).await;
    (dashboard.state.board, outcome)
}

impl Dashboard<'_> {
    async fn show(&mut self, stop: impl Future<Output = ()>) -> io::Result<()> {
        let mut screen = Screen::enter()?;
        let mut events = EventStream::new();
        let mut stop = pin!(stop);
        loop {
            self.catch_up();
            if self.state.may_leave() {
                return Ok(());
            }
            screen.draw(&self.state)?;
            let is_blank = self.state.board.rows.is_empty();
            let next_frame = Instant::now()
                + if is_blank {
                    Duration::ZERO
                } else {
                    FRAME_INTERVAL
                };
            let until_next_second = Duration::from_millis(
                1000 - u64::from(self.state.now.timestamp_subsec_millis() % 1000),
            );
            let mut event = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                event = events.next() => Some(event),
                Some(answer) = self.commands.next() => {
                    self.show_answer(answer);
                    None
                }
                text = or_never(self.log_fetch.as_mut().map(|(_, text)| text)) => {
                    self.show_log(text);
                    None
                }
                counts = or_never(self.meter.as_mut().and_then(|it| it.fetch.as_mut())) => {
                    if let Some(meter) = &mut self.meter {
                        meter.take_in(&self.fleet.driver.cluster, counts);
                    }
                    None
                }
                () = or_never(self.select_at.map(sleep_until)) => None,
                () = sleep(until_next_second), if self.state.counts_time() => None,
                () = self.fleet.due() => {
                    tokio::time::timeout_at(next_frame, events.next()).await.ok()
                }
            };
            // A key must act on what the user saw, so handle every key that has arrived before
            // taking in changes from the cluster.
            while let Some(next) = event {
                match next.transpose()? {
                    Some(Event::Key(key)) if key.kind != KeyEventKind::Release => {
                        self.state.now = self.fleet.driver.cluster.now().wall;
                        match self.state.press(key) {
                            Some(Effect::Quit) => return Ok(()),
                            Some(effect) => drop(self.perform(effect)),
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

    /// Brings the state up to date with the fleet, and the fleet and the log fetch with the state.
    fn catch_up(&mut self) {
        if self
            .select_at
            .take_if(|due| *due <= Instant::now())
            .is_some()
        {
            self.fleet.select(self.selection.clone());
        }
        self.state.board.follow(self.fleet);
        self.state.refresh(self.fleet.driver.cluster.now().wall);
        if self.selection != self.state.selected {
            let delay = if self.selection.is_some() {
                SELECT_DELAY
            } else {
                Duration::ZERO
            };
            self.selection = self.state.selected.clone();
            self.select_at = Some(Instant::now() + delay);
        }
        self.follow_meter();
        let log = self.state.page.as_ref().and_then(|page| page.log.as_ref());
        if log != self.log_fetch.as_ref().map(|(log, _)| log) {
            self.log_fetch =
                log.map(|log| fetch_log(&self.fleet.driver.cluster, log.clone(), Duration::ZERO));
        }
    }

    /// Counts the requests of the selected release, once the cursor has come to rest on it.
    fn follow_meter(&mut self) {
        let selected = self.state.selected.as_ref();
        let subject = selected.zip(self.state.view());
        let subject = subject.and_then(|(key, view)| Subject::of(key, view));
        self.meter = subject.map(|subject| match self.meter.take() {
            Some(meter) if meter.is_for(&subject) => meter,
            _ => Meter::new(subject),
        });
        let seen = selected.and_then(|key| self.fleet.members.get(key)?.seen());
        if let (Some(meter), Some(seen), None) = (&mut self.meter, seen, self.select_at) {
            meter.keep_fetching(&self.fleet.driver.cluster, seen);
        }
        let meter = self.meter.as_ref();
        self.state.metered = meter.map_or(Metered::Counting, |it| it.metered.clone());
    }

    fn show_log(&mut self, text: Result<String, String>) {
        if let Some(page) = self.state.page.as_mut().filter(|page| page.is_following()) {
            page.show_log(text);
        }
        self.log_fetch = self
            .log_fetch
            .take()
            .map(|(log, _)| fetch_log(&self.fleet.driver.cluster, log, LOG_INTERVAL));
    }

    fn show_answer(&mut self, answer: Result<String, String>) {
        self.state.now = self.fleet.driver.cluster.now().wall;
        match answer {
            Ok(done) => self.state.notify(done, false),
            Err(why) => {
                self.state.leaving_after = None;
                self.state.notify(why, true);
            }
        }
    }

    /// None if what the effect is about has gone meanwhile.
    fn perform(&mut self, effect: Effect) -> Option<()> {
        let member = || self.fleet.members.get(self.state.selected.as_ref()?);
        let seen = || member()?.seen();
        match effect {
            Effect::Ask { key, command, why } => {
                let done = match &command {
                    // Name the step, as the next gate may be on screen before this notice fades.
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
                    Command::Undo { .. } => "going back",
                    Command::Reported(_) | Command::Acquit { .. } | Command::Join(_) => "noted",
                };
                let done = format!("{}: {done}", key.name);
                let answer = self.fleet.ask(&key, command, why);
                self.commands.push(Box::pin(async move {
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
            Effect::Yaml => self.state.page = Some(Page::yaml(member()?.record()?)),
            Effect::Logs => self.state.page = Some(Page::logs(seen()?, &self.state.pod()?.name)),
            Effect::Quit => {}
        }
        Some(())
    }
}

/// For a branch of `select!` that may have nothing to wait for.
async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => future::pending().await,
    }
}

fn fetch_log(cluster: &Cluster, log: Log, after: Duration) -> (Log, LogFetch) {
    let cluster = cluster.clone();
    let wanted = log.clone();
    let text = async move {
        sleep(after).await;
        let text = cluster
            .log(&log.namespace, &log.pod, log.container(), log.previous)
            .await;
        text.map_err(|error| error.to_string())
    };
    (wanted, text.boxed_local())
}
