//! Several workloads as one release, and commands that name several Rollouts.

use std::{process::Command, time::Duration};

use ::sandbox::{App, Fault, Namespace, holds_for, wait_for};
use serde_json::{Value, json};

use crate::{
    namespace,
    resident::{Controller, apply, await_status, namespace_with_crd},
    support::*,
};

tests![
    an_api_and_a_worker_from_one_helm_upgrade_end_the_same_way,
    a_helm_release_that_has_completed_is_undone_as_one,
    a_damaged_member_keeps_no_other_from_its_undo,
    a_command_on_one_member_drives_them_all,
    no_damaged_or_unreadable_member_holds_up_a_rollback,
    a_controller_with_one_worker_releases_a_group_of_three,
    a_selector_or_all_gives_one_exit_code,
    a_member_with_no_change_or_no_pods_speaks_for_no_other,
    a_member_that_waits_still_follows_the_others_back,
];

pub const SELECTOR: &str = "app.kubernetes.io/instance=shop";

/// A Deployment with no Service.
fn worker<'a>(ns: &'a Namespace, name: &str, replicas: u32) -> App<'a> {
    ns.apply(&App::manifests(name, "app:v1", replicas)[0]);
    let deployment = format!("deploy/{name}");
    ns.kubectl(&["rollout", "status", &deployment, "--timeout=60s"]);
    App::existing(ns, name)
}

fn worker_spec(name: &str, steps: Value) -> Value {
    json!({"workloadRef": {"kind": "Deployment", "name": name}, "steps": steps})
}

fn in_group(mut spec: Value) -> Value {
    spec["group"] = json!("shop");
    spec
}

#[track_caller]
fn store(ns: &Namespace, rollouts: &[Value]) {
    let file: String = rollouts.iter().map(Value::to_string).collect();
    ns.write("rollouts.json", &file);
    ns.run("apply -f rollouts.json").ok();
}

#[track_caller]
fn status(ns: &Namespace, name: &str) -> Value {
    ns.run(&format!("status {name} -o json")).ok().json()
}

/// The image of each app's template, and of all its pods.
#[track_caller]
pub fn assert_run(ns: &Namespace, apps: &[(&str, &str)]) {
    for (name, tag) in apps {
        let (app, image) = (App::existing(ns, name), format!("app:{tag}"));
        let spec = &ns.get("Deployment", name)["spec"];
        assert_eq!(spec["template"]["spec"]["containers"][0]["image"], image);
        assert_eq!(spec["replicas"], app.pods_of(&image).len(), "{name}");
        assert_eq!(spec["replicas"], app.pods().len(), "{name}");
    }
}

/// An API behind a gateway and a worker, both at `v1`.
pub fn install_chart(ns: &Namespace) {
    ns.gateway();
    let chart = "{apiVersion: v2, name: shop, version: 1.0.0}";
    ns.write("chart/Chart.yaml", chart);
    let api = App::manifests("api", "app:{{ .Values.api }}", 2);
    let [worker, ..] = App::manifests("worker", "app:{{ .Values.worker }}", 2);
    for (index, mut manifest) in api.into_iter().chain([worker]).enumerate() {
        manifest["metadata"]["labels"]["app.kubernetes.io/instance"] = json!("shop");
        let text = serde_json::to_string_pretty(&manifest).unwrap();
        ns.write(&format!("chart/templates/{index}.yaml"), &text);
    }
    let values = "api=v1,worker=v1";
    ns.helm(&["install", "shop", "./chart", "--set", values, "--wait"]);
}

fn upgrade(ns: &Namespace, flags: &str, api: &str, worker: &str) -> Command {
    let mut command = ns.plugin(&format!("start -l {SELECTOR} --settle 1s {flags}"));
    let values = format!("api={api},worker={worker}");
    command.args(["--on-rollback", "helm rollback shop", "--", "helm"]);
    command.args(["upgrade", "shop", "./chart", "--set", &values]);
    command
}

