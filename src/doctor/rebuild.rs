//! Rebuilds a record from a Rollout's leftovers. The new record asks for its own deletion.

use serde_json::Value;

use super::{
    leftovers::{self, Leftovers},
    scan::Scan,
};
use crate::{
    api::{
        Attribution, Binding, Cause, Custom, Ending, Op, Operation, Outcome, Reason, Record,
        Release, Revision, Span, Spec, Stage, Traffic, WorkloadRef,
    },
    cluster::store,
    engine::{
        movers::{self, deployment},
        network::noted_foreign_routes,
        observe, routers,
    },
    model::{Kind, Object, Pod, Query, Selector, json::*, marks, template},
};

/// The reason on the delete request. It is also how we recognise a rebuilt record.
const WHY: &str = "the record was lost, and doctor rebuilt it";

/// What a rebuilt record needs that no mark can tell.
pub struct Settings {
    /// Stands in for `traffic.settle`, which was lost with the record.
    pub settle: Span,
    pub act: Attribution,
}

pub fn is_rebuilt(record: &Record) -> bool {
    record
        .status
        .requests
        .delete
        .as_ref()
        .is_some_and(|act| act.why.as_deref() == Some(WHY))
}

/// The error says why these leftovers must be left alone for now.
pub fn record(scan: &Scan, leftovers: &Leftovers, settings: &Settings) -> Result<Record, String> {
    if let Some(why) = unsafe_for_now(scan, leftovers).or_else(|| needs_the_spec(scan, leftovers)) {
        return Err(why);
    }
    let set = leftovers.sets.first().copied();
    let workload_ref = match leftovers.workload {
        Some(it) => WorkloadRef {
            api_version: None,
            kind: it.kind().name.into(),
            name: it.name().into(),
        },
        None => WorkloadRef::deployment(
            set.and_then(leftovers::workload_name)
                .unwrap_or(&leftovers.name),
        ),
    };
    let spec = Spec {
        traffic: traffic(scan, leftovers, settings.settle),
        ..Spec::new(workload_ref, Vec::new())
    };
    let workload = leftovers.workload.filter(|it| leftovers.may_touch(it));
    let binding = match workload {
        Some(workload) => movers::binding(&spec, workload),
        // No workload has an empty UID, so the driver will treat the workload as deleted.
        None => Binding {
            workload_ref: spec.workload_ref.clone(),
            style: spec.style(),
            traffic: spec.traffic.clone(),
            uid: String::new(),
            selector: set.map_or_else(
                || marks::made_by(&leftovers.name),
                |set| Selector::of(&set["spec"]["selector"]).to_query(),
            ),
        },
    };
    let mut record = Record::new(&scan.namespace, &leftovers.name, spec);
    let act = Attribution {
        why: Some(WHY.to_owned()),
        ..settings.act.clone()
    };
    record.status.binding = Some(binding);
    // The lost record's last driver may still have a write on its way, so start with a fence.
    record.status.epoch = 1;
    if let Some(workload) = workload {
        let (stable, release) = match workload.kind() {
            Kind::DEPLOYMENT => of_deployment(scan, leftovers, &record, workload, &act),
            _ => (Some(workload.revision().clone()), None),
        };
        record.status.stable_revision = stable;
        record.status.release = release.map(Box::new);
    }
    record.status.requests.delete = Some(act);
    record.status.phase = record.phase(None);
    store::check(&record).map_err(|why| format!("its marks make no valid record: {why}"))?;
    Ok(record)
}

/// The routes that would own the canary Service, if they were in its namespace.
fn foreign_routes(leftovers: &Leftovers) -> Vec<Query> {
    leftovers
        .canary_service
        .map(noted_foreign_routes)
        .unwrap_or_default()
}

/// Why a teardown could do harm now: routes that we cannot read, or another Rollout in the way.
fn unsafe_for_now(scan: &Scan, leftovers: &Leftovers) -> Option<String> {
    // The owners of the canary Service are the routers that matter. Without it, any router might.
    let owners = leftovers
        .canary_service
        .map(|it| items(&it["metadata"]["ownerReferences"]));
    let matters = |query: &Query| {
        if query.namespace.is_some() {
            return foreign_routes(leftovers).contains(query);
        }
        owners.map_or(routers::kind_of(query.kind).is_some(), |all| {
            all.iter().any(|it| it["kind"] == query.kind.name)
        })
    };
    if leftovers.service.is_some()
        && scan
            .snapshot
            .unreadable
            .iter()
            .any(|(query, _)| matters(query))
    {
        return Some("it is not safe to mend without reading the routes".to_owned());
    }
    scan.valid_records().find_map(|other| {
        let name = &other.name;
        let shares = leftovers
            .workload
            .is_some_and(|it| movers::is_workload_of(it, other))
            || other
                .traffic()
                .is_some_and(|it| Some(&it.service) == leftovers.service.as_ref());
        if *name == leftovers.name {
            Some(format!(
                "a later Rollout has the name, so run `kubectl rollouts delete {name}` first"
            ))
        } else {
            (shares && other.status.release.is_some())
                .then(|| format!("it can be mended once the release of Rollout {name:?} has ended"))
        }
    })
}

