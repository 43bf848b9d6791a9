//! Updates the plan of a Rollout that `start` made, once the command has run.

use super::{
    flags::{self, Flags},
    member::{MAX_ATTEMPTS, Member},
};
use crate::{
    api::{Record, Style},
    cli::{failure::Failure, output::say, redo, target::Target, verdict::Aim},
    cluster::{Cluster, Fault, store},
    driver::protocol::Role,
};

impl Member {
    /// Gives a Rollout that `start` made the plan of the flags, and the routes as they are now: the
    /// command may have added or removed one.
    pub async fn replan(&mut self, flags: &Flags) -> Result<(), Failure> {
        if !self.is_one_off() || !(self.is_new || flags.has_plan()) {
            return Ok(());
        }
        let cluster = self.follower.session.driver.cluster.clone();
        let seen = self.follower.refresh().await?;
        let (old, target) = (&seen.record, Target::Workload(self.workload.clone()));
        let mut new = old.clone();
        new.spec.steps = Some(flags.steps(&self.workload));
        // A Service that we have narrowed would not be found.
        if old.status.release.is_none() && old.style() != Style::Primary {
            let workload = redo::workload(&seen)?;
            let (fresh, warnings) = flags.one_off(&cluster, &target, workload).await?;
            for warning in warnings {
                say(&format!("warning: {warning}"));
            }
            if fresh.style() == old.style() {
                new.spec.traffic = fresh.spec.traffic;
            }
        }
        if new != *old {
            save_plan(&cluster, new).await?;
            self.follower.session.set_role(Role::Drive);
            self.follower.until(&Aim::Quiet).await?;
        }
        for line in flags::describe(&self.follower.seen()?.record) {
            say(&format!("{}{line}", self.follower.prefix));
        }
        Ok(())
    }
}

/// Stores the steps and the traffic of `planned`, whatever a driver has written since it was read.
async fn save_plan(cluster: &Cluster, planned: Record) -> Result<(), Failure> {
    for _ in 0..MAX_ATTEMPTS {
        let old = Target::Rollout(planned.name.clone())
            .record(cluster)
            .await?;
        let mut new = old.clone();
        new.spec.steps.clone_from(&planned.spec.steps);
        new.spec.traffic.clone_from(&planned.spec.traffic);
        match store::save(cluster, Some(&old), &new).await {
            Err(error) if error.fault == Fault::Conflict => {}
            saved => return Ok(saved.map(drop)?),
        }
    }
    Err(Failure::error("its Rollout keeps changing"))
}
