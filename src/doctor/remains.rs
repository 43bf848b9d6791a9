//! Sorts the marks in a namespace by the Rollout that made them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Finding, Problem, is_rebuilt, site::Site};
use crate::{
    api::{Record, Style},
    cluster::{Api, ApiError, Cluster},
    engine::{
        movers,
        routers::{self, noted_services as notes},
    },
    model::{Kind, Object, Query, Selector, json::*, marks},
};

const MADE_UP: &str = "doctor-";

/// What one Rollout has in the cluster.
#[derive(Default)]
pub struct Remains<'a> {
    pub name: String,
    /// No mark gave its name, so that is made up.
    pub nameless: bool,
    pub workload: Option<&'a Object>,
    /// The ReplicaSets that it made and has not handed over.
    pub sets: Vec<&'a Object>,
    pub canary_service: Option<&'a Object>,
    pub primary: Option<&'a Object>,
    /// The user's Service, which may be gone.
    pub service: Option<String>,
}

/// The value of either of our labels in a selector or a set of labels.
pub fn marker(labels: &Value) -> Option<&str> {
    labels[marks::STABLE]
        .as_str()
        .or(labels[marks::RELEASE].as_str())
}

pub fn template_marker(object: &Object) -> Option<&str> {
    marker(&object.template()["metadata"]["labels"])
}

fn is_narrowed(service: &Object) -> bool {
    let ours = service.label(marks::ROLLOUT).is_some();
    !ours
        && (service.annotation(marks::NARROWED_BY).is_some()
            || marker(&service["spec"]["selector"]).is_some())
}

/// Whether a Service, as its author wrote it, selects a workload's pods.
fn leads_to(service: &Object, workload: &Object) -> bool {
    let mut labels = service["spec"]["selector"].clone();
    for key in [marks::STABLE, marks::RELEASE] {
        remove(&mut labels, &[key]);
    }
    let selector = Selector::of_labels(&labels);
    selector.selects(&workload.template()["metadata"]["labels"])
}

/// From its name, since the collector drops an ownerRef whose owner is gone.
pub fn workload_name(set: &Object) -> Option<&str> {
    set.name()
        .strip_suffix(set.template_label(marks::POD_TEMPLATE_HASH)?)?
        .strip_suffix('-')
}

/// The remains of every Rollout, also of those that have a record.
pub fn gather(site: &Site) -> Vec<Remains<'_>> {
    let services = || site.live(Kind::SERVICE);
    let made = site
        .live(Kind::REPLICA_SET)
        .filter(|it| it.controller().is_none())
        .chain(services());
    let names: BTreeSet<&str> = (site.workloads().filter_map(|it| it.label(marks::HELD_BY)))
        .chain(
            made.chain(site.workloads())
                .filter_map(|it| it.label(marks::ROLLOUT)),
        )
        .chain(
            site.copied_routes()
                .filter_map(|it| it.label(marks::ROLLOUT)),
        )
        .chain(services().filter_map(|it| it.annotation(marks::NARROWED_BY)))
        .collect();
    let mut all: Vec<Remains> = names.into_iter().map(|name| named(site, name)).collect();

    // A late write, or a tool that stripped a label, leaves marks that name nobody.
    let nameless = |title: String| Remains {
        name: format!("{MADE_UP}{}", digest(&title.into())),
        nameless: true,
        ..Remains::default()
    };
    for workload in site.workloads().filter(|it| template_marker(it).is_some()) {
        let known = all
            .iter()
            .any(|it| it.workload.is_some_and(|it| it.uid() == workload.uid()))
            || site
                .sound_records()
                .any(|it| movers::is_workload_of(workload, it));
        if !known {
            let service = marked_service(site, workload);
            all.push(Remains {
                workload: Some(workload),
                service,
                ..nameless(workload.to_string())
            });
        }
    }
    let noted = site.routes().flat_map(notes).map(|(service, _)| service);
    for service in noted.chain(
        services()
            .filter(|it| is_narrowed(it))
            .map(|it| it.name().to_owned()),
    ) {
        let known = all.iter().any(|it| it.service.as_ref() == Some(&service))
            || site
                .sound_records()
                .filter_map(Record::traffic)
                .any(|it| it.service == service);
        if !known {
            all.push(Remains {
                service: Some(service.clone()),
                ..nameless(Kind::SERVICE.title(&service))
            });
        }
    }
    all
}

/// Whether the record stands for marks that name no Rollout.
pub fn is_made_up(record: &Record) -> bool {
    is_rebuilt(record) && record.name.starts_with(MADE_UP)
}

fn named<'a>(site: &'a Site, name: &str) -> Remains<'a> {
    let ours = |it: &&Object| it.label(marks::ROLLOUT) == Some(name) && it.controller().is_none();
    let mut sets: Vec<&Object> = site.live(Kind::REPLICA_SET).filter(ours).collect();
    sets.sort_by_key(|set| std::cmp::Reverse(set.replicas()));
    let (canary_service, primary) = (
        site.live(Kind::SERVICE).find(ours),
        site.workloads().find(ours),
    );
    let narrowed = site
        .live(Kind::SERVICE)
        .find(|it| it.annotation(marks::NARROWED_BY) == Some(name));

    let of_sets = sets.first().and_then(|set| {
        site.live(Kind::DEPLOYMENT)
            .find(|it| Some(it.name()) == workload_name(set))
    });
    let held = || {
        site.workloads()
            .find(|it| it.label(marks::HELD_BY) == Some(name))
    };
    let behind = || {
        let service = narrowed.or(canary_service)?;
        site.workloads()
            .find(|it| template_marker(it).is_some() && leads_to(service, it))
    };
    let workload = of_sets.or_else(held).or_else(behind);

    let noted = || {
        let canary = canary_service?.name();
        site.routes()
            .flat_map(notes)
            .find(|(_, noted)| noted == canary)
            .map(|(service, _)| service)
    };
    let copied = || Some(notes(site.copied_routes().find(ours)?).pop()?.0);
    let service = (narrowed.map(|it| it.name().to_owned()))
        .or_else(copied)
        .or_else(noted)
        .or_else(|| marked_service(site, workload?))
        .or_else(|| Some(original_of(site, canary_service?)));
    Remains {
        name: name.to_owned(),
        nameless: false,
        workload,
        sets,
        canary_service,
        primary,
        service,
    }
}

