//! The Primary style: a copy of the workload serves, and the workload itself is woken as the canary.

pub mod config;
mod copy;
mod inventory;
mod parking;

pub use config::revision;
use serde_json::Value;

use super::{Inventory, Mover, deployment};
use crate::{
    api::{Cause, Reason, Record, Release, Revision, Stage},
    engine::flow::*,
    model::{self, Kind, Metadata, Object, Query, Snapshot, Write, json::*, marks, template},
};

pub struct Primary<'a> {
    record: &'a Record,
    snapshot: &'a Snapshot,
    release: Option<&'a Release>,
    inventory: Inventory<'a>,
    /// Only if it is ours.
    primary: Option<&'a Object>,
    /// The ReplicaSets or ControllerRevisions of both.
    history: Vec<&'a Object>,
}

fn history_kind(record: &Record) -> Kind {
    if Kind::of(record.workload()) == Kind::DAEMON_SET {
        Kind::CONTROLLER_REVISION
    } else {
        Kind::REPLICA_SET
    }
}

pub fn primary_query(record: &Record) -> Query {
    Query::named(
        Kind::of(record.workload()),
        &copy::name(&record.workload().name),
    )
}

/// The config is named by the templates, so it is asked for once `snapshot` has those.
pub fn needs(record: &Record, snapshot: &Snapshot, selector: &str) -> Vec<Query> {
    let ours = marks::made_by(&record.name);
    let mut queries = vec![
        primary_query(record),
        Query::labelled(history_kind(record), selector),
        Query::labelled(Kind::CONFIG_MAP, &ours),
    ];
    if Kind::of(record.workload()) == Kind::DEPLOYMENT {
        queries.push(Query::labelled(Kind::AUTOSCALER, ""));
    }
    let (workload, primary) = (
        snapshot.find(&super::workload_query(record)),
        snapshot.find(&primary_query(record)),
    );
    let stable = workload
        .zip(primary)
        .map(|(workload, primary)| copy::original(workload, primary, |_, _, _| false));
    for query in workload
        .map(Object::template)
        .into_iter()
        .chain(&stable)
        .flat_map(|it| config::needs(record, it))
    {
        // Rights to Secrets are needed only where one is tracked.
        let copies = (query.kind == Kind::SECRET).then(|| Query::labelled(Kind::SECRET, &ours));
        for query in copies.into_iter().chain([query]) {
            if !queries.contains(&query) {
                queries.push(query);
            }
        }
    }
    queries
}

/// Whether every pod has its template and is available.
fn has_rolled(workload: &Object) -> bool {
    let (tally, size) = (workload.pod_counts(), workload.size());
    workload.is_observed() && [tally.all, tally.updated, tally.available] == [size; 3]
}

fn await_roll(workload: &Object, purpose: &str) -> Flow {
    if has_rolled(workload) {
        GO_ON
    } else {
        wait(
            Reason::PodsStarting,
            format!("waiting for {workload} to be ready {purpose}"),
            Limit::Deadline,
        )
    }
}

