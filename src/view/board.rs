//! The views of whole [`Fleets`], kept up to date one row at a time.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    BareWorkload, Focus, GroupView, View, WaveView,
    fleets::{Fleets, Link},
};
use crate::{
    api::Time,
    driver::fleet::{Fleet, Key, Member, Rights},
    model::{Freeze, Object},
    text::{Place, clean},
};

const NO_ANSWER: &str = "no answer yet";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    /// The place of its [`Context`].
    pub context: usize,
    pub rollout: Key,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Or why its record cannot be read.
    pub view: Result<View, String>,
    pub group: Option<String>,
    /// The user has asked for it. If not, it is here as a fellow of one that was.
    pub is_named: bool,
    /// Anyone who may write ConfigMaps can put a record into a group. Only one that its workload's
    /// hold names is acted on along with its fellows.
    pub is_vouched: bool,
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

    /// An undo waits for no fellow, and is no part of their release.
    fn is_undoing(&self) -> bool {
        !self.recalling && self.view.as_ref().is_ok_and(|view| view.is_way_back)
    }

    /// The wave that it is in now.
    pub fn wave(&self) -> Option<&WaveView> {
        self.view.as_ref().ok()?.wave.as_ref()
    }
}

/// A kubeconfig context that rows come from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    pub name: String,
    /// What a command that is pasted needs to get there.
    pub place: Place,
    /// The freezes of its namespaces, where a list is shown.
    pub freezes: Vec<(String, Freeze)>,
    /// None until it has connected.
    pub user: Option<String>,
    /// Since when its rows may be out of date or missing, and why.
    pub stale: Option<(Time, String)>,
    /// The workload that the user has named, if it is watched here and exists.
    pub workload: Option<BareWorkload>,
}

impl Context {
    /// Why it is unknown, unless that is only because it has yet to answer.
    pub fn error(&self) -> Option<&str> {
        let (_, why) = self.stale.as_ref()?;
        (why != NO_ANSWER).then_some(why)
    }
}

#[derive(Debug, Default)]
pub struct Board {
    pub focus: Focus,
    /// The user gave `--contexts`, so each row says where it is from.
    pub shows_contexts: bool,
    pub contexts: Vec<Context>,
    pub rows: BTreeMap<RowKey, Row>,
}

impl Board {
    pub fn new(focus: Focus, shows_contexts: bool) -> Self {
        Self {
            focus,
            shows_contexts,
            ..Self::default()
        }
    }

    /// Refreshes the fleets, and names the rows that changed or went.
    pub fn follow(&mut self, fleets: &mut Fleets) -> Vec<RowKey> {
        self.contexts.resize(fleets.links.len(), Context::default());
        let mut changed = Vec::new();
        for context in 0..fleets.links.len() {
            let now = fleets.now(context);
            let link = &mut fleets.links[context];
            changed.extend(self.follow_link(context, link, now));
            self.contexts[context] = context_of(link, &self.contexts[context], now);
        }
        // After the refresh, which is what finds that a Rollout has joined a group.
        fleets.include_fellows();
        changed
    }

    fn follow_link(&mut self, context: usize, link: &mut Link, now: Time) -> Vec<RowKey> {
        let Some(fleet) = &mut link.fleet else {
            return Vec::new();
        };
        let mut keys: BTreeSet<Key> = fleet.refresh().into_iter().collect();
        let wanted = (self.focus != Focus::All).then(|| self.focus.with_fellows(fleet));
        let mut has_adopted = false;
        for key in wanted.iter().flatten() {
            if fleet.members.get(key).is_some_and(|it| it.is_vouched()) {
                has_adopted |= fleet.adopt(key);
            }
        }
        if has_adopted {
            keys.extend(fleet.refresh());
        }
        // With a focus there are few rows, and a change to one can bring in or drop others.
        keys.extend(wanted.iter().flatten().cloned());
        let again = self.rows_of(context);
        let again = again.filter(|(_, row)| {
            // A freeze ends with no event.
            let is_frozen = row.view.as_ref().is_ok_and(|it| it.freeze.is_some());
            wanted.is_some() || has_other_driver(row) || is_frozen
        });
        keys.extend(again.map(|(key, _)| key.rollout.clone()));

        // How a named release ended stays on show, unless its workload is there to tell.
        let keeps_gone = wanted.is_some() && link.workload.is_none();
        let mut changed = Vec::new();
        for rollout in keys {
            let member = fleet.members.get(&rollout);
            let is_wanted = wanted.as_ref().is_none_or(|it| it.contains(&rollout));
            let key = RowKey { context, rollout };
            let before = self.rows.get(&key);
            let after = match member {
                // It has only its record so far, and would show its workload as missing.
                Some(member) if fleet.is_one() && member.session.is_none() => continue,
                Some(member) if is_wanted => Some(Row {
                    is_named: self.focus.names(&key.rollout, member),
                    ..row(fleet, member, before, now)
                }),
                // A group that `start -l` made ends with its release, which is still to be seen.
                Some(member) if member.group().is_none() => before
                    .map(|before| Row {
                        is_named: before.is_named,
                        ..row(fleet, member, Some(before), now)
                    })
                    .filter(|row| row.recalling || !row.in_flight()),
                Some(_) => None,
                None => before.filter(|_| keeps_gone).map(|before| Row {
                    view: before.view.clone().map(View::attended),
                    gone: true,
                    ..before.clone()
                }),
            };
            if after.as_ref() != before {
                match after {
                    Some(row) => self.rows.insert(key.clone(), row),
                    None => self.rows.remove(&key),
                };
                changed.push(key);
            }
        }
        changed
    }

