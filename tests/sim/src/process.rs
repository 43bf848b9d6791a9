//! A process that runs the real protocol, over a connection on which the schedule's faults strike.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures::future::{self, Either};

use crate::{
    api::{self, Attribution, Record, Revision, Time},
    clock::{ms, secs},
    cluster::{Api, ApiError, Fault as Refusal, lease::Leases, store},
    driver::protocol::{AskError, DriverKind, Protocol, Role, Turn},
    engine::{Seen, probe::Answer, requests::Command},
    flaws::{ATTENTION_SPAN, Flaw, gives_pod_back},
    model::{Kind, Now, Object, Query, Snapshot, Write},
    namespace::FellowWatches,
    run::Run,
    schedule::{Fault, Storage},
    world::{NAMESPACE, as_received},
};

const CALL_TIMEOUT: Duration = secs(10);
/// After a failed turn, a driver waits for the first, and then twice as long each time.
const FIRST_RETRY: Duration = ms(100);
const LAST_RETRY: Duration = secs(2);

/// The faults that last, and strike every process.
#[derive(Default)]
pub struct Disruptions {
    unreachable_until: Duration,
    writes_fail_until: Duration,
    refused_until: BTreeMap<Kind, Duration>,
    /// For each kind, until when its writes get a server error, and the error's words.
    failing_until: BTreeMap<Kind, (Duration, &'static str)>,
}

fn prolong(until: &mut Duration, to: Duration) {
    *until = to.max(*until);
}

/// What strikes a process on all the Rollouts that it works on.
#[derive(Default)]
struct Life {
    runs: Vec<Rc<Run>>,
    crashed: Cell<bool>,
    frozen_until: Cell<Duration>,
}

pub struct Link {
    run: Rc<Run>,
    life: Rc<Life>,
    name: String,
    /// Its monotonic clock starts when it does.
    born: Duration,
    skew: Duration,
    quits: Cell<bool>,
    freeze_after_read: Cell<Option<Duration>>,
    stale: Cell<Option<(Kind, Duration)>>,
    has_missed_a_change: Cell<bool>,
    cache: RefCell<BTreeMap<Query, Vec<Object>>>,
}

/// A process, as it works on one Rollout.
pub struct Process {
    link: Rc<Link>,
    leases: Rc<Leases>,
    protocol: Protocol,
}

fn error(fault: Refusal) -> ApiError {
    ApiError {
        fault,
        attempt: "do that".to_owned(),
        cause: format!("{fault:?}"),
    }
}

fn versions(objects: &[Object]) -> impl Iterator<Item = &str> {
    objects.iter().map(Object::resource_version)
}

impl Link {
    async fn travel(&self) {
        let clock = &self.run.world.clock;
        let latency = self.run.schedule.setting.latency;
        clock.sleep(latency + self.run.some_ms(1..8)).await;
        self.thaw().await;
    }

    async fn thaw(&self) {
        if self.life.crashed.get() {
            future::pending::<()>().await;
        }
        let clock = &self.run.world.clock;
        if let Some(left) = self.life.frozen_until.get().checked_sub(clock.now()) {
            clock.sleep(left).await;
        }
    }

    /// Tells the observer that this process can do nothing for a while.
    fn hold_up(&self, span: Duration) {
        let until = self.run.now() + span;
        self.run.promises().held_up(&self.run, &self.name, until);
    }

    fn hold_up_everywhere(&self, span: Duration) {
        for run in &self.life.runs {
            run.promises().held_up(run, &self.name, run.now() + span);
        }
    }

    fn freeze(&self, span: Duration) {
        self.life.frozen_until.set(self.run.now() + span);
        self.hold_up_everywhere(span);
    }

    async fn back_off(&self, failures: u32) {
        let span = LAST_RETRY.min(FIRST_RETRY * 2u32.pow(failures.min(8)));
        let until = self.run.now() + span;
        self.run
            .promises()
            .backing_off(&self.run, &self.name, until);
        self.run.world.clock.sleep(span).await;
    }

    async fn crash(&self) -> Result<Object, ApiError> {
        self.life.crashed.set(true);
        let delay = self.run.some_ms(0..30_000);
        self.run.start_driver(delay, Duration::ZERO);
        for run in &self.life.runs {
            run.promises().attendance.end(&self.name);
        }
        self.hold_up_everywhere(delay);
        future::pending().await
    }

    fn land_later(&self, write: &Write, delay: Duration) {
        let (run, name, write) = (self.run.clone(), self.name.clone(), write.clone());
        let sent = run.now();
        self.run
            .world
            .later(delay, move |_| drop(run.land(&name, &write, sent)));
    }

    fn is_cut_off(&self) -> bool {
        self.run.disruptions.borrow().unreachable_until > self.run.now()
    }

