//! Groups, contexts and waves.

use insta::assert_snapshot;

use super::*;

fn member(name: &str, hash: &str) -> View {
    View {
        name: name.into(),
        workload: format!("deployment/{name}"),
        group: Some("store".into()),
        revision: Some(revision(hash)),
        images: format!("{name}:1.9"),
        stable_images: format!("{name}:1.8"),
        ..at_gate()
    }
}

/// `api` and `worker` wait at a gate, and `cron` has no change.
fn group(scope: Option<&str>, focus: Focus) -> State {
    let mut state = empty(scope, focus, &["prod-eu"]);
    let unchanged = View {
        group: Some("store".into()),
        ..at_rest("cron")
    };
    for view in [member("api", "a1"), unchanged, member("worker", "b2")] {
        put(&mut state, view);
    }
    state.refresh(ago(0));
    state
}

fn whole_group() -> State {
    group(Some("shop"), Focus::Group("store".into()))
}

fn make_api_wait_for_worker(state: &mut State) {
    let progressing = |view, reason, message: &str| View {
        phase: Phase::Progressing,
        reason,
        message: message.into(),
        gate: None,
        ..view
    };
    let (api, worker) = (member("api", "a1"), member("worker", "b2"));
    put(
        state,
        progressing(
            api,
            Reason::WaitingForGroup,
            "waiting for worker to reach step 3",
        ),
    );
    put(
        state,
        progressing(worker, Reason::PodsStarting, "4 of 5 new pods are ready"),
    );
    state.refresh(ago(0));
}

fn rollback(context: usize, name: &str, hash: &str) -> (RowKey, Command, Option<String>) {
    let revision = revision(hash);
    (key(context, name), Command::Rollback { revision }, None)
}

/// The first wave is over, the second waits at a gate, and the third has not answered.
fn waves() -> State {
    let contexts = ["staging", "eu", "us", "asia"];
    let mut state = empty(Some("shop"), Focus::Rollout("web".into()), &contexts);
    let wave = |number, contexts| WaveView {
        run: "5e1f-1".into(),
        number,
        waves: 3,
        contexts,
    };
    state.board.contexts[0].workload = Some(BareWorkload {
        name: "web".into(),
        images: "web:1.9".into(),
        ready: 2,
        desired: 2,
        wave: Some(wave(1, 1)),
        has_passed: true,
    });
    for context in [1, 2] {
        let wave = Some(wave(2, 2));
        put_in(&mut state, context, View { wave, ..at_gate() });
    }
    let asia = &mut state.board.contexts[3];
    asia.user = None;
    asia.stale = Some((
        ago(40),
        "the API server does not accept the credentials".into(),
    ));
    state.refresh(ago(0));
    state
}

#[test]
fn a_group_is_one_release_with_a_row_for_each_member() {
    let mut state = whole_group();
    assert_snapshot!("group_80x24", screen(&state, 80, 24));
    for (name, keys) in [("group_approve", "a"), ("group_rollback", "\x1br")] {
        press(&mut state, keys);
        assert_snapshot!(name, screen(&state, 80, 24));
    }
    press(&mut state, "\x1b");
    make_api_wait_for_worker(&mut state);
    assert_snapshot!("group_waiting_120x24", screen(&state, 120, 24));
}

#[test]
fn a_member_shows_its_fellows_and_whom_it_waits_for() {
    let mut state = group(None, Focus::Rollout("api".into()));
    make_api_wait_for_worker(&mut state);
    assert_eq!(state.order, [key(0, "api")]);
    assert_snapshot!("member_80x24", screen(&state, 80, 24));
}

#[test]
fn one_key_approves_a_group_and_one_rolls_all_back_even_from_an_unchanged_member() {
    let mut state = whole_group();
    press(&mut state, "j");
    assert_eq!(state.selected, Some(key(0, "cron")));
    let approve = Command::Approve {
        revision: revision("a1"),
        visit: 3,
    };
    assert_eq!(
        commands(press(&mut state, "ay")),
        [(key(0, "api"), approve, None)]
    );
    assert_eq!(
        commands(press(&mut state, "ry")),
        [rollback(0, "api", "a1"), rollback(0, "worker", "b2")]
    );
}

#[test]
fn a_fellows_new_revision_closes_an_approval_and_leaves_a_rollback_open() {
    for (keys, stays_open) in [("a", false), ("r", true)] {
        let mut state = whole_group();
        press(&mut state, keys);
        put(&mut state, member("worker", "c3"));
        state.refresh(ago(0));
        assert_eq!(state.dialog.is_some(), stays_open, "{keys}");
    }
}

