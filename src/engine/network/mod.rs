//! The user's Service, our canary Service, their endpoints, and the routers in front of them.
//!
//! To *narrow* the user's Service is to add one of our labels to its selector, so that it leads to
//! only one side: the stable pods or the new ones.

mod grant;
mod narrowing;
mod obstacles;
mod others;
mod services;

use std::{collections::HashSet, hash::Hash};

pub use grant::noted_foreign_routes;
pub use narrowing::user_selector;
use others::OtherService;

use super::{
    movers::Inventory,
    routers::{self, Reset, Role, Router, RouterContext, istio::Subsets},
};
use crate::{
    api::{Percent, Record, Release, Side, Split, Traffic},
    model::{Kind, Object, Query, ServiceEndpoints, ServicePort, Snapshot, Write, marks, slice},
};

/// The user's Services and ours.
fn service_names(record: &Record) -> Vec<String> {
    let users = record.traffic().into_iter().flat_map(Traffic::services);
    let ours = record.network().map(Traffic::canary_service);
    users.cloned().chain(ours).collect()
}

/// The Services, and their endpoints.
pub fn needs(record: &Record) -> Vec<Query> {
    let names = service_names(record);
    let services = names.iter().map(|it| Query::named(Kind::SERVICE, it));
    services.chain(endpoints_query(record)).collect()
}

pub fn endpoints_query(record: &Record) -> Option<Query> {
    record.traffic()?;
    let names = service_names(record).join(",");
    let selector = format!("{} in ({names})", slice::SERVICE_NAME);
    Some(Query::labelled(Kind::ENDPOINT_SLICE, selector))
}

/// The ports of `service` that the routers send requests to. If they name none, a client may call
/// any of them.
pub fn ports_in_use<'a>(
    service: &'a Object,
    routers: &[Box<dyn Router + '_>],
) -> Vec<ServicePort<'a>> {
    let named: Vec<_> = routers.iter().flat_map(|router| router.ports()).collect();
    ServicePort::all(service)
        .filter(|port| named.is_empty() || named.iter().any(|it| port.is(it)))
        .collect()
}

/// The network as one snapshot shows it, and the writes that would change it.
pub struct Network<'a> {
    record: &'a Record,
    snapshot: &'a Snapshot,
    inventory: &'a Inventory<'a>,
    pub traffic: &'a Traffic,
    pub service: Option<&'a Object>,
    others: Vec<OtherService<'a>>,
    /// Set only if we made it.
    canary_service: Option<&'a Object>,
    /// Someone else's Service that has the canary Service's name.
    name_conflict: Option<&'a Object>,
    pub routers: Vec<Box<dyn Router + 'a>>,
    /// Set if Istio's subsets keep the canary out, in place of the Service's selector.
    pub subsets: Option<Subsets<'a>>,
    /// The ready endpoints of the user's Service.
    pub main_endpoints: Endpoints,
    /// Ready endpoints of the canary Service that are canary pods. 0 while a route may not reach it.
    pub canary_endpoints: u32,
    /// A port in use that the endpoints of the canary Service lack.
    pub port_without_canary: Option<ServicePort<'a>>,
    /// UIDs of the pods that are ready endpoints of each Service, for the ports in use.
    behind_main: HashSet<&'a str>,
    behind_canary: HashSet<&'a str>,
}

/// Counts of ready endpoints, by whose pods they are.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Endpoints {
    pub canary: u32,
    pub other: u32,
}

