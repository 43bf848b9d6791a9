//! Runs schedules on all cores, and reports those that break a promise.
//!
//! | Variable | Effect |
//! |---|---|
//! | `SIM_SAMPLE=N` | Runs about one in N of each list of schedules. 1 runs all. |
//! | `SIM_RUNS=N` | Runs N random schedules, in place of 1,500 |
//! | `SIM_FROM=N` | Starts their seeds at N, and draws other samples. `fresh` picks an N, and prints it. |
//! | `SIM_SEED=N` | Runs only that random schedule, and prints its trace |

use std::{
    io::Write,
    ops::Range,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use sim::schedule::{Event, Schedule, Setting};

/// Most of a run's time goes to allocating JSON.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A test stops after this many failures.
const MOST_FAILURES: usize = 60;
/// A list of schedules is never sampled down to fewer.
const LEAST_SAMPLE: u64 = 10;
/// Of a list that tries everything at every write, one schedule in so many runs by default.
const USUAL_SAMPLE: u64 = 4;
const USUAL_RUNS: u64 = 1_500;

fn number(variable: &str) -> Option<u64> {
    let value = std::env::var(variable).ok()?;
    Some(
        value
            .parse()
            .unwrap_or_else(|_| panic!("{variable} must be a number, and is {value:?}")),
    )
}

/// Prints also from a test that passes.
fn show(text: &str) {
    writeln!(std::io::stdout(), "{text}").ok();
}

pub fn seed_to_replay() -> Option<u64> {
    number("SIM_SEED")
}

fn first_seed() -> u64 {
    static FIRST: OnceLock<u64> = OnceLock::new();
    *FIRST.get_or_init(|| {
        if std::env::var("SIM_FROM").is_ok_and(|value| value == "fresh") {
            let first = fastrand::u32(..).into();
            show(&format!("SIM_FROM={first}"));
            first
        } else {
            number("SIM_FROM").unwrap_or(0)
        }
    })
}

pub fn seeds() -> Range<u64> {
    first_seed()..first_seed().saturating_add(number("SIM_RUNS").unwrap_or(USUAL_RUNS))
}

pub fn replay(schedule: &Schedule) {
    let outcome = sim::run(schedule, true);
    show(&format!("{schedule:?}\n{}", outcome.trace));
    assert_eq!(outcome.broken_promise, None);
}

/// The same ones each time. They are drawn at random, as every Nth could miss a whole kind of
/// event.
fn one_of_every(n: u64, schedules: &[Schedule]) -> Vec<&Schedule> {
    let all = schedules.len() as u64;
    let wanted = (all / n.max(1)).max(LEAST_SAMPLE);
    let mut rng = fastrand::Rng::with_seed(first_seed());
    schedules
        .iter()
        .filter(|_| rng.u64(..all) < wanted)
        .collect()
}

fn sample(schedules: &[Schedule], usually: u64) -> Vec<&Schedule> {
    one_of_every(number("SIM_SAMPLE").unwrap_or(usually), schedules)
}

fn failure(schedule: &Schedule, image: Option<&str>) -> Option<String> {
    let outcome = sim::run(schedule, false);
    outcome.broken_promise.or_else(|| {
        let wanted = image?;
        let other = outcome.images.iter().find(|image| *image != wanted)?;
        Some(format!("P4: it ends with {other}"))
    })
}

/// With `image`, that must be what runs at the end of each.
pub fn check(schedules: &[Schedule], image: Option<&str>) {
    check_each(&sample(schedules, 1), image);
}

/// Like [`check`], for a list that is too long to run whole each time.
pub fn check_sample(schedules: &[Schedule], image: Option<&str>) {
    check_each(&sample(schedules, USUAL_SAMPLE), image);
}

/// Like [`check`], for schedules so slow that only about `usually` of them run.
pub fn check_some(usually: u64, schedules: &[Schedule], image: Option<&str>) {
    // A `SIM_SAMPLE` that is meant to make a quick run must not make this list longer.
    let one_in = match number("SIM_SAMPLE") {
        Some(1) => 1,
        asked => schedules.len() as u64 / usually * asked.unwrap_or(USUAL_SAMPLE) / USUAL_SAMPLE,
    };
    check_each(&one_of_every(one_in, schedules), image);
}

fn check_each(schedules: &[&Schedule], image: Option<&str>) {
    assert!(!schedules.is_empty());
    let (next, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(schedule) = schedules.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let failure = failure(schedule, image).map(|why| (*schedule, why));
                    let mut failures = failures.lock().unwrap();
                    failures.extend(failure);
                    if failures.len() >= MOST_FAILURES {
                        break;
                    }
                }
            });
        }
    });
    let mut failures = failures.into_inner().unwrap();
    failures.sort_by_key(|(schedule, _)| (schedule.events.len(), schedule.seed));
    let Some((simplest, _)) = failures.first() else {
        return;
    };
    let line = |(schedule, why): &(&Schedule, String)| {
        let Schedule {
            seed,
            setting,
            events,
        } = schedule;
        let Setting {
            mover,
            traffic,
            router,
            ..
        } = setting;
        let what = match setting.group {
            Some(group) => {
                let names = Vec::from_iter(group.members.iter().map(|it| it.name));
                format!("{names:?} {:?}", group.drivers)
            }
            None => format!("{mover:?} {traffic:?} {router:?}"),
        };
        format!("seed {seed} {what} {events:?}: {why}\n")
    };
    panic!(
        "{simplest:?}\n{}\n{} of the first {} schedules fail:\n{}",
        sim::run(simplest, true).trace,
        failures.len(),
        next.into_inner().min(schedules.len()),
        String::from_iter(failures.iter().map(line))
    );
}

/// One schedule for each of these groups of events, at each write that follows `before`.
pub fn at_each_point(
    setting: Setting,
    before: &[(usize, Event)],
    groups: &[Vec<Event>],
) -> Vec<Schedule> {
    let points = sim::run(&Schedule::new(0, setting, before.to_vec()), false).points;
    let first = before.last().map_or(0, |(point, _)| point + 1);
    let schedule = |point, group: &Vec<Event>| {
        Schedule::new(
            0,
            setting,
            before
                .iter()
                .copied()
                .chain(group.iter().map(|event| (point, *event)))
                .collect(),
        )
    };
    (first..points)
        .flat_map(|point| groups.iter().map(move |group| schedule(point, group)))
        .collect()
}

/// Thins a list out, as [`sample`] does, that would be too long even for a full run.
pub fn one_in(n: u64, schedules: impl IntoIterator<Item = Schedule>) -> Vec<Schedule> {
    let mut rng = fastrand::Rng::with_seed(first_seed().wrapping_add(n));
    let schedules = schedules.into_iter();
    schedules.filter(|_| rng.u64(..n) == 0).collect()
}
