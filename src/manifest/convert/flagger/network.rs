//! The Service that Flagger made, and which router leads to it.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Canary, Provider};
use crate::{
    api::{IngressController, Istio, Traffic},
    manifest::convert::{draft::Draft, field::Flaw},
    model::json::{count, drop_nulls, items, set, text},
};

impl Canary<'_> {
    pub(super) fn network(&self, draft: &mut Draft) -> Result<(), Flaw> {
        let service = self.spec.get("service");
        let port = service
            .get("port")
            .read::<u16>()
            .ok_or_else(|| service.get("port").flaw("must be a port"))?;
        if service.get("headless").is_true() {
            service
                .get("headless")
                .lose("a headless Service cannot keep canary pods apart, and `apply` refuses it");
        }
        // The first is about a Service that is no more, and the second about Flagger's own writes.
        service.ignore(&["primary", "unmanagedMetadata"]);
        service
            .get("canary")
            .lose_if_set("the canary Service takes its labels from the main one");
        self.main_service(draft, port);

        let (mut traffic, name) = (Traffic::new(&self.service), self.service.clone());
        match self.provider {
            Provider::Gateway => {
                self.http_route(draft, port)?;
                traffic.http_routes.push(name);
            }
            Provider::Istio => {
                self.virtual_service(draft, port);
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
                traffic.custom.push(self.weighted_list(draft, port))
            }
            Provider::Kubernetes | Provider::Other => {}
        }
        draft.spec.traffic = Some(traffic);
        Ok(())
    }

    /// Flagger puts `apex` on the Service and on the route.
    pub(super) fn put_out(
        &self,
        draft: &mut Draft,
        api_version: &str,
        kind: &str,
        mut spec: Value,
    ) {
        drop_nulls(&mut spec);
        let mut object = draft.object(api_version, kind, &self.service, spec);
        for key in ["labels", "annotations"] {
            let pairs = self
                .spec
                .get("service")
                .get("apex")
                .get(key)
                .read::<BTreeMap<String, String>>();
            pairs
                .into_iter()
                .for_each(|it| set(&mut object, &["metadata", key], json!(it)));
        }
        draft.objects.push(object);
    }

    fn main_service(&self, draft: &mut Draft, port: u16) {
        let (service, workload) = (self.spec.get("service"), draft.spec.workload_ref.clone());
        let target = service.get("targetPort").take().unwrap_or(port.into());
        let mut ports = vec![json!({
            "name": service.get("portName").text().unwrap_or("http".to_owned()),
            "port": port,
            "targetPort": target,
            "appProtocol": service.get("appProtocol").text(),
        })];
        let discovers = service.get("portDiscovery").is_true();
        ports.extend(
            self.workload
                .iter()
                .filter(|_| discovers)
                .flat_map(|it| other_ports(it, port, &target)),
        );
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
            draft.note(format!(
                "{workload} is not in the input, so the selector of the Service below is a guess{missing}. The \
                 cut-over does not use that manifest; add the workload with -f before you keep it."
            ));
        }
        // Flagger replaces the selector and ports of a Service that was there, and leaves the rest.
        let Some(own) = self
            .stock
            .find("", "Service", &self.service, draft.namespace())
        else {
            return self.put_out(draft, "v1", "Service", spec);
        };
        service.ignore(&["apex"]);
        let mut own = own.node.to_value();
        drop_nulls(&mut spec);
        let node_port = |name: &Value| {
            items(&own["spec"]["ports"])
                .iter()
                .find(|it| it["name"] == *name)?
                .get("nodePort")
                .cloned()
        };
        for port in spec["ports"].as_array_mut().into_iter().flatten() {
            node_port(&port["name"])
                .into_iter()
                .for_each(|it| set(port, &["nodePort"], it));
        }
        for key in ["selector", "ports"] {
            set(&mut own, &["spec", key], spec[key].take());
        }
        draft.reissue(own);
    }
}

/// Named as Flagger names them, since routes and monitors may use the names.
fn other_ports(workload: &Value, port: u16, target: &Value) -> Vec<Value> {
    let containers = items(&workload["spec"]["template"]["spec"]["containers"]).iter();
    let mut ports = Vec::new();
    for container in containers.filter(|it| !["istio-proxy", "envoy"].contains(&text(&it["name"])))
    {
        for (index, it) in items(&container["ports"]).iter().enumerate() {
            let number = &it["containerPort"];
            if count(number) != u32::from(port) && number != target && it["name"] != *target {
                let unnamed = || format!("tcp-{}-{index}", text(&container["name"]));
                let name = it["name"].as_str().map_or_else(unnamed, str::to_owned);
                ports.push(json!({"name": name, "port": number, "targetPort": number}));
            }
        }
    }
    ports
}
