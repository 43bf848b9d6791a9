//! The controller, as Rollouts are added to it.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use sandbox::{App, Audited, Namespace, USERS};
use serde_json::{Value, json};

use crate::process::{self, Background};
use crate::reactions::delay;
use crate::report::{Samples, compare, state};
use crate::rig::{CALM, CONTROLLER, Rig, in_parallel, manifests, poll, rollout};

const ROUNDS: usize = 30;
const PER_NAMESPACE: usize = 100;
const STORM: usize = 500;

struct Scene {
    rig: Rig,
    /// Those at rest.
    namespaces: Vec<Namespace>,
    in_flight: usize,
    version: usize,
}

pub fn run(plugin: &Path) -> Result<()> {
    let (mut scene, mut single) = (Scene::start(plugin)?, None);
    for (resting, in_flight) in [(0, 1), (100, 1), (1000, 10), (10_000, 100)] {
        let title = format!("Controller, {resting} at rest and {in_flight} in flight");
        let controller = Background::spawn(scene.rig.plugin(CONTROLLER))?;
        scene.grow(resting.min(PER_NAMESPACE), in_flight)?;
        controller.stop()?;
        scene.copy_resting(resting)?;

        let since = SystemTime::now();
        let controller = Background::spawn(scene.rig.plugin(CONTROLLER))?;
        scene.await_calm(since)?;
        let requests = scene.rig.requests(USERS[0], since)?;
        let is_work = |it: &&Audited| it.resource != "leases";
        let took = requests
            .iter()
            .rfind(is_work)
            .context("no request")?
            .answered
            .duration_since(since)?;
        let (busy, count) = (
            process::processor_time(controller.pid())?,
            requests.iter().filter(is_work).count(),
        );

        // Every watch breaks, and has to list again.
        let since = SystemTime::now();
        scene.rig.ns.cluster().restart_api_server(|| {});
        scene.await_calm(since)?;
        let delays = scene.rollbacks()?;
        let peak = process::peak_mebibytes(controller.pid())?;
        state(
            &title,
            format!("{peak:.1} MiB; starts in {took:.1?}, {busy:.1?} of a core, {count} requests"),
        );
        match &single {
            Some(single) => compare("Its rollback", &delays, "with one Rollout", single),
            None => single = Some(delays),
        }
        controller.stop()?;
    }
    Ok(())
}

/// Enough rollbacks to show a rare slow one. The API server is restarted twice among them.
pub fn storm(plugin: &Path) -> Result<()> {
    const IN_FLIGHT: usize = 50;
    let mut scene = Scene::start(plugin)?;
    let controller = Background::spawn(scene.rig.plugin(CONTROLLER))?;
    scene.grow(PER_NAMESPACE, IN_FLIGHT)?;
    controller.stop()?;
    scene.copy_resting(1000)?;
    let since = SystemTime::now();
    let _controller = Background::spawn(scene.rig.plugin(CONTROLLER))?;
    scene.await_calm(since)?;
    let mut delays = Samples::default();
    for round in 0..STORM / IN_FLIGHT {
        if round % 5 == 0 {
            let since = SystemTime::now();
            scene.rig.ns.cluster().restart_api_server(|| {});
            scene.await_calm(since)?;
        }
        let (shop, since) = (&scene.rig.ns, SystemTime::now());
        let apps = Vec::from_iter((0..IN_FLIGHT).map(|it| App::existing(shop, &name(it))));
        for app in &apps {
            sleep(CALM);
            app.set_image("app:v0");
        }
        await_all(shop, |it| it["phase"] == "RolledBack")?;
        let log = shop.cluster().audit_since(since)?;
        for name in (0..IN_FLIGHT).map(name) {
            delays.0.push(delay_of_revert(&log, &name, since)?);
        }
        let image = format!("app:v{}", round + 1);
        apps.iter().for_each(|app| app.set_image(&image));
        await_all(shop, is_at_gate)?;
    }
    let worst = delays.0.iter().max().context("no rollback")?;
    state(
        "Controller, 1000 at rest and 50 in flight: its rollback",
        format!("{delays}, worst {worst:.1?}"),
    );
    Ok(())
}

/// From the first change to the Deployment after `sent`, until its route is written.
fn delay_of_revert(log: &[Audited], name: &str, sent: SystemTime) -> Result<Duration> {
    let is_revert = |it: &&Audited| {
        it.resource == "deployments" && it.is_write() && it.name == name && it.received > sent
    };
    let revert = log.iter().find(is_revert);
    delay(
        log,
        name,
        revert.context("the revert is not in the log")?.answered,
    )
}

/// From the death of the replica that drives, until the record names the other.
pub fn takeover(plugin: &Path) -> Result<()> {
    let mut scene = Scene::start(plugin)?;
    let (mut driver, mut times) = (
        Background::spawn(scene.rig.plugin(CONTROLLER))?,
        Samples::default(),
    );
    scene.grow(0, 1)?;
    // The kills fall on different moments between two renewals.
    for seconds in 2..7 {
        let heir = Background::spawn(scene.rig.plugin(CONTROLLER))?;
        sleep(Duration::from_secs(seconds));
        let named = || scene.rig.status(&name(0))["driver"].take();
        let (before, start) = (named(), Instant::now());
        drop(std::mem::replace(&mut driver, heir));
        poll(CALM / 6, "a takeover", || named() != before)?;
        times.0.push(start.elapsed());
    }
    state("A controller killed, until another has its release", times);
    Ok(())
}

