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

/// A route is accepted once every parent has accepted its current generation.
pub fn acceptance(route: &Object) -> Acceptance {
    let (mut gateways, mut unclaimed, mut rejected) = (Vec::new(), None, None);
    for parent in items(&route["spec"]["parentRefs"]) {
        let gateway = format!(
            "{}/{}",
            parent["kind"].as_str().unwrap_or("Gateway").to_lowercase(),
            text(&parent["name"])
        );
        let mut reports = items(&route["status"]["parents"])
            .iter()
            .filter(|it| same_parent(route, parent, &it["parentRef"]))
            .peekable();
        if reports.peek().is_none() {
            unclaimed = Some(gateway.clone());
        }
        for report in reports {
            let conditions = items(&report["conditions"]);
            let current = |name: &str| {
                conditions
                    .iter()
                    .find(|it| it["type"] == name && it["observedGeneration"] == route.generation())
            };
            let faults = [
                ("Accepted", "False"),
                ("ResolvedRefs", "False"),
                ("PartiallyInvalid", "True"),
            ];
            if let Some(fault) = faults
                .iter()
                .find_map(|(name, bad)| current(name).filter(|it| it["status"] == *bad))
            {
                let message = [&fault["reason"], &fault["message"]].map(text).join(": ");
                rejected = Some(Acceptance::Rejected {
                    gateway: gateway.clone(),
                    message: message.trim_end_matches([':', ' ']).to_owned(),
                });
            } else if !["Accepted", "ResolvedRefs"]
                .iter()
                .all(|name| current(name).is_some_and(|it| it["status"] == "True"))
            {
                return Acceptance::Pending {
                    gateway,
                    serving: true,
                };
            }
        }
        if !gateways.contains(&gateway) {
            gateways.push(gateway);
        }
    }
    // A route with no parent has not been accepted by anything, so it counts as pending.
    let unclaimed = unclaimed.or_else(|| gateways.is_empty().then(|| "a gateway".to_owned()));
    rejected
        .or(unclaimed.map(|gateway| Acceptance::Pending {
            gateway,
            serving: false,
        }))
        .unwrap_or(Acceptance::Accepted { gateways })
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
}
