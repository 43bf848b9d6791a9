//! A check, its server, and what a release may do on its answers.

use std::time::Duration;

use serde_json::{Value, json};

use super::Promises;
use crate::{
    api::Record,
    clock::secs,
    engine::probe::{Answer, Probe, Question},
    run::Run,
    schedule::{Metrics, SETTLE},
};

const WINDOW: Duration = secs(10);
const INTERVAL: Duration = secs(8);

pub fn checks() -> Value {
    let span = |it: Duration| format!("{}s", it.as_secs());
    let prometheus =
        json!({"url": "http://prometheus", "query": "errors", "window": span(WINDOW), "max": 1});
    let hook = |when: &str| json!({"name": when.to_lowercase(), "when": when, "webhook": {"url": "http://hook"}});
    json!([
        {"name": "errors", "interval": span(INTERVAL), "failureThreshold": 2, "prometheus": prometheus},
        hook("BeforeRelease"), hook("BeforeTraffic"), hook("BeforeEviction"), hook("BeforeFinish"),
    ])
}

impl Promises {
    pub fn answer(&self, run: &Run, driver: &str, probe: &Probe) -> Answer {
        let now = run.world.clock.now();
        let Question::Prometheus { .. } = probe.question else {
            self.hooks.borrow_mut().insert(
                probe.id.split('/').next().unwrap_or_default().to_owned(),
                now,
            );
            return Answer::Passed(String::new());
        };
        let calm = run.schedule.events.is_empty();
        self.require(
            !calm || now >= self.weight_since.get() + SETTLE + WINDOW,
            || "a measurement came before a window of settled traffic".to_owned(),
        );
        match run.schedule.setting.metrics {
            Metrics::Bad => Answer::Values(vec![Some(2.0)]),
            Metrics::Late if now < secs(150) => Answer::Values(vec![None]),
            Metrics::Late if now < secs(300) => Answer::Error("down".to_owned()),
            _ => {
                self.passes.borrow_mut().insert(driver.to_owned(), now);
                Answer::Values(vec![Some(0.0)])
            }
        }
    }

    pub(super) fn require_hook(&self, run: &Run, name: &str) {
        let kept = run.schedule.setting.metrics == Metrics::Unchecked
            || self.hooks.borrow().contains_key(name);
        self.require(kept, || format!("the release went on without {name}"));
    }

    /// As a record lands in which a step is passed.
    pub(super) fn require_fresh_pass(&self, run: &Run, record: &Record) {
        let driver = record.status.driver.as_ref().map_or("", |it| &it.name);
        let age = self
            .passes
            .borrow()
            .get(driver)
            .map(|at| run.world.clock.now() - *at);
        // A fault can hold a write up for any time.
        let fresh = age.is_some_and(|it| it <= INTERVAL + secs(1) || run.has_faults());
        self.require(
            fresh || run.schedule.setting.metrics == Metrics::Unchecked,
            || format!("a step was passed on a measurement of {driver} that is {age:?} old"),
        );
    }
}
