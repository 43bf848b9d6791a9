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
mod input;
mod keys;
mod meter;
mod page;
mod run;
mod state;
mod style;
mod terminal;
#[cfg(test)]
mod tests;
mod text;

pub use run::run;
pub use state::Setup;
