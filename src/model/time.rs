//! The time, as a value that is handed to code which may not read a clock.

use std::time::Duration;

use crate::api::Time;

/// Monotonic time, counted from some instant in this process's past.
pub type Tick = Duration;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For timestamps. Timers and deadlines use `tick`, which cannot jump.
    pub wall: Time,
    pub tick: Tick,
}