impl<'a> Primary<'a> {
    fn autoscalers(&self, of: &Object) -> impl Iterator<Item = &'a Object> {
        let targets = |it: &&Object| {
            it["spec"]["scaleTargetRef"]["kind"] == of.kind().name
                && it["spec"]["scaleTargetRef"]["name"] == of.name()
        };
        self.snapshot.all(Kind::AUTOSCALER).filter(targets)
    }

    fn retarget(&self, from: &Object, to: &Object) -> Flow {
        write(self.autoscalers(from).filter_map(|it| {
            Write::field(it, &["spec", "scaleTargetRef", "name"], Some(to.name()))
        }))
    }

    fn copies(&self) -> impl Iterator<Item = &'a Object> {
        [Kind::CONFIG_MAP, Kind::SECRET]
            .into_iter()
            .flat_map(|kind| self.snapshot.all(kind))
            .filter(|it| it.label(marks::ROLLOUT) == Some(&self.record.name))
    }

    /// A copy that the workload's own template names becomes the user's.
    fn discard(&self, copies: impl Iterator<Item = &'a Object>) -> Flow {
        let used = self
            .inventory
            .workload
            .map(|it| model::config::references(it.template()))
            .unwrap_or_default();
        write(copies.filter_map(|copy| {
            match used.contains_key(&(copy.kind(), copy.name().to_owned())) {
                true => Write::label(copy, marks::ROLLOUT, None),
                false => Write::delete(copy),
            }
        }))
    }

    /// Gives the primary the workload's live template and config.
    fn promote(&self, workload: &Object) -> Flow {
        let wanted = config::tracked(self.record, self.snapshot, workload.template())
            .into_iter()
            .map(|it| config::copy(self.record, workload, it));
        write(wanted.filter(|copy| {
            !self
                .copies()
                .any(|it| it.kind() == copy.kind && it.name() == copy.name)
        }))?;
        let Some(primary) = self.primary else {
            return write([Write::create(
                workload.kind(),
                &copy::name(workload.name()),
                copy::inert(self.record, self.snapshot, workload),
            )]);
        };
        let inert = primary.kind() == Kind::DAEMON_SET && parking::size(primary) == 0;
        if copy::revision_of(primary) == Some(&workload.revision().0) && !inert {
            return GO_ON;
        }
        write(Write::edit(primary, |new| {
            copy::fill(self.record, self.snapshot, workload, new)
        }))
    }

    /// The primary, or a past template of it, that has this revision.
    fn served(&self, revision: &Revision) -> Option<&'a Object> {
        let running = |it: &&Object| {
            copy::revision_of(it) == Some(&revision.0)
                && it.template()["spec"]["nodeSelector"][marks::PARKED].is_null()
        };
        self.primary
            .into_iter()
            .chain(self.history.iter().copied())
            .find(running)
    }
}

