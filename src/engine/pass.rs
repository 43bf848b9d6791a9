//! One pass: look at things in order of urgency, and turn the first act into a decision.

use std::time::Duration;

use serde_json::json;

use super::{
    Decision, Memory,
    checks::job,
    flow::*,
    memory::{Awaited, Timer},
    movers::{Inventory, Mover},
    network::Network,
    ownership, routers, standing,
};
use crate::{
    api::{
        Cause, Consequence, POD_HEALTH, Pace, Phase, Reason, Record, Release, Stage, Status, Style,
    },
    model::{Now, Pod, Snapshot, Tick, Write, marks},
};

/// Most waits are over sooner than this, and are not worth a write to the record.
const WORTH_TELLING: Duration = Duration::from_millis(300);

pub struct Pass<'a> {
    pub record: &'a Record,
    pub snapshot: &'a Snapshot,
    /// The status to be. The mover and the network saw the stored one, so a change ends the pass.
    pub status: Status,
    pub memory: &'a mut Memory,
    pub now: Now,
    pub mover: &'a dyn Mover,
    /// None where traffic follows pod counts.
    pub network: Option<&'a Network<'a>>,
}

impl<'a> Pass<'a> {
    pub fn inventory(&self) -> &'a Inventory<'a> {
        self.mover.inventory()
    }

    pub fn is(&self, style: Style) -> bool {
        self.record.style() == style
    }

    /// Logs an event and ends the pass, to store it with whatever else has changed.
    pub fn save(&mut self, reason: Reason, message: impl AsRef<str>) -> Flow {
        self.memory.tell(&mut self.status);
        self.status.log(self.now.wall, reason, message.as_ref());
        self.status.reason = reason;
        self.status.message = crate::api::clip(message.as_ref());
        SAVE
    }

    pub fn decide(mut self) -> Decision {
        self.watch_clocks();
        let news = self.memory.news.clone();
        let act = self.act().break_value().unwrap_or(Next::Save);
        let (act, retry) = self.unless_refused(act);
        let tidying = match act {
            Next::Write(writes) => return Decision::Write(writes),
            Next::Save if self.has_verdict() => Vec::new(),
            _ => self.tidy(),
        };
        match act {
            _ if !tidying.is_empty() => {
                // The status that they were logged in is not stored.
                self.memory.news = news;
                Decision::Write(tidying)
            }
            Next::Forget => Decision::Forget,
            Next::Wait(cause, limit) => self.waiting(cause, limit, retry),
            _ => self.saved(),
        }
    }

    fn act(&mut self) -> Flow {
        let Some(mut release) = self.status.release.take() else {
            self.require_own()?;
            self.require_all_but_routers()?;
            self.fence()?;
            return self.at_rest();
        };
        self.attach_log(&mut release);
        let flow = self.in_flight(&mut release);
        if release.number > self.status.releases_ended() {
            self.status.release = Some(release);
        }
        flow
    }

    pub fn require_readable(&self) -> Flow {
        stop_for(
            self.snapshot
                .unreadable
                .first()
                .map(|(_, why)| Cause::new(Reason::Unreadable, why)),
        )
    }

    /// At rest no router carries anything of ours, and a record that is not bound has nothing to give back.
    /// What cannot be read there must keep neither the hold from being mended nor the Rollout from going.
    fn require_all_but_routers(&self) -> Flow {
        let routers: Vec<_> = self
            .record
            .network()
            .into_iter()
            .flat_map(routers::needs)
            .collect();
        let harmless = match self.record.status.binding {
            Some(_) => self
                .snapshot
                .unreadable
                .iter()
                .all(|(query, _)| routers.contains(query)),
            None => self.record.is_leaving(),
        };
        if harmless {
            GO_ON
        } else {
            self.require_readable()
        }
    }

    /// Whether this pass has judged the release. No tidying may stand in the way of that: it could fail for ever.
    fn has_verdict(&self) -> bool {
        let both = self
            .status
            .release
            .as_ref()
            .zip(self.record.status.release.as_ref());
        both.is_some_and(|(new, old)| {
            new.checks != old.checks
                || new.stall != old.stall
                || new.ending.is_some() != old.ending.is_some()
        })
    }

    /// These clocks must see every change, whichever stage ends the pass.
    fn watch_clocks(&mut self) {
        let (inventory, tick) = (self.inventory(), self.now.tick);
        let task = self.status.release.as_ref().map(|it| {
            (
                it.number,
                it.stage as u8,
                it.step,
                it.measured_step,
                it.replicas,
                it.ending.is_some(),
                it.stall.is_some(),
            )
        });
        // Going back, and in a promotion, it is the other side that has to grow.
        let going_back = self
            .status
            .release
            .as_ref()
            .is_none_or(|it| it.ending.is_some());
        let promoted = inventory.serving.filter(|_| {
            self.status
                .release
                .as_ref()
                .is_some_and(|it| it.stage == Stage::Commit)
        });
        let grown = if going_back {
            inventory.stable.ready()
        } else {
            inventory.canary.ready()
        };
        self.memory.track(
            task,
            grown.saturating_add(promoted.map_or(0, |it| it.pod_counts().updated)),
        );
        let (release, checks) = (self.status.release.as_ref(), &self.record.spec.checks);
        let is_asked = |name: &str, it: &Release| {
            name == POD_HEALTH
                || (it.is_judged()
                    && it.pace < Pace::Full
                    && checks.iter().any(|it| it.name == name))
        };
        self.memory
            .tracks
            .retain(|name| release.is_some_and(|it| is_asked(name, it)));
        if let Some(network) = self.network {
            self.memory
                .since(Timer::Routes, network.routes_state(), tick);
            self.memory
                .since(Timer::Shares, network.shares_state(), tick);
            self.memory
                .since(Timer::Service, network.service_state(), tick);
            if let Some(subsets) = &network.subsets {
                self.memory.since(Timer::Subsets, subsets.names(), tick);
            }
            self.memory
                .since(Timer::CanaryEndpoints, network.canary_state(), tick);
        }
    }

