//! A bake for pods that have all traffic with no release in flight: they ran before the wave came,
//! or no route could keep the old pods idle. Only a release has checks, so only pod health counts.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::survey::{self, Surveyed};
use crate::{
    api::{Record, Span, Spec},
    cli::failure::{Exit, Failure},
    cluster::{Api, Cluster},
    engine::movers,
    text,
};

const INTERVAL: Duration = Duration::from_secs(3);

/// Ends once every workload has been seen to serve for `bake`, and at least once.
pub async fn bake(cluster: &Cluster, workloads: &[&Surveyed], bake: Span) -> Result<(), Failure> {
    let baking = workloads.iter().map(|it| bake_one(cluster, it, bake.0));
    try_join_all(baking).await.map(drop)
}

async fn bake_one(cluster: &Cluster, surveyed: &Surveyed, bake: Duration) -> Result<(), Failure> {
    let record = record_to_look_with(cluster, surveyed);
    let (mut baked, mut last_good) = (Duration::ZERO, Instant::now());
    loop {
        let trouble = trouble(cluster, &record, surveyed).await?;
        let (workload, deadline) = (&surveyed.workload, record.spec.progress_deadline.0);
        match trouble {
            None if baked >= bake => return Ok(()),
            None => last_good = Instant::now(),
            Some(why) if last_good.elapsed() > deadline => {
                let waited = text::span(deadline);
                let message = format!("{workload} has not served well for {waited}: {why}");
                return Err(Failure::new(Exit::NeedsPerson, message));
            }
            Some(_) => {
                sleep(INTERVAL).await;
                continue;
            }
        }
        // By slices, so that time in which this process was frozen does not count.
        let slice = INTERVAL.min(bake - baked);
        sleep(slice).await;
        baked += slice;
    }
}

/// The workload's Rollout, or one that is never stored.
fn record_to_look_with(cluster: &Cluster, surveyed: &Surveyed) -> Record {
    let own = surveyed.record.clone();
    if let Some(record) = own.filter(|it| it.status.stable_revision.is_some()) {
        return record;
    }
    let spec = Spec::new(surveyed.workload.clone(), Vec::new());
    let mut record = Record::new(&cluster.namespace, &surveyed.workload.name, spec);
    record.status.binding = Some(movers::binding(&record.spec, &surveyed.object));
    record.status.stable_revision = Some(surveyed.object.revision().clone());
    record
}

/// Why this moment does not count, if it does not. It fails for what will not pass.
async fn trouble(
    cluster: &Cluster,
    record: &Record,
    surveyed: &Surveyed,
) -> Result<Option<String>, Failure> {
    let (seen, workload) = (survey::look(cluster, record).await?, &surveyed.workload);
    if let Some(why) = seen.unreadable().next() {
        return Err(Failure::error(why));
    }
    if seen.workload().map(|it| it.revision()) != Some(surveyed.object.revision()) {
        let message = format!("{workload} was changed or deleted during the bake");
        return Err(Failure::new(Exit::Superseded, message));
    }
    let (observed, now) = (seen.observe(), cluster.now().wall);
    for pod in observed.inventory().all_pods() {
        if let Some(why) = pod.failure(now) {
            let message = format!("{workload} failed its bake: pod {} {why}", pod.name());
            return Err(Failure::new(Exit::NeedsPerson, message));
        }
    }
    let mut pods = observed.inventory().all_pods();
    let troubled = pods.find(|pod| !pod.is_terminating() && pod.has_own_problem());
    let problem = troubled.map(|pod| {
        let problem = pod.problem().unwrap_or_default();
        format!("pod {} is in {problem}", pod.name())
    });
    let outage = observed.outage(now).map(|it| it.message);
    Ok(outage.or(problem).or_else(|| observed.stray_pods()))
}