impl Mover for Primary<'_> {
    fn inventory(&self) -> &Inventory<'_> {
        &self.inventory
    }

    fn obstacle(&self) -> Option<Cause> {
        let workload = self.inventory.workload?;
        let pod = &workload.template()["spec"];
        let mut ports = ["containers", "initContainers"]
            .into_iter()
            .flat_map(|list| items(&pod[list]))
            .flat_map(|it| items(&it["ports"]));
        let twice =
            "and the primary's pod and the canary's could not share a node; use the InPlace style";
        let (reason, message) = if let Some(other) = self
            .snapshot
            .find(&primary_query(self.record))
            .filter(|_| self.primary.is_none())
        {
            (Reason::NameTaken, format!("{other} exists and is not ours"))
        } else if pod["hostNetwork"] == true {
            (
                Reason::WorkloadUnsupported,
                format!("{workload} uses hostNetwork, {twice}"),
            )
        } else if ports.any(|port| count(&port["hostPort"]) > 0) {
            (
                Reason::WorkloadUnsupported,
                format!("{workload} uses a hostPort, {twice}"),
            )
        } else if workload["spec"]["updateStrategy"]["type"] == "OnDelete"
            && parking::noted_size(workload).is_none()
        {
            (
                Reason::WorkloadUnsupported,
                format!(
                    "{workload} has the strategy OnDelete, with which its primary would never be updated"
                ),
            )
        } else if let Some(config) =
            config::missing(self.record, self.snapshot, workload.template())
        {
            (
                Reason::ConfigMissing,
                format!("{workload} needs {config}, which does not exist"),
            )
        } else {
            return super::held_by_another(workload, self.record);
        };
        Some(Cause::new(reason, message))
    }

    fn borrowed(&self) -> Vec<&Object> {
        let both = || self.inventory.workload.into_iter().chain(self.primary);
        self.inventory
            .workload
            .into_iter()
            .chain(both().flat_map(|it| self.autoscalers(it)))
            .collect()
    }

    fn writable(&self) -> Vec<Metadata<'_>> {
        self.borrowed()
            .into_iter()
            .chain(self.primary)
            .map(Object::metadata)
            .collect()
    }

    fn template(&self, revision: &Revision) -> Option<Value> {
        let tried = || {
            self.history.iter().find(|it| {
                it.template_label(marks::RELEASE)
                    .is_some_and(|hash| hash.starts_with(&revision.0))
            })
        };
        Some(copy::original(
            self.inventory.workload?,
            self.served(revision).or(tried().copied())?,
            |_, _, _| false,
        ))
    }

    fn past_revisions(&self) -> Vec<Revision> {
        let mut served: Vec<&Object> = self
            .history
            .iter()
            .copied()
            .filter(|it| copy::revision_of(it).is_some())
            .collect();
        served.sort_by_key(|it| {
            std::cmp::Reverse(deployment::number(it).or(it["revision"].as_u64()))
        });
        let mut past: Vec<Revision> = served
            .into_iter()
            .filter_map(copy::revision_of)
            .map(|it| Revision(it.to_owned()))
            .collect();
        past.dedup();
        past
    }

    fn is_taken(&self, hash: &str) -> bool {
        self.history
            .iter()
            .any(|it| it.template_label(marks::RELEASE) == Some(hash))
    }

    fn establish(&self) -> Flow {
        let Some(workload) = self
            .inventory
            .workload
            .filter(|it| parking::noted_size(it).is_none())
        else {
            return GO_ON;
        };
        write(Write::label(
            workload,
            marks::HELD_BY,
            Some(&self.record.name),
        ))?;
        self.promote(workload)?;
        let Some(primary) = self.primary else {
            return GO_ON;
        };
        if primary.kind() == Kind::DEPLOYMENT {
            write(Write::scale(primary, workload.replicas()))?;
        }
        // A workload that is unready itself must not keep the fix out.
        if workload.pod_counts().available == 0 && primary.is_observed() {
            GO_ON
        } else {
            await_roll(primary, "before it takes over")
        }
    }

    fn hold(&self) -> Option<Write> {
        let workload = self.inventory.workload?;
        let (noted, size) = (parking::noted_size(workload), parking::size(workload));
        // Whoever scales the parked workload means the pods that serve.
        let scaled = self.primary.filter(|it| {
            it.kind() == Kind::DEPLOYMENT
                && noted != Some(size)
                && size > 0
                && self.autoscalers(it).next().is_none()
        });
        scaled
            .and_then(|it| Write::scale(it, size))
            .or_else(|| parking::hold_at(self.record, workload, noted.unwrap_or(0)))
    }

    fn give_back(&self, last_release: Option<String>) -> Option<Write> {
        super::give_back(self.inventory.workload?, self.record, last_release, |new| {
            drop(remove(new, &["metadata", "labels", marks::PARKING]))
        })
    }

    /// Outside a promotion the primary runs the stable revision, and the autoscaler is its own.
    fn remove_intruders(&self) -> Flow {
        let (Some(workload), Some(stable)) =
            (self.inventory.workload, &self.record.status.stable_revision)
        else {
            return GO_ON;
        };
        let Some(primary) = self.primary else {
            let (primary, name) = (primary_query(self.record).title(), &self.record.name);
            let message = format!(
                "{primary} was deleted, so nothing serves; `kubectl rollouts delete {name}` starts {workload} again, which then has to be scaled"
            );
            return stop_for(
                self.release
                    .is_none()
                    .then(|| Cause::new(Reason::WorkloadMissing, message)),
            );
        };
        self.retarget(workload, primary)?;
        let promoting = self
            .release
            .is_some_and(|it| it.stage == Stage::Commit && it.ending.is_none());
        let Some(earlier) = self
            .served(stable)
            .filter(|it| !promoting && it.uid() != primary.uid())
        else {
            return GO_ON;
        };
        let mut template = earlier.template().clone();
        remove(&mut template, &["$patch"]);
        remove(
            &mut template,
            &["metadata", "labels", marks::POD_TEMPLATE_HASH],
        );
        write(Write::edit(primary, |new| {
            set(new, &["spec", "template"], template)
        }))
    }

    fn unmark(&self) -> Flow {
        write(
            self.inventory
                .workload
                .and_then(|it| Write::template_label(it, marks::RELEASE, None)),
        )
    }

    fn grow(&self, pods: u32) -> Flow {
        let (Some(workload), Some(release)) = (self.inventory.workload, self.release) else {
            return GO_ON;
        };
        if self.inventory.canary.size >= pods || *workload.revision() != release.revision {
            return GO_ON;
        }
        let has_set = self.has_canary_set(workload, release);
        write(Write::edit(workload, |new| {
            set(
                new,
                &["spec", "template", "metadata", "labels", marks::RELEASE],
                &*release.hash,
            );
            if !has_set {
                remove(new, &["spec", "paused"]);
            }
        }))?;
        // Pods from before it was last parked would be kept, as it replaces none by itself.
        let cleared = self.inventory.canary.size > 0
            || self.inventory.others.iter().all(|pod| pod.is_terminating());
        write(
            parking::hold_at(self.record, workload, pods)
                .filter(|_| has_set && cleared && workload.is_observed()),
        )
    }

    fn shrink(&self, pods: u32) -> Flow {
        let Some(workload) = self
            .inventory
            .workload
            .filter(|_| self.inventory.canary.size > pods)
        else {
            return GO_ON;
        };
        write(parking::hold_at(self.record, workload, pods))
    }

    fn hand_over(&self) -> Flow {
        let (Some(workload), Some(primary)) = (self.inventory.workload, self.primary) else {
            return GO_ON;
        };
        self.promote(workload)?;
        await_roll(primary, "while the canary serves")
    }

    fn sweep(&self) -> Flow {
        if let Some(primary) = self.primary.filter(|it| {
            self.release
                .is_some_and(|release| release.stage >= Stage::Commit)
                && it.pod_counts().updated < it.pod_counts().all
        }) {
            await_roll(primary, "with the stable revision")?;
        }
        let kept = [
            self.record.status.stable_revision.as_ref(),
            self.release.map(|it| &it.from),
            self.release.map(|it| &it.revision),
        ];
        let spent = |copy: &&Object| {
            kept[0].is_some()
                && !kept
                    .iter()
                    .flatten()
                    .any(|it| copy.label(marks::REVISION) == Some(&it.0))
        };
        self.discard(self.copies().filter(spent))
    }

    /// Config that has changed since stable was released stays at its copy, or giving back would release it.
    fn stand_down(&self) -> Flow {
        let Some(workload) = self.inventory.workload else {
            return GO_ON;
        };
        if parking::noted_size(workload).is_some() {
            let content = |kind, name: &str| self.snapshot.get(kind, name).map(config::content);
            let stable = self.primary.map(|it| {
                copy::original(workload, it, |kind, source, copy| {
                    content(kind, source) != content(kind, copy)
                })
            });
            write(Write::edit(workload, |new| {
                template::put(
                    workload,
                    new,
                    stable.as_ref().unwrap_or(workload.template()),
                );
                parking::free(
                    self.record,
                    workload,
                    new,
                    self.primary.map_or(1, Object::replicas),
                );
            }))?;
        }
        let Some(primary) = self.primary else {
            return GO_ON;
        };
        if primary.pod_counts().available > 0 {
            await_roll(workload, "before the primary goes")?;
        }
        self.retarget(primary, workload)
    }

    fn has_stood_down(&self) -> bool {
        self.primary.is_none()
            && self
                .inventory
                .workload
                .is_some_and(|it| parking::noted_size(it).is_none())
    }

    fn clear(&self) -> Flow {
        write(self.primary.and_then(Write::delete))?;
        self.discard(self.copies())
    }
}
