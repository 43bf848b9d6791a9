//! The current binary takes over what a released one left, and carries it on in both directions.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Mutex,
};

use ::sandbox::{App, Cluster, Mock, Namespace, PaperGateway, wait_for};
use serde_json::{Value, json};

use super::{
    Program, Release, documents,
    fixture::{self, Fixture, NAMESPACE, WEBHOOK},
    items, run_all,
    scenario::{Moment, REPLICAS, Setup, Store, name},
    text,
};
use crate::support::*;

tests![
    releases_left_in_a_config_map_are_carried_on,
    releases_left_in_a_resource_are_carried_on,
];

/// Any of these means that the binary took what it found for somebody's interference.
const MISREADINGS: [&str; 14] = [
    "Held",
    "PlanEdited",
    "EditFrozen",
    "InvalidSpec",
    "Scaled",
    "Superseded",
    "TemplateReverted",
    "WorkloadReplaced",
    "HoldLifted",
    "Bypassed",
    "CanaryLost",
    "RouteReset",
    "ServiceReset",
    "NameTaken",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Forward,
    Back,
}

#[derive(Clone, Copy)]
struct Case {
    setup: Setup,
    store: Store,
    moment: Moment,
    direction: Direction,
}

fn releases_left_in_a_config_map_are_carried_on() {
    for release in Release::all() {
        carry_all_on(&release, &Cluster::start().unwrap(), Store::ConfigMap);
    }
}

fn releases_left_in_a_resource_are_carried_on() {
    for release in Release::all() {
        let cluster = release.cluster_with_crd();
        carry_all_on(&release, &cluster, Store::Resource);
        if !release.read("crd.yaml").contains("rollbackWindow") {
            assert_a_dropped_field_is_reported(&cluster);
        }
    }
}

fn assert_a_dropped_field_is_reported(cluster: &Cluster) {
    let ns = cluster.namespace("dropped");
    let mut plan = json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": []});
    ns.store(&plan).ok();
    plan["rollbackWindow"] = json!({"revisions": 1});
    ns.store(&plan)
        .exits(1)
        .says("stored without spec.rollbackWindow");
    plan["rollbackWindow"].take();
    plan["checks"] = json!([{"name": "once", "count": 1, "webhook": {"url": "http://hook"}}]);
    ns.store(&plan)
        .exits(1)
        .says("stored without spec.checks[0].count");
    plan["checks"] = json!([{"use": "golden"}]);
    ns.store(&plan).exits(1).says("the CRD is older");
}

fn carry_all_on(release: &Release, cluster: &Cluster, store: Store) {
    let mut cases = Vec::new();
    for moment in Moment::ALL {
        for setup in Setup::ALL {
            for direction in [Direction::Forward, Direction::Back] {
                let name = format!("{} {setup:?} {moment:?} {direction:?}", release.version());
                let case = Case {
                    setup,
                    store,
                    moment,
                    direction,
                };
                cases.push((name, case));
            }
        }
    }
    if let Ok(wanted) = std::env::var("COMPAT_CASE") {
        cases.retain(|(name, _)| name.contains(&wanted));
        assert!(!cases.is_empty(), "no case has {wanted:?} in its name");
    }
    // Deleting a namespace costs the API server hundreds of requests, so these stay to the end,
    // when their cluster goes too.
    let finished = Mutex::new(Vec::new());
    run_all(cases, |name, case| {
        let ns = cluster.namespace(name);
        case.run(release, &ns);
        finished.lock().unwrap().push(ns);
    });
}

/// Leaves out what a driver adds at rest if the release that stored the record did not.
fn without_notes_on_stable(mut object: Value) -> Value {
    let remove = |object: &mut Value, at: &str, key: &str| {
        if let Some(Value::Object(map)) = object.pointer_mut(at) {
            map.remove(key);
        }
    };
    if let Some(status) = object["data"]["status"].as_str() {
        object["data"]["status"] = serde_json::from_str(status).unwrap();
    }
    // Whoever saves those puts the status in its own words. The reasons have to stay.
    for index in 0..3 {
        remove(
            &mut object,
            &format!("/status/conditions/{index}"),
            "message",
        );
    }
    for key in ["stableSet", "stableTargets", "reported", "message"] {
        remove(&mut object, "/status", key);
        remove(&mut object, "/data/status", key);
    }
    let saved = "kubectl-rollouts.io/stable-template";
    remove(&mut object, "/metadata/annotations", saved);
    if object["metadata"]["annotations"] == json!({}) {
        remove(&mut object, "/metadata", "annotations");
    }
    if let Some(Value::Array(entries)) = object.pointer_mut("/metadata/managedFields") {
        entries.retain(|entry| entry["manager"] != "rollouts");
    }
    object
}

