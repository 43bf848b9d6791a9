//! The fence, which makes an earlier driver's late writes fail after a takeover.
//!
//! Each of that driver's writes is conditional on the resourceVersion that it read. The new driver
//! stamps a label with its epoch on every object that the old one might write. That changes their
//! resourceVersions, even where the new driver has nothing else to change.

use super::{flow::*, network::Network, pass::Pass};
use crate::{
    api::Record,
    model::{Change, Kind, Metadata, Object, Tick, Write, json, marks},
};

fn stamp(record: &Record) -> String {
    format!(
        "{}{}",
        marks::stamp_prefix(&record.uid),
        record.status.epoch
    )
}

fn router_stamps(record: &Record, network: &Network) -> Vec<Write> {
    let routes = network.routers.iter().filter_map(|it| it.written());
    routes
        .filter_map(|it| Write::label(it, marks::EPOCH, Some(&stamp(record))))
        .collect()
}

/// Whether no late write can give the canary weight any more.
pub fn are_routers_fenced(record: &Record, network: &Network) -> bool {
    record.status.fenced == record.status.epoch || router_stamps(record, network).is_empty()
}

impl<'a> Pass<'a> {
    /// Every object that a driver of this Rollout may write.
    fn writable(&self) -> Vec<Metadata<'a>> {
        if self.status.binding.is_none() {
            return Vec::new();
        }
        self.network
            .into_iter()
            .flat_map(Network::writable)
            .map(Object::metadata)
            .chain(self.mover.writable())
            .chain(self.detached().map(|pod| *pod))
            .collect()
    }

    /// Stamps every object, routes first, and then records that the fence is complete.
    pub(super) fn fence(&mut self) -> Flow {
        if self.status.fenced == self.status.epoch {
            return GO_ON;
        }
        // Stamp nothing after the workload has been given back: nobody would remove the stamp.
        let network = self.status.binding.as_ref().and(self.network);
        // Routes come first. If a late write has just given the canary weight, taking that back
        // must be our next write.
        write(
            network
                .into_iter()
                .flat_map(|it| router_stamps(self.record, it)),
        )?;
        let stamp = stamp(self.record);
        // The same goes for a Service that is the only switch.
        let switch = network.filter(|it| it.is_a_switch());
        let services = switch.into_iter().flat_map(Network::borrowed);
        write(services.filter_map(|it| Write::label(it, marks::EPOCH, Some(&stamp))))?;
        let stamps = self.writable().into_iter();
        self.write_stamps(stamps.filter_map(|it| it.relabel(marks::EPOCH, Some(&stamp))))?;
        self.status.fenced = self.status.epoch;
        SAVE
    }

    /// Adds the stamp to a patch that cannot wait for the fence, so that it fences its own object.
    pub(super) fn stamped(&self, mut write: Write) -> Write {
        if let Change::Patch(patch) = &mut write.change
            && self.status.fenced != self.status.epoch
        {
            json::set(
                patch,
                &["metadata", "labels", marks::EPOCH],
                stamp(self.record),
            );
        }
        write
    }

    /// Removes this Rollout's stamps.
    pub(super) fn unstamp(&self) -> Flow {
        self.write_stamps(self.stamp_removals())
    }

    /// When to try again to remove a stamp that a pod has kept. No wait is for it, so at rest nothing
    /// else would.
    pub(super) fn unstamp_retried_at(&self) -> Option<Tick> {
        if self.status.epoch == 0 || self.status.release.is_some() {
            return None;
        }
        let retry = |write| Some(self.memory.setbacks.refusal(&write, self.now.tick)?.1);
        self.stamp_removals().filter_map(retry).min()
    }

    fn stamp_removals(&self) -> impl Iterator<Item = Write> {
        let prefix = marks::stamp_prefix(&self.record.uid);
        let ours = move |object: &Metadata| {
            object
                .label(marks::EPOCH)
                .is_some_and(|it| it.starts_with(&prefix))
        };
        let stamped = self.writable().into_iter().filter(ours);
        stamped.filter_map(|it| it.relabel(marks::EPOCH, None))
    }

    /// Admission may forbid every change to a running pod, and that must not hold up a rollback.
    fn write_stamps(&self, writes: impl Iterator<Item = Write>) -> Flow {
        let (of_pods, others): (Vec<Write>, Vec<Write>) =
            writes.partition(|it| it.kind == Kind::POD);
        write(others.into_iter().chain(self.unrefused(of_pods)))
    }
}
