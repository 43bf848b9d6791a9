//! The node itself: it is real, it leaves nothing behind, and it says why it cannot run.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandbox::{App, Cluster, Namespace, wait_for};
use serde_json::{Value, json};

use crate::{namespace, web::Web};

tests![
    nothing_is_left_after_the_owner_is_killed,
    a_container_finds_a_service_by_name,
    a_request_that_came_before_its_service_fails_no_later_one,
    a_service_with_no_endpoints_refuses_connections,
    a_pull_can_fail_once,
    every_pull_goes_to_the_nodes_own_registry,
    a_pod_that_is_gone_fails_requests_on_both_ways_in,
    a_user_who_is_not_root_is_told_so,
];

const OWNER: &str = "--own-a-node";

/// Lets a test run this executable as the owner of a second node. That starts a pod, prints its
/// cgroups and its folder, and waits.
pub fn intercept_owner() {
    if std::env::args().nth(1).as_deref() != Some(OWNER) {
        return;
    }
    match Cluster::start_with_real_node() {
        Ok(cluster) => {
            let ns = cluster.namespace("owned");
            run_pod(&ns, "app:v1");
            println!("{}", json!([cluster.cgroups(), cluster.dir()]));
            let _ = std::io::stdin().read(&mut [0]);
        }
        Err(error) => eprintln!("{error:#}"),
    }
    std::process::exit(1);
}

#[track_caller]
fn run_pod(ns: &Namespace, image: &str) {
    let spec = json!({"containers": [{"name": "app", "image": image}]});
    ns.create(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lone"}, "spec": spec}),
    );
    ns.wait_until("Pod", "lone", "running", |pod| {
        pod["status"]["phase"] == "Running"
    });
}

fn nothing_is_left_after_the_owner_is_killed() {
    let mut owner = Command::new(std::env::current_exe().unwrap());
    owner
        .arg(OWNER)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut owner = owner.spawn().unwrap();
    let line = BufReader::new(owner.stdout.take().unwrap()).lines().next();
    let (cgroups, dir): (Vec<PathBuf>, PathBuf) =
        serde_json::from_str(&line.expect("a second node starts").unwrap()).unwrap();
    // The cgroups are named after the folder, and the keeper has it as an argument.
    let name = dir.file_name().unwrap().to_str().unwrap();
    let mentions = |file: &Path| fs::read_to_string(file).is_ok_and(|text| text.contains(name));
    let processes = || -> Vec<String> {
        let all = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
        all.filter(|it| mentions(&it.join("cgroup")) || mentions(&it.join("cmdline")))
            .filter_map(|it| fs::read_to_string(it.join("comm")).ok())
            .map(|name| name.trim().into())
            .collect()
    };
    let running = processes();
    for wanted in ["kubelet", "containerd", "kube-proxy", "coredns", "app"] {
        assert!(running.iter().any(|it| it == wanted), "{running:?}");
    }
    assert!(!mentions(Path::new("/proc/self/mountinfo")));

    owner.kill().unwrap();
    owner.wait().unwrap();
    wait_for("the node to go", || {
        let folders = Vec::from_iter(cgroups.iter().chain([&dir]).filter(|it| it.exists()));
        match (processes(), folders) {
            (processes, folders) if processes.is_empty() && folders.is_empty() => Ok(()),
            left => Err(format!("{left:?}")),
        }
    });
}

fn a_container_finds_a_service_by_name() {
    let ns = namespace();
    Web::deploy(&ns, "Deployment", 1);
    let answer = ns.kubectl(&[
        "exec",
        "deploy/web",
        "--",
        "sh",
        "-c",
        "timeout 30 wget -qO- http://web/",
    ]);
    assert!(answer.starts_with("v1 web-"), "{answer}");
    assert!(ns.kubectl(&["logs", "deploy/web"]).contains("starting v1"));
}

fn a_request_that_came_before_its_service_fails_no_later_one() {
    let ns = namespace();
    Web::deploy(&ns, "Deployment", 1);
    // kube-proxy makes no rules for a Service with this label.
    const IGNORED: &str = "service.kubernetes.io/service-proxy-name";
    let [_, mut service, _] = App::manifests("web", "app:v1", 1);
    service["metadata"] = json!({"name": "late", "labels": {IGNORED: "other"}});
    ns.create(&service);
    std::thread::scope(|scope| {
        for _ in 0..100 {
            let early = ns.cluster_ip("late");
            scope.spawn(move || assert_eq!(early.sample(1).failures().len(), 1));
        }
    });

    let labels = json!({"metadata": {"labels": {IGNORED: null}}});
    ns.patch("Service", "late", &labels);
    let traffic = ns.cluster_ip("late");
    wait_for("an answer", || {
        let report = traffic.sample(1);
        let has_answer = report.failures().is_empty();
        has_answer.then_some(()).ok_or(report.to_string())
    });
    // Enough to go through the range of source ports.
    for _ in 0..400 {
        traffic.sample(10).assert_no_failures();
    }
}

fn a_service_with_no_endpoints_refuses_connections() {
    let ns = namespace();
    let [_, service, _] = App::manifests("web", "app:v1", 1);
    ns.create(&service);
    let traffic = ns.cluster_ip("web");
    wait_for("a refusal, and not a timeout", || {
        let report = traffic.sample(1);
        let error = report.replies[0].error.as_deref().unwrap_or_default();
        let is_refused = error.contains("reset") || error.contains("closed");
        is_refused.then_some(()).ok_or(report.to_string())
    });
}

fn a_pull_can_fail_once() {
    let ns = namespace();
    run_pod(&ns, "once:v1-latepull");
    let events = ns.list("Event", "");
    let refused = |event: &Value| event["message"].to_string().contains("503");
    assert!(events.iter().any(refused), "{events:?}");
}

/// Nothing listens on that port of the node.
fn every_pull_goes_to_the_nodes_own_registry() {
    run_pod(&namespace(), "127.0.0.1:1/team/app:v1");
}

/// Otherwise a load without failures would show nothing.
fn a_pod_that_is_gone_fails_requests_on_both_ways_in() {
    let ns = namespace();
    let web = Web::deploy(&ns, "Deployment", 1);
    let load = web.load();
    ns.delete("Deployment", "web");
    for traffic in [&web.gateway, &web.cluster_ip] {
        wait_for("a failure", || {
            let report = traffic.sample(1);
            (report.failures().len() == 1)
                .then_some(())
                .ok_or(report.to_string())
        });
    }
    for report in load.stop() {
        assert!(!report.failures().is_empty(), "{report}");
    }
}

fn a_user_who_is_not_root_is_told_so() {
    const NOBODY: u32 = 65534;
    // That user may have no way into the folder of this executable.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let copy = folder.path().join("node");
    // By another process, as a file that this one had open for writing could be busy in a fork.
    sandbox::run(
        Command::new("cp")
            .arg(std::env::current_exe().unwrap())
            .arg(&copy),
    );
    let output = Command::new(copy).arg(OWNER).uid(NOBODY).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("needs root"), "{message}");
}
