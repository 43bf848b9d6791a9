//! The real binary under load, while its process or its connection fails.

pub mod kills;
pub mod scene;

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use ::sandbox::{Cluster, Fault, Namespace, Seen, wait_for};
use scene::*;
use serde_json::{Value, json};

use crate::{namespace, support::*};

tests![
    a_killed_drivers_lease_expires_even_if_renewed_in_the_future,
    a_frozen_drivers_late_write_cannot_undo_a_rollback,
    a_write_that_outlives_its_timeout_is_fenced_out,
    two_drivers_at_once_make_one_release,
    the_slower_of_two_approvals_of_a_step_succeeds_and_passes_nothing,
    drivers_whose_clocks_are_decades_apart_agree,
    expired_credentials_end_the_command_and_leave_the_release,
    credentials_that_come_back_let_the_command_go_on,
    a_release_outlasts_a_restart_of_the_api_server,
    a_release_outlasts_conflicts_throttling_and_server_errors,
    a_release_outlasts_watches_that_are_gone,
    a_finish_outlasts_lost_replies,
    a_rollback_outlasts_lost_replies,
    a_rollback_reads_the_record_once_before_it_writes_the_route,
    an_approval_whose_reply_is_lost_passes_one_gate_and_says_so,
];

fn events(ns: &Namespace, reason: &str) -> usize {
    stored_status(ns)["events"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["reason"] == reason)
        .count()
}

/// Waits until a driver has work in the namespace, and returns its Lease.
#[track_caller]
fn wait_driven(ns: &Namespace) -> String {
    wait_for("a driver", || {
        let status = stored_status(ns);
        status["driver"]["lease"]
            .as_str()
            .map(str::to_owned)
            .ok_or(status.to_string())
    })
}

fn a_killed_drivers_lease_expires_even_if_renewed_in_the_future() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let driver = ns.spawn("wait web");
    let lease = wait_driven(&ns);
    drop(driver);
    ns.patch(
        "Lease",
        &lease,
        &json!({"spec": {"renewTime": "2999-01-01T00:00:00.000000Z"}}),
    );
    ns.run("promote web").ok().says("takes over");
    assert_eq!(ns.list("Lease", ""), [] as [Value; 0]);
    scene.ends_on("v2");
}

fn a_frozen_drivers_late_write_cannot_undo_a_rollback() {
    let ns = namespace();
    let (scene, held) = (Scene::pending(&ns), HeldWrite::new(&ns, moves_weight));
    let sleeper = scene.spawn(&held.proxy, "wait web");
    held.wait_caught();
    sleeper.signal("STOP");
    // The route has no weight to take back, so only the fence changes it.
    ns.run("rollback web").ok();
    assert_eq!(held.deliver(), 409);
    sleeper.signal("CONT");
    sleeper.finish().exits(3);
    scene.ends_on("v1");
}

fn a_write_that_outlives_its_timeout_is_fenced_out() {
    let ns = namespace();
    let (scene, held) = (Scene::pending(&ns), HeldWrite::new(&ns, moves_weight));
    let driver = scene.spawn(&held.proxy, "wait web --for gate --request-timeout 10s");
    driver.finish().ok().says("did not answer within 10s");
    let status = stored_status(&ns);
    assert!(
        status["epoch"] != 0 && status["fenced"] == status["epoch"],
        "{status}"
    );
    assert_eq!(ns.status()["weight"], 50);
    ns.run("rollback web").ok();
    assert_eq!(held.deliver(), 409);
    scene.ends_on("v1");
}

fn two_drivers_at_once_make_one_release() {
    let ns = namespace();
    let scene = Scene::pending(&ns);
    let drivers = [ns.spawn("wait web"), ns.spawn("wait web")];
    ns.wait_status("the gate", |it| it["phase"] == "WaitingForApproval");
    let promoters = [
        ns.spawn("promote web --step 1"),
        ns.spawn("promote web --step 1"),
    ];
    for command in promoters.into_iter().chain(drivers) {
        command.finish().ok();
    }
    assert_eq!(
        ["Started", "Approved", "Completed"].map(|reason| events(&ns, reason)),
        [1, 1, 1]
    );
    scene.ends_on("v2");
}