/// A Service of this workload that we have changed, or split a route for, without signing it.
fn marked_service(site: &Site, workload: &Object) -> Option<String> {
    let noted: Vec<String> = site
        .routes()
        .flat_map(notes)
        .map(|(service, _)| service)
        .collect();
    site.live(Kind::SERVICE)
        .filter(|it| it.annotation(marks::NARROWED_BY).is_none() && leads_to(it, workload))
        .find(|it| is_narrowed(it) || noted.iter().any(|name| name == it.name()))
        .map(|it| it.name().to_owned())
}

/// The Service that a canary Service was copied from, where no mark says.
fn original_of(site: &Site, canary: &Object) -> String {
    let by_default = canary.name().strip_suffix("-canary");
    let alike = |service: &&Object| {
        entries(&canary["spec"]["selector"]).all(|(key, value)| {
            key.starts_with(marks::PREFIX) || service["spec"]["selector"][key] == *value
        })
    };
    let routed = |service: &Object| {
        site.routes()
            .any(|route| routers::leftover_reader(route).names_service(route, service.name()))
    };
    let found = site
        .live(Kind::SERVICE)
        .filter(|it| it.label(marks::ROLLOUT).is_none())
        .filter(alike)
        .max_by_key(|it| (Some(it.name()) == by_default, routed(it)));
    found
        .map(Object::name)
        .or(by_default)
        .unwrap_or("unknown")
        .to_owned()
}

impl Remains<'_> {
    pub fn user_service<'s>(&self, site: &'s Site) -> Option<&'s Object> {
        site.snapshot.get(Kind::SERVICE, self.service.as_ref()?)
    }

    /// The canary Service that a route's note names.
    pub fn noted_canary(&self, route: &Object) -> Option<String> {
        notes(route)
            .into_iter()
            .find(|(service, _)| Some(service) == self.service.as_ref())
            .map(|it| it.1)
    }

    pub fn has_changed(&self, route: &Object) -> bool {
        let kind = routers::leftover_reader(route);
        self.noted_canary(route).is_some()
            || self
                .canary_service
                .is_some_and(|it| kind.has_leftover(route, it))
    }

    /// False if another Rollout has taken the workload since.
    pub fn may_touch(&self, workload: &Object) -> bool {
        workload
            .label(marks::HELD_BY)
            .is_none_or(|holder| holder == self.name)
    }

    pub fn findings(&self, site: &Site) -> Vec<Finding> {
        let mut found = Vec::new();
        let mut add = |problem, object: &Object, message: &str| {
            let rollout = (!self.nameless).then(|| self.name.clone());
            found.push(Finding {
                rollout,
                ..Finding::new(problem, object, message)
            });
        };
        if let Some(workload) = self.workload.filter(|it| self.may_touch(it)) {
            if workload.label(marks::HELD_BY).is_some() {
                add(Problem::Hold, workload, "is held by a Rollout that is gone");
            }
            if template_marker(workload).is_some() {
                add(
                    Problem::Marker,
                    workload,
                    "has our marker in its pod template",
                );
            }
        }
        if let Some(service) = self.user_service(site).filter(|it| is_narrowed(it)) {
            add(
                Problem::NarrowedService,
                service,
                "is narrowed to the pods of one revision",
            );
        }
        for route in site.routes().filter(|it| self.has_changed(it)) {
            add(
                Problem::RouteChanged,
                route,
                "still has the weights or the note of a release",
            );
        }
        if let Some(primary) = self.primary {
            add(
                Problem::Primary,
                primary,
                "is the primary of a Rollout that is gone",
            );
        }
        for set in &self.sets {
            add(
                Problem::CanaryReplicaSet,
                set,
                &format!("is left from a release, at size {}", set.replicas()),
            );
        }
        if let Some(service) = self.canary_service {
            add(Problem::CanaryService, service, "is left from a release");
        }
        found
    }
}

/// Something that shows a release in this Rollout's name, of which `record` knows nothing.
///
/// A new record cannot take that over: it may name other routes, and would then remove pods that
/// still have traffic. A hold alone, or an idle ReplicaSet, is safe to inherit. In the other styles
/// `--fix` takes no release down, so a new record is the only way out.
pub async fn unfinished(
    cluster: &Cluster,
    record: &Record,
    workload: &Object,
) -> Result<Option<String>, ApiError> {
    if record.status.binding.is_some() || matches!(record.style(), Style::InPlace | Style::Primary)
    {
        return Ok(None);
    }
    let ours = marks::made_by(&record.name);
    let queries = [Kind::REPLICA_SET, Kind::SERVICE].map(|kind| Query::labelled(kind, &ours));
    let (made, passing) = cluster.snapshot(&record.namespace, &queries).await;
    passing.map_or(Ok(()), Err)?;
    let running = made.all(Kind::REPLICA_SET).filter(|it| it.replicas() > 0);
    let marked =
        workload.label(marks::HELD_BY) == Some(&record.name) && template_marker(workload).is_some();
    Ok(running
        .chain(made.all(Kind::SERVICE))
        .chain(marked.then_some(workload))
        .next()
        .map(ToString::to_string))
}
