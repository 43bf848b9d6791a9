//! A fresh audited cluster for each part, on which the plugin acts as a user of its own.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use sandbox::{App, Audited, Cluster, Namespace, Terminal, USERS, run};
use serde_json::{Value, json};

/// For what the last step set off in the cluster to die down.
pub const CALM: Duration = Duration::from_millis(300);
pub const CONTROLLER: &str = "controller -A --workers 100";
const PATIENCE: Duration = Duration::from_secs(900);

pub struct Rig {
    pub ns: Namespace,
    plugin: PathBuf,
    /// The first of [`USERS`]'.
    pub kubeconfig: PathBuf,
}

impl Rig {
    pub fn start(plugin: &Path) -> Result<Self> {
        let ns = Cluster::start_audited()?.namespace("shop");
        for user in USERS {
            ns.kubectl(&[
                "create",
                "clusterrolebinding",
                user,
                "--clusterrole=cluster-admin",
                "--user",
                user,
            ]);
        }
        Ok(Self {
            kubeconfig: ns.kubeconfig_for(USERS[0]),
            plugin: plugin.into(),
            ns,
        })
    }

    fn command(&self, program: impl AsRef<OsStr>, line: &str) -> Command {
        let mut command = self.ns.command(program);
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .args(line.split(' '));
        command
    }

    pub fn plugin(&self, line: &str) -> Command {
        self.command(&self.plugin, line)
    }

    pub fn kubectl(&self, line: &str) -> Command {
        self.command("kubectl", line)
    }

    /// The app `web`, and the route `bare` for baselines to write.
    pub fn app(&self, replicas: u32) -> App<'_> {
        self.ns.apply(&manifests("bare", 0)[2]);
        App::deploy(&self.ns, &manifests("web", replicas))
    }

    pub fn hold(&self, name: &str, settle: Duration, steps: &Value) {
        self.ns.write(
            "rollout.json",
            &rollout(name, Some(settle), steps).to_string(),
        );
        run(&mut self.plugin("apply -f rollout.json"));
    }

    pub fn install_crd(&self) {
        self.ns
            .apply_yaml(&run(&mut self.plugin("install --crd-only")));
        self.ns.kubectl(&[
            "wait",
            "--for=condition=Established",
            "crd/rollouts.kubectl-rollouts.io",
        ]);
    }

    pub fn dashboard(&self, name: &str) -> Terminal {
        let terminal = Terminal::spawn(&self.plugin(&format!("watch {name}")), 120, 36);
        terminal.wait_for("HEALTHY");
        terminal
    }

    /// The status in a Rollout's record, in either store.
    pub fn status(&self, name: &str) -> Value {
        match self.ns.find("ConfigMap", &format!("{name}.rollout")) {
            Some(it) => serde_json::from_str(it["data"]["status"].as_str().unwrap_or(""))
                .unwrap_or_default(),
            None => self.ns.get("Rollout", name)["status"].take(),
        }
    }

    /// Waits until the release with this number has ended, and its driver has nothing left to do.
    pub fn await_end(&self, name: &str, number: usize) -> Result<()> {
        poll(Duration::from_millis(50), "the end of a release", || {
            let status = self.status(name);
            let last = status["history"].as_array().and_then(|it| it.last());
            last.is_some_and(|it| it["number"] == number) && status["driver"].is_null()
        })
    }

    /// What `user` has asked since then.
    pub fn requests(&self, user: &str, since: SystemTime) -> Result<Vec<Audited>> {
        let mut log = self.ns.cluster().audit_since(since)?;
        log.retain(|it| it.user == user && it.received >= since);
        log.sort_by_key(|it| it.received);
        Ok(log)
    }
}

/// Pods stop at once, so that their drain hides nothing.
pub fn manifests(name: &str, replicas: u32) -> [Value; 3] {
    let mut manifests = App::manifests(name, "app:v0", replicas);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "DRAIN_SECONDS", "value": "0"}]);
    manifests[2]["spec"]["hostnames"] = json!([format!("{name}.test")]);
    manifests
}

/// With a `settle`, it has the Service and the route of its name.
pub fn rollout(name: &str, settle: Option<Duration>, steps: &Value) -> Value {
    let mut spec = json!({"workloadRef": {"kind": "Deployment", "name": name}, "steps": steps});
    if let Some(settle) = settle {
        spec["traffic"] = json!({"service": name, "httpRoutes": [name], "settle": format!("{}s", settle.as_secs())});
    }
    json!({"apiVersion": "kubectl-rollouts.io/v1", "kind": "Rollout", "metadata": {"name": name}, "spec": spec})
}

/// A merge patch for the route `bare` that differs from round to round.
pub fn bare_patch(round: usize) -> Value {
    json!({"spec": {"rules": [{"backendRefs": [{"name": "web", "port": 80, "weight": round + 2}]}]}})
}

/// At a fixed period, as the sandbox's own waits back off and give up too soon.
pub fn poll(period: Duration, what: &str, mut is_done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done() {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(period);
    }
    Ok(())
}

/// For a wait that is being timed.
pub fn poll_closely(what: &str, is_done: impl FnMut() -> bool) -> Result<()> {
    poll(Duration::from_millis(2), what, is_done)
}

/// Several at once, for setting a large scene.
pub fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    const THREADS: usize = 4;
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            let work = &work;
            scope.spawn(move || (first..count).step_by(THREADS).for_each(work));
        }
    });
}
