//! One record and one modelled cluster, to be stepped by hand. There is no driver and no lag.
//!
//! The tables in `tests/decisions` use it to say "this record and snapshot give this decision".

use std::{rc::Rc, time::Duration};

use futures_executor::LocalPool;
use serde_json::{Value, json};

use crate::{
    api::{Attribution, Cause, Phase, Reason, Record, Revision, Time},
    clock::Clock,
    engine::{
        self, Decision, Group, Memory, Seen,
        requests::{self, Command},
    },
    model::{Change, Kind, Now, Object, Query, Snapshot, Write, json::*, marks},
    world::{self, Lags, NAMESPACE, World, routers::Router},
};

const MOST_PASSES: usize = 300;

pub struct Example {
    pub record: Record,
    pub memory: Memory,
    /// What the engine is shown of the others.
    pub group: Group,
    /// Reading these kinds fails.
    pub unreadable: Vec<Kind>,
    /// Admission refuses every patch of these kinds.
    pub unpatchable: Vec<Kind>,
    /// Admission refuses every patch that sets or removes this label.
    pub refused_label: Option<&'static str>,
    world: Rc<World>,
    pool: LocalPool,
    now: Duration,
}

impl Example {
    /// A workload, a Service and an HTTPRoute, all named `web`, and a record with this spec that
    /// nobody has driven yet. The workload has 4 pods of `app:v1`.
    pub fn new(spec: Value) -> Self {
        let record = Record::new(NAMESPACE, "web", serde_json::from_value(spec).unwrap());
        let pool = LocalPool::new();
        let world = World::start(Clock::new(&pool), Lags::default(), Router::Http);
        world.tallies.set(true);
        let kind = Kind::of(record.workload());
        world::set_nodes(&mut world.store.borrow_mut(), 4);
        for (kind, manifest) in world::manifests("web", kind, 4, Router::Http) {
            world.store.borrow_mut().create(kind, manifest);
        }
        let mut example = Self {
            record,
            memory: Memory::default(),
            group: Group::default(),
            unreadable: Vec::new(),
            unpatchable: Vec::new(),
            refused_label: None,
            world,
            pool,
            now: Duration::ZERO,
        };
        example.run_cluster();
        example
    }

    /// Lets Kubernetes' controllers do all that they have to. False if that was nothing.
    pub fn run_cluster(&mut self) -> bool {
        let before = self.world.store.borrow().serial();
        self.world.clock.run(&mut self.pool, |_| true);
        self.world.store.borrow().serial() != before
    }

    /// Installs or removes the admission policy behind `hold: OnChange`.
    pub fn set_policy(&mut self, is_installed: bool) {
        self.world.store.borrow_mut().has_policy = is_installed;
    }

