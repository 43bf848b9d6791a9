//! Every case in which a promise may be broken. `docs/safety.md` says the same in prose.
//!
//! An excuse starts when its [`Cause`] happens, covers only the [`Breach`]es that [`Cause::terms`]
//! lists, and ends with its [`Term`]. `causes.rs` says when each cause happens.

use std::time::Duration;

use crate::{
    clock::secs,
    schedule::{DOWNTIME, FOR_GOOD, SETTLE},
};

/// Time for a driver to see something and write, and for the network to catch up with that.
const REACTION: Duration = SETTLE.saturating_add(secs(1));

#[derive(Clone, Debug, PartialEq)]
pub enum Breach {
    /// P1: requests go to the pod with this UID, which has stopped.
    DeadEndpoint(String),
    /// P1: requests go to the canary Service or subset, which has no endpoints.
    EmptyCanary,
    /// P1: requests go to the user's Service or its stable subset, which has no endpoints.
    EmptyService,
    /// P1: a route names a subset that the gateway does not know.
    UnknownSubset,
    /// P2: more new pods start than the step allows.
    ExtraPods,
    /// P2 and P6: Kubernetes rolls the workload's template out, past every gate.
    Bypass,
    /// P2: a lost pod comes back with this image, whose release is over.
    Revived(String),
    /// P3: the ready pods fall to one fewer than the workload's strategy allows.
    OnePodShort,
    /// P3: the ready pods fall to any number.
    PodsShort,
    /// P5: the object with this title stays, or keeps a label, once the record is gone.
    Leftover(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The pod with this UID died without draining.
    PodKilled(String),
    /// New pods were killed, or their ReplicaSet was deleted.
    NewPodsLost,
    /// The same, while the user's Service led to them or was about to.
    ServingPodsLost,
    /// The pods of some images stopped being ready, for [`DOWNTIME`].
    PodsCrashed,
    /// The user changed the Service's selector or target port to one that running pods lack.
    ServiceRetargeted,
    /// The stable ReplicaSet or the primary was deleted. Kubernetes may scale another ReplicaSet up.
    StableDeleted,
    CanaryServiceDeleted,
    /// A tool reset the DestinationRule.
    SubsetsDeleted,
    /// The workload was scaled to zero, or deleted and made again.
    AllPodsLost,
    /// A workload without a primary came back from zero replicas.
    ScaledFromZero,
    /// A workload that is released in place was scaled.
    ScaledInPlace,
    /// Somebody lifted the hold of a workload without a primary.
    HoldLifted,
    /// Somebody lifted the hold of a primary's canary, mid-release.
    CanaryHoldLifted,
    /// Kubernetes may stop the last pod that the narrowed Service selects, in place: it was scaled,
    /// or its hold was lifted.
    MarkedPodsAtRisk,
    /// A DaemonSet lost a pod, or got a new template mid-release. Its next pod is made from the
    /// live template.
    TemplateExposed,
    /// A StatefulSet got a new template while its partition was low. Kubernetes replaces every pod
    /// from there up, which are the canary's.
    AppliedWhileLowered,
    /// A newer template superseded a release of this image that had replaced every pod of a
    /// StatefulSet. Its controller now makes lost pods from that image.
    SupersededWhenFull(String),
    /// The driver was held up while it labels pods one by one, so a new pod is in neither Service.
    PodsUnlabelled,
    /// A steered Deployment went back past the point where both ReplicaSets are of a size.
    SteeredOverTie,
    /// A create or a pod's label, which no fence stops, landed late during a delete or after it.
    LateWrite(String),
}

/// How long an excuse lasts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Term {
    /// This long, whatever happens.
    Fixed(Duration),
    /// Until a driver has been able to write for [`REACTION`].
    UntilMended,
    /// The same, and some pod has been ready for as long.
    UntilServing,
    /// The same, and every pod of the last scale-up has been ready for as long.
    UntilGrown,
    /// It names one object or image, and nothing that we do can end it.
    ForGood,
}

