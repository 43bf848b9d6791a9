//! The event loop. It sleeps until a key is pressed, the cluster changes, or a time on screen
//! ticks.

use std::{io, pin::pin, task::Poll, time::Duration};

use crossterm::event::{Event, EventStream, KeyEventKind};
use futures::{
    FutureExt, StreamExt,
    future::{self, LocalBoxFuture},
    stream::FuturesUnordered,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    effect::Effect,
    host::{Destination, Host, Setup},
    meter::{Meter, Metered, Subject},
    page::{Log, Page},
    picker::{ALL_NAMESPACES, Choice, Picker},
    redo::Redo,
    state::{self, State},
    terminal::Screen,
};
use crate::{
    api::Time,
    cluster::{Api, Cluster},
    driver::{fleet::Member, protocol::AskError},
    engine::requests::{Command, Refusal},
    model::{self, Kind, Query},
    text::clean,
    view::{
        Focus,
        board::{Board, RowKey},
        fleets::Fleets,
        history::{self, Entry},
    },
};

/// Changes in the cluster are drawn at most this often, so that a burst of pod events costs few
/// frames. A key is drawn at once.
const FRAME_INTERVAL: Duration = Duration::from_millis(40);
/// The cursor must rest this long on a row before its pods and routes are watched.
const SELECT_DELAY: Duration = Duration::from_millis(120);
/// If giving up the Rollouts of another namespace takes longer, our Leases are left to expire.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);
const LOG_INTERVAL: Duration = Duration::from_secs(2);

/// A pod's log being fetched.
struct LogFetch {
    log: Log,
    cluster: Cluster,
    /// It ends in the text, or in why there is none.
    text: LocalBoxFuture<'static, Result<String, String>>,
}

/// What has come back from the cluster.
enum Answer {
    /// A message for the user.
    Command(Result<String, String>),
    Redo(Redo, Result<(), String>),
    /// With the context and the namespace that were read.
    History(usize, String, Result<Vec<Entry>, String>),
    Namespaces(Vec<String>),
    /// With the title of the page that they are for.
    PodEvents(String, Result<Vec<model::Event>, String>),
}

