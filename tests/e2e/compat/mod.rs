//! Holds the current binary to what earlier releases stored and offered. See README.md beside this.

pub mod capture;
pub mod carry_on;
mod fixture;
mod help;
pub mod interface;
mod scenario;
pub mod schema;

use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
    thread,
};

use ::sandbox::{Cluster, Namespace};
use serde_json::Value;

use crate::support::*;

const RELEASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/compat/releases");

/// The folder with what was captured from one released binary.
struct Release(PathBuf);

impl Release {
    fn all() -> Vec<Self> {
        let folders = fs::read_dir(RELEASES).unwrap();
        let all: Vec<Self> = folders.map(|it| Self(it.unwrap().path())).collect();
        assert!(!all.is_empty(), "{RELEASES} is empty");
        all
    }

    fn version(&self) -> &str {
        self.0.file_name().unwrap().to_str().unwrap()
    }

    fn read(&self, file: &str) -> String {
        let path = self.0.join(file);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    fn write(&self, file: &str, contents: &str) {
        fs::create_dir_all(&self.0).unwrap();
        fs::write(self.0.join(file), contents).unwrap();
    }

    /// A new cluster, with the CRD as this release installs it.
    fn cluster_with_crd(&self) -> Cluster {
        let cluster = Cluster::start().unwrap();
        cluster.apply_yaml(&self.read("crd.yaml"));
        cluster.namespace("crd").kubectl(&[
            "wait",
            "--for=condition=Established",
            "crd/rollouts.kubectl-rollouts.io",
        ]);
        cluster
    }
}

/// A binary, released or current, pointed at a namespace.
#[derive(Clone)]
struct Program<'a> {
    binary: &'a Path,
    ns: &'a Namespace,
    kubeconfig: PathBuf,
}

impl<'a> Program<'a> {
    fn new(binary: &'a Path, ns: &'a Namespace) -> Self {
        Self {
            binary,
            ns,
            kubeconfig: ns.kubeconfig(),
        }
    }

    fn with_kubeconfig(&self, kubeconfig: &Path) -> Self {
        Self {
            kubeconfig: kubeconfig.to_owned(),
            ..self.clone()
        }
    }
}

impl Plugin for Program<'_> {
    fn plugin(&self, line: &str) -> Command {
        let mut command = self.ns.command(self.binary);
        command.env("KUBECONFIG", &self.kubeconfig);
        command.args(line.split_whitespace());
        command
    }

    fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.plugin(line), self.ns.dir())
    }

    #[track_caller]
    fn finish(&self, command: &mut Command) -> Ran {
        self.ns.finish(command)
    }

    #[track_caller]
    fn store(&self, spec: &Value) -> Ran {
        let manifest = rollout("web", spec).to_string();
        self.ns.write("rollout.json", &manifest);
        self.run("apply -f rollout.json")
    }
}

/// Runs every named case, a few at a time, and then fails with the names of those that panicked.
fn run_all<T: Send>(cases: Vec<(String, T)>, work: impl Fn(&str, T) + Sync) {
    const AT_ONCE: usize = 6;
    let queue = Mutex::new(cases.into_iter());
    let next = || queue.lock().unwrap().next();
    let failed = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some((name, case)) = next() {
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(&name, case))) {
                        let message = panic.downcast_ref::<String>().cloned().unwrap_or_default();
                        failed.lock().unwrap().push(format!("{name}: {message}"));
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{}", failed.join("\n\n"));
}

fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

/// The elements of an array, and none for anything else.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A string, and the empty one for anything else.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
