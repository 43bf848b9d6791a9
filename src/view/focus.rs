//! Which Rollouts of a fleet the user has asked to see.

use std::collections::BTreeSet;

use crate::{
    api::WorkloadRef,
    driver::fleet::{Fleet, Key, Member},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Focus {
    #[default]
    All,
    Rollout(String),
    Workload(WorkloadRef),
    Group(String),
}

impl Focus {
    /// Whether it names this member. The fellows of a Rollout are shown with it, but not named.
    pub fn names(&self, key: &Key, member: &Member) -> bool {
        match self {
            Self::All => true,
            Self::Rollout(name) => key.name == *name,
            Self::Workload(workload) => {
                let record = member.record();
                record.is_some_and(|it| it.workload().is_same(workload))
            }
            Self::Group(name) => member.group() == Some(name),
        }
    }

    /// The members that it names, and the others of their groups. The fleet is of one namespace.
    pub fn with_fellows(&self, fleet: &Fleet) -> BTreeSet<Key> {
        let members = || fleet.members.iter();
        let named = members().filter(|(key, member)| self.names(key, member));
        let groups: BTreeSet<&str> = named.filter_map(|(_, member)| member.group()).collect();
        let is_fellow = |member: &Member| member.group().is_some_and(|it| groups.contains(it));
        members()
            .filter(|(key, member)| self.names(key, member) || is_fellow(member))
            .map(|(key, _)| key.clone())
            .collect()
    }
}