    pub fn skip(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    /// Applies a merge patch to the object of this kind that is named `web`.
    pub fn patch(&mut self, kind: Kind, patch: Value) {
        let mut store = self.world.store.borrow_mut();
        store.patch(kind, "web", &patch).unwrap();
    }

    pub fn patch_workload(&mut self, patch: Value) {
        self.patch(Kind::of(self.record.workload()), patch);
    }

    pub fn set_image(&mut self, image: &str) {
        let containers = world::containers(image);
        self.patch_workload(json!({"spec": {"template": {"spec": {"containers": containers}}}}));
    }

    pub fn create(&mut self, kind: Kind, manifest: Value) {
        self.world.store.borrow_mut().create(kind, manifest);
    }

    /// Deletes one pod with this image. It is terminating until the cluster runs.
    pub fn stop_a_pod(&mut self, image: &str) {
        let pods = self.world.store.borrow().list(Kind::POD);
        let pod = pods.iter().find(|pod| world::image(pod) == image).unwrap();
        self.delete(Kind::POD, pod.name());
    }

    /// Applies a merge patch to one pod with this image.
    pub fn patch_a_pod(&mut self, image: &str, patch: Value) {
        let mut store = self.world.store.borrow_mut();
        let pods = store.list(Kind::POD);
        let pod = pods.iter().find(|pod| world::image(pod) == image).unwrap();
        store.patch(Kind::POD, pod.name(), &patch).unwrap();
    }

    /// The image and the labels of each pod.
    pub fn pods(&self) -> Vec<(String, Value)> {
        let describe = |pod: &Object| {
            let labels = pod["metadata"]["labels"].clone();
            (world::image(pod).to_owned(), labels)
        };
        let store = self.world.store.borrow();
        store.all(Kind::POD).map(describe).collect()
    }

    /// The object of this kind that is named `web`, whether or not the engine reads it now.
    pub fn get(&self, kind: Kind) -> Object {
        self.world.store.borrow().get(kind, "web").unwrap()
    }

    pub fn delete(&mut self, kind: Kind, name: &str) {
        self.world.store.borrow_mut().delete(kind, name);
    }

    /// Merges `status` into that of each pod with this image.
    pub fn set_pod_status(&mut self, image: &str, status: Value) {
        let mut store = self.world.store.borrow_mut();
        for pod in store.list(Kind::POD) {
            if world::image(&pod) == image {
                store.patch(Kind::POD, pod.name(), &json!({"status": status}));
            }
        }
    }

    /// Records a command. It is given the revision in flight, or else the one that is held.
    pub fn ask(&mut self, command: impl FnOnce(Revision) -> Command) {
        let seen = self.read();
        let revision = requests::subject(&seen.record, seen.workload());
        let command = command(revision.cloned().unwrap_or_default());
        let act = Attribution {
            by: "user".to_owned(),
            ..Attribution::default()
        };
        requests::grant(&mut self.record, seen.workload(), &command, &act).unwrap();
    }

    pub fn approve(&mut self) {
        let visit = self.record.status.visits;
        self.ask(|revision| Command::Approve { revision, visit });
    }

    pub fn read(&self) -> Seen {
        let store = self.world.store.borrow();
        let is_readable = |query: &Query| !self.unreadable.contains(&query.kind);
        let mut snapshot = Snapshot::default();
        // What one read finds may call for another.
        for _ in 0..2 {
            let (readable, unreadable): (Vec<Query>, Vec<Query>) =
                engine::needs(&self.record, &snapshot)
                    .into_iter()
                    .partition(is_readable);
            snapshot = Snapshot::new(readable.iter().flat_map(|query| store.read(query)));
            snapshot.unreadable = unreadable
                .into_iter()
                .map(|it| (it, "forbidden".into()))
                .collect();
        }
        Seen::new(self.record.clone(), snapshot)
    }

    pub fn now(&self) -> Now {
        Now {
            wall: Time::default() + self.now,
            tick: self.now,
        }
    }

    /// What the engine decides for the record and the cluster as they are. Nothing is carried out.
    pub fn decide(&mut self) -> Decision {
        let (seen, now) = (self.read(), self.now());
        engine::decide(
            &seen.record,
            &seen.snapshot,
            &self.group,
            &mut self.memory,
            now,
        )
    }

    /// Decides, and carries that out. The cluster moves and time passes only when the engine waits.
    /// None once it waits for a person, or for nothing.
    pub fn step(&mut self) -> Option<String> {
        let decision = self.decide();
        let line = self.describe(&decision);
        match decision {
            Decision::Save { status, .. } => self.record.status = *status,
            Decision::Write(writes) => {
                for write in &writes {
                    if self.refuses(write) {
                        let cause = Cause::new(Reason::WriteRefused, "denied");
                        self.memory.setbacks.refused(write, cause, self.now);
                        continue;
                    }
                    self.world.store.borrow_mut().write(write).unwrap();
                    self.memory.landed(write, self.now());
                }
            }
            Decision::Wait { until, .. } => {
                if !self.run_cluster() {
                    self.now = until?;
                }
            }
            Decision::Forget => return None,
        }
        Some(line)
    }

    fn refuses(&self, write: &Write) -> bool {
        let Change::Patch(patch) = &write.change else {
            return false;
        };
        let sets = |key| patch["metadata"]["labels"].get(key).is_some();
        self.unpatchable.contains(&write.kind) || self.refused_label.is_some_and(sets)
    }

    /// Steps until the engine waits for a person, or for nothing. It returns what was decided,
    /// without the saves that only store what the engine is waiting for.
    pub fn run(&mut self) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for _ in 0..MOST_PASSES {
            let before = self.record.status.clone();
            let Some(line) = self.step() else {
                lines.dedup();
                return lines;
            };
            let status = &self.record.status;
            let is_logged = status.last_event() != before.last_event()
                && status
                    .events
                    .last()
                    .is_some_and(|event| event.reason == status.reason);
            if !line.starts_with("save") || is_logged {
                lines.push(line);
            }
        }
        panic!("it never rests: {lines:#?}");
    }

