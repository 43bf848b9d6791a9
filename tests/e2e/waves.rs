//! `start --wave` over two real control planes: the shared one, and the one with more routers.

use std::{
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use ::sandbox::{App, Fault, Load, Mock, Namespace, Response, holds_for, wait_for};
use serde_json::{Value, json};

use crate::{
    groups::{SELECTOR, assert_run, install_chart},
    namespace, namespace_with_routers,
    resident::{Controller, namespace_with_crd},
    routing::unrouted,
    support::*,
};

tests![
    killed_in_each_wave_it_carries_on_under_other_names,
    a_bad_second_wave_goes_back_and_offers_to_undo_the_first,
    a_cluster_that_is_cut_off_holds_its_wave_and_delays_no_rollback,
    nothing_is_written_unless_every_context_is_fit,
    what_runs_already_or_has_no_route_still_bakes,
    several_workloads_in_each_context_move_and_fail_as_one,
    no_release_starts_before_every_command_and_a_held_change_is_spared,
    helm_goes_wave_by_wave_also_where_a_controller_runs,
];

/// A machine with a kubeconfig of its own. Commands run in the folder of `home`.
struct Machine<'a> {
    home: &'a Namespace,
    kubeconfig: PathBuf,
}

impl<'a> Machine<'a> {
    /// Each context is the only one of a kubeconfig, under a new name.
    fn new(home: &'a Namespace, contexts: &[(&str, PathBuf)]) -> Self {
        let (mut clusters, mut users, mut named) = (Vec::new(), Vec::new(), Vec::new());
        for (name, path) in contexts {
            let file: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
            let namespace = &file["contexts"][0]["context"]["namespace"];
            let context = json!({"cluster": name, "user": name, "namespace": namespace});
            clusters.push(json!({"name": name, "cluster": file["clusters"][0]["cluster"]}));
            users.push(json!({"name": name, "user": file["users"][0]["user"]}));
            named.push(json!({"name": name, "context": context}));
        }
        let file = json!({"apiVersion": "v1", "kind": "Config", "clusters": clusters, "users": users, "contexts": named});
        let kubeconfig = home.write(&format!("{}.contexts", contexts[0].0), &file.to_string());
        Self { home, kubeconfig }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.home.plugin(line);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.command(line), self.home.dir())
    }

    fn spawn_with(&self, line: &str, script: &str) -> Running {
        let mut command = self.command(line);
        Running::start(command.args(["--", "sh", "-c", script]), self.home.dir())
    }

    #[track_caller]
    fn run(&self, line: &str) -> Ran {
        self.spawn(line).finish()
    }

    fn lines_of(&self, file: &str) -> Vec<String> {
        let text = std::fs::read_to_string(self.home.dir().join(file)).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }
}

/// The status in the record of `web`, wherever that is stored. Null if there is none.
fn stored(ns: &Namespace) -> Value {
    if let Some(map) = ns.find("ConfigMap", "web.rollout") {
        return serde_json::from_str(map["data"]["status"].as_str().unwrap_or("null")).unwrap();
    }
    Value::Null
}

#[track_caller]
fn await_reason(ns: &Namespace, reason: &str) -> Value {
    wait_for(&format!("{reason} in {}", ns.name()), || {
        let status = stored(ns);
        if status["reason"] == reason {
            return Ok(status);
        }
        Err(format!("{} {}", status["reason"], status["message"]))
    })
}

#[track_caller]
fn assert_given_back(ns: &Namespace, wanted: &str) {
    assert_eq!(image(ns), wanted, "{}", ns.name());
    assert_eq!(ns.get("Deployment", "web")["spec"]["paused"], Value::Null);
    assert_eq!(stored(ns), Value::Null);
    assert_no_scaffolding(ns);
}

#[track_caller]
fn assert_no_failures(loads: impl IntoIterator<Item = Load>) {
    for load in loads {
        load.stop().assert_no_failures();
    }
}