/// If the marks do not say enough to rebuild the record, tells the user to apply the Rollout again.
fn needs_the_spec(scan: &Scan, leftovers: &Leftovers) -> Option<String> {
    let again = format!(
        "apply the Rollout again, then run `kubectl rollouts delete {}`",
        leftovers.name
    );
    let workload = leftovers.workload.filter(|it| leftovers.may_touch(it));
    if leftovers.primary.is_some() || workload.is_some_and(|it| it.label(marks::SIZE).is_some()) {
        return Some(again);
    }
    let may_be_mid_release = match workload {
        Some(it) if it.kind() == Kind::DEPLOYMENT => is_midway_in_place(scan, it),
        Some(it) => {
            let settled = it.is_observed() && it.pod_counts().updated == it.pod_counts().all;
            it.kind().group() != "apps" || !settled || leftovers.service.is_some()
        }
        // No workload was found. If the Service selects marked pods that no ReplicaSet owns, they
        // belong to a custom kind, which `doctor` does not read.
        None => leftovers
            .user_service(scan)
            .and_then(|it| leftovers::marker(&it["spec"]["selector"]))
            .is_some_and(|marker| {
                let of_a_set = |pod: Pod| {
                    scan.snapshot
                        .all(Kind::REPLICA_SET)
                        .any(|it| pod.controller() == Some(it.uid()))
                };
                scan.live_pods()
                    .any(|pod| pod.label(marks::STABLE) == Some(marker) && !of_a_set(pod))
            }),
    };
    may_be_mid_release
        .then(|| format!("give the workload the template of its stable pods, {again}"))
}

/// Whether a Deployment is in the middle of an InPlace release. The other styles hand the new
/// ReplicaSet over at full size, so one that the Deployment owns and that is smaller has not passed
/// its gates.
fn is_midway_in_place(scan: &Scan, workload: &Object) -> bool {
    let active = || {
        scan.live(Kind::REPLICA_SET)
            .filter(|it| it.controller() == Some(workload.uid()) && it.replicas() > 0)
    };
    let newest = active().max_by_key(|set| deployment::created(set));
    active().count() > 1
        && deployment::is_paused(workload)
        && newest.is_some_and(|set| {
            leftovers::template_marker(set).is_some() && set.replicas() < workload.replicas()
        })
}

/// The Service and the routers, as far as the marks show them.
fn traffic(scan: &Scan, leftovers: &Leftovers, settle: Span) -> Option<Traffic> {
    let service = leftovers.service.as_ref()?;
    // Include every owner of the canary Service. A route that was restored a moment ago has no
    // mark, but its gateway may still send traffic to the canary.
    let foreign = foreign_routes(leftovers);
    let involved = |route: &&Object| {
        leftovers.has_changed(scan, route)
            || foreign
                .iter()
                .any(|query| query.title() == route.to_string())
            || leftovers
                .canary_service
                .is_some_and(|it| it.is_owned_by(route))
    };
    let canary_service = (leftovers.canary_service.map(|it| it.name().to_owned())).or_else(|| {
        scan.routes()
            .find_map(|route| leftovers.noted_canary(scan, route))
    });
    let mut traffic = Traffic {
        canary_service,
        other_services: leftovers
            .other_services
            .iter()
            .map(|it| it.name().to_owned())
            .collect(),
        settle,
        ..Traffic::new(service)
    };
    for route in scan.routes().filter(involved) {
        let kind = routers::kind_of(route.kind());
        let name = kind
            .and_then(|it| it.original_of(route))
            .unwrap_or_else(|| route.listed_name());
        match kind {
            Some(kind)
                if route.foreign_namespace().is_some()
                    || !routers::custom::has_patched(route, service) =>
            {
                if !kind.names(&traffic).contains(&name) {
                    kind.add(&mut traffic, name);
                }
            }
            _ => traffic.custom.push(custom_router(route.kind(), name)),
        }
    }
    // The driver leaves the Services alone unless some route is listed. The route need not exist.
    if !traffic.has_router() {
        routers::add_placeholder(&mut traffic, &leftovers.name);
    }
    if traffic.other_services.is_empty() {
        traffic.isolation_label = isolation_label(scan, leftovers);
    }
    Some(traffic)
}

