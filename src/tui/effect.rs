//! What the pure state asks the loop to do.

use crate::{driver::fleet::Key, engine::requests::Command};

/// I/O that a key asks for. The state is pure, so the loop does it.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Send a command to a Rollout's driver.
    Ask {
        key: Key,
        command: Command,
        why: Option<String>,
    },
    TakeOver(Key),
    Diff,
    Yaml,
    Logs,
    Quit,
}