fn killed_in_each_wave_it_carries_on_under_other_names() {
    let all = [namespace(), namespace(), namespace_with_routers()];
    let [staging, eu, us] = &all;
    let apps = all.each_ref().map(|ns| ns.app(2));
    let originals = all.each_ref().map(Original::of);
    let loads = apps.each_ref().map(|app| app.traffic().rate(30).start());
    let files = all.each_ref().map(Namespace::kubeconfig);
    let machine = |[first, second, third]: [&str; 3]| {
        let contexts = [
            (first, files[0].clone()),
            (second, files[1].clone()),
            (third, files[2].clone()),
        ];
        let machine = Machine::new(staging, &contexts);
        let waves = format!("--wave {first} --wave {second},{third}");
        (machine, format!("start web --steps 50 --settle 1s {waves}"))
    };
    let script = "kubectl config current-context >> ran; cat ${KUBECONFIG%%:*} >> given; \
                  kubectl set image deploy/web app=app:v2 # swordfish";
    let untouched = [eu, us].map(versions);

    let (laptop, line) = machine(["ctx-staging", "ctx-eu", "ctx-us"]);
    let first = laptop.spawn_with(&format!("{line} --bake 1h"), script);
    await_reason(staging, "WaitingForApproval");
    staging.run("promote web --no-wait").ok();
    await_reason(staging, "Baking");
    apps[0].sample(50).assert_share("v2", 100.0);
    assert_eq!(apps[0].pods_of("app:v1").len(), 2);
    drop(first);
    assert_eq!([eu, us].map(versions), untouched);

    let (runner, line) = machine(["ci-a", "ci-b", "ci-c"]);
    let second = runner.spawn_with(&format!("{line} --bake 4s"), script);
    for ns in [eu, us] {
        await_reason(ns, "WaitingForApproval");
    }
    drop(second);
    assert_given_back(staging, "app:v2");
    for ns in &all {
        let kept = json!([versions(ns), ns.list("Event", "")]).to_string();
        for text in ["ctx-", "ci-a", "ci-b", "ci-c", "swordfish"] {
            assert!(!kept.contains(text), "{text} is in {kept}");
        }
    }

    // One approval passes the gate of both.
    let (other, line) = machine(["one", "two", "three"]);
    let third = other.spawn_with(&format!("{line} --bake 4s"), script);
    third.wait_to_say("Approve");
    eu.run("promote web --no-wait").ok();
    third
        .finish()
        .ok()
        .says("Wave 1 of 2 (one) has passed already");
    let mut ran = other.lines_of("ran");
    ran[1..].sort();
    assert_eq!(ran, ["ctx-staging", "ci-b", "ci-c"]);
    assert!(!other.lines_of("given").concat().contains("token"));
    for (ns, original) in all.iter().zip(&originals) {
        assert_given_back(ns, "app:v2");
        original.assert_restored(ns);
    }

    // Now the same line is a new release, as the script may deploy something else. It has baked.
    let again = other.spawn_with(&format!("{line} --bake 4s"), script);
    let again = again.finish().ok().says("nothing to release");
    assert!(!again.stderr.contains("baking"), "{}", again.stderr);
    assert_eq!(other.lines_of("ran").len(), 6);
    assert_no_failures(loads);
}

