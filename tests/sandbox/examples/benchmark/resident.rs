//! What one release costs under the controller: ten pods, and steps of 10% and 50% with one approval.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sandbox::{Audited, USERS};
use serde_json::json;

use crate::process::Background;
use crate::reactions::{BASELINE, bare_writes, reroutes};
use crate::report::{Samples, compare, state};
use crate::rig::{CALM, CONTROLLER, Rig, bare_patch, poll};

const ROUNDS: usize = 9;
const SETTLE: Duration = Duration::from_secs(1);

/// From a cause to the next weight, and the part of that in which Kubernetes starts the pods.
#[derive(Default)]
struct Reactions {
    whole: Samples,
    ours: Samples,
}

impl Reactions {
    fn add(&mut self, log: &[Audited], cause: SystemTime, settle: Duration) -> Result<()> {
        let mut later = log.iter().filter(|it| it.received > cause);
        let weight = later.find(|it| reroutes(it, "web")).context("no weight")?;
        let last = |resource: &str| {
            let is_cause = |it: &&Audited| {
                it.resource == resource
                    && it.is_write()
                    && it.code == 200
                    && it.received < weight.received
            };
            let found = log.iter().rfind(is_cause);
            found.map(|it| it.answered).context("no cause")
        };
        let listed = last("replicasets/status")?.max(last("endpointslices")?);
        let start_of_pods = listed.duration_since(last("replicasets")?)?;
        let whole = weight.answered.duration_since(cause)?;
        self.whole.0.push(whole);
        self.ours
            .0
            .push(whole.saturating_sub(start_of_pods + settle));
        Ok(())
    }
}

pub fn run(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    rig.install_crd();
    let app = rig.app(10);
    let steps = json!([{"weight": 10}, {"weight": 50, "pause": "0s"}]);
    rig.hold("web", SETTLE, &steps);
    let _controller = Background::spawn(rig.plugin(CONTROLLER))?;
    let (mut first, mut next) = (Reactions::default(), Reactions::default());
    let (mut times, mut costs) = (Samples::default(), Vec::new());
    for round in 1..=ROUNDS {
        sleep(3 * CALM);
        rig.ns.patch("HTTPRoute", "bare", &bare_patch(round));
        sleep(CALM);
        let start = SystemTime::now();
        app.set_image(&format!("app:v{round}"));
        // Asking often would take a core from what is being timed.
        poll(CALM, "the gate", || {
            rig.status("web")["phase"] == "WaitingForApproval"
        })?;
        let mut approve = rig.plugin("promote web --no-wait");
        sandbox::run(approve.env("KUBECONFIG", rig.ns.kubeconfig_for(USERS[1])));
        sleep(SETTLE);
        rig.await_end("web", round)?;
        sleep(CALM);

        let mut log = rig.ns.cluster().audit_since(start)?;
        let saves_of = |user| {
            let saves = log.iter().filter(|it| it.resource == "rollouts/status");
            Vec::from_iter(saves.filter(|it| it.user == user).map(|it| it.answered))
        };
        let changed = log.iter().find(|it| it.resource == "deployments");
        let changed = changed.context("no change of image")?.answered;
        let approved = *saves_of(USERS[1]).first().context("no approval")?;
        let saves = saves_of(USERS[0]);
        let at_gate = *saves
            .iter()
            .rfind(|it| **it < approved)
            .context("no gate")?;
        let ended = *saves.last().context("no end")?;
        first.add(&log, changed, SETTLE)?;
        next.add(&log, approved, Duration::ZERO)?;
        times
            .0
            .push(at_gate.duration_since(changed)? + ended.duration_since(approved)?);
        log.retain(|it| it.user == USERS[0]);
        costs.push(log);
    }

    let route_writes = bare_writes(&rig.ns.cluster().audit()?);
    state("A release under the controller, `settle: 1s`", times);
    state("Image to first weight", first.whole);
    state("Of that, not the pods' start or the settle", first.ours);
    state("Approval to the next weight", next.whole);
    compare(
        "Of that, not the pods' start",
        &next.ours,
        BASELINE,
        &route_writes,
    );
    report_requests(costs);
    Ok(())
}

/// Of the release with the median number of reads.
fn report_requests(mut releases: Vec<Vec<Audited>>) {
    let is_read = |it: &&Audited| ["get", "list"].contains(&&*it.verb);
    releases.sort_by_key(|log| log.iter().filter(is_read).count());
    let log = &releases[releases.len() / 2];
    let reads = log.iter().filter(is_read).collect();
    let writes = log.iter().filter(|it| it.is_write()).collect();
    state("Its reads", by_resource(reads));
    state("Its writes", by_resource(writes));
    let watches = log.iter().filter(|it| it.verb == "watch");
    state("Its watches", watches.count());
}

/// Such as `12: 7 pods, 4 services, 1 other`.
fn by_resource(requests: Vec<&Audited>) -> String {
    const NAMED: usize = 4;
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for request in &requests {
        *counts.entry(&request.resource).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let others: usize = counts.iter().skip(NAMED).map(|(_, count)| count).sum();
    counts.truncate(NAMED);
    counts.push(("other", others));
    let parts = Vec::from_iter(counts.iter().map(|(name, n)| format!("{n} {name}")));
    format!("{}: {}", requests.len(), parts.join(", "))
}