impl Case {
    fn run(self, release: &Release, ns: &Namespace) {
        let mock = Mock::start();
        let file = release.read(&self.setup.file(self.store));
        let file = file
            .replace(WEBHOOK, &mock.url("/smoke"))
            .replace(NAMESPACE, ns.name());
        let fixture = Fixture::parse(&file, self.moment);
        let admin = Program::new(Path::new(BINARY), ns);
        let program = admin.with_kubeconfig(&user_with_role(release, ns));
        fixture.load(ns, self.store);
        // A real gateway for each case would cost more than all the rest.
        let gateway = (self.setup != Setup::BlueGreen).then(|| PaperGateway::start(ns));

        assert_shown_alike(&program, &fixture);
        self.drive(&program);
        drop(gateway);

        let (version, outcomes) = self.expected();
        self.assert_runs(ns, &fixture, version);
        self.assert_recorded(ns, &fixture, outcomes);
        assert_no_scaffolding(ns);
        let restored = fixture::authored_objects(ns, self.setup.kind());
        assert_eq!(restored["route"], fixture.original["route"]);
        // Between releases, the Service stays with the primary.
        if self.setup != Setup::Primary {
            assert_eq!(restored["service"], fixture.original["service"]);
        }

        program.run("delete web").ok();
        self.assert_given_back(&admin, &fixture, version);
    }

    fn drive(self, program: &Program) {
        let ns = program.ns;
        if self.moment == Moment::AtRest {
            let read = || {
                fixture::read(ns, self.store)
                    .into_iter()
                    .map(without_notes_on_stable)
            };
            let before: Vec<Value> = read().collect();
            program.run("wait web").ok();
            assert_eq!(read().collect::<Vec<_>>(), before, "nothing else was due");
        }
        match (self.moment, self.direction) {
            (Moment::AtRest, Direction::Forward) => {
                self.setup.set_image(ns, "v3");
                program.run("promote web --full").ok();
            }
            (Moment::AtRest, Direction::Back) => {
                program.run("undo web").ok();
            }
            (Moment::AtGate, Direction::Forward) => {
                program.run("promote web").ok();
            }
            // A rollback cannot be turned round. It has to end, and a retry is a new release.
            (Moment::RollingBack, Direction::Forward) => {
                program.run("promote web").exits(3).says("was rolled back");
                program.run("retry web").ok();
                program.run("promote web --full").ok();
            }
            (Moment::Committed | Moment::HandedOver, Direction::Forward) => {
                program.run("wait web").ok();
            }
            (_, Direction::Back) => {
                program.run("rollback web").ok();
            }
        }
    }

