//! Whether every side that has traffic can serve it. Whatever shows green asks here first.
//!
//! The answer comes from pods, endpoints, ports and selectors as they are, so it needs no driver.
//! What could not be read is no reason for an alarm.

mod change;
mod pods;

use serde_json::Value;

use super::{
    movers::{Inventory, Mover},
    network::{Network, ports_in_use},
    routers::Router,
};
use crate::{
    api::{Cause, Reason, Record, Time},
    model::{
        Kind, Object, Pod, PortRef, Query, Selector, ServiceEndpoints, ServicePort, Snapshot,
        json::*, marks,
    },
};

/// Requests fail, or would if any came.
#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub message: String,
    pub outlook: Outlook,
}

/// What would end an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// Time, as when pods are starting.
    MayPass,
    NeedsDriver,
    NeedsPerson,
}

impl Outage {
    fn new(outlook: Outlook, message: String) -> Self {
        Self { message, outlook }
    }

    pub fn cause(&self) -> Cause {
        Cause::new(Reason::NotServing, &self.message)
    }
}

pub struct Serving<'a> {
    pub record: &'a Record,
    pub snapshot: &'a Snapshot,
    pub mover: &'a dyn Mover,
    pub network: Option<&'a Network<'a>>,
}

/// A Service, and the pods that it is meant to lead to.
struct Side<'a> {
    service: &'a Object,
    /// "stable" or "new".
    adjective: &'static str,
    pods: Vec<Pod<'a>>,
}

impl<'a> Serving<'a> {
    /// None also for a workload that is scaled to zero on purpose, or that we do not act on.
    pub fn outage(&self, now: Time) -> Option<Outage> {
        let inventory = self.inventory();
        let workload = inventory.workload?;
        if self.record.status.binding.is_none() || !self.snapshot.could_read(Kind::POD) {
            return None;
        }
        if inventory.desired == 0 {
            return self.on_no_node(workload);
        }
        let mut outage = self
            .without_ready_pod(workload, now)
            .or_else(|| self.of_main_service(now))
            .or_else(|| self.of_canary_service(now))
            .or_else(|| self.of_other_services(now))?;
        if outage.outlook == Outlook::NeedsPerson && self.has_way_forward() {
            let name = &self.record.name;
            outage.message += &format!(
                "; `kubectl rollouts promote {name} --full` goes on to the new pods, and \
                 `kubectl rollouts rollback {name}` goes back"
            );
        }
        Some(outage)
    }

    fn inventory(&self) -> &'a Inventory<'a> {
        self.mover.inventory()
    }

