//! What happens in one run. Things happen at *points*: the drivers' writes, counted from 0.

use std::time::Duration;

use crate::{
    clock::{ms, secs},
    cluster::store::Backend,
    model::{Kind, Query, Write},
};
pub use crate::{
    flaws::Flaw,
    group::{Drivers, Group, Member},
    world::{Lags, routers::Router},
};

/// The Rollout's `settle`. Every lag of the network is shorter.
pub const SETTLE: Duration = secs(3);
/// The Rollout's `progressDeadline`.
pub const DEADLINE: Duration = secs(90);
/// Longer than the promises let a release go without a verdict, or past its deadline.
pub const FOR_GOOD: Duration = secs(240);
/// How long pods that crash stay down.
pub const DOWNTIME: Duration = secs(40);

#[derive(Clone, Debug)]
pub struct Schedule {
    /// Seeds the latency of each request.
    pub seed: u64,
    pub setting: Setting,
    pub events: Vec<(usize, Event)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Of the Rollout, and of its workload, Service and route.
    pub name: &'static str,
    pub mover: Mover,
    pub replicas: u32,
    pub traffic: Traffic,
    pub router: Router,
    /// A second Service leads to the pods, and the Rollout lists it.
    pub other_service: bool,
    /// An autoscaler and a disruption budget count the pods. Neither acts.
    pub neighbours: bool,
    /// How many steps the plan has, up to 3.
    pub steps: usize,
    /// The first step picks requests out, by a match or for a mirror.
    pub selects: bool,
    /// The second step has a timed pause in place of a manual one.
    pub timed: bool,
    /// The new revision never gets ready.
    pub broken: bool,
    /// The upgrade of its group leaves it as it is.
    pub unchanged: bool,
    /// Pods stop serving as soon as they are told to stop, whatever the style.
    pub exits_at_once: bool,
    /// A second driver stands by from the start, on a clock that is far off.
    pub standby: bool,
    /// The Rollout has `hold: OnChange`, and the cluster has the policy for it.
    pub on_change: bool,
    /// The Rollout has `podLabels` for both sides.
    pub pod_labels: bool,
    pub metrics: Metrics,
    pub storage: Storage,
    pub lags: Lags,
    /// How much longer each request to the API server takes.
    pub latency: Duration,
    pub flaw: Option<Flaw>,
    /// Several Rollouts run. Their points are counted together, from the upgrade that changes them.
    pub group: Option<Group>,
}

/// Where the record is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    ConfigMap,
    Resource,
    /// A resource whose drivers keep a finalizer on it, as the controller does. The user deletes it
    /// with kubectl.
    GuardedResource,
}

/// What the Rollout's query gives. With one, it also has a webhook for each other `when`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metrics {
    Unchecked,
    Good,
    Bad,
    /// No data and then errors, each for longer than the deadline, and good after that.
    Late,
    /// Good, and listed after nine other queries that are measured every second.
    Crowded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mover {
    Canary,
    BlueGreen,
    /// InPlace for a Deployment.
    Steering,
    StatefulSet,
    DaemonSet,
    Primary,
    PrimaryDaemonSet,
}

