//! Each way for a real pod to fail, and what must not be blamed on a revision.

use sandbox::{App, Namespace, wait_for};
use serde_json::{Value, json};

use crate::{
    namespace,
    support::*,
    web::{Web, probe},
};

tests![
    ended_pods_on_both_sides_hold_up_no_promote_and_no_rollback,
    a_failed_liveness_probe_is_named,
    an_eviction_that_leaves_no_reason_in_the_status,
    an_eviction_in_a_stateful_set,
    a_missing_config_map_in_a_volume,
    a_missing_config_map_in_the_environment,
    a_pod_that_stops_being_ready,
    a_late_crash_with_no_probe,
    a_crashing_sidecar,
    one_failed_pull_is_no_failure,
    a_secret_that_comes_late_is_no_failure,
    a_crash_is_caught_without_the_right_to_events,
    a_failed_startup_probe_is_named,
    a_crashing_init_container,
    a_container_that_keeps_exiting_with_0,
    a_command_that_does_not_exist,
    a_failing_post_start_hook,
    an_image_that_does_not_exist,
    a_pod_that_never_gets_ready,
    a_stateful_set_that_cannot_create_pods,
    a_replica_set_that_cannot_create_pods,
    a_pod_that_no_node_has_room_for,
    drains_are_no_failure,
    running_out_of_memory,
    an_image_that_may_not_be_pulled_or_has_no_valid_name,
    pods_that_the_kubelet_rejects,
];

const NEW_PODS: &str = "kubectl-rollouts.io/release";
const CRASH_LOG: &str = "panic: the database is unreachable";

/// A held workload of one pod with no gateway, which most of these tests have no use for.
struct Workload<'a> {
    ns: &'a Namespace,
    kind: &'static str,
    pod: Value,
}

impl<'a> Workload<'a> {
    /// `more` is merged into the Rollout's spec, which has one manual step of one pod.
    fn held(ns: &'a Namespace, kind: &'static str, more: Value) -> Self {
        Self::held_with(ns, kind, more, |_| {})
    }

    fn held_with(
        ns: &'a Namespace,
        kind: &'static str,
        more: Value,
        change: impl FnOnce(&mut Value),
    ) -> Self {
        let replicas = if kind == "StatefulSet" { 2 } else { 1 };
        let [mut manifest, ..] = App::manifests("web", "app:v1", replicas);
        manifest["kind"] = json!(kind);
        let pod = &mut manifest["spec"]["template"]["spec"];
        pod["containers"][0]["readinessProbe"] = probe("/ready");
        exit_at_once(pod);
        change(pod);
        let pod = pod.clone();
        ns.apply(&manifest);
        let mut spec = json!({
            "workloadRef": {"kind": kind, "name": "web"},
            "steps": [{"replicas": 1}],
            "onFailure": "Rollback",
        });
        json_patch::merge(&mut spec, &more);
        ns.kubectl(&["rollout", "status", kind, "web", "--timeout=90s"]);
        ns.store(&spec).ok();
        Self { ns, kind, pod }
    }

    /// Gives the pods `app:TAG`, and merges these into their container and into their spec.
    fn ship(&self, tag: &str, container: Value, spec: Value) {
        let mut pod = self.pod.clone();
        pod["containers"][0]["image"] = json!(format!("app:{tag}"));
        json_patch::merge(&mut pod["containers"][0], &container);
        json_patch::merge(&mut pod, &spec);
        let patch = json!([{"op": "replace", "path": "/spec/template/spec", "value": pod}]);
        self.ns.patch(self.kind, "web", &patch);
    }
}

fn exit_at_once(pod: &mut Value) {
    pod["containers"][0]["env"] = json!([{"name": "DRAIN_SECONDS", "value": "0"}]);
}

fn add_scratch_volume(pod: &mut Value) {
    pod["containers"][0]["volumeMounts"] = json!([{"name": "scratch", "mountPath": "/scratch"}]);
    pod["volumes"] = json!([{"name": "scratch", "emptyDir": {"sizeLimit": "1Mi"}}]);
}

fn helper(script: &str) -> Value {
    json!({"name": "helper", "image": "app:v1", "command": ["sh", "-c", script]})
}

/// Drives the release, which must be rolled back for this reason. The history or the stored log
/// must have each of the words.
#[track_caller]
fn assert_rolled_back(ns: &Namespace, reason: &str, words: &[&str]) -> Ran {
    let ran = ns.run("wait web").exits(3);
    assert_last_release(ns, reason, words);
    ran
}

