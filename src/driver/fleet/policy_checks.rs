//! Notices when the admission policy behind `hold: OnChange` goes or comes back. Nothing that we may
//! watch shows that, so it is asked at intervals.

use std::{collections::BTreeMap, time::Duration};

use tokio::{task::JoinSet, time::Instant};

use crate::{
    api::Record,
    cluster::{Cluster, hold_policy},
};

const INTERVAL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct PolicyChecks {
    /// None while no Rollout relies on the policy.
    next: Option<Instant>,
    round: JoinSet<()>,
}

impl PolicyChecks {
    /// With no round planned, one is due as soon as there is something to ask about.
    pub fn is_due(&self, has_question: impl FnOnce() -> bool) -> bool {
        self.next
            .map_or_else(has_question, |next| next <= Instant::now())
    }

    /// Returns when the next round is due. It is safe to cancel.
    pub async fn due(&self) {
        match self.next {
            Some(next) => tokio::time::sleep_until(next).await,
            None => std::future::pending().await,
        }
    }

    /// Starts a round, unless the last one is still running. Each record comes with the answer that
    /// its workload has.
    pub fn start(&mut self, cluster: &Cluster, records: Vec<(Record, bool)>) {
        self.next = (!records.is_empty()).then(|| Instant::now() + INTERVAL);
        while self.round.try_join_next().is_some() {}
        if self.round.is_empty() && !records.is_empty() {
            self.round.spawn_local(recheck(cluster.clone(), records));
        }
    }
}

/// The policy is bound to whole namespaces, so one question does for all that agree with it.
async fn recheck(cluster: Cluster, records: Vec<(Record, bool)>) {
    let mut answers: BTreeMap<&str, bool> = BTreeMap::new();
    for (record, last) in &records {
        if answers.get(&*record.namespace) != Some(last)
            && let Some(answer) = hold_policy::recheck(&cluster, record).await
        {
            answers.insert(&record.namespace, answer);
        }
    }
}
