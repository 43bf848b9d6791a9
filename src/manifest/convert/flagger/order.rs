//! Taking a workload from Flagger. Its primary serves until the workload itself does, and only then makes way
//! for ours, which has the same name.

use super::{Canary, Provider};
use crate::{
    api::Family,
    manifest::convert::{draft::Draft, field::Flaw},
};

const ROUTES: [&str; 5] = [
    "DestinationRule",
    "VirtualService",
    "HTTPRoute",
    "TrafficSplit",
    "TraefikService",
];

impl Canary<'_> {
    pub(super) fn order(&self, draft: &mut Draft) -> Result<(), Flaw> {
        let (canary, service) = (
            format!("canaries.flagger.app/{}", draft.name),
            &self.service,
        );
        let workload = draft.spec.workload_ref.to_string();
        let reference = self.spec.get("autoscalerRef");
        let scaler = reference.get("name").optional_name()?;
        let scaler = scaler.map(|it| {
            format!(
                "{}/{it}",
                if self.is_scaled_by_keda() {
                    "scaledobject"
                } else {
                    "hpa"
                }
            )
        });

        draft.stage(
            format!(
                "Stop deploy tools from changing these objects, and see that the last release was promoted. After \
                 one that failed, {workload} still has the bad template or config: put the good ones back first."
            ),
            [draft.kubectl(&format!("wait {canary} --for=condition=Promoted"))],
        );
        let keep = r#"'{"metadata":{"finalizers":null},"spec":{"revertOnDeletion":false}}'"#;
        draft.stage(
            "Delete the Canary alone. A plain delete would take the pods that serve with it.",
            [
                draft.kubectl(&format!("patch {canary} --type=merge -p {keep}")),
                draft.kubectl(&format!("delete {canary} --cascade=orphan")),
            ],
        );

        let unpause = (scaler.iter().filter(|_| self.is_scaled_by_keda()))
            .map(|it| format!("annotate {it} autoscaling.keda.sh/paused-replicas-"));
        let wake = if draft.spec.workload_ref.is(Family::DaemonSet) {
            let patch = r#"'{"spec":{"template":{"spec":{"nodeSelector":{"flagger.app/scale-to-zero":null}}}}}'"#;
            format!("patch {workload} -p {patch}")
        } else {
            format!(
                "scale {workload} --replicas={}",
                draft.live(&format!("{workload}-primary"), ".spec.replicas")
            )
        };
        let lines = unpause.chain([wake, format!("rollout status {workload}")]);
        draft.stage(
            "Start the workload beside Flagger's primary.",
            lines.map(|it| draft.kubectl(&it)).collect::<Vec<_>>(),
        );

        // Flagger's canary Service selects the workload by the very label that the main one has.
        let selector = draft.live(&format!("service/{service}-canary"), ".spec.selector");
        let switch = draft.kubectl(&format!(
            r#"patch service/{service} -p '{{"spec":{{"selector":'"{selector}"'}}}}'"#
        ));
        let ingress = draft.spec.traffic.iter().flat_map(|it| &it.ingresses);
        let copies = ingress
            .map(|it| draft.kubectl(&format!("delete ingress/{it}-canary --ignore-not-found")));
        let commands: Vec<_> = [switch]
            .into_iter()
            .chain(draft.apply(&ROUTES))
            .chain(copies)
            .collect();
        draft.stage("Lead the traffic to it.", commands);
        if self.provider == Provider::Other {
            let what = format!(
                "By hand, make the route that Flagger wrote lead to service/{service}, and no longer to \
                 {service}-primary or {service}-canary."
            );
            draft.stage(what, []);
        }
        draft.let_the_network_settle();

        let mut leftovers: Vec<_> = scaler.iter().map(|it| format!("{it}-primary")).collect();
        leftovers.extend([
            format!("{workload}-primary"),
            format!("service/{service}-primary"),
            format!("service/{service}-canary"),
        ]);
        if self.provider == Provider::Istio {
            let is_kept = draft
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
        draft.stage(
            "Delete the rest of Flagger's objects. Its copies of config, which end in -primary, can go once no \
             other Canary uses them.",
            [draft.kubectl(&format!("delete {} --ignore-not-found", leftovers.join(" ")))],
        );
        Ok(())
    }
}
