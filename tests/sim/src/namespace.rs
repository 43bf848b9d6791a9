//! The namespace that the members of a group share.
//!
//! Each member is a [`Run`] with a [`World`] of its own, so that its promises are checked exactly as
//! if it were alone. A driver reads the objects of all worlds as one namespace. Leases belong to no
//! member, and are kept in the first world.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use futures::future;

use crate::{
    flaws::Flaw,
    model::{Kind, Object, Query, Write, json::set},
    promises::GroupPromises,
    run::Run,
    world::World,
};

pub struct Namespace {
    pub members: Vec<Rc<Run>>,
    pub promises: RefCell<GroupPromises>,
    /// Until when a list of the records fails. Each can still be read by its name.
    pub unlisted_until: Cell<Duration>,
}

impl Namespace {
    pub fn new(members: Vec<Rc<Run>>) -> Self {
        Self {
            promises: RefCell::new(GroupPromises::new(members.len())),
            members,
            unlisted_until: Cell::default(),
        }
    }

    pub fn member(&self, name: &str) -> &Rc<Run> {
        let member = self.members.iter().find(|it| it.name() == name);
        member.expect("a member of the group")
    }

    /// The member that has the object, if there is one.
    pub fn owner(&self, write: &Write) -> Option<&Rc<Run>> {
        self.members.iter().find(|member| {
            let store = member.world.store.borrow();
            store.get(write.kind, &write.name).is_some()
        })
    }
}

impl Run {
    /// The world that has the Leases, and that numbers the processes.
    pub fn common_world(&self) -> Rc<World> {
        match self.namespace.upgrade() {
            Some(namespace) => namespace.members[0].world.clone(),
            None => self.world.clone(),
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged_until.get() > self.now()
    }

    pub fn cannot_list(&self, query: &Query) -> bool {
        self.namespace.upgrade().is_some_and(|namespace| {
            namespace.unlisted_until.get() > self.now()
                && *query == self.schedule.setting.backend().query_all(None)
        })
    }

    /// What a process that works on this Rollout gets for a query.
    pub fn read(&self, query: &Query) -> Vec<Object> {
        let Some(namespace) = self.namespace.upgrade() else {
            return self.world.store.borrow().read(query);
        };
        let mut all = Vec::new();
        for member in &namespace.members {
            let is_fellow = member.name() != self.name();
            if is_fellow && query.kind != Kind::LEASE && self.has_flaw(Flaw::IgnoresFellows) {
                continue;
            }
            let setting = &member.schedule.setting;
            for object in member.world.store.borrow().read(query) {
                all.push(if !setting.holds_record(object.kind(), object.name()) {
                    object
                } else if member.is_damaged() {
                    with_status(&object, "{\"binding\": ")
                } else if is_fellow {
                    self.misread_fellow(object)
                } else {
                    object
                });
            }
        }
        all
    }
}

/// `record` is as a driver receives it, in either store.
pub fn with_status(record: &Object, status: &str) -> Object {
    let mut value = serde_json::Value::clone(record);
    set(&mut value, &["data", "status"], status);
    Object::new(record.kind(), value)
}

/// A driver's watches of what its Rollout's fellows have. With no fellows it never wakes.
pub struct FellowWatches {
    watches: Vec<Watch>,
    /// The Leases come last.
    kinds: [Kind; 5],
}

struct Watch {
    world: Rc<World>,
    watcher: usize,
    since: u64,
}

impl FellowWatches {
    pub fn open(run: &Run) -> Self {
        let namespace = run.namespace.upgrade();
        let members = namespace.iter().flat_map(|it| &it.members);
        let open = |fellow: &Rc<Run>| Watch {
            world: fellow.world.clone(),
            watcher: fellow.world.new_watcher(),
            since: 0,
        };
        let fellows = members.filter(|member| member.name() != run.name());
        Self {
            watches: fellows.map(open).collect(),
            kinds: [
                run.schedule.setting.record_kind(),
                Kind::DEPLOYMENT,
                Kind::STATEFUL_SET,
                Kind::DAEMON_SET,
                Kind::LEASE,
            ],
        }
    }

    /// Only what changes from now on wakes the driver.
    pub fn catch_up(&mut self) {
        for watch in &mut self.watches {
            watch.since = watch.world.store.borrow().version(&self.kinds);
        }
    }

    /// A driver watches Leases only while it follows another.
    pub async fn changed(&self, own_lease: bool) {
        if self.watches.is_empty() {
            return future::pending().await;
        }
        let kinds = &self.kinds[..self.kinds.len() - usize::from(own_lease)];
        let watches = self.watches.iter();
        let changes = watches.map(|it| Box::pin(it.world.changed(it.watcher, kinds, it.since)));
        future::select_all(changes).await;
    }
}
