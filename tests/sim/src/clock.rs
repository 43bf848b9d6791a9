//! Virtual time. It jumps to the next timer whenever no task can go on.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    task::{Poll, Waker},
    time::Duration,
};

use futures::task::LocalSpawnExt;
use futures_executor::{LocalPool, LocalSpawner};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub struct Clock {
    now: Cell<Duration>,
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    serial: Cell<u64>,
    spawner: LocalSpawner,
}

/// Takes its timer back when dropped, so that a run ends when nobody waits for anything.
struct Timer<'a>(&'a Clock, (Duration, u64));

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.timers.borrow_mut().remove(&self.1);
    }
}

impl Clock {
    pub fn new(pool: &LocalPool) -> Rc<Self> {
        Rc::new(Self {
            now: Cell::default(),
            timers: RefCell::default(),
            serial: Cell::default(),
            spawner: pool.spawner(),
        })
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawner
            .spawn_local(task)
            .expect("the pool outlives its tasks");
    }

    pub async fn sleep(&self, span: Duration) {
        let timer = Timer(
            self,
            (
                self.now() + span,
                self.serial.replace(self.serial.get() + 1),
            ),
        );
        std::future::poll_fn(|context| {
            if self.now() >= timer.1.0 {
                return Poll::Ready(());
            }
            self.timers
                .borrow_mut()
                .entry(timer.1)
                .or_insert_with(|| context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Runs until nothing is left to happen. Calls `go_on` after each event, with the time of the
    /// next. False if that stopped it.
    pub fn run(&self, pool: &mut LocalPool, mut go_on: impl FnMut(Duration) -> bool) -> bool {
        loop {
            pool.run_until_stalled();
            let timer = self.timers.borrow_mut().pop_first();
            let next = timer
                .as_ref()
                .map_or(self.now(), |((at, _), _)| self.now().max(*at));
            if !go_on(next) {
                return false;
            }
            let Some((_, waker)) = timer else {
                return true;
            };
            self.now.set(next);
            waker.wake();
        }
    }
}
