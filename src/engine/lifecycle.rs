//! Between releases: taking the hold, keeping it, starting a release, and giving the workload back.

use serde_json::json;

use super::{
    flow::*,
    movers::{self, Hold},
    pass::Pass,
    standing, steps,
};
use crate::{
    api::{self, Binding, Cause, Outcome, Pace, Reason, Record, Release, Revision, Style},
    model::{Kind, Object, Query, Snapshot, json::text, marks, template},
};

/// A resource that is new, while its workload is held in its name, may have a twin in a ConfigMap. It would take the
/// twin's release for a leftover of its own.
pub fn twin(record: &Record, snapshot: &Snapshot) -> Option<Query> {
    let is_new =
        record.resource.is_some() && record.status.binding.is_none() && !record.is_leaving();
    let is_held = || {
        snapshot
            .find(&movers::workload_query(record))
            .is_some_and(|it| movers::is_held_by(it, record))
    };
    (is_new && is_held()).then(|| {
        Query::named(
            Kind::CONFIG_MAP,
            &format!("{}{}", record.name, marks::RECORD_SUFFIX),
        )
    })
}

impl Pass<'_> {
    /// What keeps a record from being bound at all.
    pub(super) fn require_own(&self) -> Flow {
        let (record, snapshot) = (self.record, self.snapshot);
        if let Some(invalid) = record
            .invalid_spec()
            .filter(|_| record.status.binding.is_none() && !record.is_leaving())
        {
            return Flow::Break(Next::Wait(invalid, Limit::Rest));
        }
        let is_there =
            |it: &Query| snapshot.find(it).is_some() || !snapshot.could_read(Kind::CONFIG_MAP);
        if !twin(record, snapshot).as_ref().is_some_and(is_there) {
            return GO_ON;
        }
        let message = format!(
            "{} is held by an earlier Rollout of this name. If that is in a ConfigMap, `kubectl rollouts doctor --fix` moves it \
             here once it rests; if it is gone, `kubectl rollouts wait {}` takes its hold over",
            record.workload(),
            record.name
        );
        wait(Reason::AlreadyManaged, message, Limit::Rest)
    }

    pub(super) fn at_rest(&mut self) -> Flow {
        let (record, inventory) = (self.record, self.inventory());
        let Some(binding) = &record.status.binding else {
            return self.bind();
        };
        let Some(workload) = inventory.workload else {
            self.withdraw()?;
            let cause = self.loss();
            return self.unbind(cause.reason, cause.message);
        };
        let spec = &record.spec;
        if record.is_leaving()
            || spec.disabled
            || binding.workload_ref != spec.workload_ref
            || binding.style != spec.style()
            // Enabled again too late: holding it as before would leave no pod, so it is held afresh.
            || (record.status.stable_revision.is_some() && self.mover.has_stood_down())
        {
            return self.give_back(workload);
        }
        self.put_hold_back()?;
        self.remove_intruders()?;
        let Some(stable) = &record.status.stable_revision else {
            return self.take_hold(workload);
        };
        if inventory.bypassed {
            return self.bypassed_at_rest(workload, stable);
        }
        self.withdraw()?;
        if binding.traffic != spec.traffic {
            self.status.binding = Some(Binding {
                traffic: spec.traffic.clone(),
                ..binding.clone()
            });
            return self.save(Reason::PlanEdited, "the new traffic settings are in force");
        }
        self.require_readable()?;

        self.drop_stale_requests(None);
        let template = workload.revision();
        if template != stable
            && let Some(request) = self
                .status
                .requests
                .rollback
                .take_if(|it| it.revision == *template)
        {
            let mut release = self.next_release(workload, stable);
            let cause = Cause::new(Reason::RollbackRequested, request.act.tell("rolled back"));
            let flow = self.take_back(&mut release, Outcome::RolledBack, cause);
            self.status.release = Some(release);
            return flow;
        }
        if let Some(cause) = standing::rest(record, inventory) {
            return Flow::Break(Next::Wait(cause, Limit::Rest));
        }
        self.require_observed(workload)?;
        stop_for(self.mover.obstacle())?;
        stop_for(self.network.and_then(|network| network.obstacle_to_start()))?;
        // A gateway that has stopped reporting would hold up the rollback's clean-up too.
        self.network
            .map_or(GO_ON, |network| self.await_reports(network))?;
        if let Some(cause) = self.memory.objection.clone() {
            // Its turn comes when another release ends, which may be waiting for a person.
            let limit = if cause.reason == Reason::Queued {
                Limit::Person
            } else {
                Limit::Deadline
            };
            return Flow::Break(Next::Wait(cause, limit));
        }
        let release = self.next_release(workload, stable);
        let deed = format!(
            "started {} ({}) over {stable} ({})",
            release.revision, release.images, release.from_images
        );
        let message = release.started.tell(&deed);
        self.status.release = Some(release);
        self.save(Reason::Started, message)
    }

    fn bind(&mut self) -> Flow {
        let spec = &self.record.spec;
        if self.record.is_leaving() {
            return Flow::Break(Next::Forget);
        }
        if spec.disabled {
            return wait(
                Reason::Disabled,
                format!("{} is not held, and rolls out by itself", spec.workload_ref),
                Limit::Rest,
            );
        }
        let Some(workload) = self.inventory().workload else {
            return wait(
                Reason::WorkloadMissing,
                format!("{} does not exist", spec.workload_ref),
                Limit::Rest,
            );
        };
        if let Some(cause) = self.mover.obstacle() {
            return Flow::Break(Next::Wait(cause, Limit::Rest));
        }
        self.status.binding = Some(super::movers::binding(spec, workload));
        SAVE
    }

    fn unbind(&mut self, reason: Reason, message: String) -> Flow {
        self.status.binding = None;
        self.status.stable_revision = None;
        self.status.requests.release = None;
        self.status.requests.rollback = None;
        self.save(reason, message)
    }

    /// Why the workload that we are bound to is not there.
    pub(super) fn loss(&self) -> Cause {
        let workload = self.record.workload();
        match self.inventory().replaced {
            true => Cause::new(
                Reason::WorkloadReplaced,
                format!("{workload} was deleted and made again"),
            ),
            false => Cause::new(Reason::WorkloadMissing, format!("{workload} was deleted")),
        }
    }

    /// A workload is held only while it runs one revision, which is then the stable one.
    fn take_hold(&mut self, workload: &Object) -> Flow {
        let inventory = self.inventory();
        stop_for(self.mover.obstacle())?;
        self.require_observed(workload)?;
        match &inventory.running {
            Ok(running) => {
                self.mover.establish()?;
                self.move_to_primary()?;
                write(self.mover.hold())?;
                self.status.stable_revision = Some(running.clone());
                self.save(Reason::Held, format!("{workload} is held at {running}"))
            }
            Err(cause) => {
                // Held half-way through a rollout of its own, it would never get to one revision.
                write(self.mover.give_back(None))?;
                stop_for(Some(cause.clone()))
            }
        }
    }

    /// Whether stable is still whole enough to stay stable.
    fn can_keep_stable(&self) -> bool {
        self.status.stable_revision.is_some() && !self.inventory().bypassed
    }

    /// Kubernetes rolls on for as long as the hold is lifted, so this waits for no fence.
    pub(super) fn put_hold_back(&self) -> Flow {
        let inventory = self.inventory();
        let lifted =
            inventory.hold != Hold::Ours && self.can_keep_stable() && self.rival().is_none();
        let Some(workload) = inventory.workload.filter(|_| lifted) else {
            return GO_ON;
        };
        let message = format!(
            "the hold on {workload} is back; it was lifted by {}",
            workload.hold_lifter()
        );
        let hold = self.mover.hold().map(|write| self.stamped(write));
        write(hold.map(|it| {
            if inventory.hold == Hold::NeedsReapply {
                it
            } else {
                it.with_event(Reason::HoldLifted, message)
            }
        }))
    }

    /// Removes the pods that Kubernetes started while the hold was lifted.
    pub(super) fn remove_intruders(&self) -> Flow {
        if !self.can_keep_stable() {
            return GO_ON;
        }
        stop_for(self.rival())?;
        self.mover.remove_intruders()
    }

    /// Of all obstacles, only this one keeps us from holding on to what we have.
    fn rival(&self) -> Option<Cause> {
        super::movers::held_by_another(self.inventory().workload?, self.record)
    }

    pub(super) fn bypass_cause(&self, workload: &Object) -> Cause {
        let writer = workload.hold_lifter();
        let message =
            format!("Kubernetes rolled {workload} out by itself; the hold was lifted by {writer}");
        Cause::new(Reason::Bypassed, message)
    }

    fn bypassed_at_rest(&mut self, workload: &Object, stable: &Revision) -> Flow {
        let (release, cause) = (
            self.next_release(workload, stable),
            self.bypass_cause(workload),
        );
        self.status.stable_revision = None;
        self.archive(&release, Outcome::Bypassed, &cause);
        self.save(cause.reason, cause.message)
    }

    pub(super) fn require_observed(&self, workload: &Object) -> Flow {
        if workload.is_observed() {
            return GO_ON;
        }
        wait(
            Reason::WorkloadStale,
            format!("waiting for the controller of {workload} to see its last change"),
            Limit::Deadline,
        )
    }

    fn give_back(&mut self, workload: &Object) -> Flow {
        let inventory = self.inventory();
        // A change that is still held was never approved, and must not ship when the hold goes.
        if let Some(stable) = self
            .status
            .stable_revision
            .as_ref()
            .filter(|it| *it != workload.revision())
            && inventory.hold != Hold::Absent
            && !inventory.bypassed
            && !self.is(Style::Primary)
        {
            self.restore_template(workload, stable)?;
        }
        self.withdraw()?;
        self.mover.stand_down()?;
        self.move_from_primary()?;
        self.mover.clear()?;
        let last = self.status.history.last().map(|last| {
            json!({"revision": last.revision, "template": workload.revision(), "outcome": last.outcome, "ended": last.ended, "message": last.message}).to_string()
        });
        write(self.mover.give_back(last))?;
        let reason = if self.record.spec.disabled {
            Reason::Disabled
        } else {
            Reason::Deleted
        };
        self.unbind(reason, format!("{workload} is given back"))
    }

    pub(super) fn restore_template(&self, workload: &Object, revision: &Revision) -> Flow {
        let message = format!("the template of {workload} is back at {revision}");
        let restored = self
            .mover
            .template(revision)
            .and_then(|it| template::replace(workload, &it));
        write(restored.map(|write| write.with_event(Reason::TemplateRestored, message)))
    }

    /// Drops requests that name neither the release in flight nor a change that awaits release.
    pub(super) fn drop_stale_requests(&mut self, in_flight: Option<&Revision>) {
        let Some(workload) = self.inventory().workload else {
            return;
        };
        let pending = Some(workload.revision())
            .filter(|it| Some(*it) != self.status.stable_revision.as_ref());
        let requests = &mut self.status.requests;
        for request in [&mut requests.release, &mut requests.rollback] {
            request.take_if(|it| {
                it.generation <= workload.generation()
                    && ![in_flight, pending].contains(&Some(&it.revision))
            });
        }
    }

    /// A name for the pods of a new release that no earlier ones have.
    fn free_hash(&self, revision: &Revision) -> String {
        let later = (0..u64::MAX).map(|n| {
            format!(
                "{revision}r{}",
                n.wrapping_add(self.status.releases_ended())
            )
        });
        let seen_before = self
            .status
            .history
            .iter()
            .any(|it| it.revision == *revision);
        let first = (!seen_before).then(|| revision.to_string());
        first
            .into_iter()
            .chain(later)
            .find(|hash| !self.mover.is_taken(hash))
            .unwrap_or_default()
    }

    fn next_release(&mut self, workload: &Object, stable: &Revision) -> Release {
        let revision = workload.revision().clone();
        let (pace, started) = match self
            .status
            .requests
            .release
            .take_if(|it| it.revision == revision)
        {
            Some(request) => (request.pace, request.act),
            None => {
                let why = workload["metadata"]["annotations"].get("kubernetes.io/change-cause");
                let why = why.map(|why| api::clip(text(why)));
                (
                    Pace::Staged,
                    api::Act {
                        by: workload.last_writer().to_owned(),
                        at: self.now.wall,
                        why,
                    },
                )
            }
        };
        Release {
            number: self.status.releases_ended().saturating_add(1),
            hash: self.free_hash(&revision),
            revision,
            from: stable.clone(),
            images: template::images(workload.template()),
            from_images: self
                .mover
                .template(stable)
                .map(|it| template::images(&it))
                .unwrap_or_default(),
            started,
            pace,
            step: self.record.steps().len().min(1),
            plan: steps::digest(&self.record.steps(), 1),
            replicas: self.inventory().desired,
            ..Release::default()
        }
    }
}
