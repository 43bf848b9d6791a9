//! `start … -- COMMAND` with commands that fail, hang, cheat or are killed. `helm/command.rs` has
//! real Helm.

use std::{process::Command, time::Duration};

use ::sandbox::{App, Namespace, Terminal, holds_for, wait_for};
use serde_json::{Value, json};

use crate::{namespace, routing::unrouted, styles::Workload, support::*};

tests![
    bad_input_runs_nothing,
    a_command_that_fails_or_changes_nothing_leaves_nothing,
    the_command_gets_the_terminal_and_each_signal_once,
    the_command_works_where_the_flags_point,
    running_it_again_picks_up_after_a_kill,
    what_gets_past_the_hold_is_no_success,
    a_change_that_is_dropped_with_the_rollout_is_no_success,
    an_earlier_release_does_not_end_while_the_command_runs,
    standing_rollouts_wait_for_the_command_and_fail_as_one,
    a_first_install_and_a_stateful_set_go_through_helms_wait,
];

const QUICK: &str = "--steps 50 --pause 0s --settle 1s";
const SET_V2: &str = "kubectl set image deploy/web app=app:v2";
/// Shell that makes the file `ready`, and then waits for the file `go`, for a minute at most.
const AWAIT_GO: &str =
    "touch ready; for i in $(seq 600); do [ -e go ] && break; sleep 0.1; done; rm -f ready go";

fn start(ns: &Namespace, flags: &str, script: &str) -> Command {
    let mut command = ns.plugin(&format!("start {flags}"));
    command.args(["--", "sh", "-c", script]);
    command
}

fn start_with_hook(ns: &Namespace, flags: &str, hook: &str, script: &str) -> Command {
    let mut command = ns.plugin(&format!("start {flags}"));
    command.args(["--on-rollback", hook, "--", "sh", "-c", script]);
    command
}

#[track_caller]
fn await_file(ns: &Namespace, name: &str) {
    wait_for(&format!("the file {name}"), || {
        let exists = ns.dir().join(name).exists();
        exists.then_some(()).ok_or_else(String::new)
    });
}

#[track_caller]
fn assert_given_back(ns: &Namespace, wanted_image: &str) {
    let deployment = ns.get("Deployment", "web");
    assert_eq!(deployment["spec"]["paused"], Value::Null);
    assert_eq!(image(ns), wanted_image);
    assert_eq!(ns.find("ConfigMap", "web.rollout"), None);
    assert_no_scaffolding(ns);
}

fn bad_input_runs_nothing() {
    let ns = namespace();
    unrouted(&ns, "web", "v1", 1);
    unrouted(&ns, "api", "v1", 1);
    let before = versions(&ns);
    for (line, code, text) in [
        ("-- touch ran", 2, "name a workload"),
        ("deploy/web", 2, "or a command after `--`"),
        ("web api --image app=x", 2, "takes one workload"),
        ("web --image app=x -- touch ran", 2, "cannot be used with"),
        ("web -l a=b -- touch ran", 2, "cannot be used with"),
        ("-l= -- touch ran", 2, "is empty"),
        ("web api --service web -- touch ran", 2, "for one workload"),
        (
            "deploy/wbe -- touch ran",
            1,
            "It has deployment/api, deployment/web.",
        ),
        ("-l app=wbe -- touch ran", 1, "--allow-missing"),
        ("web --service none -- touch ran", 1, "service/none"),
        (
            "web -- helm upgrade web . -n shop",
            2,
            "the namespace \"shop\"",
        ),
        (
            "web -- kubectl --context=prod apply",
            2,
            "the context \"prod\"",
        ),
        ("deploy/new --allow-missing -- true", 1, "after the command"),
    ] {
        ns.run(&format!("start {line}")).exits(code).says(text);
    }
    assert!(!ns.dir().join("ran").exists());
    assert_eq!(versions(&ns), before);
}