fn the_slower_of_two_approvals_of_a_step_succeeds_and_passes_nothing() {
    let ns = namespace();
    let (scene, held) = (
        Scene::at_gate(&ns),
        HeldWrite::new(&ns, |it| writes(it, "configmaps")),
    );
    let slower = scene.spawn(&held.proxy, "promote web --step 1 --request-timeout 2m");
    held.wait_caught();
    let quicker = ns.spawn("promote web --step 1");
    ns.wait_status("the gate to be passed", |it| {
        it["phase"] == "Promoting" || it["phase"] == "Healthy"
    });
    assert_eq!(held.deliver(), 409);
    slower.finish().ok().says("passed already");
    quicker.finish().ok();
    assert_eq!(events(&ns, "Approved"), 1);
    scene.ends_on("v2");
}

fn drivers_whose_clocks_are_decades_apart_agree() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let [behind, ahead] = [
        "Mon, 01 Jan 2001 00:00:00 GMT",
        "Thu, 01 Jan 2099 00:00:00 GMT",
    ]
    .map(|date| ns.proxy(move |_| Fault::Dated(date)));
    let first = scene.spawn(&behind, "wait web");
    let lease = ns.get("Lease", &wait_driven(&ns));
    assert!(
        lease["spec"]["renewTime"]
            .as_str()
            .unwrap()
            .starts_with("200"),
        "{lease}"
    );
    // To the second, the live driver's Lease looks long dead. They must not take turns for ever.
    scene
        .spawn(&ahead, "promote web")
        .finish()
        .ok()
        .says("takes over");
    first.finish().ok();
    assert_eq!(events(&ns, "Completed"), 1);
    scene.ends_on("v2");
}

/// Answers 401 while the flag is set.
fn expiring(ns: &Namespace) -> (::sandbox::Proxy, Arc<AtomicBool>) {
    let expired = Arc::new(AtomicBool::new(false));
    let flag = expired.clone();
    (
        ns.proxy(move |_| {
            if flag.load(SeqCst) {
                Fault::Answer(401)
            } else {
                Fault::Pass
            }
        }),
        expired,
    )
}

fn expired_credentials_end_the_command_and_leave_the_release() {
    let ns = namespace();
    let (scene, (proxy, expired)) = (Scene::at_gate(&ns), expiring(&ns));
    let driver = scene.spawn(&proxy, "wait web");
    wait_driven(&ns);
    expired.store(true, SeqCst);
    driver
        .finish()
        .exits(1)
        .says("error: ")
        .says("log in again")
        .says("kubectl rollouts promote web");
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["weight"]]),
        json!(["WaitingForApproval", 50])
    );

    expired.store(false, SeqCst);
    scene.spawn(&proxy, "promote web").finish().ok();
    scene.ends_on("v2");
}

fn credentials_that_come_back_let_the_command_go_on() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    // Counted in requests, so that the outage is short however slow the test is.
    let left = AtomicUsize::new(0);
    let once = AtomicBool::new(false);
    let proxy = ns.proxy(move |request| {
        if moves_weight(request) && !once.swap(true, SeqCst) {
            left.store(3, SeqCst);
        }
        let refused = left
            .fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1))
            .is_ok();
        if refused {
            Fault::Answer(401)
        } else {
            Fault::Pass
        }
    });
    scene
        .spawn(&proxy, "promote web")
        .finish()
        .ok()
        .says("log in again; trying again");
    scene.ends_on("v2");
}

fn a_release_outlasts_a_restart_of_the_api_server() {
    let cluster = Cluster::start().unwrap();
    let ns = cluster.namespace("restart");
    let scene = Scene::at_gate(&ns);
    let driver = ns.spawn("wait web");
    wait_driven(&ns);
    ns.run("promote web --no-wait").ok();
    cluster.restart_api_server(|| driver.wait_to_say("trying again"));
    driver.finish().ok();
    scene.ends_on("v2");
}

/// The part of a request that stays the same when it is tried again.
fn gist(request: &Seen) -> String {
    let fields: Vec<&String> = request.body["metadata"]
        .as_object()
        .into_iter()
        .flat_map(|it| it.keys())
        .collect();
    format!(
        "{} {} {fields:?} {}",
        request.method, request.path, request.body["spec"]
    )
}