impl<'a> Network<'a> {
    /// None where traffic follows pod counts: the Service is then left alone.
    pub fn new(
        record: &'a Record,
        snapshot: &'a Snapshot,
        inventory: &'a Inventory<'a>,
    ) -> Option<Self> {
        let traffic = record.network()?;
        let service = snapshot.get(Kind::SERVICE, &traffic.service);
        let named = snapshot.get(Kind::SERVICE, &traffic.canary_service());
        let is_ours = |service: &&Object| service.label(marks::ROLLOUT) == Some(&record.name);
        let canary_service = named.filter(is_ours);
        let context = RouterContext {
            record,
            traffic,
            snapshot,
            owns_canary: canary_service.is_some() || inventory.canary.size > 0,
        };
        let routers = routers::routers(context);
        let ports = service.map_or(Vec::new(), |service| ports_in_use(service, &routers));
        let of_main = ServiceEndpoints::new(snapshot, service);
        let of_canary = ServiceEndpoints::new(snapshot, canary_service);
        let behind_main = of_main.behind_any(&ports);
        let mut behind_canary = of_canary.behind_any(&ports);
        // A new pod has to serve every port that stable does. On the way back one port is enough,
        // since an earlier revision may lack one that came later.
        let is_stable = |uid: &str| inventory.stable.pods.iter().any(|pod| pod.uid() == uid);
        if ports.len() > 1 && record.status.way_back().is_none() {
            for port in ports
                .iter()
                .filter(|it| of_main.behind(**it).any(is_stable))
            {
                let behind: HashSet<&str> = of_canary.behind(*port).collect();
                behind_canary.retain(|uid| behind.contains(uid));
            }
        }
        let is_unserved = |port: &ServicePort| of_canary.behind(*port).next().is_none();
        let port_without_canary = match of_canary.behind_any(&[]).len() {
            0 => None,
            _ => ports.iter().copied().find(is_unserved),
        };
        let size = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let canary_pods = || inventory.canary.pods.iter();
        let canaries = |behind: &HashSet<&str>| {
            size(
                canary_pods()
                    .filter(|pod| pod.is_ready() && behind.contains(pod.uid()))
                    .count(),
            )
        };
        let other = behind_main.len().saturating_sub(
            canary_pods()
                .filter(|pod| behind_main.contains(pod.uid()))
                .count(),
        );
        let mut network = Self {
            record,
            snapshot,
            inventory,
            traffic,
            service,
            others: OtherService::all(traffic, snapshot),
            canary_service,
            name_conflict: named.filter(|it| !is_ours(it)),
            routers,
            subsets: Subsets::new(context),
            main_endpoints: Endpoints {
                canary: canaries(&behind_main),
                other: size(other),
            },
            canary_endpoints: canaries(&behind_canary),
            port_without_canary,
            behind_main,
            behind_canary,
        };
        if network.lacks_grant() {
            network.canary_endpoints = 0;
        }
        Some(network)
    }

