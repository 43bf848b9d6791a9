//! The history view: the releases that have ended, of one Rollout or of all on show.

use crate::{
    driver::fleet::Key,
    view::{board::RowKey, history::Entry},
};

pub struct History {
    /// The place of its context.
    pub context: usize,
    /// Empty for all.
    pub namespace: String,
    /// The one Rollout that it is about, and that one's workload.
    pub subject: Option<(String, String)>,
    /// Newest first. None until they have been read.
    pub entries: Option<Result<Vec<Entry>, String>>,
    pub cursor: usize,
}

impl History {
    /// `read` has every release of the namespace, oldest first.
    pub fn fill(&mut self, read: Result<Vec<Entry>, String>) {
        let is_wanted = |entry: &Entry| {
            let subject = self.subject.as_ref();
            subject.is_none_or(|(name, workload)| {
                entry.name == *name || entry.workload_title == *workload
            })
        };
        let entries = read.map(|all| all.into_iter().rev().filter(is_wanted).collect());
        self.entries = Some(entries);
        self.cursor = 0;
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.entries {
            Some(Ok(entries)) => entries,
            _ => &[],
        }
    }

    pub fn selected(&self) -> Option<&Entry> {
        self.entries().get(self.cursor)
    }

    pub fn key_of(&self, entry: &Entry) -> RowKey {
        RowKey {
            context: self.context,
            rollout: Key::new(&entry.namespace, &entry.name),
        }
    }
}
