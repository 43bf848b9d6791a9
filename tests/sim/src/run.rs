//! One schedule, from the first hold until nothing is left to happen.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::{Rc, Weak},
    time::Duration,
};

use futures_executor::LocalPool;

use crate::{
    api::Record,
    clock::{Clock, ms, secs},
    cluster::{self, store},
    engine::requests::Command,
    model::{Change, Kind, Object, Write, marks},
    namespace::Namespace,
    people,
    process::{Disruptions, Process},
    promises::{Landing, Promises, Verdict},
    schedule::{Deed, Drivers, Event, Fault, SETTLE, Schedule, Setting},
    trace::Trace,
    world::{World, image, routers::canary_weight, set_nodes},
};

const LONGEST_RUN: Duration = secs(1800);
/// A driver that fights itself would take long to get that far. One that must fence out a failing
/// write for minutes takes over half as many.
const MOST_POINTS: usize = 2500;
const VERSIONS_PER_WORLD: u64 = 10_000_000;

/// One Rollout in a run. Only a group has several.
pub struct Run {
    /// Its place among them.
    pub index: usize,
    pub world: Rc<World>,
    /// Empty unless it is in a group.
    pub namespace: Weak<Namespace>,
    pub shared: Rc<Shared>,
    rng: RefCell<fastrand::Rng>,
    promises: RefCell<Promises>,
    pub disruptions: RefCell<Disruptions>,
    /// Until when drivers find its record damaged.
    pub damaged_until: Cell<Duration>,
    pub last_approval: RefCell<Option<Command>>,
    /// With this Rollout's own setting.
    pub schedule: Schedule,
    /// The record is read far more often than it changes.
    decoded: RefCell<Option<Rc<Record>>>,
}

/// What a run has only one of.
#[derive(Default)]
pub struct Shared {
    /// The first promise that was broken.
    broken: RefCell<Option<String>>,
    pub counts_points: Cell<bool>,
    pub points: Cell<usize>,
    pub trace: Option<RefCell<Trace>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub points: usize,
    /// The images that run at the end, but for members that their group's upgrade left unchanged.
    pub images: Vec<String>,
    pub broken_promise: Option<String>,
    /// Every write and event, if it was asked for.
    pub trace: String,
}

impl Run {
    pub fn now(&self) -> Duration {
        self.world.clock.now()
    }

