//! Outages that show in the pods alone, with no Service to look at.

use super::{Outage, Outlook, Serving};
use crate::{
    api::Time,
    model::{Object, Pod},
};

/// The fields of a pod template that decide which nodes run it.
const SCHEDULING: [&str; 4] = ["nodeSelector", "affinity", "tolerations", "nodeName"];

impl Serving<'_> {
    /// No hold covers where a DaemonSet runs. Its controller goes by the live template, and takes
    /// pods off every node that this does not select.
    pub(super) fn on_no_node(&self, workload: &Object) -> Option<Outage> {
        if !self.record.workload().has_one_pod_per_node() {
            return None;
        }
        if !workload.is_observed() {
            let message = format!("{workload} has no pods, and its last change is yet to be seen");
            return Some(Outage::new(Outlook::MayPass, message));
        }
        let stable = self.stable_template().filter(|_| self.is_changed())?;
        let live = workload.template();
        let field = SCHEDULING
            .into_iter()
            .find(|field| stable["spec"][field] != live["spec"][field])?;
        let message = format!(
            "{workload} has no pods: its new {field} fits no node, and Kubernetes acts on that \
             at once, held or not; `kubectl rollouts rollback {}` puts the stable template back",
            self.record.name
        );
        Some(Outage::new(Outlook::NeedsPerson, message))
    }

    pub(super) fn without_ready_pod(&self, workload: &Object, now: Time) -> Option<Outage> {
        let inventory = self.inventory();
        let pods: Vec<Pod> = inventory.all_pods().copied().collect();
        let has_ready_pod = if pods.is_empty() {
            // A list does not read the pods of a workload at rest.
            let serving = inventory.serving.unwrap_or(workload);
            self.record.status.release.is_none() && serving.pod_counts().ready > 0
        } else {
            pods.iter().any(|pod| pod.is_ready())
        };
        if has_ready_pod {
            return None;
        }
        let (outlook, why) = self.why_none_is_ready(&pods, now);
        let message = format!("{workload} has no ready pod: {why}");
        Some(Outage::new(outlook, message))
    }

    /// In the kubelet's or the API server's words, where they have any.
    pub(super) fn why_none_is_ready(&self, pods: &[Pod], now: Time) -> (Outlook, String) {
        let live = || pods.iter().copied().filter(|pod| !pod.is_terminating());
        if live().next().is_none() {
            return self.why_there_is_none(now);
        }
        let failure = |pod: Pod| Some(format!("{}: {}", *pod, pod.failure(now)?));
        let failures: Vec<String> = live().filter_map(failure).collect();
        let outlook = if failures.len() == live().count() {
            Outlook::NeedsPerson
        } else {
            Outlook::MayPass
        };
        let explain = |pod: Pod| Some(format!("{}: {}", *pod, pod.explain()?));
        let why = failures
            .into_iter()
            .chain(live().filter_map(explain))
            .next();
        let starting = || "the pods are starting, or fail their readiness probe".to_owned();
        (outlook, why.unwrap_or_else(starting))
    }

    fn why_there_is_none(&self, now: Time) -> (Outlook, String) {
        let inventory = self.inventory();
        let evicted = |pod: Pod| Some(format!("{}: {}", *pod, pod.failure(now)?));
        let ended = || self.snapshot.pods().filter(|pod| pod.has_ended());
        if let Some(why) = (inventory.stable.refusal.clone()).or_else(|| ended().find_map(evicted))
        {
            return (Outlook::MayPass, why);
        }
        if inventory.stable_is_lost {
            let why = "the stable pods are gone, and so is their template";
            return (Outlook::NeedsPerson, why.to_owned());
        }
        // Where pods are replaced one by one, the size is only how many there are.
        let is_counted_only = inventory.replaces_pods && !self.record.workload().is_deployment();
        let is_observed = inventory.workload.is_some_and(Object::is_observed);
        if inventory.stable.size > 0 || is_counted_only || !is_observed {
            return (Outlook::MayPass, "there is none yet".to_owned());
        }
        let why = "what ran the stable pods was deleted or scaled away";
        (Outlook::NeedsDriver, why.to_owned())
    }
}
