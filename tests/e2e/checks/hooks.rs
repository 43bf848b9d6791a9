//! Webhooks and Jobs: when they run, and what follows from a failure.

use std::time::Duration;

use ::sandbox::{Fault, Response, wait_for};

use super::*;
use crate::{namespace, styles::Workload};

tests![
    webhooks_run_at_their_moments_with_flaggers_payload,
    a_failure_waits_warns_pauses_or_rolls_back_and_full_skips_checks,
    the_finish_is_checked_after_a_step_that_took_all_traffic,
    a_job_outlives_its_driver_and_decides_the_release,
    a_job_that_fails_until_its_timeout_has_failed_and_one_that_hangs_has_not,
    a_check_is_judged_though_reads_take_longer_than_its_interval,
    a_release_that_is_kept_at_no_traffic_is_checked_when_it_is_promoted,
];

fn webhooks_run_at_their_moments_with_flaggers_payload() {
    let (ns, mock) = (namespace(), Mock::start());
    let workload = Workload::deploy(&ns, "StatefulSet", |spec| {
        spec["template"]["spec"]["containers"][0]["env"] = json!([])
    });
    let load_test =
        json!({"webhook": {"metadata": {"cmd": "hey http://$(canaryService).$(namespace)/"}}});
    // So long an interval leaves one call for each occasion.
    let checks = [
        hook(&mock, "release", "BeforeRelease"),
        hook(&mock, "eviction", "BeforeEviction"),
        hook(&mock, "traffic", "BeforeTraffic"),
        with(hook(&mock, "during", "During"), load_test),
        hook(&mock, "finish", "BeforeFinish"),
    ]
    .map(|it| with(it, json!({"interval": "10m"})));
    ns.store(&with(
        workload.spec("InPlace", true),
        json!({"checks": checks}),
    ))
    .ok();
    workload.ship("v2");
    let gate = assert_stands(&ns, "WaitingForApproval", 30);
    ns.run("promote web").ok();
    workload.await_pods(&[("v2", 3)]);

    let calls = mock.calls("/");
    let seen = calls
        .iter()
        .map(|it| (&*it.path, it.body["pods"].as_array().unwrap().len()));
    // The next driver asks it again, and so does the finish.
    let seen: Vec<_> = seen
        .enumerate()
        .filter(|(index, it)| *index <= 3 || it.0 != "/during")
        .map(|it| it.1)
        .collect();
    let moments = [
        "/release",
        "/eviction",
        "/traffic",
        "/during",
        "/finish",
        "/eviction",
        "/eviction",
    ];
    assert_eq!(
        seen,
        moments
            .into_iter()
            .zip([0, 0, 1, 1, 1, 1, 2])
            .collect::<Vec<_>>()
    );
    assert_eq!(
        json!([calls[2].body["weight"], calls[3].body["weight"]]),
        json!([0, 30])
    );

    let (during, command) = (&calls[3], format!("hey http://web-canary.{}/", ns.name()));
    assert_eq!(
        [&*during.method, &*during.headers["content-type"]],
        ["POST", "application/json"]
    );
    assert_eq!(
        json!(["name", "namespace", "phase", "checksum", "metadata"].map(|it| &during.body[it])),
        json!(["web", ns.name(), "Progressing", gate["revision"], {"cmd": command}])
    );
    // Flagger's load tester reads it as a map of strings.
    assert_eq!(calls[0].body["metadata"], json!({}));
}

fn a_failure_waits_warns_pauses_or_rolls_back_and_full_skips_checks() {
    let (ns, mock) = (namespace(), Mock::start());
    let checks = [
        ("wait", "BeforeRelease", "Wait"),
        ("warn", "BeforeTraffic", "Warn"),
        ("pause", "During", "Pause"),
        ("rollback", "BeforeFinish", "Rollback"),
    ]
    .map(|(name, when, consequence)| {
        with(hook(&mock, name, when), json!({"onFailure": consequence}))
    });
    mock.answer("/", Response::Status(500));
    let (app, original) = held(&ns, 2, &judged("0s", json!(checks)));
    app.set_image("app:v2");
    let driver = ns.spawn("wait web");
    ns.wait_status("more failures than any default threshold", |it| {
        it["reason"] == "CheckFailing" && check(it, "wait")["failures"].as_u64() > Some(3)
    });
    assert_eq!(app.pods().len(), 2);

    mock.answer("/wait", Response::Status(204));
    driver
        .finish()
        .exits(6)
        .says("check warn failed")
        .says("check pause failed 3 times");
    let status = assert_stands(&ns, "Stalled", 50);
    assert_eq!(
        json!(["warn", "pause", "rollback"].map(|it| &check(&status, it)["failures"])),
        json!([1, 3, 0])
    );

    mock.answer("/pause", Response::Status(200));
    ns.run("continue web")
        .exits(3)
        .says("check rollback failed");
    assert_eq!(image(&ns), "app:v1");
    original.assert_restored(&ns);

    let before = mock.calls("/").len();
    app.set_image("app:v3");
    ns.run("promote web --full").ok().says("is released");
    assert_eq!(mock.calls("/").len(), before);
}

fn the_finish_is_checked_after_a_step_that_took_all_traffic() {
    let (ns, mock) = (namespace(), Mock::start());
    mock.answer("/", Response::Status(500));
    let mut spec = judged(
        "0s",
        json!([with(
            hook(&mock, "finish", "BeforeFinish"),
            json!({"onFailure": "Rollback"})
        )]),
    );
    spec["steps"][0]["weight"] = json!(100);
    let (app, original) = held(&ns, 1, &spec);
    app.set_image("app:v2");
    ns.run("wait web").exits(3).says("check finish failed");
    original.assert_restored(&ns);
}

