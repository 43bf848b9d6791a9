//! The one key table. Dispatch, the key bar, dialogs and help all read it.

use crossterm::event::{
    KeyCode::{self, *},
    KeyEvent, KeyModifiers,
};

use super::{picker::Choice, redo::Again};

/// What the keyboard is talking to. It decides which rows of the table apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    List,
    Detail,
    Page,
    Logs,
    History,
    /// Choosing a namespace or a context.
    Picking,
    Confirm,
    /// The dialog for a weight, where digits are text.
    Weighing,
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
    IgnoreFreeze,
    SetWeight,
    StepBack,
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
    /// Ask for a weight that is this much higher.
    Nudge(i8),
    Redo(Again),
    /// Of the selected Rollout.
    History,
    HistoryOfAll,
    Pick(Choice),
    Mark,
    PodEvents,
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
const SCROLLING: &[Mode] = &[
    Mode::List,
    Mode::Detail,
    Mode::Page,
    Mode::Logs,
    Mode::History,
];
const WITH_HISTORY: &[Mode] = &[Mode::List, Mode::Detail, Mode::History];
const WEIGHT: &[Mode] = &[Mode::List, Mode::Detail, Mode::Weighing];
const QUESTIONS: &[Mode] = &[Mode::Confirm, Mode::Weighing];
const DIALOGS: &[Mode] = &[
    Mode::Confirm,
    Mode::Weighing,
    Mode::Typing,
    Mode::Naming,
    Mode::Picking,
];
const ALL_BUT_LEAVE: &[Mode] = &[
    Mode::List,
    Mode::Detail,
    Mode::Page,
    Mode::Logs,
    Mode::History,
    Mode::Picking,
    Mode::Confirm,
    Mode::Weighing,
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
    bind(&[Char('t')], MAIN, Action::Do(Operation::TakeOver), "take over", "Carry the release on from here"),
    bind(&[Char('w')], MAIN, Action::Do(Operation::SetWeight), "weight", "Keep the release at a share of the traffic"),
    bind(&[Char('p')], MAIN, Action::Do(Operation::IgnoreFreeze), "override freeze", "Go on in spite of a freeze, with a reason"),
    bind(&[Char('p')], MAIN, Action::Do(Operation::Pause), "pause", "Pause, without asking"),
    bind(&[Char('p')], MAIN, Action::Do(Operation::Continue), "continue", "Continue after a pause, a stall or a weight"),
    bind(&[Char('u')], WITH_HISTORY, Action::Redo(Again::Undo), "undo", "Undo a completed release, step by step"),
    bind(&[Char('U')], WITH_HISTORY, Action::Redo(Again::UndoFully), "undo at once", "Undo it at once, with no steps or checks"),
    bind(&[Char('R')], WITH_HISTORY, Action::Redo(Again::Retry), "retry", "Retry a release that was rolled back"),
    bind(&[Char('s')], &[Mode::History], Action::Redo(Again::Restart), "restart", ""),
    bind(&[Enter], MAIN, Action::Open, "open", "Open the Rollout, the pod's logs or the events"),
    bind(&[Esc], MAIN, Action::Back, "back", "Go back, cancel, or clear the filter"),
    bind(&[Char('/')], &[Mode::List], Action::Filter, "filter", "Filter the list by name, phase or image"),
    bind(&[Char('h')], MAIN, Action::History, "history", "Show the Rollout's releases"),
    bind(&[Char('H')], MAIN, Action::HistoryOfAll, "", "Show all releases, also those of `start`"),
    bind(&[Char(' ')], &[Mode::List], Action::Mark, "mark", "Mark the row: a, r and p then act on all marks"),
    bind(&[Char('!')], &[Mode::List], Action::Attention, "attention", "List only what needs attention"),
    bind(&[Char('d')], MAIN, Action::Diff, "diff", "Compare the revision with stable"),
    bind(&[Char('l')], MAIN, Action::Logs, "logs", "Follow a pod's log"),
    bind(&[Char('e')], MAIN, Action::PodEvents, "pod events", "Show a pod's Kubernetes Events"),
    bind(&[Char('n')], MAIN, Action::Pick(Choice::Namespace), "namespace", "Go to another namespace"),
    bind(&[Char('c')], MAIN, Action::Pick(Choice::Context), "context", "Go to another context"),
    bind(&[Char('y')], MAIN, Action::Yaml, "yaml", "Show the Rollout as YAML"),
    bind(&[Tab], MAIN, Action::NextPane, "pane", "Go to the next pane"),
    bind(&[BackTab], MAIN, Action::PreviousPane, "", "Go to the pane before"),
    bind(&[Char('A')], MAIN, Action::Do(Operation::Promote), "promote fully", "Promote fully, past every gate"),
    bind(&[Char('b')], MAIN, Action::Do(Operation::StepBack), "step back", "Go back one step, and stay there"),
    bind(&[Char('s')], MAIN, Action::Redo(Again::Restart), "restart", "Restart all pods, through the steps"),
    bind(&[Char('-')], WEIGHT, Action::Nudge(-10), "", "Ask for a weight that is 10 points lower"),
    bind(&[Char('+'), Char('=')], WEIGHT, Action::Nudge(10), "", "Ask for one that is 10 points higher"),
    bind(&[Char('c')], &[Mode::Logs], Action::NextContainer, "container", "In logs: the next container"),
    bind(&[Char('b')], &[Mode::Logs], Action::PreviousRun, "before restart", "In logs: the run before the restart"),
    bind(&[Up, Char('k')], SCROLLING, Action::Move(Motion::Up), "", "Move up"),
    bind(&[Down, Char('j')], SCROLLING, Action::Move(Motion::Down), "", "Move down"),
    bind(&[PageUp], SCROLLING, Action::Move(Motion::PageUp), "", "A page up"),
    bind(&[PageDown, Char(' ')], SCROLLING, Action::Move(Motion::PageDown), "", "A page down"),
    bind(&[Char('g'), Home], SCROLLING, Action::Move(Motion::First), "", "Go to the top"),
    bind(&[Char('G'), End], SCROLLING, Action::Move(Motion::Last), "", "Go to the end"),
    bind(&[Down], PAGES, Action::Move(Motion::Down), "scroll", ""),
    bind(&[Up], &[Mode::Picking], Action::Move(Motion::Up), "", ""),
    bind(&[Down], &[Mode::Picking], Action::Move(Motion::Down), "choose", ""),
    bind(&[Esc, Char('q')], &[Mode::Page, Mode::Logs, Mode::History], Action::Back, "back", ""),
    bind(&[Char('?')], WITH_HISTORY, Action::Help, "help", "This help"),
    bind(&[Char('q')], MAIN, Action::Quit, "quit", "Quit; it never rolls back by itself"),
    bind(&[CTRL_C], ALL_BUT_LEAVE, Action::Interrupt, "", "Quit from anywhere; twice leaves without asking"),
    bind(&[Char('y')], QUESTIONS, Action::Confirm, "confirm", ""),
    bind(&[Char('m')], QUESTIONS, Action::Explain, "add a reason", ""),
    bind(&[Enter], &[Mode::Typing], Action::Accept, "done", ""),
    bind(&[Enter], &[Mode::Picking], Action::Accept, "go", ""),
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