impl Scene {
    fn start(plugin: &Path) -> Result<Self> {
        let rig = Rig::start(plugin)?;
        rig.install_crd();
        rig.ns.gateway();
        Ok(Self {
            rig,
            namespaces: Vec::new(),
            in_flight: 0,
            version: 0,
        })
    }

    fn grow(&mut self, resting: usize, in_flight: usize) -> Result<()> {
        let (shop, steps) = (&self.rig.ns, json!([{"weight": 50}]));
        while self.namespaces.len() * PER_NAMESPACE < resting {
            let ns = shop.cluster().namespace("resting");
            in_parallel(PER_NAMESPACE, |index| {
                ns.create(&manifests(&name(index), 0)[0]);
                ns.create(&rollout(&name(index), None, &steps));
            });
            await_all(&ns, |it| it["phase"] == "Healthy" && it["driver"].is_null())?;
            self.namespaces.push(ns);
        }
        let added = std::mem::replace(&mut self.in_flight, in_flight)..in_flight;
        for name in added.clone().map(name) {
            manifests(&name, 2)
                .iter()
                .for_each(|it| drop(shop.create(it)));
            shop.create(&rollout(&name, Some(Duration::ZERO), &steps));
        }
        await_all(shop, |it| it["stableRevision"].is_string())?;
        added.for_each(|index| App::existing(shop, &name(index)).set_image("app:first"));
        await_all(shop, is_at_gate)
    }

    /// Adds copies of the first namespace, as the controller has left it. That is far quicker than
    /// having each of them held.
    fn copy_resting(&mut self, resting: usize) -> Result<()> {
        let Some(first) = self.namespaces.first() else {
            return Ok(());
        };
        let (workloads, rollouts) = (first.list("Deployment", ""), first.list("Rollout", ""));
        let copy = |object: &Value, api_version: &str, kind: &str| {
            let metadata = ["name", "labels", "annotations", "finalizers"]
                .map(|field| (field, object["metadata"][field].clone()));
            let metadata = Value::from_iter(metadata);
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": object["spec"]})
        };
        while self.namespaces.len() * PER_NAMESPACE < resting {
            let ns = self.rig.ns.cluster().namespace("resting");
            in_parallel(PER_NAMESPACE, |index| {
                let workload = ns.create(&copy(&workloads[index], "apps/v1", "Deployment"));
                let original = &rollouts[index];
                let mut rollout = ns.create(&copy(original, "kubectl-rollouts.io/v1", "Rollout"));
                rollout["status"] = original["status"].clone();
                rollout["status"]["binding"]["uid"] = workload["metadata"]["uid"].clone();
                rollout["status"]["observedGeneration"] = json!(1);
                let name = rollout["metadata"]["name"].as_str().unwrap_or_default();
                let path = format!("{}/status", ns.path("Rollout", name));
                let stored = ns.request("PUT", &path, Some(("application/json", &rollout)));
                assert!(stored.is_ok(), "{stored:?}");
            });
            self.namespaces.push(ns);
        }
        Ok(())
    }

    /// Until the controller drives all that is in flight, and has asked for nothing but its Lease for a while.
    fn await_calm(&self, since: SystemTime) -> Result<()> {
        // Longer than a broken watch waits before it tries again.
        const QUIET: Duration = Duration::from_secs(5);
        loop {
            sleep(QUIET);
            let requests = self.rig.requests(USERS[0], since)?;
            let last = requests
                .iter()
                .rfind(|it| it.resource != "leases" && it.verb != "watch");
            if last.is_some_and(|it| it.answered + QUIET < SystemTime::now()) {
                return await_all(&self.rig.ns, |it| is_at_gate(it) && !it["driver"].is_null());
            }
        }
    }

    /// From the stable template being put back until the route is written. Each is then released again.
    fn rollbacks(&mut self) -> Result<Samples> {
        let (mut reverts, since) = (Vec::new(), SystemTime::now());
        for name in (0..ROUNDS).map(|round| name(round % self.in_flight)) {
            let app = App::existing(&self.rig.ns, &name);
            sleep(CALM);
            reverts.push((SystemTime::now(), name.clone()));
            app.set_image("app:v0");
            sleep(CALM);
            poll(CALM / 3, "a rollback", || {
                self.rig.status(&name)["phase"] == "RolledBack"
            })?;
            self.version += 1;
            app.set_image(&format!("app:v{}", self.version));
            poll(CALM / 3, "a gate", || is_at_gate(&self.rig.status(&name)))?;
        }
        let log = self.rig.ns.cluster().audit_since(since)?;
        let of_revert = |(sent, name): &(SystemTime, String)| delay_of_revert(&log, name, *sent);
        Ok(Samples(
            reverts.iter().map(of_revert).collect::<Result<_>>()?,
        ))
    }
}

fn name(index: usize) -> String {
    format!("app-{index}")
}

fn is_at_gate(status: &Value) -> bool {
    status["phase"] == "WaitingForApproval"
}

fn await_all(ns: &Namespace, holds: impl Fn(&Value) -> bool) -> Result<()> {
    poll(Duration::from_secs(1), "the controller", || {
        ns.list("Rollout", "").iter().all(|it| holds(&it["status"]))
    })
}
