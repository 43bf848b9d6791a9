//! Weights, marks, the history, freezes and the chart.

use super::*;
use crate::{
    api::{Measured, Outcome, Percent, Served},
    engine::requests::weights::Change,
    tui::{
        host::Destination,
        picker::{Choice, Picker},
        redo::RedoKind,
    },
};

fn set_to(weight: &str) -> Command {
    Command::Weight {
        revision: revision("7f4b21"),
        change: Change::Set(weight.parse::<Percent>().unwrap()),
    }
}

fn sent(state: &mut State, keys: &str) -> Vec<Command> {
    let commands = commands(press(state, keys)).into_iter();
    commands.map(|(_, command, _)| command).collect()
}

fn frozen() -> View {
    View {
        phase: Phase::Paused,
        reason: Reason::Frozen,
        message: "alice froze releases".into(),
        freeze: Some(FreezeView {
            reason: Reason::Frozen,
            message: "alice froze releases".into(),
            until: None,
            since: Some(ago(60)),
        }),
        ..at_gate()
    }
}

#[test]
fn a_weight_is_typed_or_nudged_and_asks_first() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(sent(&mut state, "wy101y"), []);
    assert_eq!(sent(&mut state, "\x1bw7y"), [set_to("7")]);
    assert_eq!(sent(&mut state, "--"), []);
    assert_eq!(sent(&mut state, "y"), [set_to("30")]);
}

#[test]
fn a_rollback_says_that_helm_keeps_the_version() {
    let view = View {
        helm_release: Some("store".into()),
        ..at_gate()
    };
    let mut state = dashboard(None, [view]);
    press(&mut state, "r");
    assert!(screen(&state, 80, 24).contains(r#"Helm's release "store" keeps"#));
}

#[test]
fn in_a_freeze_a_weight_only_falls_and_an_override_needs_a_reason() {
    let mut state = dashboard(None, [frozen()]);
    assert_eq!(sent(&mut state, "aw60y"), []);
    assert_eq!(sent(&mut state, "\x1bw5y"), [set_to("5")]);
    assert_eq!(sent(&mut state, "p\ry"), []);
    let asked = commands(press(&mut state, "mleak\ry"));
    assert!(matches!(&asked[..], [(_, Command::IgnoreFreeze { .. }, Some(why))] if why == "leak"));
}

#[test]
fn marks_take_one_question_and_no_weight() {
    let named = |name: &str| View {
        name: name.into(),
        ..at_gate()
    };
    let mut state = dashboard(Some("shop"), ["api", "cart", "web"].map(named));
    assert_eq!(sent(&mut state, " j w5"), []);
    let asked = commands(press(&mut state, "ry"));
    let keys: Vec<RowKey> = asked.into_iter().map(|it| it.0).collect();
    assert_eq!(keys, [key(0, "api"), key(0, "web")]);
}

/// At rest after these releases, newest first, each with the revision that it replaced.
fn after(releases: &[(&str, &str, Outcome)]) -> View {
    let past = |(index, (to, from, outcome)): (usize, &(&str, &str, Outcome))| {
        let release = Release {
            number: (releases.len() - index) as u64,
            revision: revision(to),
            from: revision(from),
            ..Release::default()
        };
        release.as_past(&record(), *outcome, &Cause::new(Reason::Held, ""), ago(60))
    };
    View {
        history: releases.iter().enumerate().map(past).collect(),
        ..at_rest("web")
    }
}

#[test]
fn undo_never_means_a_version_that_was_rolled_back() {
    let releases = [
        // The rollback of the next came too late, so the stable revision was released again.
        ("5d9c7b", "7f4b21", Outcome::Completed),
        ("7f4b21", "5d9c7b", Outcome::RolledBack),
        ("5d9c7b", "11aa22", Outcome::Completed),
    ];
    for releases in [&releases[..], &releases[1..]] {
        let mut state = dashboard(None, [after(releases)]);
        assert_eq!(press(&mut state, "U"), []);
        let [Effect::Redo(redo, None)] = &press(&mut state, "y")[..] else {
            panic!("no undo");
        };
        let (to, full) = (revision("11aa22"), true);
        assert_eq!(redo.kind, RedoKind::Undo { to, full });
        assert_eq!(redo.seen, revision("5d9c7b"));
    }
}

#[test]
fn an_undo_is_not_done_over_a_change_that_has_come_meanwhile() {
    let view = after(&[("5d9c7b", "11aa22", Outcome::Completed)]);
    let mut state = dashboard(None, [view.clone()]);
    press(&mut state, "U");
    assert!(state.dialog.is_some());
    let (phase, revision) = (Phase::Pending, Some(revision("7f4b21")));
    put(
        &mut state,
        View {
            phase,
            revision,
            ..view
        },
    );
    state.refresh(ago(0));
    assert!(state.dialog.is_none());
    assert!(screen(&state, 120, 36).contains("would be overwritten"));
}

#[test]
fn a_mark_goes_when_a_filter_hides_its_row() {
    let mut state = dashboard(Some("shop"), ["api", "cart"].map(at_rest));
    press(&mut state, "  /cart\r");
    assert_eq!(Vec::from_iter(state.marked), [key(0, "cart")]);
}

#[test]
fn leaving_for_another_context_asks_while_we_drive() {
    let mut state = dashboard(None, [at_gate()]);
    let known = ["prod-eu", "prod-us"].map(String::from).into();
    state.picker = Some(Picker::new(Choice::Context, known));
    assert_eq!(press(&mut state, "us\r"), []);
    assert!(screen(&state, 80, 24).contains("in the middle of a release?"));
    let there = Destination {
        contexts: vec!["prod-us".into()],
        namespace: None,
    };
    assert_eq!(press(&mut state, "l"), [Effect::Go(there)]);
}

#[test]
fn the_chart_has_both_sides_at_three_sizes() {
    let mut state = dashboard(None, [at_gate()]);
    for seconds in (0..800).rev().step_by(5) {
        let served = |errors, mean| Served {
            error_rate: Some(errors),
            mean_seconds: Some(mean),
            ..Served::default()
        };
        let measured = Measured {
            canary: served(if seconds < 140 { 0.2 } else { 0.01 }, 0.04),
            stable: served(0.01, 0.02),
            ..Measured::default()
        };
        state
            .samples
            .add(&key(0, "web"), 4, &measured, ago(seconds));
    }
    for (width, height) in [(80, 24), (120, 36), (200, 56)] {
        insta::assert_snapshot!(
            format!("chart_{width}x{height}"),
            screen(&state, width, height)
        );
    }
}

#[test]
fn the_question_before_quitting_goes_with_its_release() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(press(&mut state, "q"), []);
    assert!(!state.may_leave());
    put(&mut state, at_rest("web"));
    state.refresh(ago(0));
    assert!(state.may_leave());
}
