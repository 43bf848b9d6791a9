//! Many new Rollouts at once, in one namespace.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use sandbox::USERS;
use serde_json::json;

use crate::process::{self, Background};
use crate::report::state;
use crate::rig::{CONTROLLER, Rig, in_parallel, manifests, poll, rollout};

pub fn run(plugin: &Path) -> Result<()> {
    for count in [100, 1000] {
        let rig = Rig::start(plugin)?;
        rig.install_crd();
        let (ns, steps) = (&rig.ns, json!([{"weight": 50}]));
        in_parallel(count, |index| {
            let name = format!("app-{index}");
            ns.create(&manifests(&name, 0)[0]);
            ns.create(&rollout(&name, None, &steps));
        });
        poll(Duration::from_secs(1), "the ReplicaSets", || {
            ns.list("ReplicaSet", "").len() == count
        })?;

        let since = SystemTime::now();
        let controller = Background::spawn(rig.plugin(CONTROLLER))?;
        // Asking often would add to the load.
        poll(
            Duration::from_millis(15 * count as u64),
            "the holds",
            || {
                let all = ns.list("Rollout", "");
                let mut statuses = all.iter().map(|it| &it["status"]);
                statuses.all(|it| it["phase"] == "Healthy" && it["driver"].is_null())
            },
        )?;
        let peak = process::peak_mebibytes(controller.pid())?;
        let log = rig.requests(USERS[0], since)?;
        let last_save = log.iter().rfind(|it| it.resource == "rollouts/status");
        let took = last_save
            .context("no save")?
            .answered
            .duration_since(since)?;
        let failed = log.iter().filter(|it| it.code == 429 || it.code >= 500);
        state(
            &format!("Controller, {count} new Rollouts in one namespace"),
            format!(
                "all held in {took:.1?}; {peak:.1} MiB, {} requests, {} timed out or refused",
                log.len(),
                failed.count()
            ),
        );
    }
    Ok(())
}
