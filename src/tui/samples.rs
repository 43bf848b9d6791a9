//! What each side has served over time, as far as this dashboard has seen it.

use std::collections::BTreeMap;

use chrono::TimeDelta;

use crate::{
    api::{Measured, Served, Time},
    view::board::{Board, RowKey},
};

const INTERVAL: TimeDelta = TimeDelta::seconds(2);
/// More than any terminal has columns.
const MAX_SAMPLES: usize = 600;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Time,
    pub new: Served,
    pub old: Served,
}

/// Of each row's release in flight, or else of its last, by the release's number.
#[derive(Default)]
pub struct Samples(BTreeMap<RowKey, (u64, Vec<Sample>)>);

impl Samples {
    pub fn add(&mut self, key: &RowKey, release: u64, measured: &Measured, at: Time) {
        let (number, samples) = self.0.entry(key.clone()).or_default();
        if std::mem::replace(number, release) != release {
            samples.clear();
        }
        if samples.last().is_some_and(|last| at - last.at < INTERVAL) {
            return;
        }
        if samples.len() >= MAX_SAMPLES {
            // The one that is nearest to its neighbours goes, so that they stay evenly spread.
            let gap = |index: &usize| samples[index + 1].at - samples[index - 1].at;
            let crowded = (1..samples.len() - 1).min_by_key(gap);
            samples.remove(crowded.unwrap_or_default());
        }
        samples.push(Sample {
            at,
            new: measured.canary,
            old: measured.stable,
        });
    }

    pub fn of(&self, key: &RowKey, release: u64) -> &[Sample] {
        match self.0.get(key) {
            Some((number, samples)) if *number == release => samples,
            _ => &[],
        }
    }

    /// Takes in what drivers have measured, and forgets the rows that have gone.
    pub fn follow(&mut self, board: &Board, now: Time) {
        self.0.retain(|key, _| board.rows.contains_key(key));
        for (key, row) in &board.rows {
            if let Ok(view) = &row.view
                && let (Some(release), Some(measured)) = (&view.release, &view.measured)
            {
                self.add(key, release.number, measured, now);
            }
        }
    }
}
