//! A chart renders its Rollout as a ConfigMap, in the form that the manual gives.

use ::sandbox::{App, Namespace, wait_for};
use serde_json::Value;

use crate::{
    namespace,
    recipes::{blocks, write_chart},
    resident::namespace_with_crd,
    support::*,
};

tests![
    it_goes_through_the_life_of_a_helm_release,
    client_side_helm_keeps_the_status_and_uninstalls_a_primary,
    mistakes_in_it_are_named_and_only_helm_changes_it,
];

/// Puts the manual's template into the chart, with a shorter `settle` and these replacements.
fn write_rollout(ns: &Namespace, changes: &[(&str, &str)]) {
    let mut all = blocks("files", "yaml").into_iter();
    let mut text = all.find(|it| it.contains("kind: ConfigMap")).unwrap();
    for (old, new) in [("traffic: {", "traffic: {settle: 1s, ")]
        .iter()
        .chain(changes)
    {
        assert!(text.contains(old), "{old} is not in {text}");
        text = text.replace(old, new);
    }
    ns.write("chart/templates/rollout.yaml", &text);
}

fn upgrade(ns: &Namespace, version: &str, flags: &[&str]) {
    let image = format!("image=app:{version}");
    let usual = ["upgrade", "--install", "web", "./chart", "--set", &image];
    ns.helm(&[&usual, flags].concat());
}

/// Writes `rendered.yaml`.
fn render(ns: &Namespace) {
    let text = ns.helm(&["template", "web", "./chart", "--set", "image=app:v1"]);
    ns.write("rendered.yaml", &text);
}

fn stored(ns: &Namespace, key: &str) -> Value {
    ns.get("ConfigMap", "web.rollout")["data"][key].take()
}

fn uninstall_leaves_nothing(ns: &Namespace) {
    ns.helm(&["uninstall", "web"]);
    wait_for("nothing to be left", || {
        let kinds = ["Deployment", "ReplicaSet", "Pod", "Service", "HTTPRoute"];
        let all = kinds.into_iter().chain(["ConfigMap", "Lease"]);
        let names: Vec<String> = all
            .flat_map(|kind| ns.list(kind, ""))
            .map(|it| it["metadata"]["name"].as_str().unwrap().to_owned())
            .filter(|name| name.starts_with("web") || name.starts_with("rollouts"))
            .collect();
        names.is_empty().then_some(()).ok_or(names.join(" "))
    });
    ns.run("doctor").ok();
}

fn it_goes_through_the_life_of_a_helm_release() {
    let ns = namespace();
    ns.gateway();
    write_chart(&ns, 2);
    write_rollout(&ns, &[]);
    render(&ns);
    ns.run("lint -f rendered.yaml")
        .ok()
        .prints("rollout/web is valid");
    upgrade(&ns, "v1", &["--wait"]);
    let written = stored(&ns, "spec");
    ns.run("list").ok().prints("Initial");
    ns.run("status deploy/web")
        .ok()
        .prints("still skips the steps; `kubectl rollouts wait web -n ");
    ns.run("wait web").ok();
    let app = App::existing(&ns, "web");
    app.wait_serving();
    let (original, load) = (Original::of(&ns), app.load());

    upgrade(&ns, "v2", &[]);
    assert_eq!(ns.status()["phase"], "Pending");
    ns.run("wait web --for gate").ok();
    assert_eq!(stored(&ns, "spec"), written);

    // At the gate: the same chart again, and then one with another step.
    let status = stored(&ns, "status");
    upgrade(&ns, "v2", &[]);
    assert_eq!(stored(&ns, "status"), status);
    write_rollout(
        &ns,
        &[("- weight: 25%", "- weight: 25%\n    - weight: 50%")],
    );
    upgrade(&ns, "v2", &[]);
    assert_eq!(stored(&ns, "status"), status);
    ns.run("wait web --for gate").ok();
    ns.run("promote web --step 1").ok();
    assert_eq!(ns.status()["weight"], 50);
    ns.run("promote web --step 2").ok();
    assert_eq!(app.pods_of("app:v2").len(), 2);

    // That takes the spec back too.
    ns.helm(&["rollback", "web", "1"]);
    ns.run("wait web").ok().says("in the rollback window");
    assert_eq!(app.pods_of("app:v1").len(), 2);
    assert_eq!(stored(&ns, "spec"), written);
    assert_eq!(ns.status()["lastRelease"]["number"], 2);
    original.assert_restored(&ns);

    upgrade(&ns, "v3", &[]);
    ns.run("wait web --for gate").ok();
    load.stop().assert_no_failures();
    uninstall_leaves_nothing(&ns);
}

fn client_side_helm_keeps_the_status_and_uninstalls_a_primary() {
    let ns = namespace();
    ns.gateway();
    write_chart(&ns, 1);
    let primary = ("    steps:", "    style: Primary\n    steps:");
    write_rollout(&ns, &[primary]);
    let client_side = ["--server-side=false"];
    upgrade(&ns, "v1", &client_side);
    ns.run("wait web").ok();
    upgrade(&ns, "v2", &client_side);
    ns.run("wait web --for gate").ok();
    let status = stored(&ns, "status");
    write_rollout(&ns, &[primary, ("25%", "40%")]);
    upgrade(&ns, "v2", &client_side);
    assert_eq!(stored(&ns, "status"), status);
    ns.run("wait web --for gate").ok();
    assert_eq!(ns.status()["weight"], 40);
    uninstall_leaves_nothing(&ns);
}

/// With the CRD, to show that the Rollout stays in its ConfigMap even there.
fn mistakes_in_it_are_named_and_only_helm_changes_it() {
    let ns = namespace_with_crd();
    ns.gateway();
    write_chart(&ns, 1);
    let try_with = |change: (&str, &str), by_lint: &str| {
        write_rollout(&ns, &[change]);
        render(&ns);
        ns.run("lint -f rendered.yaml").exits(2).says(by_lint);
        upgrade(&ns, "v1", &[]);
    };
    try_with((".rollout", ""), "must end in .rollout");
    ns.run("list").exits(1).says("name it web.rollout");
    try_with(("io/record", "io/other"), "does not mark the ConfigMap");
    ns.run("wait web").exits(1).says("give it the label");
    try_with(("weight", "setWeight"), "spec.steps[0].setWeight");
    ns.run("wait web")
        .exits(1)
        .says("spec.steps[0].setWeight (line 5): unknown field");
    ns.run("doctor").exits(6).prints("correct it in the chart");

    write_rollout(&ns, &[("    steps:", "    paused: true\n    steps:")]);
    upgrade(&ns, "v1", &[]);
    ns.run("wait web").ok();
    App::existing(&ns, "web").wait_serving();
    render(&ns);
    let before = ns.get("ConfigMap", "web.rollout");
    ns.run("apply -f rendered.yaml").ok().prints("unchanged");
    ns.store(&spec(&[50]))
        .exits(1)
        .says("belongs to the Helm release \"web\"");
    ns.run("continue web").exits(1).says("set by the chart");
    ns.run("doctor --fix").ok();
    assert_eq!(ns.get("ConfigMap", "web.rollout"), before);

    // Taking it out of the chart.
    ns.run("delete web").ok().says("Take it out of the chart");
    std::fs::remove_file(ns.dir().join("chart/templates/rollout.yaml")).unwrap();
    upgrade(&ns, "v2", &["--wait"]);
    let app = App::existing(&ns, "web");
    assert_eq!(app.pods_of("app:v2").len(), 1);
    ns.run("doctor").ok();
}