fn an_api_and_a_worker_from_one_helm_upgrade_end_the_same_way() {
    let ns = namespace();
    install_chart(&ns);
    let api = App::existing(&ns, "api");
    api.wait_serving();
    let load = api.traffic().method("POST").rate(20).start();
    let quick = "--steps 50 --pause 0s";

    ns.finish(&mut upgrade(&ns, quick, "v2", "v2"))
        .ok()
        .says("Releasing deployment/api, deployment/worker as group/shop.");
    assert_run(&ns, &[("api", "v2"), ("worker", "v2")]);
    ns.run("report group/shop")
        .ok()
        .prints("Release 1 of `api`: completed")
        .prints("Release 1 of `worker`: completed");

    // With no pause, the good one would be through long before the other has failed.
    for (tags, bad) in [(["v3", "v3-crash"], "worker"), (["v4-crash", "v4"], "api")] {
        let ran = ns.finish(&mut upgrade(&ns, quick, tags[0], tags[1]));
        let ran = ran.exits(3).says(&format!("error: deployment/{bad}: "));
        let ran = ran.says("Back on the old version: deployment/api, deployment/worker");
        assert!(!ran.stderr.contains("is released"), "{}", ran.stderr);
        assert_run(&ns, &[("api", "v2"), ("worker", "v2")]);
        assert_eq!(ns.list("ConfigMap", "kubectl-rollouts.io/record").len(), 0);
    }

    // The worker now has a Rollout of its own, which names no group and asks for no approval.
    let steps = json!([{"replicas": 1, "pause": "0s"}]);
    let mut of_worker = worker_spec("worker", steps);
    of_worker["onFailure"] = json!("Pause");
    store(&ns, &[rollout("worker", &of_worker)]);
    let running = Running::start(&mut upgrade(&ns, "--steps 50", "v5", "v5"), ns.dir());
    running.wait_to_say("kubectl rollouts promote group/shop");
    drop(running);
    assert_share(&api, "v5", 50.0);
    let report = ns.run("report group/shop -o json").ok().json();
    let members = report["items"].as_array().unwrap().iter();
    let members = members.map(|it| json!([it["name"], it["images"], it["outcome"]]));
    assert_eq!(
        Value::from_iter(members),
        json!([["api", "app:v5", null], ["worker", "app:v5", null]])
    );
    assert_eq!(App::existing(&ns, "worker").pods_of("app:v5").len(), 1);
    // That saves waiting for the Lease of the killed process to expire.
    ns.kubectl(&["delete", "lease", "--all"]);
    ns.run("promote deploy/worker").ok();
    assert_run(&ns, &[("api", "v5"), ("worker", "v5")]);
    assert_eq!(ns.find("ConfigMap", "api.rollout"), None);
    let record = ns.get("ConfigMap", "worker.rollout");
    let stored = |key: &str| serde_json::from_str::<Value>(record["data"][key].as_str().unwrap());
    assert_eq!(stored("spec").unwrap()["group"], Value::Null);
    assert_eq!(stored("status").unwrap()["requests"]["join"], Value::Null);

    // It waits for a person when it fails, and the API does not wait with it.
    ns.finish(&mut upgrade(&ns, quick, "v6", "v6-crash"))
        .exits(6)
        .says("Back on the old version: deployment/api.");
    assert_eq!(status(&ns, "worker")["phase"], "Stalled");
    ns.run("rollback worker").ok();
    assert_run(&ns, &[("api", "v5"), ("worker", "v5")]);

    load.stop().assert_no_failures();
    assert_no_scaffolding(&ns);
}

