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
    api::Time,
    cluster::Cluster,
    driver::{fleet::Member, protocol::AskError},
    engine::requests::{Command, Refusal},
    text::clean,
    view::{
        board::{Board, RowKey},
        fleets::Fleets,
    },
};

/// Changes in the cluster are drawn at most this often, so that a burst of pod events costs few
/// frames. A key is drawn at once.
const FRAME_INTERVAL: Duration = Duration::from_millis(40);
/// The cursor must rest this long on a row before its pods and routes are watched.
const SELECT_DELAY: Duration = Duration::from_millis(120);
const LOG_INTERVAL: Duration = Duration::from_secs(2);

/// A pod's log being fetched.
struct LogFetch {
    log: Log,
    cluster: Cluster,
    /// It ends in the text, or in why there is none.
    text: LocalBoxFuture<'static, Result<String, String>>,
}

struct Dashboard<'a> {
    fleets: &'a mut Fleets,
    state: State,
    /// Commands in flight. Each ends in a message for the user.
    commands: FuturesUnordered<LocalBoxFuture<'static, Result<String, String>>>,
    /// The log on screen, and its next fetch.
    log_fetch: Option<LogFetch>,
    meter: Option<Meter>,
    /// The selected row, as of the last frame.
    selection: Option<RowKey>,
    /// When to tell the fleet of `selection`. None once it has been told.
    select_at: Option<Instant>,
}

/// Shows the fleets until the user quits or `stop` ends. Returns the board as it was last shown.
pub async fn run(
    fleets: &mut Fleets,
    board: Board,
    setup: Setup,
    stop: impl Future<Output = ()>,
) -> (Board, io::Result<()>) {
    let state = State::new(setup, board, fleets.now(0));
    let mut dashboard = Dashboard {
        fleets,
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
                text = or_never(self.log_fetch.as_mut().map(|it| &mut it.text)) => {
                    self.show_log(text);
                    None
                }
                counts = or_never(self.meter.as_mut().and_then(|it| it.fetch.as_mut())) => {
                    if let (Some(cluster), Some(meter)) = (self.cluster(), &mut self.meter) {
                        meter.take_in(&cluster, counts);
                    }
                    None
                }
                () = or_never(self.select_at.map(sleep_until)) => None,
                () = sleep(until_next_second), if self.state.counts_time() => None,
                () = self.fleets.due() => {
                    tokio::time::timeout_at(next_frame, events.next()).await.ok()
                }
            };
            // A key must act on what the user saw, so handle every key that has arrived before
            // taking in changes from the cluster.
            while let Some(next) = event {
                match next.transpose()? {
                    Some(Event::Key(key)) if key.kind != KeyEventKind::Release => {
                        self.state.now = self.now();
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
            for (context, link) in self.fleets.links.iter_mut().enumerate() {
                let key = self.selection.as_ref().filter(|it| it.context == context);
                if let Some(fleet) = &mut link.fleet {
                    fleet.select(key.map(|it| it.rollout.clone()));
                }
            }
        }
        self.state.board.follow(self.fleets);
        self.state.refresh(self.now());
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
        if log != self.log_fetch.as_ref().map(|it| &it.log) {
            // The page keeps to this cluster, even if the selection is lost behind it.
            let wanted = log.cloned().zip(self.cluster());
            self.log_fetch = wanted.map(|(log, cluster)| fetch_log(cluster, log, Duration::ZERO));
        }
    }

    fn now(&self) -> Time {
        self.fleets.now(self.state.context())
    }

    /// That of the selected row.
    fn cluster(&self) -> Option<Cluster> {
        Some(
            self.fleets
                .get(self.state.context())?
                .driver
                .cluster
                .clone(),
        )
    }

    fn selected_member(&self) -> Option<&Member> {
        let key = self.state.selected.as_ref()?;
        self.fleets.get(key.context)?.members.get(&key.rollout)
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
        let seen = self.selected_member().and_then(Member::seen).cloned();
        if let Some((seen, cluster)) = seen.zip(self.cluster())
            && let (Some(meter), None) = (&mut self.meter, self.select_at)
        {
            meter.keep_fetching(&cluster, &seen);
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
            .map(|last| fetch_log(last.cluster, last.log, LOG_INTERVAL));
    }

    fn show_answer(&mut self, answer: Result<String, String>) {
        self.state.now = self.now();
        match answer {
            Ok(done) => self.state.notify(done, false),
            Err(why) => {
                self.state.leaving_after.clear();
                self.state.notify(why, true);
            }
        }
    }

    /// Sends all commands at once, so that none waits for a cluster that does not answer.
    fn ask(&mut self, commands: Vec<(RowKey, Command)>, why: Option<String>, done: String) {
        let is_one = commands.len() == 1 && !self.state.board.shows_contexts;
        let mut answers = Vec::new();
        for (key, command) in commands {
            let is_rollback = matches!(command, Command::Rollback { .. });
            let answer = match self.fleets.get_mut(key.context) {
                Some(fleet) => fleet.ask(&key.rollout, command, why.clone()),
                None => future::ready(Err(AskError::Gone)).boxed_local(),
            };
            let name = format!("{}{}", key.rollout.name, self.state.board.on_context(&key));
            // A fellow may have followed the first one back before its own command arrives.
            let may_have_followed = is_rollback && !answers.is_empty();
            answers.push(answer.map(move |answer| match answer {
                Ok(()) => None,
                Err(AskError::Refused(Refusal::NotCurrent(_))) if may_have_followed => None,
                Err(error) if is_one => Some(error.to_string()),
                Err(error) => Some(format!("{name}: {error}")),
            }));
        }
        self.commands.push(Box::pin(async move {
            let errors: Vec<String> = future::join_all(answers)
                .await
                .into_iter()
                .flatten()
                .collect();
            if errors.is_empty() {
                Ok(clean(&done))
            } else {
                Err(clean(&errors.join("; ")))
            }
        }));
    }

    /// None if what the effect is about has gone meanwhile.
    fn perform(&mut self, effect: Effect) -> Option<()> {
        let member = || self.selected_member();
        let seen = || member()?.seen();
        match effect {
            Effect::Ask {
                commands,
                why,
                done,
            } => self.ask(commands, why, done),
            Effect::TakeOver(keys) => {
                for key in keys {
                    self.fleets.get_mut(key.context)?.take_over(&key.rollout);
                }
            }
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

fn fetch_log(cluster: Cluster, log: Log, after: Duration) -> LogFetch {
    let (source, wanted) = (cluster.clone(), log.clone());
    let text = async move {
        sleep(after).await;
        let text = source
            .log(
                &wanted.namespace,
                &wanted.pod,
                wanted.container(),
                wanted.previous,
            )
            .await;
        text.map_err(|error| error.to_string())
    };
    LogFetch {
        log,
        cluster,
        text: text.boxed_local(),
    }
}
