//! Taking a workload from Argo. Its ReplicaSets must keep their owner to the end: orphaned, they would be adopted
//! by the Deployment and scaled down, while the Service still selects nothing else.

use serde_json::json;

use super::{GROUP, HASH, Wiring};
use crate::{
    api::check_name,
    manifest::convert::{draft::Draft, stock::Stock},
    model::json::set,
};

const AUTOSCALER: &str = "HorizontalPodAutoscaler";
/// The subsets are freed before the routes lose their canary.
const ROUTES: [&str; 4] = [
    "DestinationRule",
    "VirtualService",
    "HTTPRoute",
    "GRPCRoute",
];

pub fn order(draft: &mut Draft, stock: &Stock, wiring: &Wiring, is_by_reference: bool) {
    let (theirs, workload) = (
        format!("rollouts.{GROUP}/{}", draft.name),
        draft.spec.workload_ref.clone(),
    );
    draft.stage(
        "Stop deploy tools from changing these objects, and see that no release is in flight or aborted, and that \
         the pods of the last one have gone.",
        [draft.kubectl(&format!("wait {theirs} --for=jsonpath='{{.status.phase}}'=Healthy"))],
    );

    let mut commands = Vec::new();
    if is_by_reference {
        // Or Argo may scale the Deployment back to zero.
        let keep = r#"'{"spec":{"workloadRef":{"scaleDown":"never"}}}'"#;
        commands.push(draft.kubectl(&format!("patch {theirs} --type=merge -p {keep}")));
    }
    commands.extend(draft.apply(&["Deployment"]));
    let replicas = draft.live(&theirs, ".status.replicas");
    commands.push(draft.kubectl(&format!("scale {workload} --replicas={replicas}")));
    commands.push(draft.kubectl(&format!("rollout status {workload}")));
    retarget_autoscalers(draft, stock);
    commands.extend(draft.apply(&[AUTOSCALER]));
    draft.stage("Start the Deployment beside Argo's pods, and point any autoscaler at it: by hand, if it is not in the input.", commands);

    let plain = r#"'[{"op":"add","path":"/spec/strategy","value":{"canary":{}}}]'"#;
    let unpin = |name: &String| {
        draft.kubectl(&format!(
            r#"patch service/{name} -p '{{"spec":{{"selector":{{"{HASH}":null}}}}}}'"#
        ))
    };
    let commands: Vec<_> = [draft.kubectl(&format!("patch {theirs} --type=json -p {plain}"))]
        .into_iter()
        .chain(wiring.stable_service.iter().map(unpin))
        .chain(draft.apply(&ROUTES))
        .collect();
    draft.stage(
        "Have Argo let go of the Services and routes, and lead those to both sets of pods.",
        commands,
    );
    if !wiring.by_hand.is_empty() {
        draft.stage(format!("By hand, {}.", wiring.by_hand.join(", and ")), []);
    }
    draft.let_the_network_settle();

    let canary = wiring
        .canary_service
        .iter()
        .map(|it| format!("delete service/{it} --ignore-not-found"));
    let lines = [format!("delete {theirs} --cascade=foreground")]
        .into_iter()
        .chain(canary);
    let commands: Vec<_> = lines.map(|it| draft.kubectl(&it)).collect();
    draft.stage("Delete Argo's Rollout with its pods.", commands);
}

fn retarget_autoscalers(draft: &mut Draft, stock: &Stock) {
    let all = stock
        .all("autoscaling", AUTOSCALER, draft.namespace())
        .into_iter();
    // The name ends up in a command.
    for found in all.filter(|it| check_name(it.name(), 253).is_ok()) {
        let mut scaler = found.node.to_value();
        let target = &scaler["spec"]["scaleTargetRef"];
        if target["kind"] == "Rollout" && target["name"] == draft.name {
            stock.mark_used(found);
            let name = &draft.spec.workload_ref.name;
            let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name});
            set(&mut scaler, &["spec", "scaleTargetRef"], target);
            draft.reissue(scaler);
        }
    }
}