fn a_command_that_fails_or_changes_nothing_leaves_nothing() {
    let ns = namespace();
    let app = ns.app(2);
    let (original, pods, load) = (Original::of(&ns), app.pods_of("app:v1"), app.load());
    let run = |flags: &str, hook: &str, script: &str| {
        let flags = format!("deploy/web {QUICK} {flags}");
        let ran = ns.finish(&mut start_with_hook(&ns, &flags, hook, script));
        assert_given_back(&ns, "app:v1");
        ran
    };
    let hook = "echo undoing; touch undone";

    let quiet = run("", hook, "kubectl get deploy web -o json").ok();
    assert_eq!(quiet.json()["spec"]["paused"], true);
    quiet.says("nothing to release");
    run("", hook, "exit 3").exits(1).says("exit status: 3");
    ns.run("start web -- no-such-program")
        .exits(1)
        .says("cannot run `no-such-program`");
    assert_given_back(&ns, "app:v1");
    assert!(!ns.dir().join("undone").exists());

    let failed = run("", hook, &format!("{SET_V2} -o json; sleep 1; exit 7"))
        .exits(1)
        .says("undoing")
        .says("Back on the old version: deployment/web");
    assert_eq!(failed.json()["kind"], "Deployment");

    // As `helm rollback` does if Helm's previous revision is one that failed.
    let wrong = "kubectl set image deploy/web app=app:v0; exit 9";
    run("", wrong, &format!("{SET_V2}; false"))
        .exits(1)
        .says("(app:v0), which is not the old version")
        .says("--on-rollback command failed with exit status: 9");

    run("--timeout 15s", "true", &format!("{SET_V2}; exec sleep 60"))
        .exits(4)
        .says("timed out after 15s while `sh` ran");

    assert_eq!((app.pods_of("app:v1"), app.pods().len()), (pods, 2));
    assert_eq!(ns.list("Lease", ""), [] as [Value; 0]);
    original.assert_restored(&ns);
    let report = load.stop();
    report.assert_no_failures();
    report.assert_share("v1", 100.0);
}

fn the_command_gets_the_terminal_and_each_signal_once() {
    let ns = namespace();
    unrouted(&ns, "web", "v1", 1);
    let trap =
        "for s in INT TERM HUP; do trap \"echo $s >> signals; (sleep 1; touch go) &\" $s; done";
    let signals = || std::fs::read_to_string(ns.dir().join("signals")).unwrap();

    let ask = "[ -t 0 ] && [ -t 1 ] && echo 'Which tag?' && read tag";
    let script = format!("{trap}; {ask} && kubectl set image deploy/web app=app:$tag; {AWAIT_GO}");
    let mut terminal = Terminal::spawn(&start(&ns, "web", &script), 200, 50);
    terminal.wait_for("Which tag?");
    terminal.send("v2\r");
    terminal.wait_for("held until the command");
    await_file(&ns, "ready");
    terminal.send("\x03");
    assert_eq!(terminal.wait_exit(), 1);
    terminal.wait_for("interrupted while `sh` ran");
    assert_eq!(signals(), "INT\n");
    assert_given_back(&ns, "app:v1");

    // The script exits with 0, which does not make it a success.
    let script = format!("{trap}; {SET_V2}; {AWAIT_GO}");
    let running = Running::start(&mut start(&ns, "web", &script), ns.dir());
    await_file(&ns, "ready");
    running.signal("TERM");
    running.finish().exits(1).says("interrupted");
    assert_eq!(signals(), "INT\nTERM\n");
    assert_given_back(&ns, "app:v1");
}

fn the_command_works_where_the_flags_point() {
    let (ns, elsewhere) = (namespace(), namespace());
    let app = unrouted(&ns, "web", "v1", 1);
    unrouted(&elsewhere, "web", "v1", 1);
    let text = std::fs::read_to_string(elsewhere.kubeconfig()).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let mut context = config["contexts"][0].clone();
    (context["name"], context["context"]["namespace"]) = (json!("prod"), json!(ns.name()));
    config["contexts"].as_array_mut().unwrap().push(context);
    elsewhere.write("two-contexts", &config.to_string());
    let temporary = elsewhere.write("tmp/keep", "").with_file_name("");

    for (tag, flags) in [
        ("v2", format!("-n {}", ns.name())),
        ("v3", "--kubeconfig two-contexts --context prod".to_owned()),
    ] {
        let script = format!(
            "cd /; kubectl set image deploy/web app=app:{tag} >&2; helm list >&2 && helm env HELM_NAMESPACE"
        );
        let mut command = start(&elsewhere, &format!("web {QUICK} {flags}"), &script);
        let ran = elsewhere.finish(command.env("TMPDIR", &temporary)).ok();
        assert_eq!(ran.stdout.trim(), ns.name());
        assert_eq!(app.pods_of(&format!("app:{tag}")).len(), 1);
    }
    assert_eq!(image(&elsewhere), "app:v1");
    assert_eq!(std::fs::read_dir(temporary).unwrap().count(), 1);
}

