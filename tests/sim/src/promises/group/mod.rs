//! The promises of `docs/groups.md`, which hold across the members of a group.
//!
//! A driver reads a fellow and then writes its own record, and a fault can put any time between the
//! two. So a move is allowed if the fellow was far enough at some moment since that turn began.

mod place;

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use place::{Mark, Place, advancing, failing, is_withdrawn, presupposed};

use super::{Landing, Verdict, vigilance::REACTION};
use crate::{
    api::{Outcome, Pause, Phase, Record, Release, Stage},
    clock::{ms, secs},
    model::Kind,
    run::Run,
    schedule::SETTLE,
    world::image,
};

/// A watch's delay, a live read of the group and a save. P7 then gives the traffic its limit.
const FOLLOWING: Duration = ms(500);
/// Far more than any style takes to roll back, and less than a fellow stays out of sight.
const LONGEST_ROLLBACK: Duration = secs(60);

/// The index of a member, and the image that it releases.
type Change = (usize, String);

/// What is known of one member.
#[derive(Default)]
struct Track {
    record: Option<Rc<Record>>,
    /// The version of its store when `record` was read.
    version: u64,
    /// Each place that it has been at, and since when.
    places: Vec<(Duration, Option<Place>)>,
    /// The most that the release with this number has been checked for.
    checked: Option<(u64, Mark)>,
    /// When each turn on it began, and in which process.
    turns: Vec<(String, Duration)>,
    /// The visit to a gate that an approval of a fellow covers, and since when.
    approved: Option<(u64, Duration)>,
    /// Its change has failed or was withdrawn, so its fellows may go back.
    gave_cause: bool,
    ending_since: Option<Duration>,
    /// Until when its fellows cannot read it.
    hidden_until: Duration,
    /// Since when it has had no change, and nobody has done anything to it.
    left_alone_since: Option<Duration>,
}

impl Track {
    fn place(&self) -> Option<&Place> {
        self.places.last()?.1.as_ref()
    }

    fn places_since(&self, start: Duration) -> impl Iterator<Item = Option<&Place>> {
        let first = self.places.iter().rposition(|(at, _)| *at < start);
        let places = self.places[first.unwrap_or(0)..].iter();
        places.map(|(_, place)| place.as_ref())
    }

    fn release(&self) -> Option<&Release> {
        advancing(self.record.as_ref()?)
    }

    fn turn_of(&self, landing: &Landing) -> Duration {
        let mut turns = self.turns.iter();
        let turn = turns.rfind(|(process, at)| process == landing.writer && *at <= landing.sent);
        turn.map_or(landing.sent, |(_, at)| *at)
    }
}

pub struct GroupPromises {
    tracks: Vec<Track>,
    /// Changes that are released together, each pair both ways.
    ties: BTreeSet<(Change, Change)>,
    /// The changes that were given up, and when.
    failures: Vec<(Change, Duration)>,
    /// The changes that were completed, and when the turn that did so began.
    completions: Vec<(Change, Duration)>,
}

impl GroupPromises {
    pub fn new(members: usize) -> Self {
        Self {
            tracks: (0..members).map(|_| Track::default()).collect(),
            ties: BTreeSet::new(),
            failures: Vec::new(),
            completions: Vec::new(),
        }
    }

    pub fn begin_turn(&mut self, run: &Run, process: &str) {
        let turn = (process.to_owned(), run.now());
        self.tracks[run.index].turns.push(turn);
    }

    pub fn hide(&mut self, run: &Run, until: Duration) {
        self.tracks[run.index].hidden_until = until;
    }

    pub fn leave_alone(&mut self, run: &Run) {
        self.tracks[run.index].left_alone_since = Some(run.now());
    }

    pub fn touch(&mut self, run: &Run) {
        self.tracks[run.index].left_alone_since = None;
    }

    pub fn is_approved(&self, run: &Run, visit: u64) -> bool {
        let approved = self.tracks[run.index].approved;
        approved.is_some_and(|(covered, _)| covered == visit)
    }

    /// After every event and write.
    pub fn follow(&mut self, run: &Run) {
        let (track, now) = (&mut self.tracks[run.index], run.now());
        let version = run.world.store.borrow().serial();
        if std::mem::replace(&mut track.version, version) == version {
            return;
        }
        let record = run.record();
        let place = record.as_ref();
        let place = place.and_then(|it| Place::of(run, it, track.place()));
        let is_another_change =
            place.as_ref().map(|it| &it.image) != track.place().map(|it| &it.image);
        if track.places.is_empty() || place.as_ref() != track.place() {
            track.places.push((now, place));
        }
        let release = record.as_ref().and_then(|it| it.status.release.as_ref());
        let is_ending = release.is_some_and(|it| it.ending.is_some());
        super::vigilance::keep_since(&mut track.ending_since, is_ending, now);
        if let Some(image) = record.as_ref().and_then(|it| failing(run, it)) {
            track.gave_cause = true;
            let change = (run.index, image);
            if !self.failures.iter().any(|(known, _)| *known == change) {
                self.failures.push((change, now));
            }
        }
        let had_change = track.places.iter().any(|(_, place)| place.is_some());
        track.gave_cause |= had_change && record.as_ref().is_some_and(|it| is_withdrawn(run, it));
        track.record = record;
        // An approval is for the changes that were there to be judged.
        if is_another_change {
            self.tracks.iter_mut().for_each(|it| it.approved = None);
        }
    }

