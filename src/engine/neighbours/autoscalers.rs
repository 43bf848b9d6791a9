//! When an autoscaler is adjusted, for which pods, and what a release waits for meanwhile.

use super::{
    crowd::Crowd,
    scaling::{self, Owner, Readings},
};
use crate::{
    api::{Pace, Reason, Release, Span, Split, Step, Time},
    engine::{
        flow::*,
        memory::Timer,
        movers::{Overlap, Pods},
        pass::{Goal, Pass},
    },
    model::{Tick, Write, autoscaler::Autoscaler},
};

/// A new pod's first reading reaches an autoscaler within about this long.
const FIRST_READING: Span = Span::seconds(60);
/// A reading that falls any later than this has other causes than the new pods.
const LAST_READING: Span = Span::seconds(120);
/// KEDA passes a change on at once, unless it is down or paused.
const KEDA_DELAY: Span = Span::seconds(10);

fn live(side: &Pods) -> u32 {
    side.pods.iter().filter(|pod| !pod.is_terminating()).count() as u32
}

impl<'a> Pass<'a> {
    pub(super) fn prepare_autoscalers(&mut self, release: &Release, goal: &Goal) -> Flow {
        let (inventory, now) = (self.inventory(), self.now.tick);
        let Some(crowd) = self.crowd(goal.pods, &release.routed) else {
            return GO_ON;
        };
        let is_misleading = crowd.extra > 0 || matches!(inventory.overlap, Overlap::Apart(_));
        let mut affected: Vec<Autoscaler> = self.autoscalers().collect();
        affected.retain(|it| is_misleading || self.has_changed(*it));
        if affected.is_empty() {
            return GO_ON;
        }

        let is_steady = inventory.canary.ready() == goal.pods
            && inventory.stable.ready() == inventory.stable.size;
        let state = (
            release.number,
            release.step,
            release.routed.weight.get(),
            is_steady,
        );
        let since = self.memory.since(Timer::Crowd, state, now);
        let readings = if !is_steady {
            Readings::Unsettled
        } else if since + LAST_READING.0 > now {
            Readings::First
        } else {
            Readings::Later
        };
        self.adjust(affected.iter().copied(), crowd, readings)?;

        match affected.into_iter().find(|it| !it.is_passed_on()) {
            Some(keda) if release.gate.is_none() => {
                let since = self
                    .memory
                    .since(Timer::Keda, keda.object.generation(), now);
                self.give_time(keda, since, KEDA_DELAY, "to reach its autoscaler")
            }
            _ => GO_ON,
        }
    }

    /// A driver may leave at a manual gate, and the targets then stay as they are. One that is much
    /// too high would let real load go unanswered, so the first reading of the new pods is awaited.
    pub fn await_autoscalers(&mut self, release: &Release) -> Flow {
        let doubtful = self.crowd(0, &release.routed).and_then(|crowd| {
            self.autoscalers()
                .find(|it| scaling::is_in_doubt(*it, crowd))
        });
        let Some(autoscaler) = doubtful else {
            return GO_ON;
        };
        let step = (release.number, release.step);
        let since = self.memory.since(Timer::FirstReading, step, self.now.tick);
        self.give_time(autoscaler, since, FIRST_READING, "to measure the new pods")
    }

    /// The reading from before a release is what later ones are compared with. Just after the last
    /// release it may still count that one's extra pods, and be as low as the new pods will make it.
    /// The load would then pass for idle use, and the target would stay too high for good.
    pub fn await_fresh_readings(&mut self, release: &Release) -> Flow {
        let inventory = self.inventory();
        let is_hurried = release.pace > Pace::Staged || release.way_back().is_some();
        if is_hurried || inventory.canary.size > 0 || release.routed != Split::NONE {
            return GO_ON;
        }
        let crowd_at = |step: &Step| {
            let pods = self.mover.batch_size(step);
            self.crowd(pods, &step.split(pods, inventory.desired))
        };
        let crowds: Vec<Crowd> = self.record.steps().iter().filter_map(crowd_at).collect();
        let needs_reading = |it: &Autoscaler| {
            let is_in_doubt = |crowd: &Crowd| scaling::would_be_in_doubt(*it, *crowd);
            !self.has_changed(*it) && crowds.iter().any(is_in_doubt)
        };
        let (Some(autoscaler), Some(crowded)) =
            (self.autoscalers().find(needs_reading), self.last_crowded())
        else {
            return GO_ON;
        };
        let age = (self.now.wall - crowded).to_std().unwrap_or_default();
        let since = self
            .memory
            .since(Timer::FreshReading, release.number, self.now.tick);
        // The timer bounds the wait if the last driver's clock was ahead of ours.
        let until =
            (self.now.tick + FIRST_READING.0.saturating_sub(age)).min(since + FIRST_READING.0);
        if until <= self.now.tick {
            return GO_ON;
        }
        let message = format!(
            "giving {} up to {FIRST_READING} to measure the pods after the last change",
            autoscaler.object
        );
        wait(Reason::Settling, message, Limit::Until(until))
    }

