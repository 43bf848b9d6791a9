//! Several kinds of router in one release.

use ::sandbox::{App, Fault, Provider};

use super::*;
use crate::namespace_with_routers;

tests![
    a_router_that_refuses_writes_does_not_stop_the_others_rolling_back,
    start_finds_every_router_but_custom_ones,
    doctor_restores_an_ingress_and_a_custom_router,
];

/// The app `web` behind an HTTPRoute, an Ingress and a TraefikService, and requests through each.
#[track_caller]
fn behind_three_routers(ns: &Namespace) -> (App<'_>, [Traffic; 3]) {
    let gateway = ns.gateway_with(&[Provider::IngressNginx, Provider::Crd]);
    let app = unrouted(ns, "web", "v1", 2);
    ns.apply(&route(
        "HTTPRoute",
        "web",
        json!([{"backendRefs": [backend("web")]}]),
    ));
    ns.apply(&ingress("web", "nginx", &[("/", "web")]));
    let ways = [
        app.traffic(),
        gateway.traffic("ingress.test"),
        traefik_service(ns, all_to_web()),
    ];
    ways.iter().for_each(|it| assert_only(it, "v1"));
    (app, ways.map(|it| it.rate(40)))
}

fn three_routers() -> Value {
    plan(
        json!({"httpRoutes": ["web"], "ingresses": ["web"], "custom": custom_weights()}),
        json!([{"weight": "30%"}]),
    )
}

fn a_router_that_refuses_writes_does_not_stop_the_others_rolling_back() {
    let ns = namespace_with_routers();
    let (app, ways) = behind_three_routers(&ns);
    let (before, loads) = (Before::of(&ns, KINDS), ways.each_ref().map(Traffic::start));
    ns.store(&three_routers()).ok();
    to_gate(&ns, &app, "app:v2");
    ways.iter()
        .for_each(|it| assert_split(it, &[("v2", 30), ("v1", 70)]));
    assert_eq!(
        rows(&ns, &["name", "weight"]),
        json!([
            ["httproute/web", 30],
            ["ingress/web", 30],
            ["traefikservice/web", 30]
        ])
    );

    // The first in the list, so that the others are behind it.
    let proxy = ns.proxy(|it| {
        if it.is_write() && it.path.contains("/httproutes/") {
            Fault::Answer(403)
        } else {
            Fault::Pass
        }
    });
    let driver = Running::start(
        ns.plugin("rollback web")
            .env("KUBECONFIG", proxy.kubeconfig()),
        ns.dir(),
    );
    assert_only(&ways[1], "v1");
    assert_only(&ways[2], "v1");
    driver.wait_to_say("injected by the proxy");
    // The canary stays for as long as any router leads to it.
    assert_split(&ways[0], &[("v2", 30), ("v1", 70)]);
    assert_eq!(ns.status()["phase"], "RollingBack");
    drop(driver);

    ns.run("rollback web").ok();
    assert_only(&ways[0], "v1");
    before.assert_restored(&ns);
    loads
        .into_iter()
        .for_each(|it| it.stop().assert_no_failures());
}

fn start_finds_every_router_but_custom_ones() {
    let ns = namespace_with_routers();
    let (_app, ways) = behind_three_routers(&ns);
    ns.apply(&route(
        "GRPCRoute",
        "calls",
        json!([{"backendRefs": [backend("web")]}]),
    ));
    let calls = ns
        .gateway()
        .traffic("calls.test")
        .grpc("shop.Cart/Add")
        .rate(40);
    assert_only(&calls, "v1");
    for (name, host) in [("mesh", "web"), ("unrelated", "other")] {
        ns.apply(&istio(
            "VirtualService",
            name,
            json!({"hosts": [host], "http": [{"route": to_host(host)}]}),
        ));
    }
    ns.apply(&ingress("unrelated", "nginx", &[("/other", "other")]));
    ns.apply(&istio("DestinationRule", "mesh", json!({"host": "web"})));
    let (before, found) = (Before::of(&ns, KINDS), [&ways[0], &ways[1], &calls]);
    let loads = found.map(Traffic::start);
    let start = "start deploy/web --image app=app:v2 --steps 40 --settle 1s";

    ns.run(start).ok();
    assert_eq!(
        rows(&ns, &["name"]),
        json!([
            ["httproute/web"],
            ["grpcroute/calls"],
            ["ingress/web"],
            ["virtualservice/mesh"]
        ])
    );
    found
        .iter()
        .for_each(|it| assert_split(it, &[("v2", 40), ("v1", 60)]));
    assert_only(&ways[2], "v1");
    ns.run("rollback web").ok();
    before.assert_restored(&ns);

    ns.run(&format!(
        "{start} --route ingress/web --route grpcroute/calls"
    ))
    .ok();
    assert_eq!(
        rows(&ns, &["name"]),
        json!([["grpcroute/calls"], ["ingress/web"]])
    );
    ns.run("rollback web").ok();
    ns.run(&format!(
        "{start} --route virtualservice/mesh --route destinationrule/mesh"
    ))
    .ok();
    let route = ns.get("VirtualService", "mesh")["spec"]["http"][0].take();
    assert_eq!(
        destinations(&route, "subset"),
        json!([["rollouts-stable", 60], ["rollouts-canary", 40]])
    );
    ns.run("rollback web").ok();
    before.assert_restored(&ns);
    loads
        .into_iter()
        .for_each(|it| it.stop().assert_no_failures());
}

fn doctor_restores_an_ingress_and_a_custom_router() {
    let ns = namespace_with_routers();
    let (app, ways) = behind_three_routers(&ns);
    let (before, loads) = (Before::of(&ns, KINDS), ways.each_ref().map(Traffic::start));
    ns.store(&three_routers()).ok();
    to_gate(&ns, &app, "app:v2");
    assert_split(&ways[2], &[("v2", 30), ("v1", 70)]);

    ns.delete("ConfigMap", "web.rollout");
    ns.run("doctor")
        .exits(6)
        .prints("ingress/web-canary")
        .prints("traefikservice/web");
    ns.run("doctor --fix --settle 1s").ok();
    ns.run("doctor").ok().says("Nothing is left behind");
    ways.iter().for_each(|it| assert_only(it, "v1"));
    before.assert_restored(&ns);
    loads
        .into_iter()
        .for_each(|it| it.stop().assert_no_failures());
}
