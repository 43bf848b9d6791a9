//! A release as a part of `start --wave`.
//!
//! No cluster knows the others. Each has only what is here, and a context's name is none of it:
//! another machine may call the same cluster something else.

use serde::{Deserialize, Serialize};

use super::{PastRelease, Release, Revision, Span, Status, Time};

/// The wave that a release belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Wave {
    /// The same in every cluster, also after the command was run again to carry on. It is a digest
    /// of what was asked for, a dash, and the number of the attempt.
    pub run: String,
    /// From 1.
    pub number: u32,
    /// How many waves there are.
    pub waves: u32,
    /// How many contexts this wave has.
    pub contexts: u32,
    /// How long the new pods must have had all traffic before the old ones go.
    pub bake: Span,
}

/// What a wave has done to one workload. It is an annotation on the workload, since a Rollout that
/// `start` made is gone after its release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct WaveNote {
    #[serde(flatten)]
    pub wave: Wave,
    pub stage: WaveStage,
    /// When the wave came to this context.
    pub at: Time,
    /// The revision that was stable before.
    pub from: Revision,
    /// The revision that the wave gave it. It equals `from` if the wave changed nothing.
    pub revision: Revision,
    /// No route can keep the old pods from getting requests for as long as they run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shares_traffic: bool,
    /// How long `revision` is known to have had all traffic.
    pub baked: Span,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WaveStage {
    /// The image is set, or the command has run.
    #[default]
    Applied,
    /// Every context of the wave has released and baked.
    Passed,
    /// So has every wave. The same command line is a new release from now on.
    Finished,
}

impl Status {
    /// The wave of the release in flight, or else the one that the next release will get.
    pub fn wave(&self) -> Option<&Wave> {
        self.requests.join.as_ref()?.wave.as_ref()
    }
}

impl Release {
    pub fn wave(&self) -> Option<&Wave> {
        self.group.as_ref()?.wave.as_ref()
    }
}

impl PastRelease {
    pub fn wave(&self) -> Option<&Wave> {
        self.group.as_ref()?.wave.as_ref()
    }
}
