//! The last release that a group completed, and what has become of each member since.
//!
//! It comes from the history, because the Rollouts that `start` made are gone by then.

use futures::future::join_all;

use crate::{
    api::{Outcome, Record},
    cli::{failure::Failure, target::Target},
    cluster::Cluster,
    view::history::{self, Entry},
};

#[derive(Default)]
pub struct LastRelease {
    pub members: Vec<Member>,
    /// The names of the members of which nothing can be told, and why.
    pub lost: Vec<(String, Failure)>,
}

pub struct Member {
    pub entry: Entry,
    pub record: Option<Record>,
    pub standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    RunsIt,
    /// An undo of it is under way.
    GoingBack,
    /// A newer version is being released, or has been.
    MovedOn,
    /// It was undone, or another tool has changed the workload.
    Left,
}

impl LastRelease {
    /// It has no members if the group has completed none.
    pub async fn read(cluster: &Cluster, group: &str) -> Result<Self, Failure> {
        let ended = history::all(cluster, &cluster.namespace).await?;
        let is_completed =
            |it: &&Entry| it.is_in(group) && it.release.outcome == Outcome::Completed;
        let Some(last) = ended.iter().rfind(is_completed) else {
            return Ok(Self::default());
        };
        let parts = ended
            .iter()
            .filter(|it| *it == last || it.is_fellow_of(last));
        let mut found = Self::default();
        for fellow in last.release.group.iter().flat_map(|it| &it.fellows) {
            if parts.clone().all(|it| it.name != fellow.name) {
                let why = Failure::error("its part of the release is not in the history");
                found.lost.push((fellow.name.clone(), why));
            }
        }
        let read = async |entry: &Entry| {
            (
                entry.name.clone(),
                Member::read(cluster, entry, &ended).await,
            )
        };
        for (name, member) in join_all(parts.filter(is_completed).map(&read)).await {
            match member {
                Ok(member) => found.members.push(member),
                Err(failure) => found.lost.push((name, failure)),
            }
        }
        Ok(found)
    }

    /// Whether each member has a Rollout of its own, which knows all this too.
    pub fn is_stored(&self) -> bool {
        let has_own = |it: &Member| it.record.as_ref().is_some_and(|it| !it.status.one_off);
        self.lost.is_empty() && self.members.iter().all(has_own)
    }

    pub fn members_that(&self, standing: Standing) -> impl Iterator<Item = &Member> {
        self.members
            .iter()
            .filter(move |it| it.standing == standing)
    }
}

impl Member {
    async fn read(cluster: &Cluster, entry: &Entry, ended: &[Entry]) -> Result<Self, Failure> {
        let (target, released) = (Target::Workload(entry.workload.clone()), &entry.release);
        let record = target.find(cluster).await?;
        let running = match &record {
            Some(record) => record.status.stable_revision.clone(),
            None => (target.read_workload(cluster).await?).map(|it| it.revision().clone()),
        };
        let is_newer_version = |other: &Entry| {
            other.workload.is_same(&entry.workload)
                && other.release.ended > released.ended
                && !other.release.went_back
                && running.as_ref() == Some(&other.release.revision)
        };
        let standing = match record.as_ref().and_then(|it| it.status.advancing()) {
            Some(it) if it.way_back().is_none() => Standing::MovedOn,
            Some(it) if it.from == released.revision => Standing::GoingBack,
            _ if running.as_ref() == Some(&released.revision) => Standing::RunsIt,
            _ if ended.iter().any(is_newer_version) => Standing::MovedOn,
            _ => Standing::Left,
        };
        Ok(Self {
            entry: entry.clone(),
            record,
            standing,
        })
    }
}