impl Mover {
    pub const ALL: [Self; 7] = [
        Self::Canary,
        Self::BlueGreen,
        Self::Steering,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Primary,
        Self::PrimaryDaemonSet,
    ];

    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::StatefulSet => Kind::STATEFUL_SET,
            Self::DaemonSet | Self::PrimaryDaemonSet => Kind::DAEMON_SET,
            _ => Kind::DEPLOYMENT,
        }
    }

    pub fn is_in_place(self) -> bool {
        matches!(self, Self::Steering | Self::StatefulSet | Self::DaemonSet)
    }

    pub fn has_primary(self) -> bool {
        matches!(self, Self::Primary | Self::PrimaryDaemonSet)
    }

    /// Every step has all the new pods.
    pub fn is_full_size(self) -> bool {
        matches!(self, Self::BlueGreen | Self::PrimaryDaemonSet)
    }

    /// With no surge, a lone pod cannot be replaced without an outage.
    pub fn least_replicas(self) -> u32 {
        if self.kind() == Kind::DEPLOYMENT {
            1
        } else {
            2
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    Marker,
    IsolationLabel,
    NoRouter,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Fault(Fault),
    /// In a group, it is done to the member that writes.
    Deed(Deed),
    /// It is done to the member of this name.
    DeedOn(&'static str, Deed),
}

/// What happens to the write at this point, or to its driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    CrashBefore,
    CrashAfter,
    /// The driver gives up its Lease after this turn, and another starts at once.
    Quit,
    /// The driver dies, and its write lands this much later.
    CrashInFlight(Duration),
    /// The call times out, and the write lands this much later all the same.
    Delay(Duration),
    LoseReply,
    Throttle,
    Conflict,
    /// The driver sleeps between deciding and writing.
    Freeze(Duration),
    /// The driver sleeps once it has next read the record.
    FreezeAfterRead(Duration),
    /// Its watch of one of [`WATCHED`] delivers nothing for a while.
    Stale(usize, Duration),
    /// For a while, no process of ours reaches the API server. The cluster itself goes on.
    Outage(Duration),
    /// For a while, every write of ours gets a server error, and reads work.
    WritesFail(Duration),
    /// For a while, admission answers 403 or 422 to every write of ours to this write's kind.
    Refuse(Duration),
    /// The same for Leases.
    RefuseLeases(Duration),
    /// For a while, every write of ours to this write's kind gets a server error.
    KindFails(Duration),
    /// The same, and the error names an admission webhook.
    WebhookDown(Duration),
}

pub const WATCHED: [Kind; 9] = [
    Kind::CONFIG_MAP,
    Kind::DEPLOYMENT,
    Kind::REPLICA_SET,
    Kind::POD,
    Kind::SERVICE,
    Kind::ENDPOINT_SLICE,
    Kind::HTTP_ROUTE,
    Kind::DESTINATION_RULE,
    Kind::LEASE,
];

/// What a person or another tool does at this point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deed {
    Rollback,
    /// `rollback --no-wait`
    RollbackAndLeave,
    ThirdRevision,
    Revert,
    Scale(u32),
    ScaleToZeroAndBack,
    /// To fewer and smaller steps, or to more and larger ones.
    EditPlan {
        grow: bool,
    },
    Delete,
    DisableForAWhile,
    PauseForAWhile,
    /// `set-weight`, and `continue` a while after the release has got there.
    SetWeight(u8),
    /// The same with `step-back`.
    StepBack,
    /// The namespace is frozen for longer than the deadline.
    FreezeNamespace,
    LiftHold,
    ResetRoute,
    ResetService,
    DeleteCanarySet,
    DeleteCanaryService,
    KillCanaryPods,
    RecreateWorkload,
    /// An approval of the last gate arrives once more.
    RepeatApproval,
    /// The ConfigMap that the pods of the Primary style read.
    ChangeConfig,
    /// A step of 5% goes before the others.
    InsertStep,
    /// The release is paused for long, and its steps are edited meanwhile.
    PauseAndEdit,
    /// The query gives a bad value for long.
    SpoilMetric,
    /// The new pods run out of memory once, and are ready again at once.
    OomKill,
    /// For long, an autoscaler adds a pod and takes it away again.
    KeepScaling,
    /// For long, a tool changes another field of the route more often than it can settle.
    KeepRewritingRoute,
    /// A person patches the canary's weight down to this percentage.
    LowerWeight(u64),
    /// Once a release is complete, every check's server goes down and a person runs `undo`.
    Undo {
        paused: bool,
    },
    /// These pods are not ready for a while, nor are any that take their place.
    Crash(Victims),
    /// The same for all pods, once the release is complete.
    CrashAtRest,
    /// For a while the template has another name for the port that the Service leads to.
    RenamePort,
    /// One apply changes the template, and the Service so that it leads only to such pods. The user
    /// then approves the release in spite of the outage, or goes back.
    Retarget {
        by: Selection,
        goes_back: bool,
    },
    /// A DaemonSet gets a `nodeSelector` that fits no node, and the user rolls that back.
    MistypeNodeSelector,
    /// The stable ReplicaSet is deleted, or the primary: now, or once the release is complete.
    DeleteStable {
        at_rest: bool,
    },
    /// From now on a field is added to the template of each Deployment and ReplicaSet. A webhook
    /// does that at their next write, and a new default at once.
    MutateTemplates {
        at_once: bool,
    },
    /// `rollback` asks each member of the group, as the command does.
    RollbackGroup,
    /// For longer than the deadline, nobody can make sense of a member's record.
    DamageRecord,
    /// For as long, the records of a group cannot be listed.
    FailLists,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victims {
    All,
    /// Those of the first revision.
    Old,
}

/// What decides which pods a Service leads to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    Label,
    Port,
}