/// A custom router whose patch changes nothing. The real patch was lost with the record, and is not
/// needed: restoring the object takes only our note on it.
fn custom_router(kind: Kind, name: String) -> Custom {
    Custom {
        api_version: kind.api_version.into(),
        kind: kind.name.into(),
        name,
        patch: vec![Operation {
            op: Op::Test,
            path: "/kind".into(),
            from: None,
            value: Some(kind.name.into()),
        }],
        ready_condition: None,
    }
}

/// The label of the Service's selector that the canary's pods lack, if they were kept out that way.
fn isolation_label(scan: &Scan, leftovers: &Leftovers) -> Option<String> {
    let service = leftovers
        .user_service(scan)
        .filter(|it| it.annotation(marks::NARROWED_BY).is_none())?;
    let canary: &Value =
        (leftovers.canary_service.map(|it| &it["spec"]["selector"])).or(leftovers
            .sets
            .first()
            .map(|set| &set.template()["metadata"]["labels"]))?;
    let mut keys = entries(&service["spec"]["selector"]).map(|(key, _)| key);
    keys.find(|key| !key.starts_with(marks::PREFIX) && canary[key].is_null())
        .cloned()
}

/// The stable revision of a Deployment, and the release that was in flight.
fn of_deployment(
    scan: &Scan,
    leftovers: &Leftovers,
    record: &Record,
    workload: &Object,
    act: &Attribution,
) -> (Option<Revision>, Option<Release>) {
    let owned = scan
        .live(Kind::REPLICA_SET)
        .filter(|set| set.controller() == Some(workload.uid()));
    let mut active: Vec<&Object> = owned.filter(|set| set.replicas() > 0).collect();
    active.sort_by_key(|set| deployment::created(set));
    let canary = leftovers
        .sets
        .first()
        .copied()
        .filter(|set| set.replicas() > 0);
    let hash = (canary.and_then(|set| set.template_label(marks::POD_TEMPLATE_HASH)))
        .or_else(|| leftovers::marker(&leftovers.user_service(scan)?["spec"]["selector"]))
        .or(leftovers::template_marker(workload));
    let handed_over = active
        .iter()
        .copied()
        .find(|set| set.template_label(marks::POD_TEMPLATE_HASH) == hash);
    let oldest = active.first().map(|set| set.revision().clone());

    // If the record has a stable revision, the driver holds the Deployment and resumes it at the
    // end. So give none to a Deployment that its owner has paused, or that is rolling out by
    // itself.
    let running = observe(record, &scan.snapshot)
        .inventory()
        .running
        .clone()
        .ok();
    let is_held = workload.label(marks::HELD_BY).is_some();
    let is_paused = deployment::is_paused(workload);
    let stable = if is_held && is_paused {
        handed_over
            .map(|set| set.revision().clone())
            .or(running)
            .or(oldest.clone())
    } else if !is_paused && leftovers::template_marker(workload).is_some() {
        running
    } else {
        None
    };
    let release = hash.map(|hash| {
        let source = handed_over.or(canary).unwrap_or(workload);
        // Once the new ReplicaSet is handed over, the old pods are going. The only safe way is
        // forward.
        let forward = handed_over.is_some() && stable.as_ref() == Some(source.revision());
        let from = if forward {
            oldest
        } else {
            stable.clone().or(oldest)
        };
        let cause = Cause::new(Reason::Deleted, WHY);
        Release {
            number: 1,
            revision: source
                .label(marks::REVISION)
                .map_or(source.revision().clone(), |it| Revision(it.into())),
            from: from.unwrap_or_default(),
            images: template::images(source.template()),
            hash: hash.to_owned(),
            started: act.clone(),
            stage: if forward { Stage::Retire } else { Stage::Steps },
            replicas: workload.replicas(),
            ending: (!forward).then(|| Ending {
                outcome: Outcome::Cancelled,
                cause,
                template_restored: stable.is_none(),
            }),
            ..Release::default()
        }
    });
    (stable, release)
}
