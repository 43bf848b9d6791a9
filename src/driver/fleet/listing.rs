//! What the shared watches say about one record, and what follows from that alone.

use std::rc::Rc;

use super::{Feeds, Member, Rights, doubts, stored::Stored};
use crate::{
    api::{Record, Style},
    cluster::lease,
    engine::{self, Outline, movers},
    model::{Kind, Object, Snapshot},
};

/// What is known of a Rollout that has no session.
pub struct Listed {
    pub record: Rc<Record>,
    pub workload: Option<Outline>,
    /// Its driver's Lease, and whether that or the workload could not be read.
    pub others: Snapshot,
    /// It may not be serving, which only its pods, endpoints and routes can settle.
    pub is_in_doubt: bool,
}

/// Brings a member up to date with the shared watches. False if it was already, and None while its
/// kind of workload is not listed.
pub(super) fn list(member: &mut Member, stored: &Stored, feeds: &mut Feeds) -> Option<bool> {
    let record = match &stored.record {
        Ok(record) => record,
        Err(_) if member.versions[0] == stored.resource_version => return Some(false),
        Err(damage) => {
            member.versions[0].clone_from(&stored.resource_version);
            let known_group = member.group().map(str::to_owned);
            member.group_if_damaged = damage.group.clone().or(known_group);
            member.listed = None;
            member.is_due = false;
            member.decode_error = Some(damage.why.clone());
            return Some(true);
        }
    };
    let doubts_service = feeds.doubts_service(record);
    let (workloads, leases) = feeds.listings(Kind::of(record.workload()))?;
    let doubts_service = doubts_service?;
    let (namespace, workload_query) = (&record.namespace, movers::workload_query(record));
    let lease_query = record.status.driver.as_ref().map(lease::query);
    let has_primary = record.style() == Style::Primary;
    let primary_query = has_primary.then(|| movers::primary::primary_query(record));
    let mut workload = workloads.find(namespace, &workload_query);
    let primary = primary_query.and_then(|query| workloads.find(namespace, &query));
    let lease = lease_query
        .as_ref()
        .and_then(|query| leases.find(namespace, query));

    let versions = [
        Some(&*stored.resource_version),
        workloads
            .error()
            .or(workload.as_ref().map(|it| &*it.resource_version)),
        primary.as_ref().map(|it| &*it.resource_version),
        lease.as_ref().map(Object::resource_version),
        doubts_service.then_some("in doubt"),
    ]
    .map(|version| version.unwrap_or_default().to_owned());
    if member.versions == versions {
        // After a new list, this copy takes the place of the same version from the last.
        member
            .listed
            .iter_mut()
            .for_each(|it| it.record = record.clone());
        return Some(false);
    }

    if has_primary && let Some(workload) = &mut workload {
        // Its revision counts config, which only a session reads. Until then the record's stands.
        let status = &record.status;
        let in_flight = status.release.as_ref().map(|release| &release.revision);
        if let Some(revision) = in_flight.or(status.stable_revision.as_ref()) {
            workload.revision = revision.clone();
        }
        if let Some(primary) = primary {
            workload.size = primary.size;
            workload.pods = primary.pods;
        }
    }
    let mut others = Snapshot::new(lease);
    let errors = [
        Some(workload_query).zip(workloads.error()),
        lease_query.zip(leases.error()),
    ];
    others.unreadable = errors
        .into_iter()
        .flatten()
        .map(|(query, why)| (query, why.to_owned()))
        .collect();
    // The name may have passed to another record, which the user has not chosen.
    if member
        .listed
        .as_ref()
        .is_some_and(|listed| listed.record.uid != record.uid)
    {
        member.chosen = false;
        member.has_chosen_fellow = false;
        member.rights = Rights::Unknown;
    }
    member.is_due = engine::is_due(record, workload.as_ref());
    let is_in_doubt = record.status.binding.is_some()
        && workload.as_ref().is_some_and(|workload| {
            doubts::of_workload(record, workload) || (doubts_service && workload.size > 0)
        });
    member.listed = Some(Listed {
        is_in_doubt,
        record: record.clone(),
        workload,
        others,
    });
    member.decode_error = None;
    member.versions = versions;
    Some(true)
}

/// Anyone who may write ConfigMaps can write a record, but only who may write the workload can hold
/// it. So a record in a ConfigMap is driven unasked only if the workload's hold names it.
pub(super) fn is_vouched_for(record: &Record, workload: Option<&Outline>, driving: bool) -> bool {
    if record.resource.is_some() {
        return true;
    }
    let is_vouched = match workload.and_then(|workload| workload.held_by.as_ref()) {
        Some(holder) => *holder == record.name,
        // The hold goes before the record does, and a workload can go in the middle of a release.
        None => driving && (record.is_leaving() || record.spec.disabled || workload.is_none()),
    };
    is_vouched && record.spec.workload_ref == *record.workload()
}
