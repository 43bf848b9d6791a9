//! HTTPRoutes and GRPCRoutes: weights, matches and mirrors, and the user's rules kept whole.

use ::sandbox::{App, Cluster, Kinds, Namespace, PaperGateway};
use serde_json::{Value, json};

use crate::{namespace, routing::*, support::*};

tests![
    only_our_share_moves_on_every_rule_port_and_route,
    header_steps_keep_paths_and_rewrites_and_never_pile_up,
    every_type_of_match_steers_and_siblings_keep_their_requests,
    the_ab_test_example_marks_only_canary_requests,
    a_header_step_outlasts_a_third_revision_and_an_edit,
    a_canary_backend_of_the_users_keeps_its_place,
    what_a_route_cannot_take_is_refused_before_any_write,
    grpc_calls_follow_weights_and_headers,
    a_mirror_copies_only_reads_unless_told_otherwise,
    old_api_versions_release_but_cannot_mirror,
];

const ROUTES: &[&str] = &["HTTPRoute", "GRPCRoute"];

fn web_plan(steps: Value) -> Value {
    plan(json!({"httpRoutes": ["web"]}), steps)
}

fn prefix(path: &str) -> Value {
    json!({"path": {"type": "PathPrefix", "value": path}})
}

fn weighted(name: &str, port: u16, weight: u32) -> Value {
    json!({"name": name, "port": port, "weight": weight})
}

/// The app `web`, behind a route with these rules.
#[track_caller]
fn routed(ns: &Namespace, rules: Value) -> App<'_> {
    let [deployment, service, _] = App::manifests("web", "app:v1", 2);
    App::deploy(ns, &[deployment, service, route("HTTPRoute", "web", rules)])
}

fn rules(ns: &Namespace, kind: &str) -> Vec<Value> {
    ns.get(kind, "web")["spec"]["rules"]
        .as_array()
        .unwrap()
        .clone()
}

fn only_our_share_moves_on_every_rule_port_and_route() {
    let ns = namespace();
    unrouted(&ns, "other", "other", 1);
    let [mut deployment, mut service, _] = App::manifests("web", "app:v1", 2);
    let add = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
    add(
        &mut deployment["spec"]["template"]["spec"]["containers"][0]["ports"],
        json!({"containerPort": 9090}),
    );
    add(
        &mut service["spec"]["ports"],
        json!({"name": "admin", "port": 9090}),
    );
    let mark = json!([{"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": [{"name": "x-shop", "value": "1"}]}}]);
    let public = json!([
        {"matches": [prefix("/shop")], "filters": mark, "timeouts": {"request": "10s"},
         "backendRefs": [weighted("web", 80, 3), weighted("other", 80, 1)]},
        {"matches": [prefix("/ports")], "backendRefs": [backend("web"), weighted("other", 80, 2), weighted("web", 9090, 1)]},
        {"matches": [prefix("/other")], "backendRefs": [backend("other")]},
        {"backendRefs": [backend("web")]},
    ]);
    let internal = route(
        "HTTPRoute",
        "internal",
        json!([{"backendRefs": [weighted("web", 9090, 1)]}]),
    );
    let app = App::deploy(
        &ns,
        &[
            deployment,
            service,
            internal,
            route("HTTPRoute", "web", public),
        ],
    );
    let (shop, internal) = (
        app.traffic().path("/shop"),
        ns.gateway().traffic("internal.test"),
    );
    assert_only(&internal, "v1");
    let (before, written) = (Before::of(&ns, ROUTES), rules(&ns, "HTTPRoute"));
    let loads = [&shop, &internal].map(|it| it.clone().rate(50).start());
    ns.store(&plan(
        json!({"httpRoutes": ["web", "internal"]}),
        json!([{"weight": "20%"}, {"weight": "60%"}]),
    ))
    .ok();

    app.set_image("app:v2");
    for (line, weight) in [("wait web --for gate", 20), ("promote web", 60)] {
        ns.run(line).ok();
        assert_split(
            &shop,
            &[
                ("v2", weight / 4 * 3),
                ("v1", 75 - weight / 4 * 3),
                ("other", 25),
            ],
        );
        assert_split(
            &app.traffic().path("/ports"),
            &[("v2", weight / 2), ("v1", 50 - weight / 2), ("other", 50)],
        );
        assert_split(&internal, &[("v2", weight), ("v1", 100 - weight)]);
        assert_eq!(
            rows(&ns, &["weight", "state"]),
            json!(vec![json!([weight, "Accepted"]); 4])
        );
    }
    assert!(
        shop.echo()
            .sample(20)
            .replies
            .iter()
            .all(|it| it.seen["x-shop"] == "1")
    );
    let live = rules(&ns, "HTTPRoute");
    assert_eq!(
        (&live[0]["timeouts"], &live[2], live.len()),
        (&written[0]["timeouts"], &written[2], 4)
    );

    ns.run("promote web").ok();
    assert_only(&internal, "v2");
    before.assert_restored(&ns);
    loads
        .into_iter()
        .for_each(|it| it.stop().assert_no_failures());
}

