//! A `compare` check within a release: what it reads, and whether its sides can be compared.

use super::variables::Variables;
use crate::{
    api::{Check, Compare, Record, Release, Side, Source, Stage},
    engine::{
        compare::{Basis, Population, Purpose, TrafficState, Verdict},
        movers::Inventory,
        network::Network,
        observed::observe,
        pass::Pass,
        probe::{Probe, Question},
        tracks::TrackKey,
    },
    model::{CountsQuery, Object, Origin, Reading, Snapshot, Tick},
};

/// The canary's Service and stable's, while routes tell the sides apart by them.
fn services(record: &Record, network: Option<&Network>) -> Option<[String; 2]> {
    let network = network.filter(|it| !it.is_a_switch() && it.subsets.is_none())?;
    // From the commit point on, and in a batch of all pods, the user's Service leads to new pods.
    let release = record.status.release.as_ref();
    let is_split = release.is_none_or(|it| it.stage < Stage::Commit && !it.replacing_all_pods);
    let traffic = network.traffic;
    is_split.then(|| [traffic.canary_service(), traffic.service.clone()])
}

/// What to read for both sides of the release in flight, or with none, for the pods that run now.
fn query(
    settings: &Compare,
    record: &Record,
    inventory: &Inventory,
    network: Option<&Network>,
    known: Option<&Origin>,
) -> CountsQuery {
    let release = record.status.release.as_deref();
    let pods = match release {
        Some(_) => Population::during_release(inventory),
        None => Population::before_release(inventory),
    };
    let [canary_service, stable_service] = match services(record, network) {
        Some(names) => names.map(Some),
        None => [None, None],
    };
    let size = settings.sample();
    CountsQuery {
        stated: settings.counts.clone().unwrap_or_default(),
        prometheus: Variables::new(record, release, inventory).endpoint(Source::Compare(settings)),
        canary: release.map(|_| pods.select(Side::Canary, size, canary_service)),
        stable: pods.select(Side::Stable, size, stable_service),
        known: known.cloned(),
    }
}

/// The same, for a caller outside the engine.
pub fn query_of(
    settings: &Compare,
    record: &Record,
    snapshot: &Snapshot,
    known: Option<&Origin>,
) -> CountsQuery {
    let observed = observe(record, snapshot);
    let network = observed.network();
    query(
        settings,
        record,
        observed.inventory(),
        network.as_ref(),
        known,
    )
}

/// Whether a user stays with one side. One user who sends much, or badly, can then tip that side.
pub fn is_sticky(service: Option<&Object>, network: Option<&Network>) -> bool {
    match network.filter(|it| !it.is_a_switch()) {
        Some(network) => network.routers.iter().any(|it| it.is_sticky()),
        None => service.is_some_and(|it| it["spec"]["sessionAffinity"] == "ClientIP"),
    }
}

impl Pass<'_> {
    pub(super) fn probe_for_counts(
        &self,
        release: &Release,
        check: &Check,
        settings: &Compare,
        serial: &str,
    ) -> Probe {
        let comparisons = &self.memory.comparisons;
        let known = comparisons.origin(&check.name, release.number, settings);
        let query = query(settings, self.record, self.inventory(), self.network, known);
        Probe {
            id: format!("{}/{serial}", check.name),
            timeout: settings.timeout(),
            question: Question::Counts(Box::new(query)),
        }
    }

    fn basis(&self, release: &Release, settings: &Compare) -> Basis {
        if self.is_stable_idle(release) {
            return Basis::CanaryAlone;
        }
        // Between two steps the routes may have either's split.
        let steps = self.record.steps();
        let step = steps.get(release.step.wrapping_sub(1));
        let is_selected =
            release.routed.matches_or_mirrors() || step.is_some_and(|it| it.matches_or_mirrors());
        let is_sticky = is_sticky(self.users_service(), self.network);
        if settings.same_users.unwrap_or(!is_selected && !is_sticky) {
            Basis::Stable
        } else {
            Basis::DifferentUsers
        }
    }

    /// Adds a reading that came in at `at` to the check's comparison. Call it once for each.
    pub(super) fn compare(
        &mut self,
        release: &Release,
        name: &str,
        settings: &Compare,
        key: &TrackKey,
        reading: &Reading,
        at: Tick,
    ) -> Verdict {
        let purpose = Purpose {
            release: release.number,
            settings: settings.clone(),
            traffic: TrafficState {
                occasion: key.occasion.clone(),
                since: key.measuring_since,
                basis: self.basis(release, settings),
            },
            forgiven: key.forgiven,
        };
        let pods = Population::during_release(self.inventory());
        let comparisons = &mut self.memory.comparisons;
        comparisons.add(name, purpose, reading.clone(), &pods, at)
    }
}
