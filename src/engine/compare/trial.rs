//! All the tests that a canary must pass, and the rounds that feed them.

use super::{
    bunching::Bunching,
    ceiling::CeilingTest,
    latency::LatencyTest,
    ledger::Interval,
    ratio::{Bounds, RatioTest},
    words::percent,
};
use crate::{
    api::{Compare, Side},
    model::Totals,
};

/// Intervals are pooled into a round until each side has this many requests. That makes up for
/// thin traffic, and for a Prometheus that scrapes the sides at different times.
pub const ROUND_REQUESTS: f64 = 10.0;

/// Whether stable is something to judge the canary by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Stable,
    /// Only the ceiling applies, since a step picks the canary's requests or sessions are sticky.
    DifferentUsers,
    /// Only the ceiling applies, since stable has no traffic.
    CanaryAlone,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trial {
    bunching: Bunching,
    ceiling: CeilingTest,
    errors: RatioTest,
    latency: LatencyTest,
    /// The canary's requests, cold ones too, that no round has had yet.
    for_ceiling: Totals,
    /// The same for warm pods.
    warm_canary: Totals,
    warm_stable: Totals,
}

fn bounds(settings: &Compare) -> Bounds {
    Bounds {
        worse: settings.tolerated_ratio(),
        good_enough: settings.worst_ratio(),
        negligible: settings.pass_below(),
    }
}

impl Trial {
    /// `stable_lifetime` is what stable has counted since its processes started.
    pub fn add(
        &mut self,
        interval: &Interval,
        stable_lifetime: &Totals,
        basis: Basis,
        settings: &Compare,
    ) {
        let parts = interval.parts.iter();
        self.bunching
            .add(parts.map(|it| (it, it.totals.error_tally())).collect());
        if let Some(slowdown) = settings.tolerated_slowdown() {
            self.latency.choose_edges(stable_lifetime);
            self.latency.observe(interval, slowdown);
        }
        for part in interval.of(Side::Canary) {
            self.for_ceiling.add(&part.totals);
        }
        let warm = |side| {
            let parts = interval.of(side);
            parts.filter(|part| part.age >= settings.warm_up().0)
        };
        // An outage that both sides share must be in the counts of both, or of neither.
        let has_both = warm(Side::Canary).next().is_some() && warm(Side::Stable).next().is_some();
        if basis == Basis::Stable && has_both {
            warm(Side::Canary).for_each(|part| self.warm_canary.add(&part.totals));
            warm(Side::Stable).for_each(|part| self.warm_stable.add(&part.totals));
        }
        self.close_rounds(settings);
    }

    /// Adds requests that are only supposed, for a forecast.
    pub fn suppose(&mut self, canary: &Totals, stable: &Totals, settings: &Compare) {
        self.for_ceiling.add(canary);
        self.warm_canary.add(canary);
        self.warm_stable.add(stable);
        self.close_rounds(settings);
    }

    /// Probes make a side look better than its users find it, the more so the fewer users each pod
    /// has. How many there were is not known, so the doubt always goes against the verdict: the
    /// canary is accused at its best and stable's worst, and defended the other way round.
    fn close_rounds(&mut self, settings: &Compare) {
        let dispersion = self.bunching.dispersion();
        let is_full = |round: &Totals| round.requests - round.probes >= ROUND_REQUESTS;
        if is_full(&self.for_ceiling) {
            let (round, ceiling) = (std::mem::take(&mut self.for_ceiling), settings.fail_above());
            let [best, worst] = [&round, &round.without_probes()].map(Totals::error_tally);
            self.ceiling.accuse(best, dispersion, ceiling);
            self.ceiling.defend(worst, dispersion, ceiling);
        }
        if !is_full(&self.warm_canary) || !is_full(&self.warm_stable) {
            return;
        }
        let canary = std::mem::take(&mut self.warm_canary);
        let stable = std::mem::take(&mut self.warm_stable);
        let (worst_canary, worst_stable) = (canary.without_probes(), stable.without_probes());
        let bounds = bounds(settings);
        let (ours, theirs) = (canary.error_tally(), worst_stable.error_tally());
        self.errors.accuse(ours, theirs, dispersion, bounds);
        let (ours, theirs) = (worst_canary.error_tally(), stable.error_tally());
        self.errors.defend(ours, theirs, dispersion, bounds);
        if let Some(slowdown) = settings.tolerated_slowdown() {
            self.latency
                .accuse(&canary, &worst_stable, slowdown, bounds);
            self.latency
                .defend(&worst_canary, &stable, slowdown, bounds);
        }
    }

    /// How the canary is worse, if it is.
    pub fn complaint(&self, basis: Basis, settings: &Compare) -> Option<String> {
        if basis == Basis::Stable && self.errors.is_worse() {
            let [canary, stable] = self.errors.suspect;
            return Some(format!(
                "{} of the canary's {:.0} requests failed, and {} of stable's {:.0}",
                percent(canary.rate()),
                canary.requests,
                percent(stable.rate()),
                stable.requests
            ));
        }
        if self.ceiling.is_above() {
            let canary = self.ceiling.suspect;
            return Some(format!(
                "{} of the canary's {:.0} requests failed, above the limit of {} (failAbove)",
                percent(canary.rate()),
                canary.requests,
                percent(settings.fail_above())
            ));
        }
        self.latency.complaint().filter(|_| basis == Basis::Stable)
    }

    pub fn is_good_enough(&self, basis: Basis) -> bool {
        let is_like_stable = self.errors.is_good_enough() && self.latency.is_good_enough();
        self.ceiling.is_below() && (basis != Basis::Stable || is_like_stable)
    }

    pub fn has_latency(&self) -> bool {
        self.latency.is_measured()
    }

    /// Forgets what has cleared the canary, and keeps what speaks against it.
    pub fn begin_step(&mut self) {
        self.ceiling.begin_step();
        self.errors.begin_step();
        self.latency.begin_step();
        self.for_ceiling = Totals::default();
        self.warm_canary = Totals::default();
        self.warm_stable = Totals::default();
    }
}
