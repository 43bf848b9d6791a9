//! Building blocks for a release that moves with others, in a group or a wave. It writes only its
//! own record: it stores how far it has got, waits for the others, and copies what people have
//! asked of them. For a release that is in neither, each of these does nothing.

use super::{flow::*, pass::Pass};
use crate::{
    api::{
        ActionKind, Attribution, Cause, Fellow, Gate, Mark, Membership, Outcome, Pace, Pause, Peer,
        Progress, Reason, Release, Request, Revision, Stage, Standing, State, Status,
    },
    model::{Object, marks},
};

/// Whether storing `new` in place of `old` acts on what is known of the group, and so needs that to
/// be read live. A rollback of the release's own never does.
pub fn relies_on_group(old: &Status, new: &Status) -> bool {
    let place = |status: &Status| {
        let release = status.release.as_ref()?;
        let is_approved = release
            .gate
            .as_ref()
            .is_some_and(|it| it.approval.is_some());
        let membership = release.group.as_ref();
        let known = membership.map(|it| (it.fellows.clone(), it.failure.clone()));
        // The hand-over waits for nobody.
        let stage = release.stage.min(Stage::Commit);
        Some((release.step, stage, release.pace, is_approved, known))
    };
    let ending = |status: &Status| Some(status.release.as_ref()?.ending.as_ref()?.cause.reason);
    let visit = |status: &Status| Some(status.release.as_ref()?.gate.as_ref()?.visit);
    let is_new_visit = visit(old).zip(visit(new)).is_some_and(|(a, b)| a != b);
    match (&old.release, ending(old), ending(new)) {
        (None, ..) => new.release.is_some() || new.rejected != old.rejected,
        (_, Some(_), _) => false,
        (_, None, Some(reason)) => reason.is_from_fellow(),
        _ => old.requests.rollback.is_none() && (is_new_visit || place(old) != place(new)),
    }
}

/// The pause of a step for all: manual if it is for any that has yet to pass it, and else the
/// longest. One that another has sat out is over.
///
/// A release that joined late needs the approvals that the others got without it. Its last step
/// stands for any that it does not have.
pub fn common_pause(own: Pause, peers: &[Peer], step: usize, is_last: bool) -> Pause {
    let mut missed = peers
        .iter()
        .filter_map(Peer::progress)
        .flat_map(|it| &it.outdated_approvals);
    if missed.any(|it| *it == step || (is_last && *it > step)) {
        return Pause::Manual;
    }
    let (ahead, level): (Vec<&Progress>, Vec<&Progress>) = peers
        .iter()
        .filter_map(Peer::progress)
        .partition(|it| it.has_cleared(step));
    let theirs = level
        .iter()
        .filter_map(|it| it.pauses.get(step.wrapping_sub(1)));
    let longest = theirs.fold(own, |longest, pause| match (longest, *pause) {
        (Pause::For(a), Pause::For(b)) => Pause::For(if a < b { b } else { a }),
        _ => Pause::Manual,
    });
    match longest {
        Pause::For(_) if !ahead.is_empty() => Pause::NONE,
        longest => longest,
    }
}

/// Whether a person had to approve the others, and has approved nothing since this release joined.
pub fn has_missed_approval(peers: &[Peer]) -> bool {
    let mut all = peers.iter().filter_map(Peer::progress);
    let mut cleared = all.clone().flat_map(|it| &it.cleared);
    all.any(|it| !it.outdated_approvals.is_empty()) && cleared.all(|it| it.1.is_none())
}

/// A peer's approval of this step, and that peer's title.
fn approval(peers: &[Peer], step: usize) -> Option<(&str, &Attribution)> {
    peers.iter().find_map(|peer| {
        let mut cleared = peer.progress()?.cleared.iter();
        let (_, approval) = cleared.rfind(|(number, _)| *number == step)?;
        Some((&*peer.title, approval.as_ref()?))
    })
}

/// What keeps all from going on until a person acts.
fn obstacle(peers: &[Peer]) -> Option<Cause> {
    let message = peers.iter().find_map(|peer| match &peer.standing {
        Standing::Going(it) => Some(format!("{}, which {}", peer.title, it.obstacle.as_ref()?)),
        Standing::Unknown(why) => Some(format!("{}, of which nothing is known: {why}", peer.title)),
        Standing::Failed(_) => None,
    })?;
    Some(Cause::new(
        Reason::GroupBlocked,
        format!("waiting for {message}"),
    ))
}

