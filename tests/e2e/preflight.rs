//! `plan`, and what is refused or warned of before a first write.

use ::sandbox::{App, Fault, wait_for};
use serde_json::json;

use crate::{namespace, recipes, support::*};

tests![
    plan_shows_the_release_and_writes_nothing,
    the_edit_role_and_a_role_for_routes_are_enough,
    the_printed_role_is_enough_by_itself,
    too_little_quota_is_refused,
    a_workload_that_is_managed_already_is_refused,
    neighbours_are_warned_of,
    a_service_that_leads_to_other_pods_is_refused,
];

fn plan_shows_the_release_and_writes_nothing() {
    let ns = namespace();
    ns.app(10);
    let proxy = ns.proxy(|_| Fault::Pass);
    let plan = |line: &str| ns.run_with(proxy.kubeconfig(), line).ok();
    let flags = "plan deploy/web --image app=app:v2 --steps 5,25 --pause 1m --settle 2s";
    plan(flags)
        .prints("Peak extra pods: 10")
        .prints("Least duration:  2m6s")
        .prints("name: web-canary")
        .prints("weight: 75");

    ns.write(
        "plain.json",
        &rollout(
            "web",
            &json!({"workloadRef": {"kind": "Deployment", "name": "web"}, "steps": [{"weight": "50%"}]}),
        )
        .to_string(),
    );
    let preview = plan("plan -f plain.json -o json").json()["items"][0].clone();
    assert_eq!(
        json!([
            preview["batches"][0]["pods"],
            preview["batches"][0]["weight"],
            preview["approvals"]
        ]),
        json!([5, 33, 1])
    );

    ns.store(&spec(&[10])).ok();
    plan("plan web").prints("weight: 90");
    let writes: Vec<_> = proxy
        .requests()
        .into_iter()
        .filter(|it| it.is_write() && !it.path.contains("/selfsubject"))
        .map(|it| it.path)
        .collect();
    assert_eq!(writes, [] as [String; 0]);
}

fn the_edit_role_and_a_role_for_routes_are_enough() {
    let ns = namespace();
    let app = ns.app(2);
    let (original, before, sam) = (Original::of(&ns), versions(&ns), ns.kubeconfig_for("sam"));
    ns.grant("sam", "ClusterRole", "edit");
    // Routes that may not be listed are not taken for no routes.
    let start = "start deploy/web --image app=app:v2 --steps 50 --settle 1s";
    ns.run_with(&sam, &format!("{start} --service web --route web"))
        .exits(1)
        .says("httproutes")
        .says("kind: Role");
    let refusal = ns.run_with(&sam, start).exits(1).stderr;
    assert_eq!(versions(&ns), before);

    let role: String = refusal
        .lines()
        .skip_while(|it| !it.contains("apiVersion:"))
        .map(|it| format!("{}\n", &it[2..]))
        .collect();
    ns.apply_yaml(&role);
    ns.grant("sam", "Role", "rollouts-extra");
    let log = ns.run_with(&sam, start).ok().stderr;
    assert!(!log.contains("warning"), "{log}");

    let bob = ns.kubeconfig_for("bob");
    ns.grant("bob", "ClusterRole", "view");
    ns.run_with(&bob, "status web")
        .ok()
        .prints("WaitingForApproval")
        .prints("forbidden");
    ns.run_with(&bob, "promote web").exits(1).says("forbidden");

    ns.grant("bob", "ClusterRole", "edit");
    ns.apply_yaml(&recipes::blocks("commands", "yaml")[0]);
    ns.grant("bob", "Role", "rollouts-routes");
    ns.run_with(&bob, "promote web").ok().says("bob approved");
    assert_eq!(app.pods_of("app:v2").len(), 2);
    original.assert_restored(&ns);
}

fn the_printed_role_is_enough_by_itself() {
    let ns = namespace();
    let app = ns.app(2);
    ns.apply_yaml(
        &ns.run(&format!("install --role-only -n {}", ns.name()))
            .ok()
            .stdout,
    );
    ns.grant("alice", "Role", "rollouts");
    let alice = ns.kubeconfig_for("alice");
    for (version, last) in [("v3", "rollback web"), ("v2", "promote web")] {
        let log = ns
            .run_with(
                &alice,
                &format!("start deploy/web --image app=app:{version} --steps 50 --settle 1s"),
            )
            .ok()
            .stderr;
        assert!(!log.contains("warning"), "{log}");
        ns.run_with(&alice, last).ok();
    }
    assert_eq!(app.pods_of("app:v2").len(), 2);
    assert!(
        ns.list("Event", "")
            .iter()
            .any(|it| it["reason"] == "Completed")
    );
}