fn running_it_again_picks_up_after_a_kill() {
    let ns = namespace();
    let app = ns.app(2);
    let load = app.load();
    let mut route = App::manifests("web", "", 0)[2].clone();
    (route["metadata"]["name"], route["spec"]["hostnames"]) = (json!("new"), json!(["new.test"]));
    ns.write("route.json", &route.to_string());
    let flags = "deploy/web --steps 50 --settle 1s";
    let deploy = format!("{SET_V2}; kubectl apply -f route.json");

    // While the command runs.
    let script = format!("{SET_V2}; kill -KILL $PPID");
    assert_eq!(ns.finish(&mut start(&ns, flags, &script)).code, None);
    assert_eq!(app.pods_of("app:v2").len(), 0);

    // At the gate. The route that the command added is a part of the release.
    let second = Running::start(&mut start(&ns, flags, &deploy), ns.dir());
    second.wait_to_say("kubectl rollouts promote");
    assert_share(&app, "v2", 50.0);
    ns.gateway().traffic("new.test").wait_share("v2", 50.0);
    drop(second);

    let mut third = Running::start(&mut start(&ns, flags, &deploy), ns.dir());
    third.wait_to_say("kubectl rollouts promote");
    assert!(!third.has_ended());
    ns.run("promote web --no-wait").ok();
    third.finish().ok().says("is released");
    assert_eq!(app.pods_of("app:v2").len(), 2);
    assert_given_back(&ns, "app:v2");
    load.stop().assert_no_failures();
}

fn what_gets_past_the_hold_is_no_success() {
    let ns = namespace();
    let app = unrouted(&ns, "web", "v1", 2);
    let run = |script: &str| ns.finish(&mut start(&ns, &format!("web {QUICK}"), script));
    let replace = |tag: &str| {
        let manifest = &App::manifests("web", &format!("app:{tag}"), 2)[0];
        ns.write("web.json", &manifest.to_string());
        "kubectl replace --force -f web.json && kubectl rollout status deploy/web"
    };

    // The hold is put back while the command runs, so the pod that Kubernetes started goes again.
    let lift =
        "kubectl set image deploy/web app=app:v2-neverready; kubectl rollout resume deploy/web";
    let held = "kubectl wait --for=jsonpath={.spec.paused}=true deploy/web";
    run(&format!("{lift} && {held} && exit 7"))
        .exits(1)
        .says("exit status: 7");
    assert_given_back(&ns, "app:v1");
    assert_eq!((app.pods_of("app:v1").len(), app.pods().len()), (2, 2));

    run(replace("v3")).exits(6).says("got past the gates");
    assert_given_back(&ns, "app:v3");

    run(&format!("{}; false", replace("v4")))
        .exits(1)
        .says("Back on the old version");
    assert_given_back(&ns, "app:v3");
    assert_eq!(app.pods_of("app:v4").len(), 0);

    run("kubectl delete configmap web.rollout; kubectl set image deploy/web app=app:v5")
        .ok()
        .says("is released");
    assert_given_back(&ns, "app:v5");

    scale(&ns, 0);
    run("kubectl set image deploy/web app=app:v6").ok();
    assert_given_back(&ns, "app:v6");
}

fn standing_rollouts_wait_for_the_command_and_fail_as_one() {
    let ns = namespace();
    let (web, api) = (ns.app(2), unrouted(&ns, "api", "v1", 2));
    ns.store(&spec(&[50])).ok();
    let of_api = json!({"workloadRef": {"kind": "Deployment", "name": "api"}, "steps": [{"replicas": 1, "pause": "0s"}], "rollbackWindow": {"revisions": 1}});
    ns.write("api.json", &rollout("api", &of_api).to_string());
    ns.run("apply -f api.json").ok();
    let (_driver, load) = (resident(&ns), web.load());
    let deploy = |tag: &str| format!("{SET_V2}; kubectl set image deploy/api app=app:{tag}");
    ns.finish(&mut start(&ns, "web api --steps 5", "true"))
        .exits(2)
        .says("has the Rollout");

    let script = format!("{}; {AWAIT_GO}", deploy("v2-crash"));
    let running = Running::start(&mut start(&ns, "web api", &script), ns.dir());
    await_file(&ns, "ready");
    ns.wait_status("the change", |it| it["reason"] == "CommandRunning");
    holds_for(Duration::from_secs(2), "no new pod", || {
        match web.pods().len() {
            2 => Ok(()),
            count => Err(format!("{count} pods")),
        }
    });
    ns.write("go", "");
    running
        .finish()
        .exits(3)
        .says("error: deployment/api: ")
        .says("Back on the old version: deployment/web, deployment/api");
    let assert_old = || {
        for app in [&web, &api] {
            assert_eq!((app.pods_of("app:v1").len(), app.pods().len()), (2, 2));
        }
    };
    assert_old();

    // The revision that failed stays rejected. The one that went back with it does not.
    ns.finish(&mut start(&ns, "web api", &deploy("v2-crash")))
        .exits(3)
        .says("was rolled back before");
    assert_eq!(image(&ns), "app:v1");
    let api_alone = "kubectl set image deploy/api app=app:v3";
    ns.finish(&mut start(&ns, "web api", api_alone)).ok();
    ns.finish(&mut start(&ns, "web api --for gate", &deploy("v3")))
        .ok();
    assert_eq!(api.pods_of("app:v3").len(), 2);
    assert_share(&web, "v2", 50.0);

    // Applying the old versions again is a success: a rollback of one, and the window of the other.
    let revert = format!("kubectl set image deploy/web deploy/api app=app:v1; {AWAIT_GO}");
    let running = Running::start(&mut start(&ns, "web api", &revert), ns.dir());
    running.wait_to_say("deployment/api: the change is held until the command");
    assert_eq!(api.pods_of("app:v1").len(), 0);
    ns.write("go", "");
    running.finish().ok().says("rollback window");
    assert_old();

    // One that needs no approval waits for the other, and goes back with it.
    let both = "kubectl set image deploy/web deploy/api app=app:v4";
    let running = Running::start(&mut start(&ns, "web api", both), ns.dir());
    running.wait_to_say("kubectl rollouts promote group/web");
    assert_eq!(api.pods_of("app:v4").len(), 1);
    ns.run("rollback web --no-wait").ok();
    running.finish().exits(3);
    assert_old();
    for name in ["web", "api"] {
        assert_eq!(ns.get("Deployment", name)["spec"]["paused"], true);
    }
    load.stop().assert_no_failures();
}

