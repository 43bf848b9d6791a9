//! A person who keeps a release at a weight of their own.

use std::rc::Rc;

use super::A_WHILE;
use crate::{
    api::{Percent, Reason},
    clock::secs,
    engine::requests::{
        Command,
        weights::{self, Change},
    },
    run::Run,
};

impl Run {
    /// If the release never gets there, the run never ends.
    pub(super) async fn keep_at_weight(self: &Rc<Self>, weight: u8) {
        let Some(record) = self.record() else { return };
        let Some(release) = record.status.advancing() else {
            return;
        };
        let weight = Percent::share(weight.into(), 100);
        self.promises().set_weight(release, weight);
        let (revision, change) = (release.revision.clone(), Change::Set(weight));
        self.ask(&Command::Weight { revision, change }).await;
        self.continue_once_held().await;
        self.promises().let_go_of_weight(release, weight);
    }

    pub(super) async fn step_back(self: &Rc<Self>) {
        let Some(record) = self.record() else { return };
        let Some(release) = record.status.advancing() else {
            return;
        };
        // A smaller step stops some of the pods behind the canary Service.
        self.drain_pods();
        let change = Change::BackTo(weights::previous_step(release));
        let revision = release.revision.clone();
        self.ask(&Command::Weight { revision, change }).await;
        self.continue_once_held().await;
    }

    async fn continue_once_held(self: &Rc<Self>) {
        while let Some(record) = self.record()
            && let Some(release) = record.status.advancing()
            && release.held_weight.is_some()
        {
            if record.status.reason == Reason::WeightHeld {
                self.world.clock.sleep(A_WHILE).await;
                self.spawn_ask(Command::Continue);
            }
            self.world.clock.sleep(secs(5)).await;
        }
    }
}
