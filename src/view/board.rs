//! The views of a whole [`Fleet`], kept up to date one row at a time.

use std::collections::BTreeMap;

use super::View;
use crate::{
    api::Time,
    cluster::Api,
    driver::fleet::{Fleet, Key, Member, Rights},
    text::clean,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Or why its record cannot be read.
    pub view: Result<View, String>,
    /// Its pods and routes have been read too.
    pub fully_read: bool,
    /// The record has been removed, and `view` is the last of it.
    pub gone: bool,
    /// This process drives it whenever no other driver is alive.
    pub ours: bool,
    /// The old revision is on its way back after a late rollback.
    pub recalling: bool,
    pub rights: Rights,
    /// Since when `view` may be out of date, and why.
    pub stale: Option<(Time, String)>,
}

impl Row {
    pub fn needs_attention(&self) -> bool {
        self.view.as_ref().map_or(true, View::needs_attention)
    }

    pub fn in_flight(&self) -> bool {
        !self.gone && self.view.as_ref().is_ok_and(|view| view.release.is_some())
    }
}

#[derive(Debug, Default)]
pub struct Board {
    pub rows: BTreeMap<Key, Row>,
    /// Since when the list may be out of date, and why.
    pub stale: Option<(Time, String)>,
}

impl Board {
    /// Refreshes the fleet, and names the rows that changed or went.
    pub fn follow(&mut self, fleet: &mut Fleet) -> Vec<Key> {
        let now = fleet.driver.cluster.now().wall;
        let mut keys = fleet.refresh();
        self.stale = stale_since(
            self.stale.as_ref(),
            fleet.error().map(|it| it.to_string()),
            now,
        );
        keys.extend(
            self.rows
                .iter()
                .filter(|(_, row)| has_other_driver(row))
                .map(|(key, _)| key.clone()),
        );
        keys.retain(|key| match fleet.members.get(key) {
            // It has only its record so far, and would show its workload as missing.
            Some(member) if fleet.is_one() && member.session.is_none() => false,
            Some(member) => {
                let row = row(fleet, member, self.rows.get(key), now);
                self.rows.insert(key.clone(), row.clone()) != Some(row)
            }
            None => self.rows.remove(key).is_some(),
        });
        keys
    }

    /// Whether a row can change with no watch event. A driver that dies causes none: its Lease
    /// only grows old.
    pub fn ages(&self) -> bool {
        self.rows.values().any(has_other_driver)
    }
}

fn has_other_driver(row: &Row) -> bool {
    row.view
        .as_ref()
        .is_ok_and(|view| view.driver.as_ref().is_some_and(|it| !it.is_me))
}

/// A row that was stale before keeps the time at which that began.
fn stale_since(
    before: Option<&(Time, String)>,
    error: Option<String>,
    now: Time,
) -> Option<(Time, String)> {
    error.map(|why| (before.map_or(now, |(since, _)| *since), clean(&why)))
}

fn row(fleet: &Fleet, member: &Member, before: Option<&Row>, now: Time) -> Row {
    let session = member.session.as_ref();
    let stale = stale_since(
        before.and_then(|row| row.stale.as_ref()),
        session.and_then(|session| session.error.clone()),
        now,
    );
    let gone = session.is_some_and(|session| session.gone);
    let ours = member.is_ours(fleet.drives);
    let me = Some(fleet.driver.me());
    let mut view = match (member.seen(), &member.listed) {
        _ if member.decode_error.is_some() => None,
        (Some(seen), _) => Some(View::new(seen, me, now)),
        (None, Some(it)) => Some(View::summary(
            &it.record,
            it.workload.as_ref(),
            &it.others,
            me,
            now,
        )),
        (None, None) => None,
    };
    if member.seen().is_none() && member.is_in_doubt() {
        view = view.map(View::in_doubt);
    }
    // We are about to claim it, and an alarm for that moment would be false.
    if gone || (ours && stale.is_none()) {
        view = view.map(View::attended);
    }
    Row {
        view: view.ok_or_else(|| clean(member.decode_error.as_deref().unwrap_or_default())),
        fully_read: member.seen().is_some(),
        gone,
        ours,
        recalling: member
            .record()
            .is_some_and(|record| record.status.is_recalling()),
        rights: match &member.rights {
            Rights::Lacking(what) => Rights::Lacking(clean(what)),
            Rights::ToGoBack(what) => Rights::ToGoBack(clean(what)),
            other => other.clone(),
        },
        stale,
    }
}