fn a_job_outlives_its_driver_and_decides_the_release() {
    let ns = namespace();
    let app = ns.app(2);
    let spec = judged(
        "manual",
        json!([{"name": "smoke", "when": "BeforeTraffic", "job": {"cronJob": "web-smoke"}}]),
    );
    smoke_test(&ns, "test:fail", false);
    ns.write("rollout.json", &rollout("web", &spec).to_string());
    ns.run("plan -f rollout.json")
        .exits(1)
        .says("must be suspended");

    smoke_test(&ns, "test:fail", true);
    ns.store(&spec).ok();
    app.set_image("app:v2");
    ns.run("wait web")
        .exits(3)
        .says("check smoke failed")
        .says("kubectl logs job/web-smoke-");
    let [failed] = &ns.list("Job", "")[..] else {
        panic!("a failed Job stays, for its log")
    };
    let failed = failed["metadata"]["name"].as_str().unwrap();
    assert!(
        ns.kubectl(&["logs", &format!("job/{failed}")])
            .contains("a test has failed")
    );
    ns.delete("Job", failed);

    smoke_test(&ns, "test:succeed3600", true);
    app.set_image("app:v3");
    let first = ns.spawn("wait web");
    let running = |pod: &Value| pod["spec"]["containers"][0]["image"] == "test:succeed3600";
    let pod = wait_for("the Job's pod", || {
        ns.list("Pod", "job-name")
            .into_iter()
            .find(running)
            .ok_or(first.stderr())
    });
    let variable = json!({"name": "ROLLOUT_CANARY_SERVICE", "value": "web-canary"});
    assert!(
        pod["spec"]["containers"][0]["env"]
            .as_array()
            .unwrap()
            .contains(&variable),
        "{pod}"
    );
    let killed = ns.status()["driver"].clone();
    drop(first);

    let second = ns.spawn("wait web --for gate");
    second.wait_to_say("takes over");
    ns.wait_status("the next driver", |it| {
        it["driver"] != killed && it["reason"] == "Measuring" && it["weight"] == 0
    });
    let jobs: Value = ns
        .list("Job", "")
        .iter()
        .map(|it| it["metadata"]["uid"].clone())
        .collect();
    assert_eq!(jobs, json!([pod["metadata"]["ownerReferences"][0]["uid"]]));
    // Another Job would run for an hour, so only this one can open the gate.
    let patch =
        json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "test:succeed0"}]);
    ns.patch("Pod", pod["metadata"]["name"].as_str().unwrap(), &patch);
    second.finish().ok().says("check smoke passed");
    assert_stands(&ns, "WaitingForApproval", 50);
    ns.run("promote web").ok();
    assert_eq!(ns.list("Job", ""), [] as [Value; 0]);
}

fn a_job_that_fails_until_its_timeout_has_failed_and_one_that_hangs_has_not() {
    let ns = namespace();
    let job = json!({"cronJob": "web-smoke", "timeout": "6s"});
    let check = json!({"name": "smoke", "when": "BeforeRelease", "interval": "1s", "job": job});
    smoke_test(&ns, "test:succeed3600", true);
    let (app, _) = held(&ns, 1, &judged("manual", json!([check])));
    app.set_image("app:v2");
    let wait = ns.spawn("wait web");
    wait.wait_to_say("waiting for check smoke");
    wait_for("the first Job", || {
        ns.list("Job", "").pop().ok_or(wait.stderr())
    });

    // The next Job has Kubernetes' defaults: it is retried, and in the same pod.
    let pod = json!({"restartPolicy": "OnFailure", "containers": [{"name": "test", "image": "test:fail0"}]});
    let job = json!({"backoffLimit": null, "template": {"spec": pod}});
    ns.patch(
        "CronJob",
        "web-smoke",
        &json!({"spec": {"jobTemplate": {"spec": job}}}),
    );
    wait.finish()
        .exits(3)
        .says("did not end in time")
        .says("check smoke failed")
        .says("container test: exit code 1");
    ns.run("status web").ok().prints("a test has failed");
    let [job] = &ns.list("Job", "")[..] else {
        panic!("only the failed Job stays")
    };
    let job = format!("job/{}", job["metadata"]["name"].as_str().unwrap());
    assert!(ns.kubectl(&["logs", &job]).contains("a test has failed"));
}

fn a_check_is_judged_though_reads_take_longer_than_its_interval() {
    let (ns, mock) = (namespace(), Mock::start());
    mock.answer("/", Response::Status(500));
    let check = with(
        hook(&mock, "it", "BeforeRelease"),
        json!({"onFailure": "Pause"}),
    );
    let (app, _) = held(&ns, 1, &judged("manual", json!([check])));
    let proxy = ns.proxy(move |request| {
        let reads_the_record = !request.is_write() && request.path.ends_with("/web.rollout");
        let is_slow = reads_the_record && !mock.calls("/").is_empty();
        if is_slow {
            Fault::Delay(Duration::from_millis(1500))
        } else {
            Fault::Pass
        }
    });
    app.set_image("app:v2");
    ns.run_with(proxy.kubeconfig(), "wait web")
        .exits(6)
        .says("check it failed");
}

fn a_release_that_is_kept_at_no_traffic_is_checked_when_it_is_promoted() {
    let (ns, mock) = (namespace(), Mock::start());
    let plan = json!({
        "steps": [{"replicas": 1, "weight": "0%"}, {"weight": "50%"}],
        "checks": [hook(&mock, "smoke", "During")],
    });
    let (app, _) = held(&ns, 2, &with(spec(&[]), plan));
    to_gate(&ns, &app, "app:v2");
    ns.run("set-weight web 0").ok();
    ns.run("promote web --timeout 90s").ok();
    assert_stands(&ns, "WaitingForApproval", 50);
}
