//! `kubectl rollouts`: progressive delivery with the reconciler inside the plugin.
//!
//! This crate is a program, and offers no Rust API. The library target exists so that the
//! simulation in `tests/sim` can link the same engine as the binary.
//!
//! ```text
//! watches ─> caches ─wake─> driver ─snapshot─> engine ─> a status to save | a write | a wait
//!              └──> view ─> dashboard, tables, JSON      keys and commands ─> a request in the record
//! ```
//!
//! Modules depend one way. `layers.rs` lists their order and enforces it.

#![forbid(unsafe_code)]

mod api;
mod checks;
mod cli;
mod cluster;
mod controller;
mod doctor;
mod driver;
mod engine;
mod install;
#[cfg(test)]
mod layers;
mod manifest;
mod model;
mod preflight;
mod text;
mod tui;
mod view;

#[doc(hidden)]
pub use cli::main;

/// What the simulation links. Any of it may change in any release.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod internals {
    pub mod api {
        pub use crate::api::*;
    }
    pub mod cluster {
        pub use crate::cluster::{Api, ApiError, Fault, lease, projection, store};
    }
    pub mod driver {
        pub use crate::driver::protocol;
    }
    pub mod engine {
        pub use crate::engine::*;
    }
    pub mod model {
        pub use crate::model::*;
    }
}
