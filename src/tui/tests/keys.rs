use crossterm::event::KeyModifiers;

use super::*;
use crate::{api::Pace, tui::page::Page};

#[track_caller]
fn assert_asks(effects: Vec<Effect>, command: Command, why: Option<&str>) {
    let expected = (key(0, "web"), command, why.map(Into::into));
    assert_eq!(commands(effects), [expected]);
}

#[test]
fn an_approval_names_the_visit_on_show_and_only_y_confirms_it() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(press(&mut state, "a\r a"), []);
    let command = Command::Approve {
        revision: revision("7f4b21"),
        visit: 3,
    };
    assert_asks(press(&mut state, "many day\ry"), command, Some("any day"));
}

#[test]
fn a_yes_that_arrives_before_the_question_is_drawn_does_not_count() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(
        ['a', 'y'].map(|key| state.press(KeyCode::Char(key).into())),
        [None, None]
    );
}

#[test]
fn a_chord_is_not_its_letter() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(
        state.press(KeyEvent::new(KeyCode::Char('p'), KeyModifiers::CONTROL)),
        None
    );
    assert_asks(press(&mut state, "p"), Command::Pause, None);
}

#[test]
fn a_dialog_closes_when_its_revision_step_or_visit_changes() {
    let changes: [fn(&mut View); 4] = [
        |view| view.revision = Some(revision("other")),
        |view| view.step = 2,
        |view| view.gate.as_mut().unwrap().visit += 1,
        |view| view.phase = Phase::Paused,
    ];
    for change in changes {
        let (mut state, mut view) = (dashboard(None, [at_gate()]), at_gate());
        press(&mut state, "a");
        change(&mut view);
        put(&mut state, view);
        state.refresh(ago(0));
        assert!(screen(&state, 80, 24).contains("nothing was done"));
        assert_eq!(press(&mut state, "y"), [Effect::Yaml]);
    }
}

#[test]
fn a_full_promotion_needs_the_name() {
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(press(&mut state, "Ay\r\x1bAweb\r"), []);
    assert_asks(
        press(&mut state, "y"),
        Command::Release {
            revision: revision("7f4b21"),
            pace: Pace::Full,
        },
        None,
    );
}

#[test]
fn a_stale_screen_takes_a_rollback_but_no_approval() {
    let mut state = dashboard(None, [at_gate()]);
    state.board.contexts[0].stale = Some((ago(12), "no answer".into()));
    assert_eq!(press(&mut state, "ay"), [Effect::Yaml]);
    assert_asks(
        press(&mut state, "ry"),
        Command::Rollback {
            revision: revision("7f4b21"),
        },
        None,
    );
}

#[test]
fn read_only_mode_takes_no_key_that_writes() {
    let mut state = dashboard(
        None,
        [View {
            driver: None,
            unattended: true,
            ..at_gate()
        }],
    );
    state.setup.read_only = true;
    assert_eq!(press(&mut state, "aArpt"), []);
    assert!(state.dialog.is_none());
}

#[test]
fn quitting_asks_only_the_driver_of_a_release() {
    let other = Some(DriverView {
        name: "ci@runner".into(),
        last_seen: None,
        is_me: false,
    });
    for view in [
        at_rest("web"),
        View {
            driver: other,
            ..at_gate()
        },
    ] {
        assert_eq!(press(&mut dashboard(None, [view]), "q"), [Effect::Quit]);
    }
    let mut state = dashboard(None, [at_gate()]);
    assert_eq!(press(&mut state, "q\ry\x1b"), []);
    assert_eq!(press(&mut state, "ql"), [Effect::Quit]);
}

#[test]
fn rows_keep_their_places_and_the_selection_its_name() {
    let mut state = dashboard(Some("shop"), ["b", "c", "web"].map(at_rest));
    press(&mut state, "j");
    put(&mut state, at_gate());
    put(&mut state, at_rest("a"));
    state.refresh(ago(0));
    let names = |state: &State| {
        state
            .order
            .iter()
            .map(|key| key.rollout.name.clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(&state), ["b", "c", "web", "a"]);
    press(&mut state, "/\x1b");
    assert_eq!(names(&state), ["web", "a", "b", "c"]);
    assert_eq!(state.selected, Some(key(0, "c")));
}

#[test]
fn the_cursor_stays_on_its_pod() {
    let (mut state, mut view) = (dashboard(None, [at_gate()]), at_gate());
    press(&mut state, "jj");
    view.pods.reverse();
    put(&mut state, view);
    state.refresh(ago(0));
    assert_eq!(state.pod(), pods(5).get(1));
}

#[test]
fn nothing_counts_time_at_rest() {
    assert!(!dashboard(None, [at_rest("web")]).counts_time());
    assert!(dashboard(None, [at_gate()]).counts_time());
}

#[test]
fn a_log_cannot_reach_the_terminal() {
    let (mut state, mut page) = (dashboard(None, [at_gate()]), Page::default());
    page.show_log(Ok("a\u{1b}]0;title\u{7}\tb\r\n\u{9b}2J".into()));
    state.page = Some(page);
    let screen = screen(&state, 80, 24);
    assert!(
        screen.contains("a\u{fffd}]0;title\u{fffd}    b") && screen.contains("\u{fffd}2J"),
        "{screen}"
    );
}

/// The test runs itself in a pseudo-terminal, where it takes the screen and panics.
#[cfg(target_os = "linux")]
#[test]
fn a_panic_gives_the_terminal_back() {
    const INSIDE: &str = "ROLLOUTS_TEST_PANIC";
    if std::env::var_os(INSIDE).is_some() {
        let _screen = crate::tui::terminal::Screen::enter().unwrap();
        panic!("on purpose");
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args(["a_panic_gives_the_terminal_back", "--nocapture"])
        .env(INSIDE, "1")
        .env("RUST_BACKTRACE", "0");
    let mut terminal = sandbox::Terminal::spawn(&command, 80, 24);
    assert_eq!(terminal.wait_exit(), 101);
    assert!(!terminal.screen().alternate_screen());
    // In raw mode the line would not start at the margin.
    assert!(
        terminal.text().lines().any(|line| line == "on purpose"),
        "{}",
        terminal.text()
    );
}

#[test]
fn the_rollback_dialog_says_what_will_happen_past_the_commit_point() {
    for (style, stage, expected) in [
        (Style::Canary, Stage::Commit, "Traffic returns to web:1.8"),
        (Style::Canary, Stage::Retire, "The old pods are going"),
        (Style::Primary, Stage::Retire, "The primary has begun"),
    ] {
        let mut view = View {
            style,
            phase: Phase::Promoting,
            gate: None,
            ..at_gate()
        };
        view.release.as_mut().unwrap().stage = stage;
        let mut state = dashboard(None, [view]);
        press(&mut state, "r");
        assert!(screen(&state, 80, 24).contains(expected), "{expected}");
    }
}
