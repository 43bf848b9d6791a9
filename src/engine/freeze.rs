//! What keeps a release from going forward for a time: a freeze of its namespace, or the Rollout's
//! own hours. Neither holds up a way back, and a person can override both for one revision.

use super::{flow::*, pass::Pass};
use crate::{
    api::{Cause, Reason, Record, Revision, Time},
    model::{Freeze, Query, Snapshot},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Standstill {
    pub cause: Cause,
    pub until: Option<Time>,
}

/// Nothing that goes back waits for this read.
pub fn needs(record: &Record) -> Option<Query> {
    let status = &record.status;
    (status.binding.is_some() && !status.is_going_back()).then(Freeze::query)
}

pub fn of_namespace(snapshot: &Snapshot, now: Time) -> Option<Freeze> {
    Freeze::in_force(snapshot.find(&Freeze::query())?, now)
}

/// What keeps `revision` from going forward now, if anything does.
pub fn standstill(
    record: &Record,
    snapshot: &Snapshot,
    revision: &Revision,
    now: Time,
) -> Option<Standstill> {
    if record.is_way_back(revision) {
        return None;
    }
    let waiver = record.status.requests.waiver.as_ref();
    let waiver = waiver.filter(|it| it.revision == *revision);
    // A freeze that came after the override is news to whoever gave that.
    if let Some(freeze) = of_namespace(snapshot, now)
        && waiver.is_none_or(|it| it.freeze != Some(freeze.act.at))
    {
        return Some(Standstill {
            cause: Cause::new(Reason::Frozen, freeze.describe()),
            until: freeze.until,
        });
    }
    let hours = record.spec.hours.as_ref().filter(|_| waiver.is_none())?;
    let opening = hours.next_opening(now)?;
    let message = format!("releases wait for their hours, until {}", opening.words);
    Some(Standstill {
        cause: Cause::new(Reason::OutsideHours, message),
        until: Some(opening.at),
    })
}

impl Pass<'_> {
    /// A wait, for as long as `revision` may not go forward.
    ///
    /// A driver that may not read the freeze goes on, as roles from before freezes lack the right.
    pub fn await_thaw(&self, revision: &Revision) -> Flow {
        let (record, snapshot, now) = (self.record, self.snapshot, self.now);
        if let Some(why) = snapshot.failure_of(&Freeze::query())
            && !record.is_way_back(revision)
            && !self.is_blind_to_freezes()
        {
            return wait(Reason::Unreadable, why, Limit::Deadline);
        }
        let Some(Standstill { cause, until }) = standstill(record, snapshot, revision, now.wall)
        else {
            return GO_ON;
        };
        let left = until.and_then(|until| (until - now.wall).to_std().ok());
        let end = left.and_then(|left| now.tick.checked_add(left));
        wait_because(cause, end.map_or(Limit::Person, Limit::Until))
    }

    pub fn is_blind_to_freezes(&self) -> bool {
        self.snapshot.forbidden.contains(&Freeze::query())
    }
}