impl Cause {
    fn terms(&self) -> Vec<(Breach, Term)> {
        use Breach::*;
        use Term::*;
        let at_once = Fixed(secs(1));
        match self {
            Self::PodKilled(uid) => vec![(DeadEndpoint(uid.clone()), Fixed(SETTLE))],
            Self::NewPodsLost => vec![(EmptyCanary, UntilMended), (PodsShort, at_once)],
            Self::ServingPodsLost => vec![(EmptyService, UntilServing)],
            Self::PodsCrashed => vec![
                (EmptyCanary, UntilMended),
                (EmptyService, Fixed(DOWNTIME + REACTION)),
                (PodsShort, at_once),
            ],
            Self::ServiceRetargeted => {
                vec![(EmptyCanary, UntilMended), (EmptyService, Fixed(FOR_GOOD))]
            }
            Self::StableDeleted => vec![
                (EmptyService, UntilMended),
                (ExtraPods, UntilMended),
                (PodsShort, UntilMended),
            ],
            Self::CanaryServiceDeleted => vec![(EmptyCanary, UntilMended)],
            Self::SubsetsDeleted => vec![(UnknownSubset, UntilMended)],
            Self::AllPodsLost => vec![
                (EmptyCanary, UntilMended),
                (EmptyService, UntilServing),
                (PodsShort, at_once),
            ],
            Self::ScaledFromZero => vec![(Bypass, UntilGrown), (ExtraPods, UntilGrown)],
            Self::ScaledInPlace | Self::AppliedWhileLowered => {
                vec![(ExtraPods, UntilMended), (EmptyCanary, UntilMended)]
            }
            Self::HoldLifted => vec![
                (Bypass, UntilMended),
                (ExtraPods, UntilMended),
                (OnePodShort, UntilMended),
            ],
            Self::MarkedPodsAtRisk => vec![(EmptyService, UntilMended)],
            Self::TemplateExposed | Self::CanaryHoldLifted => vec![(ExtraPods, UntilMended)],
            Self::SupersededWhenFull(image) => vec![(Revived(image.clone()), ForGood)],
            Self::PodsUnlabelled => vec![(EmptyService, UntilMended)],
            Self::SteeredOverTie => vec![(OnePodShort, at_once)],
            Self::LateWrite(title) => vec![(Leftover(title.clone()), ForGood)],
        }
    }
}

struct Excuse {
    covers: Breach,
    term: Term,
    /// When its cause happened, or when what its term waits for was last missing.
    since: Duration,
}

/// From when on each thing has held that a [`Term`] may wait for.
pub struct Since {
    pub writable: Duration,
    pub serving: Duration,
    pub grown: Duration,
}

/// Those that are in force.
#[derive(Default)]
pub struct Excuses(Vec<Excuse>);

impl Excuses {
    /// Returns what the cause excuses.
    pub fn grant(&mut self, cause: &Cause, now: Duration) -> Vec<Breach> {
        let terms = cause.terms();
        self.0.extend(terms.iter().map(|(covers, term)| Excuse {
            covers: covers.clone(),
            term: *term,
            since: now,
        }));
        terms.into_iter().map(|(covers, _)| covers).collect()
    }

    pub fn cover(&self, breach: &Breach) -> bool {
        self.0.iter().any(|excuse| excuse.covers == *breach)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Ends those whose time is up, and returns what they covered.
    pub fn expire(&mut self, now: Duration, since: &Since) -> Vec<Breach> {
        let is_over = |excuse: &mut Excuse| {
            let (waits_until, lasts) = match excuse.term {
                Term::Fixed(span) => (excuse.since, span),
                Term::UntilMended => (since.writable, REACTION),
                Term::UntilServing => (since.writable.max(since.serving), REACTION),
                Term::UntilGrown => (since.writable.max(since.grown), REACTION),
                Term::ForGood => return false,
            };
            excuse.since = excuse.since.max(waits_until.min(now));
            now > excuse.since + lasts
        };
        let ended = self.0.extract_if(.., is_over);
        ended.map(|excuse| excuse.covers).collect()
    }
}
