//! One schedule, from the first hold until nothing is left to happen.

use std::{
    cell::{Cell, RefCell},
    fmt::Write as _,
    hash::{DefaultHasher, Hash, Hasher},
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
    process::Process,
    promises::Promises,
    schedule::{Event, Fault, Schedule},
    world::{World, image, routers::canary_weight, set_nodes},
};

const LONGEST_RUN: Duration = secs(1800);
/// A driver that fights itself would take long to get that far.
const MOST_POINTS: usize = 600;

pub struct Run {
    pub world: Rc<World>,
    rng: RefCell<fastrand::Rng>,
    pub promises: Promises,
    pub last_approval: RefCell<Option<Command>>,
    pub schedule: Schedule,
    points: Cell<usize>,
    /// The record is read far more often than it changes.
    decoded: RefCell<Option<Record>>,
    trace: Option<RefCell<String>>,
    writes: RefCell<DefaultHasher>,
}

#[derive(Debug)]
pub struct Outcome {
    pub points: usize,
    /// The images that run at the end.
    pub images: Vec<String>,
    pub broken_promise: Option<String>,
    /// Every write and event, if it was asked for.
    pub trace: String,
    /// Of every write, with its time, its writer and whether it landed.
    pub hash: u64,
}

impl Run {
    pub fn note(&self, line: impl FnOnce() -> String) {
        if let Some(trace) = &self.trace {
            writeln!(
                trace.borrow_mut(),
                "{:9.3} #{:<3} {}",
                self.world.clock.now().as_secs_f64(),
                self.points.get(),
                line()
            )
            .ok();
        }
    }

    pub fn some_ms(&self, range: std::ops::Range<u64>) -> Duration {
        ms(self.rng.borrow_mut().u64(range))
    }

    /// The object named `web`.
    pub fn get(&self, kind: Kind) -> Option<Object> {
        self.world.store.borrow().get(kind, "web")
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
            .get(workload.kind(), "web-primary");
        primary
            .filter(|_| workload.label(marks::SIZE).is_some())
            .or(Some(workload))
    }

    pub fn decode(&self, object: &Object) -> Record {
        let mut decoded = self.decoded.borrow_mut();
        decoded.take_if(|it| it.resource_version != object.resource_version());
        decoded
            .get_or_insert_with(|| store::decode(object).expect("a record that can be read"))
            .clone()
    }

    pub fn record(&self) -> Option<Record> {
        let object = self
            .world
            .store
            .borrow()
            .get(Kind::CONFIG_MAP, "web.rollout")?;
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
        if let Some(fault) = fault {
            self.promises.struck(self, fault);
        }
        fault
    }

    /// A write reaches the API server.
    pub fn land(&self, writer: &str, write: &Write) -> Result<Object, cluster::Fault> {
        let before = self.world.store.borrow().get(write.kind, &write.name);
        let reply = self.world.store.borrow_mut().write(write);
        self.note(|| self.describe(writer, write, &reply));
        let change = format!("{:?}", write.change);
        (
            self.world.clock.now(),
            writer,
            write.title(),
            change,
            reply.is_ok(),
        )
            .hash(&mut *self.writes.borrow_mut());
        if let Ok(after) = &reply {
            self.promises.check_write(
                self,
                writer,
                before.as_ref(),
                Some(after).filter(|_| !matches!(write.change, Change::Delete { .. })),
            );
        }
        reply
    }

    fn describe(
        &self,
        writer: &str,
        write: &Write,
        reply: &Result<Object, cluster::Fault>,
    ) -> String {
        let what = match (&write.change, reply) {
            (_, Err(fault)) => format!("refused: {fault:?}"),
            (Change::Delete { .. }, _) => "deleted".to_owned(),
            (Change::Evict { .. }, _) => "evicted".to_owned(),
            (_, Ok(object)) if write.name == "web.rollout" => {
                let status = self.decode(object).status;
                let release = status
                    .release
                    .map(|it| (it.stage, it.step, it.routed.weight.get()));
                format!(
                    "{} {release:?} epoch {}/{} {:?}: {}",
                    status.phase,
                    status.fenced,
                    status.epoch,
                    status.driver.map(|it| it.name),
                    status.message
                )
            }
            (Change::Patch(patch), _) if write.kind != Kind::LEASE => {
                format!("{} {}", patch["metadata"]["labels"], patch["spec"])
            }
            _ => "written".to_owned(),
        };
        format!("{writer} {} {what}", write.title())
    }

    pub fn start_driver(self: &Rc<Self>, delay: Duration, skew: Duration) {
        let run = self.clone();
        self.world.clock.spawn(async move {
            run.world.clock.sleep(delay).await;
            Process::new(&run, "driver", skew).drive(|_| false).await;
        });
    }

    /// Somebody comes back, in a while.
    pub fn replace_driver(self: &Rc<Self>) {
        self.start_driver(self.some_ms(0..30_000), Duration::ZERO);
    }
}

pub fn run(schedule: &Schedule, traced: bool) -> Outcome {
    let mut pool = LocalPool::new();
    let clock = Clock::new(&pool);
    let setting = schedule.setting;
    let world = World::start(clock.clone(), setting.lags, setting.router);
    world.tallies.set(setting.mover.has_primary());
    if setting.mover.kind() == Kind::DAEMON_SET {
        set_nodes(&mut world.store.borrow_mut(), setting.replicas);
    }
    for (kind, manifest) in people::manifests(&setting)
        .into_iter()
        .chain(people::config(&setting))
    {
        world.store.borrow_mut().create(kind, manifest);
    }
    clock.run(&mut pool, || true);

    let spec = people::spec(&setting);
    let run = Rc::new(Run {
        world,
        rng: RefCell::new(fastrand::Rng::with_seed(schedule.seed)),
        promises: Promises::new(&spec, &setting),
        last_approval: RefCell::default(),
        schedule: schedule.clone(),
        points: Cell::default(),
        decoded: RefCell::default(),
        trace: traced.then(RefCell::default),
        writes: RefCell::default(),
    });
    run.store_record(&spec);
    run.start_driver(Duration::ZERO, Duration::ZERO);
    if setting.standby {
        run.start_driver(secs(1), secs(10));
    }
    clock.spawn(run.clone().be_the_user(setting));
    let ended = clock.run(&mut pool, || {
        run.promises.check_traffic(&run)
            && clock.now() < LONGEST_RUN
            && run.points.get() < MOST_POINTS
    });
    run.promises.check_end(&run, ended);

    let images = run
        .world
        .store
        .borrow()
        .all(Kind::POD)
        .map(|pod| image(pod).to_owned())
        .collect();
    let trace = run.trace.as_ref().map(RefCell::take).unwrap_or_default();
    let hash = run.writes.borrow().finish();
    Outcome {
        points: run.points.get(),
        images,
        broken_promise: run.promises.broken(),
        trace,
        hash,
    }
}
