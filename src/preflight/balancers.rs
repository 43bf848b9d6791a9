//! Cloud load balancers that register pods as their targets.
//!
//! When a Service's selector moves to other pods, such a balancer drops the old targets at once,
//! and uses the new ones only after it has registered and checked them. Readiness gates do not
//! help: a pod gets one only for the Services that select it when it is made.

use super::{Finding, list_if_served};
use crate::{
    api::{Record, Span, Style},
    cluster::Cluster,
    engine::{network::Network, routers::cloud},
    model::Kind,
};

/// AWS makes one for each target group, whether for a Gateway, an Ingress or the Service itself.
pub const BINDING: Kind = Kind::new(
    "elbv2.k8s.aws/v1beta1",
    "TargetGroupBinding",
    "targetgroupbindings",
);

/// GKE puts it on a Service whose pods it registers.
const ENDPOINT_GROUPS: &str = "cloud.google.com/neg-status";

/// Time for a registration, and for two health checks at AWS's default interval of 15 s.
const ENOUGH_TO_SETTLE: Span = Span::seconds(60);

pub async fn check(cluster: &Cluster, record: &Record, network: &Network<'_>) -> Option<Finding> {
    let (service, traffic) = (network.service?, network.traffic);
    let mut routes = network.routers.iter().filter_map(|it| it.object());
    if let Some(route) = routes.find(|it| cloud::serves(it)) {
        let finding = Finding::new(format!(
            "a cloud load balancer serves {route}, and may need longer than the settle time of {} \
             to use new pods",
            traffic.settle
        ));
        let advice = format!(
            "Requests fail if weight arrives first. Set traffic.settle or --settle to \
             {ENOUGH_TO_SETTLE} or more."
        );
        return (traffic.settle < ENOUGH_TO_SETTLE).then(|| finding.advise(advice));
    }
    if record.style() == Style::InPlace || !traffic.narrows_service() {
        return None;
    }
    let registers_pods = match list_if_served(cluster, &record.namespace, BINDING).await {
        Ok(bindings) => bindings.iter().any(|it| {
            it["spec"]["serviceRef"]["name"] == service.name() && it["spec"]["targetType"] == "ip"
        }),
        Err(error) => {
            return Some(Finding::new(format!(
                "load balancers were not checked: {error}"
            )));
        }
    };
    if !registers_pods && service.annotation(ENDPOINT_GROUPS).is_none() {
        return None;
    }
    let finding = Finding::new(format!(
        "a cloud load balancer sends requests straight to the pods of {service}, and will have no \
         healthy target for a while when the Service switches to the new ones"
    ));
    Some(finding.advise(
        "List its route under traffic, or use node ports as its targets. A release that steers no \
         traffic never switches the Service.",
    ))
}
