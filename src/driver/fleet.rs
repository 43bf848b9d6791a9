//! Many Rollouts on a few watches: records, Leases, and each kind of workload in use.
//!
//! Only a Rollout that is selected, in flight or has work due gets a [`Handle`], with watches of its
//! own. A thousand at rest cost no more watches than one. The exception is the Primary style,
//! whose revision counts config that only a handle watches.

mod feeds;
mod listing;

use std::{collections::BTreeMap, fmt, rc::Rc};

use feeds::Feeds;
use futures::{
    FutureExt,
    future::{self, LocalBoxFuture},
};
use listing::{is_due, is_vouched_for, list};
use tokio::task::JoinSet;

use super::{Driver, Handle, Report, Session, protocol::AskError};
use crate::{
    api::{Record, Style},
    cluster::ApiError,
    engine::{Seen, requests::Command},
    model::Snapshot,
};

/// Sessions that are writing, beyond which no further one is opened unless it is urgent.
const MOST_OPENING: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drives {
    Nothing,
    /// Those that the user has named or acted on.
    Chosen,
    /// Also every record that its workload's hold names.
    Held,
    /// Every record, as a resident controller.
    All,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Rights {
    #[default]
    Unknown,
    Asked,
    Enough,
    /// What is missing. A driver without it would only keep an able one out.
    Lacking(String),
}

/// Finds out whether the caller may drive a record.
pub type Vet = Box<dyn Fn(Record) -> LocalBoxFuture<'static, Rights>>;

#[derive(Default)]
pub struct Member {
    /// What the shared watches have: the record, its workload, its primary and its driver's Lease.
    listed: Option<Rc<Seen>>,
    /// The resourceVersions behind `listed`.
    versions: [String; 4],
    /// By `listed`. Working it out for a thousand on every refresh would hold up the drivers.
    is_due: bool,
    /// Why its record cannot be read.
    pub damage: Option<String>,
    pub rights: Rights,
    handle: Option<Handle>,
    /// What `handle` said last.
    pub report: Option<Report>,
    /// `handle` has been told to drive.
    driving: bool,
    chosen: bool,
}

impl Member {
    pub fn seen(&self) -> Option<&Rc<Seen>> {
        self.report
            .as_ref()
            .and_then(|it| it.seen.as_ref())
            .or(self.listed.as_ref())
    }

    /// Whether it is to be driven from here, once the caller's rights are known.
    pub fn is_ours(&self, drives: Drives) -> bool {
        let held = || {
            self.seen()
                .is_some_and(|seen| is_vouched_for(seen, self.driving))
        };
        !matches!(self.rights, Rights::Lacking(_))
            && match drives {
                Drives::Nothing => false,
                Drives::Chosen => self.chosen,
                Drives::Held => self.chosen || held(),
                Drives::All => true,
            }
    }
}

pub struct Fleet {
    pub driver: Driver,
    pub drives: Drives,
    pub members: BTreeMap<Key, Member>,
    /// The first whole list has arrived.
    loaded: bool,
    /// None in a fleet of one, whose handle watches all that it needs.
    feeds: Option<Feeds>,
    selected: Option<Key>,
    vet: Vet,
    vetting: JoinSet<(Key, Rights)>,
    leaving: JoinSet<()>,
    changed: Vec<Key>,
}

impl Fleet {
    /// Every Rollout in a namespace, or in all for an empty one.
    pub fn all(
        driver: Driver,
        namespace: &str,
        selector: Option<&str>,
        drives: Drives,
        vet: Vet,
    ) -> Self {
        let feeds = Feeds::new(&driver, namespace, selector);
        Self {
            feeds: Some(feeds),
            ..Self::empty(driver, drives, vet)
        }
    }

    /// One Rollout, which counts as chosen.
    pub fn one(driver: Driver, record: Record, drives: Drives, vet: Vet) -> Self {
        let key = Key::new(&record.namespace, &record.name);
        let listed = Some(Rc::new(Seen {
            record,
            snapshot: Snapshot::default(),
        }));
        let members = [(
            key.clone(),
            Member {
                listed,
                chosen: true,
                ..Member::default()
            },
        )]
        .into();
        Self {
            members,
            selected: Some(key),
            ..Self::empty(driver, drives, vet)
        }
    }

    fn empty(driver: Driver, drives: Drives, vet: Vet) -> Self {
        Self {
            driver,
            drives,
            members: BTreeMap::new(),
            loaded: false,
            feeds: None,
            selected: None,
            vet,
            vetting: JoinSet::new(),
            leaving: JoinSet::new(),
            changed: Vec::new(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    pub fn is_one(&self) -> bool {
        self.feeds.is_none()
    }

    /// Waits until the shared watches have everything, or one of them has failed.
    pub async fn first_list(&mut self) -> Result<(), ApiError> {
        loop {
            self.relist();
            match self.trouble() {
                Some(error) => return Err(error),
                None if self.loaded || self.is_one() => return Ok(()),
                None => self.due().await,
            }
        }
    }

    /// Keeps a handle on this one, so that all of it is known. It counts from the next refresh.
    pub fn select(&mut self, key: Option<Key>) {
        self.selected = key;
    }

    /// Why the list may be out of date. A view can do without workloads and Leases.
    pub fn trouble(&self) -> Option<ApiError> {
        self.feeds.as_ref()?.trouble()
    }

    /// Records a request, and drives that Rollout from then on.
    pub fn ask(
        &mut self,
        key: &Key,
        command: Command,
        why: Option<String>,
    ) -> LocalBoxFuture<'static, Result<(), AskError>> {
        match self.choose(key) {
            Some(handle) => handle.ask(command, why).boxed_local(),
            None => future::ready(Err(AskError::Gone)).boxed_local(),
        }
    }

    /// Drives that Rollout from now on, also if another driver is alive.
    pub fn take_over(&mut self, key: &Key) {
        if let Some(handle) = self.choose(key) {
            handle.drive(true);
        }
    }

    fn choose(&mut self, key: &Key) -> Option<&Handle> {
        let member = self
            .members
            .get_mut(key)
            .filter(|_| self.drives != Drives::Nothing)?;
        (member.chosen, member.driving) = (true, true);
        self.changed.push(key.clone());
        let handle = attend(&self.driver, key, member);
        handle.drive(false);
        Some(handle)
    }

    /// Returns when a refresh is due. It is safe to cancel.
    pub async fn due(&mut self) {
        let mut news: Vec<LocalBoxFuture<()>> = vec![future::pending().boxed_local()];
        news.extend(
            self.feeds
                .iter_mut()
                .flat_map(Feeds::all)
                .map(|feed| feed.changed().boxed_local()),
        );
        for handle in self
            .members
            .values()
            .filter_map(|member| member.handle.as_ref())
        {
            // A clone, so that the report is still new to `refresh`.
            let mut reports = handle.reports.clone();
            news.push(Box::pin(async move {
                if reports.changed().await.is_err() {
                    future::pending::<()>().await;
                }
            }));
        }
        tokio::select! {
            _ = future::select_all(news) => {}
            Some(Ok((key, rights))) = self.vetting.join_next() => {
                if let Some(member) = self.members.get_mut(&key) {
                    member.rights = rights;
                    self.changed.push(key);
                }
            }
        }
    }

    /// Takes in the news, starts and ends handles, and names the members that changed or went.
    pub fn refresh(&mut self) -> Vec<Key> {
        while self.leaving.try_join_next().is_some() {}
        self.relist();
        let is_opening = |it: &&Member| {
            it.handle.is_some() && it.report.as_ref().is_none_or(|it| it.is_hurrying)
        };
        let mut opening = self.members.values().filter(is_opening).count();
        for (key, member) in &mut self.members {
            opening -= usize::from(is_opening(&&*member));
            if let Some(handle) = member
                .handle
                .as_mut()
                .filter(|it| it.reports.has_changed().unwrap_or(false))
            {
                member.report = Some(handle.reports.borrow_and_update().clone());
                self.changed.push(key.clone());
            }
            opening += usize::from(is_opening(&&*member));
            let ours = member.is_ours(self.drives);
            let selected = self.selected.as_ref() == Some(key);
            // Either may be ahead of the other, and news of work must not go with the handle.
            let known = [member.seen(), member.listed.as_ref()];
            let in_flight = known
                .iter()
                .flatten()
                .any(|it| it.record.status.release.is_some());
            let has_work = || {
                let reported = member.report.as_ref().and_then(|it| it.seen.as_ref());
                let is_unguarded = known.iter().flatten().any(|it| it.record.is_unguarded());
                member.is_due
                    || reported.is_some_and(|it| is_due(it))
                    || (self.drives == Drives::All && is_unguarded)
            };
            let busy = in_flight || (ours && has_work());
            let tracks_config = member
                .seen()
                .is_some_and(|it| it.record.style() == Style::Primary);
            let wanted = (busy || selected || tracks_config) && member.damage.is_none();
            // A session cannot be told to stop driving, only to leave.
            if (!wanted || (member.driving && !ours))
                && let Some(handle) = member.handle.take()
            {
                self.leaving.spawn_local(handle.leave());
                (member.report, member.driving) = (None, false);
                self.changed.push(key.clone());
            }
            // A thousand that come at once would open thousands of watches.
            let can_wait = member.handle.is_none() && !in_flight && !selected;
            if !wanted || (can_wait && opening >= MOST_OPENING) {
                continue;
            }
            opening += usize::from(member.handle.is_none());
            if self.drives == Drives::All {
                // A right that it lacks shows in the status of the Rollout that needs it, through the preflight.
                member.rights = Rights::Enough;
            }
            if let Some(seen) = member.seen()
                && member.rights == Rights::Unknown
                && self.drives != Drives::Nothing
                && (ours || selected)
                // These dozens of questions would hold up the first frame.
                && member.report.is_some()
            {
                let key = key.clone();
                self.vetting
                    .spawn_local((self.vet)(seen.record.clone()).map(|rights| (key, rights)));
                member.rights = Rights::Asked;
            }
            let starts = ours && member.rights == Rights::Enough && !member.driving;
            member.driving |= starts;
            let handle = attend(&self.driver, key, member);
            if starts {
                handle.drive(false);
            }
        }
        let mut changed = std::mem::take(&mut self.changed);
        changed.sort();
        changed.dedup();
        changed
    }

    /// Follows the shared watches. While one of them is broken, what was known stays.
    fn relist(&mut self) {
        let Some(feeds) = &mut self.feeds else { return };
        let Some(touched) = feeds.touched(&self.members) else {
            return;
        };
        let mut complete = true;
        for key in touched {
            let known = self.members.remove(&key);
            let Some(object) = feeds.record(&key) else {
                self.changed.extend(known.is_some().then_some(key));
                if let Some(handle) = known.and_then(|it| it.handle) {
                    self.leaving.spawn_local(handle.leave());
                }
                continue;
            };
            let (is_new, mut member) = (known.is_none(), known.unwrap_or_default());
            let outcome = list(&mut member, &object, feeds);
            match outcome {
                Some(true) => self.changed.push(key.clone()),
                Some(false) => {}
                None => feeds.touch_again(key.clone()),
            }
            // Until its kind has been listed, its workload would look missing.
            if outcome.is_none() && is_new {
                complete = false;
            } else {
                self.members.insert(key, member);
            }
        }
        feeds.end_round(&self.members);
        self.loaded |= complete;
    }

    /// Gives up driving. Every release stays exactly where it is.
    pub async fn leave(mut self) {
        for handle in self
            .members
            .into_values()
            .filter_map(|member| member.handle)
        {
            self.leaving.spawn_local(handle.leave());
        }
        while self.leaving.join_next().await.is_some() {}
    }
}

fn attend<'a>(driver: &Driver, key: &Key, member: &'a mut Member) -> &'a Handle {
    member.handle.get_or_insert_with(|| {
        let mut session = Session::new(driver, &key.namespace, &key.name, false);
        if let Some(seen) = &member.listed {
            session.prime(Seen::clone(seen));
        }
        Handle::spawn(session)
    })
}