fn a_helm_release_that_has_completed_is_undone_as_one() {
    let ns = namespace();
    install_chart(&ns);
    let warning = "keeps the steps and checks";
    let start = |flags: &str| ns.finish(&mut upgrade(&ns, flags, "v2", "v2")).ok();
    let first =
        start("--steps 50 --for gate").says("--on-rollback does not run for a rollback after");
    assert!(
        !first.stderr.contains("deployment/api: deployment/api"),
        "{first:?}"
    );
    assert!(!start("--steps 50 --for gate").stderr.contains(warning));
    start("--steps 20 --for gate").says(warning);
    ns.run("status shop")
        .exits(1)
        .says("Write it as group/shop");
    ns.run("undo group/shop")
        .exits(1)
        .says("is in flight")
        .says("app:v2 has 50% of the traffic, with 1/1 new pods ready");

    ns.run("promote group/shop").ok();
    ns.run("rollback group/shop")
        .exits(1)
        .says("app:v2 is still serving")
        .says("kubectl rollouts undo group/shop --full");
    ns.run("undo group/shop --full")
        .ok()
        .says("worker: Find the last good revision with `helm history shop");
    assert_run(&ns, &[("api", "v1"), ("worker", "v1")]);
    ns.run("history api").ok().prints("undo");
    ns.run("undo group/shop").exits(1);
    assert_run(&ns, &[("api", "v1"), ("worker", "v1")]);

    // The worker's own Rollout is all that is left of this group.
    let steps = json!([{"replicas": 1, "pause": "0s"}]);
    store(&ns, &[rollout("worker", &worker_spec("worker", steps))]);
    ns.finish(&mut upgrade(&ns, "--steps 50 --pause 0s", "v3", "v3"))
        .ok();
    ns.run("undo group/shop --full").ok();
    ns.run("undo group/shop")
        .exits(1)
        .says("no member of group");
    assert_run(&ns, &[("api", "v1"), ("worker", "v1")]);

    // A change of one workload makes no group, and the group's release is then an old one.
    let quick = "--steps 50 --pause 0s";
    ns.finish(&mut upgrade(&ns, quick, "v4", "v4")).ok();
    ns.finish(&mut upgrade(&ns, quick, "v5", "v4")).ok();
    ns.run("undo group/shop")
        .exits(1)
        .says("a newer release of api");
    assert_run(&ns, &[("api", "v5"), ("worker", "v4")]);
}

fn a_damaged_member_keeps_no_other_from_its_undo() {
    let ns = namespace();
    install_chart(&ns);
    let steps = json!([{"replicas": 1, "pause": "0s"}]);
    store(&ns, &[rollout("worker", &worker_spec("worker", steps))]);
    ns.finish(&mut upgrade(&ns, "--steps 50 --pause 0s", "v2", "v2"))
        .ok();
    ns.patch(
        "ConfigMap",
        "worker.rollout",
        &json!({"data": {"status": "{"}}),
    );
    ns.run("undo group/shop --full")
        .exits(1)
        .says("could not undo worker");
    assert_run(&ns, &[("api", "v1"), ("worker", "v2")]);
}