    pub fn promises(&self) -> RefMut<'_, Promises> {
        self.promises.borrow_mut()
    }

    /// Runs a check, unless a promise is broken already. False if one is afterwards.
    fn check(&self, check: impl FnOnce() -> Verdict) -> bool {
        let mut broken = self.shared.broken.borrow_mut();
        if broken.is_none()
            && let Err(why) = check()
        {
            self.note(|| format!("!!! {why}"));
            *broken = Some(why);
        }
        broken.is_none()
    }

    pub fn some_ms(&self, range: std::ops::Range<u64>) -> Duration {
        ms(self.rng.borrow_mut().u64(range))
    }

    /// The name of the Rollout, and of its workload, Service and route.
    pub fn name(&self) -> &'static str {
        self.schedule.setting.name
    }

    /// The object of this kind that has the Rollout's name.
    pub fn get(&self, kind: Kind) -> Option<Object> {
        self.world.store.borrow().get(kind, self.name())
    }

    pub fn canary_weight(&self) -> u64 {
        self.world
            .store
            .borrow()
            .all(self.world.router.kind())
            .map(canary_weight)
            .max()
            .unwrap_or(0)
    }

    pub fn workload(&self) -> Option<Object> {
        self.get(self.schedule.setting.mover.kind())
    }

    /// What runs the stable pods: the workload, or its primary.
    pub fn serving(&self) -> Option<Object> {
        let workload = self.workload()?;
        let primary = self
            .world
            .store
            .borrow()
            .get(workload.kind(), &self.schedule.setting.primary_name());
        primary
            .filter(|_| workload.label(marks::SIZE).is_some())
            .or(Some(workload))
    }

    pub fn decode(&self, object: &Object) -> Rc<Record> {
        let mut decoded = self.decoded.borrow_mut();
        decoded.take_if(|it| it.resource_version != object.resource_version());
        let decode = || Rc::new(store::decode(object).expect("a record that can be read"));
        decoded.get_or_insert_with(decode).clone()
    }

    pub fn record(&self) -> Option<Rc<Record>> {
        let query = self.schedule.setting.record_query();
        let object = self.world.store.borrow().read(&query).pop()?;
        Some(self.decode(&object))
    }

    /// Starts this point's deeds, and returns its fault.
    pub fn reach_point(self: &Rc<Self>) -> Option<Fault> {
        if !self.shared.counts_points.get() {
            return None;
        }
        let point = self.shared.points.replace(self.shared.points.get() + 1);
        let mut fault = None;
        for (_, event) in self.schedule.events.iter().filter(|(at, _)| *at == point) {
            self.note(|| format!("*** {event:?}"));
            match *event {
                Event::Fault(it) => fault = Some(it),
                Event::Deed(deed) => self.start_deed(deed),
                Event::DeedOn(name, deed) => {
                    let namespace = self.namespace.upgrade().expect("a group");
                    namespace.member(name).start_deed(deed);
                }
            }
        }

        fault
    }

    fn start_deed(self: &Rc<Self>, deed: Deed) {
        let act = self.clone().act(deed, self.schedule.setting);
        self.world.clock.spawn(act);
    }

    /// A write that was sent at `sent` reaches the API server.
    pub fn land(
        &self,
        writer: &str,
        write: &Write,
        sent: Duration,
    ) -> Result<Object, cluster::Fault> {
        if write.kind == Kind::LEASE {
            let reply = self.common_world().store.borrow_mut().write(write);
            self.note_write(writer, write, &reply);
            return reply;
        }
        let namespace = self.namespace.upgrade();
        if let Some(owner) = namespace.as_ref().and_then(|it| it.owner(write))
            && owner.index != self.index
        {
            self.check(|| {
                Err(format!(
                    "group: {writer} wrote a fellow's {}",
                    write.title()
                ))
            });
        }
        let before = self.world.store.borrow().get(write.kind, &write.name);
        let reply = self.world.store.borrow_mut().write(write);
        self.note_write(writer, write, &reply);
        if let Ok(after) = &reply {
            let deletes = matches!(write.change, Change::Delete { .. });
            let landing = Landing {
                writer,
                write,
                sent,
                before: before.as_ref(),
                after: (!deletes).then_some(after),
            };
            self.check(|| self.promises().check_write(self, &landing));
            if let Some(namespace) = namespace {
                let mut promises = namespace.promises.borrow_mut();
                self.check(|| promises.check_write(&namespace.members, self, &landing));
            }
        }
        reply
    }

    /// Starts a driver for this Rollout, or for its whole group if one process drives that.
    pub fn start_driver(self: &Rc<Self>, delay: Duration, skew: Duration) {
        let runs = match self.namespace.upgrade() {
            Some(namespace) if self.shares_a_driver() => namespace.members.clone(),
            _ => vec![self.clone()],
        };
        let clock = self.world.clock.clone();
        self.world.clock.spawn(async move {
            clock.sleep(delay).await;
            let mut sessions = Process::for_each(&runs, "driver", skew);
            let mut first = sessions.remove(0);
            for mut session in sessions {
                clock.spawn(async move { session.drive(|_| false).await });
            }
            first.drive(|_| false).await;
        });
    }

    fn shares_a_driver(&self) -> bool {
        let group = self.schedule.setting.group;
        group.is_some_and(|it| it.drivers == Drivers::OneForAll)
    }

    /// Stores the record, and starts its drivers and its user.
    fn start(self: &Rc<Self>) {
        let setting = self.schedule.setting;
        if setting.needs_draining() {
            self.world.drain.set(SETTLE);
        }
        self.promises().applied(self);
        self.store_record(&people::spec(&setting));
        if self.index == 0 || !self.shares_a_driver() {
            self.start_driver(Duration::ZERO, Duration::ZERO);
            if setting.standby {
                self.start_driver(secs(1), secs(10));
            }
        }
        self.world.clock.spawn(self.clone().be_the_user(setting));
    }

    /// After every event. `next` is the time of the one that follows.
    fn keeps_promises(&self, next: Duration) -> bool {
        self.note_cluster();
        self.check(|| self.promises().check_cluster(self))
            && self.check(|| self.promises().pass_time(self, next))
    }
}

