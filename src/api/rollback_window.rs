//! The rollback window: the earlier revisions that are released with no steps if they are applied
//! again, as `helm rollback` and a Git revert do. Such a release is an `undo` that is promoted fully.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DEFAULT_HISTORY_LIMIT, Outcome, Record, Revision, Status};

/// A recent stable revision that is applied again goes straight to 100%, with no steps or checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RollbackWindow {
    /// How many of the revisions that were stable before the present one count as recent.
    #[schemars(range(max = RollbackWindow::MAX_REVISIONS))]
    pub revisions: u32,
}

impl RollbackWindow {
    /// The history is what remembers them.
    pub const MAX_REVISIONS: u32 = DEFAULT_HISTORY_LIMIT;
    /// What the events, the status and the history say of such a release.
    pub const EXPLANATION: &str = "no steps or checks, as the revision is in the rollback window";
}

impl Record {
    /// Whether a release of `revision` would skip the steps, once `status` is stored.
    pub fn is_in_rollback_window(&self, status: &Status, revision: &Revision) -> bool {
        let Some(window) = self.spec.rollback_window else {
            return false;
        };
        let earlier = status.stable_before();
        let mut recent = earlier.into_iter().rev().take(window.revisions as usize);
        recent.any(|it| it == revision) && !status.was_rolled_back(revision)
    }
}

impl Status {
    /// The revisions that were stable on the way to the present one, oldest first.
    ///
    /// Going back drops what was left behind: after a, b, c and b again, only a comes before b.
    /// Someone wanted to be rid of c, so it has to pass the steps again.
    fn stable_before(&self) -> Vec<&Revision> {
        let Some(stable) = &self.stable_revision else {
            return Vec::new();
        };
        let mut line = Vec::new();
        // Of the release before the oldest that is remembered, assume the worst.
        let mut follows_bypass = self
            .history
            .first()
            .is_some_and(|it| it.number > self.earlier_releases.saturating_add(1));
        for past in &self.history {
            // Between two bypasses the workload may never have been held, nor have run one revision.
            let is_bypass = past.outcome == Outcome::Bypassed;
            if !(is_bypass && follows_bypass) {
                move_to(&mut line, &past.from);
            }
            follows_bypass = is_bypass;
            if past.outcome == Outcome::Completed {
                if past.went_back {
                    line.pop();
                }
                move_to(&mut line, &past.revision);
            }
        }
        move_to(&mut line, stable);
        line.pop();
        line
    }

    /// `retry` takes a revision off the rejected list, and it still has to pass the steps.
    fn was_rolled_back(&self, revision: &Revision) -> bool {
        let last_verdict = self
            .history
            .iter()
            .filter(|past| past.revision == *revision)
            .map(|past| past.outcome)
            .rfind(|outcome| matches!(outcome, Outcome::Completed | Outcome::RolledBack));
        self.rejected.contains(revision) || last_verdict == Some(Outcome::RolledBack)
    }
}

/// Makes `revision` the end of the line, by going back to it if it is there already.
fn move_to<'a>(line: &mut Vec<&'a Revision>, revision: &'a Revision) {
    match line.iter().position(|it| *it == revision) {
        Some(index) => line.truncate(index + 1),
        None => line.push(revision),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::{Spec, WorkloadRef};

    /// A release is `<from><to><outcome>`: `+` completed, `<` completed as a way back, `-` rolled
    /// back, `>` superseded, `!` bypassed.
    fn record(releases: &str, stable: &str, revisions: u32) -> Record {
        let mut spec = Spec::new(WorkloadRef::deployment("web"), Vec::new());
        spec.rollback_window = Some(RollbackWindow { revisions });
        let mut record = Record::new("shop", "web", spec);
        for (index, release) in releases.split_whitespace().enumerate() {
            let outcome = match &release[2..] {
                "+" | "<" => "Completed",
                "-" => "RolledBack",
                ">" => "Superseded",
                _ => "Bypassed",
            };
            let past = json!({
                "number": index + 1, "from": release[..1], "revision": release[1..2],
                "outcome": outcome, "wentBack": release.ends_with('<'),
                "started": {"by": "", "at": "2026-01-01T00:00:00Z"},
                "ended": "2026-01-01T00:00:00Z",
                "images": "", "step": 0, "approvers": [], "reason": "", "message": "",
            });
            record
                .status
                .archive(serde_json::from_value(past).unwrap(), 10);
        }
        record.status.stable_revision = Some(Revision(stable.to_owned()));
        record
    }

    fn window(record: &Record) -> String {
        let is_in = |it: &char| {
            let revision = Revision(it.to_string());
            record.is_in_rollback_window(&record.status, &revision)
        };
        ('a'..='z').filter(is_in).collect()
    }

    #[test]
    fn the_window_has_what_was_stable_and_has_not_been_turned_down_since() {
        for (releases, stable, revisions, expected) in [
            ("", "a", 3, ""),
            ("ab+ bc+ cd+", "d", 0, ""),
            ("ab+ bc+ cd+", "d", 1, "c"),
            ("ab+ bc+ cd+", "d", 2, "bc"),
            ("ab+ bc+ cd+", "d", 9, "abc"),
            // What never was stable is not in it, and takes no place.
            ("ab+ bx- by> bc+", "c", 2, "ab"),
            // Nor is what someone went back from, by whatever means.
            ("ab+ bc+ cb<", "b", 9, "a"),
            ("ab+ bc+ cd+ da+", "a", 9, ""),
            ("ba<", "a", 9, ""),
            ("ab+ bc- cb<", "b", 9, "a"),
            // Going back to b failed, and `retry` has not changed that yet.
            ("ab+ bc+ cb-", "c", 2, "a"),
            ("ab+ bc+ cb- cb>", "c", 2, "a"),
            ("ab+ bc+ cb- cb+ bd+", "d", 2, "ab"),
            ("ab+ bc+ cb>", "c", 1, "b"),
            // Kubernetes rolled out b, and perhaps only a part of it before c came.
            ("ab!", "b", 1, "a"),
            ("ab! bc!", "c", 9, "a"),
            ("ab! bc+", "c", 9, "ab"),
            // c came while the Rollout was disabled.
            ("ab+", "c", 1, "b"),
            // The history has lost the release of b.
            ("ab+ bx- bx- bx- bx- bx- bx- bx- bx- bx- bc+", "c", 9, "b"),
        ] {
            let found = window(&record(releases, stable, revisions));
            assert_eq!(found, expected, "{releases} with {revisions}");
        }
    }

    #[test]
    fn a_rejected_revision_is_never_in_it() {
        let mut record = record("ab+ bc+", "c", 2);
        record.status.reject(&Revision("b".to_owned()));
        assert_eq!(window(&record), "a");
    }
}