fn a_bad_second_wave_goes_back_and_offers_to_undo_the_first() {
    let all = [namespace(), namespace(), namespace_with_routers()];
    let ([staging, eu, us], last) = (&all, namespace());
    let apps = all.each_ref().map(|ns| ns.app(2));
    unrouted(&last, "web", "v1", 1);
    let mock = Mock::start();
    let mut own = spec(&[50]);
    own["steps"][0]["pause"] = json!("0s");
    own["checks"] = json!([{"name": "orders", "interval": "1s", "failureThreshold": 1, "webhook": {"url": mock.url("/orders")}}]);
    us.store(&own).ok();
    let loads = apps.each_ref().map(|app| app.traffic().rate(30).start());
    let files = [staging, eu, us, &last].map(Namespace::kubeconfig);
    let names = ["staging's", "eu", "us", "ap"];
    let contexts: Vec<_> = names.into_iter().zip(files).collect();
    let machine = Machine::new(staging, &contexts);
    let line = "start deploy/web --image app=app:v2 --steps 50 --pause 0s --settle 1s \
                --wave staging's --wave eu,us --wave ap";
    let untouched = versions(&last);

    // The check of a workload's own Rollout still runs during the bake.
    let running = machine.spawn(&format!("{line} --bake 8s"));
    running.wait_to_say("Wave 2 of 3");
    await_reason(us, "Baking");
    mock.answer("/orders", Response::Status(500));
    let failed = running.finish().exits(3).says("check orders failed");
    let failed = failed.says("staging's runs app:v2").says("Not started: ap");
    assert_given_back(staging, "app:v2");
    assert_given_back(eu, "app:v1");
    assert_eq!(us.status()["phase"], "RolledBack");
    for app in &apps[1..] {
        app.sample(50).assert_share("v1", 100.0);
    }
    assert_eq!(versions(&last), untouched);

    let before = all.each_ref().map(versions);
    machine.run(line).exits(3).says("orders").says("--retry");
    assert_eq!(all.each_ref().map(versions), before);

    let mut offered = failed.stderr.lines();
    let offered = offered.find(|it| it.trim().starts_with("kubectl rollouts undo"));
    let mut shell = staging.command("sh");
    shell.args(["-c", offered.unwrap()]);
    shell.env("KUBECONFIG", &machine.kubeconfig);
    staging.finish(with_plugin_on_path(&mut shell)).ok();
    assert_given_back(staging, "app:v1");

    mock.answer("/orders", Response::Status(200));
    machine.run(&format!("{line} --retry")).ok();
    for ns in [staging, eu, &last] {
        assert_given_back(ns, "app:v2");
    }
    assert_eq!(us.status()["phase"], "Healthy");
    assert_eq!(image(us), "app:v2");
    machine.run(line).ok().says("Every context runs");
    assert_no_failures(loads);
}

fn a_cluster_that_is_cut_off_holds_its_wave_and_delays_no_rollback() {
    let all = [namespace(), namespace_with_routers()];
    let [eu, us] = &all;
    let apps = all.each_ref().map(|ns| ns.app(2));
    let loads = apps.each_ref().map(|app| app.traffic().rate(30).start());
    let is_cut = Arc::new(AtomicBool::new(false));
    let proxy = us.proxy({
        let is_cut = is_cut.clone();
        move |_| match is_cut.load(Ordering::SeqCst) {
            true => Fault::CutAll,
            false => Fault::Pass,
        }
    });
    let cut = |on| {
        is_cut.store(on, Ordering::SeqCst);
        proxy.cut();
    };
    let machine = Machine::new(
        eu,
        &[("eu", eu.kubeconfig()), ("us", proxy.kubeconfig().into())],
    );
    let line = |version| {
        format!("start web --image app=app:{version} --steps 20,60 --settle 1s --wave eu,us")
    };
    let await_gates = |step: u64| {
        for ns in &all {
            wait_for(&format!("the gate of step {step}"), || {
                let status = stored(ns);
                let is_there =
                    status["reason"] == "WaitingForApproval" && status["release"]["step"] == step;
                is_there.then_some(()).ok_or(status.to_string())
            });
        }
    };
    let roll_eu_back = || {
        eu.run("rollback web --no-wait").ok();
        wait_for("eu to be given back", || match stored(eu) {
            Value::Null => Ok(()),
            status => Err(status.to_string()),
        });
        assert_given_back(eu, "app:v1");
    };

    cut(true);
    let before = versions(eu);
    machine.run(&line("v2")).exits(1).says("us: ");
    assert_eq!(versions(eu), before);
    cut(false);

    // An approval waits for the cluster that is away, and counts once it is back.
    let running = machine.spawn(&line("v2"));
    await_gates(1);
    cut(true);
    running.wait_to_say("us cannot be reached");
    eu.run("promote web --no-wait");
    holds_for(Duration::from_secs(3), "eu to stay at step 1", || {
        let release = stored(eu)["release"].clone();
        (release["step"] == 1)
            .then_some(())
            .ok_or(release.to_string())
    });
    cut(false);
    running.wait_to_say("us answers again");
    wait_for("step 2", || {
        eu.run("promote web --step 1 --no-wait");
        let release = stored(us)["release"].clone();
        (release["step"] == 2)
            .then_some(())
            .ok_or(release.to_string())
    });
    await_gates(2);

    // This run rolls it back when it returns.
    cut(true);
    roll_eu_back();
    assert_eq!(image(us), "app:v2");
    cut(false);
    running.finish().exits(3);
    assert_given_back(us, "app:v1");

    // And so does the next run.
    let running = machine.spawn(&line("v3"));
    await_gates(1);
    cut(true);
    roll_eu_back();
    running.signal("INT");
    running.finish().exits(6).says("us is not known to be back");
    let timed = machine.run(&format!("{} --timeout 5s", line("v3")));
    timed.exits(6).says("us is not known to be back");
    cut(false);
    machine.run(&line("v3")).exits(3);
    assert_given_back(us, "app:v1");
    assert_no_failures(loads);
}