fn too_little_quota_is_refused() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1", 4);
    manifests[0]["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({"requests": {"memory": "1Mi"}});
    App::deploy(&ns, &manifests);
    ns.apply(&json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "small"}, "spec": {"hard": {"requests.memory": "7Mi", "pods": "8"}}}));
    ns.wait_until("ResourceQuota", "small", "its usage", |it| {
        it["status"]["used"]["pods"] == "4"
    });
    let before = versions(&ns);
    let ran = ns
        .run("start deploy/web --image app=app:v2")
        .exits(1)
        .says("room for 3 of the 4 extra pods")
        .says("requests.memory: 4Mi of 7Mi");
    assert!(!ran.stderr.contains("pods: 4 of 8"));
    assert_eq!(versions(&ns), before);

    // A driver that starts releases by itself checks too.
    let resize = |memory: &str| {
        ns.patch(
            "ResourceQuota",
            "small",
            &json!({"spec": {"hard": {"requests.memory": memory}}}),
        );
    };
    resize("8Mi");
    ns.store(&spec(&[50])).ok();
    resize("7Mi");
    let _driver = resident(&ns);
    App::existing(&ns, "web").set_image("app:v2");
    ns.wait_status("a refusal", |it| {
        it["phase"] == "Pending" && it["reason"] == "PreflightFailed"
    });
    resize("8Mi");
    await_gate(&ns, 1, 50);
}

fn a_workload_that_is_managed_already_is_refused() {
    let ns = namespace();
    held(&ns, 1, &spec(&[10]));
    ns.write("second.json", &rollout("second", &spec(&[10])).to_string());
    ns.run("apply -f second.json")
        .exits(1)
        .says("already has the Rollout \"web\"");
    ns.run("delete web").ok();

    // A cluster of its own, since every test would see these CRDs.
    let cluster = ::sandbox::Cluster::start().unwrap();
    let ns = cluster.namespace("peers");
    ns.apply(&App::manifests("web", "app:v1", 0)[0]);
    let target = json!({"kind": "Deployment", "name": "web"});
    for (peer, group, version, kind, plural, spec) in [
        (
            "Flagger",
            "flagger.app",
            "v1beta1",
            "Canary",
            "canaries",
            json!({"targetRef": target}),
        ),
        (
            "Argo Rollouts",
            "argoproj.io",
            "v1alpha1",
            "Rollout",
            "rollouts",
            json!({"workloadRef": target}),
        ),
        (
            "Kruise Rollouts",
            "rollouts.kruise.io",
            "v1alpha1",
            "Rollout",
            "rollouts",
            json!({"objectRef": {"workloadRef": target}}),
        ),
    ] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")}, "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]}});
        cluster.create(&crd);
        let object = json!({"apiVersion": format!("{group}/{version}"), "kind": kind, "metadata": {"name": "web"}, "spec": spec});
        let path = format!("/apis/{group}/{version}/namespaces/{}/{plural}", ns.name());
        wait_for("the CRD to be served", || {
            ns.request("POST", &path, Some(("application/json", &object)))
                .map_err(|it| it.message)
        });
        ns.run("start deploy/web --image app=app:v2")
            .exits(1)
            .says(&format!("is managed by {peer}"));
    }
    ns.grant("sam", "ClusterRole", "edit");
    ns.write(
        "plain.json",
        &rollout("web", &json!({"workloadRef": target, "steps": []})).to_string(),
    );
    ns.run_with(&ns.kubeconfig_for("sam"), "plan -f plain.json")
        .ok()
        .says("Flagger was not checked");
}

fn neighbours_are_warned_of() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1", 1);
    manifests[0]["spec"]["paused"] = json!(false);
    App::deploy(&ns, &manifests);
    manifests[1]["metadata"]["name"] = json!("web-internal");
    ns.apply(&manifests[1]);
    ns.kubectl(&["autoscale", "deploy/web", "--min=1", "--max=3"]);
    ns.run("plan deploy/web")
        .ok()
        .says("that sandbox applies states spec.paused")
        .says("horizontalpodautoscaler/web is adjusted during a release")
        .prints("Other Services:  web-internal,");
}

fn a_service_that_leads_to_other_pods_is_refused() {
    let ns = namespace();
    let mut manifests = App::manifests("web", "app:v1", 1);
    manifests[0]["spec"]["template"]["metadata"]["labels"]["part"] = json!("a");
    manifests[0]["spec"]["selector"]["matchLabels"]["part"] = json!("a");
    let app = App::deploy(&ns, &manifests);
    let second = manifests[0]
        .to_string()
        .replace("\"part\":\"a\"", "\"part\":\"b\"")
        .replace("\"name\":\"web\"", "\"name\":\"web-b\"")
        .replace("app:v1", "app:b");
    ns.apply(&serde_json::from_str(&second).unwrap());
    app.traffic().wait_share("b", 50.0);
    ns.run("start deploy/web --image app=app:v2")
        .exits(1)
        .says("also leads to pods that are not of deployment/web");
}
