//! Istio's VirtualServices, by hosts and by subsets.

use super::*;
use crate::namespace_with_routers;

tests![
    istio_splits_http_tcp_and_tls_between_hosts,
    the_istio_example_splits_by_subsets,
];

/// The `field` of an Istio route's mirror, and its percentage.
fn mirror(route: &Value, field: &str) -> Value {
    json!([
        route["mirror"][field],
        route["mirrorPercentage"]["value"].as_f64()
    ])
}

fn istio_splits_http_tcp_and_tls_between_hosts() {
    let ns = namespace_with_routers();
    let app = unrouted(&ns, "web", "v1", 2);
    let shared = json!([{"destination": {"host": "web"}, "weight": 50}, {"destination": {"host": "other"}, "weight": 50}]);
    let full = format!("web.{}.svc.cluster.local", ns.name());
    let written = ns.apply(&istio(
        "VirtualService",
        "web",
        json!({
            "hosts": ["web.test"],
            "http": [
                {"match": [{"uri": {"prefix": "/other"}}], "route": to_host("other")},
                {"match": [{"uri": {"prefix": "/shop"}}], "rewrite": {"uri": "/"}, "timeout": "3s", "route": shared},
                {"route": to_host("web")},
            ],
            "tcp": [{"match": [{"port": 5000}], "route": to_host(&full)}],
            "tls": [{"match": [{"sniHosts": ["web.test"]}], "route": to_host("web")}],
        }),
    ))["spec"]
        .take();
    let before = Before::of(&ns, KINDS);
    let steps = json!([{"replicas": 1, "matches": by_header()}, {"replicas": 1, "mirror": "20%"}, {"weight": "20%"}]);
    ns.store(&plan(json!({"istio": {"virtualServices": ["web"]}}), steps))
        .ok();
    let live = || ns.get("VirtualService", "web")["spec"].take();
    // The first route that fits wins, so each of ours must come right before the one that it was made from.
    let ours = || {
        let live = live();
        assert_eq!(
            json!([live["tcp"], live["tls"]]),
            json!([written["tcp"], written["tls"]])
        );
        assert_eq!(
            json!([0, 2, 4, 5].map(|at| &live["http"][at])),
            json!([
                written["http"][0],
                written["http"][1],
                written["http"][2],
                null
            ])
        );
        assert_eq!(
            json!([live["http"][1]["rewrite"], live["http"][1]["timeout"]]),
            json!([{"uri": "/"}, "3s"])
        );
        [1, 3].map(|at| live["http"][at].clone())
    };
    let serving = |route: &Value| {
        let all = route["route"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["weight"] != 0);
        all.map(|it| it["destination"]["host"].clone())
            .collect::<Value>()
    };

    to_gate(&ns, &app, "app:v2");
    let [shop, rest] = ours();
    let header = json!({"x-canary": {"exact": "yes"}});
    assert_eq!(
        json!([shop["match"], rest["match"]]),
        json!([[{"uri": {"prefix": "/shop"}, "headers": header}], [{"headers": header}]])
    );
    assert_eq!(serving(&rest), json!(["web-canary"]));
    assert_eq!(
        serving(&shop).as_array().unwrap().len(),
        2,
        "the other host keeps its part: {shop}"
    );

    ns.run("promote web").ok();
    let [_, rest] = ours();
    assert_eq!(
        rest["match"],
        json!([{"method": {"exact": "GET"}}, {"method": {"exact": "HEAD"}}])
    );
    assert_eq!(mirror(&rest, "host"), json!(["web-canary", 20.0]));
    assert_eq!(serving(&rest), json!(["web"]));

    ns.run("promote web").ok();
    let live = live();
    assert_eq!(live["http"][0], written["http"][0]);
    assert_eq!(
        destinations(&live["http"][1], "host"),
        json!([["web", 40], ["other", 50], ["web-canary", 10]])
    );
    for route in [&live["http"][2], &live["tls"][0]] {
        assert_eq!(
            destinations(route, "host"),
            json!([["web", 80], ["web-canary", 20]])
        );
    }
    assert_eq!(
        destinations(&live["tcp"][0], "host"),
        json!([[full, 80], [full.replacen("web", "web-canary", 1), 20]])
    );
    assert_eq!(
        rows(&ns, &["weight", "state"]),
        json!(vec![json!([20, "Written"]); 4])
    );
    ns.run("promote web").ok();
    before.assert_restored(&ns);
}

fn the_istio_example_splits_by_subsets() {
    let ns = namespace_with_routers();
    let app = unrouted(&ns, "web", "v1", 4);
    let own = json!({"name": "eu", "labels": {"zone": "eu"}});
    let policy = json!({"loadBalancer": {"simple": "LEAST_REQUEST"}});
    ns.apply(&istio(
        "DestinationRule",
        "web",
        json!({"host": "web", "trafficPolicy": policy, "subsets": [own]}),
    ));
    ns.apply(&istio(
        "VirtualService",
        "web",
        json!({"hosts": ["web"], "http": [{"route": to_host("web")}]}),
    ));
    let (before, service) = (Before::of(&ns, KINDS), ns.get("Service", "web"));
    store_example(&ns, "istio");
    let http = || ns.get("VirtualService", "web")["spec"]["http"].take();
    // No proxy runs, so this does what Istio would: it finds the Service's pods that have the subset's labels.
    let assert_subsets = |new: &str| {
        let rule = ns.get("DestinationRule", "web")["spec"].take();
        assert_eq!(
            (&rule["subsets"][0], &rule["trafficPolicy"]),
            (&own, &policy)
        );
        for (name, image) in [("rollouts-stable", "app:v1"), ("rollouts-canary", new)] {
            let subset = rule["subsets"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| it["name"] == name)
                .unwrap();
            let labels = subset["labels"].as_object().unwrap().iter();
            let selector = labels.fold("app=web".to_owned(), |all, (key, value)| {
                format!("{all},{key}={}", value.as_str().unwrap())
            });
            let pods = ns
                .list("Pod", &selector)
                .into_iter()
                .map(|it| it["metadata"]["name"].as_str().unwrap().to_owned());
            assert_eq!(app.pods_of(image), pods.collect(), "{name}");
        }
    };

    for (image, end) in [("app:v2", "rollback"), ("app:v3", "promote")] {
        to_gate(&ns, &app, image);
        assert_subsets(image);
        assert_eq!(
            mirror(&http()[0], "subset"),
            json!(["rollouts-canary", 20.0])
        );
        // A destination without a subset would reach the canary's pods too.
        for route in http().as_array().unwrap() {
            assert_eq!(
                destinations(route, "subset")
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| &it[0])
                    .collect::<Vec<_>>(),
                ["rollouts-stable"]
            );
        }
        ns.run("promote web").ok();
        assert_subsets(image);
        assert_eq!(
            destinations(&http()[0], "subset"),
            json!([["rollouts-stable", 75], ["rollouts-canary", 25]])
        );
        assert_eq!(
            destinations(&http()[0], "host"),
            json!([["web", 75], ["web", 25]])
        );
        ns.run(&format!("{end} web")).ok();
        before.assert_restored(&ns);
    }
    assert_eq!(
        (ns.get("Service", "web"), app.pods_of("app:v3").len()),
        (service, 4)
    );
}
