//! The sandbox itself: other tests mean nothing unless these hold.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sandbox::{App, Cluster, Fault, Namespace, Terminal, run, wait_for};
use serde_json::{Value, json};

use crate::namespace;
use crate::routing::{backend, route};

tests![
    traffic_splits_by_weight_while_other_namespaces_churn,
    a_rolling_update_fails_no_request,
    a_pod_that_does_not_drain_fails_requests,
    images_can_answer_badly_or_slowly,
    pods_tell_what_they_received_over_http_and_grpc,
    images_can_fail_to_run,
    users_have_only_the_rights_they_are_granted,
    helm_installs_a_chart,
    the_terminal_carries_keys_size_and_exit_code,
    the_proxy_streams_watches_and_injects_faults,
    pods_run_again_after_a_restart_of_the_api_server,
    nothing_is_left_after_the_owner_is_killed,
    a_machine_without_unshare_is_told_what_to_do,
];

const OWNER: &str = "--own-a-cluster";

/// Lets a test run this executable as the owner of a second cluster, which prints its folder and waits.
pub fn intercept_owner() {
    if std::env::args().nth(1).as_deref() != Some(OWNER) {
        return;
    }
    match Cluster::start() {
        Ok(cluster) => {
            println!("{}", cluster.dir().display());
            let _ = std::io::stdin().read(&mut [0]);
        }
        Err(error) => eprintln!("{error:#}"),
    }
    std::process::exit(1);
}

fn owner() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(OWNER);
    command
}

fn start_pod(ns: &Namespace, name: &str, image: &str) {
    let spec = json!({"containers": [{"name": "app", "image": image}]});
    ns.create(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
    );
}

#[track_caller]
fn wait_container(
    ns: &Namespace,
    pod: &str,
    what: &str,
    condition: impl Fn(&Value) -> bool,
) -> Value {
    ns.wait_until("Pod", pod, what, |pod| {
        condition(&pod["status"]["containerStatuses"][0])
    })
}

fn traffic_splits_by_weight_while_other_namespaces_churn() {
    let (ns, other) = (namespace(), namespace());
    let (app, _neighbour) = (ns.app(3), other.app(1));
    let [deployment, service, _] = App::manifests("next", "app:v2", 1);
    ns.apply(&deployment);
    ns.apply(&service);
    let split = |ns: &Namespace, second: &str, weight: u32| {
        let backend = |name, weight| json!({"name": name, "port": 80, "weight": weight});
        let rules =
            json!([{"backendRefs": [backend("web", 100 - weight), backend(second, weight)]}]);
        ns.patch("HTTPRoute", "web", &json!({"spec": {"rules": rules}}));
    };
    for weight in [10, 50] {
        split(&ns, "next", weight);
        app.traffic().wait_share("v2", weight.into());
        let load = app.traffic().rate(200).start();
        for turn in (1..50).cycle().take_while(|_| load.report().total() < 1000) {
            split(&other, "web", turn);
            std::thread::sleep(Duration::from_millis(100));
        }
        let report = load.stop();
        report.assert_no_failures();
        report.assert_share("v2", weight.into());
    }
}

fn a_rolling_update_fails_no_request() {
    let ns = namespace();
    // Only the drain covers the time that the gateway takes to drop a pod, which on a busy machine is seconds.
    let mut manifests = App::manifests("web", "app:v1", 4);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "DRAIN_SECONDS", "value": "20"}]);
    let app = App::deploy(&ns, &manifests);
    let (old, load) = (app.pods_of("app:v1"), app.load());
    app.set_image("app:v2");
    ns.kubectl(&["rollout", "status", "deploy/web", "--timeout=60s"]);
    old.iter().for_each(|pod| ns.wait_gone("Pod", pod));
    load.stop().assert_no_failures();
    assert_eq!(app.sample(20).pods(), app.pods_of("app:v2"));
}

fn a_pod_that_does_not_drain_fails_requests() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1-slow500", 1);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "DRAIN_SECONDS", "value": "0"}]);
    let app = App::deploy(&ns, &manifests);
    let load = app.load();
    let wait_status = |status| {
        wait_for(&format!("a reply with status {status}"), || {
            let report = load.report();
            report
                .replies
                .iter()
                .any(|reply| reply.status == status)
                .then_some(())
                .ok_or(report.to_string())
        })
    };
    wait_status(200);
    ns.delete("Deployment", "web");
    wait_status(502);
}

