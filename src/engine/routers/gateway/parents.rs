//! Reads a Gateway API route's status, parent by parent.

use serde_json::Value;

use super::super::Acceptance;
use crate::model::{Object, json::*};

fn same_parent(route: &Object, a: &Value, b: &Value) -> bool {
    let agree = |key: &str, default: &str| {
        a[key].as_str().unwrap_or(default) == b[key].as_str().unwrap_or(default)
    };
    // Some gateways report once for all their listeners.
    let overlap = |key: &str| a[key].is_null() || b[key].is_null() || a[key] == b[key];
    agree("name", "")
        && agree("kind", "Gateway")
        && agree("namespace", route.namespace())
        && overlap("sectionName")
        && overlap("port")
}

/// The generation that a report is about. Linkerd states none.
fn generation(report: &Value) -> Option<i64> {
    let conditions = items(&report["conditions"]).iter();
    conditions
        .filter_map(|it| it["observedGeneration"].as_i64())
        .max()
}

/// The reports on this parent, less those that nobody keeps up to date. A controller that no longer
/// serves the route leaves its report behind, and Envoy Gateway keeps its own for a parentRef that
/// has been edited.
fn live_reports<'a>(route: &'a Object, parent: &Value) -> Vec<&'a Value> {
    let mut reports: Vec<&Value> = items(&route["status"]["parents"])
        .iter()
        .filter(|it| same_parent(route, parent, &it["parentRef"]))
        .collect();
    let newest = reports.iter().filter_map(|it| generation(it)).max();
    let has_undated = reports.iter().any(|it| generation(it).is_none());
    let wanted = if has_undated && newest != Some(route.generation()) {
        None
    } else {
        newest
    };
    reports.retain(|it| generation(it) == wanted);
    reports
}

/// Whether a controller whose name starts like this serves the route.
pub fn is_served_by(route: &Object, controller: &str) -> bool {
    items(&route["spec"]["parentRefs"])
        .iter()
        .flat_map(|parent| live_reports(route, parent))
        .any(|report| text(&report["controllerName"]).starts_with(controller))
}

/// How the controller names start of gateways that replace a Service's endpoints in one update.
const PROXIES_IN_THE_CLUSTER: [&str; 5] = [
    "traefik.io/",
    "gateway.envoyproxy.io/",
    "istio.io/",
    "projectcontour.io/",
    "gateway.nginx.org/",
];

/// Whether every gateway of the route is one of those. A cloud's load balancer drops the old targets
/// before it has checked the new ones, and an unknown gateway may do so too.
pub fn switches_without_gap(route: &Object) -> bool {
    let is_known = |report: &&Value| {
        let controller = text(&report["controllerName"]);
        (PROXIES_IN_THE_CLUSTER.iter()).any(|it| controller.starts_with(it))
    };
    let parents = items(&route["spec"]["parentRefs"]);
    !parents.is_empty()
        && parents.iter().all(|parent| {
            let reports = live_reports(route, parent);
            !reports.is_empty() && reports.iter().all(is_known)
        })
}

enum Verdict {
    Accepted,
    /// Accepted, though perhaps only in an earlier version.
    Undated,
    Pending,
    Rejected(String),
}

fn verdict(route: &Object, report: &Value) -> Verdict {
    let generation = generation(report);
    if generation.is_some_and(|it| it != route.generation()) {
        return Verdict::Pending;
    }
    let conditions = items(&report["conditions"]);
    let find = |name: &str, status: &str| {
        conditions.iter().find(|it| {
            it["type"] == name
                && it["status"] == status
                && it["observedGeneration"].as_i64() == generation
        })
    };
    let fault = find("Accepted", "False")
        .or_else(|| find("ResolvedRefs", "False"))
        .or_else(|| find("PartiallyInvalid", "True"));
    if let Some(fault) = fault {
        let message = [&fault["reason"], &fault["message"]].map(text).join(": ");
        return Verdict::Rejected(message.trim_end_matches([':', ' ']).to_owned());
    }
    if find("Accepted", "True").is_none() {
        Verdict::Pending
    } else if generation.is_none() {
        // Linkerd writes no ResolvedRefs for a parent that is a Server.
        Verdict::Undated
    } else if find("ResolvedRefs", "True").is_some() {
        Verdict::Accepted
    } else {
        Verdict::Pending
    }
}