    /// The version that runs in the end, and what the history gains.
    fn expected(self) -> (&'static str, &'static [&'static str]) {
        // Once the old pods are gone, a rollback releases their revision again. A primary goes
        // back to its earlier template within the same release.
        let must_release_again = match self.moment {
            Moment::Committed => self.setup == Setup::InPlaceStatefulSet,
            Moment::HandedOver => self.setup != Setup::Primary,
            _ => false,
        };
        match (self.moment, self.direction) {
            (Moment::RollingBack, Direction::Forward) => ("v3", &["v3 RolledBack", "v3 Completed"]),
            (_, Direction::Forward) => ("v3", &["v3 Completed"]),
            (Moment::AtRest, Direction::Back) => ("v1", &["v1 Completed"]),
            _ if must_release_again => ("v2", &["v3 RolledBack", "v2 Completed"]),
            _ => ("v2", &["v3 RolledBack"]),
        }
    }

    fn assert_runs(self, ns: &Namespace, fixture: &Fixture, version: &str) {
        let image = format!("app:{version}");
        let workload = ns.get(self.setup.kind(), "web");
        assert_eq!(
            workload["spec"]["template"]["spec"]["containers"][0]["image"],
            image
        );
        let pods = await_serving(ns, version);

        // A pod that ran the right version has no reason to go, unless a second release followed,
        // or it was the canary of a primary.
        let (_, outcomes) = self.expected();
        if outcomes.len() == 1 && self.setup != Setup::Primary {
            let loaded = fixture.of_kind("Pod");
            for pod in loaded.filter(|pod| pod["spec"]["containers"][0]["image"] == image) {
                assert!(pods.contains(name(pod)), "{} was replaced", name(pod));
            }
        }
    }

    fn assert_recorded(self, ns: &Namespace, fixture: &Fixture, outcomes: &[&str]) {
        let before = fixture.record();
        let objects = fixture::read(ns, self.store);
        let after = Fixture {
            objects,
            ..Fixture::default()
        }
        .record();
        assert_eq!(after["release"], Value::Null);

        let old = items(&before["history"]);
        let (kept, added) = items(&after["history"]).split_at(old.len());
        assert_eq!(kept, old);
        let summary = |past: &Value| {
            let version = text(&past["images"]).trim_start_matches("app:");
            format!("{version} {}", text(&past["outcome"]))
        };
        assert_eq!(added.iter().map(summary).collect::<Vec<_>>(), outcomes);
        if before["release"].is_object() {
            for field in ["number", "revision", "from", "started"] {
                assert_eq!(added[0][field], before["release"][field], "{field}");
            }
        }

        let last_old = items(&before["events"]).last().unwrap()["serial"].as_u64();
        for event in items(&after["events"]) {
            let is_new = event["serial"].as_u64() > last_old;
            assert!(
                !(is_new && MISREADINGS.contains(&text(&event["reason"]))),
                "{event}"
            );
        }
    }

    fn assert_given_back(self, admin: &Program, fixture: &Fixture, version: &str) {
        let ns = admin.ns;
        assert_eq!(
            fixture::authored_objects(ns, self.setup.kind()),
            fixture.original
        );
        await_serving(ns, version);
        assert_eq!(admin.run("doctor -o json").ok().json()["items"], json!([]));

        // The user's next apply meets no conflict.
        for manifest in self.setup.manifests(version) {
            let path = ns.path(text(&manifest["kind"]), name(&manifest));
            let body = ("application/apply-patch+yaml", &manifest);
            ns.request("PATCH", &format!("{path}?fieldManager=sandbox"), Some(body))
                .unwrap();
        }
    }
}

/// The kubeconfig of a user who has only the Role that the release printed.
fn user_with_role(release: &Release, ns: &Namespace) -> PathBuf {
    let mut role = documents(&release.read("role.yaml")).remove(0);
    role["metadata"]["namespace"] = json!(ns.name());
    ns.create(&role);
    ns.grant("alice", "Role", name(&role));
    ns.kubeconfig_for("alice")
}

/// The current binary reads from the loaded objects what the released one read from the real ones.
fn assert_shown_alike(program: &Program, fixture: &Fixture) {
    let status = program.status();
    let pointers = fixture.shown.as_object().unwrap().keys();
    let shown: Value = pointers
        .map(|it| (it, status.pointer(it).cloned()))
        .collect();
    assert_eq!(shown, fixture.shown, "{}", status["message"]);
}

/// Waits until the Service leads to a full set of pods of this version, and no other pod runs.
/// Returns their names.
fn await_serving(ns: &Namespace, version: &str) -> BTreeSet<String> {
    let app = App::existing(ns, "web");
    wait_for(&format!("only {version} to run and serve"), || {
        let all = app.pods().len();
        let wanted = app.pods_of(&format!("app:{version}"));
        let slices = ns.list("EndpointSlice", "kubernetes.io/service-name=web");
        let endpoints = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        let serving: BTreeSet<String> = endpoints
            .filter(|endpoint| endpoint["conditions"]["ready"] == true)
            .map(|endpoint| text(&endpoint["targetRef"]["name"]).to_owned())
            .collect();
        if all == REPLICAS as usize && wanted.len() == all && serving == wanted {
            Ok(wanted)
        } else {
            Err(format!(
                "{all} pods; {wanted:?} have it, and {serving:?} serve"
            ))
        }
    })
}
