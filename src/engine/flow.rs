//! The engine's control flow. A function that returns a [`Flow`] either finds its work done and
//! lets the pass go on, or ends the pass with a [`Next`]. `?` chains them, so a sequence reads top
//! to bottom and stops at the first thing that is still to do.

use std::ops::ControlFlow;

use crate::{
    api::{Cause, Reason},
    model::{Tick, Write},
};

pub type Flow = ControlFlow<Next>;

pub const GO_ON: Flow = Flow::Continue(());
pub const SAVE: Flow = Flow::Break(Next::Save);

#[derive(Debug)]
pub enum Next {
    /// The status changed, and nothing may build on that before it is stored.
    Save,
    /// The release has moved to the history: store the status without it.
    EndRelease,
    Write(Vec<Write>),
    Wait(Cause, Limit),
    /// Everything is given back: remove the record.
    Forget,
}

/// What ends a wait if nothing changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// The progress deadline.
    Deadline,
    /// The network has settled then, unless it changes again. The deadline ends a series of those.
    Settled(Tick),
    /// A pause of the plan.
    Until(Tick),
    /// Only a person.
    Person,
    /// Nothing is in flight, so it needs no driver.
    Rest,
}

/// Ends the pass with these writes, if there are any.
pub fn write(writes: impl IntoIterator<Item = Write>) -> Flow {
    let writes: Vec<Write> = writes.into_iter().collect();
    if writes.is_empty() {
        GO_ON
    } else {
        Flow::Break(Next::Write(writes))
    }
}

pub fn wait(reason: Reason, message: impl AsRef<str>, limit: Limit) -> Flow {
    wait_because(Cause::new(reason, message), limit)
}

pub fn wait_because(cause: Cause, limit: Limit) -> Flow {
    Flow::Break(Next::Wait(cause, limit))
}

/// Waits, up to the deadline, for as long as there is an obstacle.
pub fn stop_for(obstacle: Option<Cause>) -> Flow {
    obstacle.map_or(GO_ON, |cause| wait_because(cause, Limit::Deadline))
}
