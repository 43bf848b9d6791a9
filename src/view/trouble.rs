//! What is wrong now, whatever the record says. The record is only as new as its last driver.

use super::*;
use crate::{
    api::{Cause, Percent, Record, Release},
    engine::{
        Observed,
        movers::Hold,
        network::Network,
        routers::Acceptance,
        serving::{Outage, Outlook},
    },
    model::Pod,
};

impl View {
    pub(super) fn add_trouble(
        &mut self,
        record: &Record,
        observed: &Observed,
        network: Option<&Network>,
        now: Time,
    ) {
        let outage = observed.serving(network).outage(now);
        if outage.is_none() && self.reason == Reason::NotServing && self.driver.is_none() {
            self.explain_by(
                self.phase,
                Cause::new(Reason::NotServing, "it serves again"),
            );
        }
        let release = record.status.advancing();
        if let Some(release) = release.filter(|it| it.is_before_commit() && self.driver.is_none())
            && let Some((phase, cause)) = unnoticed(record, release, observed, network)
        {
            // A stop that a person has to end stays, as it is why nothing will be mended.
            let is_stopped = matches!(self.phase, Phase::Paused | Phase::Stalled);
            if phase == Phase::Stalled || !is_stopped {
                self.explain_by(phase, cause);
            }
        }
        if let Some(stray) = observed.stray_pods().filter(|_| self.driver.is_none()) {
            self.unattended = true;
            let message = format!("{stray}; `kubectl rollouts wait {}` mends that", self.name);
            self.explain_by(Phase::Stalled, Cause::new(Reason::StableNotReady, message));
        }
        if let Some(outage) = outage {
            self.add_outage(&outage, record.status.phase);
        }
    }

    fn add_outage(&mut self, outage: &Outage, stored: Phase) {
        self.outage = Some(clean(&outage.message));
        for route in self.routes.iter_mut().filter(|route| route.is_well()) {
            route.state = RouteState::NotServing;
            route.message = "leads to no ready pod".to_owned();
        }
        let looks_well = match self.phase {
            Phase::Healthy | Phase::RolledBack | Phase::WaitingForApproval => true,
            _ => matches!(
                self.reason,
                Reason::NotServing | Reason::TimedPause | Reason::ScaledToZero
            ),
        };
        if !looks_well {
            return;
        }
        let is_driven = self.driver.is_some();
        let phase = match outage.outlook {
            // The release is going on by itself.
            _ if is_driven && self.gate.as_ref().is_some_and(|it| it.until.is_some()) => self.phase,
            _ if is_driven && stored == Phase::Stalled => Phase::Stalled,
            Outlook::NeedsPerson => Phase::Stalled,
            Outlook::NeedsDriver if !is_driven => Phase::Stalled,
            Outlook::NeedsDriver | Outlook::MayPass => Phase::Progressing,
        };
        let mut cause = outage.cause();
        if outage.outlook == Outlook::NeedsDriver && !is_driven {
            self.unattended = true;
            cause.message += &format!("; `kubectl rollouts wait {}` mends that", self.name);
        }
        self.explain_by(phase, cause);
    }

    /// For a row whose pods and endpoints have yet to be read, and may turn out not to serve.
    pub(super) fn in_doubt(mut self) -> Self {
        if self.phase == Phase::Healthy {
            let cause = Cause::new(Reason::EndpointsPending, "reading its pods and endpoints");
            self.explain_by(Phase::Progressing, cause);
        }
        self
    }

    pub(super) fn explain_by(&mut self, phase: Phase, cause: Cause) {
        let prefix = if self.unattended { NOBODY } else { "" };
        self.phase = phase;
        self.reason = cause.reason;
        self.message = clean(&format!("{prefix}{}", cause.message));
    }
}

/// What has happened to a release that a driver would act on at once.
fn unnoticed(
    record: &Record,
    release: &Release,
    observed: &Observed,
    network: Option<&Network>,
) -> Option<(Phase, Cause)> {
    let inventory = observed.inventory();
    let (title, name) = (record.workload(), &record.name);
    if observed.unreadable().next().is_some() {
        return None;
    }
    let Some(workload) = inventory.workload else {
        let cause = Cause::new(Reason::WorkloadMissing, format!("{title} was deleted"));
        return Some((Phase::Stalled, cause));
    };
    if inventory.bypassed || inventory.hold == Hold::Absent {
        let (reason, what) = if inventory.bypassed {
            (Reason::Bypassed, "has taken it past the gates")
        } else {
            (Reason::HoldLifted, "rolls it out with no gate")
        };
        let message = format!(
            "the hold on {title} was lifted by {}, and Kubernetes {what}; \
             `kubectl rollouts rollback {name}` goes back",
            workload.hold_lifter()
        );
        return Some((Phase::Stalled, Cause::new(reason, message)));
    }
    // Between gates, pods and weights are expected to be short of the step's.
    release.gate.as_ref()?;
    let cause = network
        .filter(|_| !release.replacing_all_pods)
        .and_then(|network| of_traffic(release, network))
        .or_else(|| of_batch(record, release, observed))
        .or_else(|| of_template(release, workload.revision()))?;
    Some((Phase::Progressing, cause))
}

fn of_traffic(release: &Release, network: &Network) -> Option<Cause> {
    let rejection = network.routers.iter().find_map(|router| {
        let Acceptance::Rejected { gateway, message } = router.acceptance() else {
            return None;
        };
        let message = format!("{gateway} rejects {}: {message}", router.title());
        Some(Cause::new(Reason::RouteRejected, message))
    });
    if let Some(cause) = rejection.or_else(|| network.obstacle()) {
        return Some(cause);
    }
    let (share, wanted) = (network.share(network.live_weight()), release.routed.weight);
    let (reason, what) = if network.leak() > Percent::ZERO {
        let service = &network.traffic.service;
        (
            Reason::ServiceReset,
            format!("service/{service} leads to new pods too"),
        )
    } else if let Some(other) = network.unnarrowed_other() {
        let message = format!("{other} leads to new pods too");
        return Some(Cause::new(Reason::ServiceReset, message));
    } else {
        let mut routers = network.routers.iter();
        let router = routers.find(|it| it.render(&release.routed).is_some())?;
        let reason = if router.is_lowered_by_hand() {
            Reason::WeightLowered
        } else {
            Reason::RouteReset
        };
        (reason, format!("{} was changed", router.title()))
    };
    let message =
        format!("{what}; the new pods get {share} of the requests, and the step has {wanted}");
    Some(Cause::new(reason, message))
}

fn of_batch(record: &Record, release: &Release, observed: &Observed) -> Option<Cause> {
    let steps = record.steps();
    let pods = observed
        .mover()
        .batch_size(steps.get(release.step.checked_sub(1)?)?);
    let canary = &observed.inventory().canary;
    let ready = canary.ready();
    if ready >= record.spec.least_ready(pods) {
        return None;
    }
    let explain = |pod: &Pod| Some(format!("; {}: {}", **pod, pod.explain()?));
    let why = canary.pods.iter().find_map(explain).unwrap_or_default();
    let message = format!("{ready} of the step's {pods} new pods are ready{why}");
    Some(Cause::new(Reason::PodsStarting, message))
}

fn of_template(release: &Release, live: &Revision) -> Option<Cause> {
    let reason = match live {
        _ if *live == release.revision => return None,
        _ if *live == release.from => Reason::TemplateReverted,
        _ => Reason::Superseded,
    };
    let message = format!(
        "the template is {live} now, so a driver will take {} back",
        release.revision
    );
    Some(Cause::new(reason, message))
}
