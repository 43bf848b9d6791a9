//! The one key table. Dispatch, the key bar, dialogs and help all read it.

use crossterm::event::{
    KeyCode::{self, *},
    KeyEvent, KeyModifiers,
};

/// What the keyboard is talking to. It decides which rows of the table apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    List,
    Detail,
    Page,
    Logs,
    Confirm,
    /// The dialog that asks before we quit as the driver of a release.
    Leave,
    /// Typing a filter or a reason. Characters are text here, and not commands.
    Typing,
    /// Typing the Rollout's name, which a full promotion asks for.
    Naming,
}

/// An action that changes a release, or who drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Approve,
    Promote,
    Rollback,
    Pause,
    Continue,
    TakeOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Up,
    Down,
    PageUp,
    PageDown,
    First,
    Last,
}

/// What a key is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Do(Operation),
    Move(Motion),
    NextPane,
    PreviousPane,
    Open,
    Back,
    Diff,
    Logs,
    Yaml,
    NextContainer,
    /// Show the log from before the container's restart.
    PreviousRun,
    Filter,
    /// List only what needs attention, or all again.
    Attention,
    Help,
    Quit,
    /// Ctrl-C.
    Interrupt,
    Confirm,
    /// Start typing a reason.
    Explain,
    /// Quit, and leave the release as it is.
    Leave,
    RollBackAndLeave,
    /// Finish typing.
    Accept,
}

/// One row of [`TABLE`].
pub struct Binding {
    pub keys: &'static [KeyCode],
    pub modes: &'static [Mode],
    pub action: Action,
    /// Its name in the key bar. If empty, it is not shown there.
    pub bar: &'static str,
    /// Its line in the help. If empty, it is not shown there.
    pub help: &'static str,
}

/// Raw mode delivers Ctrl-C as a key. The table knows it by its ASCII code.
const CTRL_C: KeyCode = Char('\u{3}');

const MAIN: &[Mode] = &[Mode::List, Mode::Detail];
const PAGES: &[Mode] = &[Mode::Page, Mode::Logs];
const SCROLLING: &[Mode] = &[Mode::List, Mode::Detail, Mode::Page, Mode::Logs];
const DIALOGS: &[Mode] = &[Mode::Confirm, Mode::Typing, Mode::Naming];
const ALL_BUT_LEAVE: &[Mode] = &[
    Mode::List,
    Mode::Detail,
    Mode::Page,
    Mode::Logs,
    Mode::Confirm,
    Mode::Typing,
    Mode::Naming,
];

const fn bind(
    keys: &'static [KeyCode],
    modes: &'static [Mode],
    action: Action,
    bar: &'static str,
    help: &'static str,
) -> Binding {
    Binding {
        keys,
        modes,
        action,
        bar,
        help,
    }
}