    pub fn check_write(&mut self, members: &[Rc<Run>], run: &Run, landing: &Landing) -> Verdict {
        let Landing { writer, write, .. } = *landing;
        let track = &self.tracks[run.index];
        require!(
            track.left_alone_since.is_none_or(|at| landing.sent <= at),
            "group: {writer} wrote {}, of a member with no change",
            write.title()
        );
        let old = track.record.clone();
        self.follow(run);
        let (Some(old), Some(new)) = (old, run.record()) else {
            return Ok(());
        };
        let ending = new
            .status
            .release
            .as_ref()
            .and_then(|it| it.ending.as_ref());
        let mut fellows = members.iter().filter(|it| it.index != run.index);
        require!(
            !ending.is_some_and(|it| it.cause.reason.is_from_fellow())
                || fellows.any(|it| self.tracks[it.index].gave_cause),
            "group: {} is taken back, though no fellow has failed",
            run.name()
        );
        let began = self.tracks[run.index].turn_of(landing);
        if let Some(before) = advancing(&old)
            && let Some(past) = new.status.history.last()
            && (past.number, past.outcome) == (before.number, Outcome::Completed)
        {
            let change = (run.index, before.images.clone());
            // A member whose template has changed again makes way for that at once.
            if run.workload().is_some_and(|it| image(&it) == change.1) {
                self.check_move(members, &change, Mark::HandedOver, began)?;
            }
            self.completions.push((change, began));
        }
        let Some(release) = advancing(&new) else {
            return Ok(());
        };
        if let Some(before) = advancing(&old).filter(|it| it.number == release.number) {
            self.follow_approval(members, run, writer, before, release);
            self.check_gate(members, run, before, release)?;
            share_timed_pause(members, run, before, release);
        }
        let needed = (release.number, presupposed(run, &new, release));
        let track = &mut self.tracks[run.index];
        if track.checked >= Some(needed) {
            return Ok(());
        }
        track.checked = Some(needed);
        let change = (run.index, release.images.clone());
        self.tie(&change, began);
        self.check_move(members, &change, needed.1, began)
    }

    /// A release takes in each change that its driver was bound to see, until a member commits.
    fn tie(&mut self, change: &Change, began: Duration) {
        let fellows = self.tracks.iter().enumerate();
        let fellows = fellows.filter(|(index, _)| *index != change.0);
        let mut places = fellows.clone().flat_map(|(_, it)| it.places_since(began));
        if places.any(|place| place.is_some_and(|it| it.reached >= Mark::Committed)) {
            return;
        }
        for (index, track) in fellows {
            let Some(now) = track.place() else { continue };
            let mut places = track.places_since(began);
            if places.all(|place| place.is_some_and(|it| it.image == now.image)) {
                let other = (index, now.image.clone());
                self.ties.insert((change.clone(), other.clone()));
                self.ties.insert((other, change.clone()));
            }
        }
    }

    fn tied_to<'a>(&'a self, change: &'a Change) -> impl Iterator<Item = &'a Change> {
        let ties = self.ties.iter().filter(move |(one, _)| one == change);
        ties.map(|(_, other)| other)
    }

    /// The first fellow whose failure takes this change back, and from when on that can be read.
    fn doom(&self, change: &Change) -> Option<(usize, Duration)> {
        let failures = self.failures.iter();
        failures
            .filter(|(failed, _)| self.tied_to(change).any(|it| it == failed))
            .map(|((index, _), at)| (*index, self.tracks[*index].hidden_until.max(*at)))
            .min_by_key(|(_, at)| *at)
    }

    /// No member passes a step before all have reached it, commits before all can, or ends before
    /// all have handed over. `began` is when the turn that made the move did.
    fn check_move(
        &self,
        members: &[Rc<Run>],
        change: &Change,
        needed: Mark,
        began: Duration,
    ) -> Verdict {
        if needed == Mark::Step(0) {
            return Ok(());
        }
        let name = members[change.0].name();
        if let Some((failed, at)) = self.doom(change) {
            let failed = members[failed].name();
            require!(at >= began, "group: {name} goes on after {failed} failed");
        }
        for (index, image) in self.tied_to(change) {
            let mut places = self.tracks[*index].places_since(began);
            let is_behind = |it: &Place| it.image == *image && it.reached < needed;
            require!(
                places.any(|place| !place.is_some_and(is_behind)),
                "group: {name} {} before {} has reached {needed:?}",
                match needed {
                    Mark::Step(_) | Mark::LastStep => "passes a step",
                    Mark::Ready | Mark::Committed => "commits",
                    Mark::HandedOver => "ends",
                },
                members[*index].name()
            );
        }
        Ok(())
    }

