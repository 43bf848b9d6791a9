//! The user's Service, our canary Service, their endpoints, and the routers in front of them.

mod services;

use std::{collections::HashSet, hash::Hash};

use serde_json::{Map, Value, json};

use super::{
    movers::Inventory,
    routers::{self, Reset, Router, RouterContext, istio::Subsets},
};
use crate::{
    api::{Cause, Percent, Reason, Record, Release, Side, Split, Step, Traffic},
    model::{Kind, Object, Selector, Slice, Snapshot, Write, json::*, marks},
};

pub struct Network<'a> {
    record: &'a Record,
    inventory: &'a Inventory<'a>,
    pub traffic: &'a Traffic,
    pub service: Option<&'a Object>,
    /// Only if it is ours.
    canary_service: Option<&'a Object>,
    /// Someone else's Service under the canary Service's name.
    squatter: Option<&'a Object>,
    pub routers: Vec<Box<dyn Router + 'a>>,
    /// Set where these keep the canary out, in place of the Service's selector.
    pub subsets: Option<Subsets<'a>>,
    pub main_endpoints: Endpoints,
    /// Ready endpoints of the canary Service that are canary pods.
    pub canary_endpoints: u32,
    /// UIDs of the pods that are ready endpoints of each Service.
    behind_main: HashSet<&'a str>,
    behind_canary: HashSet<&'a str>,
}

/// Ready endpoints, by whose pods they are.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Endpoints {
    pub canary: u32,
    pub other: u32,
}