    /// The next decisions, at most this many.
    pub fn run_for(&mut self, passes: usize) -> Vec<String> {
        (0..passes).map_while(|_| self.step()).collect()
    }

    /// Steps, and approves each gate, until the record is as wanted.
    pub fn run_until(&mut self, is_wanted: impl Fn(&Record) -> bool) {
        for _ in 0..MOST_PASSES {
            if is_wanted(&self.record) {
                return;
            }
            if self.step().is_none() && self.record.status.phase == Phase::WaitingForApproval {
                self.approve();
            }
        }
        panic!("it never gets there: {:#?}", self.record.status);
    }

    /// `save <phase> <reason>`, `wait <reason>`, `forget`, or the writes.
    pub fn describe(&self, decision: &Decision) -> String {
        match decision {
            Decision::Save { status, .. } => format!("save {} {}", status.phase, status.reason),
            Decision::Wait { cause, .. } => format!("wait {}", cause.reason),
            Decision::Forget => "forget".to_owned(),
            Decision::Write(writes) => {
                let lines: Vec<String> = writes.iter().map(|it| self.describe_write(it)).collect();
                let groups = lines.chunk_by(PartialEq::eq).map(|same| match same.len() {
                    1 => same[0].clone(),
                    count => format!("{count} x {}", same[0]),
                });
                groups.collect::<Vec<_>>().join("; ")
            }
        }
    }

    /// Pods and ReplicaSets are named by their image's tag.
    fn describe_write(&self, write: &Write) -> String {
        let object = match &write.change {
            Change::Create(object) => Object::new(write.kind, object.clone()),
            _ => self
                .world
                .store
                .borrow()
                .get(write.kind, &write.name)
                .unwrap(),
        };
        let title = match write.kind {
            Kind::POD | Kind::REPLICA_SET => {
                write.kind.title(&world::image(&object).replace("app:", ""))
            }
            _ => write.title(),
        };
        match &write.change {
            Change::Create(_) => format!("create {title}"),
            Change::Delete { .. } => format!("delete {title}"),
            Change::Evict { .. } => format!("evict {title}"),
            Change::Patch(patch) | Change::Status(patch) => {
                format!("patch {title} {}", changes("", patch).join(" "))
            }
        }
    }
}

/// The fields that a patch sets, as `replicas=2`, `+stable` or `-stable`.
fn changes(key: &str, patch: &Value) -> Vec<String> {
    let key = key.strip_prefix(marks::PREFIX).unwrap_or(key);
    let change = match (key, patch) {
        ("annotations", _) if patch.get(marks::STABLE_TEMPLATE).is_some() => {
            return changes(marks::STABLE_TEMPLATE, &patch[marks::STABLE_TEMPLATE]);
        }
        ("uid" | "resourceVersion" | "managedFields" | "annotations", _) => return Vec::new(),
        ("containers", _) => format!("image={}", text(&patch[0]["image"])),
        ("rules", _) => {
            let backends = items(&patch[0]["backendRefs"]).iter();
            return backends
                .map(|it| format!("{}={}", text(&it["name"]), it["weight"]))
                .collect();
        }
        (_, Value::Object(fields)) => {
            return fields
                .iter()
                .flat_map(|(key, value)| changes(key, value))
                .collect();
        }
        (_, Value::Null) => format!("-{key}"),
        (_, Value::Bool(_) | Value::Number(_)) => format!("{key}={patch}"),
        _ => format!("+{key}"),
    };
    vec![change]
}