    /// A person's approval of one member counts for each that stands at the same gate, or at its
    /// last one. P6 then sees to it that no other gate is passed.
    fn follow_approval(
        &mut self,
        members: &[Rc<Run>],
        run: &Run,
        writer: &str,
        before: &Release,
        after: &Release,
    ) {
        let is_approved = |it: &Release| it.gate.iter().any(|gate| gate.approval.is_some());
        if !writer.starts_with("user") || is_approved(before) || !is_approved(after) {
            return;
        }
        for fellow in members.iter().filter(|it| it.index != run.index) {
            let Some(record) = fellow.record() else {
                continue;
            };
            let Some(release) = advancing(&record) else {
                continue;
            };
            let Some(gate) = &release.gate else { continue };
            if release.step == after.step {
                self.tracks[fellow.index].approved = Some((gate.visit, run.now()));
            }
            if release.step == after.step.min(record.steps().len()) {
                fellow.promises().approve(release, gate.visit);
            }
        }
    }

    /// A timed pause does not take a member past a gate that is manual for a fellow.
    fn check_gate(
        &self,
        members: &[Rc<Run>],
        run: &Run,
        before: &Release,
        after: &Release,
    ) -> Verdict {
        let Some(gate) = &before.gate else {
            return Ok(());
        };
        if before.passed.last() == after.passed.last()
            || run.promises().approved.contains(&gate.visit)
        {
            return Ok(());
        }
        for (index, _) in self.tied_to(&(run.index, before.images.clone())) {
            let track = &self.tracks[*index];
            let Some((record, release)) = track.record.as_ref().zip(track.release()) else {
                continue;
            };
            let is_waiting = release.step == before.step
                && release.gate.iter().any(|it| it.approval.is_none())
                && is_manual(record, release);
            require!(
                !is_waiting,
                "group: {} passes a gate at which {} waits for approval",
                run.name(),
                members[*index].name()
            );
        }
        Ok(())
    }

    /// `now` is the time of the next event.
    pub fn pass_time(&self, members: &[Rc<Run>], now: Duration) -> Verdict {
        let hidden_until = self.tracks.iter().map(|it| it.hidden_until).max();
        for (run, track) in members.iter().zip(&self.tracks) {
            let name = run.name();
            let able = || run.promises().attendance.writer_from(|_| true);
            if let Some(since) = track.ending_since {
                require!(
                    now <= since.max(able()) + LONGEST_ROLLBACK,
                    "group: the rollback of {name} is held up"
                );
            }
            let Some((record, release)) = track.record.as_ref().zip(track.release()) else {
                continue;
            };
            if let Some((visit, at)) = track.approved
                && record.status.phase == Phase::WaitingForApproval
                && release.gate.iter().any(|it| it.visit == visit)
            {
                require!(
                    now <= at.max(able()).max(hidden_until.unwrap_or(at)) + REACTION,
                    "group: {name} asks for an approval that a fellow has got"
                );
            }
            if !self.failures.is_empty()
                && release.stage <= Stage::Commit
                && record.status.requests.rollback.is_none()
                && let Some((failed, at)) = self.doom(&(run.index, release.images.clone()))
            {
                // A watch that has failed takes a while to come back.
                let was_hidden = !self.tracks[failed].hidden_until.is_zero();
                let allowed = match release.stage {
                    _ if was_hidden => REACTION,
                    Stage::Commit => SETTLE,
                    _ => FOLLOWING,
                };
                require!(
                    now <= at.max(able()) + allowed,
                    "group: {name} is not taken back, though {} has failed",
                    members[failed].name()
                );
            }
        }
        Ok(())
    }

    /// A failure has taken back every change that was released with it, but for one that had ended.
    pub fn check_end(&self, members: &[Rc<Run>]) -> Verdict {
        for (failed, at) in &self.failures {
            for change in self.tied_to(failed) {
                let run = &members[change.0];
                let mut completions = self.completions.iter();
                let had_ended = completions.any(|(it, began)| it == change && began <= at);
                let store = run.world.store.borrow();
                require!(
                    had_ended || store.all(Kind::POD).all(|pod| image(pod) != change.1),
                    "group: {} ends with {}, though {} was taken back",
                    run.name(),
                    change.1,
                    members[failed.0].name()
                );
            }
        }
        Ok(())
    }
}

/// A timed pause that one member has sat out is over for those that stand at the same gate.
fn share_timed_pause(members: &[Rc<Run>], run: &Run, before: &Release, after: &Release) {
    if before.passed.last() == after.passed.last() {
        return;
    }
    for fellow in members.iter().filter(|it| it.index != run.index) {
        if let Some(record) = fellow.record()
            && let Some(release) = advancing(&record).filter(|it| it.step == before.step)
            && let Some(gate) = &release.gate
            && !is_manual(&record, release)
        {
            fellow.promises().approve(release, gate.visit);
        }
    }
}

fn is_manual(record: &Record, release: &Release) -> bool {
    let steps = record.steps();
    let step = steps.get(release.step.wrapping_sub(1));
    step.is_some_and(|it| it.pause == Pause::Manual)
}
