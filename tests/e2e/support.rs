//! Running the real binary, and what most tests set up and check.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use ::sandbox::{App, Namespace, wait_for, wait_within};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_kubectl-rollouts");
/// A command that runs longer than this hangs.
const LONGEST: Duration = Duration::from_secs(150);

#[derive(Debug)]
pub struct Ran {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "stdout:\n{}\nstderr:\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// On stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "{text:?} is not in:\n{}",
            self.stderr
        );
        self
    }

    /// On stdout.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "{text:?} is not in:\n{}",
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A process in the background. It is killed when dropped.
pub struct Running {
    child: Child,
    logs: [PathBuf; 2],
}

impl Running {
    pub fn start(command: &mut Command, dir: &Path) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let logs = ["out", "err"].map(|it| dir.join(format!("run-{number}.{it}")));
        let [stdout, stderr] = logs.each_ref().map(|it| File::create(it).unwrap());
        Self {
            child: command
                .stdin(Stdio::null())
                .stdout(stdout)
                .stderr(stderr)
                .spawn()
                .unwrap(),
            logs,
        }
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(&self.logs[0]).unwrap()
    }

    pub fn stderr(&self) -> String {
        std::fs::read_to_string(&self.logs[1]).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, name: &str) {
        send_signal(self.pid(), name);
    }

    #[track_caller]
    pub fn wait_to_say(&self, text: &str) {
        wait_for(text, || {
            Some(self.stderr())
                .filter(|it| it.contains(text))
                .ok_or_else(|| self.stderr())
        });
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let status = wait_within(LONGEST, "the command to end", || {
            self.child.try_wait().unwrap().ok_or_else(|| self.stderr())
        });
        Ran {
            code: status.code(),
            stdout: std::fs::read_to_string(&self.logs[0]).unwrap(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub fn send_signal(pid: u32, name: &str) {
    ::sandbox::run(Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]));
}

pub fn with_plugin_on_path(command: &mut Command) -> &mut Command {
    let path = command
        .get_envs()
        .find(|(name, _)| *name == "PATH")
        .and_then(|(_, path)| path)
        .unwrap();
    let folders = Path::new(BINARY)
        .parent()
        .map(Path::to_owned)
        .into_iter()
        .chain(std::env::split_paths(path));
    let path = std::env::join_paths(folders).unwrap();
    command.env("PATH", path)
}

/// Command lines are split at spaces.
pub trait Plugin {
    fn plugin(&self, line: &str) -> Command;
    fn spawn(&self, line: &str) -> Running;
    fn finish(&self, command: &mut Command) -> Ran;

    #[track_caller]
    fn run(&self, line: &str) -> Ran {
        self.spawn(line).finish()
    }

    #[track_caller]
    fn run_with(&self, kubeconfig: &Path, line: &str) -> Ran {
        self.finish(self.plugin(line).env("KUBECONFIG", kubeconfig))
    }

    /// Of the Rollout `web`.
    #[track_caller]
    fn status(&self) -> Value {
        self.run("status web -o json").ok().json()
    }

    #[track_caller]
    fn wait_status(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || {
            let status = self.status();
            if wanted(&status) {
                return Ok(status);
            }
            // Each look is a process, and the other tests need the cores.
            std::thread::sleep(Duration::from_millis(200));
            Err(format!(
                "{} {} {}",
                status["phase"], status["reason"], status["message"]
            ))
        })
    }

    /// Applies the Rollout `web` with this spec.
    fn store(&self, spec: &Value) -> Ran;
}

impl Plugin for Namespace {
    fn plugin(&self, line: &str) -> Command {
        let mut command = self.command(BINARY);
        command.args(line.split_whitespace());
        command
    }

    fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.plugin(line), self.dir())
    }

    #[track_caller]
    fn finish(&self, command: &mut Command) -> Ran {
        Running::start(command, self.dir()).finish()
    }

    #[track_caller]
    fn store(&self, spec: &Value) -> Ran {
        self.write("rollout.json", &rollout("web", spec).to_string());
        self.run("apply -f rollout.json")
    }
}

pub fn rollout(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "kubectl-rollouts.io/v1", "kind": "Rollout", "metadata": {"name": name}, "spec": spec})
}

/// For the app `web` behind its route, with a manual gate at each of these weights.
pub fn spec(weights: &[u8]) -> Value {
    json!({
        "workloadRef": {"kind": "Deployment", "name": "web"},
        "traffic": {"service": "web", "httpRoutes": ["web"], "settle": "1s"},
        "steps": weights.iter().map(|it| json!({"weight": format!("{it}%")})).collect::<Value>(),
    })
}

/// The app `web`, held by a Rollout with this spec.
#[track_caller]
pub fn held<'a>(ns: &'a Namespace, replicas: u32, spec: &Value) -> (App<'a>, Original) {
    let app = ns.app(replicas);
    let original = Original::of(ns);
    ns.store(spec).ok();
    (app, original)
}

