//! `status`, `list`, `history` and `report`, which only read.

mod cells;
mod history;
mod list;
mod listing;
mod report;
mod status;

pub use cells::pause;
pub use history::{History, of_target as history_of};
pub use list::List;
pub use report::Report;
pub use status::{Status, views};