    /// Drops writes that were just refused. If none is left, the pass waits to try again.
    fn unless_refused(&self, act: Next) -> (Next, Option<Tick>) {
        let Next::Write(mut writes) = act else {
            return (act, None);
        };
        let refusal = writes
            .iter()
            .find_map(|write| self.memory.refusal(write, self.now.tick));
        writes.retain(|write| self.memory.refusal(write, self.now.tick).is_none());
        match refusal {
            Some((cause, retry)) if writes.is_empty() => {
                (Next::Wait(cause.clone(), Limit::Deadline), Some(*retry))
            }
            _ => (Next::Write(writes), None),
        }
    }

    /// Writes that nothing urgent waits for.
    fn tidy(&self) -> Vec<Write> {
        if self.record.status.binding.is_none() {
            return Vec::new();
        }
        let borrowed = self
            .mover
            .borrowed()
            .into_iter()
            .chain(self.network.into_iter().flat_map(Network::borrowed));
        let writes = borrowed
            .filter_map(ownership::give_back)
            .chain(self.label_batch())
            .chain(job::sweep(self.record, self.snapshot));
        writes
            .filter(|write| self.memory.refusal(write, self.now.tick).is_none())
            .collect()
    }

    fn label_batch(&self) -> Vec<Write> {
        let Some(release) = self.record.status.advancing() else {
            return Vec::new();
        };
        let batch = if release.stage == Stage::Steps {
            release.step.to_string()
        } else {
            "end".to_owned()
        };
        let unlabelled = |pod: &&Pod| {
            !pod.is_terminating()
                && (pod.label(marks::BATCH).is_none()
                    || pod.label(marks::RELEASE) != Some(&release.hash))
        };
        let label = |pod: &Pod| {
            pod.add_labels(json!({(marks::RELEASE): release.hash, (marks::BATCH): batch}))
        };
        self.inventory()
            .canary
            .pods
            .iter()
            .filter(unlabelled)
            .map(label)
            .collect()
    }

    fn saved(mut self) -> Decision {
        self.memory.tell(&mut self.status);
        self.status.phase = standing::phase(self.record, &self.status, self.inventory().revision());
        Decision::Save {
            status: Box::new(self.status),
            resting: false,
        }
    }

    fn waiting(mut self, mut cause: Cause, limit: Limit, retry: Option<Tick>) -> Decision {
        let (tick, allowed) = (self.now.tick, self.record.spec.progress_deadline);
        // Not knowing is no reason to roll back.
        let unsure = matches!(cause.reason, Reason::CheckNoData | Reason::CheckError);
        let awaited = if unsure {
            Awaited::Verdict
        } else {
            Awaited::Cluster
        };
        let mut until = match limit {
            Limit::Deadline => Some(self.memory.run_deadline(awaited, allowed.0, tick)),
            Limit::Until(until) => Some(until),
            Limit::Person | Limit::Rest => None,
        };
        match limit {
            Limit::Deadline => {}
            Limit::Rest => self.memory.reset_deadline(),
            _ => self.memory.halt_deadline(tick),
        }
        let overdue = limit == Limit::Deadline && until.is_some_and(|until| until <= tick);
        if overdue {
            let consequence = if unsure {
                Consequence::Pause
            } else {
                self.record.spec.on_failure().into()
            };
            cause = match unsure {
                true => Cause::new(
                    cause.reason,
                    format!("no verdict for {allowed}: {}", cause.message),
                ),
                false => Cause::new(
                    Reason::DeadlineExceeded,
                    format!("no progress for {allowed}: {}", cause.message),
                ),
            };
            if self.fail(&cause, consequence).is_break() {
                return self.saved();
            }
            until = None;
        }

        let stored = &self.record.status;
        let resting = limit == Limit::Rest;
        let changed = self.status != *stored;
        (self.status.reason, self.status.message) = (cause.reason, cause.message.clone());
        self.status.phase = match overdue {
            true => Phase::Stalled,
            false => standing::phase(self.record, &self.status, self.inventory().revision()),
        };
        let tell_at = self.memory.since(Timer::Message, &cause.message, tick) + WORTH_TELLING;
        let untold = self.status != *stored || !self.memory.news.is_empty();
        let urgent = changed || self.status.phase != stored.phase || until.is_none();
        if untold && (urgent || tell_at <= tick) {
            self.memory.tell(&mut self.status);
            let logged = self
                .status
                .events
                .last()
                .is_some_and(|last| last.message == cause.message);
            let is_news = cause.reason.is_warning() || cause.reason == Reason::Queued;
            if is_news && cause.reason != stored.reason && !logged {
                self.status.log(self.now.wall, cause.reason, &cause.message);
            }
            return Decision::Save {
                status: Box::new(self.status),
                resting,
            };
        }
        let checks = [self.memory.tracks.next_wake(tick), self.second_chance()];
        let until = [until, retry, untold.then_some(tell_at)]
            .into_iter()
            .chain(checks)
            .flatten()
            .min();
        Decision::Wait { until, resting }
    }
}