#[track_caller]
fn assert_last_release(ns: &Namespace, reason: &str, words: &[&str]) {
    let status = ns.status();
    let last = &status["lastRelease"];
    assert_eq!(
        json!([status["phase"], last["outcome"], last["reason"]]),
        json!(["RolledBack", "RolledBack", reason]),
        "{status}"
    );
    let told = format!(
        "{}\n{}",
        last["message"].as_str().unwrap(),
        status["failureLog"]
    );
    for words in words {
        assert!(told.contains(words), "{words:?} is not in: {told}");
    }
}

/// Ships a Deployment's pods with these changes, and expects pod health to roll them back.
#[track_caller]
fn fails(tag: &str, container: Value, spec: Value, words: &[&str]) {
    let ns = namespace();
    Workload::held(&ns, "Deployment", json!({})).ship(tag, container, spec);
    assert_rolled_back(&ns, "PodsFailing", words);
}

fn a_crash_is_caught_without_the_right_to_events() {
    let ns = namespace();
    let web = Workload::held(&ns, "Deployment", json!({}));
    let role = ns.run("install --role-only").ok().stdout;
    let may_list = "[events], verbs: [create, list]";
    assert!(role.contains(may_list), "{role}");
    let role = ns.apply_yaml(&role.replace(may_list, "[events], verbs: [create]"));
    ns.grant("sam", "Role", role[0]["metadata"]["name"].as_str().unwrap());
    web.ship("v2-crash", json!({}), json!({}));
    let sam = ns.kubeconfig_for("sam");
    let ran = ns.run_with(&sam, "plan web").ok();
    ran.says("warning: you may not list events");
    ns.run_with(&sam, "wait web").exits(3);
    let words = ["CrashLoopBackOff in container app: exit code 1", CRASH_LOG];
    assert_last_release(&ns, "PodsFailing", &words);
}

fn a_late_crash_with_no_probe() {
    let words = ["exit code 1 after", CRASH_LOG];
    fails(
        "v2-crash4",
        json!({"readinessProbe": null}),
        json!({}),
        &words,
    );
}

fn a_container_that_keeps_exiting_with_0() {
    fails("v2-succeed", json!({}), json!({}), &["exit code 0 after"]);
}

fn running_out_of_memory() {
    let limit = json!({"resources": {"limits": {"memory": "64Mi"}}});
    let words = ["OOMKilled in container app", "loading the cache"];
    fails("v2-oom2", limit, json!({}), &words);
}

fn a_command_that_does_not_exist() {
    let words = ["stat /absent: no such file or directory"];
    fails("v2", json!({"command": ["/absent"]}), json!({}), &words);
}

fn a_crashing_init_container() {
    let init = json!({"initContainers": [helper("echo the migration failed; exit 3")]});
    let words = ["in container helper: exit code 3", "the migration failed"];
    fails("v2", json!({}), init, &words);
}

fn a_crashing_sidecar() {
    let mut sidecar = helper("echo the proxy died; sleep 2; exit 4");
    sidecar["restartPolicy"] = json!("Always");
    let words = ["in container helper: exit code 4", "the proxy died"];
    fails(
        "v2",
        json!({}),
        json!({"initContainers": [sidecar]}),
        &words,
    );
}

fn a_failing_post_start_hook() {
    let hook = json!({"lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", "exit 1"]}}}});
    fails("v2", hook, json!({}), &["PostStartHook failed"]);
}

fn a_failed_startup_probe_is_named() {
    let startup = json!({"startupProbe": probe("/live")});
    fails("v2-unlive", startup, json!({}), &["Startup probe failed"]);
}

fn a_failed_liveness_probe_is_named() {
    let ns = namespace();
    let web = Web::deploy(&ns, "Deployment", 1);
    web.hold(&json!({"steps": [{"weight": "50%"}], "traffic": {"settle": "1s"}}));
    web.ship_with("v2-unlive6-slowstart2", |pod| {
        let mut liveness = probe("/live");
        liveness["initialDelaySeconds"] = json!(5);
        pod["containers"][0]["livenessProbe"] = liveness;
        exit_at_once(pod);
    });
    let words = ["Liveness probe failed: HTTP probe failed with statuscode: 500"];
    let ran = assert_rolled_back(&ns, "PodsFailing", &words);
    let ran = ran.says("the canary has no ready endpoints");
    assert!(!ran.stderr.contains("putting it back"), "{}", ran.stderr);
    web.await_only("v1", 1);
}

