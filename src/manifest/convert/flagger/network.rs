//! Flagger generates the Service and the route, and we do not. This outputs the Service as a
//! manifest, and picks the router.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Canary, Provider};
use crate::{
    api::{IngressController, Istio, Traffic},
    manifest::convert::builder::Builder,
    manifest::problem::FileProblem,
    model::json::{count, drop_nulls, items, set, text},
};

impl Canary<'_> {
    pub(super) fn network(&self, builder: &mut Builder) -> Result<(), FileProblem> {
        let service = self.spec.get("service");
        let port = service
            .get("port")
            .read::<u16>()
            .ok_or_else(|| service.get("port").problem("must be a port"))?;
        if service.get("headless").is_true() {
            service
                .get("headless")
                .lose("a headless Service cannot keep canary pods apart, and `apply` refuses it");
        }
        // We have no primary Service, and `unmanagedMetadata` only limits Flagger's own writes.
        service.ignore(&["primary", "unmanagedMetadata"]);
        service
            .get("canary")
            .lose_if_set("the canary Service takes its labels from the main one");
        self.main_service(builder, port);

        let mut traffic = Traffic::new(&self.service);
        let name = self.service.clone();
        match self.provider {
            Provider::Gateway => {
                self.http_route(builder, port)?;
                traffic.http_routes.push(name);
            }
            Provider::Istio => {
                self.virtual_service(builder, port);
                traffic.istio = Some(Istio {
                    virtual_services: vec![name],
                    destination_rule: None,
                });
            }
            Provider::Nginx => {
                self.spec.get("ingressRef").ignore(&["apiVersion", "kind"]);
                traffic
                    .ingresses
                    .push(self.spec.get("ingressRef").get("name").name()?);
                traffic.ingress_controller = Some(IngressController::Nginx);
            }
            Provider::Linkerd | Provider::Traefik => {
                traffic.custom.push(self.weighted_list(builder, port))
            }
            Provider::Kubernetes | Provider::Other => {}
        }
        builder.spec.traffic = Some(traffic);
        Ok(())
    }

    /// Outputs an object named after the Service, with the labels and annotations of `apex`.
    /// Flagger puts those on both the Service and the route.
    pub(super) fn emit_with_apex(
        &self,
        builder: &mut Builder,
        api_version: &str,
        kind: &str,
        mut spec: Value,
    ) {
        drop_nulls(&mut spec);
        let mut object = builder.object(api_version, kind, &self.service, spec);
        for key in ["labels", "annotations"] {
            let pairs = self
                .spec
                .get("service")
                .get("apex")
                .get(key)
                .read::<BTreeMap<String, String>>();
            if let Some(pairs) = pairs {
                set(&mut object, &["metadata", key], json!(pairs));
            }
        }
        builder.objects.push(object);
    }

    fn main_service(&self, builder: &mut Builder, port: u16) {
        let service = self.spec.get("service");
        let workload = builder.spec.workload_ref.clone();
        let target = service.get("targetPort").take().unwrap_or(port.into());
        let mut ports = vec![json!({
            "name": service.get("portName").text().unwrap_or("http".to_owned()),
            "port": port,
            "targetPort": target,
            "appProtocol": service.get("appProtocol").text(),
        })];
        let discovers = service.get("portDiscovery").is_true();
        if discovers && let Some(manifest) = &self.workload {
            ports.extend(other_ports(manifest, port, &target));
        }
        let stated = self
            .workload
            .as_ref()
            .map(|it| &it["spec"]["selector"]["matchLabels"])
            .filter(|it| it.is_object());
        let mut spec = json!({
            "selector": stated.cloned().unwrap_or(json!({"app": workload.name})),
            "ports": ports,
            "trafficDistribution": service.get("trafficDistribution").text(),
        });
        if stated.is_none() {
            let missing = if discovers {
                ", and it lacks the ports that Flagger discovers"
            } else {
                ""
            };
            builder.note(format!(
                "{workload} is not in the input, so the selector of the Service below is a \
                 guess{missing}. The cut-over does not use that manifest; add the workload with \
                 -f before you keep it."
            ));
        }
        // Flagger replaces the selector and ports of a Service that was there, and leaves the rest.
        let Some(existing) = self
            .inputs
            .find("", "Service", &self.service, builder.namespace())
        else {
            return self.emit_with_apex(builder, "v1", "Service", spec);
        };
        service.ignore(&["apex"]);
        let mut existing = existing.node.to_value();
        drop_nulls(&mut spec);
        let node_port = |name: &Value| {
            items(&existing["spec"]["ports"])
                .iter()
                .find(|it| it["name"] == *name)?
                .get("nodePort")
                .cloned()
        };
        for port in spec["ports"].as_array_mut().into_iter().flatten() {
            if let Some(number) = node_port(&port["name"]) {
                set(port, &["nodePort"], number);
            }
        }
        for key in ["selector", "ports"] {
            set(&mut existing, &["spec", key], spec[key].take());
        }
        builder.emit_cleaned(existing);
    }
}

/// The ports that Flagger's port discovery adds. They get Flagger's names, since routes and
/// monitors may use those.
fn other_ports(workload: &Value, port: u16, target: &Value) -> Vec<Value> {
    let containers = items(&workload["spec"]["template"]["spec"]["containers"]).iter();
    let mut ports = Vec::new();
    for container in containers.filter(|it| !["istio-proxy", "envoy"].contains(&text(&it["name"])))
    {
        for (index, declared) in items(&container["ports"]).iter().enumerate() {
            let number = &declared["containerPort"];
            if count(number) != u32::from(port) && number != target && declared["name"] != *target {
                let unnamed = || format!("tcp-{}-{index}", text(&container["name"]));
                let name = declared["name"]
                    .as_str()
                    .map_or_else(unnamed, str::to_owned);
                ports.push(json!({"name": name, "port": number, "targetPort": number}));
            }
        }
    }
    ports
}
