//! Which releases of a group belong together, and how each of them stands.
//!
//! A release *names* its fellows: those that have a release before its commit point, or a held
//! change. A failure counts if either of two releases names the other, since one may begin and end
//! while the other has no driver. `group.rs` has what follows for the release.

use crate::api::{
    Cause, Fellow, Mark, Membership, Outcome, Peer, Progress, Reason, Record, Release, Revision,
    Stage, Standing, State,
};

/// What a driver has read of the others. A release that is in no group and no wave needs none of it.
#[derive(Clone, Debug)]
pub struct Group {
    /// The Rollouts that may be members, ours among them, or why they cannot be listed.
    pub members: Result<Vec<Member>, String>,
    /// Why a member that is not listed may exist all the same.
    pub gap: Option<String>,
    /// The fellows in other clusters. None if this driver is not told of them.
    pub elsewhere: Option<Vec<Peer>>,
}

impl Default for Group {
    fn default() -> Self {
        Self {
            members: Err("they have not been read".to_owned()),
            gap: None,
            elsewhere: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub uid: String,
    pub(super) record: Result<Record, String>,
    /// None unless the record holds a workload.
    pub(super) workload: Result<Option<Workload>, String>,
}

#[derive(Clone, Debug)]
pub(super) struct Workload {
    pub revision: Revision,
    pub replicas: u32,
}

impl Member {
    pub fn damaged(name: &str, uid: &str, why: String) -> Self {
        Self {
            name: name.to_owned(),
            uid: uid.to_owned(),
            record: Err(why),
            workload: Ok(None),
        }
    }

    fn workload(&self) -> Option<&Workload> {
        self.workload.as_ref().ok()?.as_ref()
    }

    /// Anyone who may write ConfigMaps can write a record and name a group in it. It has a say only
    /// if the hold on its workload names it.
    fn trusted(&self) -> Option<&Record> {
        let record = self.record.as_ref().ok()?;
        (record.resource.is_some() || self.workload().is_some()).then_some(record)
    }

    /// Its release, if that has yet to commit, or else the change that it will release next.
    fn change(&self) -> Option<Fellow> {
        let record = self.trusted()?;
        match &record.status.release {
            Some(release) if release.is_before_commit() && release.way_back().is_none() => {
                Some(record.as_fellow(release.number, &release.revision))
            }
            _ => self.next_change(),
        }
    }

    fn next_change(&self) -> Option<Fellow> {
        let (record, template) = (self.record.as_ref().ok()?, &self.workload()?.revision);
        let status = &record.status;
        if record.is_leaving() || record.spec.disabled || self.is_going_back() {
            return None;
        }
        let last = match State::of(record, Some(template)) {
            State::ChangeHeld(_) | State::Rejected(_) => status.releases_ended(),
            state => {
                let release = state.release()?;
                let ending = release.ending.as_ref();
                let is_superseded = ending.is_some_and(|it| it.outcome == Outcome::Superseded);
                // A one-off Rollout has no next release, unless this one was superseded.
                let is_newer = *template != release.revision && !status.one_off;
                if *template == release.from || !(is_superseded || is_newer) {
                    return None;
                }
                release.number
            }
        };
        Some(record.as_fellow(last.saturating_add(1), template))
    }

    /// Whether its template is a revision that is released as a way back.
    fn is_going_back(&self) -> bool {
        let (Ok(record), Some(Workload { revision, .. })) = (&self.record, self.workload()) else {
            return false;
        };
        let request = record.status.requests.release.as_ref();
        record.is_way_back(revision)
            || record.is_in_rollback_window(&record.status, revision)
            || request.is_some_and(|it| it.revision == *revision && it.undo)
    }

    /// Its release in flight, if `fellow` is that.
    fn release(&self, fellow: &Fellow) -> Option<&Release> {
        let release = self.record.as_ref().ok()?.status.release.as_ref()?;
        (release.number == fellow.number && release.revision == fellow.revision).then_some(release)
    }

    /// How the release that `fellow` names stands. None if it no longer moves with the group.
    fn standing(&self, fellow: &Fellow, group: &str) -> Option<Standing> {
        let record = match &self.record {
            Ok(record) => record,
            Err(why) => return Some(Standing::Unknown(why.clone())),
        };
        let is_member = record.group() == Some(group);
        if let Some(release) = self.release(fellow) {
            if !is_member || release.way_back().is_some() {
                return None;
            }
            let standing = Standing::of_release(&self.name, record, release);
            return standing.or_else(|| self.turned_back(&release.from));
        }
        let mut history = record.status.history.iter();
        match history.find(|past| past.number == fellow.number) {
            Some(past) if past.revision != fellow.revision || past.went_back => None,
            Some(past) if !is_member && !is_in(past.group.as_ref(), group) => None,
            Some(past) => Standing::of_past(&self.name, past).or_else(|| {
                let is_last = past.number == record.status.releases_ended();
                self.turned_back(&past.from).filter(|_| is_last)
            }),
            None if is_member => self.standing_of_held(record, fellow),
            None => None,
        }
    }

    /// A release that was superseded by an earlier revision was in effect rolled back.
    fn turned_back(&self, from: &Revision) -> Option<Standing> {
        let is_reverted = self.workload().is_some_and(|it| it.revision == *from);
        let cause = Cause::new(Reason::TemplateReverted, "an earlier template was put back");
        (is_reverted || self.is_going_back()).then(|| Standing::failed(&self.name, &cause))
    }

    fn standing_of_held(&self, record: &Record, fellow: &Fellow) -> Option<Standing> {
        let status = &record.status;
        let failed = |cause: Cause| Some(Standing::failed(&self.name, &cause));
        if let Some(cause) = record.cause_of_cancelling() {
            return failed(cause);
        }
        let rollback = status.requests.rollback.as_ref();
        if let Some(request) = rollback.filter(|it| it.revision == fellow.revision) {
            let message = request.act.describe("rolled back");
            return failed(Cause::new(Reason::RollbackRequested, message));
        }
        if let Err(why) = &self.workload {
            return Some(Standing::Unknown(why.clone()));
        }
        if status.binding.is_none() {
            let message = format!("{} is no longer held", record.workload());
            return failed(Cause::new(Reason::WorkloadMissing, message));
        }
        if let (Some(next), Some(workload)) = (self.next_change(), self.workload())
            && next.is_same(fellow)
        {
            let progress = Progress::held(record, &fellow.revision, workload.replicas);
            return Some(Standing::Going(progress));
        }
        // Taking a rejected template away is how a person lets the others go on.
        let template = self.workload().map(|it| &it.revision);
        if template.is_some()
            && template == status.stable_revision.as_ref()
            && template != Some(&fellow.revision)
            && !self.is_rejected(&fellow.revision)
        {
            let message = "its stable template was put back";
            return failed(Cause::new(Reason::TemplateReverted, message));
        }
        // The history has lost it. Only what is stable now tells how it ended.
        let next = status.releases_ended().saturating_add(1);
        let last = next.saturating_add(u64::from(status.release.is_some()));
        if !(next..=last).contains(&fellow.number)
            && status.stable_revision.as_ref() != Some(&fellow.revision)
        {
            let message = format!("its record does not show that {} passed", fellow.revision);
            return failed(Cause::new(Reason::Unreadable, message));
        }
        None
    }

    /// The number and the cause of each of its failed releases that names `fellow`.
    fn failures_naming(&self, fellow: &Fellow, group: &str) -> Vec<(u64, Cause)> {
        let Some(record) = self.trusted() else {
            return Vec::new();
        };
        let names = |it: Option<&Membership>| {
            is_in(it, group) && it.is_some_and(|it| it.find(fellow).is_some())
        };
        let status = &record.status;
        let in_flight = status.release.iter().filter(|it| names(it.group.as_ref()));
        let in_flight =
            in_flight.map(|it| (it.number, Standing::of_release(&self.name, record, it)));
        let ended = status.history.iter().filter(|it| names(it.group.as_ref()));
        let ended = ended.map(|it| (it.number, Standing::of_past(&self.name, it)));
        in_flight
            .chain(ended)
            .filter_map(|(number, standing)| Some((number, standing?.into_failure()?)))
            .collect()
    }

    fn is_rejected(&self, revision: &Revision) -> bool {
        let record = self.record.as_ref();
        record.is_ok_and(|it| it.status.rejected.contains(revision))
    }
}

fn is_in(membership: Option<&Membership>, group: &str) -> bool {
    membership.is_some_and(|it| it.name.as_deref() == Some(group))
}

impl Group {
    fn all(&self) -> &[Member] {
        self.members.as_deref().unwrap_or_default()
    }

    fn others<'a>(&'a self, me: &'a Fellow) -> impl Iterator<Item = &'a Member> {
        self.all().iter().filter(|it| it.name != me.name)
    }

    fn member(&self, fellow: &Fellow) -> Option<&Member> {
        self.all().iter().find(|it| it.uid == fellow.uid)
    }

    /// How a fellow of the release with this membership stands. None if it no longer counts.
    pub fn standing(&self, membership: &Membership, fellow: &Fellow) -> Option<Standing> {
        let group = membership.name.as_deref()?;
        if let Some(member) = self.member(fellow) {
            return member.standing(fellow, group);
        }
        let gap = self.gap.as_ref().filter(|_| !membership.done);
        if let Some(why) = self.members.as_ref().err().or(gap) {
            return Some(Standing::Unknown(why.clone()));
        }
        // No fellow completes before we are done, so until then one that is gone did not complete.
        let cause = Cause::new(Reason::Deleted, "its Rollout was deleted");
        (!membership.done).then(|| Standing::failed(&fellow.name, &cause))
    }

    /// Why the release `me`, which has started, must go back.
    pub fn failure(&self, me: &Fellow, membership: &Membership) -> Option<Cause> {
        let group = membership.name.as_deref()?;
        let named = membership.fellows.iter();
        let mut named = named.filter_map(|it| self.standing(membership, it)?.into_failure());
        named.next().or_else(|| {
            self.others(me).find_map(|member| {
                let later = membership.fellows.iter().find(|it| it.uid == member.uid);
                let is_current = |number: u64| later.is_none_or(|it| it.number <= number);
                let mut failures = member.failures_naming(me, group).into_iter();
                Some(failures.find(|(number, _)| is_current(*number))?.1)
            })
        })
    }

    /// Why the held change `me` must not start: a release that was to move with it has failed. That
    /// no longer counts once the same member has a new change.
    pub fn failure_before_start(&self, me: &Fellow, group: &str) -> Option<Cause> {
        self.others(me).find_map(|member| {
            let later = member
                .change()
                .filter(|it| !member.is_rejected(&it.revision));
            let is_current = |number: u64| later.as_ref().is_none_or(|it| it.number <= number);
            let mut failures = member.failures_naming(me, group).into_iter();
            Some(failures.find(|(number, _)| is_current(*number))?.1)
        })
    }

    /// Whether one of its fellows has committed. A change that comes after that is a new release.
    fn is_closed(&self, membership: &Membership) -> bool {
        let mut fellows = membership.fellows.iter();
        fellows.any(|fellow| self.committed(fellow).is_some())
    }

    fn committed(&self, fellow: &Fellow) -> Option<&Release> {
        let release = self.member(fellow)?.release(fellow)?;
        (release.ending.is_none() && release.stage >= Stage::Commit).then_some(release)
    }

    /// The change of `member`, unless it is bound for another end than a release that starts now.
    fn newcomer(&self, member: &Member, group: &str) -> Option<(Fellow, Progress)> {
        let change = member.change()?;
        let Standing::Going(progress) = member.standing(&change, group)? else {
            return None;
        };
        let is_taken = match member.release(&change) {
            Some(release) => {
                let membership = release.group.as_ref();
                membership
                    .is_some_and(|it| self.is_closed(it) || self.failure(&change, it).is_some())
            }
            None => self.failure_before_start(&change, group).is_some(),
        };
        (!is_taken).then_some((change, progress))
    }

    /// Brings the fellows of `me` up to date, before its commit point. `cleared` is the last gate
    /// that `me` has passed or has an approval for.
    pub fn name_fellows(&self, me: &Fellow, cleared: usize, membership: &mut Membership) {
        let Some(group) = membership.name.clone() else {
            return membership.fellows.clear();
        };
        let is_kept = |fellow: &&Fellow| match self.standing(membership, fellow) {
            None => false,
            // It has committed with no knowledge of us, and will not wait for us to complete.
            Some(Standing::Going(progress)) if progress.reached >= Mark::Committed => {
                let its = self.committed(fellow).and_then(|it| it.group.as_ref());
                its.is_some_and(|it| it.find(me).is_some())
            }
            Some(_) => true,
        };
        membership.fellows = membership.fellows.iter().filter(is_kept).cloned().collect();
        if self.is_closed(membership) {
            return;
        }
        for member in self.others(me) {
            if membership.fellows.iter().all(|it| it.uid != member.uid)
                && let Some((mut fellow, progress)) = self.newcomer(member, &group)
            {
                fellow.outdated_gates = progress.last_cleared();
                fellow.missed_gates = cleared;
                membership.fellows.push(fellow);
            }
        }
    }

    /// How the fellows of `me` stand, without what is outdated or not meant for it.
    pub fn peers(&self, me: &Fellow, membership: &Membership) -> Vec<Peer> {
        let peer = |fellow: &Fellow| {
            let mut standing = self.standing(membership, fellow)?;
            if let Standing::Going(progress) = &mut standing {
                if self.will_be_acquitted(fellow) {
                    progress.obstacle = None;
                }
                let approved = progress.cleared.iter().filter(|it| it.1.is_some());
                let steps = approved.map(|it| it.0);
                let outdated = fellow.outdated_gates.max(self.gates_missed(fellow, me));
                progress.outdated_approvals = steps.filter(|it| *it <= outdated).collect();
                progress.cleared.retain(|it| it.0 > outdated);
                progress.is_promoted &= self.naming(fellow, me).is_some_and(|it| it.promoted);
            }
            let title = fellow.name.clone();
            Some(Peer { title, standing })
        };
        membership.fellows.iter().filter_map(peer).collect()
    }

    /// The last gate of `approved` whose approval is not for `other`. Until its release names
    /// `other`, whoever approves it does not see `other`, and that goes for every gate.
    pub fn gates_missed(&self, approved: &Fellow, other: &Fellow) -> usize {
        let naming = self.naming(approved, other);
        naming.map_or(usize::MAX, |it| it.missed_gates)
    }

    fn will_be_acquitted(&self, fellow: &Fellow) -> bool {
        let member = self
            .member(fellow)
            .filter(|it| it.is_rejected(&fellow.revision));
        let record = member.and_then(|it| it.record.as_ref().ok());
        record.is_some_and(|it| self.mended_culprit(it, &fellow.revision).is_some())
    }

    /// How the release in flight that `fellow` names does name `me`.
    fn naming(&self, fellow: &Fellow, me: &Fellow) -> Option<&Fellow> {
        let release = self.member(fellow)?.release(fellow)?;
        release.group.as_ref()?.find(me)
    }

    /// The members that may have a change, for all that is known, and that `me` does not name.
    pub fn unknown(&self, me: &Fellow, membership: &Membership) -> Vec<Peer> {
        let Some(group) = membership.name.as_deref() else {
            return Vec::new();
        };
        if let Err(why) = &self.members {
            return vec![Peer::unknown("its other members", why)];
        }
        if self.is_closed(membership) {
            return Vec::new();
        }
        let unknown = |member: &Member| {
            let why = match &member.record {
                Ok(record) if record.group() == Some(group) && record.status.binding.is_some() => {
                    member.workload.as_ref().err()?
                }
                Ok(_) => return None,
                Err(why) => why,
            };
            let is_named = membership.fellows.iter().any(|it| it.uid == member.uid);
            (!is_named).then(|| Peer::unknown(&member.name, why))
        };
        self.others(me).filter_map(unknown).collect()
    }

    /// If the record's `revision` only followed a fellow back: that fellow, once it has a new change.
    /// A change of any other member would ship the revision without what it was written for.
    pub fn mended_culprit(&self, record: &Record, revision: &Revision) -> Option<&Member> {
        let group = record.group()?;
        self.all().iter().find(|member| {
            let is_culprit = |other: &Record| record.has_followed_back(revision, &other.status);
            let is_new = |(change, _): (Fellow, _)| !member.is_rejected(&change.revision);
            member.record.as_ref().is_ok_and(is_culprit)
                && self.newcomer(member, group).is_some_and(is_new)
        })
    }

    /// A fellow of this failed release that has yet to follow it back.
    pub fn uninformed(&self, membership: &Membership) -> Option<Peer> {
        membership.fellows.iter().find_map(|fellow| {
            let (member, standing) = (self.member(fellow)?, self.standing(membership, fellow)?);
            let Standing::Going(progress) = &standing else {
                return None;
            };
            let is_held = !progress.is_started && !member.is_rejected(&fellow.revision);
            let title = fellow.name.clone();
            (is_held || member.release(fellow).is_some()).then_some(Peer { title, standing })
        })
    }
}