/// A cluster that has the user's objects, and has yet to start their pods.
fn start_world(clock: &Rc<Clock>, index: usize, setting: &Setting) -> Rc<World> {
    let world = World::start(clock.clone(), setting.lags, setting.router);
    world.tallies.set(setting.mover.has_primary());
    let mut store = world.store.borrow_mut();
    store.skip_to(index as u64 * VERSIONS_PER_WORLD);
    store.has_policy = setting.on_change;
    if setting.mover.kind() == Kind::DAEMON_SET {
        set_nodes(&mut store, setting.replicas);
    }
    for (kind, manifest) in people::manifests(setting)
        .into_iter()
        .chain(people::config(setting))
        .chain(people::other_service(setting))
        .chain(people::neighbours(setting))
    {
        store.create(kind, manifest);
    }
    world.clone()
}

pub fn run(schedule: &Schedule, traced: bool) -> Outcome {
    let mut pool = LocalPool::new();
    let clock = Clock::new(&pool);
    let is_group = schedule.setting.group.is_some();
    let shared = Rc::new(Shared {
        counts_points: Cell::new(!is_group),
        trace: traced.then(RefCell::default),
        ..Shared::default()
    });
    let new_run = |index, setting: Setting, namespace| Run {
        index,
        world: start_world(&clock, index, &setting),
        namespace,
        shared: shared.clone(),
        rng: RefCell::new(fastrand::Rng::with_seed(schedule.seed + index as u64)),
        promises: RefCell::new(Promises::new(&people::spec(&setting), setting)),
        disruptions: RefCell::default(),
        damaged_until: Cell::default(),
        last_approval: RefCell::default(),
        schedule: Schedule::new(schedule.seed, setting, schedule.events.clone()),
        decoded: RefCell::default(),
    };
    let namespace = Rc::new_cyclic(|namespace| {
        let namespace = if is_group {
            namespace.clone()
        } else {
            Weak::new()
        };
        let rollouts = schedule.setting.rollouts().into_iter().enumerate();
        let runs = rollouts.map(|(index, it)| Rc::new(new_run(index, it, namespace.clone())));
        Namespace::new(runs.collect())
    });
    let runs = &namespace.members;
    clock.run(&mut pool, |_| true);

    runs.iter().for_each(Run::start);
    if is_group {
        clock.spawn(namespace.clone().upgrade());
    }
    let keeps_group_promises = |next| {
        let mut promises = namespace.promises.borrow_mut();
        runs.iter().for_each(|run| promises.follow(run));
        runs[0].check(|| promises.pass_time(runs, next))
    };
    let ended = clock.run(&mut pool, |next| {
        runs.iter().all(|run| run.keeps_promises(next))
            && (!is_group || keeps_group_promises(next))
            && clock.now() < LONGEST_RUN
            && shared.points.get() < MOST_POINTS
    });
    for run in runs {
        run.check(|| run.promises().check_end(run, ended));
    }
    runs[0].check(|| namespace.promises.borrow().check_end(runs));

    let mut images = Vec::new();
    for run in runs.iter().filter(|it| !it.schedule.setting.unchanged) {
        let store = run.world.store.borrow();
        images.extend(store.all(Kind::POD).map(|pod| image(pod).to_owned()));
    }
    let trace = shared.trace.as_ref().map(RefCell::take).unwrap_or_default();

    Outcome {
        points: shared.points.get(),
        images,
        broken_promise: shared.broken.take(),
        trace: trace.text,
    }
}
