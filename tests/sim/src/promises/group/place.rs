//! How far a member is, by its record and its pods. It takes nothing from the engine's own notes
//! on the group, which are what is being checked.

use crate::{
    api::{Outcome, Pace, Record, Release, Stage},
    model::{Kind, Object, Pod, marks},
    run::Run,
    schedule::Mover,
    world::image,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// The gate of this step. 0 is the start.
    Step(usize),
    LastStep,
    /// Its new pods could take all traffic.
    Ready,
    Committed,
    HandedOver,
}

/// A member's change, held or in flight.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub image: String,
    pub reached: Mark,
}

/// The release in flight, unless it is being taken down or is itself the way back.
pub fn advancing(record: &Record) -> Option<&Release> {
    let release = record.status.advancing()?;
    (release.pace != Pace::Recall).then_some(release)
}

fn new_pods(run: &Run, release: &Release) -> Vec<Object> {
    let mut pods = run.world.store.borrow().list(Kind::POD);
    pods.retain(|pod| image(pod) == release.images && pod.label(marks::PRIMARY).is_none());
    pods
}

/// The image of the template, if that waits for a release.
fn held_image(run: &Run, record: &Record) -> Option<String> {
    let (status, workload) = (&record.status, run.workload()?);
    status.stable_revision.as_ref()?;
    let live = image(&workload);
    let mut past = status.history.iter();
    let completed = past.rfind(|it| it.outcome == Outcome::Completed);
    let is_known = live == completed.map_or("app:v1", |it| &it.images)
        || status.release.as_ref().is_some_and(|it| it.images == live)
        || status.rejected.contains(workload.revision());
    (!is_known && !status.is_recalling()).then(|| live.to_owned())
}

/// The image of a change that the member is giving up, or has been asked to.
pub fn failing(run: &Run, record: &Record) -> Option<String> {
    let status = &record.status;
    let Some(release) = &status.release else {
        let is_dropped = status.requests.rollback.is_some() || record.is_leaving();
        return held_image(run, record).filter(|_| is_dropped);
    };
    let request = status.requests.rollback.as_ref();
    let outcome = release.ending.as_ref().map(|it| it.outcome);
    let fails = request.is_some_and(|it| it.revision == release.revision)
        || (record.is_leaving() && advancing(record).is_some_and(Release::is_before_commit))
        || matches!(outcome, Some(Outcome::RolledBack | Outcome::Cancelled));
    fails.then(|| release.images.clone())
}

/// Whether the Rollout is disabled, or has its first template. A fellow may go back for that before
/// the member does. It need not, as either can be undone before any driver has looked.
pub fn is_withdrawn(run: &Run, record: &Record) -> bool {
    record.spec.disabled || run.workload().is_some_and(|it| image(&it) == "app:v1")
}

impl Place {
    /// None for a member with no change to release. `before` is where it was last.
    pub fn of(run: &Run, record: &Record, before: Option<&Self>) -> Option<Self> {
        if failing(run, record).is_some() {
            return None;
        }
        let Some(release) = advancing(record) else {
            let image = held_image(run, record).filter(|_| !record.spec.disabled)?;
            let reached = Mark::Step(0);
            return Some(Self { image, reached });
        };
        let was_ready =
            before.is_some_and(|it| it.image == release.images && it.reached == Mark::Ready);
        let step = release.step.saturating_sub(release.gate.is_none().into());
        let reached = match release.stage {
            Stage::Steps if step < record.steps().len() => Mark::Step(step),
            Stage::Finish if was_ready || has_all_pods(run, release) => Mark::Ready,
            Stage::Steps | Stage::Finish => Mark::LastStep,
            Stage::Commit => Mark::Committed,
            Stage::Retire => Mark::HandedOver,
        };
        let image = release.images.clone();
        Some(Self { image, reached })
    }
}

fn has_all_pods(run: &Run, release: &Release) -> bool {
    let pods = new_pods(run, release);
    let ready = pods.iter().filter(|pod| Pod::new(pod).is_ready()).count() as u32;
    // The last new pod would end a steered Deployment's release, and comes after the commit point.
    ready + u32::from(run.schedule.setting.mover == Mover::Steering) >= release.replicas
}

/// How far every fellow must be for this member to be where it is.
pub fn presupposed(run: &Run, record: &Record, release: &Release) -> Mark {
    match release.stage {
        Stage::Commit | Stage::Retire => Mark::Ready,
        _ if record.steps().is_empty() && new_pods(run, release).is_empty() => Mark::Step(0),
        _ if record.steps().is_empty() => Mark::LastStep,
        Stage::Finish => Mark::LastStep,
        Stage::Steps => Mark::Step(release.passed.last().map_or(0, |it| it.step)),
    }
}
