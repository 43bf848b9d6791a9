//! What people do to a group as a whole, and what can hide its members from each other.

use std::{rc::Rc, time::Duration};

use serde_json::json;

use super::new_image;
use crate::{
    api::Phase,
    clock::{ms, secs},
    namespace::Namespace,
    run::Run,
    schedule::DEADLINE,
};

/// Waiting for a fellow must not use up a member's own deadline.
const OUT_OF_SIGHT: Duration = DEADLINE.saturating_add(secs(20));

impl Namespace {
    /// One upgrade changes the members, once all are held and at rest.
    pub async fn upgrade(self: Rc<Self>) {
        let is_at_rest = |member: &Rc<Run>| {
            let record = member.record();
            record.is_some_and(|it| it.status.phase == Phase::Healthy && it.status.driver.is_none())
        };
        let first = &self.members[0];
        while !self.members.iter().all(is_at_rest) {
            first.world.clock.sleep(ms(500)).await;
        }
        first.shared.counts_points.set(true);
        for member in &self.members {
            let setting = &member.schedule.setting;
            if setting.unchanged {
                self.promises.borrow_mut().leave_alone(member);
            } else {
                member.set_image(new_image(setting));
            }
        }
    }
}

impl Run {
    /// False if the user has passed this gate by approving a fellow.
    pub(super) fn needs_approval(&self, visit: u64) -> bool {
        let namespace = self.namespace.upgrade();
        namespace.is_none_or(|it| !it.promises.borrow().is_approved(self, visit))
    }

    pub(super) fn roll_back_group(&self) {
        let Some(namespace) = self.namespace.upgrade() else {
            return;
        };
        for member in &namespace.members {
            let member = member.clone();
            let rollback = async move { member.roll_back(false).await };
            self.world.clock.spawn(rollback);
        }
    }

    /// The stored record stays whole, for the promises to be checked by. Drivers get a damaged one.
    pub(super) async fn damage_record(&self) {
        let Some(namespace) = self.namespace.upgrade() else {
            return;
        };
        let until = self.now() + OUT_OF_SIGHT;
        self.damaged_until.set(until);
        self.promises().cut_off(self, until + secs(2));
        namespace.promises.borrow_mut().hide(self, until);
        self.touch_record("damaged");
        self.world.clock.sleep(OUT_OF_SIGHT).await;
        self.touch_record("repaired");
    }

    pub(super) async fn fail_lists(&self) {
        let Some(namespace) = self.namespace.upgrade() else {
            return;
        };
        let until = self.now() + OUT_OF_SIGHT;
        namespace.unlisted_until.set(until);
        for member in &namespace.members {
            namespace.promises.borrow_mut().hide(member, until);
        }
        self.world.clock.sleep(OUT_OF_SIGHT).await;
    }

    /// Gives the record a new version, which wakes its watchers and fails the writes under way.
    fn touch_record(&self, note: &str) {
        self.note(|| format!("the record is {note}"));
        let patch = json!({"metadata": {"annotations": {"example.com/note": note}}});
        let mut store = self.world.store.borrow_mut();
        let record = store.read(&self.schedule.setting.record_query()).pop();
        if let Some(record) = record {
            store.patch(record.kind(), record.name(), &patch);
        }
    }
}
