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
use crate::rig::{CALM, Rig, in_parallel, manifests, poll, rollout};

const ROUNDS: usize = 30;
const PER_NAMESPACE: usize = 100;
const CONTROLLER: &str = "controller -A";

struct Scene {
    rig: Rig,
    /// Those at rest.
    namespaces: Vec<Namespace>,
    in_flight: usize,
    version: usize,
}

pub fn run(plugin: &Path) -> Result<()> {
    let (mut scene, mut single) = (Scene::start(plugin)?, None);
    for (resting, in_flight) in [(0, 1), (100, 5), (1000, 50)] {
        let title = format!("Controller, {resting} at rest and {in_flight} in flight");
        let controller = Background::spawn(scene.rig.plugin(CONTROLLER))?;
        scene.grow(resting, in_flight)?;
        controller.stop()?;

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
        let mut reverts = Vec::new();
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
        let log = self.rig.ns.cluster().audit()?;
        let of_revert = |(sent, name): &(SystemTime, String)| {
            let revert = log
                .iter()
                .find(|it| it.resource == "deployments" && it.received > *sent);
            delay(
                &log,
                name,
                revert.context("the revert is not in the log")?.answered,
            )
        };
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
