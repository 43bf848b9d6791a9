//! Makes the primary again after it was deleted. Its history goes with it, and the workload is
//! parked, so the template and the size come from what the workload has saved.

use serde_json::Value;

use super::{Primary, copy, parking, primary_query};
use crate::{
    api::{Reason, Record, Stage},
    engine::flow::*,
    model::{Kind, Object, SavedStable, Write, json::*, marks},
};

/// The size that a deleted primary had. With nothing saved: the last that a release saw, or 1.
pub fn last_size(record: &Record, workload: &Object) -> u32 {
    let saved = SavedStable::of(workload).and_then(|saved| saved.replicas);
    let seen = record.status.release.as_ref().map(|it| it.replicas);
    saved.or(seen).unwrap_or(1)
}

/// Whether the primary was made again, and has yet to be given its size.
pub fn is_inert(primary: &Object) -> bool {
    primary.label(marks::RESTORING).is_some()
}

/// What a new primary is made from.
pub enum Source {
    Live,
    Saved(Value),
}

impl Primary<'_> {
    pub(super) fn source(&self, workload: &Object) -> Option<Source> {
        let status = &self.record.status;
        let stable = status.stable_revision.as_ref()?;
        if workload.revision() == stable {
            return Some(Source::Live);
        }
        if let Some(template) = SavedStable::template_of(workload, stable) {
            return Some(Source::Saved(template));
        }
        // The commit is about to give it the live template anyway.
        let release = status.advancing()?;
        (release.stage == Stage::Commit && release.revision == *workload.revision())
            .then_some(Source::Live)
    }

    /// The primary's own template, which names the copies of the config.
    pub(super) fn stable_of_primary(&self) -> Option<SavedStable> {
        let stable = self.record.status.stable_revision.as_ref()?;
        let primary = self.primary.filter(|primary| {
            copy::revision_of(primary) == Some(&stable.0)
                && primary.is_observed()
                && !is_inert(primary)
        })?;
        Some(SavedStable {
            revision: stable.clone(),
            replicas: Some(primary.size()),
            template: Some(primary.template().clone()),
        })
    }

    /// In two writes, since a create cannot be conditional: with no pods, and then its size.
    pub fn recreate(&self) -> Flow {
        let Some(workload) = self.inventory.workload.filter(|_| self.is_sized_by_us()) else {
            return GO_ON;
        };
        match self.primary {
            Some(primary) if is_inert(primary) => {
                let start = Write::edit(primary, |new| {
                    remove(new, &["metadata", "labels", marks::RESTORING]);
                    let size = last_size(self.record, workload);
                    let is_sized_by_nodes = primary.kind() == Kind::DAEMON_SET;
                    parking::resize(
                        primary.kind(),
                        new,
                        if is_sized_by_nodes { 1 } else { size },
                    );
                });
                let message = format!("{primary} was deleted, and is made again");
                write(start.map(|it| it.with_event(Reason::StableRestored, message)))
            }
            Some(_) => GO_ON,
            None => self.create_inert(workload),
        }
    }

    fn create_inert(&self, workload: &Object) -> Flow {
        let Some(source) = self.source(workload) else {
            return GO_ON;
        };
        let named = self.snapshot.find(&primary_query(self.record));
        if let Some(old) = named.filter(|it| it.is_terminating()) {
            let message = format!("{old} is being deleted, and is made again once it is gone");
            return wait(Reason::PodsStopping, message, Limit::Deadline);
        }
        let mut primary = copy::inert(self.record, self.snapshot, workload);
        match source {
            Source::Live => self.copy_config(workload)?,
            Source::Saved(template) => {
                set(&mut primary, &["spec", "template"], template);
                parking::resize(workload.kind(), &mut primary, 0);
            }
        }
        set(
            &mut primary,
            &["metadata", "labels", marks::RESTORING],
            "true",
        );
        let name = copy::name(workload.name());
        write([Write::create(workload.kind(), &name, primary)])
    }
}