impl Deed {
    pub const ALL: [Self; 21] = [
        Self::Rollback,
        Self::RollbackAndLeave,
        Self::ThirdRevision,
        Self::Revert,
        Self::Scale(1),
        Self::Scale(4),
        Self::ScaleToZeroAndBack,
        Self::EditPlan { grow: false },
        Self::EditPlan { grow: true },
        Self::Delete,
        Self::DisableForAWhile,
        Self::PauseForAWhile,
        Self::LiftHold,
        Self::ResetRoute,
        Self::ResetService,
        Self::DeleteCanarySet,
        Self::DeleteCanaryService,
        Self::KillCanaryPods,
        Self::RecreateWorkload,
        Self::RepeatApproval,
        Self::ChangeConfig,
    ];

    /// Those that mean something in this setting.
    pub fn all(setting: &Setting) -> Vec<Self> {
        let all = Self::ALL.into_iter();
        all.filter(|deed| deed.applies(setting)).collect()
    }

    pub fn applies(self, setting: &Setting) -> bool {
        let is_routed = setting.traffic != Traffic::NoRouter;
        match self {
            Self::SpoilMetric => setting.metrics != Metrics::Unchecked,
            // Of a custom route, only its field manager could tell this from a tool's reset.
            Self::LowerWeight(0) => is_routed && setting.router != Router::Custom,
            Self::LowerWeight(_) | Self::KeepRewritingRoute | Self::ResetRoute => is_routed,
            Self::ChangeConfig => setting.mover.has_primary(),
            Self::DeleteCanarySet | Self::MutateTemplates { .. } => {
                setting.mover.kind() == Kind::DEPLOYMENT && !setting.mover.has_primary()
            }
            Self::DeleteStable { .. } => {
                setting.mover.kind() == Kind::DEPLOYMENT || setting.mover.has_primary()
            }
            Self::MistypeNodeSelector => setting.mover == Mover::DaemonSet,
            Self::ResetService
            | Self::DeleteCanaryService
            | Self::RenamePort
            | Self::Retarget { .. } => is_routed || setting.is_a_switch(),
            _ => true,
        }
    }
}

impl Event {
    /// Those that make a run several times as long, and so are tried less often.
    pub fn lasting(setting: &Setting) -> Vec<Self> {
        let deeds = [
            Deed::InsertStep,
            Deed::PauseAndEdit,
            Deed::KeepScaling,
            Deed::KeepRewritingRoute,
            Deed::LowerWeight(5),
            Deed::LowerWeight(0),
            Deed::Undo { paused: false },
            Deed::Undo { paused: true },
        ];
        let deeds = deeds.into_iter().filter(|deed| deed.applies(setting));
        let faults = [Fault::KindFails(FOR_GOOD), Fault::WebhookDown(FOR_GOOD)];
        deeds
            .map(Self::Deed)
            .chain(faults.map(Self::Fault))
            .collect()
    }
}

impl Fault {
    /// One of each, with a `span` that outlasts a Lease.
    pub fn all(span: Duration) -> Vec<Self> {
        let plain = [
            Self::CrashBefore,
            Self::CrashAfter,
            Self::Quit,
            Self::LoseReply,
            Self::Throttle,
            Self::Conflict,
        ];
        let timed = [
            Self::CrashInFlight,
            Self::Delay,
            Self::Freeze,
            Self::FreezeAfterRead,
            Self::Outage,
            Self::WritesFail,
            Self::Refuse,
            Self::RefuseLeases,
        ]
        .map(|fault| fault(span));
        plain
            .into_iter()
            .chain(timed)
            .chain((0..WATCHED.len()).map(|kind| Self::Stale(kind, span)))
            .collect()
    }
}