fn nothing_is_written_unless_every_context_is_fit() {
    let all = [namespace(), namespace_with_routers(), namespace()];
    let [first, second, empty] = &all;
    for ns in [first, second] {
        unrouted(ns, "web", "v1", 1);
    }
    unrouted(empty, "api", "v1", 1);
    let user = ::sandbox::USERS[0];
    second.grant(user, "ClusterRole", "view");
    let alias = first.proxy(|_| Fault::Pass);
    let contexts = [
        ("a", first.kubeconfig()),
        ("b", second.kubeconfig()),
        ("alias", alias.kubeconfig().into()),
        ("empty", empty.kubeconfig()),
        ("viewer", second.kubeconfig_for(user)),
    ];
    let machine = Machine::new(first, &contexts);
    let before = all.each_ref().map(versions);
    for (line, code, text) in [
        ("--wave a --wave c -- touch ran", 2, "no context \"c\""),
        ("--wave a --wave b,a -- touch ran", 2, "named twice"),
        ("--wave a, -- touch ran", 2, "name is empty"),
        ("--wave a --wave alias -- touch ran", 2, "same namespace"),
        ("--wave a --context b -- touch ran", 2, "for one cluster"),
        ("--wave a --no-wait -- touch ran", 2, "cannot be used with"),
        ("--bake 1s --image app=x", 2, "--wave"),
        ("--wave a,b -- kubectl apply -f -", 2, "stdin"),
        (
            "--wave a,b -- kubectl --context a apply",
            2,
            "context \"a\"",
        ),
        ("--wave a --image other=x", 2, "no container"),
        ("--wave a --wave empty --image app=x", 1, "empty: "),
        ("--wave a --wave empty -- touch ran", 1, "--allow-missing"),
        ("--wave a --wave viewer -- touch ran", 1, "viewer: "),
    ] {
        let ran = machine.run(&format!("start deploy/web {line}"));
        ran.exits(code).says(text);
    }
    assert!(!first.dir().join("ran").exists());
    assert_eq!(all.each_ref().map(versions), before);

    // A command that fails takes its wave back. That rejects nothing, so it can be run again.
    let line = "start web --steps 50 --pause 0s --wave a,b";
    let script = "kubectl set image deploy/web app=app:v2; [ $HELM_KUBECONTEXT = a -o -e mended ]";
    let failed = machine.spawn_with(line, script).finish();
    failed.exits(1).says("b: `sh` failed");
    for ns in [first, second] {
        assert_given_back(ns, "app:v1");
    }
    first.write("mended", "");
    machine.spawn_with(line, script).finish().ok();
    for ns in [first, second] {
        assert_given_back(ns, "app:v2");
    }
}

