//! What a record stores about its group. A group has no object of its own: each release names the
//! releases that it moves with.

use serde::{Deserialize, Serialize};

use super::{Cause, Outcome, Record, Release, Revision, Stage, Status, Wave, status::is_zero};

/// Takes the next release into a group or a wave, with no edit to the spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Join {
    /// `spec.group` goes before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The release has fellows in other clusters, which only the command that began it can see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wave: Option<Wave>,
}

/// A release's part in a group or a wave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Membership {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wave: Option<Wave>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fellows: Vec<Fellow>,
    /// Only its fellows keep it from committing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ready: bool,
    /// Only its fellows keep it from completing.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
    /// The last visit to a gate whose pause was logged. That happens once all have arrived.
    #[serde(skip_serializing_if = "is_zero")]
    pub announced: u64,
    /// A check that failed or had no verdict when the release last stood at a gate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubtful_check: Option<String>,
    /// A fellow failed when this release was past the commit point, and a rollback was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Cause>,
}

/// The release of another member. It may be a held change that has yet to start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Fellow {
    /// The name of its Rollout.
    pub name: String,
    /// The UID of its record.
    pub uid: String,
    pub number: u64,
    pub revision: Revision,
    /// Its gates up to this step were passed before our revision or our plan was known, and so do
    /// not pass ours.
    #[serde(skip_serializing_if = "is_zero")]
    pub outdated_gates: usize,
    /// Our gates up to this step were approved by someone who could not know of it, and so do not
    /// pass its own.
    #[serde(skip_serializing_if = "is_zero")]
    pub missed_gates: usize,
    /// Our full promotion is for it too. One that joins later is not promoted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub promoted: bool,
}

impl Fellow {
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.uid, self.number, &self.revision) == (&other.uid, other.number, &other.revision)
    }
}

impl Membership {
    pub fn find(&self, fellow: &Fellow) -> Option<&Fellow> {
        self.fellows.iter().find(|it| it.is_same(fellow))
    }
}

impl Release {
    /// The last step whose gate it has passed or has an approval for, or 0.
    pub fn last_cleared(&self) -> usize {
        let is_approved = self.gate.as_ref().is_some_and(|it| it.approval.is_some());
        if is_approved || self.stage > Stage::Steps {
            self.step
        } else {
            self.step.saturating_sub(1)
        }
    }

    /// Whether it is at a gate whose pause has yet to begin, or has none. An approval there would
    /// be for fellows that nobody has seen at this step.
    pub fn is_ahead_of_group(&self) -> bool {
        let at_gate = self.group.as_ref().zip(self.gate.as_ref());
        at_gate.is_some_and(|(membership, gate)| membership.announced != gate.visit)
    }
}

impl Record {
    /// The group that it releases with.
    pub fn group(&self) -> Option<&str> {
        let joined = self.status.requests.join.as_ref();
        let named = self.spec.group.as_ref();
        // Damage to the spec must not take a release out of its group.
        let kept = || {
            self.invalid.as_ref()?;
            self.status.release.as_ref()?.group.as_ref()?.name.as_ref()
        };
        let name = named.or_else(|| joined?.group.as_ref()).or_else(kept);
        name.map(String::as_str)
    }

    /// The wave that it releases with.
    pub fn wave(&self) -> Option<&Wave> {
        self.status.wave()
    }

    /// The membership of its last release, if that went back and the workload is about to be given
    /// back.
    pub fn failure_to_pass_on(&self) -> Option<&Membership> {
        let status = &self.status;
        if status.release.is_some() || !self.has_unwanted_binding() {
            return None;
        }
        let past = status.last_recalled().or(status.history.last())?;
        let has_failed = matches!(past.outcome, Outcome::RolledBack | Outcome::Cancelled);
        past.group
            .as_ref()
            .filter(|it| has_failed && !it.fellows.is_empty())
    }

    /// Whether `revision` was rolled back only for its group, last when the Rollout with the status
    /// `other` was the first to go back.
    pub fn has_followed_back(&self, revision: &Revision, other: &Status) -> bool {
        let mut history = self.status.history.iter();
        let Some(own) = history.rfind(|it| it.revision == *revision) else {
            return false;
        };
        let follower = self.as_fellow(own.number, revision);
        self.status.was_rolled_back_for_fellow(revision)
            && other.history.iter().any(|past| {
                past.outcome == Outcome::RolledBack
                    && !past.reason.is_from_fellow()
                    && past.group.iter().any(|it| it.find(&follower).is_some())
            })
    }

    /// How a fellow names this record's release.
    pub fn as_fellow(&self, number: u64, revision: &Revision) -> Fellow {
        Fellow {
            name: self.name.clone(),
            uid: self.uid.clone(),
            number,
            revision: revision.clone(),
            ..Fellow::default()
        }
    }
}

impl Status {
    /// Whether this revision has been rolled back, and only ever because of a fellow.
    pub fn was_rolled_back_for_fellow(&self, revision: &Revision) -> bool {
        let history = self.history.iter();
        let mut rollbacks = history
            .filter(|past| past.revision == *revision && past.outcome == Outcome::RolledBack)
            .peekable();
        rollbacks.peek().is_some() && rollbacks.all(|past| past.reason.is_from_fellow())
    }
}