    /// When extra pods last went: those of a release, or the workload's own as a primary took over.
    fn last_crowded(&self) -> Option<Time> {
        let status = &self.record.status;
        let has_primary = matches!(self.inventory().overlap, Overlap::Apart(_));
        let mut events = status.events.iter();
        let takeover = events.rfind(|it| has_primary && it.reason == Reason::Held);
        let release = status.history.last().map(|it| it.ended);
        // Each `start` makes a new Rollout, and the one before it has left a note on the workload.
        let of_earlier_rollout = || {
            let note = self.inventory().workload?.last_release()?;
            note["ended"].as_str()?.parse().ok()
        };
        release
            .or_else(of_earlier_rollout)
            .max(takeover.map(|it| it.at))
    }

    /// Before a copy of the workload starts beside it, outside any release.
    pub fn prepare_autoscalers_for_copy(&self) -> Flow {
        let replicas = self.inventory().desired;
        if replicas == 0 {
            return GO_ON;
        }
        let crowd = Crowd {
            replicas,
            extra: replicas,
            share: 1.0,
        };
        self.adjust(self.autoscalers(), crowd, Readings::Unsettled)
    }

    /// Before pods are drained, where they count together with their replacements.
    pub fn prepare_autoscalers_for_drain(&self) -> Flow {
        let counts_both = matches!(
            self.inventory().overlap,
            Overlap::Surge(_) | Overlap::Beside
        );
        match self.crowd(0, &Split::NONE) {
            Some(crowd) if counts_both && self.record.status.release.is_some() => {
                self.adjust(self.autoscalers(), crowd, Readings::Unsettled)
            }
            _ => GO_ON,
        }
    }

    /// Brings the autoscalers' targets back as the extra pods go, which can take long.
    pub fn wind_autoscalers_down(&self) -> Flow {
        let changed = self.autoscalers().filter(|it| self.has_changed(*it));
        match self.crowd(0, &Split::NONE) {
            Some(crowd) => self.adjust(changed, crowd, Readings::Unsettled),
            None => GO_ON,
        }
    }

    pub fn give_back_autoscalers(&self) -> Flow {
        write(self.unrefused(self.autoscalers_to_give_back()))
    }

    pub(super) fn autoscalers_to_give_back(&self) -> impl Iterator<Item = Write> {
        let changed = Autoscaler::all(self.snapshot).filter(|it| self.has_changed(*it));
        changed.filter_map(scaling::give_back)
    }

    fn adjust(
        &self,
        autoscalers: impl Iterator<Item = Autoscaler<'a>>,
        crowd: Crowd,
        readings: Readings,
    ) -> Flow {
        let owner = Owner {
            rollout: self.record.name.clone(),
            release: self
                .record
                .status
                .release
                .as_ref()
                .map(|it| it.hash.clone()),
        };
        let adjust = |it| scaling::adjust(it, &owner, crowd, readings);
        write(self.unrefused(autoscalers.filter_map(adjust)))
    }

    fn give_time(&self, autoscaler: Autoscaler, since: Tick, span: Span, purpose: &str) -> Flow {
        if since + span.0 <= self.now.tick {
            return GO_ON;
        }
        let message = format!("giving {} up to {span} {purpose}", autoscaler.object);
        wait(Reason::Settling, message, Limit::Until(since + span.0))
    }

    fn has_changed(&self, autoscaler: Autoscaler) -> bool {
        scaling::changed_by(autoscaler).as_ref() == Some(&self.record.name)
    }

    /// None at zero replicas, where an autoscaler does nothing.
    fn crowd(&self, planned: u32, routed: &Split) -> Option<Crowd> {
        let inventory = self.inventory();
        let replicas = Some(inventory.desired).filter(|it| *it > 0)?;
        let new = planned
            .max(inventory.canary.size)
            .max(live(&inventory.canary));
        let old = inventory.others.iter().filter(|pod| !pod.is_terminating());
        let beside = new.saturating_add(old.count() as u32);
        // Behind a router, a pod that is being drained keeps the labels that the workload selects.
        let draining = self.doubled_pods();
        let (extra, share) = match inventory.overlap {
            Overlap::None => (0, 1.0),
            Overlap::Surge(_) if beside == 0 => (draining, 1.0),
            Overlap::Surge(surge) => (surge.saturating_add(draining), 1.0),
            Overlap::Beside => (beside.saturating_add(draining), 1.0),
            Overlap::Apart(surge) => (surge, self.share_of_stable(routed)),
        };
        Some(Crowd {
            replicas,
            extra,
            share,
        })
    }

    fn share_of_stable(&self, routed: &Split) -> f64 {
        if self.network.is_some() {
            return 1.0 - f64::from(routed.weight.get()) / 100.0;
        }
        let inventory = self.inventory();
        let old = f64::from(inventory.desired);
        old / (old + f64::from(inventory.canary.ready()))
    }

    fn autoscalers(&self) -> impl Iterator<Item = Autoscaler<'a>> + use<'a> {
        let (snapshot, serving) = (self.snapshot, self.inventory().serving);
        serving
            .into_iter()
            .flat_map(|it| Autoscaler::of(snapshot, it))
    }
}