impl Setting {
    /// Endpoints reach the gateway long after weights do.
    pub fn plain(traffic: Traffic) -> Self {
        let lags = Lags {
            controllers: ms(10),
            pod_watch: ms(200),
            service_watch: ms(5),
            routes: ms(100),
            endpoints: ms(2000),
            pod_start: ms(500),
        };
        Self {
            name: "web",
            mover: Mover::Canary,
            replicas: 2,
            traffic,
            router: Router::Http,
            selects: false,
            timed: false,
            broken: false,
            steps: 2,
            unchanged: false,
            exits_at_once: false,
            standby: false,
            on_change: false,
            pod_labels: false,
            metrics: Metrics::Unchecked,
            storage: Storage::ConfigMap,
            lags,
            latency: Duration::ZERO,
            other_service: false,
            neighbours: false,
            flaw: None,
            group: None,
        }
    }

    /// In place, it takes three pods for both steps to leave an old one.
    pub fn of(mover: Mover, traffic: Traffic) -> Self {
        Self {
            mover,
            replicas: if mover.is_in_place() { 3 } else { 2 },
            ..Self::plain(traffic)
        }
    }

    /// [`WATCHED`], for this kind of workload and of route.
    pub(crate) fn watched(&self) -> [Kind; 9] {
        WATCHED.map(|kind| match kind {
            Kind::CONFIG_MAP => self.record_kind(),
            // A primary has no subsets, and has config to watch.
            Kind::DESTINATION_RULE if self.mover.has_primary() => Kind::CONFIG_MAP,
            Kind::DEPLOYMENT => self.mover.kind(),
            Kind::REPLICA_SET if self.mover.kind() != Kind::DEPLOYMENT => Kind::CONTROLLER_REVISION,
            Kind::HTTP_ROUTE => self.router.kind(),
            other => other,
        })
    }

    pub(crate) fn canary_name(&self) -> String {
        format!("{}-canary", self.name)
    }

    pub(crate) fn primary_name(&self) -> String {
        format!("{}-primary", self.name)
    }

    /// The name of the record, where that is a ConfigMap.
    pub(crate) fn config_map_name(&self) -> String {
        format!("{}.rollout", self.name)
    }

    pub(crate) fn backend(&self) -> Backend {
        match self.storage {
            Storage::ConfigMap => Backend::ConfigMap,
            Storage::Resource | Storage::GuardedResource => Backend::Resource,
        }
    }

    pub(crate) fn record_query(&self) -> Query {
        self.backend().query(self.name)
    }

    pub(crate) fn record_kind(&self) -> Kind {
        match self.storage {
            Storage::ConfigMap => Kind::CONFIG_MAP,
            Storage::Resource | Storage::GuardedResource => Kind::ROLLOUT,
        }
    }

    pub(crate) fn is_record(&self, write: &Write) -> bool {
        self.holds_record(write.kind, &write.name)
    }

    pub(crate) fn holds_record(&self, kind: Kind, name: &str) -> bool {
        kind == self.record_kind() && Query::named(kind, name) == self.record_query()
    }

    /// Whether pods serve on for `settle` after SIGTERM. Where a release removes pods that a Service
    /// selects, P1 needs that if a write is late, or a pod gets ready just as it is scaled away.
    /// Elsewhere pods stop serving at once, until somebody else stops such pods.
    pub(crate) fn needs_draining(&self) -> bool {
        let removes_selected_pods = self.mover.is_in_place()
            || self.mover.has_primary()
            || self.traffic != Traffic::Marker
            || self.router == Router::Subsets;
        removes_selected_pods && !self.exits_at_once
    }

    /// With no router, the Service's selector moves the traffic.
    pub fn is_a_switch(&self) -> bool {
        self.traffic == Traffic::NoRouter
            && (self.mover == Mover::BlueGreen || self.mover.has_primary())
    }
}

