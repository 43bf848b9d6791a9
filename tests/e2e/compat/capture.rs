//! Makes a release's folder from its binary: `cargo test --test e2e -- --capture-release PATH`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use ::sandbox::{Cluster, Fault, Mock, Namespace, wait_for};
use serde_json::Value;

use super::{
    Program, RELEASES, Release,
    fixture::{self, Fixture, NAMESPACE, WEBHOOK},
    interface, run_all,
    scenario::{Moment, Setup, Store},
    text,
};
use crate::support::*;

/// The fields of `status -o json` that the current binary must show just as the released one did.
const SHOWN: [&str; 16] = [
    "/phase",
    "/revision",
    "/images",
    "/stableRevision",
    "/stableImages",
    "/step",
    "/weight",
    "/replicas/updated",
    "/replicas/ready",
    "/stableReplicas/ready",
    "/gate/visit",
    "/release/number",
    "/release/stage",
    "/release/ending",
    "/lastRelease/revision",
    "/lastRelease/outcome",
];

/// The binary to capture, if the command line asks for that.
pub fn requested() -> Option<PathBuf> {
    let mut words = env::args_os().skip_while(|word| word != "--capture-release");
    words.next()?;
    let path = words.next().expect("--capture-release needs a binary");
    Some(fs::canonicalize(&path).unwrap_or_else(|error| panic!("{path:?}: {error}")))
}

pub fn run(binary: &Path) {
    let ns = crate::cluster().namespace("interface");
    let program = Program::new(binary, &ns);
    let version = program.run("version -o json").ok().json();
    let release = Release(Path::new(RELEASES).join(text(&version["version"])));
    assert!(
        !release.0.exists(),
        "{} is captured already; remove its folder to capture it again",
        release.version()
    );
    release.write("crd.yaml", &program.run("install --crd-only").ok().stdout);
    let role = program.run("install --role-only --with primary -n shop");
    release.write("role.yaml", &role.ok().stdout);
    release.write("interface.txt", &interface::snapshot(&program));

    let with_crd = release.cluster_with_crd();
    let mut cases = Vec::new();
    for (cluster, store) in [
        (crate::cluster(), Store::ConfigMap),
        (&with_crd, Store::Resource),
    ] {
        cases.extend(Setup::ALL.map(|setup| (setup.file(store), (cluster, setup, store))));
    }
    run_all(cases, |file, (cluster, setup, store)| {
        release.write(file, &capture(binary, cluster, setup, store));
    });
    println!("captured {}", release.0.display());
}

/// Takes one app through every moment, and returns the text of its file.
fn capture(binary: &Path, cluster: &Cluster, setup: Setup, store: Store) -> String {
    let ns = cluster.namespace(&format!("captured-{setup:?}"));
    let program = Program::new(binary, &ns);
    let mock = Mock::start();
    let webhook = mock.url("/smoke");
    ns.gateway();
    for manifest in setup.manifests("v1") {
        ns.apply(&manifest);
    }
    await_quiet(&ns, store);
    let original = fixture::authored_objects(&ns, setup.kind());
    let mut lines = Vec::new();
    let mut keep = |moment| {
        let objects = await_quiet(&ns, store);
        let status = program.status();
        let field = |pointer| (pointer, status.pointer(pointer).cloned());
        let mut fixture = Fixture {
            objects,
            shown: SHOWN.into_iter().map(field).collect(),
            original: original.clone(),
        };
        fixture.shorten_events();
        fixture.add_to(&mut lines, moment);
    };

    program.store(&setup.spec(&webhook)).ok();
    setup.set_image(&ns, "v2");
    program.run("promote web --full").ok();
    keep(Moment::AtRest);

    setup.set_image(&ns, "v3");
    program.run("wait web --for gate").ok();
    if setup != Setup::BlueGreen {
        program.run("promote web --step 1").ok();
    }
    keep(Moment::AtGate);

    kill_after_saving(&program, "rollback web", "\"templateRestored\":true");
    keep(Moment::RollingBack);

    program.run("rollback web").ok();
    program.run("retry web").ok();
    kill_after_saving(&program, "promote web --full", "\"stage\":\"Commit\"");
    keep(Moment::Committed);

    // This driver takes over from a dead one, so it leaves its fence's stamps too.
    kill_after_saving(&program, "wait web", "\"stage\":\"Retire\"");
    keep(Moment::HandedOver);

    let host = gethostname::gethostname();
    let host = host.to_str().unwrap().split('.').next().unwrap();
    let file: String = lines
        .iter()
        .map(|line| serde_json::to_string(line).unwrap() + "\n")
        .collect();
    file.replace(&webhook, WEBHOOK)
        .replace(ns.name(), NAMESPACE)
        .replace(&format!("@{host}"), "@laptop")
}

/// Runs a command until it has saved a status that contains `json`, and lets it write no more.
fn kill_after_saving(program: &Program, line: &str, json: &'static str) {
    let proxy = program.ns.proxy(move |request| {
        let in_config_map = text(&request.body["data"]["status"]);
        if in_config_map.contains(json) || request.body["status"].to_string().contains(json) {
            Fault::Last
        } else {
            Fault::Pass
        }
    });
    let driver = program.with_kubeconfig(proxy.kubeconfig()).spawn(line);
    wait_for(&format!("`{line}` to save {json}"), || {
        proxy.last_request().ok_or_else(|| driver.stderr())
    });
}

/// The namespace's objects, once the control plane has done all that it will do with no driver.
fn await_quiet(ns: &Namespace, store: Store) -> Vec<Value> {
    wait_for("the namespace to stop changing", || {
        for kind in ["Deployment", "StatefulSet", "ReplicaSet", "Pod"] {
            fixture::await_settled(ns, kind);
        }
        let before = fixture::read(ns, store);
        sleep(Duration::from_secs(2));
        if fixture::read(ns, store) == before {
            Ok(before)
        } else {
            Err("a change within 2 s".to_owned())
        }
    })
}
