//! Rows of a Markdown table.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Samples(pub Vec<Duration>);

impl Samples {
    /// By nearest rank, so of fewer than 100 samples the 99th is the worst.
    fn percentile(&self, percent: usize) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[(sorted.len() * percent).div_ceil(100) - 1]
    }

    pub fn median(&self) -> Duration {
        self.percentile(50)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:.1?}, p99 {:.1?} (n={})",
            self.median(),
            self.percentile(99),
            self.0.len()
        )
    }
}

pub fn compare(measure: &str, ours: &Samples, name: &str, baseline: &Samples) {
    let ratio = ours.median().div_duration_f64(baseline.median());
    println!("| {measure} | {ours} | {name}: {baseline} | {ratio:.2} |");
}

pub fn state(measure: &str, ours: impl fmt::Display) {
    println!("| {measure} | {ours} | | |");
}

pub fn compare_numbers(
    measure: &str,
    ours: f64,
    name: &str,
    baseline: f64,
    show: fn(f64) -> String,
) {
    let (ratio, ours, baseline) = (ours / baseline, show(ours), show(baseline));
    println!("| {measure} | {ours} | {name}: {baseline} | {ratio:.2} |");
}
