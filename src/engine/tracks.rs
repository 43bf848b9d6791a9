//! What a driver remembers of each check: the measurement in flight, and the last result.
//!
//! An answer stays here until the stored record shows it. So if a status is never stored, no answer
//! is lost and none is counted twice.

use std::{collections::BTreeMap, time::Duration};

use super::probe::{Answer, Probe};
use crate::{
    api::{CheckState, Judgement, Time},
    model::{Now, Tick},
};

/// A [`Track`] for each check, by the check's name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tracks(BTreeMap<String, Track>);

/// One check's series of measurements.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Track {
    key: TrackKey,
    /// When the next measurement may start.
    pub due: Tick,
    /// When the traffic will have been steady for long enough to be measured.
    pub steady_at: Tick,
    /// How far changing weights may put the next measurement off. None until they do.
    latest: Option<Tick>,
    pub attempt: Option<Attempt>,
    /// The last result, and when its answer came.
    pub last: Option<(Judgement, Tick)>,
}

/// What a track measures. When this changes, its measurements so far no longer count.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TrackKey {
    /// As in [`CheckState::occasion`].
    pub occasion: String,
    /// For a `During` check, since when the step and its weights have been the same.
    pub measuring_since: Option<Tick>,
    /// When a person last continued the release past a failure.
    pub forgiven: Option<Time>,
}

/// A measurement that has started, and that the record does not show yet.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Attempt {
    /// What [`CheckState::serial`] will be once it is stored.
    pub serial: u64,
    /// When to give up waiting for the answer.
    pub expiry: Tick,
    /// The traffic has not been steady for it, so it can only fail.
    pub is_early: bool,
    /// None for a Job.
    pub probe: Option<Probe>,
    /// Its Job had ended before this attempt began: an earlier driver started it.
    pub job_had_ended: bool,
    /// The answer, and when it came.
    pub answer: Option<(Answer, Tick)>,
}

impl Track {
    /// Ends the attempt once `state` shows it. The next is due `interval` after the answer, or at
    /// once if the answer did not count.
    pub fn end_attempt_if_stored(&mut self, state: &CheckState, interval: Duration) {
        if let Some(attempt) = self.attempt.take_if(|it| it.serial <= state.serial)
            && let Some((answer, at)) = attempt.answer
            && answer != Answer::Outdated
            && let Some(stored) = &state.last
        {
            self.last = Some((stored.result, at));
            self.due = at + interval;
            if !attempt.is_early {
                self.latest = None;
            }
        }
    }

    /// Starts over after a change of weights. Weights that keep changing would put every
    /// measurement off, so it waits for at most twice the usual time, and then measures early.
    fn restart(&mut self, key: TrackKey, steady_at: Tick, now: Tick) {
        let latest = *self
            .latest
            .get_or_insert(steady_at + steady_at.saturating_sub(now));
        self.key = key;
        self.steady_at = steady_at;
        if now <= latest {
            self.due = steady_at.min(latest);
            self.attempt = None;
            self.last = None;
        } else if let Some(attempt) = &mut self.attempt {
            attempt.is_early = true;
        }
    }
}

impl Tracks {
    /// The probes that the driver should have in flight.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.0
            .values()
            .filter_map(|track| track.attempt.as_ref())
            .filter(|attempt| attempt.answer.is_none())
            .filter_map(|attempt| attempt.probe.as_ref())
    }

    /// Takes in the answer to a probe. It is dropped if the probe is no longer wanted.
    pub fn answer(&mut self, id: &str, answer: Answer, now: Now) {
        let mut attempts = self
            .0
            .values_mut()
            .filter_map(|track| track.attempt.as_mut());
        let has_id = |attempt: &&mut Attempt| attempt.probe.as_ref().is_some_and(|it| it.id == id);
        if let Some(attempt) = attempts.find(has_id) {
            attempt.answer.get_or_insert((answer, now.tick));
        }
    }

    /// When a measurement is next due, or expires.
    pub fn next_wake(&self, now: Tick) -> Option<Tick> {
        self.0
            .values()
            .map(|track| track.attempt.as_ref().map_or(track.due, |it| it.expiry))
            .filter(|at| *at > now)
            .min()
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keep(name));
    }

    /// Removes a check's track, for the caller to change and [`put`](Self::put) back. If there is
    /// none with this key, returns a new one.
    pub(super) fn take(&mut self, name: &str, key: TrackKey, first_due: Tick, now: Tick) -> Track {
        match self.0.remove(name) {
            Some(track) if track.key == key => track,
            Some(mut track)
                if track.key.occasion == key.occasion && track.key.forgiven == key.forgiven =>
            {
                track.restart(key, first_due, now);
                track
            }
            _ => Track {
                key,
                due: first_due,
                ..Track::default()
            },
        }
    }

    pub(super) fn put(&mut self, name: &str, track: Track) {
        self.0.insert(name.to_owned(), track);
    }

    pub(super) fn last(&self, name: &str) -> Option<(Judgement, Tick)> {
        self.0.get(name)?.last
    }
}
