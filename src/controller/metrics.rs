//! Prometheus metrics. Gauges are built from the fleet at each scrape, so those of a deleted
//! Rollout go with it.

use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    api::{Outcome, Reason},
    driver::fleet::Fleet,
};

/// Values are Kubernetes names or our own words, so they need no escaping.
type Labels = Vec<(&'static str, String)>;

/// Counts the releases that have ended, by outcome.
pub struct Outcomes(Family<Labels, Counter>);

impl Default for Outcomes {
    /// Every counter starts at zero. If one first appeared at 1, `increase()` would miss that
    /// release.
    fn default() -> Self {
        use Outcome::*;
        let outcomes = Self(Family::default());
        [
            Completed,
            RolledBack,
            Superseded,
            Cancelled,
            Bypassed,
            WorkloadGone,
        ]
        .into_iter()
        .for_each(|it| outcomes.increase(it, 0));
        outcomes
    }
}

impl Outcomes {
    fn increase(&self, outcome: Outcome, by: u64) {
        self.0
            .get_or_create(&vec![("outcome", outcome.to_string())])
            .inc_by(by);
    }

    pub fn add(&self, outcome: Outcome) {
        self.increase(outcome, 1);
    }
}

pub fn render(fleet: &Fleet, outcomes: &Outcomes) -> String {
    let mut registry = Registry::with_prefix("rollouts");
    registry.register(
        "releases",
        "Releases that ended under this replica",
        outcomes.0.clone(),
    );
    let mut family = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        family
    };
    let phases = family("phase", "1 for each Rollout, with its phase and the reason");
    let steps = family("step", "The step of each release in flight");
    let weights = family(
        "weight",
        "The canary's weight in each release in flight, in percent",
    );
    let (mut in_flight, mut queued, mut damaged) = (0, 0, 0);
    for (key, member) in &fleet.members {
        let (Some(record), None) = (member.record(), &member.decode_error) else {
            damaged += 1;
            continue;
        };
        let status = &record.status;
        let labels = vec![
            ("namespace", key.namespace.clone()),
            ("name", key.name.clone()),
        ];
        let state = [
            ("phase", status.phase.to_string()),
            ("reason", status.reason.to_string()),
        ];
        phases.get_or_create(&[&labels[..], &state].concat()).set(1);
        if let Some(release) = &status.release {
            steps
                .get_or_create(&labels)
                .set(i64::try_from(release.step).unwrap_or(i64::MAX));
            weights
                .get_or_create(&labels)
                .set(release.routed.weight.get().into());
        }
        let is_ours = status.driver.as_ref() == Some(fleet.driver.me());
        in_flight += usize::from(is_ours && status.release.is_some());
        queued += usize::from(is_ours && status.reason == Reason::Queued);
    }
    for (name, help, count) in [
        ("in_flight", "Releases that this replica drives", in_flight),
        (
            "queued",
            "Releases that wait for one of this replica's workers",
            queued,
        ),
        (
            "workers",
            "The most releases that this replica starts at once",
            fleet.driver.workers.as_ref().map_or(0, |it| it.count),
        ),
        ("damaged", "Rollouts whose record cannot be read", damaged),
    ] {
        let gauge: Gauge = Gauge::default();
        gauge.set(i64::try_from(count).unwrap_or(i64::MAX));
        registry.register(name, help, gauge);
    }
    let mut text = String::new();
    // Writing to a string cannot fail.
    encode(&mut text, &registry).ok();
    text
}
