//! Finds out how much of a metric is idle use, from how its reading falls as the load is spread.

use serde::{Deserialize, Serialize};

use super::crowd::{Crowd, NOISE};

/// An autoscaler rounds a percentage down, which is this much of a target of 50%.
const ROUNDING: f64 = 0.02;
/// If each pod keeps more of its load than this, noise hides what the reading does.
const MOST_LOAD: f64 = 0.85;
/// A target that may be further than this above the right one is worth waiting for a reading.
const ACCEPTABLE_DOUBT: f64 = 1.25;
/// Once no more than this part of a reading can be idle use, no further reading is awaited. The new
/// pods are measured one by one, and with only half of them a metric with no idle part gives 0.44.
const SMALL_IDLE_PART: f64 = 1.0 / 3.0;

/// Readings are in units of the user's target.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Estimate {
    /// The most that a pod with no load may use.
    idle: f64,
    /// Before the release, only the autoscaler's tolerance kept it from growing.
    at_target: bool,
    /// The reading that later ones are compared with, and how many pods shared the load then.
    reading: f64,
    pods: f64,
    /// The [`Crowd::spread`] at which the reading was seen to fall.
    fell_at: Option<f64>,
}

/// To hundredths, which a note stores exactly.
fn round_up(value: f64) -> f64 {
    (value * 100.0 - 1e-9).ceil().max(0.0) / 100.0
}

impl Estimate {
    /// Until a reading shows otherwise, all of it may be idle use. Without one, it is at its target.
    pub fn new(reading: Option<f64>, replicas: u32) -> Self {
        let reading = reading.map_or(1.0, round_up);
        Self {
            idle: reading.min(1.0),
            at_target: reading > 1.0 - NOISE,
            reading,
            pods: replicas.into(),
            fell_at: None,
        }
    }

    /// For memory, which is in each pod however high it rises.
    pub fn all_idle(self) -> Self {
        Self { idle: 1.0, ..self }
    }

    pub fn factor(self, crowd: Crowd) -> f64 {
        crowd.factor(self.idle, self.at_target)
    }

    /// Each pod's load, as a part of what it was at the first reading. None if that is much the same.
    fn load(self, crowd: Crowd) -> Option<f64> {
        let load = self.pods / (f64::from(crowd.replicas) * crowd.spread());
        (load <= MOST_LOAD).then_some(load)
    }

    /// Starts over if the load is about to be spread much further. A dip in the load looks like a
    /// small idle part, and that error would grow with the pods.
    pub fn before(self, crowd: Crowd, now: f64) -> Self {
        match self.fell_at {
            Some(spread) if spread / crowd.spread() <= MOST_LOAD => Self {
                at_target: self.at_target,
                pods: round_up(f64::from(crowd.replicas) * spread),
                ..Self::new(Some(now), crowd.replicas)
            },
            _ => self,
        }
    }

    /// Learns from a reading of this crowd.
    pub fn after(self, crowd: Crowd, now: f64) -> Self {
        let Some(load) = self.load(crowd) else {
            return self;
        };
        // now = idle + (reading - idle) * load
        let at_most = now * (1.0 + NOISE) + ROUNDING;
        let idle = round_up((at_most - self.reading * load) / (1.0 - load));
        if idle >= self.idle {
            return self;
        }
        Self {
            idle,
            fell_at: Some(round_up(crowd.spread())),
            ..self
        }
    }

    /// Whether the target would be much lower if the metric follows the load, and a reading could
    /// yet show that it does.
    pub fn is_in_doubt(self, crowd: Crowd) -> bool {
        let doubt = self.factor(crowd) / crowd.factor(0.0, self.at_target);
        self.load(crowd).is_some()
            && doubt > ACCEPTABLE_DOUBT
            && self.idle > self.reading * SMALL_IDLE_PART
    }
}

#[cfg(test)]
mod tests {
    use super::{super::crowd::TOLERANCE, *};

