//! One schedule, from the first hold until nothing is left to happen.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    time::Duration,
};

use futures_executor::LocalPool;

use crate::{
    api::Record,
    clock::{Clock, ms, secs},
    cluster::{self, store},
    engine::requests::Command,
    model::{Change, Kind, Object, Write, marks},
    people,
    process::{Disruptions, Process},
    promises::{Landing, Promises, Verdict},
    schedule::{Event, Fault, SETTLE, Schedule},
    trace::Trace,
    world::{World, image, routers::canary_weight, set_nodes},
};

const LONGEST_RUN: Duration = secs(1800);
/// A driver that fights itself would take long to get that far. One that must fence out a failing
/// write for minutes takes over half as many.
const MOST_POINTS: usize = 2500;

pub struct Run {
    pub world: Rc<World>,
    rng: RefCell<fastrand::Rng>,
    promises: RefCell<Promises>,
    /// The first promise that was broken.
    broken: RefCell<Option<String>>,
    pub disruptions: RefCell<Disruptions>,
    pub last_approval: RefCell<Option<Command>>,
    pub schedule: Schedule,
    pub points: Cell<usize>,
    /// The record is read far more often than it changes.
    decoded: RefCell<Option<Rc<Record>>>,
    pub trace: Option<RefCell<Trace>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub points: usize,
    /// The images that run at the end.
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
    fn check(&self, check: impl FnOnce(&mut Promises) -> Verdict) -> bool {
        let mut broken = self.broken.borrow_mut();
        if broken.is_none()
            && let Err(why) = check(&mut self.promises())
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
        let point = self.points.replace(self.points.get() + 1);
        let mut fault = None;
        for (_, event) in self.schedule.events.iter().filter(|(at, _)| *at == point) {
            self.note(|| format!("*** {event:?}"));
            match *event {
                Event::Fault(it) => fault = Some(it),
                Event::Deed(deed) => self
                    .world
                    .clock
                    .spawn(self.clone().act(deed, self.schedule.setting)),
            }
        }

        fault
    }

    /// A write that was sent at `sent` reaches the API server.
    pub fn land(
        &self,
        writer: &str,
        write: &Write,
        sent: Duration,
    ) -> Result<Object, cluster::Fault> {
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
            self.check(|promises| promises.check_write(self, &landing));
        }
        reply
    }

    pub fn start_driver(self: &Rc<Self>, delay: Duration, skew: Duration) {
        let run = self.clone();
        self.world.clock.spawn(async move {
            run.world.clock.sleep(delay).await;
            Process::new(&run, "driver", skew).drive(|_| false).await;
        });
    }
}

pub fn run(schedule: &Schedule, traced: bool) -> Outcome {
    let mut pool = LocalPool::new();
    let clock = Clock::new(&pool);
    let setting = schedule.setting;
    let world = World::start(clock.clone(), setting.lags, setting.router);
    world.tallies.set(setting.mover.has_primary());
    world.store.borrow_mut().has_policy = setting.on_change;
    if setting.mover.kind() == Kind::DAEMON_SET {
        set_nodes(&mut world.store.borrow_mut(), setting.replicas);
    }
    for (kind, manifest) in people::manifests(&setting)
        .into_iter()
        .chain(people::config(&setting))
        .chain(people::other_service(&setting))
        .chain(people::neighbours(&setting))
    {
        world.store.borrow_mut().create(kind, manifest);
    }
    clock.run(&mut pool, |_| true);
    if setting.needs_draining() {
        world.drain.set(SETTLE);
    }

    let spec = people::spec(&setting);
    let run = Rc::new(Run {
        world,
        rng: RefCell::new(fastrand::Rng::with_seed(schedule.seed)),
        promises: RefCell::new(Promises::new(&spec, setting)),
        broken: RefCell::default(),
        disruptions: RefCell::default(),
        last_approval: RefCell::default(),
        schedule: schedule.clone(),
        points: Cell::default(),
        decoded: RefCell::default(),
        trace: traced.then(RefCell::default),
    });
    run.promises().applied(&run);
    run.store_record(&spec);
    run.start_driver(Duration::ZERO, Duration::ZERO);
    if setting.standby {
        run.start_driver(secs(1), secs(10));
    }
    clock.spawn(run.clone().be_the_user(setting));
    let ended = clock.run(&mut pool, |next| {
        run.note_cluster();
        run.check(|promises| promises.check_cluster(&run))
            && run.check(|promises| promises.pass_time(&run, next))
            && clock.now() < LONGEST_RUN
            && run.points.get() < MOST_POINTS
    });
    run.check(|promises| promises.check_end(&run, ended));

    let images = run
        .world
        .store
        .borrow()
        .all(Kind::POD)
        .map(|pod| image(pod).to_owned())
        .collect();
    let trace = run.trace.as_ref().map(RefCell::take).unwrap_or_default();

    Outcome {
        points: run.points.get(),
        images,
        broken_promise: run.broken.take(),
        trace: trace.text,
    }
}