fn an_image_that_does_not_exist() {
    let words = ["ErrImagePull", "v2-nopull: not found"];
    fails("v2-nopull", json!({}), json!({}), &words);
}

fn an_image_that_may_not_be_pulled_or_has_no_valid_name() {
    let ns = namespace();
    let web = Workload::held(&ns, "Deployment", json!({}));
    web.ship(
        "v2-elsewhere",
        json!({"imagePullPolicy": "Never"}),
        json!({}),
    );
    assert_rolled_back(
        &ns,
        "PodsFailing",
        &["not present with pull policy of Never"],
    );
    web.ship("v2", json!({"image": "example/App:v2"}), json!({}));
    assert_rolled_back(
        &ns,
        "PodsFailing",
        &["InvalidImageName", "must be lowercase"],
    );
}

fn a_missing_config_map_in_the_environment() {
    let env = json!({"envFrom": [{"configMapRef": {"name": "absent"}}]});
    let words = [r#"CreateContainerConfigError in container app: configmap "absent" not found"#];
    fails("v2", env, json!({}), &words);
}

fn a_missing_config_map_in_a_volume() {
    let mount = json!({"volumeMounts": [{"name": "config", "mountPath": "/config"}]});
    let volume = json!({"volumes": [{"name": "config", "configMap": {"name": "absent"}}]});
    let words = ["FailedMount", r#"configmap "absent" not found"#];
    fails("v2", mount, volume, &words);
}

/// Their ReplicaSet replaces them as fast as it can, until the rollback scales it down.
fn pods_that_the_kubelet_rejects() {
    let ns = namespace();
    let web = Workload::held(&ns, "Deployment", json!({}));
    let sysctls = json!([{"name": "net.core.somaxconn", "value": "1024"}]);
    web.ship(
        "v2",
        json!({}),
        json!({"securityContext": {"sysctls": sysctls}}),
    );
    assert_rolled_back(&ns, "PodsFailing", &["SysctlForbidden", "not allowlisted"]);

    let node = &ns.list("Pod", "app=web,!kubectl-rollouts.io/release")[0]["spec"]["nodeName"];
    let greedy = json!({"resources": {"requests": {"cpu": "9999"}}});
    web.ship("v3", greedy, json!({"nodeName": node}));
    assert_rolled_back(
        &ns,
        "PodsFailing",
        &["OutOfcpu", "didn't have enough resource"],
    );
}

/// An app that exits with 0 on SIGTERM leaves its pod Succeeded.
fn an_eviction_that_leaves_no_reason_in_the_status() {
    let ns = namespace();
    let web = Workload::held_with(&ns, "Deployment", json!({}), add_scratch_volume);
    web.ship("v2-fill2", json!({}), json!({}));
    let words = [r#"Evicted: Usage of EmptyDir volume "scratch" exceeds the limit "1Mi""#];
    assert_rolled_back(&ns, "PodsFailing", &words);
}

/// Its controller deletes the evicted pod at once.
fn an_eviction_in_a_stateful_set() {
    let ns = namespace();
    let web = Workload::held_with(&ns, "StatefulSet", json!({}), add_scratch_volume);
    web.ship("v2-fill2", json!({}), json!({}));
    assert_rolled_back(
        &ns,
        "PodsFailing",
        &["pod/web-1 is failing: Evicted: Usage"],
    );
}

/// Ships pods that are waited for until the deadline, whose message must have the words.
#[track_caller]
fn misses_deadline(kind: &'static str, tag: &str, spec: Value, words: &[&str]) {
    let ns = namespace();
    Workload::held(&ns, kind, json!({"progressDeadline": "25s"})).ship(tag, json!({}), spec);
    assert_rolled_back(&ns, "DeadlineExceeded", words);
}

fn a_pod_that_never_gets_ready() {
    let words = ["Readiness probe failed"];
    misses_deadline("Deployment", "v2-neverready", json!({}), &words);
}

fn a_pod_that_stops_being_ready() {
    let words = ["Readiness probe failed: HTTP probe failed with statuscode: 500"];
    misses_deadline("Deployment", "v2-unready5", json!({}), &words);
}

/// An autoscaler may take minutes to add a node, so only the deadline ends this wait.
fn a_pod_that_no_node_has_room_for() {
    let spec = json!({"nodeSelector": {"pool": "absent"}});
    let words = [
        "Unschedulable: 0/1 nodes are available",
        "node affinity/selector",
    ];
    misses_deadline("Deployment", "v2", spec, &words);
}

fn a_replica_set_that_cannot_create_pods() {
    let words = ["cannot create pods", "no PriorityClass with name absent"];
    misses_deadline(
        "Deployment",
        "v2",
        json!({"priorityClassName": "absent"}),
        &words,
    );
}

fn a_stateful_set_that_cannot_create_pods() {
    let words = [
        "statefulset/web cannot create pods",
        "no PriorityClass with name absent",
    ];
    misses_deadline(
        "StatefulSet",
        "v2",
        json!({"priorityClassName": "absent"}),
        &words,
    );
}

fn one_failed_pull_is_no_failure() {
    let ns = namespace();
    let web = Workload::held(&ns, "Deployment", json!({}));
    web.ship("v2-latepull1-pods", json!({}), json!({}));
    ns.run("wait web --for gate").ok().says("503");
}

fn a_secret_that_comes_late_is_no_failure() {
    let ns = namespace();
    let web = Workload::held(&ns, "Deployment", json!({}));
    web.ship(
        "v2",
        json!({"envFrom": [{"secretRef": {"name": "late"}}]}),
        json!({}),
    );
    let wait = ns.spawn("wait web --for gate");
    // The kubelet tries twice at once, and then every 10 to 15 s.
    wait_for("the kubelet's third try", || {
        let events = ns.list("Event", "");
        let is_third = |it: &Value| it["reason"] == "Failed" && it["count"].as_u64() >= Some(3);
        events
            .iter()
            .any(is_third)
            .then_some(())
            .ok_or(wait.stderr())
    });
    ns.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "late"}}));
    wait.finish().ok().says(r#"secret "late" not found"#);
}