fn a_release_outlasts_conflicts_throttling_and_server_errors() {
    const CODES: [u16; 6] = [409, 429, 500, 410, 503, 504];
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let (tried, count) = (Mutex::new(BTreeSet::new()), Arc::new(AtomicUsize::new(0)));
    let (injected, begun) = (count.clone(), AtomicBool::new(false));
    // Each distinct request fails once, from the command's first write to the record on.
    let proxy = ns.proxy(move |request| {
        let begun =
            begun.fetch_or(writes(request, "configmaps"), SeqCst) || writes(request, "configmaps");
        let key = if writes(request, "leases") {
            request.method.clone()
        } else {
            gist(request)
        };
        if !begun
            || writes(request, "events")
            || !tried.lock().unwrap().insert(key + &request.query)
        {
            return Fault::Pass;
        }
        // The first meets the approval itself.
        Fault::Answer(CODES[(injected.fetch_add(1, SeqCst) + 2) % CODES.len()])
    });
    scene
        .spawn(&proxy, "promote web")
        .finish()
        .ok()
        .says("trying again");
    assert!(count.load(SeqCst) >= 3 * CODES.len());
    scene.ends_on("v2");
}

fn a_release_outlasts_watches_that_are_gone() {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let proxy = ns.proxy(|request| {
        if request.is_watch() {
            Fault::Answer(410)
        } else {
            Fault::Pass
        }
    });
    let driver = scene.spawn(&proxy, "wait web");
    wait_for("a refused watch", || {
        proxy
            .requests()
            .into_iter()
            .find(Seen::is_watch)
            .ok_or(driver.stderr())
    });
    ns.run("promote web --no-wait").ok();
    driver.finish().ok();
    scene.ends_on("v2");
}

/// Each distinct write lands and loses its reply, once.
fn lose_replies(line: &str, version: &str) {
    let ns = namespace();
    let scene = Scene::at_gate(&ns);
    let tried = Mutex::new(BTreeSet::new());
    let proxy = ns.proxy(move |request| {
        let key = if writes(request, "leases") {
            request.method.clone()
        } else {
            gist(request)
        };
        let first = request.is_write() && tried.lock().unwrap().insert(key);
        if first { Fault::DropReply } else { Fault::Pass }
    });
    scene.spawn(&proxy, line).finish().ok().says("trying again");
    assert_eq!(stored_status(&ns)["history"].as_array().unwrap().len(), 1);
    scene.ends_on(version);
}

fn a_finish_outlasts_lost_replies() {
    lose_replies("promote web", "v2");
}

fn a_rollback_outlasts_lost_replies() {
    lose_replies("rollback web", "v1");
}

fn an_approval_whose_reply_is_lost_passes_one_gate_and_says_so() {
    let ns = namespace();
    let mut spec = patient_spec();
    spec["steps"] = json!([{"weight": "10%"}, {"weight": "50%"}]);
    let scene = Scene::with(&ns, &manifests(), &spec);
    to_gate(&ns, &scene.app, "app:v2");
    let (api, lost) = (::sandbox::Api::clone(&ns), AtomicBool::new(false));
    let proxy = ns.proxy(move |request| {
        if !request.path.contains("/configmaps/") {
            return Fault::Pass;
        }
        if lost.load(SeqCst) {
            // The command hears nothing more until another driver is at the next gate.
            api.wait_until("ConfigMap", "web.rollout", "the second gate", |it| {
                status_in(it)["visits"] == 2
            });
            return Fault::Pass;
        }
        lost.store(request.is_write(), SeqCst);
        if request.is_write() {
            Fault::DropReply
        } else {
            Fault::Pass
        }
    });
    let promoter = scene.spawn(&proxy, "promote web --request-timeout 90s");
    ns.wait_until("ConfigMap", "web.rollout", "the approval", |it| {
        status_in(it)["release"]["gate"]["approval"].is_object()
    });
    ns.run("wait web --for gate").ok();
    promoter.finish().ok();
    let status = ns.status();
    assert_eq!(
        json!([status["phase"], status["step"]]),
        json!(["WaitingForApproval", 2])
    );
    assert_eq!(events(&ns, "Approved"), 1);
    ns.run("rollback web").ok();
    scene.ends_on("v1");
}

fn a_rollback_reads_the_record_once_before_it_writes_the_route() {
    let ns = namespace();
    let (app, _) = held(&ns, 4, &spec(&[25]));
    to_gate(&ns, &app, "app:v2");
    let proxy = ns.proxy(|_| Fault::Pass);
    ns.run_with(proxy.kubeconfig(), "rollback web --no-wait")
        .ok();
    assert_share(&app, "v1", 100.0);
    let requests = proxy.requests();
    let is_withdrawal = |it: &&Seen| it.is_write() && it.path.contains("httproutes");
    let before = requests.iter().take_while(|it| !is_withdrawal(it));
    let of_record = before.filter(|it| it.path.ends_with("web.rollout"));
    let methods: Vec<&str> = of_record.map(|it| &*it.method).collect();
    assert_eq!(methods, ["GET", "PATCH"]);
}
