//! What is read of each member of a group beside its record: the workload that it holds, which
//! shows a change before any driver has seen it.

use super::{
    fellows::{Member, Workload},
    movers, styles,
};
use crate::{
    api::Record,
    model::{Kind, Query, Snapshot, marks},
};

/// One query covers all members of a kind.
fn held_workloads(record: &Record) -> Query {
    Query::labelled(Kind::of(record.workload()), marks::HELD_BY)
}

/// What [`Member::new`] must be shown for this record. What `snapshot` has may call for more.
pub fn needs(record: &Record, snapshot: &Snapshot) -> Vec<Query> {
    let mut queries = vec![held_workloads(record)];
    if let Some(workload) = snapshot.find(&movers::workload_query(record))
        && movers::is_held_by(workload, record)
    {
        queries.extend(styles::config_needs(record, workload.template()));
    }
    queries
}

impl Member {
    pub fn new(record: Record, snapshot: &Snapshot) -> Self {
        let needed = needs(&record, snapshot);
        let unreadable = snapshot.unreadable.iter().find(|it| needed.contains(&it.0));
        let found = snapshot.find(&movers::workload_query(&record));
        let workload = match unreadable {
            Some((_, why)) => Err(why.clone()),
            None => Ok(found.filter(|it| movers::is_held_by(it, &record))),
        };
        let workload = workload.map(|workload| {
            workload.map(|workload| Workload {
                revision: styles::revision(&record, snapshot, workload.template()),
                // A parked workload has no pods, and is not scaled to zero for that.
                replicas: workload
                    .size()
                    .max(u32::from(styles::parks_workload(&record))),
            })
        });
        Self {
            name: record.name.clone(),
            uid: record.uid.clone(),
            record: Ok(record),
            workload,
        }
    }
}
