//! What the contexts of one wave know of each other. It lives in this process and is never stored:
//! the next run fills it again from the clusters.

use std::collections::BTreeMap;

use tokio::sync::watch;

use crate::{
    api::{Mark, Pause, Peer, Progress, Standing},
    cli::failure::Failure,
};

/// It goes into records, so it names no context.
const TITLE: &str = "the rest of its wave";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Unchecked,
    /// Its preflight has passed.
    Checked,
    /// It has its change.
    Applied,
    /// It has released and baked.
    Passed,
}

/// Why the wave does not pass.
#[derive(Clone, Debug)]
pub enum Halt {
    /// What the wave has changed goes back.
    GoBack(Failure),
    /// Everything stays where it is.
    Stay(Failure),
}

impl Halt {
    pub fn failure(&self) -> &Failure {
        let (Self::GoBack(failure) | Self::Stay(failure)) = self;
        failure
    }

    pub fn map(self, change: impl FnOnce(Failure) -> Failure) -> Self {
        match self {
            Self::GoBack(failure) => Self::GoBack(change(failure)),
            Self::Stay(failure) => Self::Stay(change(failure)),
        }
    }
}

/// One context.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub stage: Stage,
    /// Its cluster does not answer.
    pub is_away: bool,
    /// How each of its releases stands, by the name of the Rollout.
    pub releases: BTreeMap<String, Standing>,
}

pub struct State {
    pub entries: Vec<Entry>,
    pub halt: Option<Halt>,
}

impl State {
    pub fn have_all_reached(&self, stage: Stage) -> bool {
        self.entries.iter().all(|it| it.stage >= stage)
    }
}

pub struct Board {
    state: watch::Sender<State>,
    /// For each context, what its releases are told of the others.
    told: Vec<watch::Sender<Vec<Peer>>>,
}

impl Board {
    pub fn new(entries: Vec<Entry>) -> Self {
        let told = (0..entries.len()).map(|index| watch::Sender::new(others(&entries, index)));
        Self {
            told: told.collect(),
            state: watch::Sender::new(State {
                entries,
                halt: None,
            }),
        }
    }

    pub fn update(&self, index: usize, change: impl FnOnce(&mut Entry)) {
        let has_changed = self.state.send_if_modified(|state| {
            let before = state.entries[index].clone();
            change(&mut state.entries[index]);
            state.entries[index] != before
        });
        if has_changed {
            for (index, told) in self.told.iter().enumerate() {
                told.send_replace(others(&self.state.borrow().entries, index));
            }
        }
    }

    pub fn fellows_of(&self, index: usize) -> watch::Receiver<Vec<Peer>> {
        self.told[index].subscribe()
    }

    pub fn is_away(&self, index: usize) -> bool {
        self.state.borrow().entries[index].is_away
    }

    /// The first halt counts. Later ones follow from it.
    pub fn halt(&self, halt: Halt) {
        self.state.send_modify(|state| {
            state.halt.get_or_insert(halt);
        });
    }

    pub fn halted(&self) -> Option<Halt> {
        self.state.borrow().halt.clone()
    }

    pub async fn until_halted(&self) -> Halt {
        loop {
            if let Some(halt) = self.halted() {
                return halt;
            }
            self.until(|state| state.halt.is_some()).await;
        }
    }

    pub async fn until(&self, is_met: impl FnMut(&State) -> bool) {
        // The sender is ours, so it cannot have gone.
        self.state.subscribe().wait_for(is_met).await.ok();
    }
}

/// All other contexts, as a single fellow. Each change to that costs a release a live read. With one
/// fellow for each context, the requests of a wave would grow with the square of its size.
fn others(entries: &[Entry], own: usize) -> Vec<Peer> {
    let mut standings = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        if index == own || entry.stage == Stage::Passed {
            continue;
        }
        standings.extend(entry.releases.values().cloned());
        if entry.is_away {
            standings.push(Standing::Unknown("a cluster does not answer".to_owned()));
        } else if entry.stage < Stage::Applied {
            standings.push(Standing::Going(Progress::default()));
        }
    }
    let peer = |standing| Peer {
        title: TITLE.to_owned(),
        standing,
    };
    let all = standings.into_iter().map(essentials).reduce(merge);
    all.map(peer).into_iter().collect()
}

