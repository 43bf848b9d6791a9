//! From the remains of a Rollout to a record that asks for its own deletion.

use serde_json::Value;

use super::{
    remains::{self, Remains},
    site::Site,
};
use crate::{
    api::{
        Act, Binding, Cause, Custom, Ending, Op, Operation, Outcome, Reason, Record, Release,
        Revision, Span, Spec, Stage, Traffic, WorkloadRef,
    },
    cluster::store,
    engine::{
        movers::{self, deployment},
        routers, standing,
    },
    model::{Kind, Object, Pod, Selector, json::*, marks, template},
};

const WHY: &str = "the record was lost, and doctor rebuilt it";

pub struct Settings {
    /// The lost record's own value is not written anywhere else.
    pub settle: Span,
    pub act: Act,
}

pub fn is_rebuilt(record: &Record) -> bool {
    record
        .status
        .requests
        .delete
        .as_ref()
        .is_some_and(|act| act.why.as_deref() == Some(WHY))
}

/// The error says why these remains must be left alone for now.
pub fn record(site: &Site, remains: &Remains, settings: &Settings) -> Result<Record, String> {
    refuse(site, remains)
        .or_else(|| beyond_repair(site, remains))
        .map_or(Ok(()), Err)?;
    let set = remains.sets.first().copied();
    let workload_ref = match remains.workload {
        Some(it) => WorkloadRef {
            api_version: None,
            kind: it.kind().name.into(),
            name: it.name().into(),
        },
        None => WorkloadRef::deployment(
            set.and_then(remains::workload_name)
                .unwrap_or(&remains.name),
        ),
    };
    let spec = Spec {
        traffic: traffic(site, remains, settings.settle),
        ..Spec::new(workload_ref, Vec::new())
    };
    let workload = remains.workload.filter(|it| remains.may_touch(it));
    let binding = match workload {
        Some(workload) => movers::binding(&spec, workload),
        // No workload has an empty UID, so the driver takes it for gone.
        None => Binding {
            workload_ref: spec.workload_ref.clone(),
            style: spec.style(),
            traffic: spec.traffic.clone(),
            uid: String::new(),
            selector: set.map_or_else(
                || marks::made_by(&remains.name),
                |set| Selector::of(&set["spec"]["selector"]).to_query(),
            ),
        },
    };
    let mut record = Record::new(&site.namespace, &remains.name, spec);
    let act = Act {
        why: Some(WHY.to_owned()),
        ..settings.act.clone()
    };
    record.status.binding = Some(binding);
    // The lost record's last driver may still have a write on its way.
    record.status.epoch = 1;
    if let Some(workload) = workload {
        (record.status.stable_revision, record.status.release) = match workload.kind() {
            Kind::DEPLOYMENT => of_deployment(site, remains, &record, workload, &act),
            _ => (Some(workload.revision().clone()), None),
        };
    }
    record.status.requests.delete = Some(act);
    record.status.phase = standing::phase(&record, &record.status, None);
    store::check(&record).map_err(|why| format!("its marks make no valid record: {why}"))?;
    Ok(record)
}

fn refuse(site: &Site, remains: &Remains) -> Option<String> {
    // A canary Service's owners tell which routers matter. Without one, any might.
    let owners = remains
        .canary_service
        .map(|it| items(&it["metadata"]["ownerReferences"]));
    let matters = |kind: Kind| {
        owners.map_or(routers::kind_of(kind).is_some(), |all| {
            all.iter().any(|it| it["kind"] == kind.name)
        })
    };
    if remains.service.is_some()
        && site
            .snapshot
            .unreadable
            .iter()
            .any(|(query, _)| matters(query.kind))
    {
        return Some("it is not safe to mend without reading the routes".to_owned());
    }
    site.sound_records().find_map(|other| {
        let name = &other.name;
        let shares = remains
            .workload
            .is_some_and(|it| movers::is_workload_of(it, other))
            || other
                .traffic()
                .is_some_and(|it| Some(&it.service) == remains.service.as_ref());
        if *name == remains.name {
            Some(format!(
                "a later Rollout has the name, so run `kubectl rollouts delete {name}` first"
            ))
        } else {
            (shares && other.status.release.is_some())
                .then(|| format!("it can be mended once the release of Rollout {name:?} has ended"))
        }
    })
}

/// Remains whose marks do not say enough to rebuild the record from.
fn beyond_repair(site: &Site, remains: &Remains) -> Option<String> {
    let again = format!(
        "apply the Rollout again, then run `kubectl rollouts delete {}`",
        remains.name
    );
    let workload = remains.workload.filter(|it| remains.may_touch(it));
    if remains.primary.is_some() || workload.is_some_and(|it| it.label(marks::SIZE).is_some()) {
        return Some(again);
    }
    let unsure = match workload {
        Some(it) if it.kind() == Kind::DEPLOYMENT => is_midway_in_place(site, it),
        Some(it) => {
            let settled = it.is_observed() && it.pod_counts().updated == it.pod_counts().all;
            it.kind().group() != "apps" || !settled || remains.service.is_some()
        }
        // The Service leads to the pods of a kind that is not read here.
        None => remains
            .user_service(site)
            .and_then(|it| remains::marker(&it["spec"]["selector"]))
            .is_some_and(|marker| {
                let of_a_set = |pod: Pod| {
                    site.snapshot
                        .all(Kind::REPLICA_SET)
                        .any(|it| pod.controller() == Some(it.uid()))
                };
                site.live_pods()
                    .any(|pod| pod.label(marks::STABLE) == Some(marker) && !of_a_set(pod))
            }),
    };
    unsure.then(|| format!("give the workload the template of its stable pods, {again}"))
}