fn what_runs_already_or_has_no_route_still_bakes() {
    let all = [namespace(), namespace(), namespace_with_routers()];
    let [has_it, unrouted_one, last] = &all;
    unrouted(has_it, "web", "v2", 1);
    let app = unrouted(unrouted_one, "web", "v1", 1);
    unrouted(last, "web", "v1", 1);
    let files = all.each_ref().map(Namespace::kubeconfig);
    let contexts = [
        ("a", files[0].clone()),
        ("b", files[1].clone()),
        ("c", files[2].clone()),
    ];
    let machine = Machine::new(has_it, &contexts);
    let line = "start web --image app=app:v2 --steps 50 --pause 0s --wave a --wave b --wave c";

    let before = versions(unrouted_one);
    let running = machine.spawn(&format!("{line} --bake 1h"));
    running.wait_to_say("a: baking for 1h");
    running.signal("INT");
    running.finish().exits(1).says("Run the same command again");
    let timed = machine.run(&format!("{line} --bake 1h --timeout 2s"));
    timed.exits(4);
    assert_eq!(versions(unrouted_one), before);
    assert_given_back(has_it, "app:v2");

    // With no route, the old pods get requests until they are gone.
    let running = machine.spawn(&format!("{line} --bake 4s"));
    await_reason(unrouted_one, "Baking");
    let shared_at = wait_for("the old pods to go", || {
        let now = Instant::now();
        let old = app.pods_of("app:v1");
        old.is_empty().then_some(now).ok_or(format!("{old:?}"))
    });
    running.wait_to_say("Wave 3 of 3");
    assert!(shared_at.elapsed() >= Duration::from_secs(4));
    running.finish().ok().says("b: baking for 4s");
    assert_given_back(last, "app:v2");

    // A command may change config only, so the pods' earlier bake does not count.
    let line = "start web --wave b --wave c --bake 1s";
    let ran = machine.spawn_with(line, "true").finish();
    ran.ok().says("b: baking for 1s");
    scale(unrouted_one, 0);
    let ran = machine.spawn_with(line, "echo").finish();
    ran.exits(1).says("b: it is scaled to zero");
}

fn several_workloads_in_each_context_move_and_fail_as_one() {
    let all = [namespace(), namespace_with_routers()];
    let [eu, us] = &all;
    for ns in &all {
        for name in ["web", "worker"] {
            unrouted(ns, name, "v1", 1);
        }
    }
    let machine = Machine::new(eu, &[("eu", eu.kubeconfig()), ("us", us.kubeconfig())]);
    let line = "start -l app --steps 50 --wave eu,us";
    let assert_all_run = |wanted: &str| {
        for ns in &all {
            assert_given_back(ns, wanted);
            let worker = ns.get("Deployment", "worker");
            let containers = &worker["spec"]["template"]["spec"]["containers"];
            assert_eq!(containers[0]["image"], wanted);
            assert_eq!(ns.find("ConfigMap", "worker.rollout"), None);
        }
    };

    let bad = "kubectl set image deploy/web deploy/worker app=app:v2; \
               [ $HELM_KUBECONTEXT = eu ] || kubectl set image deploy/worker app=app:v2-crash";
    let mut command = machine.command(line);
    command.args(["--on-rollback", "echo $HELM_KUBECONTEXT >> undone"]);
    let failed = eu.finish(command.args(["--", "sh", "-c", bad]));
    failed.exits(3).says("Back on the old version: eu, us");
    assert_all_run("app:v1");
    let mut undone = machine.lines_of("undone");
    undone.sort();
    assert_eq!(undone, ["eu", "us"]);

    let good = "echo >> ran; kubectl set image deploy/web deploy/worker app=app:v3";
    let killed = machine.spawn_with(line, good);
    for ns in &all {
        await_reason(ns, "WaitingForApproval");
    }
    drop(killed);
    let running = machine.spawn_with(line, good);
    running.wait_to_say("us: deployment/worker: Approve");
    us.run("promote worker --no-wait").ok();
    running.finish().ok();
    assert_all_run("app:v3");
    assert_eq!(machine.lines_of("ran").len(), 2);
}