fn a_command_on_one_member_drives_them_all() {
    let ns = namespace();
    let (web, jobs) = (ns.app(2), worker(&ns, "jobs", 2));
    worker(&ns, "idle", 1);
    let one_step = |name| rollout(name, &in_group(worker_spec(name, json!([{"replicas": 1}]))));
    let of_web = rollout("web", &in_group(spec(&[20, 50])));
    store(&ns, &[of_web, one_step("jobs"), one_step("idle")]);
    let (load, idle) = (web.load(), App::existing(&ns, "idle").pods_of("app:v1"));

    web.set_image("app:v2");
    jobs.set_image("app:v2");
    ns.run("promote idle").exits(1).says("nothing was approved");
    ns.run("wait jobs --for gate")
        .ok()
        .says("Go on:      kubectl rollouts promote group/shop");
    ns.run("promote jobs --revision 00000000").exits(5);
    ns.run("rollback jobs --revision 00000000").exits(5);
    ns.run("pause jobs").ok();
    ns.run("promote web").exits(6).says("continue jobs");
    ns.run("continue group/shop").ok();
    assert_eq!(ns.status()["weight"], 20);

    // Only `web` has a second step.
    ns.run("promote jobs").ok();
    ns.run("promote group/shop --step 1")
        .ok()
        .says("passed already");
    assert_eq!(ns.status()["weight"], 50);
    assert_eq!(jobs.pods_of("app:v2").len(), 1);

    ns.run("rollback jobs --no-wait --reason errors").ok();
    assert_eq!(ns.status()["weight"], 0);
    ns.run("promote web").exits(3).says("errors");
    ns.run("rollback jobs").ok();
    assert_run(&ns, &[("web", "v1"), ("jobs", "v1")]);
    ns.run("retry jobs").ok();
    assert_eq!(ns.status()["weight"], 20);
    ns.run("promote web --full").ok();
    assert_run(&ns, &[("web", "v2"), ("jobs", "v2")]);
    ns.run("wait group/shop").ok();

    ns.run("undo group/shop").ok();
    assert_run(&ns, &[("web", "v1"), ("jobs", "v1")]);
    ns.run("undo group/shop")
        .exits(1)
        .says("runs its last release");

    // A change joins the group in flight.
    ns.run("start deploy/web --image app=app:v3").ok();
    ns.run("promote web").ok();
    ns.run("restart jobs").ok();
    // The approval of the first step was given before that change existed.
    assert_eq!(status(&ns, "jobs")["phase"], "WaitingForApproval");
    ns.run("promote group/shop").ok();
    assert_eq!(ns.status()["phase"], "WaitingForApproval");
    assert_eq!(ns.status()["weight"], 50);
    ns.run("rollback jobs").ok();

    // Only the revision of the member that was named stays rejected.
    ns.run("start deploy/jobs --image app=app:v3").ok();
    ns.run("start deploy/web --image app=app:v3").ok();

    // A deletion takes all back.
    ns.run("delete jobs").ok().prints("rollout/jobs deleted");
    assert_run(&ns, &[("web", "v1"), ("jobs", "v1")]);
    assert_eq!(ns.status()["phase"], "RolledBack");

    assert_eq!(App::existing(&ns, "idle").pods_of("app:v1"), idle);
    ns.run("delete group/shop").ok();
    ns.run("wait group/shop").exits(1).says("there is no group");
    load.stop().assert_no_failures();
    ns.run("doctor").ok();
}

fn no_damaged_or_unreadable_member_holds_up_a_rollback() {
    let ns = namespace();
    let web = ns.app(2);
    let workers = ["damaged", "hidden"].map(|name| worker(&ns, name, 1));
    let one_step = |name| rollout(name, &in_group(worker_spec(name, json!([{"replicas": 1}]))));
    let of_web = rollout("web", &in_group(spec(&[50])));
    store(&ns, &[of_web, one_step("damaged"), one_step("hidden")]);
    let load = web.load();
    for app in workers.iter().chain([&web]) {
        app.set_image("app:v2");
    }
    ns.run("wait group/shop --for gate").ok();
    assert_share(&web, "v2", 50.0);

    let damage = json!({"data": {"status": "{"}});
    ns.patch("ConfigMap", "damaged.rollout", &damage);
    ns.run("promote web").exits(1).says("is damaged");
    assert_eq!(ns.status()["weight"], 50);

    // The first by name is damaged, and the second can be neither read nor written.
    let proxy = ns.proxy(|request| {
        if request.path.contains("/hidden") {
            Fault::Answer(503)
        } else {
            Fault::Pass
        }
    });
    let mut command = ns.plugin("rollback group/shop");
    let running = Running::start(command.env("KUBECONFIG", proxy.kubeconfig()), ns.dir());
    running
        .finish()
        .exits(1)
        .says("could not roll back hidden\n");
    assert_run(&ns, &[("web", "v1"), ("damaged", "v1")]);
    assert_eq!(workers[1].pods_of("app:v2").len(), 1);

    // The named member is at rest by now.
    ns.run("rollback web").ok();
    assert_run(&ns, &[("hidden", "v1")]);
    ns.run("rollback web").ok().says("No release is in flight");
    load.stop().assert_no_failures();
    assert_no_scaffolding(&ns);
}

