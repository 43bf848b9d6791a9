//! The time, as a value that is handed to code which may not read a clock.

use std::time::Duration;

use crate::api::Time;

/// Time since some instant in this process's past. It never jumps.
pub type Tick = Duration;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For people. No decision rests on it.
    pub wall: Time,
    pub tick: Tick,
}