    /// What Kubernetes' autoscaler makes of a reading, with its floor at the workload's size.
    fn wanted(crowd: Crowd, reading: f64, factor: f64) -> u32 {
        let ratio = reading / factor;
        if (ratio - 1.0).abs() <= TOLERANCE {
            return crowd.replicas;
        }
        let counted = f64::from(crowd.replicas + crowd.extra);
        ((ratio * counted - 1e-9).ceil() as u32).max(crowd.replicas)
    }

    /// Each crowd, with each reading at which an autoscaler rests and each idle part of it.
    fn cases() -> impl Iterator<Item = (Crowd, f64, f64)> {
        let crowds = [
            (1, 1, 1.0),
            (4, 1, 1.0),
            (4, 2, 1.0),
            (4, 4, 1.0),
            (50, 1, 1.0),
            (50, 7, 1.0),
            (50, 50, 1.0),
            (10, 0, 0.5),
            (10, 0, 0.2),
        ];
        crowds.into_iter().flat_map(|(replicas, extra, share)| {
            let crowd = Crowd {
                replicas,
                extra,
                share,
            };
            let readings = [0.1, 0.5, 0.85, 0.94, 1.0, 1.09].into_iter();
            readings.flat_map(move |before| [0.0, 0.3, 1.0].map(|it| (crowd, before, before * it)))
        })
    }

    fn reading(crowd: Crowd, idle: f64, load: f64) -> f64 {
        idle + load / crowd.spread()
    }

    /// The factor once the new pods have been measured, and the reading has become `now`.
    fn settled(crowd: Crowd, before: f64, idle: f64, now: f64) -> f64 {
        let measured = reading(crowd, idle, before - idle);
        let estimate = Estimate::new(Some(before), crowd.replicas);
        let factor = estimate.after(crowd, measured).factor(crowd);
        crowd.correct(factor, crowd.correct(factor, 1.0, measured), now)
    }

    #[test]
    fn the_release_alone_changes_no_size() {
        for (crowd, before, idle) in cases() {
            let now = reading(crowd, idle, before - idle);
            let first = Estimate::new(Some(before), crowd.replicas).factor(crowd);
            let first = crowd.correct(first, 1.0, before);
            for factor in [first, settled(crowd, before, idle, now)] {
                let case = format!("{crowd:?} {before} {idle} {factor}");
                assert_eq!(wanted(crowd, now, factor), crowd.replicas, "{case}");
            }
        }
    }

    #[test]
    fn load_still_makes_it_grow() {
        for (crowd, before, idle) in cases().filter(|(_, _, idle)| *idle < 0.35) {
            // With a small share, the load is a small part of the reading, and the tolerance hides more.
            let least = if crowd.share < 0.5 { 2.0 } else { 0.0 };
            for overload in [1.45, 1.5, 1.6, 2.0, 2.2, 3.0].map(|it: f64| it.max(least)) {
                let now = reading(crowd, idle, overload - idle);
                let factor = settled(crowd, before, idle, now);
                let case = format!("{crowd:?} {before} {idle} {overload} {factor}");
                assert!(wanted(crowd, now, factor) > crowd.replicas, "{case}");
            }
        }
    }

    #[test]
    fn a_dip_at_a_small_step_is_forgotten_at_a_large_one() {
        let crowd = |extra| Crowd {
            replicas: 10,
            extra,
            share: 1.0,
        };
        let misled = Estimate::new(Some(0.9), 10).after(crowd(2), 0.72);
        assert!(wanted(crowd(10), 0.9, misled.factor(crowd(10))) > 10);
        let factor = misled.before(crowd(10), 0.9).factor(crowd(10));
        assert_eq!(wanted(crowd(10), 0.9, factor), 10);
    }

    #[test]
    fn a_target_falls_no_faster_than_its_reading() {
        let crowd = Crowd {
            replicas: 4,
            extra: 0,
            share: 0.2,
        };
        assert_eq!(crowd.correct(0.25, 1.0, 0.8), 0.8);
        assert_eq!(crowd.correct(0.25, 0.8, 0.2), 0.25);
        assert_eq!(crowd.correct(0.25, 0.8, 1.5), 0.8);
    }
}
