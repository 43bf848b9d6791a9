//! Flagger's Canary. It becomes the Primary style, in which config is part of a revision as it is in Flagger.

mod hooks;
mod matches;
mod metrics;
mod network;
mod order;
mod routes;
mod steps;

use serde_json::Value;

use super::{
    draft::{Draft, blank_check, version, workload_ref},
    field::{Field, Flaw},
    stock::Stock,
    text::percent,
};
use crate::{
    api::{Amount, Check, Family, Primary, SecretRef, Span, Style, check_name},
    model::json::text,
};

pub const GROUP: &str = "flagger.app";
/// Flagger raises a shorter interval to this.
const SHORTEST_INTERVAL: Span = Span::seconds(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Provider {
    Gateway,
    Istio,
    Nginx,
    Linkerd,
    Traefik,
    /// No router: the Service is switched.
    Kubernetes,
    Other,
}

/// What the parts of the translation share.
struct Canary<'a> {
    stock: &'a Stock<'a>,
    spec: Field<'a>,
    analysis: Field<'a>,
    provider: Provider,
    service: String,
    /// The manifest of the target, if the input has it.
    workload: Option<Value>,
    interval: Span,
    threshold: u32,
    skips_analysis: bool,
}

pub fn translate<'a>(root: &Field<'a>, stock: &'a Stock<'a>) -> Result<Draft<'a>, Flaw> {
    version(root, &["v1beta1"])?;
    let spec = root.get("spec");
    let target = workload_ref(&spec.get("targetRef"))?;
    if !target.is(Family::Deployment) && !target.is(Family::DaemonSet) {
        return Err(spec
            .get("targetRef")
            .flaw("only a Deployment or a DaemonSet of apps/v1 can be converted"));
    }
    let mut draft = Draft::new(root, target.clone())?;
    // Flagger reads none of a Canary's annotations, and `delete` always gives the workload back.
    root.get("metadata").ignore(&["annotations"]);
    spec.ignore(&["revertOnDeletion"]);
    let analysis = spec.get(if spec.get("analysis").exists() {
        "analysis"
    } else {
        "canaryAnalysis"
    });
    let canary = Canary {
        stock,
        provider: provider(&mut draft, &spec),
        service: spec
            .get("service")
            .get("name")
            .optional_name()?
            .unwrap_or(target.name.clone()),
        workload: stock
            .find("apps", &target.kind, &target.name, draft.namespace())
            .map(|it| it.node.to_value()),
        interval: analysis
            .get("interval")
            .duration()
            .unwrap_or(Span::seconds(60))
            .max(SHORTEST_INTERVAL),
        threshold: analysis.get("threshold").positive().unwrap_or(1),
        skips_analysis: spec.get("skipAnalysis").is_true() | analysis.get("skipAnalysis").is_true(),
        analysis,
        spec,
    };
    canary.settings(&mut draft);
    canary.network(&mut draft)?;
    canary.steps(&mut draft);
    canary.hooks(&mut draft);
    canary.metrics(&mut draft);
    canary.order(&mut draft)?;
    Ok(draft)
}

fn provider(draft: &mut Draft, spec: &Field) -> Provider {
    let field = spec.get("provider");
    let name = field.text().unwrap_or_else(|| {
        let name = match (
            spec.get("service").get("gatewayRefs").exists(),
            spec.get("ingressRef").exists(),
        ) {
            (true, _) => "gatewayapi",
            (_, true) => "nginx",
            _ => "istio",
        };
        draft.note(format!(
            "The provider is taken to be {name}. If Flagger runs with another, set spec.provider."
        ));
        name.to_owned()
    });
    match name.split(':').next().unwrap_or_default() {
        "gatewayapi" => Provider::Gateway,
        "istio" => Provider::Istio,
        "nginx" => Provider::Nginx,
        "linkerd" => Provider::Linkerd,
        "traefik" => Provider::Traefik,
        "kubernetes" => Provider::Kubernetes,
        _ => {
            field.lose(
                "has no router here, so the Service is switched at once; traffic.custom may fit it",
            );
            Provider::Other
        }
    }
}

