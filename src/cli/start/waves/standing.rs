//! Which run the clusters are in, and how far each context has got in it. It does no I/O.

use super::{
    board::Halt,
    survey::{Fate, Surveyed},
};
use crate::{
    api::{Revision, Time, WaveNote, WaveStage, WorkloadRef},
    cli::failure::{Exit, Failure},
};

/// One attempt to take a request through all waves.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub name: String,
    /// The last wave that it has come to, from 1, and the time of its earliest note. None for a new
    /// run.
    pub reached: Option<(u32, Time)>,
}

impl Run {
    /// Carries on with the last attempt at the request with this digest, unless that has finished or
    /// `starts_over` asks for another. Each note comes with the number of its context's wave.
    pub fn find(digest: &str, notes: &[(u32, &WaveNote)], starts_over: bool) -> Self {
        let attempts = notes.iter().filter_map(|(_, note)| attempt(digest, note));
        let last = attempts.max().unwrap_or_default();
        let ours = || {
            let all = notes.iter();
            all.filter(|(_, note)| attempt(digest, note) == Some(last))
        };
        let is_over = starts_over || ours().any(|(_, note)| note.stage == WaveStage::Finished);
        let began = ours().map(|(_, note)| note.at).min();
        // A wave that this command line puts before those of the last one has not run.
        let numbers = ours().map(|(number, note)| note.wave.number.min(*number));
        let reached = numbers.max().zip(began);
        match reached {
            Some(_) if !is_over => Self {
                name: format!("{digest}-{last}"),
                reached,
            },
            _ => Self {
                name: format!("{digest}-{}", last.saturating_add(1)),
                reached: None,
            },
        }
    }

    pub fn has_reached(&self, wave: u32) -> bool {
        self.reached.is_some_and(|(reached, _)| reached >= wave)
    }
}

/// The number of the attempt, if the note is of the request with this digest.
pub fn attempt(digest: &str, note: &WaveNote) -> Option<u64> {
    let number = note.wave.run.strip_prefix(digest)?.strip_prefix('-')?;
    number.parse().ok()
}

/// How far one context has got.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Untouched,
    /// It has the change, which has yet to be released or to bake.
    Applied,
    Passed,
    /// A workload's change was rolled back, for this reason.
    Failed(String),
    /// Someone has undone a workload's change since its wave passed.
    Undone(WorkloadRef),
    /// Another deploy has taken a workload over before its wave had passed.
    Superseded(WorkloadRef, Revision),
}

impl Standing {
    /// `wave` is the number of the context's wave.
    pub fn of(workloads: &[Surveyed], run: &Run, wave: u32) -> Self {
        let mut standing = Self::Untouched;
        for surveyed in workloads {
            let Some(note) = surveyed.note_of(&run.name) else {
                continue;
            };
            let workload = &surveyed.workload;
            match surveyed.fate(note) {
                Fate::GoingBack(_) | Fate::RolledBack(_) if note.stage >= WaveStage::Passed => {
                    return Self::Undone(workload.clone());
                }
                Fate::GoingBack(why) | Fate::RolledBack(why) => {
                    let revision = &note.revision;
                    return Self::Failed(format!("{workload}: {revision} was rolled back: {why}"));
                }
                // The notes of a context are written one by one, and only once all have passed.
                _ if note.stage >= WaveStage::Passed => standing = Self::Passed,
                Fate::Superseded(live) => standing = Self::Superseded(workload.clone(), live),
                _ if standing == Self::Untouched => standing = Self::Applied,
                _ => {}
            }
        }
        // Staging often moves on to the next version while production still waits for this one.
        // That run has replaced our notes, but a later wave can have begun only after this one.
        let mut notes = workloads.iter().filter_map(|it| it.note.as_ref());
        let has_moved_on = run
            .reached
            .is_some_and(|(reached, at)| reached > wave && notes.any(|note| note.at > at));
        if standing == Self::Untouched && has_moved_on {
            return Self::Passed;
        }
        standing
    }

    /// Why the run cannot go on from here, if it cannot.
    pub fn halt(&self) -> Option<Halt> {
        let retry = "The same command with --retry starts over, and tries it again.";
        let failure = |exit, message: String| Failure::new(exit, message).hint(retry);
        Some(match self {
            Self::Untouched | Self::Applied | Self::Passed => return None,
            Self::Failed(why) => Halt::GoBack(failure(Exit::RolledBack, why.clone())),
            Self::Undone(workload) => {
                let message = format!("{workload} was taken back after its wave had passed");
                Halt::Stay(failure(Exit::RolledBack, message))
            }
            Self::Superseded(workload, live) => {
                let message = format!("{workload}: another deploy has taken over with {live}");
                Halt::Stay(failure(Exit::Superseded, message))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{Kind, Object};

    fn note(run: &str, stage: &str, hour: u32) -> WaveNote {
        let at = format!("2026-01-01T{hour:02}:00:00Z");
        let note = json!({"run": run, "number": 2, "stage": stage, "at": at, "from": "v1", "revision": "v1"});
        serde_json::from_value(note).unwrap()
    }

    #[test]
    fn only_the_last_attempt_at_the_same_request_is_carried_on() {
        // Each note is `wave run stage`.
        for (notes, is_retry, name, reached) in [
            ("", false, "ab-1", None),
            ("1 cd-4 Applied", false, "ab-1", None),
            ("1 ab-1 Passed, 2 ab-1 Applied", false, "ab-1", Some(2)),
            ("1 ab-1 Passed, 2 ab-1 Applied", true, "ab-2", None),
            ("1 ab-1 Passed, 2 ab-1 Passed", false, "ab-1", Some(2)),
            ("1 ab-1 Finished, 2 ab-1 Passed", false, "ab-2", None),
            ("1 ab-10 Applied, 2 ab-9 Finished", false, "ab-10", Some(1)),
            ("1 ab-x Passed", false, "ab-1", None),
            ("3 ab-1 Applied", false, "ab-1", Some(2)),
        ] {
            let parse = |text: &str| {
                let words: Vec<&str> = text.split_whitespace().collect();
                (words[0].parse().unwrap(), note(words[1], words[2], 1))
            };
            let parsed: Vec<(u32, WaveNote)> = notes.split_terminator(',').map(parse).collect();
            let parsed: Vec<_> = parsed.iter().map(|(wave, note)| (*wave, note)).collect();
            let run = Run::find("ab", &parsed, is_retry);
            let found = (&*run.name, run.reached.map(|(wave, _)| wave));
            assert_eq!(found, (name, reached), "{notes}");
        }
    }

    #[test]
    fn another_runs_note_passes_a_context_only_if_it_is_newer_and_a_later_wave_has_begun() {
        let run = Run::find("ab", &[(2, &note("ab-1", "Applied", 5))], false);
        for (note, wave, expected) in [
            (Some(note("cd-1", "Applied", 6)), 1, Standing::Passed),
            (Some(note("cd-1", "Finished", 4)), 1, Standing::Untouched),
            (Some(note("cd-1", "Applied", 6)), 2, Standing::Untouched),
            (None, 1, Standing::Untouched),
        ] {
            let surveyed = Surveyed {
                workload: WorkloadRef::deployment("web"),
                object: Object::new(Kind::DEPLOYMENT, json!({})),
                record: None,
                note,
            };
            assert_eq!(Standing::of(&[surveyed], &run, wave), expected);
        }
    }
}