/// Waits while there is an obstacle, or a peer that `is_behind`. `goal` is what that has to do.
///
/// The progress deadline does not run: a peer has its own, or else waits for a person.
fn await_peers(peers: &[Peer], goal: &str, is_behind: impl Fn(&Progress) -> bool) -> Flow {
    if let Some(cause) = obstacle(peers) {
        return wait_because(cause, Limit::Person);
    }
    let going = peers
        .iter()
        .filter_map(|it| Some((&it.title, it.progress()?)));
    let behind: Vec<_> = going.filter(|(_, it)| is_behind(it)).collect();
    // Each new message costs every member a write, so it does not count them down.
    let mut message = match behind[..] {
        [] => return GO_ON,
        [(title, _)] => format!("waiting for {title} to {goal}"),
        _ => format!("waiting for the other members to {goal}"),
    };
    let mut notes = behind.iter();
    if let Some((title, note)) = notes.find_map(|(title, it)| Some((title, it.note.as_ref()?))) {
        message = format!("{message}; {title} {note}");
    }
    wait(Reason::WaitingForGroup, message, Limit::Person)
}

/// Waits until all are at the gate of this step.
pub fn await_arrival(peers: &[Peer], step: usize) -> Flow {
    let goal = format!("reach step {step}");
    await_peers(peers, &goal, |it| it.reached < Mark::Step(step))
}

/// A gate stays in the record while its step loses a pod or a check fails, and holds all meanwhile.
pub fn await_untroubled(peers: &[Peer], step: usize) -> Flow {
    for peer in peers {
        if let Some(progress) = peer.progress()
            && let Some(trouble) = &progress.trouble
            && progress.gate.is_some_and(|gate| gate <= step)
        {
            let message = format!("waiting for {}, which {trouble}", peer.title);
            return wait(Reason::WaitingForGroup, message, Limit::Person);
        }
    }
    GO_ON
}

/// A release with only this many steps goes to its finish when those with more do.
pub fn await_longer_plans(peers: &[Peer], steps: usize) -> Flow {
    await_peers(peers, "begin", |it| it.reached == Mark::Nothing)?;
    await_peers(peers, "pass the last step", |it| it.pauses.len() > steps)
}

/// Makes a full promotion count for the fellows that the release has now.
pub fn promote_fellows(release: &mut Release) {
    if release.is_promoted()
        && let Some(membership) = &mut release.group
    {
        let fellows = membership.fellows.iter_mut();
        fellows.for_each(|fellow| fellow.promoted = true);
    }
}

/// The release could not commit now, even if it could before.
pub fn retract_readiness(release: &mut Release) {
    if let Some(membership) = &mut release.group {
        membership.ready = false;
    }
}

