//! The Services of `traffic.otherServices`. They have no canary Service and get no weight: they
//! lead to the side that the main Service leads to.

use std::{collections::HashSet, hash::Hash};

use serde_json::Value;

use super::{Network, narrowing::user_selector};
use crate::{
    api::{Side, Traffic},
    model::{Kind, Object, Pod, Selector, ServiceEndpoints, Snapshot, marks},
};

pub struct OtherService<'a> {
    pub service: &'a Object,
    /// UIDs of the pods that are its ready endpoints.
    pub behind: HashSet<&'a str>,
}

impl<'a> OtherService<'a> {
    /// One that does not exist has no requests to keep from the new pods, so it is left out.
    pub fn all(traffic: &Traffic, snapshot: &'a Snapshot) -> Vec<Self> {
        let names = traffic.other_services.iter();
        names
            .filter_map(|name| snapshot.get(Kind::SERVICE, name))
            .map(|service| Self {
                service,
                behind: ServiceEndpoints::new(snapshot, Some(service)).behind_any(&[]),
            })
            .collect()
    }
}

impl<'a> Network<'a> {
    /// Whether it is a Service of this workload that may be narrowed to `side`. A record can list
    /// any Service, and a rollback asks for no obstacles, so this guards each write.
    pub(super) fn can_narrow(&self, other: &OtherService, side: Side) -> bool {
        let service = other.service;
        if service["spec"]["clusterIP"] == "None" || !self.may_change(service) {
            return false;
        }
        let selector = Selector::of_labels(&Value::from(user_selector(service)));
        let selects = |pod: &Pod| selector.selects(pod.labels());
        let new_pods = &self.inventory.canary.pods;
        if side == Side::Canary && !new_pods.is_empty() {
            return new_pods.iter().any(selects);
        }
        let template = self.inventory.workload.map(Object::template);
        template.is_some_and(|it| selector.selects(&it["metadata"]["labels"]))
            || self.inventory.all_pods().any(selects)
    }

    /// Those that we may narrow, or that still have a mark of this Rollout.
    pub(super) fn borrowed_others(&self) -> impl Iterator<Item = &'a Object> {
        let stamp = marks::stamp_prefix(&self.record.uid);
        let is_borrowed = move |other: &&OtherService| {
            let service = other.service;
            service.annotation(marks::NARROWED_BY) == Some(&self.record.name)
                || service
                    .label(marks::EPOCH)
                    .is_some_and(|it| it.starts_with(&stamp))
                || self.can_narrow(other, Side::Stable)
        };
        self.others
            .iter()
            .filter(is_borrowed)
            .map(|other| other.service)
    }

    fn followers(&self) -> impl Iterator<Item = &OtherService<'a>> {
        let others = self.others.iter();
        others.filter(|other| self.can_narrow(other, Side::Stable))
    }

    /// The other Services that we narrow.
    pub fn other_services(&self) -> impl Iterator<Item = &'a Object> {
        self.followers().map(|other| other.service)
    }

    fn leads_to_new_pods(&self, other: &OtherService) -> bool {
        let mut new_pods = self.inventory.canary.pods.iter();
        new_pods.any(|pod| pod.is_ready() && other.behind.contains(pod.uid()))
    }

    /// One that is not narrowed, and so would lead to both sides.
    pub fn unnarrowed_other(&self) -> Option<&'a Object> {
        self.other_services().find(|it| self.side_of(it).is_none())
    }

    /// One that has a new pod among its ready endpoints.
    pub fn other_with_new_pods(&self) -> Option<&'a Object> {
        let found = self.followers().find(|it| self.leads_to_new_pods(it));
        found.map(|other| other.service)
    }

    /// One that should lead to the new pods by now, and has none among its endpoints yet.
    pub fn other_without_new_pods(&self) -> Option<&'a Object> {
        self.followers()
            .find(|it| self.can_narrow(it, Side::Canary) && !self.leads_to_new_pods(it))
            .map(|other| other.service)
    }

    /// Their part of what the Service's timer watches.
    pub(super) fn others_state(&self) -> impl Hash {
        let state = |other: &OtherService<'a>| {
            let service = other.service;
            let selector = &service["spec"]["selector"];
            (service.uid(), selector, self.leads_to_new_pods(other))
        };
        self.others.iter().map(state).collect::<Vec<_>>()
    }
}
