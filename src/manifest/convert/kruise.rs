//! Kruise Rollouts, in v1alpha1 and v1beta1.

use super::{
    draft::{Draft, version, workload_ref},
    field::{Field, Flaw},
};
use crate::api::{
    Amount, Family, IngressController, Istio, Match, OnFailure, Pair, Pause, Percent, Span, Step,
    Style, Traffic, group_of,
};

pub const GROUP: &str = "rollouts.kruise.io";
const SHARED: &str = "a TrafficRouting that several Rollouts share has no equivalent";
const ALL: Option<Amount> = Some(Amount::Share(Percent::ALL));

pub fn translate<'a>(root: &Field<'a>) -> Result<Draft<'a>, Flaw> {
    let is_alpha = version(root, &["v1alpha1", "v1beta1"])? == "v1alpha1";
    let (spec, strategy) = (root.get("spec"), root.get("spec").get("strategy"));
    let holder = if is_alpha {
        spec.get("objectRef")
    } else {
        spec.clone()
    };
    let mut draft = Draft::new(root, workload_ref(&holder.get("workloadRef"))?)?;
    // It only names a release, and Kruise's own conversion drops it.
    spec.ignore(&["rolloutID"]);
    draft.spec.disabled = spec.get("disabled").is_true();
    draft.spec.paused = strategy.get("paused").is_true();
    // Kruise never rolls back by itself.
    draft.spec.on_failure = Some(OnFailure::Pause);

    let is_blue_green = !is_alpha && strategy.get("blueGreen").exists();
    let plan = strategy.get(if is_blue_green { "blueGreen" } else { "canary" });
    if plan.get("steps").items().is_empty() {
        return Err(plan
            .get("steps")
            .flaw("is missing, or is not a list of steps"));
    }
    let by_partition = annotations(&root.get("metadata").get("annotations"));
    let wants_extra = is_blue_green
        || if is_alpha {
            !by_partition
        } else {
            plan.get("enableExtraWorkloadForCanary").is_true()
        };
    let beside = wants_extra && draft.spec.workload_ref.is(Family::Deployment);
    draft.spec.style = Some(if beside {
        Style::Canary
    } else {
        Style::InPlace
    });
    if is_blue_green && !beside {
        let why =
            "only a Deployment can run a second set of pods; any other kind is released in place";
        plan.lose_in_part(why);
        draft.unshielded = true;
    }
    draft.spec.max_unready = plan.get("failureThreshold").read().unwrap_or_default();
    if plan.get("trafficRoutingRef").text().is_some() {
        plan.get("trafficRoutingRef").lose(SHARED);
    }
    routers(&mut draft, &plan)?;
    for field in plan.get("steps").items() {
        let before = root.ledger.count();
        let step = step(&mut draft, &field, is_alpha);
        field.audit();
        draft
            .gates
            .extend((root.ledger.count() > before).then_some(draft.steps.len()));
        draft.steps.push(step);
    }
    if let Some(last) = draft
        .steps
        .last_mut()
        .filter(|it| !is_blue_green && it.replicas == ALL)
    {
        // Kruise does not stop there.
        last.pause = Pause::For(Span::default());
    }
    // BlueGreen starts all pods at once. Short of that, Canary with the same pods and weights is the same release.
    let is_full = |it: &Step| it.replicas == ALL && (it.weight.is_some() || it.selects());
    if is_blue_green && beside && draft.steps.iter().all(is_full) {
        draft.spec.style = Some(Style::BlueGreen);
    }
    order(&mut draft);
    Ok(draft)
}

/// Whether they ask for the partition style.
fn annotations(annotations: &Field) -> bool {
    let mut by_partition = false;
    for (key, field) in annotations.entries() {
        let value = field
            .take()
            .and_then(|it| it.as_str().map(str::to_lowercase))
            .unwrap_or_default();
        match (key.strip_prefix("rollouts.kruise.io/"), &*value) {
            (Some("rolling-style"), "partition") => by_partition = true,
            (Some("rollback-in-batch"), "true") => {
                field.lose("a rollback does not follow the steps")
            }
            (None | Some("hash" | "rollback-in-batch"), _)
            | (Some("rolling-style"), "canary" | "")
            | (Some("trafficrouting"), "") => {}
            (Some("trafficrouting"), _) => field.lose(SHARED),
            _ => field.lose("has no equivalent, or is unknown"),
        }
    }
    by_partition
}