    /// What a watch has. One that is stale keeps what it had.
    fn watched(&self, query: &Query) -> Vec<Object> {
        let mut cache = self.cache.borrow_mut();
        let stale = self.stale.get();
        let is_stale =
            stale.is_some_and(|(kind, until)| kind == query.kind && until > self.run.now());
        if !is_stale || !cache.contains_key(query) {
            cache.insert(query.clone(), self.run.read(query));
        } else if !versions(&cache[query]).eq(versions(&self.run.read(query))) {
            self.has_missed_a_change.set(true);
        }
        cache[query].clone()
    }

    /// Now and then one watch is a moment behind the others, as real ones are. That excuses nothing.
    fn let_a_watch_lag(&self) {
        let (run, kinds) = (&self.run, self.run.schedule.setting.watched());
        let is_stale = self.stale.get().is_some_and(|(_, until)| until > run.now());
        let pick = run.some_ms(0..4 * kinds.len() as u64).as_millis() as usize;
        if let Some(kind) = kinds.get(pick).filter(|_| !is_stale) {
            self.stale
                .set(Some((*kind, run.now() + run.some_ms(1..20))));
        }
    }

    /// Starts a fault that lasts. `kind` is that of the write which it strikes.
    fn disrupt(&self, fault: Fault, kind: Kind) {
        let (run, now) = (&self.run, self.run.now());
        let disruptions = &mut *run.disruptions.borrow_mut();
        let refused = &mut disruptions.refused_until;
        match fault {
            Fault::Outage(span) => {
                prolong(&mut disruptions.unreachable_until, now + span);
                run.promises().cut_off(run, now + span + LAST_RETRY);
            }
            Fault::WritesFail(span) => prolong(&mut disruptions.writes_fail_until, now + span),
            Fault::Refuse(span) => prolong(refused.entry(kind).or_default(), now + span),
            Fault::RefuseLeases(span) => {
                prolong(refused.entry(Kind::LEASE).or_default(), now + span)
            }
            Fault::KindFails(span) => {
                disruptions.failing_until.insert(kind, (now + span, "500"));
            }
            Fault::WebhookDown(span) => {
                let words = "failed calling webhook \"policy.example\"";
                disruptions.failing_until.insert(kind, (now + span, words));
            }
            _ => {}
        }
    }

    /// What a fault that lasts answers to this write.
    fn rejection(&self, write: &Write) -> Option<ApiError> {
        let (run, now) = (&self.run, self.run.now());
        if run.has_flaw(Flaw::KeepsPodsDrained) && gives_pod_back(write) {
            return Some(error(Refusal::Refused));
        }
        let disruptions = run.disruptions.borrow();
        let failing = disruptions.failing_until.get(&write.kind);
        let refused = disruptions.refused_until.get(&write.kind);
        let rejection = if self.is_cut_off() || disruptions.writes_fail_until > now {
            error(Refusal::Unknown)
        } else if let Some((_, words)) = failing.filter(|(until, _)| *until > now) {
            ApiError {
                cause: (*words).to_owned(),
                ..error(Refusal::Unknown)
            }
        } else if refused.filter(|until| **until > now)?.as_millis() % 2 == 0 {
            error(Refusal::Forbidden)
        } else {
            error(Refusal::Refused)
        };
        run.promises().attendance.refuse(write.kind, now);
        Some(rejection)
    }
}

impl Api for Link {
    fn backends(&self) -> &[store::Backend] {
        match self.run.schedule.setting.storage {
            Storage::ConfigMap => &[store::Backend::ConfigMap],
            Storage::Resource | Storage::GuardedResource => &store::Backend::BOTH,
        }
    }

    fn now(&self) -> Now {
        let now = self.run.now();
        Now {
            wall: Time::UNIX_EPOCH + now + self.skew,
            tick: now - self.born,
        }
    }

    async fn read(&self, _: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        self.travel().await;
        if self.is_cut_off() || self.run.cannot_list(query) {
            return Err(error(Refusal::Unknown));
        }
        let found = self.run.read(query);
        if let Some(span) = self.freeze_after_read.get()
            && *query == self.run.schedule.setting.record_query()
        {
            self.freeze_after_read.set(None);
            self.freeze(span);
            self.thaw().await;
        }
        Ok(found)
    }

