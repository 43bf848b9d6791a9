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
    api::{self, Attribution, Time},
    clock::{ms, secs},
    cluster::{Api, ApiError, Fault as Refusal, lease::Leases, store},
    driver::protocol::{AskError, Protocol, Role, Turn},
    engine::{Seen, requests::Command},
    model::{Kind, Now, Object, Query, Snapshot, Write},
    run::Run,
    schedule::Fault,
    world::NAMESPACE,
};

const CALL_TIMEOUT: Duration = secs(10);

pub struct Link {
    run: Rc<Run>,
    name: String,
    /// Its monotonic clock starts when it does.
    born: Duration,
    skew: Duration,
    crashed: Cell<bool>,
    quits: Cell<bool>,
    frozen_until: Cell<Duration>,
    freeze_after_read: Cell<Option<Duration>>,
    stale: Cell<Option<(Kind, Duration)>>,
    cache: RefCell<BTreeMap<Query, Vec<Object>>>,
}

pub struct Process {
    link: Rc<Link>,
    leases: Leases,
    protocol: Protocol,
}

fn error(fault: Refusal) -> ApiError {
    ApiError {
        fault,
        attempt: "do that".to_owned(),
        cause: format!("{fault:?}"),
    }
}

impl Link {
    async fn travel(&self) {
        let clock = &self.run.world.clock;
        clock.sleep(self.run.some_ms(1..8)).await;
        self.thaw().await;
    }

    async fn thaw(&self) {
        if self.crashed.get() {
            future::pending::<()>().await;
        }
        let clock = &self.run.world.clock;
        if let Some(left) = self.frozen_until.get().checked_sub(clock.now()) {
            clock.sleep(left).await;
        }
    }

    async fn crash(&self) -> Result<Object, ApiError> {
        self.crashed.set(true);
        self.run.replace_driver();
        future::pending().await
    }

    fn land_later(&self, write: &Write, delay: Duration) {
        let (run, name, write) = (self.run.clone(), self.name.clone(), write.clone());
        self.run
            .world
            .later(delay, move |_| drop(run.land(&name, &write)));
    }
}

impl Api for Link {
    fn backends(&self) -> &[store::Backend] {
        &[store::Backend::ConfigMap]
    }

    fn now(&self) -> Now {
        let now = self.run.world.clock.now();
        Now {
            wall: Time::UNIX_EPOCH + now + self.skew,
            tick: now - self.born,
        }
    }

    async fn read(&self, _: &str, query: &Query) -> Result<Vec<Object>, ApiError> {
        self.travel().await;
        let found = self.run.world.store.borrow().read(query);
        if *query == store::Backend::ConfigMap.query("web")
            && let Some(span) = self.freeze_after_read.take()
        {
            self.frozen_until.set(self.run.world.clock.now() + span);
            self.thaw().await;
        }
        Ok(found)
    }

    async fn write(&self, _: &str, write: &Write) -> Result<Object, ApiError> {
        self.thaw().await;
        let (run, now) = (&self.run, self.run.world.clock.now());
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
                run.world.clock.sleep(CALL_TIMEOUT.min(delay / 4)).await;
                return Err(error(Refusal::Unknown));
            }
            Some(Fault::Quit) => self.quits.set(true),
            Some(Fault::Throttle) => return Err(error(Refusal::Throttled)),
            Some(Fault::Conflict) => return Err(error(Refusal::Conflict)),
            Some(Fault::Freeze(span)) => self.frozen_until.set(now + span),
            Some(Fault::FreezeAfterRead(span)) => self.freeze_after_read.set(Some(span)),
            Some(Fault::Stale(kind, span)) => self
                .stale
                .set(Some((run.schedule.setting.watched()[kind], now + span))),
            Some(Fault::CrashAfter | Fault::LoseReply) | None => {}
        }
        self.travel().await;
        let reply = run.land(&self.name, write).map_err(error);
        match fault {
            Some(Fault::CrashAfter) => self.crash().await,
            Some(Fault::LoseReply) => Err(error(Refusal::Unknown)),
            _ => reply,
        }
    }
}

