//! A cluster with the CRD, and a controller that has nothing but what `install` printed.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::OnceLock,
};

use ::sandbox::{Cluster, Namespace, wait_for};
use serde_json::Value;

use crate::support::*;

/// Applies what `install` prints with these flags.
#[track_caller]
pub fn install(ns: &Namespace, flags: &str) {
    ns.write(
        "install.yaml",
        &ns.run(&format!("install {flags}")).ok().stdout,
    );
    let applied = ns.finish(ns.command("kubectl").args([
        "apply",
        "--warnings-as-errors",
        "-f",
        "install.yaml",
    ]));
    applied.ok();
    ns.kubectl(&[
        "wait",
        "--for=condition=Established",
        "crd/rollouts.kubectl-rollouts.io",
    ]);
}

/// The CRD changes where every new record goes, so these tests have a cluster of their own.
pub fn namespace_with_crd() -> Namespace {
    static CLUSTER: OnceLock<Cluster> = OnceLock::new();
    let start = || {
        let cluster = Cluster::start().unwrap();
        install(&cluster.namespace("crd"), "--crd-only");
        cluster
    };
    CLUSTER.get_or_init(start).namespace(crate::test_name())
}

/// With plain kubectl.
#[track_caller]
pub fn apply(ns: &Namespace, name: &str, spec: &Value) -> Ran {
    ns.write("resource.json", &rollout(name, spec).to_string());
    ns.finish(ns.command("kubectl").args(["apply", "-f", "resource.json"]))
}

#[track_caller]
pub fn await_status(ns: &Namespace, name: &str, field: &str, wanted: &str) -> Value {
    let has = |it: &Value| {
        it["status"][field] == wanted
            && it["status"]["observedGeneration"] == it["metadata"]["generation"]
    };
    ns.wait_until("Rollout", name, &format!("{field} {wanted}"), has)["status"].clone()
}

/// The one condition that is True.
#[track_caller]
pub fn condition(status: &Value) -> &str {
    let holding: Vec<&Value> = status["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["status"] == "True")
        .collect();
    assert_eq!(holding.len(), 1, "{status}");
    holding[0]["type"].as_str().unwrap()
}

pub struct Controller {
    pub process: Running,
    address: String,
}

impl Controller {
    /// As in a pod of `home`: the service account's token is mounted, and there is no kubeconfig.
    #[track_caller]
    pub fn start(ns: &Namespace, home: &str, flags: &str) -> Self {
        let config: Value =
            serde_json::from_str(&std::fs::read_to_string(ns.kubeconfig()).unwrap()).unwrap();
        let endpoint = &config["clusters"][0]["cluster"];
        let (host, port) = endpoint["server"]
            .as_str()
            .unwrap()
            .trim_start_matches("https://")
            .split_once(':')
            .unwrap();
        ns.write(
            "account/token",
            ns.kubectl(&["create", "token", "kubectl-rollouts", "-n", home])
                .trim(),
        );
        ns.write("account/namespace", home);
        ns.write(
            "account/ca.crt",
            &std::fs::read_to_string(endpoint["certificate-authority"].as_str().unwrap()).unwrap(),
        );
        let script = "mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io \
                      && cp -r account /var/run/secrets/kubernetes.io/serviceaccount && exec \"$@\"";
        let mut command = ns.command("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
            BINARY,
            "controller",
            "--listen=127.0.0.1:0",
        ]);
        command
            .args(flags.split_whitespace())
            .env_remove("KUBECONFIG");
        command
            .env("KUBERNETES_SERVICE_HOST", host)
            .env("KUBERNETES_SERVICE_PORT", port);
        let mut controller = Self {
            process: Running::start(&mut command, ns.dir()),
            address: String::new(),
        };
        controller.process.wait_to_say("\"ready\"");
        controller.address = controller.log()[0]["listen"].as_str().unwrap().to_owned();
        controller
    }

    /// Installs one for this namespace, and starts it.
    #[track_caller]
    pub fn of(ns: &Namespace, flags: &str) -> Self {
        install(ns, "");
        Self::start(ns, ns.name(), flags)
    }

    /// Every whole line must be JSON.
    pub fn log(&self) -> Vec<Value> {
        let text = self.process.stderr();
        let whole = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }

    /// The whole reply.
    pub fn get(&self, path: &str) -> String {
        let (mut stream, mut reply) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nhost: controller\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    #[track_caller]
    pub fn await_metric(&self, line: &str) {
        wait_for(line, || {
            Some(self.get("/metrics"))
                .filter(|it| it.lines().any(|it| it == line))
                .ok_or_else(|| self.get("/metrics"))
        });
    }

    /// Nothing that it did was denied.
    #[track_caller]
    pub fn assert_rights_sufficed(&self) {
        assert!(
            !self.process.stderr().contains("forbidden"),
            "{}",
            self.process.stderr()
        );
    }
}
