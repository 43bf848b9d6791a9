//! The cut-over from Flagger. Flagger's primary serves until the workload itself is ready to. Only
//! then is it deleted, to make way for our primary, which has the same name.

use super::{Canary, Provider};
use crate::{manifest::convert::builder::Builder, manifest::problem::FileProblem};

const ROUTES: [&str; 5] = [
    "DestinationRule",
    "VirtualService",
    "HTTPRoute",
    "TrafficSplit",
    "TraefikService",
];

impl Canary<'_> {
    pub(super) fn add_cutover(&self, builder: &mut Builder) -> Result<(), FileProblem> {
        let canary = format!("canaries.flagger.app/{}", builder.name);
        let service = &self.service;
        let workload = builder.spec.workload_ref.to_string();
        let reference = self.spec.get("autoscalerRef");
        let scaler = reference.get("name").optional_name()?;
        let is_keda = self.is_scaled_by_keda();
        let scaler_kind = if is_keda { "scaledobject" } else { "hpa" };
        let scaler = scaler.map(|name| format!("{scaler_kind}/{name}"));

        builder.add_cutover_step(
            format!(
                "Stop deploy tools from changing these objects, and see that the last release \
                 was promoted. After one that failed, {workload} still has the bad template or \
                 config: put the good ones back first."
            ),
            [builder.kubectl(&format!("wait {canary} --for=condition=Promoted"))],
        );
        let keep = r#"'{"metadata":{"finalizers":null},"spec":{"revertOnDeletion":false}}'"#;
        builder.add_cutover_step(
            "Delete the Canary alone. A plain delete would take the pods that serve with it.",
            [
                builder.kubectl(&format!("patch {canary} --type=merge -p {keep}")),
                builder.kubectl(&format!("delete {canary} --cascade=orphan")),
            ],
        );

        let mut lines = Vec::new();
        if is_keda && let Some(scaler) = &scaler {
            lines.push(format!(
                "annotate {scaler} autoscaling.keda.sh/paused-replicas-"
            ));
        }
        let wake = if builder.spec.workload_ref.is_daemon_set() {
            let pod = r#"{"spec":{"nodeSelector":{"flagger.app/scale-to-zero":null}}}"#;
            let patch = format!(r#"'{{"spec":{{"template":{pod}}}}}'"#);
            format!("patch {workload} -p {patch}")
        } else {
            format!(
                "scale {workload} --replicas={}",
                builder.live(&format!("{workload}-primary"), ".spec.replicas")
            )
        };
        lines.extend([wake, format!("rollout status {workload}")]);
        builder.add_cutover_step(
            "Start the workload beside Flagger's primary.",
            lines
                .iter()
                .map(|it| builder.kubectl(it))
                .collect::<Vec<_>>(),
        );

        // Flagger's canary Service selects the workload's own pods, so the main Service takes its
        // selector.
        let selector = builder.live(&format!("service/{service}-canary"), ".spec.selector");
        let switch = builder.kubectl(&format!(
            r#"patch service/{service} -p '{{"spec":{{"selector":'"{selector}"'}}}}'"#
        ));
        let ingress = builder.spec.traffic.iter().flat_map(|it| &it.ingresses);
        let copies = ingress
            .map(|it| builder.kubectl(&format!("delete ingress/{it}-canary --ignore-not-found")));
        let commands: Vec<_> = [switch]
            .into_iter()
            .chain(builder.apply(&ROUTES))
            .chain(copies)
            .collect();
        builder.add_cutover_step("Lead the traffic to it.", commands);
        if self.provider == Provider::Other {
            let what = format!(
                "By hand, make the route that Flagger wrote lead to service/{service}, and no \
                 longer to {service}-primary or {service}-canary."
            );
            builder.add_cutover_step(what, []);
        }
        builder.add_wait_for_proxies();

        let mut leftovers: Vec<_> = scaler.iter().map(|it| format!("{it}-primary")).collect();
        leftovers.extend([
            format!("{workload}-primary"),
            format!("service/{service}-primary"),
            format!("service/{service}-canary"),
        ]);
        if self.provider == Provider::Istio {
            let is_kept = builder
                .objects
                .iter()
                .any(|it| it["kind"] == "DestinationRule");
            let sides = ["primary"]
                .into_iter()
                .chain((!is_kept).then_some("canary"));
            leftovers.extend(
                sides.map(|it| format!("destinationrules.networking.istio.io/{service}-{it}")),
            );
        }
        builder.add_cutover_step(
            "Delete the rest of Flagger's objects. Its copies of config, which end in -primary, \
             can go once no other Canary uses them.",
            [builder.kubectl(&format!(
                "delete {} --ignore-not-found",
                leftovers.join(" ")
            ))],
        );
        Ok(())
    }
}
