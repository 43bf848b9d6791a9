//! A release over time: the new pods' share of the traffic, and each side's errors and latency.

use chrono::TimeDelta;
use ratatui::{
    style::{Color, Stylize},
    text::Line,
};

use super::layout::Panel;
use crate::{
    api::{PastRelease, Served, Time},
    engine::compare::words::{duration, percent},
    text::between,
    tui::{
        samples::Sample,
        state::State,
        style::{ACCENT, BAD, WAIT, moment},
    },
    view::{View, board::RowKey},
};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The cells for a series' name, and for its last value.
const LABEL: usize = 12;
const VALUE: usize = 8;
/// A sample is drawn for at most this long, so that a time with none stays empty.
const SAMPLE_LASTS: TimeDelta = TimeDelta::seconds(15);

struct Chart {
    start: Time,
    end: Time,
    /// What the axis calls the two.
    ends: [String; 2],
    weights: Vec<(Time, u8)>,
    samples: Vec<Sample>,
    columns: usize,
}

struct Series {
    name: &'static str,
    values: Vec<Option<f64>>,
    /// The value of a full bar.
    top: f64,
    last: String,
    colour: Color,
}

impl Series {
    fn rows(&self, height: usize) -> Vec<Line<'static>> {
        let eighths = |value: f64| match value / self.top * (height * 8) as f64 {
            // Even a little shows, and a measured zero is told from a gap.
            size if size > 0.0 => size.round().max(1.0) as usize,
            _ => 0,
        };
        let row = |row: usize| {
            let below = (height - 1 - row) * 8;
            let cell = |value: &Option<f64>| match value.map(eighths) {
                Some(0) if below == 0 => '·',
                size => BARS[size.unwrap_or(0).saturating_sub(below).min(8)],
            };
            let bars: String = self.values.iter().map(cell).collect();
            let is_last = row + 1 == height;
            let [name, last] = [self.name, &self.last].map(|it| if is_last { it } else { "" });
            Line::from(vec![
                format!("{name:LABEL$}").dim(),
                bars.fg(self.colour),
                format!("{last:>VALUE$}").into(),
            ])
        };
        (0..height).map(row).collect()
    }
}

impl Chart {
    /// The time at the right edge of each column.
    fn times(&self) -> impl Iterator<Item = Time> {
        let (length, columns) = (self.end - self.start, self.columns as i32);
        (1..=columns).map(move |column| self.start + length / columns * column)
    }

    fn weight(&self) -> Series {
        let at = |time: Time| {
            self.weights
                .iter()
                .rfind(|it| it.0 <= time)
                .map_or(0, |it| it.1)
        };
        let last = self.weights.last().map_or(0, |it| it.1);
        Series {
            name: "weight",
            values: self.times().map(|time| Some(at(time).into())).collect(),
            top: 100.0,
            last: format!("{last}%"),
            colour: ACCENT,
        }
    }

    /// The new side and the old, on one scale that is no finer than `least`.
    fn sides(
        &self,
        names: [&'static str; 2],
        value: fn(&Served) -> Option<f64>,
        (show, least): (fn(f64) -> String, f64),
        colour: Color,
    ) -> [Series; 2] {
        let both = self.samples.iter().flat_map(|it| [it.new, it.old]);
        let top = both.filter_map(|it| value(&it)).fold(least, f64::max);
        let lasts = SAMPLE_LASTS.max((self.end - self.start) / self.columns as i32 * 2);
        let series = |name, side: fn(&Sample) -> &Served, colour| {
            let at = |time: Time| {
                let sample = self.samples.iter().rfind(|it| it.at <= time)?;
                value(side(sample)).filter(|_| time - sample.at <= lasts)
            };
            let last = self.samples.last().and_then(|it| value(side(it)));
            Series {
                name,
                values: self.times().map(at).collect(),
                top,
                last: last.map(show).unwrap_or_default(),
                colour,
            }
        };
        [
            series(names[0], |it| &it.new, colour),
            series(names[1], |it| &it.old, Color::Reset),
        ]
    }

    fn rows(&self, height: usize) -> Vec<Line<'static>> {
        let mut others = Vec::new();
        if !self.samples.is_empty() {
            let (errors, latency) = (["errors new", "errors old"], ["latency new", "latency old"]);
            others.extend(self.sides(errors, |it| it.error_rate, (percent, 0.01), BAD));
            others.extend(self.sides(latency, |it| it.mean_seconds, (duration, 0.001), WAIT));
        }
        // A side is of no use without the other, and the axis goes before any of them does.
        others.truncate(height.saturating_sub(1) / 2 * 2);
        let has_axis = height > others.len() + 1;
        let room = height - usize::from(has_axis);
        let each = (room / (others.len() + 2)).max(1);
        let mut rows = self.weight().rows(room - each * others.len());
        rows.extend(others.iter().flat_map(|series| series.rows(each)));
        if has_axis {
            let [start, end] = &self.ends;
            let rest = self.columns.saturating_sub(start.len());
            rows.push(format!("{:LABEL$}{start}{end:>rest$}", "").dim().into());
        }
        rows
    }

    fn panel(self, title: String) -> Panel {
        let wanted = if self.samples.is_empty() { 4 } else { 7 };
        Panel {
            title: title.bold().into(),
            note: between(self.start, self.end).dim().into(),
            lines: vec![Line::default(); wanted],
            fill: Some(Box::new(move |height| self.rows(height))),
            ..Panel::default()
        }
    }
}

fn columns(width: usize) -> usize {
    width.saturating_sub(LABEL + VALUE).max(1)
}

pub fn of_past(state: &State, key: &RowKey, past: &PastRelease, width: usize) -> Panel {
    let (start, end) = (past.started.at, past.ended.max(past.started.at));
    let chart = Chart {
        start,
        end,
        ends: [start, end].map(|it| moment(it, state.now)),
        weights: past.audit.weights.clone(),
        samples: state.samples.of(key, past.number).to_vec(),
        columns: columns(width),
    };
    chart.panel(format!("Release of {}", past.title()))
}

/// Of the release in flight, or else of the last.
pub fn of_view(state: &State, key: &RowKey, view: &View, width: usize) -> Panel {
    let Some(release) = &view.release else {
        let last = view.last_release.as_ref();
        return last.map_or_else(Panel::default, |it| of_past(state, key, it, width));
    };
    let (start, end) = (release.started.at, state.now.max(release.started.at));
    let mut weights = release.weights.clone();
    // The record has what a driver has set, and this is what the new pods get.
    let live = view.weight.unwrap_or(view.pod_share);
    if view.has_two_sides() || release.ending.is_some() {
        weights.push((end - (end - start) / columns(width) as i32 / 2, live));
    }
    let chart = Chart {
        start,
        end,
        ends: [moment(start, state.now), "now".to_owned()],
        weights,
        samples: state.samples.of(key, release.number).to_vec(),
        columns: columns(width),
    };
    chart.panel("Over time".to_owned())
}