    fn routers(&self) -> &'a [Box<dyn Router + 'a>] {
        self.network.map_or(&[], |network| &network.routers)
    }

    fn service(&self) -> Option<&'a Object> {
        self.snapshot
            .get(Kind::SERVICE, &self.record.traffic()?.service)
    }

    /// Whether a release is before its commit point, or a change awaits one.
    fn has_way_forward(&self) -> bool {
        let status = &self.record.status;
        match (&status.release, self.inventory().revision()) {
            (Some(release), _) => release.is_before_commit(),
            (None, live) => {
                self.is_changed() && live.is_some_and(|live| !status.rejected.contains(live))
            }
        }
    }

    fn is_changed(&self) -> bool {
        let stable = self.record.status.stable_revision.as_ref();
        stable.is_some() && stable != self.inventory().revision()
    }

    fn stable_template(&self) -> Option<Value> {
        let stored = self.record.status.stable_revision.as_ref();
        let stable = stored.or(self.inventory().running.as_ref().ok())?;
        match self.inventory().workload {
            Some(workload) if workload.revision() == stable => Some(workload.template().clone()),
            _ => self.mover.template(stable),
        }
    }

    fn of_main_service(&self, now: Time) -> Option<Outage> {
        let name = &self.record.traffic()?.service;
        let query = Query::named(Kind::SERVICE, name);
        if self.snapshot.unreadable.iter().any(|it| it.0 == query) {
            return None;
        }
        let Some(service) = self.service() else {
            let will_be_made = self.network.is_some_and(|it| it.create_service().is_some());
            let outlook = if will_be_made {
                Outlook::NeedsDriver
            } else {
                Outlook::NeedsPerson
            };
            let message = format!("service/{name} does not exist");
            return Some(Outage::new(outlook, message));
        };
        let ports = ports_in_use(service, self.routers());
        self.unknown_port(service)
            .or_else(|| self.of_side(&self.side_behind(service), &ports, now))
            .or_else(|| self.moved_port(service))
    }

    fn of_other_services(&self, now: Time) -> Option<Outage> {
        self.network?.other_services().find_map(|service| {
            self.of_side(&self.side_behind(service), &ports_in_use(service, &[]), now)
        })
    }

    /// One of the user's Services leads to stable until we move it.
    fn side_behind(&self, service: &'a Object) -> Side<'a> {
        let inventory = self.inventory();
        if service["spec"]["selector"][marks::RELEASE].is_null() {
            Side {
                service,
                adjective: "stable",
                pods: [&inventory.stable.pods[..], &inventory.others].concat(),
            }
        } else {
            Side {
                service,
                adjective: "new",
                pods: inventory.canary.pods.clone(),
            }
        }
    }

    fn of_canary_service(&self, now: Time) -> Option<Outage> {
        let router = self.routers().iter().find(|it| it.feeds_canary())?;
        let (main, name) = (self.service()?, self.record.traffic()?.canary_service());
        // A driver takes the weight away as soon as it sees this, if the weight is a release's.
        let outlook = match self.record.status.release {
            Some(_) => Outlook::NeedsDriver,
            None => Outlook::NeedsPerson,
        };
        let why = match self.snapshot.get(Kind::SERVICE, &name) {
            None => format!("service/{name} does not exist"),
            Some(service) => {
                let side = Side {
                    service,
                    adjective: "new",
                    pods: self.inventory().canary.pods.clone(),
                };
                self.of_side(&side, &ports_in_use(main, self.routers()), now)?
                    .message
            }
        };
        let message = format!("{} sends requests to the canary, but {why}", router.title());
        Some(Outage::new(outlook, message))
    }

    fn unknown_port(&self, service: &Object) -> Option<Outage> {
        self.routers().iter().find_map(|router| {
            let is_unknown = |port: &PortRef| !ServicePort::all(service).any(|it| it.is(port));
            let port = router.ports().into_iter().find(is_unknown)?;
            let route = router.title();
            let message = format!("{route} sends requests to port {port}, which {service} lacks");
            Some(Outage::new(Outlook::NeedsPerson, message))
        })
    }

    /// Looks for a port with no ready pod behind it, and then for the reason.
    fn of_side(&self, side: &Side, ports: &[ServicePort], now: Time) -> Option<Outage> {
        let Side {
            service, adjective, ..
        } = *side;
        let selector = Selector::of_labels(&service["spec"]["selector"]);
        // Without a selector, someone else writes its endpoints, or it is only a DNS name.
        if selector.is_empty() || !self.snapshot.could_read(Kind::ENDPOINT_SLICE) {
            return None;
        }
        let port = self.empty_port(service, ports)?;

        let all = self.inventory().all_pods().copied();
        let selected: Vec<Pod> = all
            .filter(|pod| !self.is_outside_subset(service, *pod))
            .filter(|pod| !pod.is_terminating() && selector.matches(pod.labels()))
            .collect();
        let (outlook, why) = if selected.iter().any(|pod| pod.is_ready()) {
            let target = port.target();
            let is_undeclared = |template: Value| !port.is_declared_in(&template);
            if matches!(target, PortRef::Name(_))
                && self.stable_template().is_some_and(is_undeclared)
            {
                let why =
                    format!("it leads to a port named {target}, which the {adjective} pods lack");
                (Outlook::NeedsPerson, why)
            } else {
                let why = "the ready pods are not its endpoints yet";
                (Outlook::MayPass, why.to_owned())
            }
        } else if let Some(mismatch) = unmatched_label(side).filter(|_| selected.is_empty()) {
            mismatch
        } else {
            self.why_none_is_ready(&selected, now)
        };
        let message = format!("{service} has no ready pod behind {port}: {why}");
        Some(Outage::new(outlook, message))
    }

    /// With Istio's subsets, new pods are endpoints of the user's Service, and get none of the
    /// requests that are meant for stable.
    fn is_outside_subset(&self, service: &Object, pod: Pod) -> bool {
        let canary = &self.inventory().canary.pods;
        self.network.is_some_and(|network| {
            network.has_pinned_subsets()
                && service.name() == network.traffic.service
                && canary.iter().any(|it| it.uid() == pod.uid())
        })
    }

    fn empty_port<'p>(
        &self,
        service: &'a Object,
        ports: &[ServicePort<'p>],
    ) -> Option<ServicePort<'p>> {
        let endpoints = ServiceEndpoints::new(self.snapshot, Some(service));
        // Endpoints lag behind pods, and `publishNotReadyAddresses` calls them all ready.
        let unready: Vec<&str> = (self.inventory().all_pods())
            .filter(|pod| !pod.is_ready() || self.is_outside_subset(service, **pod))
            .map(|pod| pod.uid())
            .collect();
        let is_empty =
            |port: &ServicePort| endpoints.behind(*port).all(|uid| unready.contains(&uid));
        let empty: Vec<ServicePort> = ports.iter().copied().filter(is_empty).collect();
        let mut others = self.network.into_iter().flat_map(Network::other_services);
        let is_other = others.any(|other| other.uid() == service.uid());
        let is_routed = !is_other && self.routers().iter().any(|it| !it.ports().is_empty());
        if is_routed || empty.len() == ports.len() {
            return empty.first().copied();
        }
        // Charts often list a port that no pod has, such as one for metrics that are turned off.
        // With no route to say which ports matter, those do that the stable pods used to serve.
        empty.into_iter().find(|port| self.was_served(*port))
    }

    /// Whether the stable pods have this port, if only by the name that it had before a change.
    fn was_served(&self, port: ServicePort) -> bool {
        let live = self.inventory().workload.map(Object::template);
        self.stable_template()
            .zip(live)
            .is_some_and(|(stable, live)| {
                port.is_declared_in(&stable) || port.has_counterpart_in(&stable, live)
            })
    }

    /// A `targetPort` has moved to a number that the stable pods do not declare. They are ready
    /// endpoints of it all the same.
    fn moved_port(&self, service: &'a Object) -> Option<Outage> {
        let status = &self.record.status;
        let noted = status.stable_targets.as_ref()?;
        if !noted.is_for(status.stable_revision.as_ref()?, service) || !noted.differ_from(service) {
            return None;
        }
        let stable = self.stable_template()?;
        let endpoints = ServiceEndpoints::new(self.snapshot, Some(service));
        let pods = &self.inventory().stable.pods;
        let is_stable =
            |uid: &str| status.release.is_none() || pods.iter().any(|it| it.uid() == uid);
        let (port, earlier) = ports_in_use(service, self.routers())
            .into_iter()
            .filter(|port| endpoints.behind(*port).any(is_stable))
            .find_map(|port| Some((port, noted.moved_from(port, &stable)?)))?;
        let target = port.target();
        let message = format!(
            "{port} of {service} used to lead to the container port {earlier}, and now leads to \
             {target}, which the stable pods do not declare"
        );
        Some(Outage::new(Outlook::NeedsPerson, message))
    }
}

/// A label in the Service's selector that none of the side's pods has.
fn unmatched_label(side: &Side) -> Option<(Outlook, String)> {
    let live = || side.pods.iter().filter(|pod| !pod.is_terminating());
    live().next()?;
    let (ours, theirs): (Vec<_>, Vec<_>) = entries(&side.service["spec"]["selector"])
        .filter(|(key, value)| live().all(|pod| pod.label(key) != value.as_str()))
        .partition(|(key, _)| key.starts_with(marks::PREFIX));
    let (outlook, (key, value)) = match theirs.first() {
        Some(label) => (Outlook::NeedsPerson, label),
        None => (Outlook::NeedsDriver, ours.first()?),
    };
    let (value, adjective) = (text(value), side.adjective);
    let why = format!("it selects {key}={value}, which no {adjective} pod has");
    Some((outlook, why))
}
