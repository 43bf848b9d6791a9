//! What the shared watches say about one record, and what follows from that alone.

use std::rc::Rc;

use super::{Feeds, Member, Rights};
use crate::{
    api::{Phase, Requests, Style},
    cluster::{lease, store},
    engine::{Seen, movers},
    model::{Kind, Object, Snapshot, marks},
};

/// Brings a member up to date with the shared watches. False if it was already, and None while its
/// kind of workload is not listed.
pub(super) fn list(member: &mut Member, object: &Object, feeds: &mut Feeds) -> Option<bool> {
    let same = member.versions[0] == object.resource_version();
    let decoded;
    let record = match &member.listed {
        Some(seen) if same => &seen.record,
        None if same => return Some(false),
        _ => match store::decode(object) {
            Ok(record) => {
                decoded = record;
                &decoded
            }
            Err(error) => {
                member.versions[0] = object.resource_version().to_owned();
                (member.listed, member.is_due, member.decode_error) =
                    (None, false, Some(error.to_string()));
                return Some(true);
            }
        },
    };
    let (workloads, leases) = &feeds.listings(Kind::of(record.workload()))?;
    let has_primary = record.style() == Style::Primary;
    let sources = [
        (workloads, Some(movers::workload_query(record))),
        (
            workloads,
            has_primary.then(|| movers::primary::primary_query(record)),
        ),
        (leases, record.status.driver.as_ref().map(lease::query)),
    ];
    let found = sources
        .each_ref()
        .map(|(listing, query)| listing.find(&record.namespace, query.as_ref()?));
    let found = found.each_ref().map(Option::as_ref);
    let mut versions = [Some(object), found[0], found[1], found[2]]
        .map(|it| it.map_or("", Object::resource_version));
    if let Err(why) = &workloads.0 {
        versions[1] = why;
    }
    if member.versions == versions {
        return Some(false);
    }
    let mut snapshot = Snapshot::new(found.into_iter().flatten().cloned());
    // Until its handle has read the config, the record's word stands for the revision.
    let status = &record.status;
    let told = status
        .release
        .as_ref()
        .map(|it| &it.revision)
        .or(status.stable_revision.as_ref());
    if let Some((workload, revision)) = found[0].zip(told).filter(|_| has_primary) {
        snapshot = snapshot.with([workload.with_revision(revision.clone())]);
    }
    snapshot.unreadable = sources
        .into_iter()
        .filter_map(|(listing, query)| query.zip(listing.0.as_ref().err().cloned()))
        .collect();
    // The name may have passed to another record, which the user has not chosen.
    if member
        .listed
        .as_ref()
        .is_some_and(|it| it.record.uid != record.uid)
    {
        (member.chosen, member.rights) = (false, Rights::Unknown);
    }
    let seen = Seen {
        record: record.clone(),
        snapshot,
    };
    member.is_due = is_due(&seen);
    (member.listed, member.decode_error, member.versions) =
        (Some(Rc::new(seen)), None, versions.map(str::to_owned));
    Some(true)
}

/// Anyone who may write ConfigMaps can write a record. Only who may write the workload can hold it.
pub(super) fn is_vouched_for(seen: &Seen, driving: bool) -> bool {
    let record = &seen.record;
    if record.resource.is_some() {
        return true;
    }
    let label = seen.workload().and_then(|it| it.label(marks::HELD_BY));
    // The hold goes before the record does, and a workload can go in the middle of a release.
    let clearing_up = record.is_leaving() || record.spec.disabled || seen.workload().is_none();
    record.spec.workload_ref == *record.workload()
        && label.map_or(driving && clearing_up, |name| name == record.name)
}

/// Whether a driver may find work in a record with no release in flight.
pub(super) fn is_due(seen: &Seen) -> bool {
    let (record, workload) = (&seen.record, seen.workload());
    let status = &record.status;
    let phase = record.phase(workload.map(Object::revision));
    let rebinding = status.binding.as_ref().is_some_and(|bound| {
        workload.is_none_or(|it| it.uid() != bound.uid)
            || bound.style != record.spec.style()
            || bound.traffic != record.spec.traffic
            || bound.workload_ref != record.spec.workload_ref
    });
    let is_out_of_date = || {
        let observed = seen.observe();
        let inventory = observed.inventory();
        inventory.hold != movers::Hold::Ours
            || observed
                .state()
                .reason_to_rest(record, inventory.desired)
                .is_some_and(|it| it.reason != status.reason)
    };
    phase != status.phase
        || status.observed_generation != record.generation()
        || matches!(
            phase,
            Phase::Pending | Phase::Disabling | Phase::Terminating
        )
        || status.driver.is_some()
        || !status.notices.is_empty()
        || Requests {
            pause: None,
            ..status.requests.clone()
        } != Requests::default()
        || record.is_leaving()
        || rebinding
        || (workload.is_some()
            && !record.spec.disabled
            && (phase == Phase::Initial || is_out_of_date()))
}
