//! The one key table. Dispatch, the key bar, dialogs and help all read it.

use crossterm::event::{
    KeyCode::{self, *},
    KeyEvent, KeyModifiers,
};

/// What has the keyboard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    List,
    Detail,
    Page,
    Logs,
    Confirm,
    /// The question before the only driver quits.
    Leave,
    /// A filter or a reason. Characters are text here.
    Typing,
    /// The name that unlocks a full promotion.
    Naming,
}

/// What changes a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Do(Deed),
    Move(Motion),
    NextPane,
    PreviousPane,
    Open,
    Back,
    Diff,
    Logs,
    Yaml,
    NextContainer,
    PreviousRun,
    Filter,
    Attention,
    Help,
    Quit,
    Interrupt,
    Confirm,
    Explain,
    Leave,
    RollBackAndLeave,
    Accept,
}

pub struct Binding {
    pub keys: &'static [KeyCode],
    pub modes: &'static [Mode],
    pub action: Action,
    /// Its name in the key bar. Empty keeps it out.
    pub bar: &'static str,
    /// Empty keeps it out of the help.
    pub help: &'static str,
}

/// Raw mode delivers Ctrl-C as a key. The table knows it by its ASCII code.
const CTRL_C: KeyCode = Char('\u{3}');

const MAIN: &[Mode] = &[Mode::List, Mode::Detail];
const PAGES: &[Mode] = &[Mode::Page, Mode::Logs];
const MOVING: &[Mode] = &[Mode::List, Mode::Detail, Mode::Page, Mode::Logs];
const ASKING: &[Mode] = &[Mode::Confirm, Mode::Typing, Mode::Naming];
const STAYING: &[Mode] = &[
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

/// Where two rows share a key, the first that works now has it.
#[rustfmt::skip]
pub const TABLE: &[Binding] = &[
    bind(&[Char('a')], MAIN, Action::Do(Deed::Approve), "approve", "Approve this gate, and no other"),
    bind(&[Char('r')], MAIN, Action::Do(Deed::Rollback), "roll back", "Roll back the release in flight"),
    bind(&[Char('t')], MAIN, Action::Do(Deed::TakeOver), "take over", "Take over and drive"),
    bind(&[Char('p')], MAIN, Action::Do(Deed::Pause), "pause", "Pause, without asking"),
    bind(&[Char('p')], MAIN, Action::Do(Deed::Continue), "continue", "Continue after a pause or a stall"),
    bind(&[Enter], MAIN, Action::Open, "open", "Open the Rollout, the pod's logs or the events"),
    bind(&[Esc], MAIN, Action::Back, "back", "Go back, cancel, or clear the filter"),
    bind(&[Char('/')], &[Mode::List], Action::Filter, "filter", "Filter the list by name, phase or image"),
    bind(&[Char('!')], &[Mode::List], Action::Attention, "attention", "List only what needs attention"),
    bind(&[Char('d')], MAIN, Action::Diff, "diff", "Compare the revision with stable"),
    bind(&[Char('l')], MAIN, Action::Logs, "logs", "Follow a new pod's log"),
    bind(&[Char('y')], MAIN, Action::Yaml, "yaml", "Show the Rollout as YAML"),
    bind(&[Tab], MAIN, Action::NextPane, "pane", "Go to the next pane"),
    bind(&[BackTab], MAIN, Action::PreviousPane, "", "Go to the pane before"),
    bind(&[Char('A')], MAIN, Action::Do(Deed::Promote), "promote fully", "Promote fully, past every gate"),
    bind(&[Char('c')], &[Mode::Logs], Action::NextContainer, "container", "In logs: the next container"),
    bind(&[Char('b')], &[Mode::Logs], Action::PreviousRun, "before restart", "In logs: the run before the restart"),
    bind(&[Up, Char('k')], MOVING, Action::Move(Motion::Up), "", "Move up"),
    bind(&[Down, Char('j')], MOVING, Action::Move(Motion::Down), "", "Move down"),
    bind(&[PageUp], MOVING, Action::Move(Motion::PageUp), "", "A page up"),
    bind(&[PageDown, Char(' ')], MOVING, Action::Move(Motion::PageDown), "", "A page down"),
    bind(&[Char('g'), Home], MOVING, Action::Move(Motion::First), "", "Go to the top"),
    bind(&[Char('G'), End], MOVING, Action::Move(Motion::Last), "", "Go to the end"),
    bind(&[Down], PAGES, Action::Move(Motion::Down), "scroll", ""),
    bind(&[Esc, Char('q')], PAGES, Action::Back, "back", ""),
    bind(&[Char('?')], MAIN, Action::Help, "help", "This help"),
    bind(&[Char('q')], MAIN, Action::Quit, "quit", "Quit; it never rolls back by itself"),
    bind(&[CTRL_C], STAYING, Action::Interrupt, "", "Quit from anywhere; twice leaves without asking"),
    bind(&[Char('y')], &[Mode::Confirm], Action::Confirm, "confirm", ""),
    bind(&[Char('m')], &[Mode::Confirm], Action::Explain, "add a reason", ""),
    bind(&[Enter], &[Mode::Typing], Action::Accept, "done", ""),
    bind(&[Esc, Char('n')], ASKING, Action::Back, "cancel", ""),
    bind(&[Char('l'), CTRL_C], &[Mode::Leave], Action::Leave, "leave it", ""),
    bind(&[Char('r')], &[Mode::Leave], Action::RollBackAndLeave, "roll back", ""),
    bind(&[Esc, Char('s'), Char('n')], &[Mode::Leave], Action::Back, "stay", ""),
];

/// The key as the table knows it. None for a chord, so that Ctrl-A is never taken for `a`.
pub fn code(event: KeyEvent) -> Option<KeyCode> {
    let held = event.modifiers - KeyModifiers::SHIFT;
    match event.code {
        Char('c') if held == KeyModifiers::CONTROL => Some(CTRL_C),
        // Windows reports AltGr so.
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
