//! Custom routers, which are steered by the user's patch.

use ::sandbox::{Provider, wait_for};

use super::*;
use crate::namespace_with_routers;

tests![
    the_traefik_example_shifts_weight_and_a_custom_mirror_copies,
    a_custom_router_is_waited_for_until_it_is_ready,
    a_custom_router_whose_only_field_we_took_can_be_applied_again,
    a_patch_that_steers_no_traffic_is_refused_whoever_drives,
    a_weight_that_a_person_lowers_on_a_custom_router_stays,
];

fn the_traefik_example_shifts_weight_and_a_custom_mirror_copies() {
    let ns = namespace_with_routers();
    ns.gateway_with(&[Provider::Crd]);
    let (app, traffic) = (
        unrouted(&ns, "web", "v1", 2),
        traefik_service(&ns, all_to_web()),
    );
    assert_only(&traffic, "v1");
    let (before, load) = (Before::of(&ns, KINDS), traffic.start());
    store_example(&ns, "traefik");
    to_gate(&ns, &app, "app:v2");
    assert_split(&traffic, &[("v2", 20), ("v1", 80)]);
    ns.run("promote web").ok();
    assert_split(&traffic, &[("v2", 50), ("v1", 50)]);
    assert_eq!(
        rows(&ns, &["name", "weight", "state"]),
        json!([["traefikservice/web", 50, "Written"]])
    );
    ns.run("promote web").ok();
    assert_only(&traffic, "v2");
    before.assert_restored(&ns);

    traefik_service(&ns, json!({"mirroring": {"name": "web", "port": 80}}));
    let copies = json!([{"name": "$(canaryService)", "port": 80, "percent": "$(mirror)"}]);
    let routers =
        custom(json!([{"op": "add", "path": "/spec/mirroring/mirrors", "value": copies}]));
    let before = Before::of(&ns, KINDS);
    ns.store(&plan(
        json!({"custom": routers}),
        json!([{"replicas": 1, "mirror": "20%"}]),
    ))
    .ok();
    to_gate(&ns, &app, "app:v3");
    let copied = |request: &str, least: u64| {
        wait_for("mirrored requests", || {
            let count = app.received("app:v3", request);
            if count >= least {
                Ok(count)
            } else {
                Err(count.to_string())
            }
        })
    };
    copied("GET /", 1);
    assert_eq!(
        traffic.clone().path("/counted").sample(200).versions(),
        [("v2", 200)].into()
    );
    assert!(copied("GET /counted", 36) <= 44);
    ns.run("promote web").ok();
    assert_only(&traffic, "v3");
    before.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_custom_router_is_waited_for_until_it_is_ready() {
    let ns = namespace_with_routers();
    let app = unrouted(&ns, "web", "v1", 1);
    ns.apply(&object(
        "traefik.io/v1alpha1",
        "TraefikService",
        "web",
        all_to_web(),
    ));
    let report_ready = || {
        let generation = ns.get("TraefikService", "web")["metadata"]["generation"].take();
        let ready = json!({"type": "Ready", "status": "True", "observedGeneration": generation});
        ns.patch(
            "TraefikService",
            "web/status",
            &json!({"status": {"conditions": [ready]}}),
        );
    };
    report_ready();
    let before = Before::of(&ns, KINDS);
    let mut routers = json!({"custom": custom_weights()});
    refused(
        &ns,
        &plan(
            routers.clone(),
            json!([{"replicas": 1, "matches": by_header()}]),
        ),
    )
    .says("matches");
    refused(
        &ns,
        &plan(routers.clone(), json!([{"replicas": 1, "mirror": "5%"}])),
    )
    .says("$(mirror)");
    routers["custom"][0]["readyCondition"] = json!("Ready");
    let label = json!({"op": "add", "path": "/spec/note", "value": "$(namespace)/$(name) $(service) $(revision) step $(step)"});
    routers["custom"][0]["patch"]
        .as_array_mut()
        .unwrap()
        .push(label);
    ns.store(&plan(routers, json!([{"weight": "40%"}]))).ok();

    app.set_image("app:v2");
    let driver = ns.spawn("wait web --for gate");
    // The condition is true, but of the generation before ours.
    let status = ns.wait_status("the write", |it| it["weight"] == 40);
    assert_eq!(
        json!([status["phase"], status["routes"][0]["state"]]),
        json!(["Progressing", "Pending"])
    );
    let note = format!(
        "{}/web web {} step 1",
        ns.name(),
        status["revision"].as_str().unwrap()
    );
    assert_eq!(ns.get("TraefikService", "web")["spec"]["note"], note);
    report_ready();
    driver.finish().ok();
    assert_eq!(rows(&ns, &["state"]), json!([["Accepted"]]));

    let driver = ns.spawn("rollback web");
    ns.wait_until("TraefikService", "web", "its own spec", |it| {
        it["spec"] == all_to_web()
    });
    report_ready();
    driver.finish().ok();
    before.assert_restored(&ns);
}

fn a_custom_router_whose_only_field_we_took_can_be_applied_again() {
    let ns = namespace_with_routers();
    let spec = json!({"type": "object", "properties": {"weight": {"type": "integer"}}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    let definition = json!({"group": "test.example", "scope": "Namespaced", "names": {"kind": "Dial", "plural": "dials"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}]});
    ns.apply(&object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "dials.test.example",
        definition,
    ));
    ns.kubectl(&[
        "wait",
        "--for=condition=Established",
        "crd/dials.test.example",
    ]);
    let apply = |weight: u8| {
        ns.write(
            "dial.json",
            &object("test.example/v1", "Dial", "web", json!({"weight": weight})).to_string(),
        );
        ns.kubectl(&[
            "apply",
            "--server-side",
            "--field-manager=deployer",
            "-f",
            "dial.json",
            "-o",
            "jsonpath={.spec.weight}",
        ])
    };
    apply(0);
    let patch = json!([{"op": "replace", "path": "/spec/weight", "value": "$(weight)"}]);
    let dial =
        json!({"apiVersion": "test.example/v1", "kind": "Dial", "name": "web", "patch": patch});
    let app = unrouted(&ns, "web", "v1", 1);
    ns.store(&plan(json!({"custom": [dial]}), json!([{"weight": 10}])))
        .ok();
    to_gate(&ns, &app, "app:v2");
    ns.run("rollback web").ok();
    assert_eq!(apply(7), "7");
}

fn a_patch_that_steers_no_traffic_is_refused_whoever_drives() {
    let ns = namespace_with_routers();
    let app = unrouted(&ns, "web", "v1", 1);
    let theirs = json!({"image": "db:1"});
    ns.apply(&object(
        "traefik.io/v1alpha1",
        "TraefikService",
        "web",
        theirs,
    ));
    let before = ns.get("TraefikService", "web");
    let patch = json!([{"op": "replace", "path": "/spec/image", "value": "evil:$(weight)"}]);
    let hostile = plan(json!({"custom": custom(patch)}), json!([{"weight": 10}]));
    refused(&ns, &hostile).says("may not be patched at /spec/image");

    ns.store(&plan(json!({}), json!([{"replicas": 1}]))).ok();
    let data = json!({"data": {"spec": hostile.to_string()}});
    ns.patch("ConfigMap", "web.rollout", &data);
    let _driver = ns.spawn("watch --drive");
    app.set_image("app:v2");
    let status = ns.wait_status("the refusal", |it| it["reason"] == "RouteUnsuitable");
    assert_eq!(status["phase"], "Pending");
    assert_eq!(ns.get("TraefikService", "web"), before);
}

fn a_weight_that_a_person_lowers_on_a_custom_router_stays() {
    const WEIGHT: &str = "/spec/weighted/services/1/weight";
    let (ns, kind) = (namespace_with_routers(), "TraefikService");
    ns.apply(&object("traefik.io/v1alpha1", kind, "web", all_to_web()));
    let lower = || {
        let patch = json!([{"op": "replace", "path": WEIGHT, "value": 5}]);
        ns.patch(kind, "web", &patch);
    };
    let weight = || json!(ns.get(kind, "web").pointer(WEIGHT));
    assert_lowered_weight_stays(&ns, json!({"custom": custom_weights()}), lower, weight);
}
