//! Which pods are ready behind which port of a Service.
//!
//! A pod that lacks the port that a `targetPort` names is still listed as a ready endpoint, in a
//! slice without that port. So an endpoint counts only for the ports of its slice.

use std::collections::HashSet;

use super::{Object, ServicePort, Slice, Snapshot};

/// The ready endpoints of one Service, as the UIDs of their pods.
pub struct ServiceEndpoints<'a> {
    service: Option<&'a Object>,
    slices: Vec<Slice<'a>>,
}

impl<'a> ServiceEndpoints<'a> {
    pub fn new(snapshot: &'a Snapshot, service: Option<&'a Object>) -> Self {
        let is_its = |slice: &Slice| service.is_some_and(|service| slice.belongs_to(service));
        Self {
            service,
            slices: snapshot.slices().filter(is_its).collect(),
        }
    }

    /// `port` may be of another Service. This one's port of the same number is meant.
    pub fn behind(&self, port: ServicePort) -> impl Iterator<Item = &'a str> {
        let mut own = self.service.into_iter().flat_map(ServicePort::all);
        let name = own.find(|own| own.is_like(port)).map(ServicePort::name);
        let slices = self.slices.iter().copied();
        slices
            .filter(move |slice| slice.port_names().any(|it| Some(it) == name))
            .flat_map(Slice::ready_pods)
    }

    /// With no ports, as a headless Service may have, every ready endpoint.
    pub fn behind_any(&self, ports: &[ServicePort]) -> HashSet<&'a str> {
        if ports.is_empty() {
            let slices = self.slices.iter().copied();
            return slices.flat_map(Slice::ready_pods).collect();
        }
        ports.iter().flat_map(|port| self.behind(*port)).collect()
    }
}
