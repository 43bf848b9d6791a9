use super::movers;
use crate::{
    api::Record,
    model::{Object, Snapshot},
};

/// A record and the objects around it, as they were read.
#[derive(Clone, Debug)]
pub struct Seen {
    pub record: Record,
    pub snapshot: Snapshot,
}

impl Seen {
    pub fn new(record: Record, snapshot: Snapshot) -> Self {
        Self {
            snapshot: movers::resolve(&record, snapshot),
            record,
        }
    }
    pub fn workload(&self) -> Option<&Object> {
        self.snapshot.find(&movers::workload_query(&self.record))
    }
}
