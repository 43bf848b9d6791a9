//! Finds policies that name the user's Service, and so do not hold for the canary Service.
//!
//! We never write a policy. Many are there to protect, and a copy that we made could go stale.

mod mesh;
mod targets;

use futures::future::join_all;
use serde_json::{Value, json};
pub use targets::BACKEND_TLS;

use super::{Finding, list};
use crate::{
    api::Record,
    cluster::Cluster,
    engine::{network::Network, routers::is_served_by},
    model::{Kind, Object, ServicePort},
};

/// The kinds that a printed Role may list, besides the routers' own.
pub fn kinds() -> impl Iterator<Item = Kind> {
    let by_target = targets::KINDS.iter().map(|it| it.kind);
    by_target.chain([mesh::SERVICE_PROFILE])
}

struct Services<'a> {
    stable: &'a str,
    canary: String,
    /// The names of the Service's ports that no route uses.
    idle_ports: Vec<&'a str>,
}

/// A policy that the canary Service would go without.
struct Gap {
    message: String,
    /// What to add.
    lines: Vec<String>,
    /// Requests would fail, or go unprotected.
    is_harmful: bool,
}

/// Lines that give the manifest of a policy like this one.
fn copy_of(policy: &Object, name: &str, spec: Value) -> Vec<String> {
    let manifest = json!({
        "apiVersion": policy.as_owner()["apiVersion"],
        "kind": policy.kind().name,
        "metadata": {"name": name, "namespace": policy.namespace()},
        "spec": spec,
    });
    let yaml = serde_saphyr::to_string(&manifest).unwrap_or_else(|_| manifest.to_string());
    let intro = ["Apply this. It can stay between releases.", ""];
    intro
        .into_iter()
        .chain(yaml.lines())
        .map(str::to_owned)
        .collect()
}

fn idle_ports<'a>(network: &Network<'a>) -> Vec<&'a str> {
    let used: Vec<_> = network.routers.iter().map(|it| it.ports()).collect();
    // A router that names no port may use any.
    let is_used = |port: &ServicePort| {
        used.iter()
            .any(|named| named.is_empty() || named.iter().any(|it| port.is(it)))
    };
    let all = network.service.into_iter().flat_map(ServicePort::all);
    all.filter(|port| !is_used(port))
        .map(|port| port.name())
        .collect()
}

/// Returns refusals and warnings.
pub async fn check(
    cluster: &Cluster,
    record: &Record,
    network: &Network<'_>,
) -> (Vec<Finding>, Vec<Finding>) {
    let (mut refusals, mut warnings) = (Vec::new(), Vec::new());
    // With no router, or with subsets, no request goes to the canary Service.
    if network.routers.is_empty() || network.subsets.is_some() {
        return (refusals, warnings);
    }
    let unchecked = |error| Finding::new(format!("a policy on the Service may be missed: {error}"));
    let read = async |kind: Kind, matters: bool| {
        if matters && cluster.has_group(kind.group()).await? {
            list(cluster, &record.namespace, kind).await
        } else {
            Ok(Vec::new())
        }
    };
    let routes = || network.routers.iter().filter_map(|it| it.object());
    let by_istio =
        routes().any(|it| it.kind() == Kind::VIRTUAL_SERVICE || is_served_by(it, "istio.io/"));
    let by_linkerd = routes().any(|it| is_served_by(it, "linkerd.io/"));
    let by_gateway = routes().any(|it| it.kind().group() == Kind::HTTP_ROUTE.group());
    // Istio reads its own policies and Gateway API's for a VirtualService too.
    let matters = |kind: Kind| {
        by_gateway || (by_istio && (kind == BACKEND_TLS || kind.group().ends_with(".istio.io")))
    };
    let (by_target, rules, profiles) = tokio::join!(
        join_all(
            targets::KINDS
                .iter()
                .map(|it| read(it.kind, matters(it.kind)))
        ),
        read(Kind::DESTINATION_RULE, true),
        read(mesh::SERVICE_PROFILE, true),
    );
    let mut or_warn = |reply: Result<Vec<Object>, _>| {
        reply.unwrap_or_else(|error| {
            warnings.push(unchecked(error));
            Vec::new()
        })
    };
    let services = Services {
        stable: &network.traffic.service,
        canary: network.traffic.canary_service(),
        idle_ports: idle_ports(network),
    };
    let mut gaps = Vec::new();
    for (kind, reply) in targets::KINDS.iter().zip(by_target) {
        gaps.extend(targets::gaps(kind, &or_warn(reply), &services));
    }
    gaps.extend(mesh::destination_rules(
        &or_warn(rules),
        &services,
        by_istio,
    ));
    gaps.extend(mesh::service_profiles(
        &or_warn(profiles),
        &services,
        by_linkerd,
    ));

    // A release in flight must stay editable, and may have to be finished as it is.
    let may_refuse = record.status.release.is_none();
    for gap in gaps {
        let finding = gap
            .lines
            .into_iter()
            .fold(Finding::new(gap.message), Finding::advise);
        if gap.is_harmful && may_refuse {
            refusals.push(finding);
        } else {
            warnings.push(finding);
        }
    }
    (refusals, warnings)
}