fn images_can_answer_badly_or_slowly() {
    let ns = namespace();
    let report = App::deploy(&ns, &App::manifests("web", "app:v1-errors20-slow30", 1)).sample(20);
    let statuses: Vec<_> = report.failures().iter().map(|reply| reply.status).collect();
    assert_eq!(statuses, [500; 4], "{report}");
    assert!(
        report
            .replies
            .iter()
            .all(|reply| reply.took >= Duration::from_millis(30))
    );
}

fn pods_tell_what_they_received_over_http_and_grpc() {
    let (ns, image) = (namespace(), "app:v1-errors20");
    let app = App::deploy(&ns, &App::manifests("web", image, 1));
    ns.apply(&route(
        "GRPCRoute",
        "calls",
        json!([{"backendRefs": [backend("web")]}]),
    ));
    ns.patch(
        "HTTPRoute",
        "web",
        &json!({"spec": {"hostnames": ["web.test"]}}),
    );
    let unknown = ns.gateway().traffic("unknown.test").grpc("shop.Cart/Probe");
    wait_for("both routes", || {
        let report = unknown.sample(1);
        (report.replies[0].status == 404 && report.failures().len() == 1)
            .then_some(())
            .ok_or(report.to_string())
    });

    let calls = ns.gateway().traffic("calls.test").grpc("shop.Cart/Add");
    for (traffic, request) in [
        (
            app.traffic().method("HEAD").path("/cart?id=1"),
            "HEAD /cart",
        ),
        (calls, "POST /shop.Cart/Add"),
    ] {
        let report = traffic
            .echo()
            .header("x-tag", "a")
            .header("x-tag", "b")
            .sample(10);
        assert_eq!(
            (report.failures().len(), app.received(image, request)),
            (2, 10),
            "{report}"
        );
        assert!(
            report
                .replies
                .iter()
                .all(|it| request.ends_with(&format!(" {}", it.path)) && it.seen["x-tag"] == "a,b")
        );
    }
}

fn images_can_fail_to_run() {
    let (ns, started) = (namespace(), Instant::now());
    for marker in [
        "slowstart3",
        "neverready",
        "flapping",
        "crash",
        "oom",
        "nopull",
    ] {
        start_pod(&ns, marker, &format!("app:v2-{marker}"));
    }
    wait_container(&ns, "slowstart3", "ready", |status| status["ready"] == true);
    assert!(started.elapsed() >= Duration::from_secs(3));
    for ready in [true, false, true] {
        wait_container(&ns, "flapping", "a change of readiness", |status| {
            status["ready"] == ready
        });
    }
    for (pod, reason) in [("crash", "Error"), ("oom", "OOMKilled")] {
        wait_container(&ns, pod, "a crash loop", |status| {
            status["restartCount"].as_u64() >= Some(2)
                && status["state"]["waiting"]["reason"] == "CrashLoopBackOff"
                && status["lastState"]["terminated"]["reason"] == reason
        });
    }
    let pod = wait_container(&ns, "nopull", "a back-off", |status| {
        status["state"]["waiting"]["reason"] == "ImagePullBackOff"
    });
    assert_eq!(pod["status"]["phase"], "Pending");
    let pod = wait_container(&ns, "neverready", "running", |status| {
        status["started"] == true
    });
    assert_eq!(pod["status"]["containerStatuses"][0]["ready"], false);

    assert_eq!(
        ns.kubectl(&["logs", "crash", "--previous", "--tail=1"]),
        "fatal: cannot open the database\n"
    );
    assert!(
        ns.kubectl(&["logs", "neverready"])
            .starts_with("starting app v2-neverready\n")
    );
}

