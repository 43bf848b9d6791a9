//! Leftovers that a single write removes: epoch stamps, dead Leases, and markers that no Service
//! selects on.

use super::{
    Finding, Problem, Report,
    leftovers::{self, Leftovers},
    scan::Scan,
};
use crate::{
    api::Time,
    cluster::lease,
    model::{Kind, Metadata, Write, marks},
};

pub fn examine(scan: &Scan, all: &[Leftovers], now: Time, report: &mut Report) {
    let mut add = |problem, object: Metadata, message: &str, write: Option<Write>| {
        report.findings.push(Finding::new(problem, object, message));
        report
            .cleanups
            .extend(write.map(|write| (scan.namespace.clone(), write)));
    };
    let sets = || scan.live(Kind::REPLICA_SET);

    // A stamp starts with the first 8 characters of its record's UID.
    let is_orphan = |stamp: &str| {
        let owner = stamp.split('-').next().unwrap_or_default();
        !scan
            .records
            .iter()
            .any(|(record, _)| record.uid().get(..8) == Some(owner))
    };
    for object in scan
        .workloads()
        .chain(sets())
        .chain(scan.live(Kind::SERVICE))
        .chain(scan.routes())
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

    // If the workload belongs to a Rollout, lost or not, leave its markers to that Rollout's
    // driver, which takes them off in a safe order.
    let has_a_driver = |set: Metadata| {
        set.label(marks::ROLLOUT).is_some()
            || all
                .iter()
                .filter_map(|it| it.workload)
                .any(|it| set.controller() == Some(it.uid()))
            || (scan
                .valid_records()
                .filter_map(|it| it.status.binding.as_ref()))
            .any(|it| set.controller() == Some(&it.uid))
    };
    let is_unused = |marker: &str| {
        !scan
            .live(Kind::SERVICE)
            .any(|it| leftovers::marker(&it["spec"]["selector"]) == Some(marker))
    };
    for set in sets().filter(|set| !has_a_driver(set.metadata())) {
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
    for pod in scan
        .live_pods()
        .filter(|pod| pod.label(marks::STABLE).is_some_and(is_unused))
    {
        if !has_a_driver(*pod)
            && !sets()
                .any(|set| pod.controller() == Some(set.uid()) && has_a_driver(set.metadata()))
        {
            add(
                Problem::Marker,
                *pod,
                "has our marker",
                pod.relabel(marks::STABLE, None),
            );
        }
    }

    for lease in scan
        .live(Kind::LEASE)
        .filter(|it| lease::is_expired(it, lease::ABANDONED, now))
    {
        let mut drivers = scan
            .valid_records()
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