impl<'a> Canary<'a> {
    fn settings(&self, draft: &mut Draft) {
        let (spec, analysis) = (&self.spec, &self.analysis);
        draft.spec.paused = spec.get("suspend").is_true();
        if let Some(deadline) = spec
            .get("progressDeadlineSeconds")
            .duration()
            .filter(|it| !it.0.is_zero())
        {
            draft.spec.progress_deadline = deadline;
        }
        if let Some(ready) = analysis
            .get("canaryReadyThreshold")
            .read::<u32>()
            .filter(|it| *it < 100)
        {
            draft.spec.max_unready = Amount::Share(percent(100 - ready));
        }
        // Waiting for the whole primary is the stricter rule.
        analysis.ignore(&["primaryReadyThreshold"]);
        analysis
            .get("sessionAffinity")
            .lose_if_set("a client is not kept on the side that it first reached");

        let scaler = spec.get("autoscalerRef");
        scaler.ignore(&["apiVersion"]);
        if self.is_scaled_by_keda() && draft.spec.workload_ref.is(Family::Deployment) {
            scaler.lose(
                "KEDA would wake a parked workload, so there is no primary, and config starts no release",
            );
            let has_router = !matches!(self.provider, Provider::Kubernetes | Provider::Other);
            draft.spec.style = Some(if has_router {
                Style::Canary
            } else {
                Style::BlueGreen
            });
            return;
        }
        let primary = Primary {
            ignore_config: self.untracked(draft),
            port_discovery: spec.get("service").get("portDiscovery").is_true(),
            ..Primary::default()
        };
        draft.spec.style = Some(Style::Primary);
        draft.spec.primary = Some(primary).filter(|it| *it != Primary::default());
    }

    fn is_scaled_by_keda(&self) -> bool {
        self.spec
            .get("autoscalerRef")
            .get("kind")
            .text()
            .is_some_and(|it| it == "ScaledObject")
    }

    fn untracked(&self, draft: &Draft) -> Vec<String> {
        let of_kind = |kind: &'static str| {
            let untracked = self
                .stock
                .all("", kind, draft.namespace())
                .into_iter()
                .filter(|it| {
                    let metadata = it
                        .node
                        .get("metadata")
                        .map(|it| it.to_value())
                        .unwrap_or_default();
                    text(&metadata["annotations"]["flagger.app/config-tracking"])
                        .starts_with("disable")
                        && check_name(it.name(), 253).is_ok()
                });
            untracked.map(move |it| format!("{}/{}", kind.to_lowercase(), it.name()))
        };
        ["ConfigMap", "Secret"]
            .into_iter()
            .flat_map(of_kind)
            .collect()
    }

    fn check(&self, field: &Field) -> Check {
        Check {
            interval: self.interval,
            failure_threshold: Some(self.threshold),
            ..blank_check(&field.get("name").text().unwrap_or_default())
        }
    }

    /// Reads the spec of the MetricTemplate or AlertProvider that `reference` names, and its Secret.
    fn with_referent<T>(
        &self,
        draft: &mut Draft,
        kind: &str,
        reference: &Field<'a>,
        read: impl FnOnce(
            &mut Draft,
            &Field,
            &dyn Fn(&Field) -> Result<Option<SecretRef>, Flaw>,
        ) -> Result<T, Flaw>,
    ) -> Result<T, Flaw> {
        reference.ignore(&["apiVersion", "kind"]);
        let name = reference.get("name").name()?;
        let namespace = reference
            .get("namespace")
            .optional_name()?
            .or(draft.namespace.clone());
        let object = self.stock.find(GROUP, kind, &name, namespace.as_deref());
        let object =
            object.ok_or_else(|| reference.flaw(format!("{kind} {name:?} is not in the input")))?;
        let is_elsewhere = namespace
            .as_deref()
            .zip(draft.namespace())
            .is_some_and(|(theirs, ours)| theirs != ours);
        let secret = |field: &Field| match field.get("name").optional_name()? {
            Some(_) if is_elsewhere => {
                Err(field.flaw("a Secret must be in the Rollout's namespace"))
            }
            name => Ok(name.map(|name| SecretRef { name })),
        };
        let root = reference.ledger.open(object)?;
        version(&root, &["v1beta1"])?;
        root.ignore(&["metadata"]);
        read(draft, &root.get("spec"), &secret).inspect(|_| root.audit())
    }
}
