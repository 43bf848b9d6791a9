//! Many Rollouts on a few shared watches: the records, the Leases, each kind of workload, and
//! Services with their endpoints.
//!
//! Only a Rollout that is selected, in flight, has work due or may not be serving gets a session,
//! with watches of its own. A thousand at rest cost no more watches than one. The exceptions are the
//! Primary style, whose revision includes ConfigMaps and Secrets, and `podLabels`, which each new pod
//! needs. Only a session watches those.
//!
//! The owner of a [`Fleet`] calls `refresh` and `due` in a loop, and `leave` at the end.

mod doubts;
mod feeds;
mod listing;
mod member;
mod pacing;
mod policy_checks;
mod selection;
mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    rc::Rc,
    time::Duration,
};

use feeds::Feeds;
use futures::{
    FutureExt,
    future::{self, LocalBoxFuture},
};
use listing::{Listed, list};
pub use member::{Member, Rights};
use pacing::Pacing;
use policy_checks::PolicyChecks;
use tokio::{task::JoinSet, time::Instant};

use super::{
    Driver,
    handle::Handle,
    protocol::{AskError, Role},
};
use crate::{
    api::{Record, Style},
    cluster::{ApiError, Cluster, Fault},
    engine::requests::Command,
    model::Snapshot,
    preflight,
};

/// How long the first list may be refused as one request too many.
const THROTTLED_START: Duration = Duration::from_secs(10);

/// Identifies a Rollout.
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

/// Which of its Rollouts a fleet drives. It only observes the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drives {
    Nothing,
    /// Those that the user has named or acted on, and the held members of their groups.
    Chosen,
    /// Also each one that is named by the hold on its workload.
    Held,
    /// Every one, as the controller does.
    All,
}

pub struct Fleet {
    pub driver: Driver,
    pub drives: Drives,
    /// Boxed, because about half of the places in a map's nodes stay empty.
    pub members: BTreeMap<Key, Box<Member>>,
    /// The first complete list has arrived.
    loaded: bool,
    /// None in a fleet of one, whose session watches all that it needs.
    feeds: Option<Feeds>,
    selected: Option<Key>,
    /// The members that have a session. A refresh looks only at these and at those that have changed.
    open: BTreeSet<Key>,
    pacing: Pacing,
    rights_checks: JoinSet<(Key, Rights)>,
    policy_checks: PolicyChecks,
    /// Sessions that are giving up their Rollout.
    leaving: JoinSet<()>,
    /// What the next refresh will report.
    changed: Vec<Key>,
}

impl Fleet {
    /// Every Rollout in a namespace. An empty namespace means all of them.
    pub fn all(driver: Driver, namespace: &str, selector: Option<&str>, drives: Drives) -> Self {
        Self {
            feeds: Some(Feeds::new(&driver, namespace, selector)),
            ..Self::empty(driver, drives)
        }
    }

    /// One Rollout, which counts as chosen.
    pub fn one(driver: Driver, record: Record, drives: Drives) -> Self {
        let key = Key::new(&record.namespace, &record.name);
        let member = Member {
            listed: Some(Listed {
                record: Rc::new(record),
                workload: None,
                others: Snapshot::default(),
                is_in_doubt: false,
            }),
            chosen: true,
            ..Member::default()
        };
        Self {
            members: [(key.clone(), Box::new(member))].into(),
            selected: Some(key),
            ..Self::empty(driver, drives)
        }
    }