/// Ships `image`, and drives to the first gate.
#[track_caller]
pub fn to_gate(ns: &Namespace, app: &App, image: &str) {
    app.set_image(image);
    ns.run("wait web --for gate").ok();
}

/// What the user wrote, and who owns which field.
pub fn authored(object: &Value) -> Value {
    let entries = object["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["subresource"].is_null());
    let owners: Value = entries
        .map(|it| {
            (
                it["manager"].as_str().unwrap().to_owned(),
                it["fieldsV1"].clone(),
            )
        })
        .collect();
    json!({"spec": object["spec"], "labels": object["metadata"]["labels"], "annotations": object["metadata"]["annotations"], "owners": owners})
}

/// The Service and the route `web`, before we touched them.
pub struct Original([Value; 2]);

impl Original {
    pub fn of(ns: &Namespace) -> Self {
        Self(["Service", "HTTPRoute"].map(|kind| authored(&ns.get(kind, "web"))))
    }

    #[track_caller]
    pub fn assert_route_restored(&self, ns: &Namespace) {
        assert_eq!(Self::of(ns).0[1], self.0[1]);
    }

    /// They are as they were, and no scaffolding is left.
    #[track_caller]
    pub fn assert_restored(&self, ns: &Namespace) {
        assert_eq!(Self::of(ns).0, self.0);
        assert_no_scaffolding(ns);
    }
}

#[track_caller]
pub fn assert_no_scaffolding(ns: &Namespace) {
    assert_eq!(ns.find("Service", "web-canary"), None);
    for kind in ["Deployment", "ReplicaSet", "Pod", "Service", "HTTPRoute"] {
        for object in ns
            .list(kind, "")
            .iter()
            .filter(|it| it["metadata"]["deletionTimestamp"].is_null())
        {
            let text = json!([object["metadata"]["labels"], object["spec"]]).to_string();
            assert!(
                !text.contains("kubectl-rollouts.io/stable")
                    && !text.contains("kubectl-rollouts.io/epoch"),
                "{kind} is marked: {text}"
            );
        }
    }
    let running = ns
        .list("ReplicaSet", "kubectl-rollouts.io/rollout")
        .into_iter()
        .filter(|it| it["spec"]["replicas"] != 0);
    assert_eq!(running.collect::<Vec<_>>(), [] as [Value; 0]);
}

pub fn image(ns: &Namespace) -> Value {
    ns.get("Deployment", "web")["spec"]["template"]["spec"]["containers"][0]["image"].clone()
}

/// The version of everything that a command could write, to show that it wrote nothing.
pub fn versions(ns: &Namespace) -> Vec<Value> {
    let all = ["ConfigMap", "Lease", "Deployment", "Service", "HTTPRoute"]
        .into_iter()
        .flat_map(|kind| ns.list(kind, ""));
    all.filter(|it| it["metadata"]["name"] != "kube-root-ca.crt")
        .map(|it| json!([it["metadata"]["name"], it["data"], authored(&it)]))
        .collect()
}

/// Waits for the gateway to catch up, then measures.
#[track_caller]
pub fn assert_share(app: &App, version: &str, percent: f64) {
    app.traffic().wait_share(version, percent);
    app.sample(500).assert_share(version, percent);
}

/// The messages of the Kubernetes Events with this reason, once there are `count`, and no more.
#[track_caller]
pub fn events(ns: &Namespace, reason: &str, count: usize) -> Vec<String> {
    let found = wait_for(&format!("{count} {reason} events"), || {
        let ours = ns
            .list("Event", "")
            .into_iter()
            .filter(|it| it["reason"] == reason && it["source"]["component"] == "rollouts");
        let messages: Vec<String> = ours
            .map(|it| it["message"].as_str().unwrap().to_owned())
            .collect();
        if messages.len() >= count {
            Ok(messages)
        } else {
            Err(format!("{messages:?}"))
        }
    });
    assert_eq!(found.len(), count, "{found:?}");
    found
}

/// A driver that stays, at rest too.
#[track_caller]
pub fn resident(ns: &Namespace) -> Running {
    ns.spawn("watch web")
}

#[track_caller]
pub fn await_gate(ns: &Namespace, step: usize, weight: u8) -> Value {
    ns.wait_status(&format!("the gate of step {step} at {weight}%"), |it| {
        it["phase"] == "WaitingForApproval"
            && it["step"] == step
            && it["weight"] == weight
            && it["driver"].is_object()
    })
}

pub fn scale(ns: &Namespace, replicas: u32) {
    ns.patch(
        "Deployment",
        "web",
        &json!({"spec": {"replicas": replicas}}),
    );
}
