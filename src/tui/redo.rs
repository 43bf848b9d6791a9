//! A new release of a template that is known: undo, retry and restart.

use crate::{
    api::{Revision, WorkloadRef},
    view::board::RowKey,
};

/// What a key asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Again {
    Undo,
    UndoFully,
    Retry,
    Restart,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RedoKind {
    Undo { to: Revision, full: bool },
    Retry,
    Restart,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Redo {
    pub key: RowKey,
    /// Known from the history, for a Rollout that may be gone.
    pub workload: Option<WorkloadRef>,
    pub kind: RedoKind,
    /// The revision that the user takes for the stable one, or for a retry the one to try again. If
    /// that is no longer so, nothing is done.
    pub seen: Revision,
    /// What runs now, and what would be released.
    pub running: String,
    pub coming: String,
}
