//! The views of a whole [`Fleet`], kept up to date one row at a time.

use std::collections::BTreeMap;

use super::View;
use crate::{
    api::Time,
    cluster::Api,
    driver::fleet::{Fleet, Key, Member, Rights},
    engine::requests,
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
        self.stale = since(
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

    /// Whether a row can change with no news. A driver that dies sends none: its Lease only grows old.
    pub fn ages(&self) -> bool {
        self.rows.values().any(has_other_driver)
    }
}

fn has_other_driver(row: &Row) -> bool {
    row.view
        .as_ref()
        .is_ok_and(|view| view.driver.as_ref().is_some_and(|it| !it.is_me))
}

fn since(
    before: Option<&(Time, String)>,
    trouble: Option<String>,
    now: Time,
) -> Option<(Time, String)> {
    trouble.map(|why| (before.map_or(now, |(since, _)| *since), clean(&why)))
}

fn row(fleet: &Fleet, member: &Member, before: Option<&Row>, now: Time) -> Row {
    let report = member.session.as_ref();
    let stale = since(
        before.and_then(|it| it.stale.as_ref()),
        report.and_then(|it| it.error.clone()),
        now,
    );
    let (gone, ours) = (
        report.is_some_and(|it| it.gone),
        member.is_ours(fleet.drives),
    );
    let seen = member.seen().filter(|_| member.decode_error.is_none());
    let view = seen.map(|seen| {
        let view = View::new(seen, Some(fleet.driver.me()), now);
        // We are about to claim it, and an alarm for that moment would be false.
        if gone || (ours && stale.is_none()) {
            view.attended()
        } else {
            view
        }
    });
    Row {
        view: view.ok_or_else(|| clean(member.decode_error.as_deref().unwrap_or_default())),
        fully_read: report.is_some(),
        gone,
        ours,
        recalling: seen.is_some_and(|it| requests::is_recalling(&it.record.status)),
        rights: match &member.rights {
            Rights::Lacking(what) => Rights::Lacking(clean(what)),
            other => other.clone(),
        },
        stale,
    }
}
