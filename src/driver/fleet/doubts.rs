//! Which Rollouts at rest may not be serving, from two shared watches of Services and endpoints.
//!
//! This only raises a doubt. The Rollout then gets a session, and `engine::serving` the last word.

use futures::{FutureExt, future::LocalBoxFuture};

use crate::{
    api::{Reason, Record},
    cluster::{Cache, Changes, Feed},
    engine::Outline,
    model::{Kind, Object, Query, ServicePort, Slice},
};

/// Kubernetes names a slice with at most this much of its Service's name, and a random suffix.
const NAME_PREFIX: usize = 57;

#[derive(Clone)]
struct SliceOutline {
    service: String,
    /// Empty if it has no ready endpoint.
    served_ports: Vec<String>,
}

pub(super) struct Doubts {
    /// The names of each Service's ports. Empty if Kubernetes writes no endpoints for it.
    services: Feed<Vec<String>>,
    slices: Feed<SliceOutline>,
}

fn port_names(service: Object) -> Vec<String> {
    if service["spec"]["selector"].is_null() {
        return Vec::new();
    }
    let ports = ServicePort::all(&service);
    ports.map(|port| port.name().to_owned()).collect()
}

fn outline(slice: Object) -> SliceOutline {
    let slice = Slice::new(&slice);
    let mut served_ports = Vec::new();
    if slice.ready_pods().next().is_some() {
        served_ports.extend(slice.port_names().map(str::to_owned));
    }
    SliceOutline {
        service: slice.service().to_owned(),
        served_ports,
    }
}

/// What the names of a record's Service and of that Service's slices start with.
pub(super) fn name_prefix(record: &Record) -> Option<&str> {
    let service = &record.traffic()?.service;
    Some(service.get(..NAME_PREFIX).unwrap_or(service))
}

/// Whether the record or the workload's status gives reason to doubt.
pub(super) fn of_workload(record: &Record, workload: &Outline) -> bool {
    match workload.size {
        _ if record.status.reason == Reason::NotServing => true,
        0 => {
            record.workload().has_one_pod_per_node()
                && record.status.stable_revision.as_ref() != Some(&workload.revision)
        }
        _ => {
            let (pods, status) = (workload.pods, &record.status);
            let is_unchanged = status.stable_revision.as_ref() == Some(&workload.revision);
            pods.ready == 0 || (is_unchanged && pods.updated < pods.all)
        }
    }
}

impl Doubts {
    pub(super) fn new(cache: &Cache, namespace: &str) -> Self {
        Self {
            services: cache.feed_of(namespace, Query::labelled(Kind::SERVICE, ""), port_names),
            slices: cache.feed_of(
                namespace,
                Query::labelled(Kind::ENDPOINT_SLICE, ""),
                outline,
            ),
        }
    }

    pub(super) fn changed(&mut self) -> [LocalBoxFuture<'_, ()>; 2] {
        [
            self.services.changed().boxed_local(),
            self.slices.changed().boxed_local(),
        ]
    }

    pub(super) fn changes(&mut self) -> [Changes; 2] {
        [self.services.changes(), self.slices.changes()]
    }

    pub(super) fn is_loading(&self) -> bool {
        self.services.is_loading() || self.slices.is_loading()
    }

    /// Whether the record's Service is missing, or has a port with no ready endpoint. False while
    /// the watches are broken or forbidden.
    pub(super) fn of_service(&self, record: &Record) -> bool {
        let (Some(traffic), Some(prefix)) = (record.traffic(), name_prefix(record)) else {
            return false;
        };
        if !self.services.is_current() || !self.slices.is_current() {
            return false;
        }
        let Some(ports) = self.services.get(&record.namespace, &traffic.service) else {
            return true;
        };
        let mut slices = self.slices.starting_with(&record.namespace, prefix);
        slices.retain(|slice| slice.service == traffic.service);
        let is_served = |port: &String| slices.iter().any(|it| it.served_ports.contains(port));
        !ports.iter().all(is_served)
    }
}