    /// The user's Service, unless something other than its selector keeps the canary out.
    fn narrowable_service(&self) -> Option<&'a Object> {
        if self.traffic.narrows_service() {
            self.service
        } else {
            None
        }
    }

    /// The user's objects that we may change.
    pub fn borrowed(&self) -> impl Iterator<Item = &Object> {
        let service = self.narrowable_service();
        let rule = self.subsets.as_ref().and_then(|it| it.rule);
        self.routers
            .iter()
            .filter_map(|router| router.borrowed())
            .chain(rule)
            .chain(self.borrowed_others())
            .chain(service)
    }

    /// The user's objects that we may change, and those that we made.
    pub fn writable(&self) -> impl Iterator<Item = &Object> {
        let made = self
            .routers
            .iter()
            .filter(|it| it.borrowed().is_none())
            .filter_map(|it| it.written());
        self.borrowed().chain(made).chain(self.canary_service)
    }

    /// What the routes' timer watches. The `_state` methods below serve the other network timers.
    pub fn routes_state(&self) -> impl Hash {
        self.routers
            .iter()
            .map(|it| (it.version(), it.acceptance().is_pending()))
            .collect::<Vec<_>>()
    }

    /// Only our own shares of the routes. Another Rollout's step, or an edit of another rule, does
    /// not change them.
    pub fn shares_state(&self) -> impl Hash {
        let shares = self.routers.iter().flat_map(|it| it.shares());
        shares
            .map(|it| (it.weight.get(), it.role as u8))
            .collect::<Vec<_>>()
    }

    pub fn service_state(&self) -> impl Hash {
        let subsets = self
            .subsets
            .as_ref()
            .map(|it| (it.pins(), it.selects().map(|side| side as u8)));
        (
            self.service.map(|it| (it.uid(), &it["spec"]["selector"])),
            self.main_endpoints.canary > 0,
            subsets,
            self.others_state(),
        )
    }

    pub fn served_ports_state(&self) -> impl Hash {
        let endpoints = ServiceEndpoints::new(self.snapshot, self.service);
        let ports = self.service.into_iter().flat_map(ServicePort::all);
        let served: Vec<bool> = ports
            .map(|port| endpoints.behind(port).next().is_some())
            .collect();
        let service = self.service.map(|it| (it.uid(), &it["spec"]["ports"]));
        (service, served)
    }

    /// Whether each gateway is known to go from a Service's old pods to its new ones in one move.
    pub fn switches_without_gap(&self) -> bool {
        let is_known = |route: Option<&Object>| route.is_some_and(routers::switches_without_gap);
        self.subsets.is_none() && self.routers.iter().all(|it| is_known(it.object()))
    }

    pub fn canary_state(&self) -> impl Hash {
        (
            self.canary_service.map(Object::uid),
            self.canary_endpoints > 0,
        )
    }

    /// Which object to blame, and who wrote it, once the caller has found our narrowing undone.
    pub fn reset(&self) -> Option<Reset<'a>> {
        let undone = match &self.subsets {
            Some(subsets) => subsets.undone(),
            None => {
                let service = match self.selected_side() {
                    Some(_) => self.unnarrowed_other().or(self.service),
                    None => self.service,
                };
                service.map(|it| (it, "/spec/selector"))
            }
        };
        undone.map(|(object, pointers)| Reset::of(object, pointers))
    }

    /// Whether the canary gets only the requests that we send to it.
    pub fn is_isolated(&self) -> bool {
        self.traffic.isolation_label.is_some()
            || self.selected_side().is_some_and(|side| {
                side == Side::Stable || side == self.inventory.main_side || self.is_a_switch()
            })
    }

    /// Whether there is no router, so that the Service's selector switches all traffic at once.
    pub fn is_a_switch(&self) -> bool {
        self.routers.is_empty()
    }

    /// Whether that switch has given the new pods all traffic.
    pub fn has_switched(&self, release: &Release) -> bool {
        self.is_a_switch() && release.routed == Split::ALL
    }

    /// Whether the canary Service leads to a ready new pod. The size counts too, as endpoints stay
    /// listed for a moment after their pods were scaled away.
    pub fn canary_serves(&self) -> bool {
        self.canary_endpoints > 0 && self.inventory.canary.size > 0
    }

    pub fn has_canary_service(&self) -> bool {
        self.canary_service.is_some()
    }

    /// Whether the canary Service, aimed at the release, leads to any pod. After a lifted hold,
    /// those can be pods that Kubernetes made from a template with the release's label.
    pub fn canary_service_has_pods(&self) -> bool {
        self.was_isolated() && !self.behind_canary.is_empty()
    }

    /// Whether the user's Service has been narrowed at some time in this release. The canary
    /// Service shows that: it is aimed at the new pods only afterwards.
    pub fn was_isolated(&self) -> bool {
        self.canary_service
            .is_some_and(|it| !it["spec"]["selector"][marks::RELEASE].is_null())
    }

    /// The highest weight that the canary has on any route.
    pub fn live_weight(&self) -> Percent {
        self.routers
            .iter()
            .map(|router| router.weight())
            .max()
            .unwrap_or_default()
    }

    /// The routers on which a person has taken traffic from the canary.
    pub fn lowered(&self) -> impl Iterator<Item = &dyn Router> {
        let routers = self.routers.iter().map(|router| &**router as &dyn Router);
        routers.filter(|router| router.is_lowered_by_hand())
    }

    /// The highest weight that would raise none that a person has lowered.
    pub fn weight_ceiling(&self) -> Percent {
        let lowest = |router: &dyn Router| {
            let weights = router.shares().into_iter().map(|share| share.weight);
            weights.min().unwrap_or_default()
        };
        self.lowered()
            .map(lowest)
            .fold(self.live_weight(), Percent::min)
    }

    /// Whether some requests go to the canary Service, or to new pods behind the user's.
    pub fn reaches_new_pods(&self) -> bool {
        self.routers.iter().any(|router| router.feeds_canary())
            || (self.main_endpoints.canary > 0 && !self.has_pinned_subsets())
            || self.other_with_new_pods().is_some()
    }

    /// The part of the requests to the user's Service that reaches pods which are not stable.
    pub fn leak(&self) -> Percent {
        if self.has_pinned_subsets() {
            return Percent::ZERO;
        }
        let unstable = self.inventory.canary.pods.iter();
        let leaked = unstable
            .chain(&self.inventory.others)
            .filter(|pod| pod.is_ready() && self.behind_main.contains(pod.uid()));
        Percent::share(leaked.count() as u64, self.behind_main.len() as u64)
    }

    /// The part of a rule's requests that reaches new pods, if the canary has this weight in it.
    pub fn share(&self, weight: Percent) -> Percent {
        let (weight, leak) = (u64::from(weight.get()), u64::from(self.leak().get()));
        Percent::share(weight * 100 + (100 - weight) * leak, 100 * 100)
    }

    /// Whether Istio's subsets keep new pods from the requests for the user's Service.
    pub fn has_pinned_subsets(&self) -> bool {
        let subsets = self.subsets.as_ref();
        subsets.is_some_and(|subsets| subsets.selects() == Some(Side::Stable))
    }

    /// Whether the user's Service leads to every ready stable pod.
    pub fn leads_to_stable(&self) -> bool {
        self.inventory
            .stable
            .pods
            .iter()
            .all(|pod| !pod.is_ready() || self.behind_main.contains(pod.uid()))
    }

    /// Whether the canary Service, while aimed at stable, leads to every marked pod that serves
    /// now. That shows that the user's Service can be narrowed without losing one.
    pub fn canary_service_reaches_stable(&self) -> bool {
        let marker = self.record.status.release.as_ref().map(|it| &*it.hash);
        let mut serving = self.inventory.all_pods().filter(|pod| {
            pod.label(marks::STABLE) == marker
                && pod.is_ready()
                && self.behind_main.contains(pod.uid())
        });
        serving.all(|pod| self.behind_canary.contains(pod.uid()))
    }

    /// Our grant goes with it. If only that delete fails, the garbage collector makes up for it.
    pub fn delete_canary_service(&self) -> Vec<Write> {
        match self.canary_service.and_then(Write::delete) {
            Some(service) => [service].into_iter().chain(self.delete_grant()).collect(),
            None => Vec::new(),
        }
    }

    /// The writes that give this split to the routers where the canary has more.
    pub fn render_at_most(&self, split: &Split) -> Vec<Write> {
        let exceeds = |router: &dyn Router| {
            let selects = router.shares().iter().any(|it| it.role != Role::Weight);
            router.weight() > split.weight || (selects && !split.matches_or_mirrors())
        };
        self.routers
            .iter()
            .filter(|router| {
                split.is_none() || (exceeds(&***router) && !router.is_lowered_by_hand())
            })
            .filter_map(|router| router.render(split))
            .collect()
    }

    /// The writes that give every router this split.
    pub fn render(&self, split: &Split) -> Vec<Write> {
        self.routers
            .iter()
            .filter_map(|router| router.render(split))
            .collect()
    }
}
