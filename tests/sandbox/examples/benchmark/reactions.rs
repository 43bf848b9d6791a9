//! How soon a route is written. Both ends are read from the audit log, but for the time of a keypress, so the
//! same measure fits any controller.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sandbox::{Audited, Terminal};
use serde_json::{Value, json};

use crate::report::{Samples, compare};
use crate::rig::{CALM, Rig, bare_patch};

const ROUNDS: usize = 100;
/// One pod each. All but the first, which would settle, give a sample.
const STEPS: usize = 11;
pub const BASELINE: &str = "one route write";

pub fn rollback(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let app = rig.app(4);
    rig.hold("web", Duration::ZERO, &json!([{"weight": 25}]));
    let (dashboard, mut keys) = (rig.dashboard("web"), Vec::new());
    for round in 1..=ROUNDS {
        app.set_image(&format!("app:v{round}"));
        keys.push(roll_back(&dashboard));
        rig.ns.patch("HTTPRoute", "bare", &bare_patch(round));
    }
    let log = rig.ns.cluster().audit()?;
    let delays = keys
        .into_iter()
        .map(|key| delay(&log, "web", key))
        .collect::<Result<_>>()?;
    compare(
        "Rollback key to route written",
        &Samples(delays),
        BASELINE,
        &bare_writes(&log),
    );
    Ok(())
}

/// At the gate. Returns when the key was pressed.
fn roll_back(dashboard: &Terminal) -> SystemTime {
    dashboard.wait_for("APPROVAL");
    dashboard.send("r");
    dashboard.wait_for("y roll back");
    sleep(CALM);
    let key = SystemTime::now();
    dashboard.send("y");
    // Reading the screen would take a core from what is being timed.
    sleep(CALM);
    dashboard.wait_for("ROLLED BACK");
    key
}

pub fn ready(plugin: &Path) -> Result<()> {
    let rig = Rig::start(plugin)?;
    let app = rig.app(12);
    let step = |it| json!({"replicas": it, "weight": it, "pause": if it < STEPS { "0s" } else { "manual" }});
    rig.hold(
        "web",
        Duration::ZERO,
        &(1..=STEPS).map(step).collect::<Value>(),
    );
    let (dashboard, mut releases) = (rig.dashboard("web"), Vec::new());
    for release in 1..=ROUNDS / (STEPS - 1) {
        let start = SystemTime::now();
        // A pod that is ready the moment it is made would time its own creation.
        app.set_image(&format!("app:v{release}-slowstart1"));
        sleep(Duration::from_secs(STEPS as u64 + 1));
        releases.push(start..roll_back(&dashboard));
        for round in 1..STEPS {
            sleep(CALM / 2);
            rig.ns.patch("HTTPRoute", "bare", &bare_patch(round));
        }
    }

    let log = rig.ns.cluster().audit()?;
    let (mut whole, mut kubernetes) = (Samples::default(), Samples::default());
    for release in releases {
        for write in log
            .iter()
            .filter(|it| reroutes(it, "web") && release.contains(&it.received))
            .skip(1)
        {
            let last = |resource: &str| {
                let before =
                    |it: &&Audited| it.resource == resource && it.received < write.received;
                log.iter()
                    .filter(|it| it.code == 200)
                    .rfind(before)
                    .map(|it| it.answered)
                    .context("no cause")
            };
            let (ready, counted) = (
                last("pods/status")?,
                last("replicasets/status")?.max(last("endpointslices")?),
            );
            whole.0.push(write.answered.duration_since(ready)?);
            kubernetes
                .0
                .push(counted.duration_since(ready).unwrap_or_default());
        }
    }
    compare(
        "Canary ready to weight written",
        &whole,
        BASELINE,
        &bare_writes(&log),
    );
    compare(
        "Of that, until Kubernetes counts the pod",
        &kubernetes,
        BASELINE,
        &bare_writes(&log),
    );
    Ok(())
}

pub fn bare_writes(log: &[Audited]) -> Samples {
    Samples(
        log.iter()
            .filter(|it| reroutes(it, "bare"))
            .map(Audited::took)
            .collect(),
    )
}

pub fn reroutes(request: &Audited, route: &str) -> bool {
    request.resource == "httproutes"
        && request.name == route
        && request.code == 200
        && !request.body["spec"].is_null()
}

/// Until the next change to a route has been stored.
pub fn delay(log: &[Audited], route: &str, cause: SystemTime) -> Result<Duration> {
    let effect = log
        .iter()
        .find(|it| reroutes(it, route) && it.received > cause);
    Ok(effect
        .context("no route write followed")?
        .answered
        .duration_since(cause)?)
}