/// Without what changes often and decides nothing.
fn essentials(standing: Standing) -> Standing {
    let Standing::Going(progress) = standing else {
        return standing;
    };
    let trouble = progress.trouble.filter(|_| progress.gate.is_some());
    Standing::Going(Progress {
        gate: progress.gate.filter(|_| trouble.is_some()),
        trouble,
        is_started: false,
        note: None,
        ..progress
    })
}

/// One that holds up, passes or fails a release just when either of the two would.
fn merge(first: Standing, second: Standing) -> Standing {
    match (first, second) {
        (failed @ Standing::Failed(_), _) | (_, failed @ Standing::Failed(_)) => failed,
        (unknown @ Standing::Unknown(_), _) | (_, unknown @ Standing::Unknown(_)) => unknown,
        (Standing::Going(first), Standing::Going(second)) => {
            Standing::Going(merge_progress(first, second))
        }
    }
}

fn merge_progress(first: Progress, second: Progress) -> Progress {
    let steps = first.pauses.len().max(second.pauses.len());
    let pause = |step: usize| match (first.pauses.get(step), second.pauses.get(step)) {
        (Some(Pause::For(a)), Some(Pause::For(b))) => Pause::For(*a.max(b)),
        (Some(only), None) | (None, Some(only)) => *only,
        _ => Pause::Manual,
    };
    let mut cleared = BTreeMap::new();
    for (step, approval) in first.cleared.iter().chain(&second.cleared) {
        let known: &mut Option<_> = cleared.entry(*step).or_default();
        *known = known.take().or_else(|| approval.clone());
    }
    let troubled = [&first, &second].into_iter().filter(|it| it.gate.is_some());
    let troubled = troubled.min_by_key(|it| it.gate);
    Progress {
        reached: Mark::min(first.reached, second.reached),
        gate: troubled.and_then(|it| it.gate),
        trouble: troubled.and_then(|it| it.trouble.clone()),
        pauses: (0..steps).map(pause).collect(),
        cleared: cleared.into_iter().collect(),
        is_promoted: first.is_promoted || second.is_promoted,
        obstacle: first.obstacle.clone().or(second.obstacle.clone()),
        ..Progress::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Attribution, Cause, Reason, Span};

    fn entry(standing: Standing) -> Entry {
        Entry {
            stage: Stage::Applied,
            is_away: false,
            releases: [("web".to_owned(), standing)].into(),
        }
    }

    fn at(step: usize) -> Progress {
        Progress {
            reached: Mark::Step(step),
            gate: Some(step),
            pauses: vec![Pause::For(Span::seconds(5)); 2],
            ..Progress::default()
        }
    }

    fn told(entries: &[Entry]) -> Standing {
        let all = [&[Entry::default()], entries].concat();
        others(&all, 0).remove(0).standing
    }

    #[test]
    fn the_slowest_context_counts_with_the_longest_pause_and_any_approval() {
        let approved = Progress {
            cleared: vec![(1, Some(Attribution::default()))],
            pauses: vec![Pause::Manual, Pause::For(Span::seconds(9)), Pause::NONE],
            ..at(2)
        };
        let timed = Progress {
            cleared: vec![(1, None)],
            ..at(1)
        };
        let entries = [timed, approved.clone()].map(Standing::Going).map(entry);
        let expected = Progress {
            reached: Mark::Step(1),
            gate: None,
            ..approved
        };
        assert_eq!(told(&entries), Standing::Going(expected));
    }

    #[test]
    fn nothing_is_told_while_the_slowest_stays_where_it_is() {
        let with = |step| [at(0), at(step)].map(Standing::Going).map(entry);
        assert_eq!(told(&with(0)), told(&with(1)));
    }

    #[test]
    fn a_context_that_is_away_is_unknown_and_hides_no_failure() {
        let away = Entry {
            is_away: true,
            ..entry(Standing::Going(at(2)))
        };
        let ahead = entry(Standing::Going(at(2)));
        assert!(matches!(told(&[ahead, away.clone()]), Standing::Unknown(_)));
        let failed = Standing::Failed(Cause::new(Reason::FellowFailed, "crashed"));
        assert_eq!(told(&[away, entry(failed.clone())]), failed);
    }
}
