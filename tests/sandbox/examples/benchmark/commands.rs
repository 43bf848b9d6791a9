//! Whole processes beside kubectl, on loopback and across a slow link.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sandbox::{Audited, Terminal, USERS};
use serde_json::{Value, json};

use crate::link::{self, ROUND_TRIP};
use crate::report::{Samples, compare, state};
use crate::rig::{CALM, Rig, bare_patch, poll_closely};

const ROUNDS: usize = 20;

/// The start and the end of each.
#[derive(Default)]
struct Runs(Vec<(SystemTime, SystemTime)>);

impl Runs {
    fn add(&mut self, kubeconfig: &Path, mut command: Command, run: Run) -> Result<()> {
        sleep(CALM / 3);
        let start = SystemTime::now();
        self.0
            .push((start, run(command.env("KUBECONFIG", kubeconfig))?));
        Ok(())
    }

    fn times(&self) -> Samples {
        Samples(
            self.0
                .iter()
                .map(|(start, end)| end.duration_since(*start).unwrap_or_default())
                .collect(),
        )
    }

    /// The median. A request that comes less than a round trip after another cannot have waited for its answer.
    fn trips(&self, log: &[Audited]) -> usize {
        let count = |(start, end): &(SystemTime, SystemTime)| {
            let answered = log
                .iter()
                .filter(|it| *start <= it.received && it.answered + ROUND_TRIP / 2 <= *end);
            let mut arrivals: Vec<SystemTime> = answered.map(|it| it.received).collect();
            arrivals.dedup_by(|later, first| *later < *first + ROUND_TRIP);
            arrivals.len()
        };
        let mut counts: Vec<usize> = self.0.iter().map(count).collect();
        counts.sort_unstable();
        counts[counts.len() / 2]
    }
}

/// Returns when the command had done what is timed.
type Run = fn(&mut Command) -> Result<SystemTime>;

fn to_exit(command: &mut Command) -> Result<SystemTime> {
    sandbox::run(command);
    Ok(SystemTime::now())
}

fn to_full_frame(command: &mut Command) -> Result<SystemTime> {
    let terminal = Terminal::spawn(command, 120, 36);
    poll_closely("a full frame", || {
        let screen = terminal.text();
        ["4/4 ready", "httproute/web"]
            .iter()
            .all(|it| screen.contains(it))
    })?;
    Ok(SystemTime::now())
}

fn slow_kubeconfig(rig: &Rig) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(&rig.kubeconfig)?)?;
    let server = &mut config["clusters"][0]["cluster"]["server"];
    let address = server
        .as_str()
        .and_then(|it| it.strip_prefix("https://"))
        .context("no server")?;
    *server = json!(format!("https://{}", link::open(address.parse()?)?));
    Ok(rig.ns.write("slow.kubeconfig", &config.to_string()))
}

pub fn run(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let app = rig.app(4);
    rig.hold("web", Duration::ZERO, &json!([{"weight": 25}]));
    let mut version = 0;
    for (config, link) in [(&rig.kubeconfig, ""), (&slow_kubeconfig(&rig)?, ", +50 ms")] {
        let [mut get, mut status, mut watch, mut patch, mut rollback] = <[Runs; 5]>::default();
        // With no discovery cache, kubectl would be slower than it is every day.
        Runs::default().add(config, rig.kubectl("get deploy web"), to_exit)?;
        for _ in 0..ROUNDS {
            get.add(config, rig.kubectl("get deploy web"), to_exit)?;
            status.add(config, rig.plugin("status web"), to_exit)?;
            watch.add(config, rig.plugin("watch web"), to_full_frame)?;
        }
        for _ in 0..ROUNDS {
            version += 1;
            app.set_image(&format!("app:v{version}"));
            sandbox::run(&mut rig.plugin("wait web --for gate"));
            let line = format!(
                "patch httproute bare --type=merge -p {}",
                bare_patch(version)
            );
            patch.add(config, rig.kubectl(&line), to_exit)?;
            rollback.add(config, rig.plugin("rollback web --no-wait"), to_exit)?;
            sandbox::run(&mut rig.plugin("rollback web"));
        }
        let log = rig.requests(USERS[0], SystemTime::UNIX_EPOCH)?;
        for (measure, ours, name, baseline) in [
            ("`status`", &status, "`kubectl get`", &get),
            ("`watch`, to a full frame", &watch, "`kubectl get`", &get),
            ("`rollback --no-wait`", &rollback, "`kubectl patch`", &patch),
        ] {
            compare(
                &format!("{measure}{link}"),
                &ours.times(),
                name,
                &baseline.times(),
            );
            if !link.is_empty() {
                let trips = format!("{}; {name} has {}", ours.trips(&log), baseline.trips(&log));
                state(&format!("{measure}, requests in sequence"), trips);
            }
        }
    }
    Ok(())
}
