//! Leftovers that one write removes: stamps, dead Leases, and markers that nothing selects on.

use super::{
    Finding, Problem, Report,
    remains::{self, Remains},
    site::Site,
};
use crate::{
    api::Time,
    cluster::lease,
    model::{Kind, Metadata, Write, marks},
};

pub fn examine(site: &Site, all: &[Remains], now: Time, report: &mut Report) {
    let mut add = |problem, object: Metadata, message: &str, write: Option<Write>| {
        report.findings.push(Finding::new(problem, object, message));
        report
            .sweeps
            .extend(write.map(|write| (site.namespace.clone(), write)));
    };
    let sets = || site.live(Kind::REPLICA_SET);

    // A stamp starts with the UID of its record.
    let is_orphan = |stamp: &str| {
        let owner = stamp.split('-').next().unwrap_or_default();
        !site
            .records
            .iter()
            .any(|(record, _)| record.uid().get(..8) == Some(owner))
    };
    for object in site
        .workloads()
        .chain(sets())
        .chain(site.live(Kind::SERVICE))
        .chain(site.routes())
    {
        if object.label(marks::EPOCH).is_some_and(is_orphan) {
            let write = Write::label(object, marks::EPOCH, None);
            add(
                Problem::Stamp,
                object.metadata(),
                "has the stamp of a Rollout that is gone",
                write,
            );
        }
    }

    // Where the workload is some Rollout's, its driver takes the markers off in the right order.
    let is_tended = |set: Metadata| {
        set.label(marks::ROLLOUT).is_some()
            || all
                .iter()
                .filter_map(|it| it.workload)
                .any(|it| set.controller() == Some(it.uid()))
            || (site
                .sound_records()
                .filter_map(|it| it.status.binding.as_ref()))
            .any(|it| set.controller() == Some(&it.uid))
    };
    let is_unused = |marker: &str| {
        !site
            .live(Kind::SERVICE)
            .any(|it| remains::marker(&it["spec"]["selector"]) == Some(marker))
    };
    for set in sets().filter(|set| !is_tended(set.metadata())) {
        if set.template_label(marks::STABLE).is_some_and(is_unused) {
            let write = Write::template_label(set, marks::STABLE, None);
            add(
                Problem::Marker,
                set.metadata(),
                "has our marker in its pod template",
                write,
            );
        } else if set.label(marks::STABLE).is_some_and(is_unused) {
            add(
                Problem::Marker,
                set.metadata(),
                "has our marker",
                Write::label(set, marks::STABLE, None),
            );
        }
    }
    for pod in site
        .live_pods()
        .filter(|pod| pod.label(marks::STABLE).is_some_and(is_unused))
    {
        if !is_tended(*pod)
            && !sets().any(|set| pod.controller() == Some(set.uid()) && is_tended(set.metadata()))
        {
            add(
                Problem::Marker,
                *pod,
                "has our marker",
                pod.relabel(marks::STABLE, None),
            );
        }
    }

    for lease in site
        .live(Kind::LEASE)
        .filter(|it| lease::is_spent(it, lease::ABANDONED, now))
    {
        let mut drivers = site
            .sound_records()
            .filter_map(|it| it.status.driver.as_ref());
        if !drivers.any(|driver| driver.lease == lease.name()) {
            add(
                Problem::DeadLease,
                lease.metadata(),
                "belongs to a driver that is gone",
                Write::delete(lease),
            );
        }
    }
}
