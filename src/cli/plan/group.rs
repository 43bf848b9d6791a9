//! The plan of a group as one release.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::preview::Preview;
use crate::{
    api::{Pause, Span},
    cli::output::{row, table},
    text::counted,
    view::Batch,
};

/// Its fields are those of `-o json`. The figures are of the members that have a change, or of all
/// if none has.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupPreview<'a> {
    name: &'a str,
    namespace: &'a str,
    members: Vec<&'a str>,
    /// The members that have a change.
    changed: Vec<&'a str>,
    /// The group's pause at each step.
    pauses: Vec<Pause>,
    peak_extra_pods: u32,
    least_duration: Span,
    approvals: usize,
    #[serde(skip)]
    previews: Vec<&'a Preview>,
}

pub fn previews(all: &[Preview]) -> Vec<GroupPreview<'_>> {
    let mut groups = BTreeMap::<(&str, &str), Vec<&Preview>>::new();
    for preview in all {
        if let Some(group) = &preview.group {
            groups
                .entry((&preview.namespace, group))
                .or_default()
                .push(preview);
        }
    }
    groups
        .into_iter()
        // One member alone would pass for the whole of its group.
        .filter(|(_, members)| members.len() > 1)
        .map(|((namespace, name), members)| preview(namespace, name, members))
        .collect()
}

fn preview<'a>(namespace: &'a str, name: &'a str, members: Vec<&'a Preview>) -> GroupPreview<'a> {
    let changed: Vec<&Preview> = members
        .iter()
        .copied()
        .filter(|it| it.change.is_some())
        .collect();
    let moving = if changed.is_empty() {
        &members
    } else {
        &changed
    };
    let own: Vec<Vec<Pause>> = moving.iter().map(|it| pauses_of(it)).collect();
    let pauses = together(&own);
    // The group's pauses take the place of each member's own.
    let working = |it: &&Preview| it.least_duration.0.saturating_sub(timed(&pauses_of(it)));
    let working = moving.iter().map(working).max().unwrap_or_default();
    let extra_pods = moving.iter().map(|it| it.peak_extra_pods);
    GroupPreview {
        name,
        namespace,
        members: members.iter().map(|it| &*it.name).collect(),
        changed: changed.iter().map(|it| &*it.name).collect(),
        peak_extra_pods: extra_pods.fold(0, u32::saturating_add),
        least_duration: Span(working.saturating_add(timed(&pauses))),
        approvals: pauses.iter().filter(|it| **it == Pause::Manual).count(),
        pauses,
        previews: members,
    }
}

fn steps_of(preview: &Preview) -> impl Iterator<Item = &Batch> {
    preview.batches.iter().filter(|it| it.step.is_some())
}

fn pauses_of(preview: &Preview) -> Vec<Pause> {
    steps_of(preview).filter_map(|it| it.pause).collect()
}

/// A step's pause is manual if any member's is, and else the longest.
fn together(members: &[Vec<Pause>]) -> Vec<Pause> {
    let steps = members.iter().map(Vec::len).max().unwrap_or(0);
    let longest = |step: usize| {
        let pauses = members.iter().filter_map(|it| it.get(step)).copied();
        pauses.max_by_key(|pause| match pause {
            Pause::Manual => Duration::MAX,
            Pause::For(span) => span.0,
        })
    };
    (0..steps).filter_map(longest).collect()
}

fn timed(pauses: &[Pause]) -> Duration {
    let spans = pauses.iter().filter_map(|pause| match pause {
        Pause::Manual => None,
        Pause::For(span) => Some(span.0),
    });
    spans.fold(Duration::ZERO, Duration::saturating_add)
}

pub fn describe(group: &GroupPreview) -> String {
    let steps = group.pauses.len();
    let mut header = row!["MEMBER", "WORKLOAD", "STYLE", "CHANGE", "PREFLIGHT"];
    header.extend((1..=steps).map(|step| format!("STEP {step}")));
    let mut rows = vec![header];
    for member in &group.previews {
        let preflight = match (member.refusals.len(), member.warnings.len()) {
            (0, 0) => "ok".to_owned(),
            (0, warnings) => counted(warnings, "warning"),
            _ => "refused".to_owned(),
        };
        let change = member.change.as_deref().unwrap_or("none");
        let mut row = row![
            member.name,
            member.workload,
            member.style,
            change,
            preflight
        ];
        let is_left_alone = member.change.is_none() && !group.changed.is_empty();
        row.extend((0..steps).map(|step| match steps_of(member).nth(step) {
            _ if is_left_alone => "-".to_owned(),
            Some(batch) => format!("{} on {}", batch.traffic(), counted(batch.pods, "pod")),
            None => "waits".to_owned(),
        }));
        rows.push(row);
    }
    let mut pauses = row!["Then:", "", "", "", ""];
    pauses.extend(group.pauses.iter().map(|pause| match pause {
        Pause::Manual => "approval".to_owned(),
        Pause::For(span) => span.to_string(),
    }));
    if steps > 0 {
        rows.push(pauses);
    }
    let who = if group.changed.is_empty() {
        "No member has a change now, so this is for a change to all"
    } else {
        "The members that have a change move in step, and the others are left alone"
    };
    format!(
        "Group {}/{} is one release. {who}.\n\n{}\n\n\
         Peak extra pods: {}\n\
         Least duration:  {}, plus pod starts, any checks and {}\n",
        group.namespace,
        group.name,
        table(&rows),
        group.peak_extra_pods,
        group.least_duration,
        counted(group.approvals, "approval"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_manual_if_any_member_says_so_and_else_takes_the_longest_pause() {
        let parse = |texts: &[&str]| texts.iter().map(|it| it.parse().unwrap()).collect();
        let members: [Vec<Pause>; 3] = [
            parse(&["1h", "10s", "2s"]),
            parse(&["manual", "1m"]),
            parse(&[]),
        ];
        let pauses = together(&members);
        assert_eq!(pauses, parse(&["manual", "1m", "2s"]));
        assert_eq!(timed(&pauses), Duration::from_secs(62));
    }
}
