//! Argo's Rollout, which is a workload and a plan in one. It becomes a Deployment and a Rollout.

mod analysis;
mod condition;
mod order;
mod providers;
mod routers;
mod steps;

use serde_json::json;

use super::{
    draft::{Draft, version, workload_ref},
    field::{Field, Flaw},
    stock::Stock,
};
use crate::{
    api::{Family, OnFailure, Pause, Span, Step, Style, Traffic, WorkloadRef},
    model::json::{drop_nulls, set},
};

pub const GROUP: &str = "argoproj.io";
/// Argo puts it on its pods, and into the selectors of Services and subsets.
const HASH: &str = "rollouts-pod-template-hash";
const SCALE_DOWN_DELAY: Span = Span::seconds(30);

/// What the cut-over must undo.
#[derive(Default)]
struct Wiring {
    /// Its selector is pinned to Argo's pods.
    stable_service: Option<String>,
    /// Ours is made for each release, under the same name.
    canary_service: Option<String>,
    /// Changes to routes that are not in the input.
    by_hand: Vec<String>,
}

pub fn translate<'a>(root: &Field<'a>, stock: &'a Stock<'a>) -> Result<Draft<'a>, Flaw> {
    version(root, &["v1alpha1"])?;
    let (spec, reference) = (root.get("spec"), root.get("spec").get("workloadRef"));
    let workload = match reference.exists() {
        true => workload_ref(&reference)?,
        false => WorkloadRef::deployment(&root.get("metadata").get("name").name()?),
    };
    if !workload.is(Family::Deployment) {
        return Err(
            reference.flaw("only a Deployment can be converted; put the template in the Rollout")
        );
    }
    let mut draft = Draft::new(root, workload)?;
    // How much history is kept, a restart that is past, and a shortcut that `undo` always takes.
    spec.ignore(&["analysis", "restartAt", "rollbackWindow"]);
    reference.ignore(&["scaleDown"]);
    draft.spec.paused = spec.get("paused").is_true();
    if let Some(deadline) = spec.get("progressDeadlineSeconds").duration() {
        draft.spec.progress_deadline = deadline;
    }
    let aborts = spec.get("progressDeadlineAbort").is_true();
    draft.spec.on_failure = Some(if aborts {
        OnFailure::Rollback
    } else {
        OnFailure::Pause
    });

    let is_blue_green = spec.get("strategy").get("blueGreen").exists();
    let plan = spec
        .get("strategy")
        .get(if is_blue_green { "blueGreen" } else { "canary" });
    if !plan.exists() {
        return Err(spec.get("strategy").flaw("needs canary or blueGreen"));
    }
    deployment(&mut draft, root, stock, (!is_blue_green).then_some(&plan))?;
    // Old and rejected pods go once their traffic has settled.
    plan.ignore(&["scaleDownDelayRevisionLimit", "abortScaleDownDelaySeconds"]);
    for key in [
        "canaryMetadata",
        "stableMetadata",
        "previewMetadata",
        "activeMetadata",
    ] {
        plan.get(key)
            .lose_if_set("pods get no labels or annotations of yours by their role");
    }
    plan.get("antiAffinity")
        .lose_if_set("new pods are not kept off the nodes of old ones");
    let delay = plan
        .get("scaleDownDelaySeconds")
        .duration()
        .unwrap_or(SCALE_DOWN_DELAY);
    let wiring = if is_blue_green {
        blue_green(&mut draft, &plan, stock)?
    } else {
        canary(&mut draft, &plan, stock)?
    };
    if draft.spec.style() != Style::InPlace {
        draft.spec.keep_stable = delay;
    }
    if let Some(name) = &wiring.canary_service {
        draft.note(format!(
            "service/{name} exists only during a release. Take it out of your manifests."
        ));
    }
    order::order(&mut draft, stock, &wiring, reference.exists());
    Ok(draft)
}