#[test]
fn a_change_that_joins_closes_a_full_promotion() {
    let mut state = whole_group();
    press(&mut state, "A");
    put(&mut state, member("cron", "c3"));
    state.refresh(ago(0));
    assert!(state.dialog.is_none());
}

#[test]
fn a_rollback_leaves_the_undo_of_a_fellow_alone() {
    let mut state = whole_group();
    let undoing = View {
        is_way_back: true,
        ..member("worker", "b2")
    };
    put(&mut state, undoing);
    assert_eq!(
        commands(press(&mut state, "ry")),
        [rollback(0, "api", "a1")]
    );
}

#[test]
fn a_damaged_member_blocks_no_rollback_and_one_that_no_hold_names_is_left_out() {
    let mut state = whole_group();
    put(&mut state, member("planted", "d4"));
    let rows = &mut state.board.rows;
    rows.get_mut(&key(0, "planted")).unwrap().is_vouched = false;
    rows.get_mut(&key(0, "api")).unwrap().view = Err("its status is damaged".into());
    state.refresh(ago(0));
    assert!(screen(&state, 80, 24).contains("STALLED  api: its status is damaged"));
    assert_eq!(
        commands(press(&mut state, "ry")),
        [rollback(0, "worker", "b2")]
    );
}

#[test]
fn a_pause_reaches_the_fellows_only_where_the_group_was_named() {
    assert_eq!(commands(press(&mut whole_group(), "p")).len(), 2);
    let mut state = group(Some("shop"), Focus::All);
    assert_eq!(
        commands(press(&mut state, "p")),
        [(key(0, "api"), Command::Pause, None)]
    );
}

#[test]
fn quitting_stays_until_every_member_is_back() {
    let mut state = whole_group();
    assert_eq!(commands(press(&mut state, "qry")).len(), 2);
    for name in ["api", "worker"] {
        assert!(!state.may_leave());
        state.board.rows.get_mut(&key(0, name)).unwrap().gone = true;
    }
    assert!(state.may_leave());
}

#[test]
fn all_waves_are_on_one_screen_and_each_dialog_names_its_contexts() {
    let mut state = waves();
    assert_snapshot!("waves_80x24", screen(&state, 80, 24));
    assert_snapshot!("waves_140x30", screen(&state, 140, 30));
    for (name, keys) in [
        ("wave_approve", "a"),
        ("wave_rollback", "\x1br"),
        ("wave_quit", "\x1bq"),
    ] {
        press(&mut state, keys);
        assert_snapshot!(name, screen(&state, 80, 24));
    }
}

#[test]
fn a_lost_context_marks_only_its_own_rows_and_still_gets_a_rollback() {
    let mut state = waves();
    state.board.contexts[2].stale = Some((ago(12), "no route to host".into()));
    let shown = screen(&state, 140, 30);
    let row = |context| shown.lines().find(|it| it.contains(context)).unwrap();
    assert!(row("◆ eu ").contains("WaitingForApproval"), "{shown}");
    assert!(row("? us ").contains("Unknown for 12s"), "{shown}");
    assert!(!shown.contains("STALE"), "{shown}");
    press(&mut state, "ja");
    assert!(state.dialog.is_none());
    press(&mut state, "k");
    assert_eq!(
        commands(press(&mut state, "ry")),
        [rollback(1, "web", "7f4b21"), rollback(2, "web", "7f4b21")]
    );
}

#[test]
fn the_same_name_in_two_contexts_is_two_releases_unless_a_wave_joins_them() {
    let mut state = empty(Some("shop"), Focus::All, &["eu", "us"]);
    for context in [0, 1] {
        put_in(&mut state, context, member("api", "a1"));
    }
    state.refresh(ago(0));
    press(&mut state, "jr");
    assert!(screen(&state, 80, 24).contains("Roll back group store in shop on us?"));
    assert_eq!(commands(press(&mut state, "y")), [rollback(1, "api", "a1")]);
}

#[test]
fn no_size_is_too_small_for_groups_and_waves() {
    for make in [whole_group, waves] {
        for keys in ["", "\r", "a", "r", "A", "q"] {
            let mut state = make();
            press(&mut state, keys);
            for width in [0, 1, 3, 8, 12, 40] {
                for height in [0, 1, 3, 5, 17] {
                    let shown = screen(&state, width, height);
                    assert!(shown.lines().all(|line| line.width() <= width.into()));
                }
            }
        }
    }
}