impl Process {
    pub fn new(run: &Rc<Run>, role: &str, skew: Duration) -> Self {
        let name = format!("{role}-{}", run.world.new_watcher());
        let leases = Leases::new(api::Driver {
            lease: name.clone(),
            name: name.clone(),
        });
        let link = Link {
            run: run.clone(),
            name,
            born: run.world.clock.now(),
            skew,
            crashed: Cell::default(),
            quits: Cell::default(),
            frozen_until: Cell::default(),
            freeze_after_read: Cell::default(),
            stale: Cell::default(),
            cache: RefCell::default(),
        };
        Self {
            link: Rc::new(link),
            leases,
            protocol: Protocol::new(NAMESPACE, "web", Role::Drive),
        }
    }

    /// Asks until there is an answer, as a person would.
    pub async fn ask(&mut self, command: &Command) -> bool {
        loop {
            let act = Attribution {
                by: self.link.name.clone(),
                at: self.link.now().wall,
                why: None,
            };
            match self
                .protocol
                .ask(&*self.link, &self.leases, command, &act)
                .await
            {
                Err(AskError::Store(_)) => self.link.run.world.clock.sleep(ms(100)).await,
                answer => return answer.is_ok(),
            }
        }
    }

    pub async fn leave(&mut self) {
        if self.protocol.leave(&*self.link, &self.leases).await.is_ok() {
            self.protocol.release_lease(&*self.link, &self.leases).await;
        }
    }

    /// What its watches have. One that is stale keeps what it had.
    fn cached(&self) -> Option<Seen> {
        let (link, mut cache) = (&self.link, self.link.cache.borrow_mut());
        let stale = link
            .stale
            .get()
            .filter(|(_, until)| *until > link.run.world.clock.now())
            .map(|(kind, _)| kind);
        let mut fetch = |query: Query| {
            if stale != Some(query.kind) || !cache.contains_key(&query) {
                cache.insert(query.clone(), link.run.world.store.borrow().read(&query));
            }
            cache[&query].clone()
        };
        let record = link
            .run
            .decode(&fetch(store::Backend::ConfigMap.query("web")).pop()?);
        Some(Seen::new(
            record,
            Snapshot::new(
                self.protocol
                    .queries(&self.leases)
                    .into_iter()
                    .flat_map(fetch),
            ),
        ))
    }

    /// The loop of a `Session`, until the record is gone or `done`.
    pub async fn drive(&mut self, done: impl Fn(&Seen) -> bool) {
        let (link, mut slept) = (self.link.clone(), false);
        let (run, world) = (&link.run, &link.run.world);
        let (watcher, watched) = (world.new_watcher(), run.schedule.setting.watched());
        loop {
            link.thaw().await;
            let since = world.store.borrow().version(&watched);
            let cached = std::mem::take(&mut slept).then(|| self.cached()).flatten();
            let turn = self.protocol.turn(&*link, &self.leases, cached).await;
            self.protocol.outbox.clear();
            if link.quits.take() {
                self.leave().await;
                return run.start_driver(Duration::ZERO, Duration::ZERO);
            }
            let probes: Vec<_> = self.protocol.probes().cloned().collect();
            for probe in &probes {
                self.protocol.answer(
                    &probe.id,
                    run.promises.answer(run, &link.name, probe),
                    link.now(),
                );
            }
            let until = match turn {
                Ok(Turn::Gone) => return,
                _ if self.protocol.seen.as_ref().is_some_and(&done) => return,
                Ok(Turn::Again) => continue,
                Ok(Turn::Sleep(_)) if !probes.is_empty() => Some(Duration::ZERO),
                Ok(Turn::Sleep(until)) => until.map(|until| until + link.born),
                Err(_) => {
                    world.clock.sleep(ms(100)).await;
                    continue;
                }
            };
            slept = true;
            // A stale watch catches up in the end, and that wakes the driver too.
            let caught_up = link
                .stale
                .get()
                .map(|(_, until)| until)
                .filter(|until| *until > world.clock.now());
            let timer = match [until, caught_up].into_iter().flatten().min() {
                Some(until) => {
                    Either::Left(world.clock.sleep(until.saturating_sub(world.clock.now())))
                }
                None => Either::Right(future::pending()),
            };
            let own_lease = self.protocol.is_driver(&self.leases);
            let kinds = &watched[..watched.len() - usize::from(own_lease)];
            if let Either::Left(_) =
                future::select(pin!(world.changed(watcher, kinds, since)), pin!(timer)).await
            {
                world.clock.sleep(run.some_ms(5..40)).await;
            }
        }
    }
}
