//! The dashboard.
//!
//! ```text
//! Fleets ─> Board ┐                  ┌─> draw
//!                 ├─> State (pure) ──┤
//! keys (a table) ─┘                  └─> Effect ─> run ─> Fleets, pages
//! ```
//!
//! Only [`run`], [`meter`] and [`terminal`] do I/O. Time is an argument everywhere else.

mod dialog;
mod draw;
mod effect;
mod history;
mod host;
mod input;
mod keys;
mod meter;
mod offers;
mod page;
mod picker;
mod redo;
mod run;
mod samples;
mod state;
mod style;
mod terminal;
#[cfg(test)]
mod tests;
mod text;

pub use host::{Destination, Host, Setup};
pub use redo::{Redo, RedoKind};
pub use run::run;
