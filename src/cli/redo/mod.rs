//! `undo`, `retry` and `restart`: each gives the workload a template, and releases it.
//!
//! The command writes the template itself, with the user's rights. If the template went through the
//! record, anyone who may write a record could have a driver start pods with the driver's rights.

pub mod last_release;
mod restart;
mod retry;
mod undo;

pub use restart::Restart;
pub use retry::Retry;
pub use undo::Undo;

use serde_json::Value;

use super::{
    action,
    failure::Failure,
    follow::{DriveFlags, Follower, aim},
    names::{Name, Names},
    target::Target,
    verdict::{Aim, Until},
};
use crate::{
    api::{Record, Revision},
    cluster::{Api, Cluster, Fault},
    driver::Driver,
    engine::{self, Seen, movers::Hold},
    model::{Kind, Object, Snapshot, template},
    preflight,
    tui::{Redo, RedoKind},
};

const MAX_ATTEMPTS: usize = 20;

pub fn workload(seen: &Seen) -> Result<&Object, Failure> {
    let unreadable = seen.snapshot.unreadable.first().map(|(_, why)| why.clone());
    seen.workload().ok_or_else(|| {
        Failure::error(
            unreadable.unwrap_or_else(|| format!("{} does not exist", seen.record.workload())),
        )
    })
}

impl Follower {
    async fn revision_of(&self, seen: &Seen, template: &Value) -> Result<Revision, Failure> {
        let record = &seen.record;
        let needs = |_: &Snapshot| engine::config_needs(record, template);
        let cluster = &self.session.driver.cluster;
        let config = cluster.gather(&record.namespace, needs).await?;
        // A template whose hash has drifted is known by the ReplicaSet that has it.
        let sets = seen.snapshot.all(Kind::REPLICA_SET).cloned();
        Ok(engine::revision(record, &config.with(sets), template))
    }

    /// Reads live, once no rollback is under way. Until it is over, the revision is not listed as
    /// rejected, and the template may yet be restored.
    async fn refresh_after_rollback(&mut self) -> Result<Seen, Failure> {
        let seen = self.refresh().await?;
        match &seen.record.status.release {
            Some(release) if release.ending.is_some() => {
                self.until(&aim(&seen, &release.revision, Until::RolledBack))
                    .await?;
                self.refresh().await
            }
            _ => Ok(seen),
        }
    }

    /// Writes the template that `make` returns. The write is conditional on a version of the
    /// workload that is held, or else holds it, so Kubernetes cannot roll it out by itself.
    pub async fn set_template(
        &mut self,
        make: impl Fn(&Seen) -> Result<Value, Failure>,
    ) -> Result<Revision, Failure> {
        for _ in 0..MAX_ATTEMPTS {
            let seen = self.refresh().await?;
            let record = &seen.record;
            let workload = workload(&seen)?;
            if record.spec.disabled || record.is_leaving() {
                return Err(Failure::error(format!(
                    "Rollout {:?} is disabled or being deleted",
                    record.name
                )));
            }
            let hold = seen.observe().inventory().hold;
            if hold == Hold::Absent || record.status.stable_revision.is_none() {
                self.until(&Aim::Held).await?;
                continue;
            }
            let Some(mut write) = template::replace(workload, &make(&seen)?) else {
                return Ok(workload.revision().clone());
            };
            // The admission policy leaves our own writes alone.
            if hold == Hold::ByPolicy
                && let Some(holding) = seen.observe().mover().hold()
            {
                write = write.and(&holding);
            }
            match self
                .session
                .driver
                .cluster
                .write(&record.namespace, &write)
                .await
            {
                Ok(written) => {
                    // The new template may name other ConfigMaps and Secrets, and in the Primary
                    // style those are part of its revision. Do not take that from a later read of
                    // the workload: by then a driver may have rolled it back.
                    let revision = self.revision_of(&seen, written.template()).await?;
                    let snapshot = seen.snapshot.clone().with([written]);
                    self.session.prime(Seen::new(seen.record, snapshot));
                    self.refresh().await?;
                    return Ok(revision);
                }
                Err(error) if error.fault == Fault::Conflict => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Failure::error(
            "the workload keeps changing, so its template was not written",
        ))
    }
}

/// What is left of the preflight while a release is in flight. A template from someone who cannot
/// move traffic would end that release, and then get nowhere.
pub async fn require_rights(cluster: &Cluster, record: &Record) -> Result<(), Failure> {
    let missing = preflight::missing_rights(cluster, record).await?;
    let refusal = preflight::rights::refusal(&record.namespace, &missing);
    refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
}

fn require_no_release(seen: &Seen) -> Result<(), Failure> {
    let name = &seen.record.name;
    match seen.record.status.advancing() {
        Some(release) => Err(Failure::error(format!(
            "a release of {} is in flight",
            release.title()
        ))
        .hint(format!("`kubectl rollouts rollback {name}` ends it."))),
        None => Ok(()),
    }
}

fn template_of(seen: &Seen, revision: &Revision) -> Result<Value, Failure> {
    let observed = seen.observe();
    let mover = observed.mover();
    mover.template(revision).ok_or_else(|| {
        let known: Vec<String> = mover
            .past_revisions()
            .iter()
            .map(ToString::to_string)
            .collect();
        Failure::error(format!(
            "the cluster has no template of revision {revision}"
        ))
        .hint(format!(
            "It has {}. For any other, apply its manifest.",
            known.join(", ")
        ))
    })
}

/// Writes the template and records the request. The dashboard drives the release.
pub async fn for_dashboard(
    driver: &Driver,
    redo: &Redo,
    why: Option<String>,
) -> Result<(), Failure> {
    // The name in an entry of the history may by now be that of another workload's Rollout.
    let target = match &redo.workload {
        Some(workload) => Target::Workload(workload.clone()),
        None => Target::Rollout(redo.key.rollout.name.clone()),
    };
    let record = target.find(&driver.cluster).await?;
    if let Some(other) = record
        .as_ref()
        .filter(|it| it.name != redo.key.rollout.name)
    {
        let message = format!("its workload now has the Rollout {:?}", other.name);
        return Err(Failure::error(message));
    }
    let names = Names::from(Name::One(target.clone()));
    let drive = DriveFlags {
        revision: Some(redo.seen.0.clone()),
        reason: why,
        no_wait: true,
        ..DriveFlags::default()
    };
    match (&redo.kind, record) {
        (RedoKind::Undo { to, full }, record) => {
            let undo = Undo {
                names,
                to_revision: Some(to.0.clone()),
                full: *full,
                drive,
            };
            undo.run_on(driver, &target, record).await
        }
        (_, None) => Err(Failure::error(
            "its Rollout is gone; `start` releases it again",
        )),
        (RedoKind::Retry, Some(record)) => {
            let retry = Retry { names, drive };
            action::run_on(&retry, &retry.names, driver, vec![record.into()]).await
        }
        (RedoKind::Restart, Some(record)) => {
            let restart = Restart { names, drive };
            action::run_on(&restart, &restart.names, driver, vec![record.into()]).await
        }
    }
}
