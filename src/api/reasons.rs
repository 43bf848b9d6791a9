//! Phases and reasons: the words for where a Rollout stands, and why.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Outcome, Style};

/// Where a Rollout stands, in one word. Scripts read these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Initial,
    Healthy,
    Pending,
    Progressing,
    WaitingForApproval,
    Paused,
    Promoting,
    RollingBack,
    RolledBack,
    Stalled,
    Disabling,
    Disabled,
    Terminating,
}

/// Why a Rollout waits, or what happened to it. Scripts read these names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Held,
    ChangeHeld,
    Started,
    PodsStarting,
    PodsStopping,
    EndpointsPending,
    Settling,
    RoutePending,
    WeightChanged,
    WaitingForApproval,
    TimedPause,
    Approved,
    StepPassed,
    KeepingStable,
    Baking,
    Committed,
    HandedOver,
    Completed,
    RollbackRequested,
    RolledBack,
    TemplateRestored,
    TemplateReverted,
    Superseded,
    Paused,
    Continued,
    PlanEdited,
    Scaled,
    ScaledToZero,
    Disabled,
    Deleted,
    WorkloadStale,
    Preflight,
    NativeRollout,
    DriverChanged,
    Queued,
    CommandRunning,
    Measuring,
    CheckPassed,
    WaitingForGroup,
    FellowRolledBack,
    WeightRequested,
    WeightHeld,
    Frozen,
    OutsideHours,
    FreezeIgnored,

    RevisionRejected,
    EditFrozen,
    WorkloadMissing,
    WorkloadReplaced,
    WorkloadUnsupported,
    AlreadyManaged,
    StableNotReady,
    HoldLifted,
    Bypassed,
    CanaryLost,
    ServiceMissing,
    ServiceUnsuitable,
    ServiceReset,
    NameTaken,
    RouteMissing,
    RouteUnsuitable,
    RouteRejected,
    RouteReset,
    RouteContested,
    PodsRefused,
    DisruptionBudget,
    ConfigMissing,
    PreflightFailed,
    ConfigNotRestored,
    Unreadable,
    WriteRefused,
    DeadlineExceeded,
    RollbackTooLate,
    InvalidSpec,
    PodsFailing,
    CheckFailing,
    CheckFailed,
    CheckNoData,
    CheckError,
    NotificationFailed,
    WeightLowered,
    NotServing,
    StableRestored,
    PolicyMissing,
    PodLabelSkipped,
    GroupBlocked,
    FellowFailed,

    /// Also stands for any reason that only a later version knows.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Reason {
    /// Whether it tells of a problem. An Event with such a reason has the type Warning.
    pub fn is_warning(self) -> bool {
        use Reason::*;
        match self {
            Held | ChangeHeld | Started | PodsStarting | PodsStopping | EndpointsPending
            | Settling | RoutePending | WeightChanged | WaitingForApproval | TimedPause
            | Approved | StepPassed | KeepingStable | Baking | Committed | HandedOver
            | Completed | RollbackRequested | RolledBack | TemplateRestored | TemplateReverted
            | Superseded | Paused | Continued | PlanEdited | Scaled | ScaledToZero | Disabled
            | Deleted | WorkloadStale | Preflight | NativeRollout | DriverChanged | Queued
            | CommandRunning | Measuring | CheckPassed | WaitingForGroup | FellowRolledBack
            | WeightRequested | WeightHeld | Frozen | OutsideHours | FreezeIgnored | Unknown => {
                false
            }
            RevisionRejected | EditFrozen | WorkloadMissing | WorkloadReplaced
            | WorkloadUnsupported | AlreadyManaged | StableNotReady | HoldLifted | Bypassed
            | CanaryLost | ServiceMissing | ServiceUnsuitable | ServiceReset | NameTaken
            | RouteMissing | RouteUnsuitable | RouteRejected | RouteReset | RouteContested
            | PodsRefused | DisruptionBudget | ConfigMissing | PreflightFailed
            | ConfigNotRestored | Unreadable | WriteRefused | DeadlineExceeded
            | RollbackTooLate | InvalidSpec | PodsFailing | CheckFailing | CheckFailed
            | CheckNoData | CheckError | NotificationFailed | WeightLowered | NotServing
            | StableRestored | PolicyMissing | PodLabelSkipped | GroupBlocked | FellowFailed => {
                true
            }
        }
    }

    /// Whether the release waits for a freeze to end, or for its hours.
    pub fn is_freeze(self) -> bool {
        matches!(self, Self::Frozen | Self::OutsideHours)
    }

    /// Whether a release with this cause went back only because another of its group did.
    pub fn is_from_fellow(self) -> bool {
        matches!(self, Self::FellowFailed | Self::FellowRolledBack)
    }
}

macro_rules! display_as_named {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}"))
            }
        }
    )*};
}

display_as_named!(Phase, Reason, Outcome, Style);