/// A route is accepted once every parent has accepted its current generation.
pub fn acceptance(route: &Object) -> Acceptance {
    let (mut gateways, mut unclaimed, mut rejected) = (Vec::new(), None, None);
    let mut is_undated = false;
    for parent in items(&route["spec"]["parentRefs"]) {
        let gateway = format!(
            "{}/{}",
            parent["kind"].as_str().unwrap_or("Gateway").to_lowercase(),
            text(&parent["name"])
        );
        let reports = live_reports(route, parent);
        if reports.is_empty() {
            unclaimed = Some(gateway.clone());
        }
        for report in reports {
            match verdict(route, report) {
                Verdict::Accepted => {}
                Verdict::Undated => is_undated = true,
                Verdict::Pending => {
                    return Acceptance::Pending {
                        gateway,
                        serving: true,
                    };
                }
                Verdict::Rejected(message) => {
                    let gateway = gateway.clone();
                    rejected = Some(Acceptance::Rejected { gateway, message });
                }
            }
        }
        if !gateways.contains(&gateway) {
            gateways.push(gateway);
        }
    }
    // A route with no parent has not been accepted by anything, so it counts as pending.
    let unclaimed = unclaimed.or_else(|| gateways.is_empty().then(|| "a gateway".to_owned()));
    let pending = unclaimed.map(|gateway| Acceptance::Pending {
        gateway,
        serving: false,
    });
    match rejected.or(pending) {
        Some(acceptance) => acceptance,
        None if is_undated => Acceptance::Silent,
        None => Acceptance::Accepted { gateways },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Kind;

    fn judge(reports: &[(&str, i64, &str)]) -> Acceptance {
        let report = |(name, generation, resolved): &(&str, i64, &str)| {
            json!({
                "parentRef": {"name": name, "namespace": "shop"},
                "conditions": [
                    {"type": "Accepted", "status": "True", "observedGeneration": generation},
                    {
                        "type": "ResolvedRefs",
                        "status": resolved,
                        "observedGeneration": generation,
                        "reason": "BackendNotFound",
                    },
                ],
            })
        };
        let route = json!({
            "metadata": {"namespace": "shop", "generation": 2},
            "spec": {"parentRefs": [{"name": "a"}, {"name": "b"}]},
            "status": {"parents": reports.iter().map(report).collect::<Value>()}});
        acceptance(&Object::new(Kind::HTTP_ROUTE, route))
    }

    #[test]
    fn every_parent_must_accept_the_current_generation() {
        let b = || "gateway/b".to_owned();
        assert!(matches!(
            judge(&[("a", 2, "True"), ("b", 2, "True"), ("gone", 1, "False")]),
            Acceptance::Accepted { .. }
        ));
        assert_eq!(
            judge(&[("a", 2, "True"), ("b", 1, "True")]),
            Acceptance::Pending {
                gateway: b(),
                serving: true
            }
        );
        assert_eq!(
            judge(&[("a", 2, "True")]),
            Acceptance::Pending {
                gateway: b(),
                serving: false
            }
        );
        let rejected = Acceptance::Rejected {
            gateway: b(),
            message: "BackendNotFound".into(),
        };
        assert_eq!(judge(&[("a", 2, "True"), ("b", 2, "False")]), rejected);
    }

    /// `conditions` is such as `Accepted=True ResolvedRefs=False`.
    fn report(controller: &str, parent: &Value, at: Option<i64>, conditions: &str) -> Value {
        let condition = |it: &str| {
            let (name, status) = it.split_once('=').unwrap();
            json!({"type": name, "status": status, "reason": name, "observedGeneration": at})
        };
        let conditions: Value = conditions.split(' ').map(condition).collect();
        json!({"controllerName": controller, "parentRef": parent, "conditions": conditions})
    }

    fn route(parent: &Value, reports: &[Value]) -> Object {
        let route = json!({
            "metadata": {"namespace": "shop", "generation": 5},
            "spec": {"parentRefs": [parent]},
            "status": {"parents": reports},
        });
        Object::new(Kind::HTTP_ROUTE, route)
    }

    #[track_caller]
    fn assert_read(parent: &Value, reports: &[Value], expected: &str) {
        let found = format!("{:?}", acceptance(&route(parent, reports)));
        assert!(found.starts_with(expected), "{found}");
    }

    const GOOD: &str = "Accepted=True ResolvedRefs=True";

    #[test]
    fn envoy_gateway_keeps_its_report_on_an_edited_parent() {
        let envoy = |parent, at, conditions| {
            let name = "gateway.envoyproxy.io/gatewayclass-controller";
            report(name, parent, Some(at), conditions)
        };
        let whole = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "eg"});
        let mut https = whole.clone();
        https["sectionName"] = json!("https");
        for (now, before) in [(&https, &whole), (&whole, &https)] {
            for (at, conditions, expected) in [
                (5, GOOD, "Accepted"),
                (4, GOOD, "Pending"),
                // A backend with no endpoints is no fault of the route.
                (
                    5,
                    "Accepted=True BackendsAvailable=False ResolvedRefs=True",
                    "Accepted",
                ),
                (
                    5,
                    "PartiallyInvalid=True Accepted=True ResolvedRefs=True",
                    "Rejected",
                ),
            ] {
                let stale = envoy(before, 2, "Accepted=False");
                assert_read(now, &[stale, envoy(now, at, conditions)], expected);
            }
        }
    }

    #[test]
    fn istio_reports_beside_a_controller_that_is_gone() {
        let parent = json!({"kind": "Gateway", "name": "edge", "namespace": "infra"});
        let old = report("traefik.io/gateway-controller", &parent, Some(1), GOOD);
        let conditions = "Accepted=True ResolvedRefs=True ResolvedWaypoints=True";
        for (at, expected) in [(5, "Accepted"), (4, "Pending")] {
            let istio = report("istio.io/gateway-controller", &parent, Some(at), conditions);
            let reports = [old.clone(), istio];
            assert_read(&parent, &reports, expected);
            assert!(is_served_by(&route(&parent, &reports), "istio.io/"));
            assert!(!is_served_by(&route(&parent, &reports), "traefik.io/"));
        }
    }

    #[test]
    fn linkerd_states_no_generation() {
        let linkerd =
            |parent, conditions| report("linkerd.io/policy-controller", parent, None, conditions);
        let service = json!({"group": "", "kind": "Service", "name": "web", "port": 80});
        let echoed = json!({
            "group": "core", "kind": "Service", "name": "web", "namespace": "shop", "port": 80,
        });
        assert_read(&service, &[linkerd(&echoed, GOOD)], "Silent");
        let missing = linkerd(&echoed, "Accepted=True ResolvedRefs=False");
        assert_read(&service, &[missing], "Rejected");
        assert_read(&service, &[linkerd(&echoed, "Accepted=Unknown")], "Pending");
        let old = report("istio.io/gateway-controller", &service, Some(2), GOOD);
        assert_read(&service, &[old, linkerd(&echoed, GOOD)], "Silent");

        let server = json!({"group": "policy.linkerd.io", "kind": "Server", "name": "web"});
        assert_read(&server, &[linkerd(&server, "Accepted=True")], "Silent");
    }

    #[test]
    fn nginx_gateway_fabric_leaves_out_the_group_and_the_port() {
        let parent = json!({"group": "gateway.networking.k8s.io", "name": "edge", "port": 443});
        let echoed = json!({"kind": "Gateway", "name": "edge", "namespace": "shop"});
        for (conditions, expected) in [
            (GOOD, "Accepted"),
            ("Accepted=True ResolvedRefs=False", "Rejected"),
        ] {
            let name = "gateway.nginx.org/nginx-gateway-controller";
            let reports = [report(name, &echoed, Some(5), conditions)];
            assert_read(&parent, &reports, expected);
        }
    }
}