impl Schedule {
    pub fn new(seed: u64, setting: Setting, events: Vec<(usize, Event)>) -> Self {
        Self {
            seed,
            setting,
            events,
        }
    }

    pub fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Each watch is either prompt or slow, as the races are between the two.
        let mut lag = |slow: u64| {
            ms(if rng.bool() {
                rng.u64(1..20)
            } else {
                rng.u64(1..slow)
            })
        };
        let lags = Lags {
            controllers: lag(100),
            pod_watch: lag(400),
            service_watch: lag(400),
            routes: lag(2400),
            endpoints: lag(2400),
            pod_start: lag(4000),
        };
        let traffic = [
            Traffic::Marker,
            Traffic::Marker,
            Traffic::Marker,
            Traffic::IsolationLabel,
            Traffic::NoRouter,
        ][rng.usize(..5)];
        let mover = Mover::ALL[rng.usize(..Mover::ALL.len() + 1).saturating_sub(1)];
        let side_by_side = matches!(mover, Mover::Canary | Mover::BlueGreen);
        let router = Router::ALL[rng.usize(..Router::ALL.len() + 2).saturating_sub(2)];
        let by_subsets = side_by_side && traffic == Traffic::Marker;
        let setting = Setting {
            name: "web",
            mover,
            router: if router == Router::Subsets && !by_subsets {
                Router::Istio
            } else {
                router
            },
            selects: rng.u8(..3) == 0 && !mover.is_in_place(),
            replicas: rng.u32(mover.least_replicas()..=3 + u32::from(mover.is_in_place())),
            traffic: if traffic == Traffic::IsolationLabel && !side_by_side {
                Traffic::NoRouter
            } else {
                traffic
            },
            timed: rng.u8(..3) == 0,
            broken: rng.u8(..16) == 0,
            steps: 2,
            unchanged: false,
            exits_at_once: false,
            standby: rng.u8(..4) == 0,
            on_change: false,
            pod_labels: false,
            metrics: match rng.u8(..20) {
                0 | 1 => Metrics::Good,
                2 => Metrics::Bad,
                3 => Metrics::Late,
                _ => Metrics::Unchecked,
            },
            storage: match rng.u8(..6) {
                0 => Storage::Resource,
                1 => Storage::GuardedResource,
                _ => Storage::ConfigMap,
            },
            lags,
            latency: Duration::ZERO,
            other_service: false,
            neighbours: false,
            flaw: None,
            group: None,
        };
        // Events come in clusters, since a fault matters most when something happens during it.
        let (mut point, deeds) = (rng.usize(..60), Deed::all(&setting));
        let events = (0..rng.usize(1..=5)).map(|_| {
            point += if rng.bool() {
                rng.usize(..3)
            } else {
                rng.usize(..20)
            };
            // A few outlast the progress deadline.
            let longest = if rng.u8(..10) == 0 { 150_000 } else { 40_000 };
            let faults = Fault::all(ms(rng.u64(100..longest)));
            let event = match rng.u8(..10) {
                0 => Event::Deed(Deed::Rollback),
                1..5 => Event::Deed(deeds[rng.usize(..deeds.len())]),
                5 => Event::Fault(faults[rng.usize(..faults.len())]),
                _ => Event::Fault(faults[rng.usize(..faults.len() - WATCHED.len())]),
            };
            (point, event)
        });
        let mut schedule = Self::new(seed, setting, events.collect());
        if rng.u8(..4) == 0 {
            schedule.add_lasting_event(&mut rng);
        }
        schedule
    }

    /// Often the new pods go bad while it lasts.
    fn add_lasting_event(&mut self, rng: &mut fastrand::Rng) {
        let (point, events) = (rng.usize(10..60), Event::lasting(&self.setting));
        self.events.push((point, events[rng.usize(..events.len())]));
        let failure = match rng.u8(..4) {
            0 => Deed::SpoilMetric,
            1 => Deed::OomKill,
            _ => return,
        };
        if !failure.applies(&self.setting) {
            self.setting.metrics = Metrics::Good;
        }
        self.events
            .push((point + rng.usize(..5), Event::Deed(failure)));
    }
}
