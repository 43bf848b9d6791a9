//! A whole release, beside a script that makes the same moves and checks and records nothing.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use sandbox::Namespace;
use serde_json::{Value, json};

use crate::report::{Samples, compare};
use crate::rig::{CALM, Rig, in_parallel, manifests, poll_closely};

const PODS: u64 = 10;
const WEIGHTS: [u64; 5] = [10, 20, 40, 60, 80];

pub fn run(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let app = rig.app(PODS as u32);
    let script = Script(&rig.ns);
    rig.ns.apply(&manifests("bare", 0)[1]);
    script.create(0);
    script.grow(0, PODS)?;
    let mut version = 0;
    for (settle, rounds) in [(Duration::from_secs(5), 3), (Duration::ZERO, 10)] {
        rig.hold(
            "web",
            settle,
            &json!(WEIGHTS.map(|it| json!({"weight": it, "pause": "0s"}))),
        );
        let (mut ours, mut bare) = (Samples::default(), Samples::default());
        for _ in 0..rounds {
            version += 1;
            ours.0.push(time(|| {
                app.set_image(&format!("app:v{version}"));
                sandbox::run(&mut rig.plugin("wait web"));
                Ok(())
            })?);
            bare.0.push(time(|| script.release(version, settle))?);
        }
        compare(
            &format!("A five-step release, `settle: {}s`", settle.as_secs()),
            &ours,
            "a script",
            &bare,
        );
    }
    Ok(())
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    sleep(CALM);
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// It releases the app `bare`, which is a ReplicaSet for each version and no Deployment.
struct Script<'a>(&'a Namespace);

impl Script<'_> {
    fn release(&self, new: usize, settle: Duration) -> Result<()> {
        let (ns, old) = (self.0, new - 1);
        let (pods, marker) = (
            self.pods(old),
            json!({"metadata": {"labels": {"stable": "true"}}}),
        );
        ns.patch(
            "ReplicaSet",
            &format!("bare-{old}"),
            &json!({"spec": {"template": marker}}),
        );
        in_parallel(pods.len(), |at| {
            drop(ns.patch(
                "Pod",
                pods[at]["metadata"]["name"].as_str().unwrap_or(""),
                &marker,
            ))
        });
        let [_, mut canary, _] = manifests("bare-canary", 0);
        canary["spec"]["selector"] = json!({"version": new.to_string()});
        ns.create(&canary);
        self.select(json!({"stable": "true"}));
        self.create(new);
        for weight in WEIGHTS.into_iter().chain([100]) {
            self.grow(new, weight * PODS / 100)?;
            if weight == WEIGHTS[0] {
                sleep(settle);
            }
            self.route(&[("bare", 100 - weight), ("bare-canary", weight)])?;
        }
        self.select(json!({"stable": null, "version": new.to_string()}));
        self.route(&[("bare", 1)])?;
        sleep(settle);
        ns.patch(
            "ReplicaSet",
            &format!("bare-{old}"),
            &json!({"spec": {"replicas": 0}}),
        );
        poll_closely("the old pods to stop", || self.pods(old).is_empty())?;
        self.select(json!({"version": null}));
        ns.delete("Service", "bare-canary");
        Ok(())
    }

    fn pods(&self, version: usize) -> Vec<Value> {
        self.0.list("Pod", &format!("version={version}"))
    }

    fn create(&self, version: usize) {
        let [mut set, ..] = manifests(&format!("bare-{version}"), 0);
        let labels = json!({"app": "bare", "version": version.to_string()});
        set["kind"] = json!("ReplicaSet");
        set["spec"]["selector"]["matchLabels"] = labels.clone();
        set["spec"]["template"]["metadata"]["labels"] = labels;
        self.0.create(&set);
    }

    fn grow(&self, version: usize, pods: u64) -> Result<()> {
        let name = format!("bare-{version}");
        self.0
            .patch("ReplicaSet", &name, &json!({"spec": {"replicas": pods}}));
        poll_closely("new pods", || {
            self.0.get("ReplicaSet", &name)["status"]["availableReplicas"] == pods
        })
    }

    fn select(&self, selector: Value) {
        self.0
            .patch("Service", "bare", &json!({"spec": {"selector": selector}}));
    }

    fn route(&self, backends: &[(&str, u64)]) -> Result<()> {
        let backends = backends
            .iter()
            .map(|(name, weight)| json!({"name": name, "port": 80, "weight": weight}));
        let rules = json!([{"backendRefs": backends.collect::<Value>()}]);
        let generation = &self
            .0
            .patch("HTTPRoute", "bare", &json!({"spec": {"rules": rules}}))["metadata"]["generation"];
        poll_closely("the gateway", || {
            self.0.get("HTTPRoute", "bare")["status"]["parents"][0]["conditions"][0]["observedGeneration"]
                == *generation
        })
    }
}