    async fn write(&self, _: &str, write: &Write) -> Result<Object, ApiError> {
        let (run, sent) = (&self.run, self.run.now());
        self.thaw().await;
        let fault = if write.kind == Kind::LEASE {
            None
        } else {
            run.reach_point()
        };
        match fault {
            Some(Fault::CrashBefore) => return self.crash().await,
            Some(Fault::CrashInFlight(delay)) => {
                self.land_later(write, delay);
                return self.crash().await;
            }
            Some(Fault::Delay(delay)) => {
                self.land_later(write, delay);
                let timeout = CALL_TIMEOUT.min(delay / 4);
                self.hold_up(timeout);
                run.world.clock.sleep(timeout).await;
                return Err(error(Refusal::Unknown));
            }
            Some(Fault::Quit) => self.quits.set(true),
            Some(Fault::Throttle) => return Err(error(Refusal::Throttled)),
            Some(Fault::Conflict) => return Err(error(Refusal::Conflict)),
            Some(Fault::Freeze(span)) => self.freeze(span),
            Some(Fault::FreezeAfterRead(span)) => self.freeze_after_read.set(Some(span)),
            Some(Fault::Stale(kind, span)) => {
                let kind = run.schedule.setting.watched()[kind];
                self.stale.set(Some((kind, run.now() + span)));
                self.hold_up(span);
            }
            Some(lasting) => self.disrupt(lasting, write.kind),
            None => {}
        }
        self.travel().await;
        let reply = match self.rejection(write) {
            Some(error) => {
                run.note(|| format!("{} {} fails: {}", self.name, write.title(), error.cause));
                Err(error)
            }
            None => run.land(&self.name, write, sent).map_err(error),
        };
        match fault {
            Some(Fault::CrashAfter) => self.crash().await,
            Some(Fault::LoseReply) => Err(error(Refusal::Unknown)),
            _ => reply.map(|object| as_received(&object)),
        }
    }
}

impl Process {
    pub fn new(run: &Rc<Run>, role: &str, skew: Duration) -> Self {
        Self::for_each(std::slice::from_ref(run), role, skew).remove(0)
    }

    /// One process that works on all of these Rollouts.
    pub fn for_each(runs: &[Rc<Run>], role: &str, skew: Duration) -> Vec<Self> {
        let name = format!("{role}-{}", runs[0].common_world().new_watcher());
        let leases = Rc::new(Leases::new(api::Driver {
            lease: name.clone(),
            name,
        }));
        let life = Rc::new(Life {
            runs: runs.to_vec(),
            ..Life::default()
        });
        let open = |run| Self::open(run, life.clone(), leases.clone(), role, skew);
        runs.iter().map(open).collect()
    }

    fn open(run: &Rc<Run>, life: Rc<Life>, leases: Rc<Leases>, role: &str, skew: Duration) -> Self {
        let link = Link {
            run: run.clone(),
            life,
            name: leases.me.name.clone(),
            born: run.world.clock.now(),
            skew,
            quits: Cell::default(),
            freeze_after_read: Cell::default(),
            stale: Cell::default(),
            has_missed_a_change: Cell::default(),
            cache: RefCell::default(),
        };
        let mut protocol = Protocol::new(NAMESPACE, run.name(), Role::Drive);
        if role == "driver" && run.schedule.setting.storage == Storage::GuardedResource {
            protocol.kind = DriverKind::Controller;
        }
        Self {
            link: Rc::new(link),
            leases,
            protocol,
        }
    }

    /// Asks until there is an answer, as a person would. The user repeats an approval or a
    /// `continue` for as long as the release waits, so those are tried once.
    pub async fn ask(&mut self, command: &Command) -> bool {
        let insists = !matches!(command, Command::Approve { .. } | Command::Continue);
        let mut failures = 0;
        loop {
            let act = Attribution {
                by: self.link.name.clone(),
                at: self.link.now().wall,
                ..Attribution::default()
            };
            match self
                .protocol
                .ask(&*self.link, &self.leases, command, &act)
                .await
            {
                Err(AskError::Store(_)) if insists => self.link.back_off(failures).await,
                answer => return answer.is_ok(),
            }
            failures += 1;
        }
    }

    /// The revision of the workload's template and config.
    pub async fn read_revision(&mut self) -> Option<Revision> {
        let (link, leases) = (&*self.link, &*self.leases);
        while self.protocol.read_live(link, leases, None).await.is_err() {
            link.back_off(u32::MAX).await;
        }
        Some(self.protocol.seen.as_ref()?.workload()?.revision().clone())
    }

    /// What a driver with a [`Flaw`] does before a turn.
    async fn go_wrong(&mut self, restarted_at: &mut Duration) {
        let run = self.link.run.clone();
        if run.has_flaw(Flaw::RestartsClocks) && *restarted_at + ATTENTION_SPAN < run.now() {
            *restarted_at = run.now();
            self.protocol = Protocol::new(NAMESPACE, run.name(), Role::Drive);
        }
        if run.has_flaw(Flaw::RestsForGood)
            && run.record().is_some_and(|it| !it.status.history.is_empty())
        {
            future::pending::<()>().await;
        }
        if run.has_flaw(Flaw::ContinuesAlone) {
            self.ask(&Command::Continue).await;
        }
    }