/// `canary` has the pace at which pods are replaced.
fn deployment(
    draft: &mut Draft,
    root: &Field,
    stock: &Stock,
    canary: Option<&Field>,
) -> Result<(), Flaw> {
    let (spec, name) = (root.get("spec"), draft.spec.workload_ref.name.clone());
    let mut annotations = serde_json::Map::new();
    for (key, field) in root.get("metadata").get("annotations").entries() {
        if key.starts_with("notifications.argoproj.io/") {
            field.lose("its receiver is set up in Argo's ConfigMap; add it under notifications");
        } else if let Some(value) = field
            .take()
            .filter(|_| !key.starts_with("rollout.argoproj.io/"))
        {
            annotations.insert(key.to_owned(), value);
        }
    }
    let mut made = draft.object("apps/v1", "Deployment", &name, json!({}));
    for key in ["replicas", "minReadySeconds", "revisionHistoryLimit"] {
        set(&mut made, &["spec", key], spec.get(key).take());
    }
    for key in ["maxSurge", "maxUnavailable"] {
        let value = canary.and_then(|it| it.get(key).take());
        value
            .into_iter()
            .for_each(|it| set(&mut made, &["spec", "strategy", "rollingUpdate", key], it));
    }
    drop_nulls(&mut made);
    if spec.get("workloadRef").exists() {
        // The Deployment has its own.
        spec.ignore(&["selector"]);
        let Some(own) = stock.find("apps", "Deployment", &name, draft.namespace()) else {
            if made["spec"] != json!({}) {
                draft.note(format!(
                    "deployment/{name} is not in the input. Add to its spec: {}",
                    made["spec"]
                ));
            }
            return Ok(());
        };
        let mut own = own.node.to_value();
        // It was kept at zero or paused, so that Argo's pods alone would run.
        json_patch::merge(
            &mut own,
            &json!({"spec": {"replicas": null, "paused": null}}),
        );
        json_patch::merge(&mut own, &made);
        draft.reissue(own);
        return Ok(());
    }
    for key in ["selector", "template"] {
        let value = spec.get(key).take().filter(|it| it.is_object());
        set(
            &mut made,
            &["spec", key],
            value.ok_or_else(|| spec.get(key).flaw("is missing, or is not a map"))?,
        );
    }
    for (key, pairs) in [
        ("labels", json!(draft.labels)),
        ("annotations", annotations.into()),
    ] {
        if pairs != json!({}) {
            set(&mut made, &["metadata", key], pairs);
        }
    }
    draft.reissue(made);
    Ok(())
}

fn blue_green<'a>(
    draft: &mut Draft<'a>,
    plan: &Field<'a>,
    stock: &'a Stock<'a>,
) -> Result<Wiring, Flaw> {
    let (active, preview) = (
        plan.get("activeService").name()?,
        plan.get("previewService").optional_name()?,
    );
    draft.spec.style = Some(Style::BlueGreen);
    draft.spec.traffic = Some(Traffic {
        canary_service: preview.clone(),
        ..Traffic::new(&active)
    });
    // Waiting for every pod is the stricter rule.
    plan.ignore(&["maxUnavailable"]);
    if plan.get("previewReplicaCount").take().is_some() {
        draft.note("The preview runs at full size.");
    }
    plan.get("postPromotionAnalysis").lose_if_set(
        "no check starts after the switch; one that runs During goes on through keepStable",
    );
    let wait = plan
        .get("autoPromotionSeconds")
        .duration()
        .unwrap_or_default();
    let is_automatic = plan.get("autoPromotionEnabled").read().unwrap_or(true);
    let soak = analysis::add(draft, &plan.get("prePromotionAnalysis"), stock, 1);
    let pauses = match (is_automatic, soak.0.is_zero()) {
        (true, _) => vec![Pause::For(wait.max(soak))],
        (false, true) => vec![Pause::Manual],
        (false, false) => vec![Pause::For(soak), Pause::Manual],
    };
    draft.steps = pauses
        .into_iter()
        .map(|pause| Step {
            pause,
            ..Step::default()
        })
        .collect();
    Ok(Wiring {
        stable_service: Some(active),
        canary_service: preview,
        by_hand: Vec::new(),
    })
}

fn canary<'a>(
    draft: &mut Draft<'a>,
    plan: &Field<'a>,
    stock: &'a Stock<'a>,
) -> Result<Wiring, Flaw> {
    let mut wiring = Wiring {
        stable_service: plan.get("stableService").optional_name()?,
        canary_service: plan.get("canaryService").optional_name()?,
        by_hand: Vec::new(),
    };
    // Waiting for every pod is the stricter rule.
    plan.ignore(&["replicaProgressThreshold"]);
    if plan
        .get("minPodsPerReplicaSet")
        .positive()
        .is_some_and(|it| it > 1)
    {
        plan.get("minPodsPerReplicaSet")
            .lose("a batch has no floor; give the small steps a count of replicas");
    }
    if plan.get("dynamicStableScale").is_true() {
        draft.note(
            "Stable keeps its full size until the end, so a release needs room for twice the pods.",
        );
    }
    // With no router, Argo shrinks the old pods as the new ones grow.
    let routing = plan.get("trafficRouting");
    draft.spec.style = Some(if routing.exists() {
        Style::Canary
    } else {
        Style::InPlace
    });
    if routing.exists() {
        routers::add(draft, &routing, stock, &mut wiring)?;
    } else {
        for key in ["stableService", "canaryService"]
            .into_iter()
            .filter(|it| plan.get(it).text().is_some())
        {
            plan.get(key)
                .lose("with no router, no Service is kept to one side");
        }
    }
    steps::add(draft, plan, stock);
    Ok(wiring)
}
