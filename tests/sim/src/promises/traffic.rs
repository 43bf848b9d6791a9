//! Where requests go: P1, and the time that P7 gives a rollback.

use std::time::Duration;

use serde_json::Value;

use super::{Promises, Verdict, excuses::Breach, pods::is_leaving};
use crate::{
    api::{Release, Stage},
    clock::ms,
    model::{Kind, Object, Pod, Selector, json::*, marks, slice::SERVICE_NAME},
    people::OTHER_SERVICE,
    run::Run,
    schedule::SETTLE,
    world::{
        Store, has_port, image,
        routers::{Target, targets},
    },
};

/// A watch's delay, a live read and a write or two.
const WITHDRAWAL: Duration = ms(200);
/// The fence and the template come before a drained pod gets its labels back. It is well below
/// [`SETTLE`], after which the pod would be stopped anyway.
const REJOINING: Duration = ms(1000);

/// The `targetRef`s of the endpoints behind a Service's port.
pub fn endpoints<'a>(
    slices: impl Iterator<Item = &'a Object>,
    service: &str,
) -> impl Iterator<Item = &'a Value> {
    slices
        .filter(move |slice| slice.label(SERVICE_NAME) == Some(service) && has_port(slice))
        .flat_map(|slice| items(&slice["endpoints"]))
        .map(|endpoint| &endpoint["targetRef"])
}

pub fn pod_of(store: &Store, endpoint: &Value) -> Option<Object> {
    let pod = store.get(Kind::POD, text(&endpoint["name"]));
    pod.filter(|pod| endpoint["uid"] == pod.uid())
}

impl Promises {
    /// P1, for a client in the cluster and for each backend of the gateway.
    pub(super) fn check_requests(&self, run: &Run) -> Verdict {
        let (world, store) = (&run.world, run.world.store.borrow());
        let service = Target::service(self.setting.name);
        let direct = endpoints(store.all(Kind::ENDPOINT_SLICE), self.setting.name);
        self.check_endpoints(&store, "a client in the cluster", &service, direct)?;
        if self.setting.other_service {
            let other = Target::service(OTHER_SERVICE);
            let direct = endpoints(store.all(Kind::ENDPOINT_SLICE), OTHER_SERVICE);
            self.check_endpoints(&store, "a client in the cluster", &other, direct)?;
        }

        let (rules, slices) = (
            world.gateway_subsets.borrow(),
            world.gateway_endpoints.borrow(),
        );
        for target in world.gateway_routes.borrow().iter().flat_map(targets) {
            let mut subsets = rules.iter().flat_map(|it| items(&it["spec"]["subsets"]));
            let subset = subsets
                .find(|subset| subset["name"].as_str() == target.subset)
                .map(|subset| Selector::of_labels(&subset["labels"]));
            if subset.is_none() && target.subset.is_some() {
                require!(
                    self.excuses.cover(&Breach::UnknownSubset),
                    "P1: the gateway does not know the subset of {target:?}"
                );
                continue;
            }
            // Subsets are parts of the user's Service, and with no endpoints it has no side either.
            if subset.is_some() && endpoints(slices.iter(), target.service).next().is_none() {
                self.check_endpoints(&store, "the gateway", &service, [].into_iter())?;
                continue;
            }
            let in_subset = |endpoint: &&Value| {
                subset.as_ref().is_none_or(|subset| {
                    pod_of(&store, endpoint)
                        .is_none_or(|pod| subset.matches(&pod["metadata"]["labels"]))
                })
            };
            let routed = endpoints(slices.iter(), target.service).filter(in_subset);
            self.check_endpoints(&store, "the gateway", &target, routed)?;
        }
        Ok(())
    }