/// A canary is handed over at full size. One that is owned and smaller has not passed its gates.
fn is_midway_in_place(site: &Site, workload: &Object) -> bool {
    let active = || {
        site.live(Kind::REPLICA_SET)
            .filter(|it| it.controller() == Some(workload.uid()) && it.replicas() > 0)
    };
    let newest = active().max_by_key(|set| deployment::created(set));
    active().count() > 1
        && deployment::is_paused(workload)
        && newest.is_some_and(|set| {
            remains::template_marker(set).is_some() && set.replicas() < workload.replicas()
        })
}

fn traffic(site: &Site, remains: &Remains, settle: Span) -> Option<Traffic> {
    let service = remains.service.as_ref()?;
    // A route that was restored a moment ago has no mark, but its gateway still needs time.
    let involved = |route: &&Object| {
        remains.has_changed(route)
            || remains
                .canary_service
                .is_some_and(|it| it.is_owned_by(route))
    };
    let canary_service = (remains.canary_service.map(|it| it.name().to_owned()))
        .or_else(|| site.routes().find_map(|route| remains.noted_canary(route)));
    let mut traffic = Traffic {
        canary_service,
        settle,
        ..Traffic::new(service)
    };
    for route in site.routes().filter(involved) {
        let kind = routers::kind_of(route.kind());
        let name = kind
            .and_then(|it| it.original_of(route))
            .unwrap_or_else(|| route.name().to_owned());
        match kind {
            Some(kind) if !routers::custom::has_patched(route, service) => {
                if !kind.names(&traffic).contains(&name) {
                    kind.add(&mut traffic, name);
                }
            }
            _ => traffic.custom.push(custom_router(route.kind(), name)),
        }
    }
    // The driver leaves the Services alone unless some route is listed. The route need not exist.
    if !traffic.has_router() {
        routers::add_placeholder(&mut traffic, &remains.name);
    }
    traffic.isolation_label = isolation_label(site, remains);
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

/// The label of the Service's selector that the canary goes without.
fn isolation_label(site: &Site, remains: &Remains) -> Option<String> {
    let service = remains
        .user_service(site)
        .filter(|it| it.annotation(marks::NARROWED_BY).is_none())?;
    let canary: &Value = (remains.canary_service.map(|it| &it["spec"]["selector"])).or(remains
        .sets
        .first()
        .map(|set| &set.template()["metadata"]["labels"]))?;
    let mut keys = entries(&service["spec"]["selector"]).map(|(key, _)| key);
    keys.find(|key| !key.starts_with(marks::PREFIX) && canary[key].is_null())
        .cloned()
}

/// The stable revision of a Deployment, and the release that was in flight.
fn of_deployment(
    site: &Site,
    remains: &Remains,
    record: &Record,
    workload: &Object,
    act: &Act,
) -> (Option<Revision>, Option<Release>) {
    let owned = site
        .live(Kind::REPLICA_SET)
        .filter(|set| set.controller() == Some(workload.uid()));
    let mut active: Vec<&Object> = owned.filter(|set| set.replicas() > 0).collect();
    active.sort_by_key(|set| deployment::created(set));
    let canary = remains
        .sets
        .first()
        .copied()
        .filter(|set| set.replicas() > 0);
    let hash = (canary.and_then(|set| set.template_label(marks::POD_TEMPLATE_HASH)))
        .or_else(|| remains::marker(&remains.user_service(site)?["spec"]["selector"]))
        .or(remains::template_marker(workload));
    let handed_over = active
        .iter()
        .copied()
        .find(|set| set.template_label(marks::POD_TEMPLATE_HASH) == hash);
    let oldest = active.first().map(|set| set.revision().clone());

    // With a stable revision the driver holds the workload, and at the end resumes it. That must not
    // happen to one that its owner has paused, or that is rolling by itself.
    let running = movers::mover(record, &site.snapshot)
        .inventory()
        .running
        .clone()
        .ok();
    let stable = match (
        workload.label(marks::HELD_BY).is_some(),
        deployment::is_paused(workload),
    ) {
        (true, true) => handed_over
            .map(|set| set.revision().clone())
            .or(running)
            .or(oldest.clone()),
        (_, false) if remains::template_marker(workload).is_some() => running,
        _ => None,
    };
    let release = hash.map(|hash| {
        let source = handed_over.or(canary).unwrap_or(workload);
        // Past the hand-over the old pods are going, so the only safe way is forward.
        let forward = handed_over.is_some() && stable.as_ref() == Some(source.revision());
        let cause = Cause::new(Reason::Deleted, WHY);
        Release {
            number: 1,
            revision: source
                .label(marks::REVISION)
                .map_or(source.revision().clone(), |it| Revision(it.into())),
            from: stable
                .clone()
                .filter(|_| !forward)
                .or(oldest)
                .unwrap_or_default(),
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