impl Pass<'_> {
    fn me(&self, release: &Release) -> Fellow {
        self.record.as_fellow(release.number, &release.revision)
    }

    fn me_when_started(&self, revision: &Revision) -> Fellow {
        let number = self.status.releases_ended().saturating_add(1);
        self.record.as_fellow(number, revision)
    }

    /// The group and the wave that the record asks for now, with no fellows yet.
    fn wanted_membership(&self) -> Option<Membership> {
        let (name, wave) = (self.record.group(), self.record.wave());
        (name.is_some() || wave.is_some()).then(|| Membership {
            name: name.map(str::to_owned),
            wave: wave.cloned(),
            ..Membership::default()
        })
    }

    /// What a release of `revision` would start with. A way back waits for nobody, and has none.
    pub fn membership_at_start(&self, revision: &Revision) -> Option<Membership> {
        let mut membership = self.wanted_membership()?;
        if self.record.is_way_back(revision) {
            return None;
        }
        let me = self.me_when_started(revision);
        self.group.name_fellows(&me, 0, &mut membership);
        Some(membership)
    }

    /// The fellows in other clusters. With nobody to tell of them, only a person's full promotion
    /// goes on.
    fn peers_elsewhere(&self, membership: &Membership, is_full: bool) -> Vec<Peer> {
        match (&membership.wave, &self.group.elsewhere) {
            (None, _) => Vec::new(),
            (Some(_), Some(peers)) => peers.clone(),
            (Some(wave), None) if is_full || wave.contexts == 1 => Vec::new(),
            (Some(_), None) => {
                let why = format!(
                    "run the `start --wave` command again, or `kubectl rollouts promote {} --full` \
                     to go on alone",
                    self.record.name
                );
                vec![Peer::unknown("the rest of its wave", &why)]
            }
        }
    }

    fn peers_before_commit(&self, me: &Fellow, membership: &Membership, pace: Pace) -> Vec<Peer> {
        let mut peers = self.group.unknown(me, membership);
        peers.extend(self.group.peers(me, membership));
        peers.extend(self.peers_elsewhere(membership, pace >= Pace::Full));
        peers
    }

    /// All that the release moves with.
    pub fn peers(&self, release: &Release) -> Vec<Peer> {
        let Some(membership) = &release.group else {
            return Vec::new();
        };
        let me = self.me(release);
        if release.stage < Stage::Commit {
            return self.peers_before_commit(&me, membership, release.pace);
        }
        let mut peers = self.group.peers(&me, membership);
        peers.extend(self.peers_elsewhere(membership, true));
        peers
    }

    /// All that a release of `revision` would move with.
    pub fn peers_at_start(&self, revision: &Revision) -> Vec<Peer> {
        let Some(membership) = self.membership_at_start(revision) else {
            return Vec::new();
        };
        let request = self.status.requests.release.as_ref();
        let request = request.filter(|it| it.revision == *revision);
        let pace = request.map(|it| it.pace).unwrap_or_default();
        self.peers_before_commit(&self.me_when_started(revision), &membership, pace)
    }

    /// Nothing is exposed for a group that could not get past its first step.
    pub fn require_startable(&self, peers: &[Peer]) -> Flow {
        obstacle(peers).map_or(GO_ON, |cause| wait_because(cause, Limit::Person))
    }

    fn failure_elsewhere(&self) -> Option<Cause> {
        self.record.wave()?;
        let mut peers = self.group.elsewhere.iter().flatten();
        peers.find_map(|peer| peer.standing.clone().into_failure())
    }

    /// Why the held change goes back before it has started.
    pub fn failure_before_start(&self, revision: &Revision) -> Option<Cause> {
        if self.record.is_way_back(revision) {
            return None;
        }
        let (me, group) = (self.me_when_started(revision), self.record.group());
        let failure = group.and_then(|group| self.group.failure_before_start(&me, group));
        failure.or_else(|| self.failure_elsewhere())
    }

    /// A revision that only followed a fellow back is released again with that fellow's next change.
    /// Otherwise a deploy that mends one member would find the others rejected.
    pub fn acquit_for_group(&mut self, revision: &Revision) -> Flow {
        if let Some(member) = self.group.mended_culprit(self.record, revision) {
            self.status.rejected.retain(|it| it != revision);
            let message = format!("{revision} is released again, with {}", member.name);
            return self.save(Reason::ChangeHeld, message);
        }
        GO_ON
    }

    /// A fellow learns of a failure from this record, and believes it for the hold that names it. So
    /// both stay until each fellow has followed.
    pub fn await_fellows_informed(&self) -> Flow {
        let failed = self.record.failure_to_pass_on();
        let peer = failed.and_then(|it| self.group.uninformed(it));
        let Some(Peer { title, .. }) = peer else {
            return GO_ON;
        };
        let message = format!(
            "waiting for {title} to go back too; `kubectl rollouts wait {title}` does that"
        );
        wait(Reason::WaitingForGroup, message, Limit::Person)
    }

    /// Follows an edit to the group, goes back if a fellow does, and else names any new fellows.
    /// Those are stored however the pass ends, so that a failure in this very pass knows of them.
    pub fn follow_group(&mut self, release: &mut Release) -> Flow {
        if release.ending.is_some() {
            return GO_ON;
        }
        self.follow_group_edit(release);
        let me = self.me(release);
        let cleared = release.last_cleared();
        let Some(membership) = &mut release.group else {
            return GO_ON;
        };
        let failure = self.group.failure(&me, membership);
        if let Some(cause) = failure.or_else(|| self.failure_elsewhere()) {
            return self.go_back_with_group(release, cause);
        }
        if release.stage < Stage::Commit {
            self.group.name_fellows(&me, cleared, membership);
        }
        GO_ON
    }

    fn follow_group_edit(&self, release: &mut Release) {
        let wanted = self.wanted_membership();
        let wanted = wanted.filter(|_| release.way_back().is_none());
        release.group = match (release.group.take(), wanted) {
            (Some(stored), Some(wanted)) if stored.name == wanted.name => Some(Membership {
                wave: wanted.wave,
                ..stored
            }),
            // Past the commit point it can leave a group, and no longer join one.
            (_, wanted) => wanted.filter(|_| release.stage < Stage::Commit),
        };
    }

    fn go_back_with_group(&mut self, release: &mut Release, cause: Cause) -> Flow {
        let workload = self.inventory().workload;
        if release.is_before_commit() {
            // `helm rollback` reverts every member, and each should say so.
            if let Some(workload) = workload {
                self.roll_back_if_reverted(release, workload, workload.revision())?;
            }
            return self.begin_rollback(release, Outcome::RolledBack, cause);
        }
        // From here on it is a person's late rollback in all but its cause. It is asked for only
        // once, as it is dropped if the old template is gone.
        let is_asked = self.status.requests.rollback.is_some();
        let membership = release.group.as_mut();
        let Some(membership) = membership.filter(|it| it.failure.is_none() && !is_asked) else {
            return GO_ON;
        };
        membership.failure = Some(cause.clone());
        self.status.requests.rollback = Some(Request {
            revision: release.revision.clone(),
            generation: workload.map_or(0, Object::generation),
            pace: Pace::Staged,
            undo: false,
            act: Attribution {
                by: marks::FIELD_MANAGER.to_owned(),
                at: self.now.wall,
                why: Some(cause.message.clone()),
                is_field_manager: true,
                ..Attribution::default()
            },
        });
        self.save(cause.reason, cause.message)
    }

    pub fn copy_promotion(&mut self, release: &mut Release, state: State) -> Flow {
        if release.pace >= Pace::Full || matches!(state, State::Stopped(..)) {
            return GO_ON;
        }
        let is_promoted = |peer: &Peer| peer.progress().is_some_and(|it| it.is_promoted);
        let Some(peer) = self.peers(release).into_iter().find(is_promoted) else {
            return GO_ON;
        };
        release.pace = Pace::Full;
        let message = format!("promoted fully, with {}", peer.title);
        self.save(Reason::Approved, message)
    }

    pub fn copy_approval(&mut self, release: &mut Release, peers: &[Peer]) {
        if release
            .gate
            .as_ref()
            .is_some_and(|it| it.approval.is_some())
        {
            return;
        }
        if let Some((title, approval)) = approval(peers, release.step) {
            let deed = format!("approved step {}, for {title} and so for all", release.step);
            self.log(Reason::Approved, &approval.describe(&deed));
            release.note(ActionKind::Approved, approval);
            self.enter_gate(release).approval = Some(approval.clone());
            self.limit_copied_approval(release, title);
        }
    }

    /// Others may copy the copy, which must be for no more fellows than the original was.
    fn limit_copied_approval(&self, release: &mut Release, source: &str) {
        let Some(Membership { fellows, .. }) = &mut release.group else {
            return;
        };
        let Some(source) = fellows.iter().find(|it| it.name == source).cloned() else {
            return;
        };
        for fellow in fellows.iter_mut().filter(|it| !it.is_same(&source)) {
            if self.group.gates_missed(&source, fellow) >= release.step {
                fellow.missed_gates = fellow.missed_gates.max(release.step);
            }
        }
    }

    /// After an edit to the plan, what was approved so far was approved for another.
    pub fn outdate_approvals(&self, release: &mut Release) {
        let Some(membership) = &mut release.group else {
            return;
        };
        let before = membership.clone();
        for fellow in &mut membership.fellows {
            if let Some(Standing::Going(progress)) = self.group.standing(&before, fellow) {
                fellow.outdated_gates = progress.last_cleared();
            }
        }
    }

    /// Tells the others of a check that would hold this release at its gate. True if there is one.
    pub fn note_doubtful_check(&self, release: &mut Release) -> bool {
        if release.group.is_none() {
            return false;
        }
        let check = self.doubtful_check(release);
        release.group.as_mut().is_some_and(|membership| {
            membership.doubtful_check = check;
            membership.doubtful_check.is_some()
        })
    }

    /// The gate of the current step. The release is at it from now on.
    pub fn enter_gate<'a>(&mut self, release: &'a mut Release) -> &'a mut Gate {
        release.gate.get_or_insert_with(|| {
            self.status.visits = self.status.visits.saturating_add(1);
            Gate {
                visit: self.status.visits,
                since: self.now.wall,
                until: None,
                approval: None,
            }
        })
    }

    /// Stores that the release could commit, and goes on once all could.
    pub fn await_readiness(&mut self, release: &mut Release) -> Flow {
        let peers = self.peers(release);
        if let Some(membership) = &mut release.group {
            membership.ready = true;
        }
        await_peers(&peers, "be ready to commit", |it| it.reached < Mark::Ready)
    }

    /// Stores that the release could complete, and goes on once all could. Until then a late
    /// failure of one still finds the others in flight, and none of their records has gone.
    pub fn await_completion(&mut self, release: &mut Release, workload: &Object) -> Flow {
        // A fellow may be waiting for the next change, and an undo must wait for nobody.
        let has_next = *workload.revision() != release.revision
            && !self.status.one_off
            && self.status.requests.delete.is_none();
        if has_next {
            return GO_ON;
        }
        let peers = self.peers(release);
        if let Some(membership) = &mut release.group {
            membership.done = true;
        }
        await_peers(&peers, "complete", |it| it.reached < Mark::Done)
    }
}