    /// Takes the measurements that the engine wants. False if there are none.
    fn measure(&mut self) -> bool {
        let (link, run) = (&self.link, &self.link.run);
        let probes: Vec<_> = self.protocol.probes().cloned().collect();
        for probe in &probes {
            let Some(seen) = &self.protocol.seen else {
                break;
            };
            if run.has_flaw(Flaw::RestsWhilePaused) && seen.record.is_paused() {
                return false;
            }
            let mut answer = run.promises().answer(run, &link.name, &seen.record, probe);
            run.note(|| format!("{} asks {}: {answer:?}", link.name, probe.id));
            if let Answer::Values(values) = &mut answer
                && run.has_flaw(Flaw::MisreadsMetrics)
            {
                values.fill(Some(0.0));
            }
            self.protocol.answer(&probe.id, answer, link.now());
        }
        !probes.is_empty()
    }

    pub async fn leave(&mut self) {
        if self.protocol.leave(&*self.link, &self.leases).await.is_ok() {
            self.protocol.release_lease(&*self.link, &self.leases).await;
        }
        self.link.run.promises().attendance.end(&self.link.name);
        self.link.hold_up(Duration::ZERO);
    }

    /// What its watches have.
    fn cached(&self) -> Option<Seen> {
        let (link, run) = (&self.link, &self.link.run);
        if link.is_cut_off() || run.is_damaged() {
            return None;
        }
        let record = run.decode(&link.watched(&run.schedule.setting.record_query()).pop()?);
        let queries = self.protocol.queries(&self.leases);
        let objects = queries.iter().flat_map(|query| link.watched(query));
        Some(Seen::new(Record::clone(&record), Snapshot::new(objects)))
    }

    /// Before each turn of a group's member, hands the protocol what the watches have of the group.
    fn watch_group(&mut self) {
        let (link, run) = (&self.link, &self.link.run);
        let Some(namespace) = run.namespace.upgrade() else {
            return;
        };
        namespace.promises.borrow_mut().begin_turn(run, &link.name);
        let queries = self.protocol.group_queries();
        let are_current = !link.is_cut_off() && !queries.iter().any(|it| run.cannot_list(it));
        let objects = queries.iter().flat_map(|query| link.watched(query));
        self.protocol.watched_group = are_current.then(|| Snapshot::new(objects));
    }

    /// The loop of a `Session`, until the record is gone or `done`.
    pub async fn drive(&mut self, done: impl Fn(&Seen) -> bool) {
        let link = self.link.clone();
        let mut failures = 0;
        let (run, world) = (&link.run, &link.run.world);
        let (watcher, watched) = (world.new_watcher(), run.schedule.setting.watched());
        let mut fellows = FellowWatches::open(run);
        let mut restarted_at = run.now();
        loop {
            link.thaw().await;
            self.go_wrong(&mut restarted_at).await;
            let since = world.store.borrow().version(&watched);
            fellows.catch_up();
            self.watch_group();
            link.let_a_watch_lag();
            let cached = self.cached();
            let turn = self.protocol.turn(&*link, &self.leases, cached).await;
            self.protocol.outbox.clear();
            if link.quits.take() {
                self.leave().await;
                return run.start_driver(Duration::ZERO, Duration::ZERO);
            }
            let has_measured = self.measure();
            failures = if turn.is_err() { failures + 1 } else { 0 };
            let until = match turn {
                Ok(Turn::Gone) => return,
                _ if self.protocol.seen.as_ref().is_some_and(&done) => return,
                Ok(Turn::Again) => continue,
                Ok(Turn::Sleep(_)) if has_measured => Some(Duration::ZERO),
                Ok(Turn::Sleep(until)) => until.map(|until| until + link.born),
                Err(_) => {
                    link.back_off(failures - 1).await;
                    continue;
                }
            };
            // A stale watch catches up in the end, and that wakes the driver too.
            let stale_until = link.stale.get().map(|(_, until)| until);
            let caught_up = stale_until.filter(|_| link.has_missed_a_change.take());
            let timer = match [until, caught_up].into_iter().flatten().min() {
                Some(until) => {
                    Either::Left(world.clock.sleep(until.saturating_sub(world.clock.now())))
                }
                None => Either::Right(future::pending()),
            };
            let own_lease = self.protocol.is_driver(&self.leases);
            let kinds = &watched[..watched.len() - usize::from(own_lease)];
            let own_change = pin!(world.changed(watcher, kinds, since));
            let fellows_change = pin!(fellows.changed(own_lease));
            let change = future::select(own_change, fellows_change);
            if let Either::Left(_) = future::select(change, pin!(timer)).await {
                world.clock.sleep(run.some_ms(5..40)).await;
            }
        }
    }
}