fn routers(draft: &mut Draft, plan: &Field) -> Result<(), Flaw> {
    let (routings, no_service) = (
        plan.get("trafficRoutings").items(),
        plan.get("disableGenerateCanaryService"),
    );
    routings
        .iter()
        .skip(1)
        .for_each(|it| it.lose("a Rollout has one Service"));
    let mut rule = None;
    if let Some(routing) = routings.first() {
        let mut traffic = Traffic::new(&routing.get("service").name()?);
        if let Some(seconds) = routing
            .get("gracePeriodSeconds")
            .duration()
            .filter(|it| !it.0.is_zero())
        {
            traffic.settle = seconds;
        }
        traffic.http_routes.extend(
            routing
                .get("gateway")
                .get("httpRouteName")
                .optional_name()?,
        );
        let ingress = routing.get("ingress");
        if let Some(controller) = ingress
            .exists()
            .then(|| ingress.or_lose(controller(&ingress)))
            .flatten()
        {
            traffic.ingresses.push(ingress.get("name").name()?);
            traffic.ingress_controller = Some(controller);
        }
        for it in routing.get("customNetworkRefs").items() {
            let [api_version, kind] =
                ["apiVersion", "kind"].map(|key| it.get(key).text().unwrap_or_default());
            match (group_of(&api_version), &*kind) {
                ("networking.istio.io", "VirtualService") => {
                    traffic
                        .istio
                        .get_or_insert_with(Istio::default)
                        .virtual_services
                        .push(it.get("name").name()?);
                }
                // Its subset is used only where Kruise makes no canary Service.
                ("networking.istio.io", "DestinationRule") => rule = Some(it.get("name").name()?),
                _ => {
                    it.lose("is steered by a Lua script; write it as a patch under traffic.custom")
                }
            }
        }
        draft.unshielded |= !traffic.has_router();
        draft.spec.traffic = Some(traffic);
    }
    let fits_subsets = draft.spec.style() == Style::Canary;
    let only_istio = draft
        .spec
        .traffic
        .as_mut()
        .filter(|it| it.http_routes.is_empty() && it.ingresses.is_empty());
    let patch = plan.get("patchPodTemplateMetadata");
    match (
        no_service.is_true(),
        only_istio.and_then(|it| it.istio.as_mut()),
        rule,
    ) {
        (true, Some(istio), Some(rule)) if fits_subsets => {
            istio.destination_rule = Some(rule);
            // Kruise's subset selects on this label. Ours need none of the user's.
            patch.get("labels").ignore(&["istio.service.tag"]);
        }
        (true, ..) if !routings.is_empty() => {
            no_service
                .lose("a canary Service is made, unless Istio's subsets split a Canary release");
        }
        _ => {}
    }
    Ok(())
}

fn controller(ingress: &Field) -> Result<IngressController, Flaw> {
    let class = ingress.get("classType");
    match class.text().as_deref() {
        None | Some("nginx") => Ok(IngressController::Nginx),
        Some("higress") => Ok(IngressController::Higress),
        Some("aliyun-alb") => Ok(IngressController::Alb),
        Some("mse") => Ok(IngressController::Mse),
        Some(_) => {
            Err(class.flaw("is steered by a Lua script; write it as a patch under traffic.custom"))
        }
    }
}

fn step(draft: &mut Draft, field: &Field, is_alpha: bool) -> Step {
    let weight: Option<Percent> = field
        .get(if is_alpha { "weight" } else { "traffic" })
        .read();
    let mut step = Step {
        replicas: field.get("replicas").read().or(weight.map(Amount::Share)),
        pause: field
            .get("pause")
            .get("duration")
            .duration()
            .map_or(Pause::Manual, Pause::For),
        ..Step::default()
    };
    let Some(traffic) = draft.spec.traffic.as_ref().filter(|it| it.has_router()) else {
        // As in Kruise, a weight with no router only sizes the batch.
        for key in ["matches", "requestHeaderModifier"] {
            field.get(key).lose_if_set("needs a router");
        }
        return step;
    };
    let by_ingress = !traffic.ingresses.is_empty();
    let matches = field.get("matches").items();
    step.matches = matches.iter().filter_map(Field::read).collect();
    step.request_header_modifier = field.get("requestHeaderModifier").read();
    step.weight = weight;
    if by_ingress {
        step.matches.iter_mut().for_each(cookie_from_header);
    } else if !matches.is_empty() && step.weight.take().is_some() {
        draft.note("A weight beside matches is left out, as Kruise ignores it on this router.");
    }
    if !matches.is_empty() && step.matches.is_empty() {
        // With its matches lost, the step must not open to everyone.
        step.weight.get_or_insert(Percent::ZERO);
    }
    step
}

/// On an Ingress, Kruise reads this header as the name of a cookie.
fn cookie_from_header(it: &mut Match) {
    let cookies = it
        .headers
        .extract_if(.., |it| it.name == "canary-by-cookie");
    it.cookies.extend(cookies.map(|it| Pair {
        name: it.value,
        value: "always".to_owned(),
    }));
}

fn order(draft: &mut Draft) {
    let theirs = format!("rollouts.{GROUP}/{}", draft.name);
    draft.stage(
        "Stop deploy tools from changing the workload, and see that no release is in flight. Deleted during one, \
         Kruise lets the new version go everywhere.",
        [draft.kubectl(&format!("wait {theirs} --for=jsonpath='{{.status.phase}}'={}", phase(draft)))],
    );
    draft.stage(
        "Delete Kruise's Rollout. At rest that moves no pod and no route.",
        [draft.kubectl(&format!("delete {theirs}"))],
    );
}

fn phase(draft: &Draft) -> &'static str {
    if draft.spec.disabled {
        "Disabled"
    } else {
        "Healthy"
    }
}
