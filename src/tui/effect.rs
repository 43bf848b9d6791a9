//! What the pure state asks the loop to do.

use super::{host::Destination, picker::Choice, redo::Redo};
use crate::{engine::requests::Command, view::board::RowKey};

/// I/O that a key asks for. The state is pure, so the loop does it.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Send each of these Rollouts' drivers its command.
    Ask {
        commands: Vec<(RowKey, Command)>,
        why: Option<String>,
        /// What to say once all are granted.
        done: String,
    },
    TakeOver(Vec<RowKey>),
    Redo(Redo, Option<String>),
    ReadHistory,
    Pick(Choice),
    Go(Destination),
    PodEvents,
    Diff,
    Yaml,
    Logs,
    Quit,
}