/// The name of a ready pod with these labels.
fn ready_pod(ns: &Namespace, selector: &str) -> String {
    wait_for("a ready pod", || {
        let is_ready = |pod: &Value| {
            pod["metadata"]["deletionTimestamp"].is_null()
                && pod["status"]["containerStatuses"][0]["ready"] == true
        };
        let pod = ns.list("Pod", selector).into_iter().find(is_ready);
        let pod = pod.ok_or("none")?;
        Ok(pod["metadata"]["name"].as_str().unwrap().to_owned())
    })
}

fn drains_are_no_failure() {
    let ns = namespace();
    Workload::held(&ns, "Deployment", json!({})).ship("v2", json!({}), json!({}));
    let wait = ns.spawn("wait web");
    wait.wait_to_say("waits for approval");
    for _ in 0..3 {
        let name = ready_pod(&ns, NEW_PODS);
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        ns.write("eviction.json", &eviction.to_string());
        let path = format!("{}/eviction", ns.path("Pod", &name));
        ns.kubectl(&["create", "--raw", &path, "-f", "eviction.json"]);
        ns.wait_gone("Pod", &name);
    }
    ns.run("promote web").ok();
    wait.finish().ok().says("is released");
}

fn ended_pods_on_both_sides_hold_up_no_promote_and_no_rollback() {
    let ns = namespace();
    let web = Workload::held_with(&ns, "Deployment", json!({}), add_scratch_volume);
    web.ship("v2", json!({}), json!({}));
    ns.run("wait web --for gate").ok();
    for selector in [NEW_PODS, &format!("!{NEW_PODS}")] {
        let fill = "busybox dd if=/dev/zero of=/scratch/big bs=1M count=4";
        ns.kubectl(&["exec", &ready_pod(&ns, selector), "--", "sh", "-c", fill]);
    }
    wait_for("both evictions", || {
        let pods = ns.list("Pod", "");
        let phases: Vec<&Value> = pods.iter().map(|it| &it["status"]["phase"]).collect();
        let ended = phases
            .iter()
            .filter(|it| ***it == "Succeeded" || ***it == "Failed");
        (ended.count() == 2)
            .then_some(())
            .ok_or(json!(phases).to_string())
    });
    ns.run("promote web").ok().says("is released");
    web.ship("v3", json!({}), json!({}));
    ns.run("wait web --for gate").ok();
    ns.run("rollback web").ok();
    assert_eq!(image(&ns), "app:v2");
}