fn no_release_starts_before_every_command_and_a_held_change_is_spared() {
    let all = [namespace(), namespace()];
    let [eu, us] = &all;
    let apps = all.each_ref().map(|ns| unrouted(ns, "web", "v1", 1));
    let machine = Machine::new(eu, &[("eu", eu.kubeconfig()), ("us", us.kubeconfig())]);
    let line = "start web --steps 50 --pause 0s --wave eu,us";

    // The command that comes second is slow, in both runs.
    let script = "echo >> ran; n=0; while [ $(wc -l < ran) != 1 -a ! -e go -a $n != 600 ]; do \
                  sleep 0.1; n=$((n+1)); done; kubectl set image deploy/web app=app:v2";
    let await_runs = |count| {
        wait_for("the command", || match machine.lines_of("ran").len() {
            runs if runs == count => Ok(()),
            runs => Err(runs.to_string()),
        })
    };
    let killed = machine.spawn_with(line, script);
    await_runs(2);
    wait_for("the first note", || {
        let annotations = all
            .each_ref()
            .map(|ns| ns.get("Deployment", "web").to_string());
        let is_noted = annotations.iter().any(|it| it.contains("io/wave"));
        is_noted.then_some(()).ok_or("none".to_owned())
    });
    drop(killed);
    let running = machine.spawn_with(line, script);
    await_runs(3);
    holds_for(Duration::from_secs(3), "no new pod", || {
        match apps.each_ref().map(|app| app.pods_of("app:v2").len()) {
            [0, 0] => Ok(()),
            counts => Err(format!("{counts:?}")),
        }
    });
    eu.write("go", "");
    running.finish().ok();

    // A command that fails has no claim to a change that was held before it.
    let own = json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": []});
    eu.store(&own).ok();
    apps[0].set_image("app:v3");
    machine.spawn_with(line, "false").finish().exits(1);
    assert_eq!(image(eu), "app:v3");
    assert_eq!(eu.status()["phase"], "Pending");
}

fn helm_goes_wave_by_wave_also_where_a_controller_runs() {
    let (eu, us) = (namespace_with_crd(), namespace());
    let _controller = Controller::of(&eu, "");
    let loads = [&eu, &us].map(|ns| {
        install_chart(ns);
        let api = App::existing(ns, "api");
        api.wait_serving();
        api.traffic().method("POST").rate(20).start()
    });
    let machine = Machine::new(&eu, &[("eu", eu.kubeconfig()), ("us", us.kubeconfig())]);
    let upgrade = |values: &str| {
        machine.run(&format!(
            "start -l {SELECTOR} --steps 50 --pause 0s --settle 1s --wave eu --wave us --bake 2s \
             -- helm upgrade shop ./chart --set {values}"
        ))
    };

    upgrade("api=v2,worker=v2").ok();
    for ns in [&eu, &us] {
        assert_run(ns, &[("api", "v2"), ("worker", "v2")]);
    }

    let untouched = versions(&us);
    let failed = upgrade("api=v3,worker=v3-crash").exits(3);
    failed.says("Not started: us");
    assert_run(&eu, &[("api", "v2"), ("worker", "v2")]);
    assert_eq!(versions(&us), untouched);
    assert_no_failures(loads);
    for ns in [&eu, &us] {
        assert_no_scaffolding(ns);
    }
}