    pub fn rows_of(&self, context: usize) -> impl Iterator<Item = (&RowKey, &Row)> {
        let rollout = Key::new("", "");
        let rows = self.rows.range(RowKey { context, rollout }..);
        rows.take_while(move |(key, _)| key.context == context)
    }

    pub fn context_name(&self, key: &RowKey) -> &str {
        self.contexts.get(key.context).map_or("", |it| &it.name)
    }

    /// Where a command about this row has to be aimed.
    pub fn place(&self, key: &RowKey) -> Place {
        let context = self.contexts.get(key.context);
        Place {
            namespace: Some(key.rollout.namespace.clone()),
            ..context.map(|it| it.place.clone()).unwrap_or_default()
        }
    }

    /// ` on eu` with `--contexts`, to follow a name. Otherwise it is empty.
    pub fn on_context(&self, key: &RowKey) -> String {
        if self.shows_contexts {
            format!(" on {}", self.context_name(key))
        } else {
            String::new()
        }
    }

    /// Since when a row may be out of date, and why.
    pub fn stale(&self, key: &RowKey) -> Option<&(Time, String)> {
        let of_context = self.contexts.get(key.context)?.stale.as_ref();
        of_context.or(self.rows.get(key)?.stale.as_ref())
    }

    /// The rows of this row's group, itself included. None are given if it has no group.
    pub fn members(&self, key: &RowKey) -> Vec<(&RowKey, &Row)> {
        let Some(group) = self.rows.get(key).and_then(|row| row.group.as_ref()) else {
            return Vec::new();
        };
        self.rows_of(key.context)
            .filter(|(other, _)| other.rollout.namespace == key.rollout.namespace)
            .filter(|(_, row)| row.group.as_ref() == Some(group))
            .collect()
    }

    /// How this row's group stands as a whole. None once all its Rollouts are gone.
    pub fn group(&self, key: &RowKey) -> Option<GroupView> {
        let members = self.members(key).into_iter().filter(|(_, row)| !row.gone);
        let members: Vec<_> = members
            .map(|(key, row)| (&*key.rollout.name, &row.view))
            .collect();
        GroupView::new(self.rows.get(key)?.group.as_ref()?, &members)
    }

    /// The rows that are one release with this one, by its group or its wave. It comes first.
    pub fn release_of(&self, key: &RowKey) -> Vec<RowKey> {
        let mut others = self.members(key);
        if let Some(wave) = self.rows.get(key).and_then(Row::wave) {
            others.extend(self.rows.iter().filter(|(_, row)| row.wave() == Some(wave)));
        }
        let others: BTreeSet<&RowKey> = others
            .into_iter()
            .filter(|(other, row)| *other != key && row.is_vouched && !row.gone)
            .filter(|(_, row)| !row.is_undoing())
            .map(|(other, _)| other)
            .collect();
        [key].into_iter().chain(others).cloned().collect()
    }

    /// Whether a row can change with no watch event. A driver that dies causes none: its Lease
    /// only grows old.
    pub fn ages(&self) -> bool {
        self.rows.values().any(has_other_driver)
    }
}

fn context_of(link: &Link, before: &Context, now: Time) -> Context {
    let error = match &link.fleet {
        Some(fleet) => fleet.error().map(|it| it.to_string()),
        None => Some(link.error.as_deref().unwrap_or(NO_ANSWER).to_owned()),
    };
    let cluster = link.fleet.as_ref().map(|it| &it.driver.cluster);
    let freezes = link.freezes.as_ref().and_then(|feed| feed.objects());
    let in_force = |it: &Object| Some((it.namespace().to_owned(), Freeze::in_force(it, now)?));
    let workloads = link.workload.as_ref().and_then(|feed| feed.objects());
    Context {
        name: clean(&link.context),
        place: cluster.map(|it| (*it.place).clone()).unwrap_or_default(),
        freezes: freezes.iter().flatten().filter_map(in_force).collect(),
        user: link.fleet.as_ref().map(|it| clean(&it.driver.user)),
        stale: stale_since(before.stale.as_ref(), error, now),
        workload: workloads.and_then(|it| it.first().map(BareWorkload::new)),
    }
}

fn has_other_driver(row: &Row) -> bool {
    !row.gone
        && row
            .view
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
        group: member.group().map(clean),
        is_named: true,
        is_vouched: member.is_vouched(),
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