    fn check_endpoints<'a>(
        &self,
        store: &Store,
        client: &str,
        target: &Target,
        endpoints: impl Iterator<Item = &'a Value>,
    ) -> Verdict {
        let mut endpoints = endpoints.peekable();
        let empty = if target.is_canary() {
            Breach::EmptyCanary
        } else {
            Breach::EmptyService
        };
        require!(
            endpoints.peek().is_some() || self.excuses.cover(&empty),
            "P1: {client} sends requests to {}, which has no endpoints",
            target.subset.unwrap_or(target.service)
        );
        for dead in endpoints.filter(|endpoint| pod_of(store, endpoint).is_none()) {
            let breach = Breach::DeadEndpoint(text(&dead["uid"]).to_owned());
            require!(
                self.excuses.cover(&breach),
                "P1: {client} sends requests to pod {}, which has stopped",
                dead["name"]
            );
        }
        Ok(())
    }

    /// The release in flight, if it is being taken back or a person has asked for that.
    fn retreating(&self) -> Option<&Release> {
        let (status, release) = (self.status()?, self.release()?);
        let request = status.requests.rollback.as_ref();
        let is_asked = request.is_some_and(|it| it.revision == release.revision);
        (release.ending.is_some() || is_asked).then_some(release)
    }

    fn is_ready_and_old(&self, pod: &Object, release: &Release) -> bool {
        let is_old = if self.setting.mover.has_primary() {
            pod.label(marks::PRIMARY).is_some()
        } else {
            image(pod) == release.from_images
        };
        is_old && Pod::new(pod).is_ready()
    }

    /// In place, a stable pod is assumed to bear double load, and the canary keeps the rest.
    fn weight_to_keep(&self, stable_pods: u64) -> u64 {
        if !self.setting.mover.is_in_place() {
            return 0;
        }
        let all = u64::from(self.size.replicas.max(1));
        (100 * all.saturating_sub(2 * stable_pods)).div_ceil(all)
    }

    /// Whether a release that is being taken back has traffic that drained old pods could take.
    fn lacks_drained_pods(&self, run: &Run, release: &Release) -> bool {
        let store = run.world.store.borrow();
        let old = store
            .all(Kind::POD)
            .filter(|pod| self.is_ready_and_old(pod, release));
        let old: Vec<&Object> = old.collect();
        // Behind a Service that someone has aimed away from the old pods, one more takes nothing.
        let is_old = |pod: Object| self.is_ready_and_old(&pod, release);
        let mut serving = endpoints(store.all(Kind::ENDPOINT_SLICE), self.setting.name);
        let leads_to_old = serving.any(|endpoint| pod_of(&store, endpoint).is_some_and(is_old));
        // After the hand-over the old pods are not gone back to: their revision is released again.
        release.stage < Stage::Retire
            && leads_to_old
            && run.canary_weight() > self.weight_to_keep(old.len() as u64)
            && old.iter().any(|pod| is_leaving(pod))
    }

    /// Whether a release that is being taken back has traffic that stable could take.
    fn is_overfed(&self, run: &Run, release: &Release) -> bool {
        let store = run.world.store.borrow();
        // A pod that is being drained can take nothing until it is given back, which has its own limit.
        let is_stable = |pod: &Object| self.is_ready_and_old(pod, release) && !is_leaving(pod);
        let stable = store.all(Kind::POD).filter(|pod| is_stable(pod)).count() as u64;
        if self.setting.is_a_switch() {
            let service = run.get(Kind::SERVICE);
            let switched =
                service.is_some_and(|it| it["spec"]["selector"][marks::RELEASE].is_string());
            let handed_over = release.stage == Stage::Retire && !self.setting.mover.has_primary();
            return switched && stable > 0 && !handed_over;
        }
        // One that has been given back takes traffic only once its Service lists it again.
        let listed = endpoints(store.all(Kind::ENDPOINT_SLICE), self.setting.name);
        let listed = listed.filter_map(|endpoint| pod_of(&store, endpoint));
        let serving = listed.filter(|pod| is_stable(pod)).count() as u64;
        serving > 0 && run.canary_weight() > self.weight_to_keep(serving)
    }

    pub(super) fn follow_rollback(&mut self, run: &Run) {
        self.attendance.is_rolling_back = self.retreating().is_some();
        let release = self.retreating();
        let lacks_pods = release.is_some_and(|release| self.lacks_drained_pods(run, release));
        if release.is_some_and(|release| self.is_overfed(run, release)) {
            self.overfed_since.get_or_insert(run.now());
        } else {
            self.overfed_since = None;
        }
        self.drained_since = lacks_pods.then(|| self.drained_since.unwrap_or(run.now()));
    }

    /// The kind whose write moves the traffic.
    pub(super) fn switch(&self) -> Kind {
        if self.setting.is_a_switch() {
            Kind::SERVICE
        } else {
            self.setting.router.kind()
        }
    }

    /// P7: a rollback does not leave old pods drained while new ones keep their weight.
    pub(super) fn check_rejoining(&self, now: Duration) -> Verdict {
        let Some(since) = self.drained_since else {
            return Ok(());
        };
        let allowed = REJOINING + 12 * self.setting.latency;
        require!(
            now <= since.max(self.attendance.writer_from(|_| true)) + allowed,
            "P7: an old pod is still drained {allowed:?} after a driver could give it back"
        );
        Ok(())
    }

    /// P7. Before the commit point, only what keeps the driver from writing the route delays it.
    /// From then on every object is fenced first, as a late write could hand the new pods over.
    pub(super) fn check_withdrawal(&self, now: Duration) -> Verdict {
        let Some((since, release)) = self.overfed_since.zip(self.retreating()) else {
            return Ok(());
        };
        let committed = release.stage >= Stage::Commit;
        let needs = |kind| committed || kind == self.switch();
        let allowed = if committed { SETTLE } else { WITHDRAWAL };
        let allowed = allowed + 6 * self.setting.latency;
        require!(
            now <= since.max(self.attendance.writer_from(needs)) + allowed,
            "P7: {} still has traffic {allowed:?} after a driver could take it back",
            release.images
        );
        Ok(())
    }
}