fn users_have_only_the_rights_they_are_granted() {
    let ns = namespace();
    let may_list = |kind| {
        let mut kubectl = ns.command("kubectl");
        let output = kubectl
            .env("KUBECONFIG", ns.kubeconfig_for("sam"))
            .args(["get", kind])
            .output()
            .unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or(String::from_utf8_lossy(&output.stderr).into_owned())
    };
    assert!(
        may_list("deployments")
            .unwrap_err()
            .contains(r#"User "sam" cannot list"#)
    );
    ns.grant("sam", "ClusterRole", "edit");
    wait_for("the grant to hold", || may_list("deployments"));
    assert!(may_list("httproutes").unwrap_err().contains("forbidden"));
}

fn helm_installs_a_chart() {
    let ns = namespace();
    ns.write(
        "chart/Chart.yaml",
        "apiVersion: v2\nname: web\nversion: 1.0.0\n",
    );
    for (index, manifest) in App::manifests("web", "app:v7", 2).iter().enumerate() {
        ns.write(
            &format!("chart/templates/{index}.yaml"),
            &format!("{manifest:#}"),
        );
    }
    ns.helm(&["install", "web", "./chart"]);
    let app = App::existing(&ns, "web");
    app.wait_serving();
    app.sample(10).assert_share("v7", 100.0);
}

fn the_terminal_carries_keys_size_and_exit_code() {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "stty size; read name; stty size; echo hello $name; exit 3",
    ]);
    let mut terminal = Terminal::spawn(&shell, 80, 24);
    terminal.wait_for("24 80");
    terminal.resize(100, 30);
    terminal.send("sam\r");
    assert_eq!(terminal.wait_exit(), 3);
    assert!(
        terminal.text().contains("30 100\nhello sam"),
        "{}",
        terminal.text()
    );
}

fn the_proxy_streams_watches_and_injects_faults() {
    let ns = namespace();
    let proxy = ns.proxy(|request| match request.body["metadata"]["name"].as_str() {
        Some("refused") => Fault::Answer(403),
        Some("unanswered") => Fault::DropReply,
        Some("late") => Fault::Delay(Duration::from_secs(1)),
        Some("cut") => Fault::CutAll,
        _ => Fault::Pass,
    });
    let path = ns.path("ConfigMap", "");
    let kubectl = |args: &[&str]| {
        let mut command = ns.command("kubectl");
        command.env("KUBECONFIG", proxy.kubeconfig()).args(args);
        command
    };
    // With no version, the server waits for its cache to reach etcd's, which takes a write to some ConfigMap.
    let mut watch = Terminal::spawn(
        &kubectl(&[
            "get",
            "--raw",
            &format!("{path}?watch=true&resourceVersion=0"),
        ]),
        2000,
        20,
    );
    watch.wait_for("kube-root-ca.crt");
    let create = |name: &str| {
        ns.write(
            "object.json",
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
                .to_string(),
        );
        let answered = kubectl(&["create", "--raw", &path, "-f", "object.json"])
            .output()
            .unwrap()
            .status
            .success();
        (answered, ns.find("ConfigMap", name).is_some())
    };
    assert_eq!(create("refused"), (false, false));
    assert_eq!(create("unanswered"), (false, true));
    assert_eq!(create("late"), (true, true));
    assert!(proxy.requests().last().unwrap().at.elapsed() >= Duration::from_secs(1));
    watch.wait_for(r#""name":"late""#);
    assert_eq!(create("cut"), (false, false));
    assert_ne!(watch.wait_exit(), 0);
    assert_eq!(
        proxy
            .requests()
            .iter()
            .filter(|request| request.is_write())
            .count(),
        4
    );
    run(&mut kubectl(&["get", "--raw", &path]));
}

fn pods_run_again_after_a_restart_of_the_api_server() {
    let cluster = Cluster::start().unwrap();
    let ns = cluster.namespace("restart");
    cluster.restart_api_server(|| {
        assert_eq!(cluster.request("GET", "/readyz", None).unwrap_err().code, 0)
    });
    start_pod(&ns, "after", "app:v1");
    wait_container(&ns, "after", "ready", |status| status["ready"] == true);
}

fn nothing_is_left_after_the_owner_is_killed() {
    let mut owner = owner()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let dir = BufReader::new(owner.stdout.take().unwrap())
        .lines()
        .next()
        .expect("a second cluster starts")
        .unwrap();
    // The supervisor has the folder as an argument, and its children have it as their home.
    let processes = || {
        let mentions = |file| {
            std::fs::read(file).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&dir))
        };
        let all = std::fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.path());
        all.filter(|process| mentions(process.join("cmdline")) || mentions(process.join("environ")))
            .count()
    };
    assert_eq!(
        processes(),
        6,
        "unshare, the supervisor and the four of the control plane"
    );
    owner.kill().unwrap();
    owner.wait().unwrap();
    wait_for("the cluster to go", || {
        match (processes(), Path::new(&dir).exists()) {
            (0, false) => Ok(()),
            (count, exists) => Err(format!("{count} processes; {dir} exists: {exists}")),
        }
    });
}

fn a_machine_without_unshare_is_told_what_to_do() {
    let output = owner().env("PATH", "/nonexistent").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        message.contains("cannot run unshare") && message.contains("util-linux"),
        "{message}"
    );
}