fn a_controller_with_one_worker_releases_a_group_of_three() {
    let ns = namespace_with_crd();
    let apps = [ns.app(2), worker(&ns, "jobs", 2), worker(&ns, "cron", 1)];
    let controller = Controller::of(&ns, "--workers 1");
    let specs = [
        ("web", spec(&[50])),
        (
            "jobs",
            worker_spec("jobs", json!([{"replicas": 1, "pause": "0s"}])),
        ),
        ("cron", worker_spec("cron", json!([]))),
    ];
    for (name, spec) in specs {
        apply(&ns, name, &in_group(spec)).ok();
        await_status(&ns, name, "phase", "Healthy");
    }
    let load = apps[0].load();
    // No hold names this record, so it holds nothing up.
    let spec = in_group(worker_spec("planted", json!([]))).to_string();
    ns.apply(&json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "planted.rollout", "labels": {"kubectl-rollouts.io/record": "true"}},
        "data": {"format": "1", "spec": spec, "status": "{"},
    }));

    apps.iter().for_each(|app| app.set_image("app:v2"));
    for name in ["web", "jobs"] {
        await_status(&ns, name, "phase", "WaitingForApproval");
    }
    holds_for(Duration::from_secs(2), "no more new pods", || {
        match apps.each_ref().map(|app| app.pods_of("app:v2").len()) {
            [1, 1, 0] => Ok(()),
            counts => Err(format!("{counts:?}")),
        }
    });
    ns.run("promote cron").ok();
    assert_run(&ns, &[("web", "v2"), ("jobs", "v2"), ("cron", "v2")]);

    apps[0].set_image("app:v3");
    await_status(&ns, "web", "phase", "WaitingForApproval");
    apps[1].set_image("app:v3-crash");
    for name in ["web", "jobs"] {
        await_status(&ns, name, "phase", "RolledBack");
    }
    // The member that is named had no part in it.
    ns.run("wait cron").exits(3).says("error: jobs: ");
    assert_run(&ns, &[("web", "v2"), ("jobs", "v2"), ("cron", "v2")]);
    load.stop().assert_no_failures();
    controller.assert_rights_sufficed();
}

fn a_selector_or_all_gives_one_exit_code() {
    let ns = namespace();
    ns.run("pause --all").ok().says("No Rollouts found");
    let [good, bad, gated, _] =
        ["good", "bad", "gated", "one-off"].map(|name| worker(&ns, name, 1));
    let labelled = |name: &str, team: &str, pause: &str| {
        let steps = json!([{"replicas": 1, "pause": pause}]);
        let mut rollout = rollout(name, &worker_spec(name, steps));
        rollout["metadata"]["labels"] = json!({"team": team});
        rollout
    };
    let all = [
        labelled("good", "a", "0s"),
        labelled("bad", "a", "0s"),
        labelled("gated", "b", "manual"),
    ];
    store(&ns, &all);

    let before = versions(&ns);
    for (line, code, text) in [
        ("promote", 2, "name the Rollout to promote"),
        ("rollback good --all", 2, "either a NAME or --all"),
        ("wait good -l team=a", 2, "either a NAME or -l"),
        ("delete --all -l team=a", 2, "either -l or --all"),
        ("restart -l=", 2, "is empty"),
        (
            "pause --all --revision 1234abcd",
            2,
            "--revision is for one",
        ),
        ("undo group/a --to-revision 1234abcd", 2, "is for one"),
        ("wait --all --image app=x", 2, "--image is for one"),
        ("report group/a --release 1", 2, "--release is for one"),
        ("report group/a", 1, "has had no release"),
        ("start group/a -- true", 2, "name any one of its members"),
        ("rollback group/A_", 2, "invalid value"),
        ("rollback -l team=c", 1, "no Rollout matches"),
        ("rollback -l team=a=b", 1, "team=a=b"),
        ("promote --all", 1, "has anything to promote"),
        ("retry --all", 1, "has anything to retry"),
        ("rollback --all", 0, "No release is in flight"),
    ] {
        ns.run(line).exits(code).says(text);
    }
    assert_eq!(versions(&ns), before);

    // They are no group, so each ends in its own way.
    good.set_image("app:v2");
    bad.set_image("app:v2-crash");
    gated.set_image("app:v2");
    ns.run("wait -l team=a")
        .exits(3)
        .says("could not release bad\n");
    assert_run(&ns, &[("good", "v2"), ("bad", "v1")]);
    assert_eq!(status(&ns, "gated")["phase"], "Pending");

    ns.run("start deploy/one-off --image app=app:v2 --steps 50")
        .ok();
    ns.run("wait --all --for gate").ok();
    ns.run("wait --all --timeout 2s")
        .exits(4)
        .says("could not release gated, one-off\n");
    ns.run("list -l app=one-off -o name")
        .ok()
        .prints("rollout/one-off");
    let watch = ns.spawn("watch -l app=one-off --read-only -o json");
    let await_line = |field: &str, value: Value| {
        wait_for(&format!("a line with {field}: {value}"), || {
            let text = watch.stdout();
            let mut lines = text.lines().flat_map(serde_json::from_str::<Value>);
            lines.find(|it| it[field] == value).ok_or(text.clone())
        })
    };
    await_line("name", json!("one-off"));
    ns.kubectl(&["label", "deploy/one-off", "app-"]);
    await_line("gone", json!(true));
    ns.kubectl(&["label", "deploy/one-off", "app=one-off"]);
    assert!(!watch.stdout().contains("gated"), "{}", watch.stdout());
    drop(watch);
    ns.run("pause -l app=one-off").ok();
    ns.run("promote --all")
        .exits(6)
        .says("could not promote one-off\n");
    assert_run(&ns, &[("gated", "v2")]);
    ns.run("rollback --all").ok();
    assert_run(&ns, &[("one-off", "v1")]);

    let deleted = ns.run("delete -l team=a").ok();
    assert_eq!(deleted.stdout.lines().count(), 2);
    assert_eq!(ns.run("list -o name").ok().stdout, "rollout/gated\n");
}