fn ready_endpoints<'a>(snapshot: &'a Snapshot, service: Option<&Object>) -> HashSet<&'a str> {
    let Some(service) = service else {
        return HashSet::new();
    };
    snapshot
        .slices()
        .filter(|slice| slice.belongs_to(service))
        .flat_map(Slice::ready_pods)
        .collect()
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
        let canary_service = named.filter(|it| it.label(marks::ROLLOUT) == Some(&record.name));
        let (behind_main, behind_canary) = (
            ready_endpoints(snapshot, service),
            ready_endpoints(snapshot, canary_service),
        );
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
        let context = RouterContext {
            record,
            traffic,
            snapshot,
            owns_canary: canary_service.is_some() || inventory.canary.size > 0,
        };
        Some(Self {
            record,
            inventory,
            traffic,
            service,
            canary_service,
            squatter: named.filter(|_| canary_service.is_none()),
            routers: routers::routers(context),
            subsets: Subsets::new(context),
            main_endpoints: Endpoints {
                canary: canaries(&behind_main),
                other: size(other),
            },
            canary_endpoints: canaries(&behind_canary),
            behind_main,
            behind_canary,
        })
    }

    /// The user's objects that we may change.
    pub fn borrowed(&self) -> impl Iterator<Item = &Object> {
        let service = self.service.filter(|_| self.traffic.narrows_service());
        let rule = self.subsets.as_ref().and_then(|it| it.rule);
        self.routers
            .iter()
            .filter_map(|router| router.borrowed())
            .chain(rule)
            .chain(service)
    }

    pub fn writable(&self) -> impl Iterator<Item = &Object> {
        let made = self
            .routers
            .iter()
            .filter(|it| it.borrowed().is_none())
            .filter_map(|it| it.written());
        self.borrowed().chain(made).chain(self.canary_service)
    }

    pub fn routes_state(&self) -> impl Hash {
        self.routers
            .iter()
            .map(|it| (it.version(), it.acceptance().is_pending()))
            .collect::<Vec<_>>()
    }

    /// Our own part of the routes, which another Rollout's step or an edit of another rule leaves as it is.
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
        )
    }

    pub fn canary_state(&self) -> impl Hash {
        (
            self.canary_service.map(Object::uid),
            self.canary_endpoints > 0,
        )
    }

    pub fn missing_service(&self) -> Option<Cause> {
        let message = format!("service/{} does not exist", self.traffic.service);
        self.service
            .is_none()
            .then(|| Cause::new(Reason::ServiceMissing, message))
    }

    /// Why traffic cannot be split.
    pub fn obstacle(&self) -> Option<Cause> {
        let Some(service) = self.service else {
            return self
                .missing_service()
                .filter(|_| self.create_service().is_none());
        };
        if let Some(squatter) = self.squatter {
            let message = format!(
                "{squatter} exists and is not ours; set traffic.canaryService to a free name"
            );
            return Some(Cause::new(Reason::NameTaken, message));
        }
        let unsuitable = self
            .unsuitable(service)
            .map(|it| Cause::new(Reason::ServiceUnsuitable, format!("{service} {it}")));
        unsuitable
            .or_else(|| self.routers.iter().find_map(|router| router.obstacle()))
            .or_else(|| self.subsets.as_ref()?.obstacle())
    }

    /// Why the routers cannot give this split.
    pub fn objection(&self, split: &Split) -> Option<Cause> {
        routers::objection(&self.routers, split).map(|why| Cause::new(Reason::RouteUnsuitable, why))
    }

    /// The same for any step of the plan, so that a release is refused and not left half-way.
    pub fn objection_to_plan(&self) -> Option<Cause> {
        let (steps, desired) = (self.record.steps(), self.inventory.desired);
        let of_step = |(index, step): (usize, &Step)| {
            let pods = step.pods(desired);
            let why = match self.inventory.replaces_pods
                && step.matches_or_mirrors()
                && pods == desired
                && desired > 0
            {
                true => "its batch replaces every pod, so the new ones would get every request"
                    .to_owned(),
                false => self.objection(&step.split(pods, desired))?.message,
            };
            Some(Cause::new(
                Reason::RouteUnsuitable,
                format!("step {}: {why}", index + 1),
            ))
        };
        self.objection(&Split::ALL)
            .or_else(|| steps.iter().enumerate().find_map(of_step))
    }

    /// The same, with what only shows while the Service and the routes are as the user left them.
    pub fn obstacle_to_start(&self) -> Option<Cause> {
        self.obstacle().or_else(|| {
            let ours: HashSet<&str> = self.inventory.all_pods().map(|pod| pod.uid()).collect();
            if self.traffic.isolation_label.is_none() && !self.behind_main.is_subset(&ours) {
                let message = format!(
                    "service/{} also leads to pods that are not of {}, and isolating the canary would cut them off; \
                     use traffic.isolationLabel, or a Service of the workload's own",
                    self.traffic.service,
                    self.record.workload()
                );
                return Some(Cause::new(Reason::ServiceUnsuitable, message));
            }
            let router = self.routers.iter().find(|router| router.feeds_canary())?;
            let message = format!(
                "{} already sends traffic to service/{}; give that backend weight 0, or remove it",
                router.title(),
                self.traffic.canary_service()
            );
            Some(Cause::new(Reason::RouteUnsuitable, message))
        }).or_else(|| self.objection_to_plan())
    }

    fn unsuitable(&self, service: &Object) -> Option<String> {
        let selector = Value::from(user_selector(service));
        let label = self.traffic.isolation_label.as_ref();
        if let Some(other) = service
            .annotation(marks::NARROWED_BY)
            .filter(|it| *it != self.record.name)
        {
            Some(format!("is in use by a release of Rollout {other:?}"))
        } else if Selector::of_labels(&selector).is_empty() {
            Some("has no selector".to_owned())
        } else if self.traffic.narrows_service() && service["spec"]["clusterIP"] == "None" {
            Some("is headless, and narrowing it would hide pods from their peers; route to a Service with a cluster IP".to_owned())
        } else if let Some(label) = label.filter(|label| selector[label].is_null()) {
            Some(format!("does not select on the isolation label {label:?}"))
        } else {
            let labels = &self.inventory.workload?.template()["metadata"]["labels"];
            (!Selector::of_labels(&selector).matches(labels))
                .then(|| format!("does not select the pods of {}", self.record.workload()))
        }
    }

    /// The side that we have narrowed the Service to.
    pub fn selects(&self) -> Option<Side> {
        if let Some(subsets) = &self.subsets {
            return subsets.selects();
        }
        let service = self.service.filter(|it| self.may_change(it))?;
        let has = |key: &str| !service["spec"]["selector"][key].is_null();
        (has(marks::STABLE) || has(marks::PRIMARY))
            .then_some(Side::Stable)
            .or(has(marks::RELEASE).then_some(Side::Canary))
    }

    /// Who has undone that, if nothing is narrowed any more.
    pub fn reset(&self) -> Option<Reset<'a>> {
        let undone = match &self.subsets {
            Some(subsets) => subsets.undone(),
            None => self.service.map(|it| (it, "/spec/selector")),
        };
        undone.map(|(object, pointers)| Reset::of(object, pointers))
    }

    fn may_change(&self, service: &Object) -> bool {
        service
            .annotation(marks::NARROWED_BY)
            .is_none_or(|name| name == self.record.name)
    }

    /// Whether requests reach the canary only by our doing.
    pub fn is_isolated(&self) -> bool {
        self.traffic.isolation_label.is_some()
            || self.selects().is_some_and(|side| {
                side == Side::Stable || side == self.inventory.main_side || self.is_a_switch()
            })
    }

    /// The user's own selector, and our label for one side.
    fn selector(&self, service: &Object, side: Side) -> Map<String, Value> {
        let release = self.record.status.release.as_ref();
        let ours = match side {
            Side::Stable => self.inventory.stable_label,
            Side::Canary => release.map(|release| (marks::RELEASE, release.hash.as_str())),
        };
        let mut selector = user_selector(service);
        selector.extend(ours.map(|(key, value)| (key.to_owned(), Value::from(value))));
        selector
    }

    /// Narrows the user's Service to one side.
    pub fn select(&self, side: Side) -> Option<Write> {
        self.inventory.stable_label?;
        let service = self
            .service
            .filter(|it| self.traffic.narrows_service() && self.may_change(it))?;
        let selector = Value::from(self.selector(service, side));
        let current = &service["spec"]["selector"];
        (*current != selector && !user_selector(service).is_empty()).then(|| {
            let annotations = json!({(marks::NARROWED_BY): self.record.name});
            Write::patch(service, json!({"metadata": {"annotations": annotations}, "spec": {"selector": merge_patch(current, &selector)}}))
        })
    }

    /// Lets requests reach all of the workload's pods again.
    pub fn widen(&self) -> Vec<Write> {
        self.subsets.as_ref().map_or_else(
            || self.restore_service().into_iter().collect(),
            |it| it.unpin(),
        )
    }

    fn restore_service(&self) -> Option<Write> {
        let service = self.service.filter(|it| self.may_change(it))?;
        if self.selects().is_none() && service.annotation(marks::NARROWED_BY).is_none() {
            return None;
        }
        Write::edit(service, |service| {
            for key in [marks::STABLE, marks::RELEASE, marks::PRIMARY] {
                remove(service, &["spec", "selector", key]);
            }
            remove(service, &["metadata", "annotations", marks::NARROWED_BY]);
        })
    }

    /// With no router, the Service's selector is the one switch.
    pub fn is_a_switch(&self) -> bool {
        self.routers.is_empty()
    }

    /// Whether that switch has given the new pods all traffic.
    pub fn has_switched(&self, release: &Release) -> bool {
        self.is_a_switch() && release.routed == Split::ALL
    }

    /// Endpoints are still listed for a moment after their pods were scaled away.
    pub fn canary_serves(&self) -> bool {
        self.canary_endpoints > 0 && self.inventory.canary.size > 0
    }

    pub fn has_canary_service(&self) -> bool {
        self.canary_service.is_some()
    }

    /// The canary Service is aimed at the new pods only after the user's has been narrowed.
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

    pub fn leads_to_stable(&self) -> bool {
        self.inventory
            .stable
            .pods
            .iter()
            .all(|pod| !pod.is_ready() || self.behind_main.contains(pod.uid()))
    }

    /// Whether the canary Service, aimed at stable, has found every pod that serves now.
    pub fn probe_succeeded(&self) -> bool {
        let marker = self.record.status.release.as_ref().map(|it| &*it.hash);
        let serving = self.inventory.all_pods().filter(|pod| {
            pod.label(marks::STABLE) == marker
                && pod.is_ready()
                && self.behind_main.contains(pod.uid())
        });
        serving
            .into_iter()
            .all(|pod| self.behind_canary.contains(pod.uid()))
    }

    pub fn delete_canary_service(&self) -> Option<Write> {
        Write::delete(self.canary_service?)
    }

    pub fn render(&self, split: &Split) -> Vec<Write> {
        self.routers
            .iter()
            .filter_map(|router| router.render(split))
            .collect()
    }
}

fn user_selector(service: &Object) -> Map<String, Value> {
    let theirs =
        entries(&service["spec"]["selector"]).filter(|(key, _)| !key.starts_with(marks::PREFIX));
    theirs
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}
