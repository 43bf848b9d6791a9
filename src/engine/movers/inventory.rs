//! What a mover finds, in terms that hold for every kind of workload.

use serde_json::Value;

use crate::{
    api::{Cause, Reason, Record, Revision},
    engine::routers,
    model::{Object, Pod, Snapshot},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hold {
    #[default]
    Absent,
    /// It is ours, but has to be written again, which is no news: we loosened it for a move that is over.
    NeedsReapply,
    Ours,
}

/// The pods of one side.
#[derive(Debug, Default)]
pub struct Pods<'a> {
    /// How many are asked for.
    pub size: u32,
    /// Those that exist, terminating ones too.
    pub pods: Vec<Pod<'a>>,
    /// Ready for `minReadySeconds`.
    pub available: u32,
    /// How many the controllers still count, whose watch of pods may be behind ours.
    pub counted: usize,
    /// Why pods cannot be created, such as a quota.
    pub refusal: Option<String>,
}

impl Pods<'_> {
    pub fn ready(&self) -> u32 {
        u32::try_from(self.pods.iter().filter(|pod| pod.is_ready()).count()).unwrap_or(u32::MAX)
    }

    /// Whether some pod is not on its way out.
    pub fn has_live(&self) -> bool {
        self.pods.iter().any(|pod| !pod.is_terminating())
    }
}

#[derive(Debug)]
pub struct Inventory<'a> {
    /// None if it is gone, or is not the one that the record is bound to.
    pub workload: Option<&'a Object>,
    /// What runs the stable pods: the workload, or its primary.
    pub serving: Option<&'a Object>,
    /// Another workload has taken its name.
    pub replaced: bool,
    pub desired: u32,
    pub hold: Hold,
    /// The one revision that runs, or why there is none to hold the workload at.
    pub running: Result<Revision, Cause>,
    pub stable: Pods<'a>,
    pub canary: Pods<'a>,
    /// The workload's pods of any other revision.
    pub others: Vec<Pod<'a>>,
    /// How many of those its controller still counts.
    pub others_running: usize,
    /// Nodes that are down. Their pods are not waited for, and are no part of `desired`.
    pub left_out: Vec<String>,
    /// The workload's own controller has gone too far to be stopped safely.
    pub bypassed: bool,
    /// The workload owns this release's pods.
    pub handed_over: bool,
    /// Some stable pod carries the marker.
    pub marked: bool,
    /// Each new pod takes the place of an old one, so a batch of all pods leaves no stable side.
    pub replaces: bool,
    /// New pods cannot be brought back to stable while the workload has this template.
    pub cannot_revert_pods: bool,
    /// ownerRefs for what we make. It is collected once neither the workload nor a route needs it.
    pub owners: Vec<Value>,
}

impl<'a> Inventory<'a> {
    /// The workload alone. A mover fills in the rest.
    pub(super) fn of(record: &'a Record, snapshot: &'a Snapshot) -> Self {
        let named = snapshot
            .find(&super::workload_query(record))
            .filter(|it| !it.is_terminating());
        let workload = named.filter(|it| {
            record
                .status
                .binding
                .as_ref()
                .is_none_or(|binding| binding.uid == it.uid())
        });
        let routes = record
            .traffic()
            .into_iter()
            .flat_map(routers::listed)
            .filter_map(|(kind, name)| snapshot.get(kind, name));
        Self {
            workload,
            serving: workload,
            replaced: named.is_some() && workload.is_none(),
            desired: named.map_or(0, Object::size),
            hold: Hold::Absent,
            running: Err(Cause::new(Reason::WorkloadMissing, "")),
            stable: Pods::default(),
            canary: Pods::default(),
            others: Vec::new(),
            others_running: 0,
            left_out: Vec::new(),
            bypassed: false,
            handed_over: false,
            marked: false,
            replaces: false,
            cannot_revert_pods: false,
            owners: workload
                .into_iter()
                .chain(routes)
                .map(Object::as_owner)
                .collect(),
        }
    }

    /// The revision of the workload's live template.
    pub fn revision(&self) -> Option<&'a Revision> {
        self.workload.map(Object::revision)
    }

    pub fn all_pods(&self) -> impl Iterator<Item = &Pod<'a>> {
        self.stable
            .pods
            .iter()
            .chain(&self.canary.pods)
            .chain(&self.others)
    }
}