/// If two rows share a key, the first whose action works now gets it.
#[rustfmt::skip]
pub const TABLE: &[Binding] = &[
    bind(&[Char('a')], MAIN, Action::Do(Operation::Approve), "approve", "Approve this gate, and no other"),
    bind(&[Char('r')], MAIN, Action::Do(Operation::Rollback), "roll back", "Roll back the release in flight"),
    bind(&[Char('t')], MAIN, Action::Do(Operation::TakeOver), "take over", "Take over and drive"),
    bind(&[Char('p')], MAIN, Action::Do(Operation::Pause), "pause", "Pause, without asking"),
    bind(&[Char('p')], MAIN, Action::Do(Operation::Continue), "continue", "Continue after a pause or a stall"),
    bind(&[Enter], MAIN, Action::Open, "open", "Open the Rollout, the pod's logs or the events"),
    bind(&[Esc], MAIN, Action::Back, "back", "Go back, cancel, or clear the filter"),
    bind(&[Char('/')], &[Mode::List], Action::Filter, "filter", "Filter the list by name, phase or image"),
    bind(&[Char('!')], &[Mode::List], Action::Attention, "attention", "List only what needs attention"),
    bind(&[Char('d')], MAIN, Action::Diff, "diff", "Compare the revision with stable"),
    bind(&[Char('l')], MAIN, Action::Logs, "logs", "Follow a new pod's log"),
    bind(&[Char('y')], MAIN, Action::Yaml, "yaml", "Show the Rollout as YAML"),
    bind(&[Tab], MAIN, Action::NextPane, "pane", "Go to the next pane"),
    bind(&[BackTab], MAIN, Action::PreviousPane, "", "Go to the pane before"),
    bind(&[Char('A')], MAIN, Action::Do(Operation::Promote), "promote fully", "Promote fully, past every gate"),
    bind(&[Char('c')], &[Mode::Logs], Action::NextContainer, "container", "In logs: the next container"),
    bind(&[Char('b')], &[Mode::Logs], Action::PreviousRun, "before restart", "In logs: the run before the restart"),
    bind(&[Up, Char('k')], SCROLLING, Action::Move(Motion::Up), "", "Move up"),
    bind(&[Down, Char('j')], SCROLLING, Action::Move(Motion::Down), "", "Move down"),
    bind(&[PageUp], SCROLLING, Action::Move(Motion::PageUp), "", "A page up"),
    bind(&[PageDown, Char(' ')], SCROLLING, Action::Move(Motion::PageDown), "", "A page down"),
    bind(&[Char('g'), Home], SCROLLING, Action::Move(Motion::First), "", "Go to the top"),
    bind(&[Char('G'), End], SCROLLING, Action::Move(Motion::Last), "", "Go to the end"),
    bind(&[Down], PAGES, Action::Move(Motion::Down), "scroll", ""),
    bind(&[Esc, Char('q')], PAGES, Action::Back, "back", ""),
    bind(&[Char('?')], MAIN, Action::Help, "help", "This help"),
    bind(&[Char('q')], MAIN, Action::Quit, "quit", "Quit; it never rolls back by itself"),
    bind(&[CTRL_C], ALL_BUT_LEAVE, Action::Interrupt, "", "Quit from anywhere; twice leaves without asking"),
    bind(&[Char('y')], &[Mode::Confirm], Action::Confirm, "confirm", ""),
    bind(&[Char('m')], &[Mode::Confirm], Action::Explain, "add a reason", ""),
    bind(&[Enter], &[Mode::Typing], Action::Accept, "done", ""),
    bind(&[Esc, Char('n')], DIALOGS, Action::Back, "cancel", ""),
    bind(&[Char('l'), CTRL_C], &[Mode::Leave], Action::Leave, "leave it", ""),
    bind(&[Char('r')], &[Mode::Leave], Action::RollBackAndLeave, "roll back", ""),
    bind(&[Esc, Char('s'), Char('n')], &[Mode::Leave], Action::Back, "stay", ""),
];

/// The key as the table knows it. None for a chord, so that Ctrl-A is never taken for `a`.
pub fn code(event: KeyEvent) -> Option<KeyCode> {
    let held = event.modifiers - KeyModifiers::SHIFT;
    match event.code {
        Char('c') if held == KeyModifiers::CONTROL => Some(CTRL_C),
        // Windows reports AltGr as Ctrl-Alt.
        Char(c)
            if held == KeyModifiers::CONTROL | KeyModifiers::ALT && !c.is_ascii_alphabetic() =>
        {
            Some(Char(c))
        }
        code => held.is_empty().then_some(code),
    }
}

pub fn of_mode(mode: Mode) -> impl Iterator<Item = &'static Binding> {
    TABLE
        .iter()
        .filter(move |binding| binding.modes.contains(&mode))
}

/// The name of a key, as it is shown.
pub fn label(key: KeyCode) -> String {
    let name = match key {
        CTRL_C => "Ctrl-C",
        Char(' ') => "Space",
        Char(c) => return c.to_string(),
        Up => "↑",
        Down => "↓",
        BackTab => "Shift-Tab",
        PageUp => "PgUp",
        PageDown => "PgDn",
        // `Display` names these differently on each platform.
        other => return format!("{other:?}"),
    };
    name.to_owned()
}