    fn empty(driver: Driver, drives: Drives) -> Self {
        Self {
            driver,
            drives,
            members: BTreeMap::new(),
            loaded: false,
            feeds: None,
            selected: None,
            open: BTreeSet::new(),
            pacing: Pacing::default(),
            rights_checks: JoinSet::new(),
            policy_checks: PolicyChecks::default(),
            leaving: JoinSet::new(),
            changed: Vec::new(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Empty for all. None in a fleet of one.
    pub fn namespace(&self) -> Option<&str> {
        self.feeds.as_ref().map(|it| &*it.namespace)
    }

    pub fn is_one(&self) -> bool {
        self.feeds.is_none()
    }

    /// Waits until the shared watches have everything, or one of them has failed.
    pub async fn first_list(&mut self) -> Result<(), ApiError> {
        // An API server answers 429 while its cache of a kind fills, and the watches try again.
        let started = Instant::now();
        loop {
            self.relist();
            match self.error() {
                Some(error)
                    if error.fault == Fault::Throttled && started.elapsed() < THROTTLED_START =>
                {
                    self.due().await
                }
                Some(error) => return Err(error),
                None if self.loaded || self.is_one() => return Ok(()),
                None => self.due().await,
            }
        }
    }

    /// From the next refresh on, keeps a session for this Rollout, so that its pods and routes are
    /// known too.
    pub fn select(&mut self, key: Option<Key>) {
        self.selected = key;
    }

    /// Counts a Rollout as named by the user. False if it was already, or is not there.
    pub fn adopt(&mut self, key: &Key) -> bool {
        let member = self.members.get_mut(key);
        let is_new = member.is_some_and(|it| !std::mem::replace(&mut it.chosen, true));
        self.changed.extend(is_new.then(|| key.clone()));
        is_new
    }

    /// Why the list may be out of date.
    pub fn error(&self) -> Option<ApiError> {
        self.feeds.as_ref()?.error()
    }

    /// Records a command, and drives that Rollout from then on.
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

    /// Drives that Rollout whenever nobody else does.
    pub fn drive(&mut self, key: &Key) {
        self.choose(key);
    }

    /// Drives that Rollout from now on, even if another driver is alive.
    pub fn take_over(&mut self, key: &Key) {
        if let Some(handle) = self.choose(key) {
            handle.set_role(Role::TakeOver);
        }
    }

    /// Starts to drive a Rollout that the user has acted on.
    fn choose(&mut self, key: &Key) -> Option<&Handle> {
        if self.drives == Drives::Nothing {
            return None;
        }
        let member = self.members.get_mut(key)?;
        member.chosen = true;
        member.driving = true;
        self.changed.push(key.clone());
        self.open.insert(key.clone());
        let handle = member.open_session(&self.driver, key);
        handle.set_role(Role::Drive);
        Some(handle)
    }

    /// Returns when a refresh is due. It is safe to cancel.
    pub async fn due(&mut self) {
        let mut changes: Vec<LocalBoxFuture<()>> = vec![future::pending().boxed_local()];
        changes.extend(self.feeds.iter_mut().flat_map(Feeds::changes));
        let open = self.open.iter().filter_map(|key| self.members.get(key));
        for handle in open.flat_map(|member| &member.handle) {
            // Wait on a clone, so that the state still counts as new to `refresh`.
            let mut state = handle.state.clone();
            changes.push(Box::pin(async move {
                if state.changed().await.is_err() {
                    future::pending::<()>().await;
                }
            }));
        }
        tokio::select! {
            _ = future::select_all(changes) => {}
            () = self.policy_checks.due() => {}
            () = self.pacing.due() => {}
            Some(Ok((key, rights))) = self.rights_checks.join_next() => {
                if let Some(member) = self.members.get_mut(&key) {
                    member.rights = rights;
                    self.changed.push(key);
                }
            }
        }
    }

    /// Takes in all changes, opens and closes sessions, and names the members that changed or went.
    pub fn refresh(&mut self) -> Vec<Key> {
        while self.leaving.try_join_next().is_some() {}
        self.relist();
        self.receive_session_states();
        self.note_chosen_groups();
        let mut keys: BTreeSet<Key> = self.changed.iter().cloned().collect();
        keys.extend(self.open.iter().chain(&self.selected).cloned());
        for key in &keys {
            self.tend(key);
        }
        while let Some(key) = self.pacing.next(Instant::now()) {
            self.tend(&key);
        }
        let needs_policy = |key| {
            let member = self.members.get(key);
            member.is_some_and(|it| it.policy_answer(self.drives).is_some())
        };
        if self.policy_checks.is_due(|| keys.iter().any(needs_policy)) {
            let members = self.members.values();
            let asked = members.filter_map(|member| member.policy_answer(self.drives));
            self.policy_checks
                .start(&self.driver.cluster, asked.collect());
        }
        let mut changed = std::mem::take(&mut self.changed);
        changed.sort();
        changed.dedup();
        changed
    }

    fn receive_session_states(&mut self) {
        for key in &self.open {
            let Some(member) = self.members.get_mut(key) else {
                continue;
            };
            if !member.receive_session_state() {
                continue;
            }
            self.changed.push(key.clone());
            if member.has_come_to_rest() {
                self.pacing.done(key);
            } else if member.session.iter().any(|it| it.is_under_pressure) {
                self.pacing.failed(key, Instant::now());
            }
        }
    }

    /// Opens or closes a member's session, and has it drive if it may.
    fn tend(&mut self, key: &Key) {
        let Some(member) = self.members.get_mut(key) else {
            self.open.remove(key);
            return self.pacing.done(key);
        };
        let ours = member.is_ours(self.drives);
        let selected = self.selected.as_ref() == Some(key);
        let urgent = selected || member.is_in_flight();
        let watches_config = member
            .record()
            .is_some_and(|record| record.style() == Style::Primary);
        let needs_session = member.decode_error.is_none()
            && (urgent
                || watches_config
                || member.is_in_doubt()
                || (ours && member.has_work(self.drives)));
        // A session that drives can only stop by leaving. If need be, a new one observes.
        if (!needs_session || (member.driving && !ours))
            && let Some(handle) = member.close_session()
        {
            self.leaving.spawn_local(handle.leave());
            self.changed.push(key.clone());
            self.open.remove(key);
            self.pacing.done(key);
        }
        let must_queue = member.handle.is_none() && !urgent && !member.is_going_back();
        if !needs_session
            || (must_queue && !self.pacing.admit(key, member.priority(), Instant::now()))
        {
            return;
        }

        if self.drives == Drives::All {
            // If the controller lacks a right, the preflight says so in the Rollout's status.
            member.rights = Rights::Enough;
        }
        if let Some(record) = member.record() && member.rights == Rights::Unknown
            && self.drives != Drives::Nothing
            && (ours || selected)
            // The check takes dozens of requests. Let the session fill the screen first.
            && member.session.is_some()
        {
            let key = key.clone();
            let check = check_rights(self.driver.cluster.clone(), record.clone());
            self.rights_checks
                .spawn_local(check.map(|rights| (key, rights)));
            member.rights = Rights::Checking;
        }
        let is_checked = matches!(member.rights, Rights::Enough | Rights::ToGoBack(_));
        let starts_driving = ours && is_checked && !member.driving;
        member.driving |= starts_driving;
        self.open.insert(key.clone());
        let handle = member.open_session(&self.driver, key);
        if starts_driving {
            handle.set_role(Role::Drive);
        }
    }

    fn note_chosen_groups(&mut self) {
        let group = |member: &Member| {
            let record = member.record()?;
            Some((record.namespace.clone(), record.group()?.to_owned()))
        };
        if self.drives != Drives::Chosen || self.changed.is_empty() {
            return;
        }
        let chosen = self.members.values().filter(|member| member.chosen);
        let groups: BTreeSet<_> = chosen.filter_map(|it| group(it)).collect();
        if groups.is_empty() {
            return;
        }
        // It stays set, as a group that a command made is forgotten before the clean-up is over.
        for (key, member) in &mut self.members {
            if !member.has_chosen_fellow && group(member).is_some_and(|it| groups.contains(&it)) {
                member.has_chosen_fellow = true;
                self.changed.push(key.clone());
            }
        }
    }

    /// Updates the members from the shared watches. While one is broken, what was known stays.
    fn relist(&mut self) {
        let Some(feeds) = &mut self.feeds else { return };
        let Some(dirty) = feeds.take_dirty(&self.members) else {
            return;
        };
        let mut complete = true;
        for key in dirty {
            let (stored, was_member) = (feeds.record(&key), self.members.contains_key(&key));
            let is_selected = match &stored {
                Some(stored) => feeds.is_selected(&key, stored, was_member),
                None => Some(false),
            };
            let Some(is_selected) = is_selected else {
                feeds.mark_dirty(key);
                complete = false;
                continue;
            };
            let known = self.members.remove(&key);
            let Some(stored) = stored.filter(|_| is_selected) else {
                if let Some(deleted) = known {
                    self.changed.push(key);
                    if let Some(handle) = deleted.handle {
                        self.leaving.spawn_local(handle.leave());
                    }
                }
                continue;
            };
            let is_new = known.is_none();
            let mut member = known.unwrap_or_default();
            let outcome = list(&mut member, &stored, feeds);
            match outcome {
                Some(true) => self.changed.push(key.clone()),
                Some(false) => {}
                None => feeds.mark_dirty(key.clone()),
            }
            // Leave a new member out until its kind is listed, or its workload would look missing.
            if outcome.is_none() && is_new {
                complete = false;
            } else {
                self.members.insert(key, member);
            }
        }
        feeds.close_unused(&self.members);
        self.loaded |= complete;
    }

    /// Gives up driving. Every release stays exactly where it is.
    pub async fn leave(mut self) {
        for handle in self.members.into_values().flat_map(|member| member.handle) {
            self.leaving.spawn_local(handle.leave());
        }
        while self.leaving.join_next().await.is_some() {}
    }
}

async fn check_rights(cluster: Cluster, record: Record) -> Rights {
    // If the check itself fails, go ahead: a missing right then shows as a refused write.
    let missing = preflight::missing_rights(&cluster, &record)
        .await
        .unwrap_or_default();
    if missing.is_empty() {
        return Rights::Enough;
    }
    match preflight::missing_rights_to_go_back(&cluster, &record).await {
        Ok(needed) if needed.is_empty() => Rights::ToGoBack(preflight::denial(&missing)),
        _ => Rights::Lacking(preflight::denial(&missing)),
    }
}
