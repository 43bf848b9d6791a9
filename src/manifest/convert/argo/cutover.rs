//! The cut-over from Argo. Argo's ReplicaSets must keep their owner to the end. If they were
//! orphaned, the Deployment would adopt them and scale them down while the Service still selects
//! only their pods.

use serde_json::json;

use super::{ArgoNetwork, GROUP, HASH_LABEL};
use crate::{
    api::check_name,
    manifest::convert::{builder::Builder, field::Field, input_index::InputIndex},
    model::json::set,
};

const AUTOSCALER: &str = "HorizontalPodAutoscaler";
/// In the order to apply them: the subsets lose Argo's hash before the routes lose their canary.
const ROUTES: [&str; 4] = [
    "DestinationRule",
    "VirtualService",
    "HTTPRoute",
    "GRPCRoute",
];

/// `reference` is the `workloadRef` of Argo's Rollout, which may be absent.
pub fn add(builder: &mut Builder, inputs: &InputIndex, network: &ArgoNetwork, reference: &Field) {
    let theirs = format!("rollouts.{GROUP}/{}", builder.name);
    let workload = builder.spec.workload_ref.clone();
    builder.add_cutover_step(
        "Stop deploy tools from changing these objects, and see that no release is in flight or \
         aborted, and that the pods of the last one have gone.",
        [builder.kubectl(&format!(
            "wait {theirs} --for=jsonpath='{{.status.phase}}'=Healthy"
        ))],
    );

    let mut commands = Vec::new();
    if reference.exists() {
        // Otherwise Argo may scale the Deployment back to zero.
        let keep = r#"'{"spec":{"workloadRef":{"scaleDown":"never"}}}'"#;
        commands.push(builder.kubectl(&format!("patch {theirs} --type=merge -p {keep}")));
    }
    commands.extend(builder.apply(&["Deployment"]));
    let replicas = builder.live(&theirs, ".status.replicas");
    commands.push(builder.kubectl(&format!("scale {workload} --replicas={replicas}")));
    commands.push(builder.kubectl(&format!("rollout status {workload}")));
    retarget_autoscalers(builder, inputs);
    commands.extend(builder.apply(&[AUTOSCALER]));
    builder.add_cutover_step(
        "Start the Deployment beside Argo's pods, and point any autoscaler at it: by hand, if \
         it is not in the input.",
        commands,
    );

    let plain = r#"'[{"op":"add","path":"/spec/strategy","value":{"canary":{}}}]'"#;
    let unpin = |name: &String| {
        builder.kubectl(&format!(
            r#"patch service/{name} -p '{{"spec":{{"selector":{{"{HASH_LABEL}":null}}}}}}'"#
        ))
    };
    let commands: Vec<_> = [builder.kubectl(&format!("patch {theirs} --type=json -p {plain}"))]
        .into_iter()
        .chain(network.stable_service.iter().map(unpin))
        .chain(builder.apply(&ROUTES))
        .collect();
    builder.add_cutover_step(
        "Have Argo let go of the Services and routes, and lead those to both sets of pods.",
        commands,
    );
    if !network.manual_edits.is_empty() {
        builder.add_cutover_step(
            format!("By hand, {}.", network.manual_edits.join(", and ")),
            [],
        );
    }
    builder.add_wait_for_proxies();

    let canary = network
        .canary_service
        .iter()
        .map(|it| format!("delete service/{it} --ignore-not-found"));
    let lines = [format!("delete {theirs} --cascade=foreground")]
        .into_iter()
        .chain(canary);
    let commands: Vec<_> = lines.map(|it| builder.kubectl(&it)).collect();
    builder.add_cutover_step("Delete Argo's Rollout with its pods.", commands);
}

/// Outputs each autoscaler that targets Argo's Rollout, pointed at the Deployment.
fn retarget_autoscalers(builder: &mut Builder, inputs: &InputIndex) {
    let all = inputs
        .all("autoscaling", AUTOSCALER, builder.namespace())
        .into_iter();
    // The name goes into a shell command, so skip an invalid one.
    for found in all.filter(|it| check_name(it.name(), 253).is_ok()) {
        let mut scaler = found.node.to_value();
        let target = &scaler["spec"]["scaleTargetRef"];
        if target["kind"] == "Rollout" && target["name"] == builder.name {
            inputs.mark_used(found);
            let name = &builder.spec.workload_ref.name;
            let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name});
            set(&mut scaler, &["spec", "scaleTargetRef"], target);
            builder.emit_cleaned(scaler);
        }
    }
}
