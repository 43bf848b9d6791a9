//! What the tests of routers set up and check.

use std::collections::BTreeMap;

use ::sandbox::{App, Fault, Namespace, Traffic, wait_for};
use serde_json::{Value, json};

use crate::support::*;

/// For the app `web`. `routers` are the fields of `traffic` that name them.
pub fn plan(mut routers: Value, steps: Value) -> Value {
    (routers["service"], routers["settle"]) = (json!("web"), json!("1s"));
    json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "traffic": routers, "steps": steps})
}

/// Applies one of `examples/`, with a shorter `settle` to keep the test quick.
#[track_caller]
pub fn store_example(ns: &Namespace, name: &str) {
    let text = std::fs::read_to_string(format!(
        "{}/examples/{name}.yaml",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    ns.write(
        "example.yaml",
        &text.replace("\n  traffic:\n", "\n  traffic:\n    settle: 1s\n"),
    );
    ns.run("apply -f example.yaml").ok();
}

/// A Deployment of `app:VERSION` and its Service, with no route.
#[track_caller]
pub fn unrouted<'a>(ns: &'a Namespace, name: &str, version: &str, replicas: u32) -> App<'a> {
    let [deployment, service, _] = App::manifests(name, &format!("app:{version}"), replicas);
    ns.apply(&deployment);
    ns.apply(&service);
    ns.wait_until("Deployment", name, "its pods", |it| {
        it["status"]["availableReplicas"] == replicas
    });
    App::existing(ns, name)
}

/// An HTTPRoute or a GRPCRoute for the host `NAME.test`.
pub fn route(kind: &str, name: &str, rules: Value) -> Value {
    let spec = json!({"parentRefs": [{"name": "gateway"}], "hostnames": [format!("{name}.test")], "rules": rules});
    json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn backend(name: &str) -> Value {
    json!({"name": name, "port": 80})
}

/// The matches of a step that takes requests with `x-canary: yes`.
pub fn by_header() -> Value {
    json!([{"headers": [{"name": "x-canary", "value": "yes"}]}])
}

pub fn flagged(traffic: &Traffic) -> Traffic {
    traffic.clone().header("x-canary", "yes")
}

/// Waits for the gateway to catch up, then measures. The versions named must be the only ones to answer.
#[track_caller]
pub fn assert_split(traffic: &Traffic, shares: &[(&str, u8)]) {
    let measure = |requests| {
        let report = traffic.sample(requests);
        let near = |(version, share): &(&str, u8)| {
            (report.share(version) - f64::from(*share)).abs() <= 3.0
        };
        let fits = report.failures().is_empty()
            && report.versions().len() == shares.len()
            && shares.iter().all(near);
        if fits {
            Ok(())
        } else {
            Err(report.to_string())
        }
    };
    let requests = if shares.len() == 1 { 20 } else { 200 };
    wait_for(&format!("the split {shares:?}"), || measure(requests));
    assert_eq!(measure(requests), Ok(()), "expected {shares:?}");
}

#[track_caller]
pub fn assert_only(traffic: &Traffic, version: &str) {
    assert_split(traffic, &[(version, 100)]);
}

/// Some fields of each row of `routes` in the status.
#[track_caller]
pub fn rows(ns: &Namespace, fields: &[&str]) -> Value {
    let status = ns.status();
    let row = |row: &Value| {
        fields
            .iter()
            .map(|field| row[field].clone())
            .collect::<Value>()
    };
    status["routes"]
        .as_array()
        .unwrap()
        .iter()
        .map(row)
        .collect()
}

/// `apply` refuses the spec, and has not tried to write. Returns what it said.
#[track_caller]
pub fn refused(ns: &Namespace, spec: &Value) -> Ran {
    let proxy = ns.proxy(|_| Fault::Pass);
    ns.write("refused.json", &rollout("web", spec).to_string());
    let ran = ns
        .run_with(proxy.kubeconfig(), "apply -f refused.json")
        .exits(1);
    let writes = proxy
        .requests()
        .into_iter()
        .filter(|it| it.is_write() && !it.query.contains("dryRun"));
    let paths: Vec<_> = writes
        .map(|it| it.path)
        .filter(|it| !it.contains("/selfsubject"))
        .collect();
    assert_eq!(paths, [] as [String; 0]);
    ran
}

/// Every Service, and every object of some other kinds, as the user wrote it.
pub struct Before {
    kinds: &'static [&'static str],
    objects: BTreeMap<String, Value>,
}

impl Before {
    pub fn of(ns: &Namespace, kinds: &'static [&'static str]) -> Self {
        let mut objects = BTreeMap::new();
        for kind in ["Service"].iter().chain(kinds) {
            for object in ns.list(kind, "") {
                objects.insert(
                    format!("{kind}/{}", object["metadata"]["name"].as_str().unwrap()),
                    authored(&object),
                );
            }
        }
        Self { kinds, objects }
    }

    /// For one object, as in `Ingress/web`.
    #[track_caller]
    pub fn assert_same(&self, ns: &Namespace, object: &str) {
        let (kind, name) = object.split_once('/').unwrap();
        assert_eq!(
            authored(&ns.get(kind, name)),
            self.objects[object],
            "{object}"
        );
    }

    /// The same objects exist, as they were, and no scaffolding is left.
    #[track_caller]
    pub fn assert_restored(&self, ns: &Namespace) {
        assert!(
            Self::of(ns, self.kinds)
                .objects
                .keys()
                .eq(self.objects.keys()),
            "objects came or went"
        );
        self.objects
            .keys()
            .for_each(|object| self.assert_same(ns, object));
        assert_no_scaffolding(ns);
    }
}