/// Two workers in one group, each with a manual gate.
fn pair(ns: &Namespace) -> [App<'_>; 2] {
    let apps = ["api", "jobs"].map(|name| worker(ns, name, 1));
    let one_step = |name| rollout(name, &in_group(worker_spec(name, json!([{"replicas": 1}]))));
    store(ns, &["api", "jobs"].map(one_step));
    apps
}

fn a_member_with_no_change_or_no_pods_speaks_for_no_other() {
    let ns = namespace();
    let [api, jobs] = pair(&ns);

    jobs.set_image("app:v2");
    ns.run("wait api --for gate").ok();
    ns.run("rollback api").ok();
    jobs.set_image("app:v2");
    assert_eq!(status(&ns, "jobs")["reason"], "RevisionRejected");

    ns.kubectl(&["scale", "deploy/jobs", "--replicas=0"]);
    api.set_image("app:v3");
    jobs.set_image("app:v3");
    ns.run("wait api --for gate")
        .exits(6)
        .says("promote jobs --full");
    ns.run("promote jobs --full").ok();
    assert_eq!(status(&ns, "api")["phase"], "WaitingForApproval");
    ns.run("promote api").ok();
    assert_run(&ns, &[("api", "v3"), ("jobs", "v3")]);

    ns.run("undo api --no-wait").ok();
    ns.run("rollback jobs").ok();
    ns.run("wait api").ok();
    assert_run(&ns, &[("api", "v1")]);

    let mut disabled = in_group(worker_spec("jobs", json!([])));
    disabled["disabled"] = json!(true);
    store(&ns, &[rollout("jobs", &disabled)]);
    api.set_image("app:v4");
    ns.run("wait group/shop --for gate").ok();
    assert_eq!(status(&ns, "api")["phase"], "WaitingForApproval");
}

fn a_member_that_waits_still_follows_the_others_back() {
    let ns = namespace();
    let [api, jobs] = pair(&ns);

    // `api` is at its gate while the newer change of `jobs` fails.
    api.set_image("app:v2");
    jobs.set_image("app:v2");
    ns.run("wait api --for gate").ok();
    jobs.set_image("app:v2-crash");
    ns.run("wait api --for gate").exits(3);
    assert_run(&ns, &[("api", "v1"), ("jobs", "v1")]);

    api.set_image("app:v3");
    ns.run("wait api --for gate").ok();
    jobs.set_image("app:v3");
    ns.run("delete api").ok();
    assert_run(&ns, &[("api", "v1"), ("jobs", "v1")]);
}
