//! `status`, `list` and `history`, which only read.

mod cells;
mod history;
mod list;
mod listing;
mod status;

pub use cells::pause;
pub use history::History;
pub use list::List;
pub use status::Status;
