//! The members of a group, as a schedule describes them.

use crate::schedule::{Metrics, Mover, Setting, Traffic};

#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub members: &'static [Member],
    pub drivers: Drivers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drivers {
    /// One process drives every member, under one Lease. What kills or freezes it strikes all.
    OneForAll,
    OneForEach,
}

/// What sets a member apart. [`Setting`] explains the fields, and has what all members share.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub name: &'static str,
    pub mover: Mover,
    pub traffic: Traffic,
    pub steps: usize,
    pub timed: bool,
    pub broken: bool,
    pub unchanged: bool,
    pub metrics: Metrics,
}

impl Member {
    pub const fn new(name: &'static str, mover: Mover, traffic: Traffic, steps: usize) -> Self {
        Self {
            name,
            mover,
            traffic,
            steps,
            timed: false,
            broken: false,
            unchanged: false,
            metrics: Metrics::Unchecked,
        }
    }
}

impl Setting {
    pub fn of_group(members: &'static [Member], drivers: Drivers) -> Self {
        Self {
            group: Some(Group { members, drivers }),
            ..Self::plain(Traffic::Marker)
        }
    }

    /// The setting of each Rollout in the run.
    pub(crate) fn rollouts(self) -> Vec<Self> {
        let Some(group) = self.group else {
            return vec![self];
        };
        let of_member = |member: &Member| Self {
            name: member.name,
            mover: member.mover,
            replicas: Self::of(member.mover, member.traffic).replicas,
            traffic: member.traffic,
            steps: member.steps,
            timed: member.timed,
            broken: member.broken,
            unchanged: member.unchanged,
            metrics: member.metrics,
            ..self
        };
        group.members.iter().map(of_member).collect()
    }
}
