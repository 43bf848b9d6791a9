//! Which images and config may run without limit, and which were rolled back.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Cause, Promises, Verdict, excuses::Breach};
use crate::{
    api::{Outcome, Pace, Release, Revision, Stage, Status},
    model::{Kind, Object, json::*, marks},
    run::Run,
    schedule::Mover,
    world::{ADDED_FIELD, image},
};

pub fn colour(config: &Object) -> &str {
    text(&config["data"]["colour"])
}

/// With or without the field that admission may have added to its template since.
pub fn has_revision(owner: &Object, revision: Option<&Revision>) -> bool {
    if revision == Some(owner.revision()) {
        return true;
    }
    if at(owner, &ADDED_FIELD).is_null() {
        return false;
    }
    let mut original = Value::clone(owner);
    remove(&mut original, &ADDED_FIELD);
    revision == Some(Object::new(owner.kind(), original).revision())
}

#[derive(Default)]
pub struct Versions {
    /// Images and colours that have passed every gate, or that Kubernetes was free to roll out.
    released: BTreeSet<String>,
    rolled_back: BTreeSet<String>,
}

impl Versions {
    pub fn is_released(&self, version: &str) -> bool {
        self.released.contains(version)
    }

    pub fn is_rolled_back(&self, version: &str) -> bool {
        self.rolled_back.contains(version)
    }

    /// Nothing holds the workload's template and config back.
    pub fn ship_live(&mut self, run: &Run) {
        if let Some(workload) = run.workload() {
            self.rolled_back.remove(image(&workload));
            self.released.insert(image(&workload).to_owned());
        }
        self.release_config(run);
    }

    pub fn release_config(&mut self, run: &Run) {
        let config = run.get(Kind::CONFIG_MAP);
        self.released
            .extend(config.map(|it| colour(&it).to_owned()));
    }
}

fn is_rolled_back(status: &Status, release: &Release) -> bool {
    let request = status.requests.rollback.as_ref();
    request.is_some_and(|it| it.revision == release.revision)
        || release
            .ending
            .as_ref()
            .is_some_and(|it| it.outcome == Outcome::RolledBack)
}

impl Promises {
    /// Whether a change that the user applies now has to wait for a release.
    pub fn is_held(&self, run: &Run) -> bool {
        let label = if self.setting.mover.has_primary() {
            marks::SIZE
        } else {
            marks::HELD_BY
        };
        self.status().is_some_and(|it| it.stable_revision.is_some())
            && run.workload().is_some_and(|it| it.label(label).is_some())
    }

    /// Forgets every other image, as its next release has to pass the gates again.
    fn keep_only(&mut self, run: &Run, stable: &str) {
        let is_config = |version: &str| !version.starts_with("app:");
        self.versions
            .released
            .retain(|version| version == stable || is_config(version));
        // The workload may have been made again since the driver read it.
        if !self.is_held(run) {
            self.versions.ship_live(run);
        }
    }

    /// After every event.
    pub(super) fn follow_template(&mut self, run: &Run) {
        if self.excuses.cover(&Breach::Bypass) && !self.is_held(run) {
            self.versions.ship_live(run);
        }
        if self.versions.rolled_back.is_empty() {
            return;
        }
        // Once the old pods are gone, a rollback is a release of the old template, and a newer
        // template takes its place as it would that of any release.
        let (Some(record), Some(workload)) = (self.record.clone(), run.workload()) else {
            return;
        };
        if let Some(release) = &record.status.release
            && (release.stage == Stage::Retire || release.pace == Pace::Recall)
            && ![&release.images, &release.from_images].contains(&&image(&workload).to_owned())
        {
            let stable = if release.stage == Stage::Retire {
                &release.images
            } else {
                &release.from_images
            };
            self.versions.rolled_back.remove(stable);
        }
    }

    /// P2 and P6, as the record changes from `old` to `new`.
    pub(super) fn check_versions(&mut self, run: &Run, old: &Status, new: &Status) -> Verdict {
        let last = new.history.last();
        if old.stable_revision.is_some() && new.stable_revision.is_none() && new.binding.is_some() {
            // A leak that reaches every pod cannot be told from a rollout.
            let live = run.workload();
            let has_leaked = self.excuses.cover(&Breach::ExtraPods)
                && run
                    .world
                    .store
                    .borrow()
                    .all(Kind::POD)
                    .all(|pod| Some(image(pod)) == live.as_ref().map(image));
            require!(
                self.excuses.cover(&Breach::Bypass) || has_leaked,
                "P2: the record says Bypassed, and nobody let it roll"
            );
            self.versions.ship_live(run);
        }
        if let Some((past, ended)) = last.zip(old.release.as_ref())
            && past.number == ended.number
        {
            match past.outcome {
                Outcome::Completed => self.keep_only(run, &past.images),
                Outcome::Superseded
                    if ended.replacing_all_pods && self.setting.mover == Mover::StatefulSet =>
                {
                    self.excuse(run, Cause::SupersededWhenFull(past.images.clone()));
                }
                _ => {}
            }
        }
        let Some(release) = &new.release else {
            return Ok(());
        };
        let (image, stable) = (&release.images, &release.from_images);
        let before = old
            .release
            .as_ref()
            .filter(|it| it.number == release.number);
        if before.is_none() {
            require!(
                self.versions.is_released(stable),
                "P6: {stable:?} counts as stable, and was never released"
            );
            self.keep_only(run, stable);
            let versions = &mut self.versions;
            if !new.rejected.contains(&release.revision) {
                versions.rolled_back.remove(image);
            }
            if release.pace != Pace::Recall {
                versions.rolled_back.remove(stable);
            }
        }
        let versions = &mut self.versions;
        if release.stage == Stage::Commit && before.is_none_or(|it| it.stage < Stage::Commit) {
            require!(
                self.limits.of(release).weight == 100,
                "P6: {image} was committed before its last gate"
            );
            versions.released.insert(image.clone());
            versions.release_config(run);
        }
        let is_new = !before.is_some_and(|before| is_rolled_back(old, before));
        if is_new && is_rolled_back(new, release) && image != stable {
            versions.rolled_back.remove(stable);
            versions.rolled_back.insert(image.clone());
        }
        Ok(())
    }
}