fn a_first_install_and_a_stateful_set_go_through_helms_wait() {
    let ns = namespace();
    let workload = Workload::deploy(&ns, "StatefulSet", |_| {});
    let strategy = workload.get()["spec"]["updateStrategy"].clone();
    let mut set = workload.manifests[0].clone();
    set["spec"]["template"]["spec"]["containers"][0]["image"] = json!("app:v2");
    let worker = &App::manifests("worker", "app:{{ .Values.worker }}", 1)[0];
    ns.write(
        "chart/Chart.yaml",
        "{apiVersion: v2, name: web, version: 1.0.0}",
    );
    for (name, manifest) in [("set", &set), ("worker", worker)] {
        let text = serde_json::to_string_pretty(manifest).unwrap();
        ns.write(&format!("chart/templates/{name}.yaml"), &text);
    }
    let upgrade = |more: &str| {
        let helm = "helm upgrade --install web ./chart --take-ownership --force-conflicts";
        ns.run(&format!(
            "start sts/web deploy/worker {QUICK} -- {helm} {more}"
        ))
    };

    upgrade("--set worker=v1-crash")
        .exits(6)
        .says("deployment/worker is new")
        .says("Back on the old version: statefulset/web");
    workload.await_pods(&[("v1", 3)]);
    ns.kubectl(&["delete", "deploy/worker", "--cascade=foreground"]);

    upgrade("--set worker=v1 --wait --timeout 30s").ok();
    workload.await_pods(&[("v2", 3)]);
    assert_eq!(workload.get()["spec"]["updateStrategy"], strategy);

    let mut agent = App::manifests("agent", "app:v1", 0)[0].clone();
    agent["kind"] = json!("DaemonSet");
    agent["spec"].as_object_mut().unwrap().remove("replicas");
    ns.apply(&agent);
    ns.kubectl(&["rollout", "status", "ds/agent", "--timeout=60s"]);
    ns.run("start ds/agent -- true --wait")
        .ok()
        .says("Helm 4's --wait would time out");
    assert_eq!(ns.list("ConfigMap", "kubectl-rollouts.io/record").len(), 0);
}

fn a_change_that_is_dropped_with_the_rollout_is_no_success() {
    let ns = namespace();
    unrouted(&ns, "web", "v1", 1);
    let plugin = env!("CARGO_BIN_EXE_kubectl-rollouts");
    let script = format!("{SET_V2} && '{plugin}' delete web");
    let mut command = start(&ns, &format!("deploy/web {QUICK}"), &script);
    ns.finish(&mut command)
        .exits(1)
        .says("was given back while the command ran");
    assert_given_back(&ns, "app:v1");
}

fn an_earlier_release_does_not_end_while_the_command_runs() {
    let ns = namespace();
    unrouted(&ns, "web", "v1", 2);
    let first = ns.spawn("start deploy/web --image app=app:v2 --steps 50 --pause 1h --settle 1s");
    wait_for("the first step", || {
        let said = first.stderr();
        said.contains("pauses for 1h").then_some(()).ok_or(said)
    });
    first.signal("TERM");
    first.finish().exits(1);

    let script = format!("{AWAIT_GO}; kubectl set image deploy/web app=app:v3");
    let mut command = start(&ns, &format!("deploy/web {QUICK}"), &script);
    let running = Running::start(&mut command, ns.dir());
    await_file(&ns, "ready");
    ns.wait_status("the pause", |it| it["phase"] == "Paused");
    ns.write("go", "");
    running.finish().ok();
    assert_given_back(&ns, "app:v3");
}