fn header_steps_keep_paths_and_rewrites_and_never_pile_up() {
    let ns = namespace();
    let rewrite = |path| json!([{"type": "URLRewrite", "urlRewrite": {"path": path}}]);
    let app = routed(
        &ns,
        json!([
            {"matches": [prefix("/cart"), {"path": {"type": "Exact", "value": "/basket"}}], "backendRefs": [backend("web")],
             "filters": rewrite(json!({"type": "ReplaceFullPath", "replaceFullPath": "/checkout"}))},
            // The API lets a rule with this filter have only one match, and the step has two.
            {"matches": [prefix("/old")], "backendRefs": [backend("web")],
             "filters": rewrite(json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": "/new"}))},
            {"backendRefs": [backend("web")]},
        ]),
    );
    let (before, load) = (
        Before::of(&ns, ROUTES),
        flagged(&app.traffic().path("/cart")).start(),
    );
    let matches = json!([by_header()[0], {"queryParams": [{"name": "beta", "value": "1"}]}]);
    ns.store(&web_plan(json!([{"replicas": 1, "matches": matches}])))
        .ok();

    let mut counts = Vec::new();
    for (stable, new, end) in [
        ("v1", "v2", "promote"),
        ("v2", "v3", "rollback"),
        ("v2", "v4", "promote"),
    ] {
        to_gate(&ns, &app, &format!("app:{new}"));
        for (path, rewritten) in [
            ("/cart", "/checkout"),
            ("/basket", "/checkout"),
            ("/old/item", "/new/item"),
        ] {
            let ordinary = app.traffic().path(path);
            let by_query = app.traffic().path(&format!("{path}?beta=1"));
            for (traffic, version) in [
                (flagged(&ordinary), new),
                (by_query, new),
                (ordinary, stable),
            ] {
                assert_only(&traffic, version);
                assert_eq!(traffic.sample(1).replies[0].path, rewritten);
            }
        }
        counts.push(rules(&ns, "HTTPRoute").len());
        ns.run(&format!("{end} web")).ok();
        before.assert_restored(&ns);
    }
    assert_eq!(counts, [counts[0]; 3]);
    load.stop().assert_no_failures();
}

fn every_type_of_match_steers_and_siblings_keep_their_requests() {
    let ns = namespace();
    unrouted(&ns, "other", "other", 1);
    let app = routed(
        &ns,
        json!([
            {"backendRefs": [backend("web")]},
            {"matches": [prefix("/static"), {"headers": [{"name": "x-team", "value": "other"}]}], "backendRefs": [backend("other")]},
        ]),
    );
    let (before, load) = (Before::of(&ns, ROUTES), app.load());
    let every_type = json!([
        by_header()[0],
        {"headers": [{"name": "x-user", "type": "RegularExpression", "value": "^qa-[0-9]+$"}]},
        {"cookies": [{"name": "beta", "value": "a.b"}]},
        {"queryParams": [{"name": "beta", "value": "1"}]},
        {"path": {"type": "PathPrefix", "value": "/beta"}},
        {"path": {"type": "Exact", "value": "/orders"}, "method": "DELETE"},
        {"method": "PUT"},
    ]);
    let steps = json!([
        {"weight": "20%"},
        {"replicas": 1, "matches": every_type},
        {"weight": "50%", "matches": by_header()},
        {"weight": "70%"},
    ]);
    ns.store(&web_plan(steps)).ok();
    let get = || app.traffic();
    // A method or a longer path outranks a header, so a careless rule of ours would take these.
    let siblings_keep_theirs = || {
        for theirs in [get().path("/static/logo"), get().header("x-team", "other")] {
            for traffic in [flagged(&theirs), theirs.clone().method("PUT"), theirs] {
                assert_only(&traffic, "other");
            }
        }
        assert_only(&get().path("/beta").header("x-team", "other"), "other");
    };
    siblings_keep_theirs();

    to_gate(&ns, &app, "app:v2");
    assert_split(&flagged(&get()), &[("v2", 20), ("v1", 80)]);

    ns.run("promote web").ok();
    for (matching, near_miss) in [
        (flagged(&get()), get().header("x-canary", "no")),
        (
            get().header("x-user", "qa-17"),
            get().header("x-user", "qa-x"),
        ),
        (
            get().header("cookie", "beta=a.b"),
            get().header("cookie", "beta=axb"),
        ),
        (
            get().header("cookie", "id=1; beta=a.b; z=2"),
            get().header("cookie", "nobeta=a.b; beta=a.bc"),
        ),
        (get().path("/?beta=1"), get().path("/?beta=2")),
        (get().path("/beta/page"), get().path("/betamax")),
        (
            get().path("/orders").method("DELETE"),
            get().path("/orders"),
        ),
        (get().method("PUT"), get().method("DELETE")),
    ] {
        assert_only(&matching, "v2");
        assert_only(&near_miss, "v1");
    }
    assert_eq!(ns.status()["weight"], 0);
    siblings_keep_theirs();

    ns.run("promote web").ok();
    assert_only(&flagged(&get()), "v2");
    assert_split(&get().path("/beta"), &[("v2", 50), ("v1", 50)]);
    let roles = rows(&ns, &["role", "weight"]);
    assert!(
        [json!(["Match", 100]), json!(["Weight", 50])]
            .iter()
            .all(|it| roles.as_array().unwrap().contains(it)),
        "{roles}"
    );
    assert_eq!(ns.status()["weight"], 50);
    siblings_keep_theirs();

    ns.run("promote web").ok();
    assert_split(&flagged(&get()), &[("v2", 70), ("v1", 30)]);
    assert_eq!(rules(&ns, "HTTPRoute").len(), 2);
    ns.run("promote web").ok();
    before.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn the_ab_test_example_marks_only_canary_requests() {
    let ns = namespace();
    let own = json!([{"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": [{"name": "x-site", "value": "eu"}]}}]);
    let app = routed(
        &ns,
        json!([{"filters": own, "backendRefs": [backend("web")]}]),
    );
    let (before, load) = (Before::of(&ns, ROUTES), app.load());
    let ordinary = app
        .traffic()
        .echo()
        .header("x-tags", "a")
        .header("x-debug", "1");
    let staff = ordinary.clone().header("x-staff", "yes");
    let seen = |traffic: &::sandbox::Traffic, version: &str| {
        assert_only(traffic, version);
        let seen = traffic.sample(1).replies.remove(0).seen;
        json!(["x-site", "x-variant", "x-tags", "x-debug"].map(|it| seen.get(it)))
    };
    store_example(&ns, "ab-test");
    to_gate(&ns, &app, "app:v2");
    assert_eq!(seen(&staff, "v2"), json!(["eu", "b", "a", "1"]));
    assert_eq!(seen(&ordinary, "v1"), json!(["eu", null, "a", "1"]));
    ns.run("promote web").ok();
    assert_split(&ordinary, &[("v2", 10), ("v1", 90)]);
    assert_eq!(
        seen(&ordinary.clone().header("cookie", "beta=always"), "v2"),
        json!(["eu", null, "a", "1"])
    );
    ns.run("rollback web").ok();
    before.assert_restored(&ns);

    let modifier = json!({"add": [{"name": "x-tags", "value": "b"}], "remove": ["x-debug"]});
    let steps = json!([
        {"replicas": 1, "matches": by_header(), "requestHeaderModifier": modifier},
        {"weight": "50%", "requestHeaderModifier": modifier},
    ]);
    ns.store(&web_plan(steps)).ok();
    to_gate(&ns, &app, "app:v3");
    assert_eq!(
        seen(&flagged(&ordinary), "v3"),
        json!(["eu", null, "a,b", null])
    );
    ns.run("promote web").ok();
    assert_split(&ordinary, &[("v3", 50), ("v1", 50)]);
    for reply in ordinary.sample(10).replies {
        let expected = if reply.version == "v3" {
            ("a,b", false)
        } else {
            ("a", true)
        };
        assert_eq!(
            (
                reply.seen["x-tags"].as_str(),
                reply.seen.contains_key("x-debug")
            ),
            expected
        );
    }
    ns.run("promote web").ok();
    assert_eq!(seen(&ordinary, "v3"), json!(["eu", null, "a", "1"]));
    before.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_header_step_outlasts_a_third_revision_and_an_edit() {
    let ns = namespace();
    let app = routed(&ns, json!([{"backendRefs": [backend("web")]}]));
    let (before, written) = (Before::of(&ns, ROUTES), rules(&ns, "HTTPRoute"));
    let (ordinary, testers) = (app.load(), flagged(&app.traffic()).rate(50).start());
    ns.store(&web_plan(json!([{"replicas": 1, "matches": by_header()}])))
        .ok();
    for version in ["v2", "v3"] {
        to_gate(&ns, &app, &format!("app:{version}"));
        assert_only(&flagged(&app.traffic()), version);
    }
    ns.run("rollback web").ok();
    before.assert_restored(&ns);

    to_gate(&ns, &app, "app:v4");
    let own = rules(&ns, "HTTPRoute")
        .iter()
        .position(|it| *it == written[0])
        .unwrap();
    let edited = ns.patch(
        "HTTPRoute",
        "web",
        &json!([
            {"op": "add", "path": format!("/spec/rules/{own}/timeouts"), "value": {"request": "9s"}},
            {"op": "add", "path": "/spec/rules/0", "value": {"matches": [prefix("/added")], "backendRefs": [backend("web")]}},
        ]),
    );
    ns.run("wait web --for gate").ok();
    assert_only(&flagged(&app.traffic().path("/added")), "v4");
    let ordinary = ordinary.stop();
    ordinary.assert_no_failures();
    assert_eq!(ordinary.versions().into_keys().collect::<Vec<_>>(), ["v1"]);

    ns.run("promote web").ok();
    let (route, edited) = (ns.get("HTTPRoute", "web"), &edited["spec"]["rules"]);
    assert_eq!(route["spec"]["rules"], json!([edited[0], edited[own + 1]]));
    assert_eq!(
        json!([
            route["metadata"]["labels"],
            route["metadata"]["annotations"]
        ]),
        json!([null, null])
    );
    before.assert_same(&ns, "Service/web");
    assert_no_scaffolding(&ns);
    testers.stop().assert_no_failures();
}

fn a_canary_backend_of_the_users_keeps_its_place() {
    let ns = namespace();
    // Its Service exists only during a release, so at rest the gateway reports a backend that it cannot find.
    let app = routed(
        &ns,
        json!([{"backendRefs": [weighted("web-canary", 80, 0), weighted("web", 80, 100)]}]),
    );
    let (before, load) = (Before::of(&ns, ROUTES), app.load());
    ns.store(&web_plan(
        json!([{"replicas": 1, "matches": by_header()}, {"weight": "30%"}]),
    ))
    .ok();
    to_gate(&ns, &app, "app:v2");
    assert_only(&flagged(&app.traffic()), "v2");
    ns.run("promote web").ok();
    assert_split(&app.traffic(), &[("v2", 30), ("v1", 70)]);
    let backends = rules(&ns, "HTTPRoute")[0]["backendRefs"].take();
    let backends: Value = backends
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["name"], it["weight"]]))
        .collect();
    assert_eq!(backends, json!([["web-canary", 30], ["web", 70]]));
    ns.run("promote web").ok();
    before.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn what_a_route_cannot_take_is_refused_before_any_write() {
    let ns = namespace();
    unrouted(&ns, "other", "other", 1);
    routed(&ns, json!([{"backendRefs": [backend("web")]}]));
    let rewrite = |rules: Value| {
        let generation =
            ns.apply(&route("HTTPRoute", "web", rules))["metadata"]["generation"].take();
        ns.wait_until("HTTPRoute", "web", "its status", |it| {
            it["status"]["parents"][0]["conditions"][0]["observedGeneration"] == generation
        });
    };
    let rule = |paths: std::ops::Range<u32>| json!({"matches": paths.map(|it| prefix(&format!("/{it}"))).collect::<Value>(), "backendRefs": [backend("web")]});
    // The step that does not fit is never the first.
    let then = |step: Value| web_plan(json!([{"replicas": 1, "weight": "0%"}, step]));
    let header_step = then(json!({"replicas": 1, "matches": by_header()}));

    rewrite(json!([rule(0..1)]));
    refused(&ns, &then(json!({"replicas": 1, "mirror": "10%"})))
        .says("Traefik")
        .says("mirror");
    rewrite((0..9).map(|it| rule(it..it + 1)).collect());
    refused(&ns, &header_step).says("httproute/web").says("16");
    rewrite(json!([rule(0..40), rule(40..80)]));
    refused(&ns, &header_step).says("httproute/web").says("128");
    rewrite(
        json!([{"backendRefs": ([vec![backend("web")], vec![backend("other"); 15]].concat())}]),
    );
    refused(&ns, &then(json!({"weight": "10%"})))
        .says("httproute/web")
        .says("16");
}

fn grpc_calls_follow_weights_and_headers() {
    let ns = namespace();
    unrouted(&ns, "other", "other", 1);
    let app = unrouted(&ns, "web", "v1", 2);
    let to = |service: &str, name| json!({"matches": [{"method": {"service": service}}], "backendRefs": [backend(name)]});
    ns.apply(&route(
        "GRPCRoute",
        "web",
        json!([to("shop.Cart", "web"), to("shop.Stock", "other")]),
    ));
    let [cart, stock] = ["shop.Cart/Add", "shop.Stock/Count"].map(|it| app.traffic().grpc(it));
    assert_only(&cart, "v1");
    let (before, load) = (Before::of(&ns, ROUTES), cart.clone().rate(50).start());
    let steps = json!([{"replicas": 1, "matches": by_header()}, {"weight": "30%"}]);
    ns.store(&plan(json!({"grpcRoutes": ["web"]}), steps)).ok();

    to_gate(&ns, &app, "app:v2");
    assert_only(&flagged(&cart), "v2");
    assert_only(&cart, "v1");
    assert_only(&flagged(&stock), "other");
    ns.run("promote web").ok();
    assert_split(&cart, &[("v2", 30), ("v1", 70)]);
    assert_eq!(
        rows(&ns, &["name", "weight", "state"]),
        json!([["grpcroute/web", 30, "Accepted"]])
    );
    ns.run("promote web").ok();
    assert_only(&cart, "v2");
    before.assert_restored(&ns);
    load.stop().assert_no_failures();
}

fn a_mirror_copies_only_reads_unless_told_otherwise() {
    let ns = namespace();
    let (_gateway, app) = (PaperGateway::start(&ns), unrouted(&ns, "web", "v1", 2));
    ns.apply(&route(
        "HTTPRoute",
        "web",
        json!([{"matches": [prefix("/shop")], "backendRefs": [backend("web")]}]),
    ));
    ns.wait_until("HTTPRoute", "web", "its status", |it| {
        it["status"]["parents"].is_array()
    });
    let (before, written) = (Before::of(&ns, ROUTES), rules(&ns, "HTTPRoute").remove(0));
    let posts = json!([{"method": "POST", "headers": by_header()[0]["headers"]}]);
    let steps = json!([{"replicas": 1, "mirror": "20%"}, {"replicas": 1, "mirror": "5%", "matches": posts}]);
    ns.store(&web_plan(steps)).ok();
    // For each match that is mirrored: path, method, header, percentage.
    let mirrored = || {
        let (own, ours): (Vec<_>, Vec<_>) = rules(&ns, "HTTPRoute")
            .into_iter()
            .partition(|it| *it == written);
        assert_eq!(own.len(), 1);
        let mut found = Vec::new();
        for rule in &ours {
            let mirror = &rule["filters"][0]["requestMirror"];
            assert_eq!(rule["backendRefs"], written["backendRefs"]);
            assert_eq!(
                json!([mirror["backendRef"]["name"], mirror["backendRef"]["port"]]),
                json!(["web-canary", 80])
            );
            let describe = |it: &Value| {
                json!([
                    it["path"]["value"],
                    it["method"],
                    it["headers"][0]["name"],
                    mirror["percent"]
                ])
            };
            found.extend(rule["matches"].as_array().unwrap().iter().map(describe));
        }
        json!(found)
    };

    to_gate(&ns, &app, "app:v2");
    assert_eq!(
        mirrored(),
        json!([["/shop", "GET", null, 20], ["/shop", "HEAD", null, 20]])
    );
    assert!(
        rows(&ns, &["role", "weight"])
            .as_array()
            .unwrap()
            .contains(&json!(["Mirror", 20]))
    );
    assert_eq!(ns.status()["weight"], 0);
    ns.run("promote web").ok();
    assert_eq!(mirrored(), json!([["/shop", "POST", "x-canary", 5]]));
    ns.run("promote web").ok();
    before.assert_restored(&ns);
}

fn old_api_versions_release_but_cannot_mirror() {
    let cluster = Cluster::start_with(Kinds::OldGatewayApi).unwrap();
    let ns = cluster.namespace("old");
    let (_gateway, app) = (PaperGateway::start(&ns), unrouted(&ns, "web", "v1", 2));
    for (kind, version) in [("HTTPRoute", "v1beta1"), ("GRPCRoute", "v1alpha2")] {
        let mut route = route(kind, "web", json!([{"backendRefs": [backend("web")]}]));
        route["apiVersion"] = json!(format!("gateway.networking.k8s.io/{version}"));
        ns.apply(&route);
        ns.wait_until(kind, "web", "its status", |it| {
            it["status"]["parents"].is_array()
        });
    }
    let before = Before::of(&ns, ROUTES);
    refused(&ns, &web_plan(json!([{"replicas": 1, "mirror": "10%"}])))
        .says("httproute/web")
        .says("percent");

    ns.run("start deploy/web --image app=app:v2 --steps 30 --settle 1s")
        .ok();
    for kind in ROUTES {
        let canary = &rules(&ns, kind)[0]["backendRefs"][1];
        assert_eq!(
            json!([canary["name"], canary["weight"]]),
            json!(["web-canary", 30]),
            "{kind}"
        );
    }
    ns.run("promote web").ok();
    assert_eq!(app.pods_of("app:v2").len(), 2);
    before.assert_restored(&ns);
}