struct Dashboard<'a> {
    host: &'a dyn Host,
    fleets: &'a mut Fleets,
    state: State,
    requests: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
    /// Rollouts whose release we have asked for, and will drive once they are listed.
    to_adopt: Vec<RowKey>,
    /// The fleets that the user has gone away from, as they give up driving.
    leaving: JoinSet<()>,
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
    host: &dyn Host,
    stop: impl Future<Output = ()>,
) -> (Board, io::Result<()>) {
    let state = State::new(setup, board, fleets.now(0));
    let mut dashboard = Dashboard {
        fleets,
        state,
        host,
        requests: FuturesUnordered::new(),
        to_adopt: Vec::new(),
        leaving: JoinSet::new(),
        log_fetch: None,
        meter: None,
        selection: None,
        select_at: None,
    };
    let outcome = dashboard.show(stop).await;
    timeout(LEAVE_TIMEOUT, dashboard.leaving.join_all())
        .await
        .ok();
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
                match self.state.leave() {
                    Effect::Go(destination) => self.go_to(&destination),
                    _ => return Ok(()),
                }
                continue;
            }
            screen.draw(&self.state)?;
            let is_blank = self.state.board.rows.is_empty();
            let next_frame = Instant::now()
                + if is_blank {
                    Duration::ZERO
                } else {
                    FRAME_INTERVAL
                };
            let mut event = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                event = events.next() => Some(event),
                Some(answer) = self.requests.next() => {
                    self.take_in(answer);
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
                () = or_never(self.state.next_tick().map(sleep)) => None,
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
        self.to_adopt.retain(|key| {
            let fleet = self.fleets.get_mut(key.context);
            let fleet = fleet.filter(|it| it.members.contains_key(&key.rollout));
            fleet.map(|it| it.drive(&key.rollout)).is_none()
        });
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
        Some(self.fleets.get(key.context)?.members.get(&key.rollout)?)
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

    fn take_in(&mut self, answer: Answer) {
        self.state.now = self.now();
        let state = &mut self.state;
        state.is_redoing &= !matches!(answer, Answer::Redo(..));
        match answer {
            Answer::Command(Ok(done)) => state.notify(done, false),
            Answer::Command(Err(why)) | Answer::Redo(_, Err(why)) => {
                state.leaving_after.clear();
                state.notify(clean(&why), true);
            }
            Answer::Redo(redo, Ok(())) => {
                state.notify(format!("releasing {}", redo.coming), false);
                self.to_adopt.push(redo.key);
            }
            Answer::History(context, namespace, entries) => {
                let history = state.history.as_mut();
                if let Some(history) =
                    history.filter(|it| it.context == context && it.namespace == namespace)
                {
                    history.fill(entries);
                }
            }
            Answer::Namespaces(names) => {
                let picker = state.picker.as_mut();
                if let Some(picker) = picker.filter(|it| it.choice == Choice::Namespace) {
                    let new = names.into_iter().filter(|it| !picker.known.contains(it));
                    picker.known.extend(new.collect::<Vec<_>>());
                }
            }
            Answer::PodEvents(title, events) => {
                if let Some(page) = state.page.as_mut().filter(|it| it.title == title) {
                    page.show_pod_events(events, state.now);
                }
            }
        }
    }

    fn go_to(&mut self, destination: &Destination) {
        let (fleets, setup) = match self.host.open(destination) {
            Ok(opened) => opened,
            Err(why) => return self.state.notify(clean(&why), true),
        };
        let old = std::mem::replace(self.fleets, fleets);
        self.leaving.spawn_local(old.leave());
        let board = Board::new(Focus::All, destination.contexts.len() > 1);
        self.state = State::new(setup, board, self.fleets.now(0));
        self.requests.clear();
        self.to_adopt.clear();
        (self.selection, self.select_at, self.meter) = (None, None, None);
    }

    fn pick(&mut self, choice: Choice) {
        let known = match choice {
            Choice::Context => self.host.contexts(),
            Choice::Namespace => vec![ALL_NAMESPACES.to_owned()],
        };
        self.state.picker = Some(Picker::new(choice, known));
        if let (Choice::Namespace, Some(cluster)) = (choice, self.cluster()) {
            self.requests.push(Box::pin(async move {
                let all = cluster
                    .read("", &Query::labelled(Kind::NAMESPACE, ""))
                    .await;
                let names = all.iter().flatten().map(|it| it.name().to_owned());
                Answer::Namespaces(names.collect())
            }));
        }
    }

    fn read_history(&mut self) -> Option<()> {
        let cluster = self.cluster();
        let history = self.state.history.as_ref()?;
        let (context, namespace) = (history.context, history.namespace.clone());
        self.requests.push(Box::pin(async move {
            let entries = match cluster {
                Some(cluster) => history::all(&cluster, &namespace)
                    .await
                    .map_err(|it| it.to_string()),
                None => Err("the cluster has not answered".to_owned()),
            };
            Answer::History(context, namespace, entries)
        }));
        Some(())
    }

    fn read_pod_events(&mut self) -> Option<()> {
        let (cluster, seen) = (self.cluster()?, self.selected_member()?.seen()?);
        let (namespace, name) = (
            seen.record.namespace.clone(),
            self.state.pod()?.name.clone(),
        );
        // A StatefulSet's pod has the name of those before it.
        let uid = seen
            .snapshot
            .pods()
            .find(|it| it.name() == name)?
            .uid()
            .to_owned();
        let title = self
            .state
            .page
            .insert(Page::pod_events(&name))
            .title
            .clone();
        self.requests.push(Box::pin(async move {
            let mut events = cluster.events(&namespace, Kind::POD, &name).await;
            events
                .iter_mut()
                .for_each(|all| all.retain(|it| it.uid == uid));
            Answer::PodEvents(title, events.map_err(|it| it.to_string()))
        }));
        Some(())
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
            let has_fellows = self.state.board.release_of(&key).len() > 1;
            let may_have_followed = is_rollback && has_fellows && !answers.is_empty();
            answers.push(answer.map(move |answer| match answer {
                Ok(()) => None,
                Err(AskError::Refused(Refusal::NotCurrent(_))) if may_have_followed => None,
                Err(error) if is_one => Some(error.to_string()),
                Err(error) => Some(format!("{name}: {error}")),
            }));
        }
        self.requests.push(Box::pin(async move {
            let errors: Vec<String> = future::join_all(answers)
                .await
                .into_iter()
                .flatten()
                .collect();
            Answer::Command(if errors.is_empty() {
                Ok(clean(&done))
            } else {
                Err(errors.join("; "))
            })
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
            Effect::Redo(redo, why) => {
                let fleet = self.fleets.get(redo.key.context);
                self.state.is_redoing = fleet.is_some();
                let cluster = fleet?.driver.cluster.clone();
                let outcome = self.host.redo(cluster, redo.clone(), why);
                let answer = outcome.map(|outcome| Answer::Redo(redo, outcome));
                self.requests.push(answer.boxed_local());
            }
            Effect::ReadHistory => self.read_history()?,
            Effect::PodEvents => self.read_pod_events()?,
            Effect::Pick(choice) => self.pick(choice),
            Effect::Go(destination) => self.go_to(&destination),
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
